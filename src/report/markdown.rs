//! The report as Markdown that GitHub renders.

use std::io::{self, Write};

use super::document::{PLOT_DIRECTORY, PointTable, ReportDocument};
use super::format::split_code_spans;
use super::query_plan::QueryPlans;
use super::run_detail::{build_percentile_table, build_stage_table};
use super::setting_table::build_setting_table;
use super::sweep_finding::SweepFinding;
use super::table::TextTable;
use super::usage::build_usage_tables;
use crate::redact::replace_control_characters;

/// Longer tables are sampled. The HTML page has a higher limit, and is sortable.
const MAX_ROW_COUNT: usize = 60;

pub(super) fn write(document: &ReportDocument, writer: &mut dyn Write) -> io::Result<()> {
    writeln!(writer, "# {}\n\n{}\n", escape_markdown(&document.title), escape_markdown(&document.context))?;
    for text in &document.comparison {
        writeln!(writer, "**{}**\n", escape_markdown(text))?;
    }
    for (name, finding) in &document.findings {
        if !name.is_empty() {
            writeln!(writer, "## {}\n", escape_markdown(name))?;
        }
        write_finding(finding, writer)?;
    }
    write_titled_table("Settings that differ", &build_setting_table(document.report_data), writer)?;
    if !document.charts.is_empty() {
        writeln!(writer, "## Plots\n")?;
    }
    for chart in document.charts {
        let path = format!("{PLOT_DIRECTORY}/{}", chart.stem);
        writeln!(
            writer,
            "![{}]({path}.png)\n\n[SVG]({path}.svg), [CSV]({path}.csv)\n",
            escape_markdown(&chart.title)
        )?;
    }

    let point_table = PointTable::new(document.report_data, MAX_ROW_COUNT);
    if let [single_point] = point_table.points[..] {
        let plans = QueryPlans::new(single_point.run);
        if !plans.is_empty() {
            writeln!(writer, "## Query plans\n")?;
        }
        for plan in &plans.plans {
            writeln!(writer, "{}\n", escape_markdown(&plan.title))?;
            write_code("text", &plan.to_text(), writer)?;
        }
        for (heading, table) in build_usage_tables(single_point.run) {
            write_titled_table(heading, &table, writer)?;
        }
        writeln!(writer, "## Stages\n")?;
        write_table(&build_stage_table(single_point.run), writer)?;
        write_table(&build_percentile_table(single_point.run), writer)?;
    } else {
        writeln!(writer, "## Points\n")?;
        write_table(&point_table.table, writer)?;
        if !point_table.note.is_empty() {
            writeln!(writer, "{}\n", point_table.note)?;
        }
    }

    for reproduction in &document.reproductions {
        writeln!(
            writer,
            "## Reproduce{}\n",
            if reproduction.name.is_empty() {
                String::new()
            } else {
                format!(": {}", escape_markdown(reproduction.name))
            }
        )?;
        write_code("sh", reproduction.command, writer)?;
        write_code("toml", reproduction.scenario, writer)?;
        write_code("properties", &reproduction.settings, writer)?;
        if !reproduction.machine.is_empty() {
            writeln!(writer, "Machine: {}.\n", escape_markdown(&reproduction.machine))?;
        }
    }
    Ok(())
}

fn write_finding(finding: &SweepFinding, writer: &mut dyn Write) -> io::Result<()> {
    writeln!(writer, "**{}**\n", escape_markdown(&finding.headline))?;
    if !finding.recommended_settings.is_empty() {
        writeln!(writer, "Recommended:\n")?;
        write_code("properties", &finding.format_recommended_settings(), writer)?;
    }
    for (ranked, rank) in finding.ranked.iter().zip(1..) {
        let evidence = escape_outside_code(&ranked.evidence);
        writeln!(writer, "{rank}. **{}**\n\n   {evidence}\n", escape_markdown(&ranked.heading))?;
        ranked
            .advice
            .iter()
            .try_for_each(|advice| writeln!(writer, "   - {}\n", escape_outside_code(advice)))?;
    }
    let items = finding
        .details
        .iter()
        .map(|detail| escape_markdown(detail))
        .chain(finding.advice.iter().map(|advice| escape_outside_code(advice)));
    let list: String = items.map(|item| format!("- {item}\n")).collect();
    if !list.is_empty() {
        writeln!(writer, "{list}")?;
    }
    finding.warnings.iter().try_for_each(|warning| writeln!(writer, "> {}\n", escape_outside_code(warning)))
}

fn write_titled_table(heading: &str, table: &TextTable, writer: &mut dyn Write) -> io::Result<()> {
    if !table.rows.is_empty() {
        writeln!(writer, "## {heading}\n")?;
    }
    write_table(table, writer)
}

fn write_table(table: &TextTable, writer: &mut dyn Write) -> io::Result<()> {
    if table.rows.is_empty() {
        return Ok(());
    }
    let format_row = |cells: &[String]| {
        cells.iter().map(|cell| format!(" {} |", escape_markdown(cell))).collect::<String>()
    };
    let delimiter_row: String = (0..table.header.len())
        .map(|column| if column < table.text_column_count { " --- |" } else { " ---: |" })
        .collect();
    writeln!(writer, "|{}\n|{delimiter_row}", format_row(&table.header))?;
    table.rows.iter().try_for_each(|row| writeln!(writer, "|{}", format_row(row)))?;
    writeln!(writer)
}

fn write_code(language: &str, code: &str, writer: &mut dyn Write) -> io::Result<()> {
    if code.is_empty() {
        return Ok(());
    }
    let max_backtick_count = code.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(max_backtick_count.max(2) + 1);
    writeln!(writer, "{fence}{language}\n{}\n{fence}\n", code.trim_end())
}

/// Escapes Markdown syntax in `text`, and replaces control characters, including line breaks.
fn escape_markdown(text: &str) -> String {
    let mut escaped_text = String::with_capacity(text.len());
    for character in replace_control_characters(text).chars() {
        if "\\`*_[]<>|#&~$!".contains(character) {
            escaped_text.push('\\');
        }
        escaped_text.push(character);
    }
    escaped_text
}

fn escape_outside_code(text: &str) -> String {
    split_code_spans(text)
        .map(
            |(is_code, span)| {
                if is_code {
                    format!("`{}`", replace_control_characters(span))
                } else {
                    escape_markdown(span)
                }
            },
        )
        .collect()
}
