//! The Spark engine: runs a scenario through `spark-submit` and reads the resulting event log.
//!
//! The job in `scripts/spark-job` interprets the scenario's queries, which it receives as JSON. It
//! prints what the event log lacks, such as each step's storage usage and output checksum.

mod conf_filter;
mod csv_check;
mod dry_run;
mod failure;
mod installation;
mod options;
mod process;
mod report;
mod submission;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

pub use dry_run::write_job;
use installation::Installation;
pub use options::SparkOptions;
use process::LOG_FILE;
use report::JobReport;
use submission::Submission;

use super::RunOptions;
use crate::interrupt::Interrupt;
use crate::metrics::Answer;
use crate::plan::query::Job;
use crate::results::{OutputKind, RunResult, check_output};
use crate::scenario::Scenario;
use crate::{Error, Result, plan};

/// Runs scenarios on a Spark installation, with one `spark-submit` process per run.
pub struct SparkEngine {
    options: SparkOptions,
    installation: Installation,
    /// Output checksums by query. They are independent of settings, so a sweep computes each once.
    checksum_cache: Mutex<HashMap<String, Answer>>,
}

impl SparkEngine {
    /// Locates Spark, and compiles the job unless a jar for its version is cached.
    pub fn new(options: SparkOptions, interrupt: &Interrupt) -> Result<Self> {
        let installation = Installation::find(&options, interrupt)?;
        Ok(Self { options, installation, checksum_cache: Mutex::default() })
    }

    /// Runs `scenario` in a temporary directory. An out-of-memory failure is an `Ok` result with that outcome.
    pub fn run(&self, scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
        super::require_unscaled(scenario)?;
        super::require_spark_task_order(scenario)?;
        let jobs = plan::build_spark_jobs(scenario)?;
        options.event_log.iter().try_for_each(|path| check_output(path, OutputKind::EventLog))?;
        let directory = process::create_private_directory(options.spill_dir.as_deref())?;
        let result = self.run_in_directory(directory.path(), scenario, &jobs, options);
        let result = result.map_err(|error| process::preserve_log(error, directory))?;
        Ok(result.with_cost(&scenario.settings, scenario.has_python_workers()))
    }

    fn run_in_directory(
        &self,
        directory: &Path,
        scenario: &Scenario,
        jobs: &[Job],
        options: &RunOptions,
    ) -> Result<RunResult> {
        let deadline = self.options.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut report = JobReport::default();
        let run_submission = |submission: &Submission, report: &mut JobReport| {
            submission.write_inputs(jobs, self.find_uncached_steps(jobs), &options.interrupt)?;
            let mut command = self.installation.build_command();
            command
                .args(submission.build_arguments(&self.installation.jar))
                .envs(submission.build_environment());
            let status = process::run_command(
                command,
                &directory.join(LOG_FILE),
                &options.interrupt,
                deadline,
                |line| {
                    if let (Some(progress), Some(on_progress)) =
                        (report.read_line(line), &options.on_progress)
                    {
                        on_progress(progress);
                    }
                },
            )?;
            // Checksums already received remain valid even if the JVM then fails.
            for (step_index, checksum) in report.checksums.drain(..) {
                self.lock_checksum_cache()
                    .extend(jobs.get(step_index).map(|job| (format_cache_key(job), checksum)));
            }
            Ok::<_, Error>(status)
        };

        let submission = Submission::new(scenario, &self.options, directory);
        let status = run_submission(&submission, &mut report)?;
        let log_directory = submission.get_event_log_directory();
        let mut result = report.build_result(scenario, jobs, &log_directory)?;
        if let Some(path) = options.event_log.as_deref().filter(|_| report.has_started()) {
            report::copy_event_log(&log_directory, path)?;
        }
        result.engine = format!("spark {}", self.installation.version);
        result.notes.extend(submission.note.clone().into_iter().chain(self.format_version_note(scenario)));
        if jobs.iter().any(|job| job.python_worker_bytes > 0) {
            result.notes.push("The job that Spark ran is Scala, so it had no Python workers.".to_owned());
        }
        if !report.is_measured {
            let log = process::read_log(directory)?;
            // A failure before the first step is not attributed to the scenario.
            let fault = failure::find_memory_fault(&log, submission.is_local())
                .or_else(|| failure::find_expression_fault(report.error.as_deref()?))
                .filter(|_| report.has_started());
            let fault =
                fault.ok_or_else(|| failure::create_spark_error(&log, report.error.as_deref(), status))?;
            result.outcome = fault.cause.outcome();
            result.failure = Some(fault.to_failure());
            return Ok(result);
        }

        if !self.find_uncached_steps(jobs).is_empty() {
            let status = run_submission(&submission.with_extra_heap(), &mut report)?;
            if !self.find_uncached_steps(jobs).is_empty() {
                return Err(failure::create_spark_error(
                    &process::read_log(directory)?,
                    report.error.as_deref(),
                    status,
                ));
            }
        }
        for (step, job) in result.steps.iter_mut().zip(jobs).filter(|(_, job)| job.action.has_output()) {
            step.answer = self.lock_checksum_cache().get(&format_cache_key(job)).copied();
        }
        Ok(result)
    }

    fn lock_checksum_cache(&self) -> std::sync::MutexGuard<'_, HashMap<String, Answer>> {
        self.checksum_cache.lock().expect("the checksum cache mutex is not poisoned")
    }

    fn find_uncached_steps(&self, jobs: &[Job]) -> Vec<usize> {
        let is_uncached = |job: &Job| {
            // No other engine has a checksum to compare with that of a query that only Spark can run.
            job.action.has_output()
                && !job.query.is_spark_only()
                && !self.lock_checksum_cache().contains_key(&format_cache_key(job))
        };
        (0..jobs.len()).filter(|&step_index| is_uncached(&jobs[step_index])).collect()
    }

    fn format_version_note(&self, scenario: &Scenario) -> Option<String> {
        let expected_version = scenario.settings.version;
        let actual_version = &self.installation.version;
        (!actual_version.starts_with(&format!("{expected_version}."))).then(|| {
            format!(
                "the scenario follows the rules of Spark {expected_version} (spark_version), but this run used {actual_version}"
            )
        })
    }
}

fn format_cache_key(job: &Job) -> String {
    format!("{:?}", (&job.query, &job.digest))
}
