//! Binds a stage: replaces completed exchanges with reads, and assigns partitions to tasks.

use super::{ExchangeRegistry, ExchangeState};
use crate::plan::expressions::strip_id;
use crate::plan::stage::{BroadcastRead, JoinAlgorithm, JoinSide, PhysicalOperator, PlanNode};

impl ExchangeRegistry {
    /// Rewrites the operators of `node` that depend on finished exchanges or on partition counts.
    pub fn bind_node(&self, node: &mut PlanNode) {
        node.schema.iter_mut().for_each(|field| field.name.truncate(strip_id(&field.name).len()));
        if node.is_exchange() {
            return self.bind_exchange(node);
        }
        let reads_exchange = node.children.first().is_some_and(PlanNode::is_exchange);
        node.children.iter_mut().for_each(|child| self.bind_node(child));
        match node.operator {
            // The shuffle between the two `TopN` nodes was skipped, so one of them is redundant.
            PhysicalOperator::TopN { .. }
                if reads_exchange && matches!(node.child().operator, PhysicalOperator::TopN { .. }) =>
            {
                node.children = node.children.remove(0).children;
            }
            PhysicalOperator::Coalesce(partition_count) => {
                node.operator = bind_coalesce(node.child(), partition_count)
            }
            PhysicalOperator::Union { is_co_partitioned: true, .. }
                if node
                    .children
                    .iter()
                    .all(|child| child.partition_count() == node.child().partition_count()) =>
            {
                let list_inputs =
                    |partition| (0..node.children.len()).map(|index| (index, partition)).collect();
                node.operator =
                    PhysicalOperator::Concat((0..node.child().partition_count()).map(list_inputs).collect());
            }
            PhysicalOperator::Union { may_compile, .. } => {
                node.operator = bind_union(&mut node.children, may_compile)
            }
            _ => {}
        }
    }

    /// Spark's `AQEPropagateEmptyRelation`: whether the finished shuffles below `node` leave it without rows.
    pub fn is_empty(&self, node: &PlanNode) -> bool {
        match &node.operator {
            PhysicalOperator::Shuffle { .. } => {
                self.find_finished_shuffle(node).is_some_and(|shuffle| shuffle.is_empty())
            }
            PhysicalOperator::Scan { .. } | PhysicalOperator::CacheScan { .. } => false,
            PhysicalOperator::Aggregate(aggregate) if aggregate.keys.is_empty() => false,
            PhysicalOperator::Join { join, .. } => {
                let is_empty = JoinSide::BOTH.map(|side| self.is_empty(&node.children[side as usize]));
                is_empty.contains(&true)
                    && (JoinSide::BOTH.into_iter())
                        .all(|side| is_empty[side as usize] || !join.join_type.keeps_unmatched_rows(side))
            }
            _ => node.children.iter().all(|child| self.is_empty(child)),
        }
    }

    fn bind_exchange(&self, node: &mut PlanNode) {
        let exchange = self.find_exchange(node).expect("a stage starts after the exchanges that it reads");
        node.children.clear();
        node.operator = match &exchange.state {
            ExchangeState::Shuffled(shuffle) => PhysicalOperator::ShuffleRead {
                shuffle_id: exchange.id,
                slices: node.slices.take().unwrap_or_else(|| shuffle.slice_per_partition()).into(),
            },
            ExchangeState::Broadcast => PhysicalOperator::BroadcastRead(BroadcastRead {
                broadcast_id: exchange.id,
                sibling_broadcast_id: None,
            }),
            ExchangeState::Skipped(replacement) => {
                node.children.clone_from(&replacement.children);
                replacement.operator.clone()
            }
            ExchangeState::Pending => unreachable!("an exchange is read once it has finished"),
        };
    }
}

/// Assigns each task a range of adjacent partitions. The partition count never increases.
fn bind_coalesce(child: &PlanNode, partition_count: u32) -> PhysicalOperator {
    let input_count = u64::from(child.partition_count());
    let task_count = input_count.min(partition_count.into());
    let get_start = |task_index: u64| (task_index * input_count / task_count) as u32;
    let tasks = (0..task_count).map(|task_index| {
        (get_start(task_index)..get_start(task_index + 1)).map(|partition| (0, partition)).collect()
    });
    PhysicalOperator::Concat(tasks.collect())
}

fn bind_union(children: &mut [PlanNode], may_compile: bool) -> PhysicalOperator {
    if may_compile
        && let [left, right] = children
        && let (Some(left), Some(right)) = (find_broadcast_read(left), find_broadcast_read(right))
    {
        left.sibling_broadcast_id = Some(right.broadcast_id);
        right.sibling_broadcast_id = Some(left.broadcast_id);
    }
    let list_tasks = |(index, child): (usize, &PlanNode)| {
        (0..child.partition_count()).map(move |partition| vec![(index, partition)])
    };
    PhysicalOperator::Concat(children.iter().enumerate().flat_map(list_tasks).collect())
}

/// The build side of the broadcast join that produces the rows of `node`, if there is one.
fn find_broadcast_read(node: &mut PlanNode) -> Option<&mut BroadcastRead> {
    match node.operator {
        PhysicalOperator::BroadcastRead(ref mut read) => Some(read),
        PhysicalOperator::Join { algorithm: JoinAlgorithm::Broadcast(build_side), .. } => {
            find_broadcast_read(&mut node.children[build_side as usize])
        }
        PhysicalOperator::Project(_) | PhysicalOperator::Filter(_) => {
            find_broadcast_read(&mut node.children[0])
        }
        _ => None,
    }
}
