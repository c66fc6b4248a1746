//! The `where` clause, in which `in` and `exists` subqueries become semi and anti joins.

use sqlparser::ast::{
    self, BinaryOperator, Expr, GroupByExpr, InTarget, SelectItem, SetExpr, Spanned, UnaryOperator,
};

use super::error::{SqlError, SqlResult};
use super::scope::{Clause, Relation, Scope, ScopeColumn};
use super::select::check_select_clauses;
use super::{Analyzer, check_operator_count};
use crate::plan::expressions::{NamedExpression, combine_conjuncts};
use crate::plan::query::Query;
use crate::plan::stage::JoinKind;
use crate::row::expression::ComparisonOperator;

/// `[not] exists (query)`, or `operand [not] in (query)`.
struct SubqueryPredicate<'a> {
    query: &'a ast::Query,
    operand: Option<&'a Expr>,
    is_negated: bool,
}

/// The right side of a semi or anti join.
struct Subquery {
    relation: Relation,
    /// The select list.
    outputs: Vec<NamedExpression>,
    /// The `where` of a correlated subquery.
    condition: Option<NamedExpression>,
}

impl Analyzer<'_> {
    pub(super) fn apply_where(&mut self, mut relation: Relation, clause: &Expr) -> SqlResult<Relation> {
        let mut predicates = Vec::new();
        let mut subqueries = Vec::new();
        let mut pending_nodes = vec![clause];
        while let Some(node) = pending_nodes.pop() {
            match node {
                Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                    pending_nodes.extend([&**right, &**left])
                }
                Expr::Nested(operand) => pending_nodes.push(operand),
                _ if let Some(predicate) = match_subquery(node) => subqueries.push((predicate, node)),
                _ => predicates
                    .push(self.analyze_condition(node, &mut Scope::new(Clause::Where, &relation.columns))?),
            }
        }
        relation.query = relation.query.filter(combine_conjuncts(predicates));
        for (predicate, node) in subqueries {
            relation.query = self.add_subquery_join(relation.query, &relation.columns, &predicate, node)?;
            check_operator_count(&relation.query, || node.span())?;
        }
        Ok(relation)
    }

    fn add_subquery_join(
        &mut self,
        input: Query,
        columns: &[ScopeColumn],
        predicate: &SubqueryPredicate,
        node: &Expr,
    ) -> SqlResult<Query> {
        if predicate.is_negated && predicate.operand.is_some() {
            let error = SqlError::unsupported_expression("`not in` with a subquery", node);
            return Err(error.with_help("`not exists` is equivalent if neither side is null"));
        }
        let outer_hints = std::mem::take(&mut self.hints);
        let subquery = match self.analyze_query(predicate.query) {
            Ok(relation) => {
                let outputs = relation.columns.iter().map(ScopeColumn::to_expression).collect();
                Ok(Subquery { relation, outputs, condition: None })
            }
            Err(error) => self.analyze_correlated_subquery(predicate.query, columns).unwrap_or(Err(error)),
        };
        self.hints = outer_hints;
        let Subquery { relation, outputs, condition } = subquery?;
        let mut conjuncts = Vec::new();
        if let Some(operand) = predicate.operand {
            let nodes =
                if let Expr::Tuple(nodes) = operand { &nodes[..] } else { std::slice::from_ref(operand) };
            if nodes.len() != outputs.len() {
                let message = format!("`in` compares {} values with {} columns", nodes.len(), outputs.len());
                return Err(SqlError::in_expression(message, node));
            }
            for (operand, output) in nodes.iter().zip(outputs) {
                let value = self.analyze_expression(operand, &mut Scope::new(Clause::Where, columns))?;
                conjuncts.push(self.build_comparison(ComparisonOperator::Equal, [value, output], operand)?);
            }
        }
        conjuncts.extend(condition);
        Ok(Query::Join {
            join_type: if predicate.is_negated { JoinKind::LeftAnti } else { JoinKind::LeftSemi },
            condition: combine_conjuncts(conjuncts),
            hints: [None, relation.hint],
            is_subquery: true,
            left: Box::new(input),
            right: Box::new(relation.query),
        })
    }

    /// Returns `None` unless `query` has only a select list, `from` and `where`.
    fn analyze_correlated_subquery(
        &mut self,
        query: &ast::Query,
        outer_columns: &[ScopeColumn],
    ) -> Option<SqlResult<Subquery>> {
        let ast::Query { with: None, body, order_by: None, limit_clause: None, .. } = query else {
            return None;
        };
        let SetExpr::Select(select) = &**body else { return None };
        super::query::check_query_clauses(query).and(check_select_clauses(select)).ok()?;
        let condition = select.selection.as_ref()?;
        let is_grouped = !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        if is_grouped || select.having.is_some() || !select.optimizer_hints.is_empty() {
            return None;
        }
        let analyze = |analyzer: &mut Self| {
            let relation = analyzer.analyze_from(select)?;
            let scope = &mut Scope { outer_columns, ..Scope::new(Clause::Where, &relation.columns) };
            let condition = Some(analyzer.analyze_condition(condition, scope)?);
            scope.clause = Clause::Select;
            let mut outputs = Vec::new();
            for item in &select.projection {
                match item {
                    SelectItem::UnnamedExpr(node) | SelectItem::ExprWithAlias { expr: node, .. } => {
                        let value = analyzer.analyze_expression(node, scope)?;
                        if scope.references_call(&value) {
                            return Err(SqlError::unsupported_expression(
                                "this call in a correlated subquery",
                                node,
                            ));
                        }
                        outputs.push(value);
                    }
                    _ => outputs
                        .extend(analyzer.expand_wildcard(item, scope)?.into_iter().map(|(_, value)| value)),
                }
            }
            Ok(Subquery { relation, outputs, condition })
        };
        Some(analyze(self))
    }
}

fn match_subquery(node: &Expr) -> Option<SubqueryPredicate<'_>> {
    match node {
        Expr::Exists { subquery, negated } => {
            Some(SubqueryPredicate { query: subquery, operand: None, is_negated: *negated })
        }
        Expr::In { expr, target: InTarget::Subquery(query), negated, global: false } => {
            Some(SubqueryPredicate { query, operand: Some(expr), is_negated: *negated })
        }
        Expr::Nested(operand) => match_subquery(operand),
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => match_subquery(expr)
            .map(|predicate| SubqueryPredicate { is_negated: !predicate.is_negated, ..predicate }),
        _ => None,
    }
}
