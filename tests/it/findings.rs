//! The finding reports the cause of each common memory problem, and applying its advice fixes the problem.

use spillbench::RunOptions;
use spillbench::internals::{RecommendedAction, run_model, summarize_run};
use spillbench::results::{Outcome, RunResult};
use spillbench::scenario::{Document, Override, library};

use crate::support::{Sandbox, assert_contains, format_finding, get_recommended_overrides};

const BASE_SCENARIO: &str = r#"
[spark]
"spark.executor.memory" = "512m"
"spark.sql.shuffle.partitions" = 2
"spark.sql.adaptive.enabled" = false

[tables.events]
rows = 5_000_000
partitions = 4
keys = 1_000_000

[[steps]]
op = "sort"
table = "events"
"#;

const COLLECT_LIST: &str = "steps.0.op=collect_list";

/// `overrides_text` is space-separated `KEY=VALUE` pairs.
fn run_job_text(scenario: &str, overrides_text: &str) -> RunResult {
    let pairs = overrides_text.split_whitespace().map(|assignment| assignment.split_once('=').unwrap());
    let overrides: Vec<_> = pairs.map(|(key, value)| Override::new(key, value)).collect();
    let scenario = Document::parse(scenario, "job").unwrap().scenario(&overrides).unwrap();
    run_model(&scenario, &RunOptions::default()).unwrap()
}

#[test]
fn recommended_values_eliminate_spill_without_excess_partitions() {
    let shrink_tasks = RecommendedAction::ShrinkTasks { starts_map_side_sort: false };
    let add_memory = RecommendedAction::AddMemory;
    let cases = [
        ("spark.memory.fraction=0.2", shrink_tasks),
        ("spark.memory.fraction=0.2", add_memory),
        ("spark.executor.cores=4 spark.sql.shuffle.partitions=4", shrink_tasks),
        ("spark.executor.cores=4 spark.sql.shuffle.partitions=4", add_memory),
        ("spark.sql.adaptive.enabled=true spark.sql.shuffle.partitions=200", shrink_tasks),
        ("spark.memory.offHeap.enabled=true spark.memory.offHeap.size=100m", add_memory),
        ("tables.events.hot_share=0.3 spark.sql.shuffle.partitions=16", add_memory),
        ("steps.0.op=aggregate tables.events.keys=5000000 tables.events.partitions=2", shrink_tasks),
        (COLLECT_LIST, shrink_tasks),
        (COLLECT_LIST, add_memory),
        ("tables.events.hot_share=0.1", shrink_tasks),
    ];
    for (overrides_text, action) in cases {
        let before = run_job_text(BASE_SCENARIO, overrides_text);
        let mut overrides_text =
            format!("{overrides_text} {}", get_recommended_overrides(&before, action).unwrap());
        for (_, recommendation) in summarize_run(&before).recommendations {
            if let RecommendedAction::SplitInput { partition_count } = recommendation.action
                && action == shrink_tasks
            {
                overrides_text += &format!(" tables.events.partitions={partition_count}");
            }
        }
        let after = run_job_text(BASE_SCENARIO, &overrides_text);
        assert_eq!(
            (after.outcome, after.totals().spill_count),
            (Outcome::Ok, 0),
            "{overrides_text}\n{}",
            format_finding(&before)
        );
        assert!(after.steps[0].stages.iter().all(|stage| stage.tasks.len() < 40), "{overrides_text}");
    }
}

#[test]
fn reports_insufficient_fraction_only_if_full_heap_spills() {
    for (row_count, is_fraction_insufficient) in [(5_000_000, true), (2_800_000, false)] {
        let overrides_text = format!("tables.events.rows={row_count}");
        let before = format_finding(&run_job_text(BASE_SCENARIO, &overrides_text));
        assert_contains(
            &before,
            &["In stage 1 (ShuffleRead > Sort)", "The sorter ran out of execution memory"],
        );
        assert_eq!(
            before.contains("No `spark.memory.fraction` is enough"),
            is_fraction_insufficient,
            "{before}"
        );
        let after = run_job_text(BASE_SCENARIO, &format!("{overrides_text} spark.memory.fraction=1.0"));
        assert_eq!(after.totals().spill_count > 0, is_fraction_insufficient);
    }
}

#[test]
fn reports_cause_and_omits_ineffective_advice() {
    let more_partitions = "Raise `spark.sql.shuffle.partitions`";
    let lower_fraction = "Lower `spark.memory.fraction`";
    // Overrides, expected substrings, forbidden substrings, and an override that applies the advice.
    let cases: [(String, &[&str], &[&str], &str); 8] = [
        (
            "spark.sql.shuffle.partitions=201 tables.events.partitions=2".into(),
            &["above the bypass threshold of 200", "bypassMergeThreshold` from 200 to 201"],
            &[more_partitions],
            "spark.shuffle.sort.bypassMergeThreshold=201",
        ),
        (
            "tables.events.hot_share=0.3 spark.sql.shuffle.partitions=16".into(),
            &["key 0 holds 30% of events", "More partitions cannot divide one key"],
            &[more_partitions],
            "",
        ),
        (
            "spark.shuffle.spill.numElementsForceSpillThreshold=500000".into(),
            &["reached a forced-spill threshold"],
            &["spark.executor.memory"],
            "",
        ),
        (
            format!(
                "{COLLECT_LIST} tables.events.hot_share=0.5 tables.events.partitions=8 spark.sql.shuffle.partitions=8"
            ),
            &[
                "ran out of heap",
                "collect_list group of key 0",
                "Cap the rows per key",
                "`slice` runs only after",
            ],
            &[more_partitions, lower_fraction],
            "",
        ),
        (
            format!("{COLLECT_LIST} tables.events.keys=100 tables.events.partitions=1"),
            &["collect_list groups", "fallbackThreshold` from 128 to 1"],
            &["of key", lower_fraction, more_partitions],
            "spark.sql.objectHashAggregate.sortBased.fallbackThreshold=1",
        ),
        (
            format!(
                "{COLLECT_LIST} spark.executor.memory=1g spark.memory.fraction=0.95 spark.sql.shuffle.partitions=1 \
                 tables.events.rows=8000000 tables.events.partitions=8 tables.events.keys=4000000 \
                 tables.events.hot_share=0.1"
            ),
            &["ran out of heap", lower_fraction],
            &[],
            "spark.memory.fraction=0.2",
        ),
        (
            "spark.memory.fraction=0.1 spark.buffer.pageSize=32m tables.events.rows=1000000".into(),
            &["spill file readers", "Lower `spark.buffer.pageSize` from 32m"],
            &[lower_fraction],
            "spark.buffer.pageSize=1m",
        ),
        (
            format!(
                "{COLLECT_LIST} spark.executor.memory=1g spark.executor.cores=16 spark.sql.shuffle.partitions=100 \
                 tables.events.keys=100 tables.events.partitions=16 tables.events.rows=8000000"
            ),
            &["Lower `spark.executor.cores` from 16"],
            &["spark.memory.fraction"],
            "spark.executor.cores=8",
        ),
    ];
    for (overrides_text, expected_substrings, forbidden_substrings, mitigation) in cases {
        let before = run_job_text(BASE_SCENARIO, &overrides_text);
        let text = format_finding(&before);
        assert_contains(&text, expected_substrings);
        assert!(forbidden_substrings.iter().all(|advice| !text.contains(advice)), "{overrides_text}\n{text}");
        if !mitigation.is_empty() {
            let after = run_job_text(BASE_SCENARIO, &format!("{overrides_text} {mitigation}"));
            assert_eq!(after.outcome, Outcome::Ok, "{overrides_text} {mitigation}");
            assert!(
                before.outcome != Outcome::Ok || after.totals().spill_count == 0,
                "{overrides_text} {mitigation}"
            );
        }
    }
}

#[test]
fn attributes_spills_to_storage_region() {
    let scenario = library::find_text("eviction").unwrap();
    let large_region_text = format_finding(&run_job_text(scenario, "spark.memory.storageFraction=0.9"));
    assert_contains(
        &large_region_text,
        &["which execution cannot evict", "Lower `spark.memory.storageFraction`"],
    );
    let small_region_text = format_finding(&run_job_text(scenario, "spark.memory.storageFraction=0.1"));
    assert_contains(&small_region_text, &["The pool evicted 11 cached blocks", "MEMORY_AND_DISK"]);
    assert!(!small_region_text.contains("Lower `spark.memory.storageFraction`"), "{small_region_text}");
}

#[test]
fn skewed_join_gets_the_recommendation_for_its_key_and_plan() {
    for (name, advice) in [
        ("skew-join", "AQE splits the skewed partition"),
        ("skew-null-keys", "Null keys match nothing"),
        ("salted-orders", "nable `spark.sql.adaptive.forceOptimizeSkewedJoin`"),
    ] {
        assert_contains(&format_finding(&run_job_text(library::find_text(name).unwrap(), "")), &[advice]);
    }
}

#[test]
fn omits_sort_and_partition_advice_for_one_large_group_per_task() {
    let text = format_finding(&run_job_text(library::find_text("cluster-cores").unwrap(), ""));
    assert_contains(&text, &["Lower `spark.executor.cores`", "Cap the rows per key"]);
    assert!(
        ["fallbackThreshold", "shuffle.partitions", "fraction"].iter().all(|key| !text.contains(key)),
        "{text}"
    );
}

#[test]
fn run_prints_stages_untracked_memory_and_time_source() {
    let sandbox = Sandbox::with_job(BASE_SCENARIO);
    let model_output =
        sandbox.run_expecting_success("run job.toml --engine model --set spark.memory.fraction=0.2");
    let substrings =
        ["Times are modelled", "ShuffleRead > Sort", "(disk)", "p99", "True peak", "Heap (modelled)"];
    assert_contains(&model_output, &substrings);
    assert_contains(
        &model_output,
        &["of the sorter: pointer array growth failed", "5,000,000 rows in 2 files"],
    );
    let native_output =
        sandbox.run_expecting_success("run job.toml --set tables.events.rows=1000").replace('\n', " ");
    assert_contains(&native_output, &["measured in spillbench, not Spark's", "Nothing spilled"]);
}
