//! The memory and time of a step's operators, and the caches of an application.

use serde::{Deserialize, Serialize};

use super::RunResult;
use crate::conf::StorageLevel;
use crate::metrics::{OperatorKind, is_default};

/// The metrics of one operator, summed over its tasks except where a field is a maximum.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OperatorResult {
    /// The node name in Spark's plan, such as `HashAggregate`, or the memory consumer of an RDD.
    pub name: String,
    /// The class of the node. `Unknown` for a vendor's operator, and for an RDD.
    pub kind: OperatorKind,
    /// For an event log: the number of its ancestors in the plan.
    pub depth: u32,
    /// The ids of the stages that ran it. An exchange has only the stage that wrote it.
    pub stages: Vec<u32>,
    /// For a sort: why the plan has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purpose: Option<SortPurpose>,
    /// With `--show-names`: its key columns, or the table that it scans.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// Whether Spark ran it inside its parent, without a node in the plan.
    #[serde(skip_serializing_if = "is_default")]
    pub is_implicit: bool,
    /// Its output row count, if it reports one.
    pub rows: Option<u64>,
    /// Its part of its stages' "Spill (Memory)". If Spark counts none of a stage's spills: the memory that they released.
    pub memory_bytes_spilled: u64,
    /// The maximum memory that it held in one task, or the size of a broadcast relation, if known.
    pub peak_bytes: Option<u64>,
    /// The task time of its own timing metric, such as "sort time", if it has one.
    pub time_ms: Option<u64>,
}

/// Why a plan sorts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SortPurpose {
    /// A window needs its rows by partition and order.
    Window,
    /// It is an input of a sort-merge join.
    Join,
    /// An aggregate or a grouped function needs its rows by key.
    Aggregate,
    /// A writer needs its rows by partition directory or bucket.
    PartitionedWrite,
    /// The query orders all its rows.
    OrderBy,
    /// The query orders each partition, as `sortWithinPartitions` does.
    PartitionOrder,
    /// The sort that makes a round-robin shuffle deterministic.
    Repartition,
}

impl SortPurpose {
    /// The purpose of a sort whose rows `consumer` reads. `None` if that operator requires no order.
    pub(crate) fn from_consumer(consumer: OperatorKind) -> Option<Self> {
        use OperatorKind::*;
        match consumer {
            Window | WindowGroupLimit | WindowInPandas | ArrowWindowPython => Some(Self::Window),
            SortMergeJoin | SortMergeAsOfJoin => Some(Self::Join),
            SortAggregate
            | AggregateInPandas
            | ArrowAggregatePython
            | CoGroup
            | MapGroups
            | FlatMapCoGroupsInArrow
            | FlatMapCoGroupsInPandas
            | FlatMapGroupsInArrow
            | FlatMapGroupsInPandas => Some(Self::Aggregate),
            WriteFiles => Some(Self::PartitionedWrite),
            _ => None,
        }
    }
}

/// A cached DataFrame or RDD.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CacheResult {
    /// For an event log: the id of the RDD, as in Spark's Storage tab.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdd: Option<u32>,
    /// The cached table. An event log gives it only with `--show-names`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The storage level.
    pub level: StorageLevel,
    /// The size of its blocks on all executors, in memory or on disk. `None` if the log does not show it.
    pub bytes: Option<u64>,
    /// The id of the stage that computed it.
    pub first_stage: u32,
    /// The id of the last stage before it was unpersisted, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_stage: Option<u32>,
}

impl RunResult {
    /// The caches that can hold memory during the stage `stage_id`, largest first.
    pub(crate) fn list_live_caches(&self, stage_id: u32) -> Vec<&CacheResult> {
        let mut caches = Vec::from_iter(self.caches.iter().filter(|cache| {
            cache.level.uses_memory()
                && (cache.first_stage..=cache.last_stage.unwrap_or(u32::MAX)).contains(&stage_id)
        }));
        caches.sort_by_key(|cache| std::cmp::Reverse(cache.bytes));
        caches
    }

    /// The index of the step that ran the stage `stage_id`.
    pub(crate) fn find_step_index(&self, stage_id: u32) -> Option<usize> {
        self.steps.iter().position(|step| step.stages.iter().any(|stage| stage.id == stage_id))
    }
}
