//! An imported application's spill by stage, and its time: as logged, as replayed, and under other settings.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::format::{Millis, format_count, format_percent};
use super::labels::format_outcome;
use super::table::TextTable;
use super::terminal::wrap_text;
use crate::metrics::Outcome;
use crate::results::{ReplayAccuracy, RunResult, Totals};
use crate::scenario::imported::{ApplicationTime, Imported, ImportedStage};
use crate::units::ByteSize;

/// The row limit for stages with `Close` accuracy, and separately for the others. Rows are selected by spill.
const MAX_STAGE_COUNT: usize = 20;
const MAX_NAME_LENGTH: usize = 28;

/// One stage in each run that reached it.
struct ReplayRow<'a> {
    step: &'a str,
    stage: &'a ImportedStage,
    replay: Option<Totals>,
    what_if: Vec<Option<u64>>,
    /// The bounds of `what_if`, with a margin.
    range: Option<[u64; 2]>,
    accuracy: ReplayAccuracy,
}

/// Formats logged against replayed spill by stage. `what_if` is the prediction and its variations, or empty.
pub fn format_replay(imported: &Imported, replay: &RunResult, what_if: &[RunResult]) -> String {
    let mut rows = build_rows(imported, replay, what_if);
    let stage_count = rows.len();
    let close_count = rows.iter().filter(|row| row.is_close()).count();
    let mut text = wrap_text(
        "",
        &format!(
            "Replayed under the logged settings, {close_count} of {} are close: the modelled spill is within {} of \
             Spark's, and the largest task's peak within {}.",
            format_count(stage_count as u64, "stage"),
            format_percent(ReplayAccuracy::SPILL_TOLERANCE),
            format_percent(ReplayAccuracy::PEAK_TOLERANCE)
        ),
    );
    rows.retain(|row| row.get_max_spill_bytes() > 0 || !row.is_close());
    rows.sort_by_key(|row| (Reverse(row.get_max_spill_bytes()), row.accuracy));
    let mut listed_counts = [0usize; 2];
    rows.retain(|row| {
        let count = &mut listed_counts[usize::from(row.is_close())];
        *count += 1;
        *count <= MAX_STAGE_COUNT
    });
    rows.sort_by_key(|row| row.stage.id);
    if !rows.is_empty() {
        let header = [
            "Stage",
            "Step",
            "Accuracy",
            "Spill\nin Spark",
            "Spill\nreplayed",
            "Spill\nerror",
            "Peak\nerror",
            "Spill\nwhat-if",
            "Range",
        ];
        let table = TextTable {
            rows: rows.iter().map(ReplayRow::format_cells).collect(),
            ..TextTable::new(header, 3)
        };
        text += &format!("\n{}", table.without_empty_columns().to_text());
    }
    let omitted_inaccurate_count = listed_counts[0].saturating_sub(MAX_STAGE_COUNT);
    let omitted_close_count = close_count - listed_counts[1].min(MAX_STAGE_COUNT);
    if omitted_close_count > 0 {
        let stages_text = format_count(omitted_close_count as u64, "close stage");
        let quantifier = if listed_counts[1] > MAX_STAGE_COUNT { "less" } else { "no" };
        text += &format!("Not listed: {stages_text} with {quantifier} spill.\n");
    }
    if omitted_inaccurate_count > 0 {
        text += &format!(
            "Not listed, and not close: {}, with no more spill than those above.\n",
            format_count(omitted_inaccurate_count as u64, "stage")
        );
    }
    if replay.outcome != Outcome::Ok && !replay.has_failure_from_log() {
        text += &format!("The replay ends early: {}.\n", format_outcome(replay.outcome));
    }
    if rows.iter().any(|row| row.format_range().is_some()) {
        text += &wrap_text(
            "",
            "A range covers the model's error, small changes in data size, other task schedules, other positions of a hot key, and one that a coalesced task can hide.",
        );
    }
    if let Some(time) = &imported.time {
        text += &format!("\n{}", format_times(time, replay, what_if.first()));
        if let Some(core_count) = time.host_cores.filter(|_| !what_if.is_empty()) {
            text += &format!(
                "Times assume one host for all JVMs, with {core_count} cores or one for each slot.\n"
            );
        }
    }
    text
}

/// Formats the logged against the replayed times, and those of `what_if` with their ranges.
fn format_times(time: &ApplicationTime, replay: &RunResult, what_if: Option<&RunResult>) -> String {
    let what_if = what_if.filter(|run| run.outcome == Outcome::Ok);
    let format_row = |label: &str, logged_ms: u64, get_ms: fn(&RunResult) -> u64| {
        let format_range = |run: &RunResult| {
            let [min_time, max_time] = run.get_time_range(get_ms(run)).map(Millis);
            format!("{min_time} to {max_time}")
        };
        vec![
            label.to_owned(),
            Millis(logged_ms).to_string(),
            Millis(get_ms(replay)).to_string(),
            format_error(Some(get_ms(replay)), logged_ms),
            what_if.map(|run| Millis(get_ms(run)).to_string()).unwrap_or_default(),
            what_if.map(format_range).unwrap_or_default(),
        ]
    };
    let rows = vec![
        format_row("Application", time.logged_application_ms, |run| run.application_ms),
        format_row("Queries and jobs", time.logged_job_ms, |run| run.job_ms),
    ];
    let header = ["Time", "In Spark", "Replayed", "Error", "What-if", "Range"];
    TextTable { rows, ..TextTable::new(header, 1) }.without_empty_columns().to_text()
}

/// The error of `predicted` in percent. Empty without a prediction, or if `logged` is 0.
fn format_error(predicted: Option<u64>, logged: u64) -> String {
    let ratio = predicted.filter(|_| logged > 0).map(|predicted| predicted as f64 / logged as f64);
    ratio.map(|ratio| format!("{}%", (100.0 * (ratio - 1.0)).round() as i64)).unwrap_or_default()
}

fn build_rows<'a>(imported: &'a Imported, replay: &RunResult, what_if: &[RunResult]) -> Vec<ReplayRow<'a>> {
    let replayed_totals = replay.stage_totals();
    let variations = Vec::from_iter(what_if.iter().map(RunResult::stage_totals));
    let iter_spills = |id: u32| variations.iter().map(move |run| Some(run.get(&id)?.memory_bytes_spilled));
    let stages = what_if.iter().flat_map(|run| &run.steps).flat_map(|step| &step.stages);
    let skewed_ids: HashSet<u32> =
        stages.filter(|stage| stage.plan.hot_key_fraction > 0.0).map(|stage| stage.id).collect();
    let find_range = |id: u32| {
        let range = [iter_spills(id).flatten().min()?, iter_spills(id).flatten().max()?];
        Some(what_if.first()?.widen_spill_range(range, skewed_ids.contains(&id)))
    };
    let build_row = |(step, stage): (&'a str, &'a ImportedStage)| ReplayRow {
        step,
        stage,
        replay: replayed_totals.get(&stage.id).copied(),
        what_if: iter_spills(stage.id).collect(),
        range: find_range(stage.id),
        accuracy: ReplayAccuracy::from_stage(stage, replayed_totals.get(&stage.id), replay.page_bytes),
    };
    imported
        .steps
        .iter()
        .flat_map(|step| step.stages.iter().map(|stage| (step.name.as_str(), stage)))
        .map(build_row)
        .collect()
}

impl ReplayRow<'_> {
    fn is_close(&self) -> bool {
        self.accuracy == ReplayAccuracy::Close
    }

    fn get_max_spill_bytes(&self) -> u64 {
        let replayed_bytes = self.replay.map(|totals| totals.memory_bytes_spilled);
        self.what_if.iter().copied().chain([replayed_bytes]).flatten().fold(self.stage.logged_spill, u64::max)
    }

    fn format_range(&self) -> Option<String> {
        let [min_value, max_value] = self.range?.map(ByteSize);
        (min_value != max_value).then(|| format!("{min_value} to {max_value}"))
    }

    fn format_cells(&self) -> Vec<String> {
        let format_bytes =
            |bytes: Option<u64>| bytes.map_or_else(|| "-".to_owned(), |bytes| ByteSize(bytes).to_string());
        let accuracy = match self.accuracy {
            ReplayAccuracy::Close => "close",
            ReplayAccuracy::Overstated | ReplayAccuracy::Understated => "rough",
            ReplayAccuracy::NotModelled => "not modelled",
            ReplayAccuracy::NotReached => "not reached",
        };
        let spill = self.replay.map(|totals| totals.memory_bytes_spilled);
        vec![
            self.stage.id.to_string(),
            self.step.chars().take(MAX_NAME_LENGTH).collect(),
            accuracy.to_owned(),
            format_bytes(Some(self.stage.logged_spill)),
            format_bytes(spill),
            format_error(spill, self.stage.logged_spill),
            format_error(self.replay.map(|totals| totals.peak_execution_memory), self.stage.logged_peak),
            self.what_if.first().copied().map(format_bytes).unwrap_or_default(),
            self.format_range().unwrap_or_default(),
        ]
    }
}
