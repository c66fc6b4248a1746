//! The operators that keep the first rows: of a relation, or of each of its groups.

use std::sync::Arc;

use super::context::Context;
use super::frequency::{GroupFrequency, TaskSplit};
use super::groups::sort_columns;
use super::relation::{Operator, Properties, Relation};
use super::rows::Probes;
use crate::plan::stage::RankKind;
use crate::row::expression::SortOrder;

/// A limit keeps at least this many sampled rows, so that no row represents many different ones.
const MIN_LIMIT_ROWS: u64 = 4096;

struct Limit {
    input: Arc<Relation>,
}

/// The parameters of `PhysicalOperator::GroupLimit`.
#[derive(Clone, Debug)]
pub struct GroupLimitOptions {
    pub keys: Vec<usize>,
    pub order: Vec<SortOrder<usize>>,
    pub rank: RankKind,
    pub row_count: u64,
}

struct GroupLimit {
    input: Arc<Relation>,
    options: GroupLimitOptions,
    split: TaskSplit,
    /// For each sampled row in order, the fraction of the rows that tie with it. Empty if ties do not matter.
    tie_fractions: Vec<f64>,
}

impl Relation {
    /// The first `row_count` rows in `order`.
    pub fn limit_rows(
        self: &Arc<Self>,
        context: &Context,
        order: &[SortOrder<usize>],
        row_count: u64,
    ) -> Arc<Self> {
        if self.row_count <= row_count as f64 {
            return Arc::clone(self);
        }
        context.get_relation(&("limit", self.id, order, row_count), |id| {
            let mut remaining_count = row_count as f64;
            let is_kept = |&(index, &row): &(u64, &u32)| {
                let is_kept = remaining_count >= 0.5 || index < MIN_LIMIT_ROWS;
                remaining_count -= self.sample.infos[row as usize].weight;
                is_kept && index < row_count
            };
            let sorted_rows = self.get_sorted_rows(context, order);
            let rows = Vec::from_iter((0..).zip(sorted_rows.iter()).take_while(is_kept).map(|(_, &row)| row));
            let mut sample = self.sample.gather(&rows);
            let is_complete = rows.len() as u64 == row_count;
            sample.infos.iter_mut().filter(|_| is_complete).for_each(|info| info.weight = 1.0);
            sample.normalize_weights(row_count as f64);
            let properties =
                Properties { is_exact: is_complete, is_complete, ..self.properties.to_inexact() };
            Self::new(id, Box::new(Limit { input: Arc::clone(self) }), sample, properties)
        })
    }

    /// The rows of each group whose rank is within the limit, in each task of `split`.
    pub fn limit_groups(
        self: &Arc<Self>,
        context: &Context,
        options: &GroupLimitOptions,
        split: TaskSplit,
    ) -> Arc<Self> {
        let split = self.simplify_split(context, &options.keys, split);
        context.get_relation(&("group limit", self.id, options, split), |id| {
            let mut limit = GroupLimit {
                input: Arc::clone(self),
                options: options.clone(),
                split,
                tie_fractions: Vec::new(),
            };
            if options.rank == RankKind::RowNumber {
                let sample = self.sample.scale_weights(&limit.list_kept_fractions(context));
                return Self::new(id, Box::new(limit), sample, self.properties.to_inexact());
            }
            let order_columns = Vec::from_iter(options.order.iter().map(|order| order.column));
            let (ties, sorted_rows) =
                (self.get_groups(context, &order_columns), self.get_sorted_rows(context, &options.order));
            let get_tie_fraction =
                |&row: &u32| ties.get_group(row as usize).frequency.row_count() / self.row_count;
            limit.tie_fractions = sorted_rows.iter().map(get_tie_fraction).collect();
            let fractions = limit.list_kept_fractions(context);

            // The kept rows have the leading values, which decide the ties in a later phase if they are frequent.
            let mut order_rows = Vec::from_iter(0..sorted_rows.len() as u32);
            for (position, &row) in sorted_rows.iter().enumerate() {
                let leading_row = sorted_rows[(position as f64 * fractions[row as usize]) as usize];
                if ties.index.keys[ties.index.key_ids[leading_row as usize]].is_frequent() {
                    order_rows[row as usize] = leading_row;
                }
            }
            let mut sample = self.sample.clone();
            for &column in order_columns.iter().filter(|column| !options.keys.contains(column)) {
                sample.columns[column] = self.sample.columns[column].gather(&order_rows);
            }
            Self::new(id, Box::new(limit), sample.scale_weights(&fractions), self.properties.to_inexact())
        })
    }
}

impl Operator for Limit {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        relation.count_exact_rows(context, probes).unwrap_or_else(|| {
            let frequencies = self.input.count_rows(context, probes.map_columns(Some)).into_iter();
            let frequencies =
                frequencies.map(|frequency| frequency.keep_rows(relation.row_count / self.input.row_count));
            relation.reconcile_frequencies(context, probes, frequencies.collect())
        })
    }
}

impl GroupLimit {
    /// The rows that remain of one group.
    fn limit_group(&self, frequency: GroupFrequency) -> GroupFrequency {
        let task_count = self.split.count_tasks(&frequency);
        let (size, limit) = (frequency.size / task_count, self.options.row_count as f64);
        let middle_position = (limit / size).min(1.0) / 2.0 * self.tie_fractions.len() as f64;
        let tie_count =
            self.tie_fractions.get(middle_position as usize).map_or(0.0, |fraction| size * fraction);
        let limit = match self.options.rank {
            RankKind::DenseRank if tie_count > 0.0 => limit * tie_count / -libm::expm1(-tie_count),
            _ => tie_count.max(limit + tie_count / 2.0),
        };
        let size = task_count * GroupFrequency { size, ..frequency }.estimate_limited_size(limit.max(1.0));
        GroupFrequency { size, max_size: frequency.max_size.min(task_count * limit).max(size), ..frequency }
    }

    /// For each sampled input row, the probability that it remains.
    fn list_kept_fractions(&self, context: &Context) -> Vec<f64> {
        let groups = self.input.get_groups(context, &self.options.keys);
        let fractions = groups
            .groups
            .iter()
            .map(|group| (self.limit_group(group.frequency).size / group.frequency.size).min(1.0));
        let fractions = Vec::from_iter(fractions);
        groups.index.key_ids.iter().map(|&id| fractions[id]).collect()
    }
}

impl Operator for GroupLimit {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        let frequencies = self.input.count_rows(context, probes.map_columns(Some));
        if probes.columns == sort_columns(&self.options.keys) {
            return frequencies.into_iter().map(|frequency| self.limit_group(frequency)).collect();
        }
        let row_fractions = self.list_kept_fractions(context);
        let fractions = self.input.average_by_key(context, probes, &frequencies, |row| row_fractions[row]);
        let frequencies =
            frequencies.into_iter().zip(fractions).map(|(frequency, fraction)| frequency.keep_rows(fraction));
        relation.reconcile_frequencies(context, probes, frequencies.collect())
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        self.input.list_repeat_rates(context, keys)
    }
}
