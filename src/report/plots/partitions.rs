//! Shuffle partition sizes of the most skewed stage, or else of the stage with the largest partition.

use super::{create_csv_header, format_point_title, format_run_title, format_subtitle};
use crate::analysis::measure::{compute_median, sum_spill_files};
use crate::analysis::skew::find_skew;
use crate::analysis::sweep::{ReportData, SweepPoint};
use crate::metrics::TaskResult;
use crate::report::chart::{
    AnnotationPlacement, Chart, ChartAxis, Color, LegendSymbol, Mark, Panel, Tooltip, Unit,
};
use crate::report::format::{format_count, format_ratio};
use crate::results::StageResult;
use crate::units::ByteSize;

/// Above this partition count, a bar shows the largest of several adjacent partitions.
const MAX_BAR_COUNT: usize = 250;
/// The title is about the most skewed panel if it reaches this ratio, and otherwise about the largest partition.
const MIN_TITLE_SKEW_RATIO: f64 = 1.5;

struct PartitionSizes<'a> {
    point: &'a SweepPoint<'a>,
    stage: &'a StageResult,
    /// One attempt per partition, sorted by partition.
    tasks: Vec<&'a TaskResult>,
    max_bytes: u64,
    median_bytes: u64,
}

impl<'a> PartitionSizes<'a> {
    fn from_point(point: &'a SweepPoint) -> Option<Self> {
        // A failed stage lists only the partitions that ran before the failure.
        let is_complete = |stage: &&StageResult| point.is_ok() || stage.tasks.iter().all(|task| !task.failed);
        let stages = point.run.steps.iter().flat_map(|step| &step.stages).filter(is_complete);
        let stages: Vec<_> = stages.filter_map(|stage| Self::from_stage(point, stage)).collect();
        let overall_max_bytes = stages.iter().map(|stage| stage.max_bytes).max()?;
        // Ignore skew in a stage whose largest partition is at most a tenth of the run's largest.
        let is_skewed =
            |stage: &Self| stage.max_bytes > overall_max_bytes / 10 && find_skew(stage.stage).is_some();
        let get_excess_bytes =
            |stage: &Self| if is_skewed(stage) { stage.max_bytes - stage.median_bytes } else { 0 };
        stages.into_iter().max_by_key(|stage| (get_excess_bytes(stage), stage.max_bytes))
    }

    fn from_stage(point: &'a SweepPoint, stage: &'a StageResult) -> Option<Self> {
        let max_bytes = stage.tasks.iter().map(|task| task.shuffle_read_bytes).max()?;
        let mut tasks: Vec<_> = stage.tasks.iter().collect();
        tasks.sort_by_key(|task| (task.partition, task.failed));
        tasks.dedup_by_key(|task| task.partition);
        let median_bytes = compute_median(tasks.iter().map(|task| task.shuffle_read_bytes));
        (max_bytes > 0 && stage.summary.is_none()).then_some(Self {
            point,
            stage,
            tasks,
            max_bytes,
            median_bytes,
        })
    }

    fn compute_skew_ratio(&self) -> f64 {
        self.max_bytes as f64 / self.median_bytes.max(1) as f64
    }
}

pub(super) fn build_chart(report_data: &ReportData, points: &[&SweepPoint]) -> Option<Chart> {
    let stages: Vec<_> = points.iter().filter_map(|point| PartitionSizes::from_point(point)).collect();
    let has_failures = points.iter().any(|point| !point.is_ok());
    let largest_stage = stages.iter().max_by_key(|stage| stage.max_bytes)?;
    let overall_max_bytes = largest_stage.max_bytes;
    let title_stage = (stages.iter().filter(|stage| stage.compute_skew_ratio() >= MIN_TITLE_SKEW_RATIO))
        .max_by(|left, right| left.compute_skew_ratio().total_cmp(&right.compute_skew_ratio()))
        .unwrap_or(largest_stage);
    let max_bytes = ByteSize(title_stage.max_bytes);
    let text = match title_stage.median_bytes {
        0 => format!("most partitions are empty, and the largest holds {max_bytes}"),
        _ => format!(
            "the largest partition holds {max_bytes}, {} the median",
            format_ratio(title_stage.compute_skew_ratio())
        ),
    };
    let title = format_point_title(report_data, title_stage.point, &text);

    let mut csv_rows = create_csv_header([
        "point",
        "stage",
        "partition",
        "shuffle_read_bytes",
        "shuffle_read_records",
        "disk_bytes_spilled",
    ]);
    let mut panels = Vec::new();
    for PartitionSizes { point, stage, tasks, max_bytes, median_bytes } in &stages {
        let partition_count = tasks.len();
        let partitions_per_bar = partition_count.div_ceil(MAX_BAR_COUNT);
        let mut marks = Vec::new();
        for (bar_index, tasks) in tasks.chunks(partitions_per_bar).enumerate() {
            let task = tasks.iter().max_by_key(|task| task.shuffle_read_bytes)?;
            let values = [
                stage.id.into(),
                task.partition.into(),
                task.shuffle_read_bytes,
                task.shuffle_read_records,
                task.disk_bytes_spilled,
            ];
            csv_rows.push(
                std::iter::once(point.label.clone()).chain(values.map(|value| value.to_string())).collect(),
            );
            let start = (bar_index * partitions_per_bar) as f64 - 0.5;
            let inset = if partition_count <= 40 { 0.08 } else { 0.0 };
            marks.push(Mark::Rectangle {
                start: (start + inset, 0.0),
                end: (start + tasks.len() as f64 - inset, task.shuffle_read_bytes as f64),
                color: if sum_spill_files(task) > 0 { Color::ORANGE } else { Color::SKY_BLUE },
                tooltip: Tooltip::from_text(format!(
                    "partition {}: {}, {}",
                    task.partition,
                    ByteSize(task.shuffle_read_bytes),
                    format_count(task.shuffle_read_records, "row")
                )),
            });
        }
        let range = (-0.5, partition_count as f64 - 0.5);
        marks.push(Mark::DashedLine {
            start: (range.0, *median_bytes as f64),
            end: (range.1, *median_bytes as f64),
            color: Color::FOREGROUND,
        });
        // The panels share a scale, on which the height of such short bars cannot be read.
        if *max_bytes <= overall_max_bytes / 4 {
            marks.push(Mark::Annotation {
                position: (range.0, *max_bytes as f64),
                placement: AnnotationPlacement::Above,
                text: format!("largest {}, median {}", ByteSize(*max_bytes), ByteSize(*median_bytes)),
            });
        }
        let grouping = if partitions_per_bar > 1 {
            format!(", the largest of each {partitions_per_bar}")
        } else {
            String::new()
        };
        let x = ChartAxis::from_zero(
            format!("partition of stage {}{grouping}", stage.id),
            Unit::Count,
            partition_count as f64,
            0.0,
        );
        let ticks = x.ticks.iter().filter(|tick| tick.0 < partition_count as f64).cloned().collect();
        panels.push(Panel {
            title: format_run_title(report_data, point),
            x: ChartAxis { range, ticks, ..x },
            y: ChartAxis::from_zero("Shuffle read", Unit::Bytes, overall_max_bytes as f64, 0.05),
            height: if stages.len() > 2 { 140.0 } else { 220.0 },
            marks,
        });
    }
    let has_task_with_spill_state = |has_spilled: bool| {
        stages.iter().flat_map(|stage| &stage.tasks).any(|task| (sum_spill_files(task) > 0) == has_spilled)
    };
    let legend = [
        (LegendSymbol::Fill(Color::SKY_BLUE), "fits in memory", has_task_with_spill_state(false)),
        (LegendSymbol::Fill(Color::ORANGE), "spills", has_task_with_spill_state(true)),
        (LegendSymbol::DashedLine(Color::FOREGROUND), "median", true),
    ];
    Some(Chart {
        stem: "partition-sizes".to_owned(),
        title,
        subtitle: format_subtitle(
            report_data,
            stages.iter().map(|stage| stage.point),
            false,
            &[
                "Compressed sizes, in the most skewed stage or else the one with the largest partition.",
                if has_failures { "A stage that fails is not drawn." } else { "" },
            ],
        ),
        legend: legend
            .into_iter()
            .filter(|entry| entry.2)
            .map(|(symbol, name, _)| (symbol, name.to_owned()))
            .collect(),
        panels,
        min_panel_width: 340.0,
        csv_rows,
        ..Chart::from_points(report_data, stages.iter().map(|stage| stage.point), false)
    })
}
