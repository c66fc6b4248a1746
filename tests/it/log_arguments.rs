//! Standard input as a log, and the messages for files that are neither a scenario nor a log.

use std::fs;

use serde_json::Value;

use crate::log_fixtures::{LogSpec, create_zip};
use crate::support::{SMALL_SORT, Sandbox, assert_contains};

/// Runs `arguments` with the file `input` piped to standard input.
#[track_caller]
fn run_with_pipe(sandbox: &Sandbox, exit_code: i32, input: &str, arguments: &str) -> String {
    let script = format!("cat {input} | \"$0\" \"$@\"");
    let output = sandbox.build_wrapped_command(&["sh", "-c", &script], arguments).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(exit_code), "{arguments}\n{stderr}");
    if exit_code == 0 { stdout } else { stderr }
}

#[test]
fn result_has_id_name_and_start_time() {
    let sandbox = Sandbox::new();
    sandbox.write_file("log", LogSpec::new("app-1", "nightly", 2).to_text());
    let result: Value = serde_json::from_str(&sandbox.run_expecting_success("inspect log --json")).unwrap();
    assert_eq!(
        [&result["id"], &result["name"], &result["start_time"]],
        ["app-1", "nightly", "2027-01-02T03:00:00.000Z"]
    );

    sandbox.write_file("log", LogSpec::new("bob@corp.example", "nightly", 2).to_text());
    assert!(!sandbox.run_expecting_success("inspect log --json").contains("corp.example"));
}

#[test]
fn every_command_reads_log_from_standard_input() {
    let sandbox = Sandbox::new();
    let text = LogSpec::new("app-1", "nightly", 2).to_text();
    sandbox.write_file("log", &text);
    sandbox.write_file("log.zstd", zstd::encode_all(text.as_bytes(), 1).unwrap());
    sandbox.write_file("log.zip", create_zip("app-1", &text));
    for arguments in ["inspect LOG --json", "run LOG --json --schedules 1", "explain LOG"] {
        let expected = sandbox.run_expecting_success(&arguments.replace("LOG", "log"));
        for input in ["log", "log.zstd", "log.zip"] {
            assert_eq!(
                run_with_pipe(&sandbox, 0, input, &arguments.replace("LOG", "-")),
                expected,
                "{input}"
            );
        }
        assert_eq!(run_with_pipe(&sandbox, 0, "log.zip", &arguments.replace("LOG", "/dev/stdin")), expected);
    }
    for (arguments, expected) in [
        ("check -", "standard input: ok"),
        ("import - --out job.toml", "Scenario: job.toml"),
        ("compare log - --check", "B passes"),
        ("tune - --json", "\"advice\""),
    ] {
        assert_contains(&run_with_pipe(&sandbox, 0, "log.zstd", arguments), &[expected]);
    }
    assert_contains(&run_with_pipe(&sandbox, 0, "job.toml", "check -"), &["standard input: ok"]);
    assert_contains(&run_with_pipe(&sandbox, 2, "log", "compare - -"), &["only once"]);
    assert_contains(
        &sandbox.run_expecting_rejection("inspect -"),
        &["standard input contains no Spark events"],
    );

    let mut command = sandbox.build_command("import - --out log --force");
    let output = command.stdin(fs::File::open(sandbox.resolve_path("log")).unwrap()).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&output.stderr), &["is part of the input"]);
}

#[test]
fn other_files_get_instructions_without_being_quoted() {
    let sandbox = Sandbox::new();
    let log_help = "spark.eventLog.enabled=true";
    for (name, content, expected) in [
        ("job.py", &b"spark.read.jdbc('MADEUP')"[..], ["is a program", log_help]),
        ("job", b"#!/usr/bin/env python3\nprint('MADEUP')", ["is a program", log_help]),
        ("job.jar", &create_zip("Main.class", "MADEUP"), ["is a program", log_help]),
        ("submit", b"spark-submit job.jar MADEUP", ["is a shell script", "spillbench explain submit"]),
        ("part-0", b"PAR1\0MADEUP", ["is data", "--table data=part-0"]),
        ("sales.csv", b"key,value\nMADEUP,1\n", ["is data", "--table data=sales.csv"]),
        ("sales/day=1/part-0.snappy.parquet", b"PAR1\0MADEUP", ["is data", "--table data=sales"]),
        ("sales.orc", b"ORC\0MADEUP", ["is data", "convert it to Parquet"]),
        ("defaults.conf", b"spark.pin MADEUP", ["file of settings", "--properties-file defaults.conf"]),
        ("result.json", br#"{"format_version":1,"name":"MADEUP"}"#, ["stored result", "spillbench report"]),
    ] {
        sandbox.write_file(name, content);
        for command in ["run", "tune", "inspect"] {
            let message =
                sandbox.run_expecting_rejection(&format!("{command} {}", name.split('/').next().unwrap()));
            assert_contains(&message, &expected);
            assert!(!message.contains("MADEUP"), "{message}");
        }
    }
    sandbox.write_file("query.sql", "SELECT 'MADEUP'");
    for command in ["inspect query.sql", "report query.sql --out report"] {
        assert_contains(&sandbox.run_expecting_rejection(command), &["is SQL", "run query.sql --table"]);
    }

    sandbox.write_file("job.toml", SMALL_SORT);
    assert_contains(&sandbox.run_expecting_rejection("inspect job.toml"), &["spillbench run job.toml"]);
    sandbox.write_file("scenario.conf", SMALL_SORT);
    sandbox.run_expecting_success("check scenario.conf");
}

#[test]
fn command_suggested_for_data_file_runs() {
    let sandbox = Sandbox::new();
    sandbox.write_file("sales.csv", "customer,amount\n1,2\n3,4\n");
    let message = sandbox.run_expecting_rejection("run sales.csv");
    sandbox.write_file("query.sql", "select customer from data");
    sandbox.run_expecting_success(message.split('`').nth(1).unwrap().trim_start_matches("spillbench"));
}
