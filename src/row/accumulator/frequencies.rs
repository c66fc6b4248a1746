//! The buffer of an exact `percentile`: the frequency of each distinct value.

use hashbrown::HashTable;

use super::{convert_to_double, hash_object};
use crate::row::{DataType, FieldValue, UnsafeRow, UnsafeRowWriter, hash, read_frame};

/// Ends a serialized buffer, in place of the length of a further row.
const END_MARKER: [u8; 4] = (-1i32).to_be_bytes();

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// An integer with the order of the value.
    key: i128,
    frequency: u64,
}

/// Counts the occurrences of each value of a numeric type.
#[derive(Clone, Debug)]
pub struct FrequencyTable {
    data_type: DataType,
    entries: Vec<Entry>,
    /// Indexes into `entries`, hashed by key.
    entry_indexes: HashTable<u32>,
    /// Scratch space for the entries in another order.
    sorted_entries: Vec<Entry>,
    sort_words: Vec<u64>,
}

impl FrequencyTable {
    /// Creates an empty table of `data_type` values.
    pub fn new(data_type: DataType) -> Self {
        Self {
            data_type,
            entries: Vec::new(),
            entry_indexes: HashTable::new(),
            sorted_entries: Vec::new(),
            sort_words: Vec::new(),
        }
    }

    /// Returns the slot count of Spark's `OpenHashMap` with `entry_count` entries.
    pub fn compute_capacity(entry_count: u64) -> u64 {
        (entry_count * 10).div_ceil(7).next_power_of_two().max(64)
    }

    /// The number of distinct values.
    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// Removes all values.
    pub fn clear(&mut self) {
        // Clearing is O(capacity), so shrink the table or one large group would slow every later group.
        self.entry_indexes.clear();
        self.entry_indexes.shrink_to(self.entries.len().max(16), |_| 0);
        self.entries.clear();
    }

    /// Adds `frequency` occurrences of `value`, unless it is null.
    #[inline]
    pub fn add_value(&mut self, value: FieldValue<'_>, frequency: u64) {
        let key = match value {
            FieldValue::Double(number) => flip_negative_bits(number.to_bits() as i64).into(),
            FieldValue::Long(long_value) => long_value.into(),
            FieldValue::Decimal(unscaled) => unscaled,
            FieldValue::Null | FieldValue::Bytes(_) => return,
        };
        let entries = &mut self.entries;
        match self.entry_indexes.find(hash_key(key), |&index| entries[index as usize].key == key) {
            Some(&index) => entries[index as usize].frequency += frequency,
            None => {
                let rehash = |&index: &u32| hash_key(entries[index as usize].key);
                self.entry_indexes.insert_unique(hash_key(key), entries.len() as u32, rehash);
                entries.push(Entry { key, frequency });
            }
        }
    }

    /// Adds the entries that [`Self::serialize`] wrote to `bytes`.
    pub fn merge_serialized(&mut self, mut bytes: &[u8]) {
        while !bytes.starts_with(&END_MARKER) {
            let row = UnsafeRow(read_frame(bytes, 0));
            self.add_value(row.get_value(0, &self.data_type), row.get_long(1) as u64);
            bytes = &bytes[END_MARKER.len() + row.0.len()..];
        }
    }

    /// Appends a length and a row of value and frequency per entry. They are in the order of Spark's hash
    /// table, apart from collisions, since that determines how well they compress.
    pub fn serialize(&mut self, output: &mut Vec<u8>) {
        let slot_mask = Self::compute_capacity(self.entries.len() as u64) - 1;
        let data_type = &self.data_type;
        self.sort_words.clear();
        self.sort_words.extend((0..).zip(&self.entries).map(|(index, entry)| {
            let hash = hash::rehash_map_key(hash_object(decode_key(entry.key, data_type)));
            (u64::from(hash) & slot_mask) << 32 | index
        }));
        self.sort_words.sort_unstable();
        let row_bytes = Self::compute_row_bytes(data_type) as u32;
        for &word in &self.sort_words {
            let entry = self.entries[word as u32 as usize];
            output.extend_from_slice(&row_bytes.to_be_bytes());
            let mut writer = UnsafeRowWriter::new(output, 2);
            writer.write_value(decode_key(entry.key, data_type), data_type);
            writer.write_long(entry.frequency as i64);
        }
        output.extend_from_slice(&END_MARKER);
    }

    /// Returns the size that [`Self::serialize`] writes for `entry_count` entries.
    pub fn estimate_serialized_bytes(data_type: &DataType, entry_count: f64) -> f64 {
        entry_count * (END_MARKER.len() + Self::compute_row_bytes(data_type)) as f64 + END_MARKER.len() as f64
    }

    fn compute_row_bytes(data_type: &DataType) -> usize {
        UnsafeRow::compute_fixed_bytes(2) + if data_type.is_wide_decimal() { size_of::<i128>() } else { 0 }
    }

    /// Appends the value at each of `percentages` to `results`, interpolated between the two nearest ranks.
    /// Appends nothing if the table is empty.
    pub fn compute_percentiles(&mut self, percentages: &[f64], results: &mut Vec<f64>) {
        let entries = &mut self.sorted_entries;
        entries.clone_from(&self.entries);
        entries.sort_unstable_by_key(|entry| entry.key);
        let mut total_count = 0;
        for entry in entries.iter_mut() {
            total_count += entry.frequency;
            entry.frequency = total_count;
        }
        let get_ranked_value = |rank: f64| {
            let key = entries[entries.partition_point(|entry| entry.frequency <= rank as u64)].key;
            convert_to_double(decode_key(key, &self.data_type), &self.data_type)
        };
        for percentage in percentages.iter().filter(|_| total_count > 0) {
            let rank = (total_count - 1) as f64 * percentage;
            let (lower, upper) = (get_ranked_value(rank.floor()), get_ranked_value(rank.ceil()));
            results.push(if lower == upper { lower } else { lower + rank.fract() * (upper - lower) });
        }
    }
}

/// Converts between the bits of a double and an integer with its order. It is its own inverse.
#[inline]
fn flip_negative_bits(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}

#[inline]
fn decode_key(key: i128, data_type: &DataType) -> FieldValue<'static> {
    if data_type.is_floating() {
        FieldValue::Double(f64::from_bits(flip_negative_bits(key as i64) as u64))
    } else {
        FieldValue::from_unscaled(key, data_type)
    }
}

#[inline]
fn hash_key(key: i128) -> u64 {
    let product = u128::from(key as u64 ^ ((key >> 64) as u64).rotate_left(32)) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
