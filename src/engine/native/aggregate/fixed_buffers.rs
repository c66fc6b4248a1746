//! Records of a key and an aggregation buffer that is updated in place, as `HashAggregateExec` stores them.

use super::arguments::{CallArguments, CallInput, CallSource};
use crate::consumers::{ExecutionResult, Task};
use crate::engine::native::key_table::is_same_row;
use crate::engine::native::key_value::{self, KEY_LENGTH_BYTES};
use crate::engine::native::operator::{BatchOperator, OperatorInput};
use crate::plan::stage::Aggregate;
use crate::row::{
    DataType, FieldSource, FixedFunction, Projection, RowBatch, RowKey, UnsafeRow, UnsafeRowWriter,
};

/// Updates, merges and emits the buffers of all calls of an aggregate.
#[derive(Clone)]
pub struct FixedBuffers {
    /// The order of the key rows.
    pub key: RowKey,
    /// Whether any sum or average has overflowed.
    pub has_overflowed: bool,
    buffer_bytes: usize,
    calls: Calls,
}

#[derive(Clone)]
enum Calls {
    /// Sums and counts. An input value is the buffer of its row, so that merging is always addition.
    /// The payload concatenates a key and a buffer.
    Additive(Projection),
    /// An input value is an argument row.
    General(Box<GeneralCalls>),
}

#[derive(Clone)]
struct GeneralCalls {
    calls: Vec<FixedCall>,
    initial_buffer: Vec<u8>,
    output_field_count: usize,
    /// The latest result of [`FixedBuffers::create_record`].
    new_record: Vec<u8>,
}

#[derive(Clone)]
struct FixedCall {
    function: FixedFunction,
    source: CallSource,
    emits_buffer: bool,
}

impl FixedBuffers {
    /// Returns the buffers of `plan`, and `input` as the key-value records that they accept.
    pub fn open<'a>(
        plan: &Aggregate,
        arguments: CallArguments<'a>,
        input: OperatorInput<'a>,
    ) -> (Self, OperatorInput<'a>) {
        let is_additive = arguments.is_additive;
        let (records, sources) = arguments.project_to_records(input);
        let calls = if is_additive {
            let keys =
                plan.key_types().enumerate().map(|(field, key_type)| FieldSource::new(0, field, &key_type));
            let totals = (0..sources.len()).map(|field| FieldSource::new(1, field, &DataType::Long));
            Calls::Additive(Projection::new(keys.chain(totals)))
        } else {
            Calls::General(Box::new(GeneralCalls::new(plan, sources)))
        };
        let key = RowKey::ascending(&plan.input_schema, &plan.keys).to_projected();
        (Self { key, has_overflowed: false, buffer_bytes: plan.compute_buffer_row_bytes(), calls }, records)
    }

    /// The size of the key row `key` and its buffer row.
    #[inline]
    pub fn compute_entry_bytes(&self, key: &[u8]) -> u64 {
        (key.len() + self.buffer_bytes) as u64
    }

    /// Returns the record to store for `input_record`, which is the first of its group.
    #[inline(always)]
    pub fn create_record<'r>(&'r mut self, input_record: &'r [u8]) -> &'r [u8] {
        match &mut self.calls {
            Calls::Additive(_) => input_record,
            Calls::General(calls) => calls.create_record(input_record, &mut self.has_overflowed),
        }
    }

    /// Updates the stored `record` with the `value` of an input record that has the same key.
    #[inline(always)]
    pub fn add_input(&mut self, record: &mut [u8], key_bytes: usize, value: &[u8]) {
        let buffer = &mut record[KEY_LENGTH_BYTES + key_bytes..];
        match &self.calls {
            Calls::Additive(_) => add_words(buffer, value, &mut self.has_overflowed),
            Calls::General(calls) => calls.add_input(buffer, UnsafeRow(value), &mut self.has_overflowed),
        }
    }

    /// Updates the stored `record` with the `other_buffer` of a stored record that has the same key.
    #[inline]
    fn merge_buffer(&mut self, record: &mut [u8], key_bytes: usize, other_buffer: &[u8]) {
        let buffer = &mut record[KEY_LENGTH_BYTES + key_bytes..];
        match &self.calls {
            Calls::Additive(_) => add_words(buffer, other_buffer, &mut self.has_overflowed),
            Calls::General(calls) => {
                calls.merge_buffer(buffer, UnsafeRow(other_buffer), &mut self.has_overflowed)
            }
        }
    }

    /// Appends the output row for the stored `record`.
    #[inline(always)]
    pub fn emit_group(&mut self, record: &[u8], output: &mut RowBatch) {
        // Fast path: a long key with a sum and a count has a constant length, so it is copied in registers.
        if let Calls::Additive(projection) = &self.calls
            && self.key.0.len() == 1
            && projection.is_fixed_width()
            && let [key_null_bits, key, null_bits, sum, count] = *record[KEY_LENGTH_BYTES..].as_chunks().0
        {
            let null_bits = u64::from_le_bytes(key_null_bits) | u64::from_le_bytes(null_bits) << 1;
            return output.push([null_bits.to_le_bytes(), key, sum, count].as_flattened());
        }
        self.emit_fields(record, output);
    }

    fn emit_fields(&mut self, record: &[u8], output: &mut RowBatch) {
        let (key, buffer) = key_value::split_record(record);
        let (key, buffer) = (UnsafeRow(key), UnsafeRow(buffer));
        output.push_with(|output| match &self.calls {
            Calls::Additive(projection) => projection.write_row([key, buffer], output),
            Calls::General(calls) => {
                let mut writer = UnsafeRowWriter::new(output, calls.output_field_count);
                key_value::write_key_fields(&self.key, key, &mut writer);
                for FixedCall { function, emits_buffer, .. } in &calls.calls {
                    if *emits_buffer {
                        function.write_buffer(buffer, &mut writer);
                    } else {
                        function.write_result(buffer, &mut writer, &mut self.has_overflowed);
                    }
                }
            }
        });
    }
}

impl GeneralCalls {
    fn new(plan: &Aggregate, sources: Vec<CallSource>) -> Self {
        let mut field_count = 0;
        let functions = Vec::from_iter(plan.functions.iter().map(|call| {
            let function = FixedFunction::new(&call.function, &call.argument_types, field_count);
            field_count += function.field_count();
            function
        }));
        let initial_buffer = FixedFunction::create_initial_buffer(&functions);
        let calls = (functions.into_iter().zip(sources).zip(&plan.functions))
            .map(|((function, source), call)| FixedCall { function, source, emits_buffer: call.emits_buffer })
            .collect();
        Self { calls, initial_buffer, output_field_count: plan.count_output_fields(), new_record: Vec::new() }
    }

    fn create_record(&mut self, input_record: &[u8], has_overflowed: &mut bool) -> &[u8] {
        let (key, value) = key_value::split_record(input_record);
        let buffer_start = KEY_LENGTH_BYTES + key.len();
        let mut record = std::mem::take(&mut self.new_record);
        input_record[..buffer_start].clone_into(&mut record);
        record.extend_from_slice(&self.initial_buffer);
        self.add_input(&mut record[buffer_start..], UnsafeRow(value), has_overflowed);
        self.new_record = record;
        &self.new_record
    }

    #[inline(never)]
    fn add_input(&self, buffer: &mut [u8], row: UnsafeRow<'_>, has_overflowed: &mut bool) {
        for FixedCall { function, source, .. } in &self.calls {
            match source.read_input(row) {
                CallInput::Value(value) => function.add_value(buffer, value, has_overflowed),
                CallInput::Buffer { first_column } => {
                    function.merge_buffer(buffer, row, first_column, has_overflowed);
                }
                CallInput::Filtered => {}
            }
        }
    }

    fn merge_buffer(&self, buffer: &mut [u8], other_buffer: UnsafeRow<'_>, has_overflowed: &mut bool) {
        let mut first_column = 0;
        for FixedCall { function, .. } in &self.calls {
            function.merge_buffer(buffer, other_buffer, first_column, has_overflowed);
            first_column += function.field_count();
        }
    }
}

/// Adds `other_buffer` to `buffer`. A null sum is stored as zero, and remains null only if both operands are
/// null. Sets `has_overflowed` if a sum wraps.
#[inline]
fn add_words(buffer: &mut [u8], other_buffer: &[u8], has_overflowed: &mut bool) {
    for (index, (total, word)) in
        buffer.as_chunks_mut().0.iter_mut().zip(other_buffer.as_chunks().0).enumerate()
    {
        let (left, right) = (i64::from_le_bytes(*total), i64::from_le_bytes(*word));
        let (merged_word, is_overflow) =
            if index == 0 { (left & right, false) } else { left.overflowing_add(right) };
        *total = merged_word.to_le_bytes();
        if is_overflow {
            std::hint::cold_path();
            *has_overflowed = true;
        }
    }
}

/// Merges adjacent records with equal keys in sorted input.
pub struct SortedBufferMerge<'a> {
    input: OperatorInput<'a>,
    buffers: FixedBuffers,
    /// The group that the next batch may extend. Empty before the first batch and after the last.
    group: Vec<u8>,
}

impl<'a> SortedBufferMerge<'a> {
    /// Creates the operator. `input` must contain records of a key and a buffer, sorted by key.
    pub fn new(input: OperatorInput<'a>, buffers: FixedBuffers) -> Self {
        Self { input, buffers, group: Vec::new() }
    }

    fn combine_batch(&mut self, output: &mut RowBatch) {
        // Single-record groups, the common case after a spill, are emitted without an intermediate copy.
        let mut single_record: Option<&[u8]> = None;
        for record in self.input.batch().iter() {
            let (key, buffer) = key_value::split_record(record);
            let current_group = single_record.unwrap_or(&self.group);
            if !current_group.is_empty() && is_same_row(key_value::split_record(current_group).0, key) {
                if let Some(first_record) = single_record.take() {
                    first_record.clone_into(&mut self.group);
                }
                self.buffers.merge_buffer(&mut self.group, key.len(), buffer);
            } else {
                if !current_group.is_empty() {
                    self.buffers.emit_group(current_group, output);
                }
                single_record = Some(record);
            }
        }
        if let Some(last_record) = single_record {
            last_record.clone_into(&mut self.group);
        }
    }
}

impl BatchOperator for SortedBufferMerge<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        while output.is_empty() && self.input.next_batch(task).await? {
            self.combine_batch(output);
        }
        if output.is_empty() && !self.group.is_empty() {
            self.buffers.emit_group(&std::mem::take(&mut self.group), output);
        }
        task.check_sum_overflow(self.buffers.has_overflowed)
    }
}
