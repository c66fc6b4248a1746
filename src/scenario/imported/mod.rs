//! An imported application as `import` writes it: stages, their operators, and row counts per logged task.
//!
//! This is a stored format. Sizes are in bytes, and a list of numbers has one entry for each task.

mod branch;
mod buffer;
mod cache;
mod collection;
mod failure;
mod lineage;
mod operator;
mod stale_blocks;
mod time;
mod validate;

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::metrics::FailureCause;
pub use branch::*;
pub use buffer::*;
pub use cache::*;
pub use collection::*;
pub use failure::ImportedFailure;
pub use lineage::*;
pub use operator::*;
pub use stale_blocks::StaleBlockSizes;
pub use time::*;
pub use validate::MAX_OPERATORS;

/// The application that `spillbench import` extracted from an event log. Replaces `tables` and `steps`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Imported {
    /// The usable fraction of the logged JVM's heap, if it differs from that of its collector.
    pub usable_heap_share: Option<f64>,
    /// The major version of the logged JVM.
    pub java_version: Option<u32>,
    /// Each stage records the heap that the model omits. False in a file from spillbench 0.2.0.
    pub classifies_operators: bool,
    /// Whether the application cached data that no operator describes, as in a file from spillbench 0.3.0.
    pub caches: bool,
    /// Whether stages may be missing: the application failed, its log is partial, or steps were omitted.
    pub is_incomplete: bool,
    /// The cause of the application's failure, if it ran out of memory.
    pub failure: Option<FailureCause>,
    /// Every cause for which a step or a task ran out of memory, with the memory that prevents it.
    pub failures: Vec<ImportedFailure>,
    /// Whether the application ran in local mode, where tasks use the driver's heap.
    pub is_local_mode: bool,
    /// The SQL keys that the application set on its session, which `--conf` cannot override.
    pub session_keys: BTreeSet<String>,
    /// The assumptions and omissions of the import.
    pub notes: Vec<String>,
    /// The logged settings. For a what-if, change the scenario's `[spark]` instead.
    pub spark: BTreeMap<String, String>,
    /// The times outside the stages. Absent in a file from spillbench 0.3.0, whose stages run one by one.
    pub time: Option<ApplicationTime>,
    /// The resource profiles that stages use in place of the default one.
    pub profiles: Vec<ResourceProfile>,
    /// The tables that it scanned, largest first.
    pub tables: Vec<ImportedTable>,
    /// The SQL executions and jobs, in replay order.
    pub steps: Vec<ImportedStep>,
}

/// A SQL execution, or a job outside SQL.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ImportedStep {
    /// The label of the step in reports.
    pub name: String,
    /// `sql` or `job`.
    pub op: String,
    /// Keys that the application overrode for this step. They apply unless a what-if changes them.
    pub spark: BTreeMap<String, String>,
    /// Steps with the same number count toward `job_ms` with the driver's time between them. Absent for a listing.
    pub job_span: Option<u32>,
    /// The logged stages, each with its attempts merged.
    pub stages: Vec<ImportedStage>,
}

/// A logged stage, with the operators that its tasks ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ImportedStage {
    /// The stage id, as in Spark's UI.
    pub id: u32,
    /// The stage name, as in the event log.
    pub name: String,
    /// The logged memory bytes spilled, and the maximum task peak memory. Used only to validate the replay,
    /// never as input to a prediction.
    pub logged_spill: u64,
    /// The maximum peak execution memory of a finished task, in bytes. Used only to validate the replay.
    pub logged_peak: u64,
    /// The stage's operators that are not modelled, and whose memory is therefore not counted.
    pub unmodelled: Vec<String>,
    /// An upper bound on the heap that one task holds outside the operators of `parts`.
    pub untracked_heap_bytes: u64,
    /// The task results, if they are large and no operator consumes them.
    pub result: Option<CollectedResult>,
    /// The ids of the RDDs whose cached blocks are removed before the stage starts.
    pub unpersists: BTreeSet<u32>,
    /// The id of its resource profile. 0 is the default one.
    pub profile: u32,
    /// Absent if no task of the stage ran.
    pub time: Option<StageTime>,
    /// Fitted to the logged peaks, where those contradict the default lifetime of broadcast blocks.
    pub stale_blocks: Option<StaleBlockSizes>,
    /// One for each branch of a union. If empty, the stage is skipped.
    pub parts: Vec<UnionBranch>,
}

impl Imported {
    /// The stages of all steps, in execution order.
    pub fn stages(&self) -> impl Iterator<Item = &ImportedStage> {
        self.steps.iter().flat_map(|step| &step.stages)
    }
}

/// Formats `ids` as in `stages 1, 4 and 7`, truncated after 8 ids.
pub fn format_stage_list(ids: &[u32]) -> String {
    const MAX_LISTED: usize = 8;
    let mut items: Vec<_> = ids.iter().take(MAX_LISTED).map(u32::to_string).collect();
    items.extend((ids.len() > MAX_LISTED).then(|| format!("{} more", ids.len() - MAX_LISTED)));
    match &items[..] {
        [leading_items @ .., last_item] if !leading_items.is_empty() => {
            format!("stages {} and {last_item}", leading_items.join(", "))
        }
        _ => format!("stage {}", items.concat()),
    }
}
