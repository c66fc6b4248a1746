//! One executor's execution, storage and untracked memory over time.

use super::{create_csv_header, format_point_title, format_run_title, truncate_title};
use crate::analysis::measure::{get_end_us, saturating_sum};
use crate::analysis::sweep::{ReportData, SweepPoint};
use crate::metrics::{Outcome, PoolSample, TaskResult};
use crate::report::chart::{
    AnnotationPlacement, Chart, ChartAxis, Color, LegendSymbol, Mark, MarkerShape, Panel, Tooltip, Unit,
};
use crate::report::format::{Micros, format_count};
use crate::report::run_detail::format_spill_cause;
use crate::results::RunResult;
use crate::units::ByteSize;

/// The approximate numbers of samples and of markers that fit a panel's width.
const MAX_SAMPLE_COUNT: u64 = 700;
const MAX_MARKER_COUNT: u64 = 110;
/// The number of time intervals that get a tooltip with their peak.
const INTERVAL_COUNT: u64 = 30;

/// In stacking order. Storage is at the bottom, so that it can be compared with the storage region.
const LAYERS: [(&str, Color); 3] =
    [("storage", Color::GREEN), ("execution", Color::SKY_BLUE), ("untracked heap", Color::ORANGE)];
const SPILL_MARKER: (Color, MarkerShape) = (Color::VERMILION, MarkerShape::Triangle);
const OOM_MARKER: (Color, MarkerShape) = (Color::FOREGROUND, MarkerShape::Cross);
const EVICTION_MARKER: (Color, MarkerShape) = (Color::FOREGROUND, MarkerShape::Diamond);

fn get_layer_bytes(sample: &PoolSample) -> [f64; 3] {
    [sample.storage_bytes, sample.execution_bytes, sample.untracked_bytes].map(|bytes| bytes as f64)
}

fn sum_layers(sample: &PoolSample) -> f64 {
    get_layer_bytes(sample).iter().sum()
}

fn to_ms(clock_us: u64) -> f64 {
    clock_us as f64 / 1e3
}

fn find_peak(samples: &[PoolSample]) -> Option<&PoolSample> {
    samples.iter().max_by(|left, right| sum_layers(left).total_cmp(&sum_layers(right)))
}

fn format_layers(sample: &PoolSample) -> String {
    let [storage, execution, untracked] = get_layer_bytes(sample).map(|bytes| ByteSize(bytes as u64));
    format!("{storage} of storage, {execution} of execution, {untracked} untracked")
}

fn iter_samples(run: &RunResult) -> impl Iterator<Item = &PoolSample> {
    let mut stages = Vec::from_iter(run.steps.iter().flat_map(|step| &step.stages));
    stages.sort_by_key(|stage| stage.pool.first().map(|sample| sample.clock_us));
    stages.into_iter().flat_map(|stage| &stage.pool)
}

/// The tasks of the executor whose pool is sampled, which is the first.
fn get_sampled_tasks(run: &RunResult) -> impl Iterator<Item = &TaskResult> {
    run.tasks().filter(|task| task.executor == 0)
}

fn get_last_clock_us(run: &RunResult) -> u64 {
    iter_samples(run).map(|sample| sample.clock_us).fold(get_end_us(run), u64::max)
}

pub(super) fn build_chart(report_data: &ReportData, points: &[&SweepPoint]) -> Option<Chart> {
    let points: Vec<_> = points
        .iter()
        .copied()
        .filter(|point| iter_samples(point.run).any(|sample| sum_layers(sample) > 0.0))
        .collect();
    let (title_point, text) = points
        .iter()
        .map(|point| (point, summarize_pool_usage(point)))
        .min_by_key(|(_, (rank, _))| std::cmp::Reverse(*rank))
        .map(|(point, (_, text))| (point, text))?;

    let mut csv_rows = create_csv_header([
        "point",
        "clock_us",
        "storage_bytes",
        "execution_bytes",
        "untracked_bytes",
        "evicted_blocks",
    ]);
    let mut panels = Vec::new();
    let max_end_us = points.iter().map(|point| get_last_clock_us(point.run)).max()?;
    let get_max_bytes =
        |run: &RunResult| iter_samples(run).map(sum_layers).fold(run.pool_bytes as f64, f64::max);
    let max_bytes = points.iter().map(|point| get_max_bytes(point.run)).fold(0.0, f64::max);
    for point in &points {
        let samples = downsample(point.run);
        csv_rows.extend(samples.iter().map(|sample| {
            let values = [
                sample.clock_us,
                sample.storage_bytes,
                sample.execution_bytes,
                sample.untracked_bytes,
                sample.evicted_blocks,
            ];
            std::iter::once(point.label.clone()).chain(values.map(|value| value.to_string())).collect()
        }));
        let height = if points.len() > 2 { 170.0 } else { 230.0 };
        panels.push(build_panel(
            format_run_title(report_data, point),
            point.run,
            &samples,
            height,
            max_end_us,
            max_bytes,
        ));
    }

    let samples = || points.iter().flat_map(|point| iter_samples(point.run));
    let visible_layers = LAYERS
        .iter()
        .enumerate()
        .filter(|(layer, _)| samples().any(|sample| get_layer_bytes(sample)[*layer] > 0.0));
    let mut legend: Vec<_> =
        visible_layers.map(|(_, &(name, color))| (LegendSymbol::Fill(color), name.to_owned())).collect();
    if points.iter().flat_map(|point| get_sampled_tasks(point.run)).any(|task| !task.spills.is_empty()) {
        legend.push((LegendSymbol::Marker(SPILL_MARKER.0, SPILL_MARKER.1), "spill".to_owned()));
    }
    if samples().any(|sample| sample.evicted_blocks > 0) {
        legend.push((LegendSymbol::Marker(EVICTION_MARKER.0, EVICTION_MARKER.1), "eviction".to_owned()));
    }
    if points.iter().any(|point| point.run.outcome == Outcome::OomHeap) {
        legend.push((LegendSymbol::Marker(OOM_MARKER.0, OOM_MARKER.1), "OutOfMemoryError".to_owned()));
    }
    if samples().any(|sample| sample.storage_bytes > 0) {
        legend.push((
            LegendSymbol::DashedLine(Color::FOREGROUND),
            "storage region: execution cannot evict below it".to_owned(),
        ));
    }
    Some(Chart {
        stem: "pool-over-time".to_owned(),
        title: format_point_title(report_data, title_point, &text),
        subtitle: format!(
            "{}. One executor's memory, as emulated. Times are on the logical clock, not Spark's.",
            truncate_title(report_data)
        ),
        legend,
        panels,
        min_panel_width: 0.0,
        csv_rows,
        ..Chart::from_points(report_data, points.iter().copied(), false)
    })
}

/// Returns a priority and a title for the run. The chart takes the title with the highest priority.
fn summarize_pool_usage(point: &SweepPoint) -> ((u8, u64), String) {
    let run = point.run;
    let spill_count = saturating_sum(get_sampled_tasks(run).map(|task| task.spill_count));
    let evicted_blocks = saturating_sum(iter_samples(run).map(|sample| sample.evicted_blocks));
    let get_peak = |layer: usize| {
        ByteSize(iter_samples(run).map(|sample| get_layer_bytes(sample)[layer] as u64).max().unwrap_or(0))
    };
    let pool_size = ByteSize(run.pool_bytes);
    let spills_text = format_count(spill_count, "time");
    let spill_clause = if spill_count > 0 { format!(" and spills {spills_text}") } else { String::new() };
    let usage_text = if get_peak(1).to_string() == pool_size.to_string() {
        format!("fills the {pool_size} pool")
    } else {
        format!("takes up to {} of the {pool_size} pool", get_peak(1))
    };
    if !point.is_ok() {
        let mut peaks = [(get_peak(1), "execution memory"), (get_peak(2), "untracked heap")];
        peaks.sort_by_key(|(peak, _)| std::cmp::Reverse(peak.0));
        let peaks_text = peaks.map(|(peak, name)| format!("{peak} of {name}")).join(" and ");
        ((3, 0), format!("the job fails with up to {peaks_text}"))
    } else if evicted_blocks > 0 {
        let blocks_text = format_count(evicted_blocks, "cached block");
        (
            (2, evicted_blocks),
            format!(
                "execution {usage_text}{spill_clause}; {blocks_text} {} evicted",
                if evicted_blocks == 1 { "is" } else { "are" }
            ),
        )
    } else if get_peak(0).0 > run.pool_bytes / 5 {
        (
            (1, spill_count),
            format!(
                "storage holds {} of the {pool_size} pool, and execution takes up to {}{spill_clause}",
                get_peak(0),
                get_peak(1)
            ),
        )
    } else {
        ((u8::from(spill_count > 0), spill_count), format!("execution {usage_text}{spill_clause}"))
    }
}

/// Keeps the minimum and maximum sample of each time bucket, which preserves the sawtooth pattern of spills.
fn downsample(run: &RunResult) -> Vec<PoolSample> {
    let mut samples: Vec<_> = iter_samples(run).copied().collect();
    samples.sort_by_key(|sample| sample.clock_us);
    if samples.len() as u64 <= MAX_SAMPLE_COUNT {
        return samples;
    }
    let bucket_us = samples[samples.len() - 1].clock_us / (MAX_SAMPLE_COUNT / 2) + 1;
    let extremes = samples
        .chunk_by(|left, right| left.clock_us / bucket_us == right.clock_us / bucket_us)
        .flat_map(|chunk| {
            let compare_totals = |left: &usize, right: &usize| {
                sum_layers(&chunk[*left]).total_cmp(&sum_layers(&chunk[*right]))
            };
            let min_index = (0..chunk.len()).min_by(compare_totals).unwrap_or(0);
            let max_index = (0..chunk.len()).max_by(compare_totals).unwrap_or(0);
            let evicted_blocks =
                chunk.iter().fold(0, |sum, sample| sample.evicted_blocks.saturating_add(sum));
            [
                PoolSample { evicted_blocks, ..chunk[min_index.min(max_index)] },
                PoolSample { evicted_blocks: 0, ..chunk[min_index.max(max_index)] },
            ]
        });
    extremes.collect()
}

/// `max_end_us` and `max_bytes` are the maxima over all panels, which share both scales.
fn build_panel(
    title: String,
    run: &RunResult,
    samples: &[PoolSample],
    height: f64,
    max_end_us: u64,
    max_bytes: f64,
) -> Panel {
    // The marker rows and the pool's label need 34 pixels above the areas.
    let mut y = ChartAxis::from_zero("", Unit::Bytes, max_bytes, 34.0 / height);
    let max_plotted_bytes = y.range.1 * (1.0 - 20.0 / height);
    y.ticks.retain(|tick| tick.0 <= max_plotted_bytes);
    let end_us = get_last_clock_us(run);
    let x = ChartAxis::from_zero("emulated clock", Unit::Milliseconds, to_ms(max_end_us), 0.01);

    let iter_end_times =
        || samples.iter().skip(1).map(|sample| to_ms(sample.clock_us)).chain([to_ms(end_us)]);

    // Draw each layer down to zero, the top layer first, so that no gap appears between layers.
    let mut marks = Vec::new();
    for (layer, &(_, color)) in LAYERS.iter().enumerate().rev() {
        if samples.iter().any(|sample| get_layer_bytes(sample)[layer] > 0.0) {
            let steps = samples.iter().zip(iter_end_times()).flat_map(|(sample, end_ms)| {
                let top: f64 = get_layer_bytes(sample)[..=layer].iter().sum();
                [(to_ms(sample.clock_us), top), (end_ms, top)]
            });
            let baseline = [(to_ms(end_us), 0.0), (to_ms(samples[0].clock_us), 0.0)];
            marks.push(Mark::Area { outline: steps.chain(baseline).collect(), color });
        }
    }

    marks.extend(create_interval_marks(samples, end_us, max_end_us / INTERVAL_COUNT + 1));

    // Draw the peak separately, because its duration can be zero, as when it fails the job.
    if let Some(peak) = find_peak(samples) {
        let x_position = to_ms(peak.clock_us);
        let text = format!("peak: {}", format_layers(peak));
        for (layer, &(_, color)) in
            LAYERS.iter().enumerate().rev().filter(|(layer, _)| get_layer_bytes(peak)[*layer] > 0.0)
        {
            let base_bytes = get_layer_bytes(peak)[..layer].iter().sum();
            let end = (x_position, get_layer_bytes(peak)[..=layer].iter().sum());
            marks.push(Mark::Rectangle {
                start: (x_position - to_ms(max_end_us) / 250.0, base_bytes),
                end,
                color,
                tooltip: Tooltip::from_text(text.clone()),
            });
        }
        if run.outcome == Outcome::OomHeap {
            marks.push(Mark::new_marker(
                (x_position, sum_layers(peak)),
                OOM_MARKER,
                Tooltip::from_text(text),
            ));
        }
    }

    let get_horizontal_line = |bytes: u64| ((0.0, bytes as f64), (x.range.1, bytes as f64));
    if samples.iter().any(|sample| sample.storage_bytes > 0) {
        let (start, end) = get_horizontal_line(run.protected_storage_bytes);
        marks.push(Mark::DashedLine { start, end, color: Color::FOREGROUND });
    }
    let (start, end) = get_horizontal_line(run.pool_bytes);
    marks.push(Mark::new_line(vec![start, end], Color::FOREGROUND, 1.0));
    marks.push(Mark::Annotation {
        position: start,
        placement: AnnotationPlacement::Above,
        text: format!("pool {}", ByteSize(run.pool_bytes)),
    });
    // A limit of 0 is not drawn: it means that one array cannot be allocated at any heap usage.
    if let Some(heap) = &run.heap
        && !heap.of_driver
        && heap.limit_bytes > 0
        && heap.limit_bytes as f64 <= max_plotted_bytes
    {
        let (start, end) = get_horizontal_line(heap.limit_bytes);
        marks.push(Mark::new_line(vec![start, end], Color::VERMILION, 1.5));
        let (x_position, placement) = if heap.limit_bytes / 5 > run.pool_bytes / 4 {
            (start, AnnotationPlacement::Above)
        } else {
            (end, AnnotationPlacement::AboveLeft)
        };
        marks.push(Mark::Annotation {
            position: x_position,
            placement,
            text: format!("OutOfMemoryError above {}", ByteSize(heap.limit_bytes)),
        });
    }

    let mut spills = Vec::from_iter(get_sampled_tasks(run).flat_map(|task| &task.spills));
    spills.sort_by_key(|spill| spill.clock_us);
    let get_bucket = |clock_us: u64| clock_us / (max_end_us / MAX_MARKER_COUNT + 1);
    let create_marker = |clock_us, y_offset: f64, (color, shape), text| Mark::Marker {
        position: (to_ms(clock_us), y.range.1),
        offset: (0.0, y_offset),
        shape,
        color,
        tooltip: Tooltip::from_text(text),
    };
    marks.extend(spills.chunk_by(|left, right| get_bucket(left.clock_us) == get_bucket(right.clock_us)).map(
        |spills| {
            let first_spill = spills[0];
            let spills_text = format_count(spills.len() as u64, "spill");
            let freed_size =
                ByteSize(spills.iter().fold(0, |sum, spill| spill.memory_bytes.saturating_add(sum)));
            create_marker(
                first_spill.clock_us,
                2.0,
                SPILL_MARKER,
                format!(
                    "{spills_text} of the {} freed {freed_size}: {}",
                    first_spill.consumer,
                    format_spill_cause(first_spill.cause)
                ),
            )
        },
    ));
    let evictions: Vec<_> = samples.iter().filter(|sample| sample.evicted_blocks > 0).collect();
    marks.extend(
        evictions.chunk_by(|left, right| get_bucket(left.clock_us) == get_bucket(right.clock_us)).map(
            |samples| {
                let block_count =
                    samples.iter().fold(0, |sum, sample| sample.evicted_blocks.saturating_add(sum));
                create_marker(
                    samples[0].clock_us,
                    12.0,
                    EVICTION_MARKER,
                    format!("{} evicted", format_count(block_count, "block")),
                )
            },
        ),
    );
    Panel { title, x, y, height, marks }
}

/// A tooltip for each `interval_us` up to `end_us`. `samples` are sorted by time, and each holds until the next.
fn create_interval_marks(
    samples: &[PoolSample],
    end_us: u64,
    interval_us: u64,
) -> impl Iterator<Item = Mark> {
    (0..end_us.div_ceil(interval_us)).filter_map(move |index| {
        let start_us = index * interval_us;
        let stop_us = start_us.saturating_add(interval_us).min(end_us);
        let first_index = samples.partition_point(|sample| sample.clock_us <= start_us).saturating_sub(1);
        let peak =
            find_peak(&samples[first_index..samples.partition_point(|sample| sample.clock_us < stop_us)])?;
        let text = format!("{} to {}: up to {}", Micros(start_us), Micros(stop_us), format_layers(peak));
        Some(Mark::TooltipTarget {
            start: (to_ms(start_us), 0.0),
            end: (to_ms(stop_us), sum_layers(peak)),
            tooltip: Tooltip::from_text(text),
        })
    })
}
