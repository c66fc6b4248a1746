//! Imports when an application's stages and executors started, and measures the slot time of its tasks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use crate::calibration::{STAGE_DELAY_MS, UNCONTENDED_CPU_FRACTION};
use crate::eventlog::{Application, LoggedTask, StageAttempt};
use crate::scenario::imported::{ApplicationTime, Imported, MAX_TIME_MS, ResourceProfile, StageTime};
use crate::scenario::limits;

/// A host that runs Spark has at least this many cores.
const MIN_HOST_CORES: u32 = 2;

/// By partition: a task, and the time from when its slot could have started it to its end.
pub type MeasuredTasks<'a> = BTreeMap<u32, (&'a LoggedTask, u64)>;

/// The timed tasks of one stage.
#[derive(Default)]
pub struct MeasuredStage<'a> {
    pub partition_count: u32,
    pub finished_tasks: MeasuredTasks<'a>,
    /// The first attempts that failed, less their GC time. That of a lost executor has no metrics, and is omitted.
    pub failed_tasks: MeasuredTasks<'a>,
}

/// Sets the resource profiles and the logged times of `imported`, with default costs.
pub fn import_timeline(imported: &mut Imported, application: &Application) {
    let to_relative_ms = |time_ms: u64| time_ms.saturating_sub(application.start_ms).min(MAX_TIME_MS);
    let mut attempts_by_id = HashMap::new();
    for (step, job_span) in application.steps.iter().zip(application.list_job_spans()) {
        let stages = step.group_stage_attempts();
        attempts_by_id.extend(stages.map(|attempts| (attempts[0].id, (attempts, job_span))));
    }
    let mut profiles = BTreeMap::new();
    for step in &mut imported.steps {
        for stage in step.stages.iter_mut().filter(|stage| !stage.parts.is_empty()) {
            let Some(&(attempts, job_span)) = attempts_by_id.get(&stage.id) else { continue };
            step.job_span = job_span;
            stage.time = find_end_ms(attempts).map(|end_ms| StageTime {
                start_ms: to_relative_ms(attempts[0].start_ms),
                end_ms: to_relative_ms(end_ms.max(attempts[0].start_ms)),
                ..StageTime::default()
            });
            let id = attempts[0].profile_id;
            if let Some(requests) = application.resource_profiles.get(&id).filter(|_| id > 0) {
                stage.profile = id;
                profiles.entry(id).or_insert_with(|| ResourceProfile {
                    id,
                    max_executors: application.count_peak_executors(|other_id| other_id == id),
                    spark: requests.iter().map(|(&key, value)| (key.to_owned(), value.clone())).collect(),
                });
            }
        }
    }
    imported.profiles = profiles.into_values().collect();
    imported.notes.extend(imported.profiles.iter().map(|profile| {
        let keys = Vec::from_iter(profile.spark.keys().map(String::as_str)).join(", ");
        format!(
            "Resource profile {} is set in code, and overrides these keys for its stages: {keys}.",
            profile.id
        )
    }));

    let stages = imported.steps.iter_mut().flat_map(|step| &mut step.stages);
    let mut times = Vec::from_iter(stages.filter_map(|stage| stage.time.as_mut()));
    let mut ends_ms = Vec::from_iter(times.iter().map(|time| time.end_ms).chain([0]));
    ends_ms.sort_unstable();
    for time in &mut times {
        time.delay_ms =
            time.start_ms - ends_ms[ends_ms.partition_point(|&end_ms| end_ms <= time.start_ms) - 1];
    }
    // The delay before a step's first stages includes its planning and the application's own code.
    let mut delays_ms = Vec::from_iter(imported.steps.iter().flat_map(|step| {
        let times = step.stages.iter().filter_map(|stage| stage.time.as_ref());
        let first_end_ms = times.clone().map(|time| time.end_ms).min();
        times.filter(move |time| Some(time.start_ms) >= first_end_ms).map(|time| time.delay_ms)
    }));
    delays_ms.sort_unstable();
    let application_ms = application.application_ms().min(MAX_TIME_MS);
    imported.time = Some(ApplicationTime {
        logged_application_ms: application_ms,
        logged_job_ms: application.job_ms().min(MAX_TIME_MS),
        executor_start_ms: list_executor_starts(application),
        shutdown_ms: application_ms.saturating_sub(ends_ms[ends_ms.len() - 1]),
        host_cores: infer_host_cores(application),
        delay_ms: delays_ms.get(delays_ms.len() / 2).copied().unwrap_or(STAGE_DELAY_MS),
        ..ApplicationTime::default()
    });
}

/// The end of the last task before the stage first succeeded. `None` if no task ran.
fn find_end_ms(attempts: &[StageAttempt]) -> Option<u64> {
    let attempt_count =
        attempts.iter().position(|stage| stage.fault.is_none()).map_or(attempts.len(), |index| index + 1);
    let ends_ms = attempts[..attempt_count].iter().flat_map(|stage| {
        // A speculative copy or a killed task can end after its stage.
        let tasks = stage.tasks.iter().filter(|task| is_measured(task));
        tasks.map(|task| task.end_ms.min(stage.get_interval_ms().end))
    });
    ends_ms.max()
}

fn is_measured(task: &LoggedTask) -> bool {
    task.end_ms > task.start_ms
}

/// The start times of as many executors as ran at once. Later ones replaced others.
fn list_executor_starts(application: &Application) -> Vec<u64> {
    let lifetimes = application.list_executor_lifetimes(|profile_id| profile_id == 0);
    let mut starts_ms = Vec::from_iter(lifetimes.iter().map(|lifetime| lifetime.start.min(MAX_TIME_MS)));
    starts_ms.sort_unstable();
    starts_ms
        .truncate(application.count_peak_executors(|profile_id| profile_id == 0).min(limits::MAX_EXECUTORS)
            as usize);
    starts_ms
}

/// If all JVMs ran on one host, assumes that it has a core for each slot, unless tasks in several slots had a
/// core to themselves, which shows that it has spare ones.
fn infer_host_cores(application: &Application) -> Option<u32> {
    let cluster = application.summarize_cluster();
    let slot_count = cluster.executors.saturating_mul(cluster.slots_per_executor);
    let sum_ms = |get_ms: fn(&LoggedTask) -> u64| {
        application.stages().map(|stage| stage.total(get_ms) as f64).sum::<f64>()
    };
    let runnable_ms =
        sum_ms(|task| task.run_ms.saturating_sub(task.gc_ms).saturating_sub(task.fetch_wait_ms));
    let has_spare_cores =
        slot_count > 1 && sum_ms(|task| task.cpu_ms) >= UNCONTENDED_CPU_FRACTION * runnable_ms;
    let has_local_master =
        application.settings.get("spark.master").is_some_and(|master| master.starts_with("local"));
    ((has_local_master || application.host_count == 1) && !has_spare_cores)
        .then_some(slot_count.max(MIN_HOST_CORES))
}

/// Measures the tasks of each stage, by its id. A slot's idle time while tasks are pending, as when the driver
/// is slow to launch them, counts toward its next task.
pub fn measure_stages(application: &Application) -> HashMap<u32, MeasuredStage<'_>> {
    let slot_count = application.summarize_cluster().slots_per_executor as usize;
    let mut tasks = Vec::from_iter(application.stages().flat_map(|stage| {
        stage.tasks.iter().filter(|task| is_measured(task)).map(move |task| (stage, task))
    }));
    tasks.sort_by_key(|(_, task)| task.start_ms);
    // Per executor, the end of the last task in each slot that has run one.
    let mut slot_ends_ms = vec![BinaryHeap::new(); application.executors.len()];
    let mut stages = HashMap::<u32, MeasuredStage>::new();
    for (stage, task) in tasks {
        let ends_ms = &mut slot_ends_ms[task.executor as usize];
        let free_ms = if ends_ms.len() < slot_count { None } else { ends_ms.pop() };
        ends_ms.push(Reverse(task.end_ms));
        let ready_ms = stage.start_ms.max(application.executors[task.executor as usize].start_ms);
        let ready_ms = ready_ms.max(free_ms.map_or(0, |Reverse(end_ms)| end_ms));
        // Another resource profile has another slot count.
        let start_ms = if stage.profile_id == 0 { ready_ms } else { task.start_ms };
        let slot_ms = task.end_ms.saturating_sub(start_ms).max(task.run_ms).clamp(1, MAX_TIME_MS);
        let measured_stage = stages.entry(stage.id).or_default();
        let partition_count = stage.planned_tasks.max(task.partition.saturating_add(1));
        measured_stage.partition_count = measured_stage.partition_count.max(partition_count);
        if task.fault.is_none() {
            measured_stage.finished_tasks.entry(task.partition).or_insert((task, slot_ms));
        } else if task.attempt == 0 && task.run_ms > 0 {
            measured_stage
                .failed_tasks
                .entry(task.partition)
                .or_insert((task, slot_ms.saturating_sub(task.gc_ms)));
        }
    }
    stages
}
