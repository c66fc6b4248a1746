//! The kinds of memory that settings give an application, for comparison with its logged settings.

use serde::Serialize;

use crate::conf::Settings;
use crate::memory::Container;
use crate::metrics::FailureCause;
use crate::scenario::imported::ImportedFailure;

/// An amount of memory that follows from the settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MemoryKind {
    /// `spark.executor.memory`.
    Heap,
    /// The unified pool, on and off the heap, per task slot.
    PoolPerTask,
    /// The heap outside the pool and the reserved memory, per task slot.
    UserMemoryPerTask,
    /// The driver's heap, which in local mode is the executor's.
    DriverHeap,
    /// `spark.driver.maxResultSize`.
    MaxResultSize,
    /// The container's overhead and Python memory, per task slot.
    OverheadPerTask,
}

impl MemoryKind {
    /// Every kind. One that follows from another comes after it.
    pub(crate) const ALL: [Self; 6] = [
        Self::Heap,
        Self::DriverHeap,
        Self::PoolPerTask,
        Self::UserMemoryPerTask,
        Self::OverheadPerTask,
        Self::MaxResultSize,
    ];

    /// The kinds of which more can prevent a failure with `cause`, the most effective first.
    pub(crate) fn list_exhausted(cause: FailureCause) -> &'static [Self] {
        use FailureCause::*;
        match cause {
            PoolExhausted => &[Self::PoolPerTask],
            HeapExhausted => &[Self::Heap, Self::UserMemoryPerTask],
            PossibleHeapExhaustion => &[Self::Heap, Self::UserMemoryPerTask, Self::OverheadPerTask],
            BroadcastTooLarge | DriverExhausted => &[Self::DriverHeap],
            ResultTooLarge => &[Self::MaxResultSize],
            OverheadExhausted | PythonMemoryExhausted => &[Self::OverheadPerTask],
            _ => &[],
        }
    }

    /// The amount that prevents `failure` with `scale` times the data. 0 if it did not exhaust this kind.
    pub(crate) fn compute_required_bytes(
        self,
        failure: ImportedFailure,
        logged_settings: &Settings,
        scale: f64,
    ) -> u64 {
        let is_exhausted = Self::list_exhausted(failure.cause).contains(&self);
        (f64::from(is_exhausted) * failure.margin * scale * self.compute_bytes(logged_settings) as f64) as u64
    }

    /// The amount under `settings`, with the nominal heap size. `u64::MAX` if it is unlimited.
    pub(crate) fn compute_bytes(self, settings: &Settings) -> u64 {
        let heap_bytes = settings.system_memory.unwrap_or(settings.executor_memory);
        let usable_bytes = heap_bytes.saturating_sub(settings.reserved_memory);
        let pool_bytes = (usable_bytes as f64 * settings.memory_fraction) as u64;
        let slot_count = u64::from(settings.slots_per_executor().max(1));
        let container = Container::new(settings, false);
        match self {
            Self::Heap => settings.executor_memory,
            Self::PoolPerTask => (pool_bytes + container.off_heap_bytes) / slot_count,
            Self::UserMemoryPerTask => usable_bytes.saturating_sub(pool_bytes) / slot_count,
            Self::DriverHeap => settings.driver_memory.unwrap_or(settings.executor_memory),
            Self::MaxResultSize if settings.max_result_size == 0 => u64::MAX,
            Self::MaxResultSize => settings.max_result_size,
            Self::OverheadPerTask => {
                (container.overhead_bytes + settings.container.python_memory.unwrap_or(0)) / slot_count
            }
        }
    }
}
