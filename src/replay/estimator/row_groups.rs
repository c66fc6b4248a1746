//! The row groups of a scan whose logged splits were smaller than them.
//!
//! A row group goes whole to the split that holds its midpoint. Logged tasks without rows show that the others
//! read one row group each, which no split size can divide.

use crate::scenario::imported::UnionBranch;

/// With more row groups per split than this, rows are spread evenly.
const MAX_GROUPS_PER_SPLIT: f64 = 4.0;

/// The boundaries of the row groups, as fractions of the scan's rows.
pub struct RowGroups {
    /// Ascending, from 0 to 1.
    boundaries: Vec<f64>,
    /// The list entry of a logged task that read no row.
    pub empty_task_index: usize,
}

impl RowGroups {
    /// The row groups of `scale` times the logged `row_counts`. `None` if they do not limit `split_count` splits.
    pub fn new(branch: &UnionBranch, row_counts: &[u64], scale: f64, split_count: usize) -> Option<Self> {
        let empty_task_index = row_counts.iter().position(|&row_count| row_count == 0)?;
        let logged_sizes = branch.iter_task_entries().map(|task_index| row_counts[task_index] as f64);
        let logged_sizes = Vec::from_iter(logged_sizes.filter(|&row_count| row_count > 0.0));
        let group_count = (logged_sizes.len() as f64 * scale).round().max(1.0);
        if logged_sizes.is_empty() || group_count > MAX_GROUPS_PER_SPLIT * split_count as f64 {
            return None;
        }
        let mut boundaries = vec![0.0];
        for row_count in logged_sizes.iter().cycle().take(group_count as usize) {
            boundaries.push(boundaries[boundaries.len() - 1] + row_count);
        }
        let total = boundaries[boundaries.len() - 1];
        boundaries.iter_mut().for_each(|boundary| *boundary /= total);
        Some(Self { boundaries, empty_task_index })
    }

    /// The boundary that is nearest to `position`, which is from 0 to 1.
    pub fn round_position(&self, position: f64) -> f64 {
        let index = self.boundaries.partition_point(|&boundary| boundary < position);
        let end_index = index.clamp(1, self.boundaries.len() - 1);
        let (start, end) = (self.boundaries[end_index - 1], self.boundaries[end_index]);
        if position <= start.midpoint(end) { start } else { end }
    }
}
