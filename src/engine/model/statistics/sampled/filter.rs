//! A filter. Its selectivity is that of the real condition on the sample.

use std::sync::Arc;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::generated::ColumnOrigin;
use super::relation::{Extent, Operator, Properties, Relation, Visitor};
use super::rows::Probes;
use crate::row::expression::Expression;

struct Filter {
    input: Arc<Relation>,
    /// The part of `input` that is sampled instead of it, if `condition` is selective.
    restricted_input: Option<Arc<Relation>>,
    condition: Expression<usize>,
}

impl Relation {
    /// The rows that satisfy `condition`.
    pub fn filter_rows(self: &Arc<Self>, context: &Context, condition: &Expression<usize>) -> Arc<Self> {
        context.get_relation(&("filter", self.id, condition), |id| {
            let error = self.properties.error.or_else(|| self.sample.evaluate(condition, context.is_ansi).1);
            let restricted_input = self.restrict_scan(&list_conjuncts(condition));
            let filter = Filter { input: Arc::clone(self), restricted_input, condition: condition.clone() };
            Self::from_stream(context, id, Box::new(filter), Properties { error, ..self.properties.clone() })
        })
    }
}

fn list_conjuncts(condition: &Expression<usize>) -> Vec<&Expression<usize>> {
    match condition {
        Expression::And(left, right) => [list_conjuncts(left), list_conjuncts(right)].concat(),
        _ => vec![condition],
    }
}

impl Operator for Filter {
    /// The conjuncts that read only the key keep or drop all of its rows. The others keep each at one rate.
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        if let Some(frequencies) = relation.count_exact_rows(context, probes) {
            return frequencies;
        }
        let (key_conjuncts, other_conjuncts): (Vec<_>, Vec<_>) =
            list_conjuncts(&self.condition).into_iter().partition(|conjunct| {
                conjunct.list_columns().iter().all(|column| probes.columns.contains(column))
            });
        let key_condition =
            key_conjuncts.into_iter().cloned().fold(Expression::boolean(true), Expression::and);
        let probe_condition =
            key_condition.map_columns(&mut |column| probes.columns.partition_point(|bound| bound < column));
        let mut selectivity = 1.0;
        if !other_conjuncts.is_empty() {
            let key_row_count = if self.restricted_input.is_some() {
                self.input.filter_rows(context, &key_condition).row_count
            } else {
                let sample = &self.input.sample;
                sample.scale_weights(&sample.test_condition(&key_condition, context.is_ansi)).sum_weights()
            };
            selectivity = (relation.row_count / key_row_count).min(1.0);
        }
        let frequencies = (self.input.count_rows(context, probes.map_columns(Some)).into_iter())
            .zip(probes.values.test_condition(&probe_condition, context.is_ansi))
            .map(|(frequency, is_kept)| frequency.keep_rows(selectivity).keep_group(is_kept))
            .collect();
        if other_conjuncts.is_empty() {
            frequencies
        } else {
            relation.reconcile_frequencies(context, probes, frequencies)
        }
    }

    fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        let input = self.restricted_input.as_ref().unwrap_or(&self.input);
        input.stream_rows(context, extent, &mut |rows| {
            visit(rows.scale_weights(&rows.test_condition(&self.condition, context.is_ansi)))
        });
        true
    }

    fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        self.input.trace_column(column)
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        self.input.list_repeat_rates(context, keys)
    }
}
