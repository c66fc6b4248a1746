//! `tune` for cost and for time: deadlines, nodes, several logs, margins and the answer's files.

use std::fs;

use serde_json::Value;
use spillbench::internals::{GIB, MIB};
use spillbench::scenario::Document;
use spillbench::{eventlog, tune};

use crate::support::{Sandbox, assert_contains};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const ONE_NODE: &str = "--nodes 1 --node-cores 2 --node-memory 16g";
const CLUSTER_SORT: &str = r#"
spark = { "executor.instances" = 4, "executor.cores" = 2, "executor.memory" = "16g", "sql.shuffle.partitions" = 32 }
tables.events = { rows = 40_000_000, partitions = 32 }
steps = [{ op = "sort", table = "events" }]
"#;

fn run_json(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("{arguments} --json"))).unwrap()
}

fn get_advised(tuning: &Value, metric: &str) -> f64 {
    tuning["advice"]["score"][metric].as_f64().unwrap_or_else(|| panic!("no {metric} in {tuning}"))
}

fn format_conf_flags(conf: &Value) -> String {
    conf.as_array()
        .unwrap()
        .iter()
        .map(|assignment| format!("-c {} ", assignment.as_str().unwrap()))
        .collect()
}

/// Writes `job.toml`: the import of the TPC-DS application, as if its one executor had had 8g.
fn import_oversized_application(sandbox: &Sandbox) -> String {
    sandbox.run_expecting_success(&format!(
        "import {FIXTURES}/applications/tpcds/large-heap.zstd --out job.toml"
    ));
    let text = fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    let text = text.replace("\"spark.executor.memory\" = \"2048m\"", "\"spark.executor.memory\" = \"8g\"");
    sandbox.write_file("job.toml", &text);
    text
}

#[test]
fn objectives_and_deadline_order_cost_and_time() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    let run_tune = |flags: &str| {
        run_json(&sandbox, &format!("tune job.toml --nodes 32 --node-cores 4 --node-memory 32g {flags}"))
    };
    let [cheapest, fastest] = ["", "--objective time"].map(run_tune);
    let [slow_ms, fast_ms] = [&cheapest, &fastest].map(|tuning| get_advised(tuning, "application_ms"));
    assert!(get_advised(&cheapest, "cost") < 0.7 * cheapest["current"]["cost"].as_f64().unwrap());
    assert!(fast_ms < 0.9 * slow_ms && get_advised(&fastest, "cost") > get_advised(&cheapest, "cost"));
    let core_count = get_advised(&fastest, "executors") * get_advised(&fastest, "cores");
    assert_eq!(get_advised(&fastest, "nodes"), (core_count / 4.0).ceil());

    let deadline_ms = (slow_ms + fast_ms) / 2.0;
    let punctual = run_tune(&format!("--deadline {deadline_ms}ms"));
    assert!(
        get_advised(&punctual, "application_ms") <= deadline_ms
            && punctual["advice"]["meets_deadline"] == true
    );
    assert!(get_advised(&punctual, "cost") <= get_advised(&fastest, "cost"));
    let late = run_tune("--deadline 1ms");
    assert!(
        late["advice"]["meets_deadline"] == false && get_advised(&late, "application_ms") < 1.1 * fast_ms
    );
}

#[test]
fn frontier_trades_cost_for_time_and_matches_run() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    let tuning = run_json(&sandbox, "tune job.toml --nodes 32 --node-cores 4 --node-memory 32g");
    let points = tuning["frontier"].as_array().unwrap();
    assert!(points.len() > 1 && points.iter().filter(|point| point["is_advised"] == true).count() == 1);
    let get_cost = |point: &Value| point["score"]["cost"].as_f64().unwrap();
    assert!(points.is_sorted_by_key(|point| -get_cost(point)), "{points:?}");
    for point in points {
        let result =
            run_json(&sandbox, &format!("run job.toml --engine model {}", format_conf_flags(&point["conf"])));
        assert_eq!(
            (&result["job_ms"], &result["cost"]["amount"]),
            (&point["score"]["wall_ms"], &point["score"]["cost"])
        );
    }
}

#[test]
fn cost_objective_accepts_cheap_spill() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    let [cheapest, spill_free] = ["cost", "no-spill"].map(|objective| {
        run_json(
            &sandbox,
            &format!(
                "tune job.toml -c spark.sql.shuffle.partitions=2 --memory-price 0.1 --objective {objective}"
            ),
        )
    });
    assert!(
        get_advised(&cheapest, "disk_bytes_spilled") > 0.0
            && get_advised(&spill_free, "disk_bytes_spilled") == 0.0
    );
    assert!(get_advised(&cheapest, "cost") < get_advised(&spill_free, "cost"));
}

#[test]
fn rough_stage_costs_a_margin_and_not_the_saving() {
    let sandbox = Sandbox::new();
    let text = import_oversized_application(&sandbox);
    sandbox
        .write_file("job.toml", text.replacen("logged_peak = 0", &format!("logged_peak = {}", 150 * MIB), 1));
    let tuning = run_json(&sandbox, &format!("tune job.toml {ONE_NODE}"));
    assert!(!tuning["blind_spots"]["rough_stages"].as_array().unwrap().is_empty());
    assert!(
        get_advised(&tuning, "memory_bytes") < 0.4 * tuning["current"]["memory_bytes"].as_f64().unwrap(),
        "{tuning}"
    );

    // A standalone master needs the total core count, and the driver keeps its own heap.
    let core_count = get_advised(&tuning, "executors") * get_advised(&tuning, "cores");
    assert_contains(
        &format_conf_flags(&tuning["advice"]["conf"]),
        &[&format!("spark.cores.max={core_count} ")],
    );
    assert!(!format_conf_flags(&tuning["advice"]["conf"]).contains("spark.driver.memory"));
}

#[test]
fn rough_stage_without_spill_needs_room_for_its_logged_peak() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {FIXTURES}/cases/logs/yarn.zstd --out job.toml"));
    let text = fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    let get_pool_bytes = || {
        let conf =
            format_conf_flags(&run_json(&sandbox, "tune job.toml --objective no-spill")["advice"]["conf"]);
        run_json(&sandbox, &format!("run job.toml {conf}"))["pool_bytes"].as_u64().unwrap()
    };
    assert!(get_pool_bytes() < 400 * MIB);
    sandbox
        .write_file("job.toml", text.replacen("logged_peak = 0", &format!("logged_peak = {}", 400 * MIB), 1));
    assert!(get_pool_bytes() > 400 * MIB);
}

#[test]
fn advice_covers_heap_outside_the_pool() {
    // Spark ran both at 3g, and both fail at 512m.
    for name in ["nested-loop-join", "large-limit"] {
        let tuning = run_json(&Sandbox::new(), &format!("tune {FIXTURES}/cases/logs/{name}.zstd"));
        assert!(get_advised(&tuning, "heap_bytes") >= GIB as f64, "{name}: {tuning}");
    }
}

#[test]
fn heap_does_not_rely_on_smaller_tasks_to_divide_a_group() {
    // Each of its two groups is a set of 1.4 million strings, which nearly filled the logged heap of 640m.
    let tuning = run_json(&Sandbox::new(), &format!("tune {FIXTURES}/what-if/large-set.zstd {ONE_NODE}"));
    assert!(get_advised(&tuning, "heap_bytes") >= GIB as f64, "{tuning}");
}

#[test]
fn query_that_fails_in_analysis_leaves_memory_bounded() {
    let mut application = eventlog::read(format!("{FIXTURES}/what-if/tpch/roomy.zstd").as_ref()).unwrap();
    let failed_application =
        eventlog::read(format!("{FIXTURES}/cases/logs/nested-loop-join-512m.zstd").as_ref()).unwrap();
    let mut failed_step = failed_application.steps.into_iter().find(|step| step.fault.is_some()).unwrap();
    failed_step.stages.clear();
    failed_step.fault.iter_mut().for_each(|fault| fault.cause = spillbench::results::FailureCause::Exception);
    let is_incomplete = |application: &eventlog::Application| {
        eventlog::scenario_text(application).unwrap().contains("is_incomplete")
    };
    application.steps.insert(0, failed_step.clone());
    assert!(!is_incomplete(&application));
    application.steps.push(failed_step);
    assert!(is_incomplete(&application));
}

#[test]
fn quick_estimate_is_near_the_full_search() {
    let sandbox = Sandbox::new();
    let document = Document::parse(&import_oversized_application(&sandbox), "job").unwrap();
    let saving = tune::estimate_saving(&document, tune::Prices::default()).unwrap();
    let tuning = run_json(&sandbox, "tune job.toml");
    let full_amount = tuning["current"]["cost"].as_f64().unwrap() - get_advised(&tuning, "cost");
    assert!((0.5..1.1).contains(&(saving.get_amount() / full_amount)), "{saving:?} {full_amount}");

    let application = eventlog::read(format!("{FIXTURES}/cases/logs/large-limit.zstd").as_ref()).unwrap();
    let text = eventlog::scenario_text(&application).unwrap().replacen(
        "\n[imported]",
        "\n[imported]\nis_incomplete = true",
        1,
    );
    let saving =
        tune::estimate_saving(&Document::parse(&text, "job").unwrap(), tune::Prices::default()).unwrap();
    assert_eq!(saving.get_amount(), 0.0);
}

#[test]
fn advice_holds_for_every_log() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {FIXTURES}/what-if/tpch/roomy.zstd --out small.toml"));
    let text = fs::read_to_string(sandbox.resolve_path("small.toml")).unwrap();
    sandbox.write_file("large.toml", text.replace("data_scale = 1", "data_scale = 3"));
    let flags = "--objective no-spill -c spark.sql.shuffle.partitions=4";
    let spills_on_large_log = |inputs: &str| {
        let conf =
            format_conf_flags(&run_json(&sandbox, &format!("tune {inputs} {flags}"))["advice"]["conf"]);
        let result: spillbench::RunResult =
            serde_json::from_value(run_json(&sandbox, &format!("run large.toml {conf}"))).unwrap();
        result.totals().spill_count > 0
    };
    assert_eq!(["small.toml", "small.toml large.toml"].map(spills_on_large_log), [true, false]);
    assert_contains(&sandbox.run_expecting_rejection("tune small.toml sort-shuffle"), &["one scenario"]);
}

#[test]
fn smaller_heap_keeps_logged_overhead_of_enforced_container() {
    let sandbox = Sandbox::new();
    let text = import_oversized_application(&sandbox);
    sandbox
        .write_file("job.toml", text.replace("\"spark.master\" = \"spark\"", "\"spark.master\" = \"yarn\""));
    let tuning = run_json(&sandbox, &format!("tune job.toml {ONE_NODE}"));
    assert!(get_advised(&tuning, "heap_bytes") < (4 * GIB) as f64);
    assert_contains(&format_conf_flags(&tuning["advice"]["conf"]), &["spark.executor.memoryOverhead=819m"]);
}

#[test]
fn answer_gives_changes_ranges_and_reusable_properties() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    let text = sandbox.run_expecting_success("tune job.toml --out out");
    assert!(text.starts_with("For the lowest cost, change "), "{text}");
    assert_contains(
        &text,
        &["spark.executor.memory ", " 16g ", "costs ", "Cost against time:", "\ncurrent ", "\nadvised "],
    );
    assert!(sandbox.resolve_path("out/cost-against-time.png").exists());
    let tuning = run_json(&sandbox, "tune job.toml --properties-file out/advice.properties");
    assert_eq!(tuning["advice"]["changed_keys"], serde_json::json!([]));

    sandbox.run_expecting_success("tune job.toml --out out --objective time");
    sandbox.write_file("out/advice.properties", "# The advice of `spillbench tune`, edited\n");
    assert_contains(&sandbox.run_expecting_rejection("tune job.toml --out out"), &["was changed after"]);
}

#[test]
fn job_above_limits_gets_passing_heap_and_no_join_mitigation() {
    let command =
        format!("tune {FIXTURES}/advice/hot-list/failing.zstd --nodes 1 --node-cores 2 --node-memory 2g");
    let text = Vec::from_iter(Sandbox::new().run_expecting_success(&command).split_whitespace()).join(" ");
    assert_contains(&text, &["Without the limits it is safe on 1 executor", "cap, salt or filter"]);
    assert!(!text.contains("skewed join") && !text.contains("can be advised"), "{text}");
}

#[test]
fn cheaper_alternative_is_explained() {
    let text = Sandbox::with_job(CLUSTER_SORT).run_expecting_success("tune job.toml").replace('\n', " ");
    assert_contains(&text, &["not advised, since it needs more cores"]);
}
