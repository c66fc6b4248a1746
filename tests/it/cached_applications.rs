//! Replays of applications that cache data. `scripts/record_caches.py` recorded `applications/caches`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use spillbench::internals::{MIB, run_model};
use spillbench::results::{Outcome, StageResult, Totals};
use spillbench::scenario::{Document, Override};
use spillbench::{Engine, RunOptions, RunResult, eventlog};

use crate::support::{Sandbox, assert_contains};

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(format!("{name}.zstd"))
}

fn read_log_text(name: &str) -> String {
    String::from_utf8(zstd::decode_all(fs::File::open(get_fixture_path(name)).unwrap()).unwrap()).unwrap()
}

fn import_text(log_text: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write_file("log", log_text);
    eventlog::scenario_text(&eventlog::read(&sandbox.resolve_path("log")).unwrap()).unwrap()
}

fn import_log(name: &str) -> String {
    import_text(&read_log_text(name))
}

fn predict_import(scenario_text: &str, settings: &[(&str, &str)]) -> RunResult {
    let overrides = Vec::from_iter(settings.iter().map(|(key, value)| Override::new(key, value)));
    let scenario = Document::parse(scenario_text, "import").unwrap().scenario(&overrides).unwrap();
    let result = run_model(&scenario, &RunOptions::default()).unwrap();
    assert_eq!(result.outcome, Outcome::Ok);
    result
}

fn find_stage(result: &RunResult, id: u32) -> &StageResult {
    result.steps.iter().flat_map(|step| &step.stages).find(|stage| stage.id == id).unwrap()
}

/// The totals of each step called `name`.
fn list_step_totals(result: &RunResult, name: &str) -> Vec<Totals> {
    result.steps.iter().filter(|step| step.name.as_deref() == Some(name)).map(|step| step.totals()).collect()
}

fn list_cache_writes(scenario_text: &str) -> Vec<&str> {
    scenario_text.lines().filter(|line| line.contains("cache_write")).collect()
}

/// Skips the file listings.
fn find_first_query(result: &RunResult) -> &spillbench::results::StepResult {
    result.steps.iter().find(|step| step.op == "sql").unwrap()
}

#[track_caller]
fn assert_within(actual: u64, expected: u64, tolerance: f64) {
    assert!(actual.abs_diff(expected) as f64 <= tolerance * expected as f64, "{actual} for {expected}");
}

#[test]
fn cached_blocks_make_later_stage_spill() {
    let result = predict_import(&import_log("cases/logs/cached-etl-8"), &[]);
    let logged = eventlog::read(&get_fixture_path("cases/logs/cached-etl-8")).unwrap().to_result();
    let totals = find_stage(&result, 22).totals();
    assert_eq!((totals.tasks, totals.spilled_tasks), (8, 8));
    assert_within(totals.memory_bytes_spilled, find_stage(&logged, 22).totals().memory_bytes_spilled, 0.05);
    assert_eq!((find_first_query(&result).storage.memory_bytes / MIB, result.pool_bytes / MIB), (47, 108));
}

#[test]
fn cached_plan_keeps_its_partitioning() {
    let result =
        predict_import(&import_log("cases/logs/cached-etl-2"), &[("spark.sql.shuffle.partitions", "200")]);
    let logged = eventlog::read(&get_fixture_path("cases/logs/cached-etl-200")).unwrap().to_result();
    // The stage that fills the cache, its three readers, and a stage that AQE coalesces.
    for stage_id in [8, 11, 18, 25, 22] {
        let [actual, expected] = [&result, &logged].map(|run| find_stage(run, stage_id).totals());
        assert_eq!(actual.tasks, expected.tasks, "stage {stage_id}");
        assert_within(actual.memory_bytes_spilled, expected.memory_bytes_spilled, 0.1);
    }
    assert_eq!(find_stage(&result, 18).totals().cache_hits, 200);
}

#[test]
fn sizes_from_scans_equal_block_updates() {
    let log = read_log_text("cases/logs/cached-etl-8");
    let without_updates = log.replace("SparkListenerBlockUpdated", "IgnoredEvent");
    assert_ne!(log, without_updates);
    let (actual, expected) = (import_text(&without_updates), import_text(&log));
    assert_eq!(list_cache_writes(&actual), list_cache_writes(&expected));
    assert_contains(&actual, &["bytes = [6004088, 6289520,"]);
}

#[test]
fn size_falls_back_to_rdd_info_and_then_to_plan() {
    let log = read_log_text("cases/logs/cached-etl-8")
        .replace("SparkListenerBlockUpdated", "IgnoredEvent")
        .replace("\"Bytes Read\"", "\"Ignored Field\"");
    let estimated_import = import_text(&log);
    assert_contains(&estimated_import, &["cached in stage 8 is an estimate"]);
    assert_within(
        find_first_query(&predict_import(&estimated_import, &[])).storage.memory_bytes,
        47 * MIB,
        0.6,
    );

    let log = log.replace(
        r#""Number of Cached Partitions":0,"Memory Size":0"#,
        r#""Number of Cached Partitions":2,"Memory Size":3000000"#,
    );
    assert_eq!(
        find_first_query(&predict_import(&import_text(&log), &[])).storage.memory_bytes,
        8 * 1_500_000
    );
}

#[test]
fn table_cached_before_the_log_is_modelled() {
    let text = import_log("cases/logs/cache-table");
    let scenario = Document::parse(&text, "import").unwrap().scenario(&[]).unwrap();
    let result = Engine::Model.run(&scenario, &RunOptions::default()).unwrap();
    assert!(result.replay_coverage.as_ref().unwrap().gaps.is_empty());
    assert_eq!(
        (find_first_query(&result).storage.memory_bytes, find_first_query(&result).storage.disk_bytes),
        (0, 32_154_717)
    );
}

#[test]
fn lost_blocks_are_recomputed_with_their_spill_and_time() {
    let text = import_log("cases/logs/cached-etl-2");
    let small_pool = [("spark.memory.fraction", "0.2")];
    let on_disk = predict_import(&text, &small_pool);
    let lost = predict_import(&text.replace("MEMORY_AND_DISK", "MEMORY_ONLY"), &small_pool);
    let [disk_stage, lost_stage] = [&on_disk, &lost].map(|result| find_stage(result, 18));
    assert!(find_first_query(&on_disk).storage.disk_bytes > 0);
    assert_eq!((disk_stage.totals().cache_hits, disk_stage.totals().memory_bytes_spilled), (2, 0));
    assert_eq!((lost_stage.totals().recomputed_blocks, lost_stage.totals().cache_hits), (1, 1));
    assert!(lost_stage.totals().memory_bytes_spilled > 0 && lost_stage.wall_ms > disk_stage.wall_ms);
}

#[test]
fn readers_run_where_their_blocks_are() {
    let settings = [("spark.executor.instances", "3"), ("data_scale", "2")];
    let result = predict_import(&import_log("cases/logs/cached-etl-8"), &settings);
    let list_executors = |stage_id| {
        let mut tasks = Vec::from_iter(find_stage(&result, stage_id).tasks.iter());
        tasks.sort_by_key(|task| task.partition);
        Vec::from_iter(tasks.iter().map(|task| task.executor))
    };
    assert_eq!(list_executors(25), list_executors(8));
    assert_within(find_first_query(&result).storage.memory_bytes, 95 * MIB, 0.02);
}

#[test]
fn unpersist_frees_storage_before_the_next_stage() {
    let result = predict_import(&import_log("applications/caches/roomy"), &[]);
    let steps = result.steps.iter().filter(|step| step.name.as_deref() == Some("sort-after-unpersist"));
    assert_eq!(Vec::from_iter(steps.map(|step| step.storage.cached_blocks)), [4, 0]);
}

#[test]
fn block_stored_by_take_is_reused_and_gives_size_of_others() {
    let result = predict_import(&import_log("applications/caches/roomy"), &[]);
    let steps =
        Vec::from_iter(result.steps.iter().filter(|step| step.name.as_deref() == Some("take-then-sort")));
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step.totals().cache_hits)), [0, 1]);
    // The same rows took 37,203,344 bytes in the query `sort-cached`.
    assert_within(steps[1].storage.memory_bytes, 37_203_344, 0.01);
}

#[test]
fn block_that_stayed_on_disk_gets_its_size_in_memory() {
    // The run `tight` read blocks of both queries only from disk, at a quarter of their size or less.
    let [actual, expected] = ["tight", "roomy"].map(|name| {
        predict_import(
            &import_log(&format!("applications/caches/{name}")),
            &[("spark.memory.fraction", "0.6")],
        )
    });
    for query in ["union-nested", "sort-checkpoint"] {
        let [actual_bytes, expected_bytes] = [&actual, &expected].map(|result| {
            result
                .steps
                .iter()
                .rfind(|step| step.name.as_deref() == Some(query))
                .unwrap()
                .storage
                .memory_bytes
        });
        assert_within(actual_bytes, expected_bytes, 0.01);
    }
}

#[test]
fn predicts_spill_of_each_recorded_run_from_each_log() {
    let truth_path = get_fixture_path("applications/caches/truth").with_extension("json");
    let truth: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(truth_path).unwrap()).unwrap();
    let mut misses = Vec::new();
    let mut case_count = 0;
    for source in truth.keys() {
        let text = import_log(&format!("applications/caches/{source}"));
        for (target, run) in &truth {
            let settings = run["settings"].as_object().unwrap().iter();
            let settings = Vec::from_iter(settings.map(|(key, value)| (&key[..], value.as_str().unwrap())));
            let result = predict_import(&text, &settings);
            for (query, metrics) in run["queries"].as_object().unwrap() {
                let actual: u64 =
                    list_step_totals(&result, query).iter().map(|step| step.memory_bytes_spilled).sum();
                let expected = metrics["memory_bytes_spilled"].as_u64().unwrap();
                case_count += 1;
                if actual.abs_diff(expected) as f64 > 0.3 * expected as f64 {
                    misses.push(format!("{query}, {source} as {target}: {actual} for {expected}"));
                }
            }
        }
    }
    assert!(misses.len() * 100 <= case_count * 15, "{misses:#?}");
}

fn tune_file(sandbox: &Sandbox, name: &str) -> Value {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("tune {name} --json"))).unwrap()
}

#[test]
fn tune_advises_on_cached_applications() {
    for name in ["cases/logs/tiny-cache", "cases/logs/cached-etl-2"] {
        let sandbox = Sandbox::new();
        sandbox.write_file("log", read_log_text(name));
        assert_eq!(tune_file(&sandbox, "log")["advice"]["score"]["verdict"], "fits", "{name}");
    }
}

#[test]
fn tune_keeps_memory_of_import_that_omits_its_cache() {
    let text = import_log("cases/logs/cache-table").replace("[imported]\n", "[imported]\ncaches = true\n");
    let old_text: String = text.split_inclusive('\n').filter(|line| !line.contains("cache_write")).collect();
    let sandbox = Sandbox::with_job(&old_text);
    assert!(tune_file(&sandbox, "job.toml")["advice"]["score"]["heap_bytes"].as_u64().unwrap() >= 3072 * MIB);
    let result: RunResult =
        serde_json::from_str(&sandbox.run_expecting_success("run job.toml --json")).unwrap();
    assert_contains(&result.notes.concat(), &["cached data, which this import omits"]);
}

#[test]
fn rejects_invalid_cache_operators() {
    let text = import_log("cases/logs/cached-etl-2");
    for (original, replacement, expected) in [
        ("blocks = [0, 2]", "blocks = [2, 2]", "`blocks` is [2, 2]"),
        ("partitions = 2, blocks", "partitions = 0, blocks", "at most 0"),
        ("element_bytes = ", "element_bytes = -", "`element_bytes` is -"),
    ] {
        let sandbox = Sandbox::with_job(&text.replace(original, replacement));
        assert_contains(&sandbox.run_expecting_rejection("run job.toml"), &["imported stage 8", expected]);
    }
}
