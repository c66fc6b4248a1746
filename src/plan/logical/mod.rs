//! The rewrites of Spark's optimizer that change which rows and columns reach a shuffle or a sorter.

mod aggregates;
mod attributes;
mod constraints;
mod distinct;
mod filters;
mod joins;
mod limits;
mod nested;
pub(super) mod properties;
mod prune;
mod redundant;
mod simplify;
mod windows;

pub(super) use simplify::fold_if_constant;

use super::expressions::NameGenerator;
use super::query::Query;
use crate::conf::Settings;

/// Applies the optimizer rules of the Spark version in `settings` to a copy of `query`.
///
/// In the result every column is defined once, a table or a cache has a parent `Select` that only renames the
/// columns that are read, and the keys of joins and distinct aggregates are columns.
pub fn optimize_query(query: &Query, settings: &Settings) -> Query {
    let mut names = NameGenerator::default();
    let mut optimized_query = query.clone();
    let query = &mut optimized_query;
    attributes::assign_unique_names(query, &mut names, settings);

    limits::remove_redundant_limits(query);
    joins::reorder_joins(query);
    filters::push_down_filters(query, settings);
    joins::push_down_semi_joins(query);
    windows::merge_windows(query);
    constraints::infer_filters(query);
    filters::push_down_filters(query, settings);
    redundant::collapse_repartitions(query);

    prune::prune_columns(query);
    aggregates::remove_redundant_aggregates(query, settings);
    prune::prune_columns(query);
    joins::remove_unused_outer_joins(query);
    redundant::remove_redundant_sorts(query);
    distinct::rewrite_distinct_aggregates(query, &mut names);
    joins::project_join_keys(query, &mut names);
    prune::prune_columns(query);
    nested::prune_struct_fields(query, &mut names);

    windows::infer_group_limits(query, settings);
    limits::push_down_limits(query, settings);
    prune::prune_columns(query);
    optimized_query
}

/// Whether `query` is a table or a cache with the `Select` that names its columns. Rules treat it as a leaf.
fn is_scan(query: &Query) -> bool {
    matches!(query, Query::Select { input, .. } if matches!(**input, Query::Table { .. } | Query::Cached { .. }))
}

/// The children that a rule descends into.
fn list_rewritable_inputs(query: &mut Query) -> Vec<&mut Query> {
    if is_scan(query) { Vec::new() } else { query.inputs_mut() }
}

/// Replaces `query` with `rewrite(query)`.
fn replace_query(query: &mut Query, rewrite: impl FnOnce(Query) -> Query) {
    *query = rewrite(query.take());
}

/// Replaces an operator with its first input.
fn remove_operator(query: &mut Query) {
    *query = query.inputs_mut().swap_remove(0).take();
}
