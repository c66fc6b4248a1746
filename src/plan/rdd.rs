//! The plan of a step on the RDD API, to which Spark applies no optimizer and no adaptive execution.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::conf::{Serializer, Settings, StorageLevel};
use crate::row::{PairType, PairValueType};
use crate::scenario::Table;

/// An RDD of `(key, (value, payload))`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rdd {
    /// Stable across jobs, and disjoint from the ids of cached tables.
    pub id: u32,
    /// Set once it has been persisted.
    pub level: Option<StorageLevel>,
    pub name: String,
    pub table: Arc<Table>,
    /// The `partitionBy` that produces it, or `None` for a table scan.
    pub shuffle: Option<Box<RddShuffle>>,
}

/// A hash shuffle of `input`: Spark's `ShuffleDependency`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RddShuffle {
    pub id: u32,
    pub partitions: u32,
    /// The reduce-side function. `None` for `partitionBy`, whose output later jobs can reuse.
    pub combiner: Option<Combiner>,
    pub input: Rdd,
}

/// The function that combines one key's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Combiner {
    /// `reduceByKey`: the sum of `value`.
    Sum,
    /// `aggregateByKey`: its sum and count.
    Totals,
    /// `groupByKey` of `value`, followed by a sum of each group.
    GroupAndSum,
    GroupValues,
    GroupPayloads,
    Join,
}

/// A job's dependency on an RDD.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RddInput {
    /// Each task reads its own partition.
    Narrow(Rdd),
    Shuffled(RddShuffle),
}

/// The final stage of an RDD job, with its dependencies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RddJob {
    /// `None` if the job outputs its single input unchanged.
    pub combiner: Option<Combiner>,
    pub partitions: u32,
    pub inputs: Vec<RddInput>,
}

/// A stage of an [`RddJob`]: a shuffle map stage or the result stage.
#[derive(Clone, Copy, Debug)]
pub enum RddStage<'a> {
    Write(&'a RddShuffle),
    Output(&'a RddJob),
}

impl Combiner {
    /// The JVM types of the entries in the combiner's map.
    pub fn get_map_entry_type(self, table: &Table) -> PairType {
        let (item_type, buffer_count) = match self {
            Self::Sum => (PairValueType::Long, 0),
            Self::Totals => (PairValueType::SumCount, 0),
            Self::GroupAndSum | Self::GroupValues => (PairValueType::Long, 1),
            Self::GroupPayloads => (PairValueType::Text, 1),
            Self::Join => (PairValueType::Row, 2),
        };
        PairType { key_type: table.key_type, item_type, buffer_count }
    }

    fn method_name(self) -> &'static str {
        match self {
            Self::Sum => "reduceByKey",
            Self::Totals => "aggregateByKey",
            Self::GroupAndSum | Self::GroupValues | Self::GroupPayloads => "groupByKey",
            Self::Join => "join",
        }
    }
}

impl Rdd {
    /// The JVM types of its records.
    pub fn pair_type(&self) -> PairType {
        PairType { key_type: self.table.key_type, item_type: PairValueType::Row, buffer_count: 0 }
    }

    /// The partition count of its `HashPartitioner`, if it has one.
    pub fn hash_partition_count(&self) -> Option<u32> {
        self.shuffle.as_ref().map(|shuffle| shuffle.partitions)
    }

    /// The number of tasks that compute it; 0 for an empty table scan.
    pub fn partition_count(&self) -> u32 {
        self.hash_partition_count().unwrap_or(if self.table.rows == 0 { 0 } else { self.table.partitions })
    }

    fn format_source(&self) -> String {
        let source =
            if self.shuffle.is_some() { "ShuffleRead".to_owned() } else { format!("Scan {}", self.name) };
        if self.level.is_some() { source + " > Cache" } else { source }
    }
}

impl RddShuffle {
    /// The JVM types of the shuffled records.
    pub fn pair_type(&self) -> PairType {
        self.combiner.map_or(self.input.pair_type(), |combiner| PairType {
            buffer_count: 0,
            ..combiner.get_map_entry_type(&self.input.table)
        })
    }

    /// Spark's `mapSideCombine`.
    pub fn combines_on_map_side(&self) -> bool {
        matches!(self.combiner, Some(Combiner::Sum | Combiner::Totals))
    }

    /// Spark selects Kryo for primitive or string keys and values, regardless of `spark.serializer`.
    pub fn select_serializer(&self, settings: &Settings) -> Serializer {
        match self.pair_type().item_type {
            PairValueType::Long | PairValueType::Text => Serializer::Kryo,
            PairValueType::SumCount | PairValueType::Row => settings.serializer,
        }
    }

    /// Whether equal small longs deserialize to one cached object. Java serialization allocates each.
    pub fn shares_boxed_longs(&self, settings: &Settings) -> bool {
        self.select_serializer(settings) == Serializer::Kryo
    }

    fn add_stages<'a>(&'a self, stages: &mut Vec<RddStage<'a>>) {
        self.input.shuffle.iter().for_each(|parent_shuffle| parent_shuffle.add_stages(stages));
        stages.push(RddStage::Write(self));
    }
}

impl RddInput {
    /// The source RDD, before any shuffle that this job adds.
    pub fn rdd(&self) -> &Rdd {
        match self {
            Self::Narrow(rdd) | Self::Shuffled(RddShuffle { input: rdd, .. }) => rdd,
        }
    }

    /// The last shuffle in its lineage.
    pub fn shuffle(&self) -> Option<&RddShuffle> {
        match self {
            Self::Narrow(rdd) => rdd.shuffle.as_deref(),
            Self::Shuffled(shuffle) => Some(shuffle),
        }
    }
}

impl RddJob {
    /// The stages in topological order. Spark skips a shuffle that is already written.
    pub fn list_stages(&self) -> Vec<RddStage<'_>> {
        let mut stages = Vec::new();
        self.inputs.iter().filter_map(RddInput::shuffle).for_each(|shuffle| shuffle.add_stages(&mut stages));
        stages.push(RddStage::Output(self));
        stages
    }
}

impl<'a> RddStage<'a> {
    /// The partition count of the RDD that the stage computes.
    pub fn task_count(self) -> u32 {
        match self {
            Self::Write(shuffle) => shuffle.input.partition_count(),
            Self::Output(job) => job.partitions,
        }
    }

    /// Whether `next` is a map stage that runs with this one. Two readers of caches do not, because a task would
    /// wait for a block that another is computing.
    pub fn is_concurrent_with(self, next: Self) -> bool {
        let (Self::Write(_), Self::Write(next_shuffle)) = (self, next) else { return false };
        next_shuffle.input.shuffle.is_none()
            && self.find_cached_input().and(next.find_cached_input()).is_none()
    }

    /// The first persisted RDD that its tasks read.
    pub fn find_cached_input(self) -> Option<&'a Rdd> {
        match self {
            Self::Write(shuffle) => Some(&shuffle.input).filter(|rdd| rdd.level.is_some()),
            Self::Output(job) => job.inputs.iter().find_map(|input| match input {
                RddInput::Narrow(rdd) => rdd.level.and(Some(rdd)),
                RddInput::Shuffled(_) => None,
            }),
        }
    }

    /// Returns a name such as `Scan events > partial reduceByKey > Exchange`.
    pub fn format_name(self) -> String {
        match self {
            Self::Write(shuffle) => match shuffle.combiner.filter(|_| shuffle.combines_on_map_side()) {
                Some(combiner) => {
                    format!(
                        "{} > partial {} > Exchange",
                        shuffle.input.format_source(),
                        combiner.method_name()
                    )
                }
                None => format!("{} > Exchange", shuffle.input.format_source()),
            },
            Self::Output(job) => {
                let format_input = |input: &RddInput| match input {
                    RddInput::Narrow(rdd) => rdd.format_source(),
                    RddInput::Shuffled(_) => "ShuffleRead".to_owned(),
                };
                let mut inputs: Vec<_> = job.inputs.iter().map(format_input).collect();
                inputs.dedup();
                let source =
                    if inputs.len() > 1 { format!("({})", inputs.join(", ")) } else { inputs.concat() };
                job.combiner
                    .map_or(source.clone(), |combiner| format!("{source} > {}", combiner.method_name()))
            }
        }
    }
}
