//! The bounds of a global sort. Spark takes them from a sample, so its partitions are uneven.

use super::random::SeededRng;
use crate::plan::stage::{PhysicalOperator, PlanNode};
use crate::row::expression::SortOrder;
use crate::row::{RangeSampler, RowGenerator, RowKey, compute_range_bounds};

/// Up to this many rows, the sample of a plain scan is drawn exactly as Spark draws it. That takes a
/// random number per row, but only the sampled rows are generated.
const MAX_REPLAYED_ROW_COUNT: u64 = 32_000_000;

/// The end of every partition but the last.
pub enum RangeBounds {
    /// Its last key in a histogram.
    Keys(Vec<i64>),
    /// The fraction of the rows up to it.
    Fractions(Vec<f64>),
}

impl RangeBounds {
    /// Duplicate keys can make it lower than requested.
    pub fn partition_count(&self) -> u32 {
        1 + match self {
            Self::Keys(keys) => keys.len() as u32,
            Self::Fractions(fractions) => fractions.len() as u32,
        }
    }
}

/// Spark's bounds, as rows of the columns of `order`. `None` unless `root` scans a generated table.
pub fn replay_range_bounds(
    root: &PlanNode,
    order: &[SortOrder<usize>],
    partition_count: u32,
    sampler: RangeSampler,
) -> Option<Vec<Vec<u8>>> {
    let PhysicalOperator::Scan { table, columns, .. } = &root.operator else { return None };
    if table.files.is_some() || table.buckets.is_some() || table.rows > MAX_REPLAYED_ROW_COUNT {
        return None;
    }
    let generator =
        RowGenerator::new(table, &Vec::from_iter(order.iter().map(|order| columns[order.column])));
    let reservoirs = (0..table.partitions).map(|input_index| {
        let (mut reservoir, row_ids) =
            (sampler.create_reservoir_sample(input_index), table.get_row_id_range(input_index));
        reservoir.add_generated_rows(row_ids.end - row_ids.start, |row, output| {
            generator.write_row(row_ids.start + row, output)
        });
        reservoir
    });
    let bound_key = RowKey::from_sort_order(&root.schema, order).to_projected();
    Some(compute_range_bounds(reservoirs.collect(), &bound_key, partition_count))
}

/// The relative sizes of range partitions whose bounds come from `sample_count` samples.
pub fn sample_range_widths(partition_count: u32, sample_count: f64, seed: u64) -> Vec<f64> {
    let mut random = SeededRng::new(seed);
    let deviation = (f64::from(partition_count) / sample_count).sqrt().min(0.25);
    (0..partition_count).map(|_| 1.0 + deviation * random.next_normal()).collect()
}
