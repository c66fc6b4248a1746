//! Display names of outcomes, time sources and sweep values.

use std::collections::BTreeSet;

use crate::analysis::sweep::{MinMedianMax, SweepPoint};
use crate::metrics::{EngineKind, Metric, Outcome, Unit};

pub(super) fn format_outcome(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Ok => "ok",
        Outcome::OomExecution => "pool OOM",
        Outcome::OomHeap => "heap OOM",
        Outcome::OomBroadcast => "broadcast OOM",
        Outcome::OomDriver => "driver OOM",
        Outcome::OomOverhead => "overhead OOM",
        Outcome::RowTooLarge => "row too large",
        Outcome::Failed => "failed",
    }
}

/// Completes the sentence "Times are ...".
pub(super) fn format_time_source(source: EngineKind) -> &'static str {
    match source {
        EngineKind::Native => "measured in spillbench, not Spark's",
        EngineKind::Model => "modelled, not measured",
        EngineKind::Spark => "Spark's own",
    }
}

/// States whether the metrics of `points` are measured or modelled.
pub(super) fn format_provenance<'a>(
    points: impl IntoIterator<Item = &'a SweepPoint<'a>>,
    shows_time: bool,
) -> String {
    let sources: BTreeSet<_> = points.into_iter().map(|point| point.run.engine_kind()).collect();
    let phrases = sources.iter().map(|source| match source {
        EngineKind::Native => "measured in spillbench's native engine",
        EngineKind::Model => "modelled",
        EngineKind::Spark => "measured in Spark",
    });
    let provenance_note = match sources.len() {
        _ if !shows_time => "",
        1 if sources.contains(&EngineKind::Spark) => "",
        1 => "; these are not Spark's times",
        _ => "; times of different engines are not comparable",
    };
    format!("Metrics are {}{provenance_note}.", phrases.collect::<Vec<_>>().join(" or "))
}

/// A point's value with its range over the repeats, or the reason why it has none.
pub(super) fn format_point(point: &SweepPoint, metric: Metric) -> String {
    let Some(stats) = point.get_metric(metric) else {
        return if point.is_ok() { "not recorded" } else { format_outcome(point.run.outcome) }.to_owned();
    };
    let [median, min, max] =
        [stats.median, stats.min, stats.max].map(|value| metric.unit().format_value(value));
    if min == max { median } else { format!("{median} ({min} to {max})") }
}

/// The median, and half the range as a percentage of it.
pub(super) fn format_median_with_range(stats: MinMedianMax, unit: Unit) -> String {
    match stats.get_range() / 2.0 / stats.median {
        fraction if fraction >= 0.005 && fraction.is_finite() => {
            format!("{} ±{:.0}%", unit.format_value(stats.median), (fraction * 100.0).max(1.0))
        }
        _ => unit.format_value(stats.median),
    }
}
