//! Reads the rows of input files.

use super::column_rows::ColumnRowWriter;
use super::{FieldValue, RowBatch};
use crate::Result;
use crate::datasource::{Datum, FileDataset, FileSplit, SplitReader};

impl<'a> FieldValue<'a> {
    /// Converts `datum`. Text is copied into `scratch`, which the result borrows.
    pub fn from_datum(datum: &Datum, scratch: &'a mut Vec<u8>) -> Self {
        match datum {
            Datum::Long(long_value) => Self::Long(*long_value),
            Datum::Text(text) => {
                scratch.extend_from_slice(text);
                Self::Bytes(scratch)
            }
        }
    }
}

/// Reads one task's file splits as batches of rows.
pub struct FileRowReader<'a> {
    reader: SplitReader<'a>,
    writer: ColumnRowWriter,
}

impl<'a> FileRowReader<'a> {
    /// Creates a reader of `columns` from the given splits of `files`.
    pub fn new(files: &'a FileDataset, splits: &'a [FileSplit], columns: &[usize]) -> Self {
        let reader = SplitReader::new(files, splits, columns);
        let writer = ColumnRowWriter::new(reader.columns.iter().map(|column| &column.data_type));
        Self { reader, writer }
    }

    /// Appends the next chunk of rows to `batch`, or nothing at end of input.
    pub fn fill_batch(&mut self, batch: &mut RowBatch) -> Result<()> {
        let row_count = self.reader.read_chunk()?;
        self.writer.append_rows(&self.reader.cells, row_count, batch);
        Ok(())
    }
}
