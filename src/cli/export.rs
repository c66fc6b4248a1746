//! `spillbench export`.

use std::path::PathBuf;

use super::names::NameArgs;
use super::{output, report};
use crate::Result;
use crate::analysis::trial::ModelSource;
use crate::report::{diagnose_log, format_run_findings, format_sweep};

const EXAMPLES: &str = "\
Examples:
  spillbench export report points > points.json
  spillbench export baseline.json tasks > tasks.json";

/// Print one table of a stored result or an event log as a JSON list of rows, for a data frame
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ExportArgs {
    /// A sweep's directory, output of `run --json` or `inspect --json`, or an event log
    result: PathBuf,
    /// What to print
    #[arg(value_enum)]
    part: Part,
    #[command(flatten)]
    names: NameArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// One row for each run
    Points,
    /// One row for each stage attempt
    Stages,
    /// One row for each task attempt
    Tasks,
    /// One row for each operator. A sweep has none
    Operators,
    /// One row for each finding. A sweep has none
    Findings,
    /// The conclusion, as text
    Summary,
}

/// Prints the part of the result.
pub fn run_command(args: &ExportArgs) -> Result<()> {
    let sweeps =
        report::load_sweeps(std::slice::from_ref(&args.result), args.names.policy(), |application| {
            diagnose_log(application, ModelSource::Log(application))
        })?;
    let sweep = &sweeps[0];
    match args.part {
        Part::Points => output::print_json(&sweep.list_point_rows()),
        Part::Stages => output::print_json(&sweep.list_stage_rows()),
        Part::Tasks => output::print_json(&sweep.list_task_rows()),
        Part::Operators => output::print_json(&sweep.list_operator_rows()),
        Part::Findings => output::print_json(&sweep.list_finding_rows()),
        Part::Summary => {
            output::print_text(match sweep.points.first().and_then(|point| point.runs.first()) {
                Some(run) if sweep.axes.is_empty() => format_run_findings(run, false),
                _ => format_sweep(sweep),
            })
        }
    }
}
