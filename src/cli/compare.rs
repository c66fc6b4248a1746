//! `spillbench compare`.

use std::path::PathBuf;

use super::goal::PriceArgs;
use super::names::NameArgs;
use super::{output, report};
use crate::analysis::diff::{GrowthLimit, RegressionGate, SweepDiff};
use crate::eventlog::Application;
use crate::report::{format_diff, format_gate_failure, to_diff_json};
use crate::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  spillbench compare app-20270101-0001.zstd app-20270102-0001.zstd
  spillbench compare baseline.json today.json --limit disk-spill=10%+64m --limit largest-task=25%
  spillbench compare old-sweep new-sweep --check --json

Metrics: tasks, time, application-time, cost, task-time, slowest-task, shuffle-read, shuffle-write,
largest-task, peak-memory, memory-spill, disk-spill, evicted.";

/// The maximum number of failures in the error message. The JSON lists all.
const MAX_LISTED_FAILURES: usize = 20;

/// Show what changed, stage by stage, between two results, event logs or sweeps
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct CompareArgs {
    /// The baseline: output of `run --json` or `inspect --json`, an event log, or a sweep's directory
    #[arg(value_name = "A")]
    before: PathBuf,
    /// The result to compare with the baseline, in any of those forms
    #[arg(value_name = "B")]
    after: PathBuf,
    /// Exit with 1 if B fails where A does not, or lacks a part of it
    #[arg(long)]
    check: bool,
    /// Like --check, and also if a metric grows by more than a percentage, an amount or their sum; repeatable
    #[arg(long, value_name = "METRIC=GROWTH")]
    limit: Vec<GrowthLimit>,
    /// Apply the limits to each stage, as well as to the whole run
    #[arg(long, requires = "limit")]
    per_stage: bool,
    /// Show this point of two sweeps stage by stage
    #[arg(long, value_name = "NUMBER", conflicts_with = "json")]
    point: Option<usize>,
    /// List every stage or point, not only those that changed most
    #[arg(long, conflicts_with = "json")]
    all: bool,
    /// Print every point and stage as JSON, and nothing else on standard output
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    prices: PriceArgs,
    #[command(flatten)]
    names: NameArgs,
}

/// Prints the differences. A failed `--check` or `--limit` is an [`Error::Failed`].
pub fn run_command(args: &CompareArgs) -> Result<()> {
    let mut sweeps = report::load_sweeps(
        &[args.before.clone(), args.after.clone()],
        args.names.policy(),
        Application::to_result,
    )?;
    sweeps.iter_mut().for_each(|sweep| sweep.set_prices(args.prices.to_prices()));
    let gate = (args.check || !args.limit.is_empty())
        .then(|| RegressionGate { limits: args.limit.clone(), is_per_stage: args.per_stage });
    let changes = SweepDiff::new(&sweeps[0], &sweeps[1])?;
    let failures = gate.map(|gate| gate.find_failures(&changes)).transpose()?;
    let failures = failures.map(|failures| Vec::from_iter(failures.iter().map(format_gate_failure)));
    let status = if failures.as_ref().is_some_and(Vec::is_empty) { "\nB passes.\n" } else { "" };
    let text = format_diff(&changes, args.point, args.all)? + status;
    if args.json {
        output::print_json_with_summary(&to_diff_json(&changes, failures.as_deref()), text)
    } else {
        output::print_text(text)
    }?;
    let Some(failures) = failures.filter(|failures| !failures.is_empty()) else { return Ok(()) };
    let mut lines: Vec<_> = failures.iter().take(MAX_LISTED_FAILURES).cloned().collect();
    lines.extend(
        (failures.len() > MAX_LISTED_FAILURES)
            .then(|| format!("and {} more", failures.len() - MAX_LISTED_FAILURES)),
    );
    Err(Error::Failed(format!("B does not pass\n  - {}", lines.join("\n  - "))))
}
