//! Spark's `NestedColumnAliasing`: a struct of which only fields are used is replaced by them at its scan.

use super::attributes::{list_expressions_mut, list_references};
use super::{is_scan, list_rewritable_inputs, replace_query};
use crate::plan::expressions::{NameGenerator, NamedExpression, list_operands_mut, replace_with_columns};
use crate::plan::query::Query;
use crate::row::DataType;
use crate::row::expression::Expression;

/// Extracts the used fields of each table's struct columns. Column pruning then removes the structs.
pub fn prune_struct_fields(query: &mut Query, names: &mut NameGenerator) {
    let output_columns = query.column_names();
    for column in list_struct_columns(query).into_iter().filter(|column| !output_columns.contains(column)) {
        let mut paths = Vec::new();
        if collect_field_paths(query, &column, &mut paths) {
            let fields = Vec::from_iter(paths.into_iter().map(|path| (names.create_name("field"), path)));
            extract_fields(query, &column, &fields);
            replace_query(query, |query| query.select_names(output_columns.clone()));
        }
    }
}

fn list_struct_columns(query: &Query) -> Vec<String> {
    if !is_scan(query) {
        return query.inputs().into_iter().flat_map(list_struct_columns).collect();
    }
    let fields = query.schema().into_iter().filter(|field| matches!(field.data_type, DataType::Struct(_)));
    fields.map(|field| field.name).collect()
}

/// Collects the distinct field accesses on `column`. Returns false if an operator uses the whole struct.
fn collect_field_paths(query: &mut Query, column: &String, paths: &mut Vec<NamedExpression>) -> bool {
    fn count_paths(
        expression: &mut NamedExpression,
        column: &String,
        paths: &mut Vec<NamedExpression>,
    ) -> usize {
        let mut root = &*expression;
        while let Expression::Field { operand, .. } = root {
            root = operand;
        }
        if root.as_column() != Some(column) || root == expression {
            return list_operands_mut(expression)
                .into_iter()
                .map(|operand| count_paths(operand, column, paths))
                .sum();
        }
        if !paths.contains(expression) {
            paths.push(expression.clone());
        }
        1
    }
    let reference_count = list_references(query).iter().filter(|&name| name == column).count();
    let path_count: usize =
        list_expressions_mut(query).into_iter().map(|value| count_paths(value, column, paths)).sum();
    let passed_count = match query {
        Query::Select { columns, input } if input.column_names().contains(column) => {
            usize::from(columns.iter().any(|(name, _)| name == column))
        }
        Query::Union { inputs } if inputs.iter().any(|input| input.column_names().contains(column)) => {
            return false;
        }
        _ => 0,
    };
    reference_count == path_count + passed_count
        && list_rewritable_inputs(query).into_iter().all(|input| collect_field_paths(input, column, paths))
}

/// Computes `fields` above the scan of `column`, and passes them wherever it is passed.
fn extract_fields(query: &mut Query, column: &String, fields: &[(String, NamedExpression)]) {
    if is_scan(query) {
        if query.column_names().contains(column) {
            replace_query(query, |scan| scan.append_columns(fields.to_vec()));
        }
        return;
    }
    list_expressions_mut(query).into_iter().for_each(|value| replace_with_columns(value, fields));
    if let Query::Select { columns, .. } = query
        && columns.iter().any(|(name, _)| name == column)
    {
        columns.extend(fields.iter().map(|(name, _)| (name.clone(), Expression::Column(name.clone()))));
    }
    query.inputs_mut().into_iter().for_each(|input| extract_fields(input, column, fields));
}
