//! The broadcast nested-loop join. It skips blocks of build rows that the condition's comparisons rule out.

use super::condition::ColumnComparison;
use super::hash_table::JoinHashTable;
use super::output::JoinOutput;
use crate::consumers::{ExecutionResult, Task};
use crate::engine::native::operator::{BatchOperator, OperatorInput};
use crate::row::{FieldValue, RowBatch, UnsafeRow};

/// The build rows per block, and the blocks per group of blocks.
const BLOCK_SIZE: usize = 16;
/// The row counts of the ranges that can be skipped, in descending order.
const RANGE_SIZES: [usize; 2] = [BLOCK_SIZE * BLOCK_SIZE, BLOCK_SIZE];

/// The candidates that are tested at once. A row starts with fewer, since a semi join needs only one match.
const MAX_CHUNK_SIZE: usize = 512;

/// The minimum and maximum of a comparison's build column in each range of rows.
struct ColumnBounds {
    comparison: ColumnComparison,
    /// One list for each of `RANGE_SIZES`.
    bounds: [Vec<[i64; 2]>; 2],
}

/// Spark's `BroadcastNestedLoopJoinExec`, for join types that emit no unmatched build row.
pub struct NestedLoopJoin<'a> {
    streamed: OperatorInput<'a>,
    /// The build rows, sorted by the column of the first of `column_bounds`.
    candidates: Vec<UnsafeRow<'a>>,
    column_bounds: Vec<ColumnBounds>,
    /// The current streamed row's next candidate.
    candidate_index: usize,
    /// Its matches among the earlier candidates that are not yet emitted, in reverse order.
    matches: Vec<UnsafeRow<'a>>,
    output: JoinOutput,
}

impl<'a> NestedLoopJoin<'a> {
    /// Creates the operator, and indexes the rows of `table`.
    pub(super) fn new(table: &'a JoinHashTable, streamed: OperatorInput<'a>, output: JoinOutput) -> Self {
        let mut candidates = Vec::from_iter((0..table.row_count()).map(|index| table.get_row(index)));
        let comparisons =
            Vec::from_iter(output.get_comparisons().iter().filter(|comparison| comparison.compares_longs()));
        if let Some(comparison) = comparisons.first() {
            candidates.sort_by_cached_key(|&row| read_long(comparison, 1, row));
        }
        let column_bounds = Vec::from_iter(comparisons.into_iter().map(|comparison| {
            let compute_bounds = |rows: &[UnsafeRow<'_>]| {
                let values = rows.iter().filter_map(|&row| read_long(comparison, 1, row));
                values.fold([i64::MAX, i64::MIN], |[min, max], value| [min.min(value), max.max(value)])
            };
            let bounds = RANGE_SIZES.map(|size| candidates.chunks(size).map(compute_bounds).collect());
            ColumnBounds { comparison: comparison.clone(), bounds }
        }));
        Self { streamed, candidates, column_bounds, candidate_index: 0, matches: Vec::new(), output }
    }

    /// Joins the rows of the streamed batch until the output must pause.
    fn join_batch(&mut self, output_batch: &mut RowBatch) {
        let Self { streamed, candidates, column_bounds, candidate_index, matches, output } = self;
        streamed.consume_while(|row| {
            let row = UnsafeRow(row);
            while (*candidate_index < candidates.len() || !matches.is_empty()) && !output.is_row_decided() {
                if output.should_pause(output_batch) {
                    return false;
                }
                if let Some(candidate) = matches.pop() {
                    output.add_match(row, candidate, output_batch);
                    continue;
                }
                let chunk_size = (*candidate_index).clamp(BLOCK_SIZE, MAX_CHUNK_SIZE);
                while *candidate_index < candidates.len() && matches.len() < chunk_size {
                    if let Some(size) = find_excluded_range(column_bounds, row, *candidate_index) {
                        output.add_rejections(1);
                        *candidate_index += size;
                    } else {
                        matches.extend(candidates[*candidate_index..].iter().take(BLOCK_SIZE));
                        *candidate_index += BLOCK_SIZE;
                    }
                }
                output.retain_matches(row, matches);
                matches.reverse();
            }
            matches.clear();
            output.end_row(row, output_batch);
            *candidate_index = 0;
            true
        });
    }
}

impl BatchOperator for NestedLoopJoin<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        while output_batch.is_empty() && self.streamed.has_record(task).await? {
            self.join_batch(output_batch);
            self.output.record_rejections(task)?;
        }
        self.output.end_batch(task, output_batch, || None).await
    }
}

/// Returns the size of a range of candidates that starts at `start` and has no match for the streamed `row`.
#[inline]
fn find_excluded_range(column_bounds: &[ColumnBounds], row: UnsafeRow<'_>, start: usize) -> Option<usize> {
    let is_excluded = |&(level, size): &(usize, usize)| {
        start.is_multiple_of(size)
            && column_bounds.iter().any(|ColumnBounds { comparison, bounds }| {
                read_long(comparison, 0, row)
                    .is_none_or(|value| !comparison.may_match(value, bounds[level][start / size]))
            })
    };
    RANGE_SIZES.into_iter().enumerate().find(is_excluded).map(|(_, size)| size)
}

#[inline]
fn read_long(comparison: &ColumnComparison, input_index: usize, row: UnsafeRow<'_>) -> Option<i64> {
    if let FieldValue::Long(long_value) = comparison.read_value(input_index, row) {
        Some(long_value)
    } else {
        None
    }
}
