//! The plans that adaptive execution replaced, for the stages that the last plan of their execution lacks.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{LoggedStep, Plan, StageAttempt};
use crate::metrics::OperatorKind;

/// The replaced plans that may have run operators which their successors lack.
#[derive(Default)]
pub struct PlanHistory(Vec<Plan>);

impl PlanHistory {
    /// Stores `new_plan` in `current_plan`. Most replaced plans are discarded, since an execution logs many.
    pub fn replace_plan(&mut self, current_plan: &mut Plan, new_plan: Plan) {
        let old_plan = std::mem::replace(current_plan, new_plan);
        let accumulators: HashSet<_> = current_plan.iter_accumulators().collect();
        if old_plan.list_started_accumulators().iter().any(|id| !accumulators.contains(id)) {
            self.0.push(old_plan);
        }
    }

    /// Prepends to the plan of each step every other plan that has more of the operators of one of its stages.
    /// That can be the plan of another execution, since a thread keeps the execution id that it inherited, and
    /// since the execution of `Dataset.rdd` ends before the jobs of its RDD start.
    pub fn restore_plans(self, steps: &mut [LoggedStep]) {
        let last_plans = steps.iter().filter_map(|step| Some(&step.sql.as_ref()?.plan));
        let plans: Vec<_> = self.0.iter().chain(last_plans).collect();
        let plans_by_accumulator = std::cell::LazyCell::new(|| {
            let mut plans_by_accumulator = HashMap::<u64, BTreeSet<usize>>::new();
            for (index, plan) in plans.iter().enumerate() {
                for id in plan.iter_accumulators() {
                    plans_by_accumulator.entry(id).or_default().insert(index);
                }
            }
            plans_by_accumulator
        });
        let merge_plans = |step: &LoggedStep| {
            let last_plan = step.sql.as_ref().map_or(&step.rdd_plan, |sql| &sql.plan);
            let own_accumulators: HashSet<_> = last_plan.iter_accumulators().collect();
            let find_better_plan = |stage: &StageAttempt| {
                let updated_accumulators = stage.collect_accumulators();
                let missing_ids = updated_accumulators.iter().filter(|id| !own_accumulators.contains(id));
                let count_matches = |index: &usize| {
                    let owners = updated_accumulators.iter().filter_map(|id| plans_by_accumulator.get(id));
                    owners.filter(|owners| owners.contains(index)).count()
                };
                let candidates: BTreeSet<usize> = missing_ids
                    .clone()
                    .filter_map(|id| plans_by_accumulator.get(id))
                    .flatten()
                    .copied()
                    .collect();
                let own_count = updated_accumulators.len() - missing_ids.count();
                candidates
                    .into_iter()
                    .max_by_key(count_matches)
                    .filter(|index| count_matches(index) > own_count)
            };
            let indexes: BTreeSet<_> = step.stages.iter().filter_map(find_better_plan).collect();
            (!indexes.is_empty())
                .then(|| Plan::concatenate(indexes.into_iter().map(|index| plans[index]).chain([last_plan])))
        };
        let merged_plans: Vec<_> = steps.iter().map(merge_plans).collect();
        for (step, plan) in steps.iter_mut().zip(merged_plans) {
            if let Some(plan) = plan {
                *step.sql.as_mut().map_or(&mut step.rdd_plan, |sql| &mut sql.plan) = plan;
            }
        }
    }
}

impl Plan {
    fn iter_accumulators(&self) -> impl Iterator<Item = u64> {
        self.operators.iter().flat_map(|operator| &operator.metrics).map(|&(_, id)| id)
    }

    /// Omits the operators that an unfinished adaptive plan has above its query stages, which cannot have run.
    fn list_started_accumulators(&self) -> Vec<u64> {
        use OperatorKind::*;
        let mut has_started = vec![true; self.operators.len()];
        let mut accumulators = Vec::new();
        for (index, operator) in self.operators.iter().enumerate().rev() {
            let is_started = match operator.kind {
                AdaptiveSparkPlan => !operator.is_provisional,
                BroadcastQueryStage | ResultQueryStage | ShuffleQueryStage | TableCacheQueryStage => true,
                _ => has_started[index],
            };
            operator.children.iter().for_each(|&child| has_started[child] = is_started);
            accumulators.extend(operator.metrics.iter().filter(|_| is_started).map(|&(_, id)| id));
        }
        accumulators
    }

    fn concatenate<'a>(plans: impl Iterator<Item = &'a Self>) -> Self {
        let mut operators = Vec::new();
        for plan in plans {
            let offset = operators.len();
            operators.extend_from_slice(&plan.operators);
            let children = operators[offset..].iter_mut().flat_map(|operator| &mut operator.children);
            children.for_each(|child| *child += offset);
        }
        Self { operators }
    }
}
