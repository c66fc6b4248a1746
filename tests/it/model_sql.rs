//! The model engine on SQL queries: against the native engine, against closed forms at scale, and on extreme tables.

use spillbench::RunOptions;
use spillbench::internals::{VALIDATED_METRICS, native, run_model};
use spillbench::results::{Outcome, RunResult};
use spillbench::scenario::Scenario;
use twox_hash::XxHash64;

use crate::support::Sandbox;

/// Above the size up to which the model reads a generated table.
const ORDER_COUNT: u64 = 140_000;

const SETTINGS: &str = "
    [spark]
    'spark.testing.reservedMemory' = 0
    'spark.testing.memory' = 50_000_000
    'spark.memory.fraction' = 0.08
    'spark.buffer.pageSize' = '64k'
    'spark.sql.codegen.aggregate.fastHashMap.capacityBit' = 10
    'spark.sql.shuffle.partitions' = 3
    'spark.sql.adaptive.enabled' = false
    'spark.sql.files.openCostInBytes' = 0
    'spark.sql.files.minPartitionNum' = 3";

/// Together they have every operator.
const QUERIES: [&str; 12] = [
    "select customer, store, sum(price) from orders where quantity < 70 or store = 1 group by customer, store",
    "select product, count(distinct customer), avg(quantity) from orders group by product",
    "select store, count(distinct customer), count(distinct product) from orders group by store",
    "select product, store, max(price) from orders group by cube(product, store)",
    "select customer % 5000, collect_set(product), percentile(quantity, 0.5) from orders group by 1",
    "select tag, store, count(*) from orders lateral view explode(tags) items as tag group by tag, store",
    "select /*+ merge(customers) */ region, product, count(*) from orders \
     full join customers on customer = customer_id and quantity > region group by region, product",
    "select /*+ broadcast(customers) */ name, store, sum(price) from orders \
     join customers on customer = customer_id group by name, store",
    "select /*+ merge(customers) */ comment from orders left anti join customers on customer = customer_id",
    "select * from (select customer, price, row_number() over (partition by customer order by price) as position \
     from orders) where position <= 2",
    "select product, quantity, count(*) from (select product, quantity from orders \
     union all select product, quantity from orders where store < 5) group by product, quantity",
    "select store, comment from orders order by store desc, comment",
];

fn declare_tables(order_count: u64, customer_count: u64) -> String {
    format!(
        "[tables.orders]
        rows = {order_count}
        partitions = 3
        columns.customer = {{ type = 'long', distinct = {}, hot_share = 0.2, null_share = 0.05 }}
        columns.product = {{ type = 'int', distinct = 8000, zipf = 0.8 }}
        columns.store = {{ type = 'int', distinct = 12 }}
        columns.quantity = {{ type = 'int', distinct = 100, null_share = 0.1 }}
        columns.price = {{ type = 'decimal(12,2)', distinct = 50_000 }}
        columns.comment = {{ type = 'string', bytes = 40, min_bytes = 16 }}
        columns.tags = {{ type = 'array<long>', distinct = 9000, items = 3, min_items = 0 }}
        [tables.customers]
        rows = {customer_count}
        partitions = 2
        columns.customer_id = {{ type = 'long', unique = true }}
        columns.region = {{ type = 'int', distinct = 40 }}
        columns.name = {{ type = 'string', bytes = 16 }}",
        customer_count + customer_count / 4 + 1
    )
}

fn format_scenario(query: &str, tables: &str) -> String {
    format!("steps = [{{ op = 'sql', query = \"{query}\" }}]\n{SETTINGS}\n{tables}")
}

fn predict_query(query: &str, tables: &str) -> RunResult {
    run_model(&Scenario::parse(&format_scenario(query, tables)).unwrap(), &RunOptions::default()).unwrap()
}

/// Asserts that the record counts of every query are within the model's tolerance of the native engine's, and
/// that all metrics are for all but `max_mismatch_count` queries.
fn assert_engines_agree(sandbox: &Sandbox, queries: &[&str], tables: &str, max_mismatch_count: usize) {
    let options = RunOptions { spill_dir: Some(sandbox.resolve_path("spill")), ..RunOptions::default() };
    let (mut mismatches, mut spilling_count) = (Vec::new(), 0);
    for query in queries {
        sandbox.write_file("job.toml", format_scenario(query, tables));
        let scenario = Scenario::load(&sandbox.resolve_path("job.toml")).unwrap();
        let [actual, expected] = [run_model, native::run].map(|run| run(&scenario, &options).unwrap());
        assert_eq!([actual.outcome, expected.outcome], [Outcome::Ok; 2], "{query}");
        spilling_count += usize::from(expected.totals().spill_count > 0);
        let metrics =
            VALIDATED_METRICS.into_iter().filter_map(|metric| {
                let [actual_value, expected_value] =
                    [&actual, &expected].map(|result| metric.measure(&result.steps[0]));
                let tolerance = metric.get_tolerance(&expected.steps[0], true, false);
                (actual_value.abs_diff(expected_value) as f64 > tolerance * expected_value as f64)
                    .then_some((metric.name, actual_value, expected_value))
            });
        let metrics = Vec::from_iter(metrics);
        assert!(!metrics.iter().any(|(name, ..)| name.contains("records")), "{query}: {metrics:?}");
        mismatches.extend((!metrics.is_empty()).then(|| format!("{query}: {metrics:?}")));
    }
    assert!(2 * spilling_count >= queries.len(), "only {spilling_count} queries spill");
    assert!(mismatches.len() <= max_mismatch_count, "{mismatches:#?}");
}

#[test]
fn model_matches_native_on_generated_tables() {
    assert_engines_agree(&Sandbox::new(), &QUERIES, &declare_tables(ORDER_COUNT, 30_000), 2);
}

/// The lines of a receipt are adjacent, and have one customer and day. Independent columns would give several
/// times as many groups.
#[test]
fn model_matches_native_on_correlated_file_columns() {
    let draw_value = |seed: u64, id: u64, count: u64| XxHash64::oneshot(seed, &id.to_le_bytes()) % count;
    let lines = (0..100_000).map(|line| {
        let receipt = line / 3;
        format!(
            "{receipt},{},{},{}\n",
            draw_value(1, receipt, 20_000),
            receipt / 100,
            draw_value(2, line, 500)
        )
    });
    let sandbox = Sandbox::new();
    sandbox.write_file("lines.csv", format!("receipt,customer,day,item\n{}", String::from_iter(lines)));
    let queries = [
        "select customer, day, sum(item) from lines group by customer, day",
        "select day, count(distinct customer), count(distinct item) from lines group by day",
        "select name, day, item % 3, count(*) from lines join customers on customer = customer_id \
         where region < 30 group by 1, 2, 3",
        "select *, rank() over (partition by customer order by item) from lines",
    ];
    let tables = format!("[tables.lines]\npath = 'lines.csv'\n{}", declare_tables(0, 20_000));
    assert_engines_agree(&sandbox, &queries, &tables, 1);
}

#[test]
fn group_count_of_huge_table_matches_closed_form() {
    let tables = "[tables.t]
        rows = 30_000_000_000
        partitions = 3
        columns.a = { type = 'long', distinct = 1_000_000 }
        columns.b = { type = 'string', distinct = 20_000, bytes = 12 }
        columns.c = { type = 'int', distinct = 10 }";
    let query = "select a, b from t where c < 5 group by a, b";
    let text = format!(
        "steps = [{{ op = 'sql', query = '{query}' }}]\nspark.'spark.executor.memory' = '64g'\n{tables}"
    );
    let totals = run_model(&Scenario::parse(&text).unwrap(), &RunOptions::default()).unwrap().totals();
    let count_groups = |row_count: f64| -2e10 * (-row_count / 2e10).exp_m1();
    for (actual, expected) in [
        (totals.shuffle_write_records, 3.0 * count_groups(5e9)),
        (totals.output_records, count_groups(1.5e10)),
    ] {
        assert!((actual as f64 / expected - 1.0).abs() < 0.005, "{actual} for {expected}");
    }
}

#[test]
fn selective_filter_counts_match_closed_forms() {
    let tables = "[tables.o]
        rows = 200_000_000
        partitions = 50
        columns.id = { type = 'long', unique = true }
        columns.c = { type = 'long', distinct = 5_000_000 }
        columns.p = { type = 'int', distinct = 20_000, null_share = 0.5 }
        [tables.c]
        rows = 5_000_000
        partitions = 4
        columns.c = { type = 'long', unique = true }";
    for (query, expected) in [
        ("select id from o where id < 1000", 1000.0),
        ("select id from o where c = 77", 40.0),
        ("select id from o where c in (1, 77, 4000000)", 120.0),
        ("select id from o where c >= 4999990 or c < 5", 600.0),
        ("select id from o where c between 100 and 1099 and p < 200", 200.0),
        ("select id from o where c = 5000000", 0.0),
        ("select id from o where c in (select c from c where c < 100)", 4000.0),
        ("select id from o cross join (select c from c where c < 20) x", 4e9),
    ] {
        let text = format!("steps = [{{ op = 'sql', query = '{query}' }}]\n{tables}");
        let result = run_model(&Scenario::parse(&text).unwrap(), &RunOptions::default()).unwrap();
        let actual = result.totals().output_records as f64;
        assert!((actual - expected).abs() <= 0.02 * expected, "{query}: {actual} for {expected}");
    }
}

#[test]
fn empty_and_tiny_tables_have_exact_output_counts() {
    let options = RunOptions { spill_dir: Some(env!("CARGO_TARGET_TMPDIR").into()), ..RunOptions::default() };
    let global_queries = ["select count(*), collect_list(store) from orders", "select * from orders limit 2"];
    for (order_count, customer_count) in [(0, 0), (1, 0), (0, 5), (7, 5)] {
        for query in QUERIES.iter().chain(&global_queries) {
            let scenario =
                Scenario::parse(&format_scenario(query, &declare_tables(order_count, customer_count)))
                    .unwrap();
            let [actual, expected] =
                [run_model, native::run].map(|run| run(&scenario, &options).unwrap().totals());
            assert_eq!(actual.output_records, expected.output_records, "{order_count} orders: {query}");
        }
    }
}

#[test]
fn predicts_failure_of_hot_group_and_of_expression() {
    let tables = declare_tables(20_000_000, 1_000_000);
    for (query, is_success) in [
        ("select customer, collect_list(comment) from orders group by customer", false),
        ("select product, store, quantity, collect_list(comment) from orders group by 1, 2, 3", true),
        ("select price / quantity from orders", false),
        ("select price / quantity from orders where quantity > 0", true),
    ] {
        let text = format!(
            "steps = [{{ op = 'sql', query = '{query}' }}]\nspark.'spark.executor.memory' = '512m'\n{tables}"
        );
        let result = run_model(&Scenario::parse(&text).unwrap(), &RunOptions::default()).unwrap();
        assert_eq!(result.outcome == Outcome::Ok, is_success, "{query}: {:?}", result.outcome);
    }
}

#[test]
fn repeated_run_with_cached_relations_has_same_totals() {
    let tables = declare_tables(ORDER_COUNT + 1, 30_000);
    let [first, second] = [(); 2].map(|()| predict_query(QUERIES[6], &tables).totals());
    assert_eq!(
        (first.shuffle_write_bytes, first.disk_bytes_spilled),
        (second.shuffle_write_bytes, second.disk_bytes_spilled)
    );
}
