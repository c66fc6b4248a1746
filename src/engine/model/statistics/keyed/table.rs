//! A generated table's rows, from its definition alone.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::column::VALUE_CARDINALITY;
use super::payload::score_payload;
use super::source::ExactRows;
use super::{ColumnDomain, ColumnStatistics, HistogramBucket, KeyFrequency, KeyRange, KeyedRows};
use crate::datasource::KeyRows;
use crate::row::{RowGenerator, UnsafeRow};
use crate::scenario::{KeyType, Table};

/// Under a Zipf distribution, this many leading keys get one bucket each. Later buckets widen by 25% up to
/// `NARROW_BUCKET_KEY_LIMIT`, while single keys still skew a partition, and then by 50%.
const SINGLETON_BUCKET_COUNT: i64 = 12;
const NARROW_BUCKET_KEY_LIMIT: i64 = 256;
/// A key with this fraction of a table's rows is hot.
const HOT_KEY_FRACTION: f64 = 0.01;
/// A join multiplies a hot key's rows by its matches. Below this mean those vary by over 5%, so are counted.
const MAX_EXACT_MEAN: f64 = 400.0;
/// Counting takes one hash per row, so a larger table with random keys uses the mean instead.
const MAX_SEARCHED_ROWS: u64 = 2_000_000;

impl KeyedRows {
    /// The statistics of the rows `row_ids` of `table`, with all three columns.
    pub fn from_table(table: &Arc<Table>, row_ids: Range<u64>) -> Self {
        let row_count = (row_ids.end - row_ids.start) as f64;
        let null_fraction = table.null_per_million() as f64 / 1e6;
        let hot_fraction = (1.0 - null_fraction) * table.hot_per_million() as f64 / 1e6;
        let remaining_fraction = (1.0 - null_fraction - hot_fraction).max(0.0);
        let key_count = if table.unique_keys { table.rows } else { table.keys } as i64;

        let row_fraction = row_count / table.rows as f64;
        let create_bucket = |key_domain: KeyRange, fraction: f64| HistogramBucket {
            row_fraction,
            ..HistogramBucket::new(
                key_domain,
                KeyFrequency::poisson(row_count * fraction / key_domain.span()),
            )
        };
        let mut buckets = vec![create_bucket(KeyRange::NULL, null_fraction)];
        let mut start = 0;
        if hot_fraction > 0.0 {
            buckets.push(create_bucket(
                KeyRange::from_key(0),
                hot_fraction + remaining_fraction * compute_key_cdf(table, 1),
            ));
            start = 1;
        }
        if table.unique_keys {
            let range = KeyRange { start: start.max(row_ids.start as i64), end: row_ids.end as i64 };
            let bucket = HistogramBucket::new(
                KeyRange { start, end: key_count },
                KeyFrequency::bernoulli(remaining_fraction),
            );
            buckets.push(HistogramBucket { range, key_count: range.span(), ..bucket });
            start = key_count;
        }
        while start < key_count {
            let width = match start {
                _ if table.zipf == 0.0 => key_count,
                ..SINGLETON_BUCKET_COUNT => 1,
                SINGLETON_BUCKET_COUNT..NARROW_BUCKET_KEY_LIMIT => start / 4,
                _ => start / 2,
            };
            let end = start.saturating_add(width).min(key_count);
            buckets.push(create_bucket(
                KeyRange { start, end },
                remaining_fraction * (compute_key_cdf(table, end) - compute_key_cdf(table, start)),
            ));
            start = end;
        }

        let key = match table.key_type {
            KeyType::Long => ColumnDomain::Integers(key_count as u64),
            KeyType::String => ColumnDomain::StringKeys(key_count as u64),
        };
        let columns = ColumnStatistics::list_table_columns([
            key,
            ColumnDomain::Integers(VALUE_CARDINALITY),
            ColumnDomain::Payloads(Arc::clone(table)),
        ]);
        Self { columns, is_sorted: table.unique_keys, segment_count: 1, ..Self::default() }
            .with_buckets(buckets)
    }

    /// Gives each key of `exact_counts` a bucket with its exact row count. `self` is `row_ids` of `table`.
    pub fn with_exact_counts(
        self,
        table: &Table,
        row_ids: Range<u64>,
        exact_counts: &BTreeMap<i64, usize>,
    ) -> Self {
        let keys = Vec::from_iter(exact_counts.keys().copied());
        let fraction =
            if table.unique_keys { 1.0 } else { (row_ids.end - row_ids.start) as f64 / table.rows as f64 };
        let exact_buckets =
            exact_counts.iter().filter(|&(&key, _)| !table.unique_keys || row_ids.contains(&(key as u64)));
        let exact_buckets = exact_buckets.map(|(&key, &row_count)| {
            let frequency = KeyFrequency { mean: row_count as f64, probability: 1.0 }.downsample(fraction);
            HistogramBucket {
                row_fraction: fraction,
                is_scattered: true,
                is_counted: true,
                ..HistogramBucket::new(KeyRange::from_key(key), frequency)
            }
        });
        let mut buckets = Vec::from_iter(
            self.buckets.iter().flat_map(|bucket| bucket.exclude_keys(&keys)).chain(exact_buckets),
        );
        buckets.sort_by_key(HistogramBucket::id);
        self.with_buckets(buckets)
    }
}

/// The hot keys of a generated table, or none for a table in files.
pub fn list_hot_keys(table: &Table) -> impl Iterator<Item = i64> {
    let is_hot = |&key: &i64| {
        count_shared_rows(&[table], KeyRange::from_key(key)) > HOT_KEY_FRACTION * table.rows as f64
    };
    // No key is more frequent than the one before it.
    (0..).take_while(move |key| table.files.is_none() && is_hot(key))
}

/// Whether `key` has so few rows in `table` that its bucket needs their real count.
pub fn needs_exact_count(table: &Table, key: i64) -> bool {
    let mean = count_shared_rows(&[table], KeyRange::from_key(key));
    if table.unique_keys { mean == 0.0 } else { mean < MAX_EXACT_MEAN }
}

/// The rows of those of `keys` that are cheap to find in `table` and to retain.
pub fn find_exact_rows(table: &Table, keys: &BTreeSet<i64>) -> ExactRows {
    let key_count = if table.unique_keys { table.rows } else { table.keys };
    let get_mean = |key: i64| count_shared_rows(&[table], KeyRange::from_key(key));
    let is_row_id = |key: i64| table.unique_keys && get_mean(key) == 0.0;
    let keys = keys.range(..key_count as i64).filter(|&&key| {
        is_row_id(key) || table.rows <= MAX_SEARCHED_ROWS && get_mean(key) < KeyRows::MAX_SCORED_ROWS as f64
    });
    let mut exact_rows = ExactRows::from_iter(keys.map(|&key| (key, Vec::new())));
    let Some((&last_key, _)) = exact_rows.last_key_value() else { return exact_rows };
    let row_ids: Box<dyn Iterator<Item = u64>> = if exact_rows.keys().all(|&key| is_row_id(key)) {
        Box::new(Vec::from_iter(exact_rows.keys().map(|&key| key as u64)).into_iter())
    } else {
        Box::new(0..table.rows)
    };
    let generator = RowGenerator::new(table, &[1, 2]);
    let mut row = Vec::new();
    for id in row_ids {
        if let Some(rows) =
            generator.generate_key(id).filter(|&key| key <= last_key).and_then(|key| exact_rows.get_mut(&key))
        {
            row.clear();
            generator.write_row(id, &mut row);
            let row = UnsafeRow(&row);
            rows.push(vec![row.get_long(0), score_payload(table, row.get_bytes(1))]);
        }
    }
    exact_rows
}

/// Per key of `range`, the mean number of row ids that draw it in all of `tables`, which have the same seed.
/// The one row that `unique_keys` gives a key is not drawn.
pub fn count_shared_rows(tables: &[&Table], range: KeyRange) -> f64 {
    let get_extremes = |get_per_million: fn(&Table) -> u64| {
        let iter_fractions = || tables.iter().map(|table| get_per_million(table) as f64 / 1e6);
        (iter_fractions().fold(1.0, f64::min), iter_fractions().fold(0.0, f64::max))
    };
    let (min_null, max_null) = get_extremes(Table::null_per_million);
    let (min_hot, max_hot) = get_extremes(Table::hot_per_million);
    let row_count = tables.iter().map(|table| table.rows).min().unwrap_or(0) as f64;
    if range.is_null() {
        return row_count * min_null;
    }
    let first_table = tables[0];
    let end = tables.iter().map(|table| table.keys as i64).fold(range.end, i64::min).max(range.start);
    let drawn_fraction = if tables.iter().any(|table| table.unique_keys) {
        0.0
    } else if tables.iter().all(|table| table.zipf == 0.0) {
        // One draw gives the same key modulo each key count.
        let modulus =
            tables.iter().fold(1, |modulus, table| find_common_multiple(modulus, table.keys.into()));
        (end - range.start) as f64 / modulus as f64
    } else if tables.iter().all(|table| table.zipf == first_table.zipf && table.keys == first_table.keys) {
        compute_key_cdf(first_table, end) - compute_key_cdf(first_table, range.start)
    } else {
        0.0
    };
    let hot_fraction = if range.start == 0 { min_hot } else { 0.0 };
    row_count * (1.0 - max_null) * (hot_fraction + (1.0 - max_hot) * drawn_fraction) / range.span()
}

/// The least common multiple, or `u128::MAX` if it is larger.
fn find_common_multiple(left: u128, right: u128) -> u128 {
    let (mut divisor, mut remainder) = (left, right);
    while remainder > 0 {
        (divisor, remainder) = (remainder, divisor % remainder);
    }
    (left / divisor).saturating_mul(right)
}

/// The probability that a drawn key is below `key`: the inverse of the generator's formula.
fn compute_key_cdf(table: &Table, key: i64) -> f64 {
    if table.unique_keys {
        key as f64 / table.rows as f64
    } else {
        compute_zipf_cdf(key, table.keys, table.zipf)
    }
}

/// The probability that an ordinal that is drawn from `0..ordinal_count` with a Zipf `exponent` is below `ordinal`.
pub fn compute_zipf_cdf(ordinal: i64, ordinal_count: u64, exponent: f64) -> f64 {
    let (rank, last_rank) = (ordinal as f64 + 1.0, ordinal_count as f64 + 1.0);
    match exponent {
        0.0 => ordinal as f64 / ordinal_count as f64,
        1.0 => libm::log(rank) / libm::log(last_rank),
        _ => (libm::pow(rank, 1.0 - exponent) - 1.0) / (libm::pow(last_rank, 1.0 - exponent) - 1.0),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn row_and_key_counts_match_generator() {
        let base_table = Table { keys: 30_000, ..Table::new(50_000, 1) };
        let tables = [
            Table { zipf: 0.6, hot_share: 0.2, ..base_table.clone() },
            Table { zipf: 1.0, null_share: 0.1, ..base_table.clone() },
            Table { zipf: 1.3, ..base_table.clone() },
            Table { unique_keys: true, hot_share: 0.5, ..base_table.clone() },
            base_table,
        ];
        for table in tables.map(Arc::new) {
            let generator = RowGenerator::new(&table, &[0]);
            let statistics = KeyedRows::from_table(&table, table.get_row_id_range(0));
            let keys =
                table.get_row_id_range(0).map(|id| generator.generate_key(id)).collect::<HashSet<_>>().len()
                    as f64;
            assert_eq!(statistics.to_rows().total.count, table.rows);
            let estimated_count = statistics.estimate_key_growth(&[0]).total_key_count();
            assert!(
                (estimated_count - keys).abs() < 3.0 * keys.sqrt(),
                "{estimated_count} against {keys} in {table:?}"
            );
        }
    }
}
