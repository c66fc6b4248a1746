//! One CSV file: its text, the records in a byte range of it, and their cells.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::header::{CsvHeader, infer_header};
use super::number::parse_long;
use super::tokenizer::{Escape, SyntaxError, Tokenizer};
use crate::datasource::file::FileListing;
use crate::datasource::text_value::push_parsed_text;
use crate::datasource::{
    ColumnBatch, ColumnCast, ColumnSize, DataFile, FileRequest, SelectedColumn, StoredColumn, column,
};
use crate::diagnostic::Diagnostic;
use crate::schema::DataType;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 64 << 10;
/// The maximum length of the prefix that is searched for the header.
const MAX_SAMPLE_BYTES: u64 = 1 << 20;

type TextReader = BufReader<Box<dyn Read + Send>>;

/// The text of `file`, decompressed and transcoded to UTF-8.
fn open_text(file: &DataFile, encoding: &'static Encoding) -> TextReader {
    let mut input: Box<dyn Read + Send> = Box::new(file.open_reader(0));
    if file.has_extension("gz") {
        input = Box::new(flate2::read::MultiGzDecoder::new(input));
    }
    if encoding != UTF_8 {
        input = Box::new(DecodeReaderBytesBuilder::new().encoding(Some(encoding)).build(input));
    }
    BufReader::with_capacity(BUFFER_BYTES, input)
}

/// The metadata of one CSV file.
#[derive(Clone)]
pub struct CsvFile {
    pub encoding: &'static Encoding,
    pub header: CsvHeader,
    pub row_count: u64,
    /// The total length of the cells at each index of a record.
    pub cell_bytes: Vec<u64>,
    /// For each column of the table's schema that is read, its index in this file.
    cell_indices: Vec<Option<usize>>,
    footer_offset: u64,
    has_header: bool,
    null_rows: Option<bool>,
}

/// The classification of a record, which determines whether it is a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordKind {
    Data,
    /// An empty cell for each column.
    Nulls,
    /// A blank line in a table of one column.
    Blank,
    /// Any other blank line, or a repeated header.
    Skipped,
}

impl CsvFile {
    /// Reads the header. A byte order mark overrides `encoding`.
    pub fn open(
        file: &DataFile,
        request: &FileRequest,
        listing: &FileListing,
        encoding: &'static Encoding,
        escape: Escape,
    ) -> Result<Self, Diagnostic> {
        let mut text = open_text(file, UTF_8);
        let leading_bytes = text.fill_buf().map_err(|error| file.convert_io_error(error))?;
        let encoding = Encoding::for_bom(leading_bytes).map_or(encoding, |(bom_encoding, _)| bom_encoding);
        let is_stored = |name: &&str| {
            !listing.partition_names.iter().any(|partition_name| column::is_same_name(partition_name, name))
        };
        let expected_names: Vec<_> =
            request.column_names().chain(request.is_keyed.then_some("value")).filter(is_stored).collect();
        let open_sample = || open_text(file, encoding).take(MAX_SAMPLE_BYTES);
        let mut csv_file = Self {
            encoding,
            header: infer_header(file, open_sample, request, escape, &expected_names)?,
            row_count: 0,
            cell_bytes: Vec::new(),
            cell_indices: Vec::new(),
            footer_offset: u64::MAX,
            has_header: request.csv.header != Some(false),
            null_rows: request.csv.null_rows,
        };
        if request.csv.footer == Some(true) {
            csv_file.footer_offset = csv_file.find_last_row(file)?;
        }
        Ok(csv_file)
    }

    fn find_last_row(&self, file: &DataFile) -> Result<u64> {
        let mut records = RecordCursor::open(file, self, &(0..file.length))?;
        let mut last_offset = u64::MAX;
        loop {
            let offset = records.tokenizer.offset;
            match records.read_record()? {
                Some(RecordKind::Data) => last_offset = offset,
                Some(_) => {}
                None => return Ok(last_offset),
            }
        }
    }

    /// Resolves `columns` by name in this file's header, whose order may differ from `schema`.
    pub fn bind_columns(
        &mut self,
        file: &DataFile,
        schema: &[StoredColumn],
        columns: &[SelectedColumn],
    ) -> Result<()> {
        self.cell_indices = vec![None; schema.len()];
        for column in columns.iter().filter(|column| column.partition_index.is_none()) {
            let name = &schema[column.schema_index].name;
            let same_index =
                Some(column.schema_index).filter(|&index| self.header.names.get(index) == Some(name));
            let index = same_index
                .or_else(|| column::find_name_index(self.header.names.iter().map(String::as_str), name));
            let index =
                index.ok_or_else(|| file.make_content_error(format_args!("it has no column `{name}`")))?;
            self.cell_indices[column.schema_index] = Some(index);
        }
        Ok(())
    }

    /// The index of `column` in this file's records. `None` for a partition column.
    pub fn find_cell_index(&self, column: &SelectedColumn) -> Option<usize> {
        self.cell_indices[column.schema_index]
    }

    /// The size of `column` in this file, before any compression.
    pub fn get_column_size(&self, column: &SelectedColumn) -> ColumnSize {
        self.find_cell_index(column).map_or_default(|cell_index| {
            let stored_bytes = self.cell_bytes[cell_index];
            let fixed_bytes = self.row_count * column.data_type.default_size();
            let is_string = column.data_type == DataType::String;
            ColumnSize { stored_bytes, decoded_bytes: if is_string { stored_bytes } else { fixed_bytes } }
        })
    }

    /// Whether a record of this `kind` is one of the table's rows.
    pub fn is_row(&self, kind: RecordKind) -> bool {
        match kind {
            RecordKind::Data => true,
            RecordKind::Nulls => self.null_rows != Some(false),
            RecordKind::Blank => self.null_rows == Some(true),
            RecordKind::Skipped => false,
        }
    }
}

/// A cursor over the records between a file's header and its footer.
pub struct RecordCursor<'a> {
    file: &'a DataFile,
    pub csv_file: &'a CsvFile,
    pub tokenizer: Tokenizer<TextReader>,
}

impl<'a> RecordCursor<'a> {
    /// Opens the records that start in `byte_range`. Only uncompressed UTF-8 supports a partial range.
    pub fn open(file: &'a DataFile, csv_file: &'a CsvFile, byte_range: &Range<u64>) -> Result<Self> {
        let CsvHeader { syntax, data_offset, line_count, .. } = csv_file.header;
        let open_range = || -> io::Result<(TextReader, u64)> {
            if *byte_range == (0..file.length) {
                let mut text = open_text(file, csv_file.encoding);
                io::copy(&mut text.by_ref().take(data_offset), &mut io::sink())?;
                return Ok((text, data_offset));
            }
            // As in Hadoop, a line that starts exactly at a split boundary belongs to the split before it.
            let find_next_line = |offset: u64| -> io::Result<u64> {
                let skipped_bytes = if offset == 0 {
                    0
                } else {
                    BufReader::new(file.open_reader(offset)).skip_until(b'\n')?
                };
                Ok(data_offset.max(offset + skipped_bytes as u64))
            };
            let leading_bytes = find_next_line(byte_range.start)?;
            let input = file.open_reader(leading_bytes).take(find_next_line(byte_range.end)? - leading_bytes);
            Ok((BufReader::with_capacity(BUFFER_BYTES, Box::new(input)), leading_bytes))
        };
        let (text, offset) = open_range().map_err(|error| file.convert_io_error(error))?;
        Ok(Self { file, csv_file, tokenizer: Tokenizer::new(text, syntax, offset, line_count) })
    }

    /// Reads the next record into `tokenizer`. Returns `None` at the end.
    pub fn read_record(&mut self) -> Result<Option<RecordKind>> {
        let record = &mut self.tokenizer;
        match (record.offset < self.csv_file.footer_offset).then(|| record.read_record()) {
            Some(Ok(true)) => {}
            Some(Ok(false)) | None => return Ok(None),
            Some(Err(SyntaxError::Io(error))) => return Err(self.file.convert_io_error(error)),
            Some(Err(error)) => {
                return Err(Error::Input(format!(
                    "{}, line {}: {error}\n\
                     help: correct the row, or add `escape = \"none\"` if the file's quotes are plain text\n\
                     help: a quote inside quotes is \"\" with `escape = '\"'`, and \\\" with `escape = '\\'`",
                    self.file.path.display(),
                    record.line_number
                )));
            }
        }
        let names = &self.csv_file.header.names;
        let is_name = |(index, name): (usize, &String)| {
            record.get_cell(index).trim_ascii().eq_ignore_ascii_case(name.as_bytes())
        };
        Ok(Some(if !record.is_empty() {
            let repeats_header =
                self.csv_file.has_header && names.len() > 1 && names.iter().enumerate().all(is_name);
            if repeats_header { RecordKind::Skipped } else { RecordKind::Data }
        } else if record.cell_count() < names.len() {
            RecordKind::Skipped
        } else if record.cell_count() == 1 && !record.features.has_quotes {
            RecordKind::Blank
        } else {
            RecordKind::Nulls
        }))
    }

    /// Decodes `columns` of up to `max_row_count` rows into `cells`, and returns the row count.
    /// The cells of a partition column stay empty.
    pub fn read_rows(
        &mut self,
        max_row_count: usize,
        columns: &[&SelectedColumn],
        cells: &mut [ColumnBatch],
    ) -> Result<usize> {
        let mut row_count = 0;
        while row_count < max_row_count
            && let Some(kind) = self.read_record()?
        {
            if !self.csv_file.is_row(kind) {
                continue;
            }
            for (column, cells) in columns.iter().zip(&mut *cells) {
                let Some(cell) =
                    self.csv_file.find_cell_index(column).map(|index| self.tokenizer.get_cell(index))
                else {
                    continue;
                };
                match column.cast {
                    ColumnCast::Text | ColumnCast::Unchanged if !cell.is_empty() => {
                        push_parsed_text(cell, &column.data_type, cells)
                    }
                    // The scan has shown that any other cell of the column is a null token.
                    ColumnCast::Parsed if let Some(long) = parse_long(cell) => cells.words.push(long),
                    _ => cells.push_null(),
                }
            }
            row_count += 1;
        }
        Ok(row_count)
    }
}
