//! How users give SQL: `.sql` files, `--table`, standard input, and the locations of a query's errors.

use std::fs::{self, File};

use serde_json::Value;
use spillbench::scenario::{Document, Op, Override};

use crate::support::{SMALL_SORT, Sandbox, assert_contains, encode_text_variants, list_files};

const QUERY: &str = "-- Totals\nselect customer, sum(amount)\nfrom sales\ngroup by customer;\n";

fn create_sandbox(query: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_file("query.sql", query);
    sandbox.write_file("data/day=1/part.csv", "customer,amount\n1,2.5\n1,4\n2,1\n");
    sandbox
}

/// The `op` and the output row count of each step in the JSON `result`.
fn list_steps(result: &str) -> Vec<String> {
    let result: Value = serde_json::from_str(result).unwrap();
    let steps = result["steps"].as_array().unwrap().iter();
    steps.map(|step| format!("{} {}", step["op"].as_str().unwrap(), step["answer"]["rows"])).collect()
}

/// The text above the carets of the first error in `message`.
fn get_marked_text(message: &str) -> String {
    let lines = Vec::from_iter(message.lines());
    let index = lines.iter().position(|line| line.contains('^')).unwrap_or_else(|| panic!("{message}"));
    let pairs = lines[index - 1].chars().zip(lines[index].chars());
    pairs.filter(|&(_, marker)| marker == '^').map(|(character, _)| character).collect()
}

#[test]
fn every_command_takes_a_sql_file() {
    let sandbox = create_sandbox(QUERY);
    sandbox.write_file("defaults.conf", "spark.sql.shuffle.partitions 3");
    let input =
        "query.sql --table Sales=data --properties-file defaults.conf --set spark.memory.fraction=0.5";
    assert_eq!(list_steps(&sandbox.run_expecting_success(&format!("run {input} --json"))), ["sql 2"]);
    for command in
        ["check", "tune", "explain", "sweep --out report --engine model --axis spark.executor.cores=1,2"]
    {
        sandbox.run_expecting_success(&format!("{command} {input}"));
    }
}

#[test]
fn reads_sql_in_every_encoding_from_files_and_standard_input() {
    let sandbox = create_sandbox(QUERY);
    for bytes in &encode_text_variants(QUERY)[..4] {
        for name in ["Query.SQL", "query.txt", "-"] {
            sandbox.write_file(name, bytes);
            let mut command = sandbox.build_command(&format!("run {name} --table sales=data --json"));
            let output = command.stdin(File::open(sandbox.resolve_path(name)).unwrap()).output().unwrap();
            assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
            assert_eq!(list_steps(&String::from_utf8_lossy(&output.stdout)), ["sql 2"]);
        }
    }
}

#[test]
fn reads_json_scenario_from_standard_input() {
    let sandbox = Sandbox::new();
    let table = r#"{"rows": 100, "partitions": 1, "columns": {"z": {"type": "int", "distinct": 3}, "a": {"type": "date"}}}"#;
    let steps = r#"[{"op": "sql", "query": "select count(*) from (select * from t) u (x, y)\ngroup by x"}]"#;
    sandbox.write_file("job.json", format!(r#"{{"steps": {steps}, "tables": {{"t": {table}}}}}"#));
    let mut command = sandbox.build_command("run - --json");
    let output = command.stdin(File::open(sandbox.resolve_path("job.json")).unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(list_steps(&String::from_utf8_lossy(&output.stdout)), ["sql 3"]);
}

#[test]
fn statements_become_settings_views_and_steps() {
    let sandbox = create_sandbox(
        "USE warehouse; SET hive.exec.dynamic.partition = true;
        set spark.sql.shuffle.partitions = 9; set `spark.sql.shuffle.partitions`='3';;
        CACHE TABLE Sales OPTIONS ('storageLevel' 'DISK_ONLY');
        create temp view unread as select * from sales;
        create temporary view large as select * from sales where amount > 2;
        select * /* ; /* nested; */ ; */ from large where 'a;\\'' <> \";\"; -- ;
        create or replace temp view large as select * from sales where amount > 3;
        set spark.sql.shuffle.partitions=3;
        uncache table if exists sales;
        select * from large",
    );
    let (result, notes) = sandbox.run_expecting_exit(0, "run query.sql --table sales=data --json");
    assert_eq!(list_steps(&result), ["cache 3", "sql 2", "unpersist null", "sql 1"]);
    assert_contains(&format!("{result}{notes}"), &["`use` statements are skipped", "start with `spark.`"]);
    let result: Value = serde_json::from_str(&result).unwrap();
    assert_eq!(result["settings"]["spark.sql.shuffle.partitions"], "3");
    assert_eq!(result["steps"][0]["storage"]["memory_bytes"], 0);
}

#[test]
fn cache_of_a_query_defines_a_view() {
    let document = Document::parse_sql("cache table v as select 1 from t; select * from V", "query").unwrap();
    let scenario = document.scenario(&[Override::new("tables.t.bytes", "1m")]).unwrap();
    let steps = scenario.steps.iter().map(|step| (step.op, step.name.as_deref(), step.table.as_str()));
    assert_eq!(
        Vec::from_iter(steps),
        [(Op::Sql, Some("v"), ""), (Op::Cache, None, "v"), (Op::Sql, None, "")]
    );
}

#[test]
fn marks_errors_in_sql_file() {
    for (query, expected_text, expected_message) in [
        ("select 1 from sales;\r\n\r\n/* é */ select amuont from sales", "amuont", "query.sql:3:"),
        ("select * from returns", "returns", "--table returns=PATH"),
        ("cache table returns", "returns", "--table returns=PATH"),
        ("set spark.executor.memory = lots; select 1 from sales", "lots", "spark.executor.memory"),
        ("select 1 from sales; set spark.memory.fraction=0.2", "spark.memory.fraction", "move it above"),
        ("set time zone 'UTC'", "time", "expected KEY=VALUE"),
        ("create temp view v (a) as select 1 from sales", "(", "aliases"),
        ("create temp view v as", "as", "expected a query"),
        ("cache table sales options ('storageLevel' 'DISK')", "'DISK'", "DISK_ONLY"),
    ] {
        let message = create_sandbox(query).run_expecting_rejection("check query.sql --table sales=data");
        assert_eq!(get_marked_text(&message), expected_text, "{message}");
        assert_contains(&message, &[expected_message]);
    }
    for (query, arguments, expected) in [
        ("-- nothing\n;".to_owned(), "", "has no query"),
        ("select 1;".repeat(1001), "", "1,000 statements"),
        (QUERY.to_owned(), "--table data/day=1", "NAME=PATH"),
        (QUERY.to_owned(), "--table sales=dta", "did you mean `data`?"),
    ] {
        let message = create_sandbox(&query).run_expecting_rejection(&format!("check query.sql {arguments}"));
        assert_contains(&message, &[expected]);
    }
}

#[test]
fn marks_query_errors_in_every_kind_of_toml_string() {
    let write_job = |query: &str| {
        Sandbox::with_job(&format!(
            "tables.t = {{ rows = 1, partitions = 1 }}\n[[steps]]\nop = 'sql'\nquery = {query}"
        ))
    };
    for query in [
        r#""select 'é', missing from t""#,
        r#""select\t\"\u00e9\x41\U0001F600\\\\\",\n missing from t""#,
        r#"'select "\\t", missing from t'"#,
        "\"\"\"\nselect key, \\\n\n    missing\\\n  , value from t\"\"\"",
        "\"\"\"\r\nselect key,\r\n  missing\r\nfrom t\"\"\"",
        "'''\nselect '\\\\',\n  missing from t'''",
    ] {
        let message = write_job(query).run_expecting_rejection("check job.toml");
        assert_eq!(get_marked_text(&message), "missing", "{message}");
    }
    let sandbox = write_job("'select key from t'");
    let mut command = sandbox.build_command("check job.toml --set");
    let output = command.arg("steps.0.query= select missing from t").output().unwrap();
    assert_eq!(get_marked_text(&String::from_utf8_lossy(&output.stderr)), "missing");
}

#[test]
fn step_needs_either_query_or_table() {
    for (step, expected) in [
        ("op = 'sql', table = 't'", "missing option `query`"),
        ("op = 'sql', table = 't', query = 'select 1 from t'", "`sql` has no option `table`"),
        ("query = 'select 1 from t'", "missing option `op`"),
        ("op = 'sort', query = 'select 1 from t'", "write `op = \"sql\"`"),
    ] {
        let sandbox =
            Sandbox::with_job(&format!("tables.t = {{ rows = 1, partitions = 1 }}\nsteps = [{{ {step} }}]"));
        assert_contains(&sandbox.run_expecting_rejection("check job.toml"), &[expected]);
    }
}

#[test]
fn table_flag_sets_path_of_scenario_table() {
    let sandbox = create_sandbox(QUERY);
    sandbox.write_file("jobs/generated.toml", SMALL_SORT);
    sandbox.write_file(
        "jobs/files.toml",
        "tables.events = { path = 'missing', key = 'customer' }\nsteps = [{ op = 'sort', table = 'events' }]",
    );
    for arguments in ["jobs/files.toml", "jobs/generated.toml --set tables.events.key=customer"] {
        let result =
            sandbox.run_expecting_success(&format!("run {arguments} --table events=data/day=1 --json"));
        assert_eq!(list_steps(&result), ["sort 3"]);
    }
}

#[test]
fn sweep_stores_query_without_comments_or_literals() {
    let sandbox = create_sandbox(
        "select * /* MADEUP1 */ from sales -- MADEUP2\nwhere customer <> 987654 and 'MADEUP3' <> ''",
    );
    let run_sweep = |directory: &str, flags: &str| {
        let axis = "--axis spark.executor.cores=1";
        sandbox.run_expecting_success(&format!(
            "sweep query.sql --table sales=data {axis} --out {directory} {flags}"
        ));
        let files = list_files(&sandbox.resolve_path(directory));
        String::from_iter(files.iter().filter_map(|path| fs::read_to_string(path).ok()))
    };
    let redacted_text = run_sweep("redacted", "");
    assert_contains(&redacted_text, &["where customer <> ? and ? <> ?"]);
    assert!(!redacted_text.contains("MADEUP") && !redacted_text.contains("<> 987654"));
    let shown_text = run_sweep("shown", "--show-names");
    assert_contains(&shown_text, &["MADEUP3", "<> 987654"]);
    assert!(!shown_text.contains("MADEUP1") && !shown_text.contains("MADEUP2"));
}

#[test]
fn refuses_native_run_of_query_that_multiplies_rows_beyond_limits() {
    let table = "--set tables.t.rows=3000000 --set tables.t.partitions=2 --set tables.t.payload_bytes=8";
    for (query, expected) in [
        ("select * from t a cross join t b distribute by a.key", "of disk"),
        ("select sum(a.value * b.value) from t a cross join t b", "hours"),
    ] {
        // The CPU limit stops a run that is wrongly accepted before it fills the disk.
        let (sandbox, wrapper) = (create_sandbox(query), ["sh", "-c", "ulimit -t 5 && exec \"$@\"", "sh"]);
        let output =
            sandbox.build_wrapped_command(&wrapper, &format!("run query.sql {table}")).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stderr), &[expected, "--engine model"]);
    }
}

#[test]
fn invalid_cast_is_not_diagnosed_as_lack_of_memory() {
    let sandbox = Sandbox::new();
    sandbox.write_file("sales.csv", "store\nnorth\nsouth\n");
    sandbox.write_file("query.sql", "select cast(store as int) from sales");
    let run_command = |command: &str| {
        sandbox.run_expecting_success(&format!("{command} query.sql --table sales=sales.csv"))
    };
    assert_contains(&run_command("run"), &["Correct the expression"]);
    assert_contains(&run_command("tune"), &["not for lack of memory"]);
}
