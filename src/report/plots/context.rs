//! What a plot states so that it can be read without its report: the fixed settings and the caveats.

use std::collections::BTreeSet;

use crate::analysis::sweep::{ReportData, SweepPoint};
use crate::conf::Settings;
use crate::report::chart::Chart;
use crate::report::format::format_count;
use crate::results::{ReplayCoverage, TIMING_NOTES};

/// The keys that a plot states even at their defaults.
const MAIN_KEYS: [&str; 6] = [
    "spark.executor.instances",
    "spark.executor.cores",
    "spark.executor.memory",
    "spark.memory.fraction",
    "spark.sql.shuffle.partitions",
    "spark.sql.adaptive.enabled",
];
/// Every event log has this key, which does not change what an executor does.
const DEPLOY_MODE_KEY: &str = "spark.submit.deployMode";
const MAX_SETTING_COUNT: usize = 14;
const MAX_DATA_SIZE_COUNT: usize = 3;
const MAX_CAVEAT_COUNT: usize = 3;

impl Chart {
    /// An empty chart with the settings that all `points` share, and their caveats.
    pub(in crate::report) fn from_points<'a>(
        report_data: &ReportData,
        points: impl IntoIterator<Item = &'a SweepPoint<'a>>,
        shows_time: bool,
    ) -> Self {
        let points = Vec::from_iter(points);
        Self {
            settings: format_fixed_settings(report_data, &points),
            caveat: join_caveats(&list_caveats(report_data, &points, shows_time)),
            ..Self::default()
        }
    }
}

/// The main keys, the data size, the axes and the other keys that are not at their defaults.
fn format_fixed_settings(report_data: &ReportData, points: &[&SweepPoint]) -> String {
    let Some(first_point) = points.first() else { return String::new() };
    let get_sweep = |point: &SweepPoint| &report_data.sweeps[point.sweep_index];
    let defaults = Settings::default().resolved();
    let (main_settings, other_settings): (Vec<_>, Vec<_>) = (first_point.run.settings.iter())
        .filter(|&(key, value)| MAIN_KEYS.contains(&key.as_str()) || defaults.get(key) != Some(value))
        .filter(|&(key, value)| points.iter().all(|point| point.run.settings.get(key) == Some(value)))
        .filter(|&(key, _)| key != DEPLOY_MODE_KEY)
        .partition(|(key, _)| MAIN_KEYS.contains(&key.as_str()));
    let data_sizes = (get_sweep(first_point).data_sizes.iter())
        .filter(|&(key, value)| {
            points.iter().all(|point| get_sweep(point).data_sizes.get(key) == Some(value))
        })
        .take(MAX_DATA_SIZE_COUNT);
    // An axis with one value is no dimension of a grid, so no other part of a plot shows it.
    let constant_axes = (get_sweep(first_point).axes.iter())
        .filter(|axis| points.iter().all(|point| get_sweep(point).axes.contains(axis)))
        .filter_map(|axis| axis.values.as_array().map(|[value]| (&axis.key, value)));
    let mut seen_keys = BTreeSet::new();
    let entries = main_settings.into_iter().chain(data_sizes).chain(constant_axes).chain(other_settings);
    let mut texts = Vec::from_iter(
        entries
            .filter(|&(key, _)| seen_keys.insert(key))
            .map(|(key, value)| format!("{}={value}", key.trim_prefix("spark."))),
    );
    if texts.len() > MAX_SETTING_COUNT {
        let omitted_count = texts.drain(MAX_SETTING_COUNT - 1..).count();
        texts.push(format!("and {omitted_count} more"));
    }
    texts.join(", ")
}

/// The distinct notes of `points`, with the most serious first.
fn list_caveats(report_data: &ReportData, points: &[&SweepPoint], shows_time: bool) -> Vec<String> {
    let sweep_indices = BTreeSet::from_iter(points.iter().map(|point| point.sweep_index));
    let stored_points = sweep_indices.iter().flat_map(|&index| &report_data.sweeps[index].points);
    let missing_count = stored_points.filter(|point| point.runs.is_empty()).count() as u64;
    let missing_text = (missing_count > 0)
        .then(|| format!("The sweep stopped early and lacks {}.", format_count(missing_count, "point")));

    let coverages = points.iter().filter_map(|point| point.run.replay_coverage.as_ref());
    let warnings = BTreeSet::from_iter(coverages.clone().flat_map(ReplayCoverage::warnings));
    let assumptions = BTreeSet::from_iter(coverages.flat_map(|coverage| &coverage.assumptions));
    let mut seen_notes = BTreeSet::new();
    let mut notes =
        Vec::from_iter((points.iter().flat_map(|point| &point.run.notes)).filter(|note| {
            (shows_time || !TIMING_NOTES.contains(&note.as_str())) && seen_notes.insert(*note)
        }));
    notes.sort_by_key(|&note| (!warnings.contains(note), !assumptions.contains(note)));
    let format_note = |note: &String| {
        let mut noted_points = points.iter().filter(|point| point.run.notes.contains(note));
        match (noted_points.clone().count(), noted_points.next()) {
            (count, _) if count == points.len() => note.clone(),
            (1, Some(point)) => format!("With {}: {note}", point.label),
            (count, _) => format!("At {count} of {} points: {note}", points.len()),
        }
    };
    missing_text.into_iter().chain(notes.into_iter().map(format_note)).collect()
}

/// Joins the first [`MAX_CAVEAT_COUNT`] of `caveats`, and counts the others.
pub(in crate::report) fn join_caveats(caveats: &[String]) -> String {
    let (shown_caveats, omitted_caveats) = caveats.split_at(caveats.len().min(MAX_CAVEAT_COUNT));
    let omission_text = match omitted_caveats.len() as u64 {
        0 => String::new(),
        count => format!(" The results have {}.", format_count(count, "more note")),
    };
    shown_caveats.join(" ") + &omission_text
}
