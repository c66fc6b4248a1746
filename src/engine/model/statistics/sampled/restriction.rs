//! The values of a generated column that can satisfy a filter, from which a selective filter draws its sample.

use std::ops::Range;

use super::distribution::ColumnDistribution;
use super::rows::{RowInfo, Rows};
use crate::row::expression::{Expression, Value};
use crate::row::{DataType, compare_values};

/// A filter that keeps less than this fraction of a generated table passes too few rows of the table's sample.
pub const MAX_SELECTIVE_FRACTION: f64 = 0.002;

/// An expression that does not decrease with its only column, and a literal that it is compared with.
type Comparison<'a> = (&'a Expression<usize>, &'a Value);

/// Part of the values of a scalar column.
pub struct Restriction {
    /// Ranges of ordinals, each with its probability, which is positive. `None` is null.
    ranges: Vec<(Option<Range<i64>>, f64)>,
    /// The sum of those probabilities.
    pub probability: f64,
}

impl Restriction {
    /// The values of `column` that satisfy those of `conjuncts` that only compare it with literals.
    /// `None` if there is no such conjunct.
    pub fn new(
        distribution: &ColumnDistribution,
        column: usize,
        conjuncts: &[&Expression<usize>],
    ) -> Option<Self> {
        let data_type = distribution.get_data_type();
        let condition = conjuncts
            .iter()
            .filter(|conjunct| conjunct.list_columns().iter().all(|&&other| other == column))
            .filter(|conjunct| list_comparisons(conjunct, data_type).is_some())
            .map(|conjunct| conjunct.map_columns(&mut |_| 0usize))
            .reduce(Expression::and)?;
        let create_rows = |ordinals: &[Option<i64>]| Rows {
            columns: vec![distribution.create_column(ordinals)],
            infos: vec![RowInfo::new(1.0, 0, 0); ordinals.len()],
        };

        // The condition is constant between two consecutive bounds.
        let run_bounds = distribution.list_run_bounds();
        let mut bounds = run_bounds.clone();
        for (operand, literal) in list_comparisons(&condition, data_type)? {
            let compare_ordinal = |ordinal: i64| {
                let values = create_rows(&[Some(ordinal)]).evaluate(operand, false).0;
                // A cast that overflows gives null.
                if values.is_null(0) {
                    return std::cmp::Ordering::Greater;
                }
                compare_values(values.get_value(0), literal.as_field_value(), &values.data_type)
            };
            for run in run_bounds.windows(2) {
                let start = find_partition_point(run[0]..run[1], &|ordinal| compare_ordinal(ordinal).is_lt());
                let end = find_partition_point(start..run[1], &|ordinal| compare_ordinal(ordinal).is_le());
                bounds.extend([start, end]);
            }
        }
        bounds.sort_unstable();
        bounds.dedup();

        let ranges = Vec::from_iter(bounds.windows(2).map(|pair| Some(pair[0]..pair[1])).chain([None]));
        let first_ordinals = Vec::from_iter(ranges.iter().map(|range| Some(range.as_ref()?.start)));
        let results = create_rows(&first_ordinals).test_condition(&condition, false);
        let ranges = ranges.into_iter().zip(results).filter_map(|(range, result)| {
            let probability = result * distribution.compute_range_probability(range.as_ref());
            (probability > 0.0).then_some((range, probability))
        });
        let ranges = Vec::from_iter(ranges);
        let probability = ranges.iter().map(|(_, probability)| probability).sum::<f64>();
        Some(Self { ranges, probability })
    }

    /// The ordinal at `quantile` of these values, whose `probability` must be positive. `None` is a null.
    pub fn find_ordinal(&self, distribution: &ColumnDistribution, quantile: f64) -> Option<i64> {
        let (mut index, mut remainder) = (0, quantile * self.probability);
        while index + 1 < self.ranges.len() && remainder >= self.ranges[index].1 {
            remainder -= self.ranges[index].1;
            index += 1;
        }
        let (range, probability) = &self.ranges[index];
        Some(distribution.find_range_ordinal(range.as_ref()?, remainder / probability))
    }
}

/// The comparisons in `condition`, whose column has `data_type`. `None` if it depends on the column in another way.
fn list_comparisons<'a>(
    condition: &'a Expression<usize>,
    data_type: &DataType,
) -> Option<Vec<Comparison<'a>>> {
    let comparisons: Vec<Comparison<'a>> = match condition {
        Expression::And(left, right) | Expression::Or(left, right) => {
            [list_comparisons(left, data_type)?, list_comparisons(right, data_type)?].concat()
        }
        Expression::Not(operand) => list_comparisons(operand, data_type)?,
        Expression::IsNull(operand) if operand.as_column().is_some() => Vec::new(),
        Expression::Column(_) => Vec::new(),
        Expression::In { operand, values } => values.iter().map(|value| (&**operand, value)).collect(),
        Expression::Compare { left, right, .. } => match (&**left, &**right) {
            (operand, Expression::Literal { value, .. }) | (Expression::Literal { value, .. }, operand) => {
                vec![(operand, value)]
            }
            _ => return None,
        },
        _ => return None,
    };
    comparisons.iter().all(|(operand, _)| is_monotonic(operand, data_type)).then_some(comparisons)
}

/// Whether `operand` is a column of `column_type`, or a cast of it that preserves its order.
fn is_monotonic(operand: &Expression<usize>, column_type: &DataType) -> bool {
    match operand {
        Expression::Column(_) => true,
        Expression::Cast {
            operand,
            data_type: DataType::Long | DataType::Double | DataType::Decimal { .. } | DataType::Timestamp,
        } => *column_type != DataType::String && is_monotonic(operand, column_type),
        _ => false,
    }
}

/// The first of `ordinals` for which `is_before` is false, or else their end.
fn find_partition_point(ordinals: Range<i64>, is_before: &dyn Fn(i64) -> bool) -> i64 {
    let Range { mut start, mut end } = ordinals;
    while start < end {
        let middle = start + (end - start) / 2;
        if is_before(middle) {
            start = middle + 1;
        } else {
            end = middle;
        }
    }
    start
}
