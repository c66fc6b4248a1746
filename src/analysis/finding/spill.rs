//! Spill and skew in one stage.

use std::collections::BTreeMap;

use super::context::{HotKey, SAFETY_FACTOR, StageContext};
use super::{AnalysisFinding, Evidence};
use crate::analysis::measure::{
    compute_median, count_executors, count_task_slots, saturating_sum, sum_spill_files, sum_uncounted_spill,
};
use crate::analysis::recommendation::{Recommendation, RecommendedAction, Setting, SettingChange};
use crate::analysis::skew::{Skew, get_min_delay_us};
use crate::metrics::{Consumer, EngineKind, OperatorKind, SpillCause, TaskResult};
use crate::results::{FindingKind, StagePartitioning, StageResult};
use crate::units::MIB;

/// Shuffle growth when a partial aggregate's input is split, because smaller map tasks combine fewer rows.
/// For 5 million rows over 1 million keys, the factor is 1.4.
const PARTIAL_AGGREGATE_GROWTH: f64 = 1.5;
/// The used fraction of a peak, which includes a partly filled page and pointer array.
const USED_PEAK_FRACTION: f64 = 0.9;
/// Spark does not time spills. This assumed rate, for the write and again for the read, only ranks findings.
const SPILL_BYTES_PER_SECOND: f64 = 100.0 * MIB as f64;
/// Above this hot key fraction of a task's input, more partitions are not recommended.
const INDIVISIBLE_FRACTION: f64 = 0.8;

/// The recommended `spark.memory.storageFraction` for a cache that causes spills.
const MIN_STORAGE_FRACTION: f64 = 0.1;
/// A radix sorter's pointer array has four longs per row.
const POINTER_BYTES_PER_ROW: f64 = 32.0;

/// Why a stage spilled.
pub struct SpillEvidence<'a> {
    pub disk_bytes: u64,
    /// The consumer and the cause of most spilled bytes. Spark does not log them.
    pub cause: Option<(Consumer, SpillCause)>,
    /// The peak execution memory of the task that spilled most. 0 if unknown.
    pub peak_bytes: u64,
    /// The tasks of the stage that share one executor's pool.
    pub concurrent_task_count: u64,
    /// Set if the skewed task wrote most of the spill.
    pub skew: Option<Skew<'a>>,
    /// Set if one key holds most of the largest task's input.
    pub hot_key: Option<HotKey<'a>>,
    /// The stage has a window whose rows are all in one window partition.
    pub has_single_window_partition: bool,
    /// Set if the shuffle writer spilled: its partitions, and `spark.shuffle.sort.bypassMergeThreshold`.
    pub sort_writer: Option<(u32, u64)>,
    /// Set if the cached blocks that execution cannot evict exceed a fifth of the pool.
    pub protected_cache_bytes: Option<u64>,
}

/// The bytes of the spill files of `stage`, including those that Spark's metrics omit.
pub fn sum_stage_spill(stage: &StageResult) -> u64 {
    stage.totals().disk_bytes_spilled.saturating_add(sum_uncounted_spill(stage))
}

/// Finds the stage's skew, unless its spill reports that, and its spill.
pub(super) fn find_spill_and_skew<'a>(context: &StageContext<'a>) -> Vec<AnalysisFinding<'a>> {
    let spill = find_spill(context);
    let reports_skew = spill.as_ref().is_some_and(|spill| spill.evidence.get_kind() == FindingKind::Skew);
    find_slow_skew(context).filter(|_| !reports_skew).into_iter().chain(spill).collect()
}

/// Finds a skewed task that spilled, or ran 1.5 times the other tasks' median time.
fn find_slow_skew<'a>(context: &StageContext<'a>) -> Option<AnalysisFinding<'a>> {
    let skew = context.skew?;
    let delay_ms = get_delay_ms(context.stage, skew.task);
    // A small file is one task's input, and a short delay in reading it is mostly the JVM's warm-up.
    let is_short_scan = context.get_partitioning() == StagePartitioning::Input
        && delay_ms < get_min_delay_us(context.run) / 1000;
    if (delay_ms <= skew.task.run_ms / 3 || is_short_scan) && sum_spill_files(skew.task) == 0 {
        return None;
    }
    let hot_key = context.find_hot_key();
    let recommendations = match hot_key {
        Some(_) => {
            [context.recommend_skew_join(skew.ratio.min(8.0)), context.choose_hot_key_action().recommend()]
        }
        None => [context.recommend_smaller_tasks(skew.ratio.min(8.0)), None],
    };
    let finding = AnalysisFinding::new(Evidence::Skew { skew, hot_key }, recommendations);
    Some(AnalysisFinding { stage: Some(context.stage), cost_ms: delay_ms, ..finding })
}

fn get_delay_ms(stage: &StageResult, task: &TaskResult) -> u64 {
    let other_tasks =
        stage.tasks.iter().filter(|other_task| !other_task.failed && other_task.partition != task.partition);
    task.run_ms.saturating_sub(compute_median(other_tasks.map(|other_task| other_task.run_ms)))
}

fn find_spill<'a>(context: &StageContext<'a>) -> Option<AnalysisFinding<'a>> {
    let StageContext { run, conf, stage, .. } = *context;
    let disk_bytes = sum_stage_spill(stage);
    if disk_bytes == 0 && context.totals.memory_bytes_spilled == 0 {
        return None;
    }
    let task = stage.tasks.iter().max_by_key(|task| (sum_spill_files(task), task.memory_bytes_spilled))?;
    let cause = find_main_cause(stage);
    let deficit = MemoryDeficit::new(context, task, cause);
    let threshold = conf.get(Setting::BYPASS_THRESHOLD).unwrap_or(0.0) as u64;
    let is_writer = match cause {
        Some((consumer, _)) => consumer == Consumer::ShuffleSorter,
        None => !stage.plan.operators.iter().any(|&kind| kind.is_aggregate() || kind == OperatorKind::Sort),
    };
    let partition_count = stage.plan.write_partition_count;
    // Most logs have no block updates, but the tasks that read a cache show its size.
    let stored_bytes = match conf.step.storage.memory_bytes {
        0 if run.is_event_log() => {
            let sizes = run.list_live_caches(stage.id).into_iter().filter_map(|cache| cache.bytes);
            (saturating_sum(sizes) / count_executors(run)).min(run.pool_bytes)
        }
        bytes => bytes,
    };
    let cached_bytes = stage.pool.last().map_or(stored_bytes, |sample| sample.storage_bytes);
    let evidence = SpillEvidence {
        disk_bytes,
        cause,
        peak_bytes: task.true_peak_bytes,
        concurrent_task_count: deficit.concurrent_task_count,
        skew: context.skew.filter(|skew| sum_spill_files(skew.task) > disk_bytes / 2),
        hot_key: context.find_hot_key().filter(|key| key.task_fraction > 0.5),
        has_single_window_partition: context.has_operator(OperatorKind::Window) && context.has_single_key(),
        sort_writer: (is_writer && u64::from(partition_count) > threshold)
            .then_some((partition_count, threshold)),
        protected_cache_bytes: Some(cached_bytes.min(run.protected_storage_bytes))
            .filter(|&bytes| bytes > run.pool_bytes / 5 && stored_bytes > 0),
    };

    let mut recommendations = Vec::new();
    if let Some((consumer, SpillCause::Threshold)) = cause {
        recommendations
            .push(RecommendedAction::AvoidForcedSpills.configure(raise_spill_thresholds(context, task)));
        recommendations
            .extend((consumer == Consumer::RowBuffer).then(|| context.choose_hot_key_action().recommend()));
    } else {
        let bypass_change =
            evidence.sort_writer.and_then(|_| context.raise_bypass_threshold(partition_count.into()));
        let storage_fraction =
            evidence.protected_cache_bytes.and_then(|bytes| deficit.lower_storage_fraction(bytes));
        recommendations.push(RecommendedAction::UseBypassWriter.configure([bypass_change]));
        recommendations.push(RecommendedAction::EvictCache.configure([storage_fraction]));
        if stage.plan.collects_groups && stage.plan.operators.is_empty() {
            recommendations.push(RecommendedAction::UseReduceByKey.recommend());
        }
        recommendations.extend(deficit.recommend_partitions(cause));
        // An accelerator's operators report spills from memory that Spark's settings do not size.
        if run.accelerator.is_none() {
            recommendations
                .push(RecommendedAction::AddMemory.configure([deficit.raise_memory(cached_bytes as f64)]));
            recommendations
                .extend(deficit.exceeds_heap().then(|| RecommendedAction::KeepMemoryFraction.recommend()));
        }
    }
    let cost_ms = match evidence.skew {
        Some(skew) => get_delay_ms(stage, skew.task),
        None => context.estimate_wall_ms(saturating_sum(stage.tasks.iter().map(|task| {
            ((task.disk_bytes_spilled as f64 * 2e3 / SPILL_BYTES_PER_SECOND) as u64).min(task.run_ms)
        }))),
    };
    Some(AnalysisFinding {
        stage: Some(stage),
        cost_ms,
        ..AnalysisFinding::new(Evidence::Spill(evidence), recommendations)
    })
}

/// Returns the consumer and cause with the most spilled bytes, except `Remainder`, which follows other spills.
fn find_main_cause(stage: &StageResult) -> Option<(Consumer, SpillCause)> {
    let mut bytes_by_cause = BTreeMap::<_, u64>::new();
    for spill in
        stage.tasks.iter().flat_map(|task| &task.spills).filter(|spill| spill.cause != SpillCause::Remainder)
    {
        let bytes = bytes_by_cause.entry((spill.consumer, spill.cause)).or_default();
        *bytes = bytes.saturating_add(spill.disk_bytes);
    }
    bytes_by_cause.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(cause, _)| cause)
}

/// Raises each forced-spill threshold above all that `task` spilled, and one more batch.
pub(super) fn raise_spill_thresholds(
    context: &StageContext,
    task: &TaskResult,
) -> [Option<SettingChange>; 4] {
    let iter_forced_spills = || task.spills.iter().filter(|spill| spill.cause == SpillCause::Threshold);
    // A downsampled task lists only its first spills.
    let scale = 2.0 * SAFETY_FACTOR * (task.spill_count as f64 / task.spills.len().max(1) as f64).max(1.0);
    let records =
        (scale * iter_forced_spills().map(|spill| spill.records as f64).sum::<f64>()).min(i32::MAX.into());
    let bytes = scale * iter_forced_spills().map(|spill| spill.memory_bytes as f64).sum::<f64>();
    let raise_for_operator = |operator, setting| {
        context.conf.raise_to(setting, records).filter(|_| context.has_operator(operator))
    };
    [
        context.conf.raise_to(Setting::FORCE_SPILL_RECORDS, records),
        context.conf.raise_to(Setting::FORCE_SPILL_SIZE, bytes),
        raise_for_operator(OperatorKind::SortMergeJoin, Setting::JOIN_SPILL_ROWS),
        raise_for_operator(OperatorKind::Window, Setting::WINDOW_SPILL_ROWS),
    ]
}

/// How far one task's rows exceed the execution memory that it could acquire.
struct MemoryDeficit<'a> {
    context: &'a StageContext<'a>,
    /// The task's execution memory when it spilled.
    used_bytes: f64,
    /// The rows in a sorter whose pointer array could not grow. 0 if there is none.
    array_row_count: f64,
    /// The total memory of all consumers if several spilled, such as a sorter and a row buffer. Otherwise 0.
    combined_bytes: f64,
    /// Bounds on the ratio of the task's rows to the rows that fit in memory.
    min_overflow_ratio: f64,
    max_overflow_ratio: f64,
    /// The stage's tasks that run at one time on one executor, and on all executors.
    concurrent_task_count: u64,
    running_task_count: u64,
}

impl<'a> MemoryDeficit<'a> {
    fn new(context: &'a StageContext<'a>, task: &TaskResult, cause: Option<(Consumer, SpillCause)>) -> Self {
        let StageContext { run, stage, .. } = *context;
        let slot_count = count_task_slots(run);
        let executor_count = match run.cluster.filter(|_| run.engine_kind() != EngineKind::Spark) {
            Some(cluster) => cluster.executors.max(1).into(),
            None => {
                let executors = stage.tasks.iter().map(|task| task.executor);
                std::collections::BTreeSet::from_iter(executors).len().max(1) as u64
            }
        };
        let concurrent_task_count = slot_count.min(context.count_tasks().div_ceil(executor_count));
        let used_bytes = match task.true_peak_bytes {
            0 => (run.pool_bytes / concurrent_task_count) as f64,
            bytes => bytes as f64,
        };
        // Spark logs only a task's total spill, and one more batch may have stayed in memory.
        let logged_overflow =
            if used_bytes > 0.0 { 1.0 + task.memory_bytes_spilled as f64 / used_bytes } else { 2.0 };
        let (min_overflow_ratio, max_overflow_ratio) =
            cause.and_then(|(consumer, _)| bound_overflow(task, consumer)).unwrap_or((0.0, logged_overflow));
        let running_task_count = context.count_tasks().min(slot_count.saturating_mul(executor_count));
        let has_several_consumers = task.spills.iter().any(|spill| spill.consumer != task.spills[0].consumer);
        let spilled_bytes: f64 = task.spills.iter().map(|spill| spill.memory_bytes as f64).sum();
        let combined_bytes = if has_several_consumers { used_bytes + spilled_bytes } else { 0.0 };
        let full_arrays = task.spills.iter().filter(|spill| spill.cause == SpillCause::ArrayRefused);
        let array_row_count = full_arrays.map(|spill| spill.records).max().unwrap_or(0) as f64;
        Self {
            context,
            used_bytes,
            array_row_count,
            combined_bytes,
            min_overflow_ratio,
            max_overflow_ratio,
            concurrent_task_count,
            running_task_count,
        }
    }

    /// The factor by which tasks must shrink, given that more tasks fill every slot.
    fn get_split_factor(&self) -> f64 {
        let context = self.context;
        let is_split_partial =
            |stage: &StageResult| stage.plan.has_partial_aggregate && sum_stage_spill(stage) > 0;
        let input_grows = context.get_partitioning() != StagePartitioning::Input
            && context.conf.step.stages.iter().any(is_split_partial);
        let slot_factor = count_task_slots(context.run) as f64 / self.concurrent_task_count as f64;
        self.max_overflow_ratio
            * slot_factor
            * SAFETY_FACTOR
            * if input_grows { PARTIAL_AGGREGATE_GROWTH } else { 1.0 }
    }

    /// More partitions are recommended only for the rows that are not the hot key's.
    fn recommend_partitions(&self, cause: Option<(Consumer, SpillCause)>) -> Vec<Option<Recommendation>> {
        let context = self.context;
        let factor = self.get_split_factor();
        let key_fraction = context.find_hot_key().map_or(0.0, |key| key.task_fraction);
        if key_fraction * factor < 1.0 && (context.skew.is_none() || key_fraction == 0.0) {
            return vec![
                context
                    .recommend_smaller_tasks((1.0 - key_fraction) * factor / (1.0 - key_fraction * factor)),
            ];
        }
        let other_factor = match context.skew {
            Some(_) => {
                let mut tasks = Vec::from_iter(&context.stage.tasks);
                tasks.sort_by_key(|task| task.shuffle_read_records);
                let median_task = tasks[(tasks.len() - 1) / 2];
                let has_spilled = context.stage.summary.is_none() && sum_spill_files(median_task) > 0;
                has_spilled.then(|| Self::new(context, median_task, cause).get_split_factor())
            }
            None => (key_fraction <= INDIVISIBLE_FRACTION).then_some(factor),
        };
        vec![
            other_factor.and_then(|factor| context.recommend_smaller_tasks(factor)),
            context.recommend_skew_join(factor * count_task_slots(context.run) as f64),
            context.choose_hot_key_action().recommend(),
        ]
    }

    /// Returns `None` unless evicting the cache removes the spill or saves at least 2 spills per task.
    /// Otherwise the spill count stays the same and each spill is larger.
    fn lower_storage_fraction(&self, protected_bytes: u64) -> Option<SettingChange> {
        let pool_bytes = self.context.run.pool_bytes as f64;
        let growth = pool_bytes * (1.0 - MIN_STORAGE_FRACTION) / (pool_bytes - protected_bytes as f64);
        let overflow = self.max_overflow_ratio / growth;
        let is_effective = overflow * SAFETY_FACTOR < 1.0 || self.max_overflow_ratio - overflow >= 2.0;
        self.context.conf.lower_to(Setting::STORAGE_FRACTION, MIN_STORAGE_FRACTION).filter(|_| is_effective)
    }

    /// Sizes the pool so that the executor's concurrent tasks do not spill.
    fn raise_memory(&self, cached_bytes: f64) -> Option<SettingChange> {
        let StageContext { run, conf, skew, .. } = *self.context;
        // A skewed task shares the pool only until the others end, when it has read this fraction of its rows.
        let shared_fraction = skew.map_or(1.0, |Skew { input_fraction, .. }| {
            ((1.0 - input_fraction) / (self.running_task_count.max(2) - 1) as f64 / input_fraction).min(1.0)
        });
        let task_count = (shared_fraction * self.concurrent_task_count as f64).max(1.0);
        // While a pointer array doubles for the last time, the old array and the new one coexist.
        let growth_factor = self.max_overflow_ratio.log2().ceil().exp2();
        let doubling_bytes =
            growth_factor * (self.used_bytes / 2.0 + self.array_row_count * POINTER_BYTES_PER_ROW);
        let task_bytes =
            doubling_bytes.max(self.used_bytes * self.max_overflow_ratio).max(self.combined_bytes);
        let execution_bytes = task_bytes * task_count * SAFETY_FACTOR;
        if conf.is_enabled(Setting::OFF_HEAP) {
            return conf.raise_to(Setting::OFF_HEAP_SIZE, execution_bytes);
        }
        let unprotected_fraction = 1.0 - conf.get(Setting::STORAGE_FRACTION)?;
        let pool_bytes = (execution_bytes + cached_bytes).min(execution_bytes / unprotected_fraction);
        let reserved_bytes = conf.get(Setting::RESERVED_MEMORY)? * conf.get(Setting::MEMORY_FRACTION)?;
        let setting = conf
            .get(Setting::TESTING_MEMORY)
            .map_or(self.context.get_heap_setting(), |_| Setting::TESTING_MEMORY);
        // Scaling the current heap accounts for the space that the garbage collector reserves.
        let factor = (pool_bytes + reserved_bytes) / (run.pool_bytes as f64 + reserved_bytes);
        self.context.scale_setting(setting, if run.pool_bytes == 0 { 2.0 } else { factor.max(SAFETY_FACTOR) })
    }

    /// Whether the tasks would spill even if the pool took the whole usable heap.
    fn exceeds_heap(&self) -> bool {
        let StageContext { run, conf, skew, .. } = *self.context;
        // A skewed task runs longer than the others, and can then acquire the whole pool.
        let task_count = if skew.is_some() { 1.0 } else { self.concurrent_task_count as f64 };
        let required_bytes = self.used_bytes * USED_PEAK_FRACTION * self.min_overflow_ratio * task_count;
        !conf.is_enabled(Setting::OFF_HEAP)
            && conf
                .get(Setting::MEMORY_FRACTION)
                .is_some_and(|fraction| required_bytes * fraction > run.pool_bytes as f64)
    }
}

/// The minimum and the maximum of the task's rows, as a multiple of those that `consumer` holds between spills.
fn bound_overflow(task: &TaskResult, consumer: Consumer) -> Option<(f64, f64)> {
    let iter_spills = || task.spills.iter().filter(|spill| spill.consumer == consumer);
    let full_spills = || iter_spills().filter(|spill| spill.cause != SpillCause::Remainder);
    // The mean is weighted by rows, so that a small spill of a second sorter has little effect.
    let sum_powers = |power| full_spills().map(|spill| (spill.records as f64).powi(power)).sum::<f64>();
    let batch_rows = sum_powers(2) / sum_powers(1);
    let spilled_row_count: f64 = iter_spills().map(|spill| spill.records as f64).sum();
    // A sorter keeps its last batch in memory.
    let max_rows =
        spilled_row_count + if iter_spills().count() == full_spills().count() { batch_rows } else { 0.0 };
    let read_rows = task.shuffle_read_records as f64;
    let bounds = if (spilled_row_count..=max_rows).contains(&read_rows) {
        (read_rows, read_rows)
    } else {
        (spilled_row_count, max_rows)
    };
    (batch_rows > 0.0).then(|| (bounds.0 / batch_rows, bounds.1 / batch_rows))
}
