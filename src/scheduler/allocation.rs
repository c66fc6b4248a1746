//! The executors of a resource profile and their start times: a fixed count, or Spark's dynamic allocation.

use std::ops::Range;

use crate::conf::limits;
use crate::conf::{DynamicAllocation, Settings};

#[derive(Clone, Copy)]
struct ExecutorState {
    start_ns: u64,
    idle_since_ns: u64,
    has_shuffle_files: bool,
}

/// Adds and removes executors, like Spark's class of this name.
pub struct ExecutorAllocationManager {
    policy: Option<DynamicAllocation>,
    slots_per_executor: u32,
    /// Indexed by executor id. `None` for an executor that was removed, or requested but never used.
    executors: Vec<Option<ExecutorState>>,
    peak_executor_count: usize,
    /// The total lifetime of the removed executors.
    removed_lifetime_ns: u64,
    /// The time from the request for an executor to its registration.
    launch_ms: u64,
    /// Since when tasks have been pending, and the executor count at that time.
    backlog: Option<(u64, usize)>,
}

impl ExecutorAllocationManager {
    /// Starts with `spark.executor.instances` executors.
    pub fn new(settings: &Settings) -> Self {
        let policy = settings.dynamic_allocation;
        let policy = policy.enabled.then_some(DynamicAllocation { least: policy.least.max(1), ..policy });
        Self {
            policy,
            ..Self::with_fixed_count(settings.executor_instances as usize, settings.slots_per_executor())
        }
    }

    /// Creates `executor_count` executors without dynamic allocation.
    pub fn with_fixed_count(executor_count: usize, slots_per_executor: u32) -> Self {
        let executors = vec![
            Some(ExecutorState { start_ns: 0, idle_since_ns: 0, has_shuffle_files: false });
            executor_count
        ];
        Self {
            policy: None,
            slots_per_executor,
            executors,
            peak_executor_count: executor_count,
            removed_lifetime_ns: 0,
            launch_ms: 0,
            backlog: None,
        }
    }

    /// The manager of another resource profile on the same cluster, which always allocates dynamically.
    pub fn for_profile(&self, settings: &Settings, max_executor_count: u32) -> Self {
        let policy = DynamicAllocation { least: 0, most: max_executor_count, ..settings.dynamic_allocation };
        Self {
            policy: Some(policy),
            launch_ms: self.launch_ms,
            ..Self::with_fixed_count(0, settings.slots_per_executor())
        }
    }

    /// Spreads the initial executors over the ascending `start_times_ms`. The first is also the launch time.
    /// Under dynamic allocation, one that started after twice that time was requested for a backlog.
    pub fn set_start_times(&mut self, start_times_ms: &[u64]) {
        let Some(&launch_ms) = start_times_ms.first() else { return };
        self.launch_ms = launch_ms;
        let executor_count = self.executors.len();
        for (index, entry) in self.executors.iter_mut().enumerate() {
            let start_ms = start_times_ms[index * start_times_ms.len() / executor_count];
            let is_on_demand =
                self.policy.is_some_and(|policy| index >= policy.least as usize && start_ms / 2 > launch_ms);
            let start_ns = add_milliseconds(0, start_ms);
            *entry = (!is_on_demand).then_some(ExecutorState {
                start_ns,
                idle_since_ns: start_ns,
                has_shuffle_files: false,
            });
        }
        self.peak_executor_count = self.executors.iter().flatten().count();
    }

    /// The number of executor ids, including removed and unused ones.
    pub fn executor_count(&self) -> usize {
        self.executors.len()
    }

    /// The maximum number of concurrent tasks on one executor.
    pub fn slots_per_executor(&self) -> u32 {
        self.slots_per_executor
    }

    /// Returns `(executor, start_ns)` for `task_count` pending and running tasks. An executor starts only if
    /// tasks are still pending at its `start_ns`.
    pub fn request_executors(&mut self, task_count: u32, now_ns: u64) -> Vec<(u32, u64)> {
        let mut offers: Vec<_> = (0..)
            .zip(&self.executors)
            .filter_map(|(index, state)| state.map(|state| (index, now_ns.max(state.start_ns))))
            .collect();
        let Some(policy) = self.policy else { return offers };

        let target_count =
            (f64::from(task_count) * policy.ratio / f64::from(self.slots_per_executor)).ceil() as u32;
        let target_count = target_count.min(policy.most).clamp(1, limits::MAX_EXECUTORS) as usize;
        self.executors.resize(self.executors.len().max(target_count), None);
        let unused_ids = (0..)
            .zip(&self.executors)
            .filter(|(_, state)| state.is_none())
            .take(target_count.saturating_sub(offers.len()));
        self.backlog = (target_count > offers.len()).then(|| self.backlog.unwrap_or((now_ns, offers.len())));
        let Some((backlog_ns, initial_count)) = self.backlog else { return offers };
        let started_count = offers.len().saturating_sub(initial_count) as u32;
        for (added_count, (executor, _)) in (started_count + 1..).zip(unused_ids) {
            // Spark requests 1, 2, 4, ... executors in successive rounds.
            let delay_ms = policy
                .sustained_backlog_ms
                .unwrap_or(policy.backlog_ms)
                .saturating_mul(added_count.ilog2().into());
            let delay_ms = policy.backlog_ms.saturating_add(delay_ms).saturating_add(self.launch_ms);
            offers.push((executor, add_milliseconds(backlog_ns, delay_ms).max(now_ns)));
        }
        offers
    }

    /// Withdraws the requests for executors that have not started, once no task is left.
    pub fn cancel_requests(&mut self) {
        self.backlog = None;
    }

    /// Records the executor and time span of each of `tasks`, which are in completion order.
    pub fn record_tasks(&mut self, tasks: impl Iterator<Item = (u32, Range<u64>)>) {
        let Some(policy) = self.policy else { return };
        for (executor, Range { start, end }) in tasks {
            let state = &mut self.executors[executor as usize];
            let start_ns = state.map_or(start, |state| state.start_ns.min(start));
            *state = Some(ExecutorState {
                start_ns,
                idle_since_ns: end,
                has_shuffle_files: policy.tracks_shuffles,
            });
        }
        self.peak_executor_count = self.peak_executor_count.max(self.executors.iter().flatten().count());
    }

    /// Marks the executors with shuffle files as idle from `now_ns`.
    pub fn drop_shuffles(&mut self, now_ns: u64) {
        for state in self.executors.iter_mut().flatten().filter(|state| state.has_shuffle_files) {
            (state.idle_since_ns, state.has_shuffle_files) = (now_ns, false);
        }
    }

    /// Removes the executors whose idle timeout expired by `now_ns`. Each lifetime ends at its expiry.
    pub fn remove_idle_executors(&mut self, now_ns: u64, has_blocks: impl Fn(usize) -> bool) {
        let Some(policy) = self.policy else { return };
        let mut removable_count =
            self.executors.iter().flatten().count().saturating_sub(policy.least as usize);
        for (executor, entry) in self.executors.iter_mut().enumerate().rev() {
            let end_ns = |state: &ExecutorState| add_milliseconds(state.idle_since_ns, policy.idle_ms);
            let is_expired = |state: &mut ExecutorState| {
                removable_count > 0
                    && !state.has_shuffle_files
                    && end_ns(state) <= now_ns
                    && !has_blocks(executor)
            };
            if let Some(state) = entry.take_if(is_expired) {
                self.removed_lifetime_ns =
                    self.removed_lifetime_ns.saturating_add(end_ns(&state) - state.start_ns);
                removable_count -= 1;
            }
        }
    }

    /// Returns the peak executor count, and the total executor lifetime in nanoseconds.
    pub fn get_usage(&self, now_ns: u64) -> (u32, u64) {
        let lifetimes = self.executors.iter().flatten().map(|state| now_ns.saturating_sub(state.start_ns));
        (self.peak_executor_count as u32, lifetimes.fold(self.removed_lifetime_ns, u64::saturating_add))
    }
}

/// Clamps the delay to `u64::MAX / 4` nanoseconds, so that adding task durations cannot overflow.
fn add_milliseconds(nanoseconds: u64, milliseconds: u64) -> u64 {
    nanoseconds.saturating_add(milliseconds.saturating_mul(1_000_000).min(u64::MAX / 4))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND_NS: u64 = 1_000_000_000;

    fn create_manager(policy: DynamicAllocation) -> ExecutorAllocationManager {
        ExecutorAllocationManager {
            policy: Some(DynamicAllocation { least: 1, ..policy }),
            ..ExecutorAllocationManager::with_fixed_count(1, 2)
        }
    }

    #[test]
    fn doubles_requests_each_second_up_to_target_count() {
        let get_start_seconds = |policy, task_count| -> Vec<_> {
            create_manager(policy)
                .request_executors(task_count, 0)
                .into_iter()
                .map(|(_, start_ns)| start_ns / SECOND_NS)
                .collect()
        };
        let policy = DynamicAllocation::default();
        assert_eq!(get_start_seconds(policy, 17), [0, 1, 2, 2, 3, 3, 3, 3, 4]);
        assert_eq!(get_start_seconds(DynamicAllocation { most: 3, ..policy }, 17), [0, 1, 2]);
        assert_eq!(get_start_seconds(DynamicAllocation { ratio: 0.2, ..policy }, 17), [0, 1]);
    }

    #[test]
    fn removes_idle_executor_without_blocks_or_tracked_shuffles() {
        for (tracks_shuffles, has_blocks, seconds) in
            [(false, false, 100 + 69), (false, true, 199), (true, false, 199)]
        {
            let mut allocation =
                create_manager(DynamicAllocation { tracks_shuffles, ..DynamicAllocation::default() });
            allocation.request_executors(4, 0);
            allocation.record_tasks([(1, SECOND_NS..10 * SECOND_NS), (0, 0..100 * SECOND_NS)].into_iter());
            allocation.remove_idle_executors(100 * SECOND_NS, |_| has_blocks);
            assert_eq!(allocation.get_usage(100 * SECOND_NS), (2, seconds * SECOND_NS));
        }
    }
}
