//! A ranking as one self-contained HTML file, in which each row opens its application's findings.

use std::path::Path;

use askama::Template;

use super::{
    PROVENANCE, format_amount, format_bytes, format_headline, format_job, format_row_outcome, format_start,
    list_omissions,
};
use crate::ranking::{ApplicationSummary, JobSummary, Ranking};
use crate::report::document::{PAGE_FILE_NAME, SUMMARY_FILE_NAME};
use crate::report::format::Millis;
use crate::report::page::MAX_ROW_COUNT;
use crate::results::{OutputKind, OutputSet, write_atomically};
use crate::units::Count;
use crate::{Error, Result};

const MAX_JOB_COUNT: usize = 200;
/// The latest runs of a job that its entry links to.
const MAX_LINKED_RUN_COUNT: usize = 10;

#[derive(Template)]
#[template(path = "ranking.html", config = "src/report/templates/askama.toml")]
struct RankingPage<'a> {
    title: &'a str,
    ranking: &'a Ranking,
    rows: &'a [ApplicationSummary],
    jobs: &'a [JobSummary],
    notes: Vec<String>,
}

impl RankingPage<'_> {
    /// The text and the sort key of each numeric cell.
    fn list_metrics(&self, row: &ApplicationSummary) -> [(String, f64); 4] {
        let duration = if row.is_readable() { Millis(row.application_ms).to_string() } else { String::new() };
        [
            (duration, row.application_ms as f64),
            (format_bytes(row.disk_bytes_spilled), row.disk_bytes_spilled as f64),
            (format_amount(row.cost), row.cost.unwrap_or(0.0)),
            (format_amount(row.saving), row.saving.unwrap_or(0.0)),
        ]
    }

    /// The rank and the summary of the latest runs of `job` that are on the page, oldest first.
    fn list_runs(&self, job: &JobSummary) -> Vec<(usize, &ApplicationSummary)> {
        let latest_runs = &job.runs[job.runs.len().saturating_sub(MAX_LINKED_RUN_COUNT)..];
        latest_runs.iter().filter_map(|&index| Some((index + 1, self.rows.get(index)?))).collect()
    }

    fn get_job(&self, row: &ApplicationSummary) -> Option<&JobSummary> {
        self.ranking.jobs.get(row.job?)
    }
}

/// An unreadable log has no application name.
fn get_display_name(row: &ApplicationSummary) -> &str {
    if row.name.is_empty() { &row.log } else { &row.name }
}

fn list_outputs(directory: &Path) -> OutputSet {
    OutputSet::new(directory, PAGE_FILE_NAME, OutputKind::Page)
}

/// Fails with [`Error::Input`] if the page would replace a user's file, or a part of another report.
pub fn check_ranking_directory(directory: &Path) -> Result<()> {
    if [PAGE_FILE_NAME, SUMMARY_FILE_NAME].iter().all(|name| directory.join(name).exists()) {
        return Err(Error::Input(format!(
            "{} contains another kind of report\nhelp: choose another --out",
            directory.display()
        )));
    }
    list_outputs(directory).check()
}

/// Writes `index.html` in `directory`.
pub fn write_ranking_page(ranking: &Ranking, directory: &Path, title: Option<&str>) -> Result<()> {
    let rows = &ranking.applications[..ranking.applications.len().min(MAX_ROW_COUNT)];
    let jobs = &ranking.jobs[..ranking.jobs.len().min(MAX_JOB_COUNT)];
    let counts =
        [("applications", rows.len(), ranking.applications.len()), ("jobs", jobs.len(), ranking.jobs.len())];
    let limit_notes = counts.into_iter().filter(|(_, shown_count, count)| shown_count < count).map(
        |(noun, shown_count, count)| {
            format!(
                "The first {} of {} {noun} are shown; `spillbench inspect --json` lists all.",
                Count(shown_count as u64),
                Count(count as u64)
            )
        },
    );
    let page = RankingPage {
        title: title.unwrap_or("Applications"),
        ranking,
        rows,
        jobs,
        notes: list_omissions(ranking).chain(limit_notes).collect(),
    };
    list_outputs(directory)
        .write(|| write_atomically(&directory.join(PAGE_FILE_NAME), |file| page.write_into(file)))
}
