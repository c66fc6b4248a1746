//! Every finding of an event log, including those for which only a log has the evidence.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::context::StageContext;
use super::failure::{create_remove_broadcast_action, recommend_for_failure};
use super::spill::find_spill_and_skew;
use super::step_function::StepFunction;
use super::{AnalysisFinding, Evidence, FailureScope};
use crate::analysis::measure::{compute_median, saturating_sum};
use crate::analysis::recommendation::{RecommendedAction, Setting};
use crate::analysis::skew::{find_straggler, get_min_delay_us};
use crate::eventlog::{Application, Fault, LoggedStep, LoggedTask, SqlMetric, StageAttempt};
use crate::metrics::{FailureCause, OperatorKind, TaskResult};
use crate::results::{RunResult, StagePartitioning, StageResult, StepResult};
use crate::units::MIB;

/// The minimum median task time at which idle slots are reported.
const LONG_TASK_MS: u64 = 10_000;
/// Scheduling overhead is reported from this many tasks whose median time is below `SHORT_TASK_MS`.
const MIN_SHORT_TASKS: u64 = 200;
const SHORT_TASK_MS: u64 = 100;
/// The fraction of task time at which Spark's UI highlights GC time.
const HIGH_GC_FRACTION: f64 = 0.1;
/// The minimum reported GC cost, which excludes the frequent short collections after JVM startup.
const MIN_GC_MS: u64 = 1000;
const MIN_COLLECTED_ROWS: u64 = 100_000;

/// Lists the findings of every stage and step. `run` is `application.to_result()`.
pub fn inspect_log<'a>(application: &'a Application, run: &'a RunResult) -> Vec<AnalysisFinding<'a>> {
    let task_cpus = application.settings.get("spark.task.cpus").and_then(|cpus| cpus.parse().ok());
    let task_cpus = task_cpus.filter(|cpus| *cpus > 0.0).unwrap_or(1.0f64);
    let slots_over_time = StepFunction::new(application.executors.iter().map(|executor| {
        (executor.start_ms, executor.end_ms, (f64::from(executor.cores) / task_cpus).floor())
    }));
    let busy_slots_over_time = StepFunction::new(application.stages().map(|stage| {
        let wall_ms = stage.wall_ms().max(1);
        (
            stage.start_ms,
            stage.start_ms.checked_add(wall_ms),
            stage.total(get_elapsed_ms) as f64 / wall_ms as f64,
        )
    }));
    let empty_step = StepResult::default();
    let empty_stage = StageResult::default();

    let mut findings = Vec::new();
    for (step_index, (step, step_result)) in application.steps.iter().zip(&run.steps).enumerate() {
        let mut step_findings = Vec::new();
        for (stage, stage_result) in step.stages.iter().zip(&step_result.stages) {
            let inspector = StageInspector {
                context: StageContext::new(run, step_result, stage_result),
                step,
                stage,
                slot_count: slots_over_time.compute_mean(stage.start_ms, stage.wall_ms()),
                busy_slot_count: busy_slots_over_time.compute_mean(stage.start_ms, stage.wall_ms()),
            };
            step_findings.extend(
                inspector.find_all().map(|finding| AnalysisFinding { stage: Some(stage_result), ..finding }),
            );
        }
        let context = StageContext::new(run, step_result, &empty_stage);
        // The step failed although no task did, as on the driver.
        if let Some(failure) =
            step.fault.as_ref().filter(|_| !step_findings.iter().any(|finding| finding.is_fatal))
        {
            let finding = explain_failure(&context, failure, FailureScope::Step);
            step_findings.push(AnalysisFinding { is_fatal: true, cost_ms: step.wall_ms(), ..finding });
        }
        step_findings.extend(find_large_broadcast(&context, step));
        findings.extend(
            step_findings
                .into_iter()
                .map(|finding| AnalysisFinding { step_index: Some(step_index), ..finding }),
        );
    }
    // Executors can be removed for lack of memory without any task reporting it.
    let iter_failures = || application.executors.iter().filter_map(|executor| executor.fault.as_ref());
    let is_memory_failure = |finding: &AnalysisFinding| matches!(finding.evidence, Evidence::LoggedFailure { cause, .. } if cause.is_memory());
    if let Some(failure) =
        Fault::find_most_severe(iter_failures()).filter(|_| !findings.iter().any(is_memory_failure))
    {
        let count = iter_failures().filter(|other| other.cause == failure.cause).count() as u64;
        let context = StageContext::new(run, &empty_step, &empty_stage);
        findings.push(explain_failure(&context, failure, FailureScope::Executors { count }));
    }
    findings
}

fn explain_failure<'a>(
    context: &StageContext,
    failure: &'a Fault,
    scope: FailureScope,
) -> AnalysisFinding<'a> {
    let evidence = Evidence::LoggedFailure { cause: failure.cause, message: &failure.message, scope };
    AnalysisFinding::new(evidence, recommend_for_failure(context, failure.cause))
}

/// Every executor holds a copy of each broadcast relation, which no task metric includes.
fn find_large_broadcast<'a>(context: &StageContext, step: &LoggedStep) -> Option<AnalysisFinding<'a>> {
    let updates = step.sql.as_ref()?.driver_metrics.iter();
    let values: HashMap<_, _> = updates.map(|update| (update.accumulator, update.value)).collect();
    let exchanges =
        step.operators().iter().filter(|operator| operator.kind == OperatorKind::BroadcastExchange);
    let sizes: HashMap<_, _> = exchanges
        .filter_map(|exchange| values.get_key_value(&exchange.accumulator(SqlMetric::DataSize)?))
        .collect();
    let bytes = saturating_sum(sizes.values().map(|&&bytes| bytes));
    let evidence = Evidence::LargeBroadcast { bytes, table_count: sizes.len() as u64 };
    let pool_bytes = context.run.pool_bytes;
    (pool_bytes > 0 && bytes >= pool_bytes / 4)
        .then(|| AnalysisFinding::new(evidence, [create_remove_broadcast_action(context).recommend()]))
}

/// The time for which a task occupied its slot.
fn get_elapsed_ms(task: &LoggedTask) -> u64 {
    task.end_ms.saturating_sub(task.start_ms).max(task.run_ms)
}

struct StageInspector<'a> {
    context: StageContext<'a>,
    step: &'a LoggedStep,
    stage: &'a StageAttempt,
    /// The cluster's mean task slots while the stage ran, and how many of them any stage used.
    slot_count: f64,
    busy_slot_count: f64,
}

impl<'a> StageInspector<'a> {
    fn find_all(&self) -> impl Iterator<Item = AnalysisFinding<'a>> {
        let findings = [
            self.find_straggler(),
            self.find_too_few_partitions(),
            self.find_too_many_partitions(),
            self.find_collected_groups(),
            self.find_high_gc_time(),
        ];
        let spills = find_spill_and_skew(&self.context);
        self.find_failures().into_iter().chain(spills).chain(findings.into_iter().flatten())
    }

    /// One finding for each cause among the task attempts.
    fn find_failures(&self) -> Vec<AnalysisFinding<'a>> {
        let mut tasks_by_cause = BTreeMap::<_, (&Fault, Vec<_>)>::new();
        for task in &self.stage.tasks {
            if let Some(failure) =
                task.fault.as_deref().filter(|failure| failure.cause != FailureCause::Killed)
            {
                // A task is resubmitted because its executor was lost.
                let cause = if failure.cause == FailureCause::Resubmitted {
                    FailureCause::ExecutorLost
                } else {
                    failure.cause
                };
                tasks_by_cause.entry(cause).or_insert((failure, Vec::new())).1.push(task);
            }
        }
        let has_recovered = self.stage.end_ms.is_some() && self.stage.fault.is_none();
        let findings = tasks_by_cause.into_values().map(|(failure, tasks)| {
            let scope = FailureScope::Attempts {
                count: tasks.len() as u64,
                executor_count: BTreeSet::from_iter(tasks.iter().map(|task| task.executor)).len() as u64,
                first_partition: tasks[0].partition,
            };
            let is_fatal = !has_recovered
                && self.step.fault.as_ref().is_some_and(|step_failure| step_failure.cause == failure.cause);
            let lost_ms =
                self.context.estimate_wall_ms(saturating_sum(tasks.into_iter().map(get_elapsed_ms)));
            let cost_ms = if is_fatal { self.step.wall_ms() } else { lost_ms };
            AnalysisFinding { is_fatal, cost_ms, ..explain_failure(&self.context, failure, scope) }
        });
        findings.collect()
    }

    fn find_straggler(&self) -> Option<AnalysisFinding<'a>> {
        let StageContext { run, conf, stage, skew, .. } = self.context;
        let straggler = find_straggler(stage, get_min_delay_us(run)).filter(|_| skew.is_none())?;
        let recommendations = [
            RecommendedAction::CheckJoinFanOut.recommend(),
            RecommendedAction::Speculate.configure([conf.enable(Setting::SPECULATION)]),
        ];
        let cost_ms = (straggler.task.duration_us() - straggler.median_us) / 1000;
        Some(AnalysisFinding {
            cost_ms,
            ..AnalysisFinding::new(Evidence::Straggler(straggler), recommendations)
        })
    }

    fn find_too_few_partitions(&self) -> Option<AnalysisFinding<'a>> {
        let Self { context, stage, slot_count, busy_slot_count, .. } = self;
        let task_count = context.count_tasks();
        let median_ms = compute_median(stage.succeeded().map(|task| task.run_ms));
        // A retry runs only the missing partitions.
        if stage.attempt > 0
            || median_ms < LONG_TASK_MS
            || busy_slot_count.max(task_count as f64) * 2.0 > *slot_count
        {
            return None;
        }
        let idle_slot_count = slot_count - busy_slot_count;
        let recommendation = match context.find_hot_key() {
            Some(_) => context.choose_hot_key_action().recommend(),
            None => context.recommend_smaller_tasks(slot_count / task_count as f64),
        };
        let evidence =
            Evidence::TooFewPartitions { task_count, median_ms, idle_slot_count, slot_count: *slot_count };
        let cost_ms =
            (stage.wall_ms() as f64 * idle_slot_count / (idle_slot_count + task_count as f64)) as u64;
        Some(AnalysisFinding { cost_ms, ..AnalysisFinding::new(evidence, [recommendation]) })
    }

    fn find_too_many_partitions(&self) -> Option<AnalysisFinding<'a>> {
        let Self { context, stage, slot_count, .. } = self;
        let task_count = stage.succeeded().count() as u64;
        let tasks = &context.stage.tasks;
        // A stage that reads nothing, such as a file listing, has no partitions to merge.
        let has_input = tasks.iter().any(|task| task.read_bytes() > 0 || task.read_records() > 0);
        if !has_input || task_count < MIN_SHORT_TASKS || (task_count as f64) < 4.0 * slot_count {
            return None;
        }
        let median_ms = compute_median(stage.succeeded().map(|task| task.run_ms));
        let overhead_ms = stage.total(|task| get_elapsed_ms(task) - task.run_ms);
        let overhead_fraction = overhead_ms as f64 / stage.total(get_elapsed_ms).max(1) as f64;
        if median_ms >= SHORT_TASK_MS
            || compute_median(tasks.iter().map(TaskResult::read_bytes)) >= MIB
            || overhead_fraction < 0.1
        {
            return None;
        }
        let setting = context.get_partition_setting();
        // A cache keeps the partitions of the shuffle from which it was computed.
        let follows_setting = context.get_partitioning() == StagePartitioning::Configured
            || (context.has_operator(OperatorKind::InMemoryTableScan)
                && context.conf.get(setting) == Some(task_count as f64));
        let recommendation = if follows_setting {
            RecommendedAction::MergeTasks
                .configure([context.conf.lower_to(setting, slot_count.max(task_count as f64 / 10.0))])
        } else {
            RecommendedAction::CoalesceInCode.recommend()
        };
        let evidence = Evidence::TooManyPartitions { task_count, median_ms, overhead_fraction };
        Some(AnalysisFinding {
            cost_ms: context.estimate_wall_ms(overhead_ms),
            ..AnalysisFinding::new(evidence, [recommendation])
        })
    }

    fn find_collected_groups(&self) -> Option<AnalysisFinding<'a>> {
        let StageContext { run, stage, .. } = self.context;
        let function = self.stage.find_collecting_function(self.step)?;
        // After a partial aggregate one record contains a whole list, so compare bytes as well as records.
        let get_size =
            |task: &&TaskResult| (task.shuffle_read_bytes.max(task.shuffle_write_bytes), task.read_records());
        let large_tasks = stage.tasks.iter().filter(|task| {
            let (bytes, records) = get_size(task);
            records >= MIN_COLLECTED_ROWS || bytes >= run.pool_bytes.max(MIB) / 20
        });
        let task = large_tasks.max_by_key(get_size)?;
        let evidence = Evidence::CollectedGroups { function, task, peaks: self.stage.peaks };
        let cost_ms = self.context.estimate_wall_ms(self.stage.total(|task| task.gc_ms));
        Some(AnalysisFinding {
            cost_ms,
            ..AnalysisFinding::new(evidence, [RecommendedAction::CapGroupSize.recommend()])
        })
    }

    fn find_high_gc_time(&self) -> Option<AnalysisFinding<'a>> {
        let Self { context, step, stage, .. } = self;
        let gc_ms = stage.total(|task| task.gc_ms.min(task.run_ms));
        let run_ms = stage.total(|task| task.run_ms);
        let cost_ms = context.estimate_wall_ms(gc_ms);
        if cost_ms < MIN_GC_MS || (gc_ms as f64 / run_ms as f64) < HIGH_GC_FRACTION {
            return None;
        }
        let caches_objects =
            step.sql.is_none() && stage.cache_accesses.iter().any(|access| access.level.is_deserialized());
        let recommendations = [
            RecommendedAction::CacheSerialized.recommend().filter(|_| caches_objects),
            RecommendedAction::AddHeapPerTask.recommend(),
        ];
        Some(AnalysisFinding {
            cost_ms,
            ..AnalysisFinding::new(Evidence::HeavyGc { gc_ms, run_ms, peaks: stage.peaks }, recommendations)
        })
    }
}
