//! The cost of a run: core-hours and container GiB-hours over the lifetimes of its executors and its driver.

use serde::{Deserialize, Serialize};

use super::{RunResult, Sweep};
use crate::conf::Settings;
use crate::memory::Container;
use crate::units::GIB;

const MS_PER_HOUR: f64 = 3_600_000.0;
/// Spark's default of `spark.driver.cores`.
const DRIVER_CORE_COUNT: f64 = 1.0;

/// The prices of resources, in dollars. The default is Amazon EMR Serverless on x86 in `us-east-1`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prices {
    /// The price of one core for one hour.
    pub core_hour: f64,
    /// The price of 1 GiB of container memory for one hour.
    pub gib_hour: f64,
}

impl Default for Prices {
    fn default() -> Self {
        Self { core_hour: 0.052_624, gib_hour: 0.005_778_5 }
    }
}

/// The resources that the executors and the driver reserve during a run, whether they are busy or idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RunCost {
    /// The sum over JVMs of cores times lifetime.
    pub core_hours: f64,
    /// The sum over JVMs of container size times lifetime.
    pub memory_gib_hours: f64,
    /// The price of both, in dollars.
    pub amount: f64,
}

impl RunCost {
    /// The same resources at `prices`.
    #[must_use]
    pub fn with_prices(self, prices: Prices) -> Self {
        Self { amount: self.core_hours * prices.core_hour + self.memory_gib_hours * prices.gib_hour, ..self }
    }
}

impl RunResult {
    /// Sets `cost` at the default prices, from this result's lifetimes and the JVM sizes in `settings`.
    /// A driver outside a container counts with its heap alone.
    pub(crate) fn with_cost(self, settings: &Settings, has_python_workers: bool) -> Self {
        let executor_hours = self.cluster.map_or(0.0, |cluster| cluster.executor_ms as f64 / MS_PER_HOUR);
        let executor_bytes = Container::new(settings, has_python_workers).bytes();
        let driver_hours = settings.driver_memory.map_or(0.0, |_| self.application_ms as f64 / MS_PER_HOUR);
        let driver_container = Container::for_driver(settings, has_python_workers);
        let driver_bytes = driver_container.map(|container| container.bytes()).or(settings.driver_memory);
        let byte_hours =
            executor_bytes as f64 * executor_hours + driver_bytes.unwrap_or(0) as f64 * driver_hours;
        let cost = RunCost {
            core_hours: f64::from(settings.executor_cores) * executor_hours
                + DRIVER_CORE_COUNT * driver_hours,
            memory_gib_hours: byte_hours / GIB as f64,
            amount: 0.0,
        };
        Self { cost: Some(cost.with_prices(Prices::default())), ..self }
    }

    /// Recomputes the amount of `cost` at `prices`.
    pub fn set_prices(&mut self, prices: Prices) {
        self.cost = self.cost.map(|cost| cost.with_prices(prices));
    }
}

impl Sweep {
    /// Recomputes the cost of every run at `prices`.
    pub fn set_prices(&mut self, prices: Prices) {
        self.goal.prices = prices;
        self.points.iter_mut().flat_map(|point| &mut point.runs).for_each(|run| run.set_prices(prices));
    }
}
