//! Joins that change strategy in a what-if, against the runs that `scripts/join_strategy_fixtures.py` recorded.

use std::path::{Path, PathBuf};

use spillbench::eventlog;
use spillbench::results::{Outcome, RunResult, StepResult};
use spillbench::scenario::Document;

use crate::stage_plans::{import_log, predict_run};
use crate::support::{Sandbox, assert_contains};

/// The recorded runs set both thresholds.
fn format_thresholds(static_size: &str, adaptive_size: &str) -> String {
    format!(
        "spark.sql.autoBroadcastJoinThreshold={static_size} spark.sql.adaptive.autoBroadcastJoinThreshold={adaptive_size}"
    )
}

pub fn get_run_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/what-if/joins/{name}.zstd"))
}

pub fn find_query<'a>(result: &'a RunResult, name: &str) -> &'a StepResult {
    result.steps.iter().find(|step| step.name.as_deref() == Some(name)).unwrap()
}

pub fn list_stage_names<'a>(result: &'a RunResult, query: &str) -> Vec<&'a str> {
    let mut names = Vec::from_iter(find_query(result, query).stages.iter().map(|stage| stage.name.as_str()));
    names.sort_unstable();
    names
}

/// Compares each query but `excluded_query`, as predicted from the run `source`, with the run `target`.
fn assert_predicts_run(source: &str, target: &str, threshold: &str, excluded_query: &str) {
    let actual = predict_run(&import_log(&get_run_path(source)), &format_thresholds(threshold, threshold));
    let expected = eventlog::read(&get_run_path(target)).unwrap().to_result();
    let queries = expected.steps.iter().filter(|step| step.op == "sql" && !step.stages.is_empty());
    let queries = Vec::from_iter(queries.filter(|step| step.name.as_deref() != Some(excluded_query)));
    assert!(queries.len() >= 8);
    for expected in queries {
        let name = expected.name.as_deref().unwrap();
        let actual = find_query(&actual, name);
        assert_eq!(actual.stages.len(), expected.stages.len(), "stages of {name}");
        let [actual, expected] = [actual, expected].map(|step| {
            let totals = step.totals();
            let record_count = step.tasks().map(|task| task.shuffle_write_records).sum();
            [record_count, totals.shuffle_write_bytes, totals.memory_bytes_spilled]
        });
        // The spill of `star` depends on whether a few partitions are left over for a third task.
        let spill_percent = if name == "star" { 40 } else { 10 };
        for (index, percent) in [5, 15, spill_percent].into_iter().enumerate() {
            let is_close = actual[index].abs_diff(expected[index]) * 100 <= expected[index] * percent;
            assert!(is_close, "{name}: records, bytes and spill are {actual:?}, but {expected:?} in Spark");
        }
    }
}

#[test]
fn predicts_sort_merge_joins_from_logged_broadcasts() {
    assert_predicts_run("default", "disabled", "-1", "");
}

#[test]
fn predicts_broadcasts_from_logged_sort_merge_joins() {
    // A log without broadcasts cannot show a hint against one.
    assert_predicts_run("disabled", "default", "10m", "merge-hint");
}

#[test]
fn keeps_joins_that_hints_or_join_types_determine() {
    let document = import_log(&get_run_path("default"));
    let replay = predict_run(&document, "");
    for (threshold, query) in [("1g", "merge-hint"), ("-1", "broadcast-hint"), ("4m", "preserved-small-side")]
    {
        let result = predict_run(&document, &format_thresholds(threshold, threshold));
        assert_eq!(list_stage_names(&result, query), list_stage_names(&replay, query), "{query}");
    }
}

#[test]
fn threshold_that_moves_no_join_changes_no_task() {
    let document = import_log(&get_run_path("default"));
    let [replay, result] = ["10m", "9m"].map(|size| predict_run(&document, &format_thresholds(size, size)));
    assert_eq!(result.steps, replay.steps);
}

#[test]
fn adaptive_broadcast_keeps_shuffles_and_saves_sorts() {
    let expected =
        ["Scan > ShuffleWrite", "Scan > ShuffleWrite", "ShuffleRead", "ShuffleRead > BroadcastHashJoin"];
    for source in ["default", "disabled"] {
        let overrides = format_thresholds("-1", "10m");
        let result = predict_run(&import_log(&get_run_path(source)), &overrides);
        assert_eq!(list_stage_names(&result, "join"), expected, "{source}");
        assert_eq!(find_query(&result, "join").totals().memory_bytes_spilled, 0);
    }
}

#[test]
fn adaptive_broadcast_becomes_sort_merge_join_without_adaptive_execution() {
    let result = predict_run(&import_log(&get_run_path("default")), "spark.sql.adaptive.enabled=false");
    let stages = &find_query(&result, "filtered-side").stages;
    assert_eq!((stages.len(), stages[2].tasks.len()), (3, 16));
    assert_contains(&stages[2].name, &["SortMergeJoin"]);
}

#[test]
fn new_broadcast_can_exhaust_driver() {
    let document = import_log(&get_run_path("disabled"));
    let get_outcome = |threshold| {
        let overrides = "spark.executor.instances=4 spark.driver.memory=512m spark.executor.memory=8g";
        let result = predict_run(
            &document,
            &format!("{overrides} data_scale=12 {}", format_thresholds(threshold, threshold)),
        );
        (result.outcome, result.steps.last().unwrap().name.clone().unwrap())
    };
    assert_eq!(get_outcome("1g"), (Outcome::OomDriver, "star".to_owned()));
    assert_ne!(get_outcome("-1").1, "star");
}

#[test]
fn logged_failure_of_hinted_broadcast_recurs_at_any_threshold() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/advice/executor-broadcast/failing.zstd");
    assert_eq!(predict_run(&import_log(&path), &format_thresholds("-1", "-1")).outcome, Outcome::OomHeap);
}

#[test]
fn every_threshold_keeps_rows_of_complex_plans() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/applications/tpcds/large-heap.zstd");
    let document = import_log(&path);
    let count_records = |result: &RunResult| {
        let tasks = result.steps.iter().flat_map(StepResult::tasks);
        tasks.fold([0, 0], |[written, read], task| {
            [written + task.shuffle_write_records, read + task.shuffle_read_records]
        })
    };
    for (static_size, adaptive_size) in [("-1", "-1"), ("-1", "10m"), ("100m", "100m")] {
        let overrides = format!(
            "spark.executor.memory=16g spark.driver.memory=16g {}",
            format_thresholds(static_size, adaptive_size)
        );
        let result = predict_run(&document, &overrides);
        assert_eq!(result.outcome, Outcome::Ok);
        // A reused shuffle is read several times, but none is left unread.
        let [written_count, read_count] = count_records(&result);
        assert!(read_count * 100 >= written_count * 99, "{overrides}: {read_count} of {written_count}");
        let mut stages = result.steps.iter().flat_map(|step| &step.stages);
        assert_eq!(stages.any(|stage| stage.name.contains("BroadcastHashJoin")), adaptive_size != "-1");
    }
}

/// EMR starts from a partition count that no logged setting gives.
#[test]
fn shuffle_that_log_shows_coalesced_stays_coalescable() {
    let text = eventlog::scenario_text(&eventlog::read(&get_run_path("disabled")).unwrap()).unwrap();
    let text = text.replace(r#"partitioning = "hash","#, r#"partitioning = "hash", partitions = 1000,"#);
    let result = predict_run(&Document::parse(&text, "imported").unwrap(), "data_scale=1.01");
    let task_count = find_query(&result, "join").stages.last().unwrap().tasks.len();
    assert!((2..=3).contains(&task_count), "{task_count} tasks");
}

#[test]
fn rejects_invalid_join_data() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {} --out job.toml", get_run_path("default").display()));
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    for (old_text, new_text, message) in [
        ("joins = [", "joins = [{},", "`operators` has 1 joins, but `joins` has 2 entries"),
        ("lineage = [{", "lineage = [{ other = 2,", "a fraction in `lineage` or `tables` is 2"),
        ("build_stage = 4,", "build_stage = 5,", "it reads its own output"),
        ("\nid = 5\n", "\nid = 4\n", "its step has two stages with this `id`"),
        (", keys = ", ", key_count = 0, keys = ", "`key_count` in `joins` is 0"),
    ] {
        sandbox.write_file("edited.toml", text.replacen(old_text, new_text, 1));
        assert_contains(&sandbox.run_expecting_rejection("run edited.toml"), &["imported stage", message]);
    }
}
