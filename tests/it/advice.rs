//! Applies the advice of `run`, `sweep` and `tune`, and verifies its effect.

use serde_json::Value;
use spillbench::internals::RecommendedAction;
use spillbench::results::{Outcome, RunResult};

use crate::support::{Sandbox, assert_contains, format_finding, get_recommended_overrides, run_built_in};

const CLUSTER_SORT: &str = r#"
spark = { "executor.instances" = 10, "executor.cores" = 4, "executor.memory" = "8g" }
tables.events = { bytes = "100g" }
steps = [{ op = "sort", table = "events" }]
"#;
const LOG: &[u8] = include_bytes!("../fixtures/what-if/shop/roomy.zstd");

fn run_json_command(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("{arguments} --json"))).unwrap()
}

fn run_model(sandbox: &Sandbox, arguments: &str) -> RunResult {
    serde_json::from_value(run_json_command(
        sandbox,
        &format!("run --engine model --schedules 1 {arguments}"),
    ))
    .unwrap()
}

const SHRINK_TASKS: RecommendedAction = RecommendedAction::ShrinkTasks { starts_map_side_sort: false };

fn assert_advice_eliminates_spill(sandbox: &Sandbox, arguments: &str) {
    let before = run_model(sandbox, arguments);
    let overrides_text = get_recommended_overrides(&before, SHRINK_TASKS).unwrap();
    let overrides_text: String =
        overrides_text.split(' ').map(|assignment| format!(" --set {assignment}")).collect();
    let after = run_model(sandbox, &format!("{arguments}{overrides_text}"));
    let has_spilled = [&before, &after].map(|result| result.totals().spill_count > 0);
    assert_eq!((has_spilled, after.outcome), ([true, false], Outcome::Ok), "{}", format_finding(&before));
}

#[test]
fn advised_partition_count_accounts_for_slots_and_aqe() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    assert_advice_eliminates_spill(&sandbox, "job.toml --set spark.sql.shuffle.partitions=1");
    let small_pool_flags = "--set spark.memory.fraction=0.05 --set tables.events.bytes=2g";
    assert_advice_eliminates_spill(
        &sandbox,
        &format!("job.toml {small_pool_flags} --set spark.sql.shuffle.partitions=8"),
    );
}

#[test]
fn low_cardinality_spill_is_not_attributed_to_aqe() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    for key_count in [1, 3, 20] {
        let text =
            format_finding(&run_model(&sandbox, &format!("job.toml --set tables.events.keys={key_count}")));
        assert!(text.contains("cannot divide one key") && !text.contains("advisory"), "{text}");
    }
}

#[test]
fn recommends_smaller_tasks_when_all_spill_despite_skew() {
    let assignment = get_recommended_overrides(&run_built_in("cluster-sizing", ""), SHRINK_TASKS).unwrap();
    assert_eq!(run_built_in("cluster-sizing", &assignment).totals().spill_count, 0, "{assignment}");
}

#[test]
fn sizes_straggler_heap_for_one_task() {
    let assignment =
        get_recommended_overrides(&run_built_in("cluster-straggler", ""), RecommendedAction::AddMemory)
            .unwrap();
    assert_eq!(run_built_in("cluster-straggler", &assignment).totals().spill_count, 0);
    let heap_gib: u64 =
        assignment.trim_matches(|character: char| !character.is_ascii_digit()).parse().unwrap();
    let half_heap_override = format!("spark.executor.memory={}g", heap_gib / 2);
    assert!(run_built_in("cluster-straggler", &half_heap_override).totals().spill_count > 0, "{assignment}");
}

#[test]
fn reports_total_driver_memory_required_by_collect() {
    let sandbox = Sandbox::with_job(&CLUSTER_SORT.replace("sort", "collect").replace("100g", "1g"));
    let get_required_gib = |driver_memory: &str| {
        let arguments =
            format!("job.toml --driver-memory {driver_memory} --set spark.driver.maxResultSize=9g");
        run_model(&sandbox, &arguments).failure.map(|failure| failure.needed_bytes >> 30)
    };
    assert_eq!(["512m", "2g", "6g"].map(get_required_gib), [Some(4), Some(4), None]);
    let changed_keys =
        run_json_command(&sandbox, "tune job.toml --set tables.events.bytes=4g")["advice"]["changed_keys"]
            .to_string();
    assert_contains(&changed_keys, &["spark.driver.memory", "spark.driver.maxResultSize"]);
}

#[test]
fn recommends_more_memory_for_driver_at_risk() {
    let job = r#"
spark = { "executor.instances" = 2, "executor.memory" = "4g", "driver.memory" = "1g" }
tables.events = { rows = 2_600_000, partitions = 8 }
steps = [{ op = "collect", table = "events" }]
"#;
    let sandbox = Sandbox::with_job(job);
    assert_contains(&sandbox.run_expecting_success("run job.toml --engine model"), &["Driver's heap"]);
    for row_count in [2_600_000, 5_500_000] {
        let tune_result =
            run_json_command(&sandbox, &format!("tune job.toml --set tables.events.rows={row_count}"));
        assert_contains(&tune_result["advice"]["changed_keys"].to_string(), &["spark.driver.memory"]);
    }
}

#[test]
fn tune_headroom_scales_table_sized_in_bytes() {
    let sandbox = Sandbox::with_job(
        &CLUSTER_SORT
            .replace("sort", "aggregate")
            .replace("100g", "2g")
            .replace("spark = {", "spark = { \"sql.adaptive.enabled\" = false,"),
    );
    // More data means more scan tasks, and not larger ones, so the smallest heap stays sufficient.
    let flags =
        "-c spark.sql.files.maxPartitionBytes=16m -c spark.sql.shuffle.partitions=200 --executor-cores 4";
    let arguments =
        format!("tune job.toml --objective no-spill --headroom 300% {flags} --executor-memory 1g");
    assert_eq!(run_json_command(&sandbox, &arguments)["current_verdict_with_headroom"], "fits");
}

#[test]
fn tune_prefers_overhead_to_heap_for_container_oom() {
    let tune_result = run_json_command(&Sandbox::new(), "tune oom-container");
    let advice = &tune_result["advice"];
    assert_contains(&advice["changed_keys"].to_string(), &["spark.executor.memoryOverhead"]);
    assert!(advice["score"]["heap_bytes"].as_u64() <= tune_result["current"]["heap_bytes"].as_u64());
}

#[test]
fn log_sweep_recommends_no_data_or_unvalidated_memory_reduction() {
    let sandbox = Sandbox::new();
    sandbox.write_file("log", LOG);
    sandbox.run_expecting_success("import log --out job.toml");
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    sandbox.write_file("job.toml", text.replacen("logged_spill = 0", "unmodelled = ['Novel']", 1));
    sandbox.run_expecting_success(
        "sweep job.toml --axis spark.executor.memory=3g,4g --axis data_scale=0.1,0.5 --out out",
    );
    let summary = std::fs::read_to_string(sandbox.resolve_path("out/summary.md")).unwrap();
    assert_contains(&summary, &["\nspark.executor.memory=4g\n```", "Prediction not validated for stage"]);
}

#[test]
fn imported_usable_heap_is_not_treated_as_testing_memory() {
    let sandbox = Sandbox::new();
    sandbox.write_file("log", LOG);
    sandbox.run_expecting_success("import log --out job.toml");
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    sandbox.write_file("job.toml", text.replacen("[imported]\n", "[imported]\nusable_heap_share = 0.9\n", 1));
    let result = run_model(&sandbox, "job.toml --executor-memory 1000m --set spark.memory.fraction=0.2");
    assert_eq!(result.pool_bytes, 120 << 20);
    assert!(
        get_recommended_overrides(&result, RecommendedAction::AddMemory)
            .unwrap()
            .starts_with("spark.executor.memory=")
    );
}
