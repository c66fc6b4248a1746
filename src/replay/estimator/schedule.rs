//! Runs the stages of all steps in their logged order, so that those that overlapped in the log share the cluster.
//!
//! A log does not show why the driver waited, so a stage waits for every stage that ended before its submission.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::{ImportedStageRunner, ReplayConfig};
use crate::consumers::ExecutionResult;
use crate::engine::application::{SparkApplication, StageScheduler};
use crate::results::{StepResult, sum_job_ms};
use crate::scenario::imported::{Imported, ImportedStage, ImportedStep};

/// A step with its settings.
pub(super) type ConfiguredStep<'a> = (Cow<'a, ImportedStep>, ReplayConfig);

struct ScheduledStage<'a> {
    step_index: usize,
    stage: &'a ImportedStage,
    /// When it ran in the log. This only orders the stages.
    logged_ms: Range<u64>,
}

/// The progress of a replay through its stages.
pub(super) struct Schedule<'a> {
    imported: &'a Imported,
    steps: &'a [ConfiguredStep<'a>],
    /// In submission order.
    stages: Vec<ScheduledStage<'a>>,
    /// The step of the stage that was submitted or ended last.
    step_index: usize,
    /// The `(job_span, interval_ms)` of each stage that ended.
    job_intervals: Vec<(u32, Range<u64>)>,
}

impl<'a> Schedule<'a> {
    /// Orders the stages by their logged submission, but never before a stage whose output they read.
    pub fn new(imported: &'a Imported, steps: &'a [ConfiguredStep<'a>]) -> Self {
        let mut stages = Vec::new();
        let mut ends_ms = HashMap::new();
        let mut last_end_ms = 0;
        for (step_index, (step, _)) in steps.iter().enumerate() {
            for stage in step.stages.iter().filter(|stage| !stage.parts.is_empty()) {
                let (start_ms, end_ms) =
                    stage.time.as_ref().map_or((last_end_ms, 0), |time| (time.start_ms, time.end_ms));
                let start_ms = stage
                    .iter_input_stages()
                    .filter_map(|id| ends_ms.get(&id).copied())
                    .fold(start_ms, u64::max);
                let end_ms = end_ms.max(start_ms);
                ends_ms.insert(stage.id, end_ms);
                last_end_ms = last_end_ms.max(end_ms);
                stages.push(ScheduledStage { step_index, stage, logged_ms: start_ms..end_ms });
            }
        }
        stages.sort_by_key(|stage| stage.logged_ms.start);
        Self { imported, steps, stages, step_index: 0, job_intervals: Vec::new() }
    }

    /// Runs the stages until one fails, whose step is then the last of the result.
    pub fn run(&mut self, application: &mut SparkApplication) -> ExecutionResult<()> {
        let outcome = self.run_stages(application);
        if outcome.is_err() {
            application.end_step(self.step_index);
            application.result.steps[self.step_index..].rotate_left(1);
        } else {
            self.add_steps(application, self.steps.len());
        }
        outcome
    }

    /// The time in which the stages that ended ran, by the definition of `RunResult::job_ms`.
    pub fn sum_job_ms(self) -> u64 {
        sum_job_ms(self.job_intervals)
    }

    fn run_stages(&mut self, application: &mut SparkApplication) -> ExecutionResult<()> {
        let mut unfinished_counts = vec![0; self.steps.len()];
        self.stages.iter().for_each(|stage| unfinished_counts[stage.step_index] += 1);
        let mut scheduler = StageScheduler::new(application);
        // A running stage keeps the runner's state at its submission, which a later change copies.
        let mut runner = Arc::new(ImportedStageRunner::default());
        // By `(logged_end_ms, number)`, the submission time of each running stage.
        let mut running_stages = BTreeMap::new();
        let mut submitted_count = 0;
        loop {
            while let Some(ScheduledStage { step_index, stage, logged_ms }) = self.stages.get(submitted_count)
                && running_stages.keys().next().is_none_or(|&(end_ms, _)| end_ms > logged_ms.start)
            {
                self.step_index = *step_index;
                let config = &self.steps[*step_index].1;
                if *step_index >= application.result.steps.len() {
                    self.add_steps(application, step_index + 1);
                    Arc::make_mut(&mut runner).broadcasts.clear();
                }
                application.set_settings(config.settings.clone());
                Arc::make_mut(&mut runner).begin_stage(application, stage, config)?;
                let (spec, program) = runner.build_tasks(application, self.imported, stage, config)?;
                let start_ms = application.cluster.clock_ns() / 1_000_000 + spec.timing.delay_ms;
                scheduler.submit(application, *step_index, spec, program)?;
                running_stages.insert((logged_ms.end, submitted_count), start_ms);
                submitted_count += 1;
            }
            let Some(finished_stage) = scheduler.finish_next(application) else { return Ok(()) };
            let ScheduledStage { step_index, stage, ref logged_ms } = self.stages[finished_stage.number];
            self.step_index = step_index;
            let (step, config) = &self.steps[step_index];
            let start_ms = running_stages.remove(&(logged_ms.end, finished_stage.number));
            let end_ms = application.cluster.clock_ns() / 1_000_000;
            self.job_intervals.extend(step.job_span.zip(start_ms.map(|start_ms| start_ms..end_ms)));
            Arc::make_mut(&mut runner).end_stage(application, stage, finished_stage.outputs?, config)?;
            unfinished_counts[step_index] -= 1;
            if unfinished_counts[step_index] == 0 {
                application.end_step(step_index);
            }
        }
    }

    /// Extends the result to the first `step_count` steps.
    fn add_steps(&self, application: &mut SparkApplication, step_count: usize) {
        let results = &mut application.result.steps;
        for (step, config) in &self.steps[results.len()..step_count] {
            let mut result =
                StepResult { op: step.op.clone(), name: Some(step.name.clone()), ..StepResult::default() };
            if !step.spark.is_empty() || !self.imported.session_keys.is_empty() {
                result.settings = config.settings.resolved();
                result.settings.retain(|key, _| {
                    step.spark.contains_key(key) || self.imported.session_keys.contains(key)
                });
            }
            results.push(result);
        }
    }
}
