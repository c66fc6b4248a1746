//! Spark's hash functions for partitioning and hash maps. Each takes the running hash as its seed.

use twox_hash::XxHash64;

use super::unsafe_row::encode_big_integer;
use super::{DataType, FieldValue, UnsafeArray, UnsafeRow};

/// The initial seed of Spark SQL's `hash` and `xxhash64`.
pub const SEED: u32 = 42;

/// A running hash: `u32` for Murmur3, and `u64` for XXH64.
trait HashState: Copy {
    fn add_int(self, int_value: i32) -> Self;
    fn add_long(self, long_value: i64) -> Self;
    fn add_bytes(self, bytes: &[u8]) -> Self;

    /// Adds `value` as Spark's `HashExpression` does: a null is skipped, and a narrow type is hashed as an int.
    #[inline(always)]
    fn add_value(self, value: FieldValue<'_>, data_type: &DataType) -> Self {
        match value {
            FieldValue::Null => self,
            FieldValue::Long(long_value) if data_type.slot_bytes() == 8 => self.add_long(long_value),
            FieldValue::Long(long_value) => self.add_int(long_value as i32),
            FieldValue::Double(number) if matches!(data_type, DataType::Float) => {
                self.add_int((normalize_double(number) as f32).to_bits() as i32)
            }
            FieldValue::Double(number) => self.add_long(normalize_double(number).to_bits() as i64),
            FieldValue::Bytes(bytes) if !data_type.is_nested() => self.add_bytes(bytes),
            FieldValue::Bytes(bytes) => self.add_nested(bytes, data_type),
            FieldValue::Decimal(unscaled) => {
                let (bytes, length) = encode_big_integer(unscaled);
                self.add_bytes(&bytes[..length])
            }
        }
    }

    fn add_nested(self, bytes: &[u8], data_type: &DataType) -> Self {
        match data_type {
            DataType::Array(item_type) => UnsafeArray::new(bytes, item_type)
                .iter_items()
                .fold(self, |hash, item| hash.add_value(item, item_type)),
            DataType::Map(entry_types) => {
                let [keys, values] = UnsafeArray::from_map(bytes, entry_types);
                keys.iter_items().zip(values.iter_items()).fold(self, |hash, (key, value)| {
                    hash.add_value(key, &entry_types[0]).add_value(value, &entry_types[1])
                })
            }
            DataType::Struct(fields) => UnsafeRow(bytes)
                .iter_fields(fields)
                .fold(self, |hash, (value, data_type)| hash.add_value(value, data_type)),
            _ => unreachable!("{data_type} is not nested"),
        }
    }
}

impl HashState for u32 {
    #[inline]
    fn add_int(self, int_value: i32) -> Self {
        finalize_hash(mix_word(self, int_value as u32), 4)
    }

    #[inline]
    fn add_long(self, long_value: i64) -> Self {
        murmur3_long(long_value, self)
    }

    #[inline]
    fn add_bytes(self, bytes: &[u8]) -> Self {
        murmur3_bytes(bytes, self)
    }
}

impl HashState for u64 {
    #[inline]
    fn add_int(self, int_value: i32) -> Self {
        XxHash64::oneshot(self, &int_value.to_le_bytes())
    }

    #[inline(always)]
    fn add_long(self, long_value: i64) -> Self {
        xxhash64_long(long_value, self)
    }

    #[inline]
    fn add_bytes(self, bytes: &[u8]) -> Self {
        xxhash64_bytes(bytes, self)
    }
}

/// Maps -0.0 to 0.0 and every NaN to Java's, so that values that SQL considers equal have equal bits.
#[inline]
pub fn normalize_double(number: f64) -> f64 {
    if number.is_nan() { f64::NAN } else { number + 0.0 }
}

/// Spark's `xxhash64` of a value of `data_type`; a null returns `seed`.
#[inline]
pub fn xxhash64(value: FieldValue<'_>, data_type: &DataType, seed: u64) -> u64 {
    seed.add_value(value, data_type)
}

/// Spark's `xxhash64` of a long. Always inlined, so the constant length removes the loops.
#[inline(always)]
pub fn xxhash64_long(long_value: i64, seed: u64) -> u64 {
    XxHash64::oneshot(seed, &long_value.to_le_bytes())
}

/// Spark's `xxhash64` of a string or a binary.
#[inline]
pub fn xxhash64_bytes(bytes: &[u8], seed: u64) -> u64 {
    XxHash64::oneshot(seed, bytes)
}

/// Spark's `hash`, which is Murmur3, of a value of `data_type`; a null returns `seed`.
#[inline(always)]
pub fn murmur3(value: FieldValue<'_>, data_type: &DataType, seed: u32) -> u32 {
    seed.add_value(value, data_type)
}

/// Spark's Murmur3 of a long.
#[inline]
pub fn murmur3_long(long_value: i64, seed: u32) -> u32 {
    finalize_hash(mix_word(mix_word(seed, long_value as u32), (long_value >> 32) as u32), 8)
}

/// Spark's Murmur3 of a string or a binary. Unlike the standard, it mixes each trailing byte as a signed word.
#[inline]
pub fn murmur3_bytes(bytes: &[u8], seed: u32) -> u32 {
    let (words, tail) = bytes.as_chunks();
    let hash = words.iter().fold(seed, |hash, &word| mix_word(hash, u32::from_le_bytes(word)));
    finalize_hash(tail.iter().fold(hash, |hash, &byte| mix_word(hash, byte as i8 as u32)), bytes.len() as u32)
}

/// Returns `pmod(hash, partition_count)`, with `hash` interpreted as a signed integer.
#[inline]
pub fn hash_to_partition(hash: u32, partition_count: u32) -> u32 {
    (hash as i32).rem_euclid(partition_count as i32) as u32
}

/// Spark's `AppendOnlyMap.rehash`, which determines the first slot probed for `hash_code`.
#[inline]
pub fn rehash_map_key(hash_code: i32) -> u32 {
    0u32.add_int(hash_code)
}

/// Returns the `hashCode` of a Scala `Tuple2`. Scala 2.13 also mixes in the class name.
#[inline]
pub fn hash_tuple(element_hashes: [i32; 2], is_scala_2_13: bool) -> i32 {
    const PRODUCT_SEED: u32 = 0xcafe_babe;
    const NAME_HASH_CODE: u32 = 0x95fc_5d8a;
    let initial_hash = if is_scala_2_13 { mix_word(PRODUCT_SEED, NAME_HASH_CODE) } else { PRODUCT_SEED };
    finalize_hash(
        element_hashes.iter().fold(initial_hash, |hash, &element_hash| mix_word(hash, element_hash as u32)),
        2,
    ) as i32
}

#[inline]
fn mix_word(hash: u32, word: u32) -> u32 {
    let word = word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    (hash ^ word).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
}

#[inline]
fn finalize_hash(hash: u32, length: u32) -> u32 {
    let hash = hash ^ length;
    let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hash ^ hash >> 16
}
