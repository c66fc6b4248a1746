//! Deserializes the options of a table, a step or a scenario, and reports each invalid one at its span.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use toml::{Table, Value};

use super::Override;
use crate::diagnostic::{Diagnostic, Diagnostics, Span};

/// Assignments by option name.
pub(super) type OptionMap<'a> = BTreeMap<&'a str, &'a Override>;

/// The option that determines which other options a step accepts.
const TAG_OPTION: &str = "op";

/// Returns `None` if a diagnostic was added. A missing option is reported at `owner_span`.
pub(super) fn deserialize_options<T: DeserializeOwned>(
    options: &OptionMap<'_>,
    owner_span: &Span,
    diagnostics: &mut Diagnostics,
) -> Option<T> {
    let try_deserialize =
        |table: &Table| table.clone().try_into::<T>().map_err(|error| error.message().to_owned());
    let raw_table: Table =
        options.values().map(|option| (option.key.clone(), option.value.clone())).collect();
    if let Ok(value) = raw_table.try_into() {
        return Some(value);
    }

    // Serde stops at the first error and gives no location, so add the options one at a time.
    let is_missing = |message: &str| message.starts_with("missing field");
    let mut valid_options = Table::new();
    let mut is_valid = true;
    for option in
        options.get(TAG_OPTION).into_iter().chain(options.values().filter(|option| option.key != TAG_OPTION))
    {
        let mut first_error = None;
        let is_accepted = list_coercions(&option.value).into_iter().any(|value| {
            valid_options.insert(option.key.clone(), value);
            let error = try_deserialize(&valid_options).err().filter(|message| !is_missing(message));
            error.map(|message| first_error.get_or_insert(message)).is_none()
        });
        if let Some(message) = first_error.filter(|_| !is_accepted) {
            report_serde_error(option, &message, diagnostics);
            valid_options.remove(&option.key);
            is_valid = false;
            if option.key == TAG_OPTION {
                break;
            }
        }
    }
    if !is_valid {
        return None;
    }
    let report_missing =
        |message: String| diagnostics.add(owner_span, message.replace("missing field", "missing option"));
    try_deserialize(&valid_options).map_err(report_missing).ok()
}

/// Reports the options whose values are out of range.
pub(super) struct RangeChecker<'a> {
    pub assignments: &'a OptionMap<'a>,
    pub diagnostics: &'a mut Diagnostics,
}

impl RangeChecker<'_> {
    /// Reports `key` if it is set and not `is_valid`. `expected` completes "must be".
    pub fn require(&mut self, key: &str, is_valid: bool, expected: std::fmt::Arguments<'_>) {
        if let Some(option) = self.assignments.get(key).filter(|_| !is_valid) {
            self.diagnostics.add(&option.value_span, format!("`{key}` must be {expected}"));
        }
    }

    /// Checks the options that a key and a declared column have in common.
    pub fn check_distribution(&mut self, zipf: f64, hot_share: f64, null_share: f64) {
        for (key, fraction) in [("hot_share", hot_share), ("null_share", null_share)] {
            self.require(
                key,
                (0.0..=1.0).contains(&fraction),
                format_args!("from 0 to 1\nhelp: 30% is written 0.3"),
            );
        }
        self.require("zipf", (0.0..=100.0).contains(&zipf), format_args!("from 0 to 100"));
    }
}

/// A section that occurs among plain options only if it is misplaced. Always fails to deserialize.
#[derive(Deserialize)]
#[serde(try_from = "IgnoredAny")]
pub(super) struct MisplacedSection;

impl TryFrom<IgnoredAny> for MisplacedSection {
    type Error = &'static str;

    fn try_from(_: IgnoredAny) -> Result<Self, Self::Error> {
        Err("this section cannot be set here")
    }
}

/// Returns `value`, followed by its type and case coercions, which accept `"8"`, `1e6` and `"Global"`.
fn list_coercions(value: &Value) -> Vec<Value> {
    let mut coercions = vec![value.clone()];
    match value {
        Value::String(text) => {
            let text = text.trim();
            coercions.extend(text.parse::<Value>().or_else(|_| text.to_lowercase().parse()));
            coercions
                .extend([text.to_lowercase(), text.to_uppercase()].map(|text| text.replace('-', "_").into()));
        }
        Value::Integer(number) => coercions.push(number.to_string().into()),
        Value::Float(number) => coercions.push(number.to_string().into()),
        _ => {}
    }
    let integral_value =
        coercions.iter().find_map(Value::as_float).filter(|number| *number == (*number as i64) as f64);
    coercions.extend(integral_value.map(|number| Value::Integer(number as i64)));
    coercions
}

/// Converts serde's `message` to a diagnostic. The message has names in backticks, the invalid one first.
fn report_serde_error(option: &Override, message: &str, diagnostics: &mut Diagnostics) {
    let key = &option.key;
    let choices =
        || message.rsplit_once(", expected").map_or("", |(_, choices)| choices).split('`').skip(1).step_by(2);
    if message.starts_with(&format!("unknown field `{key}`")) {
        let error = Diagnostic::from(format!("there is no option `{key}` here"));
        let error = if key.contains('.') {
            error.with_help([
                "a path is a Spark key such as spark.memory.fraction, table_scale.NAME, tables.NAME.OPTION, tables.NAME.columns.NAME.OPTION or steps.NUMBER.OPTION",
                "in a file, Spark keys go under [spark]",
            ])
        } else {
            error.with_suggestion(key, choices())
        };
        diagnostics.add(&option.key_span, error);
    } else if message.starts_with("unknown variant") && option.value.is_str() {
        let value = option.text();
        let error =
            Diagnostic::from(format!("`{key}` cannot be `{value}`")).with_suggestion(&value, choices());
        diagnostics.add(&option.value_span, error);
    } else {
        let expected = match message.rsplit_once(", expected ").map(|(_, expected)| expected) {
            Some("u64" | "usize") => "an integer, 0 or more",
            Some("u32") => "an integer from 0 to 4,294,967,295",
            Some("i64" | "i32") => "an integer",
            Some("f64") => "a number",
            Some("a boolean") => "true or false",
            Some("a string") => "a quoted string",
            _ => return diagnostics.add(&option.value_span, format!("`{key}`: {message}")),
        };
        diagnostics.add(&option.value_span, format!("`{key}` must be {expected}"));
    }
}
