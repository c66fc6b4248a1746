//! What the search must not change: keys that an argument fixes, and settings in the application's code.

use serde::Serialize;
use strum::VariantArray;

use super::candidate::Dimension;
use super::conf::PARALLELISM_KEY;
use super::job::TuningJob;
use crate::scenario::imported::ImportedOperator;
use crate::scenario::{Op, Scenario};

/// The searchable settings that are fixed for this job.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FixedSettings {
    /// Keys that an override fixes, as from `--set` or `--conf`.
    pub by_argument: Vec<&'static str>,
    /// Keys that the application sets on its session, where `--conf` has no effect.
    pub in_code: Vec<&'static str>,
    /// The indexes of the steps with an explicit `partitions`.
    pub explicit_partition_steps: Vec<usize>,
    /// The ids of the imported stages that write a shuffle with an explicit partition count.
    pub explicit_partition_stages: Vec<u32>,
}

impl FixedSettings {
    /// Whether the application's code decides a setting that the search would vary.
    pub(super) fn has_setting_in_code(&self) -> bool {
        !(self.in_code.is_empty()
            && self.explicit_partition_steps.is_empty()
            && self.explicit_partition_stages.is_empty())
    }
}

/// The sources of the partition counts of a scenario's shuffles.
#[derive(Clone, Debug, Default)]
pub(super) struct PartitionCountSources {
    /// Whether a shuffle may follow `spark.sql.shuffle.partitions` or `initialPartitionNum`.
    pub follows_sql_key: bool,
    /// Whether a shuffle may follow `spark.default.parallelism`.
    follows_parallelism: bool,
    explicit_steps: Vec<usize>,
    explicit_stages: Vec<u32>,
}

impl PartitionCountSources {
    /// Classifies the shuffles of the scenario's steps and imported stages.
    pub fn from_scenario(scenario: &Scenario) -> Self {
        let mut sources = Self::default();
        for (index, step) in scenario.steps.iter().enumerate() {
            match step.op {
                _ if step.partitions.is_some() => sources.explicit_steps.push(index),
                Op::Scan | Op::Filter | Op::Collect | Op::Lookup => {}
                Op::Cache | Op::RddCache | Op::Unpersist | Op::Checkpoint => {}
                op if op.is_rdd() => sources.follows_parallelism = true,
                _ => sources.follows_sql_key = true,
            }
        }
        for stage in scenario.imported.iter().flat_map(|imported| imported.stages()) {
            match stage.parts.first().and_then(|part| part.operators.last()) {
                Some(ImportedOperator::ShuffleWrite { partitions: None, .. }) => {
                    sources.follows_sql_key = true
                }
                // Spark itself plans a single partition, for a global aggregate or a limit.
                Some(ImportedOperator::ShuffleWrite { partitions: Some(2..), .. }) => {
                    sources.explicit_stages.push(stage.id);
                }
                _ => {}
            }
        }
        sources
    }

    /// Whether any shuffle has a partition count in code.
    pub fn has_explicit_count(&self) -> bool {
        !self.explicit_steps.is_empty() || !self.explicit_stages.is_empty()
    }
}

impl TuningJob<'_> {
    /// Whether an argument or the application's code sets `path`, a Spark key or a scenario path.
    pub fn is_fixed(&self, path: &str) -> bool {
        self.argument_paths.contains(path) || self.session_keys.contains(path)
    }

    /// Whether the search may change the partition count of SQL shuffles.
    pub fn varies_sql_partitions(&self) -> bool {
        self.partition_sources.follows_sql_key && !self.is_fixed(self.get_partition_key())
    }

    /// Whether the search may change `spark.default.parallelism`.
    pub fn varies_rdd_partitions(&self) -> bool {
        self.partition_sources.follows_parallelism && !self.is_fixed(PARALLELISM_KEY)
    }

    /// Whether `dimension` is not fixed, and has an effect on this job.
    pub fn varies_dimension(&self, dimension: Dimension) -> bool {
        let has_effect = match dimension {
            Dimension::Partitions => return self.varies_sql_partitions() || self.varies_rdd_partitions(),
            Dimension::OffHeap | Dimension::BroadcastThreshold => self.current[dimension] > 0,
            Dimension::AdvisorySize => self.is_coalescing_enabled() && self.shuffle_bytes > 0,
            Dimension::StorageFraction => self.has_cache,
            _ => true,
        };
        has_effect && !self.list_keys(dimension).iter().any(|key| self.is_fixed(key))
    }

    /// The searchable keys that are fixed, by origin, and the explicit partition counts.
    pub fn list_fixed_settings(&self) -> FixedSettings {
        let mut keys =
            Vec::from_iter(Dimension::VARIANTS.iter().flat_map(|&dimension| self.list_keys(dimension)));
        keys.sort_unstable();
        keys.dedup();
        let (in_code, by_argument) = keys
            .into_iter()
            .filter(|key| self.is_fixed(key))
            .partition(|key| self.session_keys.contains(*key));
        FixedSettings {
            by_argument,
            in_code,
            explicit_partition_steps: self.partition_sources.explicit_steps.clone(),
            explicit_partition_stages: self.partition_sources.explicit_stages.clone(),
        }
    }
}
