//! The extent to which the replay of an imported application validates its predictions.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{RunResult, Totals};
use crate::metrics::FailureCause;
use crate::scenario::imported::{Imported, ImportedStage, format_stage_list};
use crate::units::ByteSize;

/// The parts of an imported application for which a prediction may understate memory.
///
/// It compares the log with a replay: a model run under the logged settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ReplayCoverage {
    /// The ids of the unvalidated stages.
    pub stages: Vec<u32>,
    /// The memory that Spark spilled in `stages`.
    pub logged_spill_bytes: u64,
    /// The memory that Spark spilled in all imported stages.
    pub total_logged_spill_bytes: u64,
    /// The largest upper bound, over all stages, on the heap that one task holds outside the model.
    pub untracked_heap_bytes: u64,
    /// Stages may be missing: the application failed, its log is partial, or the import omits steps.
    pub is_incomplete: bool,
    /// The cause of the logged application's failure, if it ran out of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logged_failure: Option<FailureCause>,
    /// The application cached data, which its import by spillbench 0.3.0 or older omits.
    pub caches: bool,
    /// The scenario comes from spillbench 0.2.0, which did not record operators that hold untracked heap.
    pub is_unclassified: bool,
    /// The unvalidated stages by cause. A stage can have several.
    pub gaps: Vec<CoverageGap>,
    /// The stages whose operators are modelled, but whose memory the replay understates.
    pub rough_stages: Vec<RoughStage>,
    /// What the prediction assumes where its settings or its data differ from the log's.
    pub assumptions: Vec<String>,
}

/// The memory demand of a stage's largest task, in the log and in the replay: its peak plus the mean spill.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoughStage {
    /// The stage id.
    pub id: u32,
    /// The demand in the log.
    pub logged_bytes: u64,
    /// The demand in the replay.
    pub replayed_bytes: u64,
}

impl RoughStage {
    /// The factor by which the replay understates the demand. Infinite if it has none.
    pub fn get_error_factor(&self) -> f64 {
        (self.logged_bytes as f64 / self.replayed_bytes as f64).max(1.0)
    }

    /// An upper estimate of the demand in a prediction that has `totals` for this stage, at `data_scale`.
    pub fn estimate_demand_bytes(&self, totals: &Totals, data_scale: f64) -> u64 {
        match self.replayed_bytes {
            0 => (self.logged_bytes as f64 * data_scale) as u64,
            _ => (compute_demand_bytes(totals) as f64 * self.get_error_factor()) as u64,
        }
    }
}

fn compute_demand_bytes(totals: &Totals) -> u64 {
    totals.peak_execution_memory.saturating_add(totals.memory_bytes_spilled / totals.tasks.max(1))
}

/// Stages that are unvalidated for the same cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CoverageGap {
    /// Why the stages are unvalidated.
    pub cause: GapCause,
    /// The stage ids.
    pub stages: Vec<u32>,
    /// The memory that Spark spilled in `stages`.
    pub logged_spill_bytes: u64,
    /// The replay's sum over `stages` of the understated metric.
    pub replayed_bytes: u64,
    /// The log's sum of the same metric.
    pub logged_bytes: u64,
}

/// Why a stage is unvalidated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapCause {
    /// It ran the named operator or function, whose memory the model omits.
    NotModelled(String),
    /// The replay's memory spill is below the log's, beyond the tolerance.
    SpillUnderstated,
    /// The replay's peak execution memory is below the log's, beyond the tolerance.
    PeakUnderstated,
    /// The replay failed before the stage.
    NotReached,
}

/// How the replay of one stage compares with its log, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReplayAccuracy {
    /// Both the memory spill and the peak execution memory are within their tolerances.
    Close,
    /// Outside the tolerance, but only above the logged values.
    Overstated,
    /// The replay spills less than Spark did, or its largest task is smaller.
    Understated,
    /// The stage ran an operator or a function whose memory the model omits.
    NotModelled,
    /// The replay failed before the stage.
    NotReached,
}

impl ReplayAccuracy {
    /// The maximum relative spill error for [`Self::Close`].
    pub const SPILL_TOLERANCE: f64 = 0.15;
    /// The maximum relative peak memory error for [`Self::Close`], after an allowance of one page.
    pub const PEAK_TOLERANCE: f64 = 0.35;

    /// Compares `stage` with `replayed_totals`, which is `None` if the replay did not run it.
    pub fn from_stage(stage: &ImportedStage, replayed_totals: Option<&Totals>, page_bytes: u64) -> Self {
        match replayed_totals {
            _ if !stage.unmodelled.is_empty() => Self::NotModelled,
            None => Self::NotReached,
            Some(totals) => Self::compare_spill(stage, totals).max(Self::compare_bytes(
                totals.peak_execution_memory,
                stage.logged_peak,
                Self::PEAK_TOLERANCE,
                page_bytes,
            )),
        }
    }

    fn compare_spill(stage: &ImportedStage, replayed_totals: &Totals) -> Self {
        Self::compare_bytes(
            replayed_totals.memory_bytes_spilled,
            stage.logged_spill,
            Self::SPILL_TOLERANCE,
            0,
        )
    }

    fn compare_bytes(replayed_bytes: u64, logged_bytes: u64, tolerance: f64, slack_bytes: u64) -> Self {
        if replayed_bytes.abs_diff(logged_bytes).saturating_sub(slack_bytes) as f64
            <= tolerance * logged_bytes as f64
        {
            Self::Close
        } else if replayed_bytes > logged_bytes {
            Self::Overstated
        } else {
            Self::Understated
        }
    }
}

impl ReplayCoverage {
    /// Compares each stage of `imported` with `replay`.
    pub fn from_replay(imported: &Imported, replay: &RunResult) -> Self {
        let mut coverage = Self {
            is_incomplete: imported.is_incomplete,
            logged_failure: imported.failure,
            caches: imported.caches,
            is_unclassified: !imported.classifies_operators,
            ..Self::default()
        };
        let add_bytes = |sum: &mut u64, bytes: u64| *sum = sum.saturating_add(bytes);
        let replayed_totals = replay.stage_totals();
        let mut gaps = BTreeMap::new();
        for stage in imported.stages() {
            add_bytes(&mut coverage.total_logged_spill_bytes, stage.logged_spill);
            coverage.untracked_heap_bytes = coverage.untracked_heap_bytes.max(stage.untracked_heap_bytes);
            let mut add_gap = |cause: GapCause, replayed_bytes, logged_bytes| {
                let gap = gaps.entry(cause.clone()).or_insert(CoverageGap {
                    cause,
                    stages: Vec::new(),
                    logged_spill_bytes: 0,
                    replayed_bytes: 0,
                    logged_bytes: 0,
                });
                gap.stages.push(stage.id);
                add_bytes(&mut gap.logged_spill_bytes, stage.logged_spill);
                add_bytes(&mut gap.replayed_bytes, replayed_bytes);
                add_bytes(&mut gap.logged_bytes, logged_bytes);
            };
            match ReplayAccuracy::from_stage(stage, replayed_totals.get(&stage.id), replay.page_bytes) {
                ReplayAccuracy::Close | ReplayAccuracy::Overstated => continue,
                ReplayAccuracy::NotReached => add_gap(GapCause::NotReached, 0, 0),
                ReplayAccuracy::NotModelled => {
                    stage
                        .unmodelled
                        .iter()
                        .for_each(|name| add_gap(GapCause::NotModelled(name.clone()), 0, 0));
                }
                ReplayAccuracy::Understated => {
                    let totals = &replayed_totals[&stage.id];
                    coverage.rough_stages.push(RoughStage {
                        id: stage.id,
                        logged_bytes: compute_demand_bytes(&Totals {
                            peak_execution_memory: stage.logged_peak,
                            memory_bytes_spilled: stage.logged_spill,
                            ..*totals
                        }),
                        replayed_bytes: compute_demand_bytes(totals),
                    });
                    if ReplayAccuracy::compare_spill(stage, totals) == ReplayAccuracy::Understated {
                        add_gap(GapCause::SpillUnderstated, totals.memory_bytes_spilled, stage.logged_spill);
                    } else {
                        add_gap(GapCause::PeakUnderstated, totals.peak_execution_memory, stage.logged_peak);
                    }
                }
            }
            coverage.stages.push(stage.id);
            add_bytes(&mut coverage.logged_spill_bytes, stage.logged_spill);
        }
        Self { gaps: gaps.into_values().collect(), ..coverage }
    }

    /// Whether the replay validates the whole application.
    pub fn is_validated(&self) -> bool {
        self.stages.is_empty() && self.is_bounded()
    }

    /// Whether the log bounds all of the application's memory, if only by the logged peaks of rough stages.
    pub fn is_bounded(&self) -> bool {
        self.stages.len() == self.rough_stages.len()
            && self.logged_failure.is_none()
            && !self.is_incomplete
            && !self.caches
            && !self.is_unclassified
    }

    /// One message for each reason why the application is not validated.
    pub fn warnings(&self) -> Vec<String> {
        let application_gaps = [
            (self.caches, "the application cached data, which this import omits; import the log again"),
            (self.logged_failure.is_some(), "the application ran out of memory"),
            (self.is_incomplete, "the log or the import may lack stages"),
            (
                self.is_unclassified,
                "spillbench 0.2.0 did not record operators that hold untracked heap; import the log again",
            ),
        ];
        let causes =
            application_gaps.into_iter().filter_map(|(is_applicable, cause)| is_applicable.then_some(cause));
        let gaps = self.gaps.iter().map(CoverageGap::to_string);
        gaps.chain(causes.map(|cause| format!("Prediction not validated: {cause}."))).collect()
    }
}

impl fmt::Display for CoverageGap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = 100.0 * (1.0 - self.replayed_bytes as f64 / self.logged_bytes as f64);
        let cause = match &self.cause {
            GapCause::NotModelled(name) => format!("no memory model for {name}"),
            GapCause::SpillUnderstated => format!("replayed spill is {percent:.0}% below the log's"),
            GapCause::PeakUnderstated => format!("replayed peak memory is {percent:.0}% below the log's"),
            GapCause::NotReached => "the replay fails in an earlier stage".to_owned(),
        };
        write!(formatter, "Prediction not validated for {}: {cause}.", format_stage_list(&self.stages))?;
        if self.logged_spill_bytes > 0 {
            write!(formatter, " Spark spilled {} of memory there.", ByteSize(self.logged_spill_bytes))?;
        }
        Ok(())
    }
}

impl RunResult {
    /// Whether the outcome is that of an imported application's log, which the model does not predict.
    pub fn has_failure_from_log(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.is_from_log)
    }

    /// The totals by stage id. Requires that no stage was retried.
    pub fn stage_totals(&self) -> HashMap<u32, Totals> {
        self.steps.iter().flat_map(|step| &step.stages).map(|stage| (stage.id, stage.totals())).collect()
    }
}
