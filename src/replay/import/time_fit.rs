//! Fits each stage's task costs, so that the work of its replayed tasks takes the time of its logged ones.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use super::timeline::{MeasuredTasks, measure_stages};
use crate::calibration::{HOST_SLOWNESS_RANGE, TASK_COST_PRIORS, TASK_TIME_DEVIATION};
use crate::conf::{MAX_TASK_COST, TaskCostKind, TaskCosts, TaskTerms};
use crate::consumers::Task;
use crate::engine::{Progress, RunOptions};
use crate::eventlog::{Application, LoggedTask};
use crate::metrics::Outcome;
use crate::replay::estimator::{compute_contention, estimate_broadcast_ms, resample_factors, run_observed};
use crate::replay::regression::{Observation, fit_coefficients};
use crate::scenario::imported::Imported;
use crate::scenario::{Scenario, limits};
use crate::scheduler::LAUNCH_DELAY_NS;

/// A stage's tasks are fitted as this many groups of similar work, in its first wave and again after it.
const GROUP_COUNT: usize = 5;
/// The limit on the total length of all `task_factors`.
const MAX_FACTOR_COUNT: usize = limits::MAX_FILE_ENTRIES / 8;
/// If the replay fails, its remaining stages are measured with this many times the memory.
const RETRY_MEMORY_FACTOR: u64 = 16;
/// In the estimate of a cluster's speed, the priors weigh as much as a stage to which they give this time.
const PRIOR_SPEED_MS: f64 = 20_000.0;

/// The terms of each task of a replayed stage, in milliseconds. A task that did not end has none.
type StageWork = Vec<Option<TaskTerms>>;

/// A logged task, with the terms of its replayed counterpart.
struct TaskSample<'a> {
    partition: u32,
    task: &'a LoggedTask,
    observation: Observation,
}

/// Sets the costs of `imported`, which has its timeline. `scenario` is the same application, loaded for a run.
pub fn fit_costs(imported: &mut Imported, application: &Application, scenario: Scenario) {
    let settings = scenario.settings.clone();
    let work = measure_work(scenario);
    let measured_stages = measure_stages(application);
    let host_cores = imported.time.as_ref().and_then(|time| time.host_cores);
    let list_stage_samples = |id: u32, has_failed: bool| {
        let (Some(stage), Some(work)) = (measured_stages.get(&id), work.get(&id)) else { return Vec::new() };
        let tasks = if has_failed { &stage.failed_tasks } else { &stage.finished_tasks };
        list_samples(
            tasks,
            stage.partition_count,
            work,
            compute_contention(host_cores, &settings, work.len()),
        )
    };
    let samples = BTreeMap::from_iter(measured_stages.keys().map(|&id| (id, list_stage_samples(id, false))));
    let slowness = estimate_slowness(samples.values());
    // Beyond the range of hosts, a slow application runs costly code, which does not slow down Spark's own.
    let host_slowness = slowness.clamp(*HOST_SLOWNESS_RANGE.start(), *HOST_SLOWNESS_RANGE.end());
    let mut priors = TASK_COST_PRIORS.map(|(median, deviation)| (median * host_slowness, deviation));
    priors[TaskCostKind::WorkFactor as usize].0 *= slowness / host_slowness;
    let default_costs = to_costs(&priors.map(|(median, _)| median));
    imported.time.iter_mut().for_each(|time| time.costs = default_costs);

    let task_count: usize = samples.keys().map(|id| measured_stages[id].partition_count as usize).sum();
    let retained_fraction = (MAX_FACTOR_COUNT as f64 / task_count as f64).min(1.0);
    for stage in imported.steps.iter_mut().flat_map(|step| &mut step.stages) {
        let Some(mut time) = stage.time.take() else { continue };
        if let Some(samples) = samples.get(&stage.id).filter(|samples| !samples.is_empty()) {
            time.costs = fit_stage(samples, &priors);
            let factors = list_factors(samples, measured_stages[&stage.id].partition_count, time.costs);
            time.task_factors =
                resample_factors(&factors, (factors.len() as f64 * retained_fraction).ceil() as usize);
        } else {
            // A task takes at least as long as its attempt ran before it failed.
            let mut bounds = list_stage_samples(stage.id, true);
            bounds.retain(|TaskSample { observation, .. }| {
                observation.measured_ms > observation.predict_ms(&default_costs.to_terms())
            });
            time.costs = if bounds.is_empty() { default_costs } else { fit_stage(&bounds, &priors) };
        }
        time.broadcast_ms = estimate_broadcast_ms(stage, time.costs, |_, row_count| row_count as f64);
        stage.time = Some(time);
    }
}

/// For each partition, its logged time relative to that under `costs`. 1 if it has no sample.
fn list_factors(samples: &[TaskSample], partition_count: u32, costs: TaskCosts) -> Vec<f64> {
    let mut factors = vec![1.0; partition_count as usize];
    for TaskSample { partition, observation, .. } in samples {
        let scaled_ms = observation.predict_ms(&costs.to_terms()) - observation.fixed_ms;
        let factor = (observation.measured_ms - observation.fixed_ms) / scaled_ms;
        factors[*partition as usize] = if factor > 0.0 { factor.min(MAX_TASK_COST) } else { 0.0 };
    }
    factors
}

/// Replays `scenario`, and returns the work of each stage by its id.
fn measure_work(mut scenario: Scenario) -> HashMap<u32, StageWork> {
    let (mut work, has_failed) = replay_tasks(&scenario);
    if has_failed {
        let grow = |bytes: u64| bytes.saturating_mul(RETRY_MEMORY_FACTOR).min(limits::MAX_MEMORY_BYTES);
        let settings = &mut scenario.settings;
        settings.executor_memory = grow(settings.executor_memory);
        settings.driver_memory = settings.driver_memory.map(grow);
        settings.max_result_size = grow(settings.max_result_size);
        work.retain(|_, tasks| tasks.iter().all(Option::is_some));
        replay_tasks(&scenario).0.into_iter().for_each(|(id, tasks)| _ = work.entry(id).or_insert(tasks));
    }
    work
}

/// Also returns whether the replay failed. The stage that failed is omitted, since its work is incomplete.
fn replay_tasks(scenario: &Scenario) -> (HashMap<u32, StageWork>, bool) {
    let work = Arc::new(Mutex::new(HashMap::<u32, StageWork>::new()));
    let observed_work = Arc::clone(&work);
    let on_task_end = move |progress: Progress, task: &Task| {
        let mut work = observed_work.lock().unwrap_or_else(PoisonError::into_inner);
        let tasks = work.entry(progress.stage).or_insert_with(|| vec![None; progress.tasks as usize]);
        tasks[task.partition() as usize] = Some(task.timer.work_ns.map(|time_ns| time_ns / 1e6));
    };
    let result = scenario.imported.as_ref().and_then(|imported| {
        run_observed(scenario, imported, &RunOptions::default(), Some(Arc::new(on_task_end))).ok()
    });
    let mut work = std::mem::take(&mut *work.lock().unwrap_or_else(PoisonError::into_inner));
    let failed_run = result.filter(|result| result.outcome != Outcome::Ok && !result.has_failure_from_log());
    if let Some(stage) = failed_run.as_ref().and_then(|result| result.steps.last()?.stages.last()) {
        work.remove(&stage.id);
    }
    (work, failed_run.is_some())
}

/// Pairs each of `tasks`, of a stage of `partition_count`, with the replayed task at the same relative position.
fn list_samples<'a>(
    tasks: &MeasuredTasks<'a>,
    partition_count: u32,
    work: &StageWork,
    contention: f64,
) -> Vec<TaskSample<'a>> {
    let tasks = tasks.iter().filter(|_| partition_count <= limits::MAX_PARTITIONS);
    let samples = tasks.filter_map(|(&partition, &(task, slot_ms))| {
        let terms_ms = work[partition as usize * work.len() / partition_count as usize]?;
        let observation = Observation {
            measured_ms: slot_ms as f64,
            fixed_ms: LAUNCH_DELAY_NS as f64 / 1e6,
            terms_ms: terms_ms.map(|term_ms| term_ms * contention).to_vec(),
            weight: 1.0,
        };
        Some(TaskSample { partition, task, observation })
    });
    samples.collect()
}

/// The typical ratio of a stage's logged time to its time under the priors.
fn estimate_slowness<'a>(stages: impl Iterator<Item = &'a Vec<TaskSample<'a>>>) -> f64 {
    let medians = TASK_COST_PRIORS.map(|(median, _)| median);
    let (mut log_sum, mut weight_sum) = (0.0, PRIOR_SPEED_MS);
    for samples in stages.filter(|samples| !samples.is_empty()) {
        let total = sum_observations(samples.iter());
        let prior_ms = total.predict_ms(&medians);
        log_sum += prior_ms * libm::log(total.measured_ms / prior_ms);
        weight_sum += prior_ms;
    }
    libm::exp(log_sum / weight_sum)
}

fn fit_stage(samples: &[TaskSample], priors: &[(f64, f64)]) -> TaskCosts {
    use TaskCostKind::{FetchFactor, FileMs, GcFactor, WarmUpMs, WorkFactor};
    let get_term = |sample: &TaskSample, kind: TaskCostKind| sample.observation.terms_ms[kind as usize];
    let waves: (Vec<_>, Vec<_>) = samples.iter().partition(|sample| get_term(sample, WarmUpMs) > 0.0);
    let mut waves = <[_; 2]>::from(waves);
    let groups = waves.iter_mut().flat_map(|wave| {
        wave.sort_by(|left, right| get_term(left, WorkFactor).total_cmp(&get_term(right, WorkFactor)));
        wave.chunks(wave.len().div_ceil(GROUP_COUNT).max(1))
            .map(|group| sum_observations(group.iter().copied()))
    });
    let total = sum_observations(samples.iter());
    // Task times alone cannot separate the cost of files from that of rows, but the logged write time bounds it.
    let write_ms: f64 =
        samples.iter().map(|sample| sample.task.shuffle_write_us.max(1) as f64 / 1000.0).sum();
    let mut priors = priors.to_vec();
    let file_prior = &mut priors[FileMs as usize].0;
    *file_prior = file_prior.min(write_ms / total.terms_ms[FileMs as usize]);
    let mut terms = to_costs(&fit_coefficients(&Vec::from_iter(groups), &priors)).to_terms();
    let scale = (total.measured_ms - total.fixed_ms).max(0.0) / (total.predict_ms(&terms) - total.fixed_ms);
    terms = terms.map(|term| term * scale);
    // The log measures these two, so each takes its logged share of the time that grows with the work.
    let work_ms = terms[WorkFactor as usize] * total.terms_ms[WorkFactor as usize];
    let sum_ms =
        |get_ms: fn(&LoggedTask) -> u64| samples.iter().map(|sample| get_ms(sample.task) as f64).sum::<f64>();
    let logged_terms =
        [(GcFactor, sum_ms(|task| task.gc_ms)), (FetchFactor, sum_ms(|task| task.fetch_wait_ms))];
    let mut remaining_share = 1.0;
    for (kind, logged_ms) in logged_terms.into_iter().filter(|&(kind, _)| total.terms_ms[kind as usize] > 0.0)
    {
        let share = (logged_ms / total.measured_ms).min(remaining_share);
        terms[kind as usize] = share * work_ms / total.terms_ms[kind as usize];
        remaining_share -= share;
    }
    terms[WorkFactor as usize] *= remaining_share;
    to_costs(&terms)
}

/// The sum of a group of tasks. Their noise is correlated, so the weight grows only as the root of their count.
fn sum_observations<'a>(samples: impl ExactSizeIterator<Item = &'a TaskSample<'a>>) -> Observation {
    let weight = (samples.len() as f64).sqrt() * TASK_TIME_DEVIATION.powi(-2);
    let mut total =
        Observation { measured_ms: 0.0, fixed_ms: 0.0, terms_ms: TaskTerms::default().to_vec(), weight };
    for TaskSample { observation, .. } in samples {
        total.measured_ms += observation.measured_ms;
        total.fixed_ms += observation.fixed_ms;
        total.terms_ms.iter_mut().zip(&observation.terms_ms).for_each(|(sum_ms, term_ms)| *sum_ms += term_ms);
    }
    total
}

/// The costs whose first terms are `coefficients`, within their limit. The others are 0.
fn to_costs(coefficients: &[f64]) -> TaskCosts {
    TaskCosts::from_terms(std::array::from_fn(|index| {
        coefficients.get(index).map_or(0.0, |value| value.min(MAX_TASK_COST))
    }))
}
