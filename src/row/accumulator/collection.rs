//! The buffer of `collect_list` and `collect_set`.

use super::hash_object;
use crate::row::{DataType, FieldValue, UnsafeArray, UnsafeArrayBuilder, UnsafeRow, UnsafeRowWriter, hash};

/// A list or a set of non-null items.
#[derive(Clone, Debug)]
pub struct Collection {
    pub items: UnsafeArrayBuilder,
    item_type: DataType,
    /// `None` for a list.
    set_sorter: Option<Box<SetSorter>>,
}

/// Scratch space for putting a set in the iteration order of Scala's `HashSet`. Sets with common items then
/// have common byte sequences, which can make a shuffle several times smaller.
#[derive(Clone, Debug)]
struct SetSorter {
    unsorted_array: Vec<u8>,
    sort_words: Vec<u64>,
    sorted_items: UnsafeArrayBuilder,
}

impl Collection {
    /// Creates an empty list or set of `item_type`.
    pub fn new(item_type: DataType, is_set: bool) -> Self {
        let set_sorter = is_set.then(|| {
            let sorted_items = UnsafeArrayBuilder::new(item_type.clone(), false);
            Box::new(SetSorter { unsorted_array: Vec::new(), sort_words: Vec::new(), sorted_items })
        });
        Self { items: UnsafeArrayBuilder::new(item_type.clone(), is_set), item_type, set_sorter }
    }

    /// Returns the bucket count of a Scala 2.13 `HashSet` with `item_count` items.
    pub fn compute_set_capacity(item_count: u64) -> u64 {
        (item_count * 4 / 3).next_power_of_two().max(16)
    }

    /// Adds `value`, unless it is null.
    #[inline]
    pub fn add_value(&mut self, value: FieldValue<'_>) {
        self.items.push(match value {
            FieldValue::Double(number) if self.set_sorter.is_some() => {
                FieldValue::Double(hash::normalize_double(number))
            }
            _ => value,
        });
    }

    /// Adds the items that [`Self::serialize`] wrote to `bytes`.
    #[inline]
    pub fn merge_serialized(&mut self, bytes: &[u8]) {
        self.items.extend(UnsafeArray::new(UnsafeRow(bytes).get_bytes(0), &self.item_type).iter_items());
    }

    /// Appends a row whose only field is the array of the items.
    #[inline]
    pub fn serialize(&mut self, output: &mut Vec<u8>) {
        let items = match &mut self.set_sorter {
            Some(sorter) if self.items.item_count() > 1 => sorter.sort_items(&self.items),
            _ => &self.items,
        };
        UnsafeRowWriter::new(output, 1).write_bytes_with(|output| items.write(output));
    }
}

impl SetSorter {
    fn sort_items(&mut self, items: &UnsafeArrayBuilder) -> &UnsafeArrayBuilder {
        self.unsorted_array.clear();
        items.write(&mut self.unsorted_array);
        let array = UnsafeArray::new(&self.unsorted_array, items.item_type());
        let bucket_bits = Collection::compute_set_capacity(array.item_count() as u64).ilog2();
        self.sort_words.clear();
        self.sort_words.extend((0..).zip(array.iter_items()).map(|(index, item)| {
            let hash = hash_object(item) as u32;
            // The low bits select the bucket, whose items are in the order of their hashes.
            u64::from((hash ^ hash >> 16).rotate_right(bucket_bits)) << 32 | index
        }));
        self.sort_words.sort_unstable();
        self.sorted_items.clear();
        self.sorted_items.extend(self.sort_words.iter().map(|&word| array.get_item(word as u32 as usize)));
        &self.sorted_items
    }
}
