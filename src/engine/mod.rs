//! The engines that run a scenario and return a result. Engines do not print or depend on each other.

mod actions;
pub mod application;
pub mod hot_task;
pub mod model;
pub mod native;
pub mod preflight;
mod retained_shuffles;
mod skew;
pub mod spark;
mod stage_plan;
mod validation;

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;

pub use validation::{
    require_spark_task_order, require_unscaled, validate_scenario, validate_settings, validate_spark_scenario,
};

use crate::interrupt::Interrupt;

/// Host options for a run. They affect measured times, but no other metric.
#[derive(Clone, Default)]
pub struct RunOptions {
    /// Parent of the run's private spill directory. Defaults to a disk-backed temporary directory.
    pub spill_dir: Option<PathBuf>,
    /// Number of host worker threads. Defaults to one per host core.
    pub threads: Option<usize>,
    /// Sync each finished file and drop it from the page cache, so that reads come from the disk.
    pub sync_files: bool,
    /// The file to which the Spark engine copies its event log, also if the job fails.
    pub event_log: Option<PathBuf>,
    /// Native runs that share this cache write identical shuffle files only once.
    pub shared_shuffles: Option<Arc<native::SharedShuffles>>,
    /// The replay of the imported application, so that many runs compute it once.
    pub shared_replay: Option<Arc<crate::RunResult>>,
    /// Cancels the run when set from any thread.
    pub interrupt: Interrupt,
    /// Called, possibly from worker threads, when a stage starts and when a task ends.
    pub on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl RunOptions {
    /// [`Self::threads`] or its default, and at least 1.
    fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get)).max(1)
    }
}

/// Reported when a stage starts and each time one of its tasks ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Index of the running step.
    pub step: usize,
    /// Id of the running stage.
    pub stage: u32,
    /// Number of task attempts of the stage that have ended.
    pub finished_tasks: u32,
    /// Number of tasks in the stage.
    pub tasks: u32,
}
