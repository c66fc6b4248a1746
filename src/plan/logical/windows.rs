//! Merges and reorders adjacent windows, and limits the rows of a window whose rank is filtered.

use super::attributes::list_references;
use super::properties::get_max_row_count;
use super::{list_rewritable_inputs, replace_query};
use crate::conf::Settings;
use crate::plan::expressions::{NamedExpression, get_long_literal, split_conjuncts, to_column_expressions};
use crate::plan::query::Query;
use crate::row::expression::{ComparisonOperator, Expression};
use crate::row::window::{FrameUnit, RankKind, WindowFrame, WindowFunction};

/// The default of `spark.sql.optimizer.windowGroupLimitThreshold`.
const MAX_GROUP_LIMIT: u64 = 1000;

/// Spark's `CollapseWindow` and `TransposeWindow`.
pub fn merge_windows(query: &mut Query) {
    list_rewritable_inputs(query).into_iter().for_each(merge_windows);
    move_window_down(query);
}

/// Merges the window into the one below if their partitions and orders are equal, or swaps the two if it has
/// fewer keys, since its shuffle then serves both.
fn move_window_down(query: &mut Query) {
    let Query::Window { .. } = query else { return };
    let references = list_references(query);
    let mut columns = to_column_expressions(query.column_names());
    let Query::Window { names, window, input, .. } = query else { return };
    let lower = match &mut **input {
        Query::Select { columns: projection, input } => {
            columns = [projection.clone(), to_column_expressions(names.clone())].concat();
            &mut **input
        }
        lower => lower,
    };
    let Query::Window { names: lower_names, window: lower_window, input: lower_input, .. } = lower else {
        return;
    };
    let input_columns = lower_input.column_names();
    if !references.iter().all(|name| input_columns.contains(name)) {
        return;
    }
    if window.keys == lower_window.keys && window.order == lower_window.order {
        lower_names.append(names);
        lower_window.functions.append(&mut window.functions);
    } else if window.keys.len() < lower_window.keys.len()
        && window.keys.iter().all(|key| lower_window.keys.contains(key))
    {
        let (names, window) = (names.clone(), window.clone());
        replace_query(lower_input, |input| Query::Window {
            names,
            window,
            group_limit: None,
            input: Box::new(input),
        });
        move_window_down(lower_input);
    } else {
        return;
    }
    *query = lower.take().select(columns);
}

/// Spark's `InferWindowGroupLimit`.
pub fn infer_group_limits(query: &mut Query, settings: &Settings) {
    list_rewritable_inputs(query).into_iter().for_each(|input| infer_group_limits(input, settings));
    let Query::Filter { condition, input: child } = query else { return };
    let Query::Window { names, window, group_limit, input } = &mut **child else { return };
    let depends_only_on_preceding_rows = |function: &WindowFunction<String>| match function {
        WindowFunction::Aggregate { frame, .. } => {
            *frame == WindowFrame { unit: FrameUnit::Rows, start: None, end: Some(0) }
        }
        _ => function.as_rank_kind().is_some(),
    };
    if window.order.is_empty() || !window.functions.iter().all(depends_only_on_preceding_rows) {
        return;
    }
    let conjuncts = split_conjuncts(condition.clone());
    let limits = names.iter().zip(&window.functions).filter_map(|(name, function)| {
        let limit = conjuncts.iter().filter_map(|conjunct| get_upper_bound(conjunct, name)).min()?;
        Some((function.as_rank_kind()?, limit.max(1) as u64))
    });
    let Some((rank, rows)) = limits.min_by_key(|&(rank, limit)| (rank != RankKind::RowNumber, limit)) else {
        return;
    };
    if rows > MAX_GROUP_LIMIT || get_max_row_count(input).is_some_and(|row_count| row_count <= rows) {
        return;
    }
    let has_only_ranks = window.functions.iter().all(|function| function.as_rank_kind().is_some());
    if rank == RankKind::RowNumber
        && window.keys.is_empty()
        && has_only_ranks
        && rows < settings.top_k_threshold
    {
        let order = window.order.clone();
        replace_query(input, |input| {
            let sort = Query::Sort { order, global: true, input: Box::new(input) };
            Query::Limit { rows, global: true, input: Box::new(sort) }
        });
    } else {
        *group_limit = Some((rank, rows));
    }
}

/// The largest value of the integer column `name` that satisfies `predicate`, if it is a comparison with a literal.
fn get_upper_bound(predicate: &NamedExpression, name: &String) -> Option<i64> {
    let Expression::Compare { operator, left, right } = predicate else { return None };
    let bound = get_long_literal(right).filter(|_| left.as_column() == Some(name))?;
    match operator {
        ComparisonOperator::Equal | ComparisonOperator::LessOrEqual => Some(bound),
        ComparisonOperator::Less => Some(bound - 1),
        _ => None,
    }
}
