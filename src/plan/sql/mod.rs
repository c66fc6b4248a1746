//! The SQL front end: parses a statement, resolves its names and types, and lowers it to a [`Query`].
//!
//! Each column gets a unique name, its *id*, so that expressions need no scope once they are resolved.

mod aggregate;
mod coercion;
mod error;
mod expression;
mod from;
mod function;
mod generator;
mod grouping;
mod hints;
mod literal;
mod parse;
mod query;
mod scope;
mod select;
mod subquery;
mod window;

use std::collections::{BTreeMap, HashMap};

use sqlparser::ast::Ident;
use sqlparser::tokenizer::Span;

use super::expressions::{NameGenerator, NamedExpression};
use super::logical::optimize_query;
use super::query::{MAX_QUERY_NODES, Query};
use crate::conf::Settings;
use crate::diagnostic::Diagnostic;
use crate::row::expression::Expression;
use crate::row::{DataType, MAX_FIELD_COUNT};
use error::{SqlError, SqlResult};
use parse::{InsertTarget, Statement};
use scope::{Relation, is_same_name};

/// The limit on the columns and expression nodes of a statement, counting every copy of a repeated part.
const MAX_PLAN_ITEMS: usize = 100_000;
/// The parser recurses without a stack guard, in frames of up to 100 KiB.
const STACK_BYTES: usize = 64 << 20;

/// A statement that the native and model engines can run.
pub struct LoweredStatement {
    pub plan: Query,
    /// The views that it reads.
    pub view_names: Vec<String>,
}

/// Lowers `text` over `views`, which are the tables and named steps. An error is located in the query of step 0.
pub fn lower_statement(
    text: &str,
    views: &BTreeMap<String, &Query>,
    settings: &Settings,
) -> Result<LoweredStatement, Diagnostic> {
    let lower = || {
        let analyzer = Analyzer {
            settings,
            views,
            view_names: Vec::new(),
            common_tables: Vec::new(),
            hints: Vec::new(),
            names: NameGenerator::default(),
            column_types: HashMap::new(),
            item_count: 0,
        };
        analyzer.lower_statement(&parse::parse_statement(text)?)
    };
    let result = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, lower);
        thread.map(|thread| thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload)))
    });
    result
        .map_err(|error| Diagnostic {
            is_system_failure: true,
            ..format!("cannot start a thread: {error}").into()
        })?
        .map_err(|error: SqlError| error.into_diagnostic(text))
}

struct Analyzer<'a> {
    settings: &'a Settings,
    views: &'a BTreeMap<String, &'a Query>,
    view_names: Vec<String>,
    /// The common table expressions in scope, innermost last, each with its size in plan items.
    common_tables: Vec<(String, Relation, usize)>,
    /// The join hints in scope, outermost first.
    hints: Vec<hints::RelationHint>,
    names: NameGenerator,
    column_types: HashMap<String, DataType>,
    item_count: usize,
}

impl Analyzer<'_> {
    fn lower_statement(mut self, statement: &Statement) -> SqlResult<LoweredStatement> {
        let relation = self.analyze_query(&statement.query)?;
        let mut output_columns: Vec<(String, NamedExpression)> = Vec::new();
        for column in &relation.columns {
            let is_taken = output_columns.iter().any(|(name, _)| *name == column.name);
            let name = if is_taken { self.names.create_name(&column.name) } else { column.name.clone() };
            output_columns.push((name, Expression::Column(column.id.clone())));
        }
        let mut plan = relation.query.select(output_columns);
        if let Some(target) = &statement.target {
            plan = self.add_write(plan, target)?;
        }
        check_operator_count(&plan, Span::empty)?;
        check_row_widths(&optimize_query(&plan, self.settings))?;
        Ok(LoweredStatement { plan, view_names: self.view_names })
    }

    /// The partition columns are the output columns of their names if all exist, and otherwise the last ones.
    fn add_write(&self, input: Query, target: &InsertTarget) -> SqlResult<Query> {
        let table = &target.table;
        if self.views.keys().any(|name| is_same_name(name, &table.value)) {
            let message = format!("`{}` is an input of the scenario, which a step cannot write", table.value);
            return Err(
                SqlError::new(message, table.span).with_help("name another table: the rows are discarded")
            );
        }
        let schema = input.schema();
        let column_count = target.partition_columns.len();
        if column_count >= schema.len() {
            let message = format!(
                "the query has {} columns, but needs {column_count} partition columns and a data column",
                schema.len()
            );
            return Err(SqlError::new(message, table.span));
        }
        let find_field = |name: &Ident| schema.iter().find(|field| is_same_name(&field.name, &name.value));
        let fields: Option<Vec<_>> = target.partition_columns.iter().map(find_field).collect();
        let fields = fields.unwrap_or_else(|| schema[schema.len() - column_count..].iter().collect());
        for (index, (field, name)) in fields.iter().zip(&target.partition_columns).enumerate() {
            if field.data_type.is_nested() {
                return Err(SqlError::new(
                    format!("cannot partition by a column of type {}", field.data_type),
                    name.span,
                ));
            }
            if fields[..index].contains(field) {
                return Err(SqlError::new(format!("`{}` is listed twice", name.value), name.span));
            }
        }
        let partition_columns = fields.iter().map(|field| field.name.clone()).collect();
        Ok(Query::Write { partition_columns, input: Box::new(input) })
    }

    /// Registers a new column, and returns its id.
    fn create_column(&mut self, name: &str, data_type: DataType) -> String {
        let id = self.names.create_name(name);
        self.item_count += 1;
        self.column_types.insert(id.clone(), data_type);
        id
    }

    /// The id of a column with the value of `expression`, which is added to `columns` unless it is one already.
    fn get_or_add_column(
        &mut self,
        expression: &NamedExpression,
        columns: &mut Vec<(String, NamedExpression)>,
    ) -> String {
        let existing_id = columns.iter().find(|(_, value)| value == expression).map(|(id, _)| id);
        if let Some(id) = expression.as_column().or(existing_id) {
            return id.clone();
        }
        let id = self.create_column("expression", self.get_type(expression));
        columns.push((id.clone(), expression.clone()));
        id
    }

    fn get_type(&self, expression: &NamedExpression) -> DataType {
        expression.resolve_type(&|id| self.column_types[id].clone())
    }

    /// Adds `item_count` to the size of the plan, and fails at the span that `get_span` returns if it is too large.
    fn add_items(&mut self, item_count: usize, get_span: impl FnOnce() -> Span) -> SqlResult<()> {
        self.item_count += item_count;
        if self.item_count > MAX_PLAN_ITEMS {
            return Err(SqlError::over_limit("columns and expression nodes", MAX_PLAN_ITEMS, get_span()));
        }
        Ok(())
    }
}

fn check_operator_count(query: &Query, get_span: impl FnOnce() -> Span) -> SqlResult<()> {
    if query.count_nodes() > MAX_QUERY_NODES {
        return Err(SqlError::over_limit("plan operators", MAX_QUERY_NODES, get_span()));
    }
    Ok(())
}

/// Checks the rows between the operators of an optimized query, and the buffers of its aggregates.
fn check_row_widths(query: &Query) -> SqlResult<()> {
    let field_count = match query {
        Query::Table { .. } => 0,
        Query::Aggregate { keys, functions, input } => {
            let schema = input.schema();
            let field_counts = functions.iter().map(|(_, aggregation)| {
                let argument_types =
                    aggregation.list_argument_types(&|id| super::query::get_column_type(&schema, id));
                let key_count = if aggregation.is_distinct { argument_types.len() } else { 0 };
                key_count + aggregation.function.list_buffer_types(&argument_types).len()
            });
            keys.len() + field_counts.sum::<usize>()
        }
        _ => query.column_names().len(),
    };
    if field_count > MAX_FIELD_COUNT {
        return Err(SqlError::over_limit("fields in a row", MAX_FIELD_COUNT, Span::empty()));
    }
    query.inputs().into_iter().try_for_each(check_row_widths)
}
