//! A bar chart that compares variants, runs or engines.

use super::{
    create_tooltip, find_max_value, format_metric_cells, format_metric_header, format_sampling_note,
    format_subtitle,
};
use crate::analysis::sweep::{ReportData, SweepPoint, is_relevant, sample_evenly};
use crate::metrics::Metric;
use crate::report::chart::{AnnotationPlacement, Chart, ChartAxis, Color, LegendSymbol, Mark, Panel};
use crate::report::format::capitalize;
use crate::report::labels::format_point;
use crate::report::trend::format_difference;

const MAX_BAR_COUNT: usize = 24;

const COMPARED_METRICS: [Metric; 8] = [
    Metric::DiskSpill,
    Metric::ClusterTime,
    Metric::RunTime,
    Metric::Cost,
    Metric::SlowestTask,
    Metric::PeakExecutionMemory,
    Metric::ShuffleWrite,
    Metric::RecomputedBlocks,
];

pub(super) fn build_chart(
    report_data: &ReportData,
    stem: &str,
    rows: Vec<(String, &SweepPoint)>,
    note: &str,
) -> Option<Chart> {
    let points: Vec<_> = rows.iter().map(|(_, point)| *point).collect();
    let mut metrics: Vec<_> =
        COMPARED_METRICS.into_iter().filter(|&metric| is_relevant(metric, points.iter().copied())).collect();
    metrics.truncate(4);
    metrics.first()?;
    let shown_rows = sample_evenly(rows.iter().collect(), MAX_BAR_COUNT, |(_, point)| point.is_best);
    let has_long_names = shown_rows.iter().any(|(name, _)| name.len() > 34);

    let panels = metrics.iter().map(|&metric| {
        let mut marks = Vec::new();
        for (row, (_, point)) in shown_rows.iter().enumerate() {
            let center_y = row as f64 + 0.5;
            let Some(stats) = point.get_metric(metric) else {
                marks.push(Mark::Annotation {
                    position: (0.0, center_y),
                    placement: AnnotationPlacement::Right,
                    text: format!("× {}", format_point(point, metric)),
                });
                continue;
            };
            let color = match (point.is_best, point.has_different_output) {
                (true, _) => Color::BLUE,
                (_, true) => Color::GREY,
                _ => Color::SKY_BLUE,
            };
            marks.push(Mark::Rectangle {
                start: (0.0, center_y - 0.33),
                end: (stats.median, center_y + 0.33),
                color,
                tooltip: create_tooltip(point, metric),
            });
            if stats.get_range() > 0.0 {
                marks.push(Mark::new_line(
                    vec![(stats.min, center_y), (stats.max, center_y)],
                    Color::FOREGROUND,
                    1.25,
                ));
            }
            marks.push(Mark::Annotation {
                position: (stats.max, center_y),
                placement: AnnotationPlacement::Right,
                text: metric.unit().format_compact(stats.median),
            });
        }
        // Every bar has a value label, so the axis needs no ticks. On a phone a character takes 3.7% of the axis.
        let label_lengths =
            points.iter().map(|point| metric.unit().format_compact(point.get_median(metric)).len());
        let bar_fraction = 1.0 - 0.037 * (label_lengths.max().unwrap_or(0).min(16) + 1) as f64;
        let x = ChartAxis::new(
            "",
            (0.0, find_max_value(points.iter().copied(), metric) / bar_fraction),
            Vec::new(),
        );
        let y =
            ChartAxis::from_categories("", shown_rows.iter().map(|(name, _)| name.clone())).into_reversed();
        let height = shown_rows.len() as f64
            * if shown_rows.iter().any(|(name, _)| name.len() > 18) { 32.0 } else { 26.0 };
        Panel { title: metric.label().to_owned(), x, y, height, marks }
    });

    let get_name = |point: &SweepPoint| {
        rows.iter().find(|row| row.1.number == point.number).map_or(String::new(), |row| row.0.clone())
    };
    let failed_points: Vec<_> = points.iter().filter(|point| !point.is_ok()).collect();
    let difference = metrics.iter().find_map(|&metric| format_difference(&points, metric, get_name));
    let failure_text = match &failed_points[..] {
        [] => None,
        [single] => Some(format!("the job fails with {}", get_name(single))),
        [first, second] => {
            Some(format!("the job fails with {} and with {}", get_name(first), get_name(second)))
        }
        _ => Some(format!("the job fails in {} of the {} cases", failed_points.len(), points.len())),
    };
    let title = match (difference, failure_text) {
        (Some(difference), Some(failure_text)) => format!("{difference}; {failure_text}"),
        (Some(difference), None) => difference,
        (None, Some(failure_text)) => capitalize(&failure_text),
        (None, None) => "No difference above 5% can be distinguished from noise".to_owned(),
    };
    let has_range = points.iter().any(|point| point.repeats.len() > 1);
    let notes = [
        note,
        if has_range { "Medians, with lines from the minimum to the maximum repeat." } else { "" },
        &format_sampling_note(shown_rows.len(), rows.len(), "rows"),
    ];
    let csv_rows =
        rows.iter().map(|(name, point)| [vec![name.clone()], format_metric_cells(point, &metrics)].concat());
    let best_entry = points
        .iter()
        .any(|point| point.is_best)
        .then(|| (LegendSymbol::Fill(Color::BLUE), "recommended".to_owned()));
    let different_output_entry = points
        .iter()
        .any(|point| point.has_different_output)
        .then(|| (LegendSymbol::Fill(Color::GREY), "different output".to_owned()));
    let shows_time = metrics.iter().any(|metric| metric.is_time());
    Some(Chart {
        stem: stem.to_owned(),
        title,
        subtitle: format_subtitle(report_data, points.iter().copied(), shows_time, &notes),
        legend: best_entry.into_iter().chain(different_output_entry).collect(),
        panels: panels.collect(),
        min_panel_width: if has_long_names { 0.0 } else { 340.0 },
        csv_rows: std::iter::once([vec!["name".to_owned()], format_metric_header(&metrics)].concat())
            .chain(csv_rows)
            .collect(),
        ..Chart::from_points(report_data, points.iter().copied(), shows_time)
    })
}
