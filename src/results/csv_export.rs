//! Exports a sweep as CSV, with one row per stage of each run.

use std::borrow::Cow;
use std::io::{self, Write};

use super::{StageResult, StepResult, Sweep, Totals};

/// Prefixes `text` with `'` if a spreadsheet would interpret it as a formula.
pub fn escape_csv_formula(text: &str) -> Cow<'_, str> {
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && !is_number;
    if is_formula { format!("'{text}").into() } else { text.into() }
}

impl Sweep {
    /// Writes the content of `results.csv`: a header, then one row per stage of each run.
    pub fn write_csv(&self, writer: &mut dyn Write) -> io::Result<()> {
        // Buffered in memory, since the CSV writer discards the I/O error kind, such as `BrokenPipe`.
        writer.write_all(&self.to_csv()?)
    }

    fn to_csv(&self) -> io::Result<Vec<u8>> {
        let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
        let axes: Vec<_> = self.axes.iter().map(|axis| escape_csv_formula(&axis.key)).collect();
        let run_columns = ["repeat", "outcome", "pool_bytes", "page_bytes"];
        let stage_columns = ["step", "op", "step_name", "stage", "stage_name", "wall_ms"];
        writer.serialize((
            ["scenario", "engine"],
            axes,
            run_columns,
            stage_columns,
            list_totals_columns()?,
            ["has_blind_spots", "notes"],
            ["application_ms", "job_ms", "core_hours", "memory_gib_hours", "cost"],
        ))?;
        for point in &self.points {
            let values: Vec<_> = point.values.iter().map(|value| escape_csv_formula(value)).collect();
            for (repeat_index, run) in point.runs.iter().enumerate() {
                let run_cells = (
                    [escape_csv_formula(&self.name), escape_csv_formula(&run.engine)],
                    &values,
                    (repeat_index, run.outcome, run.pool_bytes, run.page_bytes),
                );
                let cost_cells = (
                    [run.application_ms, run.job_ms].map(|time_ms| run.cost.map(|_| time_ms)),
                    run.cost.map(|cost| cost.core_hours),
                    run.cost.map(|cost| cost.memory_gib_hours),
                    run.cost.map(|cost| cost.amount),
                );
                let mut rows: Vec<Option<(usize, &StepResult, &StageResult)>> = Vec::new();
                for (index, step) in run.steps.iter().enumerate() {
                    rows.extend(step.stages.iter().map(|stage| Some((index, step, stage))));
                }
                // A run that failed before its first stage still gets one row.
                rows.resize(rows.len().max(1), None);
                // Notes can be long, so only the first row of a run has them.
                let mut notes = run.notes.join(" ");
                for row in rows {
                    let stage_cells = (
                        row.map(|(index, ..)| index),
                        row.map(|(_, step, _)| escape_csv_formula(&step.op)),
                        row.and_then(|(_, step, _)| step.name.as_deref().map(escape_csv_formula)),
                        row.map(|(.., stage)| stage.id),
                        row.map(|(.., stage)| escape_csv_formula(&stage.name)),
                        row.map(|(.., stage)| stage.wall_ms),
                    );
                    let totals = row.map(|(.., stage)| stage.totals()).unwrap_or_default();
                    writer.serialize((
                        &run_cells,
                        stage_cells,
                        totals,
                        run.has_blind_spots,
                        escape_csv_formula(&notes),
                        cost_cells,
                    ))?;
                    notes.clear();
                }
            }
        }
        writer.into_inner().map_err(csv::IntoInnerError::into_error)
    }
}

/// The serde field names of [`Totals`], in declaration order.
fn list_totals_columns() -> io::Result<Vec<String>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.serialize(Totals::default())?;
    let bytes = writer.into_inner().map_err(csv::IntoInnerError::into_error)?;
    Ok(csv::Reader::from_reader(bytes.as_slice()).headers()?.iter().map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_only_formula_cells() {
        let cells = ["=1+1", " @SUM(A1)", "-2+3", "-1", "0.6", "1g"];
        assert_eq!(cells.map(escape_csv_formula), ["'=1+1", "' @SUM(A1)", "'-2+3", "-1", "0.6", "1g"]);
    }
}
