//! Bounds an operator's record size from its peak memory and spill size, where no exchange measured it.

use std::ops::RangeInclusive;

use super::tasks::StageTasks;
use crate::consumers::SorterKind;
use crate::eventlog::{LoggedTask, SparkPlanNode, SqlMetric};

/// What one task reported about a sorter or a hash map.
struct TaskBuffer {
    record_count: u64,
    peak_bytes: u64,
    /// Everything that the task spilled while the buffer was filled, by any operator.
    spilled_bytes: u64,
}

/// The metrics of one buffer in each task that inserted a record.
pub struct BufferMetrics(Vec<TaskBuffer>);

impl BufferMetrics {
    /// `record_counts` has one entry for each of `tasks`. An unfinished task has a peak and a spill of 0.
    pub fn new(
        tasks: &StageTasks<'_>,
        record_counts: &[u64],
        get_peak_bytes: impl Fn(&LoggedTask) -> u64,
        get_spilled_bytes: impl Fn(&LoggedTask) -> u64,
    ) -> Self {
        let zeros = vec![0; record_counts.len()];
        let peaks = tasks.estimate_output(get_peak_bytes, &zeros);
        let buffers = record_counts.iter().zip(peaks).zip(tasks.estimate_output(get_spilled_bytes, &zeros));
        let buffers = buffers.map(|((&record_count, peak_bytes), spilled_bytes)| TaskBuffer {
            record_count,
            peak_bytes,
            spilled_bytes,
        });
        Self(buffers.filter(|buffer| buffer.record_count > 0).collect())
    }

    /// Reads the "peak memory" and "spill size" of `operator`.
    pub fn from_operator(operator: &SparkPlanNode, tasks: &StageTasks<'_>, record_counts: &[u64]) -> Self {
        let read_metric = |metric| move |task: &LoggedTask| task.metric(operator, metric).unwrap_or(0);
        Self::new(tasks, record_counts, read_metric(SqlMetric::PeakMemory), read_metric(SqlMetric::SpillSize))
    }

    /// The feasible record sizes, including overhead: without a spill, a peak is one array plus whole pages.
    /// `None` if no task's peak has that form, which also excludes vendor-specific layouts.
    pub fn bound_record_bytes(
        &self,
        page_bytes: u64,
        get_array_bytes: impl Fn(u64) -> u64,
    ) -> Option<RangeInclusive<f64>> {
        let bounds = self.0.iter().filter(|buffer| buffer.spilled_bytes == 0).filter_map(|buffer| {
            let bytes = buffer.peak_bytes.saturating_sub(get_array_bytes(buffer.record_count)) as f64;
            let page_count = bytes / page_bytes as f64;
            let has_whole_pages = page_count > 0.5 && (page_count - page_count.round()).abs() < 1e-3;
            has_whole_pages.then_some((buffer.record_count, bytes - page_bytes as f64, bytes))
        });
        divide_bounds(bounds)
    }

    /// A looser bound for a sorter that spilled, of whose records `estimate` is the expected size. Its spill size
    /// includes up to `excess_peak_count` times its peak of bytes other than its pages.
    pub fn bound_spilled_record_bytes(
        &self,
        estimate: f64,
        page_bytes: u64,
        excess_peak_count: f64,
    ) -> Option<RangeInclusive<f64>> {
        let spilled_buffers =
            self.0.iter().filter(|buffer| buffer.spilled_bytes > 0 && buffer.peak_bytes > 0);
        divide_bounds(spilled_buffers.map(|buffer| {
            let (spilled_bytes, peak_bytes) = (buffer.spilled_bytes as f64, buffer.peak_bytes as f64);
            // The last page of each spill can be almost empty.
            let run_bytes =
                peak_bytes * estimate / (estimate + SorterKind::MAX_ARRAY_BYTES_PER_RECORD as f64);
            let used_fraction = (1.0 - page_bytes as f64 / run_bytes).max(0.0);
            let min_page_bytes = (spilled_bytes - excess_peak_count * peak_bytes).max(0.0);
            (buffer.record_count, used_fraction * min_page_bytes, spilled_bytes + peak_bytes)
        }))
    }
}

/// Divides the summed lower and upper bounds by the summed record counts, given as `(count, lower, upper)`.
fn divide_bounds(bounds: impl Iterator<Item = (u64, f64, f64)>) -> Option<RangeInclusive<f64>> {
    let (record_count, lower_bound, upper_bound) = bounds
        .fold((0.0, 0.0, 0.0), |sum, (count, lower, upper)| {
            (sum.0 + count as f64, sum.1 + lower.max(0.0), sum.2 + upper)
        });
    (record_count > 0.0).then(|| lower_bound / record_count..=upper_bound / record_count)
}

/// Returns `estimate` if it is in `feasible_range`, and otherwise a midpoint of the range near it. If all
/// records fit in one page, only the upper bound is known, and that is returned.
pub fn correct_estimate(estimate: f64, feasible_range: Option<RangeInclusive<f64>>) -> f64 {
    match feasible_range.filter(|range| !range.contains(&estimate)).map(RangeInclusive::into_inner) {
        Some((lower_bound, upper_bound)) if lower_bound > 0.0 => lower_bound
            .max(estimate / 2.0)
            .min(upper_bound)
            .midpoint(upper_bound.min(2.0 * lower_bound.max(estimate))),
        Some((_, upper_bound)) => upper_bound,
        None => estimate,
    }
}
