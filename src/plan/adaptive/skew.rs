//! Spark's `OptimizeSkewedJoin`: splits a skewed partition into ranges of map outputs, one per task.

use std::ops::Range;

use super::MaterializedShuffle;
use crate::conf::Adaptive;
use crate::plan::stage::{JoinKind, JoinSide, ShuffleSlice};

/// Returns the slices of `left` and `right`, or `None` if no partition is split. Tasks are the cross
/// product of both sides' splits, so an unsplit side is read once per split of the other.
pub fn split_skewed_join(
    left: &MaterializedShuffle,
    right: &MaterializedShuffle,
    join_type: JoinKind,
    settings: &Adaptive,
) -> Option<[Vec<ShuffleSlice>; 2]> {
    let create_splitter = |shuffle, side| {
        let splitter = SkewSplitter::new(shuffle, settings);
        if join_type.can_split(side) {
            splitter
        } else {
            SkewSplitter { threshold_bytes: u64::MAX, ..splitter }
        }
    };
    let left_splitter = create_splitter(left, JoinSide::Left);
    let right_splitter = create_splitter(right, JoinSide::Right);
    let mut slices = [Vec::new(), Vec::new()];
    for partition in 0..left.partition_count() {
        let right_splits = right_splitter.split_partition(partition);
        for left_split in left_splitter.split_partition(partition) {
            for right_split in &right_splits {
                for (slices, map_range) in slices.iter_mut().zip([&left_split, right_split]) {
                    slices.push(ShuffleSlice {
                        map_range: map_range.clone(),
                        partition_range: partition..partition + 1,
                    });
                }
            }
        }
    }
    (slices[0].len() > left.partition_sizes.len()).then_some(slices)
}

/// Spark's `OptimizeSkewInRebalancePartitions`: splits every partition above the advisory size.
pub fn split_rebalanced_partitions(shuffle: &MaterializedShuffle, settings: &Adaptive) -> Vec<ShuffleSlice> {
    let target_bytes = settings.advisory_partition_size;
    let splitter = SkewSplitter { shuffle, threshold_bytes: target_bytes, target_bytes };
    let list_slices = |partition: u32| {
        let map_ranges = splitter.split_partition(partition).into_iter();
        map_ranges.map(move |map_range| ShuffleSlice { map_range, partition_range: partition..partition + 1 })
    };
    (0..shuffle.partition_count()).flat_map(list_slices).collect()
}

struct SkewSplitter<'a> {
    shuffle: &'a MaterializedShuffle,
    threshold_bytes: u64,
    target_bytes: u64,
}

impl<'a> SkewSplitter<'a> {
    fn new(shuffle: &'a MaterializedShuffle, settings: &Adaptive) -> Self {
        let mut sizes = shuffle.partition_sizes.clone();
        sizes.sort_unstable();
        let median_bytes = sizes[(sizes.len() - 1) / 2].midpoint(sizes[sizes.len() / 2]).max(1);
        let threshold_bytes =
            settings.skew_threshold.max((settings.skew_factor * median_bytes as f64) as u64);
        sizes.retain(|size| *size <= threshold_bytes);
        let mean_unskewed_bytes = sizes.iter().sum::<u64>() / sizes.len().max(1) as u64;
        Self {
            shuffle,
            threshold_bytes,
            target_bytes: settings.advisory_partition_size.max(mean_unskewed_bytes),
        }
    }

    fn split_partition(&self, partition: u32) -> Vec<Range<u32>> {
        if self.shuffle.partition_sizes[partition as usize] <= self.threshold_bytes {
            return std::iter::once(0..self.shuffle.map_count).collect();
        }
        split_by_target_size(&self.shuffle.statistics.get_map_sizes(partition), self.target_bytes)
    }
}

/// Groups map outputs into ranges of about `target_bytes`. A single block is never split.
fn split_by_target_size(sizes: &[u64], target_bytes: u64) -> Vec<Range<u32>> {
    let mut ranges: Vec<(Range<u32>, u64)> = Vec::new();
    let mut append_range = |range: Range<u32>, size: u64| match ranges.last_mut() {
        Some((previous_range, previous_bytes))
            if ((*previous_bytes + size) as f64) < 1.2 * target_bytes as f64
                || (size.min(*previous_bytes) as f64) < 0.2 * target_bytes as f64 =>
        {
            previous_range.end = range.end;
            *previous_bytes += size;
        }
        _ => ranges.push((range, size)),
    };
    let mut start = 0;
    let mut current_bytes = 0;
    for (map_index, size) in (0..).zip(sizes) {
        if map_index > 0 && current_bytes + size > target_bytes {
            append_range(start..map_index, current_bytes);
            (start, current_bytes) = (map_index, 0);
        }
        current_bytes += size;
    }
    append_range(start..sizes.len() as u32, current_bytes);
    ranges.into_iter().map(|(range, _)| range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_at_target_size_and_merges_small_splits() {
        assert_eq!(split_by_target_size(&[15, 90, 15, 15, 15, 90, 15], 100), [0..2, 2..5, 5..7]);
        assert_eq!(split_by_target_size(&[60, 60, 60], 100), [0..1, 1..2, 2..3]);
        assert_eq!(split_by_target_size(&[0, 1000, 0], 100).len(), 1, "one map's block cannot be split");
    }
}
