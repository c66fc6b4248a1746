//! Sweeps and single runs, arranged for comparison.
//!
//! Sweeps with the same axes share a grid, in which their source is an extra dimension. The code that
//! compares the values of a setting therefore also overlays runs, engines and event logs.

mod best;
mod grid;
pub mod trend;

use std::collections::BTreeSet;

pub use best::is_job_size;
pub use grid::{Dimension, ResultGrid, sample_evenly};

use super::measure::{Measurements, count_task_slots, get_setting, is_recorded};
use crate::metrics::{EngineKind, Metric, Outcome};
use crate::results::{RunResult, Sweep};

/// With fewer repeats than this, a difference in measured time cannot be distinguished from machine load.
pub const MIN_TIMED_REPEATS: usize = 3;

/// The median and the range of a metric over a point's repeats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MinMedianMax {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl MinMedianMax {
    /// The difference between `max` and `min`.
    pub fn get_range(self) -> f64 {
        self.max - self.min
    }
}

/// A point of a sweep that has been run.
pub struct SweepPoint<'a> {
    /// The 1-based number of the point, unique within the report.
    pub number: usize,
    /// An index into [`ReportData::sweeps`].
    pub sweep_index: usize,
    /// An index into the values of each dimension of its grid.
    pub coordinates: Vec<usize>,
    pub label: String,
    /// The representative repeat: the first failed one, or else the first.
    pub run: &'a RunResult,
    pub repeats: Vec<(&'a RunResult, Measurements)>,
    /// Whether the report recommends this point of its sweep.
    pub is_best: bool,
    /// Whether this is a variant whose output differs from the first variant's.
    pub has_different_output: bool,
}

impl SweepPoint<'_> {
    /// Whether every repeat succeeded.
    pub fn is_ok(&self) -> bool {
        self.run.outcome == Outcome::Ok
    }

    /// `None` if the point failed, since its metrics are incomplete, or if its source does not record `metric`.
    pub fn get_metric(&self, metric: Metric) -> Option<MinMedianMax> {
        if !self.is_ok() || !is_recorded(self.run, metric) {
            return None;
        }
        let mut values = Vec::from_iter(self.repeats.iter().map(|(_, values)| values.get(metric) as f64));
        values.sort_by(f64::total_cmp);
        let last_index = values.len() - 1;
        let median = f64::midpoint(values[last_index / 2], values[last_index.div_ceil(2)]);
        Some(MinMedianMax { median, min: values[0], max: values[last_index] })
    }

    /// The median over the repeats, or 0 where [`Self::get_metric`] is `None`.
    pub fn get_median(&self, metric: Metric) -> f64 {
        self.get_metric(metric).map_or(0.0, |stats| stats.median)
    }

    /// Whether `metric` is a measured time with fewer than [`MIN_TIMED_REPEATS`] repeats.
    pub fn has_unknown_noise(&self, metric: Metric) -> bool {
        metric.is_time()
            && metric != Metric::ClusterTime
            && self.run.engine_kind() != EngineKind::Model
            && self.repeats.len() < MIN_TIMED_REPEATS
    }

    /// Whether the point succeeded and spilled, including spills that `diskBytesSpilled` omits.
    pub fn has_spilled(&self) -> bool {
        [Metric::DiskSpill, Metric::MemorySpill, Metric::SpillCount]
            .iter()
            .any(|&metric| self.get_median(metric) > 0.0)
    }
}

/// Whether `metric` is nonzero for any of `points`. The cluster time is relevant only for native runs with
/// several task slots, whose run time is limited by the host's cores. The application time is relevant
/// only where it differs from the run time.
pub fn is_relevant<'c>(metric: Metric, points: impl IntoIterator<Item = &'c SweepPoint<'c>> + Clone) -> bool {
    let is_limited_by_host = |point: &SweepPoint| {
        let executor_count = get_setting(point.run, "spark.executor.instances").unwrap_or(1u32);
        point.run.engine_kind() == EngineKind::Native
            && (count_task_slots(point.run) > 1 || executor_count > 1)
    };
    let adds_information = |point: &SweepPoint| {
        metric != Metric::ApplicationTime || point.get_median(metric) != point.get_median(Metric::RunTime)
    };
    points.clone().into_iter().any(|point| point.get_median(metric) > 0.0 && adds_information(point))
        && (metric != Metric::ClusterTime || points.into_iter().any(is_limited_by_host))
}

/// The sweeps of one report, grouped into grids by their axis keys.
pub struct ReportData<'a> {
    pub sweeps: &'a [Sweep],
    /// A distinct name for each sweep.
    pub source_names: Vec<String>,
    pub grids: Vec<ResultGrid<'a>>,
}

impl<'a> ReportData<'a> {
    /// Builds the grids, numbers their points and marks the best ones.
    pub fn new(sweeps: &'a [Sweep]) -> Self {
        let (source_key, source_names) = name_sources(sweeps);
        let get_axis_keys = |sweep_index: usize| {
            sweeps[sweep_index].axes.iter().map(|axis| &axis.key).collect::<BTreeSet<_>>()
        };
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for sweep_index in 0..sweeps.len() {
            match groups.iter_mut().find(|group| get_axis_keys(group[0]) == get_axis_keys(sweep_index)) {
                Some(group) => group.push(sweep_index),
                None => groups.push(vec![sweep_index]),
            }
        }
        let mut grids: Vec<_> =
            groups.iter().map(|group| ResultGrid::new(sweeps, group, source_key, &source_names)).collect();
        grids.retain(|grid| !grid.points.is_empty());
        for (number, point) in (1..).zip(grids.iter_mut().flat_map(|grid| &mut grid.points)) {
            point.number = number;
        }
        grids.iter_mut().for_each(|grid| best::mark_best_points(grid, sweeps));
        Self { sweeps, source_names, grids }
    }

    /// Iterates over the points of all grids, in order of `number`.
    pub fn iter_points(&self) -> impl Iterator<Item = &SweepPoint<'a>> + Clone {
        self.grids.iter().flat_map(|grid| &grid.points)
    }

    /// Whether all times come from one engine kind, and so are comparable.
    pub fn has_single_time_source(&self) -> bool {
        self.iter_points().map(|point| point.run.engine_kind()).collect::<BTreeSet<_>>().len() == 1
    }

    /// Joins the distinct sweep names, abbreviating a long list.
    pub fn format_title(&self) -> String {
        let mut names: Vec<&str> = Vec::new();
        for sweep in self.sweeps {
            if !names.contains(&sweep.name.as_str()) && !sweep.name.is_empty() {
                names.push(&sweep.name);
            }
        }
        match names.len() {
            0 => "Results".to_owned(),
            1 => names[0].to_owned(),
            2 => names.join(" and "),
            3 if names.concat().len() < 50 => names.join(", "),
            count => format!("{} and {} others", names[0], count - 1),
        }
    }

    /// The best point of each sweep, or else its first.
    pub fn select_representatives(&self) -> Vec<&SweepPoint<'a>> {
        let filter_by_sweep =
            |sweep_index| self.iter_points().filter(move |point| point.sweep_index == sweep_index);
        let select_point = |sweep_index| {
            filter_by_sweep(sweep_index).find(|point| point.is_best).or(filter_by_sweep(sweep_index).next())
        };
        (0..self.sweeps.len()).filter_map(select_point).collect()
    }
}

/// Returns the key of the source dimension, and a unique name for each sweep from the fields that differ.
fn name_sources(sweeps: &[Sweep]) -> (&'static str, Vec<String>) {
    let has_distinct_values = |get_field: fn(&Sweep) -> &String| {
        sweeps.iter().any(|sweep| get_field(sweep) != get_field(&sweeps[0]))
    };
    let has_distinct_names = has_distinct_values(|sweep| &sweep.name);
    let has_distinct_engines = has_distinct_values(|sweep| &sweep.engine);
    let names: Vec<_> = sweeps
        .iter()
        .map(|sweep| match (has_distinct_names, has_distinct_engines) {
            (true, true) => format!("{} ({})", sweep.name, sweep.engine),
            (false, true) => sweep.engine.clone(),
            (_, false) => sweep.name.clone(),
        })
        .collect();
    let unique_names = names.iter().enumerate().map(|(index, name)| {
        let is_duplicate = names.iter().filter(|other| *other == name).count() > 1;
        if is_duplicate || name.is_empty() {
            format!("{name} #{}", index + 1).trim().to_owned()
        } else {
            name.clone()
        }
    });
    (if has_distinct_engines && !has_distinct_names { "engine" } else { "results" }, unique_names.collect())
}
