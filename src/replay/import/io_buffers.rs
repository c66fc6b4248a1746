//! Imports the heap buffers at the ends of a stage: file readers, file writers and task results.

use super::context::StepContext;
use super::tasks::StageTasks;
use super::untracked::{HEAP_EXPANSION, estimate_object_bytes};
use crate::calibration::READER_COLUMN_BYTES;
use crate::consumers::{ROW_GROUP_BYTES, VECTOR_GROWTH_FACTORS};
use crate::eventlog::{ScanFormat, SqlMetric};
use crate::metrics::OperatorKind;
use crate::scenario::imported::{
    BufferKind, CollectedResult, ImportedOperator, ImportedStage, MAX_OPERATORS, UntrackedBuffer,
};
use crate::units::KIB;

/// The assumed upper bound on a file's ratio of decoded to stored bytes. Snappy's is 21, on repeated text.
const MAX_COMPRESSION_RATIO: f64 = 32.0;
/// The factor by which a batch's rows can exceed the mean that an exchange measured.
const MEASURED_ROW_ERROR: f64 = 2.0;
/// The assumed upper bound on a decoded row, if a scan skipped rows and so its file size gives none.
const MAX_SKIPPING_ROW_BYTES: f64 = 4.0 * KIB as f64;
/// The part of a task's result that can be its accumulators.
const RESULT_METADATA_BYTES: u64 = 64 * KIB;
/// The copies of its result that a task holds: the serialized value, and the serialized `DirectTaskResult`.
const RESULT_COPY_COUNT: f64 = 2.0;

impl UntrackedBuffer {
    /// The buffer of a task that returns rows of `row_bytes` each, when serialized.
    pub(crate) fn from_task_result(row_bytes: f64) -> Self {
        Self {
            row_bytes: RESULT_COPY_COUNT * row_bytes,
            ..Self::from_bound(BufferKind::TaskResult, HEAP_EXPANSION * row_bytes)
        }
    }
}

impl StepContext<'_> {
    /// The row group and the batch of the operator at `index`, if it scans columnar files and emitted `rows`.
    pub(super) fn estimate_reader_buffers(
        &self,
        index: usize,
        tasks: &StageTasks<'_>,
        rows: &[u64],
    ) -> Vec<UntrackedBuffer> {
        let scan = &self.tree[index];
        let batch_kind = match (scan.kind, scan.scan.format) {
            (OperatorKind::FileScan, ScanFormat::Orc) => BufferKind::OrcBatch,
            (OperatorKind::FileScan, ScanFormat::Parquet)
            | (OperatorKind::BatchScan | OperatorKind::HiveTableScan, _) => BufferKind::ParquetBatch,
            _ => return Vec::new(),
        };
        // With vectored I/O, a task's input bytes omit the column chunks.
        let file_bytes = self.totals.get_sum(scan, SqlMetric::FileBytesRead);
        let file_bytes = file_bytes.unwrap_or_else(|| tasks.sum_metric(|task| task.input.bytes));
        let row_count = self.count_rows(index).unwrap_or(0).max(rows.iter().copied().max().unwrap_or(0));
        let stored_row_bytes = (file_bytes as f64 / row_count.max(1) as f64).clamp(1.0, ROW_GROUP_BYTES);

        let (row_bytes, max_row_bytes) = self.estimate_row_range(index);
        let is_limited = self.is_under_limit(index);
        let max_decoded_bytes = match stored_row_bytes * MAX_COMPRESSION_RATIO {
            _ if !self.has_unmeasured_column(index) => max_row_bytes.min(MEASURED_ROW_ERROR * row_bytes),
            bytes if is_limited || scan.scan.has_pushed_filters => {
                bytes.min(MAX_SKIPPING_ROW_BYTES).max(max_row_bytes)
            }
            bytes => bytes.max(max_row_bytes),
        };
        // A limit stops in a row group that is already loaded.
        let chunk_bytes = if is_limited { stored_row_bytes } else { stored_row_bytes.min(max_decoded_bytes) };
        vec![
            UntrackedBuffer {
                max_rows: Some((ROW_GROUP_BYTES / stored_row_bytes).ceil() as u64),
                ..UntrackedBuffer::from_bound(BufferKind::RowGroup, chunk_bytes)
            },
            UntrackedBuffer::from_columns(
                BufferKind::RowGroup,
                self.count_columns(index),
                READER_COLUMN_BYTES,
            ),
            UntrackedBuffer {
                row_bytes,
                ..UntrackedBuffer::from_bound(batch_kind, VECTOR_GROWTH_FACTORS.1 * max_decoded_bytes)
            },
        ]
    }

    /// Adds to `stage` the file writer and the results of `tasks`. `root` is its root operator, if it has a plan.
    pub(super) fn add_output_buffers(
        &self,
        stage: &mut ImportedStage,
        root: Option<usize>,
        tasks: &StageTasks<'_>,
    ) {
        let result_bytes = tasks.sum_metric(|task| task.result_bytes.saturating_sub(RESULT_METADATA_BYTES));
        let is_limited = root.is_some_and(|root| {
            std::iter::once(root)
                .chain(self.tree.iter_descendants(root).take(1))
                .any(|index| is_limit(self.tree[index].kind))
        });
        // The results of a stage under a broadcast, a subquery or a range exchange belong to that operator.
        if result_bytes > 0 && root.is_none_or(|root| self.tree.get_parent(root).is_none()) {
            let object_bytes = root.filter(|_| !is_limited).and_then(|root| {
                let row_bytes = estimate_object_bytes(self.estimate_row_range(root).0);
                Some(self.count_rows(root)? as f64 * row_bytes)
            });
            let max_heap_bytes = (HEAP_EXPANSION * result_bytes as f64).max(object_bytes.unwrap_or(0.0));
            stage.result = Some(CollectedResult {
                bytes: tasks.sum_metric(|task| task.result_bytes),
                heap_bytes: result_bytes,
                max_heap_bytes: max_heap_bytes as u64,
                is_limited,
            });
        }

        let iter_outputs =
            || stage.parts.iter().filter_map(|branch| Some((branch, branch.find_last_rows()?)));
        let row_count =
            iter_outputs().map(|(branch, rows)| branch.sum_over_tasks(rows)).sum::<f64>().max(1.0);
        let max_row_count = iter_outputs().flat_map(|(_, rows)| rows).copied().max();
        let mut buffers = self.estimate_writer_buffers(root, tasks, row_count);
        let result_row_bytes = result_bytes as f64 / row_count;
        buffers.extend((result_bytes > 0).then_some(UntrackedBuffer {
            max_rows: max_row_count.filter(|_| is_limited),
            ..UntrackedBuffer::from_task_result(result_row_bytes)
        }));
        for operators in stage.parts.iter_mut().map(|branch| &mut branch.operators) {
            let is_map_task = matches!(operators.last(), Some(ImportedOperator::ShuffleWrite { .. }));
            if !is_map_task && operators.len() + buffers.len() <= MAX_OPERATORS {
                operators.extend(buffers.iter().copied().map(ImportedOperator::Buffer));
            }
        }
    }

    /// The row group and the column encoders of a writer whose input operator emitted `row_count` rows.
    fn estimate_writer_buffers(
        &self,
        root: Option<usize>,
        tasks: &StageTasks<'_>,
        row_count: f64,
    ) -> Vec<UntrackedBuffer> {
        let stored_row_bytes = tasks.sum_metric(|task| task.output.bytes) as f64 / row_count;
        if stored_row_bytes == 0.0 {
            return Vec::new();
        }
        let iter_plan = || {
            root.into_iter().flat_map(|root| std::iter::once(root).chain(self.tree.iter_descendants(root)))
        };
        // Spark's own writer has one file open at a time. That of a V2 source can have one per partition value.
        let has_one_file = root.is_none()
            || iter_plan().any(|index| {
                matches!(self.tree[index].kind, OperatorKind::Command | OperatorKind::WriteFiles)
            });
        // An aggregate does not list its output, but a column takes at least 8 bytes of a row.
        let source = iter_plan().find(|&index| {
            self.tree[index].kind.lists_output()
                || self.tree[index].kind.is_aggregate()
                || self.tree[index].kind.is_join()
        });
        let column_count = match source {
            Some(index) if self.tree[index].kind.lists_output() => self.count_columns(index),
            _ => (source.map_or(stored_row_bytes, |index| self.estimate_row_bytes(index)) / 8.0).ceil()
                as usize,
        };
        UntrackedBuffer::list_for_writer(stored_row_bytes, column_count, has_one_file).to_vec()
    }

    /// The stored bytes per row of the scan that feeds the operator at `index`, if no better width is known.
    pub(super) fn find_unmeasured_scan_bytes(&self, index: usize) -> Option<f64> {
        let tree = &self.tree;
        let mut chain = std::iter::once(index).chain(tree.iter_descendants(index));
        let scan_index = chain.find(|&index| {
            let kind = tree[index].kind;
            kind == OperatorKind::FileScan || kind.is_exchange() || kind.is_aggregate()
        })?;
        let file_bytes = self.totals.get_sum(&tree[scan_index], SqlMetric::FileBytesRead)?;
        let row_bytes = file_bytes as f64 / self.count_rows(scan_index)?.max(1) as f64;
        let skips_rows = tree[scan_index].scan.has_pushed_filters || self.is_under_limit(scan_index);
        self.has_unmeasured_column(scan_index).then_some(if skips_rows {
            row_bytes.min(MAX_SKIPPING_ROW_BYTES)
        } else {
            row_bytes
        })
    }

    /// Whether the scan at `index` can have a variable-length column whose size no exchange measured.
    fn has_unmeasured_column(&self, index: usize) -> bool {
        let attributes = &self.tree[index].attributes;
        let is_measured = |column_index: usize| {
            let id = attributes.values.get(column_index).and_then(|value| self.columns.resolve_id(value));
            id.is_some_and(|id| self.columns.get_measured_size(id).is_some())
        };
        let is_fixed_width = |column_index: usize| {
            attributes.types.get(column_index).is_some_and(|value| !self.columns.evaluate(value).is_fitted())
        };
        (0..self.count_columns(index))
            .any(|column_index| !is_fixed_width(column_index) && !is_measured(column_index))
    }

    /// The output columns of the operator at `index`, which must list them.
    fn count_columns(&self, index: usize) -> usize {
        let attributes = &self.tree[index].attributes;
        attributes.values.len() + attributes.hidden_value_count
    }

    /// Whether a limit in the same stage can stop the operator at `index` early.
    fn is_under_limit(&self, index: usize) -> bool {
        let kinds = self.tree.iter_ancestors(index).map(|ancestor| self.tree[ancestor].kind);
        kinds
            .take_while(|kind| !kind.is_exchange())
            .any(|kind| matches!(kind, OperatorKind::CollectLimit | OperatorKind::LocalLimit))
    }
}

fn is_limit(kind: OperatorKind) -> bool {
    matches!(
        kind,
        OperatorKind::CollectLimit
            | OperatorKind::CollectTail
            | OperatorKind::GlobalLimit
            | OperatorKind::TakeOrderedAndProject
    )
}
