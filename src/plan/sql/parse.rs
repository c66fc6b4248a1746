//! Parses one statement with `sqlparser`, adapting the tokens where its grammar differs from Spark's.

use std::cell::Cell;

use sqlparser::ast::{self, Expr, Ident, Value};
use sqlparser::dialect::{Dialect, SparkSqlDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer, Whitespace};

use super::error::{SPARK_HELP, SqlError, SqlResult};

const MAX_TEXT_BYTES: usize = 64 * 1024;
/// A subquery counts as two levels.
const MAX_NESTING_DEPTH: usize = 100;
/// A chain of operators is a tree of that depth, which is dropped recursively.
const MAX_OPERATOR_COUNT: usize = 2000;

/// A query, and the table that it is inserted into.
pub struct Statement {
    pub query: Box<ast::Query>,
    pub target: Option<InsertTarget>,
}

/// The target of `insert` or `create table ... as`.
pub struct InsertTarget {
    pub table: Ident,
    /// The dynamic partition columns.
    pub partition_columns: Vec<Ident>,
}

/// A clause that orders or partitions the result of a query.
///
/// Spark accepts them wherever it accepts `order by`, but the parser only before `having`. So each is rewritten as
/// items of an `order by`, after a placeholder that names the clause.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum OrderingClause {
    #[strum(serialize = "order by")]
    Order,
    #[strum(serialize = "distribute by")]
    Distribute,
    #[strum(serialize = "sort by")]
    Sort,
    #[strum(serialize = "cluster by")]
    Cluster,
}

impl OrderingClause {
    /// The clause that starts at `item` of an `order by`, if it is a placeholder for one.
    pub fn from_item(item: &Expr) -> Option<Self> {
        let Expr::Value(value) = item else { return None };
        let Value::Placeholder(name) = &value.value else { return None };
        name.parse().ok()
    }
}

/// The parts of Spark's grammar that the analyzer accepts or reports. It also counts operators.
#[derive(Debug, Default)]
struct StatementDialect {
    operator_count: Cell<usize>,
}

macro_rules! enable_features {
    ($($feature:ident),*) => { $(fn $feature(&self) -> bool { true })* };
}

impl Dialect for StatementDialect {
    enable_features!(
        supports_bang_not_operator,
        supports_comment_optimizer_hint,
        supports_cte_without_as,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_group_by_with_modifier,
        supports_lambda_functions,
        supports_long_type_as_bigint,
        supports_nested_comments,
        supports_order_by_all,
        supports_select_item_multi_column_alias,
        supports_select_wildcard_except,
        supports_string_literal_backslash_escape,
        supports_struct_literal,
        supports_window_clause_named_window_reference,
        supports_window_function_null_treatment_arg
    );

    fn is_delimited_identifier_start(&self, character: char) -> bool {
        SparkSqlDialect.is_delimited_identifier_start(character)
    }

    fn is_identifier_start(&self, character: char) -> bool {
        SparkSqlDialect.is_identifier_start(character)
    }

    fn is_identifier_part(&self, character: char) -> bool {
        SparkSqlDialect.is_identifier_part(character)
    }

    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        self.operator_count.update(|count| count + 1);
        if self.operator_count.get() > MAX_OPERATOR_COUNT {
            // The parser backtracks after every other error.
            return Some(Err(ParserError::RecursionLimitExceeded));
        }
        SparkSqlDialect.parse_infix(parser, left, precedence)
    }
}

/// Splits `text` into tokens, including whitespace and comments.
pub fn tokenize(text: &str) -> SqlResult<Vec<TokenWithSpan>> {
    Tokenizer::new(&StatementDialect::default(), text).tokenize_with_location().map_err(|error| {
        SqlError::new(format!("syntax error: {}", error.message), Span::new(error.location, error.location))
    })
}

/// Parses a query or an insert, with an optional trailing semicolon.
pub fn parse_statement(text: &str) -> SqlResult<Statement> {
    if text.len() > MAX_TEXT_BYTES {
        let start = Location::new(1, 1);
        return Err(SqlError::over_limit("bytes of text", MAX_TEXT_BYTES, Span::new(start, start)));
    }
    let mut tokens = rewrite_tokens(tokenize(text)?);
    let target = extract_target(&mut tokens)?;
    let query = run_parser(tokens, |parser| {
        let query = parser.parse_query()?;
        while parser.consume_token(&Token::SemiColon) {}
        parser.expect_token(&Token::EOF)?;
        Ok(query)
    })?;
    Ok(Statement { query, target })
}

/// Applies `parse` to `tokens`, and converts its error.
pub fn run_parser<T>(
    tokens: Vec<TokenWithSpan>,
    parse: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
) -> SqlResult<T> {
    let last_token = tokens.iter().rfind(|token| !matches!(token.token, Token::Whitespace(_)));
    let last_span = last_token.map_or(Span::empty(), |token| token.span);
    let dialect = StatementDialect::default();
    let mut parser =
        Parser::new(&dialect).with_recursion_limit(MAX_NESTING_DEPTH).with_tokens_with_locations(tokens);
    parse(&mut parser).map_err(|error| match error {
        ParserError::RecursionLimitExceeded if dialect.operator_count.get() > MAX_OPERATOR_COUNT => {
            SqlError::over_limit("scalar operators", MAX_OPERATOR_COUNT, parser.peek_token().span)
        }
        ParserError::RecursionLimitExceeded => {
            SqlError::over_limit("levels of nesting", MAX_NESTING_DEPTH, parser.peek_token().span)
        }
        ParserError::ParserError(message) | ParserError::TokenizerError(message) => {
            let (message, span) = split_location(&message).unwrap_or((&message, last_span));
            let message = message.replace("Expected:", "expected").replace("found:", "found");
            SqlError::new(format!("syntax error: {}", message.replace("EOF", "the end of the query")), span)
                .with_help(format!("if this is valid Spark SQL, {SPARK_HELP}"))
        }
    })
}

/// The parser reports a location only as the suffix ` at Line: 1, Column: 2` of its message.
fn split_location(message: &str) -> Option<(&str, Span)> {
    let (message, location) = message.rsplit_once(" at Line: ")?;
    let (line, column) = location.split_once(", Column: ")?;
    let start = Location::new(line.parse().ok()?, column.parse().ok()?);
    Some((message, Span::new(start, Location::new(start.line, start.column.checked_add(1)?))))
}

fn get_keyword(token: &TokenWithSpan) -> Keyword {
    if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword }
}

/// Drops whitespace and comments, gives each hint its position, joins a number with its type suffix, and rewrites
/// each [`OrderingClause`].
fn rewrite_tokens(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut output: Vec<TokenWithSpan> = Vec::new();
    // For each open parenthesis and the statement, whether it is inside an `order by`.
    let mut is_ordering = vec![false];
    for mut token in tokens {
        let previous_keyword = output.last().map_or(Keyword::NoKeyword, get_keyword);
        let keyword = get_keyword(&token);
        match &mut token.token {
            Token::Whitespace(Whitespace::MultiLineComment(comment)) if comment.starts_with('+') => {
                let Span { start, end } = token.span;
                *comment =
                    format!("+{} {} {} {} {}", start.line, start.column, end.line, end.column, &comment[1..]);
            }
            Token::Whitespace(_) => continue,
            Token::LParen => is_ordering.push(false),
            Token::RParen if is_ordering.len() > 1 => is_ordering.truncate(is_ordering.len() - 1),
            Token::Word(word)
                if let Some(TokenWithSpan { token: Token::Number(digits, false), span }) =
                    output.last_mut()
                    && span.end == token.span.start =>
            {
                digits.push_str(&word.value);
                span.end = token.span.end;
                continue;
            }
            _ if keyword == Keyword::BY => {
                let clause = match previous_keyword {
                    Keyword::ORDER => Some(OrderingClause::Order),
                    Keyword::DISTRIBUTE => Some(OrderingClause::Distribute),
                    Keyword::SORT => Some(OrderingClause::Sort),
                    Keyword::CLUSTER => Some(OrderingClause::Cluster),
                    _ => None,
                };
                let is_continued =
                    is_ordering.last_mut().is_some_and(|flag| std::mem::replace(flag, clause.is_some()));
                if let Some(clause) = clause.filter(|clause| *clause != OrderingClause::Order || is_continued)
                {
                    let span = output.pop().map_or(token.span, |previous| previous.span.union(&token.span));
                    let prefix = match is_continued {
                        true => vec![Token::Comma],
                        false => vec![Token::make_keyword("ORDER"), Token::make_keyword("BY")],
                    };
                    let tokens =
                        prefix.into_iter().chain([Token::Placeholder(clause.to_string()), Token::Comma]);
                    output.extend(tokens.map(|token| TokenWithSpan::new(token, span)));
                    continue;
                }
            }
            _ => {}
        }
        output.push(token);
    }
    output
}

/// Splits the text of a hint, as [`rewrite_tokens`] left it, into the span of its comment and its content.
pub fn split_hint(text: &str) -> Option<(Span, &str)> {
    let mut parts = text.splitn(5, ' ');
    let mut parse_location = || Some(Location::new(parts.next()?.parse().ok()?, parts.next()?.parse().ok()?));
    let span = Span::new(parse_location()?, parse_location()?);
    Some((span, parts.next()?))
}

/// Removes `insert ...` or `create table ... as` from `tokens`, which leaves a query.
fn extract_target(tokens: &mut Vec<TokenWithSpan>) -> SqlResult<Option<InsertTarget>> {
    let is_header_start = |index: &usize| {
        let follows_common_tables = *index > 0 && tokens[index - 1].token == Token::RParen;
        match get_keyword(&tokens[*index]) {
            Keyword::INSERT => {
                *index == 0 || follows_common_tables && get_keyword(&tokens[0]) == Keyword::WITH
            }
            keyword => *index == 0 && keyword == Keyword::CREATE,
        }
    };
    let Some(start) = (0..tokens.len()).find(is_header_start) else { return Ok(None) };
    let (target, token_count) =
        run_parser(tokens[start..].to_vec(), |parser| Ok((parse_target(parser)?, parser.index())))?;
    tokens.drain(start..(start + token_count).min(tokens.len()));
    Ok(Some(target))
}

fn parse_target(parser: &mut Parser) -> Result<InsertTarget, ParserError> {
    let is_insert = parser.parse_keyword(Keyword::INSERT);
    if is_insert {
        parser.expect_one_of_keywords(&[Keyword::INTO, Keyword::OVERWRITE])?;
        let _ = parser.parse_keyword(Keyword::TABLE);
    } else {
        parser.expect_keywords(&[Keyword::CREATE, Keyword::TABLE])?;
        let _ = parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]);
    }
    let mut table = parser.parse_identifier()?;
    while parser.consume_token(&Token::Period) {
        let part = parser.parse_identifier()?;
        table.value = format!("{}.{}", table.value, part.value);
        table.span = table.span.union(&part.span);
    }
    if !is_insert && parser.parse_keyword(Keyword::USING) {
        parser.expect_keyword_is(Keyword::PARQUET)?;
    }
    let mut partition_columns = Vec::new();
    if parser.parse_keywords(if is_insert {
        &[Keyword::PARTITION]
    } else {
        &[Keyword::PARTITIONED, Keyword::BY]
    }) {
        parser.expect_token(&Token::LParen)?;
        let columns = parser.parse_comma_separated(|parser| {
            let name = parser.parse_identifier()?;
            let is_static = is_insert && parser.consume_token(&Token::Eq);
            if is_static {
                parser.parse_expr()?;
            }
            Ok((!is_static).then_some(name))
        })?;
        partition_columns.extend(columns.into_iter().flatten());
        parser.expect_token(&Token::RParen)?;
    }
    if !is_insert {
        parser.expect_keyword_is(Keyword::AS)?;
    }
    Ok(InsertTarget { table, partition_columns })
}
