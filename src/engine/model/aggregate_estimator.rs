//! Estimates an aggregate in one task from the statistics of its groups.

use super::pipeline::{
    EstimatedOperator, EstimatedPipeline, FastMapKeys, HashAggregateEstimate, ObjectAggregateEstimate,
    ObjectGroups,
};
use super::statistics::{GroupingEstimate, RecordLayout, RowStatistics};
use super::task_estimator::TaskEstimator;
use crate::consumers::{CostKind, FastHashMap, ObjectFunction, SorterKind};
use crate::plan::stage::{Aggregate, AggregateMode, AggregateStrategy, PlanNode};
use crate::row::ObjectBufferSize;

impl TaskEstimator<'_> {
    /// Returns the pipeline that computes `partition` of `node`, and the statistics of its output.
    pub(super) fn estimate_aggregate(
        &self,
        node: &PlanNode,
        aggregate: &Aggregate,
        partition: u32,
    ) -> (EstimatedPipeline, RowStatistics) {
        let (mut input, statistics) = self.estimate_task(node.child(), partition);
        let grouping = GroupingEstimate::new(&statistics, aggregate);
        input.has_sum_overflow |= grouping.has_sum_overflow;
        let Aggregate { strategy, keys, functions, .. } = aggregate;
        let buffer_row_bytes = aggregate.compute_buffer_row_bytes() as f64;
        let object_functions: Vec<_> = functions.iter().filter_map(ObjectFunction::from_call).collect();

        let operator = if !object_functions.is_empty() {
            let groups = grouping.groups.into_iter().map(|(range, buffer_stats)| ObjectGroups {
                group_count: range.group_count,
                start_fraction: range.start_fraction,
                key: range.key,
                buffer_sizes: (buffer_stats.iter().zip(functions))
                    .filter(|(_, call)| call.function.has_object_buffer())
                    .map(|(items, _)| ObjectBufferSize {
                        item_count: items.count,
                        variable_bytes: items.bytes,
                    })
                    .collect(),
            });
            let layout = RecordLayout::KeyValue(keys.clone());
            let key_types: Vec<_> = aggregate.key_types().collect();
            EstimatedOperator::ObjectAggregate(Box::new(ObjectAggregateEstimate {
                input,
                functions: object_functions,
                is_merging: aggregate.mode == AggregateMode::Final,
                has_sorted_input: grouping.input.is_sorted(),
                is_streaming: *strategy == AggregateStrategy::Sorted,
                key_bytes: grouping.input.estimate_column_bytes(keys),
                buffer_row_bytes,
                is_radix_sortable: SorterKind::is_radix_key(key_types.iter()),
                key_growth: grouping.key_growth,
                groups: groups.collect(),
                max_output_item_count: aggregate.max_list_item_count,
                compression_model: self.create_spill_model(node, &grouping.input, layout, true),
            }))
        } else if *strategy == AggregateStrategy::Sorted || keys.is_empty() && aggregate.uses_generated_code()
        {
            return (input.append_operator(CostKind::Project, grouping.output.to_rows()), grouping.output);
        } else {
            let fast_map_keys = FastHashMap::is_generated(self.settings, aggregate).then(|| FastMapKeys {
                is_fixed_width: FastHashMap::is_fixed_width(aggregate),
                key_spans: grouping.key_spans,
                null_key_count: grouping.null_key_count,
            });
            let layout = RecordLayout::Grouped(keys.len());
            EstimatedOperator::HashAggregate(Box::new(HashAggregateEstimate {
                input,
                key_growth: grouping.key_growth,
                follows_input_order: grouping.follows_input_order,
                record_bytes: grouping.key_bytes + buffer_row_bytes,
                fast_map_keys,
                compression_model: self.create_spill_model(node, &grouping.buffers, layout, true),
            }))
        };
        (EstimatedPipeline::new(grouping.output.to_rows(), operator), grouping.output)
    }
}
