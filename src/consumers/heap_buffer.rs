//! Heap buffers whose size is estimated before a task runs, such as those of a Parquet reader.

use super::task_error::MAX_ROW_BYTES;
use super::{ExecutionResult, Task, TaskError, UntrackedHeapReservation};
use crate::calibration::{DICTIONARY_VALUE_BYTES, WRITER_COLUMN_BYTES};
use crate::conf::Settings;
use crate::memory::Footprint;
use crate::metrics::{FailureCause, HeapConsumer};
use crate::scenario::Table;
use crate::scenario::imported::{BufferKind, UntrackedBuffer};
use crate::units::MIB;

/// Parquet's default row group size. Readers and writers buffer a whole one. ORC's stripe is smaller.
pub const ROW_GROUP_BYTES: f64 = 128.0 * MIB as f64;
/// The peak heap usage of a column vector per byte of its values. It grows to twice the required size, so
/// its capacity is 1 to 2 times the values, and the previous array is live during the copy.
pub const VECTOR_GROWTH_FACTORS: (f64, f64) = (1.5, 3.0);
/// The index of `payload` among a table's columns.
const PAYLOAD_INDEX: usize = 2;
/// The decoded size of a table's key or value.
const LONG_BYTES: f64 = 8.0;

/// One operator's untracked heap usage.
#[derive(Clone, Copy, Debug)]
pub struct HeapBuffer {
    pub consumer: HeapConsumer,
    pub size: Footprint,
}

/// The reservations of the [`HeapBuffer`]s that an operator releases when its input ends.
#[derive(Debug, Default)]
pub struct ReaderReservations(Vec<UntrackedHeapReservation>);

/// The mean bytes per row of the columns that a scan reads.
struct ScanSize {
    /// In the files.
    stored_bytes: f64,
    /// Of the strings and nested values, after decoding.
    variable_bytes: f64,
    /// Of the largest such column.
    max_column_bytes: f64,
}

impl ScanSize {
    /// `stored_row_bytes` is the size of all columns in the files.
    fn new(table: &Table, columns: &[usize], stored_row_bytes: f64) -> Self {
        if table.is_keyed() {
            let min_payload_bytes =
                if table.files.is_some() { table.payload_bytes } else { table.min_payload_bytes };
            let payload_bytes = table.payload_bytes.midpoint(min_payload_bytes) as f64;
            let variable_bytes = if columns.contains(&PAYLOAD_INDEX) { payload_bytes } else { 0.0 };
            let stored_bytes = stored_row_bytes.min(variable_bytes + 2.0 * LONG_BYTES);
            return Self { stored_bytes, variable_bytes, max_column_bytes: variable_bytes };
        }
        let mut size = Self { stored_bytes: 0.0, variable_bytes: 0.0, max_column_bytes: 0.0 };
        for &index in columns {
            let decoded_bytes = table.estimate_column_bytes(index);
            let (data_type, stored_bytes) = match &table.files {
                Some(source) => {
                    let total_bytes = source.files.estimate_column_size(index).stored_bytes;
                    (
                        &source.files.columns[index].data_type,
                        total_bytes as f64 / source.stored_row_count().max(1) as f64,
                    )
                }
                None => (&table.columns[index].data_type, decoded_bytes),
            };
            size.stored_bytes = stored_row_bytes.min(size.stored_bytes + stored_bytes);
            if !data_type.is_fixed_width() {
                size.variable_bytes += decoded_bytes;
                size.max_column_bytes = size.max_column_bytes.max(decoded_bytes);
            }
        }
        size
    }
}

impl HeapBuffer {
    /// The row group and the batch with which a task reads `columns` of `partition`.
    /// Empty unless `table` is stored as Parquet.
    pub fn list_for_scan(table: &Table, columns: &[usize], partition: u32, settings: &Settings) -> Vec<Self> {
        let Some(stored_size) = table.parquet_size else { return Vec::new() };
        let row_ids = table.get_row_id_range(partition);
        let row_count = (row_ids.end - row_ids.start) as f64;
        let stored_row_bytes = stored_size.bytes as f64 / table.rows.max(1) as f64;
        let scan = ScanSize::new(table, columns, stored_row_bytes);
        let file_row_count = (table.rows as f64 / stored_size.file_count.max(1) as f64).ceil();
        let group_row_count = row_count.min(file_row_count).min((ROW_GROUP_BYTES / stored_row_bytes).ceil());
        let chunk_bytes = group_row_count * scan.stored_bytes;

        // A batch ends with its row group, but a writer checks the group's size only at intervals.
        let batch_rows = row_count.min(settings.parquet_batch_rows as f64);
        let vector_rows = batch_rows.min(group_row_count);
        let (min_factor, max_factor) = VECTOR_GROWTH_FACTORS;
        let batch_size = Footprint {
            max_array_bytes: (vector_rows * scan.max_column_bytes) as u64,
            ..Footprint::from_range(
                min_factor * (vector_rows * scan.variable_bytes),
                max_factor * batch_rows * scan.variable_bytes,
            )
        };
        vec![
            Self { consumer: HeapConsumer::ReaderRowGroup, size: Footprint::from_range(0.0, chunk_bytes) },
            Self { consumer: HeapConsumer::ReaderBatch, size: batch_size },
        ]
    }

    /// The bound on a writer whose open file has `row_count` rows of `stored_row_bytes`, in `column_count` columns.
    pub fn for_writer(
        row_count: u64,
        stored_row_bytes: f64,
        column_count: usize,
        settings: &Settings,
    ) -> Self {
        let buffers = UntrackedBuffer::list_for_writer(stored_row_bytes, column_count, true);
        let max_sizes = buffers.map(|buffer| buffer.estimate_bytes(row_count as f64, 0.0, 1.0, settings).1);
        Self { consumer: HeapConsumer::FileWriter, size: Footprint::from_range(0.0, max_sizes.iter().sum()) }
    }

    /// Reserves `buffers` until the end of `task`, or until a reader's are released through the result.
    pub async fn reserve_all(task: &mut Task, buffers: &[Self]) -> ExecutionResult<ReaderReservations> {
        let mut reader_reservations = Vec::new();
        for &Self { consumer, size } in buffers {
            let mut reservation = UntrackedHeapReservation::new(task, consumer);
            reservation.resize(task, size, None).await?;
            if consumer == HeapConsumer::ReaderBatch && size.max_array_bytes > MAX_ROW_BYTES {
                let message = "java.lang.RuntimeException: Cannot reserve additional contiguous bytes in the \
                               vectorized reader (integer overflow).";
                return Err(TaskError::from_failure(
                    FailureCause::HeapExhausted,
                    consumer,
                    size.max_array_bytes,
                    MAX_ROW_BYTES,
                    message.to_owned(),
                ));
            }
            if matches!(consumer, HeapConsumer::ReaderRowGroup | HeapConsumer::ReaderBatch) {
                reader_reservations.push(reservation);
            }
        }
        Ok(ReaderReservations(reader_reservations))
    }
}

impl UntrackedBuffer {
    /// The row group and the column encoders of a writer. Unless it `has_one_file` open, it can buffer all rows.
    pub(crate) fn list_for_writer(
        stored_row_bytes: f64,
        column_count: usize,
        has_one_file: bool,
    ) -> [Self; 2] {
        let row_group = Self {
            max_rows: has_one_file.then(|| (ROW_GROUP_BYTES / stored_row_bytes).ceil() as u64),
            ..Self::from_bound(BufferKind::FileWriter, stored_row_bytes)
        };
        [row_group, Self::from_columns(BufferKind::FileWriter, column_count, WRITER_COLUMN_BYTES)]
    }

    /// The pages and dictionaries of `column_count` columns, each of which grows to `column_bytes`.
    pub(crate) fn from_columns(kind: BufferKind, column_count: usize, column_bytes: u64) -> Self {
        Self {
            max_rows: Some(column_bytes / DICTIONARY_VALUE_BYTES),
            ..Self::from_bound(kind, column_count as f64 * DICTIONARY_VALUE_BYTES as f64)
        }
    }
}

impl ReaderReservations {
    /// Releases the buffers, as closing the reader does.
    pub async fn release(&mut self, task: &mut Task) -> ExecutionResult<()> {
        while let Some(mut reservation) = self.0.pop() {
            reservation.resize(task, 0, None).await?;
        }
        Ok(())
    }
}
