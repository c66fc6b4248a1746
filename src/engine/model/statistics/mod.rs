//! Row statistics at each operator of a plan, derived from the table definitions.
//!
//! The task estimator sees only [`RowStatistics`], which has one of two representations. `sampled` describes
//! any plan on any columns. `keyed` describes the steps on `(key, value, payload)` tables in closed form, by a
//! histogram of the key, which is faster and which the RDD model shares.

mod frequency;
mod keyed;
mod layout;
mod random;
mod range_bounds;
mod row_statistics;
mod sampled;
mod shuffle;
mod source;

pub use frequency::KeyFrequency;
use keyed::compute_zipf_cdf;
pub use keyed::{
    CompressionCache, HistogramBucket, KeyRange, KeyedRows, VALUE_CARDINALITY, count_shared_rows,
};
pub use layout::RecordLayout;
use layout::{CacheBatchSize, get_sample_block_bytes};
pub use random::GOLDEN_RATIO;
use range_bounds::replay_range_bounds;
pub use range_bounds::{RangeBounds, sample_range_widths};
pub use row_statistics::{GroupingEstimate, RowStatistics};
use row_statistics::{LARGE_ROW_BYTES, limit_segment_count};
pub use sampled::{GenerateOptions, GroupLimitOptions};
use shuffle::ShufflePartitions;
pub use shuffle::{EstimatedMapOutput, EstimatedShuffle};
pub use source::TableSources;
