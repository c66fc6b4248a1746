//! Stage sinks: shuffle output, a range sample, a broadcast, or the step's output checksum.

use super::join::JoinHashTable;
use super::operator::measure_batch;
use super::resources::NativeResources;
use super::shuffle_stage;
use super::task_sink::{TaskSink, open_root, run_tasks};
use crate::consumers::{Broadcast, CostKind, ExecutionResult, RelationSpec, RelationStats, RowStats, Task};
use crate::engine::application::SparkApplication;
use crate::io::{ChunkFile, CompressedStream, CompressionFormat, StreamWriter};
use crate::metrics::Answer;
use crate::plan::action::Action;
use crate::plan::stage::{ExchangeId, OutputOrder, PhysicalStage, PlanNode, StageOutput, StageSink};
use crate::row::{
    ChecksumBuilder, DigestMode, KeySample, Projection, RangeSampler, RowBatch, RowKey, Schema, UnsafeRow,
    compute_range_bounds,
};

/// Runs the tasks of `stages` and stores each sink's output in `resources` or in the step's result.
pub fn run_stages(
    resources: &mut NativeResources,
    application: &mut SparkApplication,
    stages: &[PhysicalStage],
) -> ExecutionResult<Vec<StageOutput>> {
    let stage = &stages[0];
    let root = &stage.root;
    match &stage.sink {
        StageSink::Shuffle { .. } => shuffle_stage::run_shuffle_stages(resources, application, stages),
        StageSink::RangeSample { shuffle_id: shuffle, order, partition_count, rdd_id } => {
            let key = RowKey::from_sort_order(&root.schema, order);
            let projection = Projection::from_columns(&root.schema, &key.to_column_indexes());
            let samples_per_output = application.context.settings.range_sample_size;
            let sampler =
                RangeSampler::new(*rdd_id, root.partition_count(), *partition_count, samples_per_output);
            let reservoir_sink = SampleSink { projection: &projection, sampler, fraction: None };
            let mut samples = run_tasks(resources, application, stage, reservoir_sink)?;
            let (imbalanced_inputs, fraction) = sampler
                .find_imbalanced_inputs(&Vec::from_iter(samples.iter().map(|sample| sample.row_count)));
            if !imbalanced_inputs.is_empty() {
                let bernoulli_sink = SampleSink { fraction: Some(fraction), ..reservoir_sink };
                for (&partition, sample) in imbalanced_inputs.iter().zip(run_tasks(
                    resources,
                    application,
                    &stage.select_partitions(&imbalanced_inputs),
                    bernoulli_sink,
                )?) {
                    samples[partition as usize] = sample;
                }
            }
            let bounds = compute_range_bounds(samples, &key.to_projected(), *partition_count);
            let partition_count = bounds.len() as u32 + 1;
            resources.range_bounds.insert(*shuffle, bounds);
            Ok(vec![StageOutput::RangePartitions {
                partition_count,
                is_resampled: !imbalanced_inputs.is_empty(),
            }])
        }
        StageSink::Broadcast { id, keys } => {
            let collected_partitions = run_tasks(resources, application, stage, CollectSink)?;
            let broadcast = build_broadcast(application, *id, (keys, &root.schema), collected_partitions)?;
            resources.broadcasts.insert(*id, broadcast);
            Ok(vec![StageOutput::Empty])
        }
        StageSink::Output { digest: digest_mode, order, only_fills_cache } => {
            let key = order.as_ref().map(|order| RowKey::from_sort_order(&root.schema, &order.order));
            let is_collected = application.job.action == Action::Collect;
            let output = Output {
                digest_mode,
                key: key.as_ref(),
                is_collected,
                records_output_metrics: !only_fills_cache,
            };
            let outputs = run_tasks(resources, application, stage, output)?;
            application.collect_results(&root.schema, outputs.iter().map(|output| output.result_size))?;
            let step = application.current_step_mut();
            let checksum = step.answer.insert(Answer::default());
            outputs.iter().for_each(|output| *checksum += output.checksum);
            step.descents =
                order.as_ref().zip(key).map(|(order, key)| count_order_violations(&outputs, order, &key));
            Ok(vec![StageOutput::Empty])
        }
    }
}

#[derive(Clone, Copy)]
struct SampleSink<'a> {
    projection: &'a Projection,
    sampler: RangeSampler,
    /// The sampling fraction of the second pass; `None` for the reservoir pass.
    fraction: Option<f64>,
}

impl TaskSink for SampleSink<'_> {
    type Output = KeySample;

    async fn consume_rows(
        &self,
        task: &mut Task,
        resources: &NativeResources,
        root: &PlanNode,
    ) -> ExecutionResult<KeySample> {
        let mut sample = match self.fraction {
            None => self.sampler.create_reservoir_sample(task.partition()),
            Some(fraction) => self.sampler.create_bernoulli_sample(task.partition(), fraction),
        };
        let mut input = open_root(task, resources, root).await?;
        while input.next_batch(task).await? {
            input.batch().iter().for_each(|row| sample.add_row(UnsafeRow(row), self.projection));
        }
        Ok(sample)
    }
}

/// Compresses a partition for the driver. It is written to a file because it may exceed host memory.
struct TaskResultWriter {
    format: CompressionFormat,
    file: ChunkFile,
    writer: StreamWriter,
    row_stats: RowStats,
}

impl TaskResultWriter {
    fn create(task: &Task, resources: &NativeResources) -> ExecutionResult<Self> {
        let format = CompressionFormat::new(task.settings(), true);
        let file = ChunkFile::create(&resources.directory, "result")?;
        Ok(Self { format, file, writer: StreamWriter::new(format), row_stats: RowStats::default() })
    }

    fn write(&mut self, task: &mut Task, batch: &RowBatch) -> ExecutionResult<()> {
        self.writer.write(&mut self.file, batch.as_framed_bytes())?;
        self.row_stats += measure_batch(batch);
        task.advance_clock(CostKind::ShuffleWrite, measure_batch(batch))
    }

    fn finish(self) -> ExecutionResult<(CompressedStream, RowStats)> {
        Ok((CompressedStream::finish(self.format, self.writer, self.file)?, self.row_stats))
    }
}

struct CollectSink;

impl TaskSink for CollectSink {
    type Output = (CompressedStream, RowStats);

    async fn consume_rows(
        &self,
        task: &mut Task,
        resources: &NativeResources,
        root: &PlanNode,
    ) -> ExecutionResult<Self::Output> {
        let mut result = TaskResultWriter::create(task, resources)?;
        let mut input = open_root(task, resources, root).await?;
        while input.next_batch(task).await? {
            result.write(task, input.batch())?;
        }
        result.finish()
    }
}

fn build_broadcast(
    application: &mut SparkApplication,
    id: ExchangeId,
    (keys, schema): (&[usize], &Schema),
    collected_partitions: Vec<(CompressedStream, RowStats)>,
) -> ExecutionResult<(Broadcast, JoinHashTable)> {
    let context = &application.context;
    let sizes: Vec<_> = collected_partitions.iter().map(|(stream, _)| stream.compressed_size()).collect();
    let mut row_stats = RowStats::default();
    collected_partitions.iter().for_each(|&(_, partition)| row_stats += partition);

    let mut relation =
        JoinHashTable::new(RowKey::ascending(schema, keys), RelationSpec::for_broadcast(keys, schema));
    let mut relation_stats = RelationStats { rows: row_stats, ..RelationStats::default() };
    if row_stats.bytes < Broadcast::get_max_build_bytes(context) {
        let mut batch = RowBatch::default();
        let mut partial_frame = Vec::new();
        for mut reader in collected_partitions.into_iter().map(|(stream, _)| stream.into_reader()) {
            loop {
                context.interrupt.check()?;
                batch.clear();
                batch.fill_from(&mut partial_frame, |bytes| reader.read(bytes))?;
                if batch.is_empty() {
                    break;
                }
                relation.add_batch(&batch);
            }
        }
        relation_stats = relation.compute_stats();
    }
    Ok((
        Broadcast::build_for_join(
            context,
            &mut application.cluster,
            id,
            &sizes,
            (keys, schema),
            &relation_stats,
        )?,
        relation,
    ))
}

struct Output<'a> {
    digest_mode: &'a DigestMode,
    /// The sort key to verify, if the step's output is ordered.
    key: Option<&'a RowKey>,
    is_collected: bool,
    records_output_metrics: bool,
}

struct TaskOutputSummary {
    checksum: Answer,
    order_violation_count: u64,
    /// The first and the last row of an ordered output.
    boundary_rows: Option<(Vec<u8>, Vec<u8>)>,
    /// The compressed bytes and the row totals sent to the driver.
    result_size: (u64, RowStats),
}

impl TaskOutputSummary {
    fn check_order(&mut self, batch: &RowBatch, key: &RowKey) {
        let Some(first_row) = batch.iter().next() else { return };
        let (_, last_row) =
            self.boundary_rows.get_or_insert_with(|| (first_row.to_vec(), first_row.to_vec()));
        let mut previous_row = last_row.as_slice();
        for row in batch.iter() {
            self.order_violation_count +=
                u64::from(key.compare(UnsafeRow(row), UnsafeRow(previous_row)).is_lt());
            previous_row = row;
        }
        *last_row = previous_row.to_vec();
    }
}

impl TaskSink for Output<'_> {
    type Output = TaskOutputSummary;

    async fn consume_rows(
        &self,
        task: &mut Task,
        resources: &NativeResources,
        root: &PlanNode,
    ) -> ExecutionResult<TaskOutputSummary> {
        let mut checksum_builder = ChecksumBuilder::new(&root.schema, self.digest_mode.clone());
        let mut summary = TaskOutputSummary {
            checksum: Answer::default(),
            order_violation_count: 0,
            boundary_rows: None,
            result_size: Default::default(),
        };
        let mut result = self.is_collected.then(|| TaskResultWriter::create(task, resources)).transpose()?;
        let mut input = open_root(task, resources, root).await?;
        while input.next_batch(task).await? {
            checksum_builder.add_batch(input.batch());
            if let Some(key) = self.key {
                summary.check_order(input.batch(), key);
            }
            if let Some(result) = &mut result {
                result.write(task, input.batch())?;
            }
            if self.records_output_metrics {
                task.metrics.output_records += input.batch().len() as u64;
                task.metrics.output_bytes += input.batch().record_bytes() as u64;
            }
        }
        if let Some((stream, row_stats)) = result.map(TaskResultWriter::finish).transpose()? {
            summary.result_size = (stream.compressed_size(), row_stats);
        }
        Ok(TaskOutputSummary { checksum: checksum_builder.checksum, ..summary })
    }
}

fn count_order_violations(outputs: &[TaskOutputSummary], order: &OutputOrder, key: &RowKey) -> u64 {
    let boundary_rows: Vec<_> =
        outputs.iter().filter(|_| order.is_global).flat_map(|output| &output.boundary_rows).collect();
    let boundary_violation_count = boundary_rows
        .array_windows()
        .filter(|[previous_bounds, next_bounds]| {
            key.compare(UnsafeRow(&next_bounds.0), UnsafeRow(&previous_bounds.1)).is_lt()
        })
        .count();
    boundary_violation_count as u64 + outputs.iter().map(|output| output.order_violation_count).sum::<u64>()
}
