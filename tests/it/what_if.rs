//! Compares predictions from event logs with Spark. `scripts/what_if_fixtures.py` recorded all logs but `tpch`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use spillbench::RunOptions;
use spillbench::eventlog;
use spillbench::internals::run_model;
use spillbench::results::{Outcome, RunResult, StepResult};
use spillbench::scenario::{Document, Override};

use crate::support::{Sandbox, assert_contains};

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn import_log(log: &Path) -> Document {
    Document::parse(&eventlog::scenario_text(&eventlog::read(log).unwrap()).unwrap(), "imported").unwrap()
}

pub fn predict_document(document: &Document, settings: &[(&str, &str)]) -> RunResult {
    let overrides: Vec<_> = settings.iter().map(|(key, value)| Override::new(key, value)).collect();
    run_model(&document.scenario(&overrides).unwrap(), &RunOptions::default()).unwrap()
}

fn find_step<'a>(result: &'a RunResult, name: &str) -> &'a StepResult {
    result.steps.iter().find(|step| step.name.as_deref() == Some(name)).unwrap()
}

fn get_spilled_bytes(result: &RunResult, name: &str) -> u64 {
    find_step(result, name).totals().memory_bytes_spilled
}

pub fn compute_relative_error(actual: u64, expected: u64) -> f64 {
    actual.abs_diff(expected) as f64 / expected.max(1) as f64
}

/// Creates a sandbox whose `log` has spill, skew, RDD code, private values and an out-of-memory failure.
fn create_mixed_log_sandbox(edit: impl Fn(String) -> String) -> Sandbox {
    let text = zstd::decode_all(&fs::read(get_fixture_path("eventlogs/mixed.zstd")).unwrap()[..]).unwrap();
    let sandbox = Sandbox::new();
    sandbox.write_file("log", edit(String::from_utf8(text).unwrap()));
    sandbox
}

#[derive(Debug)]
pub struct PredictionAccuracy {
    pub classification_accuracy: f64,
    /// The error fields include only the cases in which Spark spilled.
    pub median_error: f64,
    max_error: f64,
    pub fraction_within_30_percent: f64,
    median_disk_error: f64,
}

/// Predicts every run in `directory` from every log. Returns replay and what-if accuracy for queries with `prefix`.
pub fn measure_accuracy(directory: &str, prefix: &str) -> [PredictionAccuracy; 2] {
    let directory = get_fixture_path(directory);
    let baselines: BTreeMap<String, Value> =
        serde_json::from_slice(&fs::read(directory.join("truth.json")).unwrap()).unwrap();
    let mut pairs = [Vec::new(), Vec::new()];
    for source in baselines.keys() {
        let document = import_log(&directory.join(format!("{source}.zstd")));
        for (target, run) in &baselines {
            let settings = run["settings"].as_object().unwrap().iter();
            let mut settings: Vec<_> =
                settings.map(|(key, value)| (key.as_str(), value.to_string().replace('"', ""))).collect();
            let get_scale = |run: &Value| run["scale_factor"].as_f64().unwrap_or(1.0);
            settings.push(("data_scale", (get_scale(run) / get_scale(&baselines[source])).to_string()));
            let result = predict_document(
                &document,
                &Vec::from_iter(settings.iter().map(|(key, value)| (*key, value.as_str()))),
            );
            assert_eq!(result.outcome, Outcome::Ok, "{source} as {target}");
            for (query, expected) in
                run["queries"].as_object().unwrap().iter().filter(|(query, _)| query.starts_with(prefix))
            {
                let steps = result.steps.iter().filter(|step| step.name.as_ref() == Some(query));
                let totals = Vec::from_iter(steps.map(StepResult::totals));
                let get_expected = |metric: &str| expected[metric].as_u64().unwrap();
                pairs[usize::from(source != target)].push([
                    (
                        totals.iter().map(|totals| totals.memory_bytes_spilled).sum::<u64>(),
                        get_expected("memory_bytes_spilled"),
                    ),
                    (
                        totals.iter().map(|totals| totals.disk_bytes_spilled).sum(),
                        get_expected("disk_bytes_spilled"),
                    ),
                ]);
            }
        }
    }
    pairs.map(|pairs| {
        let correct_count =
            pairs.iter().filter(|[(actual, expected), _]| (*actual > 0) == (*expected > 0)).count();
        let [memory_errors, disk_errors] = [0, 1].map(|metric| {
            let spilling_pairs = pairs.iter().map(|pair| pair[metric]).filter(|(_, expected)| *expected > 0);
            let mut errors: Vec<_> =
                spilling_pairs.map(|(actual, expected)| compute_relative_error(actual, expected)).collect();
            errors.sort_by(f64::total_cmp);
            errors
        });
        let compute_median =
            |errors: &[f64]| errors[(errors.len() - 1) / 2].midpoint(errors[errors.len() / 2]);
        PredictionAccuracy {
            classification_accuracy: correct_count as f64 / pairs.len() as f64,
            median_error: compute_median(&memory_errors),
            max_error: memory_errors[memory_errors.len() - 1],
            fraction_within_30_percent: memory_errors.iter().filter(|error| **error <= 0.3).count() as f64
                / memory_errors.len() as f64,
            median_disk_error: compute_median(&disk_errors),
        }
    })
}

/// `--nocapture` prints the metrics for `results/what-if-accuracy.md`.
#[test]
fn each_log_predicts_spills_of_other_runs() {
    // The maximum replay and what-if errors are those in `results/what-if-accuracy.md`. In `held-out`, a coalesced task
    // masks a hot key whose spill is not predicted, so the relative error reaches 1.
    for (
        directory,
        prefix,
        max_replay_error,
        max_error,
        min_classification_accuracy,
        min_within_30_percent,
    ) in [
        ("tpch", "", 0.06, 0.06, 1.0, 1.0),
        ("shop", "tune", 0.01, 0.08, 1.0, 1.0),
        ("shop", "held-out", 1.0, 1.0, 0.96, 0.92),
        ("market", "", 0.06, 0.14, 1.0, 1.0),
    ] {
        let [replay, what_if] = measure_accuracy(&format!("what-if/{directory}"), prefix);
        println!("{directory} {prefix}\n  replay  {replay:.4?}\n  what-if {what_if:.4?}");
        assert!(replay.median_error <= 0.001 && replay.max_error <= max_replay_error, "{replay:?}");
        assert!(what_if.median_error <= 0.01 && what_if.max_error <= max_error, "{what_if:?}");
        assert!(what_if.classification_accuracy >= min_classification_accuracy, "{what_if:?}");
        assert!(what_if.fraction_within_30_percent >= min_within_30_percent, "{what_if:?}");
        assert!(what_if.median_disk_error <= 0.13, "{what_if:?}");
    }
}

#[test]
#[ignore = "reads ../shared/eventlogs/public, which the repository cannot include"]
fn public_logs_predict_each_other() {
    const SPILLED_BYTES: u64 = 553_648_128;
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/eventlogs/public");
    let predict_spilled_bytes = |log: &str, executor_memory, adaptive_setting| {
        let settings =
            [("spark.executor.memory", executor_memory), ("spark.sql.adaptive.enabled", adaptive_setting)];
        predict_document(&import_log(&directory.join(log)), &settings).totals().memory_bytes_spilled
    };
    assert_eq!(predict_spilled_bytes("customshuffle_eventlog.zstd", "1g", "true"), SPILLED_BYTES);
    assert_eq!(predict_spilled_bytes("customshuffle_eventlog.zstd", "30g", "false"), 0);
    let predicted_bytes = predict_spilled_bytes("join_missing_sql_end", "1g", "true");
    assert!(compute_relative_error(predicted_bytes, SPILLED_BYTES) <= 0.15, "{predicted_bytes}");
}

#[test]
fn replay_matches_stages_of_unions_reused_shuffles_subqueries_and_skew_joins() {
    let log = get_fixture_path("what-if/shapes.zstd");
    let expected = eventlog::read(&log).unwrap().to_result();
    let actual = predict_document(&import_log(&log), &[]);
    let list_stage_totals = |result: &RunResult| {
        Vec::from_iter(
            result.steps.iter().flat_map(|step| &step.stages).map(|stage| (stage.id, stage.totals())),
        )
    };
    assert_eq!(list_stage_totals(&actual).len(), list_stage_totals(&expected).len());
    for ((id, actual), (expected_id, expected)) in
        list_stage_totals(&actual).into_iter().zip(list_stage_totals(&expected))
    {
        assert_eq!((id, actual.tasks), (expected_id, expected.tasks));
        assert!(
            compute_relative_error(actual.shuffle_read_records, expected.shuffle_read_records) < 0.02,
            "stage {id}"
        );
        assert!(
            compute_relative_error(actual.shuffle_write_records, expected.shuffle_write_records) < 0.001,
            "stage {id}"
        );
        assert!(
            compute_relative_error(actual.shuffle_write_bytes, expected.shuffle_write_bytes) < 0.01,
            "stage {id}"
        );
        assert!(
            compute_relative_error(actual.memory_bytes_spilled, expected.memory_bytes_spilled) < 0.15,
            "stage {id}"
        );
    }
}

#[test]
fn skew_join_splits_hot_key_and_more_partitions_do_not() {
    let document = import_log(&get_fixture_path("what-if/shapes.zstd"));
    let get_max_task_records = |result: &RunResult, name| {
        find_step(result, name).tasks().map(|task| task.shuffle_read_records).max().unwrap()
    };
    const HOT_KEY_ROW_COUNT: u64 = 120_000;
    let many_partitions_result = predict_document(
        &document,
        &[
            ("spark.sql.shuffle.partitions", "150"),
            ("spark.sql.adaptive.coalescePartitions.enabled", "false"),
        ],
    );
    assert!(
        compute_relative_error(
            get_max_task_records(&many_partitions_result, "unsplit-join"),
            HOT_KEY_ROW_COUNT
        ) < 0.1
    );
    assert!(get_max_task_records(&many_partitions_result, "split-join") < HOT_KEY_ROW_COUNT * 4 / 5);

    // Both steps run the same query, with `skewJoin.enabled` true and then false.
    let replay = predict_document(&document, &[]);
    let skew_join_key = "spark.sql.adaptive.skewJoin.enabled";
    let (toggled_value, equivalent_step) = if replay.settings[skew_join_key] == "true" {
        ("false", "unsplit-join")
    } else {
        ("true", "split-join")
    };
    let toggled_result = predict_document(&document, &[(skew_join_key, toggled_value)]);
    for name in ["split-join", "unsplit-join"] {
        assert!(
            compute_relative_error(
                get_max_task_records(&toggled_result, name),
                get_max_task_records(&replay, equivalent_step)
            ) < 0.05,
            "{name}"
        );
    }
}

#[test]
fn range_partition_variance_matches_spark_sample_size() {
    let document = import_log(&get_fixture_path("what-if/shop/few-partitions.zstd"));
    let predict_row_counts = |partition_count| {
        let result = predict_document(
            &document,
            &[("spark.sql.shuffle.partitions", partition_count), ("data_scale", "0.5")],
        );
        let stage = find_step(&result, "held-out-string-order").stages.last().unwrap();
        Vec::from_iter(stage.tasks.iter().map(|task| task.shuffle_read_records as f64))
    };
    // The three logged partitions have 631,585, 710,175 and 658,240 rows.
    assert!((predict_row_counts("3")[1] / 355_087.0 - 1.0).abs() < 0.001);
    let range_row_counts = predict_row_counts("100");
    let deviation =
        (range_row_counts.iter().map(|rows| (rows / 10_000.0 - 1.0).powi(2)).sum::<f64>() / 100.0).sqrt();
    // Spark samples 300 rows per range partition.
    assert!((deviation * 300f64.sqrt() - 1.0).abs() < 0.2, "{deviation}");
}

#[test]
fn predicts_effect_of_data_scale_off_heap_and_advisory_size() {
    let document = import_log(&get_fixture_path("what-if/tpch/tight.zstd"));
    let replay = predict_document(&document, &[]);
    let doubled_result = predict_document(&document, &[("data_scale", "2")]);
    let get_written_records = |result, name| find_step(result, name).totals().shuffle_write_records;
    assert!(
        compute_relative_error(
            get_written_records(&doubled_result, "ship-order"),
            2 * get_written_records(&replay, "ship-order")
        ) < 0.001
    );
    // Each scan task emits the same four groups, and the task count doubles from two to four.
    assert_eq!(
        (get_written_records(&replay, "flags"), get_written_records(&doubled_result, "flags")),
        (8, 16)
    );
    let off_heap_settings = [("spark.memory.offHeap.enabled", "true"), ("spark.memory.offHeap.size", "2g")];
    assert_eq!(predict_document(&document, &off_heap_settings).totals().memory_bytes_spilled, 0);
    let small_partitions_result =
        predict_document(&document, &[("spark.sql.adaptive.advisoryPartitionSizeInBytes", "8m")]);
    assert!(
        get_spilled_bytes(&replay, "ship-order") > 0
            && get_spilled_bytes(&small_partitions_result, "ship-order") == 0
    );
}

#[test]
fn replay_is_independent_of_logged_spill() {
    let text =
        eventlog::scenario_text(&eventlog::read(&get_fixture_path("what-if/tpch/tight.zstd")).unwrap())
            .unwrap();
    let retained_lines: Vec<_> = text.lines().filter(|line| !line.starts_with("logged_")).collect();
    assert!(retained_lines.len() < text.lines().count());
    let [full_result, stripped_result] = [text.clone(), retained_lines.join("\n")]
        .map(|text| predict_document(&Document::parse(&text, "job").unwrap(), &[]));
    assert!(full_result.totals().memory_bytes_spilled > 0);
    assert_eq!(full_result.totals(), stripped_result.totals());
}

#[test]
fn runs_format_1_scenario() {
    let result = predict_document(&Document::read(&get_fixture_path("format-1/imported.toml")).unwrap(), &[]);
    assert!(get_spilled_bytes(&result, "unsplit-join") > 0);
}

#[test]
fn import_omits_private_values_and_requires_force_to_overwrite() {
    let sandbox = create_mixed_log_sandbox(|log| log);
    let (table, notes) = sandbox.run_expecting_exit(0, "import log --out job.toml");
    assert_contains(
        &Vec::from_iter(table.split_whitespace()).join(" "),
        &["even-sort close", "92.0 MiB", "The replay ends early"],
    );
    let scenario = fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    assert_contains(&scenario, &["name = \"select (query "]);
    for private_value in ["private", "4111", "from rows"] {
        assert!(
            ![&scenario, &table, &notes].iter().any(|text| text.contains(private_value)),
            "{private_value}"
        );
    }
    sandbox.run_expecting_success("import log --out job.toml");
    sandbox.write_file("job.toml", "# mine");
    assert_contains(&sandbox.run_expecting_rejection("import log --out job.toml"), &["exists", "--force"]);
    sandbox.run_expecting_success("import log --out job.toml --force");
}

#[test]
fn run_and_sweep_accept_log_and_predict_oom_fix() {
    let sandbox = create_mixed_log_sandbox(|log| log);
    let get_outcome = |flags: &str| {
        serde_json::from_str::<RunResult>(&sandbox.run_expecting_success(&format!("run log --json {flags}")))
            .unwrap()
            .outcome
    };
    assert_eq!((get_outcome(""), get_outcome("--executor-memory 4g")), (Outcome::OomExecution, Outcome::Ok));
    let text = sandbox
        .run_expecting_success("run log --executor-memory 4g --set spark.sql.join.preferSortMergeJoin=false");
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_contains(&text, &["Replayed under the logged settings", "what-if", "can change the plan"]);
    assert_contains(
        &sandbox.run_expecting_success("sweep log --axis data_scale=0.1,1 --out report"),
        &["Replayed", "data_scale"],
    );
    assert_contains(
        &sandbox.run_expecting_rejection("validate log --engine model"),
        &["imported application"],
    );
    assert_contains(
        &sandbox.run_expecting_rejection("run log --engine spark"),
        &["no rows", "--engine model"],
    );
}

#[test]
fn import_reports_unmodelled_features_by_name() {
    for (pattern, replacement, name) in [
        ("\"Spark Version\":\"4.3.0\"", "\"Spark Version\":\"1.5.2\"", "before Spark 1.6"),
        ("\"nodeName\":\"Sort\"", "\"nodeName\":\"PhotonSort\"", "Photon"),
        ("\"nodeName\":\"Sort\"", "\"nodeName\":\"GpuSort\"", "RAPIDS"),
    ] {
        let sandbox = create_mixed_log_sandbox(|log| log.replace(pattern, replacement));
        assert_contains(
            &sandbox.run_expecting_rejection("import log --out job.toml"),
            &[name, "not modelled"],
        );
        assert!(!sandbox.resolve_path("job.toml").exists());
    }
    let sandbox =
        create_mixed_log_sandbox(|log| log.replace("\"nodeName\":\"Sort\"", "\"nodeName\":\"NovelSort\""));
    let (table, notes) = sandbox.run_expecting_exit(0, "import log --out job.toml");
    assert_contains(&Vec::from_iter(table.split_whitespace()).join(" "), &["even-sort not modelled"]);
    assert_contains(&notes, &["stages 1 and 4: no memory model for NovelSort"]);
}

#[test]
fn rejects_inconsistent_imported_scenario() {
    let sandbox = create_mixed_log_sandbox(|log| log);
    sandbox.run_expecting_success("import log --out job.toml");
    let text = fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    for (pattern, replacement, expected_message) in [
        ("rows = [700000, ", "rows = [", "`rows` has 1 entries in `operators[0]`, but 2 in `operators[1]`"),
        ("op = \"sort\"", "op = \"sorted\"", "unknown variant `sorted`"),
        (
            "operators = [",
            "operators = [{ op = \"filter\", rows = [1] },",
            "`operators[0]` has 0 inputs before it, but takes 1",
        ),
        ("row_bytes = 16.0", "row_bytes = nan", "`row_bytes` is NaN, but must be from 0 to 2147483647"),
        ("rows = [700000, ", "rows = [9000000000000000000, ", "the sum of `rows` times `data_scale` is 9"),
        (
            "compression = ",
            "repeats = [1, 1, 1]\ncompression = ",
            "stage 0: `rows` has 2 entries, but `repeats` has 3",
        ),
        ("data_scale = 1", "data_scale = 0", "`data_scale` must be"),
    ] {
        sandbox.write_file("edited.toml", text.replacen(pattern, replacement, 1));
        assert_contains(&sandbox.run_expecting_rejection("run edited.toml"), &[expected_message]);
    }
    assert_contains(
        &sandbox.run_expecting_rejection("run sort-shuffle --set data_scale=2"),
        &["imported application"],
    );
}

#[test]
fn truncated_log_is_imported_or_rejected() {
    let text = String::from_utf8(
        zstd::decode_all(&fs::read(get_fixture_path("what-if/shapes.zstd")).unwrap()[..]).unwrap(),
    )
    .unwrap();
    let (sandbox, lines) = (Sandbox::new(), Vec::from_iter(text.lines()));
    let imported_lengths = (1..lines.len()).step_by(lines.len() / 12).filter(|&line_count| {
        sandbox.write_file("log", lines[..line_count].join("\n"));
        let Ok(text) = eventlog::scenario_text(&eventlog::read(&sandbox.resolve_path("log")).unwrap()) else {
            return false;
        };
        let result = predict_document(
            &Document::parse(&text, "cut").unwrap(),
            &[("spark.sql.shuffle.partitions", "3")],
        );
        result.outcome == Outcome::Ok
    });
    assert!(imported_lengths.count() >= 11);
}
