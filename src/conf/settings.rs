//! The modelled Spark settings, with their types and defaults.

use strum::{Display, EnumString};

use super::{
    ContainerSettings, Costs, DynamicAllocation, FileSplitSettings, SparkBehavior, SparkVersion, Speculation,
    TaskCosts,
};
use crate::units::{GIB, KIB, MIB};

/// The executor's garbage collector, which decides how much of `-Xmx` is usable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Collector {
    /// `-XX:+UseG1GC`, also assumed for collectors that are not modelled.
    #[default]
    G1,
    /// `-XX:+UseSerialGC`.
    Serial,
    /// `-XX:+UseParallelGC`.
    Parallel,
    /// Parallel with `-Xms` equal to `-Xmx`.
    ParallelFixedHeap,
}

/// `spark.io.compression.codec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Codec {
    /// Spark's `LZ4CompressionCodec`.
    #[default]
    Lz4,
    /// Spark's `ZStdCompressionCodec`.
    Zstd,
    /// Spark's `SnappyCompressionCodec`.
    Snappy,
    /// Emulated as Snappy, whose sizes are the closest.
    Lzf,
}

/// `spark.serializer`, which applies to the objects of an RDD.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
pub enum Serializer {
    /// Spark's default, which uses `ObjectOutputStream`.
    #[strum(serialize = "org.apache.spark.serializer.JavaSerializer")]
    Java,
    /// Spark's `KryoSerializer`.
    #[strum(serialize = "org.apache.spark.serializer.KryoSerializer")]
    Kryo,
}

/// The typed values of the modelled Spark keys. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The Spark version whose behavior is emulated.
    pub version: SparkVersion,
    /// The major version of the JVM.
    pub java_version: u32,
    /// From `spark.executor.extraJavaOptions`.
    pub collector: Collector,
    /// False if those options disable compressed references at every heap size.
    pub allows_compressed_oops: bool,

    /// `spark.executor.memory`.
    pub executor_memory: u64,
    /// `spark.executor.cores`.
    pub executor_cores: u32,
    /// The initial executor count, at least 1.
    pub executor_instances: u32,
    /// `spark.task.cpus`.
    pub task_cpus: f64,
    /// `spark.task.maxFailures`.
    pub most_task_failures: u32,
    /// The cluster manager and the memory overheads.
    pub container: ContainerSettings,
    /// `spark.driver.memory`. `None` in local mode, where the driver shares the executor's heap.
    pub driver_memory: Option<u64>,
    /// `spark.driver.maxResultSize`. `i64::MAX` if unlimited.
    pub max_result_size: u64,
    /// `spark.testing.memory`: replaces `Runtime.maxMemory`.
    pub system_memory: Option<u64>,
    /// `Runtime.maxMemory` as a fraction of `-Xmx`, for an imported application whose ratio fits no collector.
    pub usable_heap_share: Option<f64>,
    /// `spark.testing.reservedMemory`.
    pub reserved_memory: u64,
    /// `spark.memory.fraction`.
    pub memory_fraction: f64,
    /// `spark.memory.storageFraction`.
    pub storage_fraction: f64,
    /// `spark.memory.offHeap.enabled`.
    pub off_heap_enabled: bool,
    /// `spark.memory.offHeap.size`.
    pub off_heap_size: u64,
    /// `spark.buffer.pageSize`. If `None`, derived from the pool size and the core count.
    pub page_size: Option<u64>,

    /// `spark.storage.unrollMemoryThreshold`.
    pub unroll_threshold: u64,
    /// `spark.storage.unrollMemoryCheckPeriod`.
    pub unroll_check_period: u64,
    /// `spark.storage.unrollMemoryGrowthFactor`.
    pub unroll_growth_factor: f64,
    /// `spark.rdd.compress`.
    pub rdd_compress: bool,
    /// `spark.sql.inMemoryColumnarStorage.batchSize`.
    pub cache_batch_rows: u64,
    /// `spark.sql.parquet.columnarReaderBatchSize`.
    pub parquet_batch_rows: u64,
    /// `spark.sql.orc.columnarReaderBatchSize`.
    pub orc_batch_rows: u64,
    /// `spark.sql.execution.arrow.maxRecordsPerBatch`.
    pub arrow_batch_rows: i64,
    /// `spark.sql.inMemoryColumnarStorage.compressed`.
    pub cache_compressed: bool,

    /// `spark.sql.shuffle.partitions`.
    pub shuffle_partitions: u32,
    /// `spark.default.parallelism`.
    pub default_parallelism: Option<u32>,
    /// `spark.shuffle.sort.bypassMergeThreshold`.
    pub bypass_merge_threshold: u32,
    /// `spark.shuffle.sort.initialBufferSize`, in pointer array entries.
    pub sort_initial_buffer_size: u64,
    /// `spark.shuffle.sort.useRadixSort`.
    pub shuffle_radix_sort: bool,
    /// `spark.sql.sort.enableRadixSort`.
    pub sql_radix_sort: bool,
    /// `spark.shuffle.spill.numElementsForceSpillThreshold`.
    pub force_spill_records: u64,
    /// `spark.shuffle.spill.maxSizeInBytesForSpillThreshold`.
    pub force_spill_bytes: u64,
    /// `spark.sql.execution.sortBeforeRepartition`.
    pub sort_before_repartition: bool,
    /// `spark.sql.execution.rangeExchange.sampleSizePerPartition`.
    pub range_sample_size: u64,
    /// `spark.sql.execution.topKSortFallbackThreshold`: a limit at or above it sorts its entire input.
    pub top_k_threshold: u64,
    /// `spark.unsafe.sorter.spill.reader.buffer.size`.
    pub spill_reader_buffer_size: u64,
    /// `spark.unsafe.sorter.spill.read.ahead.enabled`.
    pub spill_read_ahead: bool,

    /// `spark.serializer`.
    pub serializer: Serializer,
    /// `spark.serializer.objectStreamReset`. 0 or less disables resets.
    pub object_stream_reset: i32,
    /// `spark.shuffle.spill.initialMemoryThreshold`.
    pub initial_spill_threshold: u64,
    /// `spark.shuffle.spill.batchSize`.
    pub spill_batch_records: u64,

    /// `spark.shuffle.compress`.
    pub shuffle_compress: bool,
    /// `spark.shuffle.spill.compress`.
    pub spill_compress: bool,
    /// `spark.io.compression.codec`.
    pub codec: Codec,
    /// `spark.io.compression.lz4.blockSize`.
    pub lz4_block_size: u64,
    /// `spark.io.compression.snappy.blockSize`.
    pub snappy_block_size: u64,
    /// `spark.io.compression.zstd.level`.
    pub zstd_level: i32,

    /// `spark.sql.codegen.aggregate.map.twolevel.enabled`.
    pub fast_map_enabled: bool,
    /// `spark.sql.codegen.aggregate.fastHashMap.capacityBit`.
    pub fast_map_capacity_bits: u32,
    /// `spark.sql.objectHashAggregate.sortBased.fallbackThreshold`.
    pub object_fallback_keys: u64,
    /// `spark.sql.execution.replaceHashWithSortAgg`.
    pub replace_hash_with_sort_aggregate: bool,
    /// `spark.sql.ansi.enabled`.
    pub ansi_enabled: bool,

    /// `spark.sql.autoBroadcastJoinThreshold`. `None` if disabled with -1.
    pub auto_broadcast_threshold: Option<u64>,
    /// `spark.sql.maxBroadcastTableSize`.
    pub max_broadcast_table_size: u64,
    /// `spark.sql.join.preferSortMergeJoin`.
    pub prefer_sort_merge_join: bool,
    /// `spark.sql.sortMergeJoinExec.buffer.in.memory.threshold`.
    pub join_buffer_heap_rows: u64,
    /// `spark.sql.sortMergeJoinExec.buffer.spill.threshold`.
    pub join_buffer_spill_rows: u64,
    /// `spark.sql.windowExec.buffer.in.memory.threshold`.
    pub window_buffer_heap_rows: u64,
    /// `spark.sql.windowExec.buffer.spill.threshold`.
    pub window_buffer_spill_rows: u64,
    /// `spark.sql.cartesianProductExec.buffer.in.memory.threshold`.
    pub cartesian_buffer_heap_rows: u64,
    /// `spark.sql.cartesianProductExec.buffer.spill.threshold`.
    pub cartesian_buffer_spill_rows: u64,

    /// `spark.sql.adaptive.*`.
    pub adaptive: Adaptive,
    /// `spark.sql.files.*`.
    pub files: FileSplitSettings,
    /// `spark.dynamicAllocation.*`.
    pub dynamic_allocation: DynamicAllocation,
    /// `spark.speculation.*`.
    pub speculation: Speculation,
    /// The scenario's `[costs]`, which has no Spark counterpart.
    pub costs: Costs,
    /// The scenario's `[task_costs]`.
    pub task_costs: TaskCosts,
}

/// The settings under `spark.sql.adaptive`.
#[derive(Clone, Debug, PartialEq)]
pub struct Adaptive {
    /// `spark.sql.adaptive.enabled`.
    pub enabled: bool,
    /// `spark.sql.adaptive.advisoryPartitionSizeInBytes`.
    pub advisory_partition_size: u64,
    /// `spark.sql.adaptive.coalescePartitions.enabled`.
    pub coalesce: bool,
    /// `spark.sql.adaptive.coalescePartitions.parallelismFirst`.
    pub parallelism_first: bool,
    /// `spark.sql.adaptive.coalescePartitions.minPartitionSize`, in bytes.
    pub min_partition_size: u64,
    /// `spark.sql.adaptive.coalescePartitions.minPartitionNum`.
    pub min_partition_count: Option<u32>,
    /// `spark.sql.adaptive.coalescePartitions.initialPartitionNum`. If `None`, the shuffle partition count.
    pub initial_partition_count: Option<u32>,
    /// `spark.sql.adaptive.skewJoin.enabled`.
    pub skew_join: bool,
    /// `spark.sql.adaptive.skewJoin.skewedPartitionFactor`.
    pub skew_factor: f64,
    /// `spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes`.
    pub skew_threshold: u64,
    /// `spark.sql.adaptive.forceOptimizeSkewedJoin`.
    pub force_skew_join: bool,
    /// The adaptive threshold if it is set, otherwise the static one. `None` if disabled.
    pub broadcast_threshold: Option<u64>,
    /// `spark.sql.adaptive.localShuffleReader.enabled`.
    pub local_shuffle_reader: bool,
}

impl Settings {
    /// Spark's defaults in `version`.
    pub fn new(version: SparkVersion) -> Self {
        let is_spark_4 = version == SparkVersion::V4_3;
        Self {
            version,
            java_version: 17,
            collector: Collector::G1,
            allows_compressed_oops: true,
            executor_memory: GIB,
            executor_cores: 1,
            executor_instances: 1,
            task_cpus: 1.0,
            most_task_failures: 4,
            container: ContainerSettings::default(),
            driver_memory: None,
            max_result_size: GIB,
            system_memory: None,
            usable_heap_share: None,
            reserved_memory: 300 * MIB,
            memory_fraction: 0.6,
            storage_fraction: 0.5,
            off_heap_enabled: false,
            off_heap_size: 0,
            page_size: None,
            unroll_threshold: MIB,
            unroll_check_period: 16,
            unroll_growth_factor: 1.5,
            rdd_compress: is_spark_4,
            cache_batch_rows: 10_000,
            parquet_batch_rows: 4096,
            orc_batch_rows: 4096,
            arrow_batch_rows: 10_000,
            cache_compressed: true,
            shuffle_partitions: 200,
            default_parallelism: None,
            bypass_merge_threshold: 200,
            sort_initial_buffer_size: 4096,
            shuffle_radix_sort: true,
            sql_radix_sort: true,
            force_spill_records: i32::MAX as u64,
            force_spill_bytes: i64::MAX as u64,
            sort_before_repartition: true,
            range_sample_size: 100,
            top_k_threshold: 2_147_483_632,
            spill_reader_buffer_size: MIB,
            spill_read_ahead: true,
            serializer: Serializer::Java,
            object_stream_reset: 100,
            initial_spill_threshold: 5 * MIB,
            spill_batch_records: 10_000,
            shuffle_compress: true,
            spill_compress: true,
            codec: Codec::Lz4,
            lz4_block_size: 32 * KIB,
            snappy_block_size: 32 * KIB,
            zstd_level: 1,
            fast_map_enabled: true,
            fast_map_capacity_bits: 16,
            object_fallback_keys: 128,
            replace_hash_with_sort_aggregate: is_spark_4,
            ansi_enabled: is_spark_4,
            auto_broadcast_threshold: Some(10 * MIB),
            max_broadcast_table_size: 8 * GIB,
            prefer_sort_merge_join: true,
            join_buffer_heap_rows: 2_147_483_632,
            join_buffer_spill_rows: i32::MAX as u64,
            window_buffer_heap_rows: 4096,
            window_buffer_spill_rows: i32::MAX as u64,
            cartesian_buffer_heap_rows: 4096,
            cartesian_buffer_spill_rows: i32::MAX as u64,
            adaptive: Adaptive {
                enabled: true,
                advisory_partition_size: 64 * MIB,
                coalesce: true,
                parallelism_first: true,
                min_partition_size: MIB,
                min_partition_count: None,
                initial_partition_count: None,
                skew_join: true,
                skew_factor: 5.0,
                skew_threshold: 256 * MIB,
                force_skew_join: false,
                broadcast_threshold: Some(10 * MIB),
                local_shuffle_reader: true,
            },
            files: FileSplitSettings::default(),
            dynamic_allocation: DynamicAllocation::default(),
            speculation: Speculation::new(version),
            costs: Costs::default(),
            task_costs: TaskCosts::default(),
        }
    }

    /// The rules of `version`.
    #[inline]
    pub fn behavior(&self) -> SparkBehavior {
        self.version.behavior()
    }

    /// The size in bytes at which a sorter or a spillable collection is forced to spill.
    pub fn spill_size_threshold(&self) -> u64 {
        if self.behavior().has_spill_size_threshold { self.force_spill_bytes } else { u64::MAX }
    }

    /// Whether a JVM with `-Xmx` of `heap_bytes` has references of 4 bytes, and not 8.
    pub fn uses_compressed_oops(&self, heap_bytes: u64) -> bool {
        // Measured on OpenJDK 17: 32 GiB, less G1's largest alignment. Other collectors allow up to 30 MiB more.
        const MAX_COMPRESSED_HEAP_BYTES: u64 = 32 * GIB - 32 * MIB;
        self.allows_compressed_oops && heap_bytes <= MAX_COMPRESSED_HEAP_BYTES
    }

    /// The maximum number of concurrent tasks per executor.
    pub fn slots_per_executor(&self) -> u32 {
        // Spark divides exact decimals with nine fractional digits; in binary floats 3 / 0.1 truncates to 29.
        const DECIMAL_SCALE: f64 = 1e9;
        (f64::from(self.executor_cores) * DECIMAL_SCALE / (self.task_cpus * DECIMAL_SCALE).round()) as u32
    }

    /// Whether tasks race, so that two runs of real Spark can differ.
    pub fn runs_tasks_concurrently(&self) -> bool {
        self.slots_per_executor() > 1 || self.is_cluster()
    }

    /// Whether the driver is a separate JVM: with several executors, or a cluster manager and a driver heap.
    pub fn is_cluster(&self) -> bool {
        self.executor_instances > 1
            || self.dynamic_allocation.enabled
            || self.container.manager.is_some() && self.driver_memory.is_some()
    }

    /// The maximum number of attempts per task. Local mode allows 1, regardless of `spark.task.maxFailures`.
    pub fn task_attempts(&self) -> u32 {
        if self.driver_memory.is_some() { self.most_task_failures } else { 1 }
    }

    /// The partition count of a shuffle for which the query specifies none.
    pub fn initial_partitions(&self) -> u32 {
        let adaptive = &self.adaptive;
        let initial_count =
            adaptive.initial_partition_count.filter(|_| adaptive.enabled && adaptive.coalesce);
        initial_count.unwrap_or(self.shuffle_partitions)
    }

    /// Overrides the usable fraction of the heap, which otherwise depends on the collector.
    pub fn with_usable_heap(self, usable_heap_fraction: Option<f64>) -> Self {
        Self { usable_heap_share: usable_heap_fraction, ..self }
    }

    /// `spark.default.parallelism`, or what Spark derives from the cores.
    pub fn parallelism(&self) -> u32 {
        let core_count = self.executor_cores * self.executor_instances;
        let min_parallelism = if self.driver_memory.is_some() { 2 } else { 1 };
        self.default_parallelism.unwrap_or(core_count.max(min_parallelism))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(SparkVersion::default())
    }
}
