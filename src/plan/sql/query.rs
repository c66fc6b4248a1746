//! A query: its common table expressions, unions, ordering and limit.

use sqlparser::ast::{
    self, LimitClause, OrderBy, OrderByKind, SetExpr, SetOperator, SetQuantifier, Spanned, With,
};

use super::coercion::format_type;
use super::error::{SqlError, SqlResult};
use super::from::rename_columns;
use super::parse::OrderingClause;
use super::scope::{Clause, Relation, Scope, ScopeColumn, is_same_name};
use super::window::convert_sort_options;
use super::{Analyzer, check_operator_count};
use crate::plan::expressions::{NamedExpression, is_constant, replace_with_columns};
use crate::plan::query::Query;
use crate::row::DataType;
use crate::row::expression::{Expression, SortOrder};

/// The `order by`, `distribute by`, `sort by` or `cluster by` of a query.
#[derive(Default)]
pub struct Ordering {
    partition_keys: Vec<NamedExpression>,
    order: Vec<SortOrder<NamedExpression>>,
    is_global: bool,
}

impl Ordering {
    /// The partition keys and the sort keys.
    pub fn list_values_mut(&mut self) -> impl Iterator<Item = &mut NamedExpression> {
        self.partition_keys.iter_mut().chain(self.order.iter_mut().map(|order| &mut order.column))
    }

    /// Rewrites the keys in terms of `outputs`, and returns the other columns that they still reference.
    pub fn reference_outputs(&mut self, outputs: &[(String, NamedExpression)]) -> Vec<String> {
        let mut input_ids = Vec::new();
        for value in self.list_values_mut() {
            replace_with_columns(value, outputs);
            for id in value.list_columns() {
                if !input_ids.contains(id) && outputs.iter().all(|(output_id, _)| output_id != id) {
                    input_ids.push(id.clone());
                }
            }
        }
        input_ids
    }
}

/// Rejects the clauses of other dialects that the parser accepts.
pub fn check_query_clauses(query: &ast::Query) -> SqlResult<()> {
    if let Some(fetch) = &query.fetch {
        return Err(SqlError::unsupported("`fetch`", fetch.span()));
    }
    if query.for_clause.is_some()
        || query.settings.is_some()
        || query.format_clause.is_some()
        || !query.locks.is_empty()
        || !query.pipe_operators.is_empty()
    {
        return Err(SqlError::unsupported("the last clause of this query", query.span()));
    }
    Ok(())
}

impl Analyzer<'_> {
    /// Analyzes `query`. The plan of the result has exactly its columns, in order.
    pub(super) fn analyze_query(&mut self, query: &ast::Query) -> SqlResult<Relation> {
        check_query_clauses(query)?;
        let outer_count = self.common_tables.len();
        let relation = (query.with.iter().try_for_each(|with| self.define_common_tables(with)))
            .and_then(|()| self.analyze_body(&query.body, query.order_by.as_ref()));
        self.common_tables.truncate(outer_count);
        let mut relation = relation?;
        if let Some(clause) = &query.limit_clause {
            relation.query = self.add_limit(relation.query, clause)?;
        }
        check_operator_count(&relation.query, || query.span())?;
        Ok(relation)
    }

    fn define_common_tables(&mut self, with: &With) -> SqlResult<()> {
        if with.recursive {
            return Err(SqlError::unsupported("`with recursive`", with.with_token.0.span));
        }
        for (index, table) in with.cte_tables.iter().enumerate() {
            let name = &table.alias.name;
            if table.from.is_some() || table.materialized.is_some() {
                return Err(SqlError::unsupported("this form of `with`", name.span));
            }
            if with.cte_tables[..index].iter().any(|other| is_same_name(&other.alias.name.value, &name.value))
            {
                return Err(SqlError::new(format!("`{}` is defined twice", name.value), name.span));
            }
            let previous_count = self.item_count;
            let mut relation = self.analyze_query(&table.query)?;
            rename_columns(&mut relation, name, &table.alias.columns)?;
            self.common_tables.push((name.value.clone(), relation, self.item_count - previous_count));
        }
        Ok(())
    }

    fn analyze_body(&mut self, body: &SetExpr, order_by: Option<&OrderBy>) -> SqlResult<Relation> {
        let relation = match body {
            SetExpr::Select(select) => return self.analyze_select(select, order_by),
            SetExpr::Query(query) => self.analyze_query(query)?,
            SetExpr::SetOperation {
                left,
                op: SetOperator::Union,
                set_quantifier:
                    quantifier @ (SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None),
                right,
            } => {
                let inputs = [self.analyze_body(left, None)?, self.analyze_body(right, None)?];
                let is_distinct = *quantifier != SetQuantifier::All;
                let union = self.build_union(inputs, is_distinct, right)?;
                if is_distinct { self.remove_duplicates(union, right.span())? } else { union }
            }
            SetExpr::SetOperation { op, set_quantifier, right, .. } => {
                let name = format!("{op} {set_quantifier}").trim_end().to_lowercase();
                return Err(SqlError::unsupported(format!("`{name}`"), right.span()));
            }
            _ => return Err(SqlError::unsupported("this kind of query", body.span())),
        };
        let scope = &mut Scope::new(Clause::OrderBy, &relation.columns);
        scope.aliases =
            relation.columns.iter().map(|column| (column.name.clone(), column.to_expression())).collect();
        let mut ordering = self.analyze_ordering(order_by, scope)?;
        if let Some(order_by) =
            order_by.filter(|_| ordering.list_values_mut().any(|value| scope.references_call(value)))
        {
            return Err(SqlError::unsupported(
                "an aggregate or a window function in this `order by`",
                order_by.span(),
            ));
        }
        Ok(self.apply_ordering(relation, ordering))
    }

    /// Casts the columns of both inputs to their common types. A union on the left is merged into the result.
    fn build_union(
        &mut self,
        [left, right]: [Relation; 2],
        is_distinct: bool,
        right_node: &SetExpr,
    ) -> SqlResult<Relation> {
        if left.columns.len() != right.columns.len() {
            let (left_count, right_count) = (left.columns.len(), right.columns.len());
            let message =
                format!("this side of the union has {right_count} columns, but the other has {left_count}");
            return Err(SqlError::new(message, right_node.span()));
        }
        let mut data_types = Vec::new();
        for (left_column, right_column) in left.columns.iter().zip(&right.columns) {
            let [left_type, right_type] =
                [left_column, right_column].map(|column| &self.column_types[&column.id]);
            data_types.push(self.find_common_type(left_type, right_type, false).ok_or_else(|| {
                let [left_type, right_type] = [left_type, right_type].map(format_type);
                let message = format!("type mismatch: `{}` is {right_type} here, but {left_type} on the other side of the union", right_column.name);
                SqlError::new(message, right_node.span())
            })?);
        }
        let [left, right] = [left, right].map(|input| self.cast_columns(input, &data_types));
        let mut inputs = match left.query {
            Query::Union { inputs } => inputs,
            Query::Aggregate { input, functions, .. }
                if is_distinct && functions.is_empty() && matches!(*input, Query::Union { .. }) =>
            {
                input.inputs().into_iter().cloned().collect()
            }
            query => vec![query],
        };
        inputs.push(right.query);
        let query = Query::Union { inputs };
        check_operator_count(&query, || right_node.span())?;
        Ok(Relation { query, columns: left.columns, hint: None })
    }

    fn cast_columns(&mut self, relation: Relation, data_types: &[DataType]) -> Relation {
        if relation.columns.iter().map(|column| &self.column_types[&column.id]).eq(data_types) {
            return relation;
        }
        let mut projection = Vec::new();
        let mut columns = Vec::new();
        for (column, data_type) in relation.columns.iter().zip(data_types) {
            let id = self.create_column(&column.name, data_type.clone());
            projection.push((id.clone(), self.cast_to(column.to_expression(), data_type)));
            columns.push(ScopeColumn::new(&column.name, id));
        }
        Relation { query: relation.query.select(projection), columns, hint: None }
    }

    /// Analyzes the clauses that the parser has merged into `order_by`. The aliases of `scope` are the select list.
    pub(super) fn analyze_ordering(
        &mut self,
        order_by: Option<&OrderBy>,
        scope: &mut Scope,
    ) -> SqlResult<Ordering> {
        let mut ordering = Ordering::default();
        let Some(order_by) = order_by else { return Ok(ordering) };
        scope.clause = Clause::OrderBy;
        let items = match &order_by.kind {
            OrderByKind::Expressions(items) => items,
            OrderByKind::All(options) => {
                for (name, value) in &scope.aliases {
                    if !self.get_type(value).is_orderable() {
                        return Err(SqlError::new(
                            format!("cannot order by the maps in `{name}`"),
                            order_by.span(),
                        ));
                    }
                    ordering.order.push(convert_sort_options(value.clone(), options, || order_by.span())?);
                }
                return Ok(Ordering { is_global: true, ..ordering });
            }
        };
        let mut clause = OrderingClause::Order;
        for (index, item) in items.iter().enumerate() {
            if let Some(next_clause) = OrderingClause::from_item(&item.expr) {
                if index > 0 && (clause, next_clause) != (OrderingClause::Distribute, OrderingClause::Sort) {
                    return Err(SqlError::in_expression(
                        format!("`{next_clause}` cannot follow `{clause}`"),
                        &item.expr,
                    ));
                }
                clause = next_clause;
                continue;
            }
            let value = if let OrderingClause::Distribute | OrderingClause::Cluster = clause {
                if item.options.sort.is_some() || item.options.nulls_first.is_some() {
                    return Err(SqlError::in_expression(
                        format!("`{clause}` takes no sort direction"),
                        &item.expr,
                    ));
                }
                let key = self.analyze_key(&item.expr, scope)?;
                ordering.partition_keys.push(key.clone());
                key
            } else {
                self.analyze_key_or_ordinal(&item.expr, scope)?
            };
            if clause != OrderingClause::Distribute {
                ordering.order.push(convert_sort_options(value, &item.options, || item.expr.span())?);
            }
        }
        Ok(Ordering { is_global: clause == OrderingClause::Order, ..ordering })
    }

    /// Repartitions and sorts `relation`, and then drops the columns that only the keys needed.
    pub(super) fn apply_ordering(&mut self, relation: Relation, mut ordering: Ordering) -> Relation {
        ordering.order.retain(|order| !is_constant(&order.column));
        let has_constant_keys = ordering.partition_keys.iter().all(is_constant);
        let mut key_columns = Vec::new();
        let keys = Vec::from_iter(
            ordering.partition_keys.iter().map(|key| self.get_or_add_column(key, &mut key_columns)),
        );
        let mut query = relation.query.append_columns(key_columns);
        if !keys.is_empty() {
            let partitions = has_constant_keys.then_some(1);
            query = Query::Repartition { keys, partitions, is_rebalance: false, input: Box::new(query) };
        }
        let mut key_columns = Vec::new();
        let mut to_column = |value: &NamedExpression| self.get_or_add_column(value, &mut key_columns);
        let order = Vec::from_iter(ordering.order.iter().map(|order| order.map_columns(&mut to_column)));
        if !order.is_empty() {
            query = Query::Sort {
                order,
                global: ordering.is_global,
                input: Box::new(query.append_columns(key_columns)),
            };
        }
        let ids = relation.columns.iter().map(|column| column.id.clone()).collect();
        Relation { query: query.select_names(ids), ..relation }
    }

    fn add_limit(&mut self, input: Query, clause: &LimitClause) -> SqlResult<Query> {
        let limit = match clause {
            LimitClause::LimitOffset { limit, offset: None, limit_by } if limit_by.is_empty() => limit,
            _ => return Err(SqlError::unsupported("`offset`", clause.span())),
        };
        let Some(node) = limit else { return Ok(input) };
        Ok(match self.analyze_integer(node, 0..=i32::MAX.into(), &mut Scope::new(Clause::Limit, &[]))? {
            0 => input.filter(Some(Expression::boolean(false))),
            rows => Query::Limit { rows: rows as u64, global: true, input: Box::new(input) },
        })
    }
}
