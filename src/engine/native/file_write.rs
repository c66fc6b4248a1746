//! Accounts for the heap that Spark's Parquet writer would hold during a write.

use super::operator::{BatchOperator, BoxedOperator};
use crate::consumers::{ExecutionResult, HeapBuffer, Task, UntrackedHeapReservation};
use crate::io::CompressionFormat;
use crate::metrics::HeapConsumer;
use crate::row::{RowBatch, RowKey, Schema, UnsafeRow};

/// The stored row size is measured again each time that a file's row count has grown by this factor.
const SAMPLING_GROWTH_FACTOR: u64 = 2;

/// Passes on rows that are sorted by their partition columns, whose every value is one file.
pub struct FileWrite<'a> {
    input: BoxedOperator<'a>,
    partition_key: RowKey,
    stored_column_count: usize,
    /// The last row of the previous batch.
    last_row: Option<Vec<u8>>,
    /// The rows of the open file, in whole batches.
    file_row_count: u64,
    /// The compressed size of a row, and the file's row count when it was measured.
    stored_row_bytes: f64,
    sampled_row_count: u64,
    reservation: UntrackedHeapReservation,
}

impl<'a> FileWrite<'a> {
    /// Creates the operator for rows of `schema`.
    pub fn new(
        task: &mut Task,
        input: BoxedOperator<'a>,
        schema: &Schema,
        partition_columns: &[usize],
    ) -> Self {
        Self {
            input,
            partition_key: RowKey::ascending(schema, partition_columns),
            stored_column_count: schema.len() - partition_columns.len(),
            last_row: None,
            file_row_count: 0,
            stored_row_bytes: 0.0,
            sampled_row_count: 0,
            reservation: UntrackedHeapReservation::new(task, HeapConsumer::FileWriter),
        }
    }
}

impl BatchOperator for FileWrite<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        self.input.fill_batch_boxed(task, output_batch).await?;
        let Some(row) = output_batch.iter().last() else {
            return self.reservation.resize(task, 0, None).await;
        };
        let last_row = self.last_row.get_or_insert_with(|| row.to_vec());
        if self.partition_key.compare(UnsafeRow(last_row), UnsafeRow(row)).is_eq() {
            self.file_row_count += output_batch.len() as u64;
        } else {
            self.file_row_count = 0;
            row.clone_into(last_row);
        }
        if self.file_row_count > SAMPLING_GROWTH_FACTOR * self.sampled_row_count {
            let format = CompressionFormat::new(task.settings(), true);
            let stored_bytes = format
                .measure_compressed_size(output_batch.as_framed_bytes())
                .expect("compressing in memory cannot fail");
            self.stored_row_bytes = stored_bytes as f64 / output_batch.len() as f64;
            self.sampled_row_count = self.file_row_count;
        }
        let buffer = HeapBuffer::for_writer(
            self.file_row_count,
            self.stored_row_bytes,
            self.stored_column_count,
            task.settings(),
        );
        self.reservation.resize(task, buffer.size, None).await
    }
}
