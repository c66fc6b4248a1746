//! Lists the out-of-memory failures of an application, each with the memory that prevents it.

use std::collections::BTreeMap;

use super::untracked::HEAP_EXPANSION;
use crate::eventlog::{Application, Fault, LoggedStep, StageAttempt};
use crate::metrics::FailureCause;
use crate::scenario::imported::{
    CollectedResult, Imported, ImportedFailure, ImportedOperator, ImportedStage, ImportedStep,
};

/// Adds an entry for each cause, and one more if retries overcame it elsewhere. `steps` are those of `imported`.
pub fn import_failures(imported: &mut Imported, steps: &[&LoggedStep]) {
    let mut failures = BTreeMap::new();
    for (step, imported_step) in steps.iter().zip(&mut imported.steps) {
        let Some(failure) = import_failure(step, imported_step) else { continue };
        let merged = failures.entry((failure.is_recovered, failure.cause)).or_insert(failure);
        merged.margin = merged.margin.max(failure.margin);
        complete_result(step, imported_step);
    }
    imported.failures = failures.into_values().collect();
}

/// If `step` failed while the driver collected a stage's results, extrapolates them to all of its tasks.
fn complete_result(step: &LoggedStep, imported: &mut ImportedStep) -> Option<()> {
    let fault = step.fault.as_ref()?;
    let is_result_failure =
        matches!(fault.cause, FailureCause::ResultTooLarge | FailureCause::DriverExhausted);
    let attempt = step.stages.iter().rfind(|stage| is_result_failure && stage.fault.is_some())?;
    let stage = imported.stages.iter_mut().find(|stage| stage.id == attempt.id)?;
    let sizes = Vec::from_iter(
        attempt.tasks.iter().map(|task| task.result_bytes as f64).filter(|&bytes| bytes > 0.0),
    );
    let mean_bytes = sizes.iter().sum::<f64>() / sizes.len().max(1) as f64;
    let bytes = mean_bytes.max(fault.mean_result_bytes as f64) * f64::from(attempt.planned_tasks);
    let max_heap_bytes =
        stage.result.map_or(0, |result| result.max_heap_bytes).max((HEAP_EXPANSION * bytes) as u64);
    stage.result = (bytes > 0.0).then_some(CollectedResult {
        bytes: bytes as u64,
        heap_bytes: bytes as u64,
        max_heap_bytes,
        is_limited: false,
    });
    Some(())
}

fn find_memory_fault(stage: &StageAttempt) -> Option<&Fault> {
    stage.tasks.iter().filter_map(|task| task.fault.as_deref()).find(|fault| fault.cause.is_memory())
}

fn import_failure(step: &LoggedStep, imported: &ImportedStep) -> Option<ImportedFailure> {
    let Some(fault) = step.fault.as_ref().filter(|fault| fault.cause.is_memory()) else {
        let failure = ImportedFailure::new(step.stages.iter().find_map(find_memory_fault)?.cause);
        return Some(ImportedFailure {
            margin: ImportedFailure::RECOVERED_MARGIN,
            is_recovered: true,
            ..failure
        });
    };
    let mut failure = ImportedFailure::new(fault.cause);
    let find_import = |stage: &StageAttempt| imported.stages.iter().find(|imported| imported.id == stage.id);
    let mut failed_stages = step.stages.iter().filter(|stage| find_memory_fault(stage).is_some()).peekable();
    let is_explained = match fault.cause {
        FailureCause::BroadcastTooLarge => iter_operators(&imported.stages).any(|operator| {
            matches!(
                operator,
                ImportedOperator::BroadcastJoin { build_rows: 1.., .. }
                    | ImportedOperator::NestedLoopBroadcast { build_rows: 1.., .. }
            )
        }),
        _ => {
            failed_stages.peek().is_some()
                && failed_stages.all(|stage| find_import(stage).is_some_and(explains_failure))
        }
    };
    if is_explained && imported.stages.iter().all(|stage| stage.unmodelled.is_empty()) {
        failure.margin = ImportedFailure::MODELLED_MARGIN;
    }
    Some(failure)
}

fn iter_operators(stages: &[ImportedStage]) -> impl Iterator<Item = &ImportedOperator> {
    stages.iter().flat_map(|stage| &stage.parts).flat_map(|branch| &branch.operators)
}

/// Whether `stage` reads only shuffles, whose sizes are logged, into a modelled operator that cannot spill.
fn explains_failure(stage: &ImportedStage) -> bool {
    let operators = Vec::from_iter(iter_operators(std::slice::from_ref(stage)));
    let cannot_spill = |operator: &&ImportedOperator| match operator {
        ImportedOperator::ObjectAggregate(aggregate) => aggregate.list.is_some(),
        operator => matches!(operator, ImportedOperator::ShuffledHashJoin { .. }),
    };
    operators.iter().any(cannot_spill)
        && !operators.iter().any(|operator| matches!(operator, ImportedOperator::Scan { .. }))
}

/// Whether a failure may have kept stages from running. A query that fails before its first stage, as in analysis,
/// has none, provided that it did not run out of memory and the application went on to run others.
pub fn has_unfinished_step(application: &Application) -> bool {
    let last_index = application.steps.iter().rposition(|step| !step.stages.is_empty());
    application.steps.iter().enumerate().any(|(index, step)| {
        step.fault.as_ref().is_some_and(|fault| {
            fault.cause.is_memory() || !step.stages.is_empty() || Some(index) > last_index
        })
    })
}
