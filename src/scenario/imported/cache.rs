//! The operators that store and read the blocks of a persisted RDD, which can be a cached DataFrame.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::validate::{MAX_TOTAL_BYTES, check_range};
use super::{Imported, ImportedOperator, UnionBranch};
use crate::conf::StorageLevel;
use crate::scenario::limits::MAX_PARTITIONS;

/// Stores the rows of its input as cached blocks. The input runs only for a block that is missing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CacheWrite {
    /// The id of the persisted RDD.
    pub rdd: u32,
    /// The storage level.
    pub level: StorageLevel,
    /// The logged partition count of the RDD.
    pub partitions: u32,
    /// The first logged partition that the tasks compute, and the one after the last.
    pub blocks: [u32; 2],
    /// The mean size of an element, which for a DataFrame is a column batch. An unroll checks every 16th.
    pub element_bytes: f64,
    /// The storage memory that the blocks of each task take.
    pub bytes: Vec<u64>,
}

/// Reads the blocks of an earlier `cache_write`, whose input runs again for a block that is missing.
/// A `scan` without files directly before it gives the rows of those blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CacheRead {
    /// The id of the persisted RDD.
    pub rdd: u32,
    /// The first logged partition that the tasks read, and the one after the last.
    pub blocks: [u32; 2],
}

impl Imported {
    /// Whether a cache has the level `DISK_ONLY`.
    pub fn has_disk_only_cache(&self) -> bool {
        self.stages().flat_map(|stage| &stage.parts).flat_map(|branch| &branch.operators).any(|operator| {
            matches!(operator, ImportedOperator::CacheWrite(CacheWrite { level: StorageLevel::DiskOnly, .. }))
        })
    }
}

impl UnionBranch {
    /// Whether the input of the `cache_read` at `operator_index` is the scan of its blocks.
    pub fn scans_cached_blocks(&self, operator_index: usize) -> bool {
        matches!(self.operators[..operator_index], [.., ImportedOperator::Scan { files: None, .. }])
    }

    /// Checks the cache operators, with the data multiplied by `scale`.
    pub(super) fn validate_caches(&self, scale: f64) -> Result<(), String> {
        for operator in &self.operators {
            let ([start, end], partition_count) = match operator {
                ImportedOperator::CacheRead(read) => (read.blocks, MAX_PARTITIONS),
                ImportedOperator::CacheWrite(write) => {
                    let (length, expected) = (write.bytes.len(), self.entry_count());
                    if length != expected {
                        return Err(format!(
                            "`rows` has {expected} entries, but `bytes` of `cache_write` has {length}"
                        ));
                    }
                    let total_bytes = self.sum_over_tasks(&write.bytes) * scale.max(1.0);
                    check_range(
                        "the sum of `bytes` times `data_scale`",
                        [total_bytes],
                        0.0..=MAX_TOTAL_BYTES,
                    )?;
                    (write.blocks, write.partitions)
                }
                _ => continue,
            };
            if start >= end || end > partition_count {
                return Err(format!(
                    "`blocks` is [{start}, {end}], but must be increasing and at most {partition_count}"
                ));
            }
        }
        Ok(())
    }
}
