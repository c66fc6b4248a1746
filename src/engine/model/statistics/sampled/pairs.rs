//! The pairs of rows with equal join keys, with the columns of the left side and then those of the right.

use std::sync::Arc;

use hashbrown::HashSet;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::groups::{KeyClasses, average_rows};
use super::matches::{JoinInput, MatchTable, pair_rows};
use super::relation::{Extent, Operator, Properties, Relation, Visitor};
use super::rows::{Probes, Rows};
use super::sampler::GENERATED_SAMPLE_ROWS;
use crate::plan::stage::JoinSide;

/// The pairs of exact sides are enumerated up to this number, or up to this many per row of the larger side.
const MAX_EXACT_PAIRS: f64 = 1e6;
const MAX_EXACT_FANOUT: f64 = 4.0;
/// The least number of matches of one sampled row that are retained.
const SAMPLED_MATCH_COUNT: usize = 2;
/// The other side's sample is used instead if it is this many times as informative.
const MIN_SAMPLE_ADVANTAGE: f64 = 4.0;

/// The pairs that are found from the rows of one side.
struct PairSource {
    side: usize,
    matches: Arc<MatchTable>,
    /// Whether it has the pairs of `Pairs::hot_keys`, or those of all other keys.
    has_hot_keys: bool,
}

struct Pairs {
    inputs: [JoinInput; 2],
    streamed_side: usize,
    is_partitioned: bool,
    sources: Vec<PairSource>,
    /// The keys that are sampled more often in the second source's side than in the first's.
    hot_keys: HashSet<u64>,
}

/// How the groups by columns other than the join keys divide into parts with one join key each.
struct GroupParts {
    classes: KeyClasses,
    /// The mean reciprocal of a part's size: for each class, and for each sampled key.
    class_means: Vec<f64>,
    key_means: Vec<f64>,
    /// For each class, the same with every row of a pinned key as a part.
    unit_means: Vec<f64>,
}

impl Relation {
    /// The inner join of `inputs` on their keys. The pairs stay in the tasks of `streamed_side`.
    pub fn pair_rows(
        context: &Context,
        inputs: &[JoinInput; 2],
        streamed_side: JoinSide,
        is_partitioned: bool,
    ) -> Arc<Self> {
        let definitions = inputs.each_ref().map(|input| (input.relation.id, &input.keys));
        context.get_relation(&("pairs", definitions, streamed_side, is_partitioned), |id| {
            let create_source = |side: usize, has_hot_keys| PairSource {
                side,
                matches: inputs[side].get_matches(context, &inputs[1 - side]),
                has_hot_keys,
            };
            // Real matches are more precise than synthetic ones, so an exact side is looked up if the other is not exact.
            let get_priority =
                |side: usize| (!inputs[side].relation.properties.is_exact, inputs[side].relation.row_count);
            let mut source = create_source(usize::from(get_priority(1) > get_priority(0)), false);
            let (pair_count, effective_count) = source.measure_sample(inputs);
            let max_pair_count =
                MAX_EXACT_PAIRS.max(MAX_EXACT_FANOUT * inputs[source.side].relation.row_count);
            let is_exact = inputs.iter().all(|input| input.relation.properties.is_exact)
                && source.matches.has_all_rows
                && pair_count <= max_pair_count;
            let mut hot_keys = HashSet::new();
            if !is_exact {
                let sample_size = inputs[source.side].relation.sample.len().min(GENERATED_SAMPLE_ROWS);
                if effective_count * MIN_SAMPLE_ADVANTAGE < sample_size as f64 {
                    let other_source = create_source(1 - source.side, false);
                    if other_source.measure_sample(inputs).1 > MIN_SAMPLE_ADVANTAGE * effective_count {
                        source = other_source;
                    }
                }
                hot_keys = find_hot_keys(context, &inputs[1 - source.side], &inputs[source.side]);
            }
            let hot_source = (!hot_keys.is_empty()).then(|| create_source(1 - source.side, true));

            let streamed = &inputs[streamed_side as usize].relation.properties;
            let merged = inputs[0].relation.properties.merge(&inputs[1].relation.properties);
            let properties = Properties {
                pins: Arc::clone(if is_partitioned { &merged.pins } else { &streamed.pins }),
                scan_task_count: streamed.scan_task_count,
                key_scale: inputs[source.side].relation.properties.key_scale,
                ..merged
            };
            let sources = [source].into_iter().chain(hot_source).collect();
            let pairs = Pairs {
                inputs: inputs.clone(),
                streamed_side: streamed_side as usize,
                is_partitioned,
                sources,
                hot_keys,
            };
            Self::from_stream(
                context,
                id,
                Box::new(pairs),
                if is_exact { properties } else { properties.to_inexact() },
            )
        })
    }
}

/// The hashes of the keys that are frequent in the sample of `input`, and more so than in that of `other`.
fn find_hot_keys(context: &Context, input: &JoinInput, other: &JoinInput) -> HashSet<u64> {
    let [index, other_index] = [input, other].map(|input| input.relation.get_key_index(context, &input.keys));
    let keys = input.relation.sample.select_columns(&input.keys).gather(&index.list_first_rows());
    let other_ids = other_index.find_keys(&Probes::from_rows(&keys, &keys.list_columns(), &other.keys));
    let is_hot = |&(id, _): &(usize, u64)| {
        let other_draw_count = other_ids[id].map_or(0, |other_id| other_index.keys[other_id].draw_count);
        index.keys[id].is_frequent() && index.keys[id].draw_count > 2 * other_draw_count
    };
    keys.hash_keys(&keys.list_columns())
        .into_iter()
        .enumerate()
        .filter(is_hot)
        .map(|(_, hash)| hash)
        .collect()
}

impl PairSource {
    /// The number of pairs, and the number of rows of equal weight that would estimate it as precisely.
    fn measure_sample(&self, inputs: &[JoinInput; 2]) -> (f64, f64) {
        let JoinInput { relation, keys } = &inputs[self.side];
        let (mut sum, mut squared_sum) = (0.0, f64::MIN_POSITIVE);
        for (info, matches) in
            relation.sample.infos.iter().zip(self.matches.find_matches(&relation.sample, keys))
        {
            let weight = matches.map_or(0.0, |matches| info.weight * matches.presence * matches.row_count);
            sum += weight;
            squared_sum += weight * weight;
        }
        (sum, sum * sum / squared_sum)
    }
}

impl Pairs {
    /// The index of the first column of `side`.
    fn get_offset(&self, side: usize) -> usize {
        side * self.inputs[0].relation.sample.columns.len()
    }

    /// The column of the input `side` that `column` is.
    fn find_input_column(&self, side: usize, column: usize) -> Option<usize> {
        column
            .checked_sub(self.get_offset(side))
            .filter(|&column| column < self.inputs[side].relation.sample.columns.len())
    }

    /// The output columns of the join key at `index`, in the left and the right side.
    fn get_key_columns(&self, index: usize) -> [usize; 2] {
        [0, 1].map(|side| self.get_offset(side) + self.inputs[side].keys[index])
    }

    /// The rows of the input `side` that match `probes` and have the join keys `keys`.
    fn count_side_rows(
        &self,
        context: &Context,
        side: usize,
        probes: &Probes,
        keys: Option<&Rows>,
    ) -> Vec<GroupFrequency> {
        let input = &self.inputs[side];
        let key_values =
            input.keys.iter().copied().zip(keys.into_iter().flat_map(|keys| keys.columns.clone()));
        let own_probes = probes.map_columns(|column| self.find_input_column(side, column));
        let bindings = key_values.chain(own_probes.columns.into_iter().zip(own_probes.values.columns));
        input.relation.count_rows(context, Probes::new(bindings.collect(), probes.values.infos.clone()))
    }

    /// With the join keys given, each row of one side pairs with each row of the other.
    fn count_keyed_pairs(&self, context: &Context, probes: &Probes, keys: &Rows) -> Vec<GroupFrequency> {
        let [streamed, mut other] = [self.streamed_side, 1 - self.streamed_side]
            .map(|side| self.count_side_rows(context, side, probes, Some(keys)));
        self.inputs[0].correlate_frequencies(&self.inputs[1], keys, &mut other);
        let key_columns = keys.list_columns();
        let multiply_rows = |(probe, (streamed, other)): (usize, (GroupFrequency, GroupFrequency))| {
            let presence = other.presence * f64::from(keys.get_null_mask(&key_columns, probe) == 0);
            GroupFrequency {
                max_size: streamed.max_size * other.max_size,
                ..streamed.repeat_rows(other.size).keep_group(presence)
            }
        };
        streamed.into_iter().zip(other).enumerate().map(multiply_rows).collect()
    }

    /// Without the join keys, a group has a random number of parts with one join key each. That number is the
    /// expected number of pairs under independence, times the mean reciprocal size of a sampled part.
    fn count_unkeyed_pairs(
        &self,
        context: &Context,
        relation: &Relation,
        probes: &Probes,
    ) -> Vec<GroupFrequency> {
        let is_bound = [0, 1]
            .map(|side| probes.columns.iter().any(|&column| self.find_input_column(side, column).is_some()));
        let pair_fraction =
            relation.row_count / self.inputs[0].relation.row_count / self.inputs[1].relation.row_count;
        let count_sides =
            |probes: &Probes| {
                let [left, right] = [0, 1].map(|side| self.count_side_rows(context, side, probes, None));
                Vec::from_iter(left.into_iter().zip(right).map(|(left, right)| {
                    ([left, right], left.row_count() * right.row_count() * pair_fraction)
                }))
            };
        let (sample, index) = (&relation.sample, relation.get_key_index(context, &probes.columns));
        let parts = relation.get_derived(context, &probes.columns, || {
            let key_columns =
                Vec::from_iter((0..self.inputs[0].keys.len()).map(|index| self.get_key_columns(index)[0]));
            let (keys, row_probes) = (
                sample.select_columns(&key_columns),
                Probes::from_rows(sample, &probes.columns, &probes.columns),
            );
            let mut sizes = vec![1.0; sample.len()];
            // If only one side is bound, each of its rows is a part.
            for side in (0..2).filter(|&side| is_bound[1 - side]) {
                let frequencies = self.count_side_rows(context, side, &row_probes, Some(&keys));
                sizes.iter_mut().zip(frequencies).for_each(|(size, frequency)| *size *= frequency.size);
            }
            let key_sides = count_sides(&index.create_probes(sample));
            let classes = KeyClasses::new(sample, &index, |id| Some(key_sides[id].1));
            let get_reciprocal = |row: usize| 1.0 / sizes[row];
            GroupParts {
                class_means: classes.average_values(sample, get_reciprocal),
                key_means: index
                    .keys
                    .iter()
                    .map(|key| average_rows(sample, &key.rows, &get_reciprocal))
                    .collect(),
                unit_means: classes.average_values(sample, |row| {
                    if relation.is_pinned(row) { 1.0 } else { get_reciprocal(row) }
                }),
                classes,
            }
        });

        let sides = count_sides(probes);
        let classes = parts.classes.find_classes(&index, probes, |probe| sides[probe].1);
        let estimate_frequency = |((key_id, class), (frequencies, pair_count)): (
            (Option<usize>, usize),
            ([GroupFrequency; 2], f64),
        )| {
            if pair_count <= 0.0 {
                return GroupFrequency::ABSENT;
            }
            let is_right =
                !is_bound[0] || is_bound[1] && frequencies[1].row_count() < frequencies[0].row_count();
            let (side, class_mean) = (usize::from(is_right), parts.class_means[class]);
            let matched =
                frequencies[side].keep_rows(pair_count * class_mean / frequencies[side].row_count());
            let frequency = matched.repeat_rows(1.0 / key_id.map_or(class_mean, |id| parts.key_means[id]));
            match (is_bound == [true; 2], self.is_partitioned) {
                (true, true) => {
                    frequency.with_unit_count(matched.size * parts.unit_means[class] / class_mean)
                }
                (false, true) => frequency,
                (false, false) if side == self.streamed_side => frequency,
                (_, false) => GroupFrequency { max_size: f64::INFINITY, ..frequency }.scatter_rows(),
            }
        };
        let frequencies =
            index.find_keys(probes).into_iter().zip(classes).zip(sides).map(estimate_frequency).collect();
        relation.reconcile_frequencies(context, probes, frequencies)
    }
}

impl Operator for Pairs {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        if let Some(frequencies) = relation.count_exact_rows(context, probes) {
            return frequencies;
        } else if relation.sample.is_empty() {
            return vec![GroupFrequency::ABSENT; probes.key_count()];
        }
        let key_columns =
            Vec::from_iter((0..self.inputs[0].keys.len()).map(|index| self.get_key_columns(index)));
        let find_values =
            |columns: &[usize; 2]| columns.iter().find_map(|&column| probes.get_values(column)).cloned();
        if let Some(keys) = key_columns.iter().map(find_values).collect::<Option<_>>() {
            let frequencies = self.count_keyed_pairs(context, probes, &probes.values.with_columns(keys));
            return relation.reconcile_frequencies(context, probes, frequencies);
        }
        let is_duplicate =
            |column: usize| key_columns.iter().any(|key| key[1] == column && probes.covers(key));
        self.count_unkeyed_pairs(
            context,
            relation,
            &probes.map_columns(|column| (!is_duplicate(column)).then_some(column)),
        )
    }

    fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        let (extent, max_match_count) = match extent {
            Extent::Extended(factor) => (Extent::Sample, SAMPLED_MATCH_COUNT * factor),
            Extent::All => (extent, usize::MAX),
            Extent::Sample | Extent::RowIds(_) => (Extent::Sample, SAMPLED_MATCH_COUNT),
        };
        for source in &self.sources {
            let JoinInput { relation, keys } = &self.inputs[source.side];
            relation.stream_rows(context, extent, &mut |rows| {
                let mut matches = source.matches.find_matches(&rows, keys);
                if !self.hot_keys.is_empty() {
                    for (matches, hash) in matches.iter_mut().zip(rows.hash_keys(keys)) {
                        matches.take_if(|_| self.hot_keys.contains(&hash) != source.has_hot_keys);
                    }
                }
                pair_rows(&rows, &matches, max_match_count, &mut |pairs| {
                    let mut output = rows.gather(&pairs.probing_rows);
                    let matched = source.matches.rows.gather(&pairs.matching_rows);
                    for ((info, matched_info), factor) in
                        output.infos.iter_mut().zip(matched.infos).zip(&pairs.factors)
                    {
                        info.weight *= factor;
                        if !self.is_partitioned && source.side != self.streamed_side {
                            info.location = matched_info.location;
                        }
                    }
                    let column_count = output.columns.len();
                    output.columns.extend(matched.columns);
                    output.columns.rotate_left(source.side * column_count);
                    visit(output);
                });
            });
        }
        true
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        let side_keys = [0, 1]
            .map(|side| Vec::from_iter(keys.iter().filter_map(|&key| self.find_input_column(side, key))));
        let rates =
            [0, 1].map(|side| self.inputs[side].relation.list_repeat_rates(context, &side_keys[side]));
        let get_key_rate =
            |index: usize| rates[0][self.inputs[0].keys[index]].max(rates[1][self.inputs[1].keys[index]]);
        let key_rate = (0..self.inputs[0].keys.len()).map(get_key_rate).fold(1.0, f64::min);
        let rows_per_key = self.inputs.each_ref().map(|JoinInput { relation, keys }| {
            (relation.row_count / relation.get_groups(context, keys).count_groups()).max(1.0)
        });
        let build_side = 1 - self.streamed_side;
        let list_side_rates = |side: usize| {
            // A streamed row is followed by its other matches, and those recur for the key's next streamed row.
            let row_rate = match side == self.streamed_side {
                true if side_keys[build_side]
                    .iter()
                    .all(|key| self.inputs[build_side].keys.contains(key)) =>
                {
                    1.0 - 1.0 / rows_per_key[build_side]
                }
                true => 0.0,
                false => key_rate * (1.0 - 1.0 / rows_per_key[self.streamed_side]),
            };
            let row_rate = row_rate.max(key_rate / rows_per_key[side]);
            let key_rates = self.inputs[side].relation.list_repeat_rates(context, &self.inputs[side].keys);
            Vec::from_iter(
                rates[side]
                    .iter()
                    .zip(key_rates)
                    .map(|(rate, own_key_rate)| rate.max(row_rate).max(key_rate * own_key_rate)),
            )
        };
        (0..2).flat_map(list_side_rates).collect()
    }
}
