//! The memory that the operators of an imported stage hold outside the unified pool.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ImportedOperator, UnionBranch};
use crate::conf::Settings;
use crate::metrics::is_default;

/// Holds its input rows outside the pool, and passes them on unchanged.
///
/// A log does not give its size. The expected size can fail a run, and the upper bound only puts it at risk.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UntrackedBuffer {
    /// The owner of the buffer.
    pub kind: BufferKind,
    /// The expected bytes per buffered row.
    #[serde(default, skip_serializing_if = "is_default")]
    pub row_bytes: f64,
    /// The upper bound on the bytes per buffered row.
    pub max_row_bytes: f64,
    /// The part of the upper bound that is independent of the rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fixed_bytes: f64,
    /// The capacity in rows. Unlimited by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_rows: Option<u64>,
    /// Present if the buffer holds whole groups, which no partitioning divides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupBound>,
}

/// The owner of an [`UntrackedBuffer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BufferKind {
    /// The column chunks of the Parquet row group or ORC stripe that a scan is reading.
    RowGroup,
    /// The column vectors of `spark.sql.parquet.columnarReaderBatchSize` rows.
    ParquetBatch,
    /// The column vectors of `spark.sql.orc.columnarReaderBatchSize` rows.
    OrcBatch,
    /// The rows of a local relation, or of a source that may fetch its whole partition, such as JDBC.
    SourceRows,
    /// The row group, pages and dictionaries of a file writer.
    FileWriter,
    /// The rows of `TakeOrderedAndProject` or `CollectTail`.
    TopN,
    /// The rows of a sliding window frame, or of the right side of a Cartesian product.
    BufferedRows,
    /// The buffers of aggregate functions such as `percentile`.
    Aggregation,
    /// A task's serialized result.
    TaskResult,
    /// A Python worker with a batch of `spark.sql.execution.arrow.maxRecordsPerBatch` rows.
    PythonBatch,
    /// A Python worker with a whole group.
    PythonGroup,
}

/// What a log shows of the groups that a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupBound {
    /// The upper bound on the rows of the largest group, such as the input of the largest logged task.
    pub max_rows: u64,
    /// The fraction of a task's rows that is buffered at a time, unless a hot key has more.
    pub share: f64,
}

/// The task results of a stage, which the driver holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CollectedResult {
    /// The serialized size, which counts toward `spark.driver.maxResultSize`.
    pub bytes: u64,
    /// The expected size on the driver's heap.
    pub heap_bytes: u64,
    /// The upper bound on that size, with the rows as objects.
    pub max_heap_bytes: u64,
    /// Whether a limit keeps the size independent of `data_scale`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_limited: bool,
}

impl BufferKind {
    /// Whether the buffer is in a Python worker, and so outside the heap.
    pub fn is_python(self) -> bool {
        matches!(self, Self::PythonBatch | Self::PythonGroup)
    }
}

impl UntrackedBuffer {
    /// Each size parameter's name and value. The bounds are scaled, since they can exceed the size of a row.
    pub(super) fn list_size_parameters(&self) -> Vec<(&'static str, f64)> {
        vec![
            ("row_bytes", self.row_bytes),
            ("max_row_bytes / 1024", self.max_row_bytes / 1024.0),
            ("fixed_bytes / 1048576", self.fixed_bytes / 1_048_576.0),
            ("group.share", self.group.map_or(0.0, |group| group.share)),
        ]
    }

    /// A buffer of all rows of a task, with an upper bound and no expected size.
    pub fn from_bound(kind: BufferKind, max_row_bytes: f64) -> Self {
        Self { kind, row_bytes: 0.0, max_row_bytes, fixed_bytes: 0.0, max_rows: None, group: None }
    }

    /// The expected size and its upper bound, in a task of `row_count` rows of which one key has
    /// `hot_fraction`. `scale` is the data scale.
    pub fn estimate_bytes(
        &self,
        row_count: f64,
        hot_fraction: f64,
        scale: f64,
        settings: &Settings,
    ) -> (f64, f64) {
        let batch_rows = match self.kind {
            BufferKind::ParquetBatch => Some(settings.parquet_batch_rows),
            BufferKind::OrcBatch => Some(settings.orc_batch_rows),
            BufferKind::PythonBatch => u64::try_from(settings.arrow_batch_rows).ok().filter(|&rows| rows > 0),
            _ => None,
        };
        let capacity = self.max_rows.or(batch_rows).map_or(f64::INFINITY, |rows| rows as f64);
        let expected_rows = row_count * self.group.map_or(1.0, |group| group.share.max(hot_fraction));
        let group_rows = self.group.map_or(0.0, |group| group.max_rows as f64 * scale);
        let bytes = expected_rows.min(capacity) * self.row_bytes;
        let max_bytes = expected_rows.max(group_rows).min(capacity) * self.max_row_bytes + self.fixed_bytes;
        (bytes, max_bytes.max(bytes))
    }
}

impl UnionBranch {
    /// Each buffer, with the maximum row count of its input in a task.
    pub fn iter_buffers(&self) -> impl Iterator<Item = (&UntrackedBuffer, u64)> {
        let mut rows: &[u64] = &[];
        self.operators.iter().filter_map(move |operator| {
            rows = operator.output_rows().unwrap_or(rows);
            let ImportedOperator::Buffer(buffer) = operator else { return None };
            Some((buffer, rows.iter().copied().max().unwrap_or(0)))
        })
    }

    /// The output row count of each task.
    pub fn find_last_rows(&self) -> Option<&[u64]> {
        self.operators.iter().rev().find_map(ImportedOperator::output_rows)
    }
}
