//! Speculative execution: the tasks of a finished stage that Spark would copy, and the time saved.
//!
//! Each speculative copy runs alone on an idle executor, which is its best case.

use super::{Cluster, FinishedTask, TaskBody};
use crate::conf::Speculation;
use crate::metrics::{Speculated, TaskResult};

/// The defaults of `spark.speculation.efficiency.processRateMultiplier` and `longRunTaskFactor`.
const PROCESS_RATE_MULTIPLIER: f64 = 0.75;
const LONG_RUN_TASK_FACTOR: f64 = 2.0;

/// `tasks` are in completion order. If a copy finishes first, it sets the `end_ns` of its original.
/// The cluster's clock moves back to the new end of the stage, unless it `is_concurrent` with another.
pub fn simulate_speculation<T, E>(
    settings: &Speculation,
    cluster: &mut Cluster,
    is_concurrent: bool,
    tasks: &mut [FinishedTask<(TaskResult, Result<T, E>)>],
    body: &impl TaskBody<Output = (TaskResult, Result<T, E>)>,
) -> Option<Speculated> {
    let end_ns = tasks.last().filter(|last_task| last_task.output.1.is_ok())?.end_ns;
    let last_start_ns = tasks.iter().map(|task| task.start_ns).max()?;
    let min_finished_count = ((settings.quantile * tasks.len() as f64) as usize).max(1);
    let (finished_tasks, running_tasks) = tasks.split_at_mut(min_finished_count);

    let duration_ns = |task: &FinishedTask<_>| task.end_ns - task.start_ns;
    let process_rate = |task: &FinishedTask<(TaskResult, _)>| {
        task.output.0.shuffle_read_records as f64 / duration_ns(task) as f64
    };
    let mut durations: Vec<_> = finished_tasks.iter().map(duration_ns).collect();
    let median_ns = *durations.select_nth_unstable(min_finished_count / 2).1;
    let threshold_ns = (settings.multiplier * median_ns as f64).max(settings.least_runtime_ms as f64 * 1e6);
    let mean_rate = finished_tasks.iter().map(process_rate).sum::<f64>() / min_finished_count as f64;
    // Pending tasks are scheduled before any speculative copy.
    let earliest_launch_ns = finished_tasks[min_finished_count - 1].end_ns.max(last_start_ns);

    let mut metrics = Speculated::default();
    for task in running_tasks {
        let is_efficient =
            settings.checks_efficiency && process_rate(task) >= PROCESS_RATE_MULTIPLIER * mean_rate;
        let task_threshold_ns = if is_efficient { LONG_RUN_TASK_FACTOR * threshold_ns } else { threshold_ns };
        let launch_ns = earliest_launch_ns.max(task.start_ns.saturating_add(task_threshold_ns as u64));
        if launch_ns >= task.end_ns {
            continue;
        }
        let speculative_task = cluster.run_isolated(task.partition, task.executor, body);
        metrics.copies += 1;
        if speculative_task.output.1.is_ok() && duration_ns(&speculative_task) < task.end_ns - launch_ns {
            metrics.winners += 1;
            task.end_ns = launch_ns + duration_ns(&speculative_task);
        } else {
            metrics.wasted_ms += (task.end_ns - launch_ns) / 1_000_000;
        }
    }
    let new_end_ns = tasks.iter().map(|task| task.end_ns).max()?;
    if !is_concurrent {
        cluster.clock_ns = new_end_ns;
    }
    metrics.saved_ms = (end_ns - new_end_ns) / 1_000_000;
    (metrics.copies > 0).then_some(metrics)
}
