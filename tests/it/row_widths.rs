//! Row widths and partition counts that an import derives from plan text.

use std::collections::HashMap;

use spillbench::eventlog;
use spillbench::results::RunResult;
use spillbench::scenario::imported::{ImportedOperator, ImportedStep};

use crate::what_if::{compute_relative_error, get_fixture_path, import_log, predict_document};

#[test]
fn truncated_exchange_keeps_its_explicit_partition_count() {
    let document = import_log(&get_fixture_path("cases/logs/truncated-plan-8.zstd"));
    let actual = predict_document(&document, &[("spark.sql.shuffle.partitions", "1")]);
    let expected = eventlog::read(&get_fixture_path("cases/logs/truncated-plan-1.zstd")).unwrap().to_result();
    let summarize_sort = |result: &RunResult| {
        let totals = result.steps.last().unwrap().stages.last().unwrap().totals();
        (totals.tasks, totals.memory_bytes_spilled)
    };
    assert_eq!([summarize_sort(&actual), summarize_sort(&expected)], [(4, 0); 2]);
}

#[test]
fn truncated_scan_gives_broadcast_its_logged_size() {
    let result = predict_document(&import_log(&get_fixture_path("cases/logs/wide-broadcast.zstd")), &[]);
    assert!(compute_relative_error(result.totals().peak_execution_memory, 67_588_800) < 0.001);
}

/// The row size of the last sort or shuffle write of each step of `row-widths.zstd`, by step name.
fn collect_row_bytes() -> HashMap<String, f64> {
    let scenario = import_log(&get_fixture_path("what-if/row-widths.zstd")).scenario(&[]).unwrap();
    let imported = scenario.imported.unwrap();
    let find_row_bytes = |step: &ImportedStep| {
        let branches = step.stages.iter().flat_map(|stage| &stage.parts);
        branches.flat_map(|branch| &branch.operators).rev().find_map(|operator| match *operator {
            ImportedOperator::Sort { row_bytes, .. } | ImportedOperator::ShuffleWrite { row_bytes, .. } => {
                Some((step.name.clone(), row_bytes))
            }
            _ => None,
        })
    };
    imported.steps.iter().filter_map(find_row_bytes).collect()
}

/// Each query was also shuffled, which measures the rows that its sort buffers in a single page.
#[test]
fn derives_row_size_from_expressions_and_types() {
    let row_bytes = collect_row_bytes();
    for (query, tolerance) in [
        ("strings", 0.001),
        ("decimals", 0.001),
        ("casts", 0.001),
        ("text", 0.001),
        ("explode", 0.001),
        ("window", 0.001),
        ("truncated", 0.001),
        ("truncated-join", 0.02),
        ("structs", 0.04),
        // The share of nulls is unknown.
        ("case", 0.06),
        // The plan text does not show that the grouping id is dropped.
        ("rollup", 0.08),
    ] {
        let [actual, expected] = ["sort", "shuffle"].map(|kind| row_bytes[&format!("{kind} {query}")]);
        assert!(
            (actual / expected - 1.0).abs() <= tolerance,
            "{query}: {actual} bytes, but Spark had {expected}"
        );
    }
}

#[test]
fn partitioned_write_sorts_without_plan_node() {
    assert_eq!(collect_row_bytes().get("write"), Some(&32.0));
}

#[test]
fn smaller_tasks_do_not_divide_collected_group() {
    let document = import_log(&get_fixture_path("what-if/large-set.zstd"));
    let predict_max_read_bytes = |settings: &[(&str, &str)]| {
        let result = predict_document(&document, &[&[("spark.executor.memory", "8g")], settings].concat());
        let tasks = &result.steps.last().unwrap().stages.last().unwrap().tasks;
        tasks.iter().map(|task| task.shuffle_read_bytes).max().unwrap()
    };
    let divided_bytes = predict_max_read_bytes(&[("spark.sql.adaptive.advisoryPartitionSizeInBytes", "4m")]);
    assert!(compute_relative_error(divided_bytes, predict_max_read_bytes(&[])) < 0.05, "{divided_bytes}");
}
