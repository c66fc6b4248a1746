//! The formats in which synthetic rows are measured: the records of a file, and a batch of a cached table.

use crate::conf::Settings;
use crate::consumers::BlockWriter;
use crate::io::CompressionFormat;
use crate::row::columnar::ColumnBatchBuilder;
use crate::row::{RowOrder, Schema, UnsafeRow};

/// A zstd frame has no fixed block size. Its ratio converges by this length.
const FRAME_SAMPLE_BYTES: f64 = (128 << 10) as f64;

/// How a file stores each row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecordLayout {
    /// The row, in the stream of the partition that its key hashes to.
    HashPartitioned { keys: Vec<usize>, stream_count: u64 },
    /// The row, in the stream of its key's range.
    RangePartitioned { stream_count: u64 },
    /// The row, in streams that are assigned round-robin.
    RoundRobin { stream_count: u64 },
    /// The sort prefix of the key, then the row.
    Sorted,
    /// The row's hash as the prefix, then the row.
    HashSorted,
    /// An empty prefix, then the row.
    Buffered,
    /// The prefix, these columns as a key, and the row.
    KeyValue(Vec<usize>),
    /// One record per group of this many leading columns: the prefix, the key and the remaining columns.
    Grouped(usize),
}

impl RecordLayout {
    /// Appends the record of one row of `all_columns` to `output`. `write_row` appends some columns of it as
    /// an `UnsafeRow`, and `find_order` returns the sort order of such a row.
    pub(super) fn write_record(
        &self,
        all_columns: &[usize],
        find_order: &dyn Fn(&[usize]) -> Option<RowOrder>,
        write_row: &mut dyn FnMut(&[usize], &mut Vec<u8>),
        output: &mut Vec<u8>,
    ) {
        let (key, row) = match self {
            Self::KeyValue(key) => (&key[..], all_columns),
            Self::Grouped(keys) => all_columns.split_at(*keys),
            _ => (&[][..], all_columns),
        };
        let start = output.len();
        let has_prefix = !matches!(
            self,
            Self::HashPartitioned { .. } | Self::RangePartitioned { .. } | Self::RoundRobin { .. }
        );
        let body_offset = start + if has_prefix { 12 } else { 4 };
        output.resize(body_offset, 0);
        let mut row_offset = body_offset;
        if !key.is_empty() {
            row_offset += 4;
            output.resize(row_offset, 0);
            write_row(key, output);
            let length = (output.len() - row_offset) as u32;
            output[body_offset..row_offset].copy_from_slice(&length.to_le_bytes());
        }
        write_row(row, output);

        let length = (output.len() - body_offset) as u32;
        output[start..start + 4].copy_from_slice(&length.to_be_bytes());
        let order = match self {
            Self::HashSorted => Some(RowOrder::RowHash),
            Self::Sorted => find_order(row),
            Self::KeyValue(_) | Self::Grouped(_) => find_order(key),
            _ => None,
        };
        if let Some(order) = order {
            let prefix = order.compute_spill_prefix(UnsafeRow(&output[row_offset..]));
            output[start + 4..body_offset].copy_from_slice(&prefix.to_be_bytes());
        }
    }
}

/// The length of a stream beyond which its ratio in `format` does not change.
pub fn get_sample_block_bytes(format: CompressionFormat) -> f64 {
    match format {
        CompressionFormat::Lz4 { block_bytes } | CompressionFormat::Snappy { block_bytes } => {
            (block_bytes as f64).min(FRAME_SAMPLE_BYTES)
        }
        CompressionFormat::Uncompressed | CompressionFormat::Zstd { .. } => FRAME_SAMPLE_BYTES,
    }
}

/// One column batch of a cached table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CacheBatchSize {
    pub row_count: u64,
    /// Before the columns are encoded, as the planner's size estimate counts them.
    pub plain_bytes: u64,
    pub column_bytes: u64,
    pub serialized_bytes: u64,
}

impl CacheBatchSize {
    /// Encodes up to `row_count` rows of `schema`, each of which `write_row` appends, given its index.
    pub(super) fn measure(
        schema: &Schema,
        settings: &Settings,
        row_count: f64,
        write_row: &mut dyn FnMut(u64, &mut Vec<u8>),
    ) -> Self {
        let (mut builder, mut row) = (ColumnBatchBuilder::new(schema), Vec::new());
        while (builder.row_count() as f64) < row_count
            && !BlockWriter::is_batch_full(settings, builder.row_count(), builder.uncompressed_bytes())
        {
            row.clear();
            write_row(builder.row_count(), &mut row);
            builder.push(UnsafeRow(&row));
        }
        let (row_count, plain_bytes) = (builder.row_count(), builder.uncompressed_bytes());
        let encoded_batch = builder.finish(settings.cache_compressed);
        let serialized_size =
            CompressionFormat::new(settings, settings.rdd_compress).measure_compressed_size(&encoded_batch);
        let serialized_bytes = serialized_size.expect("compressing in memory cannot fail");
        Self { row_count, plain_bytes, column_bytes: encoded_batch.len() as u64, serialized_bytes }
    }
}
