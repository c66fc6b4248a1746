//! Determines whether the rows that a join emits wait on the heap.
//!
//! Generated code emits all matches of a streamed row before it returns any. They are queued as copies, unless an
//! operator in the same generated code consumes them.

use crate::plan::stage::{AggregateStrategy, JoinAlgorithm, PhysicalOperator, PlanNode};

/// The part of an operator's output that reaches the row queue of its whole-stage codegen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueuedOutput {
    /// Every row.
    #[default]
    All,
    /// The rows that pass a filter or a limit.
    Filtered,
    /// No row: a sort or a hash aggregate consumes them, or Spark generates no code for the operator.
    None,
}

/// Sets `queued_output` of every node under `node`, of whose own output `queued_output` is queued.
pub(in crate::plan) fn mark_queued_output(node: &mut PlanNode, queued_output: QueuedOutput) {
    use PhysicalOperator::*;
    node.queued_output = match node.operator {
        Join { algorithm: JoinAlgorithm::CartesianProduct, .. } => QueuedOutput::None,
        _ => queued_output,
    };
    let child_output = match &node.operator {
        Filter(_) | Limit(_) if queued_output == QueuedOutput::All => QueuedOutput::Filtered,
        Filter(_) | Limit(_) | Project(_) | Expand(_) | Generate { .. } => queued_output,
        Join { algorithm, .. } if algorithm.get_broadcast_side().is_some() => queued_output,
        Sort(_) => QueuedOutput::None,
        Aggregate(aggregate)
            if aggregate.strategy == AggregateStrategy::Hash && aggregate.uses_generated_code() =>
        {
            QueuedOutput::None
        }
        _ => QueuedOutput::All,
    };
    node.children.iter_mut().for_each(|child| mark_queued_output(child, child_output));
}
