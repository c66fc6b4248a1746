//! File tables as SQL sees them: every column, in Spark's types.

use std::fs;
use std::sync::Arc;

use parquet::data_type::Int32Type;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use spillbench::internals::{FileRowReader, RowBatch, UnsafeRow, format_value};
use spillbench::results::RunResult;
use spillbench::scenario::{Document, Override, Table};
use spillbench::{Engine, Result, RunOptions};

use super::load_scenario;
use crate::support::{Sandbox, assert_contains};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/files");

fn load_table(path: &str) -> Result<Arc<Table>> {
    let document = Document::parse_sql("select * from t", "query")?;
    Ok(Arc::clone(&document.scenario(&[Override::from_table_path("t", path)])?.tables["t"]))
}

/// Returns the column's type, then `: ` and its `|`-separated values.
fn try_read_column(table: &Table, name: &str) -> Result<String> {
    let (files, schema) = (&table.files.as_ref().unwrap().files, table.schema());
    let index = schema.iter().position(|field| field.name == name).unwrap_or_else(|| panic!("{schema:?}"));
    let (data_type, splits) = (&schema[index].data_type, files.list_all_splits());
    let mut reader = FileRowReader::new(files, &splits, &[index]);
    let mut batch = RowBatch::default();
    loop {
        let row_count = batch.len();
        reader.fill_batch(&mut batch)?;
        if batch.len() == row_count {
            break;
        }
    }
    let values = batch.iter().map(|row| format_value(UnsafeRow(row).get_value(0, data_type), data_type));
    Ok(format!("{data_type}: {}", Vec::from_iter(values).join("|")))
}

#[track_caller]
fn read_column(sandbox: &Sandbox, path: &str, name: &str) -> String {
    try_read_column(&load_table(sandbox.resolve_path(path).to_str().unwrap()).unwrap(), name).unwrap()
}

fn run_query(sandbox: &Sandbox, path: &str, query: &str) -> Result<RunResult> {
    let extra_toml =
        format!("spark.sql.files.maxPartitionBytes = '1m'\nsteps = [{{ op = 'sql', query = \"{query}\" }}]");
    Engine::Native
        .run(&load_scenario(sandbox, &format!("path = '{path}'"), &extra_toml)?, &RunOptions::default())
}

/// The values, definition levels and repetition levels of one `int32` leaf.
type Leaf<'a> = (&'a [i32], &'a [i16], &'a [i16]);

fn encode_parquet(fields: &str, leaves: &[Leaf<'_>]) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(&format!("message m {{ {fields} }}")).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut row_group = file.next_row_group().unwrap();
    for &(values, definition_levels, repetition_levels) in leaves {
        let mut column = row_group.next_column().unwrap().unwrap();
        let writer = column.typed::<Int32Type>();
        writer.write_batch(values, Some(definition_levels), Some(repetition_levels)).unwrap();
        column.close().unwrap();
    }
    row_group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn reads_parquet_types_as_spark_types() {
    for (file, column, expected) in [
        ("types", "flag", "boolean: true|null|false"),
        ("types", "small", "smallint: 7|null|-7"),
        ("types", "int", "int: 2147483647|null|-2147483648"),
        ("types", "unsigned", "bigint: 4294967295|null|0"),
        ("types", "hash", "decimal(20,0): 18446744073709551615|null|5"),
        ("types", "day", "date: 2024-01-02|null|1969-12-31"),
        ("types", "millis", "timestamp: 2024-01-02 03:04:05.678|null|1969-12-31 23:59:59"),
        ("types", "micros", "timestamp: 2024-01-02 03:04:05.678|null|1969-12-31 23:59:59"),
        ("types", "nanos", "bigint: 1704164645678000000|null|-1000000000"),
        ("types", "price", "decimal(9,2): 12.34|null|-0.05"),
        ("types", "wide", "decimal(38,10): 1234567890123.9000000000|null|-2.5000000000"),
        ("types", "float", "float: 1.5|null|-2.5"),
        ("types", "double", "double: 1.0E30|null|-2.75"),
        ("types", "a `b`.c", "string: café|null|"),
        ("types", "tags", "array<int>: [1]|null|[]"),
        ("types", "id", "binary: abcd|null|efgh"),
        ("legacy", "micros", "timestamp: 2024-01-02 03:04:05.678|null|1969-12-31 23:59:59"),
        ("legacy", "price", "decimal(9,2): 12.34|null|-0.05"),
        (
            "nested",
            "address",
            "struct<city:string,zip:smallint,geo:struct<lat:float>>: \
             {Rome, 100, {1.5}}|null|{null, -1, null}|{, null, {null}}",
        ),
        (
            "nested",
            "items",
            "array<struct<sku:int,labels:array<string>>>: [{1, [a, null]}, null, {null, []}]|null|[]|[{-2, null}]",
        ),
        ("nested", "matrix", "array<array<tinyint>>: [[1, 2], [], null, [null]]|[null]|null|[[]]"),
        (
            "nested",
            "prices",
            "map<string,decimal(25,2)>: {x -> 1.50, y -> null}|{}|null|{z -> -123456789012345678901.25}",
        ),
    ] {
        let table = load_table(&format!("{FIXTURES}/{file}.parquet")).unwrap();
        assert_eq!(try_read_column(&table, column).unwrap(), expected, "{file}: {column}");
    }
}

#[test]
fn reads_legacy_list_layouts() {
    let sandbox = Sandbox::new();
    let leaf: Leaf<'_> = (&[1, 2, 3], &[1, 1, 0, 1], &[0, 1, 0, 0]);
    let (list, struct_list) = ("array<int>: [1, 2]|[]|[3]", "array<struct<x:int>>: [{1}, {2}]|[]|[{3}]");
    for (fields, expected) in [
        ("repeated int32 c;", list),
        ("required group c (LIST) { repeated int32 element; }", list),
        ("required group c (LIST) { repeated group bag { required int32 x; } }", list),
        ("required group c (LIST) { repeated group array { required int32 x; } }", struct_list),
        ("required group c (LIST) { repeated group c_tuple { required int32 x; } }", struct_list),
        ("repeated group c { required int32 x; }", struct_list),
    ] {
        sandbox.write_file("t.parquet", encode_parquet(fields, &[leaf]));
        assert_eq!(read_column(&sandbox, "t.parquet", "c"), expected, "{fields}");
    }
    let fields =
        "required group c (MAP_KEY_VALUE) { repeated group map { required int32 k; required int32 v; } }";
    sandbox.write_file("t.parquet", encode_parquet(fields, &[leaf, leaf]));
    assert_eq!(read_column(&sandbox, "t.parquet", "c"), "map<int,int>: {1 -> 1, 2 -> 2}|{}|{3 -> 3}");
}

#[test]
fn reads_lists_across_chunks() {
    let sandbox = Sandbox::new();
    let values = Vec::from_iter(0..30_000);
    let repetition_levels = Vec::from_iter(values.iter().map(|value| i16::from(value % 3 > 0)));
    sandbox.write_file(
        "t.parquet",
        encode_parquet("repeated int32 c;", &[(&values, &[1; 30_000], &repetition_levels)]),
    );
    let expected_lists = Vec::from_iter(values.chunks(3).map(|list| format!("{list:?}")));
    assert!(read_column(&sandbox, "t.parquet", "c") == format!("array<int>: {}", expected_lists.join("|")));
}

#[test]
fn matches_fields_of_later_files_by_name() {
    let sandbox = Sandbox::new();
    let encode_row = |fields, values: &[i32]| {
        encode_parquet(fields, &Vec::from_iter(values.chunks(1).map(|value| (value, &[0][..], &[0][..]))))
    };
    let fields =
        "required group s { required int32 a; required int32 b; } required int32 n; required int32 d;";
    sandbox.write_file("t/0.parquet", encode_row(fields, &[1, 2, 3, 4]));
    let fields = "required int32 d (DATE); required group S { required int32 c; required int32 B (INT_8); }";
    sandbox.write_file("t/1.parquet", encode_row(fields, &[5, 6, 7]));
    assert_eq!(read_column(&sandbox, "t", "s"), "struct<a:int,b:int>: {1, 2}|{null, 7}");
    assert_eq!(read_column(&sandbox, "t", "n"), "int: 3|null");
    let message = run_query(&sandbox, "t", "select d from t").unwrap_err().to_string();
    assert_contains(&message, &["`d` contains date in", "1.parquet, but int"]);
}

#[test]
fn unsupported_type_is_an_error_only_when_read() {
    let (sandbox, path) = (Sandbox::new(), format!("{FIXTURES}/nested.parquet"));
    for query in ["select count(*) from t", "select matrix from (select * from t) u"] {
        run_query(&sandbox, &path, query).unwrap();
    }
    let message = run_query(&sandbox, &path, "select * from t").unwrap_err().to_string();
    assert_contains(&message, &["`half` contains 16-bit floats", "help: leave the column out"]);
}

#[test]
fn corrupt_nested_file_is_an_error_and_not_a_panic() {
    let sandbox = Sandbox::new();
    let mut bytes = fs::read(format!("{FIXTURES}/nested.parquet")).unwrap();
    let read_all_columns = || {
        let table = load_table(sandbox.resolve_path("t.parquet").to_str().unwrap())?;
        let mut fields = table.schema().into_iter().take(4);
        fields.try_for_each(|field| try_read_column(&table, &field.name).map(drop))
    };
    let mut error_count = 0;
    for offset in 0..bytes.len() {
        bytes[offset] ^= 1;
        sandbox.write_file("t.parquet", &bytes);
        error_count += usize::from(read_all_columns().is_err());
        bytes[offset] ^= 1;
    }
    assert!(error_count > bytes.len() / 4, "{error_count}");
}

#[test]
fn infers_csv_types_as_spark_does() {
    let sandbox = Sandbox::new();
    for (cells, expected) in [
        (["007", "-2147483648"], "int: 7|-2147483648"),
        (["", "2147483648"], "bigint: null|2147483648"),
        (["1", "123456789012345678901"], "decimal(21,0): 1|123456789012345678901"),
        (["1", "2.5"], "double: 1.0|2.5"),
        (["1e3", "NaN"], "double: 1000.0|NaN"),
        (["-Inf", " 5"], "double: -Infinity|5.0"),
        (["1", "NA"], "string: 1|NA"),
        (["nan", "inf"], "string: nan|inf"),
        (["TRUE", "false"], "boolean: true|false"),
        (["2024-02-29", "1969-12-31"], "date: 2024-02-29|1969-12-31"),
        (["2024-02-29", "2023-02-29"], "string: 2024-02-29|2023-02-29"),
        (
            ["2024-02-29", "2024-03-01T01:02:03.5+0100"],
            "timestamp: 2024-02-29 00:00:00|2024-03-01 00:02:03.5",
        ),
        (["2024-01", " 2024-01-02"], "timestamp: 2024-01-01 00:00:00|2024-01-02 00:00:00"),
        (["2024-01-02", "2024-01-02T"], "string: 2024-01-02|2024-01-02T"),
        (["\"1,234\"", "5"], "string: 1,234|5"),
        (["01/02/2024", "10:30:00"], "string: 01/02/2024|10:30:00"),
        (["", ""], "string: null|null"),
    ] {
        sandbox.write_file("t.csv", format!("id,c\n1,{}\n2,{}\n", cells[0], cells[1]));
        assert_eq!(read_column(&sandbox, "t.csv", "c"), expected);
    }
}

#[test]
fn finds_csv_header_without_a_key() {
    let sandbox = Sandbox::new();
    for title in
        ["", "Sales report\n", "Sales report;;\n;;\n", "sep=;\n", "Exported:;2024-01-02;\n", "By;Ann\n\n"]
    {
        sandbox.write_file("t.csv", format!("{title}city;2023;2024\nRome;1;2\nOslo;3;4\nBern;5;6\n"));
        assert_eq!(read_column(&sandbox, "t.csv", "2024"), "int: 2|4|6", "{title}");
    }
    sandbox.write_file("t.csv", "note\nplain\na;b\n");
    assert_eq!(read_column(&sandbox, "t.csv", "note"), "string: plain|a;b");
    sandbox.write_file("t.csv", ",a,A\n1,2,3\n");
    let values = ["_c0", "a1", "A2"].map(|name| read_column(&sandbox, "t.csv", name));
    assert_eq!(values, ["int: 1", "int: 2", "int: 3"]);
}

#[test]
fn infers_partition_types_as_spark_does() {
    for (values, expected) in [
        (["01", "2"], "int: 1|2"),
        (["1", "3000000000"], "bigint: 1|3000000000"),
        (["1", "2.5"], "double: 1.0|2.5"),
        (["2.5", "3000000000"], "string: 2.5|3000000000"),
        (["2024-01-02", "__HIVE_DEFAULT_PARTITION__"], "date: 2024-01-02|null"),
        (["2024-01-02", "2024-01-03 04%3A05%3A06"], "timestamp: 2024-01-02 00:00:00|2024-01-03 04:05:06"),
        (["2024-01", "2024-02"], "string: 2024-01|2024-02"),
        (["false", "true"], "string: false|true"),
    ] {
        let sandbox = Sandbox::new();
        for value in values {
            sandbox.write_file(&format!("t/p={value}/part.csv"), "id,p\n1,shadowed\n");
        }
        assert_eq!(read_column(&sandbox, "t", "p"), expected);
    }
}

#[test]
fn filter_on_partition_column_removes_scan_tasks() {
    let sandbox = Sandbox::new();
    for day in 1..=4 {
        sandbox.write_file(&format!("t/day={day}/part.csv"), "id\n1\n2\n");
    }
    for (condition, expected_task_count, expected_row_count) in [
        ("id = 1", 4, 4),
        ("day >= 3 and id = 1", 2, 2),
        ("day = 1 and id = 1 or day = 2", 2, 3),
        ("day = 1 or id = 1", 4, 5),
        ("day = 9", 0, 0),
    ] {
        let result = run_query(&sandbox, "t", &format!("select id from t where {condition}")).unwrap();
        let actual = (result.totals().tasks, result.steps[0].answer.unwrap().rows);
        assert_eq!(actual, (expected_task_count, expected_row_count), "{condition}");
    }
}

#[test]
fn reads_rows_of_more_than_64_columns() {
    let sandbox = Sandbox::new();
    let join_cells = |format_cell: &dyn Fn(u32) -> String| Vec::from_iter((0..70).map(format_cell)).join(",");
    let row = join_cells(&|index| if index == 66 { String::new() } else { format!("v{index}") });
    sandbox.write_file("t.csv", format!("{}\n{row}\n", join_cells(&|index| format!("c{index}"))));
    let query = "select * from (select * from t distribute by c0) u where c66 is null and c69 = 'v69'";
    assert_eq!(run_query(&sandbox, "t.csv", query).unwrap().steps[0].answer.unwrap().rows, 1);
}

#[test]
fn keyed_steps_and_sql_read_the_same_files_in_their_own_forms() {
    let sandbox = Sandbox::new();
    sandbox.write_file("t.csv", "user,amount\n1,2.5\n1,4\n2,1\n");
    let run_steps = |steps: &str| {
        let scenario = load_scenario(
            &sandbox,
            "path = 't.csv', key = 'user', value = 'amount'",
            &format!("steps = [{steps}]"),
        );
        let result = Engine::Native.run(&scenario.unwrap(), &RunOptions::default()).unwrap();
        Vec::from_iter(result.steps.iter().map(|step| step.answer.unwrap()))
    };
    let steps =
        ["{ op = 'aggregate', table = 't' }", "{ op = 'sql', query = 'select * from t where amount > 2' }"];
    let answers = run_steps(&steps.join(","));
    assert_eq!(answers, steps.map(run_steps).concat());
    assert_eq!([answers[0].rows, answers[1].rows], [2, 2]);
}
