//! The cached blocks of a replay: which task writes or reads each, and the pipeline that recomputes it.
//!
//! Other settings change a cache's partition count. A block is therefore identified by its start in the
//! interval that the logged partitions divide evenly, and its readers follow its writer's partitioning.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::task_assignment::{KeySpace, TaskAssignment};
use crate::engine::model::pipeline::CachedBlockEstimate;
use crate::memory::BlockId;
use crate::scenario::imported::{CacheRead, CacheWrite, ImportedOperator, UnionBranch};
use crate::scheduler::Cluster;

/// The longest chain of caches that a miss recomputes. It bounds the recursion depth for an iterative job.
const MAX_LINEAGE_DEPTH: u32 = 4;

/// The blocks that one task writes and reads.
#[derive(Clone, Default)]
pub struct TaskBlocks {
    pub written: Vec<BlockId>,
    pub read: Vec<Arc<CachedBlockEstimate>>,
}

/// The blocks that the tasks of earlier stages defined, by RDD id. Clones share them.
#[derive(Clone, Default)]
pub struct CacheRegistry(Arc<Mutex<HashMap<u32, CachedRdd>>>);

#[derive(Default)]
struct CachedRdd {
    logged_partition_count: u32,
    /// The length of the longest chain of caches that ends in this one.
    lineage_depth: u32,
    /// By position: the block, and the size that its part of the data had in the log.
    blocks: BTreeMap<u32, (Arc<CachedBlockEstimate>, f64)>,
}

impl CachedRdd {
    /// The position of task `index` of the `task_count` tasks that cover the logged partitions `blocks`.
    fn get_position(&self, [start, end]: [u32; 2], index: usize, task_count: usize) -> u32 {
        let numerator = u128::from(start) * task_count as u128 + u128::from(end - start) * index as u128;
        let denominator = u128::from(self.logged_partition_count) * task_count as u128;
        (numerator * u128::from(u32::MAX) / denominator).min(u32::MAX.into()) as u32
    }

    fn get_position_range(&self, blocks: [u32; 2]) -> std::ops::Range<u32> {
        self.get_position(blocks, 0, 1)..self.get_position(blocks, 1, 1)
    }
}

impl CacheRegistry {
    fn lock(&self) -> MutexGuard<'_, HashMap<u32, CachedRdd>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Removes the blocks of `rdd_ids` from the executors.
    pub fn unpersist(&self, rdd_ids: &BTreeSet<u32>, cluster: &mut Cluster) {
        for rdd in rdd_ids.iter().filter_map(|rdd_id| self.lock().remove(rdd_id)) {
            rdd.blocks.values().for_each(|(block, _)| remove_block(block, cluster));
        }
    }

    /// Gives the `tasks` of `branch` their blocks. Repartitions them if a cache that they read was.
    pub fn assign_blocks(
        &self,
        branch: &UnionBranch,
        mut tasks: Vec<TaskAssignment>,
        cluster: &mut Cluster,
    ) -> Vec<TaskAssignment> {
        let mut rdds = self.lock();
        let mut reads = Vec::new();
        let mut lineage_depth = 0;
        for (index, operator) in branch.operators.iter().enumerate() {
            let ImportedOperator::CacheRead(read) = operator else { continue };
            let Some(rdd) = rdds.get(&read.rdd) else { continue };
            let blocks =
                Vec::from_iter(rdd.blocks.range(rdd.get_position_range(read.blocks)).map(|entry| entry.1));
            if blocks.is_empty() {
                continue;
            }
            if reads.is_empty() {
                align_tasks(&mut tasks, branch, index, read, &blocks);
            }
            lineage_depth = lineage_depth.max(rdd.lineage_depth);
            reads.push(blocks);
        }
        let task_count = tasks.len();
        for (index, task) in tasks.iter_mut().enumerate() {
            for blocks in &reads {
                let start = index * blocks.len() / task_count;
                let end = ((index + 1) * blocks.len() / task_count).max(start + 1);
                task.blocks.read.extend(blocks[start..end].iter().map(|(block, _)| Arc::clone(block)));
            }
        }
        for operator in &branch.operators {
            let &ImportedOperator::CacheWrite(CacheWrite { rdd: cache_id, partitions, blocks, .. }) =
                operator
            else {
                continue;
            };
            let rdd = rdds.entry(cache_id).or_default();
            rdd.logged_partition_count = partitions;
            rdd.lineage_depth = lineage_depth % MAX_LINEAGE_DEPTH + 1;
            let positions =
                Vec::from_iter((0..task_count).map(|index| rdd.get_position(blocks, index, task_count)));
            // An earlier `take` computed some of the same data, possibly with other block boundaries.
            let is_stale = |position: &u32, _: &mut _| positions.binary_search(position).is_err();
            for (_, (block, _)) in rdd.blocks.extract_if(rdd.get_position_range(blocks), is_stale) {
                remove_block(&block, cluster);
            }
            for (task, &partition) in tasks.iter_mut().zip(&positions) {
                task.blocks.written.push(BlockId::Cache { cache_id, partition });
            }
        }
        tasks
    }

    /// Records `block` for later stages. Its part of the data had `logged_bytes` in the log.
    pub fn define_block(&self, block: &Arc<CachedBlockEstimate>, logged_bytes: f64) {
        let BlockId::Cache { cache_id, partition } = block.id else { return };
        let mut rdds = self.lock();
        let Some(rdd) = rdds.get_mut(&cache_id) else { return };
        let block = match rdd.lineage_depth {
            MAX_LINEAGE_DEPTH => Arc::new(block.truncate_lineage()),
            _ => Arc::clone(block),
        };
        rdd.blocks.insert(partition, (block, logged_bytes));
    }
}

impl TaskBlocks {
    /// The executor that has the first of the task's blocks that is stored.
    pub fn find_preferred_executor(&self, cluster: &mut Cluster) -> Option<u32> {
        let mut ids = self.read.iter().map(|block| block.id).chain(self.written.iter().copied());
        ids.find_map(|id| cluster.with_shared_state(|shared_state| shared_state.find_block_owner(id)))
    }
}

fn remove_block(block: &CachedBlockEstimate, cluster: &mut Cluster) {
    block.is_unpersisted.store(true, Ordering::Relaxed);
    cluster.with_shared_state(|shared_state| {
        shared_state.computed_blocks.remove(&block.id);
        shared_state.executors.iter_mut().for_each(|executor| executor.remove_block(block.id));
    });
}

/// Scales `tasks` by the growth of `blocks`, which `read` at `operator_index` reads. If each logged task read
/// one block, so does each new task.
fn align_tasks(
    tasks: &mut Vec<TaskAssignment>,
    branch: &UnionBranch,
    operator_index: usize,
    read: &CacheRead,
    blocks: &[&(Arc<CachedBlockEstimate>, f64)],
) {
    let logged_task_count = branch.iter_task_entries().count();
    let total_bytes: f64 = blocks.iter().map(|(block, _)| block.column_bytes as f64).sum();
    let logged_bytes: f64 = blocks.iter().map(|(_, logged_bytes)| logged_bytes).sum();
    if logged_task_count == (read.blocks[1] - read.blocks[0]) as usize && tasks.len() != blocks.len() {
        let inputs = &branch.operators[..operator_index];
        let rows = inputs.iter().rev().find_map(ImportedOperator::output_rows).unwrap_or_default();
        let key_space = KeySpace::new(branch, |task_index| rows[task_index] as f64);
        let scan_growth = tasks.first().map_or(1.0, |task| task.scan_growth);
        // The extra byte gives an empty block a width.
        let (total_width, mut start) = (total_bytes + blocks.len() as f64, 0.0);
        let assign_task = |(block, _): &&(Arc<CachedBlockEstimate>, f64)| {
            let range = start..start + (block.column_bytes as f64 + 1.0) / total_width;
            start = range.end;
            let overlaps = key_space.find_overlaps(range).collect();
            TaskAssignment { overlaps, scan_growth, ..TaskAssignment::default() }
        };
        *tasks = blocks.iter().map(assign_task).collect();
    }
    if logged_bytes > 0.0 && branch.scans_cached_blocks(operator_index) {
        tasks.iter_mut().for_each(|task| task.scan_growth = total_bytes / logged_bytes);
    }
}
