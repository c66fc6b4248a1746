//! The report as one self-contained HTML file.

use std::io::{self, Write};

use askama::Template;

use super::chart::Chart;
use super::document::{PointTable, ReportDocument};
use super::finding::{Finding, finding};
use super::labels::format_outcome;
use super::query_plan::QueryPlans;
use super::run_detail::{
    DetailLine, build_percentile_table, build_stage_table, format_run_context, list_data_details,
    list_memory_details,
};
use super::setting_table::build_setting_table;
use super::table::TextTable;
use super::usage::build_usage_tables;
use crate::analysis::sweep::{ReportData, SweepPoint};

/// Browsers lay out and sort this many rows without delay, and their details total a few MB.
pub(super) const MAX_ROW_COUNT: usize = 2000;

/// A longer scenario, such as an imported one, is collapsed.
const MAX_OPEN_SCENARIO_LINE_COUNT: usize = 60;
/// A longer text cell wraps at any character.
const MAX_UNWRAPPED_CHARS: usize = 20;

pub(super) const STYLE: &str = include_str!("templates/page.css");
pub(super) const SCRIPT: &str = include_str!("templates/page.js");
const PLOT_SCRIPT: &str = include_str!("templates/plots.js");

#[derive(Template)]
#[template(path = "page.html", config = "src/report/templates/askama.toml")]
struct Page<'a> {
    title: &'a str,
    document: &'a ReportDocument<'a>,
    setting_table: TextTable,
    usages: Vec<RunUsage>,
    plots: &'a [InlinePlot<'a>],
    points: &'a PointTable<'a>,
    details: Vec<PointDetail<'a>>,
}

/// A chart with its SVG at both widths, whose text is already escaped.
pub(super) struct InlinePlot<'a> {
    pub chart: &'a Chart,
    pub desktop_svg: String,
    pub mobile_svg: String,
}

/// The query plans and the usage tables of a single run or log.
struct RunUsage {
    /// Names the source if the report has several.
    heading_suffix: String,
    plans: QueryPlans,
    tables: Vec<(&'static str, TextTable)>,
}

struct PointDetail<'a> {
    point: &'a SweepPoint<'a>,
    outcome: &'static str,
    context: String,
    finding: Finding,
    tables: [TextTable; 2],
    sections: [(&'static str, Vec<DetailLine>); 2],
}

pub(super) fn write(
    document: &ReportDocument,
    plots: &[InlinePlot],
    writer: &mut dyn Write,
) -> io::Result<()> {
    let point_table = PointTable::new(document.report_data, MAX_ROW_COUNT);
    let details = point_table.points.iter().map(|&point| PointDetail {
        point,
        outcome: format_outcome(point.run.outcome),
        context: format_run_context(point.run),
        finding: finding(point.run),
        tables: [build_stage_table(point.run), build_percentile_table(point.run)],
        sections: [
            ("What Spark's UI does not show", list_memory_details(point.run)),
            ("Data", list_data_details(point.run)),
        ],
    });
    let page = Page {
        title: &document.title,
        document,
        setting_table: build_setting_table(document.report_data),
        usages: list_run_usages(document.report_data),
        plots,
        points: &point_table,
        details: details.collect(),
    };
    page.write_into(writer)
}

fn list_run_usages(report_data: &ReportData) -> Vec<RunUsage> {
    let sweeps = report_data.sweeps;
    let single_points = report_data.iter_points().filter(|point| sweeps[point.sweep_index].points.len() == 1);
    let usages = single_points.map(|point| RunUsage {
        heading_suffix: match sweeps.len() {
            1 => String::new(),
            _ => format!(": {}", report_data.source_names[point.sweep_index]),
        },
        plans: QueryPlans::new(point.run),
        tables: build_usage_tables(point.run),
    });
    usages.filter(|usage| !(usage.plans.is_empty() && usage.tables.is_empty())).collect()
}

pub(super) fn is_wrapped(text: &str) -> bool {
    text.chars().count() > MAX_UNWRAPPED_CHARS
}

/// The minimum width of `table` with its padding, in characters, by which its font is scaled to fit paper.
fn estimate_width_ch(table: &TextTable) -> usize {
    let estimate_column_width = |(column_index, name): (usize, &String)| {
        let cells = table.rows.iter().map(|row| row[column_index].as_str());
        let texts = name.split_inclusive([' ', '\n', '.']).chain(cells);
        texts.map(|text| text.chars().count().min(MAX_UNWRAPPED_CHARS)).max().unwrap_or(0) + 2
    };
    table.header.iter().enumerate().map(estimate_column_width).sum()
}
