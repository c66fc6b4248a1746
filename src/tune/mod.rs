//! Searches with the model engine for the cheapest or fastest settings under which a job is not at risk of failure.

mod advice;
mod candidate;
mod conf;
mod constraints;
mod frontier;
mod job;
mod no_spill;
mod remedies;
mod saving;
mod score;
mod search;
mod space;
mod workload;

use serde::Serialize;

pub use crate::replay::MemoryKind;
pub use crate::results::{Goal, Objective, Prices};
pub use advice::{Advice, Change, Reason, ScoreRanges};
pub use constraints::FixedSettings;
pub use frontier::FrontierPoint;
pub use no_spill::{ONSET_RANGE, Onset, Rule, TradeOff};
pub use remedies::{Mitigation, Remedy};
pub use saving::{Saving, estimate_saving};
pub use score::{Score, Verdict};
pub use space::{Limits, Nodes};
pub use workload::{MemoryShortfall, POOL_MARGIN};

use self::job::TuningJob;
use self::search::SettingsSearch;
use crate::results::{HeavyKey, ReplayCoverage, RunResult};
use crate::scenario::{Check, Document, Override};
use crate::units::ByteSize;
use crate::{Error, Result};

/// The result of [`tune`]. All metrics are modelled, and at the current data size unless stated otherwise.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tuning {
    /// The scenario's name.
    pub name: String,
    /// The objective, the deadline and the prices.
    pub goal: Goal,
    /// The number of scenarios or logs for which the advice holds.
    pub input_count: usize,
    /// The fraction by which the data may grow.
    pub headroom: f64,
    /// The total table size. `None` for an imported application.
    pub data_bytes: Option<u64>,
    /// The score of the current settings.
    pub current: Score,
    /// The verdict of the current settings with the headroom.
    pub current_verdict_with_headroom: Verdict,
    /// For the objective `no-spill`: the spill threshold of the current settings.
    pub current_onset: Option<Onset>,
    /// The recommended settings. `None` if no settings within the limits are safe.
    pub advice: Option<Advice>,
    /// The trade-off between cost and time, by ascending time. Empty without advice.
    pub frontier: Vec<FrontierPoint>,
    /// The total of the smallest containers that the search may advise, if that exceeds the limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_memory_bytes: Option<u64>,
    /// If nothing within the nodes or the memory budget is safe: the score of the best settings without them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score_without_limits: Option<Score>,
    /// The settings that the search could not vary.
    pub fixed: FixedSettings,
    /// The unvalidated parts of an imported application. Of several logs, first one with unbounded memory.
    pub blind_spots: Option<ReplayCoverage>,
    /// Set if the current settings have less memory than can be advised for an unvalidated application.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shortfall: Option<MemoryShortfall>,
    /// Whether the log is from local mode, where `spark.executor.memory` stands for `spark.driver.memory`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_local_mode: bool,
    /// For the objective `no-spill`, if the cache does not fit: the minimum executor count that fits it with the
    /// headroom and no other change.
    pub executors_for_cache: Option<u32>,
    /// The hot keys of the current run, by descending row fraction.
    pub heavy_keys: Vec<HeavyKey>,
    /// For the objective `no-spill`: the scores by ascending heap size.
    pub trade_off: Vec<TradeOff>,
    /// For the objective `no-spill`: the scores of common sizing heuristics.
    pub rules: Vec<Rule>,
    /// Evaluated if there is no advice, or if a hot key, a failure or the code makes it expensive.
    pub remedies: Vec<Remedy>,
    /// The warnings and assumptions of the current run, as display text.
    pub notes: Vec<String>,
}

/// Searches for the cheapest settings within `limits` under which the scenario is not at risk of failure.
/// This is [`tune_for_goal`] with one document and the default [`Goal`].
pub fn tune(
    document: &Document,
    overrides: &[Override],
    check: Check<'_>,
    limits: &Limits,
) -> Result<Tuning> {
    tune_for_goal(&[document], overrides, check, limits, Goal::default())
}

/// Searches for the settings within `limits` that meet `goal` best. `documents` is one scenario, or imports of
/// one job, for all of which the advice must hold. The first gives the current settings.
///
/// A key that one of `overrides` sets stays fixed, unless it was read from a properties file. Settings
/// for which `check` returns an error are skipped.
pub fn tune_for_goal(
    documents: &[&Document],
    overrides: &[Override],
    check: Check<'_>,
    limits: &Limits,
    goal: Goal,
) -> Result<Tuning> {
    let job = &TuningJob::new(documents, overrides, check, *limits, goal)?;
    let min_memory_bytes = job.find_min_memory_bytes();
    if let Some(bytes) = min_memory_bytes.filter(|_| limits.get_max_memory_bytes() < space::MIN_HEAP_BYTES) {
        return Err(Error::Input(format!(
            "the memory limit of {} is below the minimum heap, and the smallest containers take {} in all\n\
             help: raise --memory-budget or --node-memory",
            ByteSize(limits.get_max_memory_bytes()),
            ByteSize(bytes)
        )));
    }
    let current = job.predict(&job.current).map(|prediction| prediction.score).ok_or_else(|| {
        Error::Input(
            "the settings of the first log are invalid for another one\nhelp: give logs of one job"
                .to_owned(),
        )
    })?;
    let stressed_current = job.predict_stressed(&job.current).map_or(current, |prediction| prediction.score);
    let solution = SettingsSearch::solve(job);
    let advice = solution.and_then(|(search, solution)| search.build_advice(&solution.candidate));

    let primary = job.get_primary();
    let fixed_settings = job.list_fixed_settings();
    let hot_keys = collect_hot_keys(&primary.current_run);
    let has_other_cause = !hot_keys.is_empty()
        || fixed_settings.has_setting_in_code()
        || matches!(stressed_current.verdict, Verdict::Dies(_) | Verdict::AtRisk);
    let is_expensive =
        |advice: &Advice| advice.idles_cores || advice.score.memory_bytes > current.memory_bytes;
    let needs_mitigation = advice.as_ref().is_none_or(|advice| has_other_cause && is_expensive(advice));
    let table_bytes =
        primary.scenario.tables.values().map(|table| table.rows.saturating_mul(table.payload_bytes + 16));
    let coverages = job.workloads.iter().filter_map(|workload| workload.get_coverage());
    let mut tuning = Tuning {
        name: primary.scenario.name.clone(),
        goal,
        input_count: documents.len(),
        headroom: limits.headroom,
        data_bytes: table_bytes.reduce(u64::saturating_add),
        current,
        current_verdict_with_headroom: stressed_current.verdict,
        current_onset: None,
        advice,
        frontier: solution
            .map(|(search, solution)| search.find_frontier(solution.candidate))
            .unwrap_or_default(),
        min_memory_bytes,
        score_without_limits: None,
        fixed: fixed_settings,
        blind_spots: coverages
            .filter(|coverage| !coverage.is_validated())
            .min_by_key(|coverage| coverage.is_bounded())
            .cloned(),
        shortfall: job.find_shortfall(&job.current),
        is_local_mode: primary.scenario.imported.as_ref().is_some_and(|imported| imported.is_local_mode),
        executors_for_cache: None,
        heavy_keys: hot_keys,
        trade_off: Vec::new(),
        rules: Vec::new(),
        remedies: Vec::new(),
        notes: primary.current_run.notes.clone(),
    };
    if solution.is_none() && (limits.nodes.is_some() || limits.memory_budget.is_some()) {
        let no_limits = Limits { nodes: None, memory_budget: None, ..*limits };
        let unlimited_job = TuningJob::new(documents, overrides, check, no_limits, goal)?;
        let prediction = SettingsSearch::solve(&unlimited_job)
            .and_then(|(_, solution)| unlimited_job.predict(&solution.candidate));
        tuning.score_without_limits = prediction.map(|prediction| prediction.score);
    }
    if job.workloads.iter().any(|workload| workload.scenario.name != tuning.name) {
        tuning
            .notes
            .push("The logs have different application names, but are tuned as runs of one job.".to_owned());
    }
    if needs_mitigation {
        tuning.remedies = remedies::evaluate_mitigations(job, solution.map(|(_, solution)| solution.rank));
    }
    if goal.objective == Objective::NoSpill {
        let tolerated = solution.map_or(Verdict::LosesCache, |(search, _)| search.tolerated);
        tuning.current_onset = Some(no_spill::find_spill_threshold(job, &job.current, tolerated));
        tuning.trade_off = no_spill::compute_trade_off(job, solution.map(|(_, solution)| solution.candidate));
        tuning.rules = no_spill::evaluate_rules(job);
        if job.has_cache && !stressed_current.holds_cache {
            tuning.executors_for_cache = no_spill::find_executors_for_cache(job);
        }
    }
    Ok(tuning)
}

fn collect_hot_keys(run: &RunResult) -> Vec<HeavyKey> {
    let mut keys: Vec<_> = run.steps.iter().flat_map(|step| step.heavy_keys.clone()).collect();
    keys.sort_by(|left, right| right.share.total_cmp(&left.share));
    keys.dedup();
    keys
}
