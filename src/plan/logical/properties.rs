//! Properties that follow from a query's structure: nullability, distinct keys, row count and order.

use crate::plan::expressions::{NamedExpression, as_key_pair, split_conjuncts};
use crate::plan::query::Query;
use crate::plan::stage::{GeneratorSource, JoinKind};
use crate::row::expression::{Expression, SortOrder, Value};
use crate::scenario::Table;

/// Whether `expression` can be null over the rows of `query`. False is a guarantee.
pub fn is_nullable(query: &Query, expression: &NamedExpression) -> bool {
    match expression {
        Expression::Column(name) => is_column_nullable(query, name),
        Expression::Literal { value, .. } => *value == Value::Null,
        Expression::HashModulo { .. } | Expression::IsNull(_) | Expression::Struct(_) => false,
        Expression::Case { branches, otherwise } => {
            let mut results = branches.iter().map(|(_, result)| result).chain([&**otherwise]);
            // Columns are not followed from here, which would take exponential time.
            results.any(|result| {
                !matches!(result, Expression::Literal { .. } | Expression::HashModulo { .. })
                    || is_nullable(query, result)
            })
        }
        _ => true,
    }
}

fn is_column_nullable(query: &Query, name: &String) -> bool {
    let index = query.column_names().iter().position(|column| column == name).expect("the column exists");
    match query {
        Query::Table { table, .. } if table.is_keyed() && index == 0 => table.may_have_null_keys(),
        Query::Table { table, .. } => {
            table.files.is_some() || table.columns.get(index).is_some_and(|column| column.null_share > 0.0)
        }
        // Over a cache the redundant null check adds an RDD id, which seeds later global sorts.
        Query::Cached { input, .. } if index == 0 && has_nullable_key_expression(input) => true,
        Query::Select { columns, input } => is_nullable(input, &columns[index].1),
        Query::Generate { source, is_outer, item, .. } if item == name => {
            *is_outer || matches!(source, GeneratorSource::Array(_))
        }
        Query::Union { inputs } => {
            inputs.iter().any(|input| is_column_nullable(input, &input.column_names()[index]))
        }
        Query::Join { join_type: JoinKind::RightOuter | JoinKind::FullOuter, .. } => true,
        Query::Join { join_type, left, right, .. } if index >= left.column_names().len() => {
            *join_type == JoinKind::LeftOuter || is_column_nullable(right, name)
        }
        _ => {
            let input = query.inputs()[0];
            !input.column_names().contains(name) || is_column_nullable(input, name)
        }
    }
}

/// Spark treats the `pmod` that generates uniform keys as nullable, like any file column.
fn has_nullable_key_expression(query: &Query) -> bool {
    let Query::Select { input, .. } = query else { return false };
    let Query::Table { table, .. } = &**input else { return false };
    table.files.is_some() || !table.unique_keys && table.zipf == 0.0
}

/// The columns of each side of a join that `condition` requires to equal an expression of the other side.
pub fn list_key_columns(
    condition: Option<&NamedExpression>,
    left: &Query,
    right: &Query,
) -> [Vec<String>; 2] {
    let columns = [left.column_names(), right.column_names()];
    let conjuncts = condition.cloned().map(split_conjuncts).unwrap_or_default();
    let key_pairs = Vec::from_iter(conjuncts.iter().filter_map(|conjunct| as_key_pair(conjunct, &columns)));
    [0, 1].map(|side| key_pairs.iter().filter_map(|keys| keys[side].as_column().cloned()).collect())
}

/// The source of the distinct keys of a table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TableKeys {
    /// Tables have none, as far as Spark knows.
    Unknown,
    /// The generated columns that are unique.
    Declared,
}

/// Whether no two rows of `query` are equal in `columns`.
pub fn is_unique(query: &Query, columns: &[String], table_keys: TableKeys) -> bool {
    contains_key(&list_distinct_keys(query, table_keys), columns)
}

fn contains_key(distinct_keys: &[Vec<String>], columns: &[String]) -> bool {
    distinct_keys.iter().any(|key| key.iter().all(|name| columns.contains(name)))
}

/// Spark's `distinctKeys`: sets of columns in which no two rows are equal.
fn list_distinct_keys(query: &Query, table_keys: TableKeys) -> Vec<Vec<String>> {
    match query {
        Query::Table { table, .. } if table_keys == TableKeys::Declared => {
            let names = query.column_names();
            list_unique_columns(table).into_iter().map(|index| vec![names[index].clone()]).collect()
        }
        Query::Cached { .. } if table_keys == TableKeys::Unknown => Vec::new(),
        Query::Table { .. }
        | Query::Sql { plan: None, .. }
        | Query::Generate { .. }
        | Query::Expand { .. }
        | Query::Union { .. } => Vec::new(),
        Query::Aggregate { keys, .. } => vec![keys.clone()],
        Query::Select { columns, input } => (list_distinct_keys(input, table_keys).iter())
            .filter_map(|key| key.iter().map(|name| find_output_name(columns, name)).collect())
            .collect(),
        Query::Join { join_type, condition, left, right, .. } if !join_type.is_semi_or_anti() => {
            let key_columns = list_key_columns(condition.as_ref(), left, right);
            let [left_keys, right_keys] = [left, right].map(|side| list_distinct_keys(side, table_keys));
            let mut keys = Vec::new();
            if matches!(join_type, JoinKind::Inner | JoinKind::LeftOuter)
                && contains_key(&right_keys, &key_columns[1])
            {
                keys.extend(left_keys.iter().cloned());
            }
            if matches!(join_type, JoinKind::Inner | JoinKind::RightOuter)
                && contains_key(&left_keys, &key_columns[0])
            {
                keys.extend(right_keys.iter().cloned());
            }
            if table_keys == TableKeys::Declared
                && let ([left_key, ..], [right_key, ..]) = (&left_keys[..], &right_keys[..])
            {
                keys.push([left_key.clone(), right_key.clone()].concat());
            }
            keys
        }
        _ => list_distinct_keys(query.inputs()[0], table_keys),
    }
}

/// The indexes of the generated columns whose ordinal is the row id.
pub fn list_unique_columns(table: &Table) -> Vec<usize> {
    if table.is_keyed() {
        let is_unique = table.unique_keys && table.hot_per_million() == 0 && table.null_per_million() == 0;
        return Vec::from_iter(is_unique.then_some(0));
    }
    (0..table.columns.len())
        .filter(|&index| {
            let column = &table.columns[index];
            column.unique
                && column.hot_per_million() == 0
                && column.null_per_million() == 0
                && !column.data_type.is_nested()
        })
        .collect()
}

/// The first name under which a projection outputs its input column `name`.
fn find_output_name(columns: &[(String, NamedExpression)], name: &String) -> Option<String> {
    columns.iter().find(|(_, value)| value.as_column() == Some(name)).map(|(output, _)| output.clone())
}

/// Spark's `maxRows`, which it knows for `spark.range` but not for files or caches.
pub fn get_max_row_count(query: &Query) -> Option<u64> {
    match query {
        Query::Table { table, .. } => {
            (table.files.is_none() && table.buckets.is_none()).then_some(table.rows)
        }
        Query::Cached { .. }
        | Query::Sql { plan: None, .. }
        | Query::Generate { .. }
        | Query::Expand { .. } => None,
        Query::Limit { rows, global: true, .. } => Some(*rows),
        Query::Aggregate { keys, .. } if keys.is_empty() => Some(1),
        Query::Union { inputs } => {
            inputs.iter().try_fold(0u64, |sum, input| sum.checked_add(get_max_row_count(input)?))
        }
        Query::Join { join_type, left, right, .. } if !join_type.is_semi_or_anti() => {
            let (left_count, right_count) = (get_max_row_count(left)?, get_max_row_count(right)?);
            let unmatched_count = match join_type {
                JoinKind::LeftOuter => left_count,
                JoinKind::RightOuter => right_count,
                JoinKind::FullOuter => left_count.checked_add(right_count)?,
                _ => 0,
            };
            Some(left_count.checked_mul(right_count)?.max(unmatched_count))
        }
        _ => get_max_row_count(query.inputs()[0]),
    }
}

/// About how many physical operators the longest path of an optimized query has, other than exchanges.
pub fn estimate_physical_depth(query: &Query) -> usize {
    let operator_count = match query {
        Query::Aggregate { functions, .. } if functions.iter().any(|(_, call)| call.is_distinct) => 4,
        Query::Window { .. } => 3,
        Query::Aggregate { .. } => 2,
        _ => 1,
    };
    operator_count + query.inputs().into_iter().map(estimate_physical_depth).max().unwrap_or(0)
}

/// The order that a sort at the top of `query` gives its output columns, and whether it is global.
pub fn derive_order(query: &Query) -> (Vec<SortOrder<String>>, bool) {
    match query {
        Query::Sort { order, global, .. } => (order.clone(), *global),
        Query::Sql { plan: Some(input), .. } => derive_order(input),
        Query::Select { columns, input } => {
            let (order, is_global) = derive_order(input);
            let rename = |order: SortOrder<String>| {
                Some(SortOrder { column: find_output_name(columns, &order.column)?, ..order })
            };
            (order.into_iter().map_while(rename).collect(), is_global)
        }
        _ => (Vec::new(), false),
    }
}
