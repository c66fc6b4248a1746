//! Matches logged stages to the operators of any plan, and compares their predicted tasks with Spark's.

use std::path::{Path, PathBuf};

use serde_json::Value;
use spillbench::internals::run_model;
use spillbench::results::RunResult;
use spillbench::scenario::{Document, Override};
use spillbench::{RunOptions, eventlog};

use crate::support::Sandbox;

pub fn get_case_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/cases/logs/{name}.zstd"))
}

pub fn import_log(log: &Path) -> Document {
    Document::parse(&eventlog::scenario_text(&eventlog::read(log).unwrap()).unwrap(), "imported").unwrap()
}

/// `overrides_text` is space-separated `KEY=VALUE` pairs.
pub fn predict_run(document: &Document, overrides_text: &str) -> RunResult {
    let overrides = overrides_text.split_whitespace().map(|text| Override::parse("--set", text).unwrap());
    run_model(&document.scenario(&Vec::from_iter(overrides)).unwrap(), &RunOptions::default()).unwrap()
}

/// Imports the case `name` after `edit` changed its events.
fn import_edited_case(name: &str, edit: impl FnOnce(&mut Vec<Value>)) -> Document {
    let text = zstd::decode_all(std::fs::File::open(get_case_path(name)).unwrap()).unwrap();
    let mut events = serde_json::Deserializer::from_slice(&text).into_iter().map(Result::unwrap).collect();
    edit(&mut events);
    let sandbox = Sandbox::new();
    sandbox.write_file("log", String::from_iter(events.iter().map(|event| format!("{event}\n"))));
    import_log(&sandbox.resolve_path("log"))
}

/// Asserts that every stage is modelled and replays its spill, which is `expected_mib` in `stage_id`.
#[track_caller]
fn assert_replays_spill(document: &Document, stage_id: u32, expected_mib: u64) {
    let totals = predict_run(document, "").stage_totals();
    let imported = document.scenario(&[]).unwrap().imported.unwrap();
    assert!((totals[&stage_id].memory_bytes_spilled >> 20).abs_diff(expected_mib) <= 1);
    for stage in imported.stages() {
        assert_eq!(stage.unmodelled, [""; 0], "stage {}", stage.id);
        let spill_bytes = totals[&stage.id].memory_bytes_spilled;
        let is_close = spill_bytes.abs_diff(stage.logged_spill) * 100 <= stage.logged_spill * 15;
        assert!(is_close, "stage {}: {spill_bytes} for {}", stage.id, stage.logged_spill);
    }
}

#[test]
fn finds_operators_in_replaced_adaptive_plans() {
    assert_replays_spill(&import_log(&get_case_path("empty-final-plan")), 11, 336);
}

#[test]
fn finds_operators_without_execution_start_and_end_events() {
    let is_boundary = |event: &Value| event["Event"].as_str().unwrap().contains("SQLExecution");
    let document =
        import_edited_case("empty-final-plan", |events| events.retain(|event| !is_boundary(event)));
    assert_replays_spill(&document, 11, 336);
}

#[test]
fn finds_operators_in_plan_of_another_execution() {
    let document = import_edited_case("empty-final-plan", |events| {
        let ids =
            events.iter_mut().filter_map(|event| event.pointer_mut("/Properties/spark.sql.execution.id"));
        ids.for_each(|id| *id = "6".into());
    });
    assert_replays_spill(&document, 11, 336);
}

#[test]
fn partition_aware_union_reads_every_input_in_each_task() {
    let document = import_log(&get_case_path("partition-aware-union"));
    assert_replays_spill(&document, 19, 244);
    let result = predict_run(
        &document,
        "spark.sql.shuffle.partitions=12 spark.sql.adaptive.coalescePartitions.enabled=false",
    );
    let stage = result.steps[0].stages.last().unwrap();
    assert_eq!((stage.tasks.len(), stage.totals().memory_bytes_spilled), (12, 0));
    assert!(stage.tasks.iter().all(|task| task.shuffle_read_records.abs_diff(250_000) < 2500));
}

#[test]
fn coalesces_nested_loop_input_to_minimum_partition_size() {
    for (source, target) in [(200, 100), (100, 200)] {
        let get_path = |partition_count| get_case_path(&format!("nested-loop-coalescing-{partition_count}"));
        let actual =
            predict_run(&import_log(&get_path(source)), &format!("spark.sql.shuffle.partitions={target}"));
        let expected = eventlog::read(&get_path(target)).unwrap().to_result();
        let [actual_count, expected_count] =
            [&actual, &expected].map(|result| result.steps[0].stages.last().unwrap().tasks.len());
        assert!(actual_count.abs_diff(expected_count) <= usize::from(target == 200), "{actual_count} tasks");
        assert_eq!(actual.totals().memory_bytes_spilled, 0);
    }
}
