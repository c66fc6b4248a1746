//! Resolves the user's Spark keys to typed settings, with a note for each key that has no effect.

use std::collections::BTreeMap;

use super::keys::{ConfKey, DEFAULT_JAVA_OPTIONS, JAVA_OPTIONS, KEYS};
use super::value_parser::{IntegerParser, ValueParser};
use super::{Codec, ConfEntry, JavaOptions, KeyClass, Settings, SparkVersion, limits};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::units::{Count, GIB};

type EntriesByKey<'a> = BTreeMap<&'a str, &'a ConfEntry>;

/// The result of reading a set of Spark keys.
pub struct ResolvedConf {
    pub settings: Settings,
    /// The keys that the user set, under their current names and with values in the form that Spark accepts.
    pub normalized_values: BTreeMap<String, String>,
    /// One for each key or value that has no effect on the emulation.
    pub notes: Vec<String>,
}

impl Settings {
    /// Parses the Spark keys in `conf`. Keys that are not modelled are ignored.
    pub fn from_conf(version: SparkVersion, conf: &BTreeMap<String, String>) -> Result<Self, Diagnostics> {
        let mut entries = Vec::from_iter(conf.iter().map(|(key, value)| ConfEntry::from_pair(key, value)));
        entries.retain(|entry| !matches!(entry.key_class, KeyClass::Misspelled(_)));
        let mut diagnostics = Diagnostics::default();
        let conf = ResolvedConf::new(version, &entries, &mut diagnostics);
        diagnostics.into_result().map(|()| conf.settings)
    }
}

impl ResolvedConf {
    /// Parses `entries`. An invalid value is added to `diagnostics`, and its key keeps the default.
    pub fn new(version: SparkVersion, entries: &[ConfEntry], diagnostics: &mut Diagnostics) -> Self {
        let entries = &entries.iter().map(|entry| (entry.key.as_str(), entry)).collect();
        let mut conf =
            Self { settings: Settings::new(version), normalized_values: BTreeMap::new(), notes: Vec::new() };
        let mut modelled_entries = conf.classify_keys(entries, diagnostics);
        for key in KEYS {
            if let Some(entry) = modelled_entries.get(key.name)
                && let Err(error) = conf.apply_entry(key, entry, entries)
            {
                diagnostics.add(&entry.value_span, prefix_error_with_key(entry, error));
                modelled_entries.remove(key.name);
            }
        }
        conf.derive_defaults(&modelled_entries, entries, diagnostics);
        conf.check_combinations(&modelled_entries, diagnostics);
        conf
    }

    /// Returns the modelled entries by current key name. Adds a note or a diagnostic for the others.
    fn classify_keys<'a>(
        &mut self,
        entries: &EntriesByKey<'a>,
        diagnostics: &mut Diagnostics,
    ) -> EntriesByKey<'a> {
        let version = self.settings.version;
        let mut modelled_entries = EntriesByKey::new();
        let mut unmodelled_keys = Vec::new();
        let mut unrelated_keys = Vec::new();
        for (&name, &entry) in entries {
            match entry.key_class {
                KeyClass::Misspelled(intended_key) => diagnostics.add(
                    &entry.key_span,
                    format!(
                        "`{name}` is not a Spark key, so Spark would ignore it\nhelp: did you mean `{intended_key}`?"
                    ),
                ),
                KeyClass::Deprecated(key) if entries.contains_key(key.name) => {
                    self.notes
                        .push(format!("{name} is ignored, as in Spark, since {} is set too.", key.name));
                }
                KeyClass::Modelled(_) if name == "spark.sql.shuffle.partitions" && entry.value.eq_ignore_ascii_case("auto") => {
                    self.notes.push(format!(
                        "{name}=auto is Databricks' auto-optimized shuffle, which is not modelled: {} partitions are assumed.",
                        self.settings.shuffle_partitions
                    ));
                    continue;
                }
                KeyClass::Indirect if name == DEFAULT_JAVA_OPTIONS => {
                    modelled_entries.entry(JAVA_OPTIONS.name).or_insert(entry);
                    continue;
                }
                KeyClass::Modelled(key) | KeyClass::Deprecated(key) if version.supports_key(key) => {
                    modelled_entries.insert(key.name, entry);
                    continue;
                }
                KeyClass::Modelled(_) | KeyClass::Deprecated(_) => {
                    self.notes.push(format!("{name} has no effect in Spark 3.5."));
                }
                KeyClass::Obsolete => self.notes.push(format!("{name} has had no effect since Spark 3.0.")),
                KeyClass::NotModelled => unmodelled_keys.push(name),
                KeyClass::Unrelated => unrelated_keys.push(name),
                KeyClass::Indirect => {}
            }
            self.normalized_values.insert(name.to_owned(), entry.value.clone());
        }
        for (names, heading) in [
            (unmodelled_keys, "Not modelled, though it can change memory use or spills in Spark"),
            (unrelated_keys, "Not modelled, and not known to affect memory"),
        ] {
            if !names.is_empty() {
                self.notes.push(format!("{heading}: {}.", names.join(", ")));
            }
        }
        modelled_entries
    }

    fn apply_entry(
        &mut self,
        key: &ConfKey,
        entry: &ConfEntry,
        entries: &EntriesByKey<'_>,
    ) -> Result<(), Diagnostic> {
        let text = if key.name == JAVA_OPTIONS.name {
            let option_lists =
                [DEFAULT_JAVA_OPTIONS, key.name].map(|name| Some(entries.get(name)?.value.clone()));
            Vec::from_iter(option_lists.into_iter().flatten()).join(" ")
        } else {
            entry.value.clone()
        };
        (key.parse)(&mut self.settings, &text)?;
        let normalized_value = if key.name == JAVA_OPTIONS.name {
            if let Some(collector @ ("Z" | "Shenandoah" | "ConcMarkSweep")) =
                JavaOptions::parse(&text).collector
            {
                self.notes
                    .push(format!("-XX:+Use{collector}GC is not modelled: the G1 heap layout is assumed."));
            }
            text
        } else {
            (key.format)(&self.settings).unwrap_or(text)
        };
        self.normalized_values.insert(key.name.to_owned(), normalized_value);
        Ok(())
    }

    /// Fills in the keys whose default depends on another key.
    fn derive_defaults(
        &mut self,
        modelled_entries: &EntriesByKey<'_>,
        entries: &EntriesByKey<'_>,
        diagnostics: &mut Diagnostics,
    ) {
        let settings = &mut self.settings;
        if entries.contains_key("spark.testing")
            && !modelled_entries.contains_key("spark.testing.reservedMemory")
        {
            settings.reserved_memory = 0;
        }
        if !modelled_entries.contains_key("spark.sql.adaptive.autoBroadcastJoinThreshold") {
            settings.adaptive.broadcast_threshold = settings.auto_broadcast_threshold;
        }
        if settings.codec == Codec::Lzf {
            self.notes
                .push("The lzf codec is emulated as snappy, so compressed sizes are approximate.".to_owned());
        }
        let container = &settings.container;
        if modelled_entries.contains_key("spark.master") && container.manager.is_none() {
            self.notes.push(
                "spark.master only determines whether the container memory limit is enforced.".to_owned(),
            );
        } else if !container.is_enforced() && modelled_entries.keys().any(|key| key.contains("emoryOverhead"))
        {
            self.notes
                .push("The memory overhead is not enforced unless spark.master is yarn or k8s.".to_owned());
        }
        if let Some(max_cores) = entries.get("spark.cores.max") {
            let core_count = i64::from(settings.executor_cores);
            let parser = IntegerParser(core_count..=core_count * i64::from(limits::MAX_EXECUTORS));
            match ValueParser::<u32>::parse(&parser, &max_cores.value, settings.version) {
                Err(error) => diagnostics.add(&max_cores.value_span, prefix_error_with_key(max_cores, error)),
                Ok(_) if modelled_entries.contains_key("spark.executor.instances") => {
                    self.notes.push(
                        "spark.cores.max is ignored, since spark.executor.instances is set.".to_owned(),
                    );
                }
                Ok(max_cores) => settings.executor_instances = max_cores / settings.executor_cores,
            }
        }
        if settings.dynamic_allocation.enabled {
            settings.executor_instances =
                settings.dynamic_allocation.count_initial_executors(settings.executor_instances);
        }
        if settings.executor_instances == 0 {
            settings.executor_instances = 1;
            self.notes.push("spark.executor.instances is 0, so one executor is emulated.".to_owned());
        }
        if settings.is_cluster() {
            settings.driver_memory.get_or_insert(GIB);
        } else if settings.driver_memory.take().is_some() {
            self.notes.push(
                "spark.driver.memory is ignored: with one executor the driver shares its heap, \
                 which is spark.executor.memory."
                    .to_owned(),
            );
        }
    }

    /// Rejects the combinations of values with which Spark would not start.
    fn check_combinations(&self, modelled_entries: &EntriesByKey<'_>, diagnostics: &mut Diagnostics) {
        let settings = &self.settings;
        let mut reject = |key: &str, cause: &str| {
            if let Some(entry) = modelled_entries.get(key) {
                diagnostics.add(&entry.value_span, format!("{key} {cause}"));
            }
        };
        if settings.off_heap_enabled && settings.off_heap_size == 0 {
            reject(
                "spark.memory.offHeap.enabled",
                "needs an off-heap pool\nhelp: set spark.memory.offHeap.size, as in 1g",
            );
        }
        if settings.dynamic_allocation.enabled
            && settings.executor_instances > settings.dynamic_allocation.most
        {
            let initial_count = settings.executor_instances;
            reject(
                "spark.dynamicAllocation.maxExecutors",
                &format!(
                    "is below the {initial_count} executors that the application starts with\nhelp: raise it, or lower minExecutors, initialExecutors and spark.executor.instances"
                ),
            );
        }
        if !settings.behavior().accepts_fractional_task_cpus && settings.task_cpus.fract() != 0.0 {
            reject("spark.task.cpus", "must be an integer in Spark 3.5");
        } else if settings.slots_per_executor() == 0 {
            let core_count = settings.executor_cores;
            reject(
                "spark.task.cpus",
                &format!("is more than spark.executor.cores ({core_count}), so no task could run"),
            );
        } else if settings.slots_per_executor() > limits::MAX_EXECUTOR_SLOTS {
            let limit = Count(limits::MAX_EXECUTOR_SLOTS.into());
            reject(
                "spark.task.cpus",
                &format!("gives an executor more than the limit of {limit} concurrent tasks"),
            );
        }
    }
}

/// Completes `error`, whose message is a predicate such as "must be a size", with the key of `entry`.
fn prefix_error_with_key(entry: &ConfEntry, mut error: Diagnostic) -> Diagnostic {
    error.message = format!("{} {}", entry.key, error.message);
    if entry.value.contains(['"', '\'', '#']) && !entry.key.ends_with("JavaOptions") {
        error.help = vec![
            "Spark parses quotes and a trailing comment as part of the value, so remove them".to_owned(),
        ];
    }
    error
}
