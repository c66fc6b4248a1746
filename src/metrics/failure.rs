//! How a job ended, and why a task, stage or job failed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Consumer, HeapConsumer, is_default};

/// How a job ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The job succeeded.
    #[default]
    Ok,
    /// A task could not acquire execution memory that it required.
    OomExecution,
    /// An executor's JVM heap was exhausted.
    OomHeap,
    /// A broadcast relation could not be built.
    OomBroadcast,
    /// The driver's heap was exhausted, or results exceeded `spark.driver.maxResultSize`.
    OomDriver,
    /// Memory outside the heap exceeded its limit.
    OomOverhead,
    /// A row exceeded Spark's fixed limit of 2 GiB.
    RowTooLarge,
    /// The job failed for a reason other than memory.
    Failed,
}

/// Why a task, stage or job failed, ordered from the most to the least specific about memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FailureCause {
    /// A broadcast relation exceeded the driver's heap, or Spark's limit on its rows or bytes.
    BroadcastTooLarge,
    /// A row exceeded 2 GiB.
    RowTooLarge,
    /// The unified pool could not grant required execution memory.
    PoolExhausted,
    /// `OutOfMemoryError` in an executor.
    HeapExhausted,
    /// An executor exited with the code that its `OutOfMemoryError` handler gives, such as 137 under
    /// `-XX:OnOutOfMemoryError='kill -9 %p'`. A container limit or an external signal gives the same code.
    PossibleHeapExhaustion,
    /// `OutOfMemoryError` in the driver.
    DriverExhausted,
    /// Task results exceeded `spark.driver.maxResultSize`.
    ResultTooLarge,
    /// The container, or memory outside the heap, exceeded its limit.
    OverheadExhausted,
    /// A Python worker exceeded its part of `spark.executor.pyspark.memory`.
    PythonMemoryExhausted,
    /// A GPU allocation failed.
    GpuExhausted,
    /// `spark.local.dir` had no space left.
    DiskFull,
    /// An integer result overflowed under `spark.sql.ansi.enabled`.
    ArithmeticOverflow,
    /// A cast, a division or a decimal result was invalid under `spark.sql.ansi.enabled`.
    InvalidValue,
    /// Any other exception.
    Exception,
    /// The executor was lost with no evidence of a lack of memory.
    ExecutorLost,
    /// A shuffle block could not be fetched.
    FetchFailed,
    /// The task succeeded, but its output was lost with its executor.
    Resubmitted,
    /// The application stopped while the task was running.
    ShutDown,
    /// The task was cancelled, or its speculative copy finished first.
    Killed,
}

impl FailureCause {
    /// The outcome of a job that fails with this cause.
    pub fn outcome(self) -> Outcome {
        match self {
            Self::BroadcastTooLarge => Outcome::OomBroadcast,
            Self::RowTooLarge => Outcome::RowTooLarge,
            Self::PoolExhausted => Outcome::OomExecution,
            Self::HeapExhausted | Self::PossibleHeapExhaustion => Outcome::OomHeap,
            Self::DriverExhausted | Self::ResultTooLarge => Outcome::OomDriver,
            Self::OverheadExhausted | Self::PythonMemoryExhausted => Outcome::OomOverhead,
            _ => Outcome::Failed,
        }
    }

    /// Whether the cause is a lack of memory.
    pub fn is_memory(self) -> bool {
        self <= Self::GpuExhausted
    }
}

/// The details of a job's failure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Failure {
    /// Absent in results stored by 0.2.0; `RunResult::failure_cause` covers those too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<FailureCause>,
    /// The stored name of the memory consumer that failed, such as `collect_list group`.
    pub consumer: String,
    /// The key whose rows needed the memory, if known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The memory that the consumer required.
    pub needed_bytes: u64,
    /// The memory that was available to it.
    pub available_bytes: u64,
    /// Spark's error message for this failure.
    pub spark_message: String,
    /// For an imported application: the failure is its log's, and the model does not predict it.
    #[serde(skip_serializing_if = "is_default")]
    pub is_from_log: bool,
}

impl Failure {
    /// The untracked objects that caused the failure, if any did.
    pub fn heap_consumer(&self) -> Option<HeapConsumer> {
        self.consumer.parse().ok()
    }

    /// The consumer whose request for execution memory failed, if one did.
    pub fn pool_consumer(&self) -> Option<Consumer> {
        self.consumer.parse().ok()
    }
}
