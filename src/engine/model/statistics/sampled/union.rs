//! The union of relations: of a `union all`, of the projections of an `Expand`, and of the parts of an outer join.

use std::ops::Range;
use std::sync::Arc;

use super::context::Context;
use super::frequency::{FrequencySum, GroupFrequency};
use super::generated::count_common_rows;
use super::relation::{Extent, Operator, Properties, Relation, Visitor};
use super::rows::{Probes, Rows};
use super::sampler::{MAX_SAMPLE_ROWS, RowSampler};

/// A relation, and the fraction of its rows that a union has.
pub type UnionInput = (Arc<Relation>, f64);

/// How the inputs of a union are related.
#[derive(Clone)]
pub enum UnionKind {
    /// They are independent, unless they derive from one generated table.
    Concatenation,
    /// They are projections of the same rows.
    Expand,
    /// They are the parts of an outer join, which has every row of these relations in these columns.
    OuterJoin(Vec<(Arc<Relation>, Range<usize>)>),
}

struct Union {
    inputs: Vec<UnionInput>,
    kind: UnionKind,
    /// The columns that hold summaries in only some inputs.
    mixed_columns: Vec<usize>,
}

impl Relation {
    /// The rows of all `inputs`, of which there is at least one.
    pub fn unite_rows(context: &Context, inputs: &[UnionInput], kind: UnionKind) -> Arc<Self> {
        if let [(input, 1.0)] = inputs {
            return Arc::clone(input);
        }
        let input_ids = Vec::from_iter(inputs.iter().map(|(input, fraction)| (input.id, fraction)));
        context.get_relation(&("union", input_ids, std::mem::discriminant(&kind)), |id| {
            let is_mixed = |&column: &usize| {
                let summaries =
                    inputs.iter().filter(|(input, _)| input.sample.columns[column].get_summary().is_some());
                (1..inputs.len()).contains(&summaries.count())
            };
            let mixed_columns = (0..inputs[0].0.sample.columns.len()).filter(is_mixed).collect();
            let union = Union { inputs: inputs.to_vec(), kind: kind.clone(), mixed_columns };
            let mut sampler = RowSampler::new(if matches!(kind, UnionKind::Expand) {
                MAX_SAMPLE_ROWS
            } else {
                2 * MAX_SAMPLE_ROWS
            });
            union.stream_rows(context, Extent::Sample, &mut |rows| sampler.add_rows(rows));
            let (sample, has_all_rows) = sampler.finish();
            let get_properties = |(input, fraction): &UnionInput| match fraction {
                1.0 => input.properties.clone(),
                _ => input.properties.to_inexact(),
            };
            let properties = inputs
                .iter()
                .map(get_properties)
                .reduce(|left, right| left.merge(&right))
                .unwrap_or_default();
            let is_complete = properties.is_complete && has_all_rows;
            Self::new(id, Box::new(union), sample, Properties { is_complete, ..properties })
        })
    }
}

impl Operator for Union {
    fn count_rows(&self, context: &Context, _: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        let sources = Vec::from_iter(self.inputs.iter().map(|(input, _)| (&**input, &probes.columns[..])));
        let is_concatenation = matches!(self.kind, UnionKind::Concatenation);
        let common_rows = is_concatenation.then(|| count_common_rows(&sources, &probes.values)).flatten();
        let mut sums = vec![FrequencySum::EMPTY; probes.key_count()];
        for (input, fraction) in &self.inputs {
            for (probe, frequency) in
                input.count_rows(context, probes.map_columns(Some)).into_iter().enumerate()
            {
                let common_presence =
                    common_rows.as_ref().map_or(1.0, |(frequencies, _)| frequencies[probe].presence);
                sums[probe].add_term(frequency.keep_rows(*fraction), common_presence);
            }
        }
        let mut min_presences = vec![0.0; probes.key_count()];
        let preserved_inputs = match &self.kind {
            UnionKind::Concatenation => &[][..],
            UnionKind::Expand => return sums.into_iter().map(FrequencySum::finish_copies).collect(),
            UnionKind::OuterJoin(inputs) => inputs,
        };
        for (input, columns) in preserved_inputs {
            if probes.columns.iter().all(|column| columns.contains(column)) {
                let frequencies =
                    input.count_rows(context, probes.map_columns(|column| Some(column - columns.start)));
                min_presences = frequencies.iter().map(|frequency| frequency.presence).collect();
            }
        }
        sums.into_iter().zip(min_presences).map(|(sum, min_presence)| sum.finish(min_presence)).collect()
    }

    fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        for (input, fraction) in &self.inputs {
            input.stream_rows(context, extent, &mut |mut rows: Rows| {
                rows.infos.iter_mut().for_each(|info| info.weight *= fraction);
                for &column in &self.mixed_columns {
                    rows.columns[column] = rows.columns[column].expand_summaries();
                }
                visit(rows);
            });
        }
        true
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        let largest_input =
            self.inputs.iter().max_by(|(left, _), (right, _)| left.row_count.total_cmp(&right.row_count));
        largest_input.map_or_else(Vec::new, |(input, _)| input.list_repeat_rates(context, keys))
    }
}
