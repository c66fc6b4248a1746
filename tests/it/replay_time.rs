//! Replayed and predicted times, against the times of Spark.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use spillbench::internals::run_model;
use spillbench::results::{Outcome, RunResult};
use spillbench::scenario::{Document, Override, Scenario};
use spillbench::{RunOptions, eventlog};

use crate::support::{SMALL_SORT, Sandbox, assert_contains, list_files};

const TPCH_LOG: &str = "what-if/tpch/tight.zstd";

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn import_text(name: &str) -> String {
    eventlog::scenario_text(&eventlog::read(&get_fixture_path(name)).unwrap()).unwrap()
}

/// `settings` is space-separated `KEY=VALUE` pairs.
fn predict_run(text: &str, settings: &str) -> RunResult {
    let pairs = settings.split_whitespace().map(|assignment| assignment.split_once('=').unwrap());
    let overrides = Vec::from_iter(pairs.map(|(key, value)| Override::new(key, value)));
    let scenario = Document::parse(text, "imported").unwrap().scenario(&overrides).unwrap();
    run_model(&scenario, &RunOptions::default()).unwrap()
}

/// Asserts that 90% of the logs at `paths` that can be imported replay within 5% of their application time.
fn assert_replayed_times(paths: impl IntoIterator<Item = PathBuf>, min_log_count: usize) {
    let ratios = BTreeMap::from_iter(paths.into_iter().filter_map(|path| {
        let application = eventlog::read(&path).ok()?;
        let replay = predict_run(&eventlog::scenario_text(&application).ok()?, "");
        Some((path, replay.application_ms as f64 / application.application_ms() as f64))
    }));
    let misses = Vec::from_iter(ratios.iter().filter(|(_, ratio)| (*ratio - 1.0).abs() > 0.05));
    println!("{} of {} logs are not within 5%: {misses:#?}", misses.len(), ratios.len());
    assert!(ratios.len() >= min_log_count && misses.len() * 10 <= ratios.len());
}

#[test]
fn replays_application_time_within_5_percent() {
    assert_replayed_times(
        ["cases/logs", "what-if/tpch"].iter().flat_map(|name| list_files(&get_fixture_path(name))),
        8,
    );
}

#[test]
#[ignore = "needs the logs in ../shared"]
fn replays_application_time_of_shared_logs_within_5_percent() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared");
    let names = [
        "applications/etl",
        "applications/mllib",
        "applications/tpcds",
        "cases/logs",
        "eventlogs/public",
        "eventlogs/tpch",
    ];
    let entries = names.iter().flat_map(|name| fs::read_dir(root.join(name)).unwrap());
    assert_replayed_times(entries.map(|entry| entry.unwrap().path()), 50);
}

/// A run of a grid: its import, its settings, its scale factor and its job time.
struct GridRun {
    document: Document,
    settings: BTreeMap<String, Value>,
    scale_factor: f64,
    job_ms: f64,
}

impl GridRun {
    fn get_data_per_slot(&self) -> f64 {
        let counts = ["spark.executor.instances", "spark.executor.cores"]
            .map(|key| self.settings[key].as_f64().unwrap());
        self.scale_factor / (counts[0] * counts[1])
    }

    /// The job time of `target` as predicted from this run, and by the two baselines.
    fn predict_job_ms(&self, target: &Self) -> [f64; 3] {
        let mut settings = BTreeMap::from([("spark.memory.fraction".to_owned(), Value::from(0.6))]);
        settings.extend(target.settings.clone());
        settings.insert("data_scale".to_owned(), (target.scale_factor / self.scale_factor).into());
        let overrides =
            settings.iter().map(|(key, value)| Override::new(key, &value.to_string().replace('"', "")));
        let scenario = self.document.scenario(&Vec::from_iter(overrides)).unwrap();
        let predicted_ms = run_model(&scenario, &RunOptions::default()).unwrap().job_ms as f64;
        [predicted_ms, self.job_ms, self.job_ms * target.get_data_per_slot() / self.get_data_per_slot()]
    }
}

/// The successful runs in `directory`, except those whose settings `tune` chose.
fn load_grid(directory: &Path) -> Vec<GridRun> {
    let truth: BTreeMap<String, Value> =
        serde_json::from_slice(&fs::read(directory.join("truth.json")).unwrap()).unwrap();
    let runs =
        truth.into_iter().filter(|(name, run)| !name.starts_with("advised-") && run["failed"][0].is_null());
    let load_run = |(name, run): (String, Value)| {
        let application = eventlog::read(&directory.join(format!("{name}.zstd"))).unwrap();
        GridRun {
            document: Document::parse(&eventlog::scenario_text(&application).unwrap(), &name).unwrap(),
            settings: serde_json::from_value(run["settings"].clone()).unwrap(),
            scale_factor: run["scale_factor"].as_f64().unwrap(),
            job_ms: application.job_ms() as f64,
        }
    };
    runs.map(load_run).collect()
}

/// `scripts/time_accuracy.py` prints these errors. Runs that differ only in unused heap are 13% apart.
#[test]
fn what_if_time_beats_both_baselines_on_each_grid() {
    let directories = fs::read_dir(get_fixture_path("advice")).unwrap().map(|entry| entry.unwrap().path());
    let grids = directories.filter(|path| path.is_dir()).map(|path| (load_grid(&path), path));
    let grids = Vec::from_iter(grids.filter(|(runs, _)| runs.len() >= 12));
    assert!(!grids.is_empty());
    for (runs, path) in grids {
        let pairs = runs.iter().flat_map(|source| runs.iter().map(move |target| (source, target)));
        let errors = Vec::from_iter(pairs.filter(|&(source, target)| !std::ptr::eq(source, target)).map(
            |(source, target)| {
                source.predict_job_ms(target).map(|time_ms| (time_ms / target.job_ms - 1.0).abs())
            },
        ));
        let medians @ [predicted, unchanged, proportional] = [0, 1, 2].map(|index| {
            let mut errors = Vec::from_iter(errors.iter().map(|pair_errors| pair_errors[index]));
            errors.sort_by(f64::total_cmp);
            errors[errors.len() / 2]
        });
        assert!(predicted < unchanged.min(proportional).min(0.2), "{}: {medians:?}", path.display());
    }
}

#[test]
fn estimates_time_of_stages_that_failed_or_never_ran() {
    let result = predict_run(&import_text("cases/logs/hot-list-failed.zstd"), "spark.executor.memory=8g");
    let expected_ms = eventlog::read(&get_fixture_path("cases/logs/hot-list-passed.zstd")).unwrap().job_ms();
    let [min_ms, max_ms] = result.get_time_range(result.job_ms);
    assert_eq!(result.outcome, Outcome::Ok);
    assert!((min_ms..max_ms).contains(&expected_ms), "{} ms, but Spark took {expected_ms}", result.job_ms);
}

#[test]
fn inspected_log_has_application_job_and_executor_time() {
    let result = eventlog::read(&get_fixture_path(TPCH_LOG)).unwrap().to_result();
    let cluster = result.cluster.unwrap();
    assert_eq!(
        (cluster.executors, cluster.slots_per_executor, cluster.executor_ms),
        (1, 2, result.application_ms)
    );
    // By its job events, the five queries ran for 41 s. Start-up and three schema inferences precede them.
    assert_eq!([result.application_ms, result.job_ms].map(|time_ms| time_ms / 1000), [52, 41]);
}

#[test]
fn replay_does_not_copy_logged_totals() {
    let text = import_text(TPCH_LOG);
    let edited_text = text
        .replace("logged_application_ms = ", "logged_application_ms = 9")
        .replace("logged_job_ms = ", "logged_job_ms = 9");
    let [expected, actual] = [text, edited_text].map(|text| predict_run(&text, ""));
    assert_eq!((actual.application_ms, actual.job_ms), (expected.application_ms, expected.job_ms));
}

#[test]
fn what_if_changes_task_time_and_keeps_driver_time() {
    let text = import_text(TPCH_LOG);
    let replay = predict_run(&text, "");
    for (settings, expected_ratios) in [
        ("data_scale=4", 2.0..5.0),
        ("spark.executor.cores=1", 1.0..1.7),
        ("spark.executor.memory=8g", 0.6..0.99),
        ("spark.sql.shuffle.partitions=2000 spark.sql.adaptive.enabled=false", 1.5..10.0),
    ] {
        let result = predict_run(&text, settings);
        let ratio = result.job_ms as f64 / replay.job_ms as f64;
        assert!(result.outcome == Outcome::Ok && expected_ratios.contains(&ratio), "{settings}: {ratio}");
        let [driver_ms, replayed_driver_ms] = [&result, &replay].map(|run| run.application_ms - run.job_ms);
        assert!(driver_ms.abs_diff(replayed_driver_ms) < replayed_driver_ms / 20, "{settings}");
        assert!(result.time_uncertainty > replay.time_uncertainty, "{settings}");
    }
}

#[test]
fn smaller_splits_do_not_divide_row_groups() {
    let text = r#"
        [imported]
        classifies_operators = true
        [[imported.steps]]
        [[imported.steps.stages]]
        [[imported.steps.stages.parts]]
        compression = 0.5
        operators = [
          { op = "scan", row_bytes = 24.0, files = { count = 1, bytes = 536870912 }, rows = [0, 9000, 0, 9000] },
          { op = "shuffle_write", partitioning = "hash", row_bytes = 24.0, rows = [0, 9000, 0, 9000] },
        ]"#;
    for (settings, expected_task_count, expected_group_count) in
        [("spark.sql.files.maxPartitionBytes=32m", 16, 2), ("data_scale=3", 12, 6)]
    {
        let row_counts =
            Vec::from_iter(predict_run(text, settings).tasks().map(|task| task.shuffle_write_records));
        assert_eq!(row_counts.len(), expected_task_count, "{settings}");
        let nonzero_counts = Vec::from_iter(row_counts.into_iter().filter(|&row_count| row_count > 0));
        assert_eq!(nonzero_counts, vec![9000; expected_group_count], "{settings}");
    }
}

#[test]
fn slots_contend_only_on_shared_host() {
    let shared_text = import_text(TPCH_LOG);
    let [shared_speedup, cluster_speedup] =
        [shared_text.clone(), shared_text.replace("host_cores = 2, ", "")].map(|text| {
            let [one_slot_ms, two_slot_ms] = [1, 2].map(|count| {
                predict_run(&text, &format!("spark.executor.memory=8g spark.executor.cores={count}")).job_ms
                    as f64
            });
            one_slot_ms / two_slot_ms
        });
    assert!(shared_speedup < cluster_speedup / 1.2, "{shared_speedup}, {cluster_speedup}");
}

#[test]
fn dynamic_allocation_releases_executors_while_driver_is_idle() {
    let text = import_text(TPCH_LOG).replace("shutdown_ms = ", "shutdown_ms = 100000");
    let [static_result, dynamic_result] = [false, true].map(|is_enabled| {
        predict_run(&text, &format!(
            "spark.executor.instances=4 spark.dynamicAllocation.maxExecutors=4 spark.dynamicAllocation.enabled={is_enabled}"
        ))
    });
    assert_eq!(static_result.cluster.unwrap().executor_ms, 4 * static_result.application_ms);
    assert!(dynamic_result.cluster.unwrap().executor_ms < 2 * dynamic_result.application_ms);
}

#[test]
fn run_shows_logged_replayed_and_predicted_time() {
    let sandbox = Sandbox::with_job(&import_text(TPCH_LOG));
    let output = sandbox.run_expecting_success("run job.toml --executor-memory 2g");
    let row = output.lines().find(|line| line.starts_with("Queries and jobs")).unwrap();
    assert_eq!((row.matches(" s").count(), row.matches(" to ").count()), (5, 1), "{row}");
}

#[test]
fn rejects_invalid_times() {
    let text = import_text(TPCH_LOG);
    for (original, replacement, expected) in [
        ("launch_ms = ", "launch_ms = -", "`launch_ms` is -"),
        ("task_factors = [", "task_factors = [nan, ", "`time.task_factors` is NaN"),
        ("host_cores = 2", "host_cores = 0", "`imported.time.host_cores` is 0"),
        ("logged_peak =", "profile = 3\nlogged_peak =", "`profile` is 3"),
    ] {
        let sandbox = Sandbox::with_job(&text.replace(original, replacement));
        assert_contains(&sandbox.run_expecting_rejection("run job.toml"), &[expected]);
    }
    let sandbox = Sandbox::with_job(&format!("{SMALL_SORT}[task_costs]\ngc_factor = -1"));
    assert_contains(&sandbox.run_expecting_rejection("check job.toml"), &["`gc_factor` is -1"]);
}

#[test]
fn calibrate_transfers_task_costs_from_log_to_scenario() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    sandbox.write_file("log", fs::read(get_fixture_path(TPCH_LOG)).unwrap());
    let calibrated_text = SMALL_SORT.to_owned() + &sandbox.run_expecting_success("calibrate log");
    let [default_ms, calibrated_ms] = [SMALL_SORT, &calibrated_text]
        .map(|text| run_model(&Scenario::parse(text).unwrap(), &RunOptions::default()).unwrap().job_ms);
    assert!((2 * default_ms..2000).contains(&calibrated_ms), "{default_ms}, {calibrated_ms}");
    assert_contains(&sandbox.run_expecting_rejection("calibrate job.toml"), &["no measured task times"]);
}
