//! Column names and types.

pub mod datetime;
mod type_name;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The type of a column. All columns are nullable. It is displayed, parsed and serialized as Spark's type name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum DataType {
    /// Spark's `BooleanType`.
    Boolean,
    /// Spark's `ByteType`.
    Byte,
    /// Spark's `ShortType`.
    Short,
    /// Spark's `IntegerType`.
    Int,
    /// Spark's `LongType`.
    Long,
    /// Spark's `FloatType`.
    Float,
    /// Spark's `DoubleType`.
    Double,
    /// Spark's `DecimalType`.
    Decimal {
        /// The number of digits, from 1 to 38.
        precision: u8,
        /// The number of digits after the decimal point, at most `precision`.
        scale: u8,
    },
    /// Days since 1970-01-01.
    Date,
    /// Microseconds since 1970-01-01T00:00Z. The session time zone is UTC.
    Timestamp,
    /// UTF-8 text with binary collation.
    String,
    /// Bytes, such as the serialized buffer of a partial `collect_list`.
    Binary,
    /// An array of the given item type.
    Array(Arc<DataType>),
    /// A map with the given key type and value type.
    Map(Arc<[DataType; 2]>),
    /// A nested row.
    Struct(Arc<[SchemaField]>),
}

impl DataType {
    /// The largest precision of a decimal.
    pub const MAX_PRECISION: u8 = 38;
    /// The largest precision of a decimal whose unscaled value is stored as a long.
    pub const MAX_LONG_DIGITS: u8 = 18;

    /// Creates the type of an array of `item_type`.
    pub fn array(item_type: Self) -> Self {
        Self::Array(Arc::new(item_type))
    }

    /// Returns the item type if this is an array type.
    pub fn item_type(&self) -> Option<&Self> {
        if let Self::Array(item_type) = self { Some(item_type) } else { None }
    }

    /// The scale of a decimal, and 0 for any other type.
    #[inline]
    pub fn scale(&self) -> u8 {
        if let Self::Decimal { scale, .. } = self { *scale } else { 0 }
    }

    /// Whether values are stored inline in the row's 8-byte slot.
    #[inline]
    pub fn is_fixed_width(&self) -> bool {
        !(self.is_wide_decimal() || self.is_nested() || matches!(self, Self::String | Self::Binary))
    }

    /// Whether this is a decimal of more than 18 digits, which takes 16 bytes of a row's variable region.
    #[inline]
    pub fn is_wide_decimal(&self) -> bool {
        matches!(self, Self::Decimal { precision, .. } if *precision > Self::MAX_LONG_DIGITS)
    }

    /// Whether a row's slot is the value as a signed long, so that `get_long` reads it.
    #[inline]
    pub fn is_stored_as_long(&self) -> bool {
        matches!(
            self,
            Self::Long | Self::Timestamp | Self::Decimal { precision: ..=Self::MAX_LONG_DIGITS, .. }
        )
    }

    /// Whether a field can be updated in place, as `UnsafeRow.isMutable` decides.
    pub fn is_mutable(&self) -> bool {
        self.is_fixed_width() || self.is_wide_decimal()
    }

    /// Whether this is `tinyint`, `smallint`, `int` or `bigint`.
    pub fn is_integral(&self) -> bool {
        matches!(self, Self::Byte | Self::Short | Self::Int | Self::Long)
    }

    /// Whether this is `float` or `double`.
    pub fn is_floating(&self) -> bool {
        matches!(self, Self::Float | Self::Double)
    }

    /// Whether this is an integral, floating-point or decimal type.
    pub fn is_numeric(&self) -> bool {
        self.is_integral() || self.is_floating() || matches!(self, Self::Decimal { .. })
    }

    /// Whether this is an array, map or struct type.
    #[inline]
    pub fn is_nested(&self) -> bool {
        matches!(self, Self::Array(_) | Self::Map(_) | Self::Struct(_))
    }

    /// Whether `predicate` accepts this type or any type nested in it.
    pub fn contains(&self, predicate: fn(&Self) -> bool) -> bool {
        predicate(self)
            || match self {
                Self::Array(item_type) => item_type.contains(predicate),
                Self::Map(entry_types) => entry_types.iter().any(|data_type| data_type.contains(predicate)),
                Self::Struct(fields) => fields.iter().any(|field| field.data_type.contains(predicate)),
                _ => false,
            }
    }

    /// Whether values can be compared, sorted and grouped, which excludes maps.
    pub fn is_orderable(&self) -> bool {
        !self.contains(|data_type| matches!(data_type, Self::Map(_)))
    }

    /// The size of an item's slot in an `UnsafeArrayData`, and the used part of a row's slot.
    #[inline]
    pub fn slot_bytes(&self) -> usize {
        match self {
            Self::Boolean | Self::Byte => 1,
            Self::Short => 2,
            Self::Int | Self::Float | Self::Date => 4,
            _ => 8,
        }
    }

    /// Spark's `defaultSize`: the size that the planner assumes for a value.
    pub fn default_size(&self) -> u64 {
        match self {
            Self::String => 20,
            Self::Binary => 100,
            Self::Array(item_type) => item_type.default_size(),
            Self::Map(entry_types) => entry_types.iter().map(Self::default_size).sum(),
            Self::Struct(fields) => fields.iter().map(|field| field.data_type.default_size()).sum(),
            _ if self.is_wide_decimal() => 16,
            _ => self.slot_bytes() as u64,
        }
    }
}

/// A named, typed column, like Spark's `StructField`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SchemaField {
    /// The name, in its original case.
    pub name: String,
    /// The type of the values.
    pub data_type: DataType,
}

/// The columns of a row, in field order.
pub type Schema = Vec<SchemaField>;
