//! Runs the recommendations for the costliest findings on the model, and keeps those that help.

mod candidate;
mod model;

use rayon::prelude::*;

pub use candidate::Candidate;
pub use model::ModelSource;

use super::finding::{Evidence, FindingGroup, Severity};
use super::recommendation::Recommendation;
use crate::results::{ModelCheck, PredictedMetric, Prediction, RunResult};
use candidate::list_candidates;
use model::{Model, RunOutcome};

/// The number of findings whose own recommendations are run. Later findings can use the same runs.
const MAX_TESTED_GROUP_COUNT: usize = 3;
/// The number of trials is within these bounds, and is lowered until they total `MAX_EVENT_COUNT` tasks and spills.
const MIN_TRIAL_COUNT: u64 = 2;
const MAX_TRIAL_COUNT: u64 = 16;
const MAX_EVENT_COUNT: u64 = 100_000;
/// A change that leaves part of its problem is run this many times in all, each time twice as large.
const ROUND_COUNT: usize = 3;
/// The model's prediction of a step's spill is used only if its baseline has this fraction of the measured spill.
const MIN_REPRODUCED_FRACTION: f64 = 0.5;
/// A change helps if it leaves at most this fraction of a step's spill or of the recomputed blocks.
const MAX_REMAINING_FRACTION: f64 = 0.75;
/// That fraction for a step's time.
const MAX_REMAINING_TIME_FRACTION: f64 = 0.95;
/// A change that multiplies the job's time by more than this helps only against a failure.
const MAX_SLOWDOWN: f64 = 1.1;
/// A change that multiplies the job's cost by more than this ranks after those that help less for less.
const MAX_PREFERRED_COST_RATIO: f64 = 1.25;

/// The result of [`check_recommendations`].
#[derive(Default)]
pub struct TrialReport {
    /// One for each finding group.
    pub advice: Vec<GroupAdvice>,
    /// The number of changes that were run.
    pub trial_count: u32,
    /// Whether the model had only some steps of a large log.
    pub omits_steps: bool,
    /// The model's run under the current settings, if the model itself predicts a failure.
    pub failed_baseline: Option<RunResult>,
}

/// The recommendations that remain for one finding group.
pub struct GroupAdvice {
    /// The changes that helped on the model, best first.
    pub tested: Vec<(Candidate, Prediction)>,
    /// Changes to the code or the cluster that the model cannot run. They have no setting changes.
    pub untested: Vec<Recommendation>,
    /// What the model runs showed.
    pub model_check: ModelCheck,
}

/// One model run with a change.
struct Trial {
    candidate: Candidate,
    /// The index of the group that proposed it.
    group_index: usize,
    /// `None` if the model rejects the change.
    outcome: Option<RunOutcome>,
}

/// What a change must improve for one group.
#[derive(Clone, Copy)]
struct Target {
    metric: PredictedMetric,
    /// An index into the steps of the model's runs.
    step_index: usize,
}

/// Tries the recommendations of `groups`, which are the ranked findings of `run`.
pub fn check_recommendations(run: &RunResult, groups: &[FindingGroup], source: ModelSource) -> TrialReport {
    let is_testable = |group: &FindingGroup| {
        group.severity > Severity::Minor
            && choose_metric(group).is_some()
            && group.iter_recommendations().next().is_some()
    };
    let tested_groups =
        Vec::from_iter(groups.iter().filter(|group| is_testable(group)).take(MAX_TESTED_GROUP_COUNT));
    let step_indexes =
        Vec::from_iter(tested_groups.iter().filter_map(|group| group.get_primary().step_index));
    let model =
        if tested_groups.is_empty() { Err(ModelCheck::NotRun) } else { Model::load(source, &step_indexes) };
    let scenario = model.as_ref().ok().map(|model| &model.scenario);
    let (candidates, untested): (Vec<_>, Vec<_>) =
        groups.iter().map(|group| list_candidates(run, group, scenario)).unzip();
    let model = match &model {
        Ok(model) => model,
        Err(cause) => {
            let create_advice = |(group, untested): (&FindingGroup, _)| GroupAdvice {
                tested: Vec::new(),
                untested,
                model_check: if is_testable(group) { *cause } else { ModelCheck::NotRun },
            };
            let advice = groups.iter().zip(untested).map(create_advice).collect();
            return TrialReport { advice, ..TrialReport::default() };
        }
    };

    let targets = Vec::from_iter(groups.iter().map(|group| find_target(run, group, model)));
    let tested_indexes =
        (0..groups.len()).filter(|&index| is_testable(&groups[index]) && targets[index].is_ok());
    let proposals = tested_indexes
        .take(MAX_TESTED_GROUP_COUNT)
        .flat_map(|index| candidates[index].iter().cloned().map(move |candidate| (index, candidate)));
    let trials = run_trials(run, model, &targets, proposals.collect());
    let create_advice = |(index, untested): (usize, _)| {
        // Another group's trial counts if this group would try the same kind of change.
        let is_relevant = |trial: &&Trial| {
            candidates[index].iter().any(|candidate| candidate.has_same_action(&trial.candidate))
        };
        let tested = targets[index].map_or(Vec::new(), |target| {
            select_trials(trials.iter().filter(is_relevant), index, target, model)
        });
        let model_check = match targets[index] {
            Err(model_check) => model_check,
            Ok(_) if !tested.is_empty() => ModelCheck::Helped,
            Ok(_) if trials.iter().any(|trial| candidates[index].contains(&trial.candidate)) => {
                ModelCheck::NoneHelped
            }
            Ok(_) => ModelCheck::NotRun,
        };
        GroupAdvice { tested, untested, model_check }
    };
    TrialReport {
        advice: untested.into_iter().enumerate().map(create_advice).collect(),
        trial_count: trials.len() as u32,
        omits_steps: model.omits_steps,
        failed_baseline: model.failed_baseline.clone(),
    }
}

/// `None` if the model has no metric for the problem, as for GC time.
fn choose_metric(group: &FindingGroup) -> Option<PredictedMetric> {
    match group.get_primary().evidence {
        Evidence::JobFailure(cause)
        | Evidence::RepeatedFailure(cause)
        | Evidence::LoggedFailure { cause, .. } => cause.is_memory().then_some(PredictedMetric::Failure),
        Evidence::HeapAtRisk(_) => Some(PredictedMetric::Failure),
        Evidence::Spill(_) => Some(PredictedMetric::DiskBytesSpilled),
        Evidence::Recomputation { .. } => Some(PredictedMetric::RecomputedBlocks),
        Evidence::Skew { .. }
        | Evidence::Straggler(_)
        | Evidence::TooFewPartitions { .. }
        | Evidence::TooManyPartitions { .. } => Some(PredictedMetric::WallMs),
        _ => None,
    }
}

/// The error says why `model` cannot show a gain for `group`.
fn find_target(run: &RunResult, group: &FindingGroup, model: &Model) -> Result<Target, ModelCheck> {
    let metric = choose_metric(group).ok_or(ModelCheck::NotRun)?;
    let step_index = match metric {
        PredictedMetric::Failure => Some(0),
        // A run that fails ends early, so its other metrics are not comparable.
        _ if model.baseline.has_failed => return Err(ModelCheck::NotRun),
        _ => model.find_step_index(group.get_primary()),
    };
    let step_index = step_index.ok_or(ModelCheck::NotRun)?;
    let is_reproduced = |target: &Target| match (metric, group.get_primary().step_index) {
        _ if target.measure(&model.baseline) == 0 => false,
        (PredictedMetric::DiskBytesSpilled, Some(index)) => {
            let modelled_bytes = model.baseline.steps[target.step_index].memory_spill_bytes;
            modelled_bytes as f64
                >= run.steps[index].totals().memory_bytes_spilled as f64 * MIN_REPRODUCED_FRACTION
        }
        _ => true,
    };
    Some(Target { metric, step_index }).filter(is_reproduced).ok_or(ModelCheck::NotReproduced)
}

/// Runs `proposals`, each a group index and a change, and then larger forms of those that fall short.
fn run_trials(
    run: &RunResult,
    model: &Model,
    targets: &[Result<Target, ModelCheck>],
    mut proposals: Vec<(usize, Candidate)>,
) -> Vec<Trial> {
    let max_count =
        (MAX_EVENT_COUNT / model.baseline.event_count.max(1)).clamp(MIN_TRIAL_COUNT, MAX_TRIAL_COUNT);
    let mut trials = Vec::<Trial>::new();
    for _ in 0..ROUND_COUNT {
        let first_index = trials.len();
        for (group_index, candidate) in proposals {
            if (trials.len() as u64) < max_count && trials.iter().all(|trial| trial.candidate != candidate) {
                trials.push(Trial { candidate, group_index, outcome: None });
            }
        }
        trials[first_index..]
            .par_iter_mut()
            .for_each(|trial| trial.outcome = model.run_candidate(run, &trial.candidate));
        let enlarge_trial = |trial: &Trial| {
            let prediction =
                targets[trial.group_index].ok()?.predict(&model.baseline, trial.outcome.as_ref()?);
            (!prediction.is_complete() && !is_too_slow(&prediction))
                .then(|| Some((trial.group_index, trial.candidate.enlarge()?)))?
        };
        proposals = trials[first_index..].iter().filter_map(enlarge_trial).collect();
    }
    trials
}

/// The best of `trials` of each kind that helps the group at `group_index`. Those that cost little come first,
/// then those that leave less of its problem, then those that keep the job's output, then the cheaper ones.
fn select_trials<'a>(
    trials: impl Iterator<Item = &'a Trial>,
    group_index: usize,
    target: Target,
    model: &Model,
) -> Vec<(Candidate, Prediction)> {
    let mut helpful_trials = Vec::from_iter(trials.filter_map(|trial| {
        let outcome =
            trial.outcome.as_ref().filter(|outcome| target.is_improved(&model.baseline, outcome))?;
        Some((trial, target.predict(&model.baseline, outcome)))
    }));
    helpful_trials.sort_by(|left, right| left.1.cost_ratio.total_cmp(&right.1.cost_ratio));
    helpful_trials.sort_by_key(|(trial, prediction)| {
        // A failed baseline ends early, so its cost is no reference.
        let is_expensive =
            target.metric != PredictedMetric::Failure && prediction.cost_ratio > MAX_PREFERRED_COST_RATIO;
        let remaining_value = if prediction.is_complete() { 0 } else { prediction.predicted };
        (is_expensive, remaining_value, trial.candidate.drops_rows(), trial.group_index != group_index)
    });
    let mut selected = Vec::<(Candidate, Prediction)>::new();
    for (trial, prediction) in helpful_trials {
        if !selected.iter().any(|(candidate, _)| candidate.has_same_action(&trial.candidate)) {
            selected.push((trial.candidate.clone(), prediction));
        }
    }
    selected
}

fn is_too_slow(prediction: &Prediction) -> bool {
    prediction.metric != PredictedMetric::Failure
        && prediction.predicted_job_ms as f64 > prediction.baseline_job_ms as f64 * MAX_SLOWDOWN
}

impl Target {
    fn measure(self, outcome: &RunOutcome) -> u64 {
        let step = outcome.steps.get(self.step_index).copied().unwrap_or_default();
        match self.metric {
            PredictedMetric::Failure => u64::from(outcome.has_failed || outcome.is_at_risk),
            PredictedMetric::DiskBytesSpilled => step.spill_bytes,
            PredictedMetric::RecomputedBlocks => outcome.recomputed_block_count,
            PredictedMetric::WallMs => step.wall_ms,
        }
    }

    fn predict(self, baseline: &RunOutcome, outcome: &RunOutcome) -> Prediction {
        Prediction {
            metric: self.metric,
            baseline: self.measure(baseline),
            predicted: self.measure(outcome),
            baseline_job_ms: baseline.job_ms,
            predicted_job_ms: outcome.job_ms,
            cost_ratio: if baseline.cost > 0.0 { outcome.cost / baseline.cost } else { 1.0 },
        }
    }

    /// Whether `outcome` lowers the metric enough, without harm to the rest of the job.
    fn is_improved(self, baseline: &RunOutcome, outcome: &RunOutcome) -> bool {
        let prediction = self.predict(baseline, outcome);
        let max_fraction = match self.metric {
            PredictedMetric::WallMs => MAX_REMAINING_TIME_FRACTION,
            _ => MAX_REMAINING_FRACTION,
        };
        let moves_spill = self.metric == PredictedMetric::DiskBytesSpilled
            && outcome.sum_spill_bytes() >= baseline.sum_spill_bytes();
        prediction.predicted as f64 <= prediction.baseline as f64 * max_fraction
            && !outcome.has_failed
            && (!outcome.is_at_risk || baseline.is_at_risk)
            && !moves_spill
            && !is_too_slow(&prediction)
    }
}
