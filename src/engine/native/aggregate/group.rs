//! Groups that have one accumulator per call, and the heap that Spark's objects for them take.

use super::arguments::{CallInput, CallSource};
use crate::consumers::{ExecutionResult, ObjectBufferHeap, ObjectFunction, Task};
use crate::engine::native::key_value;
use crate::memory::Footprint;
use crate::plan::stage::Aggregate;
use crate::row::{Accumulator, ObjectBufferSize, RowBatch, RowKey, UnsafeRow, UnsafeRowWriter};

/// A buffer within both limits is far below the resolution of a heap reservation.
const SMALL_BUFFER: ObjectBufferSize = ObjectBufferSize { item_count: 64, variable_bytes: 4096 };

/// The key row and the buffers of one group.
#[derive(Clone)]
pub struct Group {
    pub key: Vec<u8>,
    /// The heap size of the object buffers, as of the latest [`GroupAggregator::measure_group`].
    pub retained_bytes: u64,
    accumulators: Vec<Accumulator>,
    buffer_sizes: Vec<ObjectBufferSize>,
}

impl Group {
    /// Starts the group of the key row `key`.
    #[inline]
    pub fn reset(&mut self, key: &[u8]) {
        key.clone_into(&mut self.key);
        self.accumulators.iter_mut().for_each(Accumulator::clear);
    }

    /// Whether any sum or average has overflowed, also before a [`Self::reset`].
    pub fn has_overflowed(&self) -> bool {
        self.accumulators.iter().any(Accumulator::has_overflowed)
    }

    #[inline]
    fn is_small(&self) -> bool {
        self.accumulators.iter().filter_map(Accumulator::measure_buffer).all(|size| {
            size.item_count <= SMALL_BUFFER.item_count && size.variable_bytes <= SMALL_BUFFER.variable_bytes
        })
    }
}

/// Updates and emits the groups of an aggregate.
pub struct GroupAggregator<'a> {
    pub heap: ObjectBufferHeap,
    /// The order of the key rows.
    pub key: RowKey,
    plan: &'a Aggregate,
    sources: Vec<CallSource>,
    empty_group: Group,
    /// The start of each call's fields in the buffer row, and then its field count.
    buffer_columns: Vec<usize>,
    output_field_count: usize,
}

impl<'a> GroupAggregator<'a> {
    /// `sources` locates the input of each call of `plan` in the rows passed to [`Self::add_row`].
    pub fn new(task: &mut Task, plan: &'a Aggregate, sources: Vec<CallSource>) -> Self {
        let mut buffer_columns = vec![0];
        let mut accumulators = Vec::new();
        for (index, call) in plan.functions.iter().enumerate() {
            buffer_columns.push(buffer_columns[index] + call.list_buffer_types().len());
            accumulators.push(Accumulator::new(&call.function, &call.argument_types));
        }
        Self {
            heap: ObjectBufferHeap::new(
                task,
                plan.functions.iter().filter_map(ObjectFunction::from_call).collect(),
            ),
            key: RowKey::ascending(&plan.input_schema, &plan.keys).to_projected(),
            plan,
            sources,
            empty_group: Group { key: Vec::new(), retained_bytes: 0, accumulators, buffer_sizes: Vec::new() },
            buffer_columns,
            output_field_count: plan.count_output_fields(),
        }
    }

    /// Creates a group without rows for the key row `key`.
    pub fn create_group(&self, key: &[u8]) -> Group {
        Group { key: key.to_vec(), ..self.empty_group.clone() }
    }

    /// Updates `group` with one input row.
    #[inline]
    pub fn add_row(&self, group: &mut Group, row: UnsafeRow<'_>) {
        for (accumulator, source) in group.accumulators.iter_mut().zip(&self.sources) {
            match source.read_input(row) {
                CallInput::Value(value) => accumulator.add_value(value),
                CallInput::Buffer { first_column } => accumulator.merge_buffer(row, first_column),
                CallInput::Filtered => {}
            }
        }
    }

    /// Appends the row of all buffer fields of `group`.
    pub fn write_buffer_row(&self, group: &mut Group, output: &mut Vec<u8>) {
        let mut writer = UnsafeRowWriter::new(output, self.buffer_columns[self.sources.len()]);
        group.accumulators.iter_mut().for_each(|accumulator| accumulator.write_buffer(&mut writer));
    }

    /// Merges a `row` from [`Self::write_buffer_row`] into `group`.
    pub fn merge_buffer_row(&self, group: &mut Group, row: UnsafeRow<'_>) {
        for (accumulator, &first_column) in group.accumulators.iter_mut().zip(&self.buffer_columns) {
            accumulator.merge_buffer(row, first_column);
        }
    }

    /// Appends the output row of `group`.
    #[inline]
    pub fn emit_group(&self, group: &mut Group, output: &mut RowBatch) {
        output.push_with(|output| {
            let mut writer = UnsafeRowWriter::new(output, self.output_field_count);
            key_value::write_key_fields(&self.key, UnsafeRow(&group.key), &mut writer);
            for (accumulator, call) in group.accumulators.iter_mut().zip(&self.plan.functions) {
                if call.emits_buffer {
                    accumulator.write_buffer(&mut writer);
                } else {
                    accumulator.write_result(&mut writer);
                }
            }
        });
    }

    /// Updates [`Group::retained_bytes`] and returns it.
    pub fn measure_group(&self, group: &mut Group) -> u64 {
        group.buffer_sizes.clear();
        group.buffer_sizes.extend(group.accumulators.iter().filter_map(Accumulator::measure_buffer));
        group.retained_bytes = self.heap.estimate_retained_bytes(&group.buffer_sizes);
        group.retained_bytes
    }

    /// Whether emitting `group`, the only one on the heap, can change the reservation.
    #[inline]
    pub fn needs_reservation(&self, group: &Group) -> bool {
        !group.is_small() || self.heap.needs_update(0)
    }

    /// Reserves the heap that emitting the measured `group` takes, with `live_bytes` already in use.
    pub async fn reserve_output_heap(
        &mut self,
        task: &mut Task,
        live_bytes: u64,
        group: &Group,
    ) -> ExecutionResult<()> {
        self.reserve_heap(task, self.estimate_output_peak(live_bytes, group), group).await
    }

    /// Reserves `footprint` on the heap. `group` is the largest group, and has been measured.
    pub async fn reserve_heap(
        &mut self,
        task: &mut Task,
        footprint: Footprint,
        group: &Group,
    ) -> ExecutionResult<()> {
        if !self.heap.needs_update(footprint.bytes) {
            return Ok(());
        }
        // Report the key only if its group is at least half of the footprint; otherwise it is not a hot key.
        let is_dominant = self.estimate_output_peak(group.retained_bytes, group).bytes >= footprint.bytes / 2;
        let key = self.format_key(group);
        self.heap.reserve_heap(task, footprint, key.clone().filter(|_| is_dominant)).await?;
        self.heap.check_row_size(&group.buffer_sizes).map_err(|error| error.with_key(key))
    }

    /// Formats the key of `group` for a message. `None` if the aggregate has no keys.
    pub fn format_key(&self, group: &Group) -> Option<String> {
        (!group.key.is_empty()).then(|| self.key.format_values(UnsafeRow(&group.key)))
    }

    fn estimate_output_peak(&self, live_bytes: u64, group: &Group) -> Footprint {
        self.heap.estimate_output_peak(live_bytes, &group.buffer_sizes, self.plan.max_list_item_count)
    }
}
