//! Executes a pipeline. A consumer inserts as many rows as it has capacity for and then advances the reader
//! by that count, so upstream operators release their memory at the same point as in Spark.

use super::rows::scale_row_stats;
use super::{
    EstimatedOperator, EstimatedPipeline, cache, collection, hash_aggregate, held_heap, join,
    object_aggregate, row_buffer, sort,
};
use crate::consumers::{ExecutionResult, HeapBuffer, ReaderReservations, Task, TopNBuffer};
use crate::scheduler::BoxFuture;

pub(super) struct PipelineReader<'a> {
    pipeline: &'a EstimatedPipeline,
    position: f64,
    /// `None` for a stateless operator: a scan or a shuffle read.
    state: Option<Box<OperatorState<'a>>>,
    reader_reservations: ReaderReservations,
}

enum OperatorState<'a> {
    Cache(cache::CacheScanState<'a>),
    Sort(sort::SortState<'a>),
    HashAggregate(hash_aggregate::HashAggregateState<'a>),
    ObjectAggregate(object_aggregate::ObjectAggregateState<'a>),
    Collection(collection::CollectionState<'a>),
    Window(row_buffer::RowBufferState<'a>),
    HeldHeap(held_heap::HeldHeapState<'a>),
    SortMergeJoin(join::SortMergeJoinState<'a>),
    ShuffledHashJoin(join::ShuffledHashJoinState<'a>),
    /// Reads this fraction of its input, in proportion to its output progress.
    Streaming(f64, PipelineReader<'a>),
    TopN(u64, PipelineReader<'a>),
    Concat(ConcatState<'a>),
}

impl<'a> PipelineReader<'a> {
    /// Initializes the operators. Sorters allocate their initial arrays here, before any row is read.
    pub async fn open(pipeline: &'a EstimatedPipeline, task: &mut Task) -> ExecutionResult<Self> {
        let state = match pipeline.operator {
            EstimatedOperator::Scan | EstimatedOperator::Shuffle { .. } => None,
            _ => Some(Box::new(OperatorState::open(&pipeline.operator, task).await?)),
        };
        Ok(Self { pipeline, position: 0.0, state, reader_reservations: ReaderReservations::default() })
    }

    /// Pulls the first row, which makes every blocking operator consume its input.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        if let EstimatedOperator::Shuffle { record_count, bytes } = self.pipeline.operator {
            task.metrics.shuffle_read_records += record_count;
            task.metrics.shuffle_read_bytes += bytes;
        }
        if let Some(state) = &mut self.state {
            state.start(task).await?;
            self.position = if self.pipeline.rows.total.count == 0 { 1.0 } else { 0.0 };
            state.advance(task, self.position).await?;
        }
        if !self.pipeline.heap_buffers.is_empty() {
            let reservations = Box::pin(HeapBuffer::reserve_all(task, &self.pipeline.heap_buffers));
            self.reader_reservations = reservations.await?;
        }
        Ok(())
    }

    /// Advances monotonically to `progress`, a fraction of the rows. At 1 the operators release their memory.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        let progress = progress.min(1.0);
        if progress <= self.position {
            return Ok(());
        }
        let delta = progress - std::mem::replace(&mut self.position, progress);
        for &(cost_kind, row_stats) in &self.pipeline.costs {
            task.advance_clock(cost_kind, scale_row_stats(row_stats, delta))?;
        }
        if progress >= 1.0 && !self.pipeline.heap_buffers.is_empty() {
            Box::pin(self.reader_reservations.release(task)).await?;
        }
        match &mut self.state {
            Some(state) => state.advance(task, progress).await,
            None => Ok(()),
        }
    }

    /// `row_count` as a fraction of the pipeline's output.
    pub fn to_progress(&self, row_count: u64) -> f64 {
        row_count as f64 / self.pipeline.rows.total.count.max(1) as f64
    }

    /// The progress values at which a consumer without a capacity limit should pause, so that other tasks
    /// observe upstream memory releases at the right time.
    pub fn iter_checkpoints(&self) -> impl Iterator<Item = f64> + use<> {
        let checkpoint_count = match self.state.as_deref() {
            Some(OperatorState::Sort(_)) | None => 1,
            _ => 8,
        };
        (1..=checkpoint_count).map(move |checkpoint| f64::from(checkpoint) / f64::from(checkpoint_count))
    }

    /// Starts the pipeline and reads all of its rows.
    pub async fn drain(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.start(task).await?;
        self.finish(task).await
    }

    async fn collect_top_rows(&mut self, task: &mut Task, row_count: u64) -> ExecutionResult<()> {
        self.start(task).await?;
        let top_rows = scale_row_stats(self.pipeline.rows.total, self.to_progress(row_count).min(1.0));
        TopNBuffer::new(task).reserve_heap(task, top_rows).await?;
        self.finish(task).await
    }

    async fn finish(&mut self, task: &mut Task) -> ExecutionResult<()> {
        for progress in self.iter_checkpoints() {
            self.advance(task, progress).await?;
        }
        Ok(())
    }

    /// Whether the rows come in key order because an aggregate spilled or fell back to sorting.
    pub fn is_merged(&self) -> bool {
        match self.state.as_deref() {
            Some(OperatorState::HashAggregate(aggregate)) => aggregate.is_merged(),
            Some(OperatorState::ObjectAggregate(aggregate)) => aggregate.is_merged(),
            Some(OperatorState::Streaming(_, input)) => input.is_merged(),
            _ => false,
        }
    }
}

impl<'a> OperatorState<'a> {
    fn open<'t>(operator: &'a EstimatedOperator, task: &'t mut Task) -> BoxFuture<'t, ExecutionResult<Self>>
    where
        'a: 't,
    {
        Box::pin(async move {
            Ok(match operator {
                EstimatedOperator::Scan | EstimatedOperator::Shuffle { .. } => {
                    unreachable!("scans and shuffle reads are stateless")
                }
                EstimatedOperator::Cache(block) => Self::Cache(cache::CacheScanState::new(block)),
                EstimatedOperator::Sort(sort) => Self::Sort(sort::SortState::open(sort, task).await?),
                EstimatedOperator::HashAggregate(aggregate) => {
                    Self::HashAggregate(hash_aggregate::HashAggregateState::open(aggregate, task).await?)
                }
                EstimatedOperator::ObjectAggregate(aggregate) => Self::ObjectAggregate(
                    object_aggregate::ObjectAggregateState::open(aggregate, task).await?,
                ),
                EstimatedOperator::Collection(estimate) => {
                    Self::Collection(collection::CollectionState::open(estimate, task).await?)
                }
                EstimatedOperator::Window(window) => Self::Window(window.open_and_start(task).await?),
                EstimatedOperator::HeldHeap(heap) => {
                    Self::HeldHeap(held_heap::HeldHeapState::open(heap, task).await?)
                }
                EstimatedOperator::SortMergeJoin(join) => {
                    Self::SortMergeJoin(join::SortMergeJoinState::open(join, task).await?)
                }
                EstimatedOperator::ShuffledHashJoin(join) => {
                    Self::ShuffledHashJoin(join::ShuffledHashJoinState::open(join, task).await?)
                }
                EstimatedOperator::BroadcastJoin { broadcast, streamed_input } => {
                    broadcast.load_in_task(task).await?;
                    Self::Streaming(1.0, PipelineReader::open(streamed_input, task).await?)
                }
                EstimatedOperator::Limit { fraction: progress, input } => {
                    Self::Streaming(*progress, PipelineReader::open(input, task).await?)
                }
                EstimatedOperator::TopN { row_limit: row_count, input } => {
                    Self::TopN(*row_count, PipelineReader::open(input, task).await?)
                }
                EstimatedOperator::Concat(inputs) => Self::Concat(ConcatState::new(inputs)),
            })
        })
    }

    fn start<'t>(&'t mut self, task: &'t mut Task) -> BoxFuture<'t, ExecutionResult<()>> {
        match self {
            Self::Cache(state) => Box::pin(state.start(task)),
            Self::Sort(state) => Box::pin(state.start(task)),
            Self::HashAggregate(state) => Box::pin(state.start(task)),
            Self::ObjectAggregate(state) => Box::pin(state.start(task)),
            Self::Collection(state) => Box::pin(state.start(task)),
            Self::Window(_) => Box::pin(std::future::ready(Ok(()))),
            Self::HeldHeap(state) => Box::pin(state.start(task)),
            Self::SortMergeJoin(state) => Box::pin(state.start(task)),
            Self::ShuffledHashJoin(state) => Box::pin(state.start(task)),
            Self::Streaming(_, input) => Box::pin(input.start(task)),
            Self::TopN(row_count, input) => Box::pin(input.collect_top_rows(task, *row_count)),
            Self::Concat(inputs) => Box::pin(inputs.advance(task, 0.0)),
        }
    }

    fn advance<'t>(&'t mut self, task: &'t mut Task, progress: f64) -> BoxFuture<'t, ExecutionResult<()>> {
        match self {
            Self::Cache(state) => Box::pin(state.advance(task, progress)),
            Self::Sort(state) => Box::pin(state.advance(task, progress)),
            Self::HashAggregate(state) => Box::pin(state.advance(task, progress)),
            Self::ObjectAggregate(state) => Box::pin(state.advance(task, progress)),
            Self::Collection(state) => Box::pin(state.advance(task, progress)),
            Self::Window(state) => Box::pin(state.advance(task, progress)),
            Self::HeldHeap(state) => Box::pin(state.advance(task, progress)),
            Self::SortMergeJoin(state) => Box::pin(state.advance(task, progress)),
            Self::ShuffledHashJoin(state) => Box::pin(state.advance(task, progress)),
            Self::Streaming(input_fraction, input) => {
                Box::pin(input.advance(task, progress * *input_fraction))
            }
            Self::TopN(_, input) => Box::pin(input.advance(task, progress)),
            Self::Concat(inputs) => Box::pin(inputs.advance(task, progress)),
        }
    }
}

/// Pipelines that one task runs sequentially.
struct ConcatState<'a> {
    pending: &'a [EstimatedPipeline],
    current: Option<PipelineReader<'a>>,
    row_count: u64,
    /// The rows of the pipelines before `current`.
    consumed_count: u64,
}

impl<'a> ConcatState<'a> {
    fn new(inputs: &'a [EstimatedPipeline]) -> Self {
        let row_count = inputs.iter().map(|pipeline| pipeline.rows.total.count).sum();
        Self { pending: inputs, current: None, row_count, consumed_count: 0 }
    }

    async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        let row_index = (progress * self.row_count as f64).round() as u64;
        loop {
            if let Some(reader) = &mut self.current {
                let row_count = reader.pipeline.rows.total.count;
                reader
                    .advance(task, reader.to_progress(row_index.saturating_sub(self.consumed_count)))
                    .await?;
                if row_index < self.consumed_count + row_count {
                    return Ok(());
                }
                (self.consumed_count, self.current) = (self.consumed_count + row_count, None);
            }
            let Some(next_pipeline) = self.pending.split_off_first() else { return Ok(()) };
            self.current.insert(PipelineReader::open(next_pipeline, task).await?).start(task).await?;
        }
    }
}
