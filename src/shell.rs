//! POSIX shell words: splitting a command without expanding or executing it, and quoting.

/// Splits `command` into words and removes their quotes, comments and line continuations. A substitution, or a
/// template's `{{ ... }}`, stays in its word as text. `None` if a quote or a substitution is not closed.
pub fn split_words(command: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut is_double_quoted = false;
    let mut rest = command;
    while let Some(character) = rest.chars().next() {
        let suffix = &rest[character.len_utf8()..];
        // The text that is appended to the word, and the unread part of the command.
        let (text, next) = match character {
            '\\' if suffix.starts_with(['\n', '\r']) => (None, suffix.trim_prefix('\r').trim_prefix('\n')),
            '\\' if !is_double_quoted || suffix.starts_with(['"', '\\', '$', '`']) => {
                let (escaped, next) = suffix.split_at(suffix.ceil_char_boundary(1));
                (Some(escaped), next)
            }
            '"' => {
                is_double_quoted = !is_double_quoted;
                (Some(""), suffix)
            }
            '\'' if !is_double_quoted => suffix.split_once('\'').map(|(text, next)| (Some(text), next))?,
            '#' if word.is_none() => (None, suffix.split_once('\n').map_or("", |(_, next)| next)),
            _ if character.is_whitespace() && !is_double_quoted => {
                words.extend(word.take());
                (None, suffix)
            }
            _ => {
                let (text, next) = rest.split_at(measure_literal(rest)?);
                (Some(text), next)
            }
        };
        if let Some(text) = text {
            word.get_or_insert_default().push_str(text);
        }
        rest = next;
    }
    words.extend(word);
    (!is_double_quoted).then_some(words)
}

/// The length in bytes of the substitution that starts `text`, or else of its first character.
fn measure_literal(text: &str) -> Option<usize> {
    let (open, close) = match text.as_bytes() {
        [b'`', ..] => return Some(text[1..].find('`')? + 2),
        [b'$', b'(', ..] => ('(', ')'),
        [b'$' | b'{', b'{', ..] => ('{', '}'),
        _ => return Some(text.ceil_char_boundary(1)),
    };
    let mut depth = 0;
    let (end, _) = text.match_indices([open, close]).find(|(_, bracket)| {
        depth += if bracket.starts_with(open) { 1 } else { -1 };
        depth == 0
    })?;
    Some(end + 1)
}

/// Returns `text` as one POSIX shell word, quoted only if it contains special characters.
pub fn quote_word(text: &str) -> String {
    let is_shell_safe = |character: char| character.is_ascii_alphanumeric() || "-_./,:+=".contains(character);
    // zsh expands a leading `=`.
    if !text.is_empty() && !text.starts_with('=') && text.chars().all(is_shell_safe) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
