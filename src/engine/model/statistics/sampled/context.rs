//! The state of one run, and the cache of relations that all runs of the process share.

use std::collections::HashMap;
use std::fmt::Debug;

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use lru::LruCache;
use twox_hash::XxHash64;

use super::relation::Relation;
use crate::datasource::ProfileMode;
use crate::interrupt::Interrupt;
use crate::{Error, Result};

/// The sampled rows of all cached relations, each of which takes about 250 bytes with the values derived from it.
const MAX_CACHED_ROWS: usize = 3 << 20;
/// The cost of a relation besides its rows.
const RELATION_OVERHEAD_ROWS: usize = 1024;

/// A relation does not depend on memory settings or partition counts, so the runs of a search reuse it.
static RELATION_CACHE: LazyLock<Mutex<RelationCache>> =
    LazyLock::new(|| Mutex::new(RelationCache { relations: LruCache::unbounded(), row_count: 0 }));

struct RelationCache {
    relations: LruCache<u64, Arc<Relation>>,
    row_count: usize,
}

impl RelationCache {
    fn insert_relation(&mut self, id: u64, relation: Arc<Relation>) {
        let count_rows = |relation: Arc<Relation>| relation.sample.len() + RELATION_OVERHEAD_ROWS;
        self.row_count += count_rows(Arc::clone(&relation));
        self.row_count -= self.relations.put(id, relation).map_or(0, count_rows);
        while self.row_count > MAX_CACHED_ROWS
            && let Some((_, relation)) = self.relations.pop_lru()
        {
            self.row_count -= count_rows(relation);
        }
    }
}

/// What the relations of one run need besides their inputs.
pub struct Context {
    pub is_ansi: bool,
    pub profile_mode: ProfileMode,
    pub interrupt: Interrupt,
    /// Those of the current step, which are never evicted.
    relations: Mutex<HashMap<u64, Arc<Relation>>>,
    /// Whether reading a table has failed, and the error until it is reported.
    failure: Mutex<(bool, Option<Error>)>,
}

impl Context {
    /// Creates the context of a run that has no relations yet.
    pub fn new(is_ansi: bool, profile_mode: ProfileMode, interrupt: Interrupt) -> Self {
        Self { is_ansi, profile_mode, interrupt, relations: Mutex::default(), failure: Mutex::default() }
    }

    /// Returns the relation that `definition` identifies. If it is not cached, `build` receives its id.
    pub fn get_relation(
        &self,
        definition: &dyn Debug,
        build: impl FnOnce(u64) -> Arc<Relation>,
    ) -> Arc<Relation> {
        let seed = 2 * self.profile_mode as u64 + u64::from(self.is_ansi);
        let id = XxHash64::oneshot(seed, format!("{definition:?}").as_bytes());
        if let Some(relation) = lock(&self.relations).get(&id) {
            return Arc::clone(relation);
        }
        let cached_relation = lock(&RELATION_CACHE).relations.get(&id).cloned();
        let relation = cached_relation.unwrap_or_else(|| build(id));
        if !self.has_failed() {
            lock(&RELATION_CACHE).insert_relation(id, Arc::clone(&relation));
        }
        lock(&self.relations).insert(id, Arc::clone(&relation));
        relation
    }

    /// Releases the relations of the step that has ended.
    pub fn end_step(&self) {
        lock(&self.relations).clear();
    }

    /// Records that a table was not read completely. Nothing that the run computes afterwards is shared.
    pub fn record_failure(&self, error: Error) {
        let mut failure = lock(&self.failure);
        if !failure.0 {
            *failure = (true, Some(error));
        }
    }

    /// Whether [`Self::record_failure`] was called.
    pub fn has_failed(&self) -> bool {
        lock(&self.failure).0
    }

    /// Returns the recorded error, once.
    pub fn check_failure(&self) -> Result<()> {
        lock(&self.failure).1.take().map_or(Ok(()), Err)
    }
}

/// Locks `mutex`, whose value is valid even after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
