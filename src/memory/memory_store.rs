//! The blocks in storage memory, in Spark's LRU eviction order.

use lru::LruCache;

use super::MemoryMode;

/// Identifies a block within an application.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BlockId {
    /// One partition of a cached data set.
    Cache {
        /// Identifies the data set, like `rddId` in Spark's `RDDBlockId`.
        cache_id: u32,
        /// The partition index, like `splitIndex` in Spark's `RDDBlockId`.
        partition: u32,
    },
    /// The deserialized value of a broadcast.
    Broadcast(u32),
    /// The serialized pieces of a broadcast, taken together.
    BroadcastPieces(u32),
    /// A block of a broadcast that is no longer used.
    Stale(u32),
}

impl BlockId {
    /// The id of the cached data set, or `None` for a broadcast block.
    pub fn cache_id(self) -> Option<u32> {
        match self {
            Self::Cache { cache_id, .. } => Some(cache_id),
            Self::Broadcast(_) | Self::BroadcastPieces(_) | Self::Stale(_) => None,
        }
    }
}

#[derive(Debug)]
struct MemoryEntry {
    bytes: u64,
    mode: MemoryMode,
}

/// The sizes and read locks of the blocks in memory: Spark's `MemoryStore`.
#[derive(Debug)]
pub struct MemoryStore {
    entries: LruCache<BlockId, MemoryEntry>,
    /// One entry per reader. A block that is being read cannot be evicted.
    read_locks: Vec<BlockId>,
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self { entries: LruCache::unbounded(), read_locks: Vec::new() }
    }
}

impl MemoryStore {
    /// Adds block `id` as the most recently used.
    pub fn insert(&mut self, id: BlockId, bytes: u64, mode: MemoryMode) {
        self.entries.put(id, MemoryEntry { bytes, mode });
    }

    /// Removes block `id`, and returns its size in bytes and its memory mode.
    pub fn remove(&mut self, id: BlockId) -> Option<(u64, MemoryMode)> {
        self.entries.pop(&id).map(|entry| (entry.bytes, entry.mode))
    }

    /// Whether block `id` is in memory. Does not update the LRU order.
    pub fn contains(&self, id: BlockId) -> bool {
        self.entries.contains(&id)
    }

    /// Adds a read lock on block `id`, and marks it as the most recently used.
    pub fn lock_for_reading(&mut self, id: BlockId) {
        self.entries.promote(&id);
        self.read_locks.push(id);
    }

    /// Removes one read lock on block `id`, if it has any.
    pub fn unlock(&mut self, id: BlockId) {
        if let Some(index) = self.read_locks.iter().position(|&locked_id| locked_id == id) {
            self.read_locks.swap_remove(index);
        }
    }

    /// Removes LRU blocks that total at least `required_bytes`, or none if too few are evictable.
    /// Skips the data set of `incoming_block`, which would evict itself cyclically if larger than memory.
    pub fn evict(
        &mut self,
        required_bytes: u64,
        mode: MemoryMode,
        incoming_block: Option<BlockId>,
    ) -> Vec<(BlockId, u64)> {
        let exempt_cache_id = incoming_block.and_then(BlockId::cache_id);
        let mut selected_blocks = Vec::new();
        let mut freed_bytes = 0;
        for (&id, entry) in self.entries.iter().rev() {
            if freed_bytes >= required_bytes {
                break;
            }
            if entry.mode == mode
                && (exempt_cache_id.is_none() || id.cache_id() != exempt_cache_id)
                && !self.read_locks.contains(&id)
            {
                selected_blocks.push((id, entry.bytes));
                freed_bytes += entry.bytes;
            }
        }
        if freed_bytes < required_bytes {
            return Vec::new();
        }
        for (id, _) in &selected_blocks {
            self.entries.pop(id);
        }
        selected_blocks
    }
}
