//! Event logs with a chosen id, name and start time, derived from the recorded ones.

use std::fs;
use std::io::{Cursor, Write};

use serde_json::Value;

/// 2027-01-01T03:00:00Z.
const FIRST_DAY_MS: u64 = 1_798_772_400_000;
const DAY_MS: u64 = 86_400_000;

/// A log in `tests/fixtures`, with the identity that it gets.
pub struct LogSpec<'a> {
    pub fixture: &'a str,
    pub id: &'a str,
    pub name: &'a str,
    /// The day of January 2027 on which it starts.
    pub day: u64,
}

impl<'a> LogSpec<'a> {
    /// A small application that succeeded.
    pub fn new(id: &'a str, name: &'a str, day: u64) -> Self {
        Self { fixture: "cases/logs/yarn.zstd", id, name, day }
    }

    pub fn get_start_ms(&self) -> u64 {
        FIRST_DAY_MS + (self.day - 1) * DAY_MS
    }

    pub fn to_text(&self) -> String {
        self.to_scaled_text(&[])
    }

    /// The log, with each number field that `factors` names multiplied by its factor.
    pub fn to_scaled_text(&self, factors: &[(&str, u64)]) -> String {
        let bytes =
            fs::read(format!("{}/tests/fixtures/{}", env!("CARGO_MANIFEST_DIR"), self.fixture)).unwrap();
        let text = String::from_utf8(zstd::decode_all(&bytes[..]).unwrap()).unwrap();
        let start_line = text.lines().find(|line| line.contains("SparkListenerApplicationStart")).unwrap();
        let logged_start_ms =
            serde_json::from_str::<Value>(start_line).unwrap()["Timestamp"].as_u64().unwrap();
        let start_event = serde_json::json!({
            "Event": "SparkListenerApplicationStart", "App Name": self.name, "App ID": self.id, "Timestamp": logged_start_ms,
        });
        let mut text = text.replace(start_line, &start_event.to_string());
        for field in ["Timestamp", "Submission Time", "Completion Time", "Launch Time", "Finish Time", "time"]
        {
            text = map_field(&text, field, |time_ms| {
                (time_ms + self.get_start_ms()).saturating_sub(logged_start_ms)
            });
        }
        factors.iter().fold(text, |text, &(field, factor)| map_field(&text, field, |number| number * factor))
    }
}

/// Replaces each integer value of the JSON field `field` in `text`.
fn map_field(text: &str, field: &str, map_value: impl Fn(u64) -> u64) -> String {
    let separator = format!("\"{field}\":");
    let parts = text.split(&separator).map(|part| {
        let suffix = part.trim_start_matches(|character: char| character.is_ascii_digit());
        part[..part.len() - suffix.len()]
            .parse()
            .map_or(part.to_owned(), |number| format!("{}{suffix}", map_value(number)))
    });
    Vec::from_iter(parts).join(&separator)
}

/// An archive of one file, as the History Server serves a log.
pub fn create_zip(name: &str, text: &str) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(text.as_bytes()).unwrap();
    archive.finish().unwrap().into_inner()
}
