//! HTTP downloads with a token, timeouts and retries. No error quotes a URL, a header or a response.

use std::fs::File;
use std::io::{self, Seek};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, thread};

use ureq::http::header::{AUTHORIZATION, LOCATION};
use ureq::http::{HeaderValue, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::eventlog::create_temp_file;
use crate::units::ByteSize;
use crate::{Error, Result};

/// The environment variable with the bearer token.
pub const TOKEN_VARIABLE: &str = "SPILLBENCH_HISTORY_TOKEN";
/// The environment variable with the seconds allowed for connecting, and for each read and write.
const TIMEOUT_VARIABLE: &str = "SPILLBENCH_HISTORY_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TIMEOUT_SECONDS: f64 = 86_400.0;
const MAX_REDIRECT_COUNT: usize = 10;
/// The delay before each retry after a transient error.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

/// The origin of the first URL that the process requests. No other origin receives the token.
static TOKEN_ORIGIN: OnceLock<Origin> = OnceLock::new();

#[derive(PartialEq)]
struct Origin {
    is_https: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn from_uri(uri: &Uri) -> Self {
        let is_https = uri.scheme_str() == Some("https");
        let host = uri.host().unwrap_or_default().to_ascii_lowercase();
        Self { is_https, host, port: uri.port_u16().unwrap_or(if is_https { 443 } else { 80 }) }
    }
}

enum RequestError {
    Status {
        status: StatusCode,
        is_token_origin: bool,
    },
    /// A redirect that is not followed, with the cause.
    Redirect(&'static str),
    Transport(ureq::Error),
}

impl From<ureq::Error> for RequestError {
    fn from(error: ureq::Error) -> Self {
        Self::Transport(error)
    }
}

impl RequestError {
    fn is_transient(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        match self {
            Self::Status { status, .. } => matches!(status.as_u16(), 429 | 502..=504),
            Self::Transport(ureq::Error::Io(error)) => {
                matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
            }
            Self::Redirect(_) | Self::Transport(_) => false,
        }
    }
}

pub struct HttpClient {
    agent: Agent,
    authorization: Option<HeaderValue>,
    timeout: Duration,
}

impl HttpClient {
    /// A client with the token and the timeout of the environment, which trusts the system's certificates.
    pub fn from_environment() -> Result<Self> {
        let timeout = read_timeout()?;
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is a much smaller build than aws-lc"
        )]
        let crypto_provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls_config = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto_provider)
            .build();
        let config = Agent::config_builder()
            .tls_config(tls_config)
            .user_agent(concat!("spillbench/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // ureq would keep the token on a redirect to another port, so `send_request` follows redirects.
            .max_redirects(0)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout))
            .build();
        Ok(Self { agent: config.new_agent(), authorization: read_authorization()?, timeout })
    }

    /// Downloads at most `max_bytes` from `url` to an anonymous file. `subject` names it in error messages.
    pub fn download(&self, url: &str, subject: &str, max_bytes: u64) -> Result<File> {
        let mut delays = RETRY_DELAYS.into_iter();
        loop {
            let mut file = create_temp_file()?;
            let result = self.send_request(url).and_then(|body| {
                let mut reader = body.into_with_config().limit(max_bytes).reader();
                Ok(io::copy(&mut reader, &mut file).and_then(|_| file.rewind()).map_err(ureq::Error::from)?)
            });
            let Err(error) = result else { return Ok(file) };
            match delays.next().filter(|_| error.is_transient()) {
                Some(delay) => thread::sleep(delay),
                None => return Err(self.convert_error(error, subject)),
            }
        }
    }

    fn send_request(&self, url: &str) -> Result<Body, RequestError> {
        let mut uri: Uri = url.parse().map_err(|_| ureq::Error::BadUri(String::new()))?;
        let token_origin = TOKEN_ORIGIN.get_or_init(|| Origin::from_uri(&uri));
        // Stays false after another origin, so that it cannot select a request that carries the token.
        let mut is_token_origin = true;
        for _ in 0..=MAX_REDIRECT_COUNT {
            is_token_origin &= Origin::from_uri(&uri) == *token_origin;
            let mut request = self.agent.get(&uri);
            if let Some(authorization) = self.authorization.as_ref().filter(|_| is_token_origin) {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = request.call()?;
            let status = response.status();
            match response.headers().get(LOCATION) {
                _ if status.is_success() => return Ok(response.into_body()),
                Some(location) if status.is_redirection() => uri = resolve_redirect(&uri, location)?,
                _ => return Err(RequestError::Status { status, is_token_origin }),
            }
        }
        Err(RequestError::Redirect("redirects in a loop"))
    }

    fn convert_error(&self, error: RequestError, subject: &str) -> Error {
        let format_message = |cause: &str, help: &str| format!("cannot get {subject}: {cause}\nhelp: {help}");
        let (cause, help) = match error {
            RequestError::Status { status, is_token_origin } => {
                let help = match status.as_u16() {
                    401 | 403 if self.authorization.is_none() => format!("set {TOKEN_VARIABLE}"),
                    401 | 403 if is_token_origin => format!("check that {TOKEN_VARIABLE} is valid and may view the application"),
                    401 | 403 => "the token is sent only to the origin of the first URL; pass the URL that needs it".to_owned(),
                    404 => "check the application id, and that the URL is the History Server's".to_owned(),
                    _ => "check the History Server's own log, and try again".to_owned(),
                };
                let message = format_message(&format!("the server answered {status}"), &help);
                return if matches!(status.as_u16(), 401 | 403 | 404) { Error::Input(message) } else { Error::Failed(message) };
            }
            RequestError::Redirect(cause) => (format!("the server {cause}"), "pass the URL that a browser ends at".to_owned()),
            RequestError::Transport(ureq::Error::Timeout(_)) => (
                format!("the server sent nothing for {} s", self.timeout.as_secs_f64()),
                format!("set {TIMEOUT_VARIABLE} to more seconds"),
            ),
            RequestError::Transport(ureq::Error::BodyExceedsLimit(max_bytes)) => (
                format!("the response is over the limit of {}", ByteSize(max_bytes)),
                "copy the logs from spark.eventLog.dir".to_owned(),
            ),
            RequestError::Transport(error) => (
                match error {
                    ureq::Error::Io(error) => error.to_string(),
                    ureq::Error::HostNotFound | ureq::Error::Rustls(_) | ureq::Error::Tls(_) => error.to_string(),
                    _ => "no valid HTTP response".to_owned(),
                },
                "check the URL's scheme, host and port; for a private certificate authority, set SSL_CERT_FILE".to_owned(),
            ),
        };
        Error::Failed(format_message(&cause, &help))
    }
}

fn resolve_redirect(base: &Uri, location: &HeaderValue) -> Result<Uri, RequestError> {
    let scheme = base.scheme_str().unwrap_or_default();
    let origin = format!("{scheme}://{}", base.authority().map_or("", |authority| authority.as_str()));
    let url = location.to_str().map(|location| match location.split(['/', '?']).next() {
        Some(prefix) if prefix.contains(':') => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{origin}{location}"),
        _ if location.starts_with('?') => format!("{origin}{}{location}", base.path()),
        _ => format!("{origin}{}/{location}", base.path().rsplit_once('/').unwrap_or_default().0),
    });
    let uri = url.ok().and_then(|url| url.parse::<Uri>().ok());
    match uri {
        Some(uri) if uri.scheme_str() == Some("https") || uri.scheme_str() == Some(scheme) => Ok(uri),
        Some(uri) if uri.scheme_str() == Some("http") => {
            Err(RequestError::Redirect("redirects from https to http"))
        }
        _ => Err(RequestError::Redirect("redirects to an invalid URL")),
    }
}

fn read_timeout() -> Result<Duration> {
    let Some(text) = env::var_os(TIMEOUT_VARIABLE) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok());
    seconds.filter(|seconds| (0.001..=MAX_TIMEOUT_SECONDS).contains(seconds)).map(Duration::from_secs_f64).ok_or_else(|| {
        Error::Input(format!(
            "{TIMEOUT_VARIABLE} must be from 0.001 to {MAX_TIMEOUT_SECONDS} seconds\nhelp: write a number, as in 120"
        ))
    })
}

/// The `Authorization` header. A token that starts with a scheme, such as `Basic `, is sent unchanged.
fn read_authorization() -> Result<Option<HeaderValue>> {
    let token = env::var_os(TOKEN_VARIABLE).unwrap_or_default();
    let text = match token.to_string_lossy().trim() {
        "" => return Ok(None),
        token if token.contains(' ') => token.to_owned(),
        token => format!("Bearer {token}"),
    };
    let mut value = HeaderValue::from_str(&text).ok().filter(|_| text.is_ascii()).ok_or_else(|| {
        Error::Input(format!("{TOKEN_VARIABLE} contains a control or non-ASCII character\nhelp: copy the token again, as one line"))
    })?;
    value.set_sensitive(true);
    Ok(Some(value))
}
