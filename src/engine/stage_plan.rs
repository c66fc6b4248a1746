//! Summarizes a planned stage as the [`StagePlan`] of its result.

use std::collections::HashMap;

use crate::conf::Settings;
use crate::metrics::OperatorKind;
use crate::plan::SALT;
use crate::plan::rdd::{Combiner, RddStage};
use crate::plan::stage::{
    AggregateMode, AggregateStrategy, ExchangeId, JoinAlgorithm, JoinKind, Partitioning, PhysicalOperator,
    PhysicalStage, PlanNode, StageSink,
};
use crate::results::{StagePartitioning, StagePlan};

/// The partitioning and the partition count of each shuffle that has been written.
#[derive(Default)]
pub(super) struct ShuffleRegistry(HashMap<ExchangeId, (StagePartitioning, u32)>);

impl ShuffleRegistry {
    /// Summarizes `stage`, and registers the shuffle that it writes.
    pub fn summarize_stage(&mut self, stage: &PhysicalStage, settings: &Settings) -> StagePlan {
        let mut plan = StagePlan { partitioning: Some(StagePartitioning::Input), ..StagePlan::default() };
        self.add_node(&stage.root, &mut plan);
        if let StageSink::Shuffle { id, partitioning } = &stage.sink {
            plan.operators.push(OperatorKind::Exchange);
            plan.write_partition_count = partitioning.partition_count();
            let partitioning = match partitioning {
                Partitioning::Single => StagePartitioning::Single,
                Partitioning::Range { .. } => StagePartitioning::Configured,
                _ if plan.write_partition_count == settings.initial_partitions() => {
                    StagePartitioning::Configured
                }
                _ => StagePartitioning::Explicit,
            };
            self.0.insert(*id, (partitioning, plan.write_partition_count));
        }
        plan
    }

    fn add_node(&self, node: &PlanNode, plan: &mut StagePlan) {
        node.inputs().into_iter().for_each(|input| self.add_node(input, plan));
        plan.has_full_outer_join |= matches!(&node.operator, PhysicalOperator::Join { join, .. } if join.join_type == JoinKind::FullOuter);
        plan.has_non_inner_join |= matches!(&node.operator, PhysicalOperator::Join { join, .. } if join.join_type != JoinKind::Inner);
        let kind = match &node.operator {
            PhysicalOperator::ShuffleRead { shuffle_id: shuffle, slices } => {
                if let Some(&(partitioning, partition_count)) = self.0.get(shuffle) {
                    let is_local = slices.len() > 1
                        && slices.iter().all(|slice| slice.map_range.len() == 1)
                        && slices.iter().any(|slice| slice.partition_range.len() == partition_count as usize);
                    plan.partitioning = plan.partitioning.max((!is_local).then_some(partitioning));
                    plan.read_partition_count = partition_count;
                }
                plan.is_salted |= node.schema.iter().any(|field| field.name == SALT);
                OperatorKind::Exchange
            }
            PhysicalOperator::Aggregate(aggregate) => {
                plan.has_partial_aggregate |= aggregate.mode == AggregateMode::Partial;
                plan.collects_groups |= aggregate.strategy == AggregateStrategy::ObjectHash;
                match aggregate.strategy {
                    AggregateStrategy::Hash => OperatorKind::HashAggregate,
                    AggregateStrategy::ObjectHash => OperatorKind::ObjectHashAggregate,
                    AggregateStrategy::Sorted => OperatorKind::SortAggregate,
                }
            }
            PhysicalOperator::Concat(tasks)
                if node.children.len() == 1 && tasks.iter().any(|task| task.len() > 1) =>
            {
                plan.partitioning = Some(StagePartitioning::Explicit);
                OperatorKind::Coalesce
            }
            PhysicalOperator::Scan { .. } => OperatorKind::FileScan,
            PhysicalOperator::CacheScan { .. } => OperatorKind::InMemoryTableScan,
            PhysicalOperator::Generate { .. } => OperatorKind::Generate,
            PhysicalOperator::Expand(_) => OperatorKind::Expand,
            PhysicalOperator::Write { .. } => OperatorKind::WriteFiles,
            PhysicalOperator::Sort(_) | PhysicalOperator::RoundRobinSort => OperatorKind::Sort,
            PhysicalOperator::TopN { .. } => OperatorKind::TakeOrderedAndProject,
            PhysicalOperator::Window(_) => OperatorKind::Window,
            PhysicalOperator::GroupLimit { .. } => OperatorKind::WindowGroupLimit,
            PhysicalOperator::Join { algorithm, .. } => match algorithm {
                JoinAlgorithm::SortMerge => OperatorKind::SortMergeJoin,
                JoinAlgorithm::ShuffledHash(_) => OperatorKind::ShuffledHashJoin,
                JoinAlgorithm::Broadcast(_) => OperatorKind::BroadcastHashJoin,
                JoinAlgorithm::BroadcastNestedLoop(_) => OperatorKind::BroadcastNestedLoopJoin,
                JoinAlgorithm::CartesianProduct => OperatorKind::CartesianProduct,
            },
            PhysicalOperator::Project(_)
            | PhysicalOperator::Filter(_)
            | PhysicalOperator::Limit(_)
            | PhysicalOperator::Concat(_)
            | PhysicalOperator::Shuffle { .. }
            | PhysicalOperator::Broadcast { .. }
            | PhysicalOperator::BroadcastRead(_)
            | PhysicalOperator::Coalesce(_)
            | PhysicalOperator::Union { .. } => return,
        };
        plan.operators.push(kind);
    }
}

/// Summarizes a stage of the RDD API.
pub(super) fn summarize_rdd_stage(stage: RddStage<'_>) -> StagePlan {
    let mut plan = StagePlan::default();
    let has_partitioner = match stage {
        RddStage::Write(shuffle) => {
            plan.write_partition_count = shuffle.partitions;
            plan.has_partial_aggregate = shuffle.combines_on_map_side();
            shuffle.input.shuffle.is_some()
        }
        RddStage::Output(job) => {
            use Combiner::{GroupAndSum, GroupPayloads, GroupValues};
            plan.collects_groups = matches!(job.combiner, Some(GroupAndSum | GroupValues | GroupPayloads));
            job.inputs.iter().any(|input| input.shuffle().is_some())
        }
    };
    plan.partitioning =
        Some(if has_partitioner { StagePartitioning::Explicit } else { StagePartitioning::Input });
    plan
}
