//! Engine selection, run options and dispatch.

use std::num::NonZeroU16;
use std::path::PathBuf;

use super::spark::SparkArgs;
use super::{resident, signals, spark};
use crate::Result;
use crate::engine::RunOptions;
use crate::results::{PAGE_CACHE_NOTE, RunResult};
use crate::runner::Engine;
use crate::scenario::{Document, Scenario};

/// The engine and its host resources.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineArgs {
    /// The engine that runs the scenario
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub engine: Engine,
    /// The parent of the run's spill directory [default: a disk-backed temporary directory]
    #[arg(long, value_name = "DIR", env = "SPILLBENCH_SPILL_DIR")]
    pub spill_dir: Option<PathBuf>,
    /// The host thread count, which affects only times [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Sync each spill and shuffle file and drop it from the page cache, so that times include the disk
    #[arg(long)]
    pub sync_files: bool,
    #[command(flatten)]
    pub spark: SparkArgs,
}

/// The repeat and warm-up counts.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Timing")]
pub struct RepeatArgs {
    /// Run this many times, and show the median time with its spread
    #[arg(long, value_name = "N", default_value = "1")]
    pub repeat: NonZeroU16,
    /// The number of warm-up runs, whose results are discarded
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub warmup: u16,
}

impl EngineArgs {
    /// Replaces the native engine with the model engine for an imported application, which has no rows.
    pub fn select_engine(&mut self, document: &Document) {
        if document.is_imported() && self.engine == Engine::Native {
            self.engine = Engine::Model;
        }
    }

    /// Until the guard is dropped, Ctrl-C and SIGTERM interrupt runs that use these options.
    pub fn create_run_options(&self) -> (RunOptions, signals::SignalGuard) {
        let signal_guard = signals::defer_signals();
        let options = RunOptions {
            spill_dir: self.spill_dir.clone(),
            threads: self.threads.map(usize::from),
            sync_files: self.sync_files,
            interrupt: signal_guard.interrupt(),
            ..RunOptions::default()
        };
        (options, signal_guard)
    }

    /// Runs `scenario` once. Rejects Spark engine flags if another engine is selected.
    pub fn run_scenario(&self, scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
        options.interrupt.check()?;
        if self.engine != Engine::Spark {
            spark::reject_spark_flags(&self.spark)?;
        }
        match self.engine {
            Engine::Native => run_native(scenario, options),
            Engine::Model => Engine::Model.run(scenario, options),
            Engine::Spark => self.spark.run_scenario(scenario, options),
        }
    }
}

fn run_native(scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
    let (result, resident_bytes) = resident::measure_peak_resident(|| Engine::Native.run(scenario, options));
    let mut result = result?;
    result.process_resident_bytes = resident_bytes;
    let totals = result.totals();
    if !options.sync_files && totals.disk_bytes_spilled + totals.shuffle_write_bytes > 0 {
        result.notes.push(PAGE_CACHE_NOTE.to_owned());
    }
    Ok(result)
}
