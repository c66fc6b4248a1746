//! The totals of the SQL metrics of an application.

use std::collections::{BTreeMap, HashMap};

use crate::eventlog::{Application, SparkPlanNode, SqlMetric};
use crate::row::FRAME_HEADER_BYTES;

use super::tasks;

/// Maps an accumulator id to its largest per-stage sum and that stage's id. Stages are not added together,
/// since the sampling job of a range exchange runs its input a second time.
pub struct MetricTotals(HashMap<u64, (u64, Option<u32>)>);

impl MetricTotals {
    /// Sums the metric updates of the driver and of all finished tasks.
    pub fn new(application: &Application) -> Self {
        let mut totals = HashMap::new();
        for step in &application.steps {
            let driver_updates = step.sql.iter().flat_map(|sql| &sql.driver_metrics);
            totals.extend(driver_updates.map(|update| (update.accumulator, (update.value, None))));
            for attempts in step.group_stage_attempts() {
                let mut sums = BTreeMap::<u64, u64>::new();
                for update in tasks::find_finished(attempts).values().flat_map(|task| &task.metrics) {
                    let sum = sums.entry(update.accumulator).or_default();
                    *sum = sum.saturating_add(update.value);
                }
                for (accumulator, sum) in sums {
                    let total = totals.entry(accumulator).or_insert((0, None));
                    *total = (sum, Some(attempts[0].id)).max(*total);
                }
            }
        }
        Self(totals)
    }

    /// The total of `metric` for `operator`, if it was updated.
    pub fn get_sum(&self, operator: &SparkPlanNode, metric: SqlMetric) -> Option<u64> {
        Some(self.0.get(&operator.accumulator(metric)?)?.0)
    }

    /// The id of the stage that wrote `exchange`.
    pub fn get_writer_stage(&self, exchange: &SparkPlanNode) -> Option<u32> {
        self.0.get(&exchange.accumulator(SqlMetric::DataSize)?)?.1
    }

    /// The raw and the compressed size of what `exchange` wrote.
    pub fn get_shuffle_bytes(&self, exchange: &SparkPlanNode) -> Option<[f64; 2]> {
        let sum = |metric| self.get_sum(exchange, metric).map(|sum| sum as f64);
        let raw_bytes =
            sum(SqlMetric::DataSize)? + FRAME_HEADER_BYTES as f64 * sum(SqlMetric::ShuffleRecordsWritten)?;
        Some([raw_bytes, sum(SqlMetric::ShuffleBytesWritten)?])
    }

    /// The measured mean row size of `exchange`.
    pub fn get_row_bytes(&self, exchange: &SparkPlanNode) -> Option<f64> {
        let row_count =
            self.get_sum(exchange, SqlMetric::ShuffleRecordsWritten).filter(|row_count| *row_count > 0)?;
        Some(self.get_sum(exchange, SqlMetric::DataSize)? as f64 / row_count as f64)
    }
}
