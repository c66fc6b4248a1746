//! The metrics of one task attempt.

use serde::{Deserialize, Serialize};

use super::{Consumer, FailureCause};

/// The metrics of one task attempt. Spill, peak and shuffle fields have the semantics of Spark's UI.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TaskResult {
    /// The partition index within the stage.
    pub partition: u32,
    /// The attempt number, from 0.
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// Whether the attempt failed.
    #[serde(skip_serializing_if = "is_default")]
    pub failed: bool,
    /// In Spark: why the attempt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_cause: Option<FailureCause>,
    /// The executor index.
    #[serde(skip_serializing_if = "is_default")]
    pub executor: u32,
    /// The start time since the application started: on the logical clock, or in Spark on the driver's clock.
    pub start_us: u64,
    /// The end time, on the same clock.
    pub end_us: u64,
    /// Measured in the native engine and in Spark; modelled in the model engine.
    pub run_ms: u64,

    /// The number of spills.
    pub spill_count: u64,
    /// "Spill (Memory)".
    pub memory_bytes_spilled: u64,
    /// "Spill (Disk)".
    pub disk_bytes_spilled: u64,
    /// "Peak Execution Memory".
    pub peak_execution_memory: u64,
    /// "Shuffle Write Size".
    pub shuffle_write_bytes: u64,
    /// "Shuffle Write Records".
    pub shuffle_write_records: u64,
    /// "Shuffle Read Size".
    pub shuffle_read_bytes: u64,
    /// "Shuffle Read Records".
    pub shuffle_read_records: u64,
    /// The bytes read from files and cached blocks. Only Spark reports it.
    #[serde(skip_serializing_if = "is_default")]
    pub input_bytes: u64,
    /// The records read from files and cached blocks. Only Spark reports it.
    #[serde(skip_serializing_if = "is_default")]
    pub input_records: u64,

    // Spark's UI does not show the remaining fields.
    /// The peak execution memory that the task had acquired at one time.
    #[serde(skip_serializing_if = "is_default")]
    pub true_peak_bytes: u64,
    /// The task's heap usage that Spark does not track.
    #[serde(skip_serializing_if = "is_default")]
    pub untracked_heap_bytes: u64,
    /// The spills in time order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spills: Vec<Spill>,
    /// The number of cached blocks that the task evicted.
    #[serde(skip_serializing_if = "is_default")]
    pub evicted_blocks: u64,
    /// The size of the evicted blocks.
    #[serde(skip_serializing_if = "is_default")]
    pub evicted_bytes: u64,
    /// The number of blocks read from the cache.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_hits: u64,
    /// The number of blocks recomputed because they were evicted or never stored.
    #[serde(skip_serializing_if = "is_default")]
    pub recomputed_blocks: u64,
    /// The number of blocks that did not fit in memory, at a storage level without disk.
    #[serde(skip_serializing_if = "is_default")]
    pub unstored_blocks: u64,
    /// The number of times that the task waited for other tasks to release memory.
    #[serde(skip_serializing_if = "is_default")]
    pub memory_waits: u64,
    /// The rows emitted by a task of a step's last stage.
    #[serde(skip_serializing_if = "is_default")]
    pub output_records: u64,
    /// The uncompressed size of those rows.
    #[serde(skip_serializing_if = "is_default")]
    pub output_bytes: u64,
}

impl TaskResult {
    /// The time for which the task occupied its slot.
    pub fn duration_us(&self) -> u64 {
        self.end_us.saturating_sub(self.start_us)
    }

    /// The bytes read from shuffles and from input.
    pub fn read_bytes(&self) -> u64 {
        self.shuffle_read_bytes.saturating_add(self.input_bytes)
    }

    /// The records read from shuffles and from input.
    pub fn read_records(&self) -> u64 {
        self.shuffle_read_records.saturating_add(self.input_records)
    }
}

/// One spill of a memory consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spill {
    /// The logical time since the application started.
    pub clock_us: u64,
    /// The consumer that spilled.
    pub consumer: Consumer,
    /// For a sorter: the number of sorts in the task that received rows before it did.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sort_index: u32,
    /// The trigger.
    pub cause: SpillCause,
    /// The number of records written.
    pub records: u64,
    /// The memory released, whether or not Spark's metrics count it.
    pub memory_bytes: u64,
    /// The size of the spill file, whether or not Spark's metrics count it.
    pub disk_bytes: u64,
}

/// The trigger of a spill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpillCause {
    /// The pool could not grant another data page.
    PageRefused,
    /// The pool could not grant a doubled pointer array in addition to the current one.
    ArrayRefused,
    /// The pool could not grant the estimated size of an object collection.
    GrowthRefused,
    /// A forced-spill setting was reached.
    Threshold,
    /// Another consumer in the task needed the memory.
    Evicted,
    /// The consumer had already spilled, so it also spilled its remaining records.
    Remainder,
}

/// For `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
