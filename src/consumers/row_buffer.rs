//! The rows of one key in a sort-merge join or a window, or of a Cartesian product's right side: heap objects up
//! to a row count threshold, and above it records in an `UnsafeExternalSorter` that keeps insertion order.

use super::object_size::ShallowSizes;
use super::{
    ExecutionResult, HeapBuffer, RowStats, SorterKind, Task, UnsafeExternalSorter, UntrackedHeapReservation,
};
use crate::conf::Settings;
use crate::metrics::HeapConsumer;

/// The operator whose `buffer.in.memory.threshold` and `buffer.spill.threshold` settings apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferOwner {
    Join,
    /// It has no thresholds: each side's rows are in a plain list.
    FullOuterJoin,
    CartesianProduct,
    Window {
        /// The iterators that are open at once over the rows.
        iterator_count: u64,
    },
}

impl BufferOwner {
    fn heap_consumer(self) -> HeapConsumer {
        match self {
            Self::Join | Self::Window { .. } => HeapConsumer::RowBuffer,
            Self::FullOuterJoin => HeapConsumer::FullJoinRows,
            Self::CartesianProduct => HeapConsumer::BufferedRows,
        }
    }
}

/// Buffers the rows of one key at a time, like Spark's class of this name.
#[derive(Debug)]
pub struct ExternalAppendOnlyUnsafeRowArray {
    max_heap_row_count: u64,
    sorter_kind: SorterKind,
    sizes: ShallowSizes,
    reservation: UntrackedHeapReservation,
    /// Created when a key first exceeds `max_heap_row_count`, and reused for later keys.
    sorter: Option<UnsafeExternalSorter>,
}

impl ExternalAppendOnlyUnsafeRowArray {
    /// Creates an empty buffer with the thresholds of `owner`.
    pub fn new(task: &mut Task, owner: BufferOwner) -> Self {
        let settings = task.settings();
        let (max_heap_rows, spill_threshold_records) = match owner {
            BufferOwner::Join => (settings.join_buffer_heap_rows, settings.join_buffer_spill_rows),
            BufferOwner::FullOuterJoin => (u64::MAX, u64::MAX),
            BufferOwner::CartesianProduct => {
                (settings.cartesian_buffer_heap_rows, settings.cartesian_buffer_spill_rows)
            }
            BufferOwner::Window { .. } => {
                (settings.window_buffer_heap_rows, settings.window_buffer_spill_rows)
            }
        };
        let iterator_count =
            if let BufferOwner::Window { iterator_count } = owner { iterator_count } else { 1 };
        Self {
            max_heap_row_count: max_heap_rows,
            sorter_kind: SorterKind::Unsorted { spill_threshold_records, iterator_count },
            sizes: ShallowSizes::for_executor(settings),
            reservation: UntrackedHeapReservation::new(task, owner.heap_consumer()),
            sorter: None,
        }
    }

    /// Whether a key with `row_count` rows moves to the sorter.
    #[inline]
    pub fn exceeds_heap_threshold(&self, row_count: u64) -> bool {
        row_count > self.max_heap_row_count
    }

    /// Whether [`Self::reserve_heap`] for `rows` would change the reservation.
    #[inline]
    pub fn needs_update(&self, rows: RowStats) -> bool {
        self.reservation.needs_update(Self::estimate_heap_bytes(self.sizes, rows))
    }

    /// Reserves heap for the current key's `rows`. Pass zero rows once they have moved to the sorter.
    pub async fn reserve_heap(
        &mut self,
        task: &mut Task,
        rows: RowStats,
        key: Option<String>,
    ) -> ExecutionResult<()> {
        self.reservation.resize(task, Self::estimate_heap_bytes(self.sizes, rows), key).await
    }

    /// The heap of `rows` that a buffer of `owner` has not moved to its sorter.
    pub fn estimate_heap(owner: BufferOwner, rows: RowStats, settings: &Settings) -> HeapBuffer {
        let bytes = Self::estimate_heap_bytes(ShallowSizes::for_executor(settings), rows);
        HeapBuffer { consumer: owner.heap_consumer(), size: bytes.into() }
    }

    /// Inserts a record of `bytes` into the open sorter, unless that needs more memory.
    #[inline]
    pub fn try_insert_into_sorter(&mut self, bytes: u64) -> bool {
        self.sorter.as_mut().is_some_and(|sorter| sorter.capacity.try_insert(bytes))
    }

    /// The sorter for the rows of a key above the threshold. The caller closes it when the key ends.
    pub async fn get_or_open_sorter(
        &mut self,
        task: &mut Task,
    ) -> ExecutionResult<&mut UnsafeExternalSorter> {
        let sorter = match self.sorter.take() {
            Some(sorter) => sorter,
            None => UnsafeExternalSorter::open(task, self.sorter_kind).await?,
        };
        Ok(self.sorter.insert(sorter))
    }

    fn estimate_heap_bytes(sizes: ShallowSizes, rows: RowStats) -> u64 {
        rows.bytes + rows.count * sizes.get_row_overhead_bytes()
    }
}

/// The rows of a top-N operator, which are heap objects until the task ends.
#[derive(Debug)]
pub struct TopNBuffer(UntrackedHeapReservation);

impl TopNBuffer {
    /// Registers an empty heap reservation with `task`.
    pub fn new(task: &mut Task) -> Self {
        Self(UntrackedHeapReservation::new(task, HeapConsumer::TopNRows))
    }

    /// Resizes the reservation to hold `rows`.
    pub async fn reserve_heap(&mut self, task: &mut Task, rows: RowStats) -> ExecutionResult<()> {
        let bytes = ExternalAppendOnlyUnsafeRowArray::estimate_heap_bytes(
            ShallowSizes::for_executor(task.settings()),
            rows,
        );
        self.0.resize(task, bytes, None).await
    }
}
