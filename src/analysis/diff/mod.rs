//! The diff from a baseline A to a result, log or sweep B, and its regression gate.

mod gate;
mod matching;
mod runs;
mod settings;
mod values;

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use crate::results::{Point, Sweep};
use crate::{Error, Result};
pub use gate::{GateFailure, GrowthLimit, RegressionGate, Violation};
pub use runs::{DiffNote, RunDiff, RunMetrics, StageDiff, StageMetrics};
pub use settings::{SettingDiff, diff_settings};
pub use values::{COMPARED_METRICS, MetricValues};

/// The differences between two sweeps, point by point.
pub struct SweepDiff<'a> {
    /// The points that were run only in A.
    pub only_before: Vec<String>,
    /// The points that were run only in B.
    pub only_after: Vec<String>,
    pub points: Vec<RunDiff<'a>>,
}

type AxisValues<'a> = BTreeMap<&'a str, &'a str>;

impl<'a> SweepDiff<'a> {
    /// Pairs points by axis values. If one side has fewer axes, as a single run does, each of its points is
    /// paired with every point of the other side that has the same values on those axes.
    pub fn new(before: &'a Sweep, after: &'a Sweep) -> Result<Self> {
        let sweeps = [before, after];
        let points = sweeps.map(list_completed_points);
        if let Some(side) = points.iter().position(Vec::is_empty) {
            let side = ["A", "B"][side];
            return Err(Error::Input(format!("{side} contains no runs\nhelp: run its sweep to completion")));
        }
        let superset_side = usize::from(after.axes.len() >= before.axes.len());
        let subset_side = 1 - superset_side;
        let index_by_values: HashMap<_, _> =
            points[subset_side].iter().zip(0..).map(|((values, _), index)| (values, index)).collect();
        let mut is_paired = points.each_ref().map(|points| vec![false; points.len()]);
        let mut pairs = Vec::new();
        for (index, (values, _)) in points[superset_side].iter().enumerate() {
            let mut shared_values = values.clone();
            shared_values.retain(|key, _| sweeps[subset_side].axes.iter().any(|axis| axis.key == *key));
            if let Some(&other_index) = index_by_values.get(&shared_values) {
                is_paired[superset_side][index] = true;
                is_paired[subset_side][other_index] = true;
                pairs.push(if superset_side == 0 { [index, other_index] } else { [other_index, index] });
            }
        }
        if pairs.is_empty() {
            let [first_label, other_index] = points.each_ref().map(|points| format_axis_values(&points[0].0));
            return Err(Error::Input(format!(
                "the sweeps have no point in common: A begins with {first_label}, and B with {other_index}\n\
                 help: sweep both over the same values, or overlay them with `spillbench report`"
            )));
        }
        let diff_pair = |pair: [usize; 2]| {
            let repeats = [0, 1].map(|side| &points[side][pair[side]].1.runs[..]);
            RunDiff::new(
                format_axis_values(&points[superset_side][pair[superset_side]].0),
                sweeps.map(|sweep| sweep.name.as_str()),
                repeats,
            )
        };
        let [only_before, only_after] = [0, 1].map(|side| {
            let unpaired_points =
                points[side].iter().zip(&is_paired[side]).filter(|(_, is_paired)| !**is_paired);
            unpaired_points.map(|((values, _), _)| format_axis_values(values)).collect()
        });
        let points = pairs.into_par_iter().map(diff_pair).collect();
        Ok(Self { only_before, only_after, points })
    }
}

fn list_completed_points(sweep: &Sweep) -> Vec<(AxisValues<'_>, &Point)> {
    let points = sweep.points.iter().filter(|point| !point.runs.is_empty()).map(|point| {
        let keys = sweep.axes.iter().map(|axis| axis.key.as_str());
        (keys.zip(point.values.iter().map(String::as_str)).collect(), point)
    });
    points.collect()
}

fn format_axis_values(values: &AxisValues) -> String {
    values.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}
