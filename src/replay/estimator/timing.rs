//! The timing of an imported stage under other settings, and the uncertainty of a predicted time.

use std::collections::BTreeMap;

use super::ReplayConfig;
use crate::calibration::{
    BACKGROUND_CORES_PER_JVM, FAILED_TIME_UNCERTAINTY, TIME_CHANGE_EXPONENT, TIME_UNCERTAINTY,
};
use crate::conf::{CostKind, Costs, Settings, TaskCosts};
use crate::engine::application::StageTiming;
use crate::scenario::imported::{
    AnnotatedOperator, ApplicationTime, ImportedOperator, ImportedStage, MAX_TIME_MS,
};

/// With fewer logged tasks, their factors say little about tasks with other boundaries.
const MIN_RESAMPLED_COUNT: usize = 8;

/// The timing of `stage` with `task_count` tasks. `application` is `None` if the import has no times.
pub(super) fn create_timing(
    application: Option<&ApplicationTime>,
    stage: &ImportedStage,
    task_count: usize,
    config: &ReplayConfig,
) -> StageTiming {
    let ReplayConfig { settings, logged_settings, .. } = config;
    let host_cores = application.and_then(|time| time.host_cores);
    let (delay_ms, logged_broadcast_ms, costs, factors) = match (&stage.time, application) {
        (Some(time), _) => (time.delay_ms, time.broadcast_ms, time.costs, &time.task_factors[..]),
        (None, Some(time)) => (time.delay_ms, 0, time.costs, &[][..]),
        (None, None) => return StageTiming { costs: settings.task_costs, ..StageTiming::default() },
    };
    // The driver is one more thread among those of the executors.
    let compute_driver_contention =
        |settings: &Settings| compute_load(host_cores, settings, 1.0, settings.executor_instances.into());
    let broadcast_ms =
        estimate_broadcast_ms(stage, costs, |join, row_count| config.growth.scale_broadcast(join, row_count));
    let delay_ms = delay_ms.saturating_add(broadcast_ms).saturating_sub(logged_broadcast_ms);
    let delay_ms =
        delay_ms as f64 * compute_driver_contention(settings) / compute_driver_contention(logged_settings);
    let has_factors = factors.len() == task_count || factors.len() >= MIN_RESAMPLED_COUNT;
    // Repartitioned tasks get the mean. The factors of other tasks would stagger them, and so change their spills.
    let is_repartitioned = stage.parts.iter().any(|branch| branch.shuffle_reads().next().is_some())
        && config.changes_partitioning();
    let factors = resample_factors(
        if has_factors { factors } else { &[1.0] },
        if is_repartitioned { 1 } else { task_count },
    );
    let mut slowdowns = resample_factors(&factors, task_count);
    let contention = compute_contention(host_cores, settings, task_count);
    slowdowns.iter_mut().for_each(|slowdown| *slowdown *= contention);
    StageTiming { delay_ms: (delay_ms.round() as u64).min(MAX_TIME_MS), costs, slowdowns }
}

/// The driver's time to decode the rows of the broadcast joins of `stage`, hash them, and serialize the relations.
/// `scale_rows` gives the row count of a join's broadcast from its `build_rows`.
pub fn estimate_broadcast_ms(
    stage: &ImportedStage,
    task_costs: TaskCosts,
    scale_rows: impl Fn(AnnotatedOperator<'_>, u64) -> f64,
) -> u64 {
    let costs = Costs::default();
    let operators = stage.parts.iter().flat_map(|branch| branch.iter_annotated());
    let relation_sizes = BTreeMap::from_iter(operators.filter_map(|join| match *join.operator {
        ImportedOperator::BroadcastJoin { broadcast, build_rows, build, .. } => {
            let row_count = scale_rows(join, build_rows);
            Some((broadcast, (row_count as u64, (row_count * build.row_bytes) as u64)))
        }
        _ => None,
    }));
    let times_ns = relation_sizes.into_values().flat_map(|(row_count, bytes)| {
        [CostKind::ShuffleRead, CostKind::HashLookup, CostKind::ShuffleWrite]
            .map(|kind| costs[kind].compute_ns(row_count, bytes))
    });
    ((times_ns.sum::<f64>() * task_costs.spill_factor / 1e6) as u64).min(MAX_TIME_MS)
}

/// Stretches `factors` to `count` entries, each the mean of those that it overlaps.
pub fn resample_factors(factors: &[f64], count: usize) -> Vec<f64> {
    let compute_mean = |index: usize| {
        let overlap = &factors[index * factors.len() / count..((index + 1) * factors.len()).div_ceil(count)];
        overlap.iter().sum::<f64>() / overlap.len() as f64
    };
    (0..count).map(compute_mean).collect()
}

/// The factor by which `task_count` tasks slow down if they share `host_cores`.
pub fn compute_contention(host_cores: Option<u32>, settings: &Settings, task_count: usize) -> f64 {
    let [slot_count, executor_count] = [count_slots(settings), settings.executor_instances.into()];
    compute_load(
        host_cores,
        settings,
        slot_count.min(task_count as f64),
        executor_count.min(task_count as f64),
    )
}

/// The busy threads per core, at least 1, if `jvm_count` JVMs add their compiler and GC threads to `thread_count`.
/// A host is assumed to have at least a core for each slot.
fn compute_load(host_cores: Option<u32>, settings: &Settings, thread_count: f64, jvm_count: f64) -> f64 {
    let Some(host_cores) = host_cores else { return 1.0 };
    ((thread_count + BACKGROUND_CORES_PER_JVM * jvm_count) / count_slots(settings).max(host_cores.into()))
        .max(1.0)
}

fn count_slots(settings: &Settings) -> f64 {
    f64::from(settings.executor_instances) * f64::from(settings.slots_per_executor())
}

/// The factor by which a measured time can differ from `job_ms`. It grows with the change from the log.
pub fn estimate_uncertainty(time: &ApplicationTime, job_ms: u64, has_failed: bool) -> f64 {
    if has_failed {
        return FAILED_TIME_UNCERTAINTY;
    }
    let change = job_ms.max(1) as f64 / time.logged_job_ms.max(1) as f64;
    TIME_UNCERTAINTY * libm::pow(change.max(1.0 / change), TIME_CHANGE_EXPONENT)
}
