//! The statistics of a task's rows, as the estimators of the operators use them.

use std::sync::Arc;

use super::keyed::{KeyedCompression, KeyedRows};
use super::sampled::{GenerateOptions, GroupLimitOptions, SampleCompression, TaskSample};
use super::{CacheBatchSize, CompressionCache, RangeBounds, RecordLayout};
use crate::conf::Settings;
use crate::consumers::{RelationStats, RowStats};
use crate::engine::model::pipeline::{CompressionModel, GroupRange, KeyGrowth, RowSizeDistribution};
use crate::io::CompressionFormat;
use crate::plan::stage::{Aggregate, Join, JoinSide, PlanNode};
use crate::row::expression::{Expression, SortOrder};
use crate::row::window::Window;
use crate::row::{ArithmeticError, RangeSampler, Schema};

/// Rows of at least this size are inserted into a memory consumer separately: they fill a significant
/// fraction of the smallest page, and can exceed a spill reader's buffer.
pub const LARGE_ROW_BYTES: f64 = (256 << 10) as f64;
const MIN_SEGMENT_LIMIT: u64 = 8;

/// More segments would cost one step per map task, each with less than one of `large_rows`.
pub fn limit_segment_count(segment_count: u64, large_rows: &[RowStats]) -> u64 {
    let max_segment_count = large_rows.iter().map(|rows| rows.bytes).sum::<u64>() / LARGE_ROW_BYTES as u64;
    segment_count.min(max_segment_count.max(MIN_SEGMENT_LIMIT))
}

/// The estimated distribution of a set of rows. All those of a run have the same representation.
#[derive(Clone)]
pub enum RowStatistics {
    Keyed(KeyedRows),
    Sampled(TaskSample),
}

/// The estimated input and output of an aggregate in one task.
pub struct GroupingEstimate {
    pub input: RowStatistics,
    /// The keys and the buffers of all calls, as a hash aggregate spills them.
    pub buffers: RowStatistics,
    pub output: RowStatistics,
    pub key_growth: KeyGrowth,
    /// The mean size of a group's key as a row.
    pub key_bytes: f64,
    /// The value range of each key column. Empty unless all are integers.
    pub key_spans: Vec<f64>,
    /// The groups with a null in their key.
    pub null_key_count: f64,
    pub has_sum_overflow: bool,
    /// Whether the input is sorted by the keys if it comes from an aggregate that has spilled.
    pub follows_input_order: bool,
    /// In key order. For each call, the items in the object buffer of one group, and their variable-length bytes.
    pub groups: Vec<(GroupRange, Vec<RowStats>)>,
}

impl GroupingEstimate {
    /// Groups `statistics` by the keys of `aggregate`.
    pub fn new(statistics: &RowStatistics, aggregate: &Aggregate) -> Self {
        match statistics {
            RowStatistics::Keyed(rows) => rows.estimate_grouping(aggregate),
            RowStatistics::Sampled(sample) => sample.estimate_grouping(aggregate),
        }
    }
}

impl RowStatistics {
    pub(super) fn as_keyed(&self) -> &KeyedRows {
        let Self::Keyed(rows) = self else { unreachable!("a run has one representation") };
        rows
    }

    pub(super) fn as_sampled(&self) -> &TaskSample {
        let Self::Sampled(sample) = self else { unreachable!("a run with a SQL step is sampled") };
        sample
    }

    /// The row counts and sizes that a memory consumer receives.
    pub fn to_rows(&self) -> RowSizeDistribution {
        match self {
            Self::Keyed(rows) => rows.to_rows(),
            Self::Sampled(sample) => sample.rows.clone(),
        }
    }

    /// The expected number of rows, which may be fractional.
    pub fn row_count(&self) -> f64 {
        match self {
            Self::Keyed(rows) => rows.row_count(),
            Self::Sampled(sample) => sample.rows.total.count as f64,
        }
    }

    /// Whether the rows come in the order of some key.
    pub fn is_sorted(&self) -> bool {
        match self {
            Self::Keyed(rows) => rows.is_sorted,
            Self::Sampled(sample) => sample.is_sorted,
        }
    }

    /// The mean size of a row projected to `columns`.
    pub fn estimate_column_bytes(&self, columns: &[usize]) -> f64 {
        match self {
            Self::Keyed(rows) => rows.estimate_column_bytes(columns),
            Self::Sampled(sample) => sample.estimate_column_bytes(columns),
        }
    }

    /// The error that computing the rows raises in ANSI mode.
    pub fn get_error(&self) -> Option<ArithmeticError> {
        if let Self::Sampled(sample) = self { sample.get_error() } else { None }
    }

    /// Projects to the columns at the indexes `columns`.
    pub fn select_columns(&self, columns: &[usize]) -> Self {
        self.apply_projection(&Vec::from_iter(columns.iter().copied().map(Expression::Column)))
    }

    /// One column per expression.
    pub fn apply_projection(&self, expressions: &[Expression<usize>]) -> Self {
        match self {
            Self::Keyed(rows) => Self::Keyed(rows.apply_projection(expressions)),
            Self::Sampled(sample) => Self::Sampled(sample.apply_projection(expressions)),
        }
    }

    /// The rows that satisfy `condition`.
    pub fn apply_filter(&self, condition: &Expression<usize>) -> Self {
        match self {
            Self::Keyed(rows) => Self::Keyed(rows.apply_filter(condition)),
            Self::Sampled(sample) => Self::Sampled(sample.apply_filter(condition)),
        }
    }

    /// Each row once for each of `projections`.
    pub fn apply_expand(&self, projections: &[Vec<Expression<usize>>]) -> Self {
        Self::Sampled(self.as_sampled().apply_expand(projections))
    }

    /// Each row once for each of its items.
    pub fn apply_generator(&self, options: &GenerateOptions) -> Self {
        match self {
            Self::Keyed(rows) => {
                let columns = Vec::from_iter(options.columns.iter().copied().chain([rows.columns.len()]));
                Self::Keyed(rows.replicate_rows(options.source.get_expression()).select_columns(&columns))
            }
            Self::Sampled(sample) => Self::Sampled(sample.apply_generator(options)),
        }
    }

    /// The rows in a sorter for `order`, and those that it emits. An empty order is that of the rows' hashes.
    pub fn apply_sort(&self, order: &[SortOrder<usize>]) -> [Self; 2] {
        match self {
            Self::Keyed(rows) if order.is_empty() => {
                [(); 2].map(|()| Self::Keyed(KeyedRows { is_sorted: false, ..rows.clone() }))
            }
            Self::Keyed(rows) => {
                let input = rows.clone().apply_sort(order);
                [input.clone(), KeyedRows { is_sorted: true, segment_count: 1, ..input }].map(Self::Keyed)
            }
            Self::Sampled(sample) => [(); 2].map(|()| Self::Sampled(sample.apply_sort(order))),
        }
    }

    /// The first `row_count` rows in `order`, which can be empty: of all tasks if `is_global`, else of this one.
    pub fn apply_limit(&self, order: &[SortOrder<usize>], row_count: u64, is_global: bool) -> Self {
        match (self, order) {
            (Self::Keyed(rows), []) => {
                Self::Keyed(KeyedRows { lineage: None, ..rows.keep_fraction(row_count) })
            }
            (Self::Keyed(rows), [first, ..]) => {
                let top_rows = if is_global {
                    rows.keep_top(first.column, row_count)
                } else {
                    rows.keep_fraction(row_count)
                };
                Self::Keyed(KeyedRows { is_sorted: false, ..top_rows })
            }
            (Self::Sampled(sample), _) => Self::Sampled(sample.apply_limit(order, row_count, is_global)),
        }
    }

    /// Appends one column per function of `window`.
    pub fn apply_window(&self, window: &Window<usize>) -> Self {
        match self {
            Self::Keyed(rows) => Self::Keyed(rows.clone().append_rank()),
            Self::Sampled(sample) => Self::Sampled(sample.apply_window(window)),
        }
    }

    /// The rows of each group in this task whose rank is within a limit.
    pub fn apply_group_limit(&self, options: &GroupLimitOptions) -> Self {
        match self {
            Self::Keyed(rows) => Self::Keyed(rows.limit_groups(options.row_count)),
            Self::Sampled(sample) => Self::Sampled(sample.apply_group_limit(options)),
        }
    }

    /// Joins these streamed rows with `other`, which has the same keys if `is_partitioned`, and otherwise any.
    pub fn apply_join(&self, other: &Self, join: &Join, other_side: JoinSide, is_partitioned: bool) -> Self {
        match self {
            Self::Keyed(rows) => {
                Self::Keyed(rows.apply_join(other.as_keyed(), join, other_side, is_partitioned))
            }
            Self::Sampled(sample) => {
                Self::Sampled(sample.apply_join(other.as_sampled(), join, other_side, is_partitioned))
            }
        }
    }

    /// The rows as the input of a shuffle by the hash of `keys`.
    pub fn partition_by_hash(&self, keys: &[usize]) -> Self {
        match self {
            Self::Keyed(rows) => Self::Keyed(rows.clone().rebucket_by(keys)),
            Self::Sampled(sample) => Self::Sampled(sample.clone()),
        }
    }

    /// The rows as the input of a shuffle by ranges whose first column is `column`.
    pub fn partition_by_range(&self, column: usize) -> Self {
        match self {
            Self::Keyed(rows) => Self::Keyed(rows.clone().rebucket_by(&[column])),
            Self::Sampled(sample) => Self::Sampled(sample.partition_by_range(column)),
        }
    }

    /// The expected number of distinct values of `keys`.
    pub fn count_keys(&self, keys: &[usize]) -> f64 {
        match self {
            Self::Keyed(rows) => rows.group_rows(keys, 1.0).row_count(),
            Self::Sampled(sample) => sample.count_keys(keys),
        }
    }

    /// The fraction of the ranges of a shuffle that the rows cover, which is small if they are sorted.
    pub fn estimate_range_coverage(&self) -> f64 {
        match self {
            Self::Keyed(rows) => rows.estimate_range_coverage(),
            Self::Sampled(sample) => sample.estimate_range_coverage(),
        }
    }

    /// The bounds that Spark samples for `partition_count` ranges of these rows, which `root` computes.
    pub fn sample_range_bounds(
        &self,
        root: &PlanNode,
        order: &[SortOrder<usize>],
        partition_count: u32,
        sampler: RangeSampler,
    ) -> RangeBounds {
        match self {
            Self::Keyed(rows) => {
                RangeBounds::Keys(rows.sample_range_bounds(root, order[0].column, partition_count, sampler))
            }
            Self::Sampled(sample) => {
                RangeBounds::Fractions(sample.sample_range_bounds(root, order, partition_count, sampler))
            }
        }
    }

    /// The groups of `keys` in key order. A hot key is a range of its own.
    pub fn list_key_groups(&self, keys: &[usize]) -> Vec<GroupRange> {
        match self {
            Self::Keyed(rows) => rows.list_key_groups(keys),
            Self::Sampled(sample) => sample.list_key_groups(keys),
        }
    }

    /// The groups of `keys` that are not null and occur in `other`, each with the rows of one such key there.
    pub fn list_matched_groups(
        &self,
        keys: &[usize],
        other: &Self,
        other_keys: &[usize],
    ) -> Vec<(GroupRange, RowStats)> {
        match self {
            Self::Keyed(rows) => rows.list_matched_groups(keys, other.as_keyed()),
            Self::Sampled(sample) => sample.list_matched_groups(keys, other.as_sampled(), other_keys),
        }
    }

    /// The hashed relation that a join builds from these rows, excluding those with a null key.
    pub fn estimate_relation(&self, keys: &[usize]) -> (RelationStats, KeyGrowth) {
        match self {
            Self::Keyed(rows) => rows.estimate_relation(keys),
            Self::Sampled(sample) => sample.estimate_relation(keys),
        }
    }

    /// One batch of a cached table of `schema`. `operator_id` identifies it in the `cache` of its stage.
    pub fn measure_cache_batch(
        &self,
        cache: &CompressionCache,
        operator_id: usize,
        schema: &Schema,
        settings: &Settings,
    ) -> CacheBatchSize {
        match self {
            Self::Keyed(rows) => cache.measure_cache_batch(operator_id, rows, schema, settings),
            Self::Sampled(sample) => sample.measure_cache_batch(schema, settings),
        }
    }

    /// The compression of files of these rows. `operator_id` identifies them in the `cache` of their stage.
    pub fn create_compression_model(
        &self,
        cache: &Arc<CompressionCache>,
        operator_id: usize,
        layout: RecordLayout,
        is_sorted: bool,
        format: CompressionFormat,
    ) -> CompressionModel {
        match self {
            Self::Keyed(rows) => Arc::new(KeyedCompression {
                cache: Arc::clone(cache),
                operator_id,
                statistics: rows.clone(),
                layout,
                is_sorted,
                format,
            }),
            Self::Sampled(sample) => {
                Arc::new(SampleCompression { sample: sample.clone(), layout, is_sorted, format })
            }
        }
    }
}
