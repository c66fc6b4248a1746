//! Recommendations as sentences.

use super::names::format_list;
use crate::analysis::recommendation::{Direction, Recommendation, RecommendedAction, SettingChange};
use crate::analysis::trial::Candidate;
use crate::metrics::FailureCause;
use crate::report::format::{capitalize, decapitalize};

/// A recommendation that the model cannot run. It says so, unless it only advises where to look.
pub(super) fn format_untested(recommendation: &Recommendation) -> String {
    let text = format_recommendation(recommendation);
    match recommendation.action {
        RecommendedAction::Diagnose(_) | RecommendedAction::CheckJoinFanOut => text,
        _ => format!("Not modelled: {}", decapitalize(&text)),
    }
}

/// The recommendation of `candidate`, and the overrides that stand for a change to the code.
pub(super) fn format_candidate(candidate: &Candidate) -> String {
    let Recommendation { action, changes } = &candidate.recommendation;
    let rewrites = Vec::from_iter(candidate.iter_rewrites().map(|(path, value)| format!("`{path}={value}`")));
    let (text, rewrites) = (format_recommendation(&candidate.recommendation), format_list(rewrites));
    match action {
        _ if rewrites.is_empty() => text,
        _ if !changes.is_empty() => format!("{text} Also set {rewrites}."),
        RecommendedAction::ShrinkTasks { .. } | RecommendedAction::DisableAutoBroadcast => {
            format!("Set {rewrites}{text}")
        }
        _ => format!("{text} Tested with {rewrites}."),
    }
}

pub(super) fn format_recommendation(Recommendation { action, changes }: &Recommendation) -> String {
    let bound_prefix = if *action == RecommendedAction::AddMinimumMemory { "at least " } else { "" };
    let changes = Vec::from_iter(changes.iter().map(|change| format_change(change, bound_prefix)));
    capitalize(&(changes.join(", and ") + &format_action(*action)))
}

fn format_change(change: &SettingChange, bound_prefix: &str) -> String {
    let key = change.setting.key;
    let [current, value] = [change.current.unwrap_or(0.0), change.recommended_value]
        .map(|value| change.setting.format_value(value));
    let text = match change.get_direction() {
        Direction::Set => format!("set `{key}` to {bound_prefix}{value}"),
        Direction::Enable => format!("enable `{key}`"),
        Direction::Raise => format!("raise `{key}` from {current} to {bound_prefix}{value}"),
        Direction::Lower => format!("lower `{key}` from {current} to {value}"),
    };
    if change.is_set_in_code { text + " (in the application's code, which sets it)" } else { text }
}

/// The text of an action with setting changes continues their sentence.
fn format_action(action: RecommendedAction) -> String {
    match action {
        RecommendedAction::ShrinkTasks { starts_map_side_sort: false } => ", so that each task reads fewer rows.",
        RecommendedAction::ShrinkTasks { starts_map_side_sort: true } => {
            ", so that each task reads fewer rows. Above `spark.shuffle.sort.bypassMergeThreshold` \
             partitions, map tasks sort their output and can spill too."
        }
        RecommendedAction::MergeTasks => ", so that fewer tasks are scheduled.",
        RecommendedAction::SplitSkewedJoin => ", so that AQE splits the skewed partition of the join.",
        RecommendedAction::UseBypassWriter => ". The bypass writer never spills, but opens one file per partition.",
        RecommendedAction::UseSortWriter => ". The bypass writer keeps one stream per partition on the heap.",
        RecommendedAction::ShrinkReaderBatch => ", so that the reader decodes fewer rows at a time. ORC has a key of the same name.",
        RecommendedAction::AvoidForcedSpills => ". More memory does not prevent a forced spill.",
        RecommendedAction::ReduceSpillCount => ", for fewer and larger spills. The merge opens every spill file at once.",
        RecommendedAction::EvictCache => {
            ", or unpersist the table first, for fewer and larger spills. Evicted blocks are read from disk \
             or recomputed."
        }
        RecommendedAction::AddCacheExecutors => ", so that every block fits in memory.",
        RecommendedAction::ReduceConcurrency => ", so that fewer tasks share an executor's memory.",
        RecommendedAction::ShrinkPool => ", which leaves more heap for untracked objects. The job then spills more often.",
        RecommendedAction::SortBeforeCollecting => ", so that rows are sorted and one group at a time is built.",
        RecommendedAction::SpillKeyBuffer => ", so that one key's rows move to a buffer that can spill.",
        RecommendedAction::Speculate => ", if the cause is a slow host.",
        RecommendedAction::AddMemory | RecommendedAction::AddMinimumMemory => ".",
        RecommendedAction::AddOverhead => ", for the container's memory outside the heap.",
        RecommendedAction::SplitInput { partition_count } => {
            return format!(
                "Split the input into about {partition_count} partitions; for files, \
                 `spark.sql.files.maxPartitionBytes` sets their size. Shuffle partitions do not affect these tasks."
            );
        }
        RecommendedAction::RaiseExplicitPartitions { partition_count } => {
            return format!(
                "Use about {partition_count} partitions in the code that creates this shuffle, such as \
                 `repartition(n)` or an RDD's partitioner. `spark.sql.shuffle.partitions` and AQE do not apply."
            );
        }
        RecommendedAction::CoalesceInCode => "Use fewer partitions in the code: call `coalesce`, or compact small files.",
        RecommendedAction::PartitionWindow => {
            "Give the window a `PARTITION BY` column with many distinct values; to number all rows, use \
             `zipWithIndex`. No setting divides one window partition."
        }
        RecommendedAction::AvoidSinglePartition => {
            "The plan sends every row to one partition, whatever the settings: remove `repartition(1)`, or give \
             the aggregate a grouping key."
        }
        RecommendedAction::UseDistinctKey => {
            "Every row has the same key: partition by a column with many distinct values. More partitions \
             cannot divide one key."
        }
        RecommendedAction::FilterHotKey => {
            "Filter out the hot key, or salt it if its rows need not be in one task. More partitions cannot \
             divide one key."
        }
        RecommendedAction::FilterNullKeys => {
            "Null keys match nothing: filter them out before the join, and union them back if the join must \
             keep them. More partitions cannot divide one key."
        }
        RecommendedAction::SaltJoin => "Salt the hot key, or join it separately by broadcast. More partitions cannot divide one key.",
        RecommendedAction::AddSalts => "The stage is salted but still skewed: use more salt values, on every hot key.",
        RecommendedAction::SwapJoinSides => {
            "Put the table with many rows per key on the left of the join, or broadcast the other table. A \
             sort-merge join queues all of one key's matches from the right side on the heap."
        }
        RecommendedAction::CapGroupSize => {
            "Cap the rows per key before collecting, or filter out the hot key. More partitions cannot divide \
             one key, and `slice` runs only after the whole list is built."
        }
        RecommendedAction::UseReduceByKey => {
            "Use `reduceByKey` or `aggregateByKey`, which combine before the shuffle and keep one value per key."
        }
        RecommendedAction::UseSortMergeJoin => "Use a sort-merge join: it can spill, and a hash join's build side cannot.",
        RecommendedAction::RemoveBroadcast { may_be_automatic: true } => {
            "Do not broadcast this table: remove the hint, and keep `spark.sql.autoBroadcastJoinThreshold` \
             below its size. An equi-join then becomes a sort-merge join, which can spill."
        }
        RecommendedAction::RemoveBroadcast { may_be_automatic: false } => {
            "Do not broadcast this table: remove the hint. An equi-join then becomes a sort-merge join, which can spill."
        }
        RecommendedAction::DisableAutoBroadcast => ", so that an equi-join becomes a sort-merge join, which can spill.",
        RecommendedAction::AddJoinKey => {
            "Give the join an equality condition, or filter its smaller side first. Without one, Spark compares \
             every pair of rows and cannot use a sort-merge join."
        }
        RecommendedAction::CollectLess => "Collect fewer rows: filter or aggregate first, or write the rows to files.",
        RecommendedAction::BroadcastClosureData => {
            "Distribute the table as a broadcast variable. Each executor then holds one copy, not one per task."
        }
        RecommendedAction::CacheOnDisk => "Cache at MEMORY_AND_DISK, which stores on disk the blocks that do not fit.",
        RecommendedAction::CacheSerialized => "Cache the RDD at a serialized storage level.",
        RecommendedAction::AddHeapPerTask => "Give each task more heap, with a larger heap or fewer cores per executor.",
        RecommendedAction::CacheSmallerBlocks => "Cache in more partitions, so that each block is smaller.",
        RecommendedAction::CheckJoinFanOut => "Check for a join that multiplies one key's rows.",
        RecommendedAction::KeepMemoryFraction => "No `spark.memory.fraction` is enough: a higher one only reduces the spill count.",
        RecommendedAction::Diagnose(FailureCause::PossibleHeapExhaustion) => {
            "Search the executor's stdout for `OutOfMemoryError`. If it is there, the heap is too small; if not, \
             the container exceeded its limit or the node was lost."
        }
        RecommendedAction::Diagnose(FailureCause::GpuExhausted) => "Use smaller batches, or fewer concurrent tasks per GPU.",
        RecommendedAction::Diagnose(FailureCause::DiskFull) => "Add disk space to `spark.local.dir`, or add executors.",
        RecommendedAction::Diagnose(FailureCause::ArithmeticOverflow) => "Cast the column to a decimal type, or use `try_sum`.",
        RecommendedAction::Diagnose(FailureCause::InvalidValue) => {
            "Correct the expression or the data, or set `spark.sql.ansi.enabled` to false to get a null."
        }
        RecommendedAction::Diagnose(FailureCause::FetchFailed) => {
            "Check for the loss of the executor that held the shuffle blocks, or for long GC pauses on it."
        }
        RecommendedAction::Diagnose(FailureCause::ExecutorLost | FailureCause::Resubmitted) => {
            "Check the cluster manager's log for the reason; the event log shows no lack of memory."
        }
        RecommendedAction::Diagnose(_) => "Check the driver's log for the full error; the event log shows no lack of memory.",
    }
    .to_owned()
}
