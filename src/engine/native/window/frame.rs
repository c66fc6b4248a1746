//! Evaluates an aggregate function over the frame of each row of a partition.
//!
//! A frame only moves forward, so it is a queue. Rows enter one accumulator at its back. When rows must leave that
//! accumulator, it is replaced by one accumulator per suffix of its rows. Each row is thus added twice at most.

use std::ops::Range;

use super::Partition;
use crate::consumers::ExecutionResult;
use crate::engine::native::key_group_buffer::GroupCursor;
use crate::row::aggregation::Aggregation;
use crate::row::expression::Expression;
use crate::row::window::{FrameUnit, WindowFrame};
use crate::row::{
    Accumulator, DataType, FieldValue, ObjectBufferSize, RowBatch, RowPredicate, RowProjector, Schema,
    UnsafeRow, UnsafeRowWriter,
};

/// The value that a row adds to the accumulator.
enum Argument<'a> {
    Constant(FieldValue<'a>),
    Column(usize),
    Computed { projector: RowProjector, row: Vec<u8> },
}

/// One aggregate function and the state of its frame.
pub(super) struct FrameAggregate<'a> {
    frame: WindowFrame,
    argument: Argument<'a>,
    argument_type: DataType,
    filter: Option<RowPredicate>,
    /// Whether suffixes would each copy a collection. The frame is then recomputed, as in Spark.
    has_object_buffer: bool,
    cursor: GroupCursor,
    /// The row indices for which `result` was computed.
    rows: Range<usize>,
    /// Element `i` aggregates the rows from `suffix_start + i` up to `back_start`.
    suffixes: Vec<Accumulator>,
    suffix_start: usize,
    /// Aggregates the rows from `back_start` to the end of the frame.
    back: Accumulator,
    back_start: usize,
    /// If the frame's start moves: a row with the argument of each row of `back`, empty if the filter rejected it.
    back_values: RowBatch,
    retained_values: RowBatch,
    total: Accumulator,
    /// A row whose only field is the function's value.
    result: Vec<u8>,
    pub has_overflowed: bool,
}

impl<'a> FrameAggregate<'a> {
    /// Creates the state of `aggregation` over `frame`, for rows of `schema`.
    pub fn new(
        aggregation: &'a Aggregation<usize>,
        frame: WindowFrame,
        schema: &Schema,
        is_ansi: bool,
    ) -> Self {
        let argument_types = aggregation.list_argument_types(&|&column| schema[column].data_type.clone());
        let compute = |expression| Argument::Computed {
            projector: RowProjector::new(&[expression], schema, is_ansi),
            row: Vec::new(),
        };
        let argument = match &aggregation.arguments[..] {
            [] => Argument::Constant(FieldValue::Long(1)),
            [Expression::Literal { value, .. }] => Argument::Constant(value.as_field_value()),
            [Expression::Column(column)] => Argument::Column(*column),
            [expression] => compute(expression.clone()),
            // Only `count` has several arguments. It skips a row in which any is null.
            arguments => compute(Expression::Case {
                branches: (arguments.iter())
                    .map(|argument| (argument.clone().is_null(), Expression::null(DataType::Long)))
                    .collect(),
                otherwise: Box::new(Expression::long(1)),
            }),
        };
        let accumulator = Accumulator::new(&aggregation.function, &argument_types);
        Self {
            frame,
            argument,
            argument_type: if let [data_type] = &argument_types[..] {
                data_type.clone()
            } else {
                DataType::Long
            },
            filter: aggregation.filter.as_ref().map(|filter| RowPredicate::new(filter, schema, is_ansi)),
            has_object_buffer: aggregation.function.has_object_buffer(),
            cursor: GroupCursor::default(),
            rows: 0..0,
            suffixes: Vec::new(),
            suffix_start: 0,
            back: accumulator.clone(),
            back_start: 0,
            back_values: RowBatch::default(),
            retained_values: RowBatch::default(),
            total: accumulator,
            result: Vec::new(),
            has_overflowed: false,
        }
    }

    /// Returns a row with the function's value for the current row. Call it for each row of `partition` in order.
    pub fn evaluate(&mut self, partition: &Partition<'_>) -> ExecutionResult<UnsafeRow<'_>> {
        let rows = self.locate_frame(partition);
        if partition.row_index == 0 {
            (self.rows, self.back_start) = (0..0, 0);
            self.back.clear();
            self.back_values.clear();
        } else if rows == self.rows {
            return Ok(UnsafeRow(&self.result));
        }
        for index in self.rows.end..rows.end {
            self.add_row(partition, index)?;
        }
        if rows.start > self.back_start {
            partition.interrupt.check()?;
            if self.has_object_buffer {
                self.recompute_back(rows.start)
            } else {
                self.compute_suffixes(&rows)
            }
        }
        let accumulator = if rows.start == self.back_start {
            &mut self.back
        } else {
            self.total.clear();
            self.total.merge(&self.suffixes[rows.start - self.suffix_start]);
            self.total.merge(&self.back);
            &mut self.total
        };
        self.result.clear();
        accumulator.write_result(&mut UnsafeRowWriter::new(&mut self.result, 1));
        self.has_overflowed |= accumulator.has_overflowed();
        self.rows = rows;
        Ok(UnsafeRow(&self.result))
    }

    /// Returns the contents of the function's object buffer, if it has one.
    pub fn measure_buffer(&self) -> Option<ObjectBufferSize> {
        self.back.measure_buffer()
    }

    /// Returns the row indices of the current row's frame.
    #[inline]
    fn locate_frame(&self, partition: &Partition<'_>) -> Range<usize> {
        let row_count = partition.rows.row_count();
        let origin = match self.frame.unit {
            FrameUnit::Rows => partition.row_index..partition.row_index + 1,
            FrameUnit::Range => partition.peers.clone(),
        };
        let shift = |index: usize, offset: i64| index.saturating_add_signed(offset as isize).min(row_count);
        let start = self.frame.start.map_or(0, |offset| shift(origin.start, offset));
        start..self.frame.end.map_or(row_count, |offset| shift(origin.end, offset)).max(start)
    }

    #[inline]
    fn add_row(&mut self, partition: &Partition<'_>, index: usize) -> ExecutionResult<()> {
        partition.interrupt.check()?;
        let input_row = partition.rows.read_row(&mut self.cursor, index)?;
        let is_sliding = self.frame.start.is_some();
        if let Some(filter) = &mut self.filter
            && !filter.matches(input_row)?
        {
            if is_sliding {
                self.back_values.push(&[]);
            }
            return Ok(());
        }
        let value = match &mut self.argument {
            Argument::Constant(value) => *value,
            Argument::Column(column) => input_row.get_value(*column, &self.argument_type),
            Argument::Computed { projector, row } => {
                row.clear();
                projector.project_row(input_row, row)?;
                UnsafeRow(row).get_value(0, &self.argument_type)
            }
        };
        self.back.add_value(value);
        if is_sliding {
            self.back_values
                .push_with(|output| UnsafeRowWriter::new(output, 1).write_value(value, &self.argument_type));
        }
        Ok(())
    }

    /// Moves the part of `back` that is in `rows` to `suffixes`.
    fn compute_suffixes(&mut self, rows: &Range<usize>) {
        self.back.clear();
        if self.suffixes.len() < rows.len() {
            self.suffixes.resize(rows.len(), self.back.clone());
        }
        let suffixes = &mut self.suffixes[..rows.len()];
        for (suffix, value) in
            suffixes.iter_mut().zip(self.back_values.iter().skip(rows.start - self.back_start))
        {
            suffix.clear();
            add_stored_value(suffix, value, &self.argument_type);
        }
        for index in (1..suffixes.len()).rev() {
            let (longer, shorter) = suffixes.split_at_mut(index);
            longer[index - 1].merge(&shorter[0]);
        }
        self.back_values.clear();
        (self.suffix_start, self.back_start) = (rows.start, rows.end);
    }

    /// Removes the rows before `start` from `back`, by adding the others again.
    fn recompute_back(&mut self, start: usize) {
        self.back.clear();
        self.retained_values.clear();
        for value in self.back_values.iter().skip(start - self.back_start) {
            add_stored_value(&mut self.back, value, &self.argument_type);
            self.retained_values.push(value);
        }
        std::mem::swap(&mut self.back_values, &mut self.retained_values);
        self.back_start = start;
    }
}

fn add_stored_value(accumulator: &mut Accumulator, row: &[u8], data_type: &DataType) {
    if !row.is_empty() {
        accumulator.add_value(UnsafeRow(row).get_value(0, data_type));
    }
}
