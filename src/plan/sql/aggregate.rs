//! Calls of aggregate functions.

use sqlparser::ast::Expr;

use super::Analyzer;
use super::coercion::{create_null_type, format_type};
use super::error::{SqlError, SqlResult};
use super::function::Call;
use super::scope::{Clause, Scope};
use crate::plan::expressions::NamedExpression;
use crate::row::DataType;
use crate::row::aggregation::{AggregateFunction, Aggregation, Percentages};
use crate::row::expression::{Expression, Value};

const DEFAULT_ACCURACY: u32 = 10_000;
const DEFAULT_RELATIVE_ERROR: f64 = 0.05;
/// Below this range, the registers of `approx_count_distinct` do not fit in a row.
const RELATIVE_ERROR_RANGE: std::ops::RangeInclusive<f64> = 0.005..=0.39;

impl Analyzer<'_> {
    /// Adds `call` to the aggregates of `scope` and returns its result, or returns `None` for any other function.
    pub(super) fn convert_aggregate_call(
        &mut self,
        call: &Call,
        scope: &mut Scope,
    ) -> SqlResult<Option<NamedExpression>> {
        let clause = std::mem::replace(&mut scope.clause, Clause::AggregateArgument);
        let aggregation = self.analyze_aggregation(call, scope);
        scope.clause = clause;
        let Some(aggregation) = aggregation? else { return Ok(None) };
        let is_nested =
            aggregation.arguments.iter().chain(&aggregation.filter).any(|value| scope.references_call(value));
        if is_nested || !matches!(clause, Clause::Select | Clause::Having | Clause::OrderBy) {
            let clause = if is_nested { Clause::AggregateArgument } else { clause };
            let help = if clause == Clause::Where { "use `having`" } else { "compute it in a subquery" };
            return Err(SqlError::in_expression(
                format!("an aggregate is not allowed in {clause}"),
                call.node,
            )
            .with_help(help));
        }
        if let Some((id, _)) = scope.aggregates.iter().find(|(_, other)| *other == aggregation) {
            return Ok(Some(Expression::Column(id.clone())));
        }
        let id =
            self.create_column(&call.name, aggregation.resolve_type(&|id| self.column_types[id].clone()));
        scope.aggregates.push((id.clone(), aggregation));
        Ok(Some(Expression::Column(id)))
    }

    /// Resolves the function, arguments and filter of `call`, or returns `None` if it is not an aggregate.
    pub(super) fn analyze_aggregation(
        &mut self,
        call: &Call,
        scope: &mut Scope,
    ) -> SqlResult<Option<Aggregation<String>>> {
        let Some(function) = self.select_function(call, scope)? else { return Ok(None) };
        if call.ignores_nulls && !matches!(function, AggregateFunction::First { .. }) {
            return Err(call.create_unsupported_error("with `ignore nulls`"));
        }
        let argument_count = if function == AggregateFunction::Count { call.arguments.len() } else { 1 };
        let mut arguments = Vec::new();
        for node in &call.arguments[..argument_count] {
            let mut value = self.analyze_expression(node, scope)?;
            let data_type = self.get_type(&value);
            if call.is_distinct {
                self.check_orderable(&value, node)?;
            }
            if call.name == "count_if" {
                value = self.build_case(
                    vec![self.expect_boolean(value, node)?],
                    vec![Expression::boolean(true)],
                    node,
                )?;
            } else if function.resolve_type(std::slice::from_ref(&data_type)).is_none() {
                if data_type != DataType::String && data_type != create_null_type() {
                    let message =
                        format!("type mismatch: `{}` does not take {}", call.name, format_type(&data_type));
                    return Err(SqlError::in_expression(message, node));
                }
                value = self.try_cast(value, &DataType::Double, node)?;
            }
            arguments.push(value);
        }
        let is_non_null_literal = |value: &NamedExpression| matches!(value, Expression::Literal { value, .. } if *value != Value::Null);
        if function == AggregateFunction::Count
            && !call.is_distinct
            && arguments.iter().all(is_non_null_literal)
        {
            arguments.clear();
        }
        let filter =
            call.function.filter.as_ref().map(|filter| self.analyze_condition(filter, scope)).transpose()?;
        let is_distinct = call.is_distinct && !function.ignores_duplicates();
        Ok(Some(Aggregation { function, arguments, is_distinct, filter }))
    }

    /// The function that `call` names, with the parameters that follow its first argument.
    fn select_function(&mut self, call: &Call, scope: &mut Scope) -> SqlResult<Option<AggregateFunction>> {
        let function = match call.name.as_str() {
            "count" => return Ok(Some(AggregateFunction::Count)),
            "count_if" => AggregateFunction::Count,
            "sum" => AggregateFunction::Sum,
            "avg" | "mean" => AggregateFunction::Average,
            "min" => AggregateFunction::Min,
            "max" => AggregateFunction::Max,
            "collect_list" | "array_agg" => AggregateFunction::CollectList,
            "collect_set" => AggregateFunction::CollectSet,
            "median" => AggregateFunction::Percentile(Percentages::One(0.5)),
            "first" | "first_value" | "any_value" => {
                call.check_argument_count(1, 2)?;
                let flag =
                    call.arguments.get(1).map(|node| self.analyze_condition(node, scope)).transpose()?;
                if flag.as_ref().is_some_and(|flag| !matches!(flag, Expression::Literal { .. })) {
                    return Err(SqlError::in_expression("expected `true` or `false`", call.arguments[1]));
                }
                let ignores_nulls = call.ignores_nulls || flag == Some(Expression::boolean(true));
                return Ok(Some(AggregateFunction::First { ignores_nulls }));
            }
            "percentile" if call.arguments.len() == 3 => {
                return Err(call.create_unsupported_error("with a frequency"));
            }
            "percentile" => {
                call.check_argument_count(2, 2)?;
                return Ok(Some(AggregateFunction::Percentile(
                    self.analyze_percentages(call.arguments[1], scope)?,
                )));
            }
            "percentile_approx" | "approx_percentile" => {
                call.check_argument_count(2, 3)?;
                let percentages = self.analyze_percentages(call.arguments[1], scope)?;
                let accuracy = match call.arguments.get(2) {
                    Some(node) => self.analyze_integer(node, 1..=i32::MAX.into(), scope)? as u32,
                    None => DEFAULT_ACCURACY,
                };
                return Ok(Some(AggregateFunction::ApproxPercentile { percentages, accuracy }));
            }
            "approx_count_distinct" => {
                call.check_argument_count(1, 2)?;
                let relative_error = match call.arguments.get(1) {
                    Some(node) => self.analyze_fraction(node, RELATIVE_ERROR_RANGE, scope)?,
                    None => DEFAULT_RELATIVE_ERROR,
                };
                return Ok(Some(AggregateFunction::ApproxCountDistinct { relative_error }));
            }
            _ => return Ok(None),
        };
        call.check_argument_count(1, 1)?;
        Ok(Some(function))
    }

    fn analyze_percentages(&mut self, node: &Expr, scope: &mut Scope) -> SqlResult<Percentages> {
        let Some(array) = Call::match_plain(node, &["array"]) else {
            return Ok(Percentages::One(self.analyze_fraction(node, 0.0..=1.0, scope)?));
        };
        array.check_argument_count(1, usize::MAX)?;
        let fractions = array.arguments.iter().map(|item| self.analyze_fraction(item, 0.0..=1.0, scope));
        Ok(Percentages::List(fractions.collect::<SqlResult<_>>()?))
    }

    fn analyze_fraction(
        &mut self,
        node: &Expr,
        range: std::ops::RangeInclusive<f64>,
        scope: &mut Scope,
    ) -> SqlResult<f64> {
        let value = self.analyze_expression(node, scope)?;
        match self.get_type(&value).is_numeric().then(|| self.cast_to(value, &DataType::Double)) {
            Some(Expression::Literal { value: Value::Double(fraction), .. }) if range.contains(&fraction) => {
                Ok(fraction)
            }
            _ => {
                let message = format!("expected a constant number from {} to {}", range.start(), range.end());
                Err(SqlError::in_expression(message, node))
            }
        }
    }
}
