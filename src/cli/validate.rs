//! `spillbench validate`.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use super::engine::EngineArgs;
use super::input::OverrideArgs;
use super::spark::SparkArgs;
use super::title::TitleArgs;
use super::{input, output, progress};
use crate::engine::RunOptions;
use crate::report::{VALIDATION_PLOT_STEM, ValidationReport, write_validation_plot};
use crate::results::{OutputSet, Recording};
use crate::runner::Engine;
use crate::scenario::{Override, Scenario};
use crate::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  spillbench validate job.toml
  spillbench validate query.sql --table sales=data/sales
  spillbench validate cases/*.toml --engine model --out errors
  spillbench validate job.toml --num-executors 2 --master spark://host:7077

A scenario is compared with its recording, if it has one and no flag overrides a setting or selects a
Spark installation. Otherwise Spark is run. The exit status is 1 if any case is out of tolerance.";

/// The default number of Spark runs if tasks run concurrently, to measure their variation.
const CONCURRENT_REPEAT_COUNT: u16 = 3;

/// Compare scenarios with real Spark or its recording, and show each metric's error
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ValidateArgs {
    /// Scenario files, .sql files or built-in scenarios. Each variant is a case
    #[arg(value_name = "SCENARIO", required = true, value_hint = clap::ValueHint::FilePath)]
    paths: Vec<PathBuf>,
    /// Run Spark even where there is a recording
    #[arg(long)]
    live: bool,
    /// The number of Spark runs [default: 1, or 3 if tasks run concurrently]
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroU16>,
    /// The output directory for the plot of predicted against measured values
    #[arg(long, short, value_name = "DIR", default_value = "validation")]
    out: PathBuf,
    #[command(flatten)]
    plot: TitleArgs,
    /// Print each case as a line of JSON, and draw no plot
    #[arg(long, conflicts_with_all = ["out", "title"])]
    json: bool,
    #[command(flatten)]
    changes: OverrideArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

struct ValidationCase {
    name: String,
    scenario: Scenario,
    stored_recording: Option<(Recording, PathBuf)>,
}

/// Prints each comparison. A case out of tolerance is an [`Error::Failed`].
pub fn run_command(args: &ValidateArgs) -> Result<()> {
    if args.engine.engine == Engine::Spark {
        return Err(Error::Input(
            "validate compares the native or model engine with Spark\nhelp: use --engine native or --engine model"
                .to_owned(),
        ));
    }
    // All input is checked before the first slow run.
    let cases = args.paths.iter().map(|path| load_cases(args, path)).collect::<Result<Vec<_>>>()?;
    if !args.json {
        OutputSet::for_plot(&args.out, VALIDATION_PLOT_STEM).check()?;
    }
    let (options, _signal_guard) = args.engine.create_run_options();
    let mut validations = Vec::new();
    for case in cases.into_iter().flatten() {
        let validation = validate_case(args, case, &options)?;
        if args.json {
            output::print_json(&validation.to_json())?;
        } else {
            output::print_text(format_args!("{}\n", validation.to_text()))?;
        }
        validations.push(validation);
    }

    let match_count = validations.iter().filter(|validation| validation.is_match()).count();
    if !args.json {
        output::print_text(format_args!("{match_count} of {} cases match Spark.\n", validations.len()))?;
        if write_validation_plot(&validations, &args.out, args.plot.title.as_deref())? {
            output::print_text(format_args!(
                "Plot: {}.svg\n",
                args.out.join(VALIDATION_PLOT_STEM).display()
            ))?;
        }
    }
    if match_count < validations.len() {
        let case_count = validations.len();
        return Err(Error::Failed(format!(
            "{} of {case_count} cases are out of tolerance",
            case_count - match_count
        )));
    }
    Ok(())
}

fn load_cases(args: &ValidateArgs, path: &Path) -> Result<Vec<ValidationCase>> {
    let document = input::load_redacted_document(path)?;
    let variants: Vec<Option<&str>> = match document.variants() {
        names if names.is_empty() || args.changes.variant.is_some() => vec![args.changes.variant.as_deref()],
        names => names.into_iter().map(Some).collect(),
    };
    if document.is_imported() {
        let help = "`spillbench import` compares its replay with the log";
        return Err(Error::Input(format!("Spark cannot run an imported application\nhelp: {help}")));
    }
    let is_live = args.live || args.repeat.is_some() || args.engine.spark != SparkArgs::default();
    let may_use_recording = !is_live && path.is_file() && !args.changes.changes_settings()?;
    let overrides = args.changes.collect_overrides()?;
    let load_case = |variant: Option<&str>| {
        let mut overrides = overrides.clone();
        overrides.extend(variant.map(|variant| Override::new(Override::VARIANT, variant)));
        let scenario =
            document.checked_scenario(&overrides, &|scenario| args.engine.engine.faults(scenario))?;
        let file = Some(Recording::get_default_path(path, variant))
            .filter(|file| may_use_recording && file.exists());
        let stored_recording =
            file.map(|file| Recording::load(&file).map(|recording| (recording, file))).transpose()?;
        let name = variant.map_or(scenario.name.clone(), |variant| format!("{} ({variant})", scenario.name));
        Ok(ValidationCase { name, scenario, stored_recording })
    };
    variants.into_iter().map(load_case).collect()
}

fn validate_case(
    args: &ValidateArgs,
    case: ValidationCase,
    options: &RunOptions,
) -> Result<ValidationReport> {
    let ValidationCase { name, scenario, stored_recording } = case;
    let with_progress =
        || RunOptions { on_progress: Some(progress::create_stage_callback()), ..options.clone() };
    let prediction = EngineArgs { spark: SparkArgs::default(), ..args.engine.clone() }
        .run_scenario(&scenario, &with_progress())?;
    let (recording, origin) = match stored_recording {
        Some((recording, file)) => (recording, format!("recorded in {}", file.display())),
        None => {
            let default_count =
                if scenario.settings.runs_tasks_concurrently() { CONCURRENT_REPEAT_COUNT } else { 1 };
            let runs = (0..args.repeat.map_or(default_count, u16::from))
                .map(|_| args.engine.spark.run_scenario(&scenario, &with_progress()));
            let runs = runs.collect::<Result<Vec<_>>>()?;
            runs[0].notes.iter().for_each(output::print_note);
            (Recording::new(runs).expect("the Spark engine ran at least once"), "live".to_owned())
        }
    };
    Ok(ValidationReport::new(name, &prediction, &recording, &origin, &scenario.settings))
}
