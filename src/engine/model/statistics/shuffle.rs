//! A completed shuffle: each map task's output and the partition assignment. Block sizes are not stored.

use std::sync::Arc;

use super::RowStatistics;
use super::random::SeededRng;
use crate::consumers::RowStats;
use crate::plan::stage::{ShuffleSlice, ShuffleStatistics};
use crate::plan::{round_block_size, round_block_sizes};
use crate::row::Schema;

/// Reported block sizes are computed for this many representative map tasks.
const SAMPLED_MAP_COUNT: usize = 4;

/// The output of one task. `stored_bytes` is its compressed size.
pub struct EstimatedMapOutput {
    pub statistics: Arc<RowStatistics>,
    pub rows: RowStats,
    pub stored_bytes: u64,
}

/// The rows of a completed shuffle by reduce partition.
pub trait ShufflePartitions: Send + Sync {
    /// The number of reduce partitions, including empty ones.
    fn partition_count(&self) -> u32;
    /// The records and stored bytes of `partition`.
    fn measure_partition(&self, partition: u32) -> RowStats;
    /// The stored bytes of `partition` in each map output.
    fn list_block_bytes(&self, partition: u32) -> Vec<u64>;
    /// The rows of `slice`, which one of `task_count` tasks reads, and the records and stored bytes that it fetches.
    fn read_slice(&self, slice: &ShuffleSlice, task_count: u32) -> (RowStatistics, RowStats);
}

/// The output of a map stage, from which reduce tasks are estimated.
pub struct EstimatedShuffle {
    pub(super) maps: Arc<[EstimatedMapOutput]>,
    pub(super) partitions: Box<dyn ShufflePartitions>,
}

impl EstimatedShuffle {
    /// The rows of task `partition`, which reads its entry of `slices`, and the records and stored bytes that it fetches.
    pub fn read_slice(
        &self,
        slices: &[ShuffleSlice],
        partition: u32,
        schema: &Schema,
    ) -> (RowStatistics, RowStats) {
        match self.partitions.read_slice(&slices[partition as usize], slices.len() as u32) {
            (RowStatistics::Keyed(rows), fetch_stats) => {
                (RowStatistics::Keyed(rows.with_fallback_schema(schema)), fetch_stats)
            }
            estimate => estimate,
        }
    }

    /// `(mean_block_bytes, block_count)` of each non-empty partition.
    pub fn iter_block_sizes(&self) -> impl Iterator<Item = (u64, u64)> {
        let map_count = self.maps.len() as u64;
        let nonempty_partitions = self.iter_partition_stats().filter(|partition| partition.count > 0);
        nonempty_partitions.map(move |partition| {
            (partition.bytes / map_count.min(partition.count), map_count.min(partition.count))
        })
    }

    fn iter_partition_stats(&self) -> impl Iterator<Item = RowStats> {
        (0..self.partitions.partition_count()).map(|partition| self.partitions.measure_partition(partition))
    }
}

impl ShuffleStatistics for EstimatedShuffle {
    fn get_data_size(&self) -> u64 {
        self.maps.iter().map(|map| map.rows.bytes).sum()
    }

    /// Blocks of similar size round in the same direction, so the rounding is applied to sampled block sizes.
    fn get_partition_sizes(&self) -> Vec<u64> {
        let partitions: Vec<_> = self.iter_partition_stats().collect();
        let mut sizes = vec![0.0; partitions.len()];
        let mut random = SeededRng::new(0);
        let stored_bytes = self.maps.iter().map(|map| map.stored_bytes).sum::<u64>() as f64;
        for maps in self.maps.chunks(self.maps.len().div_ceil(SAMPLED_MAP_COUNT).max(1)) {
            let nonempty_count = maps.iter().filter(|map| map.stored_bytes > 0).count() as f64;
            let fraction =
                maps.iter().map(|map| map.stored_bytes).sum::<u64>() as f64 / nonempty_count / stored_bytes;
            let block = |partition: &RowStats| {
                let relative_variance = (1.0 - fraction) / (partition.count as f64 * fraction);
                (partition.bytes as f64
                    * fraction
                    * (1.0 + relative_variance.sqrt().min(0.1) * random.next_normal()))
                .ceil() as u64
            };
            let blocks: Vec<_> = partitions.iter().map(block).collect();
            sizes
                .iter_mut()
                .zip(round_block_sizes(&blocks))
                .for_each(|(size, block)| *size += block as f64 * nonempty_count);
        }
        sizes.into_iter().map(|size| size as u64).collect()
    }

    fn get_exact_partition_sizes(&self) -> Vec<u64> {
        self.iter_partition_stats().map(|partition| partition.bytes).collect()
    }

    fn get_map_sizes(&self, partition: u32) -> Vec<u64> {
        self.partitions.list_block_bytes(partition).into_iter().map(round_block_size).collect()
    }
}
