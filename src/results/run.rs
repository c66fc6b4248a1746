//! The result of one run. Its JSON is a stored format: see `docs/reference/results.md` before changing a name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    CacheResult, ClusterUse, Diagnosis, Histograms, OperatorResult, Ranges, ReplayCoverage, RunCost,
    StagePlan, Totals,
};
use crate::metrics::{
    Answer, EngineKind, Failure, FailureCause, HeapVerdict, Metric, OperatorKind, Outcome, PoolSample,
    Speculated, Storage, TaskResult, is_default,
};

/// The version of the stored JSON format that this release writes.
pub const FORMAT_VERSION: u32 = 1;

/// The metrics and outcome of one application run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RunResult {
    /// The [`FORMAT_VERSION`] that wrote it.
    pub format_version: u32,
    /// The name of the scenario or application.
    pub name: String,
    /// For an event log: `spark.app.id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// For an event log: the application's start, in RFC 3339 and UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<String>,
    /// `native`, `model`, or `spark` and its version: the source of the times.
    pub engine: String,
    /// Success, or the class of failure.
    pub outcome: Outcome,
    /// Why the job failed. The last step, stage and task are those that were running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// For an event log: whether events are missing from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partial: Option<bool>,
    /// For an event log: the metrics that a successful task does not report. Their fields are 0.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing_metrics: Vec<Metric>,
    /// For an event log: an engine such as Photon that replaced Spark's operators.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accelerator: Option<String>,
    /// The on-heap unified pool of one executor.
    pub pool_bytes: u64,
    /// The page size of the memory mode in use.
    pub page_bytes: u64,
    /// The storage region: the part of the pool from which execution cannot evict cached blocks.
    pub protected_storage_bytes: u64,
    /// Every modelled Spark key with its resolved value.
    pub settings: BTreeMap<String, String>,
    /// Warnings and assumptions, as display text.
    pub notes: Vec<String>,
    /// For an imported application: whether `replay_coverage` has unvalidated parts.
    #[serde(skip_serializing_if = "is_default")]
    pub has_blind_spots: bool,
    /// For an imported application: what its replay validates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay_coverage: Option<ReplayCoverage>,
    /// Whether direct buffers can exceed the container's memory overhead in some stage.
    #[serde(skip_serializing_if = "is_default")]
    pub container_at_risk: bool,
    /// The elapsed time of the application, which is the driver's lifetime. A scenario has no start-up time.
    pub application_ms: u64,
    /// The time in which queries and jobs run. It excludes start-up, file listings and schema inference, and the
    /// driver's time between queries, unless they have the same description.
    pub job_ms: u64,
    /// For an imported application: the factor by which a measured time can differ from a predicted one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_uncertainty: Option<f64>,
    /// For an imported application: a failure in its log that the settings may be too small to prevent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_risk: Option<FailureCause>,
    /// The steps in execution order.
    pub steps: Vec<StepResult>,
    /// With `diagnosis`: the cached tables and RDDs, in order of creation.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub caches: Vec<CacheResult>,
    /// The findings, in the result of the `inspect` and `run` commands.
    #[serde(flatten)]
    pub diagnosis: Option<Diagnosis>,
    /// The JVM heap estimate at its minimum margin.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heap: Option<HeapVerdict>,
    /// Distributions of task, spill and shuffle metrics.
    pub histograms: Histograms,
    /// Executor resource usage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterUse>,
    /// The resources that the run reserves, and their price. Absent in results stored by 0.3.0 or earlier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<RunCost>,
    /// The range of the metrics over several task schedules.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranges: Option<Ranges>,
    /// The measured peak resident memory of this process's allocator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_resident_bytes: Option<u64>,
}

/// The result of one step, or of one query or job in an event log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StepResult {
    /// The step's `op`; for an event log, `sql` or `job`.
    pub op: String,
    /// The step's `name` or description, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// For a query in an event log: its id in Spark's SQL tab.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub execution_id: Option<u64>,
    /// The elapsed time of the step.
    pub wall_ms: u64,
    /// The output checksum, if the engine computes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<Answer>,
    /// The number of order violations in the output of a sorting step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub descents: Option<u64>,
    /// The cache contents after the step.
    pub storage: Storage,
    /// The Spark settings that the application's code sets for this step.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
    /// The most frequent keys, if the step is skewed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub heavy_keys: Vec<HeavyKey>,
    /// The stages in execution order.
    pub stages: Vec<StageResult>,
    /// With the result's `diagnosis`: an event log's plan in pre-order, or else the operators that hold memory.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub operators: Vec<OperatorResult>,
}

/// A hot key: one with a large fraction of a table's rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeavyKey {
    /// The table's name.
    pub table: String,
    /// The key's value, or its rank if redacted.
    pub key: String,
    /// Its fraction of the table's rows, estimated from a sample.
    pub share: f64,
}

/// The result of one stage attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StageResult {
    /// Unique within the application, as in Spark's UI.
    pub id: u32,
    /// Above 0 when Spark ran the stage again, after a fetch failure.
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// The stage's operators, such as `ShuffleRead > Sort`.
    pub name: String,
    /// The elapsed time of the stage.
    pub wall_ms: u64,
    /// The operators and partitioning.
    #[serde(skip_serializing_if = "is_default")]
    pub plan: StagePlan,
    /// In Spark: the operator with the largest `spill size` metric, and that size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator_spill: Option<(OperatorKind, u64)>,
    /// The task attempts; only the extreme ones if `summary` is set.
    pub tasks: Vec<TaskResult>,
    /// The totals over all tasks, set if `tasks` was downsampled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<Totals>,
    /// The first executor's memory usage over the stage, downsampled to a few hundred samples.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pool: Vec<PoolSample>,
    /// Speculative attempts, which are not in `tasks`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<Speculated>,
}

impl RunResult {
    /// Whether the result was read from a user's event log, and not produced by an engine.
    pub fn is_event_log(&self) -> bool {
        self.partial.is_some()
    }

    /// Whether the heap or the container is close to its limit, or a failure in the log may recur.
    pub fn is_at_risk(&self) -> bool {
        self.failure_risk.is_some()
            || self.container_at_risk
            || self.heap.as_ref().is_some_and(|heap| heap.at_risk)
    }

    /// The engine that produced this result.
    pub fn engine_kind(&self) -> EngineKind {
        // Spark's name is followed by its version.
        self.engine.parse().unwrap_or(EngineKind::Spark)
    }

    /// Why the job failed, or `None` if it succeeded.
    pub fn failure_cause(&self) -> Option<FailureCause> {
        let failure = self.failure.as_ref();
        // A result stored by 0.2.0 has only its outcome and Spark's message.
        let message_contains = |text| failure.is_some_and(|failure| failure.spark_message.contains(text));
        failure.and_then(|failure| failure.cause).or(Some(match self.outcome {
            Outcome::Ok => return None,
            Outcome::OomExecution => FailureCause::PoolExhausted,
            Outcome::OomHeap => FailureCause::HeapExhausted,
            Outcome::OomBroadcast => FailureCause::BroadcastTooLarge,
            Outcome::OomDriver if message_contains("maxResultSize") => FailureCause::ResultTooLarge,
            Outcome::OomDriver => FailureCause::DriverExhausted,
            Outcome::OomOverhead if message_contains("PythonException") => {
                FailureCause::PythonMemoryExhausted
            }
            Outcome::OomOverhead => FailureCause::OverheadExhausted,
            Outcome::RowTooLarge => FailureCause::RowTooLarge,
            Outcome::Failed => FailureCause::Exception,
        }))
    }

    /// The task attempts of all steps.
    pub fn tasks(&self) -> impl Iterator<Item = &TaskResult> {
        self.steps.iter().flat_map(StepResult::tasks)
    }
}

impl StepResult {
    /// The step's name, or else its `op`.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.op)
    }

    /// The task attempts of all stages.
    pub fn tasks(&self) -> impl Iterator<Item = &TaskResult> {
        self.stages.iter().flat_map(|stage| &stage.tasks)
    }
}
