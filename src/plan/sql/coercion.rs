//! Spark's implicit casts, and the result types of arithmetic.

use std::sync::Arc;

use sqlparser::ast::Expr;

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use crate::plan::expressions::{NamedExpression, get_long_literal};
use crate::plan::logical::fold_if_constant;
use crate::row::expression::{ArithmeticOperator, ComparisonOperator, Expression};
use crate::row::{DataType, can_cast};

/// A decimal result that exceeds the maximum precision keeps at least this many fraction digits.
const MIN_ADJUSTED_SCALE: u8 = 6;
/// In the order of widening.
const NUMBER_TYPES: [DataType; 6] =
    [DataType::Byte, DataType::Short, DataType::Int, DataType::Long, DataType::Float, DataType::Double];

/// The type of the literal `null`, which converts to any other. No value has it, since a struct has fields.
pub fn create_null_type() -> DataType {
    DataType::Struct(Arc::new([]))
}

/// Spark's name of `data_type`.
pub fn format_type(data_type: &DataType) -> String {
    if *data_type == create_null_type() { "void".to_owned() } else { data_type.to_string() }
}

impl Analyzer<'_> {
    /// Casts `value` to `data_type`, which must be possible.
    pub(super) fn cast_to(&self, value: NamedExpression, data_type: &DataType) -> NamedExpression {
        match self.get_type(&value) {
            source_type if source_type == *data_type => value,
            source_type if source_type == create_null_type() => Expression::null(data_type.clone()),
            _ => self.fold(value.cast(data_type.clone())),
        }
    }

    /// Evaluates `value` if its operands are literals.
    pub(super) fn fold(&self, value: NamedExpression) -> NamedExpression {
        fold_if_constant(value, self.settings.ansi_enabled)
    }

    /// Casts `value`, which is a part of `node`. Rejects a literal that cannot be converted.
    pub(super) fn try_cast(
        &self,
        value: NamedExpression,
        data_type: &DataType,
        node: &Expr,
    ) -> SqlResult<NamedExpression> {
        let source_type = self.get_type(&value);
        if source_type != create_null_type()
            && source_type != *data_type
            && !can_cast(&source_type, data_type)
        {
            return Err(SqlError::unsupported_expression(
                format!("a cast from {source_type} to {data_type}"),
                node,
            ));
        }
        match self.cast_to(value, data_type) {
            Expression::Cast { operand, .. }
                if matches!(*operand, Expression::Literal { .. })
                    && !data_type.is_nested()
                    && *data_type != DataType::Binary =>
            {
                Err(SqlError::in_expression(
                    format!("this {source_type} literal is not a valid {data_type}"),
                    node,
                ))
            }
            value => Ok(value),
        }
    }

    /// Checks that `value`, the analysis of `node`, is a condition.
    pub(super) fn expect_boolean(&self, value: NamedExpression, node: &Expr) -> SqlResult<NamedExpression> {
        match self.get_type(&value) {
            data_type if data_type == DataType::Boolean || data_type == create_null_type() => {
                Ok(self.cast_to(value, &DataType::Boolean))
            }
            data_type => {
                Err(SqlError::in_expression(format!("expected a boolean, but this is {data_type}"), node))
            }
        }
    }

    /// Checks that `value`, a part of `node`, can be compared, sorted and grouped.
    pub(super) fn check_orderable(&self, value: &NamedExpression, node: &Expr) -> SqlResult<()> {
        let data_type = self.get_type(value);
        if !data_type.is_orderable() {
            return Err(SqlError::unsupported_expression(
                format!("comparing values of type {data_type}"),
                node,
            ));
        }
        Ok(())
    }

    /// The type to which two results of `case` or `union` are cast, or with `is_operand` those of an operator.
    pub(super) fn find_common_type(
        &self,
        left: &DataType,
        right: &DataType,
        is_operand: bool,
    ) -> Option<DataType> {
        let is_ansi = self.settings.ansi_enabled;
        Some(match (left, right) {
            _ if left == right || *right == create_null_type() => left.clone(),
            _ if *left == create_null_type() => right.clone(),
            (DataType::Date, DataType::Timestamp) | (DataType::Timestamp, DataType::Date) => {
                DataType::Timestamp
            }
            _ if left.is_nested() || right.is_nested() => return can_cast(right, left).then(|| left.clone()),
            (DataType::String, other) | (other, DataType::String) => match other {
                _ if !is_ansi && !is_operand => DataType::String,
                _ if is_ansi && other.is_integral() => DataType::Long,
                DataType::Decimal { .. } => DataType::Double,
                DataType::Float if is_ansi => DataType::Double,
                _ => other.clone(),
            },
            _ if !left.is_numeric() || !right.is_numeric() => return None,
            (DataType::Decimal { .. }, _) | (_, DataType::Decimal { .. }) => {
                match (get_decimal_digits(left), get_decimal_digits(right)) {
                    (Some((left_integer_digits, left_scale)), Some((right_integer_digits, right_scale))) => {
                        let integer_digits = left_integer_digits.max(right_integer_digits);
                        let scale = left_scale.max(right_scale).min(DataType::MAX_PRECISION - integer_digits);
                        DataType::Decimal { precision: integer_digits + scale, scale }
                    }
                    _ => DataType::Double,
                }
            }
            _ if is_ansi && (left.is_floating() || right.is_floating()) => DataType::Double,
            _ => NUMBER_TYPES.into_iter().rfind(|data_type| data_type == left || data_type == right)?,
        })
    }

    /// Casts `values`, which are parts of `node`, to their common type.
    pub(super) fn unify_types(
        &self,
        values: Vec<NamedExpression>,
        is_operand: bool,
        node: &Expr,
    ) -> SqlResult<Vec<NamedExpression>> {
        let mut common_type = create_null_type();
        for data_type in values.iter().map(|value| self.get_type(value)) {
            common_type = self.find_common_type(&common_type, &data_type, is_operand).ok_or_else(|| {
                SqlError::in_expression(
                    format!("type mismatch: {common_type} and {data_type} have no common type"),
                    node,
                )
                .with_help("convert one of them with `cast`")
            })?;
        }
        values.into_iter().map(|value| self.try_cast(value, &common_type, node)).collect()
    }

    /// Returns `left operator right`, which is `node` or a part of it.
    pub(super) fn build_comparison(
        &self,
        operator: ComparisonOperator,
        operands: [NamedExpression; 2],
        node: &Expr,
    ) -> SqlResult<NamedExpression> {
        let mut operands = self.unify_types(self.narrow_literals(operands).into(), true, node)?;
        let (right, left) = (operands.remove(1), operands.remove(0));
        self.check_orderable(&left, node)?;
        let data_type = self.get_type(&left);
        if operator == ComparisonOperator::NullSafeEqual
            && (data_type.is_nested() || data_type == DataType::Binary)
        {
            return Err(SqlError::unsupported_expression(
                format!("`<=>` on {}", format_type(&data_type)),
                node,
            ));
        }
        Ok(self.fold(left.compare(operator, right)))
    }

    /// Returns `left operator right`, which is `node`.
    pub(super) fn build_arithmetic(
        &self,
        operator: ArithmeticOperator,
        operands: [NamedExpression; 2],
        node: &Expr,
    ) -> SqlResult<NamedExpression> {
        use ArithmeticOperator::{Add, Divide, IntegralDivide, Subtract};
        let mut operands = self.narrow_literals(operands);
        if operator == Add && self.get_type(&operands[1]) == DataType::Date {
            operands.reverse();
        }
        let [left_type, right_type] = operands.each_ref().map(|operand| self.get_type(operand));
        let (operand_types, data_type) = match (&left_type, &right_type, operator) {
            (DataType::Date, DataType::Byte | DataType::Short | DataType::Int, Add | Subtract) => {
                ([DataType::Date, DataType::Int], DataType::Date)
            }
            (DataType::Date | DataType::Timestamp, DataType::Date | DataType::Timestamp, Subtract) => {
                return Err(SqlError::unsupported_expression("intervals", node).with_help("use `datediff`"));
            }
            (DataType::Decimal { .. }, ..) | (_, DataType::Decimal { .. }, _)
                if let (Some(left), Some(right)) =
                    (get_decimal_digits(&left_type), get_decimal_digits(&right_type)) =>
            {
                let operand_types = [left, right].map(|(integer_digits, scale)| DataType::Decimal {
                    precision: integer_digits + scale,
                    scale,
                });
                (operand_types, get_decimal_result_type(operator, left, right))
            }
            _ => {
                let has_string = left_type == DataType::String || right_type == DataType::String;
                let operand_type = match self.find_common_type(&left_type, &right_type, true) {
                    Some(data_type) if data_type.is_integral() && operator == IntegralDivide => {
                        DataType::Long
                    }
                    Some(data_type) if data_type.is_numeric() && operator != IntegralDivide => {
                        let is_double = operator == Divide || has_string && !self.settings.ansi_enabled;
                        if is_double { DataType::Double } else { data_type }
                    }
                    _ => {
                        let [left_type, right_type] = [&left_type, &right_type].map(format_type);
                        let message = format!(
                            "type mismatch: this operator does not take {left_type} and {right_type}"
                        );
                        return Err(SqlError::in_expression(message, node));
                    }
                };
                ([operand_type.clone(), operand_type.clone()], operand_type)
            }
        };
        let [left, right] = operands;
        let left = Box::new(self.try_cast(left, &operand_types[0], node)?);
        let right = Box::new(self.try_cast(right, &operand_types[1], node)?);
        Ok(self.fold(Expression::Arithmetic { operator, left, right, data_type }))
    }

    /// Next to a decimal, an integer literal is a decimal of only as many digits as it has.
    fn narrow_literals(&self, operands: [NamedExpression; 2]) -> [NamedExpression; 2] {
        let has_decimal =
            operands.iter().any(|operand| matches!(self.get_type(operand), DataType::Decimal { .. }));
        operands.map(|operand| match get_long_literal(&operand) {
            Some(value) if has_decimal && self.get_type(&operand).is_integral() => {
                let precision = value.unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1;
                self.cast_to(operand, &DataType::Decimal { precision, scale: 0 })
            }
            _ => operand,
        })
    }
}

/// The digits before and after the point of a decimal, or of the decimal that holds an integral type.
fn get_decimal_digits(data_type: &DataType) -> Option<(u8, u8)> {
    match *data_type {
        DataType::Byte => Some((3, 0)),
        DataType::Short => Some((5, 0)),
        DataType::Int => Some((10, 0)),
        DataType::Long => Some((20, 0)),
        DataType::Decimal { precision, scale } => Some((precision - scale, scale)),
        _ => None,
    }
}

/// Takes each operand's digits before and after the point. Above the maximum precision, fraction digits are lost.
fn get_decimal_result_type(operator: ArithmeticOperator, left: (u8, u8), right: (u8, u8)) -> DataType {
    let (integer_digits, scale) = match operator {
        ArithmeticOperator::IntegralDivide => return DataType::Long,
        ArithmeticOperator::Add | ArithmeticOperator::Subtract => {
            (left.0.max(right.0) + 1, left.1.max(right.1))
        }
        ArithmeticOperator::Multiply => (left.0 + right.0 + 1, left.1 + right.1),
        ArithmeticOperator::Divide => {
            (left.0 + right.1, MIN_ADJUSTED_SCALE.max(left.1 + right.0 + right.1 + 1))
        }
        ArithmeticOperator::Remainder | ArithmeticOperator::Pmod => {
            (left.0.min(right.0), left.1.max(right.1))
        }
    };
    let scale = scale.min(DataType::MAX_PRECISION.saturating_sub(integer_digits).max(MIN_ADJUSTED_SCALE));
    DataType::Decimal { precision: (integer_digits + scale).min(DataType::MAX_PRECISION), scale }
}
