//! What one sweep shows, and the settings that it recommends.

use std::collections::BTreeSet;

use super::finding::{Opening, finding, format_evidence, format_failure_details, format_failure_headline};
use super::format::{Millis, decapitalize, format_count};
use super::labels::format_point;
use super::trend::format_trend;
use crate::analysis::finding::{Evidence, summarize_run};
use crate::analysis::measure::get_setting;
use crate::analysis::sweep::trend::{NoTrend, Trend, find_trend};
use crate::analysis::sweep::{ReportData, ResultGrid, SweepPoint, is_job_size};
use crate::metrics::{Metric, Unit};
use crate::ranking::FindingText;
use crate::results::{Goal, Objective, RunResult, Sweep};
use crate::units::Count;

#[derive(Debug, Default)]
pub(super) struct SweepFinding {
    pub headline: String,
    /// The best point's value on each axis that a user can choose.
    pub recommended_settings: Vec<(String, String)>,
    /// The findings of a single run that has a diagnosis. They replace `details` and `advice`.
    pub ranked: Vec<FindingText>,
    pub details: Vec<String>,
    pub advice: Vec<String>,
    /// Caveats on the reliability of the metrics.
    pub warnings: Vec<String>,
}

impl SweepFinding {
    /// One `key=value` line per setting, as `--set` and `--conf` accept.
    pub fn format_recommended_settings(&self) -> String {
        self.recommended_settings.iter().map(|(key, value)| format!("{key}={value}\n")).collect()
    }
}

/// The maximum number of axes that get a trend sentence, which keeps the finding short.
const MAX_TREND_COUNT: usize = 4;

pub(super) fn summarize_sweep(sweep: &Sweep) -> SweepFinding {
    let report_data = ReportData::new(std::slice::from_ref(sweep));
    let Some(grid) = report_data.grids.first() else {
        return SweepFinding {
            headline: "No point of this sweep has been run.".to_owned(),
            ..SweepFinding::default()
        };
    };
    let warnings = collect_warnings(sweep, grid);
    if let [point] = &grid.points[..] {
        let (headline, details) = format_run_summary(point.run);
        if let Some(opening) = Opening::new(point.run) {
            return SweepFinding {
                headline: if opening.headline.is_empty() { headline } else { opening.headline },
                ranked: opening.findings,
                warnings: [opening.notes, warnings].concat(),
                ..SweepFinding::default()
            };
        }
        return SweepFinding {
            headline,
            details,
            advice: finding(point.run).advice,
            warnings,
            ..SweepFinding::default()
        };
    }

    let best_point = grid.points.iter().find(|point| point.is_best);
    let failed_points: Vec<_> = grid.points.iter().filter(|point| !point.is_ok()).collect();
    let metric = grid.find_primary_metric().filter(|&metric| !grid.points[0].has_unknown_noise(metric));
    let trends = metric.into_iter().flat_map(|metric| {
        (0..grid.dimensions.len())
            .filter_map(move |dimension| Some(format_trend(grid, dimension, metric)? + "."))
    });
    let mut details: Vec<_> = trends.take(MAX_TREND_COUNT).collect();
    details.extend(format_growth(grid));
    details.extend(format_failures(grid, &failed_points));
    if let Some(variant_dimension) = grid.find_dimension("variant") {
        let differing_variants: BTreeSet<_> = grid
            .points
            .iter()
            .filter(|point| point.has_different_output)
            .map(|point| grid.get_value(point, variant_dimension))
            .collect();
        let names = differing_variants.into_iter().collect::<Vec<_>>().join(", ");
        let first_variant = &grid.dimensions[variant_dimension].values[0];
        details.extend((!names.is_empty()).then(|| {
            format!("Not recommended, because the output differs from that of {first_variant}: {names}.")
        }));
    }
    details.extend(best_point.map(|point| format_best_point(point, grid.applied_goal)));

    let tunable_dimensions =
        grid.dimensions.iter().enumerate().filter(|(_, dimension)| !is_job_size(&dimension.key));
    let recommended_settings = tunable_dimensions.filter_map(|(index, dimension)| {
        Some((dimension.key.clone(), grid.get_value(best_point?, index).to_owned()))
    });
    // Problems that remain at the best point need changes outside this sweep's axes.
    let advice_point = best_point.or(failed_points.first().copied()).or(grid.points.last());
    SweepFinding {
        headline: format_headline(grid, best_point, failed_points.len()),
        recommended_settings: recommended_settings.collect(),
        ranked: Vec::new(),
        details,
        advice: advice_point.map_or(Vec::new(), |point| finding(point.run).advice),
        warnings,
    }
}

/// The first finding of `run` as a headline, and the remaining text as at most one paragraph.
fn format_run_summary(run: &RunResult) -> (String, Vec<String>) {
    let summary = summarize_run(run);
    let mut texts = summary.findings.iter().flat_map(|finding| match finding.evidence {
        Evidence::JobFailure(cause) => vec![
            format_failure_headline(cause, finding.stage),
            format_failure_details(run, cause, finding.stage).trim_start().to_owned(),
        ],
        _ => vec![format_evidence(run, finding)],
    });
    let headline = texts.next().unwrap_or_default();
    let paragraph = Vec::from_iter(texts.filter(|text| !text.is_empty())).join(" ");
    (headline, Vec::from_iter((!paragraph.is_empty()).then_some(paragraph)))
}

fn format_headline(grid: &ResultGrid, best_point: Option<&SweepPoint>, failed_count: usize) -> String {
    let get_spill = |point: &SweepPoint| point.get_median(Metric::DiskSpill);
    let successful_points: Vec<_> = grid.points.iter().filter(|point| point.is_ok()).collect();
    let Some(max_spill) = successful_points.iter().map(|point| get_spill(point)).reduce(f64::max) else {
        return "The job fails at every point.".to_owned();
    };
    let spilled_count = successful_points.iter().filter(|point| point.has_spilled()).count();
    let format_point_count = |count: usize| match grid.points.len() {
        total_count if count == total_count => "every point".to_owned(),
        total_count => format!("{} of {} points", Count(count as u64), Count(total_count as u64)),
    };
    let max_spill = Unit::Bytes.format_compact(max_spill);
    let is_unvalidated = successful_points.iter().any(|point| point.run.has_blind_spots);
    let state = match (spilled_count, failed_count) {
        (0, 0) if is_unvalidated => {
            return "The model predicts no spill at any point, but that is not validated.".to_owned();
        }
        (0, 0) => "Nothing spills at any point".to_owned(),
        (0, _) => format!("The job fails at {}", format_point_count(failed_count)),
        (_, 0) => format!("The job spills at {}, up to {max_spill}", format_point_count(spilled_count)),
        _ => format!(
            "The job fails at {} and spills at {}, up to {max_spill}",
            format_point_count(failed_count),
            Count(spilled_count as u64)
        ),
    };
    match best_point {
        Some(best_point) if best_point.has_spilled() => {
            format!(
                "{state}. With {} it spills {}.",
                best_point.label,
                Unit::Bytes.format_compact(get_spill(best_point))
            )
        }
        Some(best_point) if is_unvalidated => {
            format!(
                "{state}. With {} the model predicts no spill, but that is not validated.",
                best_point.label
            )
        }
        Some(best_point) if spilled_count + failed_count > 0 => {
            format!("{state}. With {} it finishes without spilling.", best_point.label)
        }
        Some(best_point) => format!("{state}. The best is {}.", best_point.label),
        None => format!("{state}."),
    }
}

/// The data size at which spill begins and the disk usage at the largest size, under the best point's settings.
fn format_growth(grid: &ResultGrid) -> Option<String> {
    let (size_dimension, points) = grid.find_growth_slice()?;
    let format_data_size =
        |point: &SweepPoint| grid.dimensions[size_dimension].format_label(point.coordinates[size_dimension]);
    let threshold_text = match points.iter().position(|point| !point.is_ok() || point.has_spilled()) {
        Some(first_index @ 1..) if points[first_index].is_ok() => format!(
            "Spill begins between {} and {}. ",
            format_data_size(points[first_index - 1]),
            grid.get_value(points[first_index], size_dimension)
        ),
        _ => String::new(),
    };
    let largest_point = points.iter().rfind(|point| point.is_ok())?;
    if let Some(cluster) = largest_point.run.cluster.filter(|cluster| cluster.disk_bytes_per_executor > 0) {
        let disk_size = Unit::Bytes.format_compact(cluster.disk_bytes_per_executor as f64);
        return Some(format!(
            "{threshold_text}With {}, an executor needs {disk_size} of disk.",
            largest_point.label
        ));
    }
    let executor_count = get_setting(largest_point.run, "spark.executor.instances").unwrap_or(1u32).max(1);
    let disk_size = (largest_point.get_median(Metric::DiskSpill)
        + largest_point.get_median(Metric::ShuffleWrite))
        / f64::from(executor_count);
    let disk_size = Unit::Bytes.format_compact(disk_size);
    Some(format!(
        "{threshold_text}With {}, an executor writes about {disk_size} of shuffle and spill files to its disk.",
        largest_point.label
    ))
}

fn format_failures(grid: &ResultGrid, failed_points: &[&SweepPoint]) -> Option<String> {
    let first_failure = failed_points.first()?;
    let is_shared = |&dimension: &usize| {
        failed_points.iter().all(|point| point.coordinates[dimension] == first_failure.coordinates[dimension])
    };
    let shared_labels = (0..grid.dimensions.len())
        .filter(is_shared)
        .map(|dimension| grid.dimensions[dimension].format_label(first_failure.coordinates[dimension]));
    let pattern = match shared_labels.collect::<Vec<_>>() {
        shared_labels if shared_labels.is_empty() || failed_points.len() == 1 => String::new(),
        shared_labels => format!("Every point that fails has {}. ", shared_labels.join(" and ")),
    };
    Some(format!(
        "{pattern}With {}, {}",
        first_failure.label,
        decapitalize(&finding(first_failure.run).summary)
    ))
}

fn format_best_point(best_point: &SweepPoint, goal: Option<Goal>) -> String {
    let spill_text = match best_point.get_median(Metric::DiskSpill) {
        0.0 if best_point.run.has_blind_spots => "no predicted spill".to_owned(),
        0.0 => "no disk spill".to_owned(),
        _ => format!("{} of disk spill", format_point(best_point, Metric::DiskSpill)),
    };
    let time_text = match best_point.get_median(Metric::RunTime) {
        0.0 => String::new(),
        _ => format!(" and a run time of {}", format_point(best_point, Metric::RunTime)),
    };
    let recomputation_text = match best_point.get_median(Metric::RecomputedBlocks) as u64 {
        0 => String::new(),
        block_count => format!(" It recomputes {}.", format_count(block_count, "cached block")),
    };
    let Some(goal) = goal else {
        return format!(
            "Without comparable costs, the best point is the one that spills least. It has {spill_text}{time_text}.{recomputation_text}"
        );
    };
    let criterion = match goal.objective {
        Objective::Cost => "cheapest",
        Objective::Time => "fastest",
        Objective::NoSpill => "cheapest of those that spill least",
    };
    let deadline_text = match goal.deadline_ms {
        Some(deadline_ms) if best_point.get_median(Metric::ApplicationTime) > deadline_ms as f64 => {
            format!(" It misses the deadline of {}, which takes precedence.", Millis(deadline_ms))
        }
        Some(deadline_ms) => format!(" It meets the deadline of {}.", Millis(deadline_ms)),
        None => String::new(),
    };
    format!(
        "By the objective {}, the best point is the {criterion}, within 5%. It costs {}, with {spill_text}{time_text}.\
         {recomputation_text}{deadline_text}",
        goal.objective,
        format_point(best_point, Metric::Cost)
    )
}

fn collect_warnings(sweep: &Sweep, grid: &ResultGrid) -> Vec<String> {
    let mut warnings = Vec::new();
    if grid.points.len() < sweep.points.len() {
        let missing_text = format_count((sweep.points.len() - grid.points.len()) as u64, "point");
        warnings
            .push(format!("The sweep stopped early and lacks {missing_text}. Run it again to finish it."));
    }
    let noisy_dimensions = (0..grid.dimensions.len()).filter(|&dimension| {
        matches!(find_trend(grid, dimension, Metric::RunTime), Some(Trend::Absent(NoTrend::Noise)))
    });
    let noisy_dimensions: Vec<_> =
        noisy_dimensions.map(|dimension| grid.dimensions[dimension].get_short_key()).collect();
    if !noisy_dimensions.is_empty() {
        warnings.push(format!(
            "The noise is larger than the difference: repeats of one point differ in time by more than {} \
              changes it. Use an idle machine or a larger job.",
            noisy_dimensions.join(" or "),
        ));
    }
    if grid.points.len() > 1 && grid.points.iter().any(|point| point.has_unknown_noise(Metric::RunTime)) {
        warnings.push("Too few runs per point to compare measured times. Use `--repeat 5`.".to_owned());
    }
    // A note that every point has applies to the sweep, such as files that stayed in the page cache.
    let is_shared = |note: &&String| grid.points.iter().all(|point| point.run.notes.contains(note));
    warnings.extend(grid.points[0].run.notes.iter().filter(is_shared).cloned());
    warnings
}
