//! Compares the native engine's joins and windows with nested loops over the same rows.

use std::cmp::{Ordering, Reverse};

use spillbench::internals::{FieldValue, RowGenerator, SEED, UnsafeRow, xxhash64_long};
use spillbench::results::{Answer, RunResult};
use spillbench::scenario::Scenario;
use spillbench::{Engine, RunOptions};

use crate::support::Sandbox;

/// The thresholds put the groups of one query on the heap, in a sorter and in spill files.
const SETTINGS: &str = r#"
    [spark]
    "spark.sql.adaptive.enabled" = false
    "spark.sql.autoBroadcastJoinThreshold" = -1
    "spark.sql.shuffle.partitions" = 2
    "spark.sql.sortMergeJoinExec.buffer.in.memory.threshold" = 10
    "spark.sql.sortMergeJoinExec.buffer.spill.threshold" = 40
    "spark.sql.cartesianProductExec.buffer.in.memory.threshold" = 10
    "spark.sql.cartesianProductExec.buffer.spill.threshold" = 120
    "spark.sql.windowExec.buffer.in.memory.threshold" = 10
    "spark.sql.windowExec.buffer.spill.threshold" = 40
"#;
const COLUMNS: &str = r#"
    partitions = 2
    columns.id = { type = "long", unique = true }
    columns.k = { type = "int", distinct = 200, zipf = 1.0, null_share = 0.1 }
    columns.v = { type = "int", distinct = 12, null_share = 0.1 }
    columns.d = { type = "double", distinct = 9, null_share = 0.1 }
    columns.s = { type = "string", distinct = 5, bytes = 20, min_bytes = 4 }
"#;

type Cell = Option<i64>;

#[derive(Clone, Debug)]
struct Row {
    id: i64,
    k: Cell,
    v: Cell,
    /// The bits of the double.
    d: Cell,
    s: Vec<u8>,
}

fn load_scenario(query: &str) -> Scenario {
    let tables = format!("[tables.a]\nrows = 500\n{COLUMNS}\n[tables.b]\nrows = 400\n{COLUMNS}");
    let sandbox =
        Sandbox::with_job(&format!("steps = [{{ op = 'sql', query = '{query}' }}]\n{SETTINGS}\n{tables}"));
    Scenario::load(&sandbox.resolve_path("job.toml")).unwrap()
}

fn generate_rows(name: &str) -> Vec<Row> {
    let scenario = load_scenario("select * from a union all select * from b");
    let table = &scenario.tables[name];
    let (schema, generator) = (table.schema(), RowGenerator::new(table, &[0, 1, 2, 3, 4]));
    let create_row = |row_id| {
        let mut bytes = Vec::new();
        generator.write_row(row_id, &mut bytes);
        let row = UnsafeRow(&bytes);
        let [id, k, v, d] = [0, 1, 2, 3].map(|index| match row.get_value(index, &schema[index].data_type) {
            FieldValue::Null => None,
            _ => Some(row.get_long(index)),
        });
        Row { id: id.unwrap(), k, v, d, s: row.get_bytes(4).to_vec() }
    };
    (0..table.rows).map(create_row).collect()
}

/// Asserts that `query` returns `expected_rows` in any order.
fn assert_query_returns(query: &str, expected_rows: &[[Cell; 2]]) -> RunResult {
    let hash_row = |row: &[Cell; 2]| {
        row.iter().flatten().fold(SEED.into(), |hash, &value| xxhash64_long(value, hash)) & 0xffff_ffff
    };
    let expected =
        Answer { rows: expected_rows.len() as u64, digest: expected_rows.iter().map(hash_row).sum() };
    let result = Engine::Native.run(&load_scenario(query), &RunOptions::default()).unwrap();
    assert_eq!(result.steps[0].answer, Some(expected), "{query}");
    result
}

fn compare_cells(left: Cell, right: Cell) -> Option<Ordering> {
    Some(left?.cmp(&right?))
}

fn are_equal(left: Cell, right: Cell) -> bool {
    left.is_some() && left == right
}

type Condition = (&'static str, fn(&Row, &Row) -> bool);

/// Runs a join of each of `join_types` with `hint`, and asserts that it uses `operator_name`.
fn assert_joins_match(hint: &str, operator_name: &str, join_types: &[&str], conditions: &[Condition]) {
    let (left_rows, right_rows) = (generate_rows("a"), generate_rows("b"));
    for &(condition, is_match) in conditions {
        let pairs = left_rows.iter().flat_map(|left| right_rows.iter().map(move |right| (left, right)));
        let matches = Vec::from_iter(
            pairs
                .filter(|(left, right)| is_match(left, right))
                .map(|(left, right)| [Some(left.id), Some(right.id)]),
        );
        let mut match_flags = [vec![false; left_rows.len()], vec![false; right_rows.len()]];
        for (side, flags) in match_flags.iter_mut().enumerate() {
            matches.iter().for_each(|pair| flags[pair[side].unwrap() as usize] = true);
        }
        let list_rows = |side: usize, has_match: bool| {
            let ids = (0..).zip(&match_flags[side]).filter(|&(_, &flag)| flag == has_match);
            Vec::from_iter(ids.map(|(id, _)| if side == 0 { [Some(id), None] } else { [None, Some(id)] }))
        };
        for &join_type in join_types {
            let (right_column, expected) = match join_type {
                "inner" => ("b.id", matches.clone()),
                "left" => ("b.id", [matches.clone(), list_rows(0, false)].concat()),
                "right" => ("b.id", [matches.clone(), list_rows(1, false)].concat()),
                "full" => ("b.id", [matches.clone(), list_rows(0, false), list_rows(1, false)].concat()),
                _ => ("cast(null as bigint)", list_rows(0, join_type == "left semi")),
            };
            let query = format!(
                "select /*+ {hint} */ a.id, {right_column} as other from a {join_type} join b on {condition}"
            );
            let result = assert_query_returns(&query, &expected);
            assert!(result.steps[0].stages.last().unwrap().name.ends_with(operator_name), "{query}");
        }
    }
}

#[test]
fn equi_joins_match_nested_loops() {
    let conditions: [Condition; 4] = [
        ("a.k = b.k", |a, b| are_equal(a.k, b.k)),
        ("a.k = b.k and a.v = b.v and a.id > b.id", |a, b| {
            are_equal(a.k, b.k) && are_equal(a.v, b.v) && a.id > b.id
        }),
        ("a.s = b.s and a.d = b.d and b.k != a.k", |a, b| {
            a.s == b.s && are_equal(a.d, b.d) && compare_cells(a.k, b.k).is_some_and(Ordering::is_ne)
        }),
        ("a.k = b.k and a.v + b.v < 5", |a, b| {
            are_equal(a.k, b.k) && a.v.zip(b.v).is_some_and(|(a, b)| a + b < 5)
        }),
    ];
    let all_types = ["inner", "left", "left semi", "left anti", "right", "full"];
    assert_joins_match("merge(b)", "SortMergeJoin", &all_types, &conditions);
    assert_joins_match("shuffle_hash(b)", "ShuffledHashJoin", &all_types, &conditions);
    assert_joins_match(
        "shuffle_hash(a)",
        "ShuffledHashJoin",
        &["inner", "left", "right", "full"],
        &conditions,
    );
    assert_joins_match("broadcast(b)", "BroadcastHashJoin", &all_types[..4], &conditions);
    assert_joins_match("broadcast(a)", "BroadcastHashJoin", &["inner", "right"], &conditions);
}

#[test]
fn joins_without_keys_match_nested_loops() {
    let conditions: [Condition; 3] = [
        ("a.id between b.v and b.k", |a, b| {
            b.v.zip(b.k).is_some_and(|(min, max)| (min..=max).contains(&a.id))
        }),
        ("b.k < a.v and a.s > b.s", |a, b| compare_cells(b.k, a.v) == Some(Ordering::Less) && a.s > b.s),
        ("a.id + b.k = 77", |a, b| b.k == Some(77 - a.id)),
    ];
    let streamed_types = ["inner", "left", "left semi", "left anti"];
    assert_joins_match("broadcast(b)", "BroadcastNestedLoopJoin", &streamed_types, &conditions);
    assert_joins_match("broadcast(a)", "BroadcastNestedLoopJoin", &["right"], &conditions);
    assert_joins_match("shuffle_replicate_nl(b)", "CartesianProduct", &["inner"], &conditions[..2]);
}

/// Computes a window function from a partition in order, and the index of the current row.
type Reference = fn(&[Row], usize) -> Cell;

type KeyFunction = fn(&Row) -> Cell;

const PARTITIONINGS: [(&str, KeyFunction); 2] = [("partition by k", |row| row.k), ("", |_| None)];

/// Returns `(id, function)` for the rows of `a`, which are partitioned by `get_key` and ordered by `v desc, id`.
fn evaluate_window(get_key: KeyFunction, function: Reference) -> Vec<[Cell; 2]> {
    let mut rows = generate_rows("a");
    rows.sort_by_key(|row| (get_key(row), Reverse(row.v), row.id));
    let partitions = rows.chunk_by(|left, right| get_key(left) == get_key(right));
    partitions
        .flat_map(|rows| (0..rows.len()).map(move |index| [Some(rows[index].id), function(rows, index)]))
        .collect()
}

/// The ids of the rows at offsets `start..=end` from `index`.
fn iter_frame(rows: &[Row], index: usize, start: i64, end: i64) -> impl Iterator<Item = i64> {
    (0..)
        .zip(rows)
        .filter(move |(other, _)| (start..=end).contains(&(other - index as i64)))
        .map(|(_, row)| row.id)
}

/// The number of rows whose `v` compares to that of row `index` as `accepts` requires.
fn count_by_order(rows: &[Row], index: usize, accepts: fn(Ordering) -> bool) -> i64 {
    rows.iter().filter(|row| accepts(row.v.cmp(&rows[index].v))).count() as i64
}

fn compute_rank(rows: &[Row], index: usize) -> Cell {
    Some(1 + count_by_order(rows, index, Ordering::is_gt))
}

fn compute_dense_rank(rows: &[Row], index: usize) -> Cell {
    Some(rows[..=index].chunk_by(|left, right| left.v == right.v).count() as i64)
}

#[test]
fn window_functions_match_direct_evaluation() {
    let functions: [(&str, Reference); 16] = [
        ("row_number() over (# order by v desc, id)", |_, index| Some(index as i64 + 1)),
        ("rank() over (# order by v desc)", compute_rank),
        ("dense_rank() over (# order by v desc)", compute_dense_rank),
        ("cast(1e6 * percent_rank() over (# order by v desc) as bigint)", |rows, index| {
            Some(
                (1e6 * (count_by_order(rows, index, Ordering::is_gt) as f64 / (rows.len() - 1).max(1) as f64))
                    as i64,
            )
        }),
        ("cast(1e6 * cume_dist() over (# order by v desc) as bigint)", |rows, index| {
            Some((1e6 * (count_by_order(rows, index, Ordering::is_ge) as f64 / rows.len() as f64)) as i64)
        }),
        ("ntile(7) over (# order by v desc, id)", |rows, index| {
            let mut buckets = Vec::from_iter((0..rows.len() as i64).map(|index| index % 7 + 1));
            buckets.sort_unstable();
            Some(buckets[index])
        }),
        ("lag(v, 2, -1) over (# order by v desc, id)", |rows, index| {
            index.checked_sub(2).map_or(Some(-1), |index| rows[index].v)
        }),
        ("lead(id, 45) over (# order by v desc, id)", |rows, index| iter_frame(rows, index, 45, 45).next()),
        ("sum(v) over (#)", |rows, _| rows.iter().filter_map(|row| row.v).reduce(|sum, v| sum + v)),
        ("count(*) over (# order by v desc)", |rows, index| {
            Some(count_by_order(rows, index, Ordering::is_ge))
        }),
        ("count(*) over (# order by v desc range between current row and current row)", |rows, index| {
            Some(count_by_order(rows, index, Ordering::is_eq))
        }),
        (
            "count(*) over (# order by v desc range between current row and unbounded following)",
            |rows, index| Some(count_by_order(rows, index, Ordering::is_le)),
        ),
        ("sum(id) over (# order by v desc, id rows between 3 preceding and 2 following)", |rows, index| {
            Some(iter_frame(rows, index, -3, 2).sum())
        }),
        ("min(id) over (# order by v desc, id rows between 50 preceding and 2 preceding)", |rows, index| {
            iter_frame(rows, index, -50, -2).min()
        }),
        (
            "max(id) over (# order by v desc, id rows between 1 following and unbounded following)",
            |rows, index| iter_frame(rows, index, 1, i64::MAX).max(),
        ),
        ("size(collect_list(v) over (# order by v desc, id rows 9 preceding))", |rows, index| {
            Some(rows[index.saturating_sub(9)..=index].iter().filter(|row| row.v.is_some()).count() as i64)
        }),
    ];
    for (partitioning, get_key) in PARTITIONINGS {
        for (call, function) in functions {
            let query = format!("select id, {} as result from a", call.replace('#', partitioning));
            let result = assert_query_returns(&query, &evaluate_window(get_key, function));
            assert!(result.totals().disk_bytes_spilled > 0, "{query}");
        }
    }
}

/// A checksum omits `first`, so this counts the rows in which it equals an equivalent function.
#[test]
fn sliding_frame_merges_rows_in_order() {
    let window = "partition by k order by v desc, id";
    let scenario = load_scenario(&format!(
        "select id from (select id, lead(id, 2) over ({window}) as expected, \
         first(id) over ({window} rows between 2 following and 6 following) as actual from a) \
         where actual <=> expected"
    ));
    let result = Engine::Native.run(&scenario, &RunOptions::default()).unwrap();
    assert_eq!(result.steps[0].answer.unwrap().rows, scenario.tables["a"].rows);
}

#[test]
fn group_limit_keeps_rows_within_rank() {
    for (partitioning, get_key) in PARTITIONINGS {
        for (name, function) in [("rank", compute_rank as Reference), ("dense_rank", compute_dense_rank)] {
            let mut expected = evaluate_window(get_key, function);
            expected.retain(|[_, rank]| *rank <= Some(3));
            let ranks = format!("select id, {name}() over ({partitioning} order by v desc) as r from a");
            let result =
                assert_query_returns(&format!("select id, r from ({ranks}) where r <= 3"), &expected);
            assert!(result.steps[0].stages[0].name.contains("WindowGroupLimit"));
        }
    }
}
