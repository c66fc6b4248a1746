//! The command line. Each subcommand is one module with its argument struct and `run_command`.

mod allocator;
mod calibrate;
mod check;
mod compare;
mod engine;
mod explain;
mod export;
mod file_kind;
mod goal;
mod import;
mod input;
mod inspect;
mod manual;
mod names;
mod output;
mod progress;
mod ranking;
mod report;
mod resident;
mod run;
mod scenarios;
mod signals;
mod spark;
mod submit_command;
mod sweep;
mod title;
mod tune;
mod validate;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

pub use allocator::Allocator;

use crate::Error;
use crate::redact::replace_control_characters;

const EXAMPLES: &str = "\
Examples:
  spillbench run job.toml --set spark.memory.fraction=0.4
  spillbench sweep job.toml --axis spark.sql.shuffle.partitions=8,32,200 --out report
  spillbench explain --executor-memory 4g --executor-cores 4

Exit status: 0 when there is a result, even if the emulated job failed; 2 for invalid input; 1 otherwise.";

/// Predict whether a Spark job spills, evicts its cache or runs out of memory, and which setting fixes it
#[derive(Parser)]
#[command(name = "spillbench", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::RunArgs),
    Sweep(sweep::SweepArgs),
    Tune(tune::TuneArgs),
    Report(report::ReportArgs),
    Compare(compare::CompareArgs),
    Inspect(inspect::InspectArgs),
    Export(export::ExportArgs),
    Import(import::ImportArgs),
    Scenarios(scenarios::ScenariosArgs),
    Explain(explain::ExplainArgs),
    Calibrate(calibrate::CalibrateArgs),
    Check(check::CheckArgs),
    Validate(validate::ValidateArgs),
    /// Print the JSON Schema of scenario files, for editors
    #[command(after_help = "Example:\n  spillbench schema > spillbench.schema.json")]
    Schema,
    Completions(manual::CompletionsArgs),
    Man(manual::ManArgs),
}

/// A usage error quotes its argument, so it is produced again from arguments without control characters.
fn parse_arguments() -> Cli {
    let arguments = explain::separate_pasted_command(std::env::args_os().collect());
    Cli::try_parse_from(&arguments).unwrap_or_else(|error| {
        let arguments =
            arguments.iter().map(|argument| replace_control_characters(&argument.to_string_lossy()));
        Cli::try_parse_from(arguments).err().unwrap_or(error).exit()
    })
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    signals::install_file_error_handlers();
    let outcome = match parse_arguments().command {
        Command::Run(args) => run::run_command(args),
        Command::Sweep(args) => sweep::run_command(args),
        Command::Tune(args) => tune::run_command(&args),
        Command::Report(args) => report::run_command(&args),
        Command::Compare(args) => compare::run_command(&args),
        Command::Inspect(args) => inspect::run_command(&args),
        Command::Export(args) => export::run_command(&args),
        Command::Import(args) => import::run_command(&args),
        Command::Scenarios(args) => scenarios::run_command(&args),
        Command::Explain(args) => explain::run_command(&args),
        Command::Calibrate(args) => calibrate::run_command(&args),
        Command::Check(args) => check::run_command(&args),
        Command::Validate(args) => validate::run_command(&args),
        Command::Schema => output::print_json(&crate::scenario::json_schema()),
        Command::Completions(args) => manual::print_completions(&args),
        Command::Man(args) => manual::write_man_pages(&args),
    };
    // An interrupted Spark run or write can return any error, so the signal takes precedence.
    signals::raise_deferred_signal();
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    output::print_error(&error);
    ExitCode::from(if matches!(error, Error::Input(_)) { 2 } else { 1 })
}
