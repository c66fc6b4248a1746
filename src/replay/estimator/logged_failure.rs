//! Decides whether the out-of-memory failures of a logged application recur under other settings.
//!
//! A failure shows that the need exceeds the logged memory, but not by how much. So a prediction fails without
//! more of that memory, and is at risk until it has the failure's margin.

use super::ReplayConfig;
use super::replan::has_join_change;
use crate::conf::Settings;
use crate::metrics::{Failure, FailureCause};
use crate::replay::MemoryKind;
use crate::results::RunResult;
use crate::scenario::Scenario;
use crate::scenario::imported::{Imported, ImportedFailure};

/// What the failures in a log imply for one prediction.
#[derive(Default)]
pub struct FailureOutlook {
    repeated_cause: Option<FailureCause>,
    possible_cause: Option<FailureCause>,
}

impl FailureOutlook {
    /// `configs` has the settings of each step.
    pub fn new<'a>(
        scenario: &Scenario,
        imported: &Imported,
        configs: impl Iterator<Item = &'a ReplayConfig> + Clone,
    ) -> Self {
        let mut outlook = Self::default();
        for failure in imported.iter_failures() {
            let ImportedFailure { cause, is_recovered, .. } = failure;
            let changes_plan = (imported.steps.iter().zip(configs.clone()))
                .any(|(step, config)| step.stages.iter().any(|stage| has_join_change(stage, config)));
            if !is_recovered
                && !changes_plan
                && configs.clone().all(|config| repeats_failure(scenario, imported, config, cause))
            {
                outlook.repeated_cause.get_or_insert(cause);
            } else if configs.clone().take(1).any(|config| lacks_margin(config, failure)) {
                outlook.possible_cause.get_or_insert(cause);
            }
        }
        outlook
    }

    /// Gives `result` the outcome of a repeated failure, unless the model predicts that outcome itself.
    pub fn apply(self, result: &mut RunResult) {
        result.failure_risk = self.possible_cause;
        if let Some(cause) = self.repeated_cause.filter(|cause| result.outcome != cause.outcome()) {
            result.outcome = cause.outcome();
            result.failure = Some(Failure { cause: Some(cause), is_from_log: true, ..Failure::default() });
            // The estimate omits the objects that caused the failure.
            result.heap = None;
        }
    }
}

/// Whether `config` has less than the margin of `failure` in a kind of memory that it exhausted.
fn lacks_margin(config: &ReplayConfig, failure: ImportedFailure) -> bool {
    let ReplayConfig { settings, logged_settings, scale, .. } = config;
    MemoryKind::ALL.into_iter().any(|kind| {
        kind.compute_bytes(settings) < kind.compute_required_bytes(failure, logged_settings, *scale)
    })
}

/// Whether `config` has no more memory of the kind that `cause` exhausted, and no less data for it.
fn repeats_failure(
    scenario: &Scenario,
    imported: &Imported,
    config: &ReplayConfig,
    cause: FailureCause,
) -> bool {
    const DRIVER_MEMORY_KEY: &str = "spark.driver.memory";
    let ReplayConfig { settings, logged_settings, scale, .. } = config;
    let kinds = MemoryKind::list_exhausted(cause);
    let has_more_memory =
        kinds.iter().any(|kind| kind.compute_bytes(settings) > kind.compute_bytes(logged_settings));
    // With one executor the model ignores the key, although it sizes a real driver.
    let resizes_driver = settings.driver_memory.is_none()
        && scenario.conf.get(DRIVER_MEMORY_KEY) != imported.spark.get(DRIVER_MEMORY_KEY)
        && (imported.is_local_mode || kinds == [MemoryKind::DriverHeap]);
    let is_task_failure = !matches!(kinds, [] | [MemoryKind::DriverHeap | MemoryKind::MaxResultSize]);
    let has_less_data = *scale < 1.0 || (is_task_failure && may_shrink_tasks(settings, logged_settings));
    !(has_more_memory || resizes_driver || has_less_data)
}

/// Whether a task can read less data under `settings` than under `logged_settings`.
fn may_shrink_tasks(settings: &Settings, logged_settings: &Settings) -> bool {
    let logged_adaptive = &logged_settings.adaptive;
    let mut adaptive = settings.adaptive.clone();
    adaptive.broadcast_threshold = logged_adaptive.broadcast_threshold;
    adaptive.initial_partition_count = logged_adaptive.initial_partition_count;
    adaptive.advisory_partition_size =
        adaptive.advisory_partition_size.min(logged_adaptive.advisory_partition_size);
    adaptive != *logged_adaptive
        || settings.initial_partitions() > logged_settings.initial_partitions()
        || settings.executor_instances > logged_settings.executor_instances
        || settings.default_parallelism != logged_settings.default_parallelism
        || settings.files.max_partition_bytes < logged_settings.files.max_partition_bytes
}
