//! `group by`, with rollups, cubes and grouping sets.

use sqlparser::ast::{Expr, GroupByExpr, GroupByWithModifier, Spanned};
use sqlparser::tokenizer::Span;

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use super::function::Call;
use super::literal::create_int;
use super::scope::{Clause, Scope};
use crate::plan::expressions::{NamedExpression, is_constant, strip_id, to_column_expressions};
use crate::plan::query::Query;
use crate::row::DataType;
use crate::row::expression::{ArithmeticOperator, Expression};

/// A cube of 8 columns.
const MAX_GROUPING_SET_COUNT: usize = 256;
/// The grouping id is a long with a bit per key.
const MAX_GROUPING_SET_KEY_COUNT: usize = 62;

/// A call of `grouping` or `grouping_id`.
pub struct GroupingCall {
    id: String,
    /// Empty for `grouping_id()`.
    arguments: Vec<NamedExpression>,
    is_id: bool,
    span: Span,
}

/// The keys of an aggregate.
#[derive(Default)]
pub struct Grouping {
    keys: Vec<NamedExpression>,
    /// Each set lists indexes into `keys`. `None` for a plain `group by`.
    sets: Option<Vec<Vec<usize>>>,
}

impl Analyzer<'_> {
    /// Adds `call` to the grouping calls of `scope`, and returns its result.
    pub(super) fn convert_grouping_call(
        &mut self,
        call: &Call,
        scope: &mut Scope,
    ) -> SqlResult<NamedExpression> {
        if !matches!(scope.clause, Clause::Select | Clause::Having | Clause::OrderBy) {
            return Err(SqlError::in_expression(
                format!("`{}` is not allowed in {}", call.name, scope.clause),
                call.node,
            ));
        }
        let is_id = call.name == "grouping_id";
        if !is_id {
            call.check_argument_count(1, 1)?;
        }
        let arguments = call.arguments.iter().map(|node| self.analyze_expression(node, scope));
        let arguments: Vec<_> = arguments.collect::<SqlResult<_>>()?;
        if let Some(other) =
            scope.grouping_calls.iter().find(|other| other.is_id == is_id && other.arguments == arguments)
        {
            return Ok(Expression::Column(other.id.clone()));
        }
        let id = self.create_column(&call.name, if is_id { DataType::Long } else { DataType::Byte });
        scope.grouping_calls.push(GroupingCall { id: id.clone(), arguments, is_id, span: call.node.span() });
        Ok(Expression::Column(id))
    }

    /// Returns `None` without `group by`. The aliases of `scope` are the select list.
    pub(super) fn analyze_group_by(
        &mut self,
        clause: &GroupByExpr,
        scope: &mut Scope,
    ) -> SqlResult<Option<Grouping>> {
        scope.clause = Clause::GroupBy;
        let mut keys = Vec::new();
        let (items, modifiers) = match clause {
            GroupByExpr::Expressions(items, _) if items.is_empty() => return Ok(None),
            GroupByExpr::Expressions(items, modifiers) => (items, modifiers),
            GroupByExpr::All(modifiers) if modifiers.is_empty() => {
                for (_, value) in scope.aliases.iter().filter(|(_, value)| !scope.references_call(value)) {
                    get_or_add_key(&mut keys, value.clone());
                }
                return Ok(Some(Grouping { keys, sets: None }));
            }
            GroupByExpr::All(_) => {
                return Err(SqlError::unsupported("a modifier of `group by all`", clause.span()));
            }
        };
        let singletons = || items.iter().map(|item| vec![item.clone()]).collect();
        let items = match &modifiers[..] {
            [] => items.clone(),
            [GroupByWithModifier::Rollup] => vec![Expr::Rollup(singletons())],
            [GroupByWithModifier::Cube] => vec![Expr::Cube(singletons())],
            [GroupByWithModifier::GroupingSets(sets)] => {
                self.analyze_keys(items, &mut keys, scope)?;
                vec![sets.clone()]
            }
            _ => return Err(SqlError::unsupported("this modifier of `group by`", clause.span())),
        };
        let mut sets = vec![Vec::new()];
        let mut has_sets = false;
        for item in &items {
            let item_sets = match item {
                Expr::Rollup(groups) | Expr::Cube(groups) | Expr::GroupingSets(groups) => {
                    has_sets = true;
                    let groups = groups.iter().map(|group| self.analyze_keys(group, &mut keys, scope));
                    list_grouping_sets(item, groups.collect::<SqlResult<_>>()?)
                }
                Expr::Tuple(values) if values.is_empty() => continue,
                _ => vec![self.analyze_keys(std::slice::from_ref(item), &mut keys, scope)?],
            };
            if sets.len() * item_sets.len() > MAX_GROUPING_SET_COUNT {
                return Err(SqlError::over_limit("grouping sets", MAX_GROUPING_SET_COUNT, item.span()));
            }
            sets = sets
                .iter()
                .flat_map(|set| item_sets.iter().map(move |other| [&set[..], other].concat()))
                .collect();
        }
        if has_sets && keys.len() > MAX_GROUPING_SET_KEY_COUNT {
            return Err(SqlError::over_limit(
                "keys in grouping sets",
                MAX_GROUPING_SET_KEY_COUNT,
                clause.span(),
            ));
        }
        self.add_items(sets.len() * (keys.len() + scope.columns.len()), || clause.span())?;
        let sets = (has_sets && !keys.is_empty()).then_some(sets);
        Ok(Some(Grouping { keys, sets }))
    }

    /// Adds `nodes` to `keys`, and returns their indexes there.
    fn analyze_keys(
        &mut self,
        nodes: &[Expr],
        keys: &mut Vec<NamedExpression>,
        scope: &mut Scope,
    ) -> SqlResult<Vec<usize>> {
        let mut indexes = Vec::new();
        for node in nodes {
            let key = self.analyze_key_or_ordinal(node, scope)?;
            if scope.references_call(&key) {
                return Err(SqlError::in_expression(
                    "cannot group by an aggregate or a window function",
                    node,
                ));
            }
            indexes.push(get_or_add_key(keys, key));
        }
        Ok(indexes)
    }

    /// Adds the aggregates of `scope` to `input`. Returns the plan, and its columns that replace key expressions.
    pub(super) fn add_aggregate(
        &mut self,
        mut input: Query,
        grouping: Grouping,
        scope: &Scope,
    ) -> SqlResult<(Query, Vec<(String, NamedExpression)>)> {
        let Grouping { keys: mut key_values, sets } = grouping;
        let mut key_columns = Vec::new();
        let mut keys = Vec::new();
        let mut grouping_id = None;
        if let Some(sets) = &sets {
            for value in &key_values {
                let name = value.as_column().map_or("key", |id| strip_id(id));
                keys.push(self.create_column(name, self.get_type(value)));
            }
            key_columns = keys.iter().cloned().zip(key_values.iter().cloned()).collect();
            keys.push(self.create_column("spark_grouping_id", DataType::Long));
            grouping_id = keys.last().cloned().map(Expression::Column);
            input = self.add_expand(input, &key_values, sets, &mut keys);
        } else {
            if !key_values.iter().all(is_constant) {
                key_values.retain(|value| !is_constant(value));
            }
            keys.extend(key_values.iter().map(|value| self.get_or_add_column(value, &mut key_columns)));
            input = input.append_columns(key_columns.clone());
        }
        let mut grouping_columns = Vec::new();
        for call in &scope.grouping_calls {
            let Some(grouping_id) = grouping_id.clone() else {
                return Err(SqlError::new(
                    "this function needs `rollup`, `cube` or `grouping sets`",
                    call.span,
                ));
            };
            grouping_columns.push((call.id.clone(), build_grouping_value(call, grouping_id, &key_values)?));
        }
        let aggregate =
            Query::Aggregate { keys, functions: scope.aggregates.clone(), input: Box::new(input) };
        Ok((aggregate.append_columns(grouping_columns), key_columns))
    }

    /// Emits each row once per set, with nulls for the keys outside it. `keys` ends with the grouping id.
    fn add_expand(
        &mut self,
        input: Query,
        values: &[NamedExpression],
        sets: &[Vec<usize>],
        keys: &mut Vec<String>,
    ) -> Query {
        let mut key_columns = Vec::new();
        let ids = Vec::from_iter(values.iter().map(|value| self.get_or_add_column(value, &mut key_columns)));
        let get_mask = |set: &Vec<usize>| {
            (0..values.len()).fold(0, |mask, index| 2 * mask + i64::from(!set.contains(&index)))
        };
        let masks = Vec::from_iter(sets.iter().map(get_mask));
        let has_duplicates = (0..masks.len()).any(|index| masks[..index].contains(&masks[index]));
        if has_duplicates {
            keys.push(self.create_column("grouping_position", DataType::Int));
        }
        let (input_names, input_values): (Vec<_>, Vec<_>) =
            to_column_expressions(input.column_names()).into_iter().unzip();
        let create_projection = |(set_index, set): (usize, &Vec<usize>)| {
            let key_values = ids.iter().enumerate().map(|(index, id)| match set.contains(&index) {
                true => Expression::Column(id.clone()),
                false => Expression::null(self.column_types[id].clone()),
            });
            let position = has_duplicates.then(|| create_int(set_index as i64));
            input_values
                .iter()
                .cloned()
                .chain(key_values)
                .chain([Expression::long(masks[set_index])])
                .chain(position)
                .collect()
        };
        Query::Expand {
            names: [input_names, keys.clone()].concat(),
            projections: sets.iter().enumerate().map(create_projection).collect(),
            input: Box::new(input.append_columns(key_columns)),
        }
    }
}

fn get_or_add_key(keys: &mut Vec<NamedExpression>, key: NamedExpression) -> usize {
    keys.iter().position(|other| *other == key).unwrap_or_else(|| {
        keys.push(key);
        keys.len() - 1
    })
}

/// The sets of a rollup, a cube or a list of `groups`, in Spark's order. Stops soon after the limit on their count.
fn list_grouping_sets(item: &Expr, groups: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    match item {
        Expr::Rollup(_) => (0..=groups.len())
            .rev()
            .take(MAX_GROUPING_SET_COUNT + 1)
            .map(|count| groups[..count].concat())
            .collect(),
        Expr::Cube(_) => {
            let mut sets = vec![Vec::new()];
            for group in groups.iter().rev().take(MAX_GROUPING_SET_COUNT.ilog2() as usize + 1) {
                sets =
                    sets.iter().map(|set| [&group[..], set].concat()).chain(sets.iter().cloned()).collect();
            }
            sets
        }
        _ => groups,
    }
}

/// In `grouping_id` the last key is the lowest bit, and a bit is set if its key is not in the row's set.
fn build_grouping_value(
    call: &GroupingCall,
    grouping_id: NamedExpression,
    keys: &[NamedExpression],
) -> SqlResult<NamedExpression> {
    if call.is_id {
        if !call.arguments.is_empty() && call.arguments != keys {
            return Err(SqlError::new(
                "the arguments of `grouping_id` must be all grouping keys, in order",
                call.span,
            ));
        }
        return Ok(grouping_id);
    }
    let Some(bit_index) = keys.iter().rev().position(|key| *key == call.arguments[0]) else {
        return Err(SqlError::new("the argument of `grouping` is not a grouping key", call.span));
    };
    let apply = |operator, left, right| Expression::Arithmetic {
        operator,
        left: Box::new(left),
        right: Box::new(Expression::long(right)),
        data_type: DataType::Long,
    };
    let shifted_id = apply(ArithmeticOperator::IntegralDivide, grouping_id, 1 << bit_index);
    Ok(apply(ArithmeticOperator::Remainder, shifted_id, 2).cast(DataType::Byte))
}
