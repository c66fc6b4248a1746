//! Column names and expressions of a logical plan.

use crate::row::expression::{ComparisonOperator, Expression, Value};

/// An expression over columns that are identified by name.
pub type NamedExpression = Expression<String>;

/// Substitution can double an expression at each projection, so rewrites stop at this size.
const MAX_SUBSTITUTED_NODES: usize = 1000;

/// Creates unique column names of the form `name#id`, as Spark prints an attribute and its `ExprId`.
#[derive(Default)]
pub struct NameGenerator {
    name_count: usize,
}

impl NameGenerator {
    /// Returns `name` with an id that this generator has not used.
    pub fn create_name(&mut self, name: &str) -> String {
        self.name_count += 1;
        format!("{name}#{}", self.name_count)
    }
}

/// Returns `name` without its `#id` suffix.
pub fn strip_id(name: &str) -> &str {
    match name.rsplit_once('#') {
        Some((base_name, id)) if id.parse::<usize>().is_ok() => base_name,
        _ => name,
    }
}

/// The columns of a `Select` that outputs `names` unchanged.
pub fn to_column_expressions(names: Vec<String>) -> Vec<(String, NamedExpression)> {
    names.into_iter().map(|name| (name.clone(), Expression::Column(name))).collect()
}

/// Returns the operands of a tree of `And`, from left to right.
pub fn split_conjuncts(expression: NamedExpression) -> Vec<NamedExpression> {
    match expression {
        Expression::And(left, right) => {
            let mut conjuncts = split_conjuncts(*left);
            conjuncts.extend(split_conjuncts(*right));
            conjuncts
        }
        _ => vec![expression],
    }
}

/// Returns the conjunction of `predicates` as a balanced tree, or `None` if there are none.
pub fn combine_conjuncts(mut predicates: Vec<NamedExpression>) -> Option<NamedExpression> {
    if predicates.len() <= 1 {
        return predicates.pop();
    }
    let right = combine_conjuncts(predicates.split_off(predicates.len().div_ceil(2)))?;
    Some(combine_conjuncts(predicates)?.and(right))
}

/// Whether `expression` references no column other than `columns`.
pub fn references_only(expression: &NamedExpression, columns: &[String]) -> bool {
    expression.list_columns().into_iter().all(|column| columns.contains(column))
}

/// Whether `expression` references no column.
pub fn is_constant(expression: &NamedExpression) -> bool {
    expression.list_columns().is_empty()
}

/// The value of an integral, boolean or date literal that is not null.
pub fn get_long_literal(expression: &NamedExpression) -> Option<i64> {
    match expression {
        Expression::Literal { value: Value::Long(value), .. } => Some(*value),
        _ => None,
    }
}

/// The size of the tree, in which each value of an `In` counts as a node.
pub fn count_expression_nodes(expression: &NamedExpression) -> usize {
    let value_count = if let Expression::In { values, .. } = expression { values.len() } else { 0 };
    1 + value_count + expression.list_operands().into_iter().map(count_expression_nodes).sum::<usize>()
}

/// The direct operands of `expression`.
pub fn list_operands_mut(expression: &mut NamedExpression) -> Vec<&mut NamedExpression> {
    match expression {
        Expression::Column(_)
        | Expression::Literal { .. }
        | Expression::HashModulo { .. }
        | Expression::Slice { .. } => Vec::new(),
        Expression::Cast { operand, .. }
        | Expression::Not(operand)
        | Expression::IsNull(operand)
        | Expression::In { operand, .. }
        | Expression::Field { operand, .. }
        | Expression::Size(operand) => vec![&mut **operand],
        Expression::Arithmetic { left, right, .. }
        | Expression::Compare { left, right, .. }
        | Expression::And(left, right)
        | Expression::Or(left, right) => vec![&mut **left, &mut **right],
        Expression::Case { branches, otherwise } => branches
            .iter_mut()
            .flat_map(|(condition, result)| [condition, result])
            .chain([&mut **otherwise])
            .collect(),
        Expression::Coalesce(operands) => operands.iter_mut().collect(),
        Expression::Struct(fields) => fields.iter_mut().map(|(_, field)| field).collect(),
    }
}

/// Replaces each largest subexpression that one of `columns` computes with a reference to that column.
pub fn replace_with_columns(expression: &mut NamedExpression, columns: &[(String, NamedExpression)]) {
    let find_name = |value: &NamedExpression| {
        columns.iter().find(|(_, other)| other == value).map(|(name, _)| name.clone())
    };
    if is_constant(expression) {
        return;
    }
    if let Some(name) = find_name(expression) {
        *expression = Expression::Column(name);
    } else if matches!(expression, Expression::Slice { .. } | Expression::HashModulo { .. }) {
        *expression = expression
            .map_columns(&mut |name| find_name(&Expression::Column(name.clone())).unwrap_or(name.clone()));
    } else {
        list_operands_mut(expression).into_iter().for_each(|operand| replace_with_columns(operand, columns));
    }
}

/// Replaces each reference to one of `columns` with its definition. Returns `None` if the result would grow too
/// large, or if an operand that must be a column would not be.
pub fn substitute_columns(
    expression: &NamedExpression,
    columns: &[(String, NamedExpression)],
) -> Option<NamedExpression> {
    fn requires_columns(expression: &NamedExpression) -> bool {
        matches!(expression, Expression::Slice { .. } | Expression::HashModulo { .. })
            || expression.list_operands().into_iter().any(requires_columns)
    }
    let find_definition =
        |name: &String| columns.iter().find(|(other, _)| other == name).map(|(_, value)| value);
    let definitions = expression.list_columns().into_iter().filter_map(find_definition);
    let added_count: usize = definitions.map(|value| count_expression_nodes(value) - 1).sum();
    let is_renaming = expression
        .list_columns()
        .into_iter()
        .all(|name| find_definition(name).is_none_or(|value| value.as_column().is_some()));
    let is_too_large = count_expression_nodes(expression) + added_count > MAX_SUBSTITUTED_NODES;
    (is_renaming || !(is_too_large || requires_columns(expression))).then(|| {
        expression.replace_columns(&mut |name| {
            find_definition(name).cloned().unwrap_or_else(|| Expression::Column(name.clone()))
        })
    })
}

/// If `predicate` is `=` or `<=>` between the two sides of a join, returns its left and its right key.
pub fn as_key_pair<'a>(
    predicate: &'a NamedExpression,
    columns: &[Vec<String>; 2],
) -> Option<[&'a NamedExpression; 2]> {
    let Expression::Compare {
        operator: ComparisonOperator::Equal | ComparisonOperator::NullSafeEqual,
        left,
        right,
    } = predicate
    else {
        return None;
    };
    [[&**left, &**right], [&**right, &**left]].into_iter().find(|keys| {
        keys.iter().zip(columns).all(|(key, columns)| !is_constant(key) && references_only(key, columns))
    })
}
