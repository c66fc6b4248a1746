//! A ranking as text for a terminal.

use super::{
    PROVENANCE, format_amount, format_bytes, format_headline, format_job, format_row_outcome, format_start,
    list_omissions,
};
use crate::ranking::{ApplicationSummary, JobSummary, Ranking};
use crate::report::table::TextTable;
use crate::report::terminal::wrap_text;
use crate::units::Count;

/// The rows of each section, without `--all`.
const MAX_ROW_COUNT: usize = 10;
const MAX_NAME_CHARS: usize = 20;

/// A row with its rank, from 1.
type RankedRow<'a> = (usize, &'a ApplicationSummary);

/// Formats the failures, the savings, the jobs and the unreadable logs. `shows_all` lifts the limit on rows.
pub fn format_ranking(ranking: &Ranking, shows_all: bool) -> String {
    let max_count = if shows_all { usize::MAX } else { MAX_ROW_COUNT };
    let select_rows = |predicate: fn(&ApplicationSummary) -> bool| -> Vec<RankedRow> {
        (1..).zip(&ranking.applications).filter(|(_, row)| predicate(row)).collect()
    };
    let provenance = (!ranking.applications.is_empty())
        .then(|| format!("{PROVENANCE} `spillbench inspect LOG` explains one application, and `spillbench tune LOG` gives its settings."));
    let mut sections = vec![
        wrap_text("", &format_headline(ranking)),
        format_section("Failed, by cost", &select_rows(ApplicationSummary::has_failed), max_count, |rows| {
            format_table(rows, ["Outcome", "Cost"], |row| {
                [format_row_outcome(row).to_owned(), format_amount(row.cost)]
            })
        }),
        format_section(
            "By what tuning would save",
            &select_rows(ApplicationSummary::is_ok),
            max_count,
            |rows| {
                format_table(rows, ["Disk spill", "Cost", "Saving"], |row| {
                    [format_bytes(row.disk_bytes_spilled), format_amount(row.cost), format_amount(row.saving)]
                })
            },
        ),
        format_section(
            "Jobs with several runs, nearest to failure first",
            &ranking.jobs,
            max_count,
            |jobs| {
                let format_entry = |job: &JobSummary| {
                    let last_log = &ranking.applications[job.runs[job.runs.len() - 1]].log;
                    wrap_text("- ", &format!("{} (last: {last_log}): {}", job.name, format_job(job)))
                };
                jobs.iter().map(format_entry).collect()
            },
        ),
        format_section("Unreadable", &select_rows(|row| !row.is_readable()), max_count, |rows| {
            let format_row = |(_, row): &RankedRow| {
                wrap_text("- ", &format!("{}: {}", row.log, row.note.as_deref().unwrap_or_default()))
            };
            rows.iter().map(format_row).collect()
        }),
        list_omissions(ranking).chain(provenance).map(|text| wrap_text("", &text)).collect(),
    ];
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn format_section<T>(
    title: &str,
    items: &[T],
    max_count: usize,
    format_items: impl Fn(&[T]) -> String,
) -> String {
    match items.len() {
        0 => String::new(),
        count if count <= max_count => format!("{title}\n{}", format_items(items)),
        count => format!(
            "{title}\n{}--all shows {} more.\n",
            format_items(&items[..max_count]),
            Count((count - max_count) as u64)
        ),
    }
}

fn format_table<const N: usize>(
    rows: &[RankedRow],
    metric_names: [&str; N],
    format_metrics: impl Fn(&ApplicationSummary) -> [String; N],
) -> String {
    let text_columns = ["#", "Name", "Log", "Started"];
    let mut table = TextTable::new(text_columns.into_iter().chain(metric_names), text_columns.len());
    for &(rank, row) in rows {
        let name = match row.name.chars().nth(MAX_NAME_CHARS) {
            Some(_) => row.name.chars().take(MAX_NAME_CHARS - 1).chain(['…']).collect(),
            None => row.name.clone(),
        };
        let cells = [rank.to_string(), name, row.log.clone(), format_start(row, 10)];
        table.rows.push(cells.into_iter().chain(format_metrics(row)).collect());
    }
    table.to_text()
}
