//! Upper limits on scenarios. Each exceeds realistic values; `docs/reference/limits.md` lists them.

pub use crate::conf::limits::*;
pub use crate::datasource::MAX_PAYLOAD_BYTES;
use crate::units::GIB;

/// Rows of one table, after scaling.
pub const MAX_TABLE_ROWS: u64 = 10_000_000_000_000;
/// Points times repeats.
pub const MAX_SWEEP_RUNS: usize = 100_000;
/// Applies only to the native engine, which materializes every row.
pub const MAX_NATIVE_TABLE_BYTES: u64 = 1024 * GIB;
/// Applies only to the native engine, which stores the size of every shuffle block.
pub const MAX_NATIVE_SHUFFLE_BLOCKS: u64 = 200_000_000;
/// The bytes that one stage processes in the model engine. Keeps every sum within 64 bits.
pub const MAX_MODEL_STAGE_BYTES: u64 = 1 << 52;
/// The declared columns of one generated table.
pub const MAX_DECLARED_COLUMNS: usize = 1000;
/// The items of one generated array.
pub const MAX_ARRAY_ITEMS: u32 = 100_000;
/// The statements of one SQL file.
pub const MAX_SQL_STATEMENTS: usize = 1000;
/// The total task time that the model engine predicts for a native run, which a cross join can make unbounded.
pub const MAX_NATIVE_TASK_HOURS: u64 = 24;
