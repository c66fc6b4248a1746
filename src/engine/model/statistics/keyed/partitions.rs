//! The partitions of a completed shuffle, from the histogram of each map task's output.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::{HistogramBucket, KeyedRows, PartitionAssignment};
use crate::consumers::RowStats;
use crate::engine::model::statistics::{EstimatedMapOutput, RowStatistics, ShufflePartitions};
use crate::plan::stage::{Partitioning, ShuffleSlice};

/// The map outputs of a shuffle, and the assignment of their buckets to partitions.
pub struct KeyedPartitions {
    maps: Arc<[EstimatedMapOutput]>,
    assignment: PartitionAssignment,
    all_outputs: Arc<MergedMapOutputs>,
    /// The range of map outputs that was read last, which the next task often reads too.
    cached_outputs: Mutex<Arc<MergedMapOutputs>>,
}

/// The merged statistics of consecutive map outputs.
struct MergedMapOutputs {
    maps: Range<u32>,
    statistics: KeyedRows,
    record_count: u64,
    stored_bytes: u64,
    /// Per bucket, its fraction of the records and of the bytes.
    weights: Vec<[f64; 2]>,
}

impl MergedMapOutputs {
    fn new(map_outputs: &[EstimatedMapOutput], maps: Range<u32>) -> Self {
        let outputs = &map_outputs[maps.start as usize..maps.end as usize];
        let statistics = KeyedRows::merge_all(outputs.iter().map(|map| map.statistics.as_keyed()));
        let (row_count, bytes) = (statistics.row_count(), statistics.total_bytes());
        let get_weight = |bucket: &HistogramBucket| {
            [
                bucket.row_count() / row_count,
                bucket.row_count() * statistics.estimate_row_bytes(bucket) / bytes,
            ]
        };
        Self {
            maps,
            record_count: outputs.iter().map(|map| map.rows.count).sum(),
            stored_bytes: outputs.iter().map(|map| map.stored_bytes).sum(),
            weights: statistics.buckets.iter().map(get_weight).collect(),
            statistics,
        }
    }

    /// Sets each bucket's `row_fraction` to its rows per key relative to those in `all_outputs`.
    fn with_row_fractions(mut self, all_outputs: &Self) -> Self {
        let all_buckets = &all_outputs.statistics.buckets;
        for bucket in &mut self.statistics.buckets {
            let total = &all_buckets[all_buckets.partition_point(|total| total.id() < bucket.id())];
            bucket.row_fraction =
                (bucket.row_count() / bucket.range.span() * total.range.span() / total.row_count()).min(1.0);
        }
        self
    }

    /// The records and stored bytes of the partitions `0..partition`. Rounding these prefix sums instead of
    /// each partition keeps the totals exact.
    fn sum_before(&self, assignment: &PartitionAssignment, partition: u32) -> RowStats {
        let (mut records, mut bytes) = (0.0, 0.0);
        for (bucket, weight) in self.statistics.buckets.iter().zip(&self.weights) {
            let fraction = assignment.get_fraction_before(bucket, partition);
            records += fraction * weight[0];
            bytes += fraction * weight[1];
        }
        let apply_fraction = |fraction: f64, total: u64| (fraction * total as f64).round() as u64;
        RowStats {
            count: apply_fraction(records, self.record_count),
            bytes: apply_fraction(bytes, self.stored_bytes),
        }
    }

    fn sum_partitions(&self, assignment: &PartitionAssignment, partitions: &Range<u32>) -> RowStats {
        let records = self
            .sum_before(assignment, partitions.end)
            .subtract(self.sum_before(assignment, partitions.start));
        if records.count == 0 { RowStats::default() } else { records }
    }
}

impl KeyedPartitions {
    /// `range_bounds` has the last key of every partition except the last, if `partitioning` is by range.
    pub fn new(maps: Arc<[EstimatedMapOutput]>, partitioning: &Partitioning, range_bounds: &[i64]) -> Self {
        let all_outputs = Arc::new(MergedMapOutputs::new(&maps, 0..maps.len() as u32));
        let statistics = &all_outputs.statistics;
        let assignment = match partitioning {
            Partitioning::Hash { keys, partition_count } => {
                PartitionAssignment::from_hash(statistics, keys, *partition_count)
            }
            Partitioning::Range { .. } => PartitionAssignment::from_range_bounds(statistics, range_bounds),
            Partitioning::RoundRobin { .. } | Partitioning::Single => {
                PartitionAssignment::from_round_robin(statistics, partitioning.partition_count())
            }
        };
        Self { assignment, cached_outputs: Mutex::new(Arc::clone(&all_outputs)), all_outputs, maps }
    }
}

impl ShufflePartitions for KeyedPartitions {
    fn partition_count(&self) -> u32 {
        self.assignment.partition_count()
    }

    fn measure_partition(&self, partition: u32) -> RowStats {
        self.all_outputs.sum_partitions(&self.assignment, &(partition..partition + 1))
    }

    fn list_block_bytes(&self, partition: u32) -> Vec<u64> {
        let get_block_bytes = |map: &EstimatedMapOutput| {
            let statistics = map.statistics.as_keyed();
            let partition_rows = self.assignment.select_partitions(statistics, &(partition..partition + 1));
            (map.stored_bytes as f64 * partition_rows.total_bytes() / statistics.total_bytes()) as u64
        };
        let identical_maps =
            self.maps.chunk_by(|previous, next| Arc::ptr_eq(&previous.statistics, &next.statistics));
        identical_maps.flat_map(|maps| std::iter::repeat_n(get_block_bytes(&maps[0]), maps.len())).collect()
    }

    fn read_slice(&self, slice: &ShuffleSlice, _: u32) -> (RowStatistics, RowStats) {
        let mut cached_outputs = self.cached_outputs.lock().unwrap_or_else(PoisonError::into_inner);
        if cached_outputs.maps != slice.map_range {
            *cached_outputs = if self.all_outputs.maps == slice.map_range {
                Arc::clone(&self.all_outputs)
            } else {
                Arc::new(
                    MergedMapOutputs::new(&self.maps, slice.map_range.clone())
                        .with_row_fractions(&self.all_outputs),
                )
            };
        }
        let fetch_stats = cached_outputs.sum_partitions(&self.assignment, &slice.partition_range);
        let mut statistics = self
            .assignment
            .select_partitions(&cached_outputs.statistics, &slice.partition_range)
            .with_row_count(fetch_stats.count);
        statistics.is_sorted &= slice.partition_range.len() == 1;
        (RowStatistics::Keyed(statistics), fetch_stats)
    }
}
