//! The live size at which each collector throws `OutOfMemoryError`, which depends on the largest array.

use super::UntrackedAllocation;
use crate::calibration::{
    BROADCAST_ARRAY_FRACTION, CLOSURE_ARRAY_FRACTION, COMPACTED_RISK_FACTOR, FRAGMENTATION_FACTOR,
    FRAGMENTATION_RISK_FACTOR, HEAP_BASE_BYTES, LARGE_OBJECT_DIVISOR,
};
use crate::conf::{Collector, Settings};
use crate::metrics::HeapConsumer;

/// The first version in which G1's last full collection moves humongous objects (JDK-8191565).
const COMPACTING_JAVA_VERSION: u32 = 21;

/// Where a collector can place a large array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapGeometry {
    /// G1 before Java 21: in contiguous free regions, between humongous objects that never move.
    PinnedRegions,
    /// G1 from Java 21: in any free regions, after a full collection.
    CompactedRegions,
    /// The Parallel and Serial collectors: entirely in the old generation, or entirely in eden.
    Generations {
        old_bytes: u64,
        /// The size of eden when both survivor spaces have grown to their maximum.
        min_eden_bytes: u64,
    },
}

/// The live sizes, excluding Spark's own objects, between which a run can succeed or fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapLimits {
    /// No failure is expected up to this size.
    pub safe_bytes: u64,
    /// A failure is predicted above this size.
    pub failure_bytes: u64,
}

/// The largest array that is being allocated.
#[derive(Clone, Copy, Debug, Default)]
pub struct LargestArray {
    bytes: f64,
    /// The fraction of `bytes` that counts toward the fragmentation of G1's regions.
    fragmenting_fraction: f64,
    /// The other consumers that are large enough to allocate such an array at the same time.
    concurrent_count: f64,
}

impl LargestArray {
    /// `None` if `allocations` is empty.
    pub(super) fn find(allocations: &[UntrackedAllocation]) -> Option<Self> {
        let largest = allocations.iter().max_by_key(|allocation| allocation.size.max_array_bytes)?;
        let min_bytes = largest.size.max_array_bytes / LARGE_OBJECT_DIVISOR;
        let large_count = allocations.iter().filter(|allocation| allocation.size.bytes >= min_bytes).count();
        Some(Self {
            bytes: largest.size.max_array_bytes as f64,
            fragmenting_fraction: match largest.consumer {
                HeapConsumer::BroadcastRelation => BROADCAST_ARRAY_FRACTION,
                HeapConsumer::DeserializedClosure => CLOSURE_ARRAY_FRACTION,
                _ => 1.0,
            },
            concurrent_count: large_count.saturating_sub(1) as f64,
        })
    }
}

impl HeapGeometry {
    /// The geometry of a JVM with `-Xmx` of `xmx`, and the default `NewRatio` and survivor ratios.
    pub(super) fn new(settings: &Settings, xmx: u64) -> Self {
        let young_bytes = xmx / 3;
        let min_eden_bytes = match settings.collector {
            Collector::G1 if settings.java_version >= COMPACTING_JAVA_VERSION => {
                return Self::CompactedRegions;
            }
            Collector::G1 => return Self::PinnedRegions,
            Collector::Serial => young_bytes / 10 * 8,
            Collector::Parallel | Collector::ParallelFixedHeap => young_bytes / 3,
        };
        Self::Generations { old_bytes: xmx - young_bytes, min_eden_bytes }
    }

    /// The limits while `array` is allocated. `heap_bytes` is `Runtime.maxMemory`.
    pub fn compute_limits(self, heap_bytes: u64, array: Option<LargestArray>) -> HeapLimits {
        let LargestArray { bytes: array_bytes, fragmenting_fraction, concurrent_count } =
            array.unwrap_or_default();
        let subtract_arrays =
            |count: f64| heap_bytes.saturating_sub((count * fragmenting_fraction * array_bytes) as u64);
        let (safe_bytes, failure_bytes) = match self {
            Self::PinnedRegions => (
                subtract_arrays(FRAGMENTATION_RISK_FACTOR + concurrent_count),
                subtract_arrays(FRAGMENTATION_FACTOR),
            ),
            Self::CompactedRegions => (subtract_arrays(COMPACTED_RISK_FACTOR + concurrent_count), heap_bytes),
            Self::Generations { old_bytes, min_eden_bytes } => {
                // Retained objects grow both survivor spaces to their maximum.
                let fits_eden = array_bytes <= min_eden_bytes as f64;
                let capacity_bytes = (old_bytes + if fits_eden { min_eden_bytes } else { 0 }).min(heap_bytes);
                let margin_bytes = ((COMPACTED_RISK_FACTOR + concurrent_count) * array_bytes) as u64;
                (capacity_bytes.saturating_sub(margin_bytes), capacity_bytes)
            }
        };
        let [safe_bytes, failure_bytes] =
            [safe_bytes, failure_bytes].map(|bytes| bytes.saturating_sub(HEAP_BASE_BYTES));
        HeapLimits { safe_bytes, failure_bytes }
    }
}
