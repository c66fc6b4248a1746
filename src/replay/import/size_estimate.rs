//! Bounds the size that Spark's planner estimated for a join side, which a log does not record.
//!
//! Without the cost-based optimizer, that is the size of a table's files times the ratio of two row sizes: the
//! side's and the table's, each from default sizes per type. No filter or aggregate reduces it.

use super::column_size::ColumnSize;
use super::columns::outputs_left_only;
use super::context::StepContext;
use crate::eventlog::{ColumnType, SqlMetric};
use crate::metrics::OperatorKind;

/// What the planner adds to the default sizes of a row's columns.
pub const ROW_OVERHEAD_BYTES: f64 = 8.0;
/// The lower bound on the ratio of stored to default size, for a cache or a source that logs no size.
const MIN_STORED_SIZE_RATIO: f64 = 0.1;

/// The bounds of a size or a count.
#[derive(Clone, Copy)]
pub struct SizeRange {
    pub min: f64,
    pub max: f64,
}

impl SizeRange {
    /// Raises `max` to `min` if it is lower.
    pub fn new(min: f64, max: f64) -> Self {
        Self { min, max: max.max(min) }
    }

    /// The value with the least relative error.
    pub fn get_geometric_mean(self) -> f64 {
        (self.min * self.max).sqrt()
    }

    fn scale(self, factor: f64) -> Self {
        Self::new(self.min * factor, self.max * factor)
    }

    fn add(self, other: Self) -> Self {
        Self::new(self.min + other.min, self.max + other.max)
    }
}

/// Spark's `DataType.defaultSize`. A double counts as an integer, since a plan's text marks only longs.
pub fn estimate_default_bytes(column: ColumnSize, is_long: bool) -> f64 {
    match column.kind {
        _ if is_long => 8.0,
        ColumnType::Decimal { .. } => 8.0 + column.bytes / 2.0,
        _ if column.is_fixed() => 4.0,
        _ => 20.0,
    }
}

impl StepContext<'_> {
    /// The `sizeInBytes` of the operator at `index`. `None` if no threshold reaches it, as for most joins.
    pub(super) fn estimate_static_bytes(&self, index: usize) -> Option<SizeRange> {
        Some(self.estimate_static_rows(index)?.scale(self.get_default_row_bytes(index)))
    }

    fn get_default_row_bytes(&self, index: usize) -> f64 {
        let columns = self.columns.estimate_layout(&self.tree, index, self.totals).columns;
        let sizes = columns.iter().map(|column| {
            let table_bytes = column.id.and_then(|id| self.lineage.catalog.find_default_bytes(id));
            table_bytes.unwrap_or_else(|| estimate_default_bytes(column.size, column.size.is_fixed()))
        });
        ROW_OVERHEAD_BYTES + sizes.sum::<f64>()
    }

    /// The size divided by the default row size, which is constant through operators with one input.
    fn estimate_static_rows(&self, index: usize) -> Option<SizeRange> {
        use OperatorKind::*;
        let Self { tree, totals, lineage, .. } = self;
        let operator = &tree[index];
        let inputs = tree.get_inputs(index);
        let row_count = lineage.rows[index].count as f64;
        let exactly = |count: f64| Some(SizeRange::new(count, count));
        match (operator.kind, &inputs[..]) {
            // The logged size excludes the files that dynamic partition pruning skipped.
            (FileScan, _) if operator.children.iter().any(|&child| tree[child].kind == SubqueryBroadcast) => {
                None
            }
            (FileScan, _) if let Some(bytes) = totals.get_sum(operator, SqlMetric::FileBytesRead) => {
                let row_bytes = lineage.catalog.schema_row_bytes[lineage.catalog.find_table(operator)?]?;
                Some(SizeRange::new(bytes as f64 / row_bytes.max, bytes as f64 / row_bytes.min))
            }
            (FileScan | BatchScan | HiveTableScan | InMemoryTableScan, _) => {
                Some(SizeRange::new(MIN_STORED_SIZE_RATIO * row_count, row_count))
            }
            (RDDScan, _) => None,
            // The size of a range has no row overhead, which is as large as its one column.
            (Range, _) => exactly(row_count / 2.0),
            (LocalTableScan | OneRowRelation, _) => exactly(row_count),
            (kind, _) if kind.is_aggregate() && operator.attributes.keys.is_empty() => exactly(1.0),
            (CollectLimit | GlobalLimit | TakeOrderedAndProject, _) => exactly(
                operator.attributes.max_buffered_rows.map_or(row_count, |limit| row_count.min(limit as f64)),
            ),
            (Union, _) => inputs
                .iter()
                .map(|&input| self.estimate_static_rows(input))
                .reduce(|sum, rows| Some(sum?.add(rows?)))?,
            (Expand, &[input]) => {
                let projection_count = row_count / lineage.rows[input].count.max(1) as f64;
                Some(self.estimate_static_rows(input)?.scale(projection_count.max(1.0)))
            }
            (_, &[left, _]) if outputs_left_only(tree, index) => self.estimate_static_rows(left),
            // The sizes of a join's sides are multiplied, unless an aggregate makes the keys of one unique.
            (_, &[left, right]) if self.is_aggregated_by_keys(index, left, right) => {
                let bytes = self.estimate_static_bytes(left)?.add(self.estimate_static_bytes(right)?);
                Some(bytes.scale(1.0 / self.get_default_row_bytes(index)))
            }
            (_, &[input]) => self.estimate_static_rows(input),
            _ => None,
        }
    }

    fn is_aggregated_by_keys(&self, join: usize, left: usize, right: usize) -> bool {
        let attributes = &self.tree[join].attributes;
        [(left, &attributes.keys), (right, &attributes.other_keys)].into_iter().any(|(input, keys)| {
            let mut descendants = std::iter::once(input).chain(self.tree.iter_descendants(input));
            let source = descendants
                .find(|&index| self.tree[index].kind.is_aggregate() || self.tree[index].kind.is_join());
            source.is_some_and(|index| {
                self.tree[index].kind.is_aggregate()
                    && self
                        .columns
                        .collect_key_ids(&self.tree[index].attributes.keys)
                        .is_subset(&self.columns.collect_key_ids(keys))
            })
        })
    }
}
