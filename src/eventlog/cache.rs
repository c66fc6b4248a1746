//! Tracks persisted RDDs, and their blocks, which are logged if `spark.eventLog.logBlockUpdates.enabled` is set.

use std::collections::HashMap;

use super::cache_access::{RddGraph, find_cache_accesses};
use super::{StageAttempt, wire};
use crate::metrics::Storage;

/// What a log records about the persisted RDDs of an application.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoggedCaches {
    /// The largest size of each block in its updates, by RDD id and partition.
    pub block_bytes: HashMap<(u32, u32), u64>,
    /// The mean block size by RDD id, where a stage's `RDD Info` has one.
    pub mean_block_bytes: HashMap<u32, u64>,
    /// With `--show-names`: the name of a cached table or of a named RDD, by RDD id.
    pub names: HashMap<u32, String>,
    /// For each `unpersist`, the RDD id and the highest id of the stages that had started.
    pub unpersists: Vec<(u32, u32)>,
}

/// The new state of one cached partition on one executor.
pub struct BlockUpdate {
    rdd_id: u32,
    partition: u32,
    executor: String,
    memory_bytes: u64,
    disk_bytes: u64,
}

impl BlockUpdate {
    /// Returns `None` if `block` is not an RDD block.
    pub fn new(block: &wire::Block) -> Option<Self> {
        let (rdd_id, partition) = block.id.strip_prefix("rdd_")?.split_once('_')?;
        // An evicted block still reports its former size, so the storage level decides.
        Some(Self {
            rdd_id: rdd_id.parse().ok()?,
            partition: partition.parse().ok()?,
            executor: block.manager.0.executor.to_string(),
            memory_bytes: if block.level.0.memory.is_set() { block.memory_bytes.get() } else { 0 },
            disk_bytes: if block.level.0.disk.is_set() { block.disk_bytes.get() } else { 0 },
        })
    }
}

/// The bytes in memory and on disk.
type BlockSizes = (u64, u64);

/// The currently cached blocks. Invariant: `total` is the sum of `blocks`.
#[derive(Default)]
pub struct BlockTracker {
    /// By RDD, then by partition and executor.
    blocks: HashMap<u32, HashMap<(u32, String), BlockSizes>>,
    pub total: Storage,
    caches: LoggedCaches,
    /// By stage id, for the stages that have a persisted RDD.
    graphs: HashMap<u32, RddGraph>,
    max_stage_id: Option<u32>,
}

impl BlockTracker {
    /// Records the RDDs of a stage that started or completed.
    pub fn add_stage(&mut self, stage_id: u32, graph: RddGraph) {
        self.max_stage_id = self.max_stage_id.max(Some(stage_id));
        let sizes = graph.iter().map(|(&rdd_id, rdd)| (rdd_id, rdd.block_bytes));
        self.caches.mean_block_bytes.extend(sizes.filter(|&(_, bytes)| bytes > 0));
        self.caches.names.extend(graph.iter().filter_map(|(&rdd_id, rdd)| Some((rdd_id, rdd.name.clone()?))));
        if !graph.is_empty() {
            self.graphs.entry(stage_id).or_insert(graph);
        }
    }

    /// Sets the `cache_accesses` of `stages`, which are in id order.
    pub fn finish<'a>(self, stages: impl Iterator<Item = &'a mut StageAttempt>) -> LoggedCaches {
        let mut computed_counts = HashMap::new();
        let mut unpersists = self.caches.unpersists.iter().peekable();
        for stage in stages {
            while let Some((rdd_id, _)) = unpersists.next_if(|(_, last_stage_id)| *last_stage_id < stage.id) {
                computed_counts.remove(rdd_id);
            }
            let Some(graph) = self.graphs.get(&stage.id) else { continue };
            stage.cache_accesses = find_cache_accesses(stage, graph, &computed_counts);
            for access in stage.cache_accesses.iter().filter(|_| stage.fault.is_none()) {
                let count = computed_counts.entry(access.rdd_id).or_default();
                *count = access.blocks.end.max(*count);
            }
        }
        self.caches
    }

    /// Replaces the previous state of `block`. Zero sizes remove it.
    pub fn update_block(&mut self, block: BlockUpdate) {
        let blocks = self.blocks.entry(block.rdd_id).or_default();
        let key = (block.partition, block.executor);
        if let Some(old_sizes) = blocks.remove(&key) {
            subtract_block(&mut self.total, old_sizes);
        }
        if block.memory_bytes > 0 || block.disk_bytes > 0 {
            let max_bytes = self.caches.block_bytes.entry((block.rdd_id, block.partition)).or_default();
            *max_bytes = (*max_bytes).max(block.memory_bytes).max(block.disk_bytes);
            blocks.insert(key, (block.memory_bytes, block.disk_bytes));
            self.total.cached_blocks += 1;
            self.total.memory_bytes = self.total.memory_bytes.saturating_add(block.memory_bytes);
            self.total.disk_bytes = self.total.disk_bytes.saturating_add(block.disk_bytes);
        }
    }

    /// Removes all blocks of one RDD.
    pub fn unpersist(&mut self, rdd_id: u32) {
        self.caches.unpersists.extend(self.max_stage_id.map(|stage_id| (rdd_id, stage_id)));
        for sizes in self.blocks.remove(&rdd_id).unwrap_or_default().into_values() {
            subtract_block(&mut self.total, sizes);
        }
    }

    /// Removes all blocks stored on `executor`.
    pub fn remove_executor(&mut self, executor: &str) {
        for blocks in self.blocks.values_mut() {
            for (_, sizes) in blocks.extract_if(|(_, block_executor), _| block_executor == executor) {
                subtract_block(&mut self.total, sizes);
            }
        }
    }
}

fn subtract_block(total: &mut Storage, (memory_bytes, disk_bytes): BlockSizes) {
    total.cached_blocks -= 1;
    total.memory_bytes = total.memory_bytes.saturating_sub(memory_bytes);
    total.disk_bytes = total.disk_bytes.saturating_sub(disk_bytes);
}
