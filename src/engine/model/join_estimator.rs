//! Estimates the memory of one task's join from the statistics of its inputs.

use super::pipeline::{
    EstimatedOperator, EstimatedPipeline, GroupRange, RowBufferEstimate, ShuffledHashJoinEstimate,
    SortMergeJoinEstimate,
};
use super::statistics::{RecordLayout, RowStatistics};
use super::task_estimator::{TaskEstimate, TaskEstimator};
use crate::conf::Settings;
use crate::consumers::{
    BufferOwner, CostKind, ExternalAppendOnlyUnsafeRowArray, JoinOutputQueue, MatchedRowSet, RelationSpec,
    RowStats,
};
use crate::plan::stage::{BroadcastRead, Join, JoinAlgorithm, JoinKind, JoinSide, PlanNode, QueuedOutput};

/// Below this many rows per key of its build side, a hash join's output queue is too small to estimate.
const MIN_QUEUED_ROW_COUNT: u64 = 64;

/// The statistics of a join's two inputs and of its output.
struct JoinStatistics<'a> {
    node: &'a PlanNode,
    join: &'a Join,
    algorithm: JoinAlgorithm,
    /// The side that is buffered or built.
    other_side: JoinSide,
    streamed: &'a RowStatistics,
    other: &'a RowStatistics,
    output: RowStatistics,
}

impl TaskEstimator<'_> {
    /// Estimates `partition` of `node`, which computes `join` by `algorithm`.
    pub(super) fn estimate_join(
        &self,
        node: &PlanNode,
        join: &Join,
        algorithm: JoinAlgorithm,
        partition: u32,
    ) -> TaskEstimate {
        let streamed_side = algorithm.get_streamed_side(join.join_type);
        let other_side = streamed_side.opposite();
        let estimate_side = |side: JoinSide| match algorithm {
            JoinAlgorithm::CartesianProduct => {
                let (child, child_partition) = node.list_input_partitions(partition)[side as usize];
                self.estimate_task(child, child_partition)
            }
            _ => self.estimate_task(&node.children[side as usize], partition),
        };
        let (streamed_input, streamed) = estimate_side(streamed_side);
        if algorithm.get_broadcast_side().is_some() {
            let read = node.children[other_side as usize].get_broadcast_read();
            let other = &self.exchanges.broadcasts[&read.broadcast_id].1;
            let statistics = JoinStatistics::new(node, join, algorithm, &streamed, other);
            let pipeline = self.load_broadcasts(&statistics, read, streamed_input);
            return (statistics.hold_hash_join_queue(pipeline, self.settings), statistics.output);
        }
        let (other_input, other) = estimate_side(other_side);
        let statistics = JoinStatistics::new(node, join, algorithm, &streamed, &other);
        let pipeline = match algorithm {
            JoinAlgorithm::ShuffledHash(_) => {
                let pipeline = statistics.estimate_shuffled_hash_join(streamed_input, other_input);
                statistics.hold_hash_join_queue(pipeline, self.settings)
            }
            _ => self.estimate_buffering_join(&statistics, streamed_input, other_input),
        };
        (pipeline, statistics.output)
    }

    fn load_broadcasts(
        &self,
        statistics: &JoinStatistics<'_>,
        read: &BroadcastRead,
        streamed_input: EstimatedPipeline,
    ) -> EstimatedPipeline {
        let load = |input, broadcast_id, rows| {
            let broadcast = self.exchanges.broadcasts[&broadcast_id].0;
            EstimatedPipeline::new(
                rows,
                EstimatedOperator::BroadcastJoin { broadcast, streamed_input: Box::new(input) },
            )
        };
        let mut input = streamed_input.append_operator(CostKind::HashLookup, statistics.streamed.to_rows());
        if let Some(sibling_id) = read.sibling_broadcast_id {
            input = load(input, sibling_id, statistics.streamed.to_rows());
        }
        load(input, read.broadcast_id, statistics.output.to_rows())
    }

    /// A sort-merge join or a Cartesian product.
    fn estimate_buffering_join(
        &self,
        statistics: &JoinStatistics<'_>,
        streamed_input: EstimatedPipeline,
        buffered_input: EstimatedPipeline,
    ) -> EstimatedPipeline {
        let &JoinStatistics { node, join, algorithm, streamed, other, .. } = statistics;
        let (streamed_count, buffered_count) =
            (streamed_input.rows.total.count, buffered_input.rows.total.count);
        let matches = statistics.list_matches();
        let mut groups = Vec::from_iter(matches.iter().map(|(groups, _)| groups.clone()));
        let owner = match (algorithm, join.join_type) {
            (JoinAlgorithm::CartesianProduct, _) => {
                groups = other.list_key_groups(&[]);
                BufferOwner::CartesianProduct
            }
            (_, JoinKind::FullOuter) => BufferOwner::FullOuterJoin,
            _ => BufferOwner::Join,
        };
        groups.retain(|_| !join.needs_first_match_only());
        let compression_model = self.create_spill_model(node, other, RecordLayout::Buffered, true);
        let buffered_input = RowBufferEstimate { input: buffered_input, owner, groups, compression_model };
        let operator = EstimatedOperator::SortMergeJoin(Box::new(SortMergeJoinEstimate {
            streamed_input,
            buffered_input,
        }));
        let mut pipeline = EstimatedPipeline::new(statistics.output.to_rows(), operator);
        if owner != BufferOwner::FullOuterJoin {
            return statistics.hold_queue(pipeline, &matches, buffered_count, self.settings);
        }
        let left_matches = streamed.list_matched_groups(&join.left_keys, other, &join.right_keys);
        if let Some((groups, _)) = left_matches.iter().max_by_key(|(groups, _)| groups.group_stats.bytes) {
            let buffer =
                ExternalAppendOnlyUnsafeRowArray::estimate_heap(owner, groups.group_stats, self.settings);
            pipeline = pipeline.hold_heap(buffer, groups, streamed_count);
        }
        let count_max_pairs = |matches: &[_]| matches.iter().map(count_pairs).fold(0.0, f64::max);
        if count_max_pairs(&left_matches) > count_max_pairs(&matches) {
            statistics.hold_queue(pipeline, &left_matches, streamed_count, self.settings)
        } else {
            statistics.hold_queue(pipeline, &matches, buffered_count, self.settings)
        }
    }
}

impl<'a> JoinStatistics<'a> {
    fn new(
        node: &'a PlanNode,
        join: &'a Join,
        algorithm: JoinAlgorithm,
        streamed: &'a RowStatistics,
        other: &'a RowStatistics,
    ) -> Self {
        let other_side = algorithm.get_streamed_side(join.join_type).opposite();
        let is_partitioned = matches!(algorithm, JoinAlgorithm::SortMerge | JoinAlgorithm::ShuffledHash(_));
        let output = streamed.apply_join(other, join, other_side, is_partitioned);
        Self { node, join, algorithm, other_side, streamed, other, output }
    }

    /// The groups of the other side whose key is on both sides, each with the streamed rows of one such key.
    fn list_matches(&self) -> Vec<(GroupRange, RowStats)> {
        let [other_keys, streamed_keys] =
            [self.other_side, self.other_side.opposite()].map(|side| self.join.get_keys(side));
        self.other.list_matched_groups(other_keys, self.streamed, streamed_keys)
    }

    fn estimate_shuffled_hash_join(
        &self,
        streamed_input: EstimatedPipeline,
        build: EstimatedPipeline,
    ) -> EstimatedPipeline {
        let schema = &self.node.children[self.other_side as usize].schema;
        let spec = RelationSpec::for_shuffled_join(self.join, self.other_side, schema);
        let (non_null_stats, key_growth) = self.other.estimate_relation(self.join.get_keys(self.other_side));
        let relation_stats = spec.adjust_estimate(non_null_stats, build.rows.total);
        let operator = EstimatedOperator::ShuffledHashJoin(Box::new(ShuffledHashJoinEstimate {
            streamed_input: streamed_input.append_operator(CostKind::HashLookup, self.streamed.to_rows()),
            build,
            has_long_key: spec.has_long_key(),
            relation_stats,
            key_growth,
        }));
        let mut pipeline = EstimatedPipeline::new(self.output.to_rows(), operator);
        if spec.keeps_null_keys && relation_stats.has_duplicate_keys() {
            let matched_count: u64 = self
                .list_matches()
                .iter()
                .map(|(groups, _)| groups.group_count * groups.group_stats.count)
                .sum();
            pipeline
                .heap_buffers
                .push(MatchedRowSet::estimate_heap(matched_count.min(pipeline.rows.total.count)));
        }
        pipeline
    }

    fn hold_hash_join_queue(&self, pipeline: EstimatedPipeline, settings: &Settings) -> EstimatedPipeline {
        let has_large_group = || {
            let groups = self.other.list_key_groups(self.join.get_keys(self.other_side));
            groups.iter().any(|groups| groups.group_stats.count >= MIN_QUEUED_ROW_COUNT)
        };
        if self.node.queued_output != QueuedOutput::None && has_large_group() {
            self.hold_queue(pipeline, &self.list_matches(), 0, settings)
        } else {
            pipeline
        }
    }

    /// Adds the output queue of the largest of `matches`. `row_count` is as for [`EstimatedPipeline::hold_heap`].
    fn hold_queue(
        &self,
        pipeline: EstimatedPipeline,
        matches: &[(GroupRange, RowStats)],
        row_count: u64,
        settings: &Settings,
    ) -> EstimatedPipeline {
        let &Self { join, algorithm, .. } = self;
        let output_rows = pipeline.rows.total;
        let queues_whole_key = algorithm == JoinAlgorithm::SortMerge && join.join_type == JoinKind::FullOuter;
        let count_queued_pairs = |matched: &(GroupRange, RowStats)| {
            if queues_whole_key { count_pairs(matched) } else { matched.0.group_stats.count as f64 }
        };
        let largest = matches
            .iter()
            .max_by(|left, right| count_queued_pairs(left).total_cmp(&count_queued_pairs(right)));
        let Some(largest) = largest.filter(|_| !join.join_type.is_semi_or_anti() && output_rows.count > 0)
        else {
            return pipeline;
        };
        let pair_count: f64 =
            matches.iter().map(|matched| matched.0.group_count as f64 * count_pairs(matched)).sum();
        let selectivity =
            if join.condition.is_some() { (output_rows.count as f64 / pair_count).min(1.0) } else { 1.0 };
        let count = count_queued_pairs(largest) * selectivity;
        let bytes = count * output_rows.bytes as f64 / output_rows.count as f64;
        let rows = RowStats { count: count as u64, bytes: bytes as u64 };
        let consumer = JoinOutputQueue::select_consumer(join.join_type, algorithm);
        let buffer = JoinOutputQueue::estimate_heap(consumer, self.node.queued_output, rows, settings);
        pipeline.hold_heap(buffer, &largest.0, row_count)
    }
}

/// The pairs of rows of one key.
fn count_pairs((groups, other_rows): &(GroupRange, RowStats)) -> f64 {
    groups.group_stats.count as f64 * other_rows.count.max(1) as f64
}
