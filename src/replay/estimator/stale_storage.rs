//! The stale broadcast blocks with which a replayed task starts.

use super::ReplayConfig;
use crate::conf::Settings;
use crate::consumers::StaleStorage;
use crate::memory::MemoryLayout;
use crate::scenario::imported::{ImportedOperator, ImportedStage, StaleBlockSizes, UnionBranch};

/// A pool that differs from the logged one by more than this factor evicts other blocks, so the sizes that were
/// fitted to the log do not apply to it.
const MAX_POOL_RATIO: f64 = 1.5;

/// The stale blocks of one stage under the settings of a run.
pub struct StageStaleBlocks<'a> {
    stage_id: u32,
    sizes: Option<&'a StaleBlockSizes>,
}

impl<'a> StageStaleBlocks<'a> {
    /// Keeps the fitted sizes of `stage` if the pool of `config` is similar to the logged one.
    pub fn new(stage: &'a ImportedStage, config: &ReplayConfig) -> Self {
        let get_pool_bytes = |settings: &Settings| MemoryLayout::new(settings).on_heap.bytes as f64;
        let sizes = stage.stale_blocks.as_ref().filter(|_| {
            let ratio = get_pool_bytes(&config.settings) / get_pool_bytes(&config.logged_settings);
            (1.0 / MAX_POOL_RATIO..=MAX_POOL_RATIO).contains(&ratio)
        });
        Self { stage_id: stage.id, sizes }
    }

    /// The blocks at the start of the task for `partition`, which runs `branch`.
    pub fn get_task_storage(&self, branch: &UnionBranch, partition: u32) -> StaleStorage {
        let min_bytes = self.sizes.map_or(&[][..], |sizes| &sizes.min_bytes);
        let is_file_scan =
            |operator: &ImportedOperator| matches!(operator, ImportedOperator::Scan { files: Some(_), .. });
        StaleStorage {
            stage_id: self.stage_id,
            scans_files: branch.operators.iter().any(is_file_scan),
            is_cleaned: self.sizes.is_some_and(|sizes| sizes.is_cleaned),
            min_bytes: (partition as usize).checked_rem(min_bytes.len()).map_or(0, |index| min_bytes[index]),
        }
    }
}
