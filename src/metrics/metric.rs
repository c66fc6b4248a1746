//! The quantities by which runs, stages and sweep points are compared.

use serde::{Deserialize, Serialize};

/// A quantity of a run, a step or a stage. Tables list metrics in the order of the variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// The number of task attempts.
    TaskCount,
    /// Wall time.
    RunTime,
    /// The elapsed time of a whole application, with its start-up and its driver's work.
    ApplicationTime,
    /// The price of a whole run's cores and memory.
    Cost,
    /// The sum of the tasks' run times.
    TaskTime,
    /// The maximum run time of one task.
    SlowestTask,
    /// Spark's "Shuffle Read Size", summed over tasks.
    ShuffleRead,
    /// Spark's "Shuffle Write Size", summed over tasks.
    ShuffleWrite,
    /// The largest shuffle read of one task.
    LargestTask,
    /// The maximum over tasks of Spark's "Peak Execution Memory".
    PeakExecutionMemory,
    /// Spark's `memoryBytesSpilled`: the in-memory size of the spilled data.
    MemorySpill,
    /// Spark's `diskBytesSpilled`: the size of the spill files.
    DiskSpill,
    /// The size of the blocks evicted from memory, which Spark does not report.
    EvictedCache,
    /// The number of spills, which an event log does not record.
    SpillCount,
    /// The number of blocks recomputed after a cache miss.
    RecomputedBlocks,
    /// The end of the last task on the logical clock, which has a core for every task slot.
    ClusterTime,
    /// Spark's `recordsRead` of shuffle reads, summed over tasks.
    ShuffleRecordsRead,
    /// Spark's `recordsWritten` of shuffle writes, summed over tasks.
    ShuffleRecordsWritten,
    /// The number of cached partitions.
    CachedBlocks,
    /// "Size in Memory" in Spark's Storage tab.
    CachedInMemory,
    /// "Size on Disk" in Spark's Storage tab.
    CachedOnDisk,
}

/// The unit of a [`Metric`] or a chart axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A size, with the column suffix `_bytes`.
    Bytes,
    /// A duration, with the column suffix `_ms`.
    Milliseconds,
    /// A dimensionless number, without a column suffix.
    Count,
    /// An amount in billionths of a dollar, with the column suffix `_billionths`.
    Cost,
}

impl Metric {
    /// The stable identifier in the names of plot files and their CSV columns.
    pub fn id(self) -> &'static str {
        self.get_definition().0
    }

    /// The display name.
    pub fn label(self) -> &'static str {
        self.get_definition().1
    }

    /// The unit of the metric's values.
    pub fn unit(self) -> Unit {
        self.get_definition().2
    }

    /// Whether the metric is a duration or a cost, which is proportional to one.
    pub fn is_time(self) -> bool {
        matches!(self.unit(), Unit::Milliseconds | Unit::Cost)
    }

    /// Whether only a whole run has the metric, and not a step or a stage.
    pub fn is_per_run(self) -> bool {
        matches!(self, Self::ApplicationTime | Self::Cost)
    }

    fn get_definition(self) -> (&'static str, &'static str, Unit) {
        use Unit::{Bytes, Count, Milliseconds};
        match self {
            Self::TaskCount => ("tasks", "Tasks", Count),
            Self::RunTime => ("run_time", "Run time", Milliseconds),
            Self::ApplicationTime => ("application_time", "Application time", Milliseconds),
            Self::Cost => ("cost", "Cost", Unit::Cost),
            Self::TaskTime => ("task_time", "Task time", Milliseconds),
            Self::SlowestTask => ("slowest_task", "Slowest task", Milliseconds),
            Self::ShuffleRead => ("shuffle_read", "Shuffle read", Bytes),
            Self::ShuffleWrite => ("shuffle_write", "Shuffle write", Bytes),
            Self::LargestTask => ("largest_task", "Largest task", Bytes),
            Self::PeakExecutionMemory => ("peak_execution_memory", "Peak execution memory", Bytes),
            Self::MemorySpill => ("memory_spill", "Memory spill", Bytes),
            Self::DiskSpill => ("disk_spill", "Disk spill", Bytes),
            Self::EvictedCache => ("evicted_cache", "Evicted cache", Bytes),
            Self::SpillCount => ("spill_count", "Spill count", Count),
            Self::RecomputedBlocks => ("recomputed_block_count", "Recomputed block count", Count),
            Self::ClusterTime => ("modelled_cluster_time", "Modelled cluster time", Milliseconds),
            Self::ShuffleRecordsRead => ("shuffle_records_read", "Shuffle records read", Count),
            Self::ShuffleRecordsWritten => ("shuffle_records_written", "Shuffle records written", Count),
            Self::CachedBlocks => ("cached_blocks", "Cached blocks", Count),
            Self::CachedInMemory => ("cached_in_memory", "Cached in memory", Bytes),
            Self::CachedOnDisk => ("cached_on_disk", "Cached on disk", Bytes),
        }
    }
}

impl Unit {
    /// One dollar in [`Self::Cost`].
    pub const DOLLAR: f64 = 1e9;

    /// The suffix of a CSV column or JSON key in this unit.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Bytes => "_bytes",
            Self::Milliseconds => "_ms",
            Self::Count => "",
            Self::Cost => "_billionths",
        }
    }
}
