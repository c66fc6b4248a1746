//! CSV tables. Their dialect and column types are inferred, and a file with two plausible readings is rejected.

mod file;
mod header;
mod number;
mod scan;
mod tokenizer;

use encoding_rs::{Encoding, UTF_8};
use serde::Serialize;

use super::file::FileListing;
use super::{
    ColumnRole, FileRequest, FormatMetadata, SelectedColumn, StoredColumn, StoredType, column, keyed_columns,
    reject_option,
};
use crate::diagnostic::Diagnostics;
use crate::schema::DataType;
pub use file::{CsvFile, RecordCursor};
pub use number::DecimalMark;
use scan::{CsvScan, reject_ambiguity};
use tokenizer::CsvSyntax;
pub use tokenizer::Escape;

/// A table's CSV options. Except for `encoding`, an option that is `None` is inferred from the files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CsvOptions {
    pub header: Option<bool>,
    pub delimiter: Option<char>,
    pub escape: Option<Escape>,
    pub null_rows: Option<bool>,
    pub units_row: Option<bool>,
    pub footer: Option<bool>,
    pub decimal_mark: Option<DecimalMark>,
    pub encoding: Option<String>,
}

/// The options that Spark's reader needs.
#[derive(Clone, Copy, Serialize)]
pub struct CsvDialect {
    header: bool,
    #[serde(flatten)]
    syntax: CsvSyntax,
    encoding: &'static str,
    /// Whether a line boundary cannot be found from the middle of a file.
    multi_line: bool,
    /// Whether Spark can split one file across several tasks.
    #[serde(skip)]
    pub is_splittable: bool,
}

/// The result of scanning the files with one escape character.
struct CsvTable {
    files: Vec<CsvFile>,
    schema: Vec<StoredColumn>,
    columns: Vec<SelectedColumn>,
}

/// Validates all of `listing`, and returns its schema, the selected columns and the metadata for decoding.
pub fn open_table(
    request: &FileRequest,
    listing: &FileListing,
) -> Result<(Vec<StoredColumn>, Vec<SelectedColumn>, FormatMetadata), Diagnostics> {
    let (table, scan) = scan_with_inferred_escape(request, listing);
    let CsvTable { files, mut schema, mut columns } = table?;
    scan.check_ambiguities(&request.csv)?;
    for column in columns.iter_mut().filter(|column| column.role != ColumnRole::Payload) {
        match column.partition_index {
            Some(_) => keyed_columns::check_stored_type(request, column, &schema[column.schema_index].name)?,
            None => column.set_cast(scan.types[column.role as usize].resolve_cast(column.role, request)?),
        }
    }
    for column in columns.iter_mut().filter(|column| !request.is_keyed && column.partition_index.is_none()) {
        column.data_type = scan.inferred_types[column.schema_index].to_data_type();
        schema[column.schema_index].data_type = column.data_type.clone();
    }
    let multi_line =
        scan.first_quoted_line_break.is_some() || files.iter().any(|file| file.encoding != UTF_8);
    let dialect = CsvDialect {
        header: request.csv.header != Some(false),
        syntax: files[0].header.syntax,
        encoding: files[0].encoding.name(),
        multi_line,
        is_splittable: !multi_line && !listing.files.iter().any(|file| file.has_extension("gz")),
    };
    Ok((schema, columns, FormatMetadata::Csv(dialect, files)))
}

/// Scans with RFC 4180's escape, and rescans with another only if the two would parse the files differently.
fn scan_with_inferred_escape(
    request: &FileRequest,
    listing: &FileListing,
) -> (Result<CsvTable, Diagnostics>, CsvScan) {
    let scan_with = |escape| {
        let mut scan = CsvScan::default();
        (scan_table(request, listing, escape, &mut scan), scan)
    };
    let (mut table, scan) = scan_with(request.csv.escape.unwrap_or(Escape::Quote));
    if request.csv.escape.is_some() {
        return (table, scan);
    }
    if let Some(location) = &scan.first_quoted_backslash {
        let (other_table, other_scan) = scan_with(Escape::Backslash);
        if table.is_err() && (other_table.is_ok() || !other_scan.has_unpaired_backslash) {
            return (other_table, other_scan);
        }
        if other_table.is_ok() && !other_scan.has_unpaired_backslash {
            let cause = "a backslash in quotes could be an escape or text";
            let help =
                "add `escape = '\\'` if Spark wrote the file, or `escape = '\"'` to keep every backslash";
            table = Err(reject_ambiguity("escape", location, cause, help).into());
        }
    }
    // These delimiters are often used without quoting, and two stray quotes would merge the rows between them.
    if let Some(location) = &scan.first_quoted_line_break
        && table.as_ref().is_ok_and(|table| matches!(table.files[0].header.syntax.delimiter, '\t' | '|'))
        && scan_with(Escape::None).0.is_ok()
    {
        let cause = "a quote could open a cell of several lines, or be text";
        let help =
            "add `escape = \"none\"` if quotes are plain text, or `escape = '\"'` if they enclose cells";
        table = Err(reject_ambiguity("escape", location, cause, help).into());
    }
    (table, scan)
}

fn scan_table(
    request: &FileRequest,
    listing: &FileListing,
    escape: Escape,
    scan: &mut CsvScan,
) -> Result<CsvTable, Diagnostics> {
    let options = &request.csv;
    let label = options.encoding.as_deref().unwrap_or("utf-8");
    let encoding = Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        reject_option(
            "encoding",
            "unknown `encoding`\nhelp: write one such as \"windows-1252\" or \"utf-16le\"",
        )
    })?;
    if options.delimiter.is_some_and(|delimiter| {
        !delimiter.is_ascii() || delimiter.is_alphanumeric() || "\"\r\n\0".contains(delimiter)
    }) {
        return Err(reject_option(
            "delimiter",
            "`delimiter` must be a non-alphanumeric ASCII character such as \";\" or \"\\t\"",
        )
        .into());
    }
    let files = listing.files.iter().map(|file| CsvFile::open(file, request, listing, encoding, escape));
    let mut files: Vec<_> = files.collect::<Result<_, _>>()?;
    let names = files[0].header.names.iter().cloned();
    let mut schema = names.map(|name| StoredColumn::new(name, StoredType::Text, DataType::String)).collect();
    let columns = column::select_columns(request, listing, &mut schema).map_err(|mut diagnostics| {
        let key = request.key.as_deref().unwrap_or("key");
        if options.header.is_none() && !schema.iter().any(|column| column::is_similar_name(&column.name, key))
        {
            let help = "if the file has no header line, add `header = false` and a key such as \"_c0\"";
            diagnostics.0[0].help.push(help.to_owned());
        }
        diagnostics
    })?;
    scan.inferred_types = vec![Default::default(); schema.len()];
    for (csv_file, file) in files.iter_mut().zip(&listing.files) {
        csv_file.bind_columns(file, &schema, &columns)?;
        scan.scan_file(file, csv_file, &columns)?;
    }
    Ok(CsvTable { files, schema, columns })
}
