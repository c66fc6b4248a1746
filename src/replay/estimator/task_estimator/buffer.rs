//! Adds the memory outside the pool to a task's pipeline.

use super::{ImportedTaskEstimator, OperatorOutput};
use crate::engine::model::pipeline::{EstimatedOperator, EstimatedPipeline};
use crate::replay::estimator::buffers::estimate_heap_buffer;
use crate::scenario::imported::UntrackedBuffer;

impl ImportedTaskEstimator<'_> {
    pub(super) fn attach_buffer(
        &self,
        buffer: &UntrackedBuffer,
        mut input: OperatorOutput,
    ) -> OperatorOutput {
        let estimate = &input.estimate;
        let heap_buffer = estimate_heap_buffer(
            buffer,
            estimate.row_count,
            estimate.hot_fraction,
            estimate.growth,
            self.config,
        );
        input.pipeline.heap_buffers.push(heap_buffer);
        input
    }

    /// Makes the task load the broadcast `id` before it reads `input`.
    pub(super) fn attach_broadcast(&self, id: u32, input: OperatorOutput) -> OperatorOutput {
        let rows = input.pipeline.rows.clone();
        let operator = EstimatedOperator::BroadcastJoin {
            broadcast: self.runner.broadcasts[&id],
            streamed_input: Box::new(input.pipeline),
        };
        OperatorOutput { pipeline: EstimatedPipeline::new(rows, operator), estimate: input.estimate }
    }
}
