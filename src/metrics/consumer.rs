//! Users of memory, inside and outside the unified pool.
//!
//! The `strum` names are the values of `heap.consumer` and `failure.consumer` in stored results.
//! They are part of that format, so they must not be reworded.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

/// A data structure of a task that holds execution memory: a `MemoryConsumer` in Spark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
pub enum Consumer {
    /// `ShuffleExternalSorter`.
    #[strum(to_string = "shuffle writer")]
    ShuffleSorter,
    /// `UnsafeExternalSorter`.
    #[strum(to_string = "sorter")]
    Sorter,
    /// The `BytesToBytesMap` of a hash aggregate.
    #[strum(to_string = "aggregation map")]
    AggregateMap,
    /// The first-level map of a hash aggregate.
    #[strum(to_string = "fast aggregation map")]
    FastMap,
    /// The sorters to which `collect_list` and `collect_set` fall back.
    #[strum(to_string = "list fallback sorter")]
    ListSorter,
    /// The rows of one key in a sort-merge join or a window.
    #[strum(to_string = "buffer of one key's rows")]
    RowBuffer,
    /// The build side of a shuffled hash join.
    #[strum(to_string = "hash join build side")]
    HashedRelation,
    /// The map in which an RDD's reducer combines or groups values.
    #[strum(to_string = "RDD's map of keys")]
    ObjectMap,
    /// The shuffle writer that holds an RDD's records as objects.
    #[strum(to_string = "RDD's shuffle sorter")]
    ObjectSorter,
}

/// Objects on the JVM heap that Spark's memory manager does not track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, IntoStaticStr)]
pub enum HeapConsumer {
    /// The aggregation buffers of `collect_list`.
    #[strum(to_string = "collect_list group")]
    CollectList,
    /// The aggregation buffers of `collect_set`.
    #[strum(to_string = "collect_set group")]
    CollectSet,
    /// The in-memory rows of an `ExternalAppendOnlyUnsafeRowArray`, in a sort-merge join or a window.
    #[strum(to_string = "buffer of one key's rows")]
    RowBuffer,
    /// Both sides' rows of one key in a full outer sort-merge join, which cannot spill them.
    #[strum(to_string = "full outer join's rows of one key")]
    FullJoinRows,
    /// The rows that a hash, nested-loop or full outer join has emitted, and its generated code not yet returned.
    #[strum(to_string = "join's queued output")]
    JoinOutput,
    /// The ids of the matched rows of a shuffled hash join's outer build side.
    #[strum(to_string = "outer hash join's matched rows")]
    MatchedRowSet,
    /// The priority queue of `TakeOrderedAndProject`.
    #[strum(to_string = "top-N rows")]
    TopNRows,
    /// The bucket array of a hash aggregate's first-level map.
    #[strum(to_string = "fast aggregation map")]
    FastMap,
    /// The read buffers of the spill files in a merge.
    #[strum(to_string = "spill file readers")]
    SpillReaders,
    /// The per-partition output streams of the bypass shuffle writer.
    #[strum(to_string = "open shuffle streams")]
    ShuffleStreams,
    /// The part of an RDD's map that `SizeEstimator`'s sample misses.
    #[strum(to_string = "grouped RDD values")]
    RddGroups,
    /// A cache block during serialization.
    #[strum(to_string = "block being serialized")]
    SerializingBlock,
    /// The task results from which the driver builds a broadcast join's relation.
    #[strum(to_string = "rows collected for a broadcast")]
    BroadcastRows,
    /// The `HashedRelation` of a broadcast join.
    #[strum(to_string = "broadcast table")]
    BroadcastRelation,
    /// The rows that `collect()` returns to the driver.
    #[strum(to_string = "result on the driver")]
    CollectResult,
    /// A user's lookup table: the driver's original, or a broadcast variable.
    #[strum(to_string = "lookup table")]
    LookupTable,
    /// The driver's buffer while it serializes a closure.
    #[strum(to_string = "closure being serialized")]
    SerializingClosure,
    /// A task binary that contains a closure.
    #[strum(to_string = "serialized closure")]
    SerializedClosure,
    /// One task's deserialized closure.
    #[strum(to_string = "task's copy of its closure")]
    DeserializedClosure,
    /// The column chunks of the row group that a Parquet or ORC reader has loaded.
    #[strum(to_string = "file reader's row group")]
    ReaderRowGroup,
    /// The column vectors of a vectorized reader.
    #[strum(to_string = "file reader's batch")]
    ReaderBatch,
    /// The row group, pages and dictionaries of a file writer.
    #[strum(to_string = "file writer's row group")]
    FileWriter,
    /// The rows that a source, a sliding window frame or a Cartesian product retains.
    #[strum(to_string = "buffered rows")]
    BufferedRows,
    /// The buffers of aggregate functions such as `percentile`.
    #[strum(to_string = "aggregation buffers")]
    AggregationBuffers,
    /// A task's result while it is serialized.
    #[strum(to_string = "task's result")]
    TaskResult,
    /// The rows that the JVM is sending to a Python worker.
    #[strum(to_string = "batch for a Python worker")]
    ArrowBatch,
}

impl HeapConsumer {
    /// Whether the objects are a task's input rows or their values.
    pub fn holds_rows(self) -> bool {
        matches!(
            self,
            Self::CollectList
                | Self::CollectSet
                | Self::RowBuffer
                | Self::FullJoinRows
                | Self::TopNRows
                | Self::RddGroups
        )
    }
}
