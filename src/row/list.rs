//! Spark's `UnsafeArrayData`: a count, null bits, a slot per item, then the variable-width values; and
//! `UnsafeMapData`: the size of the array of keys, that array, then the array of values.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::unsafe_row::{append_padded, encode_big_integer, encode_slot, read_slot_bytes, read_word};
use super::{DataType, FieldValue};

#[inline]
fn compute_header_bytes(item_count: usize) -> usize {
    8 + 8 * item_count.div_ceil(64)
}

/// A read-only view of a serialized `UnsafeArrayData`.
#[derive(Clone, Copy, Debug)]
pub struct UnsafeArray<'a, 't> {
    bytes: &'a [u8],
    item_type: &'t DataType,
}

impl<'a, 't> UnsafeArray<'a, 't> {
    /// Wraps `bytes`, an array of `item_type`.
    #[inline]
    pub fn new(bytes: &'a [u8], item_type: &'t DataType) -> Self {
        Self { bytes, item_type }
    }

    /// Returns the keys and the values of the serialized map `bytes`.
    pub fn from_map(bytes: &'a [u8], [key_type, value_type]: &'t [DataType; 2]) -> [Self; 2] {
        let (keys, values) = bytes[8..].split_at(read_word(bytes, 0) as usize);
        [Self::new(keys, key_type), Self::new(values, value_type)]
    }

    /// Returns the size of an array of `item_count` items of `item_type`, without its variable-width values.
    #[inline]
    pub fn compute_fixed_bytes(item_count: usize, item_type: &DataType) -> usize {
        compute_header_bytes(item_count) + (item_count * item_type.slot_bytes()).next_multiple_of(8)
    }

    /// The type of the items.
    #[inline]
    pub fn item_type(self) -> &'t DataType {
        self.item_type
    }

    /// Reads the item count from the header.
    #[inline]
    pub fn item_count(self) -> usize {
        read_word(self.bytes, 0) as usize
    }

    /// Decodes the item at `index`, which must be less than the item count.
    #[inline(always)]
    pub fn get_item(self, index: usize) -> FieldValue<'a> {
        if self.bytes[8 + index / 8] >> (index % 8) & 1 != 0 {
            return FieldValue::Null;
        }
        let slots = &self.bytes[compute_header_bytes(self.item_count())..];
        let slot = match self.item_type.slot_bytes() {
            8 => read_word(slots, index),
            width => {
                let offset = index * width;
                read_word(slots, offset / 8) >> (offset % 8 * 8) & ((1 << (8 * width)) - 1)
            }
        };
        FieldValue::from_slot(slot, self.bytes, self.item_type)
    }

    /// Iterates over the items in stored order.
    #[inline]
    pub fn iter_items(self) -> impl ExactSizeIterator<Item = FieldValue<'a>> {
        (0..self.item_count()).map(move |index| self.get_item(index))
    }
}

/// Builds a list or a set, and serializes it as `UnsafeArrayData`.
#[derive(Clone, Debug)]
pub struct UnsafeArrayBuilder {
    item_type: DataType,
    is_fixed_width: bool,
    /// Fixed-width values, or `(offset, length)` slots into `variable_bytes`.
    slots: Vec<u64>,
    variable_bytes: Vec<u8>,
    null_indexes: Vec<usize>,
    /// For a set: the elements of `slots`, hashed by the bytes that they encode.
    distinct_index: Option<(HashTable<u64>, DefaultHashBuilder)>,
}

impl UnsafeArrayBuilder {
    /// Creates an empty builder. If `is_set`, a value is ignored if an item has the same bytes.
    pub fn new(item_type: DataType, is_set: bool) -> Self {
        Self {
            is_fixed_width: item_type.is_fixed_width(),
            item_type,
            slots: Vec::new(),
            variable_bytes: Vec::new(),
            null_indexes: Vec::new(),
            distinct_index: is_set.then(Default::default),
        }
    }

    /// The type of the items.
    pub fn item_type(&self) -> &DataType {
        &self.item_type
    }

    /// The number of items, including nulls.
    pub fn item_count(&self) -> usize {
        self.slots.len()
    }

    /// Total size of the variable-width values, each padded to a multiple of 8 bytes.
    pub fn variable_bytes(&self) -> usize {
        self.variable_bytes.len()
    }

    /// Removes all items and retains the value buffers.
    pub fn clear(&mut self) {
        if let Some((distinct_slots, _)) = &mut self.distinct_index {
            // Clearing is O(capacity), so shrink the table or one large set would slow every later group.
            distinct_slots.clear();
            distinct_slots.shrink_to(self.slots.len(), |_| 0);
        }
        self.slots.clear();
        self.variable_bytes.clear();
        self.null_indexes.clear();
    }

    /// Appends `value`. A null is skipped, as by `collect_list`.
    #[inline]
    pub fn push(&mut self, value: FieldValue<'_>) {
        match value {
            FieldValue::Null => {}
            FieldValue::Bytes(bytes) => self.push_bytes_with(|output| output.extend_from_slice(bytes)),
            FieldValue::Decimal(unscaled) => {
                let (bytes, length) = encode_big_integer(unscaled);
                self.push_bytes_with(|output| output.extend_from_slice(&bytes[..length]));
            }
            FieldValue::Long(_) | FieldValue::Double(_) => {
                self.push_slot(value.to_slot(&self.item_type));
            }
        }
    }

    /// Appends `value`, even if it is null.
    #[inline]
    pub fn push_nullable(&mut self, value: FieldValue<'_>) {
        if value.is_null() {
            self.null_indexes.push(self.slots.len());
            self.slots.push(0);
        } else {
            self.push(value);
        }
    }

    /// Appends a variable-width item, whose bytes `write_bytes` appends.
    #[inline]
    pub fn push_bytes_with(&mut self, write_bytes: impl FnOnce(&mut Vec<u8>)) {
        let offset = self.variable_bytes.len();
        let length = append_padded(&mut self.variable_bytes, write_bytes);
        if !self.push_slot(encode_slot(offset, length)) {
            self.variable_bytes.truncate(offset);
        }
    }

    /// Returns false if the item is a duplicate in a set.
    #[inline]
    fn push_slot(&mut self, slot: u64) -> bool {
        if let Some((distinct_slots, hasher)) = &mut self.distinct_index {
            let decode_slot = |&slot: &u64| {
                if self.is_fixed_width { Ok(slot) } else { Err(read_slot_bytes(&self.variable_bytes, slot)) }
            };
            let value = decode_slot(&slot);
            let hash = hasher.hash_one(value);
            if distinct_slots.find(hash, |slot| decode_slot(slot) == value).is_some() {
                return false;
            }
            distinct_slots.insert_unique(hash, slot, |slot| hasher.hash_one(decode_slot(slot)));
        }
        self.slots.push(slot);
        true
    }

    /// Calls [`Self::push`] for each of `items`.
    #[inline]
    pub fn extend<'a>(&mut self, items: impl Iterator<Item = FieldValue<'a>>) {
        items.for_each(|value| self.push(value));
    }

    /// Appends the serialized array to `output`.
    #[inline]
    pub fn write(&self, output: &mut Vec<u8>) {
        let start = output.len();
        let fixed_bytes = UnsafeArray::compute_fixed_bytes(self.item_count(), &self.item_type);
        output.resize(start + fixed_bytes, 0);
        let (header, slots) = output[start..].split_at_mut(compute_header_bytes(self.item_count()));
        header[..8].copy_from_slice(&(self.item_count() as u64).to_le_bytes());
        let width = self.item_type.slot_bytes();
        if width == 8 {
            let base_offset = if self.is_fixed_width { 0 } else { encode_slot(fixed_bytes, 0) };
            for (target, slot) in slots.as_chunks_mut().0.iter_mut().zip(&self.slots) {
                *target = (slot + base_offset).to_le_bytes();
            }
        } else {
            for (target, items) in slots.as_chunks_mut().0.iter_mut().zip(self.slots.chunks(8 / width)) {
                *target = items.iter().rev().fold(0, |word, slot| word << (8 * width) | slot).to_le_bytes();
            }
        }
        for &index in &self.null_indexes {
            header[8 + index / 8] |= 1 << (index % 8);
            slots[index * width..][..width].fill(0);
        }
        output.extend_from_slice(&self.variable_bytes);
    }

    /// Appends to `output` the serialized map of `keys` to `values`, which have the same item count.
    pub fn write_map(keys: &Self, values: &Self, output: &mut Vec<u8>) {
        let key_bytes =
            UnsafeArray::compute_fixed_bytes(keys.item_count(), &keys.item_type) + keys.variable_bytes();
        output.extend_from_slice(&(key_bytes as u64).to_le_bytes());
        keys.write(output);
        values.write(output);
    }
}
