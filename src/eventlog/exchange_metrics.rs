//! Derives the read and write metrics that an exchange lacks before Spark 3.0 from its tasks' totals.
//!
//! A task that reads several shuffles reports one total, which is divided in proportion to their sizes.

use std::collections::{BTreeSet, HashMap};

use super::{IoMetrics, LoggedStep, LoggedTask, MetricUpdate, SqlMetric};
use crate::metrics::OperatorKind;

const DERIVED_METRICS: [SqlMetric; 4] = [
    SqlMetric::ShuffleRecordsWritten,
    SqlMetric::ShuffleBytesWritten,
    SqlMetric::RecordsRead,
    SqlMetric::LocalBytesRead,
];

/// The accumulator id of each of `DERIVED_METRICS`. Spark's own ids count up from 0.
fn derive_accumulators(data_size_accumulator: u64) -> [u64; 4] {
    std::array::from_fn(|index| data_size_accumulator.wrapping_mul(4).wrapping_add(index as u64) | 1 << 62)
}

/// Adds `DERIVED_METRICS` to each exchange that has only its data size, and their updates to the tasks.
pub(super) fn derive_exchange_metrics(steps: &mut [LoggedStep]) {
    let mut exchanges = BTreeSet::new();
    let plans = steps.iter_mut().filter_map(|step| step.sql.as_mut());
    for operator in plans.flat_map(|sql| &mut sql.plan.operators) {
        if operator.kind == OperatorKind::Exchange
            && operator.accumulator(SqlMetric::RecordsRead).is_none()
            && let Some(accumulator) = operator.accumulator(SqlMetric::DataSize)
        {
            operator.metrics.extend(DERIVED_METRICS.into_iter().zip(derive_accumulators(accumulator)));
            exchanges.insert(accumulator);
        }
    }
    if exchanges.is_empty() {
        return;
    }

    // The exchange that each stage wrote, and its size.
    let mut outputs = HashMap::<u32, (u64, IoMetrics)>::new();
    for stage in steps.iter_mut().flat_map(|step| &mut step.stages) {
        let shuffles = stage.rdds.iter().flat_map(|rdd| &rdd.shuffles);
        let writer_ids: BTreeSet<_> = shuffles.filter_map(|shuffle| shuffle.stage_id).collect();
        let inputs: Vec<_> = writer_ids.iter().filter_map(|id| outputs.get(id).copied()).collect();
        let total_records = inputs.iter().map(|(_, size)| size.records as f64).sum::<f64>().max(1.0);
        let total_bytes = inputs.iter().map(|(_, size)| size.bytes as f64).sum::<f64>().max(1.0);
        for task in stage.tasks.iter_mut().filter(|task| task.fault.is_none()) {
            for &(exchange, size) in &inputs {
                let [_, _, records_id, bytes_id] = derive_accumulators(exchange);
                let records = task.shuffle_read.records as f64 * size.records as f64 / total_records;
                let bytes = task.shuffle_read.bytes as f64 * size.bytes as f64 / total_bytes;
                add_updates(task, [(records_id, records.round() as u64), (bytes_id, bytes.round() as u64)]);
            }
            let mut accumulators = task.metrics.iter().map(|update| update.accumulator);
            let Some(exchange) = accumulators.find(|accumulator| exchanges.contains(accumulator)) else {
                continue;
            };
            let [records_id, bytes_id, ..] = derive_accumulators(exchange);
            let IoMetrics { bytes, records } = task.shuffle_write;
            add_updates(task, [(records_id, records), (bytes_id, bytes)]);
            let (_, size) = outputs.entry(stage.id).or_insert((exchange, IoMetrics::default()));
            size.records = size.records.saturating_add(records);
            size.bytes = size.bytes.saturating_add(bytes);
        }
    }
}

fn add_updates(task: &mut LoggedTask, updates: [(u64, u64); 2]) {
    let updates = updates.map(|(accumulator, value)| MetricUpdate { accumulator, value });
    task.metrics = task.metrics.iter().copied().chain(updates).collect();
}
