//! The steps of a scenario and their options.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql_tokens::has_identifier;
use crate::conf::StorageLevel;

/// The operation of a step.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum Op {
    #[default]
    Scan,
    Filter,
    Cache,
    Unpersist,
    Checkpoint,
    Collect,
    Lookup,
    Repartition,
    Coalesce,
    Sort,
    TopN,
    Aggregate,
    Count,
    Distinct,
    CollectList,
    CollectSet,
    RowNumber,
    Join,
    PartitionBy,
    RddCache,
    ReduceByKey,
    AggregateByKey,
    GroupByKey,
    RddJoin,
    Sql,
}

/// Whether a `sort` orders each partition or the entire table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum SortScope {
    Partition,
    Global,
}

/// A key value in a step option.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a key: an integer or a string")]
pub enum Literal {
    /// A 64-bit signed integer.
    Long(i64),
    /// A key of a string column.
    String(String),
}

/// The type of a `join`: inner or left outer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum JoinType {
    #[default]
    Inner,
    /// Keeps every left row, null keys included.
    Left,
}

/// The physical join that a hint requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum JoinStrategy {
    SortMerge,
    Broadcast,
    ShuffledHash,
}

/// How a driver-side value is distributed to tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DistributionMode {
    /// As a broadcast variable: one copy per executor.
    #[default]
    Broadcast,
    /// Captured by the task's closure: one copy per task.
    Closure,
}

/// One step. All ops share one flat set of options, so that a mitigation is one added line and an override
/// can address any option.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// The operation to run.
    pub op: Op,
    /// The table to read, or the `name` of an earlier step. Required by every op except `sql`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub table: String,
    /// Labels the step, so that later steps can read its output. It then runs as part of those steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// `sql`: one statement in Spark SQL, over the tables and the earlier steps that have a `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,

    /// Run the step this many times, each with a separate entry in the result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passes: Option<u32>,
    /// The non-heap memory, in MiB, of the Python worker of each running task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub python_worker_mib: Option<u32>,

    /// Any DataFrame op that reads rows, except `cache`: first drop the rows of `table` that have one of these keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drop_keys: Option<Vec<Literal>>,
    /// Any DataFrame op that reads rows, except `cache`: first drop the rows of `table` whose key is null.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drop_null_keys: Option<bool>,
    /// Any DataFrame op that reads rows, except `cache`: first drop the rows of `table` whose `value` (0 to 999) is larger.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_value: Option<i64>,

    /// `cache`, `rdd_cache`: the storage level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<StorageLevel>,
    /// `lookup`: the number of longs in the lookup table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entries: Option<u32>,
    /// `lookup`: how the lookup table is distributed to tasks. By default as a broadcast variable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ship: Option<DistributionMode>,
    /// `repartition`, `coalesce`, and the RDD ops that shuffle: the output partition count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<u32>,
    /// `repartition`: use round-robin partitioning instead of hashing the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_robin: Option<bool>,
    /// `sort`: within each partition, or global.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<SortScope>,
    /// The column to sum, collect or rank by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// `distinct`: the columns to keep. By default all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    /// The maximum number of rows in `top_n`, of rows per key in `row_number`, or of items in each final list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
    /// `collect_list`: keep at most this many rows per key before collecting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cap: Option<u32>,
    /// `group_by_key`: sum each group's `value`, which gives the same output as `reduce_by_key`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sum: Option<bool>,

    /// `join`, `rdd_join`: the other table, or the `name` of an earlier step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub with: Option<String>,
    /// `join`: a hint on the `with` side. By default Spark chooses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<JoinStrategy>,
    /// `join`: inner by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub how: Option<JoinType>,
    /// `join`: exclude these keys from the shuffle, and join them by broadcast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broadcast_keys: Option<Vec<Literal>>,

    /// `aggregate`, `count`, `join`: spread each key over this many salts. 1 means no salting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub salts: Option<u32>,
    /// Salt only these keys. By default all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub salt_keys: Option<Vec<Literal>>,
}

impl Op {
    /// Whether it runs on the RDD API, with objects, and not on DataFrames.
    pub fn is_rdd(self) -> bool {
        use Op::*;
        matches!(self, PartitionBy | RddCache | ReduceByKey | AggregateByKey | GroupByKey | RddJoin)
    }

    /// Whether `name`, the op of a step in a result, is an RDD op.
    pub fn is_rdd_op_name(name: &str) -> bool {
        name.parse().is_ok_and(Self::is_rdd)
    }

    /// Whether the op has a side effect, and therefore runs even if a later step reads its output.
    pub fn always_runs(self) -> bool {
        matches!(
            self,
            Self::Cache | Self::RddCache | Self::Unpersist | Self::Checkpoint | Self::Collect | Self::Lookup
        )
    }

    /// The options that the op accepts in addition to `table` and `name`.
    pub fn list_options(self) -> Vec<&'static str> {
        let specific_options: &[&str] = match self {
            Self::Cache | Self::RddCache => return vec!["level"],
            Self::PartitionBy | Self::ReduceByKey | Self::AggregateByKey => return vec!["partitions"],
            Self::GroupByKey => return vec!["partitions", "column", "sum"],
            Self::RddJoin => return vec!["with", "partitions"],
            Self::Unpersist | Self::Checkpoint => return Vec::new(),
            Self::Sql => return vec!["query", "passes", "python_worker_mib"],
            Self::Scan | Self::Filter | Self::Collect => &[],
            Self::Lookup => &["entries", "ship"],
            Self::Repartition => &["partitions", "round_robin"],
            Self::Coalesce => &["partitions"],
            Self::Sort => &["order"],
            Self::TopN | Self::RowNumber | Self::CollectSet => &["column", "limit"],
            Self::Aggregate => &["column", "salts", "salt_keys"],
            Self::Count => &["salts", "salt_keys"],
            Self::Distinct => &["columns"],
            Self::CollectList => &["column", "limit", "cap"],
            Self::Join => &["with", "strategy", "how", "broadcast_keys", "salts", "salt_keys"],
        };
        [specific_options, &["drop_keys", "drop_null_keys", "max_value", "passes", "python_worker_mib"]]
            .concat()
    }
}

impl Step {
    /// The first option that is set although the op does not accept it.
    pub fn find_unsupported_option(&self) -> Option<String> {
        let fields = serde_json::to_value(self).expect("a step always serializes to JSON");
        let mut supported_options = [&["op", "name"][..], &self.op.list_options()].concat();
        supported_options.extend((self.op != Op::Sql).then_some("table"));
        fields.as_object()?.keys().find(|field| !supported_options.contains(&field.as_str())).cloned()
    }

    /// The tables or earlier steps that `table` and `with` name.
    pub fn sources(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.table).filter(|table| !table.is_empty()).chain(&self.with)
    }

    /// Whether the table or earlier step `name` is one of [`Self::sources`], or an identifier in `query`.
    pub fn reads_source(&self, name: &str) -> bool {
        self.sources().any(|source| source == name)
            || self.query.as_ref().is_some_and(|query| has_identifier(query, name))
    }
}
