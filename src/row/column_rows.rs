//! Converts batches of columns, read or generated, to rows.

use super::unsafe_row::{encode_slot, set_null_bit, set_word};
use super::{
    DataType, FRAME_HEADER_BYTES, FieldValue, RowBatch, UnsafeArrayBuilder, UnsafeRow, UnsafeRowWriter,
    set_value,
};
use crate::datasource::ColumnBatch;

/// Writes rows one column at a time.
pub(super) struct ColumnRowWriter {
    encoders: Vec<ValueEncoder>,
    /// For each nested column: its serialized values.
    nested_cells: Vec<ColumnBatch>,
    layouts: Vec<RowLayout>,
}

/// The position of one row in the output.
#[derive(Clone, Copy)]
struct RowLayout {
    start: usize,
    length: usize,
    /// The offset in the row of its next variable-length value.
    next_offset: usize,
}

impl ColumnRowWriter {
    /// Creates a writer of rows whose fields have `data_types`.
    pub fn new<'a>(data_types: impl Iterator<Item = &'a DataType>) -> Self {
        let encoders = Vec::from_iter(data_types.map(ValueEncoder::new));
        Self { nested_cells: vec![ColumnBatch::default(); encoders.len()], encoders, layouts: Vec::new() }
    }

    /// Appends the `row_count` rows of `columns` to `batch`.
    pub fn append_rows(&mut self, columns: &[ColumnBatch], row_count: usize, batch: &mut RowBatch) {
        let Self { encoders, nested_cells, layouts } = self;
        for ((encoder, cells), serialized_cells) in encoders.iter_mut().zip(columns).zip(&mut *nested_cells) {
            if encoder.data_type.is_nested() {
                encoder.serialize_column(cells, serialized_cells);
            }
        }
        let flat_columns = encoders.iter().zip(columns).zip(&*nested_cells).map(
            |((ValueEncoder { data_type, .. }, cells), serialized_cells)| {
                (data_type, if data_type.is_nested() { serialized_cells } else { cells })
            },
        );

        let fixed_bytes = UnsafeRow::compute_fixed_bytes(columns.len());
        layouts.clear();
        layouts.resize(
            row_count,
            RowLayout { start: 0, length: fixed_bytes, next_offset: 8 + 8 * columns.len() },
        );
        for (data_type, cells) in flat_columns.clone().filter(|(data_type, _)| !data_type.is_fixed_width()) {
            let min_bytes = if data_type.is_wide_decimal() { size_of::<i128>() } else { 0 };
            for (layout, &word) in layouts.iter_mut().zip(&cells.words) {
                layout.length += ColumnBatch::unpack_length(word).next_multiple_of(8).max(min_bytes);
            }
        }
        let total_bytes = layouts.iter().map(|layout| FRAME_HEADER_BYTES + layout.length).sum();
        let output = batch.push_zeroed(row_count, total_bytes);
        let mut end = 0;
        for layout in layouts.iter_mut() {
            layout.start = end + FRAME_HEADER_BYTES;
            output[end..layout.start].copy_from_slice(&(layout.length as u32).to_be_bytes());
            end = layout.start + layout.length;
        }
        for (field_index, (data_type, cells)) in flat_columns.enumerate() {
            write_column(field_index, data_type, cells, layouts, output);
        }
    }
}

/// Writes one field of each row in the zeroed `output`. The cells of a nested type are serialized.
fn write_column(
    field_index: usize,
    data_type: &DataType,
    cells: &ColumnBatch,
    layouts: &mut [RowLayout],
    output: &mut [u8],
) {
    let slot_index = 1 + field_index;
    let rows = layouts.iter_mut().zip(cells.words.iter().copied());
    if data_type.is_wide_decimal() {
        for (row_index, (layout, _)) in rows.enumerate() {
            let row = &mut output[layout.start..][..layout.length];
            set_word(row, slot_index, encode_slot(layout.next_offset, 0));
            set_value(row, field_index, read_scalar(cells, row_index, data_type), data_type);
            layout.next_offset += size_of::<i128>();
        }
        return;
    }
    if !data_type.is_fixed_width() {
        for (layout, word) in rows {
            let (row, text) = (&mut output[layout.start..], cells.get_text(word));
            set_word(row, slot_index, encode_slot(layout.next_offset, text.len()));
            row[layout.next_offset..][..text.len()].copy_from_slice(text);
            layout.next_offset += text.len().next_multiple_of(8);
        }
    } else if *data_type == DataType::Float {
        for (layout, word) in rows {
            let slot = FieldValue::Double(f64::from_bits(word as u64)).to_slot(data_type);
            set_word(&mut output[layout.start..], slot_index, slot);
        }
    } else {
        let slot_mask = FieldValue::Long(-1).to_slot(data_type);
        rows.for_each(|(layout, word)| {
            set_word(&mut output[layout.start..], slot_index, word as u64 & slot_mask)
        });
    }
    for &row_index in &cells.null_rows {
        let layout = layouts[row_index as usize];
        let row = &mut output[layout.start..][..layout.length];
        set_null_bit(row, field_index, true);
        set_word(row, slot_index, 0);
    }
}

/// The value at `row_index` of a column whose `data_type` is not nested.
#[inline]
fn read_scalar<'a>(cells: &'a ColumnBatch, row_index: usize, data_type: &DataType) -> FieldValue<'a> {
    cells.get_word(row_index).map_or(FieldValue::Null, |word| match data_type {
        DataType::String | DataType::Binary => FieldValue::Bytes(cells.get_text(word)),
        DataType::Float | DataType::Double => FieldValue::Double(f64::from_bits(word as u64)),
        _ if data_type.is_wide_decimal() => FieldValue::Decimal(cells.get_decimal(word)),
        _ => FieldValue::Long(word),
    })
}

/// Serializes the values of one type, with buffers that it reuses.
struct ValueEncoder {
    data_type: DataType,
    /// One for each of the batch's `children`.
    children: Vec<Self>,
    /// For an array or a map: one for each of `children`.
    builders: Vec<UnsafeArrayBuilder>,
    scratch: Vec<u8>,
}

impl ValueEncoder {
    fn new(data_type: &DataType) -> Self {
        let item_types = match data_type {
            DataType::Array(item_type) => std::slice::from_ref(&**item_type),
            DataType::Map(entry_types) => &entry_types[..],
            _ => &[],
        };
        let children = match data_type {
            DataType::Struct(fields) => fields.iter().map(|field| Self::new(&field.data_type)).collect(),
            _ => item_types.iter().map(Self::new).collect(),
        };
        let builders = item_types.iter().map(|item_type| UnsafeArrayBuilder::new(item_type.clone(), false));
        Self { data_type: data_type.clone(), children, builders: builders.collect(), scratch: Vec::new() }
    }

    /// Replaces `serialized_cells` with a binary column of the nested values in `cells`.
    fn serialize_column(&mut self, cells: &ColumnBatch, serialized_cells: &mut ColumnBatch) {
        serialized_cells.clear();
        for word in cells.iter() {
            match word {
                Some(word) => {
                    serialized_cells.push_text_with(|output| self.write_nested(cells, word, output))
                }
                None => serialized_cells.push_null(),
            }
        }
    }

    fn write_nested(&mut self, cells: &ColumnBatch, word: i64, output: &mut Vec<u8>) {
        let field_count = self.children.len();
        let children = self.children.iter_mut().zip(&cells.children);
        if matches!(self.data_type, DataType::Struct(_)) {
            let mut row = UnsafeRowWriter::new(output, field_count);
            for (child, child_cells) in children {
                let (value, data_type) = child.read_value(child_cells, word as usize);
                row.write_value(value, data_type);
            }
            return;
        }
        for ((child, child_cells), builder) in children.zip(&mut self.builders) {
            builder.clear();
            for item_index in ColumnBatch::unpack_range(word) {
                builder.push_nullable(child.read_value(child_cells, item_index).0);
            }
        }
        match &self.builders[..] {
            [keys, values] => UnsafeArrayBuilder::write_map(keys, values, output),
            builders => builders[0].write(output),
        }
    }

    #[inline]
    fn read_value<'a>(
        &'a mut self,
        cells: &'a ColumnBatch,
        row_index: usize,
    ) -> (FieldValue<'a>, &'a DataType) {
        if self.data_type.is_nested()
            && let Some(word) = cells.get_word(row_index)
        {
            let mut scratch = std::mem::take(&mut self.scratch);
            scratch.clear();
            self.write_nested(cells, word, &mut scratch);
            self.scratch = scratch;
            return (FieldValue::Bytes(&self.scratch), &self.data_type);
        }
        (read_scalar(cells, row_index, &self.data_type), &self.data_type)
    }
}
