//! The JVM sizes of a logged application, from which its cost follows.

use std::collections::BTreeMap;

use super::Application;
use crate::conf::{Settings, SparkVersion};

/// With the keys whose names contain `memory`, these determine the container sizes.
const CONTAINER_KEYS: [&str; 4] =
    ["spark.master", "spark.submit.deployMode", "spark.yarn.isPython", "spark.kubernetes.resource.type"];

impl Application {
    /// Settings with the logged cores and container sizes. `None` without an executor or with an invalid size.
    pub(super) fn resolve_container_settings(&self) -> Option<Settings> {
        let executor = self.typical_executor()?;
        let entries = self
            .settings
            .iter()
            .filter(|(key, _)| key.to_ascii_lowercase().contains("memory") || CONTAINER_KEYS.contains(key));
        let mut conf = BTreeMap::from_iter(entries.map(|(&key, value)| (key.to_owned(), value.clone())));
        // Only a cluster resolves `spark.driver.memory`.
        conf.insert("spark.executor.instances".to_owned(), "2".to_owned());
        let mut settings = Settings::from_conf(SparkVersion::default(), &conf).ok()?;
        settings.executor_cores = executor.cores.max(1);
        if executor.is_driver {
            settings.executor_memory = settings.driver_memory.take()?;
        }
        Some(settings)
    }
}
