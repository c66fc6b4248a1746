//! The parameters of the aggregate, join, generator and group limit operators.

use serde::{Deserialize, Serialize};

use crate::row::aggregation::AggregateFunction;
use crate::row::expression::Expression;
use crate::row::{DataType, Schema};
use crate::scenario::JoinType;

/// Emits the keys, then for each call its buffer fields or its result.
#[derive(Clone, Debug, PartialEq)]
pub struct Aggregate {
    pub strategy: AggregateStrategy,
    /// The phase of the operator. Its calls can be in different phases, in the plan of a distinct aggregate.
    pub mode: AggregateMode,
    /// Without keys, each task emits exactly one row.
    pub keys: Vec<usize>,
    pub functions: Vec<AggregateCall>,
    pub input_schema: Schema,
    /// The length of the parent `slice`, or `u64::MAX`. Spark evaluates both in one operator.
    pub max_list_item_count: u64,
}

impl Aggregate {
    /// The data types of `keys` in `input_schema`.
    pub fn key_types(&self) -> impl Iterator<Item = DataType> {
        self.keys.iter().map(|&key| self.input_schema[key].data_type.clone())
    }
}

/// One function of an [`Aggregate`], in one of Spark's four aggregate modes.
#[derive(Clone, Debug, PartialEq)]
pub struct AggregateCall {
    pub function: AggregateFunction,
    /// The types of the original arguments, also if `input` is buffers.
    pub argument_types: Vec<DataType>,
    pub input: AggregateInput,
    /// Whether the output is the buffer fields, rather than the result.
    pub emits_buffer: bool,
}

/// What an [`AggregateCall`] reads from each input row.
#[derive(Clone, Debug, PartialEq)]
pub enum AggregateInput {
    /// Updates the buffer with `arguments`, for the rows where `filter` is true.
    Rows { arguments: Vec<Expression<usize>>, filter: Option<Expression<usize>> },
    /// Merges the buffer whose fields start at `first_column`.
    Buffers { first_column: usize },
}

/// The Spark operator that implements an aggregate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AggregateStrategy {
    /// `HashAggregateExec`: every buffer field has a fixed width.
    Hash,
    /// `ObjectHashAggregateExec`: at least one function has an object buffer.
    ObjectHash,
    /// `SortAggregateExec`: any functions, over input that is sorted by the keys.
    Sorted,
}

/// The phase of an aggregate: before a shuffle, after it, or both in one operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AggregateMode {
    Partial,
    Final,
    Complete,
}

/// A join. Rows with a null key match nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    pub join_type: JoinKind,
    pub left_keys: Vec<usize>,
    pub right_keys: Vec<usize>,
    /// What a pair of rows with equal keys must also satisfy.
    pub condition: Option<Expression<(JoinSide, usize)>>,
    /// The output columns, each taken from one side.
    pub output: Vec<(JoinSide, usize)>,
}

impl Join {
    /// The key columns of `side`.
    pub fn get_keys(&self, side: JoinSide) -> &[usize] {
        if side == JoinSide::Left { &self.left_keys } else { &self.right_keys }
    }

    /// Whether any one right row of a key determines the output for that key.
    pub fn needs_first_match_only(&self) -> bool {
        self.join_type.is_semi_or_anti() && self.condition.is_none()
    }
}

/// Spark's `JoinType`. A cross join is an inner join without keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JoinKind {
    Inner,
    LeftOuter,
    RightOuter,
    FullOuter,
    LeftSemi,
    LeftAnti,
}

impl JoinKind {
    /// Whether a row of `side` that matches nothing is emitted.
    pub fn keeps_unmatched_rows(self, side: JoinSide) -> bool {
        match self {
            Self::Inner | Self::LeftSemi => false,
            Self::LeftOuter | Self::LeftAnti => side == JoinSide::Left,
            Self::RightOuter => side == JoinSide::Right,
            Self::FullOuter => true,
        }
    }

    /// Whether the output has only the columns of the left side.
    pub fn is_semi_or_anti(self) -> bool {
        matches!(self, Self::LeftSemi | Self::LeftAnti)
    }

    /// Whether the rows of `side` can be joined in disjoint subsets, each with the whole other side.
    pub fn can_split(self, side: JoinSide) -> bool {
        !self.keeps_unmatched_rows(side.opposite()) && !(self == Self::LeftSemi && side == JoinSide::Right)
    }
}

impl From<JoinType> for JoinKind {
    fn from(join_type: JoinType) -> Self {
        match join_type {
            JoinType::Inner => Self::Inner,
            JoinType::Left => Self::LeftOuter,
        }
    }
}

/// A join implementation. The payload is the build side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinAlgorithm {
    /// Both children are sorted by their keys. The left is streamed and the right buffered, except in a right
    /// outer join.
    SortMerge,
    ShuffledHash(JoinSide),
    Broadcast(JoinSide),
    /// The build side is a broadcast without keys. It is the streamed side's unmatched rows that can be kept.
    BroadcastNestedLoop(JoinSide),
    /// An inner join with one task per pair of partitions: see [`super::stage::PlanNode::list_input_partitions`].
    CartesianProduct,
}

impl JoinAlgorithm {
    /// The side that a join of `join_type` reads row by row. The other side is buffered or built.
    pub fn get_streamed_side(self, join_type: JoinKind) -> JoinSide {
        match self {
            Self::ShuffledHash(side) | Self::Broadcast(side) | Self::BroadcastNestedLoop(side) => {
                side.opposite()
            }
            Self::SortMerge if join_type == JoinKind::RightOuter => JoinSide::Right,
            Self::SortMerge | Self::CartesianProduct => JoinSide::Left,
        }
    }

    /// The side that is broadcast, if any.
    pub fn get_broadcast_side(self) -> Option<JoinSide> {
        match self {
            Self::Broadcast(side) | Self::BroadcastNestedLoop(side) => Some(side),
            Self::SortMerge | Self::ShuffledHash(_) | Self::CartesianProduct => None,
        }
    }
}

/// An input of a join. As `usize` it is the child index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinSide {
    Left,
    Right,
}

impl JoinSide {
    /// Both sides, in child order.
    pub const BOTH: [Self; 2] = [Self::Left, Self::Right];

    /// The other side.
    pub fn opposite(self) -> Self {
        match self {
            Self::Left => Self::Right,
            Self::Right => Self::Left,
        }
    }
}

/// The items that a generator emits for each row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GeneratorSource<Column> {
    /// The items of an array.
    Array(Expression<Column>),
    /// The longs in `0..n`, where `n` is the expression's value.
    Sequence(Expression<Column>),
}

impl<Column> GeneratorSource<Column> {
    /// The array, or the length of the sequence.
    pub fn get_expression(&self) -> &Expression<Column> {
        let (Self::Array(expression) | Self::Sequence(expression)) = self;
        expression
    }
}
