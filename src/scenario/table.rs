//! The definition of a table, generated or read from files.

use serde::{Deserialize, Serialize};

use super::{FileTable, GeneratedColumn};
use crate::schema::{DataType, Schema, SchemaField};

/// The type of a table's key column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum KeyType {
    #[default]
    Long,
    /// `key-` followed by the long key in decimal.
    String,
}

impl From<KeyType> for DataType {
    fn from(key_type: KeyType) -> Self {
        match key_type {
            KeyType::Long => Self::Long,
            KeyType::String => Self::String,
        }
    }
}

/// A table definition. Unless it has `columns` or `files`, its rows are `(key, value, payload)`, and row `id`
/// derives from `draw(n)`, Spark's `xxhash64(id, seed * 1000 + n)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// The total row count. Row ids are in `0..rows`.
    pub rows: u64,
    /// The number of scan tasks.
    pub partitions: u32,
    /// The exclusive upper bound of the sampled keys, which start at 0.
    pub keys: u64,
    /// The fraction of the rows with non-null keys that are assigned to key 0.
    pub hot_share: f64,
    /// The exponent of a Zipf distribution of keys. 0 is uniform.
    pub zipf: f64,
    /// Whether the row id is the key, instead of a sample determined by `keys` and `zipf`.
    pub unique_keys: bool,
    /// The key is null, hot or not, if `pmod(draw(3), 1_000_000) < round(null_share * 1_000_000)`.
    pub null_share: f64,
    /// Whether the key column is a long or a string.
    pub key_type: KeyType,
    /// The maximum length of the `payload` column. If there is none: the mean size of a row, less 16 bytes.
    pub payload_bytes: u64,
    /// The number of payload bytes that are random hex digits. The rest is constant.
    pub payload_random_bytes: u64,
    /// The payload is truncated to `min + pmod(draw(-1), payload_bytes - min + 1)` bytes.
    /// Equal to `payload_bytes` for rows of one width.
    pub min_payload_bytes: u64,
    /// The seed of the row generator.
    pub seed: i64,
    /// The table was saved beforehand with `bucketBy(buckets, "key")`, so a scan has one task per
    /// bucket and is already partitioned by key.
    pub buckets: Option<u32>,
    /// The declared columns, in order. If there are any, they replace the options of the key and the payload.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<GeneratedColumn>,
    /// The size of the Parquet files that the table is read from, or that `bytes` describes.
    #[serde(skip)]
    pub parquet_size: Option<ParquetSize>,
    /// The source files, unless the rows are generated. If set, only `rows`, `partitions`, `key_type` and,
    /// approximately, `payload_bytes` apply.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub files: Option<FileTable>,
}

/// The stored size of a table, which determines the size of a reader's row group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParquetSize {
    /// The total size of the files.
    pub bytes: u64,
    /// The number of files.
    pub file_count: u64,
}

impl Table {
    /// The payload width of a generated table that does not set `payload_bytes`.
    pub const DEFAULT_PAYLOAD_BYTES: u64 = 64;

    /// The size of a long key and a value.
    pub(super) const KEY_AND_VALUE_BYTES: u64 = 16;

    /// Uniform keys, as many as rows, and a 64-byte payload that is half random.
    pub fn new(row_count: u64, partition_count: u32) -> Self {
        Self {
            rows: row_count,
            partitions: partition_count,
            keys: row_count.max(1),
            hot_share: 0.0,
            zipf: 0.0,
            unique_keys: false,
            null_share: 0.0,
            key_type: KeyType::Long,
            payload_bytes: Self::DEFAULT_PAYLOAD_BYTES,
            payload_random_bytes: Self::DEFAULT_PAYLOAD_BYTES / 2,
            min_payload_bytes: Self::DEFAULT_PAYLOAD_BYTES,
            seed: 0,
            buckets: None,
            columns: Vec::new(),
            parquet_size: None,
            files: None,
        }
    }

    /// The columns that a scan can output.
    pub fn schema(&self) -> Schema {
        let create_field = |name: &str, data_type: &DataType| SchemaField {
            name: name.to_owned(),
            data_type: data_type.clone(),
        };
        if let Some(source) = &self.files {
            source.files.columns.iter().map(|column| create_field(&column.name, &column.data_type)).collect()
        } else if self.columns.is_empty() {
            vec![
                create_field("key", &self.key_type.into()),
                create_field("value", &DataType::Long),
                create_field("payload", &DataType::String),
            ]
        } else {
            self.columns.iter().map(|column| create_field(&column.name, &column.data_type)).collect()
        }
    }

    /// Whether the columns are a key, a value and a payload, instead of declared ones or all stored ones.
    pub fn is_keyed(&self) -> bool {
        self.files.as_ref().map_or(self.columns.is_empty(), |source| source.files.is_keyed())
    }

    /// The row ids of one partition, as `spark.range` or the file splits assign them.
    pub fn get_row_id_range(&self, partition_index: u32) -> std::ops::Range<u64> {
        let get_offset = |index: u32| {
            let file_offset =
                self.files.as_ref().and_then(|files| files.get_row_offset(index, self.partitions, self.rows));
            file_offset
                .unwrap_or((u128::from(self.rows) * u128::from(index) / u128::from(self.partitions)) as u64)
        };
        get_offset(partition_index)..get_offset(partition_index + 1)
    }

    /// The total size of all column values, assuming the maximum payload length.
    pub fn value_bytes(&self) -> u64 {
        self.rows.saturating_mul(self.payload_bytes + Self::KEY_AND_VALUE_BYTES)
    }

    /// The mean decoded size per row of the column at `column_index`, for a table that is not keyed.
    pub(crate) fn estimate_column_bytes(&self, column_index: usize) -> f64 {
        match &self.files {
            Some(source) => {
                source.files.estimate_column_size(column_index).decoded_bytes as f64
                    / source.stored_row_count().max(1) as f64
            }
            None => self.columns[column_index].estimate_row_bytes(),
        }
    }

    /// `hot_share` in parts per million: the rows that are assigned to key 0.
    pub fn hot_per_million(&self) -> u64 {
        to_per_million(self.hot_share)
    }

    /// Whether key 0 is generated more often than the others.
    pub(crate) fn has_hot_key(&self) -> bool {
        self.files.is_none() && (self.hot_share > 0.0 || self.zipf > 0.0)
    }

    /// Whether the row count or the partition count differs from that of the source files.
    pub fn is_scaled(&self) -> bool {
        self.files.as_ref().is_some_and(|file_table| {
            file_table.stored_row_count() != self.rows || file_table.tasks.len() != self.partitions as usize
        })
    }

    /// Conservative: false guarantees that no key is null.
    pub fn may_have_null_keys(&self) -> bool {
        self.files
            .as_ref()
            .map_or(self.null_per_million() > 0, |file_table| file_table.files.may_have_null_keys())
    }

    /// `null_share` in parts per million, rounded half to even.
    pub fn null_per_million(&self) -> u64 {
        to_per_million(self.null_share)
    }
}

pub(super) fn to_per_million(fraction: f64) -> u64 {
    (fraction * 1e6).round_ties_even() as u64
}
