//! The aggregate operators on SQL queries: their answers on each execution path, and their memory.

use spillbench::results::{FailureCause, RunResult};
use spillbench::scenario::Document;
use spillbench::{Engine, RunOptions};

const SALES: &str = "
rows = 20_000
columns.customer = { type = 'long', distinct = 9_000, null_share = 0.02 }
columns.store = { type = 'int', distinct = 40 }
columns.price = { type = 'decimal(7,2)', distinct = 5_000, null_share = 0.1 }
columns.total = { type = 'decimal(20,4)', distinct = 100_000, null_share = 0.1 }
columns.score = { type = 'double', distinct = 1_000 }
columns.comment = { type = 'string', bytes = 40, min_bytes = 12 }";
const SMALL_POOL: &str = "'spark.memory.fraction' = 0.003\n'spark.buffer.pageSize' = '64k'";

/// Runs `query` on the table `sales`, with the TOML lines `table` and `settings`.
fn run_query(engine: Engine, table: &str, partition_count: u32, settings: &str, query: &str) -> RunResult {
    let text = format!(
        "[spark]
'spark.executor.memory' = '512m'
'spark.executor.cores' = 1
'spark.sql.shuffle.partitions' = 2
'spark.sql.adaptive.enabled' = false
{settings}
[tables.sales]
partitions = {partition_count}
{table}
[[steps]]
op = 'sql'
query = '''{query}'''"
    );
    let scenario = Document::parse(&text, "job").unwrap().scenario(&[]).unwrap();
    engine.run(&scenario, &RunOptions::default()).unwrap()
}

#[test]
fn answer_is_equal_in_one_phase_in_two_and_after_spills() {
    for query in [
        "select customer, sum(price), avg(price), count(price), min(score) from sales group by customer",
        "select comment, total, sum(store * 2), max(price) filter (where store < 9) from sales group by comment, total",
        "select customer, sum(total), avg(total), count(price, total) from sales group by customer",
        "select customer, min(comment), count(*) filter (where price > 9) from sales group by customer",
        "select customer, collect_list(struct(store, comment)), collect_set(store % 3) from sales group by customer",
        "select comment, percentile(price, array(0.1, 0.5)), sum(total) from sales group by comment",
    ] {
        let one_phase = "'spark.sql.objectHashAggregate.sortBased.fallbackThreshold' = 100000";
        let [expected, two_phases, spilled] =
            [(1, one_phase), (3, ""), (2, SMALL_POOL)].map(|(partition_count, settings)| {
                run_query(Engine::Native, SALES, partition_count, settings, query)
            });
        assert!(expected.steps[0].answer.is_some(), "{query}");
        assert_eq!(two_phases.steps[0].answer, expected.steps[0].answer, "{query}");
        assert_eq!(spilled.steps[0].answer, expected.steps[0].answer, "{query}");
        assert!(spilled.totals().disk_bytes_spilled > 0, "{query}");
    }
}

#[test]
fn equal_doubles_with_different_bits_are_one_group() {
    let query =
        "select zero, count(*) from (select (store - 20) * (score * 0) as zero from sales) group by zero";
    assert_eq!(run_query(Engine::Native, SALES, 2, "", query).totals().shuffle_write_records, 2);
}

#[test]
fn aggregate_without_keys_emits_one_row_per_task_and_needs_a_map_only_without_generated_code() {
    for (functions, has_map) in [
        ("count(*), sum(total)", false),
        ("collect_set(store)", false),
        ("approx_count_distinct(store)", true),
    ] {
        for (engine, min_store) in [(Engine::Native, 0), (Engine::Native, 40), (Engine::Model, 0)] {
            let query = format!("select {functions} from sales where store >= {min_store}");
            let result = run_query(engine, SALES, 3, "", &query);
            assert_eq!(result.totals().shuffle_write_records, 3, "{engine:?}: {query}");
            let peak_bytes = result.steps[0].stages[0].tasks[0].peak_execution_memory;
            assert_eq!(peak_bytes > 0, has_map, "{engine:?}: {query}");
        }
    }
}

/// Spark 4.3.0 computed the percentile of 1.8 million distinct longs in this heap, with about 230 bytes of
/// live objects per value.
#[test]
fn exact_percentile_of_many_distinct_values_exhausts_the_heap() {
    for (function, row_count, is_failure_expected) in [
        ("percentile", 1_800_000, false),
        ("percentile", 2_600_000, true),
        ("approx_percentile", 2_600_000, false),
    ] {
        let table = format!("rows = {row_count}\ncolumns.id = {{ type = 'long', unique = true }}");
        let result =
            run_query(Engine::Model, &table, 4, "", &format!("select {function}(id, 0.5) from sales"));
        let expected = is_failure_expected.then_some(FailureCause::HeapExhausted);
        assert_eq!(result.failure_cause(), expected, "{function} of {row_count} values");
    }
}
