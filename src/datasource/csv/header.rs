//! Infers a CSV file's delimiter, column names and first data row from its first lines.

use std::cmp::Reverse;
use std::io::BufRead;

use super::number::is_null;
use super::tokenizer::{CsvSyntax, Escape, SyntaxError, Tokenizer};
use crate::Error;
use crate::datasource::{DataFile, FileRequest, column, reject_option};
use crate::diagnostic::Diagnostic;

/// Candidate delimiters, in ascending order of precedence.
const DELIMITERS: [char; 4] = ['|', '\t', ';', ','];
/// A title, notes or Excel's `sep=` line may precede the header.
const SAMPLE_RECORDS: usize = 30;
const MAX_UNITS_ROWS: usize = 3;

/// The layout of one file.
#[derive(Clone)]
pub struct CsvHeader {
    pub syntax: CsvSyntax,
    /// Up to the last column that has a name.
    pub names: Vec<String>,
    /// The number of cells in the header line, with any unnamed ones at its end.
    pub cell_count: usize,
    /// The byte offset at which the data rows start.
    pub data_offset: u64,
    /// The number of lines before `data_offset`.
    pub line_count: u64,
}

/// A non-empty record from the start of a file.
struct SampleRecord {
    /// The header that results if this record is the header line.
    header: CsvHeader,
    line_number: u64,
    precedes_empty_record: bool,
}

/// Finds the header line by `expected_names`, which starts with the key's. `open_text` reopens the file.
pub fn infer_header<R: BufRead>(
    file: &DataFile,
    open_text: impl Fn() -> R,
    request: &FileRequest,
    escape: Escape,
    expected_names: &[&str],
) -> Result<CsvHeader, Diagnostic> {
    let delimiters = request.csv.delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
    let mut samples = Vec::new();
    for &delimiter in delimiters {
        samples.push(read_sample(file, open_text(), CsvSyntax { delimiter, escape, is_padded: false })?);
    }
    samples.retain(|sample| !sample.is_empty());
    let no_header_error =
        || file.make_content_error("its first lines are blank, or their quotes are unbalanced");
    if request.csv.header == Some(false) {
        let is_rectangular = |sample: &[SampleRecord]| {
            sample.iter().all(|record| record.header.cell_count == sample[0].header.cell_count.max(2))
        };
        samples.sort_by_key(|sample| (is_rectangular(sample), sample[0].header.cell_count));
        let header = &samples.last().ok_or_else(no_header_error)?[0].header;
        if samples.iter().filter(|sample| is_rectangular(sample)).count() > 1 {
            let help =
                format!("add it to the table, as in `delimiter = {:?}`", header.syntax.delimiter.to_string());
            let message = format!("{}: the delimiter is ambiguous\nhelp: {help}", file.path.display());
            return Err(reject_option("delimiter", message));
        }
        let names = (0..header.cell_count).map(|index| format!("_c{index}")).collect();
        let is_padded = samples.last().into_iter().flatten().all(|record| record.header.syntax.is_padded);
        let syntax = CsvSyntax { is_padded, ..header.syntax };
        return Ok(CsvHeader { syntax, names, data_offset: 0, line_count: 0, ..*header });
    }

    let candidates = samples.iter().flat_map(|sample| (0..sample.len()).map(|index| &sample[index..]));
    let best_candidate = candidates.max_by_key(|records| rank_as_header(records, expected_names));
    let records = best_candidate.ok_or_else(no_header_error)?;
    let units_row_count = match (request.csv.units_row, count_units_rows(&records[1..])) {
        (Some(true), count) => count.max(1).min(records.len() - 1),
        (Some(false), _) | (None, 0) => 0,
        (None, _) => {
            let message = format!(
                "{}, line {}: the row has text above a column of numbers, like a row of units\n\
                 help: add `units_row = true` to skip it, or `units_row = false` to read it as data",
                file.path.display(),
                records[1].line_number
            );
            return Err(reject_option("units_row", message));
        }
    };
    let header = &records[0].header;
    let CsvHeader { data_offset, line_count, .. } = records[units_row_count].header;
    Ok(CsvHeader { names: header.names.clone(), data_offset, line_count, ..*header })
}

/// Skips records with syntax errors, which a title or the wrong delimiter may cause.
fn read_sample(file: &DataFile, text: impl BufRead, syntax: CsvSyntax) -> Result<Vec<SampleRecord>, Error> {
    let mut tokenizer = Tokenizer::new(text, syntax, 0, 0);
    let mut sample: Vec<SampleRecord> = Vec::new();
    for _ in 0..SAMPLE_RECORDS {
        match tokenizer.read_record() {
            Ok(true) => {}
            Ok(false) => break,
            Err(SyntaxError::Io(error)) => return Err(file.convert_io_error(error)),
            Err(_) => continue,
        }
        if tokenizer.line_number == 1 && tokenizer.get_cell(0).contains(&0) {
            return Err(
                file.make_content_error("it is not text, or is UTF-16 that needs `encoding = \"utf-16le\"`")
            );
        }
        let mut names = Vec::from_iter(
            tokenizer.iter_cells().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()),
        );
        let cell_count = names.len();
        while names.pop_if(|name| name.is_empty()).is_some() {}
        if !names.is_empty() {
            let is_padded = cell_count > 1 && !tokenizer.features.has_unpadded_delimiter;
            let Tokenizer { offset: data_offset, line_count, line_number, .. } = tokenizer;
            let header = CsvHeader {
                syntax: CsvSyntax { is_padded, ..syntax },
                names,
                cell_count,
                data_offset,
                line_count,
            };
            sample.push(SampleRecord { header, line_number, precedes_empty_record: false });
        } else if let Some(previous_record) = sample.last_mut() {
            previous_record.precedes_empty_record = true;
        }
    }
    Ok(sample)
}

/// A line that contains the key's name ranks highest, and among those a header ranks above a data row or a
/// note such as `Grouped by:,key`. Otherwise the first line that is not a title or a note ranks highest.
fn rank_as_header(records: &[SampleRecord], expected_names: &[&str]) -> impl Ord + use<> {
    let record = &records[0];
    let names = &record.header.names;
    let has_name = |expected: &&&str| names.iter().any(|name| column::is_similar_name(name, expected));
    let name_count = names.iter().filter(|name| !name.is_empty()).count();
    let rank_with_key = expected_names.first().filter(has_name).map(|_| {
        let has_only_names = !names.iter().any(|name| is_numeric(name) || name.ends_with(':'));
        (
            expected_names.iter().filter(has_name).count(),
            has_only_names,
            name_count,
            !record.precedes_empty_record,
        )
    });
    let typical_row = &records[records.len() / 2].header;
    let is_note = names.len() < typical_row.names.len()
        && (record.header.cell_count < typical_row.cell_count
            || record.precedes_empty_record
            || name_count == 1
            || names[0].ends_with(':'));
    let is_plausible = !is_note && typical_row.cell_count > 1 && records.len() > 1;
    (rank_with_key, is_plausible, Reverse(record.line_number), name_count)
}

/// Counts the leading `rows` that look like units: non-numeric text above a numeric column.
fn count_units_rows(rows: &[SampleRecord]) -> usize {
    let rows: Vec<_> = rows.iter().map(|row| &row.header.names).collect();
    let has_no_number = |row: &[String]| !row.iter().any(|cell| is_numeric(cell));
    let count = rows.iter().take_while(|row| has_no_number(row)).count();
    let count = count.max(rows.first().is_some_and(|row| row[0].is_empty()).into());
    let is_text = |cell: &String| !is_null(cell.as_bytes()) && !is_numeric(cell);
    let is_numeric_from = |row_index: usize, column_index: usize| {
        let cells = rows[row_index..].iter().filter_map(|row| row.get(column_index));
        let mut values = cells.filter(|cell| !is_null(cell.as_bytes()));
        values.clone().count() >= 2 && values.all(|value| is_numeric(value))
    };
    let is_unit =
        |(index, cell): (usize, &String)| (cell == "-" || is_text(cell)) && is_numeric_from(count, index);
    if count <= MAX_UNITS_ROWS && rows[..count].iter().any(|row| row.iter().enumerate().any(is_unit)) {
        return count;
    }
    // A units row can also contain numbers, as in `id,1,USD`.
    let count_text_rows = |column_index: usize| {
        let count = rows.iter().take_while(|row| row.get(column_index).is_some_and(is_text)).count();
        (count <= MAX_UNITS_ROWS && is_numeric_from(count, column_index)).then_some(count)
    };
    (0..rows.first().map_or(0, |row| row.len())).filter_map(count_text_rows).max().unwrap_or(0)
}

/// Whether `cell` is a number, an amount or a date in any notation without letters.
fn is_numeric(cell: &str) -> bool {
    let has_letters = cell.contains(char::is_alphabetic) && cell.parse::<f64>().is_err();
    cell.contains(|character: char| character.is_ascii_digit()) && !has_letters
}
