//! The first-level map of `HashAggregateExec`.

use super::fixed_buffers::FixedBuffers;
use crate::consumers::FastHashMap;
use crate::engine::native::key_table::is_same_row;
use crate::engine::native::key_value;
use crate::engine::native::record_pages::prefetch;
use crate::engine::native::sort_buffer::SortBuffer;
use crate::row::{KeyField, RowKey, UnsafeRow};

/// The prefetch distance, in records, for a key's slot.
pub const SLOT_PREFETCH_DISTANCE: usize = 32;
const GOLDEN_RATIO_BITS: i32 = 0x9e37_79b9_u32 as i32;

/// A key's hash in each of the two maps.
pub struct KeyHashes {
    pub fast_map_hash: u64,
    pub main_map_hash: u64,
}

/// Spark's first-level map. Its keys determine the main map's size, so it uses Spark's hash and probing.
pub struct FastAggregateMap {
    pub consumer: FastHashMap,
    /// Per key field: the unused high bits of its slot, or `None` if its value is in the variable region.
    unused_slot_bits: Vec<Option<u32>>,
    /// 28 hash bits, then the record's address plus one in the low 36 bits; zero if empty.
    buckets: Vec<u64>,
    pub records: SortBuffer,
    is_full: bool,
}

impl FastAggregateMap {
    const ADDRESS_BITS: u32 = 36;

    /// Creates an empty map of the rows of `key`, whose fields are scalars.
    pub fn new(consumer: FastHashMap, key: &RowKey) -> Self {
        let count_unused_bits = |KeyField { data_type, .. }: &KeyField| {
            data_type.is_fixed_width().then(|| u64::BITS - 8 * data_type.slot_bytes() as u32)
        };
        Self {
            buckets: vec![0; consumer.bucket_count() as usize],
            consumer,
            unused_slot_bits: key.0.iter().map(count_unused_bits).collect(),
            records: SortBuffer::default(),
            is_full: false,
        }
    }

    /// Spark's hash of the key row `key`: of each slot as a signed integer, and of the bytes of other fields.
    #[inline]
    pub fn hash_key(&self, key: &[u8]) -> u64 {
        self.unused_slot_bits.iter().enumerate().fold(0, |hash: u64, (field_index, unused_bits)| {
            let field_hash = match unused_bits {
                Some(bits) => UnsafeRow(key).get_long(field_index) << bits >> bits,
                None => hash_bytes(UnsafeRow(key).get_bytes(field_index)).into(),
            };
            (hash ^ i64::from(GOLDEN_RATIO_BITS) as u64)
                .wrapping_add(field_hash as u64)
                .wrapping_add(hash << 6)
                .wrapping_add(hash >> 2)
        })
    }

    /// Returns false if `record` belongs in the main map. `hashes[0]` is the hash of its key.
    #[inline]
    pub fn try_insert(&mut self, record: &[u8], hashes: &[KeyHashes], buffers: &mut FixedBuffers) -> bool {
        let hash = hashes[0].fast_map_hash;
        let mask = self.buckets.len() - 1;
        if let Some(lookahead) = hashes.get(SLOT_PREFETCH_DISTANCE) {
            prefetch(&self.buckets[lookahead.fast_map_hash as usize & mask]);
        }
        let tag = (hash ^ hash >> 28) << Self::ADDRESS_BITS;
        let bucket_indexes: [_; FastHashMap::MAX_PROBE_COUNT] =
            std::array::from_fn(|probe| (hash as usize).wrapping_add(probe) & mask);
        // Half of a full map's buckets are empty, so a branch on emptiness would be unpredictable.
        if self.is_full
            && bucket_indexes
                .iter()
                .all(|&bucket_index| (self.buckets[bucket_index] ^ tag) >> Self::ADDRESS_BITS != 0)
        {
            return false;
        }
        let (key, value) = key_value::split_record(record);
        if buffers.key.has_null(UnsafeRow(key)) {
            return false;
        }
        for bucket_index in bucket_indexes {
            let bucket = &mut self.buckets[bucket_index];
            if *bucket == 0 {
                let is_inserted = self.consumer.capacity.try_insert(buffers.compute_entry_bytes(key));
                if is_inserted {
                    *bucket = tag | (self.records.push(buffers.create_record(record), 0) + 1);
                } else {
                    self.consumer.mark_full();
                    self.is_full = true;
                }
                return is_inserted;
            }
            let address = (*bucket ^ tag).wrapping_sub(1);
            if address >> Self::ADDRESS_BITS == 0
                && is_same_row(key_value::split_record(self.records.pages.get(address)).0, key)
            {
                buffers.add_input(self.records.pages.get_mut(address), key.len(), value);
                return true;
            }
        }
        false
    }
}

#[inline]
fn hash_bytes(bytes: &[u8]) -> i32 {
    bytes.iter().fold(0, |hash: i32, &byte| {
        (hash ^ GOLDEN_RATIO_BITS)
            .wrapping_add(i32::from(byte as i8))
            .wrapping_add(hash << 6)
            .wrapping_add((hash as u32 >> 2) as i32)
    })
}
