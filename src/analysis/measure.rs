//! Reads metrics and derived quantities from a result.

use std::str::FromStr;

use crate::metrics::{EngineKind, Metric, Storage, TaskResult, Unit};
use crate::results::{RunResult, StageResult, StepResult, Totals};

/// The value of every [`Metric`] over a set of stages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Measurements {
    totals: Totals,
    wall_ms: u64,
    application_ms: u64,
    cost_billionths: u64,
    end_us: u64,
    max_shuffle_read_bytes: u64,
    storage: Storage,
}

impl Measurements {
    /// Measures a whole run.
    pub fn from_run(run: &RunResult) -> Self {
        Self {
            wall_ms: get_job_ms(run),
            application_ms: run.application_ms,
            cost_billionths: run.cost.map_or(0, |cost| (cost.amount * Unit::DOLLAR).round() as u64),
            ..Self::from_steps(&run.steps)
        }
    }

    /// Measures consecutive steps. The cache metrics are those after the last one.
    pub fn from_steps(steps: &[StepResult]) -> Self {
        Self {
            wall_ms: saturating_sum(steps.iter().map(|step| step.wall_ms)),
            storage: steps.last().map(|step| step.storage).unwrap_or_default(),
            ..Self::from_stages(steps.iter().flat_map(|step| &step.stages))
        }
    }

    /// Measures stages that ran one after another, such as the attempts of one stage.
    pub fn from_stages<'a>(stages: impl Iterator<Item = &'a StageResult> + Clone) -> Self {
        let iter_tasks = || stages.clone().flat_map(|stage| &stage.tasks);
        Self {
            totals: stages.clone().map(StageResult::totals).sum(),
            wall_ms: saturating_sum(stages.clone().map(|stage| stage.wall_ms)),
            end_us: iter_tasks().map(|task| task.end_us).max().unwrap_or(0),
            max_shuffle_read_bytes: iter_tasks().map(|task| task.shuffle_read_bytes).max().unwrap_or(0),
            ..Self::default()
        }
    }

    /// Measures one task.
    pub fn from_task(task: &TaskResult) -> Self {
        Self { totals: task.into(), ..Self::default() }
    }

    /// The value of `metric`. It is meaningful only where [`is_recorded`] holds.
    pub fn get(&self, metric: Metric) -> u64 {
        match metric {
            Metric::TaskCount => self.totals.tasks,
            Metric::RunTime => self.wall_ms,
            Metric::ApplicationTime => self.application_ms,
            Metric::Cost => self.cost_billionths,
            Metric::TaskTime => self.totals.run_ms,
            Metric::SlowestTask => self.totals.slowest_task_ms,
            Metric::ShuffleRead => self.totals.shuffle_read_bytes,
            Metric::ShuffleWrite => self.totals.shuffle_write_bytes,
            Metric::LargestTask => self.max_shuffle_read_bytes,
            Metric::PeakExecutionMemory => self.totals.peak_execution_memory,
            Metric::MemorySpill => self.totals.memory_bytes_spilled,
            Metric::DiskSpill => self.totals.disk_bytes_spilled,
            Metric::EvictedCache => self.totals.evicted_bytes,
            Metric::SpillCount => self.totals.spill_count,
            Metric::RecomputedBlocks => self.totals.recomputed_blocks,
            Metric::ClusterTime => self.end_us.div_ceil(1000),
            Metric::ShuffleRecordsRead => self.totals.shuffle_read_records,
            Metric::ShuffleRecordsWritten => self.totals.shuffle_write_records,
            Metric::CachedBlocks => self.storage.cached_blocks,
            Metric::CachedInMemory => self.storage.memory_bytes,
            Metric::CachedOnDisk => self.storage.disk_bytes,
        }
    }
}

/// The time in which the steps of `run` ran, in which overlapping steps count once. A result stored by 0.3.0 or
/// earlier has only the time of each step.
pub fn get_job_ms(run: &RunResult) -> u64 {
    match run.job_ms {
        0 => saturating_sum(run.steps.iter().map(|step| step.wall_ms)),
        job_ms => job_ms,
    }
}

/// Whether `run` has a value for `metric`. If not, its fields hold 0, which is not a measurement.
pub fn is_recorded(run: &RunResult, metric: Metric) -> bool {
    match metric {
        Metric::EvictedCache | Metric::RecomputedBlocks | Metric::ClusterTime => {
            run.engine_kind() != EngineKind::Spark
        }
        Metric::ApplicationTime => run.application_ms > 0,
        Metric::Cost => run.cost.is_some(),
        Metric::SpillCount => !run.is_event_log(),
        _ => !run.missing_metrics.contains(&metric),
    }
}

/// The value of the Spark setting `key`, if the result lists it.
pub fn get_setting<T: FromStr>(run: &RunResult, key: &str) -> Option<T> {
    run.settings.get(key)?.parse().ok()
}

/// The number of tasks that share one executor's pool and heap.
pub fn count_task_slots(run: &RunResult) -> u64 {
    let get_number = |key| get_setting(run, key).unwrap_or(1.0f64);
    ((get_number("spark.executor.cores") / get_number("spark.task.cpus")) as u64).max(1)
}

/// The peak number of executors, and at least 1.
pub fn count_executors(run: &RunResult) -> u64 {
    run.cluster.map_or(1, |cluster| cluster.executors.max(1).into())
}

/// The end of the run's last task, in microseconds.
pub fn get_end_us(run: &RunResult) -> u64 {
    run.tasks().map(|task| task.end_us).max().unwrap_or(0)
}

/// The spill files of a stage that Spark's `diskBytesSpilled` omits.
pub fn sum_uncounted_spill(stage: &StageResult) -> u64 {
    saturating_sum(stage.tasks.iter().map(|task| sum_spill_files(task) - task.disk_bytes_spilled))
}

/// The bytes of a task's spill files, including those that `diskBytesSpilled` omits.
pub fn sum_spill_files(task: &TaskResult) -> u64 {
    saturating_sum(task.spills.iter().map(|spill| spill.disk_bytes)).max(task.disk_bytes_spilled)
}

/// The start of a stage's first task and the end of its last, in microseconds.
pub fn get_stage_span(stage: &StageResult) -> Option<(u64, u64)> {
    let start_us = stage.tasks.iter().map(|task| task.start_us).min()?;
    Some((start_us, stage.tasks.iter().map(|task| task.end_us).max()?))
}

/// The upper median, as in Spark's UI, or 0 if `values` is empty.
pub fn compute_median(values: impl IntoIterator<Item = u64>) -> u64 {
    let mut values = Vec::from_iter(values);
    match values.len() {
        0 => 0,
        count => *values.select_nth_unstable(count / 2).1,
    }
}

/// Sums `values`, saturating at `u64::MAX`, since a corrupt file can contain any value.
pub fn saturating_sum(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::saturating_add)
}
