//! Spark's storage levels.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Storage levels as in Spark's Scala API. PySpark defines some of the same names differently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[expect(missing_docs, reason = "documented variants would change the JSON Schema")]
pub enum StorageLevel {
    MemoryOnly,
    MemoryOnlySer,
    #[default]
    MemoryAndDisk,
    MemoryAndDiskSer,
    DiskOnly,
    OffHeap,
    /// Not one of Spark's levels: the files of a checkpoint, which the Storage tab does not list.
    #[serde(skip_deserializing)]
    #[schemars(skip)]
    Checkpoint,
}

impl StorageLevel {
    /// `StorageLevel.useMemory`, which includes off-heap memory.
    pub fn uses_memory(self) -> bool {
        !matches!(self, Self::DiskOnly | Self::Checkpoint)
    }

    /// `StorageLevel.useDisk`, which is also true for `OFF_HEAP`.
    pub fn uses_disk(self) -> bool {
        !matches!(self, Self::MemoryOnly | Self::MemoryOnlySer)
    }

    /// Whether blocks are stored in memory as objects instead of serialized bytes.
    pub fn is_deserialized(self) -> bool {
        matches!(self, Self::MemoryOnly | Self::MemoryAndDisk)
    }
}
