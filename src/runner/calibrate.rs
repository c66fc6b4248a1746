//! Fits the cost model to the task times of a measured run.
//!
//! A run has fewer stages than there are cost kinds, so the fit is regularized: it prefers one common
//! factor, and moves a single cost away from it only as far as the stage times require.

use crate::conf::{CostKind, Costs, TaskCosts, TaskTerms};
use crate::engine::RunOptions;
use crate::metrics::{EngineKind, Outcome};
use crate::replay::regression::{Observation, fit_coefficients};
use crate::replay::what_if::run_model;
use crate::results::{RunResult, StageResult};
use crate::scenario::Scenario;
use crate::scenario::imported::{Imported, StageTime};
use crate::{Error, Result};

/// Relative step of the finite difference per cost kind. It is too small to reorder concurrent tasks.
const PERTURBATION: f64 = 0.001;
/// The deviation of one cost's logarithm from the common factor: doubling it equals a 15% error in one stage.
const COST_DEVIATION: f64 = 4.5;
/// The common factor is estimated from the previous fit this many times.
const ROUND_COUNT: usize = 20;
/// Shorter stages are dominated by task launch time, and are excluded from the fit.
const MIN_STAGE_MS: f64 = 20.0;

/// The fitted costs, with the number of stages that they were fitted to.
pub struct Calibration {
    pub costs: Costs,
    pub stage_count: usize,
    /// The largest relative error of a stage's task time, with the old costs and with the new.
    pub max_errors: [f64; 2],
}

/// Fits the costs to `measured_run`, a native or Spark run of `scenario`.
pub fn calibrate_costs(
    scenario: &Scenario,
    measured_run: &RunResult,
    options: &RunOptions,
) -> Result<Calibration> {
    let stages = collect_stage_timings(scenario, measured_run, options)?;
    let mut factors = vec![1.0; CostKind::all().count()];
    let compute_max_error = |factors: &[f64]| {
        stages
            .iter()
            .map(|stage| (stage.predict_ms(factors) / stage.measured_ms - 1.0).abs())
            .fold(0.0, f64::max)
    };
    let initial_error = compute_max_error(&factors);
    for _ in 0..ROUND_COUNT {
        let log_mean = factors.iter().map(|&factor| libm::log(factor)).sum::<f64>() / factors.len() as f64;
        factors = fit_coefficients(&stages, &vec![(libm::exp(log_mean), COST_DEVIATION); factors.len()]);
    }
    let mut costs = scenario.settings.costs.clone();
    CostKind::all().zip(&factors).for_each(|(kind, &factor)| costs[kind] = costs[kind].scale_by(factor));
    Ok(Calibration {
        costs,
        stage_count: stages.len(),
        max_errors: [initial_error, compute_max_error(&factors)],
    })
}

/// The median of each coefficient over the stages of `imported`, weighted by their durations. `None` if it has
/// no logged times.
pub fn summarize_task_costs(imported: &Imported) -> Option<TaskCosts> {
    let times = Vec::from_iter(imported.stages().filter_map(|stage| stage.time.as_ref()));
    let get_duration_ms = |time: &StageTime| time.end_ms.saturating_sub(time.start_ms) as f64;
    let half_ms = times.iter().map(|time| get_duration_ms(time)).sum::<f64>() / 2.0;
    let mut terms = TaskTerms::default();
    for (index, term) in terms.iter_mut().enumerate() {
        let mut values =
            Vec::from_iter(times.iter().map(|time| (time.costs.to_terms()[index], get_duration_ms(time))));
        values.sort_by(|left, right| left.0.total_cmp(&right.0));
        let mut sum_ms = 0.0;
        let median = values.into_iter().find(|(_, duration_ms)| {
            sum_ms += duration_ms;
            sum_ms >= half_ms
        });
        *term = median?.0;
    }
    Some(TaskCosts::from_terms(terms))
}

/// For each stage, its measured task time, and its predicted time split into cost kinds and a fixed remainder.
fn collect_stage_timings(
    scenario: &Scenario,
    measured_run: &RunResult,
    options: &RunOptions,
) -> Result<Vec<Observation>> {
    let reject =
        |cause: &str, help: &str| Err(Error::Input(format!("cannot fit costs: {cause}\nhelp: {help}")));
    let predicted_run = run_model(scenario, options)?;
    let count_stages = |run: &RunResult| Vec::from_iter(run.steps.iter().map(|step| step.stages.len()));
    if measured_run.engine_kind() == EngineKind::Model {
        return reject(
            "the result's times are modelled, not measured",
            "pass --result a result of the native or the Spark engine",
        );
    } else if measured_run.outcome != Outcome::Ok || predicted_run.outcome != Outcome::Ok {
        return reject("the job fails", "use settings under which it succeeds");
    } else if count_stages(measured_run) != count_stages(&predicted_run) {
        return reject(
            "the stages of the result do not match those of the scenario",
            "pass the scenario and the settings that produced the result",
        );
    }

    let order = sort_stages_by_size(&predicted_run);
    let list_task_times = |run: &RunResult| -> Vec<f64> {
        let sum_task_time_us =
            |stage: &StageResult| stage.tasks.iter().map(|task| task.end_us - task.start_us).sum::<u64>();
        let stage = |&(step, index): &(usize, usize)| run.steps.get(step)?.stages.get(index);
        order
            .iter()
            .map(|position| stage(position).map_or(0.0, |stage| sum_task_time_us(stage) as f64 / 1000.0))
            .collect()
    };
    let mut stages: Vec<_> =
        (sort_stages_by_size(measured_run).into_iter().zip(list_task_times(&predicted_run)))
            .map(|((step, index), fixed_ms)| Observation {
                weight: 1.0,
                measured_ms: measured_run.steps[step].stages[index].totals().run_ms as f64,
                terms_ms: Vec::new(),
                fixed_ms,
            })
            .collect();
    for cost_kind in CostKind::all() {
        let mut perturbed_scenario = scenario.clone();
        perturbed_scenario.settings.costs[cost_kind] =
            scenario.settings.costs[cost_kind].scale_by(1.0 + PERTURBATION);
        for ((stage, perturbed_ms), baseline_ms) in stages
            .iter_mut()
            .zip(list_task_times(&run_model(&perturbed_scenario, options)?))
            .zip(list_task_times(&predicted_run))
        {
            let time_ms = ((perturbed_ms - baseline_ms) / PERTURBATION).clamp(0.0, stage.fixed_ms);
            stage.terms_ms.push(time_ms);
            stage.fixed_ms -= time_ms;
        }
    }
    stages.retain(|stage| stage.measured_ms >= MIN_STAGE_MS && stage.terms_ms.iter().sum::<f64>() > 0.0);
    if stages.is_empty() {
        return reject(&format!("no stage has {MIN_STAGE_MS} ms of task time"), "use a run with more rows");
    }
    Ok(stages)
}

/// `(step, stage)` indices, sorted by shuffle records so that independent stages match in any run order.
fn sort_stages_by_size(run: &RunResult) -> Vec<(usize, usize)> {
    let mut stages: Vec<_> = (run.steps.iter().enumerate())
        .flat_map(|(step, result)| (0..result.stages.len()).map(move |index| (step, index)))
        .collect();
    stages.sort_by_cached_key(|&(step, index)| {
        let totals = run.steps[step].stages[index].totals();
        (step, totals.shuffle_read_records, totals.shuffle_write_records)
    });
    stages
}
