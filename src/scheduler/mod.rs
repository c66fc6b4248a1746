//! Task slots, waves, and the order in which tasks access shared memory.
//!
//! Spark's tasks race, but emulated results must be identical on every host. So each task has a logical
//! clock that accumulates its costs, and shared state is accessed only in clock order. A task is a future
//! that is pending until its clock is the minimum, so any number of slots run on any number of threads.

mod allocation;
mod cluster;
mod deterministic_executor;
mod queue;
mod retries;
mod speculation;
mod task_body;
mod task_context;
mod task_scheduler;
#[cfg(test)]
mod tests;
mod timeline;

pub use cluster::{Cluster, DEFAULT_PROFILE_ID, SharedState};
pub use deterministic_executor::{Aborted, BoxFuture};
pub use queue::TaskQueue;
pub use retries::{RetryTracker, collect_attempts};
pub use speculation::simulate_speculation;
pub use task_body::{Concurrency, FinishedTask, TaskBody};
pub use task_context::TaskContext;
pub use task_scheduler::{FinishedTaskSet, LAUNCH_DELAY_NS, TaskScheduler, TaskSetSpec};
