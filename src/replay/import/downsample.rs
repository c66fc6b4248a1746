//! Downsamples the per-task lists of large stages, so that any application fits in a scenario file.

use std::ops::Range;

use crate::scenario::imported::{Imported, ImportedOperator, UnionBranch};

/// The number of keys in an entry of `joins`, which count toward the size limit of a file.
const JOIN_VALUE_COUNT: usize = 25;

/// Reduces the total length of all lists to approximately `max_value_count` or less.
pub fn downsample_stages(imported: &mut Imported, max_value_count: usize) {
    let stages = imported.steps.iter_mut().flat_map(|step| &mut step.stages);
    let mut branches: Vec<_> = stages.flat_map(|stage| &mut stage.parts).collect();
    let count_values = |max_entry_count: usize| -> usize {
        let count_lists =
            |branch: &UnionBranch| 2 + branch.operators.len() + 2 * branch.shuffle_reads().count();
        let count_lineage =
            |branch: &UnionBranch| branch.lineage.len() + JOIN_VALUE_COUNT * branch.joins.len();
        branches
            .iter()
            .map(|branch| {
                branch.entry_count().min(max_entry_count) * count_lists(branch) + count_lineage(branch)
            })
            .sum()
    };
    let mut limits = std::iter::successors(Some(max_value_count), |entry_count| {
        (*entry_count > 4).then_some(entry_count * 3 / 4)
    });
    let max_entry_count =
        limits.find(|&entry_count| count_values(entry_count) <= max_value_count).unwrap_or(4);
    branches.retain(|branch| branch.entry_count() > max_entry_count);
    if !branches.is_empty() {
        branches.into_iter().for_each(|branch| downsample_branch(branch, max_entry_count));
        imported.notes.push(format!(
            "Stages of more than {max_entry_count} tasks are downsampled: the largest tasks are exact, and the others are averaged."
        ));
    }
}

fn downsample_branch(branch: &mut UnionBranch, max_entry_count: usize) {
    let task_count = branch.entry_count();
    let iter_sources = || {
        branch
            .operators
            .iter()
            .filter(|operator| operator.input_count() == 0)
            .filter_map(ImportedOperator::output_rows)
    };
    let mut indexes_by_size: Vec<_> = (0..task_count).collect();
    indexes_by_size.sort_by_cached_key(|&task_index| {
        std::cmp::Reverse(iter_sources().map(|rows| rows[task_index]).fold(0, u64::saturating_add))
    });
    let largest_task_boundaries =
        indexes_by_size[..max_entry_count / 4].iter().flat_map(|&task_index| [task_index, task_index + 1]);
    let mut boundaries: Vec<_> = (0..task_count)
        .step_by(task_count.div_ceil(max_entry_count / 2))
        .chain(largest_task_boundaries)
        .chain([task_count])
        .collect();
    boundaries.sort_unstable();
    boundaries.dedup();
    let ranges: Vec<Range<usize>> = boundaries.array_windows().map(|&[start, end]| start..end).collect();

    let average_floats = |list: &mut Vec<f64>| {
        let mean =
            |range: &Range<usize>| Some(list.get(range.clone())?.iter().sum::<f64>() / range.len() as f64);
        *list = ranges.iter().filter_map(mean).collect();
    };
    let average_integers = |list: &mut Vec<u64>| {
        let mut float_values = list.iter().map(|&number| number as f64).collect();
        average_floats(&mut float_values);
        *list = float_values.into_iter().map(|mean| mean.round() as u64).collect();
    };
    branch.repeats = ranges.iter().map(|range| range.len() as u32).collect();
    average_floats(&mut branch.partitions);
    for operator in &mut branch.operators {
        operator.list_task_counts_mut().into_iter().for_each(average_integers);
        if let ImportedOperator::ShuffleRead(read) = operator {
            average_floats(&mut read.hot_share);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preserves_task_count_row_count_and_largest_task() {
        let mut rows: Vec<u64> = (0..1000).map(|task_index| 1000 + task_index % 7).collect();
        rows[333] = 500_000;
        let mut branch = UnionBranch {
            operators: vec![ImportedOperator::Scan { row_bytes: 8.0, files: None, rows: rows.clone() }],
            ..UnionBranch::default()
        };
        downsample_branch(&mut branch, 20);
        let downsampled_rows = branch.operators[0].output_rows().unwrap();
        assert!(downsampled_rows.len() <= 20 && downsampled_rows.contains(&500_000), "{downsampled_rows:?}");
        assert_eq!(branch.iter_task_entries().count(), 1000);
        assert!((branch.sum_over_tasks(downsampled_rows) - rows.iter().sum::<u64>() as f64).abs() <= 500.0);
    }
}
