//! `spillbench import`, and the import and replay output that other commands share.

use std::path::{Path, PathBuf};

use super::names::NameArgs;
use super::{input, output};
use crate::engine::{RunOptions, validate_scenario};
use crate::eventlog::{self, Application};
use crate::replay::what_if;
use crate::results::{OutputKind, check_output, write_atomically};
use crate::scenario::{Document, Scenario};
use crate::{Error, Result, logstore, report};

const EXAMPLES: &str = "\
Examples:
  spillbench import /tmp/spark-events/app-20270102-0001 --out nightly.toml
  spillbench run nightly.toml --executor-memory 8g --set spark.sql.shuffle.partitions=800
  spillbench sweep nightly.toml --axis spark.executor.cores=2,4,8 --axis data_scale=1,2 --out report";

/// Convert a real application's event log to a scenario, to predict the effect of other settings
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ImportArgs {
    /// A log file, a rolling or Databricks log directory, a zip, an application's History Server URL, or -
    event_log: PathBuf,
    /// The scenario file to write
    #[arg(long, short, value_name = "SCENARIO")]
    out: PathBuf,
    /// Overwrite the file even if it differs from this import
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    names: NameArgs,
}

/// Writes the scenario file, then prints its replay accuracy.
pub fn run_command(args: &ImportArgs) -> Result<()> {
    let input_path =
        if logstore::is_stdin(&args.event_log) { Path::new("/dev/stdin") } else { &args.event_log };
    check_output(&args.out, OutputKind::Forced(input_path))?;
    let text =
        import_scenario_text(&input::read_log(&args.event_log, args.names.policy())?, &args.event_log)?;
    let output_path = args.out.display();
    let document = Document::parse(&text, &output_path.to_string())?.with_name_policy(args.names.policy());
    let scenario = document.checked_scenario(&[], &validate_scenario)?;
    if !args.force {
        check_output(&args.out, OutputKind::Import(&text))?;
    }
    write_atomically(&args.out, |file| file.write_all(text.as_bytes()))?;
    let replay = what_if::predict_run(&scenario, &RunOptions::default())?;
    replay.notes.iter().for_each(output::print_note);
    let table = scenario.imported.as_ref().map(|imported| report::format_replay(imported, &replay, &[]));
    output::print_text(format_args!("{}\nScenario: {output_path}\n", table.unwrap_or_default()))
}

/// Imports `application` in memory. `argument` is the path or URL from which it was read.
pub fn import_document(application: &Application, argument: &Path) -> Result<Document> {
    let label = logstore::format_label(argument);
    Document::parse(&import_scenario_text(application, argument)?, &label.display().to_string())
}

fn import_scenario_text(application: &Application, argument: &Path) -> Result<String> {
    eventlog::scenario_text(application)
        .map_err(|error| Error::Input(format!("{} {error}", logstore::format_label(argument).display())))
}

/// Prints the replay accuracy of an imported scenario.
pub fn print_replay(scenario: &Scenario) -> Result<()> {
    let (Some(imported), Some(replay)) = (&scenario.imported, what_if::replay_log(scenario)?) else {
        return Ok(());
    };
    output::print_text(format_args!(
        "{}
",
        report::format_replay(imported, &replay, &[])
    ))
}
