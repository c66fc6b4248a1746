//! Histogram buckets: ranges of keys that have about the same row count.

use super::KeyFrequency;
use super::lineage::KeyMoments;
use crate::numeric::bisect;

/// A bucket whose key count is within this fraction of the expected count is not refitted.
const KEY_COUNT_TOLERANCE: f64 = 0.02;

/// The integer keys `start..end`. A string key is represented by its numeric suffix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyRange {
    pub start: i64,
    pub end: i64,
}

impl KeyRange {
    /// Represents the null key, which sorts first.
    pub const NULL: Self = Self { start: -1, end: 0 };
    /// Every long.
    pub const ALL: Self = Self { start: i64::MIN, end: i64::MAX };

    /// Whether it is [`Self::NULL`].
    pub fn is_null(self) -> bool {
        self == Self::NULL
    }

    /// The range that contains only `key`.
    pub fn from_key(key: i64) -> Self {
        Self { start: key, end: key.saturating_add(1) }
    }

    /// The number of keys, or 0 if `end <= start`.
    pub fn span(self) -> f64 {
        self.end.saturating_sub(self.start).max(0) as f64
    }

    /// The keys in both ranges. Its span is 0 if they are disjoint.
    pub fn intersect(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }

    /// The fraction of the range that is below `key`.
    pub fn get_fraction_below(self, key: i64) -> f64 {
        Self { end: key.min(self.end), ..self }.span() / self.span()
    }
}

/// `(key_domain, unmatched_mask)`, which identifies a bucket across tasks.
pub type BucketId = (KeyRange, u64);

/// The rows of a range of keys that have one frequency distribution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HistogramBucket {
    /// The bucket's key range in the entire data set.
    pub key_domain: KeyRange,
    /// The fraction of `key_domain` that can occur. Joins reduce it.
    pub density: f64,
    /// The subrange of `key_domain` that these rows cover.
    pub range: KeyRange,
    /// The number of keys that can occur in these rows. A hash partition has only a subset of `range`.
    pub key_count: f64,
    pub frequency: KeyFrequency,
    /// The number of consecutive rows per occurrence that `frequency` counts.
    pub run_length: f64,
    /// The number of rows in a run that derive from one streamed row of a join.
    pub fanout: f64,
    /// The number of distinct salt values per key.
    pub salt_count: f64,
    /// After a shuffle by the key and other columns: the local fraction of each key's composite keys.
    pub composite_fraction: f64,
    /// The local fraction of each key's rows, where tasks split rows independently of their values.
    pub row_fraction: f64,
    /// The input rows per row, between the partial and the final phase of an operator.
    pub input_row_count: f64,
    /// The number of table rows that aggregates have merged into each row.
    pub item_count: f64,
    /// One bit per outer join in which these keys had no match.
    pub unmatched_mask: u64,
    /// Whether the trials of `frequency` are at random positions in the input, instead of sequential.
    pub is_scattered: bool,
    /// Whether the key count is exact instead of expected: each key occurs in some task under any split.
    pub is_counted: bool,
}

impl HistogramBucket {
    /// A bucket in which every key of `key_domain` can occur, in runs of one row.
    pub fn new(key_domain: KeyRange, frequency: KeyFrequency) -> Self {
        Self {
            key_domain,
            density: 1.0,
            range: key_domain,
            key_count: key_domain.span(),
            frequency,
            run_length: 1.0,
            fanout: 1.0,
            salt_count: 1.0,
            composite_fraction: 1.0,
            row_fraction: 1.0,
            input_row_count: 1.0,
            item_count: 1.0,
            unmatched_mask: 0,
            is_scattered: false,
            is_counted: false,
        }
    }

    /// The identifier by which buckets are sorted and merged.
    pub fn id(&self) -> BucketId {
        (self.key_domain, self.unmatched_mask)
    }

    /// Whether this is the bucket of the null key.
    pub fn is_null(&self) -> bool {
        self.key_domain.is_null()
    }

    /// The expected number of rows.
    pub fn row_count(&self) -> f64 {
        self.key_count * self.frequency.mean * self.run_length
    }

    /// The expected number of keys with at least one row.
    pub fn distinct_key_count(&self) -> f64 {
        self.key_count * self.frequency.estimate_presence(1.0)
    }

    /// The probability that a key occurs in a contiguous `fraction` of the input.
    pub fn estimate_presence(&self, fraction: f64) -> f64 {
        if self.is_scattered {
            self.frequency.downsample(fraction).estimate_presence(1.0)
        } else {
            self.frequency.estimate_presence(fraction)
        }
    }

    /// The mean row count of a key that occurs.
    pub fn rows_per_key(&self) -> f64 {
        self.frequency.mean_if_present() * self.run_length
    }

    /// Keeps `fraction` of the rows, independently of their keys.
    pub fn sample_rows(self, fraction: f64) -> Self {
        // Sampling keys instead of rows keeps them unique when the samples are merged.
        if self.frequency.is_unique() && self.run_length <= 1.0 && self.key_count > 1.0 {
            Self { key_count: self.key_count * fraction, ..self }
        } else {
            Self {
                frequency: self.frequency.downsample(fraction),
                row_fraction: self.row_fraction * fraction,
                ..self
            }
        }
    }

    /// Keeps `fraction` of each key's composite keys. This splits runs.
    pub fn sample_composite_keys(self, fraction: f64) -> Self {
        let run_length = (self.run_length * fraction).max(self.run_length.min(1.0));
        let sampled_frequency = self.frequency.downsample(fraction * self.run_length / run_length);
        let frequency = if self.is_counted {
            sampled_frequency
        } else {
            KeyFrequency { mean: sampled_frequency.mean, ..self.frequency }
        };
        Self {
            frequency,
            run_length,
            fanout: self.fanout.min(run_length),
            composite_fraction: self.composite_fraction * fraction,
            ..self
        }
    }

    /// Keeps the first `fraction` of the keys.
    pub fn take_prefix(self, fraction: f64) -> Self {
        let end = self.range.start.saturating_add((self.range.span() * fraction).ceil().max(1.0) as i64);
        Self {
            range: KeyRange { end: end.min(self.range.end), ..self.range },
            key_count: self.key_count * fraction,
            ..self
        }
    }

    /// The bucket of the keys within `bounds`, or `None` if there are none.
    pub fn restrict_to(self, bounds: KeyRange) -> Option<Self> {
        let range = self.range.intersect(bounds);
        let key_count = self.key_count * range.span() / self.range.span();
        (key_count > 0.0).then(|| Self {
            key_domain: self.key_domain.intersect(bounds),
            range,
            key_count,
            ..self
        })
    }

    /// The buckets that remain after removing `keys`, which must be sorted.
    pub fn exclude_keys(self, keys: &[i64]) -> Vec<Self> {
        let keys = || {
            keys.iter()
                .copied()
                .filter(|key| !self.is_null() && (self.key_domain.start..self.key_domain.end).contains(key))
        };
        if keys().next().is_none() {
            return vec![self];
        }
        let starts = [self.key_domain.start].into_iter().chain(keys().map(|key| key + 1));
        let ends = keys().chain([self.key_domain.end]);
        starts.zip(ends).filter_map(|(start, end)| self.restrict_to(KeyRange { start, end })).collect()
    }

    /// The same rows, keyed by the composite of the key and one of `cardinality` other values.
    pub fn split_by_columns(self, cardinality: f64) -> Self {
        if cardinality <= 1.0 {
            return self;
        }
        let local_count = cardinality * self.composite_fraction;
        let split_count = self.run_length.min(cardinality);
        let mean = self.frequency.mean * split_count / local_count;
        let probability = self.frequency.probability
            * if self.is_scattered { (split_count / local_count).min(1.0) } else { 1.0 };
        let frequency = KeyFrequency { mean, probability: probability.min(mean) };
        Self {
            key_count: self.key_count * local_count,
            frequency,
            run_length: self.run_length / split_count,
            ..self
        }
    }

    /// One row per composite key that occurs in `fraction` of the input.
    pub fn group_rows(self, cardinality: f64, fraction: f64) -> Self {
        let composite_keys = self.split_by_columns(cardinality);
        let mean = composite_keys.estimate_presence(fraction) * composite_keys.key_count / self.key_count;
        // A trial count below 1 is one partition's fraction, and sums correctly when partitions are merged.
        let trial_count = (self.frequency.trial_count() * self.run_length).min(cardinality);
        let rows_per_group = (self.frequency.mean * self.run_length * fraction / mean).max(1.0);
        let (item_count, input_row_count) =
            (self.item_count * rows_per_group, self.input_row_count * rows_per_group);
        let frequency = KeyFrequency { mean, probability: (mean / trial_count).min(1.0) };
        Self {
            frequency,
            run_length: 1.0,
            fanout: 1.0,
            item_count,
            input_row_count,
            is_scattered: false,
            ..self
        }
    }

    /// Multiplies the keys that occur by `ratio.presence`, and the rows by `ratio.row_count`.
    pub fn scale_moments(self, ratio: KeyMoments) -> Self {
        let run_length = self.run_length * ratio.row_count / ratio.presence;
        let bucket = Self {
            key_count: self.key_count * ratio.presence,
            density: self.density * ratio.presence,
            run_length,
            ..self
        };
        if run_length >= self.run_length.min(1.0) * (1.0 - KEY_COUNT_TOLERANCE) {
            return bucket;
        }
        let mean = self.frequency.mean * run_length;
        let presence = self.frequency.estimate_presence(1.0).min(mean);
        Self { frequency: KeyFrequency::bernoulli(presence), run_length: mean / presence, ..bucket }
    }

    /// Keeps every key, and `fraction` of the input rows that these rows represent.
    pub fn limit_rows(self, fraction: f64) -> Self {
        let row_count = (fraction * self.input_row_count).min(1.0);
        Self {
            input_row_count: self.input_row_count / row_count,
            ..self.scale_moments(KeyMoments { row_count, presence: 1.0 })
        }
    }

    /// Applies a filter that keeps `ratio` of the rows and keys. It can drop runs, entire keys or rows
    /// within each run, and the mix is fitted to the expected key count.
    pub fn filter_rows(self, ratio: KeyMoments) -> Self {
        let fraction = ratio.row_count.min(1.0);
        let downsample = |key_fraction: f64, run_fraction: f64| Self {
            key_count: self.key_count * key_fraction,
            density: self.density * key_fraction,
            frequency: self.frequency.downsample(run_fraction),
            run_length: self.run_length * fraction / (key_fraction * run_fraction),
            is_counted: self.is_counted && run_fraction > 1.0 - 1e-9,
            ..self
        };
        let expected_keys = self.distinct_key_count() * ratio.presence;
        let excess = downsample(1.0, fraction).distinct_key_count() / expected_keys - 1.0;
        let fit_fraction = |max: f64, create_bucket: &dyn Fn(f64) -> Self| {
            let is_too_low =
                |log_fraction| create_bucket(libm::exp(log_fraction)).distinct_key_count() < expected_keys;
            create_bucket(libm::exp(bisect(libm::log(fraction), libm::log(max), is_too_low)))
        };
        if excess > KEY_COUNT_TOLERANCE {
            fit_fraction(1.0, &|key_fraction| downsample(key_fraction, fraction / key_fraction))
        } else if excess < -KEY_COUNT_TOLERANCE && self.run_length > 1.0 {
            fit_fraction((fraction * self.run_length).min(1.0), &|run_fraction| downsample(1.0, run_fraction))
        } else {
            downsample(1.0, fraction)
        }
    }
}

/// Merges the instances of one bucket from several tasks.
pub struct BucketAccumulator {
    /// Each field that is averaged holds its weighted sum.
    sum: HistogramBucket,
    run_count: f64,
    row_count: f64,
}

impl BucketAccumulator {
    /// Creates an empty accumulator. Fields that are not summed are copied from `first`.
    pub fn new(first: &HistogramBucket) -> Self {
        let frequency = KeyFrequency::poisson(0.0);
        Self {
            sum: HistogramBucket {
                key_count: 0.0,
                frequency,
                composite_fraction: 0.0,
                row_fraction: 0.0,
                input_row_count: 0.0,
                item_count: 0.0,
                ..*first
            },
            run_count: 0.0,
            row_count: 0.0,
        }
    }

    /// Adds `task_count` copies of `bucket`.
    pub fn add_bucket(&mut self, bucket: &HistogramBucket, task_count: f64) {
        let (key_count, sum) = (bucket.key_count * task_count, &mut self.sum);
        let run_count = key_count * bucket.frequency.mean;
        sum.range = KeyRange {
            start: sum.range.start.min(bucket.range.start),
            end: sum.range.end.max(bucket.range.end),
        };
        sum.density = sum.density.max(bucket.density);
        sum.key_count += key_count;
        sum.composite_fraction += key_count * bucket.composite_fraction;
        sum.row_fraction += task_count * bucket.row_fraction;
        sum.input_row_count += run_count * bucket.run_length * bucket.input_row_count;
        sum.frequency.probability += run_count * bucket.frequency.probability;
        sum.item_count += run_count * bucket.run_length * bucket.item_count;
        self.run_count += run_count;
        self.row_count += run_count * bucket.run_length;
    }

    /// Returns the merged bucket. Key counts that sum to at most the bucket's keys are treated as disjoint,
    /// and any excess as keys that occur in several tasks.
    pub fn finish(self) -> HistogramBucket {
        let Self { sum, run_count, row_count } = self;
        let key_count = sum.key_count.min(sum.density * sum.range.span());
        let mean = run_count / key_count;
        let probability = if sum.is_counted && mean > 0.999 {
            mean.min(1.0)
        } else {
            sum.frequency.probability / run_count
        };
        HistogramBucket {
            key_count,
            frequency: KeyFrequency { mean, probability },
            run_length: row_count / run_count,
            composite_fraction: (sum.composite_fraction / key_count).min(1.0),
            row_fraction: sum.row_fraction.min(1.0),
            input_row_count: sum.input_row_count / row_count,
            item_count: sum.item_count / row_count,
            ..sum
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge_copies(bucket: HistogramBucket, task_count: f64) -> HistogramBucket {
        let mut sum = BucketAccumulator::new(&bucket);
        sum.add_bucket(&bucket, task_count);
        sum.finish()
    }

    #[test]
    fn two_phase_aggregation_matches_single_phase() {
        let task = HistogramBucket::new(KeyRange { start: 0, end: 1000 }, KeyFrequency::poisson(0.5));
        for cardinality in [1.0, 10.0, 1e18] {
            let (partial_output, merged_input) =
                (merge_copies(task.group_rows(cardinality, 1.0), 4.0), merge_copies(task, 4.0));
            let (two_phase, single_phase) =
                (partial_output.group_rows(cardinality, 1.0), merged_input.group_rows(cardinality, 1.0));
            assert!((two_phase.row_count() / single_phase.row_count() - 1.0).abs() < 1e-6, "{cardinality}");
            assert!((two_phase.row_count() * two_phase.item_count - 2000.0).abs() < 1e-3, "{cardinality}");
        }
    }

    #[test]
    fn unique_keys_stay_unique_through_a_salted_aggregate() {
        let table = HistogramBucket::new(KeyRange { start: 0, end: 1000 }, KeyFrequency::bernoulli(0.9));
        let reducer =
            table.group_rows(4.0, 1.0).sample_composite_keys(0.2).group_rows(4.0, 1.0).group_rows(1.0, 1.0);
        assert!((merge_copies(reducer, 5.0).distinct_key_count() - 900.0).abs() < 1e-3);
    }

    #[test]
    fn round_robin_and_merge_preserve_unique_keys() {
        let table = HistogramBucket::new(KeyRange { start: 0, end: 1000 }, KeyFrequency::bernoulli(1.0));
        assert_eq!(merge_copies(table.sample_rows(0.125), 8.0).distinct_key_count(), 1000.0);
    }
}
