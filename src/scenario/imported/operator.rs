//! The operators of an imported stage, and their parameters.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CacheRead, CacheWrite, ImportedCollection, UntrackedBuffer};

/// A logged operator. `rows` is its output row count per task, and `row_bytes` its mean buffered row size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum ImportedOperator {
    /// A source that uses no managed memory.
    Scan {
        /// The estimated mean size of an output row.
        row_bytes: f64,
        /// The input files, if the log records them. Used to split the scan under other settings.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        files: Option<ScannedFiles>,
        /// The output row count of each task.
        rows: Vec<u64>,
    },
    /// A source that fetches the output of another stage.
    ShuffleRead(ShuffleRead),
    /// Stores its input in a cache.
    CacheWrite(CacheWrite),
    /// Reads the cached blocks that an earlier stage stored.
    CacheRead(CacheRead),
    /// Changes the row count, and buffers no rows.
    Filter {
        /// The output row count of each task.
        rows: Vec<u64>,
    },
    /// A union of which each task reads both inputs in turn, as when it preserves their partitioning.
    Union {
        /// The output row count of each task.
        rows: Vec<u64>,
    },
    /// Spark's `SortExec`, which buffers its input and can spill.
    Sort {
        /// The mean size of a buffered row.
        row_bytes: f64,
        /// Whether the key is a single column that fits in the 8-byte sort prefix, as radix sort requires.
        radix_key: bool,
    },
    /// Spark's `HashAggregateExec`, which spills its hash map if it cannot acquire memory.
    HashAggregate {
        /// The combined size of a key row and its aggregation buffer.
        record_bytes: f64,
        /// The key width of the first-level hash map. Absent if the aggregate has no such map.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        fast_map: Option<KeyWidth>,
        /// The logged time per input row as a multiple of that per output row, if it is above 1. It determines
        /// how long concurrent tasks hold their maps.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        input_cost: Option<f64>,
        /// The aggregate mode and the group counts.
        groups: Grouping,
    },
    /// Spark's `ObjectHashAggregateExec` or `SortAggregateExec`.
    ObjectAggregate(ImportedObjectAggregate),
    /// Spark's `WindowExec`, which buffers one window partition at a time.
    Window {
        /// The mean size of a buffered row.
        row_bytes: f64,
        /// Whether the window has no partition keys, and therefore buffers all its rows.
        one_group: bool,
        /// The row count of a task's largest group apart from a hot key, if it used execution memory.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        group_rows: Option<u64>,
    },
    /// Spark's `SortMergeJoinExec`, which buffers the matches of one key at a time.
    SortMergeJoin {
        /// The row size of the buffered side. 0 if the join needs only the first match.
        row_bytes: f64,
        /// The output row count of each task.
        rows: Vec<u64>,
    },
    /// Spark's `ShuffledHashJoinExec`, whose build side cannot spill.
    ShuffledHashJoin {
        /// The row and key sizes of the relation that each task builds.
        build: BuildRelation,
        /// The output row count of each task.
        rows: Vec<u64>,
    },
    /// A join whose build side the driver collects and sends to every executor.
    BroadcastJoin {
        /// The broadcast id. Joins with the same id share one broadcast.
        broadcast: u32,
        /// The total row count of the broadcast side. 0 if the log does not record it.
        build_rows: u64,
        /// The row and key sizes of the broadcast relation.
        build: BuildRelation,
        /// The output row count of each task.
        rows: Vec<u64>,
    },
    /// Memory that an operator holds outside the pool.
    Buffer(UntrackedBuffer),
    /// The broadcast side of a nested-loop join: an array of rows on the driver and on every executor.
    NestedLoopBroadcast {
        /// The broadcast id. Joins with the same id share one broadcast.
        broadcast: u32,
        /// The total row count of the broadcast side.
        build_rows: u64,
        /// The mean size of a broadcast row as an `UnsafeRow`.
        row_bytes: f64,
    },
    /// The objects that an RDD combines, groups or sorts, which can spill.
    Collection(ImportedCollection),
    /// The map side of Spark's `ShuffleExchangeExec`.
    ShuffleWrite {
        /// How rows are assigned to the output partitions.
        partitioning: ShufflePartitioning,
        /// An explicit partition count. By default from the settings, and subject to adaptive coalescing.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        partitions: Option<u32>,
        /// The mean size of a written row before compression.
        row_bytes: f64,
        /// The number of rows that each task wrote.
        rows: Vec<u64>,
    },
}

/// The number and total size of a scan's input files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScannedFiles {
    /// The scan's "number of files read" metric.
    pub count: u64,
    /// The scan's "size of files read" metric.
    pub bytes: u64,
}

/// One shuffle input of a stage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShuffleRead {
    /// The id of the stage that wrote the shuffle, if it is in the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<u32>,
    /// The mean size of a row after decompression.
    pub row_bytes: f64,
    /// Whether the rows contain lists, so that a task's size scales with its bytes instead of its row count.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_lists: bool,
    /// The number of rows that each task read.
    pub rows: Vec<u64>,
    /// The compressed bytes that each task fetched.
    pub bytes: Vec<u64>,
    /// The fraction of each task's input that is attributed to one hot key, which repartitioning cannot split.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hot_share: Vec<f64>,
}

/// Whether the keys of an aggregate's fast hash map have a fixed or a variable length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum KeyWidth {
    Fixed,
    Variable,
}

/// The grouping of an aggregate. `rows` is its output row count per task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grouping {
    /// Whether the aggregate runs before a shuffle, after one, or in a single phase.
    pub mode: GroupingMode,
    /// Whether the rows of a group are contiguous, as after a sort-merge join on one of its keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_key_order: bool,
    /// For a partial aggregate, the distinct key count across all tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub distinct: Option<u64>,
    /// The number of groups that each task output.
    pub rows: Vec<u64>,
}

/// Spark's `AggregateMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum GroupingMode {
    Partial,
    Final,
    Complete,
}

/// An `ObjectHashAggregate` or a `SortAggregate`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportedObjectAggregate {
    /// The mean size of an input row, excluding the key that the sort fallback stores with it.
    pub row_bytes: f64,
    /// The size of a key as an `UnsafeRow`.
    pub key_bytes: f64,
    /// Whether the key is a single column that fits in the 8-byte sort prefix, as radix sort requires.
    pub radix_key: bool,
    /// Whether it is a `SortAggregate`, which buffers one group at a time and has no map or sorter.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub streaming: bool,
    /// The buffer of `collect_list` or `collect_set`. Absent if the aggregate has neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub list: Option<CollectedList>,
    /// The aggregate mode and the group counts.
    pub groups: Grouping,
}

/// The aggregation buffer of `collect_list` or `collect_set`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CollectedList {
    /// True for `collect_set`, false for `collect_list`.
    pub is_set: bool,
    /// The variable-length bytes of an item. 0 for a number.
    pub item_bytes: f64,
    /// The mean number of items that one input row adds to its group.
    pub items_per_row: f64,
}

/// The row and key sizes of a hash join's `HashedRelation`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildRelation {
    /// The mean size of a build-side row as an `UnsafeRow`.
    pub row_bytes: f64,
    /// The size of a key as an `UnsafeRow`. 0 if the keys fit in one long.
    pub key_bytes: f64,
}

/// How a shuffle write assigns rows to partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum ShufflePartitioning {
    Hash,
    Range,
    RoundRobin,
}

impl ImportedOperator {
    /// The number of preceding results that the operator consumes. A broadcast side is not one of them.
    pub fn input_count(&self) -> usize {
        match self {
            Self::Scan { .. } | Self::ShuffleRead(_) => 0,
            Self::SortMergeJoin { .. } | Self::ShuffledHashJoin { .. } | Self::Union { .. } => 2,
            _ => 1,
        }
    }

    /// The output row count of each task. `None` if it equals the input row count.
    pub fn output_rows(&self) -> Option<&[u64]> {
        match self {
            Self::CacheWrite(_) | Self::CacheRead(_) => None,
            Self::Sort { .. } | Self::Window { .. } => None,
            Self::Buffer(_) | Self::NestedLoopBroadcast { .. } => None,
            Self::HashAggregate { groups, .. }
            | Self::Collection(ImportedCollection { groups, .. })
            | Self::ObjectAggregate(ImportedObjectAggregate { groups, .. }) => Some(&groups.rows),
            Self::Scan { rows, .. }
            | Self::ShuffleRead(ShuffleRead { rows, .. })
            | Self::Filter { rows }
            | Self::Union { rows }
            | Self::SortMergeJoin { rows, .. }
            | Self::ShuffledHashJoin { rows, .. }
            | Self::BroadcastJoin { rows, .. }
            | Self::ShuffleWrite { rows, .. } => Some(rows),
        }
    }
}
