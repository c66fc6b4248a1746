//! The data size at which a job can fail under its current settings.

use std::collections::HashMap;
use std::ops::ControlFlow;

use serde::Serialize;

use super::summary::import_application;
use crate::Result;
use crate::engine::RunOptions;
use crate::logstore::LogLocation;
use crate::metrics::Outcome;
use crate::redact::NamePolicy;
use crate::replay::what_if;
use crate::results::RunResult;
use crate::scenario::Scenario;

/// The largest multiple of a run's data that is tried.
pub const MAX_DATA_SCALE: f64 = 16.0;
/// Narrows a factor of 2 to about 4%.
const BISECTION_COUNT: usize = 4;

/// A modelled limit of a job, relative to its last successful run.
#[derive(Serialize)]
pub struct FailureForecast {
    /// The smallest multiple of the data at which the job fails. `None` if it is above [`MAX_DATA_SCALE`].
    pub data_scale: Option<f64>,
    /// The smallest multiple at which it fails or is at risk.
    pub risk_data_scale: Option<f64>,
    /// The input at `data_scale`. `None` if the job reads no files.
    pub input_bytes: Option<u64>,
    /// When the input reaches that size, if it has been growing linearly.
    pub date: Option<String>,
    /// Whether the replay reproduces the whole log. If not, the job can fail sooner.
    pub validated: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Severity {
    Safe,
    AtRisk,
    Failed,
}

impl Severity {
    fn from_run(run: &RunResult) -> Self {
        if run.outcome != Outcome::Ok {
            Self::Failed
        } else if run.container_at_risk || run.heap.as_ref().is_some_and(|heap| heap.at_risk) {
            Self::AtRisk
        } else {
            Self::Safe
        }
    }
}

/// Replays the log at `location` with more and more data. The forecast has no `input_bytes` or `date`.
pub fn find_failure_scale(location: &LogLocation, name_policy: NamePolicy) -> Result<FailureForecast> {
    let application = location.read(name_policy, &mut |_, _| ControlFlow::Continue(()))?;
    let scenario = import_application(&application, name_policy)?.scenario(&[])?;
    drop(application);
    let options = RunOptions::default();
    let replay = what_if::predict_run(&scenario, &options)?;
    // Keyed by the bits of the scale. Both searches try the same powers of two.
    let mut severities = HashMap::from([(1.0_f64.to_bits(), Severity::from_run(&replay))]);
    let mut predict_severity = |data_scale: f64| -> Result<Severity> {
        if let Some(&severity) = severities.get(&data_scale.to_bits()) {
            return Ok(severity);
        }
        let severity =
            Severity::from_run(&what_if::run_model(&Scenario { data_scale, ..scenario.clone() }, &options)?);
        severities.insert(data_scale.to_bits(), severity);
        Ok(severity)
    };
    Ok(FailureForecast {
        data_scale: search_scale(|scale| Ok(predict_severity(scale)? == Severity::Failed))?,
        risk_data_scale: search_scale(|scale| Ok(predict_severity(scale)? >= Severity::AtRisk))?,
        input_bytes: None,
        date: None,
        validated: !replay.has_blind_spots,
    })
}

/// The first scale from 1 that meets `predicate`. Doubles it before bisecting, since a larger scale can change
/// the plan to one that does not fail.
fn search_scale(mut predicate: impl FnMut(f64) -> Result<bool>) -> Result<Option<f64>> {
    let (mut low, mut high) = (1.0_f64, 1.0);
    while !predicate(high)? {
        if high >= MAX_DATA_SCALE {
            return Ok(None);
        }
        (low, high) = (high, 2.0 * high);
    }
    for _ in 0..BISECTION_COUNT {
        let middle = (low * high).sqrt();
        if predicate(middle)? { high = middle } else { low = middle }
    }
    Ok(Some(high))
}
