//! Compression ratios, measured by running the real codec on about one block of synthetic rows.
//!
//! Sorted keys compress better than unsorted ones, dense keys better than sparse ones, and long streams
//! better than short ones. One sample is measured and cached per `CompressionCacheKey`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::sample::{KeySampler, RowSynthesizer};
use super::{HistogramBucket, KeyedRows};
use crate::conf::Settings;
use crate::engine::model::pipeline::CompressionEstimator;
use crate::engine::model::statistics::{CacheBatchSize, RecordLayout, get_sample_block_bytes};
use crate::io::CompressionFormat;
use crate::row::{KeyField, RowKey, RowOrder, Schema};

/// Short streams are sampled up to this total size, and wide rows up to `MIN_SAMPLE_ROW_COUNT`.
const MIN_SAMPLE_BYTES: usize = 8 << 10;
const MIN_SAMPLE_ROW_COUNT: f64 = 16.0;
const MAX_SAMPLE_BYTES: f64 = (1 << 20) as f64;
const SAMPLED_RANGE_COUNT: f64 = 8.0;

/// The compression measurements of one stage.
#[derive(Default)]
pub struct CompressionCache {
    ratios: Mutex<HashMap<(usize, CompressionCacheKey), f64>>,
    batches: Mutex<HashMap<(usize, i32), CacheBatchSize>>,
}

/// The parameters of a stream's ratio, quantized in steps that change the ratio by about 1%.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct CompressionCacheKey {
    is_sorted: bool,
    length: i32,
    row_bytes: i32,
    key_gap: i32,
    distinct_ratio: i32,
    /// Capped at 64, above which the key count does not affect the ratio.
    key_count: i32,
    item_count: i32,
}

/// Estimates the compression of one operator's files in one task from synthetic samples.
pub struct KeyedCompression {
    pub cache: Arc<CompressionCache>,
    /// Identifies the operator within the stage.
    pub operator_id: usize,
    /// The operator's input, with the columns of its output if it groups.
    pub statistics: KeyedRows,
    pub layout: RecordLayout,
    pub is_sorted: bool,
    pub format: CompressionFormat,
}

impl CompressionEstimator for KeyedCompression {
    fn estimate_ratio(&self, fraction: f64) -> f64 {
        match &self.layout {
            _ if self.format == CompressionFormat::Uncompressed => 1.0,
            RecordLayout::HashPartitioned { keys, stream_count } => {
                self.estimate_hash_ratio(keys, *stream_count as f64, fraction)
            }
            RecordLayout::RangePartitioned { stream_count } => {
                self.estimate_range_ratio(*stream_count as f64, fraction)
            }
            _ => self.get_cached_ratio(&self.estimate_stream(fraction)),
        }
    }
}

impl KeyedCompression {
    fn get_cached_ratio(&self, stream: &KeyedRows) -> f64 {
        let (row_count, bytes) = (stream.row_count(), stream.total_bytes());
        if row_count <= 0.0 {
            return 1.0;
        }
        let compute_mean = |metric: &dyn Fn(&HistogramBucket) -> f64| {
            stream.buckets.iter().map(|bucket| bucket.row_count() * metric(bucket)).sum::<f64>() / row_count
        };
        let quantize =
            |value: f64, steps_per_doubling: f64| (libm::log2(value) * steps_per_doubling).round() as i32;
        let cache_key = CompressionCacheKey {
            is_sorted: self.is_sorted,
            length: quantize(
                bytes.clamp(
                    bytes / row_count,
                    2.0 * get_sample_block_bytes(self.format).max(bytes / row_count),
                ),
                3.0,
            ),
            row_bytes: quantize(bytes / row_count, 6.0),
            key_gap: compute_mean(&|bucket| {
                libm::log2(bucket.range.span() / bucket.distinct_key_count()).max(0.0)
            })
            .round() as i32,
            distinct_ratio: (compute_mean(&|bucket| 1.0 / bucket.rows_per_key()) * 10.0).round() as i32,
            key_count: quantize(
                stream.buckets.iter().map(HistogramBucket::distinct_key_count).sum::<f64>().clamp(1.0, 64.0),
                0.5,
            ),
            item_count: quantize(compute_mean(&|bucket| bucket.item_count), 2.0),
        };
        let mut ratios = self.cache.ratios.lock().unwrap_or_else(PoisonError::into_inner);
        *ratios.entry((self.operator_id, cache_key)).or_insert_with(|| self.measure_ratio(stream, row_count))
    }

    /// The rows of a typical stream, for layouts that are not partitioned by key.
    fn estimate_stream(&self, fraction: f64) -> KeyedRows {
        let select_bucket = |bucket| self.select_fraction(bucket, fraction);
        match self.layout {
            RecordLayout::Grouped(keys) if self.statistics.is_sorted => {
                self.statistics.map_buckets(select_bucket).group_rows(&Vec::from_iter(0..keys), 1.0)
            }
            RecordLayout::Grouped(keys) => self.statistics.group_rows(&Vec::from_iter(0..keys), fraction),
            RecordLayout::RoundRobin { stream_count } => {
                self.statistics.map_buckets(|bucket| bucket.sample_rows(fraction / stream_count as f64))
            }
            _ => self.statistics.map_buckets(select_bucket),
        }
    }

    /// A key with over twice the mean stream's bytes makes its stream much longer, so it is measured apart.
    fn estimate_hash_ratio(&self, keys: &[usize], stream_count: f64, fraction: f64) -> f64 {
        let statistics = self.statistics.map_buckets(|bucket| self.select_fraction(bucket, fraction));
        let bytes = statistics.total_bytes();
        let split_bucket = |bucket: &HistogramBucket| {
            bucket.split_by_columns(statistics.estimate_values_per_key(keys, bucket))
        };
        let (hot_buckets, other_buckets): (Vec<_>, _) = statistics.buckets.iter().partition(|bucket| {
            split_bucket(bucket).rows_per_key() * statistics.estimate_row_bytes(bucket) * stream_count
                > 2.0 * bytes
        });
        let hot_stream_count = hot_buckets
            .iter()
            .map(|bucket| split_bucket(bucket).distinct_key_count())
            .sum::<f64>()
            .clamp(1.0, stream_count);
        let stored_bytes = [(hot_buckets, hot_stream_count), (other_buckets, stream_count)].map(
            |(buckets, stream_count)| {
                let subset = statistics.with_buckets(buckets);
                let stream =
                    subset.map_buckets(|bucket| match statistics.estimate_values_per_key(keys, &bucket) {
                        1.0 => HistogramBucket { key_count: bucket.key_count / stream_count, ..bucket },
                        _ => bucket.sample_composite_keys(1.0 / stream_count),
                    });
                subset.total_bytes() * self.get_cached_ratio(&stream)
            },
        );
        if bytes > 0.0 { stored_bytes.iter().sum::<f64>() / bytes } else { 1.0 }
    }

    /// Each stream is a key range, and ranges of frequent keys compress better, so several are averaged.
    fn estimate_range_ratio(&self, stream_count: f64, fraction: f64) -> f64 {
        let statistics = self.statistics.map_buckets(|bucket| self.select_fraction(bucket, fraction));
        let range_count =
            if statistics.buckets.len() > 1 { stream_count.min(SAMPLED_RANGE_COUNT) } else { 1.0 };
        let ratios = (0..range_count as u32).map(|index| {
            let middle = (f64::from(index) + 0.5) / range_count;
            let stream = statistics.slice_rows(middle - 0.5 / stream_count, middle + 0.5 / stream_count);
            // No key is split.
            self.get_cached_ratio(&stream.map_buckets(|bucket| match stream.buckets.len() {
                1 => HistogramBucket { key_count: bucket.key_count.max(1.0), ..bucket },
                _ => bucket,
            }))
        });
        ratios.sum::<f64>() / range_count
    }

    /// A fraction of sorted rows is a range of complete keys. A fraction of unsorted rows is a sample.
    fn select_fraction(&self, bucket: HistogramBucket, fraction: f64) -> HistogramBucket {
        if self.statistics.is_sorted { bucket.take_prefix(fraction) } else { bucket.sample_rows(fraction) }
    }

    fn measure_ratio(&self, stream: &KeyedRows, row_count: f64) -> f64 {
        let mut keys = KeySampler::new(stream, self.is_sorted);
        let mut values = RowSynthesizer::default();
        let mut buffer = Vec::new();
        let (mut sampled_bytes, mut stored_bytes) = (0, 0);
        let row_bytes = stream.total_bytes() / row_count;
        let block_bytes = get_sample_block_bytes(self.format);
        let min_bytes = (MIN_SAMPLE_ROW_COUNT
            * stream
                .buckets
                .iter()
                .map(|bucket| stream.estimate_row_bytes(bucket))
                .fold(row_bytes, f64::min))
        .min(MAX_SAMPLE_BYTES);
        let max_stream_bytes = (min_bytes / block_bytes).ceil() * block_bytes;
        let is_complete_stream = row_count * row_bytes < 1.5 * max_stream_bytes;
        let all_columns = Vec::from_iter(0..stream.columns.len());
        let mut pending_count = 0.0;
        while sampled_bytes < MIN_SAMPLE_BYTES.max(min_bytes as usize) {
            buffer.clear();
            pending_count += row_count.max(1.0);
            let count = pending_count.floor();
            let mut written_count = 0.0;
            while let progress = if is_complete_stream {
                written_count / count
            } else {
                buffer.len() as f64 / max_stream_bytes
            } && progress < 1.0
            {
                let seed = keys.next_seed(progress);
                self.layout.write_record(
                    &all_columns,
                    &|columns| get_key_order(stream, columns),
                    &mut |columns, output| values.write_row(&stream.columns, columns, seed, output),
                    &mut buffer,
                );
                written_count += 1.0;
            }
            pending_count -= count;
            buffer.truncate(if is_complete_stream { buffer.len() } else { max_stream_bytes as usize });
            stored_bytes +=
                self.format.measure_compressed_size(&buffer).expect("compressing in memory cannot fail");
            sampled_bytes += buffer.len();
        }
        stored_bytes as f64 / sampled_bytes as f64
    }
}

/// The sort order by the histogram key, for a row of `columns`.
fn get_key_order(stream: &KeyedRows, columns: &[usize]) -> Option<RowOrder> {
    let field = columns.iter().position(|&column| stream.columns[column].is_key())?;
    Some(RowOrder::RowKey(RowKey(vec![KeyField::ascending(
        field,
        stream.columns[columns[field]].get_scalar_type(),
    )])))
}

impl CompressionCache {
    /// Builds a full batch, because the choice of encoding depends on how often values repeat within one.
    pub fn measure_cache_batch(
        &self,
        operator_id: usize,
        rows: &KeyedRows,
        schema: &Schema,
        settings: &Settings,
    ) -> CacheBatchSize {
        let count = rows.row_count().round().min(settings.cache_batch_rows as f64);
        let mut batches = self.batches.lock().unwrap_or_else(PoisonError::into_inner);
        *batches.entry((operator_id, (libm::log2(count) * 8.0).round() as i32)).or_insert_with(|| {
            let mut keys = KeySampler::new(rows, rows.is_sorted);
            let mut values = RowSynthesizer::default();
            let all_columns = Vec::from_iter(0..schema.len());
            CacheBatchSize::measure(schema, settings, count, &mut |index, output| {
                values.write_row(&rows.columns, &all_columns, keys.next_seed(index as f64 / count), output)
            })
        })
    }
}
