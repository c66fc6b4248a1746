//! The source tables of an imported application, and the data from which its joins are planned again.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::validate::{MAX_TOTAL_BYTES, check_range};
use super::{ImportedOperator, ImportedStage, UnionBranch};
use crate::metrics::is_default;
use crate::scenario::limits::{MAX_PARTITIONS, MAX_TABLE_ROWS};

/// A table that the application scanned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ImportedTable {
    /// The NAME of `table_scale.NAME`. It is derived from the table's own name, which is private.
    pub name: String,
    /// The most rows that one scan read.
    pub rows: u64,
    /// The most file bytes that one scan selected, or else the estimated size of its rows.
    pub bytes: u64,
    /// Whether it is a small dimension table, which `data_scale` leaves unchanged.
    #[serde(skip_serializing_if = "is_default")]
    pub is_dimension: bool,
}

/// The fraction of a row count that grows with each table, by name. The remainder is constant.
/// If the fractions add up to more than 1, the count grows with whichever of the tables changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Lineage(pub BTreeMap<String, f64>);

/// What Spark's planner knew of a hash or sort-merge join.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PlannedJoin {
    /// Equal for the copies of one join in the branches of a union.
    pub id: u32,
    /// Equal for joins on equivalent keys, which need no shuffle between them.
    pub keys: u32,
    /// The size of a key as an `UnsafeRow`. 0 if the keys fit in one long.
    #[serde(skip_serializing_if = "is_default")]
    pub key_bytes: f64,
    /// Whether the key is a single column that fits in the 8-byte sort prefix, as radix sort requires.
    #[serde(skip_serializing_if = "is_default")]
    pub radix_key: bool,
    /// The number of distinct keys, if a side is a table of so few rows that a shuffle would be uneven.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_count: Option<u32>,
    /// The total output row count.
    pub rows: u64,
    /// Whether a hint selected the strategy, so that no size or threshold changes it.
    #[serde(skip_serializing_if = "is_default")]
    pub is_hinted: bool,
    /// Whether adaptive execution selected the broadcast, after it had shuffled the build side.
    #[serde(skip_serializing_if = "is_default")]
    pub is_adaptive: bool,
    /// Whether partitioning by its keys saves the shuffle of the next aggregate or window.
    #[serde(skip_serializing_if = "is_default")]
    pub satisfies_consumer: bool,
    /// Whether a hash join builds the first of `sides` and streams the second.
    #[serde(skip_serializing_if = "is_default")]
    pub builds_first_side: bool,
    /// The id of the stage that computes a broadcast side.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build_stage: Option<u32>,
    /// The side that a sort-merge join streams, and the side that it buffers.
    pub sides: [JoinSide; 2],
}

/// One input of a [`PlannedJoin`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JoinSide {
    /// The tables with which it grows.
    pub tables: Lineage,
    /// The total row count.
    pub rows: u64,
    /// The mean size of a row.
    pub row_bytes: f64,
    /// The ratio of compressed to raw bytes in a shuffle of its rows.
    pub compression: f64,
    /// The size that the planner compares with the static threshold. Absent if that never broadcasts the side.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub static_bytes: Option<u64>,
    /// The size that adaptive execution compares with its threshold. Absent if that never broadcasts the side.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adaptive_bytes: Option<u64>,
    /// Whether adaptive execution may split its skewed partitions.
    #[serde(skip_serializing_if = "is_default")]
    pub is_splittable: bool,
    /// How the logged plan partitioned it by the join keys.
    #[serde(skip_serializing_if = "is_default")]
    pub partitioning: SidePartitioning,
}

/// How a join side was partitioned by the join keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SidePartitioning {
    /// It was not, or only by an earlier join.
    #[default]
    None,
    /// By a shuffle that the planner added for the join.
    Exchange,
    /// By an aggregate, a window, a `repartition` or buckets.
    Inherited,
}

/// An operator with its entries of [`UnionBranch::lineage`] and [`UnionBranch::joins`].
#[derive(Clone, Copy)]
pub struct AnnotatedOperator<'a> {
    /// An element of [`UnionBranch::operators`].
    pub operator: &'a ImportedOperator,
    /// `None` if the operator takes none, or if the import has none.
    pub lineage: Option<&'a Lineage>,
    /// `None` if the operator is no join, or if the import has no such data.
    pub join: Option<&'a PlannedJoin>,
}

impl Lineage {
    /// The lineage of rows that all come from `table`.
    pub fn from_table(table: &str) -> Self {
        Self(BTreeMap::from([(table.to_owned(), 1.0)]))
    }

    /// The factor on the row count, if `get_scale` gives the factor on each table.
    pub fn compute_growth(&self, get_scale: impl Fn(&str) -> f64) -> f64 {
        let (mut growth, mut min_scale, mut max_scale) = (1.0, 1f64, 1f64);
        for (table, fraction) in &self.0 {
            let scale = get_scale(table);
            growth += fraction * (scale - 1.0);
            (min_scale, max_scale) = (min_scale.min(scale), max_scale.max(scale));
        }
        growth.clamp(min_scale, max_scale)
    }
}

impl PlannedJoin {
    /// The index in `sides` of the side that the join builds or buffers.
    pub fn get_build_side(&self) -> usize {
        usize::from(!self.builds_first_side)
    }
}

impl<'a> AnnotatedOperator<'a> {
    /// The lineage of the rows that a broadcast or a nested-loop join broadcasts.
    pub fn get_broadcast_lineage(self) -> Option<&'a Lineage> {
        match self.operator {
            ImportedOperator::NestedLoopBroadcast { .. } => self.lineage,
            _ => self.join.map(|join| &join.sides[join.get_build_side()].tables),
        }
    }
}

impl ImportedOperator {
    /// Whether it takes an entry of [`UnionBranch::joins`].
    pub fn is_join(&self) -> bool {
        matches!(
            self,
            Self::BroadcastJoin { .. } | Self::ShuffledHashJoin { .. } | Self::SortMergeJoin { .. }
        )
    }

    /// Whether it takes an entry of [`UnionBranch::lineage`].
    pub fn has_lineage(&self) -> bool {
        self.input_count() != 1
            || self.is_join()
            || matches!(
                self,
                Self::HashAggregate { .. } | Self::ObjectAggregate(_) | Self::NestedLoopBroadcast { .. }
            )
    }
}

impl UnionBranch {
    /// The operators, in order.
    pub fn iter_annotated(&self) -> impl Iterator<Item = AnnotatedOperator<'_>> {
        let (mut lineage, mut joins) = (self.lineage.iter(), self.joins.iter());
        self.operators.iter().map(move |operator| AnnotatedOperator {
            operator,
            lineage: operator.has_lineage().then(|| lineage.next()).flatten(),
            join: operator.is_join().then(|| joins.next()).flatten(),
        })
    }

    /// Whether it has a join that cannot be planned again, as in a file from spillbench 0.3.0.
    pub fn lacks_planned_joins(&self) -> bool {
        self.joins.is_empty() && self.operators.iter().any(ImportedOperator::is_join)
    }

    /// Checks `lineage` and `joins`, with the data multiplied by `scale`.
    pub(super) fn validate_lineage(&self, scale: f64) -> Result<(), String> {
        let (length, expected) =
            (self.joins.len(), self.operators.iter().filter(|operator| operator.is_join()).count());
        if length > 0 && length != expected {
            return Err(format!("`operators` has {expected} joins, but `joins` has {length} entries"));
        }
        let sides = self.joins.iter().flat_map(|join| &join.sides);
        let lineages = self.lineage.iter().chain(sides.clone().map(|side| &side.tables));
        check_range(
            "a fraction in `lineage` or `tables`",
            lineages.flat_map(|lineage| lineage.0.values()).copied(),
            0.0..=1.0,
        )?;
        let sizes =
            sides.clone().map(|side| side.row_bytes).chain(self.joins.iter().map(|join| join.key_bytes));
        check_range("`row_bytes` or `key_bytes` in `joins`", sizes, 0.0..=f64::from(i32::MAX))?;
        check_range("`compression` in `joins`", sides.clone().map(|side| side.compression), 0.0..=100.0)?;
        let key_counts = self.joins.iter().filter_map(|join| join.key_count).map(f64::from);
        check_range("`key_count` in `joins`", key_counts, 1.0..=f64::from(MAX_PARTITIONS))?;
        let row_counts = sides.clone().map(|side| side.rows).chain(self.joins.iter().map(|join| join.rows));
        let row_counts = row_counts.map(|row_count| row_count as f64 * scale.max(1.0));
        check_range("`rows` in `joins` times `data_scale`", row_counts, 0.0..=MAX_TABLE_ROWS as f64)?;
        let total_sizes = sides.map(|side| side.rows as f64 * side.row_bytes * scale.max(1.0));
        check_range(
            "`rows` in `joins` times `data_scale` and `row_bytes`",
            total_sizes,
            0.0..=MAX_TOTAL_BYTES,
        )
    }
}

impl ImportedStage {
    /// The ids of the stages whose shuffles or broadcast rows it reads.
    pub fn iter_input_stages(&self) -> impl Iterator<Item = u32> {
        let read_stages =
            self.parts.iter().flat_map(UnionBranch::shuffle_reads).filter_map(|read| read.stage);
        read_stages.chain(self.parts.iter().flat_map(|part| &part.joins).filter_map(|join| join.build_stage))
    }
}
