//! The HyperLogLog registers of `approx_count_distinct`.
//!
//! The registers are Spark's bit for bit. The estimate omits the empirical bias correction of HyperLogLog++, so
//! it differs from Spark's by a few percent between 2.5 and 5 distinct values per register.

use crate::row::aggregation::RegisterLayout;
use crate::row::{DataType, FieldValue, hash};

const REGISTER_BITS: usize = RegisterLayout::REGISTER_BITS;
const REGISTERS_PER_WORD: usize = RegisterLayout::REGISTERS_PER_WORD;
const REGISTER_MASK: u64 = (1 << REGISTER_BITS) - 1;
/// Up to this many values per register, the empty registers give the better estimate.
const LINEAR_COUNTING_LIMIT: f64 = 2.5;

/// Raises the register that the hash of `value` selects to the position of the first set bit in the remainder.
#[inline]
pub fn add_value(layout: RegisterLayout, words: &mut [[u8; 8]], value: FieldValue<'_>, data_type: &DataType) {
    let hash = hash::xxhash64(value, data_type, hash::SEED.into());
    let index = (hash >> (64 - layout.index_bits)) as usize;
    let rank = (hash << layout.index_bits).leading_zeros().min(64 - layout.index_bits) + 1;
    let shift = REGISTER_BITS * (index % REGISTERS_PER_WORD);
    let word = &mut words[index / REGISTERS_PER_WORD];
    let (bits, mask) = (u64::from_le_bytes(*word), REGISTER_MASK << shift);
    *word = (bits & !mask | (bits & mask).max(u64::from(rank) << shift)).to_le_bytes();
}

/// Sets each register of `words` to its maximum with that of `other_words`.
pub fn merge_words(words: &mut [[u8; 8]], other_words: &[[u8; 8]]) {
    for (word, &other_word) in words.iter_mut().zip(other_words) {
        let (left, right) = (u64::from_le_bytes(*word), u64::from_le_bytes(other_word));
        let merged_word = if left == 0 || right == 0 {
            left | right
        } else {
            let masks = (0..REGISTERS_PER_WORD).map(|index| REGISTER_MASK << (REGISTER_BITS * index));
            masks.map(|mask| (left & mask).max(right & mask)).sum()
        };
        *word = merged_word.to_le_bytes();
    }
}

/// Returns the estimate of Flajolet et al. for the registers at the start of `words`.
pub fn estimate_cardinality(layout: RegisterLayout, words: &[[u8; 8]]) -> i64 {
    let (mut used_count, mut inverse_sum) = (0, 0.0);
    for &word in &words[..layout.word_count()] {
        let mut bits = u64::from_le_bytes(word);
        while bits != 0 {
            let shift = bits.trailing_zeros() as usize / REGISTER_BITS * REGISTER_BITS;
            inverse_sum += 1.0 / (1u64 << (bits >> shift & REGISTER_MASK)) as f64;
            used_count += 1;
            bits &= !(REGISTER_MASK << shift);
        }
    }
    let register_count = layout.register_count() as f64;
    let empty_count = register_count - f64::from(used_count);
    let alpha = 0.7213 / (1.0 + 1.079 / register_count);
    let estimate = alpha * register_count * register_count / (inverse_sum + empty_count);
    if empty_count > 0.0 && estimate <= LINEAR_COUNTING_LIMIT * register_count {
        (register_count * libm::log(register_count / empty_count)).round() as i64
    } else {
        estimate.round() as i64
    }
}
