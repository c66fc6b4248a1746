//! Parses the job's report lines, and combines them with the event log into a result.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::engine::Progress;
use crate::eventlog::Application;
use crate::memory::PoolSize;
use crate::metrics::{Answer, Storage};
use crate::plan::query::Job;
use crate::results::{FORMAT_VERSION, RunResult, StageResult, StepResult, write_atomically};
use crate::scenario::Scenario;
use crate::{Error, Result, eventlog};

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum JobEvent {
    Executor {
        pool_bytes: u64,
        page_bytes: u64,
    },
    StepStarted,
    Progress {
        stage: u32,
        tasks: u32,
        finished_tasks: u32,
    },
    Spill(TaskAttempt),
    StepFinished {
        wall_ms: u64,
        #[serde(flatten)]
        storage: Storage,
    },
    /// Every step finished, and the event log is complete.
    Measured,
    /// The digest is a Java long.
    Answer {
        step: usize,
        rows: u64,
        digest: i64,
    },
    Error {
        message: String,
    },
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct TaskAttempt {
    stage: u32,
    partition: u32,
    attempt: u32,
}

/// The state accumulated from the job's report lines.
#[derive(Default)]
pub struct JobReport {
    pool_bytes: u64,
    page_bytes: u64,
    steps: Vec<StepResult>,
    spill_counts: HashMap<TaskAttempt, u64>,
    pub is_measured: bool,
    pub checksums: Vec<(usize, Answer)>,
    pub error: Option<String>,
}

impl JobReport {
    /// Applies one JSON report line, ignoring a malformed one. Returns the value of a progress event.
    pub fn read_line(&mut self, line: &str) -> Option<Progress> {
        match serde_json::from_str(line).ok()? {
            // These come from the `SparkContext` that computes checksums, whose stage ids restart at 0.
            JobEvent::Executor { .. } | JobEvent::Spill(_) if self.is_measured => {}
            JobEvent::Executor { pool_bytes, page_bytes } => {
                self.pool_bytes = pool_bytes;
                self.page_bytes = page_bytes;
            }
            JobEvent::StepStarted => self.steps.push(StepResult::default()),
            JobEvent::Progress { stage, tasks, finished_tasks } => {
                return Some(Progress {
                    step: self.steps.len().checked_sub(1)?,
                    stage,
                    finished_tasks,
                    tasks,
                });
            }
            JobEvent::Spill(task) => *self.spill_counts.entry(task).or_default() += 1,
            JobEvent::StepFinished { wall_ms, storage } => {
                *self.steps.last_mut()? = StepResult { wall_ms, storage, ..StepResult::default() };
            }
            JobEvent::Measured => self.is_measured = true,
            JobEvent::Answer { step, rows, digest } => {
                self.checksums.push((step, Answer { rows, digest: digest.cast_unsigned() }));
            }
            JobEvent::Error { message } => self.error = Some(message),
        }
        None
    }

    /// Whether the job reached its first step.
    pub fn has_started(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Builds a result from the started steps and the log in `event_log_directory`, without checksums.
    pub fn build_result(
        &self,
        scenario: &Scenario,
        jobs: &[Job],
        event_log_directory: &Path,
    ) -> Result<RunResult> {
        let application = match find_event_log(event_log_directory).and_then(|path| eventlog::read(&path)) {
            Ok(application) => application,
            Err(error) if self.is_measured => {
                return Err(Error::Failed(format!("Spark finished, but its event log is unusable: {error}")));
            }
            // A crashed JVM may leave no readable log. The outcome is still reported.
            Err(_) => Application::default(),
        };
        let steps = self.steps.iter().zip(jobs).enumerate().map(|(index, (step, job))| StepResult {
            op: job.op.clone(),
            name: job.name.clone(),
            stages: self.collect_stages(&application, index),
            ..step.clone()
        });
        let pool = PoolSize::new(self.pool_bytes, scenario.settings.storage_fraction);
        let mut result = RunResult {
            format_version: FORMAT_VERSION,
            name: scenario.name.clone(),
            pool_bytes: self.pool_bytes,
            page_bytes: self.page_bytes,
            protected_storage_bytes: pool.storage_region_bytes,
            settings: scenario.settings.resolved(),
            notes: scenario.notes.clone(),
            steps: steps.collect(),
            ..RunResult::default()
        };
        result.job_ms = result.steps.iter().map(|step| step.wall_ms).sum();
        result.application_ms = application.application_ms().max(result.job_ms);
        result.cluster = Some(application.summarize_cluster());
        if self.is_measured {
            result.notes.extend(application.notes());
        }
        for task in result.steps.iter().flat_map(StepResult::tasks).filter(|task| !task.failed) {
            result.histograms.task_time_us.record(task.run_ms.saturating_mul(1000));
        }
        Ok(result)
    }

    /// The job runs each step in a job group named by its index.
    fn collect_stages(&self, application: &Application, step: usize) -> Vec<StageResult> {
        let group = Some(step.to_string());
        let logged_stages =
            application.steps.iter().flat_map(|step| step.stages.iter().map(move |stage| (step, stage)));
        let step_stages =
            logged_stages.filter(|(_, stage)| stage.job_group == group && !stage.tasks.is_empty());
        let mut stages: Vec<_> =
            step_stages.map(|(step, stage)| stage.to_result(step, application.start_ms)).collect();
        stages.sort_by_key(|stage| stage.id);
        for stage in &mut stages {
            for task in &mut stage.tasks {
                let attempt =
                    TaskAttempt { stage: stage.id, partition: task.partition, attempt: task.attempt };
                task.spill_count = self.spill_counts.get(&attempt).copied().unwrap_or(0);
            }
        }
        stages
    }
}

/// Copies the event log in `directory` to `path`.
pub fn copy_event_log(directory: &Path, path: &Path) -> Result<()> {
    let source = find_event_log(directory)?;
    write_atomically(path, |file| std::io::copy(&mut fs::File::open(&source)?, file).map(drop))
}

fn find_event_log(directory: &Path) -> Result<PathBuf> {
    let entries = fs::read_dir(directory).map_err(Error::io("read", directory))?;
    // Hadoop keeps checksums in hidden files.
    let log = entries.flatten().find(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    log.map(|entry| entry.path()).ok_or_else(|| Error::Failed("Spark wrote no event log".to_owned()))
}
