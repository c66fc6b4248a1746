//! Engine-independent validation of a parsed scenario.

use crate::conf::Settings;
use crate::diagnostic::{Diagnostic, Location};
use crate::memory::MemoryLayout;
use crate::plan;
use crate::plan::query::{Job, Query};
use crate::scenario::Scenario;
use crate::units::ByteSize;

/// Returns the errors that prevent the native and model engines from running `scenario`.
pub fn validate_scenario(scenario: &Scenario) -> Vec<Diagnostic> {
    validate_with_planner(scenario, plan::build_jobs)
}

/// As [`validate_scenario`], for the Spark engine, which runs any query.
pub fn validate_spark_scenario(scenario: &Scenario) -> Vec<Diagnostic> {
    validate_with_planner(scenario, plan::build_spark_jobs)
}

fn validate_with_planner(
    scenario: &Scenario,
    build_jobs: fn(&Scenario) -> Result<Vec<Job>, Diagnostic>,
) -> Vec<Diagnostic> {
    let mut diagnostics = validate_settings(scenario);
    if let Some(imported_application) = &scenario.imported {
        let has_steps = !scenario.steps.is_empty() || !scenario.tables.is_empty();
        let conflict_message = has_steps
            .then(|| "an imported application takes no tables or steps\nhelp: remove them".to_owned());
        diagnostics.extend(
            imported_application
                .list_errors(scenario.get_max_scale())
                .into_iter()
                .chain(conflict_message)
                .map(Diagnostic::from),
        );
        return diagnostics;
    }
    if scenario.steps.is_empty() {
        diagnostics.push(Diagnostic::from(
            "the scenario has no steps\nhelp: add one, as in\n[[steps]]\nop = \"sort\"\ntable = \"events\""
                .to_owned(),
        ));
    }
    let mut file_tables = scenario.tables.values().filter_map(|table| table.files.as_ref());
    let has_unreadable_column =
        file_tables.any(|source| source.files.columns.iter().any(|column| column.error.is_some()));
    match build_jobs(scenario) {
        Ok(jobs) if has_unreadable_column => {
            for job in jobs.iter().filter(|job| !job.query.is_spark_only()) {
                let query = plan::optimize_query(&job.query, &scenario.settings);
                check_read_columns(&query, &scenario.settings, &mut diagnostics);
            }
        }
        result => diagnostics.extend(result.err()),
    }
    diagnostics
}

/// Reports each column that the optimized `query` reads although its files cannot supply it.
fn check_read_columns(query: &Query, settings: &Settings, diagnostics: &mut Vec<Diagnostic>) {
    match query {
        Query::Select { columns, input } if let Query::Table { name, table } = &**input => {
            let read_names = Vec::from_iter(columns.iter().flat_map(|(_, value)| value.list_columns()));
            let file_columns = table.files.iter().flat_map(|source| &source.files.columns);
            let errors = file_columns.filter(|column| read_names.contains(&&column.name));
            diagnostics.extend(errors.filter_map(|column| column.error.as_deref()).map(|message| {
                Diagnostic::from(message)
                    .with_location(Location::TableOption { table: name.clone(), option: "path" })
            }));
        }
        Query::Cached { input, .. } => {
            check_read_columns(&plan::optimize_query(input, settings), settings, diagnostics)
        }
        _ => query.inputs().into_iter().for_each(|input| check_read_columns(input, settings, diagnostics)),
    }
}

/// Returns an error for each executor or driver heap below Spark's minimum size.
pub fn validate_settings(scenario: &Scenario) -> Vec<Diagnostic> {
    let settings = &scenario.settings;
    let layout = MemoryLayout::new(settings);
    let min_bytes = layout.min_system_bytes();
    let system_key =
        if settings.system_memory.is_some() { "spark.testing.memory" } else { "spark.executor.memory" };
    let heap_sizes =
        [(system_key, Some(layout.system_bytes)), ("spark.driver.memory", settings.driver_memory)];
    let check_heap_size = |(key, bytes): (&'static str, Option<u64>)| {
        let bytes = ByteSize(bytes.filter(|&bytes| bytes < min_bytes)?);
        let min_bytes = ByteSize(min_bytes);
        Some(
            Diagnostic::from(format!(
                "{key} gives a usable heap of {bytes}, and Spark does not start with less than {min_bytes}\n\
             help: raise it, or lower spark.testing.reservedMemory"
            ))
            .with_location(Location::SparkKey(key)),
        )
    };
    heap_sizes.into_iter().filter_map(check_heap_size).collect()
}

/// Rejects a file table with `scale` set: only the model engine can extrapolate rows.
pub fn require_unscaled(scenario: &Scenario) -> Result<(), Diagnostic> {
    let scaled_table = scenario.tables.iter().find(|(_, table)| table.is_scaled());
    scaled_table.map_or(Ok(()), |(name, _)| {
        let message = "only the model engine can scale files\nhelp: use --engine model, or remove `scale`";
        Err(Diagnostic::from(message)
            .with_location(Location::TableOption { table: name.clone(), option: "scale" }))
    })
}

/// Fails if `scenario` sets `hot_key_position`, which the Spark engine cannot apply.
pub fn require_spark_task_order(scenario: &Scenario) -> Result<(), Diagnostic> {
    scenario.hot_key_position.map_or(Ok(()), |_| {
        Err("the Spark engine cannot apply `hot_key_position`: Spark starts tasks in partition order, and a \
             key's value determines its partition\nhelp: use --engine native or model, or remove the option"
            .into())
    })
}
