//! Converts a file of SQL statements to settings and steps.
//!
//! `SET`, `CREATE VIEW`, `CACHE TABLE` and `UNCACHE TABLE` are recognized here. Any other statement is the
//! `query` of a step.

use std::collections::BTreeSet;
use std::sync::Arc;

use toml::{Table, Value};

use super::assignment::OverrideTarget;
use super::document::DocumentLayer;
use super::sql_tokens::{SqlToken, SqlTokenKind, tokenize_sql};
use super::{Op, Override, limits};
use crate::conf::is_spark_key;
use crate::diagnostic::{Diagnostic, Diagnostics, Source, Span};
use crate::units::Count;

/// The settings and steps of a script.
#[derive(Default)]
pub(super) struct SqlScript {
    settings: Vec<Override>,
    steps: Vec<ScriptStep>,
    /// Says which statements are skipped.
    pub notes: Vec<String>,
}

struct ScriptStep {
    op: Op,
    span: Span,
    /// The name, value and span of each option except `op`.
    options: Vec<(&'static str, String, Span)>,
}

impl ScriptStep {
    fn find_option(&self, name: &str) -> Option<&str> {
        self.options.iter().find(|(option, ..)| *option == name).map(|(_, value, _)| value.as_str())
    }
}

/// A cursor over the tokens of one statement, without comments.
struct Statement<'a> {
    source: &'a Arc<Source>,
    /// Not empty.
    tokens: &'a [SqlToken<'a>],
    position: usize,
}

impl SqlScript {
    /// Parses the statements of `source`, which are separated by semicolons.
    pub fn parse(source: &Arc<Source>) -> Result<Self, Diagnostics> {
        let tokens =
            Vec::from_iter(tokenize_sql(&source.text).filter(|token| token.kind != SqlTokenKind::Comment));
        let statements = tokens.split(|token| token.text == ";").filter(|tokens| !tokens.is_empty());
        let name = source.name.as_deref().unwrap_or_default();
        if statements.clone().count() > limits::MAX_SQL_STATEMENTS {
            let limit = Count(limits::MAX_SQL_STATEMENTS as u64);
            return Err(Diagnostic::from(format!("{name} is over the limit of {limit} statements")).into());
        }
        let mut script = Self::default();
        let errors = statements
            .filter_map(|tokens| script.add_statement(Statement { source, tokens, position: 0 }).err());
        Diagnostics(errors.collect()).into_result()?;
        script.remove_unread_views();
        if script.steps.is_empty() {
            let message = format!("{name} has no query to run\nhelp: add a `select` or `insert` statement");
            return Err(Diagnostic::from(message).into());
        }
        Ok(script)
    }

    fn add_statement(&mut self, mut statement: Statement<'_>) -> Result<(), Diagnostic> {
        if statement.skip_keywords("set") {
            self.add_setting(&statement)?;
        } else if statement.skip_view_keywords() {
            let name = statement.parse_name()?;
            statement.skip_keywords("as").ok_or_else(|| {
                statement
                    .create_error("expected `as`\nhelp: name the view's columns with aliases in its query")
            })?;
            self.add_query(&statement, Some(name))?;
        } else if statement.skip_keywords("cache table") || statement.skip_keywords("cache lazy table") {
            let (name, name_span) = statement.parse_name()?;
            let mut options = vec![("table", name.clone(), name_span.clone())];
            options.extend(statement.parse_storage_level()?.map(|(level, span)| ("level", level, span)));
            if statement.skip_keywords("as") || statement.position < statement.tokens.len() {
                self.add_query(&statement, Some((name, name_span)))?;
            }
            self.steps.push(ScriptStep { op: Op::Cache, span: statement.get_span(0), options });
        } else if statement.skip_keywords("uncache table") {
            statement.skip_keywords("if exists");
            let (name, name_span) = statement.parse_name()?;
            let options = vec![("table", name, name_span)];
            self.steps.push(ScriptStep { op: Op::Unpersist, span: statement.get_span(0), options });
        } else if let Some(keyword) =
            ["use", "drop", "refresh"].iter().find(|word| statement.skip_keywords(word))
        {
            self.notes.push(format!("`{keyword}` statements are skipped, since there is no catalog."));
        } else {
            self.add_query(&statement, None)?;
        }
        Ok(())
    }

    /// Adds the rest of `statement` as a query, which is a view if it has a `name`.
    fn add_query(
        &mut self,
        statement: &Statement<'_>,
        name: Option<(String, Span)>,
    ) -> Result<(), Diagnostic> {
        if statement.position == statement.tokens.len() {
            return Err(statement.create_error("expected a query after this"));
        }
        let span = statement.get_span(statement.position);
        let mut options = vec![("query", span.text().to_owned(), span)];
        options.extend(name.map(|(name, name_span)| ("name", name, name_span)));
        self.steps.push(ScriptStep { op: Op::Sql, span: statement.get_span(0), options });
        Ok(())
    }

    fn add_setting(&mut self, statement: &Statement<'_>) -> Result<(), Diagnostic> {
        let equals_index = statement.tokens.iter().position(|token| token.text == "=");
        let Some(equals_index) = equals_index.filter(|index| (2..statement.tokens.len() - 1).contains(index))
        else {
            return Err(
                statement.create_error("expected KEY=VALUE, as in `set spark.sql.shuffle.partitions=64`")
            );
        };
        let key_range = statement.tokens[1].range.start..statement.tokens[equals_index - 1].range.end;
        let (key_span, value_span) = (statement.source.span(key_range), statement.get_span(equals_index + 1));
        let [key, value] =
            [&key_span, &value_span].map(|span| span.text().trim_matches(['`', '\'', '"']).to_owned());
        if !is_spark_key(&key) {
            self.notes
                .push("`set` statements whose key does not start with `spark.` are skipped.".to_owned());
            return Ok(());
        }
        let setting = Override::from_spans(&key, value.into(), key_span, value_span);
        let previous_index = self.settings.iter().position(|previous| previous.key == setting.key);
        let previous_value = previous_index.map(|index| self.settings.remove(index).text());
        let has_started = self.steps.iter().any(|step| step.find_option("name").is_none());
        if has_started && previous_value != Some(setting.text()) {
            let message = format!(
                "{key} changes after a statement has run, but a setting applies to the whole application\n\
                 help: move it above the first query, or split the file"
            );
            return Err(Diagnostic::from(message).with_span(&setting.key_span));
        }
        self.settings.push(setting);
        Ok(())
    }

    /// A view runs only as part of a later statement, whereas a step that nothing reads runs by itself.
    fn remove_unread_views(&mut self) {
        let mut read_names = BTreeSet::new();
        self.steps.reverse();
        self.steps.retain(|step| {
            let is_retained =
                step.find_option("name").is_none_or(|name| read_names.remove(&name.to_lowercase()));
            if is_retained {
                let tokens = step.find_option("query").into_iter().flat_map(tokenize_sql);
                read_names.extend(tokens.map(|token| token.unquote().to_lowercase()));
                read_names.extend(step.find_option("table").map(str::to_lowercase));
            }
            is_retained
        });
        self.steps.reverse();
    }

    /// The script as the top level of a scenario file.
    pub fn to_layer(&self) -> DocumentLayer {
        let mut layer = DocumentLayer { assignments: self.settings.clone(), ..DocumentLayer::default() };
        for (index, step) in self.steps.iter().enumerate() {
            let op_option = ("op", step.op.to_string(), step.span.clone());
            layer.assignments.extend([&op_option].into_iter().chain(&step.options).map(
                |(key, value, span)| Override {
                    target: OverrideTarget::Step(index),
                    key: (*key).to_owned(),
                    value: value.as_str().into(),
                    key_span: span.clone(),
                    value_span: span.clone(),
                },
            ));
            layer.steps.push(step.span.clone());
        }
        layer
    }

    /// The text of the equivalent scenario file, without tables.
    pub fn to_toml(&self) -> String {
        let settings: Table =
            self.settings.iter().map(|setting| (setting.key.clone(), setting.value.clone())).collect();
        let convert_step = |step: &ScriptStep| -> Table {
            let options = step.options.iter().map(|(key, value, _)| (*key, value.clone()));
            let options = [("op", step.op.to_string())].into_iter().chain(options);
            options.map(|(key, value)| (key.to_owned(), Value::from(value))).collect()
        };
        let mut root = Table::new();
        root.extend((!settings.is_empty()).then(|| ("spark".to_owned(), Value::Table(settings))));
        root.insert("steps".to_owned(), Vec::from_iter(self.steps.iter().map(convert_step)).into());
        root.to_string()
    }
}

impl Statement<'_> {
    /// The span from the token at `first_index` to the end of the statement.
    fn get_span(&self, first_index: usize) -> Span {
        self.source.span(self.tokens[first_index].range.start..self.tokens[self.tokens.len() - 1].range.end)
    }

    /// An error at the current token, or at the last one if none remains.
    fn create_error(&self, message: &str) -> Diagnostic {
        let token = &self.tokens[self.position.min(self.tokens.len() - 1)];
        Diagnostic::from(message).with_span(&self.source.span(token.range.clone()))
    }

    /// Advances past the space-separated `keywords` if they are next, in any case.
    fn skip_keywords(&mut self, keywords: &str) -> bool {
        let mut tokens = self.tokens[self.position..].iter();
        let is_next =
            |keyword: &str| tokens.next().is_some_and(|token| token.text.eq_ignore_ascii_case(keyword));
        let is_match = keywords.split(' ').all(is_next);
        if is_match {
            self.position += keywords.split(' ').count();
        }
        is_match
    }

    /// Advances past `create [or replace] [global] [temp | temporary] view [if not exists]` if that is next.
    fn skip_view_keywords(&mut self) -> bool {
        let is_view = self.skip_keywords("create") && {
            for modifier in ["or replace", "global", "temp", "temporary"] {
                self.skip_keywords(modifier);
            }
            self.skip_keywords("view")
        };
        if is_view {
            self.skip_keywords("if not exists");
        } else {
            self.position = 0;
        }
        is_view
    }

    /// Parses a possibly qualified name, and returns its last part.
    fn parse_name(&mut self) -> Result<(String, Span), Diagnostic> {
        loop {
            let name =
                self.parse_token(SqlTokenKind::Word).ok_or_else(|| self.create_error("expected a name"))?;
            if !self.skip_keywords(".") {
                return Ok(name);
            }
        }
    }

    fn parse_token(&mut self, kind: SqlTokenKind) -> Option<(String, Span)> {
        let token = self.tokens.get(self.position).filter(|token| token.kind == kind)?;
        self.position += 1;
        Some((token.unquote().to_owned(), self.source.span(token.range.clone())))
    }

    /// Parses `options ('storageLevel' [=] 'LEVEL')` if that is next, and returns the level.
    fn parse_storage_level(&mut self) -> Result<Option<(String, Span)>, Diagnostic> {
        if !self.skip_keywords("options (") {
            return Ok(None);
        }
        let has_key =
            ["storageLevel", "'storageLevel'", "\"storageLevel\""].iter().any(|key| self.skip_keywords(key));
        self.skip_keywords("=");
        let level = self.parse_token(SqlTokenKind::String).filter(|_| has_key && self.skip_keywords(")"));
        level.map(Some).ok_or_else(|| self.create_error("expected `options ('storageLevel' 'DISK_ONLY')`"))
    }
}
