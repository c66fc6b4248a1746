//! The storage memory that earlier stages leave on the executor of a replayed task.

use super::{ExecutionResult, Task};
use crate::calibration::{AGGREGATE_TASK_BINARY_BYTES, FILE_SCAN_TASK_BINARY_BYTES};

/// The stale blocks with which a task starts.
pub struct StaleStorage {
    pub stage_id: u32,
    /// Whether the stage broadcasts a Hadoop configuration beside its task binary.
    pub scans_files: bool,
    /// Whether the blocks of earlier stages are removed first.
    pub is_cleaned: bool,
    /// The minimum total size of the blocks.
    pub min_bytes: u64,
}

impl StaleStorage {
    /// Updates the stale blocks on the executor of `task`. In local mode there are none, since the tasks'
    /// own garbage collections also collect the driver's references.
    pub async fn apply_to_task(self, task: &mut Task) -> ExecutionResult<()> {
        if !task.settings().is_cluster() {
            return Ok(());
        }
        let task_binary_bytes =
            if self.scans_files { FILE_SCAN_TASK_BINARY_BYTES } else { AGGREGATE_TASK_BINARY_BYTES };
        task.with_shared_state(|shared_state, executor| {
            let executor = &mut shared_state.executors[executor];
            executor.begin_stage(self.stage_id, task_binary_bytes, self.is_cleaned);
            executor.fill_stale_storage(self.min_bytes);
        })
        .await
    }
}
