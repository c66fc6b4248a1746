//! The Spark settings in which two runs differ.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::conf::{Settings, SparkVersion};
use crate::metrics::EngineKind;
use crate::results::RunResult;

/// A setting that differs. `before` or `after` is `None` if `key` is unset in that run.
#[derive(Serialize)]
pub struct SettingDiff<'a> {
    pub key: &'a str,
    pub before: Option<&'a str>,
    pub after: Option<&'a str>,
}

/// Lists the keys whose values differ between `runs`, in alphabetical order.
pub fn diff_settings<'a>(runs: [&'a RunResult; 2]) -> Vec<SettingDiff<'a>> {
    let defaults = Settings::new(SparkVersion::default()).resolved();
    let keys: BTreeSet<_> = runs.iter().flat_map(|run| run.settings.keys()).collect();
    let diff_setting = |key: &'a String| {
        let [before, after] = runs.map(|run| run.settings.get(key).map(String::as_str));
        let is_same = match (before, after) {
            (Some(left), Some(right)) => {
                left == right || normalize_value(key, left) == normalize_value(key, right)
            }
            // The native and model engines list every key; a log lists only explicitly set keys.
            _ => runs.iter().any(|run| {
                run.engine_kind() != EngineKind::Spark
                    && run.settings.get(key).is_some_and(|value| defaults.get(key) == Some(value))
            }),
        };
        (!is_same).then_some(SettingDiff { key, before, after })
    };
    keys.into_iter().filter_map(diff_setting).collect()
}

/// Normalizes `value`, so that `1g` equals `1024m`.
fn normalize_value(key: &str, value: &str) -> String {
    let conf = BTreeMap::from([(key.to_owned(), value.to_owned())]);
    let settings = Settings::from_conf(SparkVersion::default(), &conf).ok();
    settings.and_then(|settings| settings.resolved().remove(key)).unwrap_or_else(|| value.to_owned())
}
