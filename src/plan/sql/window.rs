//! Calls of window functions, and the operators that compute them.

use sqlparser::ast::{
    self, NamedWindowDefinition, NamedWindowExpr, OrderByExpr, OrderByOptions, OrderBySort, Spanned,
    WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};
use sqlparser::tokenizer::Span;

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use super::function::Call;
use super::parse::OrderingClause;
use super::scope::{Clause, Scope, is_same_name};
use crate::plan::expressions::{
    NamedExpression, is_constant, references_only, strip_id, to_column_expressions,
};
use crate::plan::query::Query;
use crate::row::aggregation::Aggregation;
use crate::row::expression::{Expression, SortOrder, Value};
use crate::row::window::{FrameUnit, Window, WindowFrame, WindowFunction};

const INT_RANGE: std::ops::RangeInclusive<i64> = -(i32::MAX as i64)..=i32::MAX as i64;

/// Whether `name` is a function that is valid only with `over`.
pub fn is_window_function(name: &str) -> bool {
    matches!(
        name,
        "row_number" | "rank" | "dense_rank" | "percent_rank" | "cume_dist" | "ntile" | "lag" | "lead"
    )
}

/// Applies `asc`, `desc` and `nulls first` or `last` to `column`.
pub fn convert_sort_options<Column>(
    column: Column,
    options: &OrderByOptions,
    get_span: impl FnOnce() -> Span,
) -> SqlResult<SortOrder<Column>> {
    if let Some(OrderBySort::Using(_)) = options.sort {
        return Err(SqlError::unsupported("`using` in `order by`", get_span()));
    }
    let order = SortOrder::new(column, matches!(options.sort, Some(OrderBySort::Desc)));
    Ok(SortOrder { nulls_first: options.nulls_first.unwrap_or(order.nulls_first), ..order })
}

impl Analyzer<'_> {
    /// Adds `call` to the windows of `scope`, and returns its result.
    pub(super) fn convert_window_call(
        &mut self,
        call: &Call,
        window: &WindowType,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        if !matches!(scope.clause, Clause::Select | Clause::OrderBy) {
            let message = format!("a window function is not allowed in {}", scope.clause);
            return Err(SqlError::in_expression(message, call.node).with_help("compute it in a subquery"));
        }
        let specification = resolve_specification(window, scope.named_windows)?;
        let mut keys = Vec::new();
        for node in &specification.partition_by {
            keys.push(self.analyze_key(node, scope)?);
        }
        keys.retain(|key| !is_constant(key));
        let mut order = Vec::new();
        for OrderByExpr { expr, options, .. } in &specification.order_by {
            if let Some(clause) = OrderingClause::from_item(expr) {
                return Err(SqlError::unsupported_expression(format!("`{clause}` in a window"), expr));
            }
            order.push(convert_sort_options(self.analyze_key(expr, scope)?, options, || expr.span())?);
        }
        let function = self.analyze_window_function(call, specification, scope)?;
        let data_type = function.resolve_type(&|value| self.get_type(value));
        let window = Window { keys, order, functions: vec![function] };
        let mut is_nested = false;
        window.map_columns(&mut |value| {
            is_nested |= scope.windows.iter().any(|(id, _)| value.list_columns().contains(&id));
        });
        if is_nested {
            let error = SqlError::in_expression("a window function is not allowed in another", call.node);
            return Err(error.with_help("compute it in a subquery"));
        }
        if let Some((id, _)) = scope.windows.iter().find(|(_, other)| *other == window) {
            return Ok(Expression::Column(id.clone()));
        }
        let id = self.create_column(&call.name, data_type);
        scope.windows.push((id.clone(), window));
        Ok(Expression::Column(id))
    }

    fn analyze_window_function(
        &mut self,
        call: &Call,
        specification: &WindowSpec,
        scope: &mut Scope,
    ) -> SqlResult<WindowFunction<NamedExpression>> {
        let has_order = !specification.order_by.is_empty();
        if call.is_distinct {
            return Err(SqlError::in_expression("a window function cannot be `distinct`", call.node));
        }
        if let Some(Aggregation { function, arguments, is_distinct, filter }) =
            self.analyze_aggregation(call, scope)?
        {
            let frame = match &specification.window_frame {
                Some(frame) => self.analyze_frame(frame, has_order, call, scope)?,
                None if has_order => WindowFrame::RUNNING_RANGE,
                None => WindowFrame::PARTITION,
            };
            let wrap = |value: NamedExpression| match value {
                Expression::Literal { value, data_type } => Expression::Literal { value, data_type },
                value => Expression::Column(value),
            };
            let arguments = arguments.into_iter().map(wrap).collect();
            let aggregation = Aggregation { function, arguments, is_distinct, filter: filter.map(wrap) };
            return Ok(WindowFunction::Aggregate { aggregation, frame });
        }
        if !is_window_function(&call.name) {
            return Err(call.create_unsupported_error("over a window"));
        }
        if call.ignores_nulls || call.function.filter.is_some() || specification.window_frame.is_some() {
            return Err(call.create_unsupported_error("with `ignore nulls`, `filter` or a frame"));
        }
        if !has_order {
            return Err(SqlError::in_expression(
                format!("`{}` needs `order by` in its window", call.name),
                call.node,
            ));
        }
        let function = match call.name.as_str() {
            "row_number" => WindowFunction::RowNumber,
            "rank" => WindowFunction::Rank,
            "dense_rank" => WindowFunction::DenseRank,
            "percent_rank" => WindowFunction::PercentRank,
            "cume_dist" => WindowFunction::CumeDist,
            "ntile" => {
                call.check_argument_count(1, 1)?;
                return Ok(WindowFunction::Ntile(self.analyze_integer(
                    call.arguments[0],
                    1..=*INT_RANGE.end(),
                    scope,
                )? as u32));
            }
            _ => return self.analyze_offset_function(call, scope),
        };
        call.check_argument_count(0, 0)?;
        Ok(function)
    }

    fn analyze_offset_function(
        &mut self,
        call: &Call,
        scope: &mut Scope,
    ) -> SqlResult<WindowFunction<NamedExpression>> {
        call.check_argument_count(1, 3)?;
        let column = self.analyze_expression(call.arguments[0], scope)?;
        let distance =
            call.arguments.get(1).map_or(Ok(1), |node| self.analyze_integer(node, INT_RANGE, scope))?;
        let mut default = Value::Null;
        if let Some(node) = call.arguments.get(2) {
            let value = self.analyze_expression(node, scope)?;
            let Expression::Literal { value, .. } = self.try_cast(value, &self.get_type(&column), node)?
            else {
                return Err(call.create_unsupported_error("with a default that is not a constant"));
            };
            default = value;
        }
        Ok(WindowFunction::Offset {
            column,
            offset: if call.name == "lag" { -distance } else { distance },
            default,
        })
    }

    fn analyze_frame(
        &mut self,
        frame: &ast::WindowFrame,
        has_order: bool,
        call: &Call,
        scope: &mut Scope,
    ) -> SqlResult<WindowFrame> {
        let end_bound = frame.end_bound.as_ref().unwrap_or(&WindowFrameBound::CurrentRow);
        let mut convert_bound = |bound: &WindowFrameBound| match bound {
            WindowFrameBound::CurrentRow => Ok(0),
            WindowFrameBound::Preceding(None) => Ok(i64::MIN),
            WindowFrameBound::Following(None) => Ok(i64::MAX),
            _ if frame.units != WindowFrameUnits::Rows => {
                Err(call.create_unsupported_error("over a `range` with an offset"))
            }
            WindowFrameBound::Preceding(Some(node)) => Ok(-self.analyze_integer(node, INT_RANGE, scope)?),
            WindowFrameBound::Following(Some(node)) => self.analyze_integer(node, INT_RANGE, scope),
        };
        let (start, end) = (convert_bound(&frame.start_bound)?, convert_bound(end_bound)?);
        if start > end || start == i64::MAX || end == i64::MIN {
            return Err(SqlError::in_expression("the window frame starts after its end", call.node));
        }
        let (start, end) = ((start != i64::MIN).then_some(start), (end != i64::MAX).then_some(end));
        match frame.units {
            WindowFrameUnits::Groups => Err(call.create_unsupported_error("over `groups`")),
            _ if start.is_none() && end.is_none() => Ok(WindowFrame::PARTITION),
            WindowFrameUnits::Rows => Ok(WindowFrame { unit: FrameUnit::Rows, start, end }),
            WindowFrameUnits::Range if has_order => Ok(WindowFrame { unit: FrameUnit::Range, start, end }),
            WindowFrameUnits::Range => {
                Err(SqlError::in_expression("a `range` frame needs `order by`", call.node))
            }
        }
    }

    /// Adds one operator per distinct partition and order of `calls`. Like Spark, it first computes their
    /// arguments and those `outputs` that contain no window function, which it replaces with columns.
    pub(super) fn add_windows(
        &mut self,
        input: Query,
        calls: &[(String, Window<NamedExpression>)],
        outputs: &mut [(String, NamedExpression)],
    ) -> Query {
        if calls.is_empty() {
            return input;
        }
        let mut columns = Vec::new();
        let mut references = Vec::new();
        let mut windows: Vec<(Vec<String>, Window<String>)> = Vec::new();
        for (id, call) in calls {
            let mut window = call.map_columns(&mut |value| {
                references.push(self.get_or_add_column(value, &mut columns));
                references[references.len() - 1].clone()
            });
            match windows
                .iter_mut()
                .find(|(_, other)| other.keys == window.keys && other.order == window.order)
            {
                Some((names, other)) => {
                    names.push(id.clone());
                    other.functions.append(&mut window.functions);
                }
                None => windows.push((vec![id.clone()], window)),
            }
        }
        let input_columns = input.column_names();
        for (name, value) in outputs.iter_mut() {
            let is_unchanged = value.as_column().is_some_and(|id| is_same_name(strip_id(id), name));
            let is_computed_after = is_constant(value)
                || !references_only(value, &input_columns)
                || self.settings.behavior().pulls_aliases_above_windows
                    && references_only(value, &references);
            if !is_unchanged && !is_computed_after {
                let id = self.create_column(name, self.get_type(value));
                columns.push((id.clone(), std::mem::replace(value, Expression::Column(id))));
            }
        }
        // The order of the columns affects how well they compress in a shuffle.
        let mut projection = [to_column_expressions(input_columns), columns].concat();
        let mut ordered_ids = Vec::from_iter(outputs.iter().filter_map(|(_, value)| value.as_column()));
        ordered_ids.extend(&references);
        projection
            .sort_by_key(|(id, _)| ordered_ids.iter().position(|&other| other == id).unwrap_or(usize::MAX));
        windows.into_iter().fold(input.select(projection), |input, (names, window)| Query::Window {
            names,
            window,
            group_limit: None,
            input: Box::new(input),
        })
    }
}

fn resolve_specification<'a>(
    window: &'a WindowType,
    definitions: &'a [NamedWindowDefinition],
) -> SqlResult<&'a WindowSpec> {
    let mut name = match window {
        WindowType::WindowSpec(specification) => match &specification.window_name {
            None => return Ok(specification),
            Some(name) => name,
        },
        WindowType::NamedWindow(name) => name,
    };
    let is_refined = |specification: &WindowSpec| {
        !specification.partition_by.is_empty()
            || !specification.order_by.is_empty()
            || specification.window_frame.is_some()
    };
    if matches!(window, WindowType::WindowSpec(specification) if is_refined(specification)) {
        return Err(SqlError::new("Spark cannot extend a named window", name.span));
    }
    for _ in 0..=definitions.len() {
        match definitions.iter().find(|definition| is_same_name(&definition.0.value, &name.value)) {
            Some(NamedWindowDefinition(_, NamedWindowExpr::NamedWindow(other_name))) => name = other_name,
            Some(NamedWindowDefinition(_, NamedWindowExpr::WindowSpec(specification))) => {
                return match &specification.window_name {
                    None => Ok(specification),
                    Some(other_name) => {
                        Err(SqlError::new("Spark cannot extend a named window", other_name.span))
                    }
                };
            }
            None => break,
        }
    }
    Err(SqlError::new(format!("no window `{}`", name.value), name.span)
        .with_help("define it in a `window` clause"))
}
