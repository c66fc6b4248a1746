//! Imports sorts: those in the plan, and the one that a partitioned write adds without a plan node.

use super::context::StepContext;
use super::operators::BranchBuilder;
use super::pages::{self, BufferMetrics};
use crate::consumers::SorterKind;
use crate::eventlog::{ColumnType, LoggedTask, PlanExpression};
use crate::metrics::OperatorKind;
use crate::scenario::imported::ImportedOperator;

impl BranchBuilder<'_> {
    /// Adds the sort at `index`, which has `rows` in each task.
    pub fn add_sort(&mut self, index: usize, rows: &[u64]) {
        let sort = &self.context.tree[index];
        let metrics = BufferMetrics::from_operator(sort, &self.tasks, rows);
        self.push_sort(index, &sort.attributes.keys, &metrics);
    }

    /// Before Spark 3.4, and in writers such as Delta's, the sort by the partition columns is not in the plan.
    /// It shows in the command's partition columns, or in peak memory that no operator reports.
    pub fn add_write_sort(&mut self, root: usize, rows: &[u64]) {
        let StepContext { tree, columns, step, .. } = self.context;
        let iter_chain = || std::iter::once(root).chain(tree.iter_descendants(root));
        if self.tasks.sum_metric(|task| task.output.records) == 0
            || iter_chain().any(|index| tree[index].kind == OperatorKind::WriteFiles)
        {
            return;
        }
        let command = iter_chain().find(|&index| tree[index].kind == OperatorKind::Command);
        let keys = command.map_or(&[][..], |command| &tree[command].attributes.keys);
        let ordering = iter_chain()
            .take_while(|&index| !tree.is_shuffle(index))
            .find(|&index| tree[index].kind == OperatorKind::Sort);
        let get_first_id = |keys: &[PlanExpression]| columns.resolve_id(keys.first()?);
        let is_ordered =
            ordering.is_some_and(|sort| get_first_id(&tree[sort].attributes.keys) == get_first_id(keys));

        let peak_accumulators = step.collect_peak_accumulators();
        // A broadcast join adds its relation to the task's peak, and has no metric for it.
        let has_broadcast =
            self.operators.iter().any(|operator| matches!(operator, ImportedOperator::BroadcastJoin { .. }));
        let get_unreported_peak = |task: &LoggedTask| {
            if has_broadcast { 0 } else { task.compute_unreported_peak(&peak_accumulators) }
        };
        if !keys.is_empty() && !is_ordered || self.tasks.sum_metric(get_unreported_peak) > 0 {
            let metrics =
                BufferMetrics::new(&self.tasks, rows, get_unreported_peak, |task| task.memory_bytes_spilled);
            self.push_sort(root, keys, &metrics);
        }
    }

    /// Adds a sort by `keys` of the output of the operator at `index`. `keys` is empty if they are unknown.
    fn push_sort(&mut self, index: usize, keys: &[PlanExpression], metrics: &BufferMetrics) {
        let context @ StepContext { tree, columns, totals, settings, .. } = self.context;
        let (estimate, is_measured) = columns.estimate_row_bytes(tree, index, totals);
        let overhead = SorterKind::Rows { is_radix_sortable: false }.record_overhead(settings) as f64;
        let get_feasible_range = |is_radix_sortable: bool| {
            metrics.bound_record_bytes(context.get_page_bytes(), |record_count| {
                SorterKind::Rows { is_radix_sortable }.estimate_array_bytes(settings, record_count)
            })
        };
        let is_feasible = |has_radix_key| {
            get_feasible_range(has_radix_key).is_some_and(|range| range.contains(&(estimate + overhead)))
        };
        let mut has_radix_key = columns.is_radix_key(keys);
        let is_untyped =
            keys.len() <= 1 && keys.iter().all(|key| columns.get_size(key).kind == ColumnType::Unknown);
        if is_untyped && !is_feasible(has_radix_key) && is_feasible(!has_radix_key) {
            has_radix_key = !has_radix_key;
        }
        let row_bytes = if is_measured {
            estimate
        } else {
            let spill_range = metrics.bound_spilled_record_bytes(
                estimate + overhead,
                context.get_page_bytes(),
                self.bound_other_spills(),
            );
            let bytes = pages::correct_estimate(estimate + overhead, spill_range);
            (pages::correct_estimate(bytes, get_feasible_range(has_radix_key)) - overhead).max(0.0)
        };
        self.operators.push(ImportedOperator::Sort { row_bytes, radix_key: has_radix_key });
    }

    /// An operator's spill size includes what earlier operators spill meanwhile. Returns the bound on that:
    /// infinite if an operator added so far can spill, and otherwise 0.
    pub fn bound_other_spills(&self) -> f64 {
        use ImportedOperator::{HashAggregate, ObjectAggregate, Sort};
        let can_spill = |operator: &ImportedOperator| {
            matches!(operator, Sort { .. } | HashAggregate { .. } | ObjectAggregate(_))
        };
        if self.operators.iter().any(can_spill) { f64::INFINITY } else { 0.0 }
    }
}
