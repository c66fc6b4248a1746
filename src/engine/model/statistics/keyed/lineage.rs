//! A whole relation's rows per key, as an expression over the tables that it was computed from.
//!
//! Buckets describe how rows are distributed over tasks, but not that two relations have the same keys or
//! rows. A [`Lineage`] does, so operators derive their row and key selectivity from it.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use hashbrown::HashMap;

use super::key_draws::{KeyDraws, RandomVariable};
use super::source::{POSITION_COLUMN, PoissonComponent, SCORE_COUNT, TableSource, split_into_components};
use super::{BucketId, KeyRange};
use crate::numeric::{estimate_distinct_count, normal_cdf};

/// The score of a sum, per row of mean value.
const SUM_SCALE: f64 = 1000.0;
/// Fractions of a key's rows are rounded to this many steps per doubling, so that tasks reuse cached moments.
const FRACTION_STEPS: f64 = 32.0;

/// Keeps the rows whose score in `column` is in `range`. A long is its own score, a string's score preserves its order, and a null has `i64::MIN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ColumnBound {
    pub column: usize,
    pub range: KeyRange,
}

impl ColumnBound {
    /// The scores from `start` up.
    pub fn at_least(column: usize, start: i64) -> Self {
        Self { column, range: KeyRange { start, ..KeyRange::ALL } }
    }

    /// The intersection of those of `bounds` that are on `column`.
    pub fn intersect(bounds: &[Self], column: usize) -> KeyRange {
        let ranges = bounds.iter().filter(|bound| bound.column == column).map(|bound| bound.range);
        ranges.fold(KeyRange::ALL, KeyRange::intersect)
    }
}

/// Expectations per key of a range, whether or not the key occurs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KeyMoments {
    pub row_count: f64,
    /// The probability that the key has a row.
    pub presence: f64,
}

impl KeyMoments {
    /// Divides each moment by that of `input`, or gives 0 where that is 0.
    pub fn divide_by(self, input: Self) -> Self {
        let divide =
            |numerator: f64, denominator: f64| if denominator > 0.0 { numerator / denominator } else { 0.0 };
        Self {
            row_count: divide(self.row_count, input.row_count),
            presence: divide(self.presence, input.presence),
        }
    }
}

/// Column 0 is the key. No operator removes a column, so an index stays valid downstream.
#[derive(Clone)]
pub struct Lineage(Arc<LineageNode>);

struct LineageNode {
    operator: LineageOperator,
    /// A hash of the whole expression.
    id: u64,
    column_count: usize,
    outer_join_count: u32,
    is_detailed: bool,
    cache: Arc<MomentCache>,
}

/// The moments that the tasks of a run have computed, by lineage and bucket.
pub type MomentCache = Mutex<HashMap<(u64, BucketId), KeyMoments>>;

/// Fractions are stored as their bits, to be hashed.
#[derive(Hash)]
enum LineageOperator {
    Scan(Arc<TableSource>),
    Filter {
        input: Lineage,
        bound: ColumnBound,
    },
    DropKeys {
        input: Lineage,
        keys: Vec<i64>,
    },
    /// The rows above `threshold` in `column`, and those equal to it whose key is below `key_limit`.
    TopN {
        input: Lineage,
        column: usize,
        threshold: i64,
        key_limit: u64,
    },
    /// Has the columns of `streamed`, then those of `build_input`.
    Join {
        streamed: Lineage,
        build_input: Lineage,
        is_outer: bool,
    },
    /// Appends a count and a sum, whose terms have this standard deviation relative to their mean.
    Aggregate {
        input: Lineage,
        deviation: u64,
        /// The column that it sums, and the range of that column's scores in `input`.
        summed_column: Option<ColumnBound>,
        /// The columns that its salt hashes. The rows of all salts count as one.
        salted_columns: Option<Vec<usize>>,
    },
    /// Deduplicates the combinations of `columns`, or their hashes modulo `modulus`.
    Distinct {
        input: Lineage,
        columns: Vec<usize>,
        modulus: Option<u64>,
    },
    /// Appends the rank within the key, by descending `order_column`.
    Rank {
        input: Lineage,
        order_column: usize,
    },
}

impl Hash for Lineage {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

impl Lineage {
    /// All rows and columns of a table.
    pub fn from_table(source: &Arc<TableSource>, cache: &Arc<MomentCache>) -> Self {
        let operator = LineageOperator::Scan(Arc::clone(source));
        Self(Arc::new(LineageNode {
            id: operator.get_id(),
            operator,
            column_count: source.columns.len(),
            outer_join_count: 0,
            is_detailed: false,
            cache: Arc::clone(cache),
        }))
    }

    /// The index that the next appended column gets.
    pub fn column_count(&self) -> usize {
        self.0.column_count
    }

    /// The number of bits of `HistogramBucket::unmatched_mask` in use.
    pub fn outer_join_count(&self) -> u32 {
        self.0.outer_join_count
    }

    /// The rows within `bound`.
    pub fn filter_rows(&self, bound: ColumnBound) -> Self {
        self.append_operator(LineageOperator::Filter { input: self.clone(), bound }, 0)
    }

    /// About `fraction` of each key's rows, as one task of a scan has them.
    pub fn sample_rows(&self, fraction: f64) -> Self {
        let rounded_fraction = libm::exp2((libm::log2(fraction) * FRACTION_STEPS).round() / FRACTION_STEPS);
        if rounded_fraction >= 1.0 {
            return self.clone();
        }
        let range = KeyRange { start: 0, end: (rounded_fraction * SCORE_COUNT).ceil() as i64 };
        self.filter_rows(ColumnBound { column: POSITION_COLUMN, range })
    }

    /// Removes the rows of `keys`.
    pub fn drop_keys(&self, keys: Vec<i64>) -> Self {
        self.append_operator(LineageOperator::DropKeys { input: self.clone(), keys }, 0)
    }

    /// The rows above `threshold` in `column`, and those equal to it whose key is below `key_limit`.
    pub fn keep_top(&self, column: usize, threshold: i64, key_limit: f64) -> Self {
        self.append_operator(
            LineageOperator::TopN { input: self.clone(), column, threshold, key_limit: key_limit.to_bits() },
            0,
        )
    }

    /// Joins on the key. The `unmatched_mask` has the bits of `self`, then of `build_input`, then of this join.
    pub fn join_on_key(&self, build_input: &Self, is_outer: bool) -> Self {
        let operator =
            LineageOperator::Join { streamed: self.clone(), build_input: build_input.clone(), is_outer };
        Self(Arc::new(LineageNode {
            outer_join_count: self.outer_join_count() + build_input.outer_join_count() + u32::from(is_outer),
            is_detailed: self.0.is_detailed || build_input.0.is_detailed,
            ..self.create_parent(operator, build_input.column_count())
        }))
    }

    /// One row per key, with a count and then a sum of `summed_column`, whose terms have `deviation` relative to their mean.
    /// It represents one row per salt if the salt is a hash of `salted_columns`.
    pub fn aggregate_rows(
        &self,
        deviation: f64,
        summed_column: Option<ColumnBound>,
        salted_columns: Option<Vec<usize>>,
    ) -> Self {
        self.append_operator(
            LineageOperator::Aggregate {
                input: self.clone(),
                deviation: deviation.to_bits(),
                summed_column,
                salted_columns,
            },
            2,
        )
    }

    /// The real rows that each row represents in `bucket_id`, whose keys have `salt_count` salts.
    pub fn count_salted_rows(&self, bucket_id: BucketId, salt_count: u64) -> f64 {
        let LineageOperator::Aggregate { input, salted_columns: Some(columns), .. } = &self.0.operator else {
            return 1.0;
        };
        let groups = input.deduplicate_rows(columns, Some(salt_count)).get_moments(bucket_id);
        (groups.row_count / groups.presence).max(1.0)
    }

    /// One row per combination of the key and `columns`, or of the key and their hash modulo `modulus`.
    pub fn deduplicate_rows(&self, columns: &[usize], modulus: Option<u64>) -> Self {
        self.append_operator(
            LineageOperator::Distinct { input: self.clone(), columns: columns.to_vec(), modulus },
            0,
        )
    }

    /// Appends each row's rank within its key, by descending `order_column`.
    pub fn append_rank(&self, order_column: usize) -> Self {
        self.append_operator(LineageOperator::Rank { input: self.clone(), order_column }, 1)
    }

    /// The same relation, evaluated with the upper tail of each key's row count resolved.
    pub fn with_detail(&self) -> Self {
        let operator =
            LineageOperator::Filter { input: self.clone(), bound: ColumnBound::at_least(0, i64::MIN) };
        Self(Arc::new(LineageNode { is_detailed: true, ..self.create_parent(operator, 0) }))
    }

    fn append_operator(&self, operator: LineageOperator, added_column_count: usize) -> Self {
        Self(Arc::new(self.create_parent(operator, added_column_count)))
    }

    fn create_parent(&self, operator: LineageOperator, added_column_count: usize) -> LineageNode {
        let column_count = self.column_count() + added_column_count;
        LineageNode {
            id: operator.get_id(),
            operator,
            column_count,
            cache: Arc::clone(&self.0.cache),
            ..*self.0
        }
    }

    /// The moments of the keys of `range`, counting only rows whose mask equals `unmatched_mask`.
    pub fn get_moments(&self, bucket_id @ (range, unmatched_mask): BucketId) -> KeyMoments {
        let mut cache = self.0.cache.lock().unwrap_or_else(PoisonError::into_inner);
        *cache.entry((self.0.id, bucket_id)).or_insert_with(|| {
            let mut sources = Vec::new();
            let mut boundaries = BTreeSet::from([range.start, range.end]);
            self.collect_sources(&mut sources, &mut boundaries);
            let boundaries = Vec::from_iter(boundaries.range(range.start..=range.end).copied());
            let mut moments = KeyMoments::default();
            for &[start, end] in boundaries.array_windows() {
                let subrange = KeyRange { start, end };
                let components = split_into_components(&sources, subrange);
                let weight = subrange.span() / range.span();
                let count_rows = |draws: &mut KeyDraws| {
                    let row_count = self.count_key_rows(draws, &components, &[], None);
                    if draws.unmatched_mask == unmatched_mask { row_count } else { 0.0 }
                };
                KeyDraws::enumerate_outcomes(
                    subrange,
                    self.0.is_detailed,
                    count_rows,
                    |row_count, probability| {
                        moments.row_count += weight * probability * row_count;
                        moments.presence += weight * probability * row_count.min(1.0);
                    },
                );
            }
            moments
        })
    }

    /// Adds the tables, and the `boundaries` between which all keys have the same distribution.
    fn collect_sources<'a>(&'a self, sources: &mut Vec<&'a TableSource>, boundaries: &mut BTreeSet<i64>) {
        match &self.0.operator {
            LineageOperator::Scan(source)
                if sources.iter().any(|existing| std::ptr::eq(*existing, &**source)) => {}
            LineageOperator::Scan(source) => {
                sources.push(source);
                boundaries.extend(&source.boundaries);
            }
            LineageOperator::DropKeys { keys, .. } => {
                boundaries.extend(keys.iter().flat_map(|&key| [key, key.saturating_add(1)]))
            }
            _ => {}
        }
        self.0.operator.get_inputs().for_each(|input| input.collect_sources(sources, boundaries));
    }

    /// The fraction of the key's rows that count as below `key_limit`. It is 0 or 1 in a range of several keys.
    fn draw_key_below(&self, draws: &mut KeyDraws, key_limit: f64) -> f64 {
        match &self.0.operator {
            LineageOperator::Scan(source) => source.draw_key_between(draws, [f64::NEG_INFINITY, key_limit]),
            operator => {
                operator.get_inputs().next().map_or(0.0, |input| input.draw_key_below(draws, key_limit))
            }
        }
    }

    /// `TableSource::find_sum_quantile` in the table that `summed_column` is from. `None` for a computed column.
    fn find_sum_quantile(&self, range: KeyRange, summed_column: ColumnBound) -> Option<f64> {
        let column = summed_column.column;
        match &self.0.operator {
            _ if !(1..self.column_count()).contains(&column) => None,
            LineageOperator::Scan(source) => source.find_sum_quantile(range, column, summed_column.range),
            LineageOperator::Join { streamed, build_input, .. } if column >= streamed.column_count() => {
                build_input.find_sum_quantile(
                    range,
                    ColumnBound { column: column - streamed.column_count(), ..summed_column },
                )
            }
            operator => operator.get_inputs().next()?.find_sum_quantile(range, summed_column),
        }
    }

    /// The key's rows within `bounds`, or with `columns` the distinct combinations of those in such rows.
    fn count_key_rows(
        &self,
        draws: &mut KeyDraws,
        components: &[PoissonComponent],
        bounds: &[ColumnBound],
        columns: Option<&[usize]>,
    ) -> f64 {
        let count_within = |input: &Self, draws: &mut KeyDraws, bound| {
            input.count_key_rows(draws, components, &[bounds, &[bound]].concat(), columns)
        };
        match &self.0.operator {
            LineageOperator::Scan(source) => source.count_key_rows(draws, components, bounds, columns),
            LineageOperator::Filter { input, bound } => count_within(input, draws, *bound),
            LineageOperator::DropKeys { keys, .. }
                if !draws.range.is_null() && keys.contains(&draws.range.start) =>
            {
                0.0
            }
            LineageOperator::DropKeys { input, .. } => {
                input.count_key_rows(draws, components, bounds, columns)
            }
            LineageOperator::TopN { input, column, threshold, key_limit } => {
                let tie_fraction = input.draw_key_below(draws, f64::from_bits(*key_limit));
                let weighted_thresholds =
                    [(*threshold, tie_fraction), (threshold.saturating_add(1), 1.0 - tie_fraction)];
                let weighted_thresholds = weighted_thresholds.into_iter().filter(|&(_, weight)| weight > 0.0);
                weighted_thresholds
                    .map(|(start, weight)| {
                        weight * count_within(input, draws, ColumnBound::at_least(*column, start))
                    })
                    .sum()
            }
            LineageOperator::Join { streamed, build_input, is_outer } => {
                let offset = streamed.column_count();
                let is_build_column = |column: usize| (offset..POSITION_COLUMN).contains(&column);
                let (mut build_bounds, streamed_bounds): (Vec<ColumnBound>, Vec<_>) =
                    bounds.iter().partition(|bound| is_build_column(bound.column));
                build_bounds.iter_mut().for_each(|bound| bound.column -= offset);
                let (mut build_columns, streamed_columns): (Vec<usize>, Vec<_>) =
                    columns.unwrap_or_default().iter().partition(|&&column| is_build_column(column));
                build_columns.iter_mut().for_each(|column| *column -= offset);

                let row_count = streamed.count_key_rows(
                    draws,
                    components,
                    &streamed_bounds,
                    columns.and(Some(&streamed_columns)),
                );
                if row_count == 0.0 {
                    return 0.0;
                }
                let streamed_mask = std::mem::take(&mut draws.unmatched_mask);
                if draws.range.is_null()
                    || *is_outer && build_input.count_key_rows(draws, components, &[], None) == 0.0
                {
                    draws.unmatched_mask = streamed_mask
                        | u64::from(*is_outer).unbounded_shl(self.outer_join_count().saturating_sub(1));
                    let keeps_nulls = build_bounds.iter().all(|bound| bound.range.start == i64::MIN);
                    return if *is_outer && keeps_nulls { row_count } else { 0.0 };
                }
                let match_count = build_input.count_key_rows(
                    draws,
                    components,
                    &build_bounds,
                    columns.and(Some(&build_columns)),
                );
                draws.unmatched_mask =
                    streamed_mask | draws.unmatched_mask.unbounded_shl(streamed.outer_join_count());
                row_count * match_count
            }
            LineageOperator::Aggregate { input, deviation, summed_column, .. } => {
                let count_column = input.column_count();
                let mut input_bounds = bounds.to_vec();
                input_bounds.retain(|bound| !(count_column..POSITION_COLUMN).contains(&bound.column));
                let row_count = input.count_key_rows(draws, components, &input_bounds, None);
                if row_count == 0.0 {
                    return 0.0;
                }
                let counts = ColumnBound::intersect(bounds, count_column);
                let has_count = (counts.start..counts.end).contains(&(row_count.round() as i64));
                let sums = ColumnBound::intersect(bounds, count_column + 1);
                let standard_deviation = (f64::from_bits(*deviation) * row_count.sqrt()).max(1e-9);
                let quantiles = [sums.start, sums.end]
                    .map(|sum| normal_cdf((sum as f64 / SUM_SCALE - row_count) / standard_deviation));
                let variable = RandomVariable::default().derive_child(*deviation);
                // A join can multiply a single key's rows, so use the real or the more probable outcome, not the mean.
                let has_sum = if draws.range.span() == 1.0 {
                    match summed_column.and_then(|column| input.find_sum_quantile(draws.range, column)) {
                        Some(quantile) if quantiles[0] < quantiles[1] => {
                            f64::from((quantiles[0]..=quantiles[1]).contains(&quantile))
                        }
                        _ => (quantiles[1] - quantiles[0]).round(),
                    }
                } else {
                    draws.count_between(variable, 1.0, 1.0, quantiles)
                };
                row_count.min(1.0) * has_sum * f64::from(has_count)
            }
            LineageOperator::Distinct { input, columns: distinct_columns, modulus } => {
                let count =
                    input.count_key_rows(draws, components, bounds, columns.or(Some(distinct_columns)));
                modulus.map_or(count, |modulus| estimate_distinct_count(modulus as f64, count))
            }
            LineageOperator::Rank { input, order_column } => {
                let rank_column = input.column_count();
                let mut input_bounds = bounds.to_vec();
                input_bounds.retain(|bound| bound.column != rank_column);
                let columns = columns.filter(|columns| !columns.contains(&rank_column));
                let selected_count = input.count_key_rows(draws, components, &input_bounds, columns);
                if input_bounds.len() == bounds.len() || selected_count == 0.0 {
                    return selected_count;
                }
                // The rows within the bounds on the order have consecutive ranks.
                let (scores, ranks) = (
                    ColumnBound::intersect(bounds, *order_column),
                    ColumnBound::intersect(bounds, rank_column),
                );
                let [first_rank, last_rank] = [scores.end, scores.start].map(|start| match start {
                    i64::MAX => 0.0,
                    _ => input.count_key_rows(
                        draws,
                        components,
                        &[ColumnBound::at_least(*order_column, start)],
                        None,
                    ),
                });
                let retained_count = (last_rank.min(ranks.end as f64 - 1.0)
                    - first_rank.max(ranks.start as f64 - 1.0))
                .max(0.0);
                let count = selected_count * retained_count / (last_rank - first_rank).max(selected_count);
                if columns.is_some() { count.max(retained_count.min(selected_count).min(1.0)) } else { count }
            }
        }
    }
}

impl LineageOperator {
    fn get_id(&self) -> u64 {
        std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new().hash_one(self)
    }

    fn get_inputs(&self) -> impl Iterator<Item = &Lineage> {
        let inputs = match self {
            Self::Scan(_) => [None, None],
            Self::Join { streamed, build_input, .. } => [Some(streamed), Some(build_input)],
            Self::Filter { input, .. }
            | Self::DropKeys { input, .. }
            | Self::TopN { input, .. }
            | Self::Aggregate { input, .. }
            | Self::Distinct { input, .. }
            | Self::Rank { input, .. } => [Some(input), None],
        };
        inputs.into_iter().flatten()
    }
}
