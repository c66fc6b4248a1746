//! Redacts a scenario: the names of an imported application, and the comments and values of stored text.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use super::imported::Imported;
use super::library::BUILT_IN_SCENARIOS;
use super::sql_tokens::{SqlTokenKind, tokenize_sql};
use crate::conf::{KeyClass, is_spark_key};
use crate::redact::{self, ExecutionCounter, ExecutionId, NamePolicy, REDACTED};

/// The step options that list key values.
const KEY_OPTIONS: [&str; 3] = [".drop_keys", ".broadcast_keys", ".salt_keys"];

impl Imported {
    /// A copy with the step and stage names that `policy` allows, whichever release or policy imported them.
    pub(super) fn to_redacted(&self, policy: NamePolicy) -> Self {
        let mut imported = self.clone();
        let mut counter = ExecutionCounter::default();
        for (index, step) in (0..).zip(&mut imported.steps) {
            let id = counter.assign_id(&step.op).unwrap_or(ExecutionId::Job(index));
            step.name = redact::redact_description(&step.name, id, policy);
            for stage in &mut step.stages {
                stage.name = redact::redact_stage_name(&stage.name, policy)
                    .unwrap_or_else(|| format!("stage {}", stage.id));
            }
        }
        imported
    }
}

/// Decides which values of a scenario are stored.
#[derive(Clone, Copy, Debug)]
pub struct ValueFilter {
    policy: NamePolicy,
    /// Whether a table is read from files, so that key values and a query's literals are the user's data.
    reads_files: bool,
    /// Whether the scenario is an imported application, so that its name comes from an event log.
    is_imported: bool,
}

impl ValueFilter {
    /// The filter for the scenario in `text`, with the overrides of `command`.
    pub fn new(text: &str, command: &str, policy: NamePolicy) -> Self {
        let mut reads_files = command.contains(".path=") || command.contains("--table");
        let mut has_tables = false;
        let mut has_query = false;
        let mut is_imported = false;
        visit_values(text, &mut |path, _, _| {
            reads_files |= path.ends_with(".path");
            has_tables |= path.contains("tables.");
            has_query |= path.ends_with(".query");
            is_imported |= path.starts_with("imported.");
        });
        // The tables of a SQL file come from overrides, which a library's caller need not put in `command`.
        reads_files |= has_query && !has_tables;
        Self { policy, reads_files, is_imported }
    }

    /// Returns the redacted form of `value` at `path`, which is a Spark key or a scenario path.
    pub fn redact_value(self, path: &str, value: &str) -> String {
        let option = path.rsplit('.').next().unwrap_or(path);
        let redacted_text = if is_spark_key(path) {
            redact_setting(path, value)
        } else if path == "imported.steps.stages.name" {
            redact::redact_stage_name(value, self.policy)
        } else if (option == "name" && self.is_imported)
            || (option == "description" && !is_built_in_description(value))
        {
            redact::redact_name(value, self.policy)
        } else if option == "query" {
            Some(redact_query(value, self.policy != NamePolicy::Show && self.reads_files))
        } else if KEY_OPTIONS.iter().any(|option| path.ends_with(option)) {
            (self.policy == NamePolicy::Show || !self.reads_files).then(|| value.to_owned())
        } else {
            Some(value.to_owned())
        };
        redacted_text.unwrap_or_else(|| REDACTED.to_owned())
    }

    /// Returns the TOML in `text` without comments and with each value redacted, or nothing if it is not TOML.
    pub fn redact_text(self, text: &str) -> String {
        let mut edits = Vec::new();
        let is_toml = visit_values(text, &mut |path, value, span| {
            let redacted_text = self.redact_value(path, value);
            if redacted_text != value {
                edits.push((span, toml::Value::from(redacted_text).to_string()));
            }
        });
        if !is_toml {
            return String::new();
        }
        for comment in toml_parser::Source::new(text).lex().filter(|token| token.kind() == TokenKind::Comment)
        {
            let preceding_text = text[..comment.span().start()].trim_end_matches([' ', '\t']);
            let mut end = comment.span().end();
            if preceding_text.is_empty() || preceding_text.ends_with('\n') {
                end += text[end..].find('\n').map_or(0, |offset| offset + 1);
            }
            edits.push((preceding_text.len()..end, String::new()));
        }
        edits.sort_by_key(|(span, _)| span.start);
        let mut redacted_text = String::new();
        let mut copied_end = 0;
        for (span, replacement) in edits {
            redacted_text.extend([&text[copied_end..span.start], &replacement]);
            copied_end = span.end;
        }
        (redacted_text + &text[copied_end..]).replace("\r\n", "\n")
    }
}

/// Returns `query` without comments. If `masks_literals`, each string and number becomes `?`.
fn redact_query(query: &str, masks_literals: bool) -> String {
    let mut redacted_text = String::new();
    let mut copied_end = 0;
    for token in tokenize_sql(query) {
        let replacement = match token.kind {
            SqlTokenKind::Comment => " ",
            SqlTokenKind::String | SqlTokenKind::Number if masks_literals => "?",
            _ => continue,
        };
        redacted_text.extend([&query[copied_end..token.range.start], replacement]);
        copied_end = token.range.end;
    }
    redacted_text + &query[copied_end..]
}

fn is_built_in_description(text: &str) -> bool {
    BUILT_IN_SCENARIOS.iter().any(|scenario| scenario.parse_description() == text)
}

/// Returns the value of a Spark key if it is allow-listed: a modelled value, a boolean, or a memory setting's number.
fn redact_setting(key: &str, value: &str) -> Option<String> {
    if key.ends_with("JavaOptions") {
        let is_allowed = |option: &&str| redact::is_jvm_tuning_option(option);
        let mut options: Vec<_> = value.split_whitespace().filter(is_allowed).collect();
        options.extend((options.len() < value.split_whitespace().count()).then_some(REDACTED));
        return Some(options.join(" "));
    }
    let is_quantity = |item: &str| item.trim_end_matches(char::is_alphabetic).parse::<f64>().is_ok();
    let is_allowed = match KeyClass::from_name(key) {
        KeyClass::Modelled(_) | KeyClass::Deprecated(_) | KeyClass::Indirect => true,
        KeyClass::NotModelled | KeyClass::Obsolete if value.split(',').all(is_quantity) => {
            !redact::is_secret(key)
        }
        _ => value.split(',').all(|item| matches!(item, "true" | "false")),
    };
    is_allowed.then(|| redact::redact_url(value))
}

type ValueVisitor<'a> = &'a mut dyn FnMut(&str, &str, Range<usize>);

/// Calls `visit` with the path, the text and the span of each scalar. Returns whether `text` is TOML.
fn visit_values(text: &str, visit: ValueVisitor<'_>) -> bool {
    let Ok(root) = DeTable::parse(text) else { return false };
    for (key, node) in root.get_ref() {
        visit_node(text, key.get_ref(), node, visit);
    }
    true
}

fn visit_node(text: &str, path: &str, node: &Spanned<DeValue<'_>>, visit: ValueVisitor<'_>) {
    match node.get_ref() {
        DeValue::Table(table) => {
            for (key, child) in table {
                let key = key.get_ref().trim();
                // A Spark key starts a new path, under `[spark]`, `[sweep]`, a variant or an imported step.
                let starts_spark_key = key.starts_with("spark.") || (key == "spark" && path != "tables");
                let is_nested = path.starts_with("spark.") || !starts_spark_key;
                visit_node(
                    text,
                    &if is_nested { format!("{path}.{key}") } else { key.to_owned() },
                    child,
                    visit,
                );
            }
        }
        DeValue::Array(items) => items.iter().for_each(|item| visit_node(text, path, item, visit)),
        DeValue::String(value) => visit(path, value, node.span()),
        _ => visit(path, &text[node.span()], node.span()),
    }
}
