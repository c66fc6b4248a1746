//! Finds and reads the event logs that an argument names: a path, `-`, or the URL of a History Server.

mod history_server;
mod http;
mod url;

use std::io;
use std::path::{Path, PathBuf};

use history_server::{HistoryServer, ServerLog};
use url::ServerUrl;

use crate::eventlog::{self, Application, DirectoryLog, StartCallback};
use crate::redact::NamePolicy;
use crate::{Error, Result};

const STDIN_LABEL: &str = "standard input";

/// The location of one application's log.
pub enum LogLocation {
    /// A file, an archive, or a directory with one log.
    Path(PathBuf),
    /// Some of the files of a directory.
    Directory(DirectoryLog),
    Stdin,
    Server(ServerLog),
}

/// The logs under some arguments.
#[derive(Default)]
pub struct LogListing {
    pub logs: Vec<LogLocation>,
    /// Whether an argument is a whole History Server, or a directory with several logs.
    pub has_collection: bool,
    /// The files in such directories that are not part of a log.
    pub other_file_count: usize,
}

/// Whether `argument` is `-`.
pub fn is_stdin(argument: &Path) -> bool {
    argument.as_os_str() == "-"
}

/// Whether `argument` starts with a scheme, such as `https://`.
pub fn is_url(argument: &Path) -> bool {
    let is_scheme = |text: &str| text.chars().all(|character| character.is_ascii_alphanumeric());
    argument.to_string_lossy().split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme))
}

/// Names `argument` in output. A URL can contain a host and secrets, so only its application id is kept.
pub fn format_label(argument: &Path) -> PathBuf {
    if is_url(argument) {
        let application = ServerUrl::parse(argument).ok().and_then(|url| url.application);
        return history_server::format_id(&application.unwrap_or_default().id).into();
    }
    if is_stdin(argument) { STDIN_LABEL.into() } else { argument.to_owned() }
}

/// Rejects `arguments` if they name standard input more than once.
pub fn check_stdin_count(arguments: &[PathBuf]) -> Result<()> {
    if arguments.iter().filter(|argument| is_stdin(argument)).count() > 1 {
        return Err(Error::Input(
            "`-` is given twice, and standard input can be read only once\nhelp: pass a file".to_owned(),
        ));
    }
    Ok(())
}

impl LogListing {
    /// Lists the logs under `arguments`, without reading them.
    pub fn new(arguments: &[PathBuf]) -> Result<Self> {
        check_stdin_count(arguments)?;
        let mut listing = Self::default();
        for argument in arguments {
            listing.add_argument(argument)?;
        }
        Ok(listing)
    }

    fn add_argument(&mut self, argument: &Path) -> Result<()> {
        if is_url(argument) {
            let url = ServerUrl::parse(argument)?;
            if url.application.is_none() {
                self.has_collection = true;
                let logs = HistoryServer::new(url.base)?.list_logs()?;
                self.logs.extend(logs.into_iter().map(LogLocation::Server));
                return Ok(());
            }
        } else if !is_stdin(argument) && !argument.exists() {
            // A mistyped argument is an error, where a damaged log is a row of a ranking.
            eventlog::open_source(argument)?;
        } else if !is_stdin(argument) && argument.is_dir() {
            let (logs, other_file_count) = eventlog::find_logs(argument)?;
            if logs.len() > 1 {
                self.has_collection = true;
                self.other_file_count += other_file_count;
                self.logs.extend(logs.into_iter().map(LogLocation::Directory));
                return Ok(());
            }
        }
        self.logs.push(LogLocation::from_argument(argument)?);
        Ok(())
    }
}

impl LogLocation {
    /// The one log that `argument` names.
    pub fn from_argument(argument: &Path) -> Result<Self> {
        if !is_url(argument) {
            return Ok(if is_stdin(argument) { Self::Stdin } else { Self::Path(argument.to_owned()) });
        }
        let url = ServerUrl::parse(argument)?;
        let application = url.application.ok_or_else(|| {
            Error::Input(
                "the URL names no application\n\
                 help: add /history/APPLICATION_ID to it; `spillbench inspect` lists the server's applications"
                    .to_owned(),
            )
        })?;
        HistoryServer::new(url.base)?.find_log(application).map(Self::Server)
    }

    /// The path, relative to its directory if it was found in one, or else the application id.
    pub fn format_name(&self) -> String {
        match self {
            Self::Directory(log) => log.name.display().to_string(),
            _ => self.format_label().display().to_string(),
        }
    }

    /// The subject of the reader's error messages.
    pub fn format_label(&self) -> PathBuf {
        match self {
            Self::Path(path) => path.clone(),
            Self::Directory(log) => log.get_path(),
            Self::Stdin => STDIN_LABEL.into(),
            Self::Server(log) => history_server::format_id(&log.id).into(),
        }
    }

    /// The unredacted name and the start time, if they are known without reading the log.
    pub fn get_listed_start(&self) -> Option<(&str, u64)> {
        let Self::Server(log) = self else { return None };
        log.start.as_ref().map(|(name, start_ms)| (name.as_str(), *start_ms))
    }

    /// Reads the log, downloading it if it is on a server.
    pub fn read(&self, name_policy: NamePolicy, on_start: StartCallback) -> Result<Application> {
        let label = self.format_label();
        let source = match self {
            Self::Path(path) => eventlog::open_source(path)?,
            Self::Directory(log) => log.to_source(),
            Self::Stdin => eventlog::open_stream(&label, io::stdin())?,
            Self::Server(log) => eventlog::open_file(&label, log.download()?)?,
        };
        let mut application = eventlog::read_source(&label, source, name_policy, on_start)?;
        if let Self::Server(ServerLog { attempt_count: attempt_count @ 2.., .. }) = self {
            application.gaps.insert(0, eventlog::format_attempt_gap(*attempt_count));
        }
        Ok(application)
    }
}
