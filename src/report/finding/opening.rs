//! The few findings with which `inspect`, `run` and `report` open, selected to fit one terminal screen.

use std::cmp::Reverse;

use super::evidence::format_evidence;
use super::names::{find_jvm_method, format_query, format_query_with_id, truncate_text};
use crate::analysis::finding::{AnalysisFinding, find_spill_status, sum_stage_spill};
use crate::analysis::measure::saturating_sum;
use crate::metrics::{Outcome, Unit};
use crate::ranking::FindingText;
use crate::redact::replace_control_characters;
use crate::report::format::{Millis, format_count, format_percent};
use crate::report::terminal::{WRAP_WIDTH, join_sections};
use crate::results::{
    CheckedRecommendation, Diagnosis, FindingKind, ModelCheck, PredictedMetric, Prediction, RankedFinding,
    RunResult, StepResult,
};
use crate::scenario::imported::format_stage_list;

const MAX_LINE_COUNT: usize = 24;
/// The line that names the run, and at most two for its engine.
const TITLE_LINE_COUNT: usize = 3;
const MAX_FINDING_COUNT: usize = 4;
/// The lines of evidence for a failure, and for any other finding.
const MAX_FAILURE_LINE_COUNT: usize = 7;
const MAX_EVIDENCE_LINE_COUNT: usize = 3;
const EVIDENCE_PREFIX: &str = "   ";
const ADVICE_PREFIX: &str = "   - ";
/// A smaller change of the job's time is within the model's error.
const MIN_TIME_CHANGE: f64 = 0.02;
const MIN_REPORTED_COST_RATIO: f64 = 1.05;
const UNITS: [&str; 9] = ["B", "KiB", "MiB", "GiB", "TiB", "ms", "s", "min", "h"];
const NO_BREAK_SPACE: char = '\u{a0}';
const PARTIAL_REPLAY_NOTE: &str =
    "The log is large, so predictions cover only its costliest queries. `spillbench run` replays all.";
const DESCRIPTION_HINT: &str =
    "To name a query that has only a JVM call site, call `sparkContext.setJobDescription` before it.";

/// The conclusion of a result that has a diagnosis.
pub(in crate::report) struct Opening {
    /// Which query spilled most, or that none did. Empty for a job that failed without a spill.
    pub headline: String,
    /// The costliest findings, each with its best changes.
    pub findings: Vec<FindingText>,
    pub notes: Vec<String>,
    omitted_count: usize,
}

impl Opening {
    /// `None` if `run` has no diagnosis.
    pub fn new(run: &RunResult) -> Option<Self> {
        let Diagnosis { findings: all_findings, trials_omit_steps, .. } = run.diagnosis.as_ref()?;
        let mut opening = Self {
            headline: format_headline(run),
            findings: Vec::new(),
            notes: Vec::from_iter(trials_omit_steps.then(|| PARTIAL_REPLAY_NOTE.to_owned())),
            omitted_count: all_findings.len(),
        };
        let hint = DESCRIPTION_HINT.to_owned();
        for finding in all_findings.iter().filter(|finding| !finding.minor).take(MAX_FINDING_COUNT) {
            let needs_hint =
                !opening.notes.contains(&hint) && get_step(run, finding).and_then(find_jvm_method).is_some();
            opening.notes.extend(needs_hint.then(|| hint.clone()));
            opening.omitted_count -= 1;
            let text = opening.refer_to_same_change(summarize_finding(run, finding), finding);
            opening.findings.push(text);
            let excess_count = (TITLE_LINE_COUNT + opening.list_lines().len()).saturating_sub(MAX_LINE_COUNT);
            match &mut opening.findings[..] {
                _ if excess_count == 0 => continue,
                [first] => {
                    first.advice.truncate(1);
                    let line_count = wrap_lines(EVIDENCE_PREFIX, &first.evidence).len();
                    first.evidence =
                        shorten_text(&first.evidence, line_count.saturating_sub(excess_count).max(1));
                }
                _ => {
                    opening.findings.pop();
                    opening.omitted_count += 1;
                    opening.notes.pop_if(|_| needs_hint);
                }
            }
            break;
        }
        Some(opening)
    }

    /// Shortens the best change in `text`, the text of `finding`, if an earlier finding has the same one.
    fn refer_to_same_change(&self, mut text: FindingText, finding: &RankedFinding) -> FindingText {
        if let Some(prediction) = finding.recommendations.first().and_then(|best| best.prediction)
            && let Some(index) = self.findings.iter().position(|earlier| earlier.conf == text.conf)
        {
            text.advice[0] = format!(
                "The same change as for finding {}. Predicted: {}.",
                index + 1,
                format_prediction(prediction)
            );
        }
        text
    }

    fn list_lines(&self) -> Vec<String> {
        let mut lines = wrap_lines("", &self.headline);
        for (finding, rank) in self.findings.iter().zip(1..) {
            lines.push(String::new());
            lines.extend(list_finding_lines(finding, rank));
        }
        let noun = if self.findings.is_empty() { "minor finding" } else { "more finding" };
        let omission = (self.omitted_count > 0)
            .then(|| format!("--all shows {}.", format_count(self.omitted_count as u64, noun)));
        let footer = Vec::from_iter(self.notes.iter().chain(&omission).flat_map(|note| wrap_lines("", note)));
        lines.extend((!footer.is_empty()).then(String::new));
        lines.extend(footer);
        lines
    }
}

/// Formats the lines of `title`, and then the opening of `run`, or if it `shows_all` every finding in full.
pub(in crate::report) fn format_findings(run: &RunResult, title: &[String; 2], shows_all: bool) -> String {
    let title_lines = title.iter().flat_map(|line| wrap_lines("", line)).take(TITLE_LINE_COUNT);
    let (lines, all_findings) = match Opening::new(run) {
        Some(opening) if shows_all => {
            (wrap_lines("", &opening.headline), format_full_findings(run, |_| true))
        }
        Some(opening) => (opening.list_lines(), String::new()),
        None => Default::default(),
    };
    join_sections([title_lines.chain(lines).map(|line| line + "\n").collect(), all_findings])
}

/// Formats the findings of `run` that `is_selected`, with all their evidence and recommendations.
pub(in crate::report) fn format_full_findings(
    run: &RunResult,
    is_selected: impl Fn(&RankedFinding) -> bool,
) -> String {
    let findings = run.diagnosis.iter().flat_map(|diagnosis| &diagnosis.findings).zip(1..);
    let blocks = findings.filter(|(finding, _)| is_selected(finding)).map(|(finding, rank)| {
        let text = build_finding_text(run, finding, finding.recommendations.iter());
        list_finding_lines(&text, rank).join("\n") + "\n"
    });
    Vec::from_iter(blocks).join("\n")
}

fn list_finding_lines(finding: &FindingText, rank: usize) -> Vec<String> {
    let mut lines = wrap_lines(&format!("{rank}. "), &finding.heading);
    lines.extend(wrap_lines(EVIDENCE_PREFIX, &finding.evidence));
    lines.extend(finding.advice.iter().flat_map(|advice| wrap_lines(ADVICE_PREFIX, advice)));
    lines
}

/// Wraps `text` after `prefix`. A number stays with its unit, and a word is broken only if it exceeds a line.
fn wrap_lines(prefix: &str, text: &str) -> Vec<String> {
    let indent = " ".repeat(prefix.len());
    let options = textwrap::Options::new(WRAP_WIDTH).initial_indent(prefix).subsequent_indent(&indent);
    let mut joined_text = String::new();
    for word in replace_control_characters(text).split_whitespace() {
        let is_unit = joined_text.ends_with(|letter: char| letter.is_ascii_digit())
            && UNITS.contains(&word.trim_end_matches(['.', ',', ';', ')']));
        joined_text.extend((!joined_text.is_empty()).then_some(if is_unit { NO_BREAK_SPACE } else { ' ' }));
        joined_text += word;
    }
    let lines = textwrap::wrap(&joined_text, options.word_splitter(textwrap::WordSplitter::NoHyphenation));
    lines.iter().filter(|_| !joined_text.is_empty()).map(|line| line.replace(NO_BREAK_SPACE, " ")).collect()
}

/// The leading sentences of `text` that fit in `max_line_count` lines, or else the start of the first.
fn shorten_text(text: &str, max_line_count: usize) -> String {
    let ends = text.match_indices(". ").map(|(offset, _)| offset + 1).chain([text.len()]);
    match ends.take_while(|&end| wrap_lines(EVIDENCE_PREFIX, &text[..end]).len() <= max_line_count).last() {
        Some(end) => text[..end].to_owned(),
        None => truncate_text(text, max_line_count * WRAP_WIDTH / 2),
    }
}

fn get_step<'a>(run: &'a RunResult, finding: &RankedFinding) -> Option<&'a StepResult> {
    run.steps.get(finding.step?)
}

/// The best change, and a change to the code. Without the latter, the next best change follows if the first
/// leaves the cause in the code or part of the problem.
fn summarize_finding(run: &RunResult, finding: &RankedFinding) -> FindingText {
    let (best, others) = finding.recommendations.split_at(finding.recommendations.len().min(1));
    let is_complete =
        best.iter().all(|best| best.prediction.is_none_or(|prediction| prediction.is_complete()));
    let has_cause_in_code = matches!(finding.kind, FindingKind::OutOfMemory | FindingKind::Skew);
    let code_change = others.iter().find(|other| other.prediction.is_none());
    let alternative = others.first().filter(|_| has_cause_in_code || !is_complete);
    let recommendations = best.iter().chain(code_change.or(alternative));
    let max_line_count = if finding.fatal { MAX_FAILURE_LINE_COUNT } else { MAX_EVIDENCE_LINE_COUNT };
    FindingText {
        evidence: shorten_text(&finding.evidence, max_line_count),
        ..build_finding_text(run, finding, recommendations)
    }
}

fn build_finding_text<'a>(
    run: &RunResult,
    finding: &RankedFinding,
    recommendations: impl Iterator<Item = &'a CheckedRecommendation>,
) -> FindingText {
    let mut advice = Vec::from_iter(recommendations.map(|recommendation| match recommendation.prediction {
        Some(prediction) => format!("{} Predicted: {}.", recommendation.text, format_prediction(prediction)),
        None => recommendation.text.clone(),
    }));
    let remark = match finding.model_check {
        ModelCheck::NoneHelped => {
            Some("No change that was tried helps in the model. `spillbench tune` searches further.")
        }
        ModelCheck::NotReproduced => Some("The model does not reproduce this, so no setting was tried."),
        ModelCheck::NoModel => Some("The model cannot run this application, so no setting was tried."),
        ModelCheck::TooLarge => {
            Some("No setting was tried, since the log is large. `spillbench run` tries them.")
        }
        ModelCheck::Helped | ModelCheck::NotRun => None,
    };
    advice.extend(remark.map(str::to_owned));
    FindingText {
        heading: format_heading(run, finding),
        evidence: finding.evidence.clone(),
        advice,
        conf: finding.recommendations.first().map(|best| best.conf.clone()).unwrap_or_default(),
    }
}

/// The query, the stages, the operator, the problem and its cost.
fn format_heading(run: &RunResult, finding: &RankedFinding) -> String {
    let stages = (!finding.stages.is_empty()).then(|| format_stage_list(&finding.stages));
    let location = Vec::from_iter(
        get_step(run, finding).map(|step| format_query_with_id(run, step)).into_iter().chain(stages),
    )
    .join(", ");
    let operator = finding.operator.as_deref().map(|operator| truncate_text(operator, WRAP_WIDTH));
    let problem = match (finding.disk_bytes_spilled, operator) {
        (0, None) => finding.title.clone(),
        (0, Some(operator)) => format!("{}, in {operator}", finding.title),
        (bytes, operator) => {
            format!("{} spilled {}", operator.as_deref().unwrap_or("Tasks"), format_size(bytes))
        }
    };
    let cost = match finding.cost_ms {
        _ if finding.fatal => String::new(),
        0 => String::new(),
        cost_ms => format!(", costing about {}", Millis(cost_ms)),
    };
    if location.is_empty() { problem + &cost } else { format!("{location}: {problem}{cost}") }
}

fn format_prediction(prediction: Prediction) -> String {
    let Prediction { metric, baseline, predicted, baseline_job_ms, predicted_job_ms, cost_ratio } =
        prediction;
    let reduction = format_percent(1.0 - predicted as f64 / baseline as f64);
    let effect = match (metric, predicted) {
        (PredictedMetric::Failure, _) => return "no failure, with a safety margin".to_owned(),
        (PredictedMetric::DiskBytesSpilled, 0) => "no spill".to_owned(),
        (PredictedMetric::DiskBytesSpilled, _) => format!("{reduction} less spill"),
        (PredictedMetric::RecomputedBlocks, 0) => "no recomputed block".to_owned(),
        (PredictedMetric::RecomputedBlocks, _) => format!("{reduction} fewer recomputed blocks"),
        (PredictedMetric::WallMs, _) => format!("{reduction} less time for the query"),
    };
    let format_change =
        |ratio: f64| format!("{}{}", if ratio > 1.0 { "+" } else { "" }, format_percent(ratio - 1.0));
    let time_text = match predicted_job_ms as f64 / baseline_job_ms.max(1) as f64 {
        ratio if (ratio - 1.0).abs() < MIN_TIME_CHANGE => "same job time".to_owned(),
        ratio => format!("job time {}", format_change(ratio)),
    };
    let cost_text =
        (cost_ratio >= MIN_REPORTED_COST_RATIO).then(|| format!(", cost {}", format_change(cost_ratio)));
    format!("{effect}, {time_text}{}", cost_text.unwrap_or_default())
}

fn format_headline(run: &RunResult) -> String {
    let sum_spill = |step: &StepResult| saturating_sum(step.stages.iter().map(sum_stage_spill));
    let mut spilling_steps = Vec::from_iter(run.steps.iter().filter(|step| sum_spill(step) > 0));
    spilling_steps.sort_by_cached_key(|step| Reverse(sum_spill(step)));
    let mut sentences = Vec::new();
    if let [step, _, ..] = spilling_steps[..] {
        let mut stage_ids = Vec::from_iter(
            step.stages.iter().filter(|stage| sum_stage_spill(stage) > 0).map(|stage| stage.id),
        );
        stage_ids.sort_unstable();
        stage_ids.dedup();
        let (size, stages) = (format_size(sum_spill(step)), format_stage_list(&stage_ids));
        sentences.push(format!("{} spilled most, {size} in {stages}.", format_query(run, step)));
    }
    let has_spilled = !spilling_steps.is_empty() || run.totals().memory_bytes_spilled > 0;
    if !spilling_steps.is_empty() || run.outcome == Outcome::Ok {
        let statuses = find_spill_status(run, has_spilled);
        sentences.extend(statuses.map(|status| format_evidence(run, &AnalysisFinding::new(status, []))));
    }
    sentences.join(" ")
}

fn format_size(bytes: u64) -> String {
    Unit::Bytes.format_compact(bytes as f64)
}
