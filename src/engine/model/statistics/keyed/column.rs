//! Column statistics, from which a column's width, cardinality and sample values are derived.

use std::sync::Arc;

use super::file_keys::{FileColumn, FileKeys};
use super::payload::count_payload_scores;
use super::source::SCORE_COUNT;
use super::{HistogramBucket, KeyRange};
use crate::consumers::RowStats;
use crate::numeric::estimate_distinct_count;
use crate::row::{DataType, ObjectBufferKind, UnsafeRow};
use crate::scenario::Table;

/// A cardinality above the row count of any data set.
pub const MAX_CARDINALITY: f64 = 1e18;
/// A generated table's `value` column is uniform in `0..VALUE_CARDINALITY`.
pub const VALUE_CARDINALITY: u64 = 1000;
/// The first string keys that take two and three words: `key-` and five or thirteen digits.
const KEY_WIDTH_THRESHOLDS: [i64; 2] = [10_000, 1_000_000_000_000];

/// The set of values that a column can have.
#[derive(Clone)]
pub enum ColumnDomain {
    /// The integers from 0 up to this bound, exclusive.
    Integers(u64),
    /// The string keys generated from those integers.
    StringKeys(u64),
    Payloads(Arc<Table>),
    FileKeys(Arc<FileKeys>),
    /// A non-key column of a file table.
    FileColumn(FileColumn),
    /// An aggregate's sum of such a column.
    FileSum(FileColumn),
    /// A hash of the columns with these lineage indices, or a replica index if there are none.
    Salt(Vec<usize>),
    /// An aggregate's sum of the generated `value` column.
    Sum,
    Count,
    /// A row's 1-based position among the rows of its key.
    Rank,
    List(Arc<ListDomain>),
}

/// The output of `collect_list` or `collect_set`.
#[derive(Clone)]
pub struct ListDomain {
    pub item: ColumnStatistics,
    pub is_set: bool,
    /// Whether it is an aggregation buffer, serialized as a nested row for a shuffle.
    pub is_buffer: bool,
    pub max_item_count: u64,
}

/// What determines a column's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnDependency {
    /// The column is the histogram key.
    Key,
    Row,
    /// It increases within the rows of each key, as the second column of a sort does.
    SortOrder,
    /// It comes from a join's build side, so all streamed rows of a key match the same values.
    JoinMatch,
}

/// The value distribution of one column.
#[derive(Clone)]
pub struct ColumnStatistics {
    pub domain: ColumnDomain,
    pub dependency: ColumnDependency,
    /// The column is null in buckets whose `unmatched_mask` has one of these bits.
    pub null_mask: u64,
    /// The column's index in `KeyedRows::lineage`.
    pub lineage_index: usize,
    /// The range of scores that passes the filters applied so far.
    pub bounds: KeyRange,
}

impl ColumnStatistics {
    /// An unfiltered column whose value is independent per row.
    pub fn new(domain: ColumnDomain) -> Self {
        Self {
            domain,
            dependency: ColumnDependency::Row,
            null_mask: 0,
            lineage_index: 0,
            bounds: KeyRange::ALL,
        }
    }

    /// The columns of a table, of which the first is the key.
    pub fn list_table_columns(domains: impl IntoIterator<Item = ColumnDomain>) -> Arc<[Self]> {
        let create_column = |(lineage_index, domain)| {
            let dependency = if lineage_index == 0 { ColumnDependency::Key } else { ColumnDependency::Row };
            Self { dependency, lineage_index, ..Self::new(domain) }
        };
        domains.into_iter().enumerate().map(create_column).collect()
    }

    /// Whether the value grows with the row count of its key.
    pub fn depends_on_row_count(&self) -> bool {
        matches!(
            self.domain,
            ColumnDomain::Count | ColumnDomain::Sum | ColumnDomain::FileSum(_) | ColumnDomain::Rank
        )
    }

    /// The fraction of a table column's rows with a key in `range` that score below `score`, before any filter.
    pub fn get_fraction_below(&self, range: KeyRange, score: i64) -> f64 {
        match &self.domain {
            ColumnDomain::Integers(count) => (score as f64 / *count as f64).clamp(0.0, 1.0),
            ColumnDomain::Payloads(table) => (score as f64 / count_payload_scores(table)).clamp(0.0, 1.0),
            ColumnDomain::FileColumn(file_column) => file_column.get_sample(range).estimate_cdf(score),
            _ => (score as f64 / SCORE_COUNT).clamp(0.0, 1.0),
        }
    }

    /// The fraction of the rows with a key in `range` that score within `bounds`.
    pub fn get_fraction_within(&self, range: KeyRange, bounds: KeyRange) -> f64 {
        (self.get_fraction_below(range, bounds.end) - self.get_fraction_below(range, bounds.start)).max(0.0)
    }

    /// Whether this is the histogram key.
    pub fn is_key(&self) -> bool {
        self.dependency == ColumnDependency::Key
    }

    /// Whether the column is null in every row of `bucket`.
    pub fn is_null(&self, bucket: &HistogramBucket) -> bool {
        self.null_mask & bucket.unmatched_mask != 0 || (self.is_key() && bucket.is_null())
    }

    /// Whether the values are strings. False for lists.
    pub fn has_strings(&self) -> bool {
        match &self.domain {
            ColumnDomain::FileKeys(keys) => keys.is_text,
            ColumnDomain::FileColumn(file_column) => file_column.get_sample(KeyRange::NULL).is_text,
            domain => matches!(domain, ColumnDomain::StringKeys(_) | ColumnDomain::Payloads(_)),
        }
    }

    /// The type of the values, unless they are lists.
    pub fn get_scalar_type(&self) -> DataType {
        if self.has_strings() { DataType::String } else { DataType::Long }
    }

    /// The fraction of non-null values, provided that the column is not null in all of `bucket`.
    fn get_non_null_fraction(&self, bucket: &HistogramBucket) -> f64 {
        if let ColumnDomain::FileColumn(file_column) = &self.domain {
            file_column.get_sample(bucket.range).non_null_fraction
        } else {
            1.0
        }
    }

    /// Whether this is a sum whose mean per key of `bucket` overflows a long. Generated values never do.
    pub fn has_sum_overflow(&self, bucket: &HistogramBucket) -> bool {
        let ColumnDomain::FileSum(file_column) = &self.domain else { return false };
        bucket.row_count() >= 0.5
            && file_column.get_sample(bucket.range).mean.abs() * bucket.item_count > i64::MAX as f64
    }

    /// The domain of an aggregate's sum of this column.
    pub fn get_sum_domain(&self) -> ColumnDomain {
        match &self.domain {
            ColumnDomain::Count => ColumnDomain::Count,
            ColumnDomain::FileColumn(file_column) | ColumnDomain::FileSum(file_column) => {
                ColumnDomain::FileSum(file_column.clone())
            }
            _ => ColumnDomain::Sum,
        }
    }

    /// The number of possible values for one key of `bucket`.
    pub fn estimate_values_per_key(&self, bucket: &HistogramBucket) -> f64 {
        match self.dependency {
            _ if self.is_null(bucket) => 1.0,
            ColumnDependency::Key => 1.0,
            ColumnDependency::Row | ColumnDependency::SortOrder => self.estimate_cardinality(bucket),
            ColumnDependency::JoinMatch => self.estimate_cardinality(bucket).min(bucket.fanout),
        }
    }

    /// The number of possible values in `bucket`.
    pub fn estimate_cardinality(&self, bucket: &HistogramBucket) -> f64 {
        // Sums and counts spread over about five standard deviations.
        let estimate_range =
            |deviation: f64| 1.0 + 5.0 * deviation * (bucket.item_count - 1.0).max(0.0).sqrt();
        let apply_bounds = |count: f64| {
            (count.min(MAX_CARDINALITY) * self.get_fraction_within(bucket.range, self.bounds)).max(1.0)
        };
        match &self.domain {
            ColumnDomain::Integers(count) => apply_bounds(*count as f64),
            ColumnDomain::StringKeys(count) => (*count).max(1) as f64,
            ColumnDomain::Payloads(table) => {
                // The first digit has its top bit set.
                let random_cardinality = (libm::pow(16.0, table.payload_random_bytes as f64) / 2.0).max(1.0);
                (random_cardinality * (table.payload_bytes - table.min_payload_bytes + 1) as f64)
                    .min(MAX_CARDINALITY)
            }
            ColumnDomain::FileKeys(keys) => keys.id_count() as f64,
            ColumnDomain::FileColumn(file_column) => {
                apply_bounds(file_column.get_sample(bucket.range).cardinality.estimate_in_window(1.0))
            }
            ColumnDomain::FileSum(file_column) => {
                let count = file_column.get_sample(bucket.range).cardinality.estimate_in_window(1.0);
                estimate_range(0.58 * count).max(count).min(MAX_CARDINALITY)
            }
            ColumnDomain::Salt(_) => bucket.salt_count,
            ColumnDomain::Sum => {
                estimate_range(0.58 * VALUE_CARDINALITY as f64).max(VALUE_CARDINALITY as f64)
            }
            ColumnDomain::Count => estimate_range(1.0),
            ColumnDomain::Rank => bucket.rows_per_key(),
            ColumnDomain::List(_) => MAX_CARDINALITY,
        }
    }

    /// The mean size in a row's variable-length region.
    pub fn estimate_variable_bytes(&self, bucket: &HistogramBucket) -> f64 {
        match &self.domain {
            _ if self.is_null(bucket) => 0.0,
            ColumnDomain::StringKeys(count) => {
                let keys =
                    if self.is_key() { bucket.range } else { KeyRange { start: 0, end: *count as i64 } };
                8.0 + KEY_WIDTH_THRESHOLDS
                    .iter()
                    .map(|&threshold| 8.0 * (1.0 - keys.get_fraction_below(threshold)))
                    .sum::<f64>()
            }
            ColumnDomain::Payloads(table) => {
                get_mean_padded_bytes(table.min_payload_bytes, table.payload_bytes)
            }
            ColumnDomain::FileKeys(keys) => keys.estimate_variable_bytes(bucket.range.start),
            ColumnDomain::FileColumn(file_column) => file_column.get_sample(bucket.range).variable_bytes,
            ColumnDomain::List(list) => list.estimate_bytes(bucket),
            _ => 0.0,
        }
    }
}

impl ListDomain {
    /// The mean list length. Nulls are skipped, and a set keeps each value once.
    pub fn estimate_item_count(&self, bucket: &HistogramBucket) -> f64 {
        let non_null_count = bucket.item_count * self.item.get_non_null_fraction(bucket);
        let item_count = if self.item.is_null(bucket) {
            0.0
        } else if self.is_set {
            estimate_distinct_count(self.item.estimate_values_per_key(bucket), non_null_count)
        } else {
            non_null_count
        };
        item_count.min(self.max_item_count as f64)
    }

    /// The item count and string bytes of a list of mean length.
    pub fn estimate_item_stats(&self, bucket: &HistogramBucket) -> RowStats {
        let item_count = self.estimate_item_count(bucket).round();
        RowStats { count: item_count as u64, bytes: (item_count * self.estimate_item_bytes(bucket)) as u64 }
    }

    fn estimate_item_bytes(&self, bucket: &HistogramBucket) -> f64 {
        self.item.estimate_variable_bytes(bucket)
            / self.item.get_non_null_fraction(bucket).max(f64::MIN_POSITIVE)
    }

    fn estimate_bytes(&self, bucket: &HistogramBucket) -> f64 {
        let (item_count, string_bytes) = (self.estimate_item_count(bucket), self.estimate_item_bytes(bucket));
        let buffer_bytes = ObjectBufferKind::List(self.item.get_scalar_type())
            .estimate_serialized_bytes(item_count, item_count * string_bytes);
        if self.is_buffer { buffer_bytes } else { buffer_bytes - UnsafeRow::compute_fixed_bytes(1) as f64 }
    }
}

/// The mean of the lengths `min_bytes..=max_bytes`, each rounded up to a multiple of 8.
fn get_mean_padded_bytes(min_bytes: u64, max_bytes: u64) -> f64 {
    let sum_up_to = |length: u64| {
        let (word_count, remainder) = (u128::from(length / 8), u128::from(length % 8));
        32 * word_count * (word_count + 1) + 8 * remainder * (word_count + 1)
    };
    (sum_up_to(max_bytes) - sum_up_to(min_bytes.saturating_sub(1))) as f64
        / (max_bytes - min_bytes + 1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mean_padded_bytes_matches_enumeration() {
        for (min_bytes, max_bytes) in [(0, 0), (64, 64), (1001, 1001), (0, 9), (3, 30), (8, 17)] {
            let sum: u64 = (min_bytes..=max_bytes).map(|length: u64| length.next_multiple_of(8)).sum();
            assert_eq!(
                get_mean_padded_bytes(min_bytes, max_bytes),
                sum as f64 / (max_bytes - min_bytes + 1) as f64
            );
        }
    }
}
