//! Spark's `SizeTracker`: samples a collection's size at growing intervals, and extrapolates in between.

use std::ops::Range;

use super::ObjectSizes;

/// The shallow size of a collection and its tracker, with compressed oops.
const COLLECTION_BYTES: u64 = 300;
const SAMPLE_GROWTH_RATE: f64 = 1.1;
const INITIAL_CAPACITY: u64 = 64;
const MAP_LOAD_FACTOR: f64 = 0.7;

/// The layout of a collection's backing array, which grows by doubling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectionKind {
    /// An open-addressing hash table with an entry per key.
    Map,
    /// An entry per record, in insertion order.
    Buffer,
}

impl CollectionKind {
    /// The maximum entry count before an array of `capacity` doubles.
    #[inline]
    pub fn get_max_entry_count(self, capacity: u64) -> u64 {
        if self == Self::Map { (MAP_LOAD_FACTOR * capacity as f64) as u64 } else { capacity }
    }

    /// The array capacity after `entry_count` inserts.
    pub fn get_required_capacity(self, entry_count: u64) -> u64 {
        let capacity = entry_count.next_power_of_two().max(INITIAL_CAPACITY);
        if entry_count > self.get_max_entry_count(capacity) { 2 * capacity } else { capacity }
    }

    /// The shallow size of the array after `entry_count` inserts. It has a slot for each key and each value.
    pub fn get_array_bytes(self, sizes: ObjectSizes, entry_count: u64) -> u64 {
        sizes.get_array_bytes(2 * self.get_required_capacity(entry_count))
    }

    /// The first position after the start of `records` at which the array has doubled, or else their end, with
    /// whether it doubled. `count_entries` gives the entry count at a position.
    pub fn find_growth(self, records: Range<u64>, count_entries: impl Fn(u64) -> u64) -> (u64, bool) {
        let Range { start: mut low, mut end } = records;
        let limit = self.get_max_entry_count(self.get_required_capacity(count_entries(low)));
        let has_grown = count_entries(end) > limit;
        while has_grown && end - low > 1 {
            let middle = low.midpoint(end);
            *(if count_entries(middle) > limit { &mut end } else { &mut low }) = middle;
        }
        (end, has_grown)
    }
}

/// The last size sample of a collection, and its growth per update.
#[derive(Clone, Debug, Default)]
pub struct SizeTracker {
    capacity: u64,
    /// Updates since the array last grew, starting at 1.
    update_count: u64,
    sampled_update_count: u64,
    sampled_bytes: u64,
    bytes_per_update: f64,
}

impl SizeTracker {
    /// `array_bytes` is the size of the empty collection's array.
    pub fn new(array_bytes: u64) -> Self {
        let sampled_bytes = COLLECTION_BYTES + array_bytes;
        Self {
            capacity: INITIAL_CAPACITY,
            update_count: 1,
            sampled_update_count: 1,
            sampled_bytes,
            bytes_per_update: 0.0,
        }
    }

    /// The number of updates before the next size sample.
    pub fn count_updates_to_sample(&self) -> u64 {
        (self.sampled_update_count as f64 * SAMPLE_GROWTH_RATE).ceil() as u64 - self.update_count
    }

    /// Records `update_count` updates. Only the last may grow the array or trigger a sample.
    pub fn record_updates(&mut self, update_count: u64, capacity: u64, measure: impl FnOnce() -> u64) {
        let has_grown = std::mem::replace(&mut self.capacity, capacity) != capacity;
        let needs_sample = has_grown || update_count >= self.count_updates_to_sample();
        // Growth resets the count to 1, and the update that caused it is counted after the reset.
        self.update_count = if has_grown { 2 } else { self.update_count + update_count };
        if needs_sample {
            let bytes = COLLECTION_BYTES + measure();
            self.bytes_per_update = if has_grown {
                0.0
            } else {
                bytes.saturating_sub(self.sampled_bytes) as f64
                    / (self.update_count - self.sampled_update_count) as f64
            };
            (self.sampled_update_count, self.sampled_bytes) = (self.update_count, bytes);
        }
    }

    /// The estimated bytes after `update_count` more updates without a sample.
    pub fn estimate_size_after(&self, update_count: u64) -> u64 {
        let unsampled_count = self.update_count + update_count - self.sampled_update_count;
        (self.sampled_bytes as f64 + self.bytes_per_update * unsampled_count as f64) as u64
    }

    /// A lower bound on the updates before the estimate reaches `bytes`, assuming no new sample.
    pub fn count_updates_until(&self, bytes: u64) -> u64 {
        match bytes.saturating_sub(self.estimate_size_after(0) + 1) {
            0 => 0,
            missing_bytes => (missing_bytes as f64 / self.bytes_per_update) as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sample_interval_grows_and_resets_on_resize() {
        let mut tracker = SizeTracker::new(0);
        let mut sampled_updates = Vec::new();
        for update in 2..=42 {
            tracker.record_updates(1, if update < 40 { 64 } else { 128 }, || {
                sampled_updates.push(update);
                100 * update
            });
            assert_eq!(tracker.estimate_size_after(0), COLLECTION_BYTES + 100 * update);
        }
        assert_eq!(sampled_updates[9..], [11, 13, 15, 17, 19, 21, 24, 27, 30, 33, 37, 40, 41, 42]);
    }

    #[test]
    fn map_doubles_at_load_factor_and_buffer_when_full() {
        assert_eq!(
            [0, 44, 45, 89, 90].map(|key_count| CollectionKind::Map.get_required_capacity(key_count)),
            [64, 64, 128, 128, 256]
        );
        assert_eq!(
            [0, 64, 65].map(|record_count| CollectionKind::Buffer.get_required_capacity(record_count)),
            [64, 64, 128]
        );
    }
}
