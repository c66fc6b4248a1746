//! Values as text: what a cast to a string writes.

use std::fmt::{self, Display, LowerExp};

use jiff::Timestamp;
use jiff::tz::Offset;

use super::{DataType, FieldValue, UnsafeArray, UnsafeRow, decimal};
use crate::schema::datetime::{DAYS_PER_400_YEARS, MICROS_PER_DAY, MICROS_PER_SECOND};

/// Displays a value of a type as Spark's cast to a string does.
pub(super) struct ValueText<'a>(pub FieldValue<'a>, pub &'a DataType);

impl Display for ValueText<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0, self.1) {
            (FieldValue::Null, _) => formatter.write_str("null"),
            (FieldValue::Long(flag), DataType::Boolean) => write!(formatter, "{}", flag != 0),
            (FieldValue::Long(days), DataType::Date) => write_date(days, formatter),
            (FieldValue::Long(micros), DataType::Timestamp) => write_timestamp(micros, formatter),
            (FieldValue::Double(number), DataType::Float) => write_floating(number as f32, formatter),
            (FieldValue::Double(number), _) => write_floating(number, formatter),
            (FieldValue::Long(unscaled), data_type) => {
                write_decimal(unscaled.into(), data_type.scale(), formatter)
            }
            (FieldValue::Decimal(unscaled), data_type) => {
                write_decimal(unscaled, data_type.scale(), formatter)
            }
            (FieldValue::Bytes(bytes), DataType::Array(item_type)) => {
                let items = UnsafeArray::new(bytes, item_type).iter_items();
                write!(formatter, "[{}]", join_texts(items.map(|item| format_value(item, item_type))))
            }
            (FieldValue::Bytes(bytes), DataType::Map(entry_types)) => {
                let [keys, values] = UnsafeArray::from_map(bytes, entry_types);
                let entries = keys.iter_items().zip(values.iter_items()).map(|(key, value)| {
                    format!("{} -> {}", ValueText(key, &entry_types[0]), ValueText(value, &entry_types[1]))
                });
                write!(formatter, "{{{}}}", join_texts(entries))
            }
            (FieldValue::Bytes(bytes), DataType::Struct(fields)) => {
                let values = UnsafeRow(bytes).iter_fields(fields);
                let texts = values.map(|(value, data_type)| format_value(value, data_type));
                write!(formatter, "{{{}}}", join_texts(texts))
            }
            (FieldValue::Bytes(bytes), _) => formatter.write_str(&String::from_utf8_lossy(bytes)),
        }
    }
}

/// Displays an unscaled value of a decimal type as `BigDecimal.toString` does: with an exponent below 1e-6.
pub(super) struct ScientificDecimalText<'a>(pub i128, pub &'a DataType);

impl Display for ScientificDecimalText<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(unscaled, data_type) = *self;
        let fraction_digits = unscaled.unsigned_abs().checked_ilog10().unwrap_or(0) as u8;
        match i32::from(fraction_digits) - i32::from(data_type.scale()) {
            -6.. => write_decimal(unscaled, data_type.scale(), formatter),
            exponent => write_decimal(unscaled, fraction_digits, formatter)
                .and_then(|()| write!(formatter, "E{exponent}")),
        }
    }
}

/// Formats `value` as Spark's cast to a string does, and a null as `null`.
pub fn format_value(value: FieldValue<'_>, data_type: &DataType) -> String {
    ValueText(value, data_type).to_string()
}

fn join_texts(texts: impl Iterator<Item = String>) -> String {
    Vec::from_iter(texts).join(", ")
}

fn write_decimal(unscaled: i128, scale: u8, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
    if scale == 0 {
        return write!(formatter, "{unscaled}");
    }
    let sign = if unscaled < 0 { "-" } else { "" };
    let (magnitude, divisor) = (unscaled.abs(), decimal::power_of_ten(scale));
    write!(formatter, "{sign}{}.{:02$}", magnitude / divisor, magnitude % divisor, usize::from(scale))
}

/// Writes Java's `Double.toString` or `Float.toString`.
fn write_floating<Float>(number: Float, formatter: &mut fmt::Formatter<'_>) -> fmt::Result
where
    Float: Copy + Into<f64> + fmt::Debug + LowerExp,
{
    let double: f64 = number.into();
    if double.is_infinite() {
        return formatter.write_str(if double < 0.0 { "-Infinity" } else { "Infinity" });
    }
    if double.is_nan() || double == 0.0 || (1e-3..1e7).contains(&double.abs()) {
        return write!(formatter, "{number:?}");
    }
    decimal::parse_formatted(format_args!("{number:e}"), |text| {
        let (mantissa, exponent) = text.split_once('e').expect("the text has an exponent");
        write!(formatter, "{mantissa}{}E{exponent}", if mantissa.contains('.') { "" } else { ".0" })
    })
}

fn write_date(days: i64, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
    let instant = Timestamp::from_microsecond(days.rem_euclid(DAYS_PER_400_YEARS) * MICROS_PER_DAY);
    let date = Offset::UTC.to_datetime(instant.expect("the year is before 2370"));
    let year = i64::from(date.year()) + 400 * days.div_euclid(DAYS_PER_400_YEARS);
    match year {
        0..=9999 => write!(formatter, "{year:04}")?,
        _ => write!(formatter, "{year:+05}")?,
    }
    write!(formatter, "-{:02}-{:02}", date.month(), date.day())
}

fn write_timestamp(micros: i64, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
    write_date(micros.div_euclid(MICROS_PER_DAY), formatter)?;
    let seconds = micros.rem_euclid(MICROS_PER_DAY) / MICROS_PER_SECOND;
    write!(formatter, " {:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
    match micros.rem_euclid(MICROS_PER_SECOND) {
        0 => Ok(()),
        fraction => decimal::parse_formatted(format_args!("{fraction:06}"), |digits| {
            write!(formatter, ".{}", digits.trim_end_matches('0'))
        }),
    }
}
