//! Key sampling for the range bounds of a global sort, as in Spark's `RangePartitioner`.

use super::random::XorShiftRandom;
use super::{Projection, RowKey, UnsafeRow};

const MAX_SAMPLE_COUNT: u64 = 1_000_000;
/// Up to this sampling fraction, Spark uses gap sampling instead of one random number per row.
const MAX_GAP_SAMPLING_FRACTION: f64 = 0.4;

/// The sample sizes for the input partitions of one sort.
#[derive(Clone, Copy)]
pub struct RangeSampler {
    rdd_id: u32,
    sample_count: u64,
    /// Reservoir capacity: three times the mean sample count per input, to tolerate imbalanced inputs.
    pub samples_per_input: usize,
}

impl RangeSampler {
    /// Sizes the sample at `samples_per_output` keys per output partition, at most 1,000,000 in total.
    pub fn new(rdd_id: u32, input_count: u32, output_count: u32, samples_per_output: u64) -> Self {
        let sample_count = samples_per_output.saturating_mul(output_count.into()).min(MAX_SAMPLE_COUNT);
        Self {
            rdd_id,
            sample_count,
            samples_per_input: (3 * sample_count).div_ceil(input_count.max(1).into()) as usize,
        }
    }

    /// Creates the first-pass sample of input `partition`.
    pub fn create_reservoir_sample(self, partition: u32) -> KeySample {
        KeySample::new(
            SamplingMethod::Reservoir(self.samples_per_input),
            XorShiftRandom::for_sampling(self.rdd_id, partition),
        )
    }

    /// Returns the input partitions that a reservoir undersamples, given the `row_counts` of all inputs,
    /// and the fraction at which a second job resamples them.
    pub fn find_imbalanced_inputs(self, row_counts: &[u64]) -> (Vec<u32>, f64) {
        let fraction = (self.sample_count as f64 / row_counts.iter().sum::<u64>().max(1) as f64).min(1.0);
        let imbalanced_inputs = (0..)
            .zip(row_counts)
            .filter(|&(_, &row_counts)| fraction * row_counts as f64 > self.samples_per_input as f64);
        (imbalanced_inputs.map(|(partition, _)| partition).collect(), fraction)
    }

    /// Creates the second-pass sample for the imbalanced input at `input_index` among those resampled.
    pub fn create_bernoulli_sample(self, input_index: u32, fraction: f64) -> KeySample {
        KeySample::new(
            SamplingMethod::Bernoulli { fraction, next_row: 0 },
            XorShiftRandom::for_resampling(self.rdd_id, input_index),
        )
    }
}

enum SamplingMethod {
    Reservoir(usize),
    /// `next_row` is 1-based, and is less than the current row number until the next gap is sampled.
    Bernoulli {
        fraction: f64,
        next_row: u64,
    },
}

/// The keys sampled from one input partition.
pub struct KeySample {
    method: SamplingMethod,
    keys: Vec<Vec<u8>>,
    pub row_count: u64,
    random: XorShiftRandom,
}

impl KeySample {
    fn new(method: SamplingMethod, random: XorShiftRandom) -> Self {
        Self { method, keys: Vec::new(), row_count: 0, random }
    }

    /// Counts `row` and, if it is sampled, stores its `key` projection.
    #[inline]
    pub fn add_row(&mut self, row: UnsafeRow<'_>, key: &Projection) {
        if let Some(key_slot) = self.select_key_slot() {
            key.write_row([row], key_slot);
        }
    }

    /// Counts `row_count` rows, and calls `write_key` only for the indexes that are sampled.
    pub fn add_generated_rows(&mut self, row_count: u64, write_key: impl Fn(u64, &mut Vec<u8>)) {
        for row_index in 0..row_count {
            if let Some(key_slot) = self.select_key_slot() {
                write_key(row_index, key_slot);
            }
        }
    }

    /// Counts one row. Returns an empty buffer for its key if the row is sampled.
    #[inline]
    fn select_key_slot(&mut self) -> Option<&mut Vec<u8>> {
        self.row_count += 1;
        let is_added = match &mut self.method {
            SamplingMethod::Reservoir(capacity) if self.keys.len() < *capacity => true,
            SamplingMethod::Reservoir(_) => {
                let key_slot =
                    self.keys.get_mut((self.random.next_double() * self.row_count as f64) as usize)?;
                key_slot.clear();
                return Some(key_slot);
            }
            SamplingMethod::Bernoulli { fraction, .. } if *fraction > MAX_GAP_SAMPLING_FRACTION => {
                self.random.next_double() <= *fraction
            }
            SamplingMethod::Bernoulli { fraction, next_row } => {
                if *next_row < self.row_count {
                    let gap = libm::log(self.random.next_double()) / libm::log1p(-*fraction);
                    *next_row = self.row_count.saturating_add(gap as u64);
                }
                *next_row == self.row_count
            }
        };
        is_added.then(|| self.keys.push_mut(Vec::new()))
    }

    /// Returns the number of input rows that each sampled key represents.
    fn compute_weight(&self) -> f32 {
        match self.method {
            SamplingMethod::Reservoir(_) => (self.row_count as f64 / self.keys.len() as f64) as f32,
            SamplingMethod::Bernoulli { fraction, .. } => (1.0 / fraction) as f32,
        }
    }
}

/// Returns the upper bounds of all partitions but the last. Duplicate keys can reduce their number.
pub fn compute_range_bounds(
    inputs: Vec<KeySample>,
    bound_key: &RowKey,
    partition_count: u32,
) -> Vec<Vec<u8>> {
    let mut samples = Vec::new();
    for input in inputs {
        let weight = f64::from(input.compute_weight());
        samples.extend(input.keys.into_iter().map(|key| (key, weight)));
    }
    samples.sort_by(|(left, _), (right, _)| bound_key.compare(UnsafeRow(left), UnsafeRow(right)));

    let partition_count = samples.len().min(partition_count as usize);
    let weight_per_partition = samples.iter().map(|(_, weight)| weight).sum::<f64>() / partition_count as f64;
    let mut bounds = Vec::<Vec<u8>>::new();
    let mut cumulative_weight = 0.0;
    let mut target_weight = weight_per_partition;
    for (key, weight) in samples {
        cumulative_weight += weight;
        if cumulative_weight >= target_weight
            && bounds.len() + 1 < partition_count
            && bounds.last().is_none_or(|bound| bound_key.compare(UnsafeRow(&key), UnsafeRow(bound)).is_gt())
        {
            bounds.push(key);
            target_weight += weight_per_partition;
        }
    }
    bounds
}
