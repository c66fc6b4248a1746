//! Repeats a run under other schedules, to bound the effect of races between tasks and of a hot key's position.

use rayon::prelude::*;

use crate::Result;
use crate::calibration::SPILL_RANGE_MARGIN;
use crate::engine::hot_task::find_hot_task;
use crate::metrics::{Outcome, TaskResult};
use crate::results::{Ranges, RunResult, StepResult};
use crate::scenario::Scenario;

/// By default, schedules are added up to this count, or until they total `MAX_EXTRA_EVENT_COUNT` tasks and
/// spills. Races average out over many tasks, so a large job needs few schedules.
const MAX_SCHEDULE_COUNT: u64 = 8;
const MAX_EXTRA_EVENT_COUNT: u64 = 20_000;
/// A hot key's effect does not average out, so a skewed job of any size gets this many schedules.
const MIN_SKEWED_SCHEDULE_COUNT: u64 = 4;
/// The `hot_key_position` of each extra schedule. Spill varies most where few tasks follow the hot one.
const HOT_KEY_POSITIONS: [f64; 7] = [1.0, 0.0, 0.94, 0.75, 0.97, 0.88, 0.5];

/// Sets `result.ranges` from `schedule_count` consecutive seeds of `scenario`, of which `result` is the first.
/// `run` executes one. If `schedule_count` is `None`, a run without memory pressure gets no ranges.
pub fn add_ranges(
    result: &mut RunResult,
    scenario: &Scenario,
    schedule_count: Option<u64>,
    run: impl Fn(&Scenario) -> Result<RunResult> + Sync,
) -> Result<()> {
    // The keys of a table in files are real, and so is their position.
    let is_skewed =
        scenario.tables.values().any(|table| table.has_hot_key()) && is_sensitive_to_position(result);
    let varies_position = is_skewed && scenario.hot_key_position.is_none();
    let schedule_count = schedule_count.unwrap_or_else(|| choose_schedule_count(result, is_skewed));
    let create_schedule = |(offset, position)| Scenario {
        schedule_seed: scenario.schedule_seed.wrapping_add(offset),
        hot_key_position: if varies_position { Some(position) } else { scenario.hot_key_position },
        ..scenario.clone()
    };
    let schedules = (1..schedule_count).zip(HOT_KEY_POSITIONS.into_iter().cycle()).map(create_schedule);
    let ranges = Ranges { varies_hot_key_position: varies_position, ..Ranges::default() };
    extend_ranges(result, ranges, &Vec::from_iter(schedules), run)?;
    if is_skewed {
        result.add_spill_margins(|_| true);
    }
    let Some(ranges) = result.ranges.as_mut().filter(|_| varies_position) else { return Ok(()) };
    for (step_ranges, step) in ranges.steps.iter_mut().zip(&result.steps) {
        let (totals, fraction) = (step.totals(), compute_unavoidable_fraction(step, result.pool_bytes));
        for (range, bytes) in [
            (&mut step_ranges.memory_bytes_spilled, totals.memory_bytes_spilled),
            (&mut step_ranges.disk_bytes_spilled, totals.disk_bytes_spilled),
        ] {
            range[0] = range[0].min((bytes as f64 * fraction * (1.0 - SPILL_RANGE_MARGIN)) as u64);
        }
    }
    Ok(())
}

/// Sets `result.ranges` to `ranges`, extended with `result` and a run of each of `variations`, if there is any.
pub fn extend_ranges(
    result: &mut RunResult,
    mut ranges: Ranges,
    variations: &[Scenario],
    run: impl Fn(&Scenario) -> Result<RunResult> + Sync,
) -> Result<()> {
    let extra_runs = variations.par_iter().map(|variation| {
        let mut extra_run = run(variation)?;
        extra_run.thin_to(0);
        Ok(extra_run)
    });
    extra_runs.collect::<Result<Vec<_>>>()?.iter().chain([&*result]).for_each(|run| ranges.add(run));
    result.ranges = (!variations.is_empty()).then_some(ranges);
    Ok(())
}

/// The number of runs, `result` included, that the limits on extra work allow for a skewed job.
pub fn count_skewed_schedules(result: &RunResult) -> u64 {
    count_affordable_schedules(result).max(MIN_SKEWED_SCHEDULE_COUNT)
}

fn count_affordable_schedules(result: &RunResult) -> u64 {
    let totals = result.totals();
    MAX_SCHEDULE_COUNT.min(1 + MAX_EXTRA_EVENT_COUNT / (totals.tasks + totals.spill_count).max(1))
}

/// The hot task of each stage of `step` that has one.
fn iter_hot_tasks(step: &StepResult) -> impl Iterator<Item = &TaskResult> {
    step.stages.iter().filter_map(|stage| {
        let sizes = Vec::from_iter(stage.tasks.iter().map(|task| task.shuffle_read_bytes as f64));
        Some(&stage.tasks[find_hot_task(&sizes)?])
    })
}

/// Whether tasks share the pool, and one spilled, or a hot one held more than half of its fair share.
fn is_sensitive_to_position(result: &RunResult) -> bool {
    let slot_count = result.cluster.map_or(1, |cluster| u64::from(cluster.slots_per_executor));
    let is_large = |task: &TaskResult| task.true_peak_bytes > result.pool_bytes / slot_count / 2;
    slot_count > 1
        && (result.totals().spill_count > 0 || result.steps.iter().flat_map(iter_hot_tasks).any(is_large))
}

/// The fraction of the spill of `step` that remains if each hot task spills only what exceeds `pool_bytes`.
/// That happens if the other tasks end just after such a spill, which a few sampled positions rarely hit.
fn compute_unavoidable_fraction(step: &StepResult, pool_bytes: u64) -> f64 {
    let get_avoidable_bytes = |task: &TaskResult| {
        let record_count: u64 = task.spills.iter().map(|spill| spill.records).sum();
        let spilled_bytes = task.memory_bytes_spilled as f64;
        let input_bytes = spilled_bytes * task.shuffle_read_records as f64 / record_count.max(1) as f64;
        (spilled_bytes - (input_bytes - pool_bytes as f64).max(0.0)).max(0.0)
    };
    let avoidable_bytes: f64 = iter_hot_tasks(step).map(get_avoidable_bytes).sum();
    1.0 - avoidable_bytes / step.totals().memory_bytes_spilled.max(1) as f64
}

fn choose_schedule_count(result: &RunResult, is_skewed: bool) -> u64 {
    let totals = result.totals();
    let is_pool_shared = result.cluster.is_some_and(|cluster| cluster.slots_per_executor > 1);
    let has_memory_pressure =
        totals.spill_count + totals.memory_waits + totals.evicted_blocks + totals.recomputed_blocks > 0
            || result.outcome != Outcome::Ok
            || result.heap.as_ref().is_some_and(|heap| heap.at_risk);
    if is_skewed {
        count_skewed_schedules(result)
    } else if is_pool_shared && has_memory_pressure {
        count_affordable_schedules(result)
    } else {
        1
    }
}
