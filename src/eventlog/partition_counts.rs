//! Recovers the partition count of an exchange whose text Spark truncated, which removes its last argument.

use std::collections::HashMap;

use super::{LoggedStep, PlanFlag, SqlMetric};
use crate::metrics::OperatorKind;

impl LoggedStep {
    /// Takes a missing count from the exchange's metric. Without one, AQE never coalesces an explicit count,
    /// so it equals the task count of the stage that reads the exchange.
    pub(super) fn restore_partition_counts(&mut self) {
        let Some(sql) = &mut self.sql else { return };
        let driver_metrics: HashMap<_, _> =
            sql.driver_metrics.iter().map(|update| (update.accumulator, update.value)).collect();
        for exchange in &mut sql.plan.operators {
            if exchange.kind != OperatorKind::Exchange || exchange.attributes.partitions.is_some() {
                continue;
            }
            let metric_count = exchange
                .accumulator(SqlMetric::Partitions)
                .and_then(|accumulator| u32::try_from(*driver_metrics.get(&accumulator)?).ok());
            let count_reading_tasks = || {
                let reader = self.stages.iter().find(|stage| {
                    stage.tasks.iter().any(|task| task.metric(exchange, SqlMetric::RecordsRead).is_some())
                });
                exchange.attributes.has(PlanFlag::ExplicitPartitionCount).then_some(reader?.planned_tasks)
            };
            exchange.attributes.partitions = metric_count.or_else(count_reading_tasks);
        }
    }
}
