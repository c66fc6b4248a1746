//! Estimates column sizes. A log has measured sizes only at exchanges, and column types only at file scans.
//!
//! Each exchange constrains the sum of its columns' variable-length bytes. Per-type defaults are scaled
//! iteratively to satisfy all constraints.

use std::collections::{HashMap, HashSet};

use super::column_size::{ColumnSize, get_fixed_bytes};
use super::totals::MetricTotals;
use super::tree::PlanTree;
use crate::eventlog::{Application, ColumnRef, Phase, PlanExpression, PlanFlag, SqlMetric, ValueExpression};
use crate::metrics::{FunctionKind, OperatorKind};

const FITTING_ROUNDS: usize = 40;
/// The size of an empty list buffer: a row that wraps an array's element count and null bitset.
pub const LIST_BYTES: f64 = 32.0;

/// Whether `function` is `collect_list` or `collect_set`.
pub fn is_list(function: &PlanExpression) -> bool {
    matches!(function.function, Some(FunctionKind::CollectList | FunctionKind::CollectSet))
}

/// Column sizes by Spark's expression id, which is unique within an application.
#[derive(Default)]
pub struct ColumnSizes {
    sizes_by_id: HashMap<u32, ColumnSize>,
    /// Maps the id of an alias to the id of its source column.
    source_ids: HashMap<u32, u32>,
    /// The columns of the exchanges that the sizes are fitted to.
    measured_ids: HashSet<u32>,
}

/// The ids of fitted columns, and the measured sum of their variable-length bytes.
type SizeConstraint = (Vec<u32>, f64);

impl ColumnSizes {
    /// Fits the column sizes to the exchanges of all steps.
    pub fn new(application: &Application, totals: &MetricTotals) -> Self {
        let mut columns = Self::default();
        let mut constraints = Vec::new();
        for step in &application.steps {
            let tree = PlanTree::new(step.operators());
            let indexes = 0..step.operators().len();
            indexes.clone().for_each(|index| columns.declare_columns(&tree, index, totals));
            constraints.extend(
                indexes
                    .filter(|&index| tree.is_shuffle(index))
                    .filter_map(|index| columns.derive_constraint(&tree, index, totals)),
            );
        }
        for (ids, total_bytes) in std::iter::repeat_n(&constraints, FITTING_ROUNDS).flatten() {
            let sizes: Vec<_> = ids.iter().map(|&id| (id, columns.get_size_by_id(id))).collect();
            let factor =
                total_bytes.max(1e-3) / sizes.iter().map(|(_, size)| size.bytes).sum::<f64>().max(1e-9);
            let scale_size =
                |(id, size): (u32, ColumnSize)| (id, ColumnSize { bytes: size.bytes * factor, ..size });
            columns.sizes_by_id.extend(sizes.into_iter().map(scale_size));
        }
        columns.measured_ids = constraints.into_iter().flat_map(|(ids, _)| ids).collect();
        columns
    }

    /// The size of the value of `expression`. For an aggregate's function, that of its argument.
    pub fn get_size(&self, expression: &PlanExpression) -> ColumnSize {
        match (expression.alias, &expression.value) {
            (Some(alias), _) => self.get_column_size(alias),
            (None, ValueExpression::Aggregate(_, argument)) => self.evaluate(argument),
            (None, value) => self.evaluate(value),
        }
    }

    /// The size of `value` from the sizes of its columns.
    pub fn evaluate(&self, value: &ValueExpression) -> ColumnSize {
        ColumnSize::from_value(value, &|column| self.get_column_size(column))
    }

    /// The size of `column`, or a default if it is unknown.
    pub fn get_column_size(&self, column: ColumnRef) -> ColumnSize {
        if column.is_long { ColumnSize::FIXED } else { self.get_size_by_id(self.resolve_alias(column)) }
    }

    fn get_size_by_id(&self, id: u32) -> ColumnSize {
        self.sizes_by_id.get(&id).copied().unwrap_or(ColumnSize::UNKNOWN)
    }

    /// The size of the column `id`, if it is fitted to an exchange.
    pub fn get_measured_size(&self, id: u32) -> Option<ColumnSize> {
        self.measured_ids.contains(&id).then(|| self.get_size_by_id(id))
    }

    /// The id of the alias of `expression`, or else of its first input, resolved to the source column.
    pub fn resolve_id(&self, expression: &PlanExpression) -> Option<u32> {
        let column = match expression.value {
            ValueExpression::Column(column) => Some(column),
            _ => expression.inputs.first().copied(),
        };
        Some(self.resolve_alias(expression.alias.or(column)?))
    }

    /// The id of the column that `column` renames, or else its own.
    pub fn resolve_alias(&self, column: ColumnRef) -> u32 {
        self.source_ids.get(&column.id).copied().unwrap_or(column.id)
    }

    /// The size of an `UnsafeRow` of `columns`.
    pub fn sum_row_bytes(&self, columns: &[PlanExpression]) -> f64 {
        get_fixed_bytes(columns.len()) + columns.iter().map(|column| self.get_size(column).bytes).sum::<f64>()
    }

    /// Radix sort requires a single key that fits entirely in the sort prefix.
    pub fn is_radix_key(&self, keys: &[PlanExpression]) -> bool {
        matches!(keys, [key] if self.get_size(key).is_fixed())
    }

    /// The field count and variable-length bytes of the aggregation buffer of `function`. `None` if unknown.
    pub fn get_buffer_layout(&self, function: &PlanExpression) -> Option<(usize, f64)> {
        let (field_count, first_field) = self.get_size(function).to_buffer(function.function?)?;
        Some((field_count, first_field.bytes))
    }

    fn declare_columns(&mut self, tree: &PlanTree<'_>, index: usize, totals: &MetricTotals) {
        let attributes = &tree[index].attributes;
        for (value, schema_type) in attributes.values.iter().zip(&attributes.types) {
            let size = self.evaluate(schema_type);
            self.sizes_by_id.extend(self.resolve_id(value).map(|id| (id, size)));
        }
        if let (OperatorKind::ReusedExchange, &[exchange]) = (tree[index].kind, &tree[index].children[..]) {
            // A reused exchange gives the columns of the original new ids.
            let original = self.estimate_layout(tree, exchange, totals);
            for (value, column) in attributes.values.iter().zip(original.columns) {
                if let (Some(id), Some(source_id), true) =
                    (self.resolve_id(value), column.id, original.is_listed)
                    && !self.sizes_by_id.contains_key(&id)
                {
                    self.source_ids.insert(id, source_id);
                }
            }
        }
        for expression in attributes.values.iter().chain(&attributes.keys).chain(&attributes.other_keys) {
            match (expression.alias, &expression.value) {
                (None, _) => {}
                (Some(alias), &ValueExpression::Column(source)) => {
                    self.source_ids.insert(alias.id, self.resolve_alias(source));
                }
                (Some(alias), value) => {
                    let size = self.evaluate(value);
                    self.sizes_by_id.entry(alias.id).or_insert(size);
                }
            }
        }
        for key in &attributes.keys {
            if let ValueExpression::Column(column) = key.value
                && self.get_column_size(column) == ColumnSize::UNKNOWN
            {
                self.sizes_by_id.insert(self.resolve_alias(column), ColumnSize::UNKNOWN_KEY);
            }
        }
    }

    /// Returns the size constraint that `exchange` measures, or `None` if its columns are unknown.
    fn derive_constraint(
        &self,
        tree: &PlanTree<'_>,
        exchange: usize,
        totals: &MetricTotals,
    ) -> Option<SizeConstraint> {
        let row_bytes = totals.get_row_bytes(&tree[exchange])?;
        let source = tree.iter_descendants(exchange).find(|&index| !tree[index].kind.preserves_columns())?;
        let attributes = &tree[source].attributes;
        let layout = self.estimate_layout(tree, source, totals);
        let (mut fitted_columns, exact_columns): (Vec<_>, Vec<_>) =
            layout.columns.iter().copied().partition(|column| column.size.is_fitted());
        let mut variable_bytes = row_bytes
            - get_fixed_bytes(layout.columns.len())
            - exact_columns.iter().map(|column| column.size.bytes).sum::<f64>();
        let lists: Vec<_> = attributes.values.iter().filter(|function| is_list(function)).collect();
        let ids: Option<Vec<_>> = if tree[source].kind.is_aggregate() && !lists.is_empty() {
            // Each input row adds one item to each list, so buffer size gives item size. Sets deduplicate.
            let get_output_rows = |index: usize| totals.get_sum(&tree[index], SqlMetric::OutputRows);
            let items_per_group = tree.iter_descendants(source).find_map(get_output_rows)? as f64
                / get_output_rows(source)?.max(1) as f64;
            fitted_columns.retain(|column| column.id.is_some());
            variable_bytes -= lists.len() as f64 * LIST_BYTES
                + fitted_columns.iter().map(|column| column.size.bytes).sum::<f64>();
            variable_bytes = variable_bytes / items_per_group - 8.0 * lists.len() as f64;
            let is_measurable = |function: &PlanExpression| {
                function.phase != Phase::Final
                    && (function.function == Some(FunctionKind::CollectList)
                        || self.get_buffer_layout(function).is_some())
            };
            let fitted_lists = lists.into_iter().filter(|list| self.get_size(list).is_fitted());
            let ids: Option<Vec<_>> = fitted_lists.map(|list| self.resolve_id(list)).collect();
            ids.filter(|_| attributes.values.iter().all(is_measurable))
        } else {
            fitted_columns.iter().map(|column| column.id).collect()
        };
        let is_valid = layout.is_listed && variable_bytes >= 0.0 && variable_bytes.is_finite();
        Some((ids.filter(|_| is_valid)?, variable_bytes))
    }
}

/// Whether the join is a semi, anti or existence join, which outputs no column of the right side.
pub fn outputs_left_only(tree: &PlanTree<'_>, join_index: usize) -> bool {
    tree[join_index].attributes.has(PlanFlag::LeftSemiOrAnti)
        || tree[join_index].attributes.has(PlanFlag::ExistenceJoin)
}
