//! Classifies a Spark failure from the driver's text log.

use std::process::ExitStatus;

use crate::Error;
use crate::eventlog::Fault;
use crate::metrics::FailureCause;

const MAX_EXCERPT_LINES: usize = 5;
const MAX_LINE_CHARS: usize = 400;
/// The error classes of an expression that fails on a row in ANSI mode, as it does in the native engine.
const EXPRESSION_ERRORS: [&str; 5] = [
    "[DIVIDE_BY_ZERO",
    "[REMAINDER_BY_ZERO",
    "[NUMERIC_VALUE_OUT_OF_RANGE",
    "[CAST_OVERFLOW",
    "[CAST_INVALID_INPUT",
];

/// Returns the fault if the job's `exception` is that of an expression.
pub fn find_expression_fault(exception: &str) -> Option<Fault> {
    let start = EXPRESSION_ERRORS.iter().find_map(|error_class| exception.find(error_class))?;
    Some(Fault::new(FailureCause::InvalidValue, exception[start..].lines().next()?))
}

/// Returns `None` if `log` contains neither an out-of-memory error nor an arithmetic overflow.
/// If `is_local`, the driver and the executor share one heap.
pub fn find_memory_fault(log: &str, is_local: bool) -> Option<Fault> {
    let mut fault = Fault::from_memory_error(log)
        .filter(|fault| fault.cause.is_memory() || fault.cause == FailureCause::ArithmeticOverflow)?;
    // An executor's error reaches the driver's log as a lost task or a lost executor.
    let is_executor_failure = |line: &str| line.contains("Lost ") && Fault::from_memory_error(line).is_some();
    if fault.cause == FailureCause::HeapExhausted && !is_local && !log.lines().any(is_executor_failure) {
        fault.cause = FailureCause::DriverExhausted;
    }
    Some(fault)
}

/// Whether the JVM that wrote `log` has an unhandled `OutOfMemoryError`. Spark recovers from a failed page
/// allocation, which it logs as a warning.
pub fn is_out_of_heap(log: &str) -> bool {
    const OOM_CLASS: &str = "java.lang.OutOfMemoryError";
    let is_uncaught = |line: &str| line.starts_with("Exception") && line.contains(OOM_CLASS);
    let is_logged = |(entry, cause): (&str, &str)| entry.contains(" ERROR ") && cause.starts_with(OOM_CLASS);
    log.lines().any(is_uncaught) || log.lines().zip(log.lines().skip(1)).any(is_logged)
}

/// Builds an error that quotes the start of the job's `exception`, or else the end of `log`.
pub fn create_spark_error(log: &str, exception: Option<&str>, status: ExitStatus) -> Error {
    let is_relevant =
        |line: &&str| !line.trim().is_empty() && !line.starts_with('\t') && !line.contains(" INFO ");
    let mut lines: Vec<_> = match exception {
        Some(error) => error.lines().filter(is_relevant).take(MAX_EXCERPT_LINES).collect(),
        None => log.lines().filter(is_relevant).collect(),
    };
    lines.drain(..lines.len().saturating_sub(MAX_EXCERPT_LINES));
    let excerpt: String = lines.iter().map(|line| format!("\n  {line:.MAX_LINE_CHARS$}")).collect();
    Error::Failed(format!("Spark failed ({status}){excerpt}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detects_only_unhandled_heap_oom() {
        let heap_error = "java.lang.OutOfMemoryError: Java heap space";
        assert!(is_out_of_heap(&format!("12:00 ERROR Executor: Exception in task 0.0\n{heap_error}")));
        assert!(is_out_of_heap(&format!("Exception in thread \"main\" {heap_error}")));
        assert!(!is_out_of_heap(&format!(
            "12:00 WARN TaskMemoryManager: Failed to allocate a page\n{heap_error}"
        )));
        assert!(!is_out_of_heap(&format!("12:00 WARN TaskSetManager: Lost task 0.0: {heap_error}")));
    }

    #[test]
    fn only_row_errors_are_expression_faults() {
        let fault =
            find_expression_fault("SparkArithmeticException: [DIVIDE_BY_ZERO] Division by zero.\n== SQL ==");
        assert_eq!(fault.unwrap().message, "[DIVIDE_BY_ZERO] Division by zero.");
        assert!(find_expression_fault("AnalysisException: [UNRESOLVED_COLUMN] `x`").is_none());
    }

    #[test]
    fn attributes_heap_oom_to_driver_unless_executor_reports_it() {
        let heap_error = "java.lang.OutOfMemoryError: Java heap space";
        let lost_task_line = format!(
            "WARN TaskSetManager: Lost task 0.0 in stage 1.0 (TID 4) (host executor 0): {heap_error}"
        );
        for (log, is_local, cause) in [
            (heap_error, true, Some(FailureCause::HeapExhausted)),
            (heap_error, false, Some(FailureCause::DriverExhausted)),
            (&lost_task_line, false, Some(FailureCause::HeapExhausted)),
            (
                "Lost executor 1 on host: Command exited with code 52",
                false,
                Some(FailureCause::HeapExhausted),
            ),
            (
                "SparkArithmeticException: [ARITHMETIC_OVERFLOW] overflow.",
                true,
                Some(FailureCause::ArithmeticOverflow),
            ),
            ("java.io.IOException: No space left on device", true, None),
        ] {
            assert_eq!(find_memory_fault(log, is_local).map(|fault| fault.cause), cause, "{log}");
        }
    }
}
