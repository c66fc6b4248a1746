//! Formats a stage's operators in data-flow order.

use super::stage::{
    AggregateMode, AggregateStrategy, JoinAlgorithm, PhysicalOperator, PhysicalStage, PlanNode, StageSink,
};

impl PhysicalStage {
    /// Returns a name such as `Scan events > partial HashAggregate > Exchange`.
    pub fn format_name(&self) -> String {
        let sink = match self.sink {
            StageSink::Shuffle { .. } => " > Exchange",
            StageSink::RangeSample { .. } => " > RangeSample",
            StageSink::Broadcast { .. } => " > Broadcast",
            StageSink::Output { .. } => "",
        };
        format_node(&self.root) + sink
    }
}

fn format_node(node: &PlanNode) -> String {
    let inputs: Vec<_> = node.inputs().into_iter().map(format_node).collect();
    let operator_name = match &node.operator {
        PhysicalOperator::Scan { name, .. } => return format!("Scan {name}"),
        PhysicalOperator::ShuffleRead { .. } => return "ShuffleRead".to_owned(),
        PhysicalOperator::Project(_) => return inputs.concat(),
        PhysicalOperator::Concat(_) if inputs.len() > 1 => return format!("Union({})", inputs.join(", ")),
        PhysicalOperator::Concat(tasks) if tasks.iter().all(|partitions| partitions.len() == 1) => {
            return inputs.concat();
        }
        PhysicalOperator::Concat(_) | PhysicalOperator::Coalesce(_) => "Coalesce",
        PhysicalOperator::Union { .. } => "Union",
        PhysicalOperator::Shuffle { .. } => "Exchange",
        PhysicalOperator::Broadcast { .. } | PhysicalOperator::BroadcastRead(_) => "Broadcast",
        PhysicalOperator::CacheScan { .. } => "Cache",
        PhysicalOperator::Filter(_) => "Filter",
        PhysicalOperator::Generate { .. } => "Explode",
        PhysicalOperator::Expand(_) => "Expand",
        PhysicalOperator::Write { .. } => "Write",
        PhysicalOperator::Sort(_) | PhysicalOperator::RoundRobinSort => "Sort",
        PhysicalOperator::TopN { .. } => "TopN",
        PhysicalOperator::Limit(_) => "Limit",
        PhysicalOperator::Window(_) => "Window",
        PhysicalOperator::GroupLimit { .. } => "WindowGroupLimit",
        PhysicalOperator::Join { algorithm, .. } => match algorithm {
            JoinAlgorithm::SortMerge => "SortMergeJoin",
            JoinAlgorithm::ShuffledHash(_) => "ShuffledHashJoin",
            JoinAlgorithm::Broadcast(_) => "BroadcastHashJoin",
            JoinAlgorithm::BroadcastNestedLoop(_) => "BroadcastNestedLoopJoin",
            JoinAlgorithm::CartesianProduct => "CartesianProduct",
        },
        PhysicalOperator::Aggregate(aggregate) => {
            let mode = if aggregate.mode == AggregateMode::Partial { "partial " } else { "" };
            let strategy = match aggregate.strategy {
                AggregateStrategy::Hash => "HashAggregate",
                AggregateStrategy::ObjectHash => "ObjectHashAggregate",
                AggregateStrategy::Sorted => "SortAggregate",
            };
            &format!("{mode}{strategy}")
        }
    };
    match &inputs[..] {
        [left, right] if left != right => format!("({left}, {right}) > {operator_name}"),
        _ => format!("{} > {operator_name}", inputs[0]),
    }
}
