//! Spark's casts between scalar types.

use std::io::Write;

use super::ArithmeticError;
use super::arithmetic::wrap_integer;
use crate::row::text::{ScientificDecimalText, ValueText};
use crate::row::{DataType, FieldValue, decimal};
use crate::schema::datetime::{self, MICROS_PER_DAY, MICROS_PER_SECOND};

/// Whether `Expression::Cast` converts `source_type` to `target_type`.
pub fn can_cast(source_type: &DataType, target_type: &DataType) -> bool {
    let is_number = |data_type: &DataType| data_type.is_numeric() || *data_type == DataType::Boolean;
    match (source_type, target_type) {
        (DataType::Date, DataType::Timestamp) | (DataType::Timestamp, DataType::Date) => true,
        (DataType::Timestamp, other_type) | (other_type, DataType::Timestamp) if other_type.is_integral() => {
            true
        }
        (DataType::String, other_type) | (other_type, DataType::String) => !other_type.is_nested(),
        _ => is_number(source_type) && is_number(target_type) || has_same_layout(source_type, target_type),
    }
}

/// Whether the types differ at most in the names of struct fields.
pub(super) fn has_same_layout(left: &DataType, right: &DataType) -> bool {
    match (left, right) {
        (DataType::Array(left), DataType::Array(right)) => has_same_layout(left, right),
        (DataType::Struct(left), DataType::Struct(right)) => {
            left.len() == right.len()
                && left
                    .iter()
                    .zip(right.iter())
                    .all(|(left, right)| has_same_layout(&left.data_type, &right.data_type))
        }
        _ => left == right,
    }
}

/// Converts the non-null `value`. A string result is written to `text`. Unless `is_ansi`, the caller turns an
/// error into a null.
#[inline]
pub(super) fn convert_value<'a>(
    value: FieldValue<'_>,
    source_type: &DataType,
    target_type: &DataType,
    is_ansi: bool,
    text: &'a mut Vec<u8>,
) -> Result<FieldValue<'a>, ArithmeticError> {
    match (value, source_type, target_type) {
        (_, _, DataType::String | DataType::Binary) => {
            text.clear();
            let written = match (value, value.to_unscaled()) {
                (FieldValue::Bytes(bytes), _) => text.write_all(bytes),
                (_, Some(unscaled)) if !is_ansi && source_type.scale() > 0 => {
                    write!(text, "{}", ScientificDecimalText(unscaled, source_type))
                }
                _ => write!(text, "{}", ValueText(value, source_type)),
            };
            written.expect("a vector accepts any write");
            Ok(FieldValue::Bytes(text))
        }
        (FieldValue::Bytes(bytes), ..) => {
            let text = str::from_utf8(bytes).unwrap_or_default().trim_matches(|character| character <= ' ');
            parse_value(text, target_type, is_ansi).ok_or_else(|| match *target_type {
                DataType::Decimal { scale, .. } if decimal::parse(text, scale).is_some() => {
                    ArithmeticError::DecimalOverflow
                }
                _ => ArithmeticError::InvalidCastInput,
            })
        }
        (FieldValue::Long(days), DataType::Date, _) => {
            days.checked_mul(MICROS_PER_DAY).map(FieldValue::Long).ok_or(ArithmeticError::Overflow)
        }
        (FieldValue::Long(micros), _, DataType::Date) => {
            Ok(FieldValue::Long(micros.div_euclid(MICROS_PER_DAY)))
        }
        (FieldValue::Long(seconds), _, DataType::Timestamp) => {
            Ok(FieldValue::Long(seconds.saturating_mul(MICROS_PER_SECOND)))
        }
        (FieldValue::Long(micros), DataType::Timestamp, _) => {
            convert_exact(micros.div_euclid(MICROS_PER_SECOND).into(), 0, target_type, true)
        }
        (FieldValue::Double(number), ..) => convert_double(number, target_type, is_ansi),
        _ => convert_exact(value.to_unscaled().unwrap_or(0), source_type.scale(), target_type, is_ansi),
    }
}

fn check_decimal(unscaled: Option<i128>, precision: u8, data_type: &DataType) -> Option<FieldValue<'static>> {
    let unscaled = unscaled.filter(|&unscaled| decimal::fits_precision(unscaled, precision))?;
    Some(FieldValue::from_unscaled(unscaled, data_type))
}

/// Converts `number` to the integral `target_type`. It wraps unless `checks_range`.
#[inline]
fn narrow_integer(
    number: i128,
    target_type: &DataType,
    checks_range: bool,
) -> Result<FieldValue<'static>, ArithmeticError> {
    let wrapped_number = wrap_integer(number as i64, 8 * target_type.slot_bytes() as u32);
    if checks_range && i128::from(wrapped_number) != number {
        return Err(ArithmeticError::CastOverflow);
    }
    Ok(FieldValue::Long(wrapped_number))
}

/// Converts a boolean, an integer or a decimal.
#[inline]
fn convert_exact(
    unscaled: i128,
    source_scale: u8,
    target_type: &DataType,
    checks_range: bool,
) -> Result<FieldValue<'static>, ArithmeticError> {
    match *target_type {
        DataType::Boolean => Ok(FieldValue::Long((unscaled != 0).into())),
        DataType::Float if source_scale == 0 => Ok(FieldValue::Double((unscaled as f32).into())),
        DataType::Float => Ok(FieldValue::Double(decimal::to_floating::<f32>(unscaled, source_scale).into())),
        DataType::Double => Ok(FieldValue::Double(decimal::to_double(unscaled, source_scale))),
        DataType::Decimal { precision, scale } => {
            check_decimal(decimal::rescale(unscaled, source_scale, scale), precision, target_type)
                .ok_or(ArithmeticError::DecimalOverflow)
        }
        _ if source_scale == 0 => narrow_integer(unscaled, target_type, checks_range),
        _ => narrow_integer(unscaled / decimal::power_of_ten(source_scale), target_type, checks_range),
    }
}

#[inline]
fn convert_double(
    number: f64,
    target_type: &DataType,
    is_ansi: bool,
) -> Result<FieldValue<'static>, ArithmeticError> {
    match *target_type {
        DataType::Boolean => Ok(FieldValue::Long((number != 0.0).into())),
        DataType::Float => Ok(FieldValue::Double((number as f32).into())),
        DataType::Double => Ok(FieldValue::Double(number)),
        DataType::Decimal { .. } if !number.is_finite() => Ok(FieldValue::Null),
        DataType::Decimal { precision, scale } => {
            check_decimal(decimal::from_double(number, scale), precision, target_type)
                .ok_or(ArithmeticError::DecimalOverflow)
        }
        // The upper bound is rounded to 2^63, as in Spark's comparison.
        _ if is_ansi && !(i64::MIN as f64..=i64::MAX as f64).contains(&number) => {
            Err(ArithmeticError::CastOverflow)
        }
        _ if is_ansi || *target_type == DataType::Long => {
            narrow_integer((number as i64).into(), target_type, true)
        }
        _ => narrow_integer((number as i32).into(), target_type, false),
    }
}

fn parse_value(text: &str, target_type: &DataType, is_ansi: bool) -> Option<FieldValue<'static>> {
    let is_any_of = |words: [&str; 5]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    // Java accepts the suffix of a literal.
    let floating_text = || {
        let is_number = |number: &&str| number.ends_with(|last: char| last.is_ascii_digit() || last == '.');
        text.strip_suffix(['d', 'D', 'f', 'F']).filter(is_number).unwrap_or(text)
    };
    match *target_type {
        DataType::Boolean if is_any_of(["t", "true", "y", "yes", "1"]) => Some(FieldValue::Long(1)),
        DataType::Boolean => is_any_of(["f", "false", "n", "no", "0"]).then_some(FieldValue::Long(0)),
        DataType::Float => Some(FieldValue::Double(floating_text().parse::<f32>().ok()?.into())),
        DataType::Double => floating_text().parse().ok().map(FieldValue::Double),
        DataType::Decimal { precision, scale } => {
            check_decimal(decimal::parse(text, scale), precision, target_type)
        }
        DataType::Date => datetime::parse_date(text).map(|(days, _)| FieldValue::Long(days)),
        DataType::Timestamp => datetime::parse_timestamp(text).map(FieldValue::Long),
        _ => {
            let number = match text.split_once('.') {
                Some((integer_part, fraction))
                    if !is_ansi && fraction.bytes().all(|byte| byte.is_ascii_digit()) =>
                {
                    if matches!(integer_part, "" | "+" | "-") { 0 } else { integer_part.parse().ok()? }
                }
                _ => text.parse().ok()?,
            };
            narrow_integer(number, target_type, true).ok()
        }
    }
}
