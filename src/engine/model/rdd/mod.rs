//! Estimates steps on the RDD API. Spark's sampled collection size is replaced by its expected value.

mod collection;
mod input;
mod keys;
mod pair_size;

pub use input::ShuffleRecordSizes;

use super::statistics::count_shared_rows;
use crate::conf::Settings;
use crate::consumers::{
    BypassMergeSortShuffleWriter, CollectionKind, CostKind, ExecutionResult, InsertStride, ObjectSizes,
    RddShuffleWriterKind, RowStats, ShuffleWriterKind, SorterKind, SpillFileStats, Spillable,
    SpillableCollection, Task, UnsafeExternalSorter,
};
use crate::engine::application::{SparkApplication, TaskProgram};
use crate::io::PairEncoding;
use crate::metrics::Consumer;
use crate::plan::rdd::{Combiner, Rdd, RddInput, RddJob, RddShuffle, RddStage};
use crate::scenario::Table;
use crate::scheduler::BoxFuture;
use collection::{CollectionState, CollectionStats};
use input::{RddInputReader, get_mean_text_bytes};
use pair_size::PairSizeEstimator;

/// Runs `stages` at once. Adds the mean record size of each shuffle that they write to `shuffles`.
pub fn run_stages(
    shuffles: &mut ShuffleRecordSizes,
    application: &mut SparkApplication,
    stages: &[RddStage<'_>],
) -> ExecutionResult<()> {
    let settings = &application.context.settings;
    let programs =
        Vec::from_iter(stages.iter().map(|&stage| (stage, create_program(stage, shuffles, settings))));
    for (stage, output_stats) in stages.iter().zip(application.run_rdd_tasks(programs)?) {
        let RddStage::Write(shuffle) = stage else { continue };
        let mut total = RowStats::default();
        for records in output_stats.into_iter().filter(|records| records.count > 0) {
            let blocks = estimate_stream_count(records.count, shuffle.partitions);
            application
                .result
                .histograms
                .shuffle_block_bytes
                .record_many((records.bytes as f64 / blocks) as u64, blocks as u64);
            total += records;
        }
        shuffles.insert(shuffle.id, total.bytes as f64 / total.count.max(1) as f64);
    }
    Ok(())
}

fn create_program<'a>(
    stage: RddStage<'a>,
    shuffles: &'a ShuffleRecordSizes,
    settings: &Settings,
) -> RddTaskProgram<'a> {
    let (inputs, encoding) = match stage {
        RddStage::Write(shuffle) => {
            let is_copied = RddShuffleWriterKind::select(settings, shuffle).copies_records();
            (
                vec![&shuffle.input],
                PairEncoding::for_shuffle(shuffle, settings).with_copied_records(is_copied),
            )
        }
        RddStage::Output(job) => {
            let first_rdd = job.inputs[0].rdd();
            let pair = job
                .combiner
                .map_or(first_rdd.pair_type(), |combiner| combiner.get_map_entry_type(&first_rdd.table));
            (job.inputs.iter().map(RddInput::rdd).collect(), PairEncoding::for_map_spill(pair, settings))
        }
    };
    let tables = [&*inputs[0].table, &*inputs[inputs.len() - 1].table];
    let get_block_encoding = |rdd: &&'_ Rdd| PairEncoding::for_block(rdd.pair_type(), settings);
    let blocks = inputs
        .iter()
        .map(get_block_encoding)
        .zip(tables)
        .map(|(encoding, table)| PairSizeEstimator::new(encoding, [table; 2]))
        .collect();
    RddTaskProgram {
        stage,
        shuffles,
        tables,
        pair_sizes: PairSizeEstimator::new(encoding, tables),
        block_sizes: blocks,
    }
}

/// The expected number of partitions that receive at least one of `record_count` records.
fn estimate_stream_count(record_count: u64, partition_count: u32) -> f64 {
    let partition_count = f64::from(partition_count);
    (-partition_count * libm::expm1(-(record_count as f64) / partition_count)).max(1.0)
}

struct RddTaskProgram<'a> {
    stage: RddStage<'a>,
    shuffles: &'a ShuffleRecordSizes,
    tables: [&'a Table; 2],
    /// Size estimator for the stage's shuffle output and spills.
    pair_sizes: PairSizeEstimator<'a>,
    /// Size estimator for the cached blocks of each input.
    block_sizes: Vec<PairSizeEstimator<'a>>,
}

impl TaskProgram for RddTaskProgram<'_> {
    /// The task's shuffle output.
    type Output = RowStats;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<RowStats>> {
        Box::pin(async move {
            match self.stage {
                RddStage::Write(shuffle) => self.write_shuffle(task, shuffle).await,
                RddStage::Output(job) => self.run_result_task(task, job).await.map(|()| RowStats::default()),
            }
        })
    }
}

impl RddTaskProgram<'_> {
    async fn open_input(
        &self,
        task: &mut Task,
        side_index: usize,
        rdd: &Rdd,
    ) -> ExecutionResult<RddInputReader> {
        RddInputReader::from_rdd(
            task,
            self.shuffles,
            rdd,
            &self.block_sizes[side_index],
            self.pair_sizes.encoding.pair.item_type.has_text(),
        )
        .await
    }

    fn create_collection_stats(
        &self,
        settings: &Settings,
        readers: &[RddInputReader],
        collection_kind: CollectionKind,
        partition_count: Option<u32>,
    ) -> CollectionStats<'_> {
        let sizes = ObjectSizes::new(settings);
        CollectionStats {
            key_classes: keys::list_key_classes(readers.iter().map(|reader| &reader.partition)),
            row_counts: [0, 1]
                .map(|side_index| readers.get(side_index).map_or(0, |reader| reader.partition.row_count)),
            item_bytes: self.tables.map(|table| {
                sizes.get_item_bytes(self.pair_sizes.encoding.pair.item_type, get_mean_text_bytes(table))
            }),
            collection_kind,
            partition_count,
            sizes,
            batch_entry_count: settings.spill_batch_records,
            compression_model: &self.pair_sizes,
        }
    }

    async fn write_shuffle(&self, task: &mut Task, shuffle: &RddShuffle) -> ExecutionResult<RowStats> {
        let mut reader = self.open_input(task, 0, &shuffle.input).await?;
        let (row_count, partition_count) = (reader.partition.row_count, shuffle.partitions);
        let estimate_unsorted_bytes = |record_count: u64| {
            self.pair_sizes.estimate_unsorted_bytes(
                record_count as f64,
                estimate_stream_count(record_count, partition_count),
                partition_count,
            ) as u64
        };
        let output_stats = match RddShuffleWriterKind::select(task.settings(), shuffle) {
            RddShuffleWriterKind::Sql(ShuffleWriterKind::Bypass) => {
                reader.read_records(task, row_count)?;
                BypassMergeSortShuffleWriter::new(task)
                    .write(
                        task,
                        reader.get_row_stats(row_count),
                        estimate_stream_count(row_count, partition_count) as u64,
                    )
                    .await?;
                RowStats { count: row_count, bytes: estimate_unsorted_bytes(row_count) }
            }
            RddShuffleWriterKind::Sql(ShuffleWriterKind::Serialized) => {
                let mut sorter = UnsafeExternalSorter::open(task, SorterKind::Shuffle).await?;
                let mut bytes = 0;
                let mut write_spill = |buffered_rows: RowStats| {
                    let disk_bytes = estimate_unsorted_bytes(buffered_rows.count);
                    bytes += disk_bytes;
                    Ok(SpillFileStats { record_count: buffered_rows.count, disk_bytes })
                };
                let record_bytes = self.pair_sizes.estimate_buffered_bytes();
                let mut remaining_count = row_count;
                while remaining_count > 0 {
                    sorter.ensure_capacity(task, record_bytes.ceil() as u64, &mut write_spill).await?;
                    let inserted_count = sorter.capacity.insert_up_to(remaining_count, record_bytes);
                    reader.advance(task, inserted_count).await?;
                    remaining_count -= inserted_count;
                }
                sorter.finish_shuffle(task, &mut write_spill).await?;
                RowStats { count: row_count, bytes }
            }
            RddShuffleWriterKind::Sort(collection_kind) => {
                let readers = vec![reader];
                let stats = self.create_collection_stats(
                    task.settings(),
                    &readers,
                    collection_kind,
                    Some(partition_count),
                );
                let collection = fill_collection(task, Consumer::ObjectSorter, &stats, readers).await?;
                let record_count =
                    keys::round_count(stats.estimate_entry_count(0, row_count), task.partition());
                let bytes = stats.estimate_stored_bytes(
                    0,
                    row_count,
                    record_count as f64 / estimate_stream_count(record_count, partition_count),
                ) as u64;
                task.advance_clock(CostKind::ShuffleWrite, RowStats { count: record_count, bytes })?;
                collection.close(task).await?;
                RowStats { count: record_count, bytes }
            }
        };
        (task.metrics.shuffle_write_records, task.metrics.shuffle_write_bytes) =
            (output_stats.count, output_stats.bytes);
        Ok(output_stats)
    }

    async fn run_result_task(&self, task: &mut Task, job: &RddJob) -> ExecutionResult<()> {
        let mut readers = Vec::new();
        for (side_index, input) in job.inputs.iter().enumerate() {
            readers.push(match input {
                RddInput::Narrow(rdd) => self.open_input(task, side_index, rdd).await?,
                RddInput::Shuffled(shuffle) => RddInputReader::from_shuffle(task, self.shuffles, shuffle),
            });
        }
        let Some(combiner) = job.combiner else {
            task.metrics.output_records = readers[0].partition.row_count;
            return readers[0].read_records(task, readers[0].partition.row_count);
        };
        let stats = self.create_collection_stats(task.settings(), &readers, CollectionKind::Map, None);
        let collection = fill_collection(task, Consumer::ObjectMap, &stats, readers).await?;
        let record_count = match combiner {
            Combiner::Join => {
                let has_same_seed = self.tables[0].seed == self.tables[1].seed;
                let count_matches = |key_class: &keys::KeyFrequencyClass| {
                    // The covariance of a key's two row counts equals the mean count of their common rows.
                    let covariance =
                        if has_same_seed { count_shared_rows(&self.tables, key_class.range) } else { 0.0 };
                    key_class.key_count
                        * (key_class.frequencies[0].mean * key_class.frequencies[1].mean + covariance)
                };
                stats.key_classes.iter().map(count_matches).sum()
            }
            _ => stats.estimate_entry_count(0, stats.row_counts[0]),
        };
        task.metrics.output_records = keys::round_count(record_count, task.partition());
        task.advance_clock(CostKind::Project, RowStats { count: task.metrics.output_records, bytes: 0 })?;
        collection.close(task).await
    }
}

/// Inserts the records of `readers` into a spillable collection, and merges its spills.
async fn fill_collection(
    task: &mut Task,
    consumer: Consumer,
    stats: &CollectionStats<'_>,
    readers: Vec<RddInputReader>,
) -> ExecutionResult<Spillable> {
    let mut state = CollectionState::new(stats);
    let mut collection = Spillable::open(task, consumer, stats.collection_kind, &state);
    let mut stride = InsertStride::default();
    for mut reader in readers {
        let end = state.position + reader.partition.row_count;
        while state.position < end {
            let limits = collection.ensure_capacity(task, &mut state).await?;
            let start = state.position;
            if state.insert_records(stride.get_next(limits, state.record_count()).min(end - start)) {
                stride = InsertStride::default();
            }
            reader.advance(task, state.position - start).await?;
        }
        reader.close(task).await?;
    }
    collection.finish(task, &mut state).await?;

    let spilled_classes = stats.estimate_class_sizes(0, state.spilled_count);
    if let Some(largest_class) = spilled_classes.first() {
        let bytes = largest_class.value_bytes / largest_class.entry_count.max(1.0);
        collection
            .reserve_group_heap(
                task,
                bytes as u64,
                Some(stats.compression_model.encoding.pair.key_type.format_key(largest_class.key)),
            )
            .await?;
    }
    let bytes = spilled_classes.iter().map(|class_size| class_size.value_bytes).sum::<f64>() as u64;
    task.advance_clock(
        CostKind::SpillRead,
        RowStats { count: stats.estimate_entry_count(0, state.spilled_count) as u64, bytes },
    )?;
    Ok(collection)
}
