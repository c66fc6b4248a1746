//! Histograms as percentile curves, on an axis that expands the upper percentiles.

use super::{create_csv_header, format_point_title, format_run_title, format_subtitle};
use crate::analysis::sweep::{ReportData, SweepPoint};
use crate::metrics::EngineKind;
use crate::report::chart::{
    Chart, ChartAxis, Mark, Panel, Tooltip, Unit, get_series_style, get_series_symbol,
};
use crate::report::run_detail::HISTOGRAM_DEFINITIONS;
use crate::results::Histograms;

/// The ticks are equally spaced, so p99 to the maximum is as wide as p0 to p50.
const TICKS: [(f64, &str); 5] = [(0.0, "min"), (0.5, "p50"), (0.9, "p90"), (0.99, "p99"), (1.0, "max")];
const STEPS_BETWEEN_TICKS: usize = 10;

pub(super) fn build_chart(report_data: &ReportData, points: &[&SweepPoint], is_time: bool) -> Option<Chart> {
    let merged_histograms = points.iter().map(|&point| {
        let mut histograms = Histograms::default();
        point.repeats.iter().for_each(|(run, _)| histograms.merge(&run.histograms));
        (point, histograms)
    });
    let distributions =
        || HISTOGRAM_DEFINITIONS.iter().filter(|distribution| distribution.is_time == is_time);
    let has_values = |(_, histograms): &(_, Histograms)| {
        distributions().any(|distribution| (distribution.get_histogram)(histograms).count() > 0)
    };
    let series: Vec<_> = merged_histograms.filter(has_values).collect();
    let (unit, scale) = if is_time { (Unit::Milliseconds, 1e3) } else { (Unit::Bytes, 1.0) };

    let mut csv_rows = create_csv_header([
        "point",
        "distribution",
        "percentile",
        if is_time { "time_ms" } else { "size_bytes" },
    ]);
    let mut marks_by_distribution = Vec::new();
    // The title describes a spill distribution if there is one, for the run with the highest maximum.
    let mut titles = Vec::new();
    let (mut min_value, mut max_value) = (f64::INFINITY, 0.0f64);
    let mut has_zero = false;
    for distribution in distributions() {
        let mut marks = Vec::new();
        for (index, (point, histograms)) in series.iter().enumerate() {
            let histogram = (distribution.get_histogram)(histograms);
            if histogram.count() == 0 {
                continue;
            }
            let value = |quantile: f64| histogram.quantile(quantile) as f64 / scale;
            // Spark's times have a resolution of 1 ms.
            let is_coarse = is_time && point.run.engine_kind() == EngineKind::Spark;
            let format_quantile = |quantile: f64, format: fn(Unit, f64) -> String| match value(quantile) {
                0.0 if is_coarse => "under 1 ms".to_owned(),
                value => format(unit, value),
            };
            let (color, shape) = get_series_style(index);
            csv_rows.extend(iter_curve_quantiles().map(|(_, quantile)| {
                let percentile = (quantile * 1e4).round() / 1e2;
                vec![
                    point.label.clone(),
                    distribution.name.to_owned(),
                    percentile.to_string(),
                    value(quantile).to_string(),
                ]
            }));
            marks.push(Mark::new_line(
                iter_curve_quantiles().map(|(x, quantile)| (x, value(quantile))).collect(),
                color,
                1.75,
            ));
            marks.extend(TICKS.iter().enumerate().map(|(x, &(quantile, name))| {
                let tooltip = Tooltip::from_text(format!(
                    "{}: {} {name} {}",
                    point.label,
                    distribution.name.to_lowercase(),
                    format_quantile(quantile, Unit::format_value)
                ));
                Mark::new_marker((x as f64, value(quantile)), (color, shape), tooltip)
            }));
            let values = iter_curve_quantiles().map(|(_, quantile)| value(quantile));
            min_value = values.filter(|&value| value > 0.0).fold(min_value, f64::min);
            max_value = max_value.max(value(1.0));
            has_zero |= value(0.0) == 0.0;
            let [median_text, max_text] =
                [0.5, 1.0].map(|quantile| format_quantile(quantile, Unit::format_compact));
            let text =
                format!("{} has a median of {median_text} and a maximum of {max_text}", distribution.name);
            titles.push((
                (distribution.is_spill, histogram.quantile(1.0)),
                format_point_title(report_data, point, &text),
            ));
        }
        marks_by_distribution.extend((!marks.is_empty()).then_some((distribution.name, marks)));
    }

    let (_, title) = titles.into_iter().max()?;
    let ticks = TICKS.iter().enumerate().map(|(x, (_, name))| (x as f64, (*name).to_owned())).collect();
    let x = ChartAxis::new("percentile", (-0.15, 4.15), ticks);
    let y = if max_value / min_value > 30.0 {
        let title = if has_zero { "log scale, with zero at the edge" } else { "log scale" };
        ChartAxis::logarithmic(title, unit, min_value, max_value)
    } else {
        ChartAxis::from_zero("linear scale", unit, max_value, 0.06)
    };
    let panels = marks_by_distribution.into_iter().map(|(name, marks)| Panel {
        title: name.to_owned(),
        x: x.clone(),
        y: y.clone(),
        height: 210.0,
        marks,
    });
    let legend = series
        .iter()
        .enumerate()
        .map(|(index, (point, _))| (get_series_symbol(index), format_run_title(report_data, point)));
    Some(Chart {
        stem: if is_time { "latency-percentiles" } else { "size-percentiles" }.to_owned(),
        title,
        subtitle: format_subtitle(report_data, series.iter().map(|(point, _)| *point), is_time, &[]),
        legend: legend.filter(|(_, name)| !name.is_empty()).collect(),
        panels: panels.collect(),
        min_panel_width: 240.0,
        csv_rows,
        ..Chart::from_points(report_data, series.iter().map(|(point, _)| *point), is_time)
    })
}

/// Positions along the axis, with the quantile at each.
fn iter_curve_quantiles() -> impl Iterator<Item = (f64, f64)> {
    (0..=(TICKS.len() - 1) * STEPS_BETWEEN_TICKS).map(|step| {
        let x = step as f64 / STEPS_BETWEEN_TICKS as f64;
        let (start_quantile, end_quantile) = (TICKS[x.floor() as usize].0, TICKS[x.ceil() as usize].0);
        (x, start_quantile + (end_quantile - start_quantile) * x.fract())
    })
}
