//! The RDDs of a stage, and the stages that they depend on.
//!
//! An RDD's name and scope can contain paths and table names, so only their classification is retained.

use std::collections::HashMap;

use super::lenient_json::Object;
use super::plan::parse_codegen_id;
use super::{StageAttempt, wire};
use crate::metrics::OperatorKind;

/// One entry of a stage's `RDD Info`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoggedRdd {
    /// Spark's RDD id, which exceeds the ids of its parents.
    pub id: u32,
    /// Classified from its class name and its scope.
    pub kind: RddKind,
    /// Its own partition count, which can differ from the stage's task count.
    pub partition_count: u32,
    /// The ids of its narrow dependencies, which run in the same stage.
    pub parents: Vec<u32>,
    /// The shuffles that it reads.
    pub shuffles: Vec<ShuffleDependency>,
}

/// One shuffle input of an RDD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShuffleDependency {
    /// The id of the RDD whose records were shuffled.
    pub rdd_id: u32,
    /// The id of the stage that wrote them. `None` if it is not in the log or wrote nothing.
    pub stage_id: Option<u32>,
}

/// What an RDD holds in memory while it computes a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RddKind {
    /// One record at a time, as in `map`, a source or `repartition`.
    Streaming,
    /// Code that receives a partition's iterator, and may retain all its records.
    PartitionFunction,
    /// A PySpark function, which runs in a worker process.
    Python,
    /// A `UnionRDD`, whose partitions are those of its parents in sequence.
    Union,
    /// A shuffle with an aggregator on both sides, as in `reduceByKey`.
    Combine,
    /// `groupByKey`, `cogroup` and joins, which keep every value.
    Group,
    /// A shuffle with a key ordering, as in `sortByKey`.
    Sort,
    /// Part of a SQL plan.
    Sql {
        /// The operator that created the RDD.
        operator: OperatorKind,
        /// The `n` of `WholeStageCodegen (n)`.
        codegen_id: Option<u32>,
    },
}

impl RddKind {
    /// `scope` is the outermost public method or the SQL operator that created the RDD.
    fn classify(class_name: &str, scope: &str, reads_shuffle: bool) -> Self {
        let method = scope.split_whitespace().next().unwrap_or_default();
        let sql_kind =
            Self::Sql { operator: OperatorKind::from_name(method), codegen_id: parse_codegen_id(scope) };
        match (class_name, method) {
            ("ShuffledRowRDD" | "SQLExecutionRDD", _) => sql_kind,
            ("PythonRDD" | "PairwiseRDD", _) => Self::Python,
            ("UnionRDD", _) => Self::Union,
            ("CoGroupedRDD", _) => Self::Group,
            ("SubtractedRDD", _) => Self::PartitionFunction,
            _ if reads_shuffle => match method {
                "coalesce" | "partitionBy" | "repartition" => Self::Streaming,
                "repartitionAndSortWithinPartitions" | "sortBy" | "sortByKey" => Self::Sort,
                "groupBy" | "groupByKey" | "" => Self::Group,
                _ => Self::Combine,
            },
            (_, "glom" | "mapPartitions" | "mapPartitionsWithIndex" | "zipPartitions") => {
                Self::PartitionFunction
            }
            _ if method.starts_with(char::is_uppercase) => sql_kind,
            _ => Self::Streaming,
        }
    }
}

impl StageAttempt {
    /// The id of its last RDD that is part of a SQL plan. Later RDDs consume the plan's output.
    pub fn find_last_sql_rdd_id(&self) -> Option<u32> {
        self.rdds.iter().rfind(|rdd| matches!(rdd.kind, RddKind::Sql { .. })).map(|rdd| rdd.id)
    }
}

/// Converts a stage's `RDD Info`, and sorts it by id, so that the stage's final RDD is last.
pub(super) fn convert_rdds(infos: &[Object<wire::Rdd>]) -> Vec<LoggedRdd> {
    let class_names: HashMap<_, _> = infos.iter().map(|Object(rdd)| (rdd.id.to_u32(), &*rdd.name)).collect();
    let convert_rdd = |Object(rdd): &Object<wire::Rdd>| {
        let id = rdd.id.to_u32();
        let is_shuffled = matches!(&*rdd.name, "ShuffledRDD" | "ShuffledRowRDD");
        let parent_ids = rdd.parents.0.iter().map(|parent_id| parent_id.to_u32());
        let (parents, shuffled_ids): (Vec<_>, Vec<_>) =
            parent_ids.partition(|parent_id| !is_shuffled && class_names.contains_key(parent_id));
        let scope = serde_json::from_str::<wire::RddScope>(&rdd.scope).unwrap_or_default();
        // `Dataset.rdd` converts its rows with `mapPartitions`.
        let kind = if matches!(parents[..], [parent_id] if class_names[&parent_id] == "SQLExecutionRDD") {
            RddKind::Streaming
        } else {
            RddKind::classify(&rdd.name, &scope.name, !shuffled_ids.is_empty())
        };
        let shuffles = shuffled_ids.into_iter().map(|rdd_id| ShuffleDependency { rdd_id, stage_id: None });
        LoggedRdd {
            id,
            kind,
            partition_count: rdd.partitions.to_u32(),
            parents,
            shuffles: shuffles.collect(),
        }
    };
    let mut rdds: Vec<_> = infos.iter().map(convert_rdd).collect();
    rdds.sort_by_key(|rdd| rdd.id);
    rdds
}

/// Sets the writer of each shuffle dependency: the last stage that shuffled the parent before the first read.
///
/// `stages` are in order of id. A later job lists the writer as a skipped stage, under a new id.
pub(super) fn link_shuffle_writers<'a>(stages: impl Iterator<Item = &'a mut StageAttempt>) {
    let mut last_writers = HashMap::new();
    let mut writers_by_dependency = HashMap::new();
    for stage in stages {
        for rdd in &mut stage.rdds {
            for shuffle in &mut rdd.shuffles {
                shuffle.stage_id = *writers_by_dependency
                    .entry((rdd.id, shuffle.rdd_id))
                    .or_insert_with(|| last_writers.get(&shuffle.rdd_id).copied());
            }
        }
        if let Some(final_rdd) = stage.rdds.last()
            && stage.total(|task| task.shuffle_write.records) > 0
        {
            last_writers.insert(final_rdd.id, stage.id);
        }
    }
}
