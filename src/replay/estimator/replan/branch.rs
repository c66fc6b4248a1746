//! Plans the operators of one logged branch again, inputs first, with a shuffle wherever one is missing.

use std::collections::HashMap;

use super::StepPlanner;
use super::fragment::{Fragment, Partitioning, scale_list};
use crate::scenario::imported::{
    AnnotatedOperator, GroupingMode, ImportedOperator, ImportedStage, JoinSide, ShufflePartitioning,
    TaskLayout, UnionBranch,
};

/// A shuffled row has one null bitset for its key and its aggregation buffer, whereas a map record has two.
const NULL_BITSET_BYTES: f64 = 8.0;

/// A logged operator with its inputs.
pub struct Node<'a> {
    pub logged: AnnotatedOperator<'a>,
    pub inputs: Vec<Node<'a>>,
    /// The logged output row count of all tasks.
    pub row_count: f64,
    /// Whether its input must be partitioned for an aggregate or a window: itself, or the one that it sorts for.
    requires_distribution: bool,
}

/// A join's id, the index of one of its sides, and whether a stage shuffles that side or broadcasts it.
pub type SideKey = (u32, usize, bool);

/// Methods return `None` if the branch ended in a stage that another branch of its union had started.
pub struct BranchPlanner<'a, 'step> {
    pub step: &'a mut StepPlanner<'step>,
    pub stage: &'a ImportedStage,
    pub branch: &'a UnionBranch,
    /// The ids of the new stages that earlier branches of `stage` started.
    pub side_stages: &'a mut HashMap<SideKey, u32>,
}

impl<'a> Node<'a> {
    fn from_branch(branch: &'a UnionBranch) -> Self {
        let mut stack = Vec::<Self>::new();
        for logged in branch.iter_annotated() {
            let mut inputs = stack.split_off(stack.len() - logged.operator.input_count());
            let is_consumer = match logged.operator {
                ImportedOperator::HashAggregate { groups, .. } => groups.mode != GroupingMode::Partial,
                ImportedOperator::ObjectAggregate(aggregate) => {
                    aggregate.groups.mode != GroupingMode::Partial
                }
                operator => matches!(operator, ImportedOperator::Window { .. }),
            };
            let requires_distribution = is_consumer && !inputs[0].mark_sort();
            let row_count = logged
                .operator
                .output_rows()
                .map_or_else(|| inputs[0].row_count, |rows| branch.sum_over_tasks(rows));
            stack.push(Self { logged, inputs, row_count, requires_distribution });
        }
        stack.pop().expect("operator chains are validated on load")
    }

    /// Sets `requires_distribution` on the sort that yields these rows, and returns whether there is one.
    fn mark_sort(&mut self) -> bool {
        match self.logged.operator {
            ImportedOperator::Sort { .. } => self.requires_distribution = true,
            ImportedOperator::Filter { .. } | ImportedOperator::Buffer(_) => {
                return self.inputs[0].mark_sort();
            }
            _ => return false,
        }
        true
    }
}

impl BranchPlanner<'_, '_> {
    /// Returns the operators that remain in the branch's stage.
    pub fn plan_branch(mut self) -> Option<Fragment> {
        let branch = self.branch;
        let mut fragment = self.plan_node(&Node::from_branch(branch))?;
        for part in fragment.parts.iter_mut().filter(|_| !fragment.is_logged) {
            part.is_replanned = true;
            if branch.tasks == TaskLayout::Fixed && part.tasks != TaskLayout::Fixed {
                part.spread_over(1, &[branch.iter_task_entries().count() as u32], &[]);
                part.tasks = TaskLayout::Fixed;
            }
        }
        Some(fragment)
    }

    /// Returns the fragment that ends with the operator of `node`.
    pub fn plan_node(&mut self, node: &Node<'_>) -> Option<Fragment> {
        match (node.logged.join, &node.inputs[..]) {
            (Some(join), _) => self.plan_join(node, join),
            (None, []) => Some(self.plan_source(node.logged)),
            (None, [input]) => {
                let mut fragment = self.plan_node(input)?;
                if node.requires_distribution {
                    fragment = self.distribute_input(fragment, node);
                }
                fragment.append_logged(node.logged, self.branch, input.row_count);
                if node.requires_distribution {
                    fragment.partitioning = Partitioning::Logged;
                }
                Some(fragment)
            }
            (None, [first, second, ..]) => {
                let (mut first, mut second) = (self.plan_node(first)?, self.plan_node(second)?);
                if first.is_logged && second.is_logged {
                    first.append_binary(second, node.logged.operator.clone(), node.logged.lineage, None);
                    first.partitioning = Partitioning::Logged;
                } else {
                    // A union preserves the partitioning only if all its inputs have the same.
                    first.parts.append(&mut second.parts);
                    (first.is_logged, first.partitioning) = (false, Partitioning::Unknown);
                }
                Some(first)
            }
        }
    }

    fn plan_source(&self, source: AnnotatedOperator<'_>) -> Fragment {
        let mut fragment = Fragment::from_source(source, self.branch, self.stage.id);
        if let ImportedOperator::ShuffleRead(read) = &mut fragment.parts[0].operators[0]
            && let Some(writer) = read.stage.and_then(|id| self.step.find_stage(id))
        {
            read.rows = scale_list(&read.rows, writer.row_ratio);
            read.bytes = scale_list(&read.bytes, writer.row_ratio);
        }
        fragment
    }

    /// Replaces a `fragment` that only reads a shuffle with the operators of its writer, if those changed and
    /// `is_sufficient` accepts their partitioning.
    pub fn skip_redundant_shuffle(
        &self,
        fragment: Fragment,
        is_sufficient: impl Fn(Partitioning) -> bool,
    ) -> Fragment {
        let writer = fragment.get_writer().filter(|&id| {
            self.step.find_stage(id).and_then(|writer| writer.partitioning).is_some_and(&is_sufficient)
        });
        writer.and_then(|id| self.step.load_stage(id, self.branch)).unwrap_or(fragment)
    }

    /// Partitions `input` for the aggregate or window that `node` is or sorts for.
    fn distribute_input(&mut self, input: Fragment, node: &Node<'_>) -> Fragment {
        let mut input = self.skip_redundant_shuffle(input, Partitioning::satisfies_consumer);
        if input.is_logged
            || input.partitioning == Partitioning::Logged
            || input.partitioning.satisfies_consumer()
        {
            input.preserve_partitioning();
            return input;
        }
        let (row_bytes, needs_sort) = match node.logged.operator {
            ImportedOperator::HashAggregate { record_bytes, groups, .. } => {
                let mut partial = node.logged.operator.clone();
                if let ImportedOperator::HashAggregate { groups: partial_groups, .. } = &mut partial
                    && groups.mode == GroupingMode::Complete
                {
                    partial_groups.mode = GroupingMode::Partial;
                    input.append_logged(
                        AnnotatedOperator { operator: &partial, ..node.logged },
                        self.branch,
                        0.0,
                    );
                }
                ((record_bytes - NULL_BITSET_BYTES).max(0.0), false)
            }
            ImportedOperator::ObjectAggregate(aggregate) => (aggregate.row_bytes, aggregate.streaming),
            &ImportedOperator::Window { row_bytes, .. } => (row_bytes, true),
            &ImportedOperator::Sort { row_bytes, .. } => (row_bytes, false),
            _ => unreachable!("no other operator requires a distribution"),
        };
        let rows = JoinSide {
            tables: input.parts[0].lineage.last().cloned().unwrap_or_default(),
            rows: input.count_rows() as u64,
            row_bytes,
            compression: self.branch.compression,
            ..JoinSide::default()
        };
        let mut read =
            self.add_shuffle(input, &rows, None, None).expect("no other branch shares the shuffle");
        if needs_sort {
            read.append_new(1.0, None, None, |_| ImportedOperator::Sort { row_bytes, radix_key: false });
        }
        read
    }

    /// Ends a stage with a shuffle of `input`, and returns its read. `side` describes the rows of `input` together
    /// with those of the other branches of a union that pass the same `key`.
    pub fn add_shuffle(
        &mut self,
        mut input: Fragment,
        side: &JoinSide,
        key_count: Option<u32>,
        key: Option<SideKey>,
    ) -> Option<Fragment> {
        let row_bytes = side.row_bytes;
        input.parts.iter_mut().for_each(|part| part.compression = side.compression);
        input.append_new(1.0, None, None, |rows| ImportedOperator::ShuffleWrite {
            partitioning: ShufflePartitioning::Hash,
            partitions: None,
            row_bytes,
            rows,
        });
        let writer = self.end_stage(input, key)?;
        Some(Fragment::from_new_shuffle(writer, side, key_count, self.branch, self.stage.id))
    }

    /// Adds a stage of `fragment` and returns its id, unless another branch started a stage for `key`.
    pub fn end_stage(&mut self, mut fragment: Fragment, key: Option<SideKey>) -> Option<u32> {
        if let Some(id) = key.and_then(|key| self.side_stages.get(&key)) {
            fragment.parts.iter_mut().for_each(|part| part.is_replanned = true);
            self.step.extend_stage(*id, fragment.parts);
            return None;
        }
        let id = self.step.add_new_stage(fragment);
        self.side_stages.extend(key.map(|key| (key, id)));
        Some(id)
    }
}
