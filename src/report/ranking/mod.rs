//! A ranking of many applications as text, CSV or a page, and the phrases that those share.

mod csv_export;
mod page;
mod text;

pub use csv_export::write_ranking_csv;
pub use page::{check_ranking_directory, write_ranking_page};
pub use text::format_ranking;

use super::format::{Money, format_count};
use super::labels::format_outcome;
use crate::ranking::{
    ApplicationOutcome, ApplicationSummary, JobSummary, MAX_DATA_SCALE, Ranking, SpillTrend, TrendDirection,
};
use crate::units::{ByteSize, Count};

const PROVENANCE: &str = "Spill and cost are measured from the logs. Savings and data sizes are modelled, and a saving is a quick estimate for one run.";

fn format_headline(ranking: &Ranking) -> String {
    let rows = || ranking.applications.iter();
    if ranking.applications.is_empty() {
        return "No applications were found.".to_owned();
    }
    let count_rows = |predicate: fn(&ApplicationSummary) -> bool| {
        Count(rows().filter(|row| predicate(row)).count() as u64)
    };
    let sum_amounts = |get_amount: fn(&ApplicationSummary) -> Option<f64>| {
        Money(rows().filter_map(get_amount).fold(0.0, |sum, amount| sum + amount))
    };
    let unreadable_count = count_rows(|row| !row.is_readable());
    format!(
        "{}: {} failed, {} spilled{}. They cost {}, and tuning would save about {}.",
        format_count(ranking.applications.len() as u64, "application"),
        count_rows(ApplicationSummary::has_failed),
        count_rows(|row| row.disk_bytes_spilled > 0),
        if unreadable_count.0 > 0 { format!(", {unreadable_count} unreadable") } else { String::new() },
        sum_amounts(|row| row.cost),
        sum_amounts(|row| row.saving),
    )
}

/// States what the ranking leaves out.
fn list_omissions(ranking: &Ranking) -> impl Iterator<Item = String> {
    let unestimated_count =
        ranking.applications.iter().filter(|row| row.is_ok() && row.saving.is_none()).count();
    let counts = [
        ("Applications that the filters exclude", ranking.excluded_count),
        ("Files that are not event logs", ranking.other_file_count),
        ("Successful applications with no estimate of the saving", unestimated_count),
    ];
    counts
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .map(|(label, count)| format!("{label}: {}.", Count(count as u64)))
}

fn format_row_outcome(row: &ApplicationSummary) -> &'static str {
    match row.outcome {
        ApplicationOutcome::Unreadable => "unreadable",
        _ if row.is_ok() && row.partial => "partial log",
        ApplicationOutcome::Logged(outcome) => format_outcome(outcome),
    }
}

/// The first `length` characters of the start time: 10 for the date, 16 with the hour and the minute.
fn format_start(row: &ApplicationSummary, length: usize) -> String {
    row.start_time.iter().flat_map(|time| time.chars().take(length)).collect::<String>().replace('T', " ")
}

fn format_amount(amount: Option<f64>) -> String {
    amount.map_or(String::new(), |amount| Money(amount).to_string())
}

/// A zero value is an empty cell, as in Spark's UI.
fn format_bytes(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { ByteSize(bytes).to_string() }
}

/// The run count, the trend of the spill, the forecast and the saving of `job`, as sentences.
fn format_job(job: &JobSummary) -> String {
    let failures = if job.failed_run_count > 0 {
        format!(", {} failed", Count(job.failed_run_count as u64))
    } else {
        String::new()
    };
    let trend =
        job.spill_trend.as_ref().map(
            |&SpillTrend { direction, earlier_bytes, later_bytes }| match direction {
                TrendDirection::Steady if later_bytes == 0 => "Its typical run does not spill.".to_owned(),
                TrendDirection::Steady => format!("Disk spill is steady at {}.", ByteSize(later_bytes)),
                _ => format!(
                    "Disk spill is {direction}, from {} to {}.",
                    ByteSize(earlier_bytes),
                    ByteSize(later_bytes)
                ),
            },
        );
    let sentences = [
        Some(format!("{}{failures}.", format_count(job.runs.len() as u64, "run"))),
        trend,
        Some(format_forecast(job)),
        (job.saving > 0.0).then(|| format!("Saving over these runs: {}.", Money(job.saving))),
    ];
    Vec::from_iter(sentences.into_iter().flatten()).join(" ")
}

fn format_forecast(job: &JobSummary) -> String {
    let Some(forecast) = &job.forecast else {
        return job
            .note
            .as_ref()
            .map_or("Its last run ran out of memory.".to_owned(), |note| format!("No forecast: {note}."));
    };
    let format_scale = |scale: f64| match scale {
        ..=1.0 => "with its current data".to_owned(),
        _ => format!("from {scale:.*}× the data", if scale < 2.0 { 2 } else { 1 }),
    };
    let failure = forecast
        .data_scale
        .map_or(format!("No failure is predicted up to {MAX_DATA_SCALE}× the data"), |scale| {
            format!("It is predicted to fail {}", format_scale(scale))
        });
    let clauses = [
        forecast.input_bytes.map(|bytes| format!(" ({} of input)", ByteSize(bytes))),
        forecast.date.as_ref().map(|date| format!(", about {date} at the current growth")),
        (forecast.risk_data_scale.filter(|&scale| Some(scale) != forecast.data_scale))
            .map(|scale| format!("; it is at risk {}", format_scale(scale))),
        (!forecast.validated).then(|| "; the replay is not validated".to_owned()),
    ];
    format!("{failure}{}.", String::from_iter(clauses.into_iter().flatten()))
}
