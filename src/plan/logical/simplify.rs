//! Simplifies expressions, so that join keys, null checks and rank limits are recognized in any spelling.

use crate::plan::expressions::{
    NamedExpression, combine_conjuncts, get_long_literal, list_operands_mut, split_conjuncts,
};
use crate::plan::query::get_column_type;
use crate::row::expression::{ComparisonOperator, Expression};
use crate::row::{DataType, Schema, fold_constant};

/// Evaluates a scalar operator whose operands are all literals. One that fails is left to fail at run time.
pub fn fold_if_constant(expression: NamedExpression, is_ansi: bool) -> NamedExpression {
    let operands = expression.list_operands();
    if operands.is_empty() || !operands.iter().all(|operand| matches!(operand, Expression::Literal { .. })) {
        return expression;
    }
    let data_type = expression.resolve_type(&|_| unreachable!("a constant references no column"));
    if data_type.is_nested() || data_type == DataType::Binary {
        return expression;
    }
    fold_constant(&expression, is_ansi).map_or(expression, |value| Expression::Literal { value, data_type })
}

/// Applies Spark's boolean and comparison rules to a predicate over `schema`.
pub fn simplify_predicate(mut predicate: NamedExpression, schema: &Schema, is_ansi: bool) -> NamedExpression {
    for operand in list_operands_mut(&mut predicate) {
        *operand = simplify_predicate(std::mem::replace(operand, Expression::long(0)), schema, is_ansi);
    }
    match fold_if_constant(predicate, is_ansi) {
        Expression::And(left, right) => match (get_long_literal(&left), get_long_literal(&right)) {
            (Some(0), _) | (_, Some(1)) => *left,
            (Some(_), _) | (_, Some(_)) => *right,
            _ => Expression::And(left, right),
        },
        Expression::Or(left, right) => match (get_long_literal(&left), get_long_literal(&right)) {
            (Some(1), _) | (_, Some(0)) => *left,
            (Some(_), _) | (_, Some(_)) => *right,
            _ => extract_common_conjuncts(*left, *right),
        },
        Expression::Not(operand) => push_negation(*operand),
        Expression::Compare { operator, left, right } if matches!(*left, Expression::Literal { .. }) => {
            unwrap_cast(mirror_operator(operator), *right, *left, schema)
        }
        Expression::Compare { operator, left, right } => unwrap_cast(operator, *left, *right, schema),
        Expression::Field { operand, index } => match *operand {
            Expression::Struct(mut fields) => fields.swap_remove(index).1,
            operand => Expression::Field { operand: Box::new(operand), index },
        },
        predicate => predicate,
    }
}

/// Rewrites `(a and b) or (a and c)` as `a and (b or c)`.
fn extract_common_conjuncts(left: NamedExpression, right: NamedExpression) -> NamedExpression {
    let mut right_conjuncts = split_conjuncts(right);
    let (mut common_conjuncts, left_conjuncts): (Vec<_>, Vec<_>) =
        split_conjuncts(left).into_iter().partition(|conjunct| right_conjuncts.contains(conjunct));
    right_conjuncts.retain(|conjunct| !common_conjuncts.contains(conjunct));
    let remainders = combine_conjuncts(left_conjuncts).zip(combine_conjuncts(right_conjuncts));
    common_conjuncts.extend(remainders.map(|(left, right)| left.or(right)));
    combine_conjuncts(common_conjuncts).expect("a side without a remainder has a common conjunct")
}

fn push_negation(operand: NamedExpression) -> NamedExpression {
    use ComparisonOperator::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual, NullSafeEqual};
    match operand {
        Expression::Not(operand) => *operand,
        Expression::And(left, right) => push_negation(*left).or(push_negation(*right)),
        Expression::Or(left, right) => push_negation(*left).and(push_negation(*right)),
        Expression::Compare { operator, left, right } => match operator {
            Less => left.compare(GreaterOrEqual, *right),
            LessOrEqual => left.compare(Greater, *right),
            Greater => left.compare(LessOrEqual, *right),
            GreaterOrEqual => left.compare(Less, *right),
            Equal | NullSafeEqual => left.compare(operator, *right).negate(),
        },
        operand => operand.negate(),
    }
}

/// The operator that gives the same result with its operands swapped.
fn mirror_operator(operator: ComparisonOperator) -> ComparisonOperator {
    match operator {
        ComparisonOperator::Less => ComparisonOperator::Greater,
        ComparisonOperator::LessOrEqual => ComparisonOperator::GreaterOrEqual,
        ComparisonOperator::Greater => ComparisonOperator::Less,
        ComparisonOperator::GreaterOrEqual => ComparisonOperator::LessOrEqual,
        ComparisonOperator::Equal | ComparisonOperator::NullSafeEqual => operator,
    }
}

/// Compares an `int` with a literal directly, instead of casting it to `bigint`.
fn unwrap_cast(
    operator: ComparisonOperator,
    left: NamedExpression,
    right: NamedExpression,
    schema: &Schema,
) -> NamedExpression {
    match (left, right) {
        (Expression::Cast { operand, data_type: DataType::Long }, right)
            if get_long_literal(&right).is_some_and(|value| i32::try_from(value).is_ok())
                && operand.resolve_type(&|name| get_column_type(schema, name)) == DataType::Int =>
        {
            operand.compare(operator, fold_if_constant(right.cast(DataType::Int), true))
        }
        (left, right) => left.compare(operator, right),
    }
}
