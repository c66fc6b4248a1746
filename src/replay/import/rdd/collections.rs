//! Finds the spillable collections of a stage in its RDDs, and divides each task's memory metrics among them.

use super::RddStage;
use super::fit::{CollectionEvidence, MemoryMetrics, ShuffleSide};
use super::graph::ActiveRdd;
use crate::calibration::{EXPECTED_ITEM_OVERHEAD_BYTES, EXPECTED_OBJECT_EXPANSION};
use crate::conf::Serializer;
use crate::consumers::{ObjectSizes, ShuffleWriterKind};
use crate::eventlog::{IoMetrics, LoggedTask, RddKind, SqlMetric};
use crate::metrics::OperatorKind;
use crate::scenario::imported::{CollectionUse, Grouping, GroupingMode, ImportedCollection};
use crate::units::MIB;

/// Each takes two operators of a branch. The metrics of any more are attributed to these.
const MAX_COLLECTION_COUNT: usize = 40;

/// A peak above this multiple of the collections' expected size belongs to SQL operators, if the log lacks a plan.
const MAX_WEIGHT_ERROR: f64 = 3.0;

/// A collection, with its position in the stage and the records that each task inserted.
pub struct StageCollection {
    /// `u32::MAX` for a shuffle writer.
    pub rdd_id: u32,
    pub input_rows: Vec<u64>,
    pub collection: ImportedCollection,
}

/// A collection that the RDDs imply. `records` is as in [`CollectionEvidence`].
struct Candidate {
    rdd_id: u32,
    kind: CollectionUse,
    /// `None` for a shuffle writer.
    reader: Option<ShuffleSide>,
    records: Vec<IoMetrics>,
}

/// The heap size of `records` as objects, before any fit.
fn estimate_weight(records: IoMetrics) -> f64 {
    records.records as f64 * EXPECTED_ITEM_OVERHEAD_BYTES + records.bytes as f64 * EXPECTED_OBJECT_EXPANSION
}

impl RddStage<'_> {
    /// The collections in the order in which a task fills them. `writer_input` is the records that precede the
    /// shuffle write in each task, as far as they are known.
    pub(super) fn fit_collections(&self, writer_input: &[u64]) -> Vec<StageCollection> {
        let readers = self.graph.iter().filter_map(|node| self.find_reader(node));
        let mut candidates = Vec::from_iter(readers.take(MAX_COLLECTION_COUNT));
        candidates.extend(self.find_writer(candidates.is_empty()));
        if candidates.is_empty() {
            return Vec::new();
        }
        let sizes = ObjectSizes::new(&self.context.settings);
        let mut collections = Vec::from_iter(candidates.iter().map(|candidate| StageCollection {
            rdd_id: candidate.rdd_id,
            input_rows: Vec::new(),
            collection: ImportedCollection {
                kind: candidate.kind,
                groups: Grouping {
                    mode: if candidate.reader.is_some() {
                        GroupingMode::Final
                    } else {
                        GroupingMode::Partial
                    },
                    in_key_order: false,
                    distinct: None,
                    rows: Vec::new(),
                },
                bytes: Vec::new(),
            },
        }));
        let memory_metrics = self.list_memory_metrics();
        let total_peak_bytes: f64 = memory_metrics.iter().flatten().map(|metrics| metrics.peak_bytes).sum();
        let all_records = candidates.iter().flat_map(|candidate| &candidate.records);
        let max_peak_bytes: f64 =
            all_records.map(|&records| MAX_WEIGHT_ERROR * estimate_weight(records) + MIB as f64).sum();
        if self.has_unplanned_sql() && total_peak_bytes > max_peak_bytes {
            return Vec::new();
        }
        for (task_index, &writer_input_count) in writer_input.iter().enumerate() {
            let weights = Vec::from_iter(
                candidates.iter().map(|candidate| estimate_weight(candidate.records[task_index])),
            );
            let expected_memory =
                MemoryMetrics { peak_bytes: weights.iter().sum(), ..MemoryMetrics::default() };
            let parts = memory_metrics
                .as_ref()
                .map_or(expected_memory, |metrics| metrics[task_index])
                .divide(&weights);
            let mut input_count = writer_input_count;
            for ((candidate, memory), output) in candidates.iter().zip(parts).zip(&mut collections) {
                let side = candidate.reader.unwrap_or(ShuffleSide::Writer { input_count });
                let records = candidate.records[task_index];
                let fitted = CollectionEvidence { kind: candidate.kind, side, records, memory, sizes }.fit();
                input_count = if fitted.item_count > 0 { fitted.item_count } else { input_count };
                output.input_rows.push(fitted.input_count);
                output.collection.groups.rows.push(fitted.item_count);
                output.collection.bytes.push(fitted.object_bytes);
            }
        }
        collections.retain(|output| output.collection.bytes.iter().any(|&bytes| bytes > 0));

        if let Some(StageCollection { collection, .. }) = collections.last()
            && collection.is_shuffle_writer()
            && let Some(shuffle) = self.get_output()
        {
            let sum = |list: &[u64]| list.iter().map(|&value| value as f64).sum::<f64>();
            // A writer also wraps each key in a tuple with its partition.
            let entry_bytes =
                sum(&collection.bytes) / sum(&collection.groups.rows) - sizes.tuple_bytes() as f64;
            shuffle.entry_bytes.get_or_init(|| entry_bytes);
        }
        collections
    }

    fn find_reader(&self, node: &ActiveRdd) -> Option<Candidate> {
        let kind = match node.rdd.kind {
            RddKind::Combine => CollectionUse::Combine,
            RddKind::Group => CollectionUse::Group,
            RddKind::Sort => CollectionUse::Sort,
            _ => return None,
        };
        let shuffles = self.context.shuffles;
        let shuffle = shuffles.get(node.rdd.shuffles.first().and_then(|dependency| dependency.stage_id));
        let reader = ShuffleSide::Reader {
            map_count: shuffle.map_or(1, |shuffle| shuffle.map_count.max(1)) as f64,
            entry_bytes: shuffle.and_then(|shuffle| shuffle.entry_bytes.get().copied()),
        };
        let records = self.graph.divide_input(node.rdd.id, shuffles, &self.reads, &self.inputs);
        Some(Candidate { rdd_id: node.rdd.id, kind, reader: Some(reader), records })
    }

    /// If the log lacks the shuffle's reader, a stage that `has_no_reader` collection is assumed to combine.
    fn find_writer(&self, has_no_reader: bool) -> Option<Candidate> {
        let kind = match self.get_output().filter(|_| self.writes_rdd_shuffle())?.reader {
            Some((RddKind::Combine, _)) => CollectionUse::Combine,
            None if has_no_reader => CollectionUse::Combine,
            Some(_) if self.sorts_output() && !self.has_relocatable_serializer() => CollectionUse::Sort,
            _ => return None,
        };
        Some(Candidate { rdd_id: u32::MAX, kind, reader: None, records: self.writes.clone() })
    }

    /// Whether the stage's shuffle has too many partitions for the bypass writer.
    fn sorts_output(&self) -> bool {
        self.get_output().and_then(|shuffle| shuffle.reader).is_some_and(|(_, partition_count)| {
            ShuffleWriterKind::select(&self.context.settings, partition_count)
                == ShuffleWriterKind::Serialized
        })
    }

    /// PySpark shuffles byte arrays, for which Spark selects Kryo.
    fn has_relocatable_serializer(&self) -> bool {
        self.context.settings.serializer == Serializer::Kryo
            || self
                .graph
                .iter()
                .next_back()
                .is_some_and(|node| matches!(node.rdd.kind, RddKind::Python | RddKind::Sql { .. }))
    }

    /// Each task's metrics without those of SQL operators and of a serialized shuffle writer. `None` if no
    /// task finished.
    pub(super) fn list_memory_metrics(&self) -> Option<Vec<MemoryMetrics>> {
        self.tasks.find_finished().next()?;
        let context = self.context;
        let tree = &context.tree;
        let sum_operators = |task: &LoggedTask, metric| {
            self.attempt
                .operators
                .iter()
                .filter_map(|&index| task.metric(&tree[index], metric))
                .fold(0, u64::saturating_add)
        };
        let joins = self
            .attempt
            .operators
            .iter()
            .filter(|&&index| tree[index].kind == OperatorKind::BroadcastHashJoin);
        let relation_bytes = joins
            .flat_map(|&index| tree.get_inputs(index))
            .filter_map(|input| {
                std::iter::once(input)
                    .chain(tree.iter_descendants(input))
                    .find(|&index| !tree.is_wrapper(index))
            })
            .filter(|&index| tree[index].kind == OperatorKind::BroadcastExchange)
            .filter_map(|index| context.totals.get_sum(&tree[index], SqlMetric::DataSize))
            .fold(0, u64::saturating_add);
        let is_combined =
            matches!(self.get_output().and_then(|shuffle| shuffle.reader), Some((RddKind::Combine, _)));
        let has_page_writer = self.sorts_output() && self.has_relocatable_serializer() && !is_combined;
        let page_bytes = context.get_page_bytes() as f64;
        let get_peak_bytes = |task: &LoggedTask| {
            let raw_bytes = task.shuffle_write.bytes as f64 / super::DEFAULT_COMPRESSION_RATIO;
            let writer_bytes =
                if has_page_writer { (raw_bytes / page_bytes).ceil() * page_bytes } else { 0.0 };
            let other_bytes = sum_operators(task, SqlMetric::PeakMemory).saturating_add(relation_bytes);
            task.peak_execution_memory.saturating_sub(other_bytes.saturating_add(writer_bytes as u64))
        };
        let get_spilled_bytes = |task: &LoggedTask| {
            task.memory_bytes_spilled.saturating_sub(sum_operators(task, SqlMetric::SpillSize))
        };
        let get_disk_bytes = |task: &LoggedTask| {
            (task.disk_bytes_spilled as f64 * get_spilled_bytes(task) as f64
                / task.memory_bytes_spilled.max(1) as f64) as u64
        };
        let rows = self.count_input_rows();
        let peaks = self.tasks.estimate_output(get_peak_bytes, &rows);
        let spills = self.tasks.estimate_output(get_spilled_bytes, &rows);
        let disk_sizes = self.tasks.estimate_output(get_disk_bytes, &rows);
        let get_metrics = |index: usize| MemoryMetrics {
            peak_bytes: peaks[index] as f64,
            spilled_bytes: spills[index] as f64,
            disk_bytes: disk_sizes[index] as f64,
        };
        Some((0..rows.len()).map(get_metrics).collect())
    }
}
