//! `spillbench tune`.

use std::path::PathBuf;

use clap::value_parser;

use super::goal::GoalArgs;
use super::input::ScenarioArgs;
use super::output;
use super::title::TitleArgs;
use crate::conf::{SparkVersion, parse_size};
use crate::engine::validate_scenario;
use crate::results::ReplayCoverage;
use crate::scenario::limits;
use crate::tune::{Limits, Nodes};
use crate::{Result, report, tune};

const EXAMPLES: &str = "\
Examples:
  spillbench tune /tmp/spark-events/app-20270102-0001 --out advice
  spillbench tune app-20270102-0001 app-20270101-0001 --deadline 20min --conf spark.executor.cores=4
  spillbench tune query.sql --table sales=data/sales --set tables.sales.scale=100
  spillbench tune cluster-sizing --objective time --nodes 5 --node-cores 30 --node-memory 120g
  spillbench tune job.toml --objective no-spill --memory-budget 60g --headroom 50%

A key given with --set, --conf or a flag such as --executor-memory stays fixed. A properties file only
gives the current settings.";

const MAX_HEADROOM_PERCENT: f64 = 10_000.0;

/// Find the cheapest or fastest settings that are not at risk of failure, with the model engine
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("title", |title| title.requires("out")))]
pub struct TuneArgs {
    #[command(flatten)]
    goal: GoalArgs,
    /// The maximum total memory of all executors, including overhead
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_size)]
    memory_budget: Option<u64>,
    /// The maximum number of nodes for executors [default: the current cores, or up to 16 times as many for a time goal]
    #[arg(long, value_name = "N", requires_all = ["node_cores", "node_memory"],
          value_parser = value_parser!(u32).range(1..=i64::from(limits::MAX_EXECUTORS)))]
    nodes: Option<u32>,
    /// The cores available to executors on each node
    #[arg(long, value_name = "N", requires = "nodes",
          value_parser = value_parser!(u32).range(1..=i64::from(limits::MAX_EXECUTOR_SLOTS)))]
    node_cores: Option<u32>,
    /// The memory available to executors on each node
    #[arg(long, value_name = "SIZE", requires = "nodes", value_parser = parse_memory_size)]
    node_memory: Option<u64>,
    /// The data growth that the recommended settings must tolerate
    #[arg(long, value_name = "PERCENT", default_value = "20%", value_parser = parse_percentage)]
    headroom: f64,
    /// Also write the advice as a properties file, and plot cost against time, in this directory
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    plot: TitleArgs,
    /// Print the result as JSON, and nothing else on standard output
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Other event logs or imports of the same job, for which the advice must hold too
    #[arg(value_name = "LOG", help_heading = None::<&str>)]
    more_logs: Vec<PathBuf>,
}

fn parse_memory_size(text: &str) -> Result<u64, String> {
    if text.trim().parse::<u64>().is_ok() {
        return Err(format!("needs a unit, as in {}g", text.trim()));
    }
    parse_size(text, 1, SparkVersion::default()).map_err(|error| error.to_string())
}

/// Requires the `%` sign, since a bare 0.2 or 2 could be a fraction, a factor or a percentage.
fn parse_percentage(text: &str) -> Result<f64, String> {
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=MAX_HEADROOM_PERCENT).contains(percent));
    Ok(percent.ok_or(format!("must be from 0% to {MAX_HEADROOM_PERCENT}%, with the sign, as in 20%"))?
        / 100.0)
}

/// Prints the advice, and with `--out` writes it as a properties file and plots the frontier.
pub fn run_command(args: &TuneArgs) -> Result<()> {
    let goal = args.goal.to_goal();
    args.out.iter().try_for_each(|directory| report::check_tuning_directory(directory, goal.objective))?;
    let paths = [&args.scenario.path].into_iter().chain(&args.more_logs);
    let documents = paths.map(|path| args.scenario.load_document_from(path)).collect::<Result<Vec<_>>>()?;
    let overrides = args.scenario.changes.collect_overrides()?;
    let nodes = args.nodes.zip(args.node_cores).zip(args.node_memory);
    let limits = Limits {
        nodes: nodes.map(|((node_count, core_count), memory_bytes)| Nodes {
            count: node_count,
            cores: core_count,
            memory_bytes,
        }),
        memory_budget: args.memory_budget,
        headroom: args.headroom,
    };
    let tuning =
        tune::tune_for_goal(&Vec::from_iter(&documents), &overrides, &validate_scenario, &limits, goal)?;
    // The text states these warnings itself.
    let warnings =
        tuning.blind_spots.as_ref().filter(|_| !args.json).map(ReplayCoverage::warnings).unwrap_or_default();
    tuning.notes.iter().filter(|note| !warnings.contains(note)).for_each(output::print_note);
    let text = report::format_tuning(&tuning);
    if args.json { output::print_json_with_summary(&tuning, text) } else { output::print_text(text) }?;
    let Some(directory) = &args.out else { return Ok(()) };
    let names = report::write_tuning(&tuning, directory, args.plot.title.as_deref())?;
    output::print_note(format_args!("wrote {} to {}", names.join(", "), directory.display()));
    Ok(())
}
