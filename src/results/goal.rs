//! What `tune` optimizes, and by what a sweep recommends a point.

use serde::{Deserialize, Serialize};

use super::Prices;

/// The quantity to minimize among the settings that are not at risk of failure.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "kebab-case")]
pub enum Objective {
    /// The lowest cost, even if tasks spill
    #[default]
    Cost,
    /// The shortest application time
    Time,
    /// The lowest cost without spill
    NoSpill,
}

/// An objective, with its deadline and its prices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Goal {
    /// The quantity to minimize.
    pub objective: Objective,
    /// The maximum application time. If no setting meets it, the fastest is selected.
    pub deadline_ms: Option<u64>,
    /// The prices that weigh cores against memory.
    pub prices: Prices,
}
