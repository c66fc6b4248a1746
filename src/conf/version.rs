//! The modelled Spark versions, and a named flag for each difference between them.

use serde::{Deserialize, Serialize};

/// The Spark version whose rules are emulated.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
pub enum SparkVersion {
    /// Spark 3.5, with Scala 2.12.
    #[serde(rename = "3.5")]
    #[strum(serialize = "3.5")]
    V3_5,
    /// Spark 4.3, with Scala 2.13.
    #[default]
    #[serde(rename = "4.3")]
    #[strum(serialize = "4.3")]
    V4_3,
}

/// The rules that differ between Spark versions. Code outside `conf` branches on these flags, never on a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SparkBehavior {
    /// A size may have an IEC unit, such as `GiB`.
    pub accepts_iec_units: bool,
    /// `spark.task.cpus` may be a fraction.
    pub accepts_fractional_task_cpus: bool,
    /// An error message ends with its SQLSTATE.
    pub reports_sql_state: bool,
    /// Scala 2.13 hashes tuples differently from 2.12, and chains the entries of a `HashSet`.
    pub uses_scala_2_13: bool,
    /// A `UTF8String` has fields that cache its length in characters and its validity.
    pub caches_utf8_properties: bool,

    /// Sorters and spillable collections obey `spark.shuffle.spill.maxSizeInBytesForSpillThreshold`.
    pub has_spill_size_threshold: bool,
    /// A `Spillable` requests memory even when a threshold forces it to spill.
    pub acquires_before_forced_spill: bool,
    /// `ShuffleExternalSorter` counts its pointer array as spilled, and keeps one that doubled during a spill.
    pub spills_shuffle_pointer_array: bool,
    /// `LongToUnsafeRowMap` allocates through `TaskMemoryManager`: in the configured memory mode, at least a
    /// page, and with `SparkOutOfMemoryError` on failure. Otherwise it reserves plain on-heap arrays.
    pub long_map_uses_pages: bool,
    /// The memory manager that builds a broadcast relation is limited to the driver's heap.
    pub limits_broadcast_build_to_heap: bool,
    /// `spark.executor.pyspark.memory` is divided among the task slots, not among the cores.
    pub divides_python_memory_by_slots: bool,

    /// The optimizer collapses a sum of counts into one count.
    pub collapses_sums_of_counts: bool,
    /// A partial and a final aggregate with no shuffle between them become one.
    pub combines_adjacent_aggregates: bool,
    /// A join shuffles a single-partition input above `spark.sql.maxSinglePartitionBytes`.
    pub limits_single_partition_size: bool,
    /// A union takes part in whole-stage code generation.
    pub has_union_codegen: bool,
    /// A union of equally partitioned inputs has their partitioning: `spark.sql.unionOutputPartitioning`.
    pub has_partitioned_union: bool,
    /// A local sort extends the order of the sort below a window, instead of sorting again.
    pub pushes_down_local_sorts: bool,
    /// A global sort below a local one only partitions its rows.
    pub skips_overridden_global_sorts: bool,
    /// An alias of a window's own input columns is computed after the window.
    pub pulls_aliases_above_windows: bool,
    /// The shuffles under a nested-loop join are coalesced only to `coalescePartitions.minPartitionSize`.
    pub limits_nested_loop_coalescing: bool,
    /// A global limit sorts its shuffled rows again, since blocks arrive in any order.
    pub sorts_after_limit_shuffle: bool,
    /// Adaptive execution applies to a plain scan of a cache, and so fills the cache in a separate stage.
    pub adapts_plain_cache_scan: bool,
    /// Adaptive execution coalesces the final stage of a cached plan: `canChangeCachedPlanOutputPartitioning`.
    pub adapts_cached_partitioning: bool,
}

impl SparkVersion {
    /// The rules of this version.
    #[inline]
    pub const fn behavior(self) -> SparkBehavior {
        let is_spark_4 = matches!(self, Self::V4_3);
        SparkBehavior {
            accepts_iec_units: is_spark_4,
            accepts_fractional_task_cpus: is_spark_4,
            reports_sql_state: is_spark_4,
            uses_scala_2_13: is_spark_4,
            caches_utf8_properties: is_spark_4,
            has_spill_size_threshold: is_spark_4,
            acquires_before_forced_spill: !is_spark_4,
            spills_shuffle_pointer_array: is_spark_4,
            long_map_uses_pages: is_spark_4,
            limits_broadcast_build_to_heap: is_spark_4,
            divides_python_memory_by_slots: is_spark_4,
            collapses_sums_of_counts: is_spark_4,
            combines_adjacent_aggregates: is_spark_4,
            limits_single_partition_size: is_spark_4,
            has_union_codegen: is_spark_4,
            has_partitioned_union: is_spark_4,
            pushes_down_local_sorts: is_spark_4,
            skips_overridden_global_sorts: is_spark_4,
            pulls_aliases_above_windows: is_spark_4,
            limits_nested_loop_coalescing: is_spark_4,
            sorts_after_limit_shuffle: is_spark_4,
            adapts_plain_cache_scan: !is_spark_4,
            adapts_cached_partitioning: !is_spark_4,
        }
    }
}
