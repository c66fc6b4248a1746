//! Run results, with the same types for every engine and for event logs.

mod cluster;
mod cost;
mod coverage;
mod csv_export;
mod diagnosis;
mod goal;
mod histogram;
mod operator;
mod overwrite;
mod ranges;
mod recording;
mod redact;
mod rows;
mod run;
mod stage_plan;
mod store;
mod sweep;
mod time;
mod totals;

pub use cluster::ClusterUse;
pub use cost::{Prices, RunCost};
pub use coverage::{CoverageGap, GapCause, ReplayAccuracy, ReplayCoverage, RoughStage};
pub(crate) use csv_export::escape_csv_formula;
pub use diagnosis::{
    CheckedRecommendation, Diagnosis, FindingKind, ModelCheck, PredictedMetric, Prediction, RankedFinding,
};
pub use goal::{Goal, Objective};
pub use histogram::{Histogram, Histograms};
pub use operator::{CacheResult, OperatorResult, SortPurpose};
pub(crate) use overwrite::{OutputKind, OutputSet, PROPERTIES_HEADER, check_output};
pub use ranges::{Ranges, StepRanges};
pub use recording::Recording;
pub(crate) use redact::format_key;
pub use run::*;
pub use stage_plan::{StagePartitioning, StagePlan};
pub(crate) use store::{SWEEP_FILE, SweepStore, remove_unfinished_writes, write_atomically};
pub use sweep::{Axis, Machine, Point, Sweep};
pub(crate) use time::{PAGE_CACHE_NOTE, SHARED_STAGE_NOTE, TIMING_NOTES, sum_job_ms};
pub use totals::Totals;

pub use crate::metrics::{
    Answer, Consumer, Failure, FailureCause, HeapVerdict, Outcome, PoolSample, Speculated, Spill, SpillCause,
    Storage, TaskResult,
};
