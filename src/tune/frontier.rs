//! The trade-off between cost and time: safe settings that no others beat on both.

use rayon::prelude::*;
use serde::Serialize;

use super::Score;
use super::candidate::Candidate;
use super::candidate::Dimension::*;
use super::conf::format_assignments;
use super::search::{MIN_GAIN, SettingsSearch};

/// The multiples of the advised core count that are tried. A large job gets the first three.
const CORE_FACTORS: [f64; 6] = [0.5, 2.0, 4.0, 0.25, 0.125, 8.0];
/// The multiples of the advised heap that are tried. A large job gets the first.
const HEAP_FACTORS: [f64; 2] = [2.0, 4.0];

/// Safe settings on the frontier of cost against time.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FrontierPoint {
    /// The `KEY=VALUE` assignments that differ from the current settings.
    pub conf: Vec<String>,
    /// The score under `conf`.
    pub score: Score,
    /// Whether these are the advised settings.
    pub is_advised: bool,
}

impl SettingsSearch<'_> {
    /// The frontier through `advised`, by ascending time. Each other point has another core count or heap.
    pub(super) fn find_frontier(&self, advised: Candidate) -> Vec<FrontierPoint> {
        let job = self.job;
        let scale_cores = |factor: f64| {
            let resized = job.constrain(advised.scale(Executors, factor));
            // The cores of each executor make up what the executor count cannot.
            let remaining_factor = factor * advised[Executors] as f64 / resized[Executors] as f64;
            let core_count = job.constrain(resized.scale(Cores, remaining_factor))[Cores];
            let resized =
                resized.with(Cores, core_count).scale(Heap, core_count as f64 / advised[Cores] as f64);
            resized.with(Partitions, advised[Partitions].max(resized.total_cores()))
        };
        let divisor = if job.is_large() { 2 } else { 1 };
        let reshaped = CORE_FACTORS.into_iter().take(CORE_FACTORS.len() / divisor).map(scale_cores);
        let heap_factors = HEAP_FACTORS.into_iter().take(HEAP_FACTORS.len() / divisor);
        let candidates = reshaped.chain(heap_factors.map(|factor| advised.scale(Heap, factor)));
        let mut candidates = Vec::from_iter(candidates.map(|candidate| job.constrain(candidate)));
        candidates.retain(|&candidate| self.permits_cores(advised, candidate));
        candidates.dedup();
        let mut solutions: Vec<_> =
            candidates.into_par_iter().filter_map(|candidate| self.repair(candidate)).collect();
        solutions.sort_by(|left, right| left.rank.total_cmp(&right.rank));

        let mut points = Vec::<FrontierPoint>::new();
        for candidate in [advised].into_iter().chain(solutions.iter().map(|solution| solution.candidate)) {
            let Some(score) = job.predict(&candidate).map(|prediction| prediction.score) else { continue };
            let dominates = |point: &FrontierPoint| {
                point.score.cost <= score.cost * (1.0 + MIN_GAIN)
                    && point.score.application_ms as f64 <= score.application_ms as f64 * (1.0 + MIN_GAIN)
            };
            if !points.iter().any(dominates) {
                let conf = format_assignments(&job.build_changed_conf(&candidate));
                points.push(FrontierPoint { conf, score, is_advised: candidate == advised });
            }
        }
        points.sort_by_key(|point| point.score.application_ms);
        points
    }
}
