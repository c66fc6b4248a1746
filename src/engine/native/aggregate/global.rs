//! An aggregate without keys, which emits one row even for empty input.

use super::arguments::CallArguments;
use super::group::GroupAggregator;
use crate::consumers::{BytesToBytesMap, CostKind, ExecutionResult, SpillFileStats, Task};
use crate::engine::native::operator::{BatchOperator, OperatorInput, measure_batch};
use crate::plan::stage::{Aggregate, AggregateStrategy};
use crate::row::{RowBatch, RowProjector, UnsafeRow};

/// Aggregates all rows into one group, with any strategy.
pub struct GlobalAggregate<'a> {
    plan: &'a Aggregate,
    aggregator: GroupAggregator<'a>,
    /// Computes the argument rows, unless the calls read the input directly.
    projector: Option<RowProjector>,
    /// `None` once the row has been emitted.
    input: Option<OperatorInput<'a>>,
    map: Option<BytesToBytesMap>,
}

impl<'a> GlobalAggregate<'a> {
    /// Creates the operator for `plan`, which has no keys.
    pub fn new(
        task: &mut Task,
        plan: &'a Aggregate,
        arguments: CallArguments<'a>,
        input: OperatorInput<'a>,
    ) -> Self {
        let (sources, projector) = arguments.bind_to_rows();
        let aggregator = GroupAggregator::new(task, plan, sources);
        Self { plan, aggregator, projector, input: Some(input), map: None }
    }
}

impl BatchOperator for GlobalAggregate<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        let Some(mut input) = self.input.take() else {
            if let Some(map) = &mut self.map {
                map.close(task).await?;
            }
            return self.aggregator.heap.reserve_heap(task, 0, None).await;
        };
        input.next_batch(task).await?;
        self.map = open_map(task, self.plan).await?;
        let aggregator = &mut self.aggregator;
        let mut group = aggregator.create_group(&[]);
        let mut projected_rows = RowBatch::default();
        let mut max_row_bytes = 0;
        let cost_kind = if self.plan.strategy == AggregateStrategy::ObjectHash {
            CostKind::Collect
        } else {
            CostKind::Project
        };
        while !input.batch().is_empty() {
            let mut rows = input.batch();
            if let Some(projector) = &mut self.projector {
                projected_rows.clear();
                projector.project_batch(rows, &mut projected_rows)?;
                rows = &projected_rows;
            }
            for row in rows.iter() {
                max_row_bytes = max_row_bytes.max(row.len());
                aggregator.add_row(&mut group, UnsafeRow(row));
            }
            task.advance_clock(cost_kind, measure_batch(input.batch()))?;
            aggregator.heap.set_max_input_bytes(max_row_bytes as u64);
            let live_bytes = aggregator.measure_group(&mut group);
            aggregator.reserve_heap(task, live_bytes.into(), &group).await?;
            input.next_batch(task).await?;
        }
        let live_bytes = aggregator.measure_group(&mut group);
        aggregator.reserve_output_heap(task, live_bytes, &group).await?;
        aggregator.emit_group(&mut group, output_batch);
        task.check_sum_overflow(group.has_overflowed())
    }
}

/// Only generated code keeps the buffer in variables. Otherwise it is the one entry of a map.
async fn open_map(task: &mut Task, plan: &Aggregate) -> ExecutionResult<Option<BytesToBytesMap>> {
    if plan.strategy != AggregateStrategy::Hash || plan.uses_generated_code() {
        return Ok(None);
    }
    let mut map = BytesToBytesMap::open(task).await?;
    let buffer_bytes = plan.compute_buffer_row_bytes() as u64;
    map.ensure_capacity(task, buffer_bytes, &mut |_| Ok(SpillFileStats::default())).await?;
    map.finish(task, &mut |_| Ok(SpillFileStats::default())).await?;
    Ok(Some(map))
}
