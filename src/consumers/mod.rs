//! Memory consumers: the pool and heap usage of each Spark operator, and its spill conditions.
//!
//! A consumer tracks only counts and sizes. An engine inserts records into its [`RemainingCapacity`] and calls the
//! consumer again when that is full, so the cost is per page and not per row. The native engine inserts
//! real rows and the model engine statistics, so each Spark rule is implemented once.

mod aggregate_map;
mod broadcast;
mod buffer_usage;
mod cache;
mod capacity;
mod driver;
mod heap_buffer;
mod heap_reservation;
mod join;
mod lookup_table;
mod object_buffer;
mod object_size;
mod overhead;
mod relation;
mod row_buffer;
mod shuffle;
mod size_tracker;
mod sorter;
mod spill;
mod spillable;
mod stale_storage;
mod task;
mod task_error;
mod task_timer;
#[cfg(test)]
mod tests;
mod window;

pub use aggregate_map::{BytesToBytesMap, FastHashMap};
pub use broadcast::Broadcast;
pub use buffer_usage::{BufferSizes, BufferUsage};
pub use cache::{BlockWriter, CachedBlockReader};
pub use capacity::{RemainingCapacity, RowStats};
pub use driver::{collect_to_driver, hold_results};
pub use heap_buffer::{HeapBuffer, ROW_GROUP_BYTES, ReaderReservations, VECTOR_GROWTH_FACTORS};
pub use heap_reservation::UntrackedHeapReservation;
pub use join::{InputSorters, JoinOutputQueue, MatchedRowSet};
pub use lookup_table::LookupTable;
pub use object_buffer::{ObjectBufferHeap, ObjectFunction};
pub use object_size::{ARRAY_SAMPLE_SIZE, ObjectSizes, ShallowSizes, SizeEstimator};
pub use overhead::{MemoryOverhead, WorkerSize};
pub use relation::{RelationSpec, RelationStats, ShuffledRelation};
pub use row_buffer::{BufferOwner, ExternalAppendOnlyUnsafeRowArray, TopNBuffer};
pub use shuffle::{BypassMergeSortShuffleWriter, OPEN_STREAM_BYTES, ShuffleWriterKind};
pub use size_tracker::{CollectionKind, SizeTracker};
pub use sorter::{SorterKind, UnsafeExternalSorter};
pub use spill::{SpillFileStats, WriteSpill};
pub use spillable::{InsertStride, RddShuffleWriterKind, Spillable, SpillableCollection};
pub use stale_storage::StaleStorage;
pub use task::{RunContext, Task};
pub use task_error::{ExecutionResult, TaskError};
pub use window::{WindowFrames, WindowObjectHeap};

pub use crate::conf::CostKind;
