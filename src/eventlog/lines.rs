//! Streams the lines of a log. While one batch is parsed on all cores, the next is decompressed.

use std::borrow::Cow;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::path::Path;

use rayon::prelude::*;

use super::codec::{self, ByteStream, ZIP_MAGIC};
use super::event::{self, ListenerEvent, MalformedLine};
use super::files::LogSegment;
use super::{NO_EVENTS_MESSAGE, create_input_error};
use crate::redact::NamePolicy;
use crate::units::{ByteSize, Count, GIB, MIB};
use crate::{Error, Result};

const BATCH_BYTES: u64 = 2 * MIB;
const LONG_LINE_BYTES: usize = 16 << 20;
/// Longer lines are skipped, as in the History Server.
const MAX_LINE_BYTES: usize = 256 << 20;
/// Real logs compress 10 to 100 times. A higher ratio than this is rejected above `EXPANSION_THRESHOLD_BYTES`.
const MAX_EXPANSION_RATIO: u64 = 1000;
const EXPANSION_THRESHOLD_BYTES: u64 = GIB;
/// A file with no event in this many bytes is rejected as not an event log.
const MAX_BYTES_WITHOUT_EVENT: u64 = 4 * MIB;
/// Each malformed line costs a failed parse, so the byte limits alone would take minutes to trigger.
const MAX_MALFORMED_LINES: u64 = 1_000_000;

type ParsedLine = Result<Option<Box<ListenerEvent>>, MalformedLine>;

/// Reads the segments of one log, and enforces the input limits across all of them.
pub struct LineReader<'a> {
    path: &'a Path,
    name_policy: NamePolicy,
    stored_bytes: u64,
    decompressed_bytes: u64,
    has_events: bool,
    is_stopped: bool,
    malformed_line_count: u64,
    overlong_line_count: u64,
    truncated_segment_count: u64,
}

impl<'a> LineReader<'a> {
    /// `path` is used only in error messages.
    pub fn new(path: &'a Path, name_policy: NamePolicy) -> Self {
        Self {
            path,
            name_policy,
            stored_bytes: 0,
            decompressed_bytes: 0,
            has_events: false,
            is_stopped: false,
            malformed_line_count: 0,
            overlong_line_count: 0,
            truncated_segment_count: 0,
        }
    }

    /// Passes each event of `segment` to `sink`, in order. Once `sink` breaks, no further batch is read, from
    /// this segment or a later one.
    pub fn read_segment(
        &mut self,
        segment: LogSegment,
        mut sink: impl FnMut(ListenerEvent) -> ControlFlow<()>,
    ) -> Result<()> {
        if self.is_stopped {
            return Ok(());
        }
        self.stored_bytes = self.stored_bytes.saturating_add(segment.stored_bytes);
        let mut batcher = match codec::decode(segment.stream) {
            Ok(stream) => LineBatcher::new(stream, MAX_LINE_BYTES),
            Err(error) => return self.record_truncation(error),
        };
        let name_policy = self.name_policy;
        let (mut batch, mut next_batch) = (Vec::new(), Vec::new());
        let mut parsed_lines: Vec<ParsedLine> = Vec::new();
        loop {
            let mut previous_lines = std::mem::take(&mut parsed_lines);
            let mut has_more = false;
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| parsed_lines = parse_lines(&batch, name_policy));
                for line in previous_lines.drain(..) {
                    self.has_events |= line.is_ok();
                    self.malformed_line_count += u64::from(line.is_err());
                    if let Ok(Some(event)) = line {
                        self.is_stopped |= sink(*event).is_break();
                    }
                }
                has_more = batcher.fill_batch(&mut next_batch);
            });
            let head = if next_batch.is_empty() { &batcher.pending_bytes } else { &next_batch };
            if let Some(message) = detect_unsupported_format(head).filter(|_| self.decompressed_bytes == 0) {
                return Err(create_input_error(self.path, message));
            }
            self.decompressed_bytes += std::mem::take(&mut batcher.read_bytes);
            self.check_limits(parsed_lines.iter().any(Result::is_ok))?;
            if self.is_stopped || (!has_more && parsed_lines.is_empty()) {
                break;
            }
            std::mem::swap(&mut batch, &mut next_batch);
        }
        self.overlong_line_count += batcher.overlong_line_count;
        batcher.read_error.map_or(Ok(()), |error| self.record_truncation(error))
    }

    /// A decoding error truncates the segment. An OS error is returned.
    fn record_truncation(&mut self, error: io::Error) -> Result<()> {
        self.truncated_segment_count += 1;
        if error.raw_os_error().is_some() { Err(Error::io("read", self.path)(error)) } else { Ok(()) }
    }

    fn check_limits(&mut self, has_events: bool) -> Result<()> {
        self.has_events |= has_events;
        if !self.has_events && self.decompressed_bytes > MAX_BYTES_WITHOUT_EVENT {
            return Err(create_input_error(self.path, NO_EVENTS_MESSAGE));
        }
        if self.malformed_line_count > MAX_MALFORMED_LINES {
            let message = format!(
                "has more than {} lines that are not events\nhelp: pass the unmodified event log",
                Count(MAX_MALFORMED_LINES)
            );
            return Err(create_input_error(self.path, &message));
        }
        if self.decompressed_bytes
            > EXPANSION_THRESHOLD_BYTES.max(self.stored_bytes.saturating_mul(MAX_EXPANSION_RATIO))
        {
            let message = format!(
                "decompresses to more than {MAX_EXPANSION_RATIO} times its size, the limit for an event log\n\
                 help: if you trust it, decompress it first"
            );
            return Err(create_input_error(self.path, &message));
        }
        Ok(())
    }

    /// One message for each kind of skipped input, with its count.
    pub fn format_gaps(&self) -> impl Iterator<Item = String> {
        let counts = [
            ("Truncated or corrupt files, read up to the error".to_owned(), self.truncated_segment_count),
            ("Malformed lines skipped".to_owned(), self.malformed_line_count),
            (format!("Lines over {} skipped", ByteSize(MAX_LINE_BYTES as u64)), self.overlong_line_count),
        ];
        counts
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(label, count)| format!("{label}: {}.", Count(count)))
    }
}

/// Returns an error message if `head` starts a format whose events would be read partially or not at all.
fn detect_unsupported_format(head: &[u8]) -> Option<&'static str> {
    if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") {
        return Some("is UTF-16 text, and Spark writes UTF-8\nhelp: copy the log again, as bytes");
    }
    let is_tar = head.get(257..262) == Some(b"ustar") && head[..257].contains(&0);
    (is_tar || head.starts_with(ZIP_MAGIC))
        .then_some("is a tar archive or a compressed zip\nhelp: extract it and pass the extracted log")
}

fn parse_lines(batch: &[u8], name_policy: NamePolicy) -> Vec<ParsedLine> {
    let mut start = 0;
    let lines = memchr::memchr_iter(b'\n', batch)
        .map(|end| batch[std::mem::replace(&mut start, end + 1)..end].trim_ascii());
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    // Old Spark versions wrote the platform's encoding. Strict validation runs first because it is faster.
    let decode_line =
        |line| str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::Borrowed);
    lines
        .par_iter()
        .map(|line| Ok(event::parse_event(&decode_line(line), name_policy)?.map(Box::new)))
        .collect()
}

/// Splits a stream into batches of complete lines.
struct LineBatcher<'a> {
    /// `None` after end of stream.
    stream: Option<ByteStream<'a>>,
    max_line_bytes: usize,
    /// The buffered prefix of an incomplete line.
    pending_bytes: Vec<u8>,
    is_in_overlong_line: bool,
    overlong_line_count: u64,
    read_bytes: u64,
    read_error: Option<io::Error>,
}

impl<'a> LineBatcher<'a> {
    fn new(stream: ByteStream<'a>, max_line_bytes: usize) -> Self {
        Self {
            stream: Some(stream),
            max_line_bytes,
            pending_bytes: Vec::new(),
            is_in_overlong_line: false,
            overlong_line_count: 0,
            read_bytes: 0,
            read_error: None,
        }
    }

    /// Replaces `batch` with zero or more complete lines. Returns false if the stream had already ended.
    fn fill_batch(&mut self, batch: &mut Vec<u8>) -> bool {
        batch.clear();
        let Some(stream) = &mut self.stream else { return false };
        let old_length = self.pending_bytes.len();
        // Reserve the maximum once: incremental growth would repeatedly copy a long line into new pages.
        let extra_capacity =
            if old_length < LONG_LINE_BYTES { 0 } else { self.max_line_bytes.saturating_sub(old_length) };
        self.pending_bytes.reserve(extra_capacity + BATCH_BYTES as usize);
        // After an error, the bytes read before it remain in the buffer.
        self.read_error = stream.take(BATCH_BYTES).read_to_end(&mut self.pending_bytes).err();
        let read_bytes = (self.pending_bytes.len() - old_length) as u64;
        self.read_bytes += read_bytes;

        let line_end =
            memchr::memchr(b'\n', &self.pending_bytes[old_length..]).map(|offset| old_length + offset);
        if self.is_in_overlong_line || line_end.unwrap_or(self.pending_bytes.len()) > self.max_line_bytes {
            self.overlong_line_count += u64::from(!self.is_in_overlong_line);
            self.is_in_overlong_line = line_end.is_none();
            self.pending_bytes.drain(..line_end.unwrap_or(self.pending_bytes.len()));
        }
        if let Some(last_newline) = line_end.and_then(|_| memchr::memrchr(b'\n', &self.pending_bytes)) {
            if last_newline < LONG_LINE_BYTES && self.pending_bytes.capacity() > self.max_line_bytes {
                // Retain the large buffer for the next long line.
                batch.extend_from_slice(&self.pending_bytes[..=last_newline]);
                self.pending_bytes.drain(..=last_newline);
            } else {
                std::mem::swap(batch, &mut self.pending_bytes);
                self.pending_bytes.extend(batch.drain(last_newline + 1..));
            }
        }
        if self.read_error.is_some() || read_bytes < BATCH_BYTES {
            self.stream = None;
            if event::is_complete_json(&self.pending_bytes) {
                batch.append(&mut self.pending_bytes);
                batch.push(b'\n');
            } else if !self.pending_bytes.trim_ascii().is_empty() {
                self.read_error.get_or_insert(io::ErrorKind::UnexpectedEof.into());
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joins_line_across_batches_up_to_max_line_bytes() {
        let limit = 5 << 20;
        for (length, overlong_count) in [(limit, 0), (limit + 1, 1), (2 * limit, 1)] {
            let text = format!("1\n{}\n2\n3", "x".repeat(length));
            let mut batcher = LineBatcher::new(Box::new(text.as_bytes()), limit);
            let (mut batch, mut output) = (Vec::new(), Vec::new());
            while batcher.fill_batch(&mut batch) {
                output.extend_from_slice(&batch);
            }
            let lengths: Vec<_> = str::from_utf8(&output).unwrap().split_whitespace().map(str::len).collect();
            assert_eq!(lengths, if overlong_count == 0 { vec![1, length, 1, 1] } else { vec![1, 1, 1] });
            assert_eq!(batcher.overlong_line_count, overlong_count);
        }
    }
}
