//! The model of a run's application, on which changes are tried.

use std::collections::{BTreeSet, HashMap};

use super::Candidate;
use crate::analysis::finding::{AnalysisFinding, sum_stage_spill};
use crate::analysis::measure::saturating_sum;
use crate::analysis::operators::add_operators;
use crate::conf::key_names;
use crate::engine::RunOptions;
use crate::eventlog::{Application, LoggedStep};
use crate::metrics::Outcome;
use crate::replay::{self, what_if};
use crate::results::{ModelCheck, Prices, RunResult, StepResult};
use crate::runner::Engine;
use crate::scenario::{Document, Override, Scenario};

/// Of a log with more tasks than this, only some steps are replayed. The first of them can have up to
/// `MAX_TASK_COUNT`, of which one replay takes seconds.
const TARGET_TASK_COUNT: usize = 20_000;
const MAX_TASK_COUNT: usize = 100_000;

/// Where the model of a run comes from. It is loaded only if a finding has a change to try.
#[derive(Clone, Copy)]
pub enum ModelSource<'a> {
    /// No change is tried.
    None,
    /// The application is imported and replayed.
    Log(&'a Application),
    /// A scenario, which can be an imported application.
    Scenario {
        /// The scenario file.
        document: &'a Document,
        /// The overrides of the run, to which each change is added.
        overrides: &'a [Override],
        /// The model's run with `overrides`, if the caller has it.
        baseline: Option<&'a RunResult>,
    },
}

pub(super) struct Model {
    document: Document,
    overrides: Vec<Override>,
    pub scenario: Scenario,
    pub baseline: RunOutcome,
    /// The baseline's result with its operators, if the model itself predicts a failure.
    pub failed_baseline: Option<RunResult>,
    /// Whether it has only some steps of a large log.
    pub omits_steps: bool,
    /// By stage id, an index into the steps of `baseline`.
    step_indexes: HashMap<u32, usize>,
}

/// The metrics by which model runs are compared.
pub(super) struct RunOutcome {
    pub has_failed: bool,
    pub is_at_risk: bool,
    pub job_ms: u64,
    /// In dollars, at the default prices.
    pub cost: f64,
    pub recomputed_block_count: u64,
    /// The tasks and spills, which determine how long the model takes.
    pub event_count: u64,
    pub steps: Vec<StepOutcome>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct StepOutcome {
    /// The bytes of its spill files.
    pub spill_bytes: u64,
    pub memory_spill_bytes: u64,
    pub wall_ms: u64,
}

impl Model {
    /// `step_indexes` are the steps of the findings to test, costliest first. The error says why there is no model.
    pub fn load(source: ModelSource, step_indexes: &[usize]) -> Result<Self, ModelCheck> {
        match source {
            ModelSource::None => Err(ModelCheck::NotRun),
            ModelSource::Log(application) => {
                let selection = select_steps(application, step_indexes)?;
                let is_selected = |index| selection.as_ref().is_none_or(|indexes| indexes.contains(&index));
                let text =
                    replay::import_steps(application, &is_selected).map_err(|_| ModelCheck::NoModel)?;
                let model = Document::parse(&text, "the import")
                    .ok()
                    .and_then(|document| Self::new(document, &[], None));
                Ok(Self { omits_steps: selection.is_some(), ..model.ok_or(ModelCheck::NoModel)? })
            }
            ModelSource::Scenario { document, overrides, baseline } => {
                Self::new(document.clone(), overrides, baseline).ok_or(ModelCheck::NoModel)
            }
        }
    }

    /// `None` if the model engine cannot run the scenario.
    fn new(document: Document, overrides: &[Override], baseline: Option<&RunResult>) -> Option<Self> {
        let scenario = resolve_scenario(&document, overrides)?;
        let new_baseline;
        let baseline = match baseline {
            Some(baseline) => baseline,
            None => {
                new_baseline = what_if::run_model(&scenario, &RunOptions::default()).ok()?;
                &new_baseline
            }
        };
        let stage_ids = (baseline.steps.iter().enumerate())
            .flat_map(|(index, step)| step.stages.iter().map(move |stage| (stage.id, index)));
        let predicts_failure = baseline.outcome != Outcome::Ok && !baseline.has_failure_from_log();
        let mut failed_baseline = predicts_failure.then(|| baseline.clone());
        failed_baseline.iter_mut().for_each(|run| add_operators(run, &scenario));
        Some(Self {
            document,
            overrides: overrides.to_vec(),
            scenario,
            baseline: RunOutcome::new(baseline),
            failed_baseline,
            omits_steps: false,
            step_indexes: stage_ids.collect(),
        })
    }

    /// The index of the step of `finding` in the model's runs. An import keeps stage ids, but omits some steps.
    pub fn find_step_index(&self, finding: &AnalysisFinding) -> Option<usize> {
        match self.scenario.imported {
            Some(_) => self.step_indexes.get(&finding.stage?.id).copied(),
            None => finding.step_index,
        }
    }

    /// Runs `candidate`, a change for a finding of `run`. `None` if Spark or the model rejects it.
    pub fn run_candidate(&self, run: &RunResult, candidate: &Candidate) -> Option<RunOutcome> {
        // In local mode the driver's heap is the executor's, which is the key that the import sets.
        let is_local_log = run.is_event_log()
            && self.scenario.imported.as_ref().is_some_and(|imported| imported.is_local_mode);
        let create_override = |(path, value): (String, String)| match path.as_str() {
            key_names::DRIVER_MEMORY if is_local_log => Override::new(key_names::EXECUTOR_MEMORY, &value),
            path => Override::new(path, &value),
        };
        let changes = candidate.list_assignments().into_iter().map(create_override);
        let overrides = Vec::from_iter(self.overrides.iter().cloned().chain(changes));
        let result =
            what_if::run_model(&resolve_scenario(&self.document, &overrides)?, &RunOptions::default());
        Some(RunOutcome::new(&result.ok()?))
    }
}

/// The steps to replay: the leading `step_indexes`, and the steps that compute caches. `None` for all steps.
fn select_steps(
    application: &Application,
    step_indexes: &[usize],
) -> Result<Option<BTreeSet<usize>>, ModelCheck> {
    let steps = &application.steps;
    let count_tasks = |indexes: &BTreeSet<usize>| -> usize {
        indexes.iter().flat_map(|&index| &steps[index].stages).map(|stage| stage.tasks.len()).sum()
    };
    let total_count = count_tasks(&(0..steps.len()).collect());
    let computes_cache = |step: &LoggedStep| {
        step.stages.iter().flat_map(|stage| &stage.cache_accesses).any(|access| access.is_computed)
    };
    let mut selection = BTreeSet::from_iter((0..steps.len()).filter(|&index| computes_cache(&steps[index])));
    selection.extend(step_indexes.first());
    for &index in step_indexes {
        if selection.insert(index) && count_tasks(&selection) > TARGET_TASK_COUNT {
            selection.remove(&index);
        }
    }
    match count_tasks(&selection) {
        _ if total_count <= TARGET_TASK_COUNT => Ok(None),
        count if count == 0 || count > MAX_TASK_COUNT => Err(ModelCheck::TooLarge),
        count => Ok((count < total_count).then_some(selection)),
    }
}

fn resolve_scenario(document: &Document, overrides: &[Override]) -> Option<Scenario> {
    document.checked_scenario(overrides, &|scenario| Engine::Model.faults(scenario)).ok()
}

impl RunOutcome {
    fn new(run: &RunResult) -> Self {
        let totals = run.totals();
        let measure_step = |step: &StepResult| StepOutcome {
            spill_bytes: saturating_sum(step.stages.iter().map(sum_stage_spill)),
            memory_spill_bytes: step.totals().memory_bytes_spilled,
            wall_ms: step.wall_ms,
        };
        Self {
            has_failed: run.outcome != Outcome::Ok,
            is_at_risk: run.is_at_risk(),
            job_ms: run.job_ms,
            cost: run.cost.map_or(0.0, |cost| cost.with_prices(Prices::default()).amount),
            recomputed_block_count: totals.recomputed_blocks,
            event_count: totals.tasks.saturating_add(totals.spill_count),
            steps: run.steps.iter().map(measure_step).collect(),
        }
    }

    pub fn sum_spill_bytes(&self) -> u64 {
        saturating_sum(self.steps.iter().map(|step| step.spill_bytes))
    }
}
