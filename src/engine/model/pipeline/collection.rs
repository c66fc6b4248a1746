//! Drives a spillable RDD collection whose entries have one mean size.

use super::reader::PipelineReader;
use super::rows::scale_row_stats;
use super::{EstimatedPipeline, KeyGrowth};
use crate::Result;
use crate::calibration::OBJECT_SPILL_READ_FACTOR;
use crate::consumers::{
    CollectionKind, CostKind, ExecutionResult, InsertStride, ObjectSizes, RowStats, SpillFileStats,
    Spillable, SpillableCollection, Task,
};
use crate::metrics::Consumer;
use crate::scenario::limits::MAX_MODEL_STAGE_BYTES;

/// The input and entries of an `ExternalAppendOnlyMap` or an `ExternalSorter` in one task.
pub struct CollectionEstimate {
    pub input: EstimatedPipeline,
    pub layout: CollectionLayout,
    /// Whether it sorts a map task's output. It then refuses to spill for another consumer.
    pub is_shuffle_writer: bool,
    /// The heap size of an item: a key with its value if values are combined, and otherwise a record.
    pub item_bytes: f64,
    /// The size of an item in a spill file.
    pub stored_item_bytes: f64,
    /// The heap size of the values of the hot key, which are read together.
    pub hot_group_bytes: u64,
}

/// How a collection grows with its input.
pub enum CollectionLayout {
    /// A map with an item per distinct key.
    Combined(KeyGrowth),
    /// A map of buffers with an item per record. The item size includes the map's array.
    Grouped,
    /// An array with an item per record.
    Buffered,
}

pub(super) struct CollectionState<'a> {
    contents: CollectionContents<'a>,
    input: PipelineReader<'a>,
    /// Set from the start of the input until the end of the output.
    spillable: Option<Spillable>,
    position: f64,
}

struct CollectionContents<'a> {
    estimate: &'a CollectionEstimate,
    sizes: ObjectSizes,
    /// The records inserted since the last spill.
    record_count: u64,
    spilled_items: RowStats,
}

impl<'a> CollectionState<'a> {
    /// Opens the input.
    pub async fn open(estimate: &'a CollectionEstimate, task: &mut Task) -> ExecutionResult<Self> {
        let sizes = ObjectSizes::new(task.settings());
        let contents =
            CollectionContents { estimate, sizes, record_count: 0, spilled_items: RowStats::default() };
        let input = PipelineReader::open(&estimate.input, task).await?;
        Ok(Self { contents, input, spillable: None, position: 0.0 })
    }

    /// Inserts the entire input.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        let Self { contents, input, .. } = self;
        let estimate = contents.estimate;
        input.start(task).await?;
        let kind = contents.get_kind();
        let is_sorter = estimate.is_shuffle_writer || kind == CollectionKind::Buffer;
        let consumer = if is_sorter { Consumer::ObjectSorter } else { Consumer::ObjectMap };
        let mut spillable = Spillable::open(task, consumer, kind, contents);
        let (mut inserted_count, total_count) = (0, estimate.input.rows.total.count);
        let mut stride = InsertStride::default();
        while inserted_count < total_count {
            let limits = spillable.ensure_capacity(task, contents).await?;
            let record_count = stride.get_next(limits, contents.record_count);
            let (record_count, has_grown) =
                contents.insert_records(record_count.min(total_count - inserted_count));
            if has_grown {
                stride = InsertStride::default();
            }
            inserted_count += record_count;
            input.advance(task, input.to_progress(inserted_count)).await?;
        }
        spillable.finish(task, contents).await?;
        if !estimate.is_shuffle_writer {
            spillable.allow_forced_spill(task);
        }
        // Without a spill the map already holds the group, unless its size estimate missed it.
        let counted_bytes = if contents.spilled_items.count == 0 { contents.heap_bytes() } else { 0 };
        spillable
            .reserve_group_heap(task, estimate.hot_group_bytes.saturating_sub(counted_bytes), None)
            .await?;
        self.spillable = Some(spillable);
        Ok(())
    }

    /// Reads the output up to `progress`, and releases the collection at 1.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        let delta = progress - std::mem::replace(&mut self.position, progress);
        let CollectionContents { estimate, spilled_items, .. } = self.contents;
        // The code that reads the objects runs while the collection keeps its memory.
        task.advance_clock(CostKind::Scan, scale_row_stats(estimate.input.rows.total, delta))?;
        task.advance_clock(
            CostKind::SpillRead,
            scale_row_stats(spilled_items, delta * OBJECT_SPILL_READ_FACTOR),
        )?;
        match self.spillable.take_if(|_| progress >= 1.0) {
            Some(spillable) => spillable.close(task).await,
            None => Ok(()),
        }
    }
}

impl CollectionContents<'_> {
    fn get_kind(&self) -> CollectionKind {
        match self.estimate.layout {
            CollectionLayout::Combined(_) | CollectionLayout::Grouped => CollectionKind::Map,
            CollectionLayout::Buffered => CollectionKind::Buffer,
        }
    }

    fn count_items(&self, record_count: u64) -> u64 {
        let CollectionLayout::Combined(keys) = &self.estimate.layout else { return record_count };
        let fraction = record_count as f64 / self.estimate.input.rows.total.count.max(1) as f64;
        keys.estimate_key_count(fraction).round() as u64
    }

    fn count_entries(&self, record_count: u64) -> u64 {
        match self.estimate.layout {
            CollectionLayout::Grouped => record_count.min(1),
            _ => self.count_items(record_count),
        }
    }

    /// Inserts up to `record_count` records. Returns their number, and whether the last one doubled the array.
    fn insert_records(&mut self, record_count: u64) -> (u64, bool) {
        let start = self.record_count;
        let (end, has_grown) =
            self.get_kind().find_growth(start..start + record_count, |position| self.count_entries(position));
        self.record_count = end;
        (end - start, has_grown)
    }
}

impl SpillableCollection for CollectionContents<'_> {
    fn record_count(&self) -> u64 {
        self.record_count
    }

    fn entry_count(&self) -> u64 {
        self.count_entries(self.record_count)
    }

    fn estimate_size(&self) -> u64 {
        let object_bytes = self.count_items(self.record_count) as f64 * self.estimate.item_bytes;
        self.get_kind().get_array_bytes(self.sizes, self.entry_count())
            + (object_bytes as u64).min(MAX_MODEL_STAGE_BYTES)
    }

    fn heap_bytes(&self) -> u64 {
        self.estimate_size()
    }

    fn find_dominant_key(&self) -> Option<String> {
        None
    }

    fn spill(&mut self) -> Result<SpillFileStats> {
        let count = self.count_items(self.record_count);
        let disk_bytes = (count as f64 * self.estimate.stored_item_bytes) as u64;
        self.spilled_items += RowStats { count, bytes: self.estimate_size() };
        self.record_count = 0;
        Ok(SpillFileStats { record_count: count, disk_bytes })
    }
}
