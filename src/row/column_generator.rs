//! The values of a generated table's declared columns.

use super::row_random::{OrdinalSampler, RowRandom, encode_hex, hash_row_id};
use super::{DataType, FieldValue};
use crate::datasource::ColumnBatch;
use crate::scenario::GeneratedColumn;
use crate::schema::datetime::MICROS_PER_SECOND;

const ITEM_COUNT_STREAM: i64 = 2;
/// Of the streams that are seeded by a string's ordinal. Those from 0 give its random digits.
const STRING_LENGTH_STREAM: i64 = -1;
const FIRST_SECOND: i64 = GeneratedColumn::FIRST_DAY * 86_400;

/// Generates one declared column, deterministically from row ids.
pub struct ColumnGenerator {
    column: GeneratedColumn,
    sampler: OrdinalSampler,
}

impl ColumnGenerator {
    /// Creates the generator of `column`.
    pub fn new(column: &GeneratedColumn) -> Self {
        let GeneratedColumn { distinct, unique, zipf, .. } = *column;
        let sampler =
            OrdinalSampler::new(distinct, unique, zipf, column.hot_per_million(), column.null_per_million());
        Self { column: column.clone(), sampler }
    }

    /// The ordinal of the value in row `row_id`, or `None` if the value or the array is null.
    pub fn generate_ordinal(&self, row_id: u64) -> Option<i64> {
        self.sampler.sample_nullable(row_id, self.create_row_random(hash_row_id(row_id)))
    }

    /// The value or array item that `ordinal` denotes. A string is written to `scratch`, which is cleared first.
    pub fn create_value<'a>(&self, ordinal: i64, scratch: &'a mut Vec<u8>) -> FieldValue<'a> {
        scratch.clear();
        match self.column.scalar_type() {
            DataType::String => {
                self.write_string(ordinal, scratch);
                FieldValue::Bytes(scratch)
            }
            DataType::Double => FieldValue::Double(f64::from_bits(self.to_word(ordinal) as u64)),
            data_type => FieldValue::from_unscaled(self.to_word(ordinal).into(), data_type),
        }
    }

    /// The column's values in the rows from `first_row_id`, whose id hashes are `id_hashes`.
    pub(super) fn generate_batch(&self, first_row_id: u64, id_hashes: &[u64]) -> ColumnBatch {
        let mut cells = ColumnBatch { words: Vec::with_capacity(id_hashes.len()), ..Default::default() };
        let rows = id_hashes.iter().map(|&id_hash| self.create_row_random(id_hash));
        if self.column.data_type.is_nested() {
            let mut items = ColumnBatch::default();
            for row_random in rows {
                if self.sampler.is_null(row_random) {
                    cells.push_null();
                    continue;
                }
                let item_count = self.sample_item_count(row_random);
                cells.words.push(ColumnBatch::pack_span(items.words.len(), item_count as usize));
                items
                    .words
                    .extend((0..item_count).map(|item_index| self.sample_item(row_random, item_index)));
            }
            self.convert_ordinals(&mut items);
            cells.children.push(items);
        } else {
            for (row_id, row_random) in (first_row_id..).zip(rows) {
                match self.sampler.sample_nullable(row_id, row_random) {
                    Some(ordinal) => cells.words.push(ordinal),
                    None => cells.push_null(),
                }
            }
            self.convert_ordinals(&mut cells);
        }
        cells
    }

    #[inline]
    fn create_row_random(&self, id_hash: u64) -> RowRandom {
        RowRandom { id_hash, first_stream: self.column.stream }
    }

    #[inline]
    fn sample_item_count(&self, row_random: RowRandom) -> u32 {
        row_random.sample_length(ITEM_COUNT_STREAM, self.column.min_items.into(), self.column.items.into())
            as u32
    }

    #[inline]
    fn sample_item(&self, row_random: RowRandom, item_index: u32) -> i64 {
        self.sampler.sample_ordinal(0, |stream| row_random.sample_item_stream(stream, item_index))
    }

    /// Replaces each ordinal in `cells` with the word of its value.
    fn convert_ordinals(&self, cells: &mut ColumnBatch) {
        let data_type = self.column.scalar_type();
        if data_type.is_fixed_width() {
            cells.words.iter_mut().for_each(|word| *word = self.to_word(*word));
        } else {
            let ordinals = cells.words.split_off(0);
            cells.text.reserve(ordinals.len() * self.column.bytes as usize);
            for ordinal in ordinals {
                match data_type {
                    DataType::String => cells.push_text_with(|output| self.write_string(ordinal, output)),
                    _ => cells.push_decimal(ordinal.into()),
                }
            }
        }
        for &row_index in &cells.null_rows {
            cells.words[row_index as usize] = 0;
        }
    }

    /// The word of a fixed-width value, or the unscaled value of a decimal.
    #[inline]
    fn to_word(&self, ordinal: i64) -> i64 {
        match self.column.scalar_type() {
            DataType::Double => (ordinal as f64 / 100.0).to_bits() as i64,
            DataType::Date => ordinal + GeneratedColumn::FIRST_DAY,
            DataType::Timestamp => (ordinal + FIRST_SECOND) * MICROS_PER_SECOND,
            DataType::Boolean => (ordinal == 1).into(),
            _ => ordinal,
        }
    }

    /// Appends the ordinal in hex, `-`, the random digits and dots, cut to the sampled length.
    #[inline]
    fn write_string(&self, ordinal: i64, output: &mut Vec<u8>) {
        let GeneratedColumn { bytes, min_bytes, random_bytes, .. } = self.column;
        let random = RowRandom { id_hash: hash_row_id(ordinal as u64), first_stream: 0 };
        let start = output.len();
        let end = start + random.sample_length(STRING_LENGTH_STREAM, min_bytes, bytes) as usize;
        output.extend_from_slice(&encode_hex(ordinal as u64)[(ordinal | 1).leading_zeros() as usize / 4..]);
        output.push(b'-');
        let random_start = output.len().min(end);
        output.resize(end, b'.');
        let random_end = end.min(random_start + random_bytes as usize);
        random.write_hex_digits(0, &mut output[random_start..random_end]);
    }
}
