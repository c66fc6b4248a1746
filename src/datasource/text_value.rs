//! Infers the Spark type of CSV cells and partition values, and parses them as that type.
//!
//! The rules are those of `CSVInferSchema` and `PartitioningUtils.inferPartitionColumnValue`, in UTC.

use super::ColumnBatch;
use crate::schema::DataType;
use crate::schema::datetime::{MICROS_PER_DAY, parse_timestamp};

/// The common type of the values added so far. `None` before the first.
#[derive(Clone, Debug, Default)]
pub struct InferredType(Option<DataType>);

impl InferredType {
    /// Adds a non-empty CSV cell.
    #[inline]
    pub fn add_cell(&mut self, cell: &[u8]) {
        if !matches!(self.0, Some(DataType::String)) {
            self.add_type(str::from_utf8(cell).map_or(DataType::String, infer_text_type), true);
        }
    }

    /// Adds the value of a partition directory. It is never a boolean, and timestamps have one format.
    pub fn add_partition_value(&mut self, text: &str) {
        let has_partition_format = text.as_bytes().get(10) == Some(&b' ')
            && matches!(text.as_bytes().get(19..), Some([] | [b'.', _]));
        let data_type = match infer_text_type(text) {
            DataType::Boolean => DataType::String,
            DataType::Timestamp if !has_partition_format => DataType::String,
            DataType::Double if text.ends_with("Inf") => DataType::String,
            data_type => data_type,
        };
        self.add_type(data_type, false);
    }

    /// The common type, or `string` if there were only nulls.
    pub fn to_data_type(&self) -> DataType {
        self.0.clone().unwrap_or(DataType::String)
    }

    /// If `allows_rounding`, integers that a double cannot represent still widen to `double`.
    fn add_type(&mut self, data_type: DataType, allows_rounding: bool) {
        use DataType::{Date, Decimal, Double, Int, Long, String, Timestamp};
        self.0 = Some(match (self.0.take(), data_type) {
            (None, data_type) => data_type,
            (Some(common_type), data_type) if common_type == data_type => data_type,
            (Some(Int | Long), Int | Long) => Long,
            (Some(Int | Double), Int | Double) => Double,
            (Some(Date | Timestamp), Date | Timestamp) => Timestamp,
            (Some(Double), Long | Decimal { .. }) | (Some(Long | Decimal { .. }), Double) => {
                if allows_rounding {
                    Double
                } else {
                    String
                }
            }
            (Some(common_type), data_type) => {
                let count_digits = |data_type| match data_type {
                    Int => Some(10),
                    Long => Some(20),
                    Decimal { precision, .. } => Some(precision),
                    _ => None,
                };
                let digit_counts = count_digits(common_type).zip(count_digits(data_type));
                digit_counts.map_or(String, |(left, right)| Decimal { precision: left.max(right), scale: 0 })
            }
        });
    }
}

fn infer_text_type(text: &str) -> DataType {
    let integer = text.parse::<i128>().ok();
    let digit_count = |integer: i128| integer.unsigned_abs().ilog10() as u8 + 1;
    match integer {
        Some(integer) if i32::try_from(integer).is_ok() => DataType::Int,
        Some(integer) if i64::try_from(integer).is_ok() => DataType::Long,
        Some(integer) if digit_count(integer) <= DataType::MAX_PRECISION => {
            DataType::Decimal { precision: digit_count(integer), scale: 0 }
        }
        _ if parse_double(text).is_some() => DataType::Double,
        _ if parse_timestamp(text.trim_ascii()).is_some() && !text.ends_with('T') => {
            if text.len() == 10 && !text.contains([' ', 'T']) { DataType::Date } else { DataType::Timestamp }
        }
        _ if parse_boolean(text).is_some() => DataType::Boolean,
        _ => DataType::String,
    }
}

/// Appends `text` to `cells` as a value of `data_type`, or as a null if it is not one.
#[inline]
pub fn push_parsed_text(text: &[u8], data_type: &DataType, cells: &mut ColumnBatch) {
    if matches!(data_type, DataType::String) {
        return cells.push_text(text);
    }
    let text = str::from_utf8(text).unwrap_or_default();
    let word = match data_type {
        DataType::Decimal { .. } => match text.parse() {
            Ok(unscaled_value) => return cells.push_decimal(unscaled_value),
            Err(_) => None,
        },
        DataType::Double => parse_double(text).map(|double| double.to_bits() as i64),
        DataType::Date => parse_timestamp(text).map(|micros| micros.div_euclid(MICROS_PER_DAY)),
        DataType::Timestamp => parse_timestamp(text.trim_ascii()),
        DataType::Boolean => parse_boolean(text).map(i64::from),
        _ => text.parse().ok(),
    };
    match word {
        Some(word) => cells.words.push(word),
        None => cells.push_null(),
    }
}

fn parse_boolean(text: &str) -> Option<bool> {
    let is_true = text.eq_ignore_ascii_case("true");
    (is_true || text.eq_ignore_ascii_case("false")).then_some(is_true)
}

/// Java's `Double.parseDouble`, which allows padding and a type suffix, and the CSV reader's `Inf`.
fn parse_double(text: &str) -> Option<f64> {
    let number = text.trim_ascii();
    let is_non_finite =
        matches!(number.trim_start_matches(['+', '-']), "NaN" | "Infinity") || matches!(text, "Inf" | "-Inf");
    if is_non_finite {
        return number.parse().ok();
    }
    let number = number.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(number);
    number.parse().ok().filter(|_| number.ends_with(|character: char| matches!(character, '0'..='9' | '.')))
}
