//! Rewrites the stages of a step whose joins Spark would plan differently under new settings or data sizes.
//!
//! The result is the step that an import of the other plan would give for the logged data. `strategy` selects
//! each join's strategy, `branch` and `join` add and remove shuffles as `EnsureRequirements` does, and `fragment`
//! redistributes the logged row counts over the new tasks.

mod branch;
mod fragment;
mod join;
mod strategy;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::ReplayConfig;
use super::stage_plan::format_stage_name;
use crate::conf::TaskCosts;
use crate::scenario::imported::{
    BufferKind, GroupingMode, Imported, ImportedOperator, ImportedStage, ImportedStep, MAX_OPERATORS,
    UnionBranch,
};
use branch::BranchPlanner;
use fragment::{Fragment, Partitioning};
pub use strategy::JoinStrategy;

/// A stage with more union branches keeps its shuffle, since each of its readers would copy them all.
const MAX_MERGED_PART_COUNT: usize = 100;
/// A stage that waits for a broadcast is assumed to start before one that waits for a shuffle.
const BROADCAST_DEPTH: u32 = 1;
const SHUFFLE_DEPTH: u32 = 2;

/// Returns `step` with the joins that `config` selects. New stages get ids above `last_stage_id`, which is updated.
pub fn replan_step<'a>(
    step: &'a ImportedStep,
    imported: &Imported,
    config: &ReplayConfig,
    last_stage_id: &mut u32,
) -> Cow<'a, ImportedStep> {
    if !step.stages.iter().any(|stage| has_join_change(stage, config)) {
        return Cow::Borrowed(step);
    }
    let mut planner =
        StepPlanner { config, last_stage_id: *last_stage_id, stages: Vec::new(), indexes: HashMap::new() };
    step.stages.iter().for_each(|stage| planner.add_logged_stage(stage));
    *last_stage_id = planner.last_stage_id;
    Cow::Owned(ImportedStep {
        stages: planner.finish(step, imported.time.as_ref().map_or(0, |time| time.delay_ms)),
        ..step.clone()
    })
}

/// Whether a join of `stage` has another strategy under `config` than in the log.
pub fn has_join_change(stage: &ImportedStage, config: &ReplayConfig) -> bool {
    stage
        .parts
        .iter()
        .flat_map(UnionBranch::iter_annotated)
        .any(|operator| JoinStrategy::find_change(operator, config).is_some())
}

struct PlannedStage {
    stage: ImportedStage,
    /// The id of the logged stage that its source comes from.
    origin: u32,
    is_new: bool,
    /// The partitioning before its shuffle write. `None` if the stage is as logged.
    partitioning: Option<Partitioning>,
    /// The rows that it writes, relative to the log.
    row_ratio: f64,
    /// The length of the longest chain of shuffles and broadcasts before it, which orders the stages by start.
    depth: u32,
}

struct StepPlanner<'a> {
    config: &'a ReplayConfig,
    last_stage_id: u32,
    /// Includes the stages that lost their readers.
    stages: Vec<PlannedStage>,
    /// The index in `stages` of each stage id.
    indexes: HashMap<u32, usize>,
}

impl StepPlanner<'_> {
    fn find_stage(&self, id: u32) -> Option<&PlannedStage> {
        self.indexes.get(&id).map(|&index| &self.stages[index])
    }

    fn add_logged_stage(&mut self, logged: &ImportedStage) {
        let is_changed = |id| self.find_stage(id).is_some_and(|input| input.partitioning.is_some());
        let may_change = has_join_change(logged, self.config) || logged.iter_input_stages().any(is_changed);
        let mut fragments = Vec::new();
        if may_change && !logged.parts.iter().any(UnionBranch::lacks_planned_joins) {
            // The largest branch of a union gives the selectivities of the operators that follow a new shuffle.
            let mut branches = Vec::from_iter(logged.parts.iter().enumerate());
            branches.sort_by_cached_key(|(_, branch)| {
                std::cmp::Reverse(branch.sum_over_tasks(branch.get_output_rows()) as u64)
            });
            let mut side_stages = HashMap::new();
            for (index, branch) in branches {
                let planner =
                    BranchPlanner { step: &mut *self, stage: logged, branch, side_stages: &mut side_stages };
                fragments.extend(planner.plan_branch().map(|fragment| (index, fragment)));
            }
            fragments.sort_by_key(|(index, _)| *index);
        }
        if fragments.iter().all(|(_, fragment)| fragment.is_logged) {
            // The rows of its shuffle reads can still differ.
            let parts = Vec::from_iter(fragments.into_iter().flat_map(|(_, fragment)| fragment.parts));
            let stage =
                if parts.is_empty() { logged.clone() } else { ImportedStage { parts, ..logged.clone() } };
            return self.push_stage(stage, logged.id, None, 1.0);
        }
        let origin = fragments[0].1.origin;
        let partitioning = match &fragments[..] {
            [(_, fragment)] if fragment.parts.len() == 1 => fragment.partitioning,
            _ => Partitioning::Unknown,
        };
        let parts = Vec::from_iter(fragments.into_iter().flat_map(|(_, fragment)| fragment.parts));
        let count_rows = |parts: &[UnionBranch]| {
            parts.iter().map(|part| part.sum_over_tasks(part.get_output_rows())).sum::<f64>()
        };
        let is_partial_aggregate = |operator: &ImportedOperator| matches!(operator, ImportedOperator::HashAggregate { groups, .. } if groups.mode == GroupingMode::Partial);
        let writes_groups = logged
            .parts
            .iter()
            .all(|part| part.operators.iter().rev().nth(1).is_some_and(is_partial_aggregate));
        let row_ratio =
            if writes_groups { count_rows(&parts) / count_rows(&logged.parts).max(1.0) } else { 1.0 };
        self.push_stage(ImportedStage { parts, ..logged.clone() }, origin, Some(partitioning), row_ratio);
    }

    /// Adds a stage of the operators of `fragment`, and returns its id. An equal stage is reused, as by Spark.
    fn add_new_stage(&mut self, mut fragment: Fragment) -> u32 {
        fragment.parts.iter_mut().for_each(|part| part.is_replanned = true);
        let is_equal = |other: &&PlannedStage| {
            let operators = fragment.parts.iter().map(|part| &part.operators);
            other.is_new && other.stage.parts.iter().map(|part| &part.operators).eq(operators)
        };
        if let Some(other) = self.stages.iter().find(is_equal) {
            return other.stage.id;
        }
        self.last_stage_id = self.last_stage_id.wrapping_add(1);
        let stage =
            ImportedStage { id: self.last_stage_id, parts: fragment.parts, ..ImportedStage::default() };
        self.push_stage(stage, fragment.origin, Some(Partitioning::Unknown), 1.0);
        self.stages[self.indexes[&self.last_stage_id]].is_new = true;
        self.last_stage_id
    }

    /// Adds `parts` to the new stage `id`.
    fn extend_stage(&mut self, id: u32, parts: Vec<UnionBranch>) {
        self.stages[self.indexes[&id]].stage.parts.extend(parts);
    }

    fn push_stage(
        &mut self,
        stage: ImportedStage,
        origin: u32,
        partitioning: Option<Partitioning>,
        row_ratio: f64,
    ) {
        self.indexes.insert(stage.id, self.stages.len());
        let depth = self.compute_depth(&stage.parts);
        self.stages.push(PlannedStage { stage, origin, is_new: false, partitioning, row_ratio, depth });
    }

    fn compute_depth(&self, parts: &[UnionBranch]) -> u32 {
        let get_depth = |id: Option<u32>| {
            id.and_then(|id| self.stages.get(*self.indexes.get(&id)?)).map_or(0, |stage| stage.depth)
        };
        let read_depths = parts
            .iter()
            .flat_map(UnionBranch::shuffle_reads)
            .map(|read| get_depth(read.stage) + SHUFFLE_DEPTH);
        let broadcast_depths = parts
            .iter()
            .flat_map(|part| &part.joins)
            .filter_map(|join| join.build_stage)
            .map(|id| get_depth(Some(id)) + BROADCAST_DEPTH);
        read_depths.chain(broadcast_depths).max().unwrap_or(0)
    }

    /// The operators of the stage `id` without its shuffle write or task result, to run within the stage of `reader`.
    fn load_stage(&self, id: u32, reader: &UnionBranch) -> Option<Fragment> {
        let planned = self.find_stage(id)?;
        let mut parts = planned.stage.parts.clone();
        for part in &mut parts {
            part.operators.pop_if(|operator| match operator {
                ImportedOperator::Buffer(buffer) => buffer.kind == BufferKind::TaskResult,
                operator => matches!(operator, ImportedOperator::ShuffleWrite { .. }),
            });
        }
        let fits_reader = |part: &UnionBranch| {
            part.operators.len() + reader.operators.len() <= MAX_OPERATORS && !part.lacks_planned_joins()
        };
        ((1..=MAX_MERGED_PART_COUNT).contains(&parts.len()) && parts.iter().all(fits_reader)).then(|| {
            Fragment {
                partitioning: planned.partitioning.unwrap_or(if parts.len() == 1 {
                    Partitioning::Logged
                } else {
                    Partitioning::Unknown
                }),
                parts,
                origin: planned.origin,
                is_logged: false,
            }
        })
    }

    /// Appends to `order` the index of the stage `id` after those of its inputs, unless it is in `visited_ids`.
    fn visit_stage(&self, id: u32, visited_ids: &mut HashSet<u32>, order: &mut Vec<usize>) {
        if let Some(&index) = self.indexes.get(&id).filter(|_| visited_ids.insert(id)) {
            for input in self.stages[index].stage.iter_input_stages() {
                self.visit_stage(input, visited_ids, order);
            }
            order.push(index);
        }
    }

    /// Drops the stages that lost their readers. A new stage takes the id of the dropped stage that it replaces.
    fn finish(self, logged_step: &ImportedStep, typical_delay_ms: u64) -> Vec<ImportedStage> {
        let logged_inputs: HashSet<_> =
            logged_step.stages.iter().flat_map(ImportedStage::iter_input_stages).collect();
        let logged_ids = logged_step.stages.iter().map(|stage| stage.id);
        let mut used_ids = HashSet::new();
        for id in logged_ids.clone().filter(|id| !logged_inputs.contains(id)) {
            self.visit_stage(id, &mut used_ids, &mut Vec::new());
        }
        let (mut visited_ids, mut order) = (HashSet::new(), Vec::new());
        for id in self.stages.iter().map(|planned| planned.stage.id).filter(|id| used_ids.contains(id)) {
            self.visit_stage(id, &mut visited_ids, &mut order);
        }
        let mut free_ids: HashSet<_> = logged_ids.filter(|id| !used_ids.contains(id)).collect();
        let dropped_stages = logged_step.stages.iter().filter(|stage| free_ids.contains(&stage.id));
        let mut unpersists: BTreeSet<_> =
            dropped_stages.flat_map(|stage| &stage.unpersists).copied().collect();
        let logged_stages: HashMap<_, _> = logged_step.stages.iter().map(|stage| (stage.id, stage)).collect();
        let (mut new_ids, mut origins) = (HashMap::new(), HashSet::new());
        let rename_stage = |index: usize| {
            let PlannedStage { ref stage, origin, is_new, partitioning, .. } = self.stages[index];
            let mut stage = stage.clone();
            stage.unpersists.append(&mut unpersists);
            if is_new && free_ids.remove(&origin) {
                new_ids.insert(std::mem::replace(&mut stage.id, origin), origin);
            }
            for part in &mut stage.parts {
                let read_stages = part.operators.iter_mut().filter_map(|operator| match operator {
                    ImportedOperator::ShuffleRead(read) => read.stage.as_mut(),
                    _ => None,
                });
                let build_stages = part.joins.iter_mut().filter_map(|join| join.build_stage.as_mut());
                read_stages.chain(build_stages).for_each(|id| *id = new_ids.get(id).copied().unwrap_or(*id));
            }
            // The logged delay can include planning, which only the first stage from that origin waits for.
            let max_delay_ms = if origins.insert(origin) { u64::MAX } else { typical_delay_ms };
            if partitioning.is_some() {
                stage.name = format_stage_name(&stage);
                inherit_timing(&mut stage, logged_stages[&origin], is_new, max_delay_ms);
            }
            stage
        };
        order.into_iter().map(rename_stage).collect()
    }
}

/// Gives a changed `stage` the fitted costs of `origin`, whose source it runs. A logged stage keeps its position
/// among the others and the costs of its sorts, and all its costs if it ran longer than `origin`.
fn inherit_timing(stage: &mut ImportedStage, origin: &ImportedStage, is_new: bool, max_delay_ms: u64) {
    if is_new {
        (stage.time, stage.profile) = (origin.time.clone(), origin.profile);
    }
    let Some(time) = &mut stage.time else { return };
    time.task_factors.clear();
    if let Some(origin_time) = &origin.time {
        if origin_time.end_ms.saturating_sub(origin_time.start_ms) > time.end_ms.saturating_sub(time.start_ms)
        {
            time.costs = TaskCosts { spill_factor: time.costs.spill_factor, ..origin_time.costs };
        }
        time.delay_ms = origin_time.delay_ms.min(max_delay_ms);
    }
}
