//! Random SQL queries against recordings of real Spark. `scripts/random_draw.py` draws and records them.

use std::path::PathBuf;

use spillbench::internals::SparkComparison;
use spillbench::results::{Outcome, Recording, RunResult};
use spillbench::{Engine, RunOptions, Scenario};

/// The number of queries on which the model engine is within tolerance, as in `docs/fidelity.md`.
const PUBLISHED_MATCH_COUNT: usize = 36;

/// Runs each scenario in `tests/fixtures/sql/DIRECTORY`, and returns it with its result and its recording.
fn run_cases(directory: &str, engine: Engine) -> Vec<(Scenario, RunResult, Recording)> {
    let project_root = glob::Pattern::escape(env!("CARGO_MANIFEST_DIR"));
    let options = RunOptions { spill_dir: Some(env!("CARGO_TARGET_TMPDIR").into()), ..RunOptions::default() };
    let run_case = |path: PathBuf| {
        let scenario = Scenario::load(&path).unwrap();
        let result = engine.run(&scenario, &options).unwrap();
        (scenario, result, Recording::load(&Recording::get_default_path(&path, None)).unwrap())
    };
    let paths = glob::glob(&format!("{project_root}/tests/fixtures/sql/{directory}/*.toml")).unwrap();
    paths.flatten().map(run_case).collect()
}

#[test]
fn native_engine_gives_spark_answer_to_100_random_queries() {
    let mut query_count = 0;
    for (scenario, result, recording) in run_cases("answers", Engine::Native) {
        for (index, (step, expected)) in result.steps.iter().zip(&recording.runs()[0].steps).enumerate() {
            assert_eq!(step.answer, Some(expected.answer.unwrap()), "{}, step {index}", scenario.name);
            assert_eq!(step.descents.unwrap_or(0), 0, "{}, step {index}", scenario.name);
            query_count += 1;
        }
    }
    assert_eq!(query_count, 100);
}

#[test]
fn model_engine_has_published_accuracy_on_50_random_queries() {
    let cases = run_cases("draw", Engine::Model);
    let mut mismatched_queries = Vec::new();
    for (scenario, result, recording) in &cases {
        let is_safe = result.outcome == Outcome::Ok && !result.heap.as_ref().is_some_and(|heap| heap.at_risk);
        let has_failed = recording.runs().iter().any(|run| run.outcome != Outcome::Ok);
        assert!(!(is_safe && has_failed), "{}", scenario.name);
        let mismatches = SparkComparison::new(result, recording, &scenario.settings).list_mismatches();
        if !mismatches.is_empty() {
            mismatched_queries.push((&scenario.name, mismatches));
        }
    }
    assert_eq!(cases.len(), 50);
    assert!(cases.len() - mismatched_queries.len() >= PUBLISHED_MATCH_COUNT, "{mismatched_queries:#?}");
}
