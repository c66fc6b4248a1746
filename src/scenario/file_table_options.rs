//! Parses and validates the options of a file-backed table.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;

use super::file_table::FileDatasetCache;
use super::merged_assignments::TableAssignments;
use super::options::OptionMap;
use super::{KeyType, Table, limits, options};
use crate::conf::Settings;
use crate::datasource::{CsvOptions, DecimalMark, Escape, FileFormat, FileRequest};
use crate::diagnostic::{Diagnostics, Location};
use crate::units::Count;

/// Whether the options describe a file table. True also if they only lack `path`, so that the error names it.
pub(super) fn is_file_table(assignments: &OptionMap<'_>) -> bool {
    let has_any = |options: &[&str]| options.iter().any(|option| assignments.contains_key(option));
    has_any(&["path", "file"]) || has_any(&["format", "key", "value"]) && !has_any(&["rows", "bytes"])
}

/// A table that is read from Parquet or CSV files.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct FileTableOptions {
    /// A file, directory or glob, relative to the scenario file's directory.
    path: String,
    /// The file format. By default detected from the first file.
    format: Option<FileFormat>,
    /// For ops other than `sql`: the column to group, sort and join by. By default the column named `key`.
    key: Option<String>,
    /// The numeric column to sum and rank by. By default the column named `value`, if there is one.
    value: Option<String>,
    /// The pass-through column or columns. By default all other columns.
    payload: Option<ColumnNames>,
    /// The type of a CSV file's key column. By default long if all keys are integers.
    key_type: Option<KeyType>,
    /// Multiplies the row count, for the model engine.
    scale: Option<f64>,
    /// Multiplies the distinct key count. By default `scale`; 1 keeps the keys and adds rows per key.
    key_scale: Option<f64>,
    /// Whether a CSV file has a header line. If not, the columns are named _c0, _c1 and so on.
    header: Option<bool>,
    /// The CSV delimiter. By default inferred: a comma, semicolon, tab or pipe.
    delimiter: Option<char>,
    /// The CSV escape character for quotes, or "none" if quotes are plain text. By default inferred.
    escape: Option<Escape>,
    /// Whether CSV lines of only empty cells are rows of nulls. Required if they occur only at the end of a file.
    null_rows: Option<bool>,
    /// Whether to skip a row of units below each CSV file's header.
    units_row: Option<bool>,
    /// Whether to skip each CSV file's last row, such as a totals row.
    footer: Option<bool>,
    /// The decimal mark of a CSV file. Required only if its numbers are ambiguous.
    decimal_mark: Option<DecimalMark>,
    /// The encoding of a CSV file that has no byte order mark, such as "windows-1252". By default UTF-8.
    encoding: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a column's name, or a list of names")]
enum ColumnNames {
    One(String),
    Several(Vec<String>),
}

/// Opens the files, with their key, value and payload if `is_keyed` and otherwise with all columns.
pub(super) fn read_file_table(
    table_assignments: &TableAssignments<'_>,
    is_keyed: bool,
    settings: &Settings,
    cache: &FileDatasetCache,
    diagnostics: &mut Diagnostics,
) -> Option<Table> {
    let (assignments, owner_span) = (&table_assignments.options, table_assignments.span);
    if let Some(column) = table_assignments.columns.first() {
        let message =
            "`columns` is for a generated table: files have their own\nhelp: remove `columns` or `path`";
        diagnostics.add(column.span, message);
        return None;
    }
    let options: FileTableOptions = options::deserialize_options(assignments, owner_span, diagnostics)?;
    let get_span = |option: &str| assignments.get(option).map_or(owner_span, |option| &option.value_span);
    let scale = options.scale.unwrap_or(1.0);
    let key_scale = options.key_scale.unwrap_or(scale);
    if !(1e-6..=1e9).contains(&scale) {
        diagnostics.add(get_span("scale"), "`scale` must be from 0.000001 to 1,000,000,000");
        return None;
    }
    if !(scale.min(1.0)..=scale).contains(&key_scale) {
        diagnostics.add(
            get_span("key_scale"),
            format!("`key_scale` must be from {} to `scale`, which is {scale}", scale.min(1.0)),
        );
        return None;
    }

    // A path from the command line is relative to the working directory.
    let scenario_path = get_span("path").source.name.as_deref().map(Path::new);
    let request = FileRequest {
        base_directory: scenario_path.and_then(Path::parent).map(Path::to_owned).unwrap_or_default(),
        path: options.path,
        format: options.format,
        is_keyed,
        key: options.key.filter(|_| is_keyed),
        value: options.value.filter(|_| is_keyed),
        payload: options.payload.filter(|_| is_keyed).map(|names| match names {
            // A command-line value is always a string, so a list arrives as TOML text.
            ColumnNames::One(name) => name
                .parse::<toml::Value>()
                .ok()
                .and_then(|list| list.try_into().ok())
                .unwrap_or_else(|| vec![name]),
            ColumnNames::Several(names) => names,
        }),
        is_text_key: options.key_type.filter(|_| is_keyed).map(|key_type| key_type == KeyType::String),
        csv: CsvOptions {
            header: options.header,
            delimiter: options.delimiter,
            escape: options.escape,
            null_rows: options.null_rows,
            units_row: options.units_row,
            footer: options.footer,
            decimal_mark: options.decimal_mark,
            encoding: options.encoding,
        },
    };
    let flag_help = scenario_path
        .is_none()
        .then_some("on the command line, a table's option is set as `--set tables.NAME.OPTION=VALUE`");
    let add_diagnostics = |errors: Diagnostics| {
        for error in errors.0 {
            let option = if let Location::FileOption(option) = error.location { option } else { "path" };
            diagnostics.add(get_span(option), error.with_help(flag_help));
        }
    };
    let table = Table::from_files(
        cache.get_or_open(request).map_err(add_diagnostics).ok()?,
        settings,
        scale,
        key_scale,
    );
    for (count, item_name, limit, help) in [
        (table.rows, "rows", limits::MAX_TABLE_ROWS, "lower `scale`"),
        (
            table.partitions.into(),
            "partitions",
            limits::MAX_PARTITIONS.into(),
            "raise spark.sql.files.maxPartitionBytes",
        ),
    ] {
        if count > limit {
            let message = format!(
                "the table has {} {item_name}, over the limit of {}\nhelp: {help}",
                Count(count),
                Count(limit)
            );
            diagnostics.add(owner_span, message);
            return None;
        }
    }
    Some(table)
}
