//! The physical plan and its stages.

use std::ops::Range;
use std::sync::Arc;

pub use super::operators::{
    Aggregate, AggregateCall, AggregateInput, AggregateMode, AggregateStrategy, GeneratorSource, Join,
    JoinAlgorithm, JoinKind, JoinSide,
};
use super::physical::layout::OutputLayout;
pub use super::physical::layout::Partitioning;
pub use super::physical::output_queue::QueuedOutput;
use crate::conf::StorageLevel;
use crate::row::expression::{Expression, SortOrder};
pub use crate::row::window::RankKind;
use crate::row::window::Window;
use crate::row::{DigestMode, Schema};
use crate::scenario::Table;

/// Identifies a shuffle or a broadcast. Unique within an application.
pub type ExchangeId = u32;

/// A bound subtree of the plan, which each task runs on one partition, and the destination of its rows.
#[derive(Clone, Debug, PartialEq)]
pub struct PhysicalStage {
    pub root: PlanNode,
    pub sink: StageSink,
}

impl PhysicalStage {
    /// Restricts the stage to `partitions`, renumbered from 0.
    pub fn select_partitions(&self, partitions: &[u32]) -> Self {
        Self { root: self.root.clone().select_partitions(partitions), sink: self.sink.clone() }
    }
}

/// A node of the physical plan, as Spark's `SparkPlan`. Columns are indices into a child's schema.
///
/// The planner builds one tree for a whole query. A stage is a subtree of it that has been *bound*: its
/// exchanges have become reads, and its unions and coalesces [`PhysicalOperator::Concat`].
#[derive(Clone, Debug, PartialEq)]
pub struct PlanNode {
    pub operator: PhysicalOperator,
    /// For a join, the left side and then the right.
    pub children: Vec<Self>,
    /// The output columns.
    pub schema: Schema,
    /// In a bound stage: the part of the output that generated code queues on the heap.
    pub queued_output: QueuedOutput,
    pub(super) layout: OutputLayout,
    /// For an exchange: the logical node that it replaces once started.
    pub(super) link: Option<LogicalLink>,
    /// For a shuffle: each task's slice. `None` means one partition per task.
    pub(super) slices: Option<Vec<ShuffleSlice>>,
    /// Whether an eliminated `repartition` requires this node's distribution.
    pub(super) keeps_distribution: bool,
}

/// What a [`PlanNode`] computes from its children.
#[derive(Clone, Debug, PartialEq)]
pub enum PhysicalOperator {
    /// Reads `columns`, which are ascending indexes into the table's schema. One task per partition or bucket.
    Scan {
        name: String,
        table: Arc<Table>,
        columns: Vec<usize>,
    },
    /// Reads the partition's block, computing and storing it from the child when it is missing.
    CacheScan {
        cache_id: u32,
        level: StorageLevel,
        columns: Vec<usize>,
    },
    Project(Vec<Expression<usize>>),
    Filter(Expression<usize>),
    /// Spark's `ExpandExec`: for each input row, one output row per projection.
    Expand(Vec<Vec<Expression<usize>>>),
    /// Spark's `GenerateExec`: for each item of `source`, emits `columns`, the position if `has_position`,
    /// and the item. With `is_outer`, a row without items is emitted once, with nulls.
    Generate {
        source: GeneratorSource<usize>,
        columns: Vec<usize>,
        is_outer: bool,
        has_position: bool,
    },
    Sort(Vec<SortOrder<usize>>),
    /// The sort by row hash that makes a round-robin shuffle deterministic.
    RoundRobinSort,
    /// The first `row_count` rows in `order`, from a bounded priority queue outside the pool.
    TopN {
        row_count: u64,
        order: Vec<SortOrder<usize>>,
    },
    /// The maximum row count of each task.
    Limit(u64),
    Aggregate(Aggregate),
    /// Spark's `WindowExec` over input sorted by the keys and then the order: buffers each key's rows, and
    /// appends one column per function.
    Window(Window<usize>),
    /// Spark's `WindowGroupLimitExec` over input sorted by `keys` and then `order`: streams each key's rows
    /// whose `rank` is at most `row_count`.
    GroupLimit {
        keys: Vec<usize>,
        order: Vec<SortOrder<usize>>,
        rank: RankKind,
        row_count: u64,
    },
    Join {
        join: Join,
        algorithm: JoinAlgorithm,
    },
    /// The root of an insert, over input sorted by `partition_columns`. It emits its input unchanged.
    Write {
        partition_columns: Vec<usize>,
    },

    /// Spark's `ShuffleExchangeExec`. Bound to [`Self::ShuffleRead`].
    Shuffle {
        partitioning: Partitioning,
        origin: ShuffleOrigin,
    },
    /// Spark's `BroadcastExchangeExec`. Bound to [`Self::BroadcastRead`].
    Broadcast {
        keys: Vec<usize>,
    },
    /// The maximum partition count. Bound to [`Self::Concat`].
    Coalesce(u32),
    /// Bound to [`Self::Concat`].
    Union {
        /// Whether the children can share generated code, as in Spark 4.3 if each reads a single source.
        may_compile: bool,
        /// Whether the children are equally partitioned, so that a task reads its partition of each.
        is_co_partitioned: bool,
    },

    /// One task per slice.
    ShuffleRead {
        shuffle_id: ExchangeId,
        slices: Arc<[ShuffleSlice]>,
    },
    /// The build side of a broadcast join, which the join loads.
    BroadcastRead(BroadcastRead),
    /// Each task runs its `(child index, partition)` pairs sequentially.
    Concat(Arc<[Vec<(usize, u32)>]>),
}

/// The broadcasts that a task of a broadcast join loads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BroadcastRead {
    pub broadcast_id: ExchangeId,
    /// The broadcast of a union's other child, which their shared generated code also loads.
    pub sibling_broadcast_id: Option<ExchangeId>,
}

/// The origin of a shuffle, which determines the adaptive rules that apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShuffleOrigin {
    /// An operator requires the distribution.
    Required,
    /// `repartition(key)`.
    ByColumns,
    /// `repartition(n)`, with or without a key.
    ByCount,
    /// The `rebalance` hint, whose skewed partitions adaptive execution splits.
    Rebalance,
    /// Collects each task's rows for a limit into one partition. Skipped if there is only one task.
    Gather,
}

/// Identifies a node of the optimized query by its preorder index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogicalLink {
    Output(usize),
    PartialAggregate(usize),
    /// The first of the two shuffles of a distinct aggregate, which removes duplicates.
    Deduplication(usize),
}

/// One task's shuffle input: `partition_range` of each map output in `map_range`, in map order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShuffleSlice {
    pub map_range: Range<u32>,
    pub partition_range: Range<u32>,
}

/// The destination of a stage's rows.
#[derive(Clone, Debug, PartialEq)]
pub enum StageSink {
    Shuffle {
        id: ExchangeId,
        partitioning: Partitioning,
    },
    /// The sampling job of a global sort, which computes the range bounds of `shuffle_id` from the same
    /// rows. `rdd_id` seeds Spark's reservoir sampling.
    RangeSample {
        shuffle_id: ExchangeId,
        order: Vec<SortOrder<usize>>,
        partition_count: u32,
        rdd_id: u32,
    },
    /// Collects the rows on the driver and builds a hashed relation on `keys`.
    Broadcast {
        id: ExchangeId,
        keys: Vec<usize>,
    },
    /// The step's output, which is checksummed and discarded.
    Output {
        digest: DigestMode,
        order: Option<OutputOrder>,
        /// Whether the stage only materializes a cache, from which the next stage emits the rows.
        only_fills_cache: bool,
    },
}

/// The output order that a step guarantees, against which order violations are counted.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputOrder {
    pub order: Vec<SortOrder<usize>>,
    pub is_global: bool,
}

impl PlanNode {
    pub(super) fn new(
        operator: PhysicalOperator,
        children: Vec<Self>,
        schema: Schema,
        layout: OutputLayout,
    ) -> Self {
        Self {
            operator,
            children,
            schema,
            queued_output: QueuedOutput::All,
            layout,
            link: None,
            slices: None,
            keeps_distribution: false,
        }
    }

    /// Restricts this bound node to `partitions`, renumbered from 0.
    pub(super) fn select_partitions(self, partitions: &[u32]) -> Self {
        let tasks = partitions.iter().map(|&partition| vec![(0, partition)]).collect();
        let schema = self.schema.clone();
        Self::new(PhysicalOperator::Concat(tasks), vec![self], schema, OutputLayout::default())
    }

    /// The children of a bound node that run in the same task: all but the build side of a broadcast join.
    pub fn inputs(&self) -> Vec<&Self> {
        self.children
            .iter()
            .filter(|child| !matches!(child.operator, PhysicalOperator::BroadcastRead(_)))
            .collect()
    }

    /// The child of a unary operator.
    pub fn child(&self) -> &Self {
        &self.children[0]
    }

    /// The broadcasts of this node, which must be the build side of a bound broadcast join.
    pub fn get_broadcast_read(&self) -> &BroadcastRead {
        let PhysicalOperator::BroadcastRead(read) = &self.operator else {
            unreachable!("not a bound build side")
        };
        read
    }

    /// The number of tasks that compute this bound node.
    pub fn partition_count(&self) -> u32 {
        match &self.operator {
            PhysicalOperator::Scan { table, .. } if table.rows == 0 && table.files.is_none() => 0,
            PhysicalOperator::Scan { table, .. } => table.buckets.unwrap_or(table.partitions),
            PhysicalOperator::ShuffleRead { slices, .. } => slices.len() as u32,
            PhysicalOperator::Concat(tasks) => tasks.len() as u32,
            PhysicalOperator::Join { algorithm: JoinAlgorithm::CartesianProduct, .. } => {
                self.children[0].partition_count().saturating_mul(self.children[1].partition_count())
            }
            _ => self.inputs()[0].partition_count(),
        }
    }

    /// The partitions of this bound node's children that task `partition` reads.
    pub fn list_input_partitions(&self, partition: u32) -> Vec<(&Self, u32)> {
        match &self.operator {
            PhysicalOperator::Concat(tasks) => (tasks[partition as usize].iter())
                .map(|&(input, input_partition)| (&self.children[input], input_partition))
                .collect(),
            PhysicalOperator::Join { algorithm: JoinAlgorithm::CartesianProduct, .. } => {
                let right_count = self.children[1].partition_count();
                vec![
                    (&self.children[0], partition / right_count),
                    (&self.children[1], partition % right_count),
                ]
            }
            _ => self.inputs().into_iter().map(|input| (input, partition)).collect(),
        }
    }

    /// Whether any task of this bound node reads a cache.
    pub fn scans_cache(&self) -> bool {
        matches!(self.operator, PhysicalOperator::CacheScan { .. })
            || self.children.iter().any(Self::scans_cache)
    }

    /// The cache id and partition that task `partition` reads, which determine its preferred executor.
    pub fn find_cached_block(&self, partition: u32) -> Option<(u32, u32)> {
        match &self.operator {
            PhysicalOperator::CacheScan { cache_id, .. } => Some((*cache_id, partition)),
            _ => (self.list_input_partitions(partition).into_iter())
                .find_map(|(input, input_partition)| input.find_cached_block(input_partition)),
        }
    }
}

/// The result of a stage, as an engine reports it to the planner.
pub enum StageOutput {
    Shuffle(Arc<dyn ShuffleStatistics>),
    /// The result of range sampling. Duplicate keys can make `partition_count` lower than requested.
    RangePartitions {
        partition_count: u32,
        is_resampled: bool,
    },
    /// A broadcast or the step's output.
    Empty,
}

/// The map output statistics of a completed shuffle: compressed sizes, rounded as in `MapStatus`.
pub trait ShuffleStatistics: Send + Sync {
    /// The exchange's "data size": row bytes before compression.
    fn get_data_size(&self) -> u64;
    /// Per reduce partition, the sum of the reported block sizes.
    fn get_partition_sizes(&self) -> Vec<u64>;
    /// The same without rounding, which above 2,000 partitions hides a large one.
    fn get_exact_partition_sizes(&self) -> Vec<u64> {
        self.get_partition_sizes()
    }
    /// The reported block size of `partition` per map task. Called only for skewed partitions.
    fn get_map_sizes(&self, partition: u32) -> Vec<u64>;
}
