//! Counts the rows of given keys in one pass over an exact relation, in memory proportional to the keys.

use std::sync::Mutex;

use hashbrown::HashMap;

use super::context::{Context, lock};
use super::frequency::{GroupFrequency, fit_occurrences};
use super::relation::{Extent, Relation};
use super::rows::{Probes, RowInfo};
use crate::engine::model::statistics::KeyFrequency;
use crate::numeric::bisect;

/// A scan task's rows have this many consecutive locations, which show whether a key's rows are clustered.
pub const WINDOWS_PER_TASK: u32 = 4;
/// Scaling a table multiplies the rows of a key with this fraction of them, instead of the number of such keys.
const MIN_STABLE_KEY_FRACTION: f64 = 1e-4;
const MIN_STABLE_KEY_ROWS: f64 = 20.0;

/// The rows of one key so far.
#[derive(Clone, Copy, Default)]
struct KeyCounter {
    row_count: f64,
    weight: f64,
    last_location: u32,
    /// How often the location and the scan task have changed.
    location_changes: f64,
    task_changes: f64,
    /// One bit for each location that is not pinned, modulo 64.
    location_bits: u64,
    pinned_row_count: f64,
}

impl KeyCounter {
    fn add_row(&mut self, info: &RowInfo, is_pinned: bool) {
        if self.row_count > 0.0 {
            self.location_changes += f64::from(info.location != self.last_location);
            self.task_changes +=
                f64::from(info.location / WINDOWS_PER_TASK != self.last_location / WINDOWS_PER_TASK);
        }
        self.last_location = info.location;
        self.row_count += 1.0;
        self.weight += info.weight;
        self.pinned_row_count += f64::from(is_pinned);
        self.location_bits |= u64::from(!is_pinned) << (info.location >> 26);
    }

    fn finish(self, relation: &Relation) -> GroupFrequency {
        if self.row_count == 0.0 {
            return GroupFrequency::ABSENT;
        }
        let is_stable = self.weight >= MIN_STABLE_KEY_FRACTION * relation.row_count
            && self.row_count >= MIN_STABLE_KEY_ROWS;
        let size = self.weight / relation.properties.key_scale.filter(|_| !is_stable).unwrap_or(1.0);
        let frequency = GroupFrequency::exact(size);
        let Some(task_count) = relation.properties.scan_task_count else {
            // Linear counting, which is infinite if every bit is set.
            let location_count =
                libm::log1p(-f64::from(self.location_bits.count_ones()) / 64.0) / libm::log1p(-1.0 / 64.0);
            let unit_count =
                if self.location_changes == 0.0 { 1.0 } else { location_count + self.pinned_row_count };
            let frequency = frequency.with_unit_count(unit_count);
            return GroupFrequency {
                bursts: fit_occurrences(frequency.size / frequency.unit_count(), f64::INFINITY),
                ..frequency
            };
        };
        let unit_count = (self.task_changes + 1.0).min(task_count);
        if size > 1.5 * self.row_count && 2.0 * unit_count > self.row_count.min(task_count) {
            // The rows that scaling adds to a key that is not clustered are in other tasks.
            return frequency;
        }
        let window_fraction = 1.0 / f64::from(WINDOWS_PER_TASK);
        let coverage = window_fraction * (self.location_changes + 1.0) / (self.task_changes + 1.0);
        let bursts = if coverage <= window_fraction {
            frequency.bursts
        } else if coverage >= 1.0 {
            KeyFrequency::poisson((size / unit_count).max(3.0 / window_fraction))
        } else {
            let get_coverage = |mean: f64| libm::expm1(-mean * window_fraction) / libm::expm1(-mean);
            KeyFrequency::poisson(bisect(0.0, 64.0, |mean| get_coverage(mean) < coverage))
        };
        GroupFrequency { bursts, ..frequency.assign_to_tasks(unit_count, task_count) }
    }
}

impl Relation {
    /// The rows for each key of `probes`, if the relation is exact.
    pub fn count_exact_rows(&self, context: &Context, probes: &Probes) -> Option<Vec<GroupFrequency>> {
        if !self.properties.is_exact {
            return None;
        }
        let cache =
            self.get_derived(context, &probes.columns, Mutex::<HashMap<u64, GroupFrequency>>::default);
        let mut cache = lock(&cache);
        let hashes = probes.hash_keys();
        if hashes.iter().any(|hash| !cache.contains_key(hash)) {
            // The sample's keys are likely to be requested next.
            let missing_hashes = hashes.iter().copied().chain(self.sample.hash_keys(&probes.columns));
            let missing_hashes = missing_hashes.filter(|hash| !cache.contains_key(hash));
            let mut counters: HashMap<_, _> =
                missing_hashes.map(|hash| (hash, KeyCounter::default())).collect();
            self.stream_rows(context, Extent::All, &mut |rows| {
                for (hash, info) in rows.hash_keys(&probes.columns).iter().zip(&rows.infos) {
                    if let Some(counter) = counters.get_mut(hash) {
                        counter.add_row(info, self.properties.pins.contains(&info.location));
                    }
                }
            });
            if !context.has_failed() {
                cache.extend(counters.into_iter().map(|(hash, counter)| (hash, counter.finish(self))));
            }
        }
        Some(hashes.iter().map(|hash| cache.get(hash).copied().unwrap_or(GroupFrequency::ABSENT)).collect())
    }
}
