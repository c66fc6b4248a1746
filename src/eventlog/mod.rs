//! Spark's event logs, read into an [`Application`].
//!
//! A log is streamed, so memory use is proportional to the task count. An [`Application`] is built from an
//! allow-list: numbers, operator names, tuning settings and redacted descriptions. It retains no plan text,
//! exception text, host or user name, so no derived output can leak them. Only [`NamePolicy::Show`] adds the
//! names of tables and key columns.

mod accumulables;
mod application;
mod block_stream;
mod builder;
mod cache;
mod cache_access;
mod codec;
mod cost;
mod directory;
mod event;
mod exchange_metrics;
mod failure;
mod files;
mod finalize;
mod layout;
mod lenient_json;
mod lineage;
mod lines;
mod operator_metrics;
mod partition_counts;
mod plan;
mod plan_history;
mod plan_text;
mod privacy;
mod result;
mod scan_source;
mod settings;
mod source_table;
mod stage_plan;
mod time;
mod value_expression;
mod wire;

use std::ops::ControlFlow;
use std::path::Path;

pub use application::*;
pub use cache::LoggedCaches;
pub use cache_access::CacheAccess;
pub use codec::decode;
pub(crate) use codec::has_log_signature;
pub(crate) use directory::{DirectoryLog, find_logs};
pub use failure::Fault;
pub(crate) use files::{LogSource, create_temp_file, open_file, open_source, open_stream};
pub(crate) use finalize::join_operator_names;
pub(crate) use layout::format_attempt_gap;
pub use layout::is_log;
pub use lineage::{LoggedRdd, RddKind, ShuffleDependency};
pub use plan::{Plan, SparkPlanNode, SqlMetric};
pub use plan_text::{ColumnRef, ColumnType, OperatorAttributes, Phase, PlanExpression, PlanFlag};
pub use scan_source::{ScanFormat, ScanSource};
pub use source_table::SourceTable;
pub use value_expression::ValueExpression;

// The documented path of the import. No module of the crate uses it.
pub use crate::replay::scenario_text;

use crate::redact::NamePolicy;
use crate::{Error, Result};

/// Reads the log of one application from a file, a directory of segments or a zip archive.
///
/// A truncated or corrupt log yields its valid events, and [`Application::notes`] lists what is missing.
pub fn read(path: &Path) -> Result<Application> {
    read_with_policy(path, NamePolicy::Redact)
}

/// Like [`read`], but `name_policy` selects whether descriptions are redacted.
pub fn read_with_policy(path: &Path, name_policy: NamePolicy) -> Result<Application> {
    read_source(path, open_source(path)?, name_policy, &mut |_, _| ControlFlow::Continue(()))
}

/// Receives the application's unredacted name and its start time. If it breaks, most of the log is not read.
pub(crate) type StartCallback<'a> = &'a mut dyn FnMut(&str, u64) -> ControlFlow<()>;

/// Reads the log in `source`. `path` names it in error messages.
pub(crate) fn read_source(
    path: &Path,
    source: LogSource,
    name_policy: NamePolicy,
    on_start: StartCallback,
) -> Result<Application> {
    let mut builder = builder::ApplicationBuilder::new(name_policy);
    let mut line_reader = lines::LineReader::new(path, name_policy);
    let mut gaps = layout::for_each_segment(path, source, |segment| {
        line_reader.read_segment(segment, |event| {
            let control_flow = match &event {
                event::ListenerEvent::ApplicationStart { name, time_ms, .. } => on_start(name, *time_ms),
                _ => ControlFlow::Continue(()),
            };
            builder.add_event(event);
            control_flow
        })
    })?;
    gaps.extend(line_reader.format_gaps());
    builder.finish(gaps).map_err(|message| create_input_error(path, &message))
}

fn create_input_error(path: &Path, message: &str) -> Error {
    Error::Input(format!("{} {message}", path.display()))
}

const NO_EVENTS_MESSAGE: &str = "contains no Spark events\n\
    help: pass a file or directory from `spark.eventLog.dir`, or the History Server's download; \
    the driver's text log is a different file";
