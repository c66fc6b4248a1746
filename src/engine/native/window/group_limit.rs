//! Drops the rows whose rank within their key exceeds a limit, without buffering any.

use crate::consumers::{CostKind, ExecutionResult, Task};
use crate::engine::native::operator::{BatchOperator, OperatorInput, measure_batch};
use crate::row::expression::SortOrder;
use crate::row::window::RankKind;
use crate::row::{RowBatch, RowKey, Schema, UnsafeRow};

/// Spark's `WindowGroupLimitExec`.
pub struct GroupLimit<'a> {
    input: OperatorInput<'a>,
    key: RowKey,
    order: RowKey,
    rank_kind: RankKind,
    max_rank: u64,
    /// The first row of the current key or, while it is within the limit, of the current peers.
    reference_row: Vec<u8>,
    /// The rows of the current key so far, and the rank of the last.
    row_count: u64,
    rank: u64,
}

impl<'a> GroupLimit<'a> {
    /// Creates the operator. `input` has `schema`, and is sorted by `keys` and then by `order`.
    pub fn new(
        input: OperatorInput<'a>,
        schema: &Schema,
        keys: &[usize],
        order: &[SortOrder<usize>],
        rank_kind: RankKind,
        max_rank: u64,
    ) -> Self {
        let (key, order) = (RowKey::ascending(schema, keys), RowKey::from_sort_order(schema, order));
        Self { input, key, order, rank_kind, max_rank, reference_row: Vec::new(), row_count: 0, rank: 0 }
    }
}

impl BatchOperator for GroupLimit<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        // Without keys, Spark stops reading at the first row above the limit.
        while output_batch.is_empty()
            && (self.rank <= self.max_rank || !self.key.0.is_empty())
            && self.input.next_batch(task).await?
        {
            for row in self.input.batch().iter() {
                let is_equal =
                    |key: &RowKey| key.compare(UnsafeRow(&self.reference_row), UnsafeRow(row)).is_eq();
                if self.row_count == 0 || !is_equal(&self.key) {
                    row.clone_into(&mut self.reference_row);
                    (self.row_count, self.rank) = (0, 1);
                } else if self.rank_kind == RankKind::RowNumber {
                    self.rank += 1;
                } else if self.rank <= self.max_rank && !is_equal(&self.order) {
                    row.clone_into(&mut self.reference_row);
                    self.rank = 1 + if self.rank_kind == RankKind::Rank { self.row_count } else { self.rank };
                }
                self.row_count += 1;
                if self.rank <= self.max_rank {
                    output_batch.push(row);
                }
            }
            task.advance_clock(CostKind::Project, measure_batch(self.input.batch()))?;
        }
        Ok(())
    }
}
