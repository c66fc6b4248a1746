//! The URLs of a History Server, as a browser or the REST API shows them.

use std::path::Path;

use ureq::http::Uri;

use super::http::TOKEN_VARIABLE;
use crate::{Error, Result};

/// A URL on a History Server, without its query and fragment.
pub struct ServerUrl {
    /// The scheme, the authority and any prefix of a proxy, without a trailing slash.
    pub base: String,
    /// `None` for the list of applications.
    pub application: Option<ApplicationRef>,
}

/// An application, and optionally one of its attempts.
#[derive(Default)]
pub struct ApplicationRef {
    pub id: String,
    pub attempt_id: Option<String>,
}

impl ServerUrl {
    /// Parses `BASE`, `BASE/history/ID[/ATTEMPT]/...` or `BASE/api/v1/applications[/ID[/ATTEMPT]]/...`.
    /// An error never quotes `argument`, which can contain a password.
    pub fn parse(argument: &Path) -> Result<Self> {
        let reject = |message: &str| Error::Input(message.to_owned());
        let text = argument.to_string_lossy();
        let (scheme, address) = text.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if !matches!(scheme.as_str(), "http" | "https") {
            return Err(reject(&format!(
                "{scheme}:// is not supported\n\
                 help: copy the logs to a local directory, pipe one to `-`, or pass the History Server's URL"
            )));
        }
        let address = address.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = address.split_once('/').unwrap_or((address, ""));
        if authority.contains('@') {
            return Err(reject(&format!(
                "the URL contains a user or a password\nhelp: remove it, and set {TOKEN_VARIABLE}"
            )));
        }
        let segments = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()));
        let is_id = |segment: &str| segment.contains(|character: char| character.is_ascii_digit());
        let split_at_route = |index: usize| match &segments[index..] {
            ["api", "v1", "applications", suffix @ ..] | ["api", "v1", suffix @ ..] => Some((index, suffix)),
            ["history", suffix @ ..] if suffix.first().is_some_and(|id| is_id(id)) => Some((index, suffix)),
            _ => None,
        };
        let (prefix_length, suffix) =
            (0..segments.len()).rev().find_map(split_at_route).unwrap_or((segments.len(), &[]));
        let prefix = String::from_iter(segments[..prefix_length].iter().flat_map(|segment| ["/", segment]));
        let base = format!("{scheme}://{authority}{prefix}");
        // `Uri` accepts any text as a port, and reports it as absent.
        let has_port = authority.rsplit(']').next().is_some_and(|suffix| suffix.contains(':'));
        if !base.parse::<Uri>().is_ok_and(|uri| uri.host().is_some() && uri.port().is_some() == has_port) {
            return Err(reject("the URL is not valid\nhelp: write it as in http://HOST:18080"));
        }
        let attempt_id =
            suffix.get(1).filter(|segment| segment.parse::<u32>().is_ok()).map(|&id| id.to_owned());
        let application = suffix.first().map(|&id| ApplicationRef { id: id.to_owned(), attempt_id });
        Ok(Self { base, application })
    }
}
