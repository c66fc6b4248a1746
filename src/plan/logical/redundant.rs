//! Eliminates redundant operators, as Spark's `EliminateSorts` and `CollapseRepartition`.

use super::properties::{derive_order, get_max_row_count};
use super::{is_scan, list_rewritable_inputs, remove_operator, replace_query};
use crate::plan::query::{Query, get_column_type};
use crate::row::aggregation::{AggregateFunction, Aggregation};
use crate::row::expression::SortOrder;

/// Removes the repartitions and sorts directly below a repartition.
pub fn collapse_repartitions(query: &mut Query) {
    match query {
        Query::Repartition { keys, is_rebalance, input, .. } => {
            while match **input {
                Query::Repartition { .. } | Query::Coalesce { .. } => true,
                Query::Sort { global: is_global, .. } => *is_rebalance || is_global && !keys.is_empty(),
                _ => false,
            } {
                remove_operator(input);
            }
        }
        Query::Coalesce { input, .. } => {
            while matches!(**input, Query::Coalesce { .. }) {
                remove_operator(input);
            }
        }
        _ => {}
    }
    list_rewritable_inputs(query).into_iter().for_each(collapse_repartitions);
}

/// Adds the sort that a partitioned write requires, and removes the sorts whose effect an ancestor discards.
pub fn remove_redundant_sorts(query: &mut Query) {
    match query {
        Query::Write { partition_columns, input } => {
            let order = Vec::from_iter(partition_columns.iter().cloned().map(SortOrder::ascending));
            let existing_columns =
                Vec::from_iter(derive_order(input).0.into_iter().map(|order| order.column));
            if !existing_columns.starts_with(partition_columns) {
                replace_query(input, |input| Query::Sort { order, global: false, input: Box::new(input) });
            }
        }
        Query::Sort { input, .. } if get_max_row_count(input).is_some_and(|row_count| row_count <= 1) => {
            remove_operator(query);
            return remove_redundant_sorts(query);
        }
        Query::Sort { global: is_global, input, .. } => remove_sorts(input, *is_global),
        Query::Join { left, right, .. } => {
            remove_sorts(left, true);
            remove_sorts(right, true);
        }
        Query::Aggregate { functions, input, .. }
            if !functions.iter().any(|(_, function)| depends_on_order(function, input)) =>
        {
            remove_sorts(input, true);
        }
        _ => {}
    }
    list_rewritable_inputs(query).into_iter().for_each(remove_redundant_sorts);
}

fn depends_on_order(aggregation: &Aggregation<String>, input: &Query) -> bool {
    match aggregation.function {
        AggregateFunction::Count | AggregateFunction::Min | AggregateFunction::Max => false,
        AggregateFunction::Sum | AggregateFunction::Average => {
            let schema = input.schema();
            aggregation.arguments[0].resolve_type(&|name| get_column_type(&schema, name)).is_floating()
        }
        _ => true,
    }
}

fn remove_sorts(query: &mut Query, includes_global: bool) {
    if is_scan(query) {
        return;
    }
    match query {
        Query::Sort { global: is_global, .. } if includes_global || !*is_global => {
            remove_operator(query);
            remove_sorts(query, includes_global);
        }
        Query::Select { input, .. } | Query::Filter { input, .. } => remove_sorts(input, includes_global),
        Query::Repartition { input, .. } | Query::Coalesce { input, .. } => remove_sorts(input, true),
        _ => {}
    }
}
