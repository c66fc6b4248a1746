//! One row of a ranking.

use std::cmp::Ordering;
use std::ops::ControlFlow;

use serde::Serialize;

use super::RankingOptions;
use super::grouping::JobSignature;
use crate::eventlog::{Application, LoggedTask};
use crate::logstore::LogLocation;
use crate::metrics::Outcome;
use crate::redact::NamePolicy;
use crate::scenario::Document;
use crate::units::format_timestamp;
use crate::{Error, Result, engine, replay, tune};

/// How an application ended, if its log can be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplicationOutcome {
    #[default]
    Unreadable,
    #[serde(untagged)]
    Logged(Outcome),
}

/// A finding of `inspect`, as sentences.
#[derive(Debug)]
pub struct FindingText {
    pub heading: String,
    pub evidence: String,
    pub advice: Vec<String>,
    /// The `KEY=VALUE` assignments of the first of `advice`, if it has any.
    pub conf: Vec<String>,
}

/// The measured totals of one application, and the modelled saving.
#[derive(Default, Serialize)]
pub struct ApplicationSummary {
    /// `spark.app.id`, or else the same as `log`.
    pub id: String,
    /// Redacted. Empty if the log is unreadable.
    pub name: String,
    /// In RFC 3339 and UTC.
    pub start_time: Option<String>,
    pub outcome: ApplicationOutcome,
    /// Whether events are missing from the log, as when the application is still running.
    pub partial: bool,
    pub application_ms: u64,
    pub input_bytes: u64,
    pub memory_bytes_spilled: u64,
    pub disk_bytes_spilled: u64,
    /// In dollars, from the logged lifetimes and container sizes.
    pub cost: Option<f64>,
    /// In dollars, modelled. `None` if there is no estimate, and `note` then says why.
    pub saving: Option<f64>,
    /// The `KEY=VALUE` changes for which the saving was estimated.
    pub conf: Vec<String>,
    /// An index into the ranking's jobs. `None` for the only run of its job.
    pub job: Option<usize>,
    /// The log's path in its directory, or its id on the server.
    pub log: String,
    /// Why the log is unreadable, or has no saving.
    pub note: Option<String>,
    /// 0 if it is unknown.
    #[serde(skip)]
    pub start_ms: u64,
    #[serde(skip)]
    pub findings: Vec<FindingText>,
    #[serde(skip)]
    pub(super) signature: JobSignature,
}

impl ApplicationSummary {
    /// Reads and estimates the log at `location`. `None` if the filter excludes it.
    pub(super) fn read(location: &LogLocation, options: &RankingOptions) -> Option<Self> {
        let mut start = location.get_listed_start().map(|(name, start_ms)| (name.to_owned(), start_ms));
        let result = location.read(options.name_policy, &mut |name, start_ms| {
            start = Some((name.to_owned(), start_ms));
            if options.filter.matches(name, start_ms) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        // A log that is unreadable from its start cannot be filtered, so it is always listed.
        let start =
            start.or_else(|| result.as_ref().ok().map(|application| (String::new(), application.start_ms)));
        if start.as_ref().is_some_and(|(name, start_ms)| !options.filter.matches(name, *start_ms)) {
            return None;
        }
        let (name, start_ms) = start.unwrap_or_default();
        let log = location.format_name();
        let row = Self {
            id: log.clone(),
            log,
            start_ms,
            start_time: format_timestamp(start_ms),
            ..Self::default()
        };
        Some(match result {
            Ok(application) => Self {
                signature: JobSignature::new(&name, &application),
                ..row.with_application(&application, options)
            },
            Err(error) => {
                let note = format_cause(&error)
                    .replace(&format!("{} ", location.format_label().display()), "the log ");
                Self { note: Some(note), ..row }
            }
        })
    }

    fn with_application(self, application: &Application, options: &RankingOptions) -> Self {
        let sum_metric = |get_metric: fn(&LoggedTask) -> u64| {
            application.stages().map(|stage| stage.total(get_metric)).fold(0, u64::saturating_add)
        };
        let (application_ms, cost) = {
            let result = application.to_result();
            (result.application_ms, result.cost.map(|cost| cost.with_prices(options.prices).amount))
        };
        let estimate = import_application(application, options.name_policy)
            .and_then(|document| tune::estimate_saving(&document, options.prices));
        let (saving, conf, note) = match estimate {
            Ok(saving) if saving.advised_cost.is_some() => (Some(saving.get_amount()), saving.conf, None),
            Ok(_) => (
                None,
                Vec::new(),
                Some(
                    "the quick estimate found no safe settings; `spillbench tune` searches further"
                        .to_owned(),
                ),
            ),
            Err(error) => (None, Vec::new(), Some(format_cause(&error))),
        };
        Self {
            id: application.id.clone().unwrap_or(self.id),
            name: application.name.clone(),
            outcome: ApplicationOutcome::Logged(application.outcome()),
            partial: !application.gaps.is_empty(),
            application_ms,
            input_bytes: sum_metric(|task| task.input.bytes),
            memory_bytes_spilled: sum_metric(|task| task.memory_bytes_spilled),
            disk_bytes_spilled: sum_metric(|task| task.disk_bytes_spilled),
            cost,
            saving,
            conf,
            note,
            findings: (options.list_findings)(application),
            ..self
        }
    }

    /// Whether the log shows no failure.
    pub fn is_ok(&self) -> bool {
        self.outcome == ApplicationOutcome::Logged(Outcome::Ok)
    }

    /// Whether the log could be read.
    pub fn is_readable(&self) -> bool {
        self.outcome != ApplicationOutcome::Unreadable
    }

    /// Whether the log shows a failure.
    pub fn has_failed(&self) -> bool {
        self.is_readable() && !self.is_ok()
    }

    /// The order of [`Ranking::applications`](super::Ranking::applications). A failed run wastes its whole cost.
    pub(super) fn compare_rank(&self, other: &Self) -> Ordering {
        let get_class = |row: &Self| (row.has_failed(), row.is_readable());
        let get_waste = |row: &Self| if row.has_failed() { row.cost } else { row.saving }.unwrap_or(0.0);
        (get_class(other).cmp(&get_class(self)))
            .then(get_waste(other).total_cmp(&get_waste(self)))
            .then(other.disk_bytes_spilled.cmp(&self.disk_bytes_spilled))
            .then(other.cost.unwrap_or(0.0).total_cmp(&self.cost.unwrap_or(0.0)))
            .then_with(|| self.log.cmp(&other.log))
    }
}

/// Imports `application`, and validates the scenario.
pub(super) fn import_application(application: &Application, name_policy: NamePolicy) -> Result<Document> {
    let text = replay::scenario_text(application)
        .map_err(|message| Error::Input(format!("the application {message}")))?;
    let document = Document::parse(&text, "the import")?.with_name_policy(name_policy);
    document.checked_scenario(&[], &engine::validate_scenario)?;
    Ok(document)
}

/// The first line of `error`, without its help.
pub(super) fn format_cause(error: &Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}
