//! `table_scale.NAME`, and the dimension tables that `data_scale` leaves unchanged.

use spillbench::results::{Outcome, RunResult};

use crate::join_strategies::{find_query, get_run_path, list_stage_names};
use crate::stage_plans::{get_case_path, import_log, predict_run};
use crate::support::{Sandbox, assert_contains};

/// The shuffle records that each stage of `query` wrote, in thousands, in ascending order and without zeros.
fn list_written_thousands(result: &RunResult, query: &str) -> Vec<u64> {
    let stages = find_query(result, query).stages.iter();
    let counts = stages.map(|stage| stage.tasks.iter().map(|task| task.shuffle_write_records).sum::<u64>());
    let mut counts = Vec::from_iter(counts.map(|count| (count + 500) / 1000).filter(|count| *count > 0));
    counts.sort_unstable();
    counts
}

#[test]
fn data_scale_leaves_dimension_unchanged_and_grows_cache() {
    let document = import_log(&get_case_path("cached-etl-2"));
    let replay = predict_run(&document, "").stage_totals();
    let result = predict_run(&document, "data_scale=200 spark.sql.shuffle.partitions=400");
    assert_eq!(result.outcome, Outcome::Ok);
    let totals = result.stage_totals();
    assert_contains(
        &result.steps.iter().flat_map(|step| &step.stages).find(|stage| stage.id == 5).unwrap().name,
        &["BroadcastHashJoin"],
    );
    // Stage 5 joins the dimension, and stage 18 reads the cache.
    for stage_id in [5, 18] {
        let growth =
            totals[&stage_id].shuffle_write_bytes as f64 / replay[&stage_id].shuffle_write_bytes as f64;
        assert!((growth - 200.0).abs() < 4.0, "stage {stage_id} grows {growth} times");
    }
}

#[test]
fn join_output_grows_with_foreign_key_side_only() {
    let document = import_log(&get_run_path("disabled"));
    // `star` shuffles products, customers, orders, and sales before each of its three joins.
    for (overrides, expected) in [
        ("", [2, 40, 200, 600, 600, 600]),
        ("table_scale.sales=2", [2, 40, 200, 1200, 1200, 1200]),
        ("table_scale.customers=30", [2, 200, 600, 600, 600, 1200]),
        ("data_scale=2", [2, 40, 400, 1200, 1200, 1200]),
        ("data_scale=2 table_scale.orders=0.5 table_scale.products=3", [6, 40, 200, 1200, 1200, 1200]),
    ] {
        let result = predict_run(&document, &format!("spark.executor.memory=4g {overrides}"));
        assert_eq!(list_written_thousands(&result, "star"), expected, "{overrides}");
    }
}

#[test]
fn grown_table_is_no_longer_broadcast() {
    let document = import_log(&get_run_path("default"));
    for (scale, expected_stage_count) in [(3, 2), (6, 3)] {
        let result =
            predict_run(&document, &format!("spark.executor.memory=4g table_scale.customers={scale}"));
        assert_eq!(list_stage_names(&result, "join").len(), expected_stage_count, "{scale} times");
    }
}

#[test]
fn time_of_broadcast_grows_with_its_table() {
    let document = import_log(&get_run_path("default"));
    let [small_ms, large_ms] = [0.1, 5.0].map(|scale| {
        let result = predict_run(&document, &format!("spark.executor.memory=4g table_scale.orders={scale}"));
        let step = find_query(&result, "broadcast-hint");
        step.wall_ms - step.stages.iter().map(|stage| stage.wall_ms).sum::<u64>().min(step.wall_ms)
    });
    assert!(large_ms > small_ms, "{large_ms} ms outside stages, and {small_ms} ms for a smaller table");
}

#[test]
fn scales_one_of_two_tables_with_equal_names() {
    let document = import_log(&get_case_path("sample-then-full"));
    let tables = document.scenario(&[]).unwrap().imported.unwrap().tables.clone();
    assert_eq!(
        Vec::from_iter(tables.iter().map(|table| (table.rows, table.is_dimension))),
        [(1_441_548, false), (144_411, false)]
    );
    let result = predict_run(&document, &format!("table_scale.{}=10", tables[1].name));
    assert_eq!(list_written_thousands(&result, "dev sort"), [1444]);
    assert_eq!(list_written_thousands(&result, "full sort"), [1442]);
}

#[test]
fn accepts_table_scale_in_files_and_axes_and_lists_valid_names() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {} --out job.toml", get_run_path("default").display()));
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    assert!(["sales", "orders", "customers", "products"].iter().all(|name| !text.contains(name)));

    sandbox.write_file("scaled.toml", text.replace("data_scale = 1", "table_scale.customers = 6"));
    assert_contains(&sandbox.run_expecting_success("run scaled.toml --json"), &["becomes a sort-merge join"]);
    let output = sandbox.run_expecting_success("sweep job.toml --axis table_scale.sales=1,2 --out report");
    assert_contains(&output, &["table_scale.sales"]);
    for (arguments, messages) in [
        (
            "job.toml --set table_scale.sale=2",
            &["no table `sale`", "table_170b: 40,000 rows, 2.7 MiB, a dimension"][..],
        ),
        ("job.toml --set table_scale.sales=0", &["`table_scale.sales` must be a number from"]),
        ("job.toml --set table_scale.customers=2 --set table_scale.table_170b=3", &["is scaled twice"]),
        ("sort-shuffle --set table_scale.events=2", &["is for an imported application"]),
    ] {
        assert_contains(&sandbox.run_expecting_rejection(&format!("run {arguments}")), messages);
    }
}
