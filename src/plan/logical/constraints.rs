//! Infers filters from join conditions, other filters and generators, as Spark's constraint propagation does.

use super::{is_scan, list_rewritable_inputs, replace_query};
use crate::plan::expressions::{
    NamedExpression, combine_conjuncts, is_constant, references_only, replace_with_columns, split_conjuncts,
    substitute_columns,
};
use crate::plan::query::Query;
use crate::plan::stage::{GeneratorSource, JoinKind, JoinSide};
use crate::row::DataType;
use crate::row::expression::{ComparisonOperator, Expression, Value};
use crate::scenario::KeyType;

/// Bounds the time that long chains of equalities take.
const MAX_CONSTRAINT_COUNT: usize = 200;

/// Adds the filters that `query` implies, directly below the operators that imply them.
pub fn infer_filters(query: &mut Query) {
    match query {
        Query::Filter { condition, input } => {
            let constraints = [list_constraints(input), split_conjuncts(condition.clone())].concat();
            let known_count = constraints.len();
            let mut predicates = split_conjuncts(condition.clone());
            predicates.extend(add_implied_constraints(constraints).drain(known_count..));
            *condition = combine_conjuncts(predicates).expect("a filter has a condition");
        }
        Query::Join { join_type, condition, is_subquery: false, left, right, .. } => {
            let conjuncts = condition.clone().map(split_conjuncts).unwrap_or_default();
            let side_constraints = [list_constraints(left), list_constraints(right)];
            let constraints =
                add_implied_constraints([conjuncts.clone(), side_constraints.concat()].concat());
            for (side, input) in JoinSide::BOTH.into_iter().zip([left, right]) {
                if join_type.keeps_unmatched_rows(side) {
                    continue;
                }
                let columns = input.column_names();
                let null_checks = (conjuncts.iter().flat_map(list_non_null_operands))
                    .map(|operand| operand.clone().is_null().negate());
                let predicates = null_checks
                    .chain(constraints.iter().cloned())
                    .filter(|predicate| {
                        references_only(predicate, &columns)
                            && !side_constraints[side as usize].contains(predicate)
                    })
                    .chain(conjuncts.iter().filter_map(|conjunct| extract_predicate(conjunct, &columns)))
                    .collect();
                replace_query(input, |input| input.filter(combine_conjuncts(predicates)));
            }
        }
        Query::Generate { source: GeneratorSource::Array(array), is_outer: false, input, .. }
            if array.as_column().is_some() =>
        {
            let zero = Expression::Literal { value: Value::Long(0), data_type: DataType::Int };
            let has_items =
                Expression::Size(Box::new(array.clone())).compare(ComparisonOperator::Greater, zero);
            replace_query(input, |input| input.filter(Some(has_items)));
        }
        _ => {}
    }
    list_rewritable_inputs(query).into_iter().for_each(infer_filters);
}

/// The operand of `predicate`, if it is `operand is not null`.
pub fn as_not_null_operand(predicate: &NamedExpression) -> Option<&NamedExpression> {
    let Expression::Not(check) = predicate else { return None };
    let Expression::IsNull(operand) = &**check else { return None };
    Some(operand)
}

/// The columns and struct fields that are not null if `predicate` is true.
pub fn list_non_null_operands(predicate: &NamedExpression) -> Vec<&NamedExpression> {
    fn list_null_intolerant_operands(expression: &NamedExpression) -> Vec<&NamedExpression> {
        fn is_field_path(expression: &NamedExpression) -> bool {
            match expression {
                Expression::Field { operand, .. } => is_field_path(operand),
                _ => expression.as_column().is_some(),
            }
        }
        match expression {
            _ if is_field_path(expression) => vec![expression],
            Expression::Compare { operator: ComparisonOperator::NullSafeEqual, .. } => Vec::new(),
            Expression::Compare { .. }
            | Expression::Arithmetic { .. }
            | Expression::Cast { .. }
            | Expression::In { .. }
            | Expression::Not(_) => {
                expression.list_operands().into_iter().flat_map(list_null_intolerant_operands).collect()
            }
            _ => Vec::new(),
        }
    }
    list_null_intolerant_operands(as_not_null_operand(predicate).unwrap_or(predicate))
}

/// Spark's `PushExtraPredicateThroughJoin`: the strongest predicate over `columns` that `predicate` implies.
fn extract_predicate(predicate: &NamedExpression, columns: &[String]) -> Option<NamedExpression> {
    match predicate {
        Expression::And(left, right) => combine_conjuncts(
            [left, right].into_iter().filter_map(|side| extract_predicate(side, columns)).collect(),
        ),
        Expression::Or(left, right) => {
            Some(extract_predicate(left, columns)?.or(extract_predicate(right, columns)?))
        }
        _ => references_only(predicate, columns).then(|| predicate.clone()),
    }
}

/// The predicates that Spark knows to hold for every row of `query`.
fn list_constraints(query: &Query) -> Vec<NamedExpression> {
    let mut constraints = match query {
        _ if is_scan(query) => Vec::new(),
        Query::Union { .. } | Query::Expand { .. } | Query::Join { join_type: JoinKind::FullOuter, .. } => {
            Vec::new()
        }
        Query::Filter { condition, input } => {
            let mut conjuncts = split_conjuncts(condition.clone());
            conjuncts.retain(|conjunct| !is_constant(conjunct) && !is_folded_into_generator(conjunct, input));
            [list_constraints(input), conjuncts].concat()
        }
        Query::Select { columns, input } => {
            let mut constraints = add_implied_constraints(list_constraints(input));
            constraints.iter_mut().for_each(|constraint| replace_with_columns(constraint, columns));
            constraints
        }
        Query::Join { join_type: JoinKind::RightOuter, right, .. } => list_constraints(right),
        Query::Join { join_type: JoinKind::Inner, condition, left, right, .. } => {
            let conjuncts = condition.clone().map(split_conjuncts).unwrap_or_default();
            [conjuncts, list_constraints(left), list_constraints(right)].concat()
        }
        _ => list_constraints(query.inputs()[0]),
    };
    let columns = query.column_names();
    constraints.retain(|constraint| references_only(constraint, &columns));
    constraints.truncate(MAX_CONSTRAINT_COUNT);
    constraints
}

/// Appends `p(b)` for each equality `a = b` and each constraint `p(a)` on a single column.
fn add_implied_constraints(mut constraints: Vec<NamedExpression>) -> Vec<NamedExpression> {
    let is_cast_column = |value: &NamedExpression| match value {
        Expression::Cast { operand, .. } => operand.as_column().is_some(),
        _ => false,
    };
    let mut replacements = Vec::new();
    for constraint in &constraints {
        let Expression::Compare { operator: ComparisonOperator::Equal, left, right } = constraint else {
            continue;
        };
        for (source, target) in [(left, right), (right, left)] {
            if let Some(name) = source.as_column()
                && (target.as_column().is_some() || is_cast_column(target))
            {
                replacements.push([(name.clone(), (**target).clone())]);
            }
        }
    }
    let mut index = 0;
    while index < constraints.len() && constraints.len() < MAX_CONSTRAINT_COUNT {
        for replacement in &replacements {
            let columns = constraints[index].list_columns();
            if !columns.is_empty()
                && columns.iter().all(|&column| *column == replacement[0].0)
                && let Some(implied_constraint) = substitute_columns(&constraints[index], replacement)
                && !constraints.contains(&implied_constraint)
            {
                constraints.push(implied_constraint);
            }
        }
        index += 1;
    }
    constraints
}

/// A hot or null value is generated by an `if` expression. Spark pushes a comparison with a literal into its
/// branches, after which the predicate no longer references the column.
fn is_folded_into_generator(predicate: &NamedExpression, input: &Query) -> bool {
    let (Query::Select { columns, .. }, [Query::Table { table, .. }]) = (input, &input.inputs()[..]) else {
        return false;
    };
    let operand = match predicate {
        Expression::Compare { left, right, .. } if is_constant(right) => left,
        Expression::In { operand, values } if values.len() == 1 => operand,
        _ => {
            return predicate
                .list_operands()
                .into_iter()
                .any(|operand| is_folded_into_generator(operand, input));
        }
    };
    let Some(index) = columns.iter().position(|(name, _)| operand.as_column() == Some(name)) else {
        return false;
    };
    match table.columns.get(index) {
        Some(column) => {
            column.null_per_million() > 0 || column.hot_per_million() > 0 && column.data_type.is_numeric()
        }
        None => {
            let has_replaced_keys = table.hot_per_million() > 0 || table.null_per_million() > 0;
            index == 0 && has_replaced_keys && table.key_type == KeyType::Long && table.buckets.is_none()
        }
    }
}
