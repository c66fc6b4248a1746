//! Synthesizes blocks of consecutive rows of a file, as input for the real codec.
//!
//! A sample is sparse, whereas a sorted or partitioned file has runs of equal keys and small gaps between them.
//! So each sampled row that is picked is extended to a run of its group's local size.

use std::sync::Arc;

use hashbrown::HashSet;

use super::column::{Content, create_number, round_number};
use super::context::Context;
use super::frequency::GroupFrequency;
use super::groups::{Groups, KeyClasses};
use super::relation::Relation;
use crate::engine::model::statistics::random::{SeededRng, get_equidistributed_value};
use crate::row::UnsafeRowWriter;
use crate::row::expression::SortOrder;

/// A summary is truncated to this size. A block with several truncated lists would repeat their offsets.
const MAX_SUMMARY_BYTES: f64 = (64 << 10) as f64;
/// In an unsorted file, a longer run is several picks of its key.
const MAX_UNSORTED_RUN: f64 = 16.0;
/// A range partition draws from at least this many sampled rows, so that its keys do not repeat by accident.
const MIN_RANGE_ROWS: f64 = 2048.0;
/// The weight of a sorted key is compared with that of this many following ones.
const WEIGHT_WINDOW: usize = 32;

/// How the rows of a file are divided into streams, each of which is compressed separately.
#[derive(Clone, Debug)]
pub enum StreamKeys {
    None,
    Hash(Vec<usize>),
    Range(usize),
}

/// A file of one task.
pub struct FileShape {
    /// For each sampled row, the rows of the task that it represents, up to a common factor.
    pub weights: Vec<f64>,
    pub row_count: f64,
    /// The task's fraction of all units, and the file's contiguous fraction of their rows.
    pub task_fraction: f64,
    pub input_fraction: f64,
    /// Empty if the file is not sorted.
    pub order: Vec<SortOrder<usize>>,
    pub stream_keys: StreamKeys,
    pub stream_count: f64,
    /// The number of files among which the task divides each group's buffer.
    pub part_count: f64,
}

/// A row that combines values of several sampled rows.
#[derive(Clone)]
pub struct SyntheticRow {
    /// For each column, the sampled row whose value it has.
    sources: Vec<u32>,
    /// A column whose value is replaced by a number.
    replacement: Option<(usize, f64)>,
}

/// Synthesizes the rows of one [`FileShape`].
pub struct Synthesizer<'a> {
    context: &'a Context,
    relation: &'a Relation,
    shape: FileShape,
    row_sizes: Arc<Vec<f64>>,
    /// The sampled rows in the file's order, or by the key of its ranges.
    ordered_rows: Arc<Vec<u32>>,
    /// The inclusive prefix sums of their bytes.
    byte_sums: Vec<f64>,
    /// For each sampled row, the mean length of its run in a block of an unsorted file. Empty until it is needed.
    run_lengths: Vec<f64>,
    random: SeededRng,
    draw_count: u64,
    item_cursor: usize,
}

/// What the rows of a run have in common.
struct RunModel {
    groups: Arc<Groups>,
    repeat_rates: Arc<Vec<f64>>,
    /// The rows by the nulls in their keys.
    null_classes: Arc<KeyClasses>,
}

impl<'a> Synthesizer<'a> {
    /// At least one of the weights of `shape` must be positive.
    pub fn new(context: &'a Context, relation: &'a Relation, shape: FileShape) -> Self {
        let ordered_rows = match shape.stream_keys {
            StreamKeys::Range(key) if shape.order.is_empty() => {
                relation.get_sorted_rows(context, &[SortOrder::ascending(key)])
            }
            _ => relation.get_sorted_rows(context, &shape.order),
        };
        let (row_sizes, random) = (relation.get_row_sizes(context), SeededRng::new(0));
        let byte_sums = sum_prefixes(
            ordered_rows.iter().map(|&row| shape.weights[row as usize] * row_sizes[row as usize].max(1.0)),
        );
        Self {
            context,
            relation,
            shape,
            row_sizes,
            ordered_rows,
            byte_sums,
            run_lengths: Vec::new(),
            random,
            draw_count: 0,
            item_cursor: 0,
        }
    }

    /// The rows from `quantile` of the file's bytes on, and whether they are a whole stream. `count_rows` gives
    /// their number for the mean size of a row.
    pub fn synthesize_block(
        &mut self,
        quantile: f64,
        count_rows: impl Fn(f64) -> f64,
    ) -> (Vec<SyntheticRow>, bool) {
        let start = find_quantile(&self.byte_sums, quantile);
        let weights = self.list_stream_weights(start);
        let stream_row_count: f64 = weights.iter().sum();
        let stored_bytes: f64 = weights
            .iter()
            .zip(self.row_sizes.iter())
            .map(|(weight, bytes)| weight * bytes.min(MAX_SUMMARY_BYTES))
            .sum();
        let block_row_count = count_rows(stored_bytes / stream_row_count);
        let is_whole_stream = stream_row_count < 1.5 * block_row_count;
        let row_count =
            (if is_whole_stream { stream_row_count.round() } else { block_row_count.ceil() } as usize).max(1);
        let mut rows = if self.shape.order.is_empty() {
            self.synthesize_unsorted(&weights, row_count)
        } else {
            self.synthesize_sorted(&weights, row_count, start)
        };
        rows.truncate(row_count);
        (rows, is_whole_stream)
    }

    /// For each sampled row, its rows in the stream of the row at `start` in `ordered_rows`.
    fn list_stream_weights(&self, start: usize) -> Vec<f64> {
        let FileShape { weights, row_count, stream_keys, stream_count, order, .. } = &self.shape;
        let scale = row_count / weights.iter().sum::<f64>();
        let mut factors = vec![1.0 / stream_count; weights.len()];
        match stream_keys {
            StreamKeys::Hash(keys) => {
                let groups = self.relation.get_groups(self.context, keys);
                let locations = self.relation.get_derived(self.context, ("locations", keys), || {
                    Vec::from_iter(
                        (0..weights.len()).map(|row| self.relation.sample.compute_location(keys, row)),
                    )
                });
                let get_stream = |row: usize| locations[row] % *stream_count as u32;
                let stream = get_stream(self.ordered_rows[start] as usize);
                for (row, factor) in
                    factors.iter_mut().enumerate().filter(|(row, _)| groups.get_group(*row).is_certain)
                {
                    *factor = f64::from(get_stream(row) == stream);
                }
            }
            StreamKeys::Range(_) if order.is_empty() => {
                let length = (weights.len() as f64 / stream_count)
                    .max(MIN_RANGE_ROWS)
                    .min(weights.len() as f64) as usize;
                let first = start.saturating_sub(length / 2).min(weights.len() - length);
                factors.fill(0.0);
                for &row in &self.ordered_rows[first..first + length] {
                    factors[row as usize] = weights.len() as f64 / length as f64 / stream_count;
                }
            }
            StreamKeys::Range(_) | StreamKeys::None => {}
        }
        weights.iter().zip(factors).map(|(weight, factor)| weight * factor * scale).collect()
    }

    fn create_run_model(&self, keys: &[usize]) -> RunModel {
        let (context, relation) = (self.context, self.relation);
        let groups = relation.get_groups(context, keys);
        RunModel {
            repeat_rates: relation
                .get_derived(context, ("repeat rates", keys), || relation.list_repeat_rates(context, keys)),
            null_classes: relation.get_derived(context, keys, || {
                KeyClasses::new(&relation.sample, &groups.index, |_| Some(1.0))
            }),
            groups,
        }
    }

    /// The mean rows of a group of `frequency` in a contiguous `fraction` of the file.
    fn estimate_run_length(&self, frequency: &GroupFrequency, fraction: f64) -> f64 {
        frequency.estimate_local_size(self.shape.task_fraction, self.shape.input_fraction * fraction)
    }

    /// The rows of a group of `frequency` in the file, which are a whole number of bursts.
    fn draw_run_length(&mut self, frequency: &GroupFrequency) -> usize {
        let size = self.estimate_run_length(frequency, 1.0);
        let burst_size = frequency.burst_size().clamp(1.0, size);
        let bursts = GroupFrequency {
            size: size / burst_size,
            max_size: frequency.max_size / burst_size,
            ..*frequency
        };
        let burst_count = bursts.draw_size(self.random.next_uniform());
        self.random.round_stochastic(burst_count * burst_size) as usize
    }

    /// Random runs of a stream.
    fn synthesize_unsorted(&mut self, weights: &[f64], row_count: usize) -> Vec<SyntheticRow> {
        let (model, max_length) = match &self.shape.stream_keys {
            StreamKeys::Hash(keys) => (self.create_run_model(keys), MAX_UNSORTED_RUN),
            StreamKeys::Range(key) => (self.create_run_model(&[*key]), MAX_UNSORTED_RUN),
            StreamKeys::None => (self.create_run_model(&[]), 1.0),
        };
        if self.run_lengths.is_empty() {
            let fraction = (row_count as f64 * self.shape.stream_count / self.shape.row_count).min(1.0);
            let get_length = |row: usize| match model.groups.get_group(row).frequency.size.min(max_length) {
                ..=1.0 => 1.0,
                _ => {
                    self.estimate_run_length(&model.groups.get_group(row).frequency, fraction).min(max_length)
                }
            };
            self.run_lengths = (0..weights.len()).map(get_length).collect();
        }
        // A pick also emits its siblings in the stream.
        let siblings = self.relation.sample.infos.chunk_by(|previous, next| previous.origin == next.origin);
        let pick_sizes = siblings.flat_map(|siblings| {
            let other_count = (siblings.len() as f64 - 1.0).min(MAX_UNSORTED_RUN);
            std::iter::repeat_n(1.0 + other_count / self.shape.stream_count, siblings.len())
        });
        let sums = sum_prefixes(pick_sizes.enumerate().map(|(row, pick_size)| {
            weights[row] / self.run_lengths[row].max(pick_size)
                * (self.row_sizes[row] / MAX_SUMMARY_BYTES).max(1.0)
        }));
        let (mut rows, mut is_picked) = (Vec::new(), vec![false; weights.len()]);
        while rows.len() < row_count {
            let row = find_quantile(&sums, self.draw_quantile());
            let length = self.random.round_stochastic(self.run_lengths[row]) as usize;
            // A weighted row that is picked again represents another row with the same key.
            let is_new = !std::mem::replace(&mut is_picked[row], true);
            self.append_run(&model, row as u32, length, is_new, &mut rows);
            if is_new {
                self.append_siblings(&model, weights, row, &mut rows);
            }
        }
        rows
    }

    /// Appends the rows with other keys that an explode or a join emitted next to `row`, and that are in its stream.
    fn append_siblings(
        &mut self,
        model: &RunModel,
        weights: &[f64],
        row: usize,
        rows: &mut Vec<SyntheticRow>,
    ) {
        let infos = &self.relation.sample.infos;
        let is_sibling = |&other: &usize| infos[other].origin == infos[row].origin;
        let siblings =
            (0..row).rev().take_while(is_sibling).chain((row + 1..infos.len()).take_while(is_sibling));
        let has_keys = !model.groups.index.columns.is_empty();
        for sibling in siblings.take(MAX_UNSORTED_RUN as usize) {
            let is_hashed = matches!(self.shape.stream_keys, StreamKeys::Hash(_))
                && model.groups.get_group(sibling).is_certain;
            let is_in_stream = weights[sibling] > 0.0
                && (is_hashed || self.random.next_uniform() * self.shape.stream_count < 1.0);
            if is_in_stream
                && !(has_keys && model.groups.index.key_ids[sibling] == model.groups.index.key_ids[row])
            {
                self.append_run(model, sibling as u32, 1, true, rows);
            }
        }
    }

    /// The runs of consecutive sampled keys, from the row at `start` in `ordered_rows` on.
    fn synthesize_sorted(&mut self, weights: &[f64], row_count: usize, start: usize) -> Vec<SyntheticRow> {
        let (ordered_rows, order) = (Arc::clone(&self.ordered_rows), self.shape.order.clone());
        let (first_row, columns) =
            (ordered_rows[start], Vec::from_iter(order.iter().map(|order| order.column)));
        // The fraction of a run's rows that are in one stream.
        let get_fraction = |shape: &FileShape, model: &RunModel| match &shape.stream_keys {
            StreamKeys::Hash(keys) if keys.iter().all(|&key| model.repeat_rates[key] > 0.5) => 1.0,
            StreamKeys::Range(key) if model.repeat_rates[*key] > 0.5 => 1.0,
            _ => 1.0 / shape.stream_count,
        };
        // The leading columns whose run fills the block are constant, and the next one has the runs.
        let (mut level, mut prefix_length) = (0, f64::INFINITY);
        let (model, fraction) = loop {
            let model = self.create_run_model(&columns[..=level]);
            let fraction = get_fraction(&self.shape, &model);
            let length = self.estimate_run_length(
                &model.groups.get_group(first_row as usize).frequency.keep_rows(fraction),
                1.0,
            );
            if 2.0 * length < row_count as f64 || level + 1 == columns.len() {
                break (model, fraction);
            }
            (level, prefix_length) = (level + 1, length);
        };

        let following_rows = ordered_rows[start..].iter().chain(&ordered_rows[..start]).copied();
        // A row with another prefix can represent one with this prefix if both have the same nulls.
        let sample = &self.relation.sample;
        let get_null_mask = |row: u32| sample.get_null_mask(&columns[..level], row as usize);
        let null_mask = get_null_mask(first_row);
        let is_candidate = |&row: &u32| weights[row as usize] > 0.0 && get_null_mask(row) == null_mask;
        let mut candidates = Vec::from_iter(following_rows.filter(is_candidate));
        if candidates.is_empty() {
            candidates.push(first_row);
        }
        let get_group_weight = |&row: &u32| model.groups.get_group(row as usize).weight;
        let max_weight = candidates.iter().take(WEIGHT_WINDOW).map(get_group_weight).fold(0.0, f64::max);
        let (mut rows, mut covered_count, mut visited_values) = (Vec::new(), 0.0, HashSet::new());
        for (index, &row) in candidates.iter().cycle().enumerate() {
            if rows.len() >= row_count {
                break;
            }
            covered_count += weights[row as usize];
            let value = sample.columns[columns[level]].hash_value(row as usize);
            let is_new = index < candidates.len();
            // A large group is sampled more often than a small one.
            let is_accepted =
                index == 0 || get_group_weight(&row) >= max_weight * self.random.next_uniform().powi(2);
            if !is_new || visited_values.insert(value) && is_accepted {
                let length =
                    self.draw_run_length(&model.groups.get_group(row as usize).frequency.keep_rows(fraction));
                self.append_run(&model, row, length.clamp(1, row_count), is_new, &mut rows);
            }
        }
        rows.truncate(row_count);
        for row in &mut rows {
            columns[..level].iter().for_each(|&column| row.sources[column] = first_row);
        }
        rows.sort_by(|left, right| {
            sample.compare_rows(&order, |column| [left, right].map(|row| row.sources[column] as usize))
        });
        let is_one_range = matches!(self.shape.stream_keys, StreamKeys::Range(key) if key == columns[0]);
        let density = if is_one_range { self.shape.stream_count } else { 1.0 };
        self.narrow_gaps(
            &mut rows,
            columns[level],
            (row_count as f64 / (density * covered_count).min(prefix_length)).min(1.0),
        );
        rows
    }

    /// Multiplies the gaps between the sorted numbers in `column` by `factor`. Different numbers stay different.
    fn narrow_gaps(&self, rows: &mut [SyntheticRow], column: usize, factor: f64) {
        let values = &self.relation.sample.columns[column];
        let get_number = |row: &SyntheticRow| values.get_number(row.sources[column] as usize);
        let Some(steps) = *self.relation.get_derived(self.context, column, || values.find_resolution())
        else {
            return;
        };
        let mut previous = None;
        for row in rows.iter_mut().filter(|_| values.get_summary().is_none()) {
            let Some(number) = get_number(row).map(|number| (number * steps).round()) else { continue };
            let narrowed = previous.map_or(number, |(previous_number, previous_narrowed): (f64, f64)| {
                let gap = number - previous_number;
                previous_narrowed
                    + if gap == 0.0 { 0.0 } else { (gap.abs() * factor).round().max(1.0).copysign(gap) }
            });
            previous = Some((number, narrowed));
            row.replacement = Some((column, narrowed / steps));
        }
    }

    /// Appends `length` rows with the key of `row`, of which the first is `row` itself if it `is_new`.
    fn append_run(
        &mut self,
        model: &RunModel,
        row: u32,
        length: usize,
        is_new: bool,
        rows: &mut Vec<SyntheticRow>,
    ) {
        let class = model.null_classes.class_ids[model.groups.index.key_ids[row as usize]];
        let mut sources = vec![row; model.repeat_rates.len()];
        // Evenly spaced rows of the sample cover the branches of an `Expand` in turn.
        let start = if is_new { model.null_classes.find_quantile(class, row) } else { self.draw_quantile() };
        for index in 0..length {
            if index > 0 || !is_new {
                let other_row =
                    model.null_classes.draw_row(class, (start + index as f64 / length as f64).fract());
                let threshold = self.random.next_uniform();
                let changed_sources =
                    sources.iter_mut().zip(model.repeat_rates.iter()).filter(|(_, rate)| **rate <= threshold);
                changed_sources.for_each(|(source, _)| *source = other_row);
            }
            rows.push(SyntheticRow { sources: sources.clone(), replacement: None });
        }
    }

    /// Consecutive values are far apart, so that a row is not drawn twice before all others are.
    fn draw_quantile(&mut self) -> f64 {
        self.draw_count += 1;
        get_equidistributed_value(self.draw_count)
    }

    /// Appends `columns` of `row` to `output` as an `UnsafeRow`.
    pub fn write_row(&mut self, row: &SyntheticRow, columns: &[usize], output: &mut Vec<u8>) {
        let (sample, mut writer) = (&self.relation.sample, UnsafeRowWriter::new(output, columns.len()));
        let rounding_offset = self.random.next_uniform();
        for &index in columns {
            let (column, source) = (&sample.columns[index], row.sources[index] as usize);
            let mean_part_count = sample.infos[source].copy_count * self.shape.part_count;
            let part_count = (mean_part_count + rounding_offset).floor();
            let number = match (&column.content, column.get_number(source).filter(|_| part_count > 1.0)) {
                _ if column.is_null(source) => None,
                (Content::Summaries(summary), _) => {
                    let item_count =
                        self.random.round_stochastic(column.get_items(source).count / mean_part_count);
                    summary.write_field(item_count, MAX_SUMMARY_BYTES, &mut self.item_cursor, &mut writer);
                    continue;
                }
                (Content::Counts, Some(count)) => {
                    Some((self.random.round_stochastic(count / part_count) as f64).max(count.min(1.0)))
                }
                (Content::Sums(resolution), Some(sum)) => {
                    Some(round_number(sum / part_count * (0.5 + self.random.next_uniform()), *resolution))
                }
                _ => row.replacement.filter(|&(column, _)| column == index).map(|(_, number)| number),
            };
            let value =
                number.map_or(column.get_value(source), |number| create_number(number, &column.data_type));
            writer.write_value(value, &column.data_type);
        }
    }
}

fn sum_prefixes(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut sum = 0.0;
    Vec::from_iter(values.map(|value| {
        sum += value;
        sum
    }))
}

/// The index at `quantile` of the total, given the inclusive prefix `sums`.
fn find_quantile(sums: &[f64], quantile: f64) -> usize {
    sums.partition_point(|&sum| sum <= quantile * sums[sums.len() - 1]).min(sums.len() - 1)
}
