//! The runs of one job: the trend of their spill, and the forecast of a failure.

use std::cmp::Ordering;

use serde::Serialize;

use super::grouping::normalize_name;
use super::summary::format_cause;
use super::{ApplicationOutcome, ApplicationSummary, FailureForecast};
use crate::Result;
use crate::metrics::Outcome;
use crate::units::format_timestamp;

/// A smaller ratio between the medians is a steady trend.
const MIN_TREND_RATIO: f64 = 1.1;
/// A date is extrapolated from at least this many runs, over at least `MIN_FIT_DURATION_MS`.
const MIN_FIT_RUN_COUNT: usize = 3;
const MIN_FIT_DURATION_MS: f64 = 86_400_000.0;
/// The fraction of the input's variance that linear growth must explain.
const MIN_FIT_R_SQUARED: f64 = 0.5;

/// A job with several runs.
#[derive(Serialize)]
pub struct JobSummary {
    /// The name of its runs, without the numbers in which they differ.
    pub name: String,
    /// Indexes into the ranking's applications, oldest first.
    pub runs: Vec<usize>,
    pub failed_run_count: usize,
    pub last_outcome: ApplicationOutcome,
    /// The sum over its runs, in dollars.
    pub saving: f64,
    /// `None` with fewer than two successful runs.
    pub spill_trend: Option<SpillTrend>,
    /// `None` if the last run ran out of memory, or if `note` gives another cause.
    pub forecast: Option<FailureForecast>,
    pub note: Option<String>,
}

/// The median disk spill of the earlier and of the later half of the successful runs.
#[derive(Serialize)]
pub struct SpillTrend {
    pub direction: TrendDirection,
    pub earlier_bytes: u64,
    pub later_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TrendDirection {
    Rising,
    Steady,
    Falling,
}

impl JobSummary {
    /// `run_indexes` is not empty. `find_forecast` receives the index of the run to extrapolate.
    pub(super) fn new(
        applications: &[ApplicationSummary],
        run_indexes: &[usize],
        find_forecast: impl Fn(usize) -> Result<FailureForecast>,
    ) -> Self {
        let runs = Vec::from_iter(run_indexes.iter().map(|&index| &applications[index]));
        let last_run = runs[runs.len() - 1];
        // A partial log understates the spill. All logs of Databricks are partial, though.
        let has_complete_run = runs.iter().any(|run| run.is_ok() && !run.partial);
        let is_comparable = |run: &ApplicationSummary| run.is_ok() && !(has_complete_run && run.partial);
        let successful_runs = Vec::from_iter(runs.iter().copied().filter(|run| is_comparable(run)));
        let name = Some(normalize_name(&last_run.name))
            .filter(|name| !name.is_empty() && runs.iter().any(|run| run.name != last_run.name));
        let mut job = Self {
            name: name.unwrap_or_else(|| last_run.name.clone()),
            runs: run_indexes.to_vec(),
            failed_run_count: runs.iter().filter(|run| run.has_failed()).count(),
            last_outcome: last_run.outcome,
            saving: runs.iter().filter_map(|run| run.saving).fold(0.0, |sum, saving| sum + saving),
            spill_trend: SpillTrend::from_runs(&successful_runs),
            forecast: None,
            note: None,
        };
        if job.is_out_of_memory() {
            return job;
        }
        match run_indexes
            .iter()
            .rfind(|&&index| is_comparable(&applications[index]))
            .map(|&index| find_forecast(index))
        {
            Some(Ok(forecast)) => job.forecast = Some(add_input_size(forecast, &successful_runs)),
            Some(Err(error)) => job.note = Some(format_cause(&error)),
            None => job.note = Some("no run succeeded".to_owned()),
        }
        job
    }

    /// Whether its last run failed for lack of memory.
    pub fn is_out_of_memory(&self) -> bool {
        !matches!(self.last_outcome, ApplicationOutcome::Logged(Outcome::Ok | Outcome::Failed))
    }

    /// The order of [`Ranking::jobs`](super::Ranking::jobs).
    pub(super) fn compare_rank(&self, other: &Self) -> Ordering {
        let get_scale = |job: &Self| {
            let forecast = job.forecast.as_ref();
            let risk_scale = forecast.and_then(|forecast| forecast.risk_data_scale).unwrap_or(f64::MAX);
            (forecast.and_then(|forecast| forecast.data_scale).unwrap_or(f64::MAX), risk_scale)
        };
        (other.is_out_of_memory().cmp(&self.is_out_of_memory()))
            .then(get_scale(self).partial_cmp(&get_scale(other)).unwrap_or(Ordering::Equal))
            .then(other.saving.total_cmp(&self.saving))
            .then_with(|| self.runs.cmp(&other.runs))
    }
}

impl SpillTrend {
    fn from_runs(runs: &[&ApplicationSummary]) -> Option<Self> {
        let compute_median = |runs: &[&ApplicationSummary]| {
            let mut sizes = Vec::from_iter(runs.iter().map(|run| run.disk_bytes_spilled));
            sizes.sort_unstable();
            Some(sizes.get(sizes.len() / 2)?.midpoint(sizes[(sizes.len() - 1) / 2]))
        };
        let half_count = runs.len() / 2;
        let earlier_bytes = compute_median(&runs[..half_count])?;
        let later_bytes = compute_median(&runs[runs.len() - half_count..])?;
        let direction = if later_bytes as f64 > earlier_bytes as f64 * MIN_TREND_RATIO {
            TrendDirection::Rising
        } else if earlier_bytes as f64 > later_bytes as f64 * MIN_TREND_RATIO {
            TrendDirection::Falling
        } else {
            TrendDirection::Steady
        };
        Some(Self { direction, earlier_bytes, later_bytes })
    }
}

/// Sets the input size and the date of `forecast`, which extrapolates the last of `runs`.
fn add_input_size(forecast: FailureForecast, runs: &[&ApplicationSummary]) -> FailureForecast {
    let (Some(data_scale), Some(last_run)) =
        (forecast.data_scale, runs.last().filter(|run| run.input_bytes > 0))
    else {
        return forecast;
    };
    let input_bytes = last_run.input_bytes as f64 * data_scale;
    let date = fit_growth(runs).filter(|_| data_scale > 1.0).and_then(|bytes_per_ms| {
        let remaining_ms = (input_bytes - last_run.input_bytes as f64) / bytes_per_ms;
        Some(
            format_timestamp(last_run.start_ms.saturating_add(remaining_ms as u64))?
                .split_once('T')?
                .0
                .to_owned(),
        )
    });
    FailureForecast { input_bytes: Some(input_bytes as u64), date, ..forecast }
}

/// The least-squares growth of the input in bytes per millisecond. `None` unless it grows linearly.
fn fit_growth(runs: &[&ApplicationSummary]) -> Option<f64> {
    let points = Vec::from_iter(runs.iter().map(|run| [run.start_ms as f64, run.input_bytes as f64]));
    let means = [0, 1].map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64);
    let sum_products = |left: usize, right: usize| {
        points.iter().map(|point| (point[left] - means[left]) * (point[right] - means[right])).sum::<f64>()
    };
    let (covariance, time_variance) = (sum_products(0, 1), sum_products(0, 0));
    let is_linear =
        covariance > 0.0 && covariance.powi(2) >= MIN_FIT_R_SQUARED * time_variance * sum_products(1, 1);
    let duration_ms = points.last()?[0] - points[0][0];
    (points.len() >= MIN_FIT_RUN_COUNT && duration_ms >= MIN_FIT_DURATION_MS && is_linear)
        .then(|| covariance / time_variance)
}
