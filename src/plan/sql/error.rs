//! Errors in a statement, and their conversion to byte ranges of its text.

use std::fmt::Display;
use std::ops::Range;

use sqlparser::ast::{Expr, Spanned};
use sqlparser::tokenizer::{Location as TokenLocation, Span, Token};

use super::parse::tokenize;
use crate::diagnostic::{Diagnostic, Location};
use crate::units::Count;

/// The help for a statement that Spark may accept.
pub const SPARK_HELP: &str = "`--engine spark` runs any query";

/// The result of analyzing a part of a statement.
pub type SqlResult<T> = Result<T, SqlError>;

/// An error at a span of the parser. An empty span stands for the whole statement.
pub struct SqlError {
    diagnostic: Box<Diagnostic>,
    span: Span,
    /// Whether `span` covers only the arguments of a call such as `cast(...)`.
    is_inside_call: bool,
}

impl SqlError {
    /// A mistake, which Spark rejects too.
    pub fn new(message: impl Into<String>, span: Span) -> Self {
        Self { diagnostic: Box::new(message.into().into()), span, is_inside_call: false }
    }

    /// A mistake in `expression`.
    pub fn in_expression(message: impl Into<String>, expression: &Expr) -> Self {
        let is_inside_call = matches!(
            expression,
            Expr::Cast { .. }
                | Expr::Extract { .. }
                | Expr::Ceil { .. }
                | Expr::Floor { .. }
                | Expr::Position { .. }
                | Expr::Substring { .. }
                | Expr::Trim { .. }
                | Expr::Overlay { .. }
                | Expr::Subquery(_)
                | Expr::Exists { .. }
        );
        Self { is_inside_call, ..Self::new(message, expression.span()) }
    }

    /// A `construct` that only Spark runs.
    pub fn unsupported(construct: impl Display, span: Span) -> Self {
        Self::new(format_unsupported(construct), span).with_help(SPARK_HELP)
    }

    /// A `construct` in `expression` that only Spark runs.
    pub fn unsupported_expression(construct: impl Display, expression: &Expr) -> Self {
        Self::in_expression(format_unsupported(construct), expression).with_help(SPARK_HELP)
    }

    /// A statement with more than `limit` of `items`.
    pub fn over_limit(items: &str, limit: usize, span: Span) -> Self {
        Self::new(format!("the query is over the limit of {} {items}", Count(limit as u64)), span)
            .with_help("simplify it, or run it with `--engine spark`")
    }

    /// Appends a line of help.
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.diagnostic.help.push(help.into());
        self
    }

    /// Suggests the closest of `choices` to `input`.
    pub fn with_suggestion<'a>(self, input: &str, choices: impl IntoIterator<Item = &'a str>) -> Self {
        Self { diagnostic: Box::new(self.diagnostic.with_suggestion(input, choices)), ..self }
    }

    /// Replaces the span.
    pub fn with_span(self, span: Span) -> Self {
        Self { span, is_inside_call: false, ..self }
    }

    /// Locates the error in `text`, as the query of step 0.
    pub fn into_diagnostic(self, text: &str) -> Diagnostic {
        let span = if self.span == Span::empty() {
            text.len() - text.trim_start().len()
                ..text.trim_end().len().max(text.len() - text.trim_start().len())
        } else {
            to_byte_range(
                text,
                balance_parentheses(text, self.span, self.is_inside_call).unwrap_or(self.span),
            )
        };
        self.diagnostic.with_location(Location::Query { step: 0, span })
    }
}

fn format_unsupported(construct: impl Display) -> String {
    format!("the native and model engines do not support {construct}")
}

/// The parser's spans omit parentheses and the names of some calls. Extends `span` to whole tokens that include them.
fn balance_parentheses(text: &str, span: Span, is_inside_call: bool) -> Option<Span> {
    let tokens = tokenize(text).ok()?;
    let mut first = tokens.iter().position(|token| token.span.end > span.start)?;
    let mut last = tokens.iter().rposition(|token| token.span.start < span.end)?.max(first);
    let get_depth_change = |index: usize| match tokens.get(index)?.token {
        Token::LParen => Some(1),
        Token::RParen => Some(-1),
        _ => Some(0),
    };
    if matches!(tokens[last].token, Token::Word(_)) && get_depth_change(last + 1) == Some(1) {
        last += 1;
    }
    let (mut depth, mut min_depth) = (0, 0);
    for index in first..=last {
        depth += get_depth_change(index)?;
        min_depth = depth.min(min_depth);
    }
    let mut unopened_count = i32::from(is_inside_call) - min_depth;
    let mut unclosed_count = depth + unopened_count;
    while unopened_count > 0 {
        first = first.checked_sub(1)?;
        unopened_count -= get_depth_change(first)?;
        if unopened_count == 0 && first > 0 && matches!(tokens[first - 1].token, Token::Word(_)) {
            first -= 1;
        }
    }
    while unclosed_count > 0 {
        last += 1;
        unclosed_count += get_depth_change(last)?;
    }
    Some(tokens[first].span.union(&tokens[last].span))
}

fn to_byte_range(text: &str, span: Span) -> Range<usize> {
    let to_offset = |location: TokenLocation| {
        let preceding_lines = text.split_inclusive('\n').take((location.line as usize).saturating_sub(1));
        let line_start: usize = preceding_lines.map(str::len).sum();
        let character = text[line_start..].char_indices().nth((location.column as usize).saturating_sub(1));
        character.map_or(text.len(), |(offset, _)| line_start + offset)
    };
    to_offset(span.start)..to_offset(span.end).max(to_offset(span.start))
}
