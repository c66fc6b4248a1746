//! Column pruning: removes the columns that no ancestor operator references, and merges adjacent projections.

use super::attributes::list_references;
use super::{is_scan, list_rewritable_inputs, remove_operator, replace_query};
use crate::plan::expressions::{NamedExpression, substitute_columns, to_column_expressions};
use crate::plan::query::Query;

/// Restricts every operator to the columns that the output of `query` depends on.
pub fn prune_columns(query: &mut Query) {
    let columns = query.column_names();
    restrict_output(query, &columns);
}

/// Restricts the output of `query` to `required_columns`, preserving the column order.
fn restrict_output(query: &mut Query, required_columns: &[String]) {
    remove_unused_expressions(query, required_columns);
    if matches!(query, Query::Window { names, .. } if names.is_empty()) {
        remove_operator(query);
        return restrict_output(query, required_columns);
    }
    if let Query::Union { inputs } = query {
        let names = inputs[0].column_names();
        for input in inputs {
            let pairs = names.iter().zip(input.column_names());
            let columns = pairs.filter(|(name, _)| required_columns.contains(name)).map(|(_, name)| name);
            restrict_output(input, &Vec::from_iter(columns));
        }
        return;
    }
    let mut input_columns = list_references(query);
    match query {
        Query::Select { .. } | Query::Aggregate { .. } | Query::Expand { .. } => {}
        // These pairs stay adjacent, so that they become a group limit and a top-N.
        Query::Filter { input, .. } if matches!(**input, Query::Window { .. }) => {
            input_columns.extend_from_slice(required_columns);
            remove_unused_expressions(input, &input_columns);
            input_columns.extend(list_references(input));
        }
        Query::Limit { input, .. } if matches!(**input, Query::Sort { .. }) => {
            input_columns.extend_from_slice(required_columns);
            input_columns.extend(list_references(input));
        }
        _ => input_columns.extend_from_slice(required_columns),
    }
    list_rewritable_inputs(query).into_iter().for_each(|input| restrict_output(input, &input_columns));
    let mut columns = query.column_names();
    columns.retain(|name| required_columns.contains(name));
    replace_query(query, |input| input.select_names(columns));
    collapse_projections(query);
}

fn remove_unused_expressions(query: &mut Query, required_columns: &[String]) {
    /// Retains the `values` whose entries in `names` are required.
    fn retain_required<T>(values: &mut Vec<T>, names: &[String], required_columns: &[String]) {
        let mut names = names.iter();
        values.retain(|_| names.next().is_some_and(|name| required_columns.contains(name)));
    }
    match query {
        Query::Select { columns, .. } => columns.retain(|(name, _)| required_columns.contains(name)),
        Query::Aggregate { functions, .. } => functions.retain(|(name, _)| required_columns.contains(name)),
        Query::Window { names, window, .. } => {
            retain_required(&mut window.functions, names, required_columns);
            names.retain(|name| required_columns.contains(name));
        }
        Query::Expand { names, projections, .. } => {
            projections
                .iter_mut()
                .for_each(|projection| retain_required(projection, names, required_columns));
            names.retain(|name| required_columns.contains(name));
        }
        _ => {}
    }
}

/// Spark's `CollapseProject` and `RemoveNoopOperators`, for the projection at the top of `query`.
fn collapse_projections(query: &mut Query) {
    if is_scan(query) {
        return;
    }
    let Query::Select { columns, input } = query else { return };
    while !is_scan(input)
        && let Query::Select { columns: lower_columns, .. } = &**input
        && let Some(merged_columns) = merge_projections(columns, lower_columns)
    {
        *columns = merged_columns;
        remove_operator(input);
    }
    if *columns == to_column_expressions(input.column_names()) {
        remove_operator(query);
    }
}

/// Returns `None` if merging would evaluate an expression of `lower_columns` twice.
fn merge_projections(
    columns: &[(String, NamedExpression)],
    lower_columns: &[(String, NamedExpression)],
) -> Option<Vec<(String, NamedExpression)>> {
    let references = Vec::from_iter(columns.iter().flat_map(|(_, value)| value.list_columns()));
    let is_repeated = |(name, value): &(String, NamedExpression)| {
        !value.list_operands().is_empty() && references.iter().filter(|&&other| other == name).count() > 1
    };
    if lower_columns.iter().any(is_repeated) {
        return None;
    }
    columns
        .iter()
        .map(|(name, value)| Some((name.clone(), substitute_columns(value, lower_columns)?)))
        .collect()
}
