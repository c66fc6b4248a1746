//! Tables that are read from Parquet and CSV files.

mod all_columns;
mod csv;
mod listing;
mod parquet;

use std::fs;

use spillbench::internals::{FieldValue, FileRowReader, RowBatch, UnsafeRow};
use spillbench::scenario::Scenario;

use crate::support::{Sandbox, assert_contains};

/// Writes and loads a scenario in `sandbox` whose table `t` has `options`.
fn load_scenario(sandbox: &Sandbox, options: &str, extra_toml: &str) -> spillbench::Result<Scenario> {
    sandbox.write_file("job.toml", format!("tables.t = {{ {options} }}\n{extra_toml}"));
    Scenario::load(&sandbox.resolve_path("job.toml"))
}

/// Returns the rows of each scan task of `t`, as `|`-separated values with `~` for null.
fn read_task_rows(scenario: &Scenario) -> spillbench::Result<Vec<Vec<String>>> {
    let table = &scenario.tables["t"];
    let (source, schema) = (table.files.as_ref().unwrap(), table.schema());
    let format_row = |row: &[u8]| {
        let values = schema.iter().enumerate().map(|(field_index, column)| {
            match UnsafeRow(row).get_value(field_index, &column.data_type) {
                FieldValue::Null => "~".to_owned(),
                FieldValue::Long(value) => value.to_string(),
                FieldValue::Bytes(text) => format!("'{}'", String::from_utf8_lossy(text)),
                value => panic!("a keyed table has only longs and strings, but {value:?} was read"),
            }
        });
        values.collect::<Vec<_>>().join("|")
    };
    let read_splits = |splits: &Vec<_>| {
        let (mut rows, mut batch) = (
            FileRowReader::new(&source.files, splits, &Vec::from_iter(0..schema.len())),
            RowBatch::default(),
        );
        loop {
            let previous_row_count = batch.len();
            rows.fill_batch(&mut batch)?;
            if batch.len() == previous_row_count {
                return Ok(batch.iter().map(format_row).collect());
            }
        }
    };
    source.tasks.iter().map(read_splits).collect()
}

#[track_caller]
fn read_table_rows(sandbox: &Sandbox, options: &str) -> Vec<String> {
    read_task_rows(&load_scenario(sandbox, options, "").unwrap()).unwrap().concat()
}

#[track_caller]
fn get_load_error(sandbox: &Sandbox, options: &str) -> String {
    load_scenario(sandbox, options, "").unwrap_err().to_string()
}

#[test]
fn directory_listing_matches_spark() {
    let sandbox = Sandbox::new();
    for (name, text) in [
        ("day=1/city=New%20York/part-0.csv", "key\n1\n"),
        ("day=1/city=New%20York/.part-0.csv.crc", "junk"),
        ("day=2/city=__HIVE_DEFAULT_PARTITION__/part-0.csv", "key\n2\n"),
        ("day=2/city=Rome/empty.csv", ""),
        ("_SUCCESS", "junk"),
        ("_temporary/0/part-1.csv", "key\n3\n"),
    ] {
        sandbox.write_file(&format!("data [1]/{name}"), text);
    }
    assert_eq!(read_table_rows(&sandbox, "path = 'data [1]'"), ["1|1|'New York'", "2|2|~"]);
    assert_eq!(
        read_table_rows(&sandbox, "path = 'data [1]', key = 'day', payload = 'key'"),
        ["1|'1'", "2|'2'"]
    );
    assert_eq!(read_table_rows(&sandbox, "path = 'data [1]/day=1'"), ["1|'New York'"]);
}

#[test]
fn partition_directory_unescaping_matches_spark() {
    let sandbox = Sandbox::new();
    sandbox.write_file("data/key=Köln/a.csv", "value\n1\n");
    sandbox.write_file("data/key=Z%C3%BCrich/a.csv", "value\n2\n");
    assert_eq!(read_table_rows(&sandbox, "path = 'data'"), ["'Köln'|1", "'ZÃ¼rich'|2"]);
}

#[test]
fn descriptor_exhaustion_is_not_an_input_error() {
    let sandbox = Sandbox::with_job("tables.t.path = 'data'\nsteps = [{ op = 'scan', table = 't' }]");
    sandbox.write_file("data/a.csv", "key\n1\n");
    for options in ["data", "data/*", "data/a.csv", "data/a.csv --set tables.t.format=csv"] {
        let wrapper = ["sh", "-c", "ulimit -n 4 && exec \"$@\"", "sh"];
        let output = sandbox
            .build_wrapped_command(&wrapper, &format!("run job.toml --set tables.t.path={options}"))
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{stderr}");
        assert_contains(&stderr, &["Too many open files", "ulimit -n"]);
    }
}

#[test]
fn check_reports_every_missing_file_and_column() {
    let sandbox = Sandbox::with_job(
        "tables.a = { path = 'sale.csv' }
        tables.b = { path = 'sales.csv', key = 'custmer', payload = ['ctiy'] }
        tables.c = { path = 's3://bucket/sales' }",
    );
    sandbox.write_file("sales.csv", "customer,city\n1,Rome\n");
    let suggestions =
        ["did you mean `sales.csv`?", "did you mean `customer`?", "did you mean `city`?", "on this machine"];
    assert_contains(&sandbox.run_expecting_rejection("check job.toml"), &suggestions);
}

#[test]
fn resolves_path_relative_to_scenario_unless_set_by_argument() {
    let sandbox = Sandbox::new();
    sandbox.write_file("jobs/job.toml", "tables.t.path = 'a.csv'\nsteps = [{ op = 'scan', table = 't' }]");
    sandbox.write_file("jobs/a.csv", "key\n1\n");
    sandbox.write_file("a.csv", "key\n1\n2\n");
    for (arguments, expected_row_count) in [("", 1), ("--set tables.t.path=a.csv", 2)] {
        let result: serde_json::Value = serde_json::from_str(
            &sandbox.run_expecting_success(&format!("run jobs/job.toml --json {arguments}")),
        )
        .unwrap();
        assert_eq!(result["steps"][0]["answer"]["rows"], expected_row_count);
    }
}

#[test]
fn rejects_resume_and_read_after_file_modification() {
    let sandbox = Sandbox::new();
    sandbox.write_file("a.csv", "key\n1\n");
    let scenario =
        load_scenario(&sandbox, "path = 'a.csv'", "steps = [{ op = 'sort', table = 't' }]").unwrap();
    let sweep_command = "sweep job.toml --engine model --out report --axis spark.memory.fraction=0.5";
    sandbox.run_expecting_success(sweep_command);
    assert_contains(&sandbox.run_expecting_exit(0, sweep_command).1, &["reusing 1 runs"]);

    // The file size is unchanged.
    sandbox.write_file("a.csv", "key\n2\n");
    fs::File::open(sandbox.resolve_path("a.csv")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_contains(&sandbox.run_expecting_rejection(sweep_command), &["nothing was written"]);
    assert_contains(&read_task_rows(&scenario).unwrap_err().to_string(), &["a.csv", "has changed"]);
}
