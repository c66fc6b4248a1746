//! The estimated operator pipeline of one task, and the code that drives the memory consumers with it.
//!
//! A [`EstimatedPipeline`] has only row counts and sizes. It does not depend on tables or key distributions, so it can
//! be built from a table definition or from an event log. Running it takes one step per page, array and
//! spill, independently of the row count.

mod cache;
mod collection;
mod hash_aggregate;
mod held_heap;
mod join;
mod key_growth;
mod object_aggregate;
mod reader;
mod row_buffer;
mod rows;
mod sink;
mod sort;

use std::sync::Arc;

pub use cache::CachedBlockEstimate;
pub use collection::{CollectionEstimate, CollectionLayout};
pub use hash_aggregate::{FastMapKeys, HashAggregateEstimate};
pub use held_heap::{HeldHeap, HeldHeapEstimate};
pub use join::{ShuffledHashJoinEstimate, SortMergeJoinEstimate};
pub use key_growth::KeyGrowth;
pub use object_aggregate::{ObjectAggregateEstimate, ObjectGroups};
pub use row_buffer::RowBufferEstimate;
pub use rows::{GroupRange, RowSizeDistribution};
pub use sink::ShuffleWriteEstimate;
pub use sort::{PAIR_HEADER_BYTES, ROW_HEADER_BYTES, SortEstimate};

use crate::consumers::{Broadcast, CostKind, HeapBuffer, RowStats};

/// A chain of operators in one task, with its output rows.
pub struct EstimatedPipeline {
    pub rows: RowSizeDistribution,
    /// The costs of the operator and those appended to it, charged in proportion to progress.
    costs: Vec<(CostKind, RowStats)>,
    operator: EstimatedOperator,
    /// The heap buffers that are allocated with the first output row.
    pub heap_buffers: Vec<HeapBuffer>,
    max_bytes: u64,
    /// Whether a sum in any operator of the chain overflows a long.
    pub has_sum_overflow: bool,
}

/// The last operator of a pipeline, excluding streaming operators such as filters and projections.
pub enum EstimatedOperator {
    /// A table or file scan, which acquires no execution memory.
    Scan,
    /// `bytes` is the compressed size that the task fetches.
    Shuffle {
        record_count: u64,
        bytes: u64,
    },
    Cache(Arc<CachedBlockEstimate>),
    Sort(Box<SortEstimate>),
    HashAggregate(Box<HashAggregateEstimate>),
    ObjectAggregate(Box<ObjectAggregateEstimate>),
    Collection(Box<CollectionEstimate>),
    Window(Box<RowBufferEstimate>),
    SortMergeJoin(Box<SortMergeJoinEstimate>),
    ShuffledHashJoin(Box<ShuffledHashJoinEstimate>),
    BroadcastJoin {
        broadcast: Broadcast,
        streamed_input: Box<EstimatedPipeline>,
    },
    /// Passes on the rows of an operator that holds additional heap.
    HeldHeap(Box<HeldHeapEstimate>),
    /// Stops after `fraction` of its input.
    Limit {
        fraction: f64,
        input: Box<EstimatedPipeline>,
    },
    /// Consumes all of its input before it emits the top `row_limit` rows.
    TopN {
        row_limit: u64,
        input: Box<EstimatedPipeline>,
    },
    /// Runs the pipelines sequentially.
    Concat(Vec<EstimatedPipeline>),
}

impl EstimatedPipeline {
    /// `rows` is the output of `operator`.
    pub fn new(rows: RowSizeDistribution, operator: EstimatedOperator) -> Self {
        let cost_kind = match operator {
            EstimatedOperator::Scan => CostKind::Scan,
            EstimatedOperator::Shuffle { .. } => CostKind::ShuffleRead,
            EstimatedOperator::Cache(_) => CostKind::CacheRead,
            _ => CostKind::Project,
        };
        let max_bytes =
            operator.list_inputs().iter().map(|input| input.max_bytes).fold(rows.total.bytes, u64::max);
        let has_sum_overflow = operator.list_inputs().iter().any(|input| input.has_sum_overflow);
        Self {
            costs: vec![(cost_kind, rows.total)],
            rows,
            operator,
            heap_buffers: Vec::new(),
            max_bytes,
            has_sum_overflow,
        }
    }

    /// Sets the heap buffers of the operator.
    pub fn with_heap_buffers(self, heap_buffers: Vec<HeapBuffer>) -> Self {
        Self { heap_buffers, ..self }
    }

    /// Appends an operator that reserves no memory, such as a filter or a projection, and emits `rows`.
    pub fn append_operator(mut self, cost_kind: CostKind, rows: RowSizeDistribution) -> Self {
        self.costs.push((cost_kind, self.rows.total));
        Self { max_bytes: self.max_bytes.max(rows.total.bytes), rows, ..self }
    }

    /// Charges `cost_kind` for each output row, `factor` times.
    pub fn add_cost(mut self, cost_kind: CostKind, factor: f64) -> Self {
        self.costs
            .extend((factor > 0.0).then(|| (cost_kind, rows::scale_row_stats(self.rows.total, factor))));
        self
    }

    /// The maximum output size of any operator in the pipeline.
    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }
}

impl EstimatedOperator {
    fn list_inputs(&self) -> Vec<&EstimatedPipeline> {
        match self {
            Self::Scan | Self::Shuffle { .. } => vec![],
            Self::Cache(block) => vec![&block.input],
            Self::Sort(sort) => vec![&sort.input],
            Self::HashAggregate(aggregate) => vec![&aggregate.input],
            Self::ObjectAggregate(aggregate) => vec![&aggregate.input],
            Self::Collection(collection) => vec![&collection.input],
            Self::Window(window) => vec![&window.input],
            Self::HeldHeap(heap) => vec![&heap.input],
            Self::SortMergeJoin(join) => vec![&join.streamed_input, &join.buffered_input.input],
            Self::ShuffledHashJoin(join) => vec![&join.streamed_input, &join.build],
            Self::BroadcastJoin { streamed_input: input, .. }
            | Self::Limit { input, .. }
            | Self::TopN { input, .. } => vec![input],
            Self::Concat(pipelines) => pipelines.iter().collect(),
        }
    }
}

/// Estimates the compression ratio of an operator's files.
pub trait CompressionEstimator: Send + Sync {
    /// Stored bytes per raw byte of a file that contains `fraction` of the operator's input. A short run
    /// has sparser keys and fewer duplicates than a long one, so it compresses less.
    fn estimate_ratio(&self, fraction: f64) -> f64;
}

/// A constant ratio, independent of the file size.
impl CompressionEstimator for f64 {
    fn estimate_ratio(&self, _: f64) -> f64 {
        *self
    }
}

/// A shared [`CompressionEstimator`].
pub type CompressionModel = Arc<dyn CompressionEstimator>;
