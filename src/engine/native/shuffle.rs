//! Spark's two shuffle writers for SQL, and the shuffle reader.

use std::ops::Range;
use std::time::Instant;

use super::operator::{BatchOperator, OperatorInput, measure_batch};
use super::resources::NativeResources;
use super::sort_buffer::SortBuffer;
use crate::Result;
use crate::consumers::{
    BypassMergeSortShuffleWriter, CostKind, ExecutionResult, RowStats, SpillFileStats, Task,
    UnsafeExternalSorter,
};
use crate::io::{MapOutput, PartitionedFile, Stopwatch, StreamReader, StreamWriter};
use crate::plan::round_block_sizes;
use crate::plan::stage::ShuffleStatistics;
use crate::row::{FRAME_HEADER_BYTES, Partitioner, RowBatch, UnsafeRow};

/// One open stream per partition. Spark concatenates one file per partition; here chunks are written
/// directly to the data file, which gives the same size without the copy.
pub struct PartitionStreams {
    output: PartitionedFile,
    streams: Vec<StreamWriter>,
}

impl PartitionStreams {
    /// Creates the data file and `partition_count` empty streams.
    pub fn create(resources: &NativeResources, partition_count: u32) -> Result<Self> {
        let format = resources.shuffle_format.to_interleaved_format();
        let streams = (0..partition_count).map(|_| StreamWriter::new(format)).collect();
        Ok(Self { output: PartitionedFile::create(&resources.directory)?, streams })
    }

    /// Appends each row of `batch` to the stream that `partitioner` selects.
    pub fn write(&mut self, batch: &RowBatch, partitioner: &mut Partitioner<'_>) -> Result<()> {
        batch.iter_frames().try_for_each(|frame| {
            let partition = partitioner.get_partition(UnsafeRow(&frame[FRAME_HEADER_BYTES..]));
            self.streams[partition as usize].write(&mut self.output.file, frame)
        })
    }

    /// Flushes all streams and returns the indexed map output.
    pub fn finish(mut self, resources: &NativeResources) -> Result<MapOutput> {
        for (partition, mut stream) in (0..).zip(self.streams) {
            let chunks = stream.finish(&mut self.output.file)?;
            self.output.add_partition(partition, chunks);
        }
        self.output.finish_interleaved(resources.shuffle_format, &resources.directory)
    }
}

/// The values reported to the bypass writer's memory consumer for one batch.
pub struct BypassBatch {
    pub row_stats: RowStats,
    pub open_stream_count: u64,
}

/// Spark's `BypassMergeSortShuffleWriter`. Calls `on_batch` per batch; returns the output and its row totals.
pub async fn write_bypass(
    task: &mut Task,
    resources: &NativeResources,
    mut input: OperatorInput<'_>,
    mut partitioner: Partitioner<'_>,
    partition_count: u32,
    mut on_batch: impl FnMut(BypassBatch) + Send,
) -> ExecutionResult<(MapOutput, RowStats)> {
    let mut consumer = BypassMergeSortShuffleWriter::new(task);
    let mut streams = PartitionStreams::create(resources, partition_count)?;
    let mut row_stats = RowStats::default();
    while input.next_batch(task).await? {
        streams.write(input.batch(), &mut partitioner)?;
        row_stats += measure_batch(input.batch());
        let open_stream_count = streams.streams.iter().filter(|stream| !stream.is_empty()).count() as u64;
        consumer.write(task, measure_batch(input.batch()), open_stream_count).await?;
        on_batch(BypassBatch { row_stats: measure_batch(input.batch()), open_stream_count });
    }
    Ok((streams.finish(resources)?, row_stats))
}

/// Spark's `UnsafeShuffleWriter`. The caller opens `consumer`, as Spark allocates its array before the input.
pub async fn write_serialized(
    task: &mut Task,
    resources: &NativeResources,
    mut consumer: UnsafeExternalSorter,
    mut input: OperatorInput<'_>,
    mut partitioner: Partitioner<'_>,
) -> ExecutionResult<(MapOutput, RowStats)> {
    let mut buffer = SortBuffer::default();
    let mut files = Vec::new();
    let mut row_stats = RowStats::default();
    while input.next_batch(task).await? {
        row_stats += measure_batch(input.batch());
        while input.consume_while(|row| {
            let has_capacity = consumer.capacity.try_insert(row.len() as u64);
            if has_capacity {
                buffer.push(row, partitioner.get_partition(UnsafeRow(row)).into());
            }
            has_capacity
        }) {
            let mut spill = |_| write_sorted_file(resources, &mut buffer, &mut files, true);
            consumer.ensure_capacity(task, input.current_record().len() as u64, &mut spill).await?;
        }
    }
    let is_spill = consumer.has_spilled();
    consumer
        .finish_shuffle(task, &mut |_| write_sorted_file(resources, &mut buffer, &mut files, is_spill))
        .await?;
    Ok((merge_spills(resources, files)?, row_stats))
}

/// Concatenates `files` by partition into one map output. A single file is returned unchanged.
pub fn merge_spills(resources: &NativeResources, files: Vec<MapOutput>) -> Result<MapOutput> {
    match <[_; 1]>::try_from(files) {
        Ok([single_file]) => Ok(single_file),
        Err(spills) => {
            let start_time = Instant::now();
            let merged_output =
                MapOutput::concatenate(&spills, resources.shuffle_format, &resources.directory)?;
            resources.update_histograms(|histograms| {
                histograms.merge_time_us.record(start_time.elapsed().as_micros() as u64)
            });
            Ok(merged_output)
        }
    }
}

/// Writes `buffer` as a new element of `files`, with one stream per non-empty partition.
fn write_sorted_file(
    resources: &NativeResources,
    buffer: &mut SortBuffer,
    files: &mut Vec<MapOutput>,
    is_spill: bool,
) -> Result<SpillFileStats> {
    let start_time = Stopwatch::start();
    let record_count = buffer.unread_count() as u64;
    let mut output = PartitionedFile::create(&resources.directory)?;
    let mut stream = StreamWriter::new(resources.shuffle_format);
    let end_partition = |output: &mut PartitionedFile, stream: &mut StreamWriter, partition: u64| {
        stream.finish(&mut output.file).map(|chunks| output.add_partition(partition as u32, chunks))
    };
    let mut current_partition = 0;
    buffer.for_each_by_word(|partition, row| {
        if partition != current_partition {
            end_partition(&mut output, &mut stream, std::mem::replace(&mut current_partition, partition))?;
        }
        stream.write_with(&mut output.file, |bytes| {
            bytes.extend_from_slice(&(row.len() as u32).to_be_bytes());
            bytes.extend_from_slice(row);
        })
    })?;
    end_partition(&mut output, &mut stream, current_partition)?;
    buffer.clear();
    let file = output.finish(resources.shuffle_format, &resources.directory)?;
    if is_spill {
        resources.update_histograms(|histograms| {
            histograms.spill_latency_us.record(start_time.elapsed().as_micros() as u64)
        });
    }
    let file_stats = SpillFileStats { record_count, disk_bytes: file.compressed_size() };
    files.push(file);
    Ok(file_stats)
}

/// The map outputs of a completed shuffle.
pub struct ShuffleOutput {
    pub map_outputs: Vec<MapOutput>,
    pub partition_count: u32,
    pub row_stats: RowStats,
}

impl ShuffleOutput {
    /// Total size of the map output files on disk.
    pub fn stored_bytes(&self) -> u64 {
        self.map_outputs.iter().map(MapOutput::compressed_size).sum()
    }

    fn get_reported_sizes(&self, map_output: &MapOutput) -> Vec<u64> {
        let mut sizes = vec![0; self.partition_count as usize];
        map_output.iter_partition_sizes().for_each(|(partition, bytes)| sizes[partition as usize] = bytes);
        round_block_sizes(&sizes)
    }
}

impl ShuffleStatistics for ShuffleOutput {
    fn get_data_size(&self) -> u64 {
        self.row_stats.bytes
    }

    fn get_partition_sizes(&self) -> Vec<u64> {
        let mut sums = vec![0; self.partition_count as usize];
        for map_output in &self.map_outputs {
            sums.iter_mut().zip(self.get_reported_sizes(map_output)).for_each(|(sum, bytes)| *sum += bytes);
        }
        sums
    }

    fn get_exact_partition_sizes(&self) -> Vec<u64> {
        let mut sums = vec![0; self.partition_count as usize];
        let blocks = self.map_outputs.iter().flat_map(|map_output| map_output.iter_partition_sizes());
        blocks.for_each(|(partition, bytes)| sums[partition as usize] += bytes);
        sums
    }

    fn get_map_sizes(&self, partition: u32) -> Vec<u64> {
        self.map_outputs
            .iter()
            .map(|map_output| self.get_reported_sizes(map_output)[partition as usize])
            .collect()
    }
}

/// Reads a range of reduce partitions from each map output in order.
pub struct SegmentReader<'a> {
    map_outputs: std::slice::Iter<'a, MapOutput>,
    partitions: Range<u32>,
    /// False for a bucketed table, which uses the same file format but counts as a scan in metrics.
    is_shuffle: bool,
    current_reader: Option<StreamReader>,
    partial_frame: Vec<u8>,
}

impl<'a> SegmentReader<'a> {
    /// Creates a reader of `partitions`. Shuffle read metrics are recorded only if `is_shuffle`.
    pub fn new(map_outputs: &'a [MapOutput], partitions: Range<u32>, is_shuffle: bool) -> Self {
        Self {
            map_outputs: map_outputs.iter(),
            partitions,
            is_shuffle,
            current_reader: None,
            partial_frame: Vec::new(),
        }
    }
}

impl BatchOperator for SegmentReader<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        let mut fetched_bytes = 0;
        output_batch.fill_from(&mut self.partial_frame, |bytes| -> Result<bool> {
            if let Some(reader) = &mut self.current_reader
                && reader.read(bytes)?
            {
                return Ok(true);
            }
            let segment = self.map_outputs.find_map(|map_output| map_output.get_segment(&self.partitions));
            fetched_bytes += segment.as_ref().map_or(0, |segment| segment.compressed_size());
            self.current_reader = segment.map(|segment| segment.into_reader());
            Ok(self.current_reader.is_some())
        })?;
        if !self.is_shuffle {
            return task.advance_clock(CostKind::Scan, measure_batch(output_batch));
        }
        task.metrics.shuffle_read_bytes += fetched_bytes;
        task.metrics.shuffle_read_records += output_batch.len() as u64;
        task.advance_clock(CostKind::ShuffleRead, measure_batch(output_batch))
    }
}
