//! The physical plan of a SQL execution: operator names, structure and allow-listed attributes.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::lenient_json::{List, Object, Text};
use super::plan_text::list_key_names;
use super::wire::{PlanMetric, ScanMetadata};
use super::{OperatorAttributes, SourceTable};
use crate::metrics::OperatorKind;
use crate::redact::NamePolicy;

/// serde_json's recursion limit is 128, and an operator uses two levels. Deeper subtrees get a new parser.
const LEVELS_PER_PARSER: usize = 50;
/// Bounds stack usage. A deeper plan is discarded.
const MAX_PLAN_DEPTH: usize = 500;
/// Spark 2 appends this to the name of a metric.
const SUMMARY_LEGEND: &str = " total (min, med, max)";

/// Children come before their parents, so the root is last. Empty when the log has no readable plan.
///
/// A reused exchange and a cached plan appear once for each use, with the same accumulators. If the last plan
/// of an execution lacks a stage, the plan that has it precedes the last one, as a separate tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// In post-order.
    pub operators: Vec<SparkPlanNode>,
}

/// One node of a `SparkPlanInfo` tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SparkPlanNode {
    /// Classified from the node name.
    pub kind: OperatorKind,
    /// For display, such as `HashAggregate` or `Scan`, without the table or stage number that Spark appends.
    pub name: String,
    /// The `n` of `WholeStageCodegen (n)`.
    pub codegen_id: Option<u32>,
    /// Indexes into [`Plan::operators`].
    pub children: Vec<usize>,
    /// The accumulator id of each metric, under which tasks and the driver report updates.
    pub metrics: Vec<(SqlMetric, u64)>,
    /// The accumulator id of its timing metric, such as "sort time".
    pub time_accumulator: Option<u64>,
    /// If the name policy shows them: its key columns, or the table that it scans.
    pub names: Vec<String>,
    /// Parsed from the node's `simpleString`.
    pub attributes: OperatorAttributes,
    /// An `AdaptiveSparkPlan` that adaptive execution may still change.
    pub is_provisional: bool,
    /// An exchange that the query asked for, and that the planner therefore never removes.
    pub is_repartition: bool,
    /// The anti join of a `NOT IN`, which has no sort-merge form.
    pub is_null_aware: bool,
    /// The table that it reads, if it has no input.
    pub source: Option<SourceTable>,
    /// How a file scan reads its files.
    pub scan: super::ScanSource,
}

/// The SQL operator metrics related to memory and data size. Some are used only to identify the operators
/// that a stage ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SqlMetric {
    /// Rows emitted.
    OutputRows,
    /// Peak execution memory, in bytes.
    PeakMemory,
    /// In-memory bytes.
    SpillSize,
    /// Uncompressed row bytes of an exchange, or the built relation of a broadcast.
    DataSize,
    /// Bytes of the build side of a shuffled hash join.
    BuildSize,
    /// Compressed bytes written by an exchange.
    ShuffleBytesWritten,
    /// Records written by an exchange.
    ShuffleRecordsWritten,
    /// Records read from an exchange.
    RecordsRead,
    /// Shuffle bytes read from the same executor.
    LocalBytesRead,
    /// Shuffle bytes fetched from other executors.
    RemoteBytesRead,
    /// Tasks whose aggregate fell back to sorting.
    SortFallbackTasks,
    /// Milliseconds until an aggregate had consumed its input.
    AggregationTime,
    /// The partition count of an exchange or an AQE shuffle read.
    Partitions,
    /// Bytes in the partitions of an AQE shuffle read.
    PartitionDataSize,
    /// Partitions that AQE classified as skewed.
    SkewedPartitions,
    /// The splits of those partitions.
    SkewedSplits,
    /// The file count of a scan.
    FilesRead,
    /// The total file size of a scan.
    FileBytesRead,
}

impl SqlMetric {
    pub(super) fn from_name(name: &str) -> Option<Self> {
        Some(match name.trim_suffix(SUMMARY_LEGEND) {
            "number of output rows" => Self::OutputRows,
            "peak memory" => Self::PeakMemory,
            "spill size" => Self::SpillSize,
            "data size" | "data size (bytes)" => Self::DataSize,
            "data size of build side" => Self::BuildSize,
            "shuffle bytes written" => Self::ShuffleBytesWritten,
            "shuffle records written" => Self::ShuffleRecordsWritten,
            "records read" => Self::RecordsRead,
            "local bytes read" => Self::LocalBytesRead,
            "remote bytes read" => Self::RemoteBytesRead,
            "number of sort fallback tasks" => Self::SortFallbackTasks,
            "time in aggregation build" => Self::AggregationTime,
            "number of partitions" => Self::Partitions,
            "partition data size" => Self::PartitionDataSize,
            "number of skewed partitions" => Self::SkewedPartitions,
            "number of skewed partition splits" => Self::SkewedSplits,
            "number of files read" | "number of files" => Self::FilesRead,
            "size of files read" => Self::FileBytesRead,
            _ => return None,
        })
    }
}

/// The unit of the metric `name`, if it is the time of an operator's own work.
pub(super) fn get_time_unit_ns(name: &str) -> Option<u64> {
    match name.trim_suffix(SUMMARY_LEGEND) {
        "scan time"
        | "sort time"
        | "aggregate time"
        | "time in aggregation build"
        | "time to build hash map" => Some(1_000_000),
        "shuffle write time" => Some(1),
        _ => None,
    }
}

impl SparkPlanNode {
    /// The accumulator id of `metric`, or `None` if the operator does not report it.
    pub fn accumulator(&self, metric: SqlMetric) -> Option<u64> {
        self.metrics.iter().find(|(candidate, _)| *candidate == metric).map(|(_, accumulator)| *accumulator)
    }
}

impl Plan {
    pub(super) fn parse(json: Option<&RawValue>, name_policy: NamePolicy) -> Self {
        let mut plan = Self::default();
        match json.map(|json| NodeVisitor { plan: &mut plan, depth: 0, name_policy }.parse(json)) {
            Some(Ok(_)) => plan,
            _ => Self::default(),
        }
    }
}

/// Appends one operator and its descendants to the plan, and returns the operator's index.
struct NodeVisitor<'plan> {
    plan: &'plan mut Plan,
    depth: usize,
    name_policy: NamePolicy,
}

impl NodeVisitor<'_> {
    fn parse(self, json: &RawValue) -> serde_json::Result<usize> {
        serde_json::Deserializer::from_str(json.get()).deserialize_map(self)
    }
}

impl<'de> DeserializeSeed<'de> for NodeVisitor<'_> {
    type Value = usize;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<usize, D::Error> {
        match self.depth {
            MAX_PLAN_DEPTH.. => Err(Error::custom("the plan is too deep")),
            depth if depth % LEVELS_PER_PARSER == 0 => {
                self.parse(<&RawValue>::deserialize(deserializer)?).map_err(Error::custom)
            }
            _ => deserializer.deserialize_map(self),
        }
    }
}

impl<'de> Visitor<'de> for NodeVisitor<'_> {
    type Value = usize;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an operator")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<usize, A::Error> {
        let mut name = Text::default();
        let mut text = Text::default();
        let mut children = Vec::new();
        let mut metrics = List::<Object<PlanMetric>>::default();
        let mut metadata = Object::<ScanMetadata>::default();
        while let Some(key) = fields.next_key::<Text>()? {
            match &*key {
                "nodeName" => name = fields.next_value()?,
                "simpleString" => text = fields.next_value()?,
                "metrics" => metrics = fields.next_value()?,
                "metadata" => metadata = fields.next_value()?,
                "children" => {
                    children = fields.next_value_seed(ChildrenVisitor(NodeVisitor {
                        plan: self.plan,
                        depth: self.depth + 1,
                        name_policy: self.name_policy,
                    }))?;
                }
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        let kind = classify_node(&name, &text);
        let parse_metric = |Object(metric): &Object<PlanMetric>| {
            Some((SqlMetric::from_name(&metric.name)?, metric.accumulator.0?))
        };
        let is_leaf = children.iter().all(|&child| self.plan.operators[child].kind.is_subquery());
        let source =
            is_leaf.then(|| SourceTable::parse(&name, &text, &metadata.0.location, self.name_policy));
        let time_metric = metrics.0.iter().find(|Object(metric)| get_time_unit_ns(&metric.name).is_some());
        let mut names = list_key_names(kind, &text, self.name_policy);
        names.extend(source.as_ref().and_then(|source| source.name.clone()));
        self.plan.operators.push(SparkPlanNode {
            is_repartition: kind == OperatorKind::Exchange
                && (text.contains(", REPARTITION") || text.contains(", REBALANCE")),
            is_null_aware: kind == OperatorKind::BroadcastHashJoin
                && text.contains("LeftAnti, BuildRight, true"),
            source,
            names,
            time_accumulator: time_metric.and_then(|Object(metric)| metric.accumulator.0),
            attributes: OperatorAttributes::parse(kind, &text, &metadata.0.schema),
            metrics: metrics.0.iter().filter_map(parse_metric).collect(),
            is_provisional: kind == OperatorKind::AdaptiveSparkPlan && text.ends_with("isFinalPlan=false"),
            scan: super::ScanSource::parse(&text),
            kind,
            name: parse_operator_name(&name),
            codegen_id: parse_codegen_id(&name),
            children,
        });
        Ok(self.plan.operators.len() - 1)
    }
}

struct ChildrenVisitor<'plan>(NodeVisitor<'plan>);

impl<'de> DeserializeSeed<'de> for ChildrenVisitor<'_> {
    type Value = Vec<usize>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Vec<usize>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ChildrenVisitor<'_> {
    type Value = Vec<usize>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of operators")
    }

    fn visit_unit<E>(self) -> Result<Vec<usize>, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<usize>, A::Error> {
        let NodeVisitor { plan, depth, name_policy } = self.0;
        std::iter::from_fn(|| list.next_element_seed(NodeVisitor { plan, depth, name_policy }).transpose())
            .collect()
    }
}

/// Returns the class name at the start of `node_name`. For `Execute SomeCommand`, returns the command.
fn parse_operator_name(node_name: &str) -> String {
    let name = node_name.trim_prefix("Execute ");
    name.chars().take_while(char::is_ascii_alphanumeric).take(64).collect()
}

/// Parses the name of a plan node or of an RDD's scope.
pub(super) fn parse_codegen_id(name: &str) -> Option<u32> {
    name.strip_circumfix("WholeStageCodegen (", ')')?.parse().ok()
}

/// Several operators print their node's name as `Scan` and a source.
fn classify_node(node_name: &str, description: &str) -> OperatorKind {
    let mut tokens = node_name.split(' ');
    match (tokens.next(), tokens.next()) {
        (Some("Execute"), _) => OperatorKind::Command,
        (Some("Scan"), _) if description.starts_with("FileScan") => OperatorKind::FileScan,
        (Some("Scan"), Some("ExistingRDD") | None) => OperatorKind::RDDScan,
        (Some("Scan"), Some("hive")) => OperatorKind::HiveTableScan,
        (Some("Scan"), Some("In-memory")) => OperatorKind::InMemoryTableScan,
        (Some("Scan"), Some("OneRowRelation")) => OperatorKind::OneRowRelation,
        _ => OperatorKind::from_name(&parse_operator_name(node_name)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_linear_plan(depth: usize) -> Plan {
        let json = r#"{"nodeName":"Scan parquet db.people","children":["#.repeat(depth) + &"]}".repeat(depth);
        Plan::parse(Some(&RawValue::from_string(json).unwrap()), NamePolicy::Redact)
    }

    #[test]
    fn parses_plan_deeper_than_json_recursion_limit() {
        let plan = parse_linear_plan(MAX_PLAN_DEPTH);
        assert_eq!(plan.operators.len(), MAX_PLAN_DEPTH);
        let root = plan.operators.last().unwrap();
        assert_eq!((root.name.as_str(), &root.children[..]), ("Scan", &[MAX_PLAN_DEPTH - 2][..]));
        assert_eq!(parse_linear_plan(MAX_PLAN_DEPTH + 1), Plan::default());
    }
}
