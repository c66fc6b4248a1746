//! Runs the example commands and scenarios in the README, the docs and `--help`.
//!
//! Each command runs in a temporary directory with small stubs for its input files. The model engine replaces
//! the native engine, and a command that requires Spark passes if it reaches the `SPARK_HOME` lookup.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rayon::prelude::*;
use spillbench::internals::validate_scenario;
use spillbench::scenario::Document;
use toml::Table;

use crate::support::{SMALL_SORT, Sandbox};

const PROJECT_ROOT: &str = env!("CARGO_MANIFEST_DIR");
const LOG: &str = "tests/fixtures/what-if/tpch/tight.zstd";
const ORDERS_TABLE: &str = "[tables.orders]\nrows = 10\npartitions = 1\n";
const SALTED_VARIANT: &str = "[[variants.salted.steps]]\nop = 'aggregate'\ntable = 'events'\nsalts = 2\n";

static STORED_SWEEP: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    let axes = "--axis spark.executor.cores=1,2,4 --axis spark.memory.fraction=0.2,0.4,0.6";
    sandbox.run_expecting_success(&format!("sweep job.toml --engine model --out out {axes}"));
    fs::read(sandbox.resolve_path("out/sweep.json")).unwrap()
});

/// Returns the language and text of every fenced code block.
fn list_code_blocks() -> Vec<(String, String)> {
    let pages = ["README.md", "results/*.md", "docs/**/*.md"].map(expand_project_glob).concat();
    let mut blocks = Vec::new();
    for page in pages.iter().map(|page| fs::read_to_string(page).unwrap()) {
        let fenced_blocks = page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
        blocks.extend(fenced_blocks.map(|(language, text)| (language.to_owned(), text.replace("\\\n", ""))));
    }
    blocks
}

fn expand_project_glob(pattern: &str) -> Vec<PathBuf> {
    glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(PROJECT_ROOT))).unwrap().flatten().collect()
}

/// Parses the arguments of a `spillbench` command line, up to a comment, pipe or redirection.
fn parse_arguments(line: &str) -> Option<Vec<String>> {
    let prefixes = ["spillbench ", "target/release/spillbench ", "cargo run --release -- "];
    let line = line.trim().trim_start_matches("$ ").trim_start_matches("/usr/bin/time ");
    let arguments = prefixes.iter().find_map(|prefix| line.strip_prefix(prefix))?.split_whitespace();
    let arguments = arguments.take_while(|argument| !argument.starts_with(['#', '|', '>']));
    Some(arguments.map(|argument| argument.replace(['"', '\''], "")).collect())
}

fn collect_help_text() -> String {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success("man --out man");
    let pages = fs::read_dir(sandbox.resolve_path("man")).unwrap().map(|page| page.unwrap().path());
    let get_help = |page: PathBuf| {
        let command =
            page.file_stem().unwrap().to_str().unwrap().replacen("spillbench", "", 1).replacen('-', "", 1);
        sandbox.run_expecting_success(&format!("{command} --help"))
    };
    pages.map(get_help).collect::<String>().replace("\\\n", "")
}

/// Creates a stub if `argument` names a user-supplied input file. Returns the argument to pass.
fn create_stub_file(sandbox: &Sandbox, argument: &str, is_stored_result: bool) -> String {
    let name = argument.rsplit('/').next().unwrap();
    match argument {
        "job.toml" | "small.toml" => {
            sandbox.write_file(argument, format!("{SMALL_SORT}{ORDERS_TABLE}{SALTED_VARIANT}"))
        }
        "query.sql" => {
            sandbox.write_file(argument, "select customer, sum(amount) from sales group by customer")
        }
        "sales=data/sales" => sandbox.write_file("data/sales/part.csv", "customer,amount\n1,2.5\n2,4\n"),
        "spark-defaults.conf" => sandbox.write_file(argument, "spark.executor.memory 2g\n"),
        "nightly.toml" => {
            drop(sandbox.run_expecting_success(&format!("import {PROJECT_ROOT}/{LOG} --out {argument}")))
        }
        "spark-events" => {
            symlink(Path::new(PROJECT_ROOT).join(LOG).parent().unwrap(), sandbox.resolve_path(argument))
                .unwrap()
        }
        "cases/*.toml" => return create_stub_file(sandbox, "tests/fixtures/golden/*.toml", false),
        _ if argument.ends_with(".json") => {
            sandbox.write_file("measured.toml", SMALL_SORT.replace("20_000", "400_000"));
            sandbox.write_file(argument, sandbox.run_expecting_success("run measured.toml --json"));
        }
        _ if name.contains("app-") || name.contains("application_") => {
            symlink(Path::new(PROJECT_ROOT).join(LOG), sandbox.resolve_path(name)).unwrap();
            return name.to_owned();
        }
        _ if is_stored_result => sandbox.write_file(&format!("{argument}/sweep.json"), &*STORED_SWEEP),
        _ if argument.contains('/') && !argument.starts_with('/') => {
            return expand_project_glob(argument)
                .first()
                .map_or(argument.to_owned(), |path| path.display().to_string());
        }
        _ => {}
    }
    argument.to_owned()
}

/// Runs a command, and returns an error message if it fails.
fn check_command(arguments: &[String]) -> Option<String> {
    let sandbox = Sandbox::new();
    let command = arguments[0].as_str();
    let has_flag = |flag: &str| arguments.iter().any(|argument| argument == flag);
    let first_flag_index =
        arguments.iter().position(|argument| argument.starts_with('-')).unwrap_or(arguments.len());
    let mut resolved_arguments = Vec::new();
    for (index, argument) in arguments.iter().enumerate().skip(1) {
        let is_output = ["--out", "--trace"].contains(&arguments[index - 1].as_str());
        // Make output paths relative, so that they stay inside the sandbox.
        resolved_arguments.push(if is_output {
            argument.trim_start_matches(['/', '~']).to_owned()
        } else {
            create_stub_file(
                &sandbox,
                argument,
                ["report", "compare", "export"].contains(&command) && index < first_flag_index,
            )
        });
    }
    if ["run", "sweep", "validate"].contains(&command) && !has_flag("--engine") {
        resolved_arguments.insert(0, "--engine=model".to_owned());
    }
    let mut process = sandbox.build_command(command);
    let output = process
        .args(resolved_arguments)
        .env("SPARK_HOME", sandbox.resolve_path("no-spark"))
        .env("PATH", "")
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let is_success = output.status.success() || stderr.contains("no-spark");
    (!is_success).then(|| format!("spillbench {}\n{stderr}", arguments.join(" ")))
}

#[test]
fn every_documented_command_runs() {
    let scripts =
        list_code_blocks().into_iter().filter(|(language, _)| language != "toml").map(|(_, text)| text);
    let examples = scripts.chain([collect_help_text()]).collect::<String>();
    let commands: BTreeSet<_> = examples.lines().filter_map(parse_arguments).collect();
    assert!(commands.len() > 50, "{commands:?}");
    let failures: Vec<_> = commands.par_iter().filter_map(|arguments| check_command(arguments)).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Adds default tables and a step to the partial scenario `block`.
fn complete_scenario(block: &str) -> String {
    let mut scenario: Table = block.parse().unwrap_or_else(|error| panic!("{error}"));
    let tables = scenario.entry("tables").or_insert(Table::new().into()).as_table_mut().unwrap();
    for name in ["events", "orders", "users"] {
        tables.entry(name).or_insert(toml::toml! { rows = 1000 partitions = 2 }.into());
    }
    scenario.entry("steps").or_insert(vec![toml::toml! { op = "sort" table = "events" }].into());
    scenario.to_string()
}

#[test]
fn every_documented_scenario_loads() {
    let examples: Vec<_> =
        list_code_blocks().into_iter().filter(|(language, _)| language == "toml").collect();
    assert!(examples.len() > 5);
    let sandbox = Sandbox::new();
    sandbox.write_file("tpch/lineitem/part.csv", "l_orderkey,l_extendedprice,l_comment\n1,2.5,a\n");
    for (_, block) in examples {
        let load_result = match block.as_str() {
            block if block.starts_with("[dependencies]") => continue,
            // A single stage without its parent stages cannot be fully validated.
            block if block.starts_with("[[imported.steps.stages]]") => {
                Document::parse(&format!("[[imported.steps]]\nname = 'query'\nop = 'sql'\n{block}"), "shown")
                    .and_then(|document| document.scenario(&[]).map(drop))
            }
            block => {
                Document::parse(&complete_scenario(block), &sandbox.resolve_path("shown").to_string_lossy())
                    .and_then(|document| document.check_all(&[], &validate_scenario).map(drop))
            }
        };
        load_result.unwrap_or_else(|error| panic!("{block}\n{error}"));
    }
}

/// Each `console` block is a command and its output, in which a `...` line matches any lines.
#[test]
fn tutorial_shows_actual_output() {
    let blocks = list_code_blocks().into_iter().filter(|(language, _)| language == "console");
    let blocks: Vec<_> = blocks.map(|(_, text)| text).collect();
    assert!(blocks.len() >= 6);
    let sandbox = Sandbox::new();
    symlink(Path::new(PROJECT_ROOT).join("tests"), sandbox.resolve_path("tests")).unwrap();
    for block in blocks {
        let (command, expected_output) = block.split_once('\n').unwrap();
        let output = sandbox.run_expecting_success(&parse_arguments(command).unwrap().join(" "));
        let output = output.replace("\\\n", "");
        let mut remaining_output = output.as_str();
        for excerpt in expected_output.split("...\n") {
            let offset = remaining_output.find(excerpt);
            let offset =
                offset.unwrap_or_else(|| panic!("{command}\nexpected:\n{excerpt}\nactual:\n{output}"));
            remaining_output = &remaining_output[offset + excerpt.len()..];
        }
    }
}
