//! Predictions for an imported application, and the runs that validate them.

use std::collections::HashSet;

use rayon::prelude::*;

use super::estimator;
use super::variations::{Variations, list_variations};
use crate::Result;
use crate::conf::Settings;
use crate::engine::{RunOptions, model};
use crate::results::{Ranges, ReplayCoverage, RunResult};
use crate::scenario::Scenario;
use crate::scenario::imported::{Imported, UnionBranch};

/// The variations of a scenario that is not imported are this many schedule seeds.
const SCENARIO_SEED_COUNT: u64 = 5;

/// Runs `scenario` on the model engine, whether it has steps or an imported application, without validation.
pub fn run_model(scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
    let result = match &scenario.imported {
        Some(imported) => estimator::run_imported(scenario, imported, options),
        None => model::run_scenario(scenario, options),
    };
    Ok(result?.with_cost(&scenario.settings, scenario.has_python_workers()))
}

fn resolve_logged_settings(scenario: &Scenario, imported: &Imported) -> Result<Settings> {
    let settings = Settings::from_conf(scenario.settings.version, &imported.spark)?;
    Ok(settings.with_usable_heap(imported.usable_heap_share))
}

/// Whether `scenario` is an imported application whose settings or data size differ from its log's.
pub fn is_what_if(scenario: &Scenario) -> bool {
    scenario
        .imported
        .as_ref()
        .is_some_and(|imported| scenario.conf != imported.spark || scenario.scales_data())
}

/// Runs the application under its logged settings. `None` if `scenario` is not imported.
pub fn replay_log(scenario: &Scenario) -> Result<Option<RunResult>> {
    let Some(imported) = &scenario.imported else { return Ok(None) };
    let logged_scenario = Scenario {
        settings: resolve_logged_settings(scenario, imported)?,
        conf: imported.spark.clone(),
        data_scale: 1.0,
        table_scales: [].into(),
        ..scenario.clone()
    };
    run_model(&logged_scenario, &RunOptions::default()).map(Some)
}

/// Runs `scenario` on the model engine. If it is imported, the result has its [`ReplayCoverage`], with the
/// warnings and assumptions among the notes.
pub fn predict_run(scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
    let mut result = run_model(scenario, options)?;
    let Some(imported) = &scenario.imported else { return Ok(result) };
    let new_replay =
        if !is_what_if(scenario) || options.shared_replay.is_some() { None } else { replay_log(scenario)? };
    let replay = options.shared_replay.as_deref().or(new_replay.as_ref()).unwrap_or(&result);
    let mut coverage = ReplayCoverage::from_replay(imported, replay);
    coverage.assumptions = estimator::list_assumptions(scenario, imported)?;
    result.notes = [coverage.warnings(), result.notes, coverage.assumptions.clone()].concat();
    result.has_blind_spots = !coverage.is_validated();
    result.replay_coverage = Some(coverage);
    Ok(result)
}

/// Runs the variations of a what-if, the unperturbed one first. Keeps only the totals.
pub fn run_variations(scenario: &Scenario) -> Result<Vec<RunResult>> {
    let reseed =
        |offset| Scenario { schedule_seed: scenario.schedule_seed.wrapping_add(offset), ..scenario.clone() };
    let variations = match &scenario.imported {
        Some(imported) => list_variations(scenario, imported)?.scenarios,
        None => (0..SCENARIO_SEED_COUNT).map(reseed).collect(),
    };
    let run_variation = |variation: &Scenario| {
        let mut result = run_model(variation, &RunOptions::default())?;
        result.thin_to(0);
        Ok(result)
    };
    variations.par_iter().map(run_variation).collect()
}

/// Sets the ranges of `result`, the model's run of `scenario`. They cover the variations of a what-if, or else
/// other schedules. `schedule_count` replaces the default number of runs. Without it, a job that never
/// spills or fails gets no ranges.
pub fn add_ranges(result: &mut RunResult, scenario: &Scenario, schedule_count: Option<u64>) -> Result<()> {
    let run = |variation: &Scenario| run_model(variation, &RunOptions::default());
    let Some(imported) = &scenario.imported else {
        return model::add_ranges(result, scenario, schedule_count, run);
    };
    if !scenario.scales_data()
        && scenario.settings.resolved() == resolve_logged_settings(scenario, imported)?.resolved()
    {
        return model::add_ranges(result, scenario, schedule_count, run);
    }
    let Variations { scenarios, ranges } = list_variations(scenario, imported)?;
    let run_count = schedule_count.unwrap_or_else(|| model::count_skewed_schedules(result));
    let reseed = |(offset, variation): (u64, &Scenario)| Scenario {
        schedule_seed: scenario.schedule_seed.wrapping_add(offset),
        ..variation.clone()
    };
    let variations = Vec::from_iter((0..run_count).zip(scenarios.iter().cycle()).skip(1).map(reseed));
    model::extend_ranges(result, ranges, &variations, run)?;
    let has_pressure =
        |ranges: &Ranges| ranges.deaths > 0 || ranges.steps.iter().any(|step| step.spill_count[1] > 0);
    result.ranges.take_if(|ranges| schedule_count.is_none() && !has_pressure(ranges));
    let stages =
        variations.iter().filter_map(|variation| variation.imported.as_deref()).flat_map(Imported::stages);
    let skewed_stages = stages.filter(|stage| {
        stage.parts.iter().flat_map(UnionBranch::shuffle_reads).any(|read| !read.hot_share.is_empty())
    });
    let skewed_ids: HashSet<u32> = skewed_stages.map(|stage| stage.id).collect();
    result.add_spill_margins(|step| step.stages.iter().any(|stage| skewed_ids.contains(&stage.id)));
    Ok(())
}
