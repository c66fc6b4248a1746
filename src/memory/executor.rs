//! An executor's on-heap and off-heap pools, block manager and JVM heap.

use super::stale_blocks::StaleBlocks;
use super::{
    Block, BlockId, BlockLocation, BlockManager, Grant, HeapOwner, JvmHeap, MemoryLayout, MemoryMode, TaskId,
    UnifiedMemoryManager,
};
use crate::metrics::HeapConsumer;

/// The memory state of one executor. Pool requests evict from its block manager.
pub struct ExecutorMemory {
    /// Indexed by memory mode.
    pools: [UnifiedMemoryManager; 2],
    /// The executor's cached partitions and broadcast values.
    pub blocks: BlockManager,
    /// The heap allocations that Spark's memory manager does not track.
    pub heap: JvmHeap,
    /// The `(id, bytes)` of each broadcast value that a running query references.
    pub(super) broadcasts: Vec<(u32, u64)>,
    pub(super) stale: StaleBlocks,
    /// The dropped broadcast values. Their blocks remain until the driver's garbage collection finds them.
    stale_broadcast_bytes: u64,
    on_heap_pool_bytes: u64,
    /// Partial on-heap grants that tasks hold while they spill. They are not allocated as pages yet.
    partial_grants: Vec<(TaskId, u64)>,
}

impl ExecutorMemory {
    /// Creates empty pools with the sizes of `layout`.
    pub fn new(layout: &MemoryLayout) -> Self {
        Self {
            pools: [UnifiedMemoryManager::new(layout.on_heap), UnifiedMemoryManager::new(layout.off_heap)],
            blocks: BlockManager::new(layout),
            heap: JvmHeap::new(layout),
            broadcasts: Vec::new(),
            stale_broadcast_bytes: 0,
            on_heap_pool_bytes: layout.on_heap.bytes,
            stale: StaleBlocks::default(),
            partial_grants: Vec::new(),
        }
    }

    /// The unified pool of `mode`.
    pub fn pool(&self, mode: MemoryMode) -> &UnifiedMemoryManager {
        &self.pools[mode as usize]
    }

    /// The unified pool of `mode`, for releasing memory.
    pub fn pool_mut(&mut self, mode: MemoryMode) -> &mut UnifiedMemoryManager {
        &mut self.pools[mode as usize]
    }

    /// Acquires up to `requested_bytes` of execution memory for `task_id`, evicting blocks if necessary.
    pub fn acquire_execution(&mut self, task_id: TaskId, requested_bytes: u64, mode: MemoryMode) -> Grant {
        let grant = self.pools[mode as usize].acquire_execution(task_id, requested_bytes, |required_bytes| {
            self.blocks.evict(required_bytes, mode, None)
        });
        match (grant, mode) {
            (Grant::Bytes(bytes), _) if bytes == requested_bytes => self.end_request(task_id),
            (Grant::Bytes(bytes), MemoryMode::OnHeap) => self.partial_grants.push((task_id, bytes)),
            _ => {}
        }
        grant
    }

    /// Marks the partial grants of `task_id` as allocated or released.
    pub fn end_request(&mut self, task_id: TaskId) {
        self.partial_grants.retain(|&(owner_id, _)| owner_id != task_id);
    }

    /// Acquires `bytes` of storage memory for block `id`, evicting if necessary. `false` if it does not fit.
    pub fn acquire_storage(&mut self, id: BlockId, bytes: u64, mode: MemoryMode) -> bool {
        self.pools[mode as usize]
            .acquire_storage(bytes, |required_bytes| self.blocks.evict(required_bytes, mode, Some(id)))
    }

    /// Stores a block of known size without unrolling. Returns `false` if it does not fit.
    pub fn put_in_memory(&mut self, id: BlockId, block: &Block) -> bool {
        let is_granted = self.acquire_storage(id, block.memory_bytes, block.mode());
        if is_granted {
            self.put_reserved(id, block);
        }
        is_granted
    }

    /// Stores a block whose storage memory is acquired, or releases it if a concurrent task stored the block first.
    pub(super) fn put_reserved(&mut self, id: BlockId, block: &Block) {
        if self.blocks.get_location(id) == Some(BlockLocation::Memory) {
            self.pool_mut(block.mode()).release_storage(block.memory_bytes);
        } else {
            self.blocks.put(id, block.clone(), BlockLocation::Memory);
        }
    }

    /// Registers a block that the caller has written to disk.
    pub fn put_on_disk(&mut self, id: BlockId, block: &Block) {
        self.blocks.put(id, block.clone(), BlockLocation::Disk);
    }

    /// Removes block `id`, if present, and releases its storage memory.
    pub fn remove_block(&mut self, id: BlockId) {
        if let Some((bytes, mode)) = self.blocks.remove(id) {
            self.pool_mut(mode).release_storage(bytes);
        }
    }

    /// Adds a broadcast value to the untracked heap, where it remains even if its block is evicted.
    pub fn retain_broadcast(&mut self, id: u32, consumer: HeapConsumer, bytes: u64) {
        self.broadcasts.push((id, bytes));
        let owner = HeapOwner::Broadcast(id);
        self.heap.set_allocation(super::UntrackedAllocation {
            owner,
            consumer,
            size: bytes.into(),
            key: None,
        });
    }

    /// The size of broadcast `id`, or `None` if this executor has not loaded it.
    pub fn get_broadcast_bytes(&self, id: u32) -> Option<u64> {
        self.broadcasts.iter().find(|&&(broadcast_id, _)| broadcast_id == id).map(|&(_, bytes)| bytes)
    }

    /// Ends the use of all broadcasts, whose blocks `ContextCleaner` then removes.
    pub fn drop_broadcasts(&mut self) {
        let sizes = self.broadcasts.iter().map(|&(_, bytes)| bytes);
        self.stale_broadcast_bytes = sizes.fold(self.stale_broadcast_bytes, u64::saturating_add);
        let broadcasts = std::mem::take(&mut self.broadcasts).into_iter();
        self.retire_blocks(
            broadcasts.flat_map(|(id, _)| [BlockId::BroadcastPieces(id), BlockId::Broadcast(id)]),
        );
        self.heap.release(|owner| matches!(owner, HeapOwner::Broadcast(_) | HeapOwner::Driver));
    }

    /// Removes every block of `cache_id`.
    pub fn unpersist(&mut self, cache_id: u32) {
        let ids: Vec<_> =
            self.blocks.iter().map(|(id, _)| id).filter(|id| id.cache_id() == Some(cache_id)).collect();
        ids.into_iter().for_each(|id| self.remove_block(id));
    }

    /// Releases all memory of `task_id`, and returns the execution memory bytes released.
    pub fn end_task(&mut self, task_id: TaskId) -> u64 {
        self.end_request(task_id);
        self.heap.release(|owner| matches!(owner, HeapOwner::Task(id, _) if id == task_id));
        self.pools.iter_mut().map(|pool| pool.release_execution(task_id, u64::MAX)).sum()
    }

    /// Records the current heap usage. Returns `false` if it causes an `OutOfMemoryError`.
    pub fn check_heap_limit(&mut self) -> bool {
        let pool = self.pool(MemoryMode::OnHeap);
        // A broadcast value is already counted as untracked, so its block must not count again.
        let duplicate_bytes: u64 = (self.broadcasts.iter())
            .filter(|&&(id, _)| {
                self.blocks.get_location(BlockId::Broadcast(id)) == Some(BlockLocation::Memory)
            })
            .map(|&(_, bytes)| bytes)
            .sum();
        let unallocated_bytes: u64 = self.partial_grants.iter().map(|&(_, bytes)| bytes).sum();
        let page_bytes = pool.execution_used().saturating_sub(unallocated_bytes);
        // Pool requests evict stale blocks, but untracked objects do not.
        let free_pool_bytes = self.on_heap_pool_bytes.saturating_sub(page_bytes + pool.storage_used());
        let tracked_bytes = page_bytes + pool.storage_used() + self.blocks.padding_bytes() - duplicate_bytes;
        self.heap.record_usage(tracked_bytes, self.stale_broadcast_bytes.min(free_pool_bytes))
    }
}
