//! Reproduces Spark's RDD ids, because the sampled RDD's id seeds the range bounds of a global sort.
//!
//! The counts match the event logs of both 3.5.10 and 4.3.0.

use std::collections::BTreeSet;

use super::query::Job;
use super::stage::{
    AggregateStrategy, ExchangeId, JoinAlgorithm, Partitioning, PhysicalOperator, PhysicalStage, PlanNode,
    StageSink,
};

/// Each bucketed table is saved before the first job.
const IDS_PER_BUCKETED_WRITE: u32 = 7;

/// Mirrors `SparkContext.nextRddId`.
#[derive(Clone)]
pub struct RddIdCounter {
    is_adaptive: bool,
    next_id: u32,
    cache_ids: BTreeSet<u32>,
    shuffle_ids: BTreeSet<ExchangeId>,
}

impl RddIdCounter {
    /// Starts after the ids that writing the bucketed tables of `jobs` consumes.
    pub fn new(is_adaptive: bool, jobs: &[Job]) -> Self {
        let tables = jobs.iter().flat_map(|job| job.query.list_tables());
        let bucketed_names = tables.filter_map(|(name, table)| table.buckets.map(|_| name));
        let next_id = IDS_PER_BUCKETED_WRITE * BTreeSet::from_iter(bucketed_names).len() as u32;
        Self { is_adaptive, next_id, cache_ids: BTreeSet::new(), shuffle_ids: BTreeSet::new() }
    }

    /// The id of the key RDD that range sampling of `root` reads, two map operations after `root`.
    pub fn predict_sample_id(&self, root: &PlanNode) -> u32 {
        let mut ids = self.clone();
        ids.count_node(root, false);
        ids.next_id + 1
    }

    /// Advances past the RDDs that `stage` creates.
    pub fn count_stage(&mut self, stage: &PhysicalStage) {
        // A range shuffle reuses the RDD of its sampling job.
        if !matches!(stage.sink, StageSink::Shuffle { partitioning: Partitioning::Range { .. }, .. }) {
            self.count_node(&stage.root, false);
        }
        self.next_id += match stage.sink {
            StageSink::RangeSample { .. } => 3,
            StageSink::Shuffle { .. } | StageSink::Broadcast { .. } => 1,
            StageSink::Output { .. } => 0,
        };
    }

    /// Resampling creates three RDDs: key extraction, partition pruning and sampling.
    pub fn count_second_sample(&mut self) {
        self.next_id += 3;
    }

    /// A whole-stage codegen chain creates one RDD, in addition to each operator's `rdd_count`.
    fn count_node(&mut self, node: &PlanNode, is_parent_compiled: bool) {
        let (is_compiled, rdd_count) = match &node.operator {
            PhysicalOperator::Scan { .. } => (true, 2),
            PhysicalOperator::CacheScan { cache_id, .. } => {
                if self.cache_ids.insert(*cache_id) {
                    self.count_node(node.child(), false);
                    self.next_id += 2;
                }
                self.next_id += 3;
                return;
            }
            PhysicalOperator::ShuffleRead { shuffle_id, .. } => {
                (false, u32::from(self.shuffle_ids.insert(*shuffle_id) || self.is_adaptive))
            }
            PhysicalOperator::Concat(_) if node.children.iter().all(shares_codegen_stage) => {
                self.next_id += 1;
                (true, 0)
            }
            PhysicalOperator::Limit(_) if self.is_adaptive => (false, 1),
            PhysicalOperator::Aggregate(_) if is_interpreted_aggregate(node) => (false, 1),
            PhysicalOperator::Project(_) if is_interpreted_aggregate(node.child()) => (false, 0),
            PhysicalOperator::Aggregate(_)
            | PhysicalOperator::Project(_)
            | PhysicalOperator::Filter(_)
            | PhysicalOperator::Generate { .. }
            | PhysicalOperator::Expand(_)
            | PhysicalOperator::Sort(_)
            | PhysicalOperator::Limit(_)
            | PhysicalOperator::Join {
                algorithm: JoinAlgorithm::Broadcast(_) | JoinAlgorithm::BroadcastNestedLoop(_),
                ..
            } => (true, 0),
            PhysicalOperator::Join { algorithm: JoinAlgorithm::CartesianProduct, .. } => (false, 2),
            PhysicalOperator::Join { .. } => (true, 1),
            _ => (false, 1),
        };
        let continues_chain = is_compiled && rdd_count == 0;
        for input in node.inputs() {
            self.count_node(input, continues_chain);
        }
        self.next_id += rdd_count + u32::from(is_compiled && !is_parent_compiled);
    }
}

/// Whether `node` is an aggregate without codegen, which also evaluates its parent projection.
fn is_interpreted_aggregate(node: &PlanNode) -> bool {
    let PhysicalOperator::Aggregate(aggregate) = &node.operator else { return false };
    !aggregate.uses_generated_code()
        || aggregate.strategy == AggregateStrategy::Sorted
            && aggregate.functions.iter().any(|call| !call.function.has_mutable_buffer(&call.argument_types))
}

fn shares_codegen_stage(node: &PlanNode) -> bool {
    match &node.operator {
        PhysicalOperator::Join { algorithm: JoinAlgorithm::Broadcast(build_side), .. } => {
            node.children[*build_side as usize].get_broadcast_read().sibling_broadcast_id.is_some()
        }
        PhysicalOperator::Project(_) | PhysicalOperator::Filter(_) => shares_codegen_stage(node.child()),
        _ => false,
    }
}
