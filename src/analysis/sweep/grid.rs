//! A grid of sweep points that have the same axes.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{SweepPoint, is_job_size, is_relevant};
use crate::analysis::measure::Measurements;
use crate::conf::{SparkVersion, parse_size};
use crate::metrics::{Metric, Outcome};
use crate::results::{Goal, Sweep};

/// An axis that takes more than one value.
pub struct Dimension {
    pub key: String,
    /// Ascending if all are numbers or sizes; otherwise in declaration order.
    pub values: Vec<String>,
    pub numeric_values: Option<Vec<f64>>,
    /// Whether this dimension identifies the overlaid sweep, rather than being a sweep axis.
    pub is_source: bool,
}

impl Dimension {
    fn new<'v>(key: &str, values: impl Iterator<Item = &'v String>, is_source: bool) -> Self {
        let mut seen_values = HashSet::new();
        let mut values: Vec<String> = values.filter(|value| seen_values.insert(*value)).cloned().collect();
        let is_numeric =
            !is_source && key != "variant" && values.iter().all(|value| parse_number(value).is_some());
        if is_numeric {
            values.sort_by(|left, right| {
                parse_number(left).partial_cmp(&parse_number(right)).expect("numbers are finite")
            });
        }
        let numeric_values =
            is_numeric.then(|| values.iter().filter_map(|value| parse_number(value)).collect());
        Self { key: key.to_owned(), values, numeric_values, is_source }
    }

    /// Whether the values are self-describing names, such as `salted` or `model`.
    pub fn has_named_values(&self) -> bool {
        self.is_source || self.key == "variant"
    }

    /// The last two segments of the key, such as `shuffle.partitions`. A `steps.` key is returned unchanged.
    pub fn get_short_key(&self) -> &str {
        let start = self.key.rmatch_indices('.').nth(1).map_or(0, |(dot_index, _)| dot_index + 1);
        if self.key.starts_with("steps.") { &self.key } else { &self.key[start..] }
    }

    /// Formats the value at `index` as `key=value`, or as the value alone for the source dimension.
    pub fn format_label(&self, index: usize) -> String {
        let value = &self.values[index];
        if self.is_source { value.clone() } else { format!("{}={value}", self.get_short_key()) }
    }
}

/// Parses a number, or a size such as `512m` as bytes.
pub(super) fn parse_number(text: &str) -> Option<f64> {
    let parse_bytes = || parse_size(text, 1, SparkVersion::default()).ok().map(|bytes| bytes as f64);
    text.replace('_', "").parse::<f64>().ok().or_else(parse_bytes).filter(|number| number.abs() < 1e30)
}

/// The completed points of all sweeps that have the same axis keys.
pub struct ResultGrid<'a> {
    pub dimensions: Vec<Dimension>,
    /// Sorted by coordinates.
    pub points: Vec<SweepPoint<'a>>,
    /// The goal by which the best point of the last sweep was selected. `None` without comparable costs.
    pub applied_goal: Option<Goal>,
}

impl<'a> ResultGrid<'a> {
    /// `group` contains the indices of the `sweeps` to include, which must have the same axes.
    pub(super) fn new(sweeps: &'a [Sweep], group: &[usize], source_key: &str, sources: &[String]) -> Self {
        let iter_axes = || group.iter().flat_map(|&source| &sweeps[source].axes);
        let mut dimensions =
            vec![Dimension::new(source_key, group.iter().map(|&source| &sources[source]), true)];
        dimensions.extend(sweeps[group[0]].axes.iter().map(|first_axis| {
            Dimension::new(
                &first_axis.key,
                iter_axes().filter(|axis| axis.key == first_axis.key).flat_map(|axis| &axis.values),
                false,
            )
        }));
        dimensions.retain(|dimension| dimension.values.len() > 1);
        let indices: Vec<HashMap<_, _>> =
            dimensions.iter().map(|dimension| dimension.values.iter().zip(0..).collect()).collect();

        let mut points = Vec::new();
        for &source in group {
            let sweep = &sweeps[source];
            for stored_point in &sweep.points {
                let failed_run = stored_point.runs.iter().find(|run| run.outcome != Outcome::Ok);
                let Some(run) = failed_run.or(stored_point.runs.first()) else { continue };
                let value = |dimension: &Dimension| {
                    if dimension.is_source {
                        return Some(&sources[source]);
                    }
                    stored_point.values.get(sweep.axes.iter().position(|axis| axis.key == dimension.key)?)
                };
                let get_coordinate = |(dimension, indices): (&Dimension, &HashMap<_, usize>)| {
                    indices.get(value(dimension)?).copied()
                };
                let Some(coordinates) =
                    dimensions.iter().zip(&indices).map(get_coordinate).collect::<Option<Vec<_>>>()
                else {
                    continue;
                };
                let mut label_parts: Vec<_> = dimensions
                    .iter()
                    .zip(&coordinates)
                    .map(|(dimension, &index)| dimension.format_label(index))
                    .collect();
                if group.len() == 1 && (sweeps.len() > 1 || label_parts.is_empty()) {
                    label_parts.insert(0, sources[source].clone());
                }
                let repeats =
                    stored_point.runs.iter().map(|run| (run, Measurements::from_run(run))).collect();
                points.push(SweepPoint {
                    number: 0,
                    sweep_index: source,
                    coordinates,
                    label: label_parts.join(", "),
                    run,
                    repeats,
                    is_best: false,
                    has_different_output: false,
                });
            }
        }
        points.sort_by(|left, right| left.coordinates.cmp(&right.coordinates));
        Self { dimensions, points, applied_goal: None }
    }

    /// Groups the points that differ only along `free_dimensions`.
    pub fn group_into_slices(&self, free_dimensions: &[usize]) -> Vec<Vec<&SweepPoint<'a>>> {
        let mut slices = BTreeMap::<Vec<usize>, Vec<_>>::new();
        for point in &self.points {
            slices
                .entry(
                    self.iter_fixed_dimensions(free_dimensions)
                        .map(|dimension| point.coordinates[dimension])
                        .collect(),
                )
                .or_default()
                .push(point);
        }
        slices.into_values().collect()
    }

    /// Formats the coordinates of `point` outside `free_dimensions`. Empty if the grid has one slice.
    pub fn format_slice_label(&self, point: &SweepPoint, free_dimensions: &[usize]) -> String {
        let labels = self
            .iter_fixed_dimensions(free_dimensions)
            .map(|dimension| self.dimensions[dimension].format_label(point.coordinates[dimension]));
        labels.collect::<Vec<_>>().join(", ")
    }

    fn iter_fixed_dimensions(&self, free_dimensions: &[usize]) -> impl Iterator<Item = usize> {
        (0..self.dimensions.len()).filter(|dimension| !free_dimensions.contains(dimension))
    }

    /// The variant dimension, and the slice along it that contains the best point.
    pub fn find_variant_slice(&self) -> Option<(usize, Vec<&SweepPoint<'a>>)> {
        let variant_dimension = self.find_dimension("variant").filter(|_| !self.dimensions[0].is_source)?;
        Some((variant_dimension, self.find_best_slice(&[variant_dimension])))
    }

    /// The first relevant metric of disk spill, recomputed blocks, cluster time and run time.
    pub fn find_primary_metric(&self) -> Option<Metric> {
        let metrics = [Metric::DiskSpill, Metric::RecomputedBlocks, Metric::ClusterTime, Metric::RunTime];
        metrics.into_iter().find(|&metric| is_relevant(metric, &self.points))
    }

    /// The dimension that scales the data, and the points along it at the best point's settings.
    pub fn find_growth_slice(&self) -> Option<(usize, Vec<&SweepPoint<'a>>)> {
        let dimension = self.dimensions.iter().position(|Dimension { key, .. }| {
            key.starts_with("table_scale.")
                || is_job_size(key)
                    && ["data_scale", ".rows", ".bytes"].iter().any(|suffix| key.ends_with(suffix))
        })?;
        Some((dimension, self.find_best_slice(&[dimension])))
    }

    /// The slice along `free_dimensions` that contains the best point, or else the first slice.
    pub fn find_best_slice(&self, free_dimensions: &[usize]) -> Vec<&SweepPoint<'a>> {
        let mut slices = self.group_into_slices(free_dimensions);
        let best_index = slices.iter().position(|points| points.iter().any(|point| point.is_best));
        slices.swap_remove(best_index.unwrap_or(0))
    }

    /// The index of the dimension for `key`, or `None` if `key` does not vary.
    pub fn find_dimension(&self, key: &str) -> Option<usize> {
        self.dimensions.iter().position(|dimension| dimension.key == key)
    }

    /// The axis value of `point` along `dimension`, as declared in the sweep.
    pub fn get_value(&self, point: &SweepPoint, dimension: usize) -> &str {
        &self.dimensions[dimension].values[point.coordinates[dimension]]
    }

    /// Selects a heatmap's row and column dimensions: the two with the most values. A non-numeric one
    /// goes in the rows, which fit longer labels.
    pub fn choose_heatmap_axes(&self) -> Option<[usize; 2]> {
        let mut order: Vec<_> = (0..self.dimensions.len()).collect();
        order.sort_by_key(|&index| (!self.dimensions[index].is_source, self.dimensions[index].values.len()));
        let mut heatmap_axes = *order.last_chunk::<2>()?;
        heatmap_axes.sort_by_key(|&index| (self.dimensions[index].numeric_values.is_some(), index));
        Some(heatmap_axes)
    }
}

/// Samples at most `max_count` evenly spaced `items`. An item that satisfies `is_required` replaces the
/// nearest sample.
pub fn sample_evenly<T>(items: Vec<T>, max_count: usize, is_required: impl Fn(&T) -> bool) -> Vec<T> {
    if items.len() <= max_count {
        return items;
    }
    let mut sampled_indices: Vec<usize> =
        (0..max_count).map(|index| index * (items.len() - 1) / (max_count - 1)).collect();
    for index in (0..items.len()).filter(|&index| is_required(&items[index])) {
        if let Some(nearest_index) = sampled_indices.iter_mut().min_by_key(|other| other.abs_diff(index)) {
            *nearest_index = index;
        }
    }
    items
        .into_iter()
        .enumerate()
        .filter(|(index, _)| sampled_indices.contains(index))
        .map(|(_, item)| item)
        .collect()
}
