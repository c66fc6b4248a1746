//! Skips the files whose partition directories a filter rules out, as `FileSourceStrategy` does.

use std::sync::Arc;

use super::column_rows::ColumnRowWriter;
use super::expression::Expression;
use super::{RowBatch, RowPredicate, UnsafeRow};
use crate::conf::Settings;
use crate::scenario::Table;

/// Returns `table` without the files in which no row can satisfy `condition`, whose columns index
/// [`Table::schema`]. The filter must still be applied. A keyed table casts its columns, so it is never pruned.
pub fn prune_partitions(
    table: &Arc<Table>,
    condition: &Expression<usize>,
    settings: &Settings,
) -> Arc<Table> {
    let select_files = || {
        let files = &table.files.as_ref().filter(|_| !table.is_keyed())?.files;
        let first_index = files.columns.iter().position(|column| column.partition_index.is_some())?;
        let condition =
            extract_partition_filter(condition, first_index)?.map_columns(&mut |&index| index - first_index);
        let schema = table.schema().split_off(first_index);
        let columns = Vec::from_iter(
            (first_index..files.columns.len()).map(|index| files.read_partition_values(index)),
        );
        let file_count = files.file_lengths().len();
        let mut rows = RowBatch::default();
        ColumnRowWriter::new(schema.iter().map(|field| &field.data_type))
            .append_rows(&columns, file_count, &mut rows);

        // A file whose values make the filter fail is retained, so that the scan's filter reports the failure.
        let mut predicate = RowPredicate::new(&condition, &schema, true);
        let retained_rows =
            rows.iter().enumerate().filter(|(_, row)| predicate.matches(UnsafeRow(row)).unwrap_or(true));
        let file_indices = Vec::from_iter(retained_rows.map(|(file_index, _)| file_index));
        (file_indices.len() < file_count).then(|| table.select_files(file_indices, settings))?
    };
    select_files().map_or_else(|| Arc::clone(table), Arc::new)
}

/// The strongest condition that `condition` implies on the columns from `first_index`.
fn extract_partition_filter(condition: &Expression<usize>, first_index: usize) -> Option<Expression<usize>> {
    let extract_filter = |operand: &Expression<usize>| extract_partition_filter(operand, first_index);
    match condition {
        Expression::And(left, right) => {
            extract_filter(left).into_iter().chain(extract_filter(right)).reduce(Expression::and)
        }
        Expression::Or(left, right) => Some(extract_filter(left)?.or(extract_filter(right)?)),
        _ => condition.list_columns().iter().all(|&&index| index >= first_index).then(|| condition.clone()),
    }
}
