//! Serves requests for shared state in the order of the requesters' logical clocks.
//!
//! Invariant: a slot's clock is monotonic, and it makes no request earlier than its clock. So the slot
//! with the minimum `(clock, index)` can proceed regardless of the other slots.
//!
//! Slots are partitioned into queues. An executor-scoped request waits only for its queue, so a queue
//! runs ahead until it makes a cluster-scoped request. With a queue per executor, a cluster of thousands
//! of slots runs a few at a time, which stay in the CPU cache.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BinaryHeap};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

/// The boxed future of a task or a slot.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The future that runs the tasks of one slot of `executor`.
pub struct SlotFuture<'a> {
    pub executor: u32,
    pub future: Mutex<BoxFuture<'a, ()>>,
}

/// The stage was aborted because another task failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aborted;

/// The result of a shared-state operation.
pub enum OperationStatus<R> {
    Done(R),
    /// Sleep until [`RunQueues::wake`] is called for this group, then retry the operation.
    Sleep(u32),
}

/// Scope of a shared-state operation: one executor or the whole cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessScope {
    Executor,
    Cluster,
}

/// A min-heap of `(clock, slot)`.
type SlotQueue = BinaryHeap<Reverse<(u64, u32)>>;

/// The logical clock and scheduling state of every slot.
#[derive(Default)]
pub struct RunQueues {
    clocks: Vec<u64>,
    /// Slots that a thread is polling.
    running_slots: Vec<u32>,
    /// The runnable slots of the active queue.
    current_queue: SlotQueue,
    /// The inactive queues, ordered by their earliest slots.
    parked_queues: BinaryHeap<ExecutorQueue>,
    /// Whether the earliest slot of `current_queue` is waiting for a parked queue.
    is_blocked: bool,
    /// `(slot, wait_group)` pairs.
    sleeping_slots: Vec<(u32, u32)>,
    unfinished_count: usize,
    idle_thread_count: usize,
    is_aborted: bool,
    is_paused: bool,
}

/// Ordered by its earliest slot alone, since each slot belongs to one queue.
struct ExecutorQueue(SlotQueue);

impl Ord for ExecutorQueue {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.peek().cmp(&other.0.peek())
    }
}

impl PartialOrd for ExecutorQueue {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ExecutorQueue {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ExecutorQueue {}

impl RunQueues {
    /// The logical time of `slot`.
    pub fn get_clock_ns(&self, slot: u32) -> u64 {
        self.clocks[slot as usize]
    }

    /// Stops the stage: no further shared-state operation runs.
    pub fn abort(&mut self) {
        self.is_aborted = true;
    }

    /// Ends [`DeterministicExecutor::run`] once each running slot has reached its next shared-state operation.
    pub fn pause(&mut self) {
        self.is_paused = true;
    }

    /// Sets the clock of a new slot, between two runs.
    pub fn set_clock(&mut self, slot: u32, clock_ns: u64) {
        self.clocks.resize(self.clocks.len().max(slot as usize + 1), 0);
        self.clocks[slot as usize] = clock_ns;
    }

    fn is_stopped(&self) -> bool {
        self.is_aborted || self.is_paused
    }

    /// Wakes the slots of `group` at `now_ns + 1`, so that the calling slot remains the earliest.
    pub fn wake(&mut self, group: u32, now_ns: u64) {
        for (slot, _) in self.sleeping_slots.extract_if(.., |(_, wait_group)| *wait_group == group) {
            self.clocks[slot as usize] = now_ns.saturating_add(1);
            self.current_queue.push(Reverse((now_ns.saturating_add(1), slot)));
        }
    }

    fn is_sleeping(&self, slot: u32) -> bool {
        self.sleeping_slots.iter().any(|&(sleeping_slot, _)| sleeping_slot == slot)
    }

    fn is_first(&self, slot: u32) -> bool {
        let key = (self.get_clock_ns(slot), slot);
        self.current_queue.peek().is_none_or(|&Reverse(next)| key <= next)
            && self.running_slots.iter().all(|&other| key <= (self.get_clock_ns(other), other))
    }

    fn can_proceed(&mut self, slot: u32, scope: AccessScope) -> bool {
        let is_first = self.is_first(slot);
        let earliest_parked = self.parked_queues.peek().and_then(|queue| queue.0.peek());
        self.is_blocked = is_first
            && scope == AccessScope::Cluster
            && earliest_parked.is_some_and(|&Reverse(other)| other < (self.get_clock_ns(slot), slot));
        is_first && !self.is_blocked
    }

    fn switch_queue_if_needed(&mut self) {
        if (std::mem::take(&mut self.is_blocked) || self.current_queue.is_empty())
            && let Some(ExecutorQueue(next)) = self.parked_queues.pop()
        {
            let previous_queue = std::mem::replace(&mut self.current_queue, next);
            self.parked_queues.extend((!previous_queue.is_empty()).then_some(ExecutorQueue(previous_queue)));
        }
    }

    fn next_ready_slot(&self) -> Option<u32> {
        self.current_queue.peek().map(|&Reverse((_, slot))| slot).filter(|&slot| self.is_first(slot))
    }
}

/// Polls one future per slot, and orders their access to the shared state `S` by logical clock.
pub struct DeterministicExecutor<S> {
    state: Mutex<(RunQueues, S)>,
    state_changed: Condvar,
}

impl<S: Send> DeterministicExecutor<S> {
    /// Takes ownership of `shared_state`. Threads exist only during [`Self::run`].
    pub fn new(shared_state: S) -> Self {
        Self { state: Mutex::new((RunQueues::default(), shared_state)), state_changed: Condvar::new() }
    }

    /// Locks the state. Ignores poisoning, since the panic that caused it ends the run.
    pub fn lock(&self) -> MutexGuard<'_, (RunQueues, S)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds `nanoseconds` to the clock of `slot`. Calling it before long work unblocks the other slots.
    pub fn advance_clock(&self, slot: u32, nanoseconds: u64) -> Result<u64, Aborted> {
        let queues = &mut self.lock().0;
        queues.clocks[slot as usize] = queues.get_clock_ns(slot).saturating_add(nanoseconds);
        self.notify_idle_thread(queues);
        if queues.is_aborted { Err(Aborted) } else { Ok(queues.get_clock_ns(slot)) }
    }

    /// Calls `operation` once no slot in `scope` has an earlier clock.
    pub async fn with_shared_state<R>(
        &self,
        slot: u32,
        scope: AccessScope,
        mut operation: impl FnMut(&mut RunQueues, &mut S) -> OperationStatus<R>,
    ) -> R {
        poll_fn(|_| {
            let (queues, shared_state) = &mut *self.lock();
            if queues.is_stopped() || !queues.can_proceed(slot, scope) {
                return Poll::Pending;
            }
            match operation(queues, shared_state) {
                OperationStatus::Done(value) => Poll::Ready(value),
                OperationStatus::Sleep(group) => {
                    queues.sleeping_slots.push((slot, group));
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// Polls `slots` until all finish, or an operation pauses or aborts. With `has_executor_queues` the
    /// `thread_count` must be 1, and a slot may wake only slots of the same executor.
    pub fn run(&self, slots: &[Option<SlotFuture<'_>>], has_executor_queues: bool, thread_count: usize) {
        let slot_count = slots.iter().flatten().count();
        {
            let queues = &mut self.lock().0;
            let mut queues_by_id = BTreeMap::<u32, SlotQueue>::new();
            for (slot, future) in (0..).zip(slots) {
                if let Some(future) = future.as_ref().filter(|_| !queues.is_sleeping(slot)) {
                    let queue_id = if has_executor_queues { future.executor } else { 0 };
                    queues_by_id
                        .entry(queue_id)
                        .or_default()
                        .push(Reverse((queues.get_clock_ns(slot), slot)));
                }
            }
            *queues = RunQueues {
                clocks: std::mem::take(&mut queues.clocks),
                sleeping_slots: std::mem::take(&mut queues.sleeping_slots),
                parked_queues: queues_by_id.into_values().map(ExecutorQueue).collect(),
                unfinished_count: slot_count,
                ..RunQueues::default()
            };
        }
        std::thread::scope(|scope| {
            for _ in 1..thread_count.min(slot_count) {
                // No result depends on the thread count, so a failed spawn is ignored.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || self.run_worker(slots));
            }
            self.run_worker(slots);
        });
    }

    fn run_worker(&self, slots: &[Option<SlotFuture<'_>>]) {
        let _exit_guard = StopOnExit(self);
        let mut state = self.lock();
        while !state.0.is_stopped() && state.0.unfinished_count > 0 {
            state.0.switch_queue_if_needed();
            let Some(slot) = state.0.next_ready_slot() else {
                assert!(!state.0.running_slots.is_empty(), "deadlock: every task is waiting for memory");
                state.0.idle_thread_count += 1;
                state = self.state_changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.0.idle_thread_count -= 1;
                continue;
            };
            state.0.current_queue.pop();
            state.0.running_slots.push(slot);
            drop(state);

            let future = &slots[slot as usize].as_ref().expect("only a slot with a future is queued").future;
            let mut future = future.lock().unwrap_or_else(PoisonError::into_inner);
            let poll = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            drop(future);

            state = self.lock();
            let queues = &mut state.0;
            queues.running_slots.retain(|&other| other != slot);
            if poll.is_ready() {
                queues.unfinished_count -= 1;
            } else if !queues.is_sleeping(slot) {
                queues.current_queue.push(Reverse((queues.get_clock_ns(slot), slot)));
            }
        }
    }

    fn notify_idle_thread(&self, queues: &RunQueues) {
        if queues.idle_thread_count > 0 && queues.next_ready_slot().is_some() {
            self.state_changed.notify_one();
        }
    }
}

/// Stops all workers when one exits, which happens only at the end of a stage or on a panic.
struct StopOnExit<'a, S: Send>(&'a DeterministicExecutor<S>);

impl<S: Send> Drop for StopOnExit<'_, S> {
    fn drop(&mut self) {
        self.0.lock().0.pause();
        self.0.state_changed.notify_all();
    }
}
