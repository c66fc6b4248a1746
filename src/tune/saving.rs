//! A quick estimate of what `tune` would save, for ranking many applications.

use serde::Serialize;

use super::Limits;
use super::conf::format_assignments;
use super::job::TuningJob;
use super::search::SettingsSearch;
use crate::Result;
use crate::results::{Goal, Prices};
use crate::scenario::Document;

/// The modelled cost of one run, in dollars, before and after a rough search.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Saving {
    /// The cost under the current settings. For a job that fails, until its failure.
    pub current_cost: f64,
    /// The cost under `conf`. `None` if no safe settings were found.
    pub advised_cost: Option<f64>,
    /// The `KEY=VALUE` assignments that differ from the current settings.
    pub conf: Vec<String>,
}

impl Saving {
    /// The amount saved. 0 if safe settings cost more than the current ones.
    pub fn get_amount(&self) -> f64 {
        self.advised_cost.map_or(0.0, |cost| (self.current_cost - cost).max(0.0))
    }
}

/// Estimates the saving of [`tune`](super::tune) from about ten model runs. It has the same safety rules, but
/// tries only a few heap sizes and core counts.
pub fn estimate_saving(document: &Document, prices: Prices) -> Result<Saving> {
    let job = TuningJob::new(
        &[document],
        &[],
        &|_| Vec::new(),
        Limits::default(),
        Goal { prices, ..Goal::default() },
    )?;
    let get_cost = |candidate| job.predict(&candidate).map(|prediction| prediction.score.cost);
    let advised = SettingsSearch::solve_roughly(&job).map(|solution| solution.candidate);
    Ok(Saving {
        current_cost: get_cost(job.current).unwrap_or(0.0),
        advised_cost: advised.and_then(get_cost),
        conf: advised
            .map(|candidate| format_assignments(&job.build_changed_conf(&candidate)))
            .unwrap_or_default(),
    })
}
