//! The stage driver of the native engine, the model engine and the replay of an imported application.

mod planned_stages;
mod stage;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::hot_task::{HotTaskLocator, TaskMove};
use super::retained_shuffles::RetainedShuffles;
use super::stage_plan::ShuffleRegistry;
use super::{Progress, RunOptions};
use crate::conf::{Settings, TaskCosts};
use crate::consumers::{ExecutionResult, LookupTable, RunContext, Task, TaskError};
use crate::datasource::ProfileMode;
use crate::memory::MemoryLayout;
use crate::metrics::EngineKind;
use crate::plan::Planner;
use crate::plan::action::Action;
use crate::plan::query::Job;
use crate::plan::rdd::{RddJob, RddStage};
use crate::plan::stage::{ExchangeId, PhysicalStage, StageOutput};
use crate::redact::NamePolicy;
use crate::results::{ClusterUse, FORMAT_VERSION, RunResult, StagePlan, StepResult};
use crate::row::Schema;
use crate::scenario::Scenario;
use crate::scheduler::{BoxFuture, Cluster};
use crate::{Result, plan};
pub use stage::StageScheduler;

/// An engine's stage execution, on real rows or on statistics.
pub trait StageRunner {
    /// Runs `stages` at once, and returns the output of each. If there are several, each writes a shuffle.
    fn run_stages(
        &mut self,
        application: &mut SparkApplication,
        stages: &[PhysicalStage],
    ) -> ExecutionResult<Vec<StageOutput>>;

    /// As [`Self::run_stages`], for stages on the RDD API. `output` is the step's schema.
    fn run_rdd_stages(
        &mut self,
        application: &mut SparkApplication,
        stages: &[RddStage<'_>],
        output: &Schema,
    ) -> ExecutionResult<()>;

    /// Releases the shuffles and broadcasts other than `retained_ids`, and returns the id and column bytes of
    /// each cached table that has been fully computed, for the planner's size estimates.
    fn end_step(&mut self, retained_ids: &[ExchangeId]) -> Vec<(u32, u64)>;
}

/// The stage driver's input for one stage.
pub struct StageSpec {
    /// The stage's id in an event log. By default stages are numbered in the order in which they run.
    pub logged_id: Option<u32>,
    pub name: String,
    pub plan: StagePlan,
    /// For each task, the executor that it prefers.
    pub preferred_executors: Vec<Option<u32>>,
    /// A task that starts out of partition order.
    pub task_move: Option<TaskMove>,
    pub timing: StageTiming,
    /// `None` for the default resource profile.
    pub profile: Option<StageProfile>,
}

/// When a stage starts, and how long its tasks take for their work.
#[derive(Default)]
pub struct StageTiming {
    /// The driver's time before the submission.
    pub delay_ms: u64,
    pub costs: TaskCosts,
    /// For each task, a factor on its time. By default 1.
    pub slowdowns: Vec<f64>,
}

/// The resource profile of a stage.
pub struct StageProfile {
    pub id: u32,
    /// The step's settings, with the profile's requests applied.
    pub settings: Settings,
    /// The limit on the profile's own executors. With 0 its tasks run on those of the default profile.
    pub max_executor_count: u32,
}

/// The code that every task of a stage executes.
pub trait TaskProgram: Send + Sync {
    type Output: Send;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<Self::Output>>;
}

/// Receives each task attempt as it ends, with its step and stage.
pub type TaskObserver = Arc<dyn Fn(Progress, &Task) + Send + Sync>;

/// The properties of the current job that apply to all of its stages.
#[derive(Default)]
pub(super) struct ActiveJob {
    pub action: Action,
    pub lookup: Option<LookupTable>,
    pub python_worker_bytes: u64,
    /// Whether any job of the application has Python workers.
    pub has_python_workers: bool,
}

impl ActiveJob {
    fn new(scenario: &Scenario) -> Self {
        Self { has_python_workers: scenario.has_python_workers(), ..Self::default() }
    }
}

/// One emulated Spark application and its result so far.
pub struct SparkApplication {
    pub context: Arc<RunContext>,
    pub cluster: Cluster,
    pub result: RunResult,
    pub(super) job: ActiveJob,
    /// Whether hot key detection samples a table's files or reads them in full.
    pub(super) profile_depth: ProfileMode,
    pub on_task_end: Option<TaskObserver>,
    options: RunOptions,
    /// Whether keys come from the user's files and the result contains only their ranks.
    redacts_keys: bool,
    engine: EngineKind,
    stage_count: u32,
    /// The submission time of each step's first stage, by step index.
    step_starts_ns: HashMap<usize, u64>,
    written_rdd_shuffles: BTreeSet<u32>,
    retained_shuffles: RetainedShuffles,
    shuffle_registry: ShuffleRegistry,
    hot_tasks: HotTaskLocator,
}

impl SparkApplication {
    /// Creates the cluster and an empty result from the settings of `scenario`.
    pub fn new(scenario: &Scenario, options: &RunOptions, engine: EngineKind) -> Self {
        let settings = scenario.settings.clone();
        let layout = MemoryLayout::new(&settings);
        let cluster = Cluster::new(&layout, &settings, scenario.schedule_seed);
        let mut result = RunResult {
            format_version: FORMAT_VERSION,
            name: scenario.name.clone(),
            engine: engine.to_string(),
            pool_bytes: layout.on_heap.bytes,
            page_bytes: layout.page_bytes,
            protected_storage_bytes: layout.on_heap.storage_region_bytes,
            settings: settings.resolved(),
            notes: scenario.notes.clone(),
            ..RunResult::default()
        };
        if settings.speculation.enabled && engine != EngineKind::Model {
            result.notes.push("spark.speculation only has an effect with --engine model.".to_owned());
        }
        Self {
            context: Arc::new(RunContext { settings, layout, interrupt: options.interrupt.clone() }),
            cluster,
            result,
            job: ActiveJob::new(scenario),
            profile_depth: ProfileMode::Sample,
            on_task_end: None,
            options: options.clone(),
            redacts_keys: scenario.name_policy == NamePolicy::Redact
                && scenario.tables.values().any(|table| table.files.is_some()),
            engine,
            stage_count: 0,
            step_starts_ns: HashMap::new(),
            written_rdd_shuffles: BTreeSet::new(),
            retained_shuffles: RetainedShuffles::default(),
            shuffle_registry: ShuffleRegistry::default(),
            hot_tasks: HotTaskLocator::new(scenario.hot_key_position),
        }
    }

    /// Plans the scenario's steps, and runs their stages on `runner`.
    pub fn run(mut self, scenario: &Scenario, runner: &mut impl StageRunner) -> Result<RunResult> {
        let jobs = plan::build_jobs(scenario)?;
        let mut planner = Planner::new(&scenario.settings, &jobs);
        let outcome = jobs.iter().enumerate().try_for_each(|(step_index, job)| {
            self.result.steps.push(StepResult {
                op: job.op.clone(),
                name: job.name.clone(),
                ..StepResult::default()
            });
            let outcome = self.run_job(job, &mut planner, runner);
            self.end_step(step_index);
            outcome
        });
        self.finish(outcome)
    }

    /// Applies `settings` to the stages that are submitted next. The pool keeps its size.
    pub fn set_settings(&mut self, settings: Settings) {
        let interrupt = self.context.interrupt.clone();
        self.context = Arc::new(RunContext { settings, layout: self.context.layout, interrupt });
    }

    /// Drops all broadcasts, which a concurrent step loads again, and records the storage and the disk usage.
    pub fn end_step(&mut self, step_index: usize) {
        let step = &mut self.result.steps[step_index];
        let cache_disk_bytes = self.cluster.with_shared_state(|cluster_memory| {
            let disk_sizes = cluster_memory.executors.iter_mut().map(|executor| {
                executor.drop_broadcasts();
                executor.blocks.add_storage_metrics(&mut step.storage);
                executor.blocks.file_bytes()
            });
            disk_sizes.collect()
        });
        self.cluster.end_step();
        let disk_bytes = self.retained_shuffles.add_step(step, cache_disk_bytes, self.cluster.clock_ns());
        let usage = self.result.cluster.get_or_insert_default();
        usage.disk_bytes_per_executor = usage.disk_bytes_per_executor.max(disk_bytes);
    }

    /// Returns the result of the running step. Panics before the first step.
    pub fn current_step_mut(&mut self) -> &mut StepResult {
        self.result.steps.last_mut().expect("stages only run within a step")
    }

    /// Completes the result with `outcome`. Only host errors are returned as `Err`.
    pub fn finish(mut self, outcome: ExecutionResult<()>) -> Result<RunResult> {
        match outcome {
            Ok(()) | Err(TaskError::Aborted) => {}
            Err(TaskError::Error(error)) => return Err(error),
            Err(TaskError::JobFailed(oom)) => {
                self.result.outcome = oom.outcome;
                self.result.failure = Some(oom.failure);
            }
        }
        let (executor_count, executor_ns) = self.cluster.get_executor_usage();
        let elapsed_ms = match self.engine {
            EngineKind::Model => self.cluster.clock_ns() / 1_000_000,
            _ => self.result.steps.iter().map(|step| step.wall_ms).sum(),
        };
        // The native engine's times are measured, whereas executor lifetimes are on the logical clock.
        let mean_executor_count = executor_ns as f64 / self.cluster.clock_ns().max(1) as f64;
        (self.result.application_ms, self.result.job_ms) = (elapsed_ms, elapsed_ms);
        self.result.cluster = Some(ClusterUse {
            executors: executor_count,
            slots_per_executor: self.context.settings.slots_per_executor(),
            executor_ms: (mean_executor_count * elapsed_ms as f64).round() as u64,
            ..self.result.cluster.unwrap_or_default()
        });
        self.result.heap =
            self.cluster.with_shared_state(|cluster_memory| cluster_memory.find_worst_heap().cloned());
        for task in self.result.steps.iter().flat_map(StepResult::tasks) {
            for spill in &task.spills {
                self.result.histograms.spill_size_bytes.record(spill.disk_bytes);
            }
        }
        if self.redacts_keys {
            self.result.redact_keys();
        }
        Ok(self.result)
    }

    fn run_job(
        &mut self,
        job: &Job,
        planner: &mut Planner,
        runner: &mut impl StageRunner,
    ) -> ExecutionResult<()> {
        self.begin_job(job)?;
        if !job.action.has_output() {
            return Ok(());
        }
        self.current_step_mut().heavy_keys = super::skew::find_hot_keys(
            &job.query,
            &self.context.settings,
            self.profile_depth,
            &self.context.interrupt,
        )?;
        if let Some(rdd) = &job.rdd {
            return self.run_rdd_job(rdd, &job.query.schema(), runner);
        }
        planner.begin_job(job);
        while let Some(stages) = planner.next_stages() {
            for (stage, output) in stages.iter().zip(runner.run_stages(self, &stages)?) {
                self.hot_tasks.record_output(stage, &output);
                planner.complete_stage(output);
            }
        }
        for (cache_id, cache_bytes) in runner.end_step(&planner.list_cache_dependencies()) {
            planner.record_cache_size(cache_id, cache_bytes);
        }
        Ok(())
    }

    fn run_rdd_job(
        &mut self,
        job: &RddJob,
        output: &Schema,
        runner: &mut impl StageRunner,
    ) -> ExecutionResult<()> {
        let mut stages = job.list_stages();
        stages.retain(|stage| match stage {
            RddStage::Write(shuffle) => self.written_rdd_shuffles.insert(shuffle.id),
            RddStage::Output(_) => true,
        });
        let mut batches = stages.chunk_by(|previous, next| previous.is_concurrent_with(*next));
        batches.try_for_each(|batch| runner.run_rdd_stages(self, batch, output))
    }
}
