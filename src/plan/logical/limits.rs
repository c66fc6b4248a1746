//! Removes, merges and pushes down limits.

use super::properties::get_max_row_count;
use super::{is_scan, list_rewritable_inputs, remove_operator, replace_query};
use crate::conf::Settings;
use crate::plan::query::Query;
use crate::plan::stage::JoinKind;

/// Spark's `EliminateLimits`. Filters can then pass such a limit, and a sort below it can be redundant.
pub fn remove_redundant_limits(query: &mut Query) {
    while is_redundant_limit(query) {
        remove_operator(query);
    }
    list_rewritable_inputs(query).into_iter().for_each(remove_redundant_limits);
}

fn is_redundant_limit(query: &Query) -> bool {
    matches!(query, Query::Limit { rows, input, .. } if get_max_row_count(input).is_some_and(|count| count <= *rows))
}

/// Spark's `LimitPushDown` and `LimitPushDownThroughWindow`.
pub fn push_down_limits(query: &mut Query, settings: &Settings) {
    while is_redundant_limit(query) {
        remove_operator(query);
    }
    match query {
        Query::Limit { global: true, .. } => push_down_global_limit(query, settings),
        Query::Limit { rows, input, .. } => push_down_local_limit(input, *rows),
        Query::Join { join_type, condition: None, right, .. } if join_type.is_semi_or_anti() => {
            add_local_limit(right, 1);
        }
        _ => {}
    }
    list_rewritable_inputs(query).into_iter().for_each(|input| push_down_limits(input, settings));
}

fn push_down_global_limit(query: &mut Query, settings: &Settings) {
    let Query::Limit { rows, input, .. } = query else { unreachable!("not a limit") };
    let rows = *rows;
    let has_projection = matches!(**input, Query::Select { .. }) && !is_scan(input);
    let child = if has_projection { input.inputs_mut().swap_remove(0) } else { &mut **input };
    match child {
        // A limit directly above its sort is a top-N.
        Query::Sort { global: true, .. } => {
            replace_query(child, |sort| Query::Limit { rows, global: true, input: Box::new(sort) });
        }
        Query::Limit { rows: lower_rows, global: true, .. } => *lower_rows = rows.min(*lower_rows),
        Query::Window { window, input: window_input, .. }
            if window.keys.is_empty()
                && window.functions.iter().all(|function| function.as_rank_kind().is_some())
                && rows < settings.top_k_threshold =>
        {
            let order = window.order.clone();
            replace_query(window_input, |input| {
                let sort = Query::Sort { order, global: true, input: Box::new(input) };
                Query::Limit { rows, global: true, input: Box::new(sort) }
            });
        }
        _ => return push_down_local_limit(input, rows),
    }
    remove_operator(query);
}

/// Limits the inputs of `query` of which no more than `rows` rows per partition are needed.
fn push_down_local_limit(query: &mut Query, rows: u64) {
    match query {
        Query::Select { input, .. } => push_down_local_limit(input, rows),
        Query::Union { inputs } => inputs.iter_mut().for_each(|input| add_local_limit(input, rows)),
        Query::Join { join_type, condition, left, right, .. } => {
            if *join_type == JoinKind::LeftOuter || condition.is_none() {
                add_local_limit(left, rows);
            }
            if *join_type == JoinKind::RightOuter || condition.is_none() && !join_type.is_semi_or_anti() {
                add_local_limit(right, rows);
            }
        }
        _ => {}
    }
}

fn add_local_limit(query: &mut Query, rows: u64) {
    if !matches!(query, Query::Limit { rows: existing_rows, .. } if *existing_rows <= rows) {
        replace_query(query, |input| Query::Limit { rows, global: false, input: Box::new(input) });
    }
}
