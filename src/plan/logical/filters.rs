//! Predicate pushdown, and the conversion of outer joins whose unmatched rows a filter drops.

use super::constraints::{as_not_null_operand, list_non_null_operands};
use super::properties::is_nullable;
use super::simplify::simplify_predicate;
use super::{is_scan, remove_operator, replace_query};
use crate::conf::Settings;
use crate::plan::expressions::{
    NamedExpression, combine_conjuncts, references_only, split_conjuncts, substitute_columns,
};
use crate::plan::query::Query;
use crate::plan::stage::{JoinKind, JoinSide};
use crate::row::Schema;
use crate::row::expression::Expression;

/// Moves each conjunct of a filter or a join condition to the deepest position that preserves the result.
pub fn push_down_filters(query: &mut Query, settings: &Settings) {
    push_predicates(query, Vec::new(), settings.ansi_enabled);
}

fn push_predicates(query: &mut Query, mut predicates: Vec<NamedExpression>, is_ansi: bool) {
    while let Query::Filter { condition, .. } = query {
        predicates.insert(0, condition.clone());
        remove_operator(query);
    }
    if !predicates.is_empty() {
        predicates = simplify_conjuncts(predicates, &query.schema(), is_ansi);
    }
    if is_scan(query) {
        return add_filter(query, predicates);
    }
    let pushable_columns = match &mut *query {
        Query::Select { columns, input } => {
            let mut pushed_predicates = Vec::new();
            predicates.retain(|predicate| {
                substitute_columns(predicate, columns)
                    .map(|predicate| pushed_predicates.push(predicate))
                    .is_none()
            });
            push_predicates(input, pushed_predicates, is_ansi);
            return add_filter(query, predicates);
        }
        Query::Union { inputs } => {
            let names = inputs[0].column_names();
            for input in inputs {
                let input_columns = input.column_names().into_iter().map(Expression::Column);
                let columns = Vec::from_iter(names.iter().cloned().zip(input_columns));
                let rename = |predicate| substitute_columns(predicate, &columns).expect("it only renames");
                push_predicates(input, predicates.iter().map(rename).collect(), is_ansi);
            }
            return;
        }
        Query::Join { .. } => {
            let retained_predicates = push_through_join(query, predicates, is_ansi);
            return add_filter(query, retained_predicates);
        }
        Query::Aggregate { keys, .. } if !keys.is_empty() => Some(keys.clone()),
        Query::Window { window, .. } => Some(window.keys.clone()),
        Query::Generate { input, .. }
        | Query::Repartition { input, .. }
        | Query::Coalesce { input, .. }
        | Query::Sort { input, .. } => Some(input.column_names()),
        _ => None,
    };
    let (pushed_predicates, retained_predicates) = predicates.into_iter().partition(|predicate| {
        pushable_columns.as_ref().is_some_and(|columns| references_only(predicate, columns))
    });
    push_predicates(query.inputs_mut().swap_remove(0), pushed_predicates, is_ansi);
    add_filter(query, retained_predicates);
}

/// Returns the distinct conjuncts of `predicates` that are not the literal true.
fn simplify_conjuncts(
    predicates: Vec<NamedExpression>,
    schema: &Schema,
    is_ansi: bool,
) -> Vec<NamedExpression> {
    let mut conjuncts = Vec::new();
    for predicate in predicates {
        for conjunct in split_conjuncts(simplify_predicate(predicate, schema, is_ansi)) {
            if conjunct != Expression::boolean(true) && !conjuncts.contains(&conjunct) {
                conjuncts.push(conjunct);
            }
        }
    }
    conjuncts
}

/// Spark retains redundant null checks. They change no metric, so they are omitted for speed.
fn add_filter(query: &mut Query, mut predicates: Vec<NamedExpression>) {
    let implied_operands: Vec<_> = (predicates.iter())
        .filter(|predicate| as_not_null_operand(predicate).is_none())
        .flat_map(list_non_null_operands)
        .cloned()
        .collect();
    predicates.retain(|predicate| {
        as_not_null_operand(predicate)
            .is_none_or(|operand| !implied_operands.contains(operand) && is_nullable(query, operand))
    });
    replace_query(query, |input| input.filter(combine_conjuncts(predicates)));
}

/// Returns the `predicates` that must stay above the join.
fn push_through_join(
    join: &mut Query,
    predicates: Vec<NamedExpression>,
    is_ansi: bool,
) -> Vec<NamedExpression> {
    let Query::Join { join_type, condition, left, right, .. } = join else { unreachable!("not a join") };
    let columns = [left.column_names(), right.column_names()];
    let [rejects_left, rejects_right] = columns
        .each_ref()
        .map(|columns| predicates.iter().any(|predicate| rejects_nulls(predicate, columns)));
    *join_type = match (*join_type, rejects_left, rejects_right) {
        (JoinKind::LeftOuter, _, true)
        | (JoinKind::RightOuter, true, _)
        | (JoinKind::FullOuter, true, true) => JoinKind::Inner,
        (JoinKind::FullOuter, true, false) => JoinKind::LeftOuter,
        (JoinKind::FullOuter, false, true) => JoinKind::RightOuter,
        (join_type, ..) => join_type,
    };
    let find_side = |predicate: &NamedExpression, is_eligible: &dyn Fn(JoinSide) -> bool| {
        (JoinSide::BOTH.into_iter())
            .find(|&side| is_eligible(side) && references_only(predicate, &columns[side as usize]))
    };
    let mut pushed_predicates = [Vec::new(), Vec::new()];
    let mut join_predicates = Vec::new();
    let mut retained_predicates = Vec::new();
    for predicate in predicates {
        match find_side(&predicate, &|side| !join_type.keeps_unmatched_rows(side.opposite())) {
            Some(side) => pushed_predicates[side as usize].push(predicate),
            None if *join_type == JoinKind::Inner => join_predicates.push(predicate),
            None => retained_predicates.push(predicate),
        }
    }
    let schema = [left.schema(), right.schema()].concat();
    for predicate in simplify_conjuncts(Vec::from_iter(condition.take()), &schema, is_ansi) {
        match find_side(&predicate, &|side| !join_type.keeps_unmatched_rows(side)) {
            Some(side) => pushed_predicates[side as usize].push(predicate),
            None => join_predicates.push(predicate),
        }
    }
    *condition = combine_conjuncts(join_predicates);
    let [left_predicates, right_predicates] = pushed_predicates;
    push_predicates(left, left_predicates, is_ansi);
    push_predicates(right, right_predicates, is_ansi);
    retained_predicates
}

/// Whether `predicate` is never true for a row in which all of `columns` are null.
fn rejects_nulls(predicate: &NamedExpression, columns: &[String]) -> bool {
    let is_among_columns = |operand: &NamedExpression| references_only(operand, columns);
    match predicate {
        Expression::And(left, right) => rejects_nulls(left, columns) || rejects_nulls(right, columns),
        Expression::Or(left, right) => rejects_nulls(left, columns) && rejects_nulls(right, columns),
        _ => list_non_null_operands(predicate).into_iter().any(is_among_columns),
    }
}
