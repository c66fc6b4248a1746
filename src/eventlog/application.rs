//! The data retained from an event log. Timestamps are milliseconds since the epoch, on the driver's clock.

use std::collections::{BTreeMap, BTreeSet};

use super::{CacheAccess, Fault, LoggedCaches, LoggedRdd, Plan, SparkPlanNode, SqlMetric};
use crate::metrics::Storage;
use crate::redact::NamePolicy;

/// Allow-listed Spark keys with their logged values.
pub type LoggedSettings = BTreeMap<&'static str, String>;

/// One Spark application, reconstructed from its event log.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Application {
    /// `spark.app.id`. `None` if the log has none, or it is not a plain identifier.
    pub id: Option<String>,
    /// `spark.app.name`, redacted.
    pub name: String,
    /// Empty if the log has no version.
    pub spark_version: String,
    /// The major version of the driver's JVM.
    pub java_version: Option<u32>,
    /// The timestamp of `ApplicationStart`, or else of the first step.
    pub start_ms: u64,
    /// `None` if the application is still running or its driver crashed.
    pub end_ms: Option<u64>,
    /// The exit code of `ApplicationEnd`, or 0 if the event has none.
    pub exit_code: u64,
    /// Only the keys that were set explicitly.
    pub settings: LoggedSettings,
    /// Engines that replace Spark's operators, such as Photon.
    pub accelerators: BTreeSet<&'static str>,
    /// In order of appearance, the driver included.
    pub executors: Vec<Executor>,
    /// The number of hosts of the driver's and the executors' block managers.
    pub host_count: usize,
    /// By id, the requests of each resource profile, as the Spark keys that they override.
    pub resource_profiles: BTreeMap<u32, LoggedSettings>,
    /// SQL executions and non-SQL jobs, in start order.
    pub steps: Vec<LoggedStep>,
    /// The sizes and lifetimes of the persisted RDDs.
    pub caches: LoggedCaches,
    /// One message for each kind of missing data. Empty if the log is complete.
    pub gaps: Vec<String>,
    /// The policy under which the log was read.
    pub name_policy: NamePolicy,
}

/// An executor or the driver.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Executor {
    /// True also for the only executor of local mode.
    pub is_driver: bool,
    /// 0 if the log has no `ExecutorAdded` event for it.
    pub cores: u32,
    /// The id of its resource profile. 0 is the default one.
    pub profile_id: u32,
    /// The timestamp of `ExecutorAdded`.
    pub start_ms: u64,
    /// The timestamp of `ExecutorRemoved`.
    pub end_ms: Option<u64>,
    /// The on-heap unified pool. Before Spark 1.6 this is the storage region.
    pub pool_bytes: u64,
    /// The off-heap unified pool.
    pub off_heap_bytes: u64,
    /// The cause of removal. `None` for a normal removal, such as by dynamic allocation.
    pub fault: Option<Fault>,
}

/// A SQL execution with all its jobs, or one non-SQL job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoggedStep {
    /// The description if it is a plain label or a call site, or else its statement kind and id.
    pub name: String,
    /// The start timestamp of the execution or job.
    pub start_ms: u64,
    /// `None` if it did not finish.
    pub end_ms: Option<u64>,
    /// `None` for a job outside SQL.
    pub sql: Option<SqlExecution>,
    /// For a job outside SQL: the plans of the DataFrames whose RDDs it computed.
    pub rdd_plan: Plan,
    /// The keys whose values differ from the application's.
    pub settings: LoggedSettings,
    /// All stage attempts that ran, sorted by id and attempt.
    pub stages: Vec<StageAttempt>,
    /// `None` unless it failed.
    pub fault: Option<Fault>,
    /// The cached blocks after the step. Empty unless block updates were logged.
    pub storage: Storage,
}

/// The SQL-specific data of a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SqlExecution {
    /// `spark.sql.execution.id`.
    pub id: u64,
    /// The last logged plan, which is the final plan under AQE.
    pub plan: Plan,
    /// Updates from `DriverAccumUpdates` events.
    pub driver_metrics: Vec<MetricUpdate>,
}

/// The increment of one SQL metric by one task or by the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MetricUpdate {
    /// The accumulator id.
    pub accumulator: u64,
    /// The increment, in the metric's unit.
    pub value: u64,
}

/// A stage's id and attempt.
pub type StageKey = (u32, u32);

/// One attempt of a stage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StageAttempt {
    /// Spark's stage id.
    pub id: u32,
    /// 0 for the first attempt.
    pub attempt: u32,
    /// Its operators, such as `Scan > HashAggregate > ShuffleWrite`, or else its call site.
    pub name: String,
    /// Sorted indexes, into the step's plan, of the operators whose metrics its tasks updated. An exchange
    /// belongs to the stage that writes it and to every stage that reads it.
    pub operators: Vec<usize>,
    /// The RDDs that it pipelines, in order of id. The ancestors of a cached RDD may not have run.
    pub rdds: Vec<LoggedRdd>,
    /// `spark.jobGroup.id`, redacted.
    pub job_group: Option<String>,
    /// The persisted RDDs that its tasks computed or read, in RDD order.
    pub cache_accesses: Vec<CacheAccess>,
    /// The id of its resource profile. 0 is the default one.
    pub profile_id: u32,
    /// The task count. In a retry, it counts only the missing partitions.
    pub planned_tasks: u32,
    /// The submission timestamp.
    pub start_ms: u64,
    /// `None` if it did not complete.
    pub end_ms: Option<u64>,
    /// `None` unless it failed.
    pub fault: Option<Fault>,
    /// Every task-end event, in the log's order.
    pub tasks: Vec<LoggedTask>,
    /// By accumulator id, the sum over its tasks of each operator's timing metric.
    pub operator_times_us: BTreeMap<u64, u64>,
    /// From Spark's executor metrics.
    pub peaks: ExecutorPeaks,
}

/// The maximum sampled values over all executors during a stage. 0 if there is no sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExecutorPeaks {
    /// `JVMHeapMemory`, which includes garbage.
    pub heap_bytes: u64,
    /// `OnHeapUnifiedMemory`: execution plus storage.
    pub pool_bytes: u64,
    /// `ProcessTreePythonRSSMemory`: all Python workers of an executor.
    pub python_bytes: u64,
}

/// One attempt of a task. A missing or negative metric is 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoggedTask {
    /// The partition id, or the task index if the log has no id.
    pub partition: u32,
    /// 0 for the first attempt.
    pub attempt: u32,
    /// An index into [`Application::executors`].
    pub executor: u32,
    /// `None` when it succeeded.
    pub fault: Option<Box<Fault>>,
    /// It is not in the log: the import estimated it for a failed step. It has rows and bytes, but no times.
    pub is_estimated: bool,
    /// The launch timestamp.
    pub start_ms: u64,
    /// The finish timestamp, at least `start_ms`.
    pub end_ms: u64,
    /// `executorRunTime`.
    pub run_ms: u64,
    /// `executorCpuTime`.
    pub cpu_ms: u64,
    /// Time spent opening, writing and concatenating shuffle files.
    pub shuffle_write_us: u64,
    /// `jvmGCTime`.
    pub gc_ms: u64,
    /// The size of the serialized result sent to the driver.
    pub result_bytes: u64,
    /// Time blocked on shuffle fetches.
    pub fetch_wait_ms: u64,
    /// The in-memory size of spilled data.
    pub memory_bytes_spilled: u64,
    /// The on-disk size of spilled data.
    pub disk_bytes_spilled: u64,
    /// The sum of the per-operator peaks.
    pub peak_execution_memory: u64,
    /// The maximum concurrent execution memory, on-heap plus off-heap. Logged since Spark 4.
    pub true_peak_bytes: u64,
    /// The task-end event has no spill metrics.
    pub lacks_spill_metrics: bool,
    /// The task-end event has no peak execution memory.
    pub lacks_peak_memory: bool,
    /// Read from a data source or the cache.
    pub input: IoMetrics,
    /// Written to a data source.
    pub output: IoMetrics,
    /// Local plus remote shuffle blocks.
    pub shuffle_read: IoMetrics,
    /// Written to shuffle files.
    pub shuffle_write: IoMetrics,
    /// Its increment of each [`SqlMetric`] of the plan's operators.
    pub metrics: Box<[MetricUpdate]>,
}

/// The amount of data that a task read or wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoMetrics {
    /// The size that Spark reports, which for a shuffle is compressed.
    pub bytes: u64,
    /// The record count.
    pub records: u64,
}

impl Application {
    /// The stage attempts of all steps.
    pub fn stages(&self) -> impl Iterator<Item = &StageAttempt> {
        self.steps.iter().flat_map(|step| &step.stages)
    }

    /// The representative executor: of those with a known pool size, the one of the default resource profile
    /// that ran the most tasks.
    pub fn typical_executor(&self) -> Option<&Executor> {
        let mut task_counts = vec![0u64; self.executors.len()];
        for task in self.stages().flat_map(|stage| &stage.tasks) {
            task_counts[task.executor as usize] += 1;
        }
        // The driver is a candidate only if it is also the executor, as in local mode.
        let candidates = self.executors.iter().zip(task_counts).filter(|(executor, task_counts)| {
            executor.pool_bytes > 0 && (!executor.is_driver || executor.cores > 0 || *task_counts > 0)
        });
        candidates
            .max_by_key(|(executor, task_counts)| (executor.profile_id == 0, *task_counts))
            .map(|(executor, _)| executor)
    }

    /// False before Spark 1.6 and in legacy mode, where execution and storage had fixed regions.
    pub fn has_unified_pool(&self) -> bool {
        let mut version_parts = self.spark_version.split('.').map(str::parse::<u32>);
        let is_before_1_6 =
            matches!((version_parts.next(), version_parts.next()), (Some(Ok(1)), Some(Ok(..6))));
        !is_before_1_6 && self.settings.get("spark.memory.useLegacyMode").is_none_or(|value| value != "true")
    }

    /// The on-heap unified pool size of one executor, or 0 if it is unknown.
    pub fn pool_bytes(&self) -> u64 {
        self.typical_executor().filter(|_| self.has_unified_pool()).map_or(0, |executor| executor.pool_bytes)
    }

    /// The value of `key` during `step`, or `None` if it was not set.
    pub fn setting<'a>(&'a self, step: &'a LoggedStep, key: &str) -> Option<&'a str> {
        step.settings.get(key).or_else(|| self.settings.get(key)).map(String::as_str)
    }

    /// The first out-of-memory failure of a step, or else the first failure.
    pub fn fault(&self) -> Option<&Fault> {
        Fault::find_most_severe(self.steps.iter().filter_map(|step| step.fault.as_ref()))
    }
}

impl LoggedStep {
    /// The operators of its SQL plan, or else of `rdd_plan`.
    pub fn operators(&self) -> &[SparkPlanNode] {
        &self.sql.as_ref().map_or(&self.rdd_plan, |sql| &sql.plan).operators
    }

    /// The attempts of each stage, in order of stage id.
    pub fn group_stage_attempts(&self) -> impl Iterator<Item = &[StageAttempt]> {
        self.stages.chunk_by(|previous, next| previous.id == next.id)
    }

    /// Elapsed time until the step's end, or until its last logged activity if it did not finish.
    pub fn wall_ms(&self) -> u64 {
        let end_ms = self.end_ms.or_else(|| self.stages.iter().map(StageAttempt::get_end_ms).max());
        end_ms.unwrap_or(0).saturating_sub(self.start_ms)
    }
}

impl StageAttempt {
    /// The successful task attempts.
    pub fn succeeded(&self) -> impl Iterator<Item = &LoggedTask> {
        self.tasks.iter().filter(|task| task.fault.is_none())
    }

    /// Whether it failed, did not complete, or has only failed tasks.
    pub fn is_unfinished(&self) -> bool {
        let has_only_failures =
            self.attempt == 0 && !self.tasks.is_empty() && self.succeeded().next().is_none();
        self.fault.is_some() || self.end_ms.is_none() || has_only_failures
    }

    /// Whether the import added it to a failed step, which never submitted it.
    pub fn is_unstarted(&self) -> bool {
        self.rdds.is_empty() && self.tasks.first().is_some_and(|task| task.is_estimated)
    }

    /// Elapsed time until completion, or until the last task end if the stage did not complete.
    pub fn wall_ms(&self) -> u64 {
        self.get_end_ms().saturating_sub(self.start_ms)
    }

    /// The saturating sum of `get_metric` over all task attempts.
    pub fn total(&self, get_metric: impl Fn(&LoggedTask) -> u64) -> u64 {
        self.tasks.iter().map(get_metric).fold(0, u64::saturating_add)
    }

    fn get_end_ms(&self) -> u64 {
        self.end_ms.or_else(|| self.tasks.iter().map(|task| task.end_ms).max()).unwrap_or(0)
    }
}

impl LoggedTask {
    /// This task's increment of `metric` of `operator`.
    pub fn metric(&self, operator: &SparkPlanNode, metric: SqlMetric) -> Option<u64> {
        let accumulator = operator.accumulator(metric)?;
        self.metrics.iter().find(|update| update.accumulator == accumulator).map(|update| update.value)
    }
}

impl ExecutorPeaks {
    pub(super) fn merge_max(&mut self, other: Self) {
        self.heap_bytes = self.heap_bytes.max(other.heap_bytes);
        self.pool_bytes = self.pool_bytes.max(other.pool_bytes);
        self.python_bytes = self.python_bytes.max(other.python_bytes);
    }
}
