//! Resolves a document, one of its variants and the overrides to a validated scenario.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::assignment::OverrideTarget;
use super::document::DocumentLayer;
use super::file_table_options::{is_file_table, read_file_table};
use super::merged_assignments::MergedAssignments;
use super::options::{MisplacedSection, OptionMap};
use super::table_binding::{KeyedSteps, TableForm, format_keyed_name, match_source_names};
use super::table_options::read_table;
use super::table_scale::{SCALE_RANGE, resolve_table_scales};
use super::{Document, Op, Override, Scenario, Step, Table, json_schema, options};
use crate::Result;
use crate::conf::{Cost, CostKind, ResolvedConf, Settings, SparkVersion, TaskCosts};
use crate::diagnostic::{Diagnostic, Diagnostics, Span};
use crate::redact::redact_application_name;

/// The name of the implicit variant that consists of the document's top level.
const BASE_VARIANT: &str = "base";

/// Validates a scenario by rules that are defined outside this module. A diagnostic whose location is an
/// option or a Spark key is shown at the span where that was set.
pub type Check<'a> = &'a (dyn Fn(&Scenario) -> Vec<Diagnostic> + Sync);

/// One Spark application for spillbench to run.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ScenarioHeader {
    /// The scenario's name. By default the file stem.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// What the scenario shows.
    #[serde(rename = "description", skip_serializing_if = "Option::is_none")]
    _description: Option<String>,
    /// The Spark version to emulate: "4.3" (the default) or "3.5".
    #[serde(rename = "spark_version", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "json_schema::build_version_schema")]
    _spark_version: Option<IgnoredAny>,
    /// The major Java version. By default that of the imported log, or else 17. From 21, G1 moves large arrays.
    #[serde(skip_serializing_if = "Option::is_none")]
    java_version: Option<std::num::NonZeroU8>,
    /// Seeds the order in which concurrent tasks access the memory pool.
    schedule_seed: u64,
    /// The position of a hot key's task in its stage, from 0 (first) to 1 (last). By default the key decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    hot_key_position: Option<f64>,
    /// The cost of each kind of operation on the logical clock. `spillbench calibrate` fits these to a run.
    costs: BTreeMap<CostKind, Cost>,
    /// The launch, warm-up and GC time of each task. `spillbench calibrate` fits these to an event log.
    task_costs: TaskCosts,
    /// Multiplies the data of an imported application, except for its small dimension tables.
    #[serde(skip_serializing_if = "Option::is_none")]
    data_scale: Option<f64>,
    // The remaining sections are parsed separately. They are declared for the schema and for suggestions.
    /// Multiplies single tables of an imported application, by name.
    #[serde(rename = "table_scale", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BTreeMap<String, f64>>")]
    _table_scale: Option<MisplacedSection>,
    #[serde(rename = "spark", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "json_schema::build_spark_schema")]
    _spark: Option<MisplacedSection>,
    #[serde(rename = "tables", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "json_schema::build_tables_schema")]
    _tables: Option<MisplacedSection>,
    #[serde(rename = "steps", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "json_schema::build_steps_schema")]
    _steps: Option<MisplacedSection>,
    #[serde(rename = "imported", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "super::imported::Imported")]
    _imported: Option<MisplacedSection>,
    #[serde(rename = "sweep", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "json_schema::build_sweep_schema")]
    _sweep: Option<MisplacedSection>,
    #[serde(rename = "variants", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "json_schema::build_variants_schema")]
    _variants: Option<MisplacedSection>,
}

impl Scenario {
    /// A scenario from TOML text, with no overrides.
    pub fn parse(text: &str) -> Result<Self> {
        Document::parse(text, "scenario")?.scenario(&[])
    }

    /// A scenario from a file, with no overrides.
    pub fn load(path: &Path) -> Result<Self> {
        Document::read(path)?.scenario(&[])
    }
}

impl Document {
    /// The variants' names, of which the first is the default. Empty if the file names none.
    pub fn variants(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.variants.iter().map(|(name, _)| name.as_str()).collect();
        if !names.is_empty() && !self.base.steps.is_empty() && !names.contains(&BASE_VARIANT) {
            names.insert(0, BASE_VARIANT);
        }
        names
    }

    /// Resolves the scenario with `overrides` applied. The error lists every diagnostic.
    pub fn scenario(&self, overrides: &[Override]) -> Result<Scenario> {
        self.checked_scenario(overrides, &|_| Vec::new())
    }

    /// As [`Self::scenario`], and also validates the scenario with `check`.
    pub fn checked_scenario(&self, overrides: &[Override], check: Check<'_>) -> Result<Scenario> {
        let mut diagnostics = self.diagnostics.clone();
        let scenario = self.resolve(&overrides.iter().collect::<Vec<_>>(), check, &mut diagnostics);
        diagnostics.into_result()?;
        Ok(scenario)
    }

    /// Continues after each error, so the scenario is complete only if nothing was added to `diagnostics`.
    pub(super) fn resolve(
        &self,
        overrides: &[&Override],
        check: Check<'_>,
        diagnostics: &mut Diagnostics,
    ) -> Scenario {
        let mut merged_assignments = MergedAssignments::new(self.is_sql());
        for layer in std::iter::once(&self.base).chain(self.select_variant(overrides, diagnostics)) {
            layer.check_duplicate_keys(diagnostics);
            merged_assignments.add_layer(layer, diagnostics);
        }
        for assignment in overrides {
            merged_assignments.add_assignment(assignment, diagnostics);
        }

        let header: ScenarioHeader =
            options::deserialize_options(&merged_assignments.header, &self.source.span(0..0), diagnostics)
                .unwrap_or_default();
        let version = merged_assignments
            .header
            .get("spark_version")
            .and_then(|assignment| parse_spark_version(assignment, diagnostics));
        let entries = merged_assignments.spark.values().filter_map(|assignment| assignment.to_entry());
        let entries =
            Vec::from_iter(entries.filter_map(|entry| entry.map_err(|error| diagnostics.0.push(error)).ok()));
        let mut conf = ResolvedConf::new(version.unwrap_or_default(), &entries, diagnostics);
        header.costs.into_iter().for_each(|(kind, cost)| conf.settings.costs[kind] = cost);
        let logged_java_version = self.imported.as_ref().and_then(|imported| imported.java_version);
        let java_version = header.java_version.map(|version| version.get().into()).or(logged_java_version);
        conf.settings.java_version = java_version.unwrap_or(conf.settings.java_version);
        conf.settings.task_costs = header.task_costs;
        if let Err(cause) = header.task_costs.validate() {
            diagnostics.0.push(format!("[task_costs]: {cause}").into());
        }
        let mut steps = Vec::from_iter(
            merged_assignments
                .steps
                .iter()
                .filter_map(|(span, options)| read_step(options, span, diagnostics)),
        );
        if self.is_sql() {
            match_source_names(&mut steps, merged_assignments.tables.keys().copied());
        }
        let mut notes = [self.notes.clone(), conf.notes].concat();
        let initial_error_count = diagnostics.0.len();
        let tables =
            self.read_tables(&merged_assignments, &conf.settings, &mut steps, &mut notes, diagnostics);
        // If a table or a step is missing, `check` would report spurious errors.
        let is_complete =
            diagnostics.0.len() == initial_error_count && steps.len() == merged_assignments.steps.len();
        let data_scale = header.data_scale.unwrap_or(1.0);
        if let Some(assignment) = merged_assignments.header.get("data_scale") {
            if self.imported.is_none() {
                let message = "`data_scale` is for an imported application\nhelp: change the tables' rows";
                diagnostics.add(&assignment.key_span, message);
            } else if !SCALE_RANGE.contains(&data_scale) {
                diagnostics.add(&assignment.value_span, "`data_scale` must be from 0.000001 to 1,000,000");
            }
        }
        if let Some(assignment) = merged_assignments.header.get("hot_key_position")
            && header.hot_key_position.is_some_and(|position| !(0.0..=1.0).contains(&position))
        {
            let message = "`hot_key_position` must be from 0 to 1\nhelp: task 150 of 200 is written 0.75";
            diagnostics.add(&assignment.value_span, message);
        }
        let usable_heap_fraction = self.imported.as_ref().and_then(|imported| imported.usable_heap_share);
        let name = header.name.unwrap_or_else(|| self.default_name.clone());
        let scenario = Scenario {
            name: if self.is_imported() { redact_application_name(&name, self.name_policy) } else { name },
            settings: conf.settings.with_usable_heap(usable_heap_fraction),
            conf: conf.normalized_values,
            tables,
            steps,
            imported: self.imported.clone(),
            data_scale,
            table_scales: resolve_table_scales(
                &merged_assignments.table_scales,
                self.imported.as_deref(),
                diagnostics,
            ),
            schedule_seed: header.schedule_seed,
            hot_key_position: header.hot_key_position,
            name_policy: self.name_policy,
            notes,
        };
        if is_complete {
            diagnostics
                .0
                .extend(check(&scenario).into_iter().map(|error| merged_assignments.resolve_location(error)));
        }
        scenario
    }

    /// Returns the valid tables. If SQL and keyed steps read the same files, the latter get a table of their own.
    fn read_tables(
        &self,
        assignments: &MergedAssignments<'_>,
        settings: &Settings,
        steps: &mut [Step],
        notes: &mut Vec<String>,
        diagnostics: &mut Diagnostics,
    ) -> BTreeMap<String, Arc<Table>> {
        let has_sql =
            self.is_sql() || assignments.steps.iter().any(|(_, options)| options.contains_key("query"));
        let keyed_steps = KeyedSteps::new(steps);
        let mut tables = BTreeMap::new();
        for (&name, table) in &assignments.tables {
            let mut add_table = |name: String, table: Option<Table>| {
                tables.extend(table.map(|table| (name, Arc::new(table))));
            };
            if !is_file_table(&table.options) {
                add_table(name.to_owned(), read_table(name, table, settings, diagnostics));
                continue;
            }
            let form = if has_sql { keyed_steps.choose_form(name, steps) } else { TableForm::Keyed };
            let mut open_files =
                |is_keyed| read_file_table(table, is_keyed, settings, &self.files, diagnostics);
            add_table(name.to_owned(), open_files(form == TableForm::Keyed));
            if form == TableForm::Both {
                add_table(format_keyed_name(name), open_files(true));
                keyed_steps.rename_source(name, steps);
                if steps.iter().any(|step| step.table == name) {
                    notes.push(format!(
                        "Only the `sql` steps read the cache or checkpoint of `{name}`: the others cast its columns, \
                         and read the files."
                    ));
                }
            }
        }
        tables
    }

    fn select_variant(
        &self,
        overrides: &[&Override],
        diagnostics: &mut Diagnostics,
    ) -> Option<&DocumentLayer> {
        let names = self.variants();
        let variant_override =
            overrides.iter().rfind(|assignment| matches!(assignment.target, OverrideTarget::Variant));
        let name = variant_override
            .map(|assignment| assignment.text())
            .or_else(|| names.first().map(|name| (*name).to_owned()))?;
        if let Some(assignment) = variant_override.filter(|_| !names.contains(&name.as_str())) {
            let error = Diagnostic::from(format!("the scenario has no variant `{name}`"));
            diagnostics.add(&assignment.value_span, error.with_suggestion(&name, names));
        }
        self.variants.iter().find(|(variant, _)| *variant == name).map(|(_, layer)| layer)
    }
}

/// Returns `None` if a diagnostic was added.
fn read_step(options: &OptionMap<'_>, span: &Span, diagnostics: &mut Diagnostics) -> Option<Step> {
    let step: Step = options::deserialize_options(options, span, diagnostics)?;
    let required_option = if step.op == Op::Sql { "query" } else { "table" };
    if !options.contains_key(required_option) {
        let help = options.contains_key("query").then_some("for a `query`, write `op = \"sql\"`");
        diagnostics
            .add(span, Diagnostic::from(format!("missing option `{required_option}`")).with_help(help));
        return None;
    }
    Some(step)
}

/// Parses `4.3` or `3.5`, with or without a patch number.
fn parse_spark_version(assignment: &Override, diagnostics: &mut Diagnostics) -> Option<SparkVersion> {
    let text = assignment.text();
    let version = Vec::from_iter(text.split('.').take(2)).join(".").parse().ok();
    if version.is_none() {
        let help = "choose the nearer of \"3.5\" and \"4.3\"";
        diagnostics.add(&assignment.value_span, format!("Spark {text} is not modelled\nhelp: {help}"));
    }
    version
}
