//! Builds the physical plan of a whole query, its exchanges included, and binds its stages.

mod aggregate;
mod bind;
mod estimate;
mod join;
mod join_selection;
pub(super) mod layout;
pub(super) mod output_queue;
mod projection;
mod sort;
mod strategy;

use std::collections::BTreeMap;

pub use layout::{Distribution, OutputLayout};
pub use strategy::PhysicalPlanner;

use super::adaptive::MaterializedShuffle;
use super::expressions::NamedExpression;
use super::stage::{
    Aggregate, ExchangeId, LogicalLink, Partitioning, PhysicalOperator, PlanNode, ShuffleOrigin,
};
use crate::row::expression::{Expression, SortOrder};

/// The started exchanges of the current job, which replanning cannot change.
#[derive(Default)]
pub struct ExchangeRegistry {
    pub started_exchanges: Vec<Exchange>,
    pub nodes_by_link: BTreeMap<LogicalLink, PlanNode>,
}

/// A started shuffle or broadcast: Spark's `ExchangeQueryStageExec`.
pub struct Exchange {
    pub id: ExchangeId,
    pub plan: PlanNode,
    pub state: ExchangeState,
}

/// The progress and result of an [`Exchange`].
pub enum ExchangeState {
    Pending,
    Shuffled(MaterializedShuffle),
    Broadcast,
    /// The shuffle was eliminated, and its reader runs this node instead.
    Skipped(Box<PlanNode>),
}

impl ExchangeRegistry {
    /// Finds the started exchange with the same result as `plan`. Equal exchanges run once, as in a self-join.
    pub fn find_exchange(&self, plan: &PlanNode) -> Option<&Exchange> {
        self.started_exchanges.iter().find(|exchange| exchange.plan.has_same_result(plan))
    }

    /// The output of `plan`, if it is a shuffle that has completed.
    pub fn find_finished_shuffle(&self, plan: &PlanNode) -> Option<&MaterializedShuffle> {
        match &self.find_exchange(plan)?.state {
            ExchangeState::Shuffled(shuffle) => Some(shuffle),
            _ => None,
        }
    }

    /// The number of unstarted shuffles in `plan`, which is Spark's plan cost.
    pub fn count_pending_shuffles(&self, plan: &PlanNode) -> usize {
        if self.find_exchange(plan).is_some() {
            return 0;
        }
        let is_shuffle = match plan.operator {
            PhysicalOperator::Shuffle { origin, .. } => origin != ShuffleOrigin::Gather,
            _ => false,
        };
        usize::from(is_shuffle)
            + plan.children.iter().map(|input| self.count_pending_shuffles(input)).sum::<usize>()
    }
}

impl PlanNode {
    /// Adds a parent `operator` with the same schema and layout.
    fn with_operator(self, operator: PhysicalOperator) -> Self {
        let schema = self.schema.clone();
        let layout = self.layout.clone();
        Self::new(operator, vec![self], schema, layout)
    }

    fn with_shuffle(
        self,
        partitioning: Partitioning,
        origin: ShuffleOrigin,
        link: Option<LogicalLink>,
    ) -> Self {
        let layout = OutputLayout::from_distribution(Distribution::from_partitioning(&partitioning));
        Self { layout, link, ..self.with_operator(PhysicalOperator::Shuffle { partitioning, origin }) }
    }

    /// Sorts each partition, unless the node already satisfies `order`.
    fn with_sort(self, order: Vec<SortOrder<usize>>) -> Self {
        if self.layout.satisfies_order(&order) {
            return self;
        }
        let mut sort_node = self.with_operator(PhysicalOperator::Sort(order.clone()));
        sort_node.layout.order = layout::to_layout_order(&order);
        sort_node
    }

    fn get_column_index(&self, name: &String) -> usize {
        let index = self.schema.iter().position(|field| &field.name == name);
        index.expect("a query references only columns of its input")
    }

    fn bind_expression(&self, expression: &NamedExpression) -> Expression<usize> {
        expression.map_columns(&mut |name| self.get_column_index(name))
    }

    fn get_column_indexes(&self, names: &[String]) -> Vec<usize> {
        names.iter().map(|name| self.get_column_index(name)).collect()
    }

    fn bind_order(&self, order: &[SortOrder<String>]) -> Vec<SortOrder<usize>> {
        order.iter().map(|order| order.map_columns(&mut |name| self.get_column_index(name))).collect()
    }

    /// Whether the node is an unbound shuffle or broadcast.
    pub fn is_exchange(&self) -> bool {
        matches!(self.operator, PhysicalOperator::Shuffle { .. } | PhysicalOperator::Broadcast { .. })
    }

    /// Equality that ignores names, except that of a bucketed table, which identifies its files.
    fn has_same_result(&self, other: &Self) -> bool {
        let is_same_operator = match (&self.operator, &other.operator) {
            (
                PhysicalOperator::Scan { table, columns, .. },
                PhysicalOperator::Scan { table: other, columns: other_columns, .. },
            ) if table.buckets.is_none() => table == other && columns == other_columns,
            (PhysicalOperator::Aggregate(aggregate), PhysicalOperator::Aggregate(other)) => {
                Aggregate { input_schema: other.input_schema.clone(), ..aggregate.clone() } == *other
            }
            (operator, other) => operator == other,
        };
        is_same_operator
            && self.children.len() == other.children.len()
            && self.children.iter().zip(&other.children).all(|(input, other)| input.has_same_result(other))
    }
}

fn to_ascending_order(columns: &[usize]) -> Vec<SortOrder<usize>> {
    columns.iter().copied().map(SortOrder::ascending).collect()
}
