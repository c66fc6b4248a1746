//! Plans a join with its new strategy, or with its logged one after its inputs changed.

use super::SHUFFLE_DEPTH;
use super::branch::{BranchPlanner, Node, SideKey};
use super::fragment::{Fragment, Partitioning, scale_list};
use super::strategy::JoinStrategy;
use crate::scenario::imported::{
    AnnotatedOperator, BuildRelation, ImportedOperator, PlannedJoin, SidePartitioning, UnionBranch,
    UntrackedBuffer,
};

/// One side of a join, without the sort that the join required.
struct JoinInput<'a> {
    fragment: Fragment,
    /// The index in [`PlannedJoin::sides`].
    side: usize,
    /// The logged sort.
    sort: Option<&'a Node<'a>>,
    /// Whether it ran in the join's stage, where each branch of a union has only a part of it.
    is_in_branch: bool,
}

impl JoinInput<'_> {
    fn get_key(&self, join: &PlannedJoin, is_shuffle: bool) -> Option<SideKey> {
        self.is_in_branch.then_some((join.id, self.side, is_shuffle))
    }

    /// The id of the stage that writes the shuffle which the planner added for this side.
    fn get_writer(&self, join: &PlannedJoin) -> Option<u32> {
        self.fragment
            .get_writer()
            .filter(|_| join.sides[self.side].partitioning == SidePartitioning::Exchange)
    }
}

impl BranchPlanner<'_, '_> {
    /// Returns the fragment that ends with the join of `node`.
    pub fn plan_join(&mut self, node: &Node<'_>, join: &PlannedJoin) -> Option<Fragment> {
        let change = JoinStrategy::find_change(node.logged, self.step.config);
        if let (None, [input]) = (change, &node.inputs[..]) {
            let mut fragment = self.plan_node(input)?;
            fragment.append_logged(node.logged, self.branch, input.row_count);
            fragment.pass_broadcast_join(join);
            return Some(fragment);
        }
        let build_side = join.get_build_side();
        let streamed = self.plan_input(node, &node.inputs[0], 1 - build_side)?;
        let build = match node.inputs.get(1) {
            Some(input) => self.plan_input(node, input, build_side)?,
            None => self.load_broadcast_input(join),
        };
        let order_inputs =
            |second_side| if second_side == build_side { [streamed, build] } else { [build, streamed] };
        match change {
            None => self.plan_shuffled_join(node, join, order_inputs(build_side), true),
            Some(JoinStrategy::Shuffled) => self.plan_shuffled_join(node, join, order_inputs(1), false),
            Some(JoinStrategy::Broadcast { side, is_adaptive }) => {
                self.plan_broadcast_join(node, join, order_inputs(side), is_adaptive)
            }
        }
    }

    fn plan_input<'a>(&mut self, join: &Node<'_>, input: &'a Node<'a>, side: usize) -> Option<JoinInput<'a>> {
        let is_merge_join = matches!(join.logged.operator, ImportedOperator::SortMergeJoin { .. });
        let sort = Some(input)
            .filter(|input| is_merge_join && matches!(input.logged.operator, ImportedOperator::Sort { .. }));
        let fragment = self.plan_node(sort.map_or(input, |sort| &sort.inputs[0]))?;
        Some(JoinInput { fragment, side, sort, is_in_branch: true })
    }

    /// The operators of the stage that computed the broadcast side, or a scan if no stage did.
    fn load_broadcast_input<'a>(&self, join: &PlannedJoin) -> JoinInput<'a> {
        let side = &join.sides[join.get_build_side()];
        let mut fragment =
            join.build_stage.and_then(|id| self.step.load_stage(id, self.branch)).unwrap_or_else(|| {
                let operator =
                    &ImportedOperator::Scan { row_bytes: side.row_bytes, files: None, rows: vec![side.rows] };
                let layout = UnionBranch { compression: side.compression, ..UnionBranch::default() };
                let scan = Fragment::from_source(
                    AnnotatedOperator { operator, lineage: Some(&side.tables), join: None },
                    &layout,
                    self.stage.id,
                );
                Fragment { partitioning: Partitioning::Unknown, is_logged: false, ..scan }
            });
        // The import omits the last filters of a stage that writes no shuffle.
        if fragment.get_writer().is_none() {
            let selectivity = side.rows as f64 / fragment.count_rows().max(1.0);
            fragment.append_new(selectivity, None, None, |rows| ImportedOperator::Filter { rows });
        }
        JoinInput { fragment, side: join.get_build_side(), sort: None, is_in_branch: false }
    }

    /// `is_logged_strategy` keeps the logged operator. Otherwise the join becomes a sort-merge join.
    fn plan_shuffled_join(
        &mut self,
        node: &Node<'_>,
        join: &PlannedJoin,
        inputs: [JoinInput<'_>; 2],
        is_logged_strategy: bool,
    ) -> Option<Fragment> {
        let is_sorted = !matches!(node.logged.operator, ImportedOperator::ShuffledHashJoin { .. });
        let sides = inputs.each_ref().map(|input| &join.sides[input.side]);
        let mut splittable = sides.map(|side| side.is_splittable);
        let [first, second] = inputs.map(|input| {
            let sort = input.sort;
            let mut fragment = self.partition_input(&input, join, is_logged_strategy)?;
            if fragment.get_writer().is_none() {
                splittable = [false; 2];
            }
            let has_order = matches!(fragment.partitioning, Partitioning::Join { is_sorted: true, .. });
            let needs_sort = if fragment.is_logged && is_logged_strategy {
                sort.is_some()
            } else {
                is_sorted && !has_order
            };
            let row_bytes = join.sides[input.side].row_bytes;
            match sort {
                _ if !needs_sort => {}
                Some(sort) => fragment.append_logged(sort.logged, self.branch, sort.row_count),
                None => fragment.append_new(1.0, None, None, |_| ImportedOperator::Sort {
                    row_bytes,
                    radix_key: join.radix_key,
                }),
            }
            Some(fragment)
        });
        let mut fragments = [first?, second?];
        let mut operator = match is_logged_strategy {
            true => node.logged.operator.clone(),
            false => ImportedOperator::SortMergeJoin { row_bytes: sides[1].row_bytes, rows: Vec::new() },
        };
        if !is_logged_strategy || fragments.iter().any(|fragment| !fragment.is_logged) {
            Fragment::align_tasks(&mut fragments);
            let larger_side = usize::from(sides[1].rows > sides[0].rows);
            let selectivity = join.rows as f64 / sides[larger_side].rows.max(1) as f64;
            let rows = scale_list(fragments[larger_side].parts[0].get_output_rows(), selectivity);
            operator.list_task_counts_mut().into_iter().for_each(|list| list.clone_from(&rows));
            fragments[0].is_logged = false;
            fragments[0].preserve_partitioning();
            fragments[0].parts[0].splittable = splittable;
        }
        let [mut fragment, second] = fragments;
        let builds_first_side = join.builds_first_side && is_logged_strategy;
        let planned_join = PlannedJoin { build_stage: None, builds_first_side, ..join.clone() };
        fragment.append_binary(second, operator, node.logged.lineage, Some(&planned_join));
        Some(Fragment {
            partitioning: Partitioning::from_join(join, is_sorted),
            origin: self.stage.id,
            ..fragment
        })
    }

    fn plan_broadcast_join(
        &mut self,
        node: &Node<'_>,
        join: &PlannedJoin,
        [streamed, build]: [JoinInput<'_>; 2],
        is_adaptive: bool,
    ) -> Option<Fragment> {
        let mut build_fragment = match is_adaptive {
            true => self.partition_input(&build, join, false)?,
            false => self.remove_shuffle(&build, join),
        };
        // Adaptive execution starts every shuffle whose inputs are complete, and does not cancel it.
        let shuffle_depth = self.step.compute_depth(&streamed.fragment.parts)
            + if streamed.get_writer(join).is_some() { 0 } else { SHUFFLE_DEPTH };
        let mut fragment =
            match is_adaptive && shuffle_depth <= self.step.compute_depth(&build_fragment.parts) {
                true => self.partition_input(&streamed, join, false)?,
                false => self.remove_shuffle(&streamed, join),
            };
        for fragment in [&mut build_fragment, &mut fragment] {
            if is_adaptive && fragment.get_writer().is_some() {
                fragment.parts[0].is_local_read = true;
                fragment.partitioning = Partitioning::from_join(join, false);
            }
            fragment
                .parts
                .iter_mut()
                .filter(|part| part.joins.is_empty())
                .for_each(|part| part.splittable = [false; 2]);
        }
        let build_side = &join.sides[build.side];
        let result =
            UntrackedBuffer::from_task_result(build_side.row_bytes * build_side.compression.min(1.0));
        build_fragment.append_new(1.0, None, None, |_| ImportedOperator::Buffer(result));
        let key = build.get_key(join, false).filter(|_| !is_adaptive);
        let build_stage = self.end_stage(build_fragment, key)?;
        let planned_join = PlannedJoin {
            build_stage: Some(build_stage),
            builds_first_side: build.side == 0,
            is_adaptive,
            ..join.clone()
        };
        let selectivity = join.rows as f64 / join.sides[streamed.side].rows.max(1) as f64;
        fragment.pass_broadcast_join(join);
        fragment.append_new(selectivity, node.logged.lineage, Some(&planned_join), |rows| {
            ImportedOperator::BroadcastJoin {
                // Logged ids are accumulator ids, which count up, and the task binary has the last id.
                broadcast: (u32::MAX - 1).wrapping_sub(build_stage),
                build_rows: build_side.rows,
                build: BuildRelation { row_bytes: build_side.row_bytes, key_bytes: join.key_bytes },
                rows,
            }
        });
        Some(fragment)
    }

    /// Partitions `input` by the keys of `join`. `was_shuffled` is true if the logged join required that as well.
    fn partition_input(
        &mut self,
        input: &JoinInput<'_>,
        join: &PlannedJoin,
        was_shuffled: bool,
    ) -> Option<Fragment> {
        let (side, mut fragment) = (&join.sides[input.side], input.fragment.clone());
        if input.get_writer(join).is_some() {
            // The tasks of a local read follow the map tasks, and show nothing of the keys.
            if fragment.parts[0].is_local_read {
                fragment.parts[0].spread_over(1, &[], &[]);
                fragment.is_logged = false;
            }
            return Some(
                self.skip_redundant_shuffle(fragment, |partitioning| partitioning.matches_keys(join)),
            );
        }
        let is_inherited =
            fragment.partitioning == Partitioning::Logged && side.partitioning == SidePartitioning::Inherited;
        if fragment.parts.len() == 1
            && (is_inherited
                || fragment.partitioning.matches_keys(join)
                || was_shuffled && fragment.is_logged)
        {
            return Some(fragment);
        }
        let key_count = join.key_count.filter(|_| side.rows > join.sides[1 - input.side].rows);
        self.add_shuffle(fragment, side, key_count, input.get_key(join, true))
    }

    /// Returns `input` without the shuffle that the planner added for `join`.
    fn remove_shuffle(&self, input: &JoinInput<'_>, join: &PlannedJoin) -> Fragment {
        let Some(mut writer) = input.get_writer(join).and_then(|id| self.step.load_stage(id, self.branch))
        else {
            return input.fragment.clone();
        };
        if writer.partitioning == Partitioning::Logged {
            writer.partitioning = Partitioning::Unknown;
        }
        writer
    }
}
