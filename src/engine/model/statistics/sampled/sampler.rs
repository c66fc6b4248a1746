//! Reduces a stream of weighted rows to a sample of bounded size with the same total weight.

use super::column::Column;
use super::rows::Rows;
use crate::engine::model::statistics::random::get_equidistributed_value;

/// The rows that a large generated table is represented by.
pub const GENERATED_SAMPLE_ROWS: usize = 16 << 10;
/// The most rows that a relation retains, unless it is a union of independent ones.
pub const MAX_SAMPLE_ROWS: usize = 32 << 10;
/// A sample of wide rows has fewer.
pub const MAX_SAMPLE_BYTES: usize = 32 << 20;
const MAX_EXTENSION: usize = 32;
const MAX_RUN_ROWS: u32 = 16;
/// A row with more than this multiple of the mean weight is retained with a higher probability.
const HEAVY_ROW_FACTOR: f64 = 4.0;

/// Retains each row whose priority is below a rate, which falls whenever the sample is full.
pub struct RowSampler {
    max_row_count: usize,
    parts: Vec<Rows>,
    /// For each retained row, a uniform value and the factor on its probability.
    draws: Vec<(f64, f64)>,
    stored_bytes: usize,
    rate: f64,
    run_index: u64,
    total_weight: f64,
}

impl RowSampler {
    /// Creates a sampler that retains about `max_row_count` rows at most.
    pub fn new(max_row_count: usize) -> Self {
        let (parts, draws) = Default::default();
        Self { max_row_count, parts, draws, stored_bytes: 0, rate: 1.0, run_index: 0, total_weight: 0.0 }
    }

    /// The factor on the input that refills a sample of `row_count` rows. `None` if that is enough.
    pub fn compute_extension(row_count: usize) -> Option<usize> {
        Some((GENERATED_SAMPLE_ROWS / row_count.max(1)).min(MAX_EXTENSION)).filter(|&factor| factor >= 3)
    }

    /// Adds the next batch.
    pub fn add_rows(&mut self, rows: Rows) {
        let mut importances = Vec::from_iter(rows.infos.iter().map(|info| info.weight));
        self.total_weight += importances.iter().sum::<f64>();
        if rows.columns.iter().any(|column| column.get_summary().is_some()) {
            importances
                .iter_mut()
                .zip(rows.measure_rows())
                .for_each(|(importance, bytes)| *importance *= bytes);
        }
        let threshold = HEAVY_ROW_FACTOR * importances.iter().sum::<f64>() / rows.len() as f64;
        let mut indexes = Vec::new();
        for (row, importance) in (0u32..).zip(importances) {
            // The rows of one origin are retained together, since they are adjacent in a file.
            let is_sibling =
                row > 0 && rows.infos[row as usize].origin == rows.infos[row as usize - 1].origin;
            self.run_index += u64::from(!is_sibling || row.is_multiple_of(MAX_RUN_ROWS));
            let (value, factor) =
                (get_equidistributed_value(self.run_index), (importance / threshold).max(1.0));
            if value < self.rate * factor {
                indexes.push(row);
                self.draws.push((value, factor));
            }
        }
        if self.parts.is_empty() {
            self.parts.push(rows);
        } else if !indexes.is_empty() {
            // The copy releases the bytes of the other rows.
            let part = self.parts.push_mut(Rows::concat(&[rows.gather(&indexes)]));
            self.stored_bytes += part.columns.iter().map(Column::stored_bytes).sum::<usize>();
        }
        if self.draws.len() > 2 * self.max_row_count || self.stored_bytes > 2 * MAX_SAMPLE_BYTES {
            self.lower_rate((self.max_row_count as f64 / self.draws.len() as f64).min(0.5));
        }
    }

    fn lower_rate(&mut self, factor: f64) {
        self.rate *= factor;
        let rate = self.rate;
        let is_retained = |&(value, factor): &(f64, f64)| value < rate * factor;
        let mut draws = self.draws.iter();
        let thin_part = |part: &Rows| {
            let indexes = (0..part.len() as u32).filter(|_| draws.next().is_some_and(is_retained));
            part.gather(&Vec::from_iter(indexes))
        };
        let rows = Rows::concat(&Vec::from_iter(self.parts.iter().map(thin_part)));
        self.stored_bytes = rows.columns.iter().map(Column::stored_bytes).sum();
        self.parts = vec![rows];
        self.draws.retain(is_retained);
    }

    /// Returns the sample, and whether it has every row. At least one batch must have been added.
    pub fn finish(mut self) -> (Rows, bool) {
        if self.draws.len() > self.max_row_count {
            self.lower_rate(self.max_row_count as f64 / self.draws.len() as f64);
        }
        let mut rows =
            if self.parts.len() == 1 { self.parts.swap_remove(0) } else { Rows::concat(&self.parts) };
        if self.rate < 1.0 {
            for (info, (_, factor)) in rows.infos.iter_mut().zip(self.draws) {
                info.weight /= (self.rate * factor).min(1.0);
            }
            rows.normalize_weights(self.total_weight);
        }
        (rows, self.rate >= 1.0)
    }
}
