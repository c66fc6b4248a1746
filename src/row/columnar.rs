//! The column batches of Spark's DataFrame cache, with its choice of encoding for each column.
//!
//! A batch is its row count, then per column a length and Spark's column bytes: the null count and
//! indexes, a compression scheme id (for strings and fixed-width types), and the encoded values.

use hashbrown::HashMap;

use super::unsafe_row::decode_big_integer;
use super::{DataType, FieldValue, RowBatch, Schema, UnsafeRow, UnsafeRowWriter};

/// A scheme is used only if the encoded size is below this fraction of the uncompressed size.
const MAX_COMPRESSION_RATIO: f64 = 0.8;
const MAX_DICTIONARY_ENTRIES: usize = 32_767;
/// In delta encoding, marks a whole value instead of a one-byte delta.
const FULL_VALUE_MARKER: u8 = 0x80;

// The `typeId` of each of Spark's compression schemes.
const PASS_THROUGH: u32 = 0;
const RUN_LENGTH: u32 = 1;
const DICTIONARY: u32 = 2;
const BOOLEAN_BIT_SET: u32 = 3;
const INT_DELTA: u32 = 4;
const LONG_DELTA: u32 = 5;

/// Returns the schemes that Spark tries for `data_type`, or `None` if its columns have no scheme id.
fn list_schemes(data_type: &DataType) -> Option<&'static [u32]> {
    Some(match data_type {
        DataType::Boolean => &[RUN_LENGTH, BOOLEAN_BIT_SET],
        DataType::Byte | DataType::Short => &[RUN_LENGTH],
        DataType::Int | DataType::Date => &[RUN_LENGTH, DICTIONARY, INT_DELTA],
        DataType::Long | DataType::Timestamp => &[RUN_LENGTH, DICTIONARY, LONG_DELTA],
        DataType::String => &[RUN_LENGTH, DICTIONARY],
        _ if data_type.is_fixed_width() => &[],
        _ => return None,
    })
}

/// One column's uncompressed values.
struct ColumnBuffer {
    data_type: DataType,
    /// The size of a value, or `None` if each has a 4-byte length before its bytes.
    width: Option<usize>,
    null_indexes: Vec<u32>,
    raw_values: Vec<u8>,
}

impl ColumnBuffer {
    fn new(data_type: &DataType) -> Self {
        let width = data_type.is_fixed_width().then(|| data_type.slot_bytes());
        Self { data_type: data_type.clone(), width, null_indexes: Vec::new(), raw_values: Vec::new() }
    }

    fn iter_values(&self) -> impl Iterator<Item = &[u8]> {
        let mut remaining_bytes = self.raw_values.as_slice();
        std::iter::from_fn(move || {
            (!remaining_bytes.is_empty()).then(|| read_value(&mut remaining_bytes, self.width))
        })
    }

    fn write(&self, is_compressed: bool, output: &mut Vec<u8>) {
        write_u32(output, self.null_indexes.len() as u32);
        self.null_indexes.iter().for_each(|&row_index| write_u32(output, row_index));
        let Some(schemes) = list_schemes(&self.data_type) else {
            return output.extend_from_slice(&self.raw_values);
        };
        let mut best_encoding = (PASS_THROUGH, None);
        let mut limit_bytes = if is_compressed {
            (self.raw_values.len() as f64 * MAX_COMPRESSION_RATIO).ceil() as usize
        } else {
            0
        };
        for &scheme in schemes {
            // An encoder gives up once its output reaches `limit_bytes`.
            let encoded_bytes = match scheme {
                RUN_LENGTH => self.encode_run_length(limit_bytes),
                DICTIONARY => self.encode_dictionary(limit_bytes),
                BOOLEAN_BIT_SET => Some(self.encode_bit_set()),
                INT_DELTA => self.encode_delta::<4>(limit_bytes),
                _ => self.encode_delta::<8>(limit_bytes),
            };
            if let Some(encoded_bytes) =
                encoded_bytes.filter(|encoded_bytes| encoded_bytes.len() < limit_bytes)
            {
                limit_bytes = encoded_bytes.len();
                best_encoding = (scheme, Some(encoded_bytes));
            }
        }
        write_u32(output, best_encoding.0);
        output.extend_from_slice(best_encoding.1.as_ref().unwrap_or(&self.raw_values));
    }

    fn encode_run_length(&self, limit_bytes: usize) -> Option<Vec<u8>> {
        let mut output = Vec::new();
        let mut values = self.iter_values().peekable();
        while let Some(value) = values.next() {
            let repeat_count = std::iter::from_fn(|| values.next_if_eq(&value)).count();
            output.extend_from_slice(value);
            write_u32(&mut output, 1 + repeat_count as u32);
            (output.len() < limit_bytes).then_some(())?;
        }
        Some(output)
    }

    fn encode_dictionary(&self, limit_bytes: usize) -> Option<Vec<u8>> {
        let mut output = vec![0; 4];
        let mut codes = Vec::new();
        let code_bytes = 2 * self.iter_values().count();
        let mut dictionary = HashMap::with_capacity((code_bytes / 2).min(MAX_DICTIONARY_ENTRIES));
        for value in self.iter_values() {
            let next_code = dictionary.len() as u16;
            let code = *dictionary.entry(value).or_insert(next_code);
            if code == next_code {
                output.extend_from_slice(value);
                (output.len() + code_bytes < limit_bytes && dictionary.len() <= MAX_DICTIONARY_ENTRIES)
                    .then_some(())?;
            }
            codes.extend_from_slice(&code.to_le_bytes());
        }
        output[..4].copy_from_slice(&(dictionary.len() as u32).to_le_bytes());
        output.append(&mut codes);
        Some(output)
    }

    fn encode_bit_set(&self) -> Vec<u8> {
        let mut output = Vec::new();
        write_u32(&mut output, self.raw_values.len() as u32);
        for flags in self.raw_values.chunks(64) {
            output
                .extend(flags.iter().rev().fold(0, |word, &flag| word << 1 | u64::from(flag)).to_le_bytes());
        }
        output
    }

    fn encode_delta<const WIDTH: usize>(&self, limit_bytes: usize) -> Option<Vec<u8>> {
        let unused_bits = 64 - 8 * WIDTH;
        let mut output = Vec::new();
        let mut previous_slot = None;
        for bytes in self.raw_values.as_chunks::<WIDTH>().0 {
            let slot = decode_slot(bytes);
            match previous_slot
                .replace(slot)
                .map(|previous_slot| slot.wrapping_sub(previous_slot) << unused_bits >> unused_bits)
            {
                Some(delta @ -127..=127) => output.push(delta as u8),
                _ => {
                    output.push(FULL_VALUE_MARKER);
                    output.extend_from_slice(bytes);
                }
            }
            (output.len() < limit_bytes).then_some(())?;
        }
        Some(output)
    }

    fn decode_delta<const WIDTH: usize>(&mut self, mut bytes: &[u8]) {
        let mut slot = 0i64;
        while let Some(&delta) = bytes.split_off_first() {
            slot = match delta {
                FULL_VALUE_MARKER => decode_slot(&read_array::<WIDTH>(&mut bytes)),
                _ => slot.wrapping_add(i64::from(delta as i8)),
            };
            self.raw_values.extend_from_slice(&slot.to_le_bytes()[..WIDTH]);
        }
    }

    fn read(mut bytes: &[u8], data_type: &DataType) -> Self {
        let mut column = Self::new(data_type);
        column.null_indexes.extend((0..read_u32(&mut bytes)).map(|_| read_u32(&mut bytes)));
        let (width, raw_values) = (column.width, &mut column.raw_values);
        match list_schemes(data_type).map_or(PASS_THROUGH, |_| read_u32(&mut bytes)) {
            RUN_LENGTH => {
                while !bytes.is_empty() {
                    let value = read_value(&mut bytes, width);
                    (0..read_u32(&mut bytes)).for_each(|_| raw_values.extend_from_slice(value));
                }
            }
            DICTIONARY => {
                let values: Vec<_> =
                    (0..read_u32(&mut bytes)).map(|_| read_value(&mut bytes, width)).collect();
                for &code in bytes.as_chunks().0 {
                    raw_values.extend_from_slice(values[usize::from(u16::from_le_bytes(code))]);
                }
            }
            BOOLEAN_BIT_SET => {
                let flag_count = read_u32(&mut bytes) as usize;
                raw_values.extend((0..flag_count).map(|index| bytes[index / 8] >> (index % 8) & 1));
            }
            INT_DELTA => column.decode_delta::<4>(bytes),
            LONG_DELTA => column.decode_delta::<8>(bytes),
            _ => raw_values.extend_from_slice(bytes),
        }
        column
    }
}

/// Converts rows to one column batch at a time, as Spark's `DefaultCachedBatchSerializer` does.
pub struct ColumnBatchBuilder {
    columns: Vec<ColumnBuffer>,
    row_count: u32,
    uncompressed_bytes: usize,
}

impl ColumnBatchBuilder {
    /// Creates a builder with one empty column per field of `schema`.
    pub fn new(schema: &Schema) -> Self {
        Self {
            columns: schema.iter().map(|field| ColumnBuffer::new(&field.data_type)).collect(),
            row_count: 0,
            uncompressed_bytes: 0,
        }
    }

    /// The number of rows in the current batch.
    pub fn row_count(&self) -> u64 {
        self.row_count.into()
    }

    /// The size of the values and null indexes before encoding, as Spark's column statistics count it.
    #[inline]
    pub fn uncompressed_bytes(&self) -> u64 {
        self.uncompressed_bytes as u64
    }

    /// Appends each field of `row` to its column.
    #[inline]
    pub fn push(&mut self, row: UnsafeRow<'_>) {
        for (field_index, column) in self.columns.iter_mut().enumerate() {
            self.uncompressed_bytes += if row.is_null(field_index) {
                column.null_indexes.push(self.row_count);
                4
            } else if let Some(width) = column.width {
                let end = column.raw_values.len() + width;
                column.raw_values.extend_from_slice(&row.get_long(field_index).to_le_bytes());
                column.raw_values.truncate(end);
                width
            } else {
                let bytes = row.get_bytes(field_index);
                write_u32(&mut column.raw_values, bytes.len() as u32);
                column.raw_values.extend_from_slice(bytes);
                if column.data_type.is_wide_decimal() { 8 } else { 4 + bytes.len() }
            };
        }
        self.row_count += 1;
    }

    /// Returns the encoded batch, and starts a new one.
    pub fn finish(&mut self, is_compressed: bool) -> Vec<u8> {
        let mut output =
            Vec::with_capacity(std::mem::take(&mut self.uncompressed_bytes) + 16 * self.columns.len() + 4);
        write_u32(&mut output, std::mem::take(&mut self.row_count));
        for column in &mut self.columns {
            let start = output.len() + 4;
            write_u32(&mut output, 0);
            column.write(is_compressed, &mut output);
            let length = (output.len() - start) as u32;
            output[start - 4..start].copy_from_slice(&length.to_le_bytes());
            column.null_indexes.clear();
            column.raw_values.clear();
        }
        output
    }
}

/// Decodes `columns` of an encoded batch and appends them to `output` as rows.
pub fn read_rows(mut encoded_bytes: &[u8], schema: &Schema, columns: &[usize], output: &mut RowBatch) {
    let row_count = read_u32(&mut encoded_bytes);
    let encoded_columns: Vec<_> = schema.iter().map(|_| &read_value(&mut encoded_bytes, None)[4..]).collect();
    let decoded_columns: Vec<_> = columns
        .iter()
        .map(|&column| ColumnBuffer::read(encoded_columns[column], &schema[column].data_type))
        .collect();
    let mut cursors: Vec<_> = decoded_columns
        .iter()
        .map(|column| (column, &column.null_indexes[..], &column.raw_values[..]))
        .collect();
    for row_index in 0..row_count {
        output.push_with(|output| {
            let mut writer = UnsafeRowWriter::new(output, columns.len());
            for (column, null_indexes, raw_values) in &mut cursors {
                if null_indexes.first() == Some(&row_index) {
                    *null_indexes = &null_indexes[1..];
                    writer.write_value(FieldValue::Null, &column.data_type);
                    continue;
                }
                let bytes = read_value(raw_values, column.width);
                match column.width {
                    Some(_) => writer.write_long(decode_slot(bytes)),
                    None if column.data_type.is_wide_decimal() => writer
                        .write_value(FieldValue::Decimal(decode_big_integer(&bytes[4..])), &column.data_type),
                    None => writer.write_bytes(&bytes[4..]),
                }
            }
        });
    }
}

#[inline]
fn write_u32(output: &mut Vec<u8>, number: u32) {
    output.extend_from_slice(&number.to_le_bytes());
}

#[inline]
fn read_array<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let (&array, remaining_bytes) = bytes.split_first_chunk().expect("the encoded batch is not truncated");
    *bytes = remaining_bytes;
    array
}

#[inline]
fn read_u32(bytes: &mut &[u8]) -> u32 {
    u32::from_le_bytes(read_array(bytes))
}

/// Zero-extends a little-endian value of up to 8 bytes.
#[inline]
fn decode_slot(bytes: &[u8]) -> i64 {
    match bytes.first_chunk() {
        Some(&word) => i64::from_le_bytes(word),
        None => bytes.iter().rev().fold(0, |slot, &byte| slot << 8 | i64::from(byte)),
    }
}

/// Consumes one uncompressed value from `bytes`. Without a `width`, it includes its length prefix.
#[inline]
fn read_value<'a>(bytes: &mut &'a [u8], width: Option<usize>) -> &'a [u8] {
    let length = width.unwrap_or_else(|| 4 + read_u32(&mut &**bytes) as usize);
    bytes.split_off(..length).expect("the encoded batch is not truncated")
}
