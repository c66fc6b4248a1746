//! Runs a stage's tasks, and stores their output statistics for later stages.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::pipeline::{EstimatedPipeline, ShuffleWriteEstimate};
use super::statistics::{EstimatedMapOutput, RecordLayout, RowStatistics, TableSources};
use super::task_estimator::{ExchangeStatistics, TaskEstimator};
use crate::consumers::{Broadcast, ExecutionResult, Task};
use crate::engine::application::{SparkApplication, StageRunner, TaskProgram};
use crate::plan::action::Action;
use crate::plan::rdd::RddStage;
use crate::plan::stage::{
    ExchangeId, Partitioning, PhysicalOperator, PhysicalStage, PlanNode, StageOutput, StageSink,
};
use crate::row::{FRAME_HEADER_BYTES, RangeSampler, Schema};
use crate::scenario::limits;
use crate::scheduler::BoxFuture;
use crate::units::ByteSize;
use crate::{Error, Result};

/// Operator ids are node addresses, so 0 is unused.
const SINK_OPERATOR_ID: usize = 0;

/// The model engine's `StageRunner`.
pub struct ModelStageRunner {
    tables: TableSources,
    exchanges: ExchangeStatistics,
    rdd_shuffles: super::rdd::ShuffleRecordSizes,
}

impl ModelStageRunner {
    /// Creates a runner with no completed stages.
    pub fn new(tables: TableSources) -> Self {
        Self { tables, exchanges: Default::default(), rdd_shuffles: Default::default() }
    }

    /// Returns the task outputs of each of `stages`.
    fn run_tasks(
        &self,
        application: &mut SparkApplication,
        stages: &[PhysicalStage],
    ) -> ExecutionResult<Vec<Vec<EstimatedMapOutput>>> {
        let context = Arc::clone(&application.context);
        let is_collect = application.job.action == Action::Collect;
        application.run_concurrent_tasks(stages.iter().map(|stage| {
            let program = ModelTaskProgram {
                stage,
                estimator: TaskEstimator::new(&context.settings, &self.exchanges, &self.tables),
                is_compressed: context.settings.shuffle_compress,
                is_collect,
                plan_cache: Mutex::default(),
                processed_bytes: AtomicU64::new(0),
            };
            (stage, program)
        }))
    }

    /// Stores what the sink of `stage` makes of its tasks' `outputs`.
    fn complete_stage(
        &mut self,
        application: &mut SparkApplication,
        stage: &PhysicalStage,
        outputs: Vec<EstimatedMapOutput>,
    ) -> ExecutionResult<StageOutput> {
        let context = Arc::clone(&application.context);
        let merge_outputs =
            || self.tables.merge_rows(outputs.iter().map(|output| &*output.statistics), &stage.root.schema);
        match &stage.sink {
            StageSink::Output { .. } => {
                let results = outputs.iter().map(|output| (output.stored_bytes, output.rows));
                application.collect_results(&stage.root.schema, results).map(|()| StageOutput::Empty)
            }
            StageSink::RangeSample { shuffle_id: shuffle, order, partition_count, rdd_id } => {
                let samples_per_partition = context.settings.range_sample_size;
                let sampling = RangeSampler::new(
                    *rdd_id,
                    stage.root.partition_count(),
                    *partition_count,
                    samples_per_partition,
                );
                let (resampled_partitions, _) = sampling
                    .find_imbalanced_inputs(&Vec::from_iter(outputs.iter().map(|output| output.rows.count)));
                if !resampled_partitions.is_empty() {
                    self.run_tasks(application, &[stage.select_partitions(&resampled_partitions)])?;
                }
                let bounds =
                    merge_outputs().sample_range_bounds(&stage.root, order, *partition_count, sampling);
                let partition_count = bounds.partition_count();
                self.exchanges.range_bounds.insert(*shuffle, bounds);
                Ok(StageOutput::RangePartitions {
                    partition_count,
                    is_resampled: !resampled_partitions.is_empty(),
                })
            }
            StageSink::Broadcast { id, keys } => {
                let statistics = merge_outputs();
                let partition_bytes = Vec::from_iter(outputs.iter().map(|output| output.stored_bytes));
                let relation_stats = statistics.estimate_relation(keys).0;
                let broadcast = Broadcast::build_for_join(
                    &context,
                    &mut application.cluster,
                    *id,
                    &partition_bytes,
                    (keys, &stage.root.schema),
                    &relation_stats,
                )?;
                self.exchanges.broadcasts.insert(*id, (broadcast, statistics));
                Ok(StageOutput::Empty)
            }
            StageSink::Shuffle { id, partitioning } => {
                let range_bounds = self.exchanges.range_bounds.get(id);
                let shuffle = Arc::new(self.tables.create_shuffle(
                    outputs,
                    &stage.root.schema,
                    partitioning,
                    range_bounds,
                ));
                for (bytes, block_count) in shuffle.iter_block_sizes() {
                    application.result.histograms.shuffle_block_bytes.record_many(bytes, block_count);
                }
                self.exchanges.shuffles.insert(*id, Arc::clone(&shuffle));
                Ok(StageOutput::Shuffle(shuffle))
            }
        }
    }
}

impl StageRunner for ModelStageRunner {
    fn run_stages(
        &mut self,
        application: &mut SparkApplication,
        stages: &[PhysicalStage],
    ) -> ExecutionResult<Vec<StageOutput>> {
        let outputs = self.run_tasks(application, stages)?;
        let outputs = stages
            .iter()
            .zip(outputs)
            .map(|(stage, outputs)| self.complete_stage(application, stage, outputs));
        let outputs = outputs.collect();
        self.tables.check_failure()?;
        outputs
    }

    fn run_rdd_stages(
        &mut self,
        application: &mut SparkApplication,
        stages: &[RddStage<'_>],
        _: &Schema,
    ) -> ExecutionResult<()> {
        super::rdd::run_stages(&mut self.rdd_shuffles, application, stages)
    }

    fn end_step(&mut self, retained_ids: &[ExchangeId]) -> Vec<(u32, u64)> {
        self.exchanges.shuffles.retain(|id, _| retained_ids.contains(id));
        self.exchanges.broadcasts.retain(|id, _| retained_ids.contains(id));
        self.exchanges.range_bounds.clear();
        self.tables.end_step();
        let caches = std::mem::take(&mut self.exchanges.cache_block_sizes)
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        caches
            .into_iter()
            .filter_map(|(cache, sizes)| Some((cache, sizes.into_iter().sum::<Option<u64>>()?)))
            .collect()
    }
}

struct ModelTaskProgram<'a> {
    stage: &'a PhysicalStage,
    estimator: TaskEstimator<'a>,
    is_compressed: bool,
    is_collect: bool,
    /// Estimates by `get_scan_row_counts`, for tasks that differ only in their partition index.
    plan_cache: Mutex<HashMap<[u64; 2], Arc<EstimatedTask>>>,
    processed_bytes: AtomicU64,
}

struct EstimatedTask {
    pipeline: EstimatedPipeline,
    statistics: Arc<RowStatistics>,
    shuffle: Option<ShuffleWriteEstimate>,
    /// The compressed size of the rows that the task sends to the driver.
    result_bytes: u64,
}

impl TaskProgram for ModelTaskProgram<'_> {
    type Output = EstimatedMapOutput;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<EstimatedMapOutput>> {
        Box::pin(async move {
            let estimate = self.get_estimate(task.partition());
            let EstimatedTask { pipeline, statistics, shuffle, result_bytes } = &*estimate;
            self.estimator.tables.check_failure()?;
            self.check_size(pipeline)?;
            statistics.get_error().map_or(Ok(()), Err)?;
            task.check_sum_overflow(pipeline.has_sum_overflow)?;
            match shuffle {
                Some(shuffle) => pipeline.write_shuffle(task, shuffle).await?,
                None => pipeline.drain(task).await?,
            }
            let row_stats = pipeline.rows.total;
            if matches!(self.stage.sink, StageSink::Output { only_fills_cache: false, .. }) {
                (task.metrics.output_records, task.metrics.output_bytes) = (row_stats.count, row_stats.bytes);
            }
            let stored_bytes = task.metrics.shuffle_write_bytes + result_bytes;
            Ok(EstimatedMapOutput { statistics: Arc::clone(statistics), rows: row_stats, stored_bytes })
        })
    }
}

impl ModelTaskProgram<'_> {
    /// Enforces `MAX_MODEL_STAGE_BYTES` per task, since the table sizes do not bound a join's output.
    fn check_size(&self, pipeline: &EstimatedPipeline) -> Result<()> {
        let bytes = pipeline.max_bytes().min(limits::MAX_MODEL_STAGE_BYTES + 1);
        if self.processed_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes <= limits::MAX_MODEL_STAGE_BYTES {
            return Ok(());
        }
        Err(Error::Input(format!(
            "stage `{}` processes more than {} of rows, the model engine's limit\n\
             help: lower `rows`; a join multiplies the rows of a key that is hot on both sides",
            self.stage.format_name(),
            ByteSize(limits::MAX_MODEL_STAGE_BYTES),
        )))
    }

    fn get_estimate(&self, partition: u32) -> Arc<EstimatedTask> {
        let create_estimate = || Arc::new(self.estimate_task(partition));
        match get_scan_row_counts(&self.stage.root, partition, self.estimator.tables) {
            Some(row_counts) => Arc::clone(
                self.plan_cache
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .entry(row_counts)
                    .or_insert_with(create_estimate),
            ),
            None => create_estimate(),
        }
    }

    fn estimate_task(&self, partition: u32) -> EstimatedTask {
        let (pipeline, statistics) = self.estimator.estimate_task(&self.stage.root, partition);
        let statistics = match &self.stage.sink {
            StageSink::Shuffle { partitioning: Partitioning::Hash { keys, .. }, .. } => {
                statistics.partition_by_hash(keys)
            }
            StageSink::Shuffle { partitioning: Partitioning::Range { order, .. }, .. }
            | StageSink::RangeSample { order, .. } => statistics.partition_by_range(order[0].column),
            _ => statistics,
        };
        let mut shuffle = None;
        let mut result_bytes = 0;
        match &self.stage.sink {
            StageSink::Shuffle { partitioning, .. } => {
                shuffle = Some(self.estimate_shuffle_write(&statistics, partitioning))
            }
            StageSink::Output { .. } if !self.is_collect => {}
            StageSink::Broadcast { .. } | StageSink::Output { .. } => {
                let compression_model = self.estimator.create_compression_model(
                    SINK_OPERATOR_ID,
                    &statistics,
                    RecordLayout::RoundRobin { stream_count: 1 },
                    statistics.is_sorted(),
                    true,
                );
                let raw_bytes =
                    pipeline.rows.total.bytes + pipeline.rows.total.count * FRAME_HEADER_BYTES as u64;
                result_bytes = (raw_bytes as f64 * compression_model.estimate_ratio(1.0)) as u64;
            }
            StageSink::RangeSample { .. } => {}
        }
        EstimatedTask { pipeline, statistics: Arc::new(statistics), shuffle, result_bytes }
    }

    fn estimate_shuffle_write(
        &self,
        statistics: &RowStatistics,
        partitioning: &Partitioning,
    ) -> ShuffleWriteEstimate {
        let partition_count = partitioning.partition_count();
        let count_nonempty_partitions = |keys: f64| {
            -f64::from(partition_count) * libm::expm1(keys * libm::log1p(-1.0 / f64::from(partition_count)))
        };
        let stream_count = match partitioning {
            Partitioning::Hash { keys, .. } => count_nonempty_partitions(statistics.count_keys(keys)),
            // A task with sorted input has a narrow key range, so it writes to few partitions.
            Partitioning::Range { order, .. } => {
                let keys = Vec::from_iter(order.iter().map(|order| order.column));
                count_nonempty_partitions(statistics.count_keys(&keys)) * statistics.estimate_range_coverage()
            }
            Partitioning::RoundRobin { .. } | Partitioning::Single => {
                statistics.row_count().min(partition_count.into())
            }
        };
        let stream_count = (stream_count.round() as u64).max(1);
        let layout = match partitioning {
            Partitioning::Hash { keys, .. } => {
                RecordLayout::HashPartitioned { keys: keys.clone(), stream_count }
            }
            Partitioning::Range { .. } => RecordLayout::RangePartitioned { stream_count },
            Partitioning::RoundRobin { .. } | Partitioning::Single => {
                RecordLayout::RoundRobin { stream_count }
            }
        };
        let create_model = |is_sorted| {
            self.estimator.create_compression_model(
                SINK_OPERATOR_ID,
                statistics,
                layout.clone(),
                is_sorted,
                self.is_compressed,
            )
        };
        ShuffleWriteEstimate {
            partition_count,
            stream_count,
            compression_model: create_model(statistics.is_sorted()),
            sorted_compression_model: create_model(true),
        }
    }
}

/// The task's scanned rows before and after the scan's filter, if they alone distinguish it from the stage's other tasks.
fn get_scan_row_counts(node: &PlanNode, partition: u32, tables: &TableSources) -> Option<[u64; 2]> {
    match &node.operator {
        PhysicalOperator::Scan { table, .. } if tables.has_uniform_tasks(table) => {
            let row_ids = table.get_row_id_range(partition);
            Some([row_ids.end - row_ids.start; 2])
        }
        PhysicalOperator::Filter(condition) if matches!(tables, TableSources::Sampled(_)) => {
            let mut row_counts = get_scan_row_counts(node.child(), partition, tables)?;
            if let PhysicalOperator::Scan { table, columns, .. } = &node.child().operator {
                let statistics = tables.estimate_scan(table, columns, partition).apply_filter(condition);
                row_counts[1] = statistics.row_count().round() as u64;
            }
            Some(row_counts)
        }
        PhysicalOperator::CacheScan { .. } | PhysicalOperator::Concat(_) => None,
        _ => match node.inputs()[..] {
            [input] => get_scan_row_counts(input, partition, tables),
            _ => None,
        },
    }
}
