//! Spark's `GenerateExec`: one output row per item of an array or a sequence.

use std::ops::Range;

use super::operator::{BatchOperator, OperatorInput, measure_batch};
use crate::consumers::{CostKind, ExecutionResult, Task};
use crate::plan::stage::GeneratorSource;
use crate::row::{
    DataType, FRAME_HEADER_BYTES, FieldSource, FieldValue, Projection, RowBatch, RowProjector, Schema,
    UnsafeArray, UnsafeRow, UnsafeRowWriter, read_frame, set_value,
};

/// Builds output rows: some fields of an input row, optionally an item's position, and the item.
pub struct ItemEmitter {
    /// Combines the input row with `item_row`, which has the position and the item.
    projection: Projection,
    item_type: DataType,
    /// The index of the item in an output row.
    item_index: usize,
    has_position: bool,
    item_row: Vec<u8>,
    first_output_row: Vec<u8>,
}

impl ItemEmitter {
    /// Creates an emitter of `columns` of `input_schema`. The last field of `output_schema` is the item.
    pub fn new(input_schema: &Schema, columns: &[usize], has_position: bool, output_schema: &Schema) -> Self {
        let item_index = output_schema.len() - 1;
        let item_type = output_schema[item_index].data_type.clone();
        let sources = (columns.iter().map(|&column| FieldSource::from_field(0, input_schema, column)))
            .chain(has_position.then(|| FieldSource::new(1, 0, &DataType::Int)))
            .chain([FieldSource::new(1, 1, &item_type)]);
        Self {
            projection: Projection::new(sources),
            item_type,
            item_index,
            has_position,
            item_row: Vec::new(),
            first_output_row: Vec::new(),
        }
    }

    #[inline]
    fn write_item_row(&mut self, position: FieldValue<'_>, item: FieldValue<'_>) {
        self.item_row.clear();
        let mut writer = UnsafeRowWriter::new(&mut self.item_row, 2);
        writer.write_value(position, &DataType::Int);
        writer.write_value(item, &self.item_type);
    }

    #[inline]
    fn emit_item(
        &mut self,
        row: UnsafeRow<'_>,
        position: FieldValue<'_>,
        item: FieldValue<'_>,
        output: &mut RowBatch,
    ) {
        self.write_item_row(position, item);
        output.push_with(|output| self.projection.write_row([row, UnsafeRow(&self.item_row)], output));
    }

    /// Emits the items at `positions` until `output` is full. Returns the first position that remains.
    fn emit_items<'a>(
        &mut self,
        row: UnsafeRow<'_>,
        mut positions: Range<usize>,
        get_item: impl Fn(usize) -> FieldValue<'a>,
        output: &mut RowBatch,
    ) -> usize {
        if !self.item_type.is_fixed_width() {
            while !output.is_full()
                && let Some(position) = positions.next()
            {
                self.emit_item(row, FieldValue::Long(position as i64), get_item(position), output);
            }
            return positions.start;
        }
        // The rows differ only in two slots, so they are copies of one row.
        if self.item_row.is_empty() {
            self.write_item_row(FieldValue::Null, FieldValue::Null);
        }
        self.first_output_row.clear();
        self.projection.write_row([row, UnsafeRow(&self.item_row)], &mut self.first_output_row);
        let copy_count = positions.len().min(output.count_remaining_slots(self.first_output_row.len()));
        let mut copies = output.push_copies(&self.first_output_row, copy_count);
        for (copy, position) in copies.iter_records_mut().zip(positions.start..) {
            if self.has_position {
                set_value(copy, self.item_index - 1, FieldValue::Long(position as i64), &DataType::Int);
            }
            set_value(copy, self.item_index, get_item(position), &self.item_type);
        }
        positions.start + copy_count
    }
}

/// Emits the items of each input row. A row's items can span any number of batches.
pub struct GenerateOperator<'a> {
    input: OperatorInput<'a>,
    emitter: ItemEmitter,
    source_projector: RowProjector,
    /// The item type if the source is an array, and `None` if it is a sequence.
    array_item_type: Option<DataType>,
    is_outer: bool,
    /// For each row of the input batch, a row with its array or the length of its sequence.
    sources: RowBatch,
    source_offset: usize,
    /// The number of the current row's items that were emitted.
    emitted_count: usize,
}

impl<'a> GenerateOperator<'a> {
    /// Creates the operator for rows of `schema`. If `is_outer`, a row without items is emitted with nulls.
    pub fn new(
        input: OperatorInput<'a>,
        schema: &Schema,
        source: &GeneratorSource<usize>,
        emitter: ItemEmitter,
        is_outer: bool,
        is_ansi: bool,
    ) -> Self {
        Self {
            input,
            source_projector: RowProjector::new(
                std::slice::from_ref(source.get_expression()),
                schema,
                is_ansi,
            ),
            array_item_type: matches!(source, GeneratorSource::Array(_)).then(|| emitter.item_type.clone()),
            emitter,
            is_outer,
            sources: RowBatch::default(),
            source_offset: 0,
            emitted_count: 0,
        }
    }

    /// Emits items until `output` is full or the input batch is consumed.
    fn generate_rows(&mut self, output: &mut RowBatch) {
        self.input.consume_while(|row| {
            if output.is_full() {
                return false;
            }
            let row = UnsafeRow(row);
            let source = UnsafeRow(read_frame(self.sources.as_framed_bytes(), self.source_offset));
            let array = (self.array_item_type.as_ref().filter(|_| !source.is_null(0)))
                .map(|item_type| UnsafeArray::new(source.get_bytes(0), item_type));
            let item_count = array.map_or(source.get_long(0).max(0) as usize, UnsafeArray::item_count);
            let positions = self.emitted_count..item_count;
            self.emitted_count = match array {
                _ if item_count == 0 => {
                    if self.is_outer {
                        self.emitter.emit_item(row, FieldValue::Null, FieldValue::Null, output);
                    }
                    0
                }
                Some(array) => {
                    self.emitter.emit_items(row, positions, |position| array.get_item(position), output)
                }
                None => self.emitter.emit_items(
                    row,
                    positions,
                    |position| FieldValue::Long(position as i64),
                    output,
                ),
            };
            let is_row_consumed = self.emitted_count == item_count;
            if is_row_consumed {
                self.source_offset += FRAME_HEADER_BYTES + source.0.len();
                self.emitted_count = 0;
            }
            is_row_consumed
        });
    }
}

impl BatchOperator for GenerateOperator<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        while !output.is_full() {
            if self.input.is_batch_consumed() {
                if !self.input.next_batch(task).await? {
                    break;
                }
                self.sources.clear();
                self.source_offset = 0;
                self.source_projector.project_batch(self.input.batch(), &mut self.sources)?;
            }
            self.generate_rows(output);
        }
        task.advance_clock(CostKind::Project, measure_batch(output))
    }
}
