//! RDD API steps: pairs in Spark's hash maps and buffers, written to disk in its serializers' formats.

mod cache;
mod collection;
mod external;
mod merge;
mod output;
mod source;
mod uncached;
mod write;

use super::resources::NativeResources;
use crate::consumers::{ExecutionResult, Task};
use crate::engine::application::{SparkApplication, TaskProgram};
use crate::io::MapOutput;
use crate::metrics::Answer;
use crate::plan::rdd::{RddInput, RddJob, RddShuffle, RddStage};
use crate::row::Schema;
use crate::scheduler::BoxFuture;

/// Runs shuffle map stages at once, or the result stage. `schema` is the step's output schema.
pub fn run_stages(
    resources: &mut NativeResources,
    application: &mut SparkApplication,
    stages: &[RddStage<'_>],
    schema: &Schema,
) -> ExecutionResult<()> {
    match *stages {
        [stage @ RddStage::Output(job)] => {
            let program = TimedRddProgram(resources, RddOutputProgram { resources, job, schema });
            let task_checksums = application.run_rdd_tasks([(stage, program)])?.swap_remove(0);
            let checksum = application.current_step_mut().answer.insert(Answer::default());
            task_checksums.into_iter().for_each(|task_checksum| *checksum += task_checksum);
            for input in &job.inputs {
                if let RddInput::Shuffled(shuffle) = input {
                    resources.rdd_shuffles.remove(&shuffle.id);
                }
            }
        }
        _ => {
            let shuffles = Vec::from_iter(stages.iter().filter_map(|&stage| match stage {
                RddStage::Write(shuffle) => Some(shuffle),
                RddStage::Output(_) => None,
            }));
            let map_outputs = application.run_rdd_tasks(shuffles.iter().map(|&shuffle| {
                (
                    RddStage::Write(shuffle),
                    TimedRddProgram(resources, RddShuffleProgram { resources, shuffle }),
                )
            }))?;
            resources.rdd_shuffles.extend(shuffles.iter().map(|shuffle| shuffle.id).zip(map_outputs));
        }
    }
    Ok(())
}

/// Wraps a task program and records its measured run time.
struct TimedRddProgram<'a, P>(&'a NativeResources, P);

impl<P: TaskProgram> TaskProgram for TimedRddProgram<'_, P> {
    type Output = P::Output;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<P::Output>> {
        Box::pin(async move {
            let (output, busy_time) = self.0.measure_busy_time(self.1.run(task)).await;
            self.0.record_task(task, busy_time);
            output
        })
    }
}

struct RddShuffleProgram<'a> {
    resources: &'a NativeResources,
    shuffle: &'a RddShuffle,
}

impl TaskProgram for RddShuffleProgram<'_> {
    type Output = MapOutput;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<MapOutput>> {
        Box::pin(write::write_shuffle(task, self.resources, self.shuffle))
    }
}

struct RddOutputProgram<'a> {
    resources: &'a NativeResources,
    job: &'a RddJob,
    schema: &'a Schema,
}

impl TaskProgram for RddOutputProgram<'_> {
    type Output = Answer;

    fn run<'a>(&'a self, task: &'a mut Task) -> BoxFuture<'a, ExecutionResult<Answer>> {
        Box::pin(output::run_output_task(task, self.resources, self.job, self.schema))
    }
}
