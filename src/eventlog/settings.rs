//! The allow-list of a log's settings: a known key with a number, size, duration or keyword as its value.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;

use super::lenient_json::PropertyMap;
use super::{Application, LoggedSettings};
use crate::conf::{ClusterManager, JavaOptions, OomHandler, list_known_keys};

/// False stops Spark on YARN from adding its own `-XX:OnOutOfMemoryError`.
const YARN_OOM_KILL: &str = "spark.yarn.executor.oomKill.enabled";

/// Keys that `inspect` reports although they are not in the key table.
const EXTRA_KEYS: [&str; 10] = [
    "spark.broadcast.blockSize",
    "spark.broadcast.compress",
    "spark.driver.cores",
    "spark.executor.metrics.pollingInterval",
    "spark.shuffle.accurateBlockThreshold",
    "spark.shuffle.minNumPartitionsToHighlyCompress",
    "spark.sql.adaptive.maxShuffledHashJoinLocalMapThreshold",
    "spark.sql.codegen.wholeStage",
    "spark.sql.execution.useObjectHashAggregateExec",
    YARN_OOM_KILL,
];

/// The units of sizes and times.
const UNITS: &str = "b k kb ki kib m mb mi mib g gb gi gib t tb ti tib p pb pi pib us ms s min h d";
const KEYWORDS: &str = "true false auto lz4 lzf snappy zstd client cluster java python r";

/// Engines that replace Spark's operators: name, marker in a setting's value, and operator name prefix.
pub const ACCELERATORS: [(&str, &str, &str); 4] = [
    ("Photon", "-photon-", "Photon"),
    ("RAPIDS", "com.nvidia.spark.SQLPlugin", "Gpu"),
    ("Gluten", "GlutenPlugin", "Velox"),
    ("Comet", "CometPlugin", "Comet"),
];

/// Returns the allow-listed `properties`, with sanitized values.
pub fn filter_allowed(properties: &PropertyMap) -> LoggedSettings {
    static ALLOWED_KEYS: LazyLock<HashSet<&str>> =
        LazyLock::new(|| list_known_keys().chain(EXTRA_KEYS).collect());
    let known_entries =
        properties.iter().filter_map(|(key, value)| Some((*ALLOWED_KEYS.get(key)?, value.trim())));
    known_entries.filter_map(|(key, value)| Some((key, sanitize_value(key, value)?))).collect()
}

/// Returns the names of the accelerators that `properties` enable.
pub fn detect_accelerators(properties: &PropertyMap) -> BTreeSet<&'static str> {
    let keys = ["spark.plugins", "spark.databricks.clusterUsageTags.sparkVersion"];
    let has_marker =
        |marker| keys.iter().filter_map(|key| properties.get(key)).any(|value| value.contains(marker));
    let is_disabled = |name| name == "RAPIDS" && properties.get("spark.rapids.sql.enabled") == Some("false");
    ACCELERATORS
        .iter()
        .filter(|entry| has_marker(entry.1) && !is_disabled(entry.0))
        .map(|entry| entry.0)
        .collect()
}

impl Application {
    /// The JVM options of the driver or of an executor: `defaultJavaOptions`, then `extraJavaOptions`.
    pub fn get_java_options(&self, is_driver: bool) -> JavaOptions {
        let role = if is_driver { "driver" } else { "executor" };
        let get_options = |kind| self.settings.get(&*format!("spark.{role}.{kind}JavaOptions")).cloned();
        JavaOptions::parse(&["default", "extra"].map(|kind| get_options(kind).unwrap_or_default()).join(" "))
    }

    /// The executors' handler of an `OutOfMemoryError`. Spark on YARN adds `kill %p` if the options name no command.
    pub fn get_oom_handler(&self) -> Option<OomHandler> {
        let manager =
            self.settings.get("spark.master").and_then(|master| ClusterManager::from_master(master));
        let adds_handler = manager == Some(ClusterManager::Yarn)
            && self.settings.get(YARN_OOM_KILL).is_none_or(|value| value == "true");
        self.get_java_options(false).oom_handler.or(adds_handler.then_some(OomHandler::Sigterm))
    }
}

fn sanitize_value(key: &str, value: &str) -> Option<String> {
    match key {
        "spark.master" => sanitize_master(value),
        "spark.serializer" => ["KryoSerializer", "JavaSerializer"]
            .map(|class| format!("org.apache.spark.serializer.{class}"))
            .into_iter()
            .find(|class| class == value),
        _ if key.ends_with("JavaOptions") => {
            Some(JavaOptions::parse(value).to_string()).filter(|options| !options.is_empty())
        }
        _ if is_quantity(value) => Some(value.to_owned()),
        _ => {
            let value = value.to_ascii_lowercase();
            let codec = value.strip_circumfix("org.apache.spark.io.", "compressioncodec");
            KEYWORDS.split(' ').find(|&keyword| keyword == codec.unwrap_or(&value)).map(str::to_owned)
        }
    }
}

/// Retains a local master such as `local[4]`. Reduces a cluster URL to its scheme, to drop the address.
fn sanitize_master(value: &str) -> Option<String> {
    let threads = value.strip_prefix("local").map(|rest| rest.trim_start_matches("-cluster"));
    if threads.is_some_and(|threads| {
        threads.chars().all(|character| character.is_ascii_digit() || "[]*, ".contains(character))
    }) {
        return Some(value.to_owned());
    }
    ["yarn", "k8s", "spark", "mesos"].into_iter().find(|kind| value.starts_with(kind)).map(str::to_owned)
}

fn is_quantity(value: &str) -> bool {
    let number = value.trim_end_matches(|character: char| character.is_ascii_alphabetic());
    let unit = value[number.len()..].to_ascii_lowercase();
    value.len() <= 24
        && number.parse::<f64>().is_ok()
        && (unit.is_empty() || UNITS.split(' ').any(|known_unit| known_unit == unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retains_only_known_keys_with_tuning_values() {
        let json = r#"{"spark.executor.memory": "9397M", "spark.sql.autoBroadcastJoinThreshold": "-1",
            "spark.master": "spark://db7.corp:7077", "spark.sql.adaptive.enabled": "TRUE",
            "spark.executor.extraJavaOptions": "-Dkey=hunter2 -XX:+UseG1GC", "spark.apiKey": "12",
            "spark.io.compression.codec": "org.apache.spark.io.SnappyCompressionCodec",
            "spark.driver.memory": "*********(redacted)", "spark.executor.cores": "hunter2"}"#;
        let actual = filter_allowed(&serde_json::from_str(json).unwrap());
        let expected = [
            ("spark.executor.extraJavaOptions", "-XX:+UseG1GC"),
            ("spark.executor.memory", "9397M"),
            ("spark.io.compression.codec", "snappy"),
            ("spark.master", "spark"),
            ("spark.sql.adaptive.enabled", "true"),
            ("spark.sql.autoBroadcastJoinThreshold", "-1"),
        ];
        assert_eq!(actual, expected.map(|(key, value)| (key, value.to_owned())).into());
    }
}
