//! Engine selection, and validation of a scenario against each engine's limits.

mod calibrate;

use clap::ValueEnum;

use crate::Result;
use crate::diagnostic::{Diagnostic, Location};
use crate::engine::spark::{SparkEngine, SparkOptions};
use crate::engine::{RunOptions, preflight};
use crate::engine::{require_spark_task_order, require_unscaled, validate_scenario, validate_spark_scenario};
use crate::replay::what_if;
use crate::results::RunResult;
use crate::scenario::{Op, Scenario, Step, limits};
use crate::units::{ByteSize, Count};
pub use calibrate::{calibrate_costs, summarize_task_costs};

/// The execution engine for a scenario.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Engine {
    /// Process real rows and write real spill files, with Spark's memory accounting
    #[default]
    Native,
    /// Simulate the same memory accounting from statistics, at any scale
    Model,
    /// Run the scenario on an Apache Spark installation
    Spark,
}

impl Engine {
    /// Runs `scenario`. Returns an error if it fails [validation](Self::faults) or needs more disk or memory
    /// than the host has. A job that fails in Spark returns `Ok`, with the failure in `outcome`.
    ///
    /// The Spark engine uses `SPARK_HOME` or `PATH`, in local mode.
    pub fn run(self, scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
        if let Some(diagnostic) = self.faults(scenario).into_iter().next() {
            return Err(diagnostic.into());
        }
        match self {
            Self::Native => preflight::run_checked(scenario, options)
                .map(|result| result.with_cost(&scenario.settings, scenario.has_python_workers())),
            Self::Model => what_if::predict_run(scenario, options),
            Self::Spark => {
                SparkEngine::new(SparkOptions::default(), &options.interrupt)?.run(scenario, options)
            }
        }
    }

    /// Returns the name used by `--engine` and in results.
    pub fn name(self) -> String {
        self.to_possible_value().expect("no engine is hidden").get_name().to_owned()
    }

    /// Whether the engine measures wall-clock times, which concurrent runs would distort.
    pub fn is_timed(self) -> bool {
        self != Self::Model
    }

    /// Returns the errors that prevent this engine from running `scenario`; empty if it is valid.
    pub fn faults(self, scenario: &Scenario) -> Vec<Diagnostic> {
        let mut diagnostics =
            if self == Self::Spark { validate_spark_scenario(scenario) } else { validate_scenario(scenario) };
        if self != Self::Model && scenario.imported.is_some() {
            diagnostics.push("an imported application has no rows to run\nhelp: use --engine model".into());
        }
        if self != Self::Model {
            diagnostics.extend(require_unscaled(scenario).err());
        }
        if self == Self::Spark {
            diagnostics.extend(require_spark_task_order(scenario).err());
        }
        if self == Self::Native {
            diagnostics.extend(check_native_limits(scenario));
        }
        diagnostics
    }
}

fn check_native_limits(scenario: &Scenario) -> impl Iterator<Item = Diagnostic> {
    const HELP: &str = "scale it down, or use --engine model, which needs no rows";
    let settings = &scenario.settings;
    let reducer_count =
        settings.shuffle_partitions.max(settings.adaptive.initial_partition_count.unwrap_or(0));
    scenario.tables.iter().filter_map(move |(name, table)| {
        let reading_steps = scenario.steps.iter().filter(|step| step.reads_source(name));
        let get_partition_count = |step: &Step| step.partitions.filter(|_| step.op != Op::Coalesce);
        let reducer_count =
            reading_steps.map(|step| get_partition_count(step).unwrap_or(reducer_count)).max()?;
        let table_bytes = table.value_bytes();
        let block_count = u64::from(table.partitions) * u64::from(reducer_count);
        let (option, message) = if table_bytes > limits::MAX_NATIVE_TABLE_BYTES {
            let table_bytes = ByteSize(table_bytes);
            let limit = ByteSize(limits::MAX_NATIVE_TABLE_BYTES);
            ("rows", format!("table `{name}` is {table_bytes}, over the native engine's limit of {limit}"))
        } else if block_count > limits::MAX_NATIVE_SHUFFLE_BLOCKS {
            let block_count = Count(block_count);
            let limit = Count(limits::MAX_NATIVE_SHUFFLE_BLOCKS);
            (
                "partitions",
                format!(
                    "shuffling `{name}` makes {block_count} blocks, over the native engine's limit of {limit}"
                ),
            )
        } else {
            return None;
        };
        Some(
            Diagnostic::from(message)
                .with_help([HELP])
                .with_location(Location::TableOption { table: name.clone(), option }),
        )
    })
}
