//! Builds a row from the fields of one or two input rows.

use super::batch::RecordCopies;
use super::unsafe_row::{encode_slot, read_word, set_long, set_word};
use super::{DataType, Schema, UnsafeRow, UnsafeRowWriter};

const WIDE_DECIMAL_TYPE: DataType = DataType::Decimal { precision: DataType::MAX_PRECISION, scale: 0 };

/// Where a row stores a field's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldLayout {
    /// In its slot.
    Fixed,
    /// In the variable region, unless it is null.
    Variable,
    /// In 16 bytes of the variable region.
    WideDecimal,
}

/// The source of an output field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldSource {
    /// Field `field_index` of the input row at `input_index`.
    Field { input_index: usize, field_index: usize, layout: FieldLayout },
    /// A non-null slot.
    Constant(i64),
}

impl FieldSource {
    /// Refers to field `field_index`, of `data_type`, of the input row at `input_index`.
    pub fn new(input_index: usize, field_index: usize, data_type: &DataType) -> Self {
        let layout = match data_type {
            _ if data_type.is_fixed_width() => FieldLayout::Fixed,
            DataType::Decimal { .. } => FieldLayout::WideDecimal,
            _ => FieldLayout::Variable,
        };
        Self::Field { input_index, field_index, layout }
    }

    /// Refers to `schema[field_index]` of the input row at `input_index`.
    pub fn from_field(input_index: usize, schema: &Schema, field_index: usize) -> Self {
        Self::new(input_index, field_index, &schema[field_index].data_type)
    }
}

/// Copies fields between rows without decoding them, like Spark's `UnsafeProjection`.
#[derive(Clone, Debug)]
pub struct Projection {
    sources: Vec<FieldSource>,
    /// `(input_index, field_index)` of each variable-width field.
    variable_fields: Vec<(usize, usize)>,
    /// Whether every null bit is in its row's first word, and no field is a wide decimal.
    is_simple: bool,
}

impl Projection {
    /// Creates a projection with one output field per source.
    pub fn new(sources: impl IntoIterator<Item = FieldSource>) -> Self {
        let sources: Vec<_> = sources.into_iter().collect();
        let mut variable_fields = Vec::new();
        let mut is_simple = (1..=64).contains(&sources.len());
        for &source in &sources {
            if let FieldSource::Field { input_index, field_index, layout } = source {
                variable_fields
                    .extend((layout == FieldLayout::Variable).then_some((input_index, field_index)));
                is_simple &= field_index < 64 && layout != FieldLayout::WideDecimal;
            }
        }
        Self { sources, variable_fields, is_simple }
    }

    /// Creates a projection that selects `columns` from one input of `schema`.
    pub fn from_columns(schema: &Schema, columns: &[usize]) -> Self {
        Self::new(columns.iter().map(|&column| FieldSource::from_field(0, schema, column)))
    }

    /// Whether an output row is at most one bitmap word and its slots, so that [`Self::overwrite_rows`] applies.
    pub fn is_fixed_width(&self) -> bool {
        self.sources.is_empty() || self.is_simple && self.variable_fields.is_empty()
    }

    /// A columnar [`Self::write_row`] for fixed-width projections. At offset `start`, each of `targets` must
    /// already contain the projection of the first of `rows`.
    #[inline]
    pub fn overwrite_rows<'a>(
        &self,
        rows: impl Iterator<Item = &'a [u8]> + Clone,
        targets: &mut RecordCopies<'_>,
        start: usize,
    ) {
        for (index, &source) in self.sources.iter().enumerate() {
            let FieldSource::Field { field_index, .. } = source else { continue };
            let mut null_bits = 0;
            for (row, target) in rows.clone().zip(targets.iter_records_mut()) {
                null_bits |= read_word(row, 0);
                set_word(&mut target[start..], 1 + index, read_word(row, 1 + field_index));
            }
            if null_bits >> field_index & 1 != 0 {
                for (row, target) in rows.clone().map(UnsafeRow).zip(targets.iter_records_mut()) {
                    set_long(
                        &mut target[start..],
                        index,
                        (!row.is_null(field_index)).then(|| row.get_long(field_index)),
                    );
                }
            }
        }
    }

    /// Appends the projection of `inputs` to `output`.
    #[inline(always)]
    pub fn write_row<const INPUT_COUNT: usize>(
        &self,
        inputs: [UnsafeRow<'_>; INPUT_COUNT],
        output: &mut Vec<u8>,
    ) {
        if !self.is_simple {
            return self.write_general_row(&inputs, output);
        }
        let start = output.len();
        output.extend_from_slice(&[0; 8]);
        let mut null_bits = 0;
        let mut end = 8 + 8 * self.sources.len();
        for (index, &source) in self.sources.iter().enumerate() {
            let word = match source {
                FieldSource::Constant(long_value) => long_value as u64,
                FieldSource::Field { input_index, field_index, layout } => {
                    let row = inputs[input_index % INPUT_COUNT];
                    let word = read_word(row.0, 1 + field_index);
                    null_bits |= (read_word(row.0, 0) >> field_index & 1) << index;
                    // A null's slot is zero and is copied unchanged.
                    if layout == FieldLayout::Fixed || word == 0 {
                        word
                    } else {
                        let offset = end;
                        let length = word as u32 as usize;
                        end += length.next_multiple_of(8);
                        encode_slot(offset, length)
                    }
                }
            };
            output.extend_from_slice(&word.to_le_bytes());
        }
        if null_bits != 0 {
            output[start..start + 8].copy_from_slice(&null_bits.to_le_bytes());
        }
        for &(input_index, field_index) in &self.variable_fields {
            let row = inputs[input_index % INPUT_COUNT].0;
            let word = read_word(row, 1 + field_index);
            output.extend_from_slice(
                &row[(word >> 32) as usize..][..(word as u32 as usize).next_multiple_of(8)],
            );
        }
    }

    fn write_general_row(&self, inputs: &[UnsafeRow<'_>], output: &mut Vec<u8>) {
        let mut writer = UnsafeRowWriter::new(output, self.sources.len());
        for &source in &self.sources {
            match source {
                FieldSource::Constant(long_value) => writer.write_long(long_value),
                FieldSource::Field { input_index, field_index, layout } => {
                    let row = inputs[input_index];
                    match layout {
                        FieldLayout::WideDecimal => writer
                            .write_value(row.get_value(field_index, &WIDE_DECIMAL_TYPE), &WIDE_DECIMAL_TYPE),
                        _ if row.is_null(field_index) => writer.write_null(),
                        FieldLayout::Fixed => writer.write_long(row.get_long(field_index)),
                        FieldLayout::Variable => writer.write_bytes(row.get_bytes(field_index)),
                    }
                }
            }
        }
    }
}
