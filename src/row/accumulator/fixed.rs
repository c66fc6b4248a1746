//! Aggregate functions whose buffer fields are updated in place, in Spark's layout.

use std::cmp::Ordering;

use super::registers;
use crate::row::aggregation::{AggregateFunction, RegisterLayout};
use crate::row::unsafe_row::{set_long, set_word};
use crate::row::{DataType, FieldValue, UnsafeRow, UnsafeRowWriter, compare_values, decimal, set_value};

/// The update rule, with the buffer fields that it uses.
#[derive(Clone, Copy, Debug)]
enum BufferKind {
    Count,
    /// A sum that is null until the first value. Also for the unscaled values of narrow decimals.
    LongSum,
    DoubleSum,
    /// A sum that is null after an overflow, and `isEmpty`.
    DecimalSum,
    /// A sum and a count. Also for the unscaled values of narrow decimals.
    DoubleAverage,
    /// A sum that is null after an overflow, and a count.
    DecimalAverage,
    /// The value that compares to all others as the payload.
    Extreme(Ordering),
    /// A value and `valueSet`.
    First {
        ignores_nulls: bool,
    },
    Registers(RegisterLayout),
}

/// A function with a [mutable buffer](AggregateFunction::has_mutable_buffer), bound to fields of a buffer row.
#[derive(Clone, Debug)]
pub struct FixedFunction {
    kind: BufferKind,
    first_field: usize,
    buffer_types: Vec<DataType>,
    argument_type: DataType,
    result_type: DataType,
}

impl FixedFunction {
    /// Binds `function` to the buffer fields from `first_field`.
    pub fn new(function: &AggregateFunction, argument_types: &[DataType], first_field: usize) -> Self {
        let buffer_types = function.list_buffer_types(argument_types);
        let kind = match (function, &buffer_types[0]) {
            (AggregateFunction::Count, _) => BufferKind::Count,
            (AggregateFunction::Sum, DataType::Long) => BufferKind::LongSum,
            (AggregateFunction::Sum, DataType::Double) => BufferKind::DoubleSum,
            (AggregateFunction::Sum, _) => BufferKind::DecimalSum,
            (AggregateFunction::Average, DataType::Double) => BufferKind::DoubleAverage,
            (AggregateFunction::Average, _) => BufferKind::DecimalAverage,
            (AggregateFunction::Min, _) => BufferKind::Extreme(Ordering::Less),
            (AggregateFunction::Max, _) => BufferKind::Extreme(Ordering::Greater),
            (&AggregateFunction::First { ignores_nulls }, _) => BufferKind::First { ignores_nulls },
            (&AggregateFunction::ApproxCountDistinct { relative_error }, _) => {
                BufferKind::Registers(RegisterLayout::from_relative_error(relative_error))
            }
            _ => unreachable!("{function:?} has an object buffer"),
        };
        Self {
            kind,
            first_field,
            buffer_types,
            argument_type: argument_types.first().cloned().unwrap_or(DataType::Long),
            result_type: function
                .resolve_type(argument_types)
                .expect("the planner checks the argument types"),
        }
    }

    /// Returns the buffer row of a group without rows. `functions` must be bound to consecutive fields.
    pub fn create_initial_buffer(functions: &[Self]) -> Vec<u8> {
        let mut buffer = Vec::new();
        let mut writer = UnsafeRowWriter::new(&mut buffer, functions.iter().map(Self::field_count).sum());
        for function in functions {
            let first_value = match function.kind {
                BufferKind::Count | BufferKind::Registers(_) => FieldValue::Long(0),
                BufferKind::DoubleAverage => FieldValue::Double(0.0),
                BufferKind::DecimalSum | BufferKind::DecimalAverage => FieldValue::Decimal(0),
                _ => FieldValue::Null,
            };
            writer.write_value(first_value, &function.buffer_types[0]);
            let is_empty_flag = matches!(function.kind, BufferKind::DecimalSum);
            (1..function.field_count()).for_each(|_| writer.write_long(is_empty_flag.into()));
        }
        buffer
    }

    /// The number of buffer fields.
    pub fn field_count(&self) -> usize {
        self.buffer_types.len()
    }

    /// Updates `buffer` with the argument of one row. Sets `has_overflowed` if a long sum wraps.
    #[inline]
    pub fn add_value(&self, buffer: &mut [u8], value: FieldValue<'_>, has_overflowed: &mut bool) {
        let field = self.first_field;
        match self.kind {
            BufferKind::First { ignores_nulls } => {
                if !(ignores_nulls && value.is_null()) && UnsafeRow(buffer).get_long(field + 1) == 0 {
                    set_value(buffer, field, value, &self.buffer_types[0]);
                    set_word(buffer, 2 + field, 1);
                }
            }
            _ if value.is_null() => {}
            BufferKind::Count => add_count(buffer, field, 1),
            BufferKind::LongSum => {
                let addend = value.to_unscaled().unwrap_or(0) as i64;
                let (sum, is_overflow) = UnsafeRow(buffer).get_long(field).overflowing_add(addend);
                *has_overflowed |= is_overflow;
                set_long(buffer, field, Some(sum));
            }
            BufferKind::DoubleSum => add_double(buffer, field, value),
            BufferKind::DecimalSum => {
                self.add_decimal(buffer, value);
                set_word(buffer, 2 + field, 0);
            }
            BufferKind::DoubleAverage => {
                add_double(buffer, field, value);
                add_count(buffer, field + 1, 1);
            }
            BufferKind::DecimalAverage => {
                self.add_decimal(buffer, value);
                add_count(buffer, field + 1, 1);
            }
            BufferKind::Extreme(ordering) => {
                let extreme = UnsafeRow(buffer).get_value(field, &self.argument_type);
                if extreme.is_null() || compare_values(value, extreme, &self.argument_type) == ordering {
                    set_value(buffer, field, value, &self.argument_type);
                }
            }
            BufferKind::Registers(layout) => {
                let words = &mut buffer[8 + 8 * field..].as_chunks_mut().0[..self.field_count()];
                registers::add_value(layout, words, value, &self.argument_type);
            }
        }
    }

    /// Merges into `buffer` the buffer whose fields start at `first_column` of `row`.
    #[inline]
    pub fn merge_buffer(
        &self,
        buffer: &mut [u8],
        row: UnsafeRow<'_>,
        first_column: usize,
        has_overflowed: &mut bool,
    ) {
        let field = self.first_field;
        let value = row.get_value(first_column, &self.buffer_types[0]);
        let get_second_field = || row.get_long(first_column + 1);
        match self.kind {
            BufferKind::Count => add_count(buffer, field, row.get_long(first_column)),
            BufferKind::First { .. } if get_second_field() == 0 => {}
            BufferKind::LongSum
            | BufferKind::DoubleSum
            | BufferKind::Extreme(_)
            | BufferKind::First { .. } => {
                self.add_value(buffer, value, has_overflowed);
            }
            BufferKind::DecimalSum => {
                self.add_decimal(buffer, value);
                let is_empty = UnsafeRow(buffer).get_long(field + 1) & get_second_field();
                set_word(buffer, 2 + field, is_empty as u64);
            }
            BufferKind::DoubleAverage => {
                add_double(buffer, field, value);
                add_count(buffer, field + 1, get_second_field());
            }
            BufferKind::DecimalAverage => {
                self.add_decimal(buffer, value);
                add_count(buffer, field + 1, get_second_field());
            }
            BufferKind::Registers(_) => {
                let words = &mut buffer[8 + 8 * field..].as_chunks_mut().0[..self.field_count()];
                registers::merge_words(words, row.0[8 + 8 * first_column..].as_chunks().0);
            }
        }
    }

    /// Copies the function's fields of `buffer` to `writer`.
    #[inline]
    pub fn write_buffer(&self, buffer: UnsafeRow<'_>, writer: &mut UnsafeRowWriter<'_>) {
        writer.write_value(buffer.get_value(self.first_field, &self.buffer_types[0]), &self.buffer_types[0]);
        (1..self.field_count())
            .for_each(|offset| writer.write_long(buffer.get_long(self.first_field + offset)));
    }

    /// Writes the result of `buffer`. A decimal that overflows is null, and sets `has_overflowed`.
    #[inline]
    pub fn write_result(
        &self,
        buffer: UnsafeRow<'_>,
        writer: &mut UnsafeRowWriter<'_>,
        has_overflowed: &mut bool,
    ) {
        let value = buffer.get_value(self.first_field, &self.buffer_types[0]);
        let get_second_field = || buffer.get_long(self.first_field + 1);
        let result = match self.kind {
            BufferKind::DecimalSum if get_second_field() != 0 => FieldValue::Null,
            BufferKind::DecimalSum => {
                *has_overflowed |= value.is_null();
                value
            }
            BufferKind::DoubleAverage | BufferKind::DecimalAverage if get_second_field() == 0 => {
                FieldValue::Null
            }
            BufferKind::DoubleAverage | BufferKind::DecimalAverage => {
                let average = self.compute_average(value, get_second_field());
                *has_overflowed |= average.is_none();
                average.unwrap_or(FieldValue::Null)
            }
            BufferKind::Registers(layout) => FieldValue::Long(registers::estimate_cardinality(
                layout,
                buffer.0[8 + 8 * self.first_field..].as_chunks().0,
            )),
            _ => value,
        };
        writer.write_value(result, &self.result_type);
    }

    /// A null `addend` is the buffer of a sum that has overflowed.
    #[inline]
    fn add_decimal(&self, buffer: &mut [u8], addend: FieldValue<'_>) {
        let sum_type @ &DataType::Decimal { precision, .. } = &self.buffer_types[0] else { return };
        let sum = (UnsafeRow(buffer).get_value(self.first_field, sum_type).to_unscaled())
            .and_then(|sum| sum.checked_add(addend.to_unscaled()?))
            .filter(|&sum| decimal::fits_precision(sum, precision));
        set_value(buffer, self.first_field, sum.map_or(FieldValue::Null, FieldValue::Decimal), sum_type);
    }

    /// Returns `None` after a decimal overflow. `count` is positive.
    fn compute_average(&self, sum: FieldValue<'_>, count: i64) -> Option<FieldValue<'static>> {
        let (&DataType::Decimal { scale: sum_scale, .. }, &DataType::Decimal { precision, scale }) =
            (&self.argument_type, &self.result_type)
        else {
            return Some(FieldValue::Double(to_double(sum) / count as f64));
        };
        let unscaled = match sum {
            FieldValue::Double(sum) => {
                decimal::from_double(sum / count as f64 / decimal::power_of_ten(sum_scale) as f64, scale)
            }
            _ => decimal::divide(sum.to_unscaled()?, sum_scale, count.into(), 0, scale),
        }?;
        decimal::fits_precision(unscaled, precision)
            .then(|| FieldValue::from_unscaled(unscaled, &self.result_type))
    }
}

#[inline]
fn add_count(buffer: &mut [u8], field: usize, addend: i64) {
    let count = UnsafeRow(buffer).get_long(field).wrapping_add(addend);
    set_word(buffer, 1 + field, count as u64);
}

/// The slot of a null sum is zero, which is also the double 0.0.
#[inline]
fn add_double(buffer: &mut [u8], field: usize, addend: FieldValue<'_>) {
    let sum = f64::from_bits(UnsafeRow(buffer).get_long(field) as u64) + to_double(addend);
    set_long(buffer, field, Some(sum.to_bits() as i64));
}

/// Converts a double, an integer or the unscaled value of a narrow decimal.
#[inline]
fn to_double(value: FieldValue<'_>) -> f64 {
    match value {
        FieldValue::Double(number) => number,
        FieldValue::Long(long_value) => long_value as f64,
        _ => 0.0,
    }
}
