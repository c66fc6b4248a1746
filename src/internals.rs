//! What the binary, the tests and the benchmarks need beyond the documented API. It may change in any release.

pub use crate::analysis::finding::summarize_run;
pub use crate::analysis::recommendation::RecommendedAction;
pub use crate::analysis::trial::ModelSource;
pub use crate::analysis::validation::{SparkComparison, VALIDATED_METRICS};
pub use crate::cli::{Allocator, main};
pub use crate::consumers::{
    ExecutionResult, RowStats, RunContext, SorterKind, SpillFileStats, Task, UnsafeExternalSorter,
};
pub use crate::diagnostic::Location;
pub use crate::engine::native::{RecordOrder, SortBuffer};
pub use crate::engine::{model, native, validate_scenario, validate_settings};
pub use crate::io::{
    ChunkFile, CompressedStream, CompressionFormat, PairEncoder, PairEncoding, PairReader, SpillDirectory,
    StreamWriter,
};
pub use crate::memory::{Block, BlockData, BlockId, Container, ExecutorMemory, MemoryLayout, MemoryMode};
pub use crate::metrics::{Metric, Unit};
pub use crate::plan::build_jobs;
pub use crate::replay::what_if::{add_ranges, run_model};
pub use crate::report::inspect::{Inspection, StageSelection};
pub use crate::report::plots::{LinePlot, ParityPlot, ParityPoint};
pub use crate::report::replay::format_replay;
pub use crate::report::terminal::format_sweep;
pub use crate::row::aggregation::{AggregateFunction, Percentages};
pub use crate::row::columnar::{ColumnBatchBuilder, read_rows};
pub use crate::row::expression::{ArithmeticOperator, ComparisonOperator, Expression, Value};
pub use crate::row::hash::{SEED, murmur3, xxhash64, xxhash64_bytes, xxhash64_long};
pub use crate::row::{
    Accumulator, ArithmeticError, DataType, FieldValue, FileRowReader, KeyField, MAX_FIELD_COUNT,
    ObjectBufferKind, PairGroup, PairType, PairValue, PairValueType, Partitioner, Projection, RowBatch,
    RowGenerator, RowKey, RowOrder, RowPredicate, RowProjector, Schema, SchemaField, UnsafeArrayBuilder,
    UnsafeRow, UnsafeRowWriter, cast_value, fold_constant, format_value, set_value,
};
pub use crate::runner::calibrate_costs;
pub use crate::scenario::redact::ValueFilter;
pub use crate::scheduler::{BoxFuture, Cluster, Concurrency, FinishedTask, TaskBody, TaskContext};
pub use crate::units::{ByteSize, GIB, MIB};
