//! No secret, description, key value or control character reaches an output by default.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use spillbench::results::Sweep;
use spillbench::{Engine, RunOptions, Scenario, report};

use crate::support::{SMALL_SORT, Sandbox, assert_contains, list_files};

const MARKER: &str = "MADEUP";
const HOT_KEY: &str = "MADEUP@example.com";

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn read_log(name: &str) -> String {
    String::from_utf8(zstd::decode_all(&fs::read(get_fixture_path(name)).unwrap()[..]).unwrap()).unwrap()
}

/// Runs each command, and returns its standard output and standard error, then each text file under `out`.
fn collect_outputs(sandbox: &Sandbox, commands: &[&str]) -> Vec<(String, String)> {
    fs::create_dir_all(sandbox.resolve_path("out")).unwrap();
    let mut outputs = Vec::new();
    for &command in commands {
        let (stdout, stderr) = sandbox.run_expecting_exit(0, command);
        outputs.push((command.to_owned(), stdout + &stderr));
    }
    for path in list_files(&sandbox.resolve_path("out")) {
        if path.extension().is_none_or(|extension| extension != "png") {
            outputs.push((path.display().to_string(), fs::read_to_string(path).unwrap()));
        }
    }
    outputs
}

#[track_caller]
fn assert_absent(outputs: &[(String, String)], private_text: &str) {
    for (source, text) in outputs {
        let line = text.lines().find(|line| line.contains(private_text));
        assert!(line.is_none(), "{private_text:?} in {source}: {:.400}", line.unwrap());
    }
}

#[test]
fn secrets_in_descriptions_reach_no_output_under_either_policy() {
    for name in ["secret-in-set", "secret-forms"] {
        let sandbox = Sandbox::new();
        sandbox.write_file("log", read_log(&format!("cases/logs/{name}.zstd")));
        let commands = [
            "inspect log --all",
            "inspect log --json --show-names",
            "import log --out out/job.toml",
            "import log --out out/named.toml --show-names",
        ];
        assert_absent(&collect_outputs(&sandbox, &commands), MARKER);
    }
}

/// Appends `MARKER` to every string except structural tags and ids.
fn inject_marker(key: &str, value: &mut Value) {
    const STRUCTURAL_KEYS: [&str; 6] =
        ["Event", "Reason", "Result", "Name", "name", "spark.sql.execution.id"];
    match value {
        Value::String(text) if !STRUCTURAL_KEYS.contains(&key) && text.parse::<f64>().is_err() => {
            text.push_str(&format!(" '{MARKER}'"));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| inject_marker(key, item)),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(key, field)| inject_marker(key, field));
            if fields.contains_key("RDD ID") {
                fields.insert("Name".to_owned(), MARKER.into());
            }
        }
        _ => {}
    }
}

#[test]
fn marker_in_every_string_of_log_reaches_no_output() {
    let inject_into_line = |line: &str| {
        let mut event: Value = serde_json::from_str(line).unwrap();
        inject_marker("", &mut event);
        format!("{event}\n")
    };
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "log",
        read_log("eventlogs/mixed.zstd").lines().map(inject_into_line).collect::<String>(),
    );
    let commands = [
        "inspect log --all --trace out/trace.json",
        "inspect log --json",
        "import log --out out/job.toml",
        "run log",
        "run log --json",
        "run log --csv",
        "compare log log --json",
        "report log --out out/report",
        "sweep log --axis data_scale=1 --out out/sweep",
    ];
    assert_absent(&collect_outputs(&sandbox, &commands), MARKER);
    assert_contains(
        &sandbox.run_expecting_success("inspect log --json --show-names"),
        &[MARKER, "select * from rows"],
    );
}

#[test]
fn stored_scenario_and_command_omit_comments_and_unmodelled_values() {
    let text = fs::read_to_string(get_fixture_path("cases/scenarios/commented-secret.toml")).unwrap();
    let settings = r#"[spark] # MADEUP
        "spark.vendor.pin" = "MADEUP"
        hadoop.fs.account = 4111111111
        "spark.master" = "spark://MADEUP:7077"
        "spark.executor.extraJavaOptions" = "-XX:+UseSerialGC -Dpin=MADEUP""#;
    let variant = "[variants.a]\nname = 'a # b'\nspark = { 'spark.vendor.region' = 'MADEUP' }\n";
    let sandbox = Sandbox::with_job(&(text.replace("[spark]", settings) + variant));
    let command = "sweep job.toml --engine model --show-names --out out -cspark.a.b=MADEUP \
        --conf=spark.c.d=x=MADEUP --axis spark.e.f=MADEUP1,MADEUP2 --set spark.memory.fraction=0.5";
    let outputs = collect_outputs(&sandbox, &[command]);
    assert_absent(&outputs, MARKER);
    assert_absent(&outputs, "4111111111");
    let stored_sweep = Sweep::load(&sandbox.resolve_path("out")).unwrap();
    assert_contains(&stored_sweep.scenario, &["-XX:+UseSerialGC", "'a # b'", "[0.3, 0.6]"]);
    assert_contains(&stored_sweep.command, &["--set spark.memory.fraction=0.5"]);
    assert_eq!(Scenario::parse(&stored_sweep.scenario).unwrap().tables["events"].rows, 1000);
}

/// A sandbox whose job groups a CSV file in which [`HOT_KEY`] has 80% of the rows.
fn create_hot_key_sandbox() -> Sandbox {
    let sandbox = Sandbox::with_job(
        "spark = { 'spark.sql.shuffle.partitions' = 4, 'spark.sql.adaptive.enabled' = false }
        tables.events = { path = 'events.csv' }
        steps = [{ op = 'collect_list', table = 'events', drop_keys = ['MADEUP-1'] }]",
    );
    let format_row = |index: u32| {
        let key = if index.is_multiple_of(5) { format!("{MARKER}-{index}") } else { HOT_KEY.to_owned() };
        format!("{key},{index},text\n")
    };
    sandbox.write_file(
        "events.csv",
        format!("key,value,payload\n{}", (0..15_000).map(format_row).collect::<String>()),
    );
    sandbox
}

#[test]
fn key_values_from_files_become_ranks() {
    let sandbox = create_hot_key_sandbox();
    let commands = [
        "run job.toml --trace out/trace.json",
        "run job.toml --json",
        "run job.toml --engine model --json --set tables.events.scale=2000",
        "sweep job.toml --axis spark.memory.fraction=0.3,0.6 --out out/sweep",
        "tune job.toml",
        "tune job.toml --json",
    ];
    let outputs = collect_outputs(&sandbox, &commands);
    assert_absent(&outputs, MARKER);
    assert_contains(&outputs[0].1, &["the largest key", "80%"]);
    let failed_result: Value = serde_json::from_str(&outputs[2].1).unwrap();
    assert_eq!(failed_result["failure"]["key"], "the largest key");
    assert_contains(&sandbox.run_expecting_success("run job.toml --show-names"), &[HOT_KEY]);

    let scenario = Scenario::load(&sandbox.resolve_path("job.toml")).unwrap();
    let result = Engine::Model.run(&scenario, &RunOptions::default()).unwrap();
    assert_eq!(result.steps[0].heavy_keys[0].key, "the largest key");
}

#[test]
fn stored_results_are_redacted_when_reported_again() {
    let sandbox = create_hot_key_sandbox();
    sandbox.run_expecting_success("sweep job.toml --engine model --show-names --out stored");
    assert_contains(&fs::read_to_string(sandbox.resolve_path("stored/index.html")).unwrap(), &[HOT_KEY]);
    let mut sweep = Sweep::load(&sandbox.resolve_path("stored")).unwrap();
    sweep.scenario.push_str("\n# MADEUP");
    sweep.command.push_str(" --conf 'spark.a.b=it'\\''s MADEUP' -- --password MADEUP");
    sandbox.write_file("sweep.json", json!(sweep).to_string());
    let mut inspect_result: Value =
        serde_json::from_str(&sandbox.run_expecting_success("run job.toml --engine model --json")).unwrap();
    inspect_result["steps"][0]["op"] = "sql".into();
    inspect_result["steps"][0]["name"] = "SET fs.key=MADEUP".into();
    sandbox.write_file("inspected.json", inspect_result.to_string());

    report::write(&[sweep], &sandbox.resolve_path("out/library")).unwrap();
    let commands =
        ["compare inspected.json inspected.json --all", "report sweep.json inspected.json --out out/report"];
    assert_absent(&collect_outputs(&sandbox, &commands), MARKER);
}

#[test]
fn control_characters_reach_no_output() {
    let name = r"a\u001b[2J\u009b\u202e\r";
    let scenario = SMALL_SORT.replace("[tables.events]", &format!("[tables.\"{name}\"]\nhot_share = 0.9"));
    let scenario = scenario.replace("\"events\"", &format!("\"{name}\"\nname = \"{name}2\""));
    let sandbox = Sandbox::with_job(&format!("name = \"{name}\"\n{scenario}[variants.\"{name}3\"]\n"));
    let commands = [
        "run job.toml --engine model --trace out/trace.json",
        "run job.toml --engine model --json",
        "run job.toml --engine model --csv",
        "sweep job.toml --engine model --out out/sweep",
    ];
    let mut outputs = collect_outputs(&sandbox, &commands);
    for arguments in ["run job.toml --set a\u{1b}[2J\u{202e}=1", "run a\u{9b}\u{202e}", "run --a\u{202e}"] {
        outputs.push((arguments.to_owned(), sandbox.run_expecting_rejection(arguments)));
    }
    for character in ["\u{1b}", "\u{9b}", "\u{202e}", "\r"] {
        assert_absent(&outputs, character);
    }
    let result: Value = serde_json::from_str(&outputs[1].1).unwrap();
    assert_eq!(result["name"], "a [2J   ");
}

#[test]
fn names_in_imported_scenario_reach_no_output() {
    let sandbox = Sandbox::new();
    sandbox.write_file("log", read_log("cases/logs/yarn.zstd"));
    sandbox.run_expecting_success("import log --out job.toml");
    let text = fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    let private_text = text.replace("\nname = \"", "\nname = \"sync db.t --token MADEUP ");
    sandbox.write_file("private.toml", &private_text);
    let commands = [
        "run private.toml --trace out/trace.json",
        "run private.toml --json",
        "run private.toml --json --show-names",
        "tune private.toml --json",
        "sweep private.toml --axis data_scale=1,2 --out out/sweep",
    ];
    assert_absent(&collect_outputs(&sandbox, &commands), MARKER);
    assert_contains(&sandbox.run_expecting_success("run private.toml --json --show-names"), &["sync db.t"]);

    // Names that the import has redacted are unchanged.
    let imported = Scenario::parse(&text).unwrap().imported.unwrap();
    let step_names = imported.steps.iter().map(|step| &step.name);
    for name in step_names.chain(imported.stages().map(|stage| &stage.name)) {
        assert_contains(&text, &[&format!("name = \"{name}\"")]);
    }
}

#[test]
fn sweep_stores_only_allow_listed_scenario_description() {
    const DESCRIPTION: &str = "description = 'customer MADEUP0 at db7.corp'";
    const SWEEP: &str = "sweep job.toml --engine model --axis spark.memory.fraction=0.3,0.6 --out";
    let sandbox =
        Sandbox::with_job(&format!("{DESCRIPTION}\n{SMALL_SORT}\n[variants.other]\n{DESCRIPTION}\n"));
    assert_absent(&collect_outputs(&sandbox, &[&format!("{SWEEP} out")]), MARKER);
    sandbox.run_expecting_success(&format!("{SWEEP} named --show-names"));
    assert_contains(&fs::read_to_string(sandbox.resolve_path("named/sweep.json")).unwrap(), &[MARKER]);

    sandbox.run_expecting_success("sweep sort-shuffle --engine model --out built-in");
    let scenario_text = Sweep::load(&sandbox.resolve_path("built-in")).unwrap().scenario;
    assert!(scenario_text.contains("description = ") && !scenario_text.contains("(redacted)"));
}
