//! Formats an imported application as readable TOML, with one line per operator.

use std::collections::BTreeMap;

use serde::Serialize;
use toml::Value;

use crate::conf::SparkVersion;
use crate::scenario::imported::{Imported, TaskLayout, UnionBranch};

/// The first line contains the version, so that a later release can detect an outdated import.
const HEADER_COMMENT: &str = concat!(
    "# A real application, imported from its event log by spillbench ",
    env!("CARGO_PKG_VERSION"),
    ", for the model engine.
# Change [spark], data_scale or table_scale.NAME, here or with --set, or add a [sweep].
# [imported] holds what the log recorded: sizes are in bytes, and a list of numbers has one entry for each task."
);

/// Returns the scenario file, with floats rounded to three decimals.
pub fn format_scenario(name: &str, version: SparkVersion, imported: &Imported) -> String {
    let mut lines = vec![
        HEADER_COMMENT.to_owned(),
        format_entry("name", name),
        format_entry("spark_version", version),
        format_entry("data_scale", 1),
    ];
    lines.extend(format_table("spark", &imported.spark));
    lines.push("\n[imported]".to_owned());
    // Not rounded, since it must reproduce the pool size exactly.
    lines.extend(
        imported.usable_heap_share.map(|fraction| format!("usable_heap_share = {}", Value::from(fraction))),
    );
    lines.extend(imported.java_version.map(|version| format_entry("java_version", version)));
    lines.push(format_entry("classifies_operators", imported.classifies_operators));
    lines.extend(imported.is_incomplete.then(|| format_entry("is_incomplete", true)));
    lines.extend(imported.failure.map(|cause| format_entry("failure", cause)));
    lines.extend(
        (!imported.failures.is_empty()).then(|| format_multiline_array("failures", &imported.failures)),
    );
    lines.extend(imported.is_local_mode.then(|| format_entry("is_local_mode", true)));
    lines.extend(
        (!imported.session_keys.is_empty()).then(|| format_entry("session_keys", &imported.session_keys)),
    );
    lines.extend(imported.time.as_ref().map(|time| format_entry("time", time)));
    lines.extend(
        (!imported.profiles.is_empty()).then(|| format_multiline_array("profiles", &imported.profiles)),
    );
    lines.push(format_multiline_array("notes", &imported.notes));
    lines.push(format_multiline_array("tables", &imported.tables));
    lines.extend(format_table("imported.spark", &imported.spark));
    for step in &imported.steps {
        lines.extend([
            "\n[[imported.steps]]".to_owned(),
            format_entry("name", &step.name),
            format_entry("op", &step.op),
        ]);
        lines.extend((!step.spark.is_empty()).then(|| format_entry("spark", &step.spark)));
        lines.extend(step.job_span.map(|span| format_entry("job_span", span)));
        for stage in &step.stages {
            lines.extend([
                "\n[[imported.steps.stages]]".to_owned(),
                format_entry("id", stage.id),
                format_entry("name", &stage.name),
            ]);
            lines.extend([
                format_entry("logged_spill", stage.logged_spill),
                format_entry("logged_peak", stage.logged_peak),
            ]);
            lines.extend(
                (!stage.unmodelled.is_empty()).then(|| format_entry("unmodelled", &stage.unmodelled)),
            );
            lines.extend(
                (stage.untracked_heap_bytes > 0)
                    .then(|| format_entry("untracked_heap_bytes", stage.untracked_heap_bytes)),
            );
            lines.extend(stage.result.map(|result| format_entry("result", result)));
            lines.extend(
                (!stage.unpersists.is_empty()).then(|| format_entry("unpersists", &stage.unpersists)),
            );
            lines.extend((stage.profile > 0).then(|| format_entry("profile", stage.profile)));
            lines.extend(stage.time.as_ref().map(|time| format_entry("time", time)));
            lines.extend(stage.stale_blocks.iter().map(|sizes| format_entry("stale_blocks", sizes)));
            lines.extend(stage.parts.iter().flat_map(format_branch));
        }
    }
    lines.join("\n") + "\n"
}

fn format_branch(branch: &UnionBranch) -> impl Iterator<Item = String> {
    let lines = [
        Some("[[imported.steps.stages.parts]]".to_owned()),
        (branch.tasks != TaskLayout::Logged).then(|| format_entry("tasks", branch.tasks)),
        (!branch.repeats.is_empty()).then(|| format_entry("repeats", &branch.repeats)),
        (!branch.partitions.is_empty()).then(|| format_entry("partitions", &branch.partitions)),
        branch.splittable.contains(&true).then(|| format_entry("splittable", branch.splittable)),
        branch.has_nested_loop_join.then(|| format_entry("has_nested_loop_join", true)),
        branch.is_local_read.then(|| format_entry("is_local_read", true)),
        branch.has_default_partitioner.then(|| format_entry("has_default_partitioner", true)),
        Some(format_entry("compression", branch.compression)),
        Some(format_multiline_array("operators", &branch.operators)),
        (!branch.lineage.is_empty()).then(|| format_entry("lineage", &branch.lineage)),
        (!branch.joins.is_empty()).then(|| format_multiline_array("joins", &branch.joins)),
    ];
    lines.into_iter().flatten()
}

fn format_table(table: &str, entries: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    std::iter::once(format!("\n[{table}]"))
        .chain(entries.iter().map(|(key, text)| format_entry(&to_toml_value(key).to_string(), text)))
}

fn format_entry(key: &str, content: impl Serialize) -> String {
    format!("{key} = {}", to_toml_value(content))
}

fn format_multiline_array(key: &str, items: &[impl Serialize]) -> String {
    let lines: String = items.iter().map(|item| format!("\n  {},", to_toml_value(item))).collect();
    format!("{key} = [{lines}{}]", if items.is_empty() { "" } else { "\n" })
}

/// An integer above `i64::MAX` comes only from a corrupt log, and is rejected when the scenario is loaded.
fn to_toml_value(content: impl Serialize) -> Value {
    let mut value = Value::try_from(content).unwrap_or_else(|_| "out of range".into());
    round_floats(&mut value);
    value
}

/// Rounds every float in `value` to three decimals, since they are estimates.
fn round_floats(value: &mut Value) {
    match value {
        Value::Float(number) => *number = (*number * 1000.0).round() / 1000.0,
        Value::Array(items) => items.iter_mut().for_each(round_floats),
        Value::Table(table) => table.iter_mut().for_each(|(_, value)| round_floats(value)),
        _ => {}
    }
}
