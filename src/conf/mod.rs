//! Spark's configuration: typed settings, the table of modelled keys and the differences between versions.

mod cluster;
mod container;
mod costs;
mod entry;
mod java_options;
mod json_properties;
mod key_class;
mod keys;
pub mod limits;
mod properties;
mod resolve;
mod settings;
mod storage_level;
mod task_costs;
mod value_parser;
mod version;

pub use cluster::{DynamicAllocation, FileSplitSettings, Speculation};
pub use container::{ClusterManager, ContainerSettings, DeployMode, ResourceType};
pub use costs::{Cost, CostKind, Costs};
pub use entry::{ConfEntry, is_spark_key};
pub use java_options::{JavaOptions, OomHandler, parse_java_version};
pub(crate) use key_class::{KeyClass, list_known_keys};
pub(crate) use keys::{KEYS, key_names};
pub use properties::Properties;
pub use resolve::ResolvedConf;
pub use settings::{Adaptive, Codec, Collector, Serializer, Settings};
pub use storage_level::StorageLevel;
pub use task_costs::{MAX_TASK_COST, TaskCostKind, TaskCosts, TaskTerms};
pub use value_parser::{format_size, parse_size};
pub use version::{SparkBehavior, SparkVersion};
