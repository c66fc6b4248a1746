//! Runs the tasks of concurrent stages on the cluster, and records each stage's result.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::{SparkApplication, StageSpec, StageTiming, TaskObserver, TaskProgram};
use crate::consumers::{
    ExecutionResult, LookupTable, MemoryOverhead, RunContext, ShuffleWriterKind, Task, TaskError,
};
use crate::engine::{Progress, RunOptions};
use crate::memory::MemoryLayout;
use crate::metrics::{EngineKind, FailureCause, TaskResult};
use crate::results::{StagePlan, StageResult};
use crate::scheduler::{
    BoxFuture, Concurrency, DEFAULT_PROFILE_ID, FinishedTask, FinishedTaskSet, RetryTracker, TaskBody,
    TaskContext, TaskQueue, TaskScheduler, TaskSetSpec, collect_attempts, simulate_speculation,
};

/// The running stages of an application, which share its slots and its memory.
pub struct StageScheduler<'a, P: TaskProgram> {
    scheduler: TaskScheduler<'a, StageTaskBody<P>>,
    submitted_count: usize,
    start_time: Instant,
    /// In the native engine: the measured time of the finished stages, and of each of their tasks.
    elapsed_ms: u64,
    run_times_ms: Vec<u64>,
}

/// A stage that completed or failed.
pub struct FinishedStage<T> {
    /// The number of stages that were submitted before it.
    pub number: usize,
    /// Each task's output, in partition order.
    pub outputs: ExecutionResult<Vec<T>>,
}

impl<'a, P: TaskProgram + 'a> StageScheduler<'a, P> {
    /// Requires that `application` has no running stage.
    pub fn new(application: &SparkApplication) -> Self {
        let concurrency = match application.engine {
            EngineKind::Model => Concurrency::ExecutorQueues,
            _ => Concurrency::Threads(application.options.thread_count()),
        };
        let scheduler = TaskScheduler::new(&application.cluster, concurrency);
        Self {
            scheduler,
            submitted_count: 0,
            start_time: Instant::now(),
            elapsed_ms: 0,
            run_times_ms: Vec::new(),
        }
    }

    /// Submits a stage of the step at `step_index`, each of whose tasks runs `program`.
    pub fn submit(
        &mut self,
        application: &mut SparkApplication,
        step_index: usize,
        stage: StageSpec,
        program: P,
    ) -> ExecutionResult<()> {
        let StageSpec { logged_id, name, plan, preferred_executors, task_move, timing, profile } = stage;
        let task_count = preferred_executors.len() as u32;
        let mut context = Arc::clone(&application.context);
        let mut profile_id = DEFAULT_PROFILE_ID;
        if let Some(profile) = profile {
            let mut layout = context.layout;
            if profile.max_executor_count > 0 {
                (profile_id, layout) = (profile.id, MemoryLayout::new(&profile.settings));
                application.cluster.add_profile(profile.id, &profile.settings, profile.max_executor_count);
            }
            context = Arc::new(RunContext {
                settings: profile.settings,
                layout,
                interrupt: context.interrupt.clone(),
            });
        }
        application.create_overhead(&context, task_count).check_limit()?;

        let start_ns =
            application.cluster.clock_ns().saturating_add(timing.delay_ms.saturating_mul(1_000_000));
        application.step_starts_ns.entry(step_index).or_insert(start_ns);
        let mut tasks = Vec::from_iter((0..).zip(preferred_executors));
        task_move.into_iter().for_each(|task_move| task_move.apply(&mut tasks));
        let spec = TaskSetSpec {
            queue: TaskQueue::new(tasks),
            profile_id,
            slots_per_executor: context.settings.slots_per_executor(),
            start_ns,
        };
        let stage_id = logged_id.unwrap_or(application.stage_count);
        application.stage_count += 1;
        let body = StageTaskBody {
            program,
            number: self.submitted_count,
            name,
            plan: StagePlan { task_count, ..plan },
            timing,
            lookup: application.job.lookup,
            retries: RetryTracker::new(&context.settings),
            context,
            options: application.options.clone(),
            on_task_end: application.on_task_end.clone(),
            progress: Progress { step: step_index, stage: stage_id, finished_tasks: 0, tasks: task_count },
            finished_task_count: AtomicU32::new(0),
        };
        body.report_progress(0);
        self.scheduler.submit(spec, body);
        self.submitted_count += 1;
        Ok(())
    }

    /// Runs until a stage ends, and adds it to its step. `None` if no stage is left. A failure ends the application.
    pub fn finish_next(&mut self, application: &mut SparkApplication) -> Option<FinishedStage<P::Output>> {
        let FinishedTaskSet { body, tasks: mut attempts, pool_timeline, is_concurrent } =
            self.scheduler.finish_next(&mut application.cluster)?;
        let settings = &body.context.settings;
        let is_modelled = application.engine == EngineKind::Model;
        // A speculative attempt would rewrite real files, so only the model engine supports it.
        let speculation = if settings.speculation.enabled && settings.is_cluster() && is_modelled {
            let cluster = &mut application.cluster;
            simulate_speculation(&settings.speculation, cluster, is_concurrent, &mut attempts, &*body)
        } else {
            None
        };
        let end_ns = application.cluster.clock_ns();
        let launch_ns = attempts.iter().map(|task| task.start_ns).min().unwrap_or(end_ns);
        let slot_count = settings.slots_per_executor() * application.cluster.get_executor_usage().0.max(1);
        let (mut tasks, outputs) =
            collect_attempts(attempts.into_iter().map(|task| application.build_task_result(task)).collect());
        let outputs = outputs.and_then(|outputs| application.check_heaps(&mut tasks).map(|()| outputs));
        let risk = application.create_overhead(&body.context, body.plan.task_count).check_buffer_risk(&tasks);
        application.record_container_risk(risk);

        let step = &mut application.result.steps[body.progress.step];
        let wall_ms = if is_modelled {
            step.wall_ms = end_ns.saturating_sub(application.step_starts_ns[&body.progress.step]) / 1_000_000;
            (end_ns - launch_ns) / 1_000_000
        } else {
            // The time in which native stages overlap counts for the one that ends first.
            self.run_times_ms.extend(tasks.iter().map(|task| task.run_ms));
            let elapsed_ms = (self.start_time.elapsed().as_millis() as u64)
                .max(compute_min_time_ms(&self.run_times_ms, slot_count));
            let wall_ms = elapsed_ms.saturating_sub(std::mem::replace(&mut self.elapsed_ms, elapsed_ms));
            step.wall_ms += wall_ms;
            wall_ms
        };
        step.stages.push(StageResult {
            id: body.progress.stage,
            name: body.name.clone(),
            wall_ms,
            plan: body.plan.clone(),
            tasks,
            pool: pool_timeline,
            speculation,
            ..StageResult::default()
        });
        Some(FinishedStage { number: body.number, outputs })
    }
}

impl SparkApplication {
    fn create_overhead<'a>(&self, context: &'a RunContext, task_count: u32) -> MemoryOverhead<'a> {
        MemoryOverhead::new(
            &context.settings,
            self.job.has_python_workers,
            task_count,
            self.job.python_worker_bytes,
        )
    }

    /// Fails the stage if a heap exceeded its limit. A small excess is deferred to here to record the peak.
    fn check_heaps(&mut self, tasks: &mut [TaskResult]) -> ExecutionResult<()> {
        self.cluster.with_shared_state(|cluster_memory| {
            let Some(heap) = cluster_memory.find_worst_heap().filter(|heap| heap.is_past_limit()) else {
                return Ok(());
            };
            if let Some(largest_task) = tasks.iter_mut().max_by_key(|task| task.untracked_heap_bytes) {
                largest_task.failed = true;
            }
            Err(TaskError::from_exhausted_heap(FailureCause::HeapExhausted, heap))
        })
    }

    fn build_task_result<T>(
        &mut self,
        attempt: FinishedTask<(TaskResult, ExecutionResult<T>)>,
    ) -> (TaskResult, ExecutionResult<T>) {
        let FinishedTask { partition, executor, start_ns, end_ns, output: (metrics, output) } = attempt;
        let start_us = start_ns / 1000;
        let end_us = end_ns / 1000;
        let mut task =
            TaskResult { partition, executor, start_us, end_us, failed: output.is_err(), ..metrics };
        if self.engine == EngineKind::Model {
            task.run_ms = (end_us - start_us) / 1000;
            self.result.histograms.task_time_us.record(end_us - start_us);
        }
        (task, output)
    }
}

/// Returns a lower bound on the time of tasks on `slot_count` slots. Compression on idle host cores can
/// beat it, which would hide stragglers and understate the time of configurations with few cores.
fn compute_min_time_ms(run_times_ms: &[u64], slot_count: u32) -> u64 {
    (run_times_ms.iter().sum::<u64>() / u64::from(slot_count))
        .max(run_times_ms.iter().copied().max().unwrap_or(0))
}

struct StageTaskBody<P> {
    program: P,
    number: usize,
    name: String,
    plan: StagePlan,
    timing: StageTiming,
    lookup: Option<LookupTable>,
    retries: RetryTracker,
    context: Arc<RunContext>,
    options: RunOptions,
    on_task_end: Option<TaskObserver>,
    progress: Progress,
    finished_task_count: AtomicU32,
}

impl<P: TaskProgram> StageTaskBody<P> {
    fn report_progress(&self, finished_task_count: u32) {
        if let Some(on_progress) = &self.options.on_progress {
            on_progress(Progress { finished_tasks: finished_task_count, ..self.progress });
        }
    }

    async fn run_program(&self, task: &mut Task) -> ExecutionResult<P::Output> {
        task.launch(
            self.timing.costs,
            self.timing.slowdowns.get(task.partition() as usize).map_or(1.0, |&factor| factor),
        )?;
        if let Some(lookup) = self.lookup {
            lookup.load_in_task(task).await?;
        }
        let output = self.program.run(task).await?;
        let partition_count = self.plan.write_partition_count;
        if ShuffleWriterKind::select(task.settings(), partition_count) == ShuffleWriterKind::Bypass {
            task.commit_files(task.metrics.shuffle_write_records.min(partition_count.into()))?;
        }
        Ok(output)
    }
}

impl<P: TaskProgram> TaskBody for StageTaskBody<P> {
    type Output = (TaskResult, ExecutionResult<P::Output>);

    fn run(&self, task_context: TaskContext) -> BoxFuture<'_, Self::Output> {
        Box::pin(async move {
            let mut task = Task::new(Arc::clone(&self.context), task_context);
            task.metrics.start_us = task.clock_us();
            let output = self.run_program(&mut task).await;
            let unpin_result = task.unpin_all().await;
            task.metrics.end_us = task.clock_us();
            if let Some(on_task_end) = &self.on_task_end {
                on_task_end(self.progress, &task);
            }
            (task.metrics, output.and_then(|output| unpin_result.map(|()| output)))
        })
    }

    fn should_retry(&self, attempt: &FinishedTask<Self::Output>) -> bool {
        attempt.output.1.as_ref().is_err_and(TaskError::is_retryable)
            && self.retries.record_failure(attempt.partition)
    }

    fn on_task_end(&self, attempt: &FinishedTask<Self::Output>) -> bool {
        self.report_progress(self.finished_task_count.fetch_add(1, Ordering::Relaxed) + 1);
        attempt.output.1.is_ok()
    }
}
