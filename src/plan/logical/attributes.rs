//! Gives each column of a query a unique name, as Spark's `ExprId` does, so that rules can move operators freely.

use std::collections::HashMap;

use super::{optimize_query, remove_operator, replace_query};
use crate::conf::Settings;
use crate::plan::expressions::{NameGenerator, NamedExpression, strip_id};
use crate::plan::query::Query;
use crate::plan::stage::GeneratorSource;
use crate::row::expression::Expression;

/// Renames every column, inlines statements, and optimizes each cached query on its own.
pub fn assign_unique_names(query: &mut Query, names: &mut NameGenerator, settings: &Settings) {
    while let Query::Sql { .. } = query {
        remove_operator(query);
    }
    if let Query::Table { .. } | Query::Cached { .. } = query {
        if let Query::Cached { input, .. } = query {
            **input = optimize_query(input, settings);
        }
        let rename = |name: String| (names.create_name(strip_id(&name)), Expression::Column(name));
        let columns = query.column_names().into_iter().map(rename).collect();
        return replace_query(query, |scan| scan.select(columns));
    }
    let mut new_names = HashMap::new();
    for input in query.inputs_mut() {
        let old_names = input.column_names();
        assign_unique_names(input, names, settings);
        new_names.extend(old_names.into_iter().zip(input.column_names()));
    }
    map_references(query, &mut |name| new_names[name].clone());
    let defined_names: Vec<&mut String> = match query {
        Query::Select { columns, input } => {
            rename_projection(columns, names);
            if columns.iter().map(|(name, _)| name).eq(&input.column_names()) {
                remove_operator(query);
            }
            return;
        }
        Query::Generate { position, item, .. } => position.iter_mut().chain([item]).collect(),
        Query::Expand { names, .. } | Query::Window { names, .. } => names.iter_mut().collect(),
        Query::Aggregate { functions, .. } => functions.iter_mut().map(|(name, _)| name).collect(),
        _ => Vec::new(),
    };
    for name in defined_names {
        *name = names.create_name(strip_id(name));
    }
}

/// A column that is output once under its own name stays the same column. Any other is a new one.
fn rename_projection(columns: &mut [(String, NamedExpression)], names: &mut NameGenerator) {
    for index in 0..columns.len() {
        let (name, value) = &columns[index];
        let same_column = value.as_column().filter(|source| {
            strip_id(source) == strip_id(name) && columns[..index].iter().all(|(other, _)| other != *source)
        });
        columns[index].0 = same_column.cloned().unwrap_or_else(|| names.create_name(strip_id(name)));
    }
}

/// The scalar expressions of the operator, other than those of window functions.
pub fn list_expressions_mut(query: &mut Query) -> Vec<&mut NamedExpression> {
    match query {
        Query::Select { columns, .. } => columns.iter_mut().map(|(_, value)| value).collect(),
        Query::Filter { condition, .. } => vec![condition],
        Query::Generate {
            source: GeneratorSource::Array(value) | GeneratorSource::Sequence(value), ..
        } => {
            vec![value]
        }
        Query::Expand { projections, .. } => projections.iter_mut().flatten().collect(),
        Query::Aggregate { functions, .. } => functions
            .iter_mut()
            .flat_map(|(_, function)| function.arguments.iter_mut().chain(&mut function.filter))
            .collect(),
        Query::Join { condition, .. } => condition.iter_mut().collect(),
        _ => Vec::new(),
    }
}

/// The input columns that the operator uses, with repetitions.
pub fn list_references(query: &mut Query) -> Vec<String> {
    let mut references = Vec::new();
    map_references(query, &mut |name| {
        references.push(name.clone());
        name.clone()
    });
    references
}

fn map_references(query: &mut Query, mut map_name: &mut dyn FnMut(&String) -> String) {
    for expression in list_expressions_mut(query) {
        *expression = expression.map_columns(&mut map_name);
    }
    match query {
        Query::Repartition { keys, .. }
        | Query::Aggregate { keys, .. }
        | Query::Write { partition_columns: keys, .. } => *keys = keys.iter().map(map_name).collect(),
        Query::Sort { order, .. } => {
            order.iter_mut().for_each(|order| order.column = map_name(&order.column))
        }
        Query::Window { window, .. } => *window = window.map_columns(&mut map_name),
        _ => {}
    }
}
