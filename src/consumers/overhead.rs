//! An executor's non-heap memory usage, checked against its container's memory overhead.
//!
//! The heap and the off-heap pool count as fully used, since a JVM commits heap before objects need it.

use super::{ExecutionResult, TaskError};
use crate::calibration::JVM_NON_HEAP_BYTES;
use crate::conf::{ClusterManager, Settings};
use crate::memory::Container;
use crate::metrics::{FailureCause, TaskResult};
use crate::units::ByteSize;

/// The memory of the Python workers of one task.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerSize {
    /// The expected size, which fails the run if it exceeds a limit.
    pub bytes: u64,
    /// The upper bound, which puts the run at risk if it does.
    pub max_bytes: u64,
}

/// The non-heap memory of one executor during a stage.
#[derive(Clone, Copy, Debug)]
pub struct MemoryOverhead<'a> {
    settings: &'a Settings,
    container: Container,
    /// Concurrent tasks per executor.
    task_count: u64,
    worker_bytes: u64,
}

impl<'a> MemoryOverhead<'a> {
    /// For a stage of `task_count` tasks, each with a Python worker of `worker_bytes` (0 for none).
    pub fn new(settings: &'a Settings, is_python: bool, task_count: u32, worker_bytes: u64) -> Self {
        let task_count =
            task_count.div_ceil(settings.executor_instances).min(settings.slots_per_executor()).into();
        Self { settings, container: Container::new(settings, is_python), task_count, worker_bytes }
    }

    /// Fails if a Python worker exceeds its limit, or the minimum non-heap usage exceeds the overhead.
    pub fn check_limit(&self) -> ExecutionResult<()> {
        let settings = self.settings;
        let worker_limit = self.get_worker_limit();
        if let Some(worker_limit) = worker_limit.filter(|&worker_limit| self.worker_bytes > worker_limit) {
            let message = "org.apache.spark.api.python.PythonException: MemoryError".to_owned();
            return Err(TaskError::from_failure(
                FailureCause::PythonMemoryExhausted,
                "Python worker",
                self.worker_bytes,
                worker_limit,
                message,
            ));
        }
        let required_bytes = self.min_used_bytes();
        let capacity_bytes = self.capacity_bytes();
        let container_bytes = self.container.bytes();
        let message = match settings.container.manager.filter(|_| required_bytes > capacity_bytes) {
            None | Some(ClusterManager::Standalone) => return Ok(()),
            Some(ClusterManager::Yarn) => format!(
                "Container killed by YARN for exceeding physical memory limits. {} of {} physical memory used.",
                ByteSize(container_bytes - capacity_bytes + required_bytes),
                ByteSize(container_bytes)
            ),
            Some(ClusterManager::Kubernetes) => {
                "The executor exited with exit code 137 (OOMKilled).".to_owned()
            }
        };
        let consumer = if self.worker_bytes > 0 {
            "JVM's own memory with the Python workers"
        } else {
            "JVM's own memory"
        };
        Err(TaskError::from_failure(
            FailureCause::OverheadExhausted,
            consumer,
            required_bytes,
            capacity_bytes,
            message,
        ))
    }

    /// Returns a warning if the direct buffers of `tasks` can exceed the container limit. It uses their
    /// upper bound, which is reached only if all buffers are full simultaneously.
    pub fn check_buffer_risk(&self, tasks: &[TaskResult]) -> Option<String> {
        let buffer_bytes = |task: &TaskResult| {
            // A join reads two shuffles at a time.
            task.shuffle_read_bytes.min(2 * self.settings.container.fetch_bytes)
                + task.spill_count * self.settings.spill_reader_buffer_size
        };
        let buffer_bytes = self.task_count * tasks.iter().map(buffer_bytes).max()?;
        let free_bytes = self.capacity_bytes().saturating_sub(self.min_used_bytes());
        (self.settings.container.is_enforced() && buffer_bytes > free_bytes).then(|| {
            format!(
                "The container is at risk: shuffle fetch and spill read buffers can use {}, but {} of memory \
                 overhead is free. Raise spark.executor.memoryOverhead or lower spark.executor.cores.",
                ByteSize(buffer_bytes),
                ByteSize(free_bytes)
            )
        })
    }

    /// Returns a warning if Python workers of `max_worker_bytes` each exceed their limit or the container's.
    pub fn check_worker_risk(&self, max_worker_bytes: u64) -> Option<String> {
        let (limit_bytes, key) = self.find_worker_capacity()?;
        (max_worker_bytes > limit_bytes).then(|| {
            format!(
                "The container is at risk: each task's Python workers can use {}, but have {}. Raise {key} or \
                 lower spark.executor.cores.",
                ByteSize(max_worker_bytes),
                ByteSize(limit_bytes)
            )
        })
    }

    /// One worker's part of `spark.executor.pyspark.memory`, if that is set.
    fn get_worker_limit(&self) -> Option<u64> {
        let settings = self.settings;
        let divides_by_slots = settings.behavior().divides_python_memory_by_slots;
        let worker_count =
            if divides_by_slots { settings.slots_per_executor() } else { settings.executor_cores };
        let python_bytes = settings.container.python_memory.filter(|&bytes| bytes > 0);
        python_bytes.map(|bytes| bytes / u64::from(worker_count))
    }

    /// The lower of the limits on one task's Python workers, and the key that raises it.
    pub fn find_worker_capacity(&self) -> Option<(u64, &'static str)> {
        let free_bytes = self.capacity_bytes().saturating_sub(JVM_NON_HEAP_BYTES) / self.task_count.max(1);
        let worker_limit = self.get_worker_limit().map(|bytes| (bytes, "spark.executor.pyspark.memory"));
        let container_limit =
            self.settings.container.is_enforced().then_some((free_bytes, "spark.executor.memoryOverhead"));
        worker_limit.into_iter().chain(container_limit).min()
    }

    fn min_used_bytes(&self) -> u64 {
        JVM_NON_HEAP_BYTES + self.task_count * self.worker_bytes
    }

    fn capacity_bytes(&self) -> u64 {
        self.container.overhead_bytes + self.container.python_bytes.unwrap_or(0)
    }
}
