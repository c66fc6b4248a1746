//! Traverses a SQL plan: operator inputs, ancestors and stage boundaries.

use std::collections::{BTreeSet, HashSet};
use std::ops::Index;

use crate::eventlog::{SparkPlanNode, SqlMetric, StageAttempt};
use crate::metrics::{MemoryClass, OperatorKind};

/// The operators of a plan with parent links, indexed as in the plan.
pub struct PlanTree<'a> {
    operators: &'a [SparkPlanNode],
    parents: Vec<Option<usize>>,
}

impl Index<usize> for PlanTree<'_> {
    type Output = SparkPlanNode;

    fn index(&self, index: usize) -> &SparkPlanNode {
        &self.operators[index]
    }
}

impl<'a> PlanTree<'a> {
    /// The `children` of each operator must be valid indexes into `operators`.
    pub fn new(operators: &'a [SparkPlanNode]) -> Self {
        let mut parents = vec![None; operators.len()];
        for (index, operator) in operators.iter().enumerate() {
            operator.children.iter().for_each(|&child| parents[child] = Some(index));
        }
        Self { operators, parents }
    }

    /// `None` for the root.
    pub fn get_parent(&self, index: usize) -> Option<usize> {
        self.parents[index]
    }

    /// Whether the operator only wraps its child, as `WholeStageCodegen` does.
    pub fn is_wrapper(&self, index: usize) -> bool {
        self[index].kind.memory_class() == MemoryClass::Wrapper
    }

    /// True for a shuffle exchange, and false for a broadcast exchange.
    pub fn is_shuffle(&self, index: usize) -> bool {
        self[index].kind == OperatorKind::Exchange
    }

    /// The children of the operator at `index`, excluding the subqueries that Spark lists among them.
    pub fn get_inputs(&self, index: usize) -> Vec<usize> {
        self[index].children.iter().copied().filter(|&child| !self[child].kind.is_subquery()).collect()
    }

    /// The descendants of `index` along first inputs, skipping wrappers.
    pub fn iter_descendants(&self, index: usize) -> impl Iterator<Item = usize> {
        let chain = std::iter::successors(Some(index), |&index| self.get_inputs(index).first().copied());
        chain.skip(1).filter(|&index| !self.is_wrapper(index))
    }

    /// The ancestors of `index`, skipping wrappers.
    pub fn iter_ancestors(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.parents[index], |&index| self.parents[index])
            .filter(|&index| !self.is_wrapper(index))
    }

    /// The root operator of a stage, from the metrics that its tasks updated.
    pub fn find_executed_root(&self, attempts: &[StageAttempt]) -> Option<usize> {
        let updated_operators = || attempts.iter().flat_map(|stage| &stage.operators).copied();
        let is_executed = |&index: &usize| {
            let mut tasks = attempts.iter().flat_map(|stage| &stage.tasks);
            !self.is_shuffle(index)
                || tasks.any(|task| task.metric(&self[index], SqlMetric::DataSize).is_some())
        };
        match updated_operators().filter(is_executed).max() {
            Some(index) if self.is_shuffle(index) => Some(index),
            Some(index) => Some(self.find_stage_root(index)),
            None => Some(self.find_stage_root(self.parents[updated_operators().max()?]?)),
        }
    }

    /// Returns the highest ancestor of `index` below the next stage boundary, or `index` if it has none.
    pub fn find_stage_root(&self, mut index: usize) -> usize {
        while let Some(parent) = self.parents[index]
            && !self[parent].kind.is_exchange()
            && !matches!(self[parent].kind, OperatorKind::InMemoryTableScan | OperatorKind::RDDScan)
            && !self[parent].kind.is_subquery()
        {
            index = parent;
        }
        index
    }

    /// Counts the `updated_accumulators` of the operator at `index` and its descendants in the same stage.
    pub fn count_updated_metrics(&self, index: usize, updated_accumulators: &HashSet<u64>) -> usize {
        let metric_count = self[index]
            .metrics
            .iter()
            .filter(|(_, accumulator)| updated_accumulators.contains(accumulator))
            .count();
        let inputs = if self.is_shuffle(index) { Vec::new() } else { self.get_inputs(index) };
        metric_count
            + inputs
                .into_iter()
                .map(|input| self.count_updated_metrics(input, updated_accumulators))
                .sum::<usize>()
    }

    /// The inputs of the operator at `index` in the branch that runs `union_inputs`.
    pub fn get_executed_inputs(&self, index: usize, union_inputs: &BTreeSet<usize>) -> Vec<usize> {
        let mut inputs = self.get_inputs(index);
        if self[index].kind == OperatorKind::Union {
            match inputs.iter().any(|input| union_inputs.contains(input)) {
                true => inputs.retain(|input| union_inputs.contains(input)),
                false => inputs.truncate(1),
            }
        }
        inputs
    }

    /// How often each task of the branch that runs `union_inputs` reads `exchange`, directly or by reuse.
    pub fn count_exchange_reads(&self, exchange: usize, union_inputs: &BTreeSet<usize>) -> u64 {
        let mut stack = vec![self.find_stage_root(exchange)];
        let mut read_count = 0;
        while let Some(index) = stack.pop() {
            if self[index].kind.is_exchange() {
                read_count += u64::from(self[index].metrics == self[exchange].metrics);
            } else {
                stack.extend(self.get_executed_inputs(index, union_inputs));
            }
        }
        read_count.max(1)
    }
}
