//! Estimates the cache writes and reads of a task.

use std::sync::Arc;

use super::{ImportedTaskEstimator, OperatorOutput, TaskAssignment};
use crate::engine::model::pipeline::{
    CachedBlockEstimate, EstimatedOperator, EstimatedPipeline, RowSizeDistribution,
};
use crate::scenario::imported::{CacheRead, CacheWrite, ImportedOperator};

/// A block is unrolled as at most this many elements. Its size is then checked at every 1.6% of it.
const MAX_ELEMENT_COUNT: f64 = 1024.0;

impl ImportedTaskEstimator<'_> {
    /// Defines the task's block of `write`, which `input` computes.
    pub(super) fn estimate_cache_write(
        &self,
        write: &CacheWrite,
        input: OperatorOutput,
        task: &TaskAssignment,
    ) -> EstimatedPipeline {
        let OperatorOutput { mut pipeline, estimate } = input;
        let id = task.blocks.written.iter().find(|id| id.cache_id() == Some(write.rdd));
        let logged_bytes = estimate.sum_logged_rows(&write.bytes);
        let growth = if estimate.logged_row_count > 0.0 {
            estimate.row_count / estimate.logged_row_count * estimate.row_size_factor
        } else {
            task.scan_growth
        };
        let bytes = (logged_bytes * growth).round();
        let element_count =
            (bytes / write.element_bytes.max(1.0)).ceil().clamp(1.0, MAX_ELEMENT_COUNT) as u64;
        let rows = pipeline.rows.clone();
        // A log may not count the rows of RDD code.
        if rows.total.count < element_count {
            pipeline.rows = RowSizeDistribution::uniform(element_count, rows.total.bytes.max(bytes as u64));
        }
        let block = Arc::new(CachedBlockEstimate {
            id: *id.expect("`assign_blocks` gave the task a block of each write"),
            level: write.level,
            column_count: None,
            batch_row_count: pipeline.rows.total.count.div_ceil(element_count),
            column_bytes: bytes as u64,
            serialized_bytes: bytes as u64,
            input: pipeline,
            is_unpersisted: false.into(),
        });
        self.runner.caches.define_block(&block, logged_bytes);
        EstimatedPipeline::new(rows, EstimatedOperator::Cache(block))
    }

    /// Reads the task's blocks of `read`, which is `operator`, and then any other `input`.
    pub(super) fn estimate_cache_read(
        &self,
        operator: &ImportedOperator,
        read: &CacheRead,
        input: EstimatedPipeline,
        task: &TaskAssignment,
    ) -> EstimatedPipeline {
        let blocks = task.blocks.read.iter().filter(|block| block.id.cache_id() == Some(read.rdd));
        let mut pipelines = Vec::from_iter(blocks.map(|block| {
            EstimatedPipeline::new(block.input.rows.clone(), EstimatedOperator::Cache(Arc::clone(block)))
        }));
        let operator_index =
            self.branch.operators.element_offset(operator).expect("the branch has the operator");
        let rows = input.rows.clone();
        if pipelines.is_empty() || !self.branch.scans_cached_blocks(operator_index) {
            pipelines.push(input);
        }
        EstimatedPipeline::new(rows, EstimatedOperator::Concat(pipelines))
    }
}
