//! Spark's `RewriteDistinctAggregates`: several distinct argument lists become an `Expand` and two aggregates.

use super::{list_rewritable_inputs, replace_query};
use crate::plan::expressions::{NameGenerator, NamedExpression, is_constant, strip_id};
use crate::plan::query::{Query, get_column_type};
use crate::row::aggregation::{AggregateFunction, Aggregation};
use crate::row::expression::{ComparisonOperator, Expression, Value};
use crate::row::{DataType, Schema};

type NamedFunctions = Vec<(String, Aggregation<String>)>;

/// Afterwards the distinct functions of an aggregate have no filters, and all have the same columns as arguments.
pub fn rewrite_distinct_aggregates(query: &mut Query, names: &mut NameGenerator) {
    list_rewritable_inputs(query).into_iter().for_each(|input| rewrite_distinct_aggregates(input, names));
    let Query::Aggregate { keys, functions, input } = query else { return };
    let mut groups: Vec<Vec<NamedExpression>> = Vec::new();
    for (_, function) in functions.iter().filter(|(_, function)| function.is_distinct) {
        if find_group(&groups, function).is_none() {
            groups.push(function.arguments.clone());
        }
    }
    let has_filter = functions.iter().any(|(_, function)| function.is_distinct && function.filter.is_some());
    if groups.len() > 1 || has_filter {
        *query = expand_distinct_groups(keys, functions, input.take(), &groups, names);
        return;
    }
    let mut columns: Vec<(String, NamedExpression)> = Vec::new();
    let distinct_functions = functions.iter_mut().filter(|(_, function)| function.is_distinct);
    for argument in distinct_functions.flat_map(|(_, function)| &mut function.arguments) {
        if argument.as_column().is_none() {
            *argument = Expression::Column(get_or_add_column(&mut columns, argument, names));
        }
    }
    replace_query(input, |input| input.append_columns(columns));
}

/// The index of the group that has the arguments of `function`, in any order.
fn find_group(groups: &[Vec<NamedExpression>], function: &Aggregation<String>) -> Option<usize> {
    let is_subset =
        |left: &[NamedExpression], right: &[NamedExpression]| left.iter().all(|value| right.contains(value));
    groups
        .iter()
        .position(|group| is_subset(group, &function.arguments) && is_subset(&function.arguments, group))
}

fn get_or_add_column(
    columns: &mut Vec<(String, NamedExpression)>,
    value: &NamedExpression,
    names: &mut NameGenerator,
) -> String {
    if let Some((name, _)) = columns.iter().find(|(_, other)| other == value) {
        return name.clone();
    }
    let name = names.create_name(value.as_column().map_or("argument", |name| strip_id(name)));
    columns.push((name.clone(), value.clone()));
    name
}

fn create_group_id(id: usize) -> NamedExpression {
    Expression::Literal { value: Value::Long(id as i64), data_type: DataType::Int }
}

/// Group 0 has the inputs of the other functions, and group `i + 1` the arguments `groups[i]`. The first aggregate
/// removes the duplicates of each group and computes the other functions, whose results the second one selects.
fn expand_distinct_groups(
    keys: &[String],
    functions: &NamedFunctions,
    input: Query,
    groups: &[Vec<NamedExpression>],
    names: &mut NameGenerator,
) -> Query {
    let schema: Schema = input.schema();
    let get_type = |name: &String| get_column_type(&schema, name);
    let id_name = names.create_name("gid");
    let select_group =
        |id| Expression::Column(id_name.clone()).compare(ComparisonOperator::Equal, create_group_id(id));
    let (mut distinct_columns, mut filter_columns, mut regular_columns) =
        (Vec::new(), Vec::new(), Vec::new());
    let mut filter_group_ids = Vec::new();
    let (mut first_functions, mut second_functions) = (NamedFunctions::new(), NamedFunctions::new());
    let mut result_columns =
        Vec::from_iter(keys.iter().map(|key| (key.clone(), Expression::Column(key.clone()))));
    for (name, function) in functions {
        let mut function = function.clone();
        let result_name = names.create_name(strip_id(name));
        let mut result = Expression::Column(result_name.clone());
        if function.is_distinct {
            let id = 1 + find_group(groups, &function).expect("every distinct function has a group");
            for argument in &mut function.arguments {
                *argument = Expression::Column(get_or_add_column(&mut distinct_columns, argument, names));
            }
            let mut condition = select_group(id);
            if let Some(filter) = function.filter.take() {
                let [filter_name, max_name] = ["filter"; 2].map(|name| names.create_name(name));
                let arguments = vec![Expression::Column(filter_name.clone())];
                first_functions.push((max_name.clone(), Aggregation::new(AggregateFunction::Max, arguments)));
                filter_columns.push((filter_name, filter));
                filter_group_ids.push(id);
                condition = condition.and(Expression::Column(max_name));
            }
            second_functions
                .push((result_name, Aggregation { is_distinct: false, filter: Some(condition), ..function }));
        } else {
            for value in function.arguments.iter_mut().filter(|value| !is_constant(value)) {
                *value = Expression::Column(get_or_add_column(&mut regular_columns, value, names));
            }
            function.filter = function.filter.map(|filter| {
                filter.map_columns(&mut |name| {
                    get_or_add_column(&mut regular_columns, &Expression::Column(name.clone()), names)
                })
            });
            // Without keys and input rows, there is no row of group 0 to select.
            if matches!(
                function.function,
                AggregateFunction::Count | AggregateFunction::ApproxCountDistinct { .. }
            ) {
                result = Expression::Coalesce(vec![result, Expression::long(0)]);
            }
            let partial_name = names.create_name(strip_id(name));
            let first = Aggregation::new(
                AggregateFunction::First { ignores_nulls: true },
                vec![Expression::Column(partial_name.clone())],
            );
            first_functions.push((partial_name, function));
            second_functions.push((result_name, Aggregation { filter: Some(select_group(0)), ..first }));
        }
        result_columns.push((name.clone(), result));
    }

    let keep_if = |is_kept: bool, value: &NamedExpression| {
        if is_kept { value.clone() } else { Expression::null(value.resolve_type(&get_type)) }
    };
    let create_projection = |id: usize| {
        let is_argument = |value| id > 0 && groups[id - 1].contains(value);
        (keys.iter().cloned().map(Expression::Column))
            .chain(distinct_columns.iter().map(|(_, value)| keep_if(is_argument(value), value)))
            .chain([create_group_id(id)])
            .chain(
                filter_columns
                    .iter()
                    .zip(&filter_group_ids)
                    .map(|((_, value), other)| keep_if(*other == id, value)),
            )
            .chain(regular_columns.iter().map(|(_, value)| keep_if(id == 0, value)))
            .collect()
    };
    let first_id = usize::from(functions.iter().all(|(_, function)| function.is_distinct));
    let list_names =
        |columns: &[(String, NamedExpression)]| Vec::from_iter(columns.iter().map(|(name, _)| name.clone()));
    let first_keys = [keys.to_vec(), list_names(&distinct_columns), vec![id_name.clone()]].concat();
    let expand = Query::Expand {
        names: [first_keys.clone(), list_names(&filter_columns), list_names(&regular_columns)].concat(),
        projections: (first_id..=groups.len()).map(create_projection).collect(),
        input: Box::new(input),
    };
    let first = Query::Aggregate { keys: first_keys, functions: first_functions, input: Box::new(expand) };
    Query::Aggregate { keys: keys.to_vec(), functions: second_functions, input: Box::new(first) }
        .select(result_columns)
}
