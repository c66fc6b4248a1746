//! An emulator of Spark's unified memory pool: will this job spill, evict its cache or fail?
//!
//! Load a [`Scenario`], run it on an [`Engine`], and read the [`RunResult`]:
//!
//! ```
//! use spillbench::results::Outcome;
//! use spillbench::scenario::{Document, Override};
//! use spillbench::{Engine, RunOptions};
//!
//! let scenario_text = r#"
//!     spark = { "spark.sql.shuffle.partitions" = 2 }
//!     tables.events = { rows = 5_000_000, partitions = 4 }
//!     steps = [{ op = "sort", table = "events" }]
//! "#;
//! let document = Document::parse(scenario_text, "nightly")?;
//! for (memory, expects_spill) in [("512m", true), ("2g", false)] {
//!     let scenario = document.scenario(&[Override::new("spark.executor.memory", memory)])?;
//!     let result = Engine::Model.run(&scenario, &RunOptions::default())?;
//!     assert_eq!(result.outcome, Outcome::Ok);
//!     assert_eq!(result.totals().disk_bytes_spilled > 0, expects_spill);
//!     println!("{}", spillbench::report::finding(&result).summary);
//! }
//! # Ok::<(), spillbench::Error>(())
//! ```
//!
//! | To | Call |
//! | --- | --- |
//! | Read a scenario | [`Scenario::load`] or [`Scenario::parse`]; with overrides, [`scenario::Document`] |
//! | List the points of a sweep | [`scenario::Document::grid`] |
//! | Run one | [`Engine::run`] |
//! | Run and store a whole sweep, or resume one | [`sweep::run`] |
//! | Sum the metrics of a result | [`RunResult::totals`] |
//! | Get the conclusion and recommendations | [`report::finding()`], [`report::run_text`] |
//! | Load stored results, and plot them | [`results::Sweep::load`], [`report::write`] |
//! | Read an event log | [`eventlog::read`], then [`eventlog::Application::to_result`] or [`eventlog::scenario_text`] |
//! | Search for settings | [`tune::tune`] |

#![warn(missing_docs)]

mod analysis;
mod calibration;
mod cli;
mod conf;
mod consumers;
mod datasource;
mod diagnostic;
mod engine;
mod error;
mod io;
mod logstore;
mod memory;
mod metrics;
mod numeric;
mod plan;
mod ranking;
mod redact;
mod replay;
mod row;
mod runner;
mod scheduler;
mod schema;
mod shell;
mod units;

pub mod eventlog;
pub mod interrupt;
pub mod report;
pub mod results;
pub mod scenario;
pub mod sweep;
pub mod tune;

#[doc(hidden)]
pub mod internals;

pub use diagnostic::Diagnostic;
pub use engine::{Progress, RunOptions};
pub use error::{Error, Result};
pub use redact::NamePolicy;
pub use results::RunResult;
pub use runner::Engine;
pub use scenario::Scenario;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryPage;
