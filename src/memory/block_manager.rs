//! The location of each block of an executor, and its eviction according to its storage level.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::{ARRAY_HEADER_BYTES, BlockId, G1Regions, MemoryLayout, MemoryMode, MemoryStore};
use crate::Result;
use crate::conf::StorageLevel;
use crate::metrics::Storage;

/// The encoded size of a cached row's key and value columns.
const NUMBER_COLUMN_BYTES: u64 = 11;

/// An engine's block contents: real bytes, or only their statistics.
pub trait BlockData: Any + Send + Sync {
    /// Called when the block is evicted to disk, possibly more than once.
    fn move_to_disk(&self) -> Result<()>;
    /// The size of the block's file. Called only for a block on disk.
    fn disk_bytes(&self) -> u64;
    /// Whether most of each element is one array, as in a column batch of a scenario's table.
    fn has_single_array_elements(&self) -> bool {
        true
    }
}

/// Block data that consists only of its size on disk, in bytes.
pub struct SizeOnlyBlockData(pub u64);

impl BlockData for SizeOnlyBlockData {
    fn move_to_disk(&self) -> Result<()> {
        Ok(())
    }

    fn disk_bytes(&self) -> u64 {
        self.0
    }
}

/// A block of a logged application, of which only the size in bytes is known, and not the layout.
pub struct MeasuredBlockData(pub u64);

impl BlockData for MeasuredBlockData {
    fn move_to_disk(&self) -> Result<()> {
        Ok(())
    }

    fn disk_bytes(&self) -> u64 {
        self.0
    }

    fn has_single_array_elements(&self) -> bool {
        false
    }
}

/// A cached partition or a broadcast value, with its storage level.
#[derive(Clone)]
pub struct Block {
    /// Determines the memory mode, and whether eviction writes the block to disk.
    pub level: StorageLevel,
    /// The storage memory that the block uses when it is in memory.
    pub memory_bytes: u64,
    /// The number of elements that an unroll appends: column batches, for a cached table.
    pub element_count: u64,
    /// The engine's representation of the contents: real bytes, or only their statistics.
    pub data: Arc<dyn BlockData>,
}

impl Block {
    /// The heap that this block uses beyond its `memory_bytes`.
    fn padding_bytes(&self, regions: G1Regions, batch_row_count: u64) -> u64 {
        if !self.level.is_deserialized() {
            return regions.get_serialized_block_bytes(self.memory_bytes) - self.memory_bytes;
        }
        if !self.data.has_single_array_elements() {
            return 0;
        }
        // The remainder of a column batch is the single array of its string column.
        let string_bytes = (self.memory_bytes / self.element_count.max(1))
            .saturating_sub(batch_row_count * NUMBER_COLUMN_BYTES);
        self.element_count
            * (regions.get_array_bytes(string_bytes) - string_bytes).saturating_sub(ARRAY_HEADER_BYTES)
    }

    /// The pool that stores this block.
    pub fn mode(&self) -> MemoryMode {
        Self::get_memory_mode(self.level)
    }

    /// The pool that stores blocks of `level`: off-heap only for `OFF_HEAP`.
    pub fn get_memory_mode(level: StorageLevel) -> MemoryMode {
        if level == StorageLevel::OffHeap { MemoryMode::OffHeap } else { MemoryMode::OnHeap }
    }
}

/// The store from which a block is read. A block in both counts as `Memory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockLocation {
    Memory,
    Disk,
}

/// A block that was dropped from memory, which freed `bytes`.
pub struct Eviction {
    pub id: BlockId,
    pub bytes: u64,
    /// The data to write to disk, or `None` if the storage level has no disk and the block is lost.
    pub data_to_write: Option<Arc<dyn BlockData>>,
}

impl Eviction {
    /// Whether the block is a partition of a cached data set, and not a broadcast.
    pub fn is_cached_block(&self) -> bool {
        matches!(self.id, BlockId::Cache { .. })
    }
}

struct BlockInfo {
    block: Block,
    /// The number of status updates that reported the block on disk to the driver.
    disk_report_count: u64,
}

/// The blocks of one executor, and their sizes as reported to the driver.
///
/// Spark's Storage tab sums the updates of puts and evictions, and a promotion from disk sends none. So a
/// promoted block shows as on disk, and a second eviction adds its file size again and subtracts its memory.
#[derive(Default)]
pub struct BlockManager {
    blocks: BTreeMap<BlockId, BlockInfo>,
    /// The reported memory bytes by cache id.
    reported_memory: BTreeMap<u32, u64>,
    memory_store: MemoryStore,
    evictions: Vec<Eviction>,
    regions: G1Regions,
    batch_row_count: u64,
    padding_bytes: u64,
}

impl BlockManager {
    pub(super) fn new(layout: &MemoryLayout) -> Self {
        Self { regions: layout.g1_regions, batch_row_count: layout.cache_batch_rows, ..Self::default() }
    }

    /// The heap that cached blocks in memory use beyond their storage memory.
    pub(super) fn padding_bytes(&self) -> u64 {
        self.padding_bytes
    }

    fn compute_padding(&self, id: BlockId, block: &Block) -> u64 {
        let is_cached_on_heap = id.cache_id().is_some() && block.mode() == MemoryMode::OnHeap;
        if is_cached_on_heap { block.padding_bytes(self.regions, self.batch_row_count) } else { 0 }
    }

    /// Registers block `id`. For a `location` in memory, the caller has acquired its storage memory.
    pub(super) fn put(&mut self, id: BlockId, block: Block, location: BlockLocation) {
        let is_in_memory = location == BlockLocation::Memory;
        if is_in_memory {
            self.memory_store.insert(id, block.memory_bytes, block.mode());
            self.padding_bytes += self.compute_padding(id, &block);
        }
        if self.blocks.contains_key(&id) {
            return;
        }
        if is_in_memory {
            self.report_memory(id, block.memory_bytes.cast_signed());
        }
        self.blocks.insert(id, BlockInfo { block, disk_report_count: u64::from(!is_in_memory) });
    }

    /// Removes block `id`, and returns the storage memory to release.
    pub(super) fn remove(&mut self, id: BlockId) -> Option<(u64, MemoryMode)> {
        let BlockInfo { block, .. } = self.blocks.remove(&id)?;
        self.memory_store.remove(id).inspect(|_| self.record_memory_removal(id, &block))
    }

    /// Updates the padding and the reported memory after `block` is removed from memory.
    fn record_memory_removal(&mut self, id: BlockId, block: &Block) {
        self.padding_bytes -= self.compute_padding(id, block);
        self.report_memory(id, -block.memory_bytes.cast_signed());
    }

    fn report_memory(&mut self, id: BlockId, delta_bytes: i64) {
        if let Some(cache_id) = id.cache_id() {
            let reported_bytes = self.reported_memory.entry(cache_id).or_default();
            *reported_bytes = reported_bytes.saturating_add_signed(delta_bytes);
        }
    }

    /// `None` if this executor does not have block `id`.
    pub fn get_location(&self, id: BlockId) -> Option<BlockLocation> {
        let location =
            || if self.memory_store.contains(id) { BlockLocation::Memory } else { BlockLocation::Disk };
        self.blocks.contains_key(&id).then(location)
    }

    /// Locks the block against eviction until [`Self::close`].
    pub fn open(&mut self, id: BlockId) -> Option<(Block, BlockLocation)> {
        let location = self.get_location(id)?;
        self.memory_store.lock_for_reading(id);
        Some((self.blocks[&id].block.clone(), location))
    }

    /// Releases one read lock on block `id`.
    pub fn close(&mut self, id: BlockId) {
        self.memory_store.unlock(id);
    }

    /// All blocks, in memory or on disk, in id order.
    pub fn iter(&self) -> impl Iterator<Item = (BlockId, &Block)> {
        self.blocks.iter().map(|(&id, info)| (id, &info.block))
    }

    /// Returns the bytes freed: at least `required_bytes`, or 0.
    pub(super) fn evict(
        &mut self,
        required_bytes: u64,
        mode: MemoryMode,
        incoming_block: Option<BlockId>,
    ) -> u64 {
        let mut freed_bytes = 0;
        for (id, bytes) in self.memory_store.evict(required_bytes, mode, incoming_block) {
            let BlockInfo { block, disk_report_count } =
                self.blocks.remove(&id).expect("every block in memory is registered");
            self.record_memory_removal(id, &block);
            let data_to_write = block.level.uses_disk().then(|| Arc::clone(&block.data));
            if data_to_write.is_some() {
                self.blocks.insert(id, BlockInfo { block, disk_report_count: disk_report_count + 1 });
            }
            self.evictions.push(Eviction { id, bytes, data_to_write });
            freed_bytes += bytes;
        }
        freed_bytes
    }

    /// Returns the evictions since the last call. The caller writes their `data_to_write` to disk.
    pub fn take_evictions(&mut self) -> Vec<Eviction> {
        std::mem::take(&mut self.evictions)
    }

    /// Adds this executor's cached blocks to `storage`, as Spark's Storage tab shows them.
    pub fn add_storage_metrics(&self, storage: &mut Storage) {
        storage.memory_bytes += self.reported_memory.values().sum::<u64>();
        for info in self.iter_cached() {
            storage.cached_blocks += 1;
            storage.disk_bytes += info.disk_report_count * info.file_bytes();
        }
    }

    /// The actual disk usage of the cached blocks.
    pub fn file_bytes(&self) -> u64 {
        self.iter_cached().map(BlockInfo::file_bytes).sum()
    }

    fn iter_cached(&self) -> impl Iterator<Item = &BlockInfo> {
        let cached_blocks =
            self.blocks.iter().filter(|(id, _)| id.cache_id().is_some()).map(|(_, info)| info);
        cached_blocks.filter(|info| info.block.level != StorageLevel::Checkpoint)
    }
}

impl BlockInfo {
    fn file_bytes(&self) -> u64 {
        if self.disk_report_count > 0 { self.block.data.disk_bytes() } else { 0 }
    }
}
