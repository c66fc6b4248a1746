//! The caches in a SQL plan: their positions among a stage's operators, and their partitioning.

use crate::calibration::{CACHED_BYTES_PER_ROW_BYTE, COMPRESSED_CACHE_FRACTION};
use crate::eventlog::{PlanFlag, StageAttempt};
use crate::metrics::OperatorKind;
use crate::replay::import::context::StepContext;
use crate::replay::import::operators::BranchBuilder;
use crate::scenario::imported::{CacheRead, CacheWrite, ImportedOperator};

impl BranchBuilder<'_> {
    /// Adds the `InMemoryTableScan` at `index`, and returns its output row count per task.
    /// `has_run_plan` is true if a task updated a metric of `cached_plan`.
    pub(in crate::replay::import) fn add_cache_scan(
        &mut self,
        index: usize,
        cached_plan: usize,
        has_run_plan: bool,
    ) -> Vec<u64> {
        // The replay decides for itself which blocks are lost, so a logged recomputation counts as a read.
        let computes_cache =
            |stage: &StageAttempt| stage.cache_accesses.iter().any(|access| access.is_computed);
        if has_run_plan
            && self
                .find_attempt()
                .is_none_or(|stage| stage.cache_accesses.is_empty() || computes_cache(stage))
        {
            let computed_rows = self.add_operator(cached_plan);
            // A task whose block an earlier `take` stored has rows only in the scan.
            let scanned_rows = self.count_output_rows(index, &computed_rows);
            let rows =
                Vec::from_iter(computed_rows.iter().zip(scanned_rows).map(|(&rows, other)| rows.max(other)));
            self.operators
                .extend((rows != computed_rows).then(|| ImportedOperator::Filter { rows: rows.clone() }));
            self.add_cache_write(cached_plan, &rows);
            return self.add_filter(index, rows);
        }
        let rows = self.add_scan(index);
        self.operators.push(ImportedOperator::CacheRead(CacheRead::default()));
        rows
    }

    /// If the operator at `index` is the root of a cached plan, adds the write of its `rows`.
    pub(in crate::replay::import) fn add_cache_write(&mut self, index: usize, rows: &[u64]) {
        let StepContext { tree, settings, .. } = self.context;
        if tree.get_parent(index).is_none_or(|parent| tree[parent].kind != OperatorKind::InMemoryTableScan) {
            return;
        }
        let mut accesses = self.find_attempt().into_iter().flat_map(|stage| &stage.cache_accesses);
        let is_compressed = settings.rdd_compress
            && !accesses.any(|access| access.is_computed && access.level.is_deserialized());
        let row_bytes = self.context.estimate_row_bytes(index)
            * CACHED_BYTES_PER_ROW_BYTE
            * if is_compressed { COMPRESSED_CACHE_FRACTION } else { 1.0 };
        self.operators.push(ImportedOperator::CacheWrite(CacheWrite {
            element_bytes: row_bytes * settings.cache_batch_rows as f64,
            bytes: rows.iter().map(|&row_count| (row_count as f64 * row_bytes) as u64).collect(),
            ..CacheWrite::default()
        }));
    }

    /// The stage attempt that ran the first successful task of the branch.
    fn find_attempt(&self) -> Option<&StageAttempt> {
        let task = std::ptr::from_ref(self.tasks.find_finished().next()?);
        self.context.step.stages.iter().find(|stage| stage.tasks.as_ptr_range().contains(&task))
    }
}

impl StepContext<'_> {
    /// Whether `exchange` is in a cached plan, at a position where AQE leaves its partitions as they are.
    pub(in crate::replay::import) fn keeps_cached_partitioning(&self, exchange: usize) -> bool {
        let tree = &self.tree;
        let (mut index, mut is_in_final_stage) = (exchange, true);
        while let Some(parent) = tree.get_parent(index) {
            if tree[parent].kind == OperatorKind::InMemoryTableScan {
                let is_adapted = [PlanFlag::CoalescedRead, PlanFlag::SkewedRead]
                    .iter()
                    .any(|&flag| self.has_read_flag(exchange, flag));
                let is_final_stage_kept = !self.settings.behavior().adapts_cached_partitioning && !is_adapted;
                return tree[index].kind != OperatorKind::AdaptiveSparkPlan
                    || is_in_final_stage && is_final_stage_kept;
            }
            is_in_final_stage &= !tree[parent].kind.is_exchange() && !tree[parent].kind.is_subquery();
            index = parent;
        }
        false
    }
}
