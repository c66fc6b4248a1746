//! The modelled result and cost of one combination of settings.

use serde::Serialize;

use crate::metrics::Outcome;

/// The most severe status of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// No spill, cache loss or risk of failure.
    Fits,
    /// Cached blocks are evicted, or do not fit in memory.
    LosesCache,
    /// At least one task spills.
    Spills,
    /// The heap is in the range where real runs can fail, or direct buffers can exceed the container, or
    /// an imported application has a [`MemoryShortfall`](super::MemoryShortfall).
    AtRisk,
    /// The job fails with this outcome.
    Dies(Outcome),
}

impl Verdict {
    /// Orders the variants, from 0 for [`Self::Fits`].
    pub(crate) fn get_severity(self) -> u8 {
        match self {
            Self::Fits => 0,
            Self::LosesCache => 1,
            Self::Spills => 2,
            Self::AtRisk => 3,
            Self::Dies(_) => 4,
        }
    }
}

/// The prediction for one combination of settings, at the current data size. For several logs, each metric is
/// that of the log in which it is worst.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The status of the run.
    pub verdict: Verdict,
    /// Whether it finishes with every cached block in memory.
    pub holds_cache: bool,
    /// The peak executor count.
    pub executors: u32,
    /// `spark.executor.cores`.
    pub cores: u32,
    /// `spark.executor.memory`.
    pub heap_bytes: u64,
    /// The shuffle partition count before coalescing.
    pub partitions: u64,
    /// The total container memory of all executors.
    pub memory_bytes: u64,
    /// The number of nodes that the executors need. `None` without node limits, or if one does not fit a node.
    pub nodes: Option<u32>,
    /// The sum over all tasks.
    pub disk_bytes_spilled: u64,
    /// The time in which queries and jobs run.
    pub wall_ms: u64,
    /// The time of the application, with its start-up and its driver's work.
    pub application_ms: u64,
    /// The cores of the executors and the driver, times their lifetimes.
    pub core_hours: f64,
    /// Their container sizes, times their lifetimes.
    pub memory_gib_hours: f64,
    /// The price of both, in dollars.
    pub cost: f64,
}

impl Score {
    /// Whether the run succeeds without spilling.
    pub fn fits(&self) -> bool {
        !matches!(self.verdict, Verdict::Spills | Verdict::Dies(_)) && self.disk_bytes_spilled == 0
    }

    /// The worse value of each metric of `self` and `other`, which have the same settings.
    pub(super) fn merge(self, other: Self) -> Self {
        let larger_cluster = if other.executors > self.executors { other } else { self };
        Self {
            verdict: std::cmp::max_by_key(other.verdict, self.verdict, |verdict| verdict.get_severity()),
            holds_cache: self.holds_cache && other.holds_cache,
            disk_bytes_spilled: self.disk_bytes_spilled.max(other.disk_bytes_spilled),
            wall_ms: self.wall_ms.max(other.wall_ms),
            application_ms: self.application_ms.max(other.application_ms),
            core_hours: self.core_hours.max(other.core_hours),
            memory_gib_hours: self.memory_gib_hours.max(other.memory_gib_hours),
            cost: self.cost.max(other.cost),
            ..larger_cluster
        }
    }
}
