//! Finds the output columns whose values can differ between two correct runs, which a checksum must omit.

use super::expressions::NamedExpression;
use super::logical::properties::{TableKeys, is_unique};
use super::query::Query;
use crate::row::DigestMode;
use crate::row::expression::Expression;
use crate::row::window::{FrameUnit, WindowFrame, WindowFunction};

/// The digest of the columns of `query` that depend neither on the order of ties nor on an approximation.
pub fn select_digest(query: &Query) -> DigestMode {
    let unstable_columns = list_unstable_columns(query, false);
    let names = query.column_names();
    let stable_indexes =
        Vec::from_iter((0..names.len()).filter(|&index| !unstable_columns.contains(&names[index])));
    if stable_indexes.len() == names.len() { DigestMode::Whole } else { DigestMode::Columns(stable_indexes) }
}

/// With `is_limited`, an ancestor keeps only the first rows of `query`.
fn list_unstable_columns(query: &Query, is_limited: bool) -> Vec<String> {
    let passes_limit = is_limited && matches!(query, Query::Select { .. } | Query::Sql { .. });
    let is_input_limited = passes_limit || matches!(query, Query::Limit { .. });
    let inputs = query.inputs();
    let columns_by_input =
        Vec::from_iter(inputs.iter().map(|input| list_unstable_columns(input, is_input_limited)));
    let mut unstable_columns = columns_by_input.concat();
    let is_unstable =
        |value: &NamedExpression| value.list_columns().iter().any(|name| unstable_columns.contains(name));
    let has_unstable = |names: &[String]| names.iter().any(|name| unstable_columns.contains(name));
    let list_columns_except = |names: &[String]| {
        Vec::from_iter(inputs[0].column_names().into_iter().filter(|name| !names.contains(name)))
    };
    let added_columns = match query {
        Query::Sort { order, global: true, input } if is_limited => {
            let keys = Vec::from_iter(order.iter().map(|order| order.column.clone()));
            match has_unstable(&keys) {
                true => query.column_names(),
                false if is_unique(input, &keys, TableKeys::Declared) => Vec::new(),
                false => list_columns_except(&keys),
            }
        }
        _ if is_limited && !passes_limit && !is_unique(query, &[], TableKeys::Declared) => {
            query.column_names()
        }
        Query::Select { columns, input } => {
            let is_arbitrary = |value: &NamedExpression| has_slice(value) && input.has_aggregate();
            let columns = columns.iter().filter(|(_, value)| is_unstable(value) || is_arbitrary(value));
            return columns.map(|(name, _)| name.clone()).collect();
        }
        Query::Filter { condition, .. } | Query::Join { condition: Some(condition), .. }
            if is_unstable(condition) =>
        {
            query.column_names()
        }
        Query::Generate { source, .. } if is_unstable(source.get_expression()) => query.column_names(),
        // The position of an item in a collected list is arbitrary.
        Query::Generate { position, input, .. } if input.has_aggregate() => Vec::from_iter(position.clone()),
        Query::Expand { names, projections, .. } => (0..names.len())
            .filter(|&index| projections.iter().any(|values| is_unstable(&values[index])))
            .map(|index| names[index].clone())
            .collect(),
        Query::Aggregate { keys, .. } if has_unstable(keys) => query.column_names(),
        Query::Aggregate { functions, .. } => (functions.iter())
            .filter(|(_, call)| {
                !call.function.has_exact_result()
                    || call.arguments.iter().chain(&call.filter).any(is_unstable)
            })
            .map(|(name, _)| name.clone())
            .collect(),
        Query::Window { names, window, input, .. } => {
            let keys = Vec::from_iter(
                window.keys.iter().chain(window.order.iter().map(|order| &order.column)).cloned(),
            );
            let has_ties = !is_unique(input, &keys, TableKeys::Declared);
            let mut columns = Vec::new();
            for (name, function) in names.iter().zip(&window.functions) {
                let mut arguments = Vec::new();
                function.map_columns(&mut |name| arguments.push(name.clone()));
                let is_positional = has_ties && depends_on_tie_order(function);
                if is_positional {
                    columns.extend(list_columns_except(&keys));
                }
                let is_inexact = matches!(function, WindowFunction::Aggregate { aggregation, .. } if !aggregation.function.has_exact_result());
                if is_inexact
                    || has_unstable(&keys)
                    || has_unstable(&arguments)
                    || is_positional && arguments.iter().any(|name| !keys.contains(name))
                {
                    columns.push(name.clone());
                }
            }
            columns
        }
        Query::Union { .. } => {
            let names = query.column_names();
            let flags = inputs.iter().zip(&columns_by_input).flat_map(|(input, unstable_columns)| {
                input.column_names().into_iter().map(|name| unstable_columns.contains(&name)).zip(&names)
            });
            return flags.filter(|(is_unstable, _)| *is_unstable).map(|(_, name)| name.clone()).collect();
        }
        _ => Vec::new(),
    };
    unstable_columns.extend(added_columns);
    unstable_columns
}

fn has_slice(value: &NamedExpression) -> bool {
    matches!(value, Expression::Slice { .. }) || value.list_operands().into_iter().any(has_slice)
}

fn depends_on_tie_order(function: &WindowFunction<String>) -> bool {
    match function {
        WindowFunction::RowNumber | WindowFunction::Ntile(_) | WindowFunction::Offset { .. } => true,
        WindowFunction::Aggregate { frame, .. } => {
            frame.unit == FrameUnit::Rows && *frame != WindowFrame::PARTITION
        }
        _ => false,
    }
}
