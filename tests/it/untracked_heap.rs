//! Memory outside the pool in a replay: what is modelled, how it follows the settings, and what stays unmodelled.
//!
//! `scripts/what_if_fixtures.py operators` recorded `bounded-heap.zstd` and `unbounded-heap.zstd`, and
//! `scripts/record_buffers.py` recorded `buffers.zstd`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use spillbench::internals::{GIB, MIB, run_model};
use spillbench::results::{GapCause, Outcome};
use spillbench::scenario::{Document, Override};
use spillbench::{Engine, RunOptions, RunResult, Scenario, eventlog};

use crate::support::{Sandbox, assert_contains};

const UNKNOWN_FUNCTION: &str = "an unknown aggregate function";

/// A sandbox whose file `log` is the log `fixture_path` after `edit`.
fn create_sandbox(fixture_path: &str, edit: impl Fn(String) -> String) -> Sandbox {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture_path);
    let text = zstd::decode_all(fs::File::open(path).unwrap()).unwrap();
    let sandbox = Sandbox::new();
    sandbox.write_file("log", edit(String::from_utf8(text).unwrap()));
    sandbox
}

fn import_log(sandbox: &Sandbox, overrides: &[Override]) -> Scenario {
    let text = eventlog::scenario_text(&eventlog::read(&sandbox.resolve_path("log")).unwrap()).unwrap();
    Document::parse(&text, "log").unwrap().scenario(overrides).unwrap()
}

/// The unmodelled consumers of each step that has any, by step name.
fn list_unmodelled_consumers(sandbox: &Sandbox) -> BTreeMap<String, BTreeSet<String>> {
    let mut consumers = BTreeMap::<_, BTreeSet<_>>::new();
    for step in &import_log(sandbox, &[]).imported.unwrap().steps {
        for name in step.stages.iter().flat_map(|stage| &stage.unmodelled) {
            consumers.entry(step.name.clone()).or_default().insert(name.clone());
        }
    }
    consumers
}

/// Runs the step `step_name` of the log. `overrides_text` is space-separated `KEY=VALUE` pairs.
fn run_step(sandbox: &Sandbox, step_name: &str, overrides_text: &str) -> RunResult {
    let pairs = overrides_text.split_whitespace().map(|assignment| assignment.split_once('=').unwrap());
    let mut scenario =
        import_log(sandbox, &Vec::from_iter(pairs.map(|(key, value)| Override::new(key, value))));
    let steps = &mut Arc::make_mut(scenario.imported.as_mut().unwrap()).steps;
    steps.retain(|step| step.name == step_name);
    assert!(!steps.is_empty(), "the log has no step {step_name}");
    run_model(&scenario, &RunOptions::default()).unwrap()
}

/// The expected heap peak of `result`, and its upper bound.
fn get_heap_range(result: &RunResult) -> (u64, u64) {
    let heap = result.heap.as_ref().unwrap();
    (heap.peak_bytes, heap.peak_bytes + heap.uncertain_bytes)
}

fn is_safe(result: &RunResult) -> bool {
    result.outcome == Outcome::Ok && !result.container_at_risk && !result.heap.as_ref().unwrap().at_risk
}

fn remove_executor_peaks(log: String) -> String {
    log.replace("JVMHeapMemory", "Absent")
}

fn enable_polling(log: String) -> String {
    log.replace(
        r#""Spark Properties":{"#,
        r#""Spark Properties":{"spark.executor.metrics.pollingInterval":"50ms","#,
    )
}

#[test]
fn heap_operators_are_modelled_and_grow_with_data() {
    let sandbox = create_sandbox("what-if/unbounded-heap.zstd", |log| log);
    assert_eq!(list_unmodelled_consumers(&sandbox), BTreeMap::new());
    for step in [
        "median",
        "global-percentile",
        "percentile-disc",
        "mode",
        "listagg",
        "two-lists",
        "list-of-structs",
        "window-set",
        "range-frame",
        "nested-loop-join",
        "collect",
    ] {
        assert!(is_safe(&run_step(&sandbox, step, "")), "{step}");
        assert!(!is_safe(&run_step(&sandbox, step, "data_scale=100")), "{step}");
    }
}

#[test]
fn bounded_operators_stay_safe_on_small_heap_with_more_data() {
    let sandbox = create_sandbox("what-if/bounded-heap.zstd", |log| log);
    assert_eq!(list_unmodelled_consumers(&sandbox), BTreeMap::new());
    for step in ["top-100", "one-row-nested-loop-join", "global-sketch", "row-frame", "parquet-write"] {
        let result = run_step(&sandbox, step, "spark.executor.memory=600m data_scale=10");
        assert!(is_safe(&result), "{step}: {:?}", result.heap);
    }
}

#[test]
fn modelled_range_holds_measured_live_heap() {
    let truth: BTreeMap<String, BTreeMap<String, u64>> =
        serde_json::from_str(include_str!("../fixtures/what-if/buffers.json")).unwrap();
    let sandboxes =
        [|log| log, remove_executor_peaks].map(|edit| create_sandbox("what-if/buffers.zstd", edit));
    // The idle heap before `collect` includes the previous query's broadcast.
    let idle_bytes = truth["top-n"]["idle_bytes"];
    for (step, sizes) in &truth {
        let live_bytes = sizes["live_bytes"] - idle_bytes;
        for sandbox in &sandboxes {
            let (bytes, max_bytes) = get_heap_range(&run_step(sandbox, step, ""));
            // The slack covers classes that the query loads, and the samples can miss the peak.
            assert!(live_bytes < max_bytes + 16 * MIB, "{step}: {live_bytes} is above {max_bytes}");
            assert!(bytes < 2 * live_bytes + 16 * MIB, "{step}: {live_bytes} is far below {bytes}");
        }
    }
}

#[test]
fn reader_batch_follows_batch_size_and_core_count() {
    let sandbox = create_sandbox("what-if/buffers.zstd", remove_executor_peaks);
    let get_max_bytes = |overrides_text| get_heap_range(&run_step(&sandbox, "scan-wide", overrides_text)).1;
    let default_bytes = get_max_bytes("");
    assert!(get_max_bytes("spark.sql.parquet.columnarReaderBatchSize=256") < default_bytes / 4);
    assert!(get_max_bytes("data_scale=100 spark.executor.cores=4") > 3 * default_bytes);
}

#[test]
fn pandas_group_enters_container_verdict() {
    let run_with = |sandbox: &Sandbox, overhead: &str, scale: u32| {
        let overrides_text =
            format!("spark.master=yarn spark.executor.memoryOverhead={overhead} data_scale={scale}");
        run_step(sandbox, "apply-in-pandas", &overrides_text)
    };
    let sandbox = create_sandbox("applications/etl/large-heap.zstd", |log| log);
    assert!(run_with(&sandbox, "384m", 1).container_at_risk);
    assert!(!run_with(&sandbox, "3g", 1).container_at_risk);
    assert!(run_with(&sandbox, "3g", 10).container_at_risk);

    // The sampled memory of the executor's two workers replaces the bound, whether it is lower or higher.
    for (sampled_mib, overhead, is_at_risk) in [(300, "768m", false), (3000, "3g", true)] {
        let sandbox = create_sandbox("applications/etl/large-heap.zstd", |log| {
            enable_polling(log).replace(
                r#""ProcessTreePythonRSSMemory":0"#,
                &format!(r#""ProcessTreePythonRSSMemory":{}"#, sampled_mib * MIB),
            )
        });
        assert_eq!(run_with(&sandbox, overhead, 1).container_at_risk, is_at_risk, "{sampled_mib} MiB");
    }
}

#[test]
fn collected_result_enters_driver_verdict() {
    let sandbox = create_sandbox("what-if/buffers.zstd", |log| log);
    let run_collect = |overrides_text| {
        run_step(&sandbox, "collect", &format!("spark.executor.instances=2 {overrides_text}"))
    };
    assert!(is_safe(&run_collect("spark.driver.memory=1g")));
    let heap = run_collect("spark.driver.memory=1g data_scale=8").heap.unwrap();
    assert!(heap.of_driver && heap.at_risk);
    assert_eq!(run_collect("spark.driver.maxResultSize=5m").outcome, Outcome::OomDriver);
}

#[test]
fn import_names_logging_settings_that_tighten_bounds() {
    let has_note = |edit: fn(String) -> String| {
        let scenario = import_log(&create_sandbox("cases/logs/large-limit.zstd", edit), &[]);
        scenario
            .imported
            .unwrap()
            .notes
            .iter()
            .any(|note| note.contains("spark.executor.metrics.pollingInterval"))
    };
    assert!(has_note(|log| log));
    assert!(!has_note(enable_polling));
}

#[test]
fn unknown_operators_and_functions_are_unmodelled() {
    for (pattern, replacement, step, consumer) in [
        ("Window [avg(", "Window [private_udaf(", "row-frame", UNKNOWN_FUNCTION),
        ("Memory Bytes Spilled", "Absent", "top-100", "tasks whose spill metrics the log lacks"),
        ("\"nodeName\":\"Range\"", "\"nodeName\":\"VendorScan\"", "top-100", "VendorScan"),
    ] {
        let unmodelled_consumers =
            list_unmodelled_consumers(&create_sandbox("what-if/bounded-heap.zstd", |log| {
                log.replace(pattern, replacement)
            }));
        assert!(
            unmodelled_consumers.get(step).is_some_and(|names| names.contains(consumer)),
            "{replacement}: {unmodelled_consumers:#?}"
        );
    }
}

#[test]
fn broadcast_larger_than_its_model_is_unmodelled() {
    let enlarge_relation = |log: String| log.replace("67588800", "467588800");
    let unmodelled_consumers =
        list_unmodelled_consumers(&create_sandbox("cases/logs/wide-broadcast.zstd", enlarge_relation));
    assert_eq!(
        Vec::from_iter(unmodelled_consumers.values().flatten()),
        ["a broadcast relation of unexplained size"]
    );
    // Its relation of 2,000 rows takes one page of 32 MiB.
    assert_eq!(
        list_unmodelled_consumers(&create_sandbox("what-if/shop/roomy.zstd", |log| log)),
        BTreeMap::new()
    );
}

#[test]
fn nested_loop_join_and_large_limit_fail_on_small_heap() {
    for (name, step) in [("nested-loop-join", "bnlj"), ("large-limit", "topn")] {
        let sandbox = create_sandbox(&format!("cases/logs/{name}.zstd"), |log| log);
        // Spark ran both at 3g, and failed at 512m.
        assert!(is_safe(&run_step(&sandbox, step, "")), "{name}");
        assert_ne!(run_step(&sandbox, step, "spark.executor.memory=512m").outcome, Outcome::Ok, "{name}");
        let tune_result: Value =
            serde_json::from_str(&sandbox.run_expecting_success("tune log --json")).unwrap();
        let heap_bytes = tune_result["advice"]["score"]["heap_bytes"].as_u64().unwrap();
        assert!((GIB * 7 / 8..=3 * GIB).contains(&heap_bytes), "{name}: {heap_bytes}");
    }
}

#[test]
fn wide_scan_fails_until_batch_is_small() {
    let document =
        Document::parse(include_str!("../fixtures/cases/scenarios/wide-scan.toml"), "wide-scan").unwrap();
    let run_with = |key, value| {
        run_model(&document.scenario(&[Override::new(key, value)]).unwrap(), &RunOptions::default()).unwrap()
    };
    // No heap helps, since a column vector is one array.
    for heap in ["4g", "100g"] {
        let failure = run_with("spark.executor.memory", heap).failure.unwrap();
        assert_eq!(failure.consumer, "file reader's batch", "{heap}");
    }
    assert!(is_safe(&run_with("spark.sql.parquet.columnarReaderBatchSize", "178")));
}

#[test]
fn every_output_includes_replay_warnings() {
    let sandbox = create_sandbox("cases/logs/cached-etl-8.zstd", |log| {
        // Without its cache, the replay understates the spill.
        log.replace(r#""Use Memory":true"#, r#""Use Memory":false"#)
    });
    let scenario = import_log(&sandbox, &[Override::new("spark.executor.memory", "2g")]);
    let result = Engine::Model.run(&scenario, &RunOptions::default()).unwrap();
    let coverage = result.replay_coverage.as_ref().unwrap();
    assert!(result.has_blind_spots && coverage.logged_spill_bytes > 0);
    let gap = coverage.gaps.iter().find(|gap| gap.cause == GapCause::SpillUnderstated).unwrap();
    let warning = gap.to_string();
    assert_contains(
        &warning,
        &["Prediction not validated for stage", "replayed spill is 100% below the log's"],
    );
    assert!(result.notes.contains(&warning));

    let json_result: RunResult =
        serde_json::from_str(&sandbox.run_expecting_success("run log --json")).unwrap();
    assert_eq!(json_result.replay_coverage.unwrap().gaps, coverage.gaps);
    sandbox.run_expecting_success("sweep log --axis spark.executor.memory=1g,2g --out report");
    let read_report = |name| fs::read_to_string(sandbox.resolve_path("report").join(name)).unwrap();
    for output in [
        sandbox.run_expecting_success("run log"),
        sandbox.run_expecting_success("run log --csv"),
        read_report("sweep.json"),
    ] {
        assert_contains(&Vec::from_iter(output.split_whitespace()).join(" "), &[&warning]);
    }
    assert_contains(&read_report("index.html"), &["Prediction not validated for stage"]);
}
