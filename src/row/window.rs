//! Window functions and their frames.

use serde::{Deserialize, Serialize};

use super::DataType;
use super::aggregation::Aggregation;
use super::expression::{SortOrder, Value};

/// The functions that share one `partition by` and `order by`: one `WindowExec` in Spark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window<Column> {
    /// The partition keys. Without any, all rows are one partition.
    pub keys: Vec<Column>,
    /// The order within a partition. Rows that are equal in it are *peers*.
    pub order: Vec<SortOrder<Column>>,
    pub functions: Vec<WindowFunction<Column>>,
}

/// A function of a row and the other rows of its partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WindowFunction<Column> {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    /// The bucket count, which is at least 1.
    Ntile(u32),
    /// `lead`, or `lag` if `offset` is negative. `default` has the type of `column`.
    Offset {
        column: Column,
        offset: i64,
        default: Value,
    },
    /// `aggregation` is never distinct.
    Aggregate {
        aggregation: Aggregation<Column>,
        frame: WindowFrame,
    },
}

/// The rows that an aggregate reads, as inclusive offsets from the current row. `None` is unbounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowFrame {
    pub unit: FrameUnit,
    pub start: Option<i64>,
    pub end: Option<i64>,
}

/// How the bounds of a [`WindowFrame`] are measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FrameUnit {
    Rows,
    /// The only offset is 0, which includes the current row's peers.
    Range,
}

/// A ranking function on which Spark's `WindowGroupLimitExec` can filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RankKind {
    RowNumber,
    Rank,
    DenseRank,
}

impl WindowFrame {
    /// All rows of the partition: the default without `order by`.
    pub const PARTITION: Self = Self { unit: FrameUnit::Rows, start: None, end: None };
    /// The rows up to the current row's last peer: the default with `order by`.
    pub const RUNNING_RANGE: Self = Self { unit: FrameUnit::Range, start: None, end: Some(0) };

    /// The width of a frame of rows with two bounds, or `None` for any other.
    pub fn count_max_rows(self) -> Option<u64> {
        (self.unit == FrameUnit::Rows).then_some(self.end?.abs_diff(self.start?).saturating_add(1))
    }
}

impl<Column> Window<Column> {
    /// Returns the window with each column reference converted by `map_column`.
    pub fn map_columns<NewColumn>(
        &self,
        map_column: &mut impl FnMut(&Column) -> NewColumn,
    ) -> Window<NewColumn> {
        Window {
            keys: self.keys.iter().map(&mut *map_column).collect(),
            order: self.order.iter().map(|order| order.map_columns(map_column)).collect(),
            functions: self.functions.iter().map(|function| function.map_columns(map_column)).collect(),
        }
    }
}

impl<Column> WindowFunction<Column> {
    /// Returns the function with each column reference converted by `map_column`.
    pub fn map_columns<NewColumn>(
        &self,
        map_column: &mut impl FnMut(&Column) -> NewColumn,
    ) -> WindowFunction<NewColumn> {
        match self {
            Self::RowNumber => WindowFunction::RowNumber,
            Self::Rank => WindowFunction::Rank,
            Self::DenseRank => WindowFunction::DenseRank,
            Self::PercentRank => WindowFunction::PercentRank,
            Self::CumeDist => WindowFunction::CumeDist,
            Self::Ntile(bucket_count) => WindowFunction::Ntile(*bucket_count),
            Self::Offset { column, offset, default } => WindowFunction::Offset {
                column: map_column(column),
                offset: *offset,
                default: default.clone(),
            },
            Self::Aggregate { aggregation, frame } => {
                WindowFunction::Aggregate { aggregation: aggregation.map_columns(map_column), frame: *frame }
            }
        }
    }

    /// Returns the result type, using `get_column_type` for column references.
    pub fn resolve_type(&self, get_column_type: &impl Fn(&Column) -> DataType) -> DataType {
        match self {
            Self::RowNumber | Self::Rank | Self::DenseRank | Self::Ntile(_) => DataType::Int,
            Self::PercentRank | Self::CumeDist => DataType::Double,
            Self::Offset { column, .. } => get_column_type(column),
            Self::Aggregate { aggregation, .. } => aggregation.resolve_type(get_column_type),
        }
    }

    /// The kind of a function that a group limit can replace a filter on, or `None` for any other.
    pub fn as_rank_kind(&self) -> Option<RankKind> {
        match self {
            Self::RowNumber => Some(RankKind::RowNumber),
            Self::Rank => Some(RankKind::Rank),
            Self::DenseRank => Some(RankKind::DenseRank),
            _ => None,
        }
    }
}
