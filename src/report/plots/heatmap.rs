//! A heatmap of one metric over two axes, with one panel per combination of the other axes.

use super::{
    MAX_PANEL_COUNT, build_grid_csv, create_tooltip, format_grid_subtitle, format_sampling_note, slugify,
};
use crate::analysis::sweep::{Dimension, ReportData, ResultGrid, SweepPoint, sample_evenly};
use crate::metrics::{Metric, Outcome};
use crate::report::chart::{Chart, ChartAxis, Color, LegendSymbol, Mark, Panel, Unit, get_heatmap_color};
use crate::report::format::decapitalize;
use crate::report::labels::format_outcome;
use crate::report::trend::format_heatmap_trend;
use crate::units::Count;

/// The maximum row or column count. More cells would be too small to hover over.
const MAX_CATEGORY_COUNT: usize = 50;

pub(super) fn build_chart(
    report_data: &ReportData,
    grid: &ResultGrid,
    heatmap_axes: [usize; 2],
    metric: Metric,
) -> Chart {
    let [row_axis, column_axis] = heatmap_axes.map(|dimension| &grid.dimensions[dimension]);
    let max_value = grid.points.iter().map(|point| point.get_median(metric)).fold(0.0, f64::max);
    // Times are never near zero, so a scale from 0 would give them all one colour. Starting at no more than
    // half the maximum keeps small differences light.
    let medians = grid.points.iter().filter_map(|point| point.get_metric(metric)).map(|stats| stats.median);
    let min_value = if metric.is_time() { medians.fold(max_value / 2.0, f64::min) } else { 0.0 };
    let [shown_rows, shown_columns] = heatmap_axes.map(|dimension| {
        let is_best = |&index: &usize| {
            grid.points.iter().any(|point| point.is_best && point.coordinates[dimension] == index)
        };
        sample_evenly((0..grid.dimensions[dimension].values.len()).collect(), MAX_CATEGORY_COUNT, is_best)
    });
    let labels = |dimension: &Dimension, shown_indices: &[usize]| {
        shown_indices.iter().map(|&index| dimension.values[index].clone()).collect::<Vec<_>>()
    };
    let slices = grid.group_into_slices(&heatmap_axes);
    let slice_count = slices.len();
    let slices = sample_evenly(slices, MAX_PANEL_COUNT, |points| points.iter().any(|point| point.is_best));
    let (row_height, max_height) = if slices.len() > 2 { (24.0, 260.0) } else { (46.0, 620.0) };

    let panels = slices.iter().map(|points| {
        let find_offset =
            |shown_indices: &[usize], index: &usize| Some(shown_indices.binary_search(index).ok()? as f64);
        let position = |point: &SweepPoint| {
            Some((
                find_offset(&shown_columns, &point.coordinates[heatmap_axes[1]])?,
                find_offset(&shown_rows, &point.coordinates[heatmap_axes[0]])?,
            ))
        };
        // The page's arrow keys visit the cells in this order.
        let mut points_by_row = points.clone();
        points_by_row.sort_by_key(|point| heatmap_axes.map(|dimension| point.coordinates[dimension]));
        let cells = points_by_row.iter().filter_map(|point| {
            let position = position(point)?;
            let (color, labels) = get_cell_style(point, metric, (min_value, max_value));
            Some(Mark::Cell { position, color, labels, tooltip: create_tooltip(point, metric) })
        });
        let best_positions = points.iter().filter(|point| point.is_best).filter_map(|point| position(point));
        Panel {
            title: grid.format_slice_label(points[0], &heatmap_axes),
            x: ChartAxis::from_categories(&column_axis.key, labels(column_axis, &shown_columns)),
            y: ChartAxis::from_categories(&row_axis.key, labels(row_axis, &shown_rows)).into_reversed(),
            height: (shown_rows.len() as f64 * row_height).min(max_height),
            marks: cells
                .chain(best_positions.map(|(x, y)| Mark::Outline { start: (x, y), end: (x + 1.0, y + 1.0) }))
                .collect(),
        }
    });

    let mut legend = Vec::new();
    if max_value > 0.0 {
        legend.push((LegendSymbol::None, format!("{}:", metric.label())));
        legend.push((
            LegendSymbol::ColorBar(metric.unit().format_compact(min_value)),
            metric.unit().format_compact(max_value),
        ));
    }
    let failed_count = grid.points.iter().filter(|point| !point.is_ok()).count();
    if failed_count > 0 {
        legend.push((LegendSymbol::Fill(Color::FOREGROUND), "the job fails".to_owned()));
    }
    if grid.points.iter().any(|point| point.is_best) {
        legend.push((LegendSymbol::Outline, "recommended".to_owned()));
    }
    let title = if max_value == 0.0 && failed_count < grid.points.len() {
        format!(
            "The job fails at {failed_count} of {} points, and spills at none of the others",
            grid.points.len()
        )
    } else if failed_count > 0 && failed_count < grid.points.len() {
        let trend = format_heatmap_trend(grid, heatmap_axes, metric);
        format!(
            "The job fails at {} of {} points. Among the rest, {}",
            Count(failed_count as u64),
            Count(grid.points.len() as u64),
            decapitalize(&trend)
        )
    } else {
        format_heatmap_trend(grid, heatmap_axes, metric)
    };
    let repeats_note =
        if grid.points[0].repeats.len() > 1 { "Cells are medians over the repeats." } else { "" };
    Chart {
        stem: format!("{}-heatmap", slugify(metric.id())),
        title,
        subtitle: format_grid_subtitle(
            report_data,
            grid,
            metric,
            &[
                repeats_note,
                &format_sampling_note(shown_rows.len(), row_axis.values.len(), "rows"),
                &format_sampling_note(shown_columns.len(), column_axis.values.len(), "columns"),
                &format_sampling_note(slices.len(), slice_count, "panels"),
            ],
        ),
        legend,
        panels: panels.collect(),
        min_panel_width: (50.0 + 32.0 * column_axis.values.len() as f64)
            .max(if row_axis.has_named_values() { 370.0 } else { 240.0 }),
        csv_rows: build_grid_csv(grid, metric),
        ..Chart::from_points(report_data, &grid.points, metric.is_time())
    }
}

fn get_cell_style(
    point: &SweepPoint,
    metric: Metric,
    (min_value, max_value): (f64, f64),
) -> (Color, [String; 3]) {
    let Some(stats) = point.get_metric(metric) else {
        if point.is_ok() {
            return (Color::WHITE, ["not recorded", "n/a", ""].map(str::to_owned));
        }
        let short_label =
            if matches!(point.run.outcome, Outcome::Failed | Outcome::RowTooLarge) { "fail" } else { "OOM" };
        return (Color::FOREGROUND, [format_outcome(point.run.outcome), short_label, "×"].map(str::to_owned));
    };
    let long_label = metric.unit().format_compact(stats.median);
    let short_label = match metric.unit() {
        Unit::Bytes => long_label.replace(' ', "").replace("iB", ""),
        Unit::Milliseconds | Unit::Count | Unit::Cost => long_label.replace(' ', ""),
    };
    // Zero has a separate hue, to distinguish no spill from a small spill.
    let color = if stats.median == 0.0 {
        Color(0xe9, 0xf2, 0xf9)
    } else {
        get_heatmap_color((stats.median - min_value) / (max_value - min_value))
    };
    (color, [long_label, short_label.clone(), short_label])
}
