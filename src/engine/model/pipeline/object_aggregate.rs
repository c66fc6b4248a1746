//! Aggregates with object buffers: groups on the untracked heap, with Spark's sort-based fallback.

use super::reader::PipelineReader;
use super::rows::{RowRun, scale_row_stats};
use super::sort::{PAIR_HEADER_BYTES, SorterDriver, SpillSizeEstimator};
use super::{CompressionModel, EstimatedPipeline, KeyGrowth};
use crate::consumers::{
    CostKind, ExecutionResult, ObjectBufferHeap, ObjectFunction, SorterKind, Task, UnsafeExternalSorter,
};
use crate::row::ObjectBufferSize;

/// The heap reservation is updated this many times while the groups grow in the hash map.
const GROWTH_STEP_COUNT: u32 = 8;

/// The input and groups of an `ObjectHashAggregateExec` or `SortAggregateExec` in one task.
pub struct ObjectAggregateEstimate {
    pub input: EstimatedPipeline,
    pub functions: Vec<ObjectFunction>,
    /// Whether each input row is a key and its buffers.
    pub is_merging: bool,
    pub has_sorted_input: bool,
    /// `SortAggregateExec`, which builds one group at a time.
    pub is_streaming: bool,
    /// The size of the key as a separate row.
    pub key_bytes: f64,
    /// The size of a row of all buffer fields, without the serialized objects.
    pub buffer_row_bytes: f64,
    pub is_radix_sortable: bool,
    pub key_growth: KeyGrowth,
    pub groups: Vec<ObjectGroups>,
    /// The length to which a `slice` fused with the aggregate truncates each output list.
    pub max_output_item_count: u64,
    pub compression_model: CompressionModel,
}

/// Consecutive groups whose buffers have about the same size.
pub struct ObjectGroups {
    pub group_count: u64,
    /// The buffers of one group, in the order of the functions.
    pub buffer_sizes: Vec<ObjectBufferSize>,
    /// The fraction of the output that precedes the first group.
    pub start_fraction: f64,
    /// The formatted key, if the range is a single known key.
    pub key: Option<String>,
}

impl ObjectGroups {
    /// The items in all buffers of one group.
    fn count_group_items(&self) -> u64 {
        self.buffer_sizes.iter().map(|size| size.item_count).sum()
    }

    fn count_items(&self) -> f64 {
        self.group_count as f64 * self.count_group_items() as f64
    }

    /// The buffers of one group after `fraction` of its rows.
    fn scale_buffers(&self, fraction: f64) -> Vec<ObjectBufferSize> {
        let scale = |total: u64| (total as f64 * fraction).round() as u64;
        let scale_size = |size: &ObjectBufferSize| ObjectBufferSize {
            item_count: scale(size.item_count),
            variable_bytes: scale(size.variable_bytes),
        };
        self.buffer_sizes.iter().map(scale_size).collect()
    }
}

pub(super) struct ObjectAggregateState<'a> {
    aggregate: &'a ObjectAggregateEstimate,
    input: PipelineReader<'a>,
    heap: ObjectBufferHeap,
    /// After the fallback: the sorter of the hash map's buffers and that of the remaining input, each with
    /// the input progress at which it is exhausted.
    sorters: Vec<(SorterDriver<'a>, f64)>,
    /// The heap size of the hash map, if there was no fallback.
    map_bytes: Option<u64>,
    pending: &'a [ObjectGroups],
    /// The groups being emitted, and the fraction of all items that precede them.
    current_groups: Option<(&'a ObjectGroups, f64)>,
    item_count: f64,
    position: f64,
}

impl<'a> ObjectAggregateState<'a> {
    /// Opens the input, with an empty heap reservation.
    pub async fn open(aggregate: &'a ObjectAggregateEstimate, task: &mut Task) -> ExecutionResult<Self> {
        let input = PipelineReader::open(&aggregate.input, task).await?;
        let heap = ObjectBufferHeap::new(task, aggregate.functions.clone());
        let sorters = Vec::new();
        let pending = &aggregate.groups[..];
        let item_count = pending.iter().map(ObjectGroups::count_items).sum::<f64>().max(1.0);
        Ok(Self {
            aggregate,
            input,
            heap,
            sorters,
            map_bytes: None,
            pending,
            current_groups: None,
            item_count,
            position: 0.0,
        })
    }

    /// Whether it fell back to sorting, so that the output is in key order.
    pub fn is_merged(&self) -> bool {
        !self.sorters.is_empty()
    }

    /// Consumes the input, unless the aggregate is streaming.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.input.start(task).await?;
        let ObjectAggregateEstimate { input, key_bytes, key_growth, is_streaming, .. } = self.aggregate;
        if *is_streaming {
            return Ok(());
        }
        let row_count = input.rows.total.count;
        let max_group_count = self.heap.max_group_count();
        let hashed_row_count =
            if *key_bytes > 0.0 && self.heap.should_fall_back(key_growth.total_key_count().round() as u64) {
                (key_growth.estimate_input_fraction(max_group_count as f64) * row_count as f64)
                    .round()
                    .max(max_group_count as f64) as u64
            } else {
                row_count
            };
        if hashed_row_count >= row_count {
            let row_stats = input.rows.large_rows.iter().chain([&input.rows.total]);
            let row_sizes = row_stats.map(|rows| rows.bytes / rows.count.max(1));
            self.heap.set_max_input_bytes(row_sizes.max().unwrap_or(0));
        }
        let hashed_fraction = self.input.to_progress(hashed_row_count).min(1.0);
        let map_bytes =
            self.fill_map(task, if hashed_row_count < row_count { hashed_fraction } else { 1.0 }).await?;
        if hashed_row_count < row_count {
            return self.fall_back_to_sort(task, hashed_row_count, max_group_count).await;
        }
        self.map_bytes = Some(map_bytes);
        Ok(())
    }

    /// Emits groups up to `progress`, reserving heap for each.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        self.advance_to(task, self.estimate_input_progress(self.position)).await?;
        while let [groups, remaining_groups @ ..] = self.pending
            && groups.start_fraction <= progress
        {
            self.pending = remaining_groups;
            self.current_groups = Some((
                groups,
                self.current_groups.map_or(0.0, |(previous_groups, preceding_fraction)| {
                    preceding_fraction + previous_groups.count_items() / self.item_count
                }),
            ));
            let sizes = &groups.buffer_sizes;
            let retained_bytes = self.map_bytes.unwrap_or_else(|| self.heap.estimate_retained_bytes(sizes));
            if self.pending.is_empty() && groups.group_count == 1 {
                // The sorters are exhausted and freed before the last group is emitted.
                self.heap.reserve_heap(task, retained_bytes, groups.key.clone()).await?;
                self.advance_to(task, 1.0).await?;
            }
            self.heap
                .reserve_heap(
                    task,
                    self.heap.estimate_output_peak(
                        retained_bytes,
                        sizes,
                        self.aggregate.max_output_item_count,
                    ),
                    groups.key.clone(),
                )
                .await?;
            self.heap.check_row_size(sizes).map_err(|error| error.with_key(groups.key.clone()))?;
        }
        let delta = progress - std::mem::replace(&mut self.position, progress);
        task.advance_clock(CostKind::Collect, scale_row_stats(self.aggregate.input.rows.total, delta))?;
        self.advance_to(task, if progress < 1.0 { self.estimate_input_progress(progress) } else { 1.0 })
            .await?;
        if progress >= 1.0 { self.heap.reserve_heap(task, 0, None).await } else { Ok(()) }
    }

    /// The input progress at output `progress`. A single output row can consume most of the input.
    fn estimate_input_progress(&self, progress: f64) -> f64 {
        let Some((groups, preceding_fraction)) = self.current_groups else { return 0.0 };
        let end = self.pending.first().map_or(1.0, |next| next.start_fraction);
        let emitted_fraction = ((progress - groups.start_fraction) / (end - groups.start_fraction))
            .max(1.0 / groups.group_count as f64);
        (preceding_fraction + emitted_fraction * groups.count_items() / self.item_count).min(1f64.next_down())
    }

    async fn advance_to(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        for (sorter, end) in &mut self.sorters {
            sorter.advance_to(task, progress / *end).await?;
        }
        self.input.advance(task, progress).await
    }

    /// Inserts the input up to `progress` into the hash map, and returns the map's heap size.
    async fn fill_map(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<u64> {
        let groups = &self.aggregate.groups;
        let largest_key = groups
            .iter()
            .max_by_key(|groups| groups.count_group_items())
            .and_then(|groups| groups.key.as_ref());
        let estimate_map_bytes = |heap: &ObjectBufferHeap, progress: f64| -> u64 {
            (groups.iter().map(|groups| (groups.group_count, groups.scale_buffers(progress))))
                .filter(|(_, sizes)| sizes.iter().any(|size| size.item_count > 0))
                .map(|(count, sizes)| count * heap.estimate_retained_bytes(&sizes))
                .sum()
        };
        let bytes = estimate_map_bytes(&self.heap, progress);
        let step_count = if self.heap.needs_update(bytes) { GROWTH_STEP_COUNT } else { 1 };
        for step in 1..=step_count {
            let progress = progress * f64::from(step) / f64::from(step_count);
            self.heap
                .reserve_heap(task, estimate_map_bytes(&self.heap, progress), largest_key.cloned())
                .await?;
            self.input.advance(task, progress).await?;
        }
        Ok(bytes)
    }

    async fn fall_back_to_sort(
        &mut self,
        task: &mut Task,
        hashed_row_count: u64,
        group_count: u64,
    ) -> ExecutionResult<()> {
        let ObjectAggregateEstimate {
            input,
            key_bytes,
            is_radix_sortable,
            compression_model: spill_sizes,
            ..
        } = self.aggregate;
        let spill_sizes = SpillSizeEstimator {
            compression: &**spill_sizes,
            header_bytes: PAIR_HEADER_BYTES,
            input_row_count: input.rows.total.count,
        };
        let kind = SorterKind::KeyValue { is_radix_sortable: *is_radix_sortable };
        let with_key = |run: RowRun| RowRun { row_bytes: run.row_bytes + key_bytes, ..run };
        let slice_runs = |start_row: u64, end_row: u64| {
            let clipped_runs = input.rows.iter_runs().scan(0, move |row_index, run| {
                let (start, end) = (std::mem::replace(row_index, *row_index + run.row_count), *row_index);
                (start < end_row).then(|| RowRun {
                    row_count: end.min(end_row).saturating_sub(start.max(start_row)),
                    ..run
                })
            });
            clipped_runs.filter(|run| run.row_count > 0)
        };

        let buffers: Vec<_> = if self.aggregate.is_merging && hashed_row_count == group_count {
            slice_runs(0, hashed_row_count).collect()
        } else {
            self.estimate_partial_buffers(self.input.to_progress(hashed_row_count), group_count)
        };
        let mut buffer_sorter = SorterDriver::new(UnsafeExternalSorter::open(task, kind).await?, spill_sizes);
        buffer_sorter.sort_runs(task, buffers.into_iter().map(with_key), None).await?;
        self.heap.reserve_heap(task, 0, None).await?;

        let mut input_sorter = SorterDriver::new(UnsafeExternalSorter::open(task, kind).await?, spill_sizes);
        let runs = slice_runs(hashed_row_count, u64::MAX).map(with_key);
        input_sorter.sort_runs(task, runs, Some((&mut self.input, hashed_row_count))).await?;
        let is_sorted = self.aggregate.has_sorted_input || self.input.is_merged();
        let buffer_end = if is_sorted { self.input.to_progress(hashed_row_count) } else { 1.0 };
        self.sorters = vec![(buffer_sorter, buffer_end), (input_sorter, 1.0)];
        Ok(())
    }

    /// The serialized buffers of the first `count` groups at input `progress`.
    fn estimate_partial_buffers(&self, progress: f64, mut count: u64) -> Vec<RowRun> {
        let mut groups: Vec<_> = self.aggregate.groups.iter().collect();
        groups.sort_by_key(|groups| std::cmp::Reverse(groups.count_group_items()));
        let estimate_buffer = |groups: &ObjectGroups| {
            let sizes = groups.scale_buffers(progress.max(1.0 / groups.count_group_items().max(1) as f64));
            let group_count = groups.group_count.min(count);
            count -= group_count;
            RowRun {
                row_count: group_count,
                row_bytes: self.aggregate.buffer_row_bytes
                    + self.heap.estimate_serialized_bytes(&sizes) as f64,
            }
        };
        groups.into_iter().map(estimate_buffer).filter(|run| run.row_count > 0).collect()
    }
}
