//! The tasks of a stage, one per partition, and their metrics as per-task lists.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::tree::PlanTree;
use super::unions::StageUnions;
use crate::eventlog::{LoggedStep, LoggedTask, SparkPlanNode, SqlMetric, StageAttempt};
use crate::scenario::limits;

/// One successful attempt for each partition that had one.
pub fn find_finished(attempts: &[StageAttempt]) -> BTreeMap<u32, &LoggedTask> {
    attempts.iter().flat_map(StageAttempt::succeeded).map(|task| (task.partition, task)).collect()
}

#[derive(Clone)]
enum PartitionState<'a> {
    /// One task, or the splits of a skewed partition.
    Finished(Vec<&'a LoggedTask>),
    OutOfMemory,
    NotRun,
}

/// The state of each partition of a stage, in partition order.
pub struct StageTasks<'a>(Vec<PartitionState<'a>>);

impl<'a> StageTasks<'a> {
    /// Merges all `attempts` of one stage. If the last did not succeed, includes the unfinished partitions.
    pub fn new(attempts: &'a [StageAttempt]) -> Self {
        let finished_tasks = find_finished(attempts).into_iter();
        let mut entries: BTreeMap<_, _> = finished_tasks
            .map(|(partition, task)| (partition, PartitionState::Finished(vec![task])))
            .collect();
        if attempts.last().is_some_and(StageAttempt::is_unfinished) {
            let tasks = attempts.iter().flat_map(|stage| &stage.tasks);
            for task in tasks.filter(|task| task.fault.as_ref().is_some_and(|fault| fault.cause.is_memory()))
            {
                entries.entry(task.partition).or_insert(PartitionState::OutOfMemory);
            }
            for partition in 0..attempts[0].planned_tasks.min(limits::MAX_PARTITIONS) {
                entries.entry(partition).or_insert(PartitionState::NotRun);
            }
        }
        Self(entries.into_values().collect())
    }

    /// The partition count, including unfinished partitions.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The successful tasks, with each skew split as a separate task.
    pub fn find_finished(&self) -> impl Iterator<Item = &'a LoggedTask> {
        self.0.iter().flat_map(PartitionState::get_splits).copied()
    }

    /// The saturating sum of `get_metric` over the successful tasks.
    pub fn sum_metric(&self, get_metric: impl Fn(&LoggedTask) -> u64) -> u64 {
        self.find_finished().map(get_metric).fold(0, u64::saturating_add)
    }

    /// The ids of the accumulators that the successful tasks updated.
    pub fn collect_accumulators(&self) -> HashSet<u64> {
        self.find_finished().flat_map(|task| &task.metrics).map(|update| update.accumulator).collect()
    }

    /// Groups consecutive tasks that executed the same union inputs under `root`, each group with those inputs.
    pub fn group_by_branch(&self, tree: &PlanTree<'_>, root: usize) -> Vec<(BTreeSet<usize>, Self)> {
        let task_accumulators = self.0.iter().map(|entry| Self(vec![entry.clone()]).collect_accumulators());
        let unions = StageUnions::new(tree, root, task_accumulators.clone());
        let mut branches: Vec<(BTreeSet<usize>, Self)> = Vec::new();
        let mut last_accumulators = None;
        let mut union_inputs = BTreeSet::new();
        for (entry, accumulators) in self.0.iter().zip(task_accumulators) {
            if last_accumulators.as_ref().is_none_or(|last| *last != accumulators && !accumulators.is_empty())
            {
                union_inputs = unions.select_inputs(&accumulators);
                last_accumulators = Some(accumulators);
            }
            match branches.last_mut() {
                Some((branch_inputs, tasks)) if *branch_inputs == union_inputs => tasks.0.push(entry.clone()),
                _ => branches.push((union_inputs.clone(), Self(vec![entry.clone()]))),
            }
        }
        branches
    }

    /// Merges the splits of each skewed partition, identified by identical reads of one of `exchanges`.
    pub fn merge_skew_splits(&mut self, exchanges: &[&SparkPlanNode]) {
        let has_same_read = |previous: &LoggedTask, next: &LoggedTask| {
            exchanges.iter().any(|exchange| {
                let get_read_metrics = |task: &LoggedTask| {
                    [SqlMetric::RecordsRead, SqlMetric::LocalBytesRead, SqlMetric::RemoteBytesRead]
                        .map(|metric| task.metric(exchange, metric).unwrap_or(0))
                };
                let [rows, local_bytes, remote_bytes] = get_read_metrics(previous);
                let [next_rows, next_local_bytes, next_remote_bytes] = get_read_metrics(next);
                rows > 0
                    && rows == next_rows
                    && local_bytes.saturating_add(remote_bytes)
                        == next_local_bytes.saturating_add(next_remote_bytes)
            })
        };
        self.0.dedup_by(|next, merged_entry| match (merged_entry, next) {
            (PartitionState::Finished(merged_entry), PartitionState::Finished(next))
                if has_same_read(merged_entry[merged_entry.len() - 1], next[0]) =>
            {
                merged_entry.append(next);
                true
            }
            _ => false,
        });
    }

    /// An operator's output per task. For an unfinished task, scales `input` by the finished tasks' ratio.
    pub fn estimate_output(&self, get_metric: impl Fn(&LoggedTask) -> u64, input: &[u64]) -> Vec<u64> {
        let finished_input = self.0.iter().zip(input).filter(|(entry, _)| !entry.get_splits().is_empty());
        let finished_input: f64 = finished_input.map(|(_, &rows)| rows as f64).sum();
        let ratio =
            if finished_input > 0.0 { self.sum_metric(&get_metric) as f64 / finished_input } else { 1.0 };
        let rows = |(entry, &input): (&PartitionState<'_>, &u64)| match entry {
            PartitionState::Finished(splits) => {
                splits.iter().map(|task| get_metric(task)).fold(0, u64::saturating_add)
            }
            PartitionState::OutOfMemory | PartitionState::NotRun => (input as f64 * ratio) as u64,
        };
        self.0.iter().zip(input).map(rows).collect()
    }

    /// The shuffle read per task, counting once the data that all splits of a skewed partition read. Of the unread
    /// part of `written_total`, a task that did not run gets the median, and OOM tasks divide the remainder.
    pub fn estimate_shuffle_read(
        &self,
        get_metric: impl Fn(&LoggedTask) -> u64,
        written_total: u64,
    ) -> Vec<u64> {
        let sum_distinct = |splits: &[&LoggedTask]| {
            let mut values: Vec<_> = splits.iter().map(|task| get_metric(task)).collect();
            values.sort_unstable();
            values.dedup();
            values.into_iter().fold(0, u64::saturating_add)
        };
        let mut finished_values: Vec<_> = self
            .0
            .iter()
            .map(PartitionState::get_splits)
            .filter(|splits| !splits.is_empty())
            .map(sum_distinct)
            .collect();
        finished_values.sort_unstable();
        let remainder =
            finished_values.iter().fold(written_total, |remainder, &value| remainder.saturating_sub(value));
        let oom_count =
            self.0.iter().filter(|entry| matches!(entry, PartitionState::OutOfMemory)).count() as u64;
        let unfinished_count = (self.len() - finished_values.len()) as u64;
        let mean_remainder = remainder / unfinished_count.max(1);
        let not_run_value = finished_values
            .get(finished_values.len() / 2)
            .filter(|_| oom_count > 0)
            .map_or(mean_remainder, |&median| median.min(mean_remainder));
        let get_row_count = |entry: &PartitionState<'_>| match entry {
            PartitionState::Finished(splits) => sum_distinct(splits),
            PartitionState::NotRun => not_run_value,
            PartitionState::OutOfMemory => {
                (remainder - not_run_value * (unfinished_count - oom_count)) / oom_count
            }
        };
        self.0.iter().map(get_row_count).collect()
    }
}

impl<'a> PartitionState<'a> {
    fn get_splits(&self) -> &[&'a LoggedTask] {
        match self {
            Self::Finished(splits) => splits,
            Self::OutOfMemory | Self::NotRun => &[],
        }
    }
}

/// The total run time of the tasks of `step`.
pub fn sum_task_ms(step: &LoggedStep) -> u64 {
    step.stages.iter().map(|stage| stage.total(|task| task.run_ms)).fold(0, u64::saturating_add)
}
