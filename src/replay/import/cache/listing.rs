//! The caches of a logged application, with their sizes.

use std::collections::BTreeMap;

use super::sizes::BlockSizes;
use crate::eventlog::Application;
use crate::results::CacheResult;

/// Lists the persisted RDDs that a stage of `application` used, in order of their first use.
pub fn list_caches(application: &Application) -> Vec<CacheResult> {
    let sizes = BlockSizes::new(application);
    let mut stages = Vec::from_iter(application.stages().filter(|stage| !stage.cache_accesses.is_empty()));
    stages.sort_by_key(|stage| stage.id);
    // By RDD id: the cache, and the number of leading blocks that stages used.
    let mut caches = BTreeMap::<u32, (CacheResult, u32)>::new();
    for stage in stages {
        for access in &stage.cache_accesses {
            let (_, block_count) = caches.entry(access.rdd_id).or_insert_with(|| {
                let cache = CacheResult {
                    rdd: Some(access.rdd_id),
                    name: application.caches.names.get(&access.rdd_id).cloned(),
                    level: access.level,
                    first_stage: stage.id,
                    ..CacheResult::default()
                };
                (cache, 0)
            });
            *block_count = access.blocks.end.max(*block_count);
        }
    }
    for (rdd_id, stage_id) in &application.caches.unpersists {
        if let Some((cache, _)) = caches.get_mut(rdd_id) {
            cache.last_stage = Some(*stage_id);
        }
    }
    let mut caches = Vec::from_iter(caches.into_iter().map(|(rdd_id, (cache, block_count))| CacheResult {
        bytes: sizes.sum_bytes(rdd_id, 0..block_count),
        ..cache
    }));
    caches.sort_by_key(|cache| cache.first_stage);
    caches
}
