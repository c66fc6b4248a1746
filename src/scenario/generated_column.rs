//! A column that a generated table declares.

use serde::{Deserialize, Serialize};

use super::table::to_per_million;
use crate::schema::DataType;

/// Each value derives from an ordinal in `0..distinct`, which is sampled from `xxhash64(id, stream + n)`.
/// For an array, the options other than `null_share`, `items` and `min_items` describe its items.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GeneratedColumn {
    /// The name, in the declared case.
    pub name: String,
    /// A boolean, int, long, double, decimal, date, timestamp or string, or an array of one of them.
    pub data_type: DataType,
    /// The first random stream: a 48-bit hash of the table's name, the column's name and the seed.
    pub stream: i64,
    /// The exclusive upper bound of the ordinals. The table's row count if `unique`.
    pub distinct: u64,
    /// Whether the ordinal is the row id.
    pub unique: bool,
    /// The exponent of a Zipf distribution of ordinals. 0 is uniform.
    pub zipf: f64,
    /// The fraction of the non-null values that are assigned to ordinal 0.
    pub hot_share: f64,
    /// The fraction of the rows in which the column is null.
    pub null_share: f64,
    /// The maximum length of a string. 0 for other types.
    pub bytes: u64,
    /// The minimum length of a string.
    pub min_bytes: u64,
    /// The number of random hex digits in a string, after its ordinal.
    pub random_bytes: u64,
    /// The maximum length of an array. 0 for other types.
    pub items: u32,
    /// The minimum length of an array.
    pub min_items: u32,
}

impl GeneratedColumn {
    /// The date of ordinal 0, 2020-01-01, in days since 1970.
    pub const FIRST_DAY: i64 = 18_262;

    /// The item type of an array, or else the column's type.
    pub fn scalar_type(&self) -> &DataType {
        match &self.data_type {
            DataType::Array(item_type) => item_type,
            data_type => data_type,
        }
    }

    /// `hot_share` in parts per million, rounded half to even.
    pub fn hot_per_million(&self) -> u64 {
        to_per_million(self.hot_share)
    }

    /// `null_share` in parts per million, rounded half to even.
    pub fn null_per_million(&self) -> u64 {
        to_per_million(self.null_share)
    }

    /// The number of ordinals that have distinct, valid values.
    pub fn count_representable_values(&self) -> u64 {
        let count = match self.scalar_type() {
            DataType::Boolean => 2,
            DataType::Int => 1 << 31,
            DataType::Date => (1 << 31) - Self::FIRST_DAY as u64,
            DataType::Timestamp => (i64::MAX / 1_000_000 - Self::FIRST_DAY * 86_400) as u64,
            DataType::Decimal { precision, .. } => 10u64.saturating_pow((*precision).into()),
            // A string starts with its ordinal in hex.
            DataType::String => 16u64.saturating_pow(self.bytes.min(16) as u32),
            _ => u64::MAX,
        };
        count.min(i64::MAX as u64)
    }

    /// The mean size per row, in which a null counts as 0.
    pub fn estimate_row_bytes(&self) -> f64 {
        self.estimate_value_bytes() * (1.0 - self.null_share)
    }

    /// The mean size of a non-null value, without padding or headers.
    pub fn estimate_value_bytes(&self) -> f64 {
        let scalar_bytes = match self.scalar_type() {
            DataType::String => (self.bytes + self.min_bytes) as f64 / 2.0,
            DataType::Boolean => 1.0,
            DataType::Int | DataType::Date => 4.0,
            DataType::Decimal { precision: 19.., .. } => 16.0,
            _ => 8.0,
        };
        match self.data_type {
            DataType::Array(_) => scalar_bytes * f64::from(self.items).midpoint(self.min_items.into()),
            _ => scalar_bytes,
        }
    }
}
