//! Spark's `CoalesceShufflePartitions` and `OptimizeShuffleWithLocalRead` rules.

use std::ops::Range;

use super::MaterializedShuffle;
use super::coalesce::PartitionCoalescer;
use super::skew::split_rebalanced_partitions;
use crate::conf::Settings;
use crate::plan::physical::ExchangeRegistry;
use crate::plan::stage::{
    AggregateMode, JoinAlgorithm, Partitioning, PhysicalOperator, PlanNode, ShuffleOrigin, ShuffleSlice,
};

/// Sets `slices` on the shuffle leaves of `stage`, other than those of a cached plan.
pub fn plan_reads(stage: &mut PlanNode, exchanges: &ExchangeRegistry, settings: &Settings) {
    let get_shuffle = |leaf: &PlanNode| {
        exchanges.find_finished_shuffle(leaf).expect("only finished shuffles are collected")
    };
    let mut leaves = Vec::new();
    collect_rebalances(stage, &mut leaves);
    for leaf in leaves {
        leaf.slices = Some(split_rebalanced_partitions(get_shuffle(leaf), &settings.adaptive));
    }
    if settings.adaptive.coalesce {
        let mut groups = Vec::new();
        collect_groups(stage, false, &mut groups);
        let sum_bytes = |group: &CoalesceGroup| {
            group.leaves.iter().flat_map(|leaf| &get_shuffle(leaf).partition_sizes).sum::<u64>()
        };
        let total_bytes: u64 = groups.iter().map(sum_bytes).sum();
        for mut group in groups {
            let coalescer =
                create_coalescer(sum_bytes(&group), total_bytes, group.has_nested_loop_join, settings);
            let shuffles: Vec<_> = group.leaves.iter().map(|leaf| get_shuffle(leaf)).collect();
            coalesce_group(&mut group.leaves, &shuffles, coalescer);
        }
    }
    if settings.adaptive.local_shuffle_reader {
        let mut leaves = Vec::new();
        if collect_local_reads(stage, true, false, &mut leaves) {
            for leaf in leaves {
                let task_count = leaf
                    .slices
                    .as_ref()
                    .map_or(get_shuffle(leaf).partition_count(), |slices| slices.len() as u32);
                leaf.slices = Some(slice_by_mapper(get_shuffle(leaf), task_count));
            }
        }
    }
}

/// Whether the operator depends on the distribution of its input.
fn requires_distribution(plan: &PlanNode) -> bool {
    match &plan.operator {
        PhysicalOperator::Aggregate(aggregate) => aggregate.mode != AggregateMode::Partial,
        PhysicalOperator::Join { algorithm, .. } => {
            matches!(algorithm, JoinAlgorithm::SortMerge | JoinAlgorithm::ShuffledHash(_))
        }
        PhysicalOperator::Window(_) => true,
        _ => false,
    }
}

/// Collects the `rebalance` shuffles whose distribution no ancestor requires.
fn collect_rebalances<'a>(plan: &'a mut PlanNode, leaves: &mut Vec<&'a mut PlanNode>) {
    match plan.operator {
        _ if plan.keeps_distribution || requires_distribution(plan) => {}
        PhysicalOperator::Shuffle { origin: ShuffleOrigin::Rebalance, .. } => leaves.push(plan),
        PhysicalOperator::Shuffle { .. }
        | PhysicalOperator::Broadcast { .. }
        | PhysicalOperator::CacheScan { .. } => {}
        _ => plan.children.iter_mut().for_each(|input| collect_rebalances(input, leaves)),
    }
}

/// Shuffles that must remain co-partitioned.
struct CoalesceGroup<'a> {
    leaves: Vec<&'a mut PlanNode>,
    /// Whether a nested-loop join or a Cartesian product multiplies their rows.
    has_nested_loop_join: bool,
}

fn collect_groups<'a>(
    plan: &'a mut PlanNode,
    has_nested_loop_join: bool,
    groups: &mut Vec<CoalesceGroup<'a>>,
) {
    match plan.operator {
        PhysicalOperator::Broadcast { .. } | PhysicalOperator::CacheScan { .. } => {}
        PhysicalOperator::Shuffle { .. }
        | PhysicalOperator::Union { is_co_partitioned: true, .. }
        | PhysicalOperator::Join {
            algorithm: JoinAlgorithm::SortMerge | JoinAlgorithm::ShuffledHash(_),
            ..
        } => {
            let mut leaves = Vec::new();
            if collect_aligned_shuffles(plan, &mut leaves) {
                groups.push(CoalesceGroup { leaves, has_nested_loop_join });
            }
        }
        PhysicalOperator::Join {
            algorithm: JoinAlgorithm::BroadcastNestedLoop(_) | JoinAlgorithm::CartesianProduct,
            ..
        } => plan.children.iter_mut().for_each(|input| collect_groups(input, true, groups)),
        _ => plan.children.iter_mut().for_each(|input| collect_groups(input, has_nested_loop_join, groups)),
    }
}

/// Returns false if a leaf has fixed partitioning, as a bucketed scan or `repartition(n)` has.
fn collect_aligned_shuffles<'a>(plan: &'a mut PlanNode, group: &mut Vec<&'a mut PlanNode>) -> bool {
    match &plan.operator {
        PhysicalOperator::Shuffle { partitioning: Partitioning::Single, .. }
        | PhysicalOperator::Shuffle { origin: ShuffleOrigin::ByCount, .. }
        | PhysicalOperator::ShuffleRead { .. }
        | PhysicalOperator::CacheScan { .. }
        | PhysicalOperator::Scan { .. } => false,
        PhysicalOperator::Shuffle { .. } => {
            group.push(plan);
            true
        }
        PhysicalOperator::Broadcast { .. } => true,
        _ => plan.children.iter_mut().all(|input| collect_aligned_shuffles(input, group)),
    }
}

/// With `parallelismFirst`, the target is `bytes` per core, and the advisory size is only its upper bound.
pub(super) fn create_coalescer(
    bytes: u64,
    total_bytes: u64,
    has_nested_loop_join: bool,
    settings: &Settings,
) -> PartitionCoalescer {
    let adaptive = &settings.adaptive;
    if has_nested_loop_join && settings.behavior().limits_nested_loop_coalescing {
        return PartitionCoalescer {
            target_bytes: adaptive.min_partition_size,
            min_bytes: adaptive.min_partition_size,
        };
    }
    let parallelism = if adaptive.parallelism_first { settings.parallelism() } else { 1 };
    let min_task_count = adaptive.min_partition_count.unwrap_or(parallelism);
    let group_task_count =
        (f64::from(min_task_count) * bytes as f64 / total_bytes.max(1) as f64).round().max(1.0);
    let target_bytes = bytes.div_ceil(group_task_count as u64).min(adaptive.advisory_partition_size);
    PartitionCoalescer {
        target_bytes: target_bytes.max(adaptive.min_partition_size),
        min_bytes: adaptive.min_partition_size,
    }
}

fn coalesce_group(
    group: &mut [&mut PlanNode],
    shuffles: &[&MaterializedShuffle],
    coalescer: PartitionCoalescer,
) {
    let partition_count = shuffles[0].partition_count();
    if shuffles.iter().any(|shuffle| shuffle.partition_count() != partition_count || shuffle.map_count == 0) {
        return;
    }
    let slices = group.iter_mut().zip(shuffles);
    let input_slices =
        slices.map(|(leaf, shuffle)| leaf.slices.take().unwrap_or_else(|| shuffle.slice_per_partition()));
    let output_slices = coalesce_slices(input_slices.collect(), shuffles, coalescer);
    group.iter_mut().zip(output_slices).for_each(|(leaf, slices)| leaf.slices = Some(slices));
}

/// Retains the splits of skewed partitions, and coalesces the ranges between them separately.
pub(super) fn coalesce_slices(
    mut slices: Vec<Vec<ShuffleSlice>>,
    shuffles: &[&MaterializedShuffle],
    coalescer: PartitionCoalescer,
) -> Vec<Vec<ShuffleSlice>> {
    let partition_count = shuffles[0].partition_count();
    let sizes: Vec<u64> = (0..partition_count as usize)
        .map(|index| shuffles.iter().map(|shuffle| shuffle.partition_sizes[index]).sum())
        .collect();
    for (input_slices, shuffle) in slices.iter_mut().zip(shuffles) {
        let coalesce_range = |partition_range| {
            coalescer
                .coalesce_range(&sizes, partition_range)
                .into_iter()
                .map(|range| shuffle.create_slice(range))
        };
        let mut output_slices = Vec::new();
        let mut start = 0;
        for splits in input_slices
            .chunk_by(|previous, next| previous.partition_range == next.partition_range)
            .filter(|splits| splits.len() > 1)
        {
            output_slices.extend(coalesce_range(start..splits[0].partition_range.start));
            output_slices.extend_from_slice(splits);
            start = splits[0].partition_range.end;
        }
        output_slices.extend(coalesce_range(start..partition_count));
        if output_slices.is_empty() {
            output_slices.push(shuffle.create_slice(0..partition_count));
        }
        *input_slices = output_slices;
    }
    slices
}

/// Collects the shuffles that are inputs of a broadcast join. Returns false if an ancestor requires the
/// distribution of one of them, in which case Spark uses no local read.
fn collect_local_reads<'a>(
    plan: &'a mut PlanNode,
    is_broadcast_join_input: bool,
    is_distribution_required: bool,
    leaves: &mut Vec<&'a mut PlanNode>,
) -> bool {
    let is_distribution_required = is_distribution_required || plan.keeps_distribution;
    let is_broadcast_join =
        matches!(plan.operator, PhysicalOperator::Join { algorithm: JoinAlgorithm::Broadcast(_), .. });
    match plan.operator {
        PhysicalOperator::Shuffle { origin: ShuffleOrigin::Required, .. }
        | PhysicalOperator::Shuffle {
            origin: ShuffleOrigin::Rebalance,
            partitioning: Partitioning::RoundRobin { .. },
        } if is_broadcast_join_input => {
            leaves.push(plan);
            !is_distribution_required
        }
        PhysicalOperator::Shuffle { .. }
        | PhysicalOperator::Broadcast { .. }
        | PhysicalOperator::CacheScan { .. } => true,
        _ => {
            let is_required = is_distribution_required || requires_distribution(plan);
            plan.children
                .iter_mut()
                .all(|input| collect_local_reads(input, is_broadcast_join, is_required, leaves))
        }
    }
}

/// Returns about `task_count` slices, each a part of one map output or several complete ones.
pub(super) fn slice_by_mapper(shuffle: &MaterializedShuffle, task_count: u32) -> Vec<ShuffleSlice> {
    match task_count.checked_div(shuffle.map_count) {
        None => shuffle.slice_per_partition(),
        Some(0) => divide_equally(shuffle.map_count, task_count)
            .map(|map_range| ShuffleSlice { map_range, partition_range: 0..shuffle.partition_count() })
            .collect(),
        Some(tasks_per_map) => (0..shuffle.map_count)
            .flat_map(|map_index| {
                divide_equally(shuffle.partition_count(), tasks_per_map).map(move |partitions| ShuffleSlice {
                    map_range: map_index..map_index + 1,
                    partition_range: partitions,
                })
            })
            .collect(),
    }
}

/// Divides `0..count` into `range_count` ranges, the longer ones first.
fn divide_equally(count: u32, range_count: u32) -> impl Iterator<Item = Range<u32>> {
    let get_boundary = move |index: u32| index * (count / range_count) + index.min(count % range_count);
    (0..range_count).map(move |index| get_boundary(index)..get_boundary(index + 1))
}
