//! Rows: their schema and format, the generator, Spark's hashes, and their order.

mod accumulator;
pub mod aggregation;
mod batch;
mod checksum;
mod column_generator;
mod column_rows;
pub mod columnar;
pub mod decimal;
mod evaluate;
pub mod expression;
mod file_rows;
mod generator;
pub mod hash;
mod list;
mod order;
mod pairs;
mod partition_pruning;
mod partitioner;
mod projection;
mod random;
mod range_sample;
mod row_random;
mod sort_word;
mod text;
mod unsafe_row;
pub mod window;

pub use crate::schema::{DataType, Schema, SchemaField};
pub use accumulator::{Accumulator, FixedFunction, ObjectBufferKind, ObjectBufferSize};
pub use batch::{FRAME_HEADER_BYTES, RowBatch, read_frame};
pub use checksum::{ChecksumBuilder, DigestMode};
pub use column_generator::ColumnGenerator;
pub use evaluate::{ArithmeticError, RowPredicate, RowProjector, can_cast, cast_value, fold_constant};
pub use file_rows::FileRowReader;
pub use generator::RowGenerator;
pub use list::{UnsafeArray, UnsafeArrayBuilder};
pub use order::{KeyField, RowKey, compare_values};
pub use pairs::{
    INLINE_ITEM_COUNT, PairBatch, PairGenerator, PairGroup, PairType, PairValue, PairValueType, PairValues,
    compute_buffer_capacity, parse_string_key, with_key_text,
};
pub use partition_pruning::prune_partitions;
pub use partitioner::Partitioner;
pub use projection::{FieldSource, Projection};
pub use range_sample::{KeySample, RangeSampler, compute_range_bounds};
pub use sort_word::{NextWord, RowOrder, WordPosition};
pub use text::format_value;
pub use unsafe_row::{FieldValue, MAX_FIELD_COUNT, UnsafeRow, UnsafeRowWriter, set_value};
