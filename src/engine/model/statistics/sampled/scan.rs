//! The scan of a table that is read row by row: one in files, or a small generated one.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use super::column::Column;
use super::context::Context;
use super::exact::WINDOWS_PER_TASK;
use super::frequency::GroupFrequency;
use super::generated::GeneratedTable;
use super::groups::{KeyIndex, sort_columns};
use super::relation::{Extent, Operator, Properties, Relation, Visitor};
use super::rows::{Probes, RowInfo, Rows};
use super::sampler::{GENERATED_SAMPLE_ROWS, MAX_SAMPLE_BYTES};
use crate::Result;
use crate::datasource::ProfileMode;
use crate::row::{DataType, FileRowReader, RowBatch, RowGenerator};
use crate::scenario::{FileTable, Table};

/// A generated table of up to this many rows is read, so that its real rows match in a join.
const MAX_EXACT_GENERATED_ROWS: u64 = 128 << 10;
/// The leading rows from which the similarity of adjacent rows is measured.
const PREFIX_ROW_COUNT: usize = 16 << 10;
/// A column is sorted if it increases this often in the sample, and this many times as often as it decreases.
const MIN_ASCENT_COUNT: usize = 100;
const MIN_ASCENTS_PER_DESCENT: usize = 1000;

/// The rows of `table`, with only `columns`.
pub fn scan_table(context: &Context, table: &Arc<Table>, columns: &[usize]) -> Arc<Relation> {
    // The `Debug` output of a table in files omits its tasks.
    let first_task_rows = (table.partitions > 0).then(|| table.get_row_id_range(0));
    context.get_relation(&("scan", table, columns, first_task_rows), |id| {
        let schema = table.schema();
        let data_types = Vec::from_iter(columns.iter().map(|&column| schema[column].data_type.clone()));
        let task_count =
            (0..table.partitions).filter(|&task| !table.get_row_id_range(task).is_empty()).count();
        let mut properties =
            Properties { scan_task_count: Some(task_count.max(1) as f64), ..Properties::default() };
        if let Some(source) = &table.files {
            let (_, read_count) = source.files.select_profiled_splits(context.profile_mode);
            properties.key_scale =
                Some(source.key_scale * source.stored_row_count() as f64 / read_count.max(1) as f64)
                    .filter(|&key_scale| key_scale > 0.0 && key_scale != 1.0);
        } else {
            let mut batch = RowBatch::default();
            RowGenerator::new(table, columns).fill_batch(&mut (0..table.rows), &mut batch);
            let max_row_count = (MAX_SAMPLE_BYTES * batch.len() / batch.record_bytes().max(1)).max(1);
            if table.rows > MAX_EXACT_GENERATED_ROWS.min(2 * max_row_count as u64) {
                let generated_table =
                    GeneratedTable::new(table, columns, max_row_count.min(GENERATED_SAMPLE_ROWS));
                return generated_table.into_relation(id, properties);
            }
        }
        let scan = Scan { table: Arc::clone(table), columns: columns.to_vec(), data_types };
        Relation::from_stream(context, id, Box::new(scan), Properties { is_exact: true, ..properties })
    })
}

/// The column by which the rows of a file are sorted, or nearly so. Of several, the one with the most values.
pub fn find_ascending_column(sample: &Rows) -> Option<usize> {
    let count_steps = |column: &Column| {
        let rows = Vec::from_iter((0..sample.len()).filter(|&row| !column.is_null(row)));
        let count = |ordering| {
            rows.windows(2).filter(|pair| column.compare_rows(pair[0], pair[1]) == ordering).count()
        };
        let (ascent_count, descent_count) = (count(Ordering::Less), count(Ordering::Greater));
        (ascent_count >= MIN_ASCENT_COUNT.max(MIN_ASCENTS_PER_DESCENT * descent_count))
            .then_some(ascent_count)
    };
    let columns = sample.columns.iter().enumerate().filter(|(_, column)| !column.data_type.is_nested());
    columns.filter_map(|(index, column)| Some((count_steps(column)?, index))).max().map(|(_, index)| index)
}

struct Scan {
    table: Arc<Table>,
    columns: Vec<usize>,
    data_types: Vec<DataType>,
}

/// Assigns consecutive rows to their scan tasks.
struct RowLocator<'a> {
    table: &'a Table,
    /// The table's rows per row that is read.
    weight: f64,
    row_index: u64,
    task_index: u32,
    task_rows: Range<u64>,
}

impl RowLocator<'_> {
    fn locate_next_row(&mut self) -> RowInfo {
        let position = (self.row_index as f64 * self.weight) as u64;
        self.row_index += 1;
        while position >= self.task_rows.end && self.task_index < self.table.partitions {
            self.task_rows = self.table.get_row_id_range(self.task_index);
            self.task_index += 1;
        }
        let Range { start, end } = self.task_rows;
        let window = position.saturating_sub(start) * u64::from(WINDOWS_PER_TASK) / (end - start).max(1);
        let location = self.task_index * WINDOWS_PER_TASK + (window as u32).min(WINDOWS_PER_TASK - 1);
        RowInfo::new(self.weight, location, self.row_index as u32)
    }
}

impl Scan {
    /// Passes batches to `visit` until it returns false. The last batch is empty.
    fn read_rows(&self, context: &Context, visit: &mut dyn FnMut(Rows) -> bool) {
        let mut locator =
            RowLocator { table: &self.table, weight: 1.0, row_index: 0, task_index: 0, task_rows: 0..0 };
        let mut emit_batch = |batch: &RowBatch, row_count: usize, weight: f64| {
            locator.weight = weight;
            let columns = Rows::read_columns(batch, &self.data_types);
            let infos = Vec::from_iter((0..row_count).map(|_| locator.locate_next_row()));
            if row_count == batch.len() {
                return visit(Rows { columns, infos });
            }
            let indexes = Vec::from_iter(0..row_count as u32);
            visit(Rows { columns: columns.iter().map(|column| column.gather(&indexes)).collect(), infos })
        };
        if let Some(source) = &self.table.files {
            if let Err(error) = self.read_files(context, source, &mut emit_batch) {
                context.record_failure(error);
            }
        } else {
            let generator = RowGenerator::new(&self.table, &self.columns);
            let (mut row_ids, mut batch) = (0..self.table.rows, RowBatch::default());
            while !row_ids.is_empty() {
                batch.clear();
                generator.fill_batch(&mut row_ids, &mut batch);
                if !emit_batch(&batch, batch.len(), 1.0) {
                    break;
                }
            }
        }
        emit_batch(&RowBatch::default(), 0, 1.0);
    }

    fn read_files(
        &self,
        context: &Context,
        source: &FileTable,
        emit_batch: &mut dyn FnMut(&RowBatch, usize, f64) -> bool,
    ) -> Result<()> {
        let (mut splits, read_count) = source.files.select_profiled_splits(context.profile_mode);
        let is_sampled =
            context.profile_mode == ProfileMode::Sample && read_count < source.stored_row_count();
        if !is_sampled && !source.tasks.is_empty() {
            splits = source.tasks.concat();
        }
        let weight = if is_sampled || source.tasks.is_empty() {
            self.table.rows as f64 / read_count as f64
        } else {
            1.0
        };
        let mut batch = RowBatch::default();
        for split in splits.iter().filter(|_| weight > 0.0) {
            let mut reader = FileRowReader::new(&source.files, std::slice::from_ref(split), &self.columns);
            let mut remaining_count = if is_sampled { split.row_count as usize } else { usize::MAX };
            while remaining_count > 0 {
                context.interrupt.check()?;
                batch.clear();
                reader.fill_batch(&mut batch)?;
                if batch.is_empty() {
                    break;
                } else if !emit_batch(&batch, batch.len().min(remaining_count), weight) {
                    return Ok(());
                }
                remaining_count = remaining_count.saturating_sub(batch.len());
            }
        }
        Ok(())
    }
}

impl Operator for Scan {
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        relation.count_exact_rows(context, probes).expect("a scan that reads its rows is exact")
    }

    fn stream_rows(&self, context: &Context, _: Extent<'_>, visit: Visitor<'_>) -> bool {
        self.read_rows(context, &mut |rows| {
            visit(rows);
            true
        });
        true
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        let (mut parts, mut row_count, mut bytes) = (Vec::new(), 0, 0.0);
        self.read_rows(context, &mut |rows| {
            row_count += rows.len();
            bytes += rows.measure_rows().iter().sum::<f64>();
            parts.push(rows);
            row_count < PREFIX_ROW_COUNT && bytes < MAX_SAMPLE_BYTES as f64
        });
        let rows = Rows::concat(&parts);
        let index = KeyIndex::new(&rows, sort_columns(keys));
        let pairs = Vec::from_iter(index.keys.iter().flat_map(|key| key.rows.windows(2)));
        let measure_rate = |column: &Column| {
            let is_equal =
                |pair: &&&[u32]| column.get_value(pair[0] as usize) == column.get_value(pair[1] as usize);
            pairs.iter().filter(is_equal).count() as f64 / pairs.len().max(1) as f64
        };
        rows.columns.iter().map(measure_rate).collect()
    }
}

impl Relation {
    /// A relation of `data_types` that has no rows.
    pub fn create_empty(context: &Context, data_types: Vec<DataType>) -> Arc<Self> {
        context.get_relation(&("empty", &data_types), |id| {
            let scan = Scan {
                table: Arc::new(Table::new(0, 1)),
                columns: Vec::new(),
                data_types: data_types.clone(),
            };
            Self::from_stream(
                context,
                id,
                Box::new(scan),
                Properties { is_exact: true, ..Properties::default() },
            )
        })
    }
}
