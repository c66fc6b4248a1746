//! The hashed relation of a broadcast join: built on the driver, then stored once per executor.

use std::sync::Arc;

use super::driver::DriverMemory;
use super::relation::HashedRelation;
use super::{
    ExecutionResult, RelationSpec, RelationStats, RowStats, RunContext, ShallowSizes, Task, TaskError,
};
use crate::calibration::{
    AGGREGATE_TASK_BINARY_BYTES, BROADCAST_BYTES_PER_KEY, DECLARED_COLUMNS_TASK_BINARY_BYTES,
    FILE_SCAN_TASK_BINARY_BYTES, TASK_BINARY_BYTES,
};
use crate::conf::{Settings, StorageLevel};
use crate::memory::{
    Block, BlockId, ExecutorMemory, Footprint, MemoryLayout, MemoryMode, SizeOnlyBlockData, UnrollReservation,
};
use crate::metrics::{FailureCause, HeapConsumer};
use crate::plan::query::Query;
use crate::row::Schema;
use crate::scheduler::Cluster;
use crate::units::ByteSize;

const MAX_LONG_KEY_ROW_COUNT: u64 = 512_000_000;
const MAX_ROW_COUNT: u64 = 357_913_941;

/// The sizes of one broadcast variable: Spark's `TorrentBroadcast`.
#[derive(Clone, Copy, Debug)]
pub struct Broadcast {
    id: u32,
    consumer: HeapConsumer,
    /// The size of the value that the driver built. A deserialized copy can differ.
    built_bytes: u64,
    deserialized_bytes: u64,
    pieces_bytes: u64,
    /// Whether a task adds the value to its peak execution memory, as for a hashed relation.
    adds_to_peak: bool,
}

impl Broadcast {
    /// The task binaries and a scan's Hadoop configuration, which every query keeps in storage memory.
    /// They cause a spill when pages would otherwise fill the pool exactly.
    pub const TASK_BINARY: Self = Self {
        id: u32::MAX,
        consumer: HeapConsumer::BroadcastRelation,
        built_bytes: 0,
        deserialized_bytes: 0,
        pieces_bytes: FILE_SCAN_TASK_BINARY_BYTES,
        adds_to_peak: false,
    };

    /// Stores the task binary of `query` in the storage memory of every executor.
    pub fn store_task_binary(cluster: &mut Cluster, settings: &Settings, query: &Query) {
        let pieces_bytes = match (query.scans_files(), query.has_aggregate()) {
            (true, _) => FILE_SCAN_TASK_BINARY_BYTES,
            (false, true) if query.list_tables().iter().any(|(_, table)| !table.columns.is_empty()) => {
                DECLARED_COLUMNS_TASK_BINARY_BYTES
            }
            (false, true) => AGGREGATE_TASK_BINARY_BYTES,
            (false, false) => TASK_BINARY_BYTES,
        };
        let task_binary = Self { pieces_bytes, ..Self::TASK_BINARY };
        cluster.with_shared_state(|shared_state| {
            shared_state
                .executors
                .iter_mut()
                .for_each(|executor| _ = task_binary.put_blocks(executor, settings))
        });
    }

    /// The row bytes above which the build always fails, so an engine can discard further rows.
    pub fn get_max_build_bytes(context: &RunContext) -> u64 {
        MemoryLayout::for_broadcast(&context.settings)
            .heap_bytes
            .min(context.settings.max_broadcast_table_size)
    }

    /// Builds what a join on the columns `keys` of `schema` reads: a hashed relation, or without keys an array.
    pub fn build_for_join(
        context: &RunContext,
        cluster: &mut Cluster,
        id: u32,
        partition_bytes: &[u64],
        (keys, schema): (&[usize], &Schema),
        stats: &RelationStats,
    ) -> ExecutionResult<Self> {
        if keys.is_empty() {
            return Self::build_rows(context, cluster, id, partition_bytes.iter().sum(), stats.rows);
        }
        let has_long_key = RelationSpec::for_broadcast(keys, schema).has_long_key();
        Self::build(context, cluster, id, partition_bytes, has_long_key, stats)
    }

    /// Builds the relation on the driver. `partition_bytes` holds each partition's compressed size.
    pub fn build(
        context: &RunContext,
        cluster: &mut Cluster,
        id: u32,
        partition_bytes: &[u64],
        has_long_key: bool,
        stats: &RelationStats,
    ) -> ExecutionResult<Self> {
        let settings = &context.settings;
        let layout = MemoryLayout::for_broadcast(settings);
        DriverMemory::with_heap(context, cluster, |driver| {
            let chunks_bytes =
                driver.receive_results(HeapConsumer::BroadcastRows, partition_bytes.iter().copied())?;
            check_row_count(stats.rows.count, has_long_key)?;

            // Only `LongToUnsafeRowMap` takes its page size from the build's private memory manager.
            let page_bytes = if has_long_key { layout.page_bytes } else { context.layout.page_bytes };
            let mut relation =
                HashedRelation::new(has_long_key, stats.rows.count, page_bytes, settings.version);
            let mut requests: Vec<_> = std::iter::from_fn(|| relation.next_growth_request(stats)).collect();
            requests.extend(relation.request_dense_index(stats));
            let mut relation_bytes = 0;
            for request in requests {
                let bytes = chunks_bytes + relation_bytes + request.requested_bytes;
                driver.reserve_heap_with_cause(
                    FailureCause::BroadcastTooLarge,
                    HeapConsumer::BroadcastRelation,
                    Footprint::with_array(bytes, request.requested_bytes),
                )?;
                relation_bytes = relation_bytes + request.requested_bytes - request.replaced_bytes;
            }
            check_size(relation_bytes, settings.max_broadcast_table_size)?;
            driver.reserve_heap(HeapConsumer::BroadcastRelation, 0)?;
            let pieces_bytes =
                partition_bytes.iter().sum::<u64>() + BROADCAST_BYTES_PER_KEY * stats.distinct_key_count;
            let reader_layout =
                MemoryLayout::for_broadcast(&Settings { driver_memory: None, ..settings.clone() });
            let deserialized_bytes = relation.estimate_deserialized_bytes(
                relation_bytes,
                stats,
                reader_layout.page_bytes,
                settings.version,
            );
            Ok(Self {
                id,
                consumer: HeapConsumer::BroadcastRelation,
                built_bytes: relation_bytes,
                deserialized_bytes,
                pieces_bytes,
                adds_to_peak: true,
            })
        })
    }

    /// Builds the array of `rows` that a nested-loop join reads. `result_bytes` is their compressed size.
    pub fn build_rows(
        context: &RunContext,
        cluster: &mut Cluster,
        id: u32,
        result_bytes: u64,
        rows: RowStats,
    ) -> ExecutionResult<Self> {
        let settings = &context.settings;
        let estimate_array_bytes = |heap_bytes| {
            rows.bytes + rows.count * ShallowSizes::new(settings, heap_bytes).get_row_overhead_bytes()
        };
        let consumer = HeapConsumer::BroadcastRelation;
        let built_bytes = estimate_array_bytes(settings.driver_memory.unwrap_or(settings.executor_memory));
        DriverMemory::with_heap(context, cluster, |driver| {
            driver.check_result_size(HeapConsumer::BroadcastRows, 1, result_bytes)?;
            let chunks_bytes = driver.memory.heap.regions().get_serialized_block_bytes(result_bytes);
            check_row_count(rows.count, true)?;
            // The serialized pieces of the broadcast may be allocated before the results are unreachable.
            let size = Footprint { uncertain_bytes: chunks_bytes, ..(built_bytes + chunks_bytes).into() };
            driver.reserve_heap_with_cause(FailureCause::BroadcastTooLarge, consumer, size)?;
            check_size(rows.bytes, settings.max_broadcast_table_size)?;
            driver.reserve_heap(consumer, 0)
        })?;
        let deserialized_bytes = estimate_array_bytes(settings.executor_memory);
        Ok(Self {
            id,
            consumer,
            built_bytes,
            deserialized_bytes,
            pieces_bytes: result_bytes,
            adds_to_peak: false,
        })
    }

    /// Creates a broadcast of an incompressible value of `bytes`.
    pub(super) fn from_value(id: u32, consumer: HeapConsumer, bytes: u64) -> Self {
        Self {
            id,
            consumer,
            built_bytes: bytes,
            deserialized_bytes: bytes,
            pieces_bytes: bytes,
            adds_to_peak: false,
        }
    }

    /// Stores the relation if necessary, and adds its size to the peak execution memory of `task`.
    pub async fn load_in_task(&self, task: &mut Task) -> ExecutionResult<()> {
        let bytes = self.store(task).await?;
        task.metrics.peak_execution_memory += if self.adds_to_peak { bytes } else { 0 };
        task.buffer_usage.broadcast_bytes += self.deserialized_bytes;
        Ok(())
    }

    /// Stores the value on the executor of `task` unless it is there, and returns its size in bytes.
    pub(super) async fn store(&self, task: &mut Task) -> ExecutionResult<u64> {
        let context = Arc::clone(&task.context);
        task.with_shared_state(|shared_state, executor| {
            self.put_blocks(&mut shared_state.executors[executor], &context.settings)
        })
        .await
    }

    fn put_blocks(&self, executor: &mut ExecutorMemory, settings: &Settings) -> u64 {
        if let Some(bytes) = executor.get_broadcast_bytes(self.id) {
            return bytes;
        }
        let bytes = if self.built_bytes > 0 { self.unroll_value(executor, settings) } else { 0 };
        executor.retain_broadcast(self.id, self.consumer, bytes);
        executor.put_in_memory(BlockId::BroadcastPieces(self.id), &create_block(self.pieces_bytes));
        bytes
    }

    /// Returns the size of the value that tasks read: a copy, or in local mode the original if it fits.
    fn unroll_value(&self, executor: &mut ExecutorMemory, settings: &Settings) -> u64 {
        let try_unroll = |executor: &mut ExecutorMemory, bytes| {
            let mut unroll =
                UnrollReservation::begin(executor, BlockId::Broadcast(self.id), MemoryMode::OnHeap, settings);
            unroll.grow(executor, bytes);
            (!unroll.store(executor, &create_block(bytes))).then_some(unroll)
        };
        let is_local = !settings.is_cluster();
        if is_local {
            let Some(mut failed_unroll) = try_unroll(executor, self.built_bytes) else {
                return self.built_bytes;
            };
            failed_unroll.release(executor);
        }
        // A local driver deserializes a relation outside any task, so that reservation is never released.
        let is_leaked = is_local && self.consumer == HeapConsumer::BroadcastRelation;
        if let Some(mut failed_unroll) = try_unroll(executor, self.deserialized_bytes).filter(|_| !is_leaked)
        {
            failed_unroll.release(executor);
        }
        self.deserialized_bytes
    }
}

/// Evicting a broadcast block frees storage memory but no heap, since tasks still reference the value.
fn create_block(memory_bytes: u64) -> Block {
    Block {
        level: StorageLevel::MemoryOnly,
        memory_bytes,
        element_count: 1,
        data: Arc::new(SizeOnlyBlockData(0)),
    }
}

fn check_row_count(row_count: u64, has_long_key: bool) -> ExecutionResult<()> {
    let limit = if has_long_key { MAX_LONG_KEY_ROW_COUNT } else { MAX_ROW_COUNT };
    if row_count < limit {
        return Ok(());
    }
    let message = format!("Cannot broadcast the table over {limit} rows: {row_count} rows.");
    Err(TaskError::from_failure(
        FailureCause::BroadcastTooLarge,
        HeapConsumer::BroadcastRelation,
        0,
        0,
        message,
    ))
}

fn check_size(bytes: u64, limit: u64) -> ExecutionResult<()> {
    if bytes < limit {
        return Ok(());
    }
    let message =
        format!("Cannot broadcast the table that is larger than {}: {}.", ByteSize(limit), ByteSize(bytes));
    Err(TaskError::from_failure(
        FailureCause::BroadcastTooLarge,
        HeapConsumer::BroadcastRelation,
        bytes,
        limit,
        message,
    ))
}
