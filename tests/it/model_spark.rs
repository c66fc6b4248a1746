//! Compares the model engine with baselines recorded on Spark.

use std::fs;
use std::path::{Path, PathBuf};

use spillbench::RunOptions;
use spillbench::internals::{SparkComparison, calibrate_costs, model, native, run_model};
use spillbench::results::{Outcome, Recording, RunResult};
use spillbench::scenario::{CostKind, Scenario};

use crate::support::{Sandbox, assert_contains};

/// Ratios of modelled task time to Spark's CPU time, as published in `results/fidelity.md`.
const PUBLISHED_TIME_RATIOS: [(&str, f64); 14] = [
    ("aggregate-fits", 0.72),
    ("aggregate-spills", 1.27),
    ("aggregate-zipf", 0.89),
    ("cache-bytes", 0.91),
    ("cache-objects", 1.15),
    ("join-hash", 0.78),
    ("join-merge", 0.95),
    ("list-payloads", 0.78),
    ("list-values", 1.23),
    ("shuffle-500", 0.65),
    ("sort-fits", 0.73),
    ("sort-narrow", 1.13),
    ("sort-spills", 0.91),
    ("sort-wide", 1.97),
];

type RunEngine = fn(&Scenario, &RunOptions) -> spillbench::Result<RunResult>;

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn load_case(path: &Path) -> (Scenario, Recording) {
    (Scenario::load(path).unwrap(), Recording::load(&Recording::get_default_path(path, None)).unwrap())
}

fn load_cases(directory: &str) -> Vec<(Scenario, Recording)> {
    let files = fs::read_dir(get_fixture_path(directory)).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "toml")).collect();
    paths.sort();
    assert!(paths.len() >= 14, "{directory} has fewer than 14 cases");
    paths.iter().map(|path| load_case(path)).collect()
}

fn predict_scenario(scenario: &Scenario) -> RunResult {
    run_model(scenario, &RunOptions::default()).unwrap()
}

/// Verifies the README's accuracy: `run_engine` is within tolerance of Spark on `expected_count` of the 50 random
/// jobs, and predicts whether each one spills or fails.
fn assert_random_jobs_match(run_engine: RunEngine, expected_count: usize) {
    let (jobs, mut mismatched_jobs) = (load_cases("draw"), Vec::new());
    let options = RunOptions { spill_dir: Some(env!("CARGO_TARGET_TMPDIR").into()), ..RunOptions::default() };
    let has_spill = |result: &RunResult| result.totals().disk_bytes_spilled > 0;
    for (scenario, baseline) in &jobs {
        let result = run_engine(scenario, &options).unwrap();
        let mismatches = SparkComparison::new(&result, baseline, &scenario.settings).list_mismatches();
        assert!(
            !mismatches.iter().any(|mismatch| mismatch.starts_with("outcome")),
            "{}: {mismatches:?}",
            scenario.name
        );
        let has_same_spill = baseline.runs().iter().any(|run| has_spill(run) == has_spill(&result));
        assert!(has_same_spill || result.outcome != Outcome::Ok, "{}", scenario.name);
        if !mismatches.is_empty() {
            mismatched_jobs.push(format!("{}: {mismatches:?}", scenario.name));
        }
    }
    assert_eq!(
        (jobs.len(), jobs.len() - mismatched_jobs.len()),
        (50, expected_count),
        "{mismatched_jobs:#?}"
    );
}

#[test]
fn model_engine_matches_spark_on_44_of_50_random_jobs() {
    assert_random_jobs_match(run_model, 44);
}

#[test]
#[ignore = "runs 50 full-size jobs"]
fn native_engine_matches_spark_on_48_of_50_random_jobs() {
    assert_random_jobs_match(native::run, 48);
}

fn compute_time_ratio(scenario: &Scenario, baseline: &Recording) -> f64 {
    predict_scenario(scenario).totals().run_ms as f64 / baseline.runs()[0].totals().run_ms as f64
}

#[test]
fn model_is_within_tolerance_of_every_baseline() {
    for (scenario, baseline) in ["golden", "timed"].into_iter().flat_map(load_cases) {
        let mismatches = SparkComparison::new(&predict_scenario(&scenario), &baseline, &scenario.settings)
            .list_mismatches();
        assert_eq!(mismatches, [""; 0], "{}", scenario.name);
    }
}

/// `--nocapture` prints the ratios for `results/fidelity.md`.
#[test]
fn modelled_task_time_has_published_ratio_to_spark_cpu_time() {
    for (name, expected_ratio) in PUBLISHED_TIME_RATIOS {
        let (scenario, baseline) = load_case(&get_fixture_path(&format!("timed/{name}.toml")));
        let ratio = compute_time_ratio(&scenario, &baseline);
        println!("{name:<18}{:>6} ms  {ratio:.2}", baseline.runs()[0].totals().run_ms);
        assert!((ratio - expected_ratio).abs() <= 0.015, "{name}: {ratio}");
    }
}

#[test]
fn calibration_recovers_from_scaled_costs() {
    let (mut scenario, baseline) = load_case(&get_fixture_path("timed/join-merge.toml"));
    for cost_kind in CostKind::all() {
        let factor = if cost_kind == CostKind::Scan { 30.0 } else { 5.0 };
        scenario.settings.costs[cost_kind] = scenario.settings.costs[cost_kind].scale_by(factor);
    }
    let calibration = calibrate_costs(&scenario, &baseline.runs()[0], &RunOptions::default()).unwrap();
    assert!(
        calibration.max_errors[0] > 5.0 && calibration.max_errors[1] < 0.15,
        "{:?}",
        calibration.max_errors
    );
    scenario.settings.costs = calibration.costs;
    assert!((compute_time_ratio(&scenario, &baseline) - 1.0).abs() < 0.1);
}

#[test]
fn calibrate_prints_valid_costs_and_rejects_unusable_results() {
    let path = get_fixture_path("timed/sort-wide.toml");
    let (text, baseline) = (fs::read_to_string(&path).unwrap(), load_case(&path).1);
    let sandbox = Sandbox::with_job(&text);
    sandbox.write_file("spark.json", serde_json::to_string(&baseline.runs()[0]).unwrap());
    let costs = sandbox.run_expecting_success("calibrate job.toml --result spark.json");
    assert!(
        (compute_time_ratio(&Scenario::parse(&(text + &costs)).unwrap(), &baseline) - 1.0).abs() < 0.05,
        "{costs}"
    );

    sandbox.write_file("model.json", sandbox.run_expecting_success("run job.toml --engine model --json"));
    assert_contains(
        &sandbox.run_expecting_rejection("calibrate job.toml --result model.json"),
        &["modelled, not measured"],
    );
    let stderr =
        sandbox.run_expecting_rejection("calibrate job.toml --result spark.json --set steps.0.op=scan");
    assert_contains(&stderr, &["do not match those of the scenario"]);
    sandbox.write_file("bad.toml", "costs.sort = { record_ns = -1, byte_ns = 0 }");
    assert_contains(&sandbox.run_expecting_rejection("check bad.toml"), &["from 0 to 1,000,000"]);
}

#[test]
fn schedule_range_overlaps_range_of_spark_runs() {
    let (scenario, baseline) = load_case(&get_fixture_path("golden/cores-4-sort-hot-key.toml"));
    let mut result = predict_scenario(&scenario);
    model::add_ranges(&mut result, &scenario, None, |schedule| Ok(predict_scenario(schedule))).unwrap();
    let ranges = result.ranges.as_ref().unwrap();
    let [min_peak_bytes, max_peak_bytes] = ranges.steps[0].peak_execution_memory;
    assert_eq!((ranges.schedules, ranges.deaths), (8, 0));
    assert!(
        min_peak_bytes < max_peak_bytes
            && (min_peak_bytes..=max_peak_bytes).contains(&result.totals().peak_execution_memory)
    );
    assert!(
        baseline
            .runs()
            .iter()
            .any(|run| (min_peak_bytes..=max_peak_bytes).contains(&run.totals().peak_execution_memory))
    );
}
