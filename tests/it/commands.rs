//! Behavior common to all commands, and the commands that run no engine.

use std::io::pipe;
use std::process::Stdio;

use crate::support::{SMALL_SORT, Sandbox, assert_contains};

#[test]
fn explain_matches_spark_memory_layout() {
    let text = Sandbox::new().run_expecting_success("explain --executor-memory 4g --executor-cores 4");
    let find_line = |substring: &str| text.lines().find(|find_line| find_line.contains(substring)).unwrap();
    assert_contains(find_line("Unified pool"), &["× 0.6", "2,388,236,697"]);
    assert_contains(find_line("Storage region"), &["× 0.5", "1,194,118,348"]);
    assert_contains(find_line("Page"), &["4 cores", "33,554,416"]);
}

#[test]
fn every_command_has_examples_man_page_and_completions() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success("man --out man");
    let (help, completions) =
        (sandbox.run_expecting_success("--help"), sandbox.run_expecting_success("completions bash"));
    let command_lines =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> =
        command_lines.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    assert!(commands.contains(&"sweep"), "{help}");
    for command in commands.into_iter().filter(|command| !["", "help"].contains(command)) {
        assert_contains(
            &sandbox.run_expecting_success(&format!("{command} --help")),
            &["Example", &format!("  spillbench {command}")],
        );
        assert!(sandbox.resolve_path(&format!("man/spillbench-{command}.1")).is_file(), "{command}");
        assert_contains(&completions, &[&format!("spillbench,{command})")]);
    }
    assert_contains(&sandbox.run_expecting_success("man"), &[".TH spillbench 1"]);
}

#[test]
fn schema_describes_settings_tables_and_steps() {
    let schema: serde_json::Value =
        serde_json::from_str(&Sandbox::new().run_expecting_success("schema")).unwrap();
    assert_eq!(schema["properties"]["spark"]["properties"]["spark.memory.fraction"]["default"], "0.6");
    assert_eq!(schema["definitions"]["TableOptions"]["properties"]["hot_share"]["type"], "number");
    assert_eq!(schema["definitions"]["ColumnOptions"]["properties"]["unique"]["type"], "boolean");
    assert_eq!(schema["definitions"]["Step"]["required"], serde_json::json!(["op"]));
    let step_schema = &schema["properties"]["steps"]["items"];
    assert_eq!(
        [&step_schema["then"]["required"][0], &step_schema["else"]["required"][0]],
        ["query", "table"]
    );
}

#[test]
fn exits_silently_on_broken_pipe() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    let run_commands = ["run job.toml", "run job.toml --json", "run job.toml --csv", "check job.toml"];
    for arguments in ["explain", "schema", "man", "completions zsh", "--help"].into_iter().chain(run_commands)
    {
        let (reader, writer) = pipe().unwrap();
        drop(reader);
        let output = sandbox.build_command(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()), "{arguments}");
    }
}

#[test]
fn rejects_missing_input_file() {
    let sandbox = Sandbox::new();
    assert_contains(&sandbox.run_expecting_rejection("run absent.toml"), &["absent.toml"]);
    assert_contains(
        &sandbox.run_expecting_rejection("explain --properties-file absent.conf"),
        &["absent.conf"],
    );
}
