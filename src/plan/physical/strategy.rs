//! Selects physical operators for an optimized query, and inserts required shuffles and sorts.

use std::collections::BTreeMap;

use super::projection::plan_projection;
use super::{Distribution, ExchangeRegistry, OutputLayout, to_ascending_order};
use crate::conf::Settings;
use crate::plan::expressions::NamedExpression;
use crate::plan::query::Query;
use crate::plan::stage::{
    GeneratorSource, LogicalLink, Partitioning, PhysicalOperator, PlanNode, RankKind, ShuffleOrigin,
};
use crate::row::window::Window;
use crate::row::{Schema, prune_partitions};

/// Spark's `SparkPlanner` and `EnsureRequirements`, given the exchanges that have started.
pub struct PhysicalPlanner<'a> {
    pub settings: &'a Settings,
    pub exchanges: &'a ExchangeRegistry,
    /// The size of each fully materialized cache, by cache id.
    pub cache_bytes: &'a BTreeMap<u32, u64>,
    /// The bound plans of the caches that earlier jobs have filled from exchanges, by cache id.
    pub cached_plans: &'a BTreeMap<u32, PlanNode>,
    /// Whether a join over two finished shuffles splits their skewed partitions.
    pub splits_skew: bool,
}

/// A query node with its preorder index and its schema.
pub(super) struct LogicalNode<'a> {
    pub query: &'a Query,
    pub preorder_index: usize,
    pub schema: Schema,
    pub inputs: Vec<Self>,
}

impl<'a> LogicalNode<'a> {
    fn new(query: &'a Query, next_index: &mut usize) -> Self {
        let preorder_index = std::mem::replace(next_index, *next_index + 1);
        let inputs = Vec::from_iter(query.inputs().into_iter().map(|input| Self::new(input, next_index)));
        let schema = query.derive_schema(inputs.iter().map(|input| input.schema.clone()).collect());
        Self { query, preorder_index, schema, inputs }
    }

    /// The link to this node's output.
    pub fn to_link(&self) -> LogicalLink {
        LogicalLink::Output(self.preorder_index)
    }
}

impl PhysicalPlanner<'_> {
    /// Plans `query`, reusing the started exchanges.
    pub fn plan_query(&self, query: &Query) -> PlanNode {
        self.plan_node(&LogicalNode::new(query, &mut 0))
    }

    pub(super) fn plan_node(&self, node: &LogicalNode) -> PlanNode {
        let schema = node.schema.clone();
        if let Some(started_exchange) = self.exchanges.nodes_by_link.get(&node.to_link()) {
            return PlanNode { schema, ..started_exchange.clone() };
        }
        let plan_input = || self.plan_node(&node.inputs[0]);
        match node.query {
            Query::Table { name, table } => {
                let scan = PhysicalOperator::Scan {
                    name: name.clone(),
                    table: table.clone(),
                    columns: (0..schema.len()).collect(),
                };
                PlanNode::new(scan, Vec::new(), schema, OutputLayout::from_table(table))
            }
            Query::Cached { id, level, .. } => {
                let input = self.cached_plans.get(id).cloned().unwrap_or_else(plan_input);
                let columns = (0..schema.len()).collect();
                PlanNode {
                    schema,
                    ..input.with_operator(PhysicalOperator::CacheScan {
                        cache_id: *id,
                        level: *level,
                        columns,
                    })
                }
            }
            Query::Sql { .. } => unreachable!("the optimizer inlines statements"),
            Query::Select { columns, .. } => plan_projection(plan_input(), columns, schema),
            Query::Filter { condition, .. } => self.plan_filter(plan_input(), condition),
            Query::Generate { source, is_outer, position, .. } => {
                let input = plan_input();
                let generate = PhysicalOperator::Generate {
                    source: match source {
                        GeneratorSource::Array(array) => GeneratorSource::Array(input.bind_expression(array)),
                        GeneratorSource::Sequence(count) => {
                            GeneratorSource::Sequence(input.bind_expression(count))
                        }
                    },
                    columns: (0..input.schema.len()).collect(),
                    is_outer: *is_outer,
                    has_position: position.is_some(),
                };
                let layout = OutputLayout::from_distribution(input.layout.distribution.clone());
                PlanNode::new(generate, vec![input], schema, layout)
            }
            Query::Expand { projections, .. } => {
                let input = plan_input();
                let projections = (projections.iter())
                    .map(|values| values.iter().map(|value| input.bind_expression(value)).collect())
                    .collect();
                PlanNode::new(
                    PhysicalOperator::Expand(projections),
                    vec![input],
                    schema,
                    OutputLayout::default(),
                )
            }
            Query::Repartition { keys, partitions, is_rebalance, .. } => {
                let origin = match partitions {
                    _ if *is_rebalance => ShuffleOrigin::Rebalance,
                    None if !keys.is_empty() => ShuffleOrigin::ByColumns,
                    _ => ShuffleOrigin::ByCount,
                };
                let partition_count = partitions.unwrap_or(self.shuffle_partition_count());
                self.plan_repartition(plan_input(), keys, partition_count, origin, node.to_link())
            }
            Query::Coalesce { partitions: partition_count, .. } => {
                let distribution =
                    if *partition_count == 1 { Distribution::Single } else { Distribution::Unknown };
                let layout = OutputLayout::from_distribution(distribution);
                PlanNode {
                    layout,
                    ..plan_input().with_operator(PhysicalOperator::Coalesce(*partition_count))
                }
            }
            Query::Sort { order, global: is_global, .. } => {
                self.plan_sort(&node.inputs[0], order, *is_global)
            }
            Query::Limit { rows, global: false, .. } => {
                plan_input().with_operator(PhysicalOperator::Limit(*rows))
            }
            Query::Limit { rows, .. } => self.plan_limit(node, *rows),
            Query::Aggregate { keys, functions, .. } => self.plan_aggregate(node, keys, functions),
            Query::Window { window, group_limit, .. } => {
                PlanNode { schema, ..self.plan_window(&node.inputs[0], window, *group_limit) }
            }
            Query::Join { join_type, condition, hints, .. } => {
                self.plan_join(node, *join_type, condition.as_ref(), *hints)
            }
            Query::Union { .. } => self.plan_union(node),
            Query::Write { partition_columns, .. } => {
                let input = plan_input();
                let partition_columns = input.get_column_indexes(partition_columns);
                input.with_operator(PhysicalOperator::Write { partition_columns })
            }
        }
    }

    /// The partition count of a shuffle without an explicit count.
    pub(super) fn shuffle_partition_count(&self) -> u32 {
        self.settings.initial_partitions()
    }

    /// Adds a shuffle on `keys`, unless `input` is already clustered by them. Without keys it has one partition.
    pub(super) fn ensure_clustering(&self, input: PlanNode, keys: &[usize], link: LogicalLink) -> PlanNode {
        if input.layout.distribution.satisfies_clustering(keys) {
            return input;
        }
        let partitioning = match keys {
            [] => Partitioning::Single,
            _ => Partitioning::Hash { keys: keys.to_vec(), partition_count: self.shuffle_partition_count() },
        };
        input.with_shuffle(partitioning, ShuffleOrigin::Required, Some(link))
    }

    /// A filter on the partition columns of a table also selects the files to scan.
    fn plan_filter(&self, mut input: PlanNode, condition: &NamedExpression) -> PlanNode {
        let condition = input.bind_expression(condition);
        if let PhysicalOperator::Scan { table, columns, .. } = &mut input.operator {
            *table =
                prune_partitions(table, &condition.map_columns(&mut |&index| columns[index]), self.settings);
        }
        input.with_operator(PhysicalOperator::Filter(condition))
    }

    fn plan_repartition(
        &self,
        mut input: PlanNode,
        keys: &[String],
        partition_count: u32,
        origin: ShuffleOrigin,
        link: LogicalLink,
    ) -> PlanNode {
        let keys = input.get_column_indexes(keys);
        let partitioning = if partition_count == 1 {
            Partitioning::Single
        } else if keys.is_empty() {
            if self.settings.sort_before_repartition {
                input = input.with_operator(PhysicalOperator::RoundRobinSort);
            }
            Partitioning::RoundRobin { partition_count }
        } else if origin != ShuffleOrigin::Rebalance
            && input.layout.distribution.get_hash_partition_count(&keys) == Some(partition_count)
        {
            return PlanNode { keeps_distribution: true, ..input };
        } else {
            Partitioning::Hash { keys, partition_count }
        };
        input.with_shuffle(partitioning, origin, Some(link))
    }

    /// With `group_limit`, drops the rows of higher ranks both before and after the shuffle.
    fn plan_window(
        &self,
        child: &LogicalNode,
        window: &Window<String>,
        group_limit: Option<(RankKind, u64)>,
    ) -> PlanNode {
        let mut input = self.plan_node(child);
        let window = window.map_columns(&mut |name| input.get_column_index(name));
        let order = [to_ascending_order(&window.keys), window.order.clone()].concat();
        let add_group_limit = |input: PlanNode| match group_limit {
            Some((rank, row_count)) => {
                let (keys, window_order) = (window.keys.clone(), window.order.clone());
                self.ensure_order(input, order.clone()).with_operator(PhysicalOperator::GroupLimit {
                    keys,
                    order: window_order,
                    rank,
                    row_count,
                })
            }
            None => input,
        };
        if !input.layout.distribution.satisfies_clustering(&window.keys) {
            input = self.ensure_clustering(add_group_limit(input), &window.keys, child.to_link());
        }
        self.ensure_order(add_group_limit(input), order.clone())
            .with_operator(PhysicalOperator::Window(window))
    }

    fn plan_union(&self, node: &LogicalNode) -> PlanNode {
        let inputs = Vec::from_iter(node.inputs.iter().map(|input| self.plan_node(input)));
        let behavior = self.settings.behavior();
        let distributions = inputs.iter().map(|input| match streams_bucketed_scan(input) {
            true => Distribution::Unknown,
            false => input.layout.distribution.clone(),
        });
        let distribution =
            distributions.reduce(Distribution::intersect).filter(|_| behavior.has_partitioned_union);
        let layout = OutputLayout::from_distribution(distribution.unwrap_or_default());
        let union = PhysicalOperator::Union {
            may_compile: behavior.has_union_codegen,
            is_co_partitioned: layout.distribution != Distribution::Unknown,
        };
        PlanNode::new(union, inputs, node.schema.clone(), layout)
    }
}

/// Whether `node` reads a bucketed table without using its buckets, which `DisableUnnecessaryBucketedScan` drops.
fn streams_bucketed_scan(node: &PlanNode) -> bool {
    match &node.operator {
        PhysicalOperator::Scan { table, .. } => table.buckets.is_some(),
        PhysicalOperator::Project(_) | PhysicalOperator::Filter(_) => streams_bucketed_scan(node.child()),
        PhysicalOperator::Join { algorithm, .. } => (algorithm.get_broadcast_side())
            .is_some_and(|side| streams_bucketed_scan(&node.children[side.opposite() as usize])),
        _ => false,
    }
}
