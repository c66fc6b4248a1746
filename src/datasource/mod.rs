//! Lists, validates and decodes the Parquet or CSV files of a table.
//!
//! A keyed table casts some columns to longs and strings; any other has all columns in Spark's types. This module
//! does not depend on the row format, the settings or the engines.

mod cells;
mod column;
mod csv;
mod file;
mod glob;
mod keyed_columns;
mod listing;
mod parquet;
mod partitioning;
mod profile;
mod reader;
mod table_log;
mod text_value;

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::csv::CsvDialect;
pub use self::csv::{CsvOptions, DecimalMark, Escape};
use crate::diagnostic::{Diagnostic, Diagnostics, Location};
pub use cells::ColumnBatch;
pub use column::{ColumnCast, ColumnRole, SelectedColumn, StoredColumn, StoredType};
use file::DataFile;
pub use profile::{ColumnSample, Datum, KeyRows, ProfileMode, ProfiledKeyClass, RowSample, TableProfile};
pub use reader::{MAX_PAYLOAD_BYTES, SplitReader};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileFormat {
    Parquet,
    Csv,
}

/// The options of a file table that determine what is read. Also the dataset cache key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileRequest {
    /// The directory against which a relative `path` is resolved.
    pub base_directory: PathBuf,
    /// A file, a directory or a glob.
    pub path: String,
    pub format: Option<FileFormat>,
    /// Whether the next four options select the columns. Otherwise they are `None`, and all are selected.
    pub is_keyed: bool,
    pub key: Option<String>,
    pub value: Option<String>,
    pub payload: Option<Vec<String>>,
    /// The explicit `key_type`: whether the key is a string. Inferred if `None`.
    pub is_text_key: Option<bool>,
    pub csv: CsvOptions,
}

impl FileRequest {
    /// For a keyed table: the key column's name, followed by any explicit value and payload column names.
    fn column_names(&self) -> impl Iterator<Item = &str> {
        let other_names = self.value.iter().chain(self.payload.iter().flatten()).map(String::as_str);
        self.is_keyed.then(|| self.key.as_deref().unwrap_or("key")).into_iter().chain(other_names)
    }
}

/// An error in the table option `option`.
fn reject_option(option: &'static str, message: impl Into<Diagnostic>) -> Diagnostic {
    message.into().with_location(Location::FileOption(option))
}

/// An error in the `path` option.
fn reject_path(message: String) -> Diagnostic {
    reject_option("path", message)
}

/// A table's files, after validation of every Parquet footer or CSV record.
#[derive(Serialize)]
pub struct FileDataset {
    #[serde(rename = "paths")]
    files: Vec<DataFile>,
    /// The directory above the partition directories, if there are any.
    root: PathBuf,
    partition_columns: usize,
    /// Every stored column, selected or not, followed by the partition columns.
    pub schema: Vec<StoredColumn>,
    /// All columns. For a keyed table: the key, the value if there is one, then the payload.
    pub columns: Vec<SelectedColumn>,
    /// The total size of each of `columns`.
    #[serde(skip)]
    column_sizes: Vec<ColumnSize>,
    #[serde(rename = "csv")]
    metadata: FormatMetadata,
    /// A hash of the request, and of each file's name, size and modification time.
    #[serde(skip)]
    fingerprint: u64,
    #[serde(skip)]
    profiles: profile::ProfileCache,
    /// The results of [`Self::select_files`], by file indices.
    #[serde(skip)]
    selections: Mutex<HashMap<Vec<usize>, Arc<Self>>>,
}

/// The size of one column's values. Both are 0 for a partition column.
#[derive(Clone, Copy, Debug, Default)]
pub struct ColumnSize {
    /// The size in the files, after encoding and compression.
    pub stored_bytes: u64,
    /// The approximate size after decoding, without padding, offsets or null bits.
    pub decoded_bytes: u64,
}

impl std::iter::Sum for ColumnSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |total, size| Self {
            stored_bytes: total.stored_bytes + size.stored_bytes,
            decoded_bytes: total.decoded_bytes + size.decoded_bytes,
        })
    }
}

/// Format-specific metadata, with one entry per file.
enum FormatMetadata {
    Parquet(Vec<parquet::ParquetFooter>),
    Csv(CsvDialect, Vec<csv::CsvFile>),
}

impl FormatMetadata {
    fn sum_column_sizes(&self, columns: &[SelectedColumn]) -> Vec<ColumnSize> {
        let sum_sizes = |column: &SelectedColumn| match self {
            Self::Parquet(footers) => footers.iter().map(|footer| footer.estimate_column_size(column)).sum(),
            Self::Csv(_, csv_files) => csv_files.iter().map(|file| file.get_column_size(column)).sum(),
        };
        columns.iter().map(sum_sizes).collect()
    }
}

/// Serializes only the CSV dialect, which is all that Spark's reader needs.
impl Serialize for FormatMetadata {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Parquet(_) => serializer.serialize_none(),
            Self::Csv(dialect, _) => dialect.serialize(serializer),
        }
    }
}

/// A Parquet row group, or a byte range of a CSV file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileSplit {
    file_index: usize,
    /// The row group indices, or the byte range in which the records start.
    range: Range<u64>,
    /// Estimated for a partial CSV file, otherwise exact.
    pub row_count: u64,
}

impl FileDataset {
    /// A hash of the request, and of each file's name, size and modification time.
    pub fn get_fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// Lists and validates the files. Reads only the footers of Parquet files, but all of a CSV file.
    pub fn open(request: &FileRequest) -> Result<Self, Diagnostics> {
        let listing = listing::list_files(request)?;
        let format = request.format.map_or_else(|| listing.detect_format(), Ok)?;
        let (schema, columns, metadata) = match format {
            FileFormat::Parquet => parquet::open_table(request, &listing)?,
            FileFormat::Csv => csv::open_table(request, &listing)?,
        };
        let mut hasher = twox_hash::XxHash64::default();
        (&listing.files, &columns, &request.csv).hash(&mut hasher);
        Ok(Self {
            files: listing.files,
            root: listing.root,
            partition_columns: listing.partition_names.len(),
            schema,
            column_sizes: metadata.sum_column_sizes(&columns),
            columns,
            metadata,
            fingerprint: hasher.finish(),
            profiles: Default::default(),
            selections: Mutex::default(),
        })
    }

    /// The dataset of only the files at `file_indices`. It is cached, so that its profiles are too.
    pub fn select_files(&self, file_indices: Vec<usize>) -> Arc<Self> {
        fn select_items<T: Clone>(items: &[T], indices: &[usize]) -> Vec<T> {
            indices.iter().map(|&index| items[index].clone()).collect()
        }
        let create_dataset = |file_indices: &Vec<usize>| {
            let metadata = match &self.metadata {
                FormatMetadata::Parquet(footers) => {
                    FormatMetadata::Parquet(select_items(footers, file_indices))
                }
                FormatMetadata::Csv(dialect, csv_files) => {
                    FormatMetadata::Csv(*dialect, select_items(csv_files, file_indices))
                }
            };
            let mut hasher = twox_hash::XxHash64::with_seed(self.fingerprint);
            file_indices.hash(&mut hasher);
            Arc::new(Self {
                files: select_items(&self.files, file_indices),
                root: self.root.clone(),
                partition_columns: self.partition_columns,
                schema: self.schema.clone(),
                columns: self.columns.clone(),
                column_sizes: metadata.sum_column_sizes(&self.columns),
                metadata,
                fingerprint: hasher.finish(),
                profiles: Default::default(),
                selections: Mutex::default(),
            })
        };
        let mut selections = self.selections.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(selections.entry(file_indices).or_insert_with_key(create_dataset))
    }

    /// Whether `columns` are a key, a value and a payload.
    pub fn is_keyed(&self) -> bool {
        self.columns.first().is_some_and(|column| column.role == ColumnRole::Key)
    }

    /// The values of the partition column at `column_index` of `columns`, with one row per file.
    pub fn read_partition_values(&self, column_index: usize) -> ColumnBatch {
        let mut cells = ColumnBatch::default();
        for file in &self.files {
            reader::push_partition_value(file, &self.columns[column_index], &mut cells);
        }
        cells
    }

    /// The format that was requested, or else detected from the first file.
    pub fn format(&self) -> FileFormat {
        match self.metadata {
            FormatMetadata::Parquet(_) => FileFormat::Parquet,
            FormatMetadata::Csv(..) => FileFormat::Csv,
        }
    }

    /// The size of each file in bytes, in path order.
    pub fn file_lengths(&self) -> impl ExactSizeIterator<Item = u64> {
        self.files.iter().map(|file| file.length)
    }

    /// Whether Spark can split one file across several tasks.
    pub fn is_splittable(&self) -> bool {
        match &self.metadata {
            FormatMetadata::Parquet(_) => true,
            FormatMetadata::Csv(dialect, _) => dialect.is_splittable,
        }
    }

    /// The splits that Spark reads for `byte_range` of the file at `file_index`.
    pub fn list_splits(&self, file_index: usize, byte_range: Range<u64>) -> Vec<FileSplit> {
        match &self.metadata {
            FormatMetadata::Parquet(footers) => {
                let groups = footers[file_index].find_groups_in_range(&byte_range);
                groups
                    .map(|(group_index, row_count)| FileSplit {
                        file_index,
                        range: group_index..group_index + 1,
                        row_count,
                    })
                    .collect()
            }
            FormatMetadata::Csv(_, csv_files) => {
                let row_count = u128::from(csv_files[file_index].row_count);
                let length = u128::from(self.files[file_index].length);
                let count_rows_before = |offset: u64| (row_count * u128::from(offset) / length) as u64;
                vec![FileSplit {
                    file_index,
                    row_count: count_rows_before(byte_range.end) - count_rows_before(byte_range.start),
                    range: byte_range,
                }]
            }
        }
    }

    /// The splits that cover all files, in path order.
    pub fn list_all_splits(&self) -> Vec<FileSplit> {
        self.file_lengths()
            .enumerate()
            .flat_map(|(file_index, length)| self.list_splits(file_index, 0..length))
            .collect()
    }

    /// The total size of the column at `column_index` of `columns`.
    pub fn estimate_column_size(&self, column_index: usize) -> ColumnSize {
        self.column_sizes[column_index]
    }

    /// The approximate uncompressed size of the string columns, without a CSV file's key.
    pub fn estimate_text_bytes(&self) -> u64 {
        let is_counted = |column: &SelectedColumn| {
            column.is_text() && (column.role == ColumnRole::Payload || self.format() == FileFormat::Parquet)
        };
        let sizes = self.columns.iter().zip(&self.column_sizes).filter(|(column, _)| is_counted(column));
        sizes.map(|(_, size)| size.decoded_bytes).sum()
    }

    /// Conservative: false guarantees that no key is null.
    pub fn may_have_null_keys(&self) -> bool {
        !self.is_keyed()
            || self.columns[0].partition_index.is_some()
            || match &self.metadata {
                FormatMetadata::Parquet(footers) => {
                    footers.iter().any(|footer| footer.may_have_nulls(&self.columns[0]))
                }
                FormatMetadata::Csv(..) => true,
            }
    }
}

impl PartialEq for FileDataset {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

/// The sweep fingerprint hashes this output, so a sweep is not resumed after a file changes.
impl std::fmt::Debug for FileDataset {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Files({:016x})", self.fingerprint)
    }
}
