//! Finds the union inputs that each task of a stage ran, and imports a union whose tasks run all of them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::operators::BranchBuilder;
use super::tree::PlanTree;
use crate::metrics::OperatorKind;
use crate::scenario::imported::ImportedOperator;

/// The unions of one stage. A task runs one input of a union, unless the union preserves the partitioning of
/// its inputs or is under a `coalesce`.
pub struct StageUnions<'a> {
    tree: &'a PlanTree<'a>,
    /// For each accumulator, every `(union, input)` above an operator that has it.
    inputs_by_accumulator: HashMap<u64, Vec<(usize, usize)>>,
    /// The unions of which some task ran several inputs.
    aligned_unions: HashSet<usize>,
}

impl<'a> StageUnions<'a> {
    /// `task_accumulators` has the accumulators that each task of the stage under `root` updated.
    pub fn new(
        tree: &'a PlanTree<'a>,
        root: usize,
        task_accumulators: impl Iterator<Item = HashSet<u64>>,
    ) -> Self {
        let mut inputs_by_accumulator = HashMap::<_, Vec<_>>::new();
        let mut stack = vec![(root, Vec::new())];
        while let Some((index, enclosing_inputs)) = stack.pop() {
            for &(_, id) in tree[index].metrics.iter().filter(|_| !enclosing_inputs.is_empty()) {
                inputs_by_accumulator.entry(id).or_default().extend_from_slice(&enclosing_inputs);
            }
            if index == root || !tree[index].kind.is_exchange() {
                stack.extend(tree.get_inputs(index).into_iter().map(|input| {
                    let mut enclosing_inputs = enclosing_inputs.clone();
                    enclosing_inputs
                        .extend((tree[index].kind == OperatorKind::Union).then_some((index, input)));
                    (input, enclosing_inputs)
                }));
            }
        }
        let mut unions = Self { tree, inputs_by_accumulator, aligned_unions: HashSet::new() };
        if !unions.inputs_by_accumulator.is_empty() {
            let matches = task_accumulators.flat_map(|accumulators| unions.match_inputs(&accumulators));
            unions.aligned_unions =
                matches.filter(|entry| entry.has_other_input).map(|entry| entry.union).collect();
        }
        unions
    }

    /// The union inputs that a task ran, if it updated `accumulators`.
    pub fn select_inputs(&self, accumulators: &HashSet<u64>) -> BTreeSet<usize> {
        let matches = self.match_inputs(accumulators).into_iter();
        let single_inputs = matches.filter(|entry| !self.aligned_unions.contains(&entry.union));
        let aligned_inputs = self.aligned_unions.iter().flat_map(|&union| self.tree.get_inputs(union));
        single_inputs.map(|entry| entry.input).chain(aligned_inputs).collect()
    }

    fn match_inputs(&self, accumulators: &HashSet<u64>) -> Vec<InputMatch> {
        let mut updates = BTreeMap::<usize, BTreeMap<usize, HashSet<u64>>>::new();
        for id in accumulators {
            for &(union, input) in self.inputs_by_accumulator.get(id).into_iter().flatten() {
                updates.entry(union).or_default().entry(input).or_default().insert(*id);
            }
        }
        let find_best_input = |(&union, inputs): (&usize, &BTreeMap<usize, HashSet<u64>>)| {
            let (&input, ids) = inputs.iter().rev().max_by_key(|(_, ids)| ids.len())?;
            // Inputs that reuse one exchange share its accumulators.
            let has_other_input = inputs.values().any(|other_ids| !other_ids.is_subset(ids));
            Some(InputMatch { union, input, has_other_input })
        };
        updates.iter().filter_map(find_best_input).collect()
    }
}

/// The input of `union` of which a task updated the most accumulators.
struct InputMatch {
    union: usize,
    input: usize,
    has_other_input: bool,
}

impl BranchBuilder<'_> {
    /// Adds the `inputs` of the union at `index`, which every task concatenates, and returns the output row count per task.
    pub fn add_union(&mut self, index: usize, inputs: &[usize]) -> Vec<u64> {
        let mut rows = self.add_operator(inputs[0]);
        for &input in &inputs[1..] {
            let input_rows = self.add_operator(input);
            rows.iter_mut().zip(input_rows).for_each(|(sum, count)| *sum = sum.saturating_add(count));
            self.operators.push(ImportedOperator::Union { rows: rows.clone() });
            self.record_plan_index(index);
        }
        rows
    }
}
