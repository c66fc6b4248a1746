//! Converts the values that the `parquet` crate decodes from one leaf to the words of a batch.

use parquet::column::page::PageReader;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescPtr;

use crate::datasource::column::TimestampUnit;
use crate::datasource::{ColumnBatch, ColumnCast, StoredType};

/// The timestamps whose unit differs from Spark's.
pub const MILLISECONDS: StoredType = StoredType::Int64Timestamp(TimestampUnit::Milliseconds);

/// An error for invalid file content.
pub fn make_corruption_error(cause: &str) -> ParquetError {
    ParquetError::External(cause.into())
}

/// The `parquet` crate's column reader for one physical type.
pub trait ValueDecoder: Send {
    /// Appends the leaf's slots in the next `row_count` rows: one per row, or per item of its nearest list.
    fn read_rows(&mut self, row_count: usize, cells: &mut ColumnBatch) -> Result<()>;

    /// The definition and repetition levels of the rows last read. Empty if the leaf's maximum level is 0.
    fn get_levels(&self) -> [&[i16]; 2];
}

struct TypedDecoder<T: DataType, F> {
    reader: ColumnReaderImpl<T>,
    descriptor: ColumnDescPtr,
    definition_levels: Vec<i16>,
    repetition_levels: Vec<i16>,
    values: Vec<T::T>,
    /// Appends one value to the batch. Returns `None` on overflow.
    push_value: F,
}

impl<T: DataType, F: Fn(&T::T, &mut ColumnBatch) -> Option<()> + Send> ValueDecoder for TypedDecoder<T, F> {
    fn read_rows(&mut self, row_count: usize, cells: &mut ColumnBatch) -> Result<()> {
        let Self { reader, descriptor, definition_levels, repetition_levels, values, push_value } = self;
        definition_levels.clear();
        repetition_levels.clear();
        values.clear();
        let (read_count, ..) =
            reader.read_records(row_count, Some(definition_levels), Some(repetition_levels), values)?;
        if read_count < row_count {
            return Err(make_corruption_error("a page has fewer values than its header declares"));
        }
        let (slot_level, value_level) =
            (descriptor.repeated_ancestor_def_level(), descriptor.max_def_level());
        let mut values = values.iter();
        let push_result = if values.len() >= definition_levels.len() {
            values.try_for_each(|value| push_value(value, cells))
        } else {
            let mut slot_levels = definition_levels.iter().filter(|&&level| level >= slot_level);
            slot_levels.try_for_each(|&level| match (level == value_level).then(|| values.next()).flatten() {
                Some(value) => push_value(value, cells),
                None => {
                    cells.push_null();
                    Some(())
                }
            })
        };
        push_result.ok_or_else(|| {
            make_corruption_error(
                "a decimal value overflows 64 bits; cast that column to text or choose another",
            )
        })
    }

    fn get_levels(&self) -> [&[i16]; 2] {
        [&self.definition_levels, &self.repetition_levels]
    }
}

fn make_fallible_decoder<T: DataType>(
    reader: ColumnReaderImpl<T>,
    descriptor: ColumnDescPtr,
    push_value: impl Fn(&T::T, &mut ColumnBatch) -> Option<()> + Send + 'static,
) -> Box<dyn ValueDecoder> {
    let (definition_levels, repetition_levels, values) = Default::default();
    Box::new(TypedDecoder { reader, descriptor, definition_levels, repetition_levels, values, push_value })
}

fn make_decoder<T: DataType>(
    reader: ColumnReaderImpl<T>,
    descriptor: ColumnDescPtr,
    push_value: impl Fn(&T::T, &mut ColumnBatch) + Send + 'static,
) -> Box<dyn ValueDecoder> {
    make_fallible_decoder(reader, descriptor, move |value, cells| {
        push_value(value, cells);
        Some(())
    })
}

/// Creates the decoder of `pages`, which belong to the leaf that `descriptor` describes.
pub fn make_value_decoder(
    descriptor: ColumnDescPtr,
    pages: Box<dyn PageReader>,
    stored_type: StoredType,
    cast: ColumnCast,
) -> Box<dyn ValueDecoder> {
    let is_unchanged = cast == ColumnCast::Unchanged;
    let push_double = move |double: f64, cells: &mut ColumnBatch| match cast {
        // As Spark's `try_cast`.
        ColumnCast::IntegerPart if double.abs() <= i64::MAX as f64 => cells.words.push(double as i64),
        ColumnCast::IntegerPart => cells.push_null(),
        _ => cells.words.push(if double.is_nan() { f64::NAN } else { double }.to_bits() as i64),
    };
    let push_bytes = move |bytes: &ByteArray, cells: &mut ColumnBatch| {
        match (stored_type, cast) {
            (StoredType::Decimal { precision: 19.., .. }, ColumnCast::Unchanged) => {
                cells.push_decimal(decode_decimal(bytes)?)
            }
            (StoredType::Decimal { scale, .. }, ColumnCast::IntegerPart) => {
                cells.words.push((decode_decimal(bytes)? / 10i128.pow(scale as u32)).try_into().ok()?)
            }
            (StoredType::Decimal { .. }, _) => cells.words.push(decode_decimal(bytes)?.try_into().ok()?),
            _ => cells.push_text(bytes.data()),
        }
        Some(())
    };
    match get_column_reader(descriptor.clone(), pages) {
        ColumnReader::BoolColumnReader(reader) => {
            make_decoder(reader, descriptor, |&flag, cells| cells.words.push(flag.into()))
        }
        ColumnReader::Int32ColumnReader(reader) => {
            let mask = if stored_type == StoredType::UnsignedInt { u32::MAX.into() } else { -1i64 };
            make_decoder(reader, descriptor, move |&int, cells| cells.words.push(i64::from(int) & mask))
        }
        ColumnReader::Int64ColumnReader(reader)
            if is_unchanged && stored_type == StoredType::UnsignedLong =>
        {
            make_decoder(reader, descriptor, |&long, cells| cells.push_decimal(long.cast_unsigned().into()))
        }
        ColumnReader::Int64ColumnReader(reader) => {
            let factor = if is_unchanged && stored_type == MILLISECONDS { 1000 } else { 1 };
            make_decoder(reader, descriptor, move |&long, cells| {
                cells.words.push(long.saturating_mul(factor))
            })
        }
        ColumnReader::Int96ColumnReader(reader) => {
            make_decoder(reader, descriptor, |time, cells| cells.words.push(time.to_micros()))
        }
        ColumnReader::FloatColumnReader(reader) => {
            make_decoder(reader, descriptor, move |&float, cells| push_double(float.into(), cells))
        }
        ColumnReader::DoubleColumnReader(reader) => {
            make_decoder(reader, descriptor, move |&double, cells| push_double(double, cells))
        }
        ColumnReader::ByteArrayColumnReader(reader) => make_fallible_decoder(reader, descriptor, push_bytes),
        ColumnReader::FixedLenByteArrayColumnReader(reader) => {
            make_fallible_decoder(reader, descriptor, move |bytes, cells| push_bytes(bytes, cells))
        }
    }
}

/// Decodes a big-endian two's complement integer. `None` if it is empty.
fn decode_decimal(bytes: &ByteArray) -> Option<i128> {
    let sign = -i128::from(*bytes.data().first()? >> 7);
    Some(bytes.data().iter().fold(sign, |high_bits, &byte| high_bits << 8 | i128::from(byte)))
}
