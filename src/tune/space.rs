//! The limits of a search, and the range of each setting within them.

use strum::VariantArray;

use super::candidate::Dimension::{self, *};
use super::candidate::{Candidate, FRACTION_SCALE};
use super::conf::DRIVER_MEMORY_KEY;
use super::job::TuningJob;
use crate::conf::limits::MAX_EXECUTORS;
use crate::units::{GIB, MIB};

pub(super) const MIN_HEAP_BYTES: u64 = 512 * MIB;
/// The model does not count a task's own objects and buffers, so no heap is reduced below this per core. For a
/// log, which does not show what the application's code allocates, it is added to [`MIN_HEAP_BYTES`].
const MIN_HEAP_BYTES_PER_CORE: u64 = 256 * MIB;
/// A log's heap also keeps this much per core. Real runs have checked less only on one or two cores.
const MIN_LOGGED_HEAP_BYTES_PER_CORE: u64 = 512 * MIB;
const MIN_OFF_HEAP_BYTES: u64 = 64 * MIB;
/// The maximum size of each heap, of the overhead and of the off-heap pool.
pub(super) const MAX_MEMORY_BYTES: u64 = 64 * GIB;
/// A log does not show what the driver's code allocates, so its heap keeps this size and a quarter of its own.
const MIN_LOGGED_DRIVER_BYTES: u64 = 2 * GIB;
const MAX_EXECUTOR_CORES: u64 = 8;
/// Without node limits, the cluster has at most this multiple of the current cores.
const MAX_CLUSTER_GROWTH: u64 = 16;
/// The minimum partition size, since the model has no cost for fetching many small blocks.
const MIN_PARTITION_BYTES: u64 = 32 * MIB;
const MAX_PARTITIONS: u64 = 100_000;
/// Spark's default, and the maximum for which its shuffle writer needs no execution memory.
const DEFAULT_PARTITIONS: u64 = 200;
const DEFAULT_HEADROOM: f64 = 0.2;

/// The resources that advice may use. The default has no resource limit and 20% headroom.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The cluster's nodes. With `None`, local mode keeps its cores, and a cluster gets more only for the
    /// objective `time` or a deadline: up to 16 times as many.
    pub nodes: Option<Nodes>,
    /// The maximum total container memory of all executors, in bytes.
    pub memory_budget: Option<u64>,
    /// The fraction by which the data may grow.
    pub headroom: f64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { nodes: None, memory_budget: None, headroom: DEFAULT_HEADROOM }
    }
}

/// Identical cluster nodes.
#[derive(Clone, Copy, Debug)]
pub struct Nodes {
    /// The maximum number of nodes.
    pub count: u32,
    /// The cores available to executors on each node.
    pub cores: u32,
    /// The memory available to executors on each node.
    pub memory_bytes: u64,
}

impl Limits {
    /// The maximum total container memory of all executors.
    pub(super) fn get_max_memory_bytes(&self) -> u64 {
        let total_node_bytes = self.nodes.map(|nodes| nodes.memory_bytes.saturating_mul(nodes.count.into()));
        total_node_bytes.into_iter().chain(self.memory_budget).min().unwrap_or(u64::MAX)
    }
}

impl TuningJob<'_> {
    /// The number of nodes that `candidate` needs. `None` without nodes, or if an executor exceeds one.
    pub fn count_nodes(&self, candidate: &Candidate) -> Option<u32> {
        let nodes = self.limits.nodes?;
        let container_bytes = self.get_primary().build_container(candidate).bytes();
        let per_node_count =
            (u64::from(nodes.cores) / candidate[Cores]).min(nodes.memory_bytes / container_bytes);
        (per_node_count > 0).then(|| candidate[Executors].div_ceil(per_node_count) as u32)
    }

    /// Whether the containers of `candidate` fit the budget and the nodes.
    pub fn is_within_limits(&self, candidate: &Candidate) -> bool {
        self.compute_memory_bytes(candidate) <= self.limits.get_max_memory_bytes()
            && self
                .limits
                .nodes
                .is_none_or(|nodes| self.count_nodes(candidate).is_some_and(|count| count <= nodes.count))
    }

    /// Whether the job runs in local mode, and no nodes are given for it to move to.
    pub fn stays_in_local_mode(&self) -> bool {
        !self.get_settings().is_cluster() && self.limits.nodes.is_none()
    }

    /// The minimum and maximum of `dimension`, given the earlier dimensions of `candidate`.
    fn get_range(&self, dimension: Dimension, candidate: &Candidate) -> (u64, u64) {
        let (current, settings) = (&self.current, self.get_settings());
        let scale_fractions =
            |min: f64, max: f64| ((min * FRACTION_SCALE) as u64, (max * FRACTION_SCALE) as u64);
        let (min, max) = match dimension {
            Executors if self.stays_in_local_mode() => (1, 1),
            Executors => {
                // Otherwise one executor means local mode.
                let keeps_driver = settings.dynamic_allocation.enabled
                    || settings.container.manager.is_some()
                        && self.get_primary().scenario.conf.contains_key(DRIVER_MEMORY_KEY);
                let max_core_count =
                    self.limits.nodes.map_or(MAX_CLUSTER_GROWTH * current.total_cores(), |_| u64::MAX);
                (
                    if keeps_driver { 1 } else { 2 },
                    (max_core_count / candidate[Cores]).min(MAX_EXECUTORS.into()),
                )
            }
            Cores => {
                let max_count = if self.stays_in_local_mode() { 0 } else { MAX_EXECUTOR_CORES };
                (settings.task_cpus.ceil() as u64, max_count)
            }
            Heap => {
                let task_bytes = MIN_HEAP_BYTES_PER_CORE * candidate[Cores];
                let min_bytes = if self.is_imported() {
                    (MIN_HEAP_BYTES + task_bytes).max(MIN_LOGGED_HEAP_BYTES_PER_CORE * candidate[Cores])
                } else {
                    MIN_HEAP_BYTES.max(task_bytes)
                };
                if candidate[Cores] > current[Cores] {
                    return (min_bytes, MAX_MEMORY_BYTES.max(current[Heap]).max(min_bytes));
                }
                (min_bytes, MAX_MEMORY_BYTES)
            }
            OffHeap => (MIN_OFF_HEAP_BYTES, MAX_MEMORY_BYTES),
            Overhead | MaxResultSize => (0, MAX_MEMORY_BYTES),
            // Real jobs allocate unmodelled heap objects, and a log does not show how many.
            Fraction => scale_fractions(0.3, if self.is_imported() { 0.6 } else { 0.75 }),
            StorageFraction => scale_fractions(0.2, 0.8),
            Partitions => {
                let max_count =
                    (self.shuffle_bytes / MIN_PARTITION_BYTES).clamp(DEFAULT_PARTITIONS, MAX_PARTITIONS);
                (candidate.total_cores(), max_count.max(candidate.total_cores()))
            }
            AdvisorySize => (4 * MIB, 256 * MIB),
            SplitSize => (16 * MIB, 512 * MIB),
            BroadcastThreshold => (0, if settings.adaptive.enabled { 64 * MIB } else { 0 }),
            DriverHeap if candidate[Executors] == 1 && !settings.is_cluster() => return (0, 0),
            // In local mode the driver had the executor's heap.
            DriverHeap if !settings.is_cluster() => {
                let min_bytes = if self.is_imported() { current[Heap].max(GIB) } else { GIB };
                return (min_bytes, MAX_MEMORY_BYTES.max(min_bytes));
            }
            DriverHeap if self.is_imported() => {
                (MIN_LOGGED_DRIVER_BYTES.max(current[DriverHeap] / 4 / MIB * MIB), MAX_MEMORY_BYTES)
            }
            DriverHeap => (GIB, MAX_MEMORY_BYTES),
        };
        (min.min(current[dimension]), max.max(current[dimension]))
    }

    /// The nearest candidate that keeps every fixed key, and has each other setting within its range and the limits.
    /// If even the minimum heap exceeds the limits, the result does too.
    pub fn constrain(&self, mut candidate: Candidate) -> Candidate {
        let other_dimensions =
            Dimension::VARIANTS.iter().filter(|dimension| ![Cores, Executors].contains(dimension));
        for &dimension in [Cores, Executors].iter().chain(other_dimensions) {
            let (min, max) = self.get_range(dimension, &candidate);
            let value = candidate[dimension].clamp(min, max);
            candidate[dimension] = match (dimension, self.limits.nodes) {
                _ if !self.varies_dimension(dimension) => self.current[dimension],
                (Cores, Some(nodes)) => value.min(nodes.cores.into()),
                (Executors, Some(nodes)) => {
                    value.min(u64::from(nodes.cores) / candidate[Cores] * u64::from(nodes.count)).max(1)
                }
                _ => self.limit_task_size(dimension, value),
            };
        }
        let min_heap_bytes =
            if self.varies_dimension(Heap) { self.get_range(Heap, &candidate).0 } else { u64::MAX };
        loop {
            let result = self.constrain_overhead(candidate);
            if self.is_within_limits(&result) || candidate[Heap] <= min_heap_bytes {
                return result;
            }
            let step = Heap.get_step(candidate[Heap] - 1);
            candidate[Heap] = ((candidate[Heap] - 1) / step * step).max(min_heap_bytes);
        }
    }

    /// Memory that a log does not bound can grow with a task's input and depend on the plan, so neither may.
    fn limit_task_size(&self, dimension: Dimension, value: u64) -> u64 {
        self.workloads.iter().filter(|workload| !workload.is_bounded()).fold(value, |value, workload| {
            let logged_value = Candidate::new(&workload.logged_settings, 1)[dimension];
            match dimension {
                Partitions => value.max(logged_value),
                AdvisorySize | SplitSize => value.min(logged_value),
                BroadcastThreshold => self.current[dimension],
                _ => value,
            }
        })
    }

    /// Raises a changed overhead to Spark's default. A log does not show how much of its overhead an application
    /// needs, so that keeps its size for each core, although Spark would derive less from a smaller heap.
    fn constrain_overhead(&self, candidate: Candidate) -> Candidate {
        if !self.varies_dimension(Overhead) {
            return candidate;
        }
        let primary = self.get_primary();
        let derived_bytes = primary.build_container(&candidate.with(Overhead, 0)).overhead_bytes;
        let logged = Candidate::new(&primary.logged_settings, 1);
        let keeps_overhead =
            self.is_imported() && (self.get_settings().container.is_enforced() || logged[Overhead] > 0);
        let logged_mib = u64::from(keeps_overhead) * primary.build_container(&logged).overhead_bytes / MIB;
        let min_bytes = (logged_mib * candidate[Cores].max(logged[Cores])).div_ceil(logged[Cores]) * MIB;
        let bytes = match candidate[Overhead] {
            0 if derived_bytes >= min_bytes => 0,
            bytes if bytes == self.current[Overhead] => bytes.max(min_bytes),
            bytes => bytes.max(min_bytes).max(derived_bytes),
        };
        candidate.with(Overhead, bytes)
    }

    /// `candidate` with `dimension` multiplied by `factor`. A derived overhead becomes explicit.
    pub fn scale_dimension(&self, candidate: Candidate, dimension: Dimension, factor: f64) -> Candidate {
        match dimension {
            Overhead if factor > 1.0 => candidate
                .with(Overhead, self.get_primary().build_container(&candidate).overhead_bytes.max(MIB))
                .scale(Overhead, factor),
            _ => candidate.scale(dimension, factor),
        }
    }

    /// The total of the smallest containers that the ranges allow, if that exceeds the limits.
    pub fn find_min_memory_bytes(&self) -> Option<u64> {
        let dimensions = [Executors, Cores, Heap, OffHeap];
        let smallest = self.constrain(
            dimensions.into_iter().fold(self.current, |smallest, dimension| smallest.with(dimension, 1)),
        );
        (!self.is_within_limits(&smallest)).then(|| self.compute_memory_bytes(&smallest))
    }
}
