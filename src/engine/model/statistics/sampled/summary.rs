//! Lists, sets and sketches, represented by their item counts and a pool of items to draw from.

use std::sync::Arc;

use super::column::{Column, Content};
use super::rows::Rows;
use crate::numeric::{bisect, estimate_distinct_count};
use crate::row::aggregation::AggregateFunction;
use crate::row::{Accumulator, DataType, FieldValue, ObjectBufferKind, RowBatch, UnsafeRow, UnsafeRowWriter};

/// The arrays that an expression reads are truncated to about this size in total.
const MAX_EXPANDED_BYTES: f64 = (32 << 20) as f64;
const CURVE_STEPS_PER_DOUBLING: f64 = 4.0;
const CURVE_POINT_COUNT: u32 = 200;
/// A distinct count within this fraction of the measured one is not refitted.
const DISTINCT_COUNT_TOLERANCE: f64 = 0.02;
/// The natural logarithm of the largest factor by which that fit changes the probability of a value.
const MAX_LOG_FACTOR: f64 = 25.0;

/// The non-null values that a function has received for one group, including duplicates.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupItems {
    pub count: f64,
    /// The mean variable-length size of one.
    pub item_bytes: f64,
}

impl GroupItems {
    /// The inverse of [`Self::to_word`].
    pub fn from_word(word: i64) -> Self {
        Self {
            count: f32::from_bits((word >> 32) as u32).into(),
            item_bytes: f32::from_bits(word as u32).into(),
        }
    }

    /// Packs both fields into a cell.
    pub fn to_word(self) -> i64 {
        i64::from((self.count as f32).to_bits()) << 32 | i64::from((self.item_bytes as f32).to_bits())
    }

    /// One of `part_count` equal parts.
    pub fn divide_by(self, part_count: f64) -> Self {
        Self { count: self.count / part_count, ..self }
    }
}

/// Which field of an aggregate a column of summaries is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SummaryField {
    Buffer,
    /// A later field of a buffer, which is written together with the first.
    Continuation,
    /// The result of `collect_list` or `collect_set`, sliced to this length.
    Array(u64),
}

/// What the rows of a column of summaries have in common.
#[derive(Clone)]
pub struct Summary {
    pub function: AggregateFunction,
    /// Non-null arguments in random order.
    pub items: Column,
    /// `None` if the function keeps duplicates.
    pub distinct_curve: Option<Arc<DistinctCurve>>,
    pub field: SummaryField,
}

impl Summary {
    /// The number of items that the function retains of `items`.
    pub fn count_retained_items(&self, items: GroupItems) -> f64 {
        let count =
            self.distinct_curve.as_ref().map_or(items.count, |curve| curve.estimate_count(items.count));
        if let SummaryField::Array(length) = self.field { count.min(length as f64) } else { count }
    }

    /// The size in the variable region of a row.
    pub fn estimate_bytes(&self, items: GroupItems) -> f64 {
        let Some(kind) = ObjectBufferKind::new(&self.function, &self.items.data_type) else { return 0.0 };
        let count = self.count_retained_items(items);
        let bytes = kind.estimate_serialized_bytes(count, count * items.item_bytes);
        match (self.field, kind) {
            (SummaryField::Array(_), _) => bytes - UnsafeRow::compute_fixed_bytes(1) as f64,
            (_, ObjectBufferKind::List(_) | ObjectBufferKind::Set(_)) => bytes,
            _ => (bytes / 8.0).ceil() * 8.0,
        }
    }

    /// Writes the field for `item_count` items of the pool, from `cursor` on, but about `max_bytes` at most.
    pub fn write_field(
        &self,
        item_count: u64,
        max_bytes: f64,
        cursor: &mut usize,
        writer: &mut UnsafeRowWriter<'_>,
    ) {
        let length = match self.field {
            SummaryField::Continuation => return,
            SummaryField::Buffer => u64::MAX,
            SummaryField::Array(length) => length,
        };
        let mut accumulator = Accumulator::new(&self.function, std::slice::from_ref(&self.items.data_type));
        let (pool_size, mut bytes) = (self.items.row_count(), 0.0);
        for _ in 0..if pool_size > 0 { item_count.min(length) } else { 0 } {
            *cursor += 1;
            accumulator.add_value(self.items.get_value(*cursor % pool_size));
            bytes += 8.0 + self.items.measure_value(*cursor % pool_size, 1.0);
            if bytes > max_bytes {
                break;
            }
        }
        if self.field == SummaryField::Buffer {
            accumulator.write_buffer(writer)
        } else {
            accumulator.write_result(writer)
        }
    }
}

impl Column {
    /// The same summaries as another `field`, of `data_type`.
    pub fn with_summary_field(&self, field: SummaryField, data_type: &DataType) -> Option<Self> {
        let mut column = self.clone();
        column.content = Content::Summaries(Arc::new(Summary { field, ..self.get_summary()?.clone() }));
        column.data_type = data_type.clone();
        Some(column)
    }

    /// `slice` of a column of summaries. `None` for any other column.
    pub fn slice_summaries(&self, length: u64) -> Option<Self> {
        let SummaryField::Array(max_length) = self.get_summary()?.field else { return None };
        self.with_summary_field(SummaryField::Array(length.min(max_length)), &self.data_type)
    }

    /// `size` of a column of summaries. `None` for any other column.
    pub fn count_summary_items(&self) -> Option<Self> {
        let summary = self.get_summary()?;
        let count_items =
            |row| (!self.is_null(row)).then(|| summary.count_retained_items(self.get_items(row)));
        Some(Self::from_numbers(&DataType::Int, (0..self.row_count()).map(count_items)))
    }

    /// Replaces summaries by real arrays.
    pub fn expand_summaries(&self) -> Self {
        let Some(summary) = self.get_summary() else { return self.clone() };
        let (mut batch, mut cursor) = (RowBatch::default(), 0);
        let max_bytes = MAX_EXPANDED_BYTES / self.row_count() as f64;
        for row in 0..self.row_count() {
            batch.push_with(|output| {
                let mut writer = UnsafeRowWriter::new(output, 1);
                if self.is_null(row) {
                    writer.write_value(FieldValue::Null, &self.data_type);
                } else {
                    summary.write_field(
                        self.get_items(row).count.round() as u64,
                        max_bytes,
                        &mut cursor,
                        &mut writer,
                    );
                }
            });
        }
        Rows::read_columns(&batch, std::slice::from_ref(&self.data_type)).swap_remove(0)
    }
}

/// The distinct values among a number of items.
pub struct DistinctCurve {
    /// The distinct values per item, for item counts that grow geometrically from 1.
    ratios: Vec<f64>,
}

impl DistinctCurve {
    /// `values` are `(probability of one value, fraction of the items)`, and `groups` are
    /// `(item count, group count)`. The probabilities are scaled until the groups have `distinct_count` values
    /// in total, which accounts for their correlation with the grouping keys.
    pub fn fit(values: &[(f64, f64)], groups: &[(f64, f64)], distinct_count: f64) -> Self {
        let count_values = |item_count: f64, factor: f64| {
            let count_class = |&(probability, fraction): &(f64, f64)| {
                let cardinality = (1.0 / (probability * factor)).max(1.0);
                fraction * estimate_distinct_count(cardinality, item_count)
            };
            values.iter().map(count_class).sum::<f64>()
        };
        let count_all = |factor: f64| {
            groups
                .iter()
                .map(|&(item_count, group_count)| group_count * count_values(item_count, factor))
                .sum::<f64>()
        };
        let factor = if (count_all(1.0) / distinct_count - 1.0).abs() > DISTINCT_COUNT_TOLERANCE {
            let is_too_low = |log_factor| count_all(libm::exp(log_factor)) > distinct_count;
            libm::exp(bisect(-MAX_LOG_FACTOR, MAX_LOG_FACTOR, is_too_low))
        } else {
            1.0
        };
        let item_counts =
            (0..CURVE_POINT_COUNT).map(|step| libm::exp2(f64::from(step) / CURVE_STEPS_PER_DOUBLING));
        Self { ratios: item_counts.map(|item_count| count_values(item_count, factor) / item_count).collect() }
    }

    fn estimate_count(&self, item_count: f64) -> f64 {
        if item_count <= 1.0 {
            return item_count;
        }
        let position = libm::log2(item_count) * CURVE_STEPS_PER_DOUBLING;
        let index = (position as usize).min(self.ratios.len() - 2);
        let weight = (position - index as f64).min(1.0);
        item_count * (self.ratios[index] * (1.0 - weight) + self.ratios[index + 1] * weight)
    }
}
