//! Assignment of rows to reduce partitions.

use super::hash::{SEED, hash_to_partition, murmur3};
use super::random::XorShiftRandom;
use super::{RowKey, UnsafeRow, WordPosition};

/// The per-task state of a Spark SQL `Partitioning`.
pub enum Partitioner<'a> {
    /// `HashPartitioning`.
    Hash {
        /// The columns to hash.
        key: RowKey,
        /// The modulus of the hash.
        partition_count: u32,
    },
    /// `RangePartitioning`.
    Range {
        /// The sort key of the rows.
        key: RowKey,
        /// The same key in `bounds`.
        bound_key: RowKey,
        /// The upper bound of each partition but the last, as a row of only the key columns.
        bounds: &'a [Vec<u8>],
        /// The first sort word of each bound.
        bound_words: Vec<u64>,
    },
    /// `RoundRobinPartitioning`.
    RoundRobin {
        /// The partition of the previous row.
        last_partition: u32,
        /// The length of the cycle.
        partition_count: u32,
    },
    /// `SinglePartition`.
    Single,
}

impl<'a> Partitioner<'a> {
    /// Creates a range partitioner by `key`. `bounds` are sorted rows of only the key columns.
    pub fn range(key: RowKey, bounds: &'a [Vec<u8>]) -> Self {
        let bound_key = key.to_projected();
        let bound_words = bounds
            .iter()
            .map(|bound| bound_key.compute_sort_word(UnsafeRow(bound), WordPosition::default()))
            .collect();
        Self::Range { key, bound_key, bounds, bound_words }
    }

    /// Creates a round-robin partitioner whose start is seeded by `input_partition`, as in Spark.
    pub fn round_robin(input_partition: u32, partition_count: u32) -> Self {
        Self::RoundRobin {
            last_partition: XorShiftRandom::new(input_partition.into()).next_int(partition_count),
            partition_count,
        }
    }

    /// Returns the reduce partition of `row`. Round-robin advances on every call.
    #[inline]
    pub fn get_partition(&mut self, row: UnsafeRow<'_>) -> u32 {
        match self {
            Self::Hash { key, partition_count } => hash_to_partition(
                key.0.iter().fold(SEED, |hash, field| murmur3(field.read_value(row), &field.data_type, hash)),
                *partition_count,
            ),
            Self::Range { key, bound_key, bounds, bound_words } => {
                let word = key.compute_sort_word(row, WordPosition::default());
                let start = bound_words.partition_point(|&bound_word| bound_word < word);
                if bound_words.get(start) != Some(&word) {
                    return start as u32;
                }
                let tied_bounds =
                    &bounds[start..bound_words.partition_point(|&bound_word| bound_word <= word)];
                let is_below_row =
                    |bound: &Vec<u8>| key.compare_with_key(row, bound_key, UnsafeRow(bound)).is_gt();
                (start + tied_bounds.partition_point(is_below_row)) as u32
            }
            Self::RoundRobin { last_partition, partition_count } => {
                *last_partition = (*last_partition + 1) % *partition_count;
                *last_partition
            }
            Self::Single => 0,
        }
    }
}
