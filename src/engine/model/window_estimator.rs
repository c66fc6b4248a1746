//! Estimates the operators that process sorted rows one key at a time: a window and a partitioned write.

use super::pipeline::{EstimatedOperator, EstimatedPipeline, GroupRange, HeldHeap, RowBufferEstimate};
use super::statistics::{GroupingEstimate, RecordLayout, RowStatistics};
use super::task_estimator::{TaskEstimate, TaskEstimator, get_operator_id};
use crate::consumers::{BufferOwner, HeapBuffer, WindowFrames, WindowObjectHeap};
use crate::plan::stage::{Aggregate, AggregateMode, AggregateStrategy, PlanNode};
use crate::row::window::Window;
use crate::row::{ObjectBufferSize, Schema};

impl TaskEstimator<'_> {
    /// Estimates `partition` of `node`, which evaluates `window`.
    pub(super) fn estimate_window(
        &self,
        node: &PlanNode,
        window: &Window<usize>,
        partition: u32,
    ) -> TaskEstimate {
        let (input, statistics) = self.estimate_task(node.child(), partition);
        let row_count = input.rows.total.count;
        let frames = WindowFrames::new(window);
        let groups = statistics.list_key_groups(&window.keys);
        let frame_heap = find_largest(&groups).map(|largest| {
            let count_peers = || {
                let order_columns = window.order.iter().map(|order| order.column);
                count_max_rows(&statistics, &Vec::from_iter(window.keys.iter().copied().chain(order_columns)))
            };
            (frames.estimate_heap(largest.group_stats, count_peers, self.settings), largest.clone())
        });
        let buffer = RowBufferEstimate {
            input,
            owner: BufferOwner::Window { iterator_count: frames.count_iterators() },
            groups,
            compression_model: self.create_spill_model(node, &statistics, RecordLayout::Buffered, true),
        };
        let output = statistics.apply_window(window);
        let mut pipeline =
            EstimatedPipeline::new(output.to_rows(), EstimatedOperator::Window(Box::new(buffer)));
        if let Some((buffer, largest)) = frame_heap {
            pipeline = pipeline.hold_heap(buffer, &largest, row_count);
        }
        if let Some((heap, largest)) = estimate_object_buffers(&statistics, window, &node.child().schema) {
            pipeline = pipeline.hold_heap(heap, &largest, row_count);
        }
        (pipeline, output)
    }

    /// Estimates `partition` of `node`, which writes a file for each value of `partition_columns`.
    pub(super) fn estimate_write(
        &self,
        node: &PlanNode,
        partition_columns: &[usize],
        partition: u32,
    ) -> TaskEstimate {
        let (mut pipeline, statistics) = self.estimate_task(node.child(), partition);
        let rows = pipeline.rows.total;
        if rows.count > 0 {
            let layout = RecordLayout::RoundRobin { stream_count: 1 };
            let compression = self.create_compression_model(
                get_operator_id(node),
                &statistics,
                layout,
                statistics.is_sorted(),
                true,
            );
            pipeline.heap_buffers.push(HeapBuffer::for_writer(
                count_max_rows(&statistics, partition_columns),
                compression.estimate_ratio(1.0) * rows.bytes as f64 / rows.count as f64,
                node.schema.len() - partition_columns.len(),
                self.settings,
            ));
        }
        (pipeline, statistics)
    }
}

/// The object buffers of the largest partition of `window`, if it has any, and that partition.
fn estimate_object_buffers(
    statistics: &RowStatistics,
    window: &Window<usize>,
    schema: &Schema,
) -> Option<(HeldHeap, GroupRange)> {
    let calls = Some(WindowObjectHeap::list_calls(window, schema)).filter(|calls| !calls.is_empty())?;
    let aggregate = Aggregate {
        strategy: AggregateStrategy::Sorted,
        mode: AggregateMode::Complete,
        keys: window.keys.clone(),
        functions: calls.iter().map(|(call, _)| call.clone()).collect(),
        input_schema: schema.clone(),
        max_list_item_count: u64::MAX,
    };
    let groups = GroupingEstimate::new(statistics, &aggregate).groups;
    let (largest, buffers) = groups.into_iter().max_by_key(|(groups, _)| groups.group_stats.count)?;
    let sizes = buffers.iter().zip(&calls).map(|(items, (_, frame))| {
        let size = ObjectBufferSize { item_count: items.count, variable_bytes: items.bytes };
        size.truncate(frame.count_max_rows().unwrap_or(u64::MAX))
    });
    let sizes = sizes.collect();
    Some((HeldHeap::WindowObjects(calls, sizes), largest))
}

fn find_largest(groups: &[GroupRange]) -> Option<&GroupRange> {
    groups.iter().max_by_key(|groups| groups.group_stats.count)
}

/// The row count of the most frequent combination of `columns`.
fn count_max_rows(statistics: &RowStatistics, columns: &[usize]) -> u64 {
    find_largest(&statistics.list_key_groups(columns)).map_or(0, |groups| groups.group_stats.count)
}
