//! Locates a range of a query in the text that it was read from: a TOML string, a SQL file or an argument.

use std::ops::Range;

use super::Override;
use crate::diagnostic::Span;

/// The span in the source of the bytes at `range` of the string value of `assignment`.
pub(super) fn locate_in_value(assignment: &Override, range: &Range<usize>) -> Span {
    let Span { source, range: value_range } = &assignment.value_span;
    let (raw_text, Some(value)) = (assignment.value_span.text(), assignment.value.as_str()) else {
        return assignment.value_span.clone();
    };
    let [start, end] = [range.start, range.end.max(range.start)].map(|offset| {
        let prefix = &value[..value.floor_char_boundary(offset)];
        let raw_offset = if raw_text.trim() == value {
            raw_text.len() - raw_text.trim_start().len() + prefix.len()
        } else {
            measure_toml_prefix(raw_text, prefix, offset == range.start)
        };
        value_range.start + raw_offset
    });
    source.span(start..end)
}

/// The length of the part of the quoted TOML string `raw_text` that decodes to `prefix`. If `is_start`, it
/// includes any line continuation after that.
fn measure_toml_prefix(raw_text: &str, prefix: &str, is_start: bool) -> usize {
    let has_escapes = raw_text.starts_with('"');
    let multi_line_text = raw_text.strip_prefix("\"\"\"").or_else(|| raw_text.strip_prefix("'''"));
    let mut remaining_text = match multi_line_text {
        Some(text) => text.trim_prefix('\r').trim_prefix('\n'),
        None => raw_text.trim_prefix(['"', '\'']),
    };
    let skip_continuations = |text: &mut &str| {
        while let Some(rest) =
            text.strip_prefix('\\').filter(|rest| has_escapes && rest.starts_with(char::is_whitespace))
        {
            *text = rest.trim_ascii_start();
        }
    };
    for character in prefix.chars() {
        skip_continuations(&mut remaining_text);
        let raw_length = match remaining_text.as_bytes() {
            [b'\\', b'x', ..] if has_escapes => 4,
            [b'\\', b'u', ..] if has_escapes => 6,
            [b'\\', b'U', ..] if has_escapes => 10,
            [b'\\', ..] if has_escapes => 2,
            [b'\r', b'\n', ..] if character == '\n' => 2,
            _ => character.len_utf8(),
        };
        remaining_text = remaining_text.get(raw_length..).unwrap_or_default();
    }
    if is_start {
        skip_continuations(&mut remaining_text);
    }
    raw_text.len() - remaining_text.len()
}
