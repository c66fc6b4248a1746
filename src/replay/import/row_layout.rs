//! Derives the columns and the row size of an operator's output from those of its inputs.
//!
//! An exchange rescales its columns to the size that it measured, so later operators inherit the measurement.

use std::collections::{HashMap, HashSet};

use super::column_size::{ColumnSize, get_fixed_bytes};
use super::columns::{ColumnSizes, is_list, outputs_left_only};
use super::totals::MetricTotals;
use super::tree::PlanTree;
use crate::eventlog::{
    ColumnRef, ColumnType, OperatorAttributes, Phase, PlanExpression, PlanFlag, ValueExpression,
};
use crate::metrics::{FunctionKind, OperatorKind};

/// One column of an operator's output.
#[derive(Clone, Copy)]
pub struct OutputColumn {
    /// `None` if the plan text omits it, as for an aggregate's result or a column of a truncated list.
    pub id: Option<u32>,
    pub size: ColumnSize,
}

/// The rows that an operator emits.
pub struct RowLayout {
    pub columns: Vec<OutputColumn>,
    /// The mean size of a row.
    pub bytes: f64,
    /// Whether an exchange measured `bytes`.
    pub is_measured: bool,
    /// False if `columns` are assumed: a final aggregate's text omits its result expressions.
    pub is_listed: bool,
}

impl OutputColumn {
    fn from_size(size: ColumnSize) -> Self {
        Self { id: None, size }
    }
}

impl RowLayout {
    fn new(columns: Vec<OutputColumn>, is_listed: bool) -> Self {
        let variable_bytes: f64 = columns.iter().map(|column| column.size.bytes).sum();
        Self {
            bytes: get_fixed_bytes(columns.len()) + variable_bytes,
            columns,
            is_measured: false,
            is_listed,
        }
    }

    /// The rows with the columns of `other` appended.
    fn append(self, other: Self) -> Self {
        let get_residual = |layout: &Self| layout.bytes - Self::new(layout.columns.clone(), true).bytes;
        let residual_bytes = get_residual(&self) + get_residual(&other);
        let layout = Self::new([self.columns, other.columns].concat(), self.is_listed && other.is_listed);
        Self { bytes: layout.bytes + residual_bytes, ..layout }
    }

    /// Scales the columns of open size so that a row takes `measured_bytes`, if that is possible.
    fn rescale(mut self, measured_bytes: f64) -> Self {
        let fitted_columns = self.columns.iter().filter(|column| column.size.is_fitted());
        let fitted_bytes: f64 = fitted_columns.map(|column| column.size.bytes).sum();
        let exact_bytes = Self::new(self.columns.clone(), true).bytes - fitted_bytes;
        if fitted_bytes > 0.0 && measured_bytes + 1e-6 >= exact_bytes {
            let factor = (measured_bytes - exact_bytes).max(1e-3) / fitted_bytes;
            for column in self.columns.iter_mut().filter(|column| column.size.is_fitted()) {
                column.size.bytes *= factor;
            }
        }
        Self { bytes: measured_bytes, is_measured: true, ..self }
    }
}

/// The input columns of one operator.
struct InputColumns<'a> {
    columns: &'a ColumnSizes,
    sizes_by_id: HashMap<u32, ColumnSize>,
    /// The mean of the input columns that the operator's text does not select. The columns that the text
    /// omits, and those whose definition is not in the plan, are among them.
    unselected_size: ColumnSize,
}

impl<'a> InputColumns<'a> {
    fn new(columns: &'a ColumnSizes, input: &[OutputColumn], attributes: &OperatorAttributes) -> Self {
        let selections = attributes.values.iter().chain(&attributes.keys);
        let selected_ids: HashSet<_> = selections
            .filter(|expression| matches!(expression.value, ValueExpression::Column(_)))
            .filter_map(|expression| columns.resolve_id(expression))
            .collect();
        let unselected_columns: Vec<_> =
            input.iter().filter(|column| column.id.is_none_or(|id| !selected_ids.contains(&id))).collect();
        let bytes = unselected_columns.iter().map(|column| column.size.bytes).sum::<f64>();
        let unselected_size = match unselected_columns.len() {
            0 => ColumnSize::UNKNOWN,
            count => ColumnSize { bytes: bytes / count as f64, ..ColumnSize::UNKNOWN },
        };
        let sizes_by_id = input.iter().filter_map(|column| Some((column.id?, column.size))).collect();
        Self { columns, sizes_by_id, unselected_size }
    }

    fn get_column_size(&self, column: ColumnRef) -> ColumnSize {
        let id = self.columns.resolve_alias(column);
        let declared_size = self.columns.get_column_size(column);
        let known_size = self.sizes_by_id.get(&id).copied().or(self.columns.get_measured_size(id));
        known_size.unwrap_or(if declared_size.kind == ColumnType::Unknown {
            self.unselected_size
        } else {
            declared_size
        })
    }

    fn evaluate(&self, value: &ValueExpression) -> ColumnSize {
        ColumnSize::from_value(value, &|column| self.get_column_size(column))
    }

    /// The columns of `expressions`, followed by the `hidden_count` columns that Spark truncated.
    fn project(&self, expressions: &[PlanExpression], hidden_count: usize) -> Vec<OutputColumn> {
        let project_expression = |expression: &PlanExpression| {
            let is_column = matches!(expression.value, ValueExpression::Column(_));
            let id = self.columns.resolve_id(expression).filter(|_| is_column || expression.alias.is_some());
            let size = match expression.alias {
                Some(alias) if alias.is_long => Some(ColumnSize::FIXED),
                _ => id.filter(|_| !is_column).and_then(|id| self.columns.get_measured_size(id)),
            };
            OutputColumn { id, size: size.unwrap_or_else(|| self.evaluate(&expression.value)) }
        };
        let hidden_columns = std::iter::repeat_n(OutputColumn::from_size(self.unselected_size), hidden_count);
        expressions.iter().map(project_expression).chain(hidden_columns).collect()
    }

    /// The result or the buffer fields of an aggregate's `function`, whose input rows take `input_bytes`.
    fn list_function_columns(&self, function: &PlanExpression, input_bytes: f64) -> Vec<OutputColumn> {
        if is_list(function) {
            return vec![OutputColumn::from_size(ColumnSize {
                kind: ColumnType::Nested,
                bytes: input_bytes,
            })];
        }
        match &function.value {
            ValueExpression::Aggregate(kind, argument) if function.phase != Phase::Final => {
                let (field_count, size) =
                    self.evaluate(argument).to_buffer(*kind).unwrap_or((1, ColumnSize::UNKNOWN));
                let id = match (kind, &**argument) {
                    (
                        FunctionKind::InputValue { .. } | FunctionKind::Sum,
                        &ValueExpression::Column(column),
                    ) => Some(self.columns.resolve_alias(column)),
                    _ => None,
                };
                let mut fields = vec![OutputColumn::from_size(ColumnSize::FIXED); field_count];
                fields[0] = OutputColumn { id, size };
                fields
            }
            value => vec![OutputColumn::from_size(self.evaluate(value))],
        }
    }

    /// The keys of an aggregate, followed by the columns of its functions.
    fn aggregate(&self, attributes: &OperatorAttributes, input_bytes: f64) -> RowLayout {
        let functions =
            attributes.values.iter().map(|function| self.list_function_columns(function, input_bytes));
        // The truncated functions are assumed to resemble the listed ones.
        let functions = functions.cycle().take(attributes.values.len() + attributes.hidden_value_count);
        let mut columns = self.project(&attributes.keys, attributes.hidden_key_count);
        columns.extend(functions.flatten());
        let has_results = attributes.values.iter().any(|function| function.phase == Phase::Final);
        RowLayout::new(columns, !has_results && attributes.hidden_value_count == 0)
    }
}

impl ColumnSizes {
    /// The mean size of the rows that an operator emits, and whether an exchange measured it.
    pub fn estimate_row_bytes(
        &self,
        tree: &PlanTree<'_>,
        index: usize,
        totals: &MetricTotals,
    ) -> (f64, bool) {
        let layout = self.estimate_layout(tree, index, totals);
        (layout.bytes, layout.is_measured)
    }

    /// The size of the key row of the aggregate at `index`.
    pub fn estimate_key_bytes(&self, tree: &PlanTree<'_>, index: usize, totals: &MetricTotals) -> f64 {
        let attributes = &tree[index].attributes;
        let mut columns = self.estimate_layout(tree, index, totals).columns;
        columns.truncate(attributes.keys.len() + attributes.hidden_key_count);
        RowLayout::new(columns, true).bytes
    }

    /// The output of the operator at `index`.
    pub fn estimate_layout(&self, tree: &PlanTree<'_>, index: usize, totals: &MetricTotals) -> RowLayout {
        let operator = &tree[index];
        let attributes = &operator.attributes;
        let mut inputs =
            tree.get_inputs(index).into_iter().map(|input| self.estimate_layout(tree, input, totals));
        let Some(input) = inputs.next() else { return self.estimate_source_layout(attributes) };
        let create_inputs = || InputColumns::new(self, &input.columns, attributes);
        let project_values = || {
            RowLayout::new(create_inputs().project(&attributes.values, attributes.hidden_value_count), true)
        };
        if let Some(measured_bytes) = totals.get_row_bytes(operator).filter(|_| tree.is_shuffle(index)) {
            return input.rescale(measured_bytes);
        }
        match operator.kind {
            _ if attributes.has(PlanFlag::ExistenceJoin) => {
                input.append(RowLayout::new(vec![OutputColumn::from_size(ColumnSize::FIXED)], true))
            }
            kind if kind.preserves_columns() || outputs_left_only(tree, index) => input,
            kind if kind.is_aggregate() => create_inputs().aggregate(attributes, input.bytes),
            OperatorKind::Window => {
                let results = project_values();
                input.append(results)
            }
            kind if kind == OperatorKind::Project || !attributes.values.is_empty() => project_values(),
            _ => match inputs.next() {
                Some(other_input) => input.append(other_input),
                None => RowLayout { is_measured: false, is_listed: false, ..input },
            },
        }
    }

    /// A file scan's schema has the types of all columns, even where its list of columns is truncated.
    fn estimate_source_layout(&self, attributes: &OperatorAttributes) -> RowLayout {
        let listed_columns = attributes
            .values
            .iter()
            .map(|value| OutputColumn { id: self.resolve_id(value), size: self.get_size(value) });
        let hidden_types = attributes.types.iter().skip(attributes.values.len());
        let hidden_sizes =
            hidden_types.map(|value| self.evaluate(value)).chain(std::iter::repeat(ColumnSize::UNKNOWN));
        let hidden_columns = hidden_sizes.take(attributes.hidden_value_count).map(OutputColumn::from_size);
        let columns: Vec<_> = listed_columns.chain(hidden_columns).collect();
        if columns.is_empty() {
            RowLayout::new(vec![OutputColumn::from_size(ColumnSize::FIXED)], false)
        } else {
            RowLayout::new(columns, true)
        }
    }
}
