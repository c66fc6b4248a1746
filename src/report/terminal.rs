//! Results as text for a terminal.

use super::cluster::list_cluster_details;
use super::document::PointTable;
use super::finding::{Finding, finding, format_findings, truncate_text};
use super::labels::{format_outcome, format_point, format_provenance};
use super::run_detail::{
    DetailLine, build_percentile_table, build_stage_table, format_run_context, list_data_details,
    list_memory_details,
};
use super::sweep_finding::summarize_sweep;
use super::table::TextTable;
use super::usage::{MAX_TERMINAL_ROW_COUNT, format_usage_tables};
use crate::analysis::sweep::{ReportData, ResultGrid, sample_evenly};
use crate::metrics::Metric;
use crate::redact::replace_control_characters;
use crate::results::{RunResult, Sweep};

/// The column at which text wraps, narrow enough for terminals, chat messages and tickets.
pub(super) const WRAP_WIDTH: usize = 100;
/// Leaves the rest of a title's line for the outcome.
pub(super) const MAX_NAME_CHARS: usize = 58;
/// A sweep with more values on an axis shows an even sample of them.
const MAX_ROW_COUNT: usize = 20;
const MAX_COLUMN_COUNT: usize = 7;

/// Formats one run: its findings, its stages, its percentiles, and the memory metrics that Spark's UI omits.
pub fn run_text(result: &RunResult) -> String {
    join_sections([format_run_findings(result, false), format_run_details(result, false)])
}

/// The run's outcome and its findings. Without a diagnosis, the advice is not tested on the model.
pub(crate) fn format_run_findings(result: &RunResult, shows_all: bool) -> String {
    match result.diagnosis {
        Some(_) => format_findings(result, &list_title_lines(result), shows_all),
        None => format_run_title(result) + &format_finding(&finding(result)),
    }
}

/// The run's outcome and its engine.
pub(crate) fn format_run_title(result: &RunResult) -> String {
    list_title_lines(result).map(|line| wrap_text("", &line)).concat()
}

fn list_title_lines(result: &RunResult) -> [String; 2] {
    let name = truncate_text(&result.name, MAX_NAME_CHARS);
    [format!("{name}: {}", format_outcome(result.outcome)), format_run_context(result)]
}

/// The notes and the metrics of a run. Unless it `shows_all`, only the costliest queries and operators are listed.
pub(crate) fn format_run_details(result: &RunResult, shows_all: bool) -> String {
    let mut sections = vec![
        result.notes.iter().map(|note| wrap_text("note: ", note)).collect(),
        format_usage_tables(result, if shows_all { usize::MAX } else { MAX_TERMINAL_ROW_COUNT }),
    ];
    let tables = [build_stage_table(result), build_percentile_table(result)];
    sections.extend(tables.iter().filter(|table| !table.rows.is_empty()).map(|table| table.to_text()));
    sections.push(format_details("What Spark's UI does not show", &list_memory_details(result)));
    sections.push(format_details("Executors (modelled)", &list_cluster_details(result)));
    sections.push(format_details("Data", &list_data_details(result)));
    join_sections(sections)
}

/// Joins the non-empty `sections`, each of which ends its last line, with empty lines.
pub(crate) fn join_sections(sections: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join(
        "
",
    )
}

/// One sweep: a small heatmap, or a table if it has one axis, and the finding.
pub fn format_sweep(sweep: &Sweep) -> String {
    let report_data = ReportData::new(std::slice::from_ref(sweep));
    let overview = match report_data.grids.first().and_then(|grid| Some((grid, grid.choose_heatmap_axes()?)))
    {
        Some((grid, heatmap_axes)) => format_heatmap(grid, heatmap_axes),
        None => {
            let point_table = PointTable::new(&report_data, MAX_ROW_COUNT);
            point_table.table.to_text()
                + &point_table.note.lines().map(|note| wrap_text("", note)).collect::<String>()
        }
    };
    let finding = summarize_sweep(sweep);
    let format_list =
        |prefix, items: &[String]| items.iter().map(|item| wrap_text(prefix, item)).collect::<String>();
    join_sections([
        wrap_text(
            "",
            &format!(
                "{}. {}",
                report_data.format_title(),
                format_provenance(report_data.iter_points(), true)
            ),
        ),
        overview,
        format_list("note: ", &finding.warnings),
        wrap_text("", &finding.headline)
            + &format_list("  - ", &finding.details)
            + &format_list("  - ", &finding.advice),
    ])
}

/// Formats the slice with the best point. Shade characters replace colour, which pipes and logs would drop.
fn format_heatmap(grid: &ResultGrid, heatmap_axes: [usize; 2]) -> String {
    let points = grid.find_best_slice(&heatmap_axes);
    let metric = grid.find_primary_metric().unwrap_or(Metric::DiskSpill);
    let max_value = points.iter().map(|point| point.get_median(metric)).fold(0.0, f64::max);
    let best_point = points.iter().find(|point| point.is_best);
    let sample_indices = |dimension: usize, max_value| {
        let indices = (0..grid.dimensions[dimension].values.len()).collect();
        sample_evenly(indices, max_value, |&index| {
            best_point.is_some_and(|best_point| best_point.coordinates[dimension] == index)
        })
    };
    let (rows, columns) =
        (sample_indices(heatmap_axes[0], MAX_ROW_COUNT), sample_indices(heatmap_axes[1], MAX_COLUMN_COUNT));
    let format_cell = |coordinates: [usize; 2]| match points
        .iter()
        .find(|point| heatmap_axes.map(|dimension| point.coordinates[dimension]) == coordinates)
    {
        None => String::new(),
        Some(point) if point.get_metric(metric).is_none() => format!("{} ××", format_point(point, metric)),
        Some(point) => {
            let value = point.get_median(metric);
            let shade = if value > 0.0 {
                ["░░", "▒▒", "▓▓", "██"][((value / max_value * 4.0) as usize).min(3)]
            } else {
                "··"
            };
            format!(
                "{}{} {shade}",
                if point.is_best { "best: " } else { "" },
                metric.unit().format_compact(value)
            )
        }
    };
    let [row_axis, column_axis] = heatmap_axes.map(|dimension| &grid.dimensions[dimension]);
    let names = columns.iter().map(|&column| column_axis.values[column].as_str());
    let mut table = TextTable::new([row_axis.get_short_key()].into_iter().chain(names), 1);
    table.rows.extend(rows.iter().map(|&row| {
        std::iter::once(row_axis.values[row].clone())
            .chain(columns.iter().map(|&column| format_cell([row, column])))
            .collect()
    }));
    let slice_label =
        Some(grid.format_slice_label(points[0], &heatmap_axes)).filter(|label| !label.is_empty());
    let slice_label = slice_label.map_or(String::new(), |label| format!(", with {label}"));
    wrap_text(
        "",
        &format!(
            "{} by {} (down) and {} (across){slice_label}",
            metric.label(),
            row_axis.key,
            column_axis.key
        ),
    ) + &table.to_text()
}

fn format_details(heading: &str, details: &[DetailLine]) -> String {
    if details.is_empty() {
        return String::new();
    }
    let lines = details.iter().map(|(label, text)| wrap_text(&format!("  {label:<16} "), text));
    format!("{heading}\n{}", lines.collect::<String>())
}

fn format_finding(finding: &Finding) -> String {
    wrap_text("", &finding.summary)
        + &finding.advice.iter().map(|advice| wrap_text("  - ", advice)).collect::<String>()
}

/// Wraps `text` after `prefix`, with a hanging indent of the prefix's width.
pub(super) fn wrap_text(prefix: &str, text: &str) -> String {
    let indent = " ".repeat(prefix.len());
    let options = textwrap::Options::new(WRAP_WIDTH).initial_indent(prefix).subsequent_indent(&indent);
    let word_options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&replace_control_characters(text), word_options) + "\n"
}
