//! Scalar expressions: operators, names, `case`, `in` and `cast`.

use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CaseWhen, CastKind, Expr, Ident, InTarget, Spanned, UnaryOperator,
};

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use super::literal::{convert_literal, convert_type, create_int};
use super::scope::{Scope, is_same_name};
use crate::plan::expressions::{NamedExpression, combine_conjuncts, count_expression_nodes};
use crate::row::DataType;
use crate::row::expression::{ArithmeticOperator, ComparisonOperator, Expression, Value};

/// The planner and the engines recurse over expressions on stacks of the default size.
const MAX_EXPRESSION_DEPTH: usize = 256;
/// Bounds the depth of an expression that aliases build up from one another.
const MAX_ALIAS_NODES: usize = 1000;

impl Analyzer<'_> {
    /// Resolves the names and types of `node`. Each aggregate or window call becomes a column that `scope` lists.
    pub(super) fn analyze_expression(
        &mut self,
        node: &Expr,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        self.add_items(1, || node.span())?;
        if scope.depth == MAX_EXPRESSION_DEPTH {
            return Err(SqlError::over_limit("levels in an expression", MAX_EXPRESSION_DEPTH, node.span()));
        }
        scope.depth += 1;
        let value = self.convert_expression(node, scope);
        scope.depth -= 1;
        Ok(self.fold(value?))
    }

    /// Analyzes `node`, which must be a boolean.
    pub(super) fn analyze_condition(&mut self, node: &Expr, scope: &mut Scope) -> SqlResult<NamedExpression> {
        let value = self.analyze_expression(node, scope)?;
        self.expect_boolean(value, node)
    }

    /// Analyzes `node`, by which rows are sorted, grouped or partitioned.
    pub(super) fn analyze_key(&mut self, node: &Expr, scope: &mut Scope) -> SqlResult<NamedExpression> {
        let value = self.analyze_expression(node, scope)?;
        self.check_orderable(&value, node)?;
        Ok(value)
    }

    /// Clones `value`, a part of `node`, and counts the copy toward the size of the plan.
    pub(super) fn copy_expression(
        &mut self,
        value: &NamedExpression,
        node: &Expr,
    ) -> SqlResult<NamedExpression> {
        self.add_items(count_expression_nodes(value), || node.span())?;
        Ok(value.clone())
    }

    fn convert_expression(&mut self, node: &Expr, scope: &mut Scope) -> SqlResult<NamedExpression> {
        let negate_if =
            |is_negated: bool, value: NamedExpression| if is_negated { value.negate() } else { value };
        match node {
            Expr::Identifier(name) => self.resolve_column(std::slice::from_ref(name), node, scope),
            Expr::CompoundIdentifier(parts) => self.resolve_column(parts, node, scope),
            Expr::CompoundFieldAccess { root, access_chain } => {
                let root = self.analyze_expression(root, scope)?;
                access_chain.iter().try_fold(root, |value, access| match access {
                    AccessExpr::Dot(Expr::Identifier(name)) => self.get_field(value, name),
                    _ => Err(SqlError::unsupported_expression("subscripts", node)),
                })
            }
            Expr::Value(literal) => convert_literal(&literal.value, false, node),
            Expr::Nested(operand) => self.analyze_expression(operand, scope),
            Expr::TypedString(literal) => match convert_type(&literal.data_type) {
                Some(data_type @ (DataType::Date | DataType::Timestamp)) => {
                    match self.try_cast(
                        convert_literal(&literal.value.value, false, node)?,
                        &data_type,
                        node,
                    )? {
                        Expression::Literal { value: Value::Null, .. } => Err(SqlError::in_expression(
                            format!("this literal is not a valid {data_type}"),
                            node,
                        )),
                        value => Ok(value),
                    }
                }
                _ => Err(SqlError::unsupported_expression("literals of this type", node)),
            },
            Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr, data_type, format: None } => {
                let data_type = convert_type(data_type)
                    .ok_or_else(|| SqlError::unsupported_expression("a cast to this type", node))?;
                let operand = self.analyze_expression(expr, scope)?;
                self.try_cast(operand, &data_type, node)
            }
            Expr::UnaryOp { op: UnaryOperator::Not | UnaryOperator::BangNot, expr } => {
                Ok(self.analyze_condition(expr, scope)?.negate())
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr }
                if let Expr::Value(literal) = &**expr
                    && let ast::Value::Number(..) = literal.value =>
            {
                convert_literal(&literal.value, true, node)
            }
            Expr::UnaryOp { op: sign @ (UnaryOperator::Minus | UnaryOperator::Plus), expr } => {
                let operand = self.analyze_expression(expr, scope)?;
                let negated_operand = self.build_negation(operand.clone(), node)?;
                Ok(if *sign == UnaryOperator::Minus { negated_operand } else { operand })
            }
            Expr::BinaryOp { left, op, right } => {
                self.convert_binary_operator(op, [left, right], node, scope)
            }
            Expr::IsNull(operand) | Expr::IsUnknown(operand) => {
                Ok(self.analyze_expression(operand, scope)?.is_null())
            }
            Expr::IsNotNull(operand) | Expr::IsNotUnknown(operand) => {
                let operand = self.analyze_expression(operand, scope)?;
                Ok(self.fold(operand.is_null()).negate())
            }
            Expr::IsTrue(operand)
            | Expr::IsNotTrue(operand)
            | Expr::IsFalse(operand)
            | Expr::IsNotFalse(operand) => {
                let literal = Expression::boolean(matches!(node, Expr::IsTrue(_) | Expr::IsNotTrue(_)));
                let test = self
                    .analyze_condition(operand, scope)?
                    .compare(ComparisonOperator::NullSafeEqual, literal);
                Ok(negate_if(matches!(node, Expr::IsNotTrue(_) | Expr::IsNotFalse(_)), test))
            }
            Expr::IsDistinctFrom(left, right) | Expr::IsNotDistinctFrom(left, right) => {
                let is_equal =
                    self.convert_binary_operator(&BinaryOperator::Spaceship, [left, right], node, scope)?;
                Ok(negate_if(matches!(node, Expr::IsDistinctFrom(..)), is_equal))
            }
            Expr::Between { expr, negated, low, high } => {
                let operand = self.analyze_expression(expr, scope)?;
                let lower_operands =
                    [self.copy_expression(&operand, node)?, self.analyze_expression(low, scope)?];
                let upper_operands = [operand, self.analyze_expression(high, scope)?];
                let lower_test =
                    self.build_comparison(ComparisonOperator::GreaterOrEqual, lower_operands, node)?;
                let upper_test =
                    self.build_comparison(ComparisonOperator::LessOrEqual, upper_operands, node)?;
                Ok(negate_if(*negated, lower_test.and(upper_test)))
            }
            Expr::In { expr, target: InTarget::List(items), negated, global: false } => {
                Ok(negate_if(*negated, self.convert_in_list(expr, items, node, scope)?))
            }
            Expr::Case { operand, conditions, else_result, .. } => {
                self.convert_case(operand.as_deref(), conditions, else_result.as_deref(), node, scope)
            }
            Expr::Struct { values, fields } if fields.is_empty() => self.convert_struct(values, scope),
            Expr::Tuple(values) if !values.is_empty() => self.convert_struct(values, scope),
            Expr::Function(function) => self.convert_function(function, node, scope),
            Expr::Subquery(_) => Err(SqlError::unsupported_expression("scalar subqueries", node)),
            Expr::Exists { .. } | Expr::In { target: InTarget::Subquery(_), .. } => {
                Err(SqlError::unsupported_expression(
                    "a subquery that is not a top-level condition of `where`",
                    node,
                ))
            }
            Expr::Like { .. } | Expr::ILike { .. } | Expr::RLike { .. } => {
                Err(SqlError::unsupported_expression("pattern matching", node))
            }
            Expr::Interval(_) => Err(SqlError::unsupported_expression("intervals", node)),
            _ => Err(SqlError::unsupported_expression("this expression", node)),
        }
    }

    fn resolve_column(&mut self, parts: &[Ident], node: &Expr, scope: &Scope) -> SqlResult<NamedExpression> {
        let (value, field_names) = scope.resolve_name(parts)?;
        let node_count = count_expression_nodes(&value);
        if node_count > MAX_ALIAS_NODES {
            return Err(SqlError::over_limit("nodes in a referenced alias", MAX_ALIAS_NODES, node.span()));
        }
        self.add_items(node_count - 1, || node.span())?;
        field_names.iter().try_fold(value, |value, name| self.get_field(value, name))
    }

    fn get_field(&self, value: NamedExpression, name: &Ident) -> SqlResult<NamedExpression> {
        let message = format!("no field `{}`", name.value);
        match self.get_type(&value) {
            DataType::Struct(fields) => {
                match fields.iter().position(|field| is_same_name(&field.name, &name.value)) {
                    Some(index) => Ok(Expression::Field { operand: Box::new(value), index }),
                    None => Err(SqlError::new(message, name.span)
                        .with_suggestion(&name.value, fields.iter().map(|field| field.name.as_str()))),
                }
            }
            data_type if data_type.is_nested() => {
                Err(SqlError::unsupported(format!("a field of {data_type}"), name.span))
            }
            data_type => Err(SqlError::new(format!("{message}: {data_type} is not a struct"), name.span)),
        }
    }

    /// Returns `-operand`, in the operand's type.
    pub(super) fn build_negation(&self, operand: NamedExpression, node: &Expr) -> SqlResult<NamedExpression> {
        let data_type = self.get_type(&operand);
        let factor_type = match data_type {
            DataType::Decimal { .. } => DataType::Decimal { precision: 1, scale: 0 },
            _ if data_type.is_numeric() => data_type.clone(),
            _ => {
                return Err(SqlError::in_expression(
                    format!("expected a number, but this is {data_type}"),
                    node,
                ));
            }
        };
        let (left, right) = (Box::new(operand), Box::new(self.cast_to(create_int(-1), &factor_type)));
        Ok(Expression::Arithmetic { operator: ArithmeticOperator::Multiply, left, right, data_type })
    }

    fn convert_binary_operator(
        &mut self,
        operator: &BinaryOperator,
        [left, right]: [&Expr; 2],
        node: &Expr,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        if let BinaryOperator::And | BinaryOperator::Or = operator {
            let (left, right) = (self.analyze_condition(left, scope)?, self.analyze_condition(right, scope)?);
            return Ok(if *operator == BinaryOperator::And { left.and(right) } else { left.or(right) });
        }
        let operands = [self.analyze_expression(left, scope)?, self.analyze_expression(right, scope)?];
        match operator {
            BinaryOperator::Plus => self.build_arithmetic(ArithmeticOperator::Add, operands, node),
            BinaryOperator::Minus => self.build_arithmetic(ArithmeticOperator::Subtract, operands, node),
            BinaryOperator::Multiply => self.build_arithmetic(ArithmeticOperator::Multiply, operands, node),
            BinaryOperator::Divide => self.build_arithmetic(ArithmeticOperator::Divide, operands, node),
            BinaryOperator::Modulo => self.build_arithmetic(ArithmeticOperator::Remainder, operands, node),
            BinaryOperator::MyIntegerDivide => {
                self.build_arithmetic(ArithmeticOperator::IntegralDivide, operands, node)
            }
            BinaryOperator::Eq => self.build_comparison(ComparisonOperator::Equal, operands, node),
            BinaryOperator::NotEq => {
                Ok(self.build_comparison(ComparisonOperator::Equal, operands, node)?.negate())
            }
            BinaryOperator::Spaceship => {
                self.build_comparison(ComparisonOperator::NullSafeEqual, operands, node)
            }
            BinaryOperator::Lt => self.build_comparison(ComparisonOperator::Less, operands, node),
            BinaryOperator::LtEq => self.build_comparison(ComparisonOperator::LessOrEqual, operands, node),
            BinaryOperator::Gt => self.build_comparison(ComparisonOperator::Greater, operands, node),
            BinaryOperator::GtEq => self.build_comparison(ComparisonOperator::GreaterOrEqual, operands, node),
            _ => Err(SqlError::unsupported_expression(format!("the operator `{operator}`"), node)),
        }
    }

    fn convert_in_list(
        &mut self,
        operand: &Expr,
        items: &[Expr],
        node: &Expr,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        let nodes = std::iter::once(operand).chain(items);
        let values = nodes.map(|node| self.analyze_key(node, scope)).collect::<SqlResult<_>>()?;
        let mut items = self.unify_types(values, true, node)?;
        let operand = items.remove(0);
        let mut values = Vec::new();
        let mut mismatches = Vec::new();
        for item in items {
            match item {
                Expression::Literal { value, .. } => values.push(value),
                _ => mismatches.push(
                    self.copy_expression(&operand, node)?.compare(ComparisonOperator::Equal, item).negate(),
                ),
            }
        }
        if !values.is_empty() {
            let test = Expression::In { operand: Box::new(operand), values };
            if mismatches.is_empty() {
                return Ok(test);
            }
            mismatches.push(test.negate());
        }
        Ok(combine_conjuncts(mismatches).map_or(Expression::boolean(false), Expression::negate))
    }

    fn convert_case(
        &mut self,
        operand: Option<&Expr>,
        branches: &[CaseWhen],
        otherwise: Option<&Expr>,
        node: &Expr,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        let operand = operand.map(|operand| self.analyze_expression(operand, scope)).transpose()?;
        let mut conditions = Vec::new();
        let mut results = Vec::new();
        for CaseWhen { condition, result } in branches {
            conditions.push(match &operand {
                Some(operand) => {
                    let operands =
                        [self.copy_expression(operand, node)?, self.analyze_expression(condition, scope)?];
                    self.build_comparison(ComparisonOperator::Equal, operands, condition)?
                }
                None => self.analyze_condition(condition, scope)?,
            });
            results.push(self.analyze_expression(result, scope)?);
        }
        results.extend(otherwise.map(|otherwise| self.analyze_expression(otherwise, scope)).transpose()?);
        self.build_case(conditions, results, node)
    }

    /// `results` has one entry per condition, and one more unless the default is null.
    pub(super) fn build_case(
        &self,
        conditions: Vec<NamedExpression>,
        results: Vec<NamedExpression>,
        node: &Expr,
    ) -> SqlResult<NamedExpression> {
        let results = self.unify_types(results, false, node)?;
        let otherwise =
            results.get(conditions.len()).cloned().unwrap_or(Expression::null(self.get_type(&results[0])));
        Ok(Expression::Case {
            branches: conditions.into_iter().zip(results).collect(),
            otherwise: Box::new(otherwise),
        })
    }

    fn convert_struct(&mut self, nodes: &[Expr], scope: &mut Scope) -> SqlResult<NamedExpression> {
        let mut fields = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let (name, node) = match node {
                Expr::Named { expr, name } => (name.value.clone(), &**expr),
                _ => (get_column_name(node).unwrap_or(format!("col{}", index + 1)), node),
            };
            fields.push((name, self.analyze_expression(node, scope)?));
        }
        self.build_struct(fields, &nodes[0])
    }
}

/// The last name in `node`, if it is a column or a field.
pub fn get_column_name(node: &Expr) -> Option<String> {
    match node {
        Expr::Identifier(name) => Some(name.value.clone()),
        Expr::CompoundIdentifier(parts) => parts.last().map(|name| name.value.clone()),
        Expr::Nested(operand) => get_column_name(operand),
        _ => None,
    }
}
