//! Imports hash, object hash and sort aggregates: their mode and their record size per group.

use super::column_size::get_fixed_bytes;
use super::columns::{LIST_BYTES, is_list};
use super::context::StepContext;
use super::operators::BranchBuilder;
use super::pages::{self, BufferMetrics};
use crate::consumers::{BytesToBytesMap, SorterKind};
use crate::eventlog::{ColumnType, LoggedTask, Phase, SqlMetric};
use crate::memory::MemoryLayout;
use crate::metrics::{FunctionKind, OperatorKind};
use crate::scenario::imported::{
    CollectedList, Grouping, GroupingMode, ImportedObjectAggregate, ImportedOperator, KeyWidth,
};

/// A larger ratio means that the output took too little time to measure.
const MAX_INPUT_COST: f64 = 10.0;
/// A task with more groups than this is assumed to have no indivisible share.
const MAX_HOT_GROUP_COUNT: u64 = 32;

impl BranchBuilder<'_> {
    /// Adds the aggregate at `index`, and returns its output row count per task.
    pub fn add_aggregate(&mut self, index: usize, input: usize, input_rows: &[u64]) -> Vec<u64> {
        let context @ StepContext { tree, columns, .. } = self.context;
        let kind = tree[index].kind;
        let attributes = &tree[index].attributes;
        if attributes.keys.is_empty() && !attributes.values.iter().any(is_list) {
            return self.add_filter(index, input_rows.to_vec());
        }
        let groups = context.infer_grouping(index, self.count_output_rows(index, input_rows));
        let rows = groups.rows.clone();
        if groups.mode != GroupingMode::Partial {
            self.distribution_consumers.push(index);
        }
        if groups.mode == GroupingMode::Final && attributes.values.iter().any(is_list) {
            // No partitioning divides a group, so one of a task's few groups is marked as its hot key.
            let bound_fraction = |&group_count: &u64| {
                (
                    if (1..=MAX_HOT_GROUP_COUNT).contains(&group_count) {
                        1.0 / group_count as f64
                    } else {
                        0.0
                    },
                    1.0,
                )
            };
            self.hot_group_fractions = rows.iter().map(bound_fraction).collect();
        }
        self.operators.push(match kind {
            OperatorKind::HashAggregate => {
                let fast_map = context.infer_fast_map(index);
                let record_bytes = self.estimate_record_bytes(index, &groups, fast_map.is_some());
                let input_cost = self.measure_input_cost(index, input_rows);
                ImportedOperator::HashAggregate { record_bytes, fast_map, input_cost, groups }
            }
            _ => ImportedOperator::ObjectAggregate(ImportedObjectAggregate {
                row_bytes: self.estimate_sorted_row_bytes(index, input, input_rows),
                key_bytes: columns.estimate_key_bytes(tree, index, context.totals),
                radix_key: columns.is_radix_key(&attributes.keys),
                streaming: kind == OperatorKind::SortAggregate,
                list: context.infer_list(index, groups.mode),
                groups,
            }),
        });
        rows
    }

    /// The time per input row divided by that per output row, for an aggregate whose output is shuffled.
    fn measure_input_cost(&self, index: usize, input_rows: &[u64]) -> Option<f64> {
        let tree = &self.context.tree;
        tree.iter_ancestors(index).next().filter(|&parent| tree.is_shuffle(parent))?;
        let sum_metric =
            |metric| self.tasks.sum_metric(|task| task.metric(&tree[index], metric).unwrap_or(0)) as f64;
        let input_ms = sum_metric(SqlMetric::AggregationTime);
        let output_ms = self.tasks.sum_metric(|task| task.run_ms) as f64 - input_ms;
        let input_row_count: f64 = input_rows.iter().map(|&row_count| row_count as f64).sum();
        let cost = input_ms / input_row_count / (output_ms / sum_metric(SqlMetric::OutputRows));
        (cost > 1.0).then(|| cost.min(MAX_INPUT_COST))
    }

    /// The input row size of an object aggregate, which sorts rows with their keys after the sort fallback.
    fn estimate_sorted_row_bytes(&self, index: usize, input: usize, rows: &[u64]) -> f64 {
        let StepContext { tree, columns, totals, settings, .. } = self.context;
        let (estimate, is_measured) = columns.estimate_row_bytes(tree, input, totals);
        let layout = MemoryLayout::new(settings);
        let pair_overhead = SorterKind::KeyValue { is_radix_sortable: false }.record_overhead(settings);
        let key_overhead_bytes = columns.estimate_key_bytes(tree, index, totals) + pair_overhead as f64;
        let get_max_resident_bytes = |task: &LoggedTask| {
            if task.true_peak_bytes > 0 {
                task.true_peak_bytes
            } else {
                layout.get_pool_size(layout.mode).bytes
            }
        };
        let get_spilled_bytes =
            |task: &LoggedTask| task.metric(&tree[index], SqlMetric::SpillSize).unwrap_or(0);
        // The metric covers the output too, when a forced spill counts the pointer array.
        let excess_peak_count = 0.5 + self.bound_other_spills();
        let feasible_range = BufferMetrics::new(&self.tasks, rows, get_max_resident_bytes, get_spilled_bytes)
            .bound_spilled_record_bytes(estimate + key_overhead_bytes, layout.page_bytes, excess_peak_count);
        (pages::correct_estimate(estimate + key_overhead_bytes, feasible_range.filter(|_| !is_measured))
            - key_overhead_bytes)
            .max(0.0)
    }

    fn estimate_record_bytes(&self, index: usize, groups: &Grouping, has_fast_map: bool) -> f64 {
        let context @ StepContext { tree, columns, .. } = self.context;
        // A shuffled row has one null bitset for key and buffer, whereas a map record has two.
        let null_bitset_bytes = if tree[index].attributes.values.is_empty() { 0.0 } else { 8.0 };
        if let Some(shuffled_bytes) = context.get_shuffled_bytes(index, groups.mode) {
            return shuffled_bytes + null_bitset_bytes;
        }
        let attributes = &tree[index].attributes;
        let buffers =
            attributes.values.iter().map(|function| columns.get_buffer_layout(function).unwrap_or((1, 0.0)));
        let buffers = buffers.cycle().take(attributes.values.len() + attributes.hidden_value_count);
        let (field_count, bytes) = buffers.fold((0, 0.0), |sum, buffer| (sum.0 + buffer.0, sum.1 + buffer.1));
        let estimate =
            columns.estimate_key_bytes(tree, index, context.totals) + get_fixed_bytes(field_count) + bytes;
        let overhead = BytesToBytesMap::RECORD_OVERHEAD as f64;
        let feasible_range = BufferMetrics::from_operator(&tree[index], &self.tasks, &groups.rows)
            .bound_record_bytes(context.get_page_bytes(), BytesToBytesMap::estimate_array_bytes);
        (pages::correct_estimate(estimate + overhead, feasible_range.filter(|_| !has_fast_map)) - overhead)
            .max(0.0)
    }
}

impl StepContext<'_> {
    fn infer_grouping(&self, index: usize, rows: Vec<u64>) -> Grouping {
        let Self { tree, columns, totals, .. } = self;
        let attributes = &tree[index].attributes;
        let is_exchange_or_sort = |&other_index: &usize| {
            matches!(tree[other_index].kind, OperatorKind::Exchange | OperatorKind::Sort)
        };
        let is_paired_aggregate = |&other_index: &usize| {
            tree[other_index].kind.is_aggregate()
                && tree[other_index].attributes.keys.len() == attributes.keys.len()
        };
        let upstream = tree
            .iter_descendants(index)
            .find(|other_index| !is_exchange_or_sort(other_index))
            .filter(is_paired_aggregate);
        let downstream = tree
            .iter_ancestors(index)
            .find(|other_index| !is_exchange_or_sort(other_index))
            .filter(is_paired_aggregate);
        let has_result = attributes.values.iter().any(|function| function.phase == Phase::Final);
        let mode = match (upstream, downstream) {
            _ if attributes.values.iter().any(|function| function.phase == Phase::Partial) => {
                GroupingMode::Partial
            }
            (Some(_), _) => GroupingMode::Final,
            (None, Some(_)) if !has_result => GroupingMode::Partial,
            (None, _) => GroupingMode::Complete,
        };

        // The ordering of a sort or a merge join is preserved until the next exchange or aggregate.
        let is_key = |column| {
            columns
                .resolve_id(column)
                .is_some_and(|id| attributes.keys.iter().any(|key| columns.resolve_id(key) == Some(id)))
        };
        let ordering_index = tree.iter_descendants(index).find(|&other_index| {
            tree[other_index].kind.is_aggregate()
                || is_exchange_or_sort(&other_index)
                || tree[other_index].kind == OperatorKind::SortMergeJoin
        });
        let in_key_order = ordering_index
            .filter(|&other_index| {
                matches!(
                    tree[other_index].kind,
                    OperatorKind::Sort | OperatorKind::SortAggregate | OperatorKind::SortMergeJoin
                )
            })
            .is_some_and(|other_index| {
                let attributes = &tree[other_index].attributes;
                attributes.keys.first().into_iter().chain(attributes.other_keys.first()).any(is_key)
            });
        let distinct_count = downstream
            .filter(|_| mode == GroupingMode::Partial)
            .and_then(|downstream| totals.get_sum(&tree[downstream], SqlMetric::OutputRows));
        Grouping { mode, in_key_order, distinct: distinct_count, rows }
    }

    /// Spark generates a fast hash map for non-nested keys and fixed-width buffers, in a non-final aggregate.
    fn infer_fast_map(&self, index: usize) -> Option<KeyWidth> {
        let Self { tree, columns, .. } = self;
        let attributes = &tree[index].attributes;
        let is_fixed_width =
            |function| columns.get_buffer_layout(function).is_none_or(|(_, bytes)| bytes < 4.0);
        let iter_key_sizes = || attributes.keys.iter().map(|key| columns.get_size(key));
        // Generated code covers the operators between a `WholeStageCodegen` and its `InputAdapter`s.
        let wrapper =
            std::iter::successors(tree.get_parent(index), |&index| tree.get_parent(index)).find(|&index| {
                matches!(tree[index].kind, OperatorKind::WholeStageCodegen | OperatorKind::InputAdapter)
            });
        let is_generated = wrapper.is_some_and(|index| tree[index].kind == OperatorKind::WholeStageCodegen)
            && attributes
                .values
                .iter()
                .all(|function| function.phase != Phase::Final && is_fixed_width(function))
            && iter_key_sizes().all(|key| key.kind != ColumnType::Nested);
        is_generated.then(|| {
            if iter_key_sizes().all(|key| key.is_fixed()) { KeyWidth::Fixed } else { KeyWidth::Variable }
        })
    }

    /// The measured size of a key plus its buffer, if an adjacent shuffle transfers such rows.
    fn get_shuffled_bytes(&self, index: usize, mode: GroupingMode) -> Option<f64> {
        let adjacent_index = match mode {
            GroupingMode::Partial => self.tree.iter_ancestors(index).next(),
            GroupingMode::Final => self
                .tree
                .iter_descendants(index)
                .find(|&other_index| self.tree[other_index].kind != OperatorKind::Sort),
            GroupingMode::Complete => None,
        };
        self.totals.get_row_bytes(
            &self.tree[adjacent_index.filter(|&other_index| self.tree.is_shuffle(other_index))?],
        )
    }

    fn infer_list(&self, index: usize, mode: GroupingMode) -> Option<CollectedList> {
        let Self { tree, columns, totals, .. } = self;
        let attributes = &tree[index].attributes;
        let function = attributes.values.iter().find(|function| is_list(function))?;
        let item = columns.get_size(function);
        let item_bytes = if item.is_fixed() { 0.0 } else { item.bytes };
        let base_bytes =
            columns.sum_row_bytes(&attributes.keys) + 8.0 * attributes.values.len() as f64 + LIST_BYTES;
        let items_per_buffer = self
            .get_shuffled_bytes(index, mode)
            .map(|bytes| ((bytes - base_bytes) / (8.0 + item_bytes)).max(1.0));
        let get_output_rows =
            |index: usize| totals.get_sum(&tree[index], SqlMetric::OutputRows).map(|rows| rows.max(1) as f64);
        let items_per_row = match mode {
            GroupingMode::Partial => items_per_buffer.and_then(|item_count| {
                Some(
                    (item_count * get_output_rows(index)?
                        / tree.iter_descendants(index).find_map(get_output_rows)?)
                    .min(1.0),
                )
            }),
            GroupingMode::Final | GroupingMode::Complete => items_per_buffer,
        };
        Some(CollectedList {
            is_set: function.function == Some(FunctionKind::CollectSet),
            item_bytes,
            items_per_row: items_per_row.unwrap_or(1.0),
        })
    }
}
