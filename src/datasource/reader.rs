//! Reads selected columns of file splits, in chunks that fit in the CPU cache.

use super::text_value::push_parsed_text;
use super::{
    ColumnBatch, ColumnRole, DataFile, FileDataset, FileSplit, FormatMetadata, SelectedColumn, csv, parquet,
};
use crate::units::{ByteSize, Count};
use crate::{Error, Result};

/// The limit on a row's payload, read or generated.
pub const MAX_PAYLOAD_BYTES: u64 = 64 << 20;

const CHUNK_BYTES: usize = 80 << 10;
/// The first chunk is small, since the row size is not yet known.
const FIRST_CHUNK_ROWS: usize = 16;

/// A cursor over the rows of a sequence of splits.
pub struct SplitReader<'a> {
    files: &'a FileDataset,
    pub columns: Vec<&'a SelectedColumn>,
    splits: std::slice::Iter<'a, FileSplit>,
    current_decoder: Option<(&'a DataFile, SplitDecoder<'a>)>,
    chunk_row_count: usize,
    /// The current chunk, with one batch per column.
    pub cells: Vec<ColumnBatch>,
}

enum SplitDecoder<'a> {
    Parquet(parquet::RowGroupDecoder<'a>),
    Csv(Box<csv::RecordCursor<'a>>),
}

impl<'a> SplitReader<'a> {
    /// `columns` are indices into `files.columns`.
    pub fn new(files: &'a FileDataset, splits: &'a [FileSplit], columns: &[usize]) -> Self {
        Self {
            files,
            columns: columns.iter().map(|&column| &files.columns[column]).collect(),
            splits: splits.iter(),
            current_decoder: None,
            chunk_row_count: FIRST_CHUNK_ROWS,
            cells: vec![ColumnBatch::default(); columns.len()],
        }
    }

    /// Decodes the next chunk into `cells`, and returns its row count, which is 0 at the end.
    pub fn read_chunk(&mut self) -> Result<usize> {
        self.cells.iter_mut().for_each(ColumnBatch::clear);
        loop {
            if let Some((file, decoder)) = &mut self.current_decoder {
                let row_count = match decoder {
                    SplitDecoder::Parquet(decoder) => {
                        decoder.read_rows(self.chunk_row_count, &mut self.cells)?
                    }
                    SplitDecoder::Csv(records) => {
                        records.read_rows(self.chunk_row_count, &self.columns, &mut self.cells)?
                    }
                };
                if row_count > 0 {
                    let text_bytes: usize = self.cells.iter().map(ColumnBatch::count_variable_bytes).sum();
                    if text_bytes > i32::MAX as usize {
                        return Err(file.make_content_error(format_args!(
                            "{row_count} of its rows exceed 2 GiB in total"
                        )));
                    }
                    if text_bytes as u64 > MAX_PAYLOAD_BYTES {
                        check_payload_size(
                            find_max_payload_bytes(&self.cells, &self.columns, row_count),
                            || file.path.display(),
                        )?;
                    }
                    let row_bytes = 8 * (self.cells.len() + 2) + text_bytes / row_count;
                    self.chunk_row_count = (CHUNK_BYTES / row_bytes).max(1);
                    for (cells, column) in self.cells.iter_mut().zip(&self.columns) {
                        fill_constant_column(file, column, row_count, cells);
                    }
                    return Ok(row_count);
                }
                self.current_decoder = None;
            }
            let Some(split) = self.splits.next() else { return Ok(0) };
            self.current_decoder = Some((&self.files.files[split.file_index], self.open_decoder(split)?));
        }
    }

    fn open_decoder(&self, split: &FileSplit) -> Result<SplitDecoder<'a>> {
        if let Some(message) = self.columns.iter().find_map(|column| column.error.clone()) {
            return Err(Error::Input(message));
        }
        let files = self.files;
        let file = &self.files.files[split.file_index];
        Ok(match &files.metadata {
            FormatMetadata::Parquet(footers) => {
                let group_index = split.range.start as usize;
                SplitDecoder::Parquet(footers[split.file_index].open_decoder(
                    file,
                    group_index,
                    &self.columns,
                )?)
            }
            FormatMetadata::Csv(_, csv_files) => SplitDecoder::Csv(Box::new(csv::RecordCursor::open(
                file,
                &csv_files[split.file_index],
                &split.range,
            )?)),
        })
    }
}

fn find_max_payload_bytes(cells: &[ColumnBatch], columns: &[&SelectedColumn], row_count: usize) -> u64 {
    let text_columns = cells
        .iter()
        .zip(columns)
        .filter(|(_, column)| column.role == ColumnRole::Payload && column.is_text());
    let get_row_bytes = |row_index: usize| {
        text_columns
            .clone()
            .filter_map(|(cells, _)| cells.words.get(row_index))
            .map(|&word| ColumnBatch::unpack_length(word) as u64)
            .sum()
    };
    (0..row_count).map(get_row_bytes).max().unwrap_or(0)
}

pub(super) fn check_payload_size<P: std::fmt::Display>(
    bytes: u64,
    format_location: impl FnOnce() -> P,
) -> Result<()> {
    if bytes <= MAX_PAYLOAD_BYTES {
        return Ok(());
    }
    Err(Error::Input(format!(
        "{}: a row's payload has {} bytes, over the limit of {}\n\
         help: remove the largest column from `payload` or the query, or remove the row",
        format_location(),
        Count(bytes),
        ByteSize(MAX_PAYLOAD_BYTES)
    )))
}

/// Fills a column that the file does not store with its partition value, or else with nulls.
fn fill_constant_column(file: &DataFile, column: &SelectedColumn, row_count: usize, cells: &mut ColumnBatch) {
    if !cells.words.is_empty() {
        return;
    }
    push_partition_value(file, column, cells);
    if cells.null_rows.is_empty() {
        cells.words.resize(row_count, cells.words[0]);
    } else {
        cells.push_nulls(row_count - 1);
    }
}

/// Appends the value of `column` in the directory names of `file`. Null unless it is a partition column.
pub(super) fn push_partition_value(file: &DataFile, column: &SelectedColumn, cells: &mut ColumnBatch) {
    match column.partition_index.and_then(|partition_index| file.partition_values[partition_index].as_ref()) {
        Some(text) => push_parsed_text(text.as_bytes(), &column.data_type, cells),
        None => cells.push_null(),
    }
}
