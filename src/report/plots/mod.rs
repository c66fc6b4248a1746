//! Selects and builds the charts of a report.

mod bars;
mod context;
mod heatmap;
mod lines;
mod partitions;
mod percentiles;
mod pool;
mod standalone;
mod timeline;

pub(super) use context::join_caveats;
pub use standalone::{LinePlot, ParityPlot, ParityPoint};

use super::ReportOptions;
use super::chart::{Chart, Tooltip};
use super::format::capitalize;
use super::labels::{format_outcome, format_point, format_provenance};
use crate::analysis::sweep::{ReportData, ResultGrid, SweepPoint, is_relevant, sample_evenly};
use crate::metrics::Metric;

/// The metrics that get a heatmap and line charts, unless they are 0 at every point.
const PLOTTED_METRICS: [Metric; 7] = [
    Metric::DiskSpill,
    Metric::SpillCount,
    Metric::EvictedCache,
    Metric::RecomputedBlocks,
    Metric::ClusterTime,
    Metric::RunTime,
    Metric::Cost,
];

/// Above this count, panels are sampled. The CSV contains every point.
const MAX_PANEL_COUNT: usize = 12;
/// The maximum number of points that get per-task plots.
pub(super) const MAX_DETAILED_POINT_COUNT: usize = 8;

/// The file stems of the charts that are not named after a metric.
pub(super) const FIXED_STEMS: [&str; 7] = [
    "sources",
    "side-by-side",
    "pool-over-time",
    "task-timeline",
    "partition-sizes",
    "latency-percentiles",
    "size-percentiles",
];

/// Whether [`build_charts`] can return a chart with this file stem.
pub(super) fn is_plot_stem(stem: &str) -> bool {
    let stem = stem
        .split_once('-')
        .filter(|(number, _)| number.parse::<usize>().is_ok())
        .map_or(stem, |(_, rest)| rest);
    let mut suffixes = PLOTTED_METRICS.iter().filter_map(|metric| stem.strip_prefix(&slugify(metric.id())));
    FIXED_STEMS.contains(&stem) || suffixes.any(|suffix| suffix == "-heatmap" || suffix.starts_with("-by-"))
}

pub(super) fn build_charts(report_data: &ReportData, options: &ReportOptions) -> Vec<Chart> {
    let mut charts = Vec::new();
    if report_data.grids.len() > 1 {
        let rows = report_data
            .select_representatives()
            .into_iter()
            .map(|point| (point.label.clone(), point))
            .collect();
        charts.extend(bars::build_chart(report_data, "sources", rows, "A sweep is shown at its best point."));
    }
    for (index, grid) in report_data.grids.iter().enumerate().filter(|(_, grid)| grid.points.len() > 1) {
        let mut grid_charts = build_grid_charts(report_data, grid, options);
        if report_data.grids.len() > 1 {
            grid_charts.iter_mut().for_each(|chart| chart.stem = format!("{}-{}", index + 1, chart.stem));
        }
        charts.extend(grid_charts);
    }
    let detailed_points = select_detailed_points(report_data, options);
    charts.extend(pool::build_chart(report_data, &detailed_points));
    charts.extend(timeline::build_chart(report_data, &detailed_points));
    charts.extend(partitions::build_chart(report_data, &detailed_points));
    charts.extend(
        [true, false]
            .into_iter()
            .filter_map(|is_time| percentiles::build_chart(report_data, &detailed_points, is_time)),
    );
    charts.iter_mut().for_each(|chart| chart.title_override.clone_from(&options.title));
    charts
}

fn build_grid_charts(report_data: &ReportData, grid: &ResultGrid, options: &ReportOptions) -> Vec<Chart> {
    let mut metrics: Vec<_> =
        PLOTTED_METRICS.into_iter().filter(|&metric| is_relevant(metric, &grid.points)).collect();
    if grid.points.iter().any(|point| !point.is_ok()) && metrics.first().is_none_or(|metric| metric.is_time())
    {
        // The failed points are the main finding, so the first plot must show them.
        metrics.insert(0, Metric::DiskSpill);
    }
    let requested_axes = options
        .axes
        .as_ref()
        .and_then(|[rows, columns]| Some([grid.find_dimension(rows)?, grid.find_dimension(columns)?]));
    let heatmap_axes = requested_axes.or(grid.choose_heatmap_axes());

    let mut charts = Vec::new();
    if let Some(heatmap_axes) = heatmap_axes {
        charts.extend(
            metrics.iter().map(|&metric| heatmap::build_chart(report_data, grid, heatmap_axes, metric)),
        );
    }
    if let [single_dimension] = &grid.dimensions[..]
        && single_dimension.numeric_values.is_none()
    {
        let rows = grid.points.iter().map(|point| (grid.get_value(point, 0).to_owned(), point)).collect();
        charts.extend(bars::build_chart(report_data, "side-by-side", rows, ""));
    } else if let Some((variant_dimension, points)) = grid.find_variant_slice() {
        let note = format!("With {}.", grid.format_slice_label(points[0], &[variant_dimension]));
        let rows = points
            .into_iter()
            .map(|point| (grid.get_value(point, variant_dimension).to_owned(), point))
            .collect();
        charts.extend(bars::build_chart(report_data, "side-by-side", rows, &note));
    }
    let pairs = match heatmap_axes {
        Some([rows, columns]) => vec![(columns, Some(rows)), (rows, Some(columns))],
        None => grid.dimensions.first().map(|_| (0, None)).into_iter().collect(),
    };
    for (x_dimension, series) in
        pairs.into_iter().filter(|(x_dimension, _)| grid.dimensions[*x_dimension].numeric_values.is_some())
    {
        // Draw overlaid sweeps as series of one panel, so that their differences are visible.
        let series = if grid.dimensions[0].is_source { Some(0) } else { series };
        charts.extend(
            metrics.iter().map(|&metric| lines::build_chart(report_data, grid, x_dimension, series, metric)),
        );
    }
    charts
}

/// The points for per-task plots: `options.points`, all points if there are few, or each sweep's extremes.
fn select_detailed_points<'s>(
    report_data: &'s ReportData,
    options: &ReportOptions,
) -> Vec<&'s SweepPoint<'s>> {
    if !options.points.is_empty() {
        return report_data.iter_points().filter(|point| options.points.contains(&point.number)).collect();
    }
    let has_only_names = report_data
        .grids
        .iter()
        .flat_map(|grid| &grid.dimensions)
        .all(|dimension| dimension.numeric_values.is_none());
    if report_data.iter_points().count() <= if has_only_names { MAX_DETAILED_POINT_COUNT } else { 4 } {
        return report_data.iter_points().collect();
    }
    if let [grid] = &report_data.grids[..]
        && let Some((_, points)) = grid.find_variant_slice()
    {
        return sample_evenly(points, MAX_DETAILED_POINT_COUNT, |point| point.is_best);
    }
    let mut detailed_points = Vec::new();
    for representative in report_data.select_representatives() {
        let iter_sweep_points =
            || report_data.iter_points().filter(|point| point.sweep_index == representative.sweep_index);
        let find_max_point = |metrics: [Metric; 2]| {
            let get_medians = |point: &SweepPoint| metrics.map(|metric| point.get_median(metric) as u64);
            iter_sweep_points()
                .filter(|point| get_medians(point)[0] > 0)
                .min_by_key(|point| std::cmp::Reverse(get_medians(point)))
        };
        detailed_points.extend(iter_sweep_points().find(|point| !point.is_ok()));
        detailed_points.extend(
            find_max_point([Metric::SpillCount, Metric::DiskSpill])
                .or(find_max_point([Metric::DiskSpill, Metric::RunTime])),
        );
        detailed_points.extend(find_max_point([Metric::EvictedCache, Metric::DiskSpill]));
        detailed_points.push(representative);
    }
    detailed_points.sort_by_key(|point| point.number);
    detailed_points.dedup_by_key(|point| point.number);
    detailed_points.truncate(MAX_DETAILED_POINT_COUNT);
    detailed_points
}

/// The maximum of `metric` over all repeats of the successful `points`.
fn find_max_value<'c>(points: impl IntoIterator<Item = &'c SweepPoint<'c>>, metric: Metric) -> f64 {
    points.into_iter().filter_map(|point| point.get_metric(metric)).map(|stats| stats.max).fold(0.0, f64::max)
}

fn format_subtitle<'c>(
    report_data: &ReportData,
    points: impl IntoIterator<Item = &'c SweepPoint<'c>>,
    shows_time: bool,
    notes: &[&str],
) -> String {
    join_subtitle(report_data, notes, &format_provenance(points, shows_time))
}

fn format_grid_subtitle(
    report_data: &ReportData,
    grid: &ResultGrid,
    metric: Metric,
    notes: &[&str],
) -> String {
    match metric {
        Metric::ClusterTime => join_subtitle(
            report_data,
            notes,
            "Modelled from the work that each task does, with a core for every slot; not Spark's time.",
        ),
        _ => format_subtitle(report_data, &grid.points, metric.is_time(), notes),
    }
}

fn join_subtitle(report_data: &ReportData, notes: &[&str], provenance: &str) -> String {
    let sentences = notes.iter().copied().filter(|note| !note.is_empty()).chain([provenance]);
    format!("{}. {}", truncate_title(report_data), sentences.collect::<Vec<_>>().join(" "))
}

/// Truncates the title to 60 characters, so that the subtitle still fits the source of the metrics.
fn truncate_title(report_data: &ReportData) -> String {
    let title = report_data.format_title();
    title.char_indices().nth(60).map_or(title.clone(), |(end, _)| format!("{} […]", &title[..end]))
}

fn format_sampling_note(shown_count: usize, total_count: usize, plural_noun: &str) -> String {
    if shown_count < total_count {
        format!("{shown_count} of {total_count} {plural_noun} are drawn; the CSV has all.")
    } else {
        String::new()
    }
}

fn create_tooltip(point: &SweepPoint, metric: Metric) -> Option<Tooltip> {
    Some(Tooltip {
        text: format!("{}: {}", point.label, format_point(point, metric)),
        point_number: Some(point.number),
    })
}

/// The title of a panel that shows one run. Empty if the report has one point.
fn format_run_title(report_data: &ReportData, point: &SweepPoint) -> String {
    match point {
        _ if report_data.iter_points().nth(1).is_none() => String::new(),
        _ if point.is_best => format!("{} (best)", point.label),
        _ if !point.is_ok() => format!("{} ({})", point.label, format_outcome(point.run.outcome)),
        _ => point.label.clone(),
    }
}

/// Capitalizes `text`, and appends the label of `point` if the report has several points.
fn format_point_title(report_data: &ReportData, point: &SweepPoint, text: &str) -> String {
    let context =
        report_data.iter_points().nth(1).map_or(String::new(), |_| format!(" (with {})", point.label));
    capitalize(text) + &context
}

/// The outcome of `point` and the median, minimum and maximum of each of `metrics`, as CSV cells.
fn format_metric_cells(point: &SweepPoint, metrics: &[Metric]) -> Vec<String> {
    let values = metrics.iter().flat_map(|&metric| match point.get_metric(metric) {
        Some(stats) => [stats.median, stats.min, stats.max].map(|value| value.to_string()),
        None => Default::default(),
    });
    [format_outcome(point.run.outcome).to_owned()].into_iter().chain(values).collect()
}

fn format_metric_header(metrics: &[Metric]) -> Vec<String> {
    let format_column = |metric: &Metric| metric.id().to_owned() + metric.unit().suffix();
    let column_names =
        metrics.iter().flat_map(|metric| ["", "_low", "_high"].map(|end| format_column(metric) + end));
    ["outcome".to_owned()].into_iter().chain(column_names).collect()
}

fn build_grid_csv(grid: &ResultGrid, metric: Metric) -> Vec<Vec<String>> {
    let header =
        grid.dimensions.iter().map(|dimension| dimension.key.clone()).chain(format_metric_header(&[metric]));
    let rows = grid.points.iter().map(|point| {
        let values = (0..grid.dimensions.len()).map(|dimension| grid.get_value(point, dimension).to_owned());
        values.chain(format_metric_cells(point, &[metric])).collect()
    });
    std::iter::once(header.collect()).chain(rows).collect()
}

fn create_csv_header<const N: usize>(names: [&str; N]) -> Vec<Vec<String>> {
    vec![names.map(str::to_owned).to_vec()]
}

/// Converts `text` to a lowercase, hyphenated file name component of at most 80 characters.
fn slugify(text: &str) -> String {
    let words =
        text.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(80).collect()
}
