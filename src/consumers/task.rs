//! A running task: its memory consumers, logical clock and metrics.

use std::collections::VecDeque;
use std::sync::Arc;

use super::task_timer::TaskTimer;
use super::{BufferUsage, CostKind, ExecutionResult, RowStats, TaskError};
use crate::conf::{Settings, TaskCosts};
use crate::interrupt::Interrupt;
use crate::memory::{
    BlockId, ConsumerId, Eviction, ExecutorMemory, MemoryLayout, MemoryMode, TaskMemoryManager,
    UnrollReservation,
};
use crate::metrics::{Consumer, FailureCause, TaskResult};
use crate::row::ArithmeticError;
use crate::scheduler::{SharedState, TaskContext};

/// The immutable configuration that all tasks of an application share.
pub struct RunContext {
    /// The resolved values of the modelled Spark keys.
    pub settings: Settings,
    /// The heap, pool and page sizes.
    pub layout: MemoryLayout,
    /// The flag that cancels the run.
    pub interrupt: Interrupt,
}

/// Storage that a task pins while it reads: a block's read lock, a failed unroll's reservation, or both.
pub(super) struct StoragePin {
    pub executor_index: usize,
    pub locked_block: Option<BlockId>,
    pub unroll: Option<UnrollReservation>,
    /// Set if a block on disk was only partially unrolled.
    pub partial_unroll: Option<PartialUnroll>,
}

/// The progress of a failed unroll, in elements of the block.
#[derive(Clone, Copy)]
pub(super) struct PartialUnroll {
    pub unrolled_count: u64,
    pub total_count: u64,
}

/// The size and record count of a data page.
#[derive(Clone, Copy, Debug)]
pub(super) struct DataPage {
    pub bytes: u64,
    pub record_count: u64,
}

/// Memory that a consumer releases when another consumer of the task gets a partial grant.
#[derive(Debug, Default)]
pub(super) enum SpillableMemory {
    #[default]
    Unspillable,
    /// A sorter during iteration: spills once, and retains the page of the last returned record.
    SortedBatch { retained_bytes: u64 },
    /// An RDD's collection during iteration: spills everything, after Spark has reported its spill metrics.
    FilledCollection,
    /// A hash map during iteration: spills pages from the last, but never the current or only page.
    UnreadPages(VecDeque<DataPage>),
}

/// Memory already released by a forced spill. The consumer writes the records when it next runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct PendingSpill {
    pub clock_us: u64,
    pub bytes: u64,
    /// Known only for a hash map's pages.
    pub record_count: u64,
}

#[derive(Debug)]
pub(super) struct MemoryConsumer {
    pub consumer: Consumer,
    pub spillable: SpillableMemory,
    pub pending_spill: Option<PendingSpill>,
    /// This consumer's contribution to the task's [`BufferUsage`].
    buffered_bytes: u64,
}

/// Spills the requesting consumer's records, if any, and returns the bytes to release.
pub(super) type SpillSelf<'a> = &'a mut (dyn FnMut(&mut Task) -> ExecutionResult<u64> + Send);

/// One task attempt, through which operators acquire memory and advance the logical clock.
pub struct Task {
    /// The configuration shared with the application's other tasks.
    pub context: Arc<RunContext>,
    /// The counterpart of Spark's `TaskMetrics`, updated as the task runs.
    pub metrics: TaskResult,
    /// The buffer sizes from which the preflight check estimates a native run's memory.
    pub buffer_usage: BufferUsage,
    /// The terms of the task's time so far.
    pub timer: TaskTimer,
    pub(super) task_context: TaskContext,
    /// The current bytes of each untracked heap reservation.
    pub(super) heap_reservations: Vec<u64>,
    pub(super) pins: Vec<Option<StoragePin>>,
    /// The sorters of the task's `SortExec` operators, in the order in which they were opened.
    pub(super) sort_consumer_ids: Vec<ConsumerId>,
    /// The number of sorts that have received rows.
    pub(super) sort_count: u32,
    memory: TaskMemoryManager,
    consumers: Vec<MemoryConsumer>,
}

impl Task {
    /// Creates a task with no memory consumers.
    pub fn new(context: Arc<RunContext>, task_context: TaskContext) -> Self {
        Self {
            context,
            metrics: TaskResult::default(),
            buffer_usage: BufferUsage::default(),
            timer: TaskTimer::new(TaskCosts::default(), 1.0, false),
            task_context,
            heap_reservations: Vec::new(),
            pins: Vec::new(),
            sort_consumer_ids: Vec::new(),
            sort_count: 0,
            memory: TaskMemoryManager::default(),
            consumers: Vec::new(),
        }
    }

    /// The index of the partition that this task computes.
    pub fn partition(&self) -> u32 {
        self.task_context.partition
    }

    /// The application's Spark configuration.
    pub fn settings(&self) -> &Settings {
        &self.context.settings
    }

    /// Advances the logical clock by the cost of `rows`. Fails after an interrupt or a stage abort.
    pub fn advance_clock(&mut self, cost_kind: CostKind, rows: RowStats) -> ExecutionResult<()> {
        self.context.interrupt.check()?;
        let cost_ns = self.context.settings.costs[cost_kind].compute_ns(rows.count, rows.bytes);
        Ok(self.task_context.advance_clock(self.timer.add_operation(cost_kind, cost_ns))?)
    }

    /// Times the task by `costs` multiplied by `slowdown`, and advances the clock by its launch and warm-up.
    pub fn launch(&mut self, costs: TaskCosts, slowdown: f64) -> ExecutionResult<()> {
        self.timer = TaskTimer::new(costs, slowdown, self.task_context.is_first_wave);
        Ok(self.task_context.advance_clock(self.timer.add_launch())?)
    }

    /// Advances the clock by the time to create and concatenate `file_count` shuffle files.
    pub fn commit_files(&mut self, file_count: u64) -> ExecutionResult<()> {
        Ok(self.task_context.advance_clock(self.timer.add_files(file_count))?)
    }

    /// Fails the task if a sum `has_overflowed` a long under `spark.sql.ansi.enabled`. Otherwise the sum wraps.
    pub fn check_sum_overflow(&self, has_overflowed: bool) -> ExecutionResult<()> {
        if has_overflowed && self.settings().ansi_enabled {
            return Err(ArithmeticError::Overflow.into());
        }
        Ok(())
    }

    /// The task's logical time, in microseconds since the application began.
    pub fn clock_us(&self) -> u64 {
        self.task_context.clock_ns() / 1000
    }

    pub(super) fn register_consumer(&mut self, consumer: Consumer) -> ConsumerId {
        self.register_consumer_in(consumer, self.context.layout.mode)
    }

    pub(super) fn register_consumer_in(&mut self, consumer: Consumer, mode: MemoryMode) -> ConsumerId {
        self.consumers.push(MemoryConsumer {
            consumer,
            spillable: SpillableMemory::Unspillable,
            pending_spill: None,
            buffered_bytes: 0,
        });
        self.memory.register_consumer(mode)
    }

    pub(super) fn consumer_mut(&mut self, consumer_id: ConsumerId) -> &mut MemoryConsumer {
        &mut self.consumers[consumer_id.index()]
    }

    pub(super) fn get_used_bytes(&self, consumer_id: ConsumerId) -> u64 {
        self.memory.get_used_bytes(consumer_id)
    }

    /// Records that the consumer's pages contain `bytes` of data.
    pub(super) fn set_buffered_bytes(&mut self, consumer_id: ConsumerId, bytes: u64) {
        self.buffer_usage.resize(&mut self.consumers[consumer_id.index()].buffered_bytes, bytes);
    }

    /// Spark's `acquireExecutionMemory`: spills the task's consumers until `requested_bytes` are granted
    /// or no candidate remains. The consumer owns the returned bytes, even after a partial grant.
    pub(super) async fn acquire_execution_memory(
        &mut self,
        consumer_id: ConsumerId,
        requested_bytes: u64,
        spill_self: SpillSelf<'_>,
    ) -> ExecutionResult<u64> {
        let mode = self.memory.get_mode(consumer_id);
        let mut granted_bytes = self.acquire_from_pool(requested_bytes, mode).await?;
        if granted_bytes < requested_bytes {
            let mut candidates = self.memory.list_spill_candidates(consumer_id);
            while let Some(candidate_id) =
                candidates.select(requested_bytes - granted_bytes).filter(|_| granted_bytes < requested_bytes)
            {
                let freed_bytes = if candidate_id == consumer_id {
                    spill_self(self)?
                } else {
                    self.spill_consumer(candidate_id, requested_bytes - granted_bytes)
                };
                if freed_bytes == 0 {
                    candidates.remove(candidate_id);
                } else {
                    self.release(candidate_id, freed_bytes).await;
                    granted_bytes += self.acquire_from_pool(requested_bytes - granted_bytes, mode).await?;
                }
            }
        }
        self.memory.grow(consumer_id, granted_bytes);
        self.metrics.true_peak_bytes = self.metrics.true_peak_bytes.max(self.memory.used_bytes());
        Ok(granted_bytes)
    }

    /// Acquires between `required_bytes` and `requested_bytes`. Otherwise releases the partial grant and
    /// returns Spark's failure as the inner error, from which some callers recover.
    pub(super) async fn allocate_page(
        &mut self,
        consumer_id: ConsumerId,
        required_bytes: u64,
        requested_bytes: u64,
        spill_self: SpillSelf<'_>,
    ) -> ExecutionResult<Result<u64, TaskError>> {
        let granted_bytes = self
            .acquire_execution_memory(consumer_id, requested_bytes.max(required_bytes), spill_self)
            .await?;
        if granted_bytes < required_bytes {
            self.release(consumer_id, granted_bytes).await;
        }
        if granted_bytes < requested_bytes.max(required_bytes) {
            let task_id = self.task_context.task_id;
            self.with_shared_state(|shared_state, executor| {
                shared_state.executors[executor].end_request(task_id)
            })
            .await?;
        }
        if granted_bytes >= required_bytes {
            return Ok(Ok(granted_bytes));
        }
        Ok(Err(TaskError::from_failed_allocation(
            self.consumer_mut(consumer_id).consumer,
            required_bytes,
            granted_bytes,
            self.settings().version,
        )))
    }

    pub(super) async fn release(&mut self, consumer_id: ConsumerId, bytes: u64) {
        self.memory.shrink(consumer_id, bytes);
        self.buffer_usage.record_suspension();
        self.task_context.release(bytes, self.memory.get_mode(consumer_id)).await;
    }

    pub(super) async fn release_all(&mut self, consumer_id: ConsumerId) {
        self.consumer_mut(consumer_id).spillable = SpillableMemory::Unspillable;
        if self.get_used_bytes(consumer_id) > 0 {
            self.release(consumer_id, self.get_used_bytes(consumer_id)).await;
        }
        self.set_buffered_bytes(consumer_id, 0);
    }

    /// Runs `operation` on the shared state in logical clock order, then checks the heap limit.
    pub(super) async fn with_shared_state<R>(
        &mut self,
        operation: impl FnOnce(&mut SharedState, usize) -> R,
    ) -> ExecutionResult<R> {
        self.buffer_usage.record_suspension();
        let executor = self.task_context.executor as usize;
        let checked_operation = |shared_state: &mut SharedState| {
            (operation(shared_state, executor), check_heap(&mut shared_state.executors[executor]))
        };
        let ((value, heap_check), evictions) = self.task_context.with_shared_state(checked_operation).await;
        self.apply_evictions(evictions)?;
        self.record_heap_usage(heap_check?);
        Ok(value)
    }

    async fn acquire_from_pool(&mut self, requested_bytes: u64, mode: MemoryMode) -> ExecutionResult<u64> {
        self.buffer_usage.record_suspension();
        let (grant, evictions) = self.task_context.acquire(requested_bytes, mode, check_heap).await;
        self.metrics.memory_waits += grant.wait_count;
        self.apply_evictions(evictions)?;
        self.record_heap_usage(grant.check_result?);
        Ok(grant.bytes)
    }

    fn record_heap_usage(&mut self, used_bytes: u64) {
        self.timer.free_heap_fraction = 1.0 - used_bytes as f64 / self.context.layout.heap_bytes as f64;
    }

    fn apply_evictions(&mut self, evictions: Vec<Eviction>) -> ExecutionResult<()> {
        for eviction in evictions {
            if eviction.is_cached_block() {
                self.metrics.evicted_blocks += 1;
                self.metrics.evicted_bytes += eviction.bytes;
            }
            if let Some(data) = eviction.data_to_write {
                self.advance_clock(CostKind::SpillWrite, RowStats { count: 0, bytes: eviction.bytes })?;
                data.move_to_disk()?;
            }
        }
        Ok(())
    }

    fn spill_consumer(&mut self, candidate_id: ConsumerId, missing_bytes: u64) -> u64 {
        let used_bytes = self.get_used_bytes(candidate_id);
        let clock_us = self.clock_us();
        let consumer = &mut self.consumers[candidate_id.index()];
        let mut bytes = 0;
        let mut record_count = 0;
        match &mut consumer.spillable {
            SpillableMemory::Unspillable => {}
            SpillableMemory::FilledCollection => bytes = used_bytes,
            SpillableMemory::SortedBatch { retained_bytes } => {
                bytes = used_bytes - *retained_bytes;
                self.metrics.memory_bytes_spilled += bytes;
                consumer.spillable = SpillableMemory::Unspillable;
            }
            SpillableMemory::UnreadPages(pages)
                if pages.iter().filter(|page| page.bytes > 0).count() == 1 => {}
            SpillableMemory::UnreadPages(pages) => {
                while bytes < missing_bytes && pages.len() > 1 {
                    let page = pages.pop_back().expect("there are several pages");
                    (bytes, record_count) = (bytes + page.bytes, record_count + page.record_count);
                }
            }
        }
        if bytes > 0 {
            let pending_spill =
                consumer.pending_spill.get_or_insert(PendingSpill { clock_us, bytes: 0, record_count: 0 });
            pending_spill.bytes += bytes;
            pending_spill.record_count += record_count;
        }
        bytes
    }

    /// Releases the task's remaining storage pins, such as those of a scan that a limit ended early.
    pub async fn unpin_all(&mut self) -> ExecutionResult<()> {
        for pin_index in 0..self.pins.len() {
            self.unpin(pin_index).await?;
        }
        Ok(())
    }

    /// Releases the read lock and the unroll reservation of the pin at `pin_index`.
    pub(super) async fn unpin(&mut self, pin_index: usize) -> ExecutionResult<()> {
        let Some(StoragePin { executor_index: executor, locked_block, unroll, .. }) =
            self.pins[pin_index].take()
        else {
            return Ok(());
        };
        self.with_shared_state(|shared_state, _| {
            let executor = &mut shared_state.executors[executor];
            locked_block.into_iter().for_each(|id| executor.blocks.close(id));
            unroll.into_iter().for_each(|mut unroll| unroll.release(executor));
        })
        .await
    }
}

/// The [`SpillSelf`] callback of a consumer that cannot spill itself.
pub(super) fn spill_nothing(_: &mut Task) -> ExecutionResult<u64> {
    Ok(0)
}

/// Returns the bytes in use on the heap, unless they exceed its limit.
fn check_heap(executor: &mut ExecutorMemory) -> ExecutionResult<u64> {
    if executor.check_heap_limit() {
        let pool = executor.pool(MemoryMode::OnHeap);
        return Ok(pool.execution_used() + pool.storage_used() + executor.heap.untracked_bytes());
    }
    Err(TaskError::from_exhausted_heap(FailureCause::HeapExhausted, executor.heap.worst_case()))
}
