//! A `select`: its list, and the order in which its clauses apply.

use sqlparser::ast::{
    self, Distinct, Expr, Ident, OrderBy, Select, SelectFlavor, SelectItem, SelectItemQualifiedWildcardKind,
    Spanned, WildcardAdditionalOptions,
};
use sqlparser::tokenizer::Span;

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use super::expression::get_column_name;
use super::function::Call;
use super::generator::{GENERATOR_NAMES, Generator};
use super::hints::parse_hints;
use super::query::Ordering;
use super::scope::{Clause, Relation, Scope, ScopeColumn, is_same_name};
use crate::plan::expressions::{NamedExpression, replace_with_columns, strip_id};
use crate::plan::query::Query;
use crate::plan::stage::GeneratorSource;
use crate::row::expression::Expression;
use crate::row::{DataType, MAX_FIELD_COUNT};

/// The analyzed clauses that follow `where`.
struct SelectClauses {
    /// The name and value of each output column.
    outputs: Vec<(String, NamedExpression)>,
    /// For each output, the index of its select item.
    item_indexes: Vec<usize>,
    generators: Vec<Generator>,
    having: Option<NamedExpression>,
    ordering: Ordering,
}

/// Rejects the clauses of other dialects that the parser accepts.
pub fn check_select_clauses(select: &Select) -> SqlResult<()> {
    let unsupported_clauses = [
        (select.qualify.as_ref().map(Spanned::span), "`qualify`"),
        (select.into.as_ref().map(Spanned::span), "`select into`"),
        (select.connect_by.first().map(Spanned::span), "`connect by`"),
        (select.top.as_ref().map(|_| select.select_token.0.span), "`top`"),
        (
            matches!(select.distinct, Some(Distinct::On(_))).then_some(select.select_token.0.span),
            "`distinct on`",
        ),
        (
            (select.flavor != SelectFlavor::Standard
                || select.select_modifiers.is_some()
                || select.exclude.is_some()
                || select.prewhere.is_some()
                || select.value_table_mode.is_some())
            .then_some(select.select_token.0.span),
            "this form of `select`",
        ),
    ];
    match unsupported_clauses.into_iter().find_map(|(span, name)| Some((span?, name))) {
        Some((span, name)) => Err(SqlError::unsupported(name, span)),
        None => Ok(()),
    }
}

impl Analyzer<'_> {
    /// Analyzes `select` with the `order_by` of its query, which can reference columns that it does not output.
    pub(super) fn analyze_select(
        &mut self,
        select: &Select,
        order_by: Option<&OrderBy>,
    ) -> SqlResult<Relation> {
        check_select_clauses(select)?;
        let hints = parse_hints(select)?;
        let mut input = self.with_join_hints(&hints, |analyzer| analyzer.analyze_from(select))?;
        if let Some(condition) = &select.selection {
            input = self.apply_where(input, condition)?;
        }
        let Relation { mut query, columns: input_columns, hint } = input;
        let scope =
            &mut Scope { named_windows: &select.named_window, ..Scope::new(Clause::Select, &input_columns) };
        let mut clauses = self.analyze_select_list(select, scope)?;
        let mut grouping = self.analyze_group_by(&select.group_by, scope)?;
        scope.clause = Clause::Having;
        clauses.having =
            select.having.as_ref().map(|node| self.analyze_condition(node, scope)).transpose()?;
        if clauses.having.is_some() || !scope.aggregates.is_empty() || !scope.grouping_calls.is_empty() {
            grouping.get_or_insert_default();
        }
        clauses.ordering = self.analyze_ordering(order_by, scope)?;
        if let Some(grouping) = grouping {
            let key_columns;
            (query, key_columns) = self.add_aggregate(query, grouping, scope)?;
            clauses.replace_keys(&key_columns, &query, select, order_by, scope)?;
        } else if let Some(order_by) =
            order_by.filter(|_| !scope.aggregates.is_empty() || !scope.grouping_calls.is_empty())
        {
            return Err(SqlError::new(
                "cannot order by an aggregate of a query that has none",
                order_by.span(),
            ));
        }

        let SelectClauses { mut outputs, generators, having, mut ordering, .. } = clauses;
        query = generators.into_iter().fold(query.filter(having), |input, generator| generator.apply(input));
        let columns = Vec::from_iter(
            outputs
                .iter()
                .map(|(name, value)| ScopeColumn::new(name, self.create_column(name, self.get_type(value)))),
        );
        let list_projection = |outputs: &[(String, NamedExpression)]| {
            Vec::from_iter(
                columns.iter().zip(outputs).map(|(column, (_, value))| (column.id.clone(), value.clone())),
            )
        };
        let sort_inputs = ordering.reference_outputs(&list_projection(&outputs));
        query = self.add_windows(query, &scope.windows, &mut outputs);
        let mut projection = list_projection(&outputs);
        projection.extend(sort_inputs.iter().map(|id| (id.clone(), Expression::Column(id.clone()))));
        let mut relation = Relation { query: query.select(projection), columns, hint };
        if let Some(Distinct::Distinct) = select.distinct {
            if let Some((id, order_by)) = sort_inputs.first().zip(order_by) {
                let message =
                    format!("cannot order by `{}`, which `select distinct` does not output", strip_id(id));
                return Err(SqlError::new(message, order_by.span()));
            }
            relation = self.remove_duplicates(relation, select.select_token.0.span)?;
        }
        let relation = self.apply_result_hints(relation, &hints)?;
        Ok(self.apply_ordering(relation, ordering))
    }

    /// Analyzes the select list, and makes it the aliases of `scope`.
    fn analyze_select_list(&mut self, select: &Select, scope: &mut Scope) -> SqlResult<SelectClauses> {
        let mut generators = Vec::new();
        let mut item_indexes = Vec::new();
        for (item_index, item) in select.projection.iter().enumerate() {
            let (node, aliases): (Option<&Expr>, &[Ident]) = match item {
                SelectItem::UnnamedExpr(node) => (Some(node), &[]),
                SelectItem::ExprWithAlias { expr, alias } => (Some(expr), std::slice::from_ref(alias)),
                SelectItem::ExprWithAliases { expr, aliases } => (Some(expr), aliases),
                SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..) => (None, &[]),
            };
            let outputs = match node {
                None => self.expand_wildcard(item, scope)?,
                Some(node) if let Some(call) = Call::match_plain(node, &GENERATOR_NAMES) => {
                    let (generator, outputs) = self.analyze_generator(&call, aliases, scope)?;
                    generators.push(generator);
                    outputs
                }
                Some(_) if aliases.len() > 1 => {
                    return Err(SqlError::new("only `posexplode` takes several aliases", aliases[1].span));
                }
                Some(node) => {
                    let value = self.analyze_expression(node, scope)?;
                    let name =
                        aliases.first().map(|alias| alias.value.clone()).or_else(|| get_column_name(node));
                    vec![(name.unwrap_or_else(|| node.to_string()), value)]
                }
            };
            scope.aliases.extend(outputs);
            item_indexes.resize(scope.aliases.len(), item_index);
            if scope.aliases.len() > MAX_FIELD_COUNT {
                return Err(SqlError::over_limit("fields in a row", MAX_FIELD_COUNT, item.span()));
            }
        }
        let outputs = scope.aliases.clone();
        Ok(SelectClauses { outputs, item_indexes, generators, having: None, ordering: Ordering::default() })
    }

    /// The names and values of `*`, `table.*` or `struct.*`.
    pub(super) fn expand_wildcard(
        &mut self,
        item: &SelectItem,
        scope: &mut Scope,
    ) -> SqlResult<Vec<(String, NamedExpression)>> {
        let to_output = |column: &ScopeColumn| (column.name.clone(), column.to_expression());
        let (mut outputs, options): (Vec<_>, _) = match item {
            SelectItem::Wildcard(options) => {
                (scope.columns.iter().filter(|column| !column.is_hidden).map(to_output).collect(), options)
            }
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                let parts = Vec::from_iter(name.0.iter().filter_map(|part| part.as_ident().cloned()));
                let is_in_table = |column: &&ScopeColumn| matches!(&parts[..], [table] if column.has_qualifier(&table.value));
                let mut outputs = Vec::from_iter(scope.columns.iter().filter(is_in_table).map(to_output));
                if outputs.is_empty() && !parts.is_empty() {
                    let node = Expr::CompoundIdentifier(parts);
                    let value = self.analyze_expression(&node, scope)?;
                    let DataType::Struct(fields) = self.get_type(&value) else {
                        return Err(SqlError::new(
                            format!("`{name}` is not a table or a struct"),
                            name.span(),
                        ));
                    };
                    for (index, field) in fields.iter().enumerate() {
                        let operand = Box::new(self.copy_expression(&value, &node)?);
                        outputs.push((field.name.clone(), Expression::Field { operand, index }));
                    }
                }
                (outputs, options)
            }
            _ => return Err(SqlError::unsupported("this form of `*`", item.span())),
        };
        let WildcardAdditionalOptions {
            opt_ilike: None,
            opt_exclude: None,
            opt_except,
            opt_replace: None,
            opt_rename: None,
            opt_alias: None,
            ..
        } = options
        else {
            return Err(SqlError::unsupported("this form of `*`", item.span()));
        };
        for name in opt_except
            .iter()
            .flat_map(|list| std::iter::once(&list.first_element).chain(&list.additional_elements))
        {
            scope.resolve_name(std::slice::from_ref(name))?;
            outputs.retain(|(other, _)| !is_same_name(other, &name.value));
        }
        if outputs.is_empty() {
            return Err(SqlError::new("this `*` has no columns", item.span()));
        }
        self.add_items(outputs.len(), || item.span())?;
        Ok(outputs)
    }

    /// Analyzes `node`, in which an integer literal stands for that item of the select list.
    pub(super) fn analyze_key_or_ordinal(
        &mut self,
        node: &Expr,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        if let Expr::Value(literal) = node
            && let ast::Value::Number(digits, false) = &literal.value
            && let Ok(ordinal) = digits.parse::<usize>()
        {
            let Some((_, value)) = ordinal.checked_sub(1).and_then(|index| scope.aliases.get(index)) else {
                let message = format!(
                    "position {ordinal} is not in the select list of {} columns",
                    scope.aliases.len()
                );
                return Err(SqlError::in_expression(message, node));
            };
            self.check_orderable(value, node)?;
            return self.copy_expression(value, node);
        }
        self.analyze_key(node, scope)
    }

    /// Groups by all columns of `relation`.
    pub(super) fn remove_duplicates(&self, relation: Relation, span: Span) -> SqlResult<Relation> {
        if let Some(column) =
            relation.columns.iter().find(|column| !self.column_types[&column.id].is_orderable())
        {
            return Err(SqlError::new(
                format!("`distinct` cannot compare the maps in `{}`", column.name),
                span,
            ));
        }
        let keys = relation.query.column_names();
        Ok(Relation {
            query: Query::Aggregate { keys, functions: Vec::new(), input: Box::new(relation.query) },
            ..relation
        })
    }
}

impl SelectClauses {
    /// Rewrites every expression that is evaluated after `aggregate` in terms of its output.
    fn replace_keys(
        &mut self,
        key_columns: &[(String, NamedExpression)],
        aggregate: &Query,
        select: &Select,
        order_by: Option<&OrderBy>,
        scope: &mut Scope,
    ) -> SqlResult<()> {
        let mut available_ids = aggregate.column_names();
        let rewrite = |value: &mut NamedExpression, available_ids: &[String], get_span: &dyn Fn() -> Span| {
            replace_with_columns(value, key_columns);
            match value.list_columns().into_iter().find(|id| !available_ids.contains(id)) {
                Some(id) => Err(SqlError::new(
                    format!("`{}` is neither grouped nor aggregated", strip_id(id)),
                    get_span(),
                )
                .with_help("add it to `group by`, or wrap it in an aggregate function such as `first`")),
                None => Ok(()),
            }
        };
        let get_list_span = || Span::union_iter(select.projection.iter().map(Spanned::span));
        if let Some((condition, node)) = self.having.as_mut().zip(select.having.as_ref()) {
            rewrite(condition, &available_ids, &|| node.span())?;
        }
        for generator in &mut self.generators {
            let (GeneratorSource::Array(value) | GeneratorSource::Sequence(value)) = &mut generator.source;
            rewrite(value, &available_ids, &get_list_span)?;
            available_ids.extend(generator.list_columns().cloned());
        }
        for (_, window) in &mut scope.windows {
            let mut result = Ok(());
            *window = window.map_columns(&mut |value| {
                let mut value = value.clone();
                if let Err(error) = rewrite(&mut value, &available_ids, &get_list_span) {
                    result = Err(error);
                }
                value
            });
            result?;
        }
        available_ids.extend(scope.windows.iter().map(|(id, _)| id.clone()));
        for ((_, value), &item_index) in self.outputs.iter_mut().zip(&self.item_indexes) {
            rewrite(value, &available_ids, &|| select.projection[item_index].span())?;
        }
        for value in self.ordering.list_values_mut() {
            rewrite(value, &available_ids, &|| order_by.map_or(Span::empty(), Spanned::span))?;
        }
        Ok(())
    }
}
