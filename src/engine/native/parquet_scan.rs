//! Accounts for the heap that Spark's Parquet reader would hold during a scan.

use super::operator::{BatchOperator, BoxedOperator};
use crate::consumers::{ExecutionResult, HeapBuffer, ReaderReservations, Task};
use crate::row::RowBatch;

/// A scan that holds its reader's buffers until its rows end.
pub struct ParquetScan<'a> {
    rows: BoxedOperator<'a>,
    buffers: Vec<HeapBuffer>,
    /// `None` before the first batch.
    reservations: Option<ReaderReservations>,
}

impl<'a> ParquetScan<'a> {
    /// Returns `rows` itself if there are no `buffers`.
    pub fn wrap_scan(rows: BoxedOperator<'a>, buffers: Vec<HeapBuffer>) -> BoxedOperator<'a> {
        if buffers.is_empty() { rows } else { Box::new(Self { rows, buffers, reservations: None }) }
    }
}

impl BatchOperator for ParquetScan<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        let reservations = match &mut self.reservations {
            Some(reservations) => reservations,
            empty => empty.insert(HeapBuffer::reserve_all(task, &self.buffers).await?),
        };
        self.rows.fill_batch_boxed(task, output_batch).await?;
        if output_batch.is_empty() { reservations.release(task).await } else { Ok(()) }
    }
}
