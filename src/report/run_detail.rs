//! The details of one run, as tables and labelled lines.

use std::collections::BTreeMap;

use super::finding::format_heap_consumer;
use super::format::{Micros, format_count, format_percent};
use super::labels::format_time_source;
use super::table::TextTable;
use super::usage::{format_bytes, format_time};
use crate::analysis::measure::{compute_median, sum_uncounted_spill};
use crate::metrics::{HeapVerdict, SpillCause};
use crate::results::{Histogram, Histograms, RunResult, StepResult};
use crate::units::{ByteSize, Count};

/// The stages, with the columns of Spark's UI. As in the UI, a zero value is an empty cell.
pub(super) fn build_stage_table(result: &RunResult) -> TextTable {
    let header = [
        "Stage",
        "Operators",
        "Tasks",
        "Duration",
        "Slowest\ntask",
        "Shuffle\nread",
        "Shuffle\nwrite",
        "Spill\n(memory)",
        "Spill\n(disk)",
        "Spills",
        "Peak exec\nmemory",
    ];
    let mut table = TextTable::new(header, 2);
    let blank_if_zero = |value: u64, text: String| if value == 0 { String::new() } else { text };
    for step in &result.steps {
        for stage in &step.stages {
            let totals = stage.totals();
            let failed_attempt_count = stage.tasks.iter().filter(|task| task.failed).count() as u64;
            let failed_attempt_count =
                blank_if_zero(failed_attempt_count, format!(" ({} failed)", Count(failed_attempt_count)));
            table.rows.push(vec![
                stage.id.to_string(),
                if stage.name.is_empty() { step.label() } else { &stage.name }.to_owned(),
                format!("{}{failed_attempt_count}", Count(totals.tasks)),
                format_time(stage.wall_ms),
                format_time(totals.slowest_task_ms),
                format_bytes(totals.shuffle_read_bytes),
                format_bytes(totals.shuffle_write_bytes),
                format_bytes(totals.memory_bytes_spilled),
                format_bytes(totals.disk_bytes_spilled),
                blank_if_zero(totals.spill_count, Count(totals.spill_count).to_string()),
                format_bytes(totals.peak_execution_memory),
            ]);
        }
    }
    table.without_empty_columns()
}

/// One of the distributions that a run records.
pub(super) struct HistogramDefinition {
    pub name: &'static str,
    pub is_time: bool,
    pub is_spill: bool,
    pub get_histogram: fn(&Histograms) -> &Histogram,
}

pub(super) const HISTOGRAM_DEFINITIONS: [HistogramDefinition; 5] = [
    HistogramDefinition {
        name: "Task time",
        is_time: true,
        is_spill: false,
        get_histogram: |histograms| &histograms.task_time_us,
    },
    HistogramDefinition {
        name: "Spill latency",
        is_time: true,
        is_spill: true,
        get_histogram: |histograms| &histograms.spill_latency_us,
    },
    HistogramDefinition {
        name: "Merge time",
        is_time: true,
        is_spill: false,
        get_histogram: |histograms| &histograms.merge_time_us,
    },
    HistogramDefinition {
        name: "Spill size",
        is_time: false,
        is_spill: true,
        get_histogram: |histograms| &histograms.spill_size_bytes,
    },
    HistogramDefinition {
        name: "Shuffle block size",
        is_time: false,
        is_spill: false,
        get_histogram: |histograms| &histograms.shuffle_block_bytes,
    },
];

pub(super) fn build_percentile_table(result: &RunResult) -> TextTable {
    let mut table = TextTable::new(["Distribution", "Count", "p50", "p90", "p99", "Max"], 1);
    for distribution in &HISTOGRAM_DEFINITIONS {
        let histogram = (distribution.get_histogram)(&result.histograms);
        if histogram.count() > 0 {
            let values = [0.5, 0.9, 0.99, 1.0].map(|quantile| match histogram.quantile(quantile) {
                micros if distribution.is_time => Micros(micros).to_string(),
                bytes => ByteSize(bytes).to_string(),
            });
            let labels = [distribution.name.to_owned(), Count(histogram.count()).to_string()];
            table.rows.push(labels.into_iter().chain(values).collect());
        }
    }
    table
}

/// A label and its text. An empty label continues the previous line.
pub(super) type DetailLine = (&'static str, String);

/// The memory metrics that Spark's UI omits.
pub(super) fn list_memory_details(result: &RunResult) -> Vec<DetailLine> {
    let totals = result.totals();
    let mut details = Vec::new();
    if totals.true_peak_bytes > 0 {
        let (true_peak, reported_peak) =
            (ByteSize(totals.true_peak_bytes), ByteSize(totals.peak_execution_memory));
        details
            .push(("True peak", format!("{true_peak} acquired by one task; Spark reports {reported_peak}")));
    }
    let mut totals_by_cause = BTreeMap::<_, (u64, u64)>::new();
    let iter_stages = || result.steps.iter().flat_map(|step| &step.stages);
    // A downsampled stage lists only some of its spills, so its counts would be too low.
    let complete_stages = iter_stages().filter(|stage| stage.summary.is_none());
    for spill in complete_stages.flat_map(|stage| &stage.tasks).flat_map(|task| &task.spills) {
        let (count, bytes) = totals_by_cause.entry((spill.consumer, spill.cause)).or_default();
        *count += 1;
        *bytes = bytes.saturating_add(spill.disk_bytes);
    }
    push_lines(
        &mut details,
        "Spill causes",
        totals_by_cause.into_iter().map(|((consumer, cause), (count, bytes))| {
            let spills_text = format_count(count, "spill");
            format!("{spills_text} ({}) of the {consumer}: {}", ByteSize(bytes), format_spill_cause(cause))
        }),
    );
    let bytes = ByteSize(iter_stages().map(sum_uncounted_spill).fold(0, u64::saturating_add));
    if bytes.0 > 0 {
        details.push(("Uncounted spill", format!("{bytes} written to disk that Spark's metrics omit")));
    }
    if totals.evicted_blocks > 0 {
        let blocks_text = format_count(totals.evicted_blocks, "cached block");
        details.push(("Evicted", format!("{blocks_text}, {}", ByteSize(totals.evicted_bytes))));
    }
    if totals.recomputed_blocks > 0 {
        let blocks_text = format_count(totals.recomputed_blocks, "block");
        let hits_text = format_count(totals.cache_hits, "cache hit");
        details.push(("Recomputed", format!("{blocks_text}, against {hits_text}")));
    }
    if totals.memory_waits > 0 {
        details.push((
            "Waits",
            format!("{} for other tasks' memory", format_count(totals.memory_waits, "wait")),
        ));
    }
    if let Some(heap) = &result.heap {
        let label = if heap.of_driver { "Driver's heap (modelled)" } else { "Heap (modelled)" };
        push_lines(&mut details, label, format_heap_lines(heap));
    }
    details
}

pub(super) fn format_spill_cause(cause: SpillCause) -> &'static str {
    match cause {
        SpillCause::PageRefused => "page allocation failed",
        SpillCause::ArrayRefused => "pointer array growth failed",
        SpillCause::GrowthRefused => "no memory for its estimated size",
        SpillCause::Threshold => "a forced-spill threshold was reached",
        SpillCause::Evicted => "another operator in the task needed the memory",
        SpillCause::Remainder => "the last batch follows the earlier spills",
    }
}

fn format_heap_lines(heap: &HeapVerdict) -> Vec<String> {
    let relation = if heap.is_past_limit() { "above" } else { "below" };
    let margin = match heap.limit_bytes {
        0 => "with an array too large for this heap".to_owned(),
        limit => format!(
            "{} {relation} the OutOfMemoryError limit of {}",
            ByteSize(heap.peak_bytes.abs_diff(limit)),
            ByteSize(limit)
        ),
    };
    let mut lines =
        vec![format!("peak {} of {}, {margin}", ByteSize(heap.peak_bytes), ByteSize(heap.heap_bytes))];
    lines.extend(heap.heap_consumer().map(|consumer| {
        format!(
            "{} of it untracked; largest: {}, {}",
            ByteSize(heap.untracked_bytes),
            format_heap_consumer(consumer, heap.key.as_deref()),
            ByteSize(heap.consumer_bytes),
        )
    }));
    lines
}

/// What the steps read, cached and produced.
pub(super) fn list_data_details(result: &RunResult) -> Vec<DetailLine> {
    let mut details = Vec::new();
    let format_prefix = |step: &StepResult| match result.steps.len() {
        1 => String::new(),
        _ => format!("{}: ", step.label()),
    };
    let mut push_step_lines = |label, format_step: fn(&StepResult) -> Option<String>| {
        let mut lines: Vec<_> =
            result.steps.iter().filter_map(|step| Some((step, format_step(step)?))).collect();
        lines.dedup_by(|next, line| next.1 == line.1);
        push_lines(&mut details, label, lines.into_iter().map(|(step, text)| format_prefix(step) + &text));
    };
    push_step_lines("Hot keys", format_hot_keys);
    push_step_lines("Cached", format_storage);
    push_step_lines("Output", format_output);
    if let Some(bytes) = result.process_resident_bytes {
        details.push(("This process", format!("{} peak resident memory, measured", ByteSize(bytes))));
    }
    details
}

fn format_hot_keys(step: &StepResult) -> Option<String> {
    let keys = step
        .heavy_keys
        .iter()
        .map(|key| format!("{} ({} of {})", key.key, format_percent(key.share), key.table));
    Some(keys.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
}

fn format_storage(step: &StepResult) -> Option<String> {
    let (memory_size, disk_size) = (ByteSize(step.storage.memory_bytes), ByteSize(step.storage.disk_bytes));
    let block_count = step.storage.cached_blocks;
    (block_count > 0).then(|| {
        format!("{}, {memory_size} in memory and {disk_size} on disk", format_count(block_count, "block"))
    })
}

fn format_output(step: &StepResult) -> Option<String> {
    let writing_tasks: Vec<_> = step.tasks().filter(|task| task.output_records > 0).collect();
    let iter_sizes = || writing_tasks.iter().map(|task| task.output_bytes);
    let (min_size, max_size) = (ByteSize(iter_sizes().min()?), ByteSize(iter_sizes().max()?));
    let totals = step.totals();
    let rows_text = format_count(totals.output_records, "row");
    if step.stages.iter().any(|stage| stage.summary.is_some()) {
        return Some(format!("{rows_text}, {} before compression", ByteSize(totals.output_bytes)));
    }
    Some(match writing_tasks.len() as u64 {
        1 => format!("{rows_text} in 1 file of {max_size}, before compression"),
        count if min_size.to_string() == max_size.to_string() => {
            format!("{rows_text} in {} of {max_size} each, before compression", format_count(count, "file"))
        }
        count => format!(
            "{rows_text} in {} of {min_size} to {max_size} (median {}), before compression",
            format_count(count, "file"),
            ByteSize(compute_median(iter_sizes())),
        ),
    })
}

pub(super) fn push_lines(
    details: &mut Vec<DetailLine>,
    label: &'static str,
    lines: impl IntoIterator<Item = String>,
) {
    details.extend(
        lines.into_iter().enumerate().map(|(index, line)| (if index == 0 { label } else { "" }, line)),
    );
}

/// Formats the engine, the pool and page sizes, and the source of the times.
pub(super) fn format_run_context(result: &RunResult) -> String {
    let sizes = [("pool", result.pool_bytes), ("page", result.page_bytes)];
    let nonzero_sizes = sizes.iter().filter(|(_, bytes)| *bytes > 0);
    let sizes: String = nonzero_sizes.map(|(name, bytes)| format!(", {name} {}", ByteSize(*bytes))).collect();
    format!("Engine {}{sizes}. Times are {}.", result.engine, format_time_source(result.engine_kind()))
}
