//! Tightens the bounds of the buffers outside the pool with what a log proves: a stage that finished fitted
//! in the memory that it had, and under the peaks that its executors sampled.

use std::collections::HashMap;

use crate::conf::Settings;
use crate::consumers::MemoryOverhead;
use crate::eventlog::{Application, ExecutorPeaks, StageAttempt};
use crate::memory::MemoryLayout;
use crate::scenario::imported::{Imported, ImportedOperator, ImportedStage, UnionBranch};
use crate::units::MIB;

const POLLING_KEY: &str = "spark.executor.metrics.pollingInterval";
/// Without polling, an executor samples its metrics at each heartbeat.
const HEARTBEAT_INTERVAL_MS: u64 = 10_000;
/// The samples per task from which their maximum is taken as the peak.
const MIN_SAMPLE_COUNT: u64 = 10;
/// The fraction of the free heap to which a bound is reduced. The rest is the heap estimate's own margin.
const FREE_HEAP_FRACTION: f64 = 0.85;
/// A task's bound gets a note on logging if it exceeds the expected size by this much.
const NOTABLE_UNCERTAINTY_BYTES: f64 = 128.0 * MIB as f64;

/// Adjusts the buffers of each stage of `imported` that finished in `application`, under `settings`.
pub fn apply_evidence(application: &Application, settings: &Settings, imported: &mut Imported) {
    let polling_ms = application.settings.get(POLLING_KEY).and_then(|interval| parse_interval_ms(interval));
    let sample_interval_ms = polling_ms.unwrap_or(HEARTBEAT_INTERVAL_MS);
    let attempts: HashMap<_, _> = application.stages().map(|attempt| (attempt.id, attempt)).collect();
    let mut has_loose_bound = false;
    for stage in imported.steps.iter_mut().flat_map(|step| &mut step.stages) {
        let Some(attempt) = attempts.get(&stage.id).filter(|attempt| is_conclusive(attempt)) else {
            continue;
        };
        let max_run_ms = attempt.tasks.iter().map(|task| task.run_ms).max().unwrap_or(0);
        let is_sampled = max_run_ms / MIN_SAMPLE_COUNT >= sample_interval_ms;
        let peaks = if is_sampled { attempt.peaks } else { ExecutorPeaks::default() };
        let evidence = StageEvidence::new(stage, attempt, peaks, settings);
        for branch in &mut stage.parts {
            let heap_range = fit_buffers(branch, false, evidence.heap_bytes, settings);
            has_loose_bound |= peaks.heap_bytes == 0 && heap_range > NOTABLE_UNCERTAINTY_BYTES;
            let worker_range = evidence.worker_bytes.map(|bytes| fit_buffers(branch, true, bytes, settings));
            has_loose_bound |= peaks.python_bytes == 0 && worker_range > Some(0.0);
        }
        if let Some(result) = stage.result.as_mut().filter(|_| application.fault().is_none()) {
            let free_bytes = compute_free_heap(&MemoryLayout::for_broadcast(settings), 0) as u64;
            result.heap_bytes = result.heap_bytes.min(free_bytes);
            result.max_heap_bytes = result.max_heap_bytes.min(free_bytes);
        }
    }
    imported.notes.extend(has_loose_bound.then(|| {
        format!(
            "Some memory outside the pool has only an upper bound, which limits the advice. Executor peaks tighten \
             it: log them with {POLLING_KEY}=100ms, and for Python workers also \
             spark.executor.processTreeMetrics.enabled=true."
        )
    }));
}

/// The memory that one task of a finished stage can have used outside the pool.
struct StageEvidence {
    heap_bytes: f64,
    /// `None` if no limit applied to the Python workers, and none was sampled.
    worker_bytes: Option<f64>,
}

impl StageEvidence {
    fn new(stage: &ImportedStage, attempt: &StageAttempt, peaks: ExecutorPeaks, settings: &Settings) -> Self {
        let task_count = attempt.planned_tasks.div_ceil(settings.executor_instances);
        let task_count = u64::from(task_count.clamp(1, settings.slots_per_executor().max(1)));
        let layout = MemoryLayout::new(settings);
        let task_pool_bytes =
            attempt.tasks.iter().map(|task| task.true_peak_bytes).fold(stage.logged_peak, u64::max);
        let pool_bytes = task_pool_bytes.saturating_mul(task_count).max(attempt.peaks.pool_bytes);
        let free_bytes = compute_free_heap(&layout, pool_bytes.min(layout.on_heap.bytes)) / task_count as f64;

        let worker_capacity =
            MemoryOverhead::new(settings, true, attempt.planned_tasks, 0).find_worker_capacity();
        let sampled_bytes = (peaks.python_bytes > 0).then_some(peaks.python_bytes / task_count);
        Self {
            // `JVMHeapMemory` includes garbage and the other tasks, so it is an upper bound and no estimate.
            heap_bytes: if peaks.heap_bytes > 0 {
                free_bytes.min(peaks.heap_bytes as f64)
            } else {
                free_bytes
            },
            worker_bytes: sampled_bytes
                .into_iter()
                .chain(worker_capacity.map(|(bytes, _)| bytes))
                .min()
                .map(|bytes| bytes as f64),
        }
    }
}

/// Whether `attempt` finished without a task running out of memory.
fn is_conclusive(attempt: &StageAttempt) -> bool {
    let mut faults = attempt.tasks.iter().filter_map(|task| task.fault.as_ref());
    attempt.end_ms.is_some() && attempt.fault.is_none() && !faults.any(|fault| fault.cause.is_memory())
}

fn compute_free_heap(layout: &MemoryLayout, pool_bytes: u64) -> f64 {
    let safe_bytes = layout.heap_geometry.compute_limits(layout.heap_bytes, None).safe_bytes;
    FREE_HEAP_FRACTION * safe_bytes.saturating_sub(pool_bytes) as f64
}

/// Scales the heap buffers or the Python workers of `branch` to at most `capacity_bytes`, and returns the
/// distance from their expected size to their bound. A worker's bound is also raised to `capacity_bytes`,
/// since its function can allocate memory that no row explains.
fn fit_buffers(branch: &mut UnionBranch, is_python: bool, capacity_bytes: f64, settings: &Settings) -> f64 {
    let hot_fraction = branch.shuffle_reads().flat_map(|read| &read.hot_share).copied().fold(0.0, f64::max);
    let (bytes, max_bytes) =
        (branch.iter_buffers().filter(|(buffer, _)| buffer.kind.is_python() == is_python))
            .map(|(buffer, row_count)| buffer.estimate_bytes(row_count as f64, hot_fraction, 1.0, settings))
            .fold((0.0, 0.0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
    if max_bytes == 0.0 {
        return 0.0;
    }
    let [factor, max_factor] = [bytes, max_bytes].map(|bytes| (capacity_bytes / bytes).min(1.0));
    let mut unexplained_bytes = if is_python { (capacity_bytes - max_bytes).max(0.0) } else { 0.0 };
    for operator in &mut branch.operators {
        if let ImportedOperator::Buffer(buffer) = operator
            && buffer.kind.is_python() == is_python
        {
            // Rounded down to the precision of the file, so that the sum stays within `capacity_bytes`.
            buffer.max_row_bytes = (buffer.max_row_bytes * max_factor * 1000.0).floor() / 1000.0;
            buffer.row_bytes = (buffer.row_bytes * factor * 1000.0).floor() / 1000.0;
            buffer.fixed_bytes =
                (buffer.fixed_bytes * max_factor + std::mem::take(&mut unexplained_bytes)).floor();
        }
    }
    max_bytes * max_factor - bytes * factor
}

/// Parses a time whose default unit is milliseconds. `None` for 0, which disables polling, and for minutes or more.
fn parse_interval_ms(text: &str) -> Option<u64> {
    let (number, unit_ms) = match text.strip_suffix("ms") {
        Some(number) => (number, 1),
        None => text.strip_suffix('s').map_or((text, 1), |number| (number, 1000)),
    };
    number.parse::<u64>().ok()?.checked_mul(unit_ms).filter(|&interval_ms| interval_ms > 0)
}
