//! The JSON Schema of a scenario file, derived from its serde types and the table of Spark keys.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::Step;
use super::file_table_options::FileTableOptions;
use super::resolve::ScenarioHeader;
use super::table_options::TableOptions;
use crate::conf::{KEYS, Settings};

/// Generates the schema in draft 7, which editors' TOML plug-ins support.
pub fn json_schema() -> Schema {
    let mut schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<ScenarioHeader>();
    schema.insert("title".to_owned(), "spillbench scenario".into());
    schema
}

pub(super) fn build_version_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": ["string", "number"], "examples": ["4.3", "3.5"]})
}

pub(super) fn build_spark_schema(_: &mut SchemaGenerator) -> Schema {
    let defaults = Settings::default();
    let keys = KEYS.iter().map(|key| {
        let mut property = json!({"description": key.help, "type": ["string", "number", "boolean"]});
        if let Some(default) = (key.format)(&defaults) {
            property["default"] = default.into();
        }
        (key.name.to_owned(), property)
    });
    json_schema!({
        "description": "Spark's own keys, values and units.",
        "type": "object",
        "properties": keys.collect::<Map<_, _>>(),
    })
}

pub(super) fn build_tables_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "description": "Tables by name.",
        "type": "object",
        "additionalProperties": {"anyOf": [generator.subschema_for::<TableOptions>(), generator.subschema_for::<FileTableOptions>()]},
    })
}

pub(super) fn build_steps_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "description": "Steps run in order, in one application.",
        "type": "array",
        "items": {
            "allOf": [generator.subschema_for::<Step>()],
            "if": {"properties": {"op": {"const": "sql"}}},
            "then": {"required": ["query"]},
            "else": {"required": ["table"]},
        },
    })
}

pub(super) fn build_sweep_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "description": "A list of values for each Spark key or scenario path. `sweep` runs their cross product.",
        "type": "object",
    })
}

pub(super) fn build_variants_schema(generator: &mut SchemaGenerator) -> Schema {
    let mut table_schemas = [TableOptions::json_schema(generator), FileTableOptions::json_schema(generator)];
    for options in &mut table_schemas {
        options.remove("required");
    }
    let reference_top_level =
        |property: &str| -> Value { json!({"$ref": format!("#/properties/{property}")}) };
    json_schema!({
        "description": "Alternatives by name. Settings and tables are merged, and steps replace all steps.",
        "type": "object",
        "additionalProperties": {
            "type": "object",
            "additionalProperties": false,
            "properties": {
                "name": reference_top_level("name"),
                "description": reference_top_level("description"),
                "spark_version": reference_top_level("spark_version"),
                "schedule_seed": reference_top_level("schedule_seed"),
                "hot_key_position": reference_top_level("hot_key_position"),
                "spark": reference_top_level("spark"),
                "steps": reference_top_level("steps"),
                "tables": {"type": "object", "additionalProperties": {"anyOf": table_schemas}},
            },
        },
    })
}
