//! Plans an aggregate: partial before the shuffle and final after it, twice if it has distinct functions.

use super::layout::to_layout_order;
use super::strategy::LogicalNode;
use super::{PhysicalPlanner, to_ascending_order};
use crate::plan::query::create_field;
use crate::plan::stage::{
    Aggregate, AggregateCall, AggregateInput, AggregateMode, AggregateStrategy, LogicalLink,
    PhysicalOperator, PlanNode,
};
use crate::row::aggregation::Aggregation;
use crate::row::expression::Expression;

impl PhysicalPlanner<'_> {
    pub(super) fn plan_aggregate(
        &self,
        node: &LogicalNode,
        keys: &[String],
        functions: &[(String, Aggregation<String>)],
    ) -> PlanNode {
        let mut input = self.plan_node(&node.inputs[0]);
        let mut keys = input.get_column_indexes(keys);
        let mut calls = Vec::from_iter(functions.iter().map(|(_, function)| create_call(function, &input)));
        if let Some((_, distinct_function)) = functions.iter().find(|(_, function)| function.is_distinct) {
            let mut distinct_names = Vec::new();
            for name in distinct_function.arguments.iter().filter_map(Expression::as_column) {
                if !distinct_names.contains(name) {
                    distinct_names.push(name.clone());
                }
            }
            let key_count = keys.len();
            keys.extend(input.get_column_indexes(&distinct_names));
            let regular_calls = Vec::from_iter(
                calls
                    .iter()
                    .zip(functions)
                    .filter(|(_, (_, function))| !function.is_distinct)
                    .map(|(call, _)| call.clone()),
            );
            let mut merge_calls = create_merge_calls(&regular_calls, keys.len(), true).into_iter();
            let link = LogicalLink::Deduplication(node.preorder_index);
            input = self.plan_aggregate_phases(input, keys, regular_calls, true, link);

            let find_index = |name: &String| {
                key_count + distinct_names.iter().position(|other| other == name).expect("one distinct group")
            };
            for (call, (_, function)) in calls.iter_mut().zip(functions) {
                call.input = if function.is_distinct {
                    let arguments = function.map_columns(&mut |name| find_index(name)).arguments;
                    AggregateInput::Rows { arguments, filter: None }
                } else {
                    merge_calls.next().expect("one per regular function").input
                };
            }
            keys = (0..key_count).collect();
        }
        let link = LogicalLink::PartialAggregate(node.preorder_index);
        PlanNode {
            schema: node.schema.clone(),
            ..self.plan_aggregate_phases(input, keys, calls, false, link)
        }
    }

    /// Plans the partial aggregate of `calls`, the shuffle at `link`, and the aggregate that merges their buffers.
    fn plan_aggregate_phases(
        &self,
        input: PlanNode,
        keys: Vec<usize>,
        mut calls: Vec<AggregateCall>,
        emits_buffers: bool,
        link: LogicalLink,
    ) -> PlanNode {
        let started_exchange = self.exchanges.nodes_by_link.get(&link);
        // Without a shuffle, 4.3 combines the partial and final phases. 3.5 does so only for sort aggregates.
        let may_combine = self.settings.behavior().combines_adjacent_aggregates
            || self.replaces_hash_with_sort(&input, &keys);
        if may_combine
            && calls.iter().all(|call| !emits_buffers && matches!(call.input, AggregateInput::Rows { .. }))
            && started_exchange.is_none()
            && input.layout.distribution.satisfies_clustering(&keys)
        {
            calls.iter_mut().for_each(|call| call.emits_buffer = false);
            return self.create_aggregate(input, AggregateMode::Complete, keys, calls);
        }
        let key_indexes: Vec<_> = (0..keys.len()).collect();
        let merge_calls = create_merge_calls(&calls, keys.len(), emits_buffers);
        let partial_aggregate = started_exchange.cloned().unwrap_or_else(|| {
            let partial_aggregate = self.create_aggregate(input, AggregateMode::Partial, keys, calls);
            self.ensure_clustering(partial_aggregate, &key_indexes, link)
        });
        self.create_aggregate(partial_aggregate, AggregateMode::Final, key_indexes, merge_calls)
    }

    fn replaces_hash_with_sort(&self, input: &PlanNode, keys: &[usize]) -> bool {
        self.settings.replace_hash_with_sort_aggregate
            && !keys.is_empty()
            && input.layout.satisfies_order(&to_ascending_order(keys))
    }

    fn create_aggregate(
        &self,
        mut input: PlanNode,
        mode: AggregateMode,
        keys: Vec<usize>,
        calls: Vec<AggregateCall>,
    ) -> PlanNode {
        let strategy = if self.replaces_hash_with_sort(&input, &keys) {
            AggregateStrategy::Sorted
        } else if calls.iter().all(|call| call.function.has_mutable_buffer(&call.argument_types)) {
            AggregateStrategy::Hash
        } else if calls.iter().any(|call| call.function.has_object_buffer()) {
            AggregateStrategy::ObjectHash
        } else {
            input = self.ensure_order(input, to_ascending_order(&keys));
            AggregateStrategy::Sorted
        };
        let mut layout = input.layout.remap_columns(&Vec::from_iter(keys.iter().copied().map(Some)));
        let sorted_key_count = if strategy == AggregateStrategy::Sorted { keys.len() } else { 0 };
        layout.order = to_layout_order(&to_ascending_order(&Vec::from_iter(0..sorted_key_count)));

        let mut schema = Vec::from_iter(keys.iter().map(|&key| input.schema[key].clone()));
        for call in &calls {
            let data_types = match call.emits_buffer {
                true => call.list_buffer_types(),
                false => Vec::from_iter(call.function.resolve_type(&call.argument_types)),
            };
            schema.extend(data_types.into_iter().map(|data_type| create_field("buffer", data_type)));
        }
        let aggregate = Aggregate {
            strategy,
            mode,
            keys,
            functions: calls,
            input_schema: input.schema.clone(),
            max_list_item_count: u64::MAX,
        };
        PlanNode::new(PhysicalOperator::Aggregate(aggregate), vec![input], schema, layout)
    }
}

/// The partial call of `aggregation` over the rows of `input`.
fn create_call(aggregation: &Aggregation<String>, input: &PlanNode) -> AggregateCall {
    let aggregation = aggregation.map_columns(&mut |name| input.get_column_index(name));
    AggregateCall {
        argument_types: aggregation.list_argument_types(&|&index| input.schema[index].data_type.clone()),
        function: aggregation.function,
        input: AggregateInput::Rows { arguments: aggregation.arguments, filter: aggregation.filter },
        emits_buffer: true,
    }
}

/// The calls that merge the buffers of `calls`, which follow `key_count` keys.
fn create_merge_calls(calls: &[AggregateCall], key_count: usize, emits_buffer: bool) -> Vec<AggregateCall> {
    let mut next_column = key_count;
    let create_merge_call = |call: &AggregateCall| {
        let input = AggregateInput::Buffers { first_column: next_column };
        next_column += call.list_buffer_types().len();
        AggregateCall { input, emits_buffer, ..call.clone() }
    };
    calls.iter().map(create_merge_call).collect()
}
