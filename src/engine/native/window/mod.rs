//! Operators over input that is sorted by a window's keys and order.

mod frame;
mod group_limit;

pub use group_limit::GroupLimit;

use super::key_group_buffer::{GroupCursor, KeyGroupBuffer};
use super::operator::{BatchOperator, OperatorInput, measure_batch};
use super::resources::NativeResources;
use crate::consumers::{
    BufferOwner, CostKind, ExecutionResult, Task, UntrackedHeapReservation, WindowFrames, WindowObjectHeap,
};
use crate::interrupt::Interrupt;
use crate::metrics::HeapConsumer;
use crate::row::window::{FrameUnit, Window, WindowFunction};
use crate::row::{
    DataType, FieldSource, FieldValue, Projection, RowBatch, RowKey, Schema, UnsafeRow, UnsafeRowWriter,
};
use frame::FrameAggregate;

/// The buffered rows of one key, and the position of the current row among them.
struct Partition<'a> {
    rows: KeyGroupBuffer<'a>,
    row_index: usize,
    /// The indices of the current row's peers, and their dense rank. Maintained only if a function needs them.
    peers: std::ops::Range<usize>,
    dense_rank: usize,
    interrupt: Interrupt,
}

/// A window function with its state.
enum FunctionState<'a> {
    /// A function of the current row's position alone.
    Rank(&'a WindowFunction<usize>),
    Offset {
        column: usize,
        offset: i64,
        default: FieldValue<'a>,
        cursor: GroupCursor,
    },
    Aggregate(Box<FrameAggregate<'a>>),
}

/// Spark's `WindowExec`: buffers all rows of a key, then emits each with the values of the functions.
pub struct WindowOperator<'a> {
    input: OperatorInput<'a>,
    partition: Partition<'a>,
    cursor: GroupCursor,
    /// The order that defines peers, and a cursor that reads ahead to their end. `None` if no function needs them.
    peer_search: Option<(RowKey, GroupCursor)>,
    functions: Vec<(FunctionState<'a>, &'a DataType)>,
    /// A row of the functions' values, which `projection` appends to the input row.
    values: Vec<u8>,
    projection: Projection,
    frames: WindowFrames,
    frame_heap: UntrackedHeapReservation,
    object_heap: WindowObjectHeap,
}

impl<'a> WindowOperator<'a> {
    /// Creates the operator, whose output has `schema`. As in Spark, this already reads the first input row.
    pub async fn open(
        task: &mut Task,
        resources: &'a NativeResources,
        window: &'a Window<usize>,
        schema: &'a Schema,
        mut input: OperatorInput<'a>,
    ) -> ExecutionResult<Self> {
        input.has_record(task).await?;
        let (input_fields, value_fields) = schema.split_at(schema.len() - window.functions.len());
        let input_schema = input_fields.to_vec();
        let is_ansi = task.settings().ansi_enabled;
        let states = window.functions.iter().map(|function| match function {
            WindowFunction::Offset { column, offset, default } => FunctionState::Offset {
                column: *column,
                offset: *offset,
                default: default.as_field_value(),
                cursor: GroupCursor::default(),
            },
            WindowFunction::Aggregate { aggregation, frame } => FunctionState::Aggregate(Box::new(
                FrameAggregate::new(aggregation, *frame, &input_schema, is_ansi),
            )),
            _ => FunctionState::Rank(function),
        });
        let sources =
            [input_fields, value_fields].into_iter().enumerate().flat_map(|(input_index, fields)| {
                fields
                    .iter()
                    .enumerate()
                    .map(move |(index, field)| FieldSource::new(input_index, index, &field.data_type))
            });
        let frames = WindowFrames::new(window);
        let owner = BufferOwner::Window { iterator_count: frames.count_iterators() };
        Ok(Self {
            input,
            partition: Partition {
                rows: KeyGroupBuffer::new(task, owner, resources, RowKey::ascending(schema, &window.keys)),
                row_index: 0,
                peers: 0..0,
                dense_rank: 0,
                interrupt: task.context.interrupt.clone(),
            },
            cursor: GroupCursor::default(),
            peer_search: (window.functions.iter().any(depends_on_peers))
                .then(|| (RowKey::from_sort_order(schema, &window.order), GroupCursor::default())),
            functions: states.zip(value_fields.iter().map(|field| &field.data_type)).collect(),
            values: Vec::new(),
            projection: Projection::new(sources),
            frames,
            frame_heap: UntrackedHeapReservation::new(task, HeapConsumer::BufferedRows),
            object_heap: WindowObjectHeap::new(task, &WindowObjectHeap::list_calls(window, schema)),
        })
    }

    /// Emits the remaining rows of the partition until `output_batch` is full.
    fn emit_rows(&mut self, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        let partition = &mut self.partition;
        while partition.row_index < partition.rows.row_count() && !output_batch.is_full() {
            let row = partition.rows.read_row(&mut self.cursor, partition.row_index)?;
            if let Some((order, cursor)) = &mut self.peer_search
                && partition.row_index == partition.peers.end
            {
                let mut end = partition.row_index + 1;
                while end < partition.rows.row_count()
                    && order.compare(row, partition.rows.read_row(cursor, end)?).is_eq()
                {
                    partition.interrupt.check()?;
                    end += 1;
                }
                partition.peers = partition.row_index..end;
                partition.dense_rank += 1;
            }
            self.values.clear();
            let mut writer = UnsafeRowWriter::new(&mut self.values, self.functions.len());
            for (function, data_type) in &mut self.functions {
                function.write_value(partition, data_type, &mut writer)?;
            }
            output_batch
                .push_with(|output| self.projection.write_row([row, UnsafeRow(&self.values)], output));
            partition.row_index += 1;
        }
        Ok(())
    }

    /// Reserves the heap of the frames. A partition that is large enough to matter spans several batches.
    async fn reserve_frame_heap(&mut self, task: &mut Task) -> ExecutionResult<()> {
        let Partition { rows, peers, .. } = &self.partition;
        let size =
            self.frames.estimate_heap(rows.measure_rows(), || peers.len() as u64, task.settings()).size;
        let key = rows.format_key();
        let aggregates = self.functions.iter().filter_map(|(function, _)| function.as_aggregate());
        let object_sizes = Vec::from_iter(
            aggregates.filter_map(FrameAggregate::measure_buffer).filter(|_| rows.row_count() > 0),
        );
        self.frame_heap.resize(task, size, key.clone()).await?;
        self.object_heap.reserve_heap(task, &object_sizes, key).await
    }
}

impl BatchOperator for WindowOperator<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        loop {
            self.emit_rows(output_batch)?;
            if output_batch.is_full() {
                break;
            }
            let partition = &mut self.partition;
            (partition.row_index, partition.peers, partition.dense_rank) = (0, 0..0, 0);
            if !self.input.has_record(task).await? {
                partition.rows.clear(task).await?;
                break;
            }
            partition.rows.load_group(task, &mut self.input).await?;
        }
        let has_overflowed = (self.functions.iter().filter_map(|(function, _)| function.as_aggregate()))
            .any(|aggregate| aggregate.has_overflowed);
        task.check_sum_overflow(has_overflowed)?;
        self.reserve_frame_heap(task).await?;
        task.advance_clock(CostKind::Insert, measure_batch(output_batch))
    }
}

impl<'a> FunctionState<'a> {
    fn as_aggregate(&self) -> Option<&FrameAggregate<'a>> {
        if let Self::Aggregate(aggregate) = self { Some(aggregate) } else { None }
    }

    /// Writes the function's value for the current row of `partition`.
    #[inline]
    fn write_value(
        &mut self,
        partition: &Partition<'_>,
        data_type: &DataType,
        writer: &mut UnsafeRowWriter<'_>,
    ) -> ExecutionResult<()> {
        let value = match self {
            Self::Rank(function) => partition.compute_rank(function),
            Self::Offset { column, offset, default, cursor } => {
                let index = partition.row_index.checked_add_signed(*offset as isize);
                match index.filter(|&index| index < partition.rows.row_count()) {
                    Some(index) => partition.rows.read_row(cursor, index)?.get_value(*column, data_type),
                    None => *default,
                }
            }
            Self::Aggregate(aggregate) => aggregate.evaluate(partition)?.get_value(0, data_type),
        };
        writer.write_value(value, data_type);
        Ok(())
    }
}

impl Partition<'_> {
    #[inline]
    fn compute_rank(&self, function: &WindowFunction<usize>) -> FieldValue<'static> {
        let row_count = self.rows.row_count();
        let rank = match *function {
            WindowFunction::Rank => self.peers.start + 1,
            WindowFunction::DenseRank => self.dense_rank,
            WindowFunction::PercentRank => {
                return FieldValue::Double(self.peers.start as f64 / (row_count - 1).max(1) as f64);
            }
            WindowFunction::CumeDist => return FieldValue::Double(self.peers.end as f64 / row_count as f64),
            WindowFunction::Ntile(bucket_count) => {
                // The first buckets have one more row each than the others.
                let (bucket_size, large_count) =
                    (row_count / bucket_count as usize, row_count % bucket_count as usize);
                match self.row_index.checked_sub(large_count * (bucket_size + 1)) {
                    Some(index) => large_count + index / bucket_size + 1,
                    None => self.row_index / (bucket_size + 1) + 1,
                }
            }
            _ => self.row_index + 1,
        };
        FieldValue::Long(rank as i64)
    }
}

fn depends_on_peers(function: &WindowFunction<usize>) -> bool {
    match function {
        WindowFunction::RowNumber | WindowFunction::Ntile(_) | WindowFunction::Offset { .. } => false,
        WindowFunction::Aggregate { frame, .. } => {
            frame.unit == FrameUnit::Range && frame.start.or(frame.end).is_some()
        }
        _ => true,
    }
}
