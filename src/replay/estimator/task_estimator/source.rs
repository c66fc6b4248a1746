//! Estimates the sources of a task: scans and shuffle reads.

use super::{ImportedTaskEstimator, OperatorOutput, OperatorTotals, RowEstimate, TaskAssignment};
use crate::engine::model::pipeline::{EstimatedOperator, EstimatedPipeline};
use crate::row::FRAME_HEADER_BYTES;
use crate::scenario::imported::{ImportedOperator, ShuffleRead};

impl ImportedTaskEstimator<'_> {
    pub(super) fn estimate_shuffle_read(
        &self,
        task: &TaskAssignment,
        read: &ShuffleRead,
        map_fraction: f64,
        totals: OperatorTotals,
    ) -> OperatorOutput {
        let shuffle = read.stage.and_then(|stage| self.runner.shuffles.get(&stage));
        let scale = totals.growth;
        let (row_growth, byte_growth) =
            shuffle.map_or((scale, scale), |shuffle| (shuffle.row_growth, shuffle.byte_growth));
        let (mut weights, mut bytes, mut hot_total) = (Vec::new(), 0.0, 0.0);
        for &overlap in &task.overlaps {
            let (uniform_fraction, hot_fraction) = overlap.get_input_fractions(read);
            // A hot key's lists are one large row per map task, so its fraction applies to bytes and not to rows.
            let get_list_weight = || {
                let map_count = f64::from(shuffle.map_or(1, |shuffle| shuffle.map_count()));
                let hot_row_fraction = (map_count / read.rows[overlap.task_index].max(1) as f64)
                    .min(read.hot_share.get(overlap.task_index).copied().unwrap_or(0.0));
                overlap.fraction + hot_row_fraction * (f64::from(overlap.has_hot_key) - overlap.fraction)
            };
            let weight = if read.has_lists { get_list_weight() } else { uniform_fraction + hot_fraction };
            weights.push((overlap.task_index, weight));
            bytes += (uniform_fraction + hot_fraction) * read.bytes[overlap.task_index] as f64;
            hot_total += hot_fraction
                * if read.has_lists { &read.bytes } else { &read.rows }[overlap.task_index] as f64;
        }
        let compression_ratio = totals.input_total
            / (totals.output_row_count * (read.row_bytes + FRAME_HEADER_BYTES as f64)).max(1.0);
        let map_count = shuffle.map(|shuffle| shuffle.map_count());
        let mut estimate = RowEstimate::from_logged_rows(&read.rows, weights, compression_ratio);
        estimate.map_count = map_count;
        estimate.row_count = estimate.logged_row_count * row_growth * map_fraction;
        estimate.hot_fraction =
            hot_total / if read.has_lists { bytes } else { estimate.logged_row_count }.max(1.0);
        if read.has_lists && estimate.row_count >= 1.0 && bytes > 0.0 {
            let mean_row_bytes = totals.input_total / totals.output_row_count;
            estimate.row_size_factor =
                bytes / estimate.logged_row_count / mean_row_bytes * byte_growth / row_growth;
        }
        let rows = estimate.to_rows(read.row_bytes);
        let source = EstimatedOperator::Shuffle {
            record_count: rows.total.count,
            bytes: (bytes * byte_growth * map_fraction) as u64,
        };
        OperatorOutput { pipeline: EstimatedPipeline::new(rows, source), estimate }
    }

    pub(super) fn estimate_scan(
        &self,
        task: &TaskAssignment,
        row_counts: &[u64],
        row_bytes: f64,
        totals: OperatorTotals,
    ) -> OperatorOutput {
        let weights = task.overlaps.iter().map(|overlap| (overlap.task_index, overlap.fraction)).collect();
        let mut estimate = RowEstimate::from_logged_rows(row_counts, weights, self.branch.compression);
        let is_only_source = self.branch.operators.iter().all(|operator| operator.input_count() < 2);
        estimate.row_count =
            estimate.logged_row_count * if is_only_source { task.scan_growth } else { totals.growth };
        OperatorOutput {
            pipeline: EstimatedPipeline::new(estimate.to_rows(row_bytes), EstimatedOperator::Scan),
            estimate,
        }
    }
}

impl OperatorOutput {
    /// Records that the output of `operator` grows by `growth`. A join is estimated from one of its inputs, and
    /// is corrected here if it grows with the other.
    pub(super) fn apply_growth(mut self, operator: &ImportedOperator, growth: f64) -> Self {
        let factor = growth / std::mem::replace(&mut self.estimate.growth, growth);
        if operator.is_join() && factor != 1.0 {
            let row_bytes = self.mean_row_bytes();
            self.estimate.row_count *= factor;
            self.pipeline.rows = self.estimate.to_rows(row_bytes);
        }
        self
    }
}
