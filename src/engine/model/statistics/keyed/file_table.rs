//! Row statistics of file tables, derived from their profiles.

use std::ops::Range;
use std::sync::Arc;

use super::file_keys::{FileColumn, FileKeys, NumberedClass};
use super::source::POSITION_COLUMN;
use super::{ColumnDomain, ColumnStatistics, HistogramBucket, KeyFrequency, KeyRange, KeyedRows};
use crate::datasource::TableProfile;
use crate::numeric::estimate_distinct_count;

/// A file table whose keys have been mapped to ids.
pub struct FileStatistics {
    pub keys: Arc<FileKeys>,
    profile: Arc<TableProfile>,
    columns: Arc<[ColumnStatistics]>,
    row_count: f64,
    /// The table's row count divided by the profile's.
    scale: f64,
}

impl FileStatistics {
    /// `row_count` is the table's, after scaling.
    pub fn new(keys: FileKeys, row_count: u64) -> Self {
        let (profile, keys) = (Arc::clone(&keys.profile), Arc::new(keys));
        let value_domains = (0..profile.sample.columns.len()).map(|index| {
            ColumnDomain::FileColumn(FileColumn { keys: Arc::clone(&keys), index, is_bucketed_by_key: true })
        });
        let columns = ColumnStatistics::list_table_columns(
            [ColumnDomain::FileKeys(Arc::clone(&keys))].into_iter().chain(value_domains),
        );
        let scale = row_count as f64 / profile.row_count.max(1) as f64;
        Self { keys, profile, columns, row_count: row_count as f64, scale }
    }

    fn find_class(&self, range: KeyRange) -> Option<&NumberedClass> {
        self.keys.find_class(range.start).filter(|class| class.key_domain.intersect(range) == range)
    }

    /// The fraction of the ids in `range` that represent a key of this table.
    pub fn get_density(&self, range: KeyRange) -> f64 {
        self.find_class(range)
            .map_or(f64::from(range.is_null()), |class| class.key_count / class.key_domain.span())
    }

    /// The row count distribution of a key in `range`, as `(row_count, probability)`.
    pub fn list_row_counts(&self, range: KeyRange) -> Vec<(f64, f64)> {
        let Some(class) = self.find_class(range) else {
            return vec![(self.profile.null_key_count as f64 * self.scale, 1.0)];
        };
        let factor = self.scale / class.growth * self.get_density(range).max(1.0);
        class
            .class
            .get_row_counts()
            .map(|(row_count, probability)| (row_count * factor, probability))
            .collect()
    }

    /// The mean rows per value of `column` among a key's `row_count` rows, or per run for the position.
    /// The rows are those in a contiguous fraction `window` of the table.
    pub fn count_rows_per_value(&self, range: KeyRange, column: usize, row_count: f64, window: f64) -> f64 {
        if column == POSITION_COLUMN {
            return self.find_class(range).map_or(1.0, |range| range.class.row_count / range.class.run_count);
        }
        let cardinality =
            self.keys.get_sample(range.start).columns[column - 1].cardinality.estimate_in_window(window);
        row_count / estimate_distinct_count(cardinality, row_count)
    }

    /// Whether the class is a hot key with contiguous rows, which fills some tasks and is absent from others.
    fn is_contiguous(range: &NumberedClass) -> bool {
        range.key.is_some() && range.class.is_hot && range.class.run_count <= 2.0 * range.class.split_count
    }

    /// Whether scan tasks differ only in their row count.
    pub fn has_uniform_tasks(&self) -> bool {
        !self.profile.is_sorted && !self.keys.ranges.iter().any(Self::is_contiguous)
    }

    /// The statistics of the rows `row_ids`. Contiguous hot keys are assumed to come first in the table.
    pub fn estimate_scan(&self, row_ids: Range<u64>) -> KeyedRows {
        let scale = self.scale;
        let count_rows = |range: &NumberedClass| range.class.row_count * scale;
        let contiguous_row_count: f64 =
            self.keys.ranges.iter().filter(|range| Self::is_contiguous(range)).map(count_rows).sum();
        let get_mixed_position = |row_id: u64| {
            ((row_id as f64 - contiguous_row_count) / (self.row_count - contiguous_row_count).max(1.0))
                .clamp(0.0, 1.0)
        };
        let window = get_mixed_position(row_ids.start)..get_mixed_position(row_ids.end);
        let mut contiguous_end = 0.0;

        let null_count = self.profile.null_key_count as f64 * scale * (window.end - window.start);
        let buckets = self.keys.ranges.iter().filter_map(|range| {
            if !Self::is_contiguous(range) {
                return (!window.is_empty()).then(|| self.estimate_bucket(range, scale, &window));
            }
            let start = contiguous_end;
            contiguous_end += count_rows(range);
            let run_length = contiguous_end.min(row_ids.end as f64) - start.max(row_ids.start as f64);
            (run_length >= 0.5).then(|| HistogramBucket {
                run_length,
                row_fraction: run_length / count_rows(range),
                ..HistogramBucket::new(range.key_domain, KeyFrequency::bernoulli(1.0))
            })
        });
        let statistics = KeyedRows {
            columns: Arc::clone(&self.columns),
            is_sorted: self.profile.is_sorted,
            segment_count: 1,
            ..KeyedRows::default()
        };
        let row_fraction = window.end - window.start;
        statistics.with_buckets(
            [HistogramBucket {
                row_fraction,
                ..HistogramBucket::new(KeyRange::NULL, KeyFrequency::poisson(null_count))
            }]
            .into_iter()
            .chain(buckets),
        )
    }

    /// The bucket of a class within `window`, a fractional range of the table. It counts only present keys.
    fn estimate_bucket(&self, range: &NumberedClass, scale: f64, window: &Range<f64>) -> HistogramBucket {
        let class = &range.class;
        let fraction = window.end - window.start;
        // Extra rows from scaling lengthen the runs in a sorted table, and add runs in an unsorted one.
        let row_scale = scale / range.growth;
        let (run_length_scale, run_count_scale) =
            if self.profile.is_sorted { (row_scale, 1.0) } else { (1.0, row_scale) };
        let mut key_count = class.estimate_keys_in_window(fraction).min(class.run_count * fraction);
        if fraction * self.profile.split_count as f64 > 0.99 {
            key_count = key_count.min(class.split_count * fraction);
        }
        let present_fraction = (1.0
            - libm::pow((1.0 - key_count / class.key_count).max(0.0), run_count_scale))
        .max(fraction.min(fraction * run_count_scale));
        let frequency = KeyFrequency {
            mean: (class.run_count * fraction * run_count_scale / (class.key_count * present_fraction))
                .max(1.0),
            probability: 1.0,
        };
        let rows_per_key = class.row_count * fraction * run_count_scale * run_length_scale
            / (class.key_count * present_fraction);
        let bucket = HistogramBucket {
            density: range.key_count / range.key_domain.span(),
            key_count: range.key_count * present_fraction,
            run_length: rows_per_key / frequency.mean,
            row_fraction: if self.profile.is_sorted && range.key.is_none() { 1.0 } else { fraction },
            is_scattered: true,
            is_counted: true,
            ..HistogramBucket::new(range.key_domain, frequency)
        };
        if !self.profile.is_sorted {
            return bucket;
        }
        let KeyRange { start, .. } = range.key_domain;
        let get_key_offset = |fraction: f64| fraction * range.key_domain.span();
        HistogramBucket {
            range: KeyRange {
                start: start + get_key_offset(window.start) as i64,
                end: start + get_key_offset(window.end).ceil() as i64,
            },
            ..bucket
        }
    }
}
