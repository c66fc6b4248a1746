//! Traces the keys by which a query partitions its rows back to the columns of its tables.

use super::expressions::{
    NamedExpression, combine_conjuncts, references_only, split_conjuncts, substitute_columns,
};
use super::logical::optimize_query;
use super::logical::properties::list_key_columns;
use super::query::Query;
use crate::conf::Settings;
use crate::row::expression::Expression;
use crate::scenario::Table;
use std::sync::Arc;

/// A column of one scan of a table, a frequent value of which would skew the query.
pub struct KeyScan {
    pub table_name: String,
    pub table: Arc<Table>,
    /// An index into the table's schema.
    pub column: usize,
    /// The scan's filters on that column alone, which is column 0 in it.
    pub filter: Option<Expression<usize>>,
}

/// Returns the key of every keyed table, or for SQL each column that is the only key of a shuffle.
pub fn list_key_scans(query: &Query, settings: &Settings) -> Vec<KeyScan> {
    let mut scans = Vec::new();
    if query.has_statement() {
        collect_scans(&optimize_query(query, settings), Some(Vec::new()), Vec::new(), &mut scans);
    } else {
        collect_scans(query, None, Vec::new(), &mut scans);
    }
    scans
}

/// `keys` are the traced output columns of `query`, and `predicates` the filters directly above it.
fn collect_scans(
    query: &Query,
    keys: Option<Vec<String>>,
    mut predicates: Vec<NamedExpression>,
    scans: &mut Vec<KeyScan>,
) {
    match query {
        Query::Table { name, table } => {
            for (column, column_name) in query.column_names().into_iter().enumerate() {
                if keys.as_ref().map_or(column == 0 && table.is_keyed(), |keys| keys.contains(&column_name)) {
                    let columns = [column_name];
                    let conjuncts =
                        predicates.iter().filter(|predicate| references_only(predicate, &columns));
                    let filter = combine_conjuncts(conjuncts.cloned().collect())
                        .map(|filter| filter.map_columns(&mut |_| 0));
                    scans.push(KeyScan { table_name: name.clone(), table: table.clone(), column, filter });
                }
            }
        }
        Query::Filter { condition, .. } => predicates.extend(split_conjuncts(condition.clone())),
        Query::Select { columns, .. } if keys.is_some() => {
            predicates =
                predicates.iter().filter_map(|predicate| substitute_columns(predicate, columns)).collect();
        }
        Query::Cached { .. } => {}
        _ => predicates.clear(),
    }
    for (index, input) in query.inputs().into_iter().enumerate() {
        let input_keys = keys.as_ref().map(|keys| trace_keys(query, keys, index));
        collect_scans(input, input_keys, predicates.clone(), scans);
    }
}

/// The columns of input `index` that are among the `keys` of the output, or are the operator's own key.
fn trace_keys(query: &Query, keys: &[String], index: usize) -> Vec<String> {
    let own_keys = match query {
        Query::Select { columns, .. } => {
            let key_columns = columns.iter().filter(|(name, _)| keys.contains(name));
            return key_columns.filter_map(|(_, value)| value.as_column().cloned()).collect();
        }
        Query::Union { inputs } => {
            let names = query.column_names().into_iter().zip(inputs[index].column_names());
            return names.filter(|(name, _)| keys.contains(name)).map(|(_, name)| name).collect();
        }
        Query::Aggregate { keys, .. } => return if keys.len() == 1 { keys.clone() } else { Vec::new() },
        Query::Repartition { keys, .. } => keys.clone(),
        Query::Window { window, .. } => window.keys.clone(),
        Query::Sort { order, global: true, .. } => order.iter().map(|order| order.column.clone()).collect(),
        Query::Join { condition, left, right, .. } => {
            list_key_columns(condition.as_ref(), left, right)[index].clone()
        }
        _ => Vec::new(),
    };
    if own_keys.len() == 1 { [keys, &own_keys].concat() } else { keys.to_vec() }
}
