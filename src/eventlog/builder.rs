//! Folds events into an [`Application`]. Any event may be missing, since Spark drops them under load.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use super::cache::BlockTracker;
use super::event::{JobProperties, ListenerEvent};
use super::finalize::{finalize_step, find_earliest_ms};
use super::plan_history::PlanHistory;
use super::privacy::Identities;
use super::*;
use crate::metrics::FailureCause;
use crate::redact::{ExecutionId, NamePolicy, redact_application_name, redact_description, redact_name};
use crate::units::Count;

/// Accumulates the events of one log, in log order.
#[derive(Default)]
pub struct ApplicationBuilder {
    application: Application,
    name_policy: NamePolicy,
    identities: Identities,
    cache: BlockTracker,
    plan_history: PlanHistory,
    has_events: bool,
    start_event_count: u32,
    hosts: HashSet<String>,
    /// This map and the next two fields contain indexes into the application's executors and steps.
    executor_indexes: HashMap<String, u32>,
    sql_step_indexes: HashMap<u64, usize>,
    ended_sql_steps: HashSet<usize>,
    running_jobs: HashMap<u64, JobState>,
    /// For each stage id, the active jobs that depend on it, oldest first. The oldest job runs the stage.
    job_ids_by_stage: HashMap<u32, Vec<u64>>,
    stages: BTreeMap<StageKey, (Option<usize>, StageAttempt)>,
}

struct JobState {
    step_index: usize,
    group: Option<String>,
    stage_ids: Vec<u32>,
}

impl ApplicationBuilder {
    /// Events contain unredacted names and descriptions. The builder retains what `name_policy` allows.
    pub fn new(name_policy: NamePolicy) -> Self {
        Self { name_policy, ..Self::default() }
    }

    /// Applies `event`, creating any executor, step or stage that it references.
    pub fn add_event(&mut self, event: ListenerEvent) {
        self.has_events = true;
        match event {
            ListenerEvent::Version(version) if self.application.spark_version.is_empty() => {
                self.application.spark_version = version;
            }
            ListenerEvent::Version(_) => {}
            ListenerEvent::ApplicationStart { id, name, user, time_ms } => {
                self.application.id = crate::redact::redact_application_id(&id);
                self.start_event_count += 1;
                self.identities.add(&user);
                self.application.name = redact_application_name(&name, self.name_policy);
                self.application.start_ms = time_ms;
            }
            ListenerEvent::ApplicationEnd { time_ms, exit_code } => {
                self.application.end_ms = Some(time_ms);
                self.application.exit_code = exit_code;
            }
            ListenerEvent::Environment { settings, accelerators, identities, java_version } => {
                self.application.java_version = java_version.or(self.application.java_version);
                self.application.settings.extend(settings);
                self.application.accelerators.extend(accelerators);
                self.identities.merge(identities);
            }
            ListenerEvent::ExecutorAdded { id, host, time_ms, cores, profile_id } => {
                self.identities.add_host(&host);
                let executor = self.get_executor_mut(id);
                executor.cores = cores;
                executor.profile_id = profile_id;
                executor.start_ms = time_ms;
            }
            ListenerEvent::ResourceProfile { id, settings } => {
                self.application.resource_profiles.insert(id, settings);
            }
            ListenerEvent::ExecutorRemoved { id, time_ms, fault } => {
                self.cache.remove_executor(&id);
                let executor = self.get_executor_mut(id);
                executor.end_ms = Some(time_ms);
                executor.fault = fault;
            }
            ListenerEvent::BlockManagerAdded { executor, host, pool_bytes, off_heap_bytes } => {
                self.identities.add_host(&host);
                let is_loopback = host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
                self.hosts.insert(if is_loopback { "localhost".to_owned() } else { host });
                self.application.host_count = self.hosts.len();
                let executor = self.get_executor_mut(executor);
                executor.pool_bytes = pool_bytes;
                executor.off_heap_bytes = off_heap_bytes;
            }
            ListenerEvent::Block(update) => self.cache.update_block(update),
            ListenerEvent::Unpersist { rdd_id: rdd } => self.cache.unpersist(rdd),
            ListenerEvent::JobStart { id, time_ms, stages, properties: origin } => {
                self.start_job(id, time_ms, stages, origin)
            }
            ListenerEvent::JobEnd { id, time_ms, fault } => self.end_job(id, time_ms, fault),
            ListenerEvent::Stage { stage, properties: origin, rdd_graph } => {
                self.cache.add_stage(stage.id, rdd_graph);
                self.update_stage(stage, origin)
            }
            ListenerEvent::StagePeaks { stage, peaks } => self.get_stage_mut(stage).1.peaks.merge_max(peaks),
            ListenerEvent::TaskEnd { stage, executor, mut task, times_us, peaks } => {
                task.executor = self.intern_executor(executor);
                let (_, stage) = self.get_stage_mut(stage);
                stage.peaks.merge_max(peaks);
                stage.tasks.push(task);
                for update in times_us {
                    let time_us = stage.operator_times_us.entry(update.accumulator).or_default();
                    *time_us = time_us.saturating_add(update.value);
                }
            }
            ListenerEvent::SqlStart { id, description, time_ms, settings, plan } => {
                let index = self.set_plan(id, plan);
                let step = &mut self.application.steps[index];
                step.name = redact_description(&description, ExecutionId::Query(id), self.name_policy);
                step.start_ms = time_ms;
                step.settings.extend(settings);
            }
            ListenerEvent::SqlPlan { id, plan } => _ = self.set_plan(id, plan),
            ListenerEvent::SqlDriverMetrics { id, updates } => {
                self.get_sql_mut(id).1.driver_metrics.extend(updates)
            }
            ListenerEvent::SqlEnd { id, time_ms, fault } => {
                let index = self.get_sql_mut(id).0;
                self.ended_sql_steps.insert(index);
                self.end_step(index, time_ms, fault);
            }
        }
    }

    fn intern_executor(&mut self, id: String) -> u32 {
        let executors = &mut self.application.executors;
        *self.executor_indexes.entry(id).or_insert_with_key(|id| {
            executors.push(Executor { is_driver: id.contains("driver"), ..Executor::default() });
            executors.len() as u32 - 1
        })
    }

    fn get_executor_mut(&mut self, id: String) -> &mut Executor {
        let index = self.intern_executor(id);
        &mut self.application.executors[index as usize]
    }

    /// Returns the step index and the SQL execution for `id`, creating the step if necessary.
    fn get_sql_mut(&mut self, id: u64) -> (usize, &mut SqlExecution) {
        let steps = &mut self.application.steps;
        let index = *self.sql_step_indexes.entry(id).or_insert_with(|| {
            steps.push(LoggedStep::default());
            steps.len() - 1
        });
        (index, steps[index].sql.get_or_insert_with(|| SqlExecution { id, ..Default::default() }))
    }

    /// Replaces the plan of the SQL execution `id`, and returns its step index.
    fn set_plan(&mut self, id: u64, plan: Plan) -> usize {
        let index = self.get_sql_mut(id).0;
        let sql = self.application.steps[index].sql.get_or_insert_default();
        self.plan_history.replace_plan(&mut sql.plan, plan);
        index
    }

    fn get_stage_mut(&mut self, key @ (id, attempt): StageKey) -> &mut (Option<usize>, StageAttempt) {
        self.stages.entry(key).or_insert_with(|| {
            let job = self.job_ids_by_stage.get(&id).and_then(|jobs| self.running_jobs.get(jobs.first()?));
            let job_group = job.and_then(|job| job.group.clone());
            (
                job.map(|job| job.step_index),
                StageAttempt { id, attempt, job_group, ..StageAttempt::default() },
            )
        })
    }

    fn start_job(&mut self, id: u64, time_ms: u64, stages: Vec<u32>, origin: JobProperties) {
        let index =
            origin.sql_execution.map(|execution_id| self.get_sql_mut(execution_id).0).unwrap_or_else(|| {
                self.application.steps.push(LoggedStep::default());
                self.application.steps.len() - 1
            });
        let step = &mut self.application.steps[index];
        step.settings.extend(origin.settings);
        if let Some(description) = origin.description.filter(|_| step.name.is_empty()) {
            let id = origin.sql_execution.map_or(ExecutionId::Job(id), ExecutionId::Query);
            step.name = redact_description(&description, id, self.name_policy);
        }
        if step.start_ms == 0 {
            step.start_ms = time_ms;
        }
        for &stage in &stages {
            self.job_ids_by_stage.entry(stage).or_default().push(id);
        }
        self.running_jobs
            .insert(id, JobState { step_index: index, group: origin.job_group, stage_ids: stages });
    }

    fn end_job(&mut self, id: u64, time_ms: u64, fault: Option<Fault>) {
        let Some(job) = self.running_jobs.remove(&id) else { return };
        for stage in job.stage_ids {
            self.job_ids_by_stage.entry(stage).or_default().retain(|job_id| *job_id != id);
        }
        // AQE cancels jobs that a new plan does not use, or leaves them running after their query ends.
        let is_cancelled_by_aqe = |fault: &Fault| match fault.cause {
            FailureCause::Killed => self.application.steps[job.step_index].sql.is_some(),
            cause => cause == FailureCause::ShutDown && self.ended_sql_steps.contains(&job.step_index),
        };
        match fault {
            Some(fault) if is_cancelled_by_aqe(&fault) => {}
            fault => self.end_step(job.step_index, time_ms, fault),
        }
    }

    fn end_step(&mut self, index: usize, time_ms: u64, fault: Option<Fault>) {
        let step = &mut self.application.steps[index];
        step.end_ms = step.end_ms.max(Some(time_ms));
        step.storage = self.cache.total;
        step.fault = Fault::find_most_severe(step.fault.iter().chain(&fault)).cloned();
    }

    fn update_stage(&mut self, mut stage_info: StageAttempt, origin: JobProperties) {
        let sql_step_index = origin.sql_execution.map(|execution_id| self.get_sql_mut(execution_id).0);
        let (step, stage) = self.get_stage_mut((stage_info.id, stage_info.attempt));
        *step = sql_step_index.or(*step);
        stage_info.job_group = origin.job_group.or(stage.job_group.take());
        stage_info.start_ms = stage_info.start_ms.max(stage.start_ms);
        stage_info.peaks = stage.peaks;
        stage_info.operator_times_us = std::mem::take(&mut stage.operator_times_us);
        stage_info.tasks = std::mem::take(&mut stage.tasks);
        stage_info.tasks.shrink_to_fit();
        *stage = stage_info;
    }

    /// Assigns stages to steps and redacts names. The caller prefixes an error message with the log's path.
    pub fn finish(self, gaps: Vec<String>) -> Result<Application, String> {
        let Self { mut application, name_policy, identities, mut stages, running_jobs, cache, .. } = self;
        if !self.has_events {
            return Err(NO_EVENTS_MESSAGE.to_owned());
        }
        if self.start_event_count > 1 {
            return Err(format!(
                "contains {} concatenated applications\nhelp: pass each application's log separately",
                self.start_event_count
            ));
        }
        for job in running_jobs.values() {
            let step = &mut application.steps[job.step_index];
            step.end_ms = step.end_ms.filter(|_| step.fault.is_some());
        }
        application.caches = cache.finish(stages.values_mut().map(|(_, stage)| stage));
        let mut orphan_step =
            LoggedStep { name: "stages of unknown jobs".to_owned(), ..LoggedStep::default() };
        lineage::link_shuffle_writers(stages.values_mut().map(|(_, stage)| stage));
        for (step, mut stage) in stages.into_values() {
            if stage.start_ms == 0 {
                stage.start_ms = find_earliest_ms(stage.tasks.iter().map(|task| task.start_ms))
                    .or(stage.end_ms)
                    .unwrap_or(0);
            }
            stage.name =
                redact_name(&stage.name, name_policy).unwrap_or_else(|| format!("stage {}", stage.id));
            stage.job_group = stage.job_group.and_then(|group| redact_name(&group, name_policy));
            step.map_or(&mut orphan_step, |step| &mut application.steps[step]).stages.push(stage);
        }
        application.steps.extend(Some(orphan_step).filter(|step| !step.stages.is_empty()));

        self.plan_history.restore_plans(&mut application.steps);
        failure::apply_oom_handler(&mut application);
        exchange_metrics::derive_exchange_metrics(&mut application.steps);
        application.name_policy = name_policy;
        identities.mask(&mut application.name);
        application.caches.names.values_mut().for_each(|name| identities.mask(name));
        for step in &mut application.steps {
            step.settings.retain(|key, value| application.settings.get(key) != Some(value));
            finalize_step(step, &identities);
            for operator in step.operators() {
                let accelerator =
                    settings::ACCELERATORS.iter().find(|entry| operator.name.starts_with(entry.2));
                application.accelerators.extend(accelerator.map(|entry| entry.0));
            }
        }
        if application.start_ms == 0 {
            application.start_ms =
                find_earliest_ms(application.steps.iter().map(|step| step.start_ms)).unwrap_or(0);
        }
        application.gaps = gaps;
        application.gaps.extend(find_missing_events(&application, self.start_event_count > 0));
        Ok(application)
    }
}

fn find_missing_events(application: &Application, has_start: bool) -> Vec<String> {
    let mut gaps = Vec::new();
    if !has_start {
        gaps.push("The application's start is not in the log.".to_owned());
    }
    if application.end_ms.is_none() {
        gaps.push(
            "The application has no end event: it was still running, or its driver crashed.".to_owned(),
        );
    }
    let completed_stages =
        application.stages().filter(|stage| stage.end_ms.is_some() && stage.fault.is_none());
    // Tasks of the previous attempt can complete a retry, so only first attempts are counted.
    let first_attempts = completed_stages.filter(|stage| stage.attempt == 0);
    let dropped_task_count: u64 = first_attempts
        .map(|stage| u64::from(stage.planned_tasks).saturating_sub(stage.tasks.len() as u64))
        .sum();
    if dropped_task_count > 0 {
        gaps.push(format!(
            "Tasks of completed stages that are not in the log: {}.",
            Count(dropped_task_count)
        ));
    }
    gaps
}
