//! The diff of one run against its baseline: settings, totals and stages.

use serde::Serialize;

use super::matching::{StageAttempts, match_stages};
use super::settings::{SettingDiff, diff_settings};
use super::{COMPARED_METRICS, MetricValues, values};
use crate::analysis::measure::{Measurements, get_job_ms, is_recorded};
use crate::metrics::{EngineKind, Outcome};
use crate::results::RunResult;

/// A caveat on the difference between two runs.
#[derive(Clone, Copy, PartialEq)]
pub enum DiffNote {
    /// The times of A and B have these different sources, and are omitted.
    DifferentClocks([EngineKind; 2]),
    /// The run times of the repeats overlap. Holds the minimum and maximum of A and of B, in milliseconds.
    TimeWithinNoise([[u64; 2]; 2]),
    /// The run at this index, 0 for A, failed.
    Failed(usize),
    /// The run at this index is a partial log.
    Partial(usize),
    /// The run at this index is a prediction that is not validated.
    Unvalidated(usize),
}

/// The diff of one run against its baseline.
#[derive(Serialize)]
pub struct RunDiff<'a> {
    /// The values of the sweeps' axes. Empty for two single runs.
    pub point: String,
    pub before: RunMetrics<'a>,
    pub after: RunMetrics<'a>,
    pub settings: Vec<SettingDiff<'a>>,
    pub stages: Vec<StageDiff<'a>>,
    #[serde(skip)]
    pub notes: Vec<DiffNote>,
    /// The engine that produced both sides' times. `None` if the engines differ.
    #[serde(skip)]
    pub time_source: Option<EngineKind>,
}

/// The totals of one side.
#[derive(Serialize)]
pub struct RunMetrics<'a> {
    pub name: &'a str,
    pub engine: &'a str,
    pub outcome: Outcome,
    pub partial: bool,
    pub steps: usize,
    pub pool_bytes: u64,
    #[serde(flatten, with = "values")]
    pub metrics: MetricValues,
}

/// A pair of matched stages. One side is `None` if only one run has the stage.
#[derive(Serialize)]
pub struct StageDiff<'a> {
    pub before: Option<StageMetrics<'a>>,
    pub after: Option<StageMetrics<'a>>,
}

/// One stage, summed over its attempts.
#[derive(Serialize)]
pub struct StageMetrics<'a> {
    pub id: u32,
    pub step: &'a str,
    pub name: &'a str,
    /// The fraction of its run's task time. Stages can overlap, so wall time fractions would not sum to 1.
    pub time_share: f64,
    #[serde(flatten, with = "values")]
    pub metrics: MetricValues,
}

impl<'a> RunDiff<'a> {
    /// Both slices in `repeats` must be non-empty.
    pub fn new(point: String, names: [&'a str; 2], repeats: [&'a [RunResult]; 2]) -> Self {
        let runs = repeats.map(select_representative_run);
        let sources = runs.map(RunResult::engine_kind);
        let time_source = (sources[0] == sources[1]).then_some(sources[0]);
        let select_metrics = |measurements: Measurements, is_whole_run: bool| {
            let metrics = COMPARED_METRICS.into_iter().map(|(metric, _)| metric).filter(|&metric| {
                runs.iter().all(|run| is_recorded(run, metric))
                    && (!metric.is_time() || time_source.is_some())
                    && (is_whole_run || !metric.is_per_run())
            });
            metrics.map(|metric| (metric, measurements.get(metric))).collect()
        };
        let task_ms = runs.map(|run| run.totals().run_ms.max(1) as f64);
        let measure_stage =
            |side: usize, StageAttempts { step_label: step, attempts }: StageAttempts<'a>| StageMetrics {
                id: attempts[0].id,
                step,
                name: &attempts[0].name,
                time_share: attempts.iter().map(|stage| stage.totals().run_ms as f64).sum::<f64>()
                    / task_ms[side],
                metrics: select_metrics(Measurements::from_stages(attempts.iter()), false),
            };
        let stages = match_stages(runs).into_iter().map(|[before, after]| StageDiff {
            before: before.map(|stage| measure_stage(0, stage)),
            after: after.map(|stage| measure_stage(1, stage)),
        });
        let [before, after] = [(names[0], runs[0]), (names[1], runs[1])].map(|(name, run)| RunMetrics {
            name,
            engine: &run.engine,
            outcome: run.outcome,
            partial: run.partial == Some(true),
            steps: run.steps.len(),
            pool_bytes: run.pool_bytes,
            metrics: select_metrics(Measurements::from_run(run), true),
        });
        let notes = find_notes(repeats, runs);
        Self {
            point,
            before,
            after,
            settings: diff_settings(runs),
            stages: stages.collect(),
            notes,
            time_source,
        }
    }
}

/// Returns the first failed repeat, or else the repeat with the median wall time.
fn select_representative_run(repeats: &[RunResult]) -> &RunResult {
    let mut runs_by_time: Vec<_> = repeats.iter().collect();
    runs_by_time.sort_by_key(|run| get_job_ms(run));
    repeats.iter().find(|run| run.outcome != Outcome::Ok).unwrap_or(runs_by_time[(repeats.len() - 1) / 2])
}

fn find_notes(repeats: [&[RunResult]; 2], runs: [&RunResult; 2]) -> Vec<DiffNote> {
    let mut notes = Vec::new();
    let sources = runs.map(RunResult::engine_kind);
    let ranges = repeats.map(|runs| {
        [runs.iter().map(get_job_ms).min(), runs.iter().map(get_job_ms).max()].map(Option::unwrap_or_default)
    });
    let [[min_before, max_before], [min_after, max_after]] = ranges;
    let has_variance = min_before < max_before || min_after < max_after;
    if sources[0] != sources[1] {
        notes.push(DiffNote::DifferentClocks(sources));
    } else if has_variance && min_before <= max_after && min_after <= max_before {
        notes.push(DiffNote::TimeWithinNoise(ranges));
    }
    for (index, run) in runs.into_iter().enumerate() {
        notes.extend((run.outcome != Outcome::Ok).then_some(DiffNote::Failed(index)));
        notes.extend((run.partial == Some(true)).then_some(DiffNote::Partial(index)));
        notes.extend(run.has_blind_spots.then_some(DiffNote::Unvalidated(index)));
    }
    notes
}
