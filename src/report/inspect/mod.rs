//! An event log as text or JSON: the ranked findings, its queries, operators and stages, and Spark's quantiles.

mod quantiles;
mod text;

use serde::Serialize;

use super::finding::{Opening, diagnose_log};
use crate::analysis::trial::ModelSource;
use crate::eventlog::Application;
use crate::ranking::FindingText;
use crate::results::RunResult;
use quantiles::StageQuantiles;
pub use text::StageSelection;

/// An application with its result, which has its findings.
pub struct Inspection<'a> {
    application: &'a Application,
    result: RunResult,
}

impl<'a> Inspection<'a> {
    /// Runs every check on `application`, but not the model. The findings therefore recommend no setting.
    pub fn new(application: &'a Application) -> Self {
        Self::with_model(application, ModelSource::None)
    }

    /// Runs every check on `application`, and tries the recommendations on the model of `source`.
    pub fn with_model(application: &'a Application, source: ModelSource) -> Self {
        Self { application, result: diagnose_log(application, source) }
    }

    /// The application's result.
    pub fn get_result(&self) -> &RunResult {
        &self.result
    }

    /// The findings of the opening, for the page of a ranking.
    pub(crate) fn list_top_findings(&self) -> Vec<FindingText> {
        Opening::new(&self.result).map(|opening| opening.findings).unwrap_or_default()
    }

    /// The application's result, with the additional field `quantiles`.
    pub fn to_json(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct InspectionJson<'a> {
            #[serde(flatten)]
            result: &'a RunResult,
            quantiles: Vec<StageQuantiles>,
        }
        let quantiles = self.application.stages().map(StageQuantiles::from_stage).collect();
        InspectionJson { result: &self.result, quantiles }
    }
}
