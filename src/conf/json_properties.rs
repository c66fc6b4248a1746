//! Spark settings in vendors' JSON: EMR's classifications, Databricks' `spark_conf`, Dataproc's `properties`,
//! and the Livy session of Synapse's and Fabric's `%%configure`.

use std::sync::Arc;

use serde_json::Value;

use super::{ConfEntry, is_spark_key};
use crate::diagnostic::{Diagnostic, Source};

/// The fields of a Livy session, which take precedence over its `conf`.
const LIVY_FIELDS: [(&str, &str); 5] = [
    ("executorMemory", "spark.executor.memory"),
    ("executorCores", "spark.executor.cores"),
    ("numExecutors", "spark.executor.instances"),
    ("driverMemory", "spark.driver.memory"),
    ("driverCores", "spark.driver.cores"),
];

/// Returns the Spark keys at any depth of `source`, or `None` if it is not JSON.
pub fn parse_entries(source: &Source) -> Result<Option<Vec<ConfEntry>>, Diagnostic> {
    let text = source.text.trim_start();
    let json = match text.strip_prefix("%%configure") {
        Some(cell) => cell.trim_start().trim_prefix("-f"),
        None if text.starts_with(['{', '[']) => text,
        None => return Ok(None),
    };
    let name = source.name.as_deref().unwrap_or_default();
    let value = serde_json::from_str(json).map_err(|error| {
        format!("{name} is not valid JSON: {error}\nhelp: copy the whole object, or write one `KEY VALUE` on each line")
    })?;
    let mut entries = Vec::new();
    collect_entries(name, &value, &mut entries);
    Ok(Some(entries))
}

fn collect_entries(file_name: &str, value: &Value, entries: &mut Vec<ConfEntry>) {
    let fields = match value {
        Value::Array(items) => {
            return items.iter().for_each(|item| collect_entries(file_name, item, entries));
        }
        Value::Object(fields) => fields,
        _ => return,
    };
    fields.values().for_each(|value| collect_entries(file_name, value, entries));
    // Dataproc prefixes each key with the name of its file.
    let spark_fields = fields.iter().map(|(key, value)| (key.trim_prefix("spark:"), value));
    let livy_fields = LIVY_FIELDS.iter().filter_map(|&(field, key)| Some((key, fields.get(field)?)));
    for (key, value) in spark_fields.chain(livy_fields).filter(|(key, _)| is_spark_key(key)) {
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        // The JSON can be one line with secrets in it, so a diagnostic quotes only its own entry.
        let source = Arc::new(Source { name: Some(file_name.to_owned()), text: format!("{key}={value}") });
        entries.push(ConfEntry::new(
            key,
            &value,
            source.span(0..key.len()),
            source.span(key.len() + 1..source.text.len()),
        ));
    }
}
