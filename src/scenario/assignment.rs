//! A `key = value` assignment from a file or the command line, and the part of a scenario that it sets.

use std::sync::Arc;

use toml::Value;

use crate::conf::{ConfEntry, KeyClass, is_spark_key};
use crate::diagnostic::{Diagnostic, Source, Span};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(super) enum OverrideTarget {
    /// A top-level option, such as `name`.
    Header,
    Spark(KeyClass),
    Table(String),
    /// An option of a table's declared column.
    Column {
        table: String,
        column: String,
    },
    /// The `path` of a table, which it adds or whose generated rows it replaces.
    TablePath(String),
    /// The key is the name of a table of an imported application.
    TableScale,
    Step(usize),
    /// Selects a variant by name.
    Variant,
}

/// Sets a Spark key, or a scenario path such as `tables.events.rows` or `steps.0.limit`.
/// If two overrides have the same path, the later one applies.
#[derive(Clone, Debug)]
pub struct Override {
    pub(super) target: OverrideTarget,
    /// The Spark key, or the last segment of the path.
    pub(super) key: String,
    pub(super) value: Value,
    pub(super) key_span: Span,
    pub(super) value_span: Span,
}

impl Override {
    /// The key that selects one of a scenario's variants.
    pub const VARIANT: &str = "variant";

    /// Sets `path` to `value`. Both are validated when a scenario is resolved.
    pub fn new(path: &str, value: &str) -> Self {
        Self::from_argument(format!("{path}={value}"), 0..path.len(), path, value)
    }

    /// Parses the `KEY=VALUE` argument of the command-line flag `flag`.
    pub fn parse(flag: &str, assignment: &str) -> Result<Self> {
        let (path, value) = split_assignment(flag, assignment)?;
        let start = flag.len() + 1;
        Ok(Self::from_argument(format!("{flag} {assignment}"), start..start + path.len(), path, value))
    }

    /// Reads the table `name` from `path`: a Parquet or CSV file, a directory or a glob. Adds the table if the
    /// scenario has none of that name, as a SQL file does, and replaces a generated one.
    pub fn from_table_path(name: &str, path: &str) -> Self {
        Self {
            target: OverrideTarget::TablePath(name.to_owned()),
            ..Self::from_argument(format!("--table {name}={path}"), 8..8 + name.len(), "path", path)
        }
    }

    /// An override from a shorthand flag for `path`, such as `--executor-memory`.
    pub fn from_flag(flag: &str, path: &str, value: &str) -> Self {
        Self::from_argument(format!("{flag} {value}"), 0..flag.len(), path, value)
    }

    /// `text` ends with `value`.
    fn from_argument(text: String, key_range: std::ops::Range<usize>, path: &str, value: &str) -> Self {
        let value_range = text.len() - value.len()..text.len();
        let source = Arc::new(Source { name: None, text });
        Self::from_spans(
            path.trim(),
            Value::from(value.trim()),
            source.span(key_range),
            source.span(value_range),
        )
    }

    pub(super) fn from_spans(path: &str, value: Value, key_span: Span, value_span: Span) -> Self {
        let split_path = |prefix| path.strip_prefix(prefix).and_then(|suffix: &str| suffix.rsplit_once('.'));
        let step = split_path("steps.").and_then(|(index, option)| Some((index.parse().ok()?, option)));
        let column_path = path.strip_prefix("tables.").and_then(|suffix| suffix.split_once(".columns."));
        let (target, key) = if is_spark_key(path) {
            (OverrideTarget::Spark(KeyClass::from_name(path)), path)
        } else if let Some((table, column_path)) = column_path {
            let table = table.to_owned();
            match column_path.rsplit_once('.') {
                Some((column, option)) => {
                    (OverrideTarget::Column { table, column: column.to_owned() }, option)
                }
                None => {
                    (OverrideTarget::Table(table), &path[path.len() - column_path.len() - "columns.".len()..])
                }
            }
        } else if let Some((table, option)) = split_path("tables.") {
            (OverrideTarget::Table(table.to_owned()), option)
        } else if let Some(table) = path.strip_prefix("table_scale.") {
            (OverrideTarget::TableScale, table)
        } else if let Some((index, option)) = step {
            (OverrideTarget::Step(index), option)
        } else if path == Self::VARIANT {
            (OverrideTarget::Variant, path)
        } else {
            (OverrideTarget::Header, path)
        };
        Self { target, key: key.to_owned(), value, key_span, value_span }
    }

    /// The Spark key or scenario path, in the syntax of `--set`.
    pub fn path(&self) -> String {
        match &self.target {
            OverrideTarget::Table(table) | OverrideTarget::TablePath(table) => {
                format!("tables.{table}.{}", self.key)
            }
            OverrideTarget::Column { table, column } => {
                format!("tables.{table}.columns.{column}.{}", self.key)
            }
            OverrideTarget::TableScale => format!("table_scale.{}", self.key),
            OverrideTarget::Step(index) => format!("steps.{index}.{}", self.key),
            OverrideTarget::Header | OverrideTarget::Spark(_) | OverrideTarget::Variant => self.key.clone(),
        }
    }

    /// As [`Self::path`], with a deprecated Spark key under its current name.
    pub fn canonical_path(&self) -> String {
        match self.target {
            OverrideTarget::Spark(KeyClass::Deprecated(key)) => key.name.to_owned(),
            _ => self.path(),
        }
    }

    /// Whether it was read from a file, such as `spark-defaults.conf`, and not given as an argument.
    pub fn is_from_file(&self) -> bool {
        self.key_span.source.name.is_some()
    }

    /// The entry for [`ResolvedConf`](crate::conf::ResolvedConf), or `None` if the key is not Spark's.
    pub(super) fn to_entry(&self) -> Option<Result<ConfEntry, Diagnostic>> {
        let OverrideTarget::Spark(key_class) = self.target else { return None };
        if matches!(self.value, Value::Array(_) | Value::Table(_)) {
            let message = format!("{} takes one value\nhelp: list several values under [sweep]", self.key);
            return Some(Err(Diagnostic::from(message).with_span(&self.value_span)));
        }
        let (key_span, value_span) = (self.key_span.clone(), self.value_span.clone());
        Some(Ok(ConfEntry { key: self.key.clone(), key_class, value: self.text(), key_span, value_span }))
    }

    /// The value without quotes, so that `0.6` and `"0.6"` are the same.
    pub fn text(&self) -> String {
        match &self.value {
            Value::String(text) => text.trim().to_owned(),
            Value::Float(number) => number.to_string(),
            value => value.to_string(),
        }
    }
}

impl From<ConfEntry> for Override {
    fn from(ConfEntry { key, key_class, value, key_span, value_span }: ConfEntry) -> Self {
        Self { target: OverrideTarget::Spark(key_class), key, value: value.into(), key_span, value_span }
    }
}

pub(super) fn split_assignment<'a>(flag: &str, assignment: &'a str) -> Result<(&'a str, &'a str)> {
    assignment.split_once('=').ok_or_else(|| {
        Error::Input(format!(
            "`{flag} {assignment}` has no value\nhelp: write KEY=VALUE, as in `{flag} spark.memory.fraction=0.4`"
        ))
    })
}
