//! Broadcast blocks that no query uses any more. An executor stores them until a garbage collection on the
//! driver lets `ContextCleaner` remove them, and execution cannot evict them from the storage region.

use std::sync::Arc;

use super::{Block, BlockId, ExecutorMemory, MemoryMode, SizeOnlyBlockData};
use crate::calibration::{STALE_BLOCK_STAGE_COUNT, STALE_BLOCK_STEP_COUNT};
use crate::conf::StorageLevel;

/// Storage of unknown origin is split into this many blocks, so that it is evicted gradually.
const FILLER_BLOCK_COUNT: u64 = 16;

/// The stale blocks of one executor. It has none until [`ExecutorMemory::begin_stage`] is called.
#[derive(Default)]
pub(super) struct StaleBlocks {
    blocks: Vec<StaleBlock>,
    /// The blocks that raise the total to a measured size.
    filler_ids: Vec<BlockId>,
    next_id: u32,
    /// The stages of the current step that ran a task on this executor.
    stage_ids: Vec<u32>,
    stage_count: u32,
    step_count: u32,
}

struct StaleBlock {
    id: BlockId,
    bytes: u64,
    /// The executor's stage and step counts when the block became unused.
    stage_count: u32,
    step_count: u32,
}

impl ExecutorMemory {
    /// Stores the task binary of `stage_id` once, and removes the stale blocks that have reached their lifetime.
    /// With `is_cleaned` it removes every broadcast block, as a garbage collection or an eviction does.
    pub fn begin_stage(&mut self, stage_id: u32, task_binary_bytes: u64, is_cleaned: bool) {
        if self.stale.stage_ids.contains(&stage_id) {
            return;
        }
        self.stale.stage_ids.push(stage_id);
        self.stale.stage_count += 1;
        let StaleBlocks { stage_count, step_count, .. } = self.stale;
        self.remove_stale_blocks(|block| {
            is_cleaned
                || stage_count - block.stage_count > STALE_BLOCK_STAGE_COUNT
                || step_count - block.step_count > STALE_BLOCK_STEP_COUNT
        });
        if is_cleaned {
            let ids = self
                .broadcasts
                .iter()
                .flat_map(|&(id, _)| [BlockId::Broadcast(id), BlockId::BroadcastPieces(id)]);
            Vec::from_iter(ids).into_iter().for_each(|id| self.remove_block(id));
        }
        self.add_stale_block(task_binary_bytes);
    }

    /// Makes the stale blocks total at least `min_bytes`, as far as the pool has free memory.
    pub fn fill_stale_storage(&mut self, min_bytes: u64) {
        std::mem::take(&mut self.stale.filler_ids).into_iter().for_each(|id| self.remove_block(id));
        let stored_blocks =
            self.stale.blocks.iter().filter(|block| self.blocks.get_location(block.id).is_some());
        let missing_bytes = min_bytes.saturating_sub(stored_blocks.map(|block| block.bytes).sum());
        let block_bytes =
            missing_bytes.min(self.pool(MemoryMode::OnHeap).get_free_bytes()) / FILLER_BLOCK_COUNT;
        if block_bytes == 0 {
            return;
        }
        self.stale.filler_ids = (0..FILLER_BLOCK_COUNT).map(|_| self.put_stale_block(block_bytes)).collect();
        // Stale blocks are older than those in use, so they are evicted first.
        for id in Vec::from_iter(self.broadcasts.iter().map(|&(id, _)| BlockId::Broadcast(id))) {
            self.blocks.open(id);
            self.blocks.close(id);
        }
    }

    /// Removes the blocks `ids` of a finished step. They remain as stale blocks if the step called `begin_stage`.
    pub(super) fn retire_blocks(&mut self, ids: impl Iterator<Item = BlockId>) {
        for id in ids {
            let used_bytes = self.pool(MemoryMode::OnHeap).storage_used();
            self.remove_block(id);
            if !self.stale.stage_ids.is_empty() {
                self.add_stale_block(used_bytes - self.pool(MemoryMode::OnHeap).storage_used());
            }
        }
        self.fill_stale_storage(0);
        self.stale.stage_ids.clear();
        self.stale.step_count += 1;
    }

    fn add_stale_block(&mut self, bytes: u64) {
        let id = self.put_stale_block(bytes);
        let StaleBlocks { stage_count, step_count, .. } = self.stale;
        self.stale.blocks.push(StaleBlock { id, bytes, stage_count, step_count });
    }

    fn put_stale_block(&mut self, bytes: u64) -> BlockId {
        let id = BlockId::Stale(self.stale.next_id);
        self.stale.next_id = self.stale.next_id.wrapping_add(1);
        let data = Arc::new(SizeOnlyBlockData(0));
        self.put_in_memory(
            id,
            &Block { level: StorageLevel::MemoryOnly, memory_bytes: bytes, element_count: 1, data },
        );
        id
    }

    fn remove_stale_blocks(&mut self, is_removed: impl Fn(&StaleBlock) -> bool) {
        let removed_blocks: Vec<_> = self.stale.blocks.extract_if(.., |block| is_removed(block)).collect();
        removed_blocks.into_iter().for_each(|block| self.remove_block(block.id));
    }
}
