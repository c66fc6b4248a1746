//! Fuzzes the model engine and its text report with scenarios that pass validation.

use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use spillbench::internals::validate_scenario;
use spillbench::results::RunResult;
use spillbench::scenario::{Document, Override, Scenario};
use spillbench::{Engine, Error, RunOptions, report};

use super::{ignore_input_error, may_reference_files};

/// A valid scenario can run for minutes, so it is interrupted. Ignoring the interrupt is a bug.
const RUN_TIMEOUT: Duration = Duration::from_millis(200);

pub fn check_input(input: &[u8]) {
    if may_reference_files(input) {
        return;
    }
    let Some(document) = ignore_input_error(Document::parse(&String::from_utf8_lossy(input), "job")) else {
        return;
    };
    let variants = document.variants();
    let variant = variants.get(input.len() % variants.len().max(1));
    let overrides = Vec::from_iter(variant.map(|name| Override::new(Override::VARIANT, name)));
    if let Some(result) =
        ignore_input_error(document.checked_scenario(&overrides, &validate_scenario)).and_then(run_model)
    {
        report::run_text(&result);
    }
}

pub fn run_model(scenario: Scenario) -> Option<RunResult> {
    run_engine(Engine::Model, scenario)
}

pub fn run_engine(engine: Engine, scenario: Scenario) -> Option<RunResult> {
    let options = RunOptions::default();
    let (finish_sender, finish_receiver) = mpsc::channel::<()>();
    let interrupt = options.interrupt.clone();
    thread::spawn(move || {
        let _ = finish_receiver.recv_timeout(RUN_TIMEOUT);
        interrupt.0.store(true, Ordering::Relaxed);
    });
    let result = engine.run(&scenario, &options);
    drop(finish_sender);
    if matches!(result, Err(Error::Interrupted)) { None } else { ignore_input_error(result) }
}
