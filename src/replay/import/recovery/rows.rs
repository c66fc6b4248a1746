//! Estimates the metrics of a stage's unfinished tasks from earlier stages, finished tasks and failed attempts.
//!
//! An operator keeps the selectivity of the finished tasks, or else passes on every row. Where the heap ran out,
//! an aggregate that collects its values is assumed to have had one group, which needs the most memory.

use std::collections::{BTreeMap, BTreeSet};

use super::{StepRecovery, get_files, is_heap_failure};
use crate::eventlog::{IoMetrics, LoggedTask, MetricUpdate, SqlMetric, StageAttempt};
use crate::metrics::FunctionKind::{CollectList, CollectSet, Collection};
use crate::metrics::OperatorKind;
use crate::replay::import::branch::DEFAULT_COMPRESSION_RATIO;
use crate::replay::import::tasks::{StageTasks, find_finished};
use crate::scenario::limits;

/// The assumed minimum size of a row in a file, which includes the columns that a scan prunes. The fact tables of
/// TPC-DS and TPC-H take 35 to 80 bytes in Parquet.
const MIN_FILE_ROW_BYTES: f64 = 32.0;

/// The metrics of one stage, as lists with an entry for each partition.
struct StageEstimate<'a> {
    recovery: &'a StepRecovery<'a>,
    attempts: &'a [StageAttempt],
    tasks: StageTasks<'a>,
    has_finished_task: bool,
    /// The partitions in which an aggregate that collects its values has one group.
    single_group_partitions: BTreeSet<u32>,
    /// By operator index and accumulator id.
    metrics: BTreeMap<(usize, u64), Vec<u64>>,
    /// The input of the last aggregate that collects its values, and the bytes that a row adds to its output.
    collected_input: Option<(Vec<u64>, f64)>,
}

impl StepRecovery<'_> {
    /// Adds to `attempts`, the stage under `root`, an estimated task for each partition that did not finish.
    pub(super) fn complete_stage(&mut self, root: usize, attempts: &mut [StageAttempt]) {
        let finished_partitions = BTreeSet::from_iter(find_finished(attempts).into_keys());
        let partition_count = attempts[0].planned_tasks.min(limits::MAX_PARTITIONS);
        let mut partitions = BTreeSet::from_iter(0..partition_count);
        partitions.retain(|partition| !finished_partitions.contains(partition));
        let failed_tasks = attempts.iter().flat_map(|stage| &stage.tasks);
        let failed_tasks =
            failed_tasks.filter(|task| task.fault.as_ref().is_some_and(|fault| is_heap_failure(fault.cause)));
        let mut estimate = StageEstimate {
            recovery: self,
            attempts,
            tasks: StageTasks::new(attempts),
            has_finished_task: !finished_partitions.is_empty(),
            single_group_partitions: match finished_partitions.is_empty() && self.has_exhausted_heap {
                true => partitions.clone(),
                false => failed_tasks
                    .map(|task| task.partition)
                    .filter(|partition| partitions.contains(partition))
                    .collect(),
            },
            metrics: BTreeMap::new(),
            collected_input: None,
        };
        let shuffle_writes = estimate.estimate_root(root);
        let metrics = estimate.metrics;

        let stage = &mut attempts[attempts.len() - 1];
        stage.operators.extend(metrics.keys().map(|&(index, _)| index));
        stage.operators.sort_unstable();
        stage.operators.dedup();
        for partition in partitions {
            let mut updates = BTreeMap::<u64, u64>::new();
            for (&(_, accumulator), values) in &metrics {
                for sum in [
                    updates.entry(accumulator).or_default(),
                    self.estimated_totals.entry(accumulator).or_default(),
                ] {
                    *sum = sum.saturating_add(values[partition as usize]);
                }
            }
            stage.tasks.push(LoggedTask {
                partition,
                is_estimated: true,
                start_ms: stage.start_ms,
                end_ms: stage.start_ms,
                executor: self.executor_index,
                shuffle_write: shuffle_writes.get(partition as usize).copied().unwrap_or_default(),
                metrics: updates
                    .into_iter()
                    .map(|(accumulator, value)| MetricUpdate { accumulator, value })
                    .collect(),
                ..LoggedTask::default()
            });
        }
    }

    /// The sum of `metric` over the finished and the estimated tasks.
    fn get_total(&self, index: usize, metric: SqlMetric) -> u64 {
        let operator = &self.tree[index];
        let estimated_total = operator.accumulator(metric).and_then(|id| self.estimated_totals.get(&id));
        self.totals
            .get_sum(operator, metric)
            .unwrap_or(0)
            .saturating_add(estimated_total.copied().unwrap_or(0))
    }
}

impl StageEstimate<'_> {
    fn set_metric(&mut self, index: usize, metric: SqlMetric, values: &[u64]) {
        let accumulator = self.recovery.tree[index].accumulator(metric);
        self.metrics.extend(accumulator.map(|accumulator| ((index, accumulator), values.to_vec())));
    }

    /// `metric` in proportion to `input`: as in the finished tasks, or else by `default_ratio`.
    fn scale_metric(&self, index: usize, metric: SqlMetric, input: &[u64], default_ratio: f64) -> Vec<u64> {
        let operator = &self.recovery.tree[index];
        if self.has_finished_task && operator.accumulator(metric).is_some() {
            self.tasks.estimate_output(|task| task.metric(operator, metric).unwrap_or(0), input)
        } else {
            input.iter().map(|&value| (value as f64 * default_ratio) as u64).collect()
        }
    }

    /// Estimates all operators, and returns each partition's shuffle write if `root` is an exchange.
    fn estimate_root(&mut self, root: usize) -> Vec<IoMetrics> {
        let StepRecovery { tree, columns, totals, .. } = self.recovery;
        let Some(&input) = tree.get_inputs(root).first().filter(|_| tree.is_shuffle(root)) else {
            self.estimate_rows(root);
            return Vec::new();
        };
        let rows = self.estimate_rows(input);
        let (volume, unit_bytes) = self
            .collected_input
            .take()
            .unwrap_or_else(|| (rows.clone(), columns.estimate_row_bytes(tree, root, totals).0));
        let data_sizes = self.scale_metric(root, SqlMetric::DataSize, &volume, unit_bytes);
        let stored_sizes =
            self.scale_metric(root, SqlMetric::ShuffleBytesWritten, &data_sizes, DEFAULT_COMPRESSION_RATIO);
        self.set_metric(root, SqlMetric::DataSize, &data_sizes);
        self.set_metric(root, SqlMetric::ShuffleBytesWritten, &stored_sizes);
        self.set_metric(root, SqlMetric::ShuffleRecordsWritten, &rows);
        rows.into_iter().zip(stored_sizes).map(|(records, bytes)| IoMetrics { bytes, records }).collect()
    }

    /// The output rows of the operator at `index`.
    fn estimate_rows(&mut self, index: usize) -> Vec<u64> {
        let recovery = self.recovery;
        let operator = &recovery.tree[index];
        let inputs = recovery.tree.get_inputs(index);
        let rows = match operator.kind {
            OperatorKind::Exchange => {
                self.estimate_read(
                    index,
                    SqlMetric::ShuffleBytesWritten,
                    [SqlMetric::LocalBytesRead, SqlMetric::RemoteBytesRead],
                );
                return self.estimate_read(index, SqlMetric::ShuffleRecordsWritten, [SqlMetric::RecordsRead]);
            }
            OperatorKind::BroadcastExchange => return vec![0; self.tasks.len()],
            _ if inputs.is_empty() || recovery.is_boundary(index) => self.estimate_scan(index),
            kind => {
                let merge = if kind == OperatorKind::Union { u64::saturating_add } else { u64::max };
                let mut input_rows = vec![0; self.tasks.len()];
                for input in inputs {
                    input_rows
                        .iter_mut()
                        .zip(self.estimate_rows(input))
                        .for_each(|(total, rows)| *total = merge(*total, rows));
                }
                let mut rows = self.scale_metric(index, SqlMetric::OutputRows, &input_rows, 1.0);
                if kind.is_aggregate() {
                    self.limit_groups(index, input_rows, &mut rows);
                }
                rows
            }
        };
        self.set_metric(index, SqlMetric::OutputRows, &rows);
        rows
    }

    /// Reduces the output `rows` of the aggregate at `index` where it has one group.
    fn limit_groups(&mut self, index: usize, input_rows: Vec<u64>, rows: &mut [u64]) {
        let StepRecovery { tree, columns, .. } = self.recovery;
        let attributes = &tree[index].attributes;
        let functions = attributes.values.iter();
        let collections = functions
            .filter(|function| matches!(function.function, Some(CollectList | CollectSet | Collection)));
        let item_sizes = collections.map(|function| 8.0 + columns.get_size(function).bytes);
        self.collected_input =
            item_sizes.reduce(|left, right| left + right).map(|item_bytes| (input_rows, item_bytes));
        for (partition, row_count) in (0..).zip(rows) {
            if attributes.keys.is_empty()
                || self.collected_input.is_some() && self.single_group_partitions.contains(&partition)
            {
                *row_count = 1.min(*row_count);
            }
        }
    }

    /// Divides the `written` metric of `exchange` among the partitions, and stores it as the first of `read`.
    fn estimate_read<const N: usize>(
        &mut self,
        exchange: usize,
        written: SqlMetric,
        read: [SqlMetric; N],
    ) -> Vec<u64> {
        let recovery @ StepRecovery { tree, step, .. } = self.recovery;
        let total = recovery.get_total(exchange, written);
        // Adaptive execution logs the size of each task's input before the stage starts.
        let mut wrappers = std::iter::successors(tree.get_parent(exchange), |&index| tree.get_parent(index))
            .take_while(|&index| tree.is_wrapper(index));
        let size_accumulator =
            wrappers.find_map(|index| tree[index].accumulator(SqlMetric::PartitionDataSize));
        let updates = step.sql.iter().flat_map(|sql| &sql.driver_metrics);
        let sizes = Vec::from_iter(
            updates
                .filter(|update| Some(update.accumulator) == size_accumulator)
                .map(|update| update.value as f64),
        );
        let record_count = recovery.get_total(exchange, SqlMetric::ShuffleRecordsWritten);
        let values: Vec<u64> = if sizes.len() == self.tasks.len() {
            let total_size = sizes.iter().sum::<f64>().max(1.0);
            sizes.iter().map(|size| (total as f64 * size / total_size).ceil() as u64).collect()
        } else if !self.has_finished_task && record_count < self.tasks.len() as u64 {
            // So few records are the partial results of one group.
            (0..self.tasks.len()).map(|index| if index == 0 { total } else { 0 }).collect()
        } else {
            let get_read = |task: &LoggedTask| {
                read.iter()
                    .filter_map(|&metric| task.metric(&tree[exchange], metric))
                    .fold(0, u64::saturating_add)
            };
            self.tasks.estimate_shuffle_read(get_read, total)
        };
        self.set_metric(exchange, read[0], &values);
        values
    }

    /// A failed attempt's input is a lower bound, since it can fail before the end of its partition.
    fn estimate_scan(&self, index: usize) -> Vec<u64> {
        let recovery @ StepRecovery { tree, columns, totals, .. } = self.recovery;
        let scan = &tree[index];
        let task_count = self.tasks.len().max(1) as u64;
        let get_row_count =
            |task: &LoggedTask| task.metric(scan, SqlMetric::OutputRows).unwrap_or(task.input.records);
        let attempts = self.attempts.iter().flat_map(|stage| &stage.tasks);
        let mut rows = if self.has_finished_task {
            self.tasks.estimate_output(
                |task| task.metric(scan, SqlMetric::OutputRows).unwrap_or(0),
                &vec![1; self.tasks.len()],
            )
        } else {
            let files = get_files(totals, scan);
            let other_scan_count = files.and_then(|files| recovery.scanned_rows.get(&files).copied());
            let cached_count = tree
                .iter_descendants(index)
                .map(|input| recovery.get_total(input, SqlMetric::OutputRows))
                .find(|&count| count > 0);
            let total_count =
                other_scan_count.or(totals.get_sum(scan, SqlMetric::OutputRows)).or(cached_count);
            let row_count =
                attempts.clone().map(get_row_count).chain(total_count.map(|count| count / task_count)).max();
            let stored_row_bytes =
                DEFAULT_COMPRESSION_RATIO * columns.estimate_row_bytes(tree, index, totals).0;
            let file_row_count = files.map_or(0, |[_, bytes]| {
                (bytes as f64 / stored_row_bytes.max(MIN_FILE_ROW_BYTES)) as u64 / task_count
            });
            vec![row_count.filter(|&count| count > 0).unwrap_or(file_row_count); self.tasks.len()]
        };
        for task in attempts.filter(|task| task.fault.is_some()) {
            rows.get_mut(task.partition as usize)
                .into_iter()
                .for_each(|count| *count = get_row_count(task).max(*count));
        }
        rows
    }
}
