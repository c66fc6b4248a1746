//! The History Server's REST API: the list of applications, and the download of a log.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::http::{HttpClient, TOKEN_VARIABLE};
use super::url::ApplicationRef;
use crate::redact::redact_application_id;
use crate::units::{GIB, MIB};
use crate::{Error, Result};

/// About 500,000 applications.
const MAX_JSON_BYTES: u64 = 256 * MIB;
const MAX_LOG_BYTES: u64 = 16 * GIB;
const ESCAPED_IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

pub struct HistoryServer {
    base_url: String,
    client: HttpClient,
}

/// One attempt of an application on a server.
pub struct ServerLog {
    server: Arc<HistoryServer>,
    pub(super) id: String,
    attempt_id: Option<String>,
    /// The number of attempts of which this is the last. 1 if the URL selects the attempt.
    pub(super) attempt_count: usize,
    /// The unredacted name and the start time, if the server was asked for them.
    pub(super) start: Option<(String, u64)>,
}

#[derive(Deserialize)]
struct ApplicationInfo {
    id: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    attempts: Vec<ApplicationAttemptInfo>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ApplicationAttemptInfo {
    attempt_id: Option<String>,
    /// Such as `2027-01-02T03:04:05.678GMT`.
    start_time: String,
}

impl ApplicationAttemptInfo {
    fn parse_start_ms(&self) -> Option<u64> {
        let start_time: jiff::Timestamp = self.start_time.replace("GMT", "Z").parse().ok()?;
        start_time.as_millisecond().try_into().ok()
    }
}

/// Returns the application id `id`, or a placeholder if output must not contain it.
pub fn format_id(id: &str) -> String {
    redact_application_id(id).unwrap_or_else(|| "application".to_owned())
}

impl HistoryServer {
    /// Makes no request.
    pub fn new(base_url: String) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { base_url, client: HttpClient::from_environment()? }))
    }

    /// The last attempt of each application.
    pub fn list_logs(self: Arc<Self>) -> Result<Vec<ServerLog>> {
        let applications: Vec<ApplicationInfo> = self.get_json(&[], "the list of applications")?;
        Ok(applications.into_iter().map(|application| self.select_last_attempt(application)).collect())
    }

    /// The attempt that `application` names, or else its last.
    pub fn find_log(self: Arc<Self>, application: ApplicationRef) -> Result<ServerLog> {
        let ApplicationRef { id, attempt_id } = application;
        if attempt_id.is_some() {
            return Ok(ServerLog { server: self, id, attempt_id, attempt_count: 1, start: None });
        }
        Ok(self.select_last_attempt(self.get_json(&[&id], &format_id(&id))?))
    }

    fn select_last_attempt(self: &Arc<Self>, application: ApplicationInfo) -> ServerLog {
        let ApplicationInfo { id, name, attempts } = application;
        // The server lists the last attempt first, so it wins a tie.
        let last_attempt = attempts.iter().rev().max_by_key(|attempt| attempt.parse_start_ms());
        ServerLog {
            server: Arc::clone(self),
            id,
            attempt_id: last_attempt.and_then(|attempt| attempt.attempt_id.clone()),
            attempt_count: attempts.len(),
            start: last_attempt.and_then(|attempt| Some((name, attempt.parse_start_ms()?))),
        }
    }

    /// Downloads the path `segments` under `/api/v1/applications`. `subject` names it in error messages.
    fn download(&self, segments: &[&str], subject: &str, max_bytes: u64) -> Result<File> {
        let path = String::from_iter(
            segments.iter().map(|segment| format!("/{}", utf8_percent_encode(segment, ESCAPED_IN_ID))),
        );
        self.client.download(&format!("{}/api/v1/applications{path}", self.base_url), subject, max_bytes)
    }

    fn get_json<T: DeserializeOwned>(&self, segments: &[&str], subject: &str) -> Result<T> {
        // The parser's error can quote the response, so it is dropped.
        serde_json::from_reader(BufReader::new(self.download(segments, subject, MAX_JSON_BYTES)?)).map_err(|_| {
            Error::Input(format!(
                "cannot get {subject}: the response is not the JSON of Spark's REST API\n\
                 help: check that the URL is a History Server's; if it shows a login page, set {TOKEN_VARIABLE}"
            ))
        })
    }
}

impl ServerLog {
    /// Downloads the zip archive of this attempt to an anonymous file.
    pub(super) fn download(&self) -> Result<File> {
        let segments = [Some(self.id.as_str()), self.attempt_id.as_deref(), Some("logs")];
        let subject = format!("the log of {}", format_id(&self.id));
        self.server.download(&Vec::from_iter(segments.into_iter().flatten()), &subject, MAX_LOG_BYTES)
    }
}
