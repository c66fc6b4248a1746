//! The fraction of each histogram bucket that each shuffle partition receives.

use std::ops::Range;
use std::sync::Arc;

use super::sample::RowSynthesizer;
use super::{BucketId, ColumnDomain, ColumnStatistics, HistogramBucket, KeyRange, KeyedRows};
use crate::engine::model::statistics::random::SeededRng;
use crate::row::hash::{SEED, hash_to_partition, murmur3, murmur3_long};

/// Each key is hashed with Spark's hash if its bucket has at most this many, or at most
/// `MAX_HASHED_KEYS_PER_PARTITION` per partition. A larger bucket gets randomly sampled partition weights.
const MAX_HASHED_KEY_COUNT: f64 = 20_000.0;
/// A single long is far cheaper to hash.
const MAX_HASHED_LONG_COUNT: f64 = 250_000.0;
const MAX_HASHED_KEYS_PER_PARTITION: f64 = 8.0;
/// Keeps every sampled partition weight positive.
const MAX_RELATIVE_DEVIATION: f64 = 0.28;

/// The distribution of each bucket over the partitions of a shuffle.
pub struct PartitionAssignment {
    partition_count: u32,
    buckets: Vec<(BucketId, BucketDistribution)>,
}

enum BucketDistribution {
    /// Hashed by key. Per partition boundary, the cumulative fraction before it.
    Keys(Vec<f64>),
    /// Hashed by the key and other columns, with the same cumulative fractions.
    CompositeKeys(Vec<f64>),
    /// Rows are distributed evenly, independently of their keys.
    RoundRobin,
    /// Per partition boundary, the first key after it.
    Ranges(Arc<[i64]>),
}

impl PartitionAssignment {
    /// Spark's `HashPartitioning` on `columns`.
    pub fn from_hash(statistics: &KeyedRows, columns: &[usize], partition_count: u32) -> Self {
        Self::new(statistics, partition_count, |bucket| {
            let cardinality = statistics.estimate_values_per_key(columns, bucket);
            let max_key_count =
                MAX_HASHED_KEY_COUNT.max(MAX_HASHED_KEYS_PER_PARTITION * f64::from(partition_count));
            let is_long = |key: &ColumnStatistics| {
                !key.has_strings() && !key.is_null(bucket) && !matches!(key.domain, ColumnDomain::FileKeys(_))
            };
            let weights = match columns {
                [key]
                    if is_long(&statistics.columns[*key])
                        && bucket.range.span() <= max_key_count.max(MAX_HASHED_LONG_COUNT) =>
                {
                    count_per_partition(
                        (bucket.range.start..bucket.range.end).map(|key| murmur3_long(key, SEED)),
                        partition_count,
                    )
                }
                _ if bucket.range.span() * cardinality <= max_key_count => {
                    count_per_partition(hash_keys(statistics, bucket, columns), partition_count)
                }
                _ => sample_partition_weights(&bucket.split_by_columns(cardinality), partition_count),
            };
            let total = weights.iter().sum::<f64>();
            let mut sum = 0.0;
            let boundaries = [0.0].into_iter().chain(weights).map(|weight| {
                sum += weight;
                sum / total
            });
            if cardinality > 1.0 {
                BucketDistribution::CompositeKeys(boundaries.collect())
            } else {
                BucketDistribution::Keys(boundaries.collect())
            }
        })
    }

    /// Spark's `RoundRobinPartitioning`.
    pub fn from_round_robin(statistics: &KeyedRows, partition_count: u32) -> Self {
        Self::new(statistics, partition_count, |_| BucketDistribution::RoundRobin)
    }

    /// Spark's `RangePartitioning`. `bounds` has the last key of every partition except the last.
    pub fn from_range_bounds(statistics: &KeyedRows, bounds: &[i64]) -> Self {
        let boundaries = [i64::MIN].into_iter().chain(bounds.iter().map(|bound| bound + 1)).chain([i64::MAX]);
        let boundaries: Arc<[i64]> = boundaries.collect();
        Self::new(statistics, bounds.len() as u32 + 1, |_| BucketDistribution::Ranges(boundaries.clone()))
    }

    /// The number of reduce partitions, including empty ones.
    pub fn partition_count(&self) -> u32 {
        self.partition_count
    }

    /// The fraction of `bucket` in the partitions `0..partition`.
    pub fn get_fraction_before(&self, bucket: &HistogramBucket, partition: u32) -> f64 {
        match self.get_distribution(bucket) {
            BucketDistribution::Keys(boundaries) | BucketDistribution::CompositeKeys(boundaries) => {
                boundaries[partition as usize]
            }
            BucketDistribution::RoundRobin => f64::from(partition) / f64::from(self.partition_count),
            BucketDistribution::Ranges(boundaries) => {
                bucket.range.get_fraction_below(boundaries[partition as usize])
            }
        }
    }

    /// The rows of `statistics` in `partitions`. They must be a subset of the rows that were assigned.
    pub fn select_partitions(&self, statistics: &KeyedRows, partitions: &Range<u32>) -> KeyedRows {
        statistics.map_buckets(|mut bucket| {
            let fraction = self.get_fraction_before(&bucket, partitions.end)
                - self.get_fraction_before(&bucket, partitions.start);
            match self.get_distribution(&bucket) {
                BucketDistribution::Keys(_) => bucket.key_count *= fraction,
                BucketDistribution::CompositeKeys(_) => bucket = bucket.sample_composite_keys(fraction),
                BucketDistribution::RoundRobin => {
                    // The rows of a run go to different partitions.
                    let run_length = if fraction < 1.0 { bucket.run_length.max(1.0) } else { 1.0 };
                    bucket.frequency.mean *= run_length;
                    bucket.run_length /= run_length;
                    bucket = bucket.sample_rows(fraction);
                }
                BucketDistribution::Ranges(boundaries) => {
                    let (start, end) =
                        (boundaries[partitions.start as usize], boundaries[partitions.end as usize]);
                    bucket.range = bucket.range.intersect(KeyRange { start, end });
                    bucket.key_count *= fraction;
                }
            }
            bucket
        })
    }

    fn new(
        statistics: &KeyedRows,
        partition_count: u32,
        distribute: impl Fn(&HistogramBucket) -> BucketDistribution,
    ) -> Self {
        Self {
            partition_count,
            buckets: statistics.buckets.iter().map(|bucket| (bucket.id(), distribute(bucket))).collect(),
        }
    }

    fn get_distribution(&self, bucket: &HistogramBucket) -> &BucketDistribution {
        &self.buckets[self.buckets.partition_point(|(id, _)| *id < bucket.id())].1
    }
}

fn count_per_partition(hashes: impl IntoIterator<Item = u32>, partition_count: u32) -> Vec<f64> {
    let mut counts = vec![0u32; partition_count as usize];
    hashes.into_iter().for_each(|hash| counts[hash_to_partition(hash, partition_count) as usize] += 1);
    counts.into_iter().map(f64::from).collect()
}

/// Spark's hash of each combination of `columns` in `bucket`.
fn hash_keys(statistics: &KeyedRows, bucket: &HistogramBucket, columns: &[usize]) -> Vec<u32> {
    let mut generator = RowSynthesizer::default();
    let mut hashes: Vec<_> = (bucket.range.start..bucket.range.end).map(|key| (key, SEED)).collect();
    for column in
        columns.iter().map(|&column| &statistics.columns[column]).filter(|column| !column.is_null(bucket))
    {
        let cardinality = column.estimate_values_per_key(bucket).round() as i64;
        let combinations = hashes
            .iter()
            .flat_map(|&partial_hash| (0..cardinality).map(move |value_index| (partial_hash, value_index)));
        let data_type = column.get_scalar_type();
        let hash_column = |((key, hash), value_index)| {
            (
                key,
                murmur3(
                    generator.resolve_value(column, bucket, if column.is_key() { key } else { value_index }),
                    &data_type,
                    hash,
                ),
            )
        };
        hashes = combinations.map(hash_column).collect();
    }
    hashes.into_iter().map(|(_, hash)| hash).collect()
}

fn sample_partition_weights(composite_keys: &HistogramBucket, partition_count: u32) -> Vec<f64> {
    let dispersion = 1.0 + composite_keys.frequency.variance() / composite_keys.frequency.mean.powi(2);
    let deviation = (dispersion * f64::from(partition_count) / composite_keys.key_count)
        .sqrt()
        .min(MAX_RELATIVE_DEVIATION);
    let mut random = SeededRng::new(composite_keys.key_domain.start as u64);
    (0..partition_count).map(|_| 1.0 + deviation * random.next_normal()).collect()
}
