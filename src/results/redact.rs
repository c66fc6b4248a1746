//! Removes private text from results: key values, descriptions, and the secrets of a stored scenario or command.

use std::collections::HashMap;

use super::{HeavyKey, RunResult, Sweep};
use crate::redact::{self, ExecutionCounter, NamePolicy, REDACTED};
use crate::scenario::ValueFilter;
use crate::shell;

/// How results store the null key, which is never redacted.
const NULL_KEY: &str = "null";
/// How results store redacted keys: by rank in their table, and last a key of any other rank.
const KEY_RANKS: [&str; 4] =
    ["the largest key", "the second largest key", "the third largest key", "one key"];

/// Formats a stored key for a sentence: `key 7`, or `the largest key` if it is redacted.
pub fn format_key(key: &str) -> String {
    if KEY_RANKS.contains(&key) { key.to_owned() } else { format!("key {key}") }
}

/// Replaces each key value with its rank in its table. `keys` is sorted by descending row fraction.
pub fn rank_keys(keys: &mut [HeavyKey]) {
    let mut values_by_table = HashMap::<String, Vec<String>>::new();
    for hot_key in keys {
        let values = values_by_table.entry(hot_key.table.clone()).or_default();
        let rank = values.iter().position(|value| *value == hot_key.key).unwrap_or(values.len());
        if rank == values.len() {
            values.push(hot_key.key.clone());
        }
        if !is_public_key(&hot_key.key) {
            hot_key.key = KEY_RANKS[rank.min(KEY_RANKS.len() - 1)].to_owned();
        }
    }
}

fn is_public_key(key: &str) -> bool {
    key == NULL_KEY || KEY_RANKS.contains(&key)
}

/// Whether a key has the form of a generated table's hot key, which is among the first hundred.
fn is_generated_key(key: &str) -> bool {
    key.trim_prefix("key-").parse::<u8>().is_ok_and(|number| number < 100)
}

impl HeavyKey {
    /// Whether this is the null key.
    pub fn is_null(&self) -> bool {
        self.key == NULL_KEY
    }
}

impl RunResult {
    /// Replaces every key value with its rank.
    pub fn redact_keys(&mut self) {
        let mut ranks = HashMap::new();
        for step in &mut self.steps {
            let values: Vec<_> = step.heavy_keys.iter().map(|hot_key| hot_key.key.clone()).collect();
            rank_keys(&mut step.heavy_keys);
            ranks.extend(values.into_iter().zip(step.heavy_keys.iter().map(|hot_key| hot_key.key.clone())));
        }
        let failure_key = self.failure.as_mut().and_then(|failure| failure.key.as_mut());
        let heap_key = self.heap.as_mut().and_then(|heap| heap.key.as_mut());
        for key in failure_key.into_iter().chain(heap_key).filter(|key| !is_public_key(key)) {
            *key = ranks.get(key).map_or(KEY_RANKS[KEY_RANKS.len() - 1], String::as_str).to_owned();
        }
    }

    /// A stored result does not record whether its keys came from files, so only generated ones are kept.
    fn redact_stored(&mut self, policy: NamePolicy) {
        let hot_keys = self.steps.iter().flat_map(|step| &step.heavy_keys).map(|hot_key| &hot_key.key);
        let failure_key = self.failure.iter().flat_map(|failure| &failure.key);
        let mut keys = hot_keys.chain(failure_key).chain(self.heap.iter().flat_map(|heap| &heap.key));
        if policy == NamePolicy::Redact && keys.any(|key| !is_public_key(key) && !is_generated_key(key)) {
            self.redact_keys();
        }
        if policy == NamePolicy::Redact {
            self.diagnosis.take_if(|diagnosis| diagnosis.shows_names);
            self.steps
                .iter_mut()
                .flat_map(|step| &mut step.operators)
                .for_each(|operator| operator.names.clear());
            self.caches.iter_mut().filter(|cache| cache.rdd.is_some()).for_each(|cache| cache.name = None);
        }
        let mut counter = ExecutionCounter::default();
        let mut is_from_log = self.partial.is_some();
        for step in &mut self.steps {
            let Some(id) = counter.assign_id(&step.op) else { continue };
            is_from_log = true;
            if let Some(name) = &mut step.name {
                *name = redact::redact_description(name, id, policy);
            }
            for stage in &mut step.stages {
                stage.name = redact::redact_stage_name(&stage.name, policy)
                    .unwrap_or_else(|| format!("stage {}", stage.id));
            }
        }
        if is_from_log {
            self.name = redact::redact_application_name(&self.name, policy);
        }
    }
}

impl Sweep {
    /// Removes what `policy` does not allow from the scenario, the command, the axes and the runs,
    /// whichever release stored them.
    pub fn redact(&mut self, policy: NamePolicy) {
        let filter = ValueFilter::new(&self.scenario, &self.command, policy);
        self.scenario = filter.redact_text(&self.scenario);
        if !self.command.is_empty() {
            self.command = redact_command(&self.command, filter);
        }
        for (axis_index, axis) in self.axes.iter_mut().enumerate() {
            if axis.values.iter().all(|value| filter.redact_value(&axis.key, value) == *value) {
                continue;
            }
            let labels: Vec<_> = (1..=axis.values.len()).map(|number| format!("value {number}")).collect();
            let values = std::mem::replace(&mut axis.values, labels);
            for value in self.points.iter_mut().filter_map(|point| point.values.get_mut(axis_index)) {
                if let Some(index) = values.iter().position(|candidate| candidate == value) {
                    value.clone_from(&axis.values[index]);
                }
            }
        }
        for run in self.points.iter_mut().flat_map(|point| &mut point.runs) {
            let is_sweep_name = run.name == self.name;
            run.redact_stored(policy);
            if is_sweep_name {
                self.name.clone_from(&run.name);
            }
        }
    }
}

/// Redacts the values of overrides, the hosts of URLs, and the values of the `spark-submit` arguments after `--`.
fn redact_command(command: &str, filter: ValueFilter) -> String {
    let mut is_for_spark_submit = false;
    let words = shell::split_words(command).into_iter().flatten().map(|word| {
        is_for_spark_submit |= word == "--";
        let is_flag = word.starts_with("--") && redact::is_word(&word);
        // An override can follow its flag in one word: `--conf=KEY=VALUE`, `-cKEY=VALUE`.
        let assignment = match word.split_once('=') {
            Some((flag, assignment)) if flag.starts_with("--") => assignment,
            _ => word.trim_prefix("-c").trim_prefix("="),
        };
        let redacted = match assignment.split_once('=') {
            _ if is_for_spark_submit && !is_flag => REDACTED.to_owned(),
            Some((path, value)) => {
                let redacted_value = filter.redact_value(path.trim(), value);
                format!("{}{redacted_value}", &word[..word.len() - value.len()])
            }
            None => word,
        };
        shell::quote_word(&redact::redact_url(&redacted))
    });
    words.collect::<Vec<_>>().join(" ")
}
