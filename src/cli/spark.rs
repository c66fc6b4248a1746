//! The flags of the Spark engine, including dry runs and recordings.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use super::input::ScenarioArgs;
use super::{output, signals};
use crate::engine::RunOptions;
use crate::engine::spark::{self, SparkEngine, SparkOptions};
use crate::results::{OutputKind, Recording, RunResult, check_output};
use crate::scenario::Scenario;
use crate::{Error, Result};

/// The options of `spark-submit`, for `--engine spark`.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Real Spark")]
pub struct SparkArgs {
    /// The spark-submit to use [default: the one under SPARK_HOME, or else on PATH]
    #[arg(long, value_name = "FILE")]
    spark_submit: Option<PathBuf>,
    /// Submit to this cluster, such as spark://host:7077, yarn or k8s://host [default: loopback only]
    #[arg(long, value_name = "URL")]
    master: Option<String>,
    /// Write Spark's event log to this directory, which may be a URI such as hdfs:///logs
    #[arg(long, value_name = "DIR")]
    event_log_dir: Option<String>,
    /// The timeout of one Spark run
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout: Option<u32>,
    /// More arguments for spark-submit, such as `-- --queue etl`
    #[arg(last = true, value_name = "SPARK_SUBMIT_ARGUMENT")]
    submit_arguments: Vec<String>,
}

/// The additional outputs of `run --engine spark`.
#[derive(Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Real Spark")]
pub struct SparkOutputArgs {
    /// Save each repeat in a recording [default: NAME.json or NAME.VARIANT.json, beside the scenario]
    #[arg(long, value_name = "FILE", require_equals = true)]
    record: Option<Option<PathBuf>>,
    /// Keep Spark's event log as this file, for what-ifs and `tune`
    #[arg(long, value_name = "PATH")]
    pub event_log: Option<PathBuf>,
    /// Write the job and the command that submits it, and run nothing [default: spark-job]
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = "spark-job")]
    #[arg(conflicts_with_all = ["record", "json", "csv", "event_log"])]
    pub dry_run: Option<PathBuf>,
}

/// Rejects non-default `flags`, which another engine would silently ignore.
pub fn reject_spark_flags<Flags: Default + PartialEq>(flags: &Flags) -> Result<()> {
    if *flags == Flags::default() {
        return Ok(());
    }
    Err(Error::Input(
        "the options under \"Real Spark\" in --help have no effect with this engine\nhelp: add --engine spark"
            .to_owned(),
    ))
}

impl SparkArgs {
    /// The library's equivalent of these flags.
    pub fn to_options(&self) -> SparkOptions {
        SparkOptions {
            spark_submit: self.spark_submit.clone(),
            master: self.master.clone(),
            event_log_dir: self.event_log_dir.clone(),
            submit_arguments: self.submit_arguments.clone(),
            timeout: self.timeout.map(|seconds| Duration::from_secs(seconds.into())),
        }
    }

    /// Runs `scenario` on Spark. A signal takes effect after Spark has stopped.
    pub fn run_scenario(&self, scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
        signals::run_without_shutdown_timeout(|| self.submit_scenario(scenario, options))
    }

    fn submit_scenario(&self, scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
        // The flags are constant within a process, so all runs share one engine and its cached state.
        static ENGINE: OnceLock<SparkEngine> = OnceLock::new();
        let engine = match ENGINE.get() {
            Some(engine) => engine,
            None => {
                let engine = SparkEngine::new(self.to_options(), &options.interrupt)?;
                ENGINE.get_or_init(|| engine)
            }
        };
        engine.run(scenario, options)
    }

    /// Writes the job and its `submit.sh` to `directory`, without running Spark.
    pub fn write_dry_run(&self, scenario: &Scenario, directory: &Path) -> Result<()> {
        let (script, notes) = spark::write_job(scenario, &self.to_options(), directory)?;
        notes.iter().for_each(output::print_note);
        output::print_text(format_args!("Wrote the job. To submit it, run {}\n", script.display()))
    }
}

impl SparkOutputArgs {
    /// The path for `--record`, validated before the runs, which can take minutes.
    pub fn resolve_recording_path(&self, scenario: &ScenarioArgs) -> Result<Option<PathBuf>> {
        let path = match &self.record {
            None => return Ok(None),
            Some(Some(path)) => path.clone(),
            Some(None) if scenario.changes.changes_settings()? || !scenario.path.is_file() => {
                return Err(Error::Input(
                    "--record without a path requires a scenario file and no overrides\n\
                     help: specify the path with --record=FILE"
                        .to_owned(),
                ));
            }
            Some(None) => {
                let document = scenario.load_document()?;
                let variant = scenario.changes.variant.as_deref().or(document.variants().first().copied());
                Recording::get_default_path(&scenario.path, variant)
            }
        };
        check_output(&path, OutputKind::Recording)?;
        Ok(Some(path))
    }
}

/// Writes `runs`, which must be non-empty results of Spark, to `path`.
pub fn save_recording(runs: &[RunResult], scenario: &Scenario, path: &Path) -> Result<()> {
    Recording::new(runs.to_vec()).expect("the Spark engine ran at least once").save(path)?;
    output::print_note(format_args!("recorded in {}", path.display()));
    if runs.len() == 1 && scenario.settings.runs_tasks_concurrently() {
        output::print_note(
            "this scenario runs tasks concurrently, so results vary between runs: record with --repeat 3",
        );
    }
    Ok(())
}
