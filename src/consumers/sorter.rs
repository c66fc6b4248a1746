//! Spark's external sorters: records in pages, and a pointer array that doubles when it is full.
//!
//! An engine inserts into the [`RemainingCapacity`] and calls [`UnsafeExternalSorter::ensure_capacity`] when
//! an insert fails. After the input it calls `finish`, then `apply_pending_spill` before each batch of
//! output, and `close` after the last record.

use std::borrow::Borrow;

use super::buffer_usage::estimate_indexed_bytes;
use super::spill::SpillFiles;
use super::task::{SpillableMemory, spill_nothing};
use super::{CostKind, ExecutionResult, RemainingCapacity, RowStats, Task, TaskError, WriteSpill};
use crate::conf::Settings;
use crate::memory::ConsumerId;
use crate::metrics::{Consumer, SpillCause};
use crate::row::DataType;
use crate::units::MIB;

const SLOT_BYTES: u64 = 8;
/// A shuffle pointer has 27 bits for the offset in its page.
const MAX_SHUFFLE_PAGE_BYTES: u64 = 128 * MIB;
const ROW_BUFFER_INITIAL_RECORDS: u64 = 1024;

/// The operator that owns a sorter. A record's size is that of its row, or of its key and value rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SorterKind {
    /// `SortExec`.
    Rows {
        /// Whether the key is a single column that fits in the 8-byte sort prefix.
        is_radix_sortable: bool,
    },
    /// The sort before a round-robin shuffle, which reports no peak.
    RoundRobin,
    /// The fallback of an object hash aggregate.
    KeyValue {
        /// Whether the grouping key is a single column that fits in the 8-byte sort prefix.
        is_radix_sortable: bool,
    },
    /// The serialized shuffle writer.
    Shuffle,
    /// The sorter of an `ExternalAppendOnlyUnsafeRowArray`, which keeps insertion order.
    Unsorted {
        /// The window's or the join's `buffer.spill.threshold`: the record count that forces a spill.
        spill_threshold_records: u64,
        /// The iterators that are open at once, each with a reader per spill file.
        iterator_count: u64,
    },
}

impl SorterKind {
    /// The pointer array per record just after it has doubled: two slots, and as many for a radix sort.
    pub const MAX_ARRAY_BYTES_PER_RECORD: u64 = 2 * (2 + 2) * SLOT_BYTES;

    /// The bytes that precede each record in a page.
    pub fn record_overhead(self, settings: &Settings) -> u64 {
        SorterConfig::new(self, settings, 0).record_overhead
    }

    /// The size of the pointer array after `record_count` records without a spill.
    pub fn estimate_array_bytes(self, settings: &Settings, record_count: u64) -> u64 {
        let config = SorterConfig::new(self, settings, 0);
        let mut sizes =
            std::iter::successors(Some(config.initial_array_bytes()), |bytes| bytes.checked_mul(2));
        sizes.find(|&bytes| config.get_max_record_count(bytes) >= record_count).unwrap_or(u64::MAX)
    }

    /// Radix sort requires a single key that fits in the 8-byte sort prefix, as `canSortFullyWithPrefix` decides.
    pub fn is_radix_key(mut key_types: impl Iterator<Item = impl Borrow<DataType>>) -> bool {
        key_types.next().is_some_and(|key_type| key_type.borrow().is_fixed_width())
            && key_types.next().is_none()
    }
}

/// The parameters that depend on the [`SorterKind`].
#[derive(Debug)]
struct SorterConfig {
    consumer: Consumer,
    record_overhead: u64,
    slots_per_record: u64,
    initial_record_count: u64,
    uses_radix_sort: bool,
    page_bytes: u64,
    spill_threshold_records: u64,
    spill_threshold_bytes: u64,
    /// Spark 4's shuffle sorter counts its array as spilled, and keeps one that was doubled during a spill.
    spills_pointer_array: bool,
}

impl SorterConfig {
    fn new(kind: SorterKind, settings: &Settings, page_bytes: u64) -> Self {
        let defaults = Self {
            consumer: Consumer::Sorter,
            record_overhead: 4,
            slots_per_record: 2,
            initial_record_count: settings.sort_initial_buffer_size,
            uses_radix_sort: false,
            page_bytes,
            spill_threshold_records: settings.force_spill_records,
            spill_threshold_bytes: settings.spill_size_threshold(),
            spills_pointer_array: false,
        };
        match kind {
            SorterKind::Rows { is_radix_sortable } => {
                Self { uses_radix_sort: is_radix_sortable && settings.sql_radix_sort, ..defaults }
            }
            SorterKind::RoundRobin => defaults,
            SorterKind::KeyValue { is_radix_sortable } => Self {
                consumer: Consumer::ListSorter,
                record_overhead: 8,
                uses_radix_sort: is_radix_sortable,
                spill_threshold_records: u64::MAX,
                spill_threshold_bytes: u64::MAX,
                ..defaults
            },
            SorterKind::Shuffle => Self {
                consumer: Consumer::ShuffleSorter,
                record_overhead: 8,
                slots_per_record: 1,
                uses_radix_sort: settings.shuffle_radix_sort,
                page_bytes: page_bytes.min(MAX_SHUFFLE_PAGE_BYTES),
                spills_pointer_array: settings.behavior().spills_shuffle_pointer_array,
                ..defaults
            },
            SorterKind::Unsorted { spill_threshold_records, .. } => Self {
                consumer: Consumer::RowBuffer,
                initial_record_count: ROW_BUFFER_INITIAL_RECORDS,
                spill_threshold_records,
                ..defaults
            },
        }
    }

    fn initial_array_bytes(&self) -> u64 {
        self.initial_record_count * self.slots_per_record * SLOT_BYTES
    }

    /// The records that fit in `array_bytes`, part of which is reserved as the sort's scratch space.
    fn get_max_record_count(&self, array_bytes: u64) -> u64 {
        let slot_count = array_bytes / SLOT_BYTES;
        (if self.uses_radix_sort { slot_count / 2 } else { slot_count * 2 / 3 }) / self.slots_per_record
    }
}

/// The memory consumer of Spark's `UnsafeExternalSorter` and `ShuffleExternalSorter`.
#[derive(Debug)]
pub struct UnsafeExternalSorter {
    /// The buffered rows, and the free space in the current page and pointer array.
    pub capacity: RemainingCapacity,
    kind: SorterKind,
    config: SorterConfig,
    consumer_id: ConsumerId,
    pages_bytes: u64,
    last_page_bytes: u64,
    array_bytes: u64,
    peak_bytes: u64,
    /// The buffered rows whose insert cost was already added to the logical clock.
    timed_rows: RowStats,
    spill_files: SpillFiles,
}

impl UnsafeExternalSorter {
    /// Allocates the initial pointer array, which Spark does before it reads any input.
    pub async fn open(task: &mut Task, kind: SorterKind) -> ExecutionResult<Self> {
        let config = SorterConfig::new(kind, task.settings(), task.context.layout.page_bytes);
        let mut sorter = Self {
            capacity: RemainingCapacity::new(config.record_overhead),
            kind,
            consumer_id: task.register_consumer(config.consumer),
            spill_files: SpillFiles::new(task, config.consumer),
            config,
            pages_bytes: 0,
            last_page_bytes: 0,
            array_bytes: 0,
            peak_bytes: 0,
            timed_rows: RowStats::default(),
        };
        task.sort_consumer_ids.extend(matches!(kind, SorterKind::Rows { .. }).then_some(sorter.consumer_id));
        sorter.allocate_initial_array(task).await?;
        Ok(sorter)
    }

    /// Whether a spill file was written since the last `close`.
    pub fn has_spilled(&self) -> bool {
        !self.spill_files.is_empty()
    }

    /// Ensures that `capacity` fits a record of `bytes`, and spills through `write_spill` if necessary.
    pub async fn ensure_capacity(
        &mut self,
        task: &mut Task,
        bytes: u64,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<()> {
        self.record_inserts(task)?;
        if self.capacity.buffered_rows.count >= self.config.spill_threshold_records
            || self.used_bytes() >= self.config.spill_threshold_bytes
        {
            let freed_bytes = self.spill(task, SpillCause::Threshold, write_spill)?;
            task.release(self.consumer_id, freed_bytes).await;
        }
        if self.array_bytes > 0
            && self.capacity.buffered_rows.count >= self.config.get_max_record_count(self.array_bytes)
        {
            self.grow_array(task, write_spill).await?;
        }
        self.allocate_initial_array(task).await?;

        let required_bytes = bytes + self.capacity.record_overhead;
        if required_bytes > self.capacity.free_page_bytes {
            let page_bytes = self
                .allocate(task, required_bytes, self.config.page_bytes, SpillCause::PageRefused, write_spill)
                .await??;
            self.pages_bytes += page_bytes;
            (self.last_page_bytes, self.capacity.free_page_bytes) = (page_bytes, page_bytes);
            self.allocate_initial_array(task).await?;
        }

        let next_count = self.capacity.buffered_rows.count + 1;
        self.capacity.max_record_count = if self.used_bytes() >= self.config.spill_threshold_bytes {
            next_count
        } else {
            self.config
                .get_max_record_count(self.array_bytes)
                .min(self.config.spill_threshold_records)
                .max(next_count)
        };
        Ok(())
    }

    /// Ends the input. The last batch stays in memory, where another consumer can now force it to spill.
    pub async fn finish(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.record_inserts(task)?;
        if matches!(self.kind, SorterKind::Rows { .. }) {
            self.report_peak(task);
        }
        if let SorterKind::Unsorted { iterator_count, .. } = self.kind {
            self.spill_files.multiply_readers(iterator_count);
        } else {
            // A merge starts by reading the first record of every input.
            let retained_bytes = if self.has_spilled() { self.last_page_bytes } else { 0 };
            task.consumer_mut(self.consumer_id).spillable = SpillableMemory::SortedBatch { retained_bytes };
        }
        self.spill_files.open_readers(task).await?;
        task.advance_clock(CostKind::Sort, self.capacity.buffered_rows)
    }

    /// Writes the unread records if another consumer forced a spill since the last call.
    pub async fn apply_pending_spill(
        &mut self,
        task: &mut Task,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<()> {
        let state = task.consumer_mut(self.consumer_id);
        if let SpillableMemory::SortedBatch { retained_bytes } = &mut state.spillable {
            *retained_bytes = self.last_page_bytes;
        }
        let Some(pending_spill) = state.pending_spill.take() else { return Ok(()) };
        task.release_all(self.consumer_id).await;
        task.advance_clock(CostKind::SpillWrite, self.capacity.buffered_rows)?;
        let file_stats = write_spill(self.capacity.buffered_rows)?;
        if file_stats.record_count == 0 {
            return Ok(());
        }
        task.metrics.disk_bytes_spilled += file_stats.disk_bytes;
        self.spill_files.record_spill(
            task,
            file_stats,
            self.capacity.max_record_bytes,
            SpillCause::Evicted,
            pending_spill.clock_us,
            pending_spill.bytes,
        );
        self.spill_files.open_readers(task).await
    }

    /// Releases all memory. The sorter can then be reused.
    pub async fn close(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.clear_records();
        task.release_all(self.consumer_id).await;
        self.spill_files.close_readers(task).await
    }

    /// Ends a shuffle write. After a spill, the last batch is a spill file too, which Spark counts in
    /// `diskBytesSpilled` but not `memoryBytesSpilled`. Otherwise `write_spill` writes it as the output.
    pub async fn finish_shuffle(
        &mut self,
        task: &mut Task,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<()> {
        self.record_inserts(task)?;
        self.report_peak(task);
        if self.has_spilled() {
            self.spill_files.write_file(
                task,
                &self.capacity,
                SpillCause::Remainder,
                self.used_bytes(),
                write_spill,
            )?;
        } else {
            task.advance_clock(CostKind::ShuffleWrite, self.capacity.buffered_rows)?;
            write_spill(self.capacity.buffered_rows)?;
        }
        self.close(task).await
    }

    fn used_bytes(&self) -> u64 {
        self.pages_bytes + self.array_bytes
    }

    fn report_peak(&self, task: &mut Task) {
        task.metrics.peak_execution_memory += self.peak_bytes.max(self.used_bytes());
    }

    fn record_inserts(&mut self, task: &mut Task) -> ExecutionResult<()> {
        if self.config.consumer == Consumer::Sorter && self.spill_files.sort_index.is_none() {
            self.spill_files.sort_index = Some(task.sort_count);
            task.sort_count += 1;
        }
        let inserted_rows = self
            .capacity
            .buffered_rows
            .subtract(std::mem::replace(&mut self.timed_rows, self.capacity.buffered_rows));
        task.set_buffered_bytes(self.consumer_id, estimate_indexed_bytes(self.capacity.buffered_rows, 0));
        task.advance_clock(CostKind::Insert, inserted_rows)
    }

    async fn allocate_initial_array(&mut self, task: &mut Task) -> ExecutionResult<()> {
        if self.array_bytes == 0 {
            let bytes = self.config.initial_array_bytes();
            self.array_bytes =
                task.allocate_page(self.consumer_id, bytes, bytes, &mut spill_nothing).await??;
        }
        Ok(())
    }

    /// The old array is freed only after the new one is allocated, so this can spill with half the pool free.
    async fn grow_array(&mut self, task: &mut Task, write_spill: WriteSpill<'_>) -> ExecutionResult<()> {
        let new_array_bytes = 2 * self.array_bytes;
        let allocation = self
            .allocate(task, new_array_bytes, new_array_bytes, SpillCause::ArrayRefused, write_spill)
            .await?;
        let has_spilled = self.array_bytes == 0;
        match allocation {
            Ok(_) if !has_spilled => {
                task.release(self.consumer_id, std::mem::replace(&mut self.array_bytes, new_array_bytes))
                    .await
            }
            Ok(_) if self.config.spills_pointer_array => self.array_bytes = new_array_bytes,
            Ok(_) => task.release(self.consumer_id, new_array_bytes).await,
            Err(error) if !has_spilled => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    async fn allocate(
        &mut self,
        task: &mut Task,
        required_bytes: u64,
        requested_bytes: u64,
        cause: SpillCause,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<Result<u64, TaskError>> {
        task.allocate_page(self.consumer_id, required_bytes, requested_bytes, &mut |task| {
            self.spill(task, cause, write_spill)
        })
        .await
    }

    /// Writes the buffered records to a spill file, and returns the bytes to release.
    fn spill(
        &mut self,
        task: &mut Task,
        cause: SpillCause,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<u64> {
        if self.capacity.buffered_rows.count == 0 {
            return Ok(0);
        }
        let freed_bytes = self.used_bytes();
        self.spill_files.write_file(task, &self.capacity, cause, freed_bytes, write_spill)?;
        task.metrics.memory_bytes_spilled +=
            if self.config.spills_pointer_array { freed_bytes } else { self.pages_bytes };
        self.clear_records();
        Ok(freed_bytes)
    }

    fn clear_records(&mut self) {
        self.peak_bytes = self.peak_bytes.max(self.used_bytes());
        (self.pages_bytes, self.last_page_bytes, self.array_bytes) = (0, 0, 0);
        self.timed_rows = RowStats::default();
        self.capacity.reset();
    }
}
