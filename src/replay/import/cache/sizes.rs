//! The sizes of cached blocks: from block updates, else from the tasks that read them, else from `RDD Info`.

use std::collections::HashMap;
use std::ops::Range;

use crate::eventlog::{Application, CacheAccess, LoggedTask};

/// The rounds in which a task's input is attributed to the only cache of unknown size that it read.
const ELIMINATION_ROUNDS: usize = 3;

/// The largest logged size of each block.
#[derive(Default)]
pub struct BlockSizes {
    /// By RDD id and partition.
    block_bytes: HashMap<(u32, u32), u64>,
    /// By RDD id, for the blocks that `block_bytes` lacks.
    mean_block_bytes: HashMap<u32, u64>,
    /// By RDD id, the input bytes and records of the task that read the most records of that RDD alone.
    largest_reads: HashMap<u32, (u64, u64)>,
}

/// The caches that one task read, each with its blocks.
struct TaskReads<'a> {
    task: &'a LoggedTask,
    reads: Vec<(&'a CacheAccess, Range<u32>)>,
}

impl BlockSizes {
    /// A cache hit adds the block's size to the task's input bytes, and its elements to the input records.
    pub fn new(application: &Application) -> Self {
        let task_reads = list_cache_hits(application);
        let mut sizes =
            Self { mean_block_bytes: application.caches.mean_block_bytes.clone(), ..Self::default() };
        for TaskReads { task, reads } in &task_reads {
            if let [(access, _)] = reads[..] {
                sizes.divide_input(task.input.bytes, reads);
                let largest_read = sizes.largest_reads.entry(access.rdd_id).or_default();
                if task.input.records > largest_read.1 {
                    *largest_read = (task.input.bytes, task.input.records);
                }
            }
        }
        sizes.block_bytes.extend(&application.caches.block_bytes);
        for max_unknown_count in [1; ELIMINATION_ROUNDS].into_iter().chain([usize::MAX]) {
            for TaskReads { task, reads } in task_reads.iter().filter(|task| task.reads.len() > 1) {
                let (mut remaining_bytes, mut unknown_reads) = (task.input.bytes, Vec::new());
                for (access, blocks) in reads {
                    match sizes.sum_bytes(access.rdd_id, blocks.clone()) {
                        Some(bytes) => {
                            remaining_bytes = remaining_bytes
                                .saturating_sub(bytes.saturating_mul(access.read_count.into()));
                        }
                        None => unknown_reads.push((*access, blocks.clone())),
                    }
                }
                if unknown_reads.len() <= max_unknown_count {
                    sizes.divide_input(remaining_bytes, &unknown_reads);
                }
            }
        }
        sizes
    }

    /// Attributes `input_bytes` evenly to the blocks of `reads`.
    fn divide_input(&mut self, input_bytes: u64, reads: &[(&CacheAccess, Range<u32>)]) {
        let count_reads = |(access, blocks): &(&CacheAccess, Range<u32>)| {
            u64::from(access.read_count) * blocks.len() as u64
        };
        let read_count = reads.iter().map(count_reads).fold(0, u64::saturating_add);
        for (access, blocks) in reads {
            for partition in blocks.clone() {
                let bytes = self.block_bytes.entry((access.rdd_id, partition)).or_default();
                *bytes = (*bytes).max(input_bytes / read_count);
            }
        }
    }

    /// The total size of `blocks` of one RDD. `None` if the log has no size for one of them.
    pub fn sum_bytes(&self, rdd_id: u32, mut blocks: Range<u32>) -> Option<u64> {
        blocks.try_fold(0u64, |sum, partition| {
            let bytes = self.block_bytes.get(&(rdd_id, partition)).or(self.mean_block_bytes.get(&rdd_id))?;
            Some(sum.saturating_add(*bytes))
        })
    }

    /// The mean size of an element of the RDD, if a task read only that RDD.
    pub fn get_element_bytes(&self, rdd_id: u32) -> Option<f64> {
        let &(bytes, record_count) = self.largest_reads.get(&rdd_id)?;
        (record_count > 0).then(|| bytes as f64 / record_count as f64)
    }
}

/// The successful tasks whose input came from cached blocks.
fn list_cache_hits(application: &Application) -> Vec<TaskReads<'_>> {
    let mut stages = Vec::from_iter(application.stages().filter(|stage| !stage.cache_accesses.is_empty()));
    stages.sort_by_key(|stage| stage.id);
    // A task that recomputed a lost block read the same input as the task that first computed it.
    let mut source_bytes = HashMap::new();
    let mut task_reads = Vec::new();
    for stage in stages {
        for task in stage.succeeded() {
            let mut reads = Vec::new();
            for access in &stage.cache_accesses {
                let Some(blocks) = access.find_blocks(task.partition..task.partition.saturating_add(1))
                else {
                    continue;
                };
                let key = (access.rdd_id, blocks.start);
                match source_bytes.get(&key) {
                    None if access.is_computed => _ = source_bytes.insert(key, task.input.bytes),
                    Some(&bytes) if bytes == task.input.bytes => {}
                    _ if task.input.bytes > 0 => reads.push((access, blocks)),
                    _ => {}
                }
            }
            task_reads.extend((!reads.is_empty()).then_some(TaskReads { task, reads }));
        }
    }
    task_reads
}
