//! Imports the RDD code of a stage: all of a stage without a SQL plan, or the parts below and above its plan.
//!
//! RDDs log no metrics of their own, so a stage becomes one chain: its input, each spillable collection in the
//! order in which a task fills them, and its shuffle write.

mod collections;
mod fit;
mod graph;

pub use graph::LoggedShuffles;

use std::ops::Range;

use super::branch::DEFAULT_COMPRESSION_RATIO;
use super::context::StepContext;
use super::key_space;
use super::tasks::StageTasks;
use super::untracked::estimate_object_bytes;
use crate::calibration::PYTHON_WORKER_BYTES;
use crate::consumers::SorterKind;
use crate::eventlog::{IoMetrics, LoggedTask, RddKind, StageAttempt};
use crate::metrics::{MemoryClass, OperatorKind};
use crate::replay::estimator::distinct_keys::MIN_SCALED_KEY_COUNT;
use crate::row::FRAME_HEADER_BYTES;
use crate::scenario::imported::{
    BufferKind, ImportedOperator, MAX_OPERATORS, ShufflePartitioning, ShuffleRead, TaskLayout, UnionBranch,
    UntrackedBuffer,
};
use crate::scenario::limits;
use crate::units::MIB;
use collections::StageCollection;
use graph::{LoggedShuffle, RddGraph};

/// The RDDs of one stage, with the input and output of each task.
pub struct RddStage<'a> {
    context: &'a StepContext<'a>,
    attempt: &'a StageAttempt,
    tasks: &'a StageTasks<'a>,
    graph: RddGraph,
    inputs: Vec<IoMetrics>,
    reads: Vec<IoMetrics>,
    writes: Vec<IoMetrics>,
}

fn zip_metrics(records: Vec<u64>, bytes: Vec<u64>) -> Vec<IoMetrics> {
    records.into_iter().zip(bytes).map(|(records, bytes)| IoMetrics { bytes, records }).collect()
}

/// The mean size of `records` before they were compressed by `compression_ratio`.
fn estimate_row_bytes(records: &[IoMetrics], compression_ratio: f64) -> f64 {
    let sum =
        |get_value: fn(&IoMetrics) -> u64| records.iter().map(|size| get_value(size) as f64).sum::<f64>();
    let stored_bytes = sum(|size| size.bytes) / sum(|size| size.records).max(1.0);
    (stored_bytes / compression_ratio.max(0.01) - FRAME_HEADER_BYTES as f64).clamp(0.0, i32::MAX.into())
}

impl<'a> RddStage<'a> {
    /// `tasks` are those of `attempt` and of its retries.
    pub fn new(context: &'a StepContext<'a>, attempt: &'a StageAttempt, tasks: &'a StageTasks<'a>) -> Self {
        let graph = RddGraph::new(attempt, tasks.len());
        let dependencies = graph.iter().flat_map(|node| &node.rdd.shuffles);
        let shuffles =
            Vec::from_iter(dependencies.filter_map(|dependency| context.shuffles.get(dependency.stage_id)));
        let read_metric = |get_value: fn(IoMetrics) -> u64| {
            let total = shuffles.iter().map(|shuffle| get_value(shuffle.size)).fold(0, u64::saturating_add);
            tasks.estimate_shuffle_read(|task| get_value(task.shuffle_read), total)
        };
        let reads = zip_metrics(read_metric(|size| size.records), read_metric(|size| size.bytes));
        let has_finished_task = tasks.find_finished().next().is_some();
        let estimate_metrics = |get_size: fn(&LoggedTask) -> IoMetrics, weights: &[u64]| {
            let weights = Vec::from_iter(weights.iter().map(|&weight| weight * u64::from(has_finished_task)));
            zip_metrics(
                tasks.estimate_output(|task| get_size(task).records, &weights),
                tasks.estimate_output(|task| get_size(task).bytes, &weights),
            )
        };
        let inputs = estimate_metrics(|task| task.input, &vec![1; tasks.len()]);
        let writes = estimate_metrics(
            |task| task.shuffle_write,
            &Vec::from_iter(reads.iter().map(|read| read.records.max(1))),
        );
        Self { context, attempt, tasks, graph, inputs, reads, writes }
    }

    /// The stage as one branch, if no SQL plan describes it.
    pub fn import_branch(&self) -> UnionBranch {
        let mut branch = UnionBranch { compression: DEFAULT_COMPRESSION_RATIO, ..UnionBranch::default() };
        let all_tasks = 0..self.tasks.len();
        let source = if self.reads.iter().any(|read| read.records > 0) {
            // A `take`, a `coalesce` or a second input gives tasks that do not follow the shuffle's partitions.
            let follows_shuffle = |node: &graph::ActiveRdd| {
                !node.is_source() && node.rdd.partition_count as usize == self.tasks.len()
            };
            branch.tasks =
                if self.graph.iter().all(follows_shuffle) { TaskLayout::Logged } else { TaskLayout::Fixed };
            self.create_shuffle_read(all_tasks.clone())
        } else {
            // A local collection logs no input.
            let sizes =
                if self.inputs.iter().any(|input| input.records > 0) { &self.inputs } else { &self.writes };
            let rows = sizes.iter().map(|size| size.records).collect();
            ImportedOperator::Scan { row_bytes: estimate_row_bytes(sizes, 1.0), files: None, rows }
        };
        branch.operators.push(source);
        let collections = self.fit_collections(&self.count_input_rows());
        branch.operators.extend(self.fit_unplanned_sort().filter(|_| collections.is_empty()));
        self.push_last_operators(&mut branch.operators, &collections, &all_tasks);
        self.push_shuffle_write(&mut branch, all_tasks);
        branch
    }

    /// Adds the RDD operators to the `branches` of the stage's plan. Returns false if one has no place there.
    pub fn extend_branches(&self, branches: &mut [UnionBranch]) -> bool {
        let last_sql_id = self.attempt.find_last_sql_rdd_id().unwrap_or(0);
        let reads_below = self.graph.iter().any(|node| node.reads_rdd_shuffle() && node.rdd.id < last_sql_id);
        let has_rdd_write = self.writes_rdd_shuffle()
            && !branches
                .iter()
                .any(|branch| matches!(branch.operators.last(), Some(ImportedOperator::ShuffleWrite { .. })));
        let plan_rows =
            Vec::from_iter(branches.iter().flat_map(|branch| get_last_rows(&branch.operators)).copied());
        // The splits of a skewed partition share an entry.
        if plan_rows.len() != self.tasks.len() {
            return !self.has_rdd_shuffle();
        }
        let collections = self.fit_collections(&plan_rows);
        let (lower_collections, upper_collections) =
            collections.split_at(collections.partition_point(|collection| collection.rdd_id < last_sql_id));
        let mut start = 0;
        branches.iter_mut().all(|branch| {
            if branch.operators.len() + 2 * collections.len() + 4 > MAX_OPERATORS {
                return collections.is_empty() && !has_rdd_write;
            }
            let tasks = start..start + branch.entry_count();
            start = tasks.end;
            let is_rdd_scan =
                |operator: &ImportedOperator| matches!(operator, ImportedOperator::Scan { files: None, .. });
            if let Some(index) = branch.operators.iter().position(is_rdd_scan) {
                let has_own_read = reads_below && branch.shuffle_reads().next().is_none();
                let scan = &branch.operators[index];
                let rows = scan.output_rows().unwrap_or_default().to_vec();
                let has_read = has_own_read && self.reads[tasks.clone()].iter().any(|read| read.records > 0);
                let mut operators =
                    vec![if has_read { self.create_shuffle_read(tasks.clone()) } else { scan.clone() }];
                push_collections(&mut operators, lower_collections, &tasks);
                push_filter(&mut operators, &rows);
                branch.operators.splice(index..=index, operators);
            }
            let plan_write =
                branch.operators.pop_if(|operator| matches!(operator, ImportedOperator::ShuffleWrite { .. }));
            self.push_last_operators(&mut branch.operators, upper_collections, &tasks);
            branch.operators.extend(plan_write);
            if has_rdd_write {
                self.push_shuffle_write(branch, tasks);
            }
            true
        })
    }

    /// Whether the tasks processed rows in SQL operators that hold memory, if the log has no plan for them.
    pub fn has_unplanned_memory(&self, has_collection: bool) -> bool {
        let mut operators = self.graph.iter().filter_map(|node| match node.rdd.kind {
            RddKind::Sql { operator, .. } => Some(operator),
            _ => None,
        });
        let has_peak =
            self.tasks.sum_metric(|task| task.peak_execution_memory | task.memory_bytes_spilled) > 0;
        self.count_input_rows().iter().any(|&row_count| row_count > 0)
            && (has_peak && !has_collection && (self.has_unplanned_sql() || !self.has_rdd_shuffle())
                || operators.any(|operator| {
                    operator != OperatorKind::Unknown && operator.memory_class() == MemoryClass::Unvalidated
                }))
    }

    /// Appends the reducers among `collections`, the buffers of the code that reads them, and the shuffle writer.
    fn push_last_operators(
        &self,
        operators: &mut Vec<ImportedOperator>,
        collections: &[StageCollection],
        tasks: &Range<usize>,
    ) {
        let reader_count =
            collections.partition_point(|stage_collection| !stage_collection.collection.is_shuffle_writer());
        push_collections(operators, &collections[..reader_count], tasks);
        self.push_buffers(operators, tasks);
        push_collections(operators, &collections[reader_count..], tasks);
    }

    /// Bounds what the stage's code holds in `tasks`, after the last of `operators`: its largest input or output
    /// if it receives whole partitions, and otherwise one record.
    fn push_buffers(&self, operators: &mut Vec<ImportedOperator>, tasks: &Range<usize>) {
        use OperatorKind::{CoGroup, MapGroups, MapPartitions};
        let iter_kinds = || self.graph.iter().map(|node| node.rdd.kind);
        let sizes = [&self.inputs, &self.reads, &self.writes].map(|sizes| &sizes[tasks.clone()]);
        let record_sizes = sizes.map(|sizes| estimate_object_bytes(estimate_row_bytes(sizes, 1.0)));
        let max_record_bytes = record_sizes.into_iter().fold(0.0, f64::max);
        let row_count = get_last_rows(operators).iter().map(|&row_count| row_count as f64).sum::<f64>();
        let partition_sizes = sizes.iter().zip(record_sizes).map(|(sizes, record_bytes)| {
            sizes.iter().map(|size| size.records as f64 * record_bytes).sum::<f64>()
        });
        let max_row_bytes = partition_sizes.fold(0.0, f64::max) / row_count.max(1.0);
        let retains_partition = iter_kinds().any(|kind| {
            matches!(
                kind,
                RddKind::PartitionFunction
                    | RddKind::Sql { operator: CoGroup | MapGroups | MapPartitions, .. }
            )
        });
        let heap_buffer = if retains_partition && max_row_bytes > 0.0 {
            Some(UntrackedBuffer::from_bound(BufferKind::SourceRows, max_row_bytes))
        } else {
            let buffer = UntrackedBuffer::from_bound(BufferKind::SourceRows, max_record_bytes);
            (self.has_rdd_shuffle() && max_record_bytes > MIB as f64)
                .then_some(UntrackedBuffer { max_rows: Some(1), ..buffer })
        };
        let worker = iter_kinds().any(|kind| kind == RddKind::Python).then(|| UntrackedBuffer {
            fixed_bytes: PYTHON_WORKER_BYTES as f64,
            ..UntrackedBuffer::from_bound(BufferKind::PythonBatch, max_row_bytes)
        });
        operators.extend(heap_buffer.into_iter().chain(worker).map(ImportedOperator::Buffer));
    }

    fn has_unplanned_sql(&self) -> bool {
        self.attempt.operators.is_empty()
            && self.graph.iter().any(|node| matches!(node.rdd.kind, RddKind::Sql { .. }))
    }

    fn has_rdd_shuffle(&self) -> bool {
        self.writes_rdd_shuffle() || self.graph.iter().any(graph::ActiveRdd::reads_rdd_shuffle)
    }

    fn get_output(&self) -> Option<&LoggedShuffle> {
        self.context.shuffles.get(Some(self.attempt.id)).filter(|shuffle| shuffle.size.records > 0)
    }

    fn writes_rdd_shuffle(&self) -> bool {
        self.get_output().is_some()
            && self.graph.iter().next_back().is_some_and(|node| !matches!(node.rdd.kind, RddKind::Sql { .. }))
    }

    fn count_input_rows(&self) -> Vec<u64> {
        self.inputs
            .iter()
            .zip(&self.reads)
            .map(|(input, read)| input.records.saturating_add(read.records))
            .collect()
    }

    /// One operator for all shuffles that `tasks` read, which follows the largest of them.
    fn create_shuffle_read(&self, tasks: Range<usize>) -> ImportedOperator {
        let nodes =
            self.graph.iter().filter(|node| node.tasks.start < tasks.end && tasks.start < node.tasks.end);
        let dependencies = nodes
            .flat_map(|node| node.rdd.shuffles.iter().map(|dependency| (node.rdd.kind, dependency.stage_id)));
        let largest_input = dependencies
            .max_by_key(|&(_, id)| self.context.shuffles.get(id).map(|shuffle| shuffle.size.bytes));
        let reads = &self.reads[tasks];
        let mut read = ShuffleRead {
            stage: largest_input.and_then(|(_, stage_id)| stage_id),
            row_bytes: estimate_row_bytes(reads, DEFAULT_COMPRESSION_RATIO),
            has_lists: false,
            rows: reads.iter().map(|read| read.records).collect(),
            bytes: reads.iter().map(|read| read.bytes).collect(),
            hot_share: Vec::new(),
        };
        // A combined key has one record per map task at most, and the tasks of a union are not comparable.
        if let Some((kind @ (RddKind::Group | RddKind::Sort), _)) = largest_input
            && self.graph.iter().all(|node| node.rdd.kind != RddKind::Union)
        {
            read.hot_share = key_space::estimate_hot_fractions(&read, &[], kind == RddKind::Sort);
        }
        ImportedOperator::ShuffleRead(read)
    }

    fn push_shuffle_write(&self, branch: &mut UnionBranch, tasks: Range<usize>) {
        let Some(shuffle) = self.get_output() else { return };
        let task_count = self.tasks.len() as u32;
        let (reader_kind, partition_count) = shuffle.reader.unwrap_or((RddKind::Streaming, task_count));
        let partitioning =
            if reader_kind == RddKind::Sort { ShufflePartitioning::Range } else { ShufflePartitioning::Hash };
        // A few large records, such as the blocks of ALS, have too few keys for more partitions to divide them.
        branch.has_default_partitioner = !matches!(reader_kind, RddKind::Sql { .. })
            && shuffle.size.records >= MIN_SCALED_KEY_COUNT
            && partition_count == partitioning.get_default_rdd_partitions(&self.context.settings, task_count);
        let writes = &self.writes[tasks];
        branch.operators.push(ImportedOperator::ShuffleWrite {
            partitioning,
            partitions: Some(partition_count.clamp(1, limits::MAX_PARTITIONS)),
            row_bytes: estimate_row_bytes(writes, branch.compression),
            rows: writes.iter().map(|write| write.records).collect(),
        });
    }

    /// A sort in place of the operators of a plan that the log lacks, as under `Dataset.rdd` before Spark 4.
    /// `None` if they held less than a sorter's overhead for each row.
    fn fit_unplanned_sort(&self) -> Option<ImportedOperator> {
        let metrics = self.list_memory_metrics().filter(|_| self.has_unplanned_memory(false))?;
        // The last page can be almost empty.
        let page_bytes = self.context.get_page_bytes() as f64;
        let bytes: f64 =
            metrics.iter().map(|task| task.spilled_bytes + (task.peak_bytes - page_bytes).max(0.0)).sum();
        let row_count: f64 = self.count_input_rows().into_iter().map(|row_count| row_count as f64).sum();
        let row_bytes = bytes / row_count - SorterKind::MAX_ARRAY_BYTES_PER_RECORD as f64 / 4.0;
        (row_bytes > 0.0)
            .then(|| ImportedOperator::Sort { row_bytes: row_bytes.min(i32::MAX.into()), radix_key: false })
    }
}

fn get_last_rows(operators: &[ImportedOperator]) -> &[u64] {
    operators.iter().rev().find_map(ImportedOperator::output_rows).unwrap_or_default()
}

/// Makes `rows` the output of `operators`.
fn push_filter(operators: &mut Vec<ImportedOperator>, rows: &[u64]) {
    if get_last_rows(operators) != rows {
        operators.push(ImportedOperator::Filter { rows: rows.to_vec() });
    }
}

/// Appends the part of each of `collections` that belongs to `tasks`.
fn push_collections(
    operators: &mut Vec<ImportedOperator>,
    collections: &[StageCollection],
    tasks: &Range<usize>,
) {
    for StageCollection { input_rows, collection, .. } in collections {
        if collection.bytes[tasks.clone()].iter().any(|&bytes| bytes > 0) {
            push_filter(operators, &input_rows[tasks.clone()]);
            let mut collection = collection.clone();
            for list in [&mut collection.groups.rows, &mut collection.bytes] {
                *list = list[tasks.clone()].to_vec();
            }
            operators.push(ImportedOperator::Collection(collection));
        }
    }
}
