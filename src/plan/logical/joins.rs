//! Reorders, moves and removes joins, and makes their keys columns.

use super::aggregates::ignores_duplicates;
use super::properties::{TableKeys, is_unique, list_key_columns};
use super::{is_scan, list_rewritable_inputs, replace_query};
use crate::plan::expressions::{
    NameGenerator, NamedExpression, as_key_pair, combine_conjuncts, references_only, split_conjuncts,
    substitute_columns,
};
use crate::plan::query::{Query, get_column_type};
use crate::plan::stage::{JoinKind, JoinSide};
use crate::row::DataType;
use crate::row::expression::{ComparisonOperator, Expression, Value};

/// Spark's `ReorderJoin`: in a chain of inner joins, takes next the first input that has a condition.
pub fn reorder_joins(query: &mut Query) {
    if count_inner_join_inputs(query) <= 2 {
        return list_rewritable_inputs(query).into_iter().for_each(reorder_joins);
    }
    let column_names = query.column_names();
    let (mut inputs, mut predicates) = flatten_inner_joins(query.take());
    inputs.iter_mut().for_each(reorder_joins);
    let mut joined = inputs.remove(0);
    while !inputs.is_empty() {
        let left_columns = joined.column_names();
        let has_condition = |input: &Query| {
            let right_columns = input.column_names();
            let columns = [left_columns.clone(), right_columns.clone()].concat();
            predicates.iter().any(|predicate| {
                references_only(predicate, &columns)
                    && !references_only(predicate, &left_columns)
                    && !references_only(predicate, &right_columns)
            })
        };
        let right = inputs.remove(inputs.iter().position(has_condition).unwrap_or(0));
        let columns = [left_columns, right.column_names()].concat();
        let conjuncts = predicates.extract_if(.., |predicate| references_only(predicate, &columns)).collect();
        joined = Query::Join {
            join_type: JoinKind::Inner,
            condition: combine_conjuncts(conjuncts),
            hints: [None, None],
            is_subquery: false,
            left: Box::new(joined),
            right: Box::new(right),
        };
    }
    *query = joined.select_names(column_names);
}

fn count_inner_join_inputs(query: &Query) -> usize {
    match query {
        Query::Join { join_type: JoinKind::Inner, hints: [None, None], left, .. } => {
            1 + count_inner_join_inputs(left)
        }
        Query::Filter { input, .. } => count_inner_join_inputs(input),
        _ => 1,
    }
}

fn flatten_inner_joins(query: Query) -> (Vec<Query>, Vec<NamedExpression>) {
    let is_join = count_inner_join_inputs(&query) > 1;
    let (first_input, other_input, condition) = match query {
        Query::Join { condition, left, right, .. } if is_join => (left, Some(*right), condition),
        Query::Filter { condition, input } if is_join => (input, None, Some(condition)),
        _ => return (vec![query], Vec::new()),
    };
    let (mut inputs, mut predicates) = flatten_inner_joins(*first_input);
    inputs.extend(other_input);
    predicates.extend(condition.into_iter().flat_map(split_conjuncts));
    (inputs, predicates)
}

/// Moves a semi or anti join, which only filters its left side, below the joins and renamings of that side.
pub fn push_down_semi_joins(query: &mut Query) {
    list_rewritable_inputs(query).into_iter().for_each(push_down_semi_joins);
    push_down_semi_join(query);
}

fn push_down_semi_join(query: &mut Query) {
    let Query::Join { join_type, condition: Some(condition), left, right, .. } = query else { return };
    if !join_type.is_semi_or_anti() || is_scan(left) {
        return;
    }
    let input_index = match &**left {
        Query::Select { columns, .. } if columns.iter().all(|(_, value)| value.as_column().is_some()) => {
            *condition = substitute_columns(condition, columns).expect("it only renames");
            0
        }
        Query::Join { join_type: lower_type, .. } if !lower_type.is_semi_or_anti() => {
            let side = JoinSide::BOTH.into_iter().find(|&side| {
                let columns = [left.inputs()[side as usize].column_names(), right.column_names()].concat();
                !lower_type.keeps_unmatched_rows(side.opposite()) && references_only(condition, &columns)
            });
            let Some(side) = side else { return };
            side as usize
        }
        _ => return,
    };
    let mut parent = left.take();
    let position = parent.inputs_mut().swap_remove(input_index);
    **left = position.take();
    *position = query.take();
    push_down_semi_join(position);
    *query = parent;
}

/// Removes an outer join if no column of its optional side is used, and duplicate rows are impossible or harmless.
pub fn remove_unused_outer_joins(query: &mut Query) {
    fn remove_join_below_select(query: &mut Query, allows_duplicates: bool) {
        let Query::Select { columns, input } = query else { return };
        let Query::Join { join_type, condition, left, right, .. } = &mut **input else { return };
        let [left_keys, right_keys] = list_key_columns(condition.as_ref(), left, right);
        let (preserved_side, optional_side, keys) = match join_type {
            JoinKind::LeftOuter => (left, right, right_keys),
            JoinKind::RightOuter => (right, left, left_keys),
            _ => return,
        };
        let preserved_columns = preserved_side.column_names();
        if columns.iter().all(|(_, value)| references_only(value, &preserved_columns))
            && (allows_duplicates || is_unique(optional_side, &keys, TableKeys::Unknown))
        {
            **input = preserved_side.take();
        }
    }
    match query {
        Query::Aggregate { functions, input, .. }
            if functions.iter().all(|(_, function)| ignores_duplicates(function)) =>
        {
            remove_join_below_select(input, true);
        }
        _ => remove_join_below_select(query, false),
    }
    list_rewritable_inputs(query).into_iter().for_each(remove_unused_outer_joins);
}

/// Computes each key expression below its join, so that every equality between the sides is `column = column`.
pub fn project_join_keys(query: &mut Query, names: &mut NameGenerator) {
    list_rewritable_inputs(query).into_iter().for_each(|input| project_join_keys(input, names));
    let column_names = query.column_names();
    let Query::Join { condition, left, right, .. } = query else { return };
    let columns = [left.column_names(), right.column_names()];
    let mut key_columns = [Vec::new(), Vec::new()];
    let mut conjuncts = Vec::new();
    for conjunct in condition.take().into_iter().flat_map(split_conjuncts) {
        let Some(keys) = as_key_pair(&conjunct, &columns).map(|keys| keys.map(Clone::clone)) else {
            conjuncts.push(conjunct);
            continue;
        };
        let key_pairs =
            if let Expression::Compare { operator: ComparisonOperator::NullSafeEqual, .. } = conjunct {
                let schema = left.schema();
                let default =
                    create_default_literal(keys[0].resolve_type(&|name| get_column_type(&schema, name)));
                let non_null_keys = keys.clone().map(|key| Expression::Coalesce(vec![key, default.clone()]));
                vec![non_null_keys, keys.map(Expression::is_null)]
            } else {
                vec![keys]
            };
        for mut keys in key_pairs {
            for (key, key_columns) in keys.iter_mut().zip(&mut key_columns) {
                if key.as_column().is_none() {
                    let name = names.create_name("join_key");
                    key_columns.push((name.clone(), std::mem::replace(key, Expression::Column(name))));
                }
            }
            let [left_key, right_key] = keys;
            conjuncts.push(left_key.compare(ComparisonOperator::Equal, right_key));
        }
    }
    *condition = combine_conjuncts(conjuncts);
    for (input, key_columns) in [left, right].into_iter().zip(key_columns) {
        replace_query(input, |input| input.append_columns(key_columns));
    }
    replace_query(query, |join| join.select_names(column_names));
}

fn create_default_literal(data_type: DataType) -> NamedExpression {
    let value = match data_type {
        DataType::String => Value::String(String::new()),
        _ if data_type.is_floating() => Value::Double(0.0),
        _ if data_type.is_wide_decimal() => Value::Decimal(0),
        _ => Value::Long(0),
    };
    Expression::Literal { value, data_type }
}
