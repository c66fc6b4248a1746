//! The bounds of a global sort, as keys of the histogram.

use super::{ColumnDomain, KeyedRows};
use crate::engine::model::statistics::{replay_range_bounds, sample_range_widths};
use crate::plan::stage::{PhysicalOperator, PlanNode};
use crate::row::expression::SortOrder;
use crate::row::{RangeSampler, UnsafeRow};

const MAX_REPLAYED_PARTITION_COUNT: u32 = 500;

impl KeyedRows {
    /// The last key of every partition but the last. `root` computes these rows.
    pub fn sample_range_bounds(
        &self,
        root: &PlanNode,
        column: usize,
        partition_count: u32,
        sampler: RangeSampler,
    ) -> Vec<i64> {
        if self.buckets.is_empty() {
            return Vec::new();
        }
        if matches!(&root.operator, PhysicalOperator::Scan { columns, .. } if columns[column] == 0)
            && matches!(self.columns[column].domain, ColumnDomain::Integers(_))
            && partition_count <= MAX_REPLAYED_PARTITION_COUNT
            && let Some(bounds) =
                replay_range_bounds(root, &[SortOrder::ascending(column)], partition_count, sampler)
        {
            let keys = bounds.iter().map(|bound| UnsafeRow(bound));
            return keys.map(|key| if key.is_null(0) { -1 } else { key.get_long(0) }).collect();
        }
        let sample_count =
            (sampler.samples_per_input as f64 * f64::from(root.partition_count())).min(self.row_count());
        estimate_range_bounds(self, sample_count, partition_count.min(sample_count as u32))
    }
}

/// Quantiles with the sampling error of `sample_count` samples. No key is split, and after a hot key the
/// bounds advance by one sample each until they reach their target quantiles again.
fn estimate_range_bounds(statistics: &KeyedRows, sample_count: f64, partition_count: u32) -> Vec<i64> {
    let mut knots: Vec<_> =
        statistics.buckets.iter().flat_map(|bucket| [bucket.range.start, bucket.range.end]).collect();
    knots.sort_unstable();
    knots.dedup();
    let row_count = statistics.row_count();
    let fraction_below = |key: i64| {
        statistics
            .buckets
            .iter()
            .map(|bucket| bucket.row_count() * bucket.range.get_fraction_below(key))
            .sum::<f64>()
            / row_count
    };
    let fractions: Vec<_> = knots.iter().map(|&key| fraction_below(key)).collect();

    let widths = sample_range_widths(partition_count, sample_count, 0);
    let total = widths.iter().sum::<f64>();
    let (mut target, mut covered_fraction) = (0.0, 0.0);
    let mut bounds = Vec::new();
    for width in &widths[..widths.len().saturating_sub(1)] {
        target += width / total;
        let fraction = target.max(covered_fraction + 1.0 / sample_count);
        let Some(next_index) = Some(fractions.partition_point(|&fraction_below| fraction_below < fraction))
            .filter(|&next_index| next_index < knots.len())
        else {
            break;
        };
        let fraction_per_key = (fractions[next_index] - fractions[next_index - 1])
            / (knots[next_index] - knots[next_index - 1]) as f64;
        let key_count = ((fraction - fractions[next_index - 1]) / fraction_per_key).ceil();
        covered_fraction = fractions[next_index - 1] + key_count * fraction_per_key;
        bounds.push(knots[next_index - 1] + key_count as i64 - 1);
    }
    bounds
}
