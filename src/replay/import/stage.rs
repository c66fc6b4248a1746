//! Converts the attempts of a logged stage to an imported stage.

use super::context::StepContext;
use super::rdd::RddStage;
use super::tasks::StageTasks;
use super::untracked::UntrackedMemory;
use crate::eventlog::StageAttempt;
use crate::scenario::imported::{self, BufferKind, ImportedOperator, MAX_OPERATORS, TaskLayout, UnionBranch};

impl StepContext<'_> {
    /// Returns `None` for a stage that has no task.
    pub fn import_stage(&self, attempts: &[StageAttempt]) -> Option<imported::ImportedStage> {
        let tasks = Some(StageTasks::new(attempts)).filter(|tasks| tasks.len() > 0)?;
        let mut stage = imported::ImportedStage {
            id: attempts[0].id,
            name: attempts[0].name.clone(),
            logged_spill: tasks.sum_metric(|task| task.memory_bytes_spilled),
            logged_peak: tasks.find_finished().map(|task| task.peak_execution_memory).max().unwrap_or(0),
            ..imported::ImportedStage::default()
        };
        let mut untracked_memory = UntrackedMemory::default();
        let read_bytes = tasks.sum_metric(|task| task.shuffle_read.bytes);
        let root = self.tree.find_executed_root(attempts);
        if let Some(root) = root {
            let branches = tasks.group_by_branch(&self.tree, root);
            let parts = branches.into_iter().map(|(union_inputs, tasks)| {
                self.import_branch(root, &union_inputs, tasks, read_bytes, &mut untracked_memory)
            });
            stage.parts = parts.collect::<Option<_>>().unwrap_or_default();
        }
        let rdds = RddStage::new(self, &attempts[0], &tasks);
        let unmodelled_name = if stage.parts.is_empty() {
            let branch = rdds.import_branch();
            let has_collection = branch.has_collection();
            stage.parts.push(branch);
            match root {
                Some(_) => Some(format!("a task of over {MAX_OPERATORS} operators")),
                None => rdds
                    .has_unplanned_memory(has_collection)
                    .then(|| "SQL operators whose plan the log lacks".to_owned()),
            }
        } else {
            (!rdds.extend_branches(&mut stage.parts)).then(|| "an RDD shuffle next to a SQL plan".to_owned())
        };
        untracked_memory.unmodelled_names.extend(unmodelled_name);
        self.add_output_buffers(&mut stage, root, &tasks);
        if tasks.find_finished().any(|task| task.is_estimated) {
            stage.parts.iter_mut().for_each(remove_list_bounds);
        }
        // Adaptive execution had not yet coalesced the partitions of a stage that never started.
        for branch in stage.parts.iter_mut().filter(|_| attempts[0].is_unstarted()) {
            if branch.tasks == TaskLayout::Logged && branch.shuffle_reads().next().is_some() {
                branch.tasks = TaskLayout::Rejoined;
            }
        }
        if tasks.find_finished().any(|task| task.lacks_spill_metrics) {
            untracked_memory.unmodelled_names.insert("tasks whose spill metrics the log lacks".to_owned());
        }
        stage.unmodelled = untracked_memory.unmodelled_names.into_iter().collect();
        Some(stage)
    }
}

/// Removes the upper bound that precedes a modelled list. An estimated task has the largest possible group already.
fn remove_list_bounds(branch: &mut UnionBranch) {
    branch.operators.dedup_by(|next, previous| {
        let is_bound =
            matches!(previous, ImportedOperator::Buffer(buffer) if buffer.kind == BufferKind::Aggregation);
        let is_list =
            matches!(next, ImportedOperator::ObjectAggregate(aggregate) if aggregate.list.is_some());
        if is_bound && is_list {
            std::mem::swap(previous, next);
        }
        is_bound && is_list
    });
}
