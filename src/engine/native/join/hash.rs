//! Hash joins: a relation built from one side, shuffled or broadcast, and probed with the other.

use std::borrow::Cow;

use super::JoinInput;
use super::hash_table::{JoinHashTable, NO_ROW};
use super::output::JoinOutput;
use crate::consumers::{
    CostKind, ExecutionResult, MatchedRowSet, RelationSpec, RelationStats, ShuffledRelation, Task,
};
use crate::engine::native::operator::{BatchOperator, measure_batch};
use crate::row::{RowBatch, UnsafeRow};

/// Builds a shuffled hash join's relation from `input`, in the task's execution memory.
pub(super) async fn build_relation(
    task: &mut Task,
    JoinInput { mut rows, key, .. }: JoinInput<'_>,
    spec: RelationSpec,
) -> ExecutionResult<JoinHashTable> {
    let mut consumer = ShuffledRelation::new(task, spec.has_long_key());
    let mut table = JoinHashTable::new(key, spec);
    consumer.grow_to(task, &RelationStats::default()).await?;
    while rows.next_batch(task).await? {
        task.advance_clock(CostKind::HashLookup, measure_batch(rows.batch()))?;
        table.add_batch(rows.batch());
        consumer.grow_to(task, &table.compute_stats()).await?;
    }
    consumer.finish(task, &table.compute_stats()).await?;
    Ok(table)
}

/// The rows of an outer build side that have matched. The others are emitted after the streamed side.
struct BuildMatches {
    flags: Vec<bool>,
    matched_count: u64,
    /// `None` if the keys are unique.
    consumer: Option<MatchedRowSet>,
    /// The next row to test once the streamed side has ended.
    next_index: u32,
}

/// Probes an owned (shuffled) or borrowed (broadcast) relation with the streamed side.
pub struct HashJoin<'a> {
    table: Cow<'a, JoinHashTable>,
    streamed: JoinInput<'a>,
    output: JoinOutput,
    build_matches: Option<BuildMatches>,
    hashes: Vec<u64>,
    /// The next match of each row of the batch. `row_index` selects the current row's entry.
    match_indexes: Vec<u32>,
    row_index: usize,
}

impl<'a> HashJoin<'a> {
    /// Creates the operator. Only a shuffled `table` can be the outer side of the join.
    pub(super) fn new(
        task: &mut Task,
        table: Cow<'a, JoinHashTable>,
        streamed: JoinInput<'a>,
        output: JoinOutput,
    ) -> Self {
        let build_matches = output.keeps_other_rows.then(|| BuildMatches {
            flags: vec![false; table.row_count() as usize],
            matched_count: 0,
            consumer: table.compute_stats().has_duplicate_keys().then(|| MatchedRowSet::new(task)),
            next_index: 0,
        });
        Self {
            table,
            streamed,
            output,
            build_matches,
            hashes: Vec::new(),
            match_indexes: Vec::new(),
            row_index: 0,
        }
    }

    /// Joins the rows of the streamed batch until the output must pause.
    fn join_batch(&mut self, output_batch: &mut RowBatch) {
        let table = &*self.table;
        self.streamed.rows.consume_while(|row| {
            let match_index = &mut self.match_indexes[self.row_index];
            while *match_index != NO_ROW && !self.output.is_row_decided() {
                if self.output.should_pause(output_batch) {
                    return false;
                }
                if self.output.add_pair(UnsafeRow(row), table.get_row(*match_index), output_batch)
                    && let Some(BuildMatches { flags, matched_count, .. }) = &mut self.build_matches
                {
                    *matched_count += u64::from(!std::mem::replace(&mut flags[*match_index as usize], true));
                }
                *match_index = table.get_next_index(*match_index);
            }
            self.output.end_row(UnsafeRow(row), output_batch);
            self.row_index += 1;
            true
        });
    }

    fn emit_unmatched_build_rows(&mut self, output_batch: &mut RowBatch) {
        let Some(BuildMatches { flags, next_index, .. }) = &mut self.build_matches else { return };
        while !output_batch.is_full()
            && let Some(&has_match) = flags.get(*next_index as usize)
        {
            if !has_match {
                self.output.emit_unmatched_candidate(self.table.get_row(*next_index), output_batch);
            }
            *next_index += 1;
        }
        self.output.drain_queue();
    }
}

impl BatchOperator for HashJoin<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        while output_batch.is_empty() {
            let JoinInput { rows, key, .. } = &mut self.streamed;
            if rows.is_batch_consumed() {
                if !rows.next_batch(task).await? {
                    self.emit_unmatched_build_rows(output_batch);
                    break;
                }
                task.advance_clock(CostKind::HashLookup, measure_batch(rows.batch()))?;
                self.table.probe_batch(rows.batch(), key, &mut self.hashes, &mut self.match_indexes);
                self.row_index = 0;
            }
            self.join_batch(output_batch);
            self.output.record_rejections(task)?;
        }
        if let Some(BuildMatches { consumer: Some(consumer), matched_count, .. }) = &mut self.build_matches {
            consumer.grow_to(task, *matched_count).await?;
        }
        let JoinInput { rows, key, .. } = &self.streamed;
        let hot_key = (!rows.is_batch_consumed()).then(|| (key, rows.current_record()));
        self.output
            .end_batch(task, output_batch, || hot_key.map(|(key, row)| key.format_values(UnsafeRow(row))))
            .await
    }
}
