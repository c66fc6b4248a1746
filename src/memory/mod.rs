//! One executor's memory as Spark accounts for it: the unified pool, the block store and the heap.
//!
//! This module uses no rows, files, clocks or threads, so the call order determines every grant.

mod block_manager;
mod container;
mod executor;
mod heap;
mod heap_limit;
mod layout;
mod memory_store;
mod pool;
mod regions;
mod stale_blocks;
mod task_memory;
#[cfg(test)]
pub(crate) mod tests;
mod unroll;

pub use block_manager::{
    Block, BlockData, BlockLocation, BlockManager, Eviction, MeasuredBlockData, SizeOnlyBlockData,
};
pub use container::Container;
pub use executor::ExecutorMemory;
pub use heap::{Footprint, HeapOwner, JvmHeap, UntrackedAllocation};
pub use heap_limit::{HeapGeometry, HeapLimits, LargestArray};
pub use layout::{MemoryLayout, MemoryMode, PoolSize};
pub use memory_store::{BlockId, MemoryStore};
pub use pool::{Grant, TaskId, UnifiedMemoryManager};
pub use regions::{ARRAY_HEADER_BYTES, G1Regions};
pub use task_memory::{ConsumerId, TaskMemoryManager};
pub use unroll::UnrollReservation;
