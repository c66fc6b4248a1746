//! Shuffle map stages.

use std::sync::Arc;
use std::time::Duration;

use super::resources::NativeResources;
use super::shared_shuffles::{CachedMapStage, CachedMapTask, MapStageCacheEntry};
use super::shuffle;
use super::shuffle::{BypassBatch, ShuffleOutput};
use super::task_sink::{TaskSink, TimedSinkProgram, open_root};
use crate::consumers::{
    ExecutionResult, RowStats, ShuffleWriterKind, SorterKind, Task, UnsafeExternalSorter,
};
use crate::engine::application::{SparkApplication, TaskProgram};
use crate::io::MapOutput;
use crate::plan::stage::{ExchangeId, Partitioning, PhysicalStage, PlanNode, StageOutput, StageSink};
use crate::row::{Partitioner, RowKey};
use crate::scheduler::BoxFuture;

/// Runs the map tasks of `stages` at once, and stores their shuffles. A stage is replayed if an earlier run of
/// the sweep cached its output.
pub fn run_shuffle_stages(
    resources: &mut NativeResources,
    application: &mut SparkApplication,
    stages: &[PhysicalStage],
) -> ExecutionResult<Vec<StageOutput>> {
    let sinks = Vec::from_iter(stages.iter().map(|stage| {
        let StageSink::Shuffle { id, partitioning } = &stage.sink else { unreachable!("not a map stage") };
        let cache_entry = MapStageCacheEntry::from_stage(resources, application, stage, partitioning);
        (ShuffleSink { exchange_id: *id, partitioning, is_shared: cache_entry.is_some() }, cache_entry)
    }));
    let programs = stages.iter().zip(&sinks).map(|(stage, (sink, cache_entry))| {
        let cached_stage = cache_entry.as_ref().and_then(|entry| entry.cached_stage.as_deref());
        (
            stage,
            MapProgram {
                writer: TimedSinkProgram { resources, root: &stage.root, sink: *sink },
                cached_stage,
            },
        )
    });
    let outputs = application.run_concurrent_tasks(programs)?;
    let step = application.current_step_mut();
    let first_index = step.stages.len() - stages.len();
    let mut shuffles = Vec::new();
    for (index, ((sink, cache_entry), outputs)) in (first_index..).zip(sinks.into_iter().zip(outputs)) {
        let (shuffle, tasks) = collect_map_outputs(outputs, sink.partitioning);
        let wall_ms = &mut step.stages[index].wall_ms;
        step.wall_ms -= *wall_ms;
        let shuffle = match cache_entry {
            Some(cache_entry) => cache_entry.load_or_store(resources, shuffle, tasks, wall_ms),
            None => shuffle,
        };
        step.wall_ms += *wall_ms;
        resources.shuffles.insert(sink.exchange_id, Arc::clone(&shuffle));
        shuffles.push(StageOutput::Shuffle(shuffle));
    }
    Ok(shuffles)
}

/// The output and the measured time of a map task that wrote its file.
type WrittenMapTask = ((MapOutput, RowStats, Vec<BypassBatch>), Duration);

fn collect_map_outputs(
    outputs: Vec<Option<WrittenMapTask>>,
    partitioning: &Partitioning,
) -> (Arc<ShuffleOutput>, Vec<CachedMapTask>) {
    let mut shuffle = ShuffleOutput {
        map_outputs: Vec::new(),
        partition_count: partitioning.partition_count(),
        row_stats: RowStats::default(),
    };
    let mut tasks = Vec::new();
    for ((map_output, row_stats, batches), busy_time) in outputs.into_iter().flatten() {
        shuffle.map_outputs.push(map_output);
        shuffle.row_stats += row_stats;
        tasks.push(CachedMapTask { batches, busy_time });
    }
    (Arc::new(shuffle), tasks)
}

/// Replays the tasks of `cached_stage` if there is one, and otherwise runs `writer`.
struct MapProgram<'a> {
    writer: TimedSinkProgram<'a, ShuffleSink<'a>>,
    cached_stage: Option<&'a CachedMapStage>,
}

impl TaskProgram for MapProgram<'_> {
    type Output = Option<WrittenMapTask>;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<Self::Output>> {
        Box::pin(async move {
            match self.cached_stage {
                Some(stage) => stage.replay_task(self.writer.resources, task).await.map(|()| None),
                None => self.writer.run(task).await.map(Some),
            }
        })
    }
}

#[derive(Clone, Copy)]
struct ShuffleSink<'a> {
    exchange_id: ExchangeId,
    partitioning: &'a Partitioning,
    is_shared: bool,
}

impl TaskSink for ShuffleSink<'_> {
    type Output = (MapOutput, RowStats, Vec<BypassBatch>);

    async fn consume_rows(
        &self,
        task: &mut Task,
        resources: &NativeResources,
        root: &PlanNode,
    ) -> ExecutionResult<Self::Output> {
        let partition_count = self.partitioning.partition_count();
        let partitioner = match self.partitioning {
            Partitioning::Hash { keys, .. } => {
                Partitioner::Hash { key: RowKey::ascending(&root.schema, keys), partition_count }
            }
            Partitioning::Range { order, .. } if partition_count > 1 => {
                let key = RowKey::from_sort_order(&root.schema, order);
                Partitioner::range(key, &resources.range_bounds[&self.exchange_id])
            }
            Partitioning::RoundRobin { .. } => Partitioner::round_robin(task.partition(), partition_count),
            Partitioning::Range { .. } | Partitioning::Single => Partitioner::Single,
        };
        let mut batches = Vec::new();
        let (output, row_stats) = match ShuffleWriterKind::select(task.settings(), partition_count) {
            ShuffleWriterKind::Bypass => {
                let input = open_root(task, resources, root).await?;
                let record_batch = |batch| batches.extend(self.is_shared.then_some(batch));
                shuffle::write_bypass(task, resources, input, partitioner, partition_count, record_batch)
                    .await?
            }
            ShuffleWriterKind::Serialized => {
                let consumer = UnsafeExternalSorter::open(task, SorterKind::Shuffle).await?;
                let input = open_root(task, resources, root).await?;
                shuffle::write_serialized(task, resources, consumer, input, partitioner).await?
            }
        };
        resources.record_map_output(task, &output, row_stats.count);
        Ok((output, row_stats, batches))
    }
}
