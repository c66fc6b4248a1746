//! Host state shared by an application's tasks: files, completed exchanges and histograms.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::join::JoinHashTable;
use super::shared_shuffles::SharedShuffles;
use super::shuffle::{PartitionStreams, ShuffleOutput};
use crate::Result;
use crate::conf::Settings;
use crate::consumers::{Broadcast, Task};
use crate::interrupt::Interrupt;
use crate::io::{CompressionFormat, MapOutput, SpillDirectory, Stopwatch};
use crate::plan::stage::{ExchangeId, PhysicalOperator, PlanNode};
use crate::results::Histograms;
use crate::row::{KeyField, Partitioner, RowBatch, RowGenerator, RowKey};
use crate::scenario::Table;

/// The column bytes of each partition of each cached table, for the planner.
#[derive(Default)]
pub struct CacheSizes(Mutex<BTreeMap<u32, Vec<Option<u64>>>>);

impl CacheSizes {
    /// Records that `partition` of `cache_id` has `bytes` of columns.
    pub fn record_partition(&self, cache_id: u32, partition_count: u32, partition: u32, bytes: u64) {
        let mut caches = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        caches.entry(cache_id).or_insert_with(|| vec![None; partition_count as usize])[partition as usize] =
            Some(bytes);
    }

    /// Returns `(cache_id, bytes)` for each table whose partitions have all been computed.
    pub fn list_complete_caches(&self) -> Vec<(u32, u64)> {
        let caches = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        caches
            .iter()
            .filter_map(|(&cache_id, sizes)| Some((cache_id, sizes.iter().copied().sum::<Option<u64>>()?)))
            .collect()
    }
}

/// The native engine's state for one run. Tasks share it immutably; stages add their outputs.
pub struct NativeResources {
    pub shuffle_format: CompressionFormat,
    pub spill_format: CompressionFormat,
    pub shuffles: HashMap<ExchangeId, Arc<ShuffleOutput>>,
    pub broadcasts: HashMap<ExchangeId, (Broadcast, JoinHashTable)>,
    pub rdd_shuffles: HashMap<u32, Vec<MapOutput>>,
    pub range_bounds: HashMap<ExchangeId, Vec<Vec<u8>>>,
    /// The files of each bucketed table by table name, one per writing partition.
    pub bucket_files: HashMap<String, Vec<MapOutput>>,
    pub cache_sizes: CacheSizes,
    pub shared_shuffles: Option<Arc<SharedShuffles>>,
    histograms: Mutex<Histograms>,
    pub directory: Arc<SpillDirectory>,
}

impl NativeResources {
    /// Creates empty state that writes to `directory` with the codecs in `settings`.
    pub fn new(directory: SpillDirectory, settings: &Settings) -> Self {
        Self {
            shuffle_format: CompressionFormat::new(settings, settings.shuffle_compress),
            spill_format: CompressionFormat::new(settings, settings.spill_compress),
            shuffles: HashMap::new(),
            broadcasts: HashMap::new(),
            rdd_shuffles: HashMap::new(),
            range_bounds: HashMap::new(),
            bucket_files: HashMap::new(),
            cache_sizes: CacheSizes::default(),
            shared_shuffles: None,
            histograms: Mutex::default(),
            directory: Arc::new(directory),
        }
    }

    /// Calls `update` with the histograms locked.
    pub fn update_histograms(&self, update: impl FnOnce(&mut Histograms)) {
        update(&mut self.histograms.lock().unwrap_or_else(PoisonError::into_inner));
    }

    /// Runs `future` and sums the time spent polling it, excluding waits for other tasks' clocks.
    pub async fn measure_busy_time<T>(&self, future: impl Future<Output = T>) -> (T, Duration) {
        let mut future = Box::pin(future);
        let mut busy_time = Duration::ZERO;
        let output = poll_fn(|context| {
            let start_time = Stopwatch::start();
            let poll = self.directory.compression_pool.with_busy_core(|| future.as_mut().poll(context));
            busy_time += start_time.elapsed();
            poll
        })
        .await;
        (output, busy_time)
    }

    /// Stores `busy_time` as the task's run time and adds it to the histogram.
    pub fn record_task(&self, task: &mut Task, busy_time: Duration) {
        task.metrics.run_ms = busy_time.as_millis() as u64;
        self.update_histograms(|histograms| histograms.task_time_us.record(busy_time.as_micros() as u64));
    }

    /// Sets the task's shuffle write metrics and adds the block sizes of `output` to the histogram.
    pub fn record_map_output(&self, task: &mut Task, output: &MapOutput, row_count: u64) {
        task.metrics.shuffle_write_records = row_count;
        task.metrics.shuffle_write_bytes = output.compressed_size();
        self.update_histograms(|histograms| {
            output.iter_partition_sizes().for_each(|(_, bytes)| histograms.shuffle_block_bytes.record(bytes))
        });
    }

    /// Writes the bucketed tables scanned under `node`. They predate the job, so this is not timed.
    pub fn write_bucketed_tables(&mut self, node: &PlanNode, interrupt: &Interrupt) -> Result<()> {
        if let PhysicalOperator::Scan { name, table, .. } = &node.operator
            && let Some(bucket_count) = table.buckets
            && !self.bucket_files.contains_key(name)
        {
            let files = (0..table.partitions)
                .map(|partition| self.write_bucketed_partition(table, partition, bucket_count, interrupt));
            self.bucket_files.insert(name.clone(), files.collect::<Result<_>>()?);
        }
        node.inputs().into_iter().try_for_each(|input| self.write_bucketed_tables(input, interrupt))
    }

    fn write_bucketed_partition(
        &self,
        table: &Table,
        partition: u32,
        bucket_count: u32,
        interrupt: &Interrupt,
    ) -> Result<MapOutput> {
        let key = RowKey(vec![KeyField::ascending(0, table.key_type.into())]);
        let mut partitioner = Partitioner::Hash { key, partition_count: bucket_count };
        let mut streams = PartitionStreams::create(self, bucket_count)?;
        let generator = RowGenerator::new(table, &[0, 1, 2]);
        let mut row_ids = table.get_row_id_range(partition);
        let mut batch = RowBatch::default();
        while !row_ids.is_empty() {
            interrupt.check()?;
            batch.clear();
            generator.fill_batch(&mut row_ids, &mut batch);
            streams.write(&batch, &mut partitioner)?;
        }
        streams.finish(self)
    }
}
