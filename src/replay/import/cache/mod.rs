//! Adds the cache operators to imported stages.
//!
//! A SQL plan gives the position of a cache among a stage's operators, but not its RDD. The RDD graph gives
//! the RDD and its blocks, with or without a plan. So `plan` adds operators that have no blocks yet, and
//! this pass binds each to a [`CacheAccess`], and inserts operators for the remaining accesses.

mod listing;
mod plan;
mod sizes;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::calibration::MIN_DESERIALIZED_EXPANSION;
use crate::conf::StorageLevel;
use crate::eventlog::{Application, CacheAccess, LoggedStep, LoggedTask, StageAttempt};
use crate::scenario::imported::{
    CacheRead, CacheWrite, Imported, ImportedOperator, ImportedStage, MAX_OPERATORS, UnionBranch,
    format_stage_list,
};
pub use listing::list_caches;
use sizes::BlockSizes;

use super::tasks::find_finished;

/// A smaller block is too unlike the others to give the size per row, as a fraction of their mean rows.
const MIN_REFERENCE_BLOCK_FRACTION: f64 = 0.05;

/// Adds the cache operators and the `unpersists` to the stages of `imported`, which come from `steps`.
pub fn import_caches(imported: &mut Imported, application: &Application, steps: &[&LoggedStep]) {
    let stage_attempts = steps.iter().flat_map(|step| step.group_stage_attempts());
    let stage_attempts: HashMap<_, _> = stage_attempts.map(|attempts| (attempts[0].id, attempts)).collect();
    let accesses = imported.stages().flat_map(|stage| &stage_attempts[&stage.id][0].cache_accesses);
    let mut importer = CacheImporter {
        sizes: BlockSizes::new(application),
        pool_bytes: application.pool_bytes(),
        written_rdds: accesses.filter(|access| access.is_computed).map(|access| access.rdd_id).collect(),
        estimated_stages: BTreeSet::new(),
    };
    let mut stages = Vec::from_iter(imported.steps.iter_mut().flat_map(|step| &mut step.stages));
    for stage in &mut stages {
        let attempts = stage_attempts[&stage.id];
        importer.add_operators(stage, attempts);
    }
    for &(rdd_id, last_stage_id) in &application.caches.unpersists {
        if !importer.written_rdds.contains(&rdd_id) {
            continue;
        }
        // Concurrent steps can put an earlier stage, which still uses the RDD, after a later one.
        let is_earlier_use = |stage: &&mut ImportedStage| {
            stage.id <= last_stage_id
                && stage_attempts[&stage.id][0].cache_accesses.iter().any(|access| access.rdd_id == rdd_id)
        };
        let Some(last_use_index) = stages.iter().rposition(is_earlier_use) else { continue };
        let next_stage = stages[last_use_index..].iter_mut().find(|stage| stage.id > last_stage_id);
        next_stage.into_iter().for_each(|stage| _ = stage.unpersists.insert(rdd_id));
    }
    if !importer.estimated_stages.is_empty() {
        imported.notes.push(format!(
            "The size of the data cached in {} is an estimate, since no task read it back. \
             spark.eventLog.logBlockUpdates.enabled logs it.",
            format_stage_list(&Vec::from_iter(importer.estimated_stages))
        ));
    }
}

struct CacheImporter {
    sizes: BlockSizes,
    pool_bytes: u64,
    /// The RDDs that an imported stage computes.
    written_rdds: BTreeSet<u32>,
    /// The stages that write a cache of which the log has no size.
    estimated_stages: BTreeSet<u32>,
}

/// The logged tasks of one union branch.
struct BranchTasks<'a> {
    stage_id: u32,
    /// The partition ids of each list entry.
    entries: Vec<Range<u32>>,
    /// The successful task of each list entry.
    tasks: Vec<Option<&'a LoggedTask>>,
}

impl CacheImporter {
    fn add_operators(&mut self, stage: &mut ImportedStage, attempts: &[StageAttempt]) {
        let accesses = &attempts[0].cache_accesses;
        let first_partition = accesses.iter().map(|access| access.tasks.start).min().unwrap_or(0);
        let task_count = accesses.iter().map(|access| access.tasks.end).max().unwrap_or(0) - first_partition;
        let finished_tasks = if accesses.is_empty() { [].into() } else { find_finished(attempts) };
        // The splits of a skewed partition share an entry, so entries can be fewer than tasks.
        let entry_count = stage.parts.iter().map(UnionBranch::entry_count).sum::<usize>() as u64;
        let start = finished_tasks.keys().next().map_or(first_partition, |&start| start.min(first_partition));
        let partition_count = entry_count.max(if stage.parts.len() > 1 { 0 } else { task_count.into() });
        let get_partition = |index: u64| start + (index * partition_count / entry_count) as u32;
        let mut entries = (0..entry_count).map(|index| get_partition(index)..get_partition(index + 1));
        for branch in &mut stage.parts {
            let entries = Vec::from_iter(entries.by_ref().take(branch.entry_count()));
            let tasks = entries.iter().map(|entry| finished_tasks.get(&entry.start).copied()).collect();
            let tasks = BranchTasks { stage_id: stage.id, entries, tasks };
            if !self.bind_branch(branch, &tasks, accesses, attempts[0].find_last_sql_rdd_id()) {
                stage.unmodelled.push(format!("cached data in a task of over {MAX_OPERATORS} operators"));
                stage.unmodelled.dedup();
            }
        }
    }

    /// Returns false if the operator limit left an access without an operator.
    fn bind_branch(
        &mut self,
        branch: &mut UnionBranch,
        tasks: &BranchTasks<'_>,
        accesses: &[CacheAccess],
        last_sql_rdd_id: Option<u32>,
    ) -> bool {
        let partitions = tasks.entries.first().zip(tasks.entries.last());
        let partitions = partitions.map_or(0..0, |(first, last)| first.start..last.end);
        // Each access, with the number of reads that have no operator yet.
        let mut unbound =
            Vec::from_iter(accesses.iter().filter_map(|access| {
                Some((access, access.find_blocks(partitions.clone())?, access.read_count))
            }));
        for operator in std::mem::take(&mut branch.operators) {
            let estimate = match operator {
                ImportedOperator::CacheWrite(write) => Some(write),
                ImportedOperator::CacheRead(_) => None,
                _ => {
                    branch.operators.push(operator);
                    continue;
                }
            };
            let candidates = unbound.iter_mut().filter(|(_, _, remaining_count)| *remaining_count > 0);
            let candidate = candidates.min_by_key(|(access, _, remaining_count)| {
                (access.is_computed != estimate.is_some(), *remaining_count < access.read_count)
            });
            let Some((access, blocks, remaining_count)) = candidate else { continue };
            *remaining_count -= 1;
            // A plan that only scans a cache which no logged stage computed reads blocks from before the log.
            let is_hit = estimate.is_none();
            let operator = self.create_operator(access, blocks, tasks, &branch.operators, estimate, is_hit);
            branch.operators.push(operator);
        }
        let mut read_index = 1;
        for (access, blocks, _) in unbound.iter().filter(|(access, _, count)| *count == access.read_count) {
            if branch.operators.len() >= MAX_OPERATORS {
                return false;
            }
            // A cached RDD under a plan's scan of an RDD, as Delta's state is, precedes the plan's operators.
            let index = if access.is_computed && Some(access.rdd_id) > last_sql_rdd_id {
                branch.find_writer_index()
            } else {
                read_index += 1;
                read_index - 1
            };
            let inputs = &branch.operators[..index];
            let operator = self.create_operator(access, blocks, tasks, inputs, None, !access.is_computed);
            branch.operators.insert(index, operator);
        }
        true
    }

    /// The operator for `blocks` of `access`, which follows `inputs`. `estimate` has the sizes that the plan's
    /// types give. `is_hit` is true if the tasks found the blocks cached.
    fn create_operator(
        &mut self,
        access: &CacheAccess,
        blocks: &Range<u32>,
        tasks: &BranchTasks<'_>,
        inputs: &[ImportedOperator],
        estimate: Option<CacheWrite>,
        is_hit: bool,
    ) -> ImportedOperator {
        let CacheAccess { rdd_id: rdd, level, partition_count: partitions, .. } = *access;
        let blocks = [blocks.start, blocks.end];
        let is_written_elsewhere = !self.written_rdds.insert(rdd);
        if is_written_elsewhere && !access.is_computed && estimate.is_none() {
            return ImportedOperator::CacheRead(CacheRead { rdd, blocks });
        }
        let rows = inputs.iter().rev().find_map(ImportedOperator::output_rows).unwrap_or_default();
        let get_logged_bytes = |(entry, task): (&Range<u32>, &Option<&LoggedTask>)| {
            let Some(blocks) = access.find_blocks(entry.clone()) else { return Some(0) };
            let read_bytes = task.map(|task| task.input.bytes / u64::from(access.read_count));
            self.sizes.sum_bytes(rdd, blocks).or(read_bytes.filter(|&bytes| is_hit && bytes > 0))
        };
        let logged_sizes = Vec::from_iter(tasks.entries.iter().zip(&tasks.tasks).map(get_logged_bytes));
        let estimated_sizes =
            estimate.as_ref().map(|write| &write.bytes[..]).filter(|sizes| !sizes.is_empty());
        let bytes = self.complete_sizes(level, &logged_sizes, rows, estimated_sizes).unwrap_or_else(|| {
            self.estimated_stages.insert(tasks.stage_id);
            // Without a plan, a block is assumed to be as large as its task's stored input.
            let get_input_bytes = |task: &Option<&LoggedTask>| {
                task.map_or(0, |task| task.input.bytes.max(task.shuffle_read.bytes))
            };
            estimated_sizes.map_or_else(|| tasks.tasks.iter().map(get_input_bytes).collect(), <[u64]>::to_vec)
        });
        let element_bytes = self.sizes.get_element_bytes(rdd).or(estimate.map(|write| write.element_bytes));
        let element_bytes = element_bytes.unwrap_or(0.0).clamp(1.0, i32::MAX.into());
        ImportedOperator::CacheWrite(CacheWrite { rdd, level, partitions, blocks, element_bytes, bytes })
    }

    /// Gives every task a size in memory, from the `logged_sizes` of some. `None` if none has one.
    fn complete_sizes(
        &self,
        level: StorageLevel,
        logged_sizes: &[Option<u64>],
        rows: &[u64],
        estimated_sizes: Option<&[u64]>,
    ) -> Option<Vec<u64>> {
        let known =
            logged_sizes.iter().zip(rows).filter_map(|(&bytes, &rows)| Some((bytes? as f64, rows as f64)));
        let known = Vec::from_iter(known.filter(|&(bytes, _)| bytes > 0.0));
        let (total_bytes, total_rows) =
            known.iter().copied().reduce(|sum, (bytes, rows)| (sum.0 + bytes, sum.1 + rows))?;
        let estimate_bytes = |rows: u64| {
            if total_rows > 0.0 {
                total_bytes * rows as f64 / total_rows
            } else {
                total_bytes / known.len() as f64
            }
        };
        let sizes =
            logged_sizes.iter().zip(rows).map(|(bytes, &rows)| bytes.unwrap_or(estimate_bytes(rows) as u64));
        let mut sizes = Vec::from_iter(sizes);

        // A block of objects that stayed on disk shows only its serialized size, which can be compressed.
        if level != StorageLevel::MemoryAndDisk {
            return Some(sizes);
        }
        let min_rows = MIN_REFERENCE_BLOCK_FRACTION * total_rows / known.len() as f64;
        let densities = known.iter().filter(|&&(_, rows)| rows > min_rows).map(|(bytes, rows)| bytes / rows);
        let max_density = densities.fold(0.0, f64::max);
        // A cache within half of the pool, the default storage region, is not evicted.
        let may_overflow = 2.0 * max_density * total_rows > self.pool_bytes as f64;
        for (index, (bytes, &rows)) in sizes.iter_mut().zip(rows).enumerate() {
            // A block that exceeds the pool is never in memory, so no other block may show its size there.
            let estimated_bytes = estimated_sizes.and_then(|sizes| sizes.get(index).copied());
            let oversize_bytes = estimated_bytes.filter(|&bytes| bytes > self.pool_bytes).unwrap_or(0);
            let dense_bytes = if may_overflow { (max_density * rows as f64) as u64 } else { 0 };
            let memory_bytes = dense_bytes.max(oversize_bytes);
            if memory_bytes as f64 > MIN_DESERIALIZED_EXPANSION * *bytes as f64 {
                *bytes = memory_bytes;
            }
        }
        Some(sizes)
    }
}
