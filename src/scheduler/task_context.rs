//! A running task's clock, and its access to the shared state.

use std::sync::Arc;

use super::SharedState;
use super::deterministic_executor::{
    Aborted, AccessScope, DeterministicExecutor, OperationStatus, RunQueues,
};
use crate::memory::{Eviction, ExecutorMemory, Grant, MemoryMode, TaskId};

/// The bytes granted, the number of waits for them, and the result of the caller's check.
pub struct CheckedGrant<C> {
    pub bytes: u64,
    pub wait_count: u64,
    pub check_result: C,
}

/// A running task's scheduler slot, and its only access to the shared state.
pub struct TaskContext {
    pub(super) runtime: Arc<DeterministicExecutor<SharedState>>,
    pub(super) slot: u32,
    pub(super) speed_factor: f64,
    pub(super) clock_ns: u64,
    /// Whether no task of the stage had ended on the executor when this one was launched.
    pub is_first_wave: bool,
    /// The index of the executor that runs the task.
    pub executor: u32,
    /// Spark's `taskAttemptId`.
    pub task_id: TaskId,
    /// Spark's `TaskContext.partitionId`.
    pub partition: u32,
}

impl TaskContext {
    /// The task's logical time since the application started.
    pub fn clock_ns(&self) -> u64 {
        self.clock_ns
    }

    /// Adds `nanoseconds` to the clock. Call it before the real work, so that other tasks are not blocked.
    pub fn advance_clock(&mut self, nanoseconds: f64) -> Result<(), Aborted> {
        self.clock_ns = self.runtime.advance_clock(self.slot, (nanoseconds * self.speed_factor) as u64)?;
        Ok(())
    }

    /// Runs `operation` on the shared state in clock order. Also returns the blocks that it evicted.
    pub async fn with_shared_state<R>(
        &mut self,
        operation: impl FnOnce(&mut SharedState) -> R,
    ) -> (R, Vec<Eviction>) {
        let mut operation = Some(operation);
        self.retry_in_order(AccessScope::Cluster, |_, shared_state| {
            operation.take().map(|operation| operation(shared_state))
        })
        .await
    }

    /// Acquires up to `requested_bytes`, retrying on [`Grant::Wait`]. Calls `check` right after the grant.
    pub async fn acquire<C>(
        &mut self,
        requested_bytes: u64,
        mode: MemoryMode,
        check: impl Fn(&mut ExecutorMemory) -> C,
    ) -> (CheckedGrant<C>, Vec<Eviction>) {
        let Self { task_id, executor, slot, .. } = *self;
        let mut wait_count = 0;
        self.retry_in_order(AccessScope::Executor, |queues, shared_state| {
            let memory = &mut shared_state.executors[executor as usize];
            let active_count = memory.pool(mode).active_task_count();
            let grant = memory.acquire_execution(task_id, requested_bytes, mode);
            // A new active task lowers `min_memory_per_task`, which may unblock a waiting task.
            if memory.pool(mode).active_task_count() > active_count {
                queues.wake(executor, queues.get_clock_ns(slot));
            }
            wait_count += u64::from(grant == Grant::Wait);
            let Grant::Bytes(bytes) = grant else { return None };
            Some(CheckedGrant { bytes, wait_count, check_result: check(memory) })
        })
        .await
    }

    /// Releases `bytes` of execution memory, and wakes the executor's waiting tasks.
    pub async fn release(&mut self, bytes: u64, mode: MemoryMode) {
        let Self { task_id, executor, slot, .. } = *self;
        self.retry_in_order(AccessScope::Executor, |queues, shared_state| {
            queues.wake(executor, queues.get_clock_ns(slot));
            Some(shared_state.executors[executor as usize].pool_mut(mode).release_execution(task_id, bytes))
        })
        .await;
    }

    /// Runs `attempt` in clock order, and sleeps and retries while it returns `None`.
    async fn retry_in_order<R>(
        &mut self,
        scope: AccessScope,
        mut attempt: impl FnMut(&mut RunQueues, &mut SharedState) -> Option<R>,
    ) -> (R, Vec<Eviction>) {
        let executor = self.executor;
        let slot = self.slot;
        let clock_ns = &mut self.clock_ns;
        let mut evictions = Vec::new();
        let future = self.runtime.with_shared_state(slot, scope, |queues, shared_state| {
            *clock_ns = queues.get_clock_ns(slot);
            let outcome = attempt(queues, shared_state);
            let memory = &mut shared_state.executors[executor as usize];
            let new_evictions = memory.blocks.take_evictions();
            if executor == 0 {
                shared_state.timeline.record_sample(
                    *clock_ns,
                    memory,
                    new_evictions.iter().filter(|eviction| eviction.is_cached_block()).count() as u64,
                );
            }
            evictions.extend(new_evictions);
            outcome.map_or(OperationStatus::Sleep(executor), OperationStatus::Done)
        });
        (future.await, evictions)
    }
}
