//! Fits the object sizes and key counts of an RDD's collection, which no log records, to one task's metrics.
//!
//! Without a spill, the peak is the collection's size. With spills, their mean size in memory and on disk gives
//! the size of an item, and their number bounds how often keys repeat.

use crate::calibration::{MIN_MAP_ENTRY_BYTES, SORTED_SPILL_RATIO, UNIQUE_KEY_FRACTION};
use crate::consumers::{CollectionKind, ObjectSizes, SizeTracker};
use crate::eventlog::IoMetrics;
use crate::replay::estimator::distinct_keys::DistinctKeyModel;
use crate::scenario::imported::CollectionUse;

/// The upper limit on the fitted records per key of a map-side combine.
const MAX_RECORDS_PER_KEY: f64 = 100.0;
/// The smallest assumed input after the last spill, as a fraction of one spill. At 0 that spill would be a tie.
const MIN_REMAINDER: f64 = 0.1;
/// Spills of one threshold differ by about this fraction, since Spark checks an extrapolated size periodically.
const SPILL_SIZE_TOLERANCE: f64 = 0.05;

/// A task's peak execution memory and its spill, or a part of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryMetrics {
    pub peak_bytes: f64,
    pub spilled_bytes: f64,
    pub disk_bytes: f64,
}

/// What the log shows of one collection in one task.
pub struct CollectionEvidence {
    pub kind: CollectionUse,
    pub side: ShuffleSide,
    /// The records that a reader inserted or a writer wrote, and their size in the shuffle.
    pub records: IoMetrics,
    pub memory: MemoryMetrics,
    pub sizes: ObjectSizes,
}

/// The side of its shuffle on which a collection is.
#[derive(Clone, Copy)]
pub enum ShuffleSide {
    /// `input_count` is the task's input, which a `flatMap` or a filter may have changed.
    Writer { input_count: u64 },
    /// `entry_bytes` is the size of an entry that the map side measured.
    Reader { map_count: f64, entry_bytes: Option<f64> },
}

/// One collection in one task, if it does not spill.
pub struct FittedCollection {
    pub input_count: u64,
    pub item_count: u64,
    pub object_bytes: u64,
}

impl MemoryMetrics {
    /// Divides a task's metrics among its collections by `weights`, their expected sizes.
    pub fn divide(self, weights: &[f64]) -> Vec<Self> {
        let total_weight = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let largest_index =
            (0..weights.len()).max_by(|&left, &right| weights[left].total_cmp(&weights[right]));
        let other_weight = total_weight - largest_index.map_or(0.0, |index| weights[index]);
        // The peak is a sum over the collections, so a smaller spill cannot come from all of them.
        let has_single_spill =
            other_weight > 0.0 && self.spilled_bytes > 0.0 && self.spilled_bytes < self.peak_bytes;
        let get_part = |(index, weight): (usize, &f64)| match has_single_spill {
            true if Some(index) == largest_index => Self { peak_bytes: self.spilled_bytes, ..self },
            true => Self {
                peak_bytes: (self.peak_bytes - self.spilled_bytes) * weight / other_weight,
                ..Self::default()
            },
            false => Self {
                peak_bytes: self.peak_bytes * weight / total_weight,
                spilled_bytes: self.spilled_bytes * weight / total_weight,
                disk_bytes: self.disk_bytes * weight / total_weight,
            },
        };
        weights.iter().enumerate().map(get_part).collect()
    }
}

impl CollectionEvidence {
    /// Finds the counts and the size that explain the metrics.
    pub fn fit(&self) -> FittedCollection {
        let record_count = self.records.records as f64;
        let input_count = match self.side {
            ShuffleSide::Writer { input_count } if self.kind == CollectionUse::Combine => {
                record_count.max(input_count as f64)
            }
            _ => record_count,
        };
        let (input_count, item_count, object_bytes) = if self.records.records == 0 {
            (0.0, 0.0, 0.0)
        } else if self.memory.spilled_bytes > 0.0 && self.memory.peak_bytes > 0.0 {
            self.fit_spills(input_count)
        } else {
            let item_count = self.count_resident_items();
            (input_count, item_count, self.subtract_overhead(self.memory.peak_bytes, item_count))
        };
        FittedCollection {
            input_count: input_count.round() as u64,
            item_count: item_count.round() as u64,
            // A JVM cannot serialize a larger record.
            object_bytes: object_bytes.min(item_count.round() * f64::from(i32::MAX)) as u64,
        }
    }

    /// The part of a collection of `bytes` that its `item_count` items take.
    fn subtract_overhead(&self, bytes: f64, item_count: f64) -> f64 {
        let array_bytes = match self.kind {
            CollectionUse::Combine => CollectionKind::Map.get_array_bytes(self.sizes, item_count as u64),
            CollectionUse::Group => CollectionKind::Map.get_array_bytes(self.sizes, 1),
            CollectionUse::Sort => CollectionKind::Buffer.get_array_bytes(self.sizes, item_count as u64),
        };
        (bytes - SizeTracker::new(array_bytes).estimate_size_after(0) as f64).max(0.0)
    }

    /// The items of a collection that did not spill. Only the key count of a reader's map is not logged.
    fn count_resident_items(&self) -> f64 {
        let record_count = self.records.records as f64;
        let (CollectionUse::Combine, ShuffleSide::Reader { map_count, entry_bytes }) = (self.kind, self.side)
        else {
            return record_count;
        };
        let entry_bytes = entry_bytes.unwrap_or(0.0).max(MIN_MAP_ENTRY_BYTES);
        let key_count = bisect((record_count / map_count).max(1.0), record_count, |key_count| {
            key_count * entry_bytes > self.subtract_overhead(self.memory.peak_bytes, key_count)
        });
        if key_count > UNIQUE_KEY_FRACTION * record_count { record_count } else { key_count }
    }

    /// Returns the input count, the item count and the size of the items.
    fn fit_spills(&self, input_count: f64) -> (f64, f64, f64) {
        let MemoryMetrics { peak_bytes, spilled_bytes, disk_bytes } = self.memory;
        let record_count = self.records.records as f64;
        let spill_count = (spilled_bytes / peak_bytes * (1.0 - SPILL_SIZE_TOLERANCE)).ceil();
        // The input is this many times that of one spill if the remainder in memory reached the peak.
        let max_run_count = spill_count * (1.0 + peak_bytes / spilled_bytes);
        let run_count = spill_count.midpoint(max_run_count);

        let compression = if self.kind == CollectionUse::Sort { SORTED_SPILL_RATIO } else { 1.0 };
        let stored_bytes = compression * self.records.bytes as f64;
        let measured_fraction = (disk_bytes > 0.0 && stored_bytes > 0.0).then(|| disk_bytes / stored_bytes);
        let (min_fraction, max_fraction) = match (self.kind, self.side) {
            (CollectionUse::Combine, ShuffleSide::Writer { .. }) => (1.0 / max_run_count, 1.0),
            (CollectionUse::Combine, ShuffleSide::Reader { map_count, .. }) => {
                (1.0 / max_run_count.max(map_count), 1.0 / (spill_count + MIN_REMAINDER))
            }
            _ => (1.0 / max_run_count, 1.0 / (spill_count + MIN_REMAINDER)),
        };
        let fraction = measured_fraction.map_or(1.0 / run_count, |fraction| fraction / spill_count);
        let items_per_spill = (record_count * fraction.min(max_fraction).max(min_fraction)).max(1.0);
        let item_bytes =
            self.subtract_overhead(spilled_bytes / spill_count, items_per_spill) / items_per_spill;

        // Whether one of `run_count` equal parts of the input has enough keys for a spill.
        let fills_run = |input_count: f64, key_count: f64, batch_count: f64, run_count: f64| {
            DistinctKeyModel::fit(input_count, key_count, batch_count)
                .estimate_key_count(input_count / run_count)
                >= items_per_spill
        };
        let (input_count, item_count) = match (self.kind, self.side) {
            (CollectionUse::Combine, ShuffleSide::Writer { .. }) => {
                let fills_run =
                    |input_count, run_count| fills_run(input_count, record_count, input_count, run_count);
                if fills_run(input_count, spill_count) && !fills_run(input_count, max_run_count) {
                    (input_count, record_count)
                } else {
                    let max_count = input_count.max(MAX_RECORDS_PER_KEY * record_count);
                    (bisect(record_count, max_count, |count| fills_run(count, run_count)), record_count)
                }
            }
            (CollectionUse::Combine, ShuffleSide::Reader { map_count, .. })
                if record_count / max_run_count > items_per_spill =>
            {
                let is_enough = |key_count| fills_run(record_count, key_count, map_count, run_count);
                (record_count, bisect(items_per_spill.max(record_count / map_count), record_count, is_enough))
            }
            _ => (record_count, record_count),
        };
        (input_count, item_count, item_count * item_bytes)
    }
}

/// The smallest value from `low` to `high` for which the monotonic `predicate` holds, or else `high`.
fn bisect(mut low: f64, mut high: f64, predicate: impl Fn(f64) -> bool) -> f64 {
    for _ in 0..20 {
        let middle = (low * high).sqrt();
        *if predicate(middle) { &mut high } else { &mut low } = middle;
    }
    high
}
