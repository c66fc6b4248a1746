//! The driver-side and container effects of a job's action, outside its stages.

use super::application::SparkApplication;
use crate::consumers;
use crate::consumers::{Broadcast, ExecutionResult, LookupTable, MemoryOverhead, RowStats, WorkerSize};
use crate::plan::action::Action;
use crate::plan::query::Job;
use crate::row::Schema;

impl SparkApplication {
    /// Runs the driver's work before the first task of `job`: broadcasts, unpersist and lookup tables.
    pub(super) fn begin_job(&mut self, job: &Job) -> ExecutionResult<()> {
        self.job.action = job.action;
        self.job.python_worker_bytes = job.python_worker_bytes;
        self.job.lookup = None;
        Broadcast::store_task_binary(&mut self.cluster, &self.context.settings, &job.query);
        match job.action {
            Action::Unpersist { cache: cache_id } => self.cluster.with_shared_state(|cluster_memory| {
                cluster_memory.executors.iter_mut().for_each(|executor| executor.unpersist(cache_id));
            }),
            Action::Lookup { entries: entry_count, ship: distribution_mode } => {
                self.job.lookup = Some(LookupTable::distribute(
                    &self.context,
                    &mut self.cluster,
                    entry_count,
                    distribution_mode,
                )?);
            }
            Action::Discard | Action::Collect | Action::Checkpoint => {}
        }
        Ok(())
    }

    /// For a `collect`, sends `results` (each final task's compressed bytes and row totals) to the driver.
    pub(super) fn collect_results(
        &mut self,
        schema: &Schema,
        results: impl Iterator<Item = (u64, RowStats)>,
    ) -> ExecutionResult<()> {
        match self.job.action {
            Action::Collect => consumers::collect_to_driver(
                &self.context,
                &mut self.cluster,
                schema,
                &Vec::from_iter(results),
            ),
            _ => Ok(()),
        }
    }

    /// Checks the Python workers of a stage of `task_count` tasks against the executor's container.
    pub fn check_python_workers(&mut self, task_count: u32, worker: WorkerSize) -> ExecutionResult<()> {
        let overhead = MemoryOverhead::new(&self.context.settings, true, task_count, worker.bytes);
        overhead.check_limit()?;
        let risk = overhead.check_worker_risk(worker.max_bytes);
        self.record_container_risk(risk);
        Ok(())
    }

    /// Adds `risk` to the result's notes, for the first stage that has one.
    pub(super) fn record_container_risk(&mut self, risk: Option<String>) {
        if let Some(risk) = risk.filter(|_| !self.result.container_at_risk) {
            self.result.container_at_risk = true;
            self.result.notes.push(risk);
        }
    }
}
