//! Derives from a stage's RDD graph which cached blocks its tasks computed or read.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::{StageAttempt, wire};
use crate::conf::StorageLevel;
use crate::redact::{NamePolicy, redact_identifier};
use crate::scenario::limits::MAX_PARTITIONS;

/// The use of a persisted RDD by consecutive tasks of a stage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheAccess {
    /// Spark's id of the persisted RDD.
    pub rdd_id: u32,
    /// The storage level, without its replication.
    pub level: StorageLevel,
    /// The partition count of the RDD.
    pub partition_count: u32,
    /// The partition ids of the tasks.
    pub tasks: Range<u32>,
    /// The partitions of the RDD, divided evenly among `tasks`.
    pub blocks: Range<u32>,
    /// The number of times that a task iterates each of its blocks.
    pub read_count: u32,
    /// False if earlier stages computed all of `blocks`, so that the RDD's ancestors run only on a cache miss.
    pub is_computed: bool,
}

/// One entry of a stage's `RDD Info`.
pub struct RddNode {
    parent_ids: Vec<u32>,
    partition_count: u32,
    level: Option<StorageLevel>,
    /// The mean size of a cached block, or 0 if the entry has none.
    pub block_bytes: u64,
    /// Set for a persisted RDD that has a table's name or the user's, if the name policy shows it.
    pub name: Option<String>,
}

/// The RDDs that one stage pipelines, by id. A parent has a lower id than its child.
pub type RddGraph = BTreeMap<u32, RddNode>;

/// Returns an empty graph if no RDD of the stage is persisted.
pub fn convert_rdd_graph(info: &wire::StageInfo, name_policy: NamePolicy) -> RddGraph {
    let iter_rdds = || info.rdds.0.iter().map(|rdd| &rdd.0);
    if iter_rdds().all(|rdd| convert_level(&rdd.level.0).is_none()) {
        return RddGraph::new();
    }
    let convert_rdd = |rdd: &wire::Rdd| {
        let bytes = rdd.memory_bytes.get().saturating_add(rdd.disk_bytes.get());
        let level = convert_level(&rdd.level.0);
        // An unnamed RDD has the name of its class, and an unnamed DataFrame the text of its plan.
        let name = Some(rdd.name.trim_prefix("In-memory table "))
            .filter(|name| level.is_some() && !name.ends_with("RDD"));
        let node = RddNode {
            parent_ids: rdd.parents.0.iter().map(|id| id.to_u32()).collect(),
            partition_count: rdd.partitions.to_u32().clamp(1, MAX_PARTITIONS),
            level,
            name: name.and_then(|name| redact_identifier(name, name_policy)),
            block_bytes: bytes.checked_div(rdd.cached_partitions.get()).unwrap_or(0),
        };
        (rdd.id.to_u32(), node)
    };
    iter_rdds().map(convert_rdd).collect()
}

fn convert_level(level: &wire::StorageLevel) -> Option<StorageLevel> {
    Some(match (level.memory.is_set(), level.disk.is_set(), level.deserialized.is_set()) {
        (false, false, _) => return None,
        (false, true, _) => StorageLevel::DiskOnly,
        _ if level.off_heap.is_set() => StorageLevel::OffHeap,
        (true, false, true) => StorageLevel::MemoryOnly,
        (true, false, false) => StorageLevel::MemoryOnlySer,
        (true, true, true) => StorageLevel::MemoryAndDisk,
        (true, true, false) => StorageLevel::MemoryAndDiskSer,
    })
}

/// Lists the accesses of `stage` in RDD order. `computed_counts` has, by RDD id, the number of leading
/// partitions that earlier stages computed.
pub fn find_cache_accesses(
    stage: &StageAttempt,
    graph: &RddGraph,
    computed_counts: &HashMap<u32, u32>,
) -> Vec<CacheAccess> {
    let Some((&final_id, final_rdd)) = graph.last_key_value() else { return Vec::new() };
    // A `take` runs only some partitions.
    let task_count = stage.planned_tasks.clamp(1, final_rdd.partition_count);
    let min_partition = stage.tasks.iter().map(|task| task.partition).min().unwrap_or(0);
    let start = min_partition.min(final_rdd.partition_count - task_count);
    let all_tasks = [start, start + task_count];

    // The read count by RDD id, tasks and partitions. All children of an RDD are visited before it.
    let mut pending = BTreeMap::from([((final_id, all_tasks, all_tasks), 1u32)]);
    let mut accesses = Vec::new();
    while let Some(((rdd_id, tasks, blocks), read_count)) = pending.pop_last() {
        let RddNode { ref parent_ids, partition_count, level, .. } = graph[&rdd_id];
        if let Some(level) = level {
            let is_computed = computed_counts.get(&rdd_id).is_none_or(|&count| count < blocks[1]);
            let [tasks, blocks] = [tasks, blocks].map(|[start, end]| start..end);
            accesses.push(CacheAccess {
                rdd_id,
                level,
                partition_count,
                tasks,
                blocks,
                read_count,
                is_computed,
            });
            if !is_computed {
                continue;
            }
        }
        let parents = parent_ids.iter().filter(|&&id| id < rdd_id);
        let parents = Vec::from_iter(parents.filter_map(|&id| Some((id, graph.get(&id)?.partition_count))));
        let is_union =
            parents.iter().map(|&(_, count)| u64::from(count)).sum::<u64>() == u64::from(partition_count);
        let mut offset = 0;
        for (parent_id, parent_count) in parents {
            let key = if is_union {
                let overlap = [blocks[0].max(offset), blocks[1].min(offset + parent_count)];
                offset += parent_count;
                if overlap[0] >= overlap[1] {
                    continue;
                }
                let parent_blocks = overlap.map(|index| index + parent_count - offset);
                (parent_id, project_range(overlap, blocks, tasks), parent_blocks)
            } else {
                (parent_id, tasks, project_range(blocks, [0, partition_count], [0, parent_count]))
            };
            let count = pending.entry(key).or_insert(0);
            *count = count.saturating_add(read_count);
        }
    }
    accesses.reverse();
    accesses
}

/// Maps `range`, a part of the non-empty `source`, to the smallest part of `target` that covers the same fraction.
fn project_range(range: [u32; 2], source: [u32; 2], target: [u32; 2]) -> [u32; 2] {
    let [start, end] = range.map(|index| u64::from(index - source[0]) * u64::from(target[1] - target[0]));
    let length = u64::from(source[1] - source[0]);
    [start / length, end.div_ceil(length)].map(|offset| target[0] + offset as u32)
}

impl CacheAccess {
    /// The blocks that the tasks with the partition ids `tasks` access. `None` if there is none.
    pub fn find_blocks(&self, tasks: Range<u32>) -> Option<Range<u32>> {
        let overlap = [tasks.start.max(self.tasks.start), tasks.end.min(self.tasks.end)];
        (overlap[0] < overlap[1]).then(|| {
            let [start, end] = project_range(
                overlap,
                [self.tasks.start, self.tasks.end],
                [self.blocks.start, self.blocks.end],
            );
            start..end
        })
    }
}
