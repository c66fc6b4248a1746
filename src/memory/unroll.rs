//! Unroll memory: the storage memory that a block reserves before its final size is known.

use super::{Block, BlockId, ExecutorMemory, MemoryMode};
use crate::conf::Settings;

/// The unroll memory of one block. It cannot be evicted, and remains after a failure until `release`.
#[derive(Debug)]
pub struct UnrollReservation {
    id: BlockId,
    mode: MemoryMode,
    check_period: u64,
    growth_factor: f64,
    reserved_bytes: u64,
    has_failed: bool,
}

impl UnrollReservation {
    /// Starts block `id` by requesting `spark.storage.unrollMemoryThreshold` bytes.
    pub fn begin(executor: &mut ExecutorMemory, id: BlockId, mode: MemoryMode, settings: &Settings) -> Self {
        let mut unroll = Self {
            id,
            mode,
            check_period: settings.unroll_check_period,
            growth_factor: settings.unroll_growth_factor,
            reserved_bytes: 0,
            has_failed: false,
        };
        unroll.reserve(executor, settings.unroll_threshold);
        unroll
    }

    /// Whether a request was denied, so that the block cannot be stored in memory.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// The storage memory currently reserved; 0 after the block is stored.
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    /// The minimum count, at or above `element_count`, at which Spark checks the block's size.
    pub fn next_check_count(&self, element_count: u64) -> u64 {
        element_count.saturating_sub(1).next_multiple_of(self.check_period) + 1
    }

    /// Whether a block of `bytes` fills a reservation that has not failed.
    pub fn needs_growth(&self, bytes: u64) -> bool {
        !self.has_failed && bytes >= self.reserved_bytes
    }

    /// Grows the reservation to `bytes` times `growth_factor`, if `bytes` fills it.
    pub fn grow(&mut self, executor: &mut ExecutorMemory, bytes: u64) {
        if self.needs_growth(bytes) {
            self.reserve(executor, (bytes as f64 * self.growth_factor - self.reserved_bytes as f64) as u64);
        }
    }

    /// Converts the reservation to a stored `block` of exact size. Returns `false` if it does not fit.
    pub fn store(&mut self, executor: &mut ExecutorMemory, block: &Block) -> bool {
        if !self.has_failed && block.memory_bytes > self.reserved_bytes {
            self.reserve(executor, block.memory_bytes - self.reserved_bytes);
        }
        if !self.has_failed {
            executor.pool_mut(self.mode).release_storage(self.reserved_bytes - block.memory_bytes);
            executor.put_reserved(self.id, block);
            self.reserved_bytes = 0;
        }
        !self.has_failed
    }

    /// Returns the reserved bytes to the storage pool.
    pub fn release(&mut self, executor: &mut ExecutorMemory) {
        executor.pool_mut(self.mode).release_storage(std::mem::take(&mut self.reserved_bytes));
    }

    fn reserve(&mut self, executor: &mut ExecutorMemory, bytes: u64) {
        self.has_failed = !executor.acquire_storage(self.id, bytes, self.mode);
        if !self.has_failed {
            self.reserved_bytes += bytes;
        }
    }
}
