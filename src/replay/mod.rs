//! What-if predictions for a logged application.
//!
//! `import` converts an event log to a scenario, `estimator` runs its stages on the model engine's pipeline,
//! and [`what_if`] validates a prediction against a replay of the logged settings.

mod estimator;
mod import;
mod memory_kind;
pub mod regression;
mod variations;
pub mod what_if;

pub use import::{import_steps, list_caches, scenario_text};
pub use memory_kind::MemoryKind;
