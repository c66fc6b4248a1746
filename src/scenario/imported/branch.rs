//! The tasks of an imported stage that run the same operators.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ImportedObjectAggregate, ImportedOperator, Lineage, PlannedJoin, ShuffleRead};

/// Tasks that run the same operators.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UnionBranch {
    /// The number of similar tasks that each list entry represents. By default 1.
    pub repeats: Vec<u32>,
    /// The number of shuffle partitions that each task read. By default 1.
    pub partitions: Vec<f64>,
    /// How the list entries map to tasks under other settings.
    pub tasks: TaskLayout,
    /// For each shuffle read of a join, whether Spark may split its skewed partitions.
    pub splittable: [bool; 2],
    /// Whether its shuffle reads feed a nested-loop join, for which Spark 4 coalesces to the minimum size.
    pub has_nested_loop_join: bool,
    /// Whether its shuffle is read by map task, as after adaptive execution switched to a broadcast join.
    pub is_local_read: bool,
    /// Whether it writes an RDD shuffle whose partition count follows `spark.default.parallelism` or the task count.
    pub has_default_partitioner: bool,
    /// Replaces the scenario's `hot_key_position` for these tasks.
    pub hot_key_position: Option<f64>,
    /// The ratio of compressed to raw bytes of the shuffle write, or else of a shuffle read.
    pub compression: f64,
    /// In post-order. A join consumes the last two results, of which the first is the streamed side.
    pub operators: Vec<ImportedOperator>,
    /// For each source, union, aggregate and join in `operators`, the tables with which its rows grow. For an
    /// aggregate those are its distinct keys, and for a nested-loop join its broadcast rows.
    pub lineage: Vec<Lineage>,
    /// One for each hash or sort-merge join in `operators`. If empty, the joins keep their logged strategy.
    pub joins: Vec<PlannedJoin>,
    /// Whether a change of join strategy produced it, so that its entries are not Spark's tasks.
    #[serde(skip)]
    pub is_replanned: bool,
}

/// How list entries map to tasks under other settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskLayout {
    /// The entries are the logged tasks, which other settings repartition.
    #[default]
    Logged,
    /// No setting changes the tasks, as with buckets or `coalesce(n)`.
    Fixed,
    /// The splits of each skewed partition are merged into one entry, which the replay splits again.
    Rejoined,
    /// As `logged`, but AQE neither coalesces nor splits the partitions, as in a cached plan's final stage.
    Uncoalesced,
}

impl UnionBranch {
    /// The length of each per-task list.
    pub fn entry_count(&self) -> usize {
        self.operators.first().and_then(ImportedOperator::output_rows).map_or(0, <[u64]>::len)
    }

    /// Yields the list entry index of each logged task.
    pub fn iter_task_entries(&self) -> impl Iterator<Item = usize> {
        (0..self.entry_count()).flat_map(|entry_index| {
            std::iter::repeat_n(entry_index, self.get_repeat_count(entry_index) as usize)
        })
    }

    /// The sum of `list`, with each entry weighted by `repeats`.
    pub fn sum_over_tasks(&self, list: &[u64]) -> f64 {
        list.iter()
            .enumerate()
            .map(|(entry_index, &value)| value as f64 * f64::from(self.get_repeat_count(entry_index)))
            .sum()
    }

    /// Whether adaptive execution coalesced its shuffles, which shows that the code did not set their partition count.
    pub fn was_coalesced(&self) -> bool {
        !self.partitions.is_empty() || self.is_local_read
    }

    /// The shuffle read operators, in operator order.
    pub fn shuffle_reads(&self) -> impl Iterator<Item = &ShuffleRead> {
        self.operators.iter().filter_map(|operator| match operator {
            ImportedOperator::ShuffleRead(read) => Some(read),
            _ => None,
        })
    }

    fn get_repeat_count(&self, entry_index: usize) -> u32 {
        self.repeats.get(entry_index).copied().unwrap_or(1)
    }
}

impl ImportedOperator {
    /// Its lists of row and byte counts, which have one entry for each task.
    pub fn list_task_counts_mut(&mut self) -> Vec<&mut Vec<u64>> {
        match self {
            Self::Sort { .. }
            | Self::Window { .. }
            | Self::CacheRead(_)
            | Self::Buffer(_)
            | Self::NestedLoopBroadcast { .. } => Vec::new(),
            Self::Collection(collection) => vec![&mut collection.groups.rows, &mut collection.bytes],
            Self::CacheWrite(write) => vec![&mut write.bytes],
            Self::ShuffleRead(read) => vec![&mut read.rows, &mut read.bytes],
            Self::HashAggregate { groups, .. }
            | Self::ObjectAggregate(ImportedObjectAggregate { groups, .. }) => vec![&mut groups.rows],
            Self::Scan { rows, .. }
            | Self::Filter { rows }
            | Self::Union { rows }
            | Self::SortMergeJoin { rows, .. }
            | Self::ShuffledHashJoin { rows, .. }
            | Self::BroadcastJoin { rows, .. }
            | Self::ShuffleWrite { rows, .. } => vec![rows],
        }
    }
}
