//! The state of aggregate functions. Buffers serialize to Spark's bytes, since shuffle sizes are reported.

mod collection;
mod fixed;
mod frequencies;
mod quantiles;
mod registers;
mod size;

use std::cmp::Ordering;

pub use fixed::FixedFunction;
pub use size::{ObjectBufferKind, ObjectBufferSize};

use super::aggregation::{AggregateFunction, Percentages};
use super::{
    DataType, FieldValue, UnsafeArrayBuilder, UnsafeRow, UnsafeRowWriter, compare_values, decimal, hash,
};
use collection::Collection;
use frequencies::FrequencyTable;
use quantiles::QuantileSummary;

/// The buffer of one aggregate function for one group.
#[derive(Clone, Debug)]
pub struct Accumulator {
    state: AccumulatorState,
    has_overflowed: bool,
}

#[derive(Clone, Debug)]
enum AccumulatorState {
    Fixed { function: FixedFunction, initial_buffer: Vec<u8>, buffer: Vec<u8> },
    Selection(SelectedValue),
    Collection(Collection),
    Frequencies(FrequencyTable, Box<PercentileWriter>),
    Quantiles(QuantileSummary, Box<PercentileWriter>),
}

impl Accumulator {
    /// Creates the buffer of a group without rows. `function` must accept `argument_types`.
    pub fn new(function: &AggregateFunction, argument_types: &[DataType]) -> Self {
        let get_argument_type = || argument_types[0].clone();
        let create_selection = |rule| {
            let data_type = get_argument_type();
            AccumulatorState::Selection(SelectedValue { rule, data_type, bytes: Vec::new(), is_null: None })
        };
        let state = match function {
            _ if function.has_mutable_buffer(argument_types) => {
                let function = FixedFunction::new(function, argument_types, 0);
                let buffer = FixedFunction::create_initial_buffer(std::slice::from_ref(&function));
                AccumulatorState::Fixed { function, initial_buffer: buffer.clone(), buffer }
            }
            AggregateFunction::CollectList | AggregateFunction::CollectSet => AccumulatorState::Collection(
                Collection::new(get_argument_type(), *function == AggregateFunction::CollectSet),
            ),
            AggregateFunction::Percentile(percentages) => AccumulatorState::Frequencies(
                FrequencyTable::new(get_argument_type()),
                PercentileWriter::new(percentages, DataType::Double),
            ),
            AggregateFunction::ApproxPercentile { percentages, accuracy } => AccumulatorState::Quantiles(
                QuantileSummary::new(*accuracy),
                PercentileWriter::new(percentages, get_argument_type()),
            ),
            &AggregateFunction::First { ignores_nulls } => {
                create_selection(SelectionRule::First { ignores_nulls })
            }
            AggregateFunction::Min => create_selection(SelectionRule::Extreme(Ordering::Less)),
            _ => create_selection(SelectionRule::Extreme(Ordering::Greater)),
        };
        Self { state, has_overflowed: false }
    }

    /// Whether a sum or an average has overflowed in any group, which is an error in ANSI mode.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    /// Starts a new group, and retains the allocations.
    #[inline]
    pub fn clear(&mut self) {
        match &mut self.state {
            AccumulatorState::Fixed { initial_buffer, buffer, .. } => buffer.copy_from_slice(initial_buffer),
            AccumulatorState::Selection(selection) => selection.is_null = None,
            AccumulatorState::Collection(collection) => collection.items.clear(),
            AccumulatorState::Frequencies(table, _) => table.clear(),
            AccumulatorState::Quantiles(summary, _) => summary.clear(),
        }
    }

    /// Adds the argument of one row. For `count(*)` that is any value but null.
    #[inline]
    pub fn add_value(&mut self, value: FieldValue<'_>) {
        match &mut self.state {
            AccumulatorState::Fixed { function, buffer, .. } => {
                function.add_value(buffer, value, &mut self.has_overflowed);
            }
            AccumulatorState::Selection(selection) => selection.add_value(value),
            AccumulatorState::Collection(collection) => collection.add_value(value),
            AccumulatorState::Frequencies(table, _) => table.add_value(value, 1),
            AccumulatorState::Quantiles(..) if value.is_null() => {}
            AccumulatorState::Quantiles(summary, writer) => {
                summary.add_value(convert_to_double(value, writer.items.item_type()));
            }
        }
    }

    /// Merges the fields that [`Self::write_buffer`] wrote from `first_column` of `row`.
    #[inline]
    pub fn merge_buffer(&mut self, row: UnsafeRow<'_>, first_column: usize) {
        match &mut self.state {
            AccumulatorState::Fixed { function, buffer, .. } => {
                function.merge_buffer(buffer, row, first_column, &mut self.has_overflowed);
            }
            AccumulatorState::Selection(selection) => {
                if matches!(selection.rule, SelectionRule::Extreme(_)) || row.get_long(first_column + 1) != 0
                {
                    selection.add_value(row.get_value(first_column, &selection.data_type));
                }
            }
            AccumulatorState::Collection(collection) => {
                collection.merge_serialized(row.get_bytes(first_column))
            }
            AccumulatorState::Frequencies(table, _) => table.merge_serialized(row.get_bytes(first_column)),
            AccumulatorState::Quantiles(summary, _) => summary.merge_serialized(row.get_bytes(first_column)),
        }
    }

    /// Merges `later`, a buffer of the same function for subsequent rows. It must not be an object buffer.
    #[inline]
    pub fn merge(&mut self, later: &Self) {
        self.has_overflowed |= later.has_overflowed;
        match (&mut self.state, &later.state) {
            (_, AccumulatorState::Fixed { buffer, .. }) => self.merge_buffer(UnsafeRow(buffer), 0),
            (AccumulatorState::Selection(selection), AccumulatorState::Selection(later)) => {
                match later.is_null {
                    Some(true) => selection.add_value(FieldValue::Null),
                    Some(false) => selection.add_value(FieldValue::Bytes(&later.bytes)),
                    None => {}
                }
            }
            _ => unreachable!("object buffers are merged in serialized form"),
        }
    }

    /// Writes one field for each of [`AggregateFunction::list_buffer_types`].
    #[inline]
    pub fn write_buffer(&mut self, writer: &mut UnsafeRowWriter<'_>) {
        match &mut self.state {
            AccumulatorState::Fixed { function, buffer, .. } => {
                function.write_buffer(UnsafeRow(buffer), writer)
            }
            AccumulatorState::Selection(selection) => {
                selection.write_value(writer);
                if matches!(selection.rule, SelectionRule::First { .. }) {
                    writer.write_long(selection.is_null.is_some().into());
                }
            }
            AccumulatorState::Collection(collection) => {
                writer.write_bytes_with(|output| collection.serialize(output));
            }
            AccumulatorState::Frequencies(table, _) => {
                writer.write_bytes_with(|output| table.serialize(output))
            }
            AccumulatorState::Quantiles(summary, _) => {
                writer.write_bytes_with(|output| summary.serialize(output));
            }
        }
    }

    /// Writes the result as one field. Further values can be added afterwards.
    #[inline]
    pub fn write_result(&mut self, writer: &mut UnsafeRowWriter<'_>) {
        match &mut self.state {
            AccumulatorState::Fixed { function, buffer, .. } => {
                function.write_result(UnsafeRow(buffer), writer, &mut self.has_overflowed);
            }
            AccumulatorState::Selection(selection) => selection.write_value(writer),
            AccumulatorState::Collection(collection) => {
                writer.write_bytes_with(|output| collection.items.write(output));
            }
            AccumulatorState::Frequencies(table, percentiles) => {
                table.compute_percentiles(percentiles.percentages.as_slice(), &mut percentiles.results);
                percentiles.drain_results(writer);
            }
            AccumulatorState::Quantiles(summary, percentiles) => {
                summary.compute_percentiles(percentiles.percentages.as_slice(), &mut percentiles.results);
                percentiles.drain_results(writer);
            }
        }
    }

    /// Returns the contents of an object buffer, or `None` for any other.
    #[inline]
    pub fn measure_buffer(&self) -> Option<ObjectBufferSize> {
        let (item_count, variable_bytes) = match &self.state {
            AccumulatorState::Fixed { .. } | AccumulatorState::Selection(_) => return None,
            AccumulatorState::Collection(Collection { items, .. }) => {
                (items.item_count() as u64, items.variable_bytes() as u64)
            }
            AccumulatorState::Frequencies(table, _) => (table.entry_count() as u64, 0),
            AccumulatorState::Quantiles(summary, _) => (summary.value_count(), 0),
        };
        Some(ObjectBufferSize { item_count, variable_bytes })
    }
}

#[derive(Clone, Copy, Debug)]
enum SelectionRule {
    Extreme(Ordering),
    First { ignores_nulls: bool },
}

/// The buffer of `min`, `max` or `first` of a variable-width type.
#[derive(Clone, Debug)]
struct SelectedValue {
    rule: SelectionRule,
    data_type: DataType,
    bytes: Vec<u8>,
    /// `None` until a value is selected.
    is_null: Option<bool>,
}

impl SelectedValue {
    #[inline]
    fn add_value(&mut self, value: FieldValue<'_>) {
        let is_selected = match self.rule {
            SelectionRule::First { ignores_nulls } => {
                self.is_null.is_none() && !(ignores_nulls && value.is_null())
            }
            SelectionRule::Extreme(ordering) => {
                !value.is_null()
                    && (self.is_null.is_none()
                        || compare_values(value, FieldValue::Bytes(&self.bytes), &self.data_type) == ordering)
            }
        };
        if is_selected {
            self.is_null = Some(value.is_null());
            if let FieldValue::Bytes(bytes) = value {
                bytes.clone_into(&mut self.bytes);
            }
        }
    }

    #[inline]
    fn write_value(&self, writer: &mut UnsafeRowWriter<'_>) {
        if self.is_null == Some(false) { writer.write_bytes(&self.bytes) } else { writer.write_null() }
    }
}

/// Converts the percentiles of a group to its result field.
#[derive(Clone, Debug)]
struct PercentileWriter {
    percentages: Percentages,
    results: Vec<f64>,
    /// Its item type is that of one percentile.
    items: UnsafeArrayBuilder,
}

impl PercentileWriter {
    fn new(percentages: &Percentages, item_type: DataType) -> Box<Self> {
        let items = UnsafeArrayBuilder::new(item_type, false);
        Box::new(Self { percentages: percentages.clone(), results: Vec::new(), items })
    }

    /// Writes and removes `results`. Without any, the field is null.
    fn drain_results(&mut self, writer: &mut UnsafeRowWriter<'_>) {
        if let Percentages::One(_) = self.percentages {
            let data_type = self.items.item_type();
            let result = self.results.pop().map(|result| convert_from_double(result, data_type));
            writer.write_value(result.unwrap_or(FieldValue::Null), data_type);
        } else if self.results.is_empty() {
            writer.write_null();
        } else {
            self.items.clear();
            for result in self.results.drain(..) {
                self.items.push_nullable(convert_from_double(result, self.items.item_type()));
            }
            writer.write_bytes_with(|output| self.items.write(output));
        }
    }
}

/// Converts a number, a date or a timestamp of `data_type`.
#[inline]
fn convert_to_double(value: FieldValue<'_>, data_type: &DataType) -> f64 {
    match (value, data_type) {
        (FieldValue::Double(number), _) => number,
        (_, &DataType::Decimal { scale, .. }) => decimal::to_double(value.to_unscaled().unwrap_or(0), scale),
        _ => value.to_unscaled().unwrap_or(0) as i64 as f64,
    }
}

/// The inverse of [`convert_to_double`].
fn convert_from_double(number: f64, data_type: &DataType) -> FieldValue<'static> {
    match *data_type {
        DataType::Float | DataType::Double => FieldValue::Double(number),
        DataType::Decimal { scale, .. } => decimal::from_double(number, scale)
            .map_or(FieldValue::Null, |unscaled| FieldValue::from_unscaled(unscaled, data_type)),
        _ => FieldValue::Long(number as i64),
    }
}

/// The JVM's `hashCode` of a non-negative integer, a double or a string, and a similar hash of other values.
#[inline]
fn hash_object(value: FieldValue<'_>) -> i32 {
    let bits = match value {
        FieldValue::Bytes(bytes) => return hash::murmur3_bytes(bytes, hash::SEED) as i32,
        FieldValue::Double(number) => number.to_bits(),
        _ => value.to_unscaled().unwrap_or(0) as u64,
    };
    (bits ^ bits >> 32) as i32
}
