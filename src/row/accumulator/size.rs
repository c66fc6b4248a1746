//! The sizes of the aggregation buffers that are JVM objects.

use super::collection::Collection;
use super::frequencies::FrequencyTable;
use super::quantiles::{BATCH_VALUE_COUNT, QuantileSummary};
use crate::row::aggregation::AggregateFunction;
use crate::row::{DataType, UnsafeArray, UnsafeRow};

/// The data structure of a function that [has an object buffer](AggregateFunction::has_object_buffer).
#[derive(Clone, Debug, PartialEq)]
pub enum ObjectBufferKind {
    /// The `ArrayBuffer` of `collect_list`, with its item type.
    List(DataType),
    /// The `HashSet` of `collect_set`, with its item type.
    Set(DataType),
    /// The `OpenHashMap` of `percentile`, with its key type.
    Frequencies(DataType),
    /// The `QuantileSummaries` of `approx_percentile`.
    Quantiles {
        /// The inverse of the relative rank error.
        accuracy: u32,
    },
}

/// The contents of one group's object buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ObjectBufferSize {
    /// The non-null values, which for a set or an exact percentile are distinct.
    pub item_count: u64,
    /// The total size of a collection's variable-width items, each padded to a multiple of 8.
    pub variable_bytes: u64,
}

impl ObjectBufferKind {
    /// The values that a quantile summary buffers before it inserts them.
    pub const MAX_PENDING_VALUE_COUNT: u64 = BATCH_VALUE_COUNT as u64;

    /// Returns the buffer of `function`, or `None` if it has no object buffer.
    pub fn new(function: &AggregateFunction, argument_type: &DataType) -> Option<Self> {
        match function {
            AggregateFunction::CollectList => Some(Self::List(argument_type.clone())),
            AggregateFunction::CollectSet => Some(Self::Set(argument_type.clone())),
            AggregateFunction::Percentile(_) => Some(Self::Frequencies(argument_type.clone())),
            &AggregateFunction::ApproxPercentile { accuracy, .. } => Some(Self::Quantiles { accuracy }),
            _ => None,
        }
    }

    /// Returns the unpadded size of the buffer field. The arguments are means of [`ObjectBufferSize`].
    pub fn estimate_serialized_bytes(&self, item_count: f64, variable_bytes: f64) -> f64 {
        match self {
            Self::List(item_type) | Self::Set(item_type) => {
                let array_bytes = UnsafeArray::compute_fixed_bytes(item_count.ceil() as usize, item_type);
                (UnsafeRow::compute_fixed_bytes(1) + array_bytes) as f64
                    - item_type.slot_bytes() as f64 * (item_count.ceil() - item_count)
                    + variable_bytes
            }
            Self::Frequencies(data_type) => FrequencyTable::estimate_serialized_bytes(data_type, item_count),
            &Self::Quantiles { accuracy } => QuantileSummary::estimate_serialized_bytes(
                QuantileSummary::estimate_sample_count(item_count, accuracy),
            ),
        }
    }

    /// [`Self::estimate_serialized_bytes`] of one buffer.
    pub fn compute_serialized_bytes(&self, size: ObjectBufferSize) -> u64 {
        self.estimate_serialized_bytes(size.item_count as f64, size.variable_bytes as f64) as u64
    }

    /// Returns the length of the array that holds `item_count` items in Scala 2.13. A summary has no spare slots.
    pub fn compute_capacity(&self, item_count: u64) -> u64 {
        match self {
            Self::List(_) => item_count.next_power_of_two().max(16),
            Self::Set(_) => Collection::compute_set_capacity(item_count),
            Self::Frequencies(_) => FrequencyTable::compute_capacity(item_count),
            &Self::Quantiles { accuracy } => {
                QuantileSummary::estimate_sample_count(item_count as f64, accuracy) as u64
            }
        }
    }
}

impl ObjectBufferSize {
    /// The size after a `slice` to `item_count` items, assuming equal item sizes.
    #[inline]
    pub fn truncate(self, item_count: u64) -> Self {
        if item_count >= self.item_count {
            self
        } else {
            Self { item_count, variable_bytes: self.variable_bytes / self.item_count * item_count }
        }
    }
}
