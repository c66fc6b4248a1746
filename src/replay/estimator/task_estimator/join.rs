//! Estimates the joins of a task.

use super::{ImportedTaskEstimator, OperatorOutput, RowEstimate};
use crate::consumers::{BufferOwner, CostKind, ExternalAppendOnlyUnsafeRowArray, RelationStats, RowStats};
use crate::engine::model::pipeline::{
    EstimatedOperator, EstimatedPipeline, KeyGrowth, ROW_HEADER_BYTES, ShuffledHashJoinEstimate,
    SortMergeJoinEstimate,
};
use crate::scenario::imported::{BuildRelation, ImportedOperator};

impl ImportedTaskEstimator<'_> {
    pub(super) fn estimate_join(
        &self,
        operator: &ImportedOperator,
        build_input: OperatorOutput,
        streamed: OperatorOutput,
    ) -> OperatorOutput {
        let larger_input = if build_input.estimate.logged_row_count > streamed.estimate.logged_row_count {
            &build_input
        } else {
            &streamed
        };
        let mut estimate =
            larger_input.estimate.apply_selectivity(operator.output_rows().unwrap_or_default());
        // A hot key without a match, such as null, is neither buffered nor emitted.
        let is_matched =
            |side: &RowEstimate| estimate.logged_row_count >= 0.9 * side.hot_fraction * side.logged_row_count;
        let build_hot_fraction =
            if is_matched(&build_input.estimate) { build_input.estimate.hot_fraction } else { 0.0 };
        estimate.hot_fraction *= f64::from(is_matched(&larger_input.estimate));
        let rows = estimate.to_rows(streamed.mean_row_bytes() + build_input.mean_row_bytes());
        let mut queued_group = None;
        let source = match operator {
            ImportedOperator::ShuffledHashJoin { build, .. } => {
                let mut relation_stats = RelationStats {
                    key_range: u64::MAX,
                    ..estimate_relation(build, build_input.estimate.row_count)
                };
                relation_stats.distinct_key_count = (relation_stats.distinct_key_count as f64
                    * (1.0 - build_input.estimate.hot_fraction))
                    .ceil() as u64;
                let streamed_rows = streamed.pipeline.rows.clone();
                EstimatedOperator::ShuffledHashJoin(Box::new(ShuffledHashJoinEstimate {
                    streamed_input: streamed.pipeline.append_operator(CostKind::HashLookup, streamed_rows),
                    build: build_input.into_pipeline(build.row_bytes),
                    has_long_key: build.key_bytes == 0.0,
                    key_growth: KeyGrowth::uniform(
                        relation_stats.rows.count,
                        relation_stats.distinct_key_count,
                    ),
                    relation_stats,
                }))
            }
            &ImportedOperator::SortMergeJoin { row_bytes, .. } => {
                let compression_model = self.create_spill_model(
                    build_input.estimate.compression_ratio,
                    row_bytes,
                    ROW_HEADER_BYTES as f64,
                );
                let buffered = build_input.into_window(
                    row_bytes,
                    build_hot_fraction,
                    BufferOwner::Join,
                    compression_model,
                );
                queued_group =
                    buffered.groups.first().map(|group| (group.clone(), buffered.input.rows.total.count));
                EstimatedOperator::SortMergeJoin(Box::new(SortMergeJoinEstimate {
                    streamed_input: streamed.pipeline,
                    buffered_input: buffered,
                }))
            }
            _ => unreachable!("only joins have two inputs"),
        };
        let mut pipeline = EstimatedPipeline::new(rows, source);
        if let Some((group, row_count)) = queued_group {
            // A log does not give the size of an output row, so it is taken to be that of the buffered one.
            let queue = ExternalAppendOnlyUnsafeRowArray::estimate_heap(
                BufferOwner::Join,
                group.group_stats,
                &self.config.settings,
            );
            pipeline = pipeline.hold_heap(queue, &group, row_count);
        }
        OperatorOutput { pipeline, estimate }
    }
}

/// Estimates a hashed relation, assuming that its keys are unique and, if they are integers, dense.
pub fn estimate_relation(build: &BuildRelation, row_count: f64) -> RelationStats {
    let count = row_count.round() as u64;
    RelationStats {
        rows: RowStats { count, bytes: (row_count * build.row_bytes) as u64 },
        distinct_key_count: count,
        key_bytes: (row_count * build.key_bytes) as u64,
        key_range: count,
    }
}
