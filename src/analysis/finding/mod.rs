//! Findings: what failed, spilled or was slow, with the evidence and the recommendations.
//!
//! [`inspect_run`] and [`inspect_log`] apply the same rules to the same [`RunResult`]. The second adds the
//! checks for which only an event log has the evidence. [`summarize_run`] keeps the main findings of the first.

mod cache;
mod context;
mod failure;
mod group;
mod log;
mod spill;
mod step_function;

use std::cmp::Reverse;
use std::mem::discriminant;

pub use context::HotKey;
pub use group::{FindingGroup, Severity, group_findings};
pub use log::inspect_log;
pub use spill::{SpillEvidence, sum_stage_spill};

use super::measure::{is_recorded, saturating_sum};
use super::recommendation::Recommendation;
use super::skew::{Skew, Straggler};
use crate::eventlog::ExecutorPeaks;
use crate::metrics::{FailureCause, HeapVerdict, Metric, TaskResult};
use crate::results::{RunResult, StageResult};
use context::StageContext;

/// One conclusion about a run.
pub struct AnalysisFinding<'a> {
    pub evidence: Evidence<'a>,
    /// Alternatives, in descending order of expected benefit.
    pub recommendations: Vec<Recommendation>,
    /// An index into the result's steps.
    pub step_index: Option<usize>,
    pub stage: Option<&'a StageResult>,
    /// Whether the failure ended its step.
    pub is_fatal: bool,
    /// The estimated wall time lost, used for ranking.
    pub cost_ms: u64,
}

/// The kind of a finding, with the values that support it.
pub enum Evidence<'a> {
    /// The failure that ended the run, whose details are in the result.
    JobFailure(FailureCause),
    /// The failure in an imported application's log recurs, although the model does not predict it.
    RepeatedFailure(FailureCause),
    /// An imported application ran out of memory, and the outcome is the model's.
    ImportedFailure {
        cause: FailureCause,
        predicts_failure: bool,
    },
    /// Failed task attempts of a logged stage, or the failure of a step or of executors.
    LoggedFailure {
        cause: FailureCause,
        message: &'a str,
        scope: FailureScope,
    },
    RetriedAttempts {
        count: u64,
    },
    HeapAtRisk(&'a HeapVerdict),
    /// Other task schedules of the same scenario fail, or spill where this one does not.
    OtherSchedules {
        failure_count: u32,
        schedule_count: u32,
        /// Some of the schedules assume a hot key that the log may hide.
        assumes_hot_key: bool,
        max_spill_bytes: u64,
    },
    TotalSpill {
        disk_bytes: u64,
        spill_count: u64,
    },
    NoSpill {
        peak_bytes: u64,
    },
    /// The log has no spill metrics, or is partial and shows no spill.
    UnknownSpill {
        is_recorded: bool,
    },
    /// The result is a replay that predicts no spill, or whose prediction is not validated.
    Replay {
        predicts_spill: bool,
        is_validated: bool,
        logged_spill_bytes: u64,
    },
    Spill(SpillEvidence<'a>),
    Skew {
        skew: Skew<'a>,
        hot_key: Option<HotKey<'a>>,
    },
    Straggler(Straggler<'a>),
    TooFewPartitions {
        task_count: u64,
        median_ms: u64,
        idle_slot_count: f64,
        slot_count: f64,
    },
    TooManyPartitions {
        task_count: u64,
        median_ms: u64,
        overhead_fraction: f64,
    },
    CollectedGroups {
        function: &'static str,
        task: &'a TaskResult,
        peaks: ExecutorPeaks,
    },
    LargeBroadcast {
        bytes: u64,
        table_count: u64,
    },
    HeavyGc {
        gc_ms: u64,
        run_ms: u64,
        peaks: ExecutorPeaks,
    },
    Eviction {
        block_count: u64,
        bytes: u64,
    },
    /// `pool_fraction` is set if unroll reservations, and not stored blocks, filled the pool.
    UnstoredBlocks {
        block_count: u64,
        pool_fraction: Option<f64>,
    },
    Recomputation {
        block_count: u64,
        hit_rate: f64,
    },
    CacheOnDisk {
        bytes: u64,
    },
}

/// What failed in an event log.
pub enum FailureScope {
    Attempts { count: u64, executor_count: u64, first_partition: u32 },
    Step,
    Executors { count: u64 },
}

impl<'a> AnalysisFinding<'a> {
    /// A finding that has no location and no cost. `None` among `recommendations` is skipped.
    pub fn new(
        evidence: Evidence<'a>,
        recommendations: impl IntoIterator<Item = Option<Recommendation>>,
    ) -> Self {
        let recommendations = recommendations.into_iter().flatten().collect();
        Self { evidence, recommendations, step_index: None, stage: None, is_fatal: false, cost_ms: 0 }
    }
}

/// The conclusion of one run.
pub struct RunSummary<'a> {
    /// The overall result comes first.
    pub findings: Vec<AnalysisFinding<'a>>,
    /// Merged over all stages. The stage id is set unless the recommendation is for the stage in `findings`.
    pub recommendations: Vec<(Option<u32>, Recommendation)>,
}

/// Lists the failure of `run`, or else the spill and skew of each stage, its cache problems and its risks.
pub fn inspect_run(run: &RunResult) -> Vec<AnalysisFinding<'_>> {
    let mut findings = Vec::new();
    if let Some(cause) = run.failure_cause() {
        findings.push(failure::explain_job_failure(run, cause));
    } else {
        for (step_index, step) in run.steps.iter().enumerate() {
            let contexts = step.stages.iter().map(|stage| StageContext::new(run, step, stage));
            let stage_findings = contexts.flat_map(|context| spill::find_spill_and_skew(&context));
            findings.extend(
                stage_findings.map(|finding| AnalysisFinding { step_index: Some(step_index), ..finding }),
            );
        }
        findings.extend(cache::find_cache_problems(run));
        findings.extend(failure::find_risks(run));
    }
    let logged_failure = run.replay_coverage.as_ref().and_then(|coverage| coverage.logged_failure);
    if let Some(cause) = logged_failure.filter(|_| !run.has_failure_from_log()) {
        let predicts_failure = run.failure_cause().is_some();
        let finding = AnalysisFinding::new(Evidence::ImportedFailure { cause, predicts_failure }, []);
        findings.insert(usize::from(predicts_failure), finding);
    }
    findings
}

/// Explains the failure of `run`, or else its largest spill, its cache and its risks.
pub fn summarize_run(run: &RunResult) -> RunSummary<'_> {
    let mut findings = inspect_run(run);
    let mut spills =
        Vec::from_iter(findings.extract_if(.., |finding| matches!(finding.evidence, Evidence::Spill(_))));
    spills.sort_by_key(|spill| Reverse(spill.stage.map(sum_stage_spill)));
    let skews = findings.extract_if(.., |finding| matches!(finding.evidence, Evidence::Skew { .. }));
    let max_skew = skews.max_by_key(|skew| skew.cost_ms);
    if run.failure_cause().is_none() {
        let status =
            find_spill_status(run, !spills.is_empty()).map(|status| AnalysisFinding::new(status, []));
        let main_finding = if spills.is_empty() { max_skew } else { Some(spills.remove(0)) };
        let index =
            findings.partition_point(|finding| matches!(finding.evidence, Evidence::ImportedFailure { .. }));
        findings.splice(index..index, status.chain(main_finding));
    }
    let other_stages = spills.iter().map(|spill| (spill.stage.map(|stage| stage.id), spill));
    let mut recommendations: Vec<(_, Recommendation)> = Vec::new();
    for (stage_id, finding) in findings.iter().map(|finding| (None, finding)).chain(other_stages) {
        for recommendation in &finding.recommendations {
            let kind = discriminant(&recommendation.action);
            match recommendations.iter_mut().find(|(_, existing)| discriminant(&existing.action) == kind) {
                Some((_, existing)) => existing.merge(recommendation),
                None => recommendations.push((stage_id, recommendation.clone())),
            }
        }
    }
    RunSummary { findings, recommendations }
}

/// "No spill" is concluded only from a complete result that no log contradicts.
pub fn find_spill_status(run: &RunResult, has_spilled: bool) -> impl Iterator<Item = Evidence<'_>> {
    let totals = run.totals();
    let is_recorded = is_recorded(run, Metric::DiskSpill);
    let logged_spill_bytes =
        run.replay_coverage.as_ref().map_or(0, |coverage| coverage.total_logged_spill_bytes);
    let replay =
        (run.has_blind_spots || (logged_spill_bytes > 0 && !has_spilled)).then_some(Evidence::Replay {
            predicts_spill: has_spilled,
            is_validated: !run.has_blind_spots,
            logged_spill_bytes,
        });
    let status = if has_spilled {
        let disk_bytes = saturating_sum(run.steps.iter().flat_map(|step| &step.stages).map(sum_stage_spill));
        Some(Evidence::TotalSpill { disk_bytes, spill_count: totals.spill_count })
    } else if !is_recorded || run.partial == Some(true) {
        Some(Evidence::UnknownSpill { is_recorded })
    } else {
        replay.is_none().then_some(Evidence::NoSpill { peak_bytes: totals.true_peak_bytes })
    };
    status.into_iter().chain(replay)
}
