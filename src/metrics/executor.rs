//! The metrics of an executor's pool, cache and heap.

use serde::{Deserialize, Serialize};

use super::HeapConsumer;

/// An executor's memory usage at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolSample {
    /// The logical time since the application started.
    pub clock_us: u64,
    /// The execution memory in use.
    pub execution_bytes: u64,
    /// The storage memory in use.
    pub storage_bytes: u64,
    /// The heap in use outside the pool.
    pub untracked_bytes: u64,
    /// Blocks evicted since the previous sample.
    pub evicted_blocks: u64,
}

/// The cached tables as Spark's Storage tab shows them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Storage {
    /// The number of cached partitions.
    pub cached_blocks: u64,
    /// "Size in Memory".
    pub memory_bytes: u64,
    /// "Size on Disk".
    pub disk_bytes: u64,
}

/// An estimate of peak JVM heap usage. The native and model engines both model it, since neither runs a JVM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HeapVerdict {
    /// The maximum heap size.
    pub heap_bytes: u64,
    /// Pages, cached blocks and untracked objects together.
    pub peak_bytes: u64,
    /// The part of the peak that Spark does not track.
    pub untracked_bytes: u64,
    /// The maximum amount by which buffers that have only an upper bound can exceed their modelled size.
    #[serde(skip_serializing_if = "super::is_default")]
    pub uncertain_bytes: u64,
    /// The additional heap with which the run would not have been at risk, if its pool stayed the same.
    #[serde(skip_serializing_if = "super::is_default")]
    pub shortfall_bytes: u64,
    /// The peak above which an `OutOfMemoryError` is predicted.
    pub limit_bytes: u64,
    /// Whether the peak is in the uncertainty range around the limit, where real runs can succeed or fail.
    pub at_risk: bool,
    /// Whether the heap is the driver's rather than an executor's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub of_driver: bool,
    /// The stored name of the largest untracked consumer at the peak.
    pub consumer: String,
    /// The size of `consumer` at the peak.
    pub consumer_bytes: u64,
    /// The key whose rows `consumer` buffered, if known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

impl HeapVerdict {
    /// The largest untracked consumer at the peak, if there was one.
    pub fn heap_consumer(&self) -> Option<HeapConsumer> {
        self.consumer.parse().ok()
    }

    /// Whether an `OutOfMemoryError` is predicted.
    pub fn is_past_limit(&self) -> bool {
        self.peak_bytes > self.limit_bytes
    }

    /// A sort key that increases with severity.
    pub fn danger(&self) -> (bool, bool, i128) {
        let is_past_limit = self.is_past_limit();
        (
            is_past_limit,
            self.at_risk != is_past_limit,
            i128::from(self.peak_bytes) - i128::from(self.limit_bytes),
        )
    }
}
