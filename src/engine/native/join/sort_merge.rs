//! The sort-merge join of every type but full outer, and the Cartesian product, which is one without keys.

use super::JoinInput;
use super::output::JoinOutput;
use crate::Result;
use crate::consumers::{ExecutionResult, Task};
use crate::engine::native::key_group_buffer::{GroupCursor, KeyGroupBuffer};
use crate::engine::native::operator::BatchOperator;
use crate::row::{RowBatch, UnsafeRow};

/// Spark's `SortMergeJoinExec`: streams one input, and buffers the other input's rows of one key.
pub struct SortMergeJoin<'a> {
    streamed: JoinInput<'a>,
    buffered: JoinInput<'a>,
    /// The buffered rows of the last key that matched.
    matches: KeyGroupBuffer<'a>,
    cursor: GroupCursor,
    /// The index in `matches` of the current streamed row's next candidate.
    match_index: usize,
    output: JoinOutput,
}

impl<'a> SortMergeJoin<'a> {
    /// Creates the operator. Both inputs must be sorted ascending by their keys.
    pub(super) fn new(
        streamed: JoinInput<'a>,
        buffered: JoinInput<'a>,
        matches: KeyGroupBuffer<'a>,
        output: JoinOutput,
    ) -> Self {
        Self { streamed, buffered, matches, cursor: GroupCursor::default(), match_index: 0, output }
    }

    /// Joins the rows of the streamed batch that have the buffered key. Returns true if it stops at another key.
    fn join_buffered_key(&mut self, output_batch: &mut RowBatch) -> Result<bool> {
        let Some(first_match) = self.matches.peek_first_row() else { return Ok(true) };
        while !self.streamed.rows.is_batch_consumed() {
            let row = UnsafeRow(self.streamed.rows.current_record());
            if self.streamed.key.compare_with_key(row, &self.buffered.key, first_match).is_ne() {
                return Ok(true);
            }
            while self.match_index < self.matches.row_count() && !self.output.is_row_decided() {
                if self.output.should_pause(output_batch) {
                    return Ok(false);
                }
                self.output.add_pair(
                    row,
                    self.matches.read_row(&mut self.cursor, self.match_index)?,
                    output_batch,
                );
                self.match_index += 1;
            }
            self.output.end_row(row, output_batch);
            self.match_index = 0;
            self.streamed.rows.skip_record();
        }
        Ok(false)
    }

    /// Advances the buffered input to the current streamed key. Returns whether it matches, or `None` at its end.
    async fn seek_streamed_key(&mut self, task: &mut Task) -> ExecutionResult<Option<bool>> {
        let row = UnsafeRow(self.streamed.rows.current_record());
        if self.streamed.key.has_null(row) {
            return Ok(Some(false));
        }
        let JoinInput { rows, key, .. } = &mut self.buffered;
        let compare =
            |buffered_row: &[u8]| self.streamed.key.compare_with_key(row, key, UnsafeRow(buffered_row));
        while rows.has_record(task).await? {
            if rows.consume_while(|buffered_row| compare(buffered_row).is_gt()) {
                return Ok(Some(compare(rows.current_record()).is_eq()));
            }
        }
        Ok(None)
    }

    /// Releases the buffer and the sorters of both inputs, one of which may have unread rows.
    async fn close(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.matches.clear(task).await?;
        for JoinInput { rows, sorters, .. } in [&mut self.streamed, &mut self.buffered] {
            while sorters.has_pending_spill(task) && rows.next_batch(task).await? {}
            sorters.close(task).await;
        }
        Ok(())
    }
}

impl BatchOperator for SortMergeJoin<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        while !output_batch.is_full() && self.streamed.rows.has_record(task).await? {
            if !self.join_buffered_key(output_batch)? {
                self.output.record_rejections(task)?;
                continue;
            }
            match self.seek_streamed_key(task).await? {
                Some(true) => self.matches.load_group(task, &mut self.buffered.rows).await?,
                None if !self.output.keeps_streamed_rows => break,
                _ => {
                    self.output.end_row(UnsafeRow(self.streamed.rows.current_record()), output_batch);
                    self.streamed.rows.skip_record();
                    if self.matches.row_count() > 0 {
                        self.matches.clear(task).await?;
                    }
                }
            }
        }
        if output_batch.is_empty() {
            self.close(task).await?;
        }
        self.output.end_batch(task, output_batch, || self.matches.format_key()).await
    }
}
