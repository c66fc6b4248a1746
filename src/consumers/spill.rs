//! An operator's spill files, and the heap usage of their readers.

use super::{CostKind, ExecutionResult, RemainingCapacity, RowStats, Task, UntrackedHeapReservation};
use crate::Result;
use crate::metrics::{Consumer, HeapConsumer, Spill, SpillCause};
use crate::units::MIB;

/// The engine's callback that writes all of an operator's buffered records to a spill file.
/// During iteration it writes only the unread records.
pub type WriteSpill<'a> = &'a mut (dyn FnMut(RowStats) -> Result<SpillFileStats> + Send);

/// The record count and size of a written spill file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpillFileStats {
    /// The number of records in the file.
    pub record_count: u64,
    /// The file size after compression, which adds to Spark's `diskBytesSpilled`.
    pub disk_bytes: u64,
}

/// Each reader has a record buffer of at least this size, in addition to its read-ahead buffers.
const MIN_RECORD_BUFFER_BYTES: u64 = MIB;

#[derive(Debug)]
pub(super) struct SpillFiles {
    consumer: Consumer,
    /// See [`Spill::sort_index`]. Set when a sort receives its first row, or ends without one.
    pub sort_index: Option<u32>,
    file_count: u64,
    reader_bytes: u64,
    reader_heap: UntrackedHeapReservation,
}

impl SpillFiles {
    /// Creates an empty list whose spills are attributed to `consumer`.
    pub fn new(task: &mut Task, consumer: Consumer) -> Self {
        Self {
            consumer,
            sort_index: None,
            file_count: 0,
            reader_bytes: 0,
            reader_heap: UntrackedHeapReservation::new(task, HeapConsumer::SpillReaders),
        }
    }

    /// Whether no file was spilled since the readers were last closed.
    pub fn is_empty(&self) -> bool {
        self.file_count == 0
    }

    /// Sorts and writes the rows buffered in `capacity`, which frees `memory_bytes`. The caller updates
    /// `memory_bytes_spilled`, since each Spark operator counts it differently.
    pub fn write_file(
        &mut self,
        task: &mut Task,
        capacity: &RemainingCapacity,
        cause: SpillCause,
        memory_bytes: u64,
        write_spill: WriteSpill<'_>,
    ) -> ExecutionResult<()> {
        let clock_us = task.clock_us();
        task.advance_clock(CostKind::Sort, capacity.buffered_rows)?;
        task.advance_clock(CostKind::SpillWrite, capacity.buffered_rows)?;
        let file_stats = write_spill(capacity.buffered_rows)?;
        task.metrics.disk_bytes_spilled += file_stats.disk_bytes;
        self.record_spill(task, file_stats, capacity.max_record_bytes, cause, clock_us, memory_bytes);
        Ok(())
    }

    /// Adds a written file to the task's spill metrics and to the readers' heap size.
    pub fn record_spill(
        &mut self,
        task: &mut Task,
        file_stats: SpillFileStats,
        max_record_bytes: u64,
        cause: SpillCause,
        clock_us: u64,
        memory_bytes: u64,
    ) {
        let settings = task.settings();
        let regions = task.context.layout.g1_regions;
        let buffer_count = if settings.spill_read_ahead { 2 } else { 0 };
        let read_ahead_bytes = buffer_count * regions.get_array_bytes(settings.spill_reader_buffer_size);
        self.file_count += 1;
        self.reader_bytes +=
            read_ahead_bytes + regions.get_array_bytes(max_record_bytes.max(MIN_RECORD_BUFFER_BYTES));
        let SpillFileStats { record_count, disk_bytes } = file_stats;
        task.metrics.spill_count += 1;
        task.metrics.spills.push(Spill {
            clock_us,
            consumer: self.consumer,
            sort_index: self.sort_index.unwrap_or(0),
            cause,
            records: record_count,
            memory_bytes,
            disk_bytes,
        });
    }

    /// Gives each file that has been written `reader_count` readers instead of one.
    pub fn multiply_readers(&mut self, reader_count: u64) {
        self.reader_bytes *= reader_count;
    }

    /// Reserves heap for a reader per file, since a merge opens all files at once.
    pub async fn open_readers(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.reader_heap.resize(task, self.reader_bytes, None).await
    }

    /// Releases the readers' heap and clears the list.
    pub async fn close_readers(&mut self, task: &mut Task) -> ExecutionResult<()> {
        (self.file_count, self.reader_bytes) = (0, 0);
        self.reader_heap.resize(task, 0, None).await
    }
}
