//! Commands overwrite their previous output, and never a user's file.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::privacy::get_fixture_path;
use crate::support::{SMALL_SORT, Sandbox, assert_contains, list_files};

const SWEEP: &str = "sweep job.toml --engine model --axis spark.memory.fraction=0.3,0.6 \
    --axis spark.sql.shuffle.partitions=2,4 --out out";
const DRY_RUN: &str = "run job.toml --engine spark --dry-run out";

fn create_sandbox() -> Sandbox {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    fs::copy(get_fixture_path("eventlogs/mixed.zstd"), sandbox.resolve_path("log")).unwrap();
    sandbox
}

fn read_files(sandbox: &Sandbox) -> BTreeMap<PathBuf, Vec<u8>> {
    list_files(&sandbox.resolve_path(""))
        .into_iter()
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

#[track_caller]
fn assert_rejected_without_changes(sandbox: &Sandbox, command: &str, path: &str) {
    let files = read_files(sandbox);
    let (stdout, stderr) = sandbox.run_expecting_exit(2, command);
    assert_contains(&stderr, &[path, "help: "]);
    assert_eq!(stdout, "", "{command}");
    assert!(read_files(sandbox) == files, "{command} changed a file");
}

#[test]
fn rejects_user_file_at_each_output_path() {
    for (command, path) in [
        ("inspect log --trace out/a.json", "out/a.json"),
        ("run job.toml --trace out/a.json", "out/a.json"),
        ("run job.toml --engine spark --record=out/a.json", "out/a.json"),
        ("import log --out out/a.toml", "out/a.toml"),
        (DRY_RUN, "out/Main.scala"),
        (DRY_RUN, "out/application.json"),
        (DRY_RUN, "out/job.jar"),
        ("report log --out out", "out/summary.md"),
        ("report log --out out", "out/plots/task-timeline.png"),
        (SWEEP, "out/plots/disk-spill-heatmap.csv"),
        (SWEEP, "out/plots/run-time-by-spark-memory-fraction.svg"),
        (SWEEP, "out/plots"),
        (SWEEP, "out/index.html"),
        (SWEEP, "out/results.csv"),
        (SWEEP, "out/sweep.json"),
        (SWEEP, "out/sweep.journal"),
        ("tune job.toml --out out", "out/cost-against-time.csv"),
        ("tune job.toml --out out", "out/advice.properties"),
        ("tune job.toml --objective no-spill --out out", "out/memory-against-spill.csv"),
        ("validate job.toml --out out", "out/predicted-against-measured.svg"),
        ("man --out out", "out/spillbench-run.1"),
    ] {
        let sandbox = create_sandbox();
        sandbox.write_file(path, r#"{"points": []}"#);
        assert_rejected_without_changes(&sandbox, command, path);
    }
}

#[test]
fn rejects_input_and_links_to_it() {
    let sandbox = create_sandbox();
    symlink("log", sandbox.resolve_path("symbolic")).unwrap();
    fs::hard_link(sandbox.resolve_path("log"), sandbox.resolve_path("hard")).unwrap();
    for path in ["log", "symbolic", "hard"] {
        assert_rejected_without_changes(&sandbox, &format!("inspect log --trace {path}"), path);
        assert_rejected_without_changes(&sandbox, &format!("import log --force --out {path}"), path);
    }
}

#[test]
fn replaces_generated_output_unless_edited() {
    for (command, path) in
        [(DRY_RUN, "out/Main.scala"), (SWEEP, "out/plots/run-time-heatmap.csv"), (SWEEP, "out/results.csv")]
    {
        let sandbox = create_sandbox();
        sandbox.write_file("out/plots/sales-by-region.csv", "unrelated");
        sandbox.run_expecting_success(command);
        sandbox.run_expecting_success(command);
        sandbox.write_file(path, fs::read_to_string(sandbox.resolve_path(path)).unwrap() + "edited\n");
        assert_rejected_without_changes(&sandbox, command, path);
    }
}

#[test]
fn replaces_generated_output_without_checksums() {
    for command in [SWEEP, DRY_RUN, "tune job.toml --out out", "man --out out", "inspect log --trace a.json"]
    {
        let sandbox = create_sandbox();
        sandbox.run_expecting_success(command);
        for path in list_files(&sandbox.resolve_path("out")) {
            if path.extension().is_some_and(|extension| extension == "checksums") {
                fs::remove_file(path).unwrap();
            }
        }
        sandbox.run_expecting_success(command);
    }
}

#[test]
fn sweep_recomputes_same_command_of_earlier_release() {
    let sandbox = create_sandbox();
    sandbox.run_expecting_success(SWEEP);
    let current_text = fs::read_to_string(sandbox.resolve_path("out/sweep.json")).unwrap();
    let old_release_text = current_text
        .replace(env!("CARGO_PKG_VERSION"), "0.0.1")
        .replace("\"fingerprint\":\"", "\"fingerprint\":\"0");
    sandbox.write_file("out/sweep.json", &old_release_text);
    assert_rejected_without_changes(&sandbox, &format!("{SWEEP} --executor-memory 2g"), "out");
    sandbox.run_expecting_success(SWEEP);
    assert_eq!(fs::read_to_string(sandbox.resolve_path("out/sweep.json")).unwrap(), current_text);
}

#[test]
fn import_replaces_unedited_import_of_earlier_release() {
    const IMPORT: &str = "import log --out imported.toml";
    let sandbox = create_sandbox();
    sandbox.run_expecting_success(IMPORT);
    let current_text = fs::read_to_string(sandbox.resolve_path("imported.toml")).unwrap();
    let old_release_text = current_text.replacen(" by spillbench", " by an earlier", 1);
    for edited_text in [
        old_release_text.replacen("data_scale = 1", "data_scale = 2", 1),
        old_release_text.replacen("\n[spark]", "\n[spark]\n'spark.task.maxFailures' = 2", 1),
        old_release_text.replacen("logged_peak = ", "logged_peak = 9", 1),
        old_release_text.replacen("name = \"", "name = \"my-", 1),
        old_release_text.replacen("name = \"", "name = \"my job: ", 1),
        old_release_text.replacen("steps]]\nname = \"", "steps]]\nname = \"my-", 1),
        old_release_text.replacen("spark_version = \"", "spark_version = \"3", 1),
        old_release_text.replacen("row_bytes = ", "row_bytes = 1", 1),
        old_release_text.replacen("# Change", "# Do not change", 1),
        format!("{old_release_text}# my notes\n"),
        current_text.replacen("name = \"", "name = \"my-", 1),
    ] {
        sandbox.write_file("imported.toml", edited_text);
        assert_rejected_without_changes(&sandbox, IMPORT, "imported.toml");
    }
    sandbox.write_file("imported.toml", old_release_text);
    sandbox.run_expecting_success(IMPORT);
    assert_eq!(fs::read_to_string(sandbox.resolve_path("imported.toml")).unwrap(), current_text);
}
