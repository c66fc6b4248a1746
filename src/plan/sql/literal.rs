//! Literals and type names.

use sqlparser::ast::{self, ExactNumberInfo, Expr, TimezoneInfo};

use super::coercion::create_null_type;
use super::error::{SqlError, SqlResult};
use crate::plan::expressions::NamedExpression;
use crate::row::expression::{Expression, Value};
use crate::row::{DataType, FieldValue, cast_value};

/// Converts `value`, which is `node` or, with `is_negative`, its operand.
pub fn convert_literal(value: &ast::Value, is_negative: bool, node: &Expr) -> SqlResult<NamedExpression> {
    match value {
        ast::Value::Null => Ok(Expression::null(create_null_type())),
        ast::Value::Boolean(is_true) => Ok(Expression::boolean(*is_true)),
        ast::Value::SingleQuotedString(text) | ast::Value::DoubleQuotedString(text) => {
            Ok(Expression::Literal { value: Value::String(text.clone()), data_type: DataType::String })
        }
        ast::Value::Number(digits, is_long) => {
            let text =
                format!("{}{digits}{}", if is_negative { "-" } else { "" }, if *is_long { "L" } else { "" });
            parse_number(&text.to_ascii_uppercase()).ok_or_else(|| {
                SqlError::in_expression(format!("`{text}` is not a number in the range of its type"), node)
            })
        }
        _ => Err(SqlError::unsupported_expression("this kind of literal", node)),
    }
}

/// An `int` literal.
pub fn create_int(value: i64) -> NamedExpression {
    Expression::Literal { value: Value::Long(value), data_type: DataType::Int }
}

/// Parses upper-case `text`. Without a suffix it has the narrowest of `int`, `bigint` and `decimal`.
fn parse_number(text: &str) -> Option<NamedExpression> {
    let digits = text.trim_end_matches(|character: char| character.is_ascii_alphabetic());
    let data_type = match &text[digits.len()..] {
        "Y" => DataType::Byte,
        "S" => DataType::Short,
        "L" => DataType::Long,
        "F" => DataType::Float,
        "D" => DataType::Double,
        "" if digits.contains('E') => DataType::Double,
        "" if digits.parse::<i32>().is_ok() => DataType::Int,
        "" if digits.parse::<i64>().is_ok() => DataType::Long,
        "" | "BD" if !digits.contains('E') => {
            let (integer_digits, fraction_digits) = digits.split_once('.').unwrap_or((digits, ""));
            let precision = integer_digits.trim_start_matches(['-', '0']).len() + fraction_digits.len();
            create_decimal_type(precision.max(1) as u64, fraction_digits.len() as i64)?
        }
        _ => return None,
    };
    let value = cast_value(FieldValue::Bytes(digits.as_bytes()), &DataType::String, &data_type, true).ok()?;
    Some(Expression::Literal { value, data_type })
}

fn create_decimal_type(precision: u64, scale: i64) -> Option<DataType> {
    let (precision, scale) = (u8::try_from(precision).ok()?, u8::try_from(scale).ok()?);
    ((1..=DataType::MAX_PRECISION).contains(&precision) && scale <= precision)
        .then_some(DataType::Decimal { precision, scale })
}

/// Converts the name of a scalar type. Returns `None` for any other.
pub fn convert_type(name: &ast::DataType) -> Option<DataType> {
    use ast::DataType as Name;
    Some(match name {
        Name::Boolean => DataType::Boolean,
        Name::TinyInt(None) => DataType::Byte,
        Name::SmallInt(None) => DataType::Short,
        Name::Int(None) | Name::Integer(None) => DataType::Int,
        Name::BigInt(None) => DataType::Long,
        Name::Float(ExactNumberInfo::None) | Name::Real => DataType::Float,
        Name::Double(ExactNumberInfo::None) => DataType::Double,
        Name::Decimal(digits) | Name::Dec(digits) | Name::Numeric(digits) => match *digits {
            ExactNumberInfo::None => create_decimal_type(10, 0)?,
            ExactNumberInfo::Precision(precision) => create_decimal_type(precision, 0)?,
            ExactNumberInfo::PrecisionAndScale(precision, scale) => create_decimal_type(precision, scale)?,
        },
        Name::Date => DataType::Date,
        Name::Timestamp(None, TimezoneInfo::None) => DataType::Timestamp,
        Name::String(None) | Name::Varchar(Some(_)) => DataType::String,
        Name::Binary(None) => DataType::Binary,
        Name::Custom(name, modifiers) if modifiers.is_empty() => {
            match name.to_string().to_lowercase().as_str() {
                "byte" => DataType::Byte,
                "short" => DataType::Short,
                _ => return None,
            }
        }
        _ => return None,
    })
}
