//! The part of a stage's physical plan on which findings depend.

use serde::{Deserialize, Serialize};

use crate::metrics::OperatorKind;
use crate::metrics::is_default;

/// What a stage runs, and what determines its tasks. Empty in results stored by 0.2.0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StagePlan {
    /// Children before parents. An `Exchange` is a shuffle read or write. Empty for the RDD API.
    pub operators: Vec<OperatorKind>,
    /// The source of `task_count`, if known.
    pub partitioning: Option<StagePartitioning>,
    /// The number of tasks that were planned, including those that never ran.
    pub task_count: u32,
    /// The partitions of the shuffle that the stage reads, before AQE coalesces them. 0 if unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub read_partition_count: u32,
    /// The partitions of the shuffle that the stage writes. 0 if unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub write_partition_count: u32,
    /// Whether the stage aggregates before its shuffle write.
    #[serde(skip_serializing_if = "is_default")]
    pub has_partial_aggregate: bool,
    /// An aggregate such as `collect_list` or `groupByKey` keeps every value of a group on the heap.
    #[serde(skip_serializing_if = "is_default")]
    pub collects_groups: bool,
    /// Whether the stage has a full outer join, whose skewed partitions AQE does not split.
    #[serde(skip_serializing_if = "is_default")]
    pub has_full_outer_join: bool,
    /// Whether the stage has a join that is not an inner join, so that its type fixes the side that it buffers.
    #[serde(skip_serializing_if = "is_default")]
    pub has_non_inner_join: bool,
    /// Whether the stage's keys include a salt column.
    #[serde(skip_serializing_if = "is_default")]
    pub is_salted: bool,
    /// For an imported stage: the estimated fraction of its shuffle input that has one key.
    #[serde(skip_serializing_if = "is_default")]
    pub hot_key_fraction: f64,
}

/// What determines the number of tasks in a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StagePartitioning {
    /// The splits of a source, or the map outputs of a local shuffle read.
    Input,
    /// `spark.sql.shuffle.partitions` and AQE.
    Configured,
    /// A count in the application's code, as in `repartition(n)` or an RDD's partitioner.
    Explicit,
    /// Spark's `SinglePartition`.
    Single,
}

impl StagePlan {
    /// Whether AQE coalesced the shuffle partitions that the stage reads.
    pub fn is_coalesced(&self) -> bool {
        self.partitioning == Some(StagePartitioning::Configured)
            && self.task_count < self.read_partition_count
    }

    /// The operators above the last shuffle join, or `None` if the stage has no such join.
    pub fn get_operators_after_join(&self) -> Option<&[OperatorKind]> {
        use OperatorKind::{ShuffledHashJoin, SortMergeJoin};
        let index =
            self.operators.iter().rposition(|kind| matches!(kind, SortMergeJoin | ShuffledHashJoin))?;
        Some(&self.operators[index + 1..])
    }
}
