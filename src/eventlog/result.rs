//! Converts an [`Application`] to a [`RunResult`], the format that the engines produce.

use super::{Application, Fault, LoggedStep, LoggedTask, StageAttempt};
use crate::conf::{Settings, SparkVersion};
use crate::memory::PoolSize;
use crate::metrics::{Failure, FailureCause, Metric, OperatorKind, Outcome, TaskResult};
use crate::results::{FORMAT_VERSION, Histograms, RunResult, StageResult, StepResult};

impl Application {
    /// Converts to a result that lists every task attempt, including failed ones.
    pub fn to_result(&self) -> RunResult {
        let mut histograms = Histograms::default();
        for task in self.stages().flat_map(StageAttempt::succeeded) {
            histograms.task_time_us.record(task.run_ms.saturating_mul(1000));
        }
        let pool_bytes = self.pool_bytes();
        let storage_fraction =
            self.settings.get("spark.memory.storageFraction").and_then(|value| value.parse().ok());
        let storage_fraction =
            storage_fraction.unwrap_or(Settings::new(SparkVersion::default()).storage_fraction);
        // In local mode and on a standalone cluster, the core count may not be in any setting.
        let cores = self.executors.iter().map(|executor| executor.cores).max().filter(|&cores| cores > 0);
        let mut settings = self.settings.clone();
        settings.extend(cores.map(|cores| ("spark.executor.cores", cores.to_string())));
        // A log contains only explicitly set keys, and recommendations depend on these two.
        let is_adaptive = self.steps.iter().any(LoggedStep::is_adaptive);
        settings.entry("spark.sql.adaptive.enabled").or_insert(is_adaptive.to_string());
        settings
            .entry("spark.sql.shuffle.partitions")
            .or_insert(Settings::default().shuffle_partitions.to_string());
        let result = RunResult {
            format_version: FORMAT_VERSION,
            name: self.name.clone(),
            id: self.id.clone(),
            start_time: crate::units::format_timestamp(self.start_ms),
            engine: format!("spark {}", self.spark_version).trim_end().to_owned(),
            outcome: self.outcome(),
            failure: self.fault().map(Fault::to_failure),
            partial: Some(!self.gaps.is_empty()),
            accelerator: self.accelerators.first().map(|&name| name.to_owned()),
            missing_metrics: self.find_missing_metrics(),
            pool_bytes,
            protected_storage_bytes: PoolSize::new(pool_bytes, storage_fraction).storage_region_bytes,
            settings: settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            notes: self.notes(),
            application_ms: self.application_ms(),
            job_ms: self.job_ms(),
            cluster: Some(self.summarize_cluster()),
            steps: self.steps.iter().map(|step| step.to_result(self.start_ms)).collect(),
            histograms,
            ..RunResult::default()
        };
        match self.resolve_container_settings() {
            Some(settings) => result.with_cost(&settings, false),
            None => result,
        }
    }

    /// The outcome for [`Self::fault`]. Without a fault, a non-zero exit code gives `Failed`.
    pub fn outcome(&self) -> Outcome {
        match self.fault() {
            Some(fault) => fault.cause.outcome(),
            None if self.exit_code > 0 => Outcome::Failed,
            None => Outcome::Ok,
        }
    }

    /// Caveats about the metrics: missing events or metrics, the legacy memory model, and accelerators.
    pub fn notes(&self) -> Vec<String> {
        let mut notes: Vec<_> = self.gaps.iter().map(|gap| format!("Partial log. {gap}")).collect();
        if !self.has_unified_pool() {
            notes.push(
                "This application used Spark's memory model from before 1.6, which has no unified pool."
                    .into(),
            );
        }
        notes.extend(self.accelerators.iter().map(|name| {
            format!("This application used {name}, whose operators do not use memory as Spark's own do.")
        }));
        let missing_labels =
            Vec::from_iter(self.find_missing_metrics().iter().map(|metric| metric.label().to_lowercase()));
        if !missing_labels.is_empty() {
            let metrics = missing_labels.join(", ");
            notes.push(format!("Unknown, since successful tasks in the log do not report it: {metrics}."));
        }
        notes
    }

    fn find_missing_metrics(&self) -> Vec<Metric> {
        let mut metrics = Vec::new();
        if self.stages().flat_map(StageAttempt::succeeded).any(|task| task.lacks_peak_memory) {
            metrics.push(Metric::PeakExecutionMemory);
        }
        if self.stages().flat_map(StageAttempt::succeeded).any(|task| task.lacks_spill_metrics) {
            metrics.extend([Metric::MemorySpill, Metric::DiskSpill]);
        }
        metrics
    }
}

impl LoggedStep {
    /// Whether the plan ran under adaptive query execution.
    pub fn is_adaptive(&self) -> bool {
        self.operators().iter().any(|operator| operator.kind == OperatorKind::AdaptiveSparkPlan)
    }

    fn to_result(&self, origin_ms: u64) -> StepResult {
        StepResult {
            op: if self.sql.is_some() { "sql" } else { "job" }.to_owned(),
            name: Some(self.name.clone()),
            execution_id: self.sql.as_ref().map(|sql| sql.id),
            wall_ms: self.wall_ms(),
            storage: self.storage,
            settings: self.settings.iter().map(|(&key, value)| (key.to_owned(), value.clone())).collect(),
            stages: self.stages.iter().map(|stage| stage.to_result(self, origin_ms)).collect(),
            ..StepResult::default()
        }
    }
}

impl StageAttempt {
    /// Sorts tasks by partition. Task times are relative to `origin_ms`, the application's start.
    pub fn to_result(&self, step: &LoggedStep, origin_ms: u64) -> StageResult {
        let mut tasks: Vec<_> = self.tasks.iter().map(|task| task.to_result(origin_ms)).collect();
        tasks.sort_by_key(|task| (task.partition, task.attempt));
        StageResult {
            id: self.id,
            attempt: self.attempt,
            name: self.name.clone(),
            wall_ms: self.wall_ms(),
            plan: self.summarize_plan(step),
            operator_spill: self.find_operator_spill(step),
            tasks,
            ..StageResult::default()
        }
    }
}

impl LoggedTask {
    /// A log does not count spills, so `spill_count` is 0.
    pub fn to_result(&self, origin_ms: u64) -> TaskResult {
        let to_relative_us = |time_ms: u64| time_ms.saturating_sub(origin_ms).saturating_mul(1000);
        TaskResult {
            partition: self.partition,
            attempt: self.attempt,
            failed: self.fault.is_some(),
            failure_cause: self.fault.as_ref().map(|fault| fault.cause),
            executor: self.executor,
            start_us: to_relative_us(self.start_ms),
            end_us: to_relative_us(self.end_ms),
            run_ms: self.run_ms,
            memory_bytes_spilled: self.memory_bytes_spilled,
            disk_bytes_spilled: self.disk_bytes_spilled,
            peak_execution_memory: self.peak_execution_memory,
            shuffle_write_bytes: self.shuffle_write.bytes,
            shuffle_write_records: self.shuffle_write.records,
            shuffle_read_bytes: self.shuffle_read.bytes,
            shuffle_read_records: self.shuffle_read.records,
            input_bytes: self.input.bytes,
            input_records: self.input.records,
            true_peak_bytes: self.true_peak_bytes,
            ..TaskResult::default()
        }
    }
}

impl Fault {
    /// For `PoolExhausted`, parses the requested and granted bytes from the message.
    pub fn to_failure(&self) -> Failure {
        let numbers = self.message.split(' ').filter_map(|token| token.parse().ok());
        let mut sizes = numbers.filter(|_| self.cause == FailureCause::PoolExhausted);
        Failure {
            cause: Some(self.cause),
            needed_bytes: sizes.next().unwrap_or(0),
            available_bytes: sizes.next().unwrap_or(0),
            spark_message: self.message.clone(),
            ..Failure::default()
        }
    }
}
