//! Derives the tables with which the output of each operator of a plan grows.
//!
//! A join grows with the side that holds the foreign key, since each of its rows matches at most one other row.

use std::collections::BTreeMap;

use super::columns::{ColumnSizes, outputs_left_only};
use super::tables::TableCatalog;
use super::totals::MetricTotals;
use super::tree::PlanTree;
use crate::eventlog::{Phase, PlanFlag, SparkPlanNode, SqlMetric};
use crate::metrics::OperatorKind;
use crate::replay::estimator::distinct_keys::MIN_SCALED_KEY_COUNT;
use crate::scenario::imported::Lineage;

/// A join output of up to this many times the rows of a side is explained by that side's unmatched rows.
const MAX_UNIQUE_MATCH_RATIO: f64 = 1.05;
/// A join that outputs this many times the rows of its larger side has duplicate keys on both.
const MIN_MANY_TO_MANY_RATIO: f64 = 1.5;
/// A side of which this fraction of the rows is output is the one whose rows all find a match.
const MIN_MATCHED_FRACTION: f64 = 0.9;
/// The smaller tables of a union count as its largest, since a fraction is stored with three decimals.
const MAX_UNION_TABLE_COUNT: usize = 8;

/// The rows that one operator emitted in all tasks.
#[derive(Clone, Default)]
pub struct OperatorRows {
    pub count: u64,
    pub lineage: Lineage,
    /// The index of the table that supplies most of them.
    pub table: Option<usize>,
    pub is_aggregated: bool,
}

/// A join in which the rows of the table `fact` reference those of the table `dimension`.
pub struct TableReference {
    pub join: usize,
    pub fact: usize,
    pub dimension: usize,
    /// Whether the join has one key, which is unique in `dimension` itself and not made so by an aggregate.
    pub is_primary_key: bool,
}

/// The lineage of one plan.
pub struct PlanLineage<'a> {
    tree: PlanTree<'a>,
    columns: &'a ColumnSizes,
    pub catalog: &'a TableCatalog,
    /// By operator index.
    pub rows: Vec<OperatorRows>,
    pub references: Vec<TableReference>,
}

impl<'a> PlanLineage<'a> {
    /// Visits `operators`, which are in post-order.
    pub fn new(
        operators: &'a [SparkPlanNode],
        totals: &MetricTotals,
        columns: &'a ColumnSizes,
        catalog: &'a TableCatalog,
    ) -> Self {
        let mut lineage = Self {
            tree: PlanTree::new(operators),
            columns,
            catalog,
            rows: Vec::new(),
            references: Vec::new(),
        };
        for (index, operator) in operators.iter().enumerate() {
            let inputs = lineage.tree.get_inputs(index);
            let metric = if lineage.tree.is_shuffle(index) {
                SqlMetric::ShuffleRecordsWritten
            } else {
                SqlMetric::OutputRows
            };
            let input_count =
                inputs.iter().map(|&input| lineage.rows[input].count).fold(0, u64::saturating_add);
            // A task omits a count of 0.
            let is_empty = operator.kind != OperatorKind::Union
                && operator.accumulator(SqlMetric::OutputRows).is_some()
                && !operator.kind.is_exchange();
            let count = totals.get_sum(operator, metric).unwrap_or(if is_empty { 0 } else { input_count });
            let rows = lineage.derive_rows(index, &inputs, count);
            lineage.rows.push(OperatorRows { count, ..rows });
        }
        lineage
    }

    /// The tables with which the distinct keys of the aggregate at `index` grow. Columns of dimension tables have
    /// the same values however many fact rows reference them.
    pub fn find_key_lineage(&self, index: usize, input: usize) -> Lineage {
        let input_lineage = &self.rows[input].lineage;
        let attributes = &self.tree[index].attributes;
        let find_table = |column| {
            let table = self.catalog.find_column_table(self.columns.resolve_alias(column))?;
            let name = &self.catalog.tables[table].name;
            (!input_lineage.0.contains_key(name) && attributes.hidden_key_count == 0)
                .then(|| (name.clone(), 1.0))
        };
        let tables = attributes.keys.iter().flat_map(|key| &key.inputs).copied().map(find_table);
        tables.collect::<Option<_>>().map_or_else(|| input_lineage.clone(), Lineage)
    }

    fn derive_rows(&mut self, index: usize, inputs: &[usize], count: u64) -> OperatorRows {
        use OperatorKind::{CollectLimit, GlobalLimit, TakeOrderedAndProject, Union};
        match (self.tree[index].kind, inputs) {
            (_, []) => {
                let table = self.catalog.find_table(&self.tree[index]);
                let lineage = table.map(|table| Lineage::from_table(&self.catalog.tables[table].name));
                OperatorRows { lineage: lineage.unwrap_or_default(), table, ..OperatorRows::default() }
            }
            (Union, _) => self.merge_union(inputs),
            (_, &[left, right]) => self.merge_join(index, [left, right], count),
            (CollectLimit | GlobalLimit | TakeOrderedAndProject, &[input, ..]) => {
                OperatorRows { lineage: Lineage::default(), is_aggregated: true, ..self.rows[input] }
            }
            (kind, &[input, ..]) if kind.is_aggregate() && !self.is_partial_aggregate(index) => {
                let is_constant = count < MIN_SCALED_KEY_COUNT;
                let lineage =
                    if is_constant { Lineage::default() } else { self.find_key_lineage(index, input) };
                OperatorRows { lineage, is_aggregated: true, ..self.rows[input] }
            }
            (_, &[input, ..]) => self.rows[input].clone(),
        }
    }

    /// Whether the aggregate at `index` leaves the merging of its groups to a later one.
    pub fn is_partial_aggregate(&self, index: usize) -> bool {
        let tree = &self.tree;
        let functions = &tree[index].attributes.values;
        let is_shuffle_or_sort =
            |&other: &usize| tree.is_shuffle(other) || tree[other].kind == OperatorKind::Sort;
        let is_paired = |other: Option<usize>| other.is_some_and(|other| tree[other].kind.is_aggregate());
        functions.iter().any(|function| function.phase == Phase::Partial)
            || functions.is_empty()
                && is_paired(tree.iter_ancestors(index).find(|other| !is_shuffle_or_sort(other)))
                && tree.iter_descendants(index).next().is_none_or(|input| !tree.is_shuffle(input))
    }

    fn merge_union(&self, inputs: &[usize]) -> OperatorRows {
        let inputs = inputs.iter().map(|&input| &self.rows[input]);
        let total_count: f64 = inputs.clone().map(|rows| rows.count as f64 + 1.0).sum();
        let mut fractions = BTreeMap::<&String, f64>::new();
        for rows in inputs.clone() {
            for (table, fraction) in &rows.lineage.0 {
                *fractions.entry(table).or_default() += fraction * (rows.count as f64 + 1.0) / total_count;
            }
        }
        let mut fractions = Vec::from_iter(fractions);
        fractions.sort_by(|left, right| right.1.total_cmp(&left.1));
        let omitted_fraction: f64 = fractions.iter().skip(MAX_UNION_TABLE_COUNT).map(|entry| entry.1).sum();
        fractions.truncate(MAX_UNION_TABLE_COUNT);
        fractions.iter_mut().take(1).for_each(|entry| entry.1 = (entry.1 + omitted_fraction).min(1.0));
        let lineage =
            Lineage(fractions.into_iter().map(|(table, fraction)| (table.clone(), fraction)).collect());
        OperatorRows { lineage, ..inputs.max_by_key(|rows| rows.count).cloned().unwrap_or_default() }
    }

    fn merge_join(&mut self, index: usize, inputs: [usize; 2], output_count: u64) -> OperatorRows {
        let sides = inputs.map(|input| &self.rows[input]);
        let ratios = sides.map(|side| output_count as f64 / side.count.max(1) as f64);
        let is_duplicated = ratios.map(|ratio| ratio > MAX_UNIQUE_MATCH_RATIO);
        let get_table_bytes = |side: &OperatorRows| side.table.map(|table| self.catalog.tables[table].bytes);
        let larger_side = usize::from(get_table_bytes(sides[1]) > get_table_bytes(sides[0]));
        let is_filter = outputs_left_only(&self.tree, index);
        let has_flag = |flag| self.tree[index].attributes.has(flag);
        let fact_side = match (is_duplicated, ratios.map(|ratio| ratio >= MIN_MATCHED_FRACTION)) {
            _ if is_filter || has_flag(PlanFlag::LeftOuter) && !is_duplicated[0] => 0,
            _ if has_flag(PlanFlag::RightOuter) && !is_duplicated[1] => 1,
            ([true, true], _) => usize::from(sides[1].count > sides[0].count),
            ([false, true], _) | (_, [true, false]) if !is_duplicated[0] => 0,
            ([true, false], _) | (_, [false, true]) => 1,
            _ => larger_side,
        };
        let (mut rows, other_side) = (sides[fact_side].clone(), sides[1 - fact_side]);
        let is_many_to_many = ratios[fact_side] >= MIN_MANY_TO_MANY_RATIO;
        if is_many_to_many {
            rows.lineage.0.extend(other_side.lineage.0.clone());
        }
        let is_cross_join = self.tree[index].attributes.keys.is_empty();
        if let (Some(fact), Some(dimension)) = (rows.table, other_side.table)
            && fact != dimension
            && (is_cross_join || !is_many_to_many)
            && (!is_filter || larger_side == 0)
        {
            let is_primary_key = !other_side.is_aggregated && self.tree[index].attributes.keys.len() <= 1;
            self.references.push(TableReference { join: index, fact, dimension, is_primary_key });
        }
        rows
    }
}
