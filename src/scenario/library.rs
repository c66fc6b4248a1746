//! The scenarios of `scenarios/`, built into the binary so that an installed copy can run them by name.

use serde::Deserialize;

macro_rules! built_in {
    ($($name:literal),* $(,)?) => {
        &[$(BuiltInScenario { name: $name, text: include_str!(concat!("../../scenarios/", $name, ".toml")) }),*]
    };
}

/// The built-in scenarios, in suggested reading order.
pub const BUILT_IN_SCENARIOS: &[BuiltInScenario] = built_in![
    "sort-shuffle",
    "aggregation",
    "collect-list",
    "distinct-counts",
    "cube",
    "explode",
    "partitioned-write",
    "full-join",
    "global-window",
    "eviction",
    "storage-levels",
    "passes",
    "unroll",
    "lookup-table",
    "shuffle-writers",
    "collector",
    "spark-3.5",
    "fraction-kills",
    "few-keys",
    "many-spills",
    "row-limit",
    "oom-pool",
    "oom-driver",
    "oom-broadcast",
    "oom-container",
    "joins",
    "join-match-buffer",
    "skew-join",
    "skew-null-keys",
    "skew-aggregate",
    "skew-collect-list",
    "salted-orders",
    "output-files",
    "top-n",
    "lists-and-windows",
    "pipeline",
    "reduce-or-group",
    "group-hot-key",
    "co-partitioned-join",
    "java-or-kryo",
    "cluster-500g",
    "cluster-sizing",
    "cluster-straggler",
    "cluster-cores",
    "cluster-backfill",
    "cluster-cache",
];

/// An embedded scenario file. `name` is its file stem.
pub struct BuiltInScenario {
    /// The file name without `.toml`.
    pub name: &'static str,
    /// The TOML source.
    pub text: &'static str,
}

impl BuiltInScenario {
    /// The top-level `description` of the scenario's TOML.
    pub fn parse_description(&self) -> String {
        #[derive(Deserialize)]
        struct ScenarioDescription {
            description: String,
        }
        toml::from_str::<ScenarioDescription>(self.text)
            .expect("every built-in scenario has a description")
            .description
    }
}

/// The text of a built-in scenario.
pub fn find_text(name: &str) -> Option<&'static str> {
    BUILT_IN_SCENARIOS.iter().find(|scenario| scenario.name == name).map(|scenario| scenario.text)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn embeds_every_file_in_scenarios_directory() {
        for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios").read_dir().unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            if let Some(name) = name.strip_suffix(".toml") {
                assert!(find_text(name).is_some(), "add {name} to the library's list");
            }
        }
    }
}
