//! The effective assignments of a scenario, after later ones have replaced earlier ones.

use std::collections::BTreeMap;

use super::assignment::OverrideTarget;
use super::column_options::ColumnAssignments;
use super::document::DocumentLayer;
use super::file_table_options::is_file_table;
use super::options::OptionMap;
use super::query_span::locate_in_value;
use super::{Override, limits};
use crate::diagnostic::{Diagnostic, Diagnostics, Location, Span};
use crate::units::Count;

/// The assignments of each part of a scenario.
#[derive(Default)]
pub(super) struct MergedAssignments<'a> {
    pub header: OptionMap<'a>,
    pub spark: OptionMap<'a>,
    pub table_scales: OptionMap<'a>,
    pub tables: BTreeMap<&'a str, TableAssignments<'a>>,
    pub steps: Vec<(&'a Span, OptionMap<'a>)>,
    /// Whether an option of an unknown table adds that table, instead of being an error.
    adds_tables: bool,
}

/// The assignments of one table.
pub(super) struct TableAssignments<'a> {
    /// Where the table is first named.
    pub span: &'a Span,
    pub options: OptionMap<'a>,
    /// In declaration order.
    pub columns: Vec<ColumnAssignments<'a>>,
}

impl<'a> TableAssignments<'a> {
    fn new(span: &'a Span) -> Self {
        Self { span, options: OptionMap::new(), columns: Vec::new() }
    }

    /// The options of the column `name`, which is added at `span` if it is new.
    fn select_column(&mut self, name: &'a str, span: &'a Span) -> Result<&mut OptionMap<'a>, Diagnostic> {
        let index = self.columns.iter().position(|column| column.name == name).unwrap_or(self.columns.len());
        if index == limits::MAX_DECLARED_COLUMNS {
            return Err(format!("the table is over the limit of {} columns", Count(index as u64)).into());
        }
        if index == self.columns.len() {
            self.columns.push(ColumnAssignments { name, options: OptionMap::new(), span });
        }
        Ok(&mut self.columns[index].options)
    }
}

impl<'a> MergedAssignments<'a> {
    /// `adds_tables` is for a document that cannot define tables itself.
    pub fn new(adds_tables: bool) -> Self {
        Self { adds_tables, ..Self::default() }
    }

    /// Merges the tables and settings of `layer`. Its steps, if it has any, replace all steps.
    pub fn add_layer(&mut self, layer: &'a DocumentLayer, diagnostics: &mut Diagnostics) {
        for (name, span) in &layer.tables {
            self.tables.entry(name).or_insert_with(|| TableAssignments::new(span));
        }
        if !layer.steps.is_empty() {
            self.steps = layer.steps.iter().map(|span| (span, OptionMap::new())).collect();
        }
        for assignment in &layer.assignments {
            self.add_assignment(assignment, diagnostics);
        }
    }

    /// Adds `assignment`, or a diagnostic if its table or step does not exist.
    pub fn add_assignment(&mut self, assignment: &'a Override, diagnostics: &mut Diagnostics) {
        match self.select_options(assignment) {
            Ok(Some(options)) => _ = options.insert(&assignment.key, assignment),
            Ok(None) => {}
            Err(error) => diagnostics.add(&assignment.key_span, error),
        }
    }

    /// The options that `assignment` belongs to. `None` for the selection of a variant.
    fn select_options(&mut self, assignment: &'a Override) -> Result<Option<&mut OptionMap<'a>>, Diagnostic> {
        let span = &assignment.key_span;
        Ok(Some(match &assignment.target {
            OverrideTarget::Variant => return Ok(None),
            OverrideTarget::Header => &mut self.header,
            OverrideTarget::Spark(_) => &mut self.spark,
            OverrideTarget::TableScale => &mut self.table_scales,
            OverrideTarget::Table(name) => &mut self.select_table(name, span)?.options,
            OverrideTarget::Column { table, column } => {
                self.select_table(table, span)?.select_column(column, span)?
            }
            OverrideTarget::TablePath(name) => {
                let existing_name = self.tables.keys().copied().find(|key| key.eq_ignore_ascii_case(name));
                let entry = self.tables.entry(existing_name.unwrap_or(name));
                let table = entry.or_insert_with(|| TableAssignments::new(span));
                if !is_file_table(&table.options) {
                    *table = TableAssignments::new(span);
                }
                &mut table.options
            }
            OverrideTarget::Step(index) => {
                let step_count = self.steps.len();
                let create_error = || {
                    format!("the scenario has no step {index}\nhelp: it has {step_count}, numbered from 0")
                };
                &mut self.steps.get_mut(*index).ok_or_else(create_error)?.1
            }
        }))
    }

    fn select_table(
        &mut self,
        name: &'a str,
        span: &'a Span,
    ) -> Result<&mut TableAssignments<'a>, Diagnostic> {
        if !self.adds_tables && !self.tables.contains_key(name) {
            let error = Diagnostic::from(format!("the scenario has no table `{name}`"));
            return Err(error.with_suggestion(name, self.tables.keys().copied()));
        }
        Ok(self.tables.entry(name).or_insert_with(|| TableAssignments::new(span)))
    }

    /// Replaces a location that names a key, an option or a part of a query with its span in the source.
    pub fn resolve_location(&self, diagnostic: Diagnostic) -> Diagnostic {
        let find_span = |owner_span: &Span, options: &OptionMap<'_>, name: &str| {
            options.get(name).map_or(owner_span, |option| &option.value_span).clone()
        };
        let span = match &diagnostic.location {
            Location::SparkKey(key) => self.spark.get(key).map(|assignment| assignment.value_span.clone()),
            Location::TableOption { table, option } => {
                self.tables.get(table.as_str()).map(|table| find_span(table.span, &table.options, option))
            }
            Location::StepOption { step, option } => {
                self.steps.get(*step).map(|(span, options)| find_span(span, options, option))
            }
            Location::Query { step, span } => self
                .steps
                .get(*step)
                .and_then(|(_, options)| Some(locate_in_value(options.get("query")?, span))),
            Location::Span(_) | Location::FileOption(_) | Location::Unknown => None,
        };
        match span {
            Some(span) => diagnostic.with_span(&span),
            None => diagnostic,
        }
    }
}
