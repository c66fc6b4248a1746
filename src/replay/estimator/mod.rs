//! Runs an imported application. `task_assignment` maps each task under the new settings to logged tasks,
//! and `task_estimator` builds its `EstimatedPipeline` for the memory consumers.

mod assumptions;
mod buffers;
mod caches;
pub(super) mod distinct_keys;
mod growth;
mod logged_failure;
mod replan;
mod row_groups;
mod schedule;
mod shuffles;
mod stage_plan;
mod stale_storage;
mod task_assignment;
mod task_estimator;
mod timing;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::Result;
use crate::conf::Settings;
use crate::consumers::{Broadcast, ExecutionResult, Task};
use crate::engine::RunOptions;
use crate::engine::application::{SparkApplication, StageProfile, StageSpec, TaskObserver, TaskProgram};
use crate::engine::model::pipeline::{CompressionModel, ShuffleWriteEstimate};
use crate::metrics::EngineKind;
use crate::results::RunResult;
use crate::scenario::Scenario;
use crate::scenario::imported::{
    Imported, ImportedOperator, ImportedStage, ImportedStep, ResourceProfile, UnionBranch,
};
use crate::scheduler::BoxFuture;
pub use assumptions::list_assumptions;
use growth::TableGrowth;
use schedule::Schedule;
use shuffles::{ImportedMapOutput, ImportedShuffle};
use stale_storage::StageStaleBlocks;
use task_assignment::TaskAssignment;
use task_estimator::ImportedTaskEstimator;
pub use timing::{compute_contention, estimate_broadcast_ms, resample_factors};

/// The settings and data scale of one step.
struct ReplayConfig {
    settings: Settings,
    /// The settings that the log recorded.
    logged_settings: Settings,
    /// The settings of each resource profile, in the order of `Imported::profiles`.
    profiles: Arc<[Settings]>,
    /// The upper bound on the growth of any table.
    scale: f64,
    growth: TableGrowth,
    /// Seeds the sampling error of range partitions.
    seed: u64,
    hot_key_position: Option<f64>,
}

/// Predicts every step of `imported` under the settings and data scale of `scenario`.
pub fn run_imported(scenario: &Scenario, imported: &Imported, options: &RunOptions) -> Result<RunResult> {
    run_observed(scenario, imported, options, None)
}

/// As [`run_imported`], and passes each task to `on_task_end`.
pub fn run_observed(
    scenario: &Scenario,
    imported: &Imported,
    options: &RunOptions,
    on_task_end: Option<TaskObserver>,
) -> Result<RunResult> {
    let mut application = SparkApplication::new(scenario, options, EngineKind::Model);
    let base_config = ReplayConfig::new(scenario, imported)?;
    application.result.notes.extend_from_slice(&imported.notes);
    application.on_task_end = on_task_end;

    let mut last_stage_id = imported.stages().map(|stage| stage.id).max().unwrap_or(0);
    let steps = imported.steps.iter().map(|step| {
        let config = base_config.with_step_overrides(scenario, imported, step)?;
        Ok((replan::replan_step(step, imported, &config, &mut last_stage_id), config))
    });
    let steps = steps.collect::<Result<Vec<_>>>()?;
    let failure_outlook =
        logged_failure::FailureOutlook::new(scenario, imported, steps.iter().map(|(_, config)| config));
    imported.time.iter().for_each(|time| application.cluster.set_start_times(&time.executor_start_ms));
    let mut schedule = Schedule::new(imported, &steps);
    let outcome = schedule.run(&mut application);
    imported.time.iter().for_each(|time| application.cluster.run_driver(time.shutdown_ms));
    let mut result = application.finish(outcome)?;
    if let Some(time) = &imported.time {
        result.job_ms = schedule.sum_job_ms();
        result.time_uncertainty =
            Some(timing::estimate_uncertainty(time, result.job_ms, imported.failure.is_some()));
    }
    failure_outlook.apply(&mut result);
    Ok(result)
}

/// Whether `scenario` can assign shuffle rows to other tasks than the log of `imported` does.
pub fn changes_partitioning(scenario: &Scenario, imported: &Imported) -> Result<bool> {
    Ok(scenario.scales_data() || ReplayConfig::new(scenario, imported)?.changes_partitioning())
}

impl ReplayConfig {
    fn new(scenario: &Scenario, imported: &Imported) -> Result<Self> {
        let resolve_profile = |profile: &ResourceProfile| {
            let conf =
                scenario.conf.iter().chain(&profile.spark).map(|(key, value)| (key.clone(), value.clone()));
            Ok(Settings::from_conf(scenario.settings.version, &conf.collect())?)
        };
        Ok(Self {
            settings: scenario.settings.clone(),
            profiles: imported.profiles.iter().map(resolve_profile).collect::<Result<_>>()?,
            logged_settings: Settings::from_conf(scenario.settings.version, &imported.spark)?,
            scale: scenario.get_max_scale(),
            growth: TableGrowth::new(scenario, imported),
            seed: scenario.schedule_seed,
            hot_key_position: scenario.hot_key_position,
        })
    }

    /// Whether the settings can assign shuffle rows to other tasks than in the log.
    fn changes_partitioning(&self) -> bool {
        let get_partitioning_settings = |settings: &Settings| {
            let mut adaptive = settings.adaptive.clone();
            // The stages that it changes are marked `is_replanned`.
            adaptive.broadcast_threshold = None;
            (settings.initial_partitions(), settings.parallelism(), adaptive)
        };
        get_partitioning_settings(&self.settings) != get_partitioning_settings(&self.logged_settings)
    }

    /// Applies the settings that the application set for `step`, except those that `scenario` overrides.
    fn with_step_overrides(
        &self,
        scenario: &Scenario,
        imported: &Imported,
        step: &ImportedStep,
    ) -> Result<Self> {
        let (mut settings, mut logged_settings) = (self.settings.clone(), self.logged_settings.clone());
        if !step.spark.is_empty() {
            let (current_conf, logged_conf) = (settings.resolved(), logged_settings.resolved());
            let step_overrides =
                step.spark.iter().filter(|(key, _)| current_conf.get(*key) == logged_conf.get(*key));
            let merge_conf = |base: &BTreeMap<String, String>, overrides: Vec<(&String, &String)>| {
                let keys = base.iter().chain(overrides).map(|(key, value)| (key.clone(), value.clone()));
                Settings::from_conf(self.settings.version, &keys.collect())
            };
            settings = merge_conf(&scenario.conf, step_overrides.collect())?;
            settings.java_version = self.settings.java_version;
            (settings.costs, settings.task_costs) = (self.settings.costs.clone(), self.settings.task_costs);
            logged_settings = merge_conf(&imported.spark, step.spark.iter().collect())?;
        }
        Ok(Self {
            settings,
            logged_settings,
            profiles: Arc::clone(&self.profiles),
            growth: self.growth.clone(),
            ..*self
        })
    }

    /// The resource profile of `stage`, unless it is the default one.
    fn find_profile(&self, imported: &Imported, stage: &ImportedStage) -> Option<StageProfile> {
        let mut profiles = imported.profiles.iter().zip(&*self.profiles);
        let (profile, requests) =
            profiles.find(|(profile, _)| stage.profile > 0 && profile.id == stage.profile)?;
        let settings = Settings {
            executor_memory: requests.executor_memory,
            executor_cores: requests.executor_cores,
            task_cpus: requests.task_cpus,
            off_heap_size: requests.off_heap_size,
            container: requests.container,
            ..self.settings.clone()
        };
        Some(StageProfile { id: profile.id, settings, max_executor_count: profile.max_executors })
    }
}

/// Runs imported stages, and stores their outputs for later stages.
#[derive(Clone, Default)]
struct ImportedStageRunner {
    /// By the id of the stage that wrote them.
    shuffles: HashMap<u32, Arc<ImportedShuffle>>,
    broadcasts: HashMap<u32, Broadcast>,
    caches: caches::CacheRegistry,
}

impl ImportedStageRunner {
    /// Does the driver's work before `stage`.
    fn begin_stage(
        &mut self,
        application: &mut SparkApplication,
        stage: &ImportedStage,
        config: &ReplayConfig,
    ) -> ExecutionResult<()> {
        self.caches.unpersist(&stage.unpersists, &mut application.cluster);
        for annotated in stage.parts.iter().flat_map(UnionBranch::iter_annotated) {
            if let ImportedOperator::BroadcastJoin {
                broadcast: id, build_rows: build_row_count, build, ..
            } = annotated.operator
                && !self.broadcasts.contains_key(id)
            {
                let relation_stats = task_estimator::estimate_relation(
                    build,
                    config.growth.scale_broadcast(annotated, *build_row_count),
                );
                let partition_bytes =
                    [(relation_stats.rows.bytes as f64 * stage.parts[0].compression.min(1.0)) as u64];
                let (context, cluster) = (&application.context, &mut application.cluster);
                let broadcast = Broadcast::build(
                    context,
                    cluster,
                    *id,
                    &partition_bytes,
                    build.key_bytes == 0.0,
                    &relation_stats,
                )?;
                self.broadcasts.insert(*id, broadcast);
            }
        }
        self.build_row_broadcasts(application, stage, config)
    }

    /// Derives the tasks of `stage` under `config`.
    fn build_tasks<'a>(
        self: &Arc<Self>,
        application: &mut SparkApplication,
        imported: &Imported,
        stage: &'a ImportedStage,
        config: &'a ReplayConfig,
    ) -> ExecutionResult<(StageSpec, ImportedTaskProgram<'a>)> {
        let estimators: Vec<_> = stage
            .parts
            .iter()
            .map(|branch| Arc::new(ImportedTaskEstimator::new(branch, config, Arc::clone(self))))
            .collect();
        let sum_read_bytes = |branch: &UnionBranch| {
            branch.shuffle_reads().map(|read| branch.sum_over_tasks(&read.bytes)).sum::<f64>()
                * config.growth.compute_for_sources(std::slice::from_ref(branch))
        };
        let total_bytes = stage.parts.iter().map(sum_read_bytes).sum::<f64>().max(1.0);
        let tasks = estimators.iter().flat_map(|estimator| {
            let assignments = task_assignment::assign_tasks(
                estimator.branch,
                sum_read_bytes(estimator.branch) / total_bytes,
                config,
                &self.shuffles,
            );
            let assignments =
                self.caches.assign_blocks(estimator.branch, assignments, &mut application.cluster);
            assignments.into_iter().map(move |assignment| (Arc::clone(estimator), assignment))
        });
        let program = ImportedTaskProgram(tasks.collect(), StageStaleBlocks::new(stage, config));
        let spec = StageSpec {
            logged_id: Some(stage.id),
            name: stage.name.clone(),
            plan: stage_plan::summarize_stage(stage, &config.settings, &self.shuffles),
            task_move: None,
            timing: timing::create_timing(imported.time.as_ref(), stage, program.0.len(), config),
            profile: config.find_profile(imported, stage),
            preferred_executors: (program.0.iter())
                .map(|(_, task)| task.blocks.find_preferred_executor(&mut application.cluster))
                .collect(),
        };
        buffers::check_python_workers(application, stage, program.0.len(), config)?;
        Ok((spec, program))
    }

    /// Stores the `outputs` of the tasks of `stage`.
    fn end_stage(
        &mut self,
        application: &mut SparkApplication,
        stage: &ImportedStage,
        outputs: Vec<ImportedMapOutput>,
        config: &ReplayConfig,
    ) -> ExecutionResult<()> {
        buffers::collect_results(application, stage, outputs.len(), config)?;
        if let Some(shuffle) = ImportedShuffle::new(&stage.parts, outputs, &config.settings) {
            self.shuffles.insert(stage.id, Arc::new(shuffle));
        }
        Ok(())
    }
}

struct ImportedTaskProgram<'a>(Vec<(Arc<ImportedTaskEstimator<'a>>, TaskAssignment)>, StageStaleBlocks<'a>);

impl TaskProgram for ImportedTaskProgram<'_> {
    type Output = ImportedMapOutput;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<ImportedMapOutput>> {
        Box::pin(async move {
            let (estimator, assignment) = &self.0[task.partition() as usize];
            let pipeline = estimator.estimate_task(assignment);
            self.1.get_task_storage(estimator.branch, task.partition()).apply_to_task(task).await?;
            Broadcast::TASK_BINARY.load_in_task(task).await?;
            match get_write_partition_count(estimator.branch, task.settings()) {
                Some(partition_count) => {
                    // An object writer has sorted its records, and writes one partition at a time.
                    let partition_count =
                        if estimator.branch.has_object_writer() { 1 } else { partition_count };
                    let is_compressed = task.settings().shuffle_compress;
                    let compression_model: CompressionModel =
                        Arc::new(if is_compressed { estimator.branch.compression } else { 1.0 });
                    let stream_count = pipeline.rows.total.count.clamp(1, partition_count.into());
                    let shuffle = ShuffleWriteEstimate {
                        partition_count,
                        stream_count,
                        sorted_compression_model: Arc::clone(&compression_model),
                        compression_model,
                    };
                    pipeline.write_shuffle(task, &shuffle).await?;
                }
                None => pipeline.drain(task).await?,
            }
            Ok(ImportedMapOutput {
                rows: pipeline.rows.total,
                stored_bytes: task.metrics.shuffle_write_bytes,
            })
        })
    }
}

/// The partition count of the shuffle that `branch` writes, if it writes one.
fn get_write_partition_count(branch: &UnionBranch, settings: &Settings) -> Option<u32> {
    match branch.operators.last()? {
        ImportedOperator::ShuffleWrite { partitions: partition_count, .. } => {
            Some(partition_count.unwrap_or(settings.initial_partitions()))
        }
        _ => None,
    }
}
