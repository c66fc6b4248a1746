//! The buffer of `approx_percentile`: the summary of Greenwald and Khanna, "Space-efficient online computation
//! of quantile summaries" (2001).
//!
//! With `n` values and the error `ε = 1 / accuracy`, the rank of every sample is known to within `2εn`.

use crate::calibration::{QUANTILE_SAMPLE_FIT, QuantileSampleFit};

/// Spark buffers this many values, and then inserts them in sorted order.
pub const BATCH_VALUE_COUNT: usize = 50_000;
/// After a batch, a summary with this many samples is compressed.
const COMPRESSION_THRESHOLD: usize = 10_000;
/// The threshold, the error, the value count and the sample count.
const HEADER_BYTES: usize = 24;
const SAMPLE_BYTES: usize = 24;

/// A tuple `(v, g, Δ)` of the paper.
#[derive(Clone, Copy, Debug)]
struct Sample {
    value: f64,
    /// The increase of the minimum rank over that of the preceding sample.
    rank_gap: u64,
    /// The difference between the maximum and the minimum rank.
    rank_span: u64,
}

/// Samples of a stream of values, from which any quantile is found to within `1 / accuracy`.
#[derive(Clone, Debug)]
pub struct QuantileSummary {
    relative_error: f64,
    /// In ascending order. The first and the last are the exact minimum and maximum.
    samples: Vec<Sample>,
    /// The number of values that `samples` represent.
    value_count: u64,
    pending_values: Vec<f64>,
    is_compressed: bool,
    /// Scratch space for the result of an insertion or a merge.
    merged_samples: Vec<Sample>,
}

impl QuantileSummary {
    /// Creates an empty summary. `accuracy` must be positive.
    pub fn new(accuracy: u32) -> Self {
        Self {
            relative_error: 1.0 / f64::from(accuracy),
            samples: Vec::new(),
            value_count: 0,
            pending_values: Vec::new(),
            is_compressed: true,
            merged_samples: Vec::new(),
        }
    }

    /// Estimates the samples in the compressed summary of `value_count` distinct values in random order.
    pub fn estimate_sample_count(value_count: f64, accuracy: u32) -> f64 {
        let step_length = f64::from(accuracy) / 2.0;
        let step_count = (value_count / step_length).max(2.0);
        let batch_count = value_count / BATCH_VALUE_COUNT as f64;
        let samples_per_step = if batch_count <= 1.0 {
            // The rank spans grow by 1 every `step_length` values, so the gaps that remain for the samples
            // shrink by 1, and their count is a harmonic sum.
            1.0 + std::f64::consts::EULER_GAMMA + libm::log(step_count - 0.5)
        } else {
            let QuantileSampleFit { limit, batch_excess, batch_exponent, step_excess } = QUANTILE_SAMPLE_FIT;
            limit + (batch_excess / libm::pow(batch_count, batch_exponent)).max(step_excess / step_count)
        };
        value_count.min(step_length * samples_per_step)
    }

    /// Returns the size that [`Self::serialize`] writes for `sample_count` samples.
    pub fn estimate_serialized_bytes(sample_count: f64) -> f64 {
        HEADER_BYTES as f64 + SAMPLE_BYTES as f64 * sample_count
    }

    /// The number of values added or merged.
    pub fn value_count(&self) -> u64 {
        self.value_count + self.pending_values.len() as u64
    }

    /// Removes all values.
    pub fn clear(&mut self) {
        self.samples.clear();
        self.pending_values.clear();
        (self.value_count, self.is_compressed) = (0, true);
    }

    /// Adds one value.
    #[inline]
    pub fn add_value(&mut self, value: f64) {
        self.pending_values.push(value);
        self.is_compressed = false;
        if self.pending_values.len() >= BATCH_VALUE_COUNT {
            self.insert_pending_values();
            if self.samples.len() >= COMPRESSION_THRESHOLD {
                self.compress();
            }
        }
    }

    /// Merges the summary that [`Self::serialize`] wrote to `bytes`.
    pub fn merge_serialized(&mut self, bytes: &[u8]) {
        let records = bytes[HEADER_BYTES..].as_chunks::<8>().0.as_chunks().0;
        if records.is_empty() {
            return;
        }
        self.compress();
        let decode_sample = |&[value, rank_gap, rank_span]: &[[u8; 8]; 3]| Sample {
            value: f64::from_be_bytes(value),
            rank_gap: u64::from_be_bytes(rank_gap),
            rank_span: u64::from_be_bytes(rank_span),
        };
        let other_count: u64 = records.iter().map(|record| decode_sample(record).rank_gap).sum();
        let (own_error, other_error) =
            (self.compute_max_span(self.value_count), self.compute_max_span(other_count));

        // A sample between two of the other summary gains that summary's uncertainty.
        self.merged_samples.clear();
        let mut own_index = 0;
        for (other_index, other) in records.iter().map(decode_sample).enumerate() {
            while let Some(&own) = self.samples.get(own_index).filter(|own| own.value < other.value) {
                let added_span = if other_index > 0 { other_error } else { 0 };
                self.merged_samples.push(Sample { rank_span: own.rank_span + added_span, ..own });
                own_index += 1;
            }
            let added_span = if (1..self.samples.len()).contains(&own_index) { own_error } else { 0 };
            self.merged_samples.push(Sample { rank_span: other.rank_span + added_span, ..other });
        }
        self.merged_samples.extend_from_slice(&self.samples[own_index..]);
        std::mem::swap(&mut self.samples, &mut self.merged_samples);
        self.is_compressed = self.value_count == 0;
        self.value_count += other_count;
        self.compress();
    }

    /// Compresses the summary and appends it in Spark's big-endian format.
    pub fn serialize(&mut self, output: &mut Vec<u8>) {
        self.compress();
        output.extend_from_slice(&(COMPRESSION_THRESHOLD as u32).to_be_bytes());
        output.extend_from_slice(&self.relative_error.to_be_bytes());
        output.extend_from_slice(&self.value_count.to_be_bytes());
        output.extend_from_slice(&(self.samples.len() as u32).to_be_bytes());
        for sample in &self.samples {
            let words = [sample.value.to_bits(), sample.rank_gap, sample.rank_span];
            output.extend_from_slice(words.map(u64::to_be_bytes).as_flattened());
        }
    }

    /// Appends to `results` the sample whose rank is nearest to each of `percentages`, or nothing if empty.
    pub fn compute_percentiles(&mut self, percentages: &[f64], results: &mut Vec<f64>) {
        self.compress();
        results.extend(percentages.iter().filter_map(|percentage| {
            let target_rank = (percentage * self.value_count as f64).ceil() as u64;
            let errors = self.samples.iter().scan(0, |min_rank, sample| {
                *min_rank += sample.rank_gap;
                let max_rank = *min_rank + sample.rank_span;
                Some((target_rank.abs_diff(*min_rank).max(target_rank.abs_diff(max_rank)), sample.value))
            });
            errors.min_by_key(|&(error, _)| error).map(|(_, value)| value)
        }));
    }

    /// `⌊2εn⌋` for `n = value_count`.
    #[inline]
    fn compute_max_span(&self, value_count: u64) -> u64 {
        (2.0 * self.relative_error * value_count as f64) as u64
    }

    /// The paper's INSERT, for each pending value in ascending order.
    fn insert_pending_values(&mut self) {
        self.pending_values.sort_unstable_by(f64::total_cmp);
        self.merged_samples.clear();
        let mut old_index = 0;
        for &value in &self.pending_values {
            while let Some(&old) = self.samples.get(old_index).filter(|old| old.value <= value) {
                self.merged_samples.push(old);
                old_index += 1;
            }
            self.value_count += 1;
            let rank_span = self.compute_max_span(self.value_count);
            self.merged_samples.push(Sample { value, rank_gap: 1, rank_span });
        }
        self.merged_samples.extend_from_slice(&self.samples[old_index..]);
        std::mem::swap(&mut self.samples, &mut self.merged_samples);
        self.pending_values.clear();
        if let [minimum, .., maximum] = &mut self.samples[..] {
            (minimum.rank_span, maximum.rank_span) = (0, 0);
        }
    }

    /// The paper's COMPRESS without bands: deletes each sample whose successor stays within the error.
    fn compress(&mut self) {
        if std::mem::replace(&mut self.is_compressed, true) {
            return;
        }
        if !self.pending_values.is_empty() {
            self.insert_pending_values();
        }
        let rank_limit = 2.0 * self.relative_error * self.value_count as f64;
        // Retained samples are packed at the end, from `successor_index`. The minimum is always retained.
        let Some(mut successor_index) = self.samples.len().checked_sub(1).filter(|&index| index > 1) else {
            return;
        };
        for index in (1..successor_index).rev() {
            let (sample, successor) = (self.samples[index], &mut self.samples[successor_index]);
            if ((sample.rank_gap + successor.rank_gap + successor.rank_span) as f64) < rank_limit {
                successor.rank_gap += sample.rank_gap;
            } else {
                successor_index -= 1;
                self.samples[successor_index] = sample;
            }
        }
        self.samples.drain(1..successor_index);
    }
}
