//! A file-backed table, and Spark's assignment of its splits to scan tasks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Serialize;

use super::{KeyType, ParquetSize, Table};
use crate::conf::Settings;
use crate::datasource::{ColumnSize, FileDataset, FileFormat, FileRequest, FileSplit};
use crate::diagnostic::Diagnostics;

/// The files of a table, partitioned into scan tasks under the scenario's settings.
#[derive(Clone, PartialEq, Serialize)]
pub struct FileTable {
    /// The validated Parquet or CSV files.
    #[serde(flatten)]
    pub files: Arc<FileDataset>,
    /// The splits of each task. Empty for a scaled table.
    #[serde(skip)]
    pub tasks: Arc<[Vec<FileSplit>]>,
    /// The first row index of each task, followed by the total stored row count.
    #[serde(skip)]
    row_offsets: Arc<[u64]>,
    /// The multiplier of the distinct key count.
    #[serde(skip)]
    pub key_scale: f64,
}

impl FileTable {
    /// The number of rows in the files, before scaling.
    pub fn stored_row_count(&self) -> u64 {
        self.row_offsets[self.row_offsets.len() - 1]
    }

    /// The first row of a task in a table of `row_count` rows. `None` unless `task_count` matches `tasks`.
    pub(super) fn get_row_offset(&self, task_index: u32, task_count: u32, row_count: u64) -> Option<u64> {
        let scale_offset = |offset: u64| {
            u128::from(offset) * u128::from(row_count) / u128::from(self.stored_row_count().max(1))
        };
        (self.tasks.len() == task_count as usize)
            .then(|| scale_offset(self.row_offsets[task_index as usize]) as u64)
    }
}

/// Omits the tasks, which can be numerous and derive from the files and the settings.
impl std::fmt::Debug for FileTable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (&self.files, self.key_scale).fmt(formatter)
    }
}

impl Table {
    /// The table of only the files at `file_indices`, with the same scale. `None` for a generated table.
    pub(crate) fn select_files(&self, file_indices: Vec<usize>, settings: &Settings) -> Option<Self> {
        let source = self.files.as_ref()?;
        let scale =
            if self.is_scaled() { self.rows as f64 / source.stored_row_count().max(1) as f64 } else { 1.0 };
        Some(Self::from_files(source.files.select_files(file_indices), settings, scale, source.key_scale))
    }

    /// Creates a table from `files`, with each file's size multiplied by `scale`.
    pub(super) fn from_files(
        files: Arc<FileDataset>,
        settings: &Settings,
        scale: f64,
        key_scale: f64,
    ) -> Self {
        let lengths = Vec::from_iter(files.file_lengths());
        let parallelism = settings.parallelism();
        let splits = |task: Vec<_>| {
            task.into_iter().flat_map(|(file_index, bytes)| files.list_splits(file_index, bytes)).collect()
        };
        let sum_rows = |splits: &[FileSplit]| splits.iter().map(|split| split.row_count).sum::<u64>();
        let bytes = (lengths.iter().sum::<u64>() as f64 * scale) as u64;
        let file_count = lengths.len() as u64;
        let mut partition_count = settings.files.count_partitions(bytes, file_count.max(1), parallelism);
        let mut tasks: Vec<Vec<FileSplit>> = Vec::new();
        let row_offsets: Vec<u64> = if (scale == 1.0 || file_count == 0)
            && partition_count <= 2 * u64::from(super::limits::MAX_PARTITIONS)
        {
            let ranges = settings.files.pack_splits(&lengths, files.is_splittable(), parallelism);
            tasks.extend(ranges.into_iter().map(splits));
            partition_count = tasks.len() as u64;
            let end_offsets = tasks.iter().scan(0, |row_count, task| {
                *row_count += sum_rows(task);
                Some(*row_count)
            });
            [0].into_iter().chain(end_offsets).collect()
        } else {
            if !files.is_splittable() {
                partition_count = partition_count.min(file_count);
            }
            vec![sum_rows(&files.list_all_splits())]
        };
        let has_text_key = files.is_keyed() && files.columns[0].is_text();
        let key_type = if has_text_key { KeyType::String } else { KeyType::Long };
        let stored_row_count = row_offsets[row_offsets.len() - 1].max(1);
        let payload_bytes = if files.is_keyed() {
            files.estimate_text_bytes() / stored_row_count + 8 * files.columns.len().saturating_sub(3) as u64
        } else {
            let size: ColumnSize =
                (0..files.columns.len()).map(|index| files.estimate_column_size(index)).sum();
            (size.decoded_bytes / stored_row_count).saturating_sub(Self::KEY_AND_VALUE_BYTES)
        };
        let parquet_size =
            (files.format() == FileFormat::Parquet).then_some(ParquetSize { bytes, file_count });
        let file_table = FileTable { files, tasks: tasks.into(), row_offsets: row_offsets.into(), key_scale };
        let row_count = (file_table.stored_row_count() as f64 * scale).round() as u64;
        Self {
            key_type,
            payload_bytes,
            parquet_size,
            files: Some(file_table),
            ..Self::new(row_count, u32::try_from(partition_count).unwrap_or(u32::MAX))
        }
    }
}

type OpenResult = Result<Arc<FileDataset>, Diagnostics>;

/// Caches a document's datasets by request, so that a sweep opens each only once.
#[derive(Clone, Debug, Default)]
pub(super) struct FileDatasetCache(Arc<Mutex<HashMap<FileRequest, OpenResult>>>);

impl FileDatasetCache {
    /// Opens the dataset on first use. Errors are cached too.
    pub fn get_or_open(&self, request: FileRequest) -> OpenResult {
        let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        cache.entry(request).or_insert_with_key(|request| FileDataset::open(request).map(Arc::new)).clone()
    }
}
