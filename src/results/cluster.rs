//! The cluster resources that a run uses: executors, executor time and local disk.

use serde::{Deserialize, Serialize};

use super::StepResult;
use crate::metrics::TaskResult;

/// The resource usage of a run's executors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClusterUse {
    /// The peak executor count.
    pub executors: u32,
    /// The number of concurrent tasks per executor.
    pub slots_per_executor: u32,
    /// The sum of all executor lifetimes. In local mode the only executor is the driver.
    pub executor_ms: u64,
    /// The peak local disk usage of any executor: shuffle files, spills and cached blocks. 0 for real Spark.
    pub disk_bytes_per_executor: u64,
}

impl StepResult {
    /// Applies the step's writes and deletions to `used_bytes` per disk, and returns the peak of any disk.
    /// A task's spills are deleted when it ends, just after its shuffle file is complete; shuffle files remain.
    pub fn replay_disk_usage(
        &self,
        used_bytes: &mut [u64],
        get_disk_index: impl Fn(&TaskResult) -> usize,
    ) -> u64 {
        let mut peak_bytes = used_bytes.iter().copied().max().unwrap_or(0);
        for stage in &self.stages {
            let mut changes = Vec::new();
            for task in &stage.tasks {
                changes.extend(
                    task.spills
                        .iter()
                        .map(|spill| (spill.clock_us, get_disk_index(task), spill.disk_bytes, 0)),
                );
                let spilled_bytes = task.spills.iter().map(|spill| spill.disk_bytes).sum();
                if task.shuffle_write_bytes + spilled_bytes > 0 {
                    changes.push((
                        task.end_us,
                        get_disk_index(task),
                        task.shuffle_write_bytes,
                        spilled_bytes,
                    ));
                }
            }
            changes.sort_by_key(|&(clock_us, ..)| clock_us);
            for (_, index, written_bytes, deleted_bytes) in changes {
                let used_bytes = &mut used_bytes[index];
                peak_bytes = peak_bytes.max(*used_bytes + written_bytes);
                *used_bytes = (*used_bytes + written_bytes).saturating_sub(deleted_bytes);
            }
        }
        peak_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::{Consumer, Spill, SpillCause};
    use crate::results::StageResult;

    #[test]
    fn deletes_spills_at_task_end_and_retains_shuffle_files() {
        let task = |executor, end_us, shuffle_write_bytes, (clock_us, disk_bytes)| {
            let consumer = Consumer::Sorter;
            let cause = SpillCause::PageRefused;
            let spills = vec![Spill {
                clock_us,
                consumer,
                sort_index: 0,
                cause,
                records: 1,
                memory_bytes: 1,
                disk_bytes,
            }];
            TaskResult { executor, end_us, shuffle_write_bytes, spills, ..TaskResult::default() }
        };
        let create_stage = |tasks| StageResult { tasks, ..StageResult::default() };
        let map_stage = create_stage(vec![task(0, 10, 100, (5, 100)), task(1, 10, 40, (5, 0))]);
        let reduce_stage =
            create_stage(vec![task(0, 30, 0, (15, 70)), task(0, 40, 0, (25, 70)), task(0, 60, 0, (50, 70))]);
        let step = StepResult { stages: vec![map_stage, reduce_stage], ..StepResult::default() };
        assert_eq!(step.replay_disk_usage(&mut [1, 0], |task| task.executor as usize), 1 + 100 + 2 * 70);
        assert_eq!(step.replay_disk_usage(&mut [0, 500], |task| task.executor as usize), 540);
    }
}
