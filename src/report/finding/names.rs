//! The names of queries, operators and caches in findings and tables.

use crate::metrics::OperatorKind;
use crate::redact::ExecutionId;
use crate::results::{CacheResult, OperatorResult, RunResult, SortPurpose, StepResult};

const MAX_QUERY_CHARS: usize = 40;
const MAX_LISTED_COUNT: usize = 3;
/// The files in which Spark finds the call site of a query that Python, R or another thread started.
const JVM_FILES: [&str; 9] = [
    "<unknown>",
    "NativeMethodAccessorImpl.java",
    "DirectMethodHandleAccessor.java",
    "DelegatingMethodAccessorImpl.java",
    "Method.java",
    "CompletableFuture.java",
    "FutureTask.java",
    "ThreadPoolExecutor.java",
    "Thread.java",
];

/// The method of the step's call site, if that is inside the JVM and so names no line of the application.
pub(in crate::report) fn find_jvm_method(step: &StepResult) -> Option<&str> {
    let (method, location) = step.label().split_once(" at ")?;
    JVM_FILES.contains(&location.rsplit_once(':')?.0).then_some(method)
}

/// The description or call site of `step`, a step of `run`, or else its id and its action. A scenario's step
/// without a name also has its number from 1, if the run has several steps.
pub(in crate::report) fn format_query(run: &RunResult, step: &StepResult) -> String {
    match (find_jvm_method(step), step.execution_id) {
        (Some(method), Some(id)) => format!("SQL {id} ({})", truncate_text(method, MAX_QUERY_CHARS)),
        (Some(method), None) => format!("Job ({})", truncate_text(method, MAX_QUERY_CHARS)),
        (None, _) if step.name.is_none() && run.steps.len() > 1 => {
            let index = run.steps.iter().position(|other| std::ptr::eq(other, step)).unwrap_or(0);
            format!("{} (step {})", truncate_text(&step.op, MAX_QUERY_CHARS), index + 1)
        }
        (None, _) => truncate_text(step.label(), MAX_QUERY_CHARS),
    }
}

/// As [`format_query`], with the id of Spark's SQL tab unless the text has it.
pub(in crate::report) fn format_query_with_id(run: &RunResult, step: &StepResult) -> String {
    let lacks_id = |&id: &u64| {
        find_jvm_method(step).is_none()
            && !step.label().trim_suffix(')').ends_with(&ExecutionId::Query(id).to_string())
    };
    format_query(run, step)
        + &step.execution_id.filter(lacks_id).map(|id| format!(" (SQL {id})")).unwrap_or_default()
}

/// Such as `Sort for the partitioned write [region]`.
pub(in crate::report) fn format_operator(operator: &OperatorResult) -> String {
    let name = match operator.kind {
        OperatorKind::Exchange => "Shuffle write",
        OperatorKind::Window => "Window buffer",
        _ => &operator.name,
    };
    format!("{name}{}", format_operator_details(operator))
}

/// The purpose and the columns of `operator`, each after a space.
pub(in crate::report) fn format_operator_details(operator: &OperatorResult) -> String {
    let purpose = operator.purpose.map_or("", |purpose| match purpose {
        SortPurpose::Window => " for the window",
        SortPurpose::Join => " for the join",
        SortPurpose::Aggregate => " for the aggregate",
        SortPurpose::PartitionedWrite => " for the partitioned write",
        SortPurpose::OrderBy => " for ORDER BY",
        SortPurpose::PartitionOrder => " within partitions",
        SortPurpose::Repartition => " for the repartition",
    });
    match operator.names.len() {
        0 => purpose.to_owned(),
        count => {
            let suffix = if count > MAX_LISTED_COUNT { ", ..." } else { "" };
            format!("{purpose} [{}{suffix}]", operator.names[..count.min(MAX_LISTED_COUNT)].join(", "))
        }
    }
}

/// The table's name, the RDD's id, or both.
pub(in crate::report) fn format_cache(cache: &CacheResult) -> String {
    match (&cache.name, cache.rdd) {
        (Some(name), Some(id)) => format!("{name} (RDD {id})"),
        (None, Some(id)) => format!("RDD {id}"),
        (name, None) => name.clone().unwrap_or_default(),
    }
}

/// Joins the distinct `items` as in `a, b and c`, and counts those after the third.
pub(super) fn format_list(items: Vec<String>) -> String {
    let mut distinct_items = Vec::<String>::new();
    for item in items {
        if !distinct_items.contains(&item) {
            distinct_items.push(item);
        }
    }
    if distinct_items.len() > MAX_LISTED_COUNT {
        let omitted_count = distinct_items.split_off(MAX_LISTED_COUNT).len();
        distinct_items.push(format!("{omitted_count} more"));
    }
    match distinct_items.split_last() {
        Some((last_item, leading_items @ [_, ..])) => format!("{} and {last_item}", leading_items.join(", ")),
        _ => distinct_items.concat(),
    }
}

/// Shortens `text` to `max_char_count` characters, of which the last are then `...`.
pub(in crate::report) fn truncate_text(text: &str, max_char_count: usize) -> String {
    match text.chars().nth(max_char_count) {
        Some(_) => text.chars().take(max_char_count - 3).chain("...".chars()).collect(),
        None => text.to_owned(),
    }
}
