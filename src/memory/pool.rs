//! Spark's unified pool in one memory mode, in which execution and storage borrow from each other.
//!
//! Invariant: `storage_used_bytes <= storage_pool_size` and `execution_used_bytes <= execution_pool_size`.

use super::PoolSize;

/// Spark's `taskAttemptId`: unique within an application.
pub type TaskId = u64;

/// The result of an execution memory request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a partial grant means that the consumer must spill"]
pub enum Grant {
    /// The granted bytes, from 0 up to the requested size.
    Bytes(u64),
    /// The task is below `min_memory_per_task`. It must retry after another task releases memory.
    Wait,
}

/// Spark's `UnifiedMemoryManager` with its execution and storage pools, for one memory mode.
#[derive(Clone, Debug)]
pub struct UnifiedMemoryManager {
    size: PoolSize,
    /// Changes when either side borrows memory, and is not restored on release.
    storage_pool_size: u64,
    storage_used_bytes: u64,
    execution_used_bytes: u64,
    /// The used bytes of each active task. The core count bounds the length, so a linear search is fastest.
    memory_per_task: Vec<(TaskId, u64)>,
}

impl UnifiedMemoryManager {
    /// Creates an empty pool whose storage pool starts at `size.storage_region_bytes`.
    pub fn new(size: PoolSize) -> Self {
        Self {
            size,
            storage_pool_size: size.storage_region_bytes,
            storage_used_bytes: 0,
            execution_used_bytes: 0,
            memory_per_task: Vec::new(),
        }
    }

    /// The bytes currently assigned to storage, used or free.
    #[cfg(test)]
    pub fn storage_pool_size(&self) -> u64 {
        self.storage_pool_size
    }

    /// The bytes currently assigned to execution, used or free.
    pub fn execution_pool_size(&self) -> u64 {
        self.size.bytes - self.storage_pool_size
    }

    /// The bytes of stored blocks and unroll reservations.
    pub fn storage_used(&self) -> u64 {
        self.storage_used_bytes
    }

    /// The bytes that neither storage nor execution uses.
    pub fn get_free_bytes(&self) -> u64 {
        self.get_free_storage_bytes() + self.get_free_execution_bytes()
    }

    /// The execution bytes granted to all tasks.
    pub fn execution_used(&self) -> u64 {
        self.execution_used_bytes
    }

    /// Spark's `numActiveTasks`: tasks that hold or are requesting execution memory.
    pub fn active_task_count(&self) -> usize {
        self.memory_per_task.len()
    }

    /// The execution bytes of `task_id`, or 0 if it is not active.
    #[cfg(test)]
    pub fn get_used_bytes(&self, task_id: TaskId) -> u64 {
        self.find_task_index(task_id).map_or(0, |index| self.memory_per_task[index].1)
    }

    /// Grants up to `requested_bytes`, as `ExecutionMemoryPool.acquireMemory` does: between 1/2N and 1/N
    /// of the pool with N active tasks. `evict` returns the bytes freed: at least its argument, or 0.
    pub fn acquire_execution(
        &mut self,
        task_id: TaskId,
        requested_bytes: u64,
        evict: impl FnOnce(u64) -> u64,
    ) -> Grant {
        let index = self.find_task_index(task_id).unwrap_or_else(|| {
            self.memory_per_task.push((task_id, 0));
            self.memory_per_task.len() - 1
        });
        // Spark evicts before it applies `max_memory_per_task`, so even a zero grant can evict blocks.
        self.reclaim_from_storage(requested_bytes.saturating_sub(self.get_free_execution_bytes()), evict);

        let used_bytes = self.memory_per_task[index].1;
        let active_count = self.memory_per_task.len() as u64;
        let unevictable_bytes = self.storage_used_bytes.min(self.size.storage_region_bytes);
        let max_memory_per_task = (self.size.bytes - unevictable_bytes) / active_count;
        let min_memory_per_task = self.execution_pool_size() / (2 * active_count);
        let granted_bytes = requested_bytes
            .min(max_memory_per_task.saturating_sub(used_bytes))
            .min(self.get_free_execution_bytes());
        if granted_bytes < requested_bytes && used_bytes + granted_bytes < min_memory_per_task {
            return Grant::Wait;
        }
        self.memory_per_task[index].1 += granted_bytes;
        self.execution_used_bytes += granted_bytes;
        Grant::Bytes(granted_bytes)
    }

    /// Releases up to `bytes` of the memory of `task_id`, and returns the bytes released.
    pub fn release_execution(&mut self, task_id: TaskId, bytes: u64) -> u64 {
        let Some(index) = self.find_task_index(task_id) else { return 0 };
        let released_bytes = bytes.min(self.memory_per_task[index].1);
        self.memory_per_task[index].1 -= released_bytes;
        self.execution_used_bytes -= released_bytes;
        if self.memory_per_task[index].1 == 0 {
            self.memory_per_task.swap_remove(index);
        }
        released_bytes
    }

    /// Acquires all of `bytes` or none. Storage borrows free execution memory, but never causes a spill.
    pub fn acquire_storage(&mut self, bytes: u64, evict: impl FnOnce(u64) -> u64) -> bool {
        if bytes > self.size.bytes - self.execution_used_bytes {
            return false;
        }
        self.storage_pool_size +=
            bytes.saturating_sub(self.get_free_storage_bytes()).min(self.get_free_execution_bytes());
        if bytes > self.get_free_storage_bytes() {
            self.storage_used_bytes -= evict(bytes - self.get_free_storage_bytes());
        }
        let is_granted = bytes <= self.get_free_storage_bytes();
        if is_granted {
            self.storage_used_bytes += bytes;
        }
        is_granted
    }

    /// Releases up to `bytes` of storage memory, without resizing the storage pool.
    pub fn release_storage(&mut self, bytes: u64) {
        self.storage_used_bytes = self.storage_used_bytes.saturating_sub(bytes);
    }

    fn reclaim_from_storage(&mut self, missing_bytes: u64, evict: impl FnOnce(u64) -> u64) {
        let borrowed_bytes = self.storage_pool_size.saturating_sub(self.size.storage_region_bytes);
        let target_bytes = missing_bytes.min(self.get_free_storage_bytes().max(borrowed_bytes));
        let unused_bytes = target_bytes.min(self.get_free_storage_bytes());
        let evicted_bytes = if target_bytes > unused_bytes { evict(target_bytes - unused_bytes) } else { 0 };
        self.storage_used_bytes -= evicted_bytes;
        self.storage_pool_size -= unused_bytes + evicted_bytes;
    }

    fn get_free_execution_bytes(&self) -> u64 {
        self.execution_pool_size() - self.execution_used_bytes
    }

    fn get_free_storage_bytes(&self) -> u64 {
        self.storage_pool_size - self.storage_used_bytes
    }

    fn find_task_index(&self, task_id: TaskId) -> Option<usize> {
        self.memory_per_task.iter().position(|&(id, _)| id == task_id)
    }
}
