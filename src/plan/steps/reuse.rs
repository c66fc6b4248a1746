//! Substitutes cached and checkpointed data into later queries.

use super::errors::create_option_error;
use super::frame::DataFrame;
use crate::conf::StorageLevel;
use crate::diagnostic::Diagnostic;
use crate::plan::action::Action;
use crate::plan::query::Query;
use crate::scenario::{Op, Step};

/// The caches and checkpoints of earlier steps, as in Spark's `CacheManager`.
#[derive(Default)]
pub struct CacheManager {
    /// Pairs of a cached query and its `Cached` node. The first match applies.
    entries: Vec<(Query, Query)>,
    next_id: u32,
}

impl CacheManager {
    /// Returns the query of `frame` with cached data substituted, and the action of `step`.
    pub fn apply_step(&mut self, step: &Step, frame: &DataFrame) -> Result<(Query, Action), Diagnostic> {
        if matches!(step.op, Op::Checkpoint | Op::Lookup) && !frame.is_scan() {
            let Step { table, op, .. } = step;
            let message = format!("`{table}` is not a table scan or filter, so `{op}` of it is not modelled");
            return Err(create_option_error(
                "table",
                message,
                format!("use `{op}` on a table that it reads"),
            ));
        }
        let mut query = frame.query.clone();
        self.use_cached_data(&mut query);
        let action = match (step.op, &query) {
            (
                Op::Cache | Op::Checkpoint | Op::Unpersist,
                Query::Cached { level: StorageLevel::Checkpoint, .. },
            ) => {
                let message =
                    format!("`{}` is checkpointed, so `{}` cannot apply to it", step.table, step.op);
                return Err(create_option_error(
                    "table",
                    message,
                    "move this step before the `checkpoint` step",
                ));
            }
            // A second `persist` is a no-op, even with another level.
            (Op::Cache, Query::Cached { .. }) => Action::Discard,
            (Op::Cache, _) => {
                query = self.create_cache_node(step.level.unwrap_or_default(), query);
                self.entries.push((canonicalize_query(&frame.query), query.clone()));
                Action::Discard
            }
            // A checkpoint is a new DataFrame, so it is matched by name.
            (Op::Checkpoint, _) => {
                query = self.create_cache_node(StorageLevel::Checkpoint, query);
                self.entries.insert(0, (frame.query.clone(), query.clone()));
                Action::Checkpoint
            }
            (Op::Unpersist, &Query::Cached { id, .. }) => {
                self.entries.retain(|(_, node)| *node != query);
                Action::Unpersist { cache: id }
            }
            (Op::Unpersist, _) => {
                let message = format!("`{}` is not cached", step.table);
                return Err(create_option_error(
                    "table",
                    message,
                    "name a table that an earlier `cache` step persisted",
                ));
            }
            (Op::Collect, _) => Action::Collect,
            (Op::Lookup, _) => Action::Lookup {
                entries: step.entries.expect("lowering a lookup requires its entries"),
                ship: step.ship.unwrap_or_default(),
            },
            _ => Action::Discard,
        };
        Ok((query, action))
    }

    fn create_cache_node(&mut self, level: StorageLevel, input: Query) -> Query {
        self.next_id += 1;
        Query::Cached { id: self.next_id - 1, level, input: Box::new(input) }
    }

    /// Spark looks up a cache by its plan, so a table with an equal definition also matches.
    fn use_cached_data(&self, query: &mut Query) {
        if self.entries.is_empty() {
            return;
        }
        let canonical_query = canonicalize_query(query);
        match self
            .entries
            .iter()
            .find(|(cached_query, _)| *cached_query == canonical_query || cached_query == query)
        {
            Some((_, node)) => *query = node.clone(),
            None => {
                if let Query::Sql { views, plan: Some(_), .. } = query {
                    views.iter_mut().for_each(|(_, view)| self.use_cached_data(view));
                }
                query.inputs_mut().into_iter().for_each(|input| self.use_cached_data(input));
            }
        }
    }
}

/// Inlines statements, and erases table names, except that of a bucketed table, which identifies its files.
fn canonicalize_query(query: &Query) -> Query {
    fn erase_table_names(query: &mut Query) {
        match query {
            Query::Table { name, table } if table.buckets.is_none() => name.clear(),
            _ => query.inputs_mut().into_iter().for_each(erase_table_names),
        }
    }
    let mut query = query.clone();
    query.inline_statements();
    erase_table_names(&mut query);
    query
}
