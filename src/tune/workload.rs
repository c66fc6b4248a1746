//! One scenario or log of the job being tuned, and the margins that the doubts about it require.

use std::sync::Arc;

use serde::Serialize;

use super::candidate::Candidate;
use super::candidate::Dimension::*;
use super::conf::Conf;
use crate::Result;
use crate::conf::{FileSplitSettings, Settings};
use crate::engine::RunOptions;
use crate::memory::Container;
use crate::replay::{MemoryKind, what_if};
use crate::results::{ReplayCoverage, RunResult};
use crate::scenario::{Check, Document, Override, Scenario, limits};

/// The reduction of the heap above Spark's reserved memory, and so of the pool, that changed settings must
/// tolerate: the model's error bound for a task's peak memory.
pub const POOL_MARGIN: f64 = 0.1;
/// That reduction for a log that ran out of memory, since a failed run ends before its peak.
const FAILURE_MARGIN: f64 = 1.0 / 3.0;
/// The maximum factor on the data size that stands for the error of a rough stage.
pub(super) const MAX_ERROR_FACTOR: f64 = 3.0;

/// Less memory than can be advised for an application whose log does not bound all of its memory.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryShortfall {
    /// The memory that is too small.
    pub kind: MemoryKind,
    /// The amount under the scored settings.
    pub bytes: u64,
    /// The amount under the logged settings.
    pub logged_bytes: u64,
    /// The minimum that can be advised: `logged_bytes`, or a multiple if the application exhausted them.
    pub min_bytes: u64,
}

/// How a run departs from the current data and from the settings of a candidate.
#[derive(Clone, Copy)]
pub(super) struct Perturbation {
    pub data_scale: f64,
    pub seed_offset: u64,
    /// Whether the memory is reduced by the workload's margin.
    pub has_memory_margin: bool,
}

impl Perturbation {
    /// `data_scale` times the data, and no other change.
    pub fn from_scale(data_scale: f64) -> Self {
        Self { data_scale, seed_offset: 0, has_memory_margin: false }
    }
}

pub(super) struct Workload<'a> {
    pub document: &'a Document,
    pub overrides: Vec<Override>,
    pub check: Check<'a>,
    pub scenario: Scenario,
    pub current: Candidate,
    /// The prediction for `current`, at the current data size.
    pub current_run: RunResult,
    /// The logged settings of an imported application, or else the scenario's.
    pub logged_settings: Settings,
}

impl<'a> Workload<'a> {
    /// Runs the current settings, and replays the logged ones if they differ.
    pub fn new(document: &'a Document, overrides: Vec<Override>, check: Check<'a>) -> Result<Self> {
        let scenario = document.checked_scenario(&overrides, check)?;
        let settings = &scenario.settings;
        let current_run = what_if::predict_run(&scenario, &RunOptions::default())?;
        let executor_count =
            current_run.cluster.map_or(settings.executor_instances, |cluster| cluster.executors);
        let logged_settings = match &scenario.imported {
            Some(imported) => Settings::from_conf(settings.version, &imported.spark)?,
            None => settings.clone(),
        };
        let current = Candidate::new(settings, executor_count);
        Ok(Self { document, overrides, check, scenario, current, current_run, logged_settings })
    }

    /// The replay coverage of an imported application.
    pub fn get_coverage(&self) -> Option<&ReplayCoverage> {
        self.current_run.replay_coverage.as_ref()
    }

    /// Whether the model and the log bound all of the memory.
    pub fn is_bounded(&self) -> bool {
        self.get_coverage().is_none_or(ReplayCoverage::is_bounded)
    }

    /// The scenario's settings, with the JVM sizes of `candidate`.
    pub fn build_settings(&self, candidate: &Candidate) -> Settings {
        let mut settings = self.scenario.settings.clone();
        let heap_ratio = candidate[Heap] as f64 / self.current[Heap] as f64;
        let get_nonzero = |value: u64| (value > 0).then_some(value);
        settings.system_memory = settings.system_memory.map(|bytes| (bytes as f64 * heap_ratio) as u64);
        settings.executor_memory = candidate[Heap];
        settings.executor_cores = candidate[Cores] as u32;
        settings.memory_fraction = candidate.get_fraction(Fraction);
        settings.off_heap_size = candidate[OffHeap];
        settings.container.overhead = get_nonzero(candidate[Overhead]);
        settings.driver_memory = get_nonzero(candidate[DriverHeap]);
        settings.max_result_size = candidate[MaxResultSize];
        settings
    }

    /// The container of one executor under `candidate`.
    pub fn build_container(&self, candidate: &Candidate) -> Container {
        Container::new(&self.build_settings(candidate), self.scenario.has_python_workers())
    }

    /// The first kind of memory of which `candidate` has too little for the parts that the model omits, with
    /// `growth_factor` times the data.
    pub fn find_shortfall(&self, candidate: &Candidate, growth_factor: f64) -> Option<MemoryShortfall> {
        let coverage = self.get_coverage()?;
        let settings = self.build_settings(candidate);
        let failures = Vec::from_iter(self.scenario.imported.as_ref()?.iter_failures());
        let scale = self.scenario.data_scale * growth_factor;
        let untracked_bytes = coverage.untracked_heap_bytes as f64 * scale;
        MemoryKind::ALL.into_iter().find_map(|kind| {
            let [bytes, logged_bytes] =
                [&settings, &self.logged_settings].map(|settings| kind.compute_bytes(settings));
            let min_bytes = match kind {
                MemoryKind::OverheadPerTask if !settings.container.is_enforced() => 0,
                _ if !coverage.is_bounded() => logged_bytes,
                MemoryKind::UserMemoryPerTask => logged_bytes.min(untracked_bytes as u64),
                _ => 0,
            };
            let required_sizes = failures
                .iter()
                .map(|&failure| kind.compute_required_bytes(failure, &self.logged_settings, scale));
            let min_bytes = required_sizes.fold(min_bytes, u64::max);
            (bytes < min_bytes).then_some(MemoryShortfall { kind, bytes, logged_bytes, min_bytes })
        })
    }

    /// The largest error factor of a rough stage that may not fit in a task's part of the pool, given `run`, the
    /// prediction for `candidate`. 1 if all fit, with `growth_factor` times the data.
    pub fn find_error_factor(&self, candidate: &Candidate, run: &RunResult, growth_factor: f64) -> f64 {
        let rough_stages = self.get_coverage().map_or(&[][..], |coverage| &coverage.rough_stages);
        if rough_stages.is_empty() {
            return 1.0;
        }
        let pool_bytes = MemoryKind::PoolPerTask.compute_bytes(&self.build_settings(candidate));
        let totals = run.stage_totals();
        let large_stages = rough_stages.iter().filter(|stage| {
            let totals = totals.get(&stage.id).copied().unwrap_or_default();
            stage.estimate_demand_bytes(&totals, self.scenario.data_scale) as f64 * growth_factor
                > pool_bytes as f64
        });
        large_stages.map(|stage| stage.get_error_factor().min(MAX_ERROR_FACTOR)).fold(1.0, f64::max)
    }

    /// The scenario under `conf` and `perturbation`. `None` if Spark or the model rejects the settings.
    pub fn build_scenario(&self, conf: &Conf, perturbation: Perturbation) -> Option<Scenario> {
        let changes = conf.iter().map(|(key, (value, _))| Override::new(key, value));
        let overrides: Vec<_> = self.overrides.iter().cloned().chain(changes).collect();
        let mut scenario = self.document.checked_scenario(&overrides, self.check).ok()?;
        scenario.schedule_seed = scenario.schedule_seed.wrapping_add(perturbation.seed_offset);
        if perturbation.has_memory_margin {
            let has_failed = self.get_coverage().is_some_and(|coverage| coverage.logged_failure.is_some());
            reduce_memory(&mut scenario.settings, if has_failed { FAILURE_MARGIN } else { POOL_MARGIN });
            // A log does not show a hint on a side below the threshold, and no lower threshold overrides one.
            if self.scenario.imported.is_some() {
                let threshold = &mut scenario.settings.auto_broadcast_threshold;
                *threshold = self.scenario.settings.auto_broadcast_threshold.max(*threshold);
            }
        }
        scale_scenario(self.document, &overrides, scenario, perturbation.data_scale).ok()
    }

    /// Runs the model on [`Self::build_scenario`].
    pub fn run(&self, conf: &Conf, perturbation: Perturbation) -> Option<RunResult> {
        what_if::run_model(&self.build_scenario(conf, perturbation)?, &RunOptions::default()).ok()
    }

    /// Whether the partition count of `table` grows with its size.
    pub fn splits_by_size(&self, table: &str) -> bool {
        self.build_scenario(&Conf::new(), Perturbation::from_scale(4.0)).is_some_and(|scaled_scenario| {
            scaled_scenario.tables[table].partitions != self.scenario.tables[table].partitions
        })
    }
}

/// Reduces the off-heap pool, and each heap above Spark's reserved memory, by the fraction `margin`.
fn reduce_memory(settings: &mut Settings, margin: f64) {
    let reduce = |bytes: u64, reserved_bytes: u64| {
        bytes - (bytes.saturating_sub(reserved_bytes) as f64 * margin) as u64
    };
    let reserved_bytes = settings.reserved_memory;
    settings.executor_memory = reduce(settings.executor_memory, reserved_bytes);
    settings.system_memory = settings.system_memory.map(|bytes| reduce(bytes, reserved_bytes));
    settings.driver_memory = settings.driver_memory.map(|bytes| reduce(bytes, reserved_bytes));
    settings.off_heap_size = reduce(settings.off_heap_size, 0);
}

/// Multiplies each table's row count by `scale`, and also each key count that equals the row count of any
/// table, since such keys are unique or foreign keys.
fn scale_scenario(
    document: &Document,
    overrides: &[Override],
    mut scenario: Scenario,
    scale: f64,
) -> Result<Scenario> {
    if scenario.imported.is_some() || scale == 1.0 {
        scenario.data_scale *= scale;
        return Ok(scenario);
    }
    // Scaling the files up gives the same task count as scaling the split sizes down.
    let FileSplitSettings { max_partition_bytes, open_cost, .. } = scenario.settings.files;
    let split_overrides =
        [("maxPartitionBytes", max_partition_bytes), ("openCostInBytes", open_cost)].map(|(key, bytes)| {
            Override::new(&format!("spark.sql.files.{key}"), &(bytes as f64 / scale).ceil().to_string())
        });
    let split_tables = document.scenario(&[overrides, &split_overrides].concat())?.tables;
    let scale_count = |count: u64, max_count: u64| ((count as f64 * scale).ceil() as u64).min(max_count);
    let row_counts: Vec<u64> = scenario.tables.values().map(|table| table.rows).collect();
    for (name, table) in &mut scenario.tables {
        let table = Arc::make_mut(table);
        if row_counts.contains(&table.keys) {
            table.keys = scale_count(table.keys, limits::MAX_TABLE_ROWS);
        }
        for column in table.columns.iter_mut().filter(|column| row_counts.contains(&column.distinct)) {
            column.distinct =
                scale_count(column.distinct, column.count_representable_values().max(column.distinct));
        }
        if let Some(source) = &mut table.files {
            source.key_scale *= scale;
        }
        table.rows = scale_count(table.rows, limits::MAX_TABLE_ROWS);
        table.partitions = split_tables[name].partitions;
    }
    Ok(scenario)
}
