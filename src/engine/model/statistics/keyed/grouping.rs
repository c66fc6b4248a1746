//! The groups of an aggregate.

use std::sync::Arc;

use super::column::MAX_CARDINALITY;
use super::lineage::{ColumnBound, KeyMoments, Lineage};
use super::{
    ColumnDependency, ColumnDomain, ColumnStatistics, HistogramBucket, KeyFrequency, KeyRange, KeyedRows,
    ListDomain,
};
use crate::consumers::RowStats;
use crate::engine::model::pipeline::KeyGrowth;
use crate::engine::model::statistics::{GroupingEstimate, RowStatistics};
use crate::numeric::solve_cardinality;
use crate::plan::stage::{Aggregate, AggregateCall, AggregateInput, AggregateMode};
use crate::row::DataType;
use crate::row::aggregation::AggregateFunction;

/// An estimate within this fraction of the lineage's is not refitted.
const GROUP_COUNT_TOLERANCE: f64 = 0.02;
/// The standard deviation of a uniform value over its mean.
const UNIFORM_DEVIATION: f64 = 0.58;

impl KeyedRows {
    /// Groups the rows by the keys of `aggregate`.
    pub fn estimate_grouping(&self, aggregate: &Aggregate) -> GroupingEstimate {
        let Aggregate { keys, mode, functions, .. } = aggregate;
        let mut input = self.clone().rebucket_by(keys);
        let resets_item_count =
            functions.iter().any(|function| get_merged_column(function, &input).is_none());
        if *mode != AggregateMode::Final && resets_item_count {
            input.buckets.iter_mut().for_each(|bucket| bucket.item_count = 1.0);
        }
        let salted_columns = keys.iter().find_map(|&key| match &input.columns[key].domain {
            ColumnDomain::Salt(columns) => Some(columns.clone()),
            _ => None,
        });
        let is_salted = salted_columns.is_some();
        let distinct_columns = salted_columns.unwrap_or_else(|| input.get_lineage_indices(keys));
        let (mut composite_keys, mut groups) = (Vec::new(), Vec::new());
        for &bucket in &input.buckets {
            let modulus = is_salted.then_some(bucket.salt_count as u64);
            // The groups that the bucket contributes to a task with `fraction` of each key's rows.
            let count_groups = |fraction: f64| {
                let Some(lineage) = input.lineage.as_ref().filter(|_| *mode != AggregateMode::Final) else {
                    return bucket.row_count() * bucket.input_row_count;
                };
                let [all_moments, distinct_moments] =
                    get_distinct_moments(&lineage.sample_rows(fraction), &distinct_columns, modulus, &bucket);
                bucket.row_count() / lineage.count_salted_rows(bucket.id(), bucket.salt_count as u64)
                    * distinct_moments.divide_by(all_moments).row_count
            };
            let is_partial = *mode == AggregateMode::Partial;
            let expected_count =
                count_groups(if is_partial { bucket.row_fraction * bucket.composite_fraction } else { 1.0 })
                    .min(bucket.row_count());
            let mut fitted_bucket = bucket;
            let mut cardinality = input.estimate_values_per_key(keys, &bucket);
            let ratio = expected_count / bucket.group_rows(cardinality, 1.0).row_count();
            if (ratio - 1.0).abs() > GROUP_COUNT_TOLERANCE {
                if input.lineage.is_none() {
                    // The tasks' values may derive from the same rows, and then overlap more than if independent.
                    let composite_keys = bucket.split_by_columns(cardinality);
                    let presence = -libm::expm1(-expected_count / composite_keys.key_count)
                        / composite_keys.estimate_presence(1.0);
                    if *mode == AggregateMode::Final && presence < 1.0 {
                        fitted_bucket = bucket.scale_moments(KeyMoments { row_count: 1.0, presence });
                    }
                } else if !distinct_columns.is_empty() {
                    cardinality = solve_cardinality(expected_count, |cardinality| {
                        bucket.group_rows(cardinality, 1.0).row_count()
                    });
                } else if !is_partial
                    || ratio < 1.0 && !bucket.is_counted && bucket.run_length > 1.0 + GROUP_COUNT_TOLERANCE
                {
                    // In a partial phase the bucket's key presence is more accurate, unless its runs were sampled.
                    fitted_bucket = bucket.scale_moments(KeyMoments { row_count: 1.0, presence: ratio });
                }
            }
            let group = fitted_bucket.group_rows(cardinality, 1.0);
            let input_row_count = match &input.lineage {
                _ if !is_partial => 1.0,
                Some(_) => count_groups(1.0) / group.row_count(),
                None => group.input_row_count,
            };
            composite_keys.push(fitted_bucket.split_by_columns(cardinality));
            groups.push(HistogramBucket { input_row_count, ..group });
        }
        let lineage = input.lineage.as_ref().map(|lineage| match mode {
            AggregateMode::Final => lineage.clone(),
            _ if functions.is_empty() && !is_salted => lineage.deduplicate_rows(&distinct_columns, None),
            _ => {
                let summed_column = functions.iter().find_map(|call| get_summed_column(call, &input));
                lineage.aggregate_rows(
                    get_sum_deviation(summed_column),
                    summed_column
                        .map(|column| ColumnBound { column: column.lineage_index, range: column.bounds }),
                    is_salted.then_some(distinct_columns),
                )
            }
        });
        let output = input.with_buckets(groups).with_columns(list_output_columns(aggregate, &input));
        let key_growth = input.estimate_composite_growth(&composite_keys);
        create_estimate(aggregate, input, Self { lineage, segment_count: 1, ..output }, key_growth)
    }

    /// Makes the first of `columns` the histogram key, unless one of them already is.
    pub fn rebucket_by(self, columns: &[usize]) -> Self {
        if columns.iter().any(|&column| self.columns[column].is_key()) {
            return self;
        }
        let mut new_columns = self.columns.to_vec();
        for column in &mut new_columns {
            column.dependency = ColumnDependency::Row;
            if let ColumnDomain::FileColumn(file_column) | ColumnDomain::FileSum(file_column) =
                &mut column.domain
            {
                file_column.is_bucketed_by_key = false;
            }
        }
        let mut key_columns = &columns[..1];
        let largest_bucket =
            self.buckets.iter().max_by(|left, right| left.row_count().total_cmp(&right.row_count()));
        let bucket = largest_bucket.map(|largest_bucket| {
            let count_values = |columns: &[usize]| {
                columns
                    .iter()
                    .map(|&column| new_columns[column].estimate_cardinality(largest_bucket))
                    .product::<f64>()
                    .min(MAX_CARDINALITY)
                    .ceil()
            };
            let row_count = self.row_count();
            let [task_draw_count, total_draw_count] =
                [true, false].map(|is_local| self.count_draws(columns, count_values(columns), is_local));
            if total_draw_count < row_count * (1.0 - GROUP_COUNT_TOLERANCE) {
                // Duplicates of one draw are equal in all of `columns`.
                key_columns = columns;
            }
            let value_count = count_values(key_columns);
            let bucket = HistogramBucket::new(
                KeyRange { start: 0, end: value_count as i64 },
                KeyFrequency::poisson(task_draw_count / value_count),
            );
            let HistogramBucket { salt_count, item_count, unmatched_mask, .. } = *largest_bucket;
            HistogramBucket {
                run_length: row_count / task_draw_count,
                input_row_count: total_draw_count / row_count,
                salt_count,
                item_count,
                unmatched_mask,
                ..bucket
            }
        });
        key_columns.iter().for_each(|&column| new_columns[column].dependency = ColumnDependency::Key);
        Self { is_sorted: false, lineage: None, ..self.with_buckets(bucket).with_columns(new_columns) }
    }

    /// The equivalent number of independent draws from the `cardinality` combinations of `columns`. Duplicates
    /// and a join's copies of a row are one draw, which is divided among all tasks unless `is_local`.
    fn count_draws(&self, columns: &[usize], cardinality: f64, is_local: bool) -> f64 {
        let Some(lineage) = &self.lineage else { return self.row_count() };
        let columns = self.get_lineage_indices(columns);
        let count_bucket_draws = |bucket: &HistogramBucket| {
            let fraction = if is_local { bucket.row_fraction * bucket.composite_fraction } else { 1.0 };
            let [all_moments, distinct_moments] =
                get_distinct_moments(&lineage.sample_rows(fraction), &columns, None, bucket);
            let coverage = distinct_moments.row_count / distinct_moments.presence / cardinality;
            let draw_count = -cardinality * libm::log1p(-coverage.min(1.0)) * all_moments.presence;
            bucket.row_count() * (draw_count / all_moments.row_count).min(1.0)
        };
        self.buckets.iter().map(count_bucket_draws).sum()
    }

    /// The lineage indices of `columns`, excluding the key.
    pub fn get_lineage_indices(&self, columns: &[usize]) -> Vec<usize> {
        columns.iter().map(|&column| self.columns[column].lineage_index).filter(|&index| index > 0).collect()
    }
}

/// The moments of all rows of `bucket`, and of their distinct combinations of `columns`.
fn get_distinct_moments(
    lineage: &Lineage,
    columns: &[usize],
    modulus: Option<u64>,
    bucket: &HistogramBucket,
) -> [KeyMoments; 2] {
    [lineage, &lineage.deduplicate_rows(columns, modulus)].map(|lineage| lineage.get_moments(bucket.id()))
}

/// `output` has the keys of `aggregate`, then one column per call.
fn create_estimate(
    aggregate: &Aggregate,
    input: KeyedRows,
    output: KeyedRows,
    key_growth: KeyGrowth,
) -> GroupingEstimate {
    let (keys, calls) = output.columns.split_at(aggregate.keys.len());
    let list_buffers = |bucket: &HistogramBucket| {
        Vec::from_iter(calls.iter().map(|column| match &column.domain {
            ColumnDomain::List(list) => list.estimate_item_stats(bucket),
            _ => RowStats::default(),
        }))
    };
    let groups = output.list_groups(&[], |bucket, _| {
        (
            1.0,
            RowStats {
                count: bucket.item_count as u64,
                bytes: (bucket.item_count * input.estimate_row_bytes(bucket)) as u64,
            },
        )
    });
    let null_buckets = output.buckets.iter().filter(|bucket| keys.iter().any(|key| key.is_null(bucket)));
    let has_long_key = aggregate.key_types().eq([DataType::Long]);
    GroupingEstimate {
        key_growth,
        follows_input_order: false,
        key_bytes: output.estimate_column_bytes(&Vec::from_iter(0..keys.len())),
        key_spans: Vec::from_iter(
            has_long_key.then(|| input.buckets.iter().map(|bucket| bucket.range.span()).sum::<f64>()),
        ),
        null_key_count: null_buckets.map(HistogramBucket::row_count).sum(),
        has_sum_overflow: calls
            .iter()
            .any(|call| output.buckets.iter().any(|bucket| call.has_sum_overflow(bucket))),
        groups: groups.into_iter().map(|(groups, bucket)| (groups, list_buffers(bucket))).collect(),
        buffers: RowStatistics::Keyed(input.clone().with_columns(output.columns.to_vec())),
        input: RowStatistics::Keyed(input),
        output: RowStatistics::Keyed(output),
    }
}

/// The column that `call` reads: its argument or its buffer. `None` for `count(*)` of rows.
fn get_input_column<'a>(call: &AggregateCall, input: &'a KeyedRows) -> Option<&'a ColumnStatistics> {
    match &call.input {
        AggregateInput::Rows { arguments, .. } => input.columns.get(*arguments.first()?.as_column()?),
        AggregateInput::Buffers { first_column } => input.columns.get(*first_column),
    }
}

fn get_summed_column<'a>(call: &AggregateCall, input: &'a KeyedRows) -> Option<&'a ColumnStatistics> {
    get_input_column(call, input).filter(|_| call.function == AggregateFunction::Sum)
}

/// The count or sum column of an earlier aggregate that `call` sums.
fn get_merged_column<'a>(call: &AggregateCall, input: &'a KeyedRows) -> Option<&'a ColumnStatistics> {
    get_summed_column(call, input).filter(|column| {
        matches!(column.domain, ColumnDomain::Count | ColumnDomain::Sum | ColumnDomain::FileSum(_))
    })
}

/// The standard deviation of the summed column over its mean.
fn get_sum_deviation(summed_column: Option<&ColumnStatistics>) -> f64 {
    match summed_column.map(|column| &column.domain) {
        Some(ColumnDomain::FileColumn(file_column)) => {
            file_column.keys.profile.sample.columns[file_column.index].relative_deviation
        }
        _ => UNIFORM_DEVIATION,
    }
}

fn list_output_columns(aggregate: &Aggregate, input: &KeyedRows) -> Vec<ColumnStatistics> {
    let keys = aggregate.keys.iter().map(|&key| {
        let column = input.columns[key].clone();
        ColumnStatistics {
            dependency: if column.is_key() { ColumnDependency::Key } else { ColumnDependency::Row },
            ..column
        }
    });
    let is_buffer = aggregate.mode == AggregateMode::Partial;
    let count_index = input.lineage.as_ref().map_or(0, Lineage::column_count);
    let functions = aggregate.functions.iter().map(|call| {
        let column = get_input_column(call, input);
        let partial_column = column.filter(|_| aggregate.mode == AggregateMode::Final);
        let domain = match (partial_column.map(|column| &column.domain), column) {
            (Some(ColumnDomain::List(list)), _) => {
                ColumnDomain::List(Arc::new(ListDomain { is_buffer, ..ListDomain::clone(list) }))
            }
            (Some(domain), _) => domain.clone(),
            (None, Some(item)) if call.function.has_object_buffer() => {
                let (item, is_set) = (item.clone(), call.function == AggregateFunction::CollectSet);
                ColumnDomain::List(Arc::new(ListDomain { item, is_set, is_buffer, max_item_count: u64::MAX }))
            }
            (None, Some(column)) if call.function == AggregateFunction::Sum => column.get_sum_domain(),
            (None, _) => ColumnDomain::Count,
        };
        let new_index = count_index + usize::from(call.function != AggregateFunction::Count);
        let merged_column = partial_column.or_else(|| get_merged_column(call, input));
        ColumnStatistics {
            lineage_index: merged_column.map_or(new_index, |column| column.lineage_index),
            ..ColumnStatistics::new(domain)
        }
    });
    keys.chain(functions).collect()
}
