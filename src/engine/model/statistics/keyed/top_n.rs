//! The rows that a top-N keeps.

use super::lineage::Lineage;
use super::{HistogramBucket, KeyFrequency, KeyedRows};

/// A search ends within this fraction of the limit.
const ROW_COUNT_TOLERANCE: f64 = 0.002;
const MAX_SEARCH_STEPS: u32 = 48;
/// `sinh` of this exceeds `i64::MAX`.
const SEARCH_RADIUS: f64 = 44.4;

impl KeyedRows {
    /// Keeps `limit` of one task's rows, with the same fraction of each bucket.
    pub fn keep_fraction(&self, limit: u64) -> Self {
        let fraction = (limit as f64 / self.row_count()).min(1.0);
        self.map_buckets(|bucket| HistogramBucket {
            frequency: bucket.frequency.downsample(fraction),
            ..bucket
        })
    }

    /// The `limit` rows of the whole relation that are largest in `column`, with ties broken by ascending key.
    /// `self` needs only the relation's buckets and not all of its rows, as after `keep_fraction`.
    pub fn keep_top(&self, column: usize, limit: u64) -> Self {
        let Some(mut input) = self.lineage.clone() else { return self.keep_fraction(limit) };
        let count_rows = |lineage: &Lineage, bucket: &HistogramBucket| {
            bucket.key_domain.span() * lineage.get_moments(bucket.id()).row_count
        };
        if self.buckets.iter().map(|bucket| count_rows(&input, bucket)).sum::<f64>() <= limit as f64 {
            return self.clone();
        }
        if self.columns[column].depends_on_row_count() {
            input = input.with_detail();
        }
        let index = self.columns[column].lineage_index;
        let threshold = self.search_threshold(limit, |threshold, bucket| {
            count_rows(&input.keep_top(index, threshold.floor() as i64, f64::INFINITY), bucket)
        });
        let keep_ties = |negated_key: f64| input.keep_top(index, threshold.floor() as i64, -negated_key);
        let lineage = keep_ties(
            self.search_threshold(limit, |negated_key, bucket| count_rows(&keep_ties(negated_key), bucket)),
        );

        let mut statistics = self.map_buckets(|bucket| {
            let moments = lineage.get_moments(bucket.id());
            HistogramBucket {
                run_length: moments.row_count / moments.presence,
                item_count: bucket.item_count,
                unmatched_mask: bucket.unmatched_mask,
                ..HistogramBucket::new(bucket.key_domain, KeyFrequency::bernoulli(moments.presence))
            }
        });
        std::sync::Arc::make_mut(&mut statistics.columns)[column].bounds.start = threshold.floor() as i64;
        Self { lineage: Some(lineage), ..statistics }.with_row_count(limit)
    }

    /// The largest argument for which `count_rows`, a decreasing function, sums to `limit` over the buckets.
    fn search_threshold(&self, limit: u64, count_rows: impl Fn(f64, &HistogramBucket) -> f64) -> f64 {
        let evaluate = |point: f64| {
            (point, Vec::from_iter(self.buckets.iter().map(|bucket| count_rows(libm::sinh(point), bucket))))
        };
        let (mut low, mut high) = (evaluate(-SEARCH_RADIUS), evaluate(SEARCH_RADIUS));
        for _ in 0..MAX_SEARCH_STEPS {
            if low.1.iter().sum::<f64>() <= limit as f64 * (1.0 + ROW_COUNT_TOLERANCE) {
                break;
            }
            let point = low.0.midpoint(high.0);
            let counts = Vec::from_iter(self.buckets.iter().zip(low.1.iter().zip(&high.1)).map(
                |(bucket, (&max_count, &min_count))| {
                    if max_count - min_count <= 1e-6 {
                        max_count
                    } else {
                        count_rows(libm::sinh(point), bucket)
                    }
                },
            ));
            if counts.iter().sum::<f64>() >= limit as f64 {
                low = (point, counts);
            } else {
                high = (point, counts);
            }
        }
        libm::sinh(low.0)
    }
}
