//! `spillbench sweep`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::engine::{EngineArgs, RepeatArgs};
use super::goal::GoalArgs;
use super::input::ScenarioArgs;
use super::title::TitleArgs;
use super::{output, progress, signals};
use crate::redact::replace_control_characters;
use crate::scenario::{Document, Override, SweepAxis};
use crate::sweep::{SweepOptions, SweepRunner};
use crate::{Error, Result, report};

const EXAMPLES: &str = "\
Examples:
  spillbench sweep job.toml --out report
  spillbench sweep job.toml --out report --axis spark.executor.cores=2,4 \\
    --axis tables.events.zipf=0,1
  spillbench sweep query.sql --table sales=data/sales --out report \\
    --axis spark.executor.memory=1g,2g
  spillbench sweep job.toml --out timed --warmup 1 --repeat 5 --sync-files

Each run is saved when it ends. After an interrupt or a crash, the same command resumes the sweep.";

/// Run every combination of the swept settings, and write the report
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct SweepArgs {
    /// The output directory for the results, the plots and index.html
    #[arg(long, short, value_name = "DIR")]
    out: PathBuf,
    /// Vary a Spark key or scenario path. Any --axis replaces the scenario's [sweep]
    #[arg(long, value_name = "KEY=V1,V2,...")]
    axis: Vec<String>,
    #[command(flatten)]
    plot: TitleArgs,
    #[command(flatten)]
    goal: GoalArgs,
    #[command(flatten)]
    scenario: ScenarioArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    timing: RepeatArgs,
}

/// Runs the pending points, then writes the report and prints its summary.
pub fn run_command(mut args: SweepArgs) -> Result<()> {
    let document = args.scenario.load_document()?;
    args.engine.select_engine(&document);
    let overrides = args.scenario.changes.collect_overrides()?;
    let mut options = SweepOptions::new(args.engine.engine);
    options.axes = Some(select_axes(&args, &document)?);
    options.repeat_count = args.timing.repeat;
    options.warmup_count = args.timing.warmup;
    options.spark = args.engine.spark.to_options();
    options.goal = args.goal.to_goal();
    options.command = format_command_line();
    // The guard is dropped here, so a signal terminates the process immediately until the runs start.
    options.run_options = args.engine.create_run_options().0;

    report::check_directory(&args.out)?;
    let runner = SweepRunner::open(&document, &overrides, &args.out, &options)?;
    super::import::print_replay(&runner.grid.scenario(0))?;
    if let stored_count @ 1.. = runner.count_stored_runs() {
        output::print_note(format_args!("reusing {stored_count} runs stored in {}", args.out.display()));
    }
    run_with_progress(&args, &runner).inspect_err(|_| {
        if let stored_count @ 1.. = runner.count_stored_runs() {
            output::print_note(format_args!(
                "{stored_count} of {} runs are saved; the same command resumes the sweep",
                runner.run_count
            ));
        }
    })?;
    let report_options = report::ReportOptions { title: args.plot.title.clone(), ..Default::default() };
    let sweep = runner.finish(|sweep| {
        report::write_with_options(std::slice::from_ref(sweep), &args.out, &report_options)
    })?;
    output::print_text(format_args!(
        "{}\nReport: {}\n",
        report::format_sweep(&sweep),
        args.out.join("index.html").display()
    ))
}

fn run_with_progress(args: &SweepArgs, runner: &SweepRunner<'_>) -> Result<()> {
    let _signal_guard = signals::defer_signals();
    let pending_count: usize = runner.list_pending_rounds().iter().map(Vec::len).sum();
    let bar = progress::create_run_bar(pending_count + usize::from(args.timing.warmup));
    runner.run_pending(&|point, scenario, options| {
        bar.set_message(replace_control_characters(&runner.grid.label(point)));
        args.engine.run_scenario(scenario, options).inspect(|_| bar.inc(1))
    })
}

/// Returns the `--axis` values, or else the scenario's axes without the keys that flags override.
fn select_axes(args: &SweepArgs, document: &Document) -> Result<Vec<SweepAxis>> {
    let fixed_paths: BTreeSet<String> =
        args.scenario.changes.parse_flag_overrides()?.iter().map(Override::path).collect();
    if args.axis.is_empty() {
        return Ok(document
            .axes()?
            .iter()
            .filter(|axis| !fixed_paths.contains(&axis.path()))
            .cloned()
            .collect());
    }
    let parse = |text: &String| match SweepAxis::parse("--axis", text)? {
        axis if fixed_paths.contains(&axis.path()) => Err(Error::Input(format!(
            "{} is both set and an --axis on the command line\nhelp: remove one of them",
            axis.path()
        ))),
        axis => Ok(axis),
    };
    args.axis.iter().map(parse).collect()
}

/// This process's command line, quoted for a shell.
fn format_command_line() -> String {
    let words = std::env::args_os().skip(1).map(|word| crate::shell::quote_word(&word.to_string_lossy()));
    std::iter::once("spillbench".to_owned()).chain(words).collect::<Vec<_>>().join(" ")
}
