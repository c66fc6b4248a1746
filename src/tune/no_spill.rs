//! The analyses of the objective `no-spill`: spill thresholds, spill by heap size, and sizing heuristics.

use rayon::prelude::*;
use serde::Serialize;

use super::candidate::Candidate;
use super::candidate::Dimension::*;
use super::job::TuningJob;
use super::space::MIN_HEAP_BYTES;
use super::workload::Perturbation;
use super::{Score, Verdict};
use crate::units::MIB;

/// The search for the spill threshold covers data scales from `1 / ONSET_RANGE` to `ONSET_RANGE`.
pub const ONSET_RANGE: f64 = 16.0;
/// The heap sizes of the trade-off table, in eighths of the recommended size.
const TRADE_OFF_EIGHTHS: [u64; 9] = [2, 4, 5, 6, 7, 8, 12, 16, 24];
/// The maximum number of times that the executor count is doubled to fit a cache.
const MAX_DOUBLINGS: u32 = 6;

/// The spill threshold: the data scale, relative to the current data, at which the job spills or fails.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Onset {
    /// Below `1 / ONSET_RANGE`.
    BelowRange,
    /// This scale, to within 1%.
    At(f64),
    /// Above [`ONSET_RANGE`].
    AboveRange,
    /// The application has unvalidated stages, so it can spill or fail at any data size.
    Unknown,
}

/// The scores of one heap size.
#[derive(Clone, Debug, Serialize)]
pub struct TradeOff {
    /// `spark.executor.memory`.
    pub heap_bytes: u64,
    /// With the other settings unchanged. `None` if they are invalid at this size.
    pub current: Option<Score>,
    /// With the recommended settings. `None` if there are none, or they are invalid at this size.
    pub advised: Option<Score>,
}

/// A sizing heuristic, applied to the current settings.
#[derive(Clone, Debug, Serialize)]
pub struct Rule {
    /// A description such as `128 MB per partition`.
    pub name: &'static str,
    /// The score with the heuristic applied.
    pub score: Score,
}

/// The data scale from which `candidate` spills or fails, or loses cached blocks unless that is `tolerated`.
pub(super) fn find_spill_threshold(job: &TuningJob<'_>, candidate: &Candidate, tolerated: Verdict) -> Onset {
    if job.workloads.iter().any(|workload| workload.current_run.has_blind_spots) {
        return Onset::Unknown;
    }
    let passes_at_scale = |scale: f64| {
        job.predict_perturbed(candidate, Perturbation::from_scale(scale)).is_some_and(|prediction| {
            prediction.score.fits() && (tolerated != Verdict::Fits || prediction.score.holds_cache)
        })
    };
    let passes_unscaled = passes_at_scale(1.0);
    let step_factor = if passes_unscaled { 2.0 } else { 0.5 };
    let mut bound = 1.0;
    while passes_at_scale(bound * step_factor) == passes_unscaled {
        bound *= step_factor;
        if bound >= ONSET_RANGE {
            return Onset::AboveRange;
        }
        if bound <= 1.0 / ONSET_RANGE {
            return Onset::BelowRange;
        }
    }
    let (mut low, mut high) = (bound.min(bound * step_factor), bound.max(bound * step_factor));
    while high > low * 1.01 {
        let middle = (low * high).sqrt();
        if passes_at_scale(middle) { low = middle } else { high = middle }
    }
    Onset::At(high)
}

fn score_candidate(job: &TuningJob<'_>, candidate: Candidate) -> Option<Score> {
    job.predict(&candidate).map(|prediction| prediction.score)
}

/// The scores of heap sizes around the advised one, in ascending order.
pub(super) fn compute_trade_off(job: &TuningJob<'_>, advised: Option<Candidate>) -> Vec<TradeOff> {
    let base_heap_bytes = advised.unwrap_or(job.current)[Heap];
    let mut heap_sizes = TRADE_OFF_EIGHTHS.map(|eighths| base_heap_bytes / MIB * eighths / 8 * MIB).to_vec();
    heap_sizes.retain(|&heap_bytes| heap_bytes >= MIN_HEAP_BYTES);
    heap_sizes.push(job.current[Heap]);
    heap_sizes.sort_unstable();
    heap_sizes.dedup();
    let create_point = |heap_bytes| {
        let get_score = |candidate: Candidate| score_candidate(job, candidate.with(Heap, heap_bytes));
        TradeOff { heap_bytes, current: get_score(job.current), advised: advised.and_then(get_score) }
    };
    heap_sizes.into_par_iter().map(create_point).collect()
}

/// The scores of the heuristics that change no fixed setting.
pub(super) fn evaluate_rules(job: &TuningJob<'_>) -> Vec<Rule> {
    let current = job.current;
    let rules = [
        ("128 MB per partition", Partitions, job.shuffle_bytes.div_ceil(128 * MIB)),
        ("partitions = 2 × cores", Partitions, 2 * current.total_cores()),
        ("partitions = 4 × cores", Partitions, 4 * current.total_cores()),
        ("double the partitions", Partitions, 2 * current[Partitions]),
        ("add 20% memory", Heap, (current[Heap] / MIB * 6).div_ceil(5) * MIB),
    ];
    rules
        .into_par_iter()
        .filter(|&(_, dimension, _)| {
            job.varies_dimension(dimension) && (job.shuffle_bytes > 0 || dimension == Heap)
        })
        .filter_map(|(name, dimension, value)| {
            Some(Rule { name, score: score_candidate(job, current.with(dimension, value))? })
        })
        .collect()
}

/// The minimum executor count that fits the cache in memory, with all other settings unchanged.
pub(super) fn find_executors_for_cache(job: &TuningJob<'_>) -> Option<u32> {
    let holds_cache = |executor_count| {
        job.varies_dimension(Executors)
            && job
                .predict_perturbed(
                    &job.current.with(Executors, executor_count),
                    Perturbation::from_scale(job.get_growth_factor()),
                )
                .is_some_and(|prediction| prediction.score.holds_cache)
    };
    let mut doubled_counts =
        (1..=MAX_DOUBLINGS).map(|doubling_count| job.current[Executors] << doubling_count);
    let mut high = doubled_counts.find(|&executor_count| holds_cache(executor_count))?;
    let mut low = high / 2 + 1;
    while low < high {
        let middle = low.midpoint(high);
        if holds_cache(middle) { high = middle } else { low = middle + 1 }
    }
    Some(high as u32)
}
