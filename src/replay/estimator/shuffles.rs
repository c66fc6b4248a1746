//! A shuffle written under the new settings, and its statistics for adaptive execution.

use std::ops::Range;
use std::sync::Arc;

use super::get_write_partition_count;
use crate::conf::Settings;
use crate::consumers::RowStats;
use crate::plan::stage::ShuffleStatistics;
use crate::plan::{round_block_size, round_block_sizes};
use crate::scenario::imported::{ImportedOperator, ShufflePartitioning, UnionBranch};

/// Reported sizes are computed for this many groups of map outputs, since similar sizes round equally.
const SAMPLED_MAP_COUNT: usize = 16;

/// The rows and compressed bytes that one map task wrote.
pub struct ImportedMapOutput {
    pub rows: RowStats,
    pub stored_bytes: u64,
}

/// The predicted output of an imported map stage.
pub struct ImportedShuffle {
    pub partition_count: u32,
    /// Whether the partition count came from the settings, so that adaptive execution may coalesce it.
    pub is_configured: bool,
    pub is_range_partitioned: bool,
    /// Whether the partition count of an RDD shuffle differs from the logged one.
    pub is_resized: bool,
    /// The rows written, relative to the log. `byte_growth` is the same for their bytes.
    pub row_growth: f64,
    pub byte_growth: f64,
    total: RowStats,
    /// Prefix sums of the stored bytes per map task, from 0 to the total.
    offsets: Vec<u64>,
}

impl ImportedShuffle {
    /// `None` if the stage writes no shuffle.
    pub fn new(
        branches: &[UnionBranch],
        outputs: Vec<ImportedMapOutput>,
        settings: &Settings,
    ) -> Option<Self> {
        let (mut logged_row_count, mut logged_bytes) = (0.0, 0.0);
        let mut is_configured = true;
        let mut is_range_partitioned = false;
        for branch in branches {
            let ImportedOperator::ShuffleWrite { partitioning, partitions: partition_count, row_bytes, rows } =
                branch.operators.last()?
            else {
                return None;
            };
            logged_row_count += branch.sum_over_tasks(rows);
            logged_bytes += branch.sum_over_tasks(rows) * row_bytes;
            is_configured = partition_count.is_none();
            is_range_partitioned = *partitioning == ShufflePartitioning::Range;
        }
        let stored_partition_count = get_write_partition_count(branches.first()?, settings)?;
        let mut partition_count = stored_partition_count;
        if branches[0].has_default_partitioner {
            let partitioning =
                if is_range_partitioned { ShufflePartitioning::Range } else { ShufflePartitioning::Hash };
            partition_count = partitioning.get_default_rdd_partitions(settings, outputs.len().max(1) as u32);
        }
        let mut total = RowStats::default();
        let mut offsets = vec![0];
        for output in outputs {
            total += output.rows;
            offsets.push(offsets[offsets.len() - 1] + output.stored_bytes);
        }
        let compute_growth = |actual: u64, logged_total: f64| {
            if logged_total > 0.0 { actual as f64 / logged_total } else { 1.0 }
        };
        Some(Self {
            partition_count,
            is_configured,
            is_range_partitioned,
            is_resized: partition_count != stored_partition_count,
            row_growth: compute_growth(total.count, logged_row_count),
            byte_growth: compute_growth(total.bytes, logged_bytes),
            total,
            offsets,
        })
    }

    /// The number of map tasks, including those that wrote nothing.
    pub fn map_count(&self) -> u32 {
        self.offsets.len() as u32 - 1
    }

    /// The fraction of the stored bytes that the map tasks in `maps` wrote.
    pub fn get_map_fraction(&self, maps: &Range<u32>) -> f64 {
        let bytes = self.offsets[maps.end as usize] - self.offsets[maps.start as usize];
        bytes as f64 / self.offsets[self.offsets.len() - 1].max(1) as f64
    }

    fn iter_map_bytes(&self) -> impl Iterator<Item = u64> {
        self.offsets.array_windows().map(|[start, end]| end - start)
    }
}

/// Assumes that every map task distributes its output over the partitions in the same `fractions`.
pub struct ImportedShuffleStatistics {
    pub shuffle: Arc<ImportedShuffle>,
    /// Per partition, its fraction of the shuffle's bytes.
    pub fractions: Vec<f64>,
}

impl ShuffleStatistics for ImportedShuffleStatistics {
    fn get_data_size(&self) -> u64 {
        self.shuffle.total.bytes
    }

    fn get_partition_sizes(&self) -> Vec<u64> {
        let mut maps: Vec<_> = self.shuffle.iter_map_bytes().collect();
        maps.sort_unstable();
        let mut sizes = vec![0; self.fractions.len()];
        for similar_maps in maps.chunks(maps.len().div_ceil(SAMPLED_MAP_COUNT).max(1)) {
            let mean_bytes = similar_maps.iter().sum::<u64>() as f64 / similar_maps.len() as f64;
            let blocks: Vec<_> =
                self.fractions.iter().map(|fraction| (fraction * mean_bytes).round() as u64).collect();
            for (size, block) in sizes.iter_mut().zip(round_block_sizes(&blocks)) {
                *size += block * similar_maps.len() as u64;
            }
        }
        sizes
    }

    fn get_map_sizes(&self, partition: u32) -> Vec<u64> {
        let block =
            |bytes: u64| round_block_size((bytes as f64 * self.fractions[partition as usize]).round() as u64);
        self.shuffle.iter_map_bytes().map(block).collect()
    }
}
