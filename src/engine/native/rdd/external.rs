//! Spark's `ExternalAppendOnlyMap` and `ExternalSorter`: a collection, its spill files and memory consumer.

use std::time::Instant;

use super::collection::{CollectionLayout, PREFETCH_ENTRY_COUNT, PairCollection};
use super::merge::PairMerge;
use super::source::PairSource;
use crate::Result;
use crate::consumers::{ExecutionResult, SpillFileStats, Spillable, SpillableCollection, Task};
use crate::engine::native::resources::NativeResources;
use crate::io::{ChunkFile, CompressedStream, PairEncoding, PairWriter, Stopwatch};
use crate::metrics::Consumer;
use crate::row::PairGroup;

const SLOT_PREFETCH_DISTANCE: usize = 12;

struct SpillState<'a> {
    collection: PairCollection,
    runs: Vec<CompressedStream>,
    encoding: PairEncoding,
    /// Spark starts a new stream after this many entries.
    entries_per_batch: usize,
    resources: &'a NativeResources,
}

impl SpillableCollection for SpillState<'_> {
    fn record_count(&self) -> u64 {
        self.collection.record_count
    }

    fn entry_count(&self) -> u64 {
        self.collection.entry_count() as u64
    }

    fn estimate_size(&self) -> u64 {
        self.collection.estimate_size()
    }

    fn heap_bytes(&self) -> u64 {
        self.collection.compute_heap_bytes()
    }

    fn find_dominant_key(&self) -> Option<String> {
        self.collection.find_dominant_key().map(|key| self.encoding.pair.key_type.format_key(key))
    }

    fn spill(&mut self) -> Result<SpillFileStats> {
        let start_time = Stopwatch::start();
        let mut file = ChunkFile::create(&self.resources.directory, "run")?;
        let mut writer = PairWriter::new(self.encoding);
        let mut chunks = Vec::new();
        let mut group = PairGroup::default();
        for batch in self.collection.sort_entries().chunks(self.entries_per_batch) {
            for (index, &(_, entry_index)) in batch.iter().enumerate() {
                if index.is_multiple_of(PREFETCH_ENTRY_COUNT) {
                    self.collection.prefetch(&batch[index..]);
                }
                group.reset(self.collection.get_key(entry_index as usize));
                self.collection.copy_to_group(entry_index as usize, &mut group);
                writer.write_group(&mut file, &group)?;
            }
            chunks.extend(writer.finish(&mut file)?);
        }
        let file_stats =
            SpillFileStats { record_count: self.entry_count(), disk_bytes: file.bytes_written() };
        self.runs.push(CompressedStream { format: self.encoding.format, chunks, file: file.finish()? });
        self.collection.clear();
        self.resources.update_histograms(|histograms| {
            histograms.spill_latency_us.record(start_time.elapsed().as_micros() as u64)
        });
        Ok(file_stats)
    }
}

/// A map or a buffer that spills to disk when its estimated size exceeds its granted memory.
pub struct ExternalCollection<'a> {
    spill_state: SpillState<'a>,
    consumer: Spillable,
    inserts_until_check: u64,
}

impl<'a> ExternalCollection<'a> {
    /// Registers the memory consumer with `task`. `encoding` is the spill file encoding.
    pub fn open(
        task: &mut Task,
        resources: &'a NativeResources,
        layout: CollectionLayout,
        encoding: PairEncoding,
    ) -> Self {
        let entries_per_batch = task.settings().spill_batch_records as usize;
        let spill_state = SpillState {
            collection: PairCollection::new(layout),
            runs: Vec::new(),
            encoding,
            entries_per_batch,
            resources,
        };
        let consumer_kind =
            if layout.partition_count.is_some() { Consumer::ObjectSorter } else { Consumer::ObjectMap };
        Self {
            consumer: Spillable::open(task, consumer_kind, layout.collection_kind, &spill_state),
            spill_state,
            inserts_until_check: 0,
        }
    }

    /// Inserts every pair of `source`. `side` is the join input index, or 0 without a join.
    pub async fn insert_all(
        &mut self,
        task: &mut Task,
        mut source: PairSource<'_>,
        side: usize,
    ) -> ExecutionResult<()> {
        while source.next_batch(task).await? {
            for (index, (key, item)) in source.batch.iter().enumerate() {
                if let Some(&lookahead_key) = source.batch.keys.get(index + SLOT_PREFETCH_DISTANCE) {
                    self.spill_state.collection.prefetch_slot(lookahead_key);
                }
                if self.inserts_until_check == 0 {
                    let insert_limits = self.consumer.ensure_capacity(task, &mut self.spill_state).await?;
                    self.inserts_until_check =
                        insert_limits.inserts_until_sample.min(insert_limits.inserts_until_check);
                }
                let has_grown = self.spill_state.collection.insert(key, side, item);
                self.inserts_until_check = if has_grown { 0 } else { self.inserts_until_check - 1 };
            }
        }
        Ok(())
    }

    /// Calls `consume_group` with each complete group (each record, for a buffer), then releases all memory.
    pub async fn drain(
        mut self,
        task: &mut Task,
        mut consume_group: impl FnMut(&mut Task, &PairGroup) -> ExecutionResult<()> + Send,
    ) -> ExecutionResult<()> {
        self.consumer.finish(task, &mut self.spill_state).await?;
        let SpillState { collection, runs, encoding, resources, .. } = self.spill_state;
        let start_time = Instant::now();
        let has_spilled = !runs.is_empty();
        let mut merge = PairMerge::new(&collection, runs, encoding)?;
        let mut group = PairGroup::default();
        while let Some(loaded_bytes) = merge.merge_next_entry(task, &mut group)? {
            if self.consumer.needs_update(loaded_bytes) {
                self.consumer
                    .reserve_group_heap(
                        task,
                        loaded_bytes,
                        Some(encoding.pair.key_type.format_key(group.key)),
                    )
                    .await?;
            }
            if merge.is_group_complete() {
                consume_group(task, &group)?;
            }
        }
        if has_spilled {
            resources.update_histograms(|histograms| {
                histograms.merge_time_us.record(start_time.elapsed().as_micros() as u64)
            });
        }
        self.consumer.close(task).await
    }
}
