//! The Spark keys that apply a candidate.

use std::collections::BTreeMap;

use super::candidate::Candidate;
use super::candidate::Dimension::{self, *};
use super::job::TuningJob;
use super::workload::Workload;
use crate::conf::{ClusterManager, format_size};
use crate::units::MIB;

const CORES_KEY: &str = "spark.executor.cores";
const TOTAL_CORES_KEY: &str = "spark.cores.max";
const INSTANCES_KEY: &str = "spark.executor.instances";
const MIN_EXECUTORS_KEY: &str = "spark.dynamicAllocation.minExecutors";
const INITIAL_EXECUTORS_KEY: &str = "spark.dynamicAllocation.initialExecutors";
const MAX_EXECUTORS_KEY: &str = "spark.dynamicAllocation.maxExecutors";
const HEAP_KEY: &str = "spark.executor.memory";
const TESTING_MEMORY_KEY: &str = "spark.testing.memory";
const OFF_HEAP_KEY: &str = "spark.memory.offHeap.size";
const OVERHEAD_KEY: &str = "spark.executor.memoryOverhead";
pub(super) const DRIVER_MEMORY_KEY: &str = "spark.driver.memory";
const MAX_RESULT_SIZE_KEY: &str = "spark.driver.maxResultSize";
const FRACTION_KEY: &str = "spark.memory.fraction";
const STORAGE_FRACTION_KEY: &str = "spark.memory.storageFraction";
const SHUFFLE_PARTITIONS_KEY: &str = "spark.sql.shuffle.partitions";
const INITIAL_PARTITIONS_KEY: &str = "spark.sql.adaptive.coalescePartitions.initialPartitionNum";
pub(super) const PARALLELISM_KEY: &str = "spark.default.parallelism";
const ADVISORY_SIZE_KEY: &str = "spark.sql.adaptive.advisoryPartitionSizeInBytes";
const SPLIT_SIZE_KEY: &str = "spark.sql.files.maxPartitionBytes";
const STATIC_BROADCAST_KEY: &str = "spark.sql.autoBroadcastJoinThreshold";
const ADAPTIVE_BROADCAST_KEY: &str = "spark.sql.adaptive.autoBroadcastJoinThreshold";

/// By key: its value, and the dimension that decides it.
pub(super) type Conf = BTreeMap<&'static str, (String, Dimension)>;

impl TuningJob<'_> {
    /// Whether adaptive execution coalesces shuffle partitions.
    pub fn is_coalescing_enabled(&self) -> bool {
        let adaptive = &self.get_settings().adaptive;
        adaptive.enabled && adaptive.coalesce
    }

    /// The key that sets the partition count of a SQL shuffle.
    pub fn get_partition_key(&self) -> &'static str {
        let has_initial_count = self.get_settings().adaptive.initial_partition_count.is_some();
        if self.is_coalescing_enabled() && has_initial_count {
            INITIAL_PARTITIONS_KEY
        } else {
            SHUFFLE_PARTITIONS_KEY
        }
    }

    /// The keys that decide `dimension`.
    pub fn list_keys(&self, dimension: Dimension) -> Vec<&'static str> {
        match dimension {
            Executors => {
                vec![
                    INSTANCES_KEY,
                    TOTAL_CORES_KEY,
                    MIN_EXECUTORS_KEY,
                    INITIAL_EXECUTORS_KEY,
                    MAX_EXECUTORS_KEY,
                ]
            }
            Cores => vec![CORES_KEY, TOTAL_CORES_KEY],
            Heap => vec![HEAP_KEY, TESTING_MEMORY_KEY],
            OffHeap => vec![OFF_HEAP_KEY],
            Overhead => vec![OVERHEAD_KEY, "spark.executor.memoryOverheadFactor"],
            Fraction => vec![FRACTION_KEY],
            StorageFraction => vec![STORAGE_FRACTION_KEY],
            Partitions => vec![self.get_partition_key(), PARALLELISM_KEY],
            AdvisorySize => vec![ADVISORY_SIZE_KEY],
            SplitSize => vec![SPLIT_SIZE_KEY],
            BroadcastThreshold => vec![STATIC_BROADCAST_KEY, ADAPTIVE_BROADCAST_KEY],
            DriverHeap => vec![DRIVER_MEMORY_KEY],
            MaxResultSize => vec![MAX_RESULT_SIZE_KEY],
        }
    }

    /// The keys that apply `candidate` to `workload`: those of the executor's size and partitions, and any other
    /// that changes. Omits keys that the application's code overrides, since `--conf` has no effect on them.
    pub fn build_conf(&self, workload: &Workload<'_>, candidate: &Candidate) -> Conf {
        let (settings, current) = (&workload.scenario.settings, &workload.current);
        let is_changed = |dimension: Dimension| candidate[dimension] != current[dimension];
        let mut conf = Conf::new();
        let mut add_entry = |is_applicable: bool, key, dimension, value: u64| {
            conf.extend(is_applicable.then(|| (key, (format_value(dimension, value), dimension))));
        };
        for (is_applicable, key, dimension) in [
            (true, CORES_KEY, Cores),
            (true, HEAP_KEY, Heap),
            (true, FRACTION_KEY, Fraction),
            (true, STORAGE_FRACTION_KEY, StorageFraction),
            (candidate[OffHeap] > 0, OFF_HEAP_KEY, OffHeap),
            (self.is_coalescing_enabled(), ADVISORY_SIZE_KEY, AdvisorySize),
            (is_changed(Partitions) && self.varies_rdd_partitions(), PARALLELISM_KEY, Partitions),
            (is_changed(Overhead) && candidate[Overhead] > 0, OVERHEAD_KEY, Overhead),
            (is_changed(SplitSize), SPLIT_SIZE_KEY, SplitSize),
            (is_changed(DriverHeap) && candidate[DriverHeap] > 0, DRIVER_MEMORY_KEY, DriverHeap),
            (is_changed(MaxResultSize), MAX_RESULT_SIZE_KEY, MaxResultSize),
            (is_changed(BroadcastThreshold), ADAPTIVE_BROADCAST_KEY, BroadcastThreshold),
            // The static threshold is never raised: it applies to size estimates, which can be far too low.
            (
                is_changed(BroadcastThreshold)
                    && Some(candidate[BroadcastThreshold]) < settings.auto_broadcast_threshold,
                STATIC_BROADCAST_KEY,
                BroadcastThreshold,
            ),
        ] {
            add_entry(is_applicable, key, dimension, candidate[dimension]);
        }

        let sql_partition_count = if self.varies_sql_partitions() { candidate } else { current }[Partitions];
        let is_overridden =
            !self.partition_sources.follows_sql_key && self.partition_sources.has_explicit_count();
        add_entry(!is_overridden, self.get_partition_key(), Partitions, sql_partition_count);

        let (allocation, executor_count) = (settings.dynamic_allocation, candidate[Executors]);
        // Dynamic allocation requests executors for pending tasks, so another task count needs a limit.
        let changes_tasks =
            [Executors, Cores, Partitions, AdvisorySize, SplitSize].into_iter().any(is_changed);
        // With dynamic allocation the key gives only the initial count, which must not exceed the limit.
        let sets_instances = if allocation.enabled {
            u64::from(settings.executor_instances) > executor_count
        } else {
            executor_count > 1 || settings.is_cluster()
        };
        add_entry(sets_instances, INSTANCES_KEY, Executors, executor_count);
        // A standalone master ignores `spark.executor.instances`, and grants cores up to this limit.
        let limits_cores = workload.scenario.conf.contains_key(TOTAL_CORES_KEY)
            || settings.container.manager == Some(ClusterManager::Standalone);
        add_entry(
            limits_cores && (changes_tasks || !allocation.enabled),
            TOTAL_CORES_KEY,
            Executors,
            candidate.total_cores(),
        );
        for (is_applicable, key) in [
            (changes_tasks, MAX_EXECUTORS_KEY),
            (u64::from(allocation.least) > executor_count, MIN_EXECUTORS_KEY),
            (allocation.initial.map(u64::from) > Some(executor_count), INITIAL_EXECUTORS_KEY),
        ] {
            add_entry(
                allocation.enabled && is_applicable && !self.is_fixed(key),
                key,
                Executors,
                executor_count,
            );
        }

        if let Some(bytes) = workload.build_settings(candidate).system_memory.filter(|_| is_changed(Heap)) {
            conf.insert(TESTING_MEMORY_KEY, (bytes.next_multiple_of(MIB).to_string(), Heap));
        }
        conf.retain(|key, _| !self.session_keys.contains(*key));
        conf
    }

    /// The entries of the conf of `candidate` whose values are not the current ones.
    pub fn build_changed_conf(&self, candidate: &Candidate) -> Conf {
        let current_conf = self.build_conf(self.get_primary(), &self.current);
        let mut conf = self.build_conf(self.get_primary(), candidate);
        conf.retain(|key, entry| current_conf.get(key) != Some(entry));
        conf
    }

    /// The value of `key` under the current settings. `None` if it has none.
    pub fn get_current_value(&self, key: &str) -> Option<String> {
        let entry = self.build_conf(self.get_primary(), &self.current).remove(key);
        entry.map(|(value, _)| value).or_else(|| self.get_settings().resolved().remove(key))
    }
}

/// The entries of `conf` as `KEY=VALUE`.
pub(super) fn format_assignments(conf: &Conf) -> Vec<String> {
    conf.iter().map(|(key, (value, _))| format!("{key}={value}")).collect()
}

fn format_value(dimension: Dimension, value: u64) -> String {
    match dimension {
        Executors | Cores | Partitions => value.to_string(),
        Fraction | StorageFraction => (value as f64 / super::candidate::FRACTION_SCALE).to_string(),
        BroadcastThreshold if value == 0 => "-1".to_owned(),
        _ => format_size(value),
    }
}
