//! Converts the plan operators of one stage branch to imported operators with per-task row counts.

use std::collections::{BTreeSet, HashSet};

use super::context::StepContext;
use super::tasks::StageTasks;
use super::untracked::UntrackedMemory;
use super::window;
use crate::eventlog;
use crate::eventlog::{LoggedTask, PlanFlag, SqlMetric};
use crate::memory::MemoryLayout;
use crate::metrics::OperatorKind;
use crate::scenario::imported::{
    ImportedOperator, MAX_OPERATORS, ScannedFiles, ShufflePartitioning, ShuffleRead, UnionBranch,
};
use crate::scenario::limits;

/// Collects the operators of one branch, inputs first.
pub struct BranchBuilder<'a> {
    pub context: &'a StepContext<'a>,
    pub tasks: StageTasks<'a>,
    /// The union inputs that this branch executes.
    union_inputs: &'a BTreeSet<usize>,
    updated_accumulators: HashSet<u64>,
    pub operators: Vec<ImportedOperator>,
    /// The plan index of the exchange of each shuffle read added so far.
    pub exchanges: Vec<usize>,
    /// The plan indexes of the operators that require a distribution of their input.
    pub distribution_consumers: Vec<usize>,
    pub has_fixed_layout: bool,
    /// The plan index of each operator that has a lineage.
    pub plan_indexes: Vec<usize>,
    /// The lower and upper bound on the fraction of each task's rows in one group. Can be empty.
    pub hot_group_fractions: Vec<(f64, f64)>,
    pub untracked_memory: &'a mut UntrackedMemory,
}

impl<'a> StepContext<'a> {
    /// Imports the branch under `root`. Returns `None` if it exceeds the operator limit of a branch.
    pub(super) fn import_branch(
        &'a self,
        root: usize,
        union_inputs: &'a BTreeSet<usize>,
        tasks: StageTasks<'a>,
        stage_read_bytes: u64,
        untracked_memory: &'a mut UntrackedMemory,
    ) -> Option<UnionBranch> {
        let mut builder = BranchBuilder {
            context: self,
            updated_accumulators: tasks.collect_accumulators(),
            tasks,
            union_inputs,
            operators: Vec::new(),
            exchanges: Vec::new(),
            distribution_consumers: Vec::new(),
            has_fixed_layout: false,
            plan_indexes: Vec::new(),
            hot_group_fractions: Vec::new(),
            untracked_memory,
        };
        builder.add_root(root);
        let was_split =
            builder.exchanges.iter().any(|&exchange| self.has_read_flag(exchange, PlanFlag::SkewedRead));
        if was_split {
            let exchanges = std::mem::take(&mut builder.exchanges);
            builder
                .tasks
                .merge_skew_splits(&Vec::from_iter(exchanges.iter().map(|&index| &self.tree[index])));
            (builder.operators, builder.distribution_consumers) = Default::default();
            builder.add_root(root);
        }
        let hot_group_fractions = std::mem::take(&mut builder.hot_group_fractions);
        (builder.operators.len() <= MAX_OPERATORS).then(|| {
            let mut branch = builder.finish(root, was_split, stage_read_bytes);
            window::apply_hot_groups(&mut branch, &hot_group_fractions);
            branch
        })
    }

    /// Whether the AQE shuffle read above `exchange` has `flag`.
    pub(super) fn has_read_flag(&self, exchange: usize, flag: PlanFlag) -> bool {
        let wrappers =
            std::iter::successors(self.tree.get_parent(exchange), |&index| self.tree.get_parent(index));
        wrappers
            .take_while(|&index| self.tree.is_wrapper(index))
            .any(|index| self.tree[index].attributes.has(flag))
    }

    pub(super) fn estimate_row_bytes(&self, index: usize) -> f64 {
        self.columns.estimate_row_bytes(&self.tree, index, self.totals).0
    }

    pub(super) fn get_page_bytes(&self) -> u64 {
        MemoryLayout::new(&self.settings).page_bytes
    }

    /// The partition count of `exchange`, unless it comes from the settings.
    fn get_explicit_partitions(&self, exchange: &eventlog::SparkPlanNode) -> Option<u32> {
        let is_explicit = |count: &u32| {
            exchange.attributes.has(PlanFlag::ExplicitPartitionCount)
                || exchange.attributes.has(PlanFlag::SinglePartition)
                || *count != self.settings.initial_partitions()
        };
        exchange.attributes.partitions.filter(is_explicit).map(|count| count.clamp(1, limits::MAX_PARTITIONS))
    }
}

impl BranchBuilder<'_> {
    fn add_root(&mut self, root: usize) {
        let StepContext { tree, .. } = self.context;
        let exchange = &tree[root];
        let Some(&input) = tree.get_inputs(root).first().filter(|_| tree.is_shuffle(root)) else {
            let rows = self.add_operator(root);
            self.add_write_sort(root, &rows);
            self.add_cache_write(root, &rows);
            while self
                .operators
                .pop_if(|last_operator| matches!(last_operator, ImportedOperator::Filter { .. }))
                .is_some()
            {}
            return;
        };
        let input = self.add_operator(input);
        let partitioning = match exchange.attributes.flags.first() {
            Some(PlanFlag::RangePartitioning) => ShufflePartitioning::Range,
            Some(PlanFlag::RoundRobinPartitioning) => ShufflePartitioning::RoundRobin,
            _ => ShufflePartitioning::Hash,
        };
        self.operators.push(ImportedOperator::ShuffleWrite {
            partitioning,
            partitions: self.context.get_explicit_partitions(exchange),
            row_bytes: self.context.estimate_row_bytes(root),
            rows: self.tasks.estimate_output(|task| task.shuffle_write.records, &input),
        });
    }

    /// Adds the operator at `index` after its inputs, and returns its output row count per task.
    pub fn add_operator(&mut self, index: usize) -> Vec<u64> {
        let StepContext { tree, .. } = self.context;
        let operator = &tree[index];
        let inputs = tree.get_executed_inputs(index, self.union_inputs);
        let rows = match (operator.kind, &inputs[..]) {
            (OperatorKind::Exchange, _) => self.add_shuffle_read(index),
            (OperatorKind::InMemoryTableScan, &[cached_plan]) => {
                let has_run_plan = tree.count_updated_metrics(cached_plan, &self.updated_accumulators) > 0;
                self.add_cache_scan(index, cached_plan, has_run_plan)
            }
            (_, []) => {
                let rows = self.add_scan(index);
                self.add_buffers(index, &rows);
                rows
            }
            (OperatorKind::RDDScan, &[rdd_plan])
                if tree.count_updated_metrics(rdd_plan, &self.updated_accumulators) == 0 =>
            {
                self.add_scan(index)
            }
            (OperatorKind::Union, _) => self.add_union(index, &inputs),
            (_, &[left, right]) => {
                let rows = self.add_join(index, left, right);
                self.add_buffers(index, &rows);
                rows
            }
            (kind, &[input, ..]) => {
                let rows = self.add_operator(input);
                self.add_buffers(index, &rows);
                match kind {
                    _ if tree.is_wrapper(index) => rows,
                    // The driver updates a command's row count, so its tasks report none.
                    OperatorKind::Command => rows,
                    _ if tree[index].kind.is_aggregate() => self.add_aggregate(index, input, &rows),
                    OperatorKind::Sort => {
                        self.add_sort(index, &rows);
                        rows
                    }
                    OperatorKind::Window => {
                        self.add_window(index, input, &rows);
                        rows
                    }
                    _ => {
                        self.has_fixed_layout |= kind == OperatorKind::Coalesce;
                        self.add_filter(index, rows)
                    }
                }
            }
        };
        self.record_plan_index(index);
        rows
    }

    /// The output row count per task of the operator at `index`, or `input` if it has no such metric.
    pub fn count_output_rows(&self, index: usize, input: &[u64]) -> Vec<u64> {
        let operator = &self.context.tree[index];
        match operator.accumulator(SqlMetric::OutputRows) {
            Some(_) => self
                .tasks
                .estimate_output(|task| task.metric(operator, SqlMetric::OutputRows).unwrap_or(0), input),
            None => input.to_vec(),
        }
    }

    /// Adds a filter if the operator at `index` changes the row count, merging consecutive filters.
    pub fn add_filter(&mut self, index: usize, input: Vec<u64>) -> Vec<u64> {
        let rows = self.count_output_rows(index, &input);
        if rows != input {
            self.operators.pop_if(|last_operator| matches!(last_operator, ImportedOperator::Filter { .. }));
            self.operators.push(ImportedOperator::Filter { rows: rows.clone() });
        }
        rows
    }

    /// Adds the operator at `index` as a source, and returns its output row count per task.
    pub fn add_scan(&mut self, index: usize) -> Vec<u64> {
        let StepContext { tree, totals, .. } = self.context;
        let operator = &tree[index];
        let get_row_count =
            |task: &LoggedTask| task.metric(operator, SqlMetric::OutputRows).unwrap_or(task.input.records);
        let rows = self.tasks.estimate_output(get_row_count, &vec![1; self.tasks.len()]);
        let files = totals
            .get_sum(operator, SqlMetric::FilesRead)
            .zip(totals.get_sum(operator, SqlMetric::FileBytesRead));
        let files = files.filter(|(count, _)| *count > 0).map(|(count, bytes)| ScannedFiles { count, bytes });
        self.operators.push(ImportedOperator::Scan {
            row_bytes: self.context.estimate_row_bytes(index),
            files,
            rows: rows.clone(),
        });
        rows
    }

    fn add_shuffle_read(&mut self, index: usize) -> Vec<u64> {
        let StepContext { tree, totals, .. } = self.context;
        let exchange = &tree[index];
        let sum_metrics = |task: &LoggedTask, metrics: &[SqlMetric]| {
            metrics.iter().filter_map(|&metric| task.metric(exchange, metric)).fold(0, u64::saturating_add)
        };
        let get_total = |metric| totals.get_sum(exchange, metric).unwrap_or(0);
        let (rows, bytes) = if exchange.accumulator(SqlMetric::RecordsRead).is_some() {
            let rows = [SqlMetric::RecordsRead];
            let bytes = [SqlMetric::LocalBytesRead, SqlMetric::RemoteBytesRead];
            // Both sides of a self-join update the same accumulators.
            let read_count = tree.count_exchange_reads(index, self.union_inputs);
            (
                self.tasks.estimate_shuffle_read(
                    |task| sum_metrics(task, &rows) / read_count,
                    get_total(SqlMetric::ShuffleRecordsWritten),
                ),
                self.tasks.estimate_shuffle_read(
                    |task| sum_metrics(task, &bytes) / read_count,
                    get_total(SqlMetric::ShuffleBytesWritten),
                ),
            )
        } else {
            self.untracked_memory.unmodelled_names.insert("a shuffle without metrics of its own".to_owned());
            (
                self.tasks.estimate_shuffle_read(|task| task.shuffle_read.records, 0),
                self.tasks.estimate_shuffle_read(|task| task.shuffle_read.bytes, 0),
            )
        };
        let read_row_count: f64 = rows.iter().map(|&rows| rows as f64).sum();
        // A limit reads some partitions only.
        self.has_fixed_layout |=
            read_row_count + (rows.len() as f64) < 0.9 * get_total(SqlMetric::ShuffleRecordsWritten) as f64;
        let has_lists = |source: usize| {
            tree[source].kind != OperatorKind::HashAggregate && tree[source].kind.is_aggregate()
        };
        self.exchanges.push(index);
        self.operators.push(ImportedOperator::ShuffleRead(ShuffleRead {
            stage: totals.get_writer_stage(exchange),
            row_bytes: self.context.estimate_row_bytes(index),
            has_lists: tree.iter_descendants(index).next().is_some_and(has_lists),
            rows: rows.clone(),
            bytes,
            hot_share: Vec::new(),
        }));
        rows
    }
}
