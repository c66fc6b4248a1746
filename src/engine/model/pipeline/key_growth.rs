//! The distinct key count as a function of the input fraction, which determines when a hash map is full.

use std::f64::consts::FRAC_1_SQRT_2;

/// The curve gets no further points once it is this close to linear.
const LINEARITY_THRESHOLD: f64 = 0.998;

/// A concave curve from a fraction of the input to the distinct keys in any range of that length.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyGrowth {
    /// `(fraction, key_count)` by descending fraction from 1, interpolated by a power law.
    points: Vec<(f64, f64)>,
}

impl KeyGrowth {
    /// Samples `estimate_key_count` at fractions that decrease geometrically from 1.
    pub fn from_curve(estimate_key_count: impl Fn(f64) -> f64) -> Self {
        let mut points = vec![(1.0, estimate_key_count(1.0))];
        loop {
            let (previous_fraction, previous_key_count) = points[points.len() - 1];
            let fraction = previous_fraction * FRAC_1_SQRT_2;
            let key_count = estimate_key_count(fraction).min(previous_key_count);
            if previous_key_count <= 1.0
                || key_count * LINEARITY_THRESHOLD <= previous_key_count * FRAC_1_SQRT_2
            {
                return Self { points };
            }
            points.push((fraction, key_count));
        }
    }

    /// `key_count` equally likely keys, all of which occur, in random order over `row_count` rows.
    pub fn uniform(row_count: u64, key_count: u64) -> Self {
        let rows_per_key = (row_count as f64 / key_count.max(1) as f64).max(1.0);
        Self::from_curve(|fraction| key_count as f64 * (1.0 - libm::pow(1.0 - fraction, rows_per_key)))
    }

    /// The distinct keys in the entire input.
    pub fn total_key_count(&self) -> f64 {
        self.points[0].1
    }

    /// The distinct keys in a contiguous `fraction` of the input.
    pub fn estimate_key_count(&self, fraction: f64) -> f64 {
        self.interpolate(fraction, |point| point)
    }

    /// The smallest input fraction that contains `key_count` distinct keys.
    pub(super) fn estimate_input_fraction(&self, key_count: f64) -> f64 {
        self.interpolate(key_count, |(fraction, key_count)| (key_count, fraction))
    }

    fn interpolate(&self, input: f64, orient: impl Fn((f64, f64)) -> (f64, f64)) -> f64 {
        let upper_count = self.points.partition_point(|&point| orient(point).0 >= input);
        let Some(high) = upper_count.checked_sub(1).map(|index| orient(self.points[index])) else {
            return orient(self.points[0]).1;
        };
        match self.points.get(upper_count).map(|&point| orient(point)) {
            Some(low) => {
                low.1 * libm::pow(high.1 / low.1, libm::log(input / low.0) / libm::log(high.0 / low.0))
            }
            None if input > 0.0 => high.1 * input / high.0,
            None => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interpolates_curve_and_inverse_within_one_percent() {
        let exact_curve = |fraction: f64| 1e6 * (1.0 - (-3.0 * fraction).exp());
        let growth = KeyGrowth::from_curve(exact_curve);
        for fraction in [1e-6, 0.003, 0.04, 0.3, 0.6, 0.85, 1.0] {
            let key_count = growth.estimate_key_count(fraction);
            assert!((key_count / exact_curve(fraction) - 1.0).abs() < 0.01, "{key_count} keys at {fraction}");
            assert!(
                (growth.estimate_input_fraction(key_count) / fraction - 1.0).abs() < 1e-6,
                "at {fraction}"
            );
        }
    }

    #[test]
    fn unique_key_count_is_linear_in_rows() {
        assert_eq!(KeyGrowth::uniform(1000, 1000).estimate_key_count(0.25), 250.0);
        assert_eq!(KeyGrowth::uniform(0, 0).estimate_input_fraction(0.0), 0.0);
    }
}
