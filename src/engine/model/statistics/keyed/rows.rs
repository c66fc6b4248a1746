//! The rows of one task or stage, as a key histogram and per-column statistics.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::column::MAX_CARDINALITY;
use super::histogram::BucketAccumulator;
use super::lineage::Lineage;
use super::{ColumnDependency, ColumnDomain, ColumnStatistics, HistogramBucket, ListDomain};
use crate::consumers::{RelationStats, RowStats};
use crate::engine::model::pipeline::{GroupRange, KeyGrowth, RowSizeDistribution};
use crate::engine::model::statistics::{LARGE_ROW_BYTES, limit_segment_count};
use crate::row::expression::SortOrder;
use crate::row::{DataType, FieldValue, RowGenerator, Schema, UnsafeRow};

/// Lists that exceed the mean size by this factor are also separate, since the most frequent keys sort first.
const LONG_LIST_FACTOR: f64 = 1.25;
/// The minimum factor on key counts, so that a task without rows keeps its buckets for a later join.
const MIN_ROUNDING_FACTOR: f64 = 1e-9;

/// The estimated distribution of a set of rows.
#[derive(Clone, Default)]
pub struct KeyedRows {
    pub columns: Arc<[ColumnStatistics]>,
    /// In key order. No bucket is empty.
    pub buckets: Vec<HistogramBucket>,
    /// Whether the rows come in key order.
    pub is_sorted: bool,
    /// The number of map outputs or partitions that are concatenated in the input.
    pub segment_count: u64,
    /// The relation that contains these rows. `None` after rebucketing by a column other than the key.
    pub lineage: Option<Lineage>,
    /// The lineage index of the column by which the last sort ordered each key's rows.
    pub order_column: usize,
}

impl KeyedRows {
    /// Concatenates the rows of several tasks.
    pub fn merge_all<'a>(inputs: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut inputs = inputs.into_iter().peekable();
        let mut accumulators = BTreeMap::new();
        let mut total = Self::default();
        while let Some(input) = inputs.next() {
            let repeat_count =
                1 + std::iter::from_fn(|| inputs.next_if(|next| std::ptr::eq(*next, input))).count();
            if accumulators.is_empty() {
                total = Self { segment_count: total.segment_count, ..input.with_buckets([]) };
            }
            total.segment_count += repeat_count as u64;
            for bucket in &input.buckets {
                accumulators
                    .entry(bucket.id())
                    .or_insert_with(|| BucketAccumulator::new(bucket))
                    .add_bucket(bucket, repeat_count as f64);
            }
        }
        total.is_sorted &= total.segment_count == 1;
        total.with_buckets(accumulators.into_values().map(BucketAccumulator::finish))
    }

    /// Takes the columns from `schema` if they are missing, as in an exchange that no task wrote to.
    pub fn with_fallback_schema(self, schema: &Schema) -> Self {
        if self.columns.len() == schema.len() {
            return self;
        }
        let create_scalar = || ColumnStatistics::new(ColumnDomain::Integers(1));
        let create_list =
            || ListDomain { item: create_scalar(), is_set: false, is_buffer: false, max_item_count: 0 };
        self.with_columns(schema.iter().map(|field| match field.data_type {
            DataType::Long | DataType::String => create_scalar(),
            _ => ColumnStatistics::new(ColumnDomain::List(Arc::new(create_list()))),
        }))
    }

    /// Replaces the buckets, dropping those without rows.
    pub fn with_buckets(&self, buckets: impl IntoIterator<Item = HistogramBucket>) -> Self {
        let buckets = buckets.into_iter().filter(|bucket| bucket.row_count() > 0.0).collect();
        Self { columns: Arc::clone(&self.columns), buckets, lineage: self.lineage.clone(), ..*self }
    }

    /// Applies `transform` to each bucket, dropping those left without rows.
    pub fn map_buckets(&self, transform: impl FnMut(HistogramBucket) -> HistogramBucket) -> Self {
        self.with_buckets(self.buckets.iter().copied().map(transform))
    }

    /// Replaces the columns, keeping the histogram and the lineage.
    pub fn with_columns(self, columns: impl IntoIterator<Item = ColumnStatistics>) -> Self {
        Self { columns: columns.into_iter().collect(), ..self }
    }

    /// Projects to the columns at the indices `columns`.
    pub fn select_columns(self, columns: &[usize]) -> Self {
        let all_columns = Arc::clone(&self.columns);
        self.with_columns(columns.iter().map(|&column| all_columns[column].clone()))
    }

    /// The expected number of rows, which may be fractional.
    pub fn row_count(&self) -> f64 {
        self.buckets.iter().map(HistogramBucket::row_count).sum()
    }

    /// Rescales the buckets so that they sum to exactly `row_count`. Single-key buckets are unchanged where
    /// possible, since a join can multiply their error.
    pub fn with_row_count(mut self, row_count: u64) -> Self {
        let is_single_key = |bucket: &HistogramBucket| bucket.key_domain.span() == 1.0;
        let total = self.row_count();
        let single_key_row_count: f64 =
            self.buckets.iter().filter(|bucket| is_single_key(bucket)).map(HistogramBucket::row_count).sum();
        let preserves_single_keys = single_key_row_count < row_count as f64 + 0.5
            && (total - single_key_row_count).max(0.5) > (row_count as f64 - total).abs();
        let preserved_rows = if preserves_single_keys { single_key_row_count } else { 0.0 };
        let factor =
            ((row_count as f64 - preserved_rows) / (total - preserved_rows)).max(MIN_ROUNDING_FACTOR);
        self.buckets
            .iter_mut()
            .filter(|bucket| !(preserves_single_keys && is_single_key(bucket)))
            .for_each(|bucket| bucket.key_count *= factor);
        self
    }

    /// The mean size of a row in `bucket`.
    pub fn estimate_row_bytes(&self, bucket: &HistogramBucket) -> f64 {
        let variable_bytes: f64 =
            self.columns.iter().map(|column| column.estimate_variable_bytes(bucket)).sum();
        UnsafeRow::compute_fixed_bytes(self.columns.len()) as f64 + variable_bytes
    }

    /// The expected uncompressed size of all rows.
    pub fn total_bytes(&self) -> f64 {
        self.buckets.iter().map(|bucket| bucket.row_count() * self.estimate_row_bytes(bucket)).sum()
    }

    /// The mean size of a row projected to `columns`.
    pub fn estimate_column_bytes(&self, columns: &[usize]) -> f64 {
        let get_variable_bytes = |bucket| {
            columns.iter().map(|&column| self.columns[column].estimate_variable_bytes(bucket)).sum::<f64>()
        };
        let sum: f64 =
            self.buckets.iter().map(|bucket| bucket.row_count() * get_variable_bytes(bucket)).sum();
        UnsafeRow::compute_fixed_bytes(columns.len()) as f64
            + if sum > 0.0 { sum / self.row_count() } else { 0.0 }
    }

    /// The row counts and sizes that a memory consumer receives.
    pub fn to_rows(&self) -> RowSizeDistribution {
        let (mut small_row_count, mut bytes) = (0.0, 0.0);
        let mut large_rows = Vec::new();
        let long_list_bytes = if self.has_lists() {
            LONG_LIST_FACTOR * self.total_bytes() / self.row_count()
        } else {
            f64::INFINITY
        };
        for bucket in &self.buckets {
            let (row_count, row_bytes) = (bucket.row_count(), self.estimate_row_bytes(bucket));
            let large_row_count =
                if row_bytes >= long_list_bytes.min(LARGE_ROW_BYTES) { row_count.round() } else { 0.0 };
            large_rows.extend((large_row_count > 0.0).then_some(RowStats {
                count: large_row_count as u64,
                bytes: (large_row_count * row_bytes) as u64,
            }));
            if row_bytes < LARGE_ROW_BYTES {
                small_row_count += row_count - large_row_count;
                bytes += if large_row_count > 0.0 {
                    (row_count - large_row_count) * long_list_bytes / LONG_LIST_FACTOR
                } else {
                    row_count * row_bytes
                };
            }
        }
        let rounded_count = small_row_count.round();
        let mut total = RowStats {
            count: rounded_count as u64,
            bytes: (bytes * rounded_count / small_row_count).round() as u64,
        };
        large_rows.iter().for_each(|&row_count| total += row_count);
        RowSizeDistribution {
            total,
            segment_count: limit_segment_count(self.segment_count, &large_rows),
            large_rows,
        }
    }

    /// Whether any column is the output of `collect_list` or `collect_set`.
    pub fn has_lists(&self) -> bool {
        self.columns.iter().any(|column| matches!(column.domain, ColumnDomain::List(_)))
    }

    /// The rows from `start_fraction` to `end_fraction` of the input in key order.
    pub fn slice_rows(&self, start_fraction: f64, end_fraction: f64) -> Self {
        let row_count = self.row_count();
        let mut end = 0.0;
        self.map_buckets(|bucket| {
            let start = end;
            end += bucket.row_count() / row_count;
            bucket.take_prefix((end_fraction.min(end) - start_fraction.max(start)).max(0.0) / (end - start))
        })
    }

    /// The number of possible combinations of `columns` for one key of `bucket`.
    pub fn estimate_values_per_key(&self, columns: &[usize], bucket: &HistogramBucket) -> f64 {
        columns
            .iter()
            .map(|&column| self.columns[column].estimate_values_per_key(bucket))
            .product::<f64>()
            .min(MAX_CARDINALITY)
    }

    /// Rebuckets by the first column of `order`, and marks the second as ordered within each key.
    pub fn apply_sort(self, order: &[SortOrder<usize>]) -> Self {
        let mut statistics = self.rebucket_by(&[order[0].column]);
        if let Some(second_column) =
            order.get(1).map(|order| &mut Arc::make_mut(&mut statistics.columns)[order.column])
        {
            statistics.order_column = second_column.lineage_index;
            if second_column.dependency == ColumnDependency::Row {
                second_column.dependency = ColumnDependency::SortOrder;
            }
        }
        statistics
    }

    /// One row per combination of `columns` that occurs in `fraction` of the input.
    pub fn group_rows(&self, columns: &[usize], fraction: f64) -> Self {
        Self {
            segment_count: 1,
            ..self.map_buckets(|bucket| {
                bucket.group_rows(self.estimate_values_per_key(columns, &bucket), fraction)
            })
        }
    }

    /// The distinct combinations of `columns` as a function of the input fraction.
    pub fn estimate_key_growth(&self, columns: &[usize]) -> KeyGrowth {
        self.estimate_composite_growth(&Vec::from_iter(
            self.buckets
                .iter()
                .map(|bucket| bucket.split_by_columns(self.estimate_values_per_key(columns, bucket))),
        ))
    }

    /// The key growth of `composite_keys`, which are these buckets split by other columns.
    pub fn estimate_composite_growth(&self, composite_keys: &[HistogramBucket]) -> KeyGrowth {
        let estimate_key_count = |fraction| {
            composite_keys
                .iter()
                .map(|bucket| bucket.key_count * bucket.estimate_presence(fraction))
                .sum::<f64>()
        };
        if self.is_sorted {
            let total = estimate_key_count(1.0);
            return KeyGrowth::from_curve(|fraction| fraction * total);
        }
        KeyGrowth::from_curve(estimate_key_count)
    }

    /// The groups of `columns` in key order. Given a bucket and its rows per group, `estimate_group` returns
    /// the fraction of its groups to include and the size of one group.
    pub fn list_groups(
        &self,
        columns: &[usize],
        estimate_group: impl Fn(&HistogramBucket, f64) -> (f64, RowStats),
    ) -> Vec<(GroupRange, &HistogramBucket)> {
        let row_count = self.row_count();
        let (mut cumulative_rows, mut remainder) = (0.0, 0.0);
        let groups = self.buckets.iter().map(|bucket| {
            let composite_keys = bucket.split_by_columns(self.estimate_values_per_key(columns, bucket));
            let (fraction, group_stats) = estimate_group(bucket, composite_keys.rows_per_key());
            let group_count = composite_keys.distinct_key_count() * fraction + remainder;
            remainder = group_count - group_count.round();
            cumulative_rows += bucket.row_count();
            let range = GroupRange {
                group_count: group_count.round() as u64,
                group_stats,
                start_fraction: (cumulative_rows - bucket.row_count()) / row_count,
                key: self.format_key(bucket),
            };
            (range, bucket)
        });
        groups.filter(|(groups, _)| groups.group_count > 0).collect()
    }

    /// The groups of `keys`, of which `get_fraction` returns the fraction to include for a bucket.
    fn list_row_groups(
        &self,
        keys: &[usize],
        get_fraction: impl Fn(&HistogramBucket) -> f64,
    ) -> Vec<(GroupRange, &HistogramBucket)> {
        self.list_groups(keys, |bucket, row_count| {
            (get_fraction(bucket), self.measure_group(bucket, row_count))
        })
    }

    fn measure_group(&self, bucket: &HistogramBucket, row_count: f64) -> RowStats {
        RowStats {
            count: row_count.round() as u64,
            bytes: (row_count.round() * self.estimate_row_bytes(bucket)) as u64,
        }
    }

    /// The groups of `keys` in key order.
    pub fn list_key_groups(&self, keys: &[usize]) -> Vec<GroupRange> {
        self.list_row_groups(keys, |_| 1.0).into_iter().map(|(groups, _)| groups).collect()
    }

    /// The groups of `keys` that occur in `other`, each with the most rows of one such key there.
    pub fn list_matched_groups(&self, keys: &[usize], other: &Self) -> Vec<(GroupRange, RowStats)> {
        let add_matches = |(groups, bucket): (GroupRange, &HistogramBucket)| {
            let matches =
                other.buckets.iter().filter(|other| other.range.intersect(bucket.range).span() > 0.0);
            let matches =
                matches.map(|other_bucket| other.measure_group(other_bucket, other_bucket.rows_per_key()));
            (groups, matches.max_by_key(|rows| rows.count).unwrap_or_default())
        };
        self.list_row_groups(keys, |bucket| other.estimate_coverage(bucket))
            .into_iter()
            .map(add_matches)
            .collect()
    }

    /// The fraction of the key range that the rows cover, which is small in a task with sorted input.
    pub fn estimate_range_coverage(&self) -> f64 {
        let get_covered_rows =
            |bucket: &HistogramBucket| bucket.row_count() * bucket.range.span() / bucket.key_domain.span();
        self.buckets.iter().map(get_covered_rows).sum::<f64>() / self.row_count()
    }

    /// The hashed relation that a join builds from these rows, excluding those with a null key.
    pub fn estimate_relation(&self, keys: &[usize]) -> (RelationStats, KeyGrowth) {
        let non_null_rows =
            self.with_buckets(self.buckets.iter().copied().filter(|bucket| !bucket.is_null()));
        let row_stats = non_null_rows.to_rows().total;
        let growth = non_null_rows.estimate_key_growth(keys);
        let resolve_key_value = |key_id| match &self.columns[keys[0]].domain {
            ColumnDomain::FileKeys(keys)
                if let FieldValue::Long(key) = keys.synthesize_key(key_id, &mut Vec::new()) =>
            {
                key
            }
            _ => key_id,
        };
        let min_key = non_null_rows
            .buckets
            .iter()
            .map(|bucket| resolve_key_value(bucket.range.start))
            .min()
            .unwrap_or(0);
        let max_key = non_null_rows
            .buckets
            .iter()
            .map(|bucket| resolve_key_value(bucket.range.end - 1))
            .max()
            .unwrap_or(0);
        let relation_stats = RelationStats {
            rows: row_stats,
            distinct_key_count: growth.total_key_count().round() as u64,
            key_bytes: (row_stats.count as f64 * non_null_rows.estimate_column_bytes(keys)) as u64,
            key_range: max_key.abs_diff(min_key),
        };
        (relation_stats, growth)
    }

    fn format_key(&self, bucket: &HistogramBucket) -> Option<String> {
        let key =
            self.columns.iter().find(|column| column.is_key()).filter(|_| bucket.range.span() == 1.0)?;
        match &key.domain {
            _ if bucket.is_null() => Some("null".to_owned()),
            ColumnDomain::StringKeys(_) => {
                Some(format!("{}{}", RowGenerator::STRING_KEY_PREFIX, bucket.range.start))
            }
            ColumnDomain::FileKeys(keys) => keys.format_key(bucket.range.start),
            ColumnDomain::Payloads(_) | ColumnDomain::FileColumn(_) => None,
            _ => Some(bucket.range.start.to_string()),
        }
    }
}
