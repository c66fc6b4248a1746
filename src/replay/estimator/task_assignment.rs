//! Derives a stage's tasks under new settings as weighted overlaps with the logged tasks.
//!
//! The logged tasks partition the interval from 0 to 1, which represents the keys of a shuffle or the bytes
//! of a scan. A new task is a subrange of it. A hot key is a single point, so it is never split.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::ReplayConfig;
use super::caches::TaskBlocks;
use super::row_groups::RowGroups;
use super::shuffles::{ImportedShuffle, ImportedShuffleStatistics};
use crate::conf::Settings;
use crate::engine::hot_task::TaskMove;
use crate::engine::model::statistics::sample_range_widths;
use crate::plan::AlignedShuffles;
use crate::plan::stage::ShuffleStatistics;
use crate::row::RangeSampler;
use crate::scenario::imported::{ImportedOperator, ScannedFiles, ShuffleRead, TaskLayout, UnionBranch};
use crate::scenario::limits;

/// The overlap of a new task with one logged task.
#[derive(Clone, Copy)]
pub struct TaskOverlap {
    /// The logged task's index in the branch's per-task lists.
    pub task_index: usize,
    /// The fraction of the logged task's keys, excluding the hot key.
    pub fraction: f64,
    pub has_hot_key: bool,
}

/// The input of one new task.
#[derive(Default)]
pub struct TaskAssignment {
    pub overlaps: Vec<TaskOverlap>,
    /// Per shuffle read, the fraction of the map outputs that it fetches. Below 1 after a skew split.
    pub map_fractions: Vec<f64>,
    /// The factor by which a scan's input exceeds that of its overlaps in the log, if it is the only source.
    pub scan_growth: f64,
    /// The cached blocks that the task writes and reads.
    pub blocks: TaskBlocks,
}

impl TaskOverlap {
    /// The overlapped fractions of the logged task's input: `(uniform_fraction, hot_fraction)`.
    pub fn get_input_fractions(self, read: &ShuffleRead) -> (f64, f64) {
        let hot_fraction = read.hot_share.get(self.task_index).copied().unwrap_or(0.0);
        ((1.0 - hot_fraction) * self.fraction, if self.has_hot_key { hot_fraction } else { 0.0 })
    }
}

/// Lists the tasks of `branch`, which reads `fraction` of its stage's shuffle bytes.
pub fn assign_tasks(
    branch: &UnionBranch,
    fraction: f64,
    config: &ReplayConfig,
    shuffles: &HashMap<u32, Arc<ImportedShuffle>>,
) -> Vec<TaskAssignment> {
    let scale = config.growth.compute_for_sources(std::slice::from_ref(branch));
    let sources: Vec<_> = branch.operators.iter().filter(|operator| operator.input_count() == 0).collect();
    let find_shuffle = |source: &&ImportedOperator| match source {
        ImportedOperator::ShuffleRead(read) => shuffles.get(&read.stage?),
        _ => None,
    };
    let new_assignments =
        match sources[..] {
            _ if branch.tasks == TaskLayout::Fixed => None,
            [ImportedOperator::Scan { files: Some(files), rows: row_counts, .. }] => {
                assign_scan_tasks(branch, *files, row_counts, scale, config)
            }
            _ => sources.iter().map(find_shuffle).collect::<Option<Vec<_>>>().and_then(|find_shuffle| {
                assign_shuffle_tasks(branch, fraction, &find_shuffle, scale, config)
            }),
        };
    let copy_logged_task = |task_index| TaskAssignment {
        overlaps: vec![TaskOverlap { task_index, fraction: 1.0, has_hot_key: true }],
        map_fractions: Vec::new(),
        scan_growth: scale,
        ..TaskAssignment::default()
    };
    let mut tasks =
        new_assignments.unwrap_or_else(|| branch.iter_task_entries().map(copy_logged_task).collect());
    if let Some(position) = branch.hot_key_position.or(config.hot_key_position) {
        let sizes = tasks.iter().map(|task| task.sum_hot_bytes(branch));
        let hot_task = sizes.enumerate().filter(|&(_, bytes)| bytes > 0).max_by_key(|&(_, bytes)| bytes);
        hot_task.into_iter().for_each(|(index, _)| TaskMove { index, position }.apply(&mut tasks));
    }
    tasks
}

impl TaskAssignment {
    /// The logged shuffle bytes of the hot keys that the task reads.
    fn sum_hot_bytes(&self, branch: &UnionBranch) -> u64 {
        let sizes = branch.shuffle_reads().flat_map(|read| {
            (self.overlaps.iter())
                .map(|overlap| overlap.get_input_fractions(read).1 * read.bytes[overlap.task_index] as f64)
        });
        sizes.sum::<f64>() as u64
    }
}

/// `None` if the partitioning is unchanged, or if the input shuffles differ in partition count.
fn assign_shuffle_tasks(
    branch: &UnionBranch,
    fraction: f64,
    shuffles: &[&Arc<ImportedShuffle>],
    scale: f64,
    config: &ReplayConfig,
) -> Option<Vec<TaskAssignment>> {
    let settings = &config.settings;
    let is_unchanged = !config.changes_partitioning()
        && !shuffles[0].is_resized
        && scale == 1.0
        && !branch.is_replanned
        && branch.tasks != TaskLayout::Rejoined;
    let partition_count = shuffles[0].partition_count;
    if is_unchanged || shuffles.iter().any(|other| other.partition_count != partition_count) {
        return None;
    }
    let get_logged_width = |task_index| branch.partitions.get(task_index).copied().unwrap_or(1.0);
    let logged_partition_count = branch.iter_task_entries().map(get_logged_width).sum::<f64>().round();
    // A new range partition count means a new sample, whose sampling error replaces the logged one.
    let resampled_read = branch
        .shuffle_reads()
        .next()
        .filter(|_| shuffles[0].is_range_partitioned && logged_partition_count != f64::from(partition_count));
    let (key_space, widths) = match resampled_read {
        None => (KeySpace::new(branch, get_logged_width), vec![1.0; partition_count as usize]),
        Some(read) => {
            // The total sample size does not depend on the number of input partitions, so assume one.
            let sample_count =
                RangeSampler::new(0, 1, partition_count, settings.range_sample_size).samples_per_input as f64;
            let width = |task_index| {
                if read.hot_share.is_empty() {
                    read.rows[task_index] as f64
                } else {
                    get_logged_width(task_index)
                }
            };
            (KeySpace::new(branch, width), sample_range_widths(partition_count, sample_count, config.seed))
        }
    };
    let ends = widths.iter().scan(0.0, |end, width| {
        *end += width;
        Some(*end)
    });
    let starts: Vec<f64> = std::iter::once(0.0).chain(ends).collect();
    let get_start = |partition: u32| starts[partition as usize] / starts[partition_count as usize];
    let find_overlaps =
        |range: &Range<u32>| key_space.find_overlaps(get_start(range.start)..get_start(range.end));
    let statistics = branch.shuffle_reads().zip(shuffles).map(|(read, &shuffles)| {
        let total = branch.sum_over_tasks(&read.bytes).max(1.0);
        let get_byte_fraction = |overlap: TaskOverlap| {
            let (uniform_fraction, hot_fraction) = overlap.get_input_fractions(read);
            (uniform_fraction + hot_fraction) * read.bytes[overlap.task_index] as f64 / total
        };
        let fractions = (0..partition_count)
            .map(|partition| find_overlaps(&(partition..partition + 1)).map(get_byte_fraction).sum())
            .collect();
        (
            Arc::new(ImportedShuffleStatistics { shuffle: Arc::clone(shuffles), fractions })
                as Arc<dyn ShuffleStatistics>,
            shuffles.map_count(),
        )
    });
    let is_coalescable = branch.tasks != TaskLayout::Uncoalesced
        && (branch.was_coalesced() || shuffles.iter().all(|shuffles| shuffles.is_configured));
    let coalesce_fraction = is_coalescable.then_some(fraction);
    let slices = AlignedShuffles::new(statistics).plan_slices(branch, coalesce_fraction, settings);
    let task = |task: usize| TaskAssignment {
        overlaps: find_overlaps(&slices[0][task].partition_range).collect(),
        map_fractions: slices
            .iter()
            .zip(shuffles)
            .map(|(slices, shuffles)| shuffles.get_map_fraction(&slices[task].map_range))
            .collect(),
        scan_growth: scale,
        ..TaskAssignment::default()
    };
    Some((0..slices[0].len()).map(task).collect())
}

/// Scaling adds files of the same size. `None` if the file splits equal the logged ones.
fn assign_scan_tasks(
    branch: &UnionBranch,
    files: ScannedFiles,
    row_counts: &[u64],
    scale: f64,
    config: &ReplayConfig,
) -> Option<Vec<TaskAssignment>> {
    let pack_files = |settings: &Settings, scale: f64| {
        let scale_count = |number: u64| (number as f64 * scale).round().clamp(1.0, 1e18) as u64;
        settings.files.estimate_split_groups(
            scale_count(files.bytes),
            scale_count(files.count),
            settings.parallelism(),
        )
    };
    let (logged_splits, new_splits) =
        (pack_files(&config.logged_settings, 1.0), pack_files(&config.settings, scale));
    if logged_splits == new_splits {
        return None;
    }
    let count_tasks =
        |[(full_count, _), (packed_count, _)]: [(u64, u64); 2]| (full_count + packed_count) as f64;
    let (logged_task_count, max_task_count) =
        (branch.iter_task_entries().count() as f64, f64::from(limits::MAX_PARTITIONS));
    let new_splits: Vec<_> =
        if count_tasks(logged_splits) == logged_task_count && count_tasks(new_splits) <= max_task_count {
            new_splits
                .iter()
                .flat_map(|&(tasks, bytes)| std::iter::repeat_n(bytes as f64, tasks as usize))
                .collect()
        } else {
            // Unequal or unsplittable files are packed differently, so only scale the logged task count.
            vec![
                1.0;
                (logged_task_count * count_tasks(new_splits) / count_tasks(logged_splits))
                    .ceil()
                    .min(max_task_count) as usize
            ]
        };
    let (key_space, total, mut start) = (
        KeySpace::new(branch, |task_index| row_counts[task_index] as f64),
        new_splits.iter().sum::<f64>(),
        0.0,
    );
    let row_groups = RowGroups::new(branch, row_counts, scale, new_splits.len());
    let assign_task = |bytes: &f64| {
        let [range_start, range_end] = [start / total, (start + bytes) / total]
            .map(|position| row_groups.as_ref().map_or(position, |groups| groups.round_position(position)));
        start += bytes;
        let overlaps = match &row_groups {
            Some(groups) if range_start >= range_end => {
                vec![TaskOverlap { task_index: groups.empty_task_index, fraction: 1.0, has_hot_key: false }]
            }
            _ => key_space.find_overlaps(range_start..range_end).collect(),
        };
        TaskAssignment {
            overlaps,
            map_fractions: Vec::new(),
            scan_growth: scale,
            ..TaskAssignment::default()
        }
    };
    Some(new_splits.iter().map(assign_task).collect())
}

/// The logged tasks of a branch, as consecutive ranges from 0 to 1.
pub struct KeySpace {
    /// Per logged task: its index, its range and the position of its hot key.
    tasks: Vec<(usize, Range<f64>, f64)>,
}

impl KeySpace {
    /// `width` gives the relative width of a list entry.
    pub fn new(branch: &UnionBranch, width: impl Fn(usize) -> f64) -> Self {
        // An empty task gets a minimum width, so that some new task overlaps it.
        let width = |task_index| width(task_index).max(1e-3);
        let (total, mut start) = (branch.iter_task_entries().map(width).sum::<f64>(), 0.0);
        let locate_task = |task_index| {
            let locate_task = (
                task_index,
                start / total..(start + width(task_index)) / total,
                (start + width(task_index).min(1.0) / 2.0) / total,
            );
            start += width(task_index);
            locate_task
        };
        Self { tasks: branch.iter_task_entries().map(locate_task).collect() }
    }

    /// The logged tasks that intersect a range.
    pub fn find_overlaps(&self, Range { start, end }: Range<f64>) -> impl Iterator<Item = TaskOverlap> {
        let first_index = self.tasks.partition_point(|(_, range, _)| range.end <= start);
        self.tasks[first_index..].iter().take_while(move |(_, range, _)| range.start < end).map(
            move |(task_index, range, hot_position)| TaskOverlap {
                task_index: *task_index,
                fraction: (range.end.min(end) - range.start.max(start))
                    / (range.end - range.start).max(f64::MIN_POSITIVE),
                has_hot_key: (start..end).contains(hot_position),
            },
        )
    }
}
