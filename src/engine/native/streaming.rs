//! Streaming operators, which buffer no rows and acquire no memory.

use std::ops::Range;

use super::operator::{BatchOperator, BoxedOperator, OperatorInput, measure_batch};
use crate::consumers::{CostKind, ExecutionResult, RowStats, Task};
use crate::row::expression::Expression;
use crate::row::{
    FileRowReader, Projection, RowBatch, RowGenerator, RowPredicate, RowProjector, Schema, UnsafeRow,
};

/// A projection's batch is split only above this size, so that adding a column does not leave a small second one.
const MAX_PROJECTED_BYTES: usize = 2 * RowBatch::TARGET_BYTES;

/// Scans the `row_ids` range of a generated table.
pub struct GeneratorScan {
    pub generator: RowGenerator,
    pub row_ids: Range<u64>,
}

impl BatchOperator for GeneratorScan {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        self.generator.fill_batch(&mut self.row_ids, output);
        task.advance_clock(CostKind::Scan, measure_batch(output))
    }
}

impl BatchOperator for FileRowReader<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        FileRowReader::fill_batch(self, output)?;
        task.advance_clock(CostKind::Scan, measure_batch(output))
    }
}

/// Emits at most one batch per input batch, which is no larger than it unless columns are repeated.
struct BatchMapper<'a, F> {
    input: OperatorInput<'a>,
    map_batch: F,
}

impl<F: FnMut(&RowBatch, &mut RowBatch) -> ExecutionResult<()> + Send> BatchOperator for BatchMapper<'_, F> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        while output.is_empty() && self.input.next_batch(task).await? {
            (self.map_batch)(self.input.batch(), output)?;
            task.advance_clock(CostKind::Project, measure_batch(self.input.batch()))?;
        }
        Ok(())
    }
}

/// Returns an operator that copies fields of each row through `projection`.
pub fn select_columns<'a>(input: OperatorInput<'a>, projection: Projection) -> BoxedOperator<'a> {
    let map_batch = move |batch: &RowBatch, output: &mut RowBatch| -> ExecutionResult<()> {
        batch
            .iter()
            .for_each(|row| output.push_with(|output| projection.write_row([UnsafeRow(row)], output)));
        Ok(())
    };
    Box::new(BatchMapper { input, map_batch })
}

/// Returns an operator that emits the rows of `schema` for which `condition` is true.
pub fn filter_rows<'a>(
    input: OperatorInput<'a>,
    schema: &Schema,
    condition: &Expression<usize>,
    is_ansi: bool,
) -> BoxedOperator<'a> {
    let mut predicate = RowPredicate::new(condition, schema, is_ansi);
    let map_batch = move |batch: &RowBatch, output: &mut RowBatch| -> ExecutionResult<()> {
        Ok(predicate.filter_batch(batch, output)?)
    };
    Box::new(BatchMapper { input, map_batch })
}

/// Returns an operator that evaluates `expressions` on each row of `schema`.
pub fn project_rows<'a>(
    input: OperatorInput<'a>,
    schema: &Schema,
    expressions: &[Expression<usize>],
    is_ansi: bool,
) -> BoxedOperator<'a> {
    let columns: Option<Vec<_>> =
        expressions.iter().map(|expression| expression.as_column().copied()).collect();
    match columns {
        Some(columns) if columns.len() <= schema.len() => {
            select_columns(input, Projection::from_columns(schema, &columns))
        }
        _ => expand_rows(input, schema, &[expressions.to_vec()], is_ansi),
    }
}

/// Returns Spark's `ExpandExec`, which emits one row per projection for each row of `schema`.
pub fn expand_rows<'a>(
    input: OperatorInput<'a>,
    schema: &Schema,
    projections: &[Vec<Expression<usize>>],
    is_ansi: bool,
) -> BoxedOperator<'a> {
    Box::new(ExpandOperator {
        input,
        projector: RowProjector::from_projections(
            &mut projections.iter().map(Vec::as_slice),
            schema,
            is_ansi,
        ),
        projection_count: projections.len() as u64,
        is_batch_consumed: true,
    })
}

struct ExpandOperator<'a> {
    input: OperatorInput<'a>,
    projector: RowProjector,
    projection_count: u64,
    is_batch_consumed: bool,
}

impl BatchOperator for ExpandOperator<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        if self.is_batch_consumed && self.input.next_batch(task).await? {
            let RowStats { count, bytes } = measure_batch(self.input.batch());
            let projected_rows =
                RowStats { count: count * self.projection_count, bytes: bytes * self.projection_count };
            task.advance_clock(CostKind::Project, projected_rows)?;
        }
        self.is_batch_consumed =
            self.projector.project_until(self.input.batch(), output, MAX_PROJECTED_BYTES)?;
        Ok(())
    }
}

/// Emits the first `remaining_row_count` rows and leaves the rest of the input unread.
pub struct LimitOperator<'a> {
    pub input: OperatorInput<'a>,
    pub remaining_row_count: u64,
    /// Whether to zero the shuffle read metrics at the limit: Spark reports them only at end of input.
    pub hides_shuffle_read: bool,
}

impl BatchOperator for LimitOperator<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        if self.remaining_row_count > 0 && self.input.next_batch(task).await? {
            self.input
                .batch()
                .iter()
                .take(self.remaining_row_count as usize)
                .for_each(|row| output.push(row));
            self.remaining_row_count -= output.len() as u64;
            if self.remaining_row_count == 0 && self.hides_shuffle_read {
                (task.metrics.shuffle_read_records, task.metrics.shuffle_read_bytes) = (0, 0);
            }
        }
        Ok(())
    }
}
