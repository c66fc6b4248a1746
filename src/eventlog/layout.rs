//! Selects and sorts the segments of one application's log in a directory or an archive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::codec::{ZIP_MAGIC, has_log_signature};
use super::files::{self, LogFileListing, LogSegment, LogSource};
use super::{NO_EVENTS_MESSAGE, create_input_error, wire};
use crate::Result;

const SUFFIXES: [&str; 9] =
    [".compact", ".inprogress", ".gz", ".zstd", ".zst", ".lz4", ".snappy", ".lzf", ".json"];

/// Whether `path` is a file with a log signature, or a directory that contains a log segment. Returns false
/// for a pipe, since reading would consume its data.
pub fn is_log(path: &Path) -> bool {
    if !path.is_dir() {
        let mut head = Vec::new();
        return path.is_file()
            && File::open(path).and_then(|file_name| file_name.take(256).read_to_end(&mut head)).is_ok()
            && has_log_signature(&head);
    }
    // A corrupt archive counts as a log, so that the reader reports the error.
    files::list_directory(path).is_ok_and(|mut files| !matches!(find_first_segment(&mut files), Ok(None)))
}

/// Returns the first of `files`, or of the archives among them, that is a log segment.
pub(super) fn find_first_segment(files: &mut LogFileListing) -> Result<Option<(LogId, SegmentFile)>> {
    for index in 0.. {
        let Some(name) = files.get_name(index).map(Path::to_owned) else { break };
        if let Some(segment) = classify_file(&name, index, &files.read_head(index)?) {
            return Ok(Some(segment));
        }
    }
    Ok(None)
}

/// Calls `read_segment` for each segment of `source` in order. Returns messages about missing segments.
pub fn for_each_segment(
    path: &Path,
    source: LogSource,
    mut read_segment: impl FnMut(LogSegment) -> Result<()>,
) -> Result<Vec<String>> {
    let mut files = match source {
        LogSource::SingleFile(segment) => return read_segment(segment).map(|()| Vec::new()),
        LogSource::MultipleFiles(files) => files,
    };
    let mut logs: BTreeMap<LogId, Vec<SegmentFile>> = BTreeMap::new();
    // The listing grows when `read_head` finds a nested archive.
    for index in 0.. {
        let Some(name) = files.get_name(index).map(Path::to_owned) else { break };
        if let Some((log, segment)) = classify_file(&name, index, &files.read_head(index)?) {
            logs.entry(log).or_default().push(segment);
        }
    }
    let mut gaps = Vec::new();
    let segments = select_log(logs, &mut gaps).map_err(|message| create_input_error(path, &message))?;
    for segment in sort_segments(segments, &mut gaps) {
        read_segment(files.open(segment.file_index)?)?;
    }
    Ok(gaps)
}

/// The key that groups the segments of one log.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LogId {
    pub directory: PathBuf,
    pub name: String,
}

/// The application id and the attempt number, if `log` is one attempt of a YARN application.
pub(super) fn parse_attempt(log: &LogId) -> Option<(&str, u32)> {
    let (application, attempt) = log.name.rsplit_once('_')?;
    // YARN's ids end in a number themselves, as in `application_1713000000000_0001`.
    let is_attempt = application.starts_with("application_") && application.matches('_').count() == 2;
    Some((application, attempt.parse().ok().filter(|_| is_attempt)?))
}

/// The message for an application of which only the last of `attempt_count` attempts is read.
pub fn format_attempt_gap(attempt_count: usize) -> String {
    format!("The application made {attempt_count} attempts, and only the last was read.")
}

/// Whether `name` is that of a Databricks segment: `eventlog`, or `eventlog-` and a date.
pub(super) fn is_databricks_name(name: &str) -> bool {
    let date = name.strip_prefix("eventlog-").and_then(|suffix| suffix.get(..10));
    name == "eventlog" || date.is_some_and(|date| date.parse::<jiff::civil::Date>().is_ok())
}

/// One segment. The field order defines the derived sort order, which is the read order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentFile {
    /// `None` if the layout does not number its segments.
    sequence_number: Option<u64>,
    /// Databricks' active `eventlog` file sorts after its dated segments.
    is_active: bool,
    is_compacted: bool,
    stem: String,
    is_in_progress: bool,
    pub file_index: usize,
}

/// Returns `None` if the file is not a log segment.
fn classify_file(path: &Path, index: usize, head: &[u8]) -> Option<(LogId, SegmentFile)> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut stem = &*file_name;
    while let Some(stripped_stem) = SUFFIXES.iter().find_map(|suffix| stem.strip_suffix(suffix)) {
        stem = stripped_stem;
    }
    let log_id =
        |name: &str| LogId { directory: path.parent().unwrap_or(path).to_owned(), name: name.to_owned() };
    let mut segment = SegmentFile {
        sequence_number: None,
        is_active: stem == "eventlog",
        is_compacted: file_name.ends_with(".compact"),
        stem: stem.to_owned(),
        is_in_progress: file_name.ends_with(".inprogress"),
        file_index: index,
    };
    let rolling_name = stem.strip_prefix("events_").and_then(|rest| rest.split_once('_'));
    if let Some((Ok(number), name)) = rolling_name.map(|(number, name)| (number.parse(), name))
        && !name.ends_with(".crc")
        && !head.starts_with(ZIP_MAGIC)
    {
        segment.sequence_number = Some(number);
        return Some((log_id(name), segment));
    }

    let first_line = head.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let header = serde_json::from_slice::<wire::Header>(first_line).unwrap_or_default();
    if header.event.is_empty() && !head.starts_with(br#"{"Event":"#) {
        return None;
    }
    segment.sequence_number = header.rollover.0;
    let log_id = match &*header.context {
        "" if is_databricks_name(stem) => log_id("eventlog"),
        "" => log_id(stem),
        context => log_id(&format!("context {context}")),
    };
    Some((log_id, segment))
}

/// Returns the segments of the only log, or of the last attempt of the only application.
fn select_log(
    logs: BTreeMap<LogId, Vec<SegmentFile>>,
    gaps: &mut Vec<String>,
) -> Result<Vec<SegmentFile>, String> {
    let log_count = logs.len();
    let first_log = logs.keys().next().ok_or(NO_EVENTS_MESSAGE)?;
    if log_count > 1 {
        let application = parse_attempt(first_log).map(|(application, _)| application);
        if application.is_none()
            || logs.keys().any(|log| parse_attempt(log).map(|parsed_id| parsed_id.0) != application)
        {
            return Err(format!(
                "contains {log_count} event logs\nhelp: pass one of them, or rank a directory of logs with `spillbench inspect`; \
                 unzip an archive first"
            ));
        }
        gaps.push(format_attempt_gap(log_count));
    }
    let last_log = logs.into_iter().max_by_key(|(log, _)| parse_attempt(log).map(|(_, attempt)| attempt));
    Ok(last_log.map(|(_, segments)| segments).unwrap_or_default())
}

fn sort_segments(mut segments: Vec<SegmentFile>, gaps: &mut Vec<String>) -> Vec<SegmentFile> {
    if segments.iter().any(|segment| segment.sequence_number.is_none()) {
        segments.iter_mut().for_each(|segment| segment.sequence_number = None);
    }
    segments.sort();
    if let Some(last_compacted_index) = segments.iter().rposition(|segment| segment.is_compacted) {
        segments.drain(..last_compacted_index);
        gaps.push("The History Server compacted it, which drops finished jobs.".to_owned());
    }
    // Drop a segment that was copied or decompressed next to its original.
    segments.dedup_by(|left, right| {
        left.sequence_number == right.sequence_number
            && (left.sequence_number.is_some() || left.stem == right.stem)
    });
    let count_skipped = |[previous, next]: &[SegmentFile; 2]| {
        Some(next.sequence_number?.checked_sub(previous.sequence_number?)?.saturating_sub(1))
    };
    let missing_count: u64 = segments.array_windows().filter_map(count_skipped).sum();
    if missing_count > 0 {
        gaps.push(format!("Missing log segments: {missing_count}."));
    }
    segments
}
