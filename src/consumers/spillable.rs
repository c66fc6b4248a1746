//! Spark's `Spillable` RDD collections, which store objects and acquire twice their estimated size.
//!
//! An engine inserts as many records as [`Spillable::ensure_capacity`] allows, or until the collection's
//! array doubles, and then calls it again. After the input it calls [`Spillable::finish`], and after
//! the output [`Spillable::close`].

use super::buffer_usage::estimate_payload_bytes;
use super::spill::SpillFiles;
use super::task::{SpillableMemory, spill_nothing};
use super::{
    CollectionKind, CostKind, ExecutionResult, RowStats, ShuffleWriterKind, SizeTracker, SpillFileStats,
    Task, UntrackedHeapReservation,
};
use crate::Result;
use crate::conf::{Serializer, Settings};
use crate::memory::{ConsumerId, MemoryMode};
use crate::metrics::{Consumer, HeapConsumer, SpillCause};
use crate::plan::rdd::RddShuffle;

/// Memory is acquired only when the record count is a multiple of this.
const CHECK_PERIOD: u64 = 32;

/// An engine's collection: real entries, or only their statistics.
pub trait SpillableCollection: Send {
    /// The records inserted since the last spill.
    fn record_count(&self) -> u64;
    /// The keys of a map, or the records of a buffer.
    fn entry_count(&self) -> u64;
    /// The `SizeEstimator` result for the array and its objects, in bytes.
    fn estimate_size(&self) -> u64;
    /// The actual heap size of the array and its objects.
    fn heap_bytes(&self) -> u64;
    /// The key that accounts for the majority of `heap_bytes`, if any.
    fn find_dominant_key(&self) -> Option<String>;
    /// Writes all entries to a new spill file, and clears the collection.
    fn spill(&mut self) -> Result<SpillFileStats>;
}

/// The shuffle writer of an RDD shuffle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RddShuffleWriterKind {
    /// One of the two writers that SQL exchanges also use.
    Sql(ShuffleWriterKind),
    /// Spark's `SortShuffleWriter`, which buffers deserialized objects.
    Sort(CollectionKind),
}

impl RddShuffleWriterKind {
    /// Whether records are serialized into pages and later copied to the output stream.
    pub fn copies_records(self) -> bool {
        matches!(self, Self::Sql(ShuffleWriterKind::Serialized))
    }

    /// Selects the writer as `SortShuffleManager.registerShuffle` does.
    pub fn select(settings: &Settings, shuffle: &RddShuffle) -> Self {
        match ShuffleWriterKind::select(settings, shuffle.partitions) {
            _ if shuffle.combines_on_map_side() => Self::Sort(CollectionKind::Map),
            // Java-serialized records reference earlier ones, so they cannot be reordered as bytes.
            ShuffleWriterKind::Serialized if shuffle.select_serializer(settings) == Serializer::Java => {
                Self::Sort(CollectionKind::Buffer)
            }
            writer => Self::Sql(writer),
        }
    }

    /// The size to insert into a shuffle sorter, whose overhead includes a SQL row's 4-byte length prefix.
    pub fn to_sorter_record_bytes(bytes: u64) -> u64 {
        bytes - 4
    }
}

/// The inserts that remain before Spark's next size sample and next spill check.
#[derive(Clone, Copy, Debug)]
pub struct InsertLimits {
    pub inserts_until_sample: u64,
    pub inserts_until_check: u64,
}

/// The number of records that a model inserts between two measurements of a collection.
///
/// Between two of Spark's spill checks, a collection is measured at least once per 1/8 more records. After its
/// array doubles the estimate has no slope, so a new stride starts at 1/64 and doubles.
#[derive(Clone, Copy, Debug, Default)]
pub struct InsertStride(u64);

impl InsertStride {
    const MIN_DIVISOR: u64 = 64;
    const MAX_DIVISOR: u64 = 8;

    /// `record_count` is the records inserted since the last spill.
    pub fn get_next(&mut self, limits: InsertLimits, record_count: u64) -> u64 {
        self.0 = (2 * self.0).clamp(record_count / Self::MIN_DIVISOR, record_count / Self::MAX_DIVISOR);
        limits.inserts_until_sample.max(self.0).min(limits.inserts_until_check)
    }
}

/// The memory consumer of an `ExternalSorter` or an `ExternalAppendOnlyMap`.
#[derive(Debug)]
pub struct Spillable {
    consumer: Consumer,
    kind: CollectionKind,
    consumer_id: ConsumerId,
    tracker: SizeTracker,
    record_count: u64,
    peak_bytes: u64,
    spill_files: SpillFiles,
    /// The actual heap size minus the acquired execution memory.
    untracked_bytes: u64,
    untracked_heap: UntrackedHeapReservation,
}

impl Spillable {
    /// `consumer` is [`Consumer::ObjectSorter`] on the map side, and [`Consumer::ObjectMap`] otherwise.
    pub fn open(
        task: &mut Task,
        consumer: Consumer,
        kind: CollectionKind,
        collection: &impl SpillableCollection,
    ) -> Self {
        Self {
            consumer,
            kind,
            consumer_id: task.register_consumer_in(consumer, MemoryMode::OnHeap),
            tracker: SizeTracker::new(collection.estimate_size()),
            record_count: 0,
            peak_bytes: 0,
            spill_files: SpillFiles::new(task, consumer),
            untracked_bytes: 0,
            untracked_heap: UntrackedHeapReservation::new(task, HeapConsumer::RddGroups),
        }
    }

    /// Spills if Spark would, and returns the next limits. Call it only if another record follows.
    pub async fn ensure_capacity(
        &mut self,
        task: &mut Task,
        collection: &mut impl SpillableCollection,
    ) -> ExecutionResult<InsertLimits> {
        self.record_inserts(task, collection).await?;
        self.maybe_spill(task, collection).await?;

        let settings = task.settings();
        let inserts_until_limit =
            self.tracker.count_updates_until(self.get_memory_threshold(task)).clamp(1, u64::MAX / 2);
        let inserts_until_check = ((self.record_count + inserts_until_limit).next_multiple_of(CHECK_PERIOD)
            - self.record_count)
            .min(settings.force_spill_records + 1 - self.record_count)
            .min(self.tracker.count_updates_until(settings.spill_size_threshold()).max(1));
        Ok(InsertLimits { inserts_until_sample: self.tracker.count_updates_to_sample(), inserts_until_check })
    }

    /// Ends the input. The remaining entries stay in memory and do not count as spilled.
    pub async fn finish(
        &mut self,
        task: &mut Task,
        collection: &mut impl SpillableCollection,
    ) -> ExecutionResult<()> {
        self.record_inserts(task, collection).await?;
        // `ExternalSorter` checks its size after each insert, and `ExternalAppendOnlyMap` before.
        if self.consumer == Consumer::ObjectSorter && self.record_count > 0 {
            self.maybe_spill(task, collection).await?;
        }
        task.metrics.peak_execution_memory += self.peak_bytes;
        Ok(())
    }

    /// Lets another consumer of the task take the memory, as `Spillable.forceSpill` does once the output is read.
    pub fn allow_forced_spill(&self, task: &mut Task) {
        if task.context.layout.mode == MemoryMode::OnHeap {
            task.consumer_mut(self.consumer_id).spillable = SpillableMemory::FilledCollection;
        }
    }

    /// Whether [`Self::reserve_group_heap`] for `bytes` would change the reservation.
    #[inline]
    pub fn needs_update(&self, bytes: u64) -> bool {
        self.untracked_heap.needs_update(self.untracked_bytes + bytes)
    }

    /// Reserves `bytes` of untracked heap for the values of `key`, which a merge loads all at once.
    pub async fn reserve_group_heap(
        &mut self,
        task: &mut Task,
        bytes: u64,
        key: Option<String>,
    ) -> ExecutionResult<()> {
        self.untracked_heap.resize(task, self.untracked_bytes + bytes, key).await
    }

    /// Releases the execution memory and the untracked heap.
    pub async fn close(mut self, task: &mut Task) -> ExecutionResult<()> {
        task.release_all(self.consumer_id).await;
        self.untracked_heap.resize(task, 0, None).await
    }

    /// Spark's `myMemoryThreshold`. Its initial value is never acquired from the pool.
    fn get_memory_threshold(&self, task: &Task) -> u64 {
        task.settings().initial_spill_threshold + task.get_used_bytes(self.consumer_id)
    }

    async fn record_inserts(
        &mut self,
        task: &mut Task,
        collection: &mut impl SpillableCollection,
    ) -> ExecutionResult<()> {
        let inserted_count =
            collection.record_count() - std::mem::replace(&mut self.record_count, collection.record_count());
        if inserted_count == 0 {
            return Ok(());
        }
        self.peak_bytes = self.peak_bytes.max(self.tracker.estimate_size_after(inserted_count - 1));
        self.tracker.record_updates(
            inserted_count,
            self.kind.get_required_capacity(collection.entry_count()),
            || collection.estimate_size(),
        );
        let cost_kind =
            if self.kind == CollectionKind::Map { CostKind::HashLookup } else { CostKind::Insert };
        task.advance_clock(cost_kind, RowStats { count: inserted_count, bytes: 0 })?;
        self.update_untracked_heap(task, collection).await
    }

    async fn update_untracked_heap(
        &mut self,
        task: &mut Task,
        collection: &mut impl SpillableCollection,
    ) -> ExecutionResult<()> {
        let heap_bytes = collection.heap_bytes();
        self.untracked_bytes = heap_bytes.saturating_sub(task.get_used_bytes(self.consumer_id));
        task.set_buffered_bytes(self.consumer_id, estimate_payload_bytes(heap_bytes - self.untracked_bytes));
        if self.needs_update(0) {
            self.untracked_heap.resize(task, self.untracked_bytes, collection.find_dominant_key()).await?;
        }
        Ok(())
    }

    async fn maybe_spill(
        &mut self,
        task: &mut Task,
        collection: &mut impl SpillableCollection,
    ) -> ExecutionResult<()> {
        let estimated_bytes = self.tracker.estimate_size_after(0);
        let settings = task.settings();
        self.peak_bytes = self.peak_bytes.max(estimated_bytes);
        if self.record_count == 0 {
            return Ok(());
        }
        let is_forced = self.record_count > settings.force_spill_records
            || estimated_bytes > settings.spill_size_threshold();
        let should_acquire = !is_forced || settings.behavior().acquires_before_forced_spill;
        let mut is_denied = false;
        if should_acquire
            && self.record_count.is_multiple_of(CHECK_PERIOD)
            && estimated_bytes >= self.get_memory_threshold(task)
        {
            task.acquire_execution_memory(
                self.consumer_id,
                2 * estimated_bytes - self.get_memory_threshold(task),
                &mut spill_nothing,
            )
            .await?;
            is_denied = estimated_bytes >= self.get_memory_threshold(task);
            self.update_untracked_heap(task, collection).await?;
        }
        if !is_forced && !is_denied {
            return Ok(());
        }

        let clock_us = task.clock_us();
        let rows = RowStats { count: collection.entry_count(), bytes: estimated_bytes };
        task.advance_clock(CostKind::Sort, rows)?;
        task.advance_clock(CostKind::SpillWrite, rows)?;
        let file_stats = collection.spill()?;
        task.metrics.memory_bytes_spilled += estimated_bytes;
        task.metrics.disk_bytes_spilled += file_stats.disk_bytes;
        let cause = if is_forced { SpillCause::Threshold } else { SpillCause::GrowthRefused };
        self.spill_files.record_spill(
            task,
            SpillFileStats { record_count: self.record_count, ..file_stats },
            0,
            cause,
            clock_us,
            estimated_bytes,
        );
        (self.tracker, self.record_count) = (SizeTracker::new(collection.estimate_size()), 0);
        task.release_all(self.consumer_id).await;
        self.update_untracked_heap(task, collection).await
    }
}
