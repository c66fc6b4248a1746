//! The joins that acquire execution memory.

use super::reader::PipelineReader;
use super::row_buffer::RowBufferState;
use super::rows::scale_row_stats;
use super::{EstimatedPipeline, KeyGrowth, RowBufferEstimate};
use crate::consumers::{BufferOwner, CostKind, ExecutionResult, RelationStats, ShuffledRelation, Task};

/// The build side is inserted in this many steps, so that its index and data double in Spark's order.
const BUILD_STEP_COUNT: u32 = 32;

/// The two inputs of a `SortMergeJoinExec` or a `CartesianProductExec` in one task.
pub struct SortMergeJoinEstimate {
    pub streamed_input: EstimatedPipeline,
    /// Its groups are the keys that have a match.
    pub buffered_input: RowBufferEstimate,
}

pub(super) struct SortMergeJoinState<'a> {
    streamed_input: PipelineReader<'a>,
    /// `None` if the streamed side is empty and Spark therefore never reads the buffered side.
    buffered_input: Option<RowBufferState<'a>>,
    /// Whether the buffered side is a Cartesian product's, which was read in `open`.
    is_buffer_complete: bool,
}

impl<'a> SortMergeJoinState<'a> {
    /// Opens the streamed side, then the buffered side. A Cartesian product first buffers its whole right side.
    pub async fn open(join: &'a SortMergeJoinEstimate, task: &mut Task) -> ExecutionResult<Self> {
        let owner = join.buffered_input.owner;
        if owner == BufferOwner::CartesianProduct {
            let mut buffered_input = join.buffered_input.open_and_start(task).await?;
            buffered_input.advance(task, 1f64.next_down()).await?;
            let streamed_input = PipelineReader::open(&join.streamed_input, task).await?;
            return Ok(Self {
                streamed_input,
                buffered_input: Some(buffered_input),
                is_buffer_complete: true,
            });
        }
        let streamed_input = PipelineReader::open(&join.streamed_input, task).await?;
        let buffered_input = join.buffered_input.open(task).await?;
        let is_read = join.streamed_input.rows.total.count > 0 || owner == BufferOwner::FullOuterJoin;
        Ok(Self {
            streamed_input,
            buffered_input: is_read.then_some(buffered_input),
            is_buffer_complete: false,
        })
    }

    /// Starts the streamed side, then the buffered side.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.streamed_input.start(task).await?;
        match &mut self.buffered_input {
            Some(buffered_input) if !self.is_buffer_complete => buffered_input.start(task).await,
            _ => Ok(()),
        }
    }

    /// Advances both sides to `progress`.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        // The streamed side releases its memory only after the last key is buffered.
        self.streamed_input.advance(task, progress.min(1f64.next_down())).await?;
        if let Some(buffered_input) = &mut self.buffered_input {
            buffered_input.advance(task, progress).await?;
        }
        self.streamed_input.advance(task, progress).await
    }
}

/// The two inputs of a `ShuffledHashJoinExec` in one task.
pub struct ShuffledHashJoinEstimate {
    pub streamed_input: EstimatedPipeline,
    pub build: EstimatedPipeline,
    pub has_long_key: bool,
    /// The size of the complete hashed relation.
    pub relation_stats: RelationStats,
    pub key_growth: KeyGrowth,
}

pub(super) struct ShuffledHashJoinState<'a> {
    join: &'a ShuffledHashJoinEstimate,
    streamed_input: PipelineReader<'a>,
    build: PipelineReader<'a>,
}

impl<'a> ShuffledHashJoinState<'a> {
    /// Opens the streamed side, then the build side.
    pub async fn open(join: &'a ShuffledHashJoinEstimate, task: &mut Task) -> ExecutionResult<Self> {
        let streamed_input = PipelineReader::open(&join.streamed_input, task).await?;
        Ok(Self { join, streamed_input, build: PipelineReader::open(&join.build, task).await? })
    }

    /// Builds the hashed relation, and then starts the streamed side.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        let ShuffledHashJoinEstimate { has_long_key, relation_stats, key_growth, .. } = self.join;
        let mut relation = ShuffledRelation::new(task, *has_long_key);
        relation.grow_to(task, &RelationStats::default()).await?;
        self.build.start(task).await?;
        for step in 1..=BUILD_STEP_COUNT {
            let progress = f64::from(step) / f64::from(BUILD_STEP_COUNT);
            let partial_stats = RelationStats {
                rows: scale_row_stats(relation_stats.rows, progress),
                distinct_key_count: key_growth.estimate_key_count(progress) as u64,
                key_bytes: (relation_stats.key_bytes as f64 * progress) as u64,
                key_range: relation_stats.key_range,
            };
            if partial_stats.rows.count > 0 {
                relation.grow_to(task, &partial_stats).await?;
            }
            self.build.advance(task, progress).await?;
            task.advance_clock(
                CostKind::Insert,
                scale_row_stats(relation_stats.rows, 1.0 / f64::from(BUILD_STEP_COUNT)),
            )?;
        }
        relation.finish(task, relation_stats).await?;
        self.streamed_input.start(task).await
    }

    /// Advances the streamed side. The relation is already complete.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        self.streamed_input.advance(task, progress).await
    }
}
