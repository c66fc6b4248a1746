//! Sums over the sample by class and by pin, from which those of any task follow without a pass over it.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use super::context::Context;
use super::relation::Relation;
use crate::consumers::RowStats;
use crate::engine::model::pipeline::RowSizeDistribution;
use crate::engine::model::statistics::{LARGE_ROW_BYTES, limit_segment_count};

const LARGE_ROW_CLASSES_PER_DOUBLING: f64 = 4.0;

/// An expected number of rows, and their total size.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowTotals {
    pub count: f64,
    pub bytes: f64,
}

impl RowTotals {
    /// Multiplies both fields by `factor`.
    pub fn scale_by(self, factor: f64) -> Self {
        Self { count: self.count * factor, bytes: self.bytes * factor }
    }

    /// Rounds the count, and keeps the mean size.
    pub fn to_row_stats(self) -> RowStats {
        let count = self.count.round();
        RowStats { count: count as u64, bytes: (self.bytes * count / self.count).round() as u64 }
    }
}

impl AddAssign for RowTotals {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.bytes += other.bytes;
    }
}

/// The rows of a relation that one task has.
#[derive(Clone)]
pub struct Selection {
    /// The fraction of the units that are not pinned.
    pub unit_fraction: f64,
    /// The pins whose rows it has. Ascending.
    pub pins: Arc<[u32]>,
    /// It reads only this contiguous fraction of all those rows, as a task of a split partition does.
    pub input_fraction: f64,
}

impl Selection {
    /// `unit_fraction` of the rows of a relation without pins.
    pub fn from_fraction(unit_fraction: f64) -> Self {
        Self { unit_fraction, pins: Arc::default(), input_fraction: 1.0 }
    }

    /// All rows of `relation`.
    pub fn all_rows(relation: &Relation) -> Self {
        let mut pins = Vec::from_iter(relation.properties.pins.iter().copied());
        pins.sort_unstable();
        Self { pins: pins.into(), ..Self::from_fraction(1.0) }
    }

    /// The pins of any of `selections`.
    pub fn merge_pins<'a>(selections: impl IntoIterator<Item = &'a Self>) -> Arc<[u32]> {
        let mut pins =
            Vec::from_iter(selections.into_iter().flat_map(|selection| selection.pins.iter().copied()));
        pins.sort_unstable();
        pins.dedup();
        pins.into()
    }
}

/// Totals by class index.
pub type ClassTotals = BTreeMap<usize, RowTotals>;

/// The totals of a relation's rows, for some classification of them.
#[derive(Default)]
pub struct Strata {
    pub totals: ClassTotals,
    pub unpinned: ClassTotals,
    pub pinned: BTreeMap<u32, ClassTotals>,
}

impl Strata {
    /// `get_class` classifies a sampled row.
    pub fn new(context: &Context, relation: &Relation, get_class: impl Fn(usize) -> usize) -> Self {
        let (mut strata, row_sizes) = (Self::default(), relation.get_row_sizes(context));
        for (row, (info, bytes)) in relation.sample.infos.iter().zip(row_sizes.iter()).enumerate() {
            let (class, totals) =
                (get_class(row), RowTotals { count: info.weight, bytes: info.weight * bytes });
            let stratum = if relation.is_pinned(row) {
                strata.pinned.entry(info.location).or_default()
            } else {
                &mut strata.unpinned
            };
            *stratum.entry(class).or_default() += totals;
            *strata.totals.entry(class).or_default() += totals;
        }
        strata
    }

    /// The totals of `selection`, before its `input_fraction`.
    pub fn select_totals(&self, selection: &Selection) -> ClassTotals {
        let unpinned = self.unpinned.iter().filter(|_| selection.unit_fraction > 0.0);
        let mut selected = ClassTotals::from_iter(
            unpinned.map(|(&class, totals)| (class, totals.scale_by(selection.unit_fraction))),
        );
        for (&class, &totals) in selection.pins.iter().filter_map(|pin| self.pinned.get(pin)).flatten() {
            *selected.entry(class).or_default() += totals;
        }
        selected
    }
}

/// The sum over all classes.
pub fn sum_classes(classes: &ClassTotals) -> RowTotals {
    let mut sum = RowTotals::default();
    classes.values().for_each(|&totals| sum += totals);
    sum
}

impl Relation {
    /// The rows by size: all but the large ones are one class.
    pub fn get_size_strata(&self, context: &Context) -> Arc<Strata> {
        self.get_derived(context, (), || {
            let row_sizes = self.get_row_sizes(context);
            Strata::new(context, self, |row| match row_sizes[row] {
                bytes if bytes < LARGE_ROW_BYTES => 0,
                bytes => (libm::log2(bytes) * LARGE_ROW_CLASSES_PER_DOUBLING) as usize,
            })
        })
    }
}

/// The input of a memory consumer that has `classes` of rows of similar size, in `segment_count` map outputs.
pub fn create_size_distribution(
    classes: impl IntoIterator<Item = RowTotals>,
    segment_count: u64,
) -> RowSizeDistribution {
    let (mut small_rows, mut large_rows, mut remainder) = (RowTotals::default(), Vec::new(), 0.0);
    for totals in classes.into_iter().filter(|totals| totals.count > 0.0) {
        if totals.bytes < LARGE_ROW_BYTES * totals.count {
            small_rows += totals;
            continue;
        }
        let rounded = totals.scale_by(1.0 + remainder / totals.count).to_row_stats();
        remainder += totals.count - rounded.count as f64;
        large_rows.extend(Some(rounded).filter(|rounded| rounded.count > 0));
    }
    let mut total = small_rows.to_row_stats();
    large_rows.iter().for_each(|&row_stats| total += row_stats);
    RowSizeDistribution { total, segment_count: limit_segment_count(segment_count, &large_rows), large_rows }
}
