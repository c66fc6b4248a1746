//! Splits SQL text into tokens with byte ranges, by Spark's rules for comments and quotes.
//!
//! It accepts any text, since the Spark engine runs queries that the planner cannot parse.

use std::ops::Range;

/// The lexical class of a [`SqlToken`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SqlTokenKind {
    /// A keyword, or an identifier with or without backticks.
    Word,
    Number,
    /// A literal in single or double quotes.
    String,
    Comment,
    /// `/*+ ... */`.
    Hint,
    /// Any other character.
    Symbol,
}

/// One token of a query or script.
#[derive(Clone, Debug)]
pub(super) struct SqlToken<'a> {
    pub kind: SqlTokenKind,
    /// The source text, with any quotes.
    pub text: &'a str,
    pub range: Range<usize>,
}

impl SqlToken<'_> {
    /// The text without its enclosing quotes or backticks.
    pub fn unquote(&self) -> &str {
        self.text.trim_matches(['`', '\'', '"'])
    }
}

/// The tokens of `text`, without whitespace. An unclosed quote or comment extends to the end.
pub(super) fn tokenize_sql(text: &str) -> impl Iterator<Item = SqlToken<'_>> {
    let mut remaining_text = text;
    std::iter::from_fn(move || {
        remaining_text = remaining_text.trim_start();
        let start = text.len() - remaining_text.len();
        let (kind, length) = measure_token(remaining_text)?;
        let token_text;
        (token_text, remaining_text) = remaining_text.split_at(length);
        Some(SqlToken { kind, text: token_text, range: start..start + length })
    })
}

/// The kind and the length in bytes of the token at the start of `text`.
fn measure_token(text: &str) -> Option<(SqlTokenKind, usize)> {
    let is_word_character = |character: char| character.is_alphanumeric() || character == '_';
    let find_end = |is_end: &dyn Fn(char) -> bool| text.find(is_end).unwrap_or(text.len());
    let first_character = text.chars().next()?;
    Some(match text.as_bytes() {
        [b'-', b'-', ..] => (SqlTokenKind::Comment, find_end(&|character| "\r\n".contains(character))),
        [b'/', b'*', b'+', ..] => (SqlTokenKind::Hint, measure_comment(text.as_bytes())),
        [b'/', b'*', ..] => (SqlTokenKind::Comment, measure_comment(text.as_bytes())),
        [b'`', ..] => (SqlTokenKind::Word, measure_quoted(text.as_bytes(), false)),
        [b'\'' | b'"', ..] => (SqlTokenKind::String, measure_quoted(text.as_bytes(), true)),
        [b'r' | b'R', quoted_bytes @ ..] if matches!(quoted_bytes, [b'\'' | b'"', ..]) => {
            (SqlTokenKind::String, 1 + measure_quoted(quoted_bytes, false))
        }
        [b'0'..=b'9', ..] => {
            (SqlTokenKind::Number, find_end(&|character| !is_word_character(character) && character != '.'))
        }
        _ if is_word_character(first_character) => {
            (SqlTokenKind::Word, find_end(&|character| !is_word_character(character)))
        }
        _ => (SqlTokenKind::Symbol, first_character.len_utf8()),
    })
}

/// The length of the quoted text that `bytes` starts with.
fn measure_quoted(bytes: &[u8], has_escapes: bool) -> usize {
    let mut index = 1;
    while index < bytes.len() && bytes[index] != bytes[0] {
        index += 1 + usize::from(has_escapes && bytes[index] == b'\\');
    }
    bytes.len().min(index + 1)
}

/// The length of the bracketed comment that `bytes` starts with. Such comments nest.
fn measure_comment(bytes: &[u8]) -> usize {
    let mut depth = 1;
    let mut index = 2;
    while depth > 0 && index < bytes.len() {
        let (depth_change, length) = match bytes[index..] {
            [b'/', b'*', b'+', ..] => (0, 3),
            [b'/', b'*', ..] => (1, 2),
            [b'*', b'/', ..] => (-1, 2),
            _ => (0, 1),
        };
        depth += depth_change;
        index += length;
    }
    index
}

/// `text` without its trailing semicolons and comments. Spark's query parser rejects a semicolon.
pub(crate) fn trim_statement(text: &str) -> &str {
    let tokens = tokenize_sql(text).filter(|token| token.kind != SqlTokenKind::Comment && token.text != ";");
    &text[..tokens.last().map_or(0, |token| token.range.end)]
}

/// Whether the SQL `text` has the last part of the dotted `name` as an identifier, in any case.
pub(super) fn has_identifier(text: &str, name: &str) -> bool {
    let identifier = name.rsplit('.').next().unwrap_or(name);
    tokenize_sql(text).any(|token| {
        matches!(token.kind, SqlTokenKind::Word | SqlTokenKind::Number)
            && [name, identifier].iter().any(|name| token.unquote().eq_ignore_ascii_case(name))
    })
}
