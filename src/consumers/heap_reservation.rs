//! An operator's heap usage that Spark's memory manager does not track.

use super::buffer_usage::estimate_payload_bytes;
use super::{ExecutionResult, Task};
use crate::memory::{Footprint, HeapOwner, UntrackedAllocation};
use crate::metrics::HeapConsumer;

/// Smaller changes skip the shared-state update, since the heap estimate's margin is far larger.
const RESOLUTION_BYTES: u64 = 1 << 20;

/// One resizable allocation of untracked heap, released at the end of its task.
#[derive(Debug)]
pub struct UntrackedHeapReservation {
    index: usize,
    consumer: HeapConsumer,
    reserved_bytes: u64,
    /// This reservation's contribution to the task's [`super::BufferUsage`].
    buffered_bytes: u64,
}

impl UntrackedHeapReservation {
    /// Registers an empty reservation for `consumer` with `task`.
    pub fn new(task: &mut Task, consumer: HeapConsumer) -> Self {
        task.heap_reservations.push(0);
        Self { index: task.heap_reservations.len() - 1, consumer, reserved_bytes: 0, buffered_bytes: 0 }
    }

    /// Whether [`Self::resize`] to `bytes` would change the reservation. Cheap enough to call per group.
    #[inline]
    pub fn needs_update(&self, bytes: u64) -> bool {
        bytes.abs_diff(self.reserved_bytes) >= RESOLUTION_BYTES
    }

    /// Whether an empty reservation would change if it were resized to `size`.
    pub fn is_significant(size: Footprint) -> bool {
        size.bytes + size.uncertain_bytes >= RESOLUTION_BYTES
    }

    /// Sets the reservation to `size`, attributed to `key`. Fails if that exhausts the heap.
    pub async fn resize(
        &mut self,
        task: &mut Task,
        size: impl Into<Footprint>,
        key: Option<String>,
    ) -> ExecutionResult<()> {
        let size @ Footprint { bytes, uncertain_bytes, .. } = size.into();
        if !self.needs_update(bytes + uncertain_bytes) {
            return Ok(());
        }
        self.reserved_bytes = bytes + uncertain_bytes;
        if self.consumer.holds_rows() {
            task.buffer_usage.resize(&mut self.buffered_bytes, estimate_payload_bytes(bytes));
        }
        task.heap_reservations[self.index] = bytes;
        task.metrics.untracked_heap_bytes =
            task.metrics.untracked_heap_bytes.max(task.heap_reservations.iter().sum());
        let owner = HeapOwner::Task(task.task_context.task_id, self.index as u32);
        let allocation = UntrackedAllocation { owner, consumer: self.consumer, size, key };
        task.with_shared_state(|shared_state, executor| {
            shared_state.executors[executor].heap.set_allocation(allocation)
        })
        .await
    }
}
