//! Applies `hot_key_position`: moves the task that reads a hot key to another position in its stage.
//!
//! Tasks start in partition order. A hot task that starts early shares the pool with the others while it reads
//! its input, and one that starts late has the pool to itself, which changes its spill severalfold.

use std::collections::HashMap;

use crate::plan::rdd::{RddInput, RddStage};
use crate::plan::stage::{ExchangeId, PhysicalOperator, PhysicalStage, PlanNode, StageOutput, StageSink};

/// A task is hot if its input exceeds this multiple of the median task's.
const MIN_HOT_TASK_FACTOR: f64 = 1.5;

/// The index of the task with the largest of `sizes`, if it is hot. Empty tasks do not count toward the median.
pub fn find_hot_task(sizes: &[f64]) -> Option<usize> {
    let mut sorted_sizes = Vec::from_iter(sizes.iter().copied().filter(|&size| size > 0.0));
    sorted_sizes.sort_by(f64::total_cmp);
    let (max_size, median) = (*sorted_sizes.last()?, sorted_sizes[(sorted_sizes.len() - 1) / 2]);
    sizes.iter().position(|&size| size == max_size && size > MIN_HOT_TASK_FACTOR * median)
}

/// A change in the order of a stage's tasks.
#[derive(Clone, Copy)]
pub struct TaskMove {
    /// The index of the task to move.
    pub index: usize,
    /// Its new position, from 0 for the first task to 1 for the last.
    pub position: f64,
}

impl TaskMove {
    /// Reorders `tasks`, which must have a task at `index`.
    pub fn apply<T>(self, tasks: &mut Vec<T>) {
        let task = tasks.remove(self.index);
        tasks.insert((self.position * tasks.len() as f64).round() as usize, task);
    }
}

/// Finds the hot task of each stage of a scenario that sets `hot_key_position`.
pub(super) struct HotTaskLocator {
    position: Option<f64>,
    /// For each completed shuffle, its map task count and the size of each partition.
    shuffles: HashMap<ExchangeId, (u32, Vec<u64>)>,
}

impl HotTaskLocator {
    /// Moves no task if `position` is `None`.
    pub fn new(position: Option<f64>) -> Self {
        Self { position, shuffles: HashMap::new() }
    }

    /// Records the partition sizes of the shuffle that `stage` wrote, if it wrote one.
    pub fn record_output(&mut self, stage: &PhysicalStage, output: &StageOutput) {
        if let (Some(_), StageSink::Shuffle { id, .. }, StageOutput::Shuffle(statistics)) =
            (self.position, &stage.sink, output)
        {
            self.shuffles.insert(*id, (stage.root.partition_count(), statistics.get_exact_partition_sizes()));
        }
    }

    /// The move of the task of `stage` that fetches the most shuffle bytes.
    pub fn locate_task(&self, stage: &PhysicalStage) -> Option<TaskMove> {
        let position = self.position?;
        let partitions = 0..stage.root.partition_count();
        let sizes = Vec::from_iter(partitions.map(|partition| self.sum_read_bytes(&stage.root, partition)));
        Some(TaskMove { index: find_hot_task(&sizes)?, position })
    }

    /// The move of the task of `stage` that reads key 0, which is a generated table's most frequent.
    pub fn locate_rdd_task(&self, stage: RddStage<'_>) -> Option<TaskMove> {
        let shuffles = match stage {
            RddStage::Write(shuffle) => Vec::from_iter(shuffle.input.shuffle.as_deref()),
            RddStage::Output(job) => job.inputs.iter().filter_map(RddInput::shuffle).collect(),
        };
        let table = shuffles.iter().map(|shuffle| &shuffle.input.table).find(|table| table.has_hot_key())?;
        Some(TaskMove {
            index: table.key_type.get_partition(0, stage.task_count()) as usize,
            position: self.position?,
        })
    }

    fn sum_read_bytes(&self, node: &PlanNode, partition: u32) -> f64 {
        match &node.operator {
            PhysicalOperator::ShuffleRead { shuffle_id, slices } => {
                let Some((map_count, sizes)) = self.shuffles.get(shuffle_id) else { return 0.0 };
                let slice = &slices[partition as usize];
                let bytes: u64 = slice.partition_range.clone().map(|index| sizes[index as usize]).sum();
                bytes as f64 * slice.map_range.len() as f64 / f64::from((*map_count).max(1))
            }
            _ => (node.list_input_partitions(partition).into_iter())
                .map(|(input, input_partition)| self.sum_read_bytes(input, input_partition))
                .sum(),
        }
    }
}
