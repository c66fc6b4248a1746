//! The rows of one side of a join that match the keys of the other: real ones where possible, else synthetic.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::context::Context;
use super::frequency::GroupFrequency;
use super::generated::count_common_rows;
use super::relation::{Extent, Relation};
use super::rows::{Probes, Rows};
use crate::engine::model::statistics::random::{mix_bits, to_uniform};

/// An exact relation of up to this size is held in memory.
const MAX_STORED_BYTES: f64 = (96 << 20) as f64;
/// The rows that are retained for all keys together, if not all rows are, and the least for one key.
const RETAINED_ROW_COUNT: usize = 64 << 10;
const MIN_RETAINED_KEY_ROWS: usize = 4;
/// A key with this fraction of a side's rows multiplies its matches enough to search for the real ones.
const MIN_HOT_KEY_FRACTION: f64 = 0.002;
const PAIR_BATCH_SIZE: usize = 16 << 10;

/// One input of a join.
#[derive(Clone)]
pub struct JoinInput {
    pub relation: Arc<Relation>,
    pub keys: Vec<usize>,
}

/// The rows of one key.
#[derive(Default)]
pub struct Matches {
    /// The probability that there are any, and their mean number if so.
    pub presence: f64,
    pub row_count: f64,
    /// Those that represent them, as indexes in the table's rows.
    rows: Vec<u32>,
}

/// The matches of non-null keys, by their hash.
pub struct MatchTable {
    pub rows: Rows,
    matches: HashMap<u64, Matches>,
    /// Whether it has every key that the probing side has, and not only those of its sample.
    pub has_all_keys: bool,
    /// Whether it has every row of those keys.
    pub has_all_rows: bool,
}

/// Pairs of a probing row and a row of a [`MatchTable`].
#[derive(Default)]
pub struct RowPairs {
    pub probing_rows: Vec<u32>,
    pub matching_rows: Vec<u32>,
    /// The real matches that each pair represents for one probing row.
    pub factors: Vec<f64>,
}

impl JoinInput {
    /// Whether all rows are known and fit in memory.
    fn is_storable(&self, context: &Context) -> bool {
        let relation = &self.relation;
        let row_bytes = 2.0 * relation.estimate_column_bytes(context, &relation.sample.list_columns());
        relation.properties.is_complete
            || relation.properties.is_exact && relation.row_count * row_bytes <= MAX_STORED_BYTES
    }

    /// The rows of `other` that match those of `self`.
    pub fn get_matches(&self, context: &Context, other: &Self) -> Arc<MatchTable> {
        if other.is_storable(context) {
            return other
                .relation
                .get_derived(context, &other.keys, || other.read_matches(context, Extent::All, None));
        }
        self.relation.get_derived(context, (&self.keys, other.relation.id, &other.keys), || {
            if !other.relation.properties.is_exact {
                return self.synthesize_matches(context, other);
            }
            let has_all_keys = self.is_storable(context);
            let mut hashes = HashSet::new();
            let extent = if has_all_keys { Extent::All } else { Extent::Sample };
            self.relation.stream_rows(context, extent, &mut |rows| hashes.extend(rows.hash_keys(&self.keys)));
            MatchTable { has_all_keys, ..other.read_matches(context, Extent::All, Some(&hashes)) }
        })
    }

    /// Reads all rows of `extent`, or some of those of each key in `hashes`.
    fn read_matches(
        &self,
        context: &Context,
        extent: Extent<'_>,
        hashes: Option<&HashSet<u64>>,
    ) -> MatchTable {
        let max_row_count = hashes.map_or(usize::MAX, |hashes| count_retained_rows(hashes.len()));
        let key_scale = self.relation.properties.key_scale.unwrap_or(1.0);
        let (mut matches, mut parts, mut row_count) = (HashMap::<u64, Matches>::new(), Vec::new(), 0);
        self.relation.stream_rows(context, extent, &mut |rows| {
            let mut indexes = Vec::new();
            for (row, hash) in rows.hash_keys(&self.keys).into_iter().enumerate() {
                if hashes.is_some_and(|hashes| !hashes.contains(&hash))
                    || rows.get_null_mask(&self.keys, row) != 0
                {
                    continue;
                }
                let key_matches =
                    matches.entry(hash).or_insert_with(|| Matches { presence: 1.0, ..Matches::default() });
                key_matches.row_count += rows.infos[row].weight / key_scale;
                if key_matches.rows.len() < max_row_count {
                    key_matches.rows.push(row_count);
                    indexes.push(row as u32);
                    row_count += 1;
                }
            }
            parts.push(Rows::concat(&[rows.gather(&indexes)]));
        });
        MatchTable {
            rows: Rows::concat(&parts),
            matches,
            has_all_keys: hashes.is_none(),
            has_all_rows: hashes.is_none(),
        }
    }

    /// Gives each sampled key rows of `other` whose keys are as frequent, with the key replaced.
    fn synthesize_matches(&self, context: &Context, other: &Self) -> MatchTable {
        let index = self.relation.get_key_index(context, &self.keys);
        let keys = self.relation.sample.select_columns(&self.keys).gather(&index.list_first_rows());
        let hashes = keys.hash_keys(&keys.list_columns());
        let is_hot = |id: usize| index.keys[id].weight >= MIN_HOT_KEY_FRACTION * self.relation.row_count;
        let (mut table, is_real) = other.find_real_matches(context, &keys, &hashes, &is_hot);
        if other.relation.sample.is_empty() || is_real.iter().all(|&is_real| is_real) {
            return table;
        }

        let create_probes = || Probes::from_rows(&keys, &keys.list_columns(), &other.keys);
        let mut frequencies = other.relation.count_rows(context, create_probes());
        self.correlate_frequencies(other, &keys, &mut frequencies);
        let (groups, probes) = (other.relation.get_groups(context, &other.keys), create_probes());
        let classes = groups.classes.find_classes(&groups.index, &probes, |id| frequencies[id].size);
        let sampled_ids = groups.index.find_keys(&probes);
        let (mut rows, mut key_ids) = (Vec::new(), Vec::new());
        for (id, frequency) in frequencies.into_iter().enumerate() {
            if is_real[id] || frequency.presence <= 0.0 || keys.get_null_mask(&keys.list_columns(), id) != 0 {
                continue;
            }
            let size = frequency.draw_size(to_uniform(mix_bits(hashes[id], 0))).round() as usize;
            let (start, row_count) =
                (table.rows.len() + rows.len(), size.clamp(1, count_retained_rows(keys.len())));
            let sampled_row = sampled_ids[id].filter(|_| size == 1).map(|id| groups.index.keys[id].rows[0]);
            let offset = to_uniform(mix_bits(hashes[id], 1));
            let draw_row =
                |index| groups.classes.draw_row(classes[id], (index as f64 + offset) / row_count as f64);
            rows.extend((0..row_count).map(|index| sampled_row.unwrap_or_else(|| draw_row(index))));
            key_ids.resize(rows.len(), id as u32);
            let rows = (start as u32..(start + row_count) as u32).collect();
            table.matches.insert(
                hashes[id],
                Matches { presence: frequency.presence, row_count: frequency.size, rows },
            );
        }
        let mut rows = other.relation.sample.gather(&rows);
        for (&column, values) in other.keys.iter().zip(&keys.columns) {
            rows.columns[column] = values.gather(&key_ids);
        }
        MatchTable { rows: Rows::concat(&[table.rows, rows]), ..table }
    }

    /// The real rows of those of `keys` that are cheap or important to generate, and which keys those are.
    fn find_real_matches(
        &self,
        context: &Context,
        keys: &Rows,
        hashes: &[u64],
        is_hot: &dyn Fn(usize) -> bool,
    ) -> (MatchTable, Vec<bool>) {
        for (&column, values) in self.keys.iter().zip(&keys.columns) {
            let origin = self.relation.trace_column(column);
            let Some(origin) =
                origin.filter(|origin| origin.is_row_wise && origin.get_distribution().is_searchable())
            else {
                continue;
            };
            let (mut row_ids, is_real) = origin.find_row_ids(values, is_hot);
            if is_real.contains(&true) {
                row_ids.sort_unstable();
                row_ids.dedup();
                let real_hashes =
                    hashes.iter().zip(&is_real).filter(|(_, is_real)| **is_real).map(|(&hash, _)| hash);
                return (
                    self.read_matches(context, Extent::RowIds(&row_ids), Some(&real_hashes.collect())),
                    is_real,
                );
            }
        }
        let (rows, matches) = (self.relation.sample.gather(&[]), HashMap::new());
        (MatchTable { rows, matches, has_all_keys: false, has_all_rows: false }, vec![false; keys.len()])
    }

    /// Conditions `frequencies`, those of `keys` in one side, on the other having the key, if both sides derive
    /// it from the same rows.
    pub fn correlate_frequencies(&self, other: &Self, keys: &Rows, frequencies: &mut [GroupFrequency]) {
        let sources = [self, other].map(|input| (&*input.relation, &input.keys[..]));
        let Some((common_rows, is_grouped)) = count_common_rows(&sources, keys) else { return };
        for (frequency, common) in
            frequencies.iter_mut().zip(common_rows).filter(|(_, common)| common.presence > 0.0)
        {
            *frequency = frequency.keep_group(1.0 / common.presence);
            if !is_grouped && common.max_size.is_infinite() {
                // A row of a Poisson count has as many others as the count has rows.
                *frequency = frequency.repeat_rows((1.0 + common.row_count()) / common.size);
            }
        }
    }
}

fn count_retained_rows(key_count: usize) -> usize {
    (RETAINED_ROW_COUNT / key_count.max(1)).max(MIN_RETAINED_KEY_ROWS)
}

impl MatchTable {
    /// For each of `rows`, the matches of its `keys`.
    pub fn find_matches(&self, rows: &Rows, keys: &[usize]) -> Vec<Option<&Matches>> {
        rows.hash_keys(keys).iter().map(|hash| self.matches.get(hash)).collect()
    }
}

/// Pairs each of `rows` with up to `max_match_count` of its `matches`. Calls `visit` with at least one batch.
pub fn pair_rows(
    rows: &Rows,
    matches: &[Option<&Matches>],
    max_match_count: usize,
    visit: &mut dyn FnMut(&RowPairs),
) {
    let mut pairs = RowPairs::default();
    for (row, (info, matches)) in (0..).zip(rows.infos.iter().zip(matches)) {
        let Some(matches) = matches else { continue };
        let match_count = matches.rows.len().min(max_match_count);
        let (stride, offset) =
            (matches.rows.len() / match_count, mix_bits(info.origin.into(), 2) as u32 as usize);
        for index in 0..match_count {
            pairs.probing_rows.push(row);
            pairs.matching_rows.push(matches.rows[(offset + index * stride) % matches.rows.len()]);
            pairs.factors.push(matches.presence * matches.row_count / match_count as f64);
        }
        if pairs.factors.len() >= PAIR_BATCH_SIZE {
            visit(&std::mem::take(&mut pairs));
        }
    }
    visit(&pairs);
}
