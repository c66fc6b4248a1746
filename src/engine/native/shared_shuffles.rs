//! A cache of map stage outputs, so that the runs of a sweep write identical shuffle files only once.
//!
//! A scan into the bypass writer acquires no execution memory, so memory settings do not affect its files.
//! Later runs still replay each batch through the memory consumer, because open streams use their heap.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::resources::NativeResources;
use super::shuffle::{BypassBatch, ShuffleOutput};
use crate::consumers::{BypassMergeSortShuffleWriter, CostKind, ExecutionResult, ShuffleWriterKind, Task};
use crate::engine::application::SparkApplication;
use crate::io::SpillDirectory;
use crate::plan::stage::{Partitioning, PhysicalOperator, PhysicalStage};
use crate::results::SHARED_STAGE_NOTE;

/// Cached files compete for disk and page cache, so they are limited to 2 GiB and a tenth of the free disk.
const MAX_CACHE_BYTES: u64 = 2 << 30;
const FREE_DISK_DIVISOR: u64 = 10;

/// Map stage outputs shared by all runs that receive this instance. Dropping it deletes the files.
#[derive(Default)]
pub struct SharedShuffles(Mutex<HashMap<String, Arc<CachedMapStage>>>);

/// The batches and the measured time of a task in the run that wrote the files.
pub(super) struct CachedMapTask {
    pub batches: Vec<BypassBatch>,
    pub busy_time: Duration,
}

/// The files and the measured times of a map stage.
pub(super) struct CachedMapStage {
    shuffle: Arc<ShuffleOutput>,
    tasks: Vec<CachedMapTask>,
    wall_ms: u64,
    _directory: Arc<SpillDirectory>,
}

/// A handle to the cache entry of a cacheable map stage, which may not be populated yet.
pub(super) struct MapStageCacheEntry {
    cache: Arc<SharedShuffles>,
    /// Encodes every input that affects the stage's files and times.
    cache_key: String,
    /// The entry's value when the stage was submitted.
    pub cached_stage: Option<Arc<CachedMapStage>>,
}

impl MapStageCacheEntry {
    /// Returns `None` unless sharing is enabled and `stage` is a local scan into the hash bypass writer.
    pub fn from_stage(
        resources: &NativeResources,
        application: &mut SparkApplication,
        stage: &PhysicalStage,
        partitioning: &Partitioning,
    ) -> Option<Self> {
        let cache = resources.shared_shuffles.clone()?;
        let settings = &application.context.settings;
        let PhysicalOperator::Scan { table, .. } = &stage.root.operator else { return None };
        let is_cacheable = table.buckets.is_none()
            && matches!(partitioning, Partitioning::Hash { .. })
            && ShuffleWriterKind::select(settings, partitioning.partition_count())
                == ShuffleWriterKind::Bypass
            && !settings.is_cluster();
        if !is_cacheable {
            return None;
        }
        let cache_key = format!(
            "{:?}",
            (&stage.root, partitioning, resources.shuffle_format, settings.slots_per_executor())
        );
        if !application.result.notes.iter().any(|note| note == SHARED_STAGE_NOTE) {
            application.result.notes.push(SHARED_STAGE_NOTE.to_owned());
        }
        let cached_stage = cache.lock_stages().get(&cache_key).cloned();
        Some(Self { cache, cache_key, cached_stage })
    }

    /// On a cache hit, returns the cached shuffle and sets `wall_ms` to its time. Otherwise caches `shuffle`.
    pub fn load_or_store(
        self,
        resources: &NativeResources,
        shuffle: Arc<ShuffleOutput>,
        tasks: Vec<CachedMapTask>,
        wall_ms: &mut u64,
    ) -> Arc<ShuffleOutput> {
        if let Some(cached_stage) = &self.cached_stage {
            *wall_ms = cached_stage.wall_ms;
            return Arc::clone(&cached_stage.shuffle);
        }
        self.store_stage(resources, Arc::clone(&shuffle), tasks, *wall_ms);
        shuffle
    }

    /// Evicts all earlier stages if the size limit would be exceeded.
    fn store_stage(
        self,
        resources: &NativeResources,
        shuffle: Arc<ShuffleOutput>,
        tasks: Vec<CachedMapTask>,
        wall_ms: u64,
    ) {
        let free_bytes = fs4::available_space(resources.directory.path()).unwrap_or(0);
        let Some(remaining_bytes) =
            MAX_CACHE_BYTES.min(free_bytes / FREE_DISK_DIVISOR).checked_sub(shuffle.stored_bytes())
        else {
            return;
        };
        let mut stages = self.cache.lock_stages();
        if stages.values().map(|stage| stage.shuffle.stored_bytes()).sum::<u64>() > remaining_bytes {
            stages.clear();
        }
        let cached_stage =
            CachedMapStage { shuffle, tasks, wall_ms, _directory: Arc::clone(&resources.directory) };
        stages.insert(self.cache_key.clone(), Arc::new(cached_stage));
    }
}

impl SharedShuffles {
    fn lock_stages(&self) -> MutexGuard<'_, HashMap<String, Arc<CachedMapStage>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CachedMapStage {
    /// Repeats the memory accounting and the metrics of the cached task of the same partition.
    pub async fn replay_task(&self, resources: &NativeResources, task: &mut Task) -> ExecutionResult<()> {
        let partition = task.partition() as usize;
        let CachedMapTask { batches, busy_time } = &self.tasks[partition];
        let mut consumer = BypassMergeSortShuffleWriter::new(task);
        for batch in batches {
            task.advance_clock(CostKind::Scan, batch.row_stats)?;
            consumer.write(task, batch.row_stats, batch.open_stream_count).await?;
        }
        let row_count = batches.iter().map(|batch| batch.row_stats.count).sum();
        resources.record_map_output(task, &self.shuffle.map_outputs[partition], row_count);
        resources.record_task(task, *busy_time);
        Ok(())
    }
}
