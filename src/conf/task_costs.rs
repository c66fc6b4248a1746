//! The time that a task takes in a JVM, as a linear function of its modelled work.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, IntoEnumIterator};

/// The upper limit of each coefficient.
pub const MAX_TASK_COST: f64 = 1e8;

/// A term of a task's time. Its name is that of its coefficient in [`TaskCosts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumCount, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum TaskCostKind {
    LaunchMs,
    WarmUpMs,
    JitMs,
    FileMs,
    WorkFactor,
    SpillFactor,
    FetchFactor,
    GcFactor,
}

/// One number for each [`TaskCostKind`], in declaration order.
pub type TaskTerms = [f64; TaskCostKind::COUNT];

/// The coefficients of a task's time. By default a task takes the time of its `[costs]` and no more.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TaskCosts {
    /// The time to schedule, deserialize and set up any task.
    pub launch_ms: f64,
    /// The additional time of a task in a stage's first wave on an executor, as for code generation.
    pub warm_up_ms: f64,
    /// The time that a long task of the first wave loses until the JIT compiler has compiled its code.
    pub jit_ms: f64,
    /// The time for each file of the bypass shuffle writer.
    pub file_ms: f64,
    /// The factor on the `[costs]` of all work except sorts and spills.
    pub work_factor: f64,
    /// The factor on the `[costs]` of sorting, and of writing and merging spills.
    pub spill_factor: f64,
    /// The wait for shuffle blocks, as a multiple of the `[costs]` of reading them.
    pub fetch_factor: f64,
    /// The GC time in an empty heap, as a multiple of all `[costs]`. It is divided by the heap's free fraction.
    pub gc_factor: f64,
}

impl Default for TaskCosts {
    fn default() -> Self {
        Self { work_factor: 1.0, spill_factor: 1.0, ..Self::from_terms(TaskTerms::default()) }
    }
}

impl TaskCosts {
    /// The inverse of [`Self::to_terms`].
    pub fn from_terms(terms: TaskTerms) -> Self {
        let [launch_ms, warm_up_ms, jit_ms, file_ms, work_factor, spill_factor, fetch_factor, gc_factor] =
            terms;
        Self { launch_ms, warm_up_ms, jit_ms, file_ms, work_factor, spill_factor, fetch_factor, gc_factor }
    }

    /// The coefficients, indexed by `TaskCostKind`.
    pub fn to_terms(self) -> TaskTerms {
        let Self {
            launch_ms,
            warm_up_ms,
            jit_ms,
            file_ms,
            work_factor,
            spill_factor,
            fetch_factor,
            gc_factor,
        } = self;
        [launch_ms, warm_up_ms, jit_ms, file_ms, work_factor, spill_factor, fetch_factor, gc_factor]
    }

    /// Fails on the first coefficient that is out of range.
    pub fn validate(self) -> Result<(), String> {
        TaskCostKind::iter().zip(self.to_terms()).try_for_each(|(kind, value)| {
            let is_valid = (0.0..=MAX_TASK_COST).contains(&value);
            is_valid
                .then_some(())
                .ok_or_else(|| format!("`{kind}` is {value}, but must be from 0 to {MAX_TASK_COST}"))
        })
    }
}

/// Formats the coefficients as the `[task_costs]` section of a scenario.
impl fmt::Display for TaskCosts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "[task_costs]")?;
        let mut entries = TaskCostKind::iter().zip(self.to_terms());
        entries.try_for_each(|(kind, value)| writeln!(formatter, "{kind} = {value:.3}"))
    }
}
