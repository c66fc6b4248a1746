//! The distribution of a key's occurrence count: binomial, or Poisson in the limit.

/// Below this probability per trial, the count is treated as Poisson.
const NEGLIGIBLE_PROBABILITY: f64 = 1e-9;
/// Above this mean, the count is approximated by a normal distribution.
const LARGE_MEAN_THRESHOLD: f64 = 12.0;
/// The z-scores of the outcomes of that approximation, in units of 0.5.
const NORMAL_GRID: std::ops::RangeInclusive<i32> = -7..=9;

/// `mean / probability` Bernoulli trials, sequential in the input. A probability of 0 is the Poisson limit,
/// as for random keys. A unique key has one trial, and the input of a final aggregate one per map task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeyFrequency {
    pub mean: f64,
    pub probability: f64,
}

impl KeyFrequency {
    /// The limit of infinitely many trials.
    pub fn poisson(mean: f64) -> Self {
        Self { mean, probability: 0.0 }
    }

    /// A single trial, so that the key occurs at most once.
    pub fn bernoulli(probability: f64) -> Self {
        Self { mean: probability, probability }
    }

    /// Infinite for a Poisson count.
    pub fn trial_count(self) -> f64 {
        self.mean / self.probability
    }

    /// Whether there is at most one trial.
    pub fn is_unique(self) -> bool {
        self.mean <= self.probability * (1.0 + 1e-6)
    }

    /// Keeps each occurrence independently with probability `fraction`.
    pub fn downsample(self, fraction: f64) -> Self {
        Self { mean: self.mean * fraction, probability: self.probability * fraction }
    }

    /// The probability that the key occurs in a contiguous `fraction` of the input.
    pub fn estimate_presence(self, fraction: f64) -> f64 {
        let mean = self.mean * fraction;
        if self.probability < NEGLIGIBLE_PROBABILITY {
            return -libm::expm1(-mean);
        }
        let trial_count = mean / self.probability;
        if trial_count <= 1.0 {
            return mean;
        }
        if self.probability >= 1.0 {
            return 1.0;
        }
        let full_trial_count = trial_count.floor();
        1.0 - libm::pow((1.0 - self.probability).max(0.0), full_trial_count)
            * (1.0 - self.probability * (trial_count - full_trial_count))
    }

    /// The mean count of the keys that occur.
    pub fn mean_if_present(self) -> f64 {
        if self.mean > 0.0 { self.mean / self.estimate_presence(1.0) } else { 1.0 }
    }

    /// The variance of the count. Less than one trial is treated as a single trial.
    pub fn variance(self) -> f64 {
        self.mean * (1.0 - self.probability.min(self.mean)).max(0.0)
    }

    /// The distribution as `(count, probability)`, with the same mean. Counts below `exact_count` are exact,
    /// and two outcomes with the same variance approximate the tail.
    pub fn list_outcomes(self, exact_count: usize) -> Vec<(f64, f64)> {
        let trial_count = self.trial_count();
        if self.probability > 0.5 {
            let complement_outcomes =
                Self { mean: trial_count - self.mean, probability: 1.0 - self.probability }
                    .list_outcomes(exact_count);
            return complement_outcomes
                .into_iter()
                .map(|(count, probability)| (trial_count - count, probability))
                .collect();
        }
        let variance = self.mean * (1.0 - self.probability);
        if self.mean > LARGE_MEAN_THRESHOLD && exact_count as f64 > LARGE_MEAN_THRESHOLD {
            let get_density = |z: f64| 0.5 * libm::exp(-z * z / 2.0) / std::f64::consts::TAU.sqrt();
            let scores = NORMAL_GRID.map(|half_steps| f64::from(half_steps) / 2.0);
            return scores.map(|z| ((self.mean + z * variance.sqrt()).max(0.0), get_density(z))).collect();
        }
        let presence = self.estimate_presence(1.0);
        // The probability, mean and mean square that the counts above `count` account for.
        let mut tail = [presence, self.mean, variance + self.mean * self.mean];
        let (mut count, mut probability) = (0.0, 1.0 - presence);
        let mut outcomes = vec![(count, probability)];
        while outcomes.len() < exact_count && tail[0] > NEGLIGIBLE_PROBABILITY * presence {
            probability *=
                (self.mean - count * self.probability) / ((count + 1.0) * (1.0 - self.probability));
            count += 1.0;
            probability = probability.clamp(0.0, tail[0]);
            tail =
                [tail[0] - probability, tail[1] - probability * count, tail[2] - probability * count * count];
            outcomes.push((count, probability));
        }
        if tail[0] > NEGLIGIBLE_PROBABILITY * presence {
            let mean = (tail[1] / tail[0]).min(trial_count).max(count + 1.0);
            let deviation = (tail[2] / tail[0] - mean * mean).max(0.0).sqrt();
            // The lower outcome is clamped to the tail, and the upper one is shifted to preserve both moments.
            let lower_offset = deviation.min(mean - count - 1.0);
            if lower_offset > 1e-3 {
                let upper_offset = deviation * deviation / lower_offset;
                let weight = tail[0] / (lower_offset + upper_offset);
                outcomes.extend([
                    (mean - lower_offset, weight * upper_offset),
                    ((mean + upper_offset).min(trial_count), weight * lower_offset),
                ]);
            } else {
                outcomes.push((mean, tail[0]));
            }
        }
        outcomes.retain(|&(_, probability)| probability > NEGLIGIBLE_PROBABILITY * presence);
        outcomes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presence_grows_with_sequential_trials() {
        let two_maps = KeyFrequency { mean: 1.0, probability: 0.5 };
        assert_eq!(
            [0.25, 0.5, 0.75, 1.0].map(|fraction| two_maps.estimate_presence(fraction)),
            [0.25, 0.5, 0.625, 0.75]
        );
        assert!((KeyFrequency::poisson(2.0).estimate_presence(0.5) - 0.632_12).abs() < 1e-5);
        assert_eq!(KeyFrequency::bernoulli(1.0).estimate_presence(0.3), 0.3);
    }

    #[test]
    fn outcomes_keep_presence_mean_and_variance() {
        let binomial =
            |trial_count: f64, probability| KeyFrequency { mean: trial_count * probability, probability };
        let poissons = [1e-6, 0.3, 2.0, 11.0, 1e6].map(KeyFrequency::poisson);
        for frequency in
            poissons.into_iter().chain([binomial(1.0, 0.2), binomial(3.0, 0.9), binomial(50.0, 0.1)])
        {
            for exact_count in [3, 64] {
                let outcomes = frequency.list_outcomes(exact_count);
                let compute_expectation = |transform: &dyn Fn(f64) -> f64| {
                    outcomes.iter().map(|&(count, probability)| transform(count) * probability).sum::<f64>()
                };
                for (actual, expected) in [
                    (compute_expectation(&|count| count.min(1.0)), frequency.estimate_presence(1.0)),
                    (compute_expectation(&|count| count), frequency.mean),
                    (
                        compute_expectation(&|count| (count - frequency.mean).powi(2)),
                        frequency.mean * (1.0 - frequency.probability),
                    ),
                ] {
                    assert!((actual / expected - 1.0).abs() < 0.01, "{frequency:?}: {actual} for {expected}");
                }
            }
        }
    }
}
