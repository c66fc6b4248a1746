//! The storage memory that earlier stages left on the executors of an imported stage.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The size of the broadcast blocks that no query used any more, but that executors still stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StaleBlockSizes {
    /// Their minimum total size when each task starts. A list shorter than the task count is repeated.
    pub min_bytes: Vec<u64>,
    /// Whether the broadcast blocks that the model keeps from earlier stages had been removed or evicted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_cleaned: bool,
}
