//! One column of sampled rows.

use std::cmp::Ordering;
use std::sync::Arc;

use twox_hash::XxHash64;

use super::summary::{GroupItems, Summary};
use crate::engine::model::statistics::random::mix_bits;
use crate::row::{DataType, FieldValue, compare_values};

const WIDE_DECIMAL_BYTES: f64 = 16.0;
const NULL_HASH: u64 = 0x6e75_6c6c_6e75_6c6c;

/// What the cells of a [`Column`] hold.
#[derive(Clone)]
pub enum Content {
    Values,
    /// An aggregate's counts or sums for whole groups. Each task's row has a part of one.
    Counts,
    /// They have this many possible values per unit, if that is known.
    Sums(Option<f64>),
    /// One [`GroupItems`] per row, since the values can be too large to store.
    Summaries(Arc<Summary>),
}

/// An immutable column. Clones and subsets share its variable-length bytes.
#[derive(Clone)]
pub struct Column {
    pub data_type: DataType,
    pub content: Content,
    /// A fixed-width value, or an offset in `bytes` (high 32 bits) and a length.
    cells: Arc<[Option<i64>]>,
    bytes: Arc<Vec<u8>>,
}

/// Builds a [`Column`].
pub struct ColumnBuilder {
    data_type: DataType,
    cells: Vec<Option<i64>>,
    bytes: Vec<u8>,
}

impl ColumnBuilder {
    /// Creates a column without rows.
    pub fn new(data_type: &DataType) -> Self {
        Self { data_type: data_type.clone(), cells: Vec::new(), bytes: Vec::new() }
    }

    /// Appends a copy of `value`.
    pub fn push(&mut self, value: FieldValue<'_>) {
        let cell = match value {
            FieldValue::Null => None,
            FieldValue::Long(long_value) => Some(long_value),
            FieldValue::Double(number) => Some((number + 0.0).to_bits() as i64),
            FieldValue::Decimal(unscaled) => Some(self.store_bytes(&unscaled.to_le_bytes())),
            FieldValue::Bytes(bytes) => Some(self.store_bytes(bytes)),
        };
        self.cells.push(cell);
    }

    fn store_bytes(&mut self, bytes: &[u8]) -> i64 {
        let offset = self.bytes.len() as u64;
        self.bytes.extend_from_slice(bytes);
        (offset << 32 | bytes.len() as u64) as i64
    }

    /// Returns the column of the values that were pushed.
    pub fn finish(self) -> Column {
        let Self { data_type, cells, bytes } = self;
        Column { data_type, content: Content::Values, cells: cells.into(), bytes: Arc::new(bytes) }
    }
}

impl Column {
    /// Copies `values`, which have `data_type`.
    pub fn from_values<'a>(data_type: &DataType, values: impl IntoIterator<Item = FieldValue<'a>>) -> Self {
        let mut builder = ColumnBuilder::new(data_type);
        values.into_iter().for_each(|value| builder.push(value));
        builder.finish()
    }

    /// Converts `numbers`, which for a decimal type are unscaled.
    pub fn from_numbers(data_type: &DataType, numbers: impl IntoIterator<Item = Option<f64>>) -> Self {
        let to_value =
            |number: Option<f64>| number.map_or(FieldValue::Null, |number| create_number(number, data_type));
        Self::from_values(data_type, numbers.into_iter().map(to_value))
    }

    /// Creates a column of `summary`, with one row for each of `groups`.
    pub fn from_summaries(
        data_type: &DataType,
        summary: Summary,
        groups: impl IntoIterator<Item = GroupItems>,
    ) -> Self {
        let values = groups.into_iter().map(|items| FieldValue::Long(items.to_word()));
        Self { content: Content::Summaries(Arc::new(summary)), ..Self::from_values(data_type, values) }
    }

    /// Copies the rows of `columns`. Either all or none of them hold summaries.
    pub fn concat(columns: &[&Self]) -> Self {
        let values = columns.iter().flat_map(|column| column.iter_values());
        Self { content: columns[0].content.clone(), ..Self::from_values(&columns[0].data_type, values) }
    }

    /// The rows at `indexes`.
    pub fn gather(&self, indexes: &[u32]) -> Self {
        Self { cells: indexes.iter().map(|&index| self.cells[index as usize]).collect(), ..self.clone() }
    }

    /// The number of rows.
    pub fn row_count(&self) -> usize {
        self.cells.len()
    }

    /// The memory that the values take.
    pub fn stored_bytes(&self) -> usize {
        size_of_val(&*self.cells) + self.bytes.len()
    }

    /// The summary of a column that holds them.
    pub fn get_summary(&self) -> Option<&Summary> {
        if let Content::Summaries(summary) = &self.content { Some(summary) } else { None }
    }

    /// The items of `row` in a column of summaries.
    pub fn get_items(&self, row: usize) -> GroupItems {
        GroupItems::from_word(self.cells[row].unwrap_or(0))
    }

    /// Whether the value of `row` is null.
    pub fn is_null(&self, row: usize) -> bool {
        self.cells[row].is_none()
    }

    /// The value of `row`. A summary is returned as an opaque long.
    pub fn get_value(&self, row: usize) -> FieldValue<'_> {
        let Some(word) = self.cells[row] else { return FieldValue::Null };
        if self.data_type.is_floating() {
            return FieldValue::Double(f64::from_bits(word as u64));
        } else if self.data_type.is_fixed_width() || self.get_summary().is_some() {
            return FieldValue::Long(word);
        }
        let bytes = &self.bytes[(word as u64 >> 32) as usize..][..word as u32 as usize];
        match bytes.first_chunk() {
            Some(&unscaled) if self.data_type.is_wide_decimal() => {
                FieldValue::Decimal(i128::from_le_bytes(unscaled))
            }
            _ => FieldValue::Bytes(bytes),
        }
    }

    /// The value of each row.
    pub fn iter_values(&self) -> impl Iterator<Item = FieldValue<'_>> {
        (0..self.row_count()).map(|row| self.get_value(row))
    }

    /// The number in `row`, which for a decimal is unscaled. `None` for a null or another type.
    pub fn get_number(&self, row: usize) -> Option<f64> {
        match self.get_value(row) {
            FieldValue::Double(number) => Some(number),
            value => value.to_unscaled().map(|unscaled| unscaled as f64),
        }
    }

    /// A hash of the value of `row`, which does not depend on the width of an integer type.
    pub fn hash_value(&self, row: usize) -> u64 {
        match self.get_value(row) {
            FieldValue::Null => NULL_HASH,
            FieldValue::Long(long_value) if self.get_summary().is_some() => {
                mix_bits(long_value as u64, row as u64)
            }
            FieldValue::Long(long_value) => long_value as u64,
            FieldValue::Double(number) => number.to_bits(),
            FieldValue::Decimal(unscaled) => mix_bits(unscaled as u64, (unscaled >> 64) as u64),
            FieldValue::Bytes(bytes) => XxHash64::oneshot(0, bytes),
        }
    }

    /// The number of possible values per unit, if the numbers are integers or multiples of a hundredth.
    pub fn find_resolution(&self) -> Option<f64> {
        if let Content::Sums(resolution) = self.content {
            return resolution;
        }
        let iter_numbers = || (0..self.row_count()).filter_map(|row| self.get_number(row));
        [1.0, 100.0]
            .into_iter()
            .find(|&resolution| iter_numbers().all(|number| round_number(number, Some(resolution)) == number))
    }

    /// Compares two rows in ascending order, with nulls first.
    pub fn compare_rows(&self, left: usize, right: usize) -> Ordering {
        if self.get_summary().is_some() {
            return self.cells[left].cmp(&self.cells[right]);
        }
        compare_values(self.get_value(left), self.get_value(right), &self.data_type)
    }

    /// The bytes of `row` in the variable region of an `UnsafeRow`, if `copy_count` rows share a summary.
    pub fn measure_value(&self, row: usize, copy_count: f64) -> f64 {
        match (self.cells[row], self.get_summary()) {
            _ if self.data_type.is_wide_decimal() => WIDE_DECIMAL_BYTES,
            (Some(word), Some(summary)) => {
                summary.estimate_bytes(GroupItems::from_word(word).divide_by(copy_count))
            }
            (Some(word), None) if !self.data_type.is_fixed_width() => {
                f64::from((word as u32).next_multiple_of(8))
            }
            _ => 0.0,
        }
    }
}

/// Rounds `number` to [`Column::find_resolution`], on which the compression of a double depends.
pub fn round_number(number: f64, resolution: Option<f64>) -> f64 {
    resolution.map_or(number, |resolution| (number * resolution).round() / resolution)
}

/// Converts `number`, which for a decimal type is unscaled, to a value of `data_type`.
pub fn create_number(number: f64, data_type: &DataType) -> FieldValue<'static> {
    if data_type.is_floating() {
        FieldValue::Double(number)
    } else {
        FieldValue::from_unscaled(number.round() as i128, data_type)
    }
}
