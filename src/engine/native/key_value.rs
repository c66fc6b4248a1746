//! Key-value records in the spill format of Spark's aggregates: key length, key row, value row.

use super::operator::{BatchOperator, OperatorInput};
use super::sort_buffer::RecordOrder;
use crate::consumers::{ExecutionResult, Task};
pub use crate::io::KEY_LENGTH_BYTES;
use crate::row::{
    FieldValue, KeyField, Projection, RowBatch, RowKey, RowOrder, RowProjector, Schema, UnsafeRow,
    UnsafeRowWriter, hash, set_value,
};

/// Returns the key row and the value row of `record`.
#[inline]
pub fn split_record(record: &[u8]) -> (&[u8], &[u8]) {
    let (length, rows) = record.split_first_chunk().expect("a record starts with its key's length");
    rows.split_at(u32::from_le_bytes(*length) as usize)
}

/// Appends a record whose rows are written by `write_key` and `write_value`.
#[inline]
pub fn write_record(
    output: &mut Vec<u8>,
    write_key: impl FnOnce(&mut Vec<u8>),
    write_value: impl FnOnce(&mut Vec<u8>),
) {
    let start = output.len();
    output.extend_from_slice(&[0; KEY_LENGTH_BYTES]);
    write_key(output);
    let length = (output.len() - start - KEY_LENGTH_BYTES) as u32;
    output[start..start + KEY_LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    write_value(output);
}

/// Copies the fields of `key_row`, whose columns are `key`, to `writer`.
#[inline]
pub fn write_key_fields(key: &RowKey, key_row: UnsafeRow<'_>, writer: &mut UnsafeRowWriter<'_>) {
    for KeyField { field_index, data_type, .. } in &key.0 {
        writer.write_value(key_row.get_value(*field_index, data_type), data_type);
    }
}

/// Returns the order of records by `key`, whose fields index the key row.
pub fn create_record_order(key: &RowKey) -> RecordOrder {
    RecordOrder { order: RowOrder::RowKey(key.clone()), row_start: KEY_LENGTH_BYTES }
}

/// Converts each input row to a key-value record.
pub struct KeyValueProjection<'a> {
    input: OperatorInput<'a>,
    key_projection: Projection,
    /// The key's fields of type float or double, whose equal values can differ in their bytes.
    floating_fields: Vec<KeyField>,
    value_projection: Option<Projection>,
}

impl BatchOperator for KeyValueProjection<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        self.input.next_batch(task).await?;
        self.convert_batch(output);
        Ok(())
    }
}

impl<'a> KeyValueProjection<'a> {
    /// Returns the records of `input`, keyed by the columns `keys` of `schema`. Without a `value_projection`,
    /// the value is the entire input row.
    pub fn open(
        input: OperatorInput<'a>,
        schema: &Schema,
        keys: &[usize],
        value_projection: Option<Projection>,
    ) -> OperatorInput<'a> {
        let mut floating_fields = RowKey::ascending(schema, keys).to_projected().0;
        floating_fields.retain(|field| field.data_type.is_floating());
        let key_projection = Projection::from_columns(schema, keys);
        OperatorInput::new(Box::new(Self { input, key_projection, floating_fields, value_projection }))
    }

    fn convert_batch(&self, output: &mut RowBatch) {
        let batch = self.input.batch();
        if let Some(value) = self
            .value_projection
            .as_ref()
            .filter(|value| value.is_fixed_width() && self.key_projection.is_fixed_width())
            && self.floating_fields.is_empty()
            && let Some(rows) = batch.iter_fixed_length()
        {
            let mut first_record = Vec::new();
            self.project_row(self.input.current_record(), &mut first_record);
            let mut records = output.push_copies(&first_record, batch.len());
            self.key_projection.overwrite_rows(rows.clone(), &mut records, KEY_LENGTH_BYTES);
            return value.overwrite_rows(
                rows,
                &mut records,
                first_record.len() - split_record(&first_record).1.len(),
            );
        }
        batch.iter().for_each(|row| output.push_with(|output| self.project_row(row, output)));
    }

    #[inline(always)]
    fn project_row(&self, row: &[u8], output: &mut Vec<u8>) {
        let value = |output: &mut Vec<u8>| match &self.value_projection {
            Some(value) => value.write_row([UnsafeRow(row)], output),
            None => output.extend_from_slice(row),
        };
        let key = |output: &mut Vec<u8>| {
            let start = output.len();
            self.key_projection.write_row([UnsafeRow(row)], output);
            if !self.floating_fields.is_empty() {
                self.normalize_key(&mut output[start..]);
            }
        };
        write_record(output, key, value);
    }

    fn normalize_key(&self, key: &mut [u8]) {
        for KeyField { field_index, data_type, .. } in &self.floating_fields {
            if let FieldValue::Double(number) = UnsafeRow(key).get_value(*field_index, data_type) {
                set_value(key, *field_index, FieldValue::Double(hash::normalize_double(number)), data_type);
            }
        }
    }
}

/// Replaces the value row of key-value records by its projection.
pub struct ValueProjector {
    projector: RowProjector,
    values: RowBatch,
    projected_values: RowBatch,
}

impl ValueProjector {
    /// `projector` reads the value rows.
    pub fn new(projector: RowProjector) -> Self {
        Self { projector, values: RowBatch::default(), projected_values: RowBatch::default() }
    }

    /// Appends one record to `output` for each of `records`.
    pub fn project_records(&mut self, records: &RowBatch, output: &mut RowBatch) -> ExecutionResult<()> {
        self.values.clear();
        self.projected_values.clear();
        records.iter().for_each(|record| self.values.push(split_record(record).1));
        self.projector.project_batch(&self.values, &mut self.projected_values)?;
        for (record, value) in records.iter().zip(self.projected_values.iter()) {
            output.push_with(|output| {
                output.extend_from_slice(&record[..KEY_LENGTH_BYTES + split_record(record).0.len()]);
                output.extend_from_slice(value);
            });
        }
        Ok(())
    }
}

/// Applies a [`ValueProjector`] to each batch of `input`.
pub struct ValueProjection<'a> {
    pub input: OperatorInput<'a>,
    pub projector: ValueProjector,
}

impl BatchOperator for ValueProjection<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        self.input.next_batch(task).await?;
        self.projector.project_records(self.input.batch(), output)
    }
}
