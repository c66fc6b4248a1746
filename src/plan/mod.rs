//! Lowers steps to queries, and plans queries as stages of physical operators.
//!
//! `steps` and `sql` lower each step to a [`query::Query`], `logical` applies Spark's optimizer rules, `physical`
//! selects operators and exchanges, and `adaptive` assigns shuffle slices to tasks. The [`Planner`]
//! returns each [`stage::PhysicalStage`] once its inputs are complete.

pub mod action;
mod adaptive;
mod aggregate_layout;
mod determinism;
mod expressions;
mod key_scans;
mod logical;
mod operators;
mod physical;
mod planner;
#[cfg(test)]
mod planner_tests;
pub mod query;
pub mod rdd;
mod rdd_ids;
mod sql;
pub mod stage;
mod stage_name;
mod steps;

pub use adaptive::{AlignedShuffles, compute_coalescing_target, round_block_size, round_block_sizes};
pub use key_scans::{KeyScan, list_key_scans};
pub use logical::optimize_query;
pub use planner::Planner;
pub use steps::{SALT, build_jobs, build_spark_jobs};
