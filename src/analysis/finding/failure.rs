//! Failures, and successful runs that are at risk of one.

use super::context::{SAFETY_FACTOR, StageContext};
use super::spill::raise_spill_thresholds;
use super::{AnalysisFinding, Evidence};
use crate::analysis::measure::count_task_slots;
use crate::analysis::recommendation::{Recommendation, RecommendedAction, Setting, SettingChange};
use crate::conf::Settings;
use crate::metrics::{Consumer, FailureCause, HeapConsumer, HeapVerdict, OperatorKind};
use crate::results::{RunResult, StagePartitioning, StageResult, StepResult};
use crate::units::{GIB, MIB};

/// The multiplier for a size whose requirement is unknown, because a failed run ends before its peak.
const RETRY_FACTOR: f64 = 2.0;
/// The multiplier for partition counts, which are cheaper to raise than memory.
const SPLIT_FACTOR: f64 = 4.0;

/// Explains the failure that ended `run`.
pub(super) fn explain_job_failure(run: &RunResult, cause: FailureCause) -> AnalysisFinding<'_> {
    let iter_stages = || run.steps.iter().flat_map(|step| step.stages.iter().map(move |stage| (step, stage)));
    let failed_stage = iter_stages().rfind(|(_, stage)| {
        stage
            .tasks
            .iter()
            .any(|task| task.failed && task.failure_cause.is_none_or(|task_cause| task_cause == cause))
    });
    // An engine stops at the failure, but a logged application can continue.
    let location = failed_stage.or(iter_stages().next_back().filter(|_| !run.is_event_log()));
    let empty_step = StepResult::default();
    let empty_stage = StageResult::default();
    let (step, stage) = location.unwrap_or((&empty_step, &empty_stage));
    let recommendations = recommend_for_failure(&StageContext::new(run, step, stage), cause);
    let evidence = if run.has_failure_from_log() {
        Evidence::RepeatedFailure(cause)
    } else {
        Evidence::JobFailure(cause)
    };
    let finding = AnalysisFinding::new(evidence, recommendations);
    // A step that fails on the driver can have no stage.
    let step_index = match failed_stage {
        Some((_, stage)) => run.find_step_index(stage.id),
        None => run.steps.len().checked_sub(1).filter(|_| !run.is_event_log() && !run.has_failure_from_log()),
    };
    let stage = location.map(|(_, stage)| stage);
    AnalysisFinding { step_index, stage, is_fatal: true, ..finding }
}

/// Finds the signs that a successful run could fail or spill when it is repeated.
pub(super) fn find_risks(run: &RunResult) -> Vec<AnalysisFinding<'_>> {
    let mut findings = Vec::new();
    let failed_attempt_count =
        run.tasks().filter(|task| task.failed && task.failure_cause != Some(FailureCause::Killed)).count()
            as u64;
    findings.extend(
        (failed_attempt_count > 0)
            .then(|| AnalysisFinding::new(Evidence::RetriedAttempts { count: failed_attempt_count }, [])),
    );
    if let Some(ranges) = &run.ranges {
        let spills = ranges.steps.iter().map(|step| step.disk_bytes_spilled[1]);
        let max_spill_bytes = spills.max().filter(|_| run.totals().disk_bytes_spilled == 0).unwrap_or(0);
        let evidence = Evidence::OtherSchedules {
            failure_count: ranges.deaths,
            schedule_count: ranges.schedules,
            assumes_hot_key: ranges.varies_hidden_hot_key,
            max_spill_bytes,
        };
        findings
            .extend((ranges.deaths > 0 || max_spill_bytes > 0).then(|| AnalysisFinding::new(evidence, [])));
    }
    if let Some(heap) = run.heap.as_ref().filter(|heap| heap.at_risk) {
        let step = StepResult::default();
        let stage = StageResult::default();
        let memory_change = raise_heap(&StageContext::new(run, &step, &stage), heap.of_driver);
        findings.push(AnalysisFinding::new(
            Evidence::HeapAtRisk(heap),
            [RecommendedAction::AddMemory.configure([memory_change])],
        ));
    }
    findings
}

/// The recommendations for a failure of `context`'s stage, in a run or in a log.
pub(super) fn recommend_for_failure(
    context: &StageContext,
    cause: FailureCause,
) -> Vec<Option<Recommendation>> {
    let StageContext { run, conf, stage, .. } = *context;
    let failure = run.failure.as_ref().filter(|_| !run.is_event_log());
    let required_bytes = failure.map_or(0.0, |failure| failure.needed_bytes as f64) * SAFETY_FACTOR;
    let add_memory = |change| RecommendedAction::AddMinimumMemory.configure([change]);
    let consumer = failure.and_then(|failure| failure.heap_consumer());
    let rewrite = consumer.and_then(|consumer| choose_rewrite(context, consumer));
    let cap_groups = RecommendedAction::CapGroupSize.recommend().filter(|_| stage.plan.collects_groups);
    let halve_slots = || context.recommend_fewer_slots(count_task_slots(run) / 2);
    match cause {
        FailureCause::RowTooLarge => vec![RecommendedAction::CapGroupSize.recommend()],
        FailureCause::BroadcastTooLarge => {
            let is_heap_limited = run.heap.as_ref().is_none_or(HeapVerdict::is_past_limit);
            vec![
                create_remove_broadcast_action(context).recommend(),
                add_memory(raise_heap(context, true).filter(|_| is_heap_limited)),
            ]
        }
        FailureCause::DriverExhausted => {
            // A log does not show what filled the heap, so a broadcast in its plan is a candidate.
            let may_be_broadcast = run.is_event_log()
                && conf
                    .step
                    .operators
                    .iter()
                    .any(|operator| operator.kind == OperatorKind::BroadcastExchange);
            vec![
                create_remove_broadcast_action(context).recommend().filter(|_| may_be_broadcast),
                rewrite.unwrap_or(RecommendedAction::CollectLess).recommend(),
                add_memory(raise_heap(context, true)),
            ]
        }
        FailureCause::ResultTooLarge => {
            let limit = conf.get(Setting::MAX_RESULT_SIZE).unwrap_or(0.0);
            let limit = required_bytes.max(limit * RETRY_FACTOR);
            // The driver holds the serialized results and their deserialized rows.
            let heap = conf.raise_to(get_driver_setting(context), limit * SPLIT_FACTOR);
            let changes = [conf.raise_to(Setting::MAX_RESULT_SIZE, limit), heap];
            vec![
                rewrite.unwrap_or(RecommendedAction::CollectLess).recommend(),
                RecommendedAction::AddMinimumMemory.configure(changes),
            ]
        }
        FailureCause::PythonMemoryExhausted => {
            let required_change = conf.raise_to(
                Setting::PYSPARK_MEMORY,
                required_bytes * conf.get(Setting::EXECUTOR_CORES).unwrap_or(1.0),
            );
            let change = required_change
                .filter(|_| required_bytes > 0.0)
                .or(context.scale_setting(Setting::PYSPARK_MEMORY, RETRY_FACTOR));
            vec![add_memory(change).or_else(|| recommend_overhead(context, 0.0))]
        }
        FailureCause::OverheadExhausted => vec![recommend_overhead(context, required_bytes)],
        FailureCause::PoolExhausted => {
            let is_hash_join = match failure.and_then(|failure| failure.pool_consumer()) {
                Some(consumer) => consumer == Consumer::HashedRelation,
                None => context.has_operator(OperatorKind::ShuffledHashJoin),
            };
            let pool_setting = if conf.is_enabled(Setting::OFF_HEAP) {
                Setting::OFF_HEAP_SIZE
            } else {
                context.get_heap_setting()
            };
            vec![
                cap_groups,
                RecommendedAction::UseSortMergeJoin.recommend().filter(|_| is_hash_join),
                recommend_split(context).filter(|_| is_hash_join),
                add_memory(context.scale_setting(pool_setting, RETRY_FACTOR)),
                halve_slots(),
            ]
        }
        FailureCause::HeapExhausted => match &run.heap {
            Some(heap) => recommend_for_heap(context, heap),
            None => vec![cap_groups, add_memory(raise_heap(context, false)), halve_slots()],
        },
        FailureCause::PossibleHeapExhaustion => vec![
            RecommendedAction::Diagnose(cause).recommend(),
            cap_groups,
            add_memory(raise_heap(context, false)),
            recommend_overhead(context, 0.0),
        ],
        _ => vec![RecommendedAction::Diagnose(cause).recommend()],
    }
}

/// A failed stage has incomplete task sizes, so a sampled hot key alone rules out more partitions.
fn recommend_split(context: &StageContext) -> Option<Recommendation> {
    let has_hot_key = context.get_partitioning() != StagePartitioning::Input
        && (context.conf.step.heavy_keys.iter().any(|key| key.share * context.count_tasks() as f64 > 0.5)
            || context.find_hot_key().is_some_and(|key| key.task_fraction > 0.5));
    if has_hot_key {
        context.choose_hot_key_action().recommend()
    } else {
        context.recommend_smaller_tasks(SPLIT_FACTOR)
    }
}

pub(super) fn create_remove_broadcast_action(context: &StageContext) -> RecommendedAction {
    let has_operator = |kind| context.conf.step.operators.iter().any(|operator| operator.kind == kind);
    if has_operator(OperatorKind::BroadcastNestedLoopJoin) && !has_operator(OperatorKind::BroadcastHashJoin) {
        return RecommendedAction::AddJoinKey;
    }
    RecommendedAction::RemoveBroadcast {
        may_be_automatic: context.conf.get(Setting::BROADCAST_THRESHOLD).is_some(),
    }
}

/// The change to the application that shrinks `consumer`.
fn choose_rewrite(context: &StageContext, consumer: HeapConsumer) -> Option<RecommendedAction> {
    use HeapConsumer::*;
    match consumer {
        CollectList | CollectSet | AggregationBuffers => Some(RecommendedAction::CapGroupSize),
        RowBuffer
            if context.has_operator(OperatorKind::SortMergeJoin)
                && !context.stage.plan.has_non_inner_join =>
        {
            Some(RecommendedAction::SwapJoinSides)
        }
        RowBuffer | FullJoinRows | RddGroups => Some(context.choose_hot_key_action()),
        BroadcastRows | BroadcastRelation => Some(create_remove_broadcast_action(context)),
        CollectResult | TopNRows | TaskResult => Some(RecommendedAction::CollectLess),
        SerializingClosure | SerializedClosure | DeserializedClosure => {
            Some(RecommendedAction::BroadcastClosureData)
        }
        SerializingBlock => Some(RecommendedAction::CacheSmallerBlocks),
        FastMap | SpillReaders | ShuffleStreams | LookupTable | ReaderRowGroup | ReaderBatch | FileWriter
        | BufferedRows | JoinOutput | MatchedRowSet | ArrowBatch => None,
    }
}

fn recommend_for_heap(context: &StageContext, heap: &HeapVerdict) -> Vec<Option<Recommendation>> {
    use HeapConsumer::*;
    let StageContext { run, conf, stage, .. } = *context;
    let consumer = heap.heap_consumer();
    let failed_task = stage.tasks.iter().find(|task| task.failed);
    let pool_bytes = heap.peak_bytes.saturating_sub(heap.untracked_bytes);
    let mut recommendations = Vec::new();

    // The largest consumer can belong to a task that was still running, and so is not in the result.
    let task_bytes =
        stage.tasks.iter().map(|task| task.untracked_heap_bytes).fold(heap.consumer_bytes, u64::max);
    let max_concurrent_tasks =
        heap.limit_bytes.saturating_sub(pool_bytes).checked_div(task_bytes).unwrap_or(0);
    let is_shared = matches!(consumer, Some(BroadcastRows | BroadcastRelation | LookupTable | CollectResult));
    if !is_shared && (1..count_task_slots(run).min(context.count_tasks())).contains(&max_concurrent_tasks) {
        recommendations.push(context.recommend_fewer_slots((max_concurrent_tasks / 2).max(1)));
    } else if pool_bytes > heap.untracked_bytes && consumer != Some(SpillReaders) {
        let fraction = conf.get(Setting::MEMORY_FRACTION).map(|fraction| (fraction / SPLIT_FACTOR).max(0.1));
        recommendations.push(
            RecommendedAction::ShrinkPool
                .configure([fraction.and_then(|value| conf.lower_to(Setting::MEMORY_FRACTION, value))]),
        );
    }
    let mut rewrite = consumer.and_then(|consumer| choose_rewrite(context, consumer));
    // The import assumes one group where a logged task ran out of heap, and the fallback cannot divide a group.
    let has_logged_failure =
        run.replay_coverage.as_ref().is_some_and(|coverage| coverage.logged_failure.is_some());
    match (consumer, failed_task) {
        // Groups take execution memory only after the sort-based fallback, which builds one at a time.
        (Some(CollectList | CollectSet), Some(task))
            if heap.key.is_none() && task.true_peak_bytes == 0 && !has_logged_failure =>
        {
            let partial_aggregate_stage =
                conf.step.stages.iter().rfind(|other_stage| other_stage.plan.has_partial_aggregate);
            let map_count = partial_aggregate_stage.map_or(0, |other_stage| other_stage.totals().tasks);
            // Each map task sends one row per key.
            if context.get_partitioning() == StagePartitioning::Input || task.shuffle_read_records > map_count
            {
                recommendations.push(
                    RecommendedAction::SortBeforeCollecting
                        .configure([conf.lower_to(Setting::FALLBACK_THRESHOLD, 1.0)]),
                );
                recommendations.push(recommend_split(context));
                rewrite = None;
            }
        }
        (Some(SpillReaders), Some(task)) => {
            // Spark's default page size is 1/16 of the pool per task slot.
            let page_bytes = (run.pool_bytes / count_task_slots(run) / 16).max(MIB) as f64;
            let changes = [
                conf.lower_to(Setting::PAGE_SIZE, page_bytes),
                conf.raise_to(Setting::MEMORY_FRACTION, Settings::default().memory_fraction),
            ];
            let changes = changes.into_iter().chain(raise_spill_thresholds(context, task));
            recommendations
                .extend([RecommendedAction::ReduceSpillCount.configure(changes), recommend_split(context)]);
        }
        (Some(ReaderBatch), _) => {
            // A batch can take twice its expected size, so this leaves half of each task's heap free.
            let batch_bytes = (heap.heap_bytes / count_task_slots(run) / 4).min(GIB) as f64;
            let row_count =
                conf.get(Setting::READER_BATCH_ROWS).map(|rows| rows * batch_bytes / task_bytes as f64);
            let change = row_count.and_then(|row_count| conf.lower_to(Setting::READER_BATCH_ROWS, row_count));
            recommendations.insert(0, RecommendedAction::ShrinkReaderBatch.configure([change]));
        }
        (Some(ShuffleStreams), _) => {
            let threshold = f64::from(stage.plan.write_partition_count.saturating_sub(1)).min(200.0);
            recommendations.push(
                RecommendedAction::UseSortWriter
                    .configure([conf.lower_to(Setting::BYPASS_THRESHOLD, threshold)]),
            );
        }
        (Some(RowBuffer), Some(task)) => {
            let is_join = context.has_operator(OperatorKind::SortMergeJoin);
            let setting = if is_join { Setting::JOIN_BUFFER_ROWS } else { Setting::WINDOW_BUFFER_ROWS };
            let default_rows = Settings::default().window_buffer_heap_rows as f64;
            // Above the threshold, the rows on the heap are the join's queued output, which no setting limits.
            let is_buffer_on_heap = !is_join || conf.get(setting) >= Some(task.shuffle_read_records as f64);
            let change = conf.lower_to(setting, default_rows).filter(|_| is_buffer_on_heap);
            recommendations.push(RecommendedAction::SpillKeyBuffer.configure([change]));
        }
        _ => {}
    }
    recommendations.push(rewrite.and_then(RecommendedAction::recommend));
    recommendations
        .push(RecommendedAction::AddMinimumMemory.configure([raise_heap(context, heap.of_driver)]));
    recommendations
}

/// The native and model engines list `spark.driver.memory` only if the driver has a separate heap.
fn get_driver_setting(context: &StageContext) -> Setting {
    let has_separate_heap =
        context.run.is_event_log() || context.run.settings.contains_key(Setting::DRIVER_MEMORY.key);
    if has_separate_heap { Setting::DRIVER_MEMORY } else { Setting::EXECUTOR_MEMORY }
}

/// Sizes a heap for the modelled peak, with the pool usage that a larger heap allows.
fn raise_heap(context: &StageContext, is_driver: bool) -> Option<SettingChange> {
    let StageContext { run, conf, stage, .. } = *context;
    let setting = if is_driver { get_driver_setting(context) } else { context.get_heap_setting() };
    let Some(heap) = &run.heap else { return context.scale_setting(setting, RETRY_FACTOR) };
    let pool_bytes = heap.peak_bytes.saturating_sub(heap.untracked_bytes) as f64;
    let peak_bytes =
        run.failure.as_ref().map_or(0, |failure| failure.needed_bytes).max(heap.peak_bytes) as f64;
    // The shortfall includes the JVM's own objects and the fragmentation around humongous arrays.
    let safe_heap_bytes =
        (heap.heap_bytes + heap.shortfall_bytes) as f64 + peak_bytes - heap.peak_bytes as f64;
    let untracked_bytes = safe_heap_bytes - pool_bytes;
    let spilled_bytes = stage.tasks.iter().map(|task| task.memory_bytes_spilled).max().unwrap_or(0) as f64;
    let pool_demand_bytes = pool_bytes + spilled_bytes * count_task_slots(run) as f64;
    let full_pool_heap_bytes = untracked_bytes / (1.0 - conf.get(Setting::MEMORY_FRACTION)?);
    let required_bytes = (untracked_bytes + pool_demand_bytes).min(full_pool_heap_bytes) * SAFETY_FACTOR;
    let min_factor = if heap.is_past_limit() { RETRY_FACTOR } else { SAFETY_FACTOR };
    conf.raise_to(setting, required_bytes.max(conf.get(setting)? * min_factor))
}

/// `required_bytes` is 0 if unknown.
fn recommend_overhead(context: &StageContext, required_bytes: f64) -> Option<Recommendation> {
    let conf = context.conf;
    let is_kubernetes =
        context.run.settings.get("spark.master").is_some_and(|master| master.starts_with("k8s"));
    // The larger default is that of a Python application on Kubernetes.
    let factor = conf.get(Setting::MEMORY_OVERHEAD_FACTOR).unwrap_or(if is_kubernetes { 0.4 } else { 0.1 });
    let default_bytes = (conf.get(Setting::EXECUTOR_MEMORY)? * factor).max(384.0 * MIB as f64);
    let current_bytes = conf.get(Setting::MEMORY_OVERHEAD).unwrap_or(default_bytes);
    let bytes = if required_bytes > 0.0 { required_bytes } else { current_bytes * RETRY_FACTOR };
    RecommendedAction::AddOverhead.configure([conf.raise_to(Setting::MEMORY_OVERHEAD, bytes)])
}
