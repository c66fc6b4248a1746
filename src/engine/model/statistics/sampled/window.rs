//! Window functions, whose values are drawn for a random position of each row in its partition.

use std::sync::Arc;

use super::accumulate::{GroupAccumulator, Members};
use super::column::Column;
use super::context::Context;
use super::frequency::GroupFrequency;
use super::generated::ColumnOrigin;
use super::groups::Groups;
use super::relation::{Operator, Properties, Relation};
use super::rows::Probes;
use crate::engine::model::statistics::random::{get_equidistributed_value, mix_bits, to_uniform};
use crate::plan::stage::{AggregateCall, AggregateInput};
use crate::row::window::{Window, WindowFrame, WindowFunction};

struct Windowing {
    input: Arc<Relation>,
    keys: Vec<usize>,
    /// For each function, whether it has one value per partition.
    constant_flags: Vec<bool>,
}

/// A row's position in the order of its partition.
struct RowPosition {
    partition_size: f64,
    /// The number of preceding rows.
    index: f64,
    /// The mean size of a set of peers.
    peer_count: f64,
}

impl Relation {
    /// Appends one column per function. No rank exceeds `max_rank`, which a group limit has applied.
    pub fn apply_window(
        self: &Arc<Self>,
        context: &Context,
        window: &Window<usize>,
        max_rank: u64,
    ) -> Arc<Self> {
        context.get_relation(&("window", self.id, window, max_rank), |id| {
            let groups = self.get_groups(context, &window.keys);
            let peer_columns =
                window.keys.iter().copied().chain(window.order.iter().map(|order| order.column));
            let peers = self.get_groups(context, &Vec::from_iter(peer_columns));
            let locate_row = |row: usize| {
                let quantile = to_uniform(mix_bits(groups.index.key_ids[row] as u64, 6));
                let partition_size = groups.get_group(row).frequency.draw_size_of_row(quantile).round();
                let index = (get_equidistributed_value(row as u64) * partition_size).floor();
                RowPosition { partition_size, index, peer_count: peers.get_group(row).frequency.size }
            };
            let positions = Vec::from_iter((0..self.sample.len()).map(locate_row));
            let mut sample = self.sample.clone();
            let evaluate =
                |function| self.evaluate_function(context, function, &groups, &positions, max_rank as f64);
            sample.columns.extend(window.functions.iter().map(evaluate));

            let is_constant = |function: &WindowFunction<usize>| {
                matches!(
                    function,
                    WindowFunction::Aggregate { frame: WindowFrame { start: None, end: None, .. }, .. }
                )
            };
            let constant_flags = window.functions.iter().map(is_constant).collect();
            let windowing = Windowing { input: Arc::clone(self), keys: window.keys.clone(), constant_flags };
            let is_complete = self.properties.is_complete;
            let properties =
                Properties { is_exact: is_complete, is_complete, ..self.properties.to_inexact() };
            Self::new(id, Box::new(windowing), sample, properties)
        })
    }

    fn evaluate_function(
        self: &Arc<Self>,
        context: &Context,
        function: &WindowFunction<usize>,
        groups: &Groups,
        positions: &[RowPosition],
        max_rank: f64,
    ) -> Column {
        let get_type = |&column: &usize| self.sample.columns[column].data_type.clone();
        let data_type = function.resolve_type(&get_type);
        let map_positions = |get_number: &dyn Fn(&RowPosition) -> f64| {
            Column::from_numbers(&data_type, positions.iter().map(|position| Some(get_number(position))))
        };
        let count_preceding_sets = |position: &RowPosition| (position.index / position.peer_count).floor();
        let get_rank =
            |position: &RowPosition| 1.0 + (count_preceding_sets(position) * position.peer_count).floor();
        let max_rank = max_rank.min(i32::MAX.into());
        match function {
            WindowFunction::RowNumber => {
                map_positions(&|position| (position.index + 1.0).min(i32::MAX.into()))
            }
            WindowFunction::Rank => map_positions(&|position| get_rank(position).min(max_rank)),
            WindowFunction::DenseRank => {
                map_positions(&|position| (count_preceding_sets(position) + 1.0).min(max_rank))
            }
            WindowFunction::PercentRank => map_positions(&|position| {
                (get_rank(position) - 1.0) / (position.partition_size - 1.0).max(1.0)
            }),
            WindowFunction::CumeDist => {
                map_positions(&|position| (position.index + 1.0) / position.partition_size)
            }
            &WindowFunction::Ntile(bucket_count) => map_positions(&|position| {
                1.0 + (position.index * (f64::from(bucket_count) / position.partition_size).min(1.0)).floor()
            }),
            WindowFunction::Offset { column, offset, default } => {
                let default_row = positions.len() as u32;
                let select_row = |(row, position): (usize, &RowPosition)| {
                    let class = groups.classes.class_ids[groups.index.key_ids[row]];
                    match (0.0..position.partition_size).contains(&(position.index + *offset as f64)) {
                        true => {
                            groups.classes.draw_row(class, to_uniform(mix_bits(row as u64, *offset as u64)))
                        }
                        false => default_row,
                    }
                };
                let default = Column::from_values(&data_type, [default.as_field_value()]);
                Column::concat(&[&self.sample.columns[*column], &default])
                    .gather(&Vec::from_iter(positions.iter().enumerate().map(select_row)))
            }
            WindowFunction::Aggregate { aggregation, frame } => {
                let draw_members = |(row, position): (u32, &RowPosition)| {
                    let start = frame.start.map_or(0.0, |offset| (position.index + offset as f64).max(0.0));
                    let end = frame.end.map_or(f64::INFINITY, |offset| position.index + offset as f64 + 1.0);
                    let own_rows = match (frame.start, frame.end) {
                        (None, None) => &groups.index.keys[groups.index.key_ids[row as usize]].rows[..],
                        _ => std::slice::from_ref(&row),
                    };
                    Members::draw(&self.sample, groups, own_rows, end.min(position.partition_size) - start)
                };
                let members = Vec::from_iter((0..).zip(positions).map(draw_members));
                let call = AggregateCall {
                    function: aggregation.function.clone(),
                    argument_types: aggregation.list_argument_types(&get_type),
                    input: AggregateInput::Rows {
                        arguments: aggregation.arguments.clone(),
                        filter: aggregation.filter.clone(),
                    },
                    emits_buffer: false,
                };
                GroupAccumulator { context, input: self, groups, members: &members }
                    .accumulate_call(&call)
                    .result
            }
        }
    }
}

impl Operator for Windowing {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        if let Some(frequencies) = relation.count_exact_rows(context, probes) {
            return frequencies;
        }
        let column_count = self.input.sample.columns.len();
        let frequencies = self
            .input
            .count_rows(context, probes.map_columns(|column| (column < column_count).then_some(column)));
        let is_opaque = |column: usize| {
            column
                .checked_sub(column_count)
                .is_some_and(|index| !(self.constant_flags[index] && probes.covers(&self.keys)))
        };
        relation.restrict_frequencies(
            context,
            &probes.map_columns(|column| is_opaque(column).then_some(column)),
            frequencies,
        )
    }

    fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        let mut origin = self
            .input
            .trace_column(Some(column).filter(|&column| column < self.input.sample.columns.len())?)?;
        origin.is_row_wise = false;
        Some(origin)
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        let column_count = self.input.sample.columns.len();
        let mut rates = self.input.list_repeat_rates(
            context,
            &Vec::from_iter(keys.iter().copied().filter(|&key| key < column_count)),
        );
        let key_rate = self.keys.iter().map(|&key| rates[key]).fold(1.0, f64::min);
        rates.extend(self.constant_flags.iter().map(|&is_constant| key_rate * f64::from(is_constant)));
        rates
    }
}
