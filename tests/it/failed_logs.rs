//! Logs of applications that ran out of memory: the stages that are recovered, and the memory that they need.

use serde_json::Value;
use spillbench::internals::MIB;
use spillbench::results::Outcome;

use crate::rdd_replay::{edit_log, get_fixture_path, import_text, predict};
use crate::support::Sandbox;

const HOT_LIST_LOG: &str = "cases/logs/hot-list-failed.zstd";

#[test]
fn recovers_failed_stage_and_its_unstarted_successor() {
    let text = import_text(&get_fixture_path(HOT_LIST_LOG));
    assert_eq!(predict(&text, "").outcome, Outcome::OomHeap);
    let result = predict(&text, "spark.executor.memory=8g");
    let [map_stage, reduce_stage] = &result.steps[1].stages[..] else {
        panic!("expected two stages:\n{text}")
    };
    assert!(map_stage.plan.collects_groups && reduce_stage.plan.collects_groups, "{text}");
    // One attempt logged its 1,363,003 input rows, each of which takes at least 8 bytes in a list.
    assert_eq!(map_stage.tasks.len(), 2);
    assert!(map_stage.tasks.iter().all(|task| task.untracked_heap_bytes > 8 * 1_363_003));
    assert_eq!(reduce_stage.totals().shuffle_read_bytes / MIB, map_stage.totals().shuffle_write_bytes / MIB);
}

#[test]
fn recovers_stage_whose_executor_logged_no_metrics() {
    let sandbox = edit_log(HOT_LIST_LOG, |log| log.replace("Task Metrics", "Absent"));
    let result = predict(&import_text(&sandbox.resolve_path("log")), "spark.executor.memory=16g");
    // The rows are estimated from the size of the files.
    assert!(result.steps[1].stages[0].tasks.iter().all(|task| task.untracked_heap_bytes > 10 * MIB));
}

#[test]
fn prediction_is_at_risk_until_need_is_covered() {
    for (log, overrides, is_safe) in [
        (HOT_LIST_LOG, "spark.executor.memory=1g", false),
        (HOT_LIST_LOG, "spark.executor.memory=1g spark.sql.shuffle.partitions=2000", false),
        (HOT_LIST_LOG, "spark.executor.memory=4g", true),
        (HOT_LIST_LOG, "spark.executor.memory=4g data_scale=4", false),
        ("cases/logs/nested-loop-join-512m.zstd", "spark.executor.memory=800m", false),
        ("cases/logs/nested-loop-join-512m.zstd", "spark.executor.memory=3g", true),
        // Exit code 137 can mean the heap or the container.
        ("cases/logs/emr-exit-137.zstd", "spark.executor.memory=9g", false),
        ("cases/logs/emr-exit-137.zstd", "spark.executor.memoryOverhead=2g", false),
        ("cases/logs/emr-exit-137.zstd", "spark.executor.memory=9g spark.executor.memoryOverhead=2g", true),
    ] {
        let result = predict(&import_text(&get_fixture_path(log)), overrides);
        assert_eq!(result.outcome == Outcome::Ok && !result.is_at_risk(), is_safe, "{log}: {overrides}");
    }
}

#[test]
fn tune_advises_heap_with_which_spark_passed() {
    let command = format!("tune {} --json", get_fixture_path(HOT_LIST_LOG).display());
    let tuning: Value = serde_json::from_str(&Sandbox::new().run_expecting_success(&command)).unwrap();
    let heap_mib = tuning["advice"]["score"]["heap_bytes"].as_u64().unwrap() / MIB;
    // `hot-list-passed.zstd` is the same application with 1536m.
    assert!((1536..=4096).contains(&heap_mib), "{heap_mib} MiB");
}

#[test]
fn first_advice_raises_exhausted_memory() {
    for (name, cause, key, min_mib) in [
        ("hot-list", "heap_exhausted", "spark.executor.memory", 3 * 640),
        ("executor-broadcast", "heap_exhausted", "spark.executor.memory", 3 * 512),
        ("driver-broadcast", "driver_exhausted", "spark.driver.memory", 3 * 512),
        ("large-result", "result_too_large", "spark.driver.maxResultSize", 3 * 16),
    ] {
        let path = get_fixture_path(&format!("advice/{name}/failing.zstd"));
        let text = import_text(&path);
        assert!(text.contains(&format!("failure = \"{cause}\"")), "{name}");
        let tuning: Value = serde_json::from_str(
            &Sandbox::new().run_expecting_success(&format!("tune {} --json", path.display())),
        )
        .unwrap();
        let conf = Vec::from_iter(
            tuning["advice"]["conf"].as_array().unwrap().iter().map(|entry| entry.as_str().unwrap()),
        );
        let value = conf.iter().find_map(|entry| entry.strip_prefix(key)?.strip_prefix('=')).unwrap();
        let (number, unit) = value.split_at(value.len() - 1);
        assert!(
            number.parse::<u64>().unwrap() * if unit == "g" { 1024 } else { 1 } >= min_mib,
            "{name}: {conf:?}"
        );
    }
}

#[test]
fn failed_hash_join_is_sized_from_its_shuffles() {
    let text = import_text(&get_fixture_path("advice/hash-join/failing.zstd"));
    let result = predict(&text, "");
    assert!(result.outcome == Outcome::OomExecution && !result.has_failure_from_log());
    let result = predict(&text, "spark.executor.memory=4g");
    assert!(result.outcome == Outcome::Ok && !result.is_at_risk());
    assert_eq!(result.stage_totals()[&11].shuffle_read_records, 2 * 2_880_404);
}

#[test]
fn result_size_is_extrapolated_from_error_message() {
    let sandbox = edit_log("advice/large-result/failing.zstd", |log| {
        log.replace("2 tasks (30.7 MiB)", "1 tasks (100.0 MiB)")
    });
    let text = import_text(&sandbox.resolve_path("log"));
    assert!(!text.contains("not started"), "the task that finished after the failure hides its stage");
    assert_eq!(predict(&text, "spark.driver.maxResultSize=190m").outcome, Outcome::OomDriver);
    assert_eq!(predict(&text, "spark.driver.maxResultSize=210m spark.driver.memory=4g").outcome, Outcome::Ok);
}

#[test]
fn assumed_group_gets_no_advice_to_sort() {
    let output =
        Sandbox::new().run_expecting_success(&format!("run {}", get_fixture_path(HOT_LIST_LOG).display()));
    assert!(output.contains("spark.executor.memory") && !output.contains("fallbackThreshold"), "{output}");
}
