//! How Spark divides an executor's memory at start-up.

use super::{ARRAY_HEADER_BYTES, G1Regions, HeapGeometry};
use crate::conf::{Collector, Settings};
use crate::units::{KIB, MIB};

/// Spark's `MemoryMode`. Each mode has a separate unified pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryMode {
    /// `ON_HEAP`: the pool that `spark.memory.fraction` sizes.
    OnHeap,
    /// `OFF_HEAP`: the pool that `spark.memory.offHeap.size` sizes.
    OffHeap,
}

/// The size of a unified pool and of its storage region, in which execution cannot evict blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolSize {
    pub bytes: u64,
    pub storage_region_bytes: u64,
}

impl PoolSize {
    /// `storage_fraction` is `spark.memory.storageFraction`.
    pub fn new(bytes: u64, storage_fraction: f64) -> Self {
        Self { bytes, storage_region_bytes: (bytes as f64 * storage_fraction) as u64 }
    }
}

/// The heap, pool and page sizes that Spark derives from its configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLayout {
    /// `Runtime.maxMemory`: the part of `-Xmx` that the collector lets a program use.
    pub heap_bytes: u64,
    /// The G1 region size, which determines the padding of humongous arrays.
    pub g1_regions: G1Regions,
    /// Determines the live size at which the heap is exhausted.
    pub heap_geometry: HeapGeometry,
    /// Determines the size of a cached table's arrays, and so their G1 padding.
    pub cache_batch_rows: u64,
    /// Spark's `systemMemory`. Differs from `heap_bytes` under `spark.testing.memory` and in a replay.
    pub system_bytes: u64,
    /// `spark.testing.reservedMemory`, by default 300 MiB. 0 in the layout for a broadcast.
    pub reserved_bytes: u64,
    /// `spark.memory.fraction` of `system_bytes - reserved_bytes`.
    pub on_heap: PoolSize,
    /// The pool of `spark.memory.offHeap.size`.
    pub off_heap: PoolSize,
    /// The pool from which pages and pointer arrays are allocated.
    pub mode: MemoryMode,
    /// `spark.buffer.pageSize`, or the size derived from the pool size and the core count.
    pub page_bytes: u64,
}

impl MemoryLayout {
    /// An executor's layout, as `UnifiedMemoryManager.getMaxMemory` computes it.
    pub fn new(settings: &Settings) -> Self {
        let heap_bytes = compute_max_memory(settings.executor_memory, settings.collector);
        let logged_bytes = settings
            .usable_heap_share
            .map(|fraction| (fraction * settings.executor_memory as f64).round() as u64);
        let system_bytes = settings.system_memory.or(logged_bytes).unwrap_or(heap_bytes);
        let usable_bytes = system_bytes.saturating_sub(settings.reserved_memory);
        let on_heap =
            PoolSize::new((usable_bytes as f64 * settings.memory_fraction) as u64, settings.storage_fraction);
        let off_heap = PoolSize::new(settings.off_heap_size, settings.storage_fraction);
        let mode = if settings.off_heap_enabled { MemoryMode::OffHeap } else { MemoryMode::OnHeap };
        let pool_size = if settings.off_heap_enabled { off_heap } else { on_heap };
        Self {
            heap_bytes,
            g1_regions: G1Regions::new(heap_bytes, settings.collector),
            heap_geometry: HeapGeometry::new(settings, settings.executor_memory),
            cache_batch_rows: settings.cache_batch_rows,
            system_bytes,
            reserved_bytes: settings.reserved_memory,
            on_heap,
            off_heap,
            mode,
            page_bytes: compute_page_bytes(settings, pool_size, mode, settings.executor_cores),
        }
    }

    /// The layout of the private on-heap memory manager with which the driver builds a broadcast relation.
    pub fn for_broadcast(settings: &Settings) -> Self {
        let xmx = settings.driver_memory.unwrap_or(settings.executor_memory);
        let heap_bytes = compute_max_memory(xmx, settings.collector);
        let max_bytes =
            if settings.behavior().limits_broadcast_build_to_heap { heap_bytes } else { i64::MAX as u64 };
        let on_heap = PoolSize::new(max_bytes, 0.5);
        Self {
            heap_bytes,
            g1_regions: G1Regions::new(heap_bytes, settings.collector),
            heap_geometry: HeapGeometry::new(settings, xmx),
            cache_batch_rows: settings.cache_batch_rows,
            system_bytes: heap_bytes,
            reserved_bytes: 0,
            on_heap,
            off_heap: PoolSize::new(0, 0.0),
            mode: MemoryMode::OnHeap,
            page_bytes: compute_page_bytes(settings, on_heap, MemoryMode::OnHeap, 1),
        }
    }

    /// The minimum system memory with which Spark starts: 1.5 times `reserved_bytes`.
    pub fn min_system_bytes(&self) -> u64 {
        (self.reserved_bytes as f64 * 1.5).ceil() as u64
    }

    /// User memory: the system memory outside the reserved memory and the pool, for untracked objects.
    pub fn user_bytes(&self) -> u64 {
        self.system_bytes.saturating_sub(self.reserved_bytes + self.on_heap.bytes)
    }

    /// The size of the unified pool of `mode`.
    pub fn get_pool_size(&self, mode: MemoryMode) -> PoolSize {
        match mode {
            MemoryMode::OnHeap => self.on_heap,
            MemoryMode::OffHeap => self.off_heap,
        }
    }
}

/// `Runtime.maxMemory` for `xmx`. The Serial and Parallel collectors exclude one survivor space.
/// The formulas are fitted to OpenJDK 17 at six sizes from 450m to 4g.
fn compute_max_memory(xmx: u64, collector: Collector) -> u64 {
    let heap_bytes = xmx.next_multiple_of(2 * MIB);
    let get_survivor_bytes = |divisor: u64, alignment: u64| {
        let young_bytes = heap_bytes / 3 / alignment * alignment;
        young_bytes / divisor / alignment * alignment
    };
    heap_bytes
        - match collector {
            Collector::G1 => 0,
            Collector::Serial => get_survivor_bytes(10, 64 * KIB),
            Collector::Parallel => get_survivor_bytes(3, 512 * KIB),
            Collector::ParallelFixedHeap => get_survivor_bytes(8, 512 * KIB),
        }
}

fn compute_page_bytes(settings: &Settings, pool_size: PoolSize, mode: MemoryMode, core_count: u32) -> u64 {
    let bytes_per_core = (pool_size.bytes - pool_size.storage_region_bytes) / u64::from(core_count);
    let power_of_two = (bytes_per_core / 16).next_power_of_two().clamp(MIB, 64 * MIB);
    let has_header = mode == MemoryMode::OnHeap && settings.collector == Collector::G1;
    settings.page_size.unwrap_or(power_of_two - if has_header { ARRAY_HEADER_BYTES } else { 0 })
}
