//! The assignment of a shuffled relation to partitions: pinned keys by Spark's hash or order, others by their fraction.

use std::ops::Range;
use std::sync::Arc;

use super::frequency::{TaskSplit, to_normal_score};
use super::relation::Relation;
use super::rows::Rows;
use super::strata::{RowTotals, Selection, sum_classes};
use super::task::TaskSample;
use crate::consumers::RowStats;
use crate::engine::model::statistics::random::get_equidistributed_value;
use crate::engine::model::statistics::{
    EstimatedMapOutput, RowStatistics, ShufflePartitions, replay_range_bounds, sample_range_widths,
};
use crate::plan::stage::{Partitioning, PlanNode, ShuffleSlice};
use crate::row::expression::SortOrder;
use crate::row::hash::hash_to_partition;
use crate::row::{RangeSampler, RowBatch};

/// With more ranges, the sample cannot locate Spark's real bounds more precisely than they vary.
const MAX_REPLAYED_PARTITION_COUNT: u32 = 100;

/// The partitions of a completed shuffle.
pub struct SampledPartitions {
    /// All rows.
    sample: TaskSample,
    /// Their number and uncompressed size, as the map tasks wrote them.
    row_stats: RowStats,
    /// For each boundary between partitions, the fraction of the unpinned rows before it.
    unpinned_fractions: Vec<f64>,
    unpinned_totals: RowTotals,
    /// `(partition, pin)` in ascending order, and the prefix sums of their totals.
    pins: Vec<(u32, u32)>,
    pin_sums: Vec<RowTotals>,
    /// The prefix sums of the map tasks' records and stored bytes.
    map_sums: Vec<RowStats>,
}

/// A pinned key, and the fractions of the sorted rows before and after it.
struct KeyInterval {
    pin: u32,
    fractions: Range<f64>,
}

impl TaskSample {
    /// The rows after a shuffle by `keys`, or a round-robin one.
    fn shuffle_rows(&self, keys: Option<&[usize]>) -> Self {
        let relation = self.relation.shuffle_rows(&self.context, keys);
        Self::new(
            &self.context,
            Arc::clone(&relation),
            Selection::all_rows(&relation),
            TaskSplit::SINGLE_TASK,
        )
    }

    /// For each range partition but the last, the fraction of these rows up to its end. `root` computes the rows.
    pub fn sample_range_bounds(
        &self,
        root: &PlanNode,
        order: &[SortOrder<usize>],
        partition_count: u32,
        sampler: RangeSampler,
    ) -> Vec<f64> {
        let shuffled = self.shuffle_rows(Some(&list_order_columns(order)));
        let is_replayed = partition_count <= MAX_REPLAYED_PARTITION_COUNT;
        if let Some(bounds) =
            is_replayed.then(|| replay_range_bounds(root, order, partition_count, sampler)).flatten()
        {
            return shuffled.locate_bounds(order, &bounds);
        }
        let intervals = shuffled.list_key_intervals(order);
        let sample_count = (sampler.samples_per_input as f64 * f64::from(root.partition_count()))
            .min(self.rows.total.count as f64);
        let widths = sample_range_widths(partition_count.min(sample_count as u32), sample_count, 0);
        let total_width: f64 = widths.iter().sum();
        let (mut bounds, mut target) = (Vec::new(), 0.0);
        // No key is split, and after a hot key the bounds advance by one sample until they reach their targets again.
        for width in &widths[..widths.len().saturating_sub(1)] {
            target += width / total_width;
            let fraction = f64::max(target, bounds.last().unwrap_or(&0.0) + 1.0 / sample_count);
            if fraction > 1.0 {
                break;
            }
            let interval =
                intervals.get(intervals.partition_point(|interval| interval.fractions.end < fraction));
            bounds.push(
                interval
                    .filter(|interval| interval.fractions.start < fraction)
                    .map_or(fraction, |interval| interval.fractions.end),
            );
        }
        bounds
    }

    /// The fraction of the rows up to each of `bounds`, which are rows of the columns of `order`.
    fn locate_bounds(&self, order: &[SortOrder<usize>], bounds: &[Vec<u8>]) -> Vec<f64> {
        let (sample, mut batch) = (&self.relation.sample, RowBatch::default());
        bounds.iter().for_each(|bound| batch.push(bound));
        let data_types =
            Vec::from_iter(order.iter().map(|order| sample.columns[order.column].data_type.clone()));
        let keys = Rows::concat(&[
            sample.select_columns(&list_order_columns(order)),
            Rows { columns: Rows::read_columns(&batch, &data_types), infos: Vec::new() },
        ]);
        let key_order = Vec::from_iter(
            order.iter().enumerate().map(|(column, order)| SortOrder { column, ..order.clone() }),
        );
        let (sorted_rows, mut fraction) = (self.relation.get_sorted_rows(&self.context, order), 0.0);
        let mut rows = sorted_rows.iter().map(|&row| row as usize).peekable();
        let locate_bound = |bound: usize| {
            while let Some(row) =
                rows.next_if(|&row| keys.compare_rows(&key_order, |_| [row, sample.len() + bound]).is_le())
            {
                fraction += sample.infos[row].weight / self.relation.row_count;
            }
            fraction
        };
        (0..bounds.len()).map(locate_bound).collect()
    }

    fn list_key_intervals(&self, order: &[SortOrder<usize>]) -> Vec<KeyInterval> {
        let relation: &Relation = &self.relation;
        let (mut intervals, mut end) = (Vec::<KeyInterval>::new(), 0.0);
        for &row in relation.get_sorted_rows(&self.context, order).iter() {
            let (info, start) = (relation.sample.infos[row as usize], end);
            end += info.weight / relation.row_count;
            match intervals.last_mut() {
                _ if !relation.is_pinned(row as usize) => {}
                Some(interval) if interval.pin == info.location && interval.fractions.end == start => {
                    interval.fractions.end = end
                }
                _ => intervals.push(KeyInterval { pin: info.location, fractions: start..end }),
            }
        }
        intervals
    }

    /// The relative sizes that a random hash gives to the unpinned rows of `partition_count` partitions.
    /// `input` has the same rows before the shuffle by `keys`.
    fn list_hash_weights(&self, input: &Self, keys: &[usize], partition_count: u32) -> Vec<f64> {
        let groups = input.relation.get_groups(&self.context, keys);
        let (mut row_count, mut squared_count) = (0.0, 0.0);
        for (key, group) in groups.index.keys.iter().zip(&groups.groups) {
            if !self.relation.is_pinned(key.rows[0] as usize) {
                row_count += key.weight;
                squared_count += key.weight * group.frequency.size;
            }
        }
        let variance = (f64::from(partition_count - 1) * squared_count / (row_count * row_count)).max(0.0);
        let deviation = libm::log1p(variance).sqrt();
        (1..=partition_count)
            .map(|index| libm::exp(deviation * to_normal_score(get_equidistributed_value(index.into()))))
            .collect()
    }
}

fn list_order_columns(order: &[SortOrder<usize>]) -> Vec<usize> {
    order.iter().map(|order| order.column).collect()
}

impl SampledPartitions {
    /// `input` is the rows of all `maps`. `range_bounds` is from [`TaskSample::sample_range_bounds`], if it applies.
    pub fn new(
        input: &TaskSample,
        maps: &[EstimatedMapOutput],
        partitioning: &Partitioning,
        range_bounds: &[f64],
    ) -> Self {
        let partition_count = partitioning.partition_count();
        let even_weights = || vec![1.0; partition_count as usize];
        let (sample, mut pins, weights) = match partitioning {
            Partitioning::Single => (input.shuffle_rows(Some(&[])), Vec::new(), even_weights()),
            Partitioning::RoundRobin { .. } => (input.shuffle_rows(None), Vec::new(), even_weights()),
            Partitioning::Hash { keys, .. } => {
                let sample = input.shuffle_rows(Some(keys));
                let pins = sample
                    .selection
                    .pins
                    .iter()
                    .map(|&pin| (hash_to_partition(pin, partition_count), pin))
                    .collect();
                let weights = sample.list_hash_weights(input, keys, partition_count);
                (sample, pins, weights)
            }
            Partitioning::Range { order, .. } => {
                let sample = input.shuffle_rows(Some(&list_order_columns(order)));
                let bounds =
                    Vec::from_iter([0.0].into_iter().chain(range_bounds.iter().copied()).chain([1.0]));
                let mut weights = Vec::from_iter(bounds.windows(2).map(|bounds| bounds[1] - bounds[0]));
                let mut pins = Vec::new();
                for KeyInterval { pin, fractions } in sample.list_key_intervals(order) {
                    let partition = range_bounds
                        .partition_point(|&bound| bound < fractions.start.midpoint(fractions.end));
                    weights[partition] -= fractions.end - fractions.start;
                    pins.push((partition as u32, pin));
                }
                // Two keys can have the same hash.
                pins.sort_unstable_by_key(|&(partition, pin)| (pin, partition));
                pins.dedup_by_key(|(_, pin)| *pin);
                (sample, pins, weights.into_iter().map(|weight| weight.max(1e-12)).collect())
            }
        };
        pins.sort_unstable();

        let strata = sample.relation.get_size_strata(&sample.context);
        let mut pin_sums = vec![RowTotals::default()];
        for (_, pin) in &pins {
            let mut sum = pin_sums[pin_sums.len() - 1];
            sum += strata.pinned.get(pin).map(sum_classes).unwrap_or_default();
            pin_sums.push(sum);
        }
        let total_weight: f64 = weights.iter().sum();
        let mut unpinned_fractions = vec![0.0];
        for weight in weights {
            unpinned_fractions.push(unpinned_fractions[unpinned_fractions.len() - 1] + weight / total_weight);
        }
        let mut map_sums = vec![RowStats::default()];
        for map in maps {
            let mut sum = map_sums[map_sums.len() - 1];
            sum += RowStats { count: map.rows.count, bytes: map.stored_bytes };
            map_sums.push(sum);
        }
        let mut row_stats = RowStats::default();
        maps.iter().for_each(|map| row_stats += map.rows);
        Self {
            sample,
            row_stats,
            unpinned_fractions,
            unpinned_totals: sum_classes(&strata.unpinned),
            pins,
            pin_sums,
            map_sums,
        }
    }

    /// The index in `pins` of the first pin of `partition`.
    fn find_first_pin(&self, partition: u32) -> usize {
        self.pins.partition_point(|&(pin_partition, _)| pin_partition < partition)
    }

    /// The fractions of the records and of the bytes in the partitions `0..partition`.
    fn get_fractions_before(&self, partition: u32) -> RowTotals {
        let [before, total] = [partition, self.partition_count()].map(|partition| {
            let mut totals = self.unpinned_totals.scale_by(self.unpinned_fractions[partition as usize]);
            totals += self.pin_sums[self.find_first_pin(partition)];
            totals
        });
        let count = (before.count / total.count).max(0.0);
        RowTotals { count, bytes: if total.bytes > 0.0 { before.bytes / total.bytes } else { count } }
    }

    /// The records and stored bytes of a slice. Rounding prefix sums instead of each slice keeps the totals exact.
    fn measure_slice(&self, maps: &Range<u32>, partitions: &Range<u32>) -> RowStats {
        let total = self.map_sums[maps.end as usize].subtract(self.map_sums[maps.start as usize]);
        let [start, end] = [partitions.start, partitions.end].map(|partition| {
            let fractions = self.get_fractions_before(partition);
            let count = (fractions.count * total.count as f64).round() as u64;
            RowStats { count, bytes: (fractions.bytes * total.bytes as f64).round() as u64 }
        });
        Some(end.subtract(start)).filter(|stats| stats.count > 0).unwrap_or_default()
    }

    fn count_maps(&self) -> u32 {
        self.map_sums.len() as u32 - 1
    }
}

impl ShufflePartitions for SampledPartitions {
    fn partition_count(&self) -> u32 {
        self.unpinned_fractions.len() as u32 - 1
    }

    fn measure_partition(&self, partition: u32) -> RowStats {
        self.measure_slice(&(0..self.count_maps()), &(partition..partition + 1))
    }

    fn list_block_bytes(&self, partition: u32) -> Vec<u64> {
        (0..self.count_maps())
            .map(|map| self.measure_slice(&(map..map + 1), &(partition..partition + 1)).bytes)
            .collect()
    }

    fn read_slice(&self, slice: &ShuffleSlice, task_count: u32) -> (RowStatistics, RowStats) {
        let ShuffleSlice { map_range: maps, partition_range: partitions } = slice;
        let (fetch_stats, all_rows) = (self.measure_slice(maps, partitions), self.row_stats);
        let map_records = self.map_sums[maps.end as usize].count - self.map_sums[maps.start as usize].count;
        let input_fraction =
            if map_records == all_rows.count { 1.0 } else { map_records as f64 / all_rows.count as f64 };
        let mut pins = Vec::from_iter(
            self.pins[self.find_first_pin(partitions.start)..self.find_first_pin(partitions.end)]
                .iter()
                .map(|&(_, pin)| pin),
        );
        pins.sort_unstable();
        let unit_fraction = self.unpinned_fractions[partitions.end as usize]
            - self.unpinned_fractions[partitions.start as usize];
        let selection = Selection { unit_fraction, pins: pins.into(), input_fraction };

        // A local read divides the rows by map task. A slice of one skewed partition is not typical of its stage.
        let is_local_read = maps.len() == 1 && partitions.len() > 1;
        let range_count = f64::from(if is_local_read { self.count_maps().min(task_count) } else { 1 });
        let split = TaskSplit { unit_set_count: (f64::from(task_count) / range_count).max(1.0), range_count };
        let [start, end] =
            [partitions.start, partitions.end].map(|partition| self.get_fractions_before(partition));
        let totals = RowTotals {
            count: (end.count - start.count) * all_rows.count as f64,
            bytes: (end.bytes - start.bytes) * all_rows.bytes as f64,
        };
        let totals = totals.scale_by((fetch_stats.count as f64 / totals.count).max(0.0));
        let sample =
            TaskSample::new(&self.sample.context, Arc::clone(&self.sample.relation), selection, split);
        (RowStatistics::Sampled(sample.with_totals(totals, maps.len() as u64)), fetch_stats)
    }
}
