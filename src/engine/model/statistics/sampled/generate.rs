//! `explode` and its variants.

use std::sync::Arc;

use super::column::{Column, ColumnBuilder};
use super::context::Context;
use super::frequency::GroupFrequency;
use super::generated::ColumnOrigin;
use super::relation::{Extent, Operator, Relation, Visitor};
use super::rows::{Probes, Rows};
use crate::engine::model::statistics::random::{mix_bits, to_uniform};
use crate::plan::stage::GeneratorSource;
use crate::row::{DataType, FieldValue, UnsafeArray};

/// In a sample, this many items represent a longer array.
const MAX_SAMPLED_ITEMS: u64 = 4;

/// The parameters of `PhysicalOperator::Generate`.
#[derive(Clone, Debug)]
pub struct GenerateOptions {
    pub source: GeneratorSource<usize>,
    pub columns: Vec<usize>,
    pub is_outer: bool,
    pub has_position: bool,
}

struct Generate {
    input: Arc<Relation>,
    options: GenerateOptions,
    /// The fraction of the input rows that have an output row, and their mean number of output rows.
    emitting_fraction: f64,
    mean_length: f64,
}

impl Relation {
    /// One row for each item of each row.
    pub fn generate_rows(self: &Arc<Self>, context: &Context, options: &GenerateOptions) -> Arc<Self> {
        context.get_relation(&("generate", self.id, options), |id| {
            let source = self.sample.evaluate(options.source.get_expression(), context.is_ansi).0;
            let (mut emitting_count, mut output_count) = (0.0, 0.0);
            for (row, info) in self.sample.infos.iter().enumerate() {
                let length = count_items(&source, row).max(options.is_outer.into());
                emitting_count += info.weight * f64::from(length > 0);
                output_count += info.weight * length as f64;
            }
            let generate = Generate {
                input: Arc::clone(self),
                options: options.clone(),
                emitting_fraction: (emitting_count / self.row_count).min(1.0),
                mean_length: (output_count / emitting_count).max(1.0),
            };
            let has_stored_items = source.data_type.is_nested() && source.get_summary().is_none();
            let properties =
                if has_stored_items { self.properties.clone() } else { self.properties.to_inexact() };
            Self::from_stream(context, id, Box::new(generate), properties)
        })
    }
}

/// The length of the array or the sequence in `row` of `source`.
fn count_items(source: &Column, row: usize) -> u64 {
    match (source.get_value(row), source.get_summary(), source.data_type.item_type()) {
        (FieldValue::Null, ..) => 0,
        (_, Some(summary), _) => summary.count_retained_items(source.get_items(row)).round() as u64,
        (FieldValue::Bytes(bytes), _, Some(item_type)) => {
            UnsafeArray::new(bytes, item_type).item_count() as u64
        }
        _ => source.get_number(row).unwrap_or(0.0) as u64,
    }
}

impl Generate {
    fn generate_rows(&self, context: &Context, rows: &Rows, max_item_count: u64) -> Rows {
        let GenerateOptions { source, columns, is_outer, has_position } = &self.options;
        let source = rows.evaluate(source.get_expression(), context.is_ansi).0;
        let item_type = source.data_type.item_type().unwrap_or(&DataType::Long);
        let (mut items, mut positions) = (ColumnBuilder::new(item_type), ColumnBuilder::new(&DataType::Int));
        let (mut indexes, mut factors) = (Vec::new(), Vec::new());
        for row in 0..rows.len() {
            let length = count_items(&source, row);
            if length == 0 && *is_outer {
                items.push(FieldValue::Null);
                positions.push(FieldValue::Null);
                indexes.push(row as u32);
                factors.push(1.0);
            }
            let item_count = length.min(max_item_count);
            let (stride, offset) =
                (length as f64 / item_count as f64, to_uniform(mix_bits(row as u64, length)));
            for index in 0..item_count {
                let position = (((index as f64 + offset) * stride) as u64).min(length - 1);
                items.push(match (source.get_value(row), source.get_summary()) {
                    (_, Some(summary)) if summary.items.row_count() == 0 => FieldValue::Null,
                    (_, Some(summary)) => summary.items.get_value(indexes.len() % summary.items.row_count()),
                    (FieldValue::Bytes(bytes), _) => {
                        UnsafeArray::new(bytes, item_type).get_item(position as usize)
                    }
                    _ => FieldValue::Long(position as i64),
                });
                positions.push(FieldValue::Long(position as i64));
                indexes.push(row as u32);
                factors.push(stride);
            }
        }
        let mut output = rows.select_columns(columns).gather(&indexes);
        output.infos.iter_mut().zip(factors).for_each(|(info, factor)| info.weight *= factor);
        output.columns.extend(has_position.then(|| positions.finish()).into_iter().chain([items.finish()]));
        output
    }
}

impl Operator for Generate {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        if let Some(frequencies) = relation.count_exact_rows(context, probes) {
            return frequencies;
        }
        let (columns, item_column) = (&self.options.columns, relation.sample.columns.len() - 1);
        let frequencies =
            self.input.count_rows(context, probes.map_columns(|column| columns.get(column).copied()));
        let expand_rows = |frequency: GroupFrequency| {
            frequency.keep_rows(self.emitting_fraction).repeat_rows(self.mean_length)
        };
        let mut frequencies = Vec::from_iter(frequencies.into_iter().map(expand_rows));

        let origin = match &self.options.source {
            GeneratorSource::Array(array) => {
                array.as_column().and_then(|&column| self.input.trace_column(column))
            }
            GeneratorSource::Sequence(_) => None,
        };
        if let (Some(origin), Some(items)) = (&origin, probes.get_values(item_column)) {
            let sample = &relation.sample;
            let null_rows =
                sample.infos.iter().enumerate().filter(|&(row, _)| sample.columns[item_column].is_null(row));
            let null_fraction = null_rows.map(|(_, info)| info.weight / relation.row_count).sum::<f64>();
            let matches = origin.get_distribution().match_values(items);
            for (probe, (frequency, item)) in frequencies.iter_mut().zip(matches).enumerate() {
                *frequency = match items.is_null(probe) {
                    true => frequency.keep_rows(null_fraction),
                    false => frequency.keep_rows((1.0 - null_fraction) * item.probability),
                };
            }
        }
        let is_opaque =
            |column: usize| column >= columns.len() && (column != item_column || origin.is_none());
        let opaque_probes = probes.map_columns(|column| is_opaque(column).then_some(column));
        relation.restrict_frequencies(context, &opaque_probes, frequencies)
    }

    fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        let is_sample = matches!(extent, Extent::Sample | Extent::Extended(_));
        let max_item_count = match extent {
            Extent::Extended(factor) => MAX_SAMPLED_ITEMS * factor as u64,
            _ if is_sample => MAX_SAMPLED_ITEMS,
            _ => u64::MAX,
        };
        let input_extent = if is_sample { Extent::Sample } else { extent };
        self.input.stream_rows(context, input_extent, &mut |rows| {
            visit(self.generate_rows(context, &rows, max_item_count))
        });
        true
    }

    fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        let mut origin = self.input.trace_column(*self.options.columns.get(column)?)?;
        origin.is_row_wise &= matches!(self.options.source, GeneratorSource::Array(_));
        Some(origin)
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        let columns = &self.options.columns;
        let input_keys = Vec::from_iter(keys.iter().filter_map(|&key| columns.get(key).copied()));
        let rates = self.input.list_repeat_rates(context, &input_keys);
        let run_length = if input_keys.len() == keys.len() { self.mean_length } else { 1.0 };
        columns.iter().map(|&column| 1.0 - (1.0 - rates[column]) / run_length).collect()
    }
}
