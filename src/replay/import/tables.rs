//! The tables that an application scanned: their sizes, their columns, and which are dimension tables.

use std::collections::{BTreeMap, HashMap};

use super::branch::{DEFAULT_COMPRESSION_RATIO, compute_compression_ratio};
use super::columns::ColumnSizes;
use super::lineage::PlanLineage;
use super::size_estimate::{ROW_OVERHEAD_BYTES, SizeRange, estimate_default_bytes};
use super::totals::MetricTotals;
use super::tree::PlanTree;
use crate::eventlog::{Application, SparkPlanNode, SqlMetric};
use crate::metrics::OperatorKind;
use crate::scenario::imported::ImportedTable;
use crate::units::MIB;

/// A dimension table is joined with a table of at least this many times its size.
const MIN_FACT_SIZE_RATIO: u64 = 10;
/// At this ratio it is a dimension even if it references a smaller one, as in a snowflake schema.
const SNOWFLAKE_SIZE_RATIO: u64 = 100;
/// A table that no join broadcasts is small up to Spark's default broadcast threshold.
const MAX_SHUFFLED_DIMENSION_BYTES: u64 = 10 * MIB;
/// A table is assumed to have at most this many times the columns that the ids of a scan span.
const MAX_COLUMN_COUNT_RATIO: f64 = 4.0;
/// The bounds on the mean default size of the columns that no scan read, if those that were read are integers.
const UNREAD_COLUMN_BYTES: SizeRange = SizeRange { min: 4.0, max: 12.0 };
/// Otherwise their mean size is assumed to be within this factor of that of the columns that were read.
const UNREAD_COLUMN_SIZE_RATIO: f64 = 1.5;
/// Ids that are further apart were not assigned together.
const MAX_COLUMN_SPAN: u32 = 2000;

/// The tables of all steps, largest first.
pub struct TableCatalog {
    pub tables: Vec<ImportedTable>,
    /// For each table, the row size that Spark's planner derives from its whole schema.
    pub schema_row_bytes: Vec<Option<SizeRange>>,
    indexes_by_id: HashMap<u64, usize>,
    /// By expression id, the table index and the default size of each column that a scan outputs.
    columns_by_id: BTreeMap<u32, (usize, f64)>,
    /// For each table, the raw and the compressed bytes of the shuffles of its rows.
    shuffle_sizes: Vec<[f64; 2]>,
}

impl TableCatalog {
    /// Collects the scans of all steps.
    pub fn new(application: &Application, totals: &MetricTotals, columns: &ColumnSizes) -> Self {
        let mut scans_by_id = BTreeMap::<u64, (ImportedTable, Vec<&SparkPlanNode>)>::new();
        for step in &application.steps {
            let tree = PlanTree::new(step.operators());
            for (index, scan) in step.operators().iter().enumerate() {
                let Some(source) = &scan.source else { continue };
                let (table, scans) = scans_by_id.entry(source.id).or_default();
                let rows = totals.get_sum(scan, SqlMetric::OutputRows).unwrap_or(0);
                let estimate_bytes =
                    || (rows as f64 * columns.estimate_row_bytes(&tree, index, totals).0) as u64;
                let bytes = totals.get_sum(scan, SqlMetric::FileBytesRead).unwrap_or_else(estimate_bytes);
                (table.rows, table.bytes) = (table.rows.max(rows), table.bytes.max(bytes));
                table.name.clone_from(&source.alias);
                scans.push(scan);
            }
        }
        let mut entries = Vec::from_iter(scans_by_id);
        entries.sort_by_key(|(_, (table, _))| std::cmp::Reverse(table.bytes));
        let mut catalog = Self {
            tables: Vec::new(),
            schema_row_bytes: Vec::new(),
            indexes_by_id: entries.iter().enumerate().map(|(index, (id, _))| (*id, index)).collect(),
            columns_by_id: BTreeMap::new(),
            shuffle_sizes: vec![[0.0; 2]; entries.len()],
        };
        let mut alias_counts = HashMap::<&str, u32>::new();
        for (index, (_, (table, scans))) in entries.iter().enumerate() {
            let count = *alias_counts.entry(&table.name).and_modify(|count| *count += 1).or_insert(1);
            let name = if count > 1 { format!("{}_{count}", table.name) } else { table.name.clone() };
            catalog.tables.push(ImportedTable { name, ..*table });
            for value in scans.iter().flat_map(|scan| &scan.attributes.values) {
                let Some(column) = value.inputs.first() else { continue };
                let bytes = estimate_default_bytes(columns.get_size(value), column.is_long);
                catalog.columns_by_id.insert(column.id, (index, bytes));
            }
        }
        for (index, (_, (_, scans))) in entries.iter().enumerate() {
            let bounds = scans.iter().filter_map(|scan| catalog.bound_schema_row_bytes(index, scan));
            catalog.schema_row_bytes.push(bounds.max_by(|left, right| left.min.total_cmp(&right.min)));
        }
        catalog.visit_plans(application, totals, columns);
        catalog
    }

    /// The index of the table that `scan` reads. `None` if the operator is no leaf.
    pub fn find_table(&self, scan: &SparkPlanNode) -> Option<usize> {
        self.indexes_by_id.get(&scan.source.as_ref()?.id).copied()
    }

    /// The index of the table that has the column `id`.
    pub fn find_column_table(&self, id: u32) -> Option<usize> {
        Some(self.columns_by_id.get(&id)?.0)
    }

    /// The size that Spark's planner assumes for the column `id` of a table.
    pub fn find_default_bytes(&self, id: u32) -> Option<f64> {
        Some(self.columns_by_id.get(&id)?.1)
    }

    /// The ratio of compressed to raw bytes in the shuffles of the rows of `table`, or else in all shuffles.
    pub fn estimate_compression(&self, table: Option<usize>) -> f64 {
        let sum_sizes = || [0, 1].map(|index| self.shuffle_sizes.iter().map(|sizes| sizes[index]).sum());
        let ratio = table.and_then(|table| compute_compression_ratio(self.shuffle_sizes[table]));
        ratio.or_else(|| compute_compression_ratio(sum_sizes())).unwrap_or(DEFAULT_COMPRESSION_RATIO)
    }

    /// A plan lists only the columns that a scan reads, but Spark numbers all columns of a table consecutively.
    /// So the ids of `scan` give a lower bound on their count, and those of other tables an upper bound.
    fn bound_schema_row_bytes(&self, table: usize, scan: &SparkPlanNode) -> Option<SizeRange> {
        let ids = scan.attributes.values.iter().filter_map(|value| Some(value.inputs.first()?.id));
        let (first_id, last_id) = (ids.clone().min()?, ids.max()?);
        if last_id - first_id >= MAX_COLUMN_SPAN {
            return None;
        }
        let known_sizes =
            Vec::from_iter(self.columns_by_id.range(first_id..=last_id).map(|(_, (_, bytes))| *bytes));
        let listed_count = scan.attributes.values.len() + scan.attributes.hidden_value_count;
        let min_count = f64::from(last_id - first_id + 1).max(listed_count as f64);
        let is_other_table = |(_, (index, _)): &(&u32, &(usize, f64))| *index != table;
        let mut previous_ids = self.columns_by_id.range(..first_id).rev().take(MAX_COLUMN_SPAN as usize);
        let mut next_ids = self.columns_by_id.range(last_id..).take(MAX_COLUMN_SPAN as usize);
        let start = previous_ids.find(is_other_table).map_or(0, |(id, _)| id + 1);
        let end = next_ids.find(is_other_table).map_or(u32::MAX, |(id, _)| *id);
        let max_count = f64::from(end - start).clamp(min_count, MAX_COLUMN_COUNT_RATIO * min_count);
        let (known_bytes, known_count) = (known_sizes.iter().sum::<f64>(), known_sizes.len() as f64);
        let min_column_bytes =
            UNREAD_COLUMN_BYTES.min.max(known_bytes / known_count / UNREAD_COLUMN_SIZE_RATIO);
        let max_column_bytes =
            UNREAD_COLUMN_BYTES.max.max(known_bytes / known_count * UNREAD_COLUMN_SIZE_RATIO);
        let sum_bytes = |count: f64, column_bytes: f64| {
            ROW_OVERHEAD_BYTES + known_bytes + (count - known_count) * column_bytes
        };
        Some(SizeRange::new(sum_bytes(min_count, min_column_bytes), sum_bytes(max_count, max_column_bytes)))
    }

    /// Sums the shuffles of each table, and marks the dimensions: small tables that a much larger one references.
    fn visit_plans(&mut self, application: &Application, totals: &MetricTotals, columns: &ColumnSizes) {
        let mut size_ratios = vec![0; self.tables.len()];
        // The joins in which a table references another, minus those in which its primary key is referenced.
        let mut fact_votes = vec![0i64; self.tables.len()];
        for step in &application.steps {
            let PlanLineage { rows, references, .. } =
                PlanLineage::new(step.operators(), totals, columns, self);
            let tree = PlanTree::new(step.operators());
            for (index, rows) in rows.iter().enumerate().filter(|(index, _)| tree.is_shuffle(*index)) {
                let has_groups =
                    tree.iter_descendants(index).next().is_some_and(|input| tree[input].kind.is_aggregate());
                if let (Some(table), Some(sizes), false) =
                    (rows.table, totals.get_shuffle_bytes(&tree[index]), has_groups)
                {
                    self.shuffle_sizes[table].iter_mut().zip(sizes).for_each(|(sum, bytes)| *sum += bytes);
                }
            }
            for reference in references {
                let [fact_bytes, bytes] =
                    [reference.fact, reference.dimension].map(|index| self.tables[index].bytes);
                fact_votes[reference.fact] += 1;
                fact_votes[reference.dimension] -= i64::from(reference.is_primary_key);
                let kind = tree[reference.join].kind;
                let is_broadcast =
                    matches!(kind, OperatorKind::BroadcastHashJoin | OperatorKind::BroadcastNestedLoopJoin);
                if reference.is_primary_key && (is_broadcast || bytes <= MAX_SHUFFLED_DIMENSION_BYTES) {
                    size_ratios[reference.dimension] =
                        size_ratios[reference.dimension].max(fact_bytes / bytes.max(1));
                }
            }
        }
        for ((table, size_ratio), fact_vote) in self.tables.iter_mut().zip(size_ratios).zip(fact_votes) {
            table.is_dimension =
                size_ratio >= if fact_vote >= 0 { SNOWFLAKE_SIZE_RATIO } else { MIN_FACT_SIZE_RATIO };
        }
    }
}
