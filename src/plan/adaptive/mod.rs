//! Adaptive query execution: assigns slices of a completed shuffle to tasks.

mod aligned;
mod coalesce;
mod map_status;
mod reads;
mod skew;

use std::ops::Range;
use std::sync::Arc;

pub use aligned::{AlignedShuffles, compute_coalescing_target};
pub use map_status::{round_block_size, round_block_sizes};
pub use reads::plan_reads;
pub use skew::split_skewed_join;

use super::stage::{ShuffleSlice, ShuffleStatistics};

/// A shuffle whose map stage has completed.
pub struct MaterializedShuffle {
    pub statistics: Arc<dyn ShuffleStatistics>,
    map_count: u32,
    /// Compressed bytes per reduce partition.
    partition_sizes: Vec<u64>,
}

impl MaterializedShuffle {
    /// Reads the partition sizes from `statistics` once.
    pub fn new(statistics: Arc<dyn ShuffleStatistics>, map_count: u32) -> Self {
        Self { partition_sizes: statistics.get_partition_sizes(), statistics, map_count }
    }

    fn partition_count(&self) -> u32 {
        self.partition_sizes.len() as u32
    }

    /// The slices without coalescing or splitting: one task per reduce partition.
    pub fn slice_per_partition(&self) -> Vec<ShuffleSlice> {
        (0..self.partition_count()).map(|partition| self.create_slice(partition..partition + 1)).collect()
    }

    fn create_slice(&self, partitions: Range<u32>) -> ShuffleSlice {
        ShuffleSlice { map_range: 0..self.map_count, partition_range: partitions }
    }

    /// Whether no map task wrote a row.
    pub fn is_empty(&self) -> bool {
        self.partition_sizes.iter().all(|size| *size == 0)
    }

    /// Whether the non-empty ratio is below 0.2, the default `nonEmptyPartitionRatioForBroadcastJoin`.
    pub fn is_mostly_empty(&self) -> bool {
        let non_empty_count = self.partition_sizes.iter().filter(|size| **size > 0).count();
        non_empty_count > 0 && 5 * non_empty_count < self.partition_sizes.len()
    }
}
