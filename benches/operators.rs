//! Each native operator in a one-core job, with compression disabled to isolate the operator's cost.
//! Subtract `scan` for the operator's own cost per row.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use spillbench::RunOptions;
use spillbench::internals::native;
use spillbench::results::Outcome;
use spillbench::scenario::Scenario;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

const ROW_COUNT: u64 = 2_000_000;

/// `(name, step, table options, Spark settings)` of each benchmark.
const CASES: [(&str, &str, &str, &str); 18] = [
    ("scan", "op = 'scan'", "", ""),
    ("shuffle/bypass", "op = 'repartition', partitions = 200", "", ""),
    ("shuffle/serialized", "op = 'repartition', partitions = 201", "", ""),
    ("merge/no runs", "op = 'sort'", "", ""),
    ("merge/4 runs", "op = 'sort'", "", "'spark.shuffle.spill.numElementsForceSpillThreshold' = 500_000"),
    ("merge/200 runs", "op = 'sort'", "", "'spark.shuffle.spill.numElementsForceSpillThreshold' = 10_000"),
    ("aggregate/1000 keys", "op = 'aggregate'", "keys = 1000", ""),
    ("aggregate/many keys", "op = 'aggregate'", "", ""),
    ("aggregate/many keys, spilled", "op = 'aggregate'", "", "'spark.memory.fraction' = 0.01"),
    ("aggregate/string keys", "op = 'aggregate'", "key_type = 'string'", ""),
    ("collect_list/10 keys", "op = 'collect_list'", "keys = 10", ""),
    ("collect_list/many keys", "op = 'collect_list'", "keys = 200_000", ""),
    ("join/shuffled hash", "op = 'join', with = 'events', strategy = 'shuffled_hash'", "", ""),
    ("join/sort merge", "op = 'join', with = 'events', strategy = 'sort_merge'", "", ""),
    ("row_number", "op = 'row_number'", "", ""),
    ("rdd/reduce_by_key", "op = 'reduce_by_key'", "", ""),
    ("rdd/group_by_key", "op = 'group_by_key'", "", ""),
    ("cache", "op = 'cache'", "", ""),
];

/// The table options of the SQL benchmarks.
const DECLARED_COLUMNS: &str = "
    columns.id = { type = 'long', unique = true }
    columns.store = { type = 'int', distinct = 100, null_share = 0.01 }
    columns.day = { type = 'date', distinct = 1000 }
    columns.weight = { type = 'double', distinct = 1_000_000 }
    columns.price = { type = 'decimal', distinct = 100_000 }
    columns.name = { type = 'string', distinct = 1_000_000, bytes = 20 }
    columns.tags = { type = 'array<int>', distinct = 1000, items = 8 }";

/// `(name, query)` of each SQL benchmark.
const QUERIES: [(&str, &str); 10] = [
    ("sql/scan", "select id, store, day, weight, price, name from events"),
    ("sql/filter", "select id, name from events where store in (1, 5, 7) or weight * 2 > 10000"),
    ("sql/project", "select id + store, price * price, case when weight > 10 then name end from events"),
    ("sql/expand", "select store, day, count(*) from events group by cube(store, day)"),
    ("sql/generate", "select id, name, explode(tags) from events"),
    ("sql/sort by date", "select id, day from events sort by day"),
    ("sql/sort by double", "select id, weight from events sort by weight desc"),
    ("sql/sort by wide decimal", "select id, price * price as area from events sort by area"),
    ("sql/sort by three keys", "select store, day, name from events sort by store nulls last, day, name"),
    (
        "sql/shuffle by three keys",
        "select /*+ repartition(200, store, day, name) */ store, day, name from events",
    ),
];

fn bench_operators(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("operators");
    group.throughput(Throughput::Elements(ROW_COUNT)).sample_size(10);
    let step_cases = CASES.map(|(name, step, table_options, spark_settings)| {
        (name, format!("table = 'events', {step}"), table_options, spark_settings)
    });
    let query_cases =
        QUERIES.map(|(name, query)| (name, format!("op = 'sql', query = '{query}'"), DECLARED_COLUMNS, ""));
    for (name, step, table_options, spark_settings) in step_cases.into_iter().chain(query_cases) {
        let scenario_text = format!(
            "steps = [{{ {step} }}]
            [tables.events]
            rows = {ROW_COUNT}
            partitions = 1
            {table_options}
            [spark]
            'spark.executor.memory' = '4g'
            'spark.sql.shuffle.partitions' = 1
            'spark.sql.adaptive.enabled' = false
            'spark.shuffle.compress' = false
            'spark.shuffle.spill.compress' = false
            {spark_settings}"
        );
        let scenario = Scenario::parse(&scenario_text).unwrap();
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                assert_eq!(native::run(&scenario, &RunOptions::default()).unwrap().outcome, Outcome::Ok)
            });
        });
    }
}

criterion_group!(benches, bench_operators);
criterion_main!(benches);
