//! A large generated table, from its declaration: independent columns whose distributions are known.

use std::sync::Arc;

use hashbrown::HashSet;

use super::column::{Column, ColumnBuilder};
use super::context::Context;
use super::distribution::ColumnDistribution;
use super::frequency::GroupFrequency;
use super::relation::{Extent, Operator, Properties, Relation, Visitor};
use super::restriction::{MAX_SELECTIVE_FRACTION, Restriction};
use super::rows::{Probes, RowInfo, Rows};
use crate::engine::model::statistics::random::{get_equidistributed_value, mix_bits, to_uniform};
use crate::row::expression::Expression;
use crate::row::{RowBatch, RowGenerator};
use crate::scenario::Table;

/// Finding the rows of a value takes one hash per row, so a larger table uses their expected number.
const MAX_SEARCHED_ROWS: u64 = 8_000_000;
/// A value with more rows than this is estimated to within 5% by their expected number.
const MAX_SEARCHED_VALUE_ROWS: f64 = 400.0;
/// A Zipf column's quantile is `1 - (1 - t)^TAIL_EXPONENT` for a uniform `t`, which oversamples its rare values.
const TAIL_EXPONENT: f64 = 1.5;

/// Some columns of a generated table.
pub struct GeneratedTable {
    table: Arc<Table>,
    /// Indexes in the table's schema.
    columns: Vec<usize>,
    /// For each of `columns`. `None` for a payload.
    distributions: Vec<Option<ColumnDistribution>>,
    /// The indexes in `columns` of those that have only some of their values, and those values.
    restrictions: Vec<(usize, Restriction)>,
    /// The expected number of rows within `restrictions`.
    row_count: f64,
    sample_row_count: usize,
}

/// A column of a [`GeneratedTable`] that another column is a copy of.
#[derive(Clone)]
pub struct ColumnOrigin {
    source: Arc<GeneratedTable>,
    /// The index in the columns of `source`.
    index: usize,
    /// Whether the operators in between process one row at a time, and so support [`Extent::RowIds`].
    pub is_row_wise: bool,
    /// Whether one of them is an aggregate.
    pub is_grouped: bool,
}

impl GeneratedTable {
    /// `sample_row_count` rows will represent `table`.
    pub fn new(table: &Arc<Table>, columns: &[usize], sample_row_count: usize) -> Arc<Self> {
        Self::with_restrictions(table, columns, Vec::new(), table.rows as f64, sample_row_count)
    }

    fn with_restrictions(
        table: &Arc<Table>,
        columns: &[usize],
        restrictions: Vec<(usize, Restriction)>,
        row_count: f64,
        sample_row_count: usize,
    ) -> Arc<Self> {
        let distributions = columns.iter().map(|&column| ColumnDistribution::new(table, column)).collect();
        Arc::new(Self {
            table: Arc::clone(table),
            columns: columns.to_vec(),
            distributions,
            restrictions,
            row_count,
            sample_row_count,
        })
    }

    /// Returns the scan of the table.
    pub fn into_relation(self: Arc<Self>, id: u64, properties: Properties) -> Arc<Relation> {
        let sample = self.synthesize_rows(0, self.row_count);
        Relation::new(id, Box::new(self), sample, properties)
    }

    /// The real values of the columns at `indexes` in the rows `row_ids`.
    fn generate_columns(&self, indexes: &[usize], row_ids: &[u64]) -> Vec<Column> {
        let (schema, columns) =
            (self.table.schema(), Vec::from_iter(indexes.iter().map(|&index| self.columns[index])));
        let (generator, mut batch) = (RowGenerator::new(&self.table, &columns), RowBatch::default());
        row_ids.iter().for_each(|&row_id| batch.push_with(|output| generator.write_row(row_id, output)));
        Rows::read_columns(
            &batch,
            &Vec::from_iter(columns.iter().map(|&column| schema[column].data_type.clone())),
        )
    }

    /// Batch `batch_index` of a low-discrepancy sequence of rows, shuffled, with weights that sum to `total_weight`.
    /// A selectivity has a much smaller error in such rows than in random ones.
    fn synthesize_rows(&self, batch_index: usize, total_weight: f64) -> Rows {
        let row_count = self.sample_row_count as u64;
        let mut points = Vec::from_iter(batch_index as u64 * row_count..(batch_index as u64 + 1) * row_count);
        points.sort_by_cached_key(|&point| mix_bits(point, 0));
        let list_quantiles = |dimension: usize| {
            let step = compute_sequence_step(dimension);
            // The jitter keeps the remainders of the values from following a pattern.
            let get_jitter = move |point: u64| mix_bits(dimension as u64 + 1, point) / row_count;
            points
                .iter()
                .map(move |&point| to_uniform(point.wrapping_mul(step).wrapping_add(get_jitter(point))))
        };
        let mut row_ids =
            Vec::from_iter(list_quantiles(0).map(|quantile| (quantile * self.table.rows as f64) as u64));
        let mut restricted_columns: Vec<Option<Column>> = vec![None; self.columns.len()];
        for (index, restriction) in &self.restrictions {
            let Some(distribution) = &self.distributions[*index] else { continue };
            let mut ordinals = Vec::new();
            for (row, mut quantile) in list_quantiles(self.columns[*index] + 1).enumerate() {
                if distribution.is_row_id() {
                    // One point in each of `row_count` equal intervals, so that no row is drawn twice.
                    let point = points[row];
                    quantile =
                        ((point % row_count) as f64 + to_uniform(mix_bits(0, point))) / row_count as f64;
                }
                let ordinal = restriction.find_ordinal(distribution, quantile);
                if let Some(row_id) = ordinal.filter(|_| distribution.is_row_id()) {
                    row_ids[row] = row_id as u64;
                }
                ordinals.push(ordinal);
            }
            restricted_columns[*index] = Some(distribution.create_column(&ordinals));
        }
        let mut infos = Vec::from_iter(points.iter().map(|&point| RowInfo::new(1.0, 0, point as u32)));
        let mut scratch = Vec::new();
        let synthesize_column = |(index, distribution): (usize, &Option<ColumnDistribution>)| {
            if let Some(column) = restricted_columns[index].take() {
                return column;
            }
            let Some(distribution) = distribution else {
                return self.generate_columns(&[index], &row_ids).swap_remove(0);
            };
            let (mut builder, mut item_index) =
                (ColumnBuilder::new(distribution.get_data_type()), batch_index as u64 * u64::from(u32::MAX));
            let mut draw_item_quantile = || {
                item_index += 1;
                get_equidistributed_value(item_index)
            };
            for ((mut quantile, info), &row_id) in
                list_quantiles(self.columns[index] + 1).zip(&mut infos).zip(&row_ids)
            {
                if distribution.has_long_tail() && !distribution.is_array() {
                    info.weight *= libm::pow(1.0 - quantile, TAIL_EXPONENT - 1.0);
                    quantile = 1.0 - libm::pow(1.0 - quantile, TAIL_EXPONENT);
                }
                builder.push(distribution.synthesize_value(
                    quantile,
                    row_id,
                    &mut draw_item_quantile,
                    &mut scratch,
                ));
            }
            builder.finish()
        };
        let columns = self.distributions.iter().enumerate().map(synthesize_column).collect();
        let mut rows = Rows { columns, infos };
        rows.normalize_weights(total_weight);
        rows
    }

    /// The rows with `values` in the columns at the given indexes, each of which has a scalar distribution.
    fn count_values(&self, values: &[(usize, &Column)], probe_count: usize) -> Vec<GroupFrequency> {
        // For each probe, its probability, and the row id that a unique column requires.
        let mut matches = vec![(1.0, None); probe_count];
        for &(index, column) in values {
            let Some(distribution) = &self.distributions[index] else { continue };
            for ((probability, row_id), value_match) in
                matches.iter_mut().zip(distribution.match_values(column))
            {
                let is_conflict =
                    row_id.is_some() && value_match.row_id.is_some() && *row_id != value_match.row_id;
                *probability *= value_match.probability * f64::from(!is_conflict);
                *row_id = value_match.row_id.or(*row_id);
            }
        }
        let to_frequency = |(probability, row_id): (f64, Option<u64>)| match row_id {
            Some(_) => GroupFrequency::single_row(probability),
            None => GroupFrequency::poisson(probability * self.table.rows as f64),
        };
        matches.into_iter().map(to_frequency).collect()
    }
}

impl Operator for Arc<GeneratedTable> {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        let is_scalar =
            |index: usize| self.distributions[index].as_ref().is_some_and(|column| !column.is_array());
        let values =
            probes.columns.iter().copied().zip(&probes.values.columns).filter(|&(index, _)| is_scalar(index));
        let frequencies = self.count_values(&Vec::from_iter(values), probes.key_count());
        relation.restrict_frequencies(
            context,
            &probes.map_columns(|index| (!is_scalar(index)).then_some(index)),
            frequencies,
        )
    }

    fn stream_rows(&self, _: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        match extent {
            Extent::Extended(mut factor) => {
                if !self.restrictions.is_empty() {
                    factor = factor.min(self.row_count as usize / self.sample_row_count).max(1);
                }
                (0..factor)
                    .for_each(|index| visit(self.synthesize_rows(index, self.row_count / factor as f64)));
            }
            Extent::RowIds(row_ids) => visit(Rows {
                columns: self.generate_columns(&Vec::from_iter(0..self.columns.len()), row_ids),
                infos: row_ids.iter().map(|&row_id| RowInfo::new(1.0, 0, row_id as u32)).collect(),
            }),
            Extent::Sample | Extent::All => return false,
        }
        true
    }

    fn restrict_scan(&self, conjuncts: &[&Expression<usize>]) -> Option<Arc<Relation>> {
        let (mut restrictions, mut fraction, mut has_row_id) = (Vec::new(), 1.0_f64, false);
        for (index, distribution) in self.distributions.iter().enumerate() {
            let Some(distribution) = distribution else { continue };
            // Columns of row ids are not independent, so only one of them is restricted.
            if distribution.is_array() || (has_row_id && distribution.is_row_id()) {
                continue;
            }
            if let Some(restriction) = Restriction::new(distribution, index, conjuncts)
                && restriction.probability < 1.0 - 1e-9
            {
                has_row_id |= distribution.is_row_id();
                fraction *= restriction.probability;
                restrictions.push((index, restriction));
            }
        }
        (fraction > 0.0 && fraction < MAX_SELECTIVE_FRACTION).then(|| {
            let row_count = fraction * self.table.rows as f64;
            // More sampled rows than real ones would each count as a group.
            let sample_row_count = self.sample_row_count.min(row_count.round() as usize).max(1);
            GeneratedTable::with_restrictions(
                &self.table,
                &self.columns,
                restrictions,
                row_count,
                sample_row_count,
            )
            .into_relation(0, Properties::default())
        })
    }

    fn trace_column(&self, index: usize) -> Option<ColumnOrigin> {
        self.distributions[index].as_ref()?;
        Some(ColumnOrigin { source: Arc::clone(self), index, is_row_wise: true, is_grouped: false })
    }
}

impl ColumnOrigin {
    /// The distribution of the column's values, or of its items if it is an array.
    pub fn get_distribution(&self) -> &ColumnDistribution {
        self.source.distributions[self.index].as_ref().expect("only a column with a distribution is traced")
    }

    /// The ids of the rows with one of `values`, and for each of those whether its rows were searched for.
    /// That is so if the column is unique, or if a join multiplies the value's few rows because it `is_hot`.
    pub fn find_row_ids(&self, values: &Column, is_hot: impl Fn(usize) -> bool) -> (Vec<u64>, Vec<bool>) {
        let (distribution, row_count) = (self.get_distribution(), self.source.table.rows);
        let (mut row_ids, mut ordinals, mut is_found) = (Vec::new(), HashSet::new(), Vec::new());
        for (probe, value_match) in distribution.match_values(values).into_iter().enumerate() {
            let is_searched = value_match.row_id.is_none()
                && is_hot(probe)
                && row_count <= MAX_SEARCHED_ROWS
                && value_match.probability * (row_count as f64) < MAX_SEARCHED_VALUE_ROWS;
            ordinals.extend(value_match.ordinal.filter(|_| is_searched));
            row_ids.extend(value_match.row_id);
            is_found.push(is_searched || value_match.row_id.is_some());
        }
        if !ordinals.is_empty() {
            let is_match = |&row_id: &u64| {
                distribution.generate_ordinal(row_id).is_some_and(|ordinal| ordinals.contains(&ordinal))
            };
            row_ids.extend((0..row_count).filter(is_match));
        }
        (row_ids, is_found)
    }
}

/// If every `(relation, columns)` copies the same columns of one generated table: that table's rows with `values`
/// in them, and whether any of the relations groups them. Their rows for a key are then not independent.
pub fn count_common_rows(
    sources: &[(&Relation, &[usize])],
    values: &Rows,
) -> Option<(Vec<GroupFrequency>, bool)> {
    let trace_columns = |&(relation, columns): &(&Relation, &[usize])| {
        columns.iter().map(|&column| relation.trace_column(column)).collect::<Option<Vec<_>>>()
    };
    let origins = sources.iter().map(trace_columns).collect::<Option<Vec<_>>>()?;
    let source = &origins[0].first()?.source;
    let is_same_column = |(origin, first_origin): (&ColumnOrigin, &ColumnOrigin)| {
        origin.source.table == source.table
            && origin.source.columns[origin.index] == source.columns[first_origin.index]
            && !origin.get_distribution().is_array()
    };
    origins.iter().all(|columns| columns.iter().zip(&origins[0]).all(is_same_column)).then(|| {
        let columns = Vec::from_iter(origins[0].iter().map(|origin| origin.index).zip(&values.columns));
        (
            source.count_values(&columns, values.len()),
            origins.iter().flatten().any(|origin| origin.is_grouped),
        )
    })
}

/// The fractional part of the square root of a prime, as a fraction of 2^64. Those of different dimensions
/// are rationally independent, so their multiples fill the unit cube evenly.
fn compute_sequence_step(dimension: usize) -> u64 {
    let mut primes =
        (2u32..).filter(|&number| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor)));
    let prime = primes.nth(dimension).expect("there are more primes than columns");
    (f64::from(prime).sqrt().fract() * u64::MAX as f64) as u64
}
