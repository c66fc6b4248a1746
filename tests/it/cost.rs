//! The cost of runs and logs, in results, CSV, `compare` and sweeps.

use serde_json::Value;

use crate::support::{SMALL_SORT, Sandbox, assert_contains};

const TPCH_LOGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/what-if/tpch");
const CLUSTER_SORT: &str = r#"
spark = { "executor.instances" = 2, "executor.cores" = 2, "executor.memory" = "4g", "sql.shuffle.partitions" = 16 }
tables.events = { rows = 20_000_000, partitions = 16 }
steps = [{ op = "sort", table = "events" }]
"#;

fn run_json(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("{arguments} --json"))).unwrap()
}

/// The cores and the GiB that `result` reserves on average.
fn get_mean_resources(result: &Value) -> [f64; 2] {
    let hours = result["application_ms"].as_f64().unwrap() / 3.6e6;
    ["core_hours", "memory_gib_hours"]
        .map(|name| (result["cost"][name].as_f64().unwrap() / hours * 1e3).round() / 1e3)
}

#[test]
fn cost_covers_executor_containers_and_driver() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    // A heap of 4g has 409 MiB of overhead, and one of 1g has 384 MiB.
    for (flags, expected_resources) in [
        ("", [5.0, 9.799]),
        ("--num-executors 1", [2.0, 4.399]),
        ("-c spark.master=yarn -c spark.submit.deployMode=cluster", [5.0, 10.174]),
        ("-c spark.master=yarn --num-executors 1 --driver-memory 2g", [3.0, 6.399]),
    ] {
        let result = run_json(&sandbox, &format!("run job.toml --engine model {flags}"));
        assert_eq!(get_mean_resources(&result), expected_resources, "{flags}");
    }
}

#[test]
fn cost_follows_dynamic_allocation() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    let flags = "-c spark.dynamicAllocation.enabled=true -c spark.dynamicAllocation.maxExecutors=8";
    let result = run_json(&sandbox, &format!("run job.toml --engine model {flags}"));
    let [core_count, _] = get_mean_resources(&result);
    let peak_core_count = 2.0 * result["cluster"]["executors"].as_f64().unwrap() + 1.0;
    assert!(core_count > 5.0 && core_count < peak_core_count, "{core_count}");
}

#[test]
fn prices_apply_to_json_and_csv() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    let command = "run job.toml --engine model --core-price 2 --memory-price 0";
    let cost = &run_json(&sandbox, command)["cost"];
    assert_eq!(cost["amount"], 2.0 * cost["core_hours"].as_f64().unwrap());
    let csv = sandbox.run_expecting_success(&format!("{command} --csv"));
    assert_contains(&csv, &["core_hours,memory_gib_hours,cost\n", &format!(",{}\n", cost["amount"])]);
    assert_contains(&sandbox.run_expecting_rejection("run job.toml --core-price=-1"), &["from 0"]);
}

#[test]
fn local_mode_log_pays_for_one_jvm() {
    let result = run_json(&Sandbox::new(), &format!("inspect {TPCH_LOGS}/roomy.zstd"));
    assert_eq!(get_mean_resources(&result), [2.0, 3.375]);
}

#[test]
fn compare_shows_and_limits_cost() {
    let sandbox = Sandbox::new();
    let command = format!("compare {TPCH_LOGS}/tight.zstd {TPCH_LOGS}/roomy.zstd --core-price 0");
    assert_contains(&sandbox.run_expecting_success(&command), &["Application time", "Cost"]);
    let (_, stderr) = sandbox.run_expecting_exit(1, &format!("{command} --limit cost=10% --per-stage"));
    assert_contains(&stderr, &["cost grows from $"]);
    sandbox.run_expecting_success(&format!("{command} --limit cost=0.5"));
}

#[test]
fn sweep_recommends_by_objective() {
    let sandbox = Sandbox::with_job(CLUSTER_SORT);
    let command = "sweep job.toml --engine model --out out -c spark.sql.adaptive.enabled=false \
        --axis spark.executor.instances=2,8,32 --axis spark.executor.memory=512m,16g";
    // The same directory is resumed, since the goal does not change the runs.
    for (flags, executor_count, heap, expected_text) in [
        ("", 8, "512m", "the cheapest,"),
        ("--objective no-spill", 8, "16g", "those that spill least"),
        ("--objective time", 8, "16g", "the fastest,"),
        ("--deadline 1ms", 8, "16g", "misses the deadline"),
        ("--memory-price 0", 8, "16g", "the cheapest,"),
    ] {
        sandbox.run_expecting_success(&format!("{command} {flags}"));
        let summary = std::fs::read_to_string(sandbox.resolve_path("out/summary.md")).unwrap();
        let settings = format!("spark.executor.instances={executor_count}\nspark.executor.memory={heap}\n");
        assert_contains(&summary, &[&settings, expected_text]);
    }
    assert!(sandbox.resolve_path("out/plots/cost-heatmap.svg").exists());
}

#[test]
fn rejects_deadline_without_unit() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    for deadline in ["90", "0s", "soon"] {
        assert_contains(
            &sandbox.run_expecting_rejection(&format!("tune job.toml --deadline {deadline}")),
            &["45min"],
        );
    }
}
