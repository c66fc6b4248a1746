//! The JVM heap model: tracked plus untracked usage, compared with the `OutOfMemoryError` threshold.

use super::{G1Regions, HeapGeometry, HeapLimits, LargestArray, MemoryLayout, TaskId};
use crate::calibration::{HEAP_BASE_BYTES, MERGE_OVERLAP_FRACTION, RISK_MARGIN_PER_UNTRACKED_BYTE};
use crate::metrics::{HeapConsumer, HeapVerdict};

/// Identifies an untracked allocation, and determines when it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapOwner {
    /// A task id and the index of one of its reservations.
    Task(TaskId, u32),
    Broadcast(u32),
    Driver,
}

/// A heap size, with the part that needs contiguous G1 regions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub bytes: u64,
    /// The part of `bytes` that is being allocated as a single array.
    pub max_array_bytes: u64,
    /// The amount by which the size can exceed `bytes`. It can put the heap at risk, but never exhausts it.
    pub uncertain_bytes: u64,
}

impl Footprint {
    /// A size of `bytes`, of which `max_array_bytes` are being allocated as one array.
    pub fn with_array(bytes: u64, max_array_bytes: u64) -> Self {
        Self { bytes, max_array_bytes, uncertain_bytes: 0 }
    }

    /// An expected size of `bytes` with an upper bound of `max_bytes`.
    pub fn from_range(bytes: f64, max_bytes: f64) -> Self {
        // Above any heap, and small enough for sums over all tasks.
        const MAX_BYTES: u64 = 1 << 46;
        let [bytes, max_bytes] = [bytes, max_bytes].map(|bytes| (bytes as u64).min(MAX_BYTES));
        Self { bytes, max_array_bytes: 0, uncertain_bytes: max_bytes.saturating_sub(bytes) }
    }
}

impl From<u64> for Footprint {
    fn from(bytes: u64) -> Self {
        Self::with_array(bytes, 0)
    }
}

/// Heap objects that Spark's memory manager does not track.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UntrackedAllocation {
    pub owner: HeapOwner,
    pub consumer: HeapConsumer,
    pub size: Footprint,
    /// The grouping or join key that the objects belong to.
    pub key: Option<String>,
}

/// The untracked allocations of one JVM, and its worst-case usage.
#[derive(Clone, Debug)]
pub struct JvmHeap {
    regions: G1Regions,
    geometry: HeapGeometry,
    allocations: Vec<UntrackedAllocation>,
    untracked: Footprint,
    worst_case: HeapVerdict,
    is_exhausted: bool,
}

impl JvmHeap {
    /// Creates an empty heap.
    pub fn new(layout: &MemoryLayout) -> Self {
        let &MemoryLayout { heap_bytes, g1_regions: regions, heap_geometry: geometry, .. } = layout;
        let limit_bytes = geometry.compute_limits(heap_bytes, None).failure_bytes;
        let worst_case = HeapVerdict { heap_bytes, limit_bytes, ..HeapVerdict::default() };
        Self {
            regions,
            geometry,
            allocations: Vec::new(),
            untracked: Footprint::default(),
            worst_case,
            is_exhausted: false,
        }
    }

    /// The G1 region size of this heap.
    pub fn regions(&self) -> G1Regions {
        self.regions
    }

    /// The total size of the current untracked allocations.
    pub fn untracked_bytes(&self) -> u64 {
        self.untracked.bytes
    }

    /// Replaces the previous allocation of `allocation.owner`.
    pub fn set_allocation(&mut self, allocation: UntrackedAllocation) {
        self.release(|owner| owner == allocation.owner);
        self.untracked.bytes += allocation.size.bytes;
        self.untracked.uncertain_bytes += allocation.size.uncertain_bytes;
        self.untracked.max_array_bytes = self.untracked.max_array_bytes.max(allocation.size.max_array_bytes);
        self.allocations.push(allocation);
    }

    /// Removes the allocations whose owner matches `should_release`.
    pub fn release(&mut self, should_release: impl Fn(HeapOwner) -> bool) {
        self.allocations.retain(|allocation| !should_release(allocation.owner));
        let iter_sizes = || self.allocations.iter().map(|allocation| allocation.size);
        self.untracked = Footprint {
            bytes: iter_sizes().map(|size| size.bytes).sum(),
            uncertain_bytes: iter_sizes().map(|size| size.uncertain_bytes).sum(),
            max_array_bytes: iter_sizes().map(|size| size.max_array_bytes).max().unwrap_or(0),
        };
    }

    /// Records the usage with `tracked_bytes` of pages and blocks, and up to `stale_bytes` of blocks that may not
    /// have been cleaned yet. Returns `false` if it exceeds the whole heap. A smaller excess over the limit
    /// shows only in [`Self::worst_case`].
    pub fn record_usage(&mut self, tracked_bytes: u64, stale_bytes: u64) -> bool {
        let Footprint { bytes: untracked_bytes, max_array_bytes, uncertain_bytes } = self.untracked;
        let racing_bytes = self.estimate_racing_bytes();
        let (untracked_bytes, uncertain_bytes) =
            (untracked_bytes - racing_bytes, uncertain_bytes + racing_bytes);
        let worst_case = &mut self.worst_case;
        let live_bytes = tracked_bytes + untracked_bytes;
        let array = (max_array_bytes > 0).then(|| LargestArray::find(&self.allocations)).flatten();
        let HeapLimits { safe_bytes, failure_bytes } =
            self.geometry.compute_limits(worst_case.heap_bytes, array);
        // A page that the JVM cannot allocate makes Spark spill, so pages alone do not exhaust a generation.
        let max_limit_bytes = worst_case.heap_bytes.saturating_sub(HEAP_BASE_BYTES);
        let limit_bytes = failure_bytes.max((tracked_bytes + HEAP_BASE_BYTES).min(max_limit_bytes));
        if live_bytes + worst_case.limit_bytes > worst_case.peak_bytes + limit_bytes {
            let largest_allocation = self
                .allocations
                .iter()
                .filter(|allocation| allocation.size.bytes > 0)
                .max_by_key(|allocation| allocation.size.bytes);
            (worst_case.peak_bytes, worst_case.untracked_bytes, worst_case.limit_bytes) =
                (live_bytes, untracked_bytes, limit_bytes);
            largest_allocation
                .map_or("", |allocation| allocation.consumer.into())
                .clone_into(&mut worst_case.consumer);
            worst_case.consumer_bytes = largest_allocation.map_or(0, |allocation| allocation.size.bytes);
            worst_case.key = largest_allocation.and_then(|allocation| allocation.key.clone());
        }
        // A failed page allocation makes Spark spill, so tracked memory adds no margin.
        let margin_bytes = (RISK_MARGIN_PER_UNTRACKED_BYTE * untracked_bytes as f64) as u64;
        let shortfall_bytes =
            (live_bytes + uncertain_bytes + stale_bytes + margin_bytes).saturating_sub(safe_bytes);
        let fits_heap = live_bytes <= worst_case.heap_bytes;
        self.is_exhausted |= !fits_heap;
        worst_case.shortfall_bytes = worst_case.shortfall_bytes.max(shortfall_bytes);
        worst_case.at_risk = !self.is_exhausted && worst_case.shortfall_bytes > 0;
        worst_case.uncertain_bytes = worst_case.uncertain_bytes.max(uncertain_bytes);
        fits_heap
    }

    /// The spill readers that may not be open, since concurrent tasks need not merge at the same time.
    fn estimate_racing_bytes(&self) -> u64 {
        let iter_readers = || {
            let readers = self
                .allocations
                .iter()
                .filter(|allocation| allocation.consumer == HeapConsumer::SpillReaders);
            readers.filter_map(|allocation| match allocation.owner {
                HeapOwner::Task(task_id, _) => Some((task_id, allocation.size.bytes)),
                _ => None,
            })
        };
        let Some((largest_id, _)) = iter_readers().max_by_key(|&(_, bytes)| bytes) else { return 0 };
        let other_sizes =
            iter_readers().filter(|&(task_id, _)| task_id != largest_id).map(|(_, bytes)| bytes);
        ((1.0 - MERGE_OVERLAP_FRACTION) * other_sizes.sum::<u64>() as f64) as u64
    }

    /// The recorded usage with the minimum headroom below the limit.
    pub fn worst_case(&self) -> &HeapVerdict {
        &self.worst_case
    }
}
