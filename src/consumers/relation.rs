//! The build side of a hash join, which only grows and never spills.

use super::aggregate_map::{BUCKET_BYTES, PAGE_HEADER_BYTES, RECORD_OVERHEAD};
use super::buffer_usage::estimate_indexed_bytes;
use super::task::spill_nothing;
use super::{ExecutionResult, RowStats, Task, TaskError};
use crate::conf::SparkVersion;
use crate::memory::{ConsumerId, MemoryMode};
use crate::metrics::{Consumer, Failure};
use crate::plan::stage::{Join, JoinSide};
use crate::row::Schema;
use crate::units::MIB;

/// A pointer to the key's next row.
const LONG_MAP_RECORD_OVERHEAD: u64 = 8;
/// A shuffled join has no row count to size its index by.
const SHUFFLED_SIZE_HINT: u64 = 64;
const MIN_DENSE_KEY_RANGE: u64 = 1024;

/// Which rows a relation stores, and in what form it stores their keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelationSpec {
    /// Whether the key columns are integers that fit in one long, into which Spark packs them.
    pub packs_key: bool,
    /// Whether rows with a null key are stored, as on the outer side of a join.
    pub keeps_null_keys: bool,
    /// Whether only the first row of each key is stored.
    pub ignores_duplicate_keys: bool,
}

impl RelationSpec {
    /// The size of a packed key as an `UnsafeRow`.
    pub const PACKED_KEY_BYTES: u64 = 16;

    /// The relation that a broadcast builds on the columns `keys` of `schema`.
    pub fn for_broadcast(keys: &[usize], schema: &Schema) -> Self {
        let iter_types = || keys.iter().map(|&key| &schema[key].data_type);
        let packs_key = iter_types().all(|data_type| data_type.is_integral())
            && (1..=8).contains(&iter_types().map(|data_type| data_type.slot_bytes()).sum::<usize>());
        Self { packs_key, keeps_null_keys: false, ignores_duplicate_keys: false }
    }

    /// The relation that a shuffled hash join builds from `build_side`, which has `schema`.
    pub fn for_shuffled_join(join: &Join, build_side: JoinSide, schema: &Schema) -> Self {
        let keys = join.get_keys(build_side);
        let mut condition_columns = join.condition.iter().flat_map(|condition| condition.list_columns());
        Self {
            keeps_null_keys: join.join_type.keeps_unmatched_rows(build_side),
            ignores_duplicate_keys: join.join_type.is_semi_or_anti()
                && condition_columns.all(|(side, column)| *side != build_side || keys.contains(column)),
            ..Self::for_broadcast(keys, schema)
        }
    }

    /// Whether the relation is a `LongToUnsafeRowMap`, which cannot store a null key.
    pub fn has_long_key(self) -> bool {
        self.packs_key && !self.keeps_null_keys
    }

    /// Converts `stats` of all rows without a null key to those of the stored rows. `input` is the build side.
    pub fn adjust_estimate(self, stats: RelationStats, input: RowStats) -> RelationStats {
        let scale = |total: u64, row_count: u64| {
            (total as f64 * row_count as f64 / stats.rows.count.max(1) as f64) as u64
        };
        let rows = if self.ignores_duplicate_keys {
            RowStats {
                count: stats.distinct_key_count,
                bytes: scale(stats.rows.bytes, stats.distinct_key_count),
            }
        } else if self.keeps_null_keys {
            input
        } else {
            stats.rows
        };
        let min_key_bytes = Self::PACKED_KEY_BYTES * rows.count;
        RelationStats {
            rows,
            distinct_key_count: stats.distinct_key_count + u64::from(rows.count > stats.rows.count),
            key_bytes: if self.packs_key {
                min_key_bytes
            } else {
                scale(stats.key_bytes, rows.count).max(min_key_bytes)
            },
            key_range: stats.key_range,
        }
    }
}

/// Statistics of the rows that a relation stores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RelationStats {
    pub rows: RowStats,
    pub distinct_key_count: u64,
    /// The total size of the keys as `UnsafeRow`s. Unused with a single long key.
    pub key_bytes: u64,
    /// The maximum key minus the minimum. Used only with a single long key.
    pub key_range: u64,
}

impl RelationStats {
    /// Whether any key has several rows.
    pub fn has_duplicate_keys(&self) -> bool {
        self.distinct_key_count < self.rows.count
    }

    fn long_map_bytes(&self) -> u64 {
        self.rows.bytes + self.rows.count * LONG_MAP_RECORD_OVERHEAD
    }
}

/// An allocation of `required_bytes` to `requested_bytes`, after which `replaced_bytes` are freed.
#[derive(Clone, Copy, Debug)]
pub(super) struct GrowthRequest {
    pub required_bytes: u64,
    pub requested_bytes: u64,
    pub replaced_bytes: u64,
}

impl GrowthRequest {
    fn from_exact_size(bytes: u64, replaced_bytes: u64) -> Self {
        Self { required_bytes: bytes, requested_bytes: bytes, replaced_bytes }
    }
}

/// `LongToUnsafeRowMap` for a single long key, else `UnsafeHashedRelation`.
#[derive(Debug)]
pub(super) struct HashedRelation {
    has_long_key: bool,
    initial_bucket_count: u64,
    initial_data_bytes: u64,
    bucket_count: u64,
    data_bytes: u64,
}

impl HashedRelation {
    /// Creates an empty relation whose initial index is sized for `size_hint` rows.
    pub fn new(has_long_key: bool, size_hint: u64, page_bytes: u64, version: SparkVersion) -> Self {
        let (initial_bucket_count, initial_data_bytes) =
            match (has_long_key, version.behavior().long_map_uses_pages) {
                (true, false) => (size_hint.next_power_of_two(), MIB),
                (true, true) => (size_hint.next_power_of_two(), page_bytes.max(MIB)),
                (false, _) => ((size_hint * 3 / 2 + 1).next_power_of_two().max(64), page_bytes),
            };
        Self { has_long_key, initial_bucket_count, initial_data_bytes, bucket_count: 0, data_bytes: 0 }
    }

    /// The next allocation needed for `stats`, assumed to be fully granted. Zero rows need none.
    pub fn next_growth_request(&mut self, stats: &RelationStats) -> Option<GrowthRequest> {
        if stats.rows.count == 0 {
            return None;
        }
        // `LongToUnsafeRowMap` doubles its index above a load of 0.5, and `BytesToBytesMap` at 0.5.
        let exceeds_load_factor =
            stats.distinct_key_count + u64::from(!self.has_long_key) > self.bucket_count / 2;
        if self.bucket_count == 0 || exceeds_load_factor {
            let replaced_bytes = self.bucket_count * BUCKET_BYTES;
            self.bucket_count = (2 * self.bucket_count).max(self.initial_bucket_count);
            return Some(GrowthRequest::from_exact_size(self.bucket_count * BUCKET_BYTES, replaced_bytes));
        }
        if self.has_long_key {
            return (self.data_bytes < stats.long_map_bytes().max(1)).then(|| {
                let replaced_bytes = self.data_bytes;
                self.data_bytes = (2 * replaced_bytes).max(self.initial_data_bytes);
                GrowthRequest::from_exact_size(self.data_bytes, replaced_bytes)
            });
        }
        let required_bytes = stats.rows.bytes + stats.key_bytes + stats.rows.count * RECORD_OVERHEAD;
        (self.data_bytes < required_bytes).then(|| {
            let record_bytes = required_bytes.div_ceil(stats.rows.count) + PAGE_HEADER_BYTES;
            let requested_bytes = self.initial_data_bytes.max(record_bytes);
            self.data_bytes += requested_bytes;
            GrowthRequest { required_bytes: record_bytes, requested_bytes, replaced_bytes: 0 }
        })
    }

    /// The size after deserialization. A `LongToUnsafeRowMap` then allocates exactly its row bytes, but in
    /// Spark 4.3 at least `page_bytes`, the page size of the reading JVM.
    pub fn estimate_deserialized_bytes(
        &self,
        built_bytes: u64,
        stats: &RelationStats,
        page_bytes: u64,
        version: SparkVersion,
    ) -> u64 {
        let min_bytes = if version.behavior().long_map_uses_pages { page_bytes } else { 0 };
        if self.has_long_key && stats.rows.count > 0 {
            built_bytes - self.data_bytes + stats.long_map_bytes().max(min_bytes)
        } else {
            built_bytes
        }
    }

    /// The final allocation of a `LongToUnsafeRowMap` with a dense key range: an array replaces its index.
    pub fn request_dense_index(&self, stats: &RelationStats) -> Option<GrowthRequest> {
        let is_dense = stats.key_range < MIN_DENSE_KEY_RANGE.max(2 * self.bucket_count);
        (self.has_long_key && stats.rows.count > 0 && is_dense).then(|| {
            GrowthRequest::from_exact_size(8 * (stats.key_range + 1), self.bucket_count * BUCKET_BYTES)
        })
    }
}

/// A shuffled hash join's relation. It uses execution memory until the task ends, and reports no peak.
#[derive(Debug)]
pub struct ShuffledRelation {
    relation: HashedRelation,
    consumer_id: ConsumerId,
}

impl ShuffledRelation {
    /// Registers a memory consumer with `task`, without allocating.
    pub fn new(task: &mut Task, has_long_key: bool) -> Self {
        let version = task.settings().version;
        let layout = task.context.layout;
        let mode = if has_long_key && !version.behavior().long_map_uses_pages {
            MemoryMode::OnHeap
        } else {
            layout.mode
        };
        let consumer_id = task.register_consumer_in(Consumer::HashedRelation, mode);
        Self {
            relation: HashedRelation::new(has_long_key, SHUFFLED_SIZE_HINT, layout.page_bytes, version),
            consumer_id,
        }
    }

    /// Allocates for `stats`. Call it as build rows arrive, so that index and data grow in Spark's order.
    pub async fn grow_to(&mut self, task: &mut Task, stats: &RelationStats) -> ExecutionResult<()> {
        task.set_buffered_bytes(
            self.consumer_id,
            estimate_indexed_bytes(stats.rows, stats.distinct_key_count),
        );
        while let Some(request) = self.relation.next_growth_request(stats) {
            let granted_bytes = task
                .allocate_page(
                    self.consumer_id,
                    request.required_bytes,
                    request.requested_bytes,
                    &mut spill_nothing,
                )
                .await?;
            let granted_bytes =
                granted_bytes.map_err(|error| self.map_allocation_error(error, task.settings().version))?;
            self.relation.data_bytes -= request.requested_bytes - granted_bytes;
            task.release(self.consumer_id, request.replaced_bytes).await;
        }
        Ok(())
    }

    /// Allocates for the final `stats`, then switches to a dense index if the key range allows.
    pub async fn finish(&mut self, task: &mut Task, stats: &RelationStats) -> ExecutionResult<()> {
        self.grow_to(task, stats).await?;
        let Some(request) = self.relation.request_dense_index(stats) else { return Ok(()) };
        match task
            .allocate_page(
                self.consumer_id,
                request.required_bytes,
                request.requested_bytes,
                &mut spill_nothing,
            )
            .await?
        {
            Ok(_) => task.release(self.consumer_id, request.replaced_bytes).await,
            Err(error) if task.settings().behavior().long_map_uses_pages => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    /// Substitutes the relation's error message. Only Spark 4.3's `LongToUnsafeRowMap` keeps the pool's.
    fn map_allocation_error(&self, mut error: TaskError, version: SparkVersion) -> TaskError {
        let TaskError::JobFailed(oom) = &mut error else { return error };
        let Failure { needed_bytes, available_bytes, spark_message, .. } = &mut oom.failure;
        match (self.relation.has_long_key, version.behavior().long_map_uses_pages) {
            (true, true) => {}
            (true, false) => {
                *spark_message = format!(
                    "org.apache.spark.SparkException: Can't acquire {needed_bytes} bytes memory to build hash \
                     relation, got {available_bytes} bytes."
                );
            }
            (false, _) => {
                "org.apache.spark.memory.SparkOutOfMemoryError: There is not enough memory to build hash map."
                    .clone_into(spark_message);
            }
        }
        error
    }
}
