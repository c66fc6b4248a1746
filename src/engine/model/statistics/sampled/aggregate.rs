//! An aggregate in any phase.

use std::sync::Arc;

use super::accumulate::{GroupAccumulator, Members, mask_argument};
use super::column::Column;
use super::context::Context;
use super::frequency::{GroupFrequency, TaskSplit};
use super::generated::ColumnOrigin;
use super::relation::{Operator, Properties, Relation};
use super::rows::{Probes, RowInfo, Rows};
use crate::engine::model::statistics::random::get_equidistributed_value;
use crate::plan::stage::Aggregate;
use crate::row::ArithmeticError;

struct Grouping {
    input: Arc<Relation>,
    keys: Vec<usize>,
    split: TaskSplit,
    /// For each column, whether it holds summaries.
    summary_flags: Vec<bool>,
}

impl Relation {
    /// One row for each sampled key of [`Self::get_groups`], with a copy in each task of `split` that has the
    /// group. The columns are the keys, then for each call its buffer fields and also its result.
    pub fn aggregate_rows(
        self: &Arc<Self>,
        context: &Context,
        aggregate: &Aggregate,
        split: TaskSplit,
    ) -> Arc<Self> {
        let Aggregate { keys, functions, .. } = aggregate;
        let split = self.simplify_split(context, keys, split);
        context.get_relation(&("aggregate", self.id, keys, functions, split), |id| {
            let groups = self.get_groups(context, keys);
            let (mut members, mut infos) = (Vec::new(), Vec::new());
            for (index, (key, group)) in (0..).zip(groups.index.keys.iter().zip(&groups.groups)) {
                let size = group.frequency.draw_size(get_equidistributed_value(index));
                members.push(Members::draw(&self.sample, &groups, &key.rows, size));
                let copy_count =
                    if keys.is_empty() { split.task_count() } else { split.count_tasks(&group.frequency) };
                infos.push(RowInfo {
                    weight: group.weight * copy_count,
                    copy_count,
                    ..self.sample.infos[key.rows[0] as usize]
                });
            }
            if keys.is_empty() && members.is_empty() {
                members.push(Members::NONE);
                infos.push(RowInfo {
                    copy_count: split.task_count(),
                    ..RowInfo::new(split.task_count(), 0, 0)
                });
            }

            let first_rows = groups.index.list_first_rows();
            let mut columns =
                Vec::from_iter(keys.iter().map(|&key| self.sample.columns[key].gather(&first_rows)));
            let accumulator = GroupAccumulator { context, input: self, groups: &groups, members: &members };
            let mut error = self.properties.error;
            for call in functions {
                let accumulated = accumulator.accumulate_call(call);
                error = (error.or_else(|| self.sample.evaluate(&mask_argument(call), context.is_ansi).1))
                    .or((accumulated.has_overflow && context.is_ansi).then_some(ArithmeticError::Overflow));
                columns.extend(accumulated.buffers.into_iter().chain([accumulated.result]));
            }
            let is_complete =
                split == TaskSplit::SINGLE_TASK && groups.groups.iter().all(|group| group.is_certain);
            let properties =
                Properties { is_exact: is_complete, is_complete, error, ..self.properties.to_inexact() };
            let summary_flags =
                columns.iter().map(|column: &Column| column.get_summary().is_some()).collect();
            let grouping = Grouping { input: Arc::clone(self), keys: keys.clone(), split, summary_flags };
            Self::new(id, Box::new(grouping), Rows { columns, infos }, properties)
        })
    }

    /// `split`, or a single task if that has the same groups by `keys`, so that more runs share a relation.
    pub fn simplify_split(&self, context: &Context, keys: &[usize], split: TaskSplit) -> TaskSplit {
        let is_partitioned = self.get_derived(context, ("is partitioned", keys), || {
            self.get_groups(context, keys)
                .groups
                .iter()
                .all(|group| group.frequency.unit_count() < 1.0 + 1e-6)
        });
        if *is_partitioned && split.range_count == 1.0 && !keys.is_empty() {
            TaskSplit::SINGLE_TASK
        } else {
            split
        }
    }
}

impl Grouping {
    /// The groups whose first keys are `probes`: the rows of the input, times the mean groups per row.
    fn count_partial_keys(
        &self,
        context: &Context,
        relation: &Relation,
        probes: &Probes,
    ) -> Vec<GroupFrequency> {
        let input_probes = || probes.map_columns(|column| Some(self.keys[column]));
        let frequencies = self.input.count_rows(context, input_probes());
        let groups = self.input.get_groups(context, &self.keys);
        let get_ratio = |row: usize| {
            relation.sample.infos[groups.index.key_ids[row]].copy_count / groups.get_group(row).frequency.size
        };
        let ratios = self.input.average_by_key(context, &input_probes(), &frequencies, get_ratio);
        let presences = self.input.average_by_key(context, &input_probes(), &frequencies, |row| {
            get_ratio(row) * groups.get_group(row).frequency.presence
        });
        let count_groups = |((frequency, ratio), presence): ((GroupFrequency, f64), f64)| {
            let size = (frequency.size * ratio).max(1.0);
            // Each possible group is a trial, and their number varies no more than that of the rows.
            let trial_count = size * ratio * frequency.presence / presence;
            let max_size = trial_count.min(frequency.max_size * ratio).max(size);
            GroupFrequency { size, max_size, ..GroupFrequency::single_row(frequency.presence) }
                .with_unit_count(frequency.unit_count())
        };
        frequencies.into_iter().zip(ratios).zip(presences).map(count_groups).collect()
    }

    fn count_groups(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        let key_count = self.keys.len();
        let key_probes = probes.map_columns(|column| (column < key_count).then_some(column));
        let frequencies = if key_probes.columns.is_empty() {
            vec![GroupFrequency::exact(relation.row_count); probes.key_count()]
        } else if key_probes.columns.len() < key_count {
            self.count_partial_keys(context, relation, &key_probes)
        } else {
            let copy_group = |frequency: GroupFrequency| {
                let copy_count = self.split.count_tasks(&frequency);
                let group = GroupFrequency::single_row(frequency.presence).repeat_rows(copy_count);
                group.assign_to_tasks(copy_count, self.split.task_count())
            };
            let input_probes = key_probes.map_columns(|column| Some(self.keys[column]));
            self.input.count_rows(context, input_probes).into_iter().map(copy_group).collect()
        };
        relation.restrict_frequencies(
            context,
            &probes.map_columns(|column| (column >= key_count).then_some(column)),
            frequencies,
        )
    }
}

impl Operator for Grouping {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        relation.count_exact_rows(context, probes).unwrap_or_else(|| {
            // Each later phase of the aggregate requests the same keys.
            let request = (&probes.columns, probes.hash_keys());
            relation.get_derived(context, request, || self.count_groups(context, relation, probes)).to_vec()
        })
    }

    fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        let mut origin = self.input.trace_column(*self.keys.get(column)?)?;
        (origin.is_row_wise, origin.is_grouped) = (false, true);
        Some(origin)
    }

    /// The copies of a group have summaries of one size.
    fn list_repeat_rates(&self, _: &Context, keys: &[usize]) -> Vec<f64> {
        let is_one_group = (0..self.keys.len()).all(|key| keys.contains(&key));
        self.summary_flags.iter().map(|&is_summary| f64::from(is_summary && is_one_group)).collect()
    }
}
