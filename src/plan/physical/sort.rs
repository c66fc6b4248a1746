//! Plans sorts and limits.

use super::layout::to_layout_order;
use super::strategy::LogicalNode;
use super::{Distribution, PhysicalPlanner};
use crate::plan::query::Query;
use crate::plan::stage::{Partitioning, PhysicalOperator, PlanNode, ShuffleOrigin};
use crate::row::expression::SortOrder;

impl PhysicalPlanner<'_> {
    /// Sorts each partition of `input`, unless it has `order` or an earlier sort can be extended to give it.
    pub(super) fn ensure_order(&self, mut input: PlanNode, order: Vec<SortOrder<usize>>) -> PlanNode {
        if self.settings.behavior().pushes_down_local_sorts && !input.layout.satisfies_order(&order) {
            extend_sort(&mut input, &order);
        }
        input.with_sort(order)
    }

    pub(super) fn plan_sort(
        &self,
        child: &LogicalNode,
        order: &[SortOrder<String>],
        is_global: bool,
    ) -> PlanNode {
        let mut input = self.plan_node(child);
        let order = input.bind_order(order);
        if !is_global {
            if self.settings.behavior().skips_overridden_global_sorts
                && matches!(child.query, Query::Sort { global: true, .. })
                && matches!(input.operator, PhysicalOperator::Sort(_))
                && !input.layout.satisfies_order(&order)
            {
                input = input.children.remove(0);
            }
            return self.ensure_order(input, order);
        }
        if !input.layout.distribution.satisfies_ordering(&order) {
            let partitioning =
                Partitioning::Range { order: order.clone(), partition_count: self.shuffle_partition_count() };
            input = input.with_shuffle(partitioning, ShuffleOrigin::Required, Some(child.to_link()));
        }
        input.with_sort(order)
    }

    /// A limit over a global sort becomes a per-task top-N followed by a single-partition top-N.
    pub(super) fn plan_limit(&self, node: &LogicalNode, row_count: u64) -> PlanNode {
        let child = &node.inputs[0];
        let order: &[_] = if let Query::Sort { order, global: true, .. } = child.query { order } else { &[] };
        if !order.is_empty() && row_count < self.settings.top_k_threshold {
            let input = self.plan_node(&child.inputs[0]);
            let order = input.bind_order(order);
            let top_n = PhysicalOperator::TopN { row_count, order: order.clone() };
            let mut global_top_n = input
                .with_operator(top_n.clone())
                .with_shuffle(Partitioning::Single, ShuffleOrigin::Gather, None)
                .with_operator(top_n);
            global_top_n.layout.order = to_layout_order(&order);
            return global_top_n;
        }
        let local_limit = self.plan_node(child).with_operator(PhysicalOperator::Limit(row_count));
        if local_limit.layout.distribution == Distribution::Single {
            return local_limit;
        }
        // Adaptive execution plans a root limit as it does for `collect()`.
        if self.settings.adaptive.enabled && node.preorder_index == 0 {
            return local_limit
                .with_shuffle(Partitioning::Single, ShuffleOrigin::Gather, None)
                .with_operator(PhysicalOperator::Limit(row_count));
        }
        let sorts_after_shuffle = self.settings.behavior().sorts_after_limit_shuffle;
        let order = if sorts_after_shuffle { local_limit.bind_order(order) } else { Vec::new() };
        local_limit
            .with_shuffle(Partitioning::Single, ShuffleOrigin::Required, None)
            .with_sort(order)
            .with_operator(PhysicalOperator::Limit(row_count))
    }
}

/// Spark's `PushDownLocalSort`: replaces the order of the sort below the windows and projections at the top of
/// `node` with `order`, if that starts with it. Returns whether it did.
fn extend_sort(node: &mut PlanNode, order: &[SortOrder<usize>]) -> bool {
    let is_extended = match &mut node.operator {
        PhysicalOperator::Sort(existing_order) if order.starts_with(existing_order) => {
            *existing_order = order.to_vec();
            true
        }
        PhysicalOperator::Window(_) => {
            let input = &mut node.children[0];
            order.iter().all(|order| order.column < input.schema.len()) && extend_sort(input, order)
        }
        PhysicalOperator::Project(values) => {
            let find_source = |order: &SortOrder<usize>| {
                Some(SortOrder { column: *values[order.column].as_column()?, ..order.clone() })
            };
            let input_order: Option<Vec<_>> = order.iter().map(find_source).collect();
            input_order.is_some_and(|order| extend_sort(&mut node.children[0], &order))
        }
        _ => false,
    };
    if is_extended {
        node.layout.order = to_layout_order(order);
    }
    is_extended
}
