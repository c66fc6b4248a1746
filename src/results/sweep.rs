//! The results of a sweep. Its JSON is a stored format: see `docs/reference/results.md` before changing a name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::{FORMAT_VERSION, Goal, RunResult};

/// The runs of one scenario over a grid of settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sweep {
    /// The [`FORMAT_VERSION`] that wrote it.
    pub format_version: u32,
    /// The scenario's name.
    pub name: String,
    /// `native`, `model` or `spark`. A run's `engine` also has the Spark version.
    pub engine: String,
    /// The scenario file's text.
    pub scenario: String,
    /// The shell command that reproduces this sweep.
    pub command: String,
    /// The host that ran it.
    pub machine: Machine,
    /// Whether spill files were synced and dropped from the page cache. If not, times may exclude disk I/O.
    pub sync_files: bool,
    /// A hash of the points' resolved scenarios and run options, which must match to resume.
    pub fingerprint: String,
    /// The goal by which a report recommends a point.
    pub goal: Goal,
    /// The row counts and scale factors that are equal at every point, by scenario path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub data_sizes: BTreeMap<String, String>,
    /// The swept parameters.
    pub axes: Vec<Axis>,
    /// The cross product of the axes, with the last axis changing fastest.
    pub points: Vec<Point>,
}

/// A swept parameter and its values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    /// A Spark key, a scenario path such as `tables.events.rows`, or `variant`.
    pub key: String,
    /// As the user wrote them, without quotes: `0.6`, `1g`, `salted`.
    pub values: Vec<String>,
}

/// One combination of axis values, with its runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Point {
    /// One value of each axis.
    pub values: Vec<String>,
    /// One run per repeat. Empty if the sweep stopped before this point.
    pub runs: Vec<RunResult>,
}

/// The host on which times were measured. It omits host and user names, since results are published.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    /// Such as `linux x86_64`.
    pub system: String,
    /// The CPU brand, or empty if unavailable.
    pub processor: String,
    /// The available parallelism.
    pub cores: u32,
    /// The total RAM, or 0 if unavailable.
    pub memory_bytes: u64,
    /// The crate version that ran the sweep.
    pub spillbench_version: String,
}

impl Machine {
    /// Queries the current host.
    pub fn this() -> Self {
        let fields = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(fields.with_cpu(CpuRefreshKind::nothing())).ok();
        let cpu = system.as_ref().and_then(|system| system.cpus().first());
        Self {
            system: format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            processor: cpu.map(|cpu| cpu.brand().to_owned()).unwrap_or_default(),
            cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
            memory_bytes: system.as_ref().map_or(0, System::total_memory),
            spillbench_version: env!("CARGO_PKG_VERSION").to_owned(),
        }
    }
}

impl Sweep {
    /// Runs of one scenario as a sweep with no axes and one point.
    pub fn from_repeats(runs: Vec<RunResult>) -> Self {
        let (name, engine) =
            runs.first().map(|run| (run.name.clone(), run.engine.clone())).unwrap_or_default();
        let points = vec![Point { values: Vec::new(), runs }];
        Self { format_version: FORMAT_VERSION, name, engine, points, ..Self::default() }
    }
}

impl From<RunResult> for Sweep {
    fn from(run: RunResult) -> Self {
        Self::from_repeats(vec![run])
    }
}
