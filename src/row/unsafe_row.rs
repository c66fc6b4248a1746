//! Spark's `UnsafeRow`: a null bitmap word, a word per field, then word-aligned variable-length data.
//!
//! The layout is byte-exact because compressed sizes are reported. The one exception is a row of more than 64
//! fields: it has Spark's size, but its further bitmap words are at its end, the second being last, so that a
//! field is found without the field count.

use super::{DataType, SchemaField};

/// The most fields that a row may have.
pub const MAX_FIELD_COUNT: usize = 1000;
/// The part of a row's variable region that a decimal of more than 18 digits takes, even if it is null.
pub(super) const WIDE_DECIMAL_BYTES: usize = 16;

/// A decoded field. Use `compare_values` for SQL's equality and order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldValue<'a> {
    /// A field whose bit is set in the row's null bitmap.
    Null,
    /// A boolean as 0 or 1, an integer, a date, a timestamp, or an unscaled decimal of up to 18 digits.
    Long(i64),
    /// A double, or a float converted to one.
    Double(f64),
    /// An unscaled decimal of a type with more than 18 digits.
    Decimal(i128),
    /// A string, a binary, or a serialized array, map or struct, borrowed from the row.
    Bytes(&'a [u8]),
}

impl<'a> FieldValue<'a> {
    /// Returns the value of the decimal type `data_type` whose unscaled value is `unscaled`.
    #[inline]
    pub fn from_unscaled(unscaled: i128, data_type: &DataType) -> Self {
        if data_type.is_wide_decimal() { Self::Decimal(unscaled) } else { Self::Long(unscaled as i64) }
    }

    /// Returns an integer or the unscaled value of a decimal, and `None` for any other value.
    #[inline]
    pub fn to_unscaled(self) -> Option<i128> {
        match self {
            Self::Long(long_value) => Some(long_value.into()),
            Self::Decimal(unscaled) => Some(unscaled),
            _ => None,
        }
    }

    /// Whether this is `Null`.
    #[inline]
    pub fn is_null(self) -> bool {
        matches!(self, Self::Null)
    }

    /// Decodes the non-null `slot` of `container`, which is a row or an array.
    #[inline(always)]
    pub(super) fn from_slot(slot: u64, container: &'a [u8], data_type: &DataType) -> Self {
        match data_type {
            DataType::Long | DataType::Timestamp | DataType::Boolean => Self::Long(slot as i64),
            DataType::Int | DataType::Date => Self::Long((slot as i32).into()),
            DataType::Short => Self::Long((slot as i16).into()),
            DataType::Byte => Self::Long((slot as i8).into()),
            DataType::Float => Self::Double(f32::from_bits(slot as u32).into()),
            DataType::Double => Self::Double(f64::from_bits(slot)),
            DataType::Decimal { precision: ..=DataType::MAX_LONG_DIGITS, .. } => Self::Long(slot as i64),
            DataType::Decimal { .. } => Self::Decimal(decode_big_integer(read_slot_bytes(container, slot))),
            _ => Self::Bytes(read_slot_bytes(container, slot)),
        }
    }

    /// Returns the slot of a fixed-width value of `data_type`, whose unused bytes are zero. A null gives 0.
    #[inline]
    pub fn to_slot(self, data_type: &DataType) -> u64 {
        match self {
            Self::Long(long_value) => long_value as u64 & u64::MAX >> (64 - 8 * data_type.slot_bytes()),
            Self::Double(number) if matches!(data_type, DataType::Float) => (number as f32).to_bits().into(),
            Self::Double(number) => number.to_bits(),
            Self::Null | Self::Decimal(_) | Self::Bytes(_) => 0,
        }
    }
}

/// Returns `BigInteger.toByteArray` of `unscaled`, padded with zeros, and its length.
#[inline]
pub(super) fn encode_big_integer(unscaled: i128) -> ([u8; WIDE_DECIMAL_BYTES], usize) {
    let length = (unscaled ^ unscaled >> 127).cast_unsigned().bit_width() as usize / 8 + 1;
    ((unscaled << (8 * (WIDE_DECIMAL_BYTES - length))).to_be_bytes(), length)
}

/// Decodes a big-endian two's complement integer of at most 16 bytes.
#[inline]
pub(super) fn decode_big_integer(bytes: &[u8]) -> i128 {
    let sign = bytes.first().map_or(0, |&byte| i128::from(byte as i8 >> 7));
    bytes.iter().fold(sign, |number, &byte| number << 8 | i128::from(byte))
}

/// A read-only view of a serialized row. The slice must end where the row ends.
#[derive(Clone, Copy, Debug)]
pub struct UnsafeRow<'a>(pub &'a [u8]);

/// Reads the little-endian 8-byte word at word `index`.
#[inline]
pub(super) fn read_word(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes[8 * index..8 * index + 8].try_into().expect("the slice has 8 bytes"))
}

/// Overwrites the little-endian 8-byte word at word `index`.
#[inline]
pub(super) fn set_word(bytes: &mut [u8], index: usize, word: u64) {
    bytes[8 * index..8 * index + 8].copy_from_slice(&word.to_le_bytes());
}

/// Returns the offset of the byte that has the null bit of `field_index` in a row of `row_bytes`.
#[inline]
fn locate_null_byte(row_bytes: usize, field_index: usize) -> usize {
    if field_index < 64 {
        return field_index / 8;
    }
    std::hint::cold_path();
    row_bytes - 8 * (field_index / 64) + field_index % 64 / 8
}

/// Sets or clears the null bit of a field of `row`.
#[inline]
pub(super) fn set_null_bit(row: &mut [u8], field_index: usize, is_null: bool) {
    let offset = locate_null_byte(row.len(), field_index);
    row[offset] = row[offset] & !(1 << (field_index % 8)) | u8::from(is_null) << (field_index % 8);
}

/// Overwrites the slot of a fixed-width field of a finished row.
#[inline]
pub(super) fn set_long(row: &mut [u8], field_index: usize, long_value: Option<i64>) {
    set_null_bit(row, field_index, long_value.is_none());
    set_word(row, 1 + field_index, long_value.unwrap_or(0) as u64);
}

/// Overwrites a field of a finished row. `data_type` must be [mutable](DataType::is_mutable).
#[inline]
pub fn set_value(row: &mut [u8], field_index: usize, value: FieldValue<'_>, data_type: &DataType) {
    set_null_bit(row, field_index, value.is_null());
    let mut slot = value.to_slot(data_type);
    if data_type.is_wide_decimal() {
        let offset = (read_word(row, 1 + field_index) >> 32) as usize;
        let (bytes, length) = value.to_unscaled().map(encode_big_integer).unwrap_or_default();
        row[offset..offset + WIDE_DECIMAL_BYTES].copy_from_slice(&bytes);
        slot = encode_slot(offset, length);
    }
    set_word(row, 1 + field_index, slot);
}

/// Packs a variable-width value's `offset` in its row or array (high 32 bits) and `length` (low 32 bits).
#[inline]
pub(super) fn encode_slot(offset: usize, length: usize) -> u64 {
    (offset as u64) << 32 | length as u64
}

/// Returns the range of `bytes` that `slot` encodes.
#[inline]
pub(super) fn read_slot_bytes(bytes: &[u8], slot: u64) -> &[u8] {
    &bytes[(slot >> 32) as usize..][..slot as u32 as usize]
}

/// Calls `write_bytes`, and pads what it appends to a multiple of 8 bytes. Returns the unpadded length.
#[inline]
pub(super) fn append_padded(output: &mut Vec<u8>, write_bytes: impl FnOnce(&mut Vec<u8>)) -> usize {
    let start = output.len();
    write_bytes(output);
    let length = output.len() - start;
    output.extend_from_slice(&[0; 8]);
    output.truncate(start + length.next_multiple_of(8));
    length
}

impl<'a> UnsafeRow<'a> {
    /// Returns the size of the null bitmap and the slots of a row with `field_count` fields.
    #[inline]
    pub const fn compute_fixed_bytes(field_count: usize) -> usize {
        8 * (field_count.div_ceil(64) + field_count)
    }

    /// Tests bit `field_index` of the null bitmap.
    #[inline]
    pub fn is_null(self, field_index: usize) -> bool {
        self.0[locate_null_byte(self.0.len(), field_index)] >> (field_index % 8) & 1 != 0
    }

    /// Reads a field's slot, which is the value if its type [is stored as a long](DataType::is_stored_as_long).
    /// A narrower value is not sign-extended. Returns 0 for a null.
    #[inline]
    pub fn get_long(self, field_index: usize) -> i64 {
        read_word(self.0, 1 + field_index) as i64
    }

    /// Reads a variable-width field. Returns an empty slice for a null.
    #[inline]
    pub fn get_bytes(self, field_index: usize) -> &'a [u8] {
        read_slot_bytes(self.0, read_word(self.0, 1 + field_index))
    }

    /// Decodes the field at `field_index` as `data_type`, checking for null.
    #[inline(always)]
    pub fn get_value(self, field_index: usize, data_type: &DataType) -> FieldValue<'a> {
        if self.is_null(field_index) {
            return FieldValue::Null;
        }
        let slot = read_word(self.0, 1 + field_index);
        // The commonest type is tested first, which avoids an indirect jump.
        if matches!(data_type, DataType::Long) {
            FieldValue::Long(slot as i64)
        } else {
            FieldValue::from_slot(slot, self.0, data_type)
        }
    }

    /// Iterates over the value and the type of each of the row's `fields`.
    #[inline]
    pub fn iter_fields(self, fields: &[SchemaField]) -> impl Iterator<Item = (FieldValue<'a>, &DataType)> {
        fields
            .iter()
            .enumerate()
            .map(move |(index, field)| (self.get_value(index, &field.data_type), &field.data_type))
    }
}

/// Appends one row to a buffer, field by field.
pub struct UnsafeRowWriter<'a> {
    output: &'a mut Vec<u8>,
    start: usize,
    field_index: usize,
    /// The size of the bitmap words after the first, which are kept at the end of `output`.
    trailer_bytes: usize,
}

impl<'a> UnsafeRowWriter<'a> {
    /// Starts a row at the end of `output`. The caller must write exactly `field_count` fields.
    #[inline]
    pub fn new(output: &'a mut Vec<u8>, field_count: usize) -> Self {
        let start = output.len();
        for _ in 0..UnsafeRow::compute_fixed_bytes(field_count) / 8 {
            output.extend_from_slice(&[0; 8]);
        }
        Self { output, start, field_index: 0, trailer_bytes: field_count.saturating_sub(1) / 64 * 8 }
    }

    /// Writes `value` as the next field, whose type is `data_type`.
    #[inline(always)]
    pub fn write_value(&mut self, value: FieldValue<'_>, data_type: &DataType) {
        match value {
            FieldValue::Bytes(bytes) => self.write_bytes(bytes),
            _ if data_type.is_wide_decimal() => self.write_wide_decimal(value.to_unscaled()),
            FieldValue::Null => self.write_null(),
            _ => self.write_long(value.to_slot(data_type) as i64),
        }
    }

    /// Writes a null as the next field, which must not be a decimal of more than 18 digits.
    #[inline]
    pub fn write_null(&mut self) {
        set_null_bit(&mut self.output[self.start..], self.field_index, true);
        self.field_index += 1;
    }

    /// Writes the slot of the next field: the inverse of [`UnsafeRow::get_long`].
    #[inline]
    pub fn write_long(&mut self, long_value: i64) {
        set_word(&mut self.output[self.start..], 1 + self.field_index, long_value as u64);
        self.field_index += 1;
    }

    /// Writes `bytes` as the next field: a string, a binary, or a serialized array, map or struct.
    #[inline]
    pub fn write_bytes(&mut self, bytes: &[u8]) {
        self.write_bytes_with(|output| output.extend_from_slice(bytes));
    }

    /// Writes the next field as a variable-width value, whose bytes `write_bytes` appends.
    #[inline]
    pub fn write_bytes_with(&mut self, write_bytes: impl FnOnce(&mut Vec<u8>)) {
        let (offset, length) = self.append_variable_bytes(write_bytes);
        self.write_long(encode_slot(offset, length) as i64);
    }

    fn write_wide_decimal(&mut self, unscaled: Option<i128>) {
        let (bytes, length) = unscaled.map(encode_big_integer).unwrap_or_default();
        let (offset, _) = self.append_variable_bytes(|output| output.extend_from_slice(&bytes));
        set_null_bit(&mut self.output[self.start..], self.field_index, unscaled.is_none());
        self.write_long(encode_slot(offset, length) as i64);
    }

    /// Returns the offset in the row and the length of the bytes that `write_bytes` appends.
    #[inline]
    fn append_variable_bytes(&mut self, write_bytes: impl FnOnce(&mut Vec<u8>)) -> (usize, usize) {
        let value_start = self.output.len() - self.trailer_bytes;
        let length = append_padded(self.output, write_bytes);
        if self.trailer_bytes > 0 {
            std::hint::cold_path();
            self.output[value_start..].rotate_left(self.trailer_bytes);
        }
        (value_start - self.start, length)
    }
}
