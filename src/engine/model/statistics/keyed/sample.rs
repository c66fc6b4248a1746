//! Generates synthetic rows that match given statistics, as input for the real codec.

use std::sync::Arc;

use super::column::VALUE_CARDINALITY;
use super::{ColumnDependency, ColumnDomain, ColumnStatistics, HistogramBucket, KeyedRows};
use crate::datasource::Datum;
use crate::engine::model::statistics::random::{GOLDEN_RATIO, SeededRng};
use crate::row::{FieldValue, RowGenerator, UnsafeArrayBuilder, UnsafeRow, UnsafeRowWriter};
use crate::scenario::Table;

/// A sorted sample has this many segments, from evenly spaced positions in the input.
const SEGMENT_COUNT: f64 = 8.0;
/// Longer lists and payloads are truncated so that one row does not fill the sample. The ratio is unaffected.
const MAX_LIST_BYTES: f64 = 4096.0;
const MAX_PAYLOAD_BYTES: u64 = 64 << 10;
/// A sum of more sampled values is approximated by a multiple of a sum of this many.
const MAX_TERM_COUNT: f64 = 32.0;
/// A key that draws from fewer distinct rows than this repeats them within a block.
const MAX_REPEATED_ROWS: f64 = 256.0;

/// The parameters that determine the values of one synthetic row.
#[derive(Clone, Copy)]
pub struct RowSeed<'a> {
    pub bucket: &'a HistogramBucket,
    pub key: i64,
    /// The index of the streamed row. `match_index` selects one of its join matches.
    row_index: u64,
    match_index: u64,
    rank: u64,
    /// The number of consecutive rows with this key.
    run_length: u64,
}

/// Samples the keys of consecutive rows.
pub struct KeySampler<'a> {
    statistics: &'a KeyedRows,
    is_sorted: bool,
    /// Per bucket, the inclusive prefix sum of the weights.
    cumulative_weights: Vec<f64>,
    random: SeededRng,
    current: Option<RowSeed<'a>>,
    remaining_row_count: u64,
    segment_index: f64,
}

impl<'a> KeySampler<'a> {
    /// Buckets are weighted by bytes.
    pub fn new(statistics: &'a KeyedRows, is_sorted: bool) -> Self {
        let has_lists = statistics.has_lists();
        let weights = statistics.buckets.iter().scan(0.0, |sum, bucket| {
            let bytes = statistics.estimate_row_bytes(bucket);
            let sampled_bytes = if has_lists { bytes.min(MAX_LIST_BYTES) } else { bytes };
            *sum += bucket.row_count()
                * if is_sorted { bytes } else { bytes / sampled_bytes / bucket.run_length };
            Some(*sum)
        });
        let weights = weights.collect();
        let random = SeededRng::new(0);
        Self {
            statistics,
            is_sorted,
            cumulative_weights: weights,
            random,
            current: None,
            remaining_row_count: 0,
            segment_index: -1.0,
        }
    }

    /// Samples the next row. `progress` is the fraction of the sample generated so far.
    pub fn next_seed(&mut self, progress: f64) -> RowSeed<'a> {
        let segment_index = (progress * SEGMENT_COUNT).floor();
        let is_new_segment =
            self.is_sorted && std::mem::replace(&mut self.segment_index, segment_index) != segment_index;
        let row_index = self.current.map_or(0, |previous| previous.row_index + 1);
        let seed = match self.current {
            Some(previous) if self.remaining_row_count > 0 && !is_new_segment => {
                let match_index =
                    if previous.match_index + 1 < self.random.round_stochastic(previous.bucket.fanout) {
                        previous.match_index + 1
                    } else {
                        0
                    };
                RowSeed {
                    row_index: if match_index == 0 { row_index } else { previous.row_index },
                    match_index,
                    rank: previous.rank + 1,
                    ..previous
                }
            }
            Some(previous) if self.is_sorted && !is_new_segment => {
                let gap =
                    (previous.bucket.range.span() / previous.bucket.distinct_key_count() - 1.0).max(0.0);
                let gap = -gap * libm::log(1.0 - self.random.next_uniform());
                let key = previous.key.saturating_add(1 + self.random.round_stochastic(gap.min(1e17)) as i64);
                self.begin_key(previous.bucket, key, row_index)
            }
            _ if self.is_sorted => {
                let (bucket, position) = self.find_bucket((segment_index + 0.5) / SEGMENT_COUNT);
                self.begin_key(
                    bucket,
                    bucket.range.start + (position * bucket.range.span()) as i64,
                    row_index,
                )
            }
            _ => {
                let quantile = self.random.next_uniform();
                let (bucket, position) = self.find_bucket(quantile);
                // Unique keys must not collide, so they follow a non-repeating low-discrepancy sequence.
                let position = if bucket.frequency.is_unique() {
                    (row_index as f64 * GOLDEN_RATIO).fract()
                } else {
                    position
                };
                let candidate_count = bucket.key_count.ceil();
                let index = (position * candidate_count).floor();
                let offset = (index + SeededRng::new(index as u64).next_uniform()) * bucket.range.span()
                    / candidate_count;
                let key = if bucket.key_count < 1.0 {
                    self.find_representative_key(bucket)
                } else {
                    bucket.range.start + offset as i64
                };
                self.begin_key(bucket, key, row_index)
            }
        };
        self.remaining_row_count -= 1;
        *self.current.insert(seed)
    }

    fn begin_key(&mut self, bucket: &'a HistogramBucket, key: i64, row_index: u64) -> RowSeed<'a> {
        let run_count = if self.is_sorted {
            1 + self.random.next_poisson((bucket.frequency.mean_if_present() - 1.0).max(0.0))
        } else {
            1
        };
        self.remaining_row_count = self.random.round_stochastic(run_count as f64 * bucket.run_length).max(1);
        RowSeed { bucket, key, row_index, match_index: 0, rank: 1, run_length: self.remaining_row_count }
    }

    /// A stream has all or none of a key, so buckets whose key counts sum to 1 map to the same key.
    fn find_representative_key(&self, bucket: &HistogramBucket) -> i64 {
        let (mut key, mut fraction) = (0, 1.0);
        for other in self.statistics.buckets.iter().filter(|other| other.key_count < 1.0 && !other.is_null())
        {
            if fraction >= 1.0 {
                (key, fraction) = (other.range.start, fraction - 1.0);
            }
            fraction += other.key_count;
            if other.id() == bucket.id() {
                break;
            }
        }
        key
    }

    /// The bucket at `quantile` of the total weight, and the fractional position within it.
    fn find_bucket(&self, quantile: f64) -> (&'a HistogramBucket, f64) {
        let weight = quantile * self.cumulative_weights[self.cumulative_weights.len() - 1];
        let index = self
            .cumulative_weights
            .partition_point(|&sum| sum <= weight)
            .min(self.cumulative_weights.len() - 1);
        let start_weight = if index == 0 { 0.0 } else { self.cumulative_weights[index - 1] };
        (
            &self.statistics.buckets[index],
            (weight - start_weight) / (self.cumulative_weights[index] - start_weight),
        )
    }
}

/// Generates row values from a [`RowSeed`].
#[derive(Default)]
pub struct RowSynthesizer {
    generators: Vec<(Arc<Table>, RowGenerator)>,
    scratch: Vec<u8>,
}

impl RowSynthesizer {
    /// Appends a row to `output` with the columns of `all_columns` at the indices `columns`.
    pub fn write_row(
        &mut self,
        all_columns: &[ColumnStatistics],
        columns: &[usize],
        seed: RowSeed<'_>,
        output: &mut Vec<u8>,
    ) {
        let mut row = UnsafeRowWriter::new(output, columns.len());
        for &index in columns {
            let column = &all_columns[index];
            let row_id = match column.dependency {
                ColumnDependency::Key | ColumnDependency::Row | ColumnDependency::SortOrder => seed.row_index,
                ColumnDependency::JoinMatch => {
                    (seed.key as u64).wrapping_mul(1_000_003).wrapping_add(seed.match_index)
                }
            };
            let mut random = SeededRng::new(row_id.wrapping_mul(64).wrapping_add(index as u64));
            match &column.domain {
                _ if column.is_null(seed.bucket) => row.write_null(),
                ColumnDomain::List(list) => {
                    let item_capacity =
                        MAX_LIST_BYTES / (8.0 + list.item.estimate_variable_bytes(seed.bucket));
                    // A set is sampled with duplicates. One that fits is not truncated, as full sets are equal.
                    let cardinality = list.item.estimate_values_per_key(seed.bucket);
                    let max_item_count = if list.is_set && cardinality <= 2.0 * item_capacity {
                        8.0 * cardinality
                    } else {
                        item_capacity
                    };
                    let item_count = match list.estimate_item_count(seed.bucket) {
                        0.0 => 0,
                        _ => (1 + random.next_poisson((seed.bucket.item_count - 1.0).max(0.0)))
                            .min(list.max_item_count)
                            .min(max_item_count.ceil() as u64),
                    };
                    let mut builder = UnsafeArrayBuilder::new(list.item.get_scalar_type(), list.is_set);
                    (0..item_count)
                        .for_each(|_| builder.push(self.sample_value(&list.item, seed, &mut random)));
                    row.write_bytes_with(|output| {
                        if list.is_buffer {
                            UnsafeRowWriter::new(output, 1).write_bytes_with(|output| builder.write(output))
                        } else {
                            builder.write(output)
                        }
                    });
                }
                // All columns use the same sampled row, since their values may be correlated.
                ColumnDomain::FileColumn(file_column) if !column.is_key() => {
                    let row_count =
                        file_column.get_rows(seed.bucket.range).cardinality.estimate_in_window(1.0).round();
                    let value_id = if row_count < MAX_REPEATED_ROWS {
                        (seed.key as u64)
                            .wrapping_mul(row_count as u64)
                            .wrapping_add(row_id % row_count.max(1.0) as u64)
                    } else {
                        row_id
                    };
                    row.write_value(
                        self.resolve_value(column, seed.bucket, value_id as i64),
                        &column.get_scalar_type(),
                    );
                }
                _ => row.write_value(self.sample_value(column, seed, &mut random), &column.get_scalar_type()),
            }
        }
    }

    /// The value of `column` that `value_id` represents.
    pub fn resolve_value(
        &mut self,
        column: &ColumnStatistics,
        bucket: &HistogramBucket,
        value_id: i64,
    ) -> FieldValue<'_> {
        self.scratch.clear();
        match &column.domain {
            ColumnDomain::StringKeys(_) => {
                RowGenerator::write_string_key(value_id, &mut self.scratch);
                FieldValue::Bytes(&self.scratch)
            }
            ColumnDomain::Payloads(table) => {
                let cached = self.generators.iter().position(|(cached, _)| Arc::ptr_eq(cached, table));
                let index = cached.unwrap_or_else(|| {
                    self.generators
                        .push((Arc::clone(table), RowGenerator::new(&truncate_payloads(table), &[2])));
                    self.generators.len() - 1
                });
                self.generators[index].1.write_row(value_id as u64, &mut self.scratch);
                FieldValue::Bytes(UnsafeRow(&self.scratch).get_bytes(0))
            }
            ColumnDomain::FileKeys(keys) => keys.synthesize_key(value_id, &mut self.scratch),
            ColumnDomain::FileColumn(file_column) => file_column
                .get_sample(bucket.range)
                .get_value(value_id as u64)
                .map_or(FieldValue::Null, |datum| FieldValue::from_datum(datum, &mut self.scratch)),
            _ => FieldValue::Long(value_id),
        }
    }

    fn sample_value(
        &mut self,
        column: &ColumnStatistics,
        seed: RowSeed<'_>,
        random: &mut SeededRng,
    ) -> FieldValue<'_> {
        let sample_item_count = |random: &mut SeededRng| {
            (1 + random.next_poisson((seed.bucket.item_count - 1.0).max(0.0))) as f64
        };
        let value_id =
            match column.domain {
                _ if column.is_key() => seed.key,
                ColumnDomain::Count => sample_item_count(random) as i64,
                ColumnDomain::Sum => {
                    let count = sample_item_count(random);
                    let noise = if count < 2.0 {
                        random.next_uniform() - 0.5
                    } else {
                        random.next_normal() * (count / 12.0).sqrt()
                    };
                    ((count / 2.0 + noise) * VALUE_CARDINALITY as f64) as i64
                }
                ColumnDomain::FileSum(ref file_column) => {
                    let sample = file_column.get_sample(seed.bucket.range);
                    let count = sample_item_count(random);
                    let terms = (0..count.min(MAX_TERM_COUNT) as u64)
                        .filter_map(|_| sample.get_value(random.next_bits()));
                    let sum = terms.fold(0, |sum: i64, term| {
                        if let Datum::Long(long) = term { sum.wrapping_add(*long) } else { sum }
                    });
                    sum.wrapping_mul((count / MAX_TERM_COUNT).ceil() as i64)
                }
                ColumnDomain::Rank => seed.rank as i64,
                ColumnDomain::Payloads(_) | ColumnDomain::FileColumn(_) => (random.next_bits() >> 1) as i64,
                _ if column.dependency == ColumnDependency::SortOrder => {
                    ((seed.rank as f64 - random.next_uniform()) / seed.run_length as f64
                        * column.estimate_cardinality(seed.bucket)) as i64
                }
                _ => (random.next_uniform() * column.estimate_cardinality(seed.bucket)) as i64,
            };
        self.resolve_value(column, seed.bucket, value_id)
    }
}

fn truncate_payloads(table: &Table) -> Table {
    let scale_bytes = |bytes: u64| {
        (u128::from(bytes) * u128::from(MAX_PAYLOAD_BYTES)
            / u128::from(table.payload_bytes.max(MAX_PAYLOAD_BYTES))) as u64
    };
    Table {
        payload_bytes: scale_bytes(table.payload_bytes),
        payload_random_bytes: scale_bytes(table.payload_random_bytes),
        min_payload_bytes: scale_bytes(table.min_payload_bytes),
        ..table.clone()
    }
}
