//! Derives a step's start time, failure cause and per-stage operators after all events are read.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::privacy::Identities;
use super::{Fault, LoggedStep, LoggedTask, SparkPlanNode, SqlMetric, StageAttempt};
use crate::metrics::{MemoryClass, OperatorKind};

/// Operators omitted from stage names, since they do not characterize a stage.
const OMITTED_OPERATORS: [OperatorKind; 4] = [
    OperatorKind::ColumnarToRow,
    OperatorKind::Filter,
    OperatorKind::GpuColumnarToRow,
    OperatorKind::GpuCoalesceBatches,
];
const MAX_OPERATORS_PER_NAME: usize = 8;

/// Returns the minimum of `times`, ignoring 0, which means unknown.
pub fn find_earliest_ms(times: impl Iterator<Item = u64>) -> Option<u64> {
    times.filter(|&time| time > 0).min()
}

/// Fills in the derived fields of `step` and its stages, and masks `identities` in their names.
pub fn finalize_step(step: &mut LoggedStep, identities: &Identities) {
    if step.start_ms == 0 {
        step.start_ms =
            find_earliest_ms(step.stages.iter().map(|stage| stage.start_ms)).or(step.end_ms).unwrap_or(0);
    }
    if step.name.is_empty() {
        step.name = step.stages.last().map(|stage| stage.name.clone()).unwrap_or_default();
    }
    identities.mask(&mut step.name);
    let plan = step.sql.as_mut().map_or(&mut step.rdd_plan, |sql| &mut sql.plan);
    plan.operators.iter_mut().flat_map(|operator| &mut operator.names).for_each(|name| identities.mask(name));
    step.restore_partition_counts();

    // A job's error is often a secondary failure, and a crashed JVM logs no job end.
    if step.fault.is_some() || step.end_ms.is_none() {
        let memory_faults =
            step.stages.iter().flat_map(find_unrecovered_faults).filter(|fault| fault.cause.is_memory());
        step.fault = Fault::find_most_severe(step.fault.iter().chain(memory_faults)).cloned();
    }

    let operators = &step.sql.as_ref().map_or(&step.rdd_plan, |sql| &sql.plan).operators;
    let matcher = OperatorMatcher::new(operators);
    for stage in &mut step.stages {
        let updated_operators = matcher.find_updated_operators(stage);
        stage.operators = updated_operators.iter().map(|(index, _)| *index).collect();
        stage.operators.dedup();
        match format_operator_chain(&updated_operators, operators).filter(|_| step.sql.is_some()) {
            Some(chain) => stage.name = chain,
            None => identities.mask(&mut stage.name),
        }
        stage.job_group.iter_mut().for_each(|group| identities.mask(group));
    }
}

/// The faults of the partitions that no attempt completed.
fn find_unrecovered_faults(stage: &StageAttempt) -> impl Iterator<Item = &Fault> {
    let completed_partitions: HashSet<_> = stage.succeeded().map(|task| task.partition).collect();
    stage
        .tasks
        .iter()
        .filter(move |task| !completed_partitions.contains(&task.partition))
        .filter_map(|task| task.fault.as_deref())
}

impl StageAttempt {
    /// The ids of the SQL accumulators that its tasks updated.
    pub(super) fn collect_accumulators(&self) -> HashSet<u64> {
        let has_same_accumulators = |left: &LoggedTask, right: &LoggedTask| {
            left.metrics
                .iter()
                .map(|update| update.accumulator)
                .eq(right.metrics.iter().map(|update| update.accumulator))
        };
        let updates = self.tasks.chunk_by(has_same_accumulators).flat_map(|tasks| &tasks[0].metrics);
        updates.map(|update| update.accumulator).collect()
    }
}

/// An operator's index, and whether the metric that identified it is a shuffle read.
type UpdatedOperator = (usize, bool);

/// Matches stages to plan fragments: the operators between exchanges, identified by the index of their root.
/// An accumulator alone is ambiguous, since reused exchanges, cached plans and earlier plans repeat it.
struct OperatorMatcher {
    /// For each accumulator, its first operator in each fragment that has it.
    operators_by_accumulator: HashMap<u64, HashMap<usize, UpdatedOperator>>,
    /// Indexed by fragment: its operator count without wrappers, and the root of its plan.
    fragments: Vec<(usize, usize)>,
}

impl OperatorMatcher {
    fn new(operators: &[SparkPlanNode]) -> Self {
        let mut operators_by_accumulator = HashMap::<_, HashMap<_, _>>::new();
        let mut fragments = Vec::from_iter((0..operators.len()).map(|index| (0, index)));
        let mut parent_fragments = Vec::from_iter(0..operators.len());
        for (index, operator) in operators.iter().enumerate().rev() {
            let parent_fragment = parent_fragments[index];
            let is_root = operator.kind.is_exchange() || operator.kind.is_subquery();
            let fragment = if is_root { index } else { parent_fragment };
            fragments[fragment].0 += usize::from(operator.kind.memory_class() != MemoryClass::Wrapper);
            fragments[fragment].1 = fragments[parent_fragment].1;
            operator.children.iter().for_each(|&child| parent_fragments[child] = fragment);
            for &(metric, id) in &operator.metrics {
                use SqlMetric::{LocalBytesRead, RecordsRead, RemoteBytesRead};
                let is_read = matches!(metric, RecordsRead | LocalBytesRead | RemoteBytesRead);
                let updating_fragment = if is_read { parent_fragment } else { fragment };
                operators_by_accumulator.entry(id).or_default().insert(updating_fragment, (index, is_read));
            }
        }
        Self { operators_by_accumulator, fragments }
    }

    /// The operators whose metrics `stage` updated, in the fragment that has the most of them. Of several, that
    /// is the smallest fragment of the latest plan.
    fn find_updated_operators(&self, stage: &StageAttempt) -> BTreeSet<UpdatedOperator> {
        let accumulators = stage.collect_accumulators();
        let mut matches = HashMap::<usize, Vec<UpdatedOperator>>::new();
        for (&fragment, &operator) in
            accumulators.iter().filter_map(|id| self.operators_by_accumulator.get(id)).flatten()
        {
            matches.entry(fragment).or_default().push(operator);
        }
        let best_match = matches.into_iter().max_by_key(|(fragment, operators)| {
            let (operator_count, plan_root) = self.fragments[*fragment];
            (operators.len(), Reverse(operator_count), plan_root, Reverse(*fragment))
        });
        best_match.into_iter().flat_map(|(_, operators)| operators).collect()
    }
}

fn format_operator_chain(
    updated_operators: &BTreeSet<UpdatedOperator>,
    operators: &[SparkPlanNode],
) -> Option<String> {
    let names =
        updated_operators.iter().filter_map(|&(index, is_shuffle_read)| match operators[index].kind {
            _ if is_shuffle_read => Some("ShuffleRead"),
            OperatorKind::Exchange => Some("ShuffleWrite"),
            kind if OMITTED_OPERATORS.contains(&kind) => None,
            _ => Some(operators[index].name.as_str()),
        });
    Some(join_operator_names(names.collect())).filter(|name| !name.is_empty())
}

/// The name of a stage that runs the operators `names`, abbreviated if they are many.
pub fn join_operator_names(mut names: Vec<&str>) -> String {
    names.dedup();
    if names.len() > MAX_OPERATORS_PER_NAME {
        let half_count = MAX_OPERATORS_PER_NAME / 2;
        names.splice(half_count..names.len() - half_count, ["..."]);
    }
    names.join(" > ")
}
