//! The model engine: the native engine's memory consumers, pool, scheduler and planner, run on statistics.
//!
//! `statistics` estimates the rows at each operator, `task_estimator` builds a task's pipeline from them, and
//! `pipeline` drives the memory consumers with it. Run time depends on tasks and spills, not on rows.

mod aggregate_estimator;
mod join_estimator;
pub(crate) mod pipeline;
mod ranges;
mod rdd;
mod stage;
pub(crate) mod statistics;
mod task_estimator;
mod window_estimator;

pub use ranges::{add_ranges, count_skewed_schedules, extend_ranges};

use super::RunOptions;
use super::application::{SparkApplication, TaskObserver};
use crate::Result;
use crate::datasource::ProfileMode;
use crate::metrics::EngineKind;
use crate::results::RunResult;
use crate::scenario::Scenario;
use statistics::TableSources;

/// Runs the steps of `scenario`, which is not an import, with full profiles of its file tables.
pub fn run_scenario(scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
    run_with_profile_mode(ProfileMode::Full, scenario, options, None)
}

/// `profile_mode` selects whether file tables are sampled or read in full.
pub(super) fn run_with_profile_mode(
    profile_mode: ProfileMode,
    scenario: &Scenario,
    options: &RunOptions,
    on_task_end: Option<TaskObserver>,
) -> Result<RunResult> {
    let tables = TableSources::new(scenario, profile_mode, &options.interrupt)?;
    let mut application = SparkApplication::new(scenario, options, EngineKind::Model);
    application.profile_depth = profile_mode;
    application.on_task_end = on_task_end;
    application.run(scenario, &mut stage::ModelStageRunner::new(tables))
}
