//! SQL queries on the native engine whose rows are unusual: very wide, without columns, or multiplied many times.

use spillbench::RunOptions;
use spillbench::internals::native;
use spillbench::results::{Answer, Outcome, RunResult};
use spillbench::scenario::Scenario;

const TABLES: &str = "
    [tables.t]
    rows = 3000
    partitions = 2
    columns.id = { type = 'long', unique = true }
    columns.small = { type = 'int', distinct = 10, null_share = 0.2 }
    columns.price = { type = 'decimal', distinct = 1000, null_share = 0.1 }
    columns.name = { type = 'string', distinct = 50, bytes = 12 }
    columns.numbers = { type = 'array<int>', items = 3, min_items = 0, null_share = 0.1 }
    columns.names = { type = 'array<string>', items = 3, min_items = 0, bytes = 12, null_share = 0.1 }
    [tables.large]
    rows = 3
    partitions = 1
    columns.numbers = { type = 'array<int>', distinct = 1000, items = 10_000, min_items = 10_000 }
    columns.names = { type = 'array<string>', distinct = 1000, items = 10_000, min_items = 10_000, bytes = 12 }
    [spark]
    'spark.sql.shuffle.partitions' = 2
    'spark.shuffle.spill.numElementsForceSpillThreshold' = 700
";

fn run_query(query: &str, settings: &str) -> RunResult {
    let text = format!("steps = [{{ op = 'sql', query = '{query}' }}]\n{TABLES}\n{settings}");
    native::run(&Scenario::parse(&text).unwrap(), &RunOptions::default()).unwrap()
}

fn compute_answer(query: &str) -> Answer {
    let result = run_query(query, "");
    assert_eq!(result.steps[0].descents.unwrap_or(0), 0, "{query}");
    result.steps[0].answer.unwrap()
}

#[test]
fn generators_emit_each_item_once() {
    for (table, array) in [("t", "numbers"), ("t", "names"), ("large", "numbers"), ("large", "names")] {
        let sizes = format!("(select cast(coalesce(size({array}), 0) as bigint) n from {table}) sizes");
        for (generator, outputs, expected_outputs) in [
            ("posexplode", "count(*), sum(position)", "sum(n), sum(n * (n - 1) div 2)"),
            (
                "outer posexplode",
                "count(*), count(position), count(item)",
                "sum(case when n = 0 then 1 else n end), sum(n), sum(n)",
            ),
        ] {
            let query = format!(
                "select {outputs} from {table} lateral view {generator}({array}) v as position, item"
            );
            assert_eq!(
                compute_answer(&query),
                compute_answer(&format!("select {expected_outputs} from {sizes}")),
                "{query}"
            );
        }
    }
}

#[test]
fn rows_above_64_columns_survive_spilled_sorts_and_grouping() {
    let expressions = ["small", "price * price", "name", "price"].iter().cycle().take(70);
    let columns =
        Vec::from_iter(expressions.enumerate().map(|(index, column)| format!("{column} as c{index}")));
    let wide_rows = format!("(select {}, id from t) wide", columns.join(", "));
    let expected = compute_answer(&format!("select * from {wide_rows}"));
    assert_eq!(expected.rows, 3000);
    for query in [
        format!("select * from {wide_rows} order by c68 desc nulls first, c69 nulls last"),
        format!("select * from {wide_rows} order by c67, id limit 3000"),
        format!("select distinct * from {wide_rows}"),
    ] {
        assert_eq!(compute_answer(&query), expected, "{query}");
    }
}

#[test]
fn rows_without_columns_are_shuffled() {
    let expected = compute_answer("select 3000 from t limit 1");
    for hint in ["repartition(1)", "repartition(3)", "repartition(300)"] {
        assert_eq!(
            compute_answer(&format!("select count(*) from (select /*+ {hint} */ id from t) shuffled")),
            expected
        );
    }
}

#[test]
fn division_by_zero_fails_only_under_ansi() {
    for (is_ansi, expected) in [(true, Outcome::Failed), (false, Outcome::Ok)] {
        let result =
            run_query("select price / small from t", &format!("'spark.sql.ansi.enabled' = {is_ansi}"));
        assert_eq!(result.outcome, expected);
    }
}
