//! The out-of-memory failures of an imported application.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Imported;
use crate::metrics::{FailureCause, is_default};

/// One cause of failure in the log, and the memory that prevents it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportedFailure {
    /// Which memory ran out.
    pub cause: FailureCause,
    /// The multiple of that memory below which a prediction is at risk.
    pub margin: f64,
    /// Whether the failed tasks succeeded when they were retried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_recovered: bool,
}

impl ImportedFailure {
    /// The margin after failures that retries overcame, where the need is close to the logged memory.
    pub const RECOVERED_MARGIN: f64 = 1.25;
    /// The margin if the log measures the input of the failed operator, and the replay models its memory.
    pub const MODELLED_MARGIN: f64 = 1.5;
    /// The margin if the failure is the only evidence of the need.
    pub const UNMODELLED_MARGIN: f64 = 3.0;

    /// A failure of which only the cause is known.
    pub fn new(cause: FailureCause) -> Self {
        Self { cause, margin: Self::UNMODELLED_MARGIN, is_recovered: false }
    }
}

impl Imported {
    /// The entries of `failures`, and `failure` if it has no entry, as in a file from spillbench 0.3.0.
    pub fn iter_failures(&self) -> impl Iterator<Item = ImportedFailure> {
        let cause = self.failure.filter(|&cause| self.failures.iter().all(|failure| failure.cause != cause));
        cause.map(ImportedFailure::new).into_iter().chain(self.failures.iter().copied())
    }
}
