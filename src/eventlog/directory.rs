//! Groups the files of a directory by application.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::files::{self, LogFileListing, LogSource};
use super::layout::{self, LogId};
use crate::Result;

/// The suffixes that Spark appends to a log's name.
const LOG_EXTENSIONS: [&str; 5] = ["zstd", "lz4", "snappy", "lzf", "inprogress"];
/// The prefixes of application ids, and of log directories.
const LOG_PREFIXES: [&str; 5] = ["app-", "application_", "local-", "spark-", "eventlog"];

/// The files of one application, with all its attempts, in a directory.
pub struct DirectoryLog {
    root: PathBuf,
    /// Relative to `root`.
    file_names: Vec<PathBuf>,
    /// The file or the subdirectory of the last attempt, relative to `root`.
    pub name: PathBuf,
}

impl DirectoryLog {
    /// The path of [`Self::name`].
    pub fn get_path(&self) -> PathBuf {
        self.root.join(&self.name)
    }

    /// Lists its files without opening them.
    pub fn to_source(&self) -> LogSource<'_> {
        LogSource::MultipleFiles(LogFileListing::new(&self.root, &self.file_names))
    }
}

/// The application to which a file belongs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum ApplicationKey {
    /// A damaged file or an archive, which is not combined with others. An archive also has the key that its
    /// log would have if it were extracted.
    File(PathBuf, Option<Box<ApplicationKey>>),
    Log(LogId),
    /// The id of a YARN application, whose attempts can be in different directories.
    Attempts(String),
}

struct LogFile {
    key: ApplicationKey,
    attempt: u32,
    /// The file itself, or the directory of a log that has several segments.
    log_name: PathBuf,
}

/// Returns the logs under `root`, damaged ones included, and the number of files that are not part of a log.
pub fn find_logs(root: &Path) -> Result<(Vec<DirectoryLog>, usize)> {
    let listing = files::list_directory(root)?;
    let names = Vec::from_iter((0..).map_while(|index| listing.get_name(index)));
    let mut log_files: Vec<_> =
        names.par_iter().filter_map(|&name| Some((classify_file(root, name)?, name))).collect();
    let other_file_count = names.len() - log_files.len();
    log_files.sort_by_key(|(file, name)| (file.attempt, *name));
    let mut logs = BTreeMap::new();
    for (file, name) in log_files {
        let log = logs.entry(file.key).or_insert_with(|| DirectoryLog {
            root: root.to_owned(),
            file_names: Vec::new(),
            name: PathBuf::new(),
        });
        log.file_names.push(name.to_owned());
        log.name = file.log_name;
    }
    let keys = BTreeSet::from_iter(logs.keys().cloned());
    logs.retain(|key, _| !matches!(key, ApplicationKey::File(_, Some(extracted_key)) if keys.contains(&**extracted_key)));
    Ok((logs.into_values().collect(), other_file_count))
}

/// Returns `None` if the file `name` is neither part of a log nor a damaged log.
fn classify_file(root: &Path, name: &Path) -> Option<LogFile> {
    let file_name = name.file_name()?.to_string_lossy();
    let create_separate_file = |extracted_key| LogFile {
        key: ApplicationKey::File(name.to_owned(), extracted_key),
        attempt: 0,
        log_name: name.to_owned(),
    };
    let (log, segment) = match layout::find_first_segment(&mut LogFileListing::new(root, &[name.to_owned()]))
    {
        Ok(Some(segment)) => segment,
        Ok(None) => return has_log_name(&file_name).then(|| create_separate_file(None)),
        Err(_) => return Some(create_separate_file(None)),
    };
    let is_databricks = layout::is_databricks_name(&file_name);
    let is_segment = is_databricks || file_name.starts_with("events_");
    let log_name = if is_segment && !log.directory.as_os_str().is_empty() {
        log.directory.clone()
    } else {
        name.to_owned()
    };
    let (key, attempt) = match layout::parse_attempt(&log) {
        Some((id, attempt)) => (ApplicationKey::Attempts(id.to_owned()), attempt),
        None => (ApplicationKey::Log(log), 0),
    };
    // Databricks can zip each segment. Any other archive contains a whole log.
    let is_whole_archive = segment.file_index > 0 && !is_databricks;
    Some(if is_whole_archive {
        create_separate_file(Some(Box::new(key)))
    } else {
        LogFile { key, attempt, log_name }
    })
}

fn has_log_name(file_name: &str) -> bool {
    match file_name.rsplit_once('.') {
        // The empty marker of a rolling log, which ends in `.inprogress` while its application runs.
        _ if file_name.starts_with("appstatus_") => false,
        Some((_, extension)) => LOG_EXTENSIONS.contains(&extension),
        // Databricks' active segment is empty after a rollover.
        None => file_name != "eventlog" && LOG_PREFIXES.iter().any(|prefix| file_name.starts_with(prefix)),
    }
}
