//! Finds safe settings, improves them by a pattern search, then reverts each change whose gain is within the noise.
//!
//! A candidate is ranked by one run at the current data size. Only one that would become the best gets the
//! second run, with the headroom and the margins, that decides whether it is safe.

use std::iter::successors;

use rayon::prelude::*;

use super::Verdict;
use super::candidate::Dimension::{self, *};
use super::candidate::{Candidate, FRACTION_SCALE};
use super::job::{Prediction, TuningJob};
use super::space::MAX_MEMORY_BYTES;
use crate::conf::Settings;
use crate::replay::MemoryKind;
use crate::results::Objective;

/// The relative gain below which the current settings stay, and so does a memory size, whose price is exact.
pub(super) const MIN_GAIN: f64 = 0.03;
/// That gain for a setting that acts through predicted time alone.
const MIN_TIME_GAIN: f64 = 0.06;
/// That gain for the split size. The model knows neither the row groups of the input nor the cost of output files.
const MIN_SPLIT_GAIN: f64 = 0.1;
/// The relative gain below which the search does not take a step.
const MIN_STEP_GAIN: f64 = 0.005;
/// The relative loss that is accepted for a wider margin.
const MAX_MARGIN_COST: f64 = 0.01;
/// The exponent of time in the rank of a cost, and of cost in the rank of a time: twice the time must save 7%.
const SECONDARY_WEIGHT: f64 = 0.1;
/// Added to the rank of a candidate that misses the deadline, which is then ranked by time.
const DEADLINE_PENALTY: f64 = 1000.0;
const MAX_ROUND_COUNT: usize = 3;
/// More doublings than the ranges of the sizes allow.
const MAX_REPAIR_STEPS: usize = 32;

/// Dimensions that move together, each with its exponent, and the descending factors by which they move.
type Move = (&'static [(Dimension, f64)], &'static [f64]);

const FINE_FACTORS: &[f64] = &[4.0, 2.0, 1.4, 1.15];
/// A move of several dimensions crosses a ridge at which each alone is worse or unsafe.
const MOVES: [Move; 18] = [
    (&[(Heap, 1.0)], FINE_FACTORS),
    (&[(OffHeap, 1.0)], FINE_FACTORS),
    (&[(Fraction, 1.0)], &[4.0, 1.25]),
    (&[(Fraction, 1.0), (Heap, -1.0)], &[2.0, 1.25]),
    (&[(Partitions, 1.0)], &[4.0, 2.0]),
    (&[(AdvisorySize, 1.0)], &[4.0, 2.0]),
    (&[(SplitSize, 1.0)], &[4.0]),
    (&[(Heap, 0.5), (Partitions, -1.0), (AdvisorySize, 1.0), (SplitSize, 0.5)], &[4.0]),
    (&[(Executors, 1.0)], FINE_FACTORS),
    (&[(Executors, 1.0), (Partitions, 1.0)], &[2.0]),
    (&[(Executors, 1.0), (Heap, -1.0)], &[2.0]),
    (&[(Cores, 1.0), (Heap, 1.0)], &[2.0]),
    (&[(Cores, 1.0), (Executors, -1.0)], &[2.0]),
    (&[(Cores, 1.0), (Executors, -1.0), (Heap, 1.0)], &[2.0, 1.25]),
    (&[(StorageFraction, 1.0)], &[4.0]),
    (&[(BroadcastThreshold, 1.0)], &[4.0]),
    (&[(Overhead, 1.0)], &[2.0, 1.4]),
    (&[(DriverHeap, 1.0)], &[2.0]),
];

/// What a large job gets after the first factor of each move.
const LARGE_JOB_FINE_MOVES: [Move; 2] = [(&[(Executors, 1.0)], &[2.0]), (&[(Heap, 1.0)], &[2.0, 1.4])];

/// The dimensions that are reverted together, each with the gain that a change needs. Memory is last, since the
/// other reversions can need it.
pub(super) const DIMENSION_GROUPS: [(&[Dimension], f64); 12] = [
    (&[SplitSize], MIN_SPLIT_GAIN),
    (&[BroadcastThreshold], MIN_TIME_GAIN),
    (&[AdvisorySize], MIN_TIME_GAIN),
    (&[Partitions], MIN_TIME_GAIN),
    (&[Executors, Cores], MIN_TIME_GAIN),
    (&[StorageFraction], MIN_GAIN),
    (&[Fraction], MIN_GAIN),
    (&[MaxResultSize], MIN_GAIN),
    (&[DriverHeap], MIN_GAIN),
    (&[OffHeap], MIN_GAIN),
    (&[Heap], MIN_GAIN),
    (&[Overhead], MIN_GAIN),
];

/// Safe settings, with their rank: the logarithm of the quantity to minimize.
#[derive(Clone, Copy)]
pub(super) struct Solution {
    pub candidate: Candidate,
    pub rank: f64,
}

#[derive(Clone, Copy)]
pub(super) struct SettingsSearch<'a> {
    pub job: &'a TuningJob<'a>,
    /// The most severe verdict that advice may have.
    pub tolerated: Verdict,
}

impl<'a> SettingsSearch<'a> {
    /// The best settings, possibly the current ones, and the search that found them. Without spill, it keeps the
    /// cache in memory if the limits allow.
    pub fn solve(job: &'a TuningJob<'a>) -> Option<(Self, Solution)> {
        let verdicts: &[Verdict] = match job.goal.objective {
            Objective::Cost | Objective::Time => &[Verdict::Spills],
            Objective::NoSpill if job.has_cache => &[Verdict::Fits, Verdict::LosesCache],
            Objective::NoSpill => &[Verdict::LosesCache],
        };
        let searches = || verdicts.iter().map(|&tolerated| Self { job, tolerated });
        let (search, start) =
            searches().find_map(|search| Some((search, search.find_start()?))).or_else(|| {
                searches().find_map(|search| Some((search, search.find_start_with_fewer_cores()?)))
            })?;
        let best = if job.is_large() {
            let coarse_moves = MOVES.map(|(direction, factors)| (direction, &factors[..1]));
            search.improve(search.improve(start, &coarse_moves), &LARGE_JOB_FINE_MOVES)
        } else {
            (0..MAX_ROUND_COUNT).fold(start, |best, _| search.improve(best, &MOVES))
        };
        Some((search, search.prefer_current(search.revert_small_gains(search.widen_margins(best)))))
    }

    /// An approximation of [`Self::solve`] for the cost objective, from about ten runs: it tries a few heap sizes,
    /// then fewer executors or cores.
    pub fn solve_roughly(job: &'a TuningJob<'a>) -> Option<Solution> {
        let search = Self { job, tolerated: Verdict::Spills };
        let select = |best: Solution, steps: [(Dimension, f64); 3]| {
            let alternatives = steps.map(|(dimension, factor)| best.candidate.scale(dimension, factor));
            search.select_best(best, alternatives).unwrap_or(best)
        };
        let best = select(search.repair(job.current)?, [(Heap, 1.0 / 16.0), (Heap, 0.25), (Heap, 0.5)]);
        Some(search.prefer_current(select(best, [(Executors, 0.125), (Executors, 0.5), (Cores, 0.5)])))
    }

    /// The rank of `prediction` under the goal. Lower is better.
    pub fn compute_rank(&self, prediction: &Prediction) -> f64 {
        let log_cost = prediction.score.cost.max(f64::MIN_POSITIVE).ln();
        let log_time = (prediction.score.application_ms.max(1) as f64).ln();
        match self.job.goal.objective {
            _ if !self.meets_deadline(prediction) => {
                DEADLINE_PENALTY + log_time + SECONDARY_WEIGHT * log_cost
            }
            Objective::Time => log_time + SECONDARY_WEIGHT * log_cost,
            Objective::Cost | Objective::NoSpill => log_cost + SECONDARY_WEIGHT * log_time,
        }
    }

    /// Whether the whole range of the predicted time is within the deadline, if there is one.
    pub fn meets_deadline(&self, prediction: &Prediction) -> bool {
        self.job.goal.deadline_ms.is_none_or(|deadline_ms| prediction.max_application_ms <= deadline_ms)
    }

    /// Whether advice may have the verdict of `prediction`.
    pub fn tolerates(&self, prediction: &Prediction) -> bool {
        prediction.score.verdict.get_severity() <= self.tolerated.get_severity()
    }

    /// Ranks `candidate`, if it is within the limits and acceptable at the current data size.
    fn rank_candidate(&self, candidate: Candidate) -> Option<Solution> {
        let job = self.job;
        if !job.is_within_limits(&candidate) || job.find_shortfall(&candidate).is_some() {
            return None;
        }
        let prediction = job.predict(&candidate).filter(|prediction| self.tolerates(prediction))?;
        Some(Solution { candidate, rank: self.compute_rank(&prediction) })
    }

    /// Whether `candidate` is acceptable with the headroom and the margins. Dynamic allocation can then start more
    /// executors, which must be within the limits too.
    fn is_safe(&self, candidate: &Candidate) -> bool {
        self.job.predict_stressed(candidate).is_some_and(|prediction| {
            self.tolerates(&prediction)
                && self.job.is_within_limits(&candidate.with(Executors, prediction.score.executors.into()))
        })
    }

    /// The best safe one of `alternatives`, if its rank is at most `max_rank`.
    fn select(&self, alternatives: Vec<Candidate>, max_rank: f64) -> Option<Solution> {
        let mut solutions: Vec<_> =
            alternatives.into_par_iter().filter_map(|candidate| self.rank_candidate(candidate)).collect();
        solutions.sort_by(|left, right| left.rank.total_cmp(&right.rank));
        solutions.into_iter().find(|solution| solution.rank <= max_rank && self.is_safe(&solution.candidate))
    }

    /// The best safe one of `alternatives`, each constrained, if it improves on `best`.
    fn select_best(
        &self,
        best: Solution,
        alternatives: impl IntoIterator<Item = Candidate>,
    ) -> Option<Solution> {
        let mut alternatives =
            Vec::from_iter(alternatives.into_iter().map(|candidate| self.job.constrain(candidate)));
        let job = self.job;
        // The user's cluster may have no more cores, so only nodes or a goal for the time can ask for them.
        let may_add_cores = job.limits.nodes.is_some()
            || job.goal.objective == Objective::Time
            || job.goal.deadline_ms.is_some();
        alternatives.retain(|candidate| {
            self.permits_cores(best.candidate, *candidate)
                && (may_add_cores || candidate.total_cores() <= job.current.total_cores())
        });
        alternatives.dedup();
        self.select(alternatives, best.rank - MIN_STEP_GAIN)
    }

    /// Whether a step from `origin` may have the cores of `candidate`. Fewer cores get larger tasks, in which
    /// unbounded memory can grow; and the cores of local mode cost the same whether they are used or not.
    pub fn permits_cores(&self, origin: Candidate, candidate: Candidate) -> bool {
        let job = self.job;
        let may_reduce =
            !job.stays_in_local_mode() && job.workloads.iter().all(|workload| workload.is_bounded());
        may_reduce || candidate.total_cores() >= origin.total_cores().min(job.current.total_cores())
    }

    /// Doubles the memory that `start` lacks until it is safe. `None` if the ranges or the limits prevent that.
    pub fn repair(&self, start: Candidate) -> Option<Solution> {
        let job = self.job;
        let mut candidate = job.constrain(start);
        for _ in 0..MAX_REPAIR_STEPS {
            if !job.is_within_limits(&candidate) {
                return None;
            }
            let deficit = match job.find_shortfall(&candidate) {
                Some(shortfall) => shortfall.kind,
                None => match job.predict(&candidate)? {
                    prediction if !self.tolerates(&prediction) => prediction.deficit?,
                    _ if self.is_safe(&candidate) => return self.rank_candidate(candidate),
                    _ => {
                        job.predict_stressed(&candidate)
                            .filter(|stressed| !self.tolerates(stressed))?
                            .deficit?
                    }
                },
            };
            let dimensions: &[Dimension] = match deficit {
                MemoryKind::Heap | MemoryKind::UserMemoryPerTask => &[Heap],
                MemoryKind::PoolPerTask => &[OffHeap, Heap],
                MemoryKind::DriverHeap if candidate[DriverHeap] > 0 => &[DriverHeap],
                MemoryKind::DriverHeap => &[Heap],
                MemoryKind::MaxResultSize => &[MaxResultSize],
                MemoryKind::OverheadPerTask => &[Overhead, Heap],
            };
            candidate = dimensions.iter().find_map(|&dimension| {
                let enlarged = job.constrain(job.scale_dimension(candidate, dimension, 2.0));
                (enlarged[dimension] > candidate[dimension]).then_some(enlarged)
            })?;
        }
        None
    }

    /// `candidate` with the smallest tasks that the ranges allow.
    fn minimize_tasks(&self, candidate: Candidate) -> Candidate {
        let partition_count = if self.job.shuffle_bytes > 0 { u64::MAX } else { candidate[Partitions] };
        candidate.with(Partitions, partition_count).with(AdvisorySize, 1).with(SplitSize, 1)
    }

    /// Safe settings with the current cores: the current ones, or else the best repair of a few variants.
    fn find_start(&self) -> Option<Solution> {
        let current = self.job.current;
        self.rank_current().or_else(|| {
            let variants = [current, self.minimize_tasks(current), current.with(BroadcastThreshold, 0)];
            let solutions: Vec<_> =
                variants.into_par_iter().filter_map(|variant| self.repair(variant)).collect();
            // Of equal ranks, the first has the fewest changes.
            solutions.into_iter().reduce(|best, solution| {
                if solution.rank < best.rank - MIN_STEP_GAIN { solution } else { best }
            })
        })
    }

    /// Safe settings with the largest heap that the limits allow, halving the cores in use until there are some.
    fn find_start_with_fewer_cores(&self) -> Option<Solution> {
        let job = self.job;
        let maximize_heap = |shape: Candidate| job.constrain(shape.with(Heap, u64::MAX).with(OffHeap, 1));
        // While the limits cap the heap, fewer executors let the others grow.
        let halve_cores = |&shape: &Candidate| {
            let is_capped = maximize_heap(shape)[Heap] < MAX_MEMORY_BYTES;
            let dimensions = if is_capped { &[Executors, Cores][..] } else { &[Cores] };
            let mut shapes = dimensions
                .iter()
                .map(|&dimension| job.constrain(shape.with(dimension, shape[dimension] / 2)));
            shapes.find(|halved_shape| halved_shape.total_cores() < shape.total_cores())
        };
        successors(Some(job.constrain(self.minimize_tasks(job.current))), halve_cores).find_map(|shape| {
            let fractions = [shape[Fraction], FRACTION_SCALE as u64, 0];
            fractions
                .into_iter()
                .find_map(|fraction| self.repair(maximize_heap(shape.with(Fraction, fraction))))
        })
    }

    /// Takes each of `moves` in turn, in both directions, for as long as it improves the rank.
    fn improve(&self, mut best: Solution, moves: &[Move]) -> Solution {
        for &(direction, factors) in moves {
            for &factor in factors {
                while let Some(solution) =
                    self.select_best(best, self.list_neighbors(best.candidate, direction, factor))
                {
                    best = solution;
                }
            }
        }
        best
    }

    /// The steps from `origin` by `factor` along `direction`, and against it, that change its first dimension.
    fn list_neighbors(
        &self,
        origin: Candidate,
        direction: &[(Dimension, f64)],
        factor: f64,
    ) -> Vec<Candidate> {
        let job = self.job;
        let step = |factor: f64| {
            let scale = |candidate, &(dimension, exponent): &(Dimension, f64)| {
                job.scale_dimension(candidate, dimension, factor.powf(exponent))
            };
            job.constrain(direction.iter().fold(origin, scale))
        };
        let (dimension, _) = direction[0];
        // More of these cannot make a safe run faster.
        let only_shrinks = matches!(dimension, Overhead | DriverHeap);
        let factors = [1.0 / factor, factor].into_iter().take(if only_shrinks { 1 } else { 2 });
        factors.map(step).filter(|neighbor| neighbor[dimension] != origin[dimension]).collect()
    }

    /// Moves `best` away from the edge of a spill or a failure where that is nearly free: a changed fraction to
    /// Spark's default, and a log's changed result limit and heap to larger sizes.
    fn widen_margins(&self, mut best: Solution) -> Solution {
        let (job, max_rank) = (self.job, best.rank + MAX_MARGIN_COST);
        let default_fraction = Candidate::new(&Settings::default(), 1)[Fraction];
        let steps = [(Fraction, None), (MaxResultSize, Some(4.0)), (Heap, Some(1.5)), (Heap, Some(1.2))];
        for (dimension, factor) in steps.into_iter().take(if job.is_imported() { steps.len() } else { 1 }) {
            let origin = best.candidate;
            if origin[dimension] != job.current[dimension] {
                let widened = factor.map_or(origin.with(Fraction, default_fraction), |factor| {
                    origin.scale(dimension, factor)
                });
                best = self.select(vec![job.constrain(widened)], max_rank).unwrap_or(best);
            }
        }
        best
    }

    /// `candidate` with the current values in `group`. `None` if the ranges do not allow them.
    pub fn revert_group(&self, candidate: Candidate, group: &[Dimension]) -> Option<Candidate> {
        let current = self.job.current;
        let reverted = group
            .iter()
            .fold(candidate, |candidate, &dimension| candidate.with(dimension, current[dimension]));
        Some(self.job.constrain(reverted))
            .filter(|reverted| group.iter().all(|&dimension| reverted[dimension] == current[dimension]))
    }

    /// Restores each current setting that costs less than the noise, with a larger heap if that changes anyway.
    fn revert_small_gains(&self, mut best: Solution) -> Solution {
        let current = self.job.current;
        for (group, min_gain) in DIMENSION_GROUPS {
            let candidate = best.candidate;
            if group.iter().all(|&dimension| candidate[dimension] == current[dimension]) {
                continue;
            }
            let is_shape = group.contains(&Cores);
            let core_ratio = if is_shape { current[Cores] as f64 / candidate[Cores] as f64 } else { 1.0 };
            let may_resize = candidate[Heap] != current[Heap] && !group.contains(&Heap);
            let heap_factors =
                [core_ratio, 1.0, 1.5].into_iter().filter(|&factor| may_resize || factor == 1.0);
            let mut alternatives = Vec::from_iter(
                heap_factors.filter_map(|factor| self.revert_group(candidate.scale(Heap, factor), group)),
            );
            alternatives.dedup();
            best = self.select(alternatives, best.rank + min_gain).unwrap_or(best);
        }
        best
    }

    /// The current settings if they are safe, and `best` does not gain more than the noise.
    fn prefer_current(&self, best: Solution) -> Solution {
        self.rank_current().filter(|current| current.rank <= best.rank + MIN_GAIN).unwrap_or(best)
    }

    fn rank_current(&self) -> Option<Solution> {
        self.select(vec![self.job.current], f64::INFINITY)
    }
}
