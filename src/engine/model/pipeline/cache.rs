//! A cached partition: read from the block store, or computed and stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::reader::PipelineReader;
use super::rows::scale_row_stats;
use super::{EstimatedOperator, EstimatedPipeline};
use crate::conf::StorageLevel;
use crate::consumers::{BlockWriter, CachedBlockReader, CostKind, ExecutionResult, Task};
use crate::memory::{BlockData, BlockId, MeasuredBlockData, SizeOnlyBlockData};

/// A block is unrolled in at most this many steps. The block writer performs Spark's size checks in each.
const MAX_STEP_COUNT: u64 = 16;

/// The sizes of one partition of an `InMemoryRelation`, or of a logged application's persisted RDD.
pub struct CachedBlockEstimate {
    pub id: BlockId,
    pub level: StorageLevel,
    /// The pipeline that computes the partition on a cache miss.
    pub input: EstimatedPipeline,
    /// `None` if the sizes are measured, and so include the overhead of each batch.
    pub column_count: Option<usize>,
    /// The rows of a full column batch.
    pub batch_row_count: u64,
    /// The column bytes of all batches, which is the block's deserialized size.
    pub column_bytes: u64,
    /// The block's serialized size, in memory or on disk.
    pub serialized_bytes: u64,
    /// Set by `unpersist`. The block is then only computed, as part of the lineage of another cache.
    pub is_unpersisted: AtomicBool,
}

impl CachedBlockEstimate {
    /// The same block, recomputed by a plain scan.
    pub fn truncate_lineage(&self) -> Self {
        let input = EstimatedPipeline::new(self.input.rows.clone(), EstimatedOperator::Scan);
        Self { input, is_unpersisted: false.into(), ..*self }
    }
}

pub(super) struct CacheScanState<'a> {
    estimate: &'a CachedBlockEstimate,
    block: Option<CachedBlockReader>,
    /// Set on a cache miss. It has unread rows if the block could not be stored.
    input: Option<PipelineReader<'a>>,
}

impl<'a> CacheScanState<'a> {
    /// Defers the block lookup to `start`.
    pub fn new(estimate: &'a CachedBlockEstimate) -> Self {
        Self { estimate, block: None, input: None }
    }

    /// Opens the block, or on a cache miss unrolls the input into a new one.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        let CachedBlockEstimate {
            id,
            level,
            input: pipeline,
            column_count,
            batch_row_count,
            column_bytes,
            serialized_bytes,
            is_unpersisted,
        } = self.estimate;
        if is_unpersisted.load(Ordering::Relaxed) {
            return self.input.insert(PipelineReader::open(pipeline, task).await?).start(task).await;
        }
        self.block = CachedBlockReader::open(task, *id).await?;
        if self.block.is_some() {
            return Ok(());
        }
        let mut writer = BlockWriter::begin(task, *id, *level, column_count.unwrap_or(0)).await?;
        let input = self.input.insert(PipelineReader::open(pipeline, task).await?);
        input.start(task).await?;

        let bytes = *if level.is_deserialized() { column_bytes } else { serialized_bytes } as f64;
        let batch_count = pipeline.rows.total.count.div_ceil(*batch_row_count);
        let (mut added_count, mut position) = (0, 0.0);
        while added_count < batch_count && writer.is_storable() {
            let step_batch_count = batch_count.div_ceil(MAX_STEP_COUNT).min(batch_count - added_count);
            added_count += step_batch_count;
            let progress = input.to_progress(added_count * batch_row_count).min(1.0);
            input.advance(task, progress).await?;
            task.advance_clock(
                CostKind::CacheWrite,
                scale_row_stats(pipeline.rows.total, progress - position),
            )?;
            writer
                .add_batches(task, step_batch_count, (bytes * progress) as u64 - (bytes * position) as u64)
                .await?;
            writer.reserve_serializer_heap(task, (*column_bytes as f64 * progress) as u64).await?;
            position = progress;
        }
        let data: Arc<dyn BlockData> = match column_count {
            Some(_) => Arc::new(SizeOnlyBlockData(*serialized_bytes)),
            None => Arc::new(MeasuredBlockData(*serialized_bytes)),
        };
        self.block = Some(writer.finish(task, data).await?);
        Ok(())
    }

    /// Reads up to `progress`, and closes the block at 1.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        if let Some(block) = self.block.take_if(|_| progress >= 1.0) {
            block.close(task).await?;
        }
        if let Some(block) = &mut self.block {
            block.advance_to(task, progress).await?;
        }
        match &mut self.input {
            Some(input) => input.advance(task, progress).await,
            None => Ok(()),
        }
    }
}
