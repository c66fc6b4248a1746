//! Runs the tasks of concurrent stages on a cluster's slots, in FIFO order, like Spark's class of this name.
//!
//! The simulation pauses whenever a stage ends. The caller can then submit the stages that depend on it, while
//! the tasks of other stages keep their slots and their memory.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use twox_hash::XxHash64;

use super::deterministic_executor::{
    AccessScope, DeterministicExecutor, OperationStatus, RunQueues, SlotFuture,
};
use super::{Cluster, Concurrency, FinishedTask, SharedState, TaskBody, TaskContext, TaskQueue};
use crate::memory::TaskId;
use crate::metrics::PoolSample;

/// The delay between a task's end and the start of the next task in its slot.
pub const LAUNCH_DELAY_NS: u64 = 2_000_000;
/// The first tasks of a stage wait for the same task binary and generated code, so start almost together.
const FIRST_WAVE_GAP_NS: u64 = 10_000;
/// With a schedule seed, the maximum relative change in a task's speed.
const SPEED_JITTER: f64 = 0.1;

/// The tasks of a stage, and where and when they can run.
pub struct TaskSetSpec {
    pub queue: TaskQueue,
    /// The resource profile whose executors run the tasks.
    pub profile_id: u32,
    pub slots_per_executor: u32,
    /// The submission time, which is not before the cluster's clock.
    pub start_ns: u64,
}

/// A task set that completed or aborted.
pub struct FinishedTaskSet<B: TaskBody> {
    pub body: Arc<B>,
    /// The attempts in completion order.
    pub tasks: Vec<FinishedTask<B::Output>>,
    /// The memory of executor 0 since the previous task set ended.
    pub pool_timeline: Vec<PoolSample>,
    /// Whether other task sets are unfinished.
    pub is_concurrent: bool,
}

struct TaskSet<B: TaskBody> {
    spec: TaskSetSpec,
    body: Arc<B>,
    running_count: u32,
    /// The executors on which a task has ended.
    warm_executors: HashSet<u32>,
    finished_tasks: Vec<FinishedTask<B::Output>>,
    is_aborted: bool,
}

impl<B: TaskBody> TaskSet<B> {
    fn has_ended(&self) -> bool {
        self.is_aborted || self.spec.queue.pending_count() + self.running_count == 0
    }
}

#[derive(Clone, Copy)]
struct SlotPosition {
    profile_id: u32,
    executor: u32,
    /// The index among the executor's slots.
    rank: u32,
}

struct SchedulerState<B: TaskBody> {
    /// The unfinished task sets, by submission number.
    task_sets: BTreeMap<usize, TaskSet<B>>,
    /// By slot: its position and the launch time of its task, if it has one.
    running_tasks: Vec<Option<(SlotPosition, u64)>>,
    /// The executor and the time span of each task that ended since the last pause.
    task_spans: Vec<(u32, Range<u64>)>,
}

/// What a slot does next.
enum SlotAction<B> {
    Launch {
        task_set: usize,
        body: Arc<B>,
        task_context: TaskContext,
    },
    /// Waits for this many nanoseconds, until the next task set is submitted.
    Wait(u64),
    Exit,
}

/// The state that the futures of all slots share.
struct SlotRunner<B: TaskBody> {
    runtime: Arc<DeterministicExecutor<SharedState>>,
    state: Mutex<SchedulerState<B>>,
    seed: u64,
}

/// Schedules the task sets of one cluster, which has no other scheduler until all of them have finished.
pub struct TaskScheduler<'a, B: TaskBody> {
    runner: Arc<SlotRunner<B>>,
    slots: Vec<Option<SlotFuture<'a>>>,
    concurrency: Concurrency,
    submitted_count: usize,
}

impl<'a, B: TaskBody + 'a> TaskScheduler<'a, B> {
    /// Creates a scheduler without task sets.
    pub fn new(cluster: &Cluster, concurrency: Concurrency) -> Self {
        cluster.runtime.lock().0 = RunQueues::default();
        let state =
            SchedulerState { task_sets: BTreeMap::new(), running_tasks: Vec::new(), task_spans: Vec::new() };
        let runner =
            SlotRunner { runtime: Arc::clone(&cluster.runtime), state: state.into(), seed: cluster.seed };
        Self { runner: Arc::new(runner), slots: Vec::new(), concurrency, submitted_count: 0 }
    }

    /// Adds a task set, whose tasks get free slots after those of all earlier ones.
    pub fn submit(&mut self, spec: TaskSetSpec, body: B) {
        let task_set = TaskSet {
            spec,
            body: Arc::new(body),
            running_count: 0,
            warm_executors: HashSet::new(),
            finished_tasks: Vec::new(),
            is_aborted: false,
        };
        self.runner.lock_state().task_sets.insert(self.submitted_count, task_set);
        self.submitted_count += 1;
    }

    /// Runs tasks until a task set ends, and advances the cluster's clock to that time. `None` if no task set
    /// is left. After one aborts, the scheduler must be dropped.
    pub fn finish_next(&mut self, cluster: &mut Cluster) -> Option<FinishedTaskSet<B>> {
        if !self.runner.lock_state().task_sets.values().any(TaskSet::has_ended) {
            self.start_idle_slots(cluster)?;
            let (has_executor_queues, thread_count) = match self.concurrency {
                // An executor must not run ahead if another one can end a stage, and so free new tasks for it.
                Concurrency::ExecutorQueues => (self.runner.lock_state().task_sets.len() == 1, 1),
                Concurrency::Threads(thread_count) => (false, thread_count),
            };
            self.runner.runtime.run(&self.slots, has_executor_queues, thread_count);
        }
        let mut state = self.runner.lock_state();
        let (_, task_set) = state.task_sets.extract_if(.., |_, task_set| task_set.has_ended()).next()?;
        let end_ns = task_set.finished_tasks.last().map_or(task_set.spec.start_ns, |task| task.end_ns);
        cluster.clock_ns = cluster.clock_ns.max(end_ns);
        let mut spans = std::mem::take(&mut state.task_spans);
        let running_tasks = state.running_tasks.iter().flatten();
        spans.extend(running_tasks.map(|&(position, start_ns)| (position.executor, start_ns..end_ns)));
        cluster.record_tasks(&spans, |id| state.task_sets.values().all(|other| other.spec.profile_id != id));
        let is_concurrent = !state.task_sets.is_empty();
        drop(state);
        let timeline = cluster.with_shared_state(|shared_state| std::mem::take(&mut shared_state.timeline));
        Some(FinishedTaskSet {
            body: task_set.body,
            tasks: task_set.finished_tasks,
            pool_timeline: timeline.into_samples(),
            is_concurrent,
        })
    }

    /// Replaces the futures of the slots that have no task. `None` if no task set is left.
    fn start_idle_slots(&mut self, cluster: &mut Cluster) -> Option<()> {
        let mut state = self.runner.lock_state();
        let now_ns =
            state.task_sets.values().map(|task_set| task_set.spec.start_ns).min()?.max(cluster.clock_ns);
        let mut busy_positions = HashSet::new();
        for (future, task) in self.slots.iter_mut().zip(&state.running_tasks) {
            match task {
                Some((position, _)) => _ = busy_positions.insert((position.executor, position.rank)),
                None => *future = None,
            }
        }
        // Per profile: the pending tasks, the running tasks and the slots per executor.
        let mut demands = BTreeMap::<u32, (u32, u32, u32)>::new();
        for TaskSet { spec, running_count, .. } in state.task_sets.values() {
            let demand = demands.entry(spec.profile_id).or_default();
            *demand = (
                demand.0.saturating_add(spec.queue.pending_count()),
                demand.1 + running_count,
                demand.2.max(spec.slots_per_executor),
            );
        }
        cluster.remove_idle_executors(now_ns);
        let mut slot = 0;
        let mut start_times_ns = Vec::new();
        for (profile_id, (pending_count, running_count, slot_count)) in demands {
            let task_count = pending_count.saturating_add(running_count);
            let offers = cluster.request_executors(profile_id, task_count, now_ns);
            let executors: HashSet<_> = offers.iter().map(|&(executor, _)| executor).collect();
            for task_set in
                state.task_sets.values_mut().filter(|task_set| task_set.spec.profile_id == profile_id)
            {
                task_set.spec.queue.drop_preferences(|executor| executors.contains(&executor));
            }
            // Slots are numbered round-robin across executors, which is how Spark distributes a small stage.
            for rank in 0..slot_count.min(task_count) {
                for &(executor, from_ns) in
                    offers.iter().filter(|offer| !busy_positions.contains(&(offer.0, rank)))
                {
                    slot += self.slots[slot..].iter().take_while(|future| future.is_some()).count();
                    self.slots.resize_with(self.slots.len().max(slot + 1), || None);
                    let position = SlotPosition { profile_id, executor, rank };
                    let future = Arc::clone(&self.runner).run_slot(slot as u32, position);
                    self.slots[slot] = Some(SlotFuture { executor, future: Mutex::new(Box::pin(future)) });
                    start_times_ns.push((slot as u32, position.delay_start(from_ns)));
                }
            }
        }
        state.running_tasks.resize(self.slots.len(), None);
        drop(state);
        let (queues, shared_state) = &mut *cluster.runtime.lock();
        start_times_ns.into_iter().for_each(|(slot, start_ns)| queues.set_clock(slot, start_ns));
        shared_state.timeline.record_sample(now_ns, &shared_state.executors[0], 0);
        Some(())
    }
}

impl SlotPosition {
    /// The time at which the slot starts a task that is ready at `ready_ns`.
    fn delay_start(self, ready_ns: u64) -> u64 {
        ready_ns.saturating_add(u64::from(self.rank) * FIRST_WAVE_GAP_NS)
    }
}

impl<B: TaskBody> SlotRunner<B> {
    fn lock_state(&self) -> MutexGuard<'_, SchedulerState<B>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn run_slot(self: Arc<Self>, slot: u32, position: SlotPosition) {
        let select_action = |queues: &mut RunQueues, shared_state: &mut SharedState| {
            OperationStatus::Done(self.select_action(slot, position, queues.get_clock_ns(slot), shared_state))
        };
        loop {
            let action = self.runtime.with_shared_state(slot, AccessScope::Cluster, select_action).await;
            let (task_set, body, mut task_context) = match action {
                SlotAction::Launch { task_set, body, task_context } => (task_set, body, task_context),
                SlotAction::Wait(duration_ns) if self.runtime.advance_clock(slot, duration_ns).is_ok() => {
                    continue;
                }
                SlotAction::Wait(_) | SlotAction::Exit => return,
            };
            let TaskContext { executor, partition, task_id, clock_ns: start_ns, .. } = task_context;
            if task_context.advance_clock(LAUNCH_DELAY_NS as f64).is_err() {
                return;
            }
            let mut output = Some(body.run(task_context).await);
            let end_task = |queues: &mut RunQueues, shared_state: &mut SharedState| {
                let end_ns = queues.get_clock_ns(slot);
                shared_state.executors[executor as usize].end_task(task_id);
                queues.wake(executor, end_ns);
                if executor == 0 {
                    shared_state.timeline.record_sample(end_ns, &shared_state.executors[0], 0);
                }
                let output = output.take().expect("a task ends once");
                let task = FinishedTask { partition, executor, start_ns, end_ns, output };
                self.record_task_end(slot, task_set, task, queues);
                OperationStatus::Done(())
            };
            self.runtime.with_shared_state(slot, AccessScope::Cluster, end_task).await;
        }
    }

    fn select_action(
        &self,
        slot: u32,
        position: SlotPosition,
        clock_ns: u64,
        shared_state: &mut SharedState,
    ) -> SlotAction<B> {
        let SchedulerState { task_sets, running_tasks, .. } = &mut *self.lock_state();
        let SlotPosition { profile_id, executor, rank } = position;
        let mut wait_ns = None;
        for (&number, task_set) in task_sets {
            let spec = &mut task_set.spec;
            if spec.profile_id != profile_id || rank >= spec.slots_per_executor {
                continue;
            }
            let remaining_ns = position.delay_start(spec.start_ns).saturating_sub(clock_ns);
            if remaining_ns > 0 {
                wait_ns = Some(remaining_ns.min(wait_ns.unwrap_or(u64::MAX)));
            } else if let Some(partition) = spec.queue.dequeue(executor) {
                shared_state.last_task_id += 1;
                task_set.running_count += 1;
                running_tasks[slot as usize] = Some((position, clock_ns));
                let task_context = TaskContext {
                    runtime: Arc::clone(&self.runtime),
                    slot,
                    speed_factor: self.compute_speed_factor(shared_state.last_task_id),
                    clock_ns,
                    is_first_wave: !task_set.warm_executors.contains(&executor),
                    executor,
                    task_id: shared_state.last_task_id,
                    partition,
                };
                return SlotAction::Launch {
                    task_set: number,
                    body: Arc::clone(&task_set.body),
                    task_context,
                };
            }
        }
        wait_ns.map_or(SlotAction::Exit, SlotAction::Wait)
    }

    fn record_task_end(
        &self,
        slot: u32,
        number: usize,
        task: FinishedTask<B::Output>,
        queues: &mut RunQueues,
    ) {
        let state = &mut *self.lock_state();
        state.running_tasks[slot as usize] = None;
        state.task_spans.push((task.executor, task.start_ns..task.end_ns));
        let task_set = state.task_sets.get_mut(&number).expect("a task set outlives its tasks");
        task_set.running_count -= 1;
        task_set.warm_executors.insert(task.executor);
        if task_set.body.should_retry(&task) {
            task_set.spec.queue.requeue(task.partition, task.executor);
        } else if !task_set.body.on_task_end(&task) {
            task_set.is_aborted = true;
            queues.abort();
        }
        task_set.finished_tasks.push(task);
        if task_set.has_ended() {
            queues.pause();
        }
    }

    fn compute_speed_factor(&self, task_id: TaskId) -> f64 {
        if self.seed == 0 {
            return 1.0;
        }
        let random_fraction = XxHash64::oneshot(self.seed, &task_id.to_le_bytes()) as f64 / u64::MAX as f64;
        1.0 + SPEED_JITTER * (2.0 * random_fraction - 1.0)
    }
}
