//! A ranking as CSV, with one row for each application.

use std::io::{self, Write};

use crate::ranking::Ranking;
use crate::results::escape_csv_formula;

const COLUMNS: &str = "rank id name start_time outcome partial application_ms input_bytes memory_bytes_spilled \
    disk_bytes_spilled cost saving job job_name spill_trend risk_data_scale failure_data_scale \
    failure_input_bytes conf log note";

/// Writes a header, and then the applications in ranked order, each with the trend and the forecast of its job.
pub fn write_ranking_csv(ranking: &Ranking, output: &mut dyn Write) -> io::Result<()> {
    // Buffered in memory, since the CSV writer discards the I/O error kind, such as `BrokenPipe`.
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    writer.write_record(COLUMNS.split(' '))?;
    for (rank, row) in (1_usize..).zip(&ranking.applications) {
        let job = row.job.map(|job_index| &ranking.jobs[job_index]);
        let forecast = job.and_then(|job| job.forecast.as_ref());
        writer.serialize((
            (
                rank,
                escape_csv_formula(&row.id),
                escape_csv_formula(&row.name),
                &row.start_time,
                row.outcome,
                row.partial,
            ),
            [row.application_ms, row.input_bytes, row.memory_bytes_spilled, row.disk_bytes_spilled],
            [row.cost, row.saving],
            (row.job, job.map(|job| escape_csv_formula(&job.name))),
            job.and_then(|job| job.spill_trend.as_ref()).map(|trend| trend.direction),
            (
                forecast.and_then(|forecast| forecast.risk_data_scale),
                forecast.and_then(|forecast| forecast.data_scale),
                forecast.and_then(|forecast| forecast.input_bytes),
            ),
            (row.conf.join(" "), escape_csv_formula(&row.log), row.note.as_deref().map(escape_csv_formula)),
        ))?;
    }
    output.write_all(&writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
}
