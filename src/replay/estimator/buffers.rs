//! Replays the memory outside the pool: heap buffers, nested-loop broadcasts, results and Python workers.

use super::{ImportedStageRunner, ReplayConfig};
use crate::consumers::{Broadcast, ExecutionResult, HeapBuffer, RowStats, WorkerSize, hold_results};
use crate::engine::application::SparkApplication;
use crate::memory::Footprint;
use crate::metrics::HeapConsumer;
use crate::scenario::imported::{BufferKind, ImportedOperator, ImportedStage, UnionBranch, UntrackedBuffer};

/// The heap that `buffer` takes in a task of `row_count` rows, of which one key has `hot_fraction`.
/// The data is `scale` times that of the log.
pub fn estimate_heap_buffer(
    buffer: &UntrackedBuffer,
    row_count: f64,
    hot_fraction: f64,
    scale: f64,
    config: &ReplayConfig,
) -> HeapBuffer {
    let estimate_bytes =
        |buffer: &UntrackedBuffer| buffer.estimate_bytes(row_count, hot_fraction, scale, &config.settings);
    let (bytes, max_bytes) = if buffer.kind.is_python() {
        // The JVM builds the Arrow batch in direct memory, whose default limit is the heap size.
        let arrow_batch = UntrackedBuffer { max_row_bytes: buffer.row_bytes, fixed_bytes: 0.0, ..*buffer };
        (0.0, estimate_bytes(&arrow_batch).1)
    } else {
        estimate_bytes(buffer)
    };
    let consumer = match buffer.kind {
        BufferKind::RowGroup => HeapConsumer::ReaderRowGroup,
        BufferKind::ParquetBatch | BufferKind::OrcBatch => HeapConsumer::ReaderBatch,
        BufferKind::SourceRows | BufferKind::BufferedRows => HeapConsumer::BufferedRows,
        BufferKind::FileWriter => HeapConsumer::FileWriter,
        BufferKind::TopN => HeapConsumer::TopNRows,
        BufferKind::Aggregation => HeapConsumer::AggregationBuffers,
        BufferKind::TaskResult => HeapConsumer::TaskResult,
        BufferKind::PythonBatch | BufferKind::PythonGroup => HeapConsumer::ArrowBatch,
    };
    HeapBuffer { consumer, size: Footprint::from_range(bytes, max_bytes) }
}

impl ImportedStageRunner {
    /// Builds the nested-loop broadcasts that `stage` is the first to read.
    pub(super) fn build_row_broadcasts(
        &mut self,
        application: &mut SparkApplication,
        stage: &ImportedStage,
        config: &ReplayConfig,
    ) -> ExecutionResult<()> {
        for branch in &stage.parts {
            for annotated in branch.iter_annotated() {
                if let &ImportedOperator::NestedLoopBroadcast { broadcast: id, build_rows, row_bytes } =
                    annotated.operator
                    && !self.broadcasts.contains_key(&id)
                {
                    let row_count = config.growth.scale_broadcast(annotated, build_rows);
                    let rows = RowStats { count: row_count as u64, bytes: (row_count * row_bytes) as u64 };
                    let result_bytes = (rows.bytes as f64 * branch.compression.min(1.0)) as u64;
                    let (context, cluster) = (&application.context, &mut application.cluster);
                    self.broadcasts
                        .insert(id, Broadcast::build_rows(context, cluster, id, result_bytes, rows)?);
                }
            }
        }
        Ok(())
    }
}

/// Checks the Python workers of `stage`, which has `task_count` tasks, against the container.
pub fn check_python_workers(
    application: &mut SparkApplication,
    stage: &ImportedStage,
    task_count: usize,
    config: &ReplayConfig,
) -> ExecutionResult<()> {
    let workers = stage.parts.iter().map(|branch| estimate_workers(branch, config));
    match workers.max_by_key(|worker| worker.max_bytes).filter(|worker| worker.max_bytes > 0) {
        Some(worker) => application.check_python_workers(task_count as u32, worker),
        None => Ok(()),
    }
}

/// The total size of the workers of the largest task of `branch`.
fn estimate_workers(branch: &UnionBranch, config: &ReplayConfig) -> WorkerSize {
    let hot_fractions = branch.shuffle_reads().flat_map(|read| &read.hot_share);
    let hot_fraction = hot_fractions.copied().fold(0.0, f64::max);
    let scale = config.growth.compute_for_sources(std::slice::from_ref(branch));
    let mut worker = WorkerSize::default();
    for (buffer, row_count) in branch.iter_buffers().filter(|(buffer, _)| buffer.kind.is_python()) {
        let (bytes, max_bytes) =
            buffer.estimate_bytes(row_count as f64 * scale, hot_fraction, scale, &config.settings);
        let size = Footprint::from_range(bytes, max_bytes);
        worker.bytes += size.bytes;
        worker.max_bytes += size.bytes + size.uncertain_bytes;
    }
    worker
}

/// Sends the results of `stage`, which had `task_count` tasks, to the driver.
pub fn collect_results(
    application: &mut SparkApplication,
    stage: &ImportedStage,
    task_count: usize,
    config: &ReplayConfig,
) -> ExecutionResult<()> {
    let Some(result) = stage.result else { return Ok(()) };
    let growth = if result.is_limited { 1.0 } else { config.growth.compute_for_sources(&stage.parts) };
    let scale = |bytes: u64| bytes as f64 * growth;
    let size = Footprint::from_range(scale(result.heap_bytes), scale(result.max_heap_bytes));
    hold_results(&application.context, &mut application.cluster, task_count, scale(result.bytes) as u64, size)
}
