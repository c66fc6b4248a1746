//! The groups of one task's rows, as an aggregate, a window and a join need them.

use std::sync::Arc;

use super::column::Column;
use super::group_table::{GroupTable, TaskGroups, estimate_key_growth, list_group_ranges};
use super::matches::JoinInput;
use super::relation::Relation;
use super::rows::Probes;
use super::strata::{RowTotals, create_size_distribution};
use super::summary::{GroupItems, Summary};
use super::task::TaskSample;
use crate::consumers::{RelationStats, RowStats};
use crate::engine::model::pipeline::{GroupRange, KeyGrowth};
use crate::engine::model::statistics::{GroupingEstimate, RowStatistics};
use crate::plan::stage::{Aggregate, AggregateStrategy};
use crate::row::UnsafeRow;
use crate::row::expression::SortOrder;

/// Several keys that a join packs into a long are too sparse for a dense array.
const PACKED_KEY_RANGE: u64 = 1 << 48;

/// The means of a column of summaries in each class of groups.
struct SummaryMeans {
    summary: Summary,
    item_counts: Vec<f64>,
    item_bytes: Vec<f64>,
    retained_counts: Vec<f64>,
    retained_bytes: Vec<f64>,
}

impl SummaryMeans {
    /// `column` has a row for each sampled key of `table`.
    fn new(table: &GroupTable, column: &Column) -> Option<Self> {
        let summary = column.get_summary()?.clone();
        let count_retained = |id: usize| summary.count_retained_items(column.get_items(id));
        Some(Self {
            item_counts: table.average_groups(|id| column.get_items(id).count),
            item_bytes: table.average_groups(|id| column.get_items(id).item_bytes),
            retained_counts: table.average_groups(count_retained),
            retained_bytes: table.average_groups(|id| count_retained(id) * column.get_items(id).item_bytes),
            summary,
        })
    }

    /// The items of a whole group of the class, and those of its part in the task.
    fn list_items(&self, groups: &TaskGroups<'_>) -> [GroupItems; 2] {
        let items = GroupItems {
            count: self.item_counts[groups.class_id],
            item_bytes: self.item_bytes[groups.class_id],
        };
        [items, items.divide_by((groups.class.frequency.size / groups.size).max(1.0))]
    }

    /// The contents of the buffer of one of `groups`.
    fn estimate_buffer(&self, groups: &TaskGroups<'_>) -> RowStats {
        let [whole_count, local_count] =
            self.list_items(groups).map(|items| self.summary.count_retained_items(items));
        RowTotals {
            count: self.retained_counts[groups.class_id],
            bytes: self.retained_bytes[groups.class_id],
        }
        .scale_by(local_count / whole_count)
        .to_row_stats()
    }
}

/// The size of one column of an aggregate's output in each class of groups.
struct ColumnMeans {
    /// For a whole group.
    bytes: Vec<f64>,
    summaries: Option<SummaryMeans>,
}

impl ColumnMeans {
    fn estimate_bytes(&self, groups: &TaskGroups<'_>) -> f64 {
        let fraction = self.summaries.as_ref().map_or(1.0, |means| {
            let [whole_bytes, local_bytes] =
                means.list_items(groups).map(|items| means.summary.estimate_bytes(items));
            (local_bytes / whole_bytes).min(1.0)
        });
        self.bytes[groups.class_id] * fraction
    }
}

impl TaskSample {
    /// The input, the output and the buffers of `aggregate` in this task.
    pub fn estimate_grouping(&self, aggregate: &Aggregate) -> GroupingEstimate {
        let (context, keys) = (&*self.context, &aggregate.keys);
        let relation = self.relation.aggregate_rows(context, aggregate, self.split);
        let [buffer_columns, output_columns, first_fields] = list_aggregate_columns(aggregate);
        let table = self.relation.get_group_table(context, keys);
        let means = relation.get_derived(context, (), || {
            let create_means = |column: &Column| ColumnMeans {
                bytes: table.average_groups(|id| column.measure_value(id, 1.0)),
                summaries: SummaryMeans::new(&table, column),
            };
            Vec::from_iter(relation.sample.columns.iter().map(create_means))
        });
        let mut groups = table.select_groups(&self.selection);
        if let ([], [global_group]) = (&keys[..], &mut groups[..]) {
            (global_group.size, global_group.group_count) = (global_group.row_count(), 1.0);
        }

        let is_sorted = self.is_sorted_by(keys);
        let fixed_bytes = UnsafeRow::compute_fixed_bytes(output_columns.len()) as f64;
        let mut totals = Vec::from_iter(groups.iter().map(|groups| {
            let variable_bytes: f64 =
                output_columns.iter().map(|&column| means[column].estimate_bytes(groups)).sum();
            RowTotals { count: 1.0, bytes: fixed_bytes + variable_bytes }.scale_by(groups.group_count)
        }));
        let key_growth = if keys.is_empty() {
            KeyGrowth::uniform(self.rows.total.count, 1)
        } else {
            estimate_key_growth(&groups, is_sorted)
        };
        totals.extend(
            (keys.is_empty() && totals.is_empty()).then_some(RowTotals { count: 1.0, bytes: fixed_bytes }),
        );
        let rows = create_size_distribution(totals, 1);
        let create_output = |columns: &[usize]| {
            let relation = relation.select_columns(context, columns);
            let sample = Self::new(&self.context, relation, self.selection.clone(), self.split);
            Self {
                row_scale: (rows.total.count as f64
                    / sample.sum_selected_rows().count.max(f64::MIN_POSITIVE))
                .min(f64::MAX),
                rows: rows.clone(),
                order: (0..keys.len()).map(SortOrder::ascending).collect(),
                // A map that does not spill emits its groups in the order of their first rows.
                is_sorted: !keys.is_empty()
                    && (aggregate.strategy == AggregateStrategy::Sorted || self.is_sorted_by(&keys[..1])),
                ..sample
            }
        };

        let sum_groups = |get_value: &dyn Fn(&TaskGroups<'_>) -> f64| {
            groups.iter().map(|groups| groups.group_count * get_value(groups)).sum::<f64>()
        };
        let list_buffers = |groups: &TaskGroups<'_>| {
            let estimate_buffer = |&column: &usize| {
                means[column]
                    .summaries
                    .as_ref()
                    .map_or_else(RowStats::default, |means| means.estimate_buffer(groups))
            };
            (1.0, first_fields.iter().map(estimate_buffer).collect())
        };
        GroupingEstimate {
            input: RowStatistics::Sampled(Self { is_sorted, ..self.clone() }),
            buffers: RowStatistics::Sampled(Self {
                key_growth: Some(key_growth.clone()),
                ..create_output(&buffer_columns)
            }),
            output: RowStatistics::Sampled(create_output(&output_columns)),
            key_growth,
            key_bytes: (sum_groups(&|groups| groups.class.key_bytes) / sum_groups(&|_| 1.0)).max(0.0),
            key_spans: table.key_ranges.iter().map(|range| range + 1.0).collect(),
            null_key_count: sum_groups(&|groups| groups.class.has_null_key.into()),
            has_sum_overflow: false,
            follows_input_order: self.is_ordered_by(keys),
            groups: list_group_ranges(&groups, list_buffers),
        }
    }

    /// The expected number of distinct values of `keys`.
    pub fn count_keys(&self, keys: &[usize]) -> f64 {
        let table = self.relation.get_group_table(&self.context, keys);
        table.select_groups(&self.selection).iter().map(|groups| groups.group_count).sum()
    }

    /// The groups by `keys`, in key order.
    pub fn list_key_groups(&self, keys: &[usize]) -> Vec<GroupRange> {
        if keys.is_empty() {
            let range =
                GroupRange { group_count: 1, group_stats: self.rows.total, start_fraction: 0.0, key: None };
            return Vec::from_iter((self.rows.total.count > 0).then_some(range));
        }
        let table = self.relation.get_group_table(&self.context, keys);
        list_group_ranges(&table.select_groups(&self.selection), |_| (1.0, ()))
            .into_iter()
            .map(|(range, ())| range)
            .collect()
    }

    /// The groups by `keys` that occur in `other`, each with the rows of one such key there.
    pub fn list_matched_groups(
        &self,
        keys: &[usize],
        other: &Self,
        other_keys: &[usize],
    ) -> Vec<(GroupRange, RowStats)> {
        if keys.is_empty() {
            let ranges = self.list_key_groups(keys).into_iter().filter(|_| other.rows.total.count > 0);
            return ranges.map(|range| (range, other.rows.total)).collect();
        }
        let table = self.relation.get_group_table(&self.context, keys);
        let means = self.relation.get_derived(&self.context, (keys, other.relation.id, other_keys), || {
            let matches = self.list_key_matches(&table, keys, &other.relation, other_keys);
            [
                table.average_groups(|id| matches[id].0),
                table.average_groups(|id| matches[id].0 * matches[id].1),
            ]
        });
        let row_bytes = other.rows.total.bytes as f64 / other.rows.total.count.max(1) as f64;
        list_group_ranges(&table.select_groups(&self.selection), |groups| {
            let [presence, row_count] = means.each_ref().map(|means| means[groups.class_id]);
            let count = (row_count / presence * other.selection.input_fraction).max(1.0);
            let fraction = presence * f64::from(!groups.class.has_null_key && other.rows.total.count > 0);
            (fraction, RowTotals { count, bytes: count * row_bytes }.to_row_stats())
        })
    }

    /// For each sampled key of `table`, the probability that `other` has it, and its rows there.
    fn list_key_matches(
        &self,
        table: &GroupTable,
        keys: &[usize],
        other: &Arc<Relation>,
        other_keys: &[usize],
    ) -> Vec<(f64, f64)> {
        let rows = self.relation.sample.select_columns(keys).gather(&table.groups.index.list_first_rows());
        if other.properties.is_exact {
            let frequencies =
                other.count_rows(&self.context, Probes::from_rows(&rows, &rows.list_columns(), other_keys));
            return frequencies.iter().map(|frequency| (frequency.presence, frequency.size)).collect();
        }
        let [input, other] = [(&self.relation, keys), (other, other_keys)]
            .map(|(relation, keys)| JoinInput { relation: relation.clone(), keys: keys.to_vec() });
        let matches = input.get_matches(&self.context, &other);
        let matches = matches.find_matches(&rows, &rows.list_columns());
        matches
            .into_iter()
            .map(|matches| matches.map_or((0.0, 0.0), |matches| (matches.presence, matches.row_count)))
            .collect()
    }

    /// The hashed relation that a join builds from these rows, excluding those with a null key.
    pub fn estimate_relation(&self, keys: &[usize]) -> (RelationStats, KeyGrowth) {
        let table = self.relation.get_group_table(&self.context, keys);
        let mut groups = table.select_groups(&self.selection);
        let total_count: f64 = groups.iter().map(TaskGroups::row_count).sum();
        groups.retain(|groups| !groups.class.has_null_key);
        let (mut rows, mut key_bytes) = (RowTotals::default(), 0.0);
        for groups in &groups {
            let count = groups.row_count() * self.rows.total.count as f64 / total_count;
            rows += RowTotals { count, bytes: count * groups.row_bytes };
            key_bytes += count * groups.class.key_bytes;
        }
        let key_growth = estimate_key_growth(&groups, self.is_sorted_by(keys));
        let rows = rows.to_row_stats();
        let is_unique = groups.iter().all(|groups| groups.size < 1.0 + 1e-6);
        let key_count =
            if is_unique { rows.count } else { rows.count.min(key_growth.total_key_count().round() as u64) };
        let key_range = if let [range] = table.key_ranges[..] { range as u64 } else { PACKED_KEY_RANGE };
        (
            RelationStats { rows, distinct_key_count: key_count, key_bytes: key_bytes as u64, key_range },
            key_growth,
        )
    }
}

/// Among the columns of [`Relation::aggregate_rows`]: the keys and all buffers, the output, and each call's first field.
fn list_aggregate_columns(aggregate: &Aggregate) -> [Vec<usize>; 3] {
    let mut start = aggregate.keys.len();
    let (mut buffers, mut output, mut first_fields) =
        (Vec::from_iter(0..start), Vec::from_iter(0..start), Vec::new());
    for call in &aggregate.functions {
        let end = start + call.function.list_buffer_types(&call.argument_types).len();
        buffers.extend(start..end);
        output.extend(if call.emits_buffer { start..end } else { end..end + 1 });
        first_fields.push(start);
        start = end + 1;
    }
    [buffers, output, first_fields]
}
