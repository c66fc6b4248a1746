//! Summarizes a logged stage as the [`StagePlan`] of its result.

use std::collections::BTreeSet;

use super::{LoggedStep, Phase, PlanFlag, SparkPlanNode, SqlMetric, StageAttempt};
use crate::metrics::{FunctionKind, MemoryClass, OperatorKind};
use crate::results::{StagePartitioning, StagePlan};

impl StageAttempt {
    /// The operators of `step` that the stage ran, children first.
    fn find_operators<'a>(&self, step: &'a LoggedStep) -> Vec<&'a SparkPlanNode> {
        self.find_operator_indexes(step).into_iter().map(|index| &step.operators()[index]).collect()
    }

    /// The indexes of those operators in the plan of `step`.
    pub(super) fn find_operator_indexes(&self, step: &LoggedStep) -> Vec<usize> {
        let plan = step.operators();
        // Failed attempts report no operator metrics, so any operator of the plan may have run.
        if self.operators.is_empty() && self.succeeded().next().is_none() {
            return (0..plan.len()).collect();
        }
        // An operator without metrics, such as a window before Spark 3.4, runs in the stage of its child.
        let mut indices = BTreeSet::from_iter(self.operators.iter().copied());
        for &child in self.operators.iter().filter(|&&index| Some(index) != self.find_written_exchange(step))
        {
            let parents = (child + 1..plan.len())
                .take_while(|&index| plan[index].children == [index - 1] && !plan[index].kind.is_exchange());
            indices.extend(parents);
        }
        indices.into_iter().collect()
    }

    pub(super) fn find_written_exchange(&self, step: &LoggedStep) -> Option<usize> {
        let index = *self.operators.last()?;
        let is_exchange = step.operators()[index].kind == OperatorKind::Exchange;
        (is_exchange && self.tasks.iter().any(|task| task.shuffle_write.bytes > 0)).then_some(index)
    }

    /// The name of an aggregate function in the stage that buffers all values of a group on the heap.
    pub fn find_collecting_function(&self, step: &LoggedStep) -> Option<&'static str> {
        use FunctionKind::{CollectList, CollectSet, Collection};
        let mut values =
            self.find_operators(step).into_iter().flat_map(|operator| &operator.attributes.values);
        let value =
            values.find(|value| matches!(value.function, Some(CollectList | CollectSet | Collection)))?;
        Some(value.function_name)
    }

    /// The operator that reports the largest spill size, with that size.
    pub(super) fn find_operator_spill(&self, step: &LoggedStep) -> Option<(OperatorKind, u64)> {
        self.tasks.iter().find(|task| task.memory_bytes_spilled > 0)?;
        let spills = self.find_operators(step).into_iter().map(|operator| {
            (operator.kind, self.total(|task| task.metric(operator, SqlMetric::SpillSize).unwrap_or(0)))
        });
        spills.filter(|&(kind, bytes)| kind != OperatorKind::Unknown && bytes > 0).max_by_key(|spill| spill.1)
    }

    pub(super) fn summarize_plan(&self, step: &LoggedStep) -> StagePlan {
        let plan = step.operators();
        let written_exchange = self.find_written_exchange(step);
        let is_read =
            |&index: &usize| plan[index].kind == OperatorKind::Exchange && Some(index) != written_exchange;
        let read_exchanges = Vec::from_iter(self.operators.iter().copied().filter(is_read));
        let operators = self.find_operators(step);
        let has_flag = |flag| read_exchanges.iter().any(|&index| plan[index].attributes.has(flag));
        // An `AQEShuffleRead` is at most three levels above its exchange.
        let is_local = |&index: &usize| {
            plan[index..].iter().take(4).any(|ancestor| ancestor.attributes.has(PlanFlag::LocalRead))
        };
        let reads_shuffle = self.total(|task| task.shuffle_read.bytes) > self.total(|task| task.input.bytes);
        let is_coalesce = |operator: &&SparkPlanNode| operator.kind == OperatorKind::Coalesce;
        let partitioning = if !reads_shuffle || read_exchanges.first().is_some_and(is_local) {
            StagePartitioning::Input
        } else if has_flag(PlanFlag::SinglePartition) && !has_flag(PlanFlag::ExplicitPartitionCount) {
            StagePartitioning::Single
        } else if step.sql.is_none()
            || has_flag(PlanFlag::ExplicitPartitionCount)
            || operators.iter().any(is_coalesce)
        {
            StagePartitioning::Explicit
        } else {
            StagePartitioning::Configured
        };
        let count_partitions =
            |index: Option<usize>| index.and_then(|index| plan[index].attributes.partitions).unwrap_or(0);
        let mut values = operators.iter().flat_map(|operator| &operator.attributes.values);
        let kinds = operators.iter().map(|operator| operator.kind);
        StagePlan {
            operators: kinds.filter(|kind| kind.memory_class() != MemoryClass::Wrapper).collect(),
            // Failed attempts may report no shuffle metrics.
            partitioning: (reads_shuffle || self.succeeded().next().is_some()).then_some(partitioning),
            task_count: self.planned_tasks,
            read_partition_count: count_partitions(read_exchanges.first().copied()),
            write_partition_count: count_partitions(written_exchange),
            has_partial_aggregate: values.any(|value| value.phase == Phase::Partial),
            has_full_outer_join: operators
                .iter()
                .any(|operator| operator.kind.is_join() && operator.attributes.is_full_outer_join()),
            collects_groups: self.find_collecting_function(step).is_some(),
            ..StagePlan::default()
        }
    }
}
