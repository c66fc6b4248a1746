//! Turns the candidate pairs of any join algorithm into the output rows of its join type.

use super::condition::{ColumnComparison, JoinCondition, project_pair};
use crate::consumers::{CostKind, ExecutionResult, JoinOutputQueue, RowStats, Task};
use crate::engine::native::operator::measure_batch;
use crate::plan::stage::{Join, JoinAlgorithm, JoinKind, JoinSide, PlanNode};
use crate::row::{FieldValue, Projection, RowBatch, Schema, UnsafeRow, UnsafeRowWriter};

/// The pairs that a condition can reject before the join advances its clock and checks for an interrupt.
const MAX_REJECTED_COUNT: u64 = 1 << 16;

/// For each streamed row, a join calls [`Self::add_pair`] until [`Self::is_row_decided`] or the candidates end,
/// and then [`Self::end_row`].
pub struct JoinOutput {
    /// Its inputs are the streamed row and the candidate.
    projection: Projection,
    condition: Option<JoinCondition>,
    join_type: JoinKind,
    /// The all-null rows of the streamed side and of the other side.
    null_rows: [Vec<u8>; 2],
    /// Whether a streamed row without a match is emitted.
    pub keeps_streamed_rows: bool,
    /// Whether a row of the other side without a match is emitted.
    pub keeps_other_rows: bool,
    has_match: bool,
    rejected_count: u64,
    queue: JoinOutputQueue,
    /// Whether Spark would have returned its queued rows during the current batch.
    was_drained: bool,
}

impl JoinOutput {
    /// Creates the output of `node`, which computes `join` by `algorithm`.
    pub fn new(task: &mut Task, node: &PlanNode, join: &Join, algorithm: JoinAlgorithm) -> Self {
        let schemas = JoinSide::BOTH.map(|side| &node.children[side as usize].schema);
        let streamed_side = algorithm.get_streamed_side(join.join_type);
        let is_ansi = task.settings().ansi_enabled;
        let queue_consumer = JoinOutputQueue::select_consumer(join.join_type, algorithm);
        Self {
            projection: project_pair(&join.output, schemas, streamed_side),
            condition: (join.condition.as_ref())
                .map(|condition| JoinCondition::new(condition, schemas, streamed_side, is_ansi)),
            join_type: join.join_type,
            null_rows: [streamed_side, streamed_side.opposite()]
                .map(|side| create_null_row(schemas[side as usize])),
            keeps_streamed_rows: join.join_type.keeps_unmatched_rows(streamed_side),
            keeps_other_rows: join.join_type.keeps_unmatched_rows(streamed_side.opposite()),
            has_match: false,
            rejected_count: 0,
            queue: JoinOutputQueue::new(task, queue_consumer, node.queued_output),
            was_drained: false,
        }
    }

    /// The conjuncts of the condition that compare a column of each side.
    pub fn get_comparisons(&self) -> &[ColumnComparison] {
        self.condition.as_ref().map_or(&[], |condition| &condition.comparisons)
    }

    /// Whether the join must stop adding pairs, to return `output_batch` or to call [`Self::record_rejections`].
    #[inline]
    pub fn should_pause(&self, output_batch: &RowBatch) -> bool {
        output_batch.is_full() || self.rejected_count >= MAX_REJECTED_COUNT
    }

    /// Whether further candidates cannot change the output for the current streamed row.
    #[inline]
    pub fn is_row_decided(&self) -> bool {
        self.has_match && self.join_type.is_semi_or_anti()
    }

    /// Emits the output row of two rows with equal keys, if they satisfy the condition. Returns whether they do.
    #[inline]
    pub fn add_pair(
        &mut self,
        streamed: UnsafeRow<'_>,
        candidate: UnsafeRow<'_>,
        output_batch: &mut RowBatch,
    ) -> bool {
        if self.condition.as_mut().is_some_and(|condition| !condition.matches([streamed, candidate])) {
            self.rejected_count += 1;
            return false;
        }
        self.add_match(streamed, candidate, output_batch);
        true
    }

    /// Removes the `candidates` that do not satisfy the condition. Pass the others to [`Self::add_match`].
    pub fn retain_matches(&mut self, streamed: UnsafeRow<'_>, candidates: &mut Vec<UnsafeRow<'_>>) {
        if let Some(condition) = &mut self.condition {
            let candidate_count = candidates.len();
            condition.retain_matches(streamed, candidates);
            self.rejected_count += (candidate_count - candidates.len()) as u64;
        }
    }

    /// As [`Self::add_pair`], for rows that are known to satisfy the condition.
    #[inline]
    pub fn add_match(
        &mut self,
        streamed: UnsafeRow<'_>,
        candidate: UnsafeRow<'_>,
        output_batch: &mut RowBatch,
    ) {
        self.has_match = true;
        if self.join_type != JoinKind::LeftAnti {
            self.emit_row([streamed, candidate], output_batch);
        }
    }

    /// Counts `pair_count` pairs that the join has rejected without adding them.
    #[inline]
    pub fn add_rejections(&mut self, pair_count: u64) {
        self.rejected_count += pair_count;
    }

    /// Emits `streamed` if it had no match and the join type keeps it.
    #[inline]
    pub fn end_row(&mut self, streamed: UnsafeRow<'_>, output_batch: &mut RowBatch) {
        self.end_row_in_key(streamed, output_batch);
        self.drain_queue();
    }

    /// As [`Self::end_row`], for a join that returns its queued rows only after the whole key.
    #[inline]
    pub fn end_row_in_key(&mut self, streamed: UnsafeRow<'_>, output_batch: &mut RowBatch) {
        if !std::mem::take(&mut self.has_match) && self.keeps_streamed_rows {
            self.emit_row([streamed, UnsafeRow(&self.null_rows[1])], output_batch);
        }
    }

    /// Emits `row` of the other side, which had no match, padded with nulls.
    pub fn emit_unmatched_candidate(&self, row: UnsafeRow<'_>, output_batch: &mut RowBatch) {
        self.emit_row([UnsafeRow(&self.null_rows[0]), row], output_batch);
    }

    /// Marks a point at which Spark returns its queued rows.
    #[inline]
    pub fn drain_queue(&mut self) {
        self.was_drained = true;
    }

    /// Advances the clock by the cost of the rejected pairs, and fails if the condition did.
    #[inline]
    pub fn record_rejections(&mut self, task: &mut Task) -> ExecutionResult<()> {
        if self.rejected_count == 0 {
            return Ok(());
        }
        if let Some(error) = self.condition.as_mut().and_then(|condition| condition.error.take()) {
            return Err(error.into());
        }
        task.advance_clock(
            CostKind::Project,
            RowStats { count: std::mem::take(&mut self.rejected_count), bytes: 0 },
        )
    }

    /// Accounts for the time and the heap of `output_batch`. An empty one ends the join.
    pub async fn end_batch(
        &mut self,
        task: &mut Task,
        output_batch: &RowBatch,
        format_key: impl FnOnce() -> Option<String>,
    ) -> ExecutionResult<()> {
        self.record_rejections(task)?;
        let rows = measure_batch(output_batch);
        if output_batch.is_empty() {
            self.queue.close(task).await?;
        } else {
            self.queue.add_batch(task, rows, std::mem::take(&mut self.was_drained), format_key).await?;
        }
        task.advance_clock(CostKind::Project, rows)
    }

    #[inline]
    fn emit_row(&self, pair: [UnsafeRow<'_>; 2], output_batch: &mut RowBatch) {
        output_batch.push_with(|output| self.projection.write_row(pair, output));
    }
}

fn create_null_row(schema: &Schema) -> Vec<u8> {
    let mut row = Vec::new();
    let mut writer = UnsafeRowWriter::new(&mut row, schema.len());
    schema.iter().for_each(|field| writer.write_value(FieldValue::Null, &field.data_type));
    row
}
