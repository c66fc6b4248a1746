//! The options of a generated table, with their defaults and valid ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::Deserialize;

use super::column_options::{ColumnOptions, DeclaredColumn};
use super::merged_assignments::TableAssignments;
use super::options::{MisplacedSection, RangeChecker};
use super::{KeyType, Table, limits, options};
use crate::conf::{Settings, SparkVersion, parse_size};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::units::{ByteSize, Count};

/// `seed * 1000` must fit in a long.
const MAX_SEED: u64 = 1_000_000_000_000_000;

/// The options that describe the key and the payload, which declared columns replace.
const KEYED_OPTIONS: [&str; 10] = [
    "keys",
    "hot_share",
    "zipf",
    "unique_keys",
    "null_share",
    "key_type",
    "payload_bytes",
    "payload_random_bytes",
    "min_payload_bytes",
    "buckets",
];

/// A generated table of declared columns, or of (key, value, payload) rows.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TableOptions {
    /// The row count. By default `bytes` divided by the mean row size.
    rows: Option<u64>,
    /// The number of scan tasks. By default derived from Spark's file splitting.
    partitions: Option<u32>,
    /// The total file size, such as "500g".
    bytes: Option<TotalFileSize>,
    /// The number of equally sized files. By default 1.
    files: Option<NonZeroU64>,
    /// The columns by name, which replace the key, the value and the payload.
    #[serde(rename = "columns")]
    #[schemars(with = "Option<BTreeMap<String, ColumnOptions>>")]
    _columns: Option<MisplacedSection>,
    /// Keys are drawn from 0 up to this number. By default `rows`.
    keys: Option<u64>,
    /// The fraction of rows that are assigned to key 0.
    #[serde(default)]
    hot_share: f64,
    /// The exponent of a Zipf distribution of keys. 0 is uniform.
    #[serde(default)]
    zipf: f64,
    /// Use the row id as the key, instead of `keys` and `zipf`.
    #[serde(default)]
    unique_keys: bool,
    /// The fraction of rows whose key is null.
    #[serde(default)]
    null_share: f64,
    /// The type of the key column.
    #[serde(default)]
    key_type: KeyType,
    /// The length of the payload. By default 64.
    payload_bytes: Option<u64>,
    /// The payload bytes that are random hex digits; the rest is constant. By default half.
    payload_random_bytes: Option<u64>,
    /// Payload lengths are uniform from this value to `payload_bytes`. By default they are constant.
    min_payload_bytes: Option<u64>,
    /// The seed of the row generator.
    #[serde(default)]
    seed: i64,
    /// The table was saved with `bucketBy(buckets, "key")`.
    buckets: Option<u32>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
struct TotalFileSize(u64);

impl TryFrom<String> for TotalFileSize {
    type Error = Diagnostic;

    fn try_from(text: String) -> Result<Self, Diagnostic> {
        parse_size(&text, 1, SparkVersion::V4_3).map(Self)
    }
}

impl TableOptions {
    /// Returns the row count and the partition count, or the invalid option and its error message.
    fn resolve_size(
        &self,
        row_bytes: u64,
        settings: &Settings,
    ) -> Result<(u64, u32), (&'static str, String)> {
        let Some(TotalFileSize(bytes)) = self.bytes else {
            let missing_option_error = |key| {
                (
                    "",
                    format!(
                        "missing option `{key}`\nhelp: give `rows` and `partitions`, or a size such as `bytes = \"500g\"`"
                    ),
                )
            };
            return match self.files {
                Some(_) => Err((
                    "files",
                    "`files` needs `bytes`\nhelp: add their total size, such as `bytes = \"500g\"`"
                        .to_owned(),
                )),
                None => Ok((
                    self.rows.ok_or_else(|| missing_option_error("rows"))?,
                    self.partitions.ok_or_else(|| missing_option_error("partitions"))?,
                )),
            };
        };
        let split_count = settings.files.count_partitions(
            bytes,
            self.files.map_or(1, NonZeroU64::get),
            settings.parallelism(),
        );
        let limit_error = |count, item_name, limit, help| {
            (
                "bytes",
                format!(
                    "`bytes` implies {} {item_name}, over the limit of {}\nhelp: {help}",
                    Count(count),
                    Count(limit)
                ),
            )
        };
        let max_partitions = limits::MAX_PARTITIONS.into();
        if self.rows.is_none() && bytes / row_bytes > limits::MAX_TABLE_ROWS {
            return Err(limit_error(
                bytes / row_bytes,
                "rows",
                limits::MAX_TABLE_ROWS,
                "widen the rows, or set `rows`",
            ));
        }
        if self.partitions.is_none() && split_count > max_partitions {
            return Err(limit_error(
                split_count,
                "partitions",
                max_partitions,
                "raise spark.sql.files.maxPartitionBytes",
            ));
        }
        Ok((self.rows.unwrap_or(bytes / row_bytes), self.partitions.unwrap_or(split_count as u32)))
    }
}

/// Returns `None` if a diagnostic was added.
fn read_columns<'a>(
    name: &str,
    table: &'a TableAssignments<'a>,
    seed: i64,
    diagnostics: &mut Diagnostics,
) -> Option<Vec<DeclaredColumn<'a>>> {
    let initial_error_count = diagnostics.0.len();
    for option in
        KEYED_OPTIONS.iter().filter_map(|key| table.options.get(key)).filter(|_| !table.columns.is_empty())
    {
        let message = format!(
            "`{}` is for the default key and payload, but the table declares `columns`\n\
             help: remove it; a column takes `distinct`, `unique`, `zipf`, `hot_share`, `null_share` and `bytes`",
            option.key
        );
        diagnostics.add(&option.key_span, message);
    }
    let mut names = BTreeSet::new();
    for column in table.columns.iter().filter(|column| !names.insert(column.name.to_lowercase())) {
        let message =
            format!("the table has two columns `{}`, since SQL ignores case\nhelp: rename one", column.name);
        diagnostics.add(column.span, message);
    }
    let columns =
        table.columns.iter().filter_map(|column| DeclaredColumn::read(column, name, seed, diagnostics));
    let columns = columns.collect();
    (diagnostics.0.len() == initial_error_count).then_some(columns)
}

/// Reads the generated table `name`. Returns `None` if a diagnostic was added.
pub(super) fn read_table(
    name: &str,
    table_assignments: &TableAssignments<'_>,
    settings: &Settings,
    diagnostics: &mut Diagnostics,
) -> Option<Table> {
    let TableAssignments { span: owner_span, options: assignments, .. } = table_assignments;
    let options = options::deserialize_options::<TableOptions>(assignments, owner_span, diagnostics);
    let columns = read_columns(
        name,
        table_assignments,
        options.as_ref().map_or(0, |options| options.seed),
        diagnostics,
    );
    let (options, columns) = options.zip(columns)?;
    let mut payload_bytes = options.payload_bytes.unwrap_or(Table::DEFAULT_PAYLOAD_BYTES);
    let mut row_bytes = payload_bytes
        .midpoint(options.min_payload_bytes.unwrap_or(payload_bytes))
        .saturating_add(Table::KEY_AND_VALUE_BYTES);
    if !columns.is_empty() {
        let column_sizes = columns.iter().map(|declared| declared.column.estimate_row_bytes());
        row_bytes = (column_sizes.sum::<f64>().round() as u64).max(1);
        payload_bytes = row_bytes.saturating_sub(Table::KEY_AND_VALUE_BYTES);
        if payload_bytes > limits::MAX_PAYLOAD_BYTES {
            let limit = ByteSize(limits::MAX_PAYLOAD_BYTES);
            diagnostics.add(
                owner_span,
                format!("a row is over the limit of {limit}\nhelp: lower `bytes` or `items`"),
            );
            return None;
        }
    }
    let (row_count, partition_count) = match options.resolve_size(row_bytes, settings) {
        Ok(size) => size,
        Err((key, message)) => {
            diagnostics.add(assignments.get(key).map_or(*owner_span, |option| &option.value_span), message);
            return None;
        }
    };
    let initial_error_count = diagnostics.0.len();
    let defaults = Table::new(row_count, partition_count);
    let table = Table {
        keys: options.keys.unwrap_or(defaults.keys),
        hot_share: options.hot_share,
        zipf: options.zipf,
        unique_keys: options.unique_keys,
        null_share: options.null_share,
        key_type: options.key_type,
        payload_bytes,
        payload_random_bytes: options.payload_random_bytes.unwrap_or(payload_bytes / 2),
        min_payload_bytes: options.min_payload_bytes.unwrap_or(payload_bytes),
        seed: options.seed,
        buckets: options.buckets,
        columns: columns.into_iter().filter_map(|column| column.finish(row_count, diagnostics)).collect(),
        parquet_size: options.bytes.map(|TotalFileSize(bytes)| super::ParquetSize {
            bytes,
            file_count: options.files.map_or(1, NonZeroU64::get),
        }),
        ..defaults
    };

    let mut checker = RangeChecker { assignments, diagnostics };
    let max_partitions = u64::from(limits::MAX_PARTITIONS);
    for (key, value, min, max) in [
        ("rows", table.rows, 0, limits::MAX_TABLE_ROWS),
        ("partitions", table.partitions.into(), 1, max_partitions),
        ("buckets", table.buckets.unwrap_or(1).into(), 1, max_partitions),
        ("keys", table.keys, 1, i64::MAX as u64),
        ("payload_bytes", payload_bytes, 0, limits::MAX_PAYLOAD_BYTES),
    ] {
        checker.require(key, (min..=max).contains(&value), format_args!("from {min} to {}", Count(max)));
    }
    for (key, bytes) in
        [("payload_random_bytes", table.payload_random_bytes), ("min_payload_bytes", table.min_payload_bytes)]
    {
        checker.require(
            key,
            bytes <= payload_bytes,
            format_args!("at most `payload_bytes`, which is {payload_bytes}"),
        );
    }
    checker.check_distribution(table.zipf, table.hot_share, table.null_share);
    checker.require(
        "seed",
        table.seed.unsigned_abs() <= MAX_SEED,
        format_args!("within ±{}", Count(MAX_SEED)),
    );
    (diagnostics.0.len() == initial_error_count).then_some(table)
}
