//! Aggregate functions: their result types, and the types of the buffers that Spark shuffles.

use serde::{Deserialize, Serialize};

use super::DataType;
use super::expression::Expression;

/// The digits that a decimal gains in a sum, and in an average.
const SUM_EXTRA_DIGITS: u8 = 10;
const AVERAGE_EXTRA_DIGITS: u8 = 4;
/// Spark's `DecimalAggregates` rule sums unscaled values as longs up to this argument precision, and
/// averages them as doubles up to the second.
const MAX_LONG_SUM_PRECISION: u8 = DataType::MAX_LONG_DIGITS - SUM_EXTRA_DIGITS;
const MAX_DOUBLE_AVERAGE_PRECISION: u8 = 15 - AVERAGE_EXTRA_DIGITS;

/// An aggregate function, without its arguments. All but `First` and `count(*)` ignore null inputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AggregateFunction {
    /// Counts the rows in which no argument is null. Without arguments it is `count(*)`.
    Count,
    /// Null for a group without values.
    Sum,
    /// The arithmetic mean.
    Average,
    /// The smallest value, in the order of `order by`.
    Min,
    /// The largest value.
    Max,
    /// The value of the first row.
    First {
        /// Whether rows with a null value are skipped.
        ignores_nulls: bool,
    },
    /// An array of all values.
    CollectList,
    /// An array of the distinct values.
    CollectSet,
    /// The exact percentile, interpolated linearly.
    Percentile(Percentages),
    /// An input value whose rank is within `1 / accuracy` of the requested one.
    ApproxPercentile {
        /// The requested ranks, as fractions.
        percentages: Percentages,
        /// The inverse of the relative rank error. Must be positive.
        accuracy: u32,
    },
    /// The number of distinct values, estimated with HyperLogLog++.
    ApproxCountDistinct {
        /// The standard deviation of the estimate. Must be positive and at most 0.39.
        relative_error: f64,
    },
}

/// The fractions, from 0 to 1, at which a percentile is evaluated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Percentages {
    /// Gives a scalar result.
    One(f64),
    /// Gives an array with one item per fraction.
    List(Vec<f64>),
}

/// A call of an aggregate function.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aggregation<Column> {
    pub function: AggregateFunction,
    pub arguments: Vec<Expression<Column>>,
    pub is_distinct: bool,
    /// SQL's `FILTER (WHERE ...)`.
    pub filter: Option<Expression<Column>>,
}

/// The register layout of HyperLogLog++: 6-bit registers, packed into long buffer fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterLayout {
    /// The leading bits of a hash that select its register.
    pub index_bits: u32,
}

impl RegisterLayout {
    /// The width of a register.
    pub const REGISTER_BITS: usize = 6;
    /// The registers in one buffer field.
    pub const REGISTERS_PER_WORD: usize = 64 / Self::REGISTER_BITS;

    /// Returns the layout that Spark selects for a standard deviation of `relative_error`.
    pub fn from_relative_error(relative_error: f64) -> Self {
        Self { index_bits: (2.0 * libm::log2(1.106 / relative_error)).ceil().clamp(4.0, 31.0) as u32 }
    }

    /// The number of registers.
    pub fn register_count(self) -> usize {
        1 << self.index_bits
    }

    /// The number of buffer fields.
    pub fn word_count(self) -> usize {
        self.register_count() / Self::REGISTERS_PER_WORD + 1
    }
}

impl AggregateFunction {
    /// Returns the result type, or `None` if Spark rejects `argument_types` without a cast.
    pub fn resolve_type(&self, argument_types: &[DataType]) -> Option<DataType> {
        if *self == Self::Count {
            return Some(DataType::Long);
        }
        let [argument] = argument_types else { return None };
        let is_numeric = argument.is_numeric();
        match (self, argument) {
            (Self::Sum, &DataType::Decimal { precision, scale }) => {
                Some(bound_decimal(precision + SUM_EXTRA_DIGITS, scale))
            }
            (Self::Average, &DataType::Decimal { precision, scale }) => {
                Some(bound_decimal(precision + AVERAGE_EXTRA_DIGITS, scale + AVERAGE_EXTRA_DIGITS))
            }
            (Self::Sum, _) if argument.is_integral() => Some(DataType::Long),
            (Self::Sum | Self::Average, _) => is_numeric.then_some(DataType::Double),
            (Self::Min | Self::Max, _) => argument.is_orderable().then(|| argument.clone()),
            (Self::First { .. }, _) => Some(argument.clone()),
            (Self::CollectSet, _) if !argument.is_orderable() => None,
            (Self::CollectList | Self::CollectSet, _) => Some(DataType::array(argument.clone())),
            (Self::Percentile(percentages), _) => is_numeric.then(|| percentages.wrap_type(DataType::Double)),
            (Self::ApproxPercentile { percentages, .. }, _) => (is_numeric
                || matches!(argument, DataType::Date | DataType::Timestamp))
            .then(|| percentages.wrap_type(argument.clone())),
            (Self::Count | Self::ApproxCountDistinct { .. }, _) => Some(DataType::Long),
        }
    }

    /// Returns the buffer fields that a partial aggregate emits. [`Self::resolve_type`] must accept
    /// `argument_types`.
    pub fn list_buffer_types(&self, argument_types: &[DataType]) -> Vec<DataType> {
        match (self, argument_types.first()) {
            (Self::Sum, Some(&DataType::Decimal { precision, scale }))
                if precision > MAX_LONG_SUM_PRECISION =>
            {
                // The second field is `isEmpty`, since a null sum marks an overflow.
                vec![bound_decimal(precision + SUM_EXTRA_DIGITS, scale), DataType::Boolean]
            }
            (Self::Sum, Some(DataType::Float | DataType::Double)) => vec![DataType::Double],
            (Self::Sum | Self::Count, _) => vec![DataType::Long],
            (Self::Average, Some(&DataType::Decimal { precision, scale }))
                if precision > MAX_DOUBLE_AVERAGE_PRECISION =>
            {
                vec![bound_decimal(precision + SUM_EXTRA_DIGITS, scale), DataType::Long]
            }
            (Self::Average, _) => vec![DataType::Double, DataType::Long],
            (Self::Min | Self::Max, _) => argument_types.to_vec(),
            (Self::First { .. }, _) => [argument_types, &[DataType::Boolean]].concat(),
            (&Self::ApproxCountDistinct { relative_error }, _) => {
                vec![DataType::Long; RegisterLayout::from_relative_error(relative_error).word_count()]
            }
            (
                Self::CollectList | Self::CollectSet | Self::Percentile(_) | Self::ApproxPercentile { .. },
                _,
            ) => {
                vec![DataType::Binary]
            }
        }
    }

    /// Whether the buffer is a JVM object, as for Spark's `TypedImperativeAggregate`. Any such function
    /// selects `ObjectHashAggregateExec`.
    pub fn has_object_buffer(&self) -> bool {
        matches!(
            self,
            Self::CollectList | Self::CollectSet | Self::Percentile(_) | Self::ApproxPercentile { .. }
        )
    }

    /// Whether every buffer field can be updated in place, which `HashAggregateExec` requires.
    pub fn has_mutable_buffer(&self, argument_types: &[DataType]) -> bool {
        self.list_buffer_types(argument_types).iter().all(DataType::is_mutable)
    }

    /// Whether the function is an `ImperativeAggregate`, for whose operator Spark generates no code.
    pub fn is_imperative(&self) -> bool {
        self.has_object_buffer() || matches!(self, Self::ApproxCountDistinct { .. })
    }

    /// Whether repeating an input row leaves the result unchanged.
    pub fn ignores_duplicates(&self) -> bool {
        matches!(self, Self::Min | Self::Max | Self::CollectSet | Self::First { .. })
    }

    /// Whether the result equals Spark's for any order of the input rows.
    pub fn has_exact_result(&self) -> bool {
        !matches!(self, Self::First { .. } | Self::ApproxPercentile { .. } | Self::ApproxCountDistinct { .. })
    }
}

impl Percentages {
    /// Returns the fractions in the order of the result.
    pub fn as_slice(&self) -> &[f64] {
        match self {
            Self::One(percentage) => std::slice::from_ref(percentage),
            Self::List(percentages) => percentages,
        }
    }

    fn wrap_type(&self, item_type: DataType) -> DataType {
        match self {
            Self::One(_) => item_type,
            Self::List(_) => DataType::array(item_type),
        }
    }
}

impl<Column> Aggregation<Column> {
    /// Creates a call that is not distinct and has no filter.
    pub fn new(function: AggregateFunction, arguments: Vec<Expression<Column>>) -> Self {
        Self { function, arguments, is_distinct: false, filter: None }
    }

    /// Returns the call with each column reference converted by `map_column`.
    pub fn map_columns<NewColumn>(
        &self,
        map_column: &mut impl FnMut(&Column) -> NewColumn,
    ) -> Aggregation<NewColumn> {
        Aggregation {
            function: self.function.clone(),
            arguments: self.arguments.iter().map(|argument| argument.map_columns(map_column)).collect(),
            is_distinct: self.is_distinct,
            filter: self.filter.as_ref().map(|filter| filter.map_columns(map_column)),
        }
    }

    /// Returns the type of each argument, using `get_column_type` for column references.
    pub fn list_argument_types(&self, get_column_type: &impl Fn(&Column) -> DataType) -> Vec<DataType> {
        self.arguments.iter().map(|argument| argument.resolve_type(get_column_type)).collect()
    }

    /// Returns the result type of a call whose argument types have been checked.
    pub fn resolve_type(&self, get_column_type: &impl Fn(&Column) -> DataType) -> DataType {
        self.function
            .resolve_type(&self.list_argument_types(get_column_type))
            .expect("the planner checks the argument types")
    }
}

fn bound_decimal(precision: u8, scale: u8) -> DataType {
    DataType::Decimal {
        precision: precision.min(DataType::MAX_PRECISION),
        scale: scale.min(DataType::MAX_PRECISION),
    }
}
