//! Join and partitioning hints.

use sqlparser::ast::{Expr, Ident, Select};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Span, Token};

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use super::parse::{run_parser, split_hint, tokenize};
use super::scope::{Clause, Relation, Scope, is_same_name};
use crate::plan::query::{JoinHint, Query};
use crate::scenario::limits::MAX_PARTITIONS;

/// One `name(arguments)` in a hint comment.
pub struct Hint {
    /// In lower case.
    name: String,
    arguments: Vec<Expr>,
    /// The span of the whole comment.
    span: Span,
}

/// A join hint on the relations with a given name.
pub struct RelationHint {
    name: String,
    hint: JoinHint,
    span: Span,
    is_used: bool,
}

impl Hint {
    /// The strategy that a join hint requests.
    pub fn to_join_hint(&self) -> Option<JoinHint> {
        match self.name.as_str() {
            "broadcast" | "broadcastjoin" | "mapjoin" => Some(JoinHint::Broadcast),
            "merge" | "shuffle_merge" | "mergejoin" => Some(JoinHint::SortMerge),
            "shuffle_hash" => Some(JoinHint::ShuffledHash),
            "shuffle_replicate_nl" => Some(JoinHint::CartesianProduct),
            _ => None,
        }
    }
}

/// The hints of `select`, in order.
pub fn parse_hints(select: &Select) -> SqlResult<Vec<Hint>> {
    let mut hints = Vec::new();
    for (span, text) in select.optimizer_hints.iter().filter_map(|comment| split_hint(&comment.text)) {
        let parse = |parser: &mut Parser| {
            while parser.peek_token().token != Token::EOF {
                let name = parser.parse_identifier()?.value.to_lowercase();
                let mut arguments = Vec::new();
                if parser.consume_token(&Token::LParen) && !parser.consume_token(&Token::RParen) {
                    arguments = parser.parse_comma_separated(Parser::parse_expr)?;
                    parser.expect_token(&Token::RParen)?;
                }
                let _ = parser.consume_token(&Token::Comma);
                hints.push(Hint { name, arguments, span });
            }
            Ok(())
        };
        tokenize(text).and_then(|tokens| run_parser(tokens, parse)).map_err(|error| error.with_span(span))?;
    }
    Ok(hints)
}

impl Analyzer<'_> {
    /// Runs `analyze` with the join hints among `hints` in scope, and checks that each names a relation.
    pub(super) fn with_join_hints(
        &mut self,
        hints: &[Hint],
        analyze: impl FnOnce(&mut Self) -> SqlResult<Relation>,
    ) -> SqlResult<Relation> {
        let mut relation_hints = Vec::new();
        for (hint, join_hint) in hints.iter().filter_map(|hint| Some((hint, hint.to_join_hint()?))) {
            for argument in &hint.arguments {
                let Expr::Identifier(name) = argument else {
                    return Err(SqlError::new(
                        format!("`{}` takes the names of tables", hint.name),
                        hint.span,
                    ));
                };
                relation_hints.push(RelationHint {
                    name: name.value.clone(),
                    hint: join_hint,
                    span: hint.span,
                    is_used: false,
                });
            }
        }
        let outer_count = self.hints.len();
        self.hints.extend(relation_hints);
        let relation = analyze(self);
        let unused_hint = self.hints.drain(outer_count..).find(|hint| !hint.is_used);
        let relation = relation?;
        let Some(RelationHint { name, span, .. }) = unused_hint else { return Ok(relation) };
        let mut qualifiers =
            Vec::from_iter(relation.columns.iter().filter_map(|column| column.qualifier.as_deref()));
        qualifiers.dedup();
        Err(SqlError::new(
            format!("the hint names `{name}`, which is not a table or an alias in `from`"),
            span,
        )
        .with_suggestion(&name, qualifiers))
    }

    /// The first hint in scope that names the relation `name`.
    pub(super) fn find_join_hint(&mut self, name: &Ident) -> Option<JoinHint> {
        let mut first_hint = None;
        for hint in self.hints.iter_mut().filter(|hint| is_same_name(&hint.name, &name.value)) {
            hint.is_used = true;
            first_hint.get_or_insert(hint.hint);
        }
        first_hint
    }

    /// Applies the hints that concern the result of a select. The first one takes effect last.
    pub(super) fn apply_result_hints(
        &mut self,
        mut relation: Relation,
        hints: &[Hint],
    ) -> SqlResult<Relation> {
        for hint in hints.iter().rev() {
            match hint.to_join_hint() {
                Some(join_hint) if hint.arguments.is_empty() => relation.hint = Some(join_hint),
                Some(_) => {}
                None => {
                    let scope = &mut Scope::new(Clause::From, &relation.columns);
                    relation.query = self
                        .add_partitioning(relation.query, hint, scope)
                        .map_err(|error| error.with_span(hint.span))?;
                    super::check_operator_count(&relation.query, || hint.span)?;
                }
            }
        }
        Ok(relation)
    }

    fn add_partitioning(&mut self, input: Query, hint: &Hint, scope: &mut Scope) -> SqlResult<Query> {
        if !matches!(hint.name.as_str(), "coalesce" | "repartition" | "rebalance") {
            return Err(SqlError::unsupported(format!("the hint `{}`", hint.name), hint.span));
        }
        let (partitions, key_nodes) = match hint.arguments.split_first() {
            Some((count @ Expr::Value(_), keys)) => {
                (Some(self.analyze_integer(count, 1..=MAX_PARTITIONS.into(), scope)? as u32), keys)
            }
            _ => (None, &hint.arguments[..]),
        };
        let mut keys = Vec::new();
        for node in key_nodes {
            let key = self.analyze_key(node, scope)?.as_column().cloned();
            keys.push(key.ok_or_else(|| {
                SqlError::new(format!("`{}` takes a count and columns", hint.name), hint.span)
            })?);
        }
        let input = Box::new(input);
        match (hint.name.as_str(), partitions) {
            ("coalesce", Some(partitions)) if keys.is_empty() => Ok(Query::Coalesce { partitions, input }),
            ("coalesce", _) => Err(SqlError::new("`coalesce` takes a partition count", hint.span)),
            // Spark ignores this hint without adaptive execution.
            ("rebalance", _) if !self.settings.adaptive.enabled => Ok(*input),
            (name, _) => {
                Ok(Query::Repartition { keys, partitions, is_rebalance: name == "rebalance", input })
            }
        }
    }
}
