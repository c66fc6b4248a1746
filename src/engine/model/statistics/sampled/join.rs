//! Every kind of join, composed of the pairs with equal keys and the rows that have or lack a match.

use std::sync::Arc;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::generated::ColumnOrigin;
use super::matches::{JoinInput, MatchTable, pair_rows};
use super::relation::{Extent, Operator, Relation, Visitor};
use super::restriction::MAX_SELECTIVE_FRACTION;
use super::rows::{Probes, Rows};
use super::sampler::{MAX_SAMPLE_ROWS, RowSampler};
use super::union::UnionKind;
use crate::plan::stage::{Join, JoinKind, JoinSide};
use crate::row::expression::Expression;

/// A condition is tested on about this many pairs to find the rows with a match, and on at least this many per row.
const TESTED_PAIR_COUNT: f64 = 2e6;
const MIN_TESTED_MATCHES: f64 = 8.0;

/// The rows of one side that have a match, or those that have none.
#[derive(Clone)]
struct Subset {
    input: JoinInput,
    other: JoinInput,
    matches: Arc<MatchTable>,
    /// On the columns of `input`, then those of `other`.
    condition: Option<Expression<usize>>,
    keeps_matched_rows: bool,
    /// Whether the sample derives from the keys of `other`, and not from the sample of `input`.
    is_sampled_by_key: bool,
}

impl Relation {
    /// Joins the left and the right of `relations`. The output stays in the tasks of `streamed_side`.
    pub fn join_rows(
        context: &Context,
        relations: [&Arc<Self>; 2],
        join: &Join,
        streamed_side: JoinSide,
        is_partitioned: bool,
    ) -> Arc<Self> {
        context.get_relation(
            &("join", relations.map(|relation| relation.id), join, streamed_side, is_partitioned),
            |_| {
                let create_input = |side: usize, keys: &[usize]| JoinInput {
                    relation: Arc::clone(relations[side]),
                    keys: keys.to_vec(),
                };
                let inputs = [create_input(0, &join.left_keys), create_input(1, &join.right_keys)];
                let widths = relations.map(|relation| relation.sample.columns.len());
                // The index of a column in rows that start with those of `first_side`.
                let get_index = |&(side, column): &(JoinSide, usize), first_side: JoinSide| {
                    if side == first_side { column } else { widths[first_side as usize] + column }
                };
                let bind_condition = |first_side: JoinSide| {
                    join.condition
                        .as_ref()
                        .map(|condition| condition.map_columns(&mut |column| get_index(column, first_side)))
                };
                let select_rows = |side: JoinSide, keeps_matched_rows: bool| {
                    let [input, other] = [side, side.opposite()].map(|side| &inputs[side as usize]);
                    create_subset(context, input, other, bind_condition(side), keeps_matched_rows)
                };
                let output =
                    Vec::from_iter(join.output.iter().map(|column| get_index(column, JoinSide::Left)));
                if join.join_type.is_semi_or_anti() {
                    return select_rows(JoinSide::Left, join.join_type == JoinKind::LeftSemi)
                        .select_columns(context, &output);
                }

                let mut pairs = Self::pair_rows(context, &inputs, streamed_side, is_partitioned);
                if let Some(condition) = bind_condition(JoinSide::Left) {
                    pairs = pairs.filter_rows(context, &condition);
                }
                let (mut parts, mut preserved_inputs) = (vec![(Arc::clone(&pairs), 1.0)], Vec::new());
                for side in
                    JoinSide::BOTH.into_iter().filter(|&side| join.join_type.keeps_unmatched_rows(side))
                {
                    let start = get_index(&(side, 0), JoinSide::Left);
                    let columns = start..start + widths[side as usize];
                    let padded_columns = pairs.sample.columns.iter().enumerate().map(|(index, column)| {
                        if columns.contains(&index) {
                            Expression::Column(index - start)
                        } else {
                            Expression::null(column.data_type.clone())
                        }
                    });
                    parts.push((
                        select_rows(side, false).project_rows(context, &Vec::from_iter(padded_columns)),
                        1.0,
                    ));
                    preserved_inputs.push((Arc::clone(relations[side as usize]), columns));
                }
                Self::unite_rows(context, &parts, UnionKind::OuterJoin(preserved_inputs))
                    .select_columns(context, &output)
            },
        )
    }
}

fn create_subset(
    context: &Context,
    input: &JoinInput,
    other: &JoinInput,
    condition: Option<Expression<usize>>,
    keeps_matched_rows: bool,
) -> Arc<Relation> {
    let inputs = [input, other].map(|input| (input.relation.id, &input.keys));
    context.get_relation(&("subset", inputs, &condition, keeps_matched_rows), |id| {
        let matches = input.get_matches(context, other);
        let properties = &input.relation.properties;
        let mut properties = if matches.has_all_keys { properties.clone() } else { properties.to_inexact() };
        properties.error = properties.error.or(other.relation.properties.error);
        let subset = Subset {
            input: input.clone(),
            other: other.clone(),
            matches,
            condition: condition.clone(),
            keeps_matched_rows,
            is_sampled_by_key: false,
        };
        let relation = Relation::from_stream(context, id, Box::new(subset.clone()), properties);
        if keeps_matched_rows
            && condition.is_none()
            && !input.keys.is_empty()
            && !input.relation.properties.is_exact
            && relation.row_count < MAX_SELECTIVE_FRACTION * input.relation.row_count
            && let Some(sample) = sample_matched_rows(context, input, other, relation.sample.len().max(1))
        {
            let subset = Subset { is_sampled_by_key: true, ..subset };
            return Relation::new(id, Box::new(subset), sample, relation.properties.clone());
        }
        relation
    })
}

/// Samples the rows of `input` that have a match, by looking up the sampled keys of `other`. `None` if fewer than
/// `min_key_count` of those occur in `input`.
fn sample_matched_rows(
    context: &Context,
    input: &JoinInput,
    other: &JoinInput,
    min_key_count: usize,
) -> Option<Rows> {
    if input.relation.sample.is_empty() || other.relation.sample.len() < min_key_count {
        return None;
    }
    let groups = other.relation.get_groups(context, &other.keys);
    let key_rows = other.relation.sample.gather(&groups.index.list_first_rows());
    let table = other.get_matches(context, input);
    let matches = table.find_matches(&key_rows, &other.keys);
    if matches.iter().flatten().count() < min_key_count {
        return None;
    }
    let mut sampler = RowSampler::new(MAX_SAMPLE_ROWS);
    pair_rows(&key_rows, &matches, usize::MAX, &mut |pairs| {
        let mut rows = table.rows.gather(&pairs.matching_rows);
        for ((info, &key), factor) in rows.infos.iter_mut().zip(&pairs.probing_rows).zip(&pairs.factors) {
            info.weight = groups.groups[key as usize].weight * factor;
        }
        sampler.add_rows(rows);
    });
    Some(sampler.finish().0)
}

impl Subset {
    fn select_rows(&self, context: &Context, rows: &Rows, total_row_count: f64) -> Rows {
        let matches = self.matches.find_matches(rows, &self.input.keys);
        let mut is_satisfied = vec![self.condition.is_none(); rows.len()];
        if let Some(condition) = &self.condition {
            let max_match_count = (TESTED_PAIR_COUNT / total_row_count).max(MIN_TESTED_MATCHES) as usize;
            pair_rows(rows, &matches, max_match_count, &mut |pairs| {
                let mut joined_rows = rows.gather(&pairs.probing_rows);
                joined_rows.columns.extend(self.matches.rows.gather(&pairs.matching_rows).columns);
                for (&row, result) in
                    pairs.probing_rows.iter().zip(joined_rows.test_condition(condition, context.is_ansi))
                {
                    is_satisfied[row as usize] |= result > 0.0;
                }
            });
        }
        let presences = matches.iter().zip(is_satisfied).map(|(matches, is_satisfied)| {
            self.get_kept_fraction(matches.filter(|_| is_satisfied).map_or(0.0, |matches| matches.presence))
        });
        rows.scale_weights(&Vec::from_iter(presences))
    }

    fn get_kept_fraction(&self, match_probability: f64) -> f64 {
        let probability = if match_probability > 1.0 - 1e-9 { 1.0 } else { match_probability };
        if self.keeps_matched_rows { probability } else { 1.0 - probability }
    }
}

impl Operator for Subset {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        if let Some(frequencies) = relation.count_exact_rows(context, probes) {
            return frequencies;
        }
        let JoinInput { relation: input, keys } = &self.input;
        let mut frequencies = input.count_rows(context, probes.map_columns(Some));
        let fraction = (relation.row_count / input.row_count).min(1.0);
        let Some(key_values) = keys.iter().map(|&key| probes.get_values(key).cloned()).collect::<Option<_>>()
        else {
            frequencies.iter_mut().for_each(|frequency| *frequency = frequency.keep_rows(fraction));
            return relation.reconcile_frequencies(context, probes, frequencies);
        };
        let key_values = probes.values.with_columns(key_values);
        let key_columns = key_values.list_columns();
        let mut matches = self
            .other
            .relation
            .count_rows(context, Probes::from_rows(&key_values, &key_columns, &self.other.keys));
        self.input.correlate_frequencies(&self.other, &key_values, &mut matches);

        // The fraction of the rows with a matching key for which a match also satisfies the condition.
        let sample_matches = input.sample.infos.iter().zip(self.matches.find_matches(&input.sample, keys));
        let keyed_count: f64 =
            sample_matches.filter_map(|(info, matches)| Some(info.weight * matches?.presence)).sum();
        let selectivity = (self.get_kept_fraction(fraction) * input.row_count / keyed_count).min(1.0);
        let row_fraction = self.get_kept_fraction(if self.condition.is_some() { selectivity } else { 1.0 });
        for (probe, (frequency, matches)) in frequencies.iter_mut().zip(matches).enumerate() {
            let presence = matches.presence * f64::from(key_values.get_null_mask(&key_columns, probe) == 0);
            let keyed = frequency.keep_rows(row_fraction).keep_group(presence);
            let unkeyed = frequency.keep_group(f64::from(!self.keeps_matched_rows) * (1.0 - presence));
            let (presence, row_count) =
                (keyed.presence + unkeyed.presence, keyed.row_count() + unkeyed.row_count());
            let likelier = if keyed.presence > unkeyed.presence { keyed } else { unkeyed };
            *frequency = if presence > 0.0 {
                GroupFrequency { presence, size: row_count / presence, ..likelier }
            } else {
                frequency.keep_group(0.0)
            };
        }
        relation.reconcile_frequencies(context, probes, frequencies)
    }

    fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        if self.is_sampled_by_key {
            return false;
        }
        let relation = &self.input.relation;
        let (extent, row_count) = match extent {
            Extent::All => (extent, relation.row_count),
            Extent::Extended(factor) if self.matches.has_all_keys => {
                (extent, (factor * relation.sample.len()) as f64)
            }
            _ => (Extent::Sample, relation.sample.len() as f64),
        };
        relation.stream_rows(context, extent, &mut |rows| visit(self.select_rows(context, &rows, row_count)));
        true
    }

    fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        let mut origin = self.input.relation.trace_column(column)?;
        origin.is_row_wise = false;
        Some(origin)
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        self.input.relation.list_repeat_rates(context, keys)
    }
}
