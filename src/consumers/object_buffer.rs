//! The untracked heap usage of the buffers of `collect_list`, `collect_set` and the percentiles.

use super::object_size::{BOXED_LONG_BYTES, ShallowSizes};
use super::task_error::MAX_ROW_BYTES;
use super::{ExecutionResult, Task, TaskError, UntrackedHeapReservation};
use crate::calibration::FRAGMENTATION_RISK_FACTOR;
use crate::memory::{ARRAY_HEADER_BYTES, Footprint};
use crate::metrics::HeapConsumer;
use crate::plan::stage::{AggregateCall, AggregateInput, AggregateMode};
use crate::row::expression::Expression;
use crate::row::{DataType, ObjectBufferKind, ObjectBufferSize, UnsafeRow};

/// A `QuantileSummaries.Stats`.
const QUANTILE_SAMPLE_BYTES: u64 = 40;

/// A call of a function that has an object buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectFunction {
    pub kind: ObjectBufferKind,
    is_merging: bool,
    emits_buffer: bool,
    /// Whether the argument is a call of `struct`, which gives boxed fields instead of an `UnsafeRow`.
    constructs_items: bool,
}

impl ObjectFunction {
    /// Creates a call of a column in `mode`.
    pub fn new(kind: ObjectBufferKind, mode: AggregateMode) -> Self {
        let (is_merging, emits_buffer) = (mode == AggregateMode::Final, mode == AggregateMode::Partial);
        Self { kind, is_merging, emits_buffer, constructs_items: false }
    }

    /// Returns `None` if `call` has no object buffer.
    pub fn from_call(call: &AggregateCall) -> Option<Self> {
        let arguments = match &call.input {
            AggregateInput::Rows { arguments, .. } => Some(&arguments[..]),
            AggregateInput::Buffers { .. } => None,
        };
        Some(Self {
            kind: ObjectBufferKind::new(&call.function, call.argument_types.first()?)?,
            is_merging: arguments.is_none(),
            emits_buffer: call.emits_buffer,
            constructs_items: matches!(arguments, Some([Expression::Struct(_)])),
        })
    }

    fn is_collection(&self) -> bool {
        matches!(self.kind, ObjectBufferKind::List(_) | ObjectBufferKind::Set(_))
    }

    fn select_consumer(&self) -> HeapConsumer {
        match self.kind {
            ObjectBufferKind::List(_) => HeapConsumer::CollectList,
            ObjectBufferKind::Set(_) => HeapConsumer::CollectSet,
            ObjectBufferKind::Frequencies(_) | ObjectBufferKind::Quantiles { .. } => {
                HeapConsumer::AggregationBuffers
            }
        }
    }
}

/// The buffer of an `UnsafeRowWriter`, which grows to twice the required size and never shrinks.
#[derive(Default)]
struct RowWriterBuffer {
    used_bytes: u64,
    capacity: u64,
    /// The preceding array, which is live until it has been copied.
    old_capacity: u64,
}

impl RowWriterBuffer {
    /// Appends `total_bytes`, of which `variable_bytes` are written in small pieces after the rest.
    fn append(&mut self, total_bytes: u64, variable_bytes: u64) {
        let required_bytes = self.used_bytes + total_bytes - variable_bytes;
        if required_bytes > self.capacity {
            self.grow(required_bytes);
        }
        self.used_bytes += total_bytes;
        while self.capacity < self.used_bytes.min(MAX_ROW_BYTES) {
            self.grow(self.capacity);
        }
    }

    fn grow(&mut self, required_bytes: u64) {
        self.old_capacity = std::mem::replace(&mut self.capacity, (2 * required_bytes).min(MAX_ROW_BYTES));
    }
}

/// The heap reservation for the object buffers of one operator. A `sizes` argument has one element per function.
#[derive(Debug)]
pub struct ObjectBufferHeap {
    functions: Vec<ObjectFunction>,
    uses_scala_2_13: bool,
    object_sizes: ShallowSizes,
    fallback_key_count: u64,
    /// The largest shuffled row that the hash map merges. Each is allocated as one array.
    max_merged_bytes: u64,
    consumer: HeapConsumer,
    reservation: UntrackedHeapReservation,
}

impl ObjectBufferHeap {
    /// Registers an empty reservation. It is named after the first of `functions` whose buffer is unbounded.
    pub fn new(task: &mut Task, functions: Vec<ObjectFunction>) -> Self {
        let consumer = (functions.iter())
            .find(|function| !matches!(function.kind, ObjectBufferKind::Quantiles { .. }))
            .map_or(HeapConsumer::AggregationBuffers, ObjectFunction::select_consumer);
        Self {
            functions,
            uses_scala_2_13: task.settings().behavior().uses_scala_2_13,
            object_sizes: ShallowSizes::for_executor(task.settings()),
            fallback_key_count: task.settings().object_fallback_keys,
            max_merged_bytes: 0,
            consumer,
            reservation: UntrackedHeapReservation::new(task, consumer),
        }
    }

    /// Sets the size of the largest input row of the hash map, or 0 after the fallback to sorting.
    pub fn set_max_input_bytes(&mut self, row_bytes: u64) {
        let is_merging = self.functions.iter().any(|function| function.is_merging);
        self.max_merged_bytes = if is_merging { row_bytes } else { 0 };
    }

    /// Whether further input switches to sort-based aggregation. Only `group_count` matters, not bytes.
    #[inline]
    pub fn should_fall_back(&self, group_count: u64) -> bool {
        group_count >= self.max_group_count()
    }

    /// `spark.sql.objectHashAggregate.sortBased.fallbackThreshold`, and at least 1.
    #[inline]
    pub fn max_group_count(&self) -> u64 {
        self.fallback_key_count.max(1)
    }

    /// The heap size of a group's buffers during aggregation.
    pub fn estimate_retained_bytes(&self, sizes: &[ObjectBufferSize]) -> u64 {
        self.functions
            .iter()
            .zip(sizes)
            .map(|(function, &size)| self.estimate_buffer_bytes(function, size))
            .sum()
    }

    /// The total size of a group's buffer fields in the variable region of a row.
    pub fn estimate_serialized_bytes(&self, sizes: &[ObjectBufferSize]) -> u64 {
        (self.functions.iter().zip(sizes))
            .map(|(function, &size)| function.kind.compute_serialized_bytes(size).next_multiple_of(8))
            .sum()
    }

    /// The peak heap usage while a group is emitted, starting from `live_bytes`. A `slice` in the same operator
    /// truncates each collection to `max_item_count` before it is written.
    pub fn estimate_output_peak(
        &self,
        live_bytes: u64,
        sizes: &[ObjectBufferSize],
        max_item_count: u64,
    ) -> Footprint {
        let (mut held_bytes, mut peak_bytes, mut max_array_bytes) = (live_bytes, live_bytes, 0);
        let mut output_row = RowWriterBuffer::default();
        for (function, &size) in self.functions.iter().zip(sizes) {
            let snapshot_bytes = self.object_sizes.reference * size.item_count;
            if function.emits_buffer {
                // The serialized copy replaces the buffer, and is then written to the output row.
                let copy_bytes = function.kind.compute_serialized_bytes(size);
                let (retained_bytes, temporary_bytes) = match function.kind {
                    // A `ByteArrayOutputStream`.
                    ObjectBufferKind::Frequencies(_) => (0, copy_bytes.next_power_of_two()),
                    ObjectBufferKind::Quantiles { .. } => (0, self.estimate_evaluation_bytes(function, size)),
                    ObjectBufferKind::List(_) | ObjectBufferKind::Set(_) => {
                        let mut writer = RowWriterBuffer::default();
                        writer.append(copy_bytes, size.variable_bytes);
                        (writer.capacity, snapshot_bytes)
                    }
                };
                peak_bytes = peak_bytes.max(held_bytes + retained_bytes + temporary_bytes + copy_bytes);
                held_bytes = held_bytes.saturating_sub(self.estimate_buffer_bytes(function, size))
                    + retained_bytes
                    + copy_bytes;
                output_row.append(copy_bytes, 0);
            } else if function.is_collection() {
                let output = size.truncate(max_item_count);
                held_bytes += snapshot_bytes;
                max_array_bytes = max_array_bytes.max(snapshot_bytes);
                output_row.append(function.kind.compute_serialized_bytes(output), output.variable_bytes);
            } else {
                peak_bytes = peak_bytes.max(held_bytes + self.estimate_evaluation_bytes(function, size));
                if let ObjectBufferKind::Frequencies(_) = function.kind {
                    max_array_bytes = max_array_bytes.max(size_of::<u64>() as u64 * size.item_count);
                }
            }
        }
        Footprint::with_array(
            peak_bytes.max(held_bytes + output_row.old_capacity + output_row.capacity),
            max_array_bytes.max(output_row.capacity),
        )
    }

    /// Whether [`Self::reserve_heap`] for `bytes` would change the reservation.
    #[inline]
    pub fn needs_update(&self, bytes: u64) -> bool {
        self.reservation.needs_update(bytes + self.estimate_merge_margin(bytes.into()))
    }

    /// Sets the operator's total heap usage to `size`. `key` identifies its largest group.
    pub async fn reserve_heap(
        &mut self,
        task: &mut Task,
        size: impl Into<Footprint>,
        key: Option<String>,
    ) -> ExecutionResult<()> {
        let size = size.into();
        let size = Footprint { uncertain_bytes: self.estimate_merge_margin(size), ..size };
        self.reservation.resize(task, size, key).await
    }

    /// Fails if a group's output row exceeds `MAX_ROW_BYTES`.
    pub fn check_row_size(&self, sizes: &[ObjectBufferSize]) -> ExecutionResult<()> {
        let bytes = (self.functions.iter().zip(sizes))
            .filter(|(function, _)| function.emits_buffer || function.is_collection())
            .map(|(function, &size)| function.kind.compute_serialized_bytes(size))
            .sum();
        if bytes > MAX_ROW_BYTES { Err(TaskError::from_oversized_row(self.consumer, bytes)) } else { Ok(()) }
    }

    /// The heap that fragmentation around the merged buffers can take, beyond that of the array of `size`.
    #[inline]
    fn estimate_merge_margin(&self, size: Footprint) -> u64 {
        let array_bytes = self.max_merged_bytes.min(size.bytes).saturating_sub(size.max_array_bytes);
        (FRAGMENTATION_RISK_FACTOR * array_bytes as f64) as u64
    }

    fn estimate_buffer_bytes(&self, function: &ObjectFunction, size: ObjectBufferSize) -> u64 {
        let ShallowSizes { reference, set_node, .. } = self.object_sizes;
        let ObjectBufferSize { item_count, .. } = size;
        let capacity = function.kind.compute_capacity(item_count);
        match &function.kind {
            ObjectBufferKind::List(item_type) => {
                self.estimate_item_bytes(function, item_type, size) + reference * capacity
            }
            ObjectBufferKind::Set(item_type) => {
                self.estimate_item_bytes(function, item_type, size)
                    + if self.uses_scala_2_13 {
                        reference * capacity + set_node * item_count
                    } else {
                        // Open addressing with a load factor of 0.45.
                        reference * (item_count * 20 / 9).next_power_of_two().max(32)
                    }
            }
            // Each slot has a key, a count and a bit.
            ObjectBufferKind::Frequencies(key_type) => {
                item_count * self.object_sizes.get_value_bytes(key_type)
                    + capacity * (reference + 8)
                    + capacity / 8
            }
            ObjectBufferKind::Quantiles { .. } if function.is_merging => {
                capacity * (QUANTILE_SAMPLE_BYTES + reference)
            }
            ObjectBufferKind::Quantiles { .. } => {
                let pending_count = item_count.min(ObjectBufferKind::MAX_PENDING_VALUE_COUNT);
                let sample_count = if item_count > pending_count { capacity } else { 0 };
                pending_count * BOXED_LONG_BYTES
                    + pending_count.next_power_of_two().max(16) * reference
                    + sample_count * (QUANTILE_SAMPLE_BYTES + reference)
            }
        }
    }

    /// The size of the items of a collection, without references to them.
    fn estimate_item_bytes(
        &self,
        function: &ObjectFunction,
        item_type: &DataType,
        size: ObjectBufferSize,
    ) -> u64 {
        let ObjectBufferSize { item_count, variable_bytes } = size;
        let sizes = self.object_sizes;
        match item_type {
            _ if item_type.is_mutable() => item_count * sizes.get_value_bytes(item_type),
            // Merged items point into the input buffers, which therefore stay reachable.
            _ if function.is_merging => {
                item_count * (sizes.get_value_bytes(item_type) - ARRAY_HEADER_BYTES)
                    + function.kind.compute_serialized_bytes(size)
            }
            DataType::Struct(fields) if function.constructs_items => {
                let field_bytes: u64 =
                    fields.iter().map(|field| sizes.get_value_bytes(&field.data_type)).sum();
                let fixed_bytes = item_count * UnsafeRow::compute_fixed_bytes(fields.len()) as u64;
                item_count * (sizes.get_internal_row_bytes(fields.len()) + field_bytes)
                    + variable_bytes.saturating_sub(fixed_bytes)
            }
            _ => item_count * sizes.get_value_bytes(item_type) + variable_bytes,
        }
    }

    /// The temporary objects with which a percentile's buffer is sorted and evaluated.
    fn estimate_evaluation_bytes(&self, function: &ObjectFunction, size: ObjectBufferSize) -> u64 {
        let ShallowSizes { reference, pair, .. } = self.object_sizes;
        let ObjectBufferKind::Frequencies(_) = function.kind else {
            return size.item_count.min(ObjectBufferKind::MAX_PENDING_VALUE_COUNT)
                * (QUANTILE_SAMPLE_BYTES + 2 * reference);
        };
        // Four sequences are live: (value, count) before and after sorting, (value, running count), and the
        // running counts, which are also copied to an array. Scala 2.13 builds linked lists, and 2.12 arrays.
        let sequence_bytes = if self.uses_scala_2_13 { pair } else { reference };
        size.item_count * (2 * pair + BOXED_LONG_BYTES + 4 * sequence_bytes + 8)
    }
}
