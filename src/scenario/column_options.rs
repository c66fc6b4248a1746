//! The options of a generated table's declared columns, with their defaults and valid ranges.

use schemars::JsonSchema;
use serde::Deserialize;
use twox_hash::XxHash64;

use super::options::OptionMap;
use super::{GeneratedColumn, limits, options};
use crate::diagnostic::{Diagnostic, Diagnostics, Span};
use crate::schema::DataType;
use crate::units::{ByteSize, Count};

const DEFAULT_DECIMAL: &str = "decimal(12,2)";
const DEFAULT_STRING_BYTES: u64 = 16;
const DEFAULT_ITEM_COUNT: u32 = 4;
const TYPE_NAMES: [&str; 9] =
    ["long", "int", "double", "decimal", "date", "timestamp", "boolean", "string", "array"];

/// The assignments of one declared column.
pub(super) struct ColumnAssignments<'a> {
    pub name: &'a str,
    pub options: OptionMap<'a>,
    /// The span of the first option.
    pub span: &'a Span,
}

/// A column of a generated table. For an array, `distinct`, `zipf`, `hot_share` and the lengths describe its items.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
// A variant can set any one option of a column.
#[schemars(transform = |schema: &mut schemars::Schema| _ = schema.remove("required"))]
pub(super) struct ColumnOptions {
    /// long, int, double, decimal, decimal(p,s), date, timestamp, boolean, string, array, or one such as `array<string>`.
    #[serde(rename = "type")]
    type_name: String,
    /// Values are drawn from this many. By default `rows`, or as many as the type has.
    distinct: Option<u64>,
    /// Give each row its own value, instead of `distinct` and `zipf`.
    #[serde(default)]
    unique: bool,
    /// The exponent of a Zipf distribution of values. 0 is uniform.
    #[serde(default)]
    zipf: f64,
    /// The fraction of rows that are assigned to the first value.
    #[serde(default)]
    hot_share: f64,
    /// The fraction of rows in which the column is null.
    #[serde(default)]
    null_share: f64,
    /// The length of a string. By default 16.
    bytes: Option<u64>,
    /// String lengths are uniform from this value to `bytes`. By default they are constant.
    min_bytes: Option<u64>,
    /// The bytes of a string that are random hex digits; the rest is constant. By default half.
    random_bytes: Option<u64>,
    /// The length of an array. By default 4.
    items: Option<u32>,
    /// Array lengths are uniform from this value to `items`. By default they are constant.
    min_items: Option<u32>,
}

/// A column whose `distinct` may depend on the table's row count, which may depend on the column's width.
pub(super) struct DeclaredColumn<'a> {
    pub column: GeneratedColumn,
    assignments: &'a ColumnAssignments<'a>,
}

fn parse_type(name: &str) -> Result<DataType, Diagnostic> {
    let compact_name = name.replace(' ', "").to_lowercase();
    let full_name = match compact_name.as_str() {
        "array" => "array<long>".to_owned(),
        "decimal" | "array<decimal>" => compact_name.replace("decimal", DEFAULT_DECIMAL),
        _ => compact_name,
    };
    let is_generated = |data_type: &DataType| {
        let scalar_type = data_type.item_type().unwrap_or(data_type);
        !scalar_type.is_nested()
            && !matches!(scalar_type, DataType::Byte | DataType::Short | DataType::Float | DataType::Binary)
    };
    full_name.parse().ok().filter(is_generated).ok_or_else(|| {
        Diagnostic::from(format!("`type` cannot be `{name}`"))
            .with_suggestion(name, TYPE_NAMES)
            .with_help(["parameters are written as in `decimal(12,2)`, up to 38 digits, and `array<string>`"])
    })
}

impl<'a> DeclaredColumn<'a> {
    /// Reads a column of the table `table_name`. Returns `None` if a diagnostic was added.
    pub fn read(
        assignments: &'a ColumnAssignments<'a>,
        table_name: &str,
        seed: i64,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let ColumnAssignments { name, options: option_map, span } = assignments;
        let options: ColumnOptions = options::deserialize_options(option_map, span, diagnostics)?;
        let data_type = parse_type(&options.type_name)
            .map_err(|error| diagnostics.add(&option_map["type"].value_span, error))
            .ok()?;
        let is_array = data_type.is_nested();
        let has_strings = data_type.contains(|data_type| *data_type == DataType::String);
        let bytes = if has_strings { options.bytes.unwrap_or(DEFAULT_STRING_BYTES) } else { 0 };
        let items = if is_array { options.items.unwrap_or(DEFAULT_ITEM_COUNT) } else { 0 };
        let column = GeneratedColumn {
            name: (*name).to_owned(),
            data_type,
            stream: (XxHash64::oneshot(seed as u64, format!("{table_name}.{name}").as_bytes()) >> 16) as i64,
            distinct: options.distinct.unwrap_or(1),
            unique: options.unique,
            zipf: options.zipf,
            hot_share: options.hot_share,
            null_share: options.null_share,
            bytes,
            min_bytes: options.min_bytes.unwrap_or(bytes),
            random_bytes: options.random_bytes.unwrap_or(bytes / 2),
            items,
            min_items: options.min_items.unwrap_or(items),
        };
        let initial_error_count = diagnostics.0.len();
        check_conflicts(&column, option_map, diagnostics);
        if diagnostics.0.len() == initial_error_count {
            check_ranges(&column, option_map, diagnostics);
        }
        (diagnostics.0.len() == initial_error_count).then_some(Self { column, assignments })
    }

    /// Returns the column for a table of `row_count` rows, or `None` if a diagnostic was added.
    pub fn finish(self, row_count: u64, diagnostics: &mut Diagnostics) -> Option<GeneratedColumn> {
        let Self { mut column, assignments } = self;
        let max_count = column.count_representable_values();
        if column.unique && row_count > max_count {
            let message = format!(
                "{} rows cannot be unique: the column has only {} values\nhelp: {WIDENING_HELP}",
                Count(row_count),
                Count(max_count)
            );
            diagnostics.add(&assignments.options["unique"].value_span, message);
            return None;
        }
        if !assignments.options.contains_key("distinct") {
            // Short strings are cut, so their ordinals need no bound.
            let is_string = *column.scalar_type() == DataType::String;
            column.distinct = row_count.clamp(1, if is_string { u64::MAX } else { max_count });
        }
        Some(column)
    }
}

const WIDENING_HELP: &str = "choose a wider `type`, or for a string raise `bytes`";

/// Reports the options that do not apply to the column's type, or that contradict `unique`.
fn check_conflicts(column: &GeneratedColumn, assignments: &OptionMap<'_>, diagnostics: &mut Diagnostics) {
    let data_type = &column.data_type;
    let mut reject = |keys: &[&str], is_conflict: bool, cause: std::fmt::Arguments<'_>| {
        for option in keys.iter().filter_map(|key| assignments.get(key)).filter(|_| is_conflict) {
            diagnostics.add(&option.key_span, format!("`{}` {cause}\nhelp: remove it", option.key));
        }
    };
    reject(
        &["bytes", "min_bytes", "random_bytes"],
        *column.scalar_type() != DataType::String,
        format_args!("is for strings, but the type is {data_type}"),
    );
    reject(
        &["items", "min_items"],
        !data_type.is_nested(),
        format_args!("is for arrays, but the type is {data_type}"),
    );
    reject(&["unique"], column.unique && data_type.is_nested(), format_args!("does not apply to an array"));
    reject(&["distinct"], column.unique, format_args!("contradicts `unique = true`"));
    reject(&["zipf"], column.unique && column.zipf != 0.0, format_args!("contradicts `unique = true`"));
}

fn check_ranges(column: &GeneratedColumn, assignments: &OptionMap<'_>, diagnostics: &mut Diagnostics) {
    let GeneratedColumn { bytes, items, .. } = *column;
    let mut checker = options::RangeChecker { assignments, diagnostics };
    let max_count = column.count_representable_values();
    checker.require(
        "distinct",
        (1..=max_count).contains(&column.distinct),
        format_args!("from 1 to {}\nhelp: for more, {WIDENING_HELP}", Count(max_count)),
    );
    checker.check_distribution(column.zipf, column.hot_share, column.null_share);
    for (key, length) in [("min_bytes", column.min_bytes), ("random_bytes", column.random_bytes)] {
        checker.require(key, length <= bytes, format_args!("at most `bytes`, which is {bytes}"));
    }
    checker.require(
        "min_items",
        column.min_items <= items,
        format_args!("at most `items`, which is {items}"),
    );
    let max_items = limits::MAX_ARRAY_ITEMS;
    checker.require("items", items <= max_items, format_args!("at most {}", Count(max_items.into())));
    let fits_limit = bytes.saturating_mul(items.max(1).into()) <= limits::MAX_PAYLOAD_BYTES;
    let max_size = ByteSize(limits::MAX_PAYLOAD_BYTES);
    checker.require("bytes", fits_limit, format_args!("at most {max_size}, in total for an array"));
}
