//! Imports what is needed to plan a join again: the sizes and partitioning of its sides, and its hints.
//!
//! A physical plan has no hints. A strategy that the logged thresholds do not explain is attributed to one.

use std::collections::{BTreeSet, HashMap};

use super::columns::ColumnSizes;
use super::context::StepContext;
use super::operators::BranchBuilder;
use super::size_estimate::SizeRange;
use super::tree::PlanTree;
use crate::eventlog::{LoggedStep, PlanExpression, PlanFlag, SqlMetric};
use crate::metrics::OperatorKind;
use crate::replay::estimator::distinct_keys::MIN_SCALED_KEY_COUNT;
use crate::scenario::imported::{ImportedOperator, JoinSide, Lineage, PlannedJoin, SidePartitioning};

/// The factor by which the bounds on a static size estimate can be wrong, since they assume column types.
const ESTIMATE_TOLERANCE: f64 = 1.15;

/// What the joins of one step have in common.
pub struct StepJoins {
    /// The id of the stage that computed each broadcast, by its `DataSize` accumulator.
    broadcast_stages: HashMap<u64, u32>,
    /// For the column ids of each join side's keys, a number that is equal for keys that joins make equal.
    key_classes: HashMap<BTreeSet<u32>, u32>,
}

impl StepJoins {
    /// Visits the stages and the joins of `step`.
    pub fn new(step: &LoggedStep, columns: &ColumnSizes) -> Self {
        let tree = PlanTree::new(step.operators());
        let broadcast_stages = step.group_stage_attempts().filter_map(|attempts| {
            let parent = &tree[tree.get_parent(tree.find_executed_root(attempts)?)?];
            let id = parent
                .accumulator(SqlMetric::DataSize)
                .filter(|_| parent.kind == OperatorKind::BroadcastExchange)?;
            Some((id, attempts[0].id))
        });
        let mut key_classes = HashMap::new();
        for (new_class, join) in (0..).zip(step.operators().iter().filter(|operator| operator.kind.is_join()))
        {
            let [class, other_class] = [&join.attributes.keys, &join.attributes.other_keys]
                .map(|keys| *key_classes.entry(columns.collect_key_ids(keys)).or_insert(new_class));
            if class != other_class {
                key_classes
                    .values_mut()
                    .filter(|entry| **entry == other_class)
                    .for_each(|entry| *entry = class);
            }
        }
        Self { broadcast_stages: broadcast_stages.collect(), key_classes }
    }
}

impl ColumnSizes {
    /// The ids of the source columns of `keys`.
    pub(super) fn collect_key_ids(&self, keys: &[PlanExpression]) -> BTreeSet<u32> {
        keys.iter().flat_map(|key| &key.inputs).map(|&column| self.resolve_alias(column)).collect()
    }
}

impl BranchBuilder<'_> {
    /// Attributes to the plan operator at `index` the operators with a lineage that were added since the last call.
    pub fn record_plan_index(&mut self, index: usize) {
        self.plan_indexes
            .resize(self.operators.iter().filter(|operator| operator.has_lineage()).count(), index);
    }

    /// The `lineage` and the `joins` of the branch.
    pub fn derive_lineage(&self) -> (Vec<Lineage>, Vec<PlannedJoin>) {
        let context @ StepContext { tree, lineage, .. } = self.context;
        let operators =
            self.operators.iter().filter(|operator| operator.has_lineage()).zip(&self.plan_indexes);
        let find_lineage =
            |(operator, &index): (&ImportedOperator, &usize)| match (operator, &tree.get_inputs(index)[..]) {
                (ImportedOperator::HashAggregate { .. } | ImportedOperator::ObjectAggregate(_), &[input]) => {
                    lineage.find_key_lineage(index, input)
                }
                (ImportedOperator::NestedLoopBroadcast { .. }, &[left, right]) => {
                    let builds_left = tree[index].attributes.has(PlanFlag::BuildLeft);
                    lineage.rows[if builds_left { left } else { right }].lineage.clone()
                }
                _ => lineage.rows[index].lineage.clone(),
            };
        let joins = operators.clone().filter(|(operator, _)| operator.is_join());
        let joins =
            joins.map(|(_, &index)| context.plan_join(index, self.estimate_relation(index, index).key_bytes));
        (operators.map(find_lineage).collect(), joins.collect::<Option<_>>().unwrap_or_default())
    }
}

impl StepContext<'_> {
    fn plan_join(&self, index: usize, key_bytes: f64) -> Option<PlannedJoin> {
        let Self { tree, columns, lineage, .. } = self;
        let (kind, attributes) = (tree[index].kind, &tree[index].attributes);
        let &[left, right] = &tree.get_inputs(index)[..] else { return None };
        let mut inputs = [(left, &attributes.keys), (right, &attributes.other_keys)];
        let is_right_outer = attributes.has(PlanFlag::RightOuter);
        if is_right_outer {
            inputs.reverse();
        }
        let is_full_outer = attributes.is_full_outer_join();
        // Only a side without preserved rows can be broadcast, and then the other side can be split.
        let can_broadcast = [attributes.has(PlanFlag::Inner), !is_full_outer];
        let [first_side, second_side] = [0, 1].map(|side| {
            let (input, keys) = inputs[side];
            let is_splittable = can_broadcast[1 - side] && !attributes.has(PlanFlag::ExistenceJoin);
            JoinSide { is_splittable, ..self.plan_side(index, input, keys) }
        });
        let builds_first_side =
            kind != OperatorKind::SortMergeJoin && attributes.has(PlanFlag::BuildLeft) != is_right_outer;
        let (build_input, _) = inputs[usize::from(!builds_first_side)];
        let broadcast =
            self.iter_operators(build_input).next().filter(|_| kind == OperatorKind::BroadcastHashJoin);
        let table_rows = inputs
            .iter()
            .filter_map(|&(input, _)| lineage.rows[input].table)
            .map(|table| lineage.catalog.tables[table].rows);
        let mut preserved_keys = (0..2).filter(|side| can_broadcast[1 - side]).map(|side| inputs[side].1);
        let mut join = PlannedJoin {
            id: tree[index].accumulator(SqlMetric::OutputRows).unwrap_or(index as u64) as u32,
            keys: self.joins.key_classes[&columns.collect_key_ids(&attributes.keys)],
            key_bytes,
            radix_key: columns.is_radix_key(&attributes.keys),
            key_count: table_rows
                .min()
                .filter(|rows| (1..MIN_SCALED_KEY_COUNT).contains(rows))
                .map(|rows| rows as u32),
            rows: lineage.rows[index].count,
            satisfies_consumer: preserved_keys.any(|keys| self.satisfies_consumer(index, keys)),
            builds_first_side,
            build_stage: broadcast.and_then(|exchange| {
                self.joins.broadcast_stages.get(&tree[exchange].accumulator(SqlMetric::DataSize)?).copied()
            }),
            sides: [first_side, second_side],
            ..PlannedJoin::default()
        };
        let static_ranges = [0, 1]
            .map(|side| can_broadcast[side].then(|| self.estimate_static_bytes(inputs[side].0)).flatten());
        for (side, _) in join.sides.iter_mut().zip(can_broadcast).filter(|(_, can_broadcast)| !can_broadcast)
        {
            side.adaptive_bytes = None;
        }
        match kind {
            OperatorKind::BroadcastHashJoin => self.explain_broadcast(&mut join, static_ranges),
            OperatorKind::SortMergeJoin => self.explain_shuffle(&mut join, static_ranges),
            OperatorKind::ShuffledHashJoin if !self.settings.prefer_sort_merge_join => {
                self.explain_shuffle(&mut join, static_ranges)
            }
            _ => join.is_hinted = true,
        }
        join.is_hinted |= tree[index].is_null_aware;
        Some(join)
    }

    /// The operator at `index` and its descendants along first inputs, without wrappers and sorts.
    fn iter_operators(&self, index: usize) -> impl Iterator<Item = usize> {
        let operators = std::iter::once(index).chain(self.tree.iter_descendants(index));
        operators.filter(|&index| !self.tree.is_wrapper(index) && self.tree[index].kind != OperatorKind::Sort)
    }

    /// The first operator along the streamed inputs from `index` that determines the partitioning.
    fn find_partitioning_source(&self, mut index: usize) -> usize {
        loop {
            let (operator, inputs) = (&self.tree[index], self.tree.get_inputs(index));
            let is_source = self.tree.is_shuffle(index)
                || self.requires_distribution(index)
                || operator.kind == OperatorKind::Union;
            index = match (operator.kind, &inputs[..]) {
                (OperatorKind::BroadcastHashJoin | OperatorKind::BroadcastNestedLoopJoin, &[left, right]) => {
                    if operator.attributes.has(PlanFlag::BuildLeft) {
                        right
                    } else {
                        left
                    }
                }
                (_, &[input]) if !is_source => input,
                _ => return index,
            };
        }
    }

    fn requires_distribution(&self, index: usize) -> bool {
        let kind = self.tree[index].kind;
        kind == OperatorKind::Window || kind.is_aggregate() && !self.lineage.is_partial_aggregate(index)
    }

    fn plan_side(&self, join: usize, input: usize, keys: &[PlanExpression]) -> JoinSide {
        let Self { tree, totals, lineage, .. } = self;
        let mut operators = self
            .iter_operators(input)
            .skip_while(|&index| tree[index].kind == OperatorKind::BroadcastExchange);
        let top = operators.next().unwrap_or(input);
        let source = self.find_partitioning_source(top);
        let is_shuffled_join = tree[join].kind != OperatorKind::BroadcastHashJoin;
        let partitioning = match tree[source].kind {
            OperatorKind::Exchange if source == top && !tree[top].is_repartition => {
                SidePartitioning::Exchange
            }
            kind if kind.is_join() => SidePartitioning::None,
            _ if is_shuffled_join || self.is_partitioned_by(source, keys) => SidePartitioning::Inherited,
            _ => SidePartitioning::None,
        };
        let (rows, row_bytes) = (&lineage.rows[input], self.estimate_row_bytes(input));
        // Adaptive execution measures shuffles only, so a side without its own has the size of an earlier one.
        let adaptive_bytes = match partitioning {
            SidePartitioning::None if is_shuffled_join => None,
            SidePartitioning::None | SidePartitioning::Exchange => {
                Some((rows.count as f64 * row_bytes) as u64)
            }
            SidePartitioning::Inherited => {
                let exchange = self
                    .iter_operators(source)
                    .find(|&index| tree.is_shuffle(index) || tree[index].kind.is_join());
                exchange.and_then(|exchange| totals.get_sum(&tree[exchange], SqlMetric::DataSize))
            }
        };
        JoinSide {
            tables: rows.lineage.clone(),
            rows: rows.count,
            row_bytes,
            compression: lineage.catalog.estimate_compression(rows.table),
            adaptive_bytes,
            partitioning,
            ..JoinSide::default()
        }
    }

    /// Whether the operator at `index` partitions its output by `keys`. An aggregate's text omits the aliases of
    /// its results, so a column that no table has is taken for one of its keys.
    fn is_partitioned_by(&self, index: usize, keys: &[PlanExpression]) -> bool {
        let operator = &self.tree[index];
        let [own_ids, ids] =
            [&operator.attributes.keys[..], keys].map(|keys| self.columns.collect_key_ids(keys));
        let may_be_alias =
            |&id: &u32| operator.kind.is_aggregate() && self.lineage.catalog.find_column_table(id).is_none();
        own_ids.len() == ids.len() && ids.difference(&own_ids).all(may_be_alias)
    }

    /// Whether the next aggregate or window above the join at `index` has all of `keys` among its own.
    fn satisfies_consumer(&self, index: usize, keys: &[PlanExpression]) -> bool {
        let tree = &self.tree;
        let mut is_shuffled_again = tree[index].kind == OperatorKind::BroadcastHashJoin;
        for ancestor in tree.iter_ancestors(index) {
            let operator = &tree[ancestor];
            if self.requires_distribution(ancestor) {
                return !is_shuffled_again
                    || self
                        .columns
                        .collect_key_ids(keys)
                        .is_subset(&self.columns.collect_key_ids(&operator.attributes.keys));
            }
            if operator.is_repartition || operator.kind == OperatorKind::Union || operator.kind.is_subquery()
            {
                break;
            }
            is_shuffled_again |= operator.kind.is_exchange();
        }
        false
    }

    /// Sets the sizes of a logged broadcast join so that the logged thresholds select it, or else `is_hinted`.
    fn explain_broadcast(&self, join: &mut PlannedJoin, static_ranges: [Option<SizeRange>; 2]) {
        let adaptive = &self.settings.adaptive;
        let build_side = join.get_build_side();
        let side = &mut join.sides[build_side];
        let data_bytes = side.rows as f64 * side.row_bytes;
        let range = static_ranges[build_side].unwrap_or(SizeRange::new(data_bytes, data_bytes));
        let static_threshold = self.settings.auto_broadcast_threshold.map(|bytes| bytes as f64);
        let static_threshold = static_threshold.filter(|&bytes| range.min <= ESTIMATE_TOLERANCE * bytes);
        let adaptive_threshold = adaptive.broadcast_threshold.filter(|_| adaptive.enabled);
        let fits_adaptive =
            side.adaptive_bytes.zip(adaptive_threshold).is_some_and(|(bytes, threshold)| bytes <= threshold);
        // Without a static estimate, only an earlier shuffle can have shown that the side is small.
        let is_measured = fits_adaptive
            && side.partitioning == SidePartitioning::Inherited
            && static_ranges[build_side].is_none();
        match (side.partitioning, static_threshold.filter(|_| !is_measured)) {
            (SidePartitioning::None | SidePartitioning::Inherited, Some(threshold)) => {
                let max_bytes = range.max.min(threshold);
                let min_bytes =
                    if range.min > threshold { threshold / ESTIMATE_TOLERANCE } else { range.min };
                let bytes = SizeRange::new(min_bytes, max_bytes).get_geometric_mean() as u64;
                side.static_bytes = Some(bytes);
                let other_bytes =
                    static_ranges[1 - build_side].map(|range| range.get_geometric_mean() as u64);
                join.sides[1 - build_side].static_bytes =
                    other_bytes.map(|other_bytes| other_bytes.max(bytes + 1));
            }
            (SidePartitioning::Exchange | SidePartitioning::Inherited, _) if fits_adaptive => {
                join.is_adaptive = true;
                self.set_unselected_static_bytes(join, static_ranges);
            }
            _ => join.is_hinted = true,
        }
    }

    /// Sets the sizes of a logged shuffled join so that the logged thresholds select it, or else `is_hinted`.
    fn explain_shuffle(&self, join: &mut PlannedJoin, static_ranges: [Option<SizeRange>; 2]) {
        let Self { settings, .. } = self;
        let is_below_threshold = |range: &SizeRange| {
            settings
                .auto_broadcast_threshold
                .is_some_and(|bytes| ESTIMATE_TOLERANCE * range.max <= bytes as f64)
        };
        join.is_hinted = static_ranges.iter().flatten().any(is_below_threshold);
        self.set_unselected_static_bytes(join, static_ranges);
        let threshold = settings.adaptive.broadcast_threshold.filter(|_| settings.adaptive.enabled);
        for side in &mut join.sides {
            if side.adaptive_bytes.take_if(|bytes| Some(*bytes) <= threshold).is_some() {
                // Adaptive execution does not broadcast a side whose partitions are mostly empty.
                let has_full_partitions = side.rows >= settings.initial_partitions().into();
                join.is_hinted |= side.partitioning == SidePartitioning::Exchange && has_full_partitions;
            }
        }
    }

    /// The planner broadcast neither side, so both estimates exceeded the static threshold.
    fn set_unselected_static_bytes(&self, join: &mut PlannedJoin, static_ranges: [Option<SizeRange>; 2]) {
        let threshold = self.settings.auto_broadcast_threshold.map_or(0.0, |bytes| bytes as f64 + 1.0);
        for (side, range) in join.sides.iter_mut().zip(static_ranges) {
            side.static_bytes = range.map(|range| {
                let max_bytes =
                    if range.max < threshold { ESTIMATE_TOLERANCE * threshold } else { range.max };
                SizeRange::new(range.min.max(threshold), max_bytes).get_geometric_mean().ceil() as u64
            });
        }
    }
}
