//! Random numbers for samples and partition sizes. They are seeded, so results are reproducible.

use twox_hash::XxHash64;

/// The fractional parts of its multiples are equidistributed in `[0, 1)`, and never repeat.
pub const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
const GOLDEN_RATIO_BITS: u64 = 0x9e37_79b9_7f4a_7c15;

/// Value `index` of a sequence in `[0, 1)` of which every subsequence with a constant stride is equidistributed.
pub fn get_equidistributed_value(index: u64) -> f64 {
    to_uniform(index.wrapping_mul(GOLDEN_RATIO_BITS))
}

/// Converts uniform `bits` to a value in `[0, 1)`.
pub fn to_uniform(bits: u64) -> f64 {
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// Hashes `value` into `hash`, with the finalizer of SplitMix64.
pub fn mix_bits(hash: u64, value: u64) -> u64 {
    let bits = hash.wrapping_add(1).wrapping_mul(GOLDEN_RATIO_BITS).rotate_left(29) ^ value;
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// A counter-based generator on xxHash64.
pub struct SeededRng {
    seed: u64,
    draw_count: u64,
}

impl SeededRng {
    /// Equal seeds give equal sequences on every platform.
    pub fn new(seed: u64) -> Self {
        Self { seed, draw_count: 0 }
    }

    /// 64 uniform random bits.
    pub fn next_bits(&mut self) -> u64 {
        self.draw_count += 1;
        XxHash64::oneshot(self.seed, &self.draw_count.to_le_bytes())
    }

    /// Uniform in `[0, 1)`.
    pub fn next_uniform(&mut self) -> f64 {
        to_uniform(self.next_bits())
    }

    /// An approximately standard normal value, from the sum of four uniform draws.
    pub fn next_normal(&mut self) -> f64 {
        let bits = self.next_bits();
        let sum: u64 = (0..4).map(|index| bits >> (16 * index) & 0xffff).sum();
        (sum as f64 / 65_535.0 - 2.0) * 3f64.sqrt()
    }

    /// A Poisson count, with a normal approximation for `mean` above 8.
    pub fn next_poisson(&mut self, mean: f64) -> u64 {
        if mean > 8.0 {
            return (mean + self.next_normal() * mean.sqrt()).round() as u64;
        }
        let mut count = 0;
        let mut probability = libm::exp(-mean);
        let mut remaining_mass = self.next_uniform() - probability;
        while remaining_mass > 0.0 && probability > 0.0 {
            count += 1;
            probability *= mean / count as f64;
            remaining_mass -= probability;
        }
        count
    }

    /// Rounds `value` up or down at random, preserving its expectation.
    pub fn round_stochastic(&mut self, value: f64) -> u64 {
        (value + self.next_uniform()) as u64
    }
}
