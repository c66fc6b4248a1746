//! Spark's random number generator, which determines range samples and the first round-robin partition.

use super::hash::murmur3_bytes;

/// A bit-exact equivalent of Spark's `XORShiftRandom`.
pub struct XorShiftRandom(u64);

impl XorShiftRandom {
    /// Hashes `seed` with Murmur3, as `XORShiftRandom.hashSeed` does.
    pub fn new(seed: i64) -> Self {
        const ARRAY_SEED: u32 = 0x3c07_4a61;
        let bytes = seed.to_be_bytes();
        let low_bits = murmur3_bytes(&bytes, ARRAY_SEED);
        Self(u64::from(murmur3_bytes(&bytes, low_bits)) << 32 | u64::from(low_bits))
    }

    /// Uses Spark's seed for the reservoir sample of `partition` of RDD `rdd_id`.
    pub fn for_sampling(rdd_id: u32, partition: u32) -> Self {
        Self::new(byteswap32(partition ^ rdd_id << 16))
    }

    /// Uses Spark's seed for resampling the imbalanced partition at `partition_index` among those resampled.
    /// The seeds are successive longs from a `java.util.Random`.
    pub fn for_resampling(rdd_id: u32, partition_index: u32) -> Self {
        const MULTIPLIER: u64 = 0x5_deec_e66d;
        let mut state = byteswap32(rdd_id.wrapping_neg()) as u64 ^ MULTIPLIER;
        let mut next_int = || {
            state = state.wrapping_mul(MULTIPLIER).wrapping_add(11);
            i64::from((state >> 16) as i32)
        };
        Self::new((0..=partition_index).fold(0, |_, _| (next_int() << 32).wrapping_add(next_int())))
    }

    /// Java's `nextDouble`.
    #[inline]
    pub fn next_double(&mut self) -> f64 {
        (self.next_bits(26) << 27 | self.next_bits(27)) as f64 / (1u64 << 53) as f64
    }

    /// Java's `nextInt(bound)`.
    pub fn next_int(&mut self, bound: u32) -> u32 {
        let bound = u64::from(bound);
        if bound.is_power_of_two() {
            return ((bound * self.next_bits(31)) >> 31) as u32;
        }
        loop {
            let random_bits = self.next_bits(31);
            if random_bits - random_bits % bound + bound <= 1 << 31 {
                return (random_bits % bound) as u32;
            }
        }
    }

    #[inline]
    fn next_bits(&mut self, bit_count: u32) -> u64 {
        self.0 ^= self.0 << 21;
        self.0 ^= self.0 >> 35;
        self.0 ^= self.0 << 4;
        self.0 & ((1 << bit_count) - 1)
    }
}

/// Scala's `byteswap32`.
fn byteswap32(value: u32) -> i64 {
    const FACTOR: u32 = 0x9e37_75cd;
    i64::from(value.wrapping_mul(FACTOR).swap_bytes().wrapping_mul(FACTOR) as i32)
}
