//! Compares the native engine's output with a reference implementation, in pools small enough that every
//! operator spills, evicts and merges.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::with_fields;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use spillbench::RunOptions;
use spillbench::internals::{RowGenerator, SEED, UnsafeRow, native, xxhash64_bytes, xxhash64_long};
use spillbench::results::{Answer, Consumer, Outcome, RunResult, SpillCause};
use spillbench::scenario::{KeyType, Scenario};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cell {
    Null,
    Long(i64),
    Text(Vec<u8>),
}

type Rows = Vec<Vec<Cell>>;

fn hash_cells(cells: &[Cell]) -> u64 {
    let hash = cells.iter().fold(SEED.into(), |hash, cell| match cell {
        Cell::Null => hash,
        Cell::Long(value) => xxhash64_long(*value, hash),
        Cell::Text(text) => xxhash64_bytes(text, hash),
    });
    hash & 0xffff_ffff
}

fn compute_checksum(rows: &Rows) -> Answer {
    Answer { rows: rows.len() as u64, digest: rows.iter().map(|row| hash_cells(row)).sum() }
}

fn generate_rows(scenario: &Scenario, name: &str) -> Rows {
    let table = &scenario.tables[name];
    let generator = RowGenerator::new(table, &[0, 1, 2]);
    let create_row = |id| {
        let mut bytes = Vec::new();
        generator.write_row(id, &mut bytes);
        let row = UnsafeRow(&bytes);
        let key = match table.key_type {
            _ if row.is_null(0) => Cell::Null,
            KeyType::Long => Cell::Long(row.get_long(0)),
            KeyType::String => Cell::Text(row.get_bytes(0).to_vec()),
        };
        vec![key, Cell::Long(row.get_long(1)), Cell::Text(row.get_bytes(2).to_vec())]
    };
    (0..table.rows).map(create_row).collect()
}

fn group_by_key(rows: &Rows) -> BTreeMap<Cell, Rows> {
    let mut groups = BTreeMap::<_, Rows>::new();
    rows.iter().for_each(|row| groups.entry(row[0].clone()).or_default().push(row.clone()));
    groups
}

fn aggregate_rows(rows: &Rows) -> Rows {
    let get_value = |row: &Vec<Cell>| if let Cell::Long(value) = row[1] { value } else { unreachable!() };
    let aggregate_group = |(key, rows): (Cell, Rows)| {
        vec![key, Cell::Long(rows.iter().map(get_value).sum()), Cell::Long(rows.len() as i64)]
    };
    group_by_key(rows).into_iter().map(aggregate_group).collect()
}

fn collect_groups(rows: &Rows, column_index: usize, is_distinct: bool) -> Rows {
    let collect_group = |(key, rows): (Cell, Rows)| {
        let mut items: Vec<_> = rows.iter().map(|row| &row[column_index..=column_index]).collect();
        if is_distinct {
            items = BTreeSet::from_iter(items).into_iter().collect();
        }
        vec![
            key,
            Cell::Long(items.len() as i64),
            Cell::Long(items.iter().map(|item| hash_cells(item)).sum::<u64>() as i64),
        ]
    };
    group_by_key(rows).into_iter().map(collect_group).collect()
}

fn join_rows(left: &Rows, right: &Rows, is_left_join: bool) -> Rows {
    let (right, mut joined_rows) = (group_by_key(right), Rows::new());
    for row in left {
        match right.get(&row[0]).filter(|_| row[0] != Cell::Null) {
            Some(matches) => {
                joined_rows.extend(matches.iter().map(|right_row| [&row[..], &right_row[1..]].concat()))
            }
            None if is_left_join => joined_rows.push(row.clone()),
            None => {}
        }
    }
    joined_rows
}

fn sort_by_value_descending(rows: &mut Rows) {
    rows.sort_by(|left, right| right[1].cmp(&left[1]).then(left.cmp(right)));
}

fn assign_row_numbers(rows: &Rows) -> Rows {
    let number_rows = |mut rows: Rows| {
        sort_by_value_descending(&mut rows);
        rows.into_iter().zip(1..).map(|(row, number)| [row, vec![Cell::Long(number)]].concat())
    };
    group_by_key(rows).into_values().flat_map(number_rows).collect()
}

/// A step over the tables `events` and `users`, and its reference implementation.
type Query = (&'static str, fn(&Rows, &Rows) -> Rows);

const QUERIES: [Query; 16] = [
    ("op = 'sort'", |events, _| events.clone()),
    ("op = 'sort', order = 'global'", |events, _| events.clone()),
    ("op = 'repartition', round_robin = true, partitions = 201", |events, _| events.clone()),
    ("op = 'aggregate'", |events, _| aggregate_rows(events)),
    ("op = 'aggregate', salts = 5", |events, _| aggregate_rows(events)),
    ("op = 'collect_list'", |events, _| collect_groups(events, 2, false)),
    ("op = 'collect_list', column = 'value'", |events, _| collect_groups(events, 1, false)),
    ("op = 'collect_set', column = 'value'", |events, _| collect_groups(events, 1, true)),
    ("op = 'collect_set'", |events, _| collect_groups(events, 2, true)),
    ("op = 'distinct'", |events, _| BTreeSet::from_iter(events.clone()).into_iter().collect()),
    ("op = 'row_number'", |events, _| assign_row_numbers(events)),
    ("op = 'top_n', limit = 700", |events, _| {
        let mut rows = events.clone();
        sort_by_value_descending(&mut rows);
        rows.into_iter().take(700).collect()
    }),
    ("op = 'join', with = 'users', strategy = 'sort_merge', how = 'left'", |events, users| {
        join_rows(events, users, true)
    }),
    ("op = 'join', with = 'users', strategy = 'sort_merge', salts = 3", |events, users| {
        join_rows(events, users, false)
    }),
    ("op = 'join', with = 'users', strategy = 'shuffled_hash'", |events, users| {
        join_rows(events, users, false)
    }),
    ("op = 'join', with = 'users', strategy = 'broadcast', how = 'left'", |events, users| {
        join_rows(events, users, true)
    }),
];

/// A 3 MiB pool with 64 KiB pages, on a heap too large for these tests to exhaust.
const SMALL_POOL: &str = r#"
"spark.executor.memory" = "16g"
"spark.testing.memory" = 5242880
"spark.testing.reservedMemory" = 0
"spark.buffer.pageSize" = "64k"
"#;

fn run_native(scenario: &Scenario, thread_count: usize) -> RunResult {
    native::run(scenario, &RunOptions { threads: Some(thread_count), ..RunOptions::default() }).unwrap()
}

fn clear_times(mut result: RunResult) -> RunResult {
    (result.application_ms, result.job_ms) = (0, 0);
    result.cluster.iter_mut().for_each(|cluster| cluster.executor_ms = 0);
    for step in &mut result.steps {
        step.wall_ms = 0;
        for stage in &mut step.stages {
            stage.wall_ms = 0;
            stage.tasks.iter_mut().for_each(|task| task.run_ms = 0);
        }
    }
    let histograms = &mut result.histograms;
    (histograms.task_time_us, histograms.spill_latency_us, histograms.merge_time_us) = Default::default();
    result
}

fn list_spill_causes(result: &RunResult) -> BTreeSet<(Consumer, SpillCause)> {
    result.tasks().flat_map(|task| &task.spills).map(|spill| (spill.consumer, spill.cause)).collect()
}

prop_compose! {
    fn generate_scenario(step: &'static str)(
        version in select(&["3.5", "4.3"][..]),
        core_count in 1..=3,
        partition_count in select(&[1, 3, 201][..]),
        is_adaptive in any::<bool>(),
        codec in select(&["lz4", "snappy", "zstd"][..]),
        rows in select(&[0, 1, 300, 40_000, 60_000][..]),
        input_partition_count in 1..=3,
        key_count in select(&[50, 2_000, 1_000_000][..]),
        key_type in select(&["long", "string"][..]),
        hot_fraction in select(&[0.0, 0.1][..]),
        null_fraction in select(&[0.0, 0.02][..]),
        level in select(&["", "MEMORY_ONLY", "MEMORY_ONLY_SER", "MEMORY_AND_DISK", "DISK_ONLY"][..]),
    ) -> String {
        let cache_step = if level.is_empty() { String::new() } else { format!("{{ op = 'cache', table = 'events', level = '{level}' }},") };
        format!(
            "spark_version = '{version}'
            steps = [{cache_step} {{ table = 'events', {step} }}]
            [spark]
            {SMALL_POOL}
            'spark.memory.storageFraction' = 0.1
            'spark.executor.cores' = {core_count}
            'spark.sql.shuffle.partitions' = {partition_count}
            'spark.sql.adaptive.enabled' = {is_adaptive}
            'spark.io.compression.codec' = '{codec}'
            'spark.sql.windowExec.buffer.in.memory.threshold' = 500
            [tables.events]
            rows = {rows}
            partitions = {input_partition_count}
            keys = {key_count}
            key_type = '{key_type}'
            hot_share = {hot_fraction}
            null_share = {null_fraction}
            payload_bytes = 40
            min_payload_bytes = 0
            [tables.users]
            rows = 150
            partitions = 2
            keys = 100
            key_type = '{key_type}'
            null_share = {null_fraction}
            seed = 1"
        )
    }
}

#[test]
fn queries_match_reference_rows_on_any_thread_count() {
    for (seed, (step, reference_query)) in (0..).zip(QUERIES) {
        let config = Config {
            cases: 5,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            max_shrink_iters: 20,
            ..Config::default()
        };
        proptest!(config, |(text in generate_scenario(step))| {
            let scenario = Scenario::parse(&text).unwrap();
            let result = run_native(&scenario, 1);
            prop_assert_eq!(&result.failure, &None);
            let last_step = result.steps.last().unwrap();
            prop_assert_eq!(last_step.answer, Some(compute_checksum(&reference_query(&generate_rows(&scenario, "events"), &generate_rows(&scenario, "users")))));
            prop_assert_eq!(last_step.descents.unwrap_or(0), 0);
            if scenario.settings.executor_cores > 1 {
                prop_assert!(clear_times(run_native(&scenario, 3)) == clear_times(result));
            }
        });
    }
}

fn run_in_small_pool(steps: &str, spark_settings: &str, tables: &str) -> (Scenario, RunResult) {
    let text = format!(
        "steps = [{steps}]\n[spark]{SMALL_POOL}'spark.sql.adaptive.enabled' = false\n{spark_settings}\n[tables]\n{tables}"
    );
    let scenario = Scenario::parse(&text).unwrap();
    let result = run_native(&scenario, 2);
    assert_eq!(result.outcome, Outcome::Ok, "{:?}", result.failure);
    (scenario, result)
}

#[test]
fn string_key_aggregate_and_downstream_sort_both_spill() {
    let (scenario, result) = run_in_small_pool(
        "{ name = 'totals', op = 'aggregate', table = 'events' }, { op = 'sort', order = 'global', table = 'totals' }",
        "'spark.sql.shuffle.partitions' = 2",
        "events = { rows = 300_000, partitions = 2, keys = 400_000, key_type = 'string', null_share = 0.01 }",
    );
    assert_eq!(
        result.steps[0].answer,
        Some(compute_checksum(&aggregate_rows(&generate_rows(&scenario, "events"))))
    );
    assert_eq!(result.steps[0].descents, Some(0));
    let spilling_consumers: BTreeSet<_> =
        list_spill_causes(&result).into_iter().map(|(consumer, _)| consumer).collect();
    assert_eq!(spilling_consumers, [Consumer::Sorter, Consumer::AggregateMap].into());
}

#[test]
fn map_spill_during_iteration_is_excluded_from_spill_metrics() {
    let (scenario, result) = run_in_small_pool(
        "{ name = 'totals', op = 'count', table = 'events' }, { op = 'row_number', column = 'count', table = 'totals' }",
        "'spark.shuffle.sort.initialBufferSize' = 2500\n'spark.memory.fraction' = 0.56",
        "events = { rows = 32_000, partitions = 1, keys = 1_000_000_000 }",
    );
    let count_group = |(key, rows): (Cell, Rows)| vec![key, Cell::Long(rows.len() as i64)];
    let counts = group_by_key(&generate_rows(&scenario, "events")).into_iter().map(count_group).collect();
    assert_eq!(result.steps[0].answer, Some(compute_checksum(&assign_row_numbers(&counts))));
    assert_eq!(list_spill_causes(&result), [(Consumer::AggregateMap, SpillCause::Evicted)].into());
    assert!(result.tasks().all(|task| task.memory_bytes_spilled + task.disk_bytes_spilled == 0));
}

#[test]
fn join_rereads_spilled_match_buffer() {
    let (scenario, result) = run_in_small_pool(
        "{ op = 'join', table = 'users', with = 'events', strategy = 'sort_merge' }",
        "'spark.sql.shuffle.partitions' = 1\n'spark.sql.sortMergeJoinExec.buffer.in.memory.threshold' = 100",
        "events = { rows = 80_000, partitions = 2, hot_share = 0.6 }\nusers = { rows = 30, partitions = 2, keys = 10 }",
    );
    let expected = join_rows(&generate_rows(&scenario, "users"), &generate_rows(&scenario, "events"), false);
    assert_eq!(result.steps[0].answer, Some(compute_checksum(&expected)));
    assert!(list_spill_causes(&result).iter().any(|&(consumer, _)| consumer == Consumer::RowBuffer));
}

#[test]
fn early_terminating_join_unpins_cached_blocks() {
    let (_, result) = run_in_small_pool(
        "{ op = 'cache', table = 'users', level = 'MEMORY_ONLY' },
         { op = 'join', table = 'users', with = 'nobody', strategy = 'sort_merge' },
         { op = 'sort', table = 'events' }",
        "'spark.sql.shuffle.partitions' = 1\n'spark.memory.storageFraction' = 0.0",
        "users = { rows = 20_000, partitions = 1, unique_keys = true }
         nobody = { rows = 1, partitions = 1, unique_keys = true }
         events = { rows = 100_000, partitions = 2 }",
    );
    let block_counts: Vec<_> = result.steps.iter().map(|step| step.storage.cached_blocks).collect();
    assert_eq!(block_counts, [1, 1, 0]);
}

#[test]
fn shared_shuffles_do_not_change_metrics() {
    let directory = tempfile::tempdir().unwrap();
    let shared_options = RunOptions {
        spill_dir: Some(directory.path().into()),
        shared_shuffles: Some(Default::default()),
        ..RunOptions::default()
    };
    let count_shuffle_files = || {
        let files = crate::support::list_files(directory.path());
        files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "data")).count()
    };
    // A setting, a table option, and the cumulative count of shared map output files.
    for (setting, option, expected_file_count) in [
        ("'spark.memory.fraction' = 0.6", "seed = 0", 3),
        ("'spark.memory.fraction' = 0.4", "seed = 0", 3),
        ("'spark.memory.fraction' = 0.4", "seed = 1", 6),
        ("'spark.io.compression.codec' = 'snappy'", "seed = 1", 9),
        ("'spark.shuffle.sort.bypassMergeThreshold' = 1", "seed = 1", 9),
    ] {
        let scenario = Scenario::parse(&format!(
            "steps = [{{ op = 'sort', table = 'events' }}]
            tables.events = {{ rows = 90_000, partitions = 3, {option} }}
            [spark]{SMALL_POOL}{setting}
            'spark.executor.cores' = 2
            'spark.sql.shuffle.partitions' = 2"
        ))
        .unwrap();
        let (shared_result, isolated_result) =
            (native::run(&scenario, &shared_options).unwrap(), run_native(&scenario, 2));
        assert!(isolated_result.totals().disk_bytes_spilled > 0);
        let shared_result = with_fields!(shared_result, notes = isolated_result.notes.clone());
        assert!(clear_times(shared_result) == clear_times(isolated_result), "{setting}, {option}");
        assert_eq!(count_shuffle_files(), expected_file_count, "{setting}, {option}");
    }
    drop(shared_options);
    assert_eq!(count_shuffle_files(), 0);
}
