//! The memory of a join other than its hashed relation and its buffered rows.

use std::ops::Range;

use super::{ExecutionResult, HeapBuffer, RowStats, ShallowSizes, Task, UntrackedHeapReservation};
use crate::conf::Settings;
use crate::memory::Footprint;
use crate::metrics::HeapConsumer;
use crate::plan::stage::{JoinAlgorithm, JoinKind, QueuedOutput};

/// The initial capacity of Spark's `OpenHashSet`, and the load above which it doubles.
const INITIAL_SET_CAPACITY: u64 = 64;
const SET_LOAD_FACTOR: f64 = 0.7;

/// The linked list in which generated code queues copies of a join's output rows: all matches of one streamed
/// row, or in a full outer sort-merge join all pairs of one key.
#[derive(Debug)]
pub struct JoinOutputQueue {
    consumer: HeapConsumer,
    queued_output: QueuedOutput,
    reservation: UntrackedHeapReservation,
    rows: RowStats,
    /// The rows before the queue was last drained. They stay reserved, since the next row may have the same key.
    previous_rows: RowStats,
}

impl JoinOutputQueue {
    /// Creates an empty queue whose heap is attributed to `consumer`.
    pub fn new(task: &mut Task, consumer: HeapConsumer, queued_output: QueuedOutput) -> Self {
        let reservation = UntrackedHeapReservation::new(task, consumer);
        let rows = RowStats::default();
        Self { consumer, queued_output, reservation, rows, previous_rows: rows }
    }

    /// The consumer to which a join's queue is attributed: that of the buffer, if the queue mirrors a buffer's rows.
    pub fn select_consumer(join_type: JoinKind, algorithm: JoinAlgorithm) -> HeapConsumer {
        if algorithm == JoinAlgorithm::SortMerge && join_type != JoinKind::FullOuter {
            HeapConsumer::RowBuffer
        } else {
            HeapConsumer::JoinOutput
        }
    }

    /// The heap of the queue after the join has emitted `rows`.
    pub fn estimate_heap(
        consumer: HeapConsumer,
        queued_output: QueuedOutput,
        rows: RowStats,
        settings: &Settings,
    ) -> HeapBuffer {
        let sizes = ShallowSizes::for_executor(settings);
        // A list node has a header and three references, in addition to the one of any collection.
        let row_overhead_bytes = sizes.get_row_overhead_bytes() + 8 + 3 * sizes.reference;
        let bytes = rows.bytes as f64 + rows.count as f64 * row_overhead_bytes as f64;
        let size = match queued_output {
            QueuedOutput::All => Footprint::from_range(bytes, bytes),
            QueuedOutput::Filtered => Footprint::from_range(0.0, bytes),
            QueuedOutput::None => Footprint::default(),
        };
        HeapBuffer { consumer, size }
    }

    /// Adds an output batch of `rows`, or empties the queue if it `was_drained` during that batch.
    pub async fn add_batch(
        &mut self,
        task: &mut Task,
        rows: RowStats,
        was_drained: bool,
        format_key: impl FnOnce() -> Option<String>,
    ) -> ExecutionResult<()> {
        if was_drained {
            self.previous_rows = std::mem::take(&mut self.rows);
        } else {
            self.rows += rows;
        }
        let max_rows = std::cmp::max_by_key(self.rows, self.previous_rows, |rows| rows.count);
        let size = Self::estimate_heap(self.consumer, self.queued_output, max_rows, task.settings()).size;
        if self.reservation.needs_update(size.bytes + size.uncertain_bytes) {
            self.reservation.resize(task, size, format_key()).await?;
        }
        Ok(())
    }

    /// Releases the queue after the join's last row.
    pub async fn close(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.reservation.resize(task, 0, None).await
    }
}

/// The `OpenHashSet` in which a shuffled hash join marks the matched rows of an outer build side that has
/// duplicate keys. With unique keys it uses a bit set, whose size is negligible.
#[derive(Debug)]
pub struct MatchedRowSet {
    reservation: UntrackedHeapReservation,
    peak_bytes: u64,
}

impl MatchedRowSet {
    /// Creates an empty set.
    pub fn new(task: &mut Task) -> Self {
        Self { reservation: UntrackedHeapReservation::new(task, HeapConsumer::MatchedRowSet), peak_bytes: 0 }
    }

    /// The heap of a set of `row_count` rows while it last doubled, when both of its tables were live.
    pub fn estimate_heap(row_count: u64) -> HeapBuffer {
        let capacity =
            ((row_count as f64 / SET_LOAD_FACTOR) as u64).next_power_of_two().max(INITIAL_SET_CAPACITY);
        let table_bytes = 8 * capacity + capacity / 8;
        HeapBuffer { consumer: HeapConsumer::MatchedRowSet, size: (table_bytes + table_bytes / 2).into() }
    }

    /// Grows the set to `row_count` rows.
    pub async fn grow_to(&mut self, task: &mut Task, row_count: u64) -> ExecutionResult<()> {
        let peak_bytes = Self::estimate_heap(row_count).size.bytes;
        if peak_bytes > self.peak_bytes {
            self.peak_bytes = peak_bytes;
            self.reservation.resize(task, peak_bytes, None).await?;
            self.reservation.resize(task, peak_bytes / 3 * 2, None).await?;
        }
        Ok(())
    }
}

/// The `SortExec` sorters under one input of a sort-merge join, which frees them when it ends, read or not.
#[derive(Clone, Debug)]
pub struct InputSorters(Range<usize>);

impl InputSorters {
    /// Starts an empty range. Call it before the input is opened.
    pub fn begin(task: &Task) -> Self {
        Self(task.sort_consumer_ids.len()..task.sort_consumer_ids.len())
    }

    /// Adds the sorters that were opened since [`Self::begin`].
    pub fn end(self, task: &Task) -> Self {
        Self(self.0.start..task.sort_consumer_ids.len())
    }

    /// Whether a sorter was forced to spill, and has not been polled since to write its records.
    pub fn has_pending_spill(&self, task: &mut Task) -> bool {
        self.0.clone().any(|index| task.consumer_mut(task.sort_consumer_ids[index]).pending_spill.is_some())
    }

    /// Releases the sorters' execution memory, as `cleanupResources` does. They must not be read again.
    pub async fn close(&self, task: &mut Task) {
        for index in self.0.clone() {
            task.release_all(task.sort_consumer_ids[index]).await;
        }
    }
}
