//! Estimates the key counts and the groups of a task's aggregates.

use super::{
    HOT_KEY_POSITION, ImportedTaskEstimator, OperatorOutput, OperatorTotals, RowEstimate, TaskAssignment,
};
use crate::consumers::{ObjectFunction, RowStats};
use crate::engine::model::pipeline::{self, EstimatedOperator, KeyGrowth, ObjectGroups, PAIR_HEADER_BYTES};
use crate::plan::stage::AggregateMode;
use crate::replay::estimator::distinct_keys::{DistinctKeyModel, get_key_scale};
use crate::row::{DataType, ObjectBufferKind, ObjectBufferSize, UnsafeRow};
use crate::scenario::imported::{Grouping, GroupingMode, ImportedObjectAggregate};

impl ImportedTaskEstimator<'_> {
    pub(super) fn estimate_key_growth(
        &self,
        groups: &Grouping,
        input: &RowEstimate,
        task: &TaskAssignment,
        totals: OperatorTotals,
    ) -> KeyGrowth {
        let row_count = input.row_count.round();
        let (mut model, key_growth);
        if groups.mode == GroupingMode::Partial {
            // Keys recur across partial aggregates, so fit the key growth of the mean logged task.
            let task_count =
                input.weights.iter().map(|(_, weight)| weight).sum::<f64>().max(f64::MIN_POSITIVE);
            let logged_row_count = input.logged_row_count / task_count;
            model = DistinctKeyModel::fit(
                logged_row_count,
                input.sum_logged_rows(&groups.rows) / task_count,
                logged_row_count.max(1.0),
            );
            model = groups.distinct.map_or(model, |keys| model.fit_locality(totals.input_total, keys as f64));
            key_growth = get_key_scale(groups.distinct.unwrap_or(totals.max_task_row_count), totals.growth);
        } else {
            let logged_key_count: f64 = task
                .overlaps
                .iter()
                .map(|overlap| overlap.fraction * groups.rows[overlap.task_index] as f64)
                .sum();
            let map_count =
                input.map_count.filter(|_| groups.mode == GroupingMode::Final).map_or(row_count, f64::from);
            model = DistinctKeyModel::fit(
                row_count,
                logged_key_count * get_key_scale(totals.output_row_count as u64, totals.growth),
                map_count.max(1.0),
            );
            key_growth = 1.0;
        }
        if groups.in_key_order {
            model.locality = 1.0;
        }
        KeyGrowth::from_curve(|fraction| {
            (key_growth * model.estimate_key_count(fraction * row_count / key_growth))
                .max(row_count.min(fraction))
        })
    }

    pub(super) fn estimate_object_aggregate(
        &self,
        aggregate: &ImportedObjectAggregate,
        input: OperatorOutput,
        keys: KeyGrowth,
    ) -> EstimatedOperator {
        let RowEstimate { row_count, row_size_factor, compression_ratio, hot_fraction, map_count, .. } =
            input.estimate;
        let mut groups = Vec::new();
        let count = keys.total_key_count().round() as u64;
        let mut add_groups = |count: u64, fraction: f64, start: f64| {
            let total_item_count =
                aggregate.list.map_or(0.0, |list| row_count * row_size_factor * list.items_per_row);
            let item_count = (total_item_count * fraction / count as f64).round().max(1.0);
            let size = ObjectBufferSize {
                item_count: item_count as u64,
                variable_bytes: (item_count * aggregate.list.map_or(0.0, |list| list.item_bytes)) as u64,
            };
            groups.extend((count > 0).then(|| ObjectGroups {
                group_count: count,
                buffer_sizes: vec![size],
                start_fraction: start,
                key: None,
            }));
        };
        let has_hot_key = hot_fraction > 0.0 && count > 1 && aggregate.groups.mode != GroupingMode::Partial;
        add_groups(count - u64::from(has_hot_key), if has_hot_key { 1.0 - hot_fraction } else { 1.0 }, 0.0);
        add_groups(has_hot_key.into(), hot_fraction, HOT_KEY_POSITION);

        let mut input = input.into_pipeline(aggregate.row_bytes);
        if let Some(map_count) =
            map_count.filter(|_| has_hot_key && aggregate.groups.mode == GroupingMode::Final)
        {
            let segment_count = u64::from(map_count).clamp(1, input.rows.total.count.max(1));
            let hot_rows = RowStats {
                count: segment_count,
                bytes: (input.rows.total.bytes as f64 * hot_fraction) as u64,
            };
            (input.rows.large_rows, input.rows.segment_count) = (vec![hot_rows], segment_count);
        }
        let mode = match aggregate.groups.mode {
            GroupingMode::Partial => AggregateMode::Partial,
            GroupingMode::Final => AggregateMode::Final,
            GroupingMode::Complete => AggregateMode::Complete,
        };
        let has_strings = aggregate.list.is_some_and(|list| list.item_bytes > 0.0);
        let item_type = if has_strings { DataType::String } else { DataType::Long };
        let kind = if aggregate.list.is_some_and(|list| list.is_set) {
            ObjectBufferKind::Set(item_type)
        } else {
            ObjectBufferKind::List(item_type)
        };
        EstimatedOperator::ObjectAggregate(Box::new(pipeline::ObjectAggregateEstimate {
            input,
            functions: vec![ObjectFunction::new(kind, mode)],
            is_merging: mode == AggregateMode::Final,
            has_sorted_input: aggregate.groups.in_key_order,
            is_streaming: aggregate.streaming,
            key_bytes: aggregate.key_bytes,
            buffer_row_bytes: UnsafeRow::compute_fixed_bytes(1) as f64,
            is_radix_sortable: aggregate.radix_key,
            key_growth: keys,
            groups,
            max_output_item_count: u64::MAX,
            compression_model: self.create_spill_model(
                compression_ratio,
                aggregate.row_bytes,
                aggregate.key_bytes + PAIR_HEADER_BYTES as f64,
            ),
        }))
    }
}
