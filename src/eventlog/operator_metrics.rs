//! Attributes the spill, peak memory and time of a step's stages to the operators of its plan.

use std::collections::HashSet;
use std::ops::Range;

use hashbrown::HashMap;

use super::{LoggedStep, LoggedTask, PlanFlag, SparkPlanNode, SqlMetric, StageAttempt};
use crate::metrics::{MemoryClass, OperatorKind};
use crate::results::{OperatorResult, SortPurpose};

/// The default of `spark.shuffle.sort.bypassMergeThreshold`, up to which a shuffle writer never spills.
const MAX_BYPASS_PARTITIONS: u32 = 200;

impl LoggedStep {
    /// The operators of its plans in pre-order, without wrappers. A cached plan or a reused exchange has its
    /// descendants only if the step ran them.
    pub fn list_operator_results(&self) -> Vec<OperatorResult> {
        let mut attribution = PlanAttribution::new(self);
        self.stages.iter().for_each(|stage| attribution.add_stage(stage));
        attribution.finish()
    }

    /// The accumulator ids of the peak memory of its operators.
    pub(crate) fn collect_peak_accumulators(&self) -> HashSet<u64> {
        self.operators().iter().filter_map(|operator| operator.accumulator(SqlMetric::PeakMemory)).collect()
    }
}

impl LoggedTask {
    /// The part of its peak execution memory that none of `peak_accumulators` reports.
    pub(crate) fn compute_unreported_peak(&self, peak_accumulators: &HashSet<u64>) -> u64 {
        let peaks = self.metrics.iter().filter(|update| peak_accumulators.contains(&update.accumulator));
        peaks.fold(self.peak_execution_memory, |bytes, update| bytes.saturating_sub(update.value))
    }
}

/// The vectors are indexed as the step's plan.
struct PlanAttribution<'a> {
    step: &'a LoggedStep,
    plan: &'a [SparkPlanNode],
    parents: Vec<Option<usize>>,
    /// The index of each operator's first descendant. The plan is in post-order, so they are contiguous.
    subtree_starts: Vec<usize>,
    peak_accumulators: HashSet<u64>,
    results: Vec<OperatorResult>,
    /// By the index of the operator that runs it.
    implicit_sorts: HashMap<usize, OperatorResult>,
}

impl<'a> PlanAttribution<'a> {
    fn new(step: &'a LoggedStep) -> Self {
        let plan = step.operators();
        let mut parents = vec![None; plan.len()];
        let mut subtree_starts = Vec::with_capacity(plan.len());
        for (index, node) in plan.iter().enumerate() {
            node.children.iter().for_each(|&child| parents[child] = Some(index));
            subtree_starts.push(node.children.first().map_or(index, |&child| subtree_starts[child]));
        }
        let driver_updates = step.sql.iter().flat_map(|sql| &sql.driver_metrics);
        let driver_values: HashMap<_, _> =
            driver_updates.map(|update| (update.accumulator, update.value)).collect();
        let create_result = |node: &SparkPlanNode| {
            let get_driver_value = |metric| driver_values.get(&node.accumulator(metric)?).copied();
            OperatorResult {
                name: node.name.clone(),
                kind: node.kind,
                names: node.names.clone(),
                rows: get_driver_value(SqlMetric::OutputRows),
                peak_bytes: get_driver_value(SqlMetric::DataSize),
                ..OperatorResult::default()
            }
        };
        Self {
            step,
            plan,
            parents,
            subtree_starts,
            peak_accumulators: step.collect_peak_accumulators(),
            results: plan.iter().map(create_result).collect(),
            implicit_sorts: HashMap::new(),
        }
    }

    fn get_descendants(&self, index: usize) -> Range<usize> {
        self.subtree_starts[index]..index
    }

    /// The ancestors that do more than wrap, project or filter their input.
    fn iter_consumers(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.parents[index], |&index| self.parents[index]).filter(|&index| {
            let kind = self.plan[index].kind;
            kind.memory_class() != MemoryClass::Wrapper
                && !matches!(kind, OperatorKind::Project | OperatorKind::Filter)
        })
    }

    fn classify_sort(&self, index: usize) -> SortPurpose {
        let mut consumers = self.iter_consumers(index).map(|index| &self.plan[index]);
        match consumers.next().and_then(|consumer| SortPurpose::from_consumer(consumer.kind)) {
            _ if self.plan[index].attributes.has(PlanFlag::GlobalSort) => SortPurpose::OrderBy,
            Some(SortPurpose::PartitionedWrite)
                if consumers.next().is_some_and(|node| node.attributes.has(PlanFlag::UnpartitionedWrite)) =>
            {
                SortPurpose::PartitionOrder
            }
            purpose => purpose.unwrap_or(SortPurpose::PartitionOrder),
        }
    }

    fn add_stage(&mut self, stage: &StageAttempt) {
        // Without a metric, the stage's operators are unknown.
        if stage.operators.is_empty() {
            return;
        }
        let plan = self.plan;
        let written_exchange = stage.find_written_exchange(self.step);
        let mut indexes = stage.find_operator_indexes(self.step);
        indexes
            .retain(|&index| plan[index].kind != OperatorKind::Exchange || Some(index) == written_exchange);
        let mut totals = HashMap::<u64, (u64, u64)>::new();
        for update in stage.tasks.iter().flat_map(|task| &task.metrics) {
            let (sum, max) = totals.entry(update.accumulator).or_default();
            (*sum, *max) = (sum.saturating_add(update.value), update.value.max(*max));
        }
        let mut unattributed_bytes = stage.total(|task| task.memory_bytes_spilled);
        let mut spills = Vec::<(usize, u64)>::new();
        for &index in &indexes {
            let node = &plan[index];
            let get_total = |metric| totals.get(&node.accumulator(metric)?).copied();
            let mut spill_bytes = get_total(SqlMetric::SpillSize).map_or(0, |(sum, _)| sum);
            // These report the growth of the task's spill while they read, which includes their input's.
            if matches!(node.kind, OperatorKind::Sort | OperatorKind::ObjectHashAggregate) {
                let descendants = self.get_descendants(index);
                let input_spills = spills.iter().filter(|(other_index, _)| descendants.contains(other_index));
                spill_bytes = input_spills.fold(spill_bytes, |bytes, spill| bytes.saturating_sub(spill.1));
            }
            spill_bytes = spill_bytes.min(unattributed_bytes);
            unattributed_bytes -= spill_bytes;
            spills.extend((spill_bytes > 0).then_some((index, spill_bytes)));

            let result = &mut self.results[index];
            add_spill(result, stage, spill_bytes);
            let peak = get_total(SqlMetric::PeakMemory).or(get_total(SqlMetric::BuildSize));
            result.peak_bytes = result.peak_bytes.max(peak.map(|(_, max)| max));
            let rows = get_total(SqlMetric::OutputRows).or(get_total(SqlMetric::ShuffleRecordsWritten));
            add_value(&mut result.rows, rows.map(|(sum, _)| sum));
            let time_us = node.time_accumulator.and_then(|id| stage.operator_times_us.get(&id));
            add_value(&mut result.time_ms, time_us.map(|time_us| time_us / 1000));
        }
        self.add_unreported_memory(stage, &indexes, unattributed_bytes);
    }

    /// Attributes the `spill_bytes` and the peak that no operator of `stage`, at `indexes`, reports.
    fn add_unreported_memory(&mut self, stage: &StageAttempt, indexes: &[usize], spill_bytes: u64) {
        let plan = self.plan;
        let find_last = |matches: &dyn Fn(&SparkPlanNode) -> bool| {
            indexes.iter().copied().rfind(|&index| matches(&plan[index]))
        };
        let find_max = |get_bytes: &dyn Fn(&LoggedTask) -> u64| {
            stage.tasks.iter().map(get_bytes).max().filter(|&bytes| bytes > 0)
        };
        // A broadcast join adds its relation to the task's peak, and has no metric for it.
        let unreported_peak = find_max(&|task| task.compute_unreported_peak(&self.peak_accumulators))
            .filter(|_| find_last(&|node| node.kind == OperatorKind::BroadcastHashJoin).is_none());
        let unreporting_operator = find_last(&|node| {
            use OperatorKind::{ObjectHashAggregate, SortMergeJoin, Window};
            matches!(node.kind, ObjectHashAggregate | SortMergeJoin | Window)
                && node.accumulator(SqlMetric::SpillSize).is_none()
        });
        let has_evidence = unreported_peak.is_some() || (spill_bytes > 0 && unreporting_operator.is_none());
        if let Some((index, purpose)) = self.find_implicit_sort(stage, indexes, has_evidence) {
            let sort = self.implicit_sorts.entry(index).or_insert_with(|| OperatorResult {
                name: format!("{:?}", OperatorKind::Sort),
                kind: OperatorKind::Sort,
                purpose: Some(purpose),
                names: if plan[index].kind == OperatorKind::Command {
                    plan[index].names.clone()
                } else {
                    vec![]
                },
                is_implicit: true,
                ..OperatorResult::default()
            });
            add_spill(sort, stage, spill_bytes);
            sort.peak_bytes = sort.peak_bytes.max(unreported_peak);
            return;
        }
        let exchange = find_last(&|node| node.kind == OperatorKind::Exchange);
        let sort_writer =
            exchange.filter(|&index| plan[index].attributes.partitions > Some(MAX_BYPASS_PARTITIONS));
        // A sorter that another operator forces to spill does so after it has reported its spill size.
        let sorter = find_last(&|node| node.kind == OperatorKind::Sort || node.kind.is_aggregate());
        if let Some(index) = sort_writer.or(unreporting_operator).or(sorter).or(exchange) {
            add_spill(&mut self.results[index], stage, spill_bytes);
        }
        // An object hash aggregate reports no peak.
        let (mut consumers, peak_bytes) = (indexes.iter(), find_max(&|task| task.true_peak_bytes));
        let mut find_consumer = || {
            consumers.find(|&&index| {
                plan[index].kind.memory_class() == MemoryClass::Modelled
                    && (Some(index) != exchange || sort_writer.is_some())
            })
        };
        if let (Some(&index), None) = (find_consumer(), find_consumer())
            && plan[index].accumulator(SqlMetric::PeakMemory).is_none()
        {
            self.results[index].peak_bytes = self.results[index].peak_bytes.max(peak_bytes);
        }
    }

    /// The operator of `stage` that sorts without a plan node: a round-robin exchange, or a partitioned write
    /// before Spark 3.4 and in writers such as Delta's. `has_evidence` is true if memory is unaccounted for.
    fn find_implicit_sort(
        &self,
        stage: &StageAttempt,
        indexes: &[usize],
        has_evidence: bool,
    ) -> Option<(usize, SortPurpose)> {
        let &root = indexes.last()?;
        if self.plan[root].attributes.has(PlanFlag::RoundRobinPartitioning) {
            return (self.plan[root].attributes.partitions > Some(1))
                .then_some((root, SortPurpose::Repartition));
        }
        let iter_operators = || indexes.iter().copied().chain(self.iter_consumers(root));
        let find_operator = |kind| iter_operators().find(|&index| self.plan[index].kind == kind);
        let writer = find_operator(OperatorKind::Command).unwrap_or(root);
        (has_evidence
            && stage.total(|task| task.output.records) > 0
            && find_operator(OperatorKind::WriteFiles).is_none()
            && self.plan[root].kind != OperatorKind::Exchange)
            .then_some((writer, SortPurpose::PartitionedWrite))
    }

    fn finish(mut self) -> Vec<OperatorResult> {
        let plan = self.plan;
        let mut has_run = Vec::<bool>::with_capacity(plan.len());
        for (node, result) in plan.iter().zip(&self.results) {
            has_run.push(!result.stages.is_empty() || node.children.iter().any(|&child| has_run[child]));
        }
        // The last tree is the final plan, and is visited first.
        let is_listed_root =
            |&index: &usize| self.parents[index].is_none() && (has_run[index] || index + 1 == plan.len());
        let mut stack = Vec::from_iter((0..plan.len()).filter(is_listed_root).map(|index| (index, 0)));
        let mut operators = Vec::new();
        while let Some((index, mut depth)) = stack.pop() {
            let node = &plan[index];
            let purpose = (node.kind == OperatorKind::Sort).then(|| self.classify_sort(index));
            let result = OperatorResult { purpose, ..std::mem::take(&mut self.results[index]) };
            let is_wrapper = node.kind.memory_class() == MemoryClass::Wrapper;
            let own_result = (!is_wrapper).then_some(result);
            let implicit_sort = self.implicit_sorts.remove(&index);
            // Without a write command in the plan, the sort of the write reads the plan's root.
            let is_sort_first = !matches!(node.kind, OperatorKind::Command | OperatorKind::Exchange);
            let results =
                if is_sort_first { [implicit_sort, own_result] } else { [own_result, implicit_sort] };
            for result in results.into_iter().flatten() {
                operators.push(OperatorResult { depth, ..result });
                depth += 1;
            }
            let is_reuse = node.kind == OperatorKind::InMemoryTableScan
                || self.parents[index].is_some_and(|parent| {
                    matches!(plan[parent].kind, OperatorKind::ReusedExchange | OperatorKind::ReusedSubquery)
                });
            let children = node.children.iter().rev().filter(|&&child| has_run[child] || !is_reuse);
            stack.extend(children.map(|&child| (child, depth)));
        }
        operators
    }
}

fn add_spill(operator: &mut OperatorResult, stage: &StageAttempt, bytes: u64) {
    operator.memory_bytes_spilled = operator.memory_bytes_spilled.saturating_add(bytes);
    if operator.stages.last() != Some(&stage.id) {
        operator.stages.push(stage.id);
    }
}

fn add_value(sum: &mut Option<u64>, value: Option<u64>) {
    if let Some(value) = value {
        *sum = Some(sum.unwrap_or(0).saturating_add(value));
    }
}
