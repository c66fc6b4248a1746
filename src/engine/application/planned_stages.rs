//! Submits the stages of a scenario's step, and waits for them.

use super::{SparkApplication, StageScheduler, StageSpec, StageTiming, TaskProgram};
use crate::consumers::ExecutionResult;
use crate::engine::stage_plan::summarize_rdd_stage;
use crate::memory::BlockId;
use crate::plan::rdd::RddStage;
use crate::plan::stage::PhysicalStage;
use crate::results::StagePlan;

impl SparkApplication {
    /// Runs a stage and adds it to the step. Returns each task's output, in partition order.
    pub fn run_tasks<P: TaskProgram>(
        &mut self,
        stage: &PhysicalStage,
        program: P,
    ) -> ExecutionResult<Vec<P::Output>> {
        Ok(self.run_concurrent_tasks([(stage, program)])?.swap_remove(0))
    }

    /// As [`Self::run_tasks`], for stages that are submitted together and so share the slots and the pool.
    pub fn run_concurrent_tasks<'a, P: TaskProgram>(
        &mut self,
        stages: impl IntoIterator<Item = (&'a PhysicalStage, P)>,
    ) -> ExecutionResult<Vec<Vec<P::Output>>> {
        let stages = Vec::from_iter(stages.into_iter().map(|(stage, program)| {
            let plan = self.shuffle_registry.summarize_stage(stage, &self.context.settings);
            let blocks = (0..stage.root.partition_count()).map(|task| stage.root.find_cached_block(task));
            let task_move = self.hot_tasks.locate_task(stage);
            (StageSpec { task_move, ..self.create_spec(stage.format_name(), plan, blocks) }, program)
        }));
        self.run_stages(stages)
    }

    /// As [`Self::run_concurrent_tasks`], for stages on the RDD API.
    pub fn run_rdd_tasks<'a, P: TaskProgram>(
        &mut self,
        stages: impl IntoIterator<Item = (RddStage<'a>, P)>,
    ) -> ExecutionResult<Vec<Vec<P::Output>>> {
        let stages = Vec::from_iter(stages.into_iter().map(|(stage, program)| {
            let blocks =
                (0..stage.task_count()).map(|partition| Some((stage.find_cached_input()?.id, partition)));
            let spec = self.create_spec(stage.format_name(), summarize_rdd_stage(stage), blocks);
            (StageSpec { task_move: self.hot_tasks.locate_rdd_task(stage), ..spec }, program)
        }));
        self.run_stages(stages)
    }

    /// `blocks` has the `(cache_id, partition)` that each task reads, if any.
    fn create_spec(
        &mut self,
        name: String,
        plan: StagePlan,
        blocks: impl Iterator<Item = Option<(u32, u32)>>,
    ) -> StageSpec {
        let preferred_executors = self.cluster.with_shared_state(|cluster_memory| {
            let find_owner = |(cache_id, partition)| {
                cluster_memory.find_block_owner(BlockId::Cache { cache_id, partition })
            };
            blocks.map(|block| block.and_then(find_owner)).collect()
        });
        let timing = StageTiming { costs: self.context.settings.task_costs, ..StageTiming::default() };
        StageSpec { logged_id: None, name, plan, preferred_executors, task_move: None, timing, profile: None }
    }

    fn run_stages<P: TaskProgram>(
        &mut self,
        stages: Vec<(StageSpec, P)>,
    ) -> ExecutionResult<Vec<Vec<P::Output>>> {
        let mut outputs = Vec::from_iter(stages.iter().map(|_| Vec::new()));
        let mut scheduler = StageScheduler::new(self);
        for (spec, program) in stages {
            scheduler.submit(self, self.result.steps.len() - 1, spec, program)?;
        }
        while let Some(stage) = scheduler.finish_next(self) {
            outputs[stage.number] = stage.outputs?;
        }
        self.current_step_mut().stages.sort_by_key(|stage| stage.id);
        Ok(outputs)
    }
}
