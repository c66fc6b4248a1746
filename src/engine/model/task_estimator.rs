//! Estimates one task of a stage as a [`EstimatedPipeline`], from the statistics of each operator's input.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use super::pipeline::{
    CachedBlockEstimate, CompressionModel, EstimatedOperator, EstimatedPipeline, SortEstimate,
};
use super::statistics::{
    CompressionCache, EstimatedShuffle, GenerateOptions, GroupLimitOptions, RangeBounds, RecordLayout,
    RowStatistics, TableSources,
};
use crate::conf::Settings;
use crate::consumers::{Broadcast, CostKind, HeapBuffer, SorterKind};
use crate::io::CompressionFormat;
use crate::memory::BlockId;
use crate::plan::stage::{ExchangeId, PhysicalOperator, PlanNode};

/// The outputs of the completed stages of a step.
#[derive(Default)]
pub struct ExchangeStatistics {
    pub shuffles: HashMap<ExchangeId, Arc<EstimatedShuffle>>,
    pub broadcasts: HashMap<ExchangeId, (Broadcast, RowStatistics)>,
    pub range_bounds: HashMap<ExchangeId, RangeBounds>,
    /// Per cache and partition, the unencoded size of the block, once a task has scanned it.
    pub cache_block_sizes: Mutex<BTreeMap<u32, Vec<Option<u64>>>>,
}

/// Estimates the tasks of one stage.
pub struct TaskEstimator<'a> {
    pub(super) settings: &'a Settings,
    pub(super) exchanges: &'a ExchangeStatistics,
    pub tables: &'a TableSources,
    samples: Arc<CompressionCache>,
}

pub(super) type TaskEstimate = (EstimatedPipeline, RowStatistics);

impl<'a> TaskEstimator<'a> {
    /// Creates an estimator with empty caches. Use one per stage.
    pub fn new(settings: &'a Settings, exchanges: &'a ExchangeStatistics, tables: &'a TableSources) -> Self {
        Self { settings, exchanges, tables, samples: Arc::default() }
    }

    /// Returns the pipeline that computes `partition` of `node`, and the statistics of its output.
    pub fn estimate_task(&self, node: &PlanNode, partition: u32) -> TaskEstimate {
        let estimate_child = |input| self.estimate_task(input, partition);
        let create_estimate = |statistics: RowStatistics, operator| {
            (EstimatedPipeline::new(statistics.to_rows(), operator), statistics)
        };
        let append_projection = |pipeline: EstimatedPipeline, statistics: RowStatistics| {
            (pipeline.append_operator(CostKind::Project, statistics.to_rows()), statistics)
        };
        match &node.operator {
            PhysicalOperator::Scan { table, columns, .. } => {
                let statistics = self.tables.estimate_scan(table, columns, partition);
                let (pipeline, statistics) = create_estimate(statistics, EstimatedOperator::Scan);
                let buffers = HeapBuffer::list_for_scan(table, columns, partition, self.settings);
                (pipeline.with_heap_buffers(buffers), statistics)
            }
            PhysicalOperator::CacheScan { cache_id: cache, level, columns } => {
                let cached_plan = node.child();
                let (input, statistics) = estimate_child(cached_plan);
                let batch = statistics.measure_cache_batch(
                    &self.samples,
                    get_operator_id(node),
                    &cached_plan.schema,
                    self.settings,
                );
                let scale_bytes = |bytes: u64| {
                    (bytes as f64 * input.rows.total.count as f64 / batch.row_count as f64) as u64
                };
                let mut caches =
                    self.exchanges.cache_block_sizes.lock().unwrap_or_else(PoisonError::into_inner);
                let sizes =
                    caches.entry(*cache).or_insert_with(|| vec![None; node.partition_count() as usize]);
                sizes[partition as usize] = Some(scale_bytes(batch.plain_bytes));
                let block = CachedBlockEstimate {
                    id: BlockId::Cache { cache_id: *cache, partition },
                    level: *level,
                    column_count: Some(cached_plan.schema.len()),
                    batch_row_count: batch.row_count.max(1),
                    column_bytes: scale_bytes(batch.column_bytes),
                    serialized_bytes: scale_bytes(batch.serialized_bytes),
                    input,
                    is_unpersisted: false.into(),
                };
                create_estimate(statistics.select_columns(columns), EstimatedOperator::Cache(Arc::new(block)))
            }
            PhysicalOperator::ShuffleRead { shuffle_id: shuffle, slices } => {
                let (statistics, fetch_stats) =
                    self.exchanges.shuffles[shuffle].read_slice(slices, partition, &node.schema);
                create_estimate(
                    statistics,
                    EstimatedOperator::Shuffle { record_count: fetch_stats.count, bytes: fetch_stats.bytes },
                )
            }
            PhysicalOperator::Project(expressions) => {
                let (pipeline, statistics) = estimate_child(node.child());
                append_projection(pipeline, statistics.apply_projection(expressions))
            }
            PhysicalOperator::Filter(condition) => {
                let (pipeline, statistics) = estimate_child(node.child());
                append_projection(pipeline, statistics.apply_filter(condition))
            }
            PhysicalOperator::Expand(projections) => {
                let (pipeline, statistics) = estimate_child(node.child());
                append_projection(pipeline, statistics.apply_expand(projections))
            }
            &PhysicalOperator::Generate { ref source, ref columns, is_outer, has_position } => {
                let (pipeline, statistics) = estimate_child(node.child());
                let options = GenerateOptions {
                    source: source.clone(),
                    columns: columns.clone(),
                    is_outer,
                    has_position,
                };
                append_projection(pipeline, statistics.apply_generator(&options))
            }
            &PhysicalOperator::GroupLimit { ref keys, ref order, rank, row_count } => {
                let (pipeline, statistics) = estimate_child(node.child());
                let options = GroupLimitOptions { keys: keys.clone(), order: order.clone(), rank, row_count };
                append_projection(pipeline, statistics.apply_group_limit(&options))
            }
            PhysicalOperator::Sort(order) => {
                let (input, statistics) = estimate_child(node.child());
                let [buffered, output] = statistics.apply_sort(order);
                let is_radix_sortable =
                    SorterKind::is_radix_key(order.iter().map(|order| &node.schema[order.column].data_type));
                let compression_model = self.create_spill_model(node, &buffered, RecordLayout::Sorted, true);
                let sort =
                    SortEstimate { input, kind: SorterKind::Rows { is_radix_sortable }, compression_model };
                create_estimate(output, EstimatedOperator::Sort(Box::new(sort)))
            }
            PhysicalOperator::RoundRobinSort => {
                let (input, statistics) = estimate_child(node.child());
                let [buffered, output] = statistics.apply_sort(&[]);
                let compression_model =
                    self.create_spill_model(node, &buffered, RecordLayout::HashSorted, false);
                let sort = SortEstimate { input, kind: SorterKind::RoundRobin, compression_model };
                create_estimate(output, EstimatedOperator::Sort(Box::new(sort)))
            }
            PhysicalOperator::TopN { row_count: limit, order } => {
                let (input, statistics) = estimate_child(node.child());
                create_estimate(
                    statistics.apply_limit(order, *limit, node.partition_count() == 1),
                    EstimatedOperator::TopN {
                        row_limit: *limit,
                        input: Box::new(input.append_operator(CostKind::Insert, statistics.to_rows())),
                    },
                )
            }
            PhysicalOperator::Limit(limit) => {
                let (input, statistics) = estimate_child(node.child());
                let fraction = (*limit as f64 / statistics.row_count()).min(1.0);
                create_estimate(
                    statistics.apply_limit(&[], *limit, node.partition_count() == 1),
                    EstimatedOperator::Limit { fraction, input: Box::new(input) },
                )
            }
            PhysicalOperator::Aggregate(aggregate) => self.estimate_aggregate(node, aggregate, partition),
            PhysicalOperator::Window(window) => self.estimate_window(node, window, partition),
            PhysicalOperator::Write { partition_columns } => {
                self.estimate_write(node, partition_columns, partition)
            }
            PhysicalOperator::Join { join, algorithm } => {
                self.estimate_join(node, join, *algorithm, partition)
            }
            PhysicalOperator::Shuffle { .. }
            | PhysicalOperator::Broadcast { .. }
            | PhysicalOperator::BroadcastRead(_)
            | PhysicalOperator::Coalesce(_)
            | PhysicalOperator::Union { .. } => unreachable!("not an input of a bound stage"),
            PhysicalOperator::Concat(tasks) => {
                let estimates = tasks[partition as usize].iter().map(|&(input, child_partition)| {
                    self.estimate_task(&node.children[input], child_partition)
                });
                let (pipelines, statistics): (_, Vec<_>) = estimates.unzip();
                create_estimate(
                    self.tables.merge_rows(&statistics, &node.schema),
                    EstimatedOperator::Concat(pipelines),
                )
            }
        }
    }

    /// Models the compression of an operator's files. `operator_id` must be unique within the stage.
    pub fn create_compression_model(
        &self,
        operator_id: usize,
        statistics: &RowStatistics,
        layout: RecordLayout,
        is_sorted: bool,
        is_compressed: bool,
    ) -> CompressionModel {
        let format = CompressionFormat::new(self.settings, is_compressed);
        statistics.create_compression_model(&self.samples, operator_id, layout, is_sorted, format)
    }

    pub(super) fn create_spill_model(
        &self,
        node: &PlanNode,
        statistics: &RowStatistics,
        layout: RecordLayout,
        is_sorted: bool,
    ) -> CompressionModel {
        self.create_compression_model(
            get_operator_id(node),
            statistics,
            layout,
            is_sorted,
            self.settings.spill_compress,
        )
    }
}

/// The node's address, which is unique within the stage.
pub(super) fn get_operator_id(node: &PlanNode) -> usize {
    std::ptr::from_ref(node).addr()
}
