//! The keys of one RDD task, in classes of about equal frequency.

use crate::engine::model::statistics::{GOLDEN_RATIO, HistogramBucket, KeyFrequency, KeyRange, KeyedRows};
use crate::plan::rdd::{Rdd, RddShuffle};
use crate::scenario::KeyType;

/// In a bucket of up to this many string keys, each key is hashed to its partition individually.
const MAX_HASHED_KEY_COUNT: f64 = 16.0;

/// Keys that have the same frequency distribution in each input.
#[derive(Clone, Copy, Debug)]
pub struct KeyFrequencyClass {
    pub range: KeyRange,
    /// The number of keys in `range` that can occur in the task.
    pub key_count: f64,
    /// The frequency of a key in the task's first and second input.
    pub frequencies: [KeyFrequency; 2],
    /// The table rows that a map-side combine has merged into each record.
    pub combined_row_count: f64,
}

impl KeyFrequencyClass {
    /// The probability that a key occurs in the given `fractions` of the inputs.
    pub fn estimate_presence(&self, fractions: [f64; 2]) -> f64 {
        let [left, right] =
            [0, 1].map(|side_index| self.frequencies[side_index].estimate_presence(fractions[side_index]));
        left + right - left * right
    }
}

/// One partition of one input.
#[derive(Clone, Debug)]
pub struct RddPartitionStats {
    buckets: Vec<HistogramBucket>,
    pub row_count: u64,
    /// `(key_type, partition, partition_count)`, if the input is hash-partitioned.
    hash_partition: Option<(KeyType, u32, u32)>,
}

impl RddPartitionStats {
    /// Estimates `partition` of `rdd` from its shuffle, or from its table if it has none.
    pub fn from_rdd(rdd: &Rdd, partition: u32) -> Self {
        match &rdd.shuffle {
            Some(shuffle) => Self::from_shuffle(shuffle, partition),
            None => {
                let row_ids = rdd.table.get_row_id_range(partition);
                Self {
                    hash_partition: None,
                    row_count: row_ids.end - row_ids.start,
                    buckets: KeyedRows::from_table(&rdd.table, row_ids).buckets,
                }
            }
        }
    }

    /// Estimates the reduce partition `partition`, after any map-side combine.
    pub fn from_shuffle(shuffle: &RddShuffle, partition: u32) -> Self {
        let table = &shuffle.input.table;
        let mut buckets = KeyedRows::from_table(table, 0..table.rows).buckets;
        for bucket in &mut buckets {
            bucket.key_count =
                count_partition_keys(table.key_type, bucket.range, partition, shuffle.partitions);
            if shuffle.combines_on_map_side() && !bucket.frequency.is_unique() {
                // Partitioned input has each key in one map task.
                let map_count = if shuffle.input.shuffle.is_some() {
                    1.0
                } else {
                    u64::from(table.partitions).min(table.rows) as f64
                };
                let probability = bucket.frequency.estimate_presence(1.0 / map_count);
                bucket.item_count = bucket.frequency.mean / (map_count * probability);
                bucket.frequency = KeyFrequency { mean: map_count * probability, probability };
            }
        }
        buckets.retain(|bucket| bucket.key_count > 0.0);
        Self {
            row_count: round_count(buckets.iter().map(HistogramBucket::row_count).sum(), partition),
            buckets,
            hash_partition: Some((table.key_type, partition, shuffle.partitions)),
        }
    }

    /// Recounts the partition's keys in `range`, so that a hot key joins with all of its matching rows.
    fn find_bucket(&self, range: KeyRange) -> Option<HistogramBucket> {
        let bucket = self.buckets.iter().find_map(|bucket| bucket.restrict_to(range))?;
        let count_keys = |(key_type, partition, partition_count)| {
            count_partition_keys(key_type, range, partition, partition_count)
        };
        Some(HistogramBucket {
            key_count: self.hash_partition.map_or(bucket.key_count, count_keys),
            ..bucket
        })
    }
}

/// Rounds `count` with an offset that varies by `partition`, so that the sum over partitions is unbiased.
pub fn round_count(count: f64, partition: u32) -> u64 {
    (count + (0.5 + f64::from(partition) * GOLDEN_RATIO).fract()) as u64
}

fn count_partition_keys(key_type: KeyType, range: KeyRange, partition: u32, partition_count: u32) -> f64 {
    let count_below = |end: i64| {
        (end.unsigned_abs() + u64::from(partition_count - 1 - partition)) / u64::from(partition_count)
    };
    match key_type {
        KeyType::Long => (count_below(range.end) - count_below(range.start)) as f64,
        KeyType::String if range.span() > MAX_HASHED_KEY_COUNT => range.span() / f64::from(partition_count),
        KeyType::String => (range.start..range.end)
            .filter(|&key| key_type.get_partition(key, partition_count) == partition)
            .count() as f64,
    }
}

/// Splits the buckets of one or two inputs at every bucket boundary.
pub fn list_key_classes<'a>(
    inputs: impl Iterator<Item = &'a RddPartitionStats> + Clone,
) -> Vec<KeyFrequencyClass> {
    let buckets = inputs.clone().flat_map(|input| &input.buckets);
    let mut boundaries: Vec<_> = buckets.flat_map(|bucket| [bucket.range.start, bucket.range.end]).collect();
    boundaries.sort_unstable();
    boundaries.dedup();
    let key_classes = boundaries.array_windows().map(|&[start, end]| {
        let range = KeyRange { start, end };
        let mut key_class = KeyFrequencyClass {
            range,
            key_count: f64::INFINITY,
            frequencies: [KeyFrequency::poisson(0.0); 2],
            combined_row_count: 1.0,
        };
        let input_buckets = inputs.clone().map(|input| input.find_bucket(range));
        let input_buckets: Vec<_> = input_buckets.collect();
        key_class.key_count =
            input_buckets.iter().flatten().map(|bucket| bucket.key_count).fold(0.0, f64::max);
        for (side_index, bucket) in input_buckets
            .iter()
            .enumerate()
            .filter_map(|(side_index, bucket)| Some((side_index, bucket.as_ref()?)))
        {
            key_class.frequencies[side_index] =
                bucket.frequency.downsample(bucket.key_count / key_class.key_count);
            key_class.combined_row_count = bucket.item_count;
        }
        key_class
    });
    key_classes.filter(|key_class| key_class.key_count > 0.0).collect()
}
