//! Converts the work of a task to time, by the [`TaskCosts`] of its stage.

use crate::calibration::{JIT_HALF_WORK_MS, MIN_FREE_HEAP_FRACTION};
use crate::conf::{CostKind, TaskCostKind, TaskCosts, TaskTerms};

const MILLISECOND_NS: f64 = 1e6;

/// Sums the terms of a task's time. Each method returns the nanoseconds that it adds.
pub struct TaskTimer {
    /// The time of each term so far if its coefficient were 1, in nanoseconds.
    pub work_ns: TaskTerms,
    coefficients: TaskTerms,
    is_first_wave: bool,
    /// The fraction of the executor's heap that was free at the task's last request for memory.
    pub(super) free_heap_fraction: f64,
}

impl TaskTimer {
    /// `slowdown` multiplies every coefficient of `costs`.
    pub fn new(costs: TaskCosts, slowdown: f64, is_first_wave: bool) -> Self {
        let coefficients = costs.to_terms().map(|coefficient| coefficient * slowdown);
        Self { work_ns: TaskTerms::default(), coefficients, is_first_wave, free_heap_fraction: 1.0 }
    }

    pub(super) fn add_launch(&mut self) -> f64 {
        self.add_term(TaskCostKind::LaunchMs, MILLISECOND_NS)
            + self.add_term(TaskCostKind::WarmUpMs, f64::from(self.is_first_wave) * MILLISECOND_NS)
    }

    pub(super) fn add_files(&mut self, file_count: u64) -> f64 {
        self.add_term(TaskCostKind::FileMs, file_count as f64 * MILLISECOND_NS)
    }

    /// Adds an operation of `kind` that takes `cost_ns` by the table of costs.
    pub(super) fn add_operation(&mut self, kind: CostKind, cost_ns: f64) -> f64 {
        let is_spill = matches!(kind, CostKind::Sort | CostKind::SpillWrite | CostKind::SpillRead);
        let previous_fraction = self.compute_compiled_fraction();
        let time_ns = self
            .add_term(if is_spill { TaskCostKind::SpillFactor } else { TaskCostKind::WorkFactor }, cost_ns);
        let compiled_fraction = self.compute_compiled_fraction() - previous_fraction;
        time_ns
            + self.add_term(
                TaskCostKind::JitMs,
                f64::from(self.is_first_wave) * compiled_fraction * MILLISECOND_NS,
            )
            + self.add_term(TaskCostKind::FetchFactor, f64::from(kind == CostKind::ShuffleRead) * cost_ns)
            + self.add_term(
                TaskCostKind::GcFactor,
                cost_ns / self.free_heap_fraction.max(MIN_FREE_HEAP_FRACTION),
            )
    }

    /// The progress of the JIT compiler, which rises from 0 toward 1 with the work so far.
    fn compute_compiled_fraction(&self) -> f64 {
        let work_ns = self.work_ns[TaskCostKind::WorkFactor as usize]
            + self.work_ns[TaskCostKind::SpillFactor as usize];
        work_ns / (work_ns + JIT_HALF_WORK_MS * MILLISECOND_NS)
    }

    fn add_term(&mut self, kind: TaskCostKind, amount_ns: f64) -> f64 {
        self.work_ns[kind as usize] += amount_ns;
        amount_ns * self.coefficients[kind as usize]
    }
}
