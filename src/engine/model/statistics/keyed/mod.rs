//! Statistics of the steps on `(key, value, payload)` tables.
//!
//! A [`KeyedRows`] is a small key histogram with a frequency distribution per bucket. Operators transform
//! one into another, so the cost depends on the bucket count and not on the row count. Its `lineage`
//! correlates it with other relations that derive from the same tables.

mod column;
mod compression;
mod file_keys;
mod file_table;
mod grouping;
mod histogram;
mod key_draws;
mod key_numbering;
mod lineage;
mod operators;
mod partition_assignment;
mod partitions;
mod payload;
mod range_bounds;
mod rows;
mod sample;
mod source;
mod table;
mod top_n;

use super::KeyFrequency;
pub use column::VALUE_CARDINALITY;
use column::{ColumnDependency, ColumnDomain, ColumnStatistics, ListDomain};
pub use compression::{CompressionCache, KeyedCompression};
use histogram::BucketId;
pub use histogram::{HistogramBucket, KeyRange};
use partition_assignment::PartitionAssignment;
pub use partitions::KeyedPartitions;
pub use rows::KeyedRows;
pub use source::KeyedSources;
pub use table::{compute_zipf_cdf, count_shared_rows};
