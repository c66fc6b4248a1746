//! Weighted rows, stored by column, and the evaluation of expressions on them.

use std::cmp::Ordering;

use super::column::{Column, ColumnBuilder};
use crate::engine::model::statistics::random::mix_bits;
use crate::row::expression::{Expression, SortOrder};
use crate::row::hash::{SEED, murmur3};
use crate::row::{
    ArithmeticError, DataType, FieldValue, RowBatch, RowProjector, SchemaField, UnsafeRow, UnsafeRowWriter,
    format_value,
};

/// What a sampled row represents.
#[derive(Clone, Copy, Debug)]
pub struct RowInfo {
    /// The number of real rows.
    pub weight: f64,
    /// The number of tasks that each emit a part of this row, which is a group of a partial aggregate.
    pub copy_count: f64,
    /// Spark's hash of the last shuffle's keys. Before any shuffle, the index of a window of a scan task.
    pub location: u32,
    /// Equal in the rows that derive from one sampled row of a table.
    pub origin: u32,
}

impl RowInfo {
    /// A row of a table.
    pub fn new(weight: f64, location: u32, origin: u32) -> Self {
        Self { weight, copy_count: 1.0, location, origin }
    }
}

/// Rows with one [`RowInfo`] each.
#[derive(Clone, Default)]
pub struct Rows {
    pub columns: Vec<Column>,
    pub infos: Vec<RowInfo>,
}

impl Rows {
    /// Splits the rows of `batch`, whose fields have `data_types`, into columns.
    pub fn read_columns(batch: &RowBatch, data_types: &[DataType]) -> Vec<Column> {
        let read_column = |(index, data_type)| {
            let mut builder = ColumnBuilder::new(data_type);
            batch.iter().for_each(|row| builder.push(UnsafeRow(row).get_value(index, data_type)));
            builder.finish()
        };
        data_types.iter().enumerate().map(read_column).collect()
    }

    /// Copies the rows of `parts`, of which there is at least one.
    pub fn concat(parts: &[Self]) -> Self {
        let concat_column =
            |index: usize| Column::concat(&Vec::from_iter(parts.iter().map(|part| &part.columns[index])));
        Self {
            columns: (0..parts[0].columns.len()).map(concat_column).collect(),
            infos: parts.iter().flat_map(|part| &part.infos).copied().collect(),
        }
    }

    /// The number of sampled rows.
    pub fn len(&self) -> usize {
        self.infos.len()
    }

    /// Whether no row is sampled.
    pub fn is_empty(&self) -> bool {
        self.infos.is_empty()
    }

    /// The number of real rows.
    pub fn sum_weights(&self) -> f64 {
        self.infos.iter().map(|info| info.weight).sum()
    }

    /// Scales the weights so that they sum to `row_count`.
    pub fn normalize_weights(&mut self, row_count: f64) {
        let factor = row_count / self.sum_weights();
        self.infos.iter_mut().for_each(|info| info.weight *= factor);
    }

    /// The same rows with other `columns`.
    pub fn with_columns(&self, columns: Vec<Column>) -> Self {
        Self { columns, infos: self.infos.clone() }
    }

    /// Projects to the columns at the indexes `columns`.
    pub fn select_columns(&self, columns: &[usize]) -> Self {
        self.with_columns(columns.iter().map(|&column| self.columns[column].clone()).collect())
    }

    /// The rows at `indexes`.
    pub fn gather(&self, indexes: &[u32]) -> Self {
        Self {
            columns: self.columns.iter().map(|column| column.gather(indexes)).collect(),
            infos: indexes.iter().map(|&index| self.infos[index as usize]).collect(),
        }
    }

    /// Multiplies each weight by its entry of `factors`, and drops the rows whose factor is 0.
    pub fn scale_weights(&self, factors: &[f64]) -> Self {
        let indexes = Vec::from_iter((0..self.len() as u32).filter(|&row| factors[row as usize] > 0.0));
        let mut rows = self.gather(&indexes);
        rows.infos.iter_mut().zip(indexes).for_each(|(info, row)| info.weight *= factors[row as usize]);
        rows
    }

    /// A hash of `columns` for each row, which is equal for equal values.
    pub fn hash_keys(&self, columns: &[usize]) -> Vec<u64> {
        let mut hashes = vec![0; self.len()];
        for column in columns.iter().map(|&column| &self.columns[column]) {
            hashes
                .iter_mut()
                .enumerate()
                .for_each(|(row, hash)| *hash = mix_bits(*hash, column.hash_value(row)));
        }
        hashes
    }

    /// Spark's hash of `columns` in `row`, which selects its shuffle partition.
    pub fn compute_location(&self, columns: &[usize], row: usize) -> u32 {
        columns.iter().map(|&column| &self.columns[column]).fold(SEED, |hash, column| {
            match column.get_summary() {
                Some(_) => mix_bits(hash.into(), column.hash_value(row)) as u32,
                None => murmur3(column.get_value(row), &column.data_type, hash),
            }
        })
    }

    /// One bit for each of `columns` that is null in `row`.
    pub fn get_null_mask(&self, columns: &[usize], row: usize) -> u64 {
        columns
            .iter()
            .fold(0, |mask: u64, &column| mask.rotate_left(1) | u64::from(self.columns[column].is_null(row)))
    }

    /// Formats `columns` of `row` for a message.
    pub fn format_key(&self, columns: &[usize], row: usize) -> String {
        let format_column = |&column: &usize| match &self.columns[column] {
            column if column.get_summary().is_some() => "[...]".to_owned(),
            column => format_value(column.get_value(row), &column.data_type),
        };
        Vec::from_iter(columns.iter().map(format_column)).join(", ")
    }

    /// The indexes of the rows in `order`. The sort is stable.
    pub fn sort_indexes(&self, order: &[SortOrder<usize>]) -> Vec<u32> {
        let mut indexes = Vec::from_iter(0..self.len() as u32);
        indexes.sort_by(|&left, &right| self.compare_rows(order, |_| [left as usize, right as usize]));
        indexes
    }

    /// Compares two rows in `order`. `get_rows` returns their indexes in a column.
    pub fn compare_rows(
        &self,
        order: &[SortOrder<usize>],
        get_rows: impl Fn(usize) -> [usize; 2],
    ) -> Ordering {
        let compare_column = |order: &SortOrder<usize>| {
            let (column, [left, right]) = (&self.columns[order.column], get_rows(order.column));
            let is_reversed = if column.is_null(left) || column.is_null(right) {
                !order.nulls_first
            } else {
                order.descending
            };
            if is_reversed { column.compare_rows(right, left) } else { column.compare_rows(left, right) }
        };
        order.iter().map(compare_column).find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// The size of `columns` of `row` as an `UnsafeRow`.
    pub fn measure_row(&self, columns: &[usize], row: usize) -> f64 {
        let copy_count = self.infos[row].copy_count;
        UnsafeRow::compute_fixed_bytes(columns.len()) as f64
            + columns.iter().map(|&column| self.columns[column].measure_value(row, copy_count)).sum::<f64>()
    }

    /// The indexes of all columns.
    pub fn list_columns(&self) -> Vec<usize> {
        (0..self.columns.len()).collect()
    }

    /// The size of each row.
    pub fn measure_rows(&self) -> Vec<f64> {
        let columns = self.list_columns();
        (0..self.len()).map(|row| self.measure_row(&columns, row)).collect()
    }

    /// Evaluates `expression` on each row. If it fails in ANSI mode, the values are those of the other mode.
    pub fn evaluate(
        &self,
        expression: &Expression<usize>,
        is_ansi: bool,
    ) -> (Column, Option<ArithmeticError>) {
        let data_type = expression.resolve_type(&|&column: &usize| self.columns[column].data_type.clone());
        let shortcut = match expression {
            Expression::Column(column) => Some(self.columns[*column].clone()),
            Expression::Literal { value, .. } => {
                Some(Column::from_values(&data_type, [value.as_field_value()]).gather(&vec![0; self.len()]))
            }
            Expression::Slice { list, length } => self.columns[*list].slice_summaries(*length),
            Expression::Size(list) => {
                list.as_column().and_then(|&list| self.columns[list].count_summary_items())
            }
            _ => None,
        };
        if let Some(column) = shortcut {
            return (column, None);
        }

        let mut inputs = Vec::from_iter(expression.list_columns().into_iter().copied());
        inputs.sort_unstable();
        inputs.dedup();
        let expression =
            [expression.map_columns(&mut |column| inputs.partition_point(|input| input < column))];
        let columns = Vec::from_iter(inputs.iter().map(|&column| self.columns[column].expand_summaries()));
        let create_field =
            |column: &Column| SchemaField { name: String::new(), data_type: column.data_type.clone() };
        let schema = Vec::from_iter(columns.iter().map(create_field));
        let (mut batch, mut results) = (RowBatch::default(), RowBatch::default());
        for row in 0..self.len() {
            batch.push_with(|output| {
                let mut writer = UnsafeRowWriter::new(output, columns.len());
                columns
                    .iter()
                    .for_each(|column| writer.write_value(column.get_value(row), &column.data_type));
            });
        }
        let error =
            RowProjector::new(&expression, &schema, is_ansi).project_batch(&batch, &mut results).err();
        if error.is_some() {
            results.clear();
            RowProjector::new(&expression, &schema, false)
                .project_batch(&batch, &mut results)
                .expect("only ANSI mode has arithmetic errors");
        }
        (Self::read_columns(&results, &[data_type]).swap_remove(0), error)
    }

    /// 1 for each row in which `condition` is true, and otherwise 0.
    pub fn test_condition(&self, condition: &Expression<usize>, is_ansi: bool) -> Vec<f64> {
        let results = self.evaluate(condition, is_ansi).0;
        results.iter_values().map(|value| f64::from(value == FieldValue::Long(1))).collect()
    }
}

/// Keys whose rows are to be counted: one value for each of some columns of a relation.
pub struct Probes {
    /// Ascending, without duplicates.
    pub columns: Vec<usize>,
    /// Has one column for each of `columns`.
    pub values: Rows,
}

impl Probes {
    /// Binds each column index to its values. Of two entries for one index, the first applies.
    pub fn new(mut bindings: Vec<(usize, Column)>, infos: Vec<RowInfo>) -> Self {
        bindings.sort_by_key(|(column, _)| *column);
        bindings.dedup_by_key(|(column, _)| *column);
        let (columns, values) = bindings.into_iter().unzip();
        Self { columns, values: Rows { columns: values, infos } }
    }

    /// Binds `columns` to the values that `sources` have in `rows`.
    pub fn from_rows(rows: &Rows, sources: &[usize], columns: &[usize]) -> Self {
        let values = sources.iter().map(|&source| rows.columns[source].clone());
        Self::new(columns.iter().copied().zip(values).collect(), rows.infos.clone())
    }

    /// The number of keys.
    pub fn key_count(&self) -> usize {
        self.values.len()
    }

    /// The values of `column`, if it is bound.
    pub fn get_values(&self, column: usize) -> Option<&Column> {
        Some(&self.values.columns[self.columns.binary_search(&column).ok()?])
    }

    /// Whether all of `columns` are bound.
    pub fn covers(&self, columns: &[usize]) -> bool {
        columns.iter().all(|column| self.columns.contains(column))
    }

    /// Renumbers the columns, and drops those for which `map_column` returns `None`.
    pub fn map_columns(&self, map_column: impl Fn(usize) -> Option<usize>) -> Self {
        let bindings = self.columns.iter().zip(&self.values.columns);
        let bindings = bindings.filter_map(|(&column, values)| Some((map_column(column)?, values.clone())));
        Self::new(bindings.collect(), self.values.infos.clone())
    }

    /// The keys at `indexes`.
    pub fn gather(&self, indexes: &[u32]) -> Self {
        Self { columns: self.columns.clone(), values: self.values.gather(indexes) }
    }

    /// [`Rows::hash_keys`] of each key.
    pub fn hash_keys(&self) -> Vec<u64> {
        self.values.hash_keys(&self.values.list_columns())
    }
}
