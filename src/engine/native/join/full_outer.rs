//! The full outer sort-merge join, which buffers both sides' rows of a key on the heap and cannot spill them.

use std::cmp::Ordering;

use super::JoinInput;
use super::output::JoinOutput;
use crate::Result;
use crate::consumers::{ExecutionResult, Task};
use crate::engine::native::key_group_buffer::{GroupCursor, KeyGroupBuffer};
use crate::engine::native::operator::BatchOperator;
use crate::row::{RowBatch, UnsafeRow};

/// Spark's `SortMergeJoinExec` for a full outer join. The left side takes the role of the streamed one.
pub struct FullOuterJoin<'a> {
    left: JoinInput<'a>,
    right: JoinInput<'a>,
    left_rows: KeyGroupBuffer<'a>,
    right_rows: KeyGroupBuffer<'a>,
    /// The next pair of the buffered key. After the last left row, the next right row to test for a match.
    left_index: usize,
    right_index: usize,
    /// Whether each buffered right row has matched. Empty once the key's output is complete.
    right_match_flags: Vec<bool>,
    output: JoinOutput,
}

impl<'a> FullOuterJoin<'a> {
    /// Creates the operator. Both inputs must be sorted ascending by their keys.
    pub(super) fn new(
        [left, right]: [JoinInput<'a>; 2],
        [left_rows, right_rows]: [KeyGroupBuffer<'a>; 2],
        output: JoinOutput,
    ) -> Self {
        Self {
            left,
            right,
            left_rows,
            right_rows,
            left_index: 0,
            right_index: 0,
            right_match_flags: Vec::new(),
            output,
        }
    }

    /// Emits the pairs of the buffered key and then its unmatched right rows, until the output must pause.
    fn join_buffered_key(&mut self, output_batch: &mut RowBatch) -> Result<()> {
        // These buffers never spill, so the cursors hold no position.
        let (mut left_cursor, mut right_cursor) = (GroupCursor::default(), GroupCursor::default());
        while self.left_index < self.left_rows.row_count() {
            let left_row = self.left_rows.read_row(&mut left_cursor, self.left_index)?;
            while let Some(has_match) = self.right_match_flags.get_mut(self.right_index) {
                if self.output.should_pause(output_batch) {
                    return Ok(());
                }
                let right_row = self.right_rows.read_row(&mut right_cursor, self.right_index)?;
                *has_match |= self.output.add_pair(left_row, right_row, output_batch);
                self.right_index += 1;
            }
            self.output.end_row_in_key(left_row, output_batch);
            (self.left_index, self.right_index) = (self.left_index + 1, 0);
        }
        while let Some(&has_match) = self.right_match_flags.get(self.right_index) {
            if output_batch.is_full() {
                return Ok(());
            }
            if !has_match {
                let right_row = self.right_rows.read_row(&mut right_cursor, self.right_index)?;
                self.output.emit_unmatched_candidate(right_row, output_batch);
            }
            self.right_index += 1;
        }
        (self.left_index, self.right_index) = (0, 0);
        self.right_match_flags.clear();
        self.output.drain_queue();
        Ok(())
    }

    /// Orders the current rows of the two inputs. A row with a null key comes first, since it matches nothing.
    fn compare_current_rows(&self) -> Ordering {
        let [left_row, right_row] =
            [&self.left, &self.right].map(|input| UnsafeRow(input.rows.current_record()));
        match self.left.key.compare_with_key(left_row, &self.right.key, right_row) {
            Ordering::Equal if self.left.key.has_null(left_row) => Ordering::Less,
            ordering => ordering,
        }
    }

    async fn clear_buffers(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.left_rows.clear(task).await?;
        self.right_rows.clear(task).await
    }
}

impl BatchOperator for FullOuterJoin<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        while !output_batch.is_full() {
            if !self.right_match_flags.is_empty() {
                self.join_buffered_key(output_batch)?;
                if self.right_match_flags.is_empty() {
                    self.clear_buffers(task).await?;
                } else {
                    self.output.record_rejections(task)?;
                }
                continue;
            }
            let ordering =
                match (self.left.rows.has_record(task).await?, self.right.rows.has_record(task).await?) {
                    (false, false) => break,
                    (true, false) => Ordering::Less,
                    (false, true) => Ordering::Greater,
                    (true, true) => self.compare_current_rows(),
                };
            match ordering {
                Ordering::Less => {
                    self.output.end_row(UnsafeRow(self.left.rows.current_record()), output_batch);
                    self.left.rows.skip_record();
                }
                Ordering::Greater => {
                    self.output
                        .emit_unmatched_candidate(UnsafeRow(self.right.rows.current_record()), output_batch);
                    self.output.drain_queue();
                    self.right.rows.skip_record();
                }
                Ordering::Equal => {
                    self.left_rows.load_group(task, &mut self.left.rows).await?;
                    self.right_rows.load_group(task, &mut self.right.rows).await?;
                    self.right_match_flags.resize(self.right_rows.row_count(), false);
                }
            }
        }
        self.output.end_batch(task, output_batch, || self.left_rows.format_key()).await
    }
}
