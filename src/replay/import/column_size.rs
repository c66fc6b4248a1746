//! The size of one value in an `UnsafeRow`, from its type or from the expression that computes it.

use crate::eventlog::{ColumnRef, ColumnType, ValueExpression};
use crate::metrics::FunctionKind;

/// A decimal with more digits than this does not fit a long.
const MAX_COMPACT_DIGITS: u8 = 18;
const WIDE_DECIMAL_BYTES: f64 = 16.0;
/// The digits that Spark adds to the input's precision for a decimal `sum` and `avg`.
const SUM_DIGITS: u8 = 10;
const AVERAGE_DIGITS: u8 = 4;
/// The assumed precision of a literal or an untyped operand in decimal arithmetic.
const LITERAL_DIGITS: u8 = 3;
/// An array's element count and null bitset.
const ARRAY_HEADER_BYTES: f64 = 16.0;
/// Defaults for a column that no exchange measures.
const STRING_BYTES: f64 = 24.0;
const NESTED_BYTES: f64 = 64.0;
const UNTYPED_BYTES: f64 = 2.0;
const ELEMENT_COUNT: f64 = 4.0;

/// The type and estimated size of one column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ColumnSize {
    pub kind: ColumnType,
    /// The mean variable-length bytes, excluding the 8-byte slot.
    pub bytes: f64,
}

/// The fixed-length region of an `UnsafeRow`: the null bitset and an 8-byte slot per field.
pub fn get_fixed_bytes(field_count: usize) -> f64 {
    (8 * field_count.div_ceil(64) + 8 * field_count) as f64
}

impl ColumnSize {
    pub const UNKNOWN: Self = Self { kind: ColumnType::Unknown, bytes: UNTYPED_BYTES };
    /// A key of unknown type, which is usually numeric.
    pub const UNKNOWN_KEY: Self = Self { kind: ColumnType::Unknown, bytes: UNTYPED_BYTES / 10.0 };
    pub const FIXED: Self = Self { kind: ColumnType::Fixed, bytes: 0.0 };

    fn from_type(kind: ColumnType) -> Self {
        let bytes = match kind {
            ColumnType::Decimal { digits } if digits > MAX_COMPACT_DIGITS => WIDE_DECIMAL_BYTES,
            ColumnType::Fixed | ColumnType::Decimal { .. } => 0.0,
            ColumnType::String => STRING_BYTES,
            ColumnType::Nested => NESTED_BYTES,
            ColumnType::Unknown => UNTYPED_BYTES,
        };
        Self { kind, bytes }
    }

    /// The size of `value`, where `get_column` gives the size of each column that it references.
    pub fn from_value(value: &ValueExpression, get_column: &dyn Fn(ColumnRef) -> Self) -> Self {
        let evaluate = |value: &ValueExpression| Self::from_value(value, get_column);
        let sum_bytes =
            |values: &[ValueExpression]| values.iter().map(|value| evaluate(value).bytes).sum::<f64>();
        let create_string = |bytes| Self { kind: ColumnType::String, bytes };
        let create_nested = |bytes| Self { kind: ColumnType::Nested, bytes };
        let pad_length = |length: u32| (f64::from(length) / 8.0).ceil() * 8.0;
        match value {
            ValueExpression::Unknown | ValueExpression::Null => Self::UNKNOWN,
            ValueExpression::Column(column) if column.is_long => Self::FIXED,
            &ValueExpression::Column(column) => get_column(column),
            &ValueExpression::Typed(kind) => Self::from_type(kind),
            &ValueExpression::Text(length) => create_string(pad_length(length.max(1))),
            ValueExpression::Sum(operands) => Self::from_arithmetic(operands.iter().map(evaluate), u8::max),
            ValueExpression::Product(operands) => {
                Self::from_arithmetic(operands.iter().map(evaluate), u8::saturating_add)
            }
            ValueExpression::Choice(values) => Self::from_alternatives(values, get_column),
            ValueExpression::Concatenation(values) => create_string(sum_bytes(values).max(8.0)),
            ValueExpression::Substring(source, length) => {
                let source = evaluate(source);
                let bytes = if source.kind == ColumnType::String { source.bytes } else { STRING_BYTES };
                create_string(bytes.min(pad_length(*length)))
            }
            ValueExpression::Struct(fields) => {
                create_nested(get_fixed_bytes(fields.len()) + sum_bytes(fields))
            }
            ValueExpression::Collection(element) => evaluate(element).to_collection(),
            ValueExpression::Element(collection) => {
                let bytes = (evaluate(collection).bytes - ARRAY_HEADER_BYTES) / ELEMENT_COUNT - 8.0;
                Self { bytes: bytes.max(UNTYPED_BYTES), ..Self::UNKNOWN }
            }
            ValueExpression::Aggregate(function, argument) => evaluate(argument).to_result(*function),
            ValueExpression::Derived(arguments) => {
                let sizes = arguments.iter().filter(|value| !matches!(value, ValueExpression::Text(_)));
                Self {
                    bytes: sizes.map(|value| evaluate(value).bytes).fold(UNTYPED_BYTES, f64::max),
                    ..Self::UNKNOWN
                }
            }
        }
    }

    /// The mean size of `values`, which have one type. A null takes no bytes, except in a wide decimal.
    fn from_alternatives(values: &[ValueExpression], get_column: &dyn Fn(ColumnRef) -> Self) -> Self {
        let non_null_values = values.iter().filter(|value| **value != ValueExpression::Null);
        let sizes: Vec<_> = non_null_values.map(|value| Self::from_value(value, get_column)).collect();
        // A numeric literal is printed without its type, so a column's type takes precedence.
        match sizes.iter().find(|size| size.kind != ColumnType::Fixed).or(sizes.first()) {
            None => Self::UNKNOWN,
            Some(size) if !size.is_fitted() => *size,
            Some(size) => Self {
                bytes: sizes.iter().map(|size| size.bytes).sum::<f64>() / values.len() as f64,
                ..*size
            },
        }
    }

    /// The result of arithmetic, whose precision is one more than `combine_digits` of its operands'.
    fn from_arithmetic(operands: impl Iterator<Item = Self>, combine_digits: fn(u8, u8) -> u8) -> Self {
        let operands: Vec<_> = operands.collect();
        let untyped_operands = operands.iter().filter(|operand| operand.kind == ColumnType::Unknown);
        if let Some(bytes) = untyped_operands.map(|operand| operand.bytes).reduce(f64::max) {
            let bytes = operands.iter().map(|operand| operand.bytes).fold(bytes, f64::max);
            return Self { bytes: bytes.min(WIDE_DECIMAL_BYTES), ..Self::UNKNOWN };
        }
        if operands.iter().all(|operand| operand.get_digits().is_none()) {
            return Self::FIXED;
        }
        let digits = operands.iter().map(|operand| operand.get_digits().unwrap_or(LITERAL_DIGITS));
        Self::from_type(ColumnType::Decimal { digits: digits.fold(0, combine_digits).saturating_add(1) })
    }

    fn get_digits(self) -> Option<u8> {
        match self.kind {
            ColumnType::Decimal { digits } => Some(digits),
            _ => None,
        }
    }

    /// A decimal with `extra_digits` more. Any other type is unchanged.
    fn widen(self, extra_digits: u8) -> Self {
        self.get_digits().map_or(self, |digits| {
            Self::from_type(ColumnType::Decimal { digits: digits.saturating_add(extra_digits) })
        })
    }

    fn to_collection(self) -> Self {
        Self { kind: ColumnType::Nested, bytes: ARRAY_HEADER_BYTES + ELEMENT_COUNT * (8.0 + self.bytes) }
    }

    /// The result of `function` over values of this size.
    fn to_result(self, function: FunctionKind) -> Self {
        match function {
            FunctionKind::Sum => self.widen(SUM_DIGITS),
            FunctionKind::Average => self.widen(AVERAGE_DIGITS),
            FunctionKind::InputValue { .. } => self,
            FunctionKind::Numeric { .. } | FunctionKind::Ranking => Self::FIXED,
            FunctionKind::CollectList | FunctionKind::CollectSet => self.to_collection(),
            _ => Self::UNKNOWN,
        }
    }

    /// The field count of the buffer of `function` over values of this size, and its first field. The others
    /// have a fixed width. `None` if the plan does not determine the buffer.
    pub fn to_buffer(self, function: FunctionKind) -> Option<(usize, Self)> {
        Some(match function {
            // A decimal sum has an `isEmpty` field.
            FunctionKind::Sum => {
                let is_decimal = self.get_digits().is_some() || !self.is_fixed();
                (1 + usize::from(is_decimal), self.widen(SUM_DIGITS))
            }
            FunctionKind::Average => (2, self.widen(SUM_DIGITS)),
            FunctionKind::InputValue { field_count } => (field_count, self),
            FunctionKind::Numeric { field_count } => (field_count, Self::FIXED),
            _ => return None,
        })
    }

    /// Whether the value is stored inline in its slot.
    pub fn is_fixed(self) -> bool {
        !matches!(self.kind, ColumnType::String | ColumnType::Nested) && self.bytes < 4.0
    }

    /// Whether the type leaves the size open, so that a measurement may change it.
    pub fn is_fitted(self) -> bool {
        matches!(self.kind, ColumnType::String | ColumnType::Nested | ColumnType::Unknown)
    }
}
