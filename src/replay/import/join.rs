//! Imports joins: the stream side, and the size of the build side.

use super::columns::outputs_left_only;
use super::context::StepContext;
use super::operators::BranchBuilder;
use crate::eventlog;
use crate::eventlog::{PlanFlag, SqlMetric};
use crate::metrics::OperatorKind;
use crate::scenario::imported::{BuildRelation, ImportedOperator};

impl BranchBuilder<'_> {
    /// Adds the join at `index` after its inputs, and returns its output row count per task.
    pub fn add_join(&mut self, index: usize, left: usize, right: usize) -> Vec<u64> {
        let StepContext { tree, totals, .. } = self.context;
        let kind = tree[index].kind;
        let is_swapped = tree[index].attributes.has(if kind == OperatorKind::SortMergeJoin {
            PlanFlag::RightOuter
        } else {
            PlanFlag::BuildLeft
        });
        let (stream_side, build_side) = if is_swapped { (right, left) } else { (left, right) };
        let input = self.add_operator(stream_side);
        let rows = self.count_output_rows(index, &input);
        let mut build = self.estimate_relation(index, build_side);
        let operator = match kind {
            OperatorKind::BroadcastNestedLoopJoin => return self.add_filter(index, input),
            OperatorKind::BroadcastHashJoin => {
                let mut chain = std::iter::once(build_side).chain(tree.iter_descendants(build_side));
                let exchange = &tree[chain
                    .find(|&index| tree[index].kind == OperatorKind::BroadcastExchange)
                    .unwrap_or(build_side)];
                let get_output_rows = |index: usize| totals.get_sum(&tree[index], SqlMetric::OutputRows);
                let build_rows = tree.iter_descendants(build_side).find_map(get_output_rows).unwrap_or(0);
                if let Some(logged_bytes) = totals.get_sum(exchange, SqlMetric::DataSize) {
                    build.row_bytes = build.row_bytes.min(logged_bytes as f64 / build_rows.max(1) as f64);
                    if self.context.exceeds_modelled_relation(build, build_rows, logged_bytes) {
                        self.untracked_memory
                            .unmodelled_names
                            .insert("a broadcast relation of unexplained size".to_owned());
                    }
                }
                let broadcast_id = exchange.accumulator(SqlMetric::DataSize).unwrap_or(index as u64) as u32;
                ImportedOperator::BroadcastJoin {
                    broadcast: broadcast_id,
                    build_rows,
                    build,
                    rows: rows.clone(),
                }
            }
            _ => {
                self.add_operator(build_side);
                self.distribution_consumers.push(index);
                if kind == OperatorKind::ShuffledHashJoin {
                    ImportedOperator::ShuffledHashJoin { build, rows: rows.clone() }
                } else {
                    let buffers_matches =
                        kind == OperatorKind::SortMergeJoin && !outputs_left_only(tree, index);
                    ImportedOperator::SortMergeJoin {
                        row_bytes: if buffers_matches { build.row_bytes } else { 0.0 },
                        rows: rows.clone(),
                    }
                }
            }
        };
        self.operators.push(operator);
        rows
    }

    /// The row size of `build_side`, and the key size of the join at `join_index`.
    pub fn estimate_relation(&self, join_index: usize, build_side: usize) -> BuildRelation {
        let StepContext { tree, columns, .. } = self.context;
        let keys = &tree[join_index].attributes.keys;
        let is_narrow = |key: &eventlog::PlanExpression| key.inputs.iter().all(|column| !column.is_long);
        let is_fixed_width = keys.iter().all(|key| columns.get_size(key).is_fixed());
        let is_long_key =
            is_fixed_width && (keys.len() == 1 || (keys.len() == 2 && keys.iter().all(is_narrow)));
        BuildRelation {
            row_bytes: self.context.estimate_row_bytes(build_side),
            key_bytes: if is_long_key { 0.0 } else { columns.sum_row_bytes(keys) },
        }
    }
}
