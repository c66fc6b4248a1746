//! The spillable collections of an imported stage that runs RDD code.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Grouping, GroupingMode, ImportedOperator, ShufflePartitioning, UnionBranch};
use crate::conf::Settings;

/// An `ExternalAppendOnlyMap` or an `ExternalSorter`, which buffers an RDD's records as objects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportedCollection {
    /// What it keeps of its input.
    pub kind: CollectionUse,
    /// The mode is `partial` in a shuffle writer. `rows` counts the keys for `combine`, and else the records.
    pub groups: Grouping,
    /// The estimated size of its objects in each task if it does not spill, excluding its array.
    pub bytes: Vec<u64>,
}

/// What a collection keeps of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CollectionUse {
    /// One value per key, as in `reduceByKey`.
    Combine,
    /// Every value under its key, as in `groupByKey` or a join.
    Group,
    /// Every record, as in `sortByKey`.
    Sort,
}

impl ImportedCollection {
    /// Whether it is the map side of a shuffle.
    pub fn is_shuffle_writer(&self) -> bool {
        self.groups.mode == GroupingMode::Partial
    }
}

impl UnionBranch {
    /// Whether its tasks fill a spillable collection of an RDD.
    pub fn has_collection(&self) -> bool {
        self.operators.iter().any(|operator| matches!(operator, ImportedOperator::Collection(_)))
    }

    /// Whether a collection sorts the branch's shuffle output, as Spark's `SortShuffleWriter` does.
    pub fn has_object_writer(&self) -> bool {
        matches!(self.operators.get(self.find_writer_index()), Some(ImportedOperator::Collection(_)))
    }

    /// The index of the first operator of the shuffle write, or else the operator count.
    pub fn find_writer_index(&self) -> usize {
        let index = self.operators.iter().position(|operator| match operator {
            ImportedOperator::Collection(collection) => collection.is_shuffle_writer(),
            operator => matches!(operator, ImportedOperator::ShuffleWrite { .. }),
        });
        index.unwrap_or(self.operators.len())
    }
}

impl ShufflePartitioning {
    /// The partition count of an RDD shuffle with `map_count` map tasks, if the application gives none.
    pub fn get_default_rdd_partitions(self, settings: &Settings, map_count: u32) -> u32 {
        settings.default_parallelism.filter(|_| self != Self::Range).unwrap_or(map_count)
    }
}
