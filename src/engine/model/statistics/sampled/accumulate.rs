//! The buffers and results of aggregate functions for groups of which only some rows are sampled.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::column::{Column, Content, create_number, round_number};
use super::context::Context;
use super::frequency::to_normal_score;
use super::groups::Groups;
use super::relation::Relation;
use super::rows::Rows;
use super::summary::{DistinctCurve, GroupItems, Summary, SummaryField};
use crate::engine::model::statistics::random::{mix_bits, to_uniform};
use crate::plan::stage::{AggregateCall, AggregateInput};
use crate::row::aggregation::AggregateFunction;
use crate::row::expression::Expression;
use crate::row::{DataType, FieldValue, UnsafeArrayBuilder};

/// A group is represented by up to this many of its sampled rows, and is filled up to the second number with
/// rows of similar groups. The moments of those stand for the rest.
const MAX_OWN_MEMBERS: usize = 16;
const MAX_DRAWN_MEMBERS: usize = 8;
/// A row with less than this multiple of the mean weight enters a pool of items with a probability below 1.
const POOL_WEIGHT_FACTOR: f64 = 1.5;
const BINS_PER_DOUBLING: f64 = 3.0;

/// The input rows of one output row.
pub struct Members {
    rows: Vec<u32>,
    /// The number of further rows, which are like those of `class`.
    remainder: f64,
    class: usize,
    seed: u64,
}

impl Members {
    /// The members of a global aggregate without input.
    pub const NONE: Self = Self { rows: Vec::new(), remainder: 0.0, class: 0, seed: 0 };

    /// `size` rows of one group of `sample`, starting with `own_rows`, of which there is at least one.
    pub fn draw(sample: &Rows, groups: &Groups, own_rows: &[u32], size: f64) -> Self {
        let class = groups.classes.class_ids[groups.index.key_ids[own_rows[0] as usize]];
        let mut members =
            Self { rows: Vec::new(), remainder: size, class, seed: mix_bits(own_rows[0].into(), 3) };
        while members.remainder >= 0.5 {
            let index = members.rows.len();
            let row = match own_rows.get(index) {
                Some(&row) if index < MAX_OWN_MEMBERS => row,
                None if index < MAX_DRAWN_MEMBERS => {
                    groups.classes.draw_row(class, to_uniform(mix_bits(members.seed, index as u64)))
                }
                _ => return members,
            };
            members.rows.push(row);
            members.remainder -= sample.infos[row as usize].copy_count;
        }
        Self { remainder: 0.0, ..members }
    }

    fn draw_uniform(&self, stream: u64) -> f64 {
        to_uniform(mix_bits(!self.seed, stream))
    }
}

/// One function's columns, with a row for each set of [`Members`].
pub struct AccumulatedCall {
    pub buffers: Vec<Column>,
    pub result: Column,
    pub has_overflow: bool,
}

/// Evaluates functions on `members`, which are drawn from the `groups` of `input`.
pub struct GroupAccumulator<'a> {
    pub context: &'a Context,
    pub input: &'a Arc<Relation>,
    pub groups: &'a Groups,
    pub members: &'a [Members],
}

/// The state that each input row contributes to a function.
struct CallInput {
    /// The argument, or the first buffer field.
    values: Column,
    counts: Vec<f64>,
}

impl GroupAccumulator<'_> {
    /// Returns both the buffer and the result of `call`.
    pub fn accumulate_call(&self, call: &AggregateCall) -> AccumulatedCall {
        let AggregateCall { function, argument_types, .. } = call;
        let buffer_types = function.list_buffer_types(argument_types);
        let result_type =
            function.resolve_type(argument_types).expect("the planner checks the argument types");
        let CallInput { values, counts: input_counts } = self.read_input(call, buffer_types.len());
        let counts = Vec::from_iter(
            self.sum_values(|row| input_counts[row], 0, None).into_iter().map(|count| count.max(0.0)),
        );
        let create_counts = || {
            let mut column = Column::from_numbers(&DataType::Long, counts.iter().copied().map(Some));
            column.content = Content::Counts;
            column
        };
        let create_flags = |is_set: fn(f64) -> bool| {
            Column::from_values(
                &DataType::Boolean,
                counts.iter().map(|&count| FieldValue::Long(is_set(count).into())),
            )
        };
        let (buffers, result, has_overflow) = match function {
            AggregateFunction::Count => (vec![create_counts()], create_counts(), false),
            AggregateFunction::Sum | AggregateFunction::Average => {
                let is_sum = *function == AggregateFunction::Sum;
                let resolution = values.find_resolution();
                let sums = self.sum_values(|row| values.get_number(row).unwrap_or(0.0), 1, resolution);
                let iter_sums =
                    || sums.iter().zip(&counts).map(|(&sum, &count)| (count >= 0.5).then_some((sum, count)));
                let empty_sum = (buffer_types.len() > 1).then_some(0.0);
                let sum_values = iter_sums().map(|entry| entry.map(|(sum, _)| sum).or(empty_sum));
                let mut buffers = vec![Column::from_numbers(&buffer_types[0], sum_values)];
                buffers[0].content = Content::Sums(resolution);
                buffers.extend(
                    empty_sum
                        .map(|_| if is_sum { create_flags(|count| count < 0.5) } else { create_counts() }),
                );
                let factor = get_scale_factor(&result_type) / get_scale_factor(&argument_types[0]);
                let results = iter_sums()
                    .map(|entry| entry.map(|(sum, count)| if is_sum { sum } else { sum / count * factor }));
                let max_sum = match buffer_types[0] {
                    DataType::Long => i64::MAX as f64,
                    DataType::Decimal { precision, .. } => libm::pow(10.0, precision.into()),
                    _ => f64::INFINITY,
                };
                (
                    buffers,
                    Column::from_numbers(&result_type, results),
                    sums.iter().any(|sum| sum.abs() > max_sum),
                )
            }
            AggregateFunction::Min | AggregateFunction::Max | AggregateFunction::First { .. } => {
                let result = self.select_values(function, &values, &counts);
                let flags = (buffer_types.len() > 1).then(|| create_flags(|count| count >= 0.5));
                ([result.clone()].into_iter().chain(flags).collect(), result, false)
            }
            _ => {
                let buffer = self.summarize_values(call, &values, &input_counts, &counts, &buffer_types[0]);
                let result = self.finish_summaries(&buffer, &result_type);
                let continuation = buffer.with_summary_field(SummaryField::Continuation, &buffer_types[0]);
                let continuations = continuation.into_iter().cycle().take(buffer_types.len() - 1);
                ([buffer].into_iter().chain(continuations).collect(), result, false)
            }
        };
        AccumulatedCall { buffers, result, has_overflow }
    }

    fn read_input(&self, call: &AggregateCall, field_count: usize) -> CallInput {
        let sample = &self.input.sample;
        let list_counts = |get_count: &dyn Fn(usize) -> f64| Vec::from_iter((0..sample.len()).map(get_count));
        let first_column = match &call.input {
            AggregateInput::Buffers { first_column } => *first_column,
            AggregateInput::Rows { arguments, .. } => {
                let evaluate =
                    |argument: &Expression<usize>| sample.evaluate(argument, self.context.is_ansi).0;
                let values = evaluate(&mask_argument(call)).expand_summaries();
                let others = Vec::from_iter(arguments.iter().skip(1).map(evaluate));
                let counts = list_counts(&|row| {
                    f64::from(!values.is_null(row) && others.iter().all(|other| !other.is_null(row)))
                });
                return CallInput { values, counts };
            }
        };
        let (values, last_field) =
            (sample.columns[first_column].clone(), &sample.columns[first_column + field_count - 1]);
        let counts = list_counts(&|row| match call.function {
            _ if values.get_summary().is_some() => values.get_items(row).count,
            AggregateFunction::Count | AggregateFunction::Average => {
                last_field.get_number(row).unwrap_or(0.0)
            }
            AggregateFunction::Sum if field_count > 1 => 1.0 - last_field.get_number(row).unwrap_or(0.0),
            _ => f64::from(!values.is_null(row)),
        });
        CallInput { values, counts }
    }

    /// For each set of members, the sum of `get_value`. `stream` selects the noise of the unsampled rows,
    /// whose sum is rounded to `resolution`.
    fn sum_values(&self, get_value: impl Fn(usize) -> f64, stream: u64, resolution: Option<f64>) -> Vec<f64> {
        let (sample, classes) = (&self.input.sample, &self.groups.classes);
        let get_part = |row: usize| get_value(row) / sample.infos[row].copy_count;
        let means = classes.average_values(sample, get_part);
        let mean_squares = classes.average_values(sample, |row| get_part(row).powi(2));
        let sum_members = |members: &Members| {
            let sum: f64 = members.rows.iter().map(|&row| get_value(row as usize)).sum();
            if members.remainder == 0.0 {
                return sum;
            }
            let mean = means[members.class];
            let deviation = (members.remainder * (mean_squares[members.class] - mean * mean).max(0.0)).sqrt();
            sum + round_number(
                members.remainder * mean + deviation * to_normal_score(members.draw_uniform(stream)),
                resolution,
            )
        };
        self.members.iter().map(sum_members).collect()
    }

    /// The first, least or greatest of `values` in each set of members, which has `counts` that are not null.
    fn select_values(&self, function: &AggregateFunction, values: &Column, counts: &[f64]) -> Column {
        let compare_rows = |left: &u32, right: &u32| match function {
            AggregateFunction::Min => values.compare_rows(*left as usize, *right as usize),
            AggregateFunction::Max => values.compare_rows(*right as usize, *left as usize),
            _ => std::cmp::Ordering::Equal,
        };
        let null_row = values.row_count() as u32;
        let mut sorted_rows = Vec::from_iter((0..null_row).filter(|&row| !values.is_null(row as usize)));
        sorted_rows.sort_by(compare_rows);
        let select_row = |(members, &count): (&Members, &f64)| {
            // The quantile of the extreme of `count` independent values.
            let quantile = -libm::expm1(libm::log1p(-members.draw_uniform(2)) / count);
            let drawn_row = sorted_rows.get((quantile * sorted_rows.len() as f64) as usize);
            let own_rows = members.rows.iter().filter(|&&row| !values.is_null(row as usize));
            let rows = own_rows.chain(drawn_row.filter(|_| members.remainder > 0.0 && count >= 0.5));
            rows.copied().min_by(compare_rows).unwrap_or(null_row)
        };
        let null = Column::from_values(&values.data_type, [FieldValue::Null]);
        Column::concat(&[values, &null])
            .gather(&Vec::from_iter(self.members.iter().zip(counts).map(select_row)))
    }

    /// The buffer of a function that keeps its items, or a sketch of them.
    fn summarize_values(
        &self,
        call: &AggregateCall,
        values: &Column,
        input_counts: &[f64],
        counts: &[f64],
        buffer_type: &DataType,
    ) -> Column {
        let infos = &self.input.sample.infos;
        let summary = values.get_summary().cloned().unwrap_or_else(|| {
            let max_weight = POOL_WEIGHT_FACTOR * self.input.row_count / infos.len() as f64;
            let mut rows =
                Vec::from_iter((0..infos.len() as u32).filter(|&row| input_counts[row as usize] > 0.0));
            rows.sort_by_cached_key(|&row| mix_bits(row.into(), 4));
            let first_row = rows.first().copied();
            rows.retain(|&row| {
                Some(row) == first_row
                    || infos[row as usize].weight > max_weight * to_uniform(mix_bits(row.into(), 5))
            });
            let keeps_duplicates = matches!(
                call.function,
                AggregateFunction::CollectList | AggregateFunction::ApproxPercentile { .. }
            );
            let distinct_curve = (!keeps_duplicates && matches!(call.input, AggregateInput::Rows { .. }))
                .then(|| Arc::new(self.fit_distinct_curve(mask_argument(call), input_counts)));
            Summary {
                function: call.function.clone(),
                items: values.gather(&rows),
                distinct_curve,
                field: SummaryField::Buffer,
            }
        });
        let measure_items = |row: usize| match values.get_summary() {
            Some(_) => input_counts[row] * values.get_items(row).item_bytes,
            None => input_counts[row] * values.measure_value(row, 1.0),
        };
        let create_items =
            |(&count, bytes): (&f64, f64)| GroupItems { count, item_bytes: (bytes / count).max(0.0) };
        Column::from_summaries(
            buffer_type,
            summary,
            counts.iter().zip(self.sum_values(measure_items, 0, None)).map(create_items),
        )
    }

    fn fit_distinct_curve(&self, argument: Expression<usize>, input_counts: &[f64]) -> DistinctCurve {
        let keys = self.groups.index.columns.iter().copied().map(Expression::Column);
        let relation =
            self.input.project_rows(self.context, &Vec::from_iter([argument].into_iter().chain(keys)));
        let is_item = |rows: &[u32]| input_counts[rows[0] as usize] > 0.0;
        let [values, pairs] = [vec![0], relation.sample.list_columns()]
            .map(|columns| relation.get_groups(self.context, &columns));
        let iter_values =
            || values.index.keys.iter().zip(&values.groups).filter(|(key, _)| is_item(&key.rows));
        let item_count: f64 = iter_values().map(|(key, _)| key.weight).sum();
        let probabilities = iter_values()
            .map(|(key, group)| (group.frequency.row_count() / item_count, key.weight / item_count));
        let item_fractions = self.groups.classes.average_values(&self.input.sample, |row| input_counts[row]);
        let item_counts = (self.groups.groups.iter().zip(&self.groups.classes.class_ids))
            .map(|(group, &class)| (group.frequency.size * item_fractions[class], group.weight));
        let pairs = pairs.index.keys.iter().zip(&pairs.groups).filter(|(key, _)| is_item(&key.rows));
        DistinctCurve::fit(
            &bin_values(probabilities),
            &bin_values(item_counts),
            pairs.map(|(_, group)| group.weight).sum(),
        )
    }

    /// The results for `buffer`, a column of summaries. A percentile is represented by any item.
    fn finish_summaries(&self, buffer: &Column, result_type: &DataType) -> Column {
        let summary = buffer.get_summary().expect("the buffer holds summaries");
        let (items, rows) = (&summary.items, 0..buffer.row_count());
        let percentages = match &summary.function {
            AggregateFunction::Percentile(percentages)
            | AggregateFunction::ApproxPercentile { percentages, .. } => percentages,
            AggregateFunction::ApproxCountDistinct { .. } => {
                return Column::from_numbers(
                    result_type,
                    rows.map(|row| Some(summary.count_retained_items(buffer.get_items(row)))),
                );
            }
            _ => {
                return buffer
                    .with_summary_field(SummaryField::Array(u64::MAX), result_type)
                    .expect("the buffer holds summaries");
            }
        };
        let scalar_type = result_type.item_type().unwrap_or(result_type);
        let draw_item = |row: usize, index: usize| {
            let number = items.get_number((row + index).checked_rem(items.row_count())?);
            let factor = get_scale_factor(scalar_type) / get_scale_factor(&items.data_type);
            number.filter(|_| buffer.get_items(row).count >= 0.5).map(|number| number * factor)
        };
        if !result_type.is_nested() {
            return Column::from_numbers(result_type, rows.map(|row| draw_item(row, 0)));
        }
        let write_array = |row: usize| {
            let (mut builder, mut bytes) = (UnsafeArrayBuilder::new(scalar_type.clone(), false), Vec::new());
            for index in 0..percentages.as_slice().len() {
                builder.push(create_number(draw_item(row, index)?, scalar_type));
            }
            builder.write(&mut bytes);
            Some(bytes)
        };
        let arrays = Vec::from_iter(rows.map(write_array));
        Column::from_values(
            result_type,
            arrays.iter().map(|array| array.as_deref().map_or(FieldValue::Null, FieldValue::Bytes)),
        )
    }
}

/// The first argument of a call that reads rows, or null where its filter fails. 1 for `count(*)`.
pub fn mask_argument(call: &AggregateCall) -> Expression<usize> {
    let AggregateInput::Rows { arguments, filter } = &call.input else { return Expression::long(1) };
    let argument = arguments.first().cloned().unwrap_or(Expression::long(1));
    let Some(filter) = filter else { return argument };
    let null = Expression::null(call.argument_types.first().cloned().unwrap_or(DataType::Long));
    Expression::Case { branches: vec![(filter.clone(), argument)], otherwise: Box::new(null) }
}

/// The stored number that represents 1.
fn get_scale_factor(data_type: &DataType) -> f64 {
    if let DataType::Decimal { scale, .. } = *data_type { libm::pow(10.0, scale.into()) } else { 1.0 }
}

/// Merges `(value, weight)` pairs with similar positive values into their weighted means.
fn bin_values(pairs: impl Iterator<Item = (f64, f64)>) -> Vec<(f64, f64)> {
    let mut bins = BTreeMap::<i32, (f64, f64)>::new();
    for (value, weight) in pairs {
        let (sum, total_weight) = bins.entry((libm::log2(value) * BINS_PER_DOUBLING) as i32).or_default();
        *sum += weight * value;
        *total_weight += weight;
    }
    bins.into_values().map(|(sum, weight)| (sum / weight, weight)).collect()
}
