//! Buffers the rows of one key at a time, as a window and a sort-merge join do.

use super::reader::PipelineReader;
use super::rows::{RowRun, pop_reached_groups};
use super::sort::{ROW_HEADER_BYTES, SpillSizeEstimator, fill_sorter};
use super::{CompressionModel, EstimatedPipeline, GroupRange};
use crate::consumers::{
    BufferOwner, CostKind, ExecutionResult, ExternalAppendOnlyUnsafeRowArray, RowStats, Task,
};

/// An input in key order, and the groups of it that are buffered.
pub struct RowBufferEstimate {
    pub input: EstimatedPipeline,
    pub owner: BufferOwner,
    pub groups: Vec<GroupRange>,
    pub compression_model: CompressionModel,
}

pub(super) struct RowBufferState<'a> {
    estimate: &'a RowBufferEstimate,
    input: PipelineReader<'a>,
    buffer: ExternalAppendOnlyUnsafeRowArray,
    pending: &'a [GroupRange],
    /// Whether the current group is in the buffer's sorter.
    has_overflowed: bool,
}

impl RowBufferEstimate {
    /// Opens the input, with an empty buffer.
    pub(super) async fn open(&self, task: &mut Task) -> ExecutionResult<RowBufferState<'_>> {
        let input = PipelineReader::open(&self.input, task).await?;
        let buffer = ExternalAppendOnlyUnsafeRowArray::new(task, self.owner);
        Ok(RowBufferState { estimate: self, input, buffer, pending: &self.groups, has_overflowed: false })
    }

    /// Opens and starts the input, since a window reads its first row as soon as it is created.
    pub(super) async fn open_and_start(&self, task: &mut Task) -> ExecutionResult<RowBufferState<'_>> {
        let mut state = self.open(task).await?;
        state.start(task).await?;
        Ok(state)
    }
}

impl<'a> RowBufferState<'a> {
    /// Starts the input. No group is buffered until `advance`.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.input.start(task).await
    }

    /// Buffers and emits each group that starts at or before `progress`.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        while let Some(groups) = pop_reached_groups(&mut self.pending, progress) {
            self.clear(task).await?;
            if self.buffer.exceeds_heap_threshold(groups.group_stats.count) {
                self.overflow_to_sorter(task, groups).await?;
            } else if self.buffer.needs_update(groups.group_stats) {
                self.buffer.reserve_heap(task, groups.group_stats, groups.key.clone()).await?;
                let end = self.get_first_row_index(groups) + groups.group_stats.count;
                self.input.advance(task, self.input.to_progress(end)).await?;
            }
        }
        self.input.advance(task, progress).await?;
        if progress >= 1.0 {
            self.clear(task).await?;
            self.buffer.reserve_heap(task, RowStats::default(), None).await?;
        }
        Ok(())
    }

    /// Once a group fits without a spill, so do the remaining equal groups, and only their cost is charged.
    async fn overflow_to_sorter(&mut self, task: &mut Task, groups: &GroupRange) -> ExecutionResult<()> {
        let spill_sizes = self.create_spill_sizes();
        let group_stats = groups.group_stats;
        let run = RowRun {
            row_count: group_stats.count,
            row_bytes: group_stats.bytes as f64 / group_stats.count as f64,
        };
        let first_row_index = self.get_first_row_index(groups);
        self.buffer.reserve_heap(task, RowStats::default(), None).await?;
        for index in 0..groups.group_count {
            self.clear(task).await?;
            let sorter = self.buffer.get_or_open_sorter(task).await?;
            let input_cursor = Some((&mut self.input, first_row_index + index * group_stats.count));
            fill_sorter(sorter, task, [run].into_iter(), input_cursor, &mut |row_stats| {
                spill_sizes.estimate_file(row_stats)
            })
            .await?;
            sorter.finish(task).await?;
            self.has_overflowed = true;
            if !sorter.has_spilled() {
                let remaining_count = groups.group_count - index - 1;
                return task.advance_clock(
                    CostKind::Insert,
                    RowStats {
                        count: remaining_count * group_stats.count,
                        bytes: remaining_count * group_stats.bytes,
                    },
                );
            }
            task.advance_clock(CostKind::SpillRead, group_stats)?;
        }
        Ok(())
    }

    async fn clear(&mut self, task: &mut Task) -> ExecutionResult<()> {
        if std::mem::take(&mut self.has_overflowed) {
            self.buffer.get_or_open_sorter(task).await?.close(task).await?;
        }
        Ok(())
    }

    fn get_first_row_index(&self, groups: &GroupRange) -> u64 {
        (groups.start_fraction * self.create_spill_sizes().input_row_count as f64).round() as u64
    }

    fn create_spill_sizes(&self) -> SpillSizeEstimator<'a> {
        let RowBufferEstimate { input, compression_model: spill_sizes, .. } = self.estimate;
        SpillSizeEstimator {
            compression: &**spill_sizes,
            header_bytes: ROW_HEADER_BYTES,
            input_row_count: input.rows.total.count,
        }
    }
}
