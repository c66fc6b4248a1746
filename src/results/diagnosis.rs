//! The ranked findings of a result, as `inspect --json` and `run --json` print them.

use serde::{Deserialize, Serialize};

use super::RunResult;

/// The findings of one run. Its fields are at the top level of the result's JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Failures first, then risks of one, then the others by descending cost.
    pub findings: Vec<RankedFinding>,
    /// The number of changes that were run on the model.
    pub trial_count: u32,
    /// Whether those runs had only the costliest queries of a large log.
    pub trials_omit_steps: bool,
    /// Whether the findings' text can have the names and key values that `--show-names` shows.
    pub shows_names: bool,
}

/// One problem of one query, in all the stages that have it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankedFinding {
    /// The class of the problem.
    pub kind: FindingKind,
    /// An index into the result's steps.
    pub step: Option<usize>,
    /// The name of that step.
    pub query: Option<String>,
    /// The id of the stage in which it costs most.
    pub stage: Option<u32>,
    /// The attempt of `stage`.
    pub attempt: u32,
    /// The ids of all its stages, in ascending order.
    pub stages: Vec<u32>,
    /// The operators that have the problem, such as `Sort for the partitioned write`.
    pub operator: Option<String>,
    /// Whether it is a failure that ended its step.
    pub fatal: bool,
    /// Whether it only costs under 2% of the job's time, or is a symptom of its step's failure.
    pub minor: bool,
    /// The estimated wall time lost.
    pub cost_ms: u64,
    /// The bytes of spill files that it accounts for.
    pub disk_bytes_spilled: u64,
    /// A few words for the problem.
    pub title: String,
    /// Its cause and the metrics that show it, as sentences.
    pub evidence: String,
    /// The text of all `recommendations`.
    pub advice: String,
    /// Alternatives: those that helped on the model, best first, then changes that the model cannot run.
    pub recommendations: Vec<CheckedRecommendation>,
    /// What the model runs showed.
    pub model_check: ModelCheck,
}

/// The class of a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// A task, an executor or the driver ran out of memory.
    OutOfMemory,
    /// Shuffle blocks could not be fetched.
    FetchFailures,
    /// Any other failure.
    Failures,
    /// The run succeeded, but another one may fail or spill.
    Risk,
    /// Tasks spilled, and no skewed task wrote most of it.
    Spill,
    /// One task read far more than the others.
    Skew,
    /// One task was slow without skew.
    Straggler,
    /// Long tasks left slots idle.
    TooFewPartitions,
    /// Scheduling took much of the time of short tasks.
    TooManyPartitions,
    /// Collected groups or broadcasts take heap that no task metric shows.
    HiddenHeap,
    /// Garbage collection took much of the tasks' time.
    HeavyGc,
    /// Cached blocks were evicted, not stored or recomputed.
    Cache,
}

/// The result of running the recommendations for a finding on the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ModelCheck {
    /// At least one change helped.
    Helped,
    /// No change helped.
    NoneHelped,
    /// The model does not have the problem under the current settings, so it cannot show a gain.
    NotReproduced,
    /// The model cannot run the application.
    NoModel,
    /// The log has too many tasks to replay within seconds.
    TooLarge,
    /// There was no change to run, or the limit on model runs was reached.
    NotRun,
}

/// One change to make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckedRecommendation {
    /// The change, as sentences.
    pub text: String,
    /// Each is the `KEY=VALUE` of a Spark key or a scenario path. Empty without a `prediction`.
    pub conf: Vec<String>,
    /// `None` for a change to the code or the cluster that the model cannot run.
    pub prediction: Option<Prediction>,
}

/// Two model runs: the baseline under the current settings, and one with a change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Prediction {
    /// What `baseline` and `predicted` measure.
    pub metric: PredictedMetric,
    /// The value of `metric` without the change.
    pub baseline: u64,
    /// Its value with the change.
    pub predicted: u64,
    /// The `job_ms` without the change.
    pub baseline_job_ms: u64,
    /// The `job_ms` with the change.
    pub predicted_job_ms: u64,
    /// The job's cost with the change, divided by its cost without it, at the default prices.
    pub cost_ratio: f64,
}

/// The metric that a change must lower to help with a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PredictedMetric {
    /// 1 if the job fails or is at risk of failure, and otherwise 0.
    Failure,
    /// The bytes of the spill files of the finding's step.
    DiskBytesSpilled,
    /// The cached blocks that the job recomputes.
    RecomputedBlocks,
    /// The wall time of the finding's step.
    WallMs,
}

impl RunResult {
    /// Its diagnosis, with the step indexes of `replay`, which has the same stage ids but may omit steps.
    pub(crate) fn copy_diagnosis_for(&self, replay: &Self) -> Option<Diagnosis> {
        let mut diagnosis = self.diagnosis.clone()?;
        for finding in &mut diagnosis.findings {
            let mut stages = finding.step.into_iter().flat_map(|index| &self.steps[index].stages);
            finding.step = stages.find_map(|stage| replay.find_step_index(stage.id));
        }
        Some(diagnosis)
    }
}

impl Prediction {
    /// Whether nothing of the problem remains.
    pub fn is_complete(&self) -> bool {
        self.predicted == 0 || self.metric == PredictedMetric::WallMs
    }
}
