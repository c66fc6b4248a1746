//! Logs with RDD stages: MLlib, RDD code next to a SQL plan, and shuffles before Spark 3.0.
//!
//! `scripts/rdd_fixtures.py` recorded `applications/rdd`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use spillbench::internals::{MIB, run_model};
use spillbench::results::Outcome;
use spillbench::scenario::{Document, Override};
use spillbench::{Engine, RunOptions, RunResult, Scenario, eventlog};

use crate::support::{Sandbox, assert_contains};

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn import_text(path: &Path) -> String {
    eventlog::scenario_text(&eventlog::read(path).unwrap()).unwrap()
}

/// A sandbox whose file `log` is the fixture `name` after `edit`.
pub fn edit_log(name: &str, edit: impl Fn(String) -> String) -> Sandbox {
    let text = zstd::decode_all(fs::File::open(get_fixture_path(name)).unwrap()).unwrap();
    let sandbox = Sandbox::new();
    sandbox.write_file("log", edit(String::from_utf8(text).unwrap()));
    sandbox
}

/// `overrides` is space-separated `KEY=VALUE` pairs.
pub fn load_scenario(text: &str, overrides: &str) -> Scenario {
    let pairs = overrides.split_whitespace().map(|assignment| assignment.split_once('=').unwrap());
    let overrides = Vec::from_iter(pairs.map(|(key, value)| Override::new(key, value)));
    Document::parse(text, "log").unwrap().scenario(&overrides).unwrap()
}

pub fn predict(text: &str, overrides: &str) -> RunResult {
    run_model(&load_scenario(text, overrides), &RunOptions::default()).unwrap()
}

fn sum_spill_by_step(result: &RunResult) -> BTreeMap<&str, u64> {
    let mut spills = BTreeMap::new();
    for step in &result.steps {
        *spills.entry(step.label()).or_default() +=
            step.tasks().map(|task| task.memory_bytes_spilled).sum::<u64>();
    }
    spills
}

/// Predicts every configuration of `suite` from the log of each, and checks each query's spill.
fn assert_predicts_suite(suite: &str, replay_tolerance: f64, what_if_tolerance: f64) {
    let directory = get_fixture_path("applications").join(suite);
    let truth: BTreeMap<String, Value> =
        serde_json::from_slice(&fs::read(directory.join("truth.json")).unwrap()).unwrap();
    for source_name in truth.keys() {
        let text = import_text(&directory.join(format!("{source_name}.zstd")));
        for (target_name, target) in &truth {
            let settings = target["settings"].as_object().unwrap().iter();
            let overrides =
                Vec::from_iter(settings.map(|(key, value)| format!("{key}={value}").replace('"', "")));
            let result = predict(&text, &overrides.join(" "));
            assert_eq!(result.outcome, Outcome::Ok, "{source_name} to {target_name}");
            let spills = sum_spill_by_step(&result);
            let tolerance = if source_name == target_name { replay_tolerance } else { what_if_tolerance };
            for (query, metrics) in target["queries"].as_object().unwrap() {
                let (predicted, expected) =
                    (spills[query.as_str()], metrics["memory_bytes_spilled"].as_u64().unwrap());
                assert!(
                    predicted.abs_diff(expected) as f64 <= tolerance * expected as f64,
                    "{source_name} to {target_name}, {query}: {predicted} bytes, but Spark spilled {expected}"
                );
            }
        }
    }
}

fn list_unmodelled_names(text: &str) -> Vec<String> {
    load_scenario(text, "").imported.unwrap().stages().flat_map(|stage| stage.unmodelled.clone()).collect()
}

#[test]
fn predicts_mllib_spill_from_every_log() {
    assert_predicts_suite("mllib", 0.05, 0.3);
}

#[test]
fn replays_sorts_joins_and_chained_maps() {
    assert_predicts_suite("rdd", 0.15, 0.3);
    let text = import_text(&get_fixture_path("applications/rdd/tiny-pool.zstd"));
    assert_eq!(list_unmodelled_names(&text), [""; 0]);
    assert_eq!(predict(&text, "spark.memory.fraction=0.6").totals().memory_bytes_spilled, 0);
}

#[test]
fn imports_every_stage_with_its_tasks() {
    let path = get_fixture_path("applications/mllib/large-pool.zstd");
    let application = eventlog::read(&path).unwrap();
    let expected = BTreeMap::from_iter(application.stages().map(|stage| (stage.id, stage.tasks.len())));
    let result = predict(&import_text(&path), "");
    let stages = result.steps.iter().flat_map(|step| &step.stages);
    assert_eq!(BTreeMap::from_iter(stages.map(|stage| (stage.id, stage.tasks.len()))), expected);
}

#[test]
fn default_partitioner_follows_input_splits_and_parallelism() {
    let text = import_text(&get_fixture_path("applications/mllib/large-pool.zstd"));
    // Stage 25 scans, 26 reads its `combineByKey`, and 29 reads the `sortByKey` that follows.
    for (overrides, expected_task_counts) in [
        ("", [2, 2, 2]),
        ("spark.sql.shuffle.partitions=7", [2, 2, 2]),
        ("spark.sql.files.maxPartitionBytes=14m", [8, 8, 8]),
        ("spark.default.parallelism=5", [5, 5, 5]),
    ] {
        let totals = predict(&text, overrides).stage_totals();
        assert_eq!([25, 26, 29].map(|id| totals[&id].tasks), expected_task_counts, "{overrides}");
        assert_eq!(totals[&38].tasks, 2, "ALS has 2 blocks under {overrides}");
    }
}

#[test]
fn models_sql_plan_over_existing_rdd() {
    let text = import_text(&get_fixture_path("cases/logs/existing-rdd.zstd"));
    let result = Engine::Model.run(&load_scenario(&text, ""), &RunOptions::default()).unwrap();
    assert!(!result.has_blind_spots, "{:?}", result.notes);
    assert_eq!(result.totals().peak_execution_memory.div_ceil(MIB), 64);
    assert!(predict(&text, "data_scale=4").totals().memory_bytes_spilled > 0);
}

#[test]
fn derives_exchange_metrics_before_spark_3() {
    const LOG: &str = "what-if/shop/few-partitions.zstd";
    let remove_metrics = |log: String| {
        [
            "shuffle records written",
            "shuffle bytes written",
            "records read",
            "local bytes read",
            "remote bytes read",
        ]
        .iter()
        .fold(log, |log, name| log.replace(&format!("\"{name}\""), "\"absent\""))
    };
    let old_text = import_text(&edit_log(LOG, remove_metrics).resolve_path("log"));
    let new_text = import_text(&get_fixture_path(LOG));
    assert_eq!(list_unmodelled_names(&old_text), list_unmodelled_names(&new_text));
    for overrides in ["", "spark.sql.shuffle.partitions=6"] {
        let [old_bytes, new_bytes] =
            [&old_text, &new_text].map(|text| predict(text, overrides).totals().memory_bytes_spilled);
        assert!(
            new_bytes > 0 && old_bytes.abs_diff(new_bytes) < new_bytes / 7,
            "{overrides}: {old_bytes} for {new_bytes}"
        );
    }
}

#[test]
fn replaces_missing_plan_with_fitted_sort() {
    let sandbox = edit_log("cases/logs/existing-rdd.zstd", |log| log.replace("sparkPlanInfo", "absent"));
    let text = import_text(&sandbox.resolve_path("log"));
    assert_eq!(list_unmodelled_names(&text), ["SQL operators whose plan the log lacks"]);
    assert_eq!(predict(&text, "").totals().memory_bytes_spilled, 0);
    assert!(predict(&text, "data_scale=4").totals().memory_bytes_spilled > 0);
}

#[test]
fn peak_of_unplanned_sort_is_not_given_to_small_collection() {
    // Stage 29 sorts in SQL and then writes an RDD shuffle, here of one combined record.
    let sandbox = edit_log("applications/rdd/tiny-pool.zstd", |log| {
        log.replace("sparkPlanInfo", "absent")
            .replace("\\\"groupByKey\\\"", "\\\"reduceByKey\\\"")
            .replace("\"Shuffle Records Written\":150000", "\"Shuffle Records Written\":1")
            .replace("\"Shuffle Bytes Written\":8364", "\"Shuffle Bytes Written\":")
    });
    let imported = load_scenario(&import_text(&sandbox.resolve_path("log")), "").imported.unwrap();
    let stage = imported.stages().find(|stage| stage.id == 29).unwrap();
    assert_eq!(stage.unmodelled, ["SQL operators whose plan the log lacks"]);
}

#[test]
fn rejects_collection_with_missing_sizes() {
    let text = import_text(&get_fixture_path("applications/mllib/large-pool.zstd"));
    let line = text.lines().find(|line| line.contains("op = \"collection\"")).unwrap();
    let sandbox = Sandbox::with_job(&text.replace(line, &line.replace("bytes = [", "bytes = [1, ")));
    assert_contains(&sandbox.run_expecting_rejection("run job.toml"), &["stage 25", "`bytes` has 3"]);
}

#[test]
#[ignore = "reads ../shared/eventlogs/public, which the repository cannot include"]
fn advises_every_public_log_with_unified_memory() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/eventlogs/public");
    let expected: BTreeMap<String, Value> =
        serde_json::from_slice(&fs::read(directory.join("expected.json")).unwrap()).unwrap();
    let mut advised_count = 0;
    for path in expected.keys().map(|name| directory.join(name)) {
        let application = eventlog::read(&path).unwrap();
        if application.has_unified_pool()
            && application.accelerators.is_empty()
            && application.stages().next().is_some()
        {
            assert_eq!(predict(&import_text(&path), "").outcome, Outcome::Ok, "{}", path.display());
            let output = Sandbox::new().run_expecting_success(&format!("tune {} --json", path.display()));
            let tuning: Value = serde_json::from_str(&output).unwrap();
            assert!(tuning["advice"]["conf"].is_array(), "{}", path.display());
            advised_count += 1;
        }
    }
    assert!(advised_count > 0, "{} has no supported log", directory.display());
}
