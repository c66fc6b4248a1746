//! The groups of a relation by some columns.
//!
//! A sampled row of weight `w` in a group of `n` rows represents `w / n` groups. The sum over the sample is an
//! unbiased distinct count for any distribution, even if no two sampled rows are in one group.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::relation::Relation;
use super::rows::{Probes, Rows};

/// The sample alone gives the frequency of a key with this many independent rows in it.
const MIN_FREQUENT_KEY_DRAWS: usize = 16;
/// A group that is expected to be drawn this often is in the sample almost surely.
const MIN_CERTAIN_GROUP_DRAWS: f64 = 8.0;
/// An estimate that is this many standard deviations from the sample's is replaced.
const MAX_DEVIATION: f64 = 3.0;
const CLASSES_PER_DOUBLING: f64 = 4.0;

/// The sampled rows of one key.
pub struct SampledKey {
    pub rows: Vec<u32>,
    pub weight: f64,
    /// The number of distinct origins, and the sum of their squared weights.
    pub draw_count: usize,
    pub squared_weight: f64,
}

impl SampledKey {
    /// Whether `weight` is a usable estimate of the key's row count.
    pub fn is_frequent(&self) -> bool {
        self.draw_count >= MIN_FREQUENT_KEY_DRAWS
    }
}

/// The distinct keys of a sample, in the order of their first rows.
pub struct KeyIndex {
    /// Ascending, without duplicates.
    pub columns: Vec<usize>,
    pub keys: Vec<SampledKey>,
    /// For each row, the index of its key.
    pub key_ids: Vec<usize>,
    ids_by_hash: HashMap<u64, usize>,
}

impl KeyIndex {
    /// Indexes `rows` by `columns`, which are ascending.
    pub fn new(rows: &Rows, columns: Vec<usize>) -> Self {
        let (mut keys, mut key_ids) = (Vec::<SampledKey>::new(), Vec::new());
        let mut ids_by_hash = HashMap::with_capacity(rows.len());
        for (row, hash) in (0..).zip(rows.hash_keys(&columns)) {
            let id = *ids_by_hash.entry(hash).or_insert(keys.len());
            if id == keys.len() {
                keys.push(SampledKey { rows: Vec::new(), weight: 0.0, draw_count: 0, squared_weight: 0.0 });
            }
            keys[id].rows.push(row);
            key_ids.push(id);
        }
        let mut infos = Vec::new();
        for key in &mut keys {
            infos.clear();
            infos.extend(key.rows.iter().map(|&row| rows.infos[row as usize]));
            infos.sort_by_key(|info| info.origin);
            for draw in infos.chunk_by(|previous, next| previous.origin == next.origin) {
                let weight: f64 = draw.iter().map(|info| info.weight).sum();
                key.weight += weight;
                key.squared_weight += weight * weight;
                key.draw_count += 1;
            }
        }
        Self { columns, keys, key_ids, ids_by_hash }
    }

    /// For each key of `probes`, which bind the same columns, its index in `keys`.
    pub fn find_keys(&self, probes: &Probes) -> Vec<Option<usize>> {
        probes.hash_keys().iter().map(|hash| self.ids_by_hash.get(hash).copied()).collect()
    }

    /// The first row of each key.
    pub fn list_first_rows(&self) -> Vec<u32> {
        self.keys.iter().map(|key| key.rows[0]).collect()
    }

    /// Binds the columns to each key. `rows` are those that were indexed.
    pub fn create_probes(&self, rows: &Rows) -> Probes {
        Probes {
            columns: self.columns.clone(),
            values: rows.select_columns(&self.columns).gather(&self.list_first_rows()),
        }
    }
}

/// A partition of the keys into classes within which rows are assumed to be exchangeable.
pub struct KeyClasses {
    /// For each key, the index of its class.
    pub class_ids: Vec<usize>,
    /// By the null mask of a key, and the logarithm of its size.
    ids_by_signature: BTreeMap<(u64, i32), usize>,
    /// For each class, its rows in ascending order and the inclusive prefix sums of their weights.
    pools: Vec<(Vec<u32>, Vec<f64>)>,
}

impl KeyClasses {
    /// Classifies by nulls and by `get_size`. A key for which that is `None` has a class to itself.
    pub fn new(rows: &Rows, index: &KeyIndex, get_size: impl Fn(usize) -> Option<f64>) -> Self {
        let mut classes =
            Self { class_ids: Vec::new(), ids_by_signature: BTreeMap::new(), pools: Vec::new() };
        for (key_id, key) in index.keys.iter().enumerate() {
            let new_id = classes.pools.len();
            let id = get_size(key_id).map_or(new_id, |size| {
                let signature =
                    (rows.get_null_mask(&index.columns, key.rows[0] as usize), quantize_size(size));
                *classes.ids_by_signature.entry(signature).or_insert(new_id)
            });
            if id == new_id {
                classes.pools.push(Default::default());
            }
            classes.class_ids.push(id);
        }
        for (row, (info, &key_id)) in (0..).zip(rows.infos.iter().zip(&index.key_ids)) {
            let (pool_rows, sums) = &mut classes.pools[classes.class_ids[key_id]];
            pool_rows.push(row);
            sums.push(sums.last().unwrap_or(&0.0) + info.weight);
        }
        classes
    }

    /// For each key of `probes`, its class, or if it is not in `index` the one nearest to its size.
    /// There must be at least one class.
    pub fn find_classes(
        &self,
        index: &KeyIndex,
        probes: &Probes,
        get_size: impl Fn(usize) -> f64,
    ) -> Vec<usize> {
        let columns = probes.values.list_columns();
        let find_class = |(probe, key_id): (usize, Option<usize>)| {
            if let Some(key_id) = key_id {
                return self.class_ids[key_id];
            }
            let signature = (probes.values.get_null_mask(&columns, probe), quantize_size(get_size(probe)));
            let neighbors = [
                self.ids_by_signature.range(..signature).next_back(),
                self.ids_by_signature.range(signature..).next(),
            ];
            let neighbors = neighbors.into_iter().flatten();
            let nearest =
                neighbors.min_by_key(|((mask, size), _)| (*mask != signature.0, size.abs_diff(signature.1)));
            nearest.map_or(0, |(_, &id)| id)
        };
        index.find_keys(probes).into_iter().enumerate().map(find_class).collect()
    }

    /// The row of `class` at `quantile` of its weight.
    pub fn draw_row(&self, class: usize, quantile: f64) -> u32 {
        let (rows, sums) = &self.pools[class];
        let weight = quantile * sums[sums.len() - 1];
        rows[sums.partition_point(|&sum| sum <= weight).min(rows.len() - 1)]
    }

    /// The inverse of [`Self::draw_row`].
    pub fn find_quantile(&self, class: usize, row: u32) -> f64 {
        let (rows, sums) = &self.pools[class];
        sums[rows.partition_point(|&other| other < row)] / sums[sums.len() - 1]
    }

    /// For each class, the weighted mean of `get_value` over its `rows`.
    pub fn average_values(&self, rows: &Rows, get_value: impl Fn(usize) -> f64) -> Vec<f64> {
        self.pools.iter().map(|(pool_rows, _)| average_rows(rows, pool_rows, &get_value)).collect()
    }
}

/// The weighted mean of `get_value` over the rows at `indexes`.
pub fn average_rows(rows: &Rows, indexes: &[u32], get_value: &dyn Fn(usize) -> f64) -> f64 {
    let (mut sum, mut total_weight) = (0.0, 0.0);
    for &row in indexes {
        let weight = rows.infos[row as usize].weight;
        sum += weight * get_value(row as usize);
        total_weight += weight;
    }
    if total_weight > 0.0 { sum / total_weight } else { 0.0 }
}

fn quantize_size(size: f64) -> i32 {
    (libm::log2(size.max(f64::MIN_POSITIVE)) * CLASSES_PER_DOUBLING).round() as i32
}

/// The real groups that one sampled key represents.
#[derive(Clone, Copy)]
pub struct Group {
    pub frequency: GroupFrequency,
    /// Their number.
    pub weight: f64,
    /// Whether the key represents only itself.
    pub is_certain: bool,
}

/// The groups of a relation, with one entry per sampled key.
pub struct Groups {
    pub index: Arc<KeyIndex>,
    pub groups: Vec<Group>,
    pub classes: KeyClasses,
}

impl Groups {
    /// The group of the sampled `row`.
    pub fn get_group(&self, row: usize) -> &Group {
        &self.groups[self.index.key_ids[row]]
    }

    /// The estimated number of distinct keys.
    pub fn count_groups(&self) -> f64 {
        self.groups.iter().map(|group| group.weight).sum()
    }
}

impl Relation {
    /// The distinct values of `columns` in the sample.
    pub fn get_key_index(&self, context: &Context, columns: &[usize]) -> Arc<KeyIndex> {
        let columns = sort_columns(columns);
        self.get_derived(context, &columns, || KeyIndex::new(&self.sample, columns.clone()))
    }

    /// The groups by `columns`.
    pub fn get_groups(&self, context: &Context, columns: &[usize]) -> Arc<Groups> {
        self.get_derived(context, sort_columns(columns), || {
            let index = self.get_key_index(context, columns);
            let frequencies = self.count_rows(context, index.create_probes(&self.sample));
            let mean_weight =
                self.row_count / index.keys.iter().map(|key| key.draw_count as f64).sum::<f64>();
            let create_group = |(key, frequency): (&SampledKey, GroupFrequency)| {
                let draw_weight = mean_weight.max(key.weight / key.draw_count as f64);
                let weight = key.weight / frequency.size;
                let is_certain =
                    frequency.size >= MIN_CERTAIN_GROUP_DRAWS * draw_weight || (weight - 1.0).abs() < 1e-4;
                Group { frequency, weight: if is_certain { 1.0 } else { weight }, is_certain }
            };
            let groups = Vec::from_iter(index.keys.iter().zip(frequencies).map(create_group));
            let get_size = |id: usize| (!index.keys[id].is_frequent()).then_some(groups[id].frequency.size);
            let classes = KeyClasses::new(&self.sample, &index, get_size);
            Groups { index, groups, classes }
        })
    }

    /// For each key of `probes`, whose rows are `frequencies`, the mean of `get_value` over sampled rows of similar keys.
    pub fn average_by_key(
        &self,
        context: &Context,
        probes: &Probes,
        frequencies: &[GroupFrequency],
        get_value: impl Fn(usize) -> f64,
    ) -> Vec<f64> {
        if self.sample.is_empty() {
            return vec![1.0; probes.key_count()];
        }
        let groups = self.get_groups(context, &probes.columns);
        let means = groups.classes.average_values(&self.sample, get_value);
        let classes = groups.classes.find_classes(&groups.index, probes, |probe| frequencies[probe].size);
        classes.into_iter().map(|class| means[class]).collect()
    }

    /// Corrects the `frequencies` of `probes` that the sample contradicts, since they assume independence.
    pub fn reconcile_frequencies(
        &self,
        context: &Context,
        probes: &Probes,
        mut frequencies: Vec<GroupFrequency>,
    ) -> Vec<GroupFrequency> {
        let index = self.get_key_index(context, &probes.columns);
        for (frequency, key_id) in frequencies.iter_mut().zip(index.find_keys(probes)) {
            let Some(key) = key_id.map(|id| &index.keys[id]).filter(|key| key.is_frequent()) else {
                continue;
            };
            if (key.weight - frequency.size).abs() > MAX_DEVIATION * key.squared_weight.sqrt() {
                let factor = key.weight / frequency.size;
                let unit_count = frequency.unit_count();
                *frequency = frequency.repeat_rows(factor);
                if unit_count > 1.0 + 1e-3 && !frequency.has_unit_per_task {
                    *frequency = frequency.with_unit_count(unit_count * factor);
                }
            }
            frequency.presence = 1.0;
        }
        frequencies
    }
}

/// Sorts `columns`, and removes duplicates.
pub fn sort_columns(columns: &[usize]) -> Vec<usize> {
    let mut columns = columns.to_vec();
    columns.sort_unstable();
    columns.dedup();
    columns
}
