//! A run's executor usage, and the range of its metrics over different task schedules.

use super::format::{Millis, Money, format_count};
use super::run_detail::{DetailLine, push_lines};
use crate::metrics::EngineKind;
use crate::results::{ClusterUse, Ranges, RunCost, RunResult, StageResult, StepRanges};
use crate::units::ByteSize;

pub(super) fn list_cluster_details(result: &RunResult) -> Vec<DetailLine> {
    let mut details = Vec::new();
    let iter_stages = || result.steps.iter().flat_map(|step| &step.stages);
    if let Some(cluster) = result.cluster {
        let max_task_count = iter_stages().map(|stage| stage.totals().tasks).max().unwrap_or(0);
        details.extend((cluster.executors > 1).then(|| ("Cluster", format_cluster(cluster, max_task_count))));
        let disk_size = ByteSize(cluster.disk_bytes_per_executor);
        details
            .extend((disk_size.0 > 0).then(|| ("Local disk", format!("up to {disk_size} on one executor"))));
    }
    // Only a model's times estimate Spark's.
    details.extend(result.cost.filter(|_| result.engine_kind() == EngineKind::Model).map(|cost| {
        let RunCost { core_hours, memory_gib_hours, amount } = cost;
        let time = Millis(result.application_ms);
        (
            "Cost",
            format!(
                "{} in {time}: {core_hours:.3} core-hours, {memory_gib_hours:.3} GiB-hours",
                Money(amount)
            ),
        )
    }));
    push_lines(&mut details, "Speculation", iter_stages().filter_map(format_speculation));
    if let Some(ranges) = &result.ranges {
        push_lines(&mut details, "Schedule range", format_ranges(result, ranges));
    }
    details
}

fn format_cluster(cluster: ClusterUse, max_task_count: u64) -> String {
    let (executor_count, slot_count) = (u64::from(cluster.executors), u64::from(cluster.slots_per_executor));
    format!(
        "{} of {}, up to {} in a stage, {} of executor time",
        format_count(executor_count, "executor"),
        format_count(slot_count, "slot"),
        format_count(max_task_count.div_ceil((executor_count * slot_count).max(1)), "wave"),
        Millis(cluster.executor_ms),
    )
}

fn format_speculation(stage: &StageResult) -> Option<String> {
    let speculation = stage.speculation?;
    let outcome_text = match speculation.winners {
        0 => "no copy finished first".to_owned(),
        winner_count => {
            format!("{winner_count} finished first, which saved {}", Millis(speculation.saved_ms))
        }
    };
    let copies_text = format_count(speculation.copies, "task");
    let wasted_time = Millis(speculation.wasted_ms);
    Some(format!(
        "stage {}: {copies_text} copied; {outcome_text}; {wasted_time} of slot time wasted",
        stage.id
    ))
}

fn format_ranges(result: &RunResult, ranges: &Ranges) -> Vec<String> {
    let schedules_text = format_count(ranges.schedules.into(), "schedule");
    let hot_key_text = match (ranges.varies_hidden_hot_key, ranges.varies_hot_key_position) {
        (true, _) => ", some with a hot key that a coalesced task of the log can hide",
        (false, true) => ", with the hot key in early and late tasks",
        (false, false) => "",
    };
    let mut lines = vec![match ranges.deaths {
        0 => format!("over {schedules_text}{hot_key_text}:"),
        failure_count => format!("the job fails in {failure_count} of {schedules_text}{hot_key_text}"),
    }];
    let format_range = |[min_value, max_value]: [String; 2]| {
        if min_value == max_value { min_value } else { format!("{min_value} to {max_value}") }
    };
    let format_size_range = |range: [u64; 2]| format_range(range.map(|bytes| ByteSize(bytes).to_string()));
    for (step, StepRanges { wall_ms, memory_bytes_spilled, disk_bytes_spilled, peak_execution_memory, .. }) in
        result.steps.iter().zip(&ranges.steps)
    {
        lines.push(format!(
            "{}: spill {} in memory and {} on disk, peak {}, {}",
            step.label(),
            format_size_range(*memory_bytes_spilled),
            format_size_range(*disk_bytes_spilled),
            format_size_range(*peak_execution_memory),
            format_range(wall_ms.map(|millis| Millis(millis).to_string())),
        ));
    }
    lines
}
