//! Generated tables that declare their columns.

use std::collections::BTreeSet;

use spillbench::internals::{GIB, RowBatch, RowGenerator, UnsafeRow, format_value};
use spillbench::scenario::{Document, Override, Table};
use spillbench::{Engine, Result, RunOptions, Scenario};

use crate::support::{Sandbox, assert_contains};

fn parse_table(options: &str) -> Result<Table> {
    Ok(Table::clone(&Scenario::parse(&format!("[tables.t]\n{options}"))?.tables["t"]))
}

/// The values of the columns at `indices`, with one list per row.
fn generate_rows(table: &Table, indices: &[usize]) -> Vec<Vec<String>> {
    let (generator, schema) = (RowGenerator::new(table, indices), table.schema());
    let (mut row_ids, mut rows) = (0..table.rows, Vec::new());
    while !row_ids.is_empty() {
        let mut batch = RowBatch::default();
        generator.fill_batch(&mut row_ids, &mut batch);
        rows.extend(batch.iter().map(|row| {
            let data_types = indices.iter().map(|&index| &schema[index].data_type).enumerate();
            let values = data_types.map(|(field_index, data_type)| {
                format_value(UnsafeRow(row).get_value(field_index, data_type), data_type)
            });
            values.collect()
        }));
    }
    rows
}

fn generate_column(row_count: u64, options: &str) -> Vec<String> {
    let table = parse_table(&format!("rows = {row_count}\npartitions = 1\ncolumns.c = {{ {options} }}"));
    generate_rows(&table.unwrap(), &[0]).concat()
}

#[test]
fn converts_ordinals_to_each_type() {
    for (options, expected) in [
        ("type = 'long'", ["0", "1"]),
        ("type = 'INT'", ["0", "1"]),
        ("type = 'boolean'", ["false", "true"]),
        ("type = 'double'", ["0.0", "0.01"]),
        ("type = 'decimal'", ["0.00", "0.01"]),
        ("type = 'decimal(30, 4)'", ["0.0000", "0.0001"]),
        ("type = 'date'", ["2020-01-01", "2020-01-02"]),
        ("type = 'timestamp'", ["2020-01-01 00:00:00", "2020-01-01 00:00:01"]),
        ("type = 'string', bytes = 5, random_bytes = 0", ["0-...", "1-..."]),
    ] {
        assert_eq!(generate_column(2, &format!("{options}, unique = true")), expected);
    }
}

#[test]
fn follows_declared_distribution() {
    let values = generate_column(20_000, "type = 'int', distinct = 50, hot_share = 0.3, null_share = 0.2");
    let count_value = |expected: &str| values.iter().filter(|value| *value == expected).count();
    assert!((3800..4200).contains(&count_value("null")) && (4800..5250).contains(&count_value("0")));
    assert_eq!(BTreeSet::from_iter(&values).len(), 51);

    let strings = generate_column(20_000, "type = 'string', distinct = 300, bytes = 40, min_bytes = 4");
    let lengths = BTreeSet::from_iter(strings.iter().map(String::len));
    assert_eq!(
        (BTreeSet::from_iter(&strings).len(), lengths.first(), lengths.last()),
        (300, Some(&4), Some(&40))
    );

    let arrays = generate_column(
        200,
        "type = 'array<boolean>', distinct = 1, items = 2, min_items = 0, null_share = 0.2",
    );
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(arrays)), ["[]", "[false, false]", "[false]", "null"]);
}

#[test]
fn column_values_do_not_depend_on_other_columns() {
    let table = parse_table(
        "rows = 3000
        partitions = 1
        columns.b = { type = 'string', null_share = 0.5 }
        columns.a = { type = 'array<string>', min_items = 0 }
        columns.c = { type = 'string', null_share = 0.5 }",
    )
    .unwrap();
    assert_eq!(Vec::from_iter(table.schema().into_iter().map(|field| field.name)), ["b", "a", "c"]);
    let columns = [0, 1, 2].map(|index| generate_rows(&table, &[index]).concat());
    assert!(columns[0] != columns[2]);
    for (row_index, row) in generate_rows(&table, &[2, 1]).iter().enumerate() {
        assert_eq!(*row, [2, 1].map(|index| columns[index][row_index].clone()));
    }
}

#[test]
fn rejects_contradictory_options() {
    for (options, expected) in [
        ("columns.c = { distinct = 5 }", "missing option `type`"),
        ("columns.c = 'long'", "columns.NAME = { type = \"long\" }"),
        ("columns.c = {}", "needs a name and a type"),
        ("columns.c = { type = 'strng' }", "did you mean `string`?"),
        ("columns.c = { type = 'array<array<int>>' }", "`type` cannot be"),
        ("columns.c = { type = 'long', distnct = 5 }", "did you mean `distinct`?"),
        ("columns.c = { type = 'long', bytes = 5 }", "`bytes` is for strings, but the type is bigint"),
        ("columns.c = { type = 'string', items = 5 }", "`items` is for arrays"),
        ("columns.c = { type = 'long', unique = true, distinct = 5 }", "`distinct` contradicts `unique"),
        ("columns.c = { type = 'long', unique = true, zipf = 1 }", "`zipf` contradicts `unique"),
        ("columns.c = { type = 'array', unique = true }", "does not apply to an array"),
        ("columns.c = { type = 'decimal(2,1)', unique = true }", "1,000 rows cannot be unique"),
        ("columns.c = { type = 'decimal(2,1)', distinct = 101 }", "from 1 to 100"),
        ("columns.c = { type = 'string', bytes = 2, distinct = 257 }", "from 1 to 256"),
        ("columns.c = { type = 'long', distinct = 0 }", "from 1 to"),
        ("columns.c = { type = 'long', hot_share = 30 }", "30% is written 0.3"),
        ("columns.c = { type = 'string', min_bytes = 17 }", "at most `bytes`, which is 16"),
        ("columns.c = { type = 'array', min_items = 5 }", "at most `items`, which is 4"),
        ("columns.c = { type = 'array', items = 100_001 }", "at most 100,000"),
        ("columns.c = { type = 'array<string>', items = 1000, bytes = 100_000 }", "at most 64"),
        ("columns = { c.type = 'long', C.type = 'int' }", "two columns `C`"),
        ("columns.c.type = 'long'\nkeys = 5", "`keys` is for the default key and payload"),
        ("columns.c.type = 'long'\npath = 't.csv'", "`columns` is for a generated table"),
    ] {
        let error = parse_table(&format!("rows = 1000\npartitions = 1\n{options}")).unwrap_err();
        assert_contains(&error.to_string(), &[expected, "--> scenario:"]);
    }
}

#[test]
fn size_in_bytes_uses_declared_widths() {
    let columns = "columns = { a.type = 'long', b = { type = 'string', bytes = 160, min_bytes = 80 } }";
    let table = parse_table(&format!("bytes = '500g'\n{columns}")).unwrap();
    assert_eq!(
        (table.rows, table.partitions, table.columns[0].distinct),
        (500 * GIB / 128, 4000, table.rows)
    );
}

#[test]
fn overrides_and_axes_set_column_options() {
    let text = "tables.t = { rows = 1000, partitions = 2, columns.c.type = 'long' }
        steps = [{ op = 'sql', query = 'select distinct c from t' }]
        sweep = { 'tables.t.columns.c.distinct' = [3, 7] }";
    let document = Document::parse(text, "job").unwrap();
    let grid = document.check_all(&[], &|_| Vec::new()).unwrap();
    let count_rows = |scenario| {
        Engine::Native.run(&scenario, &RunOptions::default()).unwrap().steps[0].answer.unwrap().rows
    };
    assert_eq!([0, 1].map(|point| count_rows(grid.scenario(point))), [3, 7]);
    assert_eq!(grid.label(1), "tables.t.columns.c.distinct=7");
    assert_eq!(
        count_rows(document.scenario(&[Override::new("tables.t.columns.c.hot_share", "1")]).unwrap()),
        1
    );
}

#[test]
fn keyed_steps_read_declared_columns_by_name() {
    let sandbox = Sandbox::with_job(
        "steps = [{ op = 'aggregate', table = 't', column = 'amount' }]
        [tables.t]
        rows = 1000
        partitions = 2
        columns = { amount.type = 'decimal', key = { type = 'date', distinct = 5 } }",
    );
    for op in ["aggregate", "collect_list"] {
        let result = sandbox.run_expecting_success(&format!("run job.toml --json --set steps.0.op={op}"));
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&result).unwrap()["steps"][0]["answer"]["rows"],
            5
        );
    }
    assert_contains(
        &sandbox.run_expecting_rejection("run job.toml --set steps.0.column=value"),
        &["no column `value`"],
    );
}
