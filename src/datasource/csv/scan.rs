//! One pass over a table's CSV files, which counts the rows and finds every error and ambiguity.

use super::CsvOptions;
use super::file::{CsvFile, RecordCursor, RecordKind};
use super::number::{TypeInference, parse_double};
use super::tokenizer::{RecordFeatures, Tokenizer};
use crate::datasource::text_value::InferredType;
use crate::datasource::{ColumnCast, ColumnRole, DataFile, SelectedColumn, reader, reject_option};
use crate::diagnostic::Diagnostic;
use crate::{Error, Result};

/// With fewer rows before it, a last value may equal their sum by chance.
const MIN_SUMMED_ROWS: u64 = 3;

/// The state accumulated by a scan. Each `first_*` is a location for an error message.
#[derive(Default)]
pub struct CsvScan {
    /// The state of the key and value columns, indexed by [`ColumnRole`].
    pub types: [TypeInference; 2],
    /// The type of each column that has no cast, by its index in the table's schema.
    pub inferred_types: Vec<InferredType>,
    pub first_quoted_line_break: Option<String>,
    pub first_quoted_backslash: Option<String>,
    pub has_unpaired_backslash: bool,
    first_blank_line: Option<String>,
    first_total: Option<String>,
    first_trailing_nulls: Option<String>,
    /// Whether some row of nulls is certainly data, which makes the trailing ones data too.
    has_null_rows: bool,
}

/// An error that names the `option` that disambiguates the line at `location`.
pub fn reject_ambiguity(option: &'static str, location: &str, cause: &str, help: &str) -> Diagnostic {
    reject_option(option, format!("{location}: {cause}\nhelp: {help}"))
}

impl CsvScan {
    /// Reads `file`, and stores its row count and column sizes in `csv_file`.
    pub fn scan_file(
        &mut self,
        file: &DataFile,
        csv_file: &mut CsvFile,
        columns: &[SelectedColumn],
    ) -> Result<()> {
        let is_from_spark =
            file.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"part-"));
        let cell_indices = Vec::from_iter(
            columns.iter().filter_map(|column| Some((column, csv_file.find_cell_index(column)?))),
        );
        let format_location = |line_number: u64| format!("{}, line {line_number}", file.path.display());
        let mut row_count = 0;
        let mut cell_bytes = vec![0; csv_file.header.names.len()];
        let mut totals = TotalsDetector::default();
        // The line number of the first record of each kind since the last data row.
        let mut blank_line = None;
        let mut null_line = None;

        let mut records = RecordCursor::open(file, csv_file, &(0..file.length))?;
        loop {
            let kind = records.read_record();
            let Tokenizer { features, line_number, .. } = records.tokenizer;
            // The features of a record with a syntax error count too.
            self.add_features(features, || format_location(line_number));
            let Some(kind) = kind? else { break };
            row_count += u64::from(csv_file.is_row(kind));
            match kind {
                RecordKind::Skipped => {}
                RecordKind::Blank => blank_line = blank_line.or(Some(line_number)),
                RecordKind::Nulls => {
                    self.has_null_rows |= features.has_quotes || is_from_spark;
                    null_line = null_line.or(Some(line_number));
                }
                RecordKind::Data => {
                    self.add_row(&records, &cell_indices, || format_location(line_number))?;
                    for (bytes, cell) in cell_bytes.iter_mut().zip(records.tokenizer.iter_cells()) {
                        *bytes += cell.len() as u64;
                    }
                    totals.add_row(&records, &cell_indices);
                    self.has_null_rows |= null_line.take().is_some();
                    self.first_blank_line =
                        self.first_blank_line.take().or_else(|| blank_line.map(format_location));
                }
            }
        }
        self.first_trailing_nulls = self.first_trailing_nulls.take().or(null_line.map(format_location));
        self.first_total = self.first_total.take().or(totals.total_line.map(format_location));
        csv_file.row_count = row_count;
        csv_file.cell_bytes = cell_bytes;
        Ok(())
    }

    /// Fails if it is ambiguous whether a line is a row, and the option that resolves it is unset.
    pub fn check_ambiguities(&self, options: &CsvOptions) -> Result<(), Diagnostic> {
        if let (Some(location), None) = (&self.first_total, options.footer) {
            let help = "add `footer = true` to skip each file's last row, or `footer = false` to keep it";
            return Err(reject_ambiguity("footer", location, "the last row looks like a total", help));
        }
        let (location, cause) = match (&self.first_blank_line, &self.first_trailing_nulls) {
            _ if options.null_rows.is_some() => return Ok(()),
            (Some(location), _) => (location, "in a table of one column, a blank line could be a null"),
            (_, Some(location)) if !self.has_null_rows => (
                location,
                "the rows of empty cells that end the file could be nulls or a spreadsheet's unused rows",
            ),
            _ => return Ok(()),
        };
        let help = "add `null_rows = true` to read such lines as nulls, or `null_rows = false` to skip them";
        Err(reject_ambiguity("null_rows", location, cause, help))
    }

    fn add_features(&mut self, features: RecordFeatures, format_location: impl Fn() -> String) {
        if features.has_quoted_line_break {
            self.first_quoted_line_break.get_or_insert_with(&format_location);
        }
        if features.has_quoted_backslash {
            self.first_quoted_backslash.get_or_insert_with(format_location);
        }
        self.has_unpaired_backslash |= features.has_unpaired_backslash;
    }

    /// Validates the current record, and updates the types. `cell_indices` locates the selected columns.
    fn add_row(
        &mut self,
        records: &RecordCursor<'_>,
        cell_indices: &[(&SelectedColumn, usize)],
        format_location: impl Fn() -> String,
    ) -> Result<()> {
        let record = &records.tokenizer;
        let header = &records.csv_file.header;
        let has_extra_cell =
            record.iter_cells().skip(header.cell_count).any(|cell| !cell.trim_ascii().is_empty());
        if record.cell_count() < header.names.len() || has_extra_cell {
            return Err(Error::Input(format!(
                "{}: the row has {} cells, but the table has {} columns\n\
                 help: correct or remove the line; a cell that contains {:?} needs quotes",
                format_location(),
                record.cell_count(),
                header.names.len(),
                header.syntax.delimiter,
            )));
        }
        let mut payload_bytes = 0;
        for &(column, index) in cell_indices {
            let cell = record.get_cell(index);
            let format_cell = || {
                let excerpt: String = String::from_utf8_lossy(cell).chars().take(60).collect();
                format!("{}: {excerpt:?} in the column {:?}", format_location(), header.names[index])
            };
            if !cell.is_ascii() && str::from_utf8(cell).is_err() {
                let help =
                    "save the file as UTF-8, or name its encoding, as in `encoding = \"windows-1252\"`";
                return Err(Error::Input(format!("{} is not UTF-8\nhelp: {help}", format_cell())));
            }
            if column.cast == ColumnCast::Unchanged && !cell.is_empty() {
                self.inferred_types[column.schema_index].add_cell(cell);
            }
            match self.types.get_mut(column.role as usize) {
                Some(inference) => inference.add_cell(cell, format_cell),
                None => payload_bytes += cell.len() as u64,
            }
        }
        reader::check_payload_size(payload_bytes, format_location)
    }
}

/// Detects a trailing totals row by its label or, independently of language, by its value.
#[derive(Default)]
struct TotalsDetector {
    row_count: u64,
    value_sum: f64,
    /// A second row with a total label shows that such rows are data.
    has_total_label: bool,
    /// The line number of the latest row, if that looks like a total.
    total_line: Option<u64>,
}

impl TotalsDetector {
    fn add_row(&mut self, records: &RecordCursor<'_>, cell_indices: &[(&SelectedColumn, usize)]) {
        let record = &records.tokenizer;
        let get_number =
            |role| parse_double(record.get_cell(cell_indices.iter().find(|cell| cell.0.role == role)?.1));
        let label =
            record.iter_cells().map(<[u8]>::trim_ascii).find(|cell| !cell.is_empty()).unwrap_or_default();
        let mut affixes =
            [label.first_chunk::<5>(), label.trim_suffix(b":").last_chunk()].into_iter().flatten();
        let is_labelled =
            record.cell_count() > 1 && affixes.any(|affix| affix.eq_ignore_ascii_case(b"total"));
        let value = get_number(ColumnRole::Value).unwrap_or(0.0);
        let is_sum =
            self.row_count >= MIN_SUMMED_ROWS && value != 0.0 && (value - self.value_sum).abs() < 0.005;
        let is_total = is_labelled && !self.has_total_label && self.row_count > 0
            || is_sum && get_number(ColumnRole::Key).is_none();
        self.total_line = is_total.then_some(record.line_number);
        self.has_total_label |= is_labelled;
        self.row_count += 1;
        self.value_sum += value;
    }
}
