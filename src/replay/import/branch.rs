//! Derives what determines a branch's tasks under other settings: key distribution, layout and skew splitting.

use super::context::StepContext;
use super::key_space;
use super::operators::BranchBuilder;
use crate::eventlog::PlanFlag;
use crate::metrics::OperatorKind;
use crate::plan::compute_coalescing_target;
use crate::scenario::imported::{ImportedOperator, TaskLayout, UnionBranch};
use crate::scenario::limits;

/// The assumed ratio of compressed to raw bytes if no shuffle measures it.
pub const DEFAULT_COMPRESSION_RATIO: f64 = 0.5;

/// `None` if the shuffle is empty, or if its metrics contradict each other.
pub fn compute_compression_ratio([raw_bytes, compressed_bytes]: [f64; 2]) -> Option<f64> {
    Some(compressed_bytes / raw_bytes).filter(|ratio| *ratio <= 100.0)
}

impl BranchBuilder<'_> {
    /// Spark splits a skewed partition only if the join reads its shuffles directly, splitting that side cannot
    /// duplicate unmatched rows, and no later operator requires the join's partitioning.
    fn find_splittable_sides(&self) -> [bool; 2] {
        let StepContext { tree, .. } = self.context;
        let is_direct = |&exchange: &usize| {
            tree.iter_ancestors(exchange).find(|&index| tree[index].kind != OperatorKind::Sort)
                == self.distribution_consumers.first().copied()
        };
        let (&[join], &[first_exchange, second_exchange]) =
            (&self.distribution_consumers[..], &self.exchanges[..])
        else {
            return [false; 2];
        };
        let has_any_flag = |flags: &[PlanFlag]| flags.iter().any(|&flag| tree[join].attributes.has(flag));
        let can_split_left = has_any_flag(&[PlanFlag::Inner, PlanFlag::LeftSemiOrAnti, PlanFlag::LeftOuter]);
        let can_split_right = has_any_flag(&[PlanFlag::Inner, PlanFlag::RightOuter]);
        (if first_exchange < second_exchange {
            [can_split_left, can_split_right]
        } else {
            [can_split_right, can_split_left]
        })
        .map(|can_split| can_split && self.exchanges.iter().all(is_direct))
    }

    /// Whether a shuffle read of the branch is an input, direct or not, of an operator of `kind` in its stage.
    fn feeds_operator(&self, kind: OperatorKind) -> bool {
        let StepContext { tree, .. } = self.context;
        self.exchanges.iter().any(|&exchange| {
            let kinds = tree.iter_ancestors(exchange).map(|index| tree[index].kind);
            kinds.take_while(|ancestor| !ancestor.is_exchange()).any(|ancestor| ancestor == kind)
        })
    }

    /// Builds the branch. `stage_read_bytes` is the shuffle read size of all branches of the stage.
    pub fn finish(mut self, root: usize, was_split: bool, stage_read_bytes: u64) -> UnionBranch {
        let context @ StepContext { tree, totals, settings, .. } = self.context;
        let mut shuffle_sizes = [&root]
            .into_iter()
            .chain(&self.exchanges)
            .filter_map(|&index| totals.get_shuffle_bytes(&tree[index]));
        let compression = shuffle_sizes.find_map(compute_compression_ratio);
        let (lineage, joins) = self.derive_lineage();
        let mut branch = UnionBranch {
            lineage,
            joins,
            compression: compression.unwrap_or(DEFAULT_COMPRESSION_RATIO),
            splittable: self.find_splittable_sides(),
            has_nested_loop_join: self.feeds_operator(OperatorKind::BroadcastNestedLoopJoin),
            is_local_read: matches!(self.exchanges[..], [exchange] if context.has_read_flag(exchange, PlanFlag::LocalRead)),
            ..UnionBranch::default()
        };
        let has_scan =
            self.operators.iter().any(|operator| matches!(operator, ImportedOperator::Scan { .. }));
        branch.tasks = if was_split {
            TaskLayout::Rejoined
        } else if self.has_fixed_layout
            || self.feeds_operator(OperatorKind::CartesianProduct)
            || (has_scan && !self.distribution_consumers.is_empty())
        {
            // Only buckets or a single partition let a scan feed such an operator without a shuffle.
            TaskLayout::Fixed
        } else if self.exchanges.iter().any(|&exchange| context.keeps_cached_partitioning(exchange)) {
            branch.splittable = [false; 2];
            TaskLayout::Uncoalesced
        } else {
            TaskLayout::Logged
        };

        let mut reads: Vec<_> = self
            .operators
            .iter_mut()
            .filter_map(|operator| match operator {
                ImportedOperator::ShuffleRead(read) => Some(read),
                _ => None,
            })
            .collect();
        if let Some(&exchange) = self.exchanges.first() {
            let attributes = &tree[exchange].attributes;
            let is_by_key = !context.has_read_flag(exchange, PlanFlag::LocalRead)
                && !attributes.has(PlanFlag::RoundRobinPartitioning);
            let partition_count = attributes.partitions.filter(|&count| count as usize > self.tasks.len());
            if let Some(partition_count) =
                partition_count.filter(|_| context.has_read_flag(exchange, PlanFlag::CoalescedRead))
            {
                let bytes: f64 = reads.iter().flat_map(|read| &read.bytes).map(|&bytes| bytes as f64).sum();
                let [bytes, stage_bytes] = [bytes, bytes.max(stage_read_bytes as f64)]
                    .map(|bytes| (bytes * key_space::MEAN_ROUNDING_FACTOR) as u64);
                let partition_count = partition_count.min(limits::MAX_PARTITIONS);
                branch.partitions = key_space::estimate_task_partitions(
                    &reads,
                    partition_count,
                    compute_coalescing_target(bytes, stage_bytes, branch.has_nested_loop_join, settings),
                );
            }
            for read in reads.iter_mut().filter(|_| is_by_key) {
                read.hot_share = key_space::estimate_hot_fractions(
                    read,
                    &branch.partitions,
                    attributes.has(PlanFlag::RangePartitioning),
                );
            }
        }
        UnionBranch { operators: self.operators, ..branch }
    }
}
