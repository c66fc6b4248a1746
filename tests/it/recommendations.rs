//! Findings are consistent with the run's metrics, and their recommendations improve the run.

use spillbench::internals::{RecommendedAction, summarize_run};
use spillbench::results::{Outcome, RunResult};
use spillbench::scenario::{Document, Override, library};
use spillbench::{Engine, RunOptions, eventlog, report};

use crate::support::{Sandbox, assert_contains, format_finding, get_recommended_overrides, run_built_in};

const IMPORTED_HOT_KEY: &str = include_str!("../fixtures/cases/scenarios/imported-hot-key.toml");
const JOIN_BUFFER: &str = include_str!("../fixtures/cases/scenarios/join-buffer-threshold.toml");
const GLOBAL_WINDOW: &str = include_str!("../fixtures/cases/scenarios/global-window.toml");
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// `overrides_text` is space-separated `KEY=VALUE` pairs.
fn run_model(scenario: &str, overrides_text: &str) -> RunResult {
    let pairs = overrides_text.split_whitespace().map(|assignment| assignment.split_once('=').unwrap());
    let overrides = Vec::from_iter(pairs.map(|(key, value)| Override::new(key, value)));
    let scenario = Document::parse(scenario, "job").unwrap().scenario(&overrides).unwrap();
    Engine::Model.run(&scenario, &RunOptions::default()).unwrap()
}

#[track_caller]
fn assert_omits(text: &str, substrings: &[&str]) {
    assert!(
        substrings.iter().all(|substring| !text.contains(substring)),
        "one of {substrings:?} in:\n{text}"
    );
}

/// Whether `after` improves the metric that `action` targets.
fn is_improvement(action: RecommendedAction, before: &RunResult, after: &RunResult) -> bool {
    let is_at_risk = |result: &RunResult| result.heap.as_ref().is_some_and(|heap| heap.at_risk);
    let get_largest_read = |result: &RunResult| result.tasks().map(|task| task.shuffle_read_records).max();
    let [totals_before, totals_after] = [before, after].map(RunResult::totals);
    after.outcome == Outcome::Ok
        && match action {
            _ if before.outcome != Outcome::Ok => true,
            RecommendedAction::AddCacheExecutors => {
                totals_after.recomputed_blocks < totals_before.recomputed_blocks
            }
            RecommendedAction::SplitSkewedJoin => get_largest_read(after) < get_largest_read(before),
            RecommendedAction::EvictCache => totals_after.spill_count < totals_before.spill_count,
            RecommendedAction::AddMemory if totals_before.spill_count == 0 => !is_at_risk(after),
            RecommendedAction::AddMemory => totals_after.spill_count == 0,
            _ => totals_after.disk_bytes_spilled < totals_before.disk_bytes_spilled,
        }
}

/// Applies each recommendation that changes settings. Returns their count, and a message per ineffective one.
fn apply_recommendations(scenario: &str, initial_overrides: &str) -> (usize, Vec<String>) {
    let before = run_model(scenario, initial_overrides);
    let mut recommendations = summarize_run(&before).recommendations;
    recommendations.retain(|(_, recommendation)| !recommendation.changes.is_empty());
    let failures = recommendations.iter().filter_map(|(_, recommendation)| {
        let action = recommendation.action;
        let mut overrides_text = initial_overrides.to_owned();
        let mut after = before.clone();
        // A lower bound can need several iterations, because a failed run ends before its peak.
        for _ in 0..if action == RecommendedAction::AddMinimumMemory { 3 } else { 1 } {
            overrides_text += &format!(" {}", get_recommended_overrides(&after, action).unwrap_or_default());
            after = run_model(scenario, &overrides_text);
            if is_improvement(action, &before, &after) {
                return None;
            }
        }
        Some(format!(
            "{}: {overrides_text}\nbefore: {}\nafter: {}\n",
            before.name,
            format_finding(&before),
            format_finding(&after)
        ))
    });
    (recommendations.len(), failures.collect())
}

#[test]
fn recommendations_improve_every_built_in_scenario() {
    let cases = library::BUILT_IN_SCENARIOS.iter().flat_map(|scenario| {
        let document = Document::parse(scenario.text, scenario.name).unwrap();
        let mut overrides_text =
            Vec::from_iter(document.variants().iter().map(|name| format!("variant={name}")));
        overrides_text.resize(overrides_text.len().max(1), String::new());
        overrides_text.into_iter().map(|overrides_text| apply_recommendations(scenario.text, &overrides_text))
    });
    let (recommendation_counts, failures): (Vec<_>, Vec<_>) = cases.unzip();
    assert!(failures.concat().is_empty(), "{}", failures.concat().join("\n"));
    assert!(recommendation_counts.iter().sum::<usize>() >= 30, "{recommendation_counts:?}");
}

#[test]
fn reports_imported_hot_key_without_recommending_partitions() {
    for overrides_text in ["", "spark.sql.shuffle.partitions=1", "spark.sql.adaptive.enabled=true"] {
        let text = format_finding(&run_model(IMPORTED_HOT_KEY, overrides_text));
        assert_contains(&text, &["a hot key with about 9", "More partitions cannot divide one key"]);
        assert_omits(&text, &["spark.sql.shuffle.partitions", "advisory"]);
    }
}

#[test]
fn join_buffer_recommendations_change_the_outcome() {
    let threshold_key = "spark.sql.sortMergeJoinExec.buffer.in.memory.threshold";
    for row_count in [0, 4096, 1_000_000] {
        let overrides_text = format!("{threshold_key}={row_count}");
        assert_omits(&format_finding(&run_model(JOIN_BUFFER, &overrides_text)), &[threshold_key]);
    }
    let before = run_model(JOIN_BUFFER, "");
    assert_eq!(before.outcome, Outcome::OomHeap);
    assert_contains(&format_finding(&before), &["on the left of the join"]);
    let memory_override = get_recommended_overrides(&before, RecommendedAction::AddMinimumMemory).unwrap();
    for overrides_text in [&memory_override, "steps.0.table=many steps.0.with=one"] {
        assert_eq!(run_model(JOIN_BUFFER, overrides_text).outcome, Outcome::Ok, "{overrides_text}");
    }
    assert_eq!(apply_recommendations(JOIN_BUFFER, "").1, [""; 0]);
}

#[test]
fn reports_single_partition_window() {
    for overrides_text in ["", "spark.sql.adaptive.enabled=false"] {
        let text = format_finding(&run_model(
            GLOBAL_WINDOW,
            &format!("tables.items.partitions=160 {overrides_text}"),
        ));
        assert_contains(&text, &["The window has one partition", "PARTITION BY"]);
        assert_omits(&text, &["salt", "ilter", "spark.sql.shuffle.partitions"]);
    }
}

#[test]
fn omits_mitigations_that_are_already_applied() {
    let text = format_finding(&run_built_in("skew-join", "spark.sql.adaptive.enabled=true"));
    assert_omits(&text, &["spark.sql.adaptive.enabled", "skewJoin.enabled"]);
    let text = format_finding(&run_built_in("skew-join", "steps.0.salts=2 spark.sql.adaptive.enabled=false"));
    assert_contains(&text, &["use more salt values"]);
    assert_omits(&text, &["Salt the hot key"]);
}

#[test]
fn table_name_does_not_change_the_advice() {
    let get_advice = |table: &str| {
        let scenario = format!(
            "spark = {{ 'executor.memory' = '512m', 'sql.shuffle.partitions' = 300, 'sql.adaptive.enabled' = false }}
            tables.{table} = {{ rows = 5_000_000, partitions = 2, hot_share = 0.6 }}
            steps = [{{ op = 'sort', table = '{table}' }}]"
        );
        report::finding(&run_model(&scenario, "")).advice
    };
    let expected = get_advice("events");
    assert!(expected.len() > 2, "{expected:?}");
    for table in ["joined", "shuffleread", "partial_objecthash_aggregate"] {
        assert_eq!(get_advice(table), expected, "{table}");
    }
}

#[test]
fn distinguishes_null_string_from_null_key() {
    let sandbox = Sandbox::with_job(
        "tables.events = { path = 'events.csv', key = 'id', key_type = 'string' }
        steps = [{ op = 'sort', table = 'events' }]",
    );
    sandbox.write_file("events.csv", format!("id,count\n{}a,1\n", "\"null\",1\n".repeat(9000)));
    let result: RunResult =
        serde_json::from_str(&sandbox.run_expecting_success("run job.toml --engine model --json")).unwrap();
    let hot_key = &result.steps[0].heavy_keys[0];
    assert!(hot_key.share > 0.8 && !hot_key.is_null(), "{hot_key:?}");
}

#[test]
fn replay_summary_reports_logged_spill() {
    // An unknown operator leaves the replay unvalidated.
    let sandbox = crate::rdd_replay::edit_log("cases/logs/cached-etl-8.zstd", |log| {
        log.replace("\"nodeName\":\"Sort\"", "\"nodeName\":\"NovelSort\"")
    });
    for (overrides_text, expected) in
        [("", "does not reproduce this"), ("--executor-memory 8g", "In the log, Spark spilled")]
    {
        let text = sandbox.run_expecting_success(&format!("run log {overrides_text}")).replace('\n', " ");
        assert_contains(&text, &[expected]);
        assert_omits(&text, &["Nothing spilled"]);
    }
    assert_omits(
        &sandbox.run_expecting_success("sweep log --axis spark.executor.memory=4g,8g --out out"),
        &["Nothing spills"],
    );
}

#[test]
fn log_without_spill_metrics_has_unknown_spill() {
    let sandbox = Sandbox::new();
    let log = zstd::decode_all(&include_bytes!("../fixtures/what-if/tpch/tight.zstd")[..]).unwrap();
    sandbox.write_file("log", String::from_utf8(log).unwrap().replace("Bytes Spilled", "Bytes Unknown"));
    let text = format_finding(&eventlog::read(&sandbox.resolve_path("log")).unwrap().to_result());
    assert_contains(&text, &["Spill is unknown"]);
}

#[test]
fn oom_handler_exit_code_reports_possible_heap_exhaustion() {
    let application = eventlog::read(format!("{FIXTURES}/cases/logs/emr-exit-137.zstd").as_ref()).unwrap();
    let text = format_finding(&application.to_result());
    assert_contains(&text, &["heap exhaustion is possible", "Raise `spark.executor.memory` from"]);
}
