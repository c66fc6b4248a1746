//! The rows of a generated table. Every value is a hash of the row id, so Spark SQL can generate the
//! same rows and each row can be generated independently.

use core::fmt::NumBuffer;
use std::ops::Range;

use super::column_rows::ColumnRowWriter;
use super::row_random::{OrdinalSampler, RowRandom, hash_row_id};
use super::unsafe_row::{set_long, set_word};
use super::{ColumnGenerator, RowBatch, UnsafeRow, UnsafeRowWriter, read_frame};
use crate::scenario::{KeyType, Table};

// The index of the random stream for each generated property. The key uses 0, 1 and 3.
const VALUE_STREAM: i64 = 2;
const FIRST_PAYLOAD_STREAM: i64 = 4;
const PAYLOAD_WIDTH_STREAM: i64 = -1;

/// Generates selected columns of a synthetic table, deterministically from row ids.
pub struct RowGenerator {
    table: Table,
    columns: Vec<usize>,
    key_sampler: OrdinalSampler,
    /// One for each column that the table declares.
    column_generators: Vec<ColumnGenerator>,
}

impl RowGenerator {
    /// A string key is this prefix followed by the numeric key in decimal.
    pub const STRING_KEY_PREFIX: &str = "key-";

    /// `columns` are indices into [`Table::schema`].
    pub fn new(table: &Table, columns: &[usize]) -> Self {
        let Table { keys, unique_keys, zipf, .. } = *table;
        Self {
            table: table.clone(),
            columns: columns.to_vec(),
            key_sampler: OrdinalSampler::new(
                keys,
                unique_keys,
                zipf,
                table.hot_per_million(),
                table.null_per_million(),
            ),
            column_generators: table.columns.iter().map(ColumnGenerator::new).collect(),
        }
    }

    /// Generates rows from the front of `row_ids`, advancing the range, until `batch` is about full.
    pub fn fill_batch(&self, row_ids: &mut Range<u64>, batch: &mut RowBatch) {
        if !self.column_generators.is_empty() {
            return self.fill_declared_columns(row_ids, batch);
        }
        let is_fixed_width = |column: &usize| match column {
            0 => self.table.key_type == KeyType::Long,
            1 => true,
            _ => self.table.min_payload_bytes == self.table.payload_bytes,
        };
        if self.columns.iter().all(is_fixed_width) && !row_ids.is_empty() {
            return self.fill_by_column(row_ids, batch);
        }
        while !batch.is_full()
            && let Some(row_id) = row_ids.next()
        {
            batch.push_with(|output| self.write_row(row_id, output));
        }
    }

    fn fill_declared_columns(&self, row_ids: &mut Range<u64>, batch: &mut RowBatch) {
        let definitions = self.columns.iter().map(|&index| &self.table.columns[index]);
        let variable_definitions = definitions.clone().filter(|column| !column.data_type.is_fixed_width());
        let variable_bytes: f64 =
            variable_definitions.map(|column| column.estimate_value_bytes() + 8.0).sum();
        let row_bytes = UnsafeRow::compute_fixed_bytes(self.columns.len()) + variable_bytes as usize;
        let batch_ids =
            row_ids.start..row_ids.end.min(row_ids.start + batch.count_remaining_slots(row_bytes) as u64);
        row_ids.start = batch_ids.end;
        let id_hashes = Vec::from_iter(batch_ids.clone().map(hash_row_id));
        let generate_column =
            |&index: &usize| self.column_generators[index].generate_batch(batch_ids.start, &id_hashes);
        let columns = Vec::from_iter(self.columns.iter().map(generate_column));
        ColumnRowWriter::new(definitions.map(|column| &column.data_type)).append_rows(
            &columns,
            id_hashes.len(),
            batch,
        );
    }

    /// Fast path for fixed-width rows: replicates the first row, then overwrites each column.
    fn fill_by_column(&self, row_ids: &mut Range<u64>, batch: &mut RowBatch) {
        let mut first_row = Vec::new();
        self.write_row(row_ids.start, &mut first_row);
        let batch_ids = row_ids.start
            ..row_ids.end.min(row_ids.start + batch.count_remaining_slots(first_row.len()) as u64);
        row_ids.start = batch_ids.end;
        let row_random: Vec<_> = batch_ids.clone().map(|row_id| self.create_row_random(row_id)).collect();
        let mut copies = batch.push_copies(&first_row, row_random.len());
        let mut payload_word_index = UnsafeRow::compute_fixed_bytes(self.columns.len()) / 8;
        for (field_index, column) in self.columns.iter().enumerate() {
            let rows = copies.iter_records_mut().zip(row_random.iter().copied());
            match column {
                0 => rows.zip(batch_ids.clone()).for_each(|((row, row_random), row_id)| {
                    set_long(row, field_index, self.key_sampler.sample_nullable(row_id, row_random))
                }),
                1 => rows.for_each(|(row, row_random)| {
                    set_word(row, 1 + field_index, generate_value(row_random) as u64)
                }),
                _ => {
                    let random_bytes = self.table.payload_random_bytes.min(self.table.payload_bytes) as usize;
                    rows.for_each(|(row, row_random)| {
                        row_random.write_hex_digits(
                            FIRST_PAYLOAD_STREAM,
                            &mut row[8 * payload_word_index..][..random_bytes],
                        )
                    });
                    payload_word_index += self.table.payload_bytes.div_ceil(8) as usize;
                }
            }
        }
    }

    /// Appends the row with id `row_id` to `output`, without a length prefix.
    #[inline]
    pub fn write_row(&self, row_id: u64, output: &mut Vec<u8>) {
        if !self.column_generators.is_empty() {
            let mut batch = RowBatch::default();
            self.fill_declared_columns(&mut (row_id..row_id + 1), &mut batch);
            return output.extend_from_slice(read_frame(batch.as_framed_bytes(), 0));
        }
        let row_random = self.create_row_random(row_id);
        let mut row = UnsafeRowWriter::new(output, self.columns.len());
        for column in &self.columns {
            match column {
                0 => match (self.key_sampler.sample_nullable(row_id, row_random), self.table.key_type) {
                    (None, _) => row.write_null(),
                    (Some(key), KeyType::Long) => row.write_long(key),
                    (Some(key), KeyType::String) => {
                        row.write_bytes_with(|output| Self::write_string_key(key, output))
                    }
                },
                1 => row.write_long(generate_value(row_random)),
                _ => row.write_bytes_with(|output| self.write_payload(row_random, output)),
            }
        }
    }

    /// Returns the numeric key of `row_id`, for either key type, or `None` for a null key.
    pub fn generate_key(&self, row_id: u64) -> Option<i64> {
        self.key_sampler.sample_nullable(row_id, self.create_row_random(row_id))
    }

    /// Appends the string form of `key`, such as `key-7`, to `output`.
    pub fn write_string_key(key: i64, output: &mut Vec<u8>) {
        output.extend_from_slice(Self::STRING_KEY_PREFIX.as_bytes());
        output.extend_from_slice(key.format_into(&mut NumBuffer::new()).as_bytes());
    }

    #[inline]
    fn create_row_random(&self, row_id: u64) -> RowRandom {
        RowRandom { id_hash: hash_row_id(row_id), first_stream: self.table.seed.wrapping_mul(1000) }
    }

    #[inline]
    fn write_payload(&self, row_random: RowRandom, output: &mut Vec<u8>) {
        let Table { payload_bytes, min_payload_bytes, payload_random_bytes, .. } = self.table;
        let width = row_random.sample_length(PAYLOAD_WIDTH_STREAM, min_payload_bytes, payload_bytes);
        let start = output.len();
        let random_bytes = payload_random_bytes.min(width) as usize;
        output.resize(start + width as usize, b'.');
        row_random.write_hex_digits(FIRST_PAYLOAD_STREAM, &mut output[start..start + random_bytes]);
    }
}

#[inline]
fn generate_value(row_random: RowRandom) -> i64 {
    row_random.sample_stream(VALUE_STREAM).rem_euclid(1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columnar_fill_matches_row_by_row_generation() {
        let table = Table {
            payload_bytes: 45,
            min_payload_bytes: 45,
            payload_random_bytes: 19,
            null_share: 0.5,
            ..Table::new(9000, 1)
        };
        for columns in [&[0, 1, 2][..], &[2, 0], &[1], &[2, 2], &[]] {
            let generator = RowGenerator::new(&table, columns);
            let mut row_ids = table.get_row_id_range(0);
            while !row_ids.is_empty() {
                let mut actual = RowBatch::default();
                let mut expected = RowBatch::default();
                let first_id = row_ids.start;
                generator.fill_batch(&mut row_ids, &mut actual);
                (first_id..row_ids.start)
                    .for_each(|row_id| expected.push_with(|output| generator.write_row(row_id, output)));
                assert!(actual == expected, "{columns:?} from row {first_id}");
            }
        }
    }

    #[test]
    fn pads_hex_payload_with_dots_at_every_width() {
        let table =
            Table { payload_bytes: 30, min_payload_bytes: 3, payload_random_bytes: 19, ..Table::new(500, 1) };
        let mut batch = RowBatch::default();
        RowGenerator::new(&table, &[2]).fill_batch(&mut table.get_row_id_range(0), &mut batch);
        let payloads: Vec<_> = batch.iter().map(|row| UnsafeRow(row).get_bytes(0)).collect();
        assert_eq!(payloads.iter().map(|payload| payload.len()).min(), Some(3));
        assert_eq!(payloads.iter().map(|payload| payload.len()).max(), Some(30));
        for payload in payloads {
            let (hex_digits, padding) = payload.split_at(payload.len().min(19));
            assert!(hex_digits.iter().all(u8::is_ascii_hexdigit) && padding.iter().all(|&byte| byte == b'.'));
        }
    }
}
