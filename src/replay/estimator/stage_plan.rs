//! Summarizes an imported stage as the [`StagePlan`] of its result.

use std::collections::HashMap;
use std::sync::Arc;

use super::get_write_partition_count;
use super::shuffles::ImportedShuffle;
use crate::conf::Settings;
use crate::eventlog::join_operator_names;
use crate::metrics::OperatorKind;
use crate::results::{StagePartitioning, StagePlan};
use crate::scenario::imported::{
    GroupingMode, ImportedObjectAggregate, ImportedOperator, ImportedStage, TaskLayout,
};

/// `shuffles` holds the outputs of earlier stages, by stage id.
pub fn summarize_stage(
    stage: &ImportedStage,
    settings: &Settings,
    shuffles: &HashMap<u32, Arc<ImportedShuffle>>,
) -> StagePlan {
    let mut plan = StagePlan::default();
    let mut partitioning = StagePartitioning::Input;
    let mut read_bytes = 0.0;
    let mut hot_key_bytes = 0.0f64;
    for branch in &stage.parts {
        plan.write_partition_count = get_write_partition_count(branch, settings).unwrap_or(0);
        for read in branch.shuffle_reads() {
            let shuffle = read.stage.and_then(|id| shuffles.get(&id));
            plan.read_partition_count = shuffle.map_or(0, |shuffle| shuffle.partition_count);
            partitioning = partitioning.max(match shuffle {
                Some(shuffle) if !shuffle.is_configured && shuffle.partition_count == 1 => {
                    StagePartitioning::Single
                }
                Some(shuffle)
                    if (shuffle.is_configured || branch.was_coalesced())
                        && branch.tasks != TaskLayout::Fixed =>
                {
                    StagePartitioning::Configured
                }
                _ => StagePartitioning::Explicit,
            });
            read_bytes += branch.sum_over_tasks(&read.bytes);
            let hot_sizes =
                read.hot_share.iter().zip(&read.bytes).map(|(fraction, &bytes)| fraction * bytes as f64);
            hot_key_bytes = hot_sizes.fold(hot_key_bytes, f64::max);
        }
        for operator in &branch.operators {
            plan.operators.extend(get_operator_kind(operator));
            if let ImportedOperator::HashAggregate { groups, .. }
            | ImportedOperator::ObjectAggregate(ImportedObjectAggregate { groups, .. }) = operator
            {
                plan.has_partial_aggregate |= groups.mode == GroupingMode::Partial;
            }
            plan.collects_groups |=
                matches!(operator, ImportedOperator::ObjectAggregate(aggregate) if aggregate.list.is_some());
        }
    }
    StagePlan {
        partitioning: Some(partitioning),
        hot_key_fraction: hot_key_bytes / read_bytes.max(1.0),
        ..plan
    }
}

/// The name of a stage that is not in the log, in the form of a logged one.
pub fn format_stage_name(stage: &ImportedStage) -> String {
    let format_operator = |operator: &ImportedOperator| match operator {
        ImportedOperator::Scan { .. } => Some("Scan".to_owned()),
        ImportedOperator::ShuffleRead(_) => Some("ShuffleRead".to_owned()),
        ImportedOperator::ShuffleWrite { .. } => Some("ShuffleWrite".to_owned()),
        _ => get_operator_kind(operator).map(|kind| format!("{kind:?}")),
    };
    let operators = stage.parts.iter().take(1).flat_map(|branch| &branch.operators);
    let names = Vec::from_iter(operators.filter_map(format_operator));
    join_operator_names(names.iter().map(String::as_str).collect())
}

fn get_operator_kind(operator: &ImportedOperator) -> Option<OperatorKind> {
    Some(match operator {
        ImportedOperator::HashAggregate { .. } => OperatorKind::HashAggregate,
        ImportedOperator::ObjectAggregate(aggregate) if aggregate.streaming => OperatorKind::SortAggregate,
        ImportedOperator::ObjectAggregate(_) => OperatorKind::ObjectHashAggregate,
        ImportedOperator::ShuffleRead(_) | ImportedOperator::ShuffleWrite { .. } => OperatorKind::Exchange,
        ImportedOperator::Scan { .. } => OperatorKind::FileScan,
        ImportedOperator::Union { .. } => OperatorKind::Union,
        ImportedOperator::Sort { .. } => OperatorKind::Sort,
        ImportedOperator::Window { .. } => OperatorKind::Window,
        ImportedOperator::SortMergeJoin { .. } => OperatorKind::SortMergeJoin,
        ImportedOperator::ShuffledHashJoin { .. } => OperatorKind::ShuffledHashJoin,
        ImportedOperator::BroadcastJoin { .. } => OperatorKind::BroadcastHashJoin,
        ImportedOperator::NestedLoopBroadcast { .. } => OperatorKind::BroadcastNestedLoopJoin,
        _ => return None,
    })
}
