//! `spillbench run`.

use std::path::PathBuf;
use std::sync::Arc;

use super::engine::{EngineArgs, RepeatArgs};
use super::goal::PriceArgs;
use super::input::{self, ScenarioArgs};
use super::spark::SparkOutputArgs;
use super::{output, progress, spark};
use crate::analysis::operators::{add_logged_names, add_operators};
use crate::analysis::trial::ModelSource;
use crate::engine::RunOptions;
use crate::eventlog::Application;
use crate::replay::what_if;
use crate::report::Inspection;
use crate::report::Millis;
use crate::results::{RunResult, Sweep};
use crate::runner::Engine;
use crate::scenario::Scenario;
use crate::{Error, Result, report};

const EXAMPLES: &str = "\
Examples:
  spillbench run job.toml
  spillbench run query.sql --table sales=data/sales --executor-memory 2g
  spillbench run job.toml --set spark.memory.fraction=0.3 --set tables.events.rows=1000000
  spillbench run job.toml --properties-file spark-defaults.conf --executor-memory 2g --json
  spillbench run job.toml --variant salted --warmup 1 --repeat 5 --sync-files";

/// Run a scenario, and show what spilled or failed and why
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct RunArgs {
    /// Print the result as JSON, and nothing else on standard output
    #[arg(long)]
    json: bool,
    /// Print the result as CSV, one row for each stage of each repeat
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Show every finding, query and operator, not only the costliest
    #[arg(long, conflicts_with_all = ["json", "csv"])]
    all: bool,
    /// Also write the tasks, spills and pool over time to a file that Perfetto opens
    #[arg(long, value_name = "FILE", conflicts_with = "csv")]
    trace: Option<PathBuf>,
    /// With the model engine, report metric ranges over this many task schedules [default: up to 8]
    #[arg(long, value_name = "N", conflicts_with = "csv", value_parser = clap::value_parser!(u64).range(1..=1000))]
    schedules: Option<u64>,
    #[command(flatten)]
    prices: PriceArgs,
    #[command(flatten)]
    scenario: ScenarioArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    timing: RepeatArgs,
    #[command(flatten)]
    spark_output: SparkOutputArgs,
}

/// Prints the median run, or with `--csv` every repeat.
pub fn run_command(mut args: RunArgs) -> Result<()> {
    let name_policy = args.scenario.names.policy();
    let (document, application) = input::read_document_with_log(&args.scenario.path, name_policy)?;
    let document = document.with_name_policy(name_policy);
    args.engine.select_engine(&document);
    let args = &args;
    let overrides = args.scenario.changes.collect_overrides()?;
    let scenario = document.checked_scenario(&overrides, &|scenario| args.engine.engine.faults(scenario))?;
    if args.engine.engine != Engine::Spark {
        spark::reject_spark_flags(&args.spark_output)?;
    }
    if args.engine.engine != Engine::Model && args.schedules.is_some() {
        let help = "add --engine model, or sweep over schedule_seed";
        return Err(Error::Input(format!("--schedules needs the model engine\nhelp: {help}")));
    }
    if let Some(directory) = &args.spark_output.dry_run {
        return args.engine.spark.write_dry_run(&scenario, directory);
    }
    args.trace.iter().try_for_each(|path| report::check_trace_path(path))?;
    let recording_path = args.spark_output.resolve_recording_path(&args.scenario)?;
    let replay =
        if what_if::is_what_if(&scenario) { what_if::replay_log(&scenario)?.map(Arc::new) } else { None };
    let mut runs = run_repeats(args, &scenario, replay.clone())?;
    if let Some(path) = recording_path {
        spark::save_recording(&runs, &scenario, &path)?;
    }
    runs.iter_mut().for_each(|run| run.set_prices(args.prices.to_prices()));
    if args.csv {
        return output::print_with(|stdout| Sweep::from_repeats(runs).write_csv(stdout));
    }
    let mut result = take_median(&mut runs);
    if args.engine.engine == Engine::Model {
        what_if::add_ranges(&mut result, &scenario, args.schedules)?;
    }
    add_operators(&mut result, &scenario);
    let baseline = (args.engine.engine == Engine::Model).then(|| result.clone());
    let source =
        ModelSource::Scenario { document: &document, overrides: &overrides, baseline: baseline.as_ref() };
    let inspection = add_diagnosis(&mut result, &scenario, application.as_ref(), source);
    if args.json {
        output::print_json(&result)?;
    } else {
        let replay_text = format_replay_section(&scenario, replay.as_deref().unwrap_or(&result))?;
        output::print_text(format_run(&result, inspection.as_ref(), replay_text, args.all))?;
    }
    args.trace.iter().try_for_each(|path| report::write_trace(&result, path))
}

/// Sets the findings of `result`. A log that is replayed unchanged has the findings that `inspect` draws from
/// Spark's own metrics, and that inspection is returned.
fn add_diagnosis<'a>(
    result: &mut RunResult,
    scenario: &Scenario,
    application: Option<&'a Application>,
    source: ModelSource,
) -> Option<Inspection<'a>> {
    let is_what_if = what_if::is_what_if(scenario);
    let log_source = if is_what_if { ModelSource::None } else { source };
    let inspection = application.map(|application| Inspection::with_model(application, log_source));
    inspection.iter().for_each(|inspection| add_logged_names(result, inspection.get_result()));
    let inspection = inspection.filter(|_| !is_what_if);
    result.diagnosis = match &inspection {
        Some(inspection) => inspection.get_result().copy_diagnosis_for(result),
        None => Some(report::diagnose_run(result, source, scenario.name_policy)),
    };
    inspection
}

/// The accuracy of `replay`, and the variations of a what-if. Empty unless `scenario` is imported.
fn format_replay_section(scenario: &Scenario, replay: &RunResult) -> Result<String> {
    let Some(imported) = &scenario.imported else { return Ok(String::new()) };
    let is_changed = what_if::is_what_if(scenario)
        && (scenario.scales_data() || scenario.settings.resolved() != replay.settings);
    let variations = if is_changed { what_if::run_variations(scenario)? } else { Vec::new() };
    Ok(report::format_replay(imported, replay, &variations))
}

/// The findings, then `replay_text`, then the metrics of `result`.
fn format_run(
    result: &RunResult,
    inspection: Option<&Inspection>,
    replay_text: String,
    shows_all: bool,
) -> String {
    let details = report::format_run_details(result, shows_all);
    report::join_sections(match inspection {
        Some(inspection) => {
            [inspection.format_findings(shows_all), replay_text, report::format_run_title(result), details]
        }
        None => [report::format_run_findings(result, shows_all), replay_text, String::new(), details],
    })
}

fn run_repeats(
    args: &RunArgs,
    scenario: &Scenario,
    replay: Option<Arc<RunResult>>,
) -> Result<Vec<RunResult>> {
    let (mut options, _signal_guard) = args.engine.create_run_options();
    options.shared_replay = replay;
    options.event_log.clone_from(&args.spark_output.event_log);
    let run = || {
        let on_progress = args.engine.engine.is_timed().then(progress::create_stage_callback);
        args.engine.run_scenario(scenario, &RunOptions { on_progress, ..options.clone() })
    };
    for _ in 0..args.timing.warmup {
        run()?;
    }
    (0..args.timing.repeat.get()).map(|_| run()).collect()
}

/// Removes the run with the median wall time (the lower median), and adds a note with the range.
fn take_median(runs: &mut Vec<RunResult>) -> RunResult {
    let get_wall_time = |run: &RunResult| Millis(run.job_ms);
    runs.sort_by_key(get_wall_time);
    let times: Vec<Millis> = runs.iter().map(get_wall_time).collect();
    let mut median = runs.swap_remove((runs.len() - 1) / 2);
    if let [min_time, .., max_time] = times[..] {
        let run_count = times.len();
        let time = get_wall_time(&median);
        median
            .notes
            .push(format!("This is the median of {run_count} runs: {time}, from {min_time} to {max_time}."));
    }
    median
}
