//! Imports windows. A log has no group sizes, but a group above the in-memory threshold moves to a sorter, whose
//! pages show in the task's true peak and in its spill.

use super::context::StepContext;
use super::operators::BranchBuilder;
use crate::consumers::SorterKind;
use crate::eventlog::{LoggedTask, SqlMetric};
use crate::metrics::OperatorKind;
use crate::scenario::imported::{ImportedOperator, UnionBranch};

const BUFFER_KIND: SorterKind = SorterKind::Unsorted { spill_threshold_records: u64::MAX, iterator_count: 1 };
/// The pointer array per record when it is full, without radix sort.
const ARRAY_BYTES_PER_RECORD: f64 = 24.0;

impl BranchBuilder<'_> {
    /// Adds the window at `index`, whose `input` has `rows` in each task.
    pub fn add_window(&mut self, index: usize, input: usize, rows: &[u64]) {
        let context @ StepContext { tree, settings, .. } = self.context;
        let row_bytes = context.estimate_row_bytes(input);
        let is_single_group = tree[index].attributes.keys.is_empty();
        let record_bytes = row_bytes + BUFFER_KIND.record_overhead(settings) as f64;
        let estimate_group_rows = |task: &LoggedTask| context.estimate_group_rows(index, record_bytes, task);
        let group_rows = self.tasks.estimate_output(estimate_group_rows, &vec![0; rows.len()]);
        let mut group_rows: Vec<_> =
            group_rows.into_iter().zip(rows).map(|(count, &rows)| count.min(rows)).collect();
        if is_single_group {
            group_rows.clear();
        }
        let mut sorted_rows = group_rows.clone();
        sorted_rows.sort_unstable();
        let typical_rows = sorted_rows.get(sorted_rows.len().saturating_sub(1) / 2).copied().unwrap_or(0);
        let get_max_rows =
            |task: &LoggedTask| context.bound_group_rows(index, record_bytes, task).unwrap_or(u64::MAX);
        let bound_fraction = |((&count, &rows), max_count): ((&u64, &u64), u64)| {
            let to_fraction = |count: u64| count.min(rows) as f64 / rows.max(1) as f64;
            let min_fraction = if count > typical_rows { to_fraction(count) } else { 0.0 };
            // An unfinished task has no bound.
            (min_fraction, if max_count == 0 { 1.0 } else { to_fraction(max_count).max(min_fraction) })
        };
        let max_rows = self.tasks.estimate_output(get_max_rows, &vec![0; rows.len()]);
        // The bounds apply to a shuffle only if the window buffers all of its rows.
        if self.operators.first().and_then(ImportedOperator::output_rows) == Some(rows) {
            self.hot_group_fractions =
                group_rows.iter().zip(rows).zip(max_rows).map(bound_fraction).collect();
        }
        self.distribution_consumers.push(index);
        self.operators.push(ImportedOperator::Window {
            row_bytes,
            one_group: is_single_group,
            group_rows: Some(typical_rows).filter(|&count| count > 0),
        });
    }
}

impl StepContext<'_> {
    /// The sort whose output the window at `index` reads.
    fn find_window_sort(&self, index: usize) -> Option<usize> {
        self.tree.iter_descendants(index).find(|&index| self.tree[index].kind == OperatorKind::Sort)
    }

    /// The maximum rows of a group in a `task` that did not spill, whose sort therefore held its peak throughout.
    fn bound_group_rows(&self, index: usize, record_bytes: f64, task: &LoggedTask) -> Option<u64> {
        let sort_peak = task.metric(&self.tree[self.find_window_sort(index)?], SqlMetric::PeakMemory)?;
        let buffer_bytes =
            task.true_peak_bytes.checked_sub(sort_peak).filter(|_| task.memory_bytes_spilled == 0)?;
        Some(((buffer_bytes as f64 / record_bytes) as u64).max(self.settings.window_buffer_heap_rows).max(1))
    }

    /// The rows of the largest group that the window at `index` buffered in `task`. 0 without evidence of one.
    fn estimate_group_rows(&self, index: usize, record_bytes: f64, task: &LoggedTask) -> u64 {
        let tree = &self.tree;
        let sort = self.find_window_sort(index);
        let get_bytes = |index: Option<usize>, metric| {
            index.and_then(|index| task.metric(&tree[index], metric)).unwrap_or(0) as f64
        };
        let sort_peak = get_bytes(sort, SqlMetric::PeakMemory);
        let true_peak = sort_peak.max(task.true_peak_bytes as f64);
        let spilled_bytes = get_bytes(Some(index), SqlMetric::SpillSize);
        if spilled_bytes > 0.0 {
            // The last run of the group stays in memory, and is half full on average.
            let run_bytes = true_peak * record_bytes / (record_bytes + ARRAY_BYTES_PER_RECORD);
            return ((spilled_bytes + run_bytes.min(spilled_bytes) / 2.0) / record_bytes) as u64;
        }
        if sort_peak == 0.0 || task.peak_execution_memory as f64 != sort_peak {
            // The memory of other operators hides that of the buffer.
            return 0;
        }
        // The sort's metric omits the spill that the buffer forces on it.
        let evicted_bytes = task.memory_bytes_spilled as f64 - get_bytes(sort, SqlMetric::SpillSize);
        // The sort alone exceeds its peak only by the array that it replaces when it grows.
        let run_row_count = (sort_peak / (record_bytes + ARRAY_BYTES_PER_RECORD)) as u64;
        let array_bytes =
            SorterKind::Rows { is_radix_sortable: true }.estimate_array_bytes(&self.settings, run_row_count);
        if evicted_bytes > 0.0 {
            self.invert_buffer_peak(true_peak - evicted_bytes, true, record_bytes)
        } else if true_peak > sort_peak + (array_bytes as f64).min(sort_peak) / 2.0 {
            self.invert_buffer_peak(true_peak - sort_peak, false, record_bytes)
        } else {
            0
        }
    }

    /// The middle of the row counts at which the buffer's peak is `peak_bytes`, or one allocation more if it
    /// `has_grown` beyond them.
    fn invert_buffer_peak(&self, peak_bytes: f64, has_grown: bool, record_bytes: f64) -> u64 {
        let page_bytes = self.get_page_bytes() as f64;
        let get_pages_bytes = |row_count: f64| (row_count * record_bytes / page_bytes).ceil() * page_bytes;
        let compute_peak = |row_count: u64| {
            let array_bytes = BUFFER_KIND.estimate_array_bytes(&self.settings, row_count) as f64;
            let growth_bytes =
                get_pages_bytes(array_bytes / 2.0 / ARRAY_BYTES_PER_RECORD) + 1.5 * array_bytes;
            growth_bytes.max(get_pages_bytes(row_count as f64) + array_bytes)
        };
        let find_max_rows = |max_bytes: f64| {
            let (mut low, mut high) =
                (self.settings.window_buffer_heap_rows.saturating_add(1), (max_bytes / record_bytes) as u64);
            while low < high {
                let middle = high - (high - low) / 2;
                (low, high) =
                    if compute_peak(middle) <= max_bytes { (middle, high) } else { (low, middle - 1) };
            }
            low
        };
        // The tolerance covers the array headers by which pages fall short of a power of two.
        let peak_bytes = compute_peak(find_max_rows(peak_bytes * 1.001).saturating_add(has_grown.into()));
        find_max_rows(peak_bytes - 1.0).midpoint(find_max_rows(peak_bytes))
    }
}

/// Clamps the hot key of the branch's shuffle to the `bounds` that an operator gives on its fraction of each task.
pub fn apply_hot_groups(branch: &mut UnionBranch, bounds: &[(f64, f64)]) {
    let read_count = branch.shuffle_reads().count();
    let Some(ImportedOperator::ShuffleRead(read)) = branch.operators.first_mut() else { return };
    if read_count > 1 || bounds.len() != read.rows.len() {
        return;
    }
    read.hot_share.resize(bounds.len(), 0.0);
    // A task's partition count was inferred from all rows that were not known to have a hot key.
    let partition_count: f64 = branch.partitions.iter().sum();
    for (task_index, (hot_fraction, &(min_fraction, max_fraction))) in
        read.hot_share.iter_mut().zip(bounds).enumerate()
    {
        let fraction = hot_fraction.clamp(min_fraction, max_fraction);
        if let Some(width) = branch.partitions.get_mut(task_index).filter(|_| *hot_fraction < 1.0) {
            *width = (*width * (1.0 - fraction) / (1.0 - *hot_fraction)).max(width.min(1.0));
        }
        *hot_fraction = fraction;
    }
    if read.hot_share.iter().all(|fraction| *fraction == 0.0) {
        read.hot_share.clear();
    }
    let factor = partition_count / branch.partitions.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    branch.partitions.iter_mut().for_each(|width| *width *= factor);
}
