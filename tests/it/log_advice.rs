//! Predictions and advice for a log respect its failure, its memory, its session keys and its deploy mode.

use serde_json::Value;

use crate::support::{Sandbox, assert_contains};

const LOGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cases/logs");

/// The standard output without line wrapping.
fn run_text(sandbox: &Sandbox, arguments: &str) -> String {
    sandbox.run_expecting_success(arguments).split_whitespace().collect::<Vec<_>>().join(" ")
}

fn run_json(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("{arguments} --json"))).unwrap()
}

#[test]
fn logged_failure_recurs_without_more_memory_of_its_kind() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {LOGS}/nested-loop-join-512m.zstd --out job.toml"));
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    // Without the stage that never started, the model does not predict the failure itself.
    let (text, _) = text.rsplit_once("[[imported.steps.stages]]").unwrap();
    for (cause, flags, expected_outcome) in [
        ("broadcast_too_large", "", "oom_broadcast"),
        ("broadcast_too_large", "--set data_scale=2 -c spark.sql.shuffle.partitions=900", "oom_broadcast"),
        ("broadcast_too_large", "-c spark.executor.memoryOverhead=2g", "oom_broadcast"),
        ("broadcast_too_large", "--set data_scale=0.5", "ok"),
        ("broadcast_too_large", "--executor-memory 1g", "ok"),
        ("broadcast_too_large", "--driver-memory 1g", "ok"),
        ("heap_exhausted", "-c spark.executor.cores=4 -c spark.sql.shuffle.partitions=9", "oom_heap"),
        ("heap_exhausted", "-c spark.executor.cores=1", "ok"),
        ("heap_exhausted", "-c spark.sql.shuffle.partitions=900", "ok"),
        ("pool_exhausted", "-c spark.memory.fraction=0.5", "oom_execution"),
        ("pool_exhausted", "-c spark.memory.fraction=0.7", "ok"),
        ("overhead_exhausted", "--executor-memory 1g", "oom_overhead"),
        ("overhead_exhausted", "-c spark.executor.memoryOverhead=2g", "ok"),
        ("result_too_large", "--executor-memory 8g", "oom_driver"),
        ("result_too_large", "-c spark.driver.maxResultSize=0", "ok"),
        ("row_too_large", "--executor-memory 8g", "row_too_large"),
    ] {
        sandbox.write_file("job.toml", text.replace("broadcast_too_large", cause));
        let result = run_json(&sandbox, &format!("run job.toml {flags}"));
        assert_eq!(result["outcome"], expected_outcome, "{cause} {flags}");
    }
}

#[test]
fn conclusion_and_gate_report_logged_failure() {
    let sandbox = Sandbox::new();
    let command = format!("run {LOGS}/nested-loop-join-512m.zstd");
    assert_contains(&run_text(&sandbox, &command), &["a broadcast relation", "The broadcast table needed"]);
    // Without the broadcast, the model does not predict the failure itself.
    sandbox.run_expecting_success(&format!("import {LOGS}/nested-loop-join-512m.zstd --out job.toml"));
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    let lines = text.lines().filter(|line| !line.contains("nested_loop_broadcast"));
    sandbox.write_file("job.toml", Vec::from_iter(lines).join("\n"));
    assert_contains(&run_text(&sandbox, "run job.toml"), &["a broadcast relation", "comes from the log"]);
    let text = run_text(&sandbox, &format!("{command} --executor-memory 2g"));
    assert_contains(&text, &["ran out of memory and failed", "may fail again"]);
    sandbox.write_file("a.json", run_json(&sandbox, &command).to_string());
    sandbox.run_expecting_exit(1, &format!("compare {LOGS}/nested-loop-join.zstd a.json --check"));
}

#[test]
fn tune_raises_exhausted_heap_and_names_local_mode_flag() {
    let sandbox = Sandbox::new();
    let command = format!("tune {LOGS}/nested-loop-join-512m.zstd");
    let tuning = run_json(&sandbox, &command);
    assert_eq!(tuning["current"]["verdict"]["dies"], "oom_broadcast");
    let heap_mib = tuning["advice"]["score"]["heap_bytes"].as_u64().unwrap() >> 20;
    assert!((1024..=3072).contains(&heap_mib), "{heap_mib} MiB");
    assert_contains(&run_text(&sandbox, &command), &["ran out of memory and failed", "--driver-memory "]);
    assert!(run_json(&sandbox, &format!("{command} --executor-memory 512m"))["advice"].is_null());
}

#[test]
fn tune_does_not_endorse_less_memory_than_logged() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {LOGS}/nested-loop-join.zstd --out job.toml"));
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    sandbox.write_file("job.toml", text.replace("logged_spill = 0", "unmodelled = ['Novel']"));
    let command = "tune job.toml";
    let text = run_text(&sandbox, &format!("{command} --executor-memory 1536m"));
    assert_contains(&text, &["heap is 1.5 GiB, below the 3.0 GiB in the log"]);
    assert!(!text.contains("change nothing"), "{text}");
    for flags in ["--executor-memory 1536m", "-c spark.executor.cores=8", "-c spark.memory.fraction=0.9"] {
        let tuning = run_json(&sandbox, &format!("{command} {flags}"));
        assert_eq!(tuning["current"]["verdict"], "at_risk", "{flags}");
        assert_ne!(tuning["advice"]["score"]["heap_bytes"], tuning["current"]["heap_bytes"], "{flags}");
    }
    assert_eq!(run_json(&sandbox, command)["current"]["verdict"], "fits");
}

#[test]
fn evicted_broadcast_is_not_cache_loss() {
    let sandbox = Sandbox::with_job(
        r#"
        spark = { "executor.memory" = "512m", "executor.cores" = 1, "sql.shuffle.partitions" = 1, "memory.fraction" = 0.2, "memory.storageFraction" = 0 }
        tables.events = { rows = 2_000_000, partitions = 2, keys = 1000 }
        tables.users = { rows = 1000, partitions = 1, keys = 1000 }
        steps = [{ op = "join", table = "events", with = "users", strategy = "broadcast" }, { op = "sort", table = "events" }]
        "#,
    );
    let text = run_text(&sandbox, "run job.toml --engine model");
    assert!(text.contains("ran out of execution memory") && !text.contains("cached block"), "{text}");
}

#[test]
fn session_key_is_named_in_recommendation_and_what_if() {
    let sandbox = Sandbox::new();
    let command = format!("run {LOGS}/session-override.zstd");
    let text = run_text(&sandbox, &format!("{command} --set data_scale=20"));
    assert_contains(&text, &["(in the application's code, which sets it)"]);
    assert!(!text.contains("make this change in the code"), "{text}");
    assert_contains(
        &run_text(&sandbox, &format!("{command} -c spark.sql.shuffle.partitions=48")),
        &["sets spark.sql.shuffle.partitions in code", "make this change in the code"],
    );
}
