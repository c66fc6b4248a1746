//! A line chart of one metric along one axis, with a series per value of a second axis and panels for the rest.

use std::collections::BTreeSet;

use super::{
    MAX_PANEL_COUNT, build_grid_csv, create_tooltip, find_max_value, format_grid_subtitle,
    format_sampling_note, slugify,
};
use crate::analysis::sweep::{ReportData, ResultGrid, SweepPoint, sample_evenly};
use crate::metrics::Metric;
use crate::report::chart::{
    Chart, ChartAxis, Color, LegendSymbol, MAX_SERIES_COUNT, Mark, MarkerShape, Panel, get_series_style,
    get_series_symbol,
};
use crate::report::trend::format_trend;

/// Above this marker count, a chart draws only lines.
const MAX_MARKER_COUNT: usize = 240;

pub(super) fn build_chart(
    report_data: &ReportData,
    grid: &ResultGrid,
    x_dimension: usize,
    series: Option<usize>,
    metric: Metric,
) -> Chart {
    let dimension = &grid.dimensions[x_dimension];
    let x_values = dimension.numeric_values.as_deref().unwrap_or_default();
    let free_dimensions: Vec<_> = [x_dimension].into_iter().chain(series).collect();
    let get_series = |point: &SweepPoint| series.map_or(0, |series| point.coordinates[series]);
    let all_series: BTreeSet<_> = grid.points.iter().map(get_series).collect();
    let best_series = grid.points.iter().find(|point| point.is_best).map(get_series);
    // Sample fewer series than there are styles, because many lines overlap.
    let max_series_count = if all_series.len() > MAX_SERIES_COUNT { 5 } else { MAX_SERIES_COUNT };
    let shown_series = sample_evenly(all_series.iter().copied().collect(), max_series_count, |&index| {
        Some(index) == best_series
    });
    let slices = grid.group_into_slices(&free_dimensions);
    let slice_count = slices.len();
    let slices = sample_evenly(slices, MAX_PANEL_COUNT, |slice| slice.iter().any(|point| point.is_best));

    let has_failures = grid.points.iter().any(|point| !point.is_ok());
    let height = if slices.len() > 2 { 150.0 } else { 280.0 };
    // Failed points are drawn above the lines, in one row per series.
    let padding_fraction =
        0.06 + if has_failures { (9.0 * shown_series.len() as f64 + 4.0) / height } else { 0.0 };
    let max_value = find_max_value(&grid.points, metric);
    let mut y = ChartAxis::from_zero(metric.label(), metric.unit(), max_value, padding_fraction);
    y.ticks.retain(|tick| tick.0 <= max_value * 1.06);
    let x = ChartAxis::from_ticks(
        &dimension.key,
        x_values.iter().copied().zip(dimension.values.clone()).collect(),
    );
    let has_markers = x_values.len() * shown_series.len() * slices.len() <= MAX_MARKER_COUNT;
    // Series are often equal, so offset each by a few pixels to keep it visible.
    let series_offset = if slices.len() > 2 { 2.0 } else { (20.0 / shown_series.len() as f64).min(6.0) };

    let panels = slices.iter().map(|slice| {
        let (mut marks, mut markers) = (Vec::new(), Vec::new());
        for (index, &value) in shown_series.iter().enumerate() {
            let (color, shape) = get_series_style(index);
            let get_position = |point: &SweepPoint, y: f64| (x_values[point.coordinates[x_dimension]], y);
            let line: Vec<_> = slice.iter().filter(|point| get_series(point) == value).collect();
            let offset = if has_markers {
                series_offset * (index as f64 - (shown_series.len() - 1) as f64 / 2.0)
            } else {
                0.0
            };
            for segment in
                line.split(|point| point.get_metric(metric).is_none()).filter(|segment| segment.len() > 1)
            {
                let positions =
                    segment.iter().map(|point| get_position(point, point.get_median(metric))).collect();
                marks.push(Mark::Line { points: positions, offset, color, stroke_width: 2.0 });
            }
            for point in line {
                let tooltip = create_tooltip(point, metric);
                let Some(stats) = point.get_metric(metric) else {
                    let position = get_position(point, y.range.1);
                    let offset = (offset, 9.0 * index as f64 + 2.0);
                    let failure =
                        Mark::Marker { position, offset, shape: MarkerShape::Cross, color, tooltip };
                    markers.extend((!point.is_ok()).then_some(failure));
                    continue;
                };
                if stats.get_range() > 0.0 {
                    marks.push(Mark::Line {
                        points: vec![get_position(point, stats.min), get_position(point, stats.max)],
                        offset,
                        color,
                        stroke_width: 1.25,
                    });
                }
                let position = get_position(point, stats.median);
                markers.push(if has_markers {
                    Mark::Marker { position, offset: (offset, 0.0), shape, color, tooltip }
                } else {
                    Mark::TooltipTarget { start: position, end: position, tooltip }
                });
            }
        }
        marks.extend(markers);
        Panel {
            title: grid.format_slice_label(slice[0], &free_dimensions),
            x: x.clone(),
            y: y.clone(),
            height,
            marks,
        }
    });

    let mut legend = Vec::new();
    if let Some(series) = series.map(|series| &grid.dimensions[series]) {
        legend.extend((!series.has_named_values()).then(|| (LegendSymbol::None, format!("{}:", series.key))));
        legend.extend(
            shown_series
                .iter()
                .enumerate()
                .map(|(index, &value)| (get_series_symbol(index), series.values[value].clone())),
        );
    }
    if has_failures {
        legend
            .push((LegendSymbol::Marker(Color::FOREGROUND, MarkerShape::Cross), "the job fails".to_owned()));
    }
    let has_range =
        grid.points.iter().filter_map(|point| point.get_metric(metric)).any(|stats| stats.get_range() > 0.0);
    let notes = [
        if has_range { "Medians, with bars from the minimum to the maximum repeat." } else { "" },
        &format_sampling_note(shown_series.len(), all_series.len(), "lines"),
        &format_sampling_note(slices.len(), slice_count, "panels"),
    ];
    Chart {
        stem: format!("{}-by-{}", slugify(metric.id()), slugify(&dimension.key)),
        title: format_trend(grid, x_dimension, metric)
            .unwrap_or(format!("Too few points finish to show a trend along {}", dimension.get_short_key())),
        subtitle: format_grid_subtitle(report_data, grid, metric, &notes),
        legend,
        panels: panels.collect(),
        min_panel_width: 240.0,
        csv_rows: build_grid_csv(grid, metric),
        ..Chart::from_points(report_data, &grid.points, metric.is_time())
    }
}
