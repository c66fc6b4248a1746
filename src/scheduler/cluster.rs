//! The executors of an application, their memory, and the logical clock.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::allocation::ExecutorAllocationManager;
use super::deterministic_executor::DeterministicExecutor;
use super::timeline::Timeline;
use super::{Concurrency, FinishedTask, TaskBody, TaskQueue, TaskScheduler, TaskSetSpec};
use crate::conf::Settings;
use crate::memory::{BlockId, ExecutorMemory, MemoryLayout, TaskId};
use crate::metrics::{HeapVerdict, PoolSample};

/// Spark's `DEFAULT_RESOURCE_PROFILE_ID`.
pub const DEFAULT_PROFILE_ID: u32 = 0;

/// The mutable state that all tasks of an application share.
pub struct SharedState {
    pub executors: Vec<ExecutorMemory>,
    /// Every cache block that was ever computed, whether or not it was stored.
    pub computed_blocks: HashSet<BlockId>,
    /// The peaks at which a separate driver JVM was at risk or above its heap limit.
    pub driver_heaps: Vec<HeapVerdict>,
    pub(super) timeline: Timeline,
    pub(super) last_task_id: TaskId,
}

impl SharedState {
    fn has_cached_blocks(&self, executor: usize) -> bool {
        self.executors[executor].blocks.iter().any(|(id, _)| id.cache_id().is_some())
    }

    /// The heap with the minimum headroom, or the maximum excess over its limit.
    pub fn find_worst_heap(&self) -> Option<&HeapVerdict> {
        let executor_heaps = self.executors.iter().map(|executor| executor.heap.worst_case());
        executor_heaps.chain(&self.driver_heaps).max_by_key(|heap| heap.danger())
    }

    /// The executor that holds a block, in memory or on disk.
    pub fn find_block_owner(&self, id: BlockId) -> Option<u32> {
        self.executors
            .iter()
            .position(|executor| executor.blocks.get_location(id).is_some())
            .map(|index| index as u32)
    }
}

/// The executors of one resource profile.
struct ExecutorGroup {
    layout: MemoryLayout,
    allocation: ExecutorAllocationManager,
    /// The ascending index in [`SharedState::executors`] of each executor of `allocation`.
    executors: Vec<u32>,
}

/// The emulated executors and the logical clock of one application.
pub struct Cluster {
    pub(super) runtime: Arc<DeterministicExecutor<SharedState>>,
    pub(super) seed: u64,
    pub(super) clock_ns: u64,
    /// By resource profile id.
    groups: BTreeMap<u32, ExecutorGroup>,
}

impl Cluster {
    /// A nonzero `seed` varies the speed of each task.
    pub fn new(layout: &MemoryLayout, settings: &Settings, seed: u64) -> Self {
        Self::with_allocation(layout, ExecutorAllocationManager::new(settings), seed)
    }

    fn with_allocation(layout: &MemoryLayout, allocation: ExecutorAllocationManager, seed: u64) -> Self {
        let executor_count = allocation.executor_count() as u32;
        let shared_state = SharedState {
            executors: (0..executor_count).map(|_| ExecutorMemory::new(layout)).collect(),
            computed_blocks: HashSet::new(),
            driver_heaps: Vec::new(),
            timeline: Timeline::default(),
            last_task_id: 0,
        };
        let group = ExecutorGroup { layout: *layout, allocation, executors: (0..executor_count).collect() };
        Self {
            runtime: Arc::new(DeterministicExecutor::new(shared_state)),
            seed,
            clock_ns: 0,
            groups: [(DEFAULT_PROFILE_ID, group)].into(),
        }
    }

    /// Starts the initial executors at the ascending `start_times_ms`, and a requested one after the first of them.
    pub fn set_start_times(&mut self, start_times_ms: &[u64]) {
        self.groups.values_mut().for_each(|group| group.allocation.set_start_times(start_times_ms));
    }

    /// Adds the resource profile `id`, unless it exists. Its executors have `settings`, and start on demand.
    pub fn add_profile(&mut self, id: u32, settings: &Settings, max_executor_count: u32) {
        let allocation =
            self.groups[&DEFAULT_PROFILE_ID].allocation.for_profile(settings, max_executor_count);
        let layout = MemoryLayout::new(settings);
        self.groups.entry(id).or_insert(ExecutorGroup { layout, allocation, executors: Vec::new() });
    }

    /// Returns the sum of each profile's peak executor count, and the total executor lifetime in nanoseconds.
    pub fn get_executor_usage(&self) -> (u32, u64) {
        let usages = self.groups.values().map(|group| group.allocation.get_usage(self.clock_ns));
        usages.fold((0, 0), |(count, lifetime_ns), usage| {
            (count + usage.0, usage.1.saturating_add(lifetime_ns))
        })
    }

    /// Removes idle executors, and stops tracking the step's shuffle files, which are now unreachable.
    pub fn end_step(&mut self) {
        self.remove_idle_executors(self.clock_ns);
        self.groups.values_mut().for_each(|group| group.allocation.drop_shuffles(self.clock_ns));
    }

    /// Advances the clock by `duration_ms`, in which only the driver runs.
    pub fn run_driver(&mut self, duration_ms: u64) {
        self.clock_ns = self.clock_ns.saturating_add(duration_ms.saturating_mul(1_000_000));
        self.remove_idle_executors(self.clock_ns);
    }

    pub(super) fn remove_idle_executors(&mut self, now_ns: u64) {
        let shared_state = &self.runtime.lock().1;
        for ExecutorGroup { allocation, executors, .. } in self.groups.values_mut() {
            allocation.remove_idle_executors(now_ns, |index| {
                shared_state.has_cached_blocks(executors[index] as usize)
            });
        }
    }

    /// Returns `(executor, start_ns)` of the executors of `profile_id` that can run `task_count` tasks.
    pub(super) fn request_executors(
        &mut self,
        profile_id: u32,
        task_count: u32,
        now_ns: u64,
    ) -> Vec<(u32, u64)> {
        let group = self.groups.get_mut(&profile_id).expect("a profile is added before its first stage");
        let offers = group.allocation.request_executors(task_count, now_ns);
        let shared_state = &mut self.runtime.lock().1;
        while group.executors.len() < group.allocation.executor_count() {
            group.executors.push(shared_state.executors.len() as u32);
            shared_state.executors.push(ExecutorMemory::new(&group.layout));
        }
        offers.into_iter().map(|(index, start_ns)| (group.executors[index as usize], start_ns)).collect()
    }

    /// Records the `(executor, span_ns)` of tasks that ran, and cancels the requests of each idle profile.
    pub(super) fn record_tasks(
        &mut self,
        spans: &[(u32, Range<u64>)],
        is_profile_idle: impl Fn(u32) -> bool,
    ) {
        for (&profile_id, ExecutorGroup { allocation, executors, .. }) in &mut self.groups {
            allocation.record_tasks(spans.iter().filter_map(|(executor, span_ns)| {
                Some((executors.binary_search(executor).ok()? as u32, span_ns.clone()))
            }));
            if is_profile_idle(profile_id) {
                allocation.cancel_requests();
            }
        }
    }

    /// Runs the task of `partition` on a new idle executor like `executor`, without modifying this cluster.
    pub(super) fn run_isolated<B: TaskBody>(
        &self,
        partition: u32,
        executor: u32,
        body: &B,
    ) -> FinishedTask<B::Output> {
        let group = self.groups.values().find(|group| group.executors.binary_search(&executor).is_ok());
        let layout = &group.expect("each executor has a profile").layout;
        let mut idle_cluster =
            Self::with_allocation(layout, ExecutorAllocationManager::with_fixed_count(1, 1), 0);
        let queue = TaskQueue::new([(partition, None)]);
        idle_cluster
            .run_queue(queue, Concurrency::ExecutorQueues, body)
            .0
            .pop()
            .expect("the queue held a task")
    }

    /// The logical time at which the last stage ended.
    pub fn clock_ns(&self) -> u64 {
        self.clock_ns
    }

    /// Runs `operation` on the shared state while no task is being polled.
    pub fn with_shared_state<R>(&mut self, operation: impl FnOnce(&mut SharedState) -> R) -> R {
        operation(&mut self.runtime.lock().1)
    }

    /// Runs a stage alone: one task per entry of `preferred_executors`, on that executor unless the entry is
    /// `None`. Returns the tasks in completion order, and the memory timeline of executor 0.
    pub fn run_stage<B: TaskBody>(
        &mut self,
        preferred_executors: Vec<Option<u32>>,
        concurrency: Concurrency,
        body: &B,
    ) -> (Vec<FinishedTask<B::Output>>, Vec<PoolSample>) {
        self.run_queue(TaskQueue::new((0..).zip(preferred_executors)), concurrency, body)
    }

    fn run_queue<B: TaskBody>(
        &mut self,
        queue: TaskQueue,
        concurrency: Concurrency,
        body: &B,
    ) -> (Vec<FinishedTask<B::Output>>, Vec<PoolSample>) {
        let spec = TaskSetSpec {
            queue,
            profile_id: DEFAULT_PROFILE_ID,
            slots_per_executor: self.groups[&DEFAULT_PROFILE_ID].allocation.slots_per_executor(),
            start_ns: self.clock_ns,
        };
        let mut scheduler = TaskScheduler::new(self, concurrency);
        scheduler.submit(spec, body);
        let task_set = scheduler.finish_next(self).expect("a task set was submitted");
        (task_set.tasks, task_set.pool_timeline)
    }
}
