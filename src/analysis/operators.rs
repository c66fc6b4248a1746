//! The operators and caches of an engine's run, derived from its stages' plans and spills.

use super::measure::saturating_sum;
use crate::conf::StorageLevel;
use crate::metrics::{Consumer, MemoryClass, OperatorKind, Spill};
use crate::results::{CacheResult, OperatorResult, RunResult, SortPurpose, StageResult};
use crate::scenario::{Op, Scenario};

/// Sets the `operators` of each step of `run`, an engine's run of `scenario`, and its `caches`.
pub fn add_operators(run: &mut RunResult, scenario: &Scenario) {
    for step in &mut run.steps {
        step.operators = step.stages.iter().flat_map(list_stage_operators).collect();
    }
    run.caches = list_caches(run, scenario);
}

/// Completes `run`, a prediction for the application of `logged_run`, with what only the log has.
pub fn add_logged_names(run: &mut RunResult, logged_run: &RunResult) {
    run.caches.clone_from(&logged_run.caches);
    for step in &mut run.steps {
        let Some(index) = step.stages.iter().find_map(|stage| logged_run.find_step_index(stage.id)) else {
            continue;
        };
        let logged_step = &logged_run.steps[index];
        step.execution_id = logged_step.execution_id;
        // The sort without a known purpose is the last of its stage, and so the first in pre-order.
        let is_unclassified = |operator: &&mut OperatorResult| {
            operator.kind == OperatorKind::Sort && operator.purpose.is_none()
        };
        for sort in step.operators.iter_mut().filter(is_unclassified) {
            let is_same_sort =
                |other: &&OperatorResult| other.kind == sort.kind && other.stages.contains(&sort.stages[0]);
            if let Some(logged_sort) = logged_step.operators.iter().find(is_same_sort) {
                (sort.purpose, sort.names) = (logged_sort.purpose, logged_sort.names.clone());
            }
        }
    }
}

/// The operators of `stage` that hold memory, children first.
fn list_stage_operators(stage: &StageResult) -> Vec<OperatorResult> {
    let kinds = &stage.plan.operators;
    let create_operator =
        |name, kind| OperatorResult { name, kind, stages: vec![stage.id], ..OperatorResult::default() };
    let mut operators = Vec::new();
    for (index, &kind) in kinds.iter().enumerate() {
        let holds_memory = matches!(kind.memory_class(), MemoryClass::Modelled | MemoryClass::UntrackedHeap);
        if holds_memory && kind != OperatorKind::Exchange {
            let purpose = (kind == OperatorKind::Sort).then(|| classify_sort(&kinds[index + 1..])).flatten();
            operators.push(OperatorResult { purpose, ..create_operator(format!("{kind:?}"), kind) });
        }
    }
    for spill in stage.tasks.iter().flat_map(|task| &task.spills) {
        let index = find_spilling_operator(&operators, spill).unwrap_or_else(|| {
            let operator = match spill.consumer {
                Consumer::ShuffleSorter => {
                    create_operator(format!("{:?}", OperatorKind::Exchange), OperatorKind::Exchange)
                }
                consumer => create_operator(consumer.to_string(), OperatorKind::Unknown),
            };
            operators.iter().position(|existing| existing.name == operator.name).unwrap_or_else(|| {
                operators.push(operator);
                operators.len() - 1
            })
        });
        let bytes = &mut operators[index].memory_bytes_spilled;
        *bytes = bytes.saturating_add(spill.memory_bytes);
    }
    // A spill releases more memory than Spark counts, so the operators divide the stage's own metric.
    let totals = stage.totals();
    let released_bytes = saturating_sum(operators.iter().map(|operator| operator.memory_bytes_spilled));
    for operator in operators.iter_mut().filter(|_| totals.memory_bytes_spilled > 0 && released_bytes > 0) {
        let fraction = operator.memory_bytes_spilled as f64 / released_bytes as f64;
        operator.memory_bytes_spilled = (fraction * totals.memory_bytes_spilled as f64).round() as u64;
    }
    // Spark lists no spills, and reports a size for each operator instead.
    if let Some((kind, bytes)) = stage.operator_spill
        && let Some(operator) = operators.iter_mut().rfind(|operator| operator.kind == kind)
    {
        operator.memory_bytes_spilled = bytes;
    }
    if let [operator] = &mut operators[..] {
        operator.peak_bytes = Some(totals.true_peak_bytes).filter(|&bytes| bytes > 0);
    }
    operators
}

/// The purpose of the sort that precedes `later_kinds` in a stage's plan. `None` if its rows are the output.
fn classify_sort(later_kinds: &[OperatorKind]) -> Option<SortPurpose> {
    match *later_kinds {
        [] => None,
        [OperatorKind::Exchange] => Some(SortPurpose::Repartition),
        // The operators of a join's right input follow the sort of its left input.
        [next_kind, ..] => SortPurpose::from_consumer(next_kind)
            .or(later_kinds.contains(&OperatorKind::SortMergeJoin).then_some(SortPurpose::Join)),
    }
}

fn find_spilling_operator(operators: &[OperatorResult], spill: &Spill) -> Option<usize> {
    use OperatorKind::{HashAggregate, ObjectHashAggregate, Sort, SortMergeJoin, Window};
    let kinds: &[OperatorKind] = match spill.consumer {
        Consumer::Sorter => &[Sort],
        Consumer::AggregateMap | Consumer::FastMap => &[HashAggregate],
        Consumer::ListSorter => &[ObjectHashAggregate],
        Consumer::RowBuffer => &[SortMergeJoin, Window],
        Consumer::ShuffleSorter | Consumer::HashedRelation | Consumer::ObjectMap | Consumer::ObjectSorter => {
            &[]
        }
    };
    // A task that runs several partitions repeats its sorts.
    let indexes = (0..operators.len()).filter(|&index| kinds.contains(&operators[index].kind));
    indexes.clone().nth((spill.sort_index as usize).checked_rem(indexes.count())?)
}

/// The size of a cache is the growth of the cached blocks in its step.
fn list_caches(run: &RunResult, scenario: &Scenario) -> Vec<CacheResult> {
    let changes_cache = |op: Op| matches!(op, Op::Cache | Op::RddCache | Op::Unpersist);
    let mut cache_steps = scenario.steps.iter().filter(|step| changes_cache(step.op));
    let mut caches = Vec::<CacheResult>::new();
    let (mut previous_bytes, mut previous_stage) = (0, 0);
    for result in &run.steps {
        let total_bytes =
            saturating_sum([result.storage.memory_bytes, result.storage.disk_bytes].into_iter());
        if result.op.parse().is_ok_and(changes_cache)
            && let Some(step) = cache_steps.next()
        {
            let name = Some(step.table.clone());
            if step.op == Op::Unpersist {
                let live_caches =
                    caches.iter_mut().filter(|cache| cache.name == name && cache.last_stage.is_none());
                live_caches.for_each(|cache| cache.last_stage = Some(previous_stage));
            } else if let Some(stage) = result.stages.last() {
                let default_level =
                    if step.op == Op::RddCache { StorageLevel::MemoryOnly } else { StorageLevel::default() };
                caches.push(CacheResult {
                    name,
                    level: step.level.unwrap_or(default_level),
                    bytes: total_bytes.checked_sub(previous_bytes),
                    first_stage: stage.id,
                    ..CacheResult::default()
                });
            }
        }
        previous_bytes = total_bytes;
        previous_stage = result.stages.last().map_or(previous_stage, |stage| stage.id);
    }
    caches
}
