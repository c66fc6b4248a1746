//! Evaluates a join's condition on a streamed row and a candidate row.

use std::cmp::Ordering;

use crate::plan::stage::JoinSide;
use crate::row::expression::{ComparisonOperator, Expression};
use crate::row::{
    ArithmeticError, DataType, FieldSource, FieldValue, Projection, RowBatch, RowPredicate, Schema,
    UnsafeRow, compare_values, read_frame,
};

type PairExpression = Expression<(JoinSide, usize)>;

/// A conjunct that compares a column of each side, which needs no joined row. It rejects a null.
#[derive(Clone)]
pub struct ColumnComparison {
    /// The index and the type of the streamed row's column, then of the candidate's.
    columns: [(usize, DataType); 2],
    /// Whether it accepts a streamed value that is less than, equal to and greater than the candidate's.
    accepted_orderings: [bool; 3],
}

/// The conjuncts other than column comparisons, evaluated on a row of the columns that they reference.
struct GeneralCondition {
    projection: Projection,
    predicate: RowPredicate,
    rows: RowBatch,
    flags: Vec<bool>,
}

/// A compiled join condition.
pub struct JoinCondition {
    pub comparisons: Vec<ColumnComparison>,
    general: Option<GeneralCondition>,
    /// The first error in an evaluation, which rejected its pair.
    pub error: Option<ArithmeticError>,
}

impl JoinCondition {
    /// Compiles `condition`. `schemas` are those of the left and the right side.
    pub fn new(
        condition: &PairExpression,
        schemas: [&Schema; 2],
        streamed_side: JoinSide,
        is_ansi: bool,
    ) -> Self {
        let (mut comparisons, mut others, mut pending) = (Vec::new(), Vec::new(), vec![condition]);
        while let Some(conjunct) = pending.pop() {
            if let Expression::And(left, right) = conjunct {
                pending.extend([&**right, &**left]);
            } else if let Some(comparison) = ColumnComparison::from_conjunct(conjunct, schemas, streamed_side)
            {
                comparisons.push(comparison);
            } else {
                others.push(conjunct.clone());
            }
        }
        let general = others.into_iter().reduce(Expression::and).map(|expression| {
            let mut columns = Vec::new();
            let expression = expression.map_columns(&mut |&column| {
                columns.iter().position(|&other| other == column).unwrap_or_else(|| {
                    columns.push(column);
                    columns.len() - 1
                })
            });
            let schema = columns.iter().map(|&(side, index)| schemas[side as usize][index].clone()).collect();
            GeneralCondition {
                projection: project_pair(&columns, schemas, streamed_side),
                predicate: RowPredicate::new(&expression, &schema, is_ansi),
                rows: RowBatch::default(),
                flags: Vec::new(),
            }
        });
        Self { comparisons, general, error: None }
    }

    /// Whether the condition is true for `pair`: the streamed row, then the candidate.
    #[inline]
    pub fn matches(&mut self, pair: [UnsafeRow<'_>; 2]) -> bool {
        if !self.comparisons.iter().all(|comparison| comparison.matches(pair)) {
            return false;
        }
        let Some(GeneralCondition { projection, predicate, rows, .. }) = &mut self.general else {
            return true;
        };
        rows.clear();
        rows.push_with(|output| projection.write_row(pair, output));
        predicate.matches(UnsafeRow(read_frame(rows.as_framed_bytes(), 0))).unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            false
        })
    }

    /// Removes the `candidates` that do not match `streamed`. For many, it is faster than [`Self::matches`].
    pub fn retain_matches(&mut self, streamed: UnsafeRow<'_>, candidates: &mut Vec<UnsafeRow<'_>>) {
        for comparison in &self.comparisons {
            candidates.retain(|&candidate| comparison.matches([streamed, candidate]));
        }
        let Some(GeneralCondition { projection, predicate, rows, flags }) = &mut self.general else { return };
        rows.clear();
        for &candidate in candidates.iter() {
            rows.push_with(|output| projection.write_row([streamed, candidate], output));
        }
        if let Err(error) = predicate.evaluate_batch(rows, flags) {
            self.error.get_or_insert(error);
            flags.clear();
        }
        let mut flags = flags.iter();
        candidates.retain(|_| flags.next() == Some(&true));
    }
}

impl ColumnComparison {
    fn from_conjunct(
        conjunct: &PairExpression,
        schemas: [&Schema; 2],
        streamed_side: JoinSide,
    ) -> Option<Self> {
        let (comparison, is_negated) = match conjunct {
            Expression::Not(operand) => (&**operand, true),
            _ => (conjunct, false),
        };
        let Expression::Compare { operator, left, right } = comparison else { return None };
        let mut accepted_orderings = match operator {
            ComparisonOperator::NullSafeEqual => return None,
            ComparisonOperator::Equal => [false, true, false],
            ComparisonOperator::Less => [true, false, false],
            ComparisonOperator::LessOrEqual => [true, true, false],
            ComparisonOperator::Greater => [false, false, true],
            ComparisonOperator::GreaterOrEqual => [false, true, true],
        }
        .map(|is_accepted| is_accepted != is_negated);
        let mut operands = [find_column(left, schemas)?, find_column(right, schemas)?];
        if operands[0].0 != streamed_side {
            operands.reverse();
            accepted_orderings.reverse();
        }
        let columns = operands.map(|(side, index)| (index, schemas[side as usize][index].data_type.clone()));
        (operands[0].0 != operands[1].0).then_some(Self { columns, accepted_orderings })
    }

    /// Whether the values are compared as longs.
    pub fn compares_longs(&self) -> bool {
        let data_type = &self.columns[0].1;
        data_type.is_fixed_width() && !data_type.is_floating()
    }

    /// Reads the value of a streamed row (`input_index` 0) or of a candidate (1).
    #[inline]
    pub fn read_value<'r>(&self, input_index: usize, row: UnsafeRow<'r>) -> FieldValue<'r> {
        let (field_index, data_type) = &self.columns[input_index];
        row.get_value(*field_index, data_type)
    }

    /// Whether a candidate between `min` and `max` can match `streamed_value`.
    #[inline]
    pub fn may_match(&self, streamed_value: i64, [min, max]: [i64; 2]) -> bool {
        let [accepts_less, accepts_equal, accepts_greater] = self.accepted_orderings;
        accepts_less & (streamed_value < max)
            | accepts_equal & (min <= streamed_value) & (streamed_value <= max)
            | accepts_greater & (streamed_value > min)
    }

    #[inline]
    fn matches(&self, [streamed, candidate]: [UnsafeRow<'_>; 2]) -> bool {
        let ordering: Ordering = match (self.read_value(0, streamed), self.read_value(1, candidate)) {
            (FieldValue::Long(left), FieldValue::Long(right)) => left.cmp(&right),
            (FieldValue::Null, _) | (_, FieldValue::Null) => return false,
            (left, right) => compare_values(left, right, &self.columns[0].1),
        };
        self.accepted_orderings[(ordering as i8 + 1) as usize]
    }
}

/// The column whose value `operand` is, also under a cast to a long.
fn find_column(operand: &PairExpression, schemas: [&Schema; 2]) -> Option<(JoinSide, usize)> {
    match operand {
        Expression::Cast { operand, data_type: DataType::Long } => (operand.as_column().copied())
            .filter(|&(side, index)| schemas[side as usize][index].data_type.is_integral()),
        _ => operand.as_column().copied(),
    }
}

/// Creates the projection of `columns` from a streamed row and a candidate, in that order.
pub fn project_pair(
    columns: &[(JoinSide, usize)],
    schemas: [&Schema; 2],
    streamed_side: JoinSide,
) -> Projection {
    Projection::new(columns.iter().map(|&(side, index)| {
        FieldSource::from_field(usize::from(side != streamed_side), schemas[side as usize], index)
    }))
}
