//! Adaptive execution for a stage without a physical plan, as in an imported application.

use std::sync::Arc;

use super::reads::{coalesce_slices, create_coalescer, slice_by_mapper};
use super::{MaterializedShuffle, split_skewed_join};
use crate::conf::Settings;
use crate::plan::stage::{JoinKind, ShuffleSlice, ShuffleStatistics};
use crate::scenario::imported::UnionBranch;

/// Co-partitioned shuffles that one stage reads.
pub struct AlignedShuffles(Vec<MaterializedShuffle>);

impl AlignedShuffles {
    /// Takes each shuffle's statistics and map task count.
    pub fn new(shuffles: impl Iterator<Item = (Arc<dyn ShuffleStatistics>, u32)>) -> Self {
        Self(
            shuffles.map(|(statistics, map_count)| MaterializedShuffle::new(statistics, map_count)).collect(),
        )
    }

    /// Returns each shuffle's slices, one per task of `branch`. `coalescing_fraction` is their fraction of the
    /// stage's input bytes; `None` disables coalescing.
    pub fn plan_slices(
        &self,
        branch: &UnionBranch,
        coalescing_fraction: Option<f64>,
        settings: &Settings,
    ) -> Vec<Vec<ShuffleSlice>> {
        let adaptive = &settings.adaptive;
        let split_slices = match (&self.0[..], branch.splittable) {
            _ if !adaptive.enabled || !adaptive.skew_join => None,
            ([left, right], [true, true]) => split_skewed_join(left, right, JoinKind::Inner, adaptive),
            ([left, right], [true, false]) => split_skewed_join(left, right, JoinKind::LeftOuter, adaptive),
            ([left, right], [false, true]) => split_skewed_join(left, right, JoinKind::RightOuter, adaptive),
            _ => None,
        };
        let mut slices = split_slices
            .map_or_else(|| self.0.iter().map(MaterializedShuffle::slice_per_partition).collect(), Vec::from);
        if let Some(fraction) = coalescing_fraction.filter(|_| adaptive.enabled && adaptive.coalesce) {
            let shuffles: Vec<_> = self.0.iter().collect();
            let bytes = shuffles.iter().flat_map(|shuffle| &shuffle.partition_sizes).sum();
            let total_bytes = (bytes as f64 / fraction) as u64;
            let coalescer = create_coalescer(bytes, total_bytes, branch.has_nested_loop_join, settings);
            slices = coalesce_slices(slices, &shuffles, coalescer);
        }
        match &self.0[..] {
            [shuffle] if branch.is_local_read && adaptive.enabled && adaptive.local_shuffle_reader => {
                vec![slice_by_mapper(shuffle, slices[0].len() as u32)]
            }
            _ => slices,
        }
    }
}

/// The target partition size for shuffles of `bytes`, in a stage that reads `total_bytes`.
pub fn compute_coalescing_target(
    bytes: u64,
    total_bytes: u64,
    has_nested_loop_join: bool,
    settings: &Settings,
) -> u64 {
    create_coalescer(bytes, total_bytes, has_nested_loop_join, settings).target_bytes
}
