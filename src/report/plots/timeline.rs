//! A timeline of tasks by slot, with stragglers highlighted.

use super::{create_csv_header, format_point_title, format_run_title, truncate_title};
use crate::analysis::finding::summarize_run;
use crate::analysis::measure::{get_end_us, get_stage_span, sum_spill_files};
use crate::analysis::skew::{Straggler, find_straggler, get_min_delay_us};
use crate::analysis::sweep::{ReportData, SweepPoint};
use crate::metrics::{EngineKind, TaskResult};
use crate::report::chart::{
    AnnotationPlacement, Chart, ChartAxis, Color, LegendSymbol, Mark, Panel, Tooltip, Unit,
};
use crate::report::format::{Micros, format_count, format_ratio};
use crate::report::slots::{assign_slots, compute_slot_spans};
use crate::results::{RunResult, StageResult};
use crate::scenario::imported::format_stage_list;
use crate::units::{ByteSize, Count};

/// Above this task count, adjacent tasks in a row are merged into one bar.
const MAX_BAR_COUNT: usize = 500;
/// Bars are merged across gaps shorter than the run's duration divided by this value.
const RESOLUTION: u64 = 150;
/// With more slots than this, several share a row.
const MAX_ROW_COUNT: usize = 32;
const MAX_STAGE_MARK_COUNT: usize = 16;
/// The height of a row of stage labels, in pixels.
const LABEL_ROW_HEIGHT: f64 = 16.0;
/// The height of the line above the stages of the first finding, with its label.
const FINDING_ROW_HEIGHT: f64 = 22.0;
const FINDING_LINE_WIDTH: f64 = 4.0;
const FINDING_COLOR: Color = Color::BLUE;

/// In the order of drawing, so that the rarer kinds stay visible.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum BarKind {
    Normal,
    Spilled,
    Straggler,
    Failed,
}

const BAR_STYLES: [(&str, Color); 4] = [
    ("task", Color::SKY_BLUE),
    ("task that spilled", Color::ORANGE),
    ("straggler", Color::VERMILION),
    ("failed task", Color::FOREGROUND),
];

struct Bar<'a> {
    kind: BarKind,
    row_index: usize,
    start_us: u64,
    end_us: u64,
    task_count: u64,
    /// The first of its tasks.
    stage: &'a StageResult,
    task: &'a TaskResult,
}

fn iter_stages(run: &RunResult) -> impl Iterator<Item = &StageResult> {
    run.steps.iter().flat_map(|step| &step.stages)
}

pub(super) fn build_chart(report_data: &ReportData, points: &[&SweepPoint]) -> Option<Chart> {
    let is_complete = |point: &&SweepPoint| {
        get_end_us(point.run) > 0 && iter_stages(point.run).all(|stage| stage.summary.is_none())
    };
    let points: Vec<_> = points.iter().copied().filter(is_complete).collect();
    let is_spark = |point: &SweepPoint| point.run.engine_kind() == EngineKind::Spark;
    let stragglers: Vec<_> = points.iter().map(|point| find_slowest_straggler(point.run)).collect();
    let title = format_title(report_data, &points, &stragglers);

    let mut csv_rows = create_csv_header([
        "point",
        "kind",
        "row",
        "start_us",
        "end_us",
        "tasks",
        "first_stage",
        "first_partition",
    ]);
    let mut panels = Vec::new();
    let mut has_kind = [false; BAR_STYLES.len()];
    let mut has_finding_stage = false;
    let mut shared_rows_note = String::new();
    for (point, straggler) in points.iter().zip(&stragglers) {
        let (bars, slot_count) = build_bars(point.run, straggler.as_ref());
        if slot_count > MAX_ROW_COUNT {
            shared_rows_note = format!(" Slots beyond {MAX_ROW_COUNT} share rows.");
        }
        for bar in &bars {
            has_kind[bar.kind as usize] = true;
            let values = [
                bar.row_index as u64,
                bar.start_us,
                bar.end_us,
                bar.task_count,
                bar.stage.id.into(),
                bar.task.partition.into(),
            ];
            let names = [point.label.clone(), BAR_STYLES[bar.kind as usize].0.to_owned()];
            csv_rows.push(names.into_iter().chain(values.map(|value| value.to_string())).collect());
        }
        // Runs on the same clock share an x axis range, so that their durations are comparable.
        let max_end_us = points
            .iter()
            .filter(|other_point| is_spark(other_point) == is_spark(point))
            .map(|other_point| get_end_us(other_point.run))
            .max()?;
        let clock_label = if is_spark(point) { "Spark's clock" } else { "emulated clock" };
        let row_count = slot_count.min(MAX_ROW_COUNT) as f64;
        let height = (row_count * 22.0).clamp(34.0, 260.0);
        let finding_stages = find_finding_stages(point.run);
        has_finding_stage |= finding_stages.is_some();
        // The stage labels are above the first slot, and the finding's line and label are above them.
        let label_height = LABEL_ROW_HEIGHT + if finding_stages.is_some() { FINDING_ROW_HEIGHT } else { 0.0 };
        let to_y = |height_above_slots: f64| -height_above_slots * row_count / height;
        let top = to_y(label_height);
        let line_y = to_y(LABEL_ROW_HEIGHT + FINDING_LINE_WIDTH);
        let mut marks = create_stage_marks(point.run, to_y(LABEL_ROW_HEIGHT), row_count);
        marks
            .extend(finding_stages.iter().flat_map(|stages| create_finding_marks(point.run, stages, line_y)));
        marks.extend(bars.iter().map(create_bar_mark));
        panels.push(Panel {
            title: format_run_title(report_data, point),
            x: ChartAxis::from_zero(clock_label, Unit::Milliseconds, max_end_us as f64 / 1e3, 0.01),
            y: ChartAxis::new(
                format!(
                    "{} on {}",
                    format_count(point.run.totals().tasks, "task"),
                    format_count(slot_count as u64, "slot")
                ),
                (row_count, top),
                Vec::new(),
            ),
            height: height + label_height,
            marks,
        });
    }
    let clock_label = if points.iter().all(|point| is_spark(point)) {
        "Times are Spark's own."
    } else {
        "Times are on the logical clock, not Spark's."
    };
    let legend = (BAR_STYLES.into_iter().zip(has_kind))
        .chain([(("stage of the first finding", FINDING_COLOR), has_finding_stage)])
        .filter_map(|(style, is_present)| is_present.then_some(style));
    (!panels.is_empty()).then(|| Chart {
        stem: "task-timeline".to_owned(),
        title,
        subtitle: format!("{}. {clock_label}{shared_rows_note}", truncate_title(report_data)),
        legend: legend.map(|(name, color)| (LegendSymbol::Fill(color), name.to_owned())).collect(),
        panels,
        csv_rows,
        ..Chart::from_points(report_data, points.iter().copied(), points.iter().all(|point| is_spark(point)))
    })
}

/// States the slowest straggler, or else the most failures, or else the most tasks that spill.
fn format_title(
    report_data: &ReportData,
    points: &[&SweepPoint],
    stragglers: &[Option<Straggler>],
) -> String {
    let point_stragglers =
        points.iter().zip(stragglers).filter_map(|(point, straggler)| Some((*point, straggler.as_ref()?)));
    let slowest_straggler = point_stragglers.max_by_key(|(_, straggler)| straggler.task.duration_us());
    let straggler_title = slowest_straggler.map(|(point, Straggler { stage, task, median_us })| {
        let ratio = format_ratio(task.duration_us() as f64 / (*median_us).max(1) as f64);
        let (partition, id) = (task.partition, stage.id);
        (
            point,
            format!("partition {partition} of stage {id} is a straggler: it takes {ratio} the median time"),
        )
    });
    let format_task_count = |is_counted: fn(&TaskResult) -> bool, verb: &str| {
        let count_tasks =
            |point: &SweepPoint| point.run.tasks().filter(|task| is_counted(task)).count() as u64;
        let counts = points.iter().map(|&point| (point, count_tasks(point)));
        let (point, count) = counts.filter(|(_, count)| *count > 0).max_by_key(|(_, count)| *count)?;
        let ending = if count == 1 { "s" } else { "" };
        Some((point, format!("no task is a straggler, but {} {verb}{ending}", Count(count))))
    };
    straggler_title
        .or_else(|| format_task_count(|task| task.failed, "fail"))
        .or_else(|| format_task_count(|task| sum_spill_files(task) > 0, "spill"))
        .map_or("No stage has a straggler".to_owned(), |(point, text)| {
            format_point_title(report_data, point, &text)
        })
}

/// The stages that a run's first finding names.
struct FindingStages {
    ids: Vec<u32>,
    label: String,
}

fn find_finding_stages(run: &RunResult) -> Option<FindingStages> {
    // A point of a sweep has no diagnosis, and its finding names one stage.
    let Some(diagnosis) = &run.diagnosis else {
        let stage = summarize_run(run).findings.iter().find_map(|finding| finding.stage)?;
        return Some(FindingStages {
            ids: vec![stage.id],
            label: format!("stage {}: {}", stage.id, stage.name),
        });
    };
    let finding = diagnosis.findings.first().filter(|finding| !finding.stages.is_empty())?;
    let subject = finding.operator.as_ref().unwrap_or(&finding.title);
    let label = format!("{}: {subject}", format_stage_list(&finding.stages));
    Some(FindingStages { ids: finding.stages.clone(), label })
}

/// A horizontal line at `y` over the time span of each of `stages`, and one label above the first.
fn create_finding_marks(run: &RunResult, stages: &FindingStages, y: f64) -> Vec<Mark> {
    let spans = iter_stages(run).filter(|stage| stages.ids.contains(&stage.id)).filter_map(get_stage_span);
    let spans_ms =
        Vec::from_iter(spans.map(|(start_us, end_us)| (start_us as f64 / 1e3, end_us as f64 / 1e3)));
    let label = spans_ms.iter().map(|span| span.0).reduce(f64::min).map(|start_ms| Mark::Annotation {
        position: (start_ms, y),
        placement: AnnotationPlacement::Above,
        text: stages.label.clone(),
    });
    let lines = spans_ms.iter().map(|&(start_ms, end_ms)| {
        Mark::new_line(vec![(start_ms, y), (end_ms, y)], FINDING_COLOR, FINDING_LINE_WIDTH)
    });
    label.into_iter().chain(lines).collect()
}

fn find_slowest_straggler(run: &RunResult) -> Option<Straggler<'_>> {
    let min_delay_us = get_min_delay_us(run);
    let stragglers = iter_stages(run).filter_map(|stage| find_straggler(stage, min_delay_us));
    stragglers.max_by_key(|straggler| straggler.task.duration_us())
}

/// Returns the bars, and the number of slots that the tasks used.
fn build_bars<'a>(run: &'a RunResult, straggler: Option<&Straggler>) -> (Vec<Bar<'a>>, usize) {
    let iter_tasks = || iter_stages(run).flat_map(|stage| stage.tasks.iter().map(move |task| (stage, task)));
    let spans = compute_slot_spans(run);
    let slots = assign_slots(&spans);
    let slot_count = slots.iter().max().map_or(1, |max_slot| max_slot + 1);
    let bar = |(index, (stage, task)): (usize, (&'a StageResult, &'a TaskResult))| {
        let kind = match task {
            _ if task.failed => BarKind::Failed,
            _ if straggler.is_some_and(|straggler| std::ptr::eq(straggler.task, task)) => BarKind::Straggler,
            _ if sum_spill_files(task) > 0 => BarKind::Spilled,
            _ => BarKind::Normal,
        };
        let row = slots[index] * slot_count.min(MAX_ROW_COUNT) / slot_count;
        let (start_us, end_us) = spans[index];
        Bar { kind, row_index: row, start_us, end_us, task_count: 1, stage, task }
    };
    let mut bars: Vec<_> = iter_tasks().enumerate().map(bar).collect();
    bars.sort_by_key(|bar| (bar.kind, bar.row_index, bar.start_us));
    if bars.len() > MAX_BAR_COUNT {
        let max_gap_us = get_end_us(run) / RESOLUTION;
        bars.dedup_by(|next, bar| {
            let should_merge = (next.kind, next.row_index) == (bar.kind, bar.row_index)
                && next.start_us <= bar.end_us.saturating_add(max_gap_us);
            if should_merge {
                bar.end_us = bar.end_us.max(next.end_us);
                bar.task_count += 1;
            }
            should_merge
        });
    }
    (bars, slot_count)
}

fn create_bar_mark(bar: &Bar) -> Mark {
    let (name, color) = BAR_STYLES[bar.kind as usize];
    let spill = match sum_spill_files(bar.task) {
        0 => String::new(),
        bytes => format!(", {} spilled", ByteSize(bytes)),
    };
    let text = match bar.task_count {
        1 => format!(
            "stage {}, partition {}: {}{spill}",
            bar.stage.id,
            bar.task.partition,
            Micros(bar.task.duration_us())
        ),
        task_count => format!("{} × {name}, from stage {} on", Count(task_count), bar.stage.id),
    };
    let row = bar.row_index as f64;
    Mark::Rectangle {
        start: (bar.start_us as f64 / 1e3, row + 0.08),
        end: (bar.end_us as f64 / 1e3, row + 0.92),
        color,
        tooltip: Tooltip::from_text(text),
    }
}

/// A vertical line and a label at the start of each of the longest stages.
fn create_stage_marks(run: &RunResult, top: f64, bottom: f64) -> Vec<Mark> {
    let get_span = |stage: &StageResult| {
        let (start, end) = get_stage_span(stage)?;
        Some((std::cmp::Reverse(end.saturating_sub(start)), start, stage.id))
    };
    let mut spans: Vec<_> = iter_stages(run).filter_map(get_span).collect();
    spans.sort_unstable();
    let marks = spans.into_iter().take(MAX_STAGE_MARK_COUNT).flat_map(|(_, start, id)| {
        let x = start as f64 / 1e3;
        [
            Mark::new_line(vec![(x, top * 0.15), (x, bottom)], Color::GREY, 1.0),
            Mark::Annotation {
                position: (x, 0.0),
                placement: AnnotationPlacement::Above,
                text: format!("stage {id}"),
            },
        ]
    });
    marks.collect()
}
