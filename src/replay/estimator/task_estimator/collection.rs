//! Estimates the spillable collections of a task that runs RDD code.

use super::{ImportedTaskEstimator, OperatorOutput, OperatorTotals, RowEstimate, TaskAssignment};
use crate::engine::model::pipeline::{
    CollectionEstimate, CollectionLayout, EstimatedOperator, EstimatedPipeline,
};
use crate::row::FRAME_HEADER_BYTES;
use crate::scenario::imported::{CollectionUse, ImportedCollection, ImportedOperator};

/// The smallest heap overhead of a grouped value: an object header, its padding and a reference.
const VALUE_OVERHEAD_BYTES: f64 = 24.0;

impl ImportedTaskEstimator<'_> {
    /// An item keeps its mean size in the logged tasks that `task` overlaps.
    pub(super) fn estimate_collection(
        &self,
        collection: &ImportedCollection,
        input: OperatorOutput,
        task: &TaskAssignment,
        totals: OperatorTotals,
    ) -> OperatorOutput {
        let row_bytes = input.mean_row_bytes();
        let item_bytes = input.estimate.sum_logged_rows(&collection.bytes)
            / input.estimate.sum_logged_rows(&collection.groups.rows).max(1e-9);
        let mut estimate = input.estimate.apply_selectivity(&collection.groups.rows);
        let mut hot_group_bytes = 0.0;
        let layout = match collection.kind {
            CollectionUse::Combine => {
                let keys = self.estimate_key_growth(&collection.groups, &input.estimate, task, totals);
                estimate = RowEstimate { row_count: keys.total_key_count(), hot_fraction: 0.0, ..estimate };
                CollectionLayout::Combined(keys)
            }
            CollectionUse::Group => {
                // `SizeEstimator` usually misses one large buffer, so the fitted size can be too small for it.
                hot_group_bytes = estimate.row_count
                    * estimate.hot_fraction
                    * item_bytes.max(row_bytes + VALUE_OVERHEAD_BYTES);
                CollectionLayout::Grouped
            }
            CollectionUse::Sort => CollectionLayout::Buffered,
        };
        let stored_item_bytes = match self.branch.operators.last() {
            Some(&ImportedOperator::ShuffleWrite { row_bytes, .. }) if collection.is_shuffle_writer() => {
                (row_bytes + FRAME_HEADER_BYTES as f64) * self.branch.compression
            }
            _ => (row_bytes + FRAME_HEADER_BYTES as f64) * estimate.compression_ratio,
        };
        let operator = EstimatedOperator::Collection(Box::new(CollectionEstimate {
            input: input.pipeline,
            layout,
            is_shuffle_writer: collection.is_shuffle_writer(),
            item_bytes,
            stored_item_bytes,
            hot_group_bytes: hot_group_bytes as u64,
        }));
        OperatorOutput { pipeline: EstimatedPipeline::new(estimate.to_rows(row_bytes), operator), estimate }
    }
}
