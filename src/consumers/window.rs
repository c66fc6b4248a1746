//! The memory of a window's frames, each of which reads the buffered partition separately.

use super::{ExecutionResult, HeapBuffer, ObjectBufferHeap, ObjectFunction, RowStats, ShallowSizes, Task};
use crate::conf::Settings;
use crate::metrics::HeapConsumer;
use crate::plan::stage::{AggregateCall, AggregateInput};
use crate::row::window::{FrameUnit, Window, WindowFrame, WindowFunction};
use crate::row::{ObjectBufferSize, Schema};

/// Functions with equal keys share a `WindowFunctionFrame`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FrameKey {
    Offset(i64),
    Aggregate(WindowFrame),
}

/// The distinct frames of one `WindowExec`.
#[derive(Clone, Debug)]
pub struct WindowFrames(Vec<FrameKey>);

impl WindowFrames {
    /// Groups the functions of `window` by frame.
    pub fn new(window: &Window<usize>) -> Self {
        let mut keys = Vec::new();
        for function in &window.functions {
            let key = match *function {
                WindowFunction::Offset { offset, .. } => FrameKey::Offset(offset),
                WindowFunction::Aggregate { frame, .. } => FrameKey::Aggregate(frame),
                WindowFunction::CumeDist => FrameKey::Aggregate(WindowFrame::RUNNING_RANGE),
                _ => FrameKey::Aggregate(WindowFrame { unit: FrameUnit::Rows, start: None, end: Some(0) }),
            };
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Self(keys)
    }

    /// The iterators that are open at once over a partition, each with a reader per spill file: one for the
    /// output, and one per frame. A frame of the whole partition has finished before the output starts.
    pub fn count_iterators(&self) -> u64 {
        let is_open =
            |key: &&FrameKey| !matches!(key, FrameKey::Aggregate(WindowFrame { start: None, end: None, .. }));
        1 + self.0.iter().filter(is_open).count() as u64
    }

    /// The copies that sliding frames hold of the rows of `partition`, in which `count_peers` rows are peers.
    pub fn estimate_heap(
        &self,
        partition: RowStats,
        count_peers: impl Fn() -> u64,
        settings: &Settings,
    ) -> HeapBuffer {
        let frame_sizes = self.0.iter().map(|key| match *key {
            FrameKey::Aggregate(frame @ WindowFrame { start: Some(_), end: Some(_), .. }) => {
                frame.count_max_rows().unwrap_or_else(&count_peers).min(partition.count)
            }
            _ => 0,
        });
        let row_bytes = partition.bytes / partition.count.max(1)
            + ShallowSizes::for_executor(settings).get_row_overhead_bytes();
        HeapBuffer {
            consumer: HeapConsumer::BufferedRows,
            size: (frame_sizes.sum::<u64>() * row_bytes).into(),
        }
    }
}

/// The buffers of a window's `collect_list`, `collect_set` and percentiles.
#[derive(Debug)]
pub struct WindowObjectHeap(ObjectBufferHeap);

impl WindowObjectHeap {
    /// Returns the call and the frame of each function of `window` that has an object buffer.
    pub fn list_calls(window: &Window<usize>, schema: &Schema) -> Vec<(AggregateCall, WindowFrame)> {
        let calls = window.functions.iter().filter_map(|function| match function {
            WindowFunction::Aggregate { aggregation, frame } if aggregation.function.has_object_buffer() => {
                let (arguments, filter) = (aggregation.arguments.clone(), aggregation.filter.clone());
                let call = AggregateCall {
                    function: aggregation.function.clone(),
                    argument_types: aggregation
                        .list_argument_types(&|&column| schema[column].data_type.clone()),
                    input: AggregateInput::Rows { arguments, filter },
                    emits_buffer: false,
                };
                Some((call, *frame))
            }
            _ => None,
        });
        calls.collect()
    }

    /// Registers an empty reservation for the buffers of `calls`.
    pub fn new(task: &mut Task, calls: &[(AggregateCall, WindowFrame)]) -> Self {
        let functions = calls.iter().filter_map(|(call, _)| ObjectFunction::from_call(call));
        Self(ObjectBufferHeap::new(task, functions.collect()))
    }

    /// Reserves the heap with which buffers of `sizes` are evaluated for one row.
    pub async fn reserve_heap(
        &mut self,
        task: &mut Task,
        sizes: &[ObjectBufferSize],
        key: Option<String>,
    ) -> ExecutionResult<()> {
        let peak = self.0.estimate_output_peak(self.0.estimate_retained_bytes(sizes), sizes, u64::MAX);
        self.0.reserve_heap(task, peak, key.clone()).await?;
        self.0.check_row_size(sizes).map_err(|error| error.with_key(key))
    }
}
