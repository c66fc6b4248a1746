//! The effect of filters, projections and joins on row statistics.

use std::sync::Arc;

use super::lineage::{ColumnBound, KeyMoments, Lineage};
use super::{
    ColumnDependency, ColumnDomain, ColumnStatistics, HistogramBucket, KeyRange, KeyedRows, ListDomain,
};
use crate::numeric::estimate_distinct_count;
use crate::plan::stage::{Join, JoinKind, JoinSide};
use crate::row::RowGenerator;
use crate::row::expression::{ComparisonOperator, Expression, Value};

/// A condition that a step can have.
enum Condition<'a> {
    Not(&'a Expression<usize>),
    IsNull,
    /// False for a null.
    OneOf(usize, &'a [Value]),
    AtMost(usize, i64),
}

impl<'a> Condition<'a> {
    fn new(condition: &'a Expression<usize>) -> Self {
        match (condition, &condition.list_operands()[..]) {
            (Expression::Not(operand), _) => Self::Not(operand),
            (Expression::IsNull(_), _) => Self::IsNull,
            (Expression::Coalesce(operands), _) => Self::new(&operands[0]),
            (Expression::In { values, .. }, [Expression::Column(column)]) => Self::OneOf(*column, values),
            // The optimizer rewrites a list of one key as an equality.
            (
                Expression::Compare { operator: ComparisonOperator::Equal, .. },
                [Expression::Column(column), Expression::Literal { value, .. }],
            ) => Self::OneOf(*column, std::slice::from_ref(value)),
            (
                Expression::Compare { .. },
                [Expression::Column(column), Expression::Literal { value: Value::Long(limit), .. }],
            ) => Self::AtMost(*column, *limit),
            _ => unreachable!("only a SQL step has the condition {condition:?}"),
        }
    }
}

impl KeyedRows {
    /// The rows that satisfy `condition`.
    pub fn apply_filter(&self, condition: &Expression<usize>) -> Self {
        if let Expression::And(left, right) = condition {
            return self.apply_filter(left).apply_filter(right);
        } else if let Condition::AtMost(column, limit) = Condition::new(condition) {
            return self.filter_range(column, KeyRange { start: i64::MIN + 1, end: limit.saturating_add(1) });
        }
        let mut retained = self
            .with_buckets(self.buckets.iter().flat_map(|&bucket| self.split_bucket(bucket, condition, true)));
        if let Expression::Not(operand) = condition
            && let Condition::OneOf(column, values) = Condition::new(operand)
        {
            let keys = resolve_key_ids(&self.columns[column].domain, values);
            retained.lineage = retained.lineage.map(|lineage| lineage.drop_keys(keys));
        }
        retained
    }

    /// The rows that score within `range` in the column at `index`.
    fn filter_range(&self, index: usize, range: KeyRange) -> Self {
        let column = &self.columns[index];
        let is_rank = matches!(column.domain, ColumnDomain::Rank);
        let lineage = self
            .lineage
            .as_ref()
            .map(|input| input.filter_rows(ColumnBound { column: column.lineage_index, range }));
        let mut retained = self.map_buckets(|bucket| {
            let ratio = match self.lineage.as_ref().zip(lineage.as_ref()) {
                Some((input, output)) => {
                    output.get_moments(bucket.id()).divide_by(input.get_moments(bucket.id()))
                }
                None if is_rank => return bucket,
                None => {
                    let [retained, input_fraction] = [range.intersect(column.bounds), column.bounds]
                        .map(|bounds| column.get_fraction_within(bucket.range, bounds));
                    return HistogramBucket {
                        frequency: bucket.frequency.downsample(retained / input_fraction),
                        ..bucket
                    };
                }
            };
            if is_rank { bucket.limit_rows(ratio.row_count) } else { bucket.filter_rows(ratio) }
        });
        retained.buckets.iter_mut().for_each(|bucket| bucket.input_row_count = 1.0);
        Arc::make_mut(&mut retained.columns)[index].bounds = range.intersect(column.bounds);
        Self { lineage, ..retained }
    }

    /// Appends each row's rank within its key.
    pub fn append_rank(self) -> Self {
        let lineage_index = self.lineage.as_ref().map_or(0, Lineage::column_count);
        let rank = ColumnStatistics { lineage_index, ..ColumnStatistics::new(ColumnDomain::Rank) };
        let columns = self.columns.iter().cloned().chain([rank]).collect();
        Self {
            columns,
            lineage: self.lineage.map(|input| input.with_detail().append_rank(self.order_column)),
            ..self
        }
    }

    /// The first `limit` rows of each key in this task. The lineage changes at the filter on the rank that follows.
    pub fn limit_groups(&self, limit: u64) -> Self {
        self.map_buckets(|bucket| {
            let Some(lineage) = &self.lineage else {
                return bucket
                    .limit_rows((limit as f64 / bucket.rows_per_key()).min(1.0) / bucket.input_row_count);
            };
            let input = lineage.with_detail().sample_rows(bucket.row_fraction * bucket.composite_fraction);
            let range = KeyRange { start: 1, end: limit as i64 + 1 };
            let output = input
                .append_rank(self.order_column)
                .filter_rows(ColumnBound { column: input.column_count(), range });
            bucket.limit_rows(
                output.get_moments(bucket.id()).divide_by(input.get_moments(bucket.id())).row_count,
            )
        })
    }

    /// One column per expression. A hash or conditional expression is modelled as a salt.
    pub fn apply_projection(&self, expressions: &[Expression<usize>]) -> Self {
        let mut statistics = self.clone();
        let columns = expressions.iter().map(|expression| match expression {
            Expression::Column(column) => self.columns[*column].clone(),
            Expression::Slice { list, length } => {
                let mut column = self.columns[*list].clone();
                if let ColumnDomain::List(list) = &column.domain {
                    column.domain = ColumnDomain::List(Arc::new(ListDomain {
                        max_item_count: *length,
                        ..ListDomain::clone(list)
                    }));
                }
                column
            }
            Expression::Literal { .. } => ColumnStatistics::new(ColumnDomain::Integers(1)),
            _ => {
                statistics = statistics.map_branches(expression, &|bucket, leaf| HistogramBucket {
                    salt_count: self.estimate_salt_count(leaf, &bucket),
                    composite_fraction: 1.0,
                    ..bucket
                });
                let hashed_columns = Vec::from_iter(expression.list_columns().into_iter().copied());
                ColumnStatistics::new(ColumnDomain::Salt(self.get_lineage_indices(&hashed_columns)))
            }
        });
        let columns: Vec<_> = columns.collect();
        statistics.with_columns(columns)
    }

    /// Each row once per salt, with the salt as a last column.
    pub fn replicate_rows(&self, copies: &Expression<usize>) -> Self {
        let statistics = self.map_branches(copies, &|bucket, leaf| {
            let copies = if let Expression::Literal { value: Value::Long(copies), .. } = leaf {
                *copies as f64
            } else {
                1.0
            };
            HistogramBucket {
                run_length: bucket.run_length * copies,
                fanout: copies,
                salt_count: copies,
                composite_fraction: 1.0,
                ..bucket
            }
        });
        statistics.with_columns(
            self.columns.iter().cloned().chain([ColumnStatistics::new(ColumnDomain::Salt(Vec::new()))]),
        )
    }

    /// The fraction of the keys of `bucket` that occur in these rows.
    pub fn estimate_coverage(&self, bucket: &HistogramBucket) -> f64 {
        let count_covered_keys = |local_bucket: &HistogramBucket| {
            local_bucket.range.intersect(bucket.range).span()
                * local_bucket.density
                * local_bucket.frequency.estimate_presence(1.0)
        };
        if bucket.is_null() {
            0.0
        } else {
            (self.buckets.iter().map(count_covered_keys).sum::<f64>() / bucket.range.span()).min(1.0)
        }
    }

    /// Joins these streamed rows with `build_input`, which is one co-partitioned partition of `build_side` if
    /// `is_partitioned`, and otherwise all of its rows, as in a broadcast.
    pub fn apply_join(
        &self,
        build_input: &Self,
        join: &Join,
        build_side: JoinSide,
        is_partitioned: bool,
    ) -> Self {
        let (streamed_keys, build_keys) = match build_side {
            JoinSide::Left => (&join.right_keys, &join.left_keys),
            JoinSide::Right => (&join.left_keys, &join.right_keys),
        };
        let is_outer = join.join_type == JoinKind::LeftOuter;
        let shift = self.count_outer_joins();
        let outer_bit = u64::from(is_outer).unbounded_shl(shift + build_input.count_outer_joins());
        let lineage = self
            .lineage
            .as_ref()
            .zip(build_input.lineage.as_ref())
            .map(|(input, build_input)| input.join_on_key(build_input, is_outer));
        // The output rows and keys per row and key of a streamed bucket, within a subrange of it.
        let get_ratio = |streamed_bucket: &HistogramBucket, output @ (range, _): super::BucketId| {
            let input = self.lineage.as_ref()?.get_moments((range, streamed_bucket.unmatched_mask));
            Some(lineage.as_ref()?.get_moments(output).divide_by(input))
        };

        let mut buckets = Vec::new();
        for streamed_bucket in &self.buckets {
            let first_index = buckets.len();
            let overlaps = |build_bucket: &&HistogramBucket| {
                !build_bucket.is_null() && build_bucket.range.intersect(streamed_bucket.range).span() > 0.0
            };
            for build_bucket in build_input.buckets.iter().filter(overlaps) {
                let unmatched_mask =
                    streamed_bucket.unmatched_mask | build_bucket.unmatched_mask.unbounded_shl(shift);
                let bucket = HistogramBucket {
                    unmatched_mask,
                    ..intersect_buckets(streamed_bucket, build_bucket, is_partitioned)
                };
                let ratio = get_ratio(streamed_bucket, bucket.id()).map(|ratio| {
                    // Only the right side has a copy of each row for every salt.
                    let is_copied = build_side == JoinSide::Left && streamed_keys.len() > 1;
                    let copies = if is_copied { streamed_bucket.salt_count } else { 1.0 };
                    KeyMoments { row_count: ratio.row_count * build_bucket.row_fraction / copies, ..ratio }
                });
                let ratio = ratio.unwrap_or_else(|| {
                    let composite_keys = build_bucket
                        .split_by_columns(build_input.estimate_values_per_key(build_keys, build_bucket));
                    let presence = build_bucket.density * composite_keys.frequency.estimate_presence(1.0);
                    KeyMoments { row_count: presence * composite_keys.rows_per_key(), presence }
                });
                let fanout = (ratio.row_count / ratio.presence).max(1.0);
                buckets.extend(
                    (ratio.presence > 0.0).then(|| HistogramBucket { fanout, ..bucket.scale_moments(ratio) }),
                );
            }
            if is_outer {
                let bucket = HistogramBucket {
                    unmatched_mask: streamed_bucket.unmatched_mask | outer_bit,
                    ..*streamed_bucket
                };
                let ratio = get_ratio(streamed_bucket, bucket.id()).unwrap_or_else(|| {
                    let unmatched_fraction = 1.0
                        - buckets[first_index..].iter().map(|bucket| bucket.key_count).sum::<f64>()
                            / streamed_bucket.key_count;
                    KeyMoments { row_count: unmatched_fraction, presence: unmatched_fraction }
                });
                buckets.extend((ratio.presence > 1e-9).then(|| bucket.scale_moments(ratio)));
            }
        }
        buckets.sort_by_key(HistogramBucket::id);

        let columns = join.output.iter().map(|&(side, column)| {
            if side != build_side {
                return self.columns[column].clone();
            }
            let column = build_input.columns[column].clone();
            let null_mask = column.null_mask.unbounded_shl(shift) | outer_bit;
            if column.is_key() {
                return ColumnStatistics { null_mask, ..column };
            }
            let lineage_index = column.lineage_index + self.lineage.as_ref().map_or(0, Lineage::column_count);
            ColumnStatistics { dependency: ColumnDependency::JoinMatch, null_mask, lineage_index, ..column }
        });
        Self { lineage, ..self.with_buckets(buckets).with_columns(columns) }
    }

    /// The number of bits of `HistogramBucket::unmatched_mask` in use.
    fn count_outer_joins(&self) -> u32 {
        let bits = self.columns.iter().fold(0, |bits, column| bits | column.null_mask);
        self.lineage.as_ref().map_or(u64::BITS - bits.leading_zeros(), Lineage::outer_join_count)
    }

    /// Applies `transform` to each bucket, with the branch of `expression` that its rows select.
    fn map_branches(
        &self,
        expression: &Expression<usize>,
        transform: &impl Fn(HistogramBucket, &Expression<usize>) -> HistogramBucket,
    ) -> Self {
        let Expression::Case { branches, otherwise } = expression else {
            return self.map_buckets(|bucket| transform(bucket, expression));
        };
        let (condition, then) = &branches[0];
        let map_branch = |expected, expression| {
            let statistics = self.with_buckets(
                self.buckets.iter().flat_map(|&bucket| self.split_bucket(bucket, condition, expected)),
            );
            statistics.map_branches(expression, transform).buckets
        };
        let mut buckets = [map_branch(true, then), map_branch(false, &**otherwise)].concat();
        buckets.sort_by_key(HistogramBucket::id);
        self.with_buckets(buckets)
    }

    /// The number of distinct values per key of an `expression` without branches.
    fn estimate_salt_count(&self, expression: &Expression<usize>, bucket: &HistogramBucket) -> f64 {
        let Expression::HashModulo { columns, modulus } = expression else { return 1.0 };
        estimate_distinct_count(*modulus as f64, self.estimate_values_per_key(columns, bucket)).round()
    }

    /// The subsets of `bucket` for which `condition` evaluates to `expected`.
    fn split_bucket(
        &self,
        bucket: HistogramBucket,
        condition: &Expression<usize>,
        expected: bool,
    ) -> Vec<HistogramBucket> {
        let column = &self.columns[*condition.list_columns()[0]];
        let fraction = match Condition::new(condition) {
            Condition::Not(operand) => return self.split_bucket(bucket, operand, !expected),
            Condition::IsNull => f64::from(column.is_null(&bucket)),
            _ if column.is_null(&bucket) => 0.0,
            Condition::OneOf(_, values) if column.is_key() => {
                let keys = resolve_key_ids(&column.domain, values);
                if !expected {
                    return bucket.exclude_keys(&keys);
                }
                return keys
                    .into_iter()
                    .filter_map(|key| bucket.restrict_to(KeyRange::from_key(key)))
                    .collect();
            }
            Condition::OneOf(_, values) => {
                (values.len() as f64 / column.estimate_cardinality(&bucket)).min(1.0)
            }
            Condition::AtMost(_, limit) => column.get_fraction_below(bucket.range, limit.saturating_add(1)),
        };
        vec![HistogramBucket {
            frequency: bucket.frequency.downsample(if expected { fraction } else { 1.0 - fraction }),
            ..bucket
        }]
    }
}

/// The sorted, deduplicated key ids of `literals`.
fn resolve_key_ids(domain: &ColumnDomain, literals: &[Value]) -> Vec<i64> {
    let number = |key: &Value| match (key, domain) {
        (_, ColumnDomain::FileKeys(keys)) => keys.find_key_id(key),
        (Value::Long(number), _) => Some(*number),
        (Value::String(text), _) => text.strip_prefix(RowGenerator::STRING_KEY_PREFIX)?.parse().ok(),
        _ => None,
    };
    let mut keys: Vec<i64> = literals.iter().filter_map(number).collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// The streamed rows of the keys common to two overlapping buckets.
fn intersect_buckets(
    streamed_bucket: &HistogramBucket,
    build_input: &HistogramBucket,
    is_partitioned: bool,
) -> HistogramBucket {
    let range = streamed_bucket.range.intersect(build_input.range);
    // The narrower bucket gives the better estimate of which common keys hash to this partition.
    let reference_bucket =
        if is_partitioned && build_input.key_domain.span() < streamed_bucket.key_domain.span() {
            build_input
        } else {
            streamed_bucket
        };
    let local_count =
        reference_bucket.key_count / reference_bucket.density * range.span() / reference_bucket.range.span();
    let mut frequency = streamed_bucket.frequency;
    frequency.mean *= reference_bucket.composite_fraction / streamed_bucket.composite_fraction;
    HistogramBucket {
        key_domain: streamed_bucket.key_domain.intersect(build_input.key_domain),
        range,
        key_count: local_count * streamed_bucket.density,
        frequency,
        composite_fraction: reference_bucket.composite_fraction,
        item_count: streamed_bucket.item_count.max(build_input.item_count),
        ..*streamed_bucket
    }
}
