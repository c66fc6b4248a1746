//! Builds the [`Diagnosis`] of a result: its ranked findings as text, with the changes that helped on the model.

use std::cmp::Reverse;
use std::mem::discriminant;

use super::evidence::{format_evidence, format_spill_causes, get_title};
use super::failure::format_memory_details;
use super::names::{format_list, format_operator};
use super::recommendation::{format_candidate, format_untested};
use crate::analysis::finding::{
    AnalysisFinding, Evidence, FindingGroup, Severity, group_findings, inspect_log, inspect_run,
};
use crate::analysis::trial::{GroupAdvice, ModelSource, check_recommendations};
use crate::eventlog::Application;
use crate::metrics::{MemoryClass, OperatorKind};
use crate::redact::NamePolicy;
use crate::replay;
use crate::results::{
    CheckedRecommendation, Diagnosis, OperatorResult, RankedFinding, RunResult, StagePartitioning,
};

/// The result of `application`, with its operators, its caches and its findings.
pub fn diagnose_log(application: &Application, source: ModelSource) -> RunResult {
    let mut run = application.to_result();
    for (result, step) in run.steps.iter_mut().zip(&application.steps) {
        result.operators = step.list_operator_results();
    }
    run.caches = replay::list_caches(application);
    run.diagnosis =
        Some(build_diagnosis(&run, inspect_log(application, &run), source, application.name_policy));
    run
}

/// The findings of `run`, an engine's result that has its operators.
pub fn diagnose_run(run: &RunResult, source: ModelSource, name_policy: NamePolicy) -> Diagnosis {
    build_diagnosis(run, inspect_run(run), source, name_policy)
}

fn build_diagnosis(
    run: &RunResult,
    findings: Vec<AnalysisFinding>,
    source: ModelSource,
    name_policy: NamePolicy,
) -> Diagnosis {
    let groups = group_findings(run, findings);
    let report = check_recommendations(run, &groups, source);
    let findings = groups.iter().zip(report.advice).map(|(group, advice)| build_finding(run, group, advice));
    let mut findings = Vec::from_iter(findings);
    // A log has only Spark's error, and its replay shows what filled the memory.
    if let Some(replay) =
        report.failed_baseline.filter(|replay| run.is_event_log() && replay.outcome == run.outcome)
        && let Some(cause) = replay.failure_cause()
        && let Some(finding) = findings.first_mut().filter(|finding| finding.fatal)
    {
        let details = format_memory_details(&replay, cause);
        if !details.is_empty() {
            finding.evidence =
                format!("{}. The replay fails too.{details}", finding.evidence.trim_suffix('.'));
        }
        let operators = inspect_run(&replay).first().map(|failure| find_operators(&replay, failure, &[]));
        finding.operator = finding.operator.take().or_else(|| Some(format_operator(operators?.first()?)));
    }
    Diagnosis {
        findings,
        trial_count: report.trial_count,
        trials_omit_steps: report.omits_steps,
        shows_names: name_policy == NamePolicy::Show,
    }
}

fn build_finding(run: &RunResult, group: &FindingGroup, advice: GroupAdvice) -> RankedFinding {
    let primary = group.get_primary();
    let tested = advice.tested.iter().map(|(candidate, prediction)| CheckedRecommendation {
        text: format_candidate(candidate),
        conf: Vec::from_iter(
            candidate.list_assignments().iter().map(|(key, value)| format!("{key}={value}")),
        ),
        prediction: Some(*prediction),
    });
    let untested = advice.untested.iter().map(|recommendation| CheckedRecommendation {
        text: format_untested(recommendation),
        conf: Vec::new(),
        prediction: None,
    });
    let recommendations = Vec::from_iter(tested.chain(untested));
    let stages = group.list_stage_ids();
    let operators = find_operators(run, primary, &stages);
    let operator_names = Vec::from_iter(operators.iter().map(|operator| format_operator(operator)));
    RankedFinding {
        kind: primary.evidence.get_kind(),
        step: primary.step_index,
        query: primary.step_index.map(|index| run.steps[index].label().to_owned()),
        stage: primary.stage.map(|stage| stage.id),
        attempt: primary.stage.map_or(0, |stage| stage.attempt),
        operator: Some(format_list(operator_names)).filter(|names| !names.is_empty()),
        fatal: primary.is_fatal,
        minor: group.severity == Severity::Minor,
        cost_ms: group.cost_ms,
        disk_bytes_spilled: group.sum_spill_bytes(),
        title: get_title(&primary.evidence).to_owned(),
        evidence: format_group_evidence(run, group, stages.len()),
        advice: Vec::from_iter(recommendations.iter().map(|recommendation| recommendation.text.as_str()))
            .join(" "),
        stages,
        recommendations,
        model_check: advice.model_check,
    }
}

/// The operators of `stage_ids` that spilled, by descending spill. For another finding, the main operator of
/// its stage: the last one that holds memory, apart from the sorts and exchanges that serve it.
fn find_operators<'a>(
    run: &'a RunResult,
    finding: &AnalysisFinding,
    stage_ids: &[u32],
) -> Vec<&'a OperatorResult> {
    let (Some(step_index), Some(stage)) = (finding.step_index, finding.stage) else { return Vec::new() };
    let operators = run.steps[step_index].operators.iter();
    match finding.evidence {
        Evidence::Spill(_) => {
            let mut operators = Vec::from_iter(operators.filter(|operator| {
                operator.memory_bytes_spilled > 0 && operator.stages.iter().any(|id| stage_ids.contains(id))
            }));
            operators.sort_by_key(|operator| Reverse(operator.memory_bytes_spilled));
            operators
        }
        Evidence::Skew { .. } if stage.plan.partitioning == Some(StagePartitioning::Input) => Vec::new(),
        Evidence::JobFailure(_)
        | Evidence::LoggedFailure { .. }
        | Evidence::Skew { .. }
        | Evidence::CollectedGroups { .. } => {
            let operators = operators.filter(|operator| {
                operator.stages.contains(&stage.id)
                    && operator.kind != OperatorKind::Exchange
                    && !matches!(
                        operator.kind.memory_class(),
                        MemoryClass::Streaming | MemoryClass::Unvalidated
                    )
            });
            let get_rank = |operator: &&OperatorResult| {
                let collects_groups = stage.plan.collects_groups && operator.kind.is_aggregate();
                let is_join =
                    matches!(operator.kind, OperatorKind::SortMergeJoin | OperatorKind::ShuffledHashJoin);
                (collects_groups, is_join, operator.kind != OperatorKind::Sort)
            };
            Vec::from_iter(operators.max_by_key(get_rank))
        }
        _ => Vec::new(),
    }
}

/// The evidence of the costliest finding of each kind in `group`, which has `stage_count` stages.
fn format_group_evidence(run: &RunResult, group: &FindingGroup, stage_count: usize) -> String {
    let mut kinds = Vec::new();
    let mut sentences = Vec::new();
    for finding in &group.findings {
        let kind = discriminant(&finding.evidence);
        if kinds.contains(&kind) {
            continue;
        }
        kinds.push(kind);
        sentences
            .extend(finding.stage.filter(|_| stage_count > 1).map(|stage| format!("Stage {}:", stage.id)));
        sentences.push(match &finding.evidence {
            Evidence::Spill(spill) => format_spill_causes(run, finding, spill),
            _ => format_evidence(run, finding),
        });
    }
    sentences.join(" ")
}
