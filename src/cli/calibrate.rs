//! `spillbench calibrate`.

use std::path::PathBuf;

use super::input::ScenarioArgs;
use super::output;
use crate::engine::RunOptions;
use crate::results::Sweep;
use crate::runner::{Engine, calibrate_costs, summarize_task_costs};
use crate::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  spillbench calibrate /tmp/spark-events/app-20270102-0001 >> job.toml
  spillbench run small.toml --engine spark --json > measured.json
  spillbench calibrate small.toml --result measured.json >> large.toml";

/// Fit the model engine's costs to the task times of an event log or a measured run, and print them as TOML
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct CalibrateArgs {
    /// The output of `run --json` for this scenario, from the native or the Spark engine. Not for an event log
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
    #[command(flatten)]
    scenario: ScenarioArgs,
}

/// Prints a `[task_costs]` or a `[costs]` table that can be appended to a scenario.
pub fn run_command(args: &CalibrateArgs) -> Result<()> {
    let scenario = args.scenario.load_scenario(&|scenario| Engine::Model.faults(scenario))?;
    let Some(result_path) = &args.result else {
        let costs = scenario.imported.as_deref().and_then(summarize_task_costs).ok_or_else(|| {
            let label = crate::logstore::format_label(&args.scenario.path);
            let path = label.display();
            Error::Input(format!(
                "{path} has no measured task times\nhelp: pass an event log, or add --result with the output of `run --json`"
            ))
        })?;
        return output::print_text(format!(
            "\n# The median of the costs that are fitted to each stage of an event log.\n{costs}"
        ));
    };
    let stored_sweep = Sweep::load(result_path)?;
    let Some(measured_run) = stored_sweep
        .points
        .first()
        .filter(|_| stored_sweep.points.len() == 1)
        .and_then(|point| point.runs.first())
    else {
        let path = result_path.display();
        return Err(Error::Input(format!(
            "{path} is not the result of one run\nhelp: pass the output of `run --json`"
        )));
    };
    let fit = calibrate_costs(&scenario, measured_run, &RunOptions::default())?;
    let [initial_error, fitted_error] = fit.max_errors.map(|error| (100.0 * error).round());
    output::print_text(format!(
        "\n# Fitted to {} stage(s) of a measured run. The largest error of a stage went from {initial_error}% to {fitted_error}%.\n{}",
        fit.stage_count, fit.costs
    ))
}
