//! Completes a failed SQL execution with estimated tasks, so that it imports like one that succeeded.
//!
//! A task that fails logs no operator metrics. The operators of its stage are found by matching the scopes of
//! the stage's RDDs with the plan, and the stages that never started are the rest of the plan.

mod rows;

use std::collections::{BTreeSet, HashMap};

use super::columns::ColumnSizes;
use super::tasks::find_finished;
use super::totals::MetricTotals;
use super::tree::PlanTree;
use crate::conf::FileSplitSettings;
use crate::eventlog::{Application, Fault, LoggedStep, RddKind, SparkPlanNode, SqlMetric, StageAttempt};
use crate::metrics::{FailureCause, OperatorKind};

/// The task count of a stage that never started is limited to this. Its replay repartitions the tasks.
const MAX_UNSTARTED_TASK_COUNT: u64 = 2000;

/// The state of the recovery of one step.
struct StepRecovery<'a> {
    step: &'a LoggedStep,
    tree: PlanTree<'a>,
    totals: &'a MetricTotals,
    columns: &'a ColumnSizes,
    /// The most rows that a scan in the application read, by the count and size of its files.
    scanned_rows: &'a HashMap<[u64; 2], u64>,
    /// The sums over the estimated tasks, by accumulator id.
    estimated_totals: HashMap<u64, u64>,
    has_exhausted_heap: bool,
    /// The executor to which estimated tasks are assigned.
    executor_index: u32,
}

/// Returns `application` with the estimated tasks and stages. `None` if no SQL execution failed.
pub fn recover_failed_steps(application: &Application) -> Option<Application> {
    let is_recoverable =
        |step: &LoggedStep| step.fault.is_some() && step.sql.is_some() && !step.operators().is_empty();
    application.steps.iter().find(|step| is_recoverable(step))?;
    let totals = &MetricTotals::new(application);
    let columns = &ColumnSizes::new(application, totals);
    let mut scanned_rows = HashMap::new();
    for scan in application.steps.iter().flat_map(LoggedStep::operators) {
        if let Some((files, row_count)) =
            get_files(totals, scan).zip(totals.get_sum(scan, SqlMetric::OutputRows))
        {
            let max_count = scanned_rows.entry(files).or_insert(0);
            *max_count = row_count.max(*max_count);
        }
    }
    let executor = application.typical_executor()?;
    let executor_index = application.executors.element_offset(executor)? as u32;
    let mut last_stage_id = application.stages().map(|stage| stage.id).max().unwrap_or(0);

    let mut recovered = application.clone();
    for (step, recovered_step) in
        application.steps.iter().zip(&mut recovered.steps).filter(|(step, _)| is_recoverable(step))
    {
        let cause = step.fault.as_ref()?.cause;
        let mut recovery = StepRecovery {
            step,
            tree: PlanTree::new(step.operators()),
            totals,
            columns,
            scanned_rows: &scanned_rows,
            estimated_totals: HashMap::new(),
            has_exhausted_heap: is_heap_failure(cause),
            executor_index,
        };
        let mut pending_roots = Vec::new();
        recovery.collect_unstarted_roots(step.operators().len() - 1, &mut pending_roots);
        for attempts in recovered_step.stages.chunk_by_mut(|previous, next| previous.id == next.id) {
            attempts.iter_mut().for_each(discard_late_tasks);
            let finished_count = find_finished(attempts).len();
            let is_unfinished = attempts.last().is_some_and(StageAttempt::is_unfinished);
            if is_unfinished && (finished_count == 0 || cause.is_memory()) {
                let root = match finished_count {
                    0 => recovery.take_matching_root(&attempts[0], &mut pending_roots),
                    _ => recovery.tree.find_executed_root(attempts),
                };
                root.into_iter().for_each(|root| recovery.complete_stage(root, attempts));
            }
        }
        for root in pending_roots.into_iter().filter(|_| cause.is_memory()) {
            last_stage_id = last_stage_id.saturating_add(1);
            let end_ms = step.start_ms.saturating_add(step.wall_ms());
            let mut attempts = [StageAttempt {
                id: last_stage_id,
                name: "not started".to_owned(),
                planned_tasks: recovery.count_tasks(root, executor.cores.max(1)),
                start_ms: end_ms,
                ..StageAttempt::default()
            }];
            recovery.complete_stage(root, &mut attempts);
            recovered_step.stages.extend(attempts);
        }
    }
    Some(recovered)
}

/// Marks as killed the tasks that finished after `stage` had failed, whose SQL metrics Spark does not log.
fn discard_late_tasks(stage: &mut StageAttempt) {
    let Some(fault) = stage.fault.as_ref().filter(|_| stage.find_last_sql_rdd_id().is_some()) else { return };
    for task in stage.tasks.iter_mut().filter(|task| task.metrics.is_empty()) {
        task.fault.get_or_insert_with(|| Box::new(Fault { cause: FailureCause::Killed, ..fault.clone() }));
    }
}

fn is_heap_failure(cause: FailureCause) -> bool {
    matches!(cause, FailureCause::HeapExhausted | FailureCause::PossibleHeapExhaustion)
}

/// The count and the total size of the files of `scan`.
fn get_files(totals: &MetricTotals, scan: &SparkPlanNode) -> Option<[u64; 2]> {
    Some([totals.get_sum(scan, SqlMetric::FilesRead)?, totals.get_sum(scan, SqlMetric::FileBytesRead)?])
}

impl StepRecovery<'_> {
    /// Whether the inputs of the operator at `index` run in other stages.
    fn is_boundary(&self, index: usize) -> bool {
        let kind = self.tree[index].kind;
        kind.is_exchange()
            || kind.is_subquery()
            || matches!(kind, OperatorKind::InMemoryTableScan | OperatorKind::RDDScan)
    }

    /// The operators under `root` in its stage, down to and including the boundaries, from left to right.
    fn list_operators(&self, root: usize) -> Vec<usize> {
        let mut stack =
            if self.tree.is_shuffle(root) { self.tree[root].children.clone() } else { vec![root] };
        let mut operators = Vec::new();
        while let Some(index) = stack.pop() {
            operators.push(index);
            stack.extend(self.tree[index].children.iter().rev().filter(|_| !self.is_boundary(index)));
        }
        operators
    }

    /// The roots of the stages that the stage of `root` depends on.
    fn list_input_roots(&self, root: usize) -> Vec<usize> {
        let boundaries = self.list_operators(root).into_iter().filter(|&index| self.is_boundary(index));
        let find_root = |index: usize| match self.tree[index].kind {
            OperatorKind::Exchange => Some(index),
            OperatorKind::RDDScan => None,
            _ => self.tree[index].children.first().copied(),
        };
        boundaries.filter_map(find_root).collect()
    }

    /// Appends the roots of the stages under `root` that have no finished task, each after its inputs.
    fn collect_unstarted_roots(&self, root: usize, roots: &mut Vec<usize>) {
        let Self { tree, totals, .. } = self;
        let operators = self.list_operators(root);
        let has_started = if tree.is_shuffle(root) {
            totals.get_writer_stage(&tree[root]).is_some()
        } else {
            operators.iter().any(|&index| match tree[index].kind {
                OperatorKind::Exchange => totals.get_sum(&tree[index], SqlMetric::RecordsRead).is_some(),
                OperatorKind::BroadcastExchange => false,
                kind => !kind.is_subquery() && totals.get_sum(&tree[index], SqlMetric::OutputRows).is_some(),
            })
        };
        // A reused exchange or subquery repeats the accumulators of the original.
        let get_metrics = |root: usize| {
            let indexes = std::iter::once(root).chain(self.list_operators(root));
            Vec::from_iter(indexes.flat_map(|index| &tree[index].metrics))
        };
        if has_started
            || roots.iter().any(|&other| {
                tree[other].metrics == tree[root].metrics && get_metrics(other) == get_metrics(root)
            })
        {
            return;
        }
        self.list_input_roots(root).into_iter().for_each(|input| self.collect_unstarted_roots(input, roots));
        let is_source = |&index: &usize| {
            let kind = tree[index].kind;
            !kind.is_subquery()
                && kind != OperatorKind::BroadcastExchange
                && (self.is_boundary(index) || tree[index].children.is_empty())
        };
        roots.extend(operators.iter().any(is_source).then_some(root));
    }

    /// Removes from `roots` the stage that has no pending input and the most operators among the scopes of `stage`.
    fn take_matching_root(&self, stage: &StageAttempt, roots: &mut Vec<usize>) -> Option<usize> {
        let scopes = stage.rdds.iter().filter_map(|rdd| match rdd.kind {
            RddKind::Sql { operator, codegen_id } => Some((operator, codegen_id)),
            _ => None,
        });
        let scopes = BTreeSet::from_iter(scopes);
        let count_matches = |root: usize| {
            let indexes = std::iter::once(root).chain(self.list_operators(root));
            let operators = BTreeSet::from_iter(
                indexes.map(|index| (self.tree[index].kind, self.tree[index].codegen_id)),
            );
            operators.intersection(&scopes).count()
        };
        let is_ready = |root: usize| self.list_input_roots(root).iter().all(|input| !roots.contains(input));
        let candidates = (0..roots.len()).rev().filter(|&position| is_ready(roots[position]));
        let position = candidates.max_by_key(|&position| count_matches(roots[position]))?;
        // A stage of RDD code, such as a file listing, can fail within a SQL execution.
        (stage.rdds.is_empty() || !scopes.is_empty()).then(|| roots.remove(position))
    }

    /// The task count of a stage that never started, before adaptive execution coalesces its partitions.
    fn count_tasks(&self, root: usize, core_count: u32) -> u32 {
        let counts = self.list_operators(root).into_iter().filter_map(|index| {
            let operator = &self.tree[index];
            let count_splits = |[count, bytes]: [u64; 2]| {
                FileSplitSettings::default().count_partitions(bytes, count, core_count)
            };
            operator
                .attributes
                .partitions
                .map(u64::from)
                .or(get_files(self.totals, operator).map(count_splits))
        });
        counts.max().unwrap_or(1).clamp(1, MAX_UNSTARTED_TASK_COUNT) as u32
    }
}
