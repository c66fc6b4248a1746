//! Spark's size estimates for join selection, with the cost-based optimizer disabled (the default).
//!
//! A string counts as 20 bytes, a filter has selectivity 1, and a join multiplies its input sizes.
//! Only a completed shuffle or a materialized cache has a measured size.

use super::PhysicalPlanner;
use super::strategy::LogicalNode;
use crate::conf::StorageLevel;
use crate::plan::adaptive::MaterializedShuffle;
use crate::plan::logical::properties::{TableKeys, is_unique, list_key_columns};
use crate::plan::query::Query;
use crate::plan::stage::LogicalLink;
use crate::row::DataType;
use crate::scenario::{FileTable, Table};

/// A `spark.range` row counts as 8 bytes, but projections scale it as a long plus 8 bytes of overhead.
const RANGE_ROW_BYTES: u128 = 16;

impl PhysicalPlanner<'_> {
    /// The completed shuffle that provides runtime statistics for `node`.
    pub(super) fn find_materialized_shuffle(&self, node: &LogicalNode) -> Option<&MaterializedShuffle> {
        let index = node.preorder_index;
        let links = [node.to_link(), LogicalLink::PartialAggregate(index), LogicalLink::Deduplication(index)];
        match links.iter().find_map(|link| self.exchanges.nodes_by_link.get(link)) {
            Some(started_exchange) => self.exchanges.find_finished_shuffle(started_exchange),
            // Spark merges a projection into the aggregate below it.
            None if matches!(node.query, Query::Select { input, .. } if matches!(**input, Query::Aggregate { .. })) => {
                self.find_materialized_shuffle(&node.inputs[0])
            }
            None => None,
        }
    }

    pub(super) fn estimate_size(&self, node: &LogicalNode) -> u128 {
        let row_bytes = estimate_node_row_size(node);
        if matches!(node.query, Query::Aggregate { keys, .. } if keys.is_empty()) {
            return row_bytes;
        }
        if let Some(shuffle) = self.find_materialized_shuffle(node) {
            return shuffle.statistics.get_data_size().into();
        }
        let estimate_input = |index: usize| self.estimate_size(&node.inputs[index]);
        let scale_input =
            || scale_size(estimate_input(0), row_bytes, estimate_node_row_size(&node.inputs[0]));
        match node.query {
            Query::Table { table, .. } if table.buckets.is_some() => estimate_parquet_size(table),
            Query::Table { table, .. } => match &table.files {
                Some(source) => scale_size(
                    estimate_file_size(source, table.rows),
                    row_bytes,
                    estimate_file_row_size(source),
                ),
                None => scale_size(8 * u128::from(table.rows), row_bytes, RANGE_ROW_BYTES),
            },
            Query::Cached { level: StorageLevel::Checkpoint, .. } => estimate_input(0),
            Query::Cached { id, .. } => {
                self.cache_bytes.get(id).map_or_else(|| estimate_input(0), |bytes| (*bytes).into())
            }
            Query::Limit { rows: row_count, global: true, .. } => u128::from(*row_count) * row_bytes,
            Query::Generate { .. } => estimate_input(0),
            Query::Expand { projections, .. } => scale_input().saturating_mul(projections.len() as u128),
            Query::Union { inputs } => (0..inputs.len()).map(estimate_input).fold(0, u128::saturating_add),
            Query::Join { join_type, condition, left, right, .. } if !join_type.is_semi_or_anti() => {
                let [left_keys, right_keys] = list_key_columns(condition.as_ref(), left, right);
                let has_unique_side = !left_keys.is_empty()
                    && (is_unique(left, &left_keys, TableKeys::Unknown)
                        || is_unique(right, &right_keys, TableKeys::Unknown));
                if has_unique_side {
                    estimate_input(0).saturating_add(estimate_input(1))
                } else {
                    estimate_input(0).saturating_mul(estimate_input(1))
                }
            }
            _ => scale_input(),
        }
    }
}

const ROW_OVERHEAD_BYTES: u128 = 8;

fn estimate_node_row_size(node: &LogicalNode) -> u128 {
    estimate_row_size(node.schema.iter().map(|field| &field.data_type))
}

fn estimate_row_size<'a>(data_types: impl Iterator<Item = &'a DataType>) -> u128 {
    ROW_OVERHEAD_BYTES + u128::from(data_types.map(DataType::default_size).sum::<u64>())
}

/// Spark uses the on-disk size, regardless of the compression ratio.
fn estimate_file_size(source: &FileTable, row_count: u64) -> u128 {
    let stored_bytes = u128::from(source.files.file_lengths().sum::<u64>());
    (stored_bytes * u128::from(row_count))
        .checked_div(source.stored_row_count().into())
        .unwrap_or(stored_bytes)
}

/// Includes every column of the files, also unread ones.
fn estimate_file_row_size(source: &FileTable) -> u128 {
    let partition_columns = source.files.columns.iter().filter(|column| column.partition_index.is_some());
    let stored_types = source.files.schema.iter().map(|column| &column.data_type);
    estimate_row_size(stored_types.chain(partition_columns.map(|column| &column.data_type)))
}

fn scale_size(size: u128, row_bytes: u128, input_row_bytes: u128) -> u128 {
    (size.saturating_mul(row_bytes) / input_row_bytes).max(1)
}

/// The size of a bucketed table's Snappy Parquet files: the incompressible payload bytes, plus a
/// constant per row for the key, the value and the padding.
fn estimate_parquet_size(table: &Table) -> u128 {
    const PARQUET_ROW_OVERHEAD_BYTES: u128 = 10;
    u128::from(table.rows) * (u128::from(table.payload_random_bytes) + PARQUET_ROW_OVERHEAD_BYTES)
}
