//! Merges the findings of a step's stages that report the same problem, and ranks the groups.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::mem::{Discriminant, discriminant};

use super::{AnalysisFinding, Evidence, SpillEvidence};
use crate::analysis::measure::{get_job_ms, saturating_sum};
use crate::analysis::recommendation::Recommendation;
use crate::metrics::FailureCause;
use crate::results::{FindingKind, RunResult};

/// A finding that only costs time is minor below this fraction of the job's time.
const MIN_COST_FRACTION: f64 = 0.02;

/// One problem of one step.
pub struct FindingGroup<'a> {
    /// By descending cost, and never empty.
    pub findings: Vec<AnalysisFinding<'a>>,
    /// The estimated wall time lost.
    pub cost_ms: u64,
    /// Ranks the group before its cost does.
    pub severity: Severity,
}

/// In ascending order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// It costs too little time to be worth a change, or is a symptom of its step's failure.
    Minor,
    /// It costs time, disk or memory.
    Normal,
    /// The job can fail on another run.
    Risk,
    /// It ended its step.
    Fatal,
}

#[derive(PartialEq, Eq, Hash)]
enum GroupKey<'a> {
    RunFailure,
    Cache,
    /// A step index, and a [`FailureCause`].
    LoggedFailure(Option<usize>, u8),
    Other(Option<usize>, Discriminant<Evidence<'a>>),
}

/// Groups `findings`, which belong to `run`. The most severe group comes first, and of equal ones the costliest.
pub fn group_findings<'a>(run: &RunResult, findings: Vec<AnalysisFinding<'a>>) -> Vec<FindingGroup<'a>> {
    let mut indexes = HashMap::new();
    let mut members = Vec::<Vec<AnalysisFinding>>::new();
    for finding in findings {
        let key = match finding.evidence {
            Evidence::JobFailure(_)
            | Evidence::RepeatedFailure(_)
            | Evidence::ImportedFailure { predicts_failure: true, .. } => GroupKey::RunFailure,
            Evidence::LoggedFailure { cause, .. } => GroupKey::LoggedFailure(finding.step_index, cause as u8),
            _ if finding.evidence.get_kind() == FindingKind::Cache => GroupKey::Cache,
            _ => GroupKey::Other(finding.step_index, discriminant(&finding.evidence)),
        };
        let index = *indexes.entry(key).or_insert(members.len());
        members.resize_with(members.len().max(index + 1), Vec::new);
        members[index].push(finding);
    }
    let min_cost_ms = (get_job_ms(run) as f64 * MIN_COST_FRACTION) as u64;
    let mut groups =
        Vec::from_iter(members.into_iter().map(|findings| FindingGroup::new(findings, min_cost_ms)));
    let failed_groups = groups.iter().filter(|group| group.severity == Severity::Fatal);
    let failed_steps = BTreeSet::from_iter(failed_groups.filter_map(|group| group.get_primary().step_index));
    for group in groups.iter_mut().filter(|group| group.severity == Severity::Normal) {
        let primary = group.get_primary();
        let is_symptom = matches!(
            primary.evidence,
            Evidence::LoggedFailure { .. } | Evidence::CollectedGroups { .. } | Evidence::HeavyGc { .. }
        );
        if is_symptom && primary.step_index.is_some_and(|index| failed_steps.contains(&index)) {
            group.severity = Severity::Minor;
        }
    }
    groups.sort_by_key(|group| Reverse((group.severity, group.cost_ms, group.sum_spill_bytes())));
    groups
}

impl<'a> FindingGroup<'a> {
    fn new(mut findings: Vec<AnalysisFinding<'a>>, min_cost_ms: u64) -> Self {
        findings.sort_by_key(|finding| Reverse((finding.is_fatal, finding.cost_ms)));
        let primary = &findings[0];
        let cost_ms = match primary.is_fatal {
            true => primary.cost_ms,
            false => saturating_sum(findings.iter().map(|finding| finding.cost_ms)),
        };
        let severity = match primary.evidence {
            _ if primary.is_fatal => Severity::Fatal,
            Evidence::LoggedFailure { cause, .. } if cause.is_memory() => Severity::Risk,
            Evidence::HeapAtRisk(_)
            | Evidence::ImportedFailure { .. }
            | Evidence::RetriedAttempts { .. }
            | Evidence::OtherSchedules { failure_count: 1.., .. } => Severity::Risk,
            Evidence::Skew { .. }
            | Evidence::Straggler(_)
            | Evidence::TooFewPartitions { .. }
            | Evidence::TooManyPartitions { .. }
            | Evidence::HeavyGc { .. }
                if cost_ms < min_cost_ms =>
            {
                Severity::Minor
            }
            _ => Severity::Normal,
        };
        Self { findings, cost_ms, severity }
    }

    /// The costliest finding.
    pub fn get_primary(&self) -> &AnalysisFinding<'a> {
        &self.findings[0]
    }

    /// The distinct ids of its stages, in ascending order.
    pub fn list_stage_ids(&self) -> Vec<u32> {
        Vec::from_iter(BTreeSet::from_iter(
            self.findings.iter().filter_map(|finding| Some(finding.stage?.id)),
        ))
    }

    /// The bytes of spill files that its findings report.
    pub fn sum_spill_bytes(&self) -> u64 {
        saturating_sum(self.findings.iter().map(|finding| match &finding.evidence {
            Evidence::Spill(spill) => spill.disk_bytes,
            _ => 0,
        }))
    }

    /// The recommendations of its findings, each with the finding's stage id.
    pub fn iter_recommendations(&self) -> impl Iterator<Item = (Option<u32>, &Recommendation)> {
        self.findings.iter().flat_map(|finding| {
            let stage_id = finding.stage.map(|stage| stage.id);
            finding.recommendations.iter().map(move |recommendation| (stage_id, recommendation))
        })
    }
}

impl Evidence<'_> {
    /// The class of a finding with this evidence.
    pub fn get_kind(&self) -> FindingKind {
        match *self {
            Self::JobFailure(cause) | Self::RepeatedFailure(cause) | Self::LoggedFailure { cause, .. } => {
                match cause {
                    FailureCause::FetchFailed => FindingKind::FetchFailures,
                    _ if cause.is_memory() => FindingKind::OutOfMemory,
                    _ => FindingKind::Failures,
                }
            }
            Self::ImportedFailure { .. }
            | Self::RetriedAttempts { .. }
            | Self::HeapAtRisk(_)
            | Self::OtherSchedules { .. } => FindingKind::Risk,
            Self::Skew { .. } | Self::Spill(SpillEvidence { skew: Some(_), .. }) => FindingKind::Skew,
            Self::Spill(_)
            | Self::TotalSpill { .. }
            | Self::NoSpill { .. }
            | Self::UnknownSpill { .. }
            | Self::Replay { .. } => FindingKind::Spill,
            Self::Straggler(_) => FindingKind::Straggler,
            Self::TooFewPartitions { .. } => FindingKind::TooFewPartitions,
            Self::TooManyPartitions { .. } => FindingKind::TooManyPartitions,
            Self::CollectedGroups { .. } | Self::LargeBroadcast { .. } => FindingKind::HiddenHeap,
            Self::HeavyGc { .. } => FindingKind::HeavyGc,
            Self::Eviction { .. }
            | Self::UnstoredBlocks { .. }
            | Self::Recomputation { .. }
            | Self::CacheOnDisk { .. } => FindingKind::Cache,
        }
    }
}
