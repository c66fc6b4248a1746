//! Predicted against measured metrics: one table per case, and one plot of all cases.

use std::path::Path;

use serde_json::{Value, json};

use super::table::TextTable;
use super::{ParityPlot, ParityPoint};
use crate::Result;
use crate::analysis::validation::{MetricCheck, SparkComparison, format_outcome_name};
use crate::conf::Settings;
use crate::metrics::Outcome;
use crate::metrics::Unit;
use crate::redact::replace_control_characters;
use crate::results::{Recording, RunResult};
use crate::units::ByteSize;

/// The file stem of the plot that [`write_validation_plot`] writes.
pub const VALIDATION_PLOT_STEM: &str = "predicted-against-measured";

/// One scenario or variant, run by the native or model engine and by Spark.
pub struct ValidationReport {
    name: String,
    engine: String,
    summary: String,
    outcome: Outcome,
    is_at_risk: bool,
    ops: Vec<String>,
    comparison: SparkComparison,
}

impl ValidationReport {
    /// `source` describes where the Spark runs in `baseline` came from.
    pub fn new(
        name: String,
        predicted: &RunResult,
        baseline: &Recording,
        source: &str,
        settings: &Settings,
    ) -> Self {
        let runs = baseline.runs();
        let outcomes: Vec<_> = runs.iter().map(|run| format_outcome_name(run.outcome)).collect();
        let summary = format!(
            "{}: {}, pool {}. {} ({source}): {}, pool {}.",
            predicted.engine,
            format_outcome_name(predicted.outcome),
            ByteSize(predicted.pool_bytes),
            runs[0].engine,
            outcomes.join(", "),
            ByteSize(runs[0].pool_bytes)
        );
        let ops = predicted.steps.iter().map(|step| step.op.clone()).collect();
        Self {
            name,
            engine: predicted.engine.clone(),
            summary,
            outcome: predicted.outcome,
            is_at_risk: predicted.heap.as_ref().is_some_and(|heap| heap.at_risk),
            ops,
            comparison: SparkComparison::new(predicted, baseline, settings),
        }
    }

    /// Whether the outcome and outputs equal Spark's, and every metric is within its tolerance.
    pub fn is_match(&self) -> bool {
        self.comparison.list_mismatches().is_empty()
    }

    /// Formats the status, a table of the nonzero metrics, and the mismatches.
    pub fn to_text(&self) -> String {
        let status = if self.is_match() { "matches Spark" } else { "DIFFERS FROM Spark" };
        let mut text = format!(
            "{} {status}\n{}\n",
            replace_control_characters(&self.name),
            replace_control_characters(&self.summary)
        );
        let mut table = TextTable::new(["Step", "Metric", &self.engine, "Spark", "Error", "Allowed", ""], 2);
        table.rows.extend(self.iter_nonzero_checks().map(|check| self.format_row(check)));
        if !table.rows.is_empty() {
            text += &table.without_empty_columns().to_text();
        }
        text.extend(self.comparison.mismatches.iter().map(|mismatch| format!("MISMATCH: {mismatch}\n")));
        text
    }

    /// This case's entry in `validate --json`.
    pub fn to_json(&self) -> Value {
        let checks = self.iter_nonzero_checks().map(|check| {
            json!({
                "step": check.step_index,
                "figure": check.definition.name,
                "ours": check.predicted,
                "spark_lowest": check.spark_min,
                "spark_highest": check.spark_max,
            })
        });
        json!({
            "name": self.name,
            "engine": self.engine,
            "outcome": self.outcome,
            "at_risk": self.is_at_risk,
            "figures": Vec::from_iter(checks),
            "misses": self.comparison.list_mismatches(),
        })
    }

    /// The checks in which the predicted value or Spark's is nonzero.
    fn iter_nonzero_checks(&self) -> impl Iterator<Item = &MetricCheck> {
        self.comparison.checks.iter().filter(|check| check.predicted > 0 || check.spark_max > 0)
    }

    fn format_row(&self, check: &MetricCheck) -> Vec<String> {
        let format_metric = |value: u64| check.definition.metric.unit().format_value(value as f64);
        let mut range = vec![format_metric(check.spark_min), format_metric(check.spark_max)];
        range.dedup();
        let error = match check.compute_relative_error() {
            0.0 => "0".to_owned(),
            f64::INFINITY => "Spark has none".to_owned(),
            error => format!("{:+.2}%", 100.0 * error),
        };
        vec![
            format!("{} {}", check.step_index, self.ops[check.step_index]),
            check.definition.name.to_owned(),
            format_metric(check.predicted),
            range.join(" to "),
            error,
            if check.absolute_tolerance > 0 {
                check.absolute_tolerance.to_string()
            } else {
                format!("{:.0}%", 100.0 * check.tolerance)
            },
            if check.is_within_tolerance() { "" } else { "MISMATCH" }.to_owned(),
        ]
    }
}

/// Plots every metric whose unit is bytes. Returns `false` if there is none, as when every job failed.
pub fn write_validation_plot(
    cases: &[ValidationReport],
    directory: &Path,
    title: Option<&str>,
) -> Result<bool> {
    let points = cases.iter().flat_map(|case| {
        case.iter_nonzero_checks().filter(|check| check.definition.metric.unit() == Unit::Bytes).map(
            |check| ParityPoint {
                series: check.definition.name.to_owned(),
                label: format!("{}, step {}", case.name, check.step_index),
                measured: check.get_nearest_spark_value() as f64,
                predicted: check.predicted as f64,
            },
        )
    });
    let points: Vec<_> = points.collect();
    if points.is_empty() {
        return Ok(false);
    }
    let match_count = cases.iter().filter(|case| case.is_match()).count();
    let plot = ParityPlot {
        title: format!("{match_count} of {} cases match Spark", cases.len()),
        subtitle: format!(
            "Predicted by the {} engine; measured in Spark, in its nearest run",
            cases[0].engine
        ),
        unit: Unit::Bytes,
        points,
    };
    plot.write(directory, VALIDATION_PLOT_STEM, title).map(|()| true)
}
