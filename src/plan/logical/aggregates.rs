//! Removes aggregates that do not affect the result.

use super::properties::{TableKeys, is_unique};
use super::{is_scan, list_rewritable_inputs};
use crate::conf::Settings;
use crate::plan::expressions::{references_only, to_column_expressions};
use crate::plan::query::Query;
use crate::row::aggregation::{AggregateFunction, Aggregation};
use crate::row::expression::Expression;

/// Whether repeating an input row leaves the result of `aggregation` unchanged.
pub fn ignores_duplicates(aggregation: &Aggregation<String>) -> bool {
    aggregation.is_distinct || aggregation.function.ignores_duplicates()
}

/// Spark's `RemoveRedundantAggregates`, `EliminateDistinct` and `CollapseGroupedSumOfCount`.
pub fn remove_redundant_aggregates(query: &mut Query, settings: &Settings) {
    list_rewritable_inputs(query).into_iter().for_each(|input| remove_redundant_aggregates(input, settings));
    let Query::Aggregate { keys, functions, input } = query else { return };
    for (_, function) in functions.iter_mut().filter(|(_, function)| function.is_distinct) {
        let columns = Vec::from_iter(function.arguments.iter().filter_map(Expression::as_column).cloned());
        function.is_distinct = !is_unique(input, &columns, TableKeys::Unknown);
    }
    remove_lower_aggregate(keys, functions, input, settings.behavior().collapses_sums_of_counts);
    if functions.is_empty() && !keys.is_empty() && is_unique(input, keys, TableKeys::Unknown) {
        *query = input.take().select_names(keys.clone());
    }
}

/// Removes the aggregate at the top of `input`, if its parent with `keys` and `functions` needs only its keys.
fn remove_lower_aggregate(
    keys: &[String],
    functions: &mut [(String, Aggregation<String>)],
    input: &mut Query,
    collapses_sums_of_counts: bool,
) {
    let is_projection = matches!(input, Query::Select { .. }) && !is_scan(input);
    let mut columns = to_column_expressions(input.column_names());
    let lower = match &mut *input {
        Query::Select { columns: projection, input } if is_projection => {
            columns.clone_from(projection);
            &mut **input
        }
        lower => lower,
    };
    let Query::Aggregate { keys: lower_keys, functions: lower_functions, input: lower_input } = lower else {
        return;
    };
    let count = Aggregation::new(AggregateFunction::Count, Vec::new());
    let sums_of_counts: Vec<_> = (columns.iter())
        .filter(|(_, value)| {
            lower_functions
                .iter()
                .any(|(name, function)| value.as_column() == Some(name) && *function == count)
        })
        .map(|(name, _)| Aggregation::new(AggregateFunction::Sum, vec![Expression::Column(name.clone())]))
        .filter(|_| collapses_sums_of_counts && !keys.is_empty())
        .collect();
    columns.retain(|(_, value)| references_only(value, lower_keys));
    let key_columns = Vec::from_iter(columns.iter().map(|(name, _)| name.clone()));
    let needs_only_keys = |function: &Aggregation<String>| {
        ignores_duplicates(function)
            && function
                .arguments
                .iter()
                .chain(&function.filter)
                .all(|value| references_only(value, &key_columns))
    };
    if lower_keys.is_empty()
        || !keys.iter().all(|key| key_columns.contains(key))
        || !functions
            .iter()
            .all(|(_, function)| needs_only_keys(function) || sums_of_counts.contains(function))
    {
        return;
    }
    for (_, function) in functions.iter_mut().filter(|(_, function)| sums_of_counts.contains(function)) {
        *function = count.clone();
    }
    *input = lower_input.take().select(columns);
}
