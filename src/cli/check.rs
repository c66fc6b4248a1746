//! `spillbench check`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::input::SubmitArgs;
use super::{input, output};
use crate::engine::validate_scenario;
use crate::runner::Engine;
use crate::scenario::{Override, Scenario};
use crate::units::Count;
use crate::{Error, Result, logstore};

const EXAMPLES: &str = "\
Examples:
  spillbench check job.toml
  spillbench check query.sql --table sales=data/sales
  spillbench check scenarios/*.toml --engine native
  spillbench check --properties-file spark-defaults.conf";

/// Find every error in scenarios and settings, without running anything
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, arg_required_else_help = true)]
pub struct CheckArgs {
    /// Scenarios, each checked with all its variants and sweep points
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<PathBuf>,
    /// Also check the limits of this engine
    #[arg(long, value_enum, ignore_case = true)]
    engine: Option<Engine>,
    #[command(flatten)]
    changes: SubmitArgs,
}

/// Validates every scenario, and reports all errors together.
pub fn run_command(args: &CheckArgs) -> Result<()> {
    let overrides = args.changes.collect_overrides()?;
    if args.scenarios.is_empty() {
        input::load_settings(None, &overrides)?.notes.iter().for_each(output::print_note);
        return output::print_text("settings: ok\n");
    }
    let mut errors = Vec::new();
    for path in &args.scenarios {
        match check_file(path, &overrides, args.engine) {
            Ok(summary) => output::print_text(format_args!(
                "{}: ok, {summary}\n",
                logstore::format_label(path).display()
            ))?,
            Err(error) => errors.push(error.to_string()),
        }
    }
    if errors.is_empty() { Ok(()) } else { Err(Error::Input(errors.join("\n\nerror: "))) }
}

fn check_file(path: &std::path::Path, overrides: &[Override], engine: Option<Engine>) -> Result<String> {
    let document = input::load_redacted_document(path)?;
    let check = |scenario: &Scenario| {
        engine.map_or_else(|| validate_scenario(scenario), |engine| engine.faults(scenario))
    };
    let grid = document.check_all(overrides, &check)?;
    let variants = document.grid(overrides, Vec::new(), &check)?;
    let scenarios =
        (0..variants.points()).map(|point_index| variants.scenario(point_index)).chain([grid.scenario(0)]);
    scenarios
        .flat_map(|scenario| scenario.notes)
        .collect::<BTreeSet<_>>()
        .iter()
        .for_each(output::print_note);
    Ok(match grid.points() {
        1 => "1 point".to_owned(),
        point_count => format!("{} points", Count(point_count as u64)),
    })
}
