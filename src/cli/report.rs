//! `spillbench report`.

use std::path::{Path, PathBuf};

use super::file_kind::FileKind;
use super::names::NameArgs;
use super::ranking::RankingArgs;
use super::title::TitleArgs;
use super::{input, output};
use crate::analysis::trial::ModelSource;
use crate::eventlog::Application;
use crate::logstore::{self, LogListing};
use crate::redact::NamePolicy;
use crate::report::{self, Inspection};
use crate::results::{RunResult, SWEEP_FILE, Sweep};
use crate::{Error, Result, eventlog};

const EXAMPLES: &str = "\
Examples:
  spillbench report sweep --out sweep
  spillbench report native-sweep spark-sweep --out engines
  spillbench report before.json after.json application_1700000000000_0042.zstd --out comparison
  spillbench report sweep --out detail --axes spark.executor.cores,spark.memory.fraction --point 7
  spillbench report spark-events --since 30d --out applications";

/// More event logs than this are ranked, since the plots of an overlay cannot tell them apart.
const MAX_OVERLAID_LOG_COUNT: usize = 6;

/// Write the report for stored results or event logs, or a ranked page of many applications
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ReportArgs {
    /// Directories that `sweep` wrote, output of `run --json`, and event logs; or a directory of logs or a History Server
    #[arg(required = true)]
    results: Vec<PathBuf>,
    /// The output directory for index.html, summary.md and the plots
    #[arg(long, short, value_name = "DIR")]
    out: PathBuf,
    /// The heatmaps' axes [default: the two with the most values]
    #[arg(long, value_name = "ROWS,COLUMNS", value_parser = parse_key_pair)]
    axes: Option<[String; 2]>,
    /// Show this point of the table task by task; repeatable [default: the best and the extremes]
    #[arg(long, value_name = "NUMBER")]
    point: Vec<usize>,
    #[command(flatten)]
    plot: TitleArgs,
    #[command(flatten)]
    names: NameArgs,
    #[command(flatten)]
    ranking: RankingArgs,
}

fn parse_key_pair(text: &str) -> Result<[String; 2], &'static str> {
    let keys: Vec<_> = text.split(',').map(|key| key.trim().to_owned()).collect();
    keys.try_into().map_err(|_| "expected two comma-separated keys")
}

/// Writes the report, after checking that it overwrites no unrelated file.
pub fn run_command(args: &ReportArgs) -> Result<()> {
    let selects_points = args.axes.is_some() || !args.point.is_empty();
    let has_only_logs = args.results.iter().all(|path| is_log(path));
    let listing = (has_only_logs && !selects_points).then(|| LogListing::new(&args.results)).transpose()?;
    match listing {
        Some(listing)
            if listing.has_collection
                || listing.logs.len() > MAX_OVERLAID_LOG_COUNT
                || args.ranking.has_filter() =>
        {
            report::check_ranking_directory(&args.out)?;
            let ranking = args.ranking.rank_logs(&listing, args.names.policy(), |application| {
                Inspection::new(application).list_top_findings()
            })?;
            report::write_ranking_page(&ranking, &args.out, args.plot.title.as_deref())?;
        }
        _ => write_results_report(args)?,
    }
    output::print_text(format_args!("Report: {}\n", args.out.join("index.html").display()))
}

fn write_results_report(args: &ReportArgs) -> Result<()> {
    if args.ranking.has_filter() {
        return Err(Error::Input(
            "--name, --since and --until select applications for a ranking\nhelp: pass only event logs, without --axes or --point".to_owned(),
        ));
    }
    report::check_directory(&args.out)?;
    check_stored_sweep(args)?;
    let mut sweeps = load_sweeps(&args.results, args.names.policy(), |application| {
        report::diagnose_log(application, ModelSource::Log(application))
    })?;
    args.ranking.apply_prices(&mut sweeps);
    report::write_with_options(
        &sweeps,
        &args.out,
        &report::ReportOptions {
            axes: args.axes.clone(),
            points: args.point.clone(),
            title: args.plot.title.clone(),
        },
    )
}

/// Loads each path as a redacted sweep, whether it is a sweep, a single result or an event log, which
/// `convert_log` converts.
pub fn load_sweeps(
    paths: &[PathBuf],
    name_policy: NamePolicy,
    convert_log: fn(&Application) -> RunResult,
) -> Result<Vec<Sweep>> {
    let load_sweep = |path: &PathBuf| {
        if is_log(path) {
            return Ok(convert_log(&input::read_log(path, name_policy)?).into());
        }
        let mut sweep = Sweep::load(path).map_err(|error| match FileKind::from_path(path) {
            None | Some(FileKind::StoredResult) => error,
            Some(kind) => kind.to_error(path),
        })?;
        sweep.redact(name_policy);
        Ok(sweep)
    };
    logstore::check_stdin_count(paths)?;
    let mut sweeps = paths.iter().map(load_sweep).collect::<Result<Vec<_>>>()?;
    rename_duplicates_by_file(&mut sweeps, paths);
    Ok(sweeps)
}

fn is_log(path: &Path) -> bool {
    logstore::is_stdin(path)
        || logstore::is_url(path)
        || (!path.join(SWEEP_FILE).exists() && eventlog::is_log(path))
}

/// Rejects an `--out` that contains a sweep, unless that sweep is an input of this report.
fn check_stored_sweep(args: &ReportArgs) -> Result<()> {
    let stored_path = args.out.join(SWEEP_FILE).canonicalize().ok();
    let is_input = |stored_path: &PathBuf| {
        let mut input_paths = args.results.iter().flat_map(|path| [path.clone(), path.join(SWEEP_FILE)]);
        input_paths.any(|path| path.canonicalize().is_ok_and(|path| path == *stored_path))
    };
    if stored_path.as_ref().is_none_or(is_input) {
        return Ok(());
    }
    Err(Error::Input(format!(
        "{} contains another sweep and its report\nhelp: choose another --out",
        args.out.display()
    )))
}

/// Renames sweeps with the same name and engine after their files.
fn rename_duplicates_by_file(sweeps: &mut [Sweep], paths: &[PathBuf]) {
    let identities: Vec<_> = sweeps.iter().map(|sweep| (sweep.name.clone(), sweep.engine.clone())).collect();
    for ((sweep, identity), path) in sweeps.iter_mut().zip(&identities).zip(paths) {
        let path = logstore::format_label(path);
        let has_duplicate = identities.iter().filter(|other| *other == identity).count() > 1;
        // Strips an alphabetic extension, but not the `.6` of `fraction-0.6`.
        let has_extension = path
            .extension()
            .is_some_and(|extension| extension.to_string_lossy().starts_with(char::is_alphabetic));
        if has_duplicate
            && let Some(file_name) = if has_extension { path.file_stem() } else { path.file_name() }
        {
            sweep.name = file_name.to_string_lossy().into_owned();
        }
    }
}
