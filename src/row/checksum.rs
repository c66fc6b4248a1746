//! The checksum of a step's output, which verifies that two engines produced the same rows.

use serde::{Deserialize, Serialize};

use super::hash::{SEED, xxhash64, xxhash64_bytes, xxhash64_long};
use super::{DataType, FieldValue, RowBatch, Schema, UnsafeArray, UnsafeRow};
use crate::metrics::Answer;

/// What is hashed into the output checksum, the sum over rows of `low32(xxhash64(columns))`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DigestMode {
    /// Every column. A list is hashed as two longs: its length, and the sum of `low32(xxhash64(item))`.
    Whole,
    /// Only a list's length is hashed, for steps that retain a nondeterministic subset of a key's items.
    ListLengths,
    /// As `Whole`, but only the columns at these indexes, since the others are not deterministic.
    Columns(Vec<usize>),
}

/// Accumulates the row count and the order-independent checksum of a task's output.
pub struct ChecksumBuilder {
    /// The index and the type of each hashed column.
    columns: Vec<(usize, DataType)>,
    hashes_items: bool,
    /// The totals of the rows added so far.
    pub checksum: Answer,
}

impl ChecksumBuilder {
    /// Creates a builder for rows of `schema`, with a zero checksum.
    pub fn new(schema: &Schema, digest_mode: DigestMode) -> Self {
        let hashes_items = digest_mode != DigestMode::ListLengths;
        let indexes = match digest_mode {
            DigestMode::Whole | DigestMode::ListLengths => (0..schema.len()).collect(),
            DigestMode::Columns(indexes) => indexes,
        };
        let columns = indexes.into_iter().map(|index| (index, schema[index].data_type.clone())).collect();
        Self { columns, hashes_items, checksum: Answer::default() }
    }

    /// Adds every row of `batch` to the row count and the checksum.
    pub fn add_batch(&mut self, batch: &RowBatch) {
        let sum = batch.iter().fold(0, |sum, row| sum + mask_low_32_bits(self.hash_row(UnsafeRow(row))));
        self.checksum += Answer { rows: batch.len() as u64, digest: sum };
    }

    #[inline]
    fn hash_row(&self, row: UnsafeRow<'_>) -> u64 {
        self.columns.iter().fold(SEED.into(), |hash, (field_index, data_type)| {
            self.hash_value(row.get_value(*field_index, data_type), data_type, hash)
        })
    }

    #[inline(always)]
    fn hash_value(&self, value: FieldValue<'_>, data_type: &DataType, hash: u64) -> u64 {
        match value {
            FieldValue::Null => hash,
            FieldValue::Long(long_value) => xxhash64_long(long_value, hash),
            FieldValue::Bytes(bytes) if !data_type.is_nested() => xxhash64_bytes(bytes, hash),
            _ => self.hash_converted_value(value, data_type, hash),
        }
    }

    fn hash_converted_value(&self, value: FieldValue<'_>, data_type: &DataType, hash: u64) -> u64 {
        match (value, data_type) {
            // Rounding to a float hides the order of a summation. The factor moves round numbers off its ties.
            (FieldValue::Double(number), _) => {
                let rounded_number = (number * std::f64::consts::PI) as f32;
                xxhash64(FieldValue::Double(rounded_number.into()), &DataType::Float, hash)
            }
            (FieldValue::Bytes(bytes), DataType::Array(item_type)) => {
                self.hash_list(UnsafeArray::new(bytes, item_type), hash)
            }
            (FieldValue::Bytes(bytes), DataType::Map(entry_types)) => {
                let [keys, values] = UnsafeArray::from_map(bytes, entry_types);
                self.hash_list(values, self.hash_list(keys, hash))
            }
            (FieldValue::Bytes(bytes), DataType::Struct(fields)) => UnsafeRow(bytes)
                .iter_fields(fields)
                .fold(hash, |hash, (value, data_type)| self.hash_value(value, data_type, hash)),
            _ => xxhash64(value, data_type, hash),
        }
    }

    fn hash_list(&self, list: UnsafeArray<'_, '_>, hash: u64) -> u64 {
        let hash = xxhash64_long(list.item_count() as i64, hash);
        if !self.hashes_items {
            return hash;
        }
        let item_hashes = list.iter_items().map(|item| self.hash_value(item, list.item_type(), SEED.into()));
        xxhash64_long(item_hashes.map(mask_low_32_bits).sum::<u64>() as i64, hash)
    }
}

impl std::ops::AddAssign for Answer {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.digest = self.digest.wrapping_add(other.digest);
    }
}

#[inline]
fn mask_low_32_bits(hash: u64) -> u64 {
    hash & 0xffff_ffff
}
