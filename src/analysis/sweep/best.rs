//! Selects the recommended point of a sweep. `docs/reference/reports.md` documents the rule.

use std::collections::HashSet;

use super::grid::parse_number;
use super::{ResultGrid, SweepPoint, is_relevant};
use crate::conf::Settings;
use crate::metrics::Metric;
use crate::results::{Goal, Objective, ReplayCoverage, RunResult, Sweep};

/// Metrics within this ratio are treated as equal, so that compression noise does not affect the selection.
const METRIC_TOLERANCE: f64 = 1.05;

/// The axes on which a higher value raises the cluster's cost.
const RESOURCE_KEYS: [&str; 4] =
    ["spark.executor.instances", "spark.executor.memory", "spark.memory.offHeap.size", "spark.driver.memory"];

/// Whether the axis `key` changes the input data, and so defines different jobs rather than configurations.
pub fn is_job_size(key: &str) -> bool {
    key == "data_scale"
        || key.starts_with("table_scale.")
        || key.starts_with("tables.") && !key.ends_with(".partitions")
}

fn mark_different_outputs(grid: &mut ResultGrid) {
    let Some(variant_dimension) = grid.find_dimension("variant") else { return };
    let mut differing_numbers = HashSet::new();
    for points in grid
        .group_into_slices(&[variant_dimension])
        .into_iter()
        .filter(|points| points[0].is_ok() && points[0].coordinates[variant_dimension] == 0)
    {
        let has_different_output =
            |point: &&&SweepPoint| point.is_ok() && !has_same_output(point.run, points[0].run);
        differing_numbers.extend(points.iter().filter(has_different_output).map(|point| point.number));
    }
    grid.points
        .iter_mut()
        .for_each(|point| point.has_different_output = differing_numbers.contains(&point.number));
}

/// Compares output checksums, or estimated row counts for the model engine, which has no checksum.
fn has_same_output(left: &RunResult, right: &RunResult) -> bool {
    let (Some(left), Some(right)) = (left.steps.last(), right.steps.last()) else { return true };
    match (left.answer, right.answer) {
        (Some(left), Some(right)) => left == right,
        _ => {
            let [left, right] = [left, right].map(|step| step.totals().output_records as f64);
            left.max(right) <= left.min(right) * METRIC_TOLERANCE
        }
    }
}

pub(super) fn mark_best_points(grid: &mut ResultGrid, sweeps: &[Sweep]) {
    mark_different_outputs(grid);
    let iter_dimensions = || grid.dimensions.iter().enumerate().filter(|(_, dimension)| !dimension.is_source);
    if iter_dimensions().all(|(_, dimension)| is_job_size(&dimension.key)) {
        return;
    }
    let axes: Vec<_> = iter_dimensions().map(|(index, _)| index).collect();
    let selections: Vec<_> = grid
        .group_into_slices(&axes)
        .into_iter()
        .filter_map(|points| {
            let goal = sweeps[points[0].sweep_index].goal;
            choose_best_point(grid, points, goal).map(|(point, applied_goal)| (point.number, applied_goal))
        })
        .collect();
    grid.applied_goal = selections.last().and_then(|&(_, applied_goal)| applied_goal);
    for point in &mut grid.points {
        point.is_best = selections.iter().any(|&(number, _)| number == point.number);
    }
}

/// Applies the criteria in priority order; each one filters the remaining points. Also returns `goal` if the
/// points have comparable costs; otherwise the point with the least spill is selected.
fn choose_best_point<'g, 'a>(
    grid: &ResultGrid,
    mut points: Vec<&'g SweepPoint<'a>>,
    goal: Goal,
) -> Option<(&'g SweepPoint<'a>, Option<Goal>)> {
    let iter_dimensions = || grid.dimensions.iter().enumerate();
    points.retain(|point| !point.has_different_output);
    let initial_count = points.len();
    points.retain(|point| point.get_metric(Metric::DiskSpill).is_some());
    for (index, _) in iter_dimensions().filter(|(_, dimension)| is_job_size(&dimension.key)) {
        retain_minimal(&mut points, 1.0, |point| -(point.coordinates[index] as f64));
    }
    retain_minimal(&mut points, 1.0, |point| f64::from(point.run.is_at_risk()));
    let retain_by_resources = |points: &mut Vec<&SweepPoint>, sign: f64| {
        for (index, _) in
            iter_dimensions().filter(|(_, dimension)| RESOURCE_KEYS.contains(&dimension.key.as_str()))
        {
            retain_minimal(points, 1.0, |point| sign * point.coordinates[index] as f64);
        }
    };
    // Memory that the log does not bound may need all the resources.
    let is_unbounded = |point: &&SweepPoint| {
        !point.run.replay_coverage.as_ref().map_or(!point.run.has_blind_spots, ReplayCoverage::is_bounded)
    };
    if points.iter().any(is_unbounded) {
        retain_by_resources(&mut points, -1.0);
    }

    // With too few repeats, only the logical clock can rank points. Spark results have no logical clock.
    let has_unknown_noise = points.iter().any(|point| point.has_unknown_noise(Metric::RunTime));
    let time = if has_unknown_noise || is_relevant(Metric::ClusterTime, points.iter().copied()) {
        Metric::ClusterTime
    } else if is_relevant(Metric::ApplicationTime, points.iter().copied()) {
        Metric::ApplicationTime
    } else {
        Metric::RunTime
    };
    let has_cost = |point: &&SweepPoint| point.get_metric(Metric::Cost).and(point.get_metric(time)).is_some();
    let applied_goal = points.iter().all(has_cost).then_some(goal);
    match applied_goal {
        Some(goal) => retain_by_goal(&mut points, goal, time),
        None => {
            retain_least_spill(&mut points);
            // Without a criterion that removed a point, the smallest cluster would be selected, however slow.
            if points.len() < initial_count {
                retain_by_resources(&mut points, 1.0);
            }
        }
    }
    retain_minimal(&mut points, 1.0, |point| point.get_median(Metric::SpillCount));

    let find_fastest = |points: &[&'g SweepPoint<'a>]| {
        points.iter().copied().min_by(|left, right| left.get_median(time).total_cmp(&right.get_median(time)))
    };
    if let Some(min_time) = find_fastest(&points)?.get_metric(time) {
        points.retain(|point| {
            point.get_metric(time).is_some_and(|time| time.min <= min_time.max * METRIC_TOLERANCE)
        });
    }
    // Among points whose times are within noise, prefer those closest to the default settings.
    let defaults = Settings::default().resolved();
    retain_minimal(&mut points, 1.0, |point| {
        let distances = iter_dimensions().map(|(index, dimension)| match dimension.key.as_str() {
            "variant" => compute_distance(grid.get_value(point, index), "base"),
            key => defaults
                .get(key)
                .map_or(0.0, |default| compute_distance(grid.get_value(point, index), default)),
        });
        distances.sum()
    });
    Some((find_fastest(&points)?, applied_goal))
}

/// Retains the points that meet `goal` best, with `time` as the metric of their duration.
fn retain_by_goal(points: &mut Vec<&SweepPoint>, goal: Goal, time: Metric) {
    if let Some(deadline_ms) = goal.deadline_ms {
        retain_minimal(points, 1.0, |point| point.get_median(time).max(deadline_ms as f64));
    }
    match goal.objective {
        Objective::Cost => {}
        Objective::Time => retain_minimal(points, METRIC_TOLERANCE, |point| point.get_median(time)),
        Objective::NoSpill => retain_least_spill(points),
    }
    retain_minimal(points, METRIC_TOLERANCE, |point| {
        point.get_median(Metric::Cost) * point.get_median(time)
            / point.get_median(Metric::ApplicationTime).max(1.0)
    });
    retain_least_spill(points);
}

fn retain_least_spill(points: &mut Vec<&SweepPoint>) {
    retain_minimal(points, METRIC_TOLERANCE, |point| point.get_median(Metric::DiskSpill));
    retain_minimal(points, 1.0, |point| point.get_median(Metric::RecomputedBlocks));
}

/// The absolute log ratio of `value` to `default` if both are positive numbers; else 0 if equal and 1 if not.
fn compute_distance(value: &str, default: &str) -> f64 {
    match (parse_number(value), parse_number(default)) {
        (Some(value), Some(default)) if value > 0.0 && default > 0.0 => (value / default).ln().abs(),
        _ => f64::from(value != default),
    }
}

fn retain_minimal(points: &mut Vec<&SweepPoint>, tolerance: f64, get_cost: impl Fn(&SweepPoint) -> f64) {
    let min_cost = points.iter().map(|point| get_cost(point)).fold(f64::INFINITY, f64::min);
    points.retain(|point| get_cost(point) <= min_cost * tolerance);
}
