//! The stored columns of a table's files, and those that the table selects from them.

use std::collections::HashMap;

use serde::Serialize;

use super::FileRequest;
use super::file::FileListing;
use super::keyed_columns::select_keyed_columns;
use super::text_value::InferredType;
use crate::diagnostic::Diagnostics;
use crate::schema::DataType;

/// A column's type in the files. Spark can be configured to read every type except `Other`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredType {
    Boolean,
    Int,
    UnsignedInt,
    Long,
    UnsignedLong,
    Date,
    /// The INT96 timestamp that Spark writes by default.
    Timestamp,
    /// An INT64 timestamp, with its unit. Read as the stored long.
    #[serde(rename = "ticks")]
    Int64Timestamp(TimestampUnit),
    Float,
    Double,
    Decimal {
        precision: i32,
        scale: i32,
    },
    Text,
    /// An unsupported type, with its description for error messages.
    Other(&'static str),
}

/// The unit of an INT64 timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum TimestampUnit {
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

impl StoredType {
    /// The type in which Spark reads the column for a keyed table, before the cast.
    fn to_keyed_type(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int,
            Self::UnsignedInt | Self::Long | Self::Int64Timestamp(_) => DataType::Long,
            Self::UnsignedLong => DataType::Decimal { precision: 20, scale: 0 },
            Self::Date => DataType::Date,
            Self::Timestamp => DataType::Timestamp,
            Self::Float => DataType::Float,
            Self::Double => DataType::Double,
            Self::Decimal { precision, scale } => {
                DataType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            Self::Text | Self::Other(_) => DataType::String,
        }
    }
}

impl std::fmt::Display for StoredType {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Boolean => "booleans",
            Self::Int => "32-bit integers",
            Self::UnsignedInt => "unsigned 32-bit integers",
            Self::Long => "64-bit integers",
            Self::UnsignedLong => "unsigned 64-bit integers",
            Self::Date => "dates",
            Self::Timestamp => "INT96 timestamps",
            Self::Int64Timestamp(unit) => return write!(formatter, "timestamps in {unit}"),
            Self::Float => "floats",
            Self::Double => "doubles",
            Self::Decimal { precision, scale } => return write!(formatter, "decimal({precision}, {scale})"),
            Self::Text => "text",
            Self::Other(type_name) => type_name,
        })
    }
}

/// A column of the files' schema.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct StoredColumn {
    pub name: String,
    pub stored: StoredType,
    /// The type in the schema that Spark's reader is given.
    pub data_type: DataType,
    /// Whether a partition column has the same name, and therefore replaces it.
    #[serde(skip)]
    is_shadowed: bool,
}

impl StoredColumn {
    /// Creates a column that is not shadowed.
    pub fn new(name: String, stored: StoredType, data_type: DataType) -> Self {
        Self { name, stored, data_type, is_shadowed: false }
    }
}

/// The conversion of a stored value. A keyed table has only longs and strings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnCast {
    Text,
    /// The stored integer: days for a date, and the unscaled value for a decimal.
    Exact,
    /// Truncation to the integer part.
    #[serde(rename = "whole_part")]
    IntegerPart,
    /// The bit pattern of a double, which compresses as the double does.
    Bits,
    /// The integer part of a number that is stored as text.
    Parsed,
    /// No conversion: the value has Spark's type for the stored column.
    Unchanged,
}

impl ColumnCast {
    /// The type of a keyed table's column after this cast.
    pub(super) fn to_keyed_type(self) -> DataType {
        if self == Self::Text { DataType::String } else { DataType::Long }
    }
}

/// The part of a `(key, value, payload)` row that a column supplies. A table without a key has only payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnRole {
    Key,
    Value,
    Payload,
}

impl ColumnRole {
    /// The table option that selects the column for this role.
    pub fn option_name(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::Value => "value",
            Self::Payload => "payload",
        }
    }
}

/// A stored column that the table reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SelectedColumn {
    /// The name by which steps reference the column.
    pub name: String,
    pub role: ColumnRole,
    /// Its index in the stored schema.
    #[serde(rename = "source")]
    pub schema_index: usize,
    /// Its index among the partition columns, if it is one.
    #[serde(rename = "folder")]
    pub partition_index: Option<usize>,
    pub cast: ColumnCast,
    /// The type after the cast.
    pub data_type: DataType,
    /// Why the column cannot be read, with help. Only reading it is an error.
    #[serde(skip)]
    pub error: Option<String>,
}

impl SelectedColumn {
    /// Whether each word of the column's batch is a span of its `text`.
    pub fn is_text(&self) -> bool {
        matches!(self.data_type, DataType::String | DataType::Binary) || self.data_type.is_wide_decimal()
    }

    /// Sets the cast of a keyed table's column, and the type that results from it.
    pub(super) fn set_cast(&mut self, cast: ColumnCast) {
        self.cast = cast;
        self.data_type = cast.to_keyed_type();
    }
}

/// Omits the fields that derive from the files. Stored sweeps contain this hash.
impl std::hash::Hash for SelectedColumn {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        (&self.name, self.role, self.schema_index, self.partition_index, self.cast).hash(hasher);
    }
}

/// Compares column names, ignoring case and surrounding whitespace.
pub fn is_same_name(left: &str, right: &str) -> bool {
    left.trim().to_lowercase() == right.trim().to_lowercase()
}

/// Compares column names, also ignoring separators: `Customer ID` matches `customer_id`.
pub fn is_similar_name(left: &str, right: &str) -> bool {
    let strip_separators = |name: &str| name.replace([' ', '\u{a0}', '_', '-'], "");
    is_same_name(&strip_separators(left), &strip_separators(right))
}

/// The index of `name` in `names`. Case-insensitive as in Spark, but an exact match takes precedence.
pub fn find_name_index<'a>(names: impl Iterator<Item = &'a str> + Clone, name: &str) -> Option<usize> {
    names
        .clone()
        .position(|candidate| candidate == name)
        .or_else(|| names.clone().position(|candidate| is_same_name(candidate, name)))
}

/// Appends the partition columns to `schema`, and selects the table's columns from it.
pub fn select_columns(
    request: &FileRequest,
    listing: &FileListing,
    schema: &mut Vec<StoredColumn>,
) -> Result<Vec<SelectedColumn>, Diagnostics> {
    let stored_column_count = schema.len();
    for (index, name) in listing.partition_names.iter().enumerate() {
        let values = listing.files.iter().filter_map(|file| file.partition_values[index].as_ref());
        let is_number = values.clone().all(|value| value.parse::<i64>().is_ok());
        let mut inferred_type = InferredType::default();
        values.for_each(|value| inferred_type.add_partition_value(value));
        // As in Spark, a partition column shadows a stored column of the same name.
        for column in schema.iter_mut().filter(|column| is_same_name(&column.name, name)) {
            column.name.clear();
            column.is_shadowed = true;
        }
        let stored_type = if is_number { StoredType::Long } else { StoredType::Text };
        schema.push(StoredColumn::new(name.clone(), stored_type, inferred_type.to_data_type()));
    }
    if !request.is_keyed {
        return Ok(select_all_columns(schema, stored_column_count));
    }
    schema.iter_mut().for_each(|column| column.data_type = column.stored.to_keyed_type());
    select_keyed_columns(request, listing, schema, stored_column_count)
}

/// A column without a unique name gets its index appended, as in a header that Spark's CSV reader reads.
fn select_all_columns(schema: &[StoredColumn], stored_column_count: usize) -> Vec<SelectedColumn> {
    let mut name_counts = HashMap::<String, usize>::new();
    schema.iter().for_each(|column| *name_counts.entry(column.name.to_lowercase()).or_default() += 1);
    let select_column = |(schema_index, column): (usize, &StoredColumn)| SelectedColumn {
        name: match column.name.as_str() {
            "" => format!("_c{schema_index}"),
            name if name_counts[&name.to_lowercase()] > 1 => format!("{name}{schema_index}"),
            name => name.to_owned(),
        },
        role: ColumnRole::Payload,
        schema_index,
        partition_index: schema_index.checked_sub(stored_column_count),
        cast: ColumnCast::Unchanged,
        data_type: column.data_type.clone(),
        error: None,
    };
    schema.iter().enumerate().filter(|(_, column)| !column.is_shadowed).map(select_column).collect()
}
