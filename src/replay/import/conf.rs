//! Converts an application's effective settings to scenario keys.

use std::collections::{BTreeMap, BTreeSet};

use super::tasks::sum_task_ms;
use crate::conf::{JavaOptions, KeyClass, Settings, SparkVersion, format_size, limits};
use crate::eventlog::{Application, Executor, LoggedSettings, LoggedStep};
use crate::memory::MemoryLayout;
use crate::units::MIB;

const EXECUTOR_MEMORY: &str = "spark.executor.memory";
const DRIVER_MEMORY: &str = "spark.driver.memory";
const MASTER: &str = "spark.master";
const JAVA_OPTIONS: &str = "spark.executor.extraJavaOptions";
const DYNAMIC_ALLOCATION: &str = "spark.dynamicAllocation.enabled";
const MAX_EXECUTORS: &str = "spark.dynamicAllocation.maxExecutors";
const ADAPTIVE_ENABLED: &str = "spark.sql.adaptive.enabled";
/// Keys whose effective values come from executor events, not from the configured values.
const OBSERVED_KEYS: [&str; 6] = [
    EXECUTOR_MEMORY,
    DRIVER_MEMORY,
    JAVA_OPTIONS,
    "spark.executor.cores",
    "spark.executor.instances",
    DYNAMIC_ALLOCATION,
];
/// A lower bound on `Runtime.maxMemory` as a fraction of `-Xmx`, over all collectors.
const MIN_USABLE_HEAP_FRACTION: f64 = 0.85;

type ConfEntries = BTreeMap<String, String>;

/// The scenario-level settings of an imported application.
pub struct ImportedConf<'a> {
    application: &'a Application,
    pub version: SparkVersion,
    pub keys: ConfEntries,
    pub usable_heap_fraction: Option<f64>,
    /// The logged and the resolved settings of the step that `keys` is based on.
    pub baseline: (&'a LoggedSettings, Settings),
}

impl<'a> ImportedConf<'a> {
    /// Uses the settings of the step with the most task time. The caller prefixes an error with the log's path.
    pub fn new(
        application: &'a Application,
        steps: &[&'a LoggedStep],
        notes: &mut Vec<String>,
    ) -> Result<Self, String> {
        let executor = application.typical_executor().ok_or("does not show an executor's memory")?;
        let step = steps.iter().max_by_key(|step| sum_task_ms(step)).ok_or("has no stage that ran")?;
        let mut version_parts =
            application.spark_version.split('.').map_while(|part| part.parse::<u32>().ok());
        let release = (version_parts.next().unwrap_or(3), version_parts.next().unwrap_or(5));
        let (version, modelled_release) =
            if release.0 >= 4 { (SparkVersion::V4_3, (4, 3)) } else { (SparkVersion::V3_5, (3, 5)) };
        if release != modelled_release {
            notes.push(format!(
                "Spark {}.{} is modelled by the rules of {}.{}.",
                release.0, release.1, modelled_release.0, modelled_release.1
            ));
        }
        let baseline = (&step.settings, Settings::new(version));
        let mut conf =
            Self { application, version, keys: ConfEntries::new(), usable_heap_fraction: None, baseline };

        let cores = match executor.cores {
            0 => application.settings.get("spark.executor.cores").cloned().unwrap_or_default(),
            cores => cores.to_string(),
        };
        conf.try_set("spark.executor.cores", &cores);
        let executor_count =
            application.count_peak_executors(|profile_id| profile_id == 0).clamp(1, limits::MAX_EXECUTORS);
        if executor_count > 1 || !executor.is_driver {
            conf.try_set("spark.executor.instances", &executor_count.to_string());
            conf.try_set(DRIVER_MEMORY, &format_heap_size(application.settings.get(DRIVER_MEMORY)));
        }
        if release < (3, 2) && !step.is_adaptive() {
            conf.try_set(ADAPTIVE_ENABLED, "false");
        }
        let ignored_keys = conf.add_logged_keys(&step.settings);
        if !ignored_keys.is_empty() {
            notes.push(format!(
                "Defaults are used for these keys, whose logged values are not modelled: {}.",
                ignored_keys.join(", ")
            ));
        }
        // `local-cluster` and the vendors' own managers allocate executors as a standalone master does.
        if !executor.is_driver && !conf.keys.contains_key(MASTER) {
            conf.try_set(MASTER, "spark");
        }
        conf.fit_heap(executor)?;
        if !executor.is_driver
            && application.settings.get(DYNAMIC_ALLOCATION).is_some_and(|value| value == "true")
        {
            let min_count = conf.resolve_settings().map_or(0, |settings| settings.dynamic_allocation.least);
            let max_count = executor_count.max(min_count);
            // A log does not show whether the cluster had capacity for more.
            conf.try_set(MAX_EXECUTORS, &max_count.to_string());
            if conf.try_set(DYNAMIC_ALLOCATION, "true") {
                notes.push(format!("{MAX_EXECUTORS} is {max_count}, the peak executor count of the log."));
            }
        }
        conf.baseline.1 = conf.resolve_settings().map_err(|_| "has settings that are not modelled")?;
        Ok(conf)
    }

    /// Returns the keys that `step` overrides, and its resolved settings.
    pub fn resolve_step(&self, step: &LoggedStep) -> (ConfEntries, Settings) {
        let (baseline_keys, baseline) = &self.baseline;
        if step.settings == **baseline_keys {
            return (ConfEntries::new(), baseline.clone());
        }
        let mut step_conf = Self { keys: self.keys.clone(), baseline: self.baseline.clone(), ..*self };
        step_conf.keys.retain(|key, _| !baseline_keys.contains_key(key.as_str()) || !is_session_key(key));
        step_conf.add_logged_keys(&step.settings);
        let settings = step_conf.resolve_settings().unwrap_or_else(|_| baseline.clone());
        let baseline = baseline.resolved();
        let mut keys = settings.resolved();
        keys.retain(|key, value| is_session_key(key) && baseline.get(key) != Some(value));
        (keys, settings)
    }

    fn resolve_settings(&self) -> crate::Result<Settings> {
        Ok(Settings::from_conf(self.version, &self.keys)?.with_usable_heap(self.usable_heap_fraction))
    }

    /// Adds the application's keys, then `step_keys`. Returns the keys that can affect memory but are ignored.
    fn add_logged_keys(&mut self, step_keys: &LoggedSettings) -> Vec<&'static str> {
        let mut logged_settings = self.application.settings.clone();
        logged_settings.extend(step_keys.clone().into_iter().filter(|(name, _)| is_session_key(name)));
        logged_settings.retain(|name, _| !OBSERVED_KEYS.contains(name) && !name.ends_with("JavaOptions"));
        let is_ignored = |(name, value): &(&str, String)| match KeyClass::from_name(name) {
            KeyClass::Modelled(key) | KeyClass::Deprecated(key) if self.version.supports_key(key) => {
                let normalized_value = key.normalize_value(value, self.version);
                !normalized_value.is_ok_and(|value| value.is_none_or(|value| self.try_set(name, &value)))
            }
            key_class => matches!(key_class, KeyClass::NotModelled),
        };
        // Reverse order sets `spark.memory.offHeap.size` before `offHeap.enabled`, which requires it.
        logged_settings.into_iter().rev().filter(is_ignored).map(|(name, _)| name).collect()
    }

    /// Sets `key` to `value`, unless that makes the settings invalid. Returns whether it is set.
    fn try_set(&mut self, key: &str, value: &str) -> bool {
        if self.keys.get(key).is_some_and(|current_value| current_value == value) {
            return true;
        }
        let mut keys = self.keys.clone();
        keys.insert(key.to_owned(), value.to_owned());
        let is_valid = Settings::from_conf(self.version, &keys).is_ok();
        if is_valid {
            self.keys = keys;
        }
        is_valid
    }

    /// Finds the collector that reproduces the logged pool size, or else the usable heap fraction that does.
    fn fit_heap(&mut self, executor: &Executor) -> Result<(), String> {
        // In local mode the driver is the executor.
        let configured_heap =
            self.application.settings.get(if executor.is_driver { DRIVER_MEMORY } else { EXECUTOR_MEMORY });
        self.try_set(EXECUTOR_MEMORY, &format_heap_size(configured_heap));
        let logged_options = self.application.get_java_options(executor.is_driver);
        let format_options = |collector| {
            let disables_compressed_oops = !logged_options.allows_compressed_oops();
            JavaOptions {
                collector: Some(collector),
                disables_compressed_oops,
                oom_handler: None,
                ..logged_options
            }
            .to_string()
        };
        for collector in logged_options.collector.into_iter().chain(["G1", "Serial", "Parallel"]) {
            self.try_set(JAVA_OPTIONS, &format_options(collector));
            if self
                .resolve_settings()
                .is_ok_and(|settings| MemoryLayout::new(&settings).on_heap.bytes == executor.pool_bytes)
            {
                return Ok(());
            }
        }
        let settings = self.resolve_settings().map_err(|_| "has settings that are not modelled")?;
        let usable_bytes =
            (executor.pool_bytes as f64 / settings.memory_fraction).ceil() + settings.reserved_memory as f64;
        let mut heap_bytes = settings.executor_memory;
        self.keys.remove(JAVA_OPTIONS);
        if !(MIN_USABLE_HEAP_FRACTION..=1.0).contains(&(usable_bytes / heap_bytes as f64)) {
            heap_bytes = (usable_bytes as u64).min(limits::MAX_MEMORY_BYTES).next_multiple_of(MIB);
            self.try_set(EXECUTOR_MEMORY, &format_size(heap_bytes));
        }
        let usable_fraction = (usable_bytes / heap_bytes as f64).min(1.0);
        self.try_set(JAVA_OPTIONS, &format_options(if usable_fraction > 0.99 { "G1" } else { "Parallel" }));
        self.usable_heap_fraction = Some(usable_fraction);
        Ok(())
    }
}

/// The SQL keys whose value in one of `steps` differs from the value that the application started with.
pub fn find_session_keys(steps: &[&LoggedStep]) -> BTreeSet<String> {
    let keys = steps.iter().flat_map(|step| step.settings.keys());
    keys.filter(|key| key.starts_with("spark.sql.")).map(|key| key.to_string()).collect()
}

/// Whether a running application can change `key`. The others are read once, at start-up.
fn is_session_key(key: &str) -> bool {
    key.starts_with("spark.sql.")
}

/// Applies Spark's default of `1g`, and its default unit of MiB for a number without a suffix.
fn format_heap_size(value: Option<&String>) -> String {
    value.map_or_else(
        || "1g".to_owned(),
        |text| if text.parse::<u64>().is_ok() { format!("{text}m") } else { text.clone() },
    )
}
