//! Maps the keys of joined tables to ids, so that a range of ids denotes the same keys in each table.
//!
//! A sample of each file table's keys is looked up in the others. Keys that are in the same class in every table,
//! and in the same bucket of every generated table, get one range. A hot key of any table gets a single id.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::file_keys::{FileKeys, NumberedClass};
use super::file_table::FileStatistics;
use super::source::ExactRows;
use super::table::list_hot_keys;
use super::{KeyRange, KeyedRows};
use crate::Result;
use crate::datasource::{Datum, KeyRows, ProfileMode, ProfiledKeyClass, TableProfile};
use crate::interrupt::Interrupt;
use crate::row::RowGenerator;
use crate::scenario::{FileTable, KeyType, Table};

/// The first buckets of a generated table can be too narrow to sample, so all keys below this are looked up.
const EXHAUSTIVE_KEY_COUNT: i64 = 2048;
/// Reserves the ids above this for keys that no generated table can have.
const MAX_GENERATED_KEY: i64 = i64::MAX / 2;

/// The result of [`number_keys`].
pub struct KeyNumbering {
    /// `None` for a generated table.
    pub tables: Vec<Option<(FileStatistics, ExactRows)>>,
    /// The ids of the keys that are hot in file tables.
    pub hot_keys: BTreeSet<i64>,
}

/// A file table of the group.
struct ProfiledTable<'a> {
    table: &'a Table,
    source: &'a FileTable,
    profile: Arc<TableProfile>,
    /// Per sampled key. Empty if there is no other table.
    lookups: Vec<KeyRows>,
    /// Per class, the weight of its sampled keys.
    class_weights: Vec<f64>,
    ranges: Vec<NumberedClass>,
    exact_rows: ExactRows,
}

/// Why a key is in the sample.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SampleReason {
    Random,
    Exhaustive,
    Hot,
}

/// The properties common to the sampled keys of one id range. Ids are assigned in this type's order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StratumId {
    /// The range of generated keys that contains the stratum.
    segment: KeyRange,
    /// The index in the sample of its one hot key, or `usize::MAX`.
    hot_index: usize,
    /// Per member, the index in `TableProfile::classes`.
    classes: Vec<Option<usize>>,
}

#[derive(Default)]
struct Stratum {
    keys: Vec<Datum>,
    /// The estimated number of keys that `keys` represent.
    weight: f64,
}

/// Assigns ids to the keys of `group`, a set of tables that queries join.
/// A hot key's rows are scored in all columns if `has_joined_top_n`, and otherwise only in a long `value`.
pub fn number_keys(
    group: &[&Arc<Table>],
    has_joined_top_n: bool,
    profile_mode: ProfileMode,
    interrupt: &Interrupt,
) -> Result<KeyNumbering> {
    let mut members = Vec::new();
    for (table, source) in group.iter().filter_map(|table| Some((table, table.files.as_ref()?))) {
        members.push(ProfiledTable::new(table, source, source.files.get_profile(profile_mode, interrupt)?));
    }
    let generated_tables = group.iter().filter(|table| table.files.is_none() && !members.is_empty());
    let generated_tables = Vec::from_iter(generated_tables.copied());
    let sample = sample_keys(&members, &generated_tables);
    if group.len() > 1 {
        for member in &mut members {
            let files = &member.source.files;
            let has_long_value = files.columns.get(1).is_some_and(|column| !column.is_text());
            let column_count =
                if has_joined_top_n { files.columns.len() } else { 1 + usize::from(has_long_value) };
            let keys = sample
                .iter()
                .map(|(key, &reason)| (key, if reason == SampleReason::Hot { column_count } else { 1 }));
            member.lookups = member.profile.look_up_keys(files, &Vec::from_iter(keys), interrupt)?;
        }
    }
    let strata = Vec::from_iter(stratify_sample(&sample, &mut members, &generated_tables));

    let mut start = 0;
    for segment in strata.chunk_by(|(previous, _), (next, _)| previous.segment == next.segment) {
        let key_counts = Vec::from_iter(segment.iter().map(|(id, stratum)| {
            let counts =
                members.iter().zip(&id.classes).map(|(member, &class)| member.count_keys(id, stratum, class));
            counts.fold(0.0, f64::max)
        }));
        // The estimated key counts can exceed the ids available in the segment.
        let range = segment[0].0.segment;
        let scale_factor = (range.span() / key_counts.iter().sum::<f64>()).min(1.0);
        start = start.max(range.start);
        for ((id, stratum), key_count) in
            segment.iter().zip(key_counts).filter(|&(_, key_count)| key_count > 0.0)
        {
            let end = start.saturating_add((key_count * scale_factor + 1e-6).max(1.0) as i64);
            for (member, &class) in members.iter_mut().zip(&id.classes) {
                member.add_range(KeyRange { start, end }, id, stratum, class);
            }
            start = end;
        }
    }

    let ranges = members.iter().flat_map(|member| &member.ranges);
    let hot_keys = ranges.filter(|range| range.key.is_some()).map(|range| range.key_domain.start).collect();
    let mut tables =
        members.into_iter().map(|ProfiledTable { table, profile, ranges, exact_rows, .. }| {
            let keys = FileKeys { is_text: table.key_type == KeyType::String, ranges, profile };
            (FileStatistics::new(keys, table.rows), exact_rows)
        });
    let tables = group.iter().map(|table| table.files.as_ref().and_then(|_| tables.next())).collect();
    Ok(KeyNumbering { tables, hot_keys })
}

fn sample_keys(
    members: &[ProfiledTable<'_>],
    generated_tables: &[&Arc<Table>],
) -> BTreeMap<Datum, SampleReason> {
    let iter_profiles = || members.iter().map(|member| &member.profile);
    let probes = iter_profiles().flat_map(|profile| &profile.classes).flat_map(|class| &class.probes);
    let mut sample = BTreeMap::from_iter(probes.map(|key| (key.clone(), SampleReason::Random)));
    if let Some(first_table) = generated_tables.first() {
        let create_key = |key_id| create_generated_key(first_table.key_type, key_id);
        sample.extend((0..EXHAUSTIVE_KEY_COUNT).map(|key_id| (create_key(key_id), SampleReason::Exhaustive)));
        let hot_key_ids = generated_tables.iter().flat_map(|table| list_hot_keys(table));
        sample.extend(hot_key_ids.map(|key_id| (create_key(key_id), SampleReason::Hot)));
    }
    let hot_classes = iter_profiles().flat_map(|profile| &profile.hot_keys);
    sample.extend(hot_classes.map(|class| (class.sample_keys[0].clone(), SampleReason::Hot)));
    sample
}

/// Groups `sample` into strata, and sums each member's `class_weights`.
fn stratify_sample(
    sample: &BTreeMap<Datum, SampleReason>,
    members: &mut [ProfiledTable<'_>],
    generated_tables: &[&Arc<Table>],
) -> BTreeMap<StratumId, Stratum> {
    let buckets =
        generated_tables.iter().flat_map(|table| KeyedRows::from_table(table, 0..table.rows).buckets);
    let mut boundaries =
        BTreeSet::from_iter(buckets.map(|bucket| bucket.key_domain.end.min(MAX_GENERATED_KEY)).chain([0]));
    let generated_keys = 0..boundaries.last().copied().unwrap_or(0);
    let hot_keys = sample.iter().filter(|(_, reason)| **reason == SampleReason::Hot);
    let hot_key_ids = hot_keys
        .filter_map(|(key, _)| parse_generated_key(key))
        .filter(|key_id| generated_keys.contains(key_id));
    boundaries.extend(hot_key_ids.flat_map(|key_id| [key_id, key_id + 1]));

    let mut strata = BTreeMap::<_, Stratum>::new();
    for (index, (key, &reason)) in sample.iter().enumerate() {
        let classes = Vec::from_iter(members.iter().map(|member| member.find_class(key, index)));
        let mut probability = f64::from(reason != SampleReason::Random);
        let mut key_id = parse_generated_key(key).unwrap_or(-1);
        let mut key_scale = 1.0;
        for (member, class_index) in members.iter().zip(&classes) {
            let Some(class) = class_index.map(|index| &member.profile.classes[index]) else { continue };
            probability = probability.max(class.probe_rate);
            if !class.is_hot && reason != SampleReason::Hot {
                key_scale = member.source.key_scale.max(key_scale);
            }
        }
        // A table that is scaled up spreads its keys over a wider range.
        if key_scale > 1.0 {
            key_id = (key_id as f64 * key_scale) as i64;
        }
        if !generated_keys.contains(&key_id) {
            key_id = generated_keys.end;
        }
        let segment = KeyRange {
            start: boundaries.range(..=key_id).next_back().copied().unwrap_or(0),
            end: boundaries.range(key_id + 1..).next().copied().unwrap_or(i64::MAX),
        };
        for (member, class) in members.iter_mut().zip(&classes) {
            if let Some(class) = *class {
                member.class_weights[class] += 1.0 / probability;
            }
        }
        let hot_index = if reason == SampleReason::Hot { index } else { usize::MAX };
        let stratum = strata.entry(StratumId { segment, hot_index, classes }).or_default();
        stratum.keys.push(key.clone());
        stratum.weight += 1.0 / probability;
    }
    strata
}

impl<'a> ProfiledTable<'a> {
    fn new(table: &'a Table, source: &'a FileTable, profile: Arc<TableProfile>) -> Self {
        let class_weights = vec![0.0; profile.classes.len()];
        Self {
            table,
            source,
            profile,
            lookups: Vec::new(),
            class_weights,
            ranges: Vec::new(),
            exact_rows: ExactRows::new(),
        }
    }

    fn find_hot_class(&self, key: &Datum) -> Option<&Arc<ProfiledKeyClass>> {
        self.profile.hot_keys.iter().find(|class| class.sample_keys[0] == *key)
    }

    /// `None` if the table lacks the sampled key at `index`, or has it among its hot keys.
    fn find_class(&self, key: &Datum, index: usize) -> Option<usize> {
        let row_count = self.lookups.get(index).map_or(1, |key_rows| key_rows.row_count);
        if row_count == 0 || self.find_hot_class(key).is_some() {
            None
        } else {
            self.profile.find_class(key, row_count)
        }
    }

    /// The factor on the key count of `class`, for scaling and for the rows that a sampled profile skipped.
    fn get_growth(&self, class: &ProfiledKeyClass) -> f64 {
        if class.is_hot {
            return 1.0;
        }
        self.source.key_scale * self.source.stored_row_count() as f64 / self.profile.row_count.max(1) as f64
    }

    /// How many of a stratum's keys the table has after scaling. They are in the class at `class_index`.
    fn count_keys(&self, id: &StratumId, stratum: &Stratum, class_index: Option<usize>) -> f64 {
        if id.hot_index != usize::MAX {
            return f64::from(class_index.is_some() || self.find_hot_class(&stratum.keys[0]).is_some());
        }
        class_index.map_or(0.0, |index| {
            let class = &self.profile.classes[index];
            class.key_count * self.get_growth(class) * stratum.weight / self.class_weights[index]
        })
    }

    /// Assigns the ids in `key_domain` to the keys of `stratum`.
    fn add_range(
        &mut self,
        key_domain: KeyRange,
        id: &StratumId,
        stratum: &Stratum,
        class_index: Option<usize>,
    ) {
        let key = (id.hot_index != usize::MAX).then(|| stratum.keys[0].clone());
        let key_rows = self.lookups.get(id.hot_index);
        let class = match (class_index.map(|index| &self.profile.classes[index]), key_rows) {
            (Some(class), Some(key_rows)) => {
                Arc::new(class.isolate_key(&stratum.keys[0], key_rows.row_count as f64))
            }
            (Some(class), None) => Arc::clone(class),
            (None, _) if let Some(class) = self.find_hot_class(&stratum.keys[0]) => Arc::clone(class),
            (None, _) => return,
        };
        if let Some(key_rows) = key_rows.filter(|key_rows| key_rows.scores.len() == key_rows.row_count) {
            self.exact_rows.insert(key_domain.start, key_rows.scores.clone());
        }
        // Joined tables must hash a range's keys to the same partitions.
        let examples = (!self.lookups.is_empty()).then(|| stratum.keys[..].into());
        let (key_count, growth) = (self.count_keys(id, stratum, class_index), self.get_growth(&class));
        self.ranges.push(NumberedClass { key_domain, class, key, examples, key_count, growth });
    }
}

fn create_generated_key(key_type: KeyType, key_id: i64) -> Datum {
    match key_type {
        KeyType::Long => Datum::Long(key_id),
        KeyType::String => {
            Datum::Text(format!("{}{key_id}", RowGenerator::STRING_KEY_PREFIX).into_bytes().into())
        }
    }
}

/// The id of the generated key that equals `key`.
fn parse_generated_key(key: &Datum) -> Option<i64> {
    match key {
        Datum::Long(key_id) => Some(*key_id),
        Datum::Text(text) => {
            let key_id =
                str::from_utf8(text).ok()?.strip_prefix(RowGenerator::STRING_KEY_PREFIX)?.parse().ok()?;
            (create_generated_key(KeyType::String, key_id) == *key).then_some(key_id)
        }
    }
}
