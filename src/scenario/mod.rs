//! Scenario files, their overrides and sweeps, resolved into one validated value.

mod assignment;
mod column_options;
mod document;
mod file_table;
mod file_table_options;
mod generated_column;
mod grid;
pub mod imported;
mod json_schema;
pub mod library;
pub mod limits;
mod merged_assignments;
mod options;
mod query_span;
pub(crate) mod redact;
mod resolve;
mod sql_script;
pub(crate) mod sql_tokens;
mod step;
mod table;
mod table_binding;
mod table_options;
mod table_scale;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use crate::conf::{
    Adaptive, ClusterManager, Codec, Collector, ContainerSettings, Cost, CostKind, Costs, DeployMode,
    DynamicAllocation, FileSplitSettings, Properties, ResourceType, Serializer, Settings, SparkVersion,
    Speculation, StorageLevel, TaskCosts, format_size, parse_size,
};
pub use crate::schema::{DataType, SchemaField};
pub use assignment::Override;
pub use document::Document;
pub use file_table::FileTable;
pub use generated_column::GeneratedColumn;
pub use grid::{Grid, SweepAxis};
pub use json_schema::json_schema;
pub(crate) use redact::ValueFilter;
pub use resolve::Check;
pub use step::{DistributionMode, JoinStrategy, JoinType, Literal, Op, SortScope, Step};
pub use table::{KeyType, ParquetSize, Table};

/// One application to run: validated, with every default filled in.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// The `name` option, or else the file stem.
    pub name: String,
    /// The values of the modelled Spark keys.
    pub settings: Settings,
    /// The Spark keys that the user set, modelled or not, with values in Spark's syntax.
    pub conf: BTreeMap<String, String>,
    /// The input tables, by name.
    pub tables: BTreeMap<String, Arc<Table>>,
    /// The steps, in execution order.
    pub steps: Vec<Step>,
    /// An imported application, which replaces `tables` and `steps`.
    pub imported: Option<Arc<imported::Imported>>,
    /// The multiplier of an imported application's data size, except for its dimension tables.
    pub data_scale: f64,
    /// Further multipliers for single tables, by their names in `imported.tables`.
    pub table_scales: BTreeMap<String, f64>,
    /// Seeds the order in which concurrent tasks access the memory pool.
    pub schedule_seed: u64,
    /// The position of a hot key's task in its stage, from 0 (first) to 1 (last). By default the key decides.
    pub hot_key_position: Option<f64>,
    /// Whether results contain the key values of file tables and the descriptions of an imported application.
    pub name_policy: crate::redact::NamePolicy,
    /// Caveats on the result, such as a key that is not modelled.
    pub notes: Vec<String>,
}

impl Scenario {
    /// Whether any step has Python workers, which makes it a Python application.
    pub fn has_python_workers(&self) -> bool {
        self.steps.iter().any(|step| step.python_worker_mib.is_some())
    }
}
