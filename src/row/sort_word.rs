//! Conversion of sort keys to sequences of 64-bit words, for radix sorting.

use std::cmp::Ordering;

use super::hash::{SEED, murmur3_bytes};
use super::order::compute_double_prefix;
use super::{DataType, FieldValue, KeyField, RowKey, UnsafeRow, decimal};

const SIGN_BIT: u64 = 1 << 63;
/// String bytes per sort word. The word's last byte encodes the remaining length.
const STRING_WORD_BYTES: usize = 7;
/// A wide decimal's first word is its value clamped to this magnitude, which keeps it apart from a null's word.
const MAX_DECIMAL_WORD: i64 = i64::MAX - 1;

/// The sort order of a sorter's rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RowOrder {
    /// By the key columns, the first being the most significant.
    RowKey(RowKey),
    /// By the hash of the row's bytes, then by the bytes: Spark's order before a round-robin shuffle.
    RowHash,
}

/// Identifies a sort word: the key field, and the index among that field's words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WordPosition {
    key_field_index: usize,
    word_index: usize,
}

/// The next sort criterion for rows whose sort words have all been equal so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextWord {
    /// The keys are equal.
    None,
    /// The word at this position.
    Position(WordPosition),
    /// No further word applies; use [`RowOrder::compare`].
    Compare,
}

impl KeyField {
    #[inline]
    fn get_null_word(&self) -> u64 {
        if self.nulls_first { 0 } else { u64::MAX }
    }

    #[inline(always)]
    fn compute_sort_word(&self, row: UnsafeRow<'_>, word_index: usize) -> u64 {
        let word = match self.read_value(row) {
            FieldValue::Null => return self.get_null_word(),
            FieldValue::Long(long_value) if word_index == 0 => long_value as u64 ^ SIGN_BIT,
            FieldValue::Double(number) => compute_double_prefix(number),
            FieldValue::Decimal(unscaled) => match word_index {
                0 => unscaled.clamp((-MAX_DECIMAL_WORD).into(), MAX_DECIMAL_WORD.into()) as u64 ^ SIGN_BIT,
                1 => (unscaled >> 64) as u64 ^ SIGN_BIT,
                _ => unscaled as u64,
            },
            FieldValue::Bytes(bytes) if !self.data_type.is_nested() => {
                let remaining_bytes = &bytes[word_index * STRING_WORD_BYTES..];
                read_prefix_word(remaining_bytes) & !0xff
                    | (1 + remaining_bytes.len().min(STRING_WORD_BYTES + 1) as u64)
            }
            // These words only separate values from nulls.
            FieldValue::Long(_) | FieldValue::Bytes(_) => SIGN_BIT,
        };
        if self.is_descending { !word } else { word }
    }

    /// Whether values of a scalar type can differ although they have `word` at `word_index` and equal earlier words.
    #[inline]
    fn has_next_word(&self, word_index: usize, word: u64) -> bool {
        let is_null_word = word_index == 0 && word == self.get_null_word();
        let word = if self.is_descending { !word } else { word };
        match &self.data_type {
            // The smallest or the largest long has the word of a null.
            DataType::Long | DataType::Timestamp => is_null_word,
            _ if is_null_word => false,
            DataType::String | DataType::Binary => word & 0xff > 1 + STRING_WORD_BYTES as u64,
            data_type => {
                let is_clamped = ((word ^ SIGN_BIT) as i64).checked_abs() == Some(MAX_DECIMAL_WORD);
                data_type.is_wide_decimal() && (word_index == 1 || word_index == 0 && is_clamped)
            }
        }
    }

    /// Returns Spark's `SortPrefix`.
    #[inline]
    fn compute_spill_prefix(&self, row: UnsafeRow<'_>) -> u64 {
        let integer_digits = match self.data_type {
            DataType::Decimal { precision, scale } => precision - scale,
            _ => 0,
        };
        let has_long_prefix = integer_digits <= DataType::MAX_LONG_DIGITS;
        let scale = self.data_type.scale();
        match self.read_value(row) {
            FieldValue::Long(long_value) => long_value as u64,
            FieldValue::Double(number) => compute_double_prefix(number),
            FieldValue::Decimal(unscaled) if has_long_prefix => {
                decimal::rescale(unscaled, scale, DataType::MAX_LONG_DIGITS - integer_digits).unwrap_or(0)
                    as u64
            }
            FieldValue::Decimal(unscaled) => compute_double_prefix(decimal::to_double(unscaled, scale)),
            FieldValue::Bytes(_) if self.data_type.is_nested() => 0,
            FieldValue::Bytes(bytes) => read_prefix_word(bytes),
            FieldValue::Null => {
                let (smallest_prefix, largest_prefix) = if !has_long_prefix {
                    (compute_double_prefix(f64::NEG_INFINITY), compute_double_prefix(f64::NAN))
                } else if self.data_type.is_mutable() && !self.data_type.is_floating() {
                    (SIGN_BIT, !SIGN_BIT)
                } else {
                    (0, u64::MAX)
                };
                if self.nulls_first == self.is_descending { largest_prefix } else { smallest_prefix }
            }
        }
    }
}

impl RowKey {
    /// Returns the sort word at `position`. If all earlier words are equal, the smaller word sorts first.
    #[inline(always)]
    pub(super) fn compute_sort_word(&self, row: UnsafeRow<'_>, position: WordPosition) -> u64 {
        match self.0.get(position.key_field_index) {
            Some(key_field) => key_field.compute_sort_word(row, position.word_index),
            None => 0,
        }
    }
}

impl RowOrder {
    /// Compares two rows in full, without sort words.
    #[inline]
    pub fn compare(&self, left: UnsafeRow<'_>, right: UnsafeRow<'_>) -> Ordering {
        match self {
            Self::RowKey(key) => key.compare(left, right),
            Self::RowHash => (hash_row(left), left.0).cmp(&(hash_row(right), right.0)),
        }
    }

    /// Returns the sort word at `position`. If all earlier words are equal, the smaller word sorts first.
    #[inline(always)]
    pub fn compute_sort_word(&self, row: UnsafeRow<'_>, position: WordPosition) -> u64 {
        match self {
            Self::RowKey(key) => key.compute_sort_word(row, position),
            Self::RowHash => hash_row(row) as u64 ^ SIGN_BIT,
        }
    }

    /// Returns the next criterion for rows that all have `word` at `position`.
    #[inline]
    pub fn next_word(&self, position: WordPosition, word: u64) -> NextWord {
        let Self::RowKey(key) = self else { return NextWord::Compare };
        let WordPosition { key_field_index, word_index } = position;
        match key.0.get(key_field_index) {
            Some(key_field) if key_field.data_type.is_nested() => NextWord::Compare,
            Some(key_field) if key_field.has_next_word(word_index, word) => {
                NextWord::Position(WordPosition { key_field_index, word_index: word_index + 1 })
            }
            _ if key_field_index + 1 < key.0.len() => {
                NextWord::Position(WordPosition { key_field_index: key_field_index + 1, word_index: 0 })
            }
            _ => NextWord::None,
        }
    }

    /// Returns the sort prefix that Spark stores before each record of a spill file.
    #[inline]
    pub fn compute_spill_prefix(&self, row: UnsafeRow<'_>) -> u64 {
        let Self::RowKey(key) = self else { return hash_row(row) as u64 };
        key.0.first().map_or(0, |key_field| key_field.compute_spill_prefix(row))
    }
}

#[inline]
fn read_prefix_word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&word) => u64::from_be_bytes(word),
        None => bytes
            .iter()
            .zip((0..8).rev())
            .fold(0, |word, (&byte, byte_index)| word | u64::from(byte) << (8 * byte_index)),
    }
}

fn hash_row(row: UnsafeRow<'_>) -> i64 {
    i64::from(murmur3_bytes(row.0, SEED) as i32)
}
