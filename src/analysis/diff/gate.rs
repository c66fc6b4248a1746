//! The regression gate: the conditions under which `compare` fails.

use std::str::FromStr;

use super::{COMPARED_METRICS, MetricValues, RunDiff, SweepDiff};
use crate::Error;
use crate::conf::{SparkVersion, parse_size};
use crate::metrics::{Metric, Outcome, Unit};
use crate::units::parse_duration_ms;

/// The growth limits for run B. B must also succeed wherever the baseline A succeeds.
#[derive(Clone, Debug, Default)]
pub struct RegressionGate {
    pub limits: Vec<GrowthLimit>,
    /// The limits apply to each stage as well as to the whole run.
    pub is_per_stage: bool,
}

/// A violation at one point. The point is empty for two single runs.
pub struct GateFailure<'a> {
    pub point: &'a str,
    pub violation: Violation,
}

/// Why B does not pass a [`RegressionGate`].
pub enum Violation {
    /// B fails, and A succeeds or has another outcome.
    NewFailure {
        before: Outcome,
        after: Outcome,
    },
    /// Both fail with this outcome, B at an earlier step.
    EarlierFailure(Outcome),
    PartialLog,
    MissingPoint,
    /// A metric exceeds its limit, in the whole run or in one stage of B.
    Growth {
        stage_id: Option<u32>,
        metric: Metric,
        before: u64,
        after: u64,
        max_value: u64,
    },
}

impl RegressionGate {
    /// Lists every violation. Returns [`Error::Input`] if a limited metric is missing from either side.
    pub fn find_failures<'a>(&self, changes: &'a SweepDiff) -> crate::Result<Vec<GateFailure<'a>>> {
        let mut failures = Vec::new();
        for change in &changes.points {
            let RunDiff { point, before, after, .. } = change;
            if let Some(limit) = self.limits.iter().find(|limit| !after.metrics.contains_key(&limit.metric)) {
                let cause = match limit.metric {
                    Metric::EvictedCache => "Spark does not report it",
                    metric if metric.is_per_run() && change.time_source.is_some() => {
                        "a result lacks it, as one stored by spillbench 0.3.0 does"
                    }
                    metric if metric.is_time() => "times of different engines are not comparable",
                    _ => "it is missing from an event log",
                };
                return Err(Error::Input(format!(
                    "`{}` cannot be limited from {} to {}: {cause}\nhelp: limit another metric, such as shuffle-write",
                    limit.name, before.engine, after.engine
                )));
            }
            failures.extend(
                self.find_violations(change).into_iter().map(|violation| GateFailure { point, violation }),
            );
        }
        let missing_points = changes.only_before.iter();
        failures
            .extend(missing_points.map(|point| GateFailure { point, violation: Violation::MissingPoint }));
        Ok(failures)
    }

    fn find_violations(&self, RunDiff { before, after, stages, .. }: &RunDiff) -> Vec<Violation> {
        let mut violations = Vec::from_iter(match (before.outcome, after.outcome) {
            (_, Outcome::Ok) => None,
            (before, after) if before != after => Some(Violation::NewFailure { before, after }),
            (_, outcome) => (after.steps < before.steps).then_some(Violation::EarlierFailure(outcome)),
        });
        violations.extend((after.partial && !before.partial).then_some(Violation::PartialLog));
        // A successful run does more work than a failed baseline, so no limit applies.
        if before.outcome != Outcome::Ok && after.outcome == Outcome::Ok {
            return violations;
        }
        let mut check_limits = |stage_id, before, after| {
            violations
                .extend(self.limits.iter().filter_map(|limit| limit.find_violation(stage_id, before, after)));
        };
        check_limits(None, Some(&before.metrics), &after.metrics);
        for stage in stages.iter().filter(|_| self.is_per_stage) {
            if let Some(after) = &stage.after {
                check_limits(
                    Some(after.id),
                    stage.before.as_ref().map(|before| &before.metrics),
                    &after.metrics,
                );
            }
        }
        violations
    }
}

/// Parsed from `METRIC=GROWTH`, where `GROWTH` is a percentage of the baseline, an absolute value or their sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GrowthLimit {
    metric: Metric,
    name: &'static str,
    percent: f64,
    absolute_growth: u64,
}

impl FromStr for GrowthLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, growth) = text.split_once('=').ok_or("expected METRIC=GROWTH, as in disk-spill=10%")?;
        let name = name.trim().to_lowercase().replace('_', "-");
        let (metric, name) = COMPARED_METRICS.into_iter().find(|entry| entry.1 == name).ok_or_else(|| {
            format!("the metric must be one of {}", COMPARED_METRICS.map(|entry| entry.1).join(", "))
        })?;
        let format_syntax_error = || {
            let example = match metric {
                Metric::TaskCount => "100",
                Metric::Cost => "0.5",
                _ if metric.is_time() => "30s",
                _ => "64m",
            };
            format!("the growth of {name} must have the form 0, 10%, {example} or 10%+{example}")
        };
        let mut limit = Self { metric, name, percent: 0.0, absolute_growth: 0 };
        for term in growth.trim().trim_start_matches('+').split('+').map(str::trim) {
            match term.strip_suffix('%') {
                Some(percent) => limit.percent += parse_number(percent).ok_or_else(format_syntax_error)?,
                None => {
                    limit.absolute_growth = limit
                        .absolute_growth
                        .saturating_add(parse_limit_value(metric, term).ok_or_else(format_syntax_error)?)
                }
            }
        }
        Ok(limit)
    }
}

fn parse_number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number))
}

/// Parses an absolute growth. Nonzero sizes and times require a unit, because a bare number is ambiguous.
fn parse_limit_value(metric: Metric, text: &str) -> Option<u64> {
    match text.parse::<u64>() {
        _ if metric == Metric::Cost => parse_number(text).map(|dollars| (dollars * Unit::DOLLAR) as u64),
        Ok(count) => (count == 0 || metric == Metric::TaskCount).then_some(count),
        Err(_) if metric == Metric::TaskCount => None,
        Err(_) if metric.is_time() => parse_duration_ms(text),
        Err(_) => parse_size(text, 1, SparkVersion::default()).ok(),
    }
}

impl GrowthLimit {
    /// If `before` is `None`, the baseline value is 0. A stage has no metric of the whole run.
    fn find_violation(
        &self,
        stage_id: Option<u32>,
        before: Option<&MetricValues>,
        after: &MetricValues,
    ) -> Option<Violation> {
        let metric = self.metric;
        let after = *after.get(&metric)?;
        let before = before.map_or(0, |before| before[&metric]);
        let max_value = before
            .saturating_add((before as f64 * self.percent / 100.0) as u64)
            .saturating_add(self.absolute_growth);
        (after > max_value).then_some(Violation::Growth { stage_id, metric, before, after, max_value })
    }
}
