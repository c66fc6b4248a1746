//! The recommended settings: each change with its reason, and the ranges of their predicted metrics.

use serde::Serialize;

use super::candidate::{Candidate, Dimension};
use super::conf::format_assignments;
use super::no_spill::{Onset, find_spill_threshold};
use super::search::{DIMENSION_GROUPS, SettingsSearch};
use super::workload::Perturbation;
use super::{Score, Verdict};
use crate::replay::what_if;
use crate::results::Objective;

/// Recommended settings and their predicted result.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// `KEY=VALUE` assignments that override the scenario's settings.
    pub conf: Vec<String>,
    /// The keys whose value in `conf` is not the current one. Empty if nothing should change.
    pub changed_keys: Vec<&'static str>,
    /// One for each of `changed_keys`, with those of one reason next to each other.
    pub changes: Vec<Change>,
    /// The score under `conf`.
    pub score: Score,
    /// The ranges of the metrics in `score`.
    pub ranges: ScoreRanges,
    /// False if the time can exceed the deadline. The advice is then the fastest settings found.
    pub meets_deadline: bool,
    /// Whether the current core count is unsafe within the limits, so that the advice uses fewer.
    pub idles_cores: bool,
    /// Whether the job caches data and all of it stays in memory.
    pub keeps_cache: bool,
    /// For the objective `no-spill`: the spill threshold under `conf`. With `keeps_cache`, cache loss bounds it too.
    pub onset: Option<Onset>,
}

/// A key that the advice changes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// The Spark key.
    pub key: &'static str,
    /// The current value. `None` if the key is unset and has no fixed default.
    pub from: Option<String>,
    /// The advised value.
    pub to: String,
    /// What would happen under the advice without this change.
    pub reason: Reason,
}

/// The effect of reverting one change of the advice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The executors would exceed the nodes or the memory budget.
    ExceedsLimits,
    /// A task would have less memory than can be advised for the parts that the model omits.
    BelowMinimum,
    /// The job would have this verdict at the current data size.
    Verdict(Verdict),
    /// The job would have this verdict with the headroom and the margins.
    VerdictWithHeadroom(Verdict),
    /// The job would be safe, with these multiples of the advised cost and time.
    Ratios {
        /// The factor on the cost.
        cost: f64,
        /// The factor on the application's time.
        time: f64,
    },
}

/// The `[min, max]` of the [`Score`] fields with the same names, over small changes in the data size and the
/// task order. For a log, times and cost also cover the error of the time model.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ScoreRanges {
    /// The bounds of the time in which queries and jobs run.
    pub wall_ms: [u64; 2],
    /// The bounds of the application's time.
    pub application_ms: [u64; 2],
    /// The bounds of the cost.
    pub cost: [f64; 2],
    /// The bounds of the disk spill.
    pub disk_bytes_spilled: [u64; 2],
}

impl SettingsSearch<'_> {
    /// Converts `candidate`, a solution of this search, to Spark keys with their reasons.
    pub(super) fn build_advice(&self, candidate: &Candidate) -> Option<Advice> {
        let job = self.job;
        let prediction = job.predict(candidate)?;
        let changed_conf = job.build_changed_conf(candidate);
        let mut changes = Vec::new();
        for (group, _) in DIMENSION_GROUPS.into_iter().rev() {
            let entries = changed_conf.iter().filter(|(_, (_, dimension))| group.contains(dimension));
            changes.extend(entries.map(|(&key, (value, _))| Change {
                key,
                from: job.get_current_value(key),
                to: value.clone(),
                reason: self.find_reason(candidate, &prediction.score, group),
            }));
        }
        let idles_cores = candidate.total_cores() < job.current.total_cores()
            && self
                .repair(
                    candidate
                        .with(Dimension::Executors, job.current[Dimension::Executors])
                        .with(Dimension::Cores, job.current[Dimension::Cores]),
                )
                .is_none();
        Some(Advice {
            conf: format_assignments(&job.build_conf(job.get_primary(), candidate)),
            changed_keys: changed_conf.into_keys().collect(),
            changes,
            score: prediction.score,
            ranges: self.find_ranges(candidate, &prediction.score),
            meets_deadline: self.meets_deadline(&prediction),
            idles_cores,
            keeps_cache: job.has_cache && prediction.score.holds_cache,
            onset: (job.goal.objective == Objective::NoSpill)
                .then(|| find_spill_threshold(job, candidate, self.tolerated)),
        })
    }

    fn find_reason(&self, candidate: &Candidate, score: &Score, group: &[Dimension]) -> Reason {
        let job = self.job;
        let reverted = group
            .iter()
            .fold(*candidate, |reverted, &dimension| reverted.with(dimension, job.current[dimension]));
        if !job.is_within_limits(&reverted) {
            return Reason::ExceedsLimits;
        }
        let Some(prediction) = self
            .revert_group(*candidate, group)
            .and_then(|reverted| job.predict(&reverted).zip(job.predict_stressed(&reverted)))
        else {
            return Reason::BelowMinimum;
        };
        match prediction {
            (unstressed, _) if !self.tolerates(&unstressed) => Reason::Verdict(unstressed.score.verdict),
            (_, stressed) if !self.tolerates(&stressed) => {
                Reason::VerdictWithHeadroom(stressed.score.verdict)
            }
            (unstressed, _) => Reason::Ratios {
                cost: unstressed.score.cost.max(f64::MIN_POSITIVE) / score.cost.max(f64::MIN_POSITIVE),
                time: unstressed.score.application_ms.max(1) as f64 / score.application_ms.max(1) as f64,
            },
        }
    }

    fn find_ranges(&self, candidate: &Candidate, score: &Score) -> ScoreRanges {
        let job = self.job;
        let mut ranges = ScoreRanges {
            wall_ms: [score.wall_ms; 2],
            application_ms: [score.application_ms; 2],
            cost: [score.cost; 2],
            disk_bytes_spilled: [score.disk_bytes_spilled; 2],
        };
        let extend =
            |range: &mut [u64; 2], [min, max]: [u64; 2]| *range = [range[0].min(min), range[1].max(max)];
        for workload in &job.workloads {
            let scenario =
                workload.build_scenario(&job.build_conf(workload, candidate), Perturbation::from_scale(1.0));
            let runs =
                scenario.and_then(|scenario| what_if::run_variations(&scenario).ok()).unwrap_or_default();
            for run in &runs {
                extend(&mut ranges.disk_bytes_spilled, [run.totals().disk_bytes_spilled; 2]);
            }
            // The first run is unperturbed. A log's own range of times covers the variation between runs.
            for run in runs.iter().take(if job.is_imported() { 1 } else { runs.len() }) {
                let time_range = run.get_time_range(run.application_ms);
                extend(&mut ranges.wall_ms, run.get_time_range(run.job_ms));
                extend(&mut ranges.application_ms, time_range);
                let cost_per_ms = run.cost.unwrap_or_default().with_prices(job.goal.prices).amount
                    / run.application_ms.max(1) as f64;
                let [min, max] = time_range.map(|time_ms| cost_per_ms * time_ms as f64);
                ranges.cost = [ranges.cost[0].min(min), ranges.cost[1].max(max)];
            }
        }
        ranges
    }
}
