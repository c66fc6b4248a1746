//! Spark's `JoinSelection`: chooses a join algorithm from hints, size estimates and finished shuffles.

use super::PhysicalPlanner;
use super::strategy::LogicalNode;
use crate::plan::query::JoinHint;
use crate::plan::stage::{Join, JoinAlgorithm, JoinKind, JoinSide, PhysicalOperator, PlanNode};

/// The default of `spark.sql.shuffledHashJoinFactor`: the minimum ratio of probe size to build size.
const SHUFFLED_HASH_FACTOR: u128 = 3;

impl PhysicalPlanner<'_> {
    /// `inputs` are the plans of `sides`.
    pub(super) fn select_algorithm(
        &self,
        join: &Join,
        hints: [Option<JoinHint>; 2],
        sides: &[LogicalNode],
        inputs: &[PlanNode; 2],
    ) -> JoinAlgorithm {
        let join_type = join.join_type;
        let has_keys = !join.left_keys.is_empty();
        let sizes = [0, 1].map(|index| self.estimate_size(&sides[index]));
        let find_smaller_side = |is_eligible: &dyn Fn(JoinSide) -> bool| {
            let candidates = [JoinSide::Right, JoinSide::Left].into_iter().filter(|&side| is_eligible(side));
            candidates.min_by_key(|&side| sizes[side as usize])
        };
        let select_broadcast = |is_eligible: &dyn Fn(usize) -> bool| {
            let side = find_smaller_side(&|side| {
                join_type.can_split(side.opposite()) && is_eligible(side as usize)
            })?;
            Some(if has_keys {
                JoinAlgorithm::Broadcast(side)
            } else {
                JoinAlgorithm::BroadcastNestedLoop(side)
            })
        };
        let select_shuffled_hash = |is_eligible: &dyn Fn(usize) -> bool| {
            let can_build = |side| has_keys && (side == JoinSide::Right || !join_type.is_semi_or_anti());
            find_smaller_side(&|side| can_build(side) && is_eligible(side as usize))
                .map(JoinAlgorithm::ShuffledHash)
        };
        let can_broadcast = |index: usize| {
            let threshold = match self.find_materialized_shuffle(&sides[index]) {
                Some(_) => self.settings.adaptive.broadcast_threshold,
                None => self.settings.auto_broadcast_threshold,
            };
            // A shuffle join short-circuits on empty partitions, which a broadcast join cannot.
            let is_other_preserved = join_type.keeps_unmatched_rows(JoinSide::BOTH[1 - index]);
            let checked_input = &inputs[if is_other_preserved { 1 - index } else { index }];
            let is_sparse = has_keys
                && self
                    .exchanges
                    .find_finished_shuffle(checked_input)
                    .is_some_and(|shuffle| shuffle.is_mostly_empty());
            threshold.is_some_and(|threshold| sizes[index] <= threshold.into()) && !is_sparse
        };
        let can_build_local_map = |index: usize| {
            let max_task_bytes = u128::from(self.settings.auto_broadcast_threshold.unwrap_or(0));
            !self.settings.prefer_sort_merge_join
                && sizes[index] < max_task_bytes * u128::from(self.shuffle_partition_count())
                && sizes[index].saturating_mul(SHUFFLED_HASH_FACTOR) <= sizes[1 - index]
        };
        let sort_merge = has_keys.then_some(JoinAlgorithm::SortMerge);
        let cartesian_product = (join_type == JoinKind::Inner).then_some(JoinAlgorithm::CartesianProduct);
        select_broadcast(&|index| matches!(inputs[index].operator, PhysicalOperator::Broadcast { .. }))
            .or_else(|| select_broadcast(&|index| hints[index] == Some(JoinHint::Broadcast)))
            .or(sort_merge.filter(|_| hints.contains(&Some(JoinHint::SortMerge))))
            .or_else(|| select_shuffled_hash(&|index| hints[index] == Some(JoinHint::ShuffledHash)))
            .or(cartesian_product.filter(|_| hints.contains(&Some(JoinHint::CartesianProduct))))
            .or_else(|| select_broadcast(&can_broadcast))
            .or_else(|| select_shuffled_hash(&can_build_local_map))
            .or(sort_merge)
            .or(cartesian_product)
            .or_else(|| select_broadcast(&|_| true))
            .expect("a full outer join has keys")
    }
}
