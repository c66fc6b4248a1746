//! Enumerates the joint outcomes of the random variables that decide how many rows one key has.
//!
//! A visitor reads variables as it needs them and is replayed once per combination of their outcomes. Two
//! expressions that read the same variable are thereby correlated, and a rare outcome is never missed.

use super::{KeyFrequency, KeyRange};

/// `(max_open_count, exact_count)`: below that many open combinations, a variable has that many exact counts.
const DETAILED_OUTCOMES: (usize, usize) = (40, 64);
const EXACT_OUTCOMES: [(usize, usize); 2] = [(700, 3), (3000, 1)];

/// Identifies a random variable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RandomVariable(u64);

impl RandomVariable {
    /// A new variable, which is determined by `self` and `discriminator`.
    pub fn derive_child(self, discriminator: u64) -> Self {
        Self((self.0.rotate_left(23) ^ discriminator).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

/// One combination of outcomes, for a key in `range`.
pub struct KeyDraws {
    pub range: KeyRange,
    /// The outer joins in which the key had no match, as in `HistogramBucket::unmatched_mask`.
    pub unmatched_mask: u64,
    is_detailed: bool,
    /// Per variable in the order of reading, the index of the current outcome and all `(count, probability)`.
    choices: Vec<(usize, Vec<(f64, f64)>)>,
    /// Per variable that this replay has read, a quantile and the rows below it.
    values: Vec<(RandomVariable, f64, f64)>,
}

impl KeyDraws {
    /// Calls `visit` for each combination, and `accumulate` with its result and probability.
    /// `is_detailed` resolves the upper tail of the counts.
    pub fn enumerate_outcomes<T>(
        range: KeyRange,
        is_detailed: bool,
        mut visit: impl FnMut(&mut Self) -> T,
        mut accumulate: impl FnMut(T, f64),
    ) {
        let mut draws =
            Self { range, unmatched_mask: 0, is_detailed, choices: Vec::new(), values: Vec::new() };
        loop {
            let result = visit(&mut draws);
            accumulate(result, draws.choices.iter().map(|(index, outcomes)| outcomes[*index].1).product());
            while draws.choices.pop_if(|(index, outcomes)| *index + 1 == outcomes.len()).is_some() {}
            let Some((index, _)) = draws.choices.last_mut() else { return };
            *index += 1;
            draws.values.clear();
            draws.unmatched_mask = 0;
        }
    }

    /// The value of `variable`. `list_outcomes` is given the number of counts that it should keep exact.
    pub fn draw_value(
        &mut self,
        variable: RandomVariable,
        list_outcomes: impl FnOnce(usize) -> Vec<(f64, f64)>,
    ) -> f64 {
        match self.values.iter().find(|(existing, ..)| *existing == variable) {
            Some(&(.., value)) => value,
            None => self.choose_outcome(variable, 1.0, list_outcomes),
        }
    }

    /// How many of `row_count` rows lie between two quantiles of `variable`, which is uniform and has one value
    /// for each `rows_per_value` rows. Overlapping intervals of a variable count the same rows.
    pub fn count_between(
        &mut self,
        variable: RandomVariable,
        row_count: f64,
        rows_per_value: f64,
        quantiles: [f64; 2],
    ) -> f64 {
        let [low, high] = quantiles.map(|quantile| {
            let (mut lower, mut upper) = ((0.0, 0.0), (1.0, row_count));
            for &(_, existing, count) in self.values.iter().filter(|(existing, ..)| *existing == variable) {
                if (lower.0..=quantile).contains(&existing) {
                    lower = (existing, count);
                } else if (quantile..upper.0).contains(&existing) {
                    upper = (existing, count);
                }
            }
            let gap = upper.1 - lower.1;
            if quantile >= 1.0 {
                return row_count;
            } else if quantile <= lower.0 || gap <= 0.0 {
                return lower.1;
            }
            let trial_count = (gap / rows_per_value).round().max(1.0);
            let probability = (quantile - lower.0) / (upper.0 - lower.0);
            self.choose_outcome(variable, quantile, |exact_count| {
                let outcomes =
                    KeyFrequency { mean: trial_count * probability, probability }.list_outcomes(exact_count);
                outcomes
                    .into_iter()
                    .map(|(count, probability)| (lower.1 + gap * count / trial_count, probability))
                    .collect()
            })
        });
        (high - low).max(0.0)
    }

    fn choose_outcome(
        &mut self,
        variable: RandomVariable,
        quantile: f64,
        list_outcomes: impl FnOnce(usize) -> Vec<(f64, f64)>,
    ) -> f64 {
        let depth = self.values.len();
        if depth == self.choices.len() {
            let open_count: usize = self.choices.iter().map(|(_, outcomes)| outcomes.len()).product();
            let mut limits = self.is_detailed.then_some(DETAILED_OUTCOMES).into_iter().chain(EXACT_OUTCOMES);
            let outcomes = match limits.find(|&(max_open_count, _)| open_count < max_open_count) {
                Some((_, exact_count)) => list_outcomes(exact_count),
                None => {
                    vec![(list_outcomes(1).iter().map(|(count, probability)| count * probability).sum(), 1.0)]
                }
            };
            self.choices.push((0, outcomes));
        }
        let (index, outcomes) = &self.choices[depth];
        self.values.push((variable, quantile, outcomes[*index].0));
        outcomes[*index].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_intervals_of_one_variable_share_rows() {
        let [key, value] = [0, 1].map(|discriminator| RandomVariable::default().derive_child(discriminator));
        let mut mean = 0.0;
        let multiply_counts = |draws: &mut KeyDraws| {
            let row_count =
                draws.draw_value(key, |exact_count| KeyFrequency::poisson(2.0).list_outcomes(exact_count));
            [0.5, 0.1]
                .map(|quantile| draws.count_between(value, row_count, 1.0, [0.0, quantile]))
                .iter()
                .product()
        };
        KeyDraws::enumerate_outcomes(
            KeyRange::from_key(0),
            true,
            multiply_counts,
            |product: f64, probability| {
                mean += product * probability;
            },
        );
        // The product of the means, 1.0 and 0.2, plus the mean of the shared rows.
        assert!((mean - 0.4).abs() < 1e-3, "{mean}");
    }
}
