//! An inspection as text for a terminal.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use super::Inspection;
use super::quantiles::StageQuantiles;
use crate::eventlog::{Application, LoggedStep, StageAttempt, StageKey};
use crate::report::finding::{format_findings, format_full_findings, truncate_text};
use crate::report::format::{Millis, format_count};
use crate::report::labels::format_outcome;
use crate::report::table::TextTable;
use crate::report::terminal::{MAX_NAME_CHARS, join_sections, wrap_text};
use crate::report::usage::{MAX_TERMINAL_ROW_COUNT, format_bytes, format_usage_tables};
use crate::results::RankedFinding;
use crate::units::{ByteSize, Count};
use crate::{Error, Result};

/// The stages to show.
pub enum StageSelection {
    /// The stages with the highest-cost findings, then those with the longest duration.
    HighestCost,
    /// Every stage that ran, as with `--all`.
    All,
    /// The stage ids of `--stage`. An id that did not run is an error.
    Stages(Vec<u32>),
}

impl Inspection<'_> {
    /// The application's outcome and its costliest findings on one screen, or if it `shows_all` every finding.
    pub(crate) fn format_findings(&self, shows_all: bool) -> String {
        format_findings(&self.result, &format_title(self.application), shows_all)
    }

    /// Formats the findings, and then the selected stages. Returns [`Error::Input`] for an unknown stage id.
    pub fn to_text(&self, selection: &StageSelection) -> Result<String> {
        let Self { application, result } = self;
        let findings = result.diagnosis.as_ref().map_or(&[][..], |diagnosis| &diagnosis.findings);
        let mut stage_keys = rank_stages(application, findings);
        let notes: String = result.notes.iter().map(|note| wrap_text("note: ", note)).collect();
        let mut sections = match selection {
            StageSelection::HighestCost => {
                vec![self.format_findings(false), notes, format_usage_tables(result, MAX_TERMINAL_ROW_COUNT)]
            }
            StageSelection::All => {
                vec![self.format_findings(true), notes, format_usage_tables(result, usize::MAX)]
            }
            StageSelection::Stages(ids) => {
                if let Some(id) = ids.iter().find(|id| stage_keys.iter().all(|key| key.0 != **id)) {
                    return Err(Error::Input(format!(
                        "stage {id} did not run in this application
help: --all lists the stages that did"
                    )));
                }
                stage_keys.retain(|(id, _)| ids.contains(id));
                let is_selected = |finding: &RankedFinding| finding.stages.iter().any(|id| ids.contains(id));
                let title = format_title(application).map(|line| wrap_text("", &line)).concat();
                vec![title, format_full_findings(result, is_selected), notes]
            }
        };
        let is_summary = matches!(selection, StageSelection::HighestCost);
        let max_stage_count = if is_summary { MAX_TERMINAL_ROW_COUNT } else { usize::MAX };
        let listed_keys = BTreeSet::from_iter(stage_keys.iter().copied().take(max_stage_count));
        sections.push(format_stage_table(application, &listed_keys));
        if !is_summary {
            let stages = application.stages().filter(|stage| listed_keys.contains(&get_stage_key(stage)));
            sections.extend(stages.map(format_quantiles));
        } else if !stage_keys.is_empty() {
            sections.push(format!(
                "{} of {}. --stage ID shows the task quantiles of one, and --all those of all.
",
                listed_keys.len(),
                format_count(stage_keys.len() as u64, "stage"),
            ));
        }
        Ok(join_sections(sections))
    }
}

/// Empty if no task of `stage` succeeded.
fn format_quantiles(stage: &StageAttempt) -> String {
    let table = StageQuantiles::from_stage(stage).to_table();
    if table.rows.is_empty() {
        return String::new();
    }
    let tasks_text = format_count(stage.succeeded().count() as u64, "successful task");
    format!(
        "Stage {}: {tasks_text}
{}",
        format_stage_key(get_stage_key(stage)),
        table.to_text()
    )
}

/// The stages of `findings`, then the other stages by descending duration.
fn rank_stages(application: &Application, findings: &[RankedFinding]) -> Vec<StageKey> {
    let mut ranks = HashMap::new();
    for (rank, finding) in findings.iter().enumerate().rev() {
        ranks.extend(finding.stages.iter().map(|&id| (id, rank)));
    }
    let mut stages = Vec::from_iter(application.stages());
    stages.sort_by_cached_key(|stage| {
        (ranks.get(&stage.id).copied().unwrap_or(usize::MAX), Reverse(stage.wall_ms()))
    });
    stages.into_iter().map(get_stage_key).collect()
}

fn get_stage_key(stage: &StageAttempt) -> StageKey {
    (stage.id, stage.attempt)
}

fn format_stage_key((id, attempt): StageKey) -> String {
    if attempt == 0 { id.to_string() } else { format!("{id}.{attempt}") }
}

fn format_step_title(step: &LoggedStep) -> String {
    step.sql
        .as_ref()
        .map_or_else(|| format!("Job: {}", step.name), |sql| format!("SQL {}: {}", sql.id, step.name))
}

fn format_title(application: &Application) -> [String; 2] {
    let name = if application.name.is_empty() { "Application" } else { &application.name };
    let outcome = match application.end_ms {
        None if application.fault().is_none() => "no failure before the end of the log",
        _ => format_outcome(application.outcome()),
    };
    let mut details = vec![format!("Spark {}", application.spark_version).trim_end().to_owned()];
    details.extend(
        application.end_ms.map(|end_ms| Millis(end_ms.saturating_sub(application.start_ms)).to_string()),
    );
    details.push(format_count(application.stages().map(|stage| stage.tasks.len() as u64).sum(), "task"));
    if let Some(executor) = application.typical_executor() {
        let count = application.executors.iter().filter(|executor| executor.cores > 0).count() as u64;
        if executor.cores > 0 {
            details.push(format!(
                "{} of {}",
                format_count(count, "executor"),
                format_count(executor.cores.into(), "core")
            ));
        }
        let sizes = [("pool", application.pool_bytes()), ("off-heap", executor.off_heap_bytes)];
        details.extend(
            sizes
                .iter()
                .filter(|entry| entry.1 > 0)
                .map(|(name, bytes)| format!("{name} {}", ByteSize(*bytes))),
        );
    }
    [
        format!("{}: {outcome}", truncate_text(name, MAX_NAME_CHARS)),
        details.join(", ") + ". Measured by Spark.",
    ]
}

/// A zero value is an empty cell, as in Spark's UI.
fn format_stage_table(application: &Application, listed_keys: &BTreeSet<StageKey>) -> String {
    let header = [
        "Stage",
        "Tasks",
        "Duration",
        "Input",
        "Shuffle\nread",
        "Shuffle\nwrite",
        "Spill\n(memory)",
        "Spill\n(disk)",
        "Peak exec\nmemory",
    ];
    let mut table = TextTable::new(header, 1);
    let mut names = String::new();
    for step in &application.steps {
        let stages: Vec<_> =
            step.stages.iter().filter(|stage| listed_keys.contains(&get_stage_key(stage))).collect();
        if !stages.is_empty() {
            names += &wrap_text("", &format_step_title(step));
        }
        for stage in stages {
            names += &wrap_text(&format!("  {:<6} ", format_stage_key(get_stage_key(stage))), &stage.name);
            let tasks_text = match (stage.succeeded().count() as u64, stage.tasks.len() as u64) {
                (succeeded_count, attempt_count)
                    if succeeded_count == attempt_count && stage.end_ms.is_some() =>
                {
                    Count(attempt_count).to_string()
                }
                (succeeded_count, attempt_count) if succeeded_count == attempt_count => {
                    format!("{} of {}", Count(succeeded_count), Count(stage.planned_tasks.into()))
                }
                (succeeded_count, attempt_count) => {
                    format!("{} +{} failed", Count(succeeded_count), Count(attempt_count - succeeded_count))
                }
            };
            table.rows.push(vec![
                format_stage_key(get_stage_key(stage)),
                tasks_text,
                Millis(stage.wall_ms()).to_string(),
                format_bytes(stage.total(|task| task.input.bytes)),
                format_bytes(stage.total(|task| task.shuffle_read.bytes)),
                format_bytes(stage.total(|task| task.shuffle_write.bytes)),
                format_bytes(stage.total(|task| task.memory_bytes_spilled)),
                format_bytes(stage.total(|task| task.disk_bytes_spilled)),
                format_bytes(stage.tasks.iter().map(|task| task.peak_execution_memory).max().unwrap_or(0)),
            ]);
        }
    }
    if table.rows.is_empty() {
        return "No stage ran.\n".to_owned();
    }
    format!("{names}\n{}", table.without_empty_columns().to_text())
}
