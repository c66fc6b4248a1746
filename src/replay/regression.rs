//! Fits positive coefficients of a linear model to measured times, with a log-normal prior on each.
//!
//! There are often fewer observations than coefficients. The priors then decide which terms explain a time.

/// The limit on the sweeps of the coordinate descent.
const MAX_SWEEP_COUNT: usize = 100;
/// Limits a step of a coefficient's logarithm, since the objective is far from quadratic.
const MAX_STEP: f64 = 0.5;
/// The descent ends once no step exceeds this.
const MIN_STEP: f64 = 1e-3;

/// A measured time, and the terms that should sum to it.
pub struct Observation {
    pub measured_ms: f64,
    /// The time that no coefficient scales.
    pub fixed_ms: f64,
    /// For each coefficient, the time if it were 1.
    pub terms_ms: Vec<f64>,
    /// The inverse variance of the logarithm of `measured_ms`.
    pub weight: f64,
}

impl Observation {
    /// The time under `coefficients`.
    pub fn predict_ms(&self, coefficients: &[f64]) -> f64 {
        self.fixed_ms
            + self.terms_ms.iter().zip(coefficients).map(|(term_ms, factor)| term_ms * factor).sum::<f64>()
    }
}

/// Returns the most probable coefficients. Each of `priors` is a median and the deviation of its logarithm.
/// Every observation must have a positive measured and predicted time.
pub fn fit_coefficients(observations: &[Observation], priors: &[(f64, f64)]) -> Vec<f64> {
    let mut coefficients = Vec::from_iter(priors.iter().map(|&(median, _)| median));
    for _ in 0..MAX_SWEEP_COUNT {
        let mut max_step = 0.0f64;
        for (index, &(median, deviation)) in priors.iter().enumerate() {
            let mut curvature = deviation.powi(-2);
            let mut gradient = curvature * libm::log(coefficients[index] / median);
            for observation in observations {
                let predicted_ms = observation.predict_ms(&coefficients);
                let share = observation.terms_ms[index] * coefficients[index] / predicted_ms;
                gradient += observation.weight * share * libm::log(predicted_ms / observation.measured_ms);
                curvature += observation.weight * share * share;
            }
            let step = (gradient / curvature).clamp(-MAX_STEP, MAX_STEP);
            coefficients[index] *= libm::exp(-step);
            max_step = max_step.max(step.abs());
        }
        if max_step < MIN_STEP {
            break;
        }
    }
    coefficients
}
