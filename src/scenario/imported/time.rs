//! The logged times of an imported application, the costs fitted to them, and its resource profiles.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::validate::check_range;
use super::{Imported, ImportedStage};
use crate::conf::{MAX_TASK_COST, TaskCosts};

/// The upper limit of a logged time, about a year. It keeps the logical clock within 64 bits.
pub const MAX_TIME_MS: u64 = 30_000_000_000;

/// The times of an application outside its stages. All are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApplicationTime {
    /// The logged elapsed time. Used only to validate the replay.
    pub logged_application_ms: u64,
    /// The logged time in which queries and jobs ran. Used to validate the replay, and for a prediction's range.
    pub logged_job_ms: u64,
    /// When each executor registered, in ascending order. Empty in local mode.
    pub executor_start_ms: Vec<u64>,
    /// The driver's time after the last stage.
    pub shutdown_ms: u64,
    /// Set if all JVMs compete for the cores of one host: the number of those cores.
    pub host_cores: Option<u32>,
    /// The driver's time before a stage that has no logged time.
    pub delay_ms: u64,
    /// The task costs of such a stage.
    pub costs: TaskCosts,
}

/// When a stage ran, and the costs that are fitted to its tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StageTime {
    /// The logged submission time. The stage waits for each stage whose `end_ms` is not later.
    pub start_ms: u64,
    /// The logged end of the last task.
    pub end_ms: u64,
    /// The driver's time from the end of those stages to the submission.
    pub delay_ms: u64,
    /// The modelled part of `delay_ms` that builds broadcast relations. It is replaced if the joins change.
    pub broadcast_ms: u64,
    /// The coefficients of a task's time, without contention for the host's cores.
    pub costs: TaskCosts,
    /// In partition order, each task's logged time divided by its time under `costs`.
    pub task_factors: Vec<f64>,
}

/// A `ResourceProfile` other than the default one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResourceProfile {
    /// The id that its stages have as their `profile`.
    pub id: u32,
    /// The limit on its own executors. With 0 its tasks run on those of the default profile.
    pub max_executors: u32,
    /// Its requests, as the Spark keys that they override.
    pub spark: BTreeMap<String, String>,
}

impl Imported {
    /// Checks the times of the application.
    pub(super) fn validate_time(&self) -> Result<(), String> {
        let Some(time) = &self.time else { return Ok(()) };
        let times_ms =
            [time.shutdown_ms, time.delay_ms].into_iter().chain(time.executor_start_ms.iter().copied());
        check_range(
            "a time in `imported.time`",
            times_ms.map(|time_ms| time_ms as f64),
            0.0..=MAX_TIME_MS as f64,
        )?;
        check_range("`imported.time.host_cores`", time.host_cores.map(f64::from), 1.0..=f64::from(u32::MAX))?;
        time.costs.validate().map_err(|cause| format!("`imported.time.costs`: {cause}"))
    }

    /// Checks the times and the resource profile of `stage`.
    pub(super) fn validate_stage_time(&self, stage: &ImportedStage) -> Result<(), String> {
        if stage.profile > 0 && self.profiles.iter().all(|profile| profile.id != stage.profile) {
            return Err(format!("`profile` is {}, but `imported.profiles` has no such id", stage.profile));
        }
        let Some(time) = &stage.time else { return Ok(()) };
        check_range("`time.delay_ms`", [time.delay_ms as f64], 0.0..=MAX_TIME_MS as f64)?;
        check_range("`time.task_factors`", time.task_factors.iter().copied(), 0.0..=MAX_TASK_COST)?;
        time.costs.validate()
    }
}
