//! Plans a projection, folding column selection into the operator below it.

use crate::plan::expressions::{NamedExpression, strip_id};
use crate::plan::stage::{PhysicalOperator, PlanNode};
use crate::row::Schema;
use crate::row::expression::Expression;

/// Folds column selection into a scan, a join or a generator, and omits a projection that only renames.
pub fn plan_projection(
    mut input: PlanNode,
    columns: &[(String, NamedExpression)],
    schema: Schema,
) -> PlanNode {
    drop_unused_columns(&mut input, columns);
    let expressions: Vec<_> = columns.iter().map(|(_, value)| input.bind_expression(value)).collect();
    let sources = Vec::from_iter(expressions.iter().map(|value| value.as_column().copied()));
    let layout = input.layout.remap_columns(&sources);
    let has_alias = (columns.iter())
        .any(|(name, value)| value.as_column().is_none_or(|source| strip_id(source) != strip_id(name)));
    match (&mut input.operator, sources.into_iter().collect::<Option<Vec<_>>>()) {
        // Over a cache the projection adds an RDD id, which seeds later global sorts.
        (PhysicalOperator::CacheScan { .. }, _) if has_alias => {
            input = input.with_operator(PhysicalOperator::Project(expressions));
        }
        (_, Some(indexes)) if indexes.iter().copied().eq(0..input.schema.len()) => {}
        (PhysicalOperator::Join { join, .. }, Some(indexes)) => {
            join.output = indexes.iter().map(|&index| join.output[index]).collect();
        }
        (PhysicalOperator::Aggregate(aggregate), _)
            if aggregate.functions.len() == 1
                && let [keys @ .., Expression::Slice { list, length }] = &expressions[..]
                && *list == aggregate.keys.len()
                && keys.iter().all(|key| !key.list_columns().contains(&list)) =>
        {
            aggregate.max_list_item_count = *length;
            input = input.with_operator(PhysicalOperator::Project(expressions));
        }
        _ => input = input.with_operator(PhysicalOperator::Project(expressions)),
    }
    PlanNode { schema, layout, ..input }
}

/// Restricts the output of an operator that selects its own columns to those that `projection` references.
fn drop_unused_columns(node: &mut PlanNode, projection: &[(String, NamedExpression)]) {
    fn retain_used<T>(items: &mut Vec<T>, is_used: &[bool]) {
        let mut flags = is_used.iter();
        items.retain(|_| flags.next().is_none_or(|is_used| *is_used));
    }
    let references = Vec::from_iter(projection.iter().flat_map(|(_, value)| value.list_columns()));
    let mut is_used = Vec::from_iter(node.schema.iter().map(|field| references.contains(&&field.name)));
    match &mut node.operator {
        PhysicalOperator::Scan { columns, .. } | PhysicalOperator::CacheScan { columns, .. } => {
            retain_used(columns, &is_used);
        }
        PhysicalOperator::Generate { columns, .. } => {
            is_used[columns.len()..].fill(true);
            retain_used(columns, &is_used);
        }
        PhysicalOperator::Join { join, .. } => retain_used(&mut join.output, &is_used),
        _ => return,
    }
    retain_used(&mut node.schema, &is_used);
    let sources = Vec::from_iter((0..is_used.len()).filter(|&index| is_used[index]).map(Some));
    node.layout = node.layout.remap_columns(&sources);
}
