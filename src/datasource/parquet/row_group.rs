//! The column chunks of one row group, and their decoder.

use std::sync::Arc;

use parquet::basic::{Compression, Type as Physical};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::statistics::Statistics;

use super::nested::{NestedDecoder, SlotLevels};
use super::pages::ColumnChunkDecoder;
use super::schema::{FieldKind, ParquetField};
use super::values::make_value_decoder;
use super::{BoundSchema, catch_parquet_errors};
use crate::Result;
use crate::datasource::{ColumnBatch, ColumnSize, DataFile, SelectedColumn};

const INVALID_FOOTER: &str = "its footer is inconsistent with its data";

/// The validated metadata of a row group.
pub struct RowGroup {
    pub midpoint_offset: u64,
    pub row_count: u64,
    /// One per leaf of the file's schema.
    pub chunks: Vec<ColumnChunk>,
}

/// What reading needs of a [`ColumnChunkMetaData`], which is several times larger.
pub struct ColumnChunk {
    start_offset: u64,
    has_dictionary: bool,
    compression: Compression,
    pub size: ColumnSize,
    pub may_have_nulls: bool,
}

impl ColumnChunk {
    /// `None` if the chunk is not within `file_length`.
    fn new(chunk: &ColumnChunkMetaData, file_length: u64) -> Option<Self> {
        let data_offset = chunk.data_page_offset();
        let dictionary_offset =
            chunk.dictionary_page_offset().filter(|&offset| 0 < offset && offset < data_offset);
        let start_offset = u64::try_from(dictionary_offset.unwrap_or(data_offset)).ok()?;
        let stored_bytes = u64::try_from(chunk.compressed_size()).ok()?;
        let count_bytes = |value_bytes: i64| chunk.num_values().saturating_mul(value_bytes);
        let decoded_bytes = match chunk.column_type() {
            Physical::BOOLEAN => count_bytes(1),
            Physical::INT32 | Physical::FLOAT => count_bytes(4),
            Physical::INT64 | Physical::INT96 | Physical::DOUBLE => count_bytes(8),
            Physical::FIXED_LEN_BYTE_ARRAY => count_bytes(chunk.column_descr().type_length().into()),
            Physical::BYTE_ARRAY => {
                chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size())
            }
        };
        let is_in_bounds =
            start_offset + stored_bytes <= file_length && chunk.dictionary_page_offset().unwrap_or(0) >= 0;
        is_in_bounds.then(|| Self {
            start_offset,
            has_dictionary: dictionary_offset.is_some(),
            compression: chunk.compression(),
            size: ColumnSize { stored_bytes, decoded_bytes: decoded_bytes.clamp(0, u32::MAX.into()) as u64 },
            may_have_nulls: chunk.statistics().and_then(Statistics::null_count_opt) != Some(0),
        })
    }
}

impl RowGroup {
    /// Validates `group` of a file of `file_length` bytes. The error is the cause.
    pub(super) fn new(
        group: &RowGroupMetaData,
        schema: &BoundSchema,
        file_length: u64,
    ) -> Result<Self, &'static str> {
        let chunks = group.columns().iter().map(|chunk| ColumnChunk::new(chunk, file_length));
        let chunks: Vec<_> = chunks.collect::<Option<_>>().ok_or(INVALID_FOOTER)?;
        let stored_bytes: u64 = chunks.iter().map(|chunk| chunk.size.stored_bytes).sum();
        let midpoint_offset = chunks.first().ok_or(INVALID_FOOTER)?.start_offset + stored_bytes / 2;
        let row_count = u32::try_from(group.num_rows())
            .ok()
            .filter(|_| midpoint_offset < file_length)
            .ok_or(INVALID_FOOTER)?;
        for leaf_index in schema.fields.iter().flatten().flat_map(ParquetField::list_leaves) {
            let has_valid_count = |chunk: &&ColumnChunkMetaData| {
                chunk.num_values() == group.num_rows() || chunk.column_descr().max_rep_level() > 0
            };
            let chunk = group.columns().get(leaf_index).filter(has_valid_count).ok_or(INVALID_FOOTER)?;
            if matches!(chunk.compression(), Compression::LZO | Compression::BROTLI(_)) {
                return Err("it is compressed with Brotli or LZO; write it with Snappy, zstd, gzip or LZ4");
            }
        }
        Ok(Self { midpoint_offset, row_count: row_count.into(), chunks })
    }
}

/// Reads one row group.
pub struct RowGroupDecoder<'a> {
    file: &'a DataFile,
    columns: Vec<ColumnDecoder>,
    remaining_row_count: u64,
}

enum ColumnDecoder {
    Primitive(Box<ColumnChunkDecoder>),
    Nested(NestedDecoder),
}

impl<'a> RowGroupDecoder<'a> {
    /// Opens `columns` of `group`, which is a row group of `file`.
    pub(super) fn new(
        file: &'a DataFile,
        group: &RowGroup,
        schema: &BoundSchema,
        columns: &[&SelectedColumn],
    ) -> Result<Self> {
        let shared_file = Arc::new(file.clone());
        let open_pages = |leaf_index: usize| {
            let chunk = &group.chunks[leaf_index];
            let metadata = ColumnChunkMetaData::builder(schema.descriptor.column(leaf_index))
                .set_compression(chunk.compression)
                .set_data_page_offset(chunk.start_offset as i64)
                .set_dictionary_page_offset(chunk.has_dictionary.then_some(chunk.start_offset as i64))
                .set_total_compressed_size(chunk.size.stored_bytes as i64)
                .build()?;
            SerializedPageReader::new(Arc::clone(&shared_file), &metadata, group.row_count as usize, None)
        };
        let open_column = |column: &&SelectedColumn| -> Result<ColumnDecoder, ParquetError> {
            let open_leaf = |leaf_index, stored_type| {
                let descriptor = schema.descriptor.column(leaf_index);
                Ok(make_value_decoder(
                    descriptor,
                    Box::new(open_pages(leaf_index)?),
                    stored_type,
                    column.cast,
                ))
            };
            Ok(match &schema.fields[column.schema_index] {
                None => ColumnDecoder::Nested(NestedDecoder::Missing),
                Some(ParquetField { kind: FieldKind::Leaf { leaf_index, stored_type, .. }, .. }) => {
                    let (descriptor, pages) =
                        (schema.descriptor.column(*leaf_index), open_pages(*leaf_index)?);
                    let decoder = ColumnChunkDecoder::new(descriptor, pages, *stored_type, column.cast);
                    ColumnDecoder::Primitive(Box::new(decoder))
                }
                Some(field) => ColumnDecoder::Nested(NestedDecoder::new(
                    field,
                    &column.data_type,
                    SlotLevels::default(),
                    &open_leaf,
                )?),
            })
        };
        let columns = catch_parquet_errors(file, || columns.iter().map(open_column).collect())?;
        Ok(Self { file, columns, remaining_row_count: group.row_count })
    }

    /// Decodes up to `max_row_count` rows, and returns their count. A missing column's batch stays empty.
    pub fn read_rows(&mut self, max_row_count: usize, cells: &mut [ColumnBatch]) -> Result<usize> {
        let row_count = self.remaining_row_count.min(max_row_count as u64) as usize;
        self.remaining_row_count -= row_count as u64;
        catch_parquet_errors(self.file, || {
            self.columns.iter_mut().zip(cells).try_for_each(|(decoder, cells)| match decoder {
                ColumnDecoder::Primitive(decoder) => decoder.read_rows(row_count, cells),
                ColumnDecoder::Nested(decoder) => decoder.read_column(row_count, cells),
            })
        })?;
        Ok(row_count)
    }
}
