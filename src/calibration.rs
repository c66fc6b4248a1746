//! Every constant that is fitted to runs of real Spark, with its evidence.
//!
//! Constants from Spark's source are defined where they are used. `scripts/refit_calibration.py`
//! refits the heap model and the costs from the recordings in `tests/fixtures`.

use crate::units::MIB;

// The heap model. Evidence: the runs in `tests/fixtures/heap-ladder.toml`, and those of
// `tests/fixtures/heap-runs.toml` that are not held out (Spark 4.3.0).

/// The heap used by Spark's internal objects and G1's reserve regions. The `readers-*` runs, which
/// have no large array, succeeded below the heap size minus this and failed above it.
pub const HEAP_BASE_BYTES: u64 = 56 * MIB;
/// The free heap below which G1 on Java 17 nearly always fails, as a multiple of the array being allocated.
/// An array that doubles cannot reuse the regions of its predecessors, which add up to half of its size.
pub const FRAGMENTATION_FACTOR: f64 = 0.65;
/// The multiple above which it is safe. Shuffled buffers, pages and spill readers are humongous too, and divide
/// the free regions at random: a run failed with 2.92 arrays free.
pub const FRAGMENTATION_RISK_FACTOR: f64 = 3.5;
/// That multiple for a collector that moves large arrays. G1 on Java 21 failed with 0.09 arrays free, and
/// succeeded with 0.28.
pub const COMPACTED_RISK_FACTOR: f64 = 0.5;
/// Another consumer may allocate such an array too if it holds at least the array's size divided by this. That
/// flags `lists-on-four-cores-1g`, where Spark's tasks allocated their arrays at the same time.
pub const LARGE_OBJECT_DIVISOR: u64 = 4;
/// The fraction of the other tasks' spill readers that is expected to be open during a task's merge. The rest
/// only puts the heap at risk. The `concurrent-readers` runs succeeded, which bounds it below 0.75.
pub const MERGE_OVERLAP_FRACTION: f64 = 0.5;
/// The uncertainty margin below the heap limit per untracked byte.
pub const RISK_MARGIN_PER_UNTRACKED_BYTE: f64 = 0.1;
/// The fraction of a broadcast relation's array that counts toward fragmentation. Builds succeeded with
/// 0.34 such arrays free, and failed with up to 1.44.
pub const BROADCAST_ARRAY_FRACTION: f64 = 0.55;
/// That fraction for a deserialized closure's equal-sized arrays: `tests/fixtures/rules/closure-copies`.
pub const CLOSURE_ARRAY_FRACTION: f64 = 0.5;

// The quantile summary of `approx_percentile`. Evidence: Spark's sample counts in `tests/it/accumulators.rs`.

/// The samples per `accuracy / 2` of a summary with several batches: `limit` plus the larger of two excesses.
pub struct QuantileSampleFit {
    pub limit: f64,
    /// The excess at one batch. It is divided by the batch count to the power of `batch_exponent`.
    pub batch_excess: f64,
    pub batch_exponent: f64,
    /// The excess times the rank error `2εn`.
    pub step_excess: f64,
}

/// Within 14% of each recorded count.
pub const QUANTILE_SAMPLE_FIT: QuantileSampleFit =
    QuantileSampleFit { limit: 1.5, batch_excess: 2.0, batch_exponent: 1.3, step_excess: 7.6 };

// File readers and writers. Evidence: the live heaps in `tests/fixtures/what-if/buffers.json`, with ten columns
// whose dictionaries fill up.

/// The heap per value of a Parquet column until its dictionary is full: the entry, its hash slot and its id.
pub const DICTIONARY_VALUE_BYTES: u64 = 32;
/// The upper bound on a writer's pages and dictionary per column. Measured: 7.2 MiB.
pub const WRITER_COLUMN_BYTES: u64 = 8 * MIB;
/// The upper bound on a reader's decompressed page and decoded dictionary per column. Measured: 3.1 MiB.
pub const READER_COLUMN_BYTES: u64 = 3 * MIB + MIB / 2;

// Storage memory.

/// The bytes per key that a relation's index adds to its serialized form. Measured: 6 for a dense long key,
/// 9 for a string and 14 for a sparse long.
pub const BROADCAST_BYTES_PER_KEY: u64 = 8;
/// The task binary of a stage. Measured: 25 to 53 KB.
pub const TASK_BINARY_BYTES: u64 = 44_000;
/// The task binary of a stage with an aggregate. Measured: up to 72 KB.
pub const AGGREGATE_TASK_BINARY_BYTES: u64 = 64_000;
/// The same over declared columns, whose generator is part of the plan. This is the mean of eight stages of
/// random SQL queries, in which partial pages put it between 51 and 120 KB.
pub const DECLARED_COLUMNS_TASK_BINARY_BYTES: u64 = 85_000;
/// The task binary and the Hadoop configuration of a file scan. The partial pages of three recorded
/// aggregates over Parquet files put it between 0.3 and 0.6 MB.
pub const FILE_SCAN_TASK_BINARY_BYTES: u64 = 450_000;
/// The stages for which an executor keeps a broadcast block that is no longer used. In the single-slot log of
/// `tests/fixtures/applications/tpcds-all`, executor metrics show a mean of 7.5 MiB of task binaries.
pub const STALE_BLOCK_STAGE_COUNT: u32 = 30;
/// The queries for which it keeps one. Relations lasted from 0 to 3 queries in `applications/tpcds` and `etl`.
pub const STALE_BLOCK_STEP_COUNT: u32 = 1;
/// The bytes that `SizeEstimator` adds to a three-column cached batch for its arrays and statistics row.
/// It gives the recorded block sizes within 0.1%.
pub const THREE_COLUMN_BATCH_OVERHEAD: u64 = 665;
/// That overhead without compressed oops: Spark 4.3.0 measured 200 batches as 36,112 bytes larger.
pub const UNCOMPRESSED_OOPS_BATCH_OVERHEAD: u64 = THREE_COLUMN_BATCH_OVERHEAD + 180;
/// The column bytes of a cached DataFrame per byte of its `UnsafeRow`s, for a cache whose size is not logged.
/// Measured: 0.39 in `cases/logs/cached-etl-8`, with 49 columns, and 0.83 in `applications/caches`.
pub const CACHED_BYTES_PER_ROW_BYTE: f64 = 0.6;
/// The fraction of those bytes that remains in a serialized block under `spark.rdd.compress`. With it, the
/// estimate is 0.33 of the rows; six TPC-DS columns took 0.32, and `cases/logs/cache-table` 0.33.
pub const COMPRESSED_CACHE_FRACTION: f64 = 0.55;
/// A block of objects that is smaller per row than its siblings by this factor was read from disk. Measured in
/// `applications/caches/tight`: 3.9 and 5.8. The blocks of `cached-etl-8`, all in memory, are within 2%.
pub const MIN_DESERIALIZED_EXPANSION: f64 = 1.5;

// Memory outside the heap.

/// Classes, compiled code, thread stacks and the collector's tables. A lower bound: local Spark
/// applications on Java 17 had 258 to 313 MiB resident outside their heaps once they were running tasks.
pub const JVM_NON_HEAP_BYTES: u64 = 250 * MIB;
/// The resident memory of a Python worker that has imported pandas and PyArrow, and holds no rows.
/// Measured: 104 MiB, on Python 3.11 with pandas 3.
pub const PYTHON_WORKER_BYTES: u64 = 128 * MIB;

// Hot keys, inferred from the task sizes of an event log. Evidence: with these values the import finds the hot
// keys of the skewed joins in `tests/fixtures/what-if` (`shapes`, `shop`), and predicts the spills of the other
// logs there within the bounds of `tests/it/what_if.rs`. The recordings bound them only that loosely.

/// A coalesced task above this multiple of both the target size and the median task is a single partition.
pub const OVERSIZE_TASK_FACTOR: f64 = 1.2;
/// A task above this multiple of the target size is a single partition, regardless of the median.
pub const MAX_COALESCED_TASK_FACTOR: f64 = 3.0;
/// A task up to this multiple of the target size can be a full coalesced one. Spark rounds block sizes up to
/// powers of 1.1, which moves a size by up to 5% from the mean rounding.
pub const FULL_TASK_FACTOR: f64 = 1.06;
/// A task that is smaller than the largest by this many mean partitions precedes a large partition.
pub const COALESCED_GAP_PARTITIONS: f64 = 3.0;
/// That gap must also exceed this fraction of the target size, which is twice the rounding error.
pub const COALESCED_GAP_TARGET_FRACTION: f64 = 0.12;
/// The rows per partition from which a join's smaller side gives each task's partition count.
pub const MIN_REFERENCE_ROWS_PER_PARTITION: f64 = 20.0;
/// The excess over the median density that hash partitioning gives without a hot key.
pub const HASH_SKEW_TOLERANCE: f64 = 0.15;
/// The tolerance under range partitioning, whose bounds come from a few hundred samples each.
pub const RANGE_SKEW_TOLERANCE: f64 = 0.5;
/// The standard deviations of a task's row count that are added to either tolerance.
pub const SKEW_NOISE_DEVIATIONS: f64 = 4.0;
/// The model's error, by which the spill range of a skewed scenario or of a what-if is widened on each side.
/// Alone it held 86 of the 108 cases of `applications/skew-fitted`, most of which spill only a few times, so the
/// margin of a skewed stage is also at least one spill. `applications/skew-held-out` was not used to fit it.
pub const SPILL_RANGE_MARGIN: f64 = 0.1;

// The collections of imported RDD stages. Evidence: the logs in `tests/fixtures/applications/{mllib,rdd}`.

/// The size of a sorter's spill file, relative to the same records in a shuffle. Sorted keys compress better: the
/// ratio is 0.89 to 0.91 in the `sortByKey` of `mllib`, where the array's growth gives the records per spill.
pub const SORTED_SPILL_RATIO: f64 = 0.9;
/// A reducer's keys are assumed to be unique if its peak implies this fraction of its records. With unique keys,
/// the sampling error of `SizeEstimator` on both sides of a shuffle gives fractions of about 0.8 in `mllib`.
pub const UNIQUE_KEY_FRACTION: f64 = 0.7;
/// The smallest key and combined value: a boxed integer and a boxed long.
pub const MIN_MAP_ENTRY_BYTES: f64 = 40.0;
/// The heap size of a buffered record, as this overhead plus a multiple of its size in a shuffle. It only divides
/// a task's peak among several collections. Records of 6 to 23 stored bytes took 45 to 95.
pub const EXPECTED_ITEM_OVERHEAD_BYTES: f64 = 40.0;
/// That multiple. Records of primitive arrays, as in ALS, took 0.7 to 1.6 times their stored size.
pub const EXPECTED_OBJECT_EXPANSION: f64 = 1.5;
/// The cost of reading a spilled object, relative to a SQL row. In `mllib` a spill added a median of 1.9 µs per
/// record to a task (1.1 to 6.8), where the costs of SQL rows give 0.8.
pub const OBJECT_SPILL_READ_FACTOR: f64 = 3.0;

// Time.

// The task costs of a logged application. Evidence: the 13 runs in `tests/fixtures/advice/etl` (Spark 4.3.0, Java 17,
// two cores), each predicted from every other. The other applications there are held out: `scripts/time_accuracy.py`.

/// The median of the first six terms of `TaskCosts`, and the deviation of each one's logarithm between stages.
/// Those runs fit a `spill_factor` from 1.2 to 2.5 alike; the long sorts of `tests/fixtures/what-if/tpch` need a low one.
pub const TASK_COST_PRIORS: [(f64, f64); 6] = [
    (20.0, 0.5),    // launch_ms
    (90.0, 0.5),    // warm_up_ms
    (1500.0, 0.45), // jit_ms
    (0.5, 0.3),     // file_ms
    (1.4, 1.0),     // work_factor
    (1.8, 0.3),     // spill_factor
];
/// The factors on those medians that a faster or a slower host explains. An assumption.
pub const HOST_SLOWNESS_RANGE: std::ops::RangeInclusive<f64> = 0.25..=1.5;
/// The deviation of the logarithm of a task's time from its stage's costs. An assumption.
pub const TASK_TIME_DEVIATION: f64 = 0.15;
/// The modelled work after which a task of a first wave has lost half of `jit_ms`. With 30% of the data, the
/// jobs took 78% of the time.
pub const JIT_HALF_WORK_MS: f64 = 10.0;
/// The driver's time between two stages of a query, if the log shows none. Measured: 90 to 360 ms.
pub const STAGE_DELAY_MS: u64 = 250;
/// The cores that the compiler and GC threads of a JVM with running tasks keep busy. Two slots in one JVM were
/// no faster than one slot, and two JVMs were slower.
pub const BACKGROUND_CORES_PER_JVM: f64 = 0.7;
/// Tasks whose CPU time is at least this fraction of their run time did not wait for a core. On two cores the
/// fraction was about 0.9 with one slot, and below 0.7 with two.
pub const UNCONTENDED_CPU_FRACTION: f64 = 0.85;
/// GC time stops growing below this free fraction of the heap, which is near a failure. An assumption.
pub const MIN_FREE_HEAP_FRACTION: f64 = 0.1;
/// The factor by which a measured time can differ from a prediction that is close to the logged time.
pub const TIME_UNCERTAINTY: f64 = 1.25;
/// That factor is multiplied by the predicted change in time to this power. Together they cover 9 in 10 pairs.
pub const TIME_CHANGE_EXPONENT: f64 = 0.25;
/// The factor for an application that ran out of memory, some of whose stages have no logged time. An assumption.
pub const FAILED_TIME_UNCERTAINTY: f64 = 2.0;

/// Nanoseconds per record and per byte of each `CostKind`, in the order in which `[costs]` declares them.
///
/// Fitted to the CPU time of seven runs in `tests/fixtures/timed`. Costs also order the requests of
/// concurrent tasks, and for that reading a spill must cost about twice as much as sorting and writing it:
/// in four runs of a skewed sort on four cores, the largest task's third spill coincided with the end of
/// the other tasks' merges.
pub const WORK_COSTS_NS: [(f64, f64); 12] = [
    (32.0, 1.5),  // scan
    (15.0, 0.2),  // project
    (110.0, 1.0), // shuffle_write
    (30.0, 0.8),  // shuffle_read
    (15.0, 0.3),  // insert
    (60.0, 0.0),  // sort
    (20.0, 1.1),  // spill_write
    (250.0, 1.6), // spill_read
    (175.0, 0.0), // hash_lookup
    (240.0, 0.5), // collect
    (290.0, 2.9), // cache_write
    (30.0, 0.4),  // cache_read
];
