//! The evidence of each finding as sentences.

use super::failure::{
    format_cause, format_failure_details, format_failure_headline, format_imported_failure,
    format_logged_failure, format_stage,
};
use super::names::{format_cache, format_list, format_operator};
use crate::analysis::finding::{AnalysisFinding, Evidence, HotKey, SpillEvidence};
use crate::analysis::measure::count_task_slots;
use crate::analysis::skew::{Skew, Straggler};
use crate::eventlog::ExecutorPeaks;
use crate::metrics::{OperatorKind, SpillCause};
use crate::report::format::{Micros, Millis, format_count, format_percent, format_ratio};
use crate::results::{RunResult, SortPurpose, StageResult, format_key};
use crate::units::{ByteSize, Count};

/// A few words for the problem that `evidence` shows.
pub(super) fn get_title(evidence: &Evidence) -> &'static str {
    match *evidence {
        Evidence::JobFailure(cause)
        | Evidence::RepeatedFailure(cause)
        | Evidence::LoggedFailure { cause, .. } => format_cause(cause).0,
        Evidence::ImportedFailure { .. }
        | Evidence::HeapAtRisk(_)
        | Evidence::OtherSchedules { failure_count: 1.., .. } => "Risk of failure",
        Evidence::OtherSchedules { .. } => "Risk of spill",
        Evidence::RetriedAttempts { .. } => "Retried tasks",
        Evidence::Skew { .. } | Evidence::Spill(SpillEvidence { skew: Some(_), .. }) => "Skew",
        Evidence::Spill(_)
        | Evidence::TotalSpill { .. }
        | Evidence::NoSpill { .. }
        | Evidence::UnknownSpill { .. }
        | Evidence::Replay { .. } => "Spill",
        Evidence::Straggler(_) => "Slow task without skew",
        Evidence::TooFewPartitions { .. } => "Too few partitions",
        Evidence::TooManyPartitions { .. } => "Too many partitions",
        Evidence::CollectedGroups { .. } => "Untracked heap",
        Evidence::LargeBroadcast { .. } => "Large broadcast",
        Evidence::HeavyGc { .. } => "Heavy GC",
        Evidence::Eviction { .. } => "Evicted cache",
        Evidence::UnstoredBlocks { .. } | Evidence::CacheOnDisk { .. } => "Cache larger than memory",
        Evidence::Recomputation { .. } => "Recomputed cache",
    }
}

pub(in crate::report) fn format_evidence(run: &RunResult, finding: &AnalysisFinding) -> String {
    let empty_stage = StageResult::default();
    let stage = finding.stage.unwrap_or(&empty_stage);
    match finding.evidence {
        Evidence::JobFailure(cause) => {
            format_failure_headline(cause, finding.stage) + &format_failure_details(run, cause, finding.stage)
        }
        Evidence::LoggedFailure { cause, message, ref scope } => {
            format_logged_failure(cause, message, scope, finding.stage)
        }
        Evidence::RepeatedFailure(cause) => format!(
            "{} This outcome comes from the log, not from the model: these settings give no more memory of the \
             kind that ran out, and no less data.",
            format_imported_failure(cause)
        ),
        Evidence::ImportedFailure { cause, predicts_failure: true } => format_imported_failure(cause),
        Evidence::ImportedFailure { cause, predicts_failure: false } => format!(
            "{} That these settings prevent the failure is not validated, so the job may fail again.",
            format_imported_failure(cause)
        ),
        Evidence::RetriedAttempts { count } => {
            format!("{} failed, and the job finished on retries.", format_count(count, "task attempt"))
        }
        Evidence::HeapAtRisk(heap) if heap.uncertain_bytes > heap.untracked_bytes / 10 => format!(
            "The {} heap is at risk: its modelled peak is {} below the limit, and buffers whose size has only \
             an upper bound can add {}.",
            if heap.of_driver { "driver's" } else { "executor's" },
            ByteSize(heap.limit_bytes.saturating_sub(heap.peak_bytes)),
            ByteSize(heap.uncertain_bytes),
        ),
        Evidence::HeapAtRisk(heap) => format!(
            "The {} heap is at risk: its modelled peak of {} is only {} below the limit, and real runs that \
             close to it can fail.",
            if heap.of_driver { "driver's" } else { "executor's" },
            ByteSize(heap.peak_bytes),
            ByteSize(heap.limit_bytes.saturating_sub(heap.peak_bytes)),
        ),
        Evidence::OtherSchedules { failure_count: 0, max_spill_bytes, assumes_hot_key: true, .. } => format!(
            "Under other task schedules, or if the log's coalescing hides a hot key, a step spills up to {}.",
            ByteSize(max_spill_bytes)
        ),
        Evidence::OtherSchedules { failure_count, schedule_count, assumes_hot_key: true, .. } => format!(
            "The job is at risk: it fails in {failure_count} of {schedule_count} runs with other task schedules, \
             or with a hot key that the log's coalescing can hide."
        ),
        Evidence::OtherSchedules { failure_count: 0, max_spill_bytes, .. } => {
            format!("Under other task schedules, a step spills up to {}.", ByteSize(max_spill_bytes))
        }
        Evidence::OtherSchedules { failure_count, schedule_count, .. } => {
            format!("The job is at risk: it fails in {failure_count} of {schedule_count} task schedules.")
        }
        Evidence::TotalSpill { disk_bytes, spill_count } => {
            let count = if spill_count > 0 {
                format!(" in {}", format_count(spill_count, "spill"))
            } else {
                String::new()
            };
            format!("The job wrote {} to disk{count}.", ByteSize(disk_bytes))
        }
        Evidence::NoSpill { peak_bytes: 0 } => "Nothing spilled.".to_owned(),
        Evidence::NoSpill { peak_bytes } => {
            format!("Nothing spilled: the largest task held {}.", ByteSize(peak_bytes))
        }
        Evidence::UnknownSpill { is_recorded: true } => {
            "The log is partial; the tasks in it did not spill.".to_owned()
        }
        Evidence::UnknownSpill { is_recorded: false } => {
            "Spill is unknown: the log lacks its metrics.".to_owned()
        }
        Evidence::Replay { predicts_spill, is_validated, logged_spill_bytes } => {
            let logged_text = match logged_spill_bytes {
                0 => "The log shows no spill".to_owned(),
                bytes => format!("In the log, Spark spilled {} from memory", ByteSize(bytes)),
            };
            let prediction = match (predicts_spill, is_validated) {
                (true, _) => "The prediction is not validated, so the job may spill more",
                (false, true) => "Under these settings the model predicts no spill",
                (false, false) => {
                    "The model predicts no spill, but that is not validated, so the job may spill"
                }
            };
            format!("{logged_text}. {prediction}.")
        }
        Evidence::Spill(ref spill) => {
            let totals = stage.totals();
            format!(
                "In {}, {} of {} spilled {} to disk. {}",
                format_stage(stage),
                Count(totals.spilled_tasks),
                format_count(totals.tasks, "task"),
                ByteSize(spill.disk_bytes),
                format_spill_causes(run, finding, spill),
            )
        }
        Evidence::Skew { skew, hot_key } => format_skew(stage, skew) + &format_hot_key(hot_key),
        Evidence::Straggler(Straggler { task, median_us, .. }) => format!(
            "Partition {} ran {} against a median of {}, which its input of {} does not explain.",
            task.partition,
            Micros(task.duration_us()),
            Micros(median_us),
            ByteSize(task.read_bytes()),
        ),
        Evidence::TooFewPartitions { task_count, median_ms, idle_slot_count, slot_count } => format!(
            "{} ran for a median of {}, while {idle_slot_count:.0} of the cluster's {slot_count:.0} task slots were idle.",
            format_count(task_count, "task"),
            Millis(median_ms),
        ),
        Evidence::TooManyPartitions { task_count, median_ms, overhead_fraction } => format!(
            "{} tasks ran for a median of {}. Scheduling overhead took {} of their time.",
            Count(task_count),
            Millis(median_ms),
            format_percent(overhead_fraction),
        ),
        Evidence::CollectedGroups { function, task, peaks } => format!(
            "`{function}` keeps its groups outside the pool, where a large one causes an OutOfMemoryError without \
             a spill. Partition {} read {} and shuffled {}, with a peak execution memory of {}.{}",
            task.partition,
            format_count(task.read_records(), "record"),
            ByteSize(task.shuffle_read_bytes.max(task.shuffle_write_bytes)),
            ByteSize(task.peak_execution_memory),
            format_peaks(peaks),
        ),
        Evidence::LargeBroadcast { bytes, table_count } => format!(
            "Each executor holds {} in {}; the pool is {}.",
            ByteSize(bytes),
            format_count(table_count, "broadcast table"),
            ByteSize(run.pool_bytes),
        ),
        Evidence::HeavyGc { gc_ms, run_ms, peaks } => format!(
            "Garbage collection took {} of the tasks' time, {} of {}.{}",
            format_percent(gc_ms as f64 / run_ms as f64),
            Millis(gc_ms),
            Millis(run_ms),
            format_peaks(peaks),
        ),
        Evidence::Eviction { block_count, bytes } => {
            format!("The pool evicted {} ({}).", format_count(block_count, "cached block"), ByteSize(bytes))
        }
        Evidence::UnstoredBlocks { block_count, pool_fraction } => {
            let cause = pool_fraction.map(|fraction| {
                format!(
                    " The cache fills only {} of the pool: each of the {} running tasks reserves up to 1.5 times its block.",
                    format_percent(fraction),
                    count_task_slots(run),
                )
            });
            format!(
                "{} did not fit in memory.{}",
                format_count(block_count, "block"),
                cause.unwrap_or_default()
            )
        }
        Evidence::Recomputation { block_count, hit_rate } => format!(
            "Tasks missed {} in the cache and recomputed the rows. The hit rate was {}.",
            format_count(block_count, "block"),
            format_percent(hit_rate),
        ),
        Evidence::CacheOnDisk { bytes } => {
            format!("The Storage tab shows {} of the cache on disk.", ByteSize(bytes))
        }
    }
}

/// Why the stage of `finding` spilled. The causes in the data and the plan precede the lack of memory.
pub(super) fn format_spill_causes(
    run: &RunResult,
    finding: &AnalysisFinding,
    spill: &SpillEvidence,
) -> String {
    let Some(stage) = finding.stage else { return String::new() };
    let mut sentences = Vec::new();
    if spill.has_single_window_partition {
        sentences
            .push("The window has one partition, so a single task sorts and buffers every row.".to_owned());
    } else {
        let skew_text = spill.skew.map(|skew| format_skew(stage, skew)).unwrap_or_default();
        sentences.push((skew_text + &format_hot_key(spill.hot_key)).trim_start().to_owned());
    }
    sentences.extend(spill.sort_writer.map(|(partition_count, threshold)| {
        format!(
            "With {} shuffle partitions, above the bypass threshold of {}, Spark sorts the map output in memory.",
            Count(partition_count.into()),
            Count(threshold),
        )
    }));
    let concurrency_text = match spill.concurrent_task_count {
        ..=1 => String::new(),
        count => format!(", in a pool that {count} tasks share"),
    };
    let peak_text = match spill.peak_bytes {
        0 => String::new(),
        bytes => format!(" at {}", ByteSize(bytes)),
    };
    sentences.push(match (spill.cause, &run.accelerator) {
        (Some((consumer, SpillCause::Threshold)), _) => {
            format!("The {consumer} reached a forced-spill threshold.")
        }
        (Some((consumer, _)), _) => {
            format!("The {consumer} ran out of execution memory{peak_text}{concurrency_text}.")
        }
        (None, Some(name)) => format!("{name} reports its own spills in the same metrics."),
        (None, None) => format!("A task ran out of execution memory{peak_text}{concurrency_text}."),
    });
    sentences.extend(spill.protected_cache_bytes.map(|bytes| {
        let names = format_list(run.list_live_caches(stage.id).into_iter().map(format_cache).collect());
        format!(
            "Cached blocks{}{names} hold {}, {} of the pool, which execution cannot evict.",
            if names.is_empty() { "" } else { " of " },
            ByteSize(bytes),
            format_percent(bytes as f64 / run.pool_bytes as f64),
        )
    }));
    let operators = finding.step_index.into_iter().flat_map(|index| &run.steps[index].operators);
    let other_sorts = operators.filter(|operator| {
        operator.kind == OperatorKind::Sort
            && operator.stages.contains(&stage.id)
            && operator.memory_bytes_spilled == 0
            && operator.purpose != Some(SortPurpose::Join)
    });
    let other_sorts = format_list(other_sorts.map(format_operator).collect());
    sentences.extend(
        (!other_sorts.is_empty()).then(|| format!("The task's memory also holds the {other_sorts}.")),
    );
    sentences.extend(stage.plan.operators.iter().find_map(|kind| match kind {
        OperatorKind::Expand => {
            Some("Expand copies each row for every grouping set or distinct aggregate.".to_owned())
        }
        OperatorKind::Generate => {
            Some("Generate, as in `explode`, multiplies the rows in this stage.".to_owned())
        }
        OperatorKind::BroadcastNestedLoopJoin | OperatorKind::CartesianProduct => {
            Some(format!("{kind:?}, a join without keys, can multiply the rows in this stage."))
        }
        _ => None,
    }));
    sentences.retain(|sentence| !sentence.is_empty());
    sentences.join(" ")
}

fn format_skew(stage: &StageResult, Skew { task, input_fraction, ratio }: Skew) -> String {
    let comparison = match ratio {
        f64::INFINITY => "while most others read nothing".to_owned(),
        _ => format!("{} the median of the others", format_ratio(ratio)),
    };
    format!(
        "Stage {} is skewed: partition {} read {} of the input ({}, {}), {comparison}.",
        stage.id,
        task.partition,
        format_percent(input_fraction),
        format_count(task.read_records(), "record"),
        ByteSize(task.read_bytes()),
    )
}

fn format_hot_key(hot_key: Option<HotKey>) -> String {
    match hot_key {
        None => String::new(),
        Some(HotKey { sampled_key: Some(key), .. }) => {
            format!(
                " The cause is a hot key: {} holds {} of {}.",
                format_key(&key.key),
                format_percent(key.share),
                key.table
            )
        }
        Some(HotKey { stage_fraction, .. }) => {
            format!(
                " The partition sizes indicate a hot key with about {} of the stage's input.",
                format_percent(stage_fraction)
            )
        }
    }
}

fn format_peaks(ExecutorPeaks { heap_bytes, pool_bytes, .. }: ExecutorPeaks) -> String {
    if heap_bytes == 0 {
        return String::new();
    }
    format!(
        " The sampled heap reached {}, garbage included, and the pool {}.",
        ByteSize(heap_bytes),
        ByteSize(pool_bytes)
    )
}
