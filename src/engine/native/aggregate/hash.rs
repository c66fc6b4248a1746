//! `HashAggregateExec`: a fast map, and a main map that is sorted and spilled when an allocation fails.

use super::fast_map::{FastAggregateMap, KeyHashes, SLOT_PREFETCH_DISTANCE};
use super::fixed_buffers::{FixedBuffers, SortedBufferMerge};
use crate::Result;
use crate::consumers::{BytesToBytesMap, CostKind, ExecutionResult, FastHashMap, SpillFileStats, Task};
use crate::engine::native::key_table::{KeyTable, hash_row, is_same_row};
use crate::engine::native::key_value;
use crate::engine::native::merge::RunCursor;
use crate::engine::native::operator::{BatchOperator, BoxedOperator, OperatorInput, measure_batch};
use crate::engine::native::resources::NativeResources;
use crate::engine::native::spill_runs::SpillRuns;
use crate::plan::stage::Aggregate;
use crate::row::RowBatch;

/// The prefetch distance, in records, for the record that a key's slot points to.
const RECORD_PREFETCH_DISTANCE: usize = 12;

/// Aggregates by a non-empty key. Consumes the entire input before emitting rows.
pub struct HashAggregateOperator<'a> {
    plan: &'a Aggregate,
    resources: &'a NativeResources,
    buffers: FixedBuffers,
    input: OperatorInput<'a>,
    fast_map: Option<FastAggregateMap>,
    /// The main map's output; `None` until the input has been consumed.
    main_output: Option<BoxedOperator<'a>>,
}

impl<'a> HashAggregateOperator<'a> {
    /// Creates the operator over the records that [`FixedBuffers::open`] returned with `buffers`.
    pub fn new(
        plan: &'a Aggregate,
        resources: &'a NativeResources,
        buffers: FixedBuffers,
        input: OperatorInput<'a>,
    ) -> Self {
        Self { plan, resources, buffers, input, fast_map: None, main_output: None }
    }

    async fn build_maps(&mut self, task: &mut Task) -> ExecutionResult<BoxedOperator<'a>> {
        self.fast_map = FastHashMap::open(task, self.plan)
            .await?
            .map(|consumer| FastAggregateMap::new(consumer, &self.buffers.key));
        let mut consumer = BytesToBytesMap::open(task).await?;
        let mut map = MainAggregateMap {
            table: KeyTable::default(),
            runs: SpillRuns::new(self.resources, key_value::create_record_order(&self.buffers.key)),
        };
        let mut hashes = Vec::new();
        while self.input.has_record(task).await? {
            task.advance_clock(CostKind::HashLookup, measure_batch(self.input.batch()))?;
            hashes.clear();
            hashes.extend(self.input.batch().iter().map(|record| {
                let key = key_value::split_record(record).0;
                KeyHashes {
                    fast_map_hash: self.fast_map.as_ref().map_or(0, |map| map.hash_key(key)),
                    main_map_hash: hash_row(key),
                }
            }));
            let mut remaining_hashes = hashes.as_slice();
            while self.insert_until_full(&mut map, &mut consumer, &mut remaining_hashes) {
                let key = key_value::split_record(self.input.current_record()).0;
                let record_bytes = self.buffers.compute_entry_bytes(key);
                consumer.ensure_capacity(task, record_bytes, &mut |_| map.spill()).await?;
            }
            task.check_sum_overflow(self.buffers.has_overflowed)?;
        }
        let has_spilled = consumer.finish(task, &mut |_| map.spill()).await?;
        let runs = map.runs;
        let buffers = self.buffers.clone();
        Ok(if has_spilled {
            Box::new(SortedBufferMerge::new(
                OperatorInput::new(Box::new(SpillMergeScan { consumer, runs })),
                buffers,
            ))
        } else {
            Box::new(MapScan {
                consumer,
                runs,
                buffers,
                remaining_page_row_count: 0,
                spilled_pages: Vec::new(),
            })
        })
    }

    /// Returns true if it stops at a record that needs more memory. `hashes` match the unconsumed records.
    fn insert_until_full(
        &mut self,
        map: &mut MainAggregateMap<'_>,
        consumer: &mut BytesToBytesMap,
        hashes: &mut &[KeyHashes],
    ) -> bool {
        self.input.consume_while(|record| {
            map.prefetch(hashes);
            let is_inserted = self
                .fast_map
                .as_mut()
                .is_some_and(|fast_map| fast_map.try_insert(record, hashes, &mut self.buffers))
                || map.try_insert(record, hashes[0].main_map_hash, consumer, &mut self.buffers);
            *hashes = &hashes[usize::from(is_inserted)..];
            is_inserted
        })
    }
}

impl BatchOperator for HashAggregateOperator<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        let output = match self.main_output.take() {
            Some(output) => output,
            // Without generated code, Spark reads a row before it allocates the map.
            None if !self.plan.uses_generated_code() && !self.input.has_record(task).await? => return Ok(()),
            None => self.build_maps(task).await?,
        };
        let output = self.main_output.insert(output);
        while !output_batch.is_full()
            && let Some(record) = self.fast_map.as_mut().and_then(|map| map.records.next_record())
        {
            self.buffers.emit_group(record, output_batch);
        }
        if output_batch.is_empty() {
            if let Some(fast_map) = self.fast_map.take() {
                fast_map.consumer.close(task).await;
            }
            output.fill_batch_boxed(task, output_batch).await?;
        }
        task.check_sum_overflow(self.buffers.has_overflowed)?;
        task.advance_clock(CostKind::Project, measure_batch(output_batch))
    }
}

struct MainAggregateMap<'a> {
    table: KeyTable,
    runs: SpillRuns<'a>,
}

impl MainAggregateMap<'_> {
    #[inline]
    fn prefetch(&self, hashes: &[KeyHashes]) {
        if let Some(lookahead) = hashes.get(SLOT_PREFETCH_DISTANCE) {
            self.table.prefetch(lookahead.main_map_hash);
            if let Some(address) = self.table.peek_value(hashes[RECORD_PREFETCH_DISTANCE].main_map_hash) {
                self.runs.buffer.pages.prefetch(address);
            }
        }
    }

    /// Returns false if the key is new and exceeds the consumer's remaining capacity.
    #[inline]
    fn try_insert(
        &mut self,
        record: &[u8],
        hash: u64,
        consumer: &mut BytesToBytesMap,
        buffers: &mut FixedBuffers,
    ) -> bool {
        let (key, value) = key_value::split_record(record);
        let pages = &mut self.runs.buffer.pages;
        match self
            .table
            .find_slot(hash, |address| is_same_row(key_value::split_record(pages.get(address)).0, key))
        {
            (_, Some(address)) => buffers.add_input(pages.get_mut(address), key.len(), value),
            (bucket_index, None) if consumer.capacity.try_insert(buffers.compute_entry_bytes(key)) => {
                self.table.set_slot(bucket_index, hash, self.runs.push(buffers.create_record(record)))
            }
            (_, None) => return false,
        }
        true
    }

    fn spill(&mut self) -> Result<SpillFileStats> {
        self.table.clear();
        self.runs.spill()
    }
}

struct SpillMergeScan<'a> {
    consumer: BytesToBytesMap,
    runs: SpillRuns<'a>,
}

impl BatchOperator for SpillMergeScan<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        self.runs.fill_batch(task, output_batch)?;
        if output_batch.is_empty() {
            self.consumer.close(task).await?;
        }
        Ok(())
    }
}

/// Reads a map that never spilled in insertion order, freeing each page once it is consumed.
struct MapScan<'a> {
    consumer: BytesToBytesMap,
    runs: SpillRuns<'a>,
    buffers: FixedBuffers,
    remaining_page_row_count: u64,
    /// Pages spilled at another consumer's request. The last element contains the earliest keys.
    spilled_pages: Vec<RunCursor>,
}

impl BatchOperator for MapScan<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        if self.remaining_page_row_count == 0 {
            let mut spill_unread = |unread_rows: crate::consumers::RowStats| {
                let (run, file_stats) = self.runs.spill_tail(unread_rows.count as usize)?;
                self.spilled_pages.push(RunCursor::from_run(run));
                Ok(file_stats)
            };
            self.remaining_page_row_count =
                self.consumer.next_page(task, &mut spill_unread).await?.unwrap_or(0);
        }
        while !output_batch.is_full()
            && self.remaining_page_row_count > 0
            && let Some(record) = self.runs.buffer.next_record()
        {
            self.buffers.emit_group(record, output_batch);
            self.remaining_page_row_count -= 1;
        }
        if !output_batch.is_empty() {
            return task.check_sum_overflow(self.buffers.has_overflowed);
        }
        while !output_batch.is_full()
            && let Some(cursor) = self.spilled_pages.last_mut()
        {
            if cursor.advance(&mut self.runs.buffer)? {
                self.buffers.emit_group(cursor.current_record(), output_batch);
            } else {
                self.spilled_pages.pop();
            }
        }
        if output_batch.is_empty() {
            self.consumer.close(task).await?;
        }
        task.check_sum_overflow(self.buffers.has_overflowed)
    }
}
