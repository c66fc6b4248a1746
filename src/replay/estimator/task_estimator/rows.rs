//! The estimate of the rows between two operators of a task.

use super::HOT_KEY_POSITION;
use crate::consumers::BufferOwner;
use crate::engine::model::pipeline::{
    CompressionModel, EstimatedPipeline, GroupRange, RowBufferEstimate, RowSizeDistribution,
};

/// The pipeline up to an operator, and the estimate of its output rows.
pub(super) struct OperatorOutput {
    pub pipeline: EstimatedPipeline,
    pub estimate: RowEstimate,
}

#[derive(Clone)]
pub(super) struct RowEstimate {
    pub row_count: f64,
    /// `(task_index, weight)` of each overlapped logged task. `logged_row_count` is weighted by these.
    pub weights: Vec<(usize, f64)>,
    pub logged_row_count: f64,
    /// The row size relative to the logged mean. It is 1 except for rows with lists.
    pub row_size_factor: f64,
    /// Stored bytes per raw byte in the input shuffle, or in the output shuffle if there is no input one.
    pub compression_ratio: f64,
    /// The fraction of the rows that have the hot key.
    pub hot_fraction: f64,
    /// The number of map outputs, if the rows come directly from a shuffle read.
    pub map_count: Option<u32>,
    /// The growth of the tables that `row_count` includes.
    pub growth: f64,
}

impl RowEstimate {
    /// Sets `logged_row_count` to the weighted sum of `row_counts`. The caller scales it to `row_count`.
    pub(super) fn from_logged_rows(
        row_counts: &[u64],
        weights: Vec<(usize, f64)>,
        compression_ratio: f64,
    ) -> Self {
        let mut estimate = Self {
            row_count: 0.0,
            weights,
            logged_row_count: 0.0,
            row_size_factor: 1.0,
            compression_ratio,
            hot_fraction: 0.0,
            map_count: None,
            growth: 1.0,
        };
        estimate.logged_row_count = estimate.sum_logged_rows(row_counts);
        estimate
    }

    pub(super) fn sum_logged_rows(&self, row_counts: &[u64]) -> f64 {
        self.weights.iter().map(|&(task_index, weight)| weight * row_counts[task_index] as f64).sum()
    }

    /// The estimate after an operator that emitted `row_counts` in the logged tasks.
    pub(super) fn apply_selectivity(&self, row_counts: &[u64]) -> Self {
        let logged_row_count = self.sum_logged_rows(row_counts);
        let row_count = if self.logged_row_count > 0.0 {
            self.row_count * logged_row_count / self.logged_row_count
        } else {
            logged_row_count
        };
        Self { row_count, logged_row_count, map_count: None, ..self.clone() }
    }

    pub(super) fn to_rows(&self, row_bytes: f64) -> RowSizeDistribution {
        let count = self.row_count.round();
        RowSizeDistribution::uniform(count as u64, (count * row_bytes * self.row_size_factor).round() as u64)
    }
}

impl OperatorOutput {
    /// The pipeline with its output resized to `row_bytes` per row.
    pub(super) fn into_pipeline(mut self, row_bytes: f64) -> EstimatedPipeline {
        self.pipeline.rows = self.estimate.to_rows(row_bytes);
        self.pipeline
    }

    pub(super) fn mean_row_bytes(&self) -> f64 {
        self.pipeline.rows.total.bytes as f64
            / self.pipeline.rows.total.count.max(1) as f64
            / self.estimate.row_size_factor
    }

    /// The input of an operator that buffers one key's rows at a time. The hot key has `fraction` of them.
    pub(super) fn into_window(
        self,
        row_bytes: f64,
        fraction: f64,
        owner: BufferOwner,
        compression_model: CompressionModel,
    ) -> RowBufferEstimate {
        let group_stats =
            RowEstimate { row_count: self.estimate.row_count * fraction, ..self.estimate.clone() }
                .to_rows(row_bytes)
                .total;
        let hot_group = GroupRange {
            group_count: 1,
            group_stats,
            start_fraction: (1.0 - fraction) * HOT_KEY_POSITION,
            key: None,
        };
        RowBufferEstimate {
            input: self.into_pipeline(row_bytes),
            owner,
            groups: Vec::from_iter((group_stats.bytes > 0).then_some(hot_group)),
            compression_model,
        }
    }
}
