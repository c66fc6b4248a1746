//! The table of modelled Spark keys. Parsing, [`Settings::resolved`], suggestions, the JSON Schema and
//! `docs/reference/settings.md` all derive from it.

use super::value_parser::{
    BooleanParser, CodecParser, DecimalParser, DurationParser, EnumParser, HeapSizeParser, IntegerParser,
    MasterUrlParser, MebibyteParser, OptionalParser, SerializerParser, SizeOrDisabledParser,
    SizeOrUnlimitedParser, SizeParser, ValueParser, format_size,
};
use super::{Collector, JavaOptions, Settings, SparkVersion, limits};
use crate::diagnostic::Diagnostic;
use crate::units::{GIB, KIB, MIB};

/// A modelled Spark key, with functions that parse and format its field of [`Settings`].
#[derive(Debug)]
pub(crate) struct ConfKey {
    pub name: &'static str,
    pub help: &'static str,
    pub parse: fn(&mut Settings, &str) -> Result<(), Diagnostic>,
    pub format: fn(&Settings) -> Option<String>,
}

impl ConfKey {
    /// The canonical form of `value`. `None` for a value that means the same as an unset key.
    pub fn normalize_value(&self, value: &str, version: SparkVersion) -> Result<Option<String>, Diagnostic> {
        let mut settings = Settings::new(version);
        (self.parse)(&mut settings, value).map(|()| (self.format)(&settings))
    }
}

macro_rules! keys {
    ($($($constant:ident =)? $name:literal => $($field:ident).+, $parser:expr, $help:literal;)*) => {
        /// The names of the keys to which other modules refer.
        pub(crate) mod key_names {
            $($(pub const $constant: &str = $name;)?)*
        }

        pub(crate) static KEYS: &[ConfKey] = &[$(ConfKey {
            name: $name,
            help: $help,
            parse: |settings, text| {
                settings.$($field).+ = $parser.parse(text, settings.version)?;
                Ok(())
            },
            format: |settings| $parser.format_value(&settings.$($field).+),
        },)* JAVA_OPTIONS];
    };
}

const INT_MAX: i64 = i32::MAX as i64;
const NON_NEGATIVE_SIZE: SizeParser = SizeParser(0..=i64::MAX as u64);
const POSITIVE_SIZE: SizeParser = SizeParser(1..=i64::MAX as u64);
const POSITIVE_INTEGER: IntegerParser = IntegerParser(1..=INT_MAX);
const PARTITION_COUNT: IntegerParser = IntegerParser(1..=limits::MAX_PARTITIONS as i64);
const EXECUTOR_COUNT: IntegerParser = IntegerParser(0..=limits::MAX_EXECUTORS as i64);
const OVERHEAD_FACTOR: DecimalParser = DecimalParser(f64::MIN_POSITIVE..=1000.0, "above 0 and at most 1,000");
const SECONDS: DurationParser = DurationParser { default_unit_ms: 1000 };
const MEMORY_BYTE_COUNT: IntegerParser = IntegerParser(0..=limits::MAX_MEMORY_BYTES as i64);

// Each line has an optional constant, a key, its field of `Settings`, its value parser and its help text.
keys! {
    EXECUTOR_MEMORY = "spark.executor.memory" => executor_memory, HeapSizeParser, "The heap size of each executor.";
    EXECUTOR_CORES = "spark.executor.cores" => executor_cores, IntegerParser(1..=limits::MAX_EXECUTOR_SLOTS as i64), "The cores of each executor, whose tasks share one pool.";
    EXECUTOR_INSTANCES = "spark.executor.instances" => executor_instances, EXECUTOR_COUNT, "The number of executors. 1 means local mode, unless the driver has its own heap.";
    TASK_CPUS = "spark.task.cpus" => task_cpus, DecimalParser(1e-9..=f64::MAX, "above 0"), "Cores per task. An integer in Spark 3.5.";
    "spark.task.maxFailures" => most_task_failures, IntegerParser(1..=100), "Maximum attempts of a task whose memory request fails. Local mode allows one attempt.";
    "spark.master" => container.manager, MasterUrlParser, "yarn and k8s://... enforce the container limit. It does not select where a run executes.";
    "spark.submit.deployMode" => container.deploy_mode, OptionalParser(EnumParser), "client or cluster. In client mode Kubernetes adds no overhead for Python, and the driver has no container.";
    "spark.yarn.isPython" => container.is_yarn_python, OptionalParser(BooleanParser), "Marks a Python application. spark-submit sets it.";
    "spark.kubernetes.resource.type" => container.resource_type, OptionalParser(EnumParser), "java, python or r. spark-submit sets it in cluster mode.";
    "spark.kubernetes.memoryOverheadFactor" => container.kubernetes_overhead_factor, OptionalParser(DecimalParser(0.0..=1000.0, "from 0 to 1,000")), "The default overhead factor of executors and the driver on Kubernetes.";
    MEMORY_OVERHEAD = "spark.executor.memoryOverhead" => container.overhead, OptionalParser(MebibyteParser), "The non-heap memory of an executor's container. Replaces the factor and the minimum.";
    MEMORY_OVERHEAD_FACTOR = "spark.executor.memoryOverheadFactor" => container.overhead_factor, OptionalParser(OVERHEAD_FACTOR), "The overhead as a fraction of the heap. By default 0.1, and 0.4 for Python on Kubernetes.";
    "spark.executor.minMemoryOverhead" => container.least_overhead, MebibyteParser, "The minimum overhead that the factor gives.";
    PYSPARK_MEMORY = "spark.executor.pyspark.memory" => container.python_memory, OptionalParser(MebibyteParser), "Memory for an executor's Python workers, divided equally among them.";
    "spark.reducer.maxSizeInFlight" => container.fetch_bytes, MebibyteParser, "The maximum in-flight bytes of a shuffle reader, buffered outside the heap.";
    DRIVER_MEMORY = "spark.driver.memory" => driver_memory, OptionalParser(HeapSizeParser), "The driver's heap, 1g by default. Applies with several executors or a cluster's master.";
    "spark.driver.memoryOverhead" => container.driver_overhead, OptionalParser(MebibyteParser), "The non-heap memory of the driver's container. Replaces the factor and the minimum.";
    "spark.driver.memoryOverheadFactor" => container.driver_overhead_factor, OptionalParser(OVERHEAD_FACTOR), "The driver's overhead as a fraction of its heap, with the same default as an executor's.";
    "spark.driver.minMemoryOverhead" => container.driver_min_overhead, OptionalParser(MebibyteParser), "The minimum overhead that the driver's factor gives. By default 384m.";
    MAX_RESULT_SIZE = "spark.driver.maxResultSize" => max_result_size, SizeOrUnlimitedParser, "The maximum size that the driver collects, as for a broadcast. 0 is unlimited.";
    TESTING_MEMORY = "spark.testing.memory" => system_memory, OptionalParser(MEMORY_BYTE_COUNT), "Bytes that replace the usable heap when the pool is sized.";
    RESERVED_MEMORY = "spark.testing.reservedMemory" => reserved_memory, MEMORY_BYTE_COUNT, "Bytes of the heap that are reserved before the fraction applies.";
    MEMORY_FRACTION = "spark.memory.fraction" => memory_fraction, DecimalParser(f64::MIN_POSITIVE..=1.0, "above 0 and at most 1"), "The unified pool as a fraction of the heap minus reserved memory.";
    STORAGE_FRACTION = "spark.memory.storageFraction" => storage_fraction, DecimalParser(0.0..=1.0 - f64::EPSILON, "from 0 to below 1"), "The storage region as a fraction of the pool. Execution cannot evict blocks within it.";
    OFF_HEAP = "spark.memory.offHeap.enabled" => off_heap_enabled, BooleanParser, "Allocate pages and pointer arrays from the off-heap pool.";
    OFF_HEAP_SIZE = "spark.memory.offHeap.size" => off_heap_size, SizeParser(0..=limits::MAX_MEMORY_BYTES), "The off-heap pool of each executor.";
    PAGE_SIZE = "spark.buffer.pageSize" => page_size, OptionalParser(SizeParser(KIB..=16 * GIB - 8)), "Replaces the page size that Spark derives from the pool and the cores.";

    "spark.storage.unrollMemoryThreshold" => unroll_threshold, MEMORY_BYTE_COUNT, "Bytes first reserved to unroll a block.";
    "spark.storage.unrollMemoryCheckPeriod" => unroll_check_period, POSITIVE_INTEGER, "Elements between size checks while a block unrolls.";
    "spark.storage.unrollMemoryGrowthFactor" => unroll_growth_factor, DecimalParser(1.0..=1000.0, "from 1 to 1,000"), "The factor by which an unroll reservation grows.";
    "spark.rdd.compress" => rdd_compress, BooleanParser, "Compress cached blocks that are serialized.";
    "spark.sql.inMemoryColumnarStorage.batchSize" => cache_batch_rows, POSITIVE_INTEGER, "Rows in a batch of a cached table.";
    "spark.sql.inMemoryColumnarStorage.compressed" => cache_compressed, BooleanParser, "Encode the columns of a cached table.";

    SHUFFLE_PARTITIONS = "spark.sql.shuffle.partitions" => shuffle_partitions, PARTITION_COUNT, "Partitions of a shuffle, before adaptive coalescing.";
    "spark.default.parallelism" => default_parallelism, OptionalParser(PARTITION_COUNT), "By default the cores of all executors.";
    BYPASS_THRESHOLD = "spark.shuffle.sort.bypassMergeThreshold" => bypass_merge_threshold, IntegerParser(0..=INT_MAX), "Up to this many partitions, a shuffle is written without a sorter.";
    "spark.shuffle.sort.initialBufferSize" => sort_initial_buffer_size, SizeParser(1..=INT_MAX as u64), "Entries in a sorter's first pointer array, though Spark types it as a size.";
    "spark.shuffle.sort.useRadixSort" => shuffle_radix_sort, BooleanParser, "Radix sort in the shuffle writer.";
    "spark.sql.sort.enableRadixSort" => sql_radix_sort, BooleanParser, "Radix sort in the row sorter.";
    FORCE_SPILL_RECORDS = "spark.shuffle.spill.numElementsForceSpillThreshold" => force_spill_records, POSITIVE_INTEGER, "A sorter spills on reaching this many records.";
    FORCE_SPILL_SIZE = "spark.shuffle.spill.maxSizeInBytesForSpillThreshold" => force_spill_bytes, POSITIVE_SIZE, "A sorter spills on reaching this size.";
    "spark.sql.execution.sortBeforeRepartition" => sort_before_repartition, BooleanParser, "Sort each input partition before a round-robin shuffle.";
    "spark.sql.execution.rangeExchange.sampleSizePerPartition" => range_sample_size, POSITIVE_INTEGER, "Keys sampled for each partition of a global sort.";
    "spark.sql.execution.topKSortFallbackThreshold" => top_k_threshold, IntegerParser(0..=INT_MAX), "A top-N below this many rows needs no global sort.";
    "spark.unsafe.sorter.spill.reader.buffer.size" => spill_reader_buffer_size, SizeParser(MIB..=16 * MIB), "Each buffer of an open spill file, on the untracked heap.";
    "spark.unsafe.sorter.spill.read.ahead.enabled" => spill_read_ahead, BooleanParser, "Give each open spill file two read-ahead buffers.";

    "spark.serializer" => serializer, SerializerParser, "Java or Kryo, for an RDD's shuffles, spills and blocks.";
    "spark.serializer.objectStreamReset" => object_stream_reset, IntegerParser(-1..=INT_MAX), "Objects after which a Java stream rewrites its class descriptors. -1 disables resets.";
    "spark.shuffle.spill.initialMemoryThreshold" => initial_spill_threshold, SizeParser(0..=limits::MAX_MEMORY_BYTES), "The size at which an RDD's map or sorter first requests execution memory.";
    "spark.shuffle.spill.batchSize" => spill_batch_records, POSITIVE_INTEGER, "Entries in each stream of an RDD's spill file.";

    "spark.shuffle.compress" => shuffle_compress, BooleanParser, "Compress shuffle files and the shuffle writer's spills.";
    "spark.shuffle.spill.compress" => spill_compress, BooleanParser, "Compress the spills of sorts, aggregations and joins.";
    "spark.io.compression.codec" => codec, CodecParser, "lz4, zstd, snappy or lzf, which is emulated as snappy.";
    "spark.io.compression.lz4.blockSize" => lz4_block_size, SizeParser(64..=32 * MIB), "Bytes that LZ4 compresses at a time.";
    "spark.io.compression.snappy.blockSize" => snappy_block_size, SizeParser(KIB..=32 * MIB), "Bytes that Snappy compresses at a time.";
    "spark.io.compression.zstd.level" => zstd_level, IntegerParser(-131_072..=22), "The Zstandard level.";

    "spark.sql.codegen.aggregate.map.twolevel.enabled" => fast_map_enabled, BooleanParser, "Put a small fast map before a partial aggregation's main one.";
    "spark.sql.codegen.aggregate.fastHashMap.capacityBit" => fast_map_capacity_bits, IntegerParser(10..=30), "The base-2 logarithm of the fast map's row capacity.";
    FALLBACK_THRESHOLD = "spark.sql.objectHashAggregate.sortBased.fallbackThreshold" => object_fallback_keys, IntegerParser(0..=INT_MAX), "Keys at which collect_list and collect_set fall back to sorting.";
    "spark.sql.execution.replaceHashWithSortAgg" => replace_hash_with_sort_aggregate, BooleanParser, "Aggregate input that is already sorted without a map.";
    "spark.sql.ansi.enabled" => ansi_enabled, BooleanParser, "Fail on overflow, division by zero or an invalid cast, instead of wrapping or returning null.";

    BROADCAST_THRESHOLD = "spark.sql.autoBroadcastJoinThreshold" => auto_broadcast_threshold, SizeOrDisabledParser, "The largest join side that is broadcast without a hint. -1 disables it.";
    "spark.sql.maxBroadcastTableSize" => max_broadcast_table_size, POSITIVE_SIZE, "A broadcast of this size fails.";
    "spark.sql.join.preferSortMergeJoin" => prefer_sort_merge_join, BooleanParser, "Prefer a sort-merge join to a shuffled hash join.";
    JOIN_BUFFER_ROWS = "spark.sql.sortMergeJoinExec.buffer.in.memory.threshold" => join_buffer_heap_rows, IntegerParser(0..=INT_MAX), "Rows of one key that a sort-merge join keeps on the untracked heap.";
    JOIN_SPILL_ROWS = "spark.sql.sortMergeJoinExec.buffer.spill.threshold" => join_buffer_spill_rows, POSITIVE_INTEGER, "Rows of one key at which a sort-merge join spills.";
    WINDOW_BUFFER_ROWS = "spark.sql.windowExec.buffer.in.memory.threshold" => window_buffer_heap_rows, IntegerParser(0..=INT_MAX), "Rows of one key that a window keeps on the untracked heap.";
    WINDOW_SPILL_ROWS = "spark.sql.windowExec.buffer.spill.threshold" => window_buffer_spill_rows, POSITIVE_INTEGER, "Rows of one key at which a window spills.";
    "spark.sql.cartesianProductExec.buffer.in.memory.threshold" => cartesian_buffer_heap_rows, IntegerParser(0..=INT_MAX), "Rows of its right side that a Cartesian product keeps on the untracked heap.";
    "spark.sql.cartesianProductExec.buffer.spill.threshold" => cartesian_buffer_spill_rows, POSITIVE_INTEGER, "Rows of its right side at which a Cartesian product spills.";

    ADAPTIVE = "spark.sql.adaptive.enabled" => adaptive.enabled, BooleanParser, "Re-optimize the plan after each stage.";
    ADVISORY_SIZE = "spark.sql.adaptive.advisoryPartitionSizeInBytes" => adaptive.advisory_partition_size, POSITIVE_SIZE, "The target partition size of coalescing and skew splitting.";
    COALESCE = "spark.sql.adaptive.coalescePartitions.enabled" => adaptive.coalesce, BooleanParser, "Coalesce small adjacent partitions into one task.";
    "spark.sql.adaptive.coalescePartitions.parallelismFirst" => adaptive.parallelism_first, BooleanParser, "Coalesce to no fewer tasks than the default parallelism.";
    MIN_PARTITION_SIZE = "spark.sql.adaptive.coalescePartitions.minPartitionSize" => adaptive.min_partition_size, POSITIVE_SIZE, "The smallest coalesced partition.";
    "spark.sql.adaptive.coalescePartitions.minPartitionNum" => adaptive.min_partition_count, OptionalParser(PARTITION_COUNT), "The minimum partition count after coalescing.";
    INITIAL_PARTITIONS = "spark.sql.adaptive.coalescePartitions.initialPartitionNum" => adaptive.initial_partition_count, OptionalParser(PARTITION_COUNT), "Replaces spark.sql.shuffle.partitions while coalescing is on.";
    SKEW_JOIN = "spark.sql.adaptive.skewJoin.enabled" => adaptive.skew_join, BooleanParser, "Split the skewed partitions of a join.";
    SKEW_FACTOR = "spark.sql.adaptive.skewJoin.skewedPartitionFactor" => adaptive.skew_factor, DecimalParser(0.0..=f64::MAX, "of 0 or more"), "A skewed partition is more than this many times the median.";
    SKEW_THRESHOLD = "spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes" => adaptive.skew_threshold, NON_NEGATIVE_SIZE, "A skewed partition is also larger than this.";
    FORCE_SKEW_JOIN = "spark.sql.adaptive.forceOptimizeSkewedJoin" => adaptive.force_skew_join, BooleanParser, "Split a skewed join even if that adds a shuffle.";
    "spark.sql.adaptive.autoBroadcastJoinThreshold" => adaptive.broadcast_threshold, SizeOrDisabledParser, "The broadcast threshold for a join side measured at run time. By default the static threshold.";
    "spark.sql.adaptive.localShuffleReader.enabled" => adaptive.local_shuffle_reader, BooleanParser, "After a switch to a broadcast, read the other side by map task.";

    READER_BATCH_ROWS = "spark.sql.parquet.columnarReaderBatchSize" => parquet_batch_rows, POSITIVE_INTEGER, "Rows that the Parquet reader decodes at a time, on the untracked heap.";
    "spark.sql.orc.columnarReaderBatchSize" => orc_batch_rows, POSITIVE_INTEGER, "Rows that the ORC reader decodes at a time, in an imported application.";
    "spark.sql.execution.arrow.maxRecordsPerBatch" => arrow_batch_rows, IntegerParser(-INT_MAX..=INT_MAX), "Rows that a Python worker receives at a time, in an imported application. 0 or less is unlimited.";

    MAX_PARTITION_BYTES = "spark.sql.files.maxPartitionBytes" => files.max_partition_bytes, POSITIVE_SIZE, "The maximum input bytes per task, for a file table or a table with `bytes`.";
    "spark.sql.files.openCostInBytes" => files.open_cost, NON_NEGATIVE_SIZE, "The cost in bytes of each file when small files are packed into tasks.";
    "spark.sql.files.minPartitionNum" => files.min_partitions, OptionalParser(PARTITION_COUNT), "The minimum partition count of such a table. By default the default parallelism.";

    DYNAMIC_ALLOCATION = "spark.dynamicAllocation.enabled" => dynamic_allocation.enabled, BooleanParser, "Add executors while tasks are pending, and remove idle executors.";
    "spark.dynamicAllocation.minExecutors" => dynamic_allocation.least, EXECUTOR_COUNT, "The minimum executor count.";
    "spark.dynamicAllocation.initialExecutors" => dynamic_allocation.initial, OptionalParser(EXECUTOR_COUNT), "The initial executor count. By default the minimum.";
    "spark.dynamicAllocation.maxExecutors" => dynamic_allocation.most, POSITIVE_INTEGER, "The maximum executor count.";
    "spark.dynamicAllocation.executorAllocationRatio" => dynamic_allocation.ratio, DecimalParser(f64::MIN_POSITIVE..=1.0, "above 0 and at most 1"), "The fraction of a stage's tasks for which slots are requested.";
    "spark.dynamicAllocation.schedulerBacklogTimeout" => dynamic_allocation.backlog_ms, SECONDS, "How long tasks wait before the first request for executors.";
    "spark.dynamicAllocation.sustainedSchedulerBacklogTimeout" => dynamic_allocation.sustained_backlog_ms, OptionalParser(SECONDS), "The time between later requests, each twice as large. By default the same.";
    "spark.dynamicAllocation.executorIdleTimeout" => dynamic_allocation.idle_ms, SECONDS, "An executor without tasks or cached blocks is removed after this timeout.";
    "spark.dynamicAllocation.shuffleTracking.enabled" => dynamic_allocation.tracks_shuffles, BooleanParser, "Keep an executor while its shuffle files are needed.";

    SPECULATION = "spark.speculation" => speculation.enabled, BooleanParser, "Start a second copy of a slow task on another executor.";
    "spark.speculation.quantile" => speculation.quantile, DecimalParser(0.0..=1.0, "from 0 to 1"), "The fraction of a stage's tasks that must finish before speculation starts.";
    "spark.speculation.multiplier" => speculation.multiplier, DecimalParser(0.0..=f64::MAX, "of 0 or more"), "A slow task has run this many times the median.";
    "spark.speculation.minTaskRuntime" => speculation.least_runtime_ms, DurationParser { default_unit_ms: 1 }, "A slow task has also run this long.";
    "spark.speculation.efficiency.enabled" => speculation.checks_efficiency, BooleanParser, "Wait twice as long for a task that reads rows as fast as the others.";
}

/// Keys of the table that Spark 3.5 does not have.
pub(super) const SPARK_4_KEYS: [&str; 4] = [
    "spark.driver.minMemoryOverhead",
    "spark.executor.minMemoryOverhead",
    "spark.shuffle.spill.maxSizeInBytesForSpillThreshold",
    "spark.sql.maxBroadcastTableSize",
];

/// Must be last in [`KEYS`], since `-Xms` is compared with the parsed `spark.executor.memory`.
pub(super) const JAVA_OPTIONS: ConfKey = ConfKey {
    name: "spark.executor.extraJavaOptions",
    help: "Read, after spark.executor.defaultJavaOptions, for the collector, -Xms and -XX:-UseCompressedOops.",
    parse: |settings, text| {
        let options = JavaOptions::parse(text);
        if options.max_heap_bytes.is_some() {
            return Err("must not contain -Xmx, which Spark rejects\nhelp: set spark.executor.memory".into());
        }
        if let Some(bytes) = options.initial_heap_bytes.filter(|&bytes| bytes > settings.executor_memory) {
            return Err(format!(
                "has -Xms{}, above spark.executor.memory ({}), so the JVM would not start\n\
                 help: lower or remove -Xms",
                format_size(bytes),
                format_size(settings.executor_memory)
            )
            .into());
        }
        let is_fixed_heap = options.initial_heap_bytes == Some(settings.executor_memory);
        settings.collector = match options.collector {
            Some("Serial") => Collector::Serial,
            Some("Parallel" | "ParallelOld") if is_fixed_heap => Collector::ParallelFixedHeap,
            Some("Parallel" | "ParallelOld") => Collector::Parallel,
            _ => Collector::G1,
        };
        settings.allows_compressed_oops = options.allows_compressed_oops();
        Ok(())
    },
    format: |settings| {
        let options = JavaOptions {
            collector: Some(match settings.collector {
                Collector::G1 => "G1",
                Collector::Serial => "Serial",
                Collector::Parallel | Collector::ParallelFixedHeap => "Parallel",
            }),
            initial_heap_bytes: (settings.collector == Collector::ParallelFixedHeap)
                .then_some(settings.executor_memory),
            disables_compressed_oops: !settings.allows_compressed_oops,
            ..JavaOptions::default()
        };
        Some(options.to_string())
    },
};

/// Spark prepends this key's value to that of [`JAVA_OPTIONS`].
pub(super) const DEFAULT_JAVA_OPTIONS: &str = "spark.executor.defaultJavaOptions";

impl Settings {
    /// Every modelled key that has a value, formatted in Spark's syntax.
    pub fn resolved(&self) -> std::collections::BTreeMap<String, String> {
        KEYS.iter()
            .filter(|key| self.version.supports_key(key))
            .filter_map(|key| Some((key.name.to_owned(), (key.format)(self)?)))
            .collect()
    }
}

impl SparkVersion {
    pub(crate) fn supports_key(self, key: &ConfKey) -> bool {
        self != Self::V3_5 || !SPARK_4_KEYS.contains(&key.name)
    }
}
