//! Renders results: findings, terminal text, plots, Markdown and HTML.

mod chart;
mod cluster;
mod diff;
mod document;
mod finding;
mod format;
pub(crate) mod inspect;
mod labels;
mod layout;
mod markdown;
mod page;
pub(crate) mod plots;
mod query_plan;
mod ranking;
pub(crate) mod replay;
mod run_detail;
mod setting_table;
mod slots;
mod sweep_finding;
mod table;
pub(crate) mod terminal;
mod trace;
mod trend;
mod tuning;
mod usage;
mod validation;

pub(crate) use diff::{format_diff, format_gate_failure, to_diff_json};
pub(crate) use document::check_directory;
pub use document::{ReportOptions, write, write_with_options};
pub use finding::{Finding, finding};
pub(crate) use finding::{diagnose_log, diagnose_run};
pub(crate) use format::Millis;
pub(crate) use inspect::{Inspection, StageSelection};
pub(crate) use layout::format_memory_layout;
pub(crate) use plots::{LinePlot, ParityPlot, ParityPoint};
pub(crate) use ranking::{check_ranking_directory, format_ranking, write_ranking_csv, write_ranking_page};
pub(crate) use replay::format_replay;
pub use terminal::run_text;
pub(crate) use terminal::{
    format_run_details, format_run_findings, format_run_title, format_sweep, join_sections,
};
pub(crate) use trace::{check_trace_path, write_trace};
pub(crate) use tuning::{check_tuning_directory, format_tuning, write_tuning};
pub(crate) use validation::{VALIDATION_PLOT_STEM, ValidationReport, write_validation_plot};
