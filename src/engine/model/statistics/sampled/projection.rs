//! A projection, and the frequencies of the columns that it computes.

use std::sync::Arc;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::generated::ColumnOrigin;
use super::groups::{KeyIndex, SampledKey, sort_columns};
use super::relation::{Extent, Operator, Properties, Relation, Visitor};
use super::rows::{Probes, Rows};
use crate::row::ArithmeticError;
use crate::row::expression::{ArithmeticOperator, Expression, Value};

/// The local density of a computed integer has this much noise. It applies unless it could be that of one input
/// per value, or is too low for the collisions, as where not every integer can result.
const MIN_DENSITY_FACTOR: f64 = 1.5;

struct Projection {
    input: Arc<Relation>,
    expressions: Vec<Expression<usize>>,
    /// For each expression, the input column that has the same values.
    sources: Vec<Option<usize>>,
}

/// The distinct inputs per output of some computed columns.
struct CollisionFactors {
    /// For each sampled key of those columns.
    factors: Vec<f64>,
}

impl Relation {
    /// One column per expression.
    pub fn project_rows(self: &Arc<Self>, context: &Context, expressions: &[Expression<usize>]) -> Arc<Self> {
        let columns = expressions.iter().map(|expression| expression.as_column().copied());
        if columns.eq((0..self.sample.columns.len()).map(Some)) {
            return Arc::clone(self);
        }
        context.get_relation(&("project", self.id, expressions), |id| {
            let sources =
                expressions.iter().map(|expression| find_source(expression, &self.sample)).collect();
            let projection =
                Projection { input: Arc::clone(self), expressions: expressions.to_vec(), sources };
            let (sample, error) = projection.project_rows(context, &self.sample);
            let properties = Properties { error: self.properties.error.or(error), ..self.properties.clone() };
            Self::new(id, Box::new(projection), sample, properties)
        })
    }

    /// Projects to the columns at the indexes `columns`.
    pub fn select_columns(self: &Arc<Self>, context: &Context, columns: &[usize]) -> Arc<Self> {
        self.project_rows(context, &Vec::from_iter(columns.iter().copied().map(Expression::Column)))
    }
}

/// The column of `rows` whose values `expression` preserves.
fn find_source(expression: &Expression<usize>, rows: &Rows) -> Option<usize> {
    match expression {
        Expression::Column(column) => Some(*column),
        Expression::Cast { operand, data_type } => find_source(operand, rows).filter(|&column| {
            let source_type = &rows.columns[column].data_type;
            source_type.is_integral()
                && data_type.is_integral()
                && source_type.slot_bytes() <= data_type.slot_bytes()
        }),
        // The normalization of a floating-point key.
        Expression::Arithmetic { operator: ArithmeticOperator::Add, left, right, .. } => {
            find_source(left, rows)
                .filter(|_| matches!(**right, Expression::Literal { value: Value::Double(0.0), .. }))
        }
        _ => None,
    }
}

impl Projection {
    fn project_rows(&self, context: &Context, rows: &Rows) -> (Rows, Option<ArithmeticError>) {
        let (columns, errors): (_, Vec<_>) =
            self.expressions.iter().map(|expression| rows.evaluate(expression, context.is_ansi)).unzip();
        (rows.with_columns(columns), errors.into_iter().flatten().next())
    }

    /// The input columns that the output `columns` read.
    fn list_inputs(&self, columns: &[usize]) -> Vec<usize> {
        sort_columns(&Vec::from_iter(
            columns.iter().flat_map(|&column| self.expressions[column].list_columns()).copied(),
        ))
    }

    /// Counts keys without constant columns. A computed value has the rows of the inputs that gave it in the
    /// sample, times the number of inputs that give the same value.
    fn count_variable_keys(
        &self,
        context: &Context,
        relation: &Relation,
        probes: &Probes,
    ) -> Vec<GroupFrequency> {
        let copied_probes = probes.map_columns(|column| self.sources[column]);
        let is_computed = |&column: &usize| {
            self.sources[column].is_none() && !copied_probes.covers(&self.list_inputs(&[column]))
        };
        let computed_columns = Vec::from_iter(probes.columns.iter().copied().filter(is_computed));
        if computed_columns.is_empty() {
            return self.input.count_rows(context, copied_probes);
        } else if let Some(frequencies) = relation.count_exact_rows(context, probes) {
            return frequencies;
        }
        let inputs = self.list_inputs(&computed_columns);
        let is_dependent = |column: usize| {
            computed_columns.contains(&column)
                || self.sources[column].is_some_and(|source| inputs.contains(&source))
        };
        let dependent_probes = probes.map_columns(|column| is_dependent(column).then_some(column));
        let other_probes = copied_probes.map_columns(|column| (!inputs.contains(&column)).then_some(column));
        let density = relation.get_density(context, &dependent_probes.columns);
        let key_ids = density.find_similar_keys(&dependent_probes);
        if key_ids.iter().all(Option::is_none) {
            return vec![GroupFrequency::ABSENT; probes.key_count()];
        }

        let rows = Vec::from_iter(key_ids.iter().map(|id| density.index.keys[id.unwrap_or(0)].rows[0]));
        let input_values =
            inputs.iter().map(|&column| (column, self.input.sample.columns[column].gather(&rows)));
        let other_values =
            other_probes.columns.iter().copied().zip(other_probes.values.columns.iter().cloned());
        let input_probes =
            Probes::new(input_values.chain(other_values).collect(), probes.values.infos.clone());
        let input_frequencies = self.input.count_rows(context, input_probes);
        let other_frequencies = self.input.count_rows(context, other_probes);
        let collisions = relation.get_derived(context, &dependent_probes.columns, || {
            self.count_collisions(context, &density.index, &density.local_densities, &inputs)
        });
        let estimate_frequency = |(probe, key_id): (usize, Option<usize>)| match key_id {
            None => GroupFrequency::ABSENT,
            Some(id) => match density.get_frequent_fraction(id) {
                Some(fraction) => other_frequencies[probe].keep_rows(fraction),
                None => input_frequencies[probe].merge_copies(collisions.factors[id]),
            },
        };
        key_ids.into_iter().enumerate().map(estimate_frequency).collect()
    }

    /// Compares the pairs of rows that have the same key of `index` with those that have the same `inputs`.
    fn count_collisions(
        &self,
        context: &Context,
        index: &KeyIndex,
        local_densities: &[f64],
        inputs: &[usize],
    ) -> CollisionFactors {
        let input_groups = self.input.get_groups(context, inputs);
        let (mut colliding_pairs, mut equal_pairs) = (0.0, 0.0);
        for key in index.keys.iter().filter(|key| !key.is_frequent()) {
            colliding_pairs += key.weight * key.weight;
            for row in key.rows.iter().map(|&row| row as usize) {
                let weight = self.input.sample.infos[row].weight;
                colliding_pairs -= weight * input_groups.index.keys[input_groups.index.key_ids[row]].weight;
                equal_pairs += weight * input_groups.get_group(row).frequency.row_count();
            }
        }
        let mean_factor = 1.0 + (colliding_pairs / equal_pairs).max(0.0);
        let min_density_factor = f64::max(MIN_DENSITY_FACTOR, mean_factor / MIN_DENSITY_FACTOR);
        let get_factor = |(key, density): (&SampledKey, &f64)| {
            let row_count = input_groups.get_group(key.rows[0] as usize).frequency.row_count();
            let factor = density * self.input.row_count / row_count;
            let factor = if factor > min_density_factor { factor } else { mean_factor };
            factor.min(self.input.row_count)
        };
        CollisionFactors { factors: index.keys.iter().zip(local_densities).map(get_factor).collect() }
    }
}

impl Operator for Projection {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        let is_constant = |column: usize| self.expressions[column].list_columns().is_empty();
        if !probes.columns.iter().any(|&column| is_constant(column)) {
            return self.count_variable_keys(context, relation, probes);
        }
        let mut indexes =
            Vec::from_iter((0..probes.key_count() as u32).filter(|_| !relation.sample.is_empty()));
        for (&column, values) in
            probes.columns.iter().zip(&probes.values.columns).filter(|(column, _)| is_constant(**column))
        {
            indexes.retain(|&probe| {
                values.get_value(probe as usize) == relation.sample.columns[column].get_value(0)
            });
        }
        let variable_probes =
            probes.map_columns(|column| (!is_constant(column)).then_some(column)).gather(&indexes);
        let mut frequencies = vec![GroupFrequency::ABSENT; probes.key_count()];
        for (probe, frequency) in
            indexes.into_iter().zip(self.count_variable_keys(context, relation, &variable_probes))
        {
            frequencies[probe as usize] = frequency;
        }
        frequencies
    }

    fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        self.input.stream_rows(context, extent, &mut |rows| visit(self.project_rows(context, &rows).0));
        true
    }

    fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        self.input.trace_column(self.sources[column]?)
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        let rates = self
            .input
            .list_repeat_rates(context, &Vec::from_iter(keys.iter().filter_map(|&key| self.sources[key])));
        let get_rate = |expression: &Expression<usize>| {
            expression.list_columns().into_iter().map(|&column| rates[column]).fold(1.0, f64::min)
        };
        self.expressions.iter().map(get_rate).collect()
    }
}
