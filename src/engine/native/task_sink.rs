//! Runs a stage's tasks into a sink, and measures their times.

use std::time::Duration;

use super::open::open_operator;
use super::operator::OperatorInput;
use super::resources::NativeResources;
use crate::consumers::{ExecutionResult, Task};
use crate::engine::application::{SparkApplication, TaskProgram};
use crate::plan::stage::{PhysicalStage, PlanNode};
use crate::scheduler::BoxFuture;

/// Consumes the rows of one task and produces the task's output.
pub(super) trait TaskSink: Send + Sync {
    type Output: Send;

    fn consume_rows(
        &self,
        task: &mut Task,
        resources: &NativeResources,
        root: &PlanNode,
    ) -> impl Future<Output = ExecutionResult<Self::Output>> + Send;
}

/// Runs one task per partition into `sink`. Returns each task's output.
pub(super) fn run_tasks<S: TaskSink>(
    resources: &NativeResources,
    application: &mut SparkApplication,
    stage: &PhysicalStage,
    sink: S,
) -> ExecutionResult<Vec<S::Output>> {
    let outputs = application.run_tasks(stage, TimedSinkProgram { resources, root: &stage.root, sink })?;
    Ok(outputs.into_iter().map(|(output, _)| output).collect())
}

/// Runs each task into `sink`, and returns its output and its measured time.
pub(super) struct TimedSinkProgram<'a, S> {
    pub resources: &'a NativeResources,
    pub root: &'a PlanNode,
    pub sink: S,
}

impl<S: TaskSink> TaskProgram for TimedSinkProgram<'_, S> {
    type Output = (S::Output, Duration);

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<Self::Output>> {
        Box::pin(async move {
            let (output, busy_time) = self
                .resources
                .measure_busy_time(self.sink.consume_rows(task, self.resources, self.root))
                .await;
            self.resources.record_task(task, busy_time);
            Ok((output?, busy_time))
        })
    }
}

/// Opens the operator tree at `root` for the task's partition.
pub(super) async fn open_root<'a>(
    task: &mut Task,
    resources: &'a NativeResources,
    root: &'a PlanNode,
) -> ExecutionResult<OperatorInput<'a>> {
    let partition = task.partition();
    open_operator(task, resources, root, partition).await.map(OperatorInput::new)
}
