//! The probability of a value whose distribution is known only from the sample, such as a sum or a rank.

use std::sync::Arc;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::groups::{KeyIndex, SampledKey};
use super::relation::Relation;
use super::rows::Probes;
use crate::row::FieldValue;

/// The density of integers is measured over this many sampled values on each side.
const NEIGHBOR_COUNT: usize = 32;

/// The distribution of some columns in a sample.
pub struct ValueDensity {
    pub index: Arc<KeyIndex>,
    row_count: f64,
    /// The keys that are not frequent, with their numbers. Ascending if there is one numeric column.
    rare_keys: Vec<(Option<f64>, usize)>,
    /// For each key, the probability of an integer near it. 0 for other types.
    pub local_densities: Vec<f64>,
    /// The probability that a row has the same values as a given row of a rare key.
    collision_probability: f64,
}

impl ValueDensity {
    fn new(relation: &Relation, index: Arc<KeyIndex>) -> Self {
        let column = &relation.sample.columns[index.columns[0]];
        let get_row = |id: usize| index.keys[id].rows[0] as usize;
        let get_number = |id| column.get_number(get_row(id)).filter(|_| index.columns.len() == 1);
        let rare_ids = (0..index.keys.len()).filter(|&id| !index.keys[id].is_frequent());
        let mut rare_keys = Vec::from_iter(rare_ids.map(|id| (get_number(id), id)));
        rare_keys.sort_by(|left, right| left.0.unwrap_or(f64::MIN).total_cmp(&right.0.unwrap_or(f64::MIN)));

        let to_integer = |&(number, id): &(Option<f64>, usize)| {
            number
                .and_then(|_| FieldValue::to_unscaled(column.get_value(get_row(id))))
                .map(|integer| (integer, id))
        };
        let integers = Vec::from_iter(rare_keys.iter().filter_map(to_integer));
        let step = integers
            .windows(2)
            .fold(0, |step, pair| find_common_divisor(step, pair[0].0.abs_diff(pair[1].0)));
        let mut local_densities = vec![0.0; index.keys.len()];
        for (position, &(_, id)) in integers.iter().enumerate().filter(|_| integers.len() > NEIGHBOR_COUNT) {
            let neighbors = &integers
                [position.saturating_sub(NEIGHBOR_COUNT)..integers.len().min(position + NEIGHBOR_COUNT)];
            let weight: f64 = neighbors.iter().map(|&(_, id)| index.keys[id].weight).sum();
            let value_count = (neighbors[0].0.abs_diff(neighbors[neighbors.len() - 1].0) / step) as f64 + 1.0;
            local_densities[id] = weight / value_count / relation.row_count;
        }

        let sum_rare = |get_term: fn(&SampledKey) -> f64| {
            rare_keys.iter().map(|&(_, id)| get_term(&index.keys[id])).sum::<f64>()
        };
        let pair_weight = sum_rare(|key| key.weight * key.weight - key.squared_weight);
        let collision_probability = pair_weight / sum_rare(|key| key.weight) / relation.row_count;
        Self { row_count: relation.row_count, rare_keys, local_densities, collision_probability, index }
    }

    /// For each key of `probes`: itself if it is sampled, or else a similar rare key. `None` if it cannot occur.
    pub fn find_similar_keys(&self, probes: &Probes) -> Vec<Option<usize>> {
        let column = &probes.values.columns[0];
        let find_similar = |probe: usize| {
            let (&(_, first_id), &(max_number, _)) = (self.rare_keys.first()?, self.rare_keys.last()?);
            let Some(max_number) = max_number else {
                return Some(self.rare_keys[column.hash_value(probe) as usize % self.rare_keys.len()].1);
            };
            let number = column.get_number(probe).filter(|&number| number <= max_number)?;
            let position = self.rare_keys.partition_point(|(rare_number, _)| *rare_number < Some(number));
            Some(self.rare_keys.get(position)?.1).filter(|&id| id != first_id)
        };
        self.index
            .find_keys(probes)
            .into_iter()
            .enumerate()
            .map(|(probe, id)| id.or_else(|| find_similar(probe)))
            .collect()
    }

    /// The fraction of the rows that have the key `id`, if it is frequent.
    pub fn get_frequent_fraction(&self, id: usize) -> Option<f64> {
        Some(&self.index.keys[id]).filter(|key| key.is_frequent()).map(|key| key.weight / self.row_count)
    }

    /// For each key of `probes`, the fraction of the rows that have it.
    pub fn estimate_fractions(&self, probes: &Probes) -> Vec<f64> {
        let estimate_fraction = |id: usize| {
            self.get_frequent_fraction(id).unwrap_or_else(|| match self.local_densities[id] {
                0.0 => self.collision_probability.max(1e-3 / self.row_count),
                density => density,
            })
        };
        self.find_similar_keys(probes).into_iter().map(|id| id.map_or(0.0, estimate_fraction)).collect()
    }
}

impl Relation {
    /// The distribution of `columns`, of which there is at least one.
    pub fn get_density(&self, context: &Context, columns: &[usize]) -> Arc<ValueDensity> {
        self.get_derived(context, columns, || ValueDensity::new(self, self.get_key_index(context, columns)))
    }

    /// Restricts `frequencies` to the rows that also match `probes`, whose columns are independent of the others.
    pub fn restrict_frequencies(
        &self,
        context: &Context,
        probes: &Probes,
        frequencies: Vec<GroupFrequency>,
    ) -> Vec<GroupFrequency> {
        if probes.columns.is_empty() {
            return frequencies;
        }
        let fractions = self.get_density(context, &probes.columns).estimate_fractions(probes);
        frequencies
            .into_iter()
            .zip(fractions)
            .map(|(frequency, fraction)| frequency.keep_rows(fraction))
            .collect()
    }
}

fn find_common_divisor(mut left: u128, mut right: u128) -> u128 {
    while right > 0 {
        (left, right) = (right, left % right);
    }
    left
}
