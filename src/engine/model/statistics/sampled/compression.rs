//! Compression ratios, measured by running the real codec on synthetic blocks of a task's files.

use std::collections::BTreeMap;

use super::context::Context;
use super::relation::Relation;
use super::strata::sum_classes;
use super::synthesis::{FileShape, StreamKeys, Synthesizer};
use super::task::TaskSample;
use crate::conf::Settings;
use crate::engine::model::pipeline::CompressionEstimator;
use crate::engine::model::statistics::{CacheBatchSize, RecordLayout, get_sample_block_bytes};
use crate::io::CompressionFormat;
use crate::row::expression::SortOrder;
use crate::row::{KeyField, RowKey, RowOrder, Schema};

const BLOCK_COUNT: u32 = 8;
/// A block of wide rows has at least this many, unless they exceed the limit on its size.
const MIN_BLOCK_ROWS: f64 = 2.0;
const MAX_BLOCK_BYTES: f64 = (1 << 20) as f64;
/// A pinned key with this fraction of a task's rows has its own effect on the ratio.
const MIN_DOMINANT_FRACTION: f64 = 0.1;
const DOMINANT_FRACTION_STEPS: f64 = 8.0;
/// Sizes are quantized in steps that change a ratio by about 1%.
const STEPS_PER_DOUBLING: f64 = 2.0;

/// Estimates the compression of one operator's files in one task.
pub struct SampleCompression {
    pub sample: TaskSample,
    pub layout: RecordLayout,
    pub is_sorted: bool,
    pub format: CompressionFormat,
}

/// A [`FileShape`] with quantized numbers. A measurement depends only on this, so similar files share one.
#[derive(Debug)]
struct ShapeKey {
    order: Vec<SortOrder<usize>>,
    stream_keys: StreamKeys,
    stream_count: f64,
    row_count: f64,
    task_fraction: f64,
    input_fraction: f64,
    part_count: f64,
    /// The number of dominant pins, the rows of the largest, and their fraction of the task's rows.
    dominant_pins: (usize, f64, f64),
}

fn quantize(value: f64) -> f64 {
    libm::exp2((libm::log2(value) * STEPS_PER_DOUBLING).round() / STEPS_PER_DOUBLING)
}

impl TaskSample {
    /// A file with `fraction` of these rows. `None` if there are none.
    fn create_shape_key(&self, layout: &RecordLayout, is_sorted: bool, fraction: f64) -> Option<ShapeKey> {
        let selected_count = self.sum_selected_rows().count / self.selection.input_fraction;
        if selected_count.is_nan() || selected_count <= 0.0 || self.rows.total.count == 0 || fraction <= 0.0 {
            return None;
        }
        let sort_by = |columns: &[usize]| columns.iter().copied().map(SortOrder::ascending).collect();
        let (stream_keys, stream_count) = match layout {
            RecordLayout::HashPartitioned { keys, stream_count } => {
                (StreamKeys::Hash(keys.clone()), *stream_count)
            }
            RecordLayout::RangePartitioned { stream_count } => {
                (self.range_key.map_or(StreamKeys::None, StreamKeys::Range), *stream_count)
            }
            RecordLayout::RoundRobin { stream_count } => (StreamKeys::None, *stream_count),
            _ => (StreamKeys::None, 1),
        };
        let order = match layout {
            RecordLayout::KeyValue(keys) => sort_by(keys),
            RecordLayout::Grouped(key_count) => sort_by(&Vec::from_iter(0..*key_count)),
            _ if is_sorted => self.order.clone(),
            _ => Vec::new(),
        };
        let (mut row_fraction, mut input_fraction, mut part_count) = (fraction, fraction, 1.0);
        if let Some(growth) = &self.key_growth {
            row_fraction = growth.estimate_key_count(fraction) / growth.total_key_count();
            part_count = (row_fraction / fraction).max(1.0);
        } else if *layout == RecordLayout::Buffered {
            // The file is a part of one group, whose rows are as dense as in the whole input.
            (row_fraction, input_fraction) = (1.0, 1.0);
        }

        let strata = self.relation.get_size_strata(&self.context);
        let pin_counts =
            self.selection.pins.iter().filter_map(|pin| Some(sum_classes(strata.pinned.get(pin)?).count));
        let dominant_counts =
            Vec::from_iter(pin_counts.filter(|&count| count >= MIN_DOMINANT_FRACTION * selected_count));
        let dominant_fraction = dominant_counts.iter().sum::<f64>() / selected_count;
        Some(ShapeKey {
            order,
            stream_keys,
            stream_count: quantize(stream_count as f64).round(),
            row_count: quantize((self.rows.total.count as f64 * row_fraction).max(1.0)),
            task_fraction: quantize(selected_count / self.relation.row_count).min(1.0),
            input_fraction: quantize(input_fraction * self.selection.input_fraction).min(1.0),
            part_count: quantize(part_count),
            dominant_pins: (
                dominant_counts.len(),
                quantize(dominant_counts.iter().copied().fold(0.0, f64::max)),
                (dominant_fraction * DOMINANT_FRACTION_STEPS).round() / DOMINANT_FRACTION_STEPS,
            ),
        })
    }

    /// Builds a full batch of a cached table of `schema`.
    pub fn measure_cache_batch(&self, schema: &Schema, settings: &Settings) -> CacheBatchSize {
        let layout = RecordLayout::RoundRobin { stream_count: 1 };
        let Some(key) = self.create_shape_key(&layout, self.is_sorted, 1.0) else {
            return CacheBatchSize::default();
        };
        let max_row_count = settings.cache_batch_rows as f64;
        let mut synthesizer =
            Synthesizer::new(&self.context, &self.relation, key.to_shape(&self.context, &self.relation));
        let (rows, _) = synthesizer.synthesize_block(0.5, |_| max_row_count);
        let columns = self.relation.sample.list_columns();
        CacheBatchSize::measure(schema, settings, rows.len() as f64, &mut |index, output| {
            synthesizer.write_row(&rows[index as usize], &columns, output)
        })
    }
}

impl ShapeKey {
    fn to_shape(&self, context: &Context, relation: &Relation) -> FileShape {
        let strata = relation.get_size_strata(context);
        let pin_counts = BTreeMap::from_iter(
            strata.pinned.iter().map(|(&pin, classes)| (pin, sum_classes(classes).count)),
        );
        let (pin_count, largest_count, dominant_fraction) = self.dominant_pins;
        let mut dominant_pins =
            Vec::from_iter(pin_counts.iter().filter(|&(_, &count)| quantize(count) <= largest_count));
        dominant_pins.sort_by(|left, right| right.1.total_cmp(left.1));
        dominant_pins.truncate(pin_count);

        // The other pins that would dominate a task are in other tasks.
        let max_count = 1.5 * MIN_DOMINANT_FRACTION * self.task_fraction * relation.row_count;
        let find_stratum = |location: &u32| match pin_counts.get(location) {
            Some(_) if dominant_pins.iter().any(|(pin, _)| *pin == location) => 0,
            Some(&count) if count > max_count => 2,
            _ => 1,
        };
        let strata = Vec::from_iter(relation.sample.infos.iter().map(|info| find_stratum(&info.location)));
        let mut totals = [0.0; 3];
        relation.sample.infos.iter().zip(&strata).for_each(|(info, &stratum)| totals[stratum] += info.weight);
        // The last fraction leaves some rows with a weight even if the first two strata have none.
        let fractions = [dominant_fraction, 1.0 - dominant_fraction, 1e-9];
        let weights = relation
            .sample
            .infos
            .iter()
            .zip(strata)
            .map(|(info, stratum)| info.weight / totals[stratum] * f64::max(fractions[stratum], 1e-9));
        FileShape {
            weights: weights.collect(),
            row_count: self.row_count,
            task_fraction: self.task_fraction,
            input_fraction: self.input_fraction,
            order: self.order.clone(),
            stream_keys: self.stream_keys.clone(),
            stream_count: self.stream_count,
            part_count: self.part_count,
        }
    }
}

impl SampleCompression {
    fn measure_ratio(&self, key: &ShapeKey) -> f64 {
        let TaskSample { context, relation, .. } = &self.sample;
        let mut synthesizer = Synthesizer::new(context, relation, key.to_shape(context, relation));
        let (columns, block_bytes) = (relation.sample.list_columns(), get_sample_block_bytes(self.format));
        let find_order = |columns: &[usize]| {
            let SortOrder { column, descending, nulls_first } = *key.order.first()?;
            let values =
                Some(&relation.sample.columns[column]).filter(|values| values.get_summary().is_none())?;
            let field = KeyField::ascending(
                columns.iter().position(|&other| other == column)?,
                values.data_type.clone(),
            );
            Some(RowOrder::RowKey(RowKey(vec![KeyField { is_descending: descending, nulls_first, ..field }])))
        };
        let count_rows = |row_bytes: f64| {
            (block_bytes / row_bytes.max(8.0)).max(MIN_BLOCK_ROWS.min(MAX_BLOCK_BYTES / row_bytes))
        };
        let mut buffer = Vec::new();
        let ratios = (0..BLOCK_COUNT).map(|index| {
            let (rows, is_whole_stream) =
                synthesizer.synthesize_block((f64::from(index) + 0.5) / f64::from(BLOCK_COUNT), count_rows);
            buffer.clear();
            for row in &rows {
                self.layout.write_record(
                    &columns,
                    &find_order,
                    &mut |columns, output| synthesizer.write_row(row, columns, output),
                    &mut buffer,
                );
                if buffer.len() as f64 > MAX_BLOCK_BYTES {
                    break;
                }
            }
            if !is_whole_stream && buffer.len() as f64 > block_bytes {
                buffer.truncate(
                    ((buffer.len() as f64).min(MAX_BLOCK_BYTES) / block_bytes) as usize
                        * block_bytes as usize,
                );
            }
            self.format.measure_compressed_size(&buffer).expect("compressing in memory cannot fail") as f64
                / buffer.len() as f64
        });
        ratios.sum::<f64>() / f64::from(BLOCK_COUNT)
    }
}

impl CompressionEstimator for SampleCompression {
    fn estimate_ratio(&self, fraction: f64) -> f64 {
        let key = self.sample.create_shape_key(&self.layout, self.is_sorted, fraction.min(1.0));
        let Some(key) = key.filter(|_| self.format != CompressionFormat::Uncompressed) else { return 1.0 };
        let definition = format!("{key:?} {:?} {:?}", std::mem::discriminant(&self.layout), self.format);
        *self.sample.relation.get_derived(&self.sample.context, definition, || self.measure_ratio(&key))
    }
}
