//! The minimum and maximum of each metric over several task schedules.

use serde::{Deserialize, Serialize};

use super::{RunResult, StepResult};
use crate::calibration::SPILL_RANGE_MARGIN;
use crate::metrics::Outcome;

/// The variation of a run's metrics with the order of concurrent memory requests, and with what is
/// unknown about its data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ranges {
    /// The number of schedules, including that of the result itself.
    pub schedules: u32,
    /// The number of schedules in which the job failed.
    pub deaths: u32,
    /// Per step, the ranges over the schedules that completed it.
    pub steps: Vec<StepRanges>,
    /// Whether the schedules differ in the position of a hot key's task.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub varies_hot_key_position: bool,
    /// Whether some schedules assume a hot key that a coalesced task of the log can hide.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub varies_hidden_hot_key: bool,
}

/// The `[min, max]` of a step's wall time and of the [`Totals`](super::Totals) fields with the same names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepRanges {
    /// The bounds of the step's elapsed time.
    pub wall_ms: [u64; 2],
    /// The bounds of the number of spills, summed over tasks.
    pub spill_count: [u64; 2],
    /// The bounds of Spark's "Spill (Memory)", summed over tasks.
    pub memory_bytes_spilled: [u64; 2],
    /// The bounds of Spark's "Spill (Disk)", summed over tasks.
    pub disk_bytes_spilled: [u64; 2],
    /// The bounds of the maximum peak of one task, in bytes.
    pub peak_execution_memory: [u64; 2],
}

impl Ranges {
    /// Extends the ranges with the completed steps of `run`.
    pub fn add(&mut self, run: &RunResult) {
        let has_failed = run.outcome != Outcome::Ok;
        self.schedules += 1;
        self.deaths += u32::from(has_failed);
        for (index, step) in
            run.steps.iter().take(run.steps.len().saturating_sub(has_failed.into())).enumerate()
        {
            match self.steps.get_mut(index) {
                Some(ranges) => *ranges = StepRanges::from_step(step, Some(ranges)),
                None => self.steps.push(StepRanges::from_step(step, None)),
            }
        }
    }
}

impl RunResult {
    /// Widens a range of memory spill by the model's error. With `has_hot_key`, the margin is at least one spill:
    /// a task's fair share of the pool. A range of no spill stays as it is.
    pub(crate) fn widen_spill_range(&self, [min_bytes, max_bytes]: [u64; 2], has_hot_key: bool) -> [u64; 2] {
        let slot_count = self.cluster.map_or(1, |cluster| cluster.slots_per_executor.max(1));
        let spill_bytes =
            if has_hot_key && max_bytes > 0 { self.pool_bytes / u64::from(slot_count) } else { 0 };
        let get_margin = |bytes: u64| spill_bytes.max((bytes as f64 * SPILL_RANGE_MARGIN) as u64);
        [min_bytes.saturating_sub(get_margin(min_bytes)), max_bytes.saturating_add(get_margin(max_bytes))]
    }

    /// Widens the range of each step's memory spill, and that of its disk spill in proportion.
    pub(crate) fn add_spill_margins(&mut self, has_hot_key: impl Fn(&StepResult) -> bool) {
        let Some(mut ranges) = self.ranges.take() else { return };
        for (step, result) in ranges.steps.iter_mut().zip(&self.steps) {
            let range = step.memory_bytes_spilled;
            step.memory_bytes_spilled = self.widen_spill_range(range, has_hot_key(result));
            for bound in (0..2).filter(|&bound| range[bound] > 0) {
                let factor = step.memory_bytes_spilled[bound] as f64 / range[bound] as f64;
                step.disk_bytes_spilled[bound] = (step.disk_bytes_spilled[bound] as f64 * factor) as u64;
            }
        }
        self.ranges = Some(ranges);
    }
}

impl StepRanges {
    fn from_step(step: &StepResult, previous: Option<&Self>) -> Self {
        let totals = step.totals();
        let extend_range = |value: u64, get_range: fn(&Self) -> [u64; 2]| {
            previous.map(get_range).map_or([value; 2], |[min, max]| [min.min(value), max.max(value)])
        };
        Self {
            wall_ms: extend_range(step.wall_ms, |step| step.wall_ms),
            spill_count: extend_range(totals.spill_count, |step| step.spill_count),
            memory_bytes_spilled: extend_range(totals.memory_bytes_spilled, |step| step.memory_bytes_spilled),
            disk_bytes_spilled: extend_range(totals.disk_bytes_spilled, |step| step.disk_bytes_spilled),
            peak_execution_memory: extend_range(totals.peak_execution_memory, |step| {
                step.peak_execution_memory
            }),
        }
    }
}
