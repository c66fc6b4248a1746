//! The metrics by which two runs are compared.

use std::collections::BTreeMap;

use serde::Serializer;

use crate::metrics::Metric;

/// Each metric with its name in `--limit`.
pub const COMPARED_METRICS: [(Metric, &str); 13] = [
    (Metric::TaskCount, "tasks"),
    (Metric::RunTime, "time"),
    (Metric::ApplicationTime, "application-time"),
    (Metric::Cost, "cost"),
    (Metric::TaskTime, "task-time"),
    (Metric::SlowestTask, "slowest-task"),
    (Metric::ShuffleRead, "shuffle-read"),
    (Metric::ShuffleWrite, "shuffle-write"),
    (Metric::LargestTask, "largest-task"),
    (Metric::PeakExecutionMemory, "peak-memory"),
    (Metric::MemorySpill, "memory-spill"),
    (Metric::DiskSpill, "disk-spill"),
    (Metric::EvictedCache, "evicted"),
];

/// The values of the metrics that both runs record.
pub type MetricValues = BTreeMap<Metric, u64>;

/// A JSON key is the metric's name in snake case, followed by its unit.
pub(super) fn serialize<S: Serializer>(values: &MetricValues, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(COMPARED_METRICS.iter().filter_map(|(metric, name)| {
        Some((name.replace('-', "_") + metric.unit().suffix(), values.get(metric)?))
    }))
}
