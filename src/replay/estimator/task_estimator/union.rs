//! Estimates a union of which each task reads both inputs.

use super::{OperatorOutput, RowEstimate};
use crate::engine::model::pipeline::{EstimatedOperator, EstimatedPipeline};

/// `row_counts` is the logged output of each task.
pub(super) fn estimate_union(
    row_counts: &[u64],
    second: OperatorOutput,
    first: OperatorOutput,
) -> OperatorOutput {
    let larger_input = if second.estimate.row_count > first.estimate.row_count { &second } else { &first };
    let row_count = first.estimate.row_count + second.estimate.row_count;
    let estimate = RowEstimate {
        row_count,
        hot_fraction: larger_input.estimate.hot_fraction * larger_input.estimate.row_count
            / row_count.max(1.0),
        ..larger_input.estimate.apply_selectivity(row_counts)
    };
    let rows = estimate.to_rows(larger_input.mean_row_bytes());
    let operator = EstimatedOperator::Concat(vec![first.pipeline, second.pipeline]);
    OperatorOutput { pipeline: EstimatedPipeline::new(rows, operator), estimate }
}
