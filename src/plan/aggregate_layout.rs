//! The buffer and output rows of an aggregate, and whether Spark generates code for it.

use super::stage::{Aggregate, AggregateCall};
use crate::row::{DataType, UnsafeRow};

/// The default of `spark.sql.codegen.maxFields`.
const MAX_GENERATED_FIELD_COUNT: usize = 100;

impl AggregateCall {
    /// The types of the call's buffer fields.
    pub fn list_buffer_types(&self) -> Vec<DataType> {
        self.function.list_buffer_types(&self.argument_types)
    }
}

impl Aggregate {
    /// The types of the buffer fields of all calls.
    pub fn list_buffer_types(&self) -> Vec<DataType> {
        self.functions.iter().flat_map(AggregateCall::list_buffer_types).collect()
    }

    /// The size of a row of all buffer fields, without the variable-width values of immutable ones.
    pub fn compute_buffer_row_bytes(&self) -> usize {
        let buffer_types = self.list_buffer_types();
        let wide_decimal_count = buffer_types.iter().filter(|data_type| data_type.is_wide_decimal()).count();
        UnsafeRow::compute_fixed_bytes(buffer_types.len()) + size_of::<i128>() * wide_decimal_count
    }

    /// The number of keys, emitted buffer fields and results.
    pub fn count_output_fields(&self) -> usize {
        let count_fields =
            |call: &AggregateCall| if call.emits_buffer { call.list_buffer_types().len() } else { 1 };
        self.keys.len() + self.functions.iter().map(count_fields).sum::<usize>()
    }

    /// Whether a `HashAggregateExec` is part of whole-stage code generation.
    pub fn uses_generated_code(&self) -> bool {
        self.functions.iter().all(|call| !call.function.is_imperative())
            && self.input_schema.len().max(self.count_output_fields()) <= MAX_GENERATED_FIELD_COUNT
    }
}
