//! `spillbench inspect`.

use std::path::PathBuf;

use super::names::NameArgs;
use super::ranking::RankingArgs;
use super::{input, output};
use crate::analysis::trial::ModelSource;
use crate::logstore::{LogListing, LogLocation};
use crate::report::{self, Inspection, StageSelection, write_trace};
use crate::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  spillbench inspect /tmp/spark-events/eventlog_v2_app-20270102-0001
  spillbench inspect eventLogs-application_1713000000000_0001.zip --stage 4
  spillbench inspect app-20270102-0001.zstd --json > baseline.json
  spillbench inspect spark-events --name nightly --since 7d --csv

A History Server's URL, such as http://HOST:18080, gives all its applications, and URL/history/ID gives one.
SPILLBENCH_HISTORY_TOKEN sets a bearer token for it.";

/// Show what spilled, skewed or failed in an event log, or rank many applications
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct InspectArgs {
    /// A log file, a rolling log, a zip, or - for standard input; a directory of logs; or a History Server's URL
    #[arg(value_name = "EVENT_LOG", required = true)]
    event_logs: Vec<PathBuf>,
    /// Print the result as JSON, with every task attempt, or the ranking, and nothing else on standard output
    #[arg(long)]
    json: bool,
    /// Print the ranking as CSV, one row for each application
    #[arg(long, conflicts_with_all = ["json", "all"])]
    csv: bool,
    /// Show every finding, operator and stage, or every application, not only the costliest
    #[arg(long, conflicts_with = "json")]
    all: bool,
    /// Show only these stages
    #[arg(long, value_name = "ID", value_delimiter = ',', conflicts_with_all = ["json", "all"])]
    stage: Vec<u32>,
    /// Also write the stages and tasks over time to a file that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    names: NameArgs,
    #[command(flatten)]
    ranking: RankingArgs,
}

/// Prints the analysis of one event log, or the ranking of many.
pub fn run_command(args: &InspectArgs) -> Result<()> {
    args.trace.iter().try_for_each(|path| report::check_trace_path(path))?;
    let listing = LogListing::new(&args.event_logs)?;
    match &listing.logs[..] {
        [log] if !listing.has_collection && !args.csv && !args.ranking.has_filter() => {
            print_application(args, log)
        }
        _ => print_ranking(args, &listing),
    }
}

fn print_ranking(args: &InspectArgs, listing: &LogListing) -> Result<()> {
    if args.trace.is_some() || !args.stage.is_empty() {
        return Err(Error::Input(
            "--stage and --trace apply to one application, not to a ranking\nhelp: pass one log, without --csv or a filter".to_owned(),
        ));
    }
    let ranking = args.ranking.rank_logs(listing, args.names.policy(), |_| Vec::new())?;
    match args {
        InspectArgs { json: true, .. } => {
            output::print_json_with_summary(&ranking, report::format_ranking(&ranking, false))
        }
        InspectArgs { csv: true, .. } => {
            output::print_with(|stdout| report::write_ranking_csv(&ranking, stdout))
        }
        _ => output::print_text(report::format_ranking(&ranking, args.all)),
    }
}

fn print_application(args: &InspectArgs, log: &LogLocation) -> Result<()> {
    let application = input::read_location(&args.event_logs[0], log, args.names.policy())?;
    if let Some(path) = &args.trace {
        write_trace(&application.to_result(), path)?;
    }
    let inspection = Inspection::with_model(&application, ModelSource::Log(&application));
    let selection = match args {
        InspectArgs { json: true, .. } => return output::print_json(&inspection.to_json()),
        InspectArgs { all: true, .. } => StageSelection::All,
        InspectArgs { stage, .. } if stage.is_empty() => StageSelection::HighestCost,
        InspectArgs { stage, .. } => StageSelection::Stages(stage.clone()),
    };
    output::print_text(inspection.to_text(&selection)?)
}
