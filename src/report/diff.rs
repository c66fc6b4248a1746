//! A comparison as text for a terminal.

use serde::Serialize;

use super::format::{Millis, format_count, format_percent, format_ratio};
use super::labels::{format_outcome, format_time_source};
use super::table::TextTable;
use super::terminal::wrap_text;
use crate::analysis::diff::{
    DiffNote, GateFailure, MetricValues, RunDiff, RunMetrics, SettingDiff, StageDiff, StageMetrics,
    SweepDiff, Violation,
};
use crate::metrics::{Metric, Outcome, Unit};
use crate::units::ByteSize;
use crate::{Error, Result};

/// Without `--all`, a table shows only this many entries, those with the largest changes.
const MAX_STAGE_COUNT: usize = 12;
const MAX_POINT_COUNT: usize = 20;
/// A row is omitted if its change is below this fraction of the run's total.
const MIN_RELATIVE_CHANGE: f64 = 0.01;
const MAX_NAME_LENGTH: usize = 44;
const STAGE_METRICS: [Metric; 8] = [
    Metric::TaskCount,
    Metric::SlowestTask,
    Metric::ShuffleRead,
    Metric::ShuffleWrite,
    Metric::LargestTask,
    Metric::PeakExecutionMemory,
    Metric::MemorySpill,
    Metric::DiskSpill,
];
const POINT_METRICS: [Metric; 6] = [
    Metric::RunTime,
    Metric::Cost,
    Metric::ShuffleWrite,
    Metric::LargestTask,
    Metric::PeakExecutionMemory,
    Metric::DiskSpill,
];

/// Formats a table of all points, or the stages of the 1-based `point_number`. `shows_all` omits no row.
pub fn format_diff(diff: &SweepDiff, point_number: Option<usize>, shows_all: bool) -> Result<String> {
    let count = diff.points.len();
    let mut sections = match point_number.or((count == 1).then_some(1)) {
        None => diff.format_sweep_sections(shows_all),
        Some(number) if (1..=count).contains(&number) => diff.points[number - 1].format_sections(shows_all),
        Some(number) => {
            return Err(Error::Input(format!(
                "there is no point {number}\nhelp: the table numbers them from 1 to {count}"
            )));
        }
    };
    for (side, points) in [("A", &diff.only_before), ("B", &diff.only_after)] {
        let count = format_count(points.len() as u64, "point");
        sections.extend(
            points.first().map(|first| wrap_text("", &format!("Only in {side}: {count}, from {first}."))),
        );
    }
    sections.retain(|section| !section.is_empty());
    Ok(sections.join("\n"))
}

/// The output of `compare --json`. `failures` is `None` if there is no gate.
pub fn to_diff_json<'a>(diff: &'a SweepDiff, failures: Option<&'a [String]>) -> impl Serialize {
    #[derive(Serialize)]
    struct PointJson<'a> {
        #[serde(flatten)]
        change: &'a RunDiff<'a>,
        notes: Vec<String>,
    }
    #[derive(Serialize)]
    struct DiffJson<'a> {
        passed: Option<bool>,
        failures: &'a [String],
        only_before: &'a [String],
        only_after: &'a [String],
        points: Vec<PointJson<'a>>,
    }
    let to_point =
        |change: &'a RunDiff| PointJson { change, notes: change.notes.iter().map(format_note).collect() };
    DiffJson {
        passed: failures.map(<[_]>::is_empty),
        failures: failures.unwrap_or_default(),
        only_before: &diff.only_before,
        only_after: &diff.only_after,
        points: diff.points.iter().map(to_point).collect(),
    }
}

/// Formats one gate violation as a clause.
pub fn format_gate_failure(GateFailure { point, violation }: &GateFailure) -> String {
    let text = match *violation {
        Violation::MissingPoint => return format!("B has no run with {point}"),
        Violation::NewFailure { before, after } => {
            format!("B fails ({}), and the outcome of A is {}", format_outcome(after), format_outcome(before))
        }
        Violation::EarlierFailure(outcome) => {
            format!("B fails ({}) at an earlier step than A", format_outcome(outcome))
        }
        Violation::PartialLog => "B is a partial log, so it may omit a failure or growth".to_owned(),
        Violation::Growth { stage_id, metric, before, after, max_value: max } => {
            let stage = stage_id.map(|id| format!("in stage {id} of B, ")).unwrap_or_default();
            let name = metric.label().to_lowercase();
            let [before, excess, after, max] =
                [before, after - max, after, max].map(|value| metric.unit().format_value(value as f64));
            format!("{stage}{name} grows from {before} to {after}, which is {excess} over the limit of {max}")
        }
    };
    if point.is_empty() { text } else { format!("with {point}, {text}") }
}

fn format_note(note: &DiffNote) -> String {
    const SIDES: [&str; 2] = ["A", "B"];
    match *note {
        DiffNote::DifferentClocks(sources) => {
            let [before, after] = sources.map(format_time_source);
            format!(
                "Times are omitted: A's are {before}, and B's are {after}. Time fractions are relative to each run."
            )
        }
        DiffNote::TimeWithinNoise(ranges) => {
            let [before, after] = ranges.map(|[min, max]| format!("{} to {}", Millis(min), Millis(max)));
            format!("The difference in time is within the noise: A's repeats took {before}, and B's {after}.")
        }
        DiffNote::Failed(side) => format!("{} fails, so its metrics omit the remaining work.", SIDES[side]),
        DiffNote::Partial(side) => {
            format!("{} is a partial log, so its metrics may be too low.", SIDES[side])
        }
        DiffNote::Unvalidated(side) => {
            format!("{} is a prediction that is not validated, so its metrics may be too low.", SIDES[side])
        }
    }
}

impl SweepDiff<'_> {
    fn format_sweep_sections(&self, shows_all: bool) -> Vec<String> {
        let first = &self.points[0];
        let metrics = first.filter_shared_metrics(&POINT_METRICS);
        let weights = self.points.iter().map(|change| {
            let (before, after) = (&change.before, &change.after);
            let get_change = |metric| {
                compute_relative_change(
                    before.metrics.get(metric),
                    after.metrics.get(metric),
                    change.get_max_value(*metric),
                )
            };
            f64::from(before.outcome != after.outcome) * 2.0
                + metrics.iter().map(get_change).fold(0.0, f64::max)
        });
        let (row_indices, footer) =
            select_largest_changes(weights, (!shows_all).then_some(MAX_POINT_COUNT), "point");
        let header = ["#", "Point", "", "Outcome"].map(str::to_owned);
        let mut table = TextTable::new(header.into_iter().chain(metrics.iter().map(format_column_header)), 4);
        for index in row_indices {
            let change = &self.points[index];
            let leading_cells = [(index + 1).to_string(), change.point.replace("spark.", "")];
            for (leading_cells, side, run) in
                [(leading_cells, "A", &change.before), (Default::default(), "B", &change.after)]
            {
                let label_cells =
                    leading_cells.into_iter().chain([side, format_outcome(run.outcome)].map(str::to_owned));
                table.rows.push(label_cells.chain(format_metric_cells(&metrics, &run.metrics)).collect());
            }
        }
        let is_in_every_point =
            |note: &&DiffNote| self.points.iter().all(|change| change.notes.contains(note));
        let settings =
            first.settings.iter().filter(|setting| !first.point.contains(&format!("{}=", setting.key)));
        let count_points = |predicate: fn(&RunMetrics, &RunMetrics) -> bool| {
            self.points.iter().filter(|change| predicate(&change.before, &change.after)).count()
        };
        fn compare_spill(before: &RunMetrics, after: &RunMetrics) -> Option<std::cmp::Ordering> {
            let [left, right] = [before, after].map(|run| run.metrics.get(&Metric::DiskSpill));
            (before.outcome == Outcome::Ok && after.outcome == Outcome::Ok).then(|| right.cmp(&left))
        }
        let summary = format!(
            "Of {}, B spills more to disk at {} and less at {}. It newly fails at {} and newly finishes at {}. \
             `--point N` shows the stages of one point.",
            format_count(self.points.len() as u64, "point"),
            count_points(|before, after| compare_spill(before, after).is_some_and(|order| order.is_gt())),
            count_points(|before, after| compare_spill(before, after).is_some_and(|order| order.is_lt())),
            count_points(|before, after| before.outcome == Outcome::Ok && after.outcome != Outcome::Ok),
            count_points(|before, after| before.outcome != Outcome::Ok && after.outcome == Outcome::Ok),
        );
        vec![
            first.format_names(),
            format_settings(settings),
            format_table(table) + &footer,
            first
                .notes
                .iter()
                .filter(is_in_every_point)
                .map(|note| wrap_text("note: ", &format_note(note)))
                .collect(),
            wrap_text("", &summary),
        ]
    }
}

impl RunDiff<'_> {
    fn format_sections(&self, shows_all: bool) -> Vec<String> {
        let point = if self.point.is_empty() { String::new() } else { wrap_text("With ", &self.point) };
        vec![
            self.format_names() + &point,
            format_settings(self.settings.iter()),
            self.build_totals_table().to_text(),
            self.format_stages(shows_all),
            self.notes.iter().map(|note| wrap_text("note: ", &format_note(note))).collect(),
            wrap_text("", &self.format_summary()),
        ]
    }

    fn format_names(&self) -> String {
        let format_name = |run: &RunMetrics| format!("{} ({})", run.name, run.engine);
        let time_source_line = self
            .time_source
            .map(|time_source| wrap_text("", &format!("Times are {}.", format_time_source(time_source))));
        wrap_text("A: ", &format_name(&self.before))
            + &wrap_text("B: ", &format_name(&self.after))
            + &time_source_line.unwrap_or_default()
    }

    fn filter_shared_metrics(&self, metrics: &[Metric]) -> Vec<Metric> {
        metrics.iter().copied().filter(|metric| self.after.metrics.contains_key(metric)).collect()
    }

    /// The larger of the two runs' values of `metric`, which is the denominator of a relative change.
    fn get_max_value(&self, metric: Metric) -> u64 {
        self.before.metrics.get(&metric).max(self.after.metrics.get(&metric)).copied().unwrap_or(0)
    }

    fn build_totals_table(&self) -> TextTable {
        let Self { before, after, .. } = self;
        let mut table = TextTable::new(["Whole run", "A", "B", "Change"], 1);
        table.rows.push(
            ["Outcome", format_outcome(before.outcome), format_outcome(after.outcome), ""]
                .map(str::to_owned)
                .into(),
        );
        let mut add_row = |name: &str, values: [u64; 2], unit: Unit| {
            let [before, after] = values.map(|value| unit.format_value(value as f64));
            table.rows.extend(
                (values != [0, 0]).then(|| vec![name.to_owned(), before, after, format_growth(values)]),
            );
        };
        add_row("Pool", [before.pool_bytes, after.pool_bytes], Unit::Bytes);
        for (metric, &value) in &before.metrics {
            add_row(metric.label(), [value, after.metrics[metric]], metric.unit());
        }
        table
    }

    fn format_stages(&self, shows_all: bool) -> String {
        let metrics = self.filter_shared_metrics(&STAGE_METRICS);
        let weights = self.stages.iter().map(|stage| {
            let [before, after] = stage.as_pair();
            let get_change = |metric: &Metric| {
                let [left, right] =
                    [before, after].map(|stage| stage.and_then(|stage| stage.metrics.get(metric)));
                compute_relative_change(left, right, self.get_max_value(*metric))
            };
            let [left, right] = [before, after].map(|stage| stage.map_or(0.0, |stage| stage.time_share));
            let min_weight = if before.is_some() && after.is_some() { 0.0 } else { MIN_RELATIVE_CHANGE };
            // Compare time as a fraction of the run, which is independent of the machine's speed.
            metrics
                .iter()
                .filter(|metric| !metric.is_time())
                .map(get_change)
                .fold((left - right).abs().max(min_weight), f64::max)
        });
        let (row_indices, footer) =
            select_largest_changes(weights, (!shows_all).then_some(MAX_STAGE_COUNT), "stage");
        let header = ["Stage", "Operators", "Time\nfraction"].map(str::to_owned);
        let mut table = TextTable::new(header.into_iter().chain(metrics.iter().map(format_column_header)), 2);
        let mut step = None;
        for [before, after] in row_indices.into_iter().map(|index| self.stages[index].as_pair()) {
            let mut add_row = |cells: Vec<String>| {
                table.rows.push(
                    cells
                        .into_iter()
                        .chain(std::iter::repeat(String::new()))
                        .take(metrics.len() + 3)
                        .collect(),
                );
            };
            let stage_step = after.or(before).map(|stage| stage.step);
            if std::mem::replace(&mut step, stage_step) != stage_step {
                add_row(vec!["step".to_owned(), elide_name(stage_step.unwrap_or_default())]);
            }
            for (side, stage) in [("A", before), ("B", after)] {
                let Some(stage) = stage else {
                    add_row(vec![format!("  {side}"), "(no such stage)".to_owned()]);
                    continue;
                };
                let is_repeated = side == "B" && before.is_some_and(|before| before.name == stage.name);
                let name = if is_repeated { String::new() } else { elide_name(stage.name) };
                let label_cells = [format!("  {side} {}", stage.id), name, format_percent(stage.time_share)];
                add_row(
                    label_cells.into_iter().chain(format_metric_cells(&metrics, &stage.metrics)).collect(),
                );
            }
        }
        format_table(table) + &footer
    }

    fn format_summary(&self) -> String {
        let outcomes = [self.before.outcome, self.after.outcome];
        let [left, right] = outcomes.map(format_outcome);
        match outcomes {
            [Outcome::Ok, Outcome::Ok] => {}
            [Outcome::Ok, _] => return format!("B fails ({right}), where A finishes."),
            [_, Outcome::Ok] => {
                return format!("B finishes, where A fails ({left}), so no limit on growth applies.");
            }
            _ => return format!("Both fail: A with {left}, and B with {right}."),
        }
        let spills = [&self.before, &self.after].map(|run| run.metrics.get(&Metric::DiskSpill));
        let [Some(&before), Some(&after)] = spills else {
            return "Spill cannot be compared: its metrics are missing from an event log.".to_owned();
        };
        if before == after {
            return match before {
                0 => "Neither spills to disk.".to_owned(),
                bytes => format!("Both spill {} to disk.", ByteSize(bytes)),
            };
        }
        let get_spill_delta = |stage: &&StageDiff| {
            let get_spill = |stage: &StageMetrics| i128::from(stage.metrics[&Metric::DiskSpill]);
            let [left, right] = stage.as_pair().map(|stage| stage.map_or(0, get_spill));
            if after > before { right - left } else { left - right }
        };
        let location = match self.stages.iter().max_by_key(get_spill_delta).map(StageDiff::as_pair) {
            Some([_, Some(stage)]) => format!(", mainly in its stage {}", stage.id),
            Some([Some(stage), None]) => format!(", mainly because it lacks A's stage {}", stage.id),
            _ => String::new(),
        };
        let comparative = if after > before { "more" } else { "less" };
        format!("B spills {} {comparative} to disk than A{location}.", ByteSize(after.abs_diff(before)))
    }
}

impl StageDiff<'_> {
    fn as_pair(&self) -> [Option<&StageMetrics<'_>>; 2] {
        [self.before.as_ref(), self.after.as_ref()]
    }
}

fn compute_relative_change(left: Option<&u64>, right: Option<&u64>, scale: u64) -> f64 {
    left.unwrap_or(&0).abs_diff(*right.unwrap_or(&0)) as f64 / scale.max(1) as f64
}

/// Returns the ascending indices of the rows to show, and a footer that counts the omitted rows.
fn select_largest_changes(
    weights: impl Iterator<Item = f64>,
    max_count: Option<usize>,
    noun: &str,
) -> (Vec<usize>, String) {
    let weights: Vec<_> = weights.collect();
    let mut row_indices: Vec<_> = (0..weights.len()).collect();
    let Some(max_count) = max_count else { return (row_indices, String::new()) };
    row_indices.retain(|&index| weights[index] >= MIN_RELATIVE_CHANGE);
    let qualifier = if row_indices.len() > max_count { "less" } else { "little or not at all" };
    row_indices.sort_by(|&left, &right| weights[right].total_cmp(&weights[left]));
    row_indices.truncate(max_count);
    row_indices.sort_unstable();
    let footer = match (weights.len() - row_indices.len()) as u64 {
        0 => String::new(),
        omitted_count => {
            format!(
                "Not listed: {} that changed {qualifier}. `--all` lists every one.\n",
                format_count(omitted_count, noun)
            )
        }
    };
    (row_indices, footer)
}

fn format_settings<'a>(settings: impl Iterator<Item = &'a SettingDiff<'a>>) -> String {
    let rows = settings.map(|setting| {
        let [before, after] = [setting.before, setting.after].map(|value| value.unwrap_or("(not set)"));
        [setting.key, before, after].map(str::to_owned).into()
    });
    format_table(TextTable { rows: rows.collect(), ..TextTable::new(["Setting", "A", "B"], 3) })
}

fn format_table(table: TextTable) -> String {
    if table.rows.is_empty() { String::new() } else { table.without_empty_columns().to_text() }
}

fn format_column_header(metric: &Metric) -> String {
    metric.label().replacen(' ', "\n", 1)
}

/// A zero value is an empty cell, as in Spark's UI.
fn format_metric_cells(columns: &[Metric], metrics: &MetricValues) -> impl Iterator<Item = String> {
    columns.iter().map(|metric| match metrics.get(metric) {
        None | Some(0) => String::new(),
        Some(&value) => metric.unit().format_value(value as f64),
    })
}

fn format_growth([before, after]: [u64; 2]) -> String {
    let ratio = after as f64 / before as f64;
    match before {
        _ if before == after => String::new(),
        0 => "new".to_owned(),
        _ if (ratio - 1.0).abs() < 0.0005 => "0%".to_owned(),
        _ if ratio >= 2.0 => format_ratio(ratio),
        _ => format!("{}{}", if ratio > 1.0 { "+" } else { "" }, format_percent(ratio - 1.0)),
    }
}

/// Elides the middle of a name above [`MAX_NAME_LENGTH`], because both ends of an operator chain identify a stage.
fn elide_name(name: &str) -> String {
    let characters: Vec<_> = name.chars().collect();
    if characters.len() <= MAX_NAME_LENGTH {
        return name.to_owned();
    }
    let (head, tail) =
        (&characters[..MAX_NAME_LENGTH / 2], &characters[characters.len() + 1 - MAX_NAME_LENGTH / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}
