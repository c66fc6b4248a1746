//! Failures as sentences.

use crate::analysis::finding::FailureScope;
use crate::conf::format_size;
use crate::metrics::{FailureCause, HeapConsumer};
use crate::report::format::format_count;
use crate::results::{RunResult, StageResult, format_key};
use crate::units::ByteSize;

/// The title of a failure, and a clause that states its cause.
pub(super) fn format_cause(cause: FailureCause) -> (&'static str, &'static str) {
    use FailureCause::*;
    match cause {
        PoolExhausted => {
            ("Out of memory: execution pool", "a task could not acquire execution memory, even by spilling")
        }
        HeapExhausted => ("Out of memory: JVM heap", "an executor ran out of heap"),
        PossibleHeapExhaustion => (
            "Out of memory: possibly the JVM heap",
            "heap exhaustion is possible, since the JVM's handler (`-XX:OnOutOfMemoryError`) gives this exit code",
        ),
        OverheadExhausted => {
            ("Out of memory: outside the heap", "an executor exceeded its container's memory limit")
        }
        PythonMemoryExhausted => {
            ("Out of memory: outside the heap", "a Python worker exceeded its memory limit")
        }
        BroadcastTooLarge => ("Out of memory: broadcast", "a broadcast relation is too large to build"),
        DriverExhausted => ("Out of memory: driver", "the driver ran out of heap"),
        ResultTooLarge => {
            ("Out of memory: results on the driver", "task results exceed `spark.driver.maxResultSize`")
        }
        RowTooLarge => ("Row above 2 GiB", "a row exceeds Spark's limit of 2 GiB, which no setting changes"),
        GpuExhausted => ("Out of memory: GPU", "a GPU allocation failed, outside the JVM's pool"),
        DiskFull => ("Disk full", "spill and shuffle files filled `spark.local.dir`"),
        ArithmeticOverflow => ("Failures", "an integer overflowed under `spark.sql.ansi.enabled`"),
        InvalidValue => ("Failures", "an expression failed on a row under `spark.sql.ansi.enabled`"),
        FetchFailed => ("Fetch failures", "shuffle blocks could not be fetched"),
        ExecutorLost | Resubmitted => ("Executors lost", "an executor was lost"),
        Killed | ShutDown => ("Stopped", "the work was cancelled"),
        Exception => ("Failures", "the error is not a lack of memory that Spark or the JVM manages"),
    }
}

/// States that an imported application ran out of memory with `cause`.
pub(in crate::report) fn format_imported_failure(cause: FailureCause) -> String {
    format!("The logged application ran out of memory and failed: {}.", format_cause(cause).1)
}

pub(super) fn format_logged_failure(
    cause: FailureCause,
    message: &str,
    scope: &FailureScope,
    stage: Option<&StageResult>,
) -> String {
    let subject = match *scope {
        FailureScope::Attempts { count, executor_count, first_partition } => format!(
            "{count} of {} failed on {}, first in partition {first_partition}",
            format_count(stage.map_or(0, |stage| stage.tasks.len() as u64), "task attempt"),
            format_count(executor_count, "executor"),
        ),
        FailureScope::Step => "The step failed".to_owned(),
        FailureScope::Executors { count } => format!("Spark removed {}", format_count(count, "executor")),
    };
    format!("{subject}: {}. Spark's error: {message}", format_cause(cause).1)
}

/// The sentence that states where and why the job failed.
pub(in crate::report) fn format_failure_headline(cause: FailureCause, stage: Option<&StageResult>) -> String {
    let location = stage.filter(|stage| stage.tasks.iter().any(|task| task.failed));
    let location = location.map(|stage| format!(" in {}", format_stage(stage))).unwrap_or_default();
    format!("The job failed{location}: {}.", format_cause(cause).1)
}

/// The sentences that follow [`format_failure_headline`], each with a leading space.
pub(in crate::report) fn format_failure_details(
    run: &RunResult,
    cause: FailureCause,
    stage: Option<&StageResult>,
) -> String {
    let mut text = String::new();
    if let Some(task) =
        stage.and_then(|stage| stage.tasks.last()).filter(|task| task.failed && task.attempt > 0)
    {
        text += &format!(" The task failed {} times.", u64::from(task.attempt) + 1);
    }
    text += &format_memory_details(run, cause);
    let message = run.failure.as_ref().and_then(|failure| failure.spark_message.lines().next());
    text.extend(message.map(|message| format!(" Spark's error: {}", message.trim())));
    text
}

/// The sentences on what filled the memory, each with a leading space. Empty if `run` does not record it.
pub(super) fn format_memory_details(run: &RunResult, cause: FailureCause) -> String {
    let mut text = String::new();
    let heap = run.heap.as_ref().filter(|heap| heap.is_past_limit());
    if let Some(heap) = heap.filter(|_| cause == FailureCause::HeapExhausted) {
        text += &format!(
            " OutOfMemoryError: untracked objects need at least {} of heap, and the pool holds {}; \
             `spark.executor.memory` is {}.",
            ByteSize(heap.untracked_bytes),
            ByteSize(heap.peak_bytes.saturating_sub(heap.untracked_bytes)),
            format_size(heap.heap_bytes),
        );
        if let Some(consumer) = heap.heap_consumer() {
            let consumer = format_heap_consumer(consumer, heap.key.as_deref());
            text += &format!(" Largest consumer: {consumer}, {}.", ByteSize(heap.consumer_bytes));
        }
        // Humongous allocations need contiguous regions, which lowers the limit.
        if heap.peak_bytes < heap.heap_bytes {
            text += &format!(
                " The JVM's own objects and fragmentation leave {} usable.",
                ByteSize(heap.limit_bytes)
            );
        }
    } else if let Some(failure) = run.failure.as_ref().filter(|failure| failure.needed_bytes > 0) {
        let consumer =
            failure.heap_consumer().map(|consumer| format_heap_consumer(consumer, failure.key.as_deref()));
        let consumer = consumer.or((!failure.consumer.is_empty()).then(|| failure.consumer.clone()));
        let (required_size, available_size) =
            (ByteSize(failure.needed_bytes), ByteSize(failure.available_bytes));
        text.extend(consumer.map(|consumer| {
            format!(" The {consumer} needed {required_size}; {available_size} was available.")
        }));
    }
    if heap.is_some_and(|heap| heap.at_risk) {
        text += " The peak is within the model's uncertainty, so some real runs succeed: the job is at risk.";
    }
    text
}

/// Without a key, an aggregation buffer is one of many.
pub(in crate::report) fn format_heap_consumer(consumer: HeapConsumer, key: Option<&str>) -> String {
    match (consumer, key) {
        (HeapConsumer::RowBuffer, Some(key)) => format!("buffered rows of {}", format_key(key)),
        (_, Some(key)) => format!("{consumer} of {}", format_key(key)),
        (HeapConsumer::CollectList | HeapConsumer::CollectSet, None) => format!("{consumer}s"),
        (_, None) => consumer.to_string(),
    }
}

pub(super) fn format_stage(stage: &StageResult) -> String {
    match stage.name.as_str() {
        "" => format!("stage {}", stage.id),
        name => format!("stage {} ({name})", stage.id),
    }
}
