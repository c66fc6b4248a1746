//! The heap verdict against runs of real Spark near the heap limit.

use std::collections::BTreeMap;

use serde::Deserialize;
use spillbench::RunOptions;
use spillbench::internals::run_model;
use spillbench::results::{Outcome, RunResult};
use spillbench::scenario::{Document, Override, Scenario};

#[derive(Deserialize)]
struct Ladders {
    runs: Vec<Ladder>,
}

/// One JVM whose table grows with each step.
#[derive(Deserialize)]
struct Ladder {
    name: String,
    /// The number of steps that Spark finished. It failed in the next one, if there is one.
    #[serde(rename = "survived")]
    finished_step_count: usize,
    scenario: String,
}

/// The format of `scripts/record_heap_runs.py`.
#[derive(Deserialize)]
struct Recordings {
    runs: Vec<RecordedRun>,
    shapes: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
struct RecordedRun {
    jvm: String,
    java: u32,
    shape: String,
    /// Space-separated `KEY=VALUE` overrides of the shape.
    set: String,
    failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Safe,
    AtRisk,
    Fails,
}

impl Verdict {
    fn from_result(result: &RunResult) -> Self {
        match (result.outcome, result.heap.as_ref().unwrap().at_risk) {
            (Outcome::Ok, false) => Self::Safe,
            (Outcome::Ok, true) => Self::AtRisk,
            _ => Self::Fails,
        }
    }
}

fn run_scenario(scenario: &Scenario) -> RunResult {
    run_model(scenario, &RunOptions::default()).unwrap()
}

/// Each recorded run that is or is not held out, with its prediction.
fn predict_recordings(is_held_out: bool) -> Vec<(RecordedRun, RunResult)> {
    let Recordings { runs, shapes } = toml::from_str(include_str!("../fixtures/heap-runs.toml")).unwrap();
    let predict_run = |run: RecordedRun| {
        let overrides_text = format!("java_version={} {}", run.java, run.set);
        let pairs = overrides_text.split(' ').map(|assignment| assignment.split_once('=').unwrap());
        let overrides = Vec::from_iter(pairs.map(|(key, value)| Override::new(key, value)));
        let scenario =
            Document::parse(&shapes[&run.shape], &run.shape).unwrap().scenario(&overrides).unwrap();
        (run, run_scenario(&scenario))
    };
    runs.into_iter().filter(|run| run.jvm.starts_with("held-out") == is_held_out).map(predict_run).collect()
}

/// Each sample is a label, whether Spark failed, and the prediction.
#[track_caller]
fn assert_verdicts_hold(samples: &[(String, bool, RunResult)]) {
    let mut failure_count = 0;
    let mut false_alarms = Vec::new();
    for (label, has_failed, result) in samples {
        match (Verdict::from_result(result), has_failed) {
            (Verdict::Safe, true) => panic!("{label} failed, but is called safe"),
            (Verdict::Fails, true) => failure_count += 1,
            (Verdict::Fails, false) => false_alarms.push(label),
            _ => {}
        }
    }
    assert!(
        failure_count > 0 && 9 * false_alarms.len() <= failure_count,
        "{failure_count}: {false_alarms:?}"
    );
}

#[test]
fn verdict_holds_on_fitted_runs() {
    let mut results = Vec::new();
    for ladder in toml::from_str::<Ladders>(include_str!("../fixtures/heap-ladder.toml")).unwrap().runs {
        let scenario = Scenario::parse(&ladder.scenario).unwrap();
        for (step_count, has_failed) in
            [(ladder.finished_step_count, false), (ladder.finished_step_count + 1, true)]
        {
            let Some(steps @ [_, ..]) = scenario.steps.get(..step_count) else { continue };
            let result = run_scenario(&Scenario { steps: steps.to_vec(), ..scenario.clone() });
            results.push((ladder.name.clone(), has_failed, result));
        }
    }
    results.extend(
        predict_recordings(false).into_iter().map(|(run, result)| (format!("{run:?}"), run.failed, result)),
    );
    assert_verdicts_hold(&results);
}

#[test]
fn verdict_holds_on_held_out_runs() {
    let runs = predict_recordings(true);
    assert!(runs.len() >= 40);
    assert_verdicts_hold(&Vec::from_iter(
        runs.into_iter().map(|(run, result)| (format!("{run:?}"), run.failed, result)),
    ));
}

/// Scaled down, the first shape succeeded twice and the second failed: `concurrent-readers` and `wide-lists`.
#[test]
fn racing_readers_and_borderline_list_are_at_risk() {
    for text in [
        include_str!("../fixtures/cases/scenarios/many-spill-readers.toml"),
        include_str!("../fixtures/cases/scenarios/wide-lists.toml"),
    ] {
        assert_eq!(Verdict::from_result(&run_scenario(&Scenario::parse(text).unwrap())), Verdict::AtRisk);
    }
}
