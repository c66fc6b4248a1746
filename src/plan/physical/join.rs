//! Plans a join, with the exchanges and sorts that each side requires.

use super::layout::to_layout_order;
use super::strategy::LogicalNode;
use super::{Distribution, OutputLayout, PhysicalPlanner, to_ascending_order};
use crate::plan::adaptive::split_skewed_join;
use crate::plan::expressions::{NamedExpression, as_key_pair, combine_conjuncts, split_conjuncts};
use crate::plan::query::JoinHint;
use crate::plan::stage::{
    Join, JoinAlgorithm, JoinKind, JoinSide, Partitioning, PhysicalOperator, PlanNode, ShuffleOrigin,
};
use crate::units::MIB;

/// The default of `spark.sql.maxSinglePartitionBytes` in 4.3. There is no limit in 3.5.
const MAX_SINGLE_PARTITION_BYTES: u128 = 128 * MIB as u128;

impl PhysicalPlanner<'_> {
    pub(super) fn plan_join(
        &self,
        node: &LogicalNode,
        join_type: JoinKind,
        condition: Option<&NamedExpression>,
        hints: [Option<JoinHint>; 2],
    ) -> PlanNode {
        let sides = &node.inputs[..];
        let mut inputs = [0, 1].map(|index| self.plan_node(&sides[index]));
        let mut join = bind_join(node, join_type, condition, true);
        let algorithm = self.select_algorithm(&join, hints, sides, &inputs);
        let mut is_split = false;
        if let Some(build_side) = algorithm.get_broadcast_side() {
            let index = build_side as usize;
            if !matches!(inputs[index].operator, PhysicalOperator::Broadcast { .. }) {
                let keys = join.get_keys(build_side).to_vec();
                let broadcast = inputs[index].clone().with_operator(PhysicalOperator::Broadcast { keys });
                inputs[index] = PlanNode { link: Some(sides[index].to_link()), ..broadcast };
            }
        } else if algorithm == JoinAlgorithm::CartesianProduct {
            join = bind_join(node, join_type, condition, false);
        } else {
            reorder_keys(&mut join, &inputs);
            let keys = [join.left_keys.clone(), join.right_keys.clone()];
            inputs = self.co_partition_inputs(inputs, sides, &keys);
            is_split = self.splits_skew && self.split_skewed_inputs(&mut inputs, join_type);
            if algorithm == JoinAlgorithm::SortMerge {
                let [left, right] = inputs;
                inputs = [(left, &keys[0]), (right, &keys[1])]
                    .map(|(input, keys)| self.ensure_order(input, to_ascending_order(keys)));
            }
        }
        let mut layout = derive_output_layout(&join, algorithm, &inputs);
        if is_split {
            layout.distribution = Distribution::Unknown;
        }
        PlanNode::new(PhysicalOperator::Join { join, algorithm }, inputs.into(), node.schema.clone(), layout)
    }

    /// Hash-partitions both inputs equally. An already partitioned input, such as a bucketed table,
    /// determines the partition count.
    fn co_partition_inputs(
        &self,
        inputs: [PlanNode; 2],
        sides: &[LogicalNode],
        keys: &[Vec<usize>; 2],
    ) -> [PlanNode; 2] {
        let is_single = |index: usize| inputs[index].layout.distribution == Distribution::Single;
        let is_small = |index: usize| {
            !self.settings.behavior().limits_single_partition_size
                || self.estimate_size(&sides[index]) <= MAX_SINGLE_PARTITION_BYTES
        };
        if (0..2).all(|index| is_single(index) && is_small(index)) {
            return inputs;
        }
        let hash_partition_counts =
            [0, 1].map(|index| inputs[index].layout.distribution.get_hash_partition_count(&keys[index]));
        let is_new_shuffle = |index: usize| {
            matches!(inputs[index].operator, PhysicalOperator::Shuffle { .. })
                && self.exchanges.find_exchange(&inputs[index]).is_none()
        };
        let existing_count = (0..2)
            .filter(|index| !is_new_shuffle(*index))
            .filter_map(|index| hash_partition_counts[index])
            .max();
        let partition_count = existing_count.unwrap_or(
            hash_partition_counts.into_iter().flatten().fold(self.shuffle_partition_count(), u32::max),
        );

        [0, 1].map(|index| {
            let input = inputs[index].clone();
            let partitioning = Partitioning::Hash { keys: keys[index].clone(), partition_count };
            let link = Some(sides[index].to_link());
            let is_other_hashed = !is_single(1 - index);
            match input.operator {
                _ if hash_partition_counts[index] == Some(partition_count) => input,
                _ if is_single(index) && partition_count == 1 && is_other_hashed => input,
                PhysicalOperator::Shuffle { origin, .. }
                    if hash_partition_counts[index].is_some() && is_new_shuffle(index) =>
                {
                    let child = PlanNode { schema: input.schema, ..input.children[0].clone() };
                    child.with_shuffle(partitioning, origin, link)
                }
                _ => input.with_shuffle(partitioning, ShuffleOrigin::Required, link),
            }
        })
    }

    /// Sets `slices` on both inputs and returns true if any partition is split.
    fn split_skewed_inputs(&self, inputs: &mut [PlanNode; 2], join_type: JoinKind) -> bool {
        let find_shuffle = |input: &PlanNode| match input.operator {
            PhysicalOperator::Shuffle { origin: ShuffleOrigin::Required, .. } => {
                self.exchanges.find_finished_shuffle(input)
            }
            _ => None,
        };
        let (Some(left), Some(right)) = (find_shuffle(&inputs[0]), find_shuffle(&inputs[1])) else {
            return false;
        };
        let Some(slices) = split_skewed_join(left, right, join_type, &self.settings.adaptive) else {
            return false;
        };
        for (input, slices) in inputs.iter_mut().zip(slices) {
            input.slices = Some(slices);
        }
        true
    }
}

/// Resolves the columns of a join. With `extracts_keys`, the equalities between its sides become keys.
fn bind_join(
    node: &LogicalNode,
    join_type: JoinKind,
    condition: Option<&NamedExpression>,
    extracts_keys: bool,
) -> Join {
    let columns =
        [0, 1].map(|index| Vec::from_iter(node.inputs[index].schema.iter().map(|field| field.name.clone())));
    let mut locate_column = |name: &String| {
        let find_in_side =
            |side: JoinSide| Some((side, columns[side as usize].iter().position(|other| other == name)?));
        JoinSide::BOTH
            .into_iter()
            .find_map(find_in_side)
            .expect("a join references only columns of its sides")
    };
    let (mut left_keys, mut right_keys) = (Vec::new(), Vec::new());
    let mut conjuncts = condition.cloned().map(split_conjuncts).unwrap_or_default();
    conjuncts.retain(|conjunct| {
        let key_names = as_key_pair(conjunct, &columns).map(|keys| keys.map(NamedExpression::as_column));
        let Some([Some(left_key), Some(right_key)]) = key_names.filter(|_| extracts_keys) else {
            return true;
        };
        left_keys.push(locate_column(left_key).1);
        right_keys.push(locate_column(right_key).1);
        false
    });
    Join {
        join_type,
        left_keys,
        right_keys,
        condition: combine_conjuncts(conjuncts).map(|condition| condition.map_columns(&mut locate_column)),
        output: node.schema.iter().map(|field| locate_column(&field.name)).collect(),
    }
}

/// Permutes the keys to match the hash partitioning of an input, if that is by the same columns.
fn reorder_keys(join: &mut Join, inputs: &[PlanNode; 2]) {
    let find_permutation = |side: JoinSide| {
        let Distribution::Hash { keys: hashed_keys, .. } = &inputs[side as usize].layout.distribution else {
            return None;
        };
        let keys = join.get_keys(side);
        let mut permutation = Vec::new();
        for columns in hashed_keys {
            let is_match = |index: &usize| columns.contains(&keys[*index]) && !permutation.contains(index);
            permutation.push((0..keys.len()).find(is_match)?);
        }
        (permutation.len() == keys.len()).then_some(permutation)
    };
    if let Some(permutation) = JoinSide::BOTH.into_iter().find_map(find_permutation) {
        for keys in [&mut join.left_keys, &mut join.right_keys] {
            *keys = permutation.iter().map(|&index| keys[index]).collect();
        }
    }
}

/// A join preserves the distribution and order of its streamed side, unless it adds nulls to that side's columns.
fn derive_output_layout(join: &Join, algorithm: JoinAlgorithm, inputs: &[PlanNode; 2]) -> OutputLayout {
    let streamed_side = algorithm.get_streamed_side(join.join_type);
    let side = match join.join_type {
        JoinKind::FullOuter => return OutputLayout::default(),
        _ if algorithm == JoinAlgorithm::CartesianProduct => return OutputLayout::default(),
        JoinKind::Inner => streamed_side,
        JoinKind::RightOuter => JoinSide::Right,
        JoinKind::LeftOuter | JoinKind::LeftSemi | JoinKind::LeftAnti => JoinSide::Left,
    };
    let mut input_layout = inputs[side as usize].layout.clone();
    if algorithm == JoinAlgorithm::SortMerge {
        input_layout.order = to_layout_order(&to_ascending_order(join.get_keys(side)));
    } else if side != streamed_side {
        input_layout.order.clear();
    }
    // In an inner join, a key of the other side is a copy of this side's key.
    let remap_layout = |includes_other_keys: bool| {
        let find_source = |&(source_side, column): &(JoinSide, usize)| {
            if source_side == side {
                return Some(column);
            }
            let key_index = join.get_keys(source_side).iter().position(|&key| key == column)?;
            (includes_other_keys && join.join_type == JoinKind::Inner).then(|| join.get_keys(side)[key_index])
        };
        input_layout.remap_columns(&Vec::from_iter(join.output.iter().map(find_source)))
    };
    OutputLayout {
        distribution: remap_layout(matches!(input_layout.distribution, Distribution::Hash { .. }))
            .distribution,
        order: remap_layout(algorithm == JoinAlgorithm::SortMerge).order,
    }
}
