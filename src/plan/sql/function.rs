//! Function calls, and the scalar functions.

use sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, NullTreatment, Spanned,
};

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use super::literal::create_int;
use super::scope::Scope;
use crate::plan::expressions::{NamedExpression, get_long_literal};
use crate::row::expression::{ArithmeticOperator, ComparisonOperator, Expression, Value};
use crate::row::{DataType, MAX_FIELD_COUNT};

/// Counts the fields of nested structs too, since each level can repeat the one below.
const MAX_STRUCT_FIELD_COUNT: usize = MAX_FIELD_COUNT;

/// The parts of a call that the analyzer reads.
pub struct Call<'a> {
    /// In lower case.
    pub name: String,
    /// Empty for `count(*)`.
    pub arguments: Vec<&'a Expr>,
    pub is_distinct: bool,
    pub ignores_nulls: bool,
    pub function: &'a Function,
    pub node: &'a Expr,
}

impl<'a> Call<'a> {
    /// Returns `None` unless `node` is a call without modifiers of one of the functions `names`.
    pub fn match_plain(node: &'a Expr, names: &[&str]) -> Option<Self> {
        let Expr::Function(function) = node else { return None };
        Self::new(function, node)
            .ok()
            .filter(|call| names.contains(&call.name.as_str()) && !call.has_modifier())
    }

    fn new(function: &'a Function, node: &'a Expr) -> SqlResult<Self> {
        let name = function.name.to_string().to_lowercase();
        let create_error = || SqlError::unsupported_expression(format!("this form of `{name}`"), node);
        let (FunctionArguments::List(list), FunctionArguments::None, []) =
            (&function.args, &function.parameters, &function.within_group[..])
        else {
            return Err(create_error());
        };
        let null_treatment = match list.clauses[..] {
            [] => function.null_treatment,
            [FunctionArgumentClause::IgnoreOrRespectNulls(null_treatment)] => Some(null_treatment),
            _ => return Err(create_error()),
        };
        let is_distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
        let arguments = match &list.args[..] {
            [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] if name == "count" && !is_distinct => {
                Vec::new()
            }
            [] if name == "count" => {
                return Err(SqlError::in_expression("`count` needs `*` or an argument", node));
            }
            arguments => (arguments.iter())
                .map(|argument| match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => Ok(argument),
                    _ => Err(create_error()),
                })
                .collect::<SqlResult<_>>()?,
        };
        let ignores_nulls = null_treatment == Some(NullTreatment::IgnoreNulls);
        Ok(Self { name, arguments, is_distinct, ignores_nulls, function, node })
    }

    /// Whether the call has `distinct`, `ignore nulls`, `filter` or `over`.
    pub fn has_modifier(&self) -> bool {
        self.is_distinct
            || self.ignores_nulls
            || self.function.filter.is_some()
            || self.function.over.is_some()
    }

    /// Checks that the number of arguments is from `min_count` to `max_count`.
    pub fn check_argument_count(&self, min_count: usize, max_count: usize) -> SqlResult<()> {
        if (min_count..=max_count).contains(&self.arguments.len()) {
            return Ok(());
        }
        let expected = match max_count {
            _ if min_count == max_count => min_count.to_string(),
            usize::MAX => format!("at least {min_count}"),
            _ => format!("{min_count} to {max_count}"),
        };
        let message = format!("`{}` takes {expected} arguments, but has {}", self.name, self.arguments.len());
        Err(SqlError::in_expression(message, self.node))
    }

    /// The error for a valid call that only Spark runs.
    pub fn create_unsupported_error(&self, condition: &str) -> SqlError {
        SqlError::unsupported_expression(format!("`{}` {condition}", self.name), self.node)
    }
}

impl Analyzer<'_> {
    pub(super) fn convert_function(
        &mut self,
        function: &Function,
        node: &Expr,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        let call = Call::new(function, node)?;
        if let Some(window) = &function.over {
            return self.convert_window_call(&call, window, scope);
        }
        if let Some(result) = self.convert_aggregate_call(&call, scope)? {
            return Ok(result);
        }
        let (min_count, max_count) = match call.name.as_str() {
            "grouping" | "grouping_id" if !call.has_modifier() => {
                return self.convert_grouping_call(&call, scope);
            }
            "isnull" | "isnotnull" | "abs" | "size" | "cardinality" | "to_date" => (1, 1),
            "nvl" | "ifnull" | "nullif" | "mod" | "pmod" | "date_add" | "date_sub" | "datediff" => (2, 2),
            "if" | "nvl2" | "slice" => (3, 3),
            "coalesce" | "named_struct" => (1, usize::MAX),
            name if super::window::is_window_function(name) => {
                return Err(SqlError::in_expression(format!("`{name}` needs `over`"), node));
            }
            name if super::generator::GENERATOR_NAMES.contains(&name) => {
                return Err(
                    call.create_unsupported_error("outside `lateral view` and the top of a select item")
                );
            }
            name => return Err(SqlError::unsupported_expression(format!("the function `{name}`"), node)),
        };
        if call.has_modifier() {
            return Err(SqlError::in_expression(
                format!("`{}` is not an aggregate function", call.name),
                node,
            ));
        }
        if call.name == "to_date" && call.arguments.len() == 2 {
            return Err(call.create_unsupported_error("with a format"));
        }
        call.check_argument_count(min_count, max_count)?;
        let arguments = call.arguments.iter().map(|argument| self.analyze_expression(argument, scope));
        let arguments = arguments.collect::<SqlResult<_>>()?;
        self.build_scalar_call(&call, arguments)
    }

    fn build_scalar_call(
        &mut self,
        call: &Call,
        mut arguments: Vec<NamedExpression>,
    ) -> SqlResult<NamedExpression> {
        let node = call.node;
        let first_type = self.get_type(&arguments[0]);
        let create_type_error = |expected: &str| {
            SqlError::in_expression(
                format!("`{}` takes {expected}, but this is {first_type}", call.name),
                call.arguments[0],
            )
        };
        let name = call.name.as_str();
        if let "coalesce" | "nvl" | "ifnull" = name {
            return Ok(Expression::Coalesce(self.unify_types(arguments, false, node)?));
        }
        if name == "named_struct" {
            let (pairs, rest) = arguments.as_chunks::<2>();
            let to_field = |[name, value]: &[NamedExpression; 2]| match name {
                Expression::Literal { value: Value::String(name), .. } => Some((name.clone(), value.clone())),
                _ => None,
            };
            let fields = pairs.iter().map(to_field).collect::<Option<_>>().filter(|_| rest.is_empty());
            let message = "`named_struct` takes pairs of a string literal and a value";
            return self.build_struct(fields.ok_or_else(|| SqlError::in_expression(message, node))?, node);
        }
        let first = arguments.remove(0);
        match name {
            "isnull" => Ok(first.is_null()),
            "isnotnull" => Ok(first.is_null().negate()),
            "if" => self.build_case(vec![self.expect_boolean(first, call.arguments[0])?], arguments, node),
            "nvl2" => self.build_case(vec![first.is_null().negate()], arguments, node),
            "nullif" => {
                let operands = [self.copy_expression(&first, node)?, arguments.remove(0)];
                let is_equal = self.build_comparison(ComparisonOperator::Equal, operands, node)?;
                self.build_case(vec![is_equal], vec![Expression::null(first_type.clone()), first], node)
            }
            "abs" => {
                let negation =
                    self.copy_expression(&first, node).and_then(|copy| self.build_negation(copy, node))?;
                let operands = [self.copy_expression(&first, node)?, create_int(0)];
                let is_negative = self.build_comparison(ComparisonOperator::Less, operands, node)?;
                self.build_case(vec![is_negative], vec![negation, first], node)
            }
            "mod" => self.build_arithmetic(ArithmeticOperator::Remainder, [first, arguments.remove(0)], node),
            "pmod" => self.build_arithmetic(ArithmeticOperator::Pmod, [first, arguments.remove(0)], node),
            "to_date" => self.try_cast(first, &DataType::Date, node),
            "date_add" | "date_sub" => {
                let operator =
                    if name == "date_add" { ArithmeticOperator::Add } else { ArithmeticOperator::Subtract };
                self.build_arithmetic(
                    operator,
                    [self.try_cast(first, &DataType::Date, node)?, arguments.remove(0)],
                    node,
                )
            }
            "datediff" => Ok(Expression::Arithmetic {
                operator: ArithmeticOperator::Subtract,
                left: Box::new(self.try_cast(first, &DataType::Date, node)?),
                right: Box::new(self.try_cast(arguments.remove(0), &DataType::Date, node)?),
                data_type: DataType::Int,
            }),
            "size" | "cardinality" => match first_type {
                DataType::Array(_) | DataType::Map(_) => Ok(Expression::Size(Box::new(first))),
                _ => Err(create_type_error("an array or a map")),
            },
            _ => match (first, self.get_integer(&arguments[0]), self.get_integer(&arguments[1])) {
                _ if first_type.item_type().is_none() => Err(create_type_error("an array")),
                (Expression::Column(list), Some(1), Some(length @ 0..)) => {
                    Ok(Expression::Slice { list, length: length as u64 })
                }
                _ => Err(call.create_unsupported_error("other than `slice(column, 1, literal)`")),
            },
        }
    }

    /// The value of an integer literal.
    pub(super) fn get_integer(&self, value: &NamedExpression) -> Option<i64> {
        get_long_literal(value).filter(|_| self.get_type(value).is_integral())
    }

    /// Analyzes `node`, which must be a constant integer in `range`.
    pub(super) fn analyze_integer(
        &mut self,
        node: &Expr,
        range: std::ops::RangeInclusive<i64>,
        scope: &mut Scope,
    ) -> SqlResult<i64> {
        let value = self.analyze_expression(node, scope)?;
        self.get_integer(&value).filter(|value| range.contains(value)).ok_or_else(|| {
            SqlError::in_expression(
                format!("expected a constant integer from {} to {}", range.start(), range.end()),
                node,
            )
        })
    }

    pub(super) fn build_struct(
        &self,
        fields: Vec<(String, NamedExpression)>,
        node: &Expr,
    ) -> SqlResult<NamedExpression> {
        fn count_fields(data_type: &DataType) -> usize {
            match data_type {
                DataType::Struct(fields) => {
                    fields.iter().map(|field| 1 + count_fields(&field.data_type)).sum()
                }
                _ => data_type.item_type().map_or(0, count_fields),
            }
        }
        let value = Expression::Struct(fields);
        if count_fields(&self.get_type(&value)) > MAX_STRUCT_FIELD_COUNT {
            return Err(SqlError::over_limit("fields in a struct", MAX_STRUCT_FIELD_COUNT, node.span()));
        }
        Ok(value)
    }
}
