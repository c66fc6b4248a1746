//! Runs every point of a grid, stores each run as it ends, and resumes a sweep that was stopped.
//!
//! ```
//! use spillbench::scenario::{Document, library};
//! use spillbench::sweep::{self, SweepOptions};
//! use spillbench::Engine;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let output_directory = directory.path();
//! let document = Document::parse(library::find_text("sort-shuffle").unwrap(), "sort-shuffle")?;
//! let mut options = SweepOptions::new(Engine::Model);
//! options.axes = Some(vec![spillbench::scenario::SweepAxis::parse("axis", "spark.memory.fraction=0.2,0.6")?]);
//! let sweep = sweep::run(&document, &[], output_directory, &options)?;
//! assert_eq!(sweep.points.len(), 2);
//! # Ok::<(), spillbench::Error>(())
//! ```

mod fingerprint;

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use rayon::prelude::*;

use crate::engine::RunOptions;
use crate::engine::spark::{SparkEngine, SparkOptions};
use crate::replay::what_if;
use crate::results::{Axis, FORMAT_VERSION, Goal, Machine, Point, RunResult, Sweep, SweepStore};
use crate::runner::Engine;
use crate::scenario::{Document, Grid, Override, Scenario, SweepAxis, limits};
use crate::units::Count;
use crate::{Error, Result};

/// The number of tasks, spills and pool samples that a sweep stores, divided evenly among its runs.
/// This amounts to tens of MB of JSON.
const MAX_STORED_DETAILS: usize = 200_000;

/// How a sweep runs its points.
#[derive(Clone)]
#[non_exhaustive]
pub struct SweepOptions {
    /// Model runs execute in parallel, and timed runs sequentially.
    pub engine: Engine,
    /// Replaces the scenario's `[sweep]`. An axis takes precedence over an override of the same key.
    pub axes: Option<Vec<SweepAxis>>,
    /// The number of stored runs of each point.
    pub repeat_count: NonZeroU16,
    /// The number of discarded runs before the first stored one.
    pub warmup_count: u16,
    /// The options of each run.
    pub run_options: RunOptions,
    /// Used by [`Engine::Spark`] only.
    pub spark: SparkOptions,
    /// The shell command that reproduces the sweep, for its report. May be empty.
    pub command: String,
    /// The prices of the runs, and the objective by which the report recommends a point.
    pub goal: Goal,
}

impl SweepOptions {
    /// One run on `engine` of each point of the scenario's `[sweep]`.
    pub fn new(engine: Engine) -> Self {
        Self {
            engine,
            axes: None,
            repeat_count: NonZeroU16::MIN,
            warmup_count: 0,
            run_options: RunOptions::default(),
            spark: SparkOptions::default(),
            command: String::new(),
            goal: Goal::default(),
        }
    }
}

/// Runs the sweep of `document`, and stores it in `output_directory` as `sweep.json` and `results.csv`.
///
/// The runs that the same sweep has already stored there are kept, and a directory with a different sweep is
/// an [`Error::Input`]. [`report::write`](crate::report::write) draws the result.
pub fn run(
    document: &Document,
    overrides: &[Override],
    output_directory: &Path,
    options: &SweepOptions,
) -> Result<Sweep> {
    let runner = SweepRunner::open(document, overrides, output_directory, options)?;
    let spark = (options.engine == Engine::Spark)
        .then(|| SparkEngine::new(options.spark.clone(), &options.run_options.interrupt))
        .transpose()?;
    runner.run_pending(&|_, scenario, run_options| match &spark {
        Some(spark) => spark.run(scenario, run_options),
        None => options.engine.run(scenario, run_options),
    })?;
    runner.finish(|_| Ok(()))
}

/// Executes one run, given the index of its point and that point's scenario.
pub(crate) type RunPoint<'a> = dyn Fn(usize, &Scenario, &RunOptions) -> Result<RunResult> + Sync + 'a;

/// A sweep whose directory is open and locked.
pub(crate) struct SweepRunner<'a> {
    pub grid: Grid<'a>,
    /// The number of runs of the whole sweep, stored or not.
    pub run_count: usize,
    options: &'a SweepOptions,
    store: Mutex<SweepStore>,
}

impl<'a> SweepRunner<'a> {
    /// Validates every point, and loads the runs that the same sweep left in `output_directory`.
    pub fn open(
        document: &'a Document,
        overrides: &'a [Override],
        output_directory: &Path,
        options: &'a SweepOptions,
    ) -> Result<Self> {
        let axes = match &options.axes {
            Some(axes) => axes.clone(),
            None => document.axes()?.to_vec(),
        };
        // Checked first, since validating this many points takes seconds.
        let run_count = document.points(overrides, axes.clone())? * usize::from(options.repeat_count.get());
        if run_count > limits::MAX_SWEEP_RUNS {
            return Err(Error::Input(format!(
                "the sweep has {} runs, over the limit of {}\nhelp: lower --repeat, or drop some values",
                Count(run_count as u64),
                Count(limits::MAX_SWEEP_RUNS as u64)
            )));
        }
        let grid = document.grid(overrides, axes, &|scenario| options.engine.faults(scenario))?;
        let store = SweepStore::open(output_directory, create_sweep(document, &grid, options))?;
        Ok(Self { grid, run_count, options, store: Mutex::new(store) })
    }

    /// The number of runs that are stored so far.
    pub fn count_stored_runs(&self) -> usize {
        self.lock_store().sweep().points.iter().map(|point| point.runs.len()).sum()
    }

    /// The points that lack a run, for each repeat. Running every point once before any is repeated spreads
    /// a period of host load over all points.
    pub fn list_pending_rounds(&self) -> Vec<Vec<usize>> {
        let store = self.lock_store();
        let points = &store.sweep().points;
        let list_round = |repeat_index| {
            (0..points.len()).filter(|&point| points[point].runs.len() <= repeat_index).collect()
        };
        (0..usize::from(self.options.repeat_count.get())).map(list_round).collect()
    }

    /// Executes and stores the pending runs, after the warm-up runs.
    pub fn run_pending(&self, run_point: &RunPoint<'_>) -> Result<()> {
        let rounds = self.list_pending_rounds();
        let mut options = self.options.run_options.clone();
        options.shared_replay = what_if::replay_log(&self.grid.scenario(0))?.map(Arc::new);
        let run = |point_index: usize, options: &RunOptions| {
            options.interrupt.check()?;
            let add_location = |text| format!("{text}\nnote: at the point {}", self.grid.label(point_index));
            run_point(point_index, &self.grid.scenario(point_index), options).map_err(|error| match error {
                Error::Input(text) => Error::Input(add_location(text)),
                Error::Failed(text) => Error::Failed(add_location(text)),
                other => other,
            })
        };
        let run_and_store = |point_index: usize, options: &RunOptions| {
            let mut result = run(point_index, options)?;
            result.set_prices(self.options.goal.prices);
            result.thin_to(MAX_STORED_DETAILS / self.run_count);
            self.lock_store().record_run(point_index, result)
        };
        if let Some(&point_index) = rounds.iter().flatten().next() {
            (0..self.options.warmup_count).try_for_each(|_| run(point_index, &options).map(drop))?;
        }
        if self.options.engine.is_timed() {
            // Shuffle files are shared within a round only, so that repeats stay independent measurements.
            return rounds.iter().try_for_each(|round| {
                let options = RunOptions { shared_shuffles: Some(Arc::default()), ..options.clone() };
                round.iter().try_for_each(|&point_index| run_and_store(point_index, &options))
            });
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(options.threads.unwrap_or(0)).build();
        let pool = pool.map_err(|error| Error::Failed(format!("cannot start threads: {error}")))?;
        let run_round = |round: &Vec<usize>| {
            round.par_iter().try_for_each(|&point_index| run_and_store(point_index, &options))
        };
        pool.install(|| rounds.iter().try_for_each(run_round))
    }

    /// Writes the final files, then calls `publish` while the directory is still locked.
    pub fn finish(self, publish: impl FnOnce(&Sweep) -> Result<()>) -> Result<Sweep> {
        self.store.into_inner().expect("no run panicked").finish(publish)
    }

    fn lock_store(&self) -> MutexGuard<'_, SweepStore> {
        self.store.lock().expect("no run panicked")
    }
}

/// The stored form of the sweep, with no run yet.
fn create_sweep(document: &Document, grid: &Grid<'_>, options: &SweepOptions) -> Sweep {
    let axes: Vec<_> =
        grid.axes().iter().map(|axis| Axis { key: axis.path(), values: axis.values() }).collect();
    let machine = Machine::this();
    let Scenario { name, name_policy, .. } = grid.scenario(0);
    let points = (0..grid.points()).map(|point| Point { values: grid.values(point), runs: Vec::new() });
    let mut sweep = Sweep {
        format_version: FORMAT_VERSION,
        name,
        engine: options.engine.name(),
        scenario: document.text().to_owned(),
        command: options.command.clone(),
        sync_files: options.run_options.sync_files,
        fingerprint: fingerprint::compute_fingerprint(grid, &axes, &machine, options),
        machine,
        goal: options.goal,
        data_sizes: find_fixed_data_sizes(grid),
        axes,
        points: points.collect(),
    };
    sweep.redact(name_policy);
    sweep
}

fn find_fixed_data_sizes(grid: &Grid<'_>) -> BTreeMap<String, String> {
    let list_sizes = |point_index| {
        let Scenario { tables, data_scale, table_scales, .. } = grid.scenario(point_index);
        let row_counts =
            tables.iter().map(|(name, table)| (format!("tables.{name}.rows"), Count(table.rows).to_string()));
        let table_scales =
            table_scales.iter().map(|(name, scale)| (format!("table_scale.{name}"), scale.to_string()));
        let data_scale = (data_scale != 1.0).then(|| ("data_scale".to_owned(), data_scale.to_string()));
        BTreeMap::from_iter(row_counts.chain(table_scales).chain(data_scale))
    };
    let intersect = |mut sizes: BTreeMap<String, String>, other_sizes: BTreeMap<String, String>| {
        sizes.retain(|path, size| other_sizes.get(path) == Some(size));
        sizes
    };
    (0..grid.points()).map(list_sizes).reduce(intersect).unwrap_or_default()
}
