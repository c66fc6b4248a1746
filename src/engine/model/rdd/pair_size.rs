//! The size of serialized pairs, measured on small samples that pass through the real serializer and codec.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::keys::KeyFrequencyClass;
use crate::consumers::RddShuffleWriterKind;
use crate::engine::model::statistics::VALUE_CARDINALITY;
use crate::io::{PairEncoder, PairEncoding};
use crate::row::hash::xxhash64_long;
use crate::row::{PairGenerator, PairGroup, PairValue};
use crate::scenario::Table;

/// Three LZ4 blocks of the default size.
const SAMPLE_BYTES: usize = 96 << 10;
/// At or above this mean, a key's row count is approximated instead of sampled from a Poisson distribution.
const LARGE_MEAN_THRESHOLD: f64 = 30.0;
const MEAN_VALUE: f64 = (VALUE_CARDINALITY - 1) as f64 / 2.0;

/// Estimates the serialized size of the streams that a stage writes with one encoding.
pub struct PairSizeEstimator<'a> {
    pub encoding: PairEncoding,
    /// The source table of each side of a group.
    tables: [&'a Table; 2],
    /// Measurements by rounded parameters, so that similar tasks reuse one sample.
    cache: Mutex<HashMap<[u32; 6], f64>>,
}

impl<'a> PairSizeEstimator<'a> {
    /// For a single input, pass the same table twice.
    pub fn new(encoding: PairEncoding, tables: [&'a Table; 2]) -> Self {
        Self { encoding, tables, cache: Mutex::default() }
    }

    /// The mean number of bytes that a record takes in the serialized shuffle writer's pages.
    pub fn estimate_buffered_bytes(&self) -> f64 {
        self.measure_cached([0.0; 6], |_| {
            let (_, raw_bytes, record_count) = self.encode_sample(f64::MAX, 1);
            let mean = raw_bytes.len() as f64 / record_count;
            RddShuffleWriterKind::to_sorter_record_bytes(mean as u64) as f64 + mean.fract()
        })
    }

    /// The stored size of unsorted records in `stream_count` streams, each with the keys of one partition.
    pub fn estimate_unsorted_bytes(&self, record_count: f64, stream_count: f64, partition_count: u32) -> f64 {
        let length = (record_count / stream_count).clamp(1.0, SAMPLE_BYTES as f64);
        record_count
            * self.measure_cached(
                [length, partition_count.into(), 0.0, 0.0, 0.0, 0.0],
                |[length, partition_count, ..]| {
                    let (encoder, raw_bytes, record_count) =
                        self.encode_sample(length, partition_count as i64);
                    measure_stored_bytes(encoder, &raw_bytes) / record_count
                },
            )
    }

    /// The stored size of a map's entries in hash order, in single-partition streams of `length` entries.
    pub fn estimate_sorted_bytes(
        &self,
        key_classes: &[KeyFrequencyClass],
        fractions: [f64; 2],
        length: f64,
        partition_count: u32,
    ) -> f64 {
        let estimate_class_bytes = |key_class: &KeyFrequencyClass| {
            let [left, right] =
                [0, 1].map(|side_index| key_class.frequencies[side_index].mean * fractions[side_index]);
            let entry_count = key_class.key_count * key_class.estimate_presence(fractions);
            if entry_count <= 0.0 {
                return 0.0;
            }
            let gap = key_class.range.span() / entry_count * f64::from(partition_count);
            let first_key =
                (key_class.range.start as f64 + key_class.range.span() / 2.0).log2().floor().exp2();
            let length = length.clamp(1.0, SAMPLE_BYTES as f64);
            let (means, count) = match self.encoding.pair.buffer_count {
                0 => (
                    [key_class.key_count * left * key_class.combined_row_count / entry_count, 0.0],
                    entry_count,
                ),
                _ => ([left, right], key_class.key_count * (left + right)),
            };
            let is_unique = f64::from(key_class.frequencies.iter().all(|side_index| side_index.is_unique()));
            let stride = (key_class.range.span() / key_class.key_count * f64::from(partition_count)).round();
            count
                * self.measure_cached(
                    [length, first_key, gap / stride, means[0], means[1], stride * (1.0 - 2.0 * is_unique)],
                    |means| self.measure_entries(means),
                )
        };
        key_classes.iter().map(estimate_class_bytes).sum()
    }

    /// Rounds `parameters` to within 1/8 before measuring, so that the result is independent of task order.
    fn measure_cached(&self, parameters: [f64; 6], measure: impl FnOnce([f64; 6]) -> f64) -> f64 {
        const DROPPED_BITS: u32 = 21;
        let key = parameters
            .map(|parameter| ((parameter as f32).to_bits() + (1 << (DROPPED_BITS - 1))) >> DROPPED_BITS);
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        *cache
            .entry(key)
            .or_insert_with(|| measure(key.map(|bits| f32::from_bits(bits << DROPPED_BITS).into())))
    }

    fn encode_sample(&self, length: f64, stride: i64) -> (PairEncoder, Vec<u8>, f64) {
        let table = self.tables[0];
        let (mut generator, mut encoder) =
            (PairGenerator::new(table, self.encoding.pair.item_type), PairEncoder::new(self.encoding));
        let (mut raw_bytes, mut record_count) = (Vec::new(), 0);
        while (record_count as f64) < length && raw_bytes.len() < SAMPLE_BYTES {
            let (key, item) = generator.generate_pair(if table.unique_keys {
                record_count * stride as u64
            } else {
                record_count
            });
            encoder.encode_pair(key - key % stride, item, &mut raw_bytes);
            record_count += 1;
        }
        (encoder, raw_bytes, record_count as f64)
    }

    /// Stored bytes per item. A negative `stride` means that a key occurs at most once per side.
    fn measure_entries(&self, [length, first_key, gap, left, right, stride]: [f64; 6]) -> f64 {
        let mut random = CountSampler(0);
        let is_unique = stride < 0.0;
        let mut generators = self.tables.map(|table| PairGenerator::new(table, self.encoding.pair.item_type));
        let mut encoder = PairEncoder::new(self.encoding);
        let mut raw_bytes = Vec::new();
        let mut group = PairGroup::default();
        let (mut entry_count, mut item_count) = (0.0, 0.0);
        group.key = first_key as i64;
        while entry_count < length && raw_bytes.len() < SAMPLE_BYTES {
            let skipped_count = libm::log(random.next_uniform()) / libm::log1p(-(1.0 / gap).min(1.0));
            group.reset(group.key.saturating_add(((1.0 + skipped_count.floor()) * stride.abs()) as i64));
            if self.encoding.pair.buffer_count == 0 {
                let count = random.sample_count(left);
                let number =
                    count * MEAN_VALUE + (random.next_uniform() - 0.5) * 2.0 * MEAN_VALUE * count.sqrt();
                group.sides[0].push(PairValue { number: number as i64, count: count as i64, text: &[] });
            } else {
                let counts = random.sample_side_counts([left, right], is_unique);
                for ((side_index, generator), count) in
                    group.sides.iter_mut().zip(&mut generators).zip(counts)
                {
                    // Truncating a long group does not change the size per item.
                    while side_index.len() < count.min(SAMPLE_BYTES / 8)
                        && side_index.text_bytes() < SAMPLE_BYTES
                    {
                        side_index.push(generator.generate_pair(random.next_bits()).1);
                    }
                }
            }
            encoder.encode_group(&group, &mut raw_bytes);
            entry_count += 1.0;
            item_count += (group.sides[0].len() + group.sides[1].len()) as f64;
        }
        measure_stored_bytes(encoder, &raw_bytes) / item_count
    }
}

fn measure_stored_bytes(encoder: PairEncoder, raw_bytes: &[u8]) -> f64 {
    encoder.measure_compressed_size(raw_bytes).expect("compressing in memory cannot fail") as f64
}

struct CountSampler(i64);

impl CountSampler {
    fn next_bits(&mut self) -> u64 {
        self.0 += 1;
        xxhash64_long(self.0, 0) >> 11
    }

    /// Uniform in `(0, 1]`.
    fn next_uniform(&mut self) -> f64 {
        (self.next_bits() + 1) as f64 / (1u64 << 53) as f64
    }

    /// Samples a count of at least 1 with the given `mean`.
    fn sample_count(&mut self, mean: f64) -> f64 {
        match mean {
            ..LARGE_MEAN_THRESHOLD => 1.0 + self.sample_poisson(mean - 1.0, false) as f64,
            _ => (mean + (self.next_uniform() - 0.5) * (12.0 * mean).sqrt()).round(),
        }
    }

    /// Samples a key's row count on each side, conditional on at least one row in total.
    fn sample_side_counts(&mut self, means: [f64; 2], is_unique: bool) -> [usize; 2] {
        let [left, right] = means.map(|mean| if is_unique { mean.min(1.0) } else { -libm::expm1(-mean) });
        let has_first = self.next_uniform() * (left + right - left * right) <= left;
        let has_second = !has_first || self.next_uniform() <= right;
        [(has_first, means[0]), (has_second, means[1])].map(|(has_rows, mean)| {
            if has_rows && !is_unique { self.sample_poisson(mean, true) } else { has_rows.into() }
        })
    }

    fn sample_poisson(&mut self, mean: f64, is_positive: bool) -> usize {
        if mean > LARGE_MEAN_THRESHOLD {
            return mean as usize;
        }
        let mut probability = libm::exp(-mean);
        let mut remaining_mass = self.next_uniform() * if is_positive { -libm::expm1(-mean) } else { 1.0 };
        let mut count = 0;
        if is_positive {
            (count, probability) = (1, probability * mean);
        }
        while remaining_mass > probability && probability > 0.0 {
            count += 1;
            remaining_mass -= probability;
            probability *= mean / count as f64;
        }
        count
    }
}
