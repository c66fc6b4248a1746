//! The heap sizes of RDD objects, and Spark's `SizeEstimator` estimates of them.
//!
//! The estimator visits every slot of an array of up to 400. In a longer one it samples 200 slots, fixed
//! by the length, so an outlier is missed or extrapolated depending on its index.

use std::sync::OnceLock;

use crate::conf::Settings;
use crate::memory::ARRAY_HEADER_BYTES;
use crate::row::{
    DataType, INLINE_ITEM_COUNT, PairValue, PairValueType, compute_buffer_capacity, with_key_text,
};
use crate::scenario::KeyType;

const MAX_UNSAMPLED_LENGTH: u64 = 400;
/// The slots in each of the two samples of `SizeEstimator.visitArray`.
pub const ARRAY_SAMPLE_SIZE: usize = 100;
pub(super) const BOXED_LONG_BYTES: u64 = 24;
const BOXED_INTEGER_BYTES: u64 = 16;
const OBJECT_HEADER_BYTES: u64 = 12;
/// Spark's `Decimal`, which holds up to 18 digits in a long.
const DECIMAL_BYTES: u64 = 32;
/// Scala's and Java's `BigDecimal`, a `BigInteger` and its array.
const BIG_DECIMAL_BYTES: u64 = 24 + 40 + 40 + 24;
/// The JVM caches one boxed object for each number in `0..BOX_CACHE_SIZE`.
const BOX_CACHE_SIZE: i64 = 128;

/// The shallow sizes of Spark SQL's objects on the heap, as allocated by OpenJDK 17. Without compressed oops
/// they are smaller than `SizeEstimator` assumes, since object headers keep their compressed class pointer.
#[derive(Clone, Copy, Debug)]
pub struct ShallowSizes {
    pub reference: u64,
    pub utf8_string: u64,
    /// An entry of Scala 2.13's `HashSet`.
    pub set_node: u64,
    pub unsafe_row: u64,
    pub generic_row: u64,
    pub string: u64,
    /// An object of two references: a `Tuple2`, or a cell of a `List`.
    pub pair: u64,
}

impl ShallowSizes {
    /// The sizes in a JVM with `-Xmx` of `heap_bytes`.
    pub fn new(settings: &Settings, heap_bytes: u64) -> Self {
        let is_compressed = settings.uses_compressed_oops(heap_bytes);
        let select = |compressed, uncompressed| if is_compressed { compressed } else { uncompressed };
        Self {
            reference: select(4, 8),
            utf8_string: if settings.behavior().caches_utf8_properties { select(48, 56) } else { 32 },
            set_node: select(24, 32),
            unsafe_row: 40,
            generic_row: select(24, 32),
            string: select(24, 32),
            pair: select(24, 32),
        }
    }

    /// The sizes in an executor.
    pub fn for_executor(settings: &Settings) -> Self {
        Self::new(settings, settings.executor_memory)
    }

    /// The size of Catalyst's object for a value of `data_type`, without the contents of a variable-width value.
    pub fn get_value_bytes(self, data_type: &DataType) -> u64 {
        match data_type {
            // The JVM caches all their boxes.
            DataType::Boolean | DataType::Byte => 0,
            DataType::Short | DataType::Int | DataType::Date | DataType::Float => BOXED_INTEGER_BYTES,
            DataType::Long | DataType::Timestamp | DataType::Double => BOXED_LONG_BYTES,
            DataType::Decimal { .. } if data_type.is_wide_decimal() => DECIMAL_BYTES + BIG_DECIMAL_BYTES,
            DataType::Decimal { .. } => DECIMAL_BYTES,
            DataType::Binary => ARRAY_HEADER_BYTES,
            DataType::String => self.utf8_string + ARRAY_HEADER_BYTES,
            DataType::Struct(_) | DataType::Array(_) => self.unsafe_row + ARRAY_HEADER_BYTES,
            // A map points to two arrays.
            DataType::Map(_) => 3 * self.unsafe_row + ARRAY_HEADER_BYTES,
        }
    }

    /// The size of a `GenericInternalRow` and its array of `field_count` references.
    pub fn get_internal_row_bytes(self, field_count: usize) -> u64 {
        (OBJECT_HEADER_BYTES + self.reference).next_multiple_of(8)
            + ARRAY_HEADER_BYTES
            + (field_count as u64 * self.reference).next_multiple_of(8)
    }

    /// The overhead of a retained `UnsafeRow`: the object, its array header and a reference to it.
    pub fn get_row_overhead_bytes(self) -> u64 {
        self.unsafe_row + ARRAY_HEADER_BYTES + self.reference
    }
}

/// Object sizes in bytes, measured with Spark's `SizeEstimator` on JDK 17.
#[derive(Clone, Copy, Debug)]
pub struct ObjectSizes {
    reference: u64,
    array_header: u64,
    boxed_integer: u64,
    tuple: u64,
    long_tuple: u64,
    string: u64,
    buffer: u64,
}

impl ObjectSizes {
    /// The sizes in an executor.
    pub fn new(settings: &Settings) -> Self {
        if settings.uses_compressed_oops(settings.executor_memory) {
            Self {
                reference: 4,
                array_header: 16,
                boxed_integer: 16,
                tuple: 24,
                long_tuple: 40,
                string: 40,
                buffer: 32,
            }
        } else {
            Self {
                reference: 8,
                array_header: 24,
                boxed_integer: 24,
                tuple: 32,
                long_tuple: 48,
                string: 56,
                buffer: 56,
            }
        }
    }

    /// The shallow size of a `Tuple2`.
    pub fn tuple_bytes(self) -> u64 {
        self.tuple
    }

    /// The size of a shuffle's `(partition, key)` sort tuple, excluding the key.
    pub fn get_partition_tuple_bytes(self, partition: u32) -> u64 {
        self.tuple + if i64::from(partition) < BOX_CACHE_SIZE { 0 } else { self.boxed_integer }
    }

    /// The mean estimate of that tuple. A cached box is counted on its first visit in a sample, and with
    /// a large `partition_count` nearly every visit is the first.
    pub fn get_mean_partition_tuple_bytes(self, partition_count: u32) -> u64 {
        let partition_count = f64::from(partition_count);
        let preceding_key_count = ARRAY_SAMPLE_SIZE as f64 / 2.0;
        let repeat_probability = (BOX_CACHE_SIZE as f64 / partition_count).min(1.0)
            * -libm::expm1(-preceding_key_count / partition_count);
        self.tuple + (self.boxed_integer as f64 * (1.0 - repeat_probability)).round() as u64
    }

    /// The shallow size of an object array of `length` slots.
    pub fn get_array_bytes(self, length: u64) -> u64 {
        self.array_header + (length * self.reference).next_multiple_of(8)
    }

    /// The deep size of `key` as a boxed long or a string.
    pub fn get_key_bytes(self, key_type: KeyType, key: i64) -> u64 {
        match key_type {
            KeyType::Long => BOXED_LONG_BYTES,
            KeyType::String => {
                with_key_text(key, |text| self.get_item_bytes(PairValueType::Text, text.len()))
            }
        }
    }

    /// The deep size of one value whose string, if any, has `text_bytes`.
    #[inline]
    pub fn get_item_bytes(self, item_type: PairValueType, text_bytes: usize) -> u64 {
        let string_bytes = self.string + (text_bytes as u64).next_multiple_of(8);
        match item_type {
            PairValueType::Long => BOXED_LONG_BYTES,
            PairValueType::SumCount => self.long_tuple,
            PairValueType::Text => string_bytes,
            PairValueType::Row => self.tuple + BOXED_LONG_BYTES + string_bytes,
        }
    }

    /// The size of the array that holds a join's two buffers, or 0 for a single buffer.
    pub fn get_buffer_array_bytes(self, buffer_count: usize) -> u64 {
        if buffer_count > 1 { self.get_array_bytes(buffer_count as u64) } else { 0 }
    }

    /// The size of a `CompactBuffer` whose items total `item_bytes`. Its array stores longs unboxed.
    #[inline]
    pub fn get_buffer_bytes(self, item_type: PairValueType, item_count: usize, item_bytes: u64) -> u64 {
        self.buffer
            + match (item_type, compute_buffer_capacity(item_count) as u64) {
                (_, 0) => item_bytes,
                (PairValueType::Long, slot_count) => {
                    INLINE_ITEM_COUNT as u64 * BOXED_LONG_BYTES + self.array_header + 8 * slot_count
                }
                (_, slot_count) => self.get_array_bytes(slot_count) + item_bytes,
            }
    }
}

/// One traversal of Spark's `SizeEstimator`, which counts a cached box only on its first visit.
pub struct SizeEstimator {
    pub sizes: ObjectSizes,
    /// `false` for Java-deserialized objects, whose boxes are all distinct.
    uses_box_cache: bool,
    visited_longs: u128,
    visited_integers: u128,
}

impl SizeEstimator {
    /// Starts a traversal with no visited boxes.
    pub fn new(sizes: ObjectSizes, uses_box_cache: bool) -> Self {
        Self { sizes, uses_box_cache, visited_longs: 0, visited_integers: 0 }
    }

    /// Estimates an object array. `measure_slot` returns the deep size at an index, or 0 for a null.
    pub fn measure_array(
        &mut self,
        length: u64,
        mut measure_slot: impl FnMut(&mut Self, usize) -> u64,
    ) -> u64 {
        let shallow_bytes = self.sizes.get_array_bytes(length);
        if !Self::is_sampled(length) {
            return shallow_bytes + (0..length as usize).map(|index| measure_slot(self, index)).sum::<u64>();
        }
        let [first_bytes, second_bytes] = get_sample_indexes(length)
            .map(|sample| sample.iter().map(|&index| measure_slot(self, index as usize)).sum::<u64>());
        shallow_bytes
            + first_bytes.max(second_bytes)
            + first_bytes.min(second_bytes) * (length / ARRAY_SAMPLE_SIZE as u64 - 1)
    }

    /// Whether an array of `length` slots is sampled instead of fully traversed.
    pub fn is_sampled(length: u64) -> bool {
        length > MAX_UNSAMPLED_LENGTH
    }

    /// Estimates a `(partition, key)` tuple, excluding the key.
    pub fn measure_partition_tuple(&mut self, partition: u32) -> u64 {
        let is_new_box = mark_visited(&mut self.visited_integers, partition.into()) == Some(true);
        self.sizes.get_partition_tuple_bytes(partition)
            + if is_new_box { self.sizes.boxed_integer } else { 0 }
    }

    /// Estimates `key`, excluding a cached box that was already visited.
    pub fn measure_key(&mut self, key_type: KeyType, key: i64) -> u64 {
        self.sizes.get_key_bytes(key_type, key)
            - if key_type == KeyType::Long { self.visit_long_box(key) } else { 0 }
    }

    /// Estimates `item`, excluding a cached box that was already visited.
    pub fn measure_item(&mut self, item_type: PairValueType, item: PairValue<'_>) -> u64 {
        let has_box = matches!(item_type, PairValueType::Long | PairValueType::Row);
        self.sizes.get_item_bytes(item_type, item.text.len())
            - if has_box { self.visit_long_box(item.number) } else { 0 }
    }

    /// Estimates a `CompactBuffer` of `item_count` items, which `item` returns by index.
    pub fn measure_buffer<'a>(
        &mut self,
        item_type: PairValueType,
        item_count: usize,
        item: impl Fn(usize) -> PairValue<'a>,
    ) -> u64 {
        let inline_bytes: u64 = (0..item_count.min(INLINE_ITEM_COUNT))
            .map(|index| self.measure_item(item_type, item(index)))
            .sum();
        self.sizes.buffer
            + inline_bytes
            + match (item_type, compute_buffer_capacity(item_count) as u64) {
                (_, 0) => 0,
                (PairValueType::Long, slot_count) => self.sizes.array_header + 8 * slot_count,
                (_, slot_count) => {
                    self.measure_array(slot_count, |estimator, slot| match slot + INLINE_ITEM_COUNT {
                        index if index < item_count => estimator.measure_item(item_type, item(index)),
                        _ => 0,
                    })
                }
            }
    }

    /// Marks the box of `long` as visited, and returns its size if it was already counted, else 0.
    fn visit_long_box(&mut self, long: i64) -> u64 {
        let is_counted = self.uses_box_cache && mark_visited(&mut self.visited_longs, long) == Some(false);
        if is_counted { BOXED_LONG_BYTES } else { 0 }
    }
}

/// Returns whether this is the first visit, or `None` if `number` has no cached box.
fn mark_visited(visited: &mut u128, number: i64) -> Option<bool> {
    (0..BOX_CACHE_SIZE).contains(&number).then(|| {
        let bit = 1 << number;
        std::mem::replace(visited, *visited | bit) & bit == 0
    })
}

type SampleIndexes = [[u32; ARRAY_SAMPLE_SIZE]; 2];

/// Caches the indexes for power-of-two lengths, since growing collections are measured often.
fn get_sample_indexes(length: u64) -> SampleIndexes {
    static POWER_OF_TWO_CACHE: [OnceLock<SampleIndexes>; 64] = [const { OnceLock::new() }; 64];
    if !length.is_power_of_two() {
        return generate_sample_indexes(length);
    }
    *POWER_OF_TWO_CACHE[length.ilog2() as usize].get_or_init(|| generate_sample_indexes(length))
}

/// Distinct results of `nextInt(length)` on Java's `Random(42)`.
fn generate_sample_indexes(length: u64) -> SampleIndexes {
    const MULTIPLIER: u64 = 0x5_deec_e66d;
    let length = length.min(1 << 31);
    let mut state = 42 ^ MULTIPLIER;
    let mut samples = [[0; ARRAY_SAMPLE_SIZE]; 2];
    let mut sampled_count = 0;
    let indexes = samples.as_flattened_mut();
    while sampled_count < indexes.len() {
        state = state.wrapping_mul(MULTIPLIER).wrapping_add(11) & ((1 << 48) - 1);
        let bits = state >> 17;
        let slot = if length.is_power_of_two() { (length * bits) >> 31 } else { bits % length };
        let is_unbiased = bits - bits % length + length <= 1 << 31;
        if is_unbiased && !indexes[..sampled_count].contains(&(slot as u32)) {
            indexes[sampled_count] = slot as u32;
            sampled_count += 1;
        }
    }
    samples
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::GIB;

    #[test]
    fn object_sizes_match_size_estimator() {
        let sizes = ObjectSizes::new(&Settings::default());
        let create_item = |index| PairValue { number: 1000 + index as i64, count: 1, text: b"ab" };
        for (item_type, item_count, bytes) in [
            (PairValueType::Long, 1, 56),
            (PairValueType::Text, 1, 80),
            (PairValueType::Row, 0, 32),
            (PairValueType::Row, 1, 128),
        ] {
            assert_eq!(
                SizeEstimator::new(sizes, true).measure_buffer(item_type, item_count, create_item),
                bytes
            );
            assert_eq!(
                sizes.get_buffer_bytes(
                    item_type,
                    item_count,
                    item_count as u64 * sizes.get_item_bytes(item_type, 2)
                ),
                bytes
            );
        }
    }

    #[test]
    fn misses_outlier_in_unsampled_slot() {
        let sizes = ObjectSizes::new(&Settings::default());
        let measure_with_outlier = |outlier_index| {
            SizeEstimator::new(sizes, true)
                .measure_array(1000, |_, slot| if slot == outlier_index { GIB } else { 0 })
        };
        // Java's `new Random(42).nextInt(1000)` gives 130 first.
        assert_eq!(measure_with_outlier(130), sizes.get_array_bytes(1000) + GIB);
        assert_eq!(
            (0..1000).filter(|&slot| measure_with_outlier(slot) == sizes.get_array_bytes(1000)).count(),
            800
        );
    }
}
