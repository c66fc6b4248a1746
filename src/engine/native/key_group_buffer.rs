//! A buffer of the rows of one key, for a sort-merge join or a window, or of one side of a Cartesian product.

use super::merge::RunCursor;
use super::operator::{OperatorInput, measure_batch};
use super::resources::NativeResources;
use super::sort_buffer::SortBuffer;
use super::spill_runs::RunWriter;
use crate::Result;
use crate::consumers::{
    BufferOwner, ExecutionResult, ExternalAppendOnlyUnsafeRowArray, RowStats, SpillFileStats, Task,
};
use crate::io::CompressedStream;
use crate::row::{RowBatch, RowKey, UnsafeRow, read_frame};

/// The row data of Spark's `ExternalAppendOnlyUnsafeRowArray`: on the heap, then in a spillable sorter.
pub struct KeyGroupBuffer<'a> {
    consumer: ExternalAppendOnlyUnsafeRowArray,
    resources: &'a NativeResources,
    key: RowKey,
    /// Whether rows after a group's first are skipped, as in a semi or anti join without a condition.
    keeps_first_row_only: bool,
    /// The group's first row, used for key comparisons.
    first_row: Vec<u8>,
    has_overflowed: bool,
    rows: GroupRows,
}

/// The rows of a group in insertion order: those in `runs`, then those in `batch`.
#[derive(Default)]
struct GroupRows {
    /// Distinguishes the group from earlier ones, in which a cursor may still be.
    group_id: u64,
    runs: Vec<CompressedStream>,
    spilled_rows: RowStats,
    batch: RowBatch,
    /// The offset of each row's frame in `batch`.
    offsets: Vec<usize>,
}

/// One reader's position in the spilled rows of a group. It reads fastest at non-decreasing indices.
#[derive(Default)]
pub struct GroupCursor {
    group_id: u64,
    run: Option<Box<RunCursor>>,
    next_run_index: usize,
    read_count: usize,
}

impl<'a> KeyGroupBuffer<'a> {
    /// Creates an empty buffer. `owner` selects the in-memory and spill thresholds.
    pub fn new(task: &mut Task, owner: BufferOwner, resources: &'a NativeResources, key: RowKey) -> Self {
        Self {
            consumer: ExternalAppendOnlyUnsafeRowArray::new(task, owner),
            resources,
            key,
            keeps_first_row_only: false,
            first_row: Vec::new(),
            has_overflowed: false,
            rows: GroupRows::default(),
        }
    }

    /// Makes the buffer skip the rows after each group's first, if `keeps_first_row_only`.
    pub fn with_first_row_only(self, keeps_first_row_only: bool) -> Self {
        Self { keeps_first_row_only, ..self }
    }

    /// The number of rows in the group.
    #[inline]
    pub fn row_count(&self) -> usize {
        self.rows.spilled_rows.count as usize + self.rows.offsets.len()
    }

    /// Returns the count and the total size of the group's rows.
    pub fn measure_rows(&self) -> RowStats {
        let mut rows = self.rows.spilled_rows;
        rows += measure_batch(&self.rows.batch);
        rows
    }

    /// Returns the group's first row, or `None` if the buffer is empty.
    #[inline]
    pub fn peek_first_row(&self) -> Option<UnsafeRow<'_>> {
        (self.row_count() > 0).then_some(UnsafeRow(&self.first_row))
    }

    /// Formats the key of the last loaded group, or returns `None` if there are no key columns or no group.
    pub fn format_key(&self) -> Option<String> {
        (!self.key.0.is_empty() && !self.first_row.is_empty())
            .then(|| self.key.format_values(UnsafeRow(&self.first_row)))
    }

    /// Returns the row at `index`, which must be below [`Self::row_count`].
    #[inline]
    pub fn read_row<'r>(&'r self, cursor: &'r mut GroupCursor, index: usize) -> Result<UnsafeRow<'r>> {
        let GroupRows { spilled_rows, batch, offsets, .. } = &self.rows;
        match index.checked_sub(spilled_rows.count as usize) {
            Some(index) => Ok(UnsafeRow(read_frame(batch.as_framed_bytes(), offsets[index]))),
            None => cursor.read_spilled_row(&self.rows, index),
        }
    }

    /// Replaces the contents with the input's current row and all that follow it with the same key.
    pub async fn load_group(
        &mut self,
        task: &mut Task,
        input: &mut OperatorInput<'_>,
    ) -> ExecutionResult<()> {
        self.clear(task).await?;
        input.current_record().clone_into(&mut self.first_row);
        let mut is_in_group = true;
        while is_in_group && input.has_record(task).await? {
            let has_stopped = input.consume_while(|row| {
                is_in_group = self.key.compare(UnsafeRow(row), UnsafeRow(&self.first_row)).is_eq();
                is_in_group && self.try_add_row(row)
            });
            if has_stopped && is_in_group {
                self.add_row(task, input.current_record()).await?;
                input.skip_record();
            }
        }
        if self.has_overflowed {
            self.consumer.get_or_open_sorter(task).await?.finish(task).await?;
        }
        Ok(())
    }

    /// Removes all rows and releases their memory and spill files.
    #[inline]
    pub async fn clear(&mut self, task: &mut Task) -> ExecutionResult<()> {
        if std::mem::take(&mut self.has_overflowed) {
            self.consumer.get_or_open_sorter(task).await?.close(task).await?;
            self.rows.group_id += 1;
            self.rows.runs.clear();
            self.rows.spilled_rows = RowStats::default();
        }
        if self.consumer.needs_update(RowStats::default()) {
            self.consumer.reserve_heap(task, RowStats::default(), None).await?;
        }
        self.rows.clear_batch();
        Ok(())
    }

    /// Adds `row`, unless that takes a call to the memory consumer.
    #[inline]
    fn try_add_row(&mut self, row: &[u8]) -> bool {
        if self.keeps_first_row_only && self.row_count() > 0 {
            return true;
        }
        let has_capacity = if self.has_overflowed {
            self.consumer.try_insert_into_sorter(row.len() as u64)
        } else {
            let mut rows = measure_batch(&self.rows.batch);
            rows += RowStats { count: 1, bytes: row.len() as u64 };
            !self.consumer.exceeds_heap_threshold(rows.count) && !self.consumer.needs_update(rows)
        };
        if has_capacity {
            self.rows.push(row);
        }
        has_capacity
    }

    /// Adds `row` to the heap or, above the threshold, to the sorter, into which the earlier rows then move.
    async fn add_row(&mut self, task: &mut Task, row: &[u8]) -> ExecutionResult<()> {
        if !self.has_overflowed {
            if !self.consumer.exceeds_heap_threshold(self.row_count() as u64 + 1) {
                self.rows.push(row);
                return self.consumer.reserve_heap(task, self.measure_rows(), self.format_key()).await;
            }
            self.has_overflowed = true;
            self.rows.offsets.clear();
            for buffered_row in std::mem::take(&mut self.rows.batch).iter() {
                self.add_to_sorter(task, buffered_row).await?;
            }
            self.consumer.reserve_heap(task, RowStats::default(), None).await?;
        }
        self.add_to_sorter(task, row).await
    }

    async fn add_to_sorter(&mut self, task: &mut Task, row: &[u8]) -> ExecutionResult<()> {
        let Self { consumer, resources, rows, .. } = self;
        let sorter = consumer.get_or_open_sorter(task).await?;
        while !sorter.capacity.try_insert(row.len() as u64) {
            sorter.ensure_capacity(task, row.len() as u64, &mut |_| rows.spill(resources)).await?;
        }
        rows.push(row);
        Ok(())
    }
}

impl GroupRows {
    #[inline]
    fn push(&mut self, row: &[u8]) {
        self.offsets.push(self.batch.as_framed_bytes().len());
        self.batch.push(row);
    }

    #[inline]
    fn clear_batch(&mut self) {
        self.batch.clear();
        self.offsets.clear();
    }

    fn spill(&mut self, resources: &NativeResources) -> Result<SpillFileStats> {
        let mut writer = RunWriter::create(resources, self.batch.len())?;
        self.batch.iter().try_for_each(|row| writer.write(0, row))?;
        self.spilled_rows += measure_batch(&self.batch);
        self.clear_batch();
        let (run, file_stats) = writer.finish()?;
        self.runs.push(run);
        Ok(file_stats)
    }
}

impl GroupCursor {
    fn read_spilled_row(&mut self, rows: &GroupRows, index: usize) -> Result<UnsafeRow<'_>> {
        if self.group_id != rows.group_id || index + 1 < self.read_count {
            *self = Self { group_id: rows.group_id, ..Self::default() };
        }
        while self.read_count <= index {
            if let Some(run) = &mut self.run
                && run.advance(&mut SortBuffer::default())?
            {
                self.read_count += 1;
            } else {
                self.run = Some(Box::new(RunCursor::from_run(rows.runs[self.next_run_index].clone())));
                self.next_run_index += 1;
            }
        }
        Ok(UnsafeRow(self.run.as_ref().expect("a record was read from the run").current_record()))
    }
}
