//! The plans of a log's costliest queries, drawn as trees with spill and memory on their operators.

use askama::Template;

use super::finding::{format_operator_details, format_query_with_id};
use super::format::Millis;
use super::table::TextTable;
use super::usage::{format_bytes, format_time, rank_steps};
use crate::results::{OperatorResult, RunResult, StepResult};
use crate::units::{ByteSize, Count};

const MAX_PLAN_COUNT: usize = 8;
/// A query without spill is drawn if it takes this fraction of the job's time.
const MIN_TIME_FRACTION: f64 = 0.1;

/// The plans as an HTML fragment.
#[derive(Template)]
#[template(path = "query_plan.html", config = "src/report/templates/askama.toml")]
pub(super) struct QueryPlans {
    pub plans: Vec<QueryPlan>,
}

pub(super) struct QueryPlan {
    /// The query, its time and its spill.
    pub title: String,
    rows: Vec<PlanRow>,
}

/// One operator. A cell is empty if the operator has no such metric.
struct PlanRow {
    /// The lines of the tree before the operator, in box-drawing characters.
    branches: String,
    name: String,
    stages: String,
    row_count: String,
    spill: MemoryBar,
    peak: MemoryBar,
    time: String,
}

struct MemoryBar {
    text: String,
    /// Relative to the largest value of the metric in all drawn plans.
    percent: u64,
}

impl QueryPlans {
    /// Has no plan unless `run` is a log's result with a diagnosis.
    pub fn new(run: &RunResult) -> Self {
        let mut steps = if run.is_event_log() { rank_steps(run) } else { Vec::new() };
        steps.retain(|step| {
            let is_slow = step.wall_ms as f64 >= run.job_ms as f64 * MIN_TIME_FRACTION;
            let has_failed = step.tasks().any(|task| task.failed);
            !step.operators.is_empty() && (is_slow || has_failed || step.totals().disk_bytes_spilled > 0)
        });
        steps.truncate(MAX_PLAN_COUNT);
        let find_max = |get_bytes: fn(&OperatorResult) -> u64| {
            steps.iter().flat_map(|step| &step.operators).map(get_bytes).max().unwrap_or(0)
        };
        let max_bytes = [
            find_max(|operator| operator.memory_bytes_spilled),
            find_max(|operator| operator.peak_bytes.unwrap_or(0)),
        ];
        Self { plans: steps.iter().map(|step| QueryPlan::new(run, step, max_bytes)).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }
}

impl QueryPlan {
    fn new(run: &RunResult, step: &StepResult, [max_spill_bytes, max_peak_bytes]: [u64; 2]) -> Self {
        let build_row = |(operator, branches): (&OperatorResult, String)| PlanRow {
            branches,
            name: format!(
                "{}{}{}",
                operator.name,
                format_operator_details(operator),
                if operator.is_implicit { " (not in Spark's plan)" } else { "" }
            ),
            stages: Vec::from_iter(operator.stages.iter().map(u32::to_string)).join(", "),
            row_count: operator.rows.map(|count| Count(count).to_string()).unwrap_or_default(),
            spill: MemoryBar::new(operator.memory_bytes_spilled, max_spill_bytes),
            peak: MemoryBar::new(operator.peak_bytes.unwrap_or(0), max_peak_bytes),
            time: format_time(operator.time_ms.unwrap_or(0)),
        };
        let spill = match step.totals().disk_bytes_spilled {
            0 => "no spill".to_owned(),
            bytes => format!("{} spilled to disk", ByteSize(bytes)),
        };
        Self {
            title: format!("{}: {}, {spill}", format_query_with_id(run, step), Millis(step.wall_ms)),
            rows: step.operators.iter().zip(draw_branches(&step.operators)).map(build_row).collect(),
        }
    }

    /// The tree as plain text.
    pub fn to_text(&self) -> String {
        let header = ["Operator", "Stage", "Rows", "Spill (memory)", "Peak memory", "Own task time"];
        let build_row = |row: &PlanRow| {
            let name = format!("{}{}", row.branches, row.name);
            [&name, &row.stages, &row.row_count, &row.spill.text, &row.peak.text, &row.time]
                .map(String::clone)
                .into()
        };
        let table =
            TextTable { rows: self.rows.iter().map(build_row).collect(), ..TextTable::new(header, 1) };
        table.without_empty_columns().to_unwrapped_text()
    }
}

impl MemoryBar {
    fn new(bytes: u64, max_bytes: u64) -> Self {
        Self {
            text: format_bytes(bytes),
            percent: (100.0 * bytes as f64 / max_bytes.max(1) as f64).ceil() as u64,
        }
    }
}

/// The tree lines before each of `operators`, which are in pre-order. Only an operator with several inputs
/// indents them, so that a long plan stays narrow.
fn draw_branches(operators: &[OperatorResult]) -> Vec<String> {
    let mut parents = Vec::with_capacity(operators.len());
    let mut children = vec![Vec::new(); operators.len()];
    let mut ancestors = Vec::<usize>::new();
    for (index, operator) in operators.iter().enumerate() {
        ancestors.truncate(operator.depth as usize);
        parents.push(ancestors.last().copied());
        ancestors.last().iter().for_each(|&&parent| children[parent].push(index));
        ancestors.push(index);
    }
    // For each operator: the lines before it, and those before its descendants.
    let mut prefixes = Vec::<[String; 2]>::with_capacity(operators.len());
    for (index, parent) in parents.into_iter().enumerate() {
        let indent = parent.map_or("", |parent| &prefixes[parent][1]);
        let lines = match parent.map_or(&[][..], |parent| &children[parent]) {
            [] | [_] => ["", ""],
            [.., last] if *last == index => ["└─ ", "   "],
            _ => ["├─ ", "│  "],
        };
        let prefix = lines.map(|line| format!("{indent}{line}"));
        prefixes.push(prefix);
    }
    prefixes.into_iter().map(|[prefix, _]| prefix).collect()
}
