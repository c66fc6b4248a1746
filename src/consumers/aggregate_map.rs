//! The two maps of `HashAggregateExec`: the first-level fast hash map, and `BytesToBytesMap`.
//!
//! A record is one distinct key. Its size is the sum of its key row and its aggregation buffer row.

use std::collections::VecDeque;

use super::buffer_usage::estimate_indexed_bytes;
use super::spill::SpillFiles;
use super::task::{DataPage, SpillableMemory, spill_nothing};
use super::{
    CostKind, ExecutionResult, RemainingCapacity, RowStats, Task, TaskError, UntrackedHeapReservation,
    WriteSpill,
};
use crate::conf::Settings;
use crate::memory::ConsumerId;
use crate::metrics::{Consumer, FailureCause, HeapConsumer, SpillCause};
use crate::plan::stage::Aggregate;
use crate::row::DataType;

pub(super) const BUCKET_BYTES: u64 = 16;
/// Two lengths and a pointer to the key's next value.
pub(super) const RECORD_OVERHEAD: u64 = 16;
/// Each page starts with its record count.
pub(super) const PAGE_HEADER_BYTES: u64 = 4;
const INITIAL_BUCKET_COUNT: u64 = 16_384;
const MAX_BUCKET_COUNT: u64 = 1 << 29;

/// The first-level map: one page that never grows or spills, and is excluded from the reported peak.
#[derive(Debug)]
pub struct FastHashMap {
    pub capacity: RemainingCapacity,
    consumer_id: ConsumerId,
}

impl FastHashMap {
    /// The maximum number of adjacent buckets that a lookup probes.
    pub const MAX_PROBE_COUNT: usize = 2;
    /// A bucket as the native engine stores it: part of the hash, and an address.
    const BUCKET_BYTES: u64 = 8;

    /// `None` if Spark generates no fast map for `aggregate`, or the page allocation fails.
    pub async fn open(task: &mut Task, aggregate: &Aggregate) -> ExecutionResult<Option<Self>> {
        if Self::is_generated(task.settings(), aggregate) {
            Self::allocate_page(task, Self::is_fixed_width(aggregate)).await
        } else {
            Ok(None)
        }
    }

    /// Whether Spark generates a fast map: only for a partial phase, and for some key and buffer types.
    pub fn is_generated(settings: &Settings, aggregate: &Aggregate) -> bool {
        settings.fast_map_enabled
            && aggregate.uses_generated_code()
            && aggregate.functions.iter().all(|call| call.emits_buffer)
            && aggregate.key_types().all(|key_type| key_type.is_mutable() || key_type == DataType::String)
            && aggregate.list_buffer_types().iter().all(DataType::is_fixed_width)
    }

    /// Whether all records of `aggregate` have one length, so that the map stores no lengths.
    pub fn is_fixed_width(aggregate: &Aggregate) -> bool {
        aggregate.key_types().all(|key_type| key_type.is_fixed_width())
    }

    /// Allocates the map's only page. Returns `None` after a partial grant.
    pub async fn allocate_page(task: &mut Task, is_fixed_width: bool) -> ExecutionResult<Option<Self>> {
        // The buckets are an on-heap `int[]` of twice the row capacity.
        let bucket_bytes = 8 << task.settings().fast_map_capacity_bits;
        UntrackedHeapReservation::new(task, HeapConsumer::FastMap).resize(task, bucket_bytes, None).await?;
        let consumer_id = task.register_consumer(Consumer::FastMap);
        let page_bytes = task.context.layout.page_bytes;
        task.set_buffered_bytes(
            consumer_id,
            Self::BUCKET_BYTES << (task.settings().fast_map_capacity_bits + 1),
        );
        let allocation = task.allocate_page(consumer_id, page_bytes, page_bytes, &mut spill_nothing).await?;
        let capacity = RemainingCapacity {
            max_record_count: 1 << task.settings().fast_map_capacity_bits,
            free_page_bytes: page_bytes,
            ..RemainingCapacity::new(if is_fixed_width { 8 } else { 16 })
        };
        Ok(allocation.ok().map(|_| Self { capacity, consumer_id }))
    }

    /// Twice the row capacity.
    pub fn bucket_count(&self) -> u64 {
        2 * self.capacity.max_record_count
    }

    /// Rejects all further keys of any size, as Spark does after the first failed insert.
    pub fn mark_full(&mut self) {
        self.capacity.free_page_bytes = 0;
    }

    /// Frees the page. Call it after the map's rows are emitted.
    pub async fn close(self, task: &mut Task) {
        task.set_buffered_bytes(self.consumer_id, estimate_indexed_bytes(self.capacity.buffered_rows, 0));
        task.release_all(self.consumer_id).await;
    }
}

/// The second-level map, which spills all its entries when it cannot grow.
#[derive(Debug)]
pub struct BytesToBytesMap {
    pub capacity: RemainingCapacity,
    consumer_id: ConsumerId,
    bucket_count: u64,
    can_grow: bool,
    /// Each page's `record_count` is the number of keys in the preceding pages.
    pages: Vec<DataPage>,
    peak_bytes: u64,
    spill_files: SpillFiles,
}

impl BytesToBytesMap {
    /// The bytes that each record takes in a page, besides its key and its buffer.
    pub const RECORD_OVERHEAD: u64 = RECORD_OVERHEAD;

    /// The size of the bucket array after `key_count` keys without a spill.
    pub fn estimate_array_bytes(key_count: u64) -> u64 {
        key_count
            .saturating_add(1)
            .saturating_mul(2)
            .clamp(INITIAL_BUCKET_COUNT, MAX_BUCKET_COUNT)
            .next_power_of_two()
            * BUCKET_BYTES
    }

    /// Registers a memory consumer with `task`, and allocates the initial bucket array.
    pub async fn open(task: &mut Task) -> ExecutionResult<Self> {
        let mut map = Self {
            capacity: RemainingCapacity::new(RECORD_OVERHEAD),
            consumer_id: task.register_consumer(Consumer::AggregateMap),
            bucket_count: 0,
            can_grow: true,
            pages: Vec::new(),
            peak_bytes: 0,
            spill_files: SpillFiles::new(task, Consumer::AggregateMap),
        };
        map.allocate_initial_array(task).await?;
        Ok(map)
    }

    /// Ensures that `capacity` fits a new key of `bytes`, and spills the map if it cannot grow.
    pub async fn ensure_capacity(
        &mut self,
        task: &mut Task,
        bytes: u64,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<()> {
        let Some(cause) = self.try_reserve_entry(task, bytes).await? else { return Ok(()) };
        self.spill(task, cause, write_spill).await?;
        self.allocate_initial_array(task).await?;
        if self.try_reserve_entry(task, bytes).await?.is_none() {
            return Ok(());
        }
        let message =
            "org.apache.spark.memory.SparkOutOfMemoryError: No enough memory for aggregation".to_owned();
        Err(TaskError::from_failure(FailureCause::PoolExhausted, Consumer::AggregateMap, bytes, 0, message))
    }

    /// Ends the input. After an earlier spill, spills the remainder and returns `true`: the output is then a
    /// merge of files, which uses no execution memory. Otherwise read it with [`Self::next_page`].
    pub async fn finish(&mut self, task: &mut Task, write_spill: WriteSpill<'_>) -> ExecutionResult<bool> {
        self.grow_array_if_needed(task).await?;
        task.metrics.peak_execution_memory += self.peak_bytes.max(task.get_used_bytes(self.consumer_id));
        if !self.spill_files.is_empty() {
            self.spill(task, SpillCause::Remainder, write_spill).await?;
            self.spill_files.open_readers(task).await?;
            return Ok(true);
        }
        task.release(self.consumer_id, self.bucket_count * BUCKET_BYTES).await;
        let page_ends = self
            .pages
            .iter()
            .skip(1)
            .map(|next_page| next_page.record_count)
            .chain([self.capacity.buffered_rows.count]);
        let pages = self
            .pages
            .iter()
            .zip(page_ends)
            .map(|(page, end)| DataPage { record_count: end - page.record_count, ..*page });
        // An empty sentinel page comes first, so that `next_page` always has a page to pop.
        let unread_pages: VecDeque<_> =
            [DataPage { bytes: 0, record_count: 0 }].into_iter().chain(pages).collect();
        task.consumer_mut(self.consumer_id).spillable = SpillableMemory::UnreadPages(unread_pages);
        Ok(false)
    }

    /// Frees the consumed page, and returns the next page's key count, or `None` if no page is in memory.
    /// `write_unread` writes the trailing keys that another consumer forced to spill, which Spark's
    /// metrics omit.
    pub async fn next_page(
        &mut self,
        task: &mut Task,
        write_unread: WriteSpill<'_>,
    ) -> ExecutionResult<Option<u64>> {
        if let Some(pending_spill) = task.consumer_mut(self.consumer_id).pending_spill.take() {
            let bytes = self.capacity.buffered_rows.bytes / self.capacity.buffered_rows.count
                * pending_spill.record_count;
            let unread_rows = RowStats { count: pending_spill.record_count, bytes };
            task.advance_clock(CostKind::SpillWrite, unread_rows)?;
            let file_stats = write_unread(unread_rows)?;
            self.spill_files.record_spill(
                task,
                file_stats,
                0,
                SpillCause::Evicted,
                pending_spill.clock_us,
                pending_spill.bytes,
            );
        }
        let SpillableMemory::UnreadPages(pages) = &mut task.consumer_mut(self.consumer_id).spillable else {
            return Ok(None);
        };
        let consumed_page = pages.pop_front();
        let next_page = pages.front().copied();
        if let Some(consumed_page) = consumed_page.filter(|page| page.bytes > 0) {
            task.release(self.consumer_id, consumed_page.bytes).await;
        }
        Ok(next_page.map(|page| page.record_count))
    }

    /// Releases all execution memory and the spill readers' heap.
    pub async fn close(&mut self, task: &mut Task) -> ExecutionResult<()> {
        task.release_all(self.consumer_id).await;
        self.spill_files.close_readers(task).await
    }

    async fn allocate_initial_array(&mut self, task: &mut Task) -> ExecutionResult<()> {
        let bytes = INITIAL_BUCKET_COUNT * BUCKET_BYTES;
        task.allocate_page(self.consumer_id, bytes, bytes, &mut spill_nothing).await??;
        (self.bucket_count, self.can_grow) = (INITIAL_BUCKET_COUNT, true);
        Ok(())
    }

    /// Spark doubles the array once it is half full, and frees the old array only afterwards.
    async fn grow_array_if_needed(&mut self, task: &mut Task) -> ExecutionResult<()> {
        task.set_buffered_bytes(
            self.consumer_id,
            estimate_indexed_bytes(self.capacity.buffered_rows, self.capacity.buffered_rows.count),
        );
        if self.can_grow && self.capacity.buffered_rows.count >= self.bucket_count / 2 {
            let bytes = self.bucket_count * BUCKET_BYTES;
            self.can_grow = self.bucket_count < MAX_BUCKET_COUNT
                && task
                    .allocate_page(self.consumer_id, 2 * bytes, 2 * bytes, &mut spill_nothing)
                    .await?
                    .is_ok();
            if self.can_grow {
                task.release(self.consumer_id, bytes).await;
                self.bucket_count *= 2;
            }
        }
        Ok(())
    }

    /// Allocates for a key of `bytes`. Returns the spill cause if an allocation fails.
    async fn try_reserve_entry(
        &mut self,
        task: &mut Task,
        bytes: u64,
    ) -> ExecutionResult<Option<SpillCause>> {
        self.grow_array_if_needed(task).await?;
        if !self.can_grow {
            return Ok(Some(SpillCause::ArrayRefused));
        }
        if bytes + RECORD_OVERHEAD > self.capacity.free_page_bytes {
            let required_bytes = bytes + RECORD_OVERHEAD + PAGE_HEADER_BYTES;
            let requested_bytes = task.context.layout.page_bytes;
            let Ok(page_bytes) = task
                .allocate_page(self.consumer_id, required_bytes, requested_bytes, &mut spill_nothing)
                .await?
            else {
                return Ok(Some(SpillCause::PageRefused));
            };
            self.pages.push(DataPage { bytes: page_bytes, record_count: self.capacity.buffered_rows.count });
            self.capacity.free_page_bytes = page_bytes - PAGE_HEADER_BYTES;
        }
        self.capacity.max_record_count = self.bucket_count / 2;
        Ok(None)
    }

    async fn spill(
        &mut self,
        task: &mut Task,
        cause: SpillCause,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<()> {
        let used_bytes = task.get_used_bytes(self.consumer_id);
        self.peak_bytes = self.peak_bytes.max(used_bytes);
        if self.capacity.buffered_rows.count > 0 {
            self.spill_files.write_file(task, &self.capacity, cause, used_bytes, write_spill)?;
            task.metrics.memory_bytes_spilled += used_bytes;
        }
        task.release_all(self.consumer_id).await;
        self.pages.clear();
        self.capacity.reset();
        Ok(())
    }
}
