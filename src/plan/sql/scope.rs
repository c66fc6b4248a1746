//! Relations, and the resolution of column names.

use sqlparser::ast::{Ident, NamedWindowDefinition};
use sqlparser::tokenizer::Span;

use super::error::{SqlError, SqlResult};
use super::grouping::GroupingCall;
use crate::plan::expressions::NamedExpression;
use crate::plan::query::{JoinHint, Query};
use crate::row::aggregation::Aggregation;
use crate::row::expression::Expression;
use crate::row::window::Window;

/// A plan, and the names by which a statement refers to its columns.
#[derive(Clone)]
pub struct Relation {
    pub query: Query,
    pub columns: Vec<ScopeColumn>,
    /// A hint for the nearest join above the relation.
    pub hint: Option<JoinHint>,
}

/// A column of a [`Relation`].
#[derive(Clone)]
pub struct ScopeColumn {
    /// The name or alias of its table.
    pub qualifier: Option<String>,
    pub name: String,
    /// Its name in the plan.
    pub id: String,
    /// Whether only a qualified name refers to it, as for the key of one side of `using`.
    pub is_hidden: bool,
}

impl ScopeColumn {
    /// A column without a qualifier.
    pub fn new(name: &str, id: String) -> Self {
        Self { qualifier: None, name: name.to_owned(), id, is_hidden: false }
    }

    /// Whether `qualifier` names the column's table.
    pub fn has_qualifier(&self, qualifier: &str) -> bool {
        self.qualifier.as_ref().is_some_and(|other| is_same_name(other, qualifier))
    }

    /// A reference to the column.
    pub fn to_expression(&self) -> NamedExpression {
        Expression::Column(self.id.clone())
    }
}

/// A part of a statement, which determines what its expressions may contain.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Clause {
    #[strum(serialize = "the select list")]
    Select,
    #[strum(serialize = "`where`")]
    Where,
    #[strum(serialize = "`from`")]
    From,
    #[strum(serialize = "`group by`")]
    GroupBy,
    #[strum(serialize = "`having`")]
    Having,
    #[strum(serialize = "`order by`")]
    OrderBy,
    #[strum(serialize = "`limit`")]
    Limit,
    #[strum(serialize = "the argument of an aggregate function")]
    AggregateArgument,
}

/// The names that an expression can reference, and the calls in it that an operator must compute.
pub struct Scope<'a> {
    pub clause: Clause,
    pub columns: &'a [ScopeColumn],
    /// The columns of the enclosing query, for a correlated subquery.
    pub outer_columns: &'a [ScopeColumn],
    /// The names and values of the select list so far.
    pub aliases: Vec<(String, NamedExpression)>,
    pub named_windows: &'a [NamedWindowDefinition],
    pub aggregates: Vec<(String, Aggregation<String>)>,
    /// Each has one function, and expressions in place of columns.
    pub windows: Vec<(String, Window<NamedExpression>)>,
    pub grouping_calls: Vec<GroupingCall>,
    /// The depth of the expression that is being analyzed.
    pub depth: usize,
}

impl<'a> Scope<'a> {
    /// A scope with only `columns`.
    pub fn new(clause: Clause, columns: &'a [ScopeColumn]) -> Self {
        Self {
            clause,
            columns,
            outer_columns: &[],
            aliases: Vec::new(),
            named_windows: &[],
            aggregates: Vec::new(),
            windows: Vec::new(),
            grouping_calls: Vec::new(),
            depth: 0,
        }
    }

    /// Resolves the start of `parts` to a column or an alias. Returns its value and the remaining field names.
    pub fn resolve_name<'b>(&self, parts: &'b [Ident]) -> SqlResult<(NamedExpression, &'b [Ident])> {
        let find_alias = || {
            let aliases = self.aliases.iter().filter(|(name, _)| is_same_name(name, &parts[0].value));
            let value = get_unambiguous(aliases.map(|(_, value)| value.clone()), &parts[..1])?;
            Ok(value.map(|value| (value, &parts[1..])))
        };
        let prefers_alias = matches!(self.clause, Clause::Having | Clause::OrderBy)
            && !(parts.len() > 1 && self.columns.iter().any(|column| column.has_qualifier(&parts[0].value)));
        if prefers_alias && let Some(resolved_name) = find_alias()? {
            return Ok(resolved_name);
        }
        for columns in [self.columns, self.outer_columns] {
            if let Some(resolved_name) = find_column(columns, parts)? {
                return Ok(resolved_name);
            }
        }
        find_alias()?.ok_or_else(|| self.create_unknown_column_error(parts))
    }

    /// Whether `expression` references the result of an aggregate or a window function.
    pub fn references_call(&self, expression: &NamedExpression) -> bool {
        let is_input =
            |id: &String| self.columns.iter().chain(self.outer_columns).any(|column| column.id == *id);
        !expression.list_columns().into_iter().all(is_input)
    }

    fn create_unknown_column_error(&self, parts: &[Ident]) -> SqlError {
        let columns = self.columns.iter().chain(self.outer_columns);
        let error = SqlError::new(format!("no column `{}`", join_parts(parts)), get_parts_span(parts));
        match parts {
            [qualifier, name, ..] if columns.clone().any(|column| column.has_qualifier(&qualifier.value)) => {
                let columns = columns.filter(|column| column.has_qualifier(&qualifier.value));
                error.with_suggestion(&name.value, columns.map(|column| column.name.as_str()))
            }
            [qualifier, _, ..] => {
                let mut qualifiers = Vec::from_iter(columns.filter_map(|column| column.qualifier.as_deref()));
                qualifiers.dedup();
                error.with_suggestion(&qualifier.value, qualifiers)
            }
            _ => {
                let mut names = Vec::from_iter(columns.map(|column| column.name.as_str()));
                let aliases = self.aliases.iter().map(|(name, _)| name.as_str());
                names.extend(Vec::from_iter(aliases.filter(|alias| !names.contains(alias))));
                error.with_suggestion(&parts[0].value, names)
            }
        }
    }
}

fn find_column<'b>(
    columns: &[ScopeColumn],
    parts: &'b [Ident],
) -> SqlResult<Option<(NamedExpression, &'b [Ident])>> {
    for part_count in (1..=parts.len().min(2)).rev() {
        let matches = columns.iter().filter(|column| {
            is_same_name(&column.name, &parts[part_count - 1].value)
                && if part_count == 2 { column.has_qualifier(&parts[0].value) } else { !column.is_hidden }
        });
        if let Some(value) = get_unambiguous(matches.map(ScopeColumn::to_expression), &parts[..part_count])? {
            return Ok(Some((value, &parts[part_count..])));
        }
    }
    Ok(None)
}

fn get_unambiguous(
    mut values: impl Iterator<Item = NamedExpression>,
    parts: &[Ident],
) -> SqlResult<Option<NamedExpression>> {
    let first_value = values.next();
    if values.any(|value| Some(&value) != first_value.as_ref()) {
        let error = SqlError::new(format!("`{}` is ambiguous", join_parts(parts)), get_parts_span(parts));
        return Err(error.with_help("qualify it with its table, or give the columns different aliases"));
    }
    Ok(first_value)
}

/// Compares two names as Spark does by default, ignoring case.
pub fn is_same_name(left: &str, right: &str) -> bool {
    left.chars().flat_map(char::to_lowercase).eq(right.chars().flat_map(char::to_lowercase))
}

fn join_parts(parts: &[Ident]) -> String {
    Vec::from_iter(parts.iter().map(|part| part.value.as_str())).join(".")
}

fn get_parts_span(parts: &[Ident]) -> Span {
    Span::union_iter(parts.iter().map(|part| part.span))
}
