//! Arithmetic on single values, with Spark's overflow and division rules.

use crate::row::expression::ArithmeticOperator;
use crate::row::{DataType, decimal};

/// The reason that an expression fails a task under `spark.sql.ansi.enabled`. It is displayed as Spark's exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ArithmeticError {
    /// An integer result is outside the range of its type.
    #[error("org.apache.spark.SparkArithmeticException: [ARITHMETIC_OVERFLOW] overflow.")]
    Overflow,
    /// A decimal result has more digits than the precision of its type.
    #[error(
        "org.apache.spark.SparkArithmeticException: [NUMERIC_VALUE_OUT_OF_RANGE] A value exceeds the precision \
         of its decimal type."
    )]
    DecimalOverflow,
    /// The divisor of a division is zero.
    #[error("org.apache.spark.SparkArithmeticException: [DIVIDE_BY_ZERO] Division by zero.")]
    DivideByZero,
    /// The divisor of a remainder is zero.
    #[error("org.apache.spark.SparkArithmeticException: [REMAINDER_BY_ZERO] Remainder by zero.")]
    RemainderByZero,
    /// The operand of a cast is outside the range of the target type.
    #[error(
        "org.apache.spark.SparkArithmeticException: [CAST_OVERFLOW] A value overflows the type of a cast."
    )]
    CastOverflow,
    /// The operand of a cast is not a value of the target type.
    #[error(
        "org.apache.spark.SparkNumberFormatException: [CAST_INVALID_INPUT] A value is malformed for the type \
         of a cast."
    )]
    InvalidCastInput,
}

impl ArithmeticError {
    fn from_zero_divisor(operator: ArithmeticOperator) -> Self {
        match operator {
            ArithmeticOperator::Remainder | ArithmeticOperator::Pmod => Self::RemainderByZero,
            _ => Self::DivideByZero,
        }
    }
}

/// Keeps the low `bit_count` bits of `number`, sign-extended, as a Java cast to a narrower integer does.
#[inline]
pub(super) fn wrap_integer(number: i64, bit_count: u32) -> i64 {
    number << (64 - bit_count) >> (64 - bit_count)
}

/// Applies `operator` to integers of `bit_count` bits. The result wraps unless `checks_overflow`.
#[inline]
pub(super) fn compute_integer(
    operator: ArithmeticOperator,
    left: i64,
    right: i64,
    bit_count: u32,
    checks_overflow: bool,
) -> Result<i64, ArithmeticError> {
    let (result, has_overflowed) = match operator {
        ArithmeticOperator::Add => left.overflowing_add(right),
        ArithmeticOperator::Subtract => left.overflowing_sub(right),
        ArithmeticOperator::Multiply => left.overflowing_mul(right),
        _ if right == 0 => return Err(ArithmeticError::from_zero_divisor(operator)),
        ArithmeticOperator::Divide | ArithmeticOperator::IntegralDivide => left.overflowing_div(right),
        ArithmeticOperator::Remainder => return Ok(left.wrapping_rem(right)),
        ArithmeticOperator::Pmod => {
            let remainder = left.wrapping_rem(right);
            // Java adds bytes and shorts as ints.
            let sum = wrap_integer(remainder.wrapping_add(right), bit_count.max(32));
            return Ok(if remainder < 0 { sum.wrapping_rem(right) } else { remainder });
        }
    };
    let wrapped_result = wrap_integer(result, bit_count);
    if checks_overflow && (has_overflowed || wrapped_result != result) {
        return Err(ArithmeticError::Overflow);
    }
    Ok(wrapped_result)
}

/// Applies `operator` to doubles. Every NaN result has the same bits, so `x + 0.0` normalizes a key.
#[inline]
pub(super) fn compute_double(
    operator: ArithmeticOperator,
    left: f64,
    right: f64,
) -> Result<f64, ArithmeticError> {
    let result = match operator {
        ArithmeticOperator::Add => left + right,
        ArithmeticOperator::Subtract => left - right,
        ArithmeticOperator::Multiply => left * right,
        _ if right == 0.0 => return Err(ArithmeticError::from_zero_divisor(operator)),
        ArithmeticOperator::Divide | ArithmeticOperator::IntegralDivide => left / right,
        ArithmeticOperator::Remainder => left % right,
        ArithmeticOperator::Pmod => match left % right {
            remainder if remainder < 0.0 => (remainder + right) % right,
            remainder => remainder,
        },
    };
    Ok(if result.is_nan() { f64::NAN } else { result })
}

/// Applies `operator` to decimals, each an unscaled value and its scale. Returns an unscaled `result_type`.
#[inline]
pub(super) fn compute_decimal(
    operator: ArithmeticOperator,
    (left, left_scale): (i128, u8),
    (right, right_scale): (i128, u8),
    result_type: &DataType,
) -> Result<i128, ArithmeticError> {
    let (precision, scale) = match *result_type {
        DataType::Decimal { precision, scale } => (precision, scale),
        _ => (DataType::MAX_PRECISION, 0),
    };
    let result = match operator {
        ArithmeticOperator::Add => decimal::add(left, left_scale, right, right_scale, scale),
        ArithmeticOperator::Subtract => decimal::add(left, left_scale, -right, right_scale, scale),
        ArithmeticOperator::Multiply => decimal::multiply(left, left_scale, right, right_scale, scale),
        _ if right == 0 => return Err(ArithmeticError::from_zero_divisor(operator)),
        ArithmeticOperator::Divide => decimal::divide(left, left_scale, right, right_scale, scale),
        ArithmeticOperator::IntegralDivide => {
            decimal::divide_integral(left, left_scale, right, right_scale)[0]
        }
        ArithmeticOperator::Remainder | ArithmeticOperator::Pmod => {
            let common_scale = left_scale.max(right_scale);
            decimal::divide_integral(left, left_scale, right, right_scale)[1].and_then(|remainder| {
                let is_shifted = operator == ArithmeticOperator::Pmod && remainder < 0 && right > 0;
                decimal::add(remainder, common_scale, if is_shifted { right } else { 0 }, right_scale, scale)
            })
        }
    };
    result
        .filter(|&result| decimal::fits_precision(result, precision))
        .ok_or(ArithmeticError::DecimalOverflow)
}
