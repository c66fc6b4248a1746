//! Decodes the pages of one column chunk.
//!
//! The `parquet` crate decompresses every page, and decodes all except `PLAIN` strings or words without nulls.
//! Those dominate large files, and the crate's reader would update a reference count for each string.

use std::sync::mpsc::{Receiver, Sender, channel};

use bytes::{Buf, Bytes};
use parquet::basic::{Encoding, Type as Physical};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::Result;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::values::{MILLISECONDS, ValueDecoder, make_corruption_error, make_value_decoder};
use crate::datasource::{ColumnBatch, ColumnCast, DataFile, StoredType};

/// Decodes one top-level primitive column of one row group.
pub struct ColumnChunkDecoder {
    pages: SerializedPageReader<DataFile>,
    is_nullable: bool,
    is_text: bool,
    /// Forwards pages to `value_decoder`.
    page_sender: Sender<Page>,
    value_decoder: Box<dyn ValueDecoder>,
    /// Whether the values of a `PLAIN` page need no conversion.
    has_plain_fast_path: bool,
    /// The remaining bytes of the current page, if it takes the fast path.
    plain_page: Option<Bytes>,
    remaining_page_row_count: usize,
}

impl ColumnChunkDecoder {
    /// Creates the decoder of `pages`, which belong to the leaf that `descriptor` describes.
    pub fn new(
        descriptor: ColumnDescPtr,
        pages: SerializedPageReader<DataFile>,
        stored_type: StoredType,
        cast: ColumnCast,
    ) -> Self {
        let (page_sender, page_receiver) = channel();
        let page_reader = Box::new(ForwardedPageReader(page_receiver));
        let is_text = stored_type == StoredType::Text;
        let is_word = match (stored_type, cast) {
            (StoredType::Double, _) => cast == ColumnCast::Unchanged,
            (StoredType::UnsignedLong | MILLISECONDS, ColumnCast::Unchanged) => false,
            _ => descriptor.physical_type() == Physical::INT64,
        };
        Self {
            pages,
            is_nullable: descriptor.max_def_level() > 0,
            is_text,
            page_sender,
            value_decoder: make_value_decoder(descriptor, page_reader, stored_type, cast),
            has_plain_fast_path: is_text || is_word,
            plain_page: None,
            remaining_page_row_count: 0,
        }
    }

    /// Appends exactly `row_count` rows to `cells`, or fails.
    pub fn read_rows(&mut self, mut row_count: usize, cells: &mut ColumnBatch) -> Result<()> {
        while row_count > 0 {
            while self.remaining_page_row_count == 0 {
                self.load_next_page()?;
            }
            let value_count = row_count.min(self.remaining_page_row_count);
            let truncation_error =
                || make_corruption_error("a page has fewer values than its header declares");
            match &mut self.plain_page {
                Some(page) if self.is_text => {
                    decode_plain_text(page, value_count, cells).ok_or_else(truncation_error)?
                }
                Some(page) => decode_plain_longs(page, value_count, cells).ok_or_else(truncation_error)?,
                None => self.value_decoder.read_rows(value_count, cells)?,
            }
            row_count -= value_count;
            self.remaining_page_row_count -= value_count;
        }
        Ok(())
    }

    fn load_next_page(&mut self) -> Result<()> {
        let page = self
            .pages
            .get_next_page()?
            .ok_or_else(|| make_corruption_error("a column ends before its row group"))?;
        let is_dictionary = matches!(page, Page::DictionaryPage { .. });
        self.remaining_page_row_count = if is_dictionary { 0 } else { page.num_values() as usize };
        self.plain_page = self.get_plain_values(&page);
        if self.plain_page.is_none() && (is_dictionary || self.remaining_page_row_count > 0) {
            self.page_sender.send(page).expect("the value decoder owns the receiver");
        }
        Ok(())
    }

    fn get_plain_values(&self, page: &Page) -> Option<Bytes> {
        let level_bytes = match *page {
            _ if !self.has_plain_fast_path || page.encoding() != Encoding::PLAIN => return None,
            Page::DataPage { .. } if !self.is_nullable => 0,
            Page::DataPage { ref buf, num_values, def_level_encoding: Encoding::RLE, .. } => {
                Some(encode_non_null_levels(num_values)).filter(|levels| buf.starts_with(levels))?.len()
            }
            Page::DataPageV2 { num_nulls: 0, rep_levels_byte_len: 0, def_levels_byte_len, .. } => {
                def_levels_byte_len as usize
            }
            _ => return None,
        };
        (level_bytes <= page.buffer().len()).then(|| page.buffer().slice(level_bytes..))
    }
}

/// The RLE definition levels of a page without nulls: a 4-byte length, `row_count << 1` as a varint, and 1.
fn encode_non_null_levels(row_count: u32) -> Vec<u8> {
    let mut levels = vec![0; 4];
    let mut header = u64::from(row_count) << 1;
    while header >= 0x80 {
        levels.push(header as u8 | 0x80);
        header >>= 7;
    }
    levels.extend([header as u8, 1]);
    levels[0] = levels.len() as u8 - 4;
    levels
}

fn decode_plain_longs(page: &mut Bytes, value_count: usize, cells: &mut ColumnBatch) -> Option<()> {
    cells.words.extend(page.as_chunks().0.get(..value_count)?.iter().map(|&word| i64::from_le_bytes(word)));
    page.advance(8 * value_count);
    Some(())
}

/// Decodes length-prefixed strings. The prefixes are copied too, so that one `memcpy` covers all values.
fn decode_plain_text(page: &mut Bytes, value_count: usize, cells: &mut ColumnBatch) -> Option<()> {
    let bytes = &page[..];
    let base_offset = cells.text.len();
    let mut end = 0;
    cells.words.reserve(value_count);
    for _ in 0..value_count {
        let length = u32::from_le_bytes(*bytes.get(end..)?.first_chunk()?) as usize;
        cells.words.push(ColumnBatch::pack_span(base_offset + end + 4, length));
        end += 4 + length;
    }
    cells.text.extend_from_slice(bytes.get(..end)?);
    page.advance(end);
    Some(())
}

struct ForwardedPageReader(Receiver<Page>);

impl Iterator for ForwardedPageReader {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.try_recv().ok().map(Ok)
    }
}

/// Peeking and skipping are stubs: only readers of nested columns peek, and no row is skipped.
impl PageReader for ForwardedPageReader {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        self.next().transpose()
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        Ok(None)
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.get_next_page().map(drop)
    }
}
