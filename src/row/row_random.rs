//! The random streams of a generated row, and the distribution of its keys or ordinals.

use super::hash::{SEED, xxhash64_long};

const MILLION: i64 = 1_000_000;
const HEX_DIGITS_PER_WORD: usize = 16;

const ORDINAL_STREAM: i64 = 0;
const HOT_STREAM: i64 = 1;
const NULL_STREAM: i64 = 3;

/// The random source of one row: `id_hash` seeds the hash of each stream index.
#[derive(Clone, Copy)]
pub(super) struct RowRandom {
    pub id_hash: u64,
    pub first_stream: i64,
}

/// The [`RowRandom::id_hash`] of `row_id`.
#[inline]
pub(super) fn hash_row_id(row_id: u64) -> u64 {
    xxhash64_long(row_id as i64, SEED.into())
}

impl RowRandom {
    /// Spark's `xxhash64(id, first_stream + stream)`.
    #[inline]
    pub fn sample_stream(self, stream: i64) -> i64 {
        xxhash64_long(self.first_stream.wrapping_add(stream), self.id_hash) as i64
    }

    /// The sample of `stream` for one item of an array.
    #[inline]
    pub fn sample_item_stream(self, stream: i64, item_index: u32) -> i64 {
        xxhash64_long(item_index.into(), self.sample_stream(stream) as u64) as i64
    }

    /// A uniform sample from `min_length..=max_length`.
    #[inline]
    pub fn sample_length(self, stream: i64, min_length: u64, max_length: u64) -> u64 {
        match max_length - min_length {
            0 => max_length,
            length_range => {
                min_length + self.sample_stream(stream).rem_euclid(length_range as i64 + 1) as u64
            }
        }
    }

    /// Fills `output` with random hexadecimal digits, from the streams that start at `first_stream`.
    #[inline(always)]
    pub fn write_hex_digits(self, first_stream: i64, output: &mut [u8]) {
        let generate_digits =
            |word: usize| encode_hex(self.sample_stream(first_stream + word as i64) as u64 | 1 << 63);
        let (words, tail) = output.as_chunks_mut();
        words.iter_mut().enumerate().for_each(|(index, word)| *word = generate_digits(index));
        if !tail.is_empty() {
            tail.copy_from_slice(&generate_digits(words.len())[..tail.len()]);
        }
    }
}

/// The distribution of a key, or of the ordinals of a declared column.
pub(super) struct OrdinalSampler {
    distinct_count: u64,
    is_unique: bool,
    zipf_exponent: f64,
    /// `(distinct_count + 1)^(1 - zipf_exponent) - 1`.
    zipf_span: f64,
    hot_per_million: i64,
    null_per_million: i64,
}

impl OrdinalSampler {
    /// If `is_unique`, the ordinal is the row id unless it is hot or null.
    pub fn new(
        distinct_count: u64,
        is_unique: bool,
        zipf_exponent: f64,
        hot_per_million: u64,
        null_per_million: u64,
    ) -> Self {
        Self {
            distinct_count,
            is_unique,
            zipf_exponent,
            zipf_span: libm::pow(distinct_count as f64 + 1.0, 1.0 - zipf_exponent) - 1.0,
            hot_per_million: hot_per_million as i64,
            null_per_million: null_per_million as i64,
        }
    }

    /// Whether the row's value is null.
    #[inline]
    pub fn is_null(&self, row_random: RowRandom) -> bool {
        self.null_per_million > 0
            && row_random.sample_stream(NULL_STREAM).rem_euclid(MILLION) < self.null_per_million
    }

    /// The ordinal of a row, or `None` for a null.
    #[inline(always)]
    pub fn sample_nullable(&self, row_id: u64, row_random: RowRandom) -> Option<i64> {
        if self.is_null(row_random) {
            return None;
        }
        Some(self.sample_ordinal(row_id, |stream| row_random.sample_stream(stream)))
    }

    /// The ordinal of a value that is not null, whose random bits `sample_stream` returns.
    #[inline(always)]
    pub fn sample_ordinal(&self, row_id: u64, sample_stream: impl Fn(i64) -> i64) -> i64 {
        if self.hot_per_million > 0 && sample_stream(HOT_STREAM).rem_euclid(MILLION) < self.hot_per_million {
            0
        } else if self.is_unique {
            row_id as i64
        } else if self.zipf_exponent == 0.0 {
            sample_stream(ORDINAL_STREAM).rem_euclid(self.distinct_count as i64)
        } else {
            self.sample_zipf(sample_stream(ORDINAL_STREAM))
        }
    }

    /// Uses `libm::pow`, which is bit-identical on every host, unlike the platform's `pow`.
    fn sample_zipf(&self, random_bits: i64) -> i64 {
        let uniform_value = (random_bits as u64 >> 11) as f64 / (1u64 << 53) as f64;
        let rank = match self.zipf_exponent {
            1.0 => libm::pow(self.distinct_count as f64 + 1.0, uniform_value),
            exponent => libm::pow(self.zipf_span * uniform_value + 1.0, 1.0 / (1.0 - exponent)),
        };
        (rank as i64).min(self.distinct_count as i64) - 1
    }
}

/// Encodes `bits` as upper-case hexadecimal, with one table lookup per byte.
#[inline(always)]
pub(super) fn encode_hex(bits: u64) -> [u8; HEX_DIGITS_PER_WORD] {
    static DIGIT_PAIRS: [[u8; 2]; 256] = {
        let generate_digits = b"0123456789ABCDEF";
        let mut pairs = [[0; 2]; 256];
        let mut byte = 0;
        while byte < 256 {
            pairs[byte] = [generate_digits[byte / 16], generate_digits[byte % 16]];
            byte += 1;
        }
        pairs
    };
    let pairs = bits.to_be_bytes().map(|byte| DIGIT_PAIRS[usize::from(byte)]);
    pairs.as_flattened().try_into().expect("a byte has two digits")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hex_encoding_matches_std_format() {
        for bits in [0, 0x0123_4567_89ab_cdef, u64::MAX] {
            assert_eq!(encode_hex(bits), format!("{bits:016X}").as_bytes());
        }
    }
}
