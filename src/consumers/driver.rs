//! The driver's heap, and the results that tasks send to it.

use super::object_size::{BOXED_LONG_BYTES, ShallowSizes};
use super::{ExecutionResult, RowStats, RunContext, TaskError};
use crate::memory::{
    ARRAY_HEADER_BYTES, ExecutorMemory, Footprint, HeapOwner, MemoryLayout, UntrackedAllocation,
};
use crate::metrics::{FailureCause, HeapConsumer, HeapVerdict};
use crate::row::{Schema, UnsafeRow};
use crate::scheduler::Cluster;
use crate::units::{ByteSize, MIB};

/// The chunk size of a serialized task result.
const RESULT_CHUNK_BYTES: u64 = MIB;

/// The driver's heap. In local mode it is the heap of the single executor.
pub(super) struct DriverMemory<'a> {
    context: &'a RunContext,
    pub memory: &'a mut ExecutorMemory,
    /// Set once the heap exceeds its limit. The operation continues, to measure the peak.
    pending_failure: Option<FailureCause>,
}

impl DriverMemory<'_> {
    /// Runs `operation` on the driver's heap, and fails if the heap limit was exceeded.
    pub fn with_heap<R>(
        context: &RunContext,
        cluster: &mut Cluster,
        operation: impl FnOnce(&mut DriverMemory) -> ExecutionResult<R>,
    ) -> ExecutionResult<R> {
        let run_operation = |memory: &mut ExecutorMemory| {
            let mut driver = DriverMemory { context, memory, pending_failure: None };
            let value = operation(&mut driver)?;
            let failure = driver
                .pending_failure
                .map(|failure| TaskError::from_exhausted_heap(failure, memory.heap.worst_case()));
            failure.map_or(Ok(value), Err)
        };
        cluster.with_shared_state(|shared_state| {
            if context.settings.driver_memory.is_none() {
                return run_operation(&mut shared_state.executors[0]);
            }
            let mut memory = ExecutorMemory::new(&MemoryLayout::for_broadcast(&context.settings));
            let value = run_operation(&mut memory);
            let heap = HeapVerdict { of_driver: true, ..memory.heap.worst_case().clone() };
            shared_state.driver_heaps.extend((heap.at_risk || heap.is_past_limit()).then_some(heap));
            value
        })
    }

    /// Replaces the driver's untracked allocation with `size`, until the end of the step at the latest.
    pub fn reserve_heap(
        &mut self,
        consumer: HeapConsumer,
        size: impl Into<Footprint>,
    ) -> ExecutionResult<()> {
        let is_local = self.context.settings.driver_memory.is_none();
        self.reserve_heap_with_cause(
            if is_local { FailureCause::HeapExhausted } else { FailureCause::DriverExhausted },
            consumer,
            size.into(),
        )
    }

    /// Like [`Self::reserve_heap`], but reports an exhausted heap as `cause`.
    pub fn reserve_heap_with_cause(
        &mut self,
        cause: FailureCause,
        consumer: HeapConsumer,
        size: Footprint,
    ) -> ExecutionResult<()> {
        self.memory.heap.set_allocation(UntrackedAllocation {
            owner: HeapOwner::Driver,
            consumer,
            size,
            key: None,
        });
        let is_within_limit = self.memory.check_heap_limit();
        let heap = self.memory.heap.worst_case();
        if heap.is_past_limit() {
            self.pending_failure.get_or_insert(cause);
        }
        if is_within_limit {
            Ok(())
        } else {
            Err(TaskError::from_exhausted_heap(self.pending_failure.unwrap_or(cause), heap))
        }
    }

    /// Fails if the `total_bytes` that `task_count` tasks returned exceed `spark.driver.maxResultSize`.
    pub fn check_result_size(
        &self,
        consumer: HeapConsumer,
        task_count: usize,
        total_bytes: u64,
    ) -> ExecutionResult<()> {
        let max_result_bytes = self.context.settings.max_result_size;
        if total_bytes <= max_result_bytes {
            return Ok(());
        }
        let message = format!(
            "Total size of serialized results of {task_count} tasks ({}) is bigger than \
             spark.driver.maxResultSize ({})",
            ByteSize(total_bytes),
            ByteSize(max_result_bytes)
        );
        Err(TaskError::from_failure(
            FailureCause::ResultTooLarge,
            consumer,
            total_bytes,
            max_result_bytes,
            message,
        ))
    }

    /// Fetches compressed task results of `result_sizes`, and returns their total heap size.
    pub fn receive_results(
        &mut self,
        consumer: HeapConsumer,
        result_sizes: impl Iterator<Item = u64>,
    ) -> ExecutionResult<u64> {
        let regions = self.memory.heap.regions();
        // The driver's fetched copy; in local mode also the task's output stream and its result block.
        let transient_copy_count = if self.context.settings.driver_memory.is_some() { 1 } else { 3 };
        let mut total_bytes = 0;
        let mut heap_bytes = 0;
        for (task_count, bytes) in (1..).zip(result_sizes) {
            total_bytes += bytes;
            self.check_result_size(consumer, task_count, total_bytes)?;
            let chunk_bytes = regions.get_chunked_bytes(bytes, RESULT_CHUNK_BYTES);
            heap_bytes += chunk_bytes;
            self.reserve_heap(consumer, heap_bytes + transient_copy_count * chunk_bytes)?;
        }
        Ok(heap_bytes)
    }
}

/// Holds on the driver the results of `task_count` tasks: `total_bytes` when serialized, and `size` on the heap.
pub fn hold_results(
    context: &RunContext,
    cluster: &mut Cluster,
    task_count: usize,
    total_bytes: u64,
    size: Footprint,
) -> ExecutionResult<()> {
    DriverMemory::with_heap(context, cluster, |driver| {
        driver.check_result_size(HeapConsumer::CollectResult, task_count, total_bytes)?;
        driver.reserve_heap(HeapConsumer::CollectResult, size)?;
        driver.reserve_heap(HeapConsumer::CollectResult, 0)
    })
}

/// Emulates `collect()`: the driver fetches compressed results, decodes them to `UnsafeRow`s and converts
/// those to `Row` objects. `spark.driver.maxResultSize` limits only the compressed size.
pub fn collect_to_driver(
    context: &RunContext,
    cluster: &mut Cluster,
    schema: &Schema,
    results: &[(u64, RowStats)],
) -> ExecutionResult<()> {
    let mut rows = RowStats::default();
    results.iter().for_each(|&(_, task_rows)| rows += task_rows);
    let settings = &context.settings;
    let shallow_sizes =
        ShallowSizes::new(settings, settings.driver_memory.unwrap_or(settings.executor_memory));
    // Both a buffer and an array reference each `UnsafeRow`.
    let unsafe_row_bytes =
        rows.bytes + rows.count * (shallow_sizes.get_row_overhead_bytes() + shallow_sizes.reference);
    let row_bytes = shallow_sizes.generic_row + ARRAY_HEADER_BYTES + shallow_sizes.reference;
    let field_sizes = schema.iter().map(|field| {
        let is_boxed = field.data_type.is_fixed_width();
        shallow_sizes.reference
            + if is_boxed { BOXED_LONG_BYTES } else { shallow_sizes.string + ARRAY_HEADER_BYTES }
    });
    let string_bytes =
        rows.bytes.saturating_sub(rows.count * UnsafeRow::compute_fixed_bytes(schema.len()) as u64);
    let object_bytes = rows.count * (row_bytes + field_sizes.sum::<u64>()) + string_bytes;
    let result_sizes = || results.iter().map(|&(bytes, _)| bytes);
    let mut outcome = DriverMemory::with_heap(context, cluster, |driver| {
        let chunk_bytes = driver.receive_results(HeapConsumer::CollectResult, result_sizes())?;
        driver.reserve_heap(HeapConsumer::CollectResult, unsafe_row_bytes + chunk_bytes.max(object_bytes))
    });
    // Report the size of the complete result: the size at the failure would understate the required memory.
    if let Err(TaskError::JobFailed(oom)) = &mut outcome {
        let total_bytes = if oom.failure.cause == Some(FailureCause::ResultTooLarge) {
            result_sizes().sum()
        } else {
            unsafe_row_bytes + object_bytes
        };
        oom.failure.needed_bytes = oom.failure.needed_bytes.max(total_bytes);
    }
    outcome
}
