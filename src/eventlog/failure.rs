//! Classifies task, stage and job failures. Exception text can contain rows, paths and hosts, so a
//! [`Fault`] retains only the text that matches a known pattern.

use super::Application;
use super::wire::TaskEndReason;
use crate::metrics::FailureCause;

/// A classified failure of a task, stage, job or executor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Derived from the exception text or the exit code.
    pub cause: FailureCause,
    /// The matched pattern or exception class. It contains no user data.
    pub message: String,
    /// The executor's exit code, if that is the only evidence of the cause.
    pub exit_code: Option<u8>,
    /// If results exceeded `spark.driver.maxResultSize`: the mean size of those that had arrived.
    pub mean_result_bytes: u64,
}

/// Error messages of Spark, the JVM and cluster managers; `#` matches an integer. The first match wins.
const MESSAGE_PATTERNS: &[(FailureCause, &str)] = &[
    (FailureCause::BroadcastTooLarge, "Not enough memory to build and broadcast"),
    (FailureCause::BroadcastTooLarge, "Cannot broadcast the table"),
    (FailureCause::RowTooLarge, "Cannot grow BufferHolder by size #"),
    (FailureCause::RowTooLarge, "Cannot grow BufferHolder"),
    (FailureCause::RowTooLarge, "Cannot initialize array with # elements"),
    (FailureCause::GpuExhausted, "GpuOOM"),
    (FailureCause::GpuExhausted, "RetryOOM"),
    (FailureCause::GpuExhausted, "GPU OutOfMemory"),
    (FailureCause::GpuExhausted, "RMM failure"),
    (FailureCause::GpuExhausted, "cudaErrorMemoryAllocation"),
    (FailureCause::GpuExhausted, "Could not allocate native memory: std::bad_alloc"),
    (FailureCause::HeapExhausted, "java.lang.OutOfMemoryError: Java heap space"),
    (FailureCause::HeapExhausted, "java.lang.OutOfMemoryError: GC overhead limit exceeded"),
    (FailureCause::HeapExhausted, "java.lang.OutOfMemoryError: Requested array size exceeds VM limit"),
    (FailureCause::PoolExhausted, "Unable to acquire # bytes of memory, got #"),
    (FailureCause::PoolExhausted, "Unable to acquire # bytes of memory"),
    (FailureCause::PoolExhausted, "Could not acquire # bytes of memory"),
    (FailureCause::PoolExhausted, "Can't acquire # bytes memory to build hash relation, got # bytes"),
    (FailureCause::PoolExhausted, "Can't acquire # bytes memory"),
    (FailureCause::PoolExhausted, "not enough memory to build"),
    (FailureCause::PoolExhausted, "Not enough memory to build"),
    (FailureCause::PoolExhausted, "No enough memory for aggregation"),
    (FailureCause::DiskFull, "No space left on device"),
    (FailureCause::PoolExhausted, "SparkOutOfMemoryError"),
    (FailureCause::ResultTooLarge, "is bigger than spark.driver.maxResultSize"),
    (FailureCause::OverheadExhausted, "Container killed by YARN for exceeding"),
    (FailureCause::OverheadExhausted, "beyond physical memory limits"),
    (FailureCause::OverheadExhausted, "OOMKilled"),
    (FailureCause::OverheadExhausted, "OutOfDirectMemoryError"),
    (FailureCause::OverheadExhausted, "Direct buffer memory"),
    (FailureCause::OverheadExhausted, "direct buffer memory"),
    (FailureCause::OverheadExhausted, "OutOfMemoryError: Metaspace"),
    (FailureCause::OverheadExhausted, "OutOfMemoryError: unable to create"),
    (FailureCause::HeapExhausted, "java.lang.OutOfMemoryError"),
    (FailureCause::OverheadExhausted, "\nMemoryError"),
    (FailureCause::ArithmeticOverflow, "[ARITHMETIC_OVERFLOW]"),
];

/// What a job reports if the driver's heap runs out while it fetches or deserializes a task's result. Java's
/// deserializer replaces an `OutOfMemoryError` with the second, and a failed fetch shows as the third.
const RESULT_FETCH_ERRORS: [&str; 3] = ["java.lang.OutOfMemoryError", "unread block data", "TaskResultLost"];

/// Executor exit codes that can indicate memory exhaustion, with their cause if the JVM has no
/// `OutOfMemoryError` handler. Spark itself exits with 52. 137 is SIGKILL, which enforces a container's limit.
const EXIT_CODES: [(u8, FailureCause); 5] = [
    (52, FailureCause::HeapExhausted),
    (137, FailureCause::OverheadExhausted),
    (143, FailureCause::ExecutorLost),
    (134, FailureCause::ExecutorLost),
    (3, FailureCause::ExecutorLost),
];
/// YARN's `Exit status` comes first: when it is negative, YARN stopped the container and the code is a symptom.
const EXIT_CODE_PREFIXES: [&str; 6] =
    ["Exit status: ", "exit code ", "Exit code is ", "exit code: ", "Exit code: ", "exited with code "];

impl Fault {
    /// Returns the first out-of-memory fault, or else the first fault.
    pub fn find_most_severe<'a>(faults: impl Iterator<Item = &'a Self>) -> Option<&'a Self> {
        faults.min_by_key(|fault| !fault.cause.is_memory())
    }

    pub(crate) fn new(cause: FailureCause, message: &str) -> Self {
        Self { cause, message: message.trim().to_owned(), exit_code: None, mean_result_bytes: 0 }
    }

    /// Matches `text` against memory, disk and overflow errors, then against out-of-memory exit codes.
    pub fn from_memory_error(text: &str) -> Option<Self> {
        let pattern = MESSAGE_PATTERNS
            .iter()
            .find_map(|&(cause, pattern)| Some(Self::new(cause, &find_pattern(text, pattern)?)));
        let mean_result_bytes = parse_mean_result_bytes(text).unwrap_or(0);
        pattern.map(|fault| Self { mean_result_bytes, ..fault }).or_else(|| {
            let code = EXIT_CODE_PREFIXES
                .iter()
                .find_map(|literal| Some(take_digits(text.split_once(literal)?.1)))?;
            let (code, cause) =
                EXIT_CODES.into_iter().find(|&(known_code, _)| code.parse() == Ok(known_code))?;
            Some(Self { exit_code: Some(code), ..Self::new(cause, &format!("exit code {code}")) })
        })
    }

    /// Classifies the failure reason of a stage or a job.
    pub(super) fn from_message(text: &str) -> Self {
        let first_line = text.lines().next().unwrap_or_default();
        // A fetch failure originates on another executor, so an OOM in its text is not this stage's.
        if first_line.contains("FetchFailedException") {
            Self::new(FailureCause::FetchFailed, "FetchFailedException")
        } else if let Some(message) = RESULT_FETCH_ERRORS.into_iter().find(|message| text.contains(message))
            && (first_line.contains("while getting task result") || first_line.contains("TaskResultLost"))
        {
            Self::new(FailureCause::DriverExhausted, message)
        } else if let Some(fault) = Self::from_memory_error(text)
            && (fault.cause != FailureCause::ExecutorLost || first_line.contains("ExecutorLostFailure"))
        {
            fault
        } else if first_line.contains("ExecutorLostFailure") {
            Self::new(FailureCause::ExecutorLost, "ExecutorLostFailure")
        } else if first_line.contains("SparkContext was shut down") {
            Self::new(FailureCause::ShutDown, "SparkContext was shut down")
        } else if first_line.contains("cancelled") {
            Self::new(FailureCause::Killed, "cancelled")
        } else {
            Self::new(FailureCause::Exception, find_exception_class(text).unwrap_or("an exception"))
        }
    }

    /// Classifies the error of a SQL execution. A heap OOM outside any task is attributed to the driver.
    pub(super) fn from_query_error(text: &str) -> Self {
        let mut fault = Self::from_message(text);
        if fault.cause == FailureCause::HeapExhausted && !text.contains("Job aborted") {
            fault.cause = FailureCause::DriverExhausted;
        }
        fault
    }

    pub(super) fn from_task_end(end_reason: &TaskEndReason) -> Self {
        match &*end_reason.reason {
            "FetchFailed" => Self::new(FailureCause::FetchFailed, "FetchFailed"),
            "Resubmitted" => Self::new(FailureCause::Resubmitted, "Resubmitted"),
            "TaskKilled" | "TaskCommitDenied" => Self::new(FailureCause::Killed, "killed"),
            "ExecutorLostFailure" | "TaskResultLost" => Self::from_memory_error(&end_reason.loss)
                .unwrap_or_else(|| Self::new(FailureCause::ExecutorLost, "executor lost")),
            _ => {
                let text =
                    format!("{}: {}\n{}", &*end_reason.class, &*end_reason.description, &*end_reason.trace);
                // An exit code in an exception is a subprocess's, which has no handler.
                let fault =
                    Self::from_memory_error(&text).filter(|fault| fault.cause != FailureCause::ExecutorLost);
                fault.map(|fault| Self { exit_code: None, ..fault }).unwrap_or_else(|| {
                    Self::new(
                        FailureCause::Exception,
                        find_exception_class(&end_reason.class).unwrap_or("an exception"),
                    )
                })
            }
        }
    }
}

/// Reclassifies faults whose exit code matches the executors' `OutOfMemoryError` handler.
pub(super) fn apply_oom_handler(application: &mut Application) {
    let handler_codes = application.get_oom_handler().map_or(&[][..], |handler| handler.exit_codes());
    let reclassify = |fault: &mut Fault| {
        if fault.exit_code.is_some_and(|code| handler_codes.contains(&code)) {
            fault.cause = FailureCause::PossibleHeapExhaustion;
        }
    };
    for executor in &mut application.executors {
        executor.fault.iter_mut().for_each(reclassify);
        // Without a handler these codes indicate a normal removal, such as SIGTERM on scale-down.
        executor.fault.take_if(|fault| fault.cause == FailureCause::ExecutorLost);
    }
    for step in &mut application.steps {
        step.fault.iter_mut().for_each(reclassify);
        for stage in &mut step.stages {
            let task_faults = stage.tasks.iter_mut().filter_map(|task| task.fault.as_deref_mut());
            task_faults.chain(&mut stage.fault).for_each(reclassify);
        }
    }
}

/// Parses `serialized results of 3 tasks (120.5 MiB)`. Spark 2 writes the same unit as `MB`.
fn parse_mean_result_bytes(text: &str) -> Option<u64> {
    let (task_count, suffix) = text.split_once("serialized results of ")?.1.split_once(" tasks (")?;
    let (size, unit) = suffix.split_once(' ')?;
    let exponent = "BKMGT".find(unit.chars().next()?)?;
    let bytes = size.replace(',', ".").parse::<f64>().ok()? * (1u64 << (10 * exponent)) as f64;
    (bytes as u64).checked_div(task_count.parse().ok()?)
}

fn take_digits(text: &str) -> &str {
    &text[..text.bytes().take(20).take_while(u8::is_ascii_digit).count()]
}

/// Returns the first substring of `text` that matches `pattern`.
fn find_pattern(text: &str, pattern: &str) -> Option<String> {
    let prefix = pattern.split('#').next()?;
    memchr::memmem::find_iter(text.as_bytes(), prefix).find_map(|start| {
        let mut rest = &text[start + prefix.len()..];
        for literal in pattern.split('#').skip(1) {
            let number = Some(take_digits(rest)).filter(|number| !number.is_empty())?;
            rest = rest[number.len()..].strip_prefix(literal)?;
        }
        Some(text[start..text.len() - rest.len()].to_owned())
    })
}

/// Returns the first exception class in `text`, if it is in a Java, Scala or Apache package. Others are private.
fn find_exception_class(text: &str) -> Option<&str> {
    let class = text
        .split(|character: char| !character.is_ascii_alphanumeric() && character != '.')
        .find(|token| token.contains('.') && (token.ends_with("Exception") || token.ends_with("Error")))?;
    let is_library_class =
        ["java.", "scala.", "org.apache."].iter().any(|package| class.starts_with(package));
    (is_library_class && class.len() < 120).then_some(class)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classifies_message_and_retains_only_known_patterns() {
        let abort_prefix = "Job aborted due to stage failure: Lost task 0.0 (TID 4) (db7.corp executor 1): ";
        let cases = [
            (
                "org.apache.spark.memory.SparkOutOfMemoryError: Unable to acquire 65536 bytes of memory, got 0.",
                FailureCause::PoolExhausted,
                "Unable to acquire 65536 bytes of memory, got 0",
            ),
            (
                "java.lang.OutOfMemoryError: Unable to acquire 76 bytes of memory, got 0",
                FailureCause::PoolExhausted,
                "Unable to acquire 76 bytes of memory, got 0",
            ),
            (
                "java.lang.OutOfMemoryError: Java heap space\n\tat x",
                FailureCause::HeapExhausted,
                "java.lang.OutOfMemoryError: Java heap space",
            ),
            (
                "SparkOutOfMemoryError: error while calling spill() : No space left on device",
                FailureCause::DiskFull,
                "No space left on device",
            ),
            ("ExecutorLostFailure Command exited with code 52", FailureCause::HeapExhausted, "exit code 52"),
            (
                "ExecutorLostFailure Exit status: 137. Diagnostics",
                FailureCause::OverheadExhausted,
                "exit code 137",
            ),
            ("ExecutorLostFailure Exit status: 1370", FailureCause::ExecutorLost, "ExecutorLostFailure"),
            (
                "java.lang.NumberFormatException: \"4111\"",
                FailureCause::Exception,
                "java.lang.NumberFormatException",
            ),
            ("com.alice.PayrollException: bob", FailureCause::Exception, "an exception"),
        ];
        for (text, cause, message) in cases {
            let fault = Fault::from_message(&format!("{abort_prefix}{text}"));
            assert_eq!((fault.cause, fault.message.as_str()), (cause, message));
        }
    }

    #[test]
    fn attributes_heap_oom_outside_tasks_to_driver() {
        let heap_error = "java.lang.OutOfMemoryError: Java heap space";
        assert_eq!(Fault::from_query_error(heap_error).cause, FailureCause::DriverExhausted);
        assert_eq!(
            Fault::from_query_error(&format!("Job aborted: {heap_error}")).cause,
            FailureCause::HeapExhausted
        );
    }
}
