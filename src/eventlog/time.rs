//! The elapsed times of a logged application, and the lifetimes of its executors.

use std::ops::Range;

use super::{Application, Executor, LoggedStep, StageAttempt};
use crate::results::{ClusterUse, sum_job_ms};

/// The methods of `DataFrameReader` and `SparkSession` that list files or infer a schema in a job of their own.
const READER_METHODS: [&str; 9] = ["csv", "json", "load", "orc", "parquet", "sql", "table", "text", "xml"];

impl Application {
    /// The time until `ApplicationEnd`, or until the last logged activity if there is none.
    pub fn application_ms(&self) -> u64 {
        let step_ends = self.steps.iter().map(|step| step.start_ms.saturating_add(step.wall_ms()));
        let stage_ends = self.stages().map(|stage| stage.get_interval_ms().end);
        let end_ms = self.end_ms.or_else(|| step_ends.chain(stage_ends).max());
        end_ms.unwrap_or(0).saturating_sub(self.start_ms)
    }

    /// The time in which queries and jobs ran: see [`RunResult::job_ms`](crate::results::RunResult::job_ms).
    pub fn job_ms(&self) -> u64 {
        sum_job_ms(self.steps.iter().zip(self.list_job_spans()).flat_map(|(step, job_span)| {
            step.stages.iter().filter_map(move |stage| Some((job_span?, stage.get_interval_ms())))
        }))
    }

    /// For each step, the number of the span of `job_ms` that contains it. Consecutive steps with the same
    /// description share a span. `None` for a file listing or a schema inference without a description.
    pub(crate) fn list_job_spans(&self) -> Vec<Option<u32>> {
        let mut span_count = 0;
        let mut description = None;
        let assign_span = |step: &'_ LoggedStep| {
            // Without a description, Spark names a step by its call site.
            let method = step.name.split_once(" at ").map(|(method, _)| method);
            if step.sql.is_none() && method.is_some_and(|method| READER_METHODS.contains(&method)) {
                return None;
            }
            if !step.stages.is_empty() {
                span_count += u32::from(method.is_some() || description.as_ref() != Some(&step.name));
                description = Some(step.name.clone());
            }
            Some(span_count)
        };
        self.steps.iter().map(assign_span).collect()
    }

    /// The lifetimes of the executors whose resource profile `is_included`, relative to the application's start.
    /// In local mode the driver is the executor.
    pub(crate) fn list_executor_lifetimes(&self, is_included: impl Fn(u32) -> bool) -> Vec<Range<u64>> {
        let application_ms = self.application_ms();
        let to_relative_ms = |time_ms: u64| time_ms.saturating_sub(self.start_ms).min(application_ms);
        let get_lifetime = |executor: &Executor| {
            let start_ms = to_relative_ms(executor.start_ms);
            start_ms..executor.end_ms.map_or(application_ms, to_relative_ms).max(start_ms)
        };
        let workers = self.executors.iter().filter(|executor| !executor.is_driver);
        let is_local = workers.clone().next().is_none();
        let lifetimes = workers.filter(|executor| is_included(executor.profile_id)).map(get_lifetime);
        lifetimes.chain((is_local && is_included(0)).then_some(0..application_ms)).collect()
    }

    /// The maximum number of concurrent executors whose resource profile `is_included`.
    pub(crate) fn count_peak_executors(&self, is_included: impl Fn(u32) -> bool) -> u32 {
        let lifetimes = self.list_executor_lifetimes(is_included);
        let mut deltas = Vec::from_iter(lifetimes.iter().flat_map(|span| [(span.start, 1), (span.end, -1)]));
        deltas.sort_unstable();
        let running_counts = deltas.into_iter().scan(0i64, |running_count, (_, delta)| {
            *running_count += delta;
            Some(*running_count)
        });
        running_counts.max().map_or(0, |count| count.max(1) as u32)
    }

    /// The peak count and the total lifetime of the executors. A log does not record their disk usage.
    pub fn summarize_cluster(&self) -> ClusterUse {
        let lifetimes = self.list_executor_lifetimes(|_| true);
        let core_count = self.typical_executor().map_or(0, |executor| executor.cores);
        let task_cpus = self.settings.get("spark.task.cpus").and_then(|value| value.parse().ok());
        ClusterUse {
            executors: self.count_peak_executors(|_| true),
            slots_per_executor: ((f64::from(core_count) / task_cpus.unwrap_or(1.0)) as u32).max(1),
            executor_ms: lifetimes.iter().map(|span| span.end - span.start).fold(0, u64::saturating_add),
            disk_bytes_per_executor: 0,
        }
    }
}

impl StageAttempt {
    /// The timestamps of the submission and of the completion, or of the last task end without one.
    pub(crate) fn get_interval_ms(&self) -> Range<u64> {
        self.start_ms..self.start_ms.saturating_add(self.wall_ms())
    }
}
