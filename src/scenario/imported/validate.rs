//! Checks the values of an imported application, which a user may have edited.

use std::ops::RangeInclusive;

use super::{Imported, ImportedObjectAggregate, ImportedOperator, ImportedStage, ShuffleRead, UnionBranch};
use crate::scenario::limits;

/// The operator limit per union branch, which bounds the recursion depth of the replay.
pub const MAX_OPERATORS: usize = 200;
/// The limit on a branch's maximum row count times its maximum row size, so that byte sums cannot overflow.
pub(super) const MAX_TOTAL_BYTES: f64 = 1e17;

impl ImportedOperator {
    /// Each size parameter's name and value.
    fn list_size_parameters(&self) -> Vec<(&'static str, f64)> {
        match *self {
            Self::CacheRead(_) => Vec::new(),
            Self::CacheWrite(ref write) => vec![("element_bytes", write.element_bytes)],
            Self::Filter { .. } | Self::Union { .. } => Vec::new(),
            Self::Buffer(buffer) => buffer.list_size_parameters(),
            Self::NestedLoopBroadcast { row_bytes, .. } => vec![("row_bytes", row_bytes)],
            Self::ShuffledHashJoin { build, .. } | Self::BroadcastJoin { build, .. } => {
                vec![("build.row_bytes", build.row_bytes), ("build.key_bytes", build.key_bytes)]
            }
            Self::ObjectAggregate(ImportedObjectAggregate { row_bytes, key_bytes, list, .. }) => {
                let list = list.into_iter().flat_map(|list| {
                    [("list.item_bytes", list.item_bytes), ("list.items_per_row", list.items_per_row)]
                });
                list.chain([("row_bytes", row_bytes), ("key_bytes", key_bytes)]).collect()
            }
            // The size of a combined value does not multiply with the input rows.
            Self::Collection(ref collection) if collection.kind == super::CollectionUse::Combine => {
                Vec::new()
            }
            Self::Collection(ref collection) => {
                let items = collection.bytes.iter().zip(&collection.groups.rows);
                let item_sizes = items.map(|(&bytes, &row_count)| bytes as f64 / row_count.max(1) as f64);
                vec![("bytes per row", item_sizes.fold(0.0, f64::max))]
            }
            Self::HashAggregate { record_bytes, input_cost, .. } => {
                vec![("record_bytes", record_bytes), ("input_cost", input_cost.unwrap_or(1.0))]
            }
            Self::Scan { row_bytes, .. }
            | Self::ShuffleRead(ShuffleRead { row_bytes, .. })
            | Self::Sort { row_bytes, .. }
            | Self::Window { row_bytes, .. }
            | Self::SortMergeJoin { row_bytes, .. }
            | Self::ShuffleWrite { row_bytes, .. } => vec![("row_bytes", row_bytes)],
        }
    }
}

impl UnionBranch {
    /// Checks that the branch can run with its data multiplied by `scale`.
    fn validate(&self, scale: f64) -> Result<(), String> {
        self.validate_operator_order()?;
        self.validate_list_lengths()?;
        self.validate_lineage(scale)?;
        self.validate_caches(scale)?;
        let max_count = f64::from(limits::MAX_PARTITIONS);
        let task_count = self.sum_over_tasks(&vec![1; self.entry_count()]);
        check_range("`repeats`", self.repeats.iter().copied().map(f64::from), 1.0..=max_count)?;
        check_range("the task count", [task_count], 1.0..=max_count)?;
        check_range("`partitions`", self.partitions.iter().copied(), 0.0..=max_count)?;
        check_range("`hot_key_position`", self.hot_key_position, 0.0..=1.0)?;
        check_range("`compression`", [self.compression], 0.0..=100.0)?;
        check_range(
            "`hot_share`",
            self.shuffle_reads().flat_map(|read| &read.hot_share).copied(),
            0.0..=1.0,
        )?;
        let mut max_rows = 0.0f64;
        let mut max_row_bytes = 0.0f64;
        for operator in &self.operators {
            for (name, bytes) in operator.list_size_parameters() {
                check_range(format_args!("`{name}`"), [bytes], 0.0..=f64::from(i32::MAX))?;
                max_row_bytes = max_row_bytes.max(bytes);
            }
            max_rows = max_rows.max(operator.output_rows().map_or(0.0, |rows| self.sum_over_tasks(rows)));
            match *operator {
                ImportedOperator::BroadcastJoin { build_rows, .. }
                | ImportedOperator::NestedLoopBroadcast { build_rows, .. } => {
                    max_rows = max_rows.max(build_rows as f64)
                }
                ImportedOperator::ShuffleWrite { partitions, .. } => {
                    check_range(
                        "`partitions` of `shuffle_write`",
                        partitions.map(f64::from),
                        1.0..=max_count,
                    )?;
                }
                _ => {}
            }
        }
        max_rows *= scale.max(1.0);
        check_range("the sum of `rows` times `data_scale`", [max_rows], 0.0..=limits::MAX_TABLE_ROWS as f64)?;
        check_range(
            "the sum of `rows` times `data_scale` and `row_bytes`",
            [max_rows * max_row_bytes],
            0.0..=MAX_TOTAL_BYTES,
        )
    }

    fn validate_operator_order(&self) -> Result<(), String> {
        let operator_count = self.operators.len();
        check_range("the length of `operators`", [operator_count as f64], 1.0..=MAX_OPERATORS as f64)?;
        let mut result_count = 0;
        for (index, operator) in self.operators.iter().enumerate() {
            let input_count = operator.input_count();
            if input_count > result_count {
                return Err(format!(
                    "`operators[{index}]` has {result_count} inputs before it, but takes {input_count}"
                ));
            }
            if matches!(operator, ImportedOperator::ShuffleWrite { .. }) && index + 1 < operator_count {
                return Err(format!("`operators[{index}]` is a `shuffle_write`, which must be last"));
            }
            result_count = result_count - input_count + 1;
        }
        check_range("the number of results that `operators` leaves", [result_count as f64], 1.0..=1.0)
    }

    fn validate_list_lengths(&self) -> Result<(), String> {
        let expected = self.entry_count();
        let mut lengths = vec![("repeats", self.repeats.len()), ("partitions", self.partitions.len())];
        lengths.extend(self.shuffle_reads().map(|read| ("hot_share", read.hot_share.len())));
        // These three lists are optional.
        lengths.retain(|&(_, length)| length > 0);
        lengths.extend(self.shuffle_reads().map(|read| ("bytes", read.bytes.len())));
        lengths.extend(self.operators.iter().filter_map(|operator| match operator {
            ImportedOperator::Collection(collection) => Some(("bytes", collection.bytes.len())),
            _ => None,
        }));
        if let Some((name, length)) = lengths.into_iter().find(|&(_, length)| length != expected) {
            return Err(format!("`rows` has {expected} entries, but `{name}` has {length}"));
        }
        for (index, operator) in self.operators.iter().enumerate() {
            if let Some(length) =
                operator.output_rows().map(<[u64]>::len).filter(|&length| length != expected)
            {
                return Err(format!(
                    "`rows` has {expected} entries in `operators[0]`, but {length} in `operators[{index}]`"
                ));
            }
        }
        Ok(())
    }
}

/// Fails on the first of `values` that is outside `range`.
pub(super) fn check_range(
    name: impl std::fmt::Display,
    values: impl IntoIterator<Item = f64>,
    range: RangeInclusive<f64>,
) -> Result<(), String> {
    let Some(value) = values.into_iter().find(|value| !range.contains(value)) else { return Ok(()) };
    let (min, max) = range.into_inner();
    let expected = if min == max { min.to_string() } else { format!("from {min} to {max}") };
    Err(format!("{name} is {value}, but must be {expected}"))
}

impl Imported {
    /// The errors that prevent a run with the data multiplied by `scale`, at most one per stage.
    pub fn list_errors(&self, scale: f64) -> Vec<String> {
        let mut stage_keys = std::collections::HashSet::new();
        let validate_stage = |(step_index, stage): (usize, &ImportedStage)| {
            let cause = stage.parts.iter().find_map(|branch| branch.validate(scale).err());
            let is_duplicate = !stage_keys.insert((step_index, stage.id));
            let cause =
                cause.or_else(|| is_duplicate.then(|| "its step has two stages with this `id`".to_owned()));
            let is_cyclic = stage.iter_input_stages().any(|id| id == stage.id);
            let cause = cause.or_else(|| {
                is_cyclic.then(|| "it reads its own output, by `stage` or `build_stage`".to_owned())
            });
            let cause = cause.or_else(|| self.validate_stage_time(stage).err())?;
            Some(format!(
                "imported stage {}: {cause}\nhelp: undo the change, or import the log again",
                stage.id
            ))
        };
        let heap_fraction_error =
            check_range("`imported.usable_heap_share`", self.usable_heap_share, 0.01..=1.0).err();
        let margins = self.failures.iter().map(|failure| failure.margin);
        let margin_error = check_range("`margin` of `imported.failures`", margins, 1.0..=1000.0).err();
        let steps = self.steps.iter().enumerate();
        steps
            .flat_map(|(index, step)| step.stages.iter().map(move |stage| (index, stage)))
            .filter_map(validate_stage)
            .chain(heap_fraction_error)
            .chain(margin_error)
            .chain(self.validate_time().err())
            .collect()
    }
}
