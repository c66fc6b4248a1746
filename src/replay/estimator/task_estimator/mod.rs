//! Estimates one task of an imported stage as a [`EstimatedPipeline`].
//!
//! A source's row count is a weighted sum over the logged tasks that the task overlaps. Each operator keeps
//! its logged selectivity, except that an aggregate emits one row per distinct key.

mod aggregate;
mod buffer;
mod cache;
mod collection;
mod join;
mod rows;
mod source;
mod union;

use std::sync::Arc;

use super::task_assignment::TaskAssignment;
use super::{ImportedStageRunner, ReplayConfig};
use crate::consumers::{BufferOwner, CostKind, SorterKind};
use crate::engine::model::pipeline::{
    CompressionModel, EstimatedOperator, EstimatedPipeline, FastMapKeys, HashAggregateEstimate,
    PAIR_HEADER_BYTES, ROW_HEADER_BYTES, SortEstimate,
};
use crate::row::FRAME_HEADER_BYTES;
use crate::scenario::imported::{
    AnnotatedOperator, GroupingMode, ImportedOperator, KeyWidth, ShufflePartitioning, UnionBranch,
};
pub use join::estimate_relation;
use rows::{OperatorOutput, RowEstimate};

/// A log does not record the position of a hot key in the key order, so the midpoint is assumed.
const HOT_KEY_POSITION: f64 = 0.5;
/// The bytes that a serialized list buffer adds to a row, excluding its items.
const EMPTY_LIST_BYTES: f64 = 40.0;
/// A key row and its buffer row each have a null bitset word, whereas the shuffled row has only one.
const NULL_BITSET_BYTES: f64 = 8.0;

/// Estimates the tasks of one union branch of an imported stage.
pub struct ImportedTaskEstimator<'a> {
    pub branch: &'a UnionBranch,
    config: &'a ReplayConfig,
    runner: Arc<ImportedStageRunner>,
    totals: Vec<OperatorTotals>,
}

/// An operator's input and output, summed over all logged tasks.
#[derive(Clone, Copy)]
struct OperatorTotals {
    /// Input rows, or stored bytes for a shuffle read.
    input_total: f64,
    output_row_count: f64,
    /// The maximum output of one task.
    max_task_row_count: u64,
    /// The factor on the output, or on the keys of an aggregate, that follows from the growth of the tables.
    growth: f64,
}

impl<'a> ImportedTaskEstimator<'a> {
    /// Sums the logged input and output of each operator of `branch`.
    pub fn new(branch: &'a UnionBranch, config: &'a ReplayConfig, runner: Arc<ImportedStageRunner>) -> Self {
        let mut output = 0.0;
        let mut growth = 1.0;
        let totals = branch.iter_annotated().map(|AnnotatedOperator { operator, lineage, .. }| {
            if operator.has_lineage() && !matches!(operator, ImportedOperator::NestedLoopBroadcast { .. }) {
                growth = config.growth.compute(lineage);
            }
            let input = if let ImportedOperator::ShuffleRead(read) = operator {
                branch.sum_over_tasks(&read.bytes)
            } else {
                output
            };
            let rows = operator.output_rows();
            output = rows.map_or(input, |rows| branch.sum_over_tasks(rows));
            OperatorTotals {
                growth,
                input_total: input,
                output_row_count: output,
                max_task_row_count: rows.into_iter().flatten().copied().max().unwrap_or(0),
            }
        });
        Self { branch, config, runner, totals: totals.collect() }
    }

    /// Builds the pipeline of `task` by evaluating the branch's operators in postfix order.
    pub fn estimate_task(&self, task: &TaskAssignment) -> EstimatedPipeline {
        let (mut stack, mut map_fractions) = (Vec::new(), task.map_fractions.iter().copied());
        for (operator, &totals) in self.branch.operators.iter().zip(&self.totals) {
            let mut pop_input = || stack.pop().expect("operator chains are validated on load");
            let output = match operator {
                ImportedOperator::Scan { row_bytes, rows, .. } => {
                    self.estimate_scan(task, rows, *row_bytes, totals)
                }
                ImportedOperator::ShuffleRead(read) => {
                    self.estimate_shuffle_read(task, read, map_fractions.next().unwrap_or(1.0), totals)
                }
                ImportedOperator::Union { rows } => union::estimate_union(rows, pop_input(), pop_input()),
                ImportedOperator::Buffer(buffer) => self.attach_buffer(buffer, pop_input()),
                ImportedOperator::NestedLoopBroadcast { broadcast, .. } => {
                    self.attach_broadcast(*broadcast, pop_input())
                }
                ImportedOperator::Collection(collection) => {
                    self.estimate_collection(collection, pop_input(), task, totals)
                }
                _ if operator.input_count() == 2 => self.estimate_join(operator, pop_input(), pop_input()),
                _ => self.estimate_unary_operator(operator, pop_input(), task, totals),
            };
            stack.push(output.apply_growth(operator, totals.growth));
        }
        stack.pop().expect("operator chains are validated on load").pipeline
    }

    /// A spilled record takes about the stored size of its row in a shuffle, because the `overhead_bytes`
    /// of a spill record compress to almost nothing. Fitted to the recorded TPC-H runs.
    fn create_spill_model(
        &self,
        compression_ratio: f64,
        row_bytes: f64,
        overhead_bytes: f64,
    ) -> CompressionModel {
        let ratio = (compression_ratio * (row_bytes + FRAME_HEADER_BYTES as f64)
            / (row_bytes + overhead_bytes))
            .min(1.0);
        Arc::new(if self.config.settings.spill_compress { ratio } else { 1.0 })
    }

    fn estimate_unary_operator(
        &self,
        operator: &ImportedOperator,
        input: OperatorOutput,
        task: &TaskAssignment,
        totals: OperatorTotals,
    ) -> OperatorOutput {
        let mut estimate = RowEstimate { map_count: None, ..input.estimate.clone() };
        let input_row_bytes = input.mean_row_bytes();
        if let Some(row_counts) = operator.output_rows() {
            estimate = estimate.apply_selectivity(row_counts);
        }
        let pipeline = match operator {
            ImportedOperator::CacheWrite(write) => self.estimate_cache_write(write, input, task),
            ImportedOperator::CacheRead(read) => {
                self.estimate_cache_read(operator, read, input.pipeline, task)
            }
            &ImportedOperator::Sort { row_bytes, radix_key: is_radix_sortable } => {
                self.estimate_sort(input, row_bytes, SorterKind::Rows { is_radix_sortable })
            }
            &ImportedOperator::Window { row_bytes, one_group: is_single_group, group_rows } => {
                let group_fraction =
                    group_rows.unwrap_or(0) as f64 * totals.growth / estimate.row_count.max(1.0);
                let fraction =
                    if is_single_group { 1.0 } else { group_fraction.min(1.0).max(estimate.hot_fraction) };
                let compression_model =
                    self.create_spill_model(estimate.compression_ratio, row_bytes, ROW_HEADER_BYTES as f64);
                // The output and the frame of a ranking function, which is the commonest kind.
                let owner = BufferOwner::Window { iterator_count: 2 };
                let window = input.into_window(row_bytes, fraction, owner, compression_model);
                EstimatedPipeline::new(
                    estimate.to_rows(row_bytes),
                    EstimatedOperator::Window(Box::new(window)),
                )
            }
            ImportedOperator::BroadcastJoin { broadcast, .. } => {
                let rows = input.pipeline.rows.clone();
                let streamed = Box::new(input.pipeline.append_operator(CostKind::HashLookup, rows));
                EstimatedPipeline::new(
                    estimate.to_rows(input_row_bytes),
                    EstimatedOperator::BroadcastJoin {
                        broadcast: self.runner.broadcasts[broadcast],
                        streamed_input: streamed,
                    },
                )
            }
            &ImportedOperator::HashAggregate { record_bytes, fast_map, input_cost, ref groups } => {
                let keys = self.estimate_key_growth(groups, &input.estimate, task, totals);
                estimate = RowEstimate {
                    row_count: keys.total_key_count(),
                    hot_fraction: 0.0,
                    row_size_factor: 1.0,
                    ..estimate
                };
                let compression_ratio = if groups.mode == GroupingMode::Partial {
                    self.branch.compression
                } else {
                    estimate.compression_ratio
                };
                let fast_map_keys =
                    fast_map.filter(|_| self.config.settings.fast_map_enabled).map(|width| FastMapKeys {
                        is_fixed_width: width == KeyWidth::Fixed,
                        key_spans: Vec::new(),
                        null_key_count: 0.0,
                    });
                let aggregate = HashAggregateEstimate {
                    input: input
                        .pipeline
                        .add_cost(CostKind::HashLookup, input_cost.map_or(0.0, |cost| cost - 1.0)),
                    key_growth: keys,
                    follows_input_order: false,
                    record_bytes,
                    fast_map_keys,
                    compression_model: self.create_spill_model(
                        compression_ratio,
                        (record_bytes - NULL_BITSET_BYTES).max(0.0),
                        NULL_BITSET_BYTES + PAIR_HEADER_BYTES as f64,
                    ),
                };
                EstimatedPipeline::new(
                    estimate.to_rows(record_bytes),
                    EstimatedOperator::HashAggregate(Box::new(aggregate)),
                )
            }
            ImportedOperator::ObjectAggregate(aggregate) => {
                let keys = self.estimate_key_growth(&aggregate.groups, &input.estimate, task, totals);
                // The total item count scales with the input rows, independently of the group count.
                let items_growth = if aggregate.list.is_some() && keys.total_key_count() >= 1.0 {
                    estimate.row_count / keys.total_key_count()
                } else {
                    1.0
                };
                let item_bytes = aggregate.list.map_or(0.0, |row_counts| {
                    row_counts.items_per_row * (8.0 + row_counts.item_bytes) * totals.input_total
                        / totals.output_row_count.max(1.0)
                });
                let item_fraction = item_bytes / (item_bytes + aggregate.key_bytes + EMPTY_LIST_BYTES);
                let row_size_factor = 1.0 + item_fraction * (items_growth * estimate.row_size_factor - 1.0);
                estimate = RowEstimate {
                    row_count: keys.total_key_count(),
                    hot_fraction: 0.0,
                    row_size_factor: row_size_factor.max(0.01),
                    ..estimate
                };
                EstimatedPipeline::new(
                    estimate.to_rows(input_row_bytes),
                    self.estimate_object_aggregate(aggregate, input, keys),
                )
            }
            &ImportedOperator::ShuffleWrite { partitioning, row_bytes, .. } => {
                let settings = &self.config.settings;
                let is_sorted_first = partitioning == ShufflePartitioning::RoundRobin
                    && settings.sort_before_repartition
                    && super::get_write_partition_count(self.branch, settings) > Some(1);
                let output = OperatorOutput { pipeline: input.pipeline, estimate: estimate.clone() };
                if is_sorted_first {
                    self.estimate_sort(output, row_bytes, SorterKind::RoundRobin)
                } else {
                    output.into_pipeline(row_bytes)
                }
            }
            _ => input.pipeline.append_operator(CostKind::Project, estimate.to_rows(input_row_bytes)),
        };
        OperatorOutput { pipeline, estimate }
    }

    fn estimate_sort(&self, input: OperatorOutput, row_bytes: f64, kind: SorterKind) -> EstimatedPipeline {
        let compression_model =
            self.create_spill_model(input.estimate.compression_ratio, row_bytes, ROW_HEADER_BYTES as f64);
        let input = input.into_pipeline(row_bytes);
        EstimatedPipeline::new(
            input.rows.clone(),
            EstimatedOperator::Sort(Box::new(SortEstimate { input, kind, compression_model })),
        )
    }
}
