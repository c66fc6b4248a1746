//! The errors that end a task, with Spark's messages for out-of-memory failures.

use std::fmt::Display;

use crate::Error;
use crate::conf::SparkVersion;
use crate::metrics::{Consumer, Failure, FailureCause, HeapConsumer, HeapVerdict, Outcome};
use crate::row::ArithmeticError;
use crate::scheduler::Aborted;

/// Spark's `MAX_ROUNDED_ARRAY_LENGTH`, which limits the size of a row.
pub const MAX_ROW_BYTES: u64 = 2_147_483_632;

/// The result of an operation inside a task.
pub type ExecutionResult<T> = Result<T, TaskError>;

/// The reason that a task ended early.
#[derive(Debug)]
pub enum TaskError {
    /// The emulated job failed. This becomes the run's outcome.
    JobFailed(Box<OomFailure>),
    /// spillbench itself failed, or was interrupted.
    Error(Error),
    /// Another task failed first.
    Aborted,
}

/// The outcome and details of a failed job.
#[derive(Clone, Debug, PartialEq)]
pub struct OomFailure {
    pub outcome: Outcome,
    pub failure: Failure,
}

impl TaskError {
    /// Creates a job failure of `consumer`. `message` is the exception text that Spark logs.
    pub fn from_failure(
        cause: FailureCause,
        consumer: impl Display,
        needed_bytes: u64,
        available_bytes: u64,
        message: String,
    ) -> Self {
        let failure = Failure {
            cause: Some(cause),
            consumer: consumer.to_string(),
            needed_bytes,
            available_bytes,
            spark_message: message,
            ..Failure::default()
        };
        Self::JobFailed(Box::new(OomFailure { outcome: cause.outcome(), failure }))
    }

    /// Whether another attempt can succeed: only a failed pool request can, with fewer concurrent tasks.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::JobFailed(oom) if oom.outcome == Outcome::OomExecution)
    }

    /// Attributes a job failure to a grouping or join `key`.
    pub fn with_key(mut self, key: Option<String>) -> Self {
        if let Self::JobFailed(oom) = &mut self {
            oom.failure.key = key;
        }
        self
    }

    /// Spark's `UNABLE_TO_ACQUIRE_MEMORY`, for `granted_bytes` below `required_bytes`.
    pub fn from_failed_allocation(
        consumer: Consumer,
        required_bytes: u64,
        granted_bytes: u64,
        version: SparkVersion,
    ) -> Self {
        let sql_state = if version.behavior().reports_sql_state { " SQLSTATE: 53200" } else { "" };
        let message = format!(
            "org.apache.spark.memory.SparkOutOfMemoryError: [UNABLE_TO_ACQUIRE_MEMORY] \
             Unable to acquire {required_bytes} bytes of memory, got {granted_bytes}.{sql_state}"
        );
        Self::from_failure(FailureCause::PoolExhausted, consumer, required_bytes, granted_bytes, message)
    }

    /// A Java `OutOfMemoryError`, attributed to the largest consumer of `heap`.
    pub fn from_exhausted_heap(cause: FailureCause, heap: &HeapVerdict) -> Self {
        let message = match cause {
            FailureCause::BroadcastTooLarge => {
                "org.apache.spark.SparkException: Not enough memory to build and broadcast the table to all worker nodes."
            }
            _ => "java.lang.OutOfMemoryError: Java heap space",
        };
        let consumer = if heap.consumer.is_empty() { "pages and cached blocks" } else { &heap.consumer };
        Self::from_failure(cause, consumer, heap.peak_bytes, heap.limit_bytes, message.to_owned())
            .with_key(heap.key.clone())
    }

    /// The `BufferHolder` failure for a row of `bytes` above `MAX_ROW_BYTES`.
    pub fn from_oversized_row(consumer: HeapConsumer, bytes: u64) -> Self {
        let message = format!(
            "java.lang.IllegalArgumentException: Cannot grow BufferHolder because the size after growing \
             exceeds size limitation {MAX_ROW_BYTES}"
        );
        Self::from_failure(FailureCause::RowTooLarge, consumer, bytes, MAX_ROW_BYTES, message)
    }
}

impl From<Error> for TaskError {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<ArithmeticError> for TaskError {
    fn from(error: ArithmeticError) -> Self {
        let cause = match error {
            ArithmeticError::Overflow => FailureCause::ArithmeticOverflow,
            _ => FailureCause::InvalidValue,
        };
        Self::from_failure(cause, "", 0, 0, error.to_string())
    }
}

impl From<Aborted> for TaskError {
    fn from(_: Aborted) -> Self {
        Self::Aborted
    }
}
