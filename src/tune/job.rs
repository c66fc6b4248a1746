//! The job being tuned, and its memoized predictions under other settings.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use rayon::prelude::*;

use super::candidate::Candidate;
use super::candidate::Dimension::*;
use super::constraints::PartitionCountSources;
use super::workload::{MAX_ERROR_FACTOR, MemoryShortfall, Perturbation, Workload};
use super::{Limits, Score, Verdict};
use crate::conf::{Settings, StorageLevel};
use crate::metrics::Outcome;
use crate::replay::MemoryKind;
use crate::results::{Goal, RunResult};
use crate::scenario::{Check, Document, Override};
use crate::{Error, Result};

/// The memory multiplier of the probe run, which should complete every stage.
const PROBE_MEMORY_FACTOR: f64 = 16.0;

/// The time that the model takes for a stage, besides its tasks, in multiples of its time for a task.
const STAGE_WORK: u64 = 10;
/// In that unit, the largest job that gets the full search. One run of it takes about 0.1 s.
const MAX_SMALL_JOB_WORK: u64 = 5000;

/// What the search needs from a model run.
#[derive(Clone, Copy)]
pub(super) struct Prediction {
    pub score: Score,
    /// The upper end of the range of the application's time.
    pub max_application_ms: u64,
    /// The memory of which more would improve the verdict.
    pub deficit: Option<MemoryKind>,
    /// See [`Workload::find_error_factor`].
    error_factor: f64,
}

/// The conditions of a memoized prediction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Conditions {
    Current,
    Stressed,
}

pub(super) struct TuningJob<'a> {
    /// Runs of one job. The first gives the current settings.
    pub workloads: Vec<Workload<'a>>,
    pub limits: Limits,
    pub goal: Goal,
    pub current: Candidate,
    /// The keys and scenario paths that overrides set, except those read from a properties file.
    pub argument_paths: BTreeSet<String>,
    /// The keys that an imported application sets in code.
    pub session_keys: BTreeSet<String>,
    pub partition_sources: PartitionCountSources,
    /// The largest shuffle read or write of one stage, with the headroom.
    pub shuffle_bytes: u64,
    pub has_cache: bool,
    predictions: Mutex<HashMap<(Candidate, Conditions), Option<Prediction>>>,
}

impl<'a> TuningJob<'a> {
    /// Runs the current settings of each of `documents`.
    pub fn new(
        documents: &[&'a Document],
        overrides: &[Override],
        check: Check<'a>,
        limits: Limits,
        goal: Goal,
    ) -> Result<Self> {
        if documents.is_empty()
            || documents.len() > 1 && !documents.iter().all(|document| document.is_imported())
        {
            return Err(Error::Input(
                "tune takes one scenario, or event logs of one job\nhelp: tune each scenario separately"
                    .to_owned(),
            ));
        }
        let workloads =
            documents.par_iter().map(|document| Workload::new(document, overrides.to_vec(), check));
        let workloads: Vec<_> = workloads.collect::<Result<_>>()?;
        let arguments = overrides.iter().filter(|assignment| !assignment.is_from_file());
        let applications = workloads.iter().flat_map(|workload| &workload.scenario.imported);
        let session_keys = applications.flat_map(|imported| {
            imported.steps.iter().flat_map(|step| step.spark.keys()).chain(&imported.session_keys)
        });
        let mut job = Self {
            current: workloads[0].current,
            argument_paths: arguments.map(Override::canonical_path).collect(),
            session_keys: session_keys.map(|key| Override::new(key, "").canonical_path()).collect(),
            partition_sources: PartitionCountSources::from_scenario(&workloads[0].scenario),
            workloads,
            limits,
            goal,
            shuffle_bytes: 0,
            has_cache: false,
            predictions: Mutex::default(),
        };
        (job.shuffle_bytes, job.has_cache) = job.measure_data();
        Ok(job)
    }

    /// The same job with `changes` appended to its overrides.
    pub fn with_overrides(&self, changes: impl Iterator<Item = Override>) -> Result<Self> {
        let primary = self.get_primary();
        let overrides: Vec<_> = primary.overrides.iter().cloned().chain(changes).collect();
        let documents = Vec::from_iter(self.workloads.iter().map(|workload| workload.document));
        Self::new(&documents, &overrides, primary.check, self.limits, self.goal)
    }

    /// The largest shuffle of one stage with the headroom, and whether the job caches data.
    fn measure_data(&self) -> (u64, bool) {
        let measure_workload = |workload: &Workload<'_>| {
            // A run that fails does not show its later stages.
            let probe = [Heap, OffHeap, DriverHeap]
                .into_iter()
                .fold(workload.current, |probe, dimension| probe.scale(dimension, PROBE_MEMORY_FACTOR));
            let probe_run = (workload.current_run.outcome != Outcome::Ok)
                .then(|| workload.run(&self.build_conf(workload, &probe), Perturbation::from_scale(1.0)))
                .flatten();
            let iter_steps = || probe_run.iter().chain([&workload.current_run]).flat_map(|run| &run.steps);
            let stages = iter_steps().flat_map(|step| &step.stages).map(|stage| stage.totals());
            let shuffle_bytes =
                stages.map(|stage| stage.shuffle_read_bytes.max(stage.shuffle_write_bytes)).max();
            let has_cache = iter_steps().any(|step| {
                let totals = step.totals();
                step.storage.cached_blocks + totals.unstored_blocks + totals.cache_hits > 0
            });
            ((shuffle_bytes.unwrap_or(0) as f64 * self.get_growth_factor()) as u64, has_cache)
        };
        let measurements = self.workloads.iter().map(measure_workload);
        measurements.fold((0, false), |total, (bytes, has_cache)| (total.0.max(bytes), total.1 || has_cache))
    }

    /// The workload that gives the current settings.
    pub fn get_primary(&self) -> &Workload<'a> {
        &self.workloads[0]
    }

    /// The current settings.
    pub fn get_settings(&self) -> &Settings {
        &self.get_primary().scenario.settings
    }

    /// The data scale that advice must tolerate: 1 plus the headroom.
    pub fn get_growth_factor(&self) -> f64 {
        1.0 + self.limits.headroom
    }

    /// Whether the job is an imported application.
    pub fn is_imported(&self) -> bool {
        self.get_primary().scenario.imported.is_some()
    }

    /// The total container memory of all executors of `candidate`.
    pub fn compute_memory_bytes(&self, candidate: &Candidate) -> u64 {
        self.get_primary().build_container(candidate).bytes().saturating_mul(candidate[Executors])
    }

    /// The first shortfall of `candidate` in any workload. It needs no run.
    pub fn find_shortfall(&self, candidate: &Candidate) -> Option<MemoryShortfall> {
        self.workloads
            .iter()
            .find_map(|workload| workload.find_shortfall(candidate, self.get_growth_factor()))
    }

    /// The prediction at the current data size. `None` if Spark or the model rejects the settings.
    pub fn predict(&self, candidate: &Candidate) -> Option<Prediction> {
        self.memoize(candidate, Conditions::Current, || {
            self.predict_perturbed(candidate, Perturbation::from_scale(1.0))
        })
    }

    /// The prediction with the headroom, under another task order. Settings other than the current ones also get
    /// the margins for the model's error.
    pub fn predict_stressed(&self, candidate: &Candidate) -> Option<Prediction> {
        self.memoize(candidate, Conditions::Stressed, || {
            let has_margins = *candidate != self.current;
            let error_factor = self.predict(candidate)?.error_factor;
            let data_scale = self.get_growth_factor() * if has_margins { error_factor } else { 1.0 };
            let has_uncovered_error =
                if has_margins { error_factor >= MAX_ERROR_FACTOR } else { error_factor > 1.0 };
            let perturbation = Perturbation { data_scale, seed_offset: 1, has_memory_margin: has_margins };
            let mut prediction = self.predict_perturbed(candidate, perturbation)?;
            // A rough stage whose error the data scale does not cover may spill, although the run does not.
            if has_uncovered_error && prediction.score.fits() && prediction.score.verdict != Verdict::AtRisk {
                (prediction.score.verdict, prediction.deficit) =
                    (Verdict::Spills, Some(MemoryKind::PoolPerTask));
            }
            let undivided = self.restore_task_size(*candidate);
            if !self.is_imported() || undivided == *candidate {
                return Some(prediction);
            }
            // A log does not show whether smaller tasks divide a large group, so the heap must not depend on them.
            let Prediction { score, deficit, .. } = self.predict_perturbed(&undivided, perturbation)?;
            if deficit != Some(MemoryKind::Heap)
                || score.verdict.get_severity() < Verdict::AtRisk.get_severity()
            {
                return Some(prediction);
            }
            Some(Prediction {
                score: Score { verdict: Verdict::AtRisk, ..prediction.score },
                deficit,
                ..prediction
            })
        })
    }

    /// `candidate` with tasks that are no smaller than the current ones.
    fn restore_task_size(&self, candidate: Candidate) -> Candidate {
        let current = &self.current;
        let max_executor_count = current.total_cores().div_ceil(candidate[Cores]);
        candidate
            .with(Executors, candidate[Executors].min(max_executor_count))
            .with(Partitions, candidate[Partitions].min(current[Partitions]))
            .with(AdvisorySize, candidate[AdvisorySize].max(current[AdvisorySize]))
            .with(SplitSize, candidate[SplitSize].max(current[SplitSize]))
    }

    /// Whether a run of the job takes so long that the search should use few.
    pub fn is_large(&self) -> bool {
        let stages = self
            .workloads
            .iter()
            .flat_map(|workload| &workload.current_run.steps)
            .flat_map(|step| &step.stages);
        stages.map(|stage| stage.totals().tasks + STAGE_WORK).sum::<u64>() > MAX_SMALL_JOB_WORK
    }

    fn memoize(
        &self,
        candidate: &Candidate,
        conditions: Conditions,
        compute: impl FnOnce() -> Option<Prediction>,
    ) -> Option<Prediction> {
        let lock = || self.predictions.lock().expect("no lookup panics");
        let stored_prediction = lock().get(&(*candidate, conditions)).copied();
        stored_prediction.unwrap_or_else(|| {
            let prediction = compute();
            lock().insert((*candidate, conditions), prediction);
            prediction
        })
    }

    /// Runs every workload, and returns the worst of each metric.
    pub fn predict_perturbed(&self, candidate: &Candidate, perturbation: Perturbation) -> Option<Prediction> {
        let predict_workload = |workload: &Workload<'_>| {
            let is_unperturbed = perturbation.data_scale == 1.0 && perturbation.seed_offset == 0;
            if is_unperturbed && *candidate == workload.current {
                return Some(self.summarize_run(workload, candidate, &workload.current_run));
            }
            let run = workload.run(&self.build_conf(workload, candidate), perturbation)?;
            Some(self.summarize_run(workload, candidate, &run))
        };
        let predictions: Vec<_> = self.workloads.par_iter().map(predict_workload).collect::<Option<_>>()?;
        predictions.into_iter().reduce(|left, right| {
            let worse =
                std::cmp::max_by_key(right, left, |prediction| prediction.score.verdict.get_severity());
            Prediction {
                score: left.score.merge(right.score),
                max_application_ms: left.max_application_ms.max(right.max_application_ms),
                deficit: worse.deficit,
                error_factor: left.error_factor.max(right.error_factor),
            }
        })
    }

    /// Scores `run`, a run of `workload` under `candidate`.
    pub fn summarize_run(
        &self,
        workload: &Workload<'_>,
        candidate: &Candidate,
        run: &RunResult,
    ) -> Prediction {
        let totals = run.totals();
        let is_disk_only =
            workload.scenario.steps.iter().any(|step| step.level == Some(StorageLevel::DiskOnly))
                || workload.scenario.imported.as_ref().is_some_and(|imported| imported.has_disk_only_cache());
        let has_disk_overflow = !is_disk_only && run.steps.iter().any(|step| step.storage.disk_bytes > 0);
        let loses_cache = has_disk_overflow
            || totals.evicted_blocks + totals.recomputed_blocks + totals.unstored_blocks > 0;
        let (verdict, deficit) = if let Some(cause) = run.failure_cause() {
            (Verdict::Dies(run.outcome), MemoryKind::list_exhausted(cause).first().copied())
        } else if let Some(shortfall) = workload.find_shortfall(candidate, self.get_growth_factor()) {
            (Verdict::AtRisk, Some(shortfall.kind))
        } else if let Some(heap) = run.heap.as_ref().filter(|heap| heap.at_risk) {
            (Verdict::AtRisk, Some(if heap.of_driver { MemoryKind::DriverHeap } else { MemoryKind::Heap }))
        } else if run.container_at_risk {
            (Verdict::AtRisk, Some(MemoryKind::OverheadPerTask))
        } else if totals.spilled_tasks > 0 {
            (Verdict::Spills, Some(MemoryKind::PoolPerTask))
        } else if loses_cache {
            (Verdict::LosesCache, Some(MemoryKind::Heap))
        } else {
            (Verdict::Fits, None)
        };
        // Dynamic allocation can start more or fewer executors than `candidate` has.
        let executor_count = run.cluster.map_or(candidate[Executors] as u32, |cluster| cluster.executors);
        let peak_candidate = candidate.with(Executors, executor_count.into());
        let cost = run.cost.unwrap_or_default().with_prices(self.goal.prices);
        let score = Score {
            verdict,
            holds_cache: run.outcome == Outcome::Ok && !loses_cache,
            executors: executor_count,
            cores: candidate[Cores] as u32,
            heap_bytes: candidate[Heap],
            partitions: candidate[Partitions],
            memory_bytes: self.compute_memory_bytes(&peak_candidate),
            nodes: self.count_nodes(&peak_candidate),
            disk_bytes_spilled: totals.disk_bytes_spilled,
            wall_ms: run.job_ms,
            application_ms: run.application_ms,
            core_hours: cost.core_hours,
            memory_gib_hours: cost.memory_gib_hours,
            cost: cost.amount,
        };
        Prediction {
            score,
            max_application_ms: run.get_time_range(run.application_ms)[1],
            deficit,
            error_factor: workload.find_error_factor(candidate, run, self.get_growth_factor()),
        }
    }
}
