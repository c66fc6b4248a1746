//! The expected entry count and size of a spillable map or buffer as records are inserted.

use super::keys::KeyFrequencyClass;
use super::pair_size::PairSizeEstimator;
use crate::Result;
use crate::consumers::{
    ARRAY_SAMPLE_SIZE, CollectionKind, ObjectSizes, SizeEstimator, SpillFileStats, SpillableCollection,
};

/// Above this mean, every key of a frequency class is assigned the mean row count.
const LARGE_MEAN_THRESHOLD: f64 = 30.0;
/// Keys affect the size estimate only if both samples include some, which is likely from this mean hit count.
const MIN_SAMPLE_HITS: f64 = 1.2;

/// The inputs and parameters of a collection, which are constant during a task.
pub struct CollectionStats<'a> {
    pub key_classes: Vec<KeyFrequencyClass>,
    /// The record count of each input. `item_bytes` is the mean heap size of their items.
    pub row_counts: [u64; 2],
    pub item_bytes: [u64; 2],
    pub collection_kind: CollectionKind,
    /// Set for a shuffle writer.
    pub partition_count: Option<u32>,
    pub sizes: ObjectSizes,
    pub batch_entry_count: u64,
    pub compression_model: &'a PairSizeEstimator<'a>,
}

/// The entries and heap size of one key frequency class in the collection.
#[derive(Clone, Copy)]
pub struct KeyClassSize {
    pub key: i64,
    pub entry_count: f64,
    key_bytes: f64,
    pub value_bytes: f64,
}

impl CollectionStats<'_> {
    /// The fraction of each input that lies in the task's records `start..end`.
    fn get_input_fractions(&self, start: u64, end: u64) -> [f64; 2] {
        [(0, self.row_counts[0]), (self.row_counts[0], self.row_counts[1])].map(|(offset, row_count)| {
            let clamp_position = |position: u64| position.saturating_sub(offset).min(row_count);
            (clamp_position(end) - clamp_position(start)) as f64 / row_count.max(1) as f64
        })
    }

    fn estimate_class_entries(&self, key_class: &KeyFrequencyClass, fractions: [f64; 2]) -> f64 {
        key_class.key_count
            * if self.collection_kind == CollectionKind::Map {
                key_class.estimate_presence(fractions)
            } else {
                key_class.frequencies[0].mean * fractions[0]
            }
    }

    /// The expected number of entries after inserting the records `start..end`.
    pub fn estimate_entry_count(&self, start: u64, end: u64) -> f64 {
        let fractions = self.get_input_fractions(start, end);
        match self.collection_kind {
            CollectionKind::Map => self
                .key_classes
                .iter()
                .map(|key_class| self.estimate_class_entries(key_class, fractions))
                .sum::<f64>()
                .min((end - start) as f64),
            CollectionKind::Buffer => (end - start) as f64,
        }
    }

    /// The size of each class after inserting the records `start..end`, by descending value size per entry.
    pub fn estimate_class_sizes(&self, start: u64, end: u64) -> Vec<KeyClassSize> {
        let fractions = self.get_input_fractions(start, end);
        let pair = self.compression_model.encoding.pair;
        let sizes = self.sizes;
        let tag_bytes = self
            .partition_count
            .map_or(0, |partition_count| sizes.get_mean_partition_tuple_bytes(partition_count));
        let class_size = self.key_classes.iter().map(|key_class| {
            let entry_count = self.estimate_class_entries(key_class, fractions);
            let overhead_bytes = match pair.buffer_count {
                0 => self.item_bytes[0],
                buffer_count => {
                    sizes.get_buffer_array_bytes(buffer_count)
                        + buffer_count as u64 * sizes.get_buffer_bytes(pair.item_type, 0, 0)
                }
            };
            let item_bytes: f64 = (0..pair.buffer_count)
                .map(|side_index| self.estimate_buffer_bytes(key_class, side_index, fractions[side_index]))
                .sum();
            let key_bytes = entry_count
                * (tag_bytes + sizes.get_key_bytes(pair.key_type, key_class.range.end - 1)) as f64;
            KeyClassSize {
                key: key_class.range.start,
                entry_count,
                key_bytes,
                value_bytes: entry_count * overhead_bytes as f64 + key_class.key_count * item_bytes,
            }
        });
        let mut class_size: Vec<_> = class_size.filter(|class_size| class_size.entry_count > 0.0).collect();
        class_size.sort_by(|left, right| {
            (right.value_bytes / right.entry_count).total_cmp(&(left.value_bytes / left.entry_count))
        });
        class_size
    }

    /// The expected bytes that one key's items add to an empty buffer.
    fn estimate_buffer_bytes(&self, key_class: &KeyFrequencyClass, side_index: usize, fraction: f64) -> f64 {
        let (item, sizes) = (self.compression_model.encoding.pair.item_type, self.sizes);
        let get_added_bytes = |item_count: usize| {
            (sizes.get_buffer_bytes(item, item_count, item_count as u64 * self.item_bytes[side_index])
                - sizes.get_buffer_bytes(item, 0, 0)) as f64
        };
        let mean = key_class.frequencies[side_index].mean * fraction;
        if key_class.frequencies[side_index].is_unique() {
            return mean * get_added_bytes(1);
        }
        if mean > LARGE_MEAN_THRESHOLD {
            return get_added_bytes(mean as usize);
        }
        let mut probability = libm::exp(-mean);
        let weighted_sizes = (1..=(mean + 5.0 * mean.sqrt()) as usize + 2).map(|item_count| {
            probability *= mean / item_count as f64;
            probability * get_added_bytes(item_count)
        });
        weighted_sizes.sum()
    }

    /// The stored size of the entries for the records `start..end`, in streams of `length` entries.
    pub fn estimate_stored_bytes(&self, start: u64, end: u64, length: f64) -> f64 {
        let (entry_count, partition_count) =
            (self.estimate_entry_count(start, end), self.partition_count.unwrap_or(1));
        match self.collection_kind {
            CollectionKind::Map => self.compression_model.estimate_sorted_bytes(
                &self.key_classes,
                self.get_input_fractions(start, end),
                length.min(entry_count),
                partition_count,
            ),
            CollectionKind::Buffer => self.compression_model.estimate_unsorted_bytes(
                entry_count,
                (entry_count / length).max(1.0),
                partition_count,
            ),
        }
    }
}

/// The contents of a collection: the records from `spilled_count` up to `position`.
pub struct CollectionState<'a> {
    stats: &'a CollectionStats<'a>,
    /// The records inserted before the last spill. `position` counts all inserted records.
    pub spilled_count: u64,
    pub position: u64,
    class_sizes: Vec<KeyClassSize>,
}

impl<'a> CollectionState<'a> {
    /// Creates an empty collection at the start of the input.
    pub fn new(stats: &'a CollectionStats<'a>) -> Self {
        Self { stats, spilled_count: 0, position: 0, class_sizes: Vec::new() }
    }

    /// Inserts up to `record_count` records, stopping at one that doubles the array. Returns whether it grew.
    pub fn insert_records(&mut self, record_count: u64) -> bool {
        let count_entries =
            |position| self.stats.estimate_entry_count(self.spilled_count, position).round() as u64;
        let (end, has_grown) = self
            .stats
            .collection_kind
            .find_growth(self.position..self.position + record_count, count_entries);
        self.position = end;
        self.class_sizes = self.stats.estimate_class_sizes(self.spilled_count, end);
        has_grown
    }

    fn capacity(&self) -> u64 {
        self.stats.collection_kind.get_required_capacity(self.entry_count())
    }

    fn sum_object_bytes(&self) -> f64 {
        self.class_sizes.iter().map(|class_size| class_size.key_bytes + class_size.value_bytes).sum()
    }
}

impl SpillableCollection for CollectionState<'_> {
    fn record_count(&self) -> u64 {
        self.position - self.spilled_count
    }

    fn entry_count(&self) -> u64 {
        self.stats.estimate_entry_count(self.spilled_count, self.position).round() as u64
    }

    fn estimate_size(&self) -> u64 {
        /// Expected sizes are fractional, but the size estimator sums integers.
        const FIXED_POINT_SCALE: f64 = 256.0;
        let (capacity, entry_count) = (self.capacity(), self.entry_count());
        let is_map = self.stats.collection_kind == CollectionKind::Map;
        let mut hit_count =
            if is_map && SizeEstimator::is_sampled(2 * capacity) { 0.0 } else { MIN_SAMPLE_HITS };
        let sampled_classes = self.class_sizes.iter().skip_while(|class_size| {
            hit_count += class_size.entry_count * ARRAY_SAMPLE_SIZE as f64 / (2 * capacity) as f64;
            hit_count < MIN_SAMPLE_HITS
        });
        let totals = [
            self.class_sizes.iter().map(|class_size| class_size.key_bytes).sum(),
            sampled_classes.map(|class_size| class_size.value_bytes).sum(),
        ];
        // A map's entries are distributed over all slots, whereas a buffer's occupy a prefix.
        let used_slot_count = if is_map { capacity } else { entry_count };
        let slot_bytes =
            totals.map(|total: f64| (FIXED_POINT_SCALE * total / used_slot_count.max(1) as f64) as u64);
        let overhead_bytes = self.stats.sizes.get_array_bytes(2 * capacity);
        let scaled_bytes =
            SizeEstimator::new(self.stats.sizes, false).measure_array(2 * capacity, |_, slot_index| {
                if (slot_index as u64) < 2 * used_slot_count { slot_bytes[slot_index % 2] } else { 0 }
            });
        overhead_bytes + (scaled_bytes - overhead_bytes) / FIXED_POINT_SCALE as u64
    }

    fn heap_bytes(&self) -> u64 {
        self.stats.sizes.get_array_bytes(2 * self.capacity()) + self.sum_object_bytes() as u64
    }

    fn find_dominant_key(&self) -> Option<String> {
        let largest_class = self.class_sizes.first().filter(|class_size| {
            2.0 * class_size.value_bytes / class_size.entry_count.max(1.0) > self.sum_object_bytes()
        });
        largest_class
            .map(|class_size| self.stats.compression_model.encoding.pair.key_type.format_key(class_size.key))
    }

    fn spill(&mut self) -> Result<SpillFileStats> {
        let disk_bytes = self.stats.estimate_stored_bytes(
            self.spilled_count,
            self.position,
            self.stats.batch_entry_count as f64,
        ) as u64;
        let file_stats = SpillFileStats { record_count: self.entry_count(), disk_bytes };
        self.spilled_count = self.position;
        self.class_sizes.clear();
        Ok(file_stats)
    }
}
