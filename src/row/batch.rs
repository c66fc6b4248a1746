//! Contiguous records, each prefixed with its big-endian length, as in Spark's shuffle files.

/// Size of a record's `u32` length prefix.
pub const FRAME_HEADER_BYTES: usize = 4;

/// Returns the record whose frame starts at `offset`, without its length prefix.
#[inline]
pub fn read_frame(bytes: &[u8], offset: usize) -> &[u8] {
    let (length, remaining_bytes) =
        bytes[offset..].split_first_chunk().expect("the frame has a length prefix");
    &remaining_bytes[..u32::from_be_bytes(*length) as usize]
}

/// A buffer of length-prefixed records: the unit of transfer between native operators.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RowBatch {
    bytes: Vec<u8>,
    record_count: usize,
}

impl RowBatch {
    /// Large enough to amortize per-batch overhead, small enough for several batches to fit in the CPU cache.
    pub const TARGET_BYTES: usize = 96 << 10;

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.record_count
    }

    /// Whether the batch has no rows.
    pub fn is_empty(&self) -> bool {
        self.record_count == 0
    }

    /// Whether the batch has reached its target size. Pushing to a full batch is still valid.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= Self::TARGET_BYTES
    }

    /// Total size of the records, excluding length prefixes.
    pub fn record_bytes(&self) -> usize {
        self.bytes.len() - self.record_count * FRAME_HEADER_BYTES
    }

    /// The records with their length prefixes, in shuffle file format.
    #[inline]
    pub fn as_framed_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Removes all records and retains the allocation.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.record_count = 0;
    }

    /// Appends a copy of `record` after its length prefix.
    #[inline(always)]
    pub fn push(&mut self, record: &[u8]) {
        self.bytes.extend_from_slice(&(record.len() as u32).to_be_bytes());
        self.bytes.extend_from_slice(record);
        self.record_count += 1;
    }

    /// Adds one record, whose bytes `write_record` appends to the buffer.
    #[inline]
    pub fn push_with(&mut self, write_record: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; FRAME_HEADER_BYTES]);
        write_record(&mut self.bytes);
        let length = (self.bytes.len() - start - FRAME_HEADER_BYTES) as u32;
        self.bytes[start..start + FRAME_HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
        self.record_count += 1;
    }

    /// Appends `total_bytes` zero bytes and returns them. The caller writes `record_count` frames into them.
    pub(super) fn push_zeroed(&mut self, record_count: usize, total_bytes: usize) -> &mut [u8] {
        let start = self.bytes.len();
        self.bytes.resize(start + total_bytes, 0);
        self.record_count += record_count;
        &mut self.bytes[start..]
    }

    /// Returns the number of additional records of `length` bytes that fill the batch.
    pub fn count_remaining_slots(&self, length: usize) -> usize {
        Self::TARGET_BYTES.saturating_sub(self.bytes.len()).div_ceil(FRAME_HEADER_BYTES + length)
    }

    /// Appends `copy_count` copies of `record` for the caller to overwrite column by column, which is
    /// several times faster than building each row.
    pub fn push_copies(&mut self, record: &[u8], copy_count: usize) -> RecordCopies<'_> {
        let start = self.bytes.len();
        let stride = FRAME_HEADER_BYTES + record.len();
        let end = start + copy_count * stride;
        if copy_count > 0 {
            self.push(record);
            self.record_count += copy_count - 1;
        }
        while self.bytes.len() < end {
            let missing_bytes = end - self.bytes.len();
            self.bytes.extend_from_within(start..self.bytes.len().min(start + missing_bytes));
        }
        RecordCopies { frames: &mut self.bytes[start..], stride }
    }

    /// Fills an empty batch from a stream of frames without copying. `read_more` appends the next bytes, or
    /// returns false at end of stream. `partial_frame` stores an incomplete trailing frame between calls.
    pub fn fill_from<E>(
        &mut self,
        partial_frame: &mut Vec<u8>,
        mut read_more: impl FnMut(&mut Vec<u8>) -> Result<bool, E>,
    ) -> Result<(), E> {
        self.bytes.append(partial_frame);
        let mut complete_bytes = 0;
        while complete_bytes < Self::TARGET_BYTES && read_more(&mut self.bytes)? {
            while let Some(length) = self.bytes[complete_bytes..].first_chunk()
                && let end = complete_bytes + FRAME_HEADER_BYTES + u32::from_be_bytes(*length) as usize
                && end <= self.bytes.len()
            {
                complete_bytes = end;
                self.record_count += 1;
            }
        }
        partial_frame.extend_from_slice(&self.bytes[complete_bytes..]);
        self.bytes.truncate(complete_bytes);
        Ok(())
    }

    /// Iterates over the records, without length prefixes.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.iter_frames().map(|frame| &frame[FRAME_HEADER_BYTES..])
    }

    /// A faster [`Self::iter`]. Returns `None` if the batch is empty or its records differ in length.
    #[inline]
    pub fn iter_fixed_length(&self) -> Option<impl Iterator<Item = &[u8]> + Clone> {
        let header: &[u8; FRAME_HEADER_BYTES] = self.bytes.first_chunk()?;
        let frames = self.bytes.chunks_exact(FRAME_HEADER_BYTES + u32::from_be_bytes(*header) as usize);
        (frames.len() == self.record_count
            && frames.remainder().is_empty()
            && frames.clone().all(|frame| frame.starts_with(header)))
        .then(|| frames.map(|frame| &frame[FRAME_HEADER_BYTES..]))
    }

    /// Iterates over the records, including length prefixes.
    #[inline]
    pub fn iter_frames(&self) -> impl Iterator<Item = &[u8]> {
        let mut remaining_bytes = self.bytes.as_slice();
        std::iter::from_fn(move || {
            let length = u32::from_be_bytes(*remaining_bytes.first_chunk()?) as usize;
            remaining_bytes.split_off(..FRAME_HEADER_BYTES + length)
        })
    }
}

/// A mutable view of equal-length records at the end of a batch.
pub struct RecordCopies<'a> {
    frames: &'a mut [u8],
    stride: usize,
}

impl RecordCopies<'_> {
    /// Iterates over the records, without length prefixes.
    #[inline]
    pub fn iter_records_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.frames.chunks_exact_mut(self.stride).map(|frame| &mut frame[FRAME_HEADER_BYTES..])
    }
}
