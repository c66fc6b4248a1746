//! Findings as sentences.

mod diagnosis;
mod evidence;
mod failure;
mod names;
mod opening;
mod recommendation;

pub(crate) use diagnosis::{diagnose_log, diagnose_run};
pub(super) use evidence::format_evidence;
pub(super) use failure::{
    format_failure_details, format_failure_headline, format_heap_consumer, format_imported_failure,
};
pub(super) use names::{
    format_cache, format_operator, format_operator_details, format_query_with_id, truncate_text,
};
pub(super) use opening::{Opening, format_findings, format_full_findings};
use recommendation::format_recommendation;

use crate::analysis::finding::summarize_run;
use crate::results::RunResult;

/// The conclusion of a run, as text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Finding {
    /// The outcome and its cause, in one or a few sentences.
    pub summary: String,
    /// Recommended changes, in descending order of expected benefit.
    pub advice: Vec<String>,
}

/// States what failed or spilled in `result`, why, and what to change.
///
/// It needs no scenario, so its values are estimates from the run's metrics, not tested on the model.
pub fn finding(result: &RunResult) -> Finding {
    let summary = summarize_run(result);
    let sentences = Vec::from_iter(summary.findings.iter().map(|finding| format_evidence(result, finding)));
    let advice = summary.recommendations.iter().map(|(stage_id, recommendation)| {
        let prefix = stage_id.map(|id| format!("Stage {id} also spills. ")).unwrap_or_default();
        prefix + &format_recommendation(recommendation)
    });
    Finding { summary: sentences.join(" "), advice: advice.collect() }
}
