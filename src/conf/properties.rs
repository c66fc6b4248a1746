//! `spark-defaults.conf`, which is a Java properties file, or a vendor's JSON form of it.

use std::path::Path;

use java_properties::{LineContent, PropertiesIter};

use super::{ConfEntry, is_spark_key, json_properties, limits};
use crate::diagnostic::{Diagnostic, Diagnostics, Source};
use crate::units::Count;

/// The settings of a properties file, in file order.
#[derive(Clone, Debug, Default)]
pub struct Properties {
    /// The entries whose keys start with `spark.`.
    pub entries: Vec<ConfEntry>,
    /// Keys that do not start with `spark.`, which `spark-submit` drops too.
    pub ignored_keys: Vec<String>,
}

impl Properties {
    /// Reads the file at `path` as `spark-submit` does, and rejects the lines that it would misread.
    pub fn read(path: &Path) -> Result<Self, Diagnostics> {
        let source = Source::read(path)?;
        if let Some(entries) = json_properties::parse_entries(&source)? {
            return Ok(Self { entries, ignored_keys: Vec::new() });
        }
        let text = &source.text;
        // Java ends a line at a lone carriage return too.
        let line_ends =
            text.match_indices(['\n', '\r']).filter(|&(offset, _)| !text[offset..].starts_with("\r\n"));
        let line_starts: Vec<usize> =
            std::iter::once(0).chain(line_ends.map(|(offset, _)| offset + 1)).collect();
        if line_starts.len() > limits::MAX_FILE_ENTRIES {
            let limit = Count(limits::MAX_FILE_ENTRIES as u64);
            return Err(
                Diagnostic::from(format!("{} is over the limit of {limit} lines", path.display())).into()
            );
        }
        let get_line = |line_number: usize| {
            let start = line_starts[line_number.clamp(1, line_starts.len()) - 1];
            (start, text[start..].split(['\n', '\r']).next().unwrap_or_default())
        };

        let mut properties = Self::default();
        let mut diagnostics = Diagnostics::default();
        for parse_result in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
            let line_number = parse_result
                .as_ref()
                .map_or_else(|error| error.line_number().unwrap_or(1), |line| line.line_number());
            let (start, line) = get_line(line_number);
            let find_span = |substring: &str| {
                let span =
                    line.rfind(substring).map_or(0..line.len(), |offset| offset..offset + substring.len());
                source.span(start + span.start..start + span.end)
            };
            match parse_result.map(|line| line.consume_content()) {
                Ok(LineContent::KVPair(key, value)) => {
                    let value = value.trim();
                    let entry = ConfEntry::new(&key, value, find_span(&key), find_span(value));
                    if key.chars().any(|character| {
                        !character.is_ascii_graphic() || character == ',' || character == ';'
                    }) && key.contains("spark.")
                    {
                        diagnostics.add(
                            &entry.key_span,
                            "this key contains a character that Spark does not accept as a separator\n\
                             help: type the line again, with a plain space before the value",
                        );
                    } else if is_spark_key(&key) {
                        properties.entries.push(entry);
                    } else if key.contains("spark.") || value.starts_with("spark.") {
                        diagnostics.add(
                            &entry.key_span,
                            format!(
                                "Spark would drop this line, since its key is `{key}`\n\
                                 help: write it as in `spark.executor.memory 4g`"
                            ),
                        );
                    } else {
                        properties.ignored_keys.push(key);
                    }
                }
                Ok(LineContent::Comment(_)) => {}
                // The library expands escapes in comments, which Java does not.
                Err(_) if line.trim_start().starts_with(['#', '!']) => {}
                Err(_) => diagnostics.add(
                    &find_span(line),
                    "`\\u` must be followed by four hex digits\nhelp: write a backslash as `\\\\`",
                ),
            }
        }
        diagnostics.into_result()?;
        Ok(properties)
    }
}
