//! The interface between the scheduler and the code of a stage's tasks.

use super::{BoxFuture, TaskContext};

/// The code that each task of a stage runs.
pub trait TaskBody: Send + Sync {
    /// The result of one task attempt.
    type Output: Send;

    /// Runs the task of `task_context.partition`.
    fn run(&self, task_context: TaskContext) -> BoxFuture<'_, Self::Output>;

    /// Called in clock order as each task ends. Returning `true` requeues its partition.
    fn should_retry(&self, _: &FinishedTask<Self::Output>) -> bool {
        false
    }

    /// Called next for a task that is not retried. Returning `false` aborts the stage.
    fn on_task_end(&self, task: &FinishedTask<Self::Output>) -> bool;
}

/// A completed task attempt, with its logical start and end times.
pub struct FinishedTask<T> {
    /// The index of the partition that the attempt computed.
    pub partition: u32,
    /// The index of the executor that ran the attempt.
    pub executor: u32,
    /// The launch time, measured from the start of the application.
    pub start_ns: u64,
    /// The completion time, measured from the start of the application.
    pub end_ns: u64,
    /// The value that the task body returned, which can describe a failure.
    pub output: T,
}

impl<B: TaskBody> TaskBody for &B {
    type Output = B::Output;

    fn run(&self, task_context: TaskContext) -> BoxFuture<'_, Self::Output> {
        (**self).run(task_context)
    }

    fn should_retry(&self, task: &FinishedTask<Self::Output>) -> bool {
        (**self).should_retry(task)
    }

    fn on_task_end(&self, task: &FinishedTask<Self::Output>) -> bool {
        (**self).on_task_end(task)
    }
}

/// How the host runs a stage's tasks. No result depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Concurrency {
    /// One thread, and a queue per executor so that executors advance independently. For tasks without rows.
    ExecutorQueues,
    /// This many threads, which share one queue.
    Threads(usize),
}
